"""From a fold's held-out scores to the value of `scoring` under each walk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import get_scorer, log_loss, make_scorer

from rawa_accel._core.calibration import Calibrator, compute_probabilities, fit_calibrator
from rawa_accel._core.data import TrainingSet
from rawa_accel._core.targets import Targets
from rawa_accel._search.folds import Fold, is_multilabel
from rawa_accel._search.propagation import WalkScores
from rawa_accel._utils.arrays import HostArray


class ClassCounts(NamedTuple):
    """Weighted numbers of rows. The last axis of each array has an entry for each class."""

    true_positives: HostArray
    actual: HostArray
    predicted: HostArray


class Confusion(NamedTuple):
    """What the label metrics need, for all walks of one fold.

    Attributes
    ----------
    true_positives, actual, predicted : arrays of shape (n_walks, n_classes)
    is_averaged : boolean array of shape (n_walks, n_classes)
        Whether a class counts in a macro average.
    accuracy : array of shape (n_walks,)
        The fraction of the rows whose labels are all right.
    """

    true_positives: HostArray
    actual: HostArray
    predicted: HostArray
    is_averaged: HostArray
    accuracy: HostArray


def _divide(numerator: HostArray, denominator: HostArray) -> HostArray:
    """Divide, and give 0 for a denominator of 0."""
    return numerator / np.where(denominator > 0, denominator, np.inf)


def _compute_recall(confusion: Confusion) -> HostArray:
    return _divide(confusion.true_positives, confusion.actual)


def _compute_precision(confusion: Confusion) -> HostArray:
    return _divide(confusion.true_positives, confusion.predicted)


def _compute_f1(confusion: Confusion) -> HostArray:
    return _divide(2 * confusion.true_positives, confusion.actual + confusion.predicted)


def _compute_micro_f1(confusion: Confusion) -> HostArray:
    totals = np.sum(confusion.actual + confusion.predicted, axis=1)
    return _divide(2 * confusion.true_positives.sum(axis=1), totals)


def _compute_matthews(confusion: Confusion) -> HostArray:
    actual, predicted = (
        counts / counts.sum(axis=1, keepdims=True)
        for counts in (confusion.actual, confusion.predicted)
    )
    variances = (1 - np.vecdot(actual, actual)) * (1 - np.vecdot(predicted, predicted))
    return _divide(confusion.accuracy - np.vecdot(actual, predicted), np.sqrt(np.abs(variances)))


VECTORIZED_METRICS: dict[str, Callable[[Confusion], HostArray]] = {
    "accuracy": lambda c: c.accuracy,
    "balanced_accuracy": lambda c: np.average(_compute_recall(c), 1, c.actual > 0),
    "f1_macro": lambda c: np.average(_compute_f1(c), 1, c.is_averaged),
    "f1_micro": _compute_micro_f1,
    "f1_weighted": lambda c: _divide(np.vecdot(_compute_f1(c), c.actual), c.actual.sum(axis=1)),
    "matthews_corrcoef": _compute_matthews,
    "precision_macro": lambda c: np.average(_compute_precision(c), 1, c.is_averaged),
    "recall_macro": lambda c: np.average(_compute_recall(c), 1, c.is_averaged),
}
"""scikit-learn's scorers that are computed here, for all walks at once."""
SINGLE_LABEL_METRICS = ("balanced_accuracy", "matthews_corrcoef")


