"""Detecting anomalous sequences, with linear classifiers trained on decoys of real proteins.

The distance to the training proteins would not work: a shuffled sequence lies among them.
"""

import hashlib
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.preprocessing import StandardScaler

from rawa_accel._utils.arrays import HostArray
from rawa_accel.proteins._sequences import AMINO_ACIDS, FRAGMENT_NOTE, SHUFFLED_NOTE

# For each detector, the largest fraction of held-out training proteins that it may flag.
_SHUFFLED_FALSE_POSITIVE_RATE = 0.015
_FRAGMENT_FALSE_POSITIVE_RATE = 0.005
_FOLD_COUNT = 5
_L2_PENALTY = 100
_MIN_PROTEINS, _MAX_PROTEINS = 100, 4000
_MIN_DECOYS, _PROTEINS_PER_DECOY = 50, 4
_UNIFORM_DECOY_FRACTION = 0.1
_FRAGMENT_DECOY_LENGTHS = 10, 41
_ISOFORM_LENGTHS = 80, 250
# Far beyond its decoys' lengths, the fragment detector flags real short isoforms.
_MAX_FRAGMENT_LENGTH = 100


class Decoys[Data](NamedTuple):
    """The synthetic training sequences, or their features."""

    shuffled: Data
    fragments: Data
    isoforms: Data
    """Truncated proteins, which must not be flagged. Like real short isoforms, they lack a fold."""


def select_training_rows(sequences: list[str]) -> list[int]:
    """Return the indices of the sequences to learn from, or none if there are too few.

    The choice and the decoys depend on the sequences alone, so overlapping sets share cached rows.
    """
    rows = {sequence: row for row, sequence in enumerate(sequences)}
    if len(rows) < _MIN_PROTEINS:
        return []
    return [rows[each] for each in sorted(rows, key=_derive_seed)[:_MAX_PROTEINS]]


def make_decoys(sequences: list[str]) -> Decoys[list[str]]:
    """Derive the synthetic training sequences from the first of `sequences`."""
    decoys: Decoys[list[str]] = Decoys([], [], [])
    for sequence in sequences[: max(_MIN_DECOYS, len(sequences) // _PROTEINS_PER_DECOY)]:
        rng = np.random.default_rng(_derive_seed(sequence))
        isoform = sequence[: rng.integers(*_ISOFORM_LENGTHS)]
        decoys.isoforms.append(isoform)
        decoys.shuffled.append(_shuffle_sequence(isoform if rng.integers(2) else sequence, rng))
        length = min(int(rng.integers(*_FRAGMENT_DECOY_LENGTHS)), (len(sequence) + 1) // 2)
        start = rng.integers(2) * rng.integers(len(sequence) - length + 1)
        decoys.fragments.append(sequence[start : start + length])
    return decoys


def _shuffle_sequence(sequence: str, rng: np.random.Generator) -> str:
    is_uniform = rng.random() < _UNIFORM_DECOY_FRACTION
    residues = (
        rng.choice(list(AMINO_ACIDS), len(sequence)) if is_uniform else np.array(list(sequence))
    )
    # Real proteins start with methionine, so half of the decoys keep the first residue.
    prefix_length = rng.integers(2)
    return sequence[:prefix_length] + "".join(rng.permutation(residues[prefix_length:]))


def fit_detectors(real_features: HostArray, decoy_features: Decoys[HostArray]) -> HostArray:
    """Return the detectors of shuffled sequences and of fragments, with shape (2, n_features + 1).

    A row holds the coefficients and the intercept of a score that is positive for an anomaly.
    """
    negatives = [real_features, decoy_features.isoforms]
    return np.array(
        [
            _fit_detector(negatives, decoy_features.shuffled, _SHUFFLED_FALSE_POSITIVE_RATE),
            _fit_detector(negatives[:1], decoy_features.fragments, _FRAGMENT_FALSE_POSITIVE_RATE),
        ]
    )


def _fit_detector(
    negative_sets: list[HostArray], positives: HostArray, false_positive_rate: float
) -> HostArray:
    """Fit a logistic regression that flags at most the given fraction of each negative set."""
    scaler = StandardScaler().fit(negative_sets[0])
    rows = scaler.transform(np.vstack([*negative_sets, positives])).astype(np.float32)
    is_positive = np.arange(len(rows)) >= len(rows) - len(positives)
    # Small weights act as a large penalty, whose own parameter scikit-learn has renamed.
    class_weights = len(rows) / (2 * _L2_PENALTY * np.bincount(is_positive))
    model = LogisticRegression(class_weight=dict(enumerate(class_weights)), max_iter=1000)
    # Row i of each set derives from protein i, so they share a fold.
    folds = np.hstack([np.arange(len(each)) % _FOLD_COUNT for each in (*negative_sets, positives)])
    cv = PredefinedSplit(folds)
    scores = cross_val_predict(model, rows, is_positive, cv=cv, method="decision_function")
    negative_scores = np.split(scores, np.cumsum([len(each) for each in negative_sets]))[:-1]
    quantiles = [np.quantile(each, 1 - false_positive_rate) for each in negative_scores]
    coefficients = model.fit(rows, is_positive).coef_[0] / scaler.scale_
    intercept = model.intercept_[0] - coefficients @ scaler.mean_ - max(0, *quantiles)
    return np.append(coefficients, intercept)


def describe_anomalies(detectors: HostArray, features: HostArray, lengths: HostArray) -> list[str]:
    """Return the note of each sequence, or "", from its features and its length."""
    is_shuffled, is_fragment = detectors[:, :-1] @ features.T + detectors[:, -1:] > 0
    is_fragment &= lengths <= _MAX_FRAGMENT_LENGTH
    return np.select([is_fragment, is_shuffled], [FRAGMENT_NOTE, SHUFFLED_NOTE], "").tolist()


def _derive_seed(sequence: str) -> int:
    return int.from_bytes(hashlib.sha256(sequence.encode()).digest()[:8])
