"""The kernel k = k(X, Z) between the training rows and the landmarks, and the choice of its dtype.

A pass over the data adds up one of the `sum_*` terms over all the tiles of rows.
"""

import logging
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from rawa_accel._backends.base import Backend, KernelSpec
from rawa_accel._core.data import TrainingSet
from rawa_accel._core.kernel import Kernel, center_and_scale
from rawa_accel._core.solvers.direct import Cholesky
from rawa_accel._core.targets import Targets
from rawa_accel._utils.arrays import Array, HostArray, make_slices

logger = logging.getLogger(__name__)

# With fewer features, computing a kernel value costs little more than reading it from memory.
_MIN_CACHED_FEATURES = 64
# A pass with fewer operations than this takes a fraction of a second on a CPU.
_MIN_CACHED_OPERATIONS = 2e10
_MAX_HOST_CACHE_BYTES = 1.4e9
_MAX_CACHE_MEMORY_FRACTION = 0.3
_MIN_CACHED_ROW_FRACTION = 0.25


# The error allowed in a row of Φ. Scores were measured to err by up to 3.3 times as much.
_FEATURE_TOLERANCE = 1.5e-4
_VALIDATION_QUERY_COUNT = 128
# With fewer pairs of a row and a landmark, float32 saves next to nothing.
_MIN_FLOAT32_PAIRS = 4e6
_MIN_RELATIVE_REGULARIZATION = 0.02
# Rounding in k is magnified by 1/√pivot.
_MIN_PIVOT = 1e-3
# Farther from the origin, rounding the coordinates blurs close pairs.
_MAX_NORM = 1e3
# Products of larger weights could leave the range of float32.
_MAX_WEIGHT = 1e12


@dataclass(frozen=True)
class RowTile:
    """Some rows on the device, padded with rows of weight 0 to a size that suits the backend."""

    backend: Backend
    targets: Targets
    points: Array
    """The centred and scaled rows, of shape (padded_size, d)."""
    landmarks: Array
    spec: KernelSpec
    cached_kernel: Array | None = None

    def upload(self, values: HostArray) -> Array:
        """Return `values`, which has an entry for each row, on the device and padded with 0."""
        padding = self.points.shape[0] - len(values)
        values = np.pad(values, [(0, padding), (0, 0)]) if padding else values
        return self.backend.asarray(values, self.points.dtype)

    def get_weights(self) -> Array:
        """Return the weights as a column."""
        return self.upload(self.targets.weights[:, None])

    def compute_kernel(self, columns: slice = slice(None)) -> Array:
        """Return some `columns` of k, as a new array."""
        return self.backend.compute_kernel_block(self.points, self.landmarks[columns, :], self.spec)

    def get_kernel(self) -> Array:
        """Return k, which the caller must not modify."""
        return self.compute_kernel() if self.cached_kernel is None else self.cached_kernel


@dataclass(frozen=True)
class Basis:
    """The functions k(·, Z). It holds only host arrays, so that it can be sent to a Dask worker."""

    kernel: Kernel
    landmarks: HostArray
    """Z, centred and scaled, of shape (r, d). Its dtype is that of all arithmetic on k."""
    spec: KernelSpec

    def get_dtype(self, backend: Backend) -> Any:
        return getattr(backend.xp, self.landmarks.dtype.name)

    def make_tiles(self, backend: Backend, rows: Array, targets: Targets) -> Iterator[RowTile]:
        """Yield the tiles of `rows`, which are on the host or on the device."""
        xp, size = backend.xp, rows.shape[0]
        landmarks, mean = backend.asarray(self.landmarks), backend.asarray(self.kernel.mean)
        for span in make_slices(size, backend.get_tile_size(size)):
            points = backend.asarray(rows[span, :])
            if (padded_size := backend.get_padded_size(points.shape[0])) > points.shape[0]:
                indices = np.arange(padded_size) % points.shape[0]
                points = xp.take(points, backend.asarray(indices), axis=0)
            points = center_and_scale(points, mean, self.kernel.scale, xp=xp)
            points = xp.astype(points, landmarks.dtype, copy=False)
            yield RowTile(backend, targets.take(span), points, landmarks, self.spec)


type Term = Callable[[RowTile, Array], Array]
"""A tile's part of a sum of shape (r, ·), given some values of shape (r, ·) on its device."""


def sum_labels(tile: RowTile, _: Array) -> Array:
    """Return kᵀ·W·[Y 1]."""
    targets = tile.targets
    values = np.c_[targets.encode_labels(), np.ones(len(targets))] * targets.weights[:, None]
    return tile.backend.multiply_transposed(tile.get_kernel(), tile.upload(values))


def sum_moved_labels(tile: RowTile, values: Array, *, label_share: float) -> Array:
    """Return kᵀ·W·D⁻¹·(label_share·Y + k·values[:, :-1]), for the degrees D = k·values[:, -1]."""
    xp, kernel, weights = tile.backend.xp, tile.get_kernel(), tile.get_weights()
    products = kernel @ values
    # The low-rank graph can lose a node's self-loop, or make its degree negative.
    degrees = xp.maximum(products[:, -1:], xp.where(weights > 0, weights, 1.0))
    labels = tile.upload(label_share * tile.targets.encode_labels()) + products[:, :-1]
    return tile.backend.multiply_transposed(kernel, labels * (weights / degrees))


def sum_normal_product(tile: RowTile, values: Array) -> Array:
    """Return kᵀ·W·k·values."""
    backend, kernel, weights = tile.backend, tile.cached_kernel, tile.get_weights()
    if kernel is None:
        return backend.multiply_normal(tile.points, weights, tile.landmarks, values, tile.spec)
    return backend.multiply_transposed(kernel, weights * (kernel @ values))


