"""The results of an evaluation: each model's held-out predictions, and their metrics."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from rawa_accel._utils.arrays import HostArray
from rawa_accel.io import Dataset
from rawa_accel.pipeline._fit import Parameters
from rawa_accel.pipeline._labels import compute_confidence, format_label_cells

_Z_SCORE = NormalDist().inv_cdf(0.975)
CALIBRATION_BIN_COUNT = 10

# The confusion matrix of more classes would be gigabytes of JSON.
_MAX_JSON_CONFUSION_CLASSES = 1000


@dataclass(frozen=True)
class Metrics:
    """The accuracy and other metrics of some predictions. An undefined value is NaN.

    A per-class metric pools the repeats, and an overall metric is their mean.
    """

    classes: HostArray
    sizes: HostArray
    sensitivity: HostArray
    precision: HostArray
    specificity: HostArray
    class_mcc: HostArray
    """The Matthews correlation of each class against the rest."""
    confusion: HostArray | None
    """A row for each true class and a column for each predicted one, summed over the repeats.

    It is None for multi-label data.
    """
    correct: HostArray
    """Of shape (n_repeats, n_samples): whether a row's predicted labels equal its true ones."""
    accuracy_interval: tuple[float, float]
    """The 95% confidence interval."""
    jaccard: float
    micro_f1: float
    macro_f1: float
    mcc: float
    """The Matthews correlation or, for multi-label data, its mean over the labels."""
    majority_baseline: float = math.nan
    """The accuracy of always predicting the most frequent class, or set of labels."""

    @property
    def is_multilabel(self) -> bool:
        return self.confusion is None

    @property
    def accuracies(self) -> HostArray:
        """The accuracy of each repeat."""
        return self.correct.mean(axis=1)

    @property
    def accuracy(self) -> float:
        """The fraction of rows whose predicted labels equal their true ones."""
        return float(self.accuracies.mean())

    @property
    def accuracy_sd(self) -> float:
        """The standard deviation of the accuracy over the repeats, not a confidence interval."""
        return float(self.accuracies.std(ddof=1)) if len(self.accuracies) > 1 else math.nan

    @property
    def balanced_accuracy(self) -> float:
        """The mean of the classes' sensitivities."""
        present = self.sizes > 0
        return float(self.sensitivity[present].mean()) if present.any() else math.nan

    @property
    def never_predicted(self) -> HostArray:
        """The classes that have rows but were predicted for none."""
        return self.classes[(self.sizes > 0) & np.isnan(self.precision)]


