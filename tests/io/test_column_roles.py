"""Which columns are ids, labels and features, and which rows are data, in every format."""

import re
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

from rawa_accel import load
from rawa_accel.io import ReadOptions, read_table
from tests.cli.test_cli import rawa  # noqa: F401
from tests.io.helpers import expect_error, save_table

# ruff: noqa: F811

ROW_COUNT = 240  # More than the rows from which the layout is worked out.
Y = np.repeat(["ER", "MIT", "NUC"], ROW_COUNT // 3)
X = (np.random.default_rng(0).normal(size=(ROW_COUNT, 3)) + 9 * (Y[:, None] == np.unique(Y))).round(
    4
)
IDS = [f"P{i}" for i in range(ROW_COUNT)]
NUMBERS = pd.DataFrame(X, columns=["u", "v", "w"])
TABLE = pd.concat([pd.Series(IDS, name="id"), NUMBERS, pd.Series(Y, name="label")], axis=1)
FIT = "-o m.rawa --no-search"


@pytest.fixture(params=["csv", "parquet", "feather", "xlsx", "npy"])
def save(request):
    return lambda frame: save_table(frame, request.param)


def read(path, **options):
    return read_table(path, ReadOptions(**options))


def assert_data(table, rows=slice(None)):
    np.testing.assert_array_equal(table.features, X[rows])
    assert table.labels.tolist() == Y[rows].tolist()


def replace_labels(word, rows=slice(None, None, 4)):
    labels = Y.astype(object)
    labels[rows] = word
    return TABLE.assign(label=labels), labels != word


def run_prediction(rawa, path):
    assert rawa(f"predict m.rawa {path} -o out.csv")[0] == 0
    return pd.read_csv("out.csv", keep_default_na=False)


@pytest.mark.parametrize(
    ("name", "position", "repeats"), [("sample_id", 3, 1), ("PatientID", 4, 8)]
)
def test_column_named_as_an_id_is_no_feature(save, name, position, repeats):
    frame = NUMBERS.assign(site=Y)
    frame.insert(position, name, 1000 + np.arange(ROW_COUNT) // repeats)
    assert_data(read(save(frame)))


def test_column_that_counts_the_rows_is_ambiguous(save):
    path = save(NUMBERS.assign(t=np.arange(ROW_COUNT) + 7, label=Y))
    with expect_error(r"column 't' only seem to count.*--columns 1-4"):
        read(path)
    assert_data(read(path, id="t"))
    assert read(path, columns=["1-4"]).features.shape == (ROW_COUNT, 4)


def test_column_named_as_a_label_is_the_label(save):
    table = read(save(TABLE.assign(batch=np.arange(ROW_COUNT) % 2)))
    assert table.labels.tolist() == Y.tolist()


def test_remarks_and_empty_unnamed_column_are_not_rivals_of_the_label():
    table = NUMBERS.assign(site=Y, Remarks="checked", **{"Unnamed: 5": np.nan})
    assert_data(read(save_table(table, "parquet")))


def test_two_columns_named_as_labels_are_ambiguous():
    path = save_table(TABLE.assign(target=np.arange(ROW_COUNT) // 80))
    with expect_error(r"'label' or .*'target'.*--label"):
        read(path)
    assert_data(read(path, label="label"))


def test_unknown_rows_are_left_out_and_counted(save):
    frame, known = replace_labels("Unknown")
    table = read(path := save(frame))
    assert_data(table, known)
    assert table.warnings == ["Left out 60 unlabelled row(s), marked 'Unknown'."]
    assert len(read(path, real_class=["Unknown"]).labels) == ROW_COUNT


@pytest.mark.parametrize("word", ["NA", "n/a", "None"])
def test_label_that_may_be_a_class_needs_an_option(word):
    frame, known = replace_labels(word)
    with expect_error(f"--unlabelled {word} .*--real-class {word} "):
        read(path := save_table(frame))
    assert_data(read(path, unlabelled=[word]), known)
    assert word in read(path, real_class=[word]).labels


def test_unknown_rows_get_their_class_from_predict(rawa):
    path = save_table(replace_labels("unknown")[0])
    assert "60 unlabelled" in rawa(f"fit {path} {FIT}")[2]
    assert run_prediction(rawa, path)["label"].tolist() == Y.tolist()


@pytest.mark.parametrize(
    "given", ["titles.fasta", "titles.fasta --labels table.csv", "x.npy --labels table.csv"]
)
def test_unlabelled_records_of_headers_and_label_tables(rawa, given):
    frame = replace_labels("unknown")[0].replace({"NUC": "other"})
    save_table(frame[["id", "label"]].assign(batch=np.arange(ROW_COUNT) % 2))
    np.save("x.npy", X)
    residues = np.random.default_rng(0).choice(list("ACDEFGHIKLMNPQRSTVWY"), (ROW_COUNT, 60))
    records = zip(IDS, frame["label"], map("".join, residues), strict=True)
    Path("titles.fasta").write_text("".join(f">{i} {y}\n{text}\n" for i, y, text in records))
    assert "60 unlabelled" in rawa(f"fit {given} --unlabelled other {FIT}")[2]
    assert load("m.rawa").classes_.tolist() == ["ER", "MIT"]


def test_look_alike_labels_need_an_option():
    path = save_table(replace_labels("mit")[0])
    with expect_error(r"'MIT' and 'mit'.*--real-class mit"):
        read(path)
    assert "mit" in read(path, real_class=["mit"]).labels


def test_header_may_have_numbers_for_names():
    table = read(save_table(TABLE.set_axis(["id", "126", "127N", "131", "markers"], axis=1)))
    assert_data(table)
    assert list(table.schema.feature_names) == ["126", "127N", "131"]


@pytest.mark.parametrize("names", [("", "Total"), ("Grand total", "")])
def test_row_of_totals_is_no_data(rawa, save, names):
    frame = TABLE.copy()
    frame.loc[ROW_COUNT] = [names[0], *X.sum(axis=0), names[1]]
    assert_data(read(path := save(frame)))
    assert "1 row(s) of totals" in rawa(f"fit {path} {FIT}")[2]
    found = run_prediction(rawa, path)
    assert found["label"].tolist() == [*Y, ""]
    assert found["note"][ROW_COUNT] == "a row of totals"


def test_unlabelled_footer_of_statistics_is_no_data(save):
    frame = TABLE.copy()
    frame.loc[ROW_COUNT] = ["SD", *X.std(axis=0), ""]
    assert_data(read(save(frame)))


def test_total_that_does_not_add_up_is_ambiguous():
    with expect_error("'Total' may be a row of totals"):
        read(save_table(replace_labels("Total", -1)[0]))


@pytest.mark.parametrize("labels", ["y.npy", "table.csv"])
def test_numbered_embeddings_match_their_labels(rawa, labels):
    with h5py.File("x.h5", "w") as file:
        for key, (id_, row) in enumerate(zip(IDS, X, strict=True)):
            file.create_dataset(str(key), data=row).attrs["original_id"] = id_
    np.save("y.npy", Y)
    save_table(TABLE[["id", "label"]][::-1])
    assert rawa(f"fit x.h5 --labels {labels} {FIT}")[0] == 0
    found = run_prediction(rawa, "x.h5")
    assert (found["id"].tolist(), found["label"].tolist()) == (IDS, Y.tolist())


@pytest.mark.parametrize("data", ["x.h5", "parts"])
def test_rows_in_arbitrary_order_are_matched_only_by_id(rawa, data):
    with h5py.File("x.h5", "w") as file:
        file.update(zip(IDS, X, strict=True))
    Path("parts").mkdir()
    for part in range(2):
        TABLE.drop(columns="label")[part::2].to_parquet(f"parts/{part}.parquet", index=False)
    np.save("y.npy", Y)
    assert "cannot be matched to it row for row" in rawa(f"fit {data} --labels y.npy {FIT}")[2]
    assert rawa(f"fit {data} --labels {save_table(TABLE[['id', 'label']])} {FIT}")[0] == 0
    found = run_prediction(rawa, data).set_index("id")
    assert found["label"][IDS].tolist() == Y.tolist()


@pytest.mark.parametrize("suffix", ["parquet", "feather", "npy"])
def test_column_of_vectors_is_that_many_features(rawa, suffix):
    table = read(path := save_table(pd.DataFrame({"embedding": list(X), "label": Y}), suffix))
    assert_data(table)
    assert table.ids is None
    assert rawa(f"fit {path} {FIT}")[0] == 0
    assert run_prediction(rawa, path)["label"].tolist() == Y.tolist()


def test_true_is_one(save):
    flags = np.arange(ROW_COUNT) % 3 == 0
    table = read(save(NUMBERS.assign(flag=flags, label=Y)))
    np.testing.assert_array_equal(table.features, np.c_[X, flags])


def test_one_error_lists_every_column_of_text(save):
    words = {f"text{i}": [f"sample {row}" for row in range(ROW_COUNT)] for i in range(17)}
    with expect_error(r"17 column.*'text0'.*'text16'.*--ignore 6-22"):
        read(path := save(TABLE.assign(**words)))
    assert_data(read(path, ignore=["6-22"]))
    assert_data(read(path, ignore=["text0,7-9", "text4:text16"]))
    assert_data(read(path, columns=["u,3-4"]))


def test_very_long_label_is_refused():
    with expect_error("30,000 characters, and the limit is 250"):
        read(save_table(replace_labels("x" * 30_000, -9)[0]))


def test_features_lists_only_the_column_options_that_it_takes(rawa):
    listed = set(re.findall(r"--[\w-]+", rawa("features --help")[1]))
    assert {"--id", "--label"} <= listed
    assert not listed & {"--ignore", "--columns", "--unlabelled"}


def test_genes_named_like_ids_are_features():
    counts = {name: np.arange(ROW_COUNT) % 7 for name in ("ID1", "ID2", "IDS")}
    assert read(save_table(NUMBERS.assign(**counts, label=Y))).features.shape == (ROW_COUNT, 6)


@pytest.mark.parametrize("id_name", ["", "accession"])
def test_row_names_are_the_id_and_not_a_description(id_name):
    descriptions = [f"protein of family {row % 150}" for row in range(ROW_COUNT)]
    table = NUMBERS.assign(about=descriptions, label=Y).set_axis(pd.Index(IDS, name=id_name))
    (table.reset_index().iloc[:, ::-1] if id_name else table).to_csv("t.csv", index=not id_name)
    dataset = read("t.csv")
    assert (dataset.ids, dataset.schema.ignored_names) == (IDS, ["about"])


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"letter": Y}).join(NUMBERS).assign(edges=np.arange(ROW_COUNT) % 9),
        pd.DataFrame({"Survived": [0, 1] * 120}).join(NUMBERS).assign(Embarked=Y),
        pd.DataFrame({"Class": Y}).join(NUMBERS).assign(outcome=["yes", "no"] * 120),
    ],
)
def test_text_column_that_could_be_the_label_is_ambiguous(table):
    with expect_error(f"could be in column '{table.columns[0]}' or column.*--label"):
        read(save_table(table))
