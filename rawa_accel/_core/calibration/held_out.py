"""The held-out scores that a model is calibrated on: from fits on subsets, or leave-one-out."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from rawa_accel._backends import open_backend
from rawa_accel._backends.base import Backend
from rawa_accel._core.calibration import Calibrator, fit_calibrator
from rawa_accel._core.data import TrainingSet
from rawa_accel._core.duplicates import are_duplicates_natural, number_distinct_rows
from rawa_accel._core.reweighting import FitFunction, fit_and_evaluate
from rawa_accel._core.splits import (
    Split,
    draw_cluster_sample,
    draw_stratified_sample,
    find_present_classes,
    has_many_small_classes,
    keep_classes,
)
from rawa_accel._core.targets import Targets
from rawa_accel._utils.arrays import HostArray

MAX_UNSAMPLED_ROWS = 3000
"""Up to this many rows, all are scored. Above it, a sample keeps the cost well under the fit's."""
_N_FOLDS, _N_FOLDS_FOR_SMALL_CLASSES = 3, 5
_SAMPLE_FRACTION = 0.5
# A landmark fit's cost is linear in its rows, so it needs a smaller sample.
_LANDMARK_SAMPLE_FRACTION, _ROWS_PER_LANDMARK = 0.25, 20
# With more classes, the right-hand sides dominate the cost of a fit on a subset.
_MAX_CLASSES_FOR_ALL_FOLDS = 100
# The scores of one split are limited to this many entries, but to no fewer rows than this.
_MAX_TEST_SCORES, _MIN_TEST_ROWS = 2**22, 1000
_MAX_LEAVE_ONE_OUT_ROWS, _MAX_COPY_FRACTION = 4000, 0.05
# Smaller fits spend their time in Python, where threads contend for the interpreter lock.
_MIN_THREADED_ROWS = 500


class LazyCalibration(Protocol):
    """A calibration that waits until a probability is needed."""

    @property
    def backend(self) -> Backend:
        """The backend that fitted the model."""

    def run(self, backend: Backend) -> Calibrator:
        """Return the fitted calibrator, using `backend` for any large computation."""


