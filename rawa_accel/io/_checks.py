"""Rows that are not samples, and columns that would leak the label."""

import re
from collections import Counter

import numpy as np

from rawa_accel._model_file.schema import normalize_name
from rawa_accel._utils.arrays import HostArray
from rawa_accel.io._cells import parse_flag, read_text
from rawa_accel.io._features import Block, Categories
from rawa_accel.io._options import build_error
from rawa_accel.io._table import Table

_MEAN = "(?:grand )?(?:means?|averages?|avg)"
_SUM = "(?:sub-?|.+ )?totals?|totals?[ :(].*|sums?|all|overall|totale|summe|gesamt|合计|合計"
SUMMARY_NAME = f"(?i)^(?:{_MEAN}|{_SUM}|median|sd|std|stdev):?$"
"""The ids and labels that may name a row of totals."""
_TOTALS_TOLERANCE = 0.01  # Totals are often rounded, or computed before the rows were.

_MIN_COUNTER_ROWS, _MIN_LEAK_ROWS, _SCREENED_ROWS = 8, 20, 200
_MIN_DISTINCT_SHARE = _MIN_COPY_SHARE = 0.9
_MIN_EVEN_SHARE = 0.75
_MAX_INTEGER_IDS = 3
"""With more columns of distinct integers than this, the table holds counts or intensities."""
_MAX_GRID_VALUE = 1e4
_MIN_SUBJECTS, _MAX_ROWS_PER_SUBJECT = 10, 20


class TotalsDetector:
    """Running sums of a table's rows. A name only makes a row a candidate: its numbers decide."""

    def __init__(self) -> None:
        self._count, self._sum, self._sum_at_last_total = 0, np.zeros(1), np.zeros(1)

    @np.errstate(all="ignore")
    def find_totals(self, block: Block) -> dict[int, str]:
        """Return the name of each row of the next block that sums or averages the rows above."""
        totals, start = {}, 0
        for row, name in sorted(_list_summary_rows(block).items()):
            self._add_rows(block.numbers[start:row])
            start, expected = row, [self._sum, self._sum - self._sum_at_last_total]
            if re.match(f"(?i){_MEAN}", name):
                expected = [self._sum / self._count]
            if self._count > 1 and any(_is_close(block.numbers[row], each) for each in expected):
                totals[row], start, self._sum_at_last_total = name, row + 1, self._sum
        self._add_rows(block.numbers[start:])
        return totals

    def _add_rows(self, rows: HostArray) -> None:
        sums = rows.sum(axis=0)
        self._sum = self._sum + (np.nansum(rows, axis=0) if np.isnan(sums).any() else sums)
        self._count += len(rows)


def _list_summary_rows(block: Block) -> dict[int, str]:
    """Return the rows whose id or label is such as "Total", or whose label is last and new."""
    names: dict[int, str] = {}
    for role in "label", "id":
        if (cells := block.get_cells(role)) is None:
            continue
        cells = read_text(cells) if block.table.is_in_memory else cells
        rows = cells.str.contains(SUMMARY_NAME).arg_true()
        names |= dict(zip(rows, cells.gather(rows), strict=True))
        if role == "label":  # A class may be called "average" or "ALL", but it has several rows.
            counts = Counter(names.values())
            names = {
                i: name for i, name in names.items() if counts[name] == 1 or "total" in name.lower()
            }
            names |= {len(cells) - 1: cells[-1]} if (cells == cells[-1]).sum() == 1 else {}
    return names


def list_unlabelled_summaries(block: Block) -> dict[int, str]:
    """Return the id of each row that has no label, and an id such as "Median" or "SD"."""
    labels, ids = block.get_cells("label"), block.get_cells("id")
    if labels is None or ids is None or block.table.is_in_memory:
        return {}
    return {row: ids[row] for row in (labels == "").arg_true() if re.match(SUMMARY_NAME, ids[row])}


def _is_close(row: HostArray, expected: HostArray) -> bool:
    row, expected = row[np.isfinite(row)], expected[np.isfinite(row)]
    return bool(row.any() and abs(row - expected).max() <= _TOTALS_TOLERANCE * abs(expected).max())


@np.errstate(all="ignore")
def check_numeric_leaks(
    table: Table, features: HostArray, class_indices: HostArray, categories: Categories
) -> None:
    """Refuse a feature that counts the rows, or that is like an id and separates the classes.

    `class_indices` has a number for each row's set of labels.
    """
    # Screen every column at once, on a sample of the rows.
    columns, step = table.roles["feature"], len(features) // _SCREENED_ROWS + 1
    sample, is_time = features[::step], np.array([column.is_named("time") for column in columns])
    is_integer = ~(np.floor(sample) < sample).any(axis=0)
    is_distinct, is_pure = np.zeros((2, len(columns)), bool)
    is_discrete = is_integer | is_time
    order = np.argsort(discrete := sample[:, is_discrete], axis=0)
    is_tie = np.diff(np.take_along_axis(discrete, order, axis=0), axis=0) == 0
    is_mixed = is_tie & (np.diff(class_indices[::step][order], axis=0) != 0)
    is_pure[is_discrete] = ~is_mixed.any(axis=0)
    is_distinct[is_discrete] = is_tie.sum(axis=0) <= (1 - _MIN_DISTINCT_SHARE) * len(sample)
    are_integers_rare = np.sum(is_integer & is_distinct) <= _MAX_INTEGER_IDS
    for position in np.flatnonzero(is_distinct | is_pure | _is_monotonic(sample)).tolist():
        if position in categories or columns[position].is_vector:
            continue
        is_filled = ~np.isnan(features[:, position])
        values, classes = features[is_filled, position], class_indices[is_filled]
        is_id = is_integer[position] and is_distinct[position]
        if is_id and _is_counter(values):
            cause = "only seem to count the rows, and as a feature they could leak the classes"
        elif _separates_classes(values, classes) and (
            (is_id and (are_integers_rare or _is_dense_in_classes(values, classes)))
            or (is_time[position] and is_distinct[position])
            or _is_running_value(values)
        ):
            cause = "are like ids or time stamps, and alone they separate the classes"
        elif is_integer[position] and not is_id and _names_subjects(values, classes):
            cause = "repeat, each in one class, as if they named the subjects of replicates"
        else:
            continue
        raise build_error(
            "The numbers in {0} {1}. Give the column to {id}, {groups} or {ignore}. If it is a "
            "measurement, give {columns=#2}.",
            *(columns[position], cause, table.format_ranges(columns)),
        )


