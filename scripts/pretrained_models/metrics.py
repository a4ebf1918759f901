"""The selection objective, and the figures on a model's page."""

from collections.abc import Sequence

import numpy as np
from sklearn import metrics

from rawa_accel.proteins._signals import find_attended_region

_CALIBRATION_BINS = 15
_THRESHOLDS = np.arange(0.2, 0.51, 0.025).round(3)
_N_TERMINAL_LENGTH = 40


def compute_objective(labels: np.ndarray, scores: np.ndarray) -> float:
    """Return accuracy + macro-F1 / 4 or, for multi-label data, micro-F1 at the best threshold."""
    if labels.ndim > 1:
        return select_threshold(labels, scores - scores.mean() + labels.mean())[1]
    predicted = np.unique(labels)[scores.argmax(axis=1)]
    return np.mean(predicted == labels) + metrics.f1_score(labels, predicted, average="macro") / 4


def apply_threshold(probabilities: np.ndarray, threshold: float) -> np.ndarray:
    """Return which labels reach `threshold`. Each row keeps its most probable label."""
    return probabilities >= np.minimum(threshold, probabilities.max(axis=1, keepdims=True))


def select_threshold(labels: np.ndarray, probabilities: np.ndarray) -> tuple[float, float]:
    """Return the threshold with the best micro-F1, and that score."""
    scores = [
        metrics.f1_score(labels, apply_threshold(probabilities, threshold), average="micro")
        for threshold in _THRESHOLDS
    ]
    return float(_THRESHOLDS[np.argmax(scores)]), max(scores)


def score_labels(labels: np.ndarray, predicted: np.ndarray) -> dict:
    """Return the overall figures for two arrays of class names, and each class's."""
    return {
        "proteins": len(labels),
        "accuracy": np.mean(predicted == labels),
        "macro_f1": metrics.f1_score(labels, predicted, average="macro"),
        "mcc": metrics.matthews_corrcoef(labels, predicted),
        "classes": metrics.classification_report(
            labels, predicted, output_dict=True, zero_division=0
        ),
    }


def score_probabilities(labels: np.ndarray, probabilities: np.ndarray, classes: np.ndarray) -> dict:
    """Return the figures of `score_labels`, and those of the calibration."""
    predicted, confidence = classes[probabilities.argmax(axis=1)], probabilities.max(axis=1)
    is_correct = predicted == labels
    bins = np.minimum((confidence * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
    masks = {minimum: confidence >= minimum for minimum in (0.5, 0.7, 0.9)}
    return score_labels(labels, predicted) | {
        "ece": np.abs(np.bincount(bins, is_correct - confidence)).sum() / len(bins),
        "coverage_and_accuracy": {
            minimum: (mask.mean(), is_correct[mask].mean())
            for minimum, mask in masks.items()
            if mask.any()
        },
    }


def score_multilabel(labels: np.ndarray, predicted: np.ndarray, classes: Sequence[str]) -> dict:
    """Return DeepLoc 2's figures for two 0/1 matrices, and each class's."""
    return {
        "proteins": len(labels),
        "exact_match": metrics.accuracy_score(labels, predicted),
        "jaccard": metrics.jaccard_score(labels, predicted, average="samples", zero_division=0),
        "micro_f1": metrics.f1_score(labels, predicted, average="micro"),
        "macro_f1": metrics.f1_score(labels, predicted, average="macro", zero_division=0),
        "labels_per_protein": predicted.sum(axis=1).mean(),
        "classes": metrics.classification_report(
            labels, predicted, target_names=classes, output_dict=True, zero_division=0
        ),
    }


def measure_n_terminal_attention(labels: np.ndarray, weights: Sequence[np.ndarray]) -> dict:
    """Return, for each class, how often the attended region lies in the first 40 residues."""
    stops = np.array([find_attended_region(each).stop for each in weights])
    return {
        name: np.mean(stops[labels == name] <= _N_TERMINAL_LENGTH) for name in np.unique(labels)
    }
