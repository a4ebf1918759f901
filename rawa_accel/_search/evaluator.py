"""The scores of grid points in every fold of one sample, equal to those of refitting each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from rawa_accel._backends.base import Backend
from rawa_accel._core import reweighting
from rawa_accel._core.calibration import Calibrator
from rawa_accel._core.calibration.held_out import CalibrationSample
from rawa_accel._core.data import TrainingSet
from rawa_accel._core.kernel import Kernel, compute_robust_variance, get_scale_gamma
from rawa_accel._core.splits import Split, keep_classes
from rawa_accel._core.targets import Targets
from rawa_accel._search.fold_solvers import (
    FoldBatch,
    KernelMatrix,
    KernelProblem,
    SearchPrecision,
    compute_distances,
    find_common_weights,
    is_well_conditioned,
    solve_folds_together,
    solve_split,
)
from rawa_accel._search.folds import Fold, is_multilabel
from rawa_accel._search.grid import Grid
from rawa_accel._search.propagation import Walks, WalkScores
from rawa_accel._search.scoring import ClassCounts, Metric, fit_pooled_calibrators
from rawa_accel._utils.arrays import HostArray, make_slices
from rawa_accel._utils.memory import require_memory
from rawa_accel._utils.progress import track_progress
from rawa_accel._utils.threads import get_cpu_count

# One task holds K in both precisions, a factor, and the Schur complements.
_MATRICES_PER_TASK = 4
_MAX_BATCH_BYTES = 2**29
# Up to this many rows, whole tasks share the cores better than the tiles of one task do.
_MAX_ROWS_FOR_PARALLEL_TASKS = 4000


@dataclass(frozen=True)
class SearchConfig:
    """The estimator's validated parameters that are the same at every grid point."""

    metric: Metric
    balances_classes: bool
    reweight: bool
    precision: str
    seed: int
    verbose: bool


class PairResult(NamedTuple):
    """The evaluation of one kernel and λ.

    Attributes
    ----------
    kernel, regularization : int
        Indices on the grid's axes.
    fold_scores : array of shape (n_walks, n_folds)
    squared_errors : array of shape (n_walks,)
        The weighted sum of ‖F(x) − y‖² over all held-out rows.
    counts : ClassCounts of shape (n_walks, n_classes), or None
        Summed over the folds. Only a vectorised metric gives them.
    """

    kernel: int
    regularization: int
    fold_scores: HostArray
    squared_errors: HostArray
    counts: ClassCounts | None


class _Task(NamedTuple):
    """One kernel at some λ, in some folds. All are given by their indices."""

    kernel: int
    regularizations: list[int]
    folds: range
    shares_elimination: bool


def require_search_memory(
    backend: Backend, targets: Targets, grid: Grid, config: SearchConfig
) -> None:
    """Raise InsufficientMemoryError if a `GridEvaluator` of these rows cannot fit in memory."""
    n_regularizations = int(grid.is_initial.sum(axis=1).max())
    required_bytes = (
        8.0 * len(targets) ** 2
        + _estimate_task_bytes(backend, targets, grid)
        + _estimate_fold_bytes(targets, grid.walks, n_regularizations, config.reweight)
    )
    job = f"A search on {len(targets):,} rows"
    remedy = (
        "Search on fewer rows, as the default grid does above a few thousand, and fit "
        "RaWaClassifier(**search.best_params_) on all."
    )
    require_memory(required_bytes, backend.get_usable_bytes(), job, remedy)


def _estimate_task_bytes(backend: Backend, targets: Targets, grid: Grid) -> float:
    matrix_bytes = _MATRICES_PER_TASK * 8.0 * len(targets) ** 2
    if is_well_conditioned(min(grid.regularization), targets.weights):
        return matrix_bytes
    return matrix_bytes + backend.get_eigh_bytes(len(targets))


def _estimate_fold_bytes(
    targets: Targets, walks: Walks, n_regularizations: int, reweight: bool
) -> float:
    """Return the memory of three copies of a fold's propagated labels, and of its scores."""
    n_columns = (walks.max_terms + 2) * targets.n_classes * (2 if reweight else 1)
    return 8.0 * len(targets) * n_columns * (3 + n_regularizations)