@np.errstate(invalid="ignore")
def compute_metrics(
    y: ArrayLike,
    predicted: ArrayLike,
    *,
    classes: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Metrics:
    """Compare the true labels with one set of predictions, or with one set for each repeat.

    Parameters
    ----------
    y : array-like of shape (n_samples,) or (n_samples, n_classes)
        A label for each row, or a multi-label matrix of 0 and 1.
    predicted : array-like of y's shape, or of shape (n_repeats, *y.shape)
    classes : array-like of shape (n_classes,), default=None
        The names of a matrix's columns, or all the labels, sorted. By default, those in y.
        Averages over the classes leave out those that y lacks.
    groups : array-like of shape (n_samples,), default=None
        Marks rows whose errors are correlated, which widens the confidence interval.

    Examples
    --------
    >>> compute_metrics(["a", "a", "b", "b"], ["a", "a", "a", "b"]).sensitivity.tolist()
    [1.0, 0.5]
    >>> compute_metrics([[1, 1], [0, 1]], [[1, 0], [0, 1]]).jaccard
    0.75
    """
    truth, repeats = np.asarray(y), np.asarray(predicted)
    repeats = repeats[None] if repeats.ndim == truth.ndim else repeats
    if repeats.shape[1:] != truth.shape:
        raise ValueError(f"y has shape {truth.shape}, but predicted has {np.shape(predicted)}.")
    is_multilabel = truth.ndim == 2
    if classes is None:
        classes = np.arange(truth.shape[1]) if is_multilabel else np.unique(truth)
    names = np.asarray(classes)
    if len(names) < 2:
        raise ValueError("y must have two classes or more.")
    compare = _compare_label_sets if is_multilabel else _compare_labels
    comparison = compare(truth, repeats, names)

    # Each count has shape (n_repeats, n_classes).
    tp, sizes = comparison.true_positives * 1.0, comparison.true_counts
    fp, fn = comparison.predicted_counts - tp, sizes - tp
    tn, present = len(truth) - tp - fp - fn, sizes > 0
    if is_multilabel:
        mcc = np.nan_to_num(_compute_binary_mcc(tn, fp, fn, tp))[:, present]
    else:
        mcc = _compute_multiclass_mcc(tp, comparison.predicted_counts, sizes)
    return Metrics(
        names,
        sizes,
        sensitivity=tp.sum(0) / (tp + fn).sum(0),
        precision=tp.sum(0) / (tp + fp).sum(0),
        specificity=tn.sum(0) / (tn + fp).sum(0),
        class_mcc=_compute_binary_mcc(tn.sum(0), fp.sum(0), fn.sum(0), tp.sum(0)),
        confusion=comparison.confusion,
        correct=comparison.correct,
        accuracy_interval=compute_accuracy_interval(comparison.correct.mean(axis=0), groups),
        jaccard=comparison.jaccard,
        micro_f1=float(np.mean(2 * tp.sum(1) / (2 * tp + fp + fn).sum(1))),
        macro_f1=float(np.mean((2 * tp / (2 * tp + fp + fn))[:, present])),
        mcc=float(mcc.mean()),
        majority_baseline=comparison.majority_count / len(truth),
    )


class _Comparison(NamedTuple):
    correct: HostArray
    true_counts: HostArray
    predicted_counts: HostArray
    true_positives: HostArray
    confusion: HostArray | None
    jaccard: float
    majority_count: int


def _compare_labels(truth: HostArray, repeats: HostArray, classes: HostArray) -> _Comparison:
    if not (np.isin(repeats, classes).all() and np.isin(truth, classes).all()):
        raise ValueError("predicted has a label that y lacks. Give all the labels as `classes`.")
    truth, repeats = np.searchsorted(classes, truth), np.searchsorted(classes, repeats)
    class_count, correct = len(classes), repeats == truth
    true_counts = np.bincount(truth, minlength=class_count)
    confusion = np.bincount((truth * class_count + repeats).ravel(), minlength=class_count**2)
    return _Comparison(
        correct,
        true_counts,
        np.array([np.bincount(labels, minlength=class_count) for labels in repeats]),
        np.array([np.bincount(truth[matches], minlength=class_count) for matches in correct]),
        confusion.reshape(class_count, class_count),
        float(correct.mean()),
        int(true_counts.max()),
    )


def _compare_label_sets(truth: HostArray, repeats: HostArray, classes: HostArray) -> _Comparison:
    if len(classes) != truth.shape[1]:
        raise ValueError(f"classes has {len(classes)} names, but y has {truth.shape[1]} columns.")
    truth, repeats = truth != 0, repeats != 0
    matches = truth & repeats
    intersections, unions = matches.sum(axis=2), (truth | repeats).sum(axis=2)
    return _Comparison(
        intersections == unions,
        truth.sum(axis=0),
        repeats.sum(axis=1),
        matches.sum(axis=1),
        None,
        float(np.where(unions > 0, intersections / unions, 1).mean()),
        int(np.unique(np.packbits(truth, axis=1), axis=0, return_counts=True)[1].max()),
    )


def _compute_binary_mcc(tn: HostArray, fp: HostArray, fn: HostArray, tp: HostArray) -> HostArray:
    return (tp * tn - fp * fn) / np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))


def _compute_multiclass_mcc(
    true_positives: HostArray, predicted_counts: HostArray, true_counts: HostArray
) -> HostArray:
    """Return the Matthews correlation of each repeat, or 0 where either side has one class."""
    total = true_counts.sum()
    predicted, true = predicted_counts / total, true_counts / total
    covariance = true_positives.sum(axis=1) / total - predicted @ true
    variances = (1 - np.square(predicted).sum(axis=1)) * (1 - true @ true)
    return covariance / np.sqrt(np.where(variances > 0, variances, np.inf))


def compute_accuracy_interval(correct: HostArray, groups: ArrayLike | None) -> tuple[float, float]:
    """Return the 95% confidence interval for the mean of `correct`, whose values are in [0, 1].

    With `groups`, the sample size is the number of independent rows with the same variance.
    """
    accuracy, row_count = float(correct.mean()), len(correct)
    if groups is None:
        return compute_wilson_interval(accuracy, row_count)
    group_indices = np.unique(np.asarray(groups), return_inverse=True)[1]
    residuals = np.bincount(group_indices, correct - accuracy)
    group_count = len(residuals)
    if accuracy in (0, 1) or group_count == 1:
        return compute_wilson_interval(accuracy, group_count)
    variance = float(residuals @ residuals) / row_count**2 * group_count / (group_count - 1)
    effective_count = accuracy * (1 - accuracy) / variance if variance else row_count
    return compute_wilson_interval(accuracy, min(row_count, effective_count))


