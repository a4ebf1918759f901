"""Workbooks, NumPy, HDF5 and label tables; and bulk parsing."""

from pathlib import Path

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rawa_accel.io import ReadOptions, TableError, _table, read_table
from rawa_accel.io import _features as features
from rawa_accel.io._formats import text
from tests.io.helpers import expect_error, join_labels
from tests.io.test_text_tables import FEATURES, FORMS, IDS, LABELS, NAMES, assert_clean, join_rows

CELLS = [[i, *row, y] for i, row, y in zip(IDS, FEATURES.tolist(), LABELS, strict=True)]
MANY = np.random.default_rng(0).normal(size=(700, 3))
WIDE = MANY[:600].reshape(12, 150)


@pytest.fixture(autouse=True)
def _use_small_blocks(monkeypatch):
    monkeypatch.setattr(text, "_CHUNK_BYTES", 1000)
    monkeypatch.setattr(_table, "BLOCK_CELLS", 1)


def save_workbook(**sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save("table.xlsx")
    return "table.xlsx"


def save_embeddings(vectors):
    with h5py.File("table.h5", "w") as file:
        file.update(vectors)
    return "table.h5"


def test_workbook_with_a_title_a_margin_and_a_sheet_of_remarks():
    rows = [[], [None, "Proteins"], [], *([None, *row] for row in [NAMES, *CELLS])]
    assert_clean(read_table(save_workbook(remarks=[["By lab 4"]], data=rows)))
    rows[6][3] = "high"
    with expect_error(r"Row 7, column 'mass': 'high'"):
        read_table(save_workbook(data=rows))


def test_one_of_several_sheets_must_be_named():
    path = save_workbook(old=[NAMES, *CELLS[:6]], new=[NAMES, *CELLS])
    with expect_error(r"'old', 'new'.*--sheet"):
        read_table(path)
    with expect_error("no sheet 'newer'"):
        read_table(path, ReadOptions(sheet="newer"))
    assert_clean(read_table(path, ReadOptions(sheet="new")))


@pytest.mark.parametrize("dtype", ["f8", ">f4", "f2", "i2"])
@pytest.mark.parametrize("suffix", ["npy", "h5", "parquet", "xlsx"])
def test_typed_formats_keep_every_number(suffix, dtype):
    values = (MANY[:450] * 100).astype(dtype)
    if suffix == "npy":
        np.save("table.npy", np.asfortranarray(values))
    elif suffix == "h5":
        save_embeddings({f"P{i:03}": row for i, row in enumerate(values)})
    elif suffix == "parquet":
        pd.DataFrame(values.astype(dtype.strip(">")), columns=list("abc")).to_parquet(
            "table.parquet"
        )
    else:
        values = values.astype(float).round(6)
        save_workbook(data=[list("abc"), *values.tolist()])
    found = read_table(f"table.{suffix}", labelled=False)
    np.testing.assert_array_equal(found.features, values)
    assert found.ids == ([f"P{i:03}" for i in range(450)] if suffix == "h5" else None)


def test_classes_stored_as_floats_are_whole_numbers():
    np.save("table.npy", np.c_[MANY, np.arange(700) % 2])
    assert read_table("table.npy").labels.tolist() == ["0", "1"] * 350
    np.save("table.npy", np.c_[MANY, np.r_[np.arange(699) % 2, np.nan]])
    with expect_error("Row 700, column 4: the label is missing"):
        read_table("table.npy")


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((2, 2, 2)), "shape is"),
        (np.zeros((0, 3)), "no rows"),
        (np.array([{}], object), "not a whole .npy file of numbers"),
        (np.r_[MANY, [[0, np.inf, 0]]], "Row 701, column 2: 'inf' is not a finite number"),
    ],
)
def test_arrays_that_are_no_table(array, message):
    np.save("table.npy", array)
    with expect_error(message):
        read_table("table.npy", labelled=False)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"Q": np.zeros((2, 9, 3))}, r"'Q' has the shape \(2, 9, 3\)"),
        ({"X": np.zeros((9, 3))}, r"'X' has the shape \(9, 3\)"),
        ({"Q": np.zeros(4)}, "'Q' has 4 numbers, but 'P' has 3"),
        ({"Q/R": np.zeros(3)}, "'Q' is not an array"),
        ({"Q": [0, np.inf, 0]}, r"not a finite number \(id 'Q'\)"),
    ],
)
def test_hdf5_that_is_not_a_vector_for_each_accession(other, message):
    with expect_error(message):
        read_table(save_embeddings({"P": np.ones(3)} | other), labelled=False)


