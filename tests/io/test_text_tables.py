"""Tables as people save them give the clean file's result, or a message that names the cause."""

import gzip
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest

from rawa_accel.datasets import load_yeast
from rawa_accel.io import ReadOptions, read_table
from tests.io.helpers import expect_error

NAMES = ["protein", "charge", "mass", "length", "location"]
FEATURES = np.array([[0.25 * i - 1, 17.5 + 3 * (i % 5), 90 + 7 * i] for i in range(12)])
IDS = [f"sp|P{i}|X_YEAST" for i in range(12)]
LABELS = ["CYT", "NUC", "Périplasme"] * 4
ROWS = [[i, *(f"{x:g}" for x in row), y] for i, row, y in zip(IDS, FEATURES, LABELS, strict=True)]


def join_rows(rows, delimiter=",", end="\n"):
    return "".join(delimiter.join(row) + end for row in rows)


def replace_cell(row, column, cell, rows=(NAMES, *ROWS)):
    rows = [list(cells) for cells in rows]
    rows[row - 1][column - 1] = cell
    return rows


CLEAN = join_rows([NAMES, *ROWS])


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **options):
        content = join_rows(content) if isinstance(content, list) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, ReadOptions(**options))

    return read


def assert_clean(table, ids=IDS):
    np.testing.assert_array_equal(table.features, FEATURES)
    assert (table.labels.tolist(), table.ids) == (LABELS, ids)


FORMS = {
    "plain": join_rows,
    "tabs": lambda rows: join_rows(rows, "\t"),
    "aligned": lambda rows: join_rows(
        [[f"{cell:>16}" for cell in row] for row in rows], " ", " \n"
    ),
    "semicolons": lambda rows: join_rows(rows, ";"),
    "semicolons and decimal commas": lambda rows: join_rows(rows, ";").replace(".", ","),
    "tabs and decimal commas": lambda rows: join_rows(rows, "\t").replace(".", ","),
    "aligned with decimal commas": lambda rows: join_rows(rows, "  ").replace(".", ","),
    "byte-order mark": lambda rows: "\ufeff" + join_rows(rows),
    "crlf": lambda rows: join_rows(rows, end="\r\n"),
    "mixed line ends": lambda rows: join_rows(rows[:4], end="\r") + join_rows(rows[4:]).rstrip(),
    "empty rows": lambda rows: (
        "\n" + join_rows(rows[:3]) + " \n,,,,\n" + join_rows(rows[3:]) + ",,,,\n"
    ),
    "title": lambda rows: "Proteins, by location\n\n" + join_rows(rows),
    "padded title": lambda rows: "Proteins,,,,\n,,,,\n" + join_rows(rows),
    "comments above": lambda rows: "# made by lab 4 now\n# 12 rows\n" + join_rows(rows, " "),
    "quoted": lambda rows: join_rows([[f'"{cell}"' for cell in row] for row in rows], "\t"),
    "spaces around cells": lambda rows: join_rows(rows, " , "),
    "trailing delimiters": lambda rows: join_rows(rows, end=",\n"),
    "typographic minus": lambda rows: join_rows(rows).replace("-", "−"),
    "separate accent": lambda rows: join_rows(rows).replace("é", "e\u0301", 1),
}


@pytest.mark.parametrize("header", [[NAMES], []], ids=["header", "no header"])
@pytest.mark.parametrize("form", FORMS)
def test_forms_read_as_the_clean_file(read, form, header):
    assert_clean(read(FORMS[form](header + ROWS)))


@pytest.mark.parametrize(
    "title", ["Exported,2024\nRows,12\n", "sep=,\n", "One, two, three, four\n"]
)
def test_titles_above_a_header_are_reported(read, title):
    table = read(title + CLEAN)
    assert_clean(table)
    assert [table.schema.id_name, *table.schema.feature_names, table.schema.label_name] == NAMES
    assert "title" in table.warnings[0]


def test_yeast():
    table = read_table(str(files("rawa_accel") / "data/yeast.data"))
    X, y = load_yeast()
    np.testing.assert_array_equal(table.features, X)
    np.testing.assert_array_equal(table.labels, y)
    assert (len(table.labels), table.contents) == (
        1484,
        "rows, 8 features; label: column 10; id: column 1",
    )
    assert table.warnings == []