@dataclass(frozen=True)
class FoldPredictions:
    """What a fold's single-label model predicts for its test rows, under each walk.

    `get_calibrator(walk)` is costly, so it is called only if a prediction needs it.
    """

    fold: Fold
    scores: WalkScores
    get_calibrator: Callable[[int], Any]

    @cached_property
    def encoded_labels(self) -> HostArray:
        """The predicted class indices, of shape (n_walks, n_rows)."""
        return self.scores.predict_classes(self.fold.known_classes)

    def get_labels(self, walk: int) -> HostArray:
        """Return the result of `predict`."""
        return self.fold.train_targets.head.decode(self.encoded_labels[walk])

    def get_decisions(self, scores: HostArray) -> HostArray:
        """Return the result of `decision_function`, given one walk's `scores`."""
        scores = self._pad_classes(scores)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def compute_probabilities(self, scores: HostArray, walk: int) -> HostArray:
        """Return the result of `predict_proba`. A class that the fold lacks gets 0."""
        calibrator = self.get_calibrator(walk)
        return self._pad_classes(compute_probabilities(calibrator, scores, self._logit_mask))

    def compute_confusion(self, truth: Targets) -> Confusion:
        labels, weights = self.encoded_labels, self.fold.test_weights
        expected, n_classes = truth.class_indices, truth.n_classes
        shape = len(labels), n_classes
        cells = (labels + n_classes * np.arange(len(labels))[:, None]).ravel()

        def sum_by_prediction(values: HostArray) -> HostArray:
            values = np.broadcast_to(values, labels.shape).ravel()
            return np.bincount(cells, values, len(labels) * n_classes).reshape(shape)

        true_positives = sum_by_prediction((labels == expected) * weights)
        actual = np.broadcast_to(np.bincount(expected, weights, n_classes), shape)
        # As in scikit-learn, a true or predicted class is averaged whatever its weight.
        occurrences = sum_by_prediction(np.ones(1)) + np.bincount(expected, minlength=n_classes)
        accuracy = true_positives.sum(axis=1) / actual.sum(axis=1)
        predicted = sum_by_prediction(weights)
        return Confusion(true_positives, actual, predicted, occurrences > 0, accuracy)

    @cached_property
    def _logit_mask(self) -> HostArray:
        is_absent = np.isin(self.fold.known_classes, self.fold.train_targets.absent_classes)
        return np.where(is_absent, -np.inf, 0)

    def _pad_classes(self, columns: HostArray) -> HostArray:
        padded = np.zeros((len(columns), self.fold.train_targets.n_classes))
        padded[:, self.fold.known_classes] = columns
        return padded


class MultiLabelFoldPredictions(FoldPredictions):
    """The same for a multi-label model, whose labels need the calibrator too."""

    @cached_property
    def encoded_labels(self) -> HostArray:
        """The predicted labels, as booleans of shape (n_walks, n_rows, n_labels)."""
        return np.stack(
            [
                self.get_calibrator(walk).select_labels(self.compute_probabilities(scores, walk))
                for walk, scores in enumerate(self.scores.iterate_scores(self.fold.known_classes))
            ]
        )

    def get_labels(self, walk: int) -> HostArray:
        return self.encoded_labels[walk].astype(np.int64)

    def get_decisions(self, scores: HostArray) -> HostArray:
        return scores

    def compute_confusion(self, truth: Targets) -> Confusion:
        labels, weights = self.encoded_labels, self.fold.test_weights
        expected = truth.encode_labels() > 0
        true_positives = weights @ (labels & expected)
        actual = np.broadcast_to(weights @ expected, true_positives.shape)
        accuracy = np.average(np.all(labels == expected, axis=2), 1, weights)
        is_averaged = np.ones(actual.shape, bool)
        return Confusion(true_positives, actual, weights @ labels, is_averaged, accuracy)


def fit_pooled_calibrators(
    targets: Targets, folds: Sequence[Fold], scores: Sequence[WalkScores]
) -> list[Calibrator]:
    """Return a calibrator for each walk, fitted to the test rows of all `folds` together."""
    indices = np.concatenate([fold.test_indices for fold in folds])
    tested = targets.take(indices)
    tested = replace(tested, repeats=tested.weights)  # No label needs unweighted probabilities.
    known_classes = np.unique(targets.class_indices[targets.weights > 0])
    n_samples = int(np.count_nonzero(np.bincount(indices, tested.weights)))
    calibrators: list[Calibrator] = []
    by_fold = (each.iterate_scores(folds[0].known_classes) for each in scores)
    for parts in zip(*by_fold, strict=True):
        # A walk changes the calibrator little, so starting from the first saves most iterations.
        initial = calibrators[0] if calibrators else None
        pooled = np.concatenate(parts)
        calibrators.append(fit_calibrator(pooled, tested, n_samples, known_classes, initial))
    return calibrators


