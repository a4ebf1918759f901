"""Prediction of data that is larger than memory, arrives in batches, or comes from many threads."""

import _thread
import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

from rawa_accel import RaWaClassifier
from rawa_accel._core.inference import batches
from rawa_accel._utils import threads
from tests import reference
from tests.samples import make_blobs, run_python

X, Y, Q = make_blobs(n_queries=1000)


class RecordingArray:
    """An array on some slow medium, which records how it is read."""

    def __init__(self, size, on_read=lambda: None):
        self.shape, self.dtype, self.reads, self.on_read = (
            (size, 4),
            np.dtype(np.int16),
            [],
            on_read,
        )

    def __getitem__(self, span):
        self.reads.append(span.stop - span.start)
        self.on_read()
        return (np.arange(span.start, span.stop)[:, None] % [2, 3, 5, 7]).astype(self.dtype)


@pytest.fixture
def small_batches(monkeypatch, target):
    monkeypatch.setattr(type(target.backend), "get_batch_size", lambda *_: 64)
    monkeypatch.setattr(batches, "READ_ELEMENTS", 4 * 128)


@pytest.mark.parametrize("medium", ["memory", "device", "memmap", "hdf5"])
def test_batches_come_back_whole_and_in_order(target, small_batches, tmp_path, medium):
    queries = Q.copy()
    queries[[3, 700]] *= 1e3
    rows = target.asarray(queries) if medium == "device" else queries
    if medium == "memmap":
        np.save(tmp_path / "rows.npy", queries)
        rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    if medium == "hdf5":
        file = pytest.importorskip("h5py").File(tmp_path / "rows.h5", "w")
        rows = file.create_dataset("rows", data=queries, chunks=(100, 4), compression="gzip")
    model = target.make_classifier().fit(X, Y)
    F, shifted = reference.compute_scores(model, X, Y, queries)
    # JAX needs its x64 mode to give float64 on the device.
    with target.backend.device_context() if medium == "device" else nullcontext():
        assert_allclose(target.to_numpy(model.decision_function(rows)), F, atol=1e-10)
    assert_array_equal(model.predict(rows), shifted.argmax(axis=1))


def test_lazy_array_is_read_once_and_in_pieces(target, small_batches):
    model, rows = target.make_classifier().fit(X, Y), RecordingArray(1000)
    proba = model.predict_proba(rows)
    assert (max(rows.reads), sum(rows.reads)) == (128, 1000)
    assert_allclose(proba, model.predict_proba(rows[0:1000]), atol=1e-12)


def test_streaming_is_lazy_and_keeps_each_batch_apart(target):
    model = target.make_classifier().fit(X, Y)
    batches = [Q[:50], Q[:0], Q[50:51].tolist(), Q[51:100].astype(np.float32)]
    results = model.predict_batches(itertools.cycle(batches), "predict_proba")
    first = list(itertools.islice(results, 4))
    assert [len(each) for each in first] == [50, 0, 1, 49]
    assert_allclose(np.concatenate(first), model.predict_proba(Q[:100]), atol=1e-6)
    assert_array_equal(next(model.predict_batches([Q])), model.predict(Q))
    with pytest.raises(ValueError, match="method"):
        model.predict_batches([Q], "score")


def test_progress_is_shown_only_when_asked(capsys):
    model = RaWaClassifier().fit(X, Y)
    model.predict(Q)
    assert capsys.readouterr() == ("", "")
    model.set_params(verbose=True).predict(Q)
    assert "100%" in capsys.readouterr().err


def test_interrupt_stops_the_work_and_leaves_the_model_usable(target, small_batches, request):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread can be interrupted")
    # A job that a shell starts in the background ignores the signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    model = target.make_classifier().fit(X, Y)
    rows = RecordingArray(1_000_000, lambda: len(rows.reads) == 3 and _thread.interrupt_main())
    with pytest.raises(KeyboardInterrupt):
        model.predict(rows)
    assert len(rows.reads) <= 4
    reference.assert_within_tolerance(model, X, Y, Q[:60], 1e-10)


def test_threads_share_a_model_and_blas_settings_survive(target, small_batches):
    model = target.make_classifier().fit(X, Y)

    def work(number):
        own = RaWaClassifier(regularization=0.3 * (number % 2)).fit(*make_blobs(400)[:2])
        return own.solver_, model.decision_function(Q[number * 100 : number * 100 + 200])

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(4) as pool:
        before = threadpool_info()
        solvers, results = zip(*pool.map(work, range(8)), strict=True)
        assert threadpool_info()[: len(before)] == before
    assert solvers == ("eigh", "cholesky") * 4
    F, _ = reference.compute_scores(model, X, Y, Q)
    for number, result in enumerate(results):
        assert_allclose(result, F[number * 100 : number * 100 + 200], atol=1e-10)


def test_callers_thread_limit_is_obeyed_and_restored_after_an_error():
    with threadpool_limits(1, "blas"):
        used = set(threads.map_in_parallel(lambda _: threading.current_thread(), range(20)))
        assert used == {threading.current_thread()}
    with threadpool_limits(2, "blas"):
        before = threadpool_info()
        with pytest.raises(ValueError, match="steps=0"):
            RaWaClassifier(kernel="precomputed").fit(-np.eye(2), [0, 1])
        assert threadpool_info() == before


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.slow
def test_forked_child_can_predict():
    run_python(
        """
        import multiprocessing
        from rawa_accel import RaWaClassifier
        from tests.samples import make_blobs
        X, y, Q = make_blobs(500, n_queries=20_000)
        model = RaWaClassifier().fit(X, y)
        expected = model.predict(Q)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert (pool.apply_async(model.predict, [Q]).get(60) == expected).all()
        """,
        OPENBLAS_NUM_THREADS="2",
    )


def test_thread_pool_obeys_the_cpu_affinity(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0}, raising=False)
    with threadpool_limits(2, "blas"):
        assert threads.get_worker_count() == 1
