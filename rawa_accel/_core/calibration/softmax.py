"""Probabilities for single-label models: a softmax of transformed scores."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from rawa_accel._core.calibration.platt import (
    MIN_SCORE_SCALE,
    apply_unweighted_correction,
    minimize_loss,
)
from rawa_accel._utils.arrays import Array, HostArray

# In float64, log softplus(z) = z below minus this, and softplus(z) = z above it.
_SOFTPLUS_LIMIT = 37.0
# The smallest difference of logits that survives the rounding of the softmax.
_MIN_LOGIT_GAP = 1e-14
# The fit's parameters are (log a, log b, b·c), for scores of scale 1. The initial probabilities are
# about proportional to the scores, and a weak Gaussian prior keeps a small sample near them.
_INITIAL_PARAMETERS = np.array([0.3, 2.0, 1.0])
_PRIOR_WEIGHTS = np.array([0.02, 0.25, 0.05])
_FIXING_PRIOR_WEIGHT = 1e6
_MAX_SCORE_BINS = 48


@dataclass(frozen=True)
class SoftmaxCalibrator:
    """Probabilities are the softmax of a·log softplus(b·(F − c)), which increases with F.

    Well under the knee c, a logit is β·F plus a constant, for β = a·b. Well over it, a logit grows
    as the logarithm of F. With an infinite knee the probabilities are softmax(β·F).
    """

    beta: float
    sharpness: float = 1.0
    """b."""
    knee: float = math.inf
    unweighted: HostArray | None = None
    """The result of `fit_unweighted_correction`, if the model has class weights."""

    @property
    def parameters(self) -> tuple[float, ...]:
        """The last arguments of `compute_softmax_probabilities`: (a, b, c), or (β,)."""
        if self.knee == math.inf:
            return (self.beta,)
        return self.beta / self.sharpness, self.sharpness, self.knee

    def remove_class_weights(self, probabilities: HostArray) -> HostArray:
        """Return each class's probability at the real frequencies. A row need not sum to 1."""
        return apply_unweighted_correction(probabilities, self.unweighted)

    def extrapolate(self, smaller: Self, factor: float) -> Self:
        """Add `factor` times the change since `smaller`, the calibrator of a fit on fewer rows."""
        change = max(self.beta - smaller.beta, -self.beta / 3)
        return replace(self, beta=self.beta + factor * change)


def select_best_classes(scores: Array, log_scales: Array, logit_mask: Array, *, xp: Any) -> Array:
    """Return each row's best class. `logit_mask` is −∞ for a class without weight, and else 0."""
    return xp.argmax(scores + logit_mask, axis=1)


def compute_softmax_probabilities(
    scores: Array, log_scales: Array, logit_mask: Array, gain: float, *softplus: float, xp: Any
) -> Array:
    """Return the probabilities of F = scores·exp(log_scales), for a = `gain`, (b, c) = `softplus`.

    Their argmax is always `select_best_classes`.
    """
    logits = scores * xp.exp(log_scales)[:, None]
    if softplus:
        sharpness, knee = softplus
        logits = _compute_log_softplus(sharpness * (convert_binary_scores(logits, xp) - knee), xp)
    logits = gain * logits + logit_mask
    logits = logits - xp.max(logits, axis=1, keepdims=True)
    # F underflows for a distant row, but `scores` still has a maximum.
    scores = scores + logit_mask
    is_best = scores == xp.max(scores, axis=1, keepdims=True)
    odds = xp.where(is_best, 1.0, xp.exp(xp.minimum(logits, -_MIN_LOGIT_GAP)))
    return odds / xp.sum(odds, axis=1, keepdims=True)


def convert_binary_scores(scores: Array, xp: Any) -> Array:
    """Replace the scores of two classes by ± their difference. Leave those of more unchanged."""
    if scores.shape[1] != 2:
        return scores
    margins = scores[:, 1] - scores[:, 0]
    return xp.stack([-margins, margins], axis=1)


def _compute_log_softplus(z: Array, xp: Any) -> Array:
    clipped = xp.minimum(xp.maximum(z, -_SOFTPLUS_LIMIT), _SOFTPLUS_LIMIT)
    excess = z - clipped
    return xp.log(xp.log1p(xp.exp(clipped)) + xp.maximum(excess, 0.0)) + xp.minimum(excess, 0.0)