class Metric:
    """The validated `scoring` parameter.

    None means accuracy, or micro-F1 for multi-label y. That default is weighted by the
    class weights too, since the search would otherwise select a model that undoes them.
    """

    def __init__(self, scoring: Any, targets: Targets, is_weighted: bool) -> None:
        self._is_weighted, self._is_multilabel = is_weighted, is_multilabel(targets)
        self.is_default = scoring is None
        if self.is_default:
            scoring = "f1_micro" if self._is_multilabel else "accuracy"
        if not (isinstance(scoring, str) or callable(scoring)):
            raise ValueError(f"scoring must be one scorer or its name, not {scoring!r}.")
        if self._is_multilabel and scoring in SINGLE_LABEL_METRICS:
            raise ValueError(
                f"scoring={scoring!r} needs single-label targets, but y has {targets.n_classes} "
                "columns. 'f1_macro' also gives each label the same weight."
            )
        self._name = scoring if isinstance(scoring, str) else ""
        self._scorer = get_scorer(scoring)
        if is_weighted and not _takes_sample_weight(self._scorer):
            raise ValueError("sample_weight was given, but scoring takes no sample_weight.")

    def evaluate(
        self,
        data: TrainingSet,
        fold: Fold,
        scores: WalkScores,
        get_calibrator: Callable[[int], Calibrator],
    ) -> tuple[HostArray, ClassCounts | None]:
        """Return the metric under each walk and, for a vectorised metric, the counts behind it."""
        kind = MultiLabelFoldPredictions if self._is_multilabel else FoldPredictions
        predictions = kind(fold, scores, get_calibrator)
        if self._name not in VECTORIZED_METRICS:
            return self._call_scorer(data, predictions), None
        confusion = predictions.compute_confusion(data.targets.take(fold.test_indices))
        counts = ClassCounts(confusion.true_positives, confusion.actual, confusion.predicted)
        return VECTORIZED_METRICS[self._name](confusion), counts

    def _call_scorer(self, data: TrainingSet, predictions: FoldPredictions) -> HostArray:
        fold, head, scorer = predictions.fold, data.targets.head, self._scorer
        classes = np.arange(len(head.classes)) if self._is_multilabel else head.classes
        if self._name == "neg_log_loss" and not self._is_multilabel:  # A fold may lack a class.
            scorer = make_scorer(
                log_loss, greater_is_better=False, response_method="predict_proba", labels=classes
            )
        X = data.rows[fold.test_indices]
        if not data.n_features:
            X = X[:, fold.unmerged_indices]
        y = head.decode(data.targets.class_indices[fold.test_indices])
        options = {"sample_weight": fold.test_weights} if self._is_weighted else {}
        models = (
            HeldOutClassifier(classes, X, predictions, walk, scores)
            for walk, scores in enumerate(predictions.scores.iterate_scores(fold.known_classes))
        )
        return np.array([scorer(model, X, y, **options) for model in models], float)


def _takes_sample_weight(scorer: Callable[..., float]) -> bool:
    parameters = signature(scorer).parameters.values()
    return any(p.name == "sample_weight" or p.kind == p.VAR_KEYWORD for p in parameters)


@dataclass(eq=False, repr=False)
class HeldOutClassifier(ClassifierMixin, BaseEstimator):
    """The estimator that a scorer receives. It can predict only the fold's test `rows`."""

    classes_: HostArray
    rows: HostArray
    predictions: FoldPredictions
    walk: int
    scores: HostArray

    def predict(self, X: Any) -> HostArray:
        self._check_rows(X)
        return self.predictions.get_labels(self.walk)

    def decision_function(self, X: Any) -> HostArray:
        self._check_rows(X)
        return self.predictions.get_decisions(self.scores)

    def predict_proba(self, X: Any) -> HostArray:
        self._check_rows(X)
        return self.predictions.compute_probabilities(self.scores, self.walk)

    def _check_rows(self, X: Any) -> None:
        if X is not self.rows and not np.array_equal(X, self.rows):
            raise ValueError(
                "In RaWaClassifierCV a scorer can predict only the rows that it is given. For "
                "other rows, use GridSearchCV with RaWaClassifier."
            )
