"""BLAS's thread settings, when fits overlap in threads or a process forks."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from rawa_accel._utils import threads
from tests.samples import run_python


class PerThreadLibrary:
    """A BLAS with a count for each thread, as MKL and builds on OpenMP have."""

    def __init__(self):
        self._local = threading.local()

    @property
    def num_threads(self):
        return getattr(self._local, "count", 2)

    def set_num_threads(self, count):
        self._local.count = count


@pytest.fixture(params=["installed", "per thread"])
def libraries(request, monkeypatch):
    """The BLAS libraries, each set to two threads by this thread."""
    if request.param == "per thread":
        monkeypatch.setattr(threads, "get_blas_libraries", [PerThreadLibrary()].copy)
    with threadpool_limits(2, "blas"):
        if counts() != {2}:
            pytest.skip("this BLAS has no thread setting")
        yield threads.get_blas_libraries()


def counts(_=None):
    return {library.num_threads for library in threads.get_blas_libraries()}


@pytest.mark.parametrize("first_out", [0, 1])
def test_overlapping_fits_are_limited_and_settings_end_as_they_began(libraries, first_out):
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        fits = [(one, ExitStack()), (other, ExitStack())]
        for thread, scope in fits:
            thread.submit(scope.enter_context, threads.use_serial_blas()).result()
        for thread, scope in fits[first_out], fits[1 - first_out]:
            assert thread.submit(counts).result() == {1}
            assert thread.submit(threads.get_worker_count).result() == 2
            thread.submit(scope.close).result()
        assert one.submit(counts).result() == other.submit(counts).result() == counts() == {2}


def test_workers_are_limited_and_one_large_call_is_not(libraries):
    with threads.use_serial_blas():
        with threads.use_serial_blas(), threads.use_threaded_blas():
            assert counts() == {2}
        assert list(threads.map_in_parallel(counts, range(8))) == [{1}] * 8
        assert counts() == {1}
    assert counts() == {2}


def test_a_count_set_during_a_fit_stays(libraries):
    with threads.use_serial_blas():
        for library in libraries:
            library.set_num_threads(3)
    assert counts() == {3}


def test_workers_have_the_callers_error_state(libraries):
    with np.errstate(all="ignore", under="raise"):
        assert list(threads.map_in_parallel(lambda _: np.geterr(), range(8))) == [np.geterr()] * 8


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.slow
def test_forks_during_fits_and_the_callers_later_limits_work():
    run_python(
        """
        import faulthandler, os, signal, threading
        from threadpoolctl import threadpool_limits
        from rawa_accel import RaWaClassifier
        from tests.samples import make_blobs
        from tests.backends.test_threads import counts

        faulthandler.dump_traceback_later(100, exit=True)
        X, y, _ = make_blobs(700)
        before, stop = counts(), threading.Event()
        RaWaClassifier().fit(X, y)

        def keep_fitting():
            while not stop.is_set():
                RaWaClassifier(regularization=0).fit(X, y)  # This one makes a threaded BLAS call.
                RaWaClassifier().fit(X, y)

        fits = threading.Thread(target=keep_fitting, daemon=True)
        fits.start()
        for _ in range(8):
            stop.wait(0.03)
            if os.fork() == 0:
                signal.alarm(60)
                began = counts()
                RaWaClassifier(kernel="exponential").fit(X, y)
                os._exit(0 if began == counts() == before else 1)
            assert os.wait()[1] == 0
        stop.set()
        fits.join()
        assert counts() == before

        def limit():
            with threadpool_limits(1, "blas"):
                seen.append(counts())

        seen, other = [], threading.Thread(target=limit)
        other.start()
        other.join()
        assert seen == [{1}]
        """,
        OPENBLAS_NUM_THREADS="2",
    )