def compute_wilson_interval(proportion: float, sample_size: float) -> tuple[float, float]:
    """Return the 95% Wilson score interval of a proportion."""
    shrinkage = _Z_SCORE**2 / sample_size
    center = proportion + shrinkage / 2
    margin = math.sqrt(shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4)
    return max(0, center - margin) / (1 + shrinkage), min(1, (center + margin) / (1 + shrinkage))


class CalibrationBins(NamedTuple):
    """Probabilities in bins of equal width. Empty bins are left out."""

    stated: HostArray
    """The mean probability in each bin."""
    observed: HostArray
    """The fraction of positive outcomes in each bin."""
    counts: HostArray

    @classmethod
    def from_outcomes(cls, probabilities: HostArray, outcomes: HostArray) -> Self:
        """Bin `probabilities` with the `outcomes`, 0 or 1, of the same shape."""
        scaled = probabilities.ravel() * CALIBRATION_BIN_COUNT
        indices = np.minimum(scaled, CALIBRATION_BIN_COUNT - 1).astype(int)
        counts = np.bincount(indices)
        occupied = counts > 0
        stated = np.bincount(indices, probabilities.ravel())[occupied] / counts[occupied]
        observed = np.bincount(indices, outcomes.ravel())[occupied] / counts[occupied]
        return cls(stated, observed, counts[occupied])

    @property
    def error(self) -> float:
        """The expected calibration error."""
        return float(np.average(np.abs(self.stated - self.observed), weights=self.counts))


def compute_coverage_curve(
    confidence: HostArray, correct: HostArray, thresholds: HostArray
) -> tuple[HostArray, HostArray]:
    """Return the fraction of rows whose confidence reaches each threshold, and their accuracy."""
    order = np.argsort(confidence, axis=None)[::-1]
    kept_counts = np.searchsorted(-confidence.ravel()[order], -thresholds, "right")
    correct_counts = np.r_[0, np.cumsum(correct.ravel()[order])][kept_counts]
    return kept_counts / len(order), correct_counts / np.where(kept_counts > 0, kept_counts, np.nan)


@dataclass(frozen=True)
class HeldOut:
    """One model's results on rows that it was not fitted on."""

    name: str
    metrics: Metrics
    predicted: HostArray
    """The predicted labels, of shape (n_repeats, *y.shape)."""
    scores: HostArray
    """Of shape (n_repeats, n_samples, n_classes). Higher is more likely. Empty if not asked for."""
    folds: HostArray
    """Of shape (n_repeats, n_samples): the fold, from 0, in which each row was tested."""
    parameters: list[Parameters]
    """The settings of each fold's model."""
    seconds: float
    unweighted_probabilities: HostArray | None = None
    """Under class weights, each label's probability at the classes' real frequencies."""

    @property
    def fold_accuracies(self) -> HostArray:
        """The accuracy in each fold of each repeat."""
        repeats = zip(self.folds, self.metrics.correct, strict=True)
        return np.concatenate(
            [np.bincount(folds, correct) / np.bincount(folds) for folds, correct in repeats]
        )

    @property
    def probabilities(self) -> HostArray:
        """RaWa's scores, with 0 for a class that a fold's training rows lacked."""
        return np.maximum(self.scores, 0)

    @property
    def confidence(self) -> HostArray:
        """The confidence that `rawa predict` would give, of shape (n_repeats, n_samples)."""
        flags = encode_flags(self.predicted, self.metrics)
        return compute_confidence(self._get_real_probabilities(), flags)

    def _get_real_probabilities(self) -> HostArray:
        unweighted = self.unweighted_probabilities
        return self.probabilities if unweighted is None else unweighted

    def as_dict(self) -> dict[str, Any]:
        """Return the metrics, under the keys of `rawa evaluate --json`."""
        metrics = self.metrics
        multilabel = {"jaccard": metrics.jaccard, "micro_f1": metrics.micro_f1}
        has_few_classes = len(metrics.classes) <= _MAX_JSON_CONFUSION_CLASSES
        return {
            "accuracy": metrics.accuracy,
            "accuracy_interval": list(metrics.accuracy_interval),
            "accuracy_sd": metrics.accuracy_sd,
            "repeat_accuracies": metrics.accuracies,
            "fold_accuracies": self.fold_accuracies,
            "balanced_accuracy": metrics.balanced_accuracy,
            "majority_baseline": metrics.majority_baseline,
            "never_predicted": metrics.never_predicted,
            **(multilabel if metrics.is_multilabel else {}),
            "macro_f1": metrics.macro_f1,
            "mcc": metrics.mcc,
            "classes": [
                {
                    "name": name,
                    "rows": metrics.sizes[index],
                    "sensitivity": metrics.sensitivity[index],
                    "precision": metrics.precision[index],
                    "specificity": metrics.specificity[index],
                    "mcc": metrics.class_mcc[index],
                }
                for index, name in enumerate(metrics.classes)
            ],
            "confusion_matrix": metrics.confusion if has_few_classes else None,
            "parameters": self.parameters,
            "seconds": self.seconds,
        }


