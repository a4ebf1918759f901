"""Tables with types: frames and arrays in memory, NumPy's .npy, HDF5, Weka's ARFF and LIBSVM."""

import csv
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO, StringIO
from itertools import batched, chain
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from rawa_accel._backends import to_numpy
from rawa_accel._utils.arrays import get_column_names, is_frame, make_slices
from rawa_accel._utils.streams import InputFile
from rawa_accel.io._cells import format_cell, is_label_list, is_row_counter, read_text
from rawa_accel.io._options import TableError
from rawa_accel.io._records import SequenceRecord
from rawa_accel.io._table import (
    Chunk,
    Column,
    Table,
    check_width,
    get_block_rows,
    get_sample_rows,
    is_numeric_type,
)
from rawa_accel.proteins._sequences import convert_to_proteins

_ID_ATTRIBUTE = b"original_id"
"""Where bio_embeddings and biotrainer keep the id, under a numbered key."""

_TABLE_KEY = re.compile(r"(?i)(x|data|features?|embeddings?|matrix)(_(train|valid|test))?")
"""Under such a key, the rows of a matrix are samples, and not residues to average."""


def build_typed_table(
    frames: Iterator[pl.DataFrame], names: Sequence[str] | None, index_count: int = 0
) -> Table:
    """Return the table of `frames`, whose first `index_count` columns are an index.

    A column of vectors becomes the columns `name[0]`, `name[1]` and so on.
    """
    if (first := next(frames, pl.DataFrame())).is_empty():
        raise TableError("It has no rows of data.")
    lengths = [_get_vector_length(column) for column in first]
    check_width(width := sum(length or 1 for length in lengths))
    frames = (_expand_vectors(frame, lengths) for frame in chain([first], frames))
    first, columns = next(frames), list[Column]()
    sample = first[: get_sample_rows(width)].get_columns()
    for at, (name, length) in enumerate(zip(names or [""] * len(lengths), lengths, strict=True)):
        for full_name in [name and f"{name}[{i}]" for i in range(length)] or [name]:
            cells = sample[len(columns)]
            column = Column(len(columns), full_name, _format_cells(cells), at + 1)
            column.is_index, column.is_vector = at < index_count, length > 0
            if cells.dtype.is_nested() and not is_label_list(cells):
                column.error = "holds records, or lists that are not vectors"
            columns.append(column)

    def read_chunks(features: Sequence[Column], decimal: str) -> Iterator[Chunk]:
        start = 1
        for frame in chain([first], frames):
            yield frame, np.arange(start, start + frame.height, dtype=np.uint32)
            start += frame.height

    return Table(columns, read_chunks, is_typed=True)


def number_columns(columns: Iterable[pl.Series]) -> pl.DataFrame:
    """Return a frame whose columns are named by their indices, as `Column.key` expects."""
    return pl.DataFrame([column.alias(str(i)) for i, column in enumerate(columns)])


def open_in_memory(X: Any) -> Table | Iterator[SequenceRecord]:
    """Return the table `X`, or its records if it is a list of sequences."""
    if hasattr(X, "tocsr"):
        from rawa_accel._estimators.validation import check_matrix  # It imports scikit-learn.

        X = check_matrix(X, finite=False)
    if _is_sequence_list(X):
        pairs = enumerate(convert_to_proteins(X), 1)
        return (SequenceRecord(number, id_ or "", "", text, "") for number, (id_, text) in pairs)
    names = [str(name).strip() for name in get_column_names(X)] if is_frame(X) else None
    table = build_typed_table(iter([number_columns(convert_table(X, "X"))]), names)
    table.is_in_memory = True
    return table


def convert_table(table: Any, name: str) -> list[pl.Series]:
    """Return the columns of a frame or an array. `name` is the parameter, for errors."""
    table = table.toarray() if hasattr(table, "tocsr") else table
    if hasattr(table, "iloc") and table.ndim == 2:
        return [convert_column(column, name) for _, column in table.items()]
    if is_frame(table):
        return pl.DataFrame(table).get_columns()
    first_row = table[0] if isinstance(table, list) and table else ()
    if isinstance(first_row, list | tuple) and any(isinstance(cell, str) for cell in first_row):
        table = np.array(table, object)  # NumPy would turn the numbers and None into text.
    if (rows := np.asanyarray(to_numpy(table))).ndim == 2 and rows.size:
        return [convert_column(column, name) for column in rows.T]
    raise ValueError(f"{name} must be a table with a row for each sample, not {rows.shape}.")


