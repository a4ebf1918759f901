"""`FeatureTable`: the whole of a training table of features, from its cells to its matrix."""

import reprlib
from dataclasses import replace

import numpy as np
import polars as pl

from rawa_accel._utils.arrays import HostArray
from rawa_accel._utils.messages import Message
from rawa_accel.io._cells import PLACEHOLDERS
from rawa_accel.io._checks import (
    TotalsDetector,
    check_categorical_leaks,
    check_numeric_leaks,
    list_unlabelled_summaries,
)
from rawa_accel.io._features import read_all_rows
from rawa_accel.io._labels import NO_GROUP, NO_LABEL, Annotations
from rawa_accel.io._labels.sources import annotate_table
from rawa_accel.io._options import ReadRequest
from rawa_accel.io._records import Dataset
from rawa_accel.io._table import HOMOLOGY_GROUP, Table

_MAX_CONTENTS_PER_ID = 1.5
_MIN_GROUPS, _MIN_UNNAMED_GROUPS = 4, 10
_FILL_IN = Message("Fill it in, or leave such rows out with {drop_unusable}.")
_NOT_DATA = Message("If the row is not data, remove it, or give {header=True} or {skip_rows}.")
_CORRECT_CELL = Message(
    "Correct the cell, give the column to {ignore} or {categorical}, or leave such rows out with "
    "{drop_unusable}."
)


