"""Tables without types, from text or a workbook: their titles, their header and their data."""

import reprlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import batched, chain, pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from rawa_accel._model_file.schema import normalize_name
from rawa_accel.io._cells import (
    has_fractions,
    is_missing,
    is_mostly_numbers,
    is_number,
    is_row_counter,
    is_sequence,
    is_word,
    read_text,
)
from rawa_accel.io._options import ReadRequest, TableError, build_error
from rawa_accel.io._table import (
    Chunk,
    Column,
    Table,
    check_width,
    get_block_rows,
    get_sample_rows,
    list_name_kinds,
)
from rawa_accel.proteins._sequences import list_id_aliases


class Row(NamedTuple):
    number: int
    """Counted from 1, as a spreadsheet shows the file."""
    cells: list[str]


class RowLayout(NamedTuple):
    """How to parse rows of data. `numeric` has the indices of the features that seem to be so."""

    width: int
    min_width: int
    """A row with fewer cells is an error. One with more is padded to `width`."""
    numeric: Collection[int]
    decimal: str

    def build_chunks(self, rows: Iterable[Row]) -> Iterator[Chunk]:
        """Yield frames of text. Raise an error at the first row of the wrong width."""
        schema = dict.fromkeys(map(str, range(self.width)), pl.String)
        for batch in batched(rows, get_block_rows(self.width)):
            numbers = np.array([row.number for row in batch], np.uint32)
            yield pl.DataFrame(list(map(self._pad_row, batch)), schema, orient="row"), numbers

    def _pad_row(self, row: Row) -> list[str]:
        if len(row.cells) < self.min_width or any(row.cells[self.width :]):
            raise build_error(
                "Row {0} has {1} cell(s) where the table has {2}: {3}. Correct it; or give "
                "{skip_rows} if it is above the table, or {delimiter} if it was split wrongly.",
                *(row.number, len(row.cells), self.width, reprlib.repr(row.cells)),
            )
        return row.cells[: self.width] + [""] * (self.width - len(row.cells))


def build_untyped_table(
    rows: Iterator[Row],
    request: ReadRequest,
    parse_rows: Callable[[RowLayout, list[Row]], Iterator[Chunk]] | None = None,
) -> Table:
    """Return the table of the non-empty `rows`.

    `parse_rows` is a faster parser. It takes the rows of data read so far, and yields all of them.
    """
    sample: list[Row] = []
    for row in rows:
        sample.append(row)
        if len(sample) >= get_sample_rows(len(row.cells)):
            break
    if not sample:
        raise TableError("It is empty.")
    check_width(max(len(row.cells) for row in sample))
    names, data = _split_header(sample, request)
    title_count, width = len(sample) - len(data) - any(names), len(names)
    whole = (row.cells[:width] for row in data if len(row.cells) >= width)
    pairs = enumerate(zip(names, [*zip(*whole, strict=True)] or [()] * width, strict=True))
    # Stray delimiters make columns with no name and no value.
    columns = [Column(i, name, cells, i + 1) for i, (name, cells) in pairs if name or any(cells)]
    if not data or not columns:
        raise TableError("It has no rows of data.")
    unused = set(range(width)).difference(column.index for column in columns)

    def read_chunks(features: Sequence[Column], decimal: str) -> Iterator[Chunk]:
        # Some programs omit a row's last empty cells. Among features, it may be truncated.
        min_width = columns[-1].position if features else 0
        layout = RowLayout(width, min_width, {c.index for c in features if c.is_numeric}, decimal)
        chunks = parse_rows(layout, data) if parse_rows else layout.build_chunks(chain(data, rows))
        for frame, numbers in chunks:
            for index in unused:
                for row in (read_text(frame.to_series(index)) != "").arg_true()[:1]:
                    cause = "which has no name and is empty above it"
                    raise TableError(
                        f"Row {numbers[row]} has a value in column {index + 1}, {cause}."
                    )
            yield frame, numbers

    warnings = [f"Took {title_count} row(s) above the table for a title."] if title_count else []
    return Table(columns, read_chunks, is_typed=False, warnings=warnings)


