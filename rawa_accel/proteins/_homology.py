"""Groups of homologous sequences: a seed index finds candidate pairs, and alignment links them.

A seed is a few residues at fixed offsets, read in an alphabet that merges similar amino acids.
Sorting brings equal seeds together, and each is then compared with only its next few neighbours.
A family of any size is thus joined by a chain of pairs, in time linear in the residues.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from Bio.Align import PairwiseAligner, substitution_matrices
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from rawa_accel._utils.progress import track_progress
from rawa_accel._utils.threads import map_in_parallel
from rawa_accel.proteins._sequences import AMINO_ACIDS, convert_to_proteins

IntegerArray = NDArray[np.int64]

BLOSUM62 = substitution_matrices.load("BLOSUM62")

_LETTERS = AMINO_ACIDS + "X"
_UNKNOWN, _END = len(AMINO_ACIDS), len(_LETTERS)
_CODES = np.full(256, _UNKNOWN, np.uint8)
_CODES[list(f"{AMINO_ACIDS} ".encode())] = [*range(len(AMINO_ACIDS)), _END]
# The end of a sequence scores so badly that no match can run past it.
_SCORES = np.full((_END + 1, _END + 1), -(2**24), np.int64)
_SCORES[:_END, :_END] = [[BLOSUM62[a][b] for b in _LETTERS] for a in _LETTERS]

_CLASSES = ("A", "ST", "KR", "EQ", "DN", "G", "P", "H", "C", "IV", "LM", "FWY")
_NO_CLASS = len(_CLASSES)
_CLASS_BY_CODE = np.full(_END + 1, _NO_CLASS, np.uint8)
for _index, _acids in enumerate(_CLASSES):
    _CLASS_BY_CODE[_CODES[list(_acids.encode())]] = _index

# A seed reads the first few offsets of a pattern. The unspaced pattern serves short peptides.
_PATTERNS = (
    (0, 1, 2, 3, 4, 5, 6, 7),
    (0, 1, 3, 4, 7, 8, 10, 11),
    (0, 2, 3, 6, 7, 9, 11, 14),
    (0, 1, 2, 5, 9, 10, 13, 15),
)
_NEIGHBOR_COUNT = 3
_FLANK_LENGTH = 24  # A seed is checked by the residues on each side of it,
_MIN_SIMILAR_RESIDUES = 17  # of which this many must be in the same class.
_REPEAT_WINDOW = 12
_BLOCK_PAIRS = 2**14
_BLOCK_RESIDUES = 2**18

# BLOSUM62 scores for each residue of a pair's longer sequence.
_DISTANT_RATE = 0.5  # About 30% identity over half of it.
_CLOSE_RATE = 1.2  # About 40% identity over 80% of it.
_NEAR_COPY_RATE = 3.0  # About 60% identity over all of it.
_SIGNIFICANT_SCORE = 90  # A score that unrelated proteins reach about once in a million pairs.

# Distant homologues can chain into one giant group, so they join only groups up to this size.
_MAX_GROUP_FRACTION = 0.1
_MIN_GROUP_LIMIT = 50

# These bound the time spent in the aligner.
_MIN_UNGAPPED_FRACTION = 0.25
_MIN_UNGAPPED_SCORE = 60
_MAX_FAILURES = 2
_MAX_ALIGNED_LENGTH = 1000


class SeedPartition(NamedTuple):
    """One unit of work: the seeds of one pattern that start with one class."""

    offsets: tuple[int, ...]
    first_class: int


class SeedIndex:
    """Concatenated, normalized sequences. A position is an index into the concatenation."""

    def __init__(self, sequences: Sequence[str]) -> None:
        self.lengths = np.array([len(each) for each in sequences])
        margin = " " * _FLANK_LENGTH
        self.ends = len(margin) + np.cumsum(self.lengths + 1) - 1
        self.starts = self.ends - self.lengths
        text = margin + " ".join(sequences) + margin
        self.codes = _CODES[np.frombuffer(text.encode(), np.uint8)]
        self._mask_repeats()
        self.classes = _CLASS_BY_CODE[self.codes]
        self.sequence_indices = np.repeat(
            np.arange(len(sequences), dtype=np.int32), np.diff(self.ends, prepend=-1)
        )

    def _mask_repeats(self) -> None:
        """Make runs such as QQQQPQQQ or RSRSRS unknown, since unrelated proteins share them."""
        is_known, is_masked = self.codes < _UNKNOWN, np.zeros(len(self.codes), bool)
        for period in (1, 2, 3):
            repeats = ((self.codes[period:] == self.codes[:-period]) & is_known[period:]).view(
                np.uint8
            )
            count = len(repeats) - _REPEAT_WINDOW
            total = sum(repeats[i : i + count] for i in range(_REPEAT_WINDOW))
            starts = np.flatnonzero(total >= 2 * _REPEAT_WINDOW // 3)
            for offset in range(_REPEAT_WINDOW + period):
                is_masked[starts + offset] = True
        is_masked &= is_known
        # A protein that is mostly repeats is left whole, so that its near copies are found.
        sequence_indices = np.searchsorted(self.ends, positions := np.flatnonzero(is_masked))
        is_repetitive = (
            2 * np.bincount(sequence_indices, minlength=len(self.lengths)) > self.lengths
        )
        self.codes[positions[~is_repetitive[sequence_indices]]] = _UNKNOWN

    def list_partitions(self) -> list[SeedPartition]:
        # Each residue of a seed makes a chance match ten times as rare, so that with this many
        # a seed has about one chance match, whatever the size of the set.
        size = max(5, round(math.log10(len(self.codes))))
        return [
            SeedPartition(each[:size], first)
            for each, first in product(_PATTERNS, range(_NO_CLASS))
        ]

    def find_matches(
        self,
        partition: SeedPartition,
        accept_pair: Callable[[IntegerArray, IntegerArray], NDArray[np.bool_]],
    ) -> IntegerArray:
        """Return the best seed of each pair that passes `accept_pair`, as two rows of positions."""
        seeds, positions = self._sort_seeds(partition)
        windows = sliding_window_view(self.classes, 2 * _FLANK_LENGTH)
        found = [np.empty((3, 0), np.int64)]
        for step in range(1, _NEIGHBOR_COUNT + 1):
            equal = np.flatnonzero(seeds[step:] == seeds[:-step])
            for start in range(0, len(equal), _BLOCK_PAIRS):
                block = equal[start : start + _BLOCK_PAIRS]
                pairs = positions[np.stack([block, block + step])]
                pairs = pairs[:, accept_pair(*self.sequence_indices[pairs])]
                first, second = windows[pairs - _FLANK_LENGTH]
                similar_counts = np.bitwise_count((first == second).view(np.uint64)).sum(
                    1, np.int64
                )
                found.append(
                    np.vstack([pairs, similar_counts])[:, similar_counts >= _MIN_SIMILAR_RESIDUES]
                )
        return self.select_best_matches(np.hstack(found))[:2]

    def _sort_seeds(self, partition: SeedPartition) -> tuple[IntegerArray, IntegerArray]:
        positions = np.flatnonzero(self.classes == partition.first_class)
        seeds = np.zeros(len(positions), np.int64)
        # A seed must start and end in the same sequence.
        last = np.minimum(positions + partition.offsets[-1], len(self.sequence_indices) - 1)
        is_valid = self.sequence_indices[positions] == self.sequence_indices[last]
        for offset in partition.offsets[1:]:
            classes = self.classes[offset:][positions]
            is_valid &= classes != _NO_CLASS
            seeds *= _NO_CLASS
            seeds += classes
        bits = len(self.codes).bit_length()
        keys = np.sort((seeds << bits | positions)[is_valid])
        seeds, positions = keys >> bits, keys & (2**bits - 1)
        # A seed counts once in a sequence, or its repeats would be its only neighbours.
        is_first = (
            np.diff(seeds, prepend=-1) | np.diff(self.sequence_indices[positions], prepend=-1)
        ) != 0
        return seeds[is_first], positions[is_first]

    def select_best_matches(self, matches: IntegerArray) -> IntegerArray:
        """Keep the best column (position, position, score) of each pair of sequences."""
        first, second = self.sequence_indices[matches[:2]].astype(np.int64)
        pairs = first * len(self.lengths) + second
        order = np.lexsort((-matches[2], pairs))
        return matches[:, order[np.diff(pairs[order], prepend=-1) != 0]]

    def compute_ungapped_scores(self, matches: IntegerArray) -> IntegerArray:
        """Score the best ungapped segment on the diagonal through each match."""
        sequence_indices = self.sequence_indices[matches]
        starts = matches - (matches - self.starts[sequence_indices]).min(0)
        lengths = (self.ends[sequence_indices] - starts).min(
            0
        ) + 1  # With the end, which separates them.
        scores = np.empty(len(lengths), np.int64)
        boundaries = np.flatnonzero(np.diff(np.cumsum(lengths) // _BLOCK_RESIDUES)) + 1
        for block in np.split(np.arange(len(lengths)), boundaries) if len(lengths) else ():
            sizes = lengths[block].tolist()
            first, second = (
                np.concatenate([self.codes[at : at + n] for at, n in zip(row, sizes, strict=True)])
                for row in starts[:, block].tolist()
            )
            totals = np.zeros(len(first) + 1, np.int64)
            np.cumsum(_SCORES.take(first * np.int16(len(_SCORES)) + second), out=totals[1:])
            totals -= np.minimum.accumulate(totals)
            scores[block] = np.maximum.reduceat(totals, np.cumsum(sizes) - sizes)
        return scores

    def get_residues_around(self, position: int, max_length: int) -> str:
        """Return up to `max_length` residues around a position, with repeats written as X."""
        sequence_index = self.sequence_indices[position]
        first, end = int(self.starts[sequence_index]), int(self.ends[sequence_index])
        start = max(first, min(position - max_length // 2, end - max_length))
        codes = self.codes[start : min(start + max_length, end)]
        return np.frombuffer(_LETTERS.encode(), np.uint8)[codes].tobytes().decode()


def homology_groups(sequences: Any, *, verbose: bool = False) -> IntegerArray:
    """Return a group number for each sequence, which its homologues share.

    Two sequences are linked if their local alignment scores as well as about 30% identity over
    half of the longer one. A group is all that such links join. The groups do not depend on the
    order of the sequences or on the number of threads.

    Parameters
    ----------
    sequences : iterable
        Strings, Biopython records, `Protein` tuples or a pandas Series, as for `PseAAC`.
    verbose : bool, default=False
        Show progress on stderr.

    Returns
    -------
    groups : ndarray of shape (n_sequences,)
        Integers from 0, in order of first appearance, to pass as `groups` to `evaluate` or `fit`.
    """
    residues = [protein.sequence for protein in convert_to_proteins(sequences)]
    # In order of length, a seed's neighbours are the sequences that it can best cover.
    distinct = sorted(set(residues), key=lambda each: (len(each), each))
    index = SeedIndex(distinct)
    groups, candidates = _merge_close_pairs(index, verbose)
    group_by_sequence = dict(
        zip(distinct, _merge_distant_pairs(index, groups, candidates, verbose), strict=True)
    )
    numbers: dict[int, int] = {}
    return np.array(
        [numbers.setdefault(group_by_sequence[each], len(numbers)) for each in residues]
    )


def _compute_required_score(lengths: IntegerArray, rate: float) -> NDArray[np.float64]:
    """Return the score that links each pair, given as a column of two lengths."""
    shorter, longer = lengths.min(0), lengths.max(0)
    # A fragment is linked to its whole, and a peptide too short to beat chance to its near copies.
    covering = np.minimum(rate * longer, _NEAR_COPY_RATE * shorter)
    return np.maximum(covering, np.minimum(_SIGNIFICANT_SCORE, _NEAR_COPY_RATE * longer))


def _merge_close_pairs(index: SeedIndex, verbose: bool) -> tuple[IntegerArray, IntegerArray]:
    """Join the sequences that are close even without gaps, which needs no aligner.

    Returns their groups, and the other candidate matches as columns (position, position, score).
    """
    groups = np.arange(len(index.lengths))

    # A thread may see older groups. That costs it work on pairs that are dropped later anyway.
    def are_in_different_groups(first: IntegerArray, second: IntegerArray) -> NDArray[np.bool_]:
        return groups[first] != groups[second]

    def find_scored_matches(partition: SeedPartition) -> IntegerArray:
        matches = index.find_matches(partition, are_in_different_groups)
        return np.vstack([matches, index.compute_ungapped_scores(matches)])

    candidates = []
    for matches in map_in_parallel(
        find_scored_matches, track_progress(index.list_partitions(), "Comparing", verbose)
    ):
        pairs, scores = index.sequence_indices[matches[:2]], matches[2]
        lengths = index.lengths[pairs]
        links = groups[pairs[:, scores >= _compute_required_score(lengths, _CLOSE_RATE)]]
        graph = coo_array((np.ones(links.shape[1]), tuple(links)), shape=(len(groups),) * 2)
        groups = connected_components(graph, directed=False)[1][groups]
        required_score = _compute_required_score(
            np.minimum(lengths, _MAX_ALIGNED_LENGTH), _DISTANT_RATE
        )
        is_candidate = scores >= np.maximum(
            _MIN_UNGAPPED_FRACTION * required_score,
            np.minimum(_MIN_UNGAPPED_SCORE, required_score * 2 / 3),
        )
        candidates.append(matches[:, is_candidate & are_in_different_groups(*pairs)])
    matches = np.hstack(candidates)
    return groups, index.select_best_matches(
        matches[:, are_in_different_groups(*index.sequence_indices[matches[:2]])]
    )


def _merge_distant_pairs(
    index: SeedIndex, groups: IntegerArray, matches: IntegerArray, verbose: bool
) -> list[int]:
    """Join groups by the remaining matches, best first, aligning those that need gaps to pass."""
    aligner = PairwiseAligner(
        mode="local", substitution_matrix=BLOSUM62, open_gap_score=-12, extend_gap_score=-1
    )
    components = DisjointSet(range(len(groups)))
    _, representatives = np.unique(groups, return_index=True)
    for sequence, representative in enumerate(representatives[groups].tolist()):
        components.merge(representative, sequence)
    max_group_size = max(_MIN_GROUP_LIMIT, _MAX_GROUP_FRACTION * len(groups))
    failures: Counter[int] = Counter()

    pairs = index.sequence_indices[matches[:2]]
    lengths = np.minimum(index.lengths[pairs], _MAX_ALIGNED_LENGTH)
    distant, close = (
        np.ceil(_compute_required_score(lengths, rate)) for rate in (_DISTANT_RATE, _CLOSE_RATE)
    )
    rows = np.vstack([pairs, matches, distant, close]).astype(np.int64).T
    for row in track_progress(
        rows[np.argsort(-matches[2] / distant, kind="stable")], "Aligning", verbose
    ):
        first, second, first_position, second_position, score, distant_score, close_score = (
            row.tolist()
        )
        if components.connected(first, second):
            continue
        is_within_limit = (
            components.subset_size(first) + components.subset_size(second) <= max_group_size
        )
        required_score = distant_score if is_within_limit else close_score
        if score < required_score and max(failures[first], failures[second]) < _MAX_FAILURES:
            score = aligner.score(
                *(
                    index.get_residues_around(at, _MAX_ALIGNED_LENGTH)
                    for at in (first_position, second_position)
                )
            )
            if score < required_score:
                failures.update((first, second))
        if score >= required_score:
            components.merge(first, second)
    return [components[sequence] for sequence in range(len(groups))]
