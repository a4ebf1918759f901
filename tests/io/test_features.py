"""Missing cells and categorical columns, in a training set and in batches to predict."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from rawa_accel.io import (
    UNKNOWN_CATEGORY,
    ReadOptions,
    TableSchema,
    encode_features,
    read_batches,
    read_dataset,
    read_table,
)
from rawa_accel.io._formats import text
from tests.io.helpers import expect_error, read_data, save_table

ROW_COUNT = 300  # More than the sampled rows.
RNG = np.random.default_rng(0)
NUMBERS = RNG.normal(size=(ROW_COUNT, 5)).round(4)
TISSUES = RNG.choice(["brain", "liver", "lung"], ROW_COUNT)
TABLE = pd.DataFrame(NUMBERS, columns=list("abcde")).assign(
    tissue=TISSUES, label=RNG.choice(["x", "y"], ROW_COUNT)
)
TISSUE_CODES = np.unique(TISSUES, return_inverse=True)[1]


def set_cells(column, rows, value, table=TABLE):
    table = table.astype({column: object})
    table.loc[rows, column] = value
    return table


def read_all_batches(data, schema, **keywords):
    keywords |= {"classes": ["x", "y"], "warn": lambda _: None}
    batches = list(read_batches(data, schema, ReadOptions(), **keywords))
    notes = [note for each in batches for note in each.notes or [""] * len(each.ids)]
    return np.concatenate([each.features for each in batches]), notes, batches


@pytest.fixture
def schema():
    return TableSchema.from_dict(json.loads(json.dumps(read_data(TABLE).schema.to_dict())))


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx", "memory"])
def test_missing_cells_are_nan_and_categories_are_codes(suffix):
    table, expected = TABLE.copy(), np.c_[NUMBERS, TISSUE_CODES]
    table.loc[[0, 250], "b"], expected[[0, 250], 1] = np.nan, np.nan
    table.loc[[1, 251], "tissue"], expected[[1, 251], 5] = None, np.nan
    dataset = read_data(table if suffix == "memory" else save_table(table, suffix))
    np.testing.assert_array_equal(dataset.features, expected)
    assert dataset.schema.categories == {5: ["brain", "liver", "lung"]}
    assert "categorical: column 'tissue'" in dataset.contents


@pytest.mark.parametrize("cell", ["NA", "nan", "?", "#N/A", "n.d.", "-", " "])
def test_spellings_of_a_missing_number(cell):
    dataset = read_data(save_table(set_cells("a", [0, 250], cell)))
    assert np.argwhere(np.isnan(dataset.features)).tolist() == [[0, 0], [250, 0]]


@pytest.mark.parametrize("row", [3, 250])
@pytest.mark.parametrize("values", [NUMBERS[:, 0], TISSUE_CODES], ids=["fractions", "integers"])
def test_stray_word_is_an_error_that_names_its_cell(values, row):
    path = save_table(set_cells("a", row, "high", TABLE.assign(a=values)))
    with expect_error(f"Row {row + 2}, column 'a': 'high'.*--categorical.*--drop-unusable"):
        read_data(path)
    assert row not in read_data(path, drop_unusable=True).places


def test_drop_unusable_keeps_imputable_rows_except_in_read_table():
    path = save_table(set_cells("b", [7, 8], "", set_cells("a", 3, "high")))
    assert len(read_data(path, drop_unusable=True).labels) == ROW_COUNT - 1
    assert len(read_table(path, ReadOptions(drop_unusable=True)).labels) == ROW_COUNT - 3


@pytest.mark.parametrize(
    ("values", "categories"),
    [
        (["2", "4", "more"], ["2", "4", "more"]),
        (["+", "-", "."], ["+", "-", "."]),
        (["none", "mild", "NA"], ["mild", "none"]),
        (["5 mg", "10 mg", "placebo"], ["10 mg", "5 mg", "placebo"]),
        (["5 mg", "10 mg", "20 mg"], ["10 mg", "20 mg", "5 mg"]),
        (["train", "bus", "car"], ["bus", "car", "train"]),
        (["a b", "a\xa0b", "c"], ["a b", "c"]),
        (["é", "e\u0301", "o"], ["o", "é"]),
    ],
)
def test_categories_are_inferred(values, categories):
    dataset = read_data(save_table(TABLE.assign(tissue=np.take(values, TISSUE_CODES))))
    assert (dataset.schema.categories, len(dataset.labels)) == ({5: categories}, ROW_COUNT)


def test_column_that_is_empty_in_the_sample_is_typed_by_all_rows():
    dataset = read_data(save_table(set_cells("tissue", slice(0, 249), "")))
    np.testing.assert_array_equal(dataset.features[250:, 5], TISSUE_CODES[250:])


@pytest.mark.parametrize("form", ["{} 000", "{}'000", "({})", "{},5"])
def test_formatted_numbers_are_not_categories(form):
    with expect_error("column 'a': .* is not a finite number"):
        read_data(save_table(TABLE.assign(a=[form.format(code) for code in TISSUE_CODES])))


@pytest.mark.parametrize("cell", ["NA", "checked"])
def test_column_with_no_information_is_ignored_with_a_warning(cell):
    dataset = read_data(save_table(TABLE.assign(b=cell)))
    assert dataset.schema.feature_names == ["a", "c", "d", "e", "tissue"]
    assert dataset.schema.categories == {4: ["brain", "liver", "lung"]}
    assert dataset.warnings[0].startswith("Ignored column 'b'")


def test_categorical_option_reads_numbers_as_categories_in_any_type():
    dataset = read_data(save_table(TABLE.assign(a=10 * TISSUE_CODES)), categorical="a")
    assert dataset.schema.categories[0] == ["0", "10", "20"]
    codes = encode_features(TABLE.assign(a=10.0 * TISSUE_CODES), dataset.schema)[:, 0]
    np.testing.assert_array_equal(codes, TISSUE_CODES)


@pytest.mark.parametrize("has_id", [True, False])
def test_free_text_is_an_error_that_names_its_column(has_id):
    table = TABLE.assign(tissue=[f"seen on day {row}" for row in range(ROW_COUNT)])
    if has_id:
        table.insert(0, "id", range(ROW_COUNT))
    with expect_error(r"too many distinct values.*'tissue'.*--ignore \d"):
        read_data(save_table(table))


def test_nearly_empty_row_is_an_error_in_a_fit_and_a_note_in_prediction(schema):
    table = TABLE.copy()
    table.loc[9, list("abcde")] = np.nan
    with expect_error("Row 11 is unusable: 5 of its 6 features are missing.*--drop-unusable"):
        read_data(path := save_table(table))
    features, notes, _ = read_all_batches(path, schema)
    assert (len(features), notes[9]) == (ROW_COUNT - 1, "no number in column 'a' and 4 more")
    with expect_error("Row 10 is unusable"):
        encode_features(table, schema)


def test_truncated_row_is_not_taken_for_missing_cells(monkeypatch):
    monkeypatch.setattr(text, "_CHUNK_BYTES", 2000)
    lines = TABLE[["label", *"abcde"]].to_csv(index=False).splitlines()
    Path("t.csv").write_text("\n".join([*lines[:-1], "x,1,2,3"]))
    with expect_error(f"Row {ROW_COUNT + 1} has 4 cell"):
        read_data("t.csv")


@pytest.mark.parametrize("header", [True, False])
def test_table_of_text_alone(header):
    cells = RNG.choice(["stage 1", "stage 2", "n"], (40, 4))
    pd.DataFrame(cells, columns=[*"pqr", "label"]).to_csv("t.csv", index=False, header=header)
    dataset = read_data("t.csv")
    assert dataset.labels.tolist() == cells[:, 3].tolist()
    assert list(dataset.schema.categories) == [0, 1, 2]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "memory"])
def test_batches_apply_the_saved_schema(schema, suffix):
    table = set_cells("tissue", [2, 280], "heart").assign(sample=[f"00{i}" for i in range(300)])
    table.loc[4, "c"] = np.nan
    table = table.iloc[:, ::-1]
    data = table if suffix == "memory" else save_table(table, suffix)
    features, notes, batches = read_all_batches(data, schema, keep_columns=["sample,tissue"])
    expected = np.c_[NUMBERS, TISSUE_CODES]
    expected[[2, 280], 5], expected[4, 2] = UNKNOWN_CATEGORY, np.nan
    np.testing.assert_array_equal(features, expected)
    assert {row: note for row, note in enumerate(notes) if note} == {
        2: "new category 'heart' in column 'tissue'",
        4: "imputed column 'c'",
        280: "new category 'heart' in column 'tissue'",
    }
    kept = pl.concat([pl.DataFrame(each.kept_columns) for each in batches])
    assert kept.to_dict(as_series=False) == table[["sample", "tissue"]].to_dict("list")


def test_stray_word_or_missing_cell_without_imputer_costs_only_its_row(schema):
    path = save_table(set_cells("a", 1, "high", set_cells("b", 2, "")))
    features, notes, _ = read_all_batches(path, schema, allow_missing=False)
    assert len(features) == ROW_COUNT - 2
    assert notes[:3] == ["", "no number in column 'a'", "no number in column 'b'"]


def test_one_row_with_no_header_is_matched_by_position():
    schema = read_data(TABLE[["tissue", "a", "b", "label"]]).schema
    Path("t.csv").write_text("liver,0.5,1.5\n")
    assert read_all_batches("t.csv", schema)[0].tolist() == [[1, 0.5, 1.5]]


def test_label_of_a_single_row_with_no_header_is_not_its_id():
    schema = read_data(TABLE[["a", "b", "label"]]).schema
    Path("t.csv").write_text("0.5,1.5,x\n")
    assert list(read_all_batches("t.csv", schema)[2][0].ids) == ["1"]


def test_test_set_is_read_as_the_training_set_was():
    train = TABLE.assign(site=np.where(TABLE["label"] == "x", "a;b", "c")).drop(columns="label")
    saved = read_data(train, label="site", label_separator="none").schema
    test = train[(train["site"] == "a;b") & (TISSUES == "lung")].iloc[:, ::-1].assign(kind="k")
    dataset = read_dataset(save_table(test), ReadOptions(), None, None, saved, ["a;b", "c"])
    assert set(dataset.labels) == {"a;b"}
    np.testing.assert_array_equal(dataset.features, np.c_[NUMBERS, TISSUE_CODES][test.index])
    assert str(saved).splitlines() == [
        "Features: 6.",
        "Label: 'site'.",
        "Categorical: 'tissue'.",
        "Label options: label_separator='none'.",
    ]


@pytest.mark.parametrize(
    "change",
    [{"categories": {"9": []}}, {"categories": {"0": [1]}}, {"label_options": {"id": "a"}}],
)
def test_invalid_saved_schema_is_refused(schema, change):
    with expect_error("categories|names|label_options"):
        TableSchema.from_dict(schema.to_dict() | change)


def test_repeated_header_in_a_table_of_text_is_not_a_class():
    Path("t.csv").write_text(2 * TABLE[["tissue", "label"]].to_csv(index=False))
    with expect_error("'label' is the column's name, as in a repeated header"):
        read_data("t.csv", header=True)
