"""The `cv` parameter as splits of row indices, and each fold as a refit would see it."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import get_routing_for_object

from rawa_accel._core.data import TrainingSet
from rawa_accel._core.duplicates import number_distinct_rows
from rawa_accel._core.splits import Split, assign_folds, find_copies, find_present_classes
from rawa_accel._core.targets import MultiLabelHead, Targets
from rawa_accel._utils.arrays import HostArray
from rawa_accel._utils.checks import check_integer

_DEFAULT_N_SPLITS = 5
SplitIndices = tuple[HostArray, HostArray]
"""The indices of the training rows and of the test rows."""


@dataclass(frozen=True)
class Fold(Split):
    """One fold. `train_indices` has each distinct (row, label) pair once, in a refit's order.

    Attributes
    ----------
    train_targets : Targets
        Those of `train_indices`.
    unmerged_indices : array of shape (n_listed,)
        The training indices as the splitter gave them.
    row_weights : array of shape (n_rows,)
        Each row's training weight before merging; 0 if the fold does not train on it.
    known_classes : array of shape (n_known,)
        The columns of Y that a refit would have.
    """

    train_targets: Targets
    unmerged_indices: HostArray
    row_weights: HostArray
    known_classes: HostArray


def is_multilabel(targets: Targets) -> bool:
    return isinstance(targets.head, MultiLabelHead)


def make_fold(
    data: TrainingSet, split: SplitIndices, balances_classes: bool, scores_class_weights: bool
) -> Fold | None:
    """Return the fold of `split`, or None if its training rows or its test rows have no weight.

    `balances_classes` recomputes balanced class weights on the training rows.
    `scores_class_weights` applies the class weights to the test rows too.
    """
    train, test = split
    targets = data.targets.take(train)
    test_weights = (data.targets.weights if scores_class_weights else data.targets.repeats)[test]
    if not (targets.weights.any() and test_weights.any()):
        return None
    if balances_classes:
        targets = targets.balance_weights()
    if data.n_features:
        kept, merged = targets.merge_duplicates(data.rows[train])
    else:
        kept = np.flatnonzero(targets.weights)
        merged = targets.take(kept)
    return Fold(
        train_indices=train[kept],
        train_weights=merged.weights,
        test_indices=test,
        test_weights=test_weights,
        train_targets=merged,
        unmerged_indices=train,
        row_weights=np.bincount(train, targets.weights, len(data)),
        known_classes=find_present_classes(targets),
    )


def sort_rows_by_content(data: TrainingSet) -> HostArray:
    """Return the row indices in an order that does not depend on the order of the input."""
    rows, targets = data.rows, data.targets
    # The columns of a precomputed kernel are permuted with its rows, so only a norm is invariant.
    row_keys = number_distinct_rows(rows) if data.n_features else np.vecdot(rows, rows)
    group_keys = [] if targets.groups is None else [targets.groups]
    return np.lexsort([*group_keys, targets.repeats, targets.class_indices, row_keys])


def make_cv_splits(cv: Any, data: TrainingSet, groups: Any, seed: int) -> list[SplitIndices]:
    """Return the splits that `cv` stands for.

    Parameters
    ----------
    cv : int, None, splitter or iterable of (train, test) indices
        An integer means at most that many stratified folds, which keep groups and copies whole.
    data : TrainingSet
    groups : array-like of shape (n_rows,) or None
        The caller's own values, for a splitter. `data.targets.groups` has them as integers.
    seed : int
    """
    if isinstance(cv, Integral) or cv is None:
        n_splits = check_integer("cv", _DEFAULT_N_SPLITS if cv is None else cv, 2)
        return _make_stratified_folds(data, n_splits, seed)
    if isinstance(cv, str) or not (hasattr(cv, "split") or isinstance(cv, Iterable)):
        raise ValueError(f"cv must be an integer, a splitter or (train, test) pairs, not {cv!r}.")
    splitter, targets = check_cv(cv), data.targets
    with warnings.catch_warnings():
        # Small classes are supported, and ignored groups are checked below.
        warnings.filterwarnings("ignore", "The least populated class|The groups parameter")
        pairs = list(splitter.split(data.rows, targets.head.decode(targets.class_indices), groups))
    splits = [(_check_indices(a, len(data)), _check_indices(b, len(data))) for a, b in pairs]
    if targets.groups is not None and not _takes_groups(splitter):
        _require_whole_groups(splits, targets.groups)
    return splits


def assign_folds_by_content(data: TrainingSet, n_folds: int, seed: int) -> HostArray:
    """Return the result of `assign_folds`, made independent of the order of the rows.

    There are no more folds than the largest class has distinct rows, or one if every class has one.
    """
    order, copy_ids = sort_rows_by_content(data), find_copies(data.rows, data.targets)
    targets = data.targets.take(order)
    class_indices = targets.class_indices
    if copy_ids is not None:
        copy_ids = copy_ids[order]
        class_indices = class_indices[np.unique(copy_ids, return_index=True)[1]]
    max_folds = len(class_indices) if is_multilabel(targets) else np.bincount(class_indices).max()
    folds = np.empty(len(order), np.int64)
    folds[order] = assign_folds(targets, copy_ids, min(n_folds, int(max_folds)), seed)
    return folds


def _make_stratified_folds(data: TrainingSet, n_splits: int, seed: int) -> list[SplitIndices]:
    folds = assign_folds_by_content(data, n_splits, seed)
    if np.ptp(folds) > 0:
        order = sort_rows_by_content(
            data
        )  # So that not even rounding depends on the input's order.
        return [(order[folds[order] != i], order[folds[order] == i]) for i in np.unique(folds)]
    if data.targets.groups is not None and np.bincount(data.targets.strata).max() > 1:
        raise ValueError(
            "Cross-validation needs two groups or more, but groups has one. Groups that share a "
            "row count as one."
        )
    raise ValueError(
        "Cross-validation needs a class with two rows or more, but y has none. Copies of a row "
        "count once."
    )


def _check_indices(index: Any, n_rows: int) -> HostArray:
    """Return integer indices or a boolean mask as non-negative indices."""
    index = np.asarray(index)
    try:
        return np.arange(n_rows)[index if index.size else slice(0)]
    except IndexError as error:
        raise ValueError(f"cv gave indices that do not fit the {n_rows} rows: {error}.") from error


def _takes_groups(splitter: Any) -> bool:
    return bool(get_routing_for_object(splitter).consumes("split", ["groups"]))


def _require_whole_groups(splits: list[SplitIndices], groups: HostArray) -> None:
    if any(np.isin(groups[test], groups[train]).any() for train, test in splits):
        raise ValueError(
            "groups was given, but cv puts rows of one group on both sides of a split. Use an "
            "integer cv, or a splitter that takes groups, such as StratifiedGroupKFold."
        )


def get_calibration_groups(cv: Any, splits: list[SplitIndices], groups: Any, n_rows: int) -> Any:
    """Return `groups` or, without them, each row's fold if the caller's `cv` is a partition."""
    if groups is not None or isinstance(cv, Integral | None) or len(splits) < 2:
        return groups
    tested = np.concatenate([test for _, test in splits])
    if not np.array_equal(np.sort(tested), np.arange(n_rows)):
        return None
    return np.repeat(np.arange(len(splits)), [len(test) for _, test in splits])[tested.argsort()]
