"""From a table's cells to a matrix of features: numbers, category codes, and NaN where missing."""

import re
import reprlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rawa_accel._model_file.schema import UNKNOWN_CATEGORY
from rawa_accel._utils.arrays import HostArray
from rawa_accel._utils.memory import get_free_host_bytes
from rawa_accel._utils.messages import Message, format_names
from rawa_accel.io._cells import (
    PLACEHOLDERS,
    infer_decimal_mark,
    is_missing,
    is_number,
    is_quantity,
    is_word,
    parse_numbers,
    read_text,
)
from rawa_accel.io._options import TableError, build_error
from rawa_accel.io._records import SequenceRecord
from rawa_accel.io._table import Column, Table, is_numeric_type
from rawa_accel.proteins._sequences import find_sequence_error, normalize_sequence

MAX_INFERRED_CATEGORIES, MAX_CATEGORIES = 100, 1000
_MAX_NUMERIC_CATEGORIES, _MAX_FRACTIONAL_CATEGORIES = 10, 3
_MIN_WORD_SHARE = 0.05
"""In a column that also has numbers, rarer words are invalid cells and not categories."""
_MAX_MISSING_SHARE, _MIN_SPARSE_FEATURES = 0.9, 5
# A number with another decimal mark, with thousands separators, or as accountants negate it.
_FORMATTED = re.compile(r"[-+−(]?\d+([\s'’.,]\d{3})*([.,]\d+)?([eE][-+]?\d+)?[-)]?")

Categories = Mapping[int, Sequence[str]]
RowCells = dict[int, tuple[Column, str]]
"""For each row that has a cell of some kind, the column and the text of the first one."""


