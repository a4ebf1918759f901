"""Stratified samples and folds. The search, the calibration and `evaluate` all use these."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rawa_accel._core.duplicates import are_duplicates_natural, number_distinct_rows
from rawa_accel._core.targets import MultiLabelHead, Targets
from rawa_accel._utils.arrays import HostArray

# A larger count would not divide a row's weight among the folds more evenly.
_MAX_REPEATS = 10**6
_MANY_CLASSES, _SMALL_CLASS_ROWS = 100, 24
_CLUSTER_ROWS = 10


@dataclass(frozen=True)
class Split:
    """The indices of the training rows and of the test rows, each with their weights."""

    train_indices: HostArray
    train_weights: HostArray
    test_indices: HostArray
    test_weights: HostArray


def rank_within_classes(class_indices: HostArray, seed: int) -> tuple[HostArray, HostArray]:
    """Return each row's rank in a random permutation of its class, and the size of that class."""
    shuffled = np.random.default_rng(seed).permutation(len(class_indices))
    order = shuffled[np.argsort(class_indices[shuffled], kind="stable")]
    sizes = np.bincount(class_indices)
    ranks = np.empty(len(class_indices), np.int64)
    ranks[order] = np.arange(len(order))
    return ranks - (np.cumsum(sizes) - sizes)[class_indices], sizes[class_indices]


