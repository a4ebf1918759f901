"""The CuPy backend's interface, on the mock and on a GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests import reference
from tests.samples import make_blobs


@pytest.mark.parametrize(
    "parameters",
    [
        {"solver": "cholesky"},
        {"solver": "cg"},
        {"kernel": "exponential"},
        {"gamma": 40.0},
    ],
    ids=str,
)
def test_multi_tile_fit_meets_tolerance(cupy_target, monkeypatch, parameters):
    # A real GPU would take all the rows as one tile.
    monkeypatch.setattr(type(cupy_target.backend), "get_tile_size", lambda *_: 512)
    X, y, Q = make_blobs(1100, n_queries=150)
    model = cupy_target.make_classifier(**parameters).fit(X, y)
    assert model.backend_ == "cupy"
    reference.assert_within_tolerance(model, X, y, np.vstack([Q, Q[:2] * 1e6]))


def test_device_queries_return_device_scores(cupy_target):
    X, y, Q = make_blobs()
    model = cupy_target.make_classifier(solver="eigh").set_params(backend="auto", device=None)
    queries = cupy_target.asarray(Q)
    scores = model.fit(cupy_target.asarray(X), y).decision_function(queries)
    assert (model.backend_, type(scores)) == ("cupy", type(queries))
    np.testing.assert_allclose(scores.get(), reference.compute_scores(model, X, y, Q)[0], atol=1e-9)


@pytest.mark.parametrize("layout", ["big-endian", "strided", "reversed", "fortran", "read-only"])
def test_upload_accepts_any_host_layout(cupy_target, layout):
    rows = np.arange(60, dtype=np.float32).reshape(10, 6)
    rows = {
        "big-endian": rows.astype(">f4"),
        "strided": rows[::2, ::3],
        "reversed": rows[::-1],
        "fortran": np.asfortranarray(rows),
        "read-only": np.broadcast_to(rows, rows.shape),
    }[layout]
    np.testing.assert_array_equal(cupy_target.asarray(rows).get(), rows)
    (stream_all,) = cupy_target.backend.stream(lambda batch: batch.T.copy().T[::-1], [rows])
    np.testing.assert_array_equal(stream_all, rows[::-1])


def test_model_is_shared_by_threads_with_separate_streams(cupy_target):
    import cupy

    X, y, Q = make_blobs(n_queries=200)
    model, barrier = cupy_target.make_classifier().fit(X, y), threading.Barrier(4)

    def score(part):
        barrier.wait()
        with cupy.cuda.Stream(non_blocking=True):
            return model.decision_function(part)

    with ThreadPoolExecutor(4) as pool:
        scores = np.concatenate(list(pool.map(score, np.split(Q, 4))))
    np.testing.assert_allclose(scores, reference.compute_scores(model, X, y, Q)[0], atol=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("height", "width"), [(7, 5), (1, 5), (7, 1), (1, 1)])
def test_tile_operations_work_in_place(cupy_target, dtype, height, width):
    backend, rng = cupy_target.backend, np.random.default_rng(0)
    tile, a, b = (rng.normal(size=s) for s in [(height, width), (height, 3), (width, 3)])
    factor = np.linalg.cholesky(b @ b.T + np.eye(width))

    def upload(array):
        return backend.asarray(array, dtype)

    def assert_close(result, expected):
        np.testing.assert_allclose(result, expected, rtol=0, atol=100 * np.finfo(dtype).eps)

    with backend.device_context():
        consumed = upload(tile)
        result = backend.subtract_product(consumed, upload(a), upload(b))
        assert result.data.ptr == consumed.data.ptr
        assert_close(result.get(), tile - a @ b.T)

        square, shared = upload(np.eye(height)), upload(a)
        result = backend.subtract_product(square, shared, shared)
        assert result.data.ptr == square.data.ptr
        assert_close(np.tril(result.get()), np.tril(np.eye(height) - a @ a.T))

        upper_garbage = np.triu(np.full((width, width), 9.0), 1)
        result = backend.factor_tile(
            upload(np.tril(b @ b.T) + upper_garbage), upload(np.ones(width))
        )
        assert_close(np.tril(result.get()), factor)

        consumed = upload(tile)
        result = backend.divide_tile(consumed, upload(factor + upper_garbage))
        assert result.data.ptr == consumed.data.ptr
        assert_close(result.get() @ factor.T, tile)

        rhs = upload(tile.T)
        for transpose, matrix in [(False, factor), (True, factor.T)]:
            solution = backend.solve_triangular(upload(factor + upper_garbage), rhs, transpose)
            assert_close(matrix @ solution.get(), tile.T)


@pytest.mark.parametrize("corner", [0.5, np.nan, np.inf])
def test_factor_tile_detects_failure_and_preserves_errstate(cupy_target, corner):
    import cupyx

    backend, before = cupy_target.backend, cupyx.geterr()
    with backend.device_context():
        tile = backend.asarray(np.array([[1.0, 1.0], [1.0, corner]]))
        assert backend.factor_tile(tile, backend.asarray(np.zeros(2))) is None
    assert cupyx.geterr() == before


def test_describe_reports_architecture_and_validation(cupy_target):
    assert "sm_" in (description := cupy_target.backend.describe())
    assert description.endswith("the fused kernels passed validation")
