"""Delimited and space-aligned text.

Polars parses the rows in bulk. The `csv` module splits the first rows, which may include titles,
and any chunk that Polars rejects, so that an error can name its row.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from io import BytesIO
from itertools import islice

import numpy as np
import polars as pl

from rawa_accel._utils.streams import InputFile
from rawa_accel.io._cells import is_number, is_sequence
from rawa_accel.io._formats.rows import Row, RowLayout, build_untyped_table
from rawa_accel.io._options import ReadRequest, TableError
from rawa_accel.io._table import MAX_COLUMNS, SAMPLE_ROWS, Chunk, Table

_CHUNK_BYTES = 2**24
_MAX_SAMPLE_CHARACTERS = 2**24
_MAX_EMPTY_ROWS = 2**20  # All that a spreadsheet has.
_DIALECT_LINES, _DIALECT_CHARACTERS, _DIALECT_CELLS = 20, 50_000, 100
_SPACES = str.maketrans("\t\v\f", "   ")
_QUOTED = re.compile(r'"([^"]*)"')
_DECIMAL_COMMA = re.compile(r"(?<![^;\s])([-+−]?\d+),(?=\d+(?:[eE][-+]?\d+)?(?![^;\s]))")


def open_text(file: InputFile, request: ReadRequest) -> Table:
    reader = _TextReader(file.read_chunks(_CHUNK_BYTES), request)
    return build_untyped_table(reader.read_rows(), request, reader.read_chunks)


def infer_delimiter(first_lines: list[str], has_features: bool) -> str:
    """Return the delimiter that makes the best table of `first_lines`.

    That is one that gives all lines the same width, and then one that leaves numbers or a sequence
    in most rows, if the table `has_features`.
    """
    filled = [line for line in first_lines if line.strip()]
    lines = [
        line[:_DIALECT_CHARACTERS].strip(" \n") for line in filled[:1] + filled[-_DIALECT_LINES:]
    ]
    lines = [_QUOTED.sub(lambda m: '"0"' if _is_value(m[1]) else '"x"', line) for line in lines]
    if has_features:  # So that "1,5;2,5" has no commas to be split at.
        lines = [_DECIMAL_COMMA.sub(r"\1.", line) for line in lines]

    def score_delimiter(delimiter: str) -> tuple[int, ...]:
        split_line = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
        first, *rows = [next(split_line([line])) for line in lines] or [[]]
        split = [cells[:_DIALECT_CELLS] for cells in rows if len(cells) > 1]
        value_counts = [sum(map(_is_value, cells)) for cells in split]
        has_values = has_features and 2 * sum(map(bool, value_counts)) >= len(rows)
        # Spaces and bars are common inside cells, as in "cell wall" and "sp|P02185|MYG_PHYMC".
        if delimiter in " |" and not (has_values or (delimiter == " " and split == rows)):
            return ()
        widths = Counter(map(len, split))
        is_regular = len(split) == len(rows) and len(widths) == 1
        # R writes no name above its row names.
        fits_first_line = is_regular and len(split[0]) - len(first[:_DIALECT_CELLS]) in (0, 1)
        splits_most = 2 * len(split) >= len(rows)
        return (
            has_features and fits_first_line and len(first) > 1,
            has_values,
            splits_most,
            {"\t": 2, ",": 1, ";": 1}.get(delimiter, 0) * splits_most,  # Its rarity in cells.
            sum(value_counts) * has_features,
            max(widths.values(), default=0),
        )

    return max(",\t; |", key=score_delimiter)


def _is_value(cell: str) -> bool:
    return is_number(cell.strip()) or is_sequence(cell.strip())


class _TextReader:
    """A reader whose rows and blocks share one position in the text."""

    def __init__(self, chunks: Iterator[bytes], request: ReadRequest) -> None:
        options, has_features = request.options, request.record_ids is None
        self._chunks, self._chunk, self._row_number = chunks, BytesIO(), options.skip_rows
        lines, size, self._last_filled_row = [], 0, 0
        for line in islice(self._read_lines(), options.skip_rows, options.skip_rows + SAMPLE_ROWS):
            lines.append(line)
            if (size := size + len(line)) > _MAX_SAMPLE_CHARACTERS:
                break
        self._first_chunk = self._chunk = BytesIO("".join(lines).encode() + self._chunk.read())
        self._row_offsets = {self._row_number + 1: 0}  # Where the first chunk's rows start.
        self._delimiter = options.delimiter or infer_delimiter(lines, has_features)

    def read_chunks(self, layout: RowLayout, sample: list[Row]) -> Iterator[Chunk]:
        """Yield the rows of `sample`, which `read_rows` gave, and all later ones."""
        if self._chunk is self._first_chunk:  # On wide rows, parsing again is faster.
            self._chunk.seek(self._row_offsets[sample[0].number])
            self._row_number = sample[0].number - 1
        else:
            yield from layout.build_chunks(sample)
        while text := self._chunk.read() or next(self._chunks, b""):
            if (frame := _parse_chunk(text, self._delimiter, layout)) is None:
                self._chunk = BytesIO(text)
                yield from layout.build_chunks(self.read_rows(self._chunk))
            else:
                numbers = np.arange(frame.height, dtype=np.uint32) + self._row_number + 1
                self._row_number += frame.height
                is_filled = ~_find_empty_rows(frame)
                self._check_empty_rows(int(numbers[is_filled].max(initial=0)))
                yield frame.filter(is_filled), numbers[is_filled]

    def read_rows(self, last_chunk: BytesIO | None = None) -> Iterator[Row]:
        """Yield the rows that are not empty, up to the first that ends after `last_chunk`."""
        lines = self._read_lines()
        if self._delimiter == " ":
            lines = (line.translate(_SPACES).strip(" \n") + "\n" for line in lines)
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                self._row_number = number = self._row_number + 1
                if self._chunk is self._first_chunk:
                    self._row_offsets[number + 1] = self._chunk.tell()
                if len(cells) > MAX_COLUMNS:
                    raise TableError(
                        f"Row {number} has {len(cells):,} columns; the limit is {MAX_COLUMNS:,}."
                    )
                if any(cells := list(map(str.strip, cells))):
                    yield Row(number, cells)
                self._check_empty_rows(number if any(cells) else 0)
                if last_chunk is not None and self._chunk is not last_chunk:
                    return
        except csv.Error as error:
            cause = f"a stray or unclosed quotation mark, or is not text ({error})"
            if "field limit" in str(error):
                limit = f"the limit, {csv.field_size_limit():,} characters"
                cause = f"an unclosed quotation mark, or a cell longer than {limit}"
            raise TableError(f"Row {self._row_number + 1} has {cause}.") from error

    def _read_lines(self) -> Iterator[str]:
        while True:
            if line := self._chunk.readline():
                yield line.decode()
            elif chunk := next(self._chunks, b""):
                self._chunk = BytesIO(chunk)
            else:
                return

    def _check_empty_rows(self, filled_row: int) -> None:
        self._last_filled_row = last = max(self._last_filled_row, filled_row)
        if self._row_number - last > _MAX_EMPTY_ROWS:
            raise TableError(f"Over {_MAX_EMPTY_ROWS:,} empty rows follow row {last}.")


def _find_empty_rows(frame: pl.DataFrame) -> np.ndarray:
    is_empty = np.ones(frame.height, bool)
    for column in map(frame.to_series, range(frame.width)):
        if column.dtype == pl.String:
            column = column.str.strip_chars().replace("", None)
        if not (is_empty := is_empty & column.is_null().to_numpy()).any():
            break
    return is_empty


def _parse_chunk(text: bytes, delimiter: str, layout: RowLayout) -> pl.DataFrame | None:
    """Return a row for each line, or None if Polars cannot parse them as `csv` would."""
    separator, has_quotes = delimiter.encode(), b'"' in text
    # Polars would make a whole row of each blank line, and sees no quote after a space.
    padding = [b"  ", b"\t"] if delimiter == " " else [separator + b' "', b'\n "']
    if separator[1:] or b"\n" * 64 in text or (has_quotes and any(p in text for p in padding)):
        return None
    if delimiter == " ":
        text = b"\n".join([b" ".join(line.split()) for line in text.split(b"\n")])
    if (frame := _read_csv(text, delimiter, '"' if has_quotes else None, layout)) is None:
        return None
    texts = [frame.to_series(i).str for i, t in enumerate(frame.dtypes) if type(t) is pl.String]
    if any((each.len_bytes() > csv.field_size_limit()).any() for each in texts):
        return None
    if layout.min_width and frame.to_series(-1).has_nulls():  # Polars pads a short row.
        quoted = (each.count_matches(delimiter, literal=True).sum() for each in texts if has_quotes)
        row_count = frame.height - text.count(b"\n\n")
        if text.count(separator) - sum(map(int, quoted)) != row_count * (layout.width - 1):
            return None
    return frame


def _read_csv(
    text: bytes, delimiter: str, quote: str | None, layout: RowLayout
) -> pl.DataFrame | None:
    """Parse the numeric columns as numbers, or else as text, in which a bad cell can be located."""
    has_comma = layout.decimal == ","
    read = partial(pl.read_csv, has_header=False, separator=delimiter, quote_char=quote)
    # With `decimal_comma`, Polars accepts points too, and so would read 1.000 as 1.
    for numeric in (() if has_comma and b"." in text else layout.numeric), ():
        schema = {str(i): pl.Float64 if i in numeric else pl.String for i in range(layout.width)}
        with suppress(pl.exceptions.PolarsError, OSError):  # Text can begin as gzip does.
            is_comma = has_comma and bool(numeric)
            return read(text, schema=schema, infer_schema=False, decimal_comma=is_comma)
    return None