def _names_subjects(values: HostArray, class_indices: HostArray) -> bool:
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    value_count, classes = len(first), class_indices[first]
    is_pure = (classes[inverse] == class_indices).all()
    if not (is_pure and _MIN_SUBJECTS <= value_count <= len(values) / 2):
        return False
    class_sizes = np.bincount(classes)
    class_count = np.count_nonzero(class_sizes)
    if value_count - class_sizes.max() < _MIN_SUBJECTS / 2 or value_count < 2 * class_count:
        return False
    # A measurement may determine the classes too, but by ranges, and with uneven counts.
    is_even = np.bincount(np.bincount(inverse)).max() >= _MIN_EVEN_SHARE * value_count
    return bool(is_even or 1 + np.count_nonzero(np.diff(classes)) > 2 * class_count)


def _is_monotonic(values: HostArray) -> HostArray:
    steps = np.diff(values, axis=0)
    return ~((steps < 0).any(axis=0) & (steps > 0).any(axis=0))


def _is_counter(integers: HostArray) -> bool:
    if (size := len(integers)) < _MIN_LEAK_ROWS:
        return size >= _MIN_COUNTER_ROWS and set(np.diff(integers).tolist()) in ({1}, {-1})
    # Rows may have been shuffled or removed. Measurements that lie so close together would repeat.
    return bool(np.ptp(integers) < 2 * size and len(np.unique(integers)) == size)


def _is_dense_in_classes(integers: HostArray, class_indices: HostArray) -> bool:
    parts = (integers[class_indices == index] for index in np.unique(class_indices))
    return all(np.ptp(part) < 1.5 * len(part) for part in parts)


def _is_running_value(values: HostArray) -> bool:
    """Return whether `values` only rise or fall. An even grid of fractions is a designed series."""
    if len(values) < _MIN_LEAK_ROWS or not _is_monotonic(values):
        return False
    is_grid = np.allclose(np.diff(values), values[1] - values[0]) and (values % 1).any()
    return bool(not is_grid or np.abs(values).max() >= _MAX_GRID_VALUE)


def _separates_classes(values: HostArray, class_indices: HostArray) -> bool:
    """Return whether there are many distinct `values`, in whose order the classes form few runs."""
    class_count = int(np.count_nonzero(np.bincount(class_indices)))
    run_count = 1 + np.count_nonzero(np.diff(class_indices[np.argsort(values, kind="stable")]))
    if class_count < 2 or run_count >= min(max(len(values) / 50, 2 * class_count), 4 * class_count):
        return False
    return len(values) >= _MIN_LEAK_ROWS and len(np.unique(values)) >= max(10, 3 * class_count)


def check_categorical_leaks(
    table: Table, features: HostArray, labels: HostArray, categories: Categories
) -> list[str]:
    """Refuse a text feature that copies the label or names subjects. Return warnings on others.

    `labels` has one label for each row.
    """
    classes, class_indices = np.unique(labels if categories else [], return_inverse=True)
    class_names, warnings = [normalize_name(str(name)) for name in classes], []
    # A feature of yes and no may well agree with a label of yes and no.
    are_flags = all(
        (len(name) == 1 and name in "yntf") or parse_flag(name) is not None for name in class_names
    )
    for position, values in categories.items():
        column, is_filled = table.roles["feature"][position], ~np.isnan(features[:, position])
        counts = np.zeros((len(values), len(classes)), np.intp)
        np.add.at(counts, (features[is_filled, position].astype(int), class_indices[is_filled]), 1)
        is_declared, total = column.is_categorical or column.is_requested, counts.sum()
        if is_declared or total < _MIN_LEAK_ROWS or counts.any(axis=0).sum() < 2:
            continue
        is_same = np.array(list(map(normalize_name, values)))[:, None] == np.array(class_names)
        is_pure = counts.max(axis=1).sum() == total
        min_subjects = max(_MIN_SUBJECTS, 2 * len(classes) + 1, total / _MAX_ROWS_PER_SUBJECT)
        if counts[is_same].sum() >= _MIN_COPY_SHARE * total and not are_flags:
            cause = "repeats the labels"
        elif is_pure and len(values) >= min_subjects:
            cause = "has many values, each in one class, as if it named the subjects of replicates"
        else:
            warnings += [f"The text in {column} alone determines the label."] if is_pure else []
            continue
        template = "Its {0} {1}. Give it to {ignore} or {groups}, or to {categorical} to use it."
        raise build_error(template, column, cause)
    return warnings
