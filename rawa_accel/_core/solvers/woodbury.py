"""The low-rank preconditioner (F·Fᵀ + R)⁻¹.

F is a pivoted Cholesky factor of K. The remainder R, which includes the ridge, is approximated by
its diagonal or by a Vecchia factor. Either gives a G with GᵀG ≈ R⁻¹, and for U = G·F the Woodbury
identity gives the preconditioner Gᵀ·(I − U·(I + UᵀU)⁻¹·Uᵀ)·G.

R mostly couples nearby points, so the sparse Vecchia factor splits the points into blocks of nearby
ones. The rows of G for a block are the last rows of the inverse Cholesky factor of R on that block
and its nearest points in earlier blocks. They would be exact if those were all the earlier points.
"""

import math
import operator
from collections.abc import Iterable
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array

from rawa_accel._backends.base import Backend
from rawa_accel._core.operator import KernelOperator, KernelPoints, make_tiles
from rawa_accel._core.solvers.cost_model import CostModel
from rawa_accel._core.solvers.direct import Cholesky, factorize_cholesky
from rawa_accel._utils.arrays import Array, HostArray, LinearMap, Tiles, make_slices
from rawa_accel._utils.threads import map_in_parallel

_BLOCK_SIZE, _NEIGHBOR_COUNT = 192, 768
_LOCAL_SIZE = _BLOCK_SIZE + _NEIGHBOR_COUNT
# Blocks and neighbors are found in this many principal components, fitted on a sample of rows.
_SEARCH_FEATURES, _SAMPLE_ROWS, _POWER_ITERATIONS = 48, 2048, 3
# Each side of a bisection gets at least this fraction of the points, which bounds the depth.
_MIN_SPLIT_FRACTION, _TWO_MEANS_ITERATIONS = 1 / 8, 5
# A strided subset of a block's points shortlists the candidates for its neighbors.
_REPRESENTATIVE_STRIDE, _CANDIDATES_PER_NEIGHBOR = 16, 4
# Keeps squared distances within the range of float32.
_MAX_COORDINATE = 1e15


class DiagonalFactor:
    """The G of a diagonal remainder, with the interface of `VecchiaFactor`."""

    def __init__(self, operator: KernelOperator, diagonal: HostArray) -> None:
        self._backend = operator.backend
        self._scales = operator.backend.asarray(diagonal[:, None] ** -0.5, operator.dtype)

    def multiply(self, values: Array) -> Array:
        return values * self._scales

    multiply_transposed = multiply

    def multiply_gram(self, values: Array) -> Array:
        return values * self._scales**2

    def multiply_bands(self, bands: list[Array]) -> list[Array]:
        """Consume the `bands` of rows of a matrix, and return those of G times it."""
        scales = self._backend.split_rows(self._scales, bands[0].shape[0])
        pairs = ((bands.pop(0), each) for each in scales)
        return list(self._backend.map(lambda pair: operator.imul(*pair), pairs))


class _Block(NamedTuple):
    indices: Array
    """The neighbors of the block, then its own points."""
    rows: Array
    """The block's rows of G, on the columns at `indices`."""


