"""Sorting motifs and attention weights, as features and as the reason for a label."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rawa_accel._utils.arrays import HostArray

REGION_LENGTH = 15


class Motif(NamedTuple):
    """A pattern that sorts a protein if it lies near one terminus."""

    description: str
    kingdom: str
    pattern: re.Pattern[str]
    window: slice
    """The residues that are searched."""


# Model files name these keys, so a key's pattern and window must never change.
MOTIFS = {
    "pts1": Motif("PTS1", "eukaryote", re.compile("[SAC][KRH][LMI]$"), slice(-3, None)),
    "pts2": Motif("PTS2", "eukaryote", re.compile("R[LIQ].{5}H[LI]"), slice(0, 40)),
    "kdel": Motif("ER retention", "eukaryote", re.compile("[KHR][DE]EL$"), slice(-4, None)),
    "dilysine": Motif("ER retrieval", "eukaryote", re.compile("K.?K..$"), slice(-5, None)),
    "caax": Motif("prenylation", "eukaryote", re.compile("C[^DENQ][LIVM].$"), slice(-4, None)),
    "lipobox": Motif("lipobox", "prokaryote", re.compile("[LVI][ASTVIG][GAS]C"), slice(10, 36)),
    "tat": Motif("twin arginine", "prokaryote", re.compile("[ST]RR.[FL][LIVMF]"), slice(0, 40)),
    "lpxtg": Motif("sortase", "prokaryote", re.compile("LP.TG"), slice(-50, -20)),
}


def _find_motif(motif: Motif, sequence: str) -> re.Match[str] | None:
    start, stop, _ = motif.window.indices(len(sequence))
    return motif.pattern.search(sequence, start, stop)


def compute_motif_flags(sequences: Sequence[str], names: Sequence[str]) -> HostArray:
    """Return whether each sequence has each named motif, with shape (n_sequences, n_names)."""
    flags = [_find_motif(MOTIFS[name], each) is not None for each in sequences for name in names]
    return np.reshape(flags, (len(sequences), len(names)))


def find_attended_region(weights: HostArray) -> slice:
    """Return the `REGION_LENGTH` consecutive residues with the largest total weight."""
    length = min(REGION_LENGTH, len(weights))
    totals = np.convolve(weights, np.ones(length), "valid")
    start = int(np.nanargmax(totals))
    return slice(start, start + length)


def describe_signals(
    sequences: Sequence[str], residue_weights: Sequence[HostArray] | None, kingdom: str | None
) -> list[str]:
    """Return each sequence's cell of the column `signals`. Positions count from 1.

    Parameters
    ----------
    sequences : sequence of str
        Normalized sequences.
    residue_weights : sequence of ndarray, optional
        The attention weights of each sequence, if the model has any.
    kingdom : {"eukaryote", "prokaryote"}, optional
        Whose motifs to report. By default, those of both.
    """
    motifs = [motif for motif in MOTIFS.values() if kingdom in (None, motif.kingdom)]
    cells = []
    for index, sequence in enumerate(sequences):
        signals = [
            f"{motif.description} {match[0]} at {match.start() + 1}-{match.end()}"
            for motif in motifs
            if (match := _find_motif(motif, sequence))
        ]
        if residue_weights is not None:
            region = find_attended_region(residue_weights[index])
            signals.append(f"attention at {region.start + 1}-{region.stop}")
        cells.append("; ".join(signals))
    return cells


def build_residue_table(
    ids: Sequence[str], sequences: Sequence[str], residue_weights: Sequence[HostArray]
) -> dict[str, Any]:
    """Return the columns `id`, `position`, `residue` and `weight`, with one row a residue."""
    return {
        "id": [id_ for id_, sequence in zip(ids, sequences, strict=True) for _ in sequence],
        "position": np.array([i for each in sequences for i in range(1, len(each) + 1)], np.int64),
        "residue": list("".join(sequences)),
        "weight": np.concatenate([np.empty(0), *residue_weights]),
    }