@dataclass(frozen=True)
class WalkCurves:
    """Cross-validated accuracy over α and t, with the other parameters fixed."""

    laziness: list[float]
    steps: list[int]
    accuracy: HostArray
    """Of shape (n_laziness, n_steps)."""
    fixed: Parameters


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`."""

    protocol: str
    """One of "nested", "defaults" and "paper", or "saved" for the test of a saved model."""
    method: str
    """The protocol, in words."""
    y: HostArray
    rawa: HeldOut
    """RaWa's results. `rawa.metrics.accuracy` is the estimate of its accuracy."""
    svm: HeldOut | None = None
    curves: WalkCurves | None = None
    fold_kind: str = "random"
    """One of "random", "grouped", "grouped by homology", "grouped by copies" and "test set"."""
    training_overlap: int | None = None
    """For a saved model, the number of test rows that it was trained on."""

    @property
    def models(self) -> list[HeldOut]:
        """RaWa's results, and the SVM's if there are any."""
        return [self.rawa] if self.svm is None else [self.rawa, self.svm]

    @property
    def calibration(self) -> CalibrationBins | None:
        """RaWa's confidence against its accuracy or, for multi-label data, every probability."""
        rawa = self.rawa
        if not rawa.scores.size:
            return None
        if not rawa.metrics.is_multilabel:
            return CalibrationBins.from_outcomes(rawa.confidence, rawa.metrics.correct)
        outcomes = np.broadcast_to(self.y, rawa.scores.shape)
        return CalibrationBins.from_outcomes(rawa._get_real_probabilities(), outcomes)

    def as_dict(self) -> dict[str, Any]:
        """Return what `rawa evaluate --json` prints. An undefined value is None."""
        calibration = self.calibration
        return _to_json_types(
            {
                "protocol": self.protocol,
                "method": self.method,
                "fold_kind": self.fold_kind,
                "training_overlap": self.training_overlap,
                "optimistic": self.protocol == "paper" or bool(self.training_overlap),
                **self.rawa.as_dict(),
                "calibration_error": None if calibration is None else calibration.error,
                "svm": None if self.svm is None else self.svm.as_dict(),
                "walk_curves": None if self.curves is None else vars(self.curves),
            }
        )


def encode_flags(labels: HostArray, metrics: Metrics) -> HostArray:
    """Return true or predicted `labels` with a last axis that has a boolean for each class."""
    return labels != 0 if metrics.is_multilabel else labels[..., None] == metrics.classes


def iterate_prediction_blocks(evaluation: Evaluation, data: Dataset) -> Iterator[dict[str, Any]]:
    """Yield the columns of the table of held-out predictions, one repeat at a time."""
    rawa, row_count = evaluation.rawa, len(evaluation.y)
    classes = [str(name) for name in rawa.metrics.classes]
    ids = data.row_names(np.arange(row_count))
    true_labels = format_label_cells(classes, encode_flags(evaluation.y, rawa.metrics))
    repeats = zip(rawa.predicted, rawa.probabilities, rawa.confidence, rawa.folds, strict=True)
    for repeat, (predicted, probabilities, confidence, folds) in enumerate(repeats, 1):
        block: dict[str, Any] = {
            "id": ids,
            "true_label": true_labels,
            "label": format_label_cells(classes, encode_flags(predicted, rawa.metrics)),
            "confidence": confidence,
        }
        block |= {f"p_{name}": probabilities[:, index] for index, name in enumerate(classes)}
        if evaluation.protocol != "saved":
            block |= {"fold": list(map(str, folds + 1)), "repeat": [str(repeat)] * row_count}
        if data.groups is not None:
            block["group"] = list(map(str, data.groups))
        yield block


def _to_json_types(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _to_json_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_to_json_types(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
