"""Held-out scores at several λ: for many folds together, or for one split alone.

`solve_folds_together` shares K, the walk and the factorisation, but needs folds that agree on the
rows' weights, and a well-conditioned system. `solve_split` serves any split, K and λ.

Every kernel matrix comes from one distance matrix. A search checks no residual, so its rules for
float32 are error bounds.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.spatial.distance import pdist, squareform

from rawa_accel._backends.base import Backend, KernelSpec
from rawa_accel._backends.generic import compute_flushed_exp, get_log_flush_threshold
from rawa_accel._core.kernel import Kernel, check_max_norm, compute_max_norm
from rawa_accel._core.operator import KernelOperator, KernelPoints
from rawa_accel._core.precision import has_true_float32
from rawa_accel._core.propagation import NonPositiveDegreeError
from rawa_accel._core.solvers.direct import (
    copy_lower_tiles,
    invert_by_cholesky,
    invert_by_eigh,
    needs_pseudo_inverse,
)
from rawa_accel._core.splits import Split
from rawa_accel._search.folds import Fold
from rawa_accel._search.propagation import Walks, WalkScores, propagate_all
from rawa_accel._search.schur_complement import EliminationNode, build_elimination_tree, eliminate
from rawa_accel._utils.arrays import Array, HostArray, Tiles
from rawa_accel._utils.memory import require_memory

# No two points within this norm are far enough apart for exp(−distance) to be flushed to 0.
_SCALED_MAX_NORM = 128.0
# In kernel widths. A distance errs by about eps times the unit that it is measured in.
_MAX_DISTANCE_UNIT = 100.0
_FLOAT64_EPSILON = float(np.finfo(np.float64).eps)
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
_SCORE_TOLERANCE = 3e-4
# Up to this many rows, float32 saves almost no time.
_MAX_FLOAT64_ROWS = 1024
_MAX_FLOAT32_STEPS = 100
# The square of a larger ridge, or of a larger ratio of weights, could overflow float32.
_MAX_FLOAT32_MAGNITUDE = 1e6


def compute_distances(backend: Backend, rows: HostArray, max_inverse_width: float) -> Array:
    """Return ‖x − z‖ for all pairs of `rows`, accurately enough for the narrowest kernel.

    The distances are the logarithm of the backend's exponential kernel, which is fast, and exact
    near 0. That resolves only a fraction of the largest distance, so with distant outliers the
    squared differences are summed instead.
    """
    xp = backend.xp
    points = np.subtract(rows, rows[0], dtype=np.float64)
    points -= points.mean(axis=0)
    max_entry = float(np.abs(points).max()) or 1.0
    points /= max_entry
    relative_unit = (compute_max_norm(points) or 1.0) / _SCALED_MAX_NORM
    unit = relative_unit * max_entry
    if unit * max_inverse_width > _MAX_DISTANCE_UNIT:
        check_max_norm(_SCALED_MAX_NORM * unit * max_inverse_width)
        exponent = np.frexp(max_inverse_width)[1]
        distances = squareform(pdist(np.ldexp(rows.astype(np.float64), exponent)))
        return backend.asarray(np.ldexp(distances, -exponent))
    nodes = KernelPoints(
        backend.asarray(points / relative_unit), KernelSpec(root=True, direct=True)
    )
    tiles = KernelOperator(backend, nodes, xp.float64).take_tiles()
    for row in tiles:
        row[:] = backend.map(lambda tile: xp.log(tile) * -unit, row)
    return backend.assemble_matrix(tiles)


class KernelMatrix(NamedTuple):
    """K over all rows of a search. `source` holds distances or, if `kernel` is None, K itself."""

    backend: Backend
    source: Array
    kernel: Kernel | None

    def take_source(self, rows: HostArray, columns: HostArray) -> Array:
        """Return a submatrix of `source`."""
        xp, asarray = self.backend.xp, self.backend.asarray
        return xp.take(xp.take(self.source, asarray(rows), axis=0), asarray(columns), axis=1)

    def compute_dense(self, dtype: Any) -> Array:
        """Return all of K in `dtype`, clipped from below so that no product is subnormal."""
        backend, xp, kernel = self.backend, self.backend.xp, self.kernel
        assert kernel is not None
        min_exponent = get_log_flush_threshold(xp.finfo(dtype).bits)

        def compute_band(distances: Array) -> Array:
            exponents = xp.maximum(kernel.compute_log_values(distances), min_exponent)
            return xp.astype(xp.exp(exponents), dtype, copy=False)

        # A band's temporaries stay in the cache.
        height = max(1, backend.profile.block_elements // (8 * self.source.shape[0]))
        return xp.concat(list(backend.map(compute_band, backend.split_rows(self.source, height))))

    def compute_tiles(self, indices: HostArray) -> Tiles:
        """Return the lower triangle of K between the rows at `indices`, in float64."""
        backend = self.backend
        tiles = copy_lower_tiles(backend, self.take_source(indices, indices))
        if self.kernel is not None:
            exp, get_exponents = (
                backend.compile(compute_flushed_exp),
                self.kernel.compute_log_values,
            )
            for row in tiles:
                row[:] = backend.map(lambda tile: exp(get_exponents(tile), xp=backend.xp), row)
        return tiles

    def compute_scaled(self, block: Array) -> tuple[Array, HostArray]:
        """Return K on a `block` of `source` as values·exp(log_scales), which cannot underflow."""
        backend, xp = self.backend, self.backend.xp
        if self.kernel is None:
            return block, np.zeros(block.shape[0])
        exponents = self.kernel.compute_log_values(block)
        log_scales = xp.max(exponents, axis=-1)
        values = backend.compile(compute_flushed_exp)(exponents - log_scales[..., None], xp=xp)
        return values, backend.to_numpy(log_scales)


def cast_kernel_values(backend: Backend, values: Array, dtype: Any) -> Array:
    """Return a copy in `dtype`, with 0 for the entries whose products would be subnormal."""
    xp = backend.xp
    if dtype == xp.float64:
        return xp.astype(values, dtype, copy=True)
    return xp.astype(xp.where(values < math.exp(get_log_flush_threshold(32)), 0.0, values), dtype)


def cast_kernel_tiles(backend: Backend, tiles: Tiles, dtype: Any) -> Tiles:
    """Apply `cast_kernel_values` to each tile."""
    return [
        list(backend.map(lambda tile: cast_kernel_values(backend, tile, dtype), row))
        for row in tiles
    ]


def is_well_conditioned(regularization: float, weights: HostArray) -> bool:
    """Return whether block elimination of K + λ/w is accurate in float64."""
    return bool(_FLOAT64_EPSILON * weights.sum() < 1e-7 * regularization)


@dataclass(frozen=True)
class SearchPrecision:
    """Selects the dtype of each step. The kernel matrix is always rounded from float64."""

    xp: Any
    allows_float32: bool

    @classmethod
    def create(cls, backend: Backend, precision: str, n_rows: int, n_features: int) -> Self:
        """Apply the estimator's `precision`. `n_features` is 0 for a precomputed kernel."""
        is_eligible = precision == "auto" and n_features > 0 and n_rows > _MAX_FLOAT64_ROWS
        return cls(backend.xp, is_eligible and has_true_float32(backend, n_features))

    def select_propagation_dtype(
        self, steps: int, regularization: float, weights: HostArray
    ) -> Any:
        """Return the dtype of label propagation, whose error a solve multiplies by ≤ 1/(2√λ)."""
        error = _FLOAT32_EPSILON * math.sqrt(steps * weights.max())
        is_accurate = error < 2 * math.sqrt(regularization) * _SCORE_TOLERANCE
        return self._select_dtype(is_accurate and steps <= _MAX_FLOAT32_STEPS, weights)

    def select_solve_dtype(self, regularization: float, weights: HostArray) -> Any:
        """Return the dtype of a solve, which divides K's rounding error, eps·√n, by the ridge."""
        min_ridge = _FLOAT32_EPSILON * math.sqrt(len(weights)) / _SCORE_TOLERANCE
        ridge = regularization / weights.max()
        return self._select_dtype(min_ridge < ridge < _MAX_FLOAT32_MAGNITUDE, weights)

    def _select_dtype(self, is_float32_accurate: bool, weights: HostArray) -> Any:
        are_weights_in_range = weights.max() <= _MAX_FLOAT32_MAGNITUDE * weights.min()
        uses_float32 = self.allows_float32 and is_float32_accurate and are_weights_in_range
        return self.xp.float32 if uses_float32 else self.xp.float64


