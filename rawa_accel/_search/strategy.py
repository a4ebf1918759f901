"""Which grid points are scored, and how they are ranked.

A local search of the grid runs first. Its best pairs are then scored on a larger sample.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.stats import rankdata

from rawa_accel._backends.base import Backend
from rawa_accel._core.data import TrainingSet
from rawa_accel._core.splits import (
    draw_cluster_sample,
    draw_stratified_sample,
    find_present_classes,
    has_many_small_classes,
    keep_classes,
)
from rawa_accel._core.targets import Targets
from rawa_accel._search.evaluator import (
    GridEvaluator,
    PairResult,
    SearchConfig,
    require_search_memory,
)
from rawa_accel._search.folds import SplitIndices, make_fold
from rawa_accel._search.grid import Grid
from rawa_accel._search.scoring import ClassCounts
from rawa_accel._utils.arrays import HostArray

# In a local search, a point ties with the best unless its paired t statistic exceeds this.
_MAX_TIED_T = 2.0
_RELATIVE_ROUNDING = 1e-12

MAX_SINGLE_ROUND_ROWS = 2500
FIRST_ROUND_ROWS, LAST_ROUND_ROWS = 1500, 3600
N_FINALISTS = 3
# With more classes, a kernel's walks cost more than its factorisations.
_MAX_CLASSES_FOR_ALL_WALKS = 50


@dataclass(frozen=True)
class SearchResult:
    """The outcome of a search.

    Attributes
    ----------
    table : dict
        The estimator's `cv_results_`.
    best_index : int
    best_counts : ClassCounts or None
        The best point's held-out totals, for each class of the last round's sample.
    """

    table: dict[str, Any]
    best_index: int
    best_counts: ClassCounts | None = None

    @property
    def best_params(self) -> dict[str, Any]:
        return self.table["params"][self.best_index]

    @property
    def best_score(self) -> float:
        return float(self.table["mean_test_score"][self.best_index])

    @property
    def n_splits(self) -> int:
        return sum(name.startswith("split") for name in self.table)


class ScoreTable:
    """Each point's latest scores. Arrays start with the axes (n_kernels, n_λ, n_walks)."""

    def __init__(self, grid: Grid, n_splits: int) -> None:
        self.grid = grid
        shape = (*grid.is_initial.shape, len(grid.walks.steps))
        self._fold_scores = np.full((*shape, n_splits), np.nan)
        self._means, self._deviations, self._squared_errors = np.full((3, *shape), np.nan)
        self._n_rows = np.zeros(shape, int)
        self._counts: dict[tuple[int, int, int], ClassCounts] = {}

    def add(self, result: PairResult, walks: HostArray, splits: HostArray, n_rows: int) -> None:
        """Record `result`, scored on `n_rows` rows, at the indices `walks` and `splits`."""
        points = result.kernel, result.regularization, walks
        fold_scores = np.full((len(walks), self._fold_scores.shape[3]), np.nan)
        fold_scores[:, splits] = result.fold_scores
        self._fold_scores[points] = fold_scores
        self._means[points] = result.fold_scores.mean(axis=1)
        self._deviations[points] = result.fold_scores.std(axis=1)
        self._squared_errors[points] = result.squared_errors
        self._n_rows[points] = n_rows
        if result.counts is not None:
            for walk, *counts in zip(walks.tolist(), *result.counts, strict=True):
                self._counts[result.kernel, result.regularization, walk] = ClassCounts(*counts)

    @property
    def is_scored(self) -> HostArray:
        """A mask of the pairs that have been scored."""
        return self._n_rows.any(axis=2)

    def select_best_pairs(self, count: int, candidates: HostArray | bool = True) -> HostArray:
        """Return a mask of the best `count` scored pairs among the mask `candidates`."""
        n_walks = self._means.shape[2]
        is_candidate = (self.is_scored & candidates).ravel()
        pairs = self._sort_points(self._compute_objective()) // n_walks
        pairs = pairs[np.sort(np.unique(pairs, return_index=True)[1])]
        best = pairs[is_candidate[pairs]][:count]
        return np.isin(np.arange(is_candidate.size), best).reshape(self.is_scored.shape)

    @property
    def _is_current(self) -> HostArray:
        """A mask of the points that have a score from the latest round."""
        return (self._n_rows == self._n_rows.max()) & ~np.isnan(self._means)

    def _compute_objective(self) -> HostArray:
        """Return each point's current mean, or −∞. A point tied with the best gets the best's."""
        objective = np.where(self._is_current, self._means, -np.inf)
        best = np.unravel_index(objective.argmax(), objective.shape)
        if not math.isfinite(objective[best]):
            return objective
        tolerances = _RELATIVE_ROUNDING * abs(objective[best])
        is_used = ~np.isnan(self._fold_scores[best])
        if not self.grid.is_explicit and is_used.sum() > 1:
            differences = (self._fold_scores - self._fold_scores[best])[..., is_used]
            standard_errors = differences.std(axis=3, ddof=1) / math.sqrt(is_used.sum())
            tolerances = tolerances + _MAX_TIED_T * standard_errors
        return np.where(objective >= objective[best] - tolerances, objective[best], objective)

    def _sort_points(self, objective: HostArray) -> HostArray:
        """Return the flat indices of all points, best first.

        Ties in `objective` go to the core of the grid, then to the least squared error, and then to
        the smoothest model: the widest kernel, the largest λ, and the longest walk.
        """
        grid, walks = self.grid, self.grid.walks
        keys = np.broadcast_arrays(
            -objective,
            ~grid.is_core[:, :, None],
            self._squared_errors,
            grid.inverse_widths[:, None, None],
            -np.array(grid.regularization)[:, None],
            -walks.steps * (1 - walks.laziness),
        )
        return np.lexsort([key.ravel() for key in reversed(keys)])

    def summarize(self) -> SearchResult:
        """Rank the points that were scored, those of the last round first, and choose the best."""
        is_final = self._is_current
        if not is_final.any():
            raise ValueError(
                "No point of the grid has a score: either scoring gave NaN in a fold, or a "
                "precomputed kernel has a row whose sum is not positive, which leaves only steps=0."
            )
        objective = self._compute_objective()
        order = self._sort_points(objective)
        best = np.unravel_index(order[is_final.ravel()[order]][0], objective.shape)
        means = np.where(is_final, objective, np.where(np.isnan(self._means), -np.inf, self._means))
        points = self._list_scored_points()
        ranks = rankdata(-means[points], "min") + len(points[0]) * ~is_final[points]
        table = self._tabulate(points, rankdata(ranks, "min").astype(np.int32))
        best_index = int(np.all(np.transpose(points) == best, axis=1).argmax())
        kernel, regularization, walk = map(int, best)
        return SearchResult(table, best_index, self._counts.get((kernel, regularization, walk)))

    def _list_scored_points(self) -> tuple[HostArray, ...]:
        """Return the kernel, λ and walk indices of the scored points, in `GridSearchCV`'s order."""
        kernels, regularizations, walks = np.nonzero(self._n_rows)
        laziness, steps = np.divmod(walks, len(self.grid.steps))
        order = np.lexsort((steps, regularizations, laziness, kernels))
        return kernels[order], regularizations[order], walks[order]

    def _tabulate(self, points: tuple[HostArray, ...], ranks: HostArray) -> dict[str, Any]:
        parameters = [self.grid.get_parameters(*point) for point in np.transpose(points).tolist()]
        table: dict[str, Any] = {}
        for name in parameters[0]:
            values = [each[name] for each in parameters]
            has_text = any(isinstance(value, str) for value in values)
            table[f"param_{name}"] = np.ma.MaskedArray(values, False, object if has_text else None)
        table["params"] = parameters
        for split, scores in enumerate(self._fold_scores[points].T):
            table[f"split{split}_test_score"] = scores.copy()
        return table | {
            "mean_test_score": self._means[points],
            "std_test_score": self._deviations[points],
            "rank_test_score": ranks,
            "n_resources": self._n_rows[points],
        }


