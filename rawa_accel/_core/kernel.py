"""The kernel, as a map from rows to points between which γ is 1, and the moments that scale it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple, Self

import numpy as np

from rawa_accel._backends import get_array_backend, to_numpy
from rawa_accel._backends.base import KernelSpec
from rawa_accel._utils.arrays import Array, HostArray

type BlockMap = Callable[[Callable[[Array, HostArray], Any], HostArray], list[Any]]
"""(function, weights) ↦ `function(rows, weights)` for each block of rows of positive weight."""

_SAMPLE_SIZE = 255
_GOLDEN_RATIO = (5**0.5 - 1) / 2
# Gross outliers deviate from the column medians this many times as much as any other row,
_MIN_GAP = 8.0
# and multiply the variance by this factor or more.
_MIN_INFLATION = 2.0
_MIN_INLIER_FRACTION, _MIN_INLIER_COUNT = 0.25, 5
# Larger fractions of the weight are a sparse feature or a distant cluster, not outliers.
_MAX_FRACTION_IN_CONSTANT_COLUMNS, _MAX_FRACTION_WITHOUT_CODES = 0.01, 0.05

EXPANSION_RADIUS = 10.0
"""‖a‖² + ‖b‖² − 2a·b errs by about roundoff·radius², so points farther out need differences."""
LARGEST_RADIUS = 1e100
"""The largest norm of a training point, in kernel widths."""
# An origin this many kernel widths from the rows changes their distances by under 1e-13.
_MAX_ORIGIN_OFFSET = 300.0


class Moments(NamedTuple):
    """Weighted statistics of some rows. Those of two blocks can be merged."""

    weight: float
    mean: HostArray
    scatter: float
    """The weighted sum of the rows' squared distances from `mean`."""
    minimum: HostArray
    maximum: HostArray

    @classmethod
    def from_rows(cls, rows: Array, weights: HostArray) -> Self:
        """Compute the moments of `rows` (n_rows, n_features), on the device that holds them."""
        backend, total = get_array_backend(rows), float(weights.sum())
        with backend.device_context():
            packed = backend.compile(_compute_moments)(
                backend.asarray(rows), backend.asarray(weights / total), xp=backend.xp
            )
            packed = backend.to_numpy(packed)
        mean, minimum, maximum = packed[:-1].reshape(3, -1)
        return cls(total, mean, float(packed[-1]) * total, minimum, maximum)

    @property
    def variance(self) -> float:
        """The sum of the columns' variances."""
        return self.scatter / self.weight

    @np.errstate(over="ignore", invalid="ignore")
    def merge(self, other: Self) -> Self:
        """Return the moments of both sets of rows."""
        total, difference = self.weight + other.weight, other.mean - self.mean
        fraction = other.weight / total
        between = float(difference @ difference) * self.weight * fraction
        return type(self)(
            total,
            self.mean + difference * fraction,
            self.scatter + other.scatter + between,
            np.minimum(self.minimum, other.minimum),
            np.maximum(self.maximum, other.maximum),
        )


def _compute_moments(rows: Array, fractions: Array, *, xp: Any) -> Array:
    """Return the mean, minimum, maximum and total variance as one vector, for one transfer."""
    # Offsets from a row give identical rows a variance of exactly 0.
    first = xp.astype(rows[0, :], xp.float64)
    offsets = rows - first
    mean = fractions @ offsets
    offsets -= mean
    variance = fractions[None, :] @ xp.vecdot(offsets, offsets)
    extremes = xp.concat([xp.min(rows, axis=0), xp.max(rows, axis=0)])
    return xp.concat([first + mean, xp.astype(extremes, xp.float64), variance])


def sample_by_weight(weights: HostArray) -> HostArray:
    """Return sorted row indices, drawn with replacement in proportion to `weights`."""
    totals = np.cumsum(weights)
    # Unlike a stride, this sequence cannot coincide with a period in the data.
    quantiles = np.sort(np.arange(1, _SAMPLE_SIZE + 1) * _GOLDEN_RATIO % 1)
    return np.searchsorted(totals, quantiles * totals[-1])