class KernelProblem(NamedTuple):
    """One kernel, with the values of λ and the walks to score it at."""

    matrix: KernelMatrix
    regularizations: Sequence[float]
    walks: Walks
    precision: SearchPrecision

    def select_propagation_dtype(self, weights: HostArray) -> Any:
        steps, regularization = self.walks.max_power, min(self.regularizations)
        return self.precision.select_propagation_dtype(steps, regularization, weights)


def find_common_weights(folds: Sequence[Fold]) -> HostArray | None:
    """Return each row's weight, or None if folds disagree on one or test a training row."""
    weights = np.zeros_like(folds[0].row_weights)
    for fold in folds:
        np.maximum(weights, fold.row_weights, out=weights)
    for fold in folds:
        is_trained = fold.row_weights > 0
        if is_trained[fold.test_indices].any() or np.any((fold.row_weights != weights)[is_trained]):
            return None
    # Any positive weight serves for a row that no fold trains on.
    return np.where(weights > 0, weights, weights.max())


@dataclass(frozen=True)
class FoldBatch:
    """Folds that agree on the rows' weights. Nothing here depends on the kernel.

    Attributes
    ----------
    folds : sequence of Fold
    weights : array of shape (n_rows,)
    tree : list of EliminationNode
    distance_mask : array of shape (n_folds, n_rows)
        0 where a fold trains on a row, and else ∞.
    nearest_distances : list of arrays, one for each fold
        From each test row to the fold's nearest training row.
    """

    folds: Sequence[Fold]
    weights: HostArray
    tree: list[EliminationNode]
    distance_mask: Array
    nearest_distances: list[HostArray]

    @classmethod
    def create(
        cls, backend: Backend, distances: Array, folds: Sequence[Fold], weights: HostArray
    ) -> Self:
        xp = backend.xp
        mask = backend.asarray(np.where([fold.row_weights > 0 for fold in folds], 0, np.inf))

        def find_nearest(index: int) -> Array:
            band = xp.take(distances, backend.asarray(folds[index].test_indices), axis=0)
            band += mask[index, :]
            return xp.min(band, axis=1)

        nearest = backend.to_numpy(xp.concat(list(backend.map(find_nearest, range(len(folds))))))
        ends = np.cumsum([len(fold.test_indices) for fold in folds])
        tree = build_elimination_tree(backend, folds, weights)
        return cls(folds, weights, tree, mask, np.split(nearest, ends[:-1]))


