"""What `rawa predict` says beside a label: confidence, the far note, neighbours; several labels."""

from io import StringIO

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from rawa_accel import RaWaClassifier, load
from rawa_accel._backends import open_backend
from rawa_accel._core.inference.neighbors import NeighborIndex
from rawa_accel._core.kernel import Kernel
from rawa_accel._model_file import ModelFileError, read_model
from rawa_accel.pipeline import fit_pipeline, save_pipeline
from rawa_accel.pipeline._inference import BatchPredictor
from rawa_accel.pipeline._output import FAR_NOTE, NO_LIKELY_LABEL_NOTE
from tests import reference
from tests.cli.test_cli import rawa  # noqa: F401
from tests.model_file.test_checks import alter
from tests.model_file.test_storage import SAMPLES
from tests.samples import make_blobs, make_multilabel

# ruff: noqa: F811

X, Y, Q = make_blobs()
TABLE = pd.DataFrame(X, columns=list("abcd")).assign(label=np.array(["x", "007", "=y"])[Y])
IDS = np.array([f"P{row}" for row in range(60)])


@pytest.fixture(autouse=True)
def _work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fit(rawa):
    def run(table, options=""):
        table.to_csv("train.csv", index=False)
        status, _, err = rawa(f"fit train.csv -o m.rawa --no-search --ids {options}")
        assert status == 0, err

    return run


@pytest.fixture
def predict(rawa):
    def run(rows, options=""):
        pd.DataFrame(rows, columns=list("abcd")).to_csv("new.csv", index=False)
        status, _, err = rawa(f"predict m.rawa new.csv -o out.parquet {options}")
        assert status == 0, err
        found = pd.read_parquet("out.parquet")
        return found.fillna({"label": "", "note": ""})

    return run


def is_far(rows, path="m.rawa", backend="numpy", device=None):
    return BatchPredictor(path, backend, device).predict_features(np.array(rows, float)).is_far


def test_row_under_min_confidence_gets_a_note_and_no_label(fit, predict):
    fit(TABLE)
    rows = np.r_[Q, [[30, 0, 0, 0], [0, np.inf, 0, 0]]]
    plain, strict = predict(rows), predict(rows, "--min-confidence 0.9")
    assert_array_equal(plain["confidence"], plain.filter(regex="^p_").max(axis=1))
    is_low = plain["confidence"] < 0.9
    assert 5 < is_low.sum() < 35
    assert strict["label"].tolist() == plain["label"].mask(is_low, "").tolist()
    assert (
        strict["note"][:40].tolist() == np.where(is_low, "confidence under 0.9", "")[:40].tolist()
    )
    assert strict["note"][40:].tolist() == [f"{FAR_NOTE}; confidence under 0.9", plain["note"][41]]
    assert_array_equal(strict["confidence"], plain["confidence"])


@pytest.mark.parametrize(
    "option",
    ["--min-confidence 80", "--min-confidence nan", "--min-confidence 0,8", "--neighbours 101"],
)
def test_bad_option_is_refused(rawa, option):
    status, _, err = rawa(f"predict m.rawa new.csv {option}")
    assert (status, f"argument {option.split()[0]}" in err, "must be" in err) == (2, True, True)


def test_multilabel_prediction_is_joined_in_one_cell(predict):
    X, y, Q, _ = make_multilabel(200, n_queries=200)
    names = np.array(["nucleus", "cytoplasm", "ER", "007"])
    model = RaWaClassifier().fit(X, pd.DataFrame(y, columns=names))
    model.save("m.rawa")
    found, given, probabilities = predict(Q), model.predict(Q) == 1, model.predict_proba(Q)
    assert found["label"].tolist() == [";".join(names[row]) for row in given]
    assert_allclose(found[[f"p_{name}" for name in names]], probabilities, atol=1e-12)
    expected = [p[row].min() if row.any() else 1 - p.max() for p, row in zip(probabilities, given)]  # noqa: B905
    assert_allclose(found["confidence"], expected, atol=1e-12)
    assert_array_equal(found["note"].str.contains(NO_LIKELY_LABEL_NOTE), ~given.any(axis=1))
    assert 0 < given.any(axis=1).mean() < 1


@pytest.mark.parametrize("saved_by", ["save", "fit_pipeline"])
@pytest.mark.parametrize("n_landmarks", [None, 100])
@pytest.mark.parametrize("n_features", [1, 3, 12])
def test_row_eight_deviations_out_is_far_and_few_real_ones_are(n_features, n_landmarks, saved_by):
    rng = np.random.default_rng(0)
    rows, new = rng.normal(size=(2, 1000, n_features))
    y = np.arange(1000) < 5
    if saved_by == "save":
        RaWaClassifier(n_landmarks=n_landmarks).fit(rows, y).save("m.rawa")
    else:
        save_pipeline("m.rawa", fit_pipeline(rows, y, search=False, n_landmarks=n_landmarks))
    assert is_far(new).mean() < 0.015
    new[:, 0] = 8
    assert is_far(new).all()


