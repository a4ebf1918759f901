"""Under backend="auto", a job whose GPU fails is logged and finishes on NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from rawa_accel import (
    RaWaClassifier,
    RaWaClassifierCV,
    kernel_matrix,
    regularized_pinv,
    transition_power,
)
from rawa_accel._backends import auto
from rawa_accel.cli import main
from tests.samples import make_blobs

X, Y, Q = make_blobs()
ERRORS = [RuntimeError("cudaErrorIllegalAddress"), MemoryError("out of memory")]


@pytest.fixture
def break_gpu(cupy_target, monkeypatch):
    """Send every job to the GPU. Return a function that makes the GPU raise an error."""
    monkeypatch.setattr(auto, "COLD_OPERATIONS", 1)
    monkeypatch.setattr(auto, "WARM_OPERATIONS", 1)

    def break_gpu(error):
        def fail(*arguments, **options):
            raise error

        monkeypatch.setattr(cupy_target.backend, "asarray", fail)

    return break_gpu


def assert_logged_once(caplog, error):
    (record,) = (each for each in caplog.records if each.levelname == "WARNING")
    assert f"cupy backend failed ({type(error).__name__}: {error})" in record.getMessage()


@pytest.mark.parametrize("error", ERRORS, ids=repr)
@pytest.mark.parametrize("options", [{}, {"n_landmarks": 20}], ids=str)
def test_fit_finishes_on_numpy(break_gpu, caplog, error, options):
    assert RaWaClassifier(**options).fit(X, Y).backend_ == "cupy"
    break_gpu(error)
    model = RaWaClassifier(**options).fit(X, Y)
    assert model.backend_ == "numpy"
    assert_allclose(
        model.dual_coef_, RaWaClassifier(backend="numpy", **options).fit(X, Y).dual_coef_
    )
    assert_logged_once(caplog, error)
    assert ("cupy" in auto.history.failed_backends) is isinstance(error, RuntimeError)


@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function"])
def test_prediction_finishes_on_numpy(break_gpu, caplog, method):
    model = RaWaClassifier(backend="numpy").fit(X, Y)
    expected = getattr(model, method)(Q)
    break_gpu(ERRORS[0])
    for _ in range(2):
        assert_allclose(getattr(model.set_params(backend="auto"), method)(Q), expected)
    assert_logged_once(caplog, ERRORS[0])


def test_lazy_calibration_finishes_on_numpy(break_gpu, caplog, monkeypatch):
    monkeypatch.setattr("rawa_accel._core.calibration.held_out.MAX_UNSAMPLED_ROWS", 30)
    model = RaWaClassifier().fit(*make_blobs(100)[:2])
    break_gpu(ERRORS[0])
    assert model.beta_ > 0
    assert_logged_once(caplog, ERRORS[0])


def test_search_finishes_on_numpy(break_gpu, caplog):
    grid = {"gamma": [0.1, 1], "laziness": 0.9, "steps": 1, "regularization": 0.3, "kernel": "rbf"}
    expected = RaWaClassifierCV(**grid, backend="numpy").fit(X, Y)
    break_gpu(ERRORS[0])
    assert RaWaClassifierCV(**grid).fit(X, Y).best_score_ == expected.best_score_
    assert_logged_once(caplog, ERRORS[0])


@pytest.mark.parametrize("stage", [kernel_matrix, regularized_pinv, transition_power])
def test_stage_finishes_on_numpy(break_gpu, caplog, stage):
    matrix = kernel_matrix(X, backend="numpy")
    break_gpu(ERRORS[0])
    assert_allclose(stage(matrix), stage(matrix, backend="numpy"))
    assert_logged_once(caplog, ERRORS[0])


def test_command_finishes_on_numpy(break_gpu, caplog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = RaWaClassifier(backend="numpy").fit(X, Y)
    model.save("model.rawa")
    np.save("queries.npy", Q)
    break_gpu(ERRORS[0])
    assert main(["predict", "model.rawa", "queries.npy", "-o", "labels.csv"]) == 0
    labels = np.loadtxt("labels.csv", int, delimiter=",", skiprows=1, usecols=1)
    assert labels.tolist() == model.predict(Q).tolist()
    assert_logged_once(caplog, ERRORS[0])


def test_explicit_backend_and_bad_input_raise(break_gpu, caplog):
    with pytest.raises(ValueError, match="NaN"):
        RaWaClassifier().fit(X, Y).predict(np.full((2, 4), np.nan))
    break_gpu(ERRORS[0])
    with pytest.raises(RuntimeError, match="IllegalAddress"):
        RaWaClassifier(backend="cupy").fit(X, Y)
    assert "failed" not in caplog.text
    assert not auto.history.failed_backends