class _DistantRows(NamedTuple):
    """Test rows whose kernel values would underflow. They are scored as extra, rescaled queries.

    Attributes
    ----------
    indices : array of shape (n_folds, n_queries)
        Among each fold's test rows. A fold with fewer is padded with other test rows.
    values : array of shape (n_folds, n_queries, n_rows)
    log_scales : array of shape (n_folds, n_queries)
    """

    indices: HostArray
    values: Array
    log_scales: HostArray


def solve_folds_together(
    problem: KernelProblem, batch: FoldBatch, labels: HostArray
) -> list[Sequence[WalkScores | None]]:
    """Return the scores for each λ and fold; None where rounding leaves no Cholesky factor.

    `labels` has the shape (n_rows, n_folds, n_columns).
    """
    backend, xp = problem.matrix.backend, problem.matrix.backend.xp
    get_matrix = cache(problem.matrix.compute_dense)
    fold_weights = np.stack([fold.row_weights for fold in batch.folds], axis=1)
    walk_dtype = problem.select_propagation_dtype(batch.weights)
    terms, coefficients = propagate_all(
        backend, lambda: get_matrix(walk_dtype), fold_weights, labels, problem.walks
    )
    terms = xp.permute_dims(xp.reshape(terms, (*fold_weights.shape, -1)), (1, 2, 0))

    @cache
    def build_rhs(dtype: Any) -> tuple[Array, _DistantRows]:
        distant = _find_distant_rows(problem.matrix, batch, dtype)
        trained = xp.where(batch.distance_mask[:, None, :] == 0, xp.astype(terms, dtype), 0.0)
        return backend.asarray(xp.concat([trained, distant.values], axis=1)), distant

    def solve(regularization: float) -> Sequence[WalkScores | None]:
        dtype = problem.precision.select_solve_dtype(regularization, batch.weights)
        rhs, distant = build_rhs(dtype)
        shape = *distant.indices.shape, terms.shape[1]
        zeros = xp.zeros(shape, dtype=dtype, device=backend.device)
        parts = eliminate(backend, batch.tree, get_matrix(dtype), regularization, rhs, zeros)
        try:
            scores = backend.to_numpy(xp.concat(list(parts)))
        except np.linalg.LinAlgError:
            return [None] * len(batch.folds)
        return _split_by_fold(scores, batch, distant, coefficients)

    return [solve(regularization) for regularization in problem.regularizations]