def test_far_note_on_any_backend(target):
    RaWaClassifier().fit(X, Y).save("m.rawa")
    found = is_far(np.r_[Q[:39], [[12, 0, 0, 0]]], "m.rawa", target.name, target.device)
    assert np.flatnonzero(found).tolist() == [39]


@pytest.mark.parametrize(
    ("copies", "noise", "has_groups"),
    [(20, 0, False), (8, 0.02, False), (3, 0.3, False), (20, 0.3, True)],
)
@pytest.mark.parametrize("n_landmarks", [None, 200])
def test_copies_and_replicates_do_not_make_new_rows_far(copies, noise, has_groups, n_landmarks):
    rng = np.random.default_rng(0)
    groups, new = np.arange(40 * copies) % 40, rng.normal(size=(500, 12))
    rows = rng.normal(size=(40, 12))[groups] + noise * rng.normal(size=(len(groups), 12))
    options = {"groups": groups if has_groups else None, "n_landmarks": n_landmarks}
    save_pipeline("m.rawa", fit_pipeline(rows, groups % 2, search=False, **options))
    assert is_far(new).mean() < 0.03
    assert is_far(new + 3).all()


def test_far_note_with_natural_duplicates_and_one_group():
    rows = np.tile([[0, 0], [0, 1], [1, 0]], (9, 1))
    save_pipeline(
        "m.rawa", fit_pipeline(rows, rows[:, 0], groups=["a"] * 27, search=False, warn=print)
    )
    assert is_far([[0.0, 0], [1, 1], [0, 5]]).tolist() == [False, False, True]


def test_outlier_in_training_does_not_hide_far_rows():
    rows = np.r_[X, [[1e20, 0, 0, 0]]]
    RaWaClassifier(gamma=0.2).fit(rows, [*Y, 0]).save("m.rawa")
    assert is_far([X[0] + 0.1, X[0] + 10]).tolist() == [False, True]


def test_precomputed_row_is_far_if_its_kernel_vanishes():
    RaWaClassifier(kernel="precomputed").fit(reference.compute_kernel(X, X, 0.2), Y).save("m.rawa")
    assert is_far(reference.compute_kernel([Q[0], Q[0] + 20], X, 0.2)).tolist() == [False, True]


def test_file_of_format_1_has_the_far_note_too():
    model = load(SAMPLES / "search-1.rawa").best_estimator_
    rows = model.centres_.mean(axis=0) + [[0, 0], [0, 8]] * model.centres_.std(axis=0)
    assert is_far(rows, SAMPLES / "search-1.rawa").tolist() == [False, True]


def test_neighbours_are_the_nearest_training_rows(fit, predict):
    table = pd.concat([TABLE, TABLE[:1].assign(label="x"), TABLE[:1]], ignore_index=True)
    ids = np.array([*IDS, "relabelled", "copy"])
    fit(table.assign(id=ids), "--standardize")
    rows = np.r_[X[:1], Q]
    found = predict(np.r_[rows, [[0, np.inf, 0, 0]]], "--neighbours 3")
    known = table[list("abcd")].to_numpy()
    distances = cdist(rows / known.std(axis=0), known / known.std(axis=0))
    nearest = np.argsort(distances, kind="stable")[:, :3]
    assert list(found)[6:10] == ["confidence", *(f"neighbour_1_{end}" for end in ENDS)]
    ids_found, labels, gaps = (found.filter(regex=f"^neighbour.*{end}") for end in ENDS)
    assert ids_found.iloc[0].tolist() == ["P0", "relabelled", "copy"]
    assert_allclose(gaps[:-1], np.take_along_axis(distances, nearest, 1), atol=1e-12)
    is_clear = ~np.isin(nearest, [0, 60, 61])  # Which copy comes last among three is a tie.
    assert_array_equal(ids_found[:-1].to_numpy()[is_clear], ids[nearest][is_clear])
    label_of = dict(zip(ids, table["label"], strict=True))
    assert_array_equal(labels[:-1], ids_found[:-1].map(label_of.get))
    assert found.iloc[-1, 6:].isna().all()


ENDS = "id", "label", "distance"


def test_rows_with_no_id_have_the_numbers_that_predict_gives_them(fit, rawa):
    fit(TABLE.assign(label=TABLE["label"].mask(np.arange(60) % 7 == 0, "unknown")))
    found = pd.read_csv(StringIO(rawa("predict m.rawa train.csv --neighbours 1")[1]))
    is_itself = found["neighbour_1_id"] == found["id"]
    assert_array_equal(is_itself, np.arange(60) % 7 > 0)
    assert_array_equal(is_itself, found["neighbour_1_distance"] == 0)


def test_neighbours_of_a_landmark_model_are_its_nearest_landmarks(fit, rawa):
    fit(TABLE.assign(id=IDS), "--landmarks 20")
    _, out, err = rawa("predict m.rawa train.csv --neighbours 1")
    found = pd.read_csv(StringIO(out), dtype=str)
    is_landmark = cdist(X, load("m.rawa")[-1].centres_).min(axis=1) < 1e-12
    nearest = np.flatnonzero(is_landmark)[cdist(X, X[is_landmark]).argmin(axis=1)]
    assert_array_equal(found["neighbour_1_id"], IDS[nearest])
    assert_array_equal(found["neighbour_1_label"], TABLE["label"][nearest].replace("=y", "'=y"))
    assert read_model("m.rawa").records[-1].metadata.examples["ids"] == IDS[is_landmark].tolist()
    assert "the model's 20 landmarks" in err