def convert_column(values: Any, name: str, length: int | None = None) -> pl.Series:
    """Return a series of numbers, lists or text, with nulls for missing values."""
    if hasattr(values, "iloc") and not np.issubdtype(values.to_numpy().dtype, np.number):
        values = values.to_numpy(object, na_value=None)
    values = values.to_list() if isinstance(values, pl.Series) else to_numpy(values)
    if isinstance(values, list) and values and isinstance(values[0], list | tuple | set):
        values = np.fromiter(map(list, values), object)  # They may differ in length.
    elif isinstance(values, list) and any(isinstance(value, str) for value in values):
        values = np.array(values, object)  # NumPy would turn NaN into "nan".
    array = np.asanyarray(values)
    array = array[:, 0] if array.shape[1:] == (1,) else array
    if array.ndim != 1 or length not in (None, len(array)):
        raise ValueError(f"{name} must have one value for each row, not the shape {array.shape}.")
    if array.dtype.kind in "biuf" and not np.ma.is_masked(array):
        return pl.Series(array.astype(np.float64) if array.dtype.kind == "f" else array)
    cells = [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in array.tolist()]
    is_typed = all(isinstance(cell, Real | list | None) for cell in cells)
    return pl.Series(cells if is_typed else list(map(format_cell, cells)), strict=False)


def _is_sequence_list(X: Any) -> bool:
    if is_frame(X) or getattr(X, "ndim", 1) != 1:
        return False
    first = next(iter(X), None)
    attributes = ("seq", "sequence", "reverse_complement")  # A SeqRecord, a Protein or a Seq.
    return isinstance(first, str | bytes) or any(hasattr(first, name) for name in attributes)


def _format_cells(column: pl.Series) -> list[str]:
    if is_numeric_type(column.dtype):  # In a wide table, this is far quicker than `read_text`.
        return list(map(format_cell, column.to_list()))
    return read_text(column).to_list()


def _get_vector_length(column: pl.Series) -> int:
    """Return the length that most of a column's lists of numbers have, or else 0."""
    dtype = column.dtype
    if not (isinstance(dtype, pl.List | pl.Array) and is_numeric_type(dtype.inner)):
        return 0
    if isinstance(dtype, pl.Array):
        return dtype.size
    lengths = column.list.len().drop_nulls()
    if lengths.n_unique() > 1 and is_label_list(column) and lengths.mode().min() == 1:
        return 0
    mode = lengths.mode()[0] if len(lengths) else 0
    return mode if 2 * (lengths == mode).sum() > len(lengths) else 0


def _expand_vectors(frame: pl.DataFrame, lengths: list[int]) -> pl.DataFrame:
    if not any(lengths):
        return frame
    columns = []
    for column, length in zip(frame, lengths, strict=True):
        columns += _expand_column(column, length) if length else [column]
    return number_columns(columns)


def _expand_column(vectors: pl.Series, length: int) -> list[pl.Series]:
    lists = vectors.cast(pl.List(pl.Float64))
    sizes = lists.list.len()
    is_whole = (sizes == length).fill_null(False)
    numbers = np.full((len(lists), length), np.nan, order="F")
    numbers[is_whole.to_numpy()] = lists.filter(is_whole).list.to_array(length).to_numpy()
    columns = pl.from_numpy(numbers, orient="row").get_columns()
    if len(rows := (sizes != length).arg_true()):  # As a cell, it is an error only if it is used.
        errors = [f"a list of {size}, not {length}" for size in sizes.gather(rows)]
        columns[0] = read_text(columns[0]).scatter(rows, errors)
    return columns


def open_npy(file: InputFile) -> Table:
    array = _map_npy(file.path)
    names = array.dtype.names
    if array.ndim not in ((1,) if names else (1, 2)):
        raise TableError(f"Its shape is {array.shape}, but a table has a row for each sample.")
    width = sum(math.prod(array.dtype[name].shape) for name in names or ())
    slices = make_slices(len(array), get_block_rows(max([width, *array.shape[1:]])))
    # Mapped again for each block, the pages that were read leave the process's memory.
    frames = (_build_frame(_map_npy(file.path)[rows]) for rows in slices)
    return build_typed_table(frames, list(names) if names else None)


def open_arff(file: InputFile) -> Table:
    from scipy.io import arff

    text, cell_limit = b"".join(file.read_chunks()).decode(), csv.field_size_limit()
    try:
        rows, header = arff.loadarff(StringIO(text))
    except (arff.ArffError, LookupError, NotImplementedError, StopIteration, ValueError) as error:
        raise TableError(
            "It is ARFF, which is read only with dense rows of numbers and unquoted nominal "
            f"values in ASCII ({error}). Save it as CSV."
        ) from error
    finally:
        csv.field_size_limit(cell_limit)  # SciPy lifts it, for the whole process.
    frame = _build_frame(rows).with_columns(pl.col(pl.Binary).cast(pl.String).replace("?", ""))
    return build_typed_table(iter([frame]), header.names())


