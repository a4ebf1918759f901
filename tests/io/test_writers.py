"""The writers of tables."""

import gzip
import io
import os
from functools import partial
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from openpyxl.utils.escape import unescape

from rawa_accel.io import _writers as writers
from rawa_accel.io import read_table, write_table
from tests.io.helpers import expect_error

MANY = np.random.default_rng(0).normal(size=(30, 1))
TYPED = ["007", "NA", "1e5", "-5", "+1.5e3", "-", 'a,"b"\tc', "é\nx", "a=b", "<r>x</r>", "_x0041_"]
FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =A1", "{=A1}"]


@pytest.mark.parametrize("name", ["o.csv", "o.TSV", "o.csv.gz", "o.parquet", "o.xlsx"])
def test_text_stays_text_and_numbers_stay_exact(name):
    ids, values = TYPED + FORMULAS, np.r_[np.nan, MANY[: len(TYPED + FORMULAS) - 1, 0]]
    blocks = [{"id": ids[span], "p": values[span]} for span in (slice(3), slice(3, None))]
    assert write_table(Path(name), blocks, []) == len(ids)
    if name == "o.xlsx":
        cells = list(openpyxl.load_workbook(name).active)[1:]
        assert {row[0].data_type for row in cells} == {"s"}
        found = pd.DataFrame([(unescape(a.value), b.value) for a, b in cells], columns=["id", "p"])
    elif name == "o.parquet":
        found = pd.read_parquet(name)
    else:
        ids = [*TYPED, *(f"'{formula}" for formula in FORMULAS[:-1]), FORMULAS[-1]]
        options = {"sep": "\t" if "TSV" in name else ","}
        found = pd.read_csv(
            name, dtype={"id": str}, keep_default_na=False, na_values={"p": [""]}, **options
        )
    assert found["id"].tolist() == ids
    # A workbook's numbers have 16 digits.
    np.testing.assert_allclose(found["p"], values, rtol=1e-15 if name == "o.xlsx" else 0)


@pytest.mark.parametrize("name", ["o.csv", "o.csv.gz", "o.parquet", "o.xlsx"])
@pytest.mark.parametrize("failure", [KeyboardInterrupt, ValueError])
def test_failure_leaves_the_old_output_and_nothing_else(name, failure):
    def blocks():
        yield {"id": ["a"]}
        raise failure

    Path(name).write_text("old")
    with pytest.raises(failure):
        write_table(Path(name), blocks(), [])
    assert (os.listdir(), Path(name).read_text()) == ([name], "old")


def test_table_too_long_for_a_workbook_is_refused(monkeypatch):
    monkeypatch.setattr(writers, "_MAX_SHEET_ROWS", 2)
    with expect_error(r"at most 2 rows.*\.parquet"):
        write_table(Path("o.xlsx"), [{"id": ["a", "b"]}] * 2, [])
    assert os.listdir() == []


def test_file_in_an_input_folder_is_not_overwritten():
    for name in ("P1.txt", "out.csv.gz"):
        Path(name).write_text("old")
    with expect_error("overwrite the input"):
        write_table(Path("P1.txt"), [{"id": ["a"]}], [Path()])
    write_table(Path("out.csv.gz"), [{"id": ["a"]}], [Path()])
    assert gzip.decompress(Path("out.csv.gz").read_bytes()) == b"id\na\n"


@pytest.mark.parametrize("path", [None, Path("output.dat")])
@pytest.mark.parametrize(
    ("output_format", "read"),
    [
        ("csv", pd.read_csv),
        ("tsv", pd.read_table),
        ("parquet", pd.read_parquet),
        ("xlsx", partial(pd.read_excel, engine="openpyxl")),
    ],
)
def test_explicit_format_wins_over_the_suffix(path, output_format, read, capsysbinary):
    write_table(path, [{"id": ["a"], "rank": np.array([3])}] * 2, [], output_format)
    content = path.read_bytes() if path else capsysbinary.readouterr().out
    assert read(io.BytesIO(content)).to_dict("list") == {"id": ["a", "a"], "rank": [3, 3]}


def test_escaped_formulas_are_read_back_as_they_were():
    labels = ["+/+", "+/-", "-/-"] * 10
    write_table(Path("o.csv"), [{"=mass": MANY[:, 0], "label": labels}], [])
    assert Path("o.csv").read_text().startswith("'=mass,label\n")
    dataset = read_table("o.csv")
    assert (dataset.labels.tolist(), dataset.schema.feature_names) == (labels, ["=mass"])
