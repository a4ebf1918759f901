"""Recursive block elimination, so that folds share the factorisation of their common rows.

Eliminating the rows t from A = K + λ/w leaves the Schur complement on the other rows e. A
right-hand side that is Y on t and 0 on e becomes −K_et·A_tt⁻¹·Y, which is minus the scores of e. So
the rows that half of the folds all train on are eliminated once for that half, which is then halved
again. Any number of disjoint folds costs under three factorisations of all the rows.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rawa_accel._backends.base import Backend
from rawa_accel._core.operator import make_tiles
from rawa_accel._core.solvers.direct import factorize_cholesky
from rawa_accel._search.folds import Fold
from rawa_accel._utils.arrays import Array, HostArray, Tiles, make_slices

_MIN_RHS_BAND_ROWS = 512


class EliminationNode(NamedTuple):
    """A node of the elimination tree. Its indices refer to its parent's remaining rows and folds.

    Attributes
    ----------
    folds : slice
    eliminated : list of index arrays, one for each tile
        The rows that all these folds train on.
    remaining : list of index arrays, one for each tile
        The other rows that they need. For a leaf, these are its one fold's test rows.
    weights : array
        Those of the `eliminated` rows.
    children : list of EliminationNode
    """

    folds: slice
    eliminated: list[Array]
    remaining: list[Array]
    weights: Array
    children: list["EliminationNode"]


def build_elimination_tree(
    backend: Backend, folds: Sequence[Fold], weights: HostArray
) -> list[EliminationNode]:
    """Return the roots of the elimination tree, which serves every kernel and λ."""
    is_trained = np.stack([fold.row_weights > 0 for fold in folds])
    is_needed = is_trained.copy()
    for index, fold in enumerate(folds):
        is_needed[index, fold.test_indices] = True
    tile_size = backend.get_tile_size(len(weights))

    def split_into_tiles(indices: HostArray) -> list[Array]:
        n_tiles = max(1, round(len(indices) / tile_size))
        tiles = make_slices(len(indices), max(1, math.ceil(len(indices) / n_tiles)))
        return [backend.asarray(indices[tile]) for tile in tiles]

    def bisect(start: int, stop: int, rows: HostArray, offset: int) -> list[EliminationNode]:
        middle = (start + stop) // 2
        return build(start, middle, rows, offset) + build(middle, stop, rows, offset)

    def build(start: int, stop: int, rows: HostArray, offset: int) -> list[EliminationNode]:
        """Return the nodes of folds[start:stop]. The parent has `rows`, and starts at `offset`."""
        is_common = is_trained[start:stop, rows].all(axis=0)
        children = []
        if stop - start == 1:
            remaining = np.searchsorted(rows, folds[start].test_indices)
        elif is_common.any():
            remaining = np.flatnonzero(is_needed[start:stop, rows].any(axis=0) & ~is_common)
            children = bisect(start, stop, rows[remaining], start)
        else:
            return bisect(start, stop, rows, offset)
        node = EliminationNode(
            folds=slice(start - offset, stop - offset),
            eliminated=split_into_tiles(np.flatnonzero(is_common)),
            remaining=split_into_tiles(remaining),
            weights=backend.asarray(weights[rows[is_common]]),
            children=children,
        )
        return [node]

    return build(0, len(folds), np.arange(len(weights)), 0)


def eliminate(
    backend: Backend,
    nodes: list[EliminationNode],
    matrix: Array,
    regularization: float,
    rhs: Array,
    query_scores: Array,
) -> Iterator[Array]:
    """Yield each fold's scores, of shape (n_test_rows + n_queries, n_columns).

    Parameters
    ----------
    backend : Backend
    nodes : list of EliminationNode
    matrix : array of shape (n_rows, n_rows)
        K, or its Schur complement, without the ridge.
    regularization : float
    rhs : array of shape (n_folds, n_columns + n_queries, n_rows)
        The columns of Y, and then the kernel values of any extra queries. Both are 0 where a fold
        does not train.
    query_scores : array of shape (n_folds, n_queries, n_columns)
        What the rows eliminated so far contribute to the extra queries' scores.

    Raises
    ------
    numpy.linalg.LinAlgError
        If rounding leaves a block that is not positive definite.
    """
    for node in nodes:
        factor = _factorize_eliminated(backend, node, matrix, regularization)
        result, child_rhs, child_scores = backend.compile(_eliminate_block)(
            factor,
            matrix,
            node.eliminated,
            node.remaining,
            rhs[node.folds, ...],
            query_scores[node.folds, ...],
            backend=backend,
            is_leaf=not node.children,
        )
        del factor
        if node.children:
            yield from eliminate(
                backend, node.children, result, regularization, child_rhs, child_scores
            )
        else:
            yield result


def _factorize_eliminated(
    backend: Backend, node: EliminationNode, matrix: Array, regularization: float
) -> Tiles:
    """Return the Cholesky factor L of the block of `matrix` + λ/w that `node` eliminates."""
    if not node.eliminated:
        return []
    tiles = backend.compile(_take_lower_tiles)(matrix, node.eliminated, backend=backend)
    cholesky = factorize_cholesky(backend, tiles, regularization / node.weights)
    if cholesky is None:
        raise np.linalg.LinAlgError
    return cholesky.tiles


def _take_lower_tiles(matrix: Array, indices: list[Array], *, backend: Backend) -> Tiles:
    def take_row(i: int) -> list[Array]:
        band = backend.xp.take(matrix, indices[i], axis=0)
        return [backend.xp.take(band, columns, axis=1) for columns in indices[: i + 1]]

    return list(backend.map(take_row, range(len(indices))))


def _eliminate_block(
    factor: Tiles,
    matrix: Array,
    eliminated: list[Array],
    remaining: list[Array],
    rhs: Array,
    query_scores: Array,
    *,
    backend: Backend,
    is_leaf: bool,
) -> tuple[Array, Array, Array]:
    """Return the Schur complement (for a leaf, the scores), and the new `rhs` and `query_scores`.

    The right-hand sides are treated as further rows of `matrix`, in bands after the `remaining`.
    """
    xp, n_tiles, n_columns = backend.xp, len(remaining), query_scores.shape[2]
    rhs_rows = xp.reshape(rhs, (-1, rhs.shape[2]))
    band_rows = max(backend.get_tile_size(rhs_rows.shape[0]), _MIN_RHS_BAND_ROWS)
    rhs_bands = backend.split_rows(rhs_rows, band_rows)

    def solve_band(i: int) -> tuple[Array, list[Array]]:
        """Return band i, and the tiles of its eliminated columns times L⁻ᵀ."""
        band = xp.take(matrix, remaining[i], axis=0) if i < n_tiles else rhs_bands[i - n_tiles]
        tiles: list[Array] = []
        for columns, row in zip(eliminated, factor, strict=True):
            tile = _subtract_products(backend, xp.take(band, columns, axis=1), tiles, row[:-1])
            tiles.append(backend.divide_tile(tile, row[-1]))
        return band, tiles

    bands, solved = zip(*backend.map(solve_band, range(n_tiles + len(rhs_bands))), strict=True)

    def update_tile(i: int, j: int) -> Array:
        tile = xp.take(bands[i], remaining[j], axis=1)
        tile = _subtract_products(backend, tile, solved[i], solved[j])
        return _mirror_lower_triangle(backend, tile) if i == j else tile

    def update_band(i: int) -> Array:
        return xp.concat([update_tile(i, j) for j in range(n_tiles)], axis=1)

    if query_scores.shape[1]:
        for tiles in zip(*solved[n_tiles:], strict=True):
            block = xp.reshape(xp.concat(tiles), (*rhs.shape[:2], -1))
            labels = xp.matrix_transpose(block[:, :n_columns, :])
            query_scores = query_scores + block[:, n_columns:, :] @ labels
    rhs_rows = xp.concat(list(backend.map(update_band, range(n_tiles, len(bands)))))
    rhs = xp.reshape(rhs_rows, (*rhs.shape[:2], -1))
    if is_leaf:
        return xp.concat([-rhs[0, :n_columns, :].T, query_scores[0, ...]]), rhs, query_scores
    return backend.assemble_matrix(make_tiles(backend, n_tiles, update_tile)), rhs, query_scores


def _subtract_products(
    backend: Backend, tile: Array, left: Sequence[Array], right: Sequence[Array]
) -> Array:
    """Return tile − Σₖ left[k]·right[k]ᵀ. If `left is right`, only its lower triangle is valid."""
    for a, b in zip(left, right, strict=True):
        tile = backend.subtract_product(tile, a, b)
    return tile


def _mirror_lower_triangle(backend: Backend, tile: Array) -> Array:
    indices = backend.xp.arange(tile.shape[0], device=backend.device)
    return backend.xp.where(indices[:, None] >= indices, tile, tile.T)
