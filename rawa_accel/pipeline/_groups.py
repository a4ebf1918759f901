"""Groups of related rows, which cross-validation must keep in one fold.

A row is easy to label when a relative of it is in the training set. The reader supplies the groups
that a table names, and repeated ids. This module adds homologous sequences and near copies. Exact
copies need no group, since every splitter keeps them together.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from rawa_accel import proteins
from rawa_accel._core.duplicates import number_distinct_rows
from rawa_accel._core.splits import find_copies
from rawa_accel._core.targets import Head, Targets
from rawa_accel._utils.arrays import HostArray, make_slices
from rawa_accel._utils.memory import get_free_host_bytes
from rawa_accel._utils.messages import format_names, make_error
from rawa_accel.io import Dataset, SequenceRecord
from rawa_accel.pipeline._labels import encode_labels, get_class_names

type FoldKind = Literal["random", "grouped", "grouped by homology", "grouped by copies"]

_BYTES_PER_RESIDUE = 40
_NEAR_COPY_ORIGIN = "near copies"
# Distances are root mean squares over the columns, in units of each column's spread.
_MAX_COPY_DISTANCE = 0.01
# Near copies are at least this many times closer to each other than to any other row.
_MIN_GAP = 10
_MAX_CHANCE_PROBABILITY = 1e-4
_MAX_COPIES_PER_ROW = 32
# Fewer rows than this fraction are coincidences, or too few to move an estimate.
_MIN_COPY_FRACTION = 0.005
_PROJECTED_DIMENSIONS = 8
_SPREAD_SAMPLE_ROWS = 512
_SCREENED_ROWS = 10_000
_BLOCK_CELLS = 2**20
_MIN_MERGED_GROUPS = 5


def find_homologues(records: Sequence[SequenceRecord], verbose: bool) -> HostArray:
    """Return a group number for each of the usable `records`, which its homologues share."""
    required_bytes = _BYTES_PER_RESIDUE * sum(len(record.sequence) for record in records)
    if required_bytes > get_free_host_bytes():
        raise make_error(
            ValueError,
            "Finding the homologues among {0} sequences needs about {1} GB, which is more than is "
            "free. Give {groups} the cluster file of MMseqs2, or give {homology=False}.",
            f"{len(records):,}",
            f"{required_bytes / 1e9:.0f}",
        )
    return proteins.homology_groups(records, verbose=verbose) if records else np.array([], int)


def group_related_rows(data: Dataset, *, strict: bool = False) -> Dataset:
    """Return `data` with near copies merged into its groups, and notes on those groups.

    If the homology groups leave too little to test, raise ValueError when `strict`, and otherwise
    drop them with a warning.
    """
    if data.has_homology_groups and _has_too_few_groups(data):
        data = _drop_homology_groups(data, strict)
    data = _merge_near_copies(data)
    if data.groups is None:
        return data
    notes, warnings = list(data.notes), list(data.warnings)
    if data.has_homology_groups:
        sizes = np.unique(data.groups, return_counts=True)[1]
        notes.append(
            f"Homologues stay in one fold: there are {len(sizes):,} group(s) of them, and the "
            f"largest has {sizes.max():,} sequence(s)."
        )
    row_counts, group_counts = _count_by_class(data)
    if len(confined := get_class_names(data)[(group_counts == 1) & (row_counts > 1)]):
        unit = "group of homologues" if data.has_homology_groups else "group"
        warnings.append(
            f"Each of these classes lies in one {unit}, so no fold can both train on it and test "
            f"it: {format_names(map(str, confined))}."
        )
    return replace(data, notes=notes, warnings=warnings)


def get_fold_kind(data: Dataset) -> FoldKind:
    """Return what cross-validation keeps together in `data`, a result of `group_related_rows`."""
    if data.groups is None:
        return "random" if find_dependent_rows(data) is None else "grouped by copies"
    if data.has_homology_groups:
        return "grouped by homology"
    return "grouped by copies" if data.group_origin == _NEAR_COPY_ORIGIN else "grouped"


def find_dependent_rows(data: Dataset) -> HostArray | None:
    """Return a value that each row shares with its group or its copies, or None if none has any."""
    if data.groups is not None:
        return data.groups
    class_indices, weights = encode_labels(data.labels), np.ones(len(data.labels))
    targets = Targets(Head(np.unique(class_indices)), class_indices, weights, weights)
    return find_copies(mark_missing_values(data.features), targets)


def mark_missing_values(features: HostArray) -> HostArray:
    """Return `features` with a finite marker for NaN, so that rows can be compared."""
    is_missing = np.isnan(features)
    if not is_missing.any():
        return features
    return np.where(is_missing, np.finfo(features.dtype).tiny, features)


def _count_by_class(data: Dataset) -> tuple[HostArray, HostArray]:
    """Return the number of rows and the number of groups in each class."""
    groups = np.unique(np.asarray(data.groups), return_inverse=True)[1]
    if data.labels.ndim == 2:
        rows, classes = np.nonzero(data.labels)
    else:
        rows, classes = np.arange(len(groups)), encode_labels(data.labels)
    class_count = len(get_class_names(data))
    pairs = np.unique(groups[rows] * class_count + classes)
    return (
        np.bincount(classes, minlength=class_count),
        np.bincount(pairs % class_count, minlength=class_count),
    )


def _has_too_few_groups(data: Dataset) -> bool:
    """Return whether grouping leaves under two classes, or under half of the rows, testable."""
    row_counts, group_counts = _count_by_class(data)
    has_several_rows, is_testable = row_counts > 1, group_counts > 1
    if np.array_equal(has_several_rows, is_testable):
        return False
    testable_fraction = row_counts[is_testable].sum() / row_counts[has_several_rows].sum()
    return bool(is_testable.sum() < 2 or testable_fraction < 0.5)


def _drop_homology_groups(data: Dataset, strict: bool) -> Dataset:
    confined = get_class_names(data)[_count_by_class(data)[1] == 1]
    cause = (
        f"The {len(data.labels):,} sequences form only {len(np.unique(np.asarray(data.groups))):,} "
        "group(s) of homologues, and each of these classes lies in one: "
        f"{format_names(map(str, confined))}."
    )
    if strict:
        raise make_error(
            ValueError,
            "{0} The accuracy on unrelated proteins cannot be measured. Add proteins of other "
            "families, or give {homology=False} for the accuracy on relatives of these.",
            cause,
        )
    warning = (
        f"{cause} So they are not kept in one fold, and the accuracy and the probabilities hold "
        "only for relatives of these proteins."
    )
    warnings = [*data.warnings, warning]
    return replace(
        data, groups=None, group_origin=None, has_homology_groups=False, warnings=warnings
    )


def _merge_near_copies(data: Dataset) -> Dataset:
    """Return `data` with each row in the group of its near copies."""
    if (copies := find_near_copies(data.features)) is None:
        return data
    copy_count = np.count_nonzero(np.bincount(copies)[copies] > 1)
    note = f"{copy_count:,} rows nearly equal another row, and stay in its fold."
    if data.groups is None:
        notes = [*data.notes, note]
        return replace(data, groups=copies, group_origin=_NEAR_COPY_ORIGIN, notes=notes)
    names, groups = np.unique(data.groups, return_inverse=True)
    size = len(names) + len(copies)
    merged = _find_components(groups, len(names) + copies, size)[groups]
    _, first_rows, merged = np.unique(merged, return_index=True, return_inverse=True)
    if len(first_rows) == len(names):
        return data
    if len(first_rows) < min(len(names), _MIN_MERGED_GROUPS):  # Such as published partitions.
        warning = "Rows of different groups are nearly equal, which inflates the estimate."
        return replace(data, warnings=[*data.warnings, warning])
    return replace(data, groups=data.groups[first_rows[merged]], notes=[*data.notes, note])


def find_near_copies(features: HostArray) -> HostArray | None:
    """Return a number that each row shares with the rows that equal it up to rounding.

    Return None if there are hardly any such rows, apart from exact copies. `features` has shape
    (n_rows, n_features) and may hold NaN.
    """
    sample = np.sort(np.nan_to_num(features[:: -(-len(features) // _SPREAD_SAMPLE_ROWS)]), axis=0)
    if len(features) > 2 * _SCREENED_ROWS:
        # Rows that are adjacent in one column form a sample that holds their near copies too.
        column = np.nan_to_num(features[:, np.count_nonzero(np.diff(sample, axis=0), 0).argmax()])
        start = (len(features) - _SCREENED_ROWS) // 2
        order = np.argpartition(column, [start, start + _SCREENED_ROWS])
        if _cluster_near_copies(features[order[start:][:_SCREENED_ROWS]], sample) is None:
            return None
    return _cluster_near_copies(features, sample)


@np.errstate(all="ignore")
def _cluster_near_copies(features: HostArray, sorted_sample: HostArray) -> HostArray | None:
    """Link each distinct row to the neighbors before the widest gap in their distances."""
    rows = mark_missing_values(features)
    _, distinct, numbers = np.unique(
        number_distinct_rows(rows), return_index=True, return_inverse=True
    )
    points = _project_rows(rows, distinct, sorted_sample)
    if not np.isfinite(points).all():
        return None
    radius = _MIN_GAP * _MAX_COPY_DISTANCE
    distances, neighbors = KDTree(points).query(
        points, _MAX_COPIES_PER_ROW + 2, distance_upper_bound=radius
    )
    distances = np.minimum(distances, radius)
    ratios = np.where(
        distances[:, 1:-1] <= _MAX_COPY_DISTANCE, distances[:, 1:-1] / distances[:, 2:], np.inf
    )
    ratios[np.isnan(ratios)] = np.inf
    copy_counts, ratios = ratios.argmin(axis=1) + 1, ratios.min(axis=1)
    found = np.flatnonzero(ratios <= 1 / _MIN_GAP)
    # In d dimensions, chance gives a ratio of r or less with probability r**d.
    farthest = neighbors[found, copy_counts[found]]
    dimensions = np.count_nonzero(rows[distinct[found]] != rows[distinct[farthest]], axis=1)
    found = found[ratios[found] ** np.minimum(dimensions, 4) <= _MAX_CHANCE_PROBABILITY]
    if len(found) <= max(2, _MIN_COPY_FRACTION * len(distinct)):
        return None
    sources, ranks = np.nonzero(np.arange(neighbors.shape[1]) <= copy_counts[found, None])
    sources = found[sources]
    return _find_components(sources, neighbors[sources, ranks], len(distinct))[numbers]


def _project_rows(rows: HostArray, indices: HostArray, sorted_sample: HostArray) -> HostArray:
    """Return `rows[indices]` in a few dimensions, with about the same scaled distances."""
    sample = sorted_sample.astype(np.float64)
    lower, median, upper = sample[[len(sample) // 4, len(sample) // 2, 3 * len(sample) // 4]]
    spreads = np.where(upper > lower, upper - lower, sample[-1] - sample[0])
    varying_count = max(int(np.count_nonzero(spreads)), 1)
    directions = np.random.default_rng(0).normal(size=(rows.shape[1], _PROJECTED_DIMENSIONS))
    directions /= np.where(spreads > 0, spreads, 1)[:, None]
    directions /= np.sqrt(varying_count * _PROJECTED_DIMENSIONS)
    blocks = make_slices(len(indices), max(_BLOCK_CELLS // rows.shape[1], 1))
    return np.concatenate([(rows[indices[block]] - median) @ directions for block in blocks])


def _find_components(sources: HostArray, targets: HostArray, node_count: int) -> HostArray:
    """Return the connected component of each node, given the two ends of each edge."""
    edges = coo_array((np.ones(len(sources), bool), (sources, targets)), (node_count, node_count))
    return connected_components(edges, directed=False)[1]
