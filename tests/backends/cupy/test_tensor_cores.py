"""Dot products on the tensor cores: where they run, and that they meet the error tolerance."""

from functools import partial

import numpy as np
import pytest

from rawa_accel._backends import open_backend
from rawa_accel._backends.base import MatmulPrecision
from tests import reference
from tests.backends.cupy.emulation import multiply_like_tensor_cores
from tests.backends.cupy.mock import GPU_MODELS, install_mock
from tests.backends.cupy.test_kernels import (
    DIRECT,
    EXPANDED,
    ROOT,
    assert_product,
    compute_exponents,
    multiply_kernel,
)
from tests.samples import make_embeddings


@pytest.fixture
def machine():
    with install_mock(fresh=True) as each:
        yield each


@pytest.fixture
def backend(cupy_target):
    if not cupy_target.backend.supports_precision(MatmulPrecision.SPLIT, 320):
        assert not cupy_target.backend.validator.failures
        pytest.skip("This GPU does not use SPLIT precision.")
    return cupy_target.backend


def make_unit_points(size, n_features):
    rows = make_embeddings(size, n_features)[0] - 3
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def compute_block(backend, a, b, spec):
    with backend.device_context():
        return backend.to_numpy(
            backend.compute_kernel_block(backend.asarray(a), backend.asarray(b), spec)
        )


def test_emulated_accumulator_truncates_small_terms():
    small = np.full(64, 2.0**-14, np.float16)
    for terms, expected in [(np.r_[1, small[1:]], 1), (np.r_[small[16:], 1, [0] * 15], 1 + 2**-23)]:
        for sign in (1, -1):
            row = terms.astype(np.float16)[None]
            assert multiply_like_tensor_cores(row, sign * row, 16, 26) == sign * expected


@pytest.mark.parametrize("gpu_model", GPU_MODELS)
def test_tensor_core_use_depends_on_architecture_and_feature_count(machine, gpu_model):
    machine.gpu_model = GPU_MODELS[gpu_model]
    backend, is_fast = open_backend("cupy"), gpu_model in ("A100", "H100", "B200")
    for n_features, dots, expected in [
        (8, MatmulPrecision.COARSE, False),
        (640, MatmulPrecision.FULL, False),
        (640, MatmulPrecision.SPLIT, is_fast),
        (640, MatmulPrecision.COARSE, gpu_model not in ("V100", "T4")),
    ]:
        rows, spec = make_unit_points(40, n_features), EXPANDED._replace(dots=dots)
        assert backend.supports_precision(dots, n_features) == expected
        with machine.measure_usage() as usage:
            compute_block(backend, rows, rows, spec)
        assert bool(usage.launches["gemm_ex"]) == expected
        with machine.measure_usage() as usage:
            multiply_kernel(backend, rows, rows, rows[:, :3].copy(), spec)
        assert bool(usage.launches["gemm_ex"]) == expected
    assert not backend.validator.failures


@pytest.mark.parametrize(
    ("gpu_model", "dots", "max_features"),
    [
        ("H100", MatmulPrecision.SPLIT, 176),
        ("H100", MatmulPrecision.COARSE, 352),
        ("A100", MatmulPrecision.SPLIT, 112),
    ],
)
def test_product_skips_cublas_when_tiles_fit_in_shared_memory(
    machine, gpu_model, dots, max_features
):
    machine.gpu_model = GPU_MODELS[gpu_model]
    backend, spec = open_backend("cupy"), EXPANDED._replace(dots=dots)
    for n_features in (max_features, max_features + 1):
        rows = make_unit_points(40, n_features)
        multiply_kernel(backend, rows, rows, rows[:, :3].copy(), spec)  # Validation runs here.
        with machine.measure_usage() as usage:
            multiply_kernel(backend, rows, rows, rows[:, :3].copy(), spec)
        assert (usage.launches["split"], usage.launches["gemm_ex"]) == (
            2,
            n_features > max_features,
        )
    assert not backend.validator.failures


def test_float64_and_small_batches_skip_tensor_cores(machine):
    backend, rows = open_backend("cupy"), make_unit_points(40, 320)
    spec, doubles = EXPANDED._replace(dots=MatmulPrecision.COARSE), rows.astype(float)
    assert_product(backend, doubles, doubles, doubles[:, :3].copy(), spec)
    assert_product(backend, rows[:5], rows, rows[:, :3].copy(), spec)


