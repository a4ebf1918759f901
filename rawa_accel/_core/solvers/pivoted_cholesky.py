"""Randomly pivoted Cholesky: K ≈ F·Fᵀ, from columns sampled where the approximation is worst.

It gives conjugate gradients their preconditioner, and the Nyström model its landmarks.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from scipy.linalg.lapack import dpstrf

from rawa_accel._backends.base import Backend
from rawa_accel._core.operator import KernelOperator
from rawa_accel._core.solvers.direct import Cholesky
from rawa_accel._utils.arrays import Array, HostArray, Tiles, make_slices

# By the bits of the dtype, relative to K's diagonal. A smaller pivot is mostly rounding error.
_MIN_PIVOT = {32: 3e-5, 64: 1e-11}
# Nodes that are sampled together may be neighbours. Spare candidates replace the redundant ones.
_OVERSAMPLING = 1.25
# The cost of copying one entry of F, in the operations of a matrix product.
_COPY_COST = 100


class PivotedCholesky:
    """The factor F of the kernel `operator` (n, n), grown by one block of columns at a time.

    Pivots are sampled by `rng`, in proportion to `importance` (n,) times `residual`.
    """

    def __init__(
        self, operator: KernelOperator, importance: HostArray, rng: np.random.Generator
    ) -> None:
        self.operator = operator
        self.backend = operator.backend
        self.importance = importance
        self.rng = rng
        self.pivots = np.empty(0, np.int64)
        self.columns: Tiles = [[] for _ in operator.bands]
        """`columns[i][j]` holds band i of the rows of F, in its block j of columns."""
        self._diagonal = operator.nodes.get_diagonal()
        self.residual = np.maximum(self._diagonal, 0)
        """The diagonal of K − F·Fᵀ, and 0 for the nodes that `restrict` has dropped."""
        bits = self.backend.xp.finfo(operator.dtype).bits
        self._min_pivot = _MIN_PIVOT[bits] * self.residual.max()
        self._active = np.arange(len(self.residual))
        """The nodes that have a row in `columns`, in increasing order."""
        self._bands = operator.bands
        self._pivot_blocks: list[Any] = []
        self._pivot_rows: Tiles = []
        """The rows of F at the pivots, which form a lower-triangular matrix."""

    def grow(self, count: int, candidates: HostArray | None = None) -> bool:
        """Add up to `count` columns, pivoting among `candidates` or else among sampled nodes.

        Returns False if no node is left whose residual exceeds the rounding error.
        """
        if candidates is None:
            candidates = self.sample_nodes(int(count * _OVERSAMPLING), self.residual)
        if not len(candidates):
            return False
        rows = self._get_rows(candidates)
        kept, triangle = self._select_pivots(candidates, rows, count)
        if not len(kept):
            return bool((self.residual > self._min_pivot).any())
        backend, indices = self.backend, self.backend.asarray(kept)
        rows = [backend.xp.take(tile, indices, axis=0) for tile in rows]
        self._pivot_rows.append([*rows, backend.asarray(triangle, self.operator.dtype)])
        self._pivot_blocks.append(self._select_nodes(candidates[kept]))
        self.pivots = np.append(self.pivots, candidates[kept])
        self._append_columns()
        return True

    def sample_nodes(self, count: int, priorities: HostArray) -> HostArray:
        """Sample up to `count` distinct nodes with a residual, by importance times `priorities`."""
        eligible = np.flatnonzero(self.residual > self._min_pivot)
        rates = (priorities * self.importance)[eligible]
        keys = self.rng.exponential(size=len(eligible)) / rates
        return (
            eligible if len(eligible) <= count else eligible[np.argpartition(keys, count)[:count]]
        )

    def restrict(self, indices: HostArray) -> None:
        """Drop every row of F but those of the nodes at `indices`, which increase."""
        spans = make_slices(len(indices), self.operator.tile)
        rows = self._gather_rows(indices)
        self.columns = [[tile[span, :] for tile in rows] for span in spans]
        self._bands = [self._select_nodes(indices[span]) for span in spans]
        self.residual[np.setdiff1d(self._active, indices)] = 0
        self._active = indices

    def take_bands(self) -> list[Array]:
        """Consume `columns`, and return each band of the rows of F as one array, if F has any."""

        def join_tiles(tiles: list[Array]) -> Array:
            band = self.backend.xp.concat(tiles, axis=1)
            tiles.clear()
            return band

        return list(self.backend.map(join_tiles, self.columns)) if len(self.pivots) else []

    def get_pivot_factor(self) -> Cholesky:
        """Return the Cholesky factor of K between the pivots, with zeros above its diagonal."""
        backend, xp, rank = self.backend, self.backend.xp, len(self.pivots)
        spans = make_slices(rank, backend.get_tile_size(rank))
        starts = np.cumsum([0] + [row[-1].shape[0] for row in self._pivot_rows]).tolist()

        def build_band(i: int) -> list[Array]:
            top, bottom, parts = spans[i].start, spans[i].stop, []
            for row, (start, stop) in zip(self._pivot_rows, pairwise(starts), strict=True):
                if start < bottom and stop > top:
                    tiles = [
                        tile[max(0, top - start) : min(bottom - start, tile.shape[0]), :]
                        for tile in row
                    ]
                    shape = tiles[0].shape[0], max(0, bottom - stop)
                    zeros = xp.zeros(shape, dtype=self.operator.dtype, device=backend.device)
                    parts.append(xp.concat([*tiles, zeros], axis=1)[:, :bottom])
            return [xp.concat([part[:, span] for part in parts]) for span in spans[: i + 1]]

        return Cholesky(backend, list(backend.map(build_band, range(len(spans)))))

    def _select_nodes(self, indices: HostArray) -> Any:
        return self.operator.nodes.select(self.backend, indices, self.operator.dtype)

    def _get_rows(self, indices: HostArray) -> list[Array]:
        """Return the rows of F at `indices`, by block: copied, or recomputed if that is cheaper."""
        if len(indices) * len(self.pivots) > _COPY_COST * len(self._active):
            return self._gather_rows(indices)
        return self._extend_rows(self._select_nodes(indices), [])

    def _gather_rows(self, indices: HostArray) -> list[Array]:
        backend, xp = self.backend, self.backend.xp
        offsets = backend.asarray(np.searchsorted(self._active, indices))
        blocks = zip(*self.columns, strict=True)
        return list(backend.map(lambda bands: xp.take(xp.concat(bands), offsets, axis=0), blocks))

    def _extend_rows(self, nodes: Any, tiles: list[Array]) -> list[Array]:
        """Append to `tiles` the blocks of F that the rows of `nodes` still lack."""
        backend, start = self.backend, len(tiles)
        for pivots, row in zip(self._pivot_blocks[start:], self._pivot_rows[start:], strict=True):
            tile = self.operator.nodes.compute_block(backend, nodes, pivots)
            for left, right in zip(tiles, row[:-1], strict=True):
                tile = backend.subtract_product(tile, left, right)
            tiles.append(backend.divide_tile(tile, row[-1]))
        return tiles

    def _select_pivots(
        self, candidates: HostArray, rows: list[Array], count: int
    ) -> tuple[HostArray, HostArray]:
        """Return the offsets of up to `count` `candidates`, and the factor of their residual block.

        `rows` holds the candidates' rows of F. Redundant candidates lose their residual.
        """
        backend, nodes = self.backend, self._select_nodes(candidates)
        block = self.operator.nodes.compute_block(backend, nodes, nodes)
        # With an exact diagonal, ties between pivots are not decided by rounding errors.
        diagonal = backend.asarray(self._diagonal[candidates], block.dtype)
        block = backend.compile(_set_diagonal)(block, diagonal, backend=backend)
        for tile in rows:
            block = backend.subtract_product(block, tile, tile)
        # Greedy pivoting among so few is quick on the host, and orders them stably.
        factor, order, rank, _ = dpstrf(backend.to_numpy(block), tol=self._min_pivot, lower=1)
        rank = min(rank, count) if factor[0, 0] ** 2 > self._min_pivot else 0
        order = order.astype(np.int64) - 1
        if rank < count:
            self.residual[candidates[order[rank:]]] = 0
        return order[:rank], np.tril(factor[:rank, :rank])

    def _append_columns(self) -> None:
        """Compute the newest block of F, and update the residual."""
        backend = self.backend
        bands = zip(self._bands, self.columns, strict=True)
        tiles = list(backend.map(lambda band: self._extend_rows(*band)[-1], bands))
        explained = backend.compile(_compute_squared_norms)(tiles, backend=backend)
        residual = self.residual.copy()  # A caller may compare it with the previous one.
        residual[self._active] = np.maximum(residual[self._active] - backend.to_numpy(explained), 0)
        residual[self.pivots] = 0
        self.residual = residual


def _compute_squared_norms(bands: list[Array], *, backend: Backend) -> Array:
    xp = backend.xp
    return xp.concat(list(backend.map(lambda band: xp.sum(band * band, axis=1), bands)))


def _set_diagonal(block: Array, diagonal: Array, *, backend: Backend) -> Array:
    return backend.add_to_diagonal(block, diagonal - backend.xp.linalg.diagonal(block))