def test_limits(monkeypatch):
    np.save("table.npy", MANY)
    monkeypatch.setattr(features, "get_free_host_bytes", lambda: 12_000)
    with expect_error(r"first 400 rows.*free memory"):
        read_table("table.npy")
    monkeypatch.setattr(_table, "MAX_COLUMNS", 2)
    with expect_error("3 columns, and the limit is 2"):
        read_table("table.npy")


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_alike_far_below_the_head(form):
    rows = [[f"P.{i}", *map(repr, row), LABELS[i % 3]] for i, row in enumerate(MANY.tolist())]
    Path("table.csv").write_bytes(FORMS[form]([NAMES, *rows]).encode())
    found = read_table("table.csv")
    np.testing.assert_array_equal(found.features, MANY)
    assert found.labels.tolist() == [row[-1] for row in rows]
    mark = "," if "decimal commas" in form else "."
    assert found.ids == [f"P{mark}{i}" for i in range(700)]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_wide_table(form):
    rows = [[IDS[i], *map(repr, row), LABELS[i]] for i, row in enumerate(WIDE.tolist())]
    names = ["protein", *(f"f{i}" for i in range(150)), "site"]
    Path("table.csv").write_bytes(FORMS[form]([names, *rows]).encode())
    np.testing.assert_array_equal(read_table("table.csv").features, WIDE)


ODD_CELLS = ["", " ", "1", "-.5", "+2.", "1e3", " 7 ", "1_0", "0x1", "nan", "1,5", "1.000", "٣"]
ODD_CELLS += ['"3"', '"a;b"', '"a""b"', '"a\nb"', 'a"b', '"', "#", "\ufeff1", "\0", "x y", "\xa01"]


@settings(max_examples=150)
@given(
    st.sampled_from([",", ";", "\t", " "]),
    st.sampled_from(".,"),
    st.lists(st.lists(st.sampled_from(ODD_CELLS), max_size=5), max_size=2),
    st.tuples(st.integers(0, 3), st.sampled_from(ODD_CELLS)),
    st.booleans(),
)
def test_bulk_parsing_agrees_with_parsing_by_row(delimiter, mark, odd_rows, odd_cell, bad_end):
    rows = [[f"P{i}", str(i % 7), str(i % 5), "ab"[i % 2]] for i in range(420)]
    rows[300][odd_cell[0]] = odd_cell[1]
    rows[210:210] = odd_rows
    rows[-1][1] = "last" if bad_end else "1"
    Path("table.csv").write_bytes(join_rows(rows, delimiter).encode())

    def get_outcome():
        try:
            found = read_table("table.csv", ReadOptions(delimiter=delimiter, decimal=mark))
        except TableError as error:
            return str(error)
        return found.ids, str(found.features.tolist()), found.labels.tolist()

    in_bulk = get_outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_parse_chunk", lambda *_: None)
        assert in_bulk == get_outcome()


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("id,site\n007,cell wall\nNA,1e5\n", {}),
        ("007\tcell wall\nNA\t1e5\n", {}),
        ("\ufeffProteins\r\n\r\nid;site\r\n007;cell wall\r\n;\r\nNA;1e5\r\n", {}),
        (",id,site\n0,007,cell wall\n1,NA,1e5\n", {}),
        ('007  "cell wall"\nNA   1e5\n', {}),
        ("Entry\tName\tsite\n007\tKinase 1\tcell wall\nNA\tProtein 2\t1e5\nP3\tOrf 3\n", {}),
        ("site,key\ncell wall,007\n1e5,NA\n1e5,P3\n1e5,P4\n", {}),
        ("cell wall,007\n1e5,NA\n1e5,P3\n1e5,P4\n", {}),
        ("site,key,x\ncell wall,007,a\n1e5,NA,a\n", {"label": "site", "id": "key"}),
    ],
)
def test_tables_of_labels(content, options):
    Path("labels.txt").write_bytes(content.encode())
    found = ReadOptions(labels="labels.txt", **options)
    assert join_labels(["007", "NA"], found).list_sets() == [("cell wall",), ("1e5",)]


def test_hdf5_column_vectors_are_not_averaged():
    path = save_embeddings({"P": MANY[0, :, None], "Q": MANY[1, :, None]})
    np.testing.assert_array_equal(read_table(path, labelled=False).features, MANY[:2])


def test_durations_are_features_in_seconds():
    pd.DataFrame({"delay": pd.to_timedelta([1.5, 90, None], "s"), "x": 1}).to_parquet("t")
    np.testing.assert_array_equal(read_table("t", labelled=False).features[:, 0], [1.5, 90, np.nan])


def test_hdf5_array_of_residues_gives_their_mean():
    residues = {"P": MANY[:5], "Q": MANY[5:12].astype("f4")[None]}
    expected = [MANY[:5].mean(axis=0), MANY[5:12].mean(axis=0)]
    found = read_table(save_embeddings(residues), labelled=False)
    np.testing.assert_allclose(found.features, expected, atol=1e-6)


@pytest.mark.parametrize("engine", ["xlsxwriter", "openpyxl"])
def test_uncalculated_formulas_are_refused_unless_ignored(engine):
    table = pd.DataFrame(CELLS, columns=NAMES).assign(length=[f"=B{i}*2" for i in range(2, 14)])
    table.to_excel("t.xlsx", index=False, engine=engine)
    with expect_error("column 'length' has formulas that were never calculated.*--ignore"):
        read_table("t.xlsx")
    assert read_table("t.xlsx", ReadOptions(ignore="length")).features.shape == (12, 2)