class GridEvaluator:
    """Scores grid points on `data`. Create and use it inside `backend.solver_context()`."""

    def __init__(
        self,
        backend: Backend,
        data: TrainingSet,
        folds: Sequence[Fold],
        grid: Grid,
        config: SearchConfig,
    ) -> None:
        self.backend, self.data, self.grid, self.config = backend, data, grid, config
        self.folds = folds
        self._precision = SearchPrecision.create(
            backend, config.precision, len(data), data.n_features
        )
        if data.n_features:
            self._source = compute_distances(backend, data.rows, grid.inverse_widths.max())
        else:
            self._source = backend.asarray(data.rows, backend.xp.float64)
        self._common_weights = find_common_weights(folds) if data.n_features else None
        self._task_bytes = _estimate_task_bytes(backend, data.targets, grid)
        self._usable_bytes = backend.get_usable_bytes()
        self._refits = [_FoldRefit(fold, data, config.seed) for fold in folds]
        self._batches: dict[range, FoldBatch] = {}

    def evaluate(self, pairs: HostArray, walks: Walks) -> Iterator[PairResult]:
        """Score `walks` at each pair in the mask `pairs`, of shape (n_kernels, n_λ)."""
        fold_bytes = _estimate_fold_bytes(
            self.data.targets, walks, int(pairs.sum(axis=1).max()), self.config.reweight
        )
        tasks = self._make_tasks(pairs, fold_bytes)
        run_all = self.backend.map if self._can_run_in_parallel(tasks, fold_bytes) else map
        outputs = run_all(partial(self._run_task, walks), tasks)
        finished = zip(
            track_progress(tasks, "Searching", self.config.verbose), outputs, strict=True
        )
        # Scorers run in this thread, since the caller's may not be thread-safe.
        for (kernel, regularizations), group in groupby(finished, lambda item: item[0][:2]):
            by_fold = [scores for _, output in group for scores in output]
            yield from self._compute_metrics(kernel, regularizations, walks, by_fold)

    def _make_tasks(self, pairs: HostArray, fold_bytes: float) -> list[_Task]:
        """Return the tasks, longest first: those with many λ, then those of narrow kernels."""
        grid, weights, tasks = self.grid, self._common_weights, []
        batches = self._prepare_batches(fold_bytes)
        single_folds = [range(index, index + 1) for index in range(len(self.folds))]
        can_share = np.array(
            [weights is not None and is_well_conditioned(r, weights) for r in grid.regularization]
        )
        for kernel in np.lexsort((grid.inverse_widths, pairs.sum(axis=1)))[::-1].tolist():
            is_shared = can_share & (grid.kernels[kernel].gamma != "scale")
            if shared := np.flatnonzero(pairs[kernel] & is_shared).tolist():
                tasks += [_Task(kernel, shared, folds, True) for folds in batches]
            if separate := np.flatnonzero(pairs[kernel] & ~is_shared).tolist():
                tasks += [_Task(kernel, separate, folds, False) for folds in single_folds]
        return tasks

    def _prepare_batches(self, fold_bytes: float) -> list[range]:
        """Divide the folds into batches that fit in memory, and build any new `FoldBatch`."""
        if self._common_weights is None:
            return []
        available_bytes = min(_MAX_BATCH_BYTES, self._usable_bytes - self._task_bytes)
        n_folds, batch_size = len(self.folds), max(1, int(available_bytes // fold_bytes))
        batches = [range(n_folds)[indices] for indices in make_slices(n_folds, batch_size)]
        for batch in set(batches).difference(self._batches):
            self._batches[batch] = FoldBatch.create(
                self.backend, self._source, [self.folds[i] for i in batch], self._common_weights
            )
        return batches

    def _can_run_in_parallel(self, tasks: list[_Task], fold_bytes: float) -> bool:
        task_bytes = self._task_bytes + fold_bytes * max(len(task.folds) for task in tasks)
        total_bytes = task_bytes * min(len(tasks), get_cpu_count())
        is_small = len(self.data) <= _MAX_ROWS_FOR_PARALLEL_TASKS
        return is_small and total_bytes <= self._usable_bytes / 2

    def _make_problem(
        self, kernel_index: int, regularizations: list[int], walks: Walks, fold: Fold
    ) -> KernelProblem:
        name, gamma = self.grid.kernels[kernel_index][:2]
        kernel = None
        if self.data.n_features:
            if isinstance(gamma, str):  # "scale" is resolved in each fold.
                rows = self.data.rows[fold.train_indices]
                gamma = get_scale_gamma(name, compute_robust_variance(rows, fold.train_weights))
            kernel = Kernel(name, gamma, np.zeros(0))  # A kernel of distances needs no origin.
        values = [self.grid.regularization[index] for index in regularizations]
        matrix = KernelMatrix(self.backend, self._source, kernel)
        return KernelProblem(matrix, values, walks, self._precision)

    def _run_task(self, walks: Walks, task: _Task) -> list[list[WalkScores]]:
        """Return the scores for each of the task's folds and λ."""
        refits = [self._refits[index] for index in task.folds]
        problem = self._make_problem(task.kernel, task.regularizations, walks, refits[0].fold)
        labels = self.data.targets.encode_labels()
        shared: list[Sequence[WalkScores | None]] = [[None] * len(refits)]
        if task.shares_elimination:
            by_fold = [self._get_fold_labels(labels, refit) for refit in refits]
            batch = self._batches[task.folds]
            shared = solve_folds_together(problem, batch, np.stack(by_fold, axis=1))
        results = []
        for refit, *candidates in zip(refits, *shared, strict=True):
            scores = [each for each in candidates if each is not None]
            if len(scores) < len(task.regularizations):
                fold_labels = self._get_fold_labels(labels, refit, is_merged=True)
                scores = solve_split(problem, refit.fold, fold_labels)
            results.append(refit.reweight(problem, scores) if self.config.reweight else scores)
        return results

    def _get_fold_labels(
        self, labels: HostArray, refit: "_FoldRefit", is_merged: bool = False
    ) -> HostArray:
        """Return Y and, under `reweight`, Y times the signs of the halves beside it.

        The result has a row for each of the fold's `train_indices` if `is_merged`, and otherwise
        for each row of `data`.
        """
        fold = refit.fold
        if is_merged:
            labels = labels[fold.train_indices]
        if not self.config.reweight:
            return labels
        signs = reweighting.compute_half_signs(refit.halves, fold.train_weights)
        if not is_merged:
            # Only the weighted sum of identical rows' labels counts, so the first carries it all.
            signs = signs * fold.train_weights / fold.row_weights[fold.train_indices]
            signs = np.bincount(fold.train_indices, signs, len(labels))
        return np.hstack([labels, labels * signs[:, None]])

    def _compute_metrics(
        self, kernel: int, regularizations: list[int], walks: Walks, by_fold: list[list[WalkScores]]
    ) -> Iterator[PairResult]:
        """Yield a result for each λ, from the scores for each fold and λ."""
        targets = self.data.targets

        @cache
        def fit_pooled(position: int) -> list[Calibrator]:
            return fit_pooled_calibrators(targets, self.folds, [each[position] for each in by_fold])

        @cache
        def fit_in_fold(fold: int) -> list[list[Calibrator]]:
            problem = self._make_problem(kernel, regularizations, walks, self.folds[fold])
            return self._refits[fold].fit_calibrators(problem)

        def get_calibrator(position: int, fold: int, walk: int) -> Calibrator:
            # Multi-label metrics always need a calibrator, and one for each fold is slow.
            if is_multilabel(targets) and not self.grid.is_explicit:
                return fit_pooled(position)[walk]
            return fit_in_fold(fold)[position][walk]

        for position, regularization in enumerate(regularizations):
            scores = [each[position] for each in by_fold]
            measures = self._measure_folds(walks, scores, partial(get_calibrator, position))
            yield PairResult(kernel, regularization, *measures)

    def _measure_folds(
        self,
        walks: Walks,
        by_fold: list[WalkScores],
        get_calibrator: Callable[[int, int], Calibrator],
    ) -> tuple[HostArray, HostArray, ClassCounts | None]:
        """Return the `fold_scores`, `squared_errors` and `counts` of a `PairResult`."""
        fold_scores = np.empty((len(walks.steps), len(self.folds)))
        squared_errors, fold_counts = np.zeros(len(walks.steps)), []
        for index, (fold, scores) in enumerate(zip(self.folds, by_fold, strict=True)):
            values, counts = self.config.metric.evaluate(
                self.data, fold, scores, partial(get_calibrator, index)
            )
            is_undefined = walks.is_moving & (not scores.has_walk)
            fold_scores[:, index] = np.where(is_undefined, np.nan, values)
            tested = self.data.targets.take(fold.test_indices)
            squared_errors += scores.sum_squared_errors(tested.encode_labels(), tested.weights)
            if counts is not None:
                fold_counts.append(counts)
        totals = ClassCounts(*np.sum(fold_counts, axis=0)) if fold_counts else None
        return fold_scores, squared_errors, totals


class _FoldRefit:
    """The inner splits that a refit on a fold would make, to reweight and to calibrate."""

    def __init__(self, fold: Fold, data: TrainingSet, seed: int) -> None:
        self.fold, self._data, self._seed = fold, data, seed

    @cached_property
    def halves(self) -> list[Split]:
        return reweighting.make_halves(self._load_training_set(), self._seed)

    def _load_training_set(self) -> TrainingSet:
        targets = keep_classes(self.fold.train_targets, self.fold.known_classes)
        data = self._data.take(self.fold.train_indices)
        return replace(data, targets=replace(targets, groups=None))

    def reweight(self, problem: KernelProblem, scores: list[WalkScores]) -> list[WalkScores]:
        """Combine, for each λ, the scores of Y with those of Y times the signs of the halves."""
        targets = keep_classes(self.fold.train_targets, self.fold.known_classes)
        truths = [targets.take(half.test_indices) for half in self.halves]

        def compute_contrast(half_scores: Sequence[HostArray]) -> float:
            errors = list(map(reweighting.compute_squared_errors, half_scores, truths))
            return reweighting.compute_error_contrast(self.halves, errors)

        rows, results = self.fold.train_indices, []
        contrasts = self._apply_at_each_point(compute_contrast, problem, self.halves, rows)
        for each, by_walk in zip(scores, contrasts or [[0.0]] * len(scores), strict=True):
            terms = np.concatenate(np.split(each.terms, 2, axis=2))
            signed = each.coefficients * np.reshape(by_walk, (-1, 1))
            coefficients = np.hstack([each.coefficients, signed])
            results.append(replace(each, terms=terms, coefficients=coefficients))
        return results

    def fit_calibrators(self, problem: KernelProblem) -> list[list[Calibrator]]:
        """Return the refit's calibrator for each λ and walk."""
        sample = CalibrationSample(self._load_training_set(), self._seed)
        rows = self.fold.train_indices[sample.indices]
        return self._apply_at_each_point(sample.fit_calibrator, problem, sample.splits, rows)

    def _apply_at_each_point[Result](
        self,
        function: Callable[[Sequence[HostArray]], Result],
        problem: KernelProblem,
        splits: list[Split],
        rows: HostArray,
    ) -> list[list[Result]]:
        """For each λ and walk, apply `function` to the scores of all `splits` of some `rows`."""
        by_split = []
        for split in splits:
            train, test = rows[split.train_indices], rows[split.test_indices]
            labels = self._data.targets.take(train).encode_labels()
            outer_split = replace(split, train_indices=train, test_indices=test)
            by_split.append(solve_split(problem, outer_split, labels))
        results = []
        for split_scores in zip(*by_split, strict=True):
            by_walk = (each.iterate_scores(self.fold.known_classes) for each in split_scores)
            results.append([function(scores) for scores in zip(*by_walk, strict=True)])
        return results
