"""The error tolerances of a fit, and the rules for when it tries float32.

The rules only predict where float32 is worth trying. Its results are still checked in float64.
"""

import math
from typing import Any

import numpy as np

from rawa_accel._backends.base import Backend
from rawa_accel._core.config import FitConfig
from rawa_accel._core.kernel import EXPANSION_RADIUS
from rawa_accel._core.operator import KernelOperator, KernelPoints, Nodes
from rawa_accel._utils.arrays import HostArray

EPSILON = float(np.finfo(np.float64).eps)
FLOAT32_EPSILON = float(np.finfo(np.float32).eps)

RESIDUAL_TOLERANCE = 7.5e-4
"""The solver's part of the documented tolerance of 1e-3 in a score. Prediction has the rest."""
COEFFICIENT_TOLERANCE = 6e-4
"""For a sampled row's rounding error over λ. The worst label margin errs about 3 times as much."""
_ITERATION_TOLERANCE, _FLOAT64_TOLERANCE, _APPROXIMATE_TOLERANCE = 6e-4, 2e-8, 3e-2

_MAX_FLOAT32_ROUNDOFF = 1e-5
# Up to this size, float32 saves almost no time.
_MAX_FLOAT64_ROWS = 1024
# With a smaller ridge, or more expected moves of a label, float32 rarely passes its check.
_MIN_FLOAT32_RIDGE, _MAX_FLOAT32_MOVES = 0.02, 100
# Beyond this norm, rounding the coordinates to float32 changes the distances of close pairs.
_MAX_FLOAT32_NORM = 1e3
# Where summed differences are cheap, they are used sooner, since they may save a float64 pass.
_CHEAP_DIFFERENCE_SAFETY = 8
# Products of larger weights, ridges or coefficients could overflow float32.
_MAX_FLOAT32_MAGNITUDE = 1e12


def get_iteration_tolerance(config: FitConfig) -> float:
    """Return the error in a score at which conjugate gradients may stop."""
    if config.precision == "float64":
        return _FLOAT64_TOLERANCE
    return _APPROXIMATE_TOLERANCE if config.is_approximate else _ITERATION_TOLERANCE


def is_singular(regularization: float, size: int, norm: float) -> bool:
    """Return whether the pseudo-inverse of K + λI may drop an eigenvalue, given the `norm` of K."""
    return regularization <= size * EPSILON * norm


def has_true_float32(backend: Backend, n_features: int) -> bool:
    """Return False where the user's settings reduce the precision of float32, as TF32 does."""
    return backend.get_roundoff(n_features) <= _MAX_FLOAT32_ROUNDOFF


def allows_float32(backend: Backend, config: FitConfig, size: int, n_features: int) -> bool:
    """Return whether a fit of shape (size, n_features) may use float32 on `backend` at all."""
    return _benefits_from_float32(config, size, n_features) and has_true_float32(
        backend, n_features
    )


def allows_float32_prediction(
    config: FitConfig, size: int, n_features: int, coefficients: HostArray
) -> bool:
    """Return whether a model may try float32. Each device still validates that before using it."""
    is_in_range = np.abs(coefficients).max() < _MAX_FLOAT32_MAGNITUDE
    return _benefits_from_float32(config, size, n_features) and bool(is_in_range)


def is_in_float32_range(values: HostArray) -> bool:
    """Return whether products of the positive `values` neither overflow nor underflow float32."""
    return bool(1 / _MAX_FLOAT32_MAGNITUDE < values.min() <= values.max() < _MAX_FLOAT32_MAGNITUDE)


def select_kernel_dtypes(
    backend: Backend, nodes: Nodes, weights: HostArray, config: FitConfig
) -> list[Any]:
    """Return the dtypes of K that an exact fit should try, in order."""
    ridge = config.regularization / weights
    tries_float32 = (
        allows_float32(backend, config, len(nodes), nodes.n_features)
        and np.median(ridge) >= _MIN_FLOAT32_RIDGE
        and ridge.max() < _MAX_FLOAT32_MAGNITUDE
        and is_in_float32_range(weights)
        and config.expected_moves <= _MAX_FLOAT32_MOVES
        and nodes.norms.max() <= _MAX_FLOAT32_NORM
    )
    return [backend.xp.float32, backend.xp.float64] if tries_float32 else [backend.xp.float64]


def needs_exact_distances(backend: Backend, points: KernelPoints, ridge: HostArray) -> bool:
    """Return whether rounding ‖a‖² + ‖b‖² − 2a·b in float32 could alone fail the residual check."""
    error = FLOAT32_EPSILON * math.sqrt(points.n_features) * points.norms.max() ** 2
    if points.n_features <= backend.profile.cheap_difference_features:
        error *= _CHEAP_DIFFERENCE_SAFETY
    return bool(_MIN_FLOAT32_RIDGE <= np.median(ridge) < error / RESIDUAL_TOLERANCE)


def is_propagation_accurate(operator: KernelOperator, ridge: HostArray, config: FitConfig) -> bool:
    """Return whether labels propagated by `operator` are accurate enough for a refined solution."""
    if operator.dtype == operator.backend.xp.float64:
        return True
    n_features, max_norm = operator.nodes.n_features, operator.nodes.norms.max()
    kernel_error = 1 + min(max_norm, EXPANSION_RADIUS) ** 2 + max_norm / math.sqrt(n_features)
    moves = config.expected_moves
    error = operator.backend.get_roundoff(n_features) * (min(moves, 1) * kernel_error + moves)
    return bool(error <= RESIDUAL_TOLERANCE * ridge.min())


def _benefits_from_float32(config: FitConfig, size: int, n_features: int) -> bool:
    return config.precision == "auto" and n_features > 0 and size > _MAX_FLOAT64_ROWS