def open_libsvm(file: InputFile) -> Table:
    """Open a dense table. Columns are named by their numbers in the file, so that files agree."""
    from sklearn.datasets import load_svmlight_file

    text = BytesIO(b"".join(file.read_chunks()))
    try:
        rows, labels = load_svmlight_file(text, zero_based=True)
    except (OverflowError, ValueError) as error:
        raise TableError(
            f"It is not a readable LIBSVM file with one label for each row ({error})."
        ) from error
    first, end = 0 if 0 in rows.indices else 1, rows.shape[1]
    check_width(end - first + 1)
    frames = (
        _build_frame(np.c_[rows[span, first:].toarray(), labels[span]])
        for span in make_slices(len(labels), get_block_rows(end))
    )
    return build_typed_table(frames, [*(f"feature_{i}" for i in range(first, end)), "label"])


def open_hdf5(file: InputFile) -> Table:
    """Open one embedding for each accession. An array with a row for each residue is averaged."""
    import h5py

    try:
        group = h5py.File(file.path, "r")
        keys = sorted(group, key=int) if all(key.isdecimal() for key in group) else []
        keys = keys if is_row_counter(keys) else []  # HDF5 would put 10 before 2.
        is_ordered = bool(keys or group["/"].id.get_create_plist().get_link_creation_order())
    except (KeyError, OSError, RuntimeError) as error:
        raise TableError(f"It is not a readable HDF5 file ({error}).") from error
    table = build_typed_table(_read_embeddings(group, keys or list(group)), None, index_count=1)
    table.is_ordered = is_ordered
    for column in table.columns[1:]:
        column.is_vector = True
    return table


def _read_embeddings(group: Any, keys: list[str]) -> Iterator[pl.DataFrame]:
    with group:
        width = len(_read_embedding(group, keys[0])[1]) if keys else 0
        for batch in batched(keys, get_block_rows(width)):
            ids, vectors = zip(*(_read_embedding(group, key) for key in batch), strict=True)
            for key, length in zip(batch, map(len, vectors), strict=True):
                if length != width:
                    raise TableError(
                        f"{key!r} has {length:,} numbers, but {keys[0]!r} has {width:,}."
                    )
            rows = pl.from_numpy(np.array(vectors, np.float64), orient="row")
            yield number_columns([pl.Series(ids), *rows])


def _read_embedding(group: Any, key: str) -> tuple[str, np.ndarray]:
    """Return an id and a vector, through h5py's low-level API, which is several times as fast."""
    from h5py import Dataset, h5a, h5d, h5o, h5s

    advice = "HDF5 input must hold, for each accession, one vector or one for each residue."
    try:
        item = h5o.open(group.id, key.encode())
        if not isinstance(item, h5d.DatasetID) or item.dtype.kind not in "iuf":
            raise TableError(f"{key!r} is not an array of numbers. {advice}")
        shape = item.shape[:1] if item.shape and item.shape[1:] == (1,) else item.shape
        is_table = shape and shape[1:] and _TABLE_KEY.fullmatch(key)
        if not shape or 0 in shape or shape[:-2] not in ((), (1,)) or is_table:
            raise TableError(f"{key!r} has the shape {shape}. {advice}")
        array = np.empty(shape, item.dtype)  # HDF5 is slow to convert half precision.
        item.read(h5s.ALL, h5s.ALL, array)
        if h5a.exists(item, _ID_ATTRIBUTE):
            key = format_cell(np.ravel(Dataset(item).attrs[_ID_ATTRIBUTE]).tolist()[0])
    except (KeyError, OSError, RuntimeError) as error:
        raise TableError(f"It is not a readable HDF5 file ({error}).") from error
    return key, array if array.ndim == 1 else array.reshape(-1, shape[-1]).mean(0, np.float64)


def _map_npy(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise TableError(f"It is not a whole .npy file of numbers or text ({error}).") from error


def _build_frame(rows: np.ndarray) -> pl.DataFrame:
    names = rows.dtype.names
    columns = [rows[name] for name in names] if names else rows.reshape(len(rows), -1).T
    return number_columns(map(_build_series, columns))


def _build_series(column: np.ndarray) -> pl.Series:
    dtype = {"b": np.int64, "i": np.int64, "u": np.uint64, "f": np.float64}.get(column.dtype.kind)
    if dtype is None:
        cells = column.tolist()
        return pl.Series([cell if isinstance(cell, bytes) else str(cell) for cell in cells])
    return pl.Series(np.array(column, dtype, order="C"))