@pytest.mark.parametrize("gpu_model", ["A100", "H100"])
@pytest.mark.parametrize("dots", MatmulPrecision)
@pytest.mark.parametrize("n_features", [321, 2560])
def test_get_roundoff_bounds_error(machine, gpu_model, dots, n_features):
    machine.gpu_model = GPU_MODELS[gpu_model]
    backend, rows = open_backend("cupy"), make_unit_points(50, n_features)
    # With the opposite points no exponent is near 0, where it would be clipped.
    found = np.log(compute_block(backend, rows, -rows, EXPANDED._replace(dots=dots)), dtype=float)
    error = np.abs(found - compute_exponents(rows, -rows, EXPANDED)).max() / 2
    assert (
        backend.get_roundoff(n_features, dots) / 16
        < error
        <= backend.get_roundoff(n_features, dots)
    )


@pytest.mark.parametrize("length", [0, 1e-30, 1e-6, 3e4, 1e15])
def test_points_outside_float16_range_match_reference(backend, length):
    rows = make_unit_points(60, 320)
    rows[::2] *= np.float32(length)
    rows[0] = np.eye(320)[7] * length  # All of a point's length may lie in one coordinate.
    spec = ROOT._replace(dots=MatmulPrecision.SPLIT)
    expected = compute_exponents(rows, rows, spec)
    np.testing.assert_allclose(
        compute_block(backend, rows, rows, spec), np.exp(expected), atol=2e-5, rtol=0
    )
    scores, log_scales = multiply_kernel(
        backend, rows[::2], rows[1::2] * np.float32(length), rows[:30, :3], spec
    )
    nearest = compute_exponents(rows[::2], rows[1::2] * np.float32(length), spec).max(axis=1)
    np.testing.assert_allclose(log_scales, nearest, rtol=3e-4, atol=1e-12)
    assert np.isfinite(scores).all()


@pytest.mark.parametrize("spec", [EXPANDED, DIRECT, ROOT])
@pytest.mark.parametrize(
    ("dots", "tolerance"), [(MatmulPrecision.SPLIT, 2e-5), (MatmulPrecision.COARSE, 2e-3)]
)
@pytest.mark.parametrize(("n_features", "n_classes"), [(89, 9), (50, 15), (433, 9)])
def test_tensor_core_kernels_match_reference(backend, spec, dots, tolerance, n_features, n_classes):
    rows, spec = make_unit_points(270, n_features), spec._replace(dots=dots)
    queries, centres = rows[:140], rows[135:]
    values = np.eye(135, dtype=np.float32)[:, :: 135 // n_classes]
    expected = compute_exponents(queries, centres, spec)
    scores, log_scales = multiply_kernel(backend, queries, centres, values, spec)
    close = partial(np.testing.assert_allclose, rtol=0, atol=tolerance)
    close(compute_block(backend, queries, centres, spec), np.exp(expected))
    close(scores * np.exp(log_scales)[:, None], np.exp(expected) @ values)
    close(log_scales, expected.max(axis=1))


@pytest.mark.parametrize(
    ("n_features", "parameters"),
    [
        (320, {"solver": "cg"}),
        (640, {"kernel": "exponential", "regularization": 0.1}),
        (1280, {"regularization": 0.1}),
        (2560, {"kernel": "exponential"}),
    ],
    ids=str,
)
def test_wide_model_meets_tolerance_in_split_precision(
    cupy_target, backend, monkeypatch, n_features, parameters
):
    from rawa_accel._backends.cupy import product, tiles

    monkeypatch.setattr("rawa_accel._core.precision._MAX_FLOAT64_ROWS", 0)  # So few rows need this.
    monkeypatch.setattr(
        "rawa_accel._core.fit.select_kernel_dtypes", lambda *_: [np.dtype(np.float32)]
    )
    calls, multiply = [], tiles.multiply_float16
    for module in (tiles, product):
        monkeypatch.setattr(
            module, "multiply_float16", lambda *args: calls.append(1) or multiply(*args)
        )
    X, y = make_embeddings(400, n_features)
    model = cupy_target.make_classifier(**parameters).fit(X[:300], y[:300])
    assert calls
    reference.assert_within_tolerance(model, X[:300], y[:300], X[260:])


@pytest.mark.parametrize(
    ("original", "replacement", "failed"),
    [
        ("term == low_term ? low : high", "term == low_term ? 0 : high", {"SplitKernel"}),
        ("unscale_dot<SCALED>(DIRECT ?", "unscale_dot<false>(DIRECT ?", {"ProductKernel"}),
    ],
    ids=["no low parts", "no unscaling"],
)
def test_invalid_split_kernel_falls_back_to_float32(machine, caplog, original, replacement, failed):
    machine.edit_source = lambda source: source.replace(original, replacement)
    backend, rows = open_backend("cupy"), make_unit_points(40, 320)
    assert_product(
        backend, rows, rows, rows[:, :3].copy(), EXPANDED._replace(dots=MatmulPrecision.SPLIT)
    )
    assert {type(variant).__name__ for variant in backend.validator.failures} == failed
    assert "plain float32 runs instead" in caplog.text