def select_round_rows(
    targets: Targets, row_order: HostArray, grid: Grid, seed: int
) -> list[HostArray]:
    """Return the indices of the rows that each round scores, drawn from `row_order`."""
    if grid.is_explicit or len(targets) <= MAX_SINGLE_ROUND_ROWS:
        return [row_order]
    rows = row_order[targets.weights[row_order] > 0]
    if len(rows) <= MAX_SINGLE_ROUND_ROWS:
        return [rows]
    targets = targets.take(rows)
    draw = draw_cluster_sample if has_many_small_classes(targets) else draw_stratified_sample
    return [rows[draw(targets.strata, size, seed)] for size in (FIRST_ROUND_ROWS, LAST_ROUND_ROWS)]


def run_successive_halving(
    backend: Backend,
    data: TrainingSet,
    splits: list[SplitIndices],
    round_rows: list[HostArray],
    grid: Grid,
    config: SearchConfig,
) -> SearchResult:
    """Search `grid` locally on the first of `round_rows`, and score the finalists on the next."""
    require_search_memory(backend, _take_targets(data.targets, round_rows[-1]), grid, config)
    table = ScoreTable(grid, len(splits))
    # Walks usually cost almost nothing, so it is whole pairs that are scored or skipped.
    is_deferred = np.zeros(len(grid.walks.steps), bool)
    if grid.has_default_steps and data.targets.n_classes > _MAX_CLASSES_FOR_ALL_WALKS:
        is_deferred = grid.walks.steps > 0
    walks = np.flatnonzero(~is_deferred)
    with backend.solver_context():
        current = _Round(backend, data, splits, round_rows[0], table, config)
        _run_local_search(current, walks)
        for rows in round_rows[1:]:
            # More rows favour narrower kernels, so an outer pair advances only if it is the best.
            finalists = table.select_best_pairs(N_FINALISTS, grid.is_core)
            finalists |= table.select_best_pairs(1)
            del current  # Frees its distance matrix.
            current = _Round(backend, data, splits, rows, table, config)
            current.score(finalists, walks)
        if is_deferred.any():
            current.score(table.select_best_pairs(1), np.flatnonzero(is_deferred))
    return table.summarize()


