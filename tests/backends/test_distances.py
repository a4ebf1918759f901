"""The NumPy backend's ways to find the distances between wide points."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rawa_accel._backends import open_backend
from rawa_accel._backends.base import KernelSpec, MatmulPrecision
from rawa_accel._backends.numpy import amx
from tests import reference

ENGINE = open_backend("numpy")


def neighbours(radius, dtype, n_features=201):
    """Points, and queries that lie from 0 to several kernel widths from them."""
    rng = np.random.default_rng(0)
    X, steps = rng.normal(size=(2, 70, n_features)) / n_features**0.5
    lengths = np.append(0, np.geomspace(1e-6, 3, 69))[:, None]
    return (radius * X).astype(dtype), (radius * X + lengths * steps).astype(dtype)


@pytest.mark.parametrize("kernel", ["rbf", "exponential"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize("radius", [1, 8, 30, 1e4, 1e25])
@pytest.mark.parametrize("dots", [MatmulPrecision.FULL, MatmulPrecision.SPLIT])
def test_close_pairs_keep_their_digits_at_any_radius(kernel, dtype, tolerance, radius, dots):
    (X, Q), spec = neighbours(radius, dtype), KernelSpec(kernel == "exponential", True, dots)
    with np.errstate(over="ignore"):
        K = ENGINE.compute_kernel_block(Q, X, spec)
        assert_array_equal(ENGINE.compute_kernel_block(Q[40:], X, spec), K[40:])
    assert_allclose(K, reference.compute_kernel(Q, X, 1, kernel), rtol=0, atol=tolerance)
    assert K[0, 0] == 1


@pytest.mark.parametrize("root", [False, True])
@pytest.mark.parametrize("dots", list(MatmulPrecision))
def test_float64_values_make_float32_points_more_exact(root, dots):
    X, Q = neighbours(1, np.float32, n_features=641)
    exact, spec = (
        reference.compute_kernel(Q, X, 1, "exponential" if root else "rbf"),
        KernelSpec(root, root, dots),
    )
    errors = []
    for dtype in (np.float32, np.float64):
        expansion = ENGINE.pack_model(X, np.eye(len(X), dtype=dtype), spec)
        scores, shifts = ENGINE.multiply_kernel(Q, expansion)
        errors.append(np.std(scores * np.exp(shifts)[:, None] - exact))
    assert errors[1] < errors[0] / 3


@pytest.mark.skipif(not amx.is_usable(), reason="only AMX splits the points")
def test_split_points_of_extreme_shapes():
    """Zeros, one large entry, and equal entries, whose products fill the integers the most."""
    X = np.zeros((6, 32_000), np.float32)
    X[1, -1], X[2], X[3], X[4], X[5] = -1, 0.005, -0.005, 1e-30, 0.005 * 126.498 / 127
    X[5, 0] = 0.005
    K = ENGINE.compute_kernel_block(X, X, KernelSpec(False, False, MatmulPrecision.SPLIT))
    assert_allclose(K, reference.compute_kernel(X, X, 1, "rbf"), atol=2e-5)


@pytest.mark.parametrize(("n_features", "n_values"), [(20, 3), (33, 3), (150, 50), (1026, 3)])
def test_sorted_model_rounds_without_overflow(n_features, n_values):
    backend, rng = open_backend("numpy"), np.random.default_rng(0)
    scales = 0.5 / np.arange(1, n_features + 1)
    centres = (rng.normal(size=(101, n_features)) * scales).astype(np.float32)
    # Equal elements give the largest integer sums, and a single element gives the largest byte.
    centres[:3] = np.array([[0.3], [-0.3], [0]]) / n_features**0.5
    centres[3, -1] = 0.3
    values = np.eye(101, n_values, dtype=np.float32)
    packed = backend.pack_sorted_model(centres, values)
    scores, log_scales = backend.multiply_kernel(centres[:20], packed)
    squares = np.square(centres[:20, None] - centres[:n_values], dtype=np.float64).sum(axis=2)
    assert_allclose(np.log(scores) + log_scales[:, None], -squares, atol=0.03)
