"""Identical rows: finding them, merging them, and telling copies from natural repeats."""

import math

import numpy as np

from rawa_accel._utils.arrays import HostArray, fill_rows, require_finite

# Fewer distinct rows than this cannot fill the folds, so each must be in several.
_MIN_DISTINCT_ROWS = 10
# Rows that occupy this fraction of their possible values often coincide by chance.
_MIN_OCCUPANCY = 0.25
# With this many samples for each distinct row, one sample's copies barely change its prediction.
_MIN_DENSE_COUNT = 10
_MAX_COUNT = 10**6


def number_distinct_rows(rows: HostArray) -> HostArray:
    """Return an id for each distinct row, in an order that shifting or scaling them keeps."""
    direction = np.random.default_rng(0).uniform(0.5, 1, rows.shape[1]) / rows.shape[1]
    keys = fill_rows(
        np.empty(len(rows)),
        lambda span: np.einsum("ij,j->i", rows[span], direction),
        rows[:1].nbytes,
    )
    if not np.isfinite(keys).all():  # The keys save a pass over the rows to find a bad entry.
        require_finite(rows)
    _, numbers, counts = np.unique(keys, return_inverse=True, return_counts=True)
    # Only rows with equal keys need be compared in full.
    alike = np.flatnonzero(counts[numbers] > 1)
    if not len(alike):
        return numbers
    content = np.ascontiguousarray(rows[alike] + 0.0)  # Adding 0 turns −0 into 0.
    as_bytes = content.view(f"V{content.itemsize * rows.shape[1]}").ravel()
    numbers *= len(alike)
    numbers[alike] += np.unique(as_bytes, return_inverse=True)[1]
    return np.unique(numbers, return_inverse=True)[1]


def merge_duplicate_rows(
    rows: HostArray, class_indices: HostArray, weights: HostArray
) -> tuple[HostArray, HostArray]:
    """Find the distinct (row, label) pairs of positive weight.

    Return the index of each pair's first row, and for each row of positive weight, its pair.
    The pairs' order depends on content alone, so that weights, repeats and the order of the input
    cannot change a random split. It is shuffled, since float32 sums over sorted classes grow
    before they cancel.
    """
    kept = np.flatnonzero(weights)
    keys = (number_distinct_rows(rows) * (class_indices.max() + 1) + class_indices)[kept]
    distinct, ranks = np.unique(keys, return_inverse=True)
    positions = np.empty(len(distinct), np.intp)
    positions[np.random.default_rng(0).permutation(len(distinct))] = np.arange(len(distinct))
    pairs = positions[ranks]
    first = np.full(len(distinct), len(rows))  # Asking `unique` for these needs a slower sort.
    np.minimum.at(first, pairs, kept)
    return first, pairs


def are_duplicates_natural(
    rows: HostArray, class_indices: HostArray, numbers: HostArray, counts: HostArray | None = None
) -> bool:
    """Return whether new rows are likely to equal known ones, as a few yes/no answers do.

    Otherwise identical rows are copies of one sample, and testing on one after training on another
    would overstate the accuracy.

    Parameters
    ----------
    rows : array of shape (n_rows, n_features)
    class_indices : array of shape (n_rows,)
    numbers : array of shape (n_rows,)
        The result of `number_distinct_rows(rows)`.
    counts : array of shape (n_rows,), default=None
        How many samples each row stands for. None means one.
    """
    _, first, numbers = np.unique(numbers, return_index=True, return_inverse=True)
    distinct_count = len(first)
    if distinct_count < _MIN_DISTINCT_ROWS:
        return True
    pairs, pair_indices = np.unique(class_indices * distinct_count + numbers, return_inverse=True)
    pair_classes, pair_rows = np.divmod(pairs, distinct_count)
    pair_counts = np.clip(np.rint(np.bincount(pair_indices, counts)), 1, _MAX_COUNT).astype(int)
    is_replicated = _has_replicated_class(pair_classes, pair_counts)
    if np.mean(np.bincount(pair_rows) > 1) > 0.5:  # Most rows occur with several labels.
        return not is_replicated
    columns, occupancy = _measure_occupancy(rows, first)
    is_factorial_design = occupancy > 0.99 and len(pairs) == distinct_count
    if occupancy < _MIN_OCCUPANCY or (is_replicated and not is_factorial_design):
        return False
    row_counts = np.bincount(pair_rows, pair_counts)
    return bool(np.median(row_counts) >= _MIN_DENSE_COUNT) or _matches_chance(columns, row_counts)


def _has_replicated_class(pair_classes: HostArray, pair_counts: HostArray) -> bool:
    """Return whether the counts of some class's distinct rows all share a factor above 1.

    `pair_classes` is sorted. A class with few distinct rows could share one by chance.
    """
    _, starts, sizes = np.unique(pair_classes, return_index=True, return_counts=True)
    factors = np.gcd.reduceat(pair_counts, starts)
    return bool(np.any((factors > 1) & (sizes >= min(_MIN_DISTINCT_ROWS, int(sizes.max())))))


def _measure_occupancy(rows: HostArray, distinct: HostArray) -> tuple[list[HostArray], float]:
    """Return the fraction of their columns' combinations that `rows[distinct]` occupy.

    The fraction is 0 once it falls under `_MIN_OCCUPANCY`. Before it come the value indices of
    each column that the earlier columns do not determine.
    """
    size = len(distinct)
    cells, entropy, columns = np.zeros(size, np.int64), 0.0, []
    for column in rows.T:
        _, values, counts = np.unique(column[distinct], return_inverse=True, return_counts=True)
        refined = np.unique(cells * len(counts) + values, return_inverse=True)[1]
        if refined.max() > cells.max():
            cells, entropy = refined, entropy - float(counts @ np.log(counts / size)) / size
            columns.append(values)
        if 2 * len(counts) > size or entropy > math.log(size / _MIN_OCCUPANCY):
            return [], 0.0
    return columns, size / math.exp(entropy)


def _matches_chance(columns: list[HostArray], row_counts: HostArray) -> bool:
    """Return whether as many samples, drawn from independent columns, would repeat as often."""
    rng, total = np.random.default_rng(0), row_counts.sum()
    cells = np.zeros(min(int(total), _MIN_DENSE_COUNT * len(row_counts)), np.int64)
    for values in columns:
        frequencies = np.bincount(values, row_counts) / total
        drawn = rng.choice(len(frequencies), len(cells), p=frequencies)
        cells = np.unique(cells * len(frequencies) + drawn, return_inverse=True)[1]
    simulated = np.bincount(cells)
    # The number of singletons bounds the variance of the number of distinct rows.
    margin = 2 * math.sqrt(np.count_nonzero(simulated == 1) + 1)
    return len(row_counts) >= len(simulated) - margin
