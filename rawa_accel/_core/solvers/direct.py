"""The direct solvers: a blocked Cholesky factorization, and the pseudo-inverse.

The first works in place on lower-triangular tiles. The second suits a singular or indefinite K.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from rawa_accel._backends.base import Backend
from rawa_accel._core.operator import PrecomputedKernel, make_tiles
from rawa_accel._core.precision import EPSILON, is_singular
from rawa_accel._core.solvers.base import RidgeSystem, Solution, apply_inverse
from rawa_accel._core.solvers.cost_model import CostModel
from rawa_accel._utils.arrays import Array, HostArray, LinearMap, Tiles
from rawa_accel._utils.progress import track_progress

# A task is worth a thread only if it holds this many multiplications.
_MIN_TASK_PRODUCTS = 2**24

# The documented tolerance holds from this ridge on.
_MIN_DOCUMENTED_RIDGE = 1e-6
_COST_IN_FACTORIZATIONS = 10


class CholeskySolver:
    """The direct solver of a positive definite system. It overwrites the stored K."""

    name = "cholesky"

    def __init__(self, costs: CostModel) -> None:
        self._costs = costs

    def estimate_cost(self) -> float:
        costs = self._costs
        return costs.estimate_factorization() + costs.estimate_application(costs.size**2)

    def get_required_bytes(self) -> float:
        return self._costs.kernel_bytes

    def solve(self, system: RidgeSystem, rhs: Array, max_cost: float) -> Solution | None:
        operator, nodes = system.operator, system.operator.nodes
        diagonal = nodes.get_diagonal() if isinstance(nodes, PrecomputedKernel) else None
        inverse = invert_by_cholesky(
            system.backend, operator.take_tiles(), system.ridge, diagonal, operator.verbose
        )
        return None if inverse is None else apply_inverse(inverse, rhs)


class Cholesky:
    """The factor L (n, n) of a matrix L·Lᵀ, as the `tiles` of its lower triangle."""

    def __init__(self, backend: Backend, tiles: Tiles) -> None:
        self.backend = backend
        self.tiles = tiles

    def solve(self, rhs: Array) -> Array:
        """Return (L·Lᵀ)⁻¹·rhs in float64, for `rhs` (n, m)."""
        return self.substitute(self.substitute(rhs, transpose=False), transpose=True)

    def substitute(self, rhs: Array, transpose: bool) -> Array:
        """Return L⁻¹·rhs, or L⁻ᵀ·rhs if `transpose`, in float64, for `rhs` (n, m)."""
        backend, xp, tiles = self.backend, self.backend.xp, self.tiles
        rhs = xp.astype(rhs, tiles[0][0].dtype, copy=False)
        parts = backend.split_rows(rhs, tiles[0][0].shape[0])

        def eliminate(solved: int, others: Sequence[int]) -> None:
            for other in others:
                if transpose:
                    parts[other] = parts[other] - backend.multiply_transposed(
                        tiles[solved][other], parts[solved]
                    )
                else:
                    parts[other] = parts[other] - tiles[other][solved] @ parts[solved]

        order = range(len(tiles))[:: -1 if transpose else 1]
        group = max(1, _MIN_TASK_PRODUCTS // (tiles[0][0].shape[0] ** 2 * rhs.shape[1]))
        for done, i in enumerate(order, start=1):
            parts[i] = backend.solve_triangular(tiles[i][i], parts[i], transpose)
            groups = [order[start : start + group] for start in range(done, len(order), group)]
            list(backend.map(partial(eliminate, i), groups))
        return xp.astype(xp.concat(parts), xp.float64, copy=False)

    def prepare_solve(self) -> LinearMap:
        """Return a faster `solve` for many calls with few columns, in the dtype of L.

        It multiplies by the inverses of the diagonal tiles, so it rounds more.
        """
        backend, xp, tiles = self.backend, self.backend.xp, self.tiles
        dtype, indices = tiles[0][0].dtype, range(len(tiles))
        uppers = list(backend.map(lambda row: backend.invert_triangular(row[-1]), tiles))
        forward = [backend.asarray(upper) for upper in uppers]
        backward = [backend.asarray(upper.T) for upper in uppers]

        def substitute(rhs: dict[int, Array], order: range, inverses: list[Array]) -> Any:
            parts: dict[int, Array] = {}
            for i in order:
                part = rhs[i] - backend.multiply_tile_column(tiles, i, parts) if parts else rhs[i]
                part = backend.multiply_tile_column(
                    [[inverses[i]]], 0, {0: backend.asarray(part, dtype)}
                )
                parts[i] = backend.asarray(part, dtype)
            return parts

        def solve(rhs: Array) -> Array:
            parts = dict(enumerate(backend.split_rows(rhs, tiles[0][0].shape[0])))
            parts = substitute({i: part.T for i, part in parts.items()}, indices, forward)
            parts = substitute(parts, indices[::-1], backward)
            return xp.concat([parts[i].T for i in indices])

        return solve

    def compute_inverse(self) -> Array:
        """Return (L·Lᵀ)⁻¹ in float64, as U·Uᵀ for U = L⁻ᵀ."""
        backend, xp, tiles, count = self.backend, self.backend.xp, self.tiles, len(self.tiles)

        def compute_upper_row(j: int) -> dict[int, Array]:
            row = {j: backend.invert_triangular(tiles[j][j])}
            for i in range(j + 1, count):
                tile = -row[j] @ tiles[i][j].T
                for k in range(j + 1, i):
                    tile = backend.subtract_product(tile, row[k], tiles[i][k])
                row[i] = backend.divide_tile(tile, tiles[i][i])
            return row

        def compute_tile(i: int, j: int) -> Array:
            tile = upper[i][i] @ upper[j][i].T
            for k in range(i + 1, count):
                tile += upper[i][k] @ upper[j][k].T
            return xp.astype(tile, xp.float64, copy=False)

        upper = list(backend.map(compute_upper_row, range(count)))
        lower = make_tiles(backend, count, compute_tile)
        upper.clear()
        return backend.assemble_matrix(lower)

    def get_min_pivot(self) -> float:
        """Return the square of the smallest diagonal entry of L."""
        xp = self.backend.xp
        return min(float(xp.min(xp.linalg.diagonal(row[-1]))) for row in self.tiles) ** 2


def factorize_cholesky(
    backend: Backend, tiles: Tiles, ridge: Array, verbose: bool = False
) -> Cholesky | None:
    """Factorize tiles + diag(ridge), or return None if that is not positive definite.

    Consumes `tiles`, the lower triangle of a matrix (n, n). `ridge` (n,) is on the device.
    """
    ridge = backend.xp.astype(ridge, tiles[0][0].dtype)
    ridges = backend.split_rows(ridge, tiles[0][0].shape[0])

    def divide_tile(column: int, i: int) -> None:
        tiles[i][column] = backend.divide_tile(tiles[i][column], tiles[column][column])

    def update_tile(column: int, position: tuple[int, int]) -> None:
        i, j = position
        tiles[i][j] = backend.subtract_product(tiles[i][j], tiles[i][column], tiles[j][column])
        if i == column + 1:  # Factorized now, the next pivot tile overlaps the other updates.
            tiles[i][i] = backend.factor_tile(tiles[i][i], ridges[i])

    tiles[0][0] = backend.factor_tile(tiles[0][0], ridges[0])
    for column in track_progress(range(len(tiles)), "Factorising", verbose):
        if tiles[column][column] is None:
            return None
        below = range(column + 1, len(tiles))
        list(backend.map(partial(divide_tile, column), below))
        trailing = [(i, j) for i in below for j in range(column + 1, i + 1)]
        list(backend.map(partial(update_tile, column), trailing))
    return Cholesky(backend, tiles)


def invert_by_cholesky(
    backend: Backend,
    tiles: Tiles,
    ridge: HostArray,
    diagonal: HostArray | None,
    verbose: bool = False,
) -> LinearMap | None:
    """Return the multiplication by (K + diag(ridge))⁻¹, or None if that is not safely definite.

    Consumes `tiles`, the lower triangle of K. `diagonal` is that of a precomputed K, or None.
    """
    factor = factorize_cholesky(backend, tiles, backend.asarray(ridge), verbose)
    if factor is None:
        return None
    # An indefinite K can leave K + λI positive definite, yet singular to working precision.
    if diagonal is not None:
        norm = float(np.abs(diagonal).max() + ridge.min())
        if is_singular(factor.get_min_pivot(), len(ridge), norm):
            return None
    return factor.solve


def copy_lower_tiles(backend: Backend, matrix: Array) -> Tiles:
    """Return a copy of the lower triangle of the device array `matrix` (n, n)."""
    tile = backend.get_tile_size(matrix.shape[0])
    return backend.compile(_copy_lower_tiles)(matrix, backend=backend, tile=tile)


def _copy_lower_tiles(matrix: Array, *, backend: Backend, tile: int) -> Tiles:
    bands = [backend.split_rows(band.T, tile) for band in backend.split_rows(matrix, tile)]
    return [
        [backend.asarray(backend.xp.asarray(each.T, copy=True)) for each in band[: i + 1]]
        for i, band in enumerate(bands)
    ]


class EighSolver:
    """The direct solver by eigendecomposition, in float64. It never fails."""

    name = "eigh"

    def __init__(self, costs: CostModel) -> None:
        self._costs = costs

    def estimate_cost(self) -> float:
        return _COST_IN_FACTORIZATIONS * self._costs.estimate_factorization()

    def get_required_bytes(self) -> float:
        return self._costs.backend.get_eigh_bytes(self._costs.size)

    def solve(self, system: RidgeSystem, rhs: Array, max_cost: float) -> Solution:
        tiles, regularization = system.operator.take_tiles(), system.config.regularization
        inverse = invert_by_eigh(system.backend, tiles, system.weights, regularization)
        return apply_inverse(inverse, rhs)


class PseudoInverse:
    """(matrix + λI)⁺ of a symmetric float64 `matrix` (n, n), which it consumes."""

    def __init__(self, backend: Backend, matrix: Array, regularization: float) -> None:
        xp = backend.xp
        self._backend = backend
        eigenvalues, self._eigenvectors = backend.eigh(matrix)
        eigenvalues = eigenvalues + regularization
        is_kept = xp.abs(eigenvalues) > len(self) * EPSILON * xp.max(xp.abs(eigenvalues))
        self._reciprocals = xp.where(is_kept, 1 / xp.where(is_kept, eigenvalues, 1.0), 0.0)

    def __len__(self) -> int:
        return self._eigenvectors.shape[0]

    def solve(self, rhs: Array) -> Array:
        """Multiply `rhs` (n, m) by the pseudo-inverse."""
        projections = self._backend.multiply_transposed(self._eigenvectors, rhs)
        return self._eigenvectors @ (self._reciprocals[:, None] * projections)

    def compute_inverse(self) -> Array:
        """Return the pseudo-inverse as a matrix (n, n)."""
        return (self._eigenvectors * self._reciprocals) @ self._eigenvectors.T


def invert_by_eigh(
    backend: Backend, tiles: Tiles, weights: HostArray, regularization: float
) -> LinearMap:
    """Return the multiplication by (K + λ/w)⁺. Consumes `tiles`, the lower triangle of K."""
    root_weights = backend.asarray(np.sqrt(weights)[:, None])
    matrix = backend.assemble_matrix(tiles)
    tiles.clear()
    matrix *= root_weights
    matrix *= root_weights.T
    inverse = PseudoInverse(backend, matrix, regularization)
    return lambda rhs: root_weights * inverse.solve(root_weights * rhs)


def needs_pseudo_inverse(
    regularization: float, weights: HostArray, diagonal: HostArray | None
) -> bool:
    """Return whether K + λ/w may be singular. `diagonal` is that of a precomputed K, or None."""
    if diagonal is not None:
        # The trace bounds the norm of a semi-definite K; an indefinite one fails to factorize.
        return is_singular(regularization, len(weights), float(weights @ np.abs(diagonal)))
    # For a large K, the trace is too loose a bound to justify giving up the faster solvers.
    is_tiny = regularization < _MIN_DOCUMENTED_RIDGE * weights.min()
    return is_tiny and is_singular(regularization, len(weights), weights.sum())
