"""Parquet and Feather files, and directories of Parquet parts, read a slice of rows at a time."""

import json
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from rawa_accel._utils.streams import InputFile
from rawa_accel.io._formats.arrays import build_typed_table, number_columns
from rawa_accel.io._options import TableError
from rawa_accel.io._table import SAMPLE_ROWS, Table, get_block_rows

# Each slice makes Polars seek in the file again, so small ones are slow.
_BLOCKS_PER_SLICE = 8
_FORMATS: dict[str, tuple[Any, bytes, str]] = {
    "parquet": (pl.scan_parquet, b"PAR1", "Parquet file"),
    "feather": (pl.scan_ipc, b"ARROW1", "Feather file of version 2"),
}
# Without this, Polars panics on a time zone such as "+05:30", even in a column that is not read.
os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")


def open_parquet(file: InputFile, file_format: str = "parquet") -> Table:
    reader = _ArrowFile(file.path, file_format, is_part=False)
    return build_typed_table(reader.read_frames(), reader.names, reader.index_count)


open_feather = partial(open_parquet, file_format="feather")


def open_parquet_directory(directory: Path) -> Table:
    """Open the parts of one table, as Dask and Spark write them, with part 2 before part 10."""
    # Writers keep their own records in files such as _SUCCESS and .part-0.crc.
    parts = [path for path in directory.iterdir() if not path.name.startswith((".", "_"))]
    if any(path.is_dir() and "=" in path.name for path in parts):
        raise TableError(
            "It is a partitioned Parquet directory, which keeps a column in the names of its "
            "subdirectories and loses the rows' order. Save the table without partitioning it."
        )
    if not parts or not all(path.is_file() and _has_parquet_magic(path) for path in parts):
        raise TableError("It is a directory, which is read only if it holds Parquet files alone.")
    parts.sort(key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))
    first = _ArrowFile(parts[0], "parquet", is_part=True)
    table = build_typed_table(_read_parts(parts, first.names), first.names, first.index_count)
    table.is_ordered = len(parts) == 1  # Spark and Dask shuffle rows among the parts.
    return table


def _has_parquet_magic(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix == ".parquet" or file.read(4) == b"PAR1"


def _read_parts(parts: list[Path], names: list[str]) -> Iterator[pl.DataFrame]:
    """Yield the parts' rows. Small parts are joined, since the first frame is the sample."""
    pending: list[pl.DataFrame] = []
    for part in parts:
        try:
            if (file := _ArrowFile(part, "parquet", is_part=True)).names != names:
                raise TableError(f"Its columns are not those of {parts[0].name}.")
            for frame in file.read_frames():
                pending = [pl.concat([*pending, frame], how="vertical_relaxed")]
                if len(pending[0]) >= SAMPLE_ROWS:
                    yield pending.pop()
        except TableError as error:
            raise TableError(f"{part.name}: {error}") from error
        except pl.exceptions.PolarsError as error:
            raise TableError(f"The parts' columns differ in type ({error}).") from error
    yield from pending


class _ArrowFile:
    """A file's columns, with any pandas index first. Stored last, it would pass for the label."""

    def __init__(self, path: Path, file_format: str, is_part: bool) -> None:
        self._path, (self._scan, self._magic, self._title) = path, _FORMATS[file_format]
        stored, index = self._read_slice(0, 0).columns, self._read_pandas_index()
        self._order = sorted(range(len(stored)), key=lambda column: stored[column] not in index)
        # pandas stores a range index as metadata alone. The default one holds no information.
        self._ranges = [
            level
            for level in index
            if isinstance(level, dict)
            and (level["name"] or not (is_part or (level["start"], level["step"]) == (0, 1)))
        ]
        self.names = [str(level["name"] or "") for level in self._ranges]
        self.names += [stored[column].strip() for column in self._order]
        self.index_count = len(self._ranges) + sum(name in index for name in stored)

    def read_frames(self) -> Iterator[pl.DataFrame]:
        """Yield the rows in blocks, whose size is estimated from the first rows."""
        start, slice_rows, block_rows = 0, SAMPLE_ROWS, SAMPLE_ROWS
        while height := len(rows := self._read_slice(start, slice_rows)):
            rows = self._arrange_columns(rows, start)
            yield from rows.iter_slices(block_rows)
            if height < slice_rows:
                return
            if not start:
                sizes = (len(c.explode() if c.dtype in (pl.List, pl.Array) else c) for c in rows)
                cell_count = max(sum(sizes), int(rows.estimated_size()) // 8)
                block_rows = get_block_rows(cell_count // height)
            start, slice_rows = start + height, _BLOCKS_PER_SLICE * block_rows
            del rows

    def _arrange_columns(self, rows: pl.DataFrame, start: int) -> pl.DataFrame:
        """Return the columns in the order of `names`, with the plain values of extension types."""
        if not (self.index_count or any(isinstance(t, pl.BaseExtension) for t in rows.dtypes)):
            rows.columns = list(map(str, range(rows.width)))  # Far quicker in a wide table.
            return rows
        offsets = pl.int_range(start, start + rows.height, eager=True)
        index = [offsets * level["step"] + level["start"] for level in self._ranges]
        stored = map(rows.to_series, self._order)
        columns = [c.ext.storage() if isinstance(c.dtype, pl.BaseExtension) else c for c in stored]
        return number_columns(index + columns)

    def _read_slice(self, start: int, size: int) -> pl.DataFrame:
        """Read some rows. Each call scans again, since a scan retains all that it has read."""
        try:
            # Given a name, Polars could take it for a pattern or a URL.
            with self._path.open("rb") as file:
                return self._scan(file).slice(start, size).collect()
        except pl.exceptions.DuplicateError as error:
            raise TableError(f"Two of its columns have one name ({error}). Rename one.") from error
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            reason = str(error).partition("\n")[0]
            raise TableError(f"It is not a readable {self._title} ({reason}).") from error

    def _read_pandas_index(self) -> list[Any]:
        """Return the levels that pandas lists, as JSON, in the footer of either format."""
        with self._path.open("rb") as file:
            end = file.seek(-4 - len(self._magic), os.SEEK_END)
            file.seek(max(end - int.from_bytes(file.read(4), "little"), 0))
            text = file.read().partition(b'"index_columns":')[2].decode(errors="replace").lstrip()
        try:
            index = json.JSONDecoder().raw_decode(text or "[]")[0]
            ranges = [level for level in index if isinstance(level, dict)]
            lengths = [len(range(each["start"], each["stop"], each["step"])) for each in ranges]
        except (KeyError, TypeError, ValueError) as error:
            raise TableError(f"Its record of the pandas index is damaged ({error}).") from error
        # After another tool has filtered the rows, the range no longer describes them.
        is_stale = any(len(self._read_slice(max(n - 1, 0), 2)) != 1 for n in lengths)
        return [] if is_stale else index
