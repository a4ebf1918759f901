"""The backend protocol: each operation against NumPy, the generic versions, and selection."""

import sys
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from rawa_accel import RaWaClassifier
from rawa_accel._backends import BACKENDS, open_backend, select_backend
from rawa_accel._backends.base import Backend, KernelSpec, MatmulPrecision
from rawa_accel._backends.numpy import jit, kernels
from rawa_accel._backends.registry import BackendUnavailableError
from rawa_accel._core.data import TrainingSet
from rawa_accel._core.fit import fit
from rawa_accel._core.inference.model import DeviceModel
from rawa_accel._estimators.labels import make_targets
from tests import reference
from tests.conftest import open_target
from tests.samples import make_blobs, make_embeddings, run_python

SPECS = [KernelSpec(False, False), KernelSpec(False, True), KernelSpec(True, True)]


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
def test_kernel_operations_on_ragged_shapes(target, spec, dtype, tolerance):
    shapes = [(13, 1101, 5, 3)]
    if target.name == "numpy":
        shapes += [(1, 1, 1, 1), (2, 17, 300, 2), (7, 95, 2, 30), (97, 385, 33, 11), (5, 800, 1, 1)]
        shapes += [(7, 601, 2, 129)]
    assert_kernel_operations(target.backend, shapes, spec, dtype, tolerance)


@pytest.mark.parametrize("spec", [SPECS[0], SPECS[2]])
def test_kernel_operations_on_amx(spec):
    if not (backend := open_backend("numpy")).supports_precision(MatmulPrecision.SPLIT, 161):
        pytest.skip("This CPU has no AMX.")
    shapes = [(1, 1, 192, 1), (2, 133, 700, 49), (131, 801, 161, 3)]
    assert_kernel_operations(
        backend, shapes, spec._replace(dots=MatmulPrecision.SPLIT), np.float32, 2e-5
    )


