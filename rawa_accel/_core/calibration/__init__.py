"""Calibration of scores into probabilities: fitting and applying either kind of calibrator."""

from dataclasses import replace

import numpy as np

from rawa_accel._core.calibration.platt import (
    PlattCalibrator,
    compute_platt_probabilities,
    fit_platt,
    fit_unweighted_correction,
)
from rawa_accel._core.calibration.softmax import (
    SoftmaxCalibrator,
    compute_softmax_probabilities,
    convert_binary_scores,
    fit_softmax,
)
from rawa_accel._core.targets import MultiLabelHead, Targets
from rawa_accel._utils.arrays import HostArray

Calibrator = SoftmaxCalibrator | PlattCalibrator


def fit_calibrator(
    scores: HostArray,
    targets: Targets,
    n_samples: float,
    known_classes: HostArray,
    initial: Calibrator | None = None,
) -> Calibrator:
    """Fit the calibrator that suits `targets.head` to held-out scores.

    Parameters
    ----------
    scores : array of shape (n_rows, n_classes)
    targets : Targets
        Those of the same rows. Their class weights are `weights / repeats`.
    n_samples : float
        The number of independent samples that the rows stand for.
    known_classes : array of shape (n_known,)
        The sorted indices of the classes, or label sets, that the model was trained on.
    initial : Calibrator, default=None
        The calibrator of a similar model, which the result is to stay close to.
    """
    head, weights = targets.head, targets.weights
    calibrator: Calibrator
    if isinstance(head, MultiLabelHead):
        assert not isinstance(initial, SoftmaxCalibrator)
        labels, known_sets = head.sets[targets.class_indices], head.sets[known_classes]
        calibrator = fit_platt(scores, labels, weights, n_samples, known_sets, initial)
        logit_mask = np.zeros(targets.n_classes)
    else:
        assert not isinstance(initial, PlattCalibrator)
        known_scores = convert_binary_scores(scores, np).take(known_classes, axis=1)
        columns = np.searchsorted(known_classes, targets.class_indices)
        calibrator = fit_softmax(known_scores, columns, weights, n_samples, initial)
        logit_mask = np.where(np.isin(np.arange(targets.n_classes), known_classes), 0, -np.inf)
    if initial is not None or not _has_class_weights(targets):
        return calibrator
    probabilities = compute_probabilities(calibrator, scores, logit_mask)
    labels, real_weights = head.encode(targets.class_indices) > 0, targets.repeats * (weights > 0)
    correction = fit_unweighted_correction(probabilities, labels, weights, real_weights, n_samples)
    return replace(calibrator, unweighted=correction)


def _has_class_weights(targets: Targets) -> bool:
    is_weighted = targets.weights > 0
    factors = targets.weights[is_weighted] / targets.repeats[is_weighted]
    return bool(factors.max() > (1 + 1e-9) * factors.min())


def compute_probabilities(
    calibrator: Calibrator, scores: HostArray, logit_mask: HostArray
) -> HostArray:
    """Return the probabilities of `scores`; 0 in the columns where `logit_mask` is −∞."""
    arguments = scores, np.zeros(len(scores)), logit_mask
    if isinstance(calibrator, PlattCalibrator):
        return compute_platt_probabilities(*arguments, *calibrator.parameters, xp=np)
    return compute_softmax_probabilities(*arguments, *calibrator.parameters, xp=np)
