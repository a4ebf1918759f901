"""Writing a table block by block, and checking that an output may be written."""

import errno
import gzip
import os
import shutil
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from io import BytesIO
from itertools import chain, takewhile
from pathlib import Path
from queue import Queue
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import polars as pl
from polars.io.plugins import register_io_source

from rawa_accel._model_file import is_model_file
from rawa_accel._utils.files import atomic_write, check_writable
from rawa_accel._utils.messages import escape_unprintable
from rawa_accel._utils.streams import STDIN
from rawa_accel.io._cells import escape_formulas

OUTPUT_FORMATS = ("csv", "tsv", "parquet", "xlsx")
_FORMAT_OF_SUFFIX = {f".{name}": name for name in OUTPUT_FORMATS}
_FORMAT_OF_SUFFIX |= {"": "csv", ".txt": "tsv", ".tab": "tsv", ".pq": "parquet"}
_OUTPUT_SUFFIXES = {".csv", ".tsv", ".parquet", ".xlsx", ".rawa", ".html"}
_ROW_GROUP_CELLS = 2**21
_MAX_SHEET_ROWS, _MAX_SHEET_COLUMNS, _MAX_CELL_CHARACTERS = 2**20 - 1, 2**14, 2**15 - 1

Columns = Mapping[str, Any] | pl.DataFrame


def check_output(path: Path | None, inputs: Iterable[Path]) -> None:
    """Refuse an output that is an input, holds a model or cannot be written. None is stdout."""
    _check_not_input(path, inputs)
    if path and not _is_output_stream(path):
        check_writable(path)
        if is_model_file(path):
            raise ValueError(f"The output would replace the model {path}. Give it another name.")


def check_table_output(
    path: Path | None, inputs: Iterable[Path], output_format: str | None = None
) -> None:
    """Refuse now a path or a format that `write_table` would refuse once the work is done."""
    check_output(path, inputs)
    is_binary = _select_format(path, output_format) not in ("csv", "tsv")
    if is_binary and not path and sys.stdout.isatty():
        raise ValueError(f"{output_format} is binary, and is not written to a terminal.")