@np.errstate(all="ignore")
def exclude_gross_outliers(
    moments: Moments, sample: HostArray, weights: HostArray, map_blocks: BlockMap
) -> Moments:
    """Return the moments of the rows that are not gross outliers, or `moments` if none is.

    A row's deviation is its largest absolute difference from the column medians. Outliers lie
    beyond a gap in the sorted deviations. A skewed or heavy-tailed column has no such gap.

    Parameters
    ----------
    moments : Moments
        Those of all rows.
    sample : ndarray of shape (n_sampled, n_features)
        The rows at `sample_by_weight(weights)`, which give the medians.
    weights : ndarray of shape (n_rows,)
        Positive weights.
    map_blocks : BlockMap
        Reads the rows. It is not called if the sample rules a gap out.
    """
    medians = np.sort(sample, axis=0)[len(sample) // 2].astype(np.float64)
    if not _may_have_gap(moments, sample, medians):
        return moments
    blocks = map_blocks(partial(_measure_deviations, medians=medians, moments=moments), weights)
    deviations, columns, is_extreme = map(np.concatenate, zip(*blocks, strict=True))
    for threshold in _find_gaps(deviations, weights, _MIN_INLIER_FRACTION):
        is_far = deviations > threshold
        if np.count_nonzero(~is_far) < _MIN_INLIER_COUNT:
            continue
        inliers = reduce(Moments.merge, map_blocks(Moments.from_rows, weights * ~is_far))
        is_varying = (inliers.minimum < inliers.maximum)[columns[is_far]]
        is_inflated = inliers.variance > 0 and not (
            moments.variance < _MIN_INFLATION * inliers.variance  # NaN is an overflow.
        )
        fractions = weights[is_far] / moments.weight
        if is_inflated and _are_outliers(fractions, is_varying, is_extreme[is_far]):
            return inliers
    return moments


def _may_have_gap(moments: Moments, sample: HostArray, medians: HostArray) -> bool:
    """Return False if the sampled deviations reach the largest one without a gap."""
    largest = max((moments.maximum - medians).max(), (medians - moments.minimum).max())
    deviations = np.append(np.abs(sample - medians).max(axis=1), largest)
    return bool(_find_gaps(deviations, np.ones(len(deviations)), _MIN_INLIER_FRACTION / 2, True))


def _measure_deviations(
    rows: Array, weights: HostArray, *, medians: HostArray, moments: Moments
) -> tuple[HostArray, HostArray, HostArray]:
    """Return each row's deviation, its column, and whether that cell is the column's extreme."""
    rows = to_numpy(rows)
    columns = np.abs(rows - medians).argmax(axis=1)
    cells = rows[np.arange(len(rows)), columns]
    is_extreme = (cells == moments.minimum[columns]) | (cells == moments.maximum[columns])
    return np.abs(cells - medians[columns]), columns, is_extreme


def _find_gaps(
    deviations: HostArray, weights: HostArray, min_fraction: float, allow_zero: bool = False
) -> list[float]:
    """Return, ascending, the lower end of each gap with `min_fraction` of the weight under it."""
    order = np.argsort(deviations)
    lower, upper = deviations[order[:-1]], deviations[order[1:]]
    is_gap = (upper > _MIN_GAP * lower) & ((lower > 0) | allow_zero)
    return lower[is_gap & (np.cumsum(weights[order[:-1]]) >= min_fraction * weights.sum())].tolist()


def _are_outliers(fractions: HostArray, is_varying: HostArray, is_extreme: HostArray) -> bool:
    """Return whether the rows beyond a gap are errors, and not structure in the data.

    Each array has an entry for each such row: its fraction of all the weight, whether its most
    deviant column varies among the other rows, and whether that cell is the column's extreme.
    A missing-value code is one extreme value that many rows can share.
    """
    total = fractions.sum()
    if len(fractions) == 1 or total <= _MAX_FRACTION_IN_CONSTANT_COLUMNS:
        return True
    is_suspect = is_varying if total <= _MAX_FRACTION_WITHOUT_CODES else is_varying & is_extreme
    return bool(fractions[is_suspect].sum() > total / 3)


class Formula(NamedTuple):
    """A kernel of the form exp(−γ·‖x − z‖ᵖ)."""

    power: int
    """p, which is 1 or 2."""
    searched_gammas: tuple[float, ...]
    """The multiples of "scale" in the default grid."""


FORMULAS = {
    "rbf": Formula(2, (0.125, 0.5, 1, 2, 4, 8, 32)),
    "exponential": Formula(1, (0.5, 1, 2, 4, 8)),  # It changes more slowly with γ.
}


def get_scale_gamma(name: str, variance: float) -> float:
    """Return the value of `gamma="scale"` for the kernel `name` and a total `variance`."""
    gamma = 1 / (variance or 1.0) ** (FORMULAS[name].power / 2)
    if not 0 < gamma < math.inf:
        raise ValueError(
            f"The variance of X ({variance:.3g}) is too large or too small for gamma='scale' in "
            "float64. Rescale the features."
        )
    return gamma


def compute_robust_moments(rows: Array, weights: HostArray) -> Moments:
    """Return the moments of `rows` (n_rows, n_features), without their gross outliers."""
    rows = to_numpy(rows)
    if not weights.all():
        rows, weights = rows[weights > 0], weights[weights > 0]

    def map_blocks(function: Callable[..., Any], weights: HostArray) -> list[Any]:
        return [function(rows[weights > 0], weights[weights > 0])]

    moments = Moments.from_rows(rows, weights)
    return exclude_gross_outliers(moments, rows[sample_by_weight(weights)], weights, map_blocks)


def compute_robust_variance(rows: Array, weights: HostArray) -> float:
    """Return the total variance from which `get_scale_gamma` derives `gamma="scale"`."""
    return compute_robust_moments(rows, weights).variance


@dataclass(frozen=True)
class Kernel:
    """One of `FORMULAS` with its γ, and the origin that is subtracted from every row."""

    name: str
    gamma: float
    mean: HostArray

    @classmethod
    def from_moments(cls, name: str, gamma: float | str, moments: Moments) -> Self:
        """Build a kernel that is centred on the mean. `gamma` may be "scale"."""
        value = get_scale_gamma(name, moments.variance) if isinstance(gamma, str) else gamma
        return cls(name, float(value), moments.mean)

    @classmethod
    def from_rows(cls, name: str, gamma: float | str, rows: Array, weights: HostArray) -> Self:
        """Build a kernel for `rows` (n_rows, n_features). `gamma` may be "scale"."""
        if isinstance(gamma, str):
            gamma = get_scale_gamma(name, compute_robust_variance(rows, weights))
        return cls.from_gamma(name, gamma, rows)

    @classmethod
    def from_gamma(cls, name: str, gamma: float, rows: Array) -> Self:
        """Build a kernel without a pass over `rows`, centred on the median of a few of them."""
        sample = np.sort(to_numpy(rows[:: len(rows) // 16 + 1]), axis=0)
        kernel = cls(name, gamma, sample[len(sample) // 2].astype(np.float64))
        return kernel.recenter_if_far(np.abs(kernel.mean).max(), lambda: to_numpy(rows))

    def recenter_if_far(self, offset: float, load_rows: Callable[[], HostArray]) -> Self:
        """Move the origin among the rows if `offset`, its possible distance from them, is large.

        Subtracting an origin rounds away the differences between values that are far from it.
        The new origin is, in each column, the value that lies closest to another one. A
        missing-value code such as 1e20 has no close neighbour, however many rows hold it.
        """
        if offset * self.scale <= _MAX_ORIGIN_OFFSET:
            return self
        values = np.sort(load_rows(), axis=0).astype(np.float64)
        gaps = np.diff(values, axis=0, append=np.inf)
        closest = np.where(gaps > 0, gaps, np.inf).argmin(axis=0)
        return type(self)(self.name, self.gamma, values[closest, np.arange(values.shape[1])])

    @property
    def scale(self) -> float:
        """The inverse of the kernel's width."""
        return self.gamma ** (1 / FORMULAS[self.name].power)

    def compute_log_values(self, distances: Array) -> Array:
        """Return log k for pairs of rows at these Euclidean `distances`."""
        return -((distances * self.scale) ** FORMULAS[self.name].power)

    @np.errstate(over="ignore", invalid="ignore")
    def center_and_scale(self, rows: HostArray) -> HostArray:
        """Return `rows` as float64 points."""
        return center_and_scale(rows, self.mean, self.scale, xp=np)

    def get_spec(self, max_norm: float) -> KernelSpec:
        """Return how to evaluate the kernel on points within `max_norm` of the origin."""
        root = FORMULAS[self.name].power == 1
        # The square root magnifies the rounding of any distance near 0.
        return KernelSpec(root, direct=root or max_norm > EXPANSION_RADIUS)


def compute_squared_norms(points: HostArray) -> HostArray:
    """Return ‖p‖² for each row p of `points`."""
    return np.einsum("ij,ij->i", points, points)


def center_and_scale(rows: Array, mean: Array, scale: float, *, xp: Any) -> Array:
    """Return (rows − mean)·scale in float64. Centring first keeps a large offset's digits."""
    points = rows - xp.astype(mean, xp.float64, copy=False)
    points *= scale
    return points


def center_and_scale_with_norms(
    rows: Array, mean: Array, scale: float, *, xp: Any
) -> tuple[Array, Array]:
    """Return the points of `center_and_scale`, and their squared norms."""
    points = center_and_scale(rows, mean, scale, xp=xp)
    return points, xp.vecdot(points, points)


def compute_max_norm(points: HostArray) -> float:
    """Return the largest norm of `points`, checked by `check_max_norm`."""
    return check_max_norm(math.sqrt(compute_squared_norms(points).max()))


def check_max_norm(max_norm: float) -> float:
    """Return `max_norm`, or raise ValueError if distances of that size could overflow."""
    if not max_norm <= LARGEST_RADIUS:
        raise ValueError(
            f"gamma times the spread of X overflows float64: a row lies over {LARGEST_RADIUS:g} "
            "kernel widths from the others. Rescale the features, or remove that row."
        )
    return max_norm