def assert_kernel_operations(backend, shapes, spec, dtype, tolerance):
    rng = np.random.default_rng(0)
    for n_queries, size, n_features, n_values in shapes:
        Q, X = (
            rng.normal(size=(n, n_features)).astype(dtype) / n_features**0.5
            for n in (n_queries, size)
        )
        V, Q[0] = rng.normal(size=(size, n_values)).astype(dtype), X[-1]
        name = "exponential" if spec.root else "rbf"
        E, KV = (
            reference.compute_exponents(Q, X, 1, name),
            reference.compute_kernel(X, X, 1, name) @ V,
        )
        K = np.exp(E)
        with backend.solver_context():
            q, x, v = (backend.asarray(each) for each in (Q, X, V))
            bands = backend.split_rows(x, backend.get_tile_size(size))
            tiles = [
                [backend.compute_kernel_block(a, b, spec) for b in bands[: i + 1]]
                for i, a in enumerate(bands)
            ]
            scores, log_scales = backend.multiply_kernel(q, backend.pack_model(x, v, spec))
            for actual, expected in [
                (backend.compute_kernel_block(q, x, spec), K),
                (log_scales, E.max(axis=1)),
                (scores, np.exp(E - E.max(axis=1, keepdims=True)) @ V),
                (backend.multiply_symmetric_kernel(x, v, spec), KV),
                (backend.multiply_symmetric(tiles, v), KV),
                (
                    backend.multiply_normal(q, q[:, :1], x, v / 30, spec),
                    K.T @ (Q[:, :1] * K @ V / 30),
                ),
            ]:
                assert_allclose(backend.to_numpy(actual), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
def test_kernel_operations_with_other_vector_width(monkeypatch, dtype, tolerance):
    """LLVM splits or joins vectors to suit the CPU, so either width runs anywhere."""
    monkeypatch.setattr(jit, "VECTOR_BITS", 256 + 512 - jit.VECTOR_BITS)
    for name in [name for name in vars(kernels) if name.startswith("compile_")]:
        monkeypatch.setattr(kernels, name, cache(getattr(kernels, name).__wrapped__))
    host = SimpleNamespace(name="numpy", backend=open_backend("numpy"))
    test_kernel_operations_on_ragged_shapes(host, SPECS[0], dtype, tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_factor_tile_returns_none_for_indefinite_matrix(target, dtype):
    backend = target.backend
    with backend.solver_context():
        tile = np.array([[1, 9], [2, 1]], dtype)  # The upper triangle must not be read.
        assert (
            backend.factor_tile(backend.asarray(tile.copy()), backend.asarray(np.zeros(2, dtype)))
            is None
        )
        factor = backend.factor_tile(
            backend.asarray(tile), backend.asarray(np.array([3, 4], dtype))
        )
        assert_allclose(np.tril(backend.to_numpy(factor)), [[2, 0], [1, 2]], atol=1e-6)


@pytest.mark.parametrize(
    ("size", "parameters"),
    [
        (60, {"regularization": 0, "kernel": "exponential"}),
        (1100, {"solver": "cholesky"}),
        (1100, {"solver": "cg"}),
        (1100, {"n_landmarks": 30, "solver": "cg"}),
    ],
)
def test_core_runs_on_array_api_strict(size, parameters):
    strict = pytest.importorskip("array_api_strict")
    X, y, Q = make_blobs(size)
    expected = RaWaClassifier(**parameters).fit(X, y)
    backend = Backend(strict, strict.Device("CPU_DEVICE"))
    index, targets = make_targets(y, size).merge_duplicates(X)
    model, _ = fit(backend, backend, TrainingSet(X[index], targets), expected._check_parameters())
    Q = np.concatenate([Q, 100 * Q[:2]])
    assert model.solver == expected.solver_
    assert_allclose(
        DeviceModel(backend, model).compute_scores(Q), expected.decision_function(Q), atol=2e-4
    )


def test_device_input_stays_on_its_backend(target):
    X, y, Q = make_blobs()
    model = RaWaClassifier().fit(target.asarray(X), target.asarray(y))
    queries = target.asarray(Q)
    assert model.backend_ == (target.name if target.backend.is_selected_by_input else "numpy")
    assert type(model.predict(queries)) is np.ndarray
    for backend in ("auto", "numpy", target.name):
        scores = model.set_params(backend=backend).decision_function(queries)
        assert type(scores) is type(queries)
        assert_allclose(
            target.to_numpy(scores), reference.compute_scores(model, X, y, Q)[0], atol=1e-10
        )


def test_missing_backend_raises_only_when_requested(monkeypatch):
    for name in ("cupy", "jax", "torch"):
        monkeypatch.setitem(sys.modules, f"rawa_accel._backends.{BACKENDS[name].module}", None)
        with pytest.raises(BackendUnavailableError, match="pip install"):
            RaWaClassifier(backend=name).fit([[0], [1]], [0, 1])
    with pytest.raises(BackendUnavailableError, match="No GPU"):
        select_backend("auto", "gpu", None, 1)
    assert select_backend("auto", None, None, 1e15).name == "numpy"


@pytest.mark.parametrize(("name", "device"), [("numpy", "gpu"), ("numpy", 1), ("jax", "cpu:99")])
def test_missing_device_raises(name, device):
    with pytest.raises(BackendUnavailableError, match="device"):
        open_backend(name, device)


def test_registry_imports_no_array_library():
    run_python("import sys, rawa_accel._backends.registry; assert 'numpy' not in sys.modules")


def test_backend_interface_has_no_private_methods():
    assert [name for name in vars(Backend) if name[0] == "_" and name[1] != "_"] == []


@pytest.mark.gpu
@pytest.mark.parametrize("label", ["torch-gpu", "jax-gpu"])
@pytest.mark.parametrize(("n_features", "kernel"), [(321, "rbf"), (1280, "exponential")])
def test_library_tensor_cores_meet_tolerance(label, n_features, kernel):
    with open_target(label) as target:
        backend, (rows, y) = target.backend, make_embeddings(1500, n_features)
        if not backend.supports_precision(MatmulPrecision.COARSE, n_features):
            pytest.skip("This GPU does not use tensor cores.")
        points = ((rows - rows.mean(axis=0)) / (rows.std() * n_features**0.5)).astype(np.float32)
        exact, largest = (
            reference.compute_exponents(points, points, 1, "rbf"),
            (points**2).sum(1).max(),
        )
        for dots in (MatmulPrecision.SPLIT, MatmulPrecision.COARSE):
            with backend.device_context():
                a = backend.asarray(points)
                block = backend.to_numpy(
                    backend.compute_kernel_block(a, a, KernelSpec(False, False, dots))
                )
            error = np.abs(np.log(block) - exact).max()
            assert error <= 2 * largest * backend.get_roundoff(n_features, dots) + 1e-5
        model = target.make_classifier(kernel=kernel).fit(rows[:1200], y[:1200])
        reference.assert_within_tolerance(model, rows[:1200], y[:1200], rows[1100:])