def test_gzip(read):
    packed = gzip.compress(CLEAN.encode())
    assert_clean(read(packed, "table.CSV.GZ"))
    with expect_error("not a whole gzip file"):
        read(packed[:-20], "table.csv.gz")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(read, encoding):
    with expect_error(r"not UTF-8.*--encoding"):
        read(CLEAN.encode(encoding))
    assert_clean(read(CLEAN.encode(encoding), encoding=encoding))


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("columns", [None, NAMES[1:-1]], ids=["numbered", "named"])
def test_pandas_index_is_not_a_feature(read, columns, header):
    frame = pd.DataFrame(FEATURES, columns=columns).assign(location=LABELS)
    assert_clean(read(frame.to_csv(header=header)), [str(i) for i in range(12)])
    assert_clean(read(frame.to_csv(header=header, index=False)), None)


def test_index_beside_an_id_is_ignored(read):
    frame = pd.DataFrame(ROWS, columns=NAMES, index=range(100, 76, -2))
    assert_clean(read(frame.to_csv()))
    assert_clean(read(frame.set_index([frame.index] * 3).to_csv()))
    assert_clean(read(frame.reset_index(names="Unnamed: 0").to_csv()))


def test_pandas_numbered_columns_above_numbered_classes(read):
    table = read(pd.DataFrame(np.c_[FEATURES, np.arange(12) % 4]).to_csv(index=False))
    np.testing.assert_array_equal(table.features, FEATURES)


def test_r_row_names(read):
    table = read(join_rows([[f'"{name}"' for name in NAMES[1:]], *ROWS], " "), label="location")
    assert_clean(table)


@pytest.mark.parametrize("index", [range(12), [5, 3, *range(20, 30)]], ids=["range", "stored"])
def test_parquet(read, index):
    frame = pd.DataFrame(FEATURES, columns=NAMES[1:-1], index=pd.Index(index, name="row"))
    frame = frame.assign(protein=IDS, location=LABELS)
    assert_clean(read(frame.to_parquet(), "table [1].parquet"))
    frame.iloc[2, 1] = None
    assert np.argwhere(np.isnan(read(frame.to_parquet(), "t.parquet").features)).tolist() == [
        [2, 1]
    ]


def test_labels_and_ids_are_kept_as_typed(read):
    typed = ["007", "NA", "1e5", "7"]
    ids = [*typed, *map(str, range(50, 58))]
    rows = [[i, *row[1:-1], y] for i, row, y in zip(ids, ROWS, typed * 3, strict=True)]
    table = read([["id", *NAMES[1:]], *rows], real_class=["NA"])
    np.testing.assert_array_equal(table.features, FEATURES)
    assert (table.labels.tolist(), table.ids) == (typed * 3, ids)