@pytest.mark.parametrize("option", ["--no-ids", "--no-ids --landmarks 20"])
def test_neighbours_without_ids_are_row_numbers(fit, rawa, option):
    fit(TABLE.assign(id=IDS), option)
    found = pd.read_csv(StringIO(rawa("predict m.rawa train.csv --neighbours 1")[1]))
    exact = found[found["neighbour_1_distance"] == 0]
    assert_array_equal(exact["neighbour_1_id"], exact.index + 1)


def test_ids_survive_resaving_but_not_refitting(fit, rawa):
    fit(TABLE.assign(id=IDS))
    assert "only 60 training rows" in rawa("predict m.rawa train.csv --neighbours 61")[2]
    model = load("m.rawa")
    save_pipeline("m.rawa", model)
    assert read_model("m.rawa").records[-1].metadata.examples["ids"] == IDS.tolist()
    save_pipeline("m.rawa", model.fit(TABLE[:30], Y[:30]))
    assert read_model("m.rawa").records[-1].metadata.examples is None


@pytest.mark.parametrize(
    ("key_path", "value", "cause"),
    [
        ("1.metadata.far_distance", -1, "outlier_threshold must be"),
        ("1.metadata.examples.ids", [1] * 60, "not a list of strings"),
        ("1.metadata.examples.ids", ["a"], "of shape"),
        ("1.metadata.examples.centres", lambda a: a + 1, "centres is out of range"),
        ("1.metadata.examples.labels", lambda a: a - 1, "labels is out of range"),
    ],
)
def test_altered_examples_are_refused(fit, key_path, value, cause):
    fit(TABLE)
    alter("m.rawa", key_path, value)
    with pytest.raises(ModelFileError, match=cause):
        load("m.rawa")


@pytest.mark.parametrize(("size", "count"), [(1, 1), (7, 7), (50, 1), (1009, 5), (30_000, 40)])
def test_neighbor_search_is_exact(size, count):
    rng = np.random.default_rng(size)
    centres, rows = 1e6 + rng.normal(size=(size, 2)), 1e6 + rng.normal(size=(150, 2))
    search = NeighborIndex(
        open_backend("numpy"), Kernel.from_gamma("rbf", 3.0, centres), centres, count
    )
    assert_array_equal(search.query(rows)[0], np.argsort(cdist(rows, centres))[:, :count])
    assert search.query(rows[:0])[1].shape == (0, count)
    assert search.query(np.array([[1e308, -1e308]]))[0].max() < size


def test_several_inputs_give_one_table_that_names_them(fit, rawa):
    fit(TABLE)
    TABLE[:3].assign(id=IDS[:3]).to_parquet("a.parquet")
    TABLE[:2][list("dcba")].to_csv("b.csv", index=False)
    found = pd.read_csv(StringIO(rawa("predict m.rawa a.parquet b.csv")[1]))
    assert found["id"].tolist() == [*IDS[:3], "1", "2"]
    assert found.iloc[:, -1].tolist() == ["a.parquet"] * 3 + ["b.csv"] * 2
    assert_allclose(found["confidence"][3:], found["confidence"][:2], atol=1e-12)
    assert rawa("predict m.rawa b.csv c.csv")[:2] == (1, "")
    assert "overwrite the input" in rawa("predict m.rawa a.parquet b.csv -o b.csv")[2]


def test_evaluate_model_counts_training_overlap(fit, rawa):
    fit(TABLE[:40], "--standardize")
    for start, is_reported in (30, True), (40, False):
        TABLE[start:].to_csv("test.csv", index=False)
        out = " ".join(rawa("evaluate test.csv --model m.rawa")[1].split())
        assert ("copies of 10 of these 30 rows" in out, "copies" in out) == (
            is_reported,
            is_reported,
        )


def test_units_hint_appears_only_if_most_rows_are_far(fit, rawa):
    fit(TABLE)
    for n_far in 10, 50:
        moved = TABLE.assign(a=TABLE["a"] + 100 * (np.arange(60) < n_far))
        moved.to_csv("new.csv", index=False)
        err = rawa("predict m.rawa new.csv")[2]
        assert (f"{n_far} of 60 records are far" in err, "units" in err) == (True, n_far > 30)


@pytest.mark.parametrize("option", ["", "--landmarks 60"])
def test_neighbour_has_all_its_labels(fit, predict, option):
    cells = np.array(["cyt", "cyt;nuc", "mito;nuc"])[Y]
    fit(TABLE.assign(id=IDS, label=cells), option)
    found = predict(X, "--neighbours 1 --min-confidence 0.9")
    assert_array_equal(found["neighbour_1_id"], IDS)
    assert_array_equal(found["neighbour_1_label"], cells)
    assert_array_equal(found["label"] == "", found["confidence"] < 0.9)