def _find_distant_rows(matrix: KernelMatrix, batch: FoldBatch, dtype: Any) -> _DistantRows:
    backend, xp, kernel = matrix.backend, matrix.backend.xp, matrix.kernel
    assert kernel is not None
    n_rows, nearest = len(batch.weights), batch.nearest_distances
    min_exponent = get_log_flush_threshold(xp.finfo(dtype).bits) / 2
    count = max(int(np.sum(kernel.compute_log_values(each) < min_exponent)) for each in nearest)
    if not count:
        empty = np.empty((len(batch.folds), 0), np.int64)
        values = xp.zeros((*empty.shape, n_rows), dtype=dtype, device=backend.device)
        return _DistantRows(empty, values, empty)
    n_queries = backend.get_padded_size(count)
    indices = np.stack([np.resize(np.argsort(-each), n_queries) for each in nearest])
    rows = np.concatenate([fold.test_indices[indices[i]] for i, fold in enumerate(batch.folds)])
    distances = xp.take(matrix.source, backend.asarray(rows), axis=0)
    distances = xp.reshape(distances, (*indices.shape, n_rows)) + batch.distance_mask[:, None, :]
    values, log_scales = matrix.compute_scaled(distances)
    return _DistantRows(indices, cast_kernel_values(backend, values, dtype), log_scales)


def _split_by_fold(
    scores: HostArray, batch: FoldBatch, distant: _DistantRows, coefficients: HostArray
) -> list[WalkScores]:
    """Split the output of `eliminate`, and put each distant row's scores in its test row."""
    results, start = [], 0
    for fold, indices, distant_log_scales in zip(
        batch.folds, distant.indices, distant.log_scales, strict=True
    ):
        middle = start + len(fold.test_indices)
        columns, log_scales = scores[start:middle], np.zeros(middle - start)
        start = middle + len(indices)
        columns[indices] = scores[middle:start]
        log_scales[indices] = distant_log_scales
        results.append(WalkScores.from_columns(columns, coefficients, log_scales))
    return results


def solve_split(problem: KernelProblem, split: Split, labels: HostArray) -> list[WalkScores]:
    """Return the scores for each λ. `labels` has a row for each of `split.train_indices`."""
    matrix, backend, weights = problem.matrix, problem.matrix.backend, split.train_weights
    tiles = matrix.compute_tiles(split.train_indices)
    rhs, coefficients, has_walk = _propagate_split(problem, tiles, weights, labels)
    block = matrix.take_source(split.test_indices, split.train_indices)
    test_values, log_scales = matrix.compute_scaled(block)
    results = []
    for regularization in problem.regularizations:
        solve = _factorize_split(problem, tiles, weights, regularization)
        # The system is symmetric, so it can be solved for whichever side has fewer columns.
        if test_values.shape[0] < rhs.shape[1]:
            scores = backend.multiply_transposed(solve(test_values.T), rhs)
        else:
            scores = test_values @ solve(rhs)
        columns = backend.to_numpy(scores)
        results.append(WalkScores.from_columns(columns, coefficients, log_scales, has_walk))
    return results


def _propagate_split(
    problem: KernelProblem, tiles: Tiles, weights: HostArray, labels: HostArray
) -> tuple[Array, HostArray, bool]:
    """Return the terms as columns, their coefficients, and whether K defines a walk."""
    backend, walks = problem.matrix.backend, problem.walks
    dtype = problem.select_propagation_dtype(weights)

    def build_matrix() -> Array:
        return backend.assemble_matrix(cast_kernel_tiles(backend, tiles, dtype))

    arguments = backend, build_matrix, weights[:, None], labels[:, None, :]
    try:
        terms, coefficients = propagate_all(*arguments, walks)
        has_walk = True
    except NonPositiveDegreeError:
        terms, coefficients = propagate_all(*arguments, walks._replace(steps=0 * walks.steps))
        has_walk = False
    return backend.xp.reshape(terms, (len(weights), -1)), coefficients, has_walk


def _factorize_split(
    problem: KernelProblem, tiles: Tiles, weights: HostArray, regularization: float
) -> Callable[[Array], Array]:
    """Return multiplication by (K + λ/w)⁺, through a Cholesky factor wherever a fit uses one."""
    backend, xp, diagonal = problem.matrix.backend, problem.matrix.backend.xp, None
    if problem.matrix.kernel is None:
        diagonal = backend.to_numpy(xp.concat([xp.linalg.diagonal(row[-1]) for row in tiles]))
    if not needs_pseudo_inverse(regularization, weights, diagonal):
        dtype = problem.precision.select_solve_dtype(regularization, weights)
        copy = cast_kernel_tiles(backend, tiles, dtype)
        if solve := invert_by_cholesky(backend, copy, regularization / weights, diagonal):
            return solve
        del copy
    job, remedy = f"The pseudo-inverse of {len(weights):,} rows", "Raise regularization."
    require_memory(backend.get_eigh_bytes(len(weights)), backend.get_usable_bytes(), job, remedy)
    copy = cast_kernel_tiles(backend, tiles, xp.float64)
    return invert_by_eigh(backend, copy, weights, regularization)