@pytest.mark.parametrize("label", ["location", "LOCATION", "1"])
def test_columns_by_name_or_position(read, label):
    families = ["family", *(str(i // 2) for i in range(12))]
    rows = [
        [row[-1], family, *row[1:-1], row[0], "some text"]
        for row, family in zip([NAMES, *ROWS], families, strict=True)
    ]
    table = read(replace_cell(1, 7, "note", rows), label=label, groups="family", ignore=["note"])
    assert_clean(table)
    assert table.groups.tolist() == families[1:]


def test_default_label_is_the_last_column_with_no_other_role(read):
    rows = [[*row, f"g{i // 2}"] for i, row in enumerate(ROWS)]
    assert_clean(read(rows, groups="6"))


@pytest.mark.parametrize("cell", ["inf", "1e999", "1_0", "about 3"])
@pytest.mark.parametrize(("row", "column"), [(1, 1), (1, 3), (7, 1)])
@pytest.mark.parametrize("header", [[NAMES[1:]], []], ids=["header", "no header"])
def test_bad_cell_is_named(read, header, row, column, cell):
    row += len(header)
    name = repr(NAMES[column]) if header else column
    with expect_error(f"Row {row}, column {name}: "):
        read(replace_cell(row, column, cell, header + [cells[1:] for cells in ROWS]))


@pytest.mark.parametrize("cells", [["NA"] * 3, [""] * 3, []], ids=["words", "empty", "short"])
@pytest.mark.parametrize("header", [[NAMES], []], ids=["header", "no header"])
def test_invalid_first_row_is_neither_header_nor_title(read, header, cells):
    with expect_error(f"Row {len(header) + 1}[, ]"):
        read([*header, [IDS[0], *cells, LABELS[0]], *ROWS[1:]])


@pytest.mark.parametrize("cell", ["NA", ""])
def test_invalid_first_row_of_a_rare_class_is_not_dropped(read, cell):
    with expect_error(r"Row 1[, ]"):
        read([[IDS[0], cell, cell, cell, "ERL"], *ROWS[1:]])


@pytest.mark.parametrize("delimiter", [",", "\t", " "])
@pytest.mark.parametrize("form", ["gi|{}|ref|NP_1|x|y", "P{};a;b;c;d;e;f", "00{}"])
def test_ids_do_not_mislead(read, form, delimiter):
    ids = [form.format(3 * i) for i in range(12)]
    rows = [[i, *row[1:]] for i, row in zip(ids, ROWS, strict=True)]
    assert_clean(read(join_rows([NAMES, *rows], delimiter)), ids)


@pytest.mark.parametrize("template", ["{} kDa", "{}%"])
def test_invalid_first_feature_does_not_become_the_id(read, template):
    rows = [[template.format(row[1]), *row[2:]] for row in ROWS]
    with expect_error(r"Row 2, column 'charge'.*--ignore"):
        read([NAMES[1:], *rows])


def test_rows_are_numbered_as_in_the_file_far_below_the_head(read):
    rows = [[f"P{i}", *ROWS[i % 12][1:]] for i in range(600)]
    with expect_error("Row 503, column 'mass': 'x'"):
        read("Title\n\n" + join_rows(replace_cell(501, 3, "x", [NAMES, *rows])))


def test_header_of_numbers_is_ambiguous(read):
    rows = [["400", "410", "420", "430", "440", "kind"]]
    rows += [[*row[1:4], *row[1:3], row[4]] for row in ROWS]
    with expect_error("--header or --no-header"):
        read(rows)
    assert [len(read(rows, header=header).labels) for header in (True, False)] == [12, 13]


def test_comma_before_three_digits_is_ambiguous(read):
    text = join_rows([[f"1,{i}25", label] for i, label in enumerate(["a", "b"] * 5)], ";")
    with expect_error(r"'1,025'.*--decimal"):
        read(text)
    assert read(text, decimal=",").features[1] == 1.125


def test_explicit_dialect(read):
    text = "1:2:3:4:5\n" + join_rows([NAMES, *ROWS], ":")
    assert_clean(read(text, delimiter=":", skip_rows=1))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        ([NAMES], {}, "no rows of data"),
        ("a\nb\na\nb\n", {}, "no column of features"),
        ([NAMES, *ROWS[:4], [*ROWS[4], "9"], *ROWS[5:]], {}, "Row 6 has 6 cell"),
        ([NAMES, *ROWS, ROWS[0][:3]], {}, "Row 14 has 3 cell"),
        ([NAMES, *ROWS, NAMES, *ROWS], {}, "Row 14, column 'charge'"),
        (replace_cell(4, 5, ""), {}, "Row 4, column 'location': the label is missing"),
        (replace_cell(4, 5, '"NUC'), {}, "Row 4 has a stray or unclosed quotation mark"),
        ([row[:-1] for row in ROWS], {}, "12 distinct values in 12 rows.*--label"),
        ([[*row[:-1], "CYT"] for row in ROWS], {}, "Every label in column 5 is 'CYT'"),
        ([[row[-1], *row[1:-1]] for row in ROWS], {}, "column 1 or column 4.*--label"),
        (CLEAN, {"label": "site"}, "no column 'site'.*'location'"),
        (CLEAN, {"label": "location", "groups": "5"}, "cannot also"),
        (replace_cell(1, 2, "mass"), {"id": "mass"}, "2 columns are named 'mass'"),
        (CLEAN, {"name": "table.npy"}, "not a whole .npy file"),
        (CLEAN, {"name": "table.h5"}, "not a readable HDF5 file"),
        (CLEAN, {"name": "table.xlsx"}, "not a readable workbook"),
        (CLEAN, {"name": "table.parquet"}, "not a readable Parquet file"),
    ],
)
def test_refusals_name_the_cause(read, content, options, message):
    with expect_error(message):
        read(content, **options)
