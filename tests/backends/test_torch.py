"""What only the torch backend must handle: tensors of every kind, and torch's global settings."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rawa_accel import RaWaClassifier, kernel_matrix
from rawa_accel._backends import open_backend
from rawa_accel._backends.base import KernelSpec, MatmulPrecision
from rawa_accel._backends.gpu import GpuArchitecture
from rawa_accel._backends.registry import BackendUnavailableError
from tests import reference
from tests.conftest import open_target
from tests.samples import make_blobs, make_embeddings

torch = pytest.importorskip("torch")


@pytest.fixture(params=["torch-cpu", pytest.param("torch-gpu", marks=pytest.mark.gpu)])
def target(request):
    with open_target(request.param) as each:
        yield each


@pytest.fixture
def tensor_cores(monkeypatch):
    """A CPU has no such product, but float32 holds the product of two float16 numbers exactly."""
    backend = open_backend("torch", "cpu")
    monkeypatch.setattr(
        backend, "supports_precision", lambda dots, _: dots is not MatmulPrecision.FULL
    )
    monkeypatch.setattr(backend, "_architecture", GpuArchitecture(9, 0), raising=False)
    monkeypatch.setattr(torch, "mm", lambda a, b, out_dtype: a.to(out_dtype) @ b.to(out_dtype))
    return backend


@pytest.fixture
def coarse_float32():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("backend", ["auto", "torch", "numpy"])
@pytest.mark.parametrize("kind", ["bfloat16", "float16", "float32", "float64", "int32", "bool"])
def test_tensor_input_returns_tensors(target, backend, kind):
    X, y, Q = make_blobs()
    X, Q = (target.asarray(each.round() if kind == "bool" else each) for each in (X, Q))
    X, Q = (each.to(getattr(torch, kind)).requires_grad_("float" in kind) for each in (X, Q))
    rows, queries = (each.detach().double().cpu().numpy() for each in (X, Q))
    expected = RaWaClassifier().fit(rows, y)
    model = RaWaClassifier(backend=backend).fit(X, target.asarray(y))
    assert_array_equal(model.predict(Q), expected.predict(queries))
    for actual, expected_values in [
        (model.decision_function(Q), expected.decision_function(queries)),
        (model.predict_proba(Q), expected.predict_proba(queries)),
        (kernel_matrix(Q, X, backend=backend), kernel_matrix(queries, rows)),
    ]:
        assert (actual.device, actual.requires_grad) == (Q.device, False)
        assert_allclose(actual.cpu().numpy(), expected_values, atol=1e-6)


def test_model_does_not_alias_input_tensor(target):
    X, y, Q = make_blobs()
    rows = target.asarray(X.copy())
    model = target.make_classifier().fit(rows, y)
    assert_array_equal(rows.cpu().numpy(), X)
    rows.zero_()
    reference.assert_within_tolerance(model, X, y, Q, 1e-9)


def test_global_settings_change_no_result(target, request):
    X, y, Q = make_blobs(1100)
    before = target.make_classifier().fit(X, y)
    before.predict(Q)
    assert (
        before._predictor.get_device_model(target.backend).scorer.regions[0].mode.dtype
        == torch.float32
    )
    request.getfixturevalue("coarse_float32")
    with torch.autocast(target.backend.device.type, torch.bfloat16), torch.inference_mode():
        after = target.make_classifier().fit(X, y)
        reference.assert_within_tolerance(before, X, y, Q, 1e-3)
    assert (
        after._predictor.get_device_model(target.backend).scorer.regions[0].mode.dtype
        == torch.float64
    )
    reference.assert_within_tolerance(after, X, y, Q, 1e-3)
    assert "float64 only" in target.backend.describe()
    assert torch.get_float32_matmul_precision() == "medium"


def test_allocation_failure_raises_memory_error(target):
    with pytest.raises(MemoryError), target.backend.device_context():
        torch.empty(2**55, device=target.backend.device)
    with pytest.raises(MemoryError), target.backend.device_context():
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`")


def test_unsupported_device_is_rejected():
    X, y, _ = make_blobs()
    for device in ("mps", torch.device("mps")):
        with pytest.raises(BackendUnavailableError, match="no float64"):
            RaWaClassifier(backend="torch", device=device).fit(X, y)
    with pytest.raises(BackendUnavailableError, match="'meta' is not supported"):
        RaWaClassifier().fit(torch.empty(X.shape, device="meta"), y)
    with pytest.raises(BackendUnavailableError, match="no device"):
        RaWaClassifier(backend="torch", device=99).fit(X, y)


def test_device_parameter_accepts_torch_device(target):
    X, y, Q = make_blobs()
    model = RaWaClassifier(backend="torch", device=target.backend.device).fit(X, y)
    assert type(model.decision_function(Q)) is np.ndarray


@pytest.mark.parametrize("dots", [MatmulPrecision.SPLIT, MatmulPrecision.COARSE])
@pytest.mark.parametrize("spec", [KernelSpec(False, False), KernelSpec(True, True)])
def test_float16_error_is_within_declared_roundoff(tensor_cores, spec, dots):
    backend = tensor_cores
    points = np.random.default_rng(0).normal(size=(90, 131)).astype(np.float32) / 131**0.5
    exact = reference.compute_kernel(points, points, 1, "exponential" if spec.root else "rbf")
    a = backend.asarray(points)
    error = np.abs(
        backend.compute_kernel_block(a, a, spec._replace(dots=dots)).numpy() - exact
    ).max()
    assert (
        (1e-5 if dots is MatmulPrecision.COARSE else 0) < error <= backend.get_roundoff(131, dots)
    )


@pytest.mark.parametrize("kernel", ["rbf", "exponential"])
def test_tensor_core_fit_meets_tolerance_in_one_solve(tensor_cores, caplog, kernel):
    rows, y = make_embeddings(1400, 160)
    with caplog.at_level("INFO", "rawa_accel"):
        model = RaWaClassifier(kernel=kernel, backend="torch", device="cpu")
        model.fit(rows[:1200], y[:1200])
    assert "missed" not in caplog.text
    reference.assert_within_tolerance(model, rows[:1200], y[:1200], rows[1100:])
    assert (
        model._predictor.get_device_model(tensor_cores).scorer.regions[0].mode.spec.dots
        is MatmulPrecision.SPLIT
    )