@dataclass
class Block:
    """Consecutive rows of `table`, whose features are split into numbers and words."""

    table: Table
    numbers: HostArray
    """Of shape (n_rows, n_features), with NaN for each cell that is not a finite number."""
    cells: pl.DataFrame
    """The "row" numbers, the text of other columns by key, and the words of the features."""

    def __getitem__(self, rows: slice | HostArray) -> "Block":
        return Block(self.table, self.numbers[rows], self.cells[rows])

    def get_cells(self, role: str) -> pl.Series | None:
        """Return the text of the column that has `role`, if exactly one has."""
        columns = self.table.roles[role]
        return self.cells[columns[0].key] if len(columns) == 1 else None

    def get_ids(self, first_number: int) -> pl.Series:
        """Return the ids, or else the rows' numbers."""
        if (ids := self.get_cells("id")) is not None:
            return ids
        return (pl.int_range(len(self.cells), eager=True) + first_number).cast(pl.String)

    def build_records(
        self, first_number: int, kept: Mapping[str, pl.Series]
    ) -> Iterator[SequenceRecord]:
        """Yield the rows of a table of sequences, each with its cells of the `kept` columns."""
        ids, notes = self.get_ids(first_number), self.get_cells("note")
        for row, cell in enumerate(self.cells[self.table.roles["sequence"][0].key]):
            sequence = "" if is_missing(cell) else normalize_sequence(cell)
            error = (notes is not None and notes[row]) or find_sequence_error(sequence)
            copies = {name: cells[row] for name, cells in kept.items()}
            yield SequenceRecord(first_number + row, ids[row], "", sequence, error, copies)

    def list_words(self) -> dict[int, pl.Series]:
        """Return, by position, the features that have text, with null for each other cell."""
        keys = {key.removeprefix("words "): key for key in self.cells.columns if "words" in key}
        features = enumerate(self.table.roles["feature"] if keys else ())
        return {position: self.cells[keys[c.key]] for position, c in features if c.key in keys}

    def reassign_features(self, columns: Collection[Column], role: str) -> None:
        """Remove those `columns` that are features from `numbers`, and give them all `role`."""
        roles = self.table.roles
        if not all(is_kept := [column not in columns for column in roles["feature"]]):
            self.numbers = self.numbers[:, is_kept]
        for column in columns:
            roles[column.role or ""].remove(column)
            column.role = None
        self.table.assign_role(role, columns)

    def infer_categories(self, rows: HostArray) -> Categories:
        """Return the values of each categorical feature among the flagged `rows`.

        Raise an error for the columns that are neither numeric nor categorical.
        """
        categories, free_text, words = {}, [], self.list_words()
        for position, column in enumerate(self.table.roles["feature"]):
            if not (column.is_categorical or self._has_categories(position, words, rows)):
                continue
            cells = self._read_categories(position, words).filter(rows).drop_nulls()
            categories[position] = cells.unique().sort().to_list()
            count, limit = len(categories[position]), max(len(cells) / 2, 3)
            if column.is_categorical and count > MAX_CATEGORIES:
                template = "Its {0} has {1} distinct values; the limit for {categorical} is {2}."
                raise build_error(template, column, f"{count:,}", f"{MAX_CATEGORIES:,}")
            if not column.is_categorical and count > min(MAX_INFERRED_CATEGORIES, limit):
                free_text.append(column)
        if free_text:
            names = format_names(column.name or str(column.position) for column in free_text)
            raise build_error(
                "{0} column(s) hold text with too many distinct values to be categories: {1}. "
                "Leave them out with {ignore=#2}, or give them to {categorical}. One of them may "
                "instead be the {label}, {id} or {groups}.",
                *(f"{len(free_text):,}", names, self.table.format_ranges(free_text)),
            )
        return categories

    def encode(self, categories: Categories) -> tuple[RowCells, RowCells]:
        """Write category codes to `numbers`. Return the invalid cells and the new categories."""
        invalid, unknown, words = RowCells(), RowCells(), self.list_words()
        for position in sorted({*categories, *words}, reverse=True):
            if position in categories:
                cells, values = self._read_categories(position, words), list(categories[position])
                codes = cells.cast(pl.Enum(values), strict=False).to_physical().cast(pl.Float64)
                rows, found = (codes.is_null() & cells.is_not_null()).arg_true(), unknown
                self.numbers[:, position] = codes.scatter(rows, UNKNOWN_CATEGORY).to_numpy()
            else:
                cells = words[position]
                rows, found = (~cells.is_in(PLACEHOLDERS)).arg_true(), invalid
            column = self.table.roles["feature"][position]
            found |= {row: (column, c) for row, c in zip(rows, cells.gather(rows), strict=True)}
        return invalid, unknown

    def count_missing(self, allows_missing: bool) -> tuple[HostArray, HostArray]:
        """Return each row's number of NaN, and whether that makes it unusable.

        If `allows_missing`, it takes 90% of the features, or all but one of five or more.
        """
        counts: HostArray = np.zeros(len(self.numbers), np.int8)
        width = self.numbers.shape[1]
        if self.numbers.size and np.isnan(self.numbers.min()):
            counts = np.isnan(self.numbers).sum(axis=1)
        limit = min(width - (width >= _MIN_SPARSE_FEATURES), _MAX_MISSING_SHARE * width)
        return counts, counts >= (max(limit, 1) if allows_missing else 1)

    def build_cell_error(self, row: int, cell: tuple[Column, str], advice: str) -> TableError:
        """Return the error for an invalid cell, an item of `RowCells`."""
        if has_other_decimal_mark(cell[1]):
            advice = Message("Remove thousands separators, or name the decimal mark: {decimal}.")
        cause = f"{cell[0]}: {reprlib.repr(cell[1])} is not a finite number"
        return self.build_row_error(row, f", {cause}", advice)

    def build_row_error(self, row: int, cause: str, advice: str) -> TableError:
        """Return an error that has the row's number, then `cause`, its id and `advice`."""
        ids = self.get_cells("id")
        context = f" (id {ids[row][:60]!r})" if ids is not None and ids[row] else ""
        return build_error("Row {0}{1}{2}. {3}", self.cells["row"][row], cause, context, advice)

    def _has_categories(self, position: int, texts: dict[int, pl.Series], rows: HostArray) -> bool:
        """Return whether a feature has words that are categories, and not invalid numbers."""
        if position not in texts:
            return False
        words, numbers = texts[position].filter(rows), self.numbers[rows, position]
        name = self.table.roles["feature"][position].name  # A repeated header is invalid.
        words = words.filter(~words.is_in([*PLACEHOLDERS, name]))
        distinct = words.unique(maintain_order=True).head(MAX_CATEGORIES).to_list()
        if not distinct or any(is_missing(word) or _FORMATTED.fullmatch(word) for word in distinct):
            return False
        values = np.unique(numbers := numbers[~np.isnan(numbers)])
        quantity_count = sum(map(is_quantity, filter(is_word, distinct)))
        number_count = len(values) + quantity_count
        if quantity_count > len(words) / 2 or number_count > _MAX_NUMERIC_CATEGORIES:
            return len(distinct) - quantity_count > max(number_count, 1) * 2
        if np.count_nonzero(values % 1) > _MAX_FRACTIONAL_CATEGORIES:
            return False
        min_words = max(_MIN_WORD_SHARE * (len(words) + len(numbers)), 2)
        return not len(numbers) or len(words) >= min_words

    def _read_categories(self, position: int, words: Mapping[int, pl.Series]) -> pl.Series:
        """Return a feature's cells as text: 2.0 is "2", and a missing cell is null."""
        values, indices = np.unique(self.numbers[:, position], return_inverse=True)
        text = read_text(pl.Series(values + 0.0)).replace("", None).gather(indices)
        if position not in words:
            return text
        cells = words[position].str.normalize("NFC").str.strip_chars_end("\0")
        return cells.str.replace_all("\xa0", " ", literal=True).zip_with(cells.is_not_null(), text)


