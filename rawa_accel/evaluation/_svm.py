"""The RBF SVM that RaWa is compared with, and its tuning."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import f1_score
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.svm import SVC
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.parallel import Parallel, delayed

from rawa_accel._search.folds import SplitIndices
from rawa_accel._utils.arrays import HostArray
from rawa_accel._utils.memory import get_free_host_bytes
from rawa_accel._utils.messages import make_error
from rawa_accel._utils.progress import track_progress
from rawa_accel._utils.threads import get_worker_count
from rawa_accel.evaluation._held_out import has_two_classes, make_splits
from rawa_accel.io import Dataset
from rawa_accel.pipeline._fit import INNER_FOLDS, Parameters, Trainer, sample_dataset
from rawa_accel.pipeline._labels import encode_labels
from rawa_accel.pipeline._preprocessing import build_preprocessor, list_scalings

COSTS = [2.0**power for power in range(-1, 10, 2)]
_GAMMA_FACTORS = (1 / 16, 1 / 4, 1, 4, 16)
_MAX_TUNING_ROWS = 2500


class MultiLabelSVC(ClassifierMixin, BaseEstimator):
    """One `SVC` for each label, under RaWa's decision rule.

    If every training row has a label, a row with no positive margin gets the label of its largest.
    Unlike `OneVsRestClassifier`, it does not warn of each rare label that a fold lacks.
    """

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters

    def fit(self, X: HostArray, y: HostArray) -> Self:
        self.classes_ = np.arange(y.shape[1])
        self._requires_label = bool(y.any(axis=1).all())
        self._constant_margins = np.where(y[0], 1.0, -1.0)
        varying = np.flatnonzero((y != y[0]).any(axis=0))
        self._models = {label: SVC(**self.parameters).fit(X, y[:, label]) for label in varying}
        return self

    def decision_function(self, X: HostArray) -> HostArray:
        margins = np.tile(self._constant_margins, (len(X), 1))
        for label, model in self._models.items():
            margins[:, label] = model.decision_function(X)
        return margins

    def predict(self, X: HostArray) -> HostArray:
        margins = self.decision_function(X)
        flags = margins > 0
        if self._requires_label:
            labels, rows = np.array(list(self._models)), np.flatnonzero(~flags.any(axis=1))
            flags[rows, labels[margins[np.ix_(rows, labels)].argmax(axis=1)]] = True
        return flags


def _build_svm(y: HostArray, **parameters: Any) -> SVC | MultiLabelSVC:
    return SVC(**parameters) if y.ndim == 1 else MultiLabelSVC(parameters)


def get_default_svm_settings(data: Dataset, trainer: Trainer) -> Parameters:
    """Return `SVC`'s defaults, with the scaling that RaWa has by default."""
    standardize = trainer.get_default_settings(data)["standardize"]
    return {"C": 1.0, "gamma": "scale", "standardize": standardize}


def fit_svm(settings: Parameters, train: Dataset, class_weight: str | None) -> Pipeline:
    """Return RaWa's preprocessing and an SVM, fitted on `train`."""
    svm = _build_svm(
        train.labels, C=settings["C"], gamma=settings["gamma"], class_weight=class_weight
    )
    return make_pipeline(build_preprocessor(train, settings), svm).fit(train.features, train.labels)


def preprocess_dataset(data: Dataset, settings: Parameters) -> Dataset:
    """Return `data` with all rows preprocessed at once, for grids that share their distances."""
    return replace(data, features=build_preprocessor(data, settings).fit_transform(data.features))


def select_svm_settings(train: Dataset, trainer: Trainer) -> Parameters:
    """Return the scaling, γ and C that score best in inner folds of a sample of `train`."""
    sample = sample_dataset(train, _MAX_TUNING_ROWS, trainer.random_state)
    splits = make_splits(sample, INNER_FOLDS, trainer.random_state)
    if not (splits := [split for split in splits if has_two_classes(sample, split[0])]):
        return get_default_svm_settings(train, trainer)
    candidates = []
    for scaling in list_scalings(sample, trainer.standardize):
        scaled = preprocess_dataset(sample, scaling)
        variance = float(scaled.features.var(axis=0).sum()) or 1
        gammas = [factor / variance for factor in _GAMMA_FACTORS]
        settings, score = search_svm_grid(
            scaled, splits, gammas, trainer.class_weight, balanced=bool(trainer.class_weight)
        )
        candidates.append((score, settings | scaling))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def get_svm_thread_count(row_count: int) -> int:
    """Return how many kernel matrices fit in memory, up to one a core, or raise MemoryError."""
    matrix_bytes, free_bytes = 8 * row_count**2, get_free_host_bytes()
    if (required_bytes := 2.5 * matrix_bytes) > free_bytes:
        raise make_error(
            MemoryError,
            f"Tuning the SVM on {row_count:,} rows needs {required_bytes / 1e9:.1f} GB, and "
            f"{free_bytes / 1e9:.1f} GB is free. Leave the SVM out ({{svm=False}}).",
        )
    return min(get_worker_count(), max(int(0.8 * free_bytes / matrix_bytes) - 1, 1))


def search_svm_grid(
    data: Dataset,
    splits: Sequence[SplitIndices],
    gammas: Sequence[float],
    class_weight: str | None,
    *,
    balanced: bool = False,
    verbose: bool = False,
) -> tuple[Parameters, float]:
    """Return the best of `gammas` and `COSTS`, and its score over the test rows of `splits`.

    `data` is already preprocessed. `class_weight` goes to each fit, and `balanced` makes the score
    weigh the classes equally. The distances, and each kernel matrix, are computed once.
    """
    X, y = data.features, data.labels if data.labels.ndim == 2 else encode_labels(data.labels)
    thread_count = get_svm_thread_count(len(X))
    distances = euclidean_distances(X - X.mean(axis=0), squared=True)

    def compute_kernel(gamma: float, rows: HostArray, columns: HostArray) -> HostArray:
        block = distances[np.ix_(rows, columns)]
        block *= -gamma
        return np.exp(block, out=block)

    def score_costs(gamma: float, train: HostArray, test: HostArray) -> list[float]:
        train_kernel = compute_kernel(gamma, train, train)
        test_kernel = compute_kernel(gamma, test, train)
        scores = []
        for cost in COSTS:
            svm = _build_svm(y, C=cost, kernel="precomputed", class_weight=class_weight)
            predicted = svm.fit(train_kernel, y[train]).predict(test_kernel)
            scores.append(_score_predictions(y[test], predicted, balanced))
        return scores

    tasks = [delayed(score_costs)(gamma, *split) for gamma, split in product(gammas, splits)]
    # libsvm releases the GIL.
    scores = Parallel(thread_count, require="sharedmem")(track_progress(tasks, "SVM grid", verbose))
    table = np.reshape(scores, (len(gammas), len(splits), len(COSTS)))
    means = np.average(table, axis=1, weights=[len(test) for _, test in splits]).T
    cost_index, gamma_index = divmod(int(means.argmax()), len(gammas))
    return {"C": COSTS[cost_index], "gamma": float(gammas[gamma_index])}, float(means.max())


def _score_predictions(y: HostArray, predicted: HostArray, balanced: bool) -> float:
    """Return the score that RaWa's search maximizes for the same labels."""
    if y.ndim == 2:
        return f1_score(y, predicted, average="macro" if balanced else "micro", zero_division=0)
    weights = compute_sample_weight("balanced", y) if balanced else None
    return float(np.average(y == predicted, weights=weights))