class FeatureTable:
    """A table's rows, without those of totals. `encode` turns `block.numbers` into the features."""

    def __init__(self, table: Table, request: ReadRequest) -> None:
        self._table, self._request, self._options = table, request, request.options
        self.block = read_all_rows(table, request.options.decimal)
        self.categories = request.saved.categories if request.saved else {}
        self.is_sample = np.ones(len(self.block.numbers), bool)
        """A flag for each row of the file: whether it is not a row of totals."""
        footers = list_unlabelled_summaries(self.block) if request.needs_labels else {}
        if totals := footers | TotalsDetector().find_totals(self.block):
            self.is_sample[list(totals)] = False
            self.block = self.block[np.flatnonzero(self.is_sample)]
            example = reprlib.repr(totals[max(totals)] or "Total")
            table.warnings.append(f"Left out {len(totals):,} row(s) of totals, such as {example}.")

    def annotate(self) -> Annotations:
        """Return the table's own annotations, with the rows of each multi-label record merged."""
        annotations = annotate_table(self.block, self._request)
        if (ids := annotations.ids) is None or not _has_repeats(ids):
            return annotations
        rows = (ids.is_duplicated() & (ids != "")).arg_true()
        words = [cells.gather(rows) for cells in self.block.list_words().values()]
        cells = zip(rows, *words, strict=True)
        contents = [hash((self.block.numbers[row].tobytes(), *text)) for row, *text in cells]
        keys = list(zip(rows, ids.gather(rows), contents, strict=True))
        # With more contents than this, the ids name subjects with replicates.
        if len({key[1:] for key in keys}) <= _MAX_CONTENTS_PER_ID * ids.gather(rows).n_unique():
            annotations.merge_repeats(keys, self._options)
        return annotations

    def encode(self, annotations: Annotations, rows: HostArray, allows_missing: bool) -> None:
        """Encode the features of the flagged `rows`, and add the unusable ones to `annotations`.

        Without the option `drop_unusable`, raise an error that names the first of those.
        """
        block, saved = self.block, self._request.saved
        if rows.any() and not (saved and saved.feature_count):
            self._drop_empty_features(rows, annotations.warnings)
            self.categories = block.infer_categories(rows)
        invalid = {row: cell for row, cell in block.encode(self.categories)[0].items() if rows[row]}
        counts, is_empty = block.count_missing(allows_missing)
        notes, width, errors = block.get_cells("note"), block.numbers.shape[1], {}
        for row in np.flatnonzero(is_empty & rows).tolist():
            errors[row] = f"{counts[row]:,} of its {width:,} features are missing"
            if notes is not None and notes[row]:
                errors[row] = f"it has no features ({notes[row]})"
        errors |= {row: f"no number in {column}" for row, (column, _) in invalid.items()}
        annotations.errors = errors | annotations.errors
        # If most rows are invalid, a column is at fault.
        if self._options.drop_unusable and 2 * len(invalid) <= rows.sum():
            return
        for row, reason in annotations.list_errors().items():
            if row in invalid:
                advice = _NOT_DATA if counts[row] == width > 1 else _CORRECT_CELL
                raise block.build_cell_error(row, invalid[row], advice)
            if row in errors:
                raise block.build_row_error(row, f" is unusable: {reason}", _FILL_IN)
            columns = self._table.roles[{NO_LABEL: "label", NO_GROUP: "groups"}.get(reason, "")]
            if rows[row] and len(columns) == 1 and self._request.needs_labels:
                cause = f", {columns[0]}: the {reason.removeprefix('no ')} is missing"
                raise block.build_row_error(row, cause, _FILL_IN)

    def complete_dataset(self, dataset: Dataset, kept: Annotations, rows: HostArray) -> Dataset:
        """Add the flagged `rows`, which `kept` annotates. Check for leaks, and group by ids."""
        table, options, class_indices = self._table, self._options, kept.indices
        features = self.block.numbers if rows.all() else self.block.numbers[rows]
        if not (options.for_testing or options.columns):
            check_numeric_leaks(table, features, class_indices, self.categories)
        if len(dataset.labels) and not (options.for_testing or dataset.label_names):
            warnings = check_categorical_leaks(table, features, dataset.labels, self.categories)
            dataset.warnings.extend(warnings)
        if table.has_header and not (dataset.schema and dataset.schema.feature_names):
            warning = "Some features share a name or have none, so new rows must keep this order."
            dataset.warnings.append(warning)
        if dataset.groups is None and not options.clusters:
            class_count = 1 if dataset.label_names else np.count_nonzero(np.bincount(class_indices))
            dataset = self._group_by_ids(dataset, rows, int(class_count))
        # The origin of joined labels names further columns, so it comes last.
        label = f"; label: {kept.origin}" if len(dataset.labels) else ""
        roles = table.describe_roles(self.categories)
        details = label + roles if self._request.needs_labels else roles + label
        self.block.cells = pl.DataFrame()  # The list of ids below is the peak of memory.
        return replace(
            dataset,
            features=features,
            places=np.flatnonzero(self.is_sample)[rows],
            ids=None if kept.ids is None else kept.ids.to_list(),
            contents=f"rows, {features.shape[1]:,} features{details}",
            has_homology_groups=dataset.group_origin == f"column {HOMOLOGY_GROUP!r}",
        )

    def warn_of_unused_columns(self) -> list[str]:
        """Name the columns of `X` that a rule, and not an option, kept from being features."""
        ids = [c for c in self._table.roles["id"] if not (c.is_text or self._options.id)]
        roles = "unused", "other_id", "split", "note", "label"
        names = ", ".join(str(c) for c in self._table.columns if c in ids or c.role in roles)
        template = "Not used as features: {0} of X. To choose them, give {columns} or {ignore}."
        return [Message(template, names)] if names else []

    def _drop_empty_features(self, rows: HostArray, warnings: list[str]) -> None:
        """Ignore each feature that has no value in the flagged `rows`, or one word in them all."""
        numbers, words, columns = self.block.numbers, self.block.list_words(), []
        for position in np.flatnonzero(np.isnan(numbers[rows.argmax()])).tolist():
            values = set(words[position].filter(rows).unique()) if position in words else {None}
            is_constant = len(values) == 1 or values <= {None, *PLACEHOLDERS}
            if is_constant and np.isnan(numbers[rows, position]).all():
                columns.append(self._table.roles["feature"][position])
        if 0 < len(columns) < numbers.shape[1]:
            self.block.reassign_features(columns, "ignored")
            names = self._table.describe(columns)
            warnings.append(f"Ignored {names}, with no values or the same text in every row.")

    def _group_by_ids(self, dataset: Dataset, rows: HostArray, class_count: int) -> Dataset:
        """Group the flagged `rows` by repeated ids: those of subjects, or else the coarsest."""
        roles, choices = self._table.roles, {}
        for column in roles["other_id"] + roles["id"]:
            # The index of concatenated data frames repeats too.
            if column.is_index and not (column.has_id_name or column.is_text):
                continue
            ids = self.block.cells[column.key].filter(rows)
            if _has_repeats(filled := ids.filter(ids != "")):
                is_subject, count = column.is_named("subject"), filled.n_unique()
                is_sure = is_subject or column.role == "id"
                if count >= max(class_count + 1, _MIN_GROUPS if is_sure else _MIN_UNNAMED_GROUPS):
                    choices[not is_subject, count, column.index] = column, ids
        if not choices:
            return dataset
        column, ids = choices[min(choices)]
        singletons = "row " + (pl.int_range(len(ids), eager=True) + 1).cast(pl.String)
        groups, origin = ids.zip_with(ids != "", singletons), f"repeated ids in {column}"
        dataset.notes.append(f"The {origin} are groups: the rows of each stay in one fold.")
        return replace(dataset, groups=groups.to_numpy(), group_origin=origin)


def _has_repeats(cells: pl.Series) -> bool:
    """Return whether any cell repeats. Sorting hashes takes less memory than a hash table."""
    return not np.diff(np.sort(cells.hash().to_numpy())).all()
