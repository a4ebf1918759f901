"""Validation detects a broken kernel, and the generic path runs. This also tests the emulation."""

import numpy as np
import pytest

from rawa_accel import RaWaClassifier
from rawa_accel._backends import open_backend
from rawa_accel.cli import main
from tests import reference
from tests.backends.cupy.mock import install_mock
from tests.backends.cupy.test_kernels import EXPANDED, assert_product, make_points
from tests.samples import make_blobs


@pytest.fixture
def machine():
    with install_mock(fresh=True) as each:
        yield each


@pytest.mark.parametrize(
    ("original", "replacement", "reason"),
    [
        ("finish_copies();\n        __syncthreads();", "finish_copies();", "differed"),
        ("finish_copies();\n        __syncthreads();", "__syncthreads();", "unfinished copy"),
        ("= sums[r][m];\n        __syncthreads();", "= sums[r][m];", "differed"),
        ("n_classes + m] = total", "n_classes + m + 1] = total", "out of bounds"),
    ],
    ids=["first barrier", "wait", "last barrier", "index"],
)
def test_invalid_product_kernel_falls_back_to_generic(
    machine, caplog, original, replacement, reason
):
    machine.edit_source = lambda source: source.replace(original, replacement)
    backend, rng = open_backend("cupy"), np.random.default_rng(0)
    queries, centres = make_points(rng, 40, 3, np.float32), make_points(rng, 150, 3, np.float32)
    for _ in range(2):
        assert_product(backend, queries, centres, centres[:, :2].copy(), EXPANDED)
    (found,) = backend.validator.failures.values()
    (record,) = caplog.records
    assert reason in found
    assert found in record.getMessage()


def test_compile_failure_falls_back_and_is_reported(machine, caplog, capsys):
    machine.edit_source = lambda source: "#error no such instruction\n"
    X, y, Q = make_blobs()
    reference.assert_within_tolerance(RaWaClassifier(backend="cupy").fit(X, y), X, y, Q)
    failed = {type(variant).__name__ for variant in open_backend("cupy").validator.failures}
    assert failed == {"BlockKernel", "ProductKernel", "SymmetricKernel"}
    main(["info"])
    for report in (caplog.text, capsys.readouterr().out):
        assert "failed to compile" in report
        assert "no such instruction" in report
        assert "generic path" in report


@pytest.mark.parametrize(
    ("original", "replacement", "reason"),
    [
        ("publish(buffer ^ 1, next_value);\n        __syncthreads();", "", "differed"),
        ("            finish_copies();\n", "", "unfinished copy"),
        ("if (warp_has_columns) {", "if (column < stride) {", "skipped an exchange"),
    ],
    ids=["barrier", "wait", "exchange"],
)
def test_invalid_symmetric_kernel_falls_back_to_generic(machine, original, replacement, reason):
    machine.edit_source = lambda source: source.replace(original, replacement)
    backend, values = open_backend("cupy"), np.arange(6.0).reshape(3, 2)
    result = backend.multiply_symmetric([[backend.asarray(2 * np.eye(3))]], backend.asarray(values))
    np.testing.assert_array_equal(result.get(), 2 * values)
    (found,) = backend.validator.failures.values()
    assert reason in found


@pytest.mark.parametrize(
    "status",
    [
        "CUBLAS_STATUS_ALLOC_FAILED",
        "CUBLAS_STATUS_NOT_INITIALIZED",
        "CUDA_ERROR_OUT_OF_MEMORY: out of memory",
        "cudaErrorMemoryAllocation: out of memory",
    ],
)
def test_allocation_status_raises_memory_error_and_disables_no_kernel(machine, status):
    backend = open_backend("cupy")
    a = backend.asarray(np.zeros((2, 2)))
    for _ in ("during validation", "after validation"):
        machine.cublas_errors = [status]
        with pytest.raises(MemoryError, match=status), backend.device_context():
            backend.compute_kernel_block(a, a, EXPANDED)
        assert backend.compute_kernel_block(a, a, EXPANDED).get().tolist() == [[1, 1], [1, 1]]
    assert not backend.validator.failures


def test_other_cublas_errors_propagate_unchanged(machine):
    backend = open_backend("cupy")
    a, machine.cublas_errors = backend.asarray(np.eye(2)), ["CUBLAS_STATUS_EXECUTION_FAILED"]
    with pytest.raises(RuntimeError, match="EXECUTION_FAILED"), backend.device_context():
        a @ a


def test_oversized_eigh_runs_on_host_or_raises_memory_error(machine, monkeypatch):
    monkeypatch.setattr("rawa_accel._backends.gpu._MAX_EIGH_ROWS", 50)
    X, y, Q = make_blobs()
    with machine.measure_usage() as usage:
        model = RaWaClassifier(backend="cupy", solver="eigh").fit(X, y)
    assert not usage.launches["eigh"]
    reference.assert_within_tolerance(model, X, y, Q, tolerance=1e-9)
    monkeypatch.setattr(open_backend("numpy"), "get_free_bytes", lambda: 1000)
    with pytest.raises(MemoryError, match=r"at most 50 rows.*has 60\. The CPU would need 115,200"):
        model.fit(X, y)


def test_validation_repeats_after_out_of_memory(machine):
    backend, rows = open_backend("cupy"), np.zeros((2, 2))
    a = backend.asarray(rows)
    machine.largest_allocation = 1000
    with pytest.raises(MemoryError):
        backend.compute_kernel_block(a, a, EXPANDED)
    machine.reset()
    assert backend.compute_kernel_block(a, a, EXPANDED).get().tolist() == [[1, 1], [1, 1]]
    assert [what for what, *_ in machine.trace].count("block") == 2
