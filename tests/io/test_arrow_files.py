"""Parquet and Feather files are read and written by Polars alone."""

import errno
import io
import os
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rawa_accel.io import ReadOptions, _table, read_table
from rawa_accel.io import _writers as writers
from rawa_accel.io._formats import arrow
from tests.io.helpers import expect_error, list_label_cells

X = np.random.default_rng(0).normal(size=(4000, 3))
IDS = [f"P{i}" for i in range(len(X))]
TABLE = pd.DataFrame(X, pd.Index(IDS, name='é"]'), ["*", "^a.*$", "c"]).assign(
    site=pd.Categorical(["CYT", "NUC"] * 2000)
)


@pytest.mark.parametrize("group_rows", [700, len(X)])
@pytest.mark.parametrize("kind", ["parquet", "feather"])
@pytest.mark.parametrize("name", ["t[1]*", "file:/a=1/t", "~/t"])
def test_slices_of_a_file_with_any_name_make_the_table(name, kind, group_rows, monkeypatch):
    monkeypatch.setattr(_table, "BLOCK_CELLS", 1)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with open(name, "wb") as file:
        size = {"row_group_size" if kind == "parquet" else "chunksize": group_rows}
        getattr(TABLE, f"to_{kind}")(buffer := io.BytesIO(), **size)
        file.write(buffer.getvalue())
    table = read_table(name)
    np.testing.assert_array_equal(table.features, X)
    assert table.ids == IDS


def test_blocks_of_vectors_are_sized_by_their_numbers(monkeypatch):
    monkeypatch.setattr(_table, "BLOCK_CELLS", 300 * 64)
    pd.DataFrame({"bits": list(np.ones((1000, 64), bool))}).to_parquet("t")
    assert [
        len(frame) for frame in arrow._ArrowFile(Path("t"), "parquet", False).read_frames()
    ] == [200, 300, 300, 200]


def test_file_with_no_rows_is_refused():
    TABLE[:0].to_parquet("t")
    with expect_error("no rows of data"):
        read_table("t")


def test_repeated_column_names_are_refused():
    pq.write_table(pa.table([[1], [2]], names=["a", "a"]), "t")
    with expect_error(r"Two of its columns have one name.*'a'"):
        read_table("t")


@pytest.mark.parametrize("kind", ["parquet", "feather"])
def test_file_that_is_truncated_is_refused(kind):
    getattr(TABLE, f"to_{kind}")("t")
    os.truncate("t", 5000)
    with expect_error(f"not a readable {kind.title()} file"):
        read_table("t")


def test_full_disk_stops_parquet_output_with_its_own_error():
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space") as caught:
        writers._write_parquet(Full(), iter([writers.pl.DataFrame({"p": [1.0]})]))
    assert caught.value.errno == errno.ENOSPC


@pytest.mark.slow
def test_pyarrow_and_pandas_are_not_needed():
    TABLE.to_feather("t.feather")
    code = """
import sys
from pathlib import Path
sys.modules.update(pyarrow=None, pandas=None)
from rawa_accel.io import read_table
from rawa_accel.io._writers import write_table
table = read_table("t.feather")
for name in ("o.parquet", "o.xlsx"):
    block = {"p": table.features[:50, 0], "site": ["CYT", "NUC"] * 25}
    write_table(Path(name), [block], [])
    print(read_table(name).features.shape)
"""
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"(50,", b"1)"] * 2


@pytest.mark.parametrize(("row", "message"), [(b"\n", "blank lines"), (b",\n", "empty rows")])
def test_endless_empty_rows_are_refused(row, message, monkeypatch):
    monkeypatch.setattr("rawa_accel.io._formats.text._MAX_EMPTY_ROWS", 1000)
    Path("t.csv").write_bytes(b"a,site\n1,CYT\n2,NUC\n" + row * 5_000_000)
    with expect_error(message):
        read_table("t.csv")


@pytest.mark.parametrize("kind", ["parquet", "feather"])
def test_range_index_is_the_id_by_which_labels_are_joined(kind):
    index = pd.RangeIndex(1001, 1001 + 2 * len(X), 2, name="sample_id")
    getattr(pd.DataFrame(X, index, list("abc")), f"to_{kind}")("t")
    TABLE[["site"]].set_axis(index)[::-1].to_csv("labels.csv")
    dataset = read_table("t", ReadOptions(labels="labels.csv"))
    assert dataset.ids == list(map(str, index))
    assert dataset.labels.tolist() == TABLE["site"].tolist()


def test_multi_index_gives_its_most_distinct_level():
    TABLE.set_axis(pd.MultiIndex.from_arrays([IDS, [0, 1] * 2000], names=["p", "r"])).to_parquet(
        "t"
    )
    dataset = read_table("t")
    assert (dataset.ids, dataset.features.shape) == (IDS, X.shape)


def test_uuids_time_zones_tensors_and_category_lists():
    ids = [uuid.UUID(int=2**127 + row) for row in range(12)]
    sets = [["a"], ["b"], ["a", "b"]] * 4
    columns = {
        "id": pa.array([each.bytes for each in ids], pa.uuid()),
        "when": pa.array(range(12), pa.timestamp("us", "+05:30")),
        "embedding": pa.FixedShapeTensorArray.from_numpy_ndarray(X[:12].copy()),
        "label": pa.array(sets, pa.list_(pa.dictionary(pa.int32(), pa.string()))),
    }
    pq.write_table(pa.table(columns), "t")
    dataset = read_table("t")
    np.testing.assert_array_equal(dataset.features, X[:12])
    assert dataset.ids == list(map(str, ids))
    assert list_label_cells(dataset) == list(map(";".join, sets))