def check_model_output(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse a path for a new model if it is an input, or a file of another kind."""
    if str(path) == "-":
        raise ValueError("A model is not written to stdout. Give it a name, such as model.rawa.")
    _check_not_input(path, inputs)
    check_writable(path)
    if path.exists() and path.stat().st_size and not is_model_file(path):
        raise ValueError(
            f"{path} is not a model, and a model replaces only a model. Give the output another "
            "name, such as model.rawa, or remove that file."
        )


def build_frame(block: Columns) -> pl.DataFrame:
    """Return the columns as a frame, in which "" and NaN are null."""
    columns = block.to_dict() if isinstance(block, pl.DataFrame) else block
    return pl.DataFrame([_build_column(name, cells) for name, cells in columns.items()])


def write_table(
    path: Path | None,
    blocks: Iterable[Columns],
    inputs: Iterable[Path],
    output_format: str | None = None,
) -> int:
    """Write `blocks` to `path`, or to stdout for None or "-", and return the number of rows.

    `output_format` is one of `OUTPUT_FORMATS`, or None for that of the suffix. A file is replaced
    only after the last block, and never if it is one of `inputs`.
    """
    path = None if path == STDIN else path
    check_table_output(path, inputs, output_format)
    output_format, row_count = _select_format(path, output_format), 0

    def build_frames() -> Iterator[pl.DataFrame]:
        nonlocal row_count
        for frame in map(build_frame, blocks):
            row_count += frame.height
            yield frame

    is_file = path is not None and not _is_output_stream(path)
    open_path: Any = atomic_write if is_file else partial(open, mode="ab")
    try:
        with open_path(path) if path else nullcontext(sys.stdout.buffer) as file:
            if output_format == "parquet":
                _write_parquet(file, build_frames())
            elif output_format == "xlsx":
                _write_workbook(file, build_frames())
            else:
                separator = "," if output_format == "csv" else "\t"
                _write_text(file, build_frames(), separator, _is_gzip_name(path))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or error.filename:
            raise
        raise OSError(f"Cannot write {path or 'to stdout'}: {error.strerror}.") from error
    return row_count


def _check_not_input(path: Path | None, inputs: Iterable[Path]) -> None:
    try:
        status = os.fstat(sys.stdout.fileno()) if path is None else path.stat()
    except OSError:
        return
    inputs = (Path("/dev/stdin") if each == STDIN else each for each in inputs)
    for each in filter(Path.exists, inputs):
        is_same = each.is_file() and os.path.samestat(status, each.stat())
        may_be_input = path is not None and not _OUTPUT_SUFFIXES & {*path.suffixes}
        if is_same or (path and may_be_input and path.resolve().parent.samefile(each)):
            raise ValueError(f"The output would overwrite the input {each}. Give it another name.")


def _is_output_stream(path: Path) -> bool:
    return path.is_char_device() or path.is_fifo() or str(path) == "/dev/stdout"


def _is_gzip_name(path: Path | None) -> bool:
    return path is not None and path.name.lower().endswith(".gz")


def _select_format(path: Path | None, output_format: str | None) -> str:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix if path else ""
    selected = output_format or _FORMAT_OF_SUFFIX.get(suffix)
    if selected is None or selected not in OUTPUT_FORMATS[: 2 if _is_gzip_name(path) else None]:
        raise ValueError(
            f"Cannot write {path}: end its name in .csv, .tsv, .csv.gz, .tsv.gz, .parquet or .xlsx."
        )
    return selected


def _build_column(name: str, cells: Any) -> pl.Series:
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "fiu":
        return pl.Series(name, cells, nan_to_null=True)
    if isinstance(cells, pl.Series) and cells.dtype.is_numeric():
        return (cells.fill_nan(None) if cells.dtype.is_float() else cells).alias(name)
    column = pl.Series(name, cells, pl.String)
    return column.set(column == "", None)


def _write_text(
    file: IO[bytes], frames: Iterator[pl.DataFrame], separator: str, is_gzip: bool
) -> None:
    # Digits barely shrink more at higher levels, which take several times as long.
    with gzip.GzipFile("", "wb", 1, file, mtime=0) if is_gzip else nullcontext(file) as target:
        for index, frame in enumerate(frames):
            buffer = BytesIO()  # Polars would bypass a file object, and hide why a write failed.
            if index == 0:
                names = pl.DataFrame({"name": frame.columns}).select(escape_formulas(pl.first()))
                names.transpose().write_csv(buffer, include_header=False, separator=separator)
            frame.columns = list(map(str, range(frame.width)))
            frame = frame.with_columns(escape_formulas(pl.col(pl.String)))
            frame.write_csv(buffer, include_header=False, separator=separator)
            if target.isatty():
                lines = buffer.getvalue().decode().split("\n")
                buffer = BytesIO("\n".join(map(escape_unprintable, lines)).encode())
            target.write(buffer.getbuffer())


def _write_parquet(file: IO[bytes], frames: Iterator[pl.DataFrame]) -> None:
    """Let Polars encode in another thread. `frames` run in this one, which signals can reach."""
    first, queue, failures = next(frames), Queue[pl.DataFrame | None](1), list[OSError]()

    def read_queue() -> Iterator[pl.DataFrame]:
        while (frame := queue.get()) is not None:
            yield frame

    def write_bytes(data: bytes) -> int:
        try:
            file.write(data)
        except OSError as error:  # Polars would hide its errno.
            failures.append(error)
        return len(data)

    def run_sink() -> None:
        queued = read_queue()
        target: Any = SimpleNamespace(write=write_bytes, flush=lambda: None)
        try:
            table = register_io_source(lambda *_: queued, schema=first.schema)
            table.sink_parquet(target, row_group_size=1 + _ROW_GROUP_CELLS // first.width)
        finally:
            deque(queued, 0)  # After an error, `put` must not block.

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(run_sink)
        try:
            for frame in takewhile(lambda _: not failures, chain([first], frames)):
                queue.put(frame)
        finally:
            queue.put(None)
    job.result()
    if failures:
        raise failures[0]


def _write_workbook(file: IO[bytes], frames: Iterator[pl.DataFrame]) -> None:
    import xlsxwriter

    # A workbook is slow to write, so first find out whether the table fits in one.
    parts = list(_check_sheet_limits(frames))
    rows = chain([parts[0].columns], *(part.iter_rows() for part in parts))
    with TemporaryDirectory() as directory:
        path = Path(directory, "table.xlsx")  # XlsxWriter would hide why a write to `file` failed.
        settings = {"constant_memory": True, "tmpdir": directory, "use_zip64": True}
        try:
            with xlsxwriter.Workbook(path, settings) as book:
                sheet = book.add_worksheet()
                sheet.freeze_panes(1, 1)
                sheet.add_write_handler(str, _write_text_cell)
                for index, row in enumerate(rows):
                    sheet.write_row(index, 0, row)
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None
        with path.open("rb") as workbook:
            shutil.copyfileobj(workbook, file)


def _check_sheet_limits(frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    row_count = 0
    for frame in frames:
        row_count += frame.height
        texts = (column for column in frame if column.dtype == pl.String)
        is_too_long = any((each.str.len_chars() > _MAX_CELL_CHARACTERS).any() for each in texts)
        if row_count > _MAX_SHEET_ROWS or frame.width > _MAX_SHEET_COLUMNS or is_too_long:
            raise ValueError(
                f"A workbook holds at most {_MAX_SHEET_ROWS:,} rows, {_MAX_SHEET_COLUMNS:,} "
                f"columns and {_MAX_CELL_CHARACTERS:,} characters in a cell. Write .csv or "
                ".parquet instead."
            )
        yield frame


def _write_text_cell(sheet: Any, row: int, column: int, text: str, style: None = None) -> int:
    if text.startswith("<r>") and text.endswith("</r>"):  # XlsxWriter would take it for markup.
        return sheet.write_rich_string(row, column, text[0], text[1], text[2:])
    return sheet.write_string(row, column, text)
