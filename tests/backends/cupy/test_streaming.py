"""Host batches pass through the device in order, overlapped, and within its memory."""

import numpy as np
import pytest

from rawa_accel import RaWaClassifier
from rawa_accel._backends import open_backend
from tests import reference
from tests.backends.cupy.mock import install_mock
from tests.samples import make_blobs

ROWS_PER_THREAD = np.arange(600.0).reshape(100, 6)


@pytest.fixture
def machine():
    with install_mock() as each:
        yield each


def double_rows(rows):
    assert bool((rows >= 0).all())  # A real row function waits like this.
    return rows * 2


def stream_all(function, batches):
    return np.concatenate([each.copy() for each in open_backend("cupy").stream(function, batches)])


def test_stream_preserves_order_with_reused_input_buffer(cupy_target):
    def batches():
        buffer = np.empty((50_000, 6), np.float32)
        for number in range(6):
            buffer[:] = number
            yield buffer[: 50_000 - number]

    results = cupy_target.backend.stream(lambda rows: rows, batches())
    assert [(len(each), each.min(), each.max()) for each in results] == [
        (50_000 - number, number, number) for number in range(6)
    ]


def test_transfers_use_separate_streams_and_prefetch_one_batch(machine):
    import cupy

    backend = open_backend("cupy")
    machine.trace.clear()
    for _ in backend.stream(lambda rows: rows * 2, np.split(ROWS_PER_THREAD, 4)):
        machine.trace.append(("result", 0, None))
    start, finish = ["pinned upload", "download"], ["wait", "result"]
    assert [what for what, *_ in machine.trace] == start + 3 * (start + finish) + finish
    streams = {stream for *_, stream in machine.trace} - {None}
    assert [stream.non_blocking for stream in streams] == [True, True]
    assert cupy.cuda.get_current_stream() not in streams


@pytest.mark.parametrize("omitted_wait", [0, 1], ids=["upload", "compute"])
def test_mock_detects_missing_stream_wait(machine, monkeypatch, omitted_wait):
    import cupy

    wait = cupy.cuda.Stream.wait_event
    monkeypatch.setattr(
        cupy.cuda.Stream,
        "wait_event",
        lambda stream, event: stream.non_blocking == omitted_wait or wait(stream, event),
    )
    with pytest.raises(AssertionError, match="before another stream has finished"):
        stream_all(lambda rows: rows * 2, [ROWS_PER_THREAD])


def test_error_or_close_leaves_no_pending_batch(machine):
    with pytest.raises(ZeroDivisionError):
        stream_all(
            lambda rows: rows * 2 * (1 // len(rows[1:])),
            [ROWS_PER_THREAD, ROWS_PER_THREAD, ROWS_PER_THREAD[:1]],
        )
    results = open_backend("cupy").stream(lambda rows: rows * 2, np.split(ROWS_PER_THREAD, 4))
    np.testing.assert_array_equal(next(results), 2 * ROWS_PER_THREAD[:25])
    results.close()
    assert not machine.races


def test_oversized_batches_are_split_and_retried(machine):
    backend = open_backend("cupy")
    on_device = backend.asarray(ROWS_PER_THREAD)
    machine.largest_allocation = 900
    np.testing.assert_array_equal(
        stream_all(double_rows, np.split(ROWS_PER_THREAD, 2)), 2 * ROWS_PER_THREAD
    )
    sums = backend.apply(lambda rows: double_rows(rows).sum(axis=1), on_device)
    np.testing.assert_array_equal(sums.get(), 2 * ROWS_PER_THREAD.sum(axis=1))
    machine.largest_allocation = 8
    with pytest.raises(MemoryError):
        stream_all(double_rows, [ROWS_PER_THREAD])


def test_batch_is_retried_after_pinned_or_cublas_allocation_failure(machine):
    backend = open_backend("cupy")
    machine.largest_pinned = 900
    np.testing.assert_array_equal(stream_all(double_rows, [ROWS_PER_THREAD]), 2 * ROWS_PER_THREAD)
    machine.cublas_errors = ["CUBLAS_STATUS_ALLOC_FAILED"]
    identity = backend.asarray(np.eye(6))
    result = backend.apply(lambda rows: rows @ identity, backend.asarray(ROWS_PER_THREAD))
    np.testing.assert_array_equal(result.get(), ROWS_PER_THREAD)


def test_prediction_retries_after_out_of_memory(machine):
    X, y, Q = make_blobs(n_queries=500)
    model = RaWaClassifier(backend="cupy").fit(X, y)
    model.predict(Q)
    machine.largest_allocation = 10_000
    machine.trace.clear()
    scores = model.decision_function(Q)
    assert [what for what, *_ in machine.trace].count("product") > 1
    np.testing.assert_allclose(scores, reference.compute_scores(model, X, y, Q)[0], atol=1e-9)


@pytest.mark.gpu
@pytest.mark.parametrize("cupy_target", ["cupy-gpu"], indirect=True)
def test_stream_retries_under_real_pool_limit(cupy_target):
    import cupy

    rows, pool = np.ones((2**20, 16)), cupy.get_default_memory_pool()
    pool.free_all_blocks()
    limit = pool.get_limit()
    pool.set_limit(size=pool.total_bytes() + rows.nbytes // 2)
    try:
        np.testing.assert_array_equal(stream_all(double_rows, [rows]), 2 * rows)
    finally:
        pool.set_limit(size=limit)


def test_batch_size_depends_on_free_memory(machine):
    backend, job = open_backend("cupy"), (10**7, 50_000, 89, 10)
    unconstrained_size = backend.get_batch_size(*job)
    machine.free_bytes = 10**7
    assert 1 <= backend.get_batch_size(*job) <= 10**7 / (16 * 8 * 89) < unconstrained_size
    machine.pool["free_bytes"] = 5 * 10**6
    assert backend.get_free_bytes() == 15 * 10**6
    machine.pool.update(get_limit=9 * 10**6, used_bytes=10**6)
    assert backend.get_free_bytes() == 8 * 10**6
