"""Columns and rows that would inflate an estimate of accuracy: ids, replicates and test sets."""

import numpy as np
import pandas as pd
import pytest

from tests.io.helpers import expect_error, read_data, save_table
from tests.proteins.samples import make_protein

ROW_COUNT = 300
RNG = np.random.default_rng(0)
ROWS = np.arange(ROW_COUNT)
LABELS = np.repeat(["a", "b"], ROW_COUNT // 2)
NOISE = pd.DataFrame(RNG.normal(size=(ROW_COUNT, 3)).round(4), columns=list("uvw"))
SUBJECTS = RNG.permutation(100)[ROWS // 3]


def build_table(**columns):
    return NOISE.assign(**columns, label=LABELS)


@pytest.mark.parametrize(
    ("values", "is_shuffled"),
    [
        (np.where(LABELS == "a", 1000, 5000) + ROWS, True),
        (np.cumsum(RNG.integers(1, 900, ROW_COUNT)), True),
        (1.7e9 + np.cumsum(RNG.random(ROW_COUNT)), False),
        (1.7e9 + 0.5 * ROWS, False),
        (np.cumsum(RNG.random(ROW_COUNT)), False),
        (20240000 + ROWS // 7, False),
        (SUBJECTS, True),
    ],
)
def test_id_like_numbers_that_separate_the_classes_need_a_role(values, is_shuffled):
    table = (
        build_table(q=values).sample(frac=1, random_state=0)
        if is_shuffled
        else build_table(q=values)
    )
    with expect_error(r"column 'q'.*--id.*--ignore.*--columns 1-4"):
        read_data(table)
    assert read_data(table, ignore="q").schema.feature_count == 3
    assert read_data(table, columns="1-4").schema.feature_count == 4


def test_measurements_that_separate_the_classes_are_features():
    shift = LABELS == "b"
    counts = {f"gene{i}": RNG.integers(10**6, size=ROW_COUNT) + 10**6 * shift for i in range(5)}
    table = build_table(
        mass=RNG.random(ROW_COUNT) + shift,
        age=RNG.integers(20, size=ROW_COUNT) + 20 * shift,
        dose=np.linspace(10, 90, ROW_COUNT),
        **counts,
    )
    assert read_data(table).schema.feature_count == 11


@pytest.mark.parametrize(
    "columns",
    [
        {"patient_id": SUBJECTS},
        {"id": ROWS, "donor": [f"D{each}" for each in SUBJECTS]},
        {"sample_id": ROWS, "plate_id": ROWS % 20, "SubjectID": SUBJECTS},
    ],
)
def test_repeated_ids_are_groups(columns):
    dataset, name = read_data(save_table(build_table(**columns))), list(columns)[-1]
    assert dataset.groups.tolist() == list(map(str, columns[name]))
    assert dataset.group_origin == f"repeated ids in column {name!r}"
    assert (len(dataset.labels), dataset.schema.feature_count) == (ROW_COUNT, 3)


def test_index_of_concatenated_frames_is_not_groups():
    build_table().set_axis(ROWS % 150).to_csv("t.csv")
    assert read_data("t.csv").groups is None


@pytest.mark.parametrize(
    ("values", "message"),
    [(np.char.upper(LABELS), "repeats the labels"), ([f"c{i // 10}" for i in ROWS], "replicates")],
)
def test_text_that_leaks_the_label_needs_a_role(values, message):
    with expect_error(f"column 'q' .*{message}.*--ignore or --groups.*--categorical"):
        read_data(build_table(q=values))
    assert read_data(build_table(q=values), categorical="q").schema.feature_count == 4


def test_category_that_determines_the_label_gets_a_warning():
    dataset = read_data(build_table(colour=np.where(LABELS == "a", "red", "blue")))
    assert dataset.warnings == ["The text in column 'colour' alone determines the label."]


@pytest.mark.parametrize("kind", ["features", "sequences"])
@pytest.mark.parametrize(
    ("name", "train", "test"),
    [
        ("split", "", "test"),
        ("usage", "", "Test"),
        ("usage", "train", "test"),
        ("Partition", "3", "test"),
        ("is_test", 0, 1),
        ("in_train", True, False),
    ],
)
def test_rows_marked_as_a_test_set_are_left_out(kind, name, train, test):
    table = (
        NOISE
        if kind == "features"
        else pd.DataFrame({"seq": [make_protein(30, seed=i) for i in ROWS]})
    )
    table = table.assign(label=LABELS, **{name: [train] * 250 + [test] * 50})
    dataset = read_data(save_table(table))
    assert (len(dataset.labels), dataset.schema.feature_count) == (250, 3 * (kind == "features"))


def test_other_words_beside_train_and_test_are_left_out_too():
    dataset = read_data(build_table(usage=["train", "valid", "test", "excluded", "train"] * 60))
    assert set(dataset.places % 5) == {0, 1, 4}


def test_columns_of_x_that_are_not_features_are_named():
    X = NOISE.assign(ID1=SUBJECTS % 7, sample_id=RNG.permutation(ROWS), target=ROWS % 3)
    dataset = read_data(X, RNG.permutation(LABELS))
    assert dataset.schema.feature_names == ["u", "v", "w", "ID1"]
    assert "column 'sample_id', column 'target' of X" in dataset.warnings[0]
