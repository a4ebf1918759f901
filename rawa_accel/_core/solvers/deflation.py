"""Deflation by the leading rows of a stored K, which strengthens another preconditioner.

Split the system into its r leading rows and the rest, [[A, Bᵀ], [B, C]]. With a Cholesky factor of
A, conjugate gradients run on the Schur complement C − B·A⁻¹·Bᵀ, which lacks the large eigenvalues.
A product by it has the arithmetic of one product by K, and nothing of size n·r is built. So r can
be far above the rank of a Woodbury preconditioner, which suits a spectrum that decays slowly.

The rows must be in random order.
"""

from typing import Any

import numpy as np

from rawa_accel._core.operator import make_tiles
from rawa_accel._core.solvers.base import RidgeSystem
from rawa_accel._core.solvers.conjugate_gradient import Directions, orthogonalize
from rawa_accel._core.solvers.cost_model import CostModel
from rawa_accel._core.solvers.direct import Cholesky, factorize_cholesky
from rawa_accel._utils.arrays import Array, HostArray, LinearMap


class Deflation:
    """Finds search directions for `system`, from the Cholesky `factor` of its leading rows.

    `precondition` approximates the system's inverse. The inverse of the Schur complement is its
    trailing block.
    """

    def __init__(self, system: RidgeSystem, factor: Cholesky, precondition: LinearMap) -> None:
        tiles, count = system.operator.get_tiles(), len(factor.tiles)
        self._system = system
        self._backend = system.backend
        self._solve_leading = factor.prepare_solve()
        self._precondition = precondition
        self._rank = count * system.operator.tile
        self._leading, self._trailing = range(count), range(count, len(tiles))
        self._leading_tiles = tiles[:count]
        self._trailing_tiles = [row[count:] for row in tiles[count:]]

    def find_directions(self, residual: Array, previous: Directions) -> Directions:
        """Return directions for `residual` (n, class_count), orthogonalized against `previous`."""
        backend, xp, dtype = self._backend, self._backend.xp, self._system.operator.dtype
        head, tail = residual[: self._rank, :], residual[self._rank :, :]
        # A step in the leading rows alone zeroes their residual. Later steps add only rounding.
        if bool(2 * xp.max(xp.abs(head)) > xp.max(xp.abs(tail))):
            trailing, product = xp.zeros_like(tail, dtype=dtype), xp.zeros_like(residual)
        else:
            trailing = xp.astype(self._precondition(residual)[self._rank :, :], dtype)
            product = self._multiply_trailing(trailing)
        leading = self._solve_leading(head - product[: self._rank, :])
        product += self._multiply_leading(leading)
        directions = xp.astype(xp.concat([leading, trailing]), xp.float64)
        product += self._system.device_ridge * directions
        directions, product = backend.compile(orthogonalize)((directions, product), previous)
        return directions, product

    def _multiply_leading(self, values: Array) -> Array:
        """Return the leading columns of K times `values`."""
        head = self._backend.multiply_symmetric(self._leading_tiles, values)
        tail = self._multiply_block(self._trailing, self._leading, values)
        return self._backend.xp.concat([head, *tail])

    def _multiply_trailing(self, values: Array) -> Array:
        """Return the trailing columns of K times `values`."""
        head = self._multiply_block(self._leading, self._trailing, values)
        tail = self._backend.multiply_symmetric(self._trailing_tiles, values)
        return self._backend.xp.concat([*head, tail])

    def _multiply_block(self, rows: range, columns: range, values: Array) -> list[Array]:
        """Return, for each of the `rows` of tiles, K's tiles in `columns` times `values`."""
        backend, operator = self._backend, self._system.operator
        blocks = zip(columns, backend.split_rows(values, operator.tile), strict=True)
        parts = {j: backend.asarray(block.T) for j, block in blocks}
        tiles = operator.get_tiles()
        # A few rows would leave threads idle, so the threads then share each row's tiles.
        map_rows: Any = backend.map if len(rows) > len(columns) else map
        return list(map_rows(lambda i: backend.multiply_tile_column(tiles, i, parts).T, rows))


def build_deflation(system: RidgeSystem, rank: int, precondition: LinearMap) -> Deflation | None:
    """Return the deflation of `rank` rows, or None if rounding makes them indefinite."""
    backend, operator = system.backend, system.operator
    corner = make_tiles(backend, rank // operator.tile, operator.copy_tile)
    factor = factorize_cholesky(backend, corner, backend.asarray(system.ridge[:rank]))
    return None if factor is None else Deflation(system, factor, precondition)


def list_ranks(system: RidgeSystem, costs: CostModel, used_columns: float) -> HostArray:
    """Return the ranks that fit in memory beside `used_columns` columns of length n.

    There are none unless K is stored, and shuffled, which a precomputed K is not.
    """
    tile, tile_count = system.operator.tile, len(system.operator.get_tiles())
    ranks = tile * np.arange(1.0, tile_count // 2 + 1 if costs.n_features > 0 else 0)
    return ranks[ranks * (ranks / 2 + 3 * tile) <= (costs.max_rank - used_columns) * costs.size]


def estimate_conditions(
    system: RidgeSystem, remainder: HostArray, factor_rank: int, ranks: HostArray
) -> HostArray:
    """Return the condition number of the Schur complement for each of `ranks`.

    `remainder` (n,) is the diagonal of K − F·Fᵀ, for a pivoted factor F of `factor_rank` columns.
    With few features, a uniform sample covers the sparse regions poorly.
    """
    unexplained = float(np.mean(remainder / system.ridge)) * (factor_rank / ranks) ** 0.25
    unevenness = 12 / system.operator.nodes.n_features**0.5
    return len(remainder) / ranks * (1 + unexplained + unevenness)


def estimate_construction(costs: CostModel, ranks: HostArray) -> HostArray:
    """Return the cost of `build_deflation` for each of `ranks`."""
    operations = ranks**3 / 3 + ranks * costs.tile_size**2
    overhead = (ranks / costs.tile_size + 2) ** 3 / 6 * costs.profile.call
    copying = 4 * costs.estimate_reading(1) * ranks**2 / 2
    return 1.1 * costs.estimate_arithmetic(1) * operations + copying + overhead


def estimate_application(costs: CostModel, ranks: HostArray) -> HostArray:
    """Return the cost that deflation adds to a product by K, for each of `ranks`."""
    counts, tile_count = ranks / costs.tile_size, costs.size / costs.tile_size
    rereading = costs.estimate_reading(0.3) * ranks * (costs.size - ranks)
    overhead = (30 + 2 * counts * (15 + tile_count)) * costs.profile.call
    return costs.estimate_application(0.7) * ranks**2 + rereading + overhead