def fit_softmax(
    scores: HostArray,
    class_indices: HostArray,
    weights: HostArray,
    n_samples: float,
    initial: SoftmaxCalibrator | None = None,
) -> SoftmaxCalibrator:
    """Minimise the weighted log loss, plus a weak Gaussian prior.

    Parameters
    ----------
    scores : array of shape (n_rows, n_classes)
    class_indices, weights : arrays of shape (n_rows,)
    n_samples : float
        The number of independent samples that the rows stand for.
    initial : SoftmaxCalibrator, default=None
        If given, its b and c are kept, and only a is fitted.
    """
    n_classes, weights = scores.shape[1], weights / weights.sum()
    scale = float(weights @ np.abs(scores).max(axis=1))
    if not scale > MIN_SCORE_SCALE or n_classes < 2 or (initial and initial.knee == math.inf):
        return initial or SoftmaxCalibrator(1.0)
    scores, counts = _bin_sorted_scores(scores, class_indices)
    smoothing = 1 / (n_samples + 2)  # Keeps the parameters finite on separable data.
    targets = counts * (smoothing / (n_classes - 1))
    targets[0] = 1 - smoothing
    prior_mean, prior_weights = _INITIAL_PARAMETERS, _PRIOR_WEIGHTS / n_samples
    if initial is not None:
        gain, sharpness, knee = initial.parameters
        prior_mean = np.array([math.log(gain), math.log(sharpness * scale), sharpness * knee])
        prior_weights[1:] = _FIXING_PRIOR_WEIGHT
    loss = _LogLoss(scores / scale, counts, targets, weights, prior_mean, prior_weights)
    log_gain, log_sharpness, offset = minimize_loss(loss.compute_loss_and_step, prior_mean).tolist()
    sharpness = math.exp(log_sharpness) / scale
    return SoftmaxCalibrator(math.exp(log_gain) * sharpness, sharpness, offset / sharpness)


def _bin_sorted_scores(scores: HostArray, class_indices: HostArray) -> tuple[HostArray, HostArray]:
    """Return mean scores of shape (n_bins, n_rows), and each bin's number of classes as a column.

    Bin 0 is the true class. The others follow by descending score. With many classes the bins grow
    geometrically, so that the cost of the fit does not depend on the number of classes.
    """
    rows, n_classes = np.arange(len(scores)), scores.shape[1]
    negated = -scores
    negated[rows, class_indices] = -np.inf
    negated.sort(axis=1)
    negated[:, 0] = -scores[rows, class_indices]
    starts = np.arange(n_classes)
    if n_classes > _MAX_SCORE_BINS:
        starts = np.r_[0, np.unique(np.geomspace(1, n_classes - 1, _MAX_SCORE_BINS).astype(int))]
    counts = np.diff(starts, append=n_classes)[:, None]
    return np.ascontiguousarray(np.add.reduceat(negated, starts, axis=1).T) / -counts, counts


@dataclass(frozen=True)
class _LogLoss:
    """The objective of `fit_softmax`. `scores` has the shape (n_bins, n_rows)."""

    scores: HostArray
    counts: HostArray
    targets: HostArray
    weights: HostArray
    prior_mean: HostArray
    prior_weights: HostArray

    def compute_loss_and_step(self, parameters: HostArray) -> tuple[float, HostArray]:
        """Return the loss at (log a, log b, b·c), and the Gauss-Newton step from there."""
        gain, scaled = math.exp(parameters[0]), math.exp(parameters[1]) * self.scores
        z = scaled - parameters[2]
        log_softplus = _compute_log_softplus(z, np)
        logits = gain * (log_softplus - log_softplus.max(axis=0))
        probabilities = self.counts * np.exp(np.maximum(logits, -300))
        totals = probabilities.sum(axis=0)
        probabilities /= totals
        prior_gradient = self.prior_weights * (parameters - self.prior_mean)
        loss = self.weights @ (np.log(totals) - self.targets[:, 0] @ logits)
        loss += prior_gradient @ (parameters - self.prior_mean) / 2

        # d logit / dz = gain·sigmoid(z) / softplus(z), in a form that cannot overflow.
        negative_part = np.minimum(z, 0)
        denominators = 1 + np.exp(np.maximum(2 * negative_part - z, -_SOFTPLUS_LIMIT))
        slopes = gain * np.exp(negative_part - log_softplus) / denominators
        jacobian = np.stack([logits, slopes * scaled, -slopes])
        jacobian -= np.einsum("ij,kij->kj", probabilities, jacobian)[:, None]
        jacobian = jacobian.reshape(3, -1)
        gradient = prior_gradient - jacobian @ (self.targets * self.weights).ravel()
        hessian = (jacobian * (probabilities * self.weights).ravel()) @ jacobian.T
        step = -np.linalg.solve(hessian + np.diag(self.prior_weights), gradient)
        return loss, step / max(1.0, np.abs(step[:2]).max())