class CrossKernel:
    """k on all the rows of `data`. Where it is expensive and fits in memory, it is cached."""

    def __init__(self, backend: Backend, data: TrainingSet, basis: Basis) -> None:
        self.backend = backend
        self.basis = basis
        self.cached_row_count = count_cached_rows(
            backend, data, len(basis.landmarks), basis.landmarks.itemsize
        )
        cached, self._uncached = data, data
        if 0 < self.cached_row_count < len(data):
            cached = data.take(np.arange(self.cached_row_count))
            self._uncached = data.take(np.arange(self.cached_row_count, len(data)))
        self._cached_blocks: list[list[RowTile]] = []
        if self.cached_row_count:
            cache_block = partial(_cache_block, basis=basis)
            self._cached_blocks = cached.reduce(backend, cache_block, operator.add)
        self._is_fully_cached = self.cached_row_count == len(data)

    def sum_terms(self, term: Term, values: HostArray) -> HostArray:
        """Return the float64 sum of `term(tile, values)` over all the rows."""
        backend, values = self.backend, values.astype(self.basis.landmarks.dtype, copy=False)
        sum_tiles = partial(_sum_tiles, backend, term=term, values=values)
        total = sum(backend.map(sum_tiles, self._cached_blocks), start=np.zeros(()))
        if self._is_fully_cached:
            return total
        sum_block = partial(_sum_block, basis=self.basis, term=term, values=values)
        return total + self._uncached.reduce(backend, sum_block, operator.add)


def count_cached_rows(backend: Backend, data: TrainingSet, rank: int, itemsize: int) -> int:
    """Return how many rows of k to cache, for `rank` landmarks and entries of `itemsize` bytes."""
    size, n_features = len(data), data.n_features
    is_cheap = 2.0 * size * rank * n_features < _MIN_CACHED_OPERATIONS
    if is_cheap or n_features < _MIN_CACHED_FEATURES or not data.is_local:
        return 0
    max_bytes, min_fraction = _MAX_CACHE_MEMORY_FRACTION * backend.get_usable_bytes(), 1.0
    if backend.profile.shares_memory:  # A GPU would have to upload the other rows in each pass.
        max_bytes, min_fraction = min(max_bytes, _MAX_HOST_CACHE_BYTES), _MIN_CACHED_ROW_FRACTION
    count = min(size, int(max_bytes / (rank * itemsize)))
    return count if count >= min_fraction * size else 0


def _cache_block(
    backend: Backend, rows: Array, targets: Targets, *, basis: Basis
) -> list[list[RowTile]]:
    def cache_tile(tile: RowTile) -> RowTile:
        # No term reads the points of a cached tile. An empty array keeps their count and dtype.
        empty = backend.xp.zeros_like(tile.points[:, :0])
        return replace(tile, points=empty, cached_kernel=tile.compute_kernel())

    with backend.solver_context():
        return [[cache_tile(tile) for tile in basis.make_tiles(backend, rows, targets)]]


def _sum_block(
    backend: Backend, rows: Array, targets: Targets, *, basis: Basis, term: Term, values: HostArray
) -> HostArray:
    return _sum_tiles(backend, basis.make_tiles(backend, rows, targets), term=term, values=values)


def _sum_tiles(
    backend: Backend, tiles: Iterable[RowTile], *, term: Term, values: HostArray
) -> HostArray:
    with backend.solver_context():
        xp, uploaded = backend.xp, backend.asarray(values)
        terms = (xp.astype(term(tile, uploaded), xp.float64) for tile in tiles)
        return backend.to_numpy(reduce(operator.add, terms))


def is_float32_accurate(
    landmarks: HostArray,
    spec: KernelSpec,
    landmark_factor: Cholesky,
    weights: HostArray,
    regularization: float,
) -> bool:
    """Return whether float32 is worth using, and matches float64 on validation queries.

    `landmarks` (r, d) are centred and scaled, `landmark_factor` is L, and `weights` (n,) are W.
    """
    return bool(
        len(weights) * len(landmarks) > _MIN_FLOAT32_PAIRS
        and regularization >= _MIN_RELATIVE_REGULARIZATION * weights.mean()
        and 1 / _MAX_WEIGHT < weights.min() <= weights.max() < _MAX_WEIGHT
        and landmark_factor.get_min_pivot() >= _MIN_PIVOT
        and np.linalg.norm(landmarks, axis=1).max() <= _MAX_NORM
        and _measure_feature_error(landmarks, spec, landmark_factor) <= _FEATURE_TOLERANCE
    )


def _measure_feature_error(
    landmarks: HostArray, spec: KernelSpec, landmark_factor: Cholesky
) -> float:
    """Return the largest distance between a validation query's features in the two dtypes."""
    backend, xp = landmark_factor.backend, landmark_factor.backend.xp
    queries = _make_validation_queries(landmarks)
    rounded, exact = (
        backend.compute_kernel_block(
            backend.asarray(landmarks, dtype), backend.asarray(queries, dtype), spec
        )
        for dtype in (xp.float32, xp.float64)
    )
    errors = landmark_factor.substitute(rounded - exact, transpose=False)
    error = float(np.linalg.norm(backend.to_numpy(errors), axis=0).max())
    logger.debug("Float32 changes the Nyström features by %.1e.", error)
    return error


def _make_validation_queries(landmarks: HostArray) -> HostArray:
    """Return points up to half a kernel width from some landmarks, in the direction of others."""
    points = landmarks[np.linspace(0, len(landmarks) - 1, _VALIDATION_QUERY_COUNT).astype(int)]
    gaps = np.roll(points, 1, axis=0) - points
    return points + gaps / (2 * np.maximum(1, np.linalg.norm(gaps, axis=1)))[:, None]
