"""Platt scaling: one logistic function for each label, fitted to held-out scores."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from rawa_accel._utils.arrays import Array, HostArray

# Between these logits, a probability rounds to neither 0 nor 1.
_MIN_LOGIT, _MAX_LOGIT = -700.0, 36.0
MIN_SCORE_SCALE = 1e-9
"""Smaller scores carry no information: no held-out row is near a training row."""
# For scores of scale 1, the function that all labels share starts at p = 1/2 for F = 1/2.
_INITIAL_SLOPE, _INITIAL_OFFSET = 8.0, -4.0
# The precision of the Gaussian prior on (log slope, logit at the mean score), in samples.
_PRIOR_WEIGHTS = np.array([2.0, 0.05])
_MAX_STEP = np.array([1.0, 4.0])
_MAX_ITERATIONS, _LOSS_TOLERANCE = 50, 1e-4
# Above this many scores, each label's are summarised by a histogram.
_MAX_EXACT_SCORES, _N_BINS = 2**16, 64


@dataclass(frozen=True)
class PlattCalibrator:
    """Label j has the probability 1 / (1 + exp(−beta[j]·F[j] − offsets[j]))."""

    beta: HostArray
    offsets: HostArray
    at_least_one: bool
    """Whether every training row had a label, so that every prediction must have one."""
    unweighted: HostArray | None = None
    """The result of `fit_unweighted_correction`, if the model has class weights."""
    threshold: float = 0.5
    """The probability from which a label is predicted."""

    @property
    def parameters(self) -> tuple[HostArray, HostArray]:
        """The last arguments of `compute_platt_probabilities`."""
        return self.beta, self.offsets

    def select_labels(self, probabilities: HostArray) -> HostArray:
        """Return the predicted labels, as booleans of shape (n_rows, n_labels)."""
        is_selected = probabilities >= self.threshold
        if self.at_least_one:
            is_selected[np.arange(len(is_selected)), probabilities.argmax(axis=1)] = True
        return is_selected

    def remove_class_weights(self, probabilities: HostArray) -> HostArray:
        """Return each label's probability at the classes' real frequencies."""
        return apply_unweighted_correction(probabilities, self.unweighted)

    def extrapolate(self, smaller: Self, factor: float) -> Self:
        """Add `factor` times the change since `smaller`, the calibrator of a fit on fewer rows."""
        # Each slope loses at most a third.
        limit = np.maximum(3 * (smaller.beta - self.beta), self.beta)
        factors = factor * self.beta / np.where(limit > 0, limit, 1)
        return replace(
            self,
            beta=self.beta + factors * (self.beta - smaller.beta),
            offsets=self.offsets + factors * (self.offsets - smaller.offsets),
        )


def compute_platt_probabilities(
    scores: Array, log_scales: Array, logit_mask: Array, beta: Array, offsets: Array, *, xp: Any
) -> Array:
    """Return the probabilities of F = scores·exp(log_scales); 0 where `logit_mask` is −∞."""
    logits = scores * xp.exp(log_scales)[:, None] * beta + offsets
    odds = xp.exp(xp.minimum(xp.maximum(logits, _MIN_LOGIT), _MAX_LOGIT) + logit_mask)
    return odds / (1 + odds)


def fit_platt(
    scores: HostArray,
    labels: HostArray,
    weights: HostArray,
    n_samples: float,
    known_sets: HostArray,
    initial: PlattCalibrator | None = None,
) -> PlattCalibrator:
    """Minimise each label's weighted log loss, plus a Gaussian prior centred on `initial`.

    Parameters
    ----------
    scores : array of shape (n_rows, n_labels)
    labels : boolean array of shape (n_rows, n_labels)
    weights : array of shape (n_rows,)
    n_samples : float
        The number of independent samples that the rows stand for.
    known_sets : boolean array of shape (n_sets, n_labels)
        The label sets that the model was trained on.
    initial : PlattCalibrator, default=None
        None means one function fitted to all labels, which a rare label then relies on.
    """
    varies = known_sets.any(axis=0) & ~known_sets.all(axis=0)
    # A label that every training row has, or none, does not depend on the score.
    constant_logits = np.where(known_sets[0], 1, -1) * math.log(n_samples + 2)
    beta = np.where(varies, _INITIAL_SLOPE, 0.0)
    offsets = np.where(varies, _INITIAL_OFFSET, constant_logits)
    if len(scores) and varies.any():
        scores = scores[:, varies]
        problem = _make_logistic_problem(scores, labels[:, varies], weights, n_samples)
        if initial is None:
            scale = float(np.average(np.abs(scores).max(axis=1), weights=weights))
            slope = _INITIAL_SLOPE / (scale if scale > MIN_SCORE_SCALE else 1)
            values, targets, pooled_weights = (array.reshape(1, -1) for array in problem)
            prior = _fit_logistic(
                values, targets, pooled_weights, np.array([slope]), np.array([_INITIAL_OFFSET])
            )
        else:
            prior = initial.beta[varies], initial.offsets[varies]
        beta[varies], offsets[varies] = _fit_logistic(*problem, *prior)
    return PlattCalibrator(beta, offsets, bool(known_sets.any(axis=1).all()))


def fit_unweighted_correction(
    probabilities: HostArray,
    labels: HostArray,
    weights: HostArray,
    real_weights: HostArray,
    n_samples: float,
) -> HostArray:
    """Fit, for each class, the map from its weighted probability to its real frequency.

    The map is p ↦ 1 / (1 + exp(−slope·logit(p) − offset)). Bayes' rule gives only its prior,
    because a kernel fit follows the class weights less than an ideal classifier would.

    Parameters
    ----------
    probabilities : array of shape (n_rows, n_classes)
        Those of held-out rows, calibrated under `weights`.
    labels : boolean array of shape (n_rows, n_classes)
    weights, real_weights : arrays of shape (n_rows,)
        With and without the class weights.
    n_samples : float

    Returns
    -------
    array of shape (2, n_classes)
        The slopes and the offsets.
    """
    varies = labels.any(axis=0) & ~labels.all(axis=0)
    labels, logits = labels[:, varies], _compute_logits(probabilities[:, varies])
    real, weighted = (np.average(labels, 0, each) for each in (real_weights, weights))
    prior = np.ones(len(real)), _compute_logits(real) - _compute_logits(weighted)
    correction = np.array([np.ones(len(varies)), np.zeros(len(varies))])
    if varies.any():
        problem = _make_logistic_problem(logits, labels, real_weights, n_samples)
        fitted = np.array(_fit_logistic(*problem, *prior))
        # A class without a held-out row is rare, so it is corrected as the rarer classes are.
        correction[:] = np.median(fitted[:, real <= np.median(real)], axis=1, keepdims=True)
        correction[:, varies] = fitted
    return correction


def apply_unweighted_correction(
    probabilities: HostArray, correction: HostArray | None
) -> HostArray:
    """Apply the result of `fit_unweighted_correction`. A probability of 0 stays 0."""
    if correction is None:
        return probabilities
    logits = _compute_logits(probabilities) * correction[0] + correction[1]
    odds = np.exp(np.clip(logits, _MIN_LOGIT, _MAX_LOGIT))
    return np.where(probabilities > 0, odds / (1 + odds), 0.0)


def _compute_logits(probabilities: HostArray) -> HostArray:
    clipped = np.clip(probabilities, 1e-12, 1 - 1e-12)
    return np.log(clipped / (1 - clipped))


def _make_logistic_problem(
    scores: HostArray, labels: HostArray, weights: HostArray, n_samples: float
) -> tuple[HostArray, HostArray, HostArray]:
    """Return the scores, targets and weights of `_fit_logistic`, each with a row for each label."""
    weights = weights * (n_samples / weights.sum())
    if scores.size > _MAX_EXACT_SCORES and len(scores) > 2 * _N_BINS:
        scores, labels, weights = _bin_scores(scores, labels, weights)
    else:
        scores, labels = scores.T, labels.T
    smoothing = 1 / (n_samples + 2)  # Keeps the slope finite on separable data.
    targets = np.where(labels, 1 - smoothing, smoothing)
    return scores, targets, np.broadcast_to(weights, scores.shape)


def _bin_scores(
    scores: HostArray, labels: HostArray, weights: HostArray
) -> tuple[HostArray, HostArray, HostArray]:
    """Return the mean score, label and weight of each bin, in the shape (n_labels, 2·_N_BINS)."""
    lowest, n_labels = scores.min(axis=0), scores.shape[1]
    ranges = scores.max(axis=0) - lowest
    bins = ((scores - lowest) / np.where(ranges > 0, ranges, 1) * (_N_BINS - 0.5)).astype(np.intp)
    bins += _N_BINS * (2 * np.arange(n_labels) + labels)
    totals, sums = (
        np.bincount(bins.ravel(), values.ravel(), 2 * _N_BINS * n_labels).reshape(n_labels, -1)
        for values in (np.broadcast_to(weights[:, None], scores.shape), scores * weights[:, None])
    )
    is_positive = np.broadcast_to(np.arange(2 * _N_BINS) >= _N_BINS, totals.shape)
    return sums / np.where(totals > 0, totals, 1), is_positive, totals


def _fit_logistic(
    scores: HostArray, targets: HostArray, weights: HostArray, beta: HostArray, offsets: HostArray
) -> tuple[HostArray, HostArray]:
    """Fit an increasing logistic function to each row, with a prior at `beta` and `offsets`."""
    means = np.vecdot(scores, weights) / weights.sum(axis=1)
    centered = scores - means[:, None]
    # The parameters are the log slope, and the logit at the mean score.
    initial = np.stack(np.broadcast_arrays(np.log(beta), beta * means + offsets), axis=1)

    def compute_loss_and_step(parameters: HostArray) -> tuple[HostArray, HostArray]:
        scaled = np.exp(parameters[:, :1]) * centered
        logits = scaled + parameters[:, 1:]
        odds = np.exp(np.maximum(-np.abs(logits), -300))
        probabilities = np.where(logits > 0, 1, odds) / (1 + odds)
        losses = np.vecdot(np.log1p(odds) + np.maximum(logits, 0) - targets * logits, weights)
        prior_gradients = _PRIOR_WEIGHTS * (parameters - initial)
        losses += np.vecdot(prior_gradients, parameters - initial) / 2
        errors = (probabilities - targets) * weights
        gradients = np.c_[np.vecdot(errors, scaled), errors.sum(axis=1)] + prior_gradients
        variances = probabilities * (1 - probabilities) * weights
        first = variances * scaled
        moments = np.c_[np.vecdot(first, scaled), first.sum(axis=1), variances.sum(axis=1)]
        hessians = moments[:, [[0, 1], [1, 2]]] + np.diag(_PRIOR_WEIGHTS)
        steps = -np.linalg.solve(hessians, gradients[..., None])[..., 0]
        return losses, steps / np.maximum(1, np.abs(steps / _MAX_STEP).max(axis=1, keepdims=True))

    parameters = minimize_loss(compute_loss_and_step, initial)
    beta = np.exp(parameters[:, 0])
    return beta, parameters[:, 1] - beta * means


def minimize_loss(
    compute_loss_and_step: Callable[[HostArray], Any], parameters: HostArray
) -> HostArray:
    """Run Gauss-Newton with backtracking from a vector, or from each row of a matrix."""
    losses, steps = compute_loss_and_step(parameters)
    for _ in range(_MAX_ITERATIONS):
        new_losses, new_steps = compute_loss_and_step(parameters + steps)
        decreases = losses - new_losses
        losses = np.fmin(losses, new_losses)
        is_accepted = (decreases > 0)[..., None]
        parameters = np.where(is_accepted, parameters + steps, parameters)
        steps = np.where(is_accepted, new_steps, steps / 3)
        if np.all(np.abs(decreases) < _LOSS_TOLERANCE * losses):
            break
    return parameters
