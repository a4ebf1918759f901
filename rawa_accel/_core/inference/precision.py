"""The precision modes of prediction, and the validation queries that choose among them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from rawa_accel._backends.base import Backend, KernelSpec, MatmulPrecision
from rawa_accel._core.kernel import EXPANSION_RADIUS, Kernel, compute_squared_norms
from rawa_accel._utils.arrays import HostArray

PREDICTION_TOLERANCE = 2.5e-4
"""Prediction's share of the 1e-3 tolerance on scores. The solver has the rest."""
N_SAMPLED_CENTRES = 2048

# A coarser float32 product means that the user has enabled TF32 or the like.
_MAX_ROUNDOFF = 1e-5
_MAX_FLOAT32_NORM = 1e12
_N_SENSITIVE_CENTRES, _N_ORDINARY_CENTRES = 12, 16
# A square root magnifies the rounding most in pairs that are close, but do not cancel outright.
_INTERPOLATION_FRACTIONS = 2.0 ** -np.arange(1, 6)
_MAX_FLOAT64_OVERHEAD = 0.1


class PrecisionMode(NamedTuple):
    """One arithmetic in which a backend can evaluate a model."""

    dtype: Any
    """The type of the points."""
    spec: KernelSpec
    is_mixed: bool = False
    """Whether all but the products of coordinates is float64, although the points are float32.

    A wide kernel's values are all near 1, so their rounding counts far more than the exponents'.
    """


class PrecisionRegion(NamedTuple):
    """The mode of the queries that lie within `max_norm` kernel widths of the origin."""

    mode: PrecisionMode
    max_norm: float


class NormLimits(NamedTuple):
    """Distances from the origin, in kernel widths, within which queries are expected to lie.

    Rounding grows with that distance. With the smaller limits, a few outliers among the training
    rows do not deny a faster mode to all the ordinary queries.
    """

    whole: float
    usual: float
    """It excludes under 0.3% of the centres."""
    narrow: float
    """It excludes under 3%."""

    @classmethod
    def from_norms(cls, norms: HostArray) -> Self:
        """Derive the limits from the `norms` of a model's centres."""
        largest, usual, narrow = np.quantile(norms, [1, 0.997, 0.97], method="lower").tolist()
        return cls(1.5 * largest + 1, 1.25 * usual + 1, 1.05 * narrow)

    def select_affordable(self, float64_cost: float) -> list[float]:
        """Return the limits beyond which so few rows lie that float64 adds little time."""
        pairs = zip(self, (0, 0.003, 0.03), strict=True)
        return [limit for limit, beyond in pairs if beyond * float64_cost <= _MAX_FLOAT64_OVERHEAD]


def list_float32_modes(
    backend: Backend, n_features: int, root: bool, limits: Sequence[float]
) -> list[PrecisionMode]:
    """Return the modes that might serve scores within one of the norm `limits`, fastest first."""
    if backend.get_roundoff(n_features) > _MAX_ROUNDOFF or max(limits) > _MAX_FLOAT32_NORM:
        return []
    precisions = [MatmulPrecision.FULL]
    if backend.supports_precision(MatmulPrecision.SPLIT, n_features):
        precisions.insert(0, MatmulPrecision.SPLIT)
    variants = []  # Pairs of `KernelSpec.direct` and `is_mixed`.
    if not root and min(limits) <= 2 * EXPANSION_RADIUS:
        variants.append((False, False))
    if root or max(limits) > EXPANSION_RADIUS:
        variants.append((True, False))
    if backend.supports_mixed_precision(n_features):
        variants.append((variants[0][0], True))
    return [
        PrecisionMode(backend.xp.float32, KernelSpec(root, direct, precision), is_mixed)
        for precision in precisions
        for direct, is_mixed in variants
    ]


def make_validation_queries(
    kernel: Kernel, centres: HostArray, values: HostArray, norms: HostArray, limits: NormLimits
) -> HostArray:
    """Return the points at which rounding should be worst: at centres, between them, at `limits`.

    Parameters
    ----------
    kernel : Kernel
    centres : ndarray of shape (n_centres, n_features)
    values : ndarray of shape (n_centres, n_classes)
        The model's coefficients.
    norms : ndarray of shape (n_centres,)
        The norms of the centres as points.
    limits : NormLimits
    """
    sensitivity = _compute_sensitivity(values, norms)
    evenly_spaced = np.linspace(0, len(centres) - 1, _N_ORDINARY_CENTRES).astype(int)
    ordinary = kernel.center_and_scale(centres[evenly_spaced])
    chosen, edges = [ordinary], []
    for limit in reversed(limits):
        sensitive = np.argsort(np.where(norms <= limit, sensitivity, -1))[-_N_SENSITIVE_CENTRES:]
        sensitivity[sensitive] = -1
        chosen.append(kernel.center_and_scale(centres[sensitive]))
        rays = np.concatenate([ordinary, chosen[-1]])
        edges.append(
            rays * (0.999 * limit / np.sqrt(compute_squared_norms(rays) + 1e-200))[:, None]
        )
    points = np.concatenate(chosen)
    fractions = np.resize(_INTERPOLATION_FRACTIONS, len(points))[:, None]
    between = points + fractions * (np.roll(points, 1, axis=0) - points)
    return np.concatenate([points, between, *edges])


def _compute_sensitivity(values: HostArray, norms: HostArray) -> HostArray:
    """Return what the rounding error of each centre's term is proportional to."""
    return np.abs(values).max(axis=1) * (1 + norms**2)


def sample_error_terms(values: HostArray, norms: HostArray) -> tuple[HostArray, HostArray]:
    """Return the indices and weights of centres whose rounding errors vary as much as all do.

    `values` (n_centres, n_classes) and `norms` (n_centres,) are as in `make_validation_queries`.
    Each centre is drawn in proportion to its variance, so the most sensitive are always included.
    """
    sensitivity = _compute_sensitivity(values, norms)
    variances = (sensitivity / sensitivity.max()) ** 2 if sensitivity.any() else sensitivity + 1
    probabilities = np.minimum(1, N_SAMPLED_CENTRES * variances / variances.sum())
    indices = np.flatnonzero(np.random.default_rng(0).random(len(norms)) < probabilities)
    return indices, probabilities[indices] ** -0.5


class ScaledScores(NamedTuple):
    """F = scores·exp(log_scales), for some queries, on the host."""

    scores: HostArray
    log_scales: HostArray

    def compute_scaled_errors(self, exact: Self) -> HostArray:
        """Return each query's largest error, in the unit of `exact.scores`."""
        rebased = self.scores * np.exp(self.log_scales - exact.log_scales)[:, None]
        return np.abs(rebased - exact.scores).max(axis=1)

    def compute_errors(self, exact: Self) -> HostArray:
        """Return each query's error as the tolerance measures it, in F or in its scaled scores."""
        units = np.maximum(np.exp(exact.log_scales), 1 / np.maximum(1, exact.scores.max(axis=1)))
        return self.compute_scaled_errors(exact) * units
