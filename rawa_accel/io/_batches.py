"""Rows to predict: a table or sequences, matched to a model's schema and streamed in batches."""

from collections.abc import Callable, Collection, Generator, Sequence
from typing import Any

import numpy as np

from rawa_accel._model_file.schema import TableSchema
from rawa_accel._utils.arrays import HostArray, make_slices
from rawa_accel.io._checks import TotalsDetector
from rawa_accel.io._features import Block, has_other_decimal_mark, read_blocks
from rawa_accel.io._formats import open_data
from rawa_accel.io._options import ReadOptions, ReadRequest, TableError, build_error
from rawa_accel.io._records import Batch, SequenceRecord
from rawa_accel.io._roles import (
    FITTED_ON_A_TABLE,
    assign_roles,
    can_match_names,
    find_named_features,
)
from rawa_accel.io._table import BLOCK_CELLS, Table


def read_batches(
    data: Any,
    schema: TableSchema,
    options: ReadOptions,
    *,
    classes: Collection[str],
    warn: Callable[[str], object],
    accepts_sequences: bool = False,
    allow_missing: bool = True,
    keep_columns: Sequence[str] = (),
) -> Generator[Batch | SequenceRecord]:
    """Yield batches of features, or each sequence record if the model `accepts_sequences`.

    Parameters
    ----------
    data : path-like, data frame, array-like or list of sequences
    schema, classes
        Those of the model. Rows with no id are numbered from 1.
    warn : callable
        It gets each warning.
    allow_missing : bool
        Whether the model imputes. If not, a row with a missing feature is unusable.
    keep_columns : sequence of str
        The columns to copy to the output, in the syntax of `ReadOptions.ignore`.
    """
    request = ReadRequest(options, False, accepts_sequences, schema, set(classes))
    with open_data(data, request) as table:
        if not isinstance(table, Table):
            if not accepts_sequences:
                raise TableError(f"It holds sequences. {FITTED_ON_A_TABLE}")
            if keep_columns:
                raise build_error("It is not a table, so it has no columns for {keep_columns}.")
            yield from table
            return
        assign_roles(table, request)
        for warning in table.warnings:
            warn(warning)
        if schema.feature_names and table.roles["feature"] and not table.has_header:
            warn("The input has no header, so its features are taken in the training order.")
        kept, totals = table.find_columns("keep_columns", keep_columns), TotalsDetector()
        # The probabilities of many classes can far outgrow the features.
        batch_rows, first_number = BLOCK_CELLS // max(len(classes), 1) + 1, 1
        for block in read_blocks(table, options.decimal, kept):
            for rows in (block[each] for each in make_slices(len(block.cells), batch_rows)):
                copies = {c.name or f"column_{c.index + 1}": rows.cells[c.key] for c in kept}
                if table.roles["feature"]:
                    notes, usable = _encode_rows(rows, schema, allow_missing, totals)
                    features = rows.numbers if usable is None else rows.numbers[usable]
                    yield Batch(rows.get_ids(first_number), features, notes, usable, copies)
                else:
                    yield from rows.build_records(first_number, copies)
                first_number += len(rows.cells)


def encode_features(data: Any, schema: TableSchema) -> HostArray:
    """Return the features of a frame or an array, coded as in a `Dataset`.

    Columns are matched by name, or else must be those of the training table or its features.
    """
    with open_data(data, ReadRequest(ReadOptions())) as table:
        if not isinstance(table, Table):
            raise TableError(f"It holds sequences. {FITTED_ON_A_TABLE}")
        width, feature_count = len(table.columns), schema.feature_count
        if can_match_names(table, schema):
            table.assign_role("feature", find_named_features(table, schema))
        elif layout := schema.for_column_count(width):
            table.assign_role("feature", (table.columns[i] for i in layout.feature_indices))
        else:
            raise TableError(f"It has {width:,} columns, but the model has {feature_count:,}.")
        table.assign_role("ignored", table.columns)
        [block] = read_blocks(table)
        for row, cell in sorted(block.encode(schema.categories)[0].items()):
            raise block.build_cell_error(row, cell, "Correct the cell.")
        counts, is_empty = block.count_missing(allows_missing=True)
        for row in np.flatnonzero(is_empty).tolist():
            cause = f"{counts[row]:,} of its {feature_count:,} features are missing"
            raise TableError(f"Row {row + 1} is unusable: {cause}.")
    return block.numbers


def _encode_rows(
    block: Block, schema: TableSchema, allow_missing: bool, detector: TotalsDetector
) -> tuple[list[str] | None, HostArray | None]:
    """Encode `block` in place, and return its `Batch.notes` and `Batch.usable`."""
    totals = detector.find_totals(block)
    invalid, unknown = block.encode(schema.categories)
    counts, is_unusable = block.count_missing(allow_missing)
    notes = None if (cells := block.get_cells("note")) is None else cells.to_list()
    if not (totals or unknown or counts.any()):
        return notes, None
    for row, (column, cell) in sorted(invalid.items()):
        if column.is_text or has_other_decimal_mark(cell):  # The column is at fault, not a row.
            raise block.build_cell_error(row, (column, cell), "The model needs numbers there.")
    is_unusable[[*invalid, *totals]] = True
    columns, rows, problems = block.table.roles["feature"], np.flatnonzero(counts), {}
    firsts = np.isnan(block.numbers[rows]).argmax(axis=1)
    for row, first, count in np.c_[rows, firsts, counts[rows]].tolist():
        action = "no number in" if is_unusable[row] else "imputed"
        problems[row] = [f"{action} {columns[first]}" + f" and {count - 1:,} more" * (count > 1)]
    for row, (column, cell) in unknown.items():
        problems.setdefault(row, []).append(f"new category {cell[:40]!r} in {column}")
    problems |= {row: [f"no number in {column}"] for row, (column, _) in invalid.items()}
    notes = notes or [""] * len(counts)
    for row, texts in problems.items():
        if not (notes[row] and counts[row] == len(columns)):  # Then its own note says why.
            notes[row] = "; ".join(filter(None, [notes[row], *texts]))
    for row in totals:
        notes[row] = "a row of totals"
    return notes, ~is_unusable if is_unusable.any() else None