def read_blocks(
    table: Table, decimal: str | None = None, kept: Sequence[Column] = ()
) -> Iterator[Block]:
    """Yield the rows: the features, the `kept` columns and those with a role. No other is read."""
    features = table.roles["feature"]
    for column in features + table.roles["label"]:
        if column.error:
            template = "Its {0} {1}. To leave it out, give it to {ignore}."
            raise build_error(template, column, column.error)
    sample = [] if table.is_typed else [cell for column in features for cell in column.cells]
    decimal = decimal or infer_decimal_mark(sample)
    # Beside sequences or labels, unused text may be a lineage or mark a test set.
    unused = [] if features else [c for c in table.roles["unused"] if not c.has_fractions]
    others = [c for c in table.columns if c.role not in ("feature", "ignored", "unused")]
    for frame, row_numbers in table.read_chunks(features, decimal):
        if not frame.height:
            continue
        numbers, cells = _split_cells(frame, features, decimal)
        for column in dict.fromkeys([*others, *unused, *kept]):
            series = frame.to_series(column.index)
            is_typed = table.is_in_memory and column.role == "label" and column not in kept
            cells.append(series if is_typed else read_text(series).alias(column.key))
        yield Block(table, numbers, pl.DataFrame([pl.Series("row", row_numbers), *cells]))


def read_all_rows(table: Table, decimal: str | None = None) -> Block:
    """Return the whole table as one block. Refuse a table that would not fit in memory twice."""
    parts: list[Block] = []
    free_bytes, row_count = get_free_host_bytes(), 0
    for block in read_blocks(table, decimal):
        parts.append(block)
        row_count += len(block.numbers)
        if 2 * row_count * block.numbers[0].nbytes > free_bytes:
            raise TableError(
                f"Its first {row_count:,} rows already need all of the {free_bytes / 1e9:.1f} GB "
                "of free memory. Train on a sample of the rows."
            )
    cells = pl.concat([part.cells for part in parts], how="diagonal")
    numbers = np.empty((row_count, parts[0].numbers.shape[1]))
    while parts:  # Each part is freed once it is copied.
        part = parts.pop().numbers
        numbers[row_count - len(part) : row_count] = part
        row_count -= len(part)
    return Block(table, numbers, cells)


def has_other_decimal_mark(cell: str) -> bool:
    """Return whether a cell that was not parsed as a number would be one with the other mark."""
    return is_number(cell) and ("," in cell or "." in cell)


def _split_cells(
    frame: pl.DataFrame, features: list[Column], decimal: str
) -> tuple[HostArray, list[pl.Series]]:
    """Return the features' numbers, and a series of words for each feature that has any."""
    dtypes, height = list(map(type, frame.dtypes)), frame.height  # Classes compare faster.
    numeric_types = set(filter(is_numeric_type, set(dtypes)))
    is_typed = np.array([dtypes[column.index] in numeric_types for column in features], bool)
    keys, words = np.array([column.key for column in features]), []
    numbers = np.empty((height, 0))
    if is_typed.any():
        typed = frame[keys[is_typed].tolist()]
        typed = typed if numeric_types == {pl.Float64} else typed.cast(pl.Float64)
        numbers = typed.to_numpy(writable=True)
        # As text, infinity is an invalid cell like any other.
        if not (is_finite := ~np.isinf(numbers).any(axis=0)).all():
            numbers, is_typed[is_typed] = numbers[:, is_finite], is_finite
    if names := keys[
        ~is_typed
    ].tolist():  # One call parses them all, which matters in a wide table.
        others = (name for name in names if dtypes[int(name)] is not pl.String)
        frame = frame.with_columns(read_text(frame[name]).alias(name) for name in others)
        values, text = parse_numbers(frame.unpivot(names)["value"], decimal)
        numbers, typed_numbers = np.empty((height, len(keys)), order="F"), numbers
        numbers[:, is_typed], numbers[:, ~is_typed] = typed_numbers, values.reshape(-1, height).T
        has_words = text.is_not_null().to_numpy().reshape(-1, height).any(axis=1)
        for i in np.flatnonzero(has_words).tolist():
            words.append(text.slice(i * height, height).alias(f"words {names[i]}"))
    return numbers, words
