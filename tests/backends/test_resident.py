"""Input that is on a device stays there, and gives the same results as host input."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rawa_accel import kernel_matrix, regularized_pinv, transition_power
from tests import reference
from tests.conftest import open_target
from tests.samples import make_blobs

X, y, Q = make_blobs(128)
K = reference.compute_kernel(X, X, 0.3)


@pytest.fixture(
    params=[
        "jax-cpu",
        "torch-cpu",
        "cupy-mock",
        *(pytest.param(f"{name}-gpu", marks=pytest.mark.gpu) for name in ("cupy", "jax", "torch")),
    ]
)
def target(request, monkeypatch):
    with open_target(request.param) as each:
        monkeypatch.setattr(each.backend, "get_tile_size", lambda *_: 64)
        yield each


@pytest.fixture
def downloads(target, monkeypatch):
    """The number of entries in each array that has gone to the host."""
    sizes, to_numpy = [], target.backend.to_numpy

    def record_download(array):
        sizes.append(np.prod(array.shape))
        return to_numpy(array)

    monkeypatch.setattr(target.backend, "to_numpy", record_download)
    return sizes


@pytest.mark.parametrize(
    ("stage", "matrix"),
    [
        (kernel_matrix, X.astype(np.float32)),
        (partial(kernel_matrix, Z=Q[:9], gamma="scale", kernel="exponential"), X),
        (partial(regularized_pinv, regularization=0.3), K),
        (partial(regularized_pinv, regularization=0.3), (K + 1e-6 * np.tri(128)).astype("f4")),
        (partial(regularized_pinv, regularization=0), np.ones((128, 128), np.int32)),
        (partial(transition_power, steps=3), K),
        (partial(transition_power, steps=0), K),
    ],
)
def test_stage_neither_downloads_nor_mutates_input(target, downloads, stage, matrix):
    given = target.asarray(matrix.copy())
    result = stage(given, **target.options)
    assert sum(downloads) < matrix.size / 2
    assert type(result) is type(given)
    result = target.to_numpy(result)  # Outside its x64 mode, JAX's results are float32.
    assert_allclose(result, stage(matrix), rtol=np.finfo(result.dtype).eps, atol=1e-10)
    assert_array_equal(target.to_numpy(given), matrix)


def test_kernel_matrix_is_symmetric_with_unit_diagonal(target):
    result = target.to_numpy(kernel_matrix(target.asarray(X), gamma=0.3, **target.options))
    assert_array_equal(result, result.T)
    assert (result.diagonal() == 1).all()


def test_kernel_matrix_assembles_on_host_in_low_memory(target, downloads, monkeypatch):
    monkeypatch.setattr(target.backend, "get_free_bytes", lambda: 2 * K.nbytes)
    result = kernel_matrix(target.asarray(X), gamma=0.3, **target.options)
    assert sum(downloads) > K.size / 2
    assert_allclose(target.to_numpy(result), K, atol=1e-12)


@pytest.mark.parametrize(
    ("stage", "matrix", "cause"),
    [
        (kernel_matrix, [[1, np.nan]], "X contains NaN"),
        (regularized_pinv, [[1, 2], [0, 1]], "symmetric"),
        (regularized_pinv, [[1, 2]], r"shape \(1, 2\)"),
        (transition_power, [[1, np.inf], [1, 1]], "K contains infinity"),
        (transition_power, [1, 2], "2D"),
    ],
)
def test_stage_rejects_invalid_device_input(target, stage, matrix, cause):
    with pytest.raises(ValueError, match=cause):
        stage(target.asarray(matrix), **target.options)


@pytest.mark.parametrize("solver", ["cholesky", "cg"])
def test_precomputed_fit_downloads_only_calibration_block(target, downloads, monkeypatch, solver):
    monkeypatch.setattr("rawa_accel._core.calibration.held_out.MAX_UNSAMPLED_ROWS", 64)
    weights, given = np.minimum(np.arange(128), 1), target.asarray(K.copy())
    model = target.make_classifier(kernel="precomputed", solver=solver).fit(given, y, weights)
    assert K.size / 5 < max(downloads) < K.size / 3
    expected = target.make_classifier(kernel="precomputed", solver=solver).fit(K, y, weights)
    assert_array_equal(target.to_numpy(given), K)
    assert_allclose(model.predict_proba(K), expected.predict_proba(K), atol=1e-8)


def test_fit_downloads_rows_once_and_prediction_never(target, downloads):
    rows = np.tile(X, 40)
    model = target.make_classifier().fit(target.asarray(rows), y)
    assert sum(downloads) // rows.size == 1
    model.decision_function(rows[:1])  # The model goes to the device, and is validated there.
    downloads.clear()
    model.decision_function(target.asarray(rows))
    assert not downloads


def test_pipeline_steps_download_nothing(target, downloads):
    pytest.importorskip("polars")  # A stock GPU image lacks it.
    from rawa_accel.pipeline import fit_pipeline

    table = np.column_stack([y, X])
    frame = pd.DataFrame(X, columns=list("abcd"))
    frame.insert(0, "kind", y)
    steps = fit_pipeline(frame, label="kind", search=False, standardize=True)[:-1]
    result = steps.transform(target.asarray(table))
    assert not downloads
    assert_allclose(target.to_numpy(result), steps.transform(table), atol=1e-6)