class _Round:
    """Scores points on some `rows` of `data`. Each row stays on its side of every split."""

    def __init__(
        self,
        backend: Backend,
        data: TrainingSet,
        splits: list[SplitIndices],
        rows: HostArray,
        table: ScoreTable,
        config: SearchConfig,
    ) -> None:
        sample = replace(data.take(rows), targets=_take_targets(data.targets, rows))
        positions = np.full(len(data), -1)
        positions[rows] = np.arange(len(rows))
        folds = []
        for split in splits:
            train, test = (kept[kept >= 0] for kept in (positions[side] for side in split))
            folds.append(
                make_fold(sample, (train, test), config.balances_classes, config.metric.is_default)
            )
        self._used_splits = np.flatnonzero([fold is not None for fold in folds])
        if not len(self._used_splits):
            raise ValueError("cv gave no split with rows of positive weight on both sides.")
        used_folds = [fold for fold in folds if fold is not None]
        self._evaluator = GridEvaluator(backend, sample, used_folds, table.grid, config)
        self.table = table

    def score(self, pairs: HostArray, walks: HostArray) -> None:
        """Add to `table` the scores of the mask `pairs`, at the walk indices `walks`."""
        for result in self._evaluator.evaluate(pairs, self.table.grid.walks.take(walks)):
            self.table.add(result, walks, self._used_splits, len(self._evaluator.data))


def _take_targets(targets: Targets, rows: HostArray) -> Targets:
    """Return the targets of `rows`. A sample has no column for a class that it lacks."""
    taken = targets.take(rows)
    return taken if len(rows) == len(targets) else keep_classes(taken, find_present_classes(taken))


def _run_local_search(current: _Round, walks: HostArray) -> None:
    """Score the initial pairs, then the neighbours of each kernel's best pair until it stays."""
    table, grid = current.table, current.table.grid
    names = np.array([kernel.name for kernel in grid.kernels])
    pending = grid.is_initial
    while pending.any():
        current.score(pending, walks)
        pending = np.zeros_like(pending)
        overall_best = table.select_best_pairs(1)
        for name in set(names):
            best = table.select_best_pairs(1, names[:, None] == name)
            neighbors = grid.find_neighbors(*np.argwhere(best)[0])
            if not (best & overall_best).any():
                neighbors &= best.any(axis=0)  # A kernel that trails moves along γ alone.
            pending |= neighbors & ~table.is_scored