class VecchiaFactor:
    """G (n, n). Its rows are in the order of the blocks."""

    def __init__(self, backend: Backend, blocks: list[_Block], indices: HostArray) -> None:
        self._backend = backend
        self._blocks = blocks
        ones = np.ones(len(indices), np.float32)
        self._scatter = csc_array((ones, indices, np.arange(len(indices) + 1)))

    def multiply(self, values: Array) -> Array:
        """Return G·values, for `values` (n, m) in the dtype of G."""
        return self._backend.xp.concat(self._multiply_blocks(values))

    def multiply_bands(self, bands: list[Array]) -> list[Array]:
        """Consume the `bands` of rows of a matrix, and return those of G times it."""
        xp, tile = self._backend.xp, bands[0].shape[0]
        bands[:] = [xp.concat(bands)]  # Each copy is freed as soon as the next one exists.
        return self._backend.split_rows(xp.concat(self._multiply_blocks(bands.pop())), tile)

    def _multiply_blocks(self, values: Array) -> list[Array]:
        xp = self._backend.xp
        products = self._backend.map(
            lambda block: block.rows @ xp.take(values, block.indices, axis=0), self._blocks
        )
        return list(products)

    def multiply_transposed(self, values: Array) -> Array:
        """Return Gᵀ·values, for `values` (n, m) in the dtype of G."""
        backend = self._backend
        pairs = zip(self._blocks, backend.split_rows(values, _BLOCK_SIZE), strict=True)
        products = backend.map(
            lambda pair: backend.multiply_transposed(pair[0].rows, pair[1]), pairs
        )
        return self._sum_blocks(products)

    def multiply_gram(self, values: Array) -> Array:
        """Return GᵀG·values, reading each block from memory once."""
        backend = self._backend

        def multiply_block(block: _Block) -> Array:
            product = block.rows @ backend.xp.take(values, block.indices, axis=0)
            return backend.multiply_transposed(block.rows, product)

        return self._sum_blocks(backend.map(multiply_block, self._blocks))

    def _sum_blocks(self, parts: Iterable[Array]) -> Array:
        """Add the rows of each block's part to the rows at its `indices`."""
        backend = self._backend
        # The array API has no scatter-add, so the host sums the overlapping rows.
        return backend.asarray(self._scatter @ backend.to_numpy(backend.xp.concat(list(parts))))


def build_vecchia_factor(
    operator: KernelOperator, bands: list[Array], ridge: HostArray
) -> VecchiaFactor | None:
    """Return G for K − F·Fᵀ + diag(ridge), or None if rounding makes that indefinite.

    `bands` holds the rows of F, or is empty if F has no columns, and `ridge` has shape (n,).
    """
    backend, xp, points = operator.backend, operator.backend.xp, operator.nodes
    assert isinstance(points, KernelPoints)
    low_rank = xp.concat(bands) if bands else None

    def factorize_block(indices_and_size: tuple[HostArray, int]) -> _Block | None:
        indices, size = indices_and_size
        device_indices = backend.asarray(indices)
        selection = points.select(backend, indices, operator.dtype)
        matrix = points.compute_block(backend, selection, selection)
        if low_rank is not None:
            rows = xp.take(low_rank, device_indices, axis=0)
            matrix = backend.subtract_product(matrix, rows, rows)
        factor = backend.factor_tile(matrix, backend.asarray(ridge[indices], operator.dtype))
        if factor is None:
            return None
        last_columns = xp.eye(
            len(indices), size, k=size - len(indices), dtype=operator.dtype, device=backend.device
        )
        return _Block(device_indices, backend.solve_triangular(factor, last_columns, True).T)

    neighborhoods = _find_neighborhoods(_project_points(backend, points))
    blocks = [block for block in backend.map(factorize_block, neighborhoods) if block is not None]
    if len(blocks) < len(neighborhoods):
        return None
    return VecchiaFactor(backend, blocks, np.concatenate([each for each, _ in neighborhoods]))


def get_vecchia_column_count(ranks: HostArray) -> HostArray:
    """Return the memory of G and two copies of F, in columns of length n, for each of `ranks`."""
    return _LOCAL_SIZE + 2 * ranks


def get_vecchia_condition_exponent(costs: CostModel) -> float:
    """Return p, where the iterations grow as the remainder's condition number to the power p.

    In more dimensions, a fixed number of neighbors explains less.
    """
    return min(0.5, 0.05 * math.log2(1 + costs.n_features))


def estimate_vecchia_construction(costs: CostModel, rank: HostArray) -> HostArray:
    """Return the cost of `build_vecchia_factor` and of G·F, for each `rank` of F."""
    block_count = costs.size / _BLOCK_SIZE
    local_operations = _LOCAL_SIZE**2 * (rank + _LOCAL_SIZE / 2 + _BLOCK_SIZE)
    operations = block_count * local_operations + 2 * costs.size * _LOCAL_SIZE * rank
    search = costs.size * block_count * 1500 + 4 * costs.size * costs.n_features * _SEARCH_FEATURES
    overhead = block_count * 25 * costs.profile.call
    kernel = costs.estimate_kernel(block_count * _LOCAL_SIZE**2)
    return 1.3 * costs.estimate_arithmetic(1) * operations + kernel + search + overhead