def _split_header(rows: list[Row], request: ReadRequest) -> tuple[list[str], list[Row]]:
    """Return a name or "" for each column, and the rows of data."""
    has_header = request.options.header
    if has_header is not False and (start := _find_saved_header(rows, request)) is not None:
        rows, has_header = rows[start:], True
    lower_half = [row.cells for row in rows[len(rows) // 2 :]]
    width = Counter(map(len, lower_half)).most_common(1)[0][0]
    columns = list(zip(*(cells for cells in lower_half if len(cells) == width), strict=True))
    numeric = [i for i, cells in enumerate(columns) if is_mostly_numbers(cells)]
    used = [i for i, cells in enumerate(columns) if any(cells)]
    # A header that the user vouches for may have gaps.
    min_filled = 2 if has_header else max(min(len(used) - 1, len(used) * 3 // 4 + 1), 2)
    start = next((i for i, r in enumerate(rows) if _spans_table(r, width, used, min_filled)), 0)
    below = rows[start + 1].cells if rows[start + 1 :] else []
    if len(rows[start].cells) < width == len(set(below)) and all(map(is_word, below)) and numeric:
        start += 1  # A title can have one cell fewer than the table, as R's headers do.
    first = rows[start]
    if has_header is None and width == 1 and request.record_ids is not None:  # A list of labels.
        has_header = all(row.cells != first.cells for row in rows[start + 1 :])
    if has_header is None:
        has_header = _is_header(first, rows[start + 1 :], numeric, width, request)
    if has_header:
        unnamed = [""] * (width - len(first.cells))  # R writes no name above its row names.
        names = unnamed + first.cells if width - 1 in used else first.cells + unnamed
        return read_text(pl.Series(names[:width])).to_list(), rows[start + 1 :]
    # With no header between them and the data, only rows unlike the data are surely titles.
    for index, (_, cells) in enumerate(rows[:start]):
        has_numbers = any(is_number(cells[i]) for i in numeric if i < len(cells))
        is_filled = len(cells) == width and cells[used[-1]]
        has_label = is_filled or set(columns[used[-1]]).intersection(cells)
        if (has_numbers or has_label) and not cells[0].startswith("#"):
            return [""] * width, rows[index:]
    return [""] * width, rows[start:]


def _find_saved_header(rows: list[Row], request: ReadRequest) -> int | None:
    """Return the index of the row that has most of a model's feature names, if there is one."""
    names = request.saved and request.record_ids is None and request.saved.feature_names
    expected = set() if not names or is_row_counter(names) else set(map(normalize_name, names))
    for index, row in enumerate(rows if expected else ()):
        if 2 * len(expected.intersection(map(normalize_name, row.cells))) > len(expected):
            return index
        if 2 * sum(map(is_number, row.cells)) > len(expected):
            break
    return None


def _spans_table(row: Row, width: int, used: list[int], min_filled: int) -> bool:
    """Return whether a row is as wide as the table. A title is shorter, longer, or mostly empty."""
    cells = row.cells
    if any(cells[width:]) or (cells[0].startswith("#") and len(cells) != width):
        return False
    filled = sum(map(bool, cells))
    is_indented = filled > 1 and len(cells) == width and all(cells[-filled:])  # Over an index.
    return is_indented or (len(cells) >= len(used) - 1 and filled >= min_filled)


def _is_header(
    row: Row, below: list[Row], numeric: list[int], width: int, request: ReadRequest
) -> bool:
    """Return whether `row` holds names. Raise an error if it could as well be data."""
    cells = [""] * (width - len(row.cells)) + row.cells[:width]
    if (label := request.options.label) and label in cells and not is_number(label):
        return True
    if request.record_ids and not _has_name_kind(cells, "id", "label"):
        aliases = list_id_aliases(cells[0].removeprefix(">")), list_id_aliases(cells[-1])
        if any(alias in request.record_ids for alias in chain(*aliases)):
            return False
    last = below[-1].cells if below else cells
    if any(is_sequence(a) and is_sequence(b) for a, b in zip(cells, last, strict=False)):
        return False
    # Concatenated files repeat their header.
    others = [other.cells for other in below if len(other.cells) == width and other.cells != cells]
    textual = {width - 1, *set(range(width)).difference(numeric)}
    repeat_count = sum(any(cells[i] == other[i] != "" for other in others) for i in textual)
    numbers = [cells[i] for i in numeric if is_number(cells[i])]
    is_uniform = len(numeric) > 1 and len({cells[i] for i in numeric}) == 1  # As in NA, NA, NA.
    if not numbers and not is_uniform:
        return not repeat_count or sum(is_word(cells[i]) for i in numeric) == len(numeric) > 1
    # pandas names columns 0, 1, 2 and so on.
    if len(textual) > 2 and is_row_counter(cells[not cells[0] :]):
        return True
    if not (repeat_count or is_uniform) and _has_role_names(cells, numeric):
        return True
    if len(numbers) > 1 and is_row_counter(numbers):
        has_integers = all(other[i].isdecimal() for other in others for i in numeric)
        if not repeat_count or (width - 1 in numeric and not has_integers):
            return True
        if width - 1 not in numeric:
            return False
    else:
        values = [float(text.replace(",", ".").replace("−", "-")) for text in numbers]
        is_rising = len(values) > 4 and all(low < high for low, high in pairwise(values))
        has_words = any(not (is_number(cells[i]) or is_missing(cells[i])) for i in numeric)
        if repeat_count or not (is_rising or has_words):
            return False
    template = "Row {0} could be names or data. Give {header=True} or {header=False}."
    raise build_error(template, row.number)


def _has_role_names(cells: list[str], numeric: list[int]) -> bool:
    """Return whether a row with some numbers is a header, as in "id,126,127N,131,markers"."""
    if _has_name_kind(cells, "id"):
        return True
    if has_fractions(cells):
        return False
    words = {cells[i] for i in numeric if is_word(cells[i])}
    return len(words) > 1 or _has_name_kind(cells, "likely_id", "label", "likely_label")


def _has_name_kind(cells: list[str], *kinds: str) -> bool:
    return any(list_name_kinds(cell).intersection(kinds) for cell in cells if is_word(cell))
