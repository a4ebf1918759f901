"""The matrix H = ΦᵀWΦ + λI of the normal equations, formed from some of the rows and factorized.

Computing Φ = k·L⁻ᵀ costs as much as ΦᵀWΦ itself, while kᵀWk is too ill-conditioned to factorize.
So only the leading columns, which carry the large eigenvalues, are divided by L. The result is
Ψ = Φ·Tᵀ, where T is the identity in those columns and the trailing block of L in the others, and
the matrix that is factorized is T·H·Tᵀ = ΨᵀWΨ + λ·T·Tᵀ.

That factor also gives each row's leverage, and so its leave-one-out scores without a refit.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from rawa_accel._backends.base import Backend
from rawa_accel._backends.generic import get_log_flush_threshold
from rawa_accel._core.data import TrainingSet
from rawa_accel._core.nystrom.basis import Basis, RowTile
from rawa_accel._core.operator import make_tiles
from rawa_accel._core.solvers.direct import Cholesky, factorize_cholesky
from rawa_accel._core.targets import Targets
from rawa_accel._utils.arrays import Array, HostArray, Tiles, make_slices

# Up to this rank each thread sums a Gram matrix of its own. Above it, the threads share one.
_MAX_THREAD_LOCAL_RANK = 1024
_TILES_PER_BATCH = 8


@dataclass(frozen=True)
class NormalFactor:
    """The Cholesky factor of T·H·Tᵀ."""

    factor: Cholesky
    landmark_factor: Cholesky
    """L."""
    depth: int
    """The number of leading tile columns in which Ψ equals Φ."""
    weights: HostArray
    """W, of shape (n,). It is 0 for the rows that were not sampled."""

    def solve(self, rhs: Array) -> Array:
        """Return H⁻¹·rhs in float64, for `rhs` of shape (r, m)."""
        transform = partial(multiply_triangular, self.landmark_factor, start=self.depth)
        return transform(self.factor.solve(transform(rhs)), transpose=True)


def select_depth(landmark_factor: Cholesky, roundoff: float, max_eigenvalue: float) -> int:
    """Return how many tile columns to divide by L, so that rounding leaves T·H·Tᵀ definite.

    `max_eigenvalue` bounds that of H / λ, and `roundoff` is that of the Gram matrix's entries.
    A trailing column of Ψ is at most its pivot, and λ·T·Tᵀ is at least about λ times the least.
    """
    backend, tiles = landmark_factor.backend, landmark_factor.tiles
    pivots = [backend.to_numpy(backend.xp.linalg.diagonal(row[-1])) ** 2 for row in tiles]
    for depth in range(1, len(tiles)):
        trailing = np.concatenate(pivots[depth:])
        if roundoff * max_eigenvalue * np.quantile(trailing, 0.9) ** 2 <= trailing.min():
            return depth
    return len(tiles)


def factorize_normal_matrix(
    data: TrainingSet,
    weights: HostArray,
    basis: Basis,
    landmark_factor: Cholesky,
    regularization: float,
    depth: int,
) -> NormalFactor | None:
    """Factorize H in the precision of `basis`, or return None if rounding makes it indefinite.

    `weights` (n,) replace those of `data`, and rows of weight 0 are not read. `depth` is that of
    `NormalFactor`.
    """
    backend = landmark_factor.backend
    if weights is not data.targets.weights:
        indices = np.flatnonzero(weights)
        data = data.take(indices).with_targets(weights=weights[indices])
    tiles = compute_gram_tiles(data, basis, landmark_factor, depth)
    _add_trailing_penalty(tiles, basis, landmark_factor, depth, regularization)
    leading_count = sum(row[-1].shape[0] for row in tiles[:depth])
    ridge = regularization * (np.arange(len(basis.landmarks)) < leading_count)
    factor = factorize_cholesky(backend, tiles, backend.asarray(ridge))
    return None if factor is None else NormalFactor(factor, landmark_factor, depth, weights)


def compute_gram_tiles(
    data: TrainingSet, basis: Basis, landmark_factor: Cholesky, depth: int
) -> Tiles:
    """Return the lower triangle of ΨᵀWΨ over the rows of `data`, in the tiles of L."""
    backend = landmark_factor.backend
    leading = round_tiles(backend, [row[:depth] for row in landmark_factor.tiles], basis)
    if data.is_local and len(basis.landmarks) > _MAX_THREAD_LOCAL_RANK:
        batch_size = _TILES_PER_BATCH * backend.get_tile_size(len(data))
        spans = make_slices(len(data), batch_size)
        parts = (data.take(np.arange(span.start, span.stop)).load_rows() for span in spans)
        batches = (basis.make_tiles(backend, part.rows, part.targets) for part in parts)
        return _sum_gram_tiles(backend, batches, leading)
    on_host = [[backend.to_numpy(tile) for tile in row] for row in leading]
    total = data.reduce(backend, partial(_sum_block, basis=basis, leading=on_host), _add_tiles)
    return [[backend.asarray(tile) for tile in row] for row in total]


def _sum_block(
    backend: Backend, rows: Array, targets: Targets, *, basis: Basis, leading: Tiles
) -> Tiles:
    """Return `compute_gram_tiles` of one block of rows, on the host."""
    with backend.solver_context():
        leading = [[backend.asarray(tile) for tile in row] for row in leading]
        batches = ([tile] for tile in basis.make_tiles(backend, rows, targets))
        total = _sum_gram_tiles(backend, batches, leading)
        return [[backend.to_numpy(tile) for tile in row] for row in total]


def _add_tiles(first: Tiles, second: Tiles) -> Tiles:
    return [[a + b for a, b in zip(*rows, strict=True)] for rows in zip(first, second, strict=True)]


def _compute_operands(tile: RowTile, *, leading: Tiles) -> list[Array]:
    """Return (√W·Ψ)ᵀ for `tile` in bands."""
    backend, xp = tile.backend, tile.backend.xp
    roots = xp.sqrt(tile.get_weights())
    # Tiny entries would make subnormal products, which are slow. The offset is below any rounding.
    offset = math.exp(get_log_flush_threshold(xp.finfo(roots.dtype).bits))

    def make_operand(block: Array) -> Array:
        block *= roots
        block += offset
        return backend.asarray(block.T)

    blocks = eliminate_columns(backend, compute_kernel_blocks(tile, leading), leading)
    return [make_operand(block) for block in blocks]


def _sum_gram_tiles(
    backend: Backend, batches: Iterable[Iterable[RowTile]], leading: Tiles
) -> Tiles:
    """Return ΨᵀWΨ over the `batches` of rows, given the `leading` tile columns of L."""
    xp, sizes, dtype = backend.xp, [row[0].shape[0] for row in leading], leading[0][0].dtype
    compute_operands = partial(_compute_operands, leading=leading)

    def subtract_batch(batch: Tiles, i: int, j: int) -> Array:
        tile = total[i][j]
        for operands in batch:
            tile = backend.subtract_product(tile, operands[i], operands[j])
        return tile

    total = [
        [xp.zeros((height, width), dtype=dtype, device=backend.device) for width in sizes[: i + 1]]
        for i, height in enumerate(sizes)
    ]
    for tiles in batches:
        batch = list(backend.map(compute_operands, tiles))
        total = make_tiles(backend, len(sizes), partial(subtract_batch, batch))
    return [[-tile for tile in row] for row in total]


def _add_trailing_penalty(
    tiles: Tiles, basis: Basis, landmark_factor: Cholesky, depth: int, regularization: float
) -> None:
    """Add λ·T·Tᵀ to the trailing `tiles`. There it is a Schur complement of k(Z, Z)."""
    backend, spans = landmark_factor.backend, _get_spans(tiles)
    leading = round_tiles(backend, [row[:depth] for row in landmark_factor.tiles[depth:]], basis)
    landmarks = backend.asarray(basis.landmarks)
    bands = [landmarks[span, :] for span in spans[depth:]]

    def add_penalty(i: int, j: int) -> None:
        tile = backend.compute_kernel_block(bands[i], bands[j], basis.spec)
        for left, right in zip(leading[i], leading[j], strict=True):
            tile = backend.subtract_product(tile, left, right)
        tiles[depth + i][depth + j] += regularization * tile

    make_tiles(backend, len(bands), add_penalty)


def round_tiles(backend: Backend, tiles: Tiles, basis: Basis) -> Tiles:
    """Return `tiles` in the dtype of `basis`, with tiny entries set to 0."""
    xp, dtype = backend.xp, basis.get_dtype(backend)
    threshold = math.exp(get_log_flush_threshold(xp.finfo(dtype).bits))

    def round_tile(tile: Array) -> Array:
        if tile.dtype == dtype:
            return tile
        return xp.astype(xp.where(xp.abs(tile) < threshold, 0.0, tile), dtype)

    return list(backend.map(lambda row: [round_tile(tile) for tile in row], tiles))


def _get_spans(tiles: Tiles) -> list[slice]:
    bounds = accumulate((row[0].shape[0] for row in tiles), initial=0)
    return [slice(start, stop) for start, stop in pairwise(bounds)]


def compute_kernel_blocks(tile: RowTile, factor_tiles: Tiles) -> list[Array]:
    """Return the k of `tile`, split into the same blocks of columns as `factor_tiles`."""
    return [tile.compute_kernel(span) for span in _get_spans(factor_tiles)]


def eliminate_columns(
    backend: Backend, blocks: list[Array], factor_tiles: Tiles, start: int = 0
) -> list[Array]:
    """Run the steps of blocks·factor⁻ᵀ for the tile columns of `factor_tiles` from `start` on.

    `blocks` holds some rows, split into blocks of columns, and is consumed. If `factor_tiles` lacks
    the factor's trailing columns, the division is partial.
    """
    for j in range(start, len(factor_tiles[-1])):
        blocks[j] = backend.divide_tile(blocks[j], factor_tiles[j][j])
        for i in range(j + 1, len(blocks)):
            blocks[i] = backend.subtract_product(blocks[i], blocks[j], factor_tiles[i][j])
    return blocks


def multiply_triangular(
    factor: Cholesky, values: Array, *, start: int = 0, transpose: bool = False
) -> Array:
    """Return T·values or Tᵀ·values, for float64 `values` of shape (r, m).

    T is the identity in the first `start` tile columns, and the trailing block of `factor` beyond.
    """
    backend, xp, tiles = factor.backend, factor.backend.xp, factor.tiles
    parts = backend.split_rows(values, tiles[0][0].shape[0])

    def multiply_band(i: int) -> Array:
        diagonal = tiles[i][i]
        if transpose:
            below = range(i + 1, len(tiles))
            terms = (backend.multiply_transposed(tiles[j][i], parts[j]) for j in below)
            return sum(terms, backend.multiply_transposed(diagonal, parts[i]))
        return sum((tiles[i][j] @ parts[j] for j in range(start, i)), diagonal @ parts[i])

    return xp.concat([*parts[:start], *backend.map(multiply_band, range(start, len(tiles)))])


@dataclass(frozen=True)
class LeaveOneOutScorer:
    """The state of a finished landmark fit."""

    basis: Basis
    normal_factor: NormalFactor
    regularization: float
    label_share: float
    """The share of each label that the walk left on its own row."""
    vectors: Array
    """Coordinates in Φ, of shape (r, 2m + 1): the scores, the moved labels and the degrees."""

    def compute_scores(self, part: TrainingSet, indices: HostArray) -> HostArray:
        """Return the scores (len(indices), m) of the training rows at `indices`, held by `part`."""
        terms = self._compute_row_terms(part)
        scores, received = np.split(terms[:, :-3], 2, axis=1)
        degrees, self_loops, variances = terms[:, -3:].T[:, :, None]
        labels, weights = part.targets.encode_labels(), part.targets.weights[:, None]

        # The odds h / (1 − h) of the leverage h, from the normal matrix without the row.
        sampled_weights, ridge = self.normal_factor.weights[indices, None], self.regularization
        min_complement = ridge / (ridge + sampled_weights * self_loops)
        odds = weights * variances / np.maximum(1 - sampled_weights * variances, min_complement)
        # The part of a row's label that moved to other rows must be removed too.
        sent = labels * (1 - self.label_share) * weights / np.maximum(degrees, weights)
        scores = scores - sent * (self_loops - ridge * variances)
        return scores + odds * (scores - self.label_share * labels - received + sent * self_loops)

    def _compute_row_terms(self, part: TrainingSet) -> HostArray:
        """Return [φ·vectors, ‖φ‖², φ·H⁻¹·φᵀ] for each row φ of the features of `part`."""
        normal = self.normal_factor
        backend = normal.factor.backend
        compute_terms = partial(
            self._compute_tile_terms,
            round_tiles(backend, normal.landmark_factor.tiles, self.basis),
            round_tiles(backend, normal.factor.tiles, self.basis),
        )
        tiles = self.basis.make_tiles(backend, part.rows, part.targets)
        return np.concatenate(list(backend.map(compute_terms, tiles)), dtype=np.float64)

    def _compute_tile_terms(
        self, landmark_tiles: Tiles, normal_tiles: Tiles, tile: RowTile
    ) -> HostArray:
        backend, xp, depth = tile.backend, tile.backend.xp, self.normal_factor.depth
        blocks = compute_kernel_blocks(tile, landmark_tiles)
        blocks = eliminate_columns(backend, blocks, [row[:depth] for row in landmark_tiles])
        copies = [xp.asarray(block, copy=True) for block in blocks]
        whitened = xp.concat(eliminate_columns(backend, copies, normal_tiles), axis=1)
        features = xp.concat(eliminate_columns(backend, blocks, landmark_tiles, depth), axis=1)
        products = features @ xp.astype(self.vectors, features.dtype)
        norms = [xp.vecdot(each, each)[:, None] for each in (features, whitened)]
        return backend.to_numpy(xp.concat([products, *norms], axis=1))[: len(tile.targets)]