def estimate_vecchia_application(costs: CostModel) -> float:
    """Return the cost of one product by G and one by Gᵀ."""
    overhead = 8 * costs.size / _BLOCK_SIZE * costs.profile.call
    return 2 * costs.estimate_application(costs.size * _LOCAL_SIZE) + overhead


def _project_points(backend: Backend, points: KernelPoints) -> HostArray:
    """Return float32 host coordinates with at most `_SEARCH_FEATURES` columns."""
    coordinates = points.coordinates
    if points.n_features > _SEARCH_FEATURES:
        sample = backend.to_numpy(coordinates[:: len(points) // _SAMPLE_ROWS + 1, :])
        basis = np.random.default_rng(0).normal(size=(points.n_features, _SEARCH_FEATURES))
        for _ in range(_POWER_ITERATIONS):
            basis = np.linalg.qr(sample.T @ (sample @ basis))[0]
        basis, bands = backend.asarray(basis), backend.split_rows(coordinates, _SAMPLE_ROWS)
        coordinates = backend.xp.concat(list(backend.map(lambda band: band @ basis, bands)))
    coordinates = backend.to_numpy(coordinates)
    return np.clip(coordinates, -_MAX_COORDINATE, _MAX_COORDINATE).astype(np.float32)


def _find_neighborhoods(coordinates: HostArray) -> list[tuple[HostArray, int]]:
    """Return for each block the indices of its neighbors and then its points, and its size."""
    order = _sort_spatially(coordinates, np.arange(len(coordinates)))
    coordinates = coordinates[order]
    # [a, ‖a‖², 1]·[−2b, 1, ‖b‖²] is the squared distance between a and b.
    squared_norms = np.vecdot(coordinates, coordinates)
    ones = np.ones_like(squared_norms)
    left = np.c_[coordinates, squared_norms, ones]
    right = np.c_[-2 * coordinates, ones, squared_norms]

    def find_neighborhood(start: int) -> tuple[HostArray, int]:
        block = slice(start, start + _BLOCK_SIZE)
        representatives = left[block][::_REPRESENTATIVE_STRIDE]
        candidate_count = _CANDIDATES_PER_NEIGHBOR * _NEIGHBOR_COUNT
        candidates = _find_nearest(representatives, right[:start], candidate_count)
        neighbors = candidates[_find_nearest(left[block], right[candidates], _NEIGHBOR_COUNT)]
        return np.r_[order[neighbors], order[block]], len(order[block])

    return list(map_in_parallel(find_neighborhood, range(0, len(order), _BLOCK_SIZE)))


def _find_nearest(left: HostArray, right: HostArray, count: int) -> HostArray:
    """Return the indices of the `count` rows of `right` that are nearest to any row of `left`."""
    if len(right) <= count:
        return np.arange(len(right))
    return np.argpartition((left @ right.T).min(axis=0), count)[:count]


def _sort_spatially(coordinates: HostArray, indices: HostArray) -> HostArray:
    """Order `indices` by recursive bisection between two clusters, into whole blocks."""
    block_count = -(-len(indices) // _BLOCK_SIZE)
    if block_count == 1:
        return indices
    direction, fraction = _find_bisection(coordinates[indices[:: len(indices) // _SAMPLE_ROWS + 1]])
    fraction = min(max(fraction, _MIN_SPLIT_FRACTION), 1 - _MIN_SPLIT_FRACTION)
    split = min(max(round(fraction * block_count), 1), block_count - 1) * _BLOCK_SIZE
    indices = indices[np.argpartition(coordinates[indices] @ direction, split)]
    return np.concatenate([_sort_spatially(coordinates, x) for x in np.split(indices, [split])])


def _find_bisection(sample: HostArray) -> tuple[HostArray, float]:
    """Return the unit direction between the two means of `sample`, and the lower one's fraction."""
    sample = sample - sample.mean(axis=0, dtype=np.float64)
    direction = np.linalg.eigh(sample.T @ sample)[1][:, -1]
    threshold, fraction = 0.0, 0.5
    for _ in range(_TWO_MEANS_ITERATIONS):
        is_lower = sample @ direction < threshold
        if is_lower.all() or not is_lower.any():
            break
        lower, upper = (mask @ sample / mask.sum() for mask in (is_lower, ~is_lower))
        direction = (upper - lower) / np.linalg.norm(upper - lower)
        threshold, fraction = direction @ (lower + upper) / 2, float(is_lower.mean())
    return direction.astype(np.float32), fraction


def estimate_construction(costs: CostModel, ranks: HostArray) -> HostArray:
    """Return the cost of `invert_by_woodbury` for each of `ranks`."""
    gram = costs.estimate_arithmetic(1.5 * costs.size) * ranks**2
    return gram + costs.profile.float64 * ranks**3 + 6 * costs.estimate_reading(costs.size) * ranks


def estimate_application(costs: CostModel, ranks: HostArray) -> HostArray:
    """Return the cost of one product by U and one by Uᵀ, for each of `ranks`."""
    return 2 * ranks * costs.estimate_application(costs.size)


def invert_by_woodbury(
    kernel: KernelOperator, bands: list[Array], whitening: VecchiaFactor | DiagonalFactor
) -> LinearMap | None:
    """Return the preconditioner for the `bands` of F, which it consumes, and G = `whitening`."""
    backend, xp = kernel.backend, kernel.backend.xp
    core: Tiles = []
    if bands:
        bands = whitening.multiply_bands(bands)
        identity = backend.asarray(np.ones(bands[0].shape[1]))
        factor = factorize_cholesky(backend, _compute_gram(backend, bands), identity)
        if factor is None:
            return None
        core = factor.tiles

    def precondition(residual: Array) -> Array:
        values = xp.astype(residual, kernel.dtype, copy=False)
        if not bands:
            return xp.astype(whitening.multiply_gram(values), xp.float64, copy=False)
        values = whitening.multiply(values)
        values = backend.compile(_subtract_low_rank)(bands, core, values, backend=backend)
        return xp.astype(whitening.multiply_transposed(values), xp.float64, copy=False)

    return precondition


def _compute_gram(backend: Backend, bands: list[Array]) -> Tiles:
    """Return the lower triangle of UᵀU in float64, for the `bands` of U."""
    rank = bands[0].shape[1]
    tile = backend.get_tile_size(rank)
    multiply = partial(backend.compile(_multiply_columns), backend=backend, tile=tile)

    def compute_tile(i: int, j: int) -> Array:
        return reduce(operator.iadd, backend.map(partial(multiply, position=(i, j)), bands))

    return make_tiles(backend, -(-rank // tile), compute_tile)


def _multiply_columns(
    band: Array, *, backend: Backend, tile: int, position: tuple[int, int]
) -> Array:
    slices = make_slices(band.shape[1], tile)
    product = backend.multiply_transposed(*(band[:, slices[index]] for index in position))
    return backend.xp.astype(product, backend.xp.float64, copy=False)


def _subtract_low_rank(
    bands: list[Array], core: Tiles, values: Array, *, backend: Backend
) -> Array:
    """Return (I − U·(I + UᵀU)⁻¹·Uᵀ)·values, for the `bands` of U and the factor `core`."""
    xp = backend.xp
    pairs = zip(bands, backend.split_rows(values, bands[0].shape[0]), strict=True)
    projection = sum(backend.map(lambda pair: backend.multiply_transposed(*pair), pairs))
    weights = Cholesky(backend, core).solve(xp.astype(projection, xp.float64))
    weights = xp.astype(weights, values.dtype)
    return values - xp.concat(list(backend.map(lambda band: band @ weights, bands)))