def draw_stratified_sample(class_indices: HostArray, size: int, seed: int) -> HostArray:
    """Return at most `size` sorted row indices: two of each class, then classes in proportion."""
    if len(class_indices) <= size:
        return np.arange(len(class_indices))
    ranks, sizes = rank_within_classes(class_indices, seed)
    return np.sort(np.lexsort((class_indices, ranks // 2 / sizes))[:size])


def has_many_small_classes(targets: Targets) -> bool:
    """Return whether a stratified sample would leave each class too few rows to be learnt."""
    if isinstance(targets.head, MultiLabelHead):
        return False
    n_classes = np.count_nonzero(np.bincount(targets.class_indices))
    return bool(n_classes > _MANY_CLASSES and len(targets) < _SMALL_CLASS_ROWS * n_classes)


def draw_cluster_sample(class_indices: HostArray, size: int, seed: int) -> HostArray:
    """Return at most `size` sorted row indices, drawn in clusters of up to ten rows of a class.

    A small class is thus kept whole or left out, and every row is equally likely to be drawn.
    """
    ranks, _ = rank_within_classes(class_indices, seed)
    keys = ranks // _CLUSTER_ROWS * (class_indices.max() + 1) + class_indices
    clusters = np.unique(keys, return_inverse=True)[1]
    priorities = np.random.default_rng(seed).permutation(clusters.max() + 1)[clusters]
    return np.sort(np.lexsort((ranks, priorities))[:size])


def find_present_classes(targets: Targets) -> HostArray:
    """Return the columns of Y that a fit on these rows alone would have."""
    if isinstance(targets.head, MultiLabelHead):
        return np.arange(targets.n_classes)
    return np.unique(targets.class_indices[targets.weights > 0])


def keep_classes(targets: Targets, classes: HostArray) -> Targets:
    """Return `targets` with only the columns `classes`, from `find_present_classes`."""
    if len(classes) == targets.n_classes:
        return targets
    head = replace(targets.head, classes=targets.head.classes[classes])
    return replace(targets, head=head, class_indices=classes.searchsorted(targets.class_indices))


def find_copies(rows: HostArray, targets: Targets) -> HostArray | None:
    """Return an id that each row shares with its copies.

    The result is None if all rows are distinct, or if the duplicates are natural.
    """
    row_ids = number_distinct_rows(rows)
    if row_ids.max() + 1 == len(row_ids):
        return None
    is_natural = are_duplicates_natural(rows, targets.class_indices, row_ids, targets.repeats)
    return None if is_natural else row_ids


def assign_folds(
    targets: Targets,
    copy_ids: HostArray | None,
    n_folds: int,
    seed: int,
    counts: HostArray | None = None,
) -> HostArray:
    """Return each row's fold. Folds are stratified, and never divide a group or a row's copies.

    Parameters
    ----------
    targets : Targets
        The labels and groups of n_rows rows.
    copy_ids : array of shape (n_rows,) or None
        Rows with the same id share a fold.
    n_folds : int
        With fewer groups or distinct rows than this, the last folds stay empty.
    seed : int
    counts : array of shape (n_rows,), default=None
        A row with a count above 1 occupies that many consecutive folds, modulo `n_folds`. The
        result is the first of them.
    """
    unit_ids = _join_groups_and_copies(targets.groups, copy_ids, len(targets))
    # Units are numbered by their first row, so that the values of the ids do not matter.
    _, first_rows, unit_ids = np.unique(unit_ids, return_index=True, return_inverse=True)
    first_rows, unit_ids = np.unique(first_rows[unit_ids], return_inverse=True)
    shuffle = np.random.default_rng(seed).permutation(len(first_rows)).argsort()
    if targets.groups is not None:
        shares = _compute_label_shares(targets, unit_ids)
        return _assign_greedily(shares, shuffle, n_folds)[unit_ids]
    sizes = np.ones(len(first_rows), np.int64) if counts is None else counts[first_rows]
    strata, class_indices = targets.strata[first_rows], targets.class_indices[first_rows]
    order = np.lexsort((shuffle, class_indices, strata))
    folds = np.empty(len(order), np.int64)
    folds[order] = _assign_round_robin(strata[order], sizes[order], n_folds)
    return folds[unit_ids]


def _assign_round_robin(strata: HostArray, sizes: HostArray, n_folds: int) -> HostArray:
    """Return the first fold of each unit. `strata` is sorted, and stratum s starts at fold s."""
    positions = np.cumsum(sizes) - sizes
    folds = (positions - positions[np.searchsorted(strata, strata)] + strata) % n_folds
    # With very few rows that can leave a fold empty, which one sequence over all strata cannot.
    is_empty = sizes.max() == 1 and len(np.unique(folds)) < n_folds
    return positions % n_folds if is_empty else folds


def _join_groups_and_copies(
    groups: HostArray | None, copy_ids: HostArray | None, n_rows: int
) -> HostArray:
    """Return an id for each set of rows that groups and copies connect."""
    if groups is None:
        return np.arange(n_rows) if copy_ids is None else copy_ids
    if copy_ids is None:
        return groups
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    copy_nodes = copy_ids + groups.max() + 1
    n_nodes = copy_nodes.max() + 1
    edges = coo_array((np.ones(n_rows, bool), (groups, copy_nodes)), (n_nodes, n_nodes))
    return connected_components(edges, directed=False)[1][groups]


def _compute_label_shares(targets: Targets, unit_ids: HostArray) -> Any:
    """Return, in CSR form, each unit's fraction of each label's rows and then of all rows."""
    from scipy.sparse import coo_array, csr_array, hstack  # `rawa predict` starts without it.

    counts = coo_array((np.ones(len(unit_ids)), (unit_ids, targets.class_indices))).tocsr()
    sizes = csr_array(counts.sum(axis=1)[:, None])
    if isinstance(targets.head, MultiLabelHead):
        counts = counts @ csr_array(targets.head.sets[: counts.shape[1]], dtype=np.float64)
    shares = hstack([counts, sizes], format="csr")
    shares.data /= shares.sum(axis=0)[shares.indices]
    return shares


def _assign_greedily(shares: Any, shuffle: HostArray, n_folds: int) -> HostArray:
    """Put each unit, largest first, in the fold that minimises the sum of squared label shares."""
    order = np.lexsort((shuffle, -shares.power(2).sum(axis=1)))
    loads = np.zeros((n_folds, shares.shape[1]))
    folds = np.empty(len(order), np.int64)
    offsets = shares.indptr.tolist()
    for unit in order.tolist():
        entries = slice(offsets[unit], offsets[unit + 1])
        columns, values = shares.indices[entries], shares.data[entries]
        folds[unit] = fold = (loads.take(columns, axis=1) @ values).argmin()
        loads[fold][columns] += values
    return folds


def make_stratified_splits(
    rows: HostArray | None, targets: Targets, n_splits: int, seed: int
) -> list[Split]:
    """Return at most `n_splits` weighted splits, which together test each row's weight once.

    The weight of a natural duplicate is divided among the folds. A class that lies in one fold is
    always trained on, and never tested. If `rows` is None, all rows are taken to be distinct.
    """
    counts = np.ones(len(targets), np.int64)
    copy_ids = None if rows is None else number_distinct_rows(rows)
    if (
        rows is not None
        and copy_ids is not None
        and are_duplicates_natural(rows, targets.class_indices, copy_ids, targets.repeats)
    ):
        copy_ids = None
        counts = np.clip(np.rint(targets.repeats), 1, _MAX_REPEATS).astype(np.int64)
        if targets.groups is not None:  # A merged row stands for samples of many groups.
            groups = np.where(counts > 1, -1 - np.arange(len(targets)), targets.groups)
            targets = replace(targets, groups=groups)
    first_folds = assign_folds(targets, copy_ids, n_splits, seed, counts)
    weights, strata, splits = targets.weights, targets.strata, []
    for fold in range(n_splits):
        test_counts = counts // n_splits + ((fold - first_folds) % n_splits < counts % n_splits)
        test_weights = weights * (test_counts / counts)
        is_trained = np.bincount(strata, weights - test_weights) > 0
        test_weights[~is_trained[strata]] = 0
        train, test = np.flatnonzero(test_weights < weights), np.flatnonzero(test_weights)
        if len(test):
            splits.append(Split(train, (weights - test_weights)[train], test, test_weights[test]))
    return splits