class CalibrationSample:
    """A stratified sample of the training rows, and the splits of it that must be scored.

    Attributes
    ----------
    indices : array of shape (n_sampled,)
        The sampled rows of the training set.
    data : TrainingSet
        A copy of those rows.
    splits : list of Split
        Their indices refer to `data`.
    is_in_sample : bool
        Whether no row can be held out, so that the one split tests its own training rows.
    """

    def __init__(self, data: TrainingSet, seed: int, n_landmarks: int | None = None) -> None:
        size = _SAMPLE_FRACTION * len(data)
        if n_landmarks is not None:
            size = min(_LANDMARK_SAMPLE_FRACTION * len(data), _ROWS_PER_LANDMARK * n_landmarks)
        size = max(MAX_UNSAMPLED_ROWS, int(size))
        self._targets, self._seed = data.targets, seed
        self._known_classes = np.unique(data.targets.class_indices)
        # The softmax extends to more classes as it is, whereas a model of two rows for each class
        # says little about one of five. So many small classes are sampled whole.
        samples_classes = len(data) > size and has_many_small_classes(data.targets)
        if samples_classes:
            self.indices = draw_cluster_sample(data.targets.class_indices, size, seed)
            self.data = data.take(self.indices).load_rows()
            self._known_classes = np.unique(self.data.targets.class_indices)
        else:
            self.indices, self.data = _draw_sample(data, size, seed)
        self._folds = self._make_folds(_N_FOLDS_FOR_SMALL_CLASSES if samples_classes else _N_FOLDS)
        self.is_in_sample = not self._folds
        if self.is_in_sample:
            rows, weights = np.arange(len(self.data)), self.data.targets.weights
            self._folds = [self._limit_test_rows(Split(rows, weights, rows, weights))]
        extrapolates = len(data) > MAX_UNSAMPLED_ROWS and not (samples_classes or self.is_in_sample)
        self.splits = self._folds + [self._reduce(fold) for fold in self._folds if extrapolates]

    def _make_folds(self, n_folds: int) -> list[Split]:
        data, n_rows = self.data, len(self._targets)
        # If each class is one group, no row can be scored with its group held out.
        ungrouped = data.with_targets(groups=None)
        folds = data.make_splits(n_folds, self._seed) or ungrouped.make_splits(n_folds, self._seed)
        has_many_classes = data.targets.n_classes > _MAX_CLASSES_FOR_ALL_FOLDS
        if n_rows <= MAX_UNSAMPLED_ROWS * (1 if has_many_classes else 2):
            return folds
        # One fold is enough. Groups can make their sizes very unequal.
        folds.sort(key=lambda fold: abs(len(fold.test_indices) - len(data) / n_folds))
        return [self._limit_test_rows(fold) for fold in folds[:1]]

    def _limit_test_rows(self, split: Split) -> Split:
        size = max(_MIN_TEST_ROWS, _MAX_TEST_SCORES // self._targets.n_classes)
        kept = np.sort(
            np.random.default_rng(self._seed).permutation(len(split.test_indices))[:size]
        )
        return replace(
            split, test_indices=split.test_indices[kept], test_weights=split.test_weights[kept]
        )

    def _reduce(self, fold: Split) -> Split:
        """Return `fold` with a quarter of its training rows."""
        strata = self.data.targets.strata[fold.train_indices]
        size = max(len(strata) // 4, len(np.unique(strata)))
        kept = draw_stratified_sample(strata, size, self._seed)
        train, weights = fold.train_indices[kept], fold.train_weights[kept]
        return replace(fold, train_indices=train, train_weights=weights)

    def fit_calibrator(self, scores: Sequence[HostArray]) -> Calibrator:
        """Fit the calibrator to `scores`, which holds an array for each of `splits`."""
        n_folds = len(self._folds)
        targets, n_samples = self._get_test_targets()
        fit = partial(
            fit_calibrator, targets=targets, n_samples=n_samples, known_classes=self._known_classes
        )
        calibrator: Any = fit(np.concatenate(scores[:n_folds]))
        if len(scores) == n_folds:
            return calibrator
        # A model of more rows is right more often at the same score, and the best β is about
        # linear in log n. So continue the trend from the reduced folds.
        smaller = fit(np.concatenate(scores[n_folds:]), initial=calibrator)
        growth = len(self._targets) / len(self._folds[0].train_indices)
        return calibrator.extrapolate(smaller, min(1.0, math.log(growth, _N_FOLDS)))

    def _get_test_targets(self) -> tuple[Targets, float]:
        """Return the targets of all folds' test rows, and their number of independent samples."""
        targets = self.data.targets.take(np.concatenate([f.test_indices for f in self._folds]))
        weights = np.concatenate([fold.test_weights for fold in self._folds])
        # Copies are one sample, but a row that is divided among folds counts for its repeats.
        fractions = weights / targets.weights
        n_samples = float(np.sum(np.where(fractions < 1, fractions * targets.repeats, 1)))
        return _replace_weights(targets, weights, self._targets), n_samples


class SubsetCalibration:
    """A `LazyCalibration` that refits the model on folds of a `CalibrationSample`."""

    def __init__(
        self,
        backend: Backend,
        data: TrainingSet,
        fit: FitFunction,
        seed: int,
        n_landmarks: int | None,
    ) -> None:
        self.backend = backend
        self._fit, self._seed, self._n_landmarks = fit, seed, n_landmarks
        self._source: TrainingSet | CalibrationSample = replace(data, uploaded=None)
        if not data.owns_rows:  # The caller could change them before `run`.
            self._source = self._get_sample()

    def _get_sample(self) -> CalibrationSample:
        if isinstance(self._source, CalibrationSample):
            return self._source
        return CalibrationSample(self._source, self._seed, self._n_landmarks)

    @np.errstate(all="ignore")
    def run(self, backend: Backend) -> Calibrator:
        sample = self._get_sample()
        if sample.is_in_sample:
            warnings.warn(
                "No row could be held out for calibration, because each class has one distinct "
                "row. The probabilities are fitted to the training rows' own scores, and may be "
                "overconfident. Add a second row to each class.",
                stacklevel=1,
            )
        is_small = len(sample.data) <= MAX_UNSAMPLED_ROWS
        if is_small:
            backend = open_backend("numpy")
        is_threaded = is_small and len(sample.data) >= _MIN_THREADED_ROWS and len(sample.splits) > 2
        score = partial(self._score_split, backend, sample.data)
        with backend.solver_context():
            scores = list((backend.map if is_threaded else map)(score, sample.splits))
            return sample.fit_calibrator(scores)

    def _score_split(self, backend: Backend, data: TrainingSet, split: Split) -> HostArray:
        """Return the scores of the test rows. A class that `data` lacks is not solved for."""
        scores = np.zeros((len(split.test_indices), data.targets.n_classes))
        classes = find_present_classes(data.targets)
        data = replace(data, targets=keep_classes(data.targets, classes))
        scores[:, classes] = fit_and_evaluate(backend, data, self._fit, lambda F, _: F, split)
        return scores


@dataclass(frozen=True)
class LeaveOneOutCalibration:
    """A `LazyCalibration` for a model that gave leave-one-out scores of a sample of its rows."""

    backend: Backend
    scores: HostArray
    targets: Targets
    known_classes: HostArray

    @np.errstate(all="ignore")
    def run(self, backend: Backend) -> Calibrator:
        return fit_calibrator(self.scores, self.targets, len(self.scores), self.known_classes)


def prepare_leave_one_out(
    backend: Backend,
    data: TrainingSet,
    compute_scores: Callable[[TrainingSet, HostArray], HostArray],
    seed: int,
) -> LeaveOneOutCalibration | None:
    """Score a sample of `data` with `compute_scores(rows, indices)`, which leaves each row out.

    Return None if folds are affordable, or if related rows would leak a left-out row's label.
    """
    if len(data) <= 2 * MAX_UNSAMPLED_ROWS or data.targets.groups is not None:
        return None
    size = min(_MAX_LEAVE_ONE_OUT_ROWS, max(len(data) // 16, _MIN_TEST_ROWS))
    indices, sample = _draw_sample(data, size, seed)
    targets, row_ids = sample.targets, number_distinct_rows(sample.rows)
    # A pair of copies is in the sample with probability (len(indices) / len(data))².
    copy_fraction = (len(indices) - row_ids.max() - 1) * len(data) / len(indices) ** 2
    if copy_fraction > _MAX_COPY_FRACTION or are_duplicates_natural(
        sample.rows, targets.class_indices, row_ids, targets.repeats
    ):
        return None
    with backend.solver_context():
        scores = compute_scores(replace(sample, targets=data.targets.take(indices)), indices)
    targets = _replace_weights(targets, targets.weights, data.targets)
    return LeaveOneOutCalibration(backend, scores, targets, np.unique(data.targets.class_indices))


def _draw_sample(data: TrainingSet, size: int, seed: int) -> tuple[HostArray, TrainingSet]:
    """Return the indices of a stratified sample, and an in-memory copy of its rows."""
    strata = data.targets.strata
    indices = draw_stratified_sample(strata, size, seed)
    sample, sampled = data.take(indices).load_rows(), strata[indices]
    # A rare class is over-represented in the sample, so its rows get less weight.
    expected_counts = np.bincount(strata)[sampled] * len(sampled) / len(strata)
    factors = np.minimum(1, expected_counts / np.bincount(sampled)[sampled])
    return indices, sample.with_targets(weights=sample.targets.weights * factors)


def _replace_weights(targets: Targets, weights: HostArray, original: Targets) -> Targets:
    """Return `targets` with `weights`, and with repeats that keep the `original` class weights."""
    repeats, totals = (
        np.bincount(original.class_indices, values)[targets.class_indices]
        for values in (original.repeats, original.weights)
    )
    return replace(targets, weights=weights, repeats=weights * (repeats / totals))
