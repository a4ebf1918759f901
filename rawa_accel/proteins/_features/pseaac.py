"""Chou's pseudo amino acid composition, type 1."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rawa_accel._model_file.features import SAVED_PARAMETERS
from rawa_accel._utils.arrays import HostArray
from rawa_accel.proteins._features.base import Extractor, FeatureBlock, Featurizer, Source
from rawa_accel.proteins._sequences import AMINO_ACIDS, Protein

DEFAULT_LAGS, DEFAULT_WEIGHT = 49, 0.05

# Hydrophobicity (Eisenberg 1984), hydrophilicity (Hopp & Woods 1981) and side-chain mass.
_PROPERTIES = {
    "A": (0.62, -0.5, 15),
    "C": (0.29, -1.0, 47),
    "D": (-0.90, 3.0, 59),
    "E": (-0.74, 3.0, 73),
    "F": (1.19, -2.5, 91),
    "G": (0.48, 0.0, 1),
    "H": (-0.40, -0.5, 82),
    "I": (1.38, -1.8, 57),
    "K": (-1.50, 3.0, 73),
    "L": (1.06, -1.8, 57),
    "M": (0.64, -1.3, 75),
    "N": (-0.78, 0.2, 58),
    "P": (0.12, 0.0, 42),
    "Q": (-0.85, 0.2, 72),
    "R": (-2.53, 3.0, 101),
    "S": (-0.18, 0.3, 31),
    "T": (-0.05, -0.4, 45),
    "V": (1.08, -1.5, 43),
    "W": (0.81, -3.4, 130),
    "Y": (0.26, -2.3, 107),
}
_SCALES = np.array([_PROPERTIES[acid] for acid in AMINO_ACIDS])
_SCALES = (_SCALES - _SCALES.mean(axis=0)) / _SCALES.std(axis=0)
# A 21st code is the padding between sequences, and adds nothing to any sum.
_PADDING = bytes([len(AMINO_ACIDS)])
_SCALES = np.pad(_SCALES, [(0, 1), (0, 0)])
_SQUARES = (_SCALES**2).sum(axis=1)
_CODES = bytes.maketrans(AMINO_ACIDS.encode(), bytes(range(len(AMINO_ACIDS))))
_NON_STANDARD = bytes(set(range(256)) - set(AMINO_ACIDS.encode()))
_BLOCK_SEQUENCES = 128
_CHUNK_LENGTH = (
    128  # Residues in one dot product: a longer chunk has less overhead but more padding.
)


class PseAAC(Featurizer):
    """Pseudo amino acid composition (Chou 2001): 20 frequencies, then a correlation for each lag.

    Non-standard residues are dropped first, and a lag that a short sequence lacks gives 0.
    Each row sums to 1.

    Parameters
    ----------
    lags : int, default=49
        The greatest distance between the residues of a pair.
    weight : float, default=0.05
        The weight of the correlations beside the frequencies.

    Examples
    --------
    >>> PseAAC().fit_transform(["MKTAYIAKQRQISFVKSHFSRQ", "mnitatvllafg*"]).shape
    (2, 69)
    """

    def __init__(self, lags: int = DEFAULT_LAGS, weight: float = DEFAULT_WEIGHT) -> None:
        self.lags = lags
        self.weight = weight

    def _identify_source(self) -> None:
        for name, check in SAVED_PARAMETERS["PseAAC"].items():
            check(name, getattr(self, name))

    def _list_feature_names(self, source: Source | None) -> list[str]:
        lags = (f"lag{lag}" for lag in range(1, self.lags + 1))
        return [f"pseaac_{name}" for name in (*AMINO_ACIDS, *lags)]

    def _open_extractor(self) -> Extractor:
        self._identify_source()
        return lambda proteins: FeatureBlock.from_features(
            compute_pseaac(proteins, self.lags, self.weight)
        )


def compute_pseaac(proteins: list[Protein], lags: int, weight: float) -> HostArray:
    """Return the features of `PseAAC`, with shape (n_proteins, 20 + lags)."""
    features = np.empty((len(proteins), len(AMINO_ACIDS) + lags))
    for start in range(0, len(proteins), _BLOCK_SEQUENCES):
        block = slice(start, start + _BLOCK_SEQUENCES)
        frequencies, thetas = _compute_statistics(proteins[block], lags)
        features[block] = np.hstack([frequencies, weight * thetas])
    features /= features.sum(axis=1, keepdims=True)
    return features


def _compute_statistics(proteins: list[Protein], lags: int) -> tuple[HostArray, HostArray]:
    """Return the frequencies f and the correlations θ, from one array of all the residues.

    With a and b the scales of two residues, 3Θ = ‖a‖² + ‖b‖² − 2a·b. The pairs k apart have every
    residue as a, but for the last k, and every residue as b, but for the first k.
    """
    encoded = [each.sequence.encode().translate(_CODES, _NON_STANDARD) for each in proteins]
    lengths = np.array([len(each) for each in encoded])
    # Each sequence starts a chunk, so its row does not depend on its neighbours, even in rounding.
    padded_lengths = (lengths + lags + _CHUNK_LENGTH - 1) // _CHUNK_LENGTH * _CHUNK_LENGTH
    padded = (
        each.ljust(padded_length, _PADDING)
        for each, padded_length in zip(encoded, padded_lengths.tolist(), strict=True)
    )
    codes = np.frombuffer(b"".join([*padded, _PADDING * lags]), np.uint8)
    starts = np.cumsum(padded_lengths) - padded_lengths

    count_indices = (
        np.repeat(np.arange(len(proteins)) * len(_SCALES), padded_lengths)
        + codes[: padded_lengths.sum()]
    )
    counts = np.bincount(count_indices, minlength=len(proteins) * len(_SCALES)).reshape(
        len(proteins), -1
    )
    steps = np.arange(lags)
    first_positions, last_positions = (
        starts[:, None] + steps,
        (starts + lengths - 1)[:, None] - steps,
    )
    unpaired_squares = np.cumsum(
        _SQUARES[codes[first_positions]] + _SQUARES[codes[last_positions]], axis=1
    )
    products = np.add.reduceat(_sum_lagged_products(codes, lags), starts // _CHUNK_LENGTH)
    sums = 2 * (products[:, :1] - products[:, 1:]) - unpaired_squares
    pair_counts = lengths[:, None] - steps - 1
    thetas = np.where(pair_counts > 0, np.maximum(sums, 0) / (3 * np.maximum(pair_counts, 1)), 0)
    return counts[:, : len(AMINO_ACIDS)] / lengths[:, None], thetas


def _sum_lagged_products(codes: HostArray, lags: int) -> HostArray:
    """Sum a·b over the pairs k apart, for each chunk and each k from 0 to `lags`."""
    values, width = _SCALES.take(codes, axis=0).ravel(), _SCALES.shape[1]
    windows = sliding_window_view(values, width * (_CHUNK_LENGTH + lags))[:: width * _CHUNK_LENGTH]
    shifted = sliding_window_view(windows, width * _CHUNK_LENGTH, axis=1)[:, ::width]
    return np.vecdot(shifted, shifted[:, :1])
