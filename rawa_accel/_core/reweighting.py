"""`reweight=True`: split each class in two, and down-weight the half with the larger error."""

from collections.abc import Callable, Sequence

import numpy as np

from rawa_accel._backends.base import Backend
from rawa_accel._core.data import Measure, TrainingSet
from rawa_accel._core.inference.model import Model
from rawa_accel._core.splits import Split
from rawa_accel._core.targets import Targets
from rawa_accel._utils.arrays import HostArray

FitFunction = Callable[[Backend, TrainingSet], Model]


def fit_and_evaluate(
    backend: Backend, data: TrainingSet, fit: FitFunction, measure: Measure, split: Split
) -> HostArray:
    """Fit the training rows of `split`, and return `measure(scores, targets)` of its test rows."""
    train = data.take(split.train_indices).with_targets(weights=split.train_weights)
    return data.evaluate_split(backend, fit(backend, train), split, measure)


def compute_squared_errors(scores: HostArray, targets: Targets) -> HostArray:
    """Return ‖F(x) − y‖² for each row."""
    return np.sum((scores - targets.encode_labels()) ** 2, axis=1)


def make_halves(data: TrainingSet, seed: int) -> list[Split]:
    """Return the two complementary splits. Groups are ignored, since they must not change F."""
    return data.with_targets(groups=None).make_splits(2, seed)


def compute_half_signs(halves: Sequence[Split], weights: HostArray) -> HostArray:
    """Return each row's fraction of weight in the first half, minus that in the second."""
    signs = np.zeros(len(weights))
    for half, sign in zip(halves, (1, -1), strict=False):
        signs[half.test_indices] += sign * half.test_weights / weights[half.test_indices]
    return signs


def compute_error_contrast(halves: Sequence[Split], errors: Sequence[HostArray]) -> float:
    """Return δ = (ℓ₂ − ℓ₁) / (ℓ₁ + ℓ₂), where ℓ is the mean of a half's `errors`."""
    if len(halves) < 2:
        return 0.0
    first, second = (
        np.average(row_errors, weights=half.test_weights)
        for half, row_errors in zip(halves, errors, strict=True)
    )
    return float((second - first) / ((first + second) or 1))


def reweight_labels(
    backend: Backend, data: TrainingSet, fit: FitFunction, seed: int
) -> TrainingSet:
    """Return `data` with the first half's labels multiplied by 1 + δ, and the second's by 1 − δ."""
    halves = make_halves(data, seed)
    errors = [fit_and_evaluate(backend, data, fit, compute_squared_errors, half) for half in halves]
    signs = compute_half_signs(halves, data.targets.weights)
    return data.with_targets(emphasis=1 + compute_error_contrast(halves, errors) * signs)
