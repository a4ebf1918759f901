"""`rawa evaluate --model`, `--predictions` and `rawa info MODEL`."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from rawa_accel import RaWaClassifier, RaWaClassifierCV, load
from tests.cli.test_cli import rawa, run_and_list_imports  # noqa: F401

# ruff: noqa: F811

RNG = np.random.default_rng(0)
SITES = np.array(["Cell membrane", "Nucleus", "Plastid"])[np.arange(90) % 3]
X = (RNG.normal(size=(90, 3)) + 1.5 * np.eye(3)[np.arange(90) % 3]).round(4)
TABLE = pd.DataFrame({"id": [f"P{i}" for i in range(90)], "place": SITES})
TABLE[["a", "b", "c"]] = X
TRAIN, TEST = TABLE[:60], TABLE[60:]


@pytest.fixture(autouse=True)
def _fitted(tmp_path, monkeypatch, rawa):
    monkeypatch.chdir(tmp_path)
    TRAIN.to_csv("train.csv", index=False)
    TEST.to_csv("test.csv", index=False)
    options = "--label place --no-search --standardize"
    assert rawa(f"fit {tmp_path}/train.csv -o m.rawa {options}")[0] == 0


@pytest.fixture
def score(rawa):
    def run(table, options="--model m.rawa"):
        table.to_csv("other.csv", index=False)
        status, out, err = rawa(f"evaluate other.csv --json {options}")
        assert status == 0, err
        return json.loads(out, parse_constant=pytest.fail), err

    return run


def test_evaluate_model_matches_predict(rawa, score):
    shuffled = TEST[["c", "place", "id", "a", "b"]].assign(remark="two words", mass=1.5)
    result, _ = score(shuffled, "--model m.rawa --predictions held.csv")
    rawa("predict m.rawa test.csv -o labels.csv")
    held, expected = pd.read_csv("held.csv"), pd.read_csv("labels.csv")
    shared = ["id", "label", *expected.filter(regex="^p_")]
    pd.testing.assert_frame_equal(held[shared], expected[shared])
    assert held["true_label"].tolist() == list(SITES[60:])
    assert 0.5 < result["accuracy"] == np.mean(expected["label"] == SITES[60:]) < 1
    assert result["accuracy_interval"][0] < result["accuracy"] < result["accuracy_interval"][1]


@pytest.mark.parametrize("spelling", ["cell.membrane", "Plasma_Membrane"])
def test_labels_match_apart_from_their_spelling_and_unknown_ones_are_wrong(score, spelling):
    right = load("m.rawa").predict(TEST) == TEST["place"]
    names = {"Cell membrane": spelling, "Plastid": "Golgi"}
    result, err = score(TEST.replace(names), "--model m.rawa --report out")
    assert result["accuracy"] == np.mean(right & (TEST["place"] != "Plastid"))
    assert "no class 'Golgi'" in err
    assert f"Took {spelling!r} for the model's 'Cell membrane'." in err
    sizes = {each["name"]: each["rows"] for each in result["classes"]}
    assert sizes == {"Cell membrane": 10, "Golgi": 10, "Nucleus": 10, "Plastid": 0}
    assert Path("out/report.html").read_text("utf-8").count("<img") == 4


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TEST.assign(place=list("xy") * 15), "none of the model's classes"),
        (TEST.rename(columns={"b": "d"}), "lacks 1 of the model's 3 feature columns: 'b'"),
    ],
)
def test_test_set_that_does_not_fit_is_refused(rawa, table, message):
    table.to_csv("other.csv", index=False)
    status, _, err = rawa("evaluate other.csv --model m.rawa")
    assert status == 1
    assert message in err


def test_model_from_python_is_scored_and_described(rawa, score):
    search = RaWaClassifierCV([0.5], [0.9], [1], [0.3]).fit(X[:60], np.arange(60) % 3)
    search.save("m.rawa")
    table = TEST[["a", "b", "c"]].assign(label=np.arange(30) % 3)
    assert score(table)[0]["accuracy"] == search.score(X[60:], table["label"])
    assert f"accuracy: {search.best_score_:.3f}" in rawa("info m.rawa")[1]
    RaWaClassifier(n_landmarks=9).fit(X, SITES).save("m.rawa")
    assert "not recorded.\nFeatures: 3 columns, taken in order." in rawa("info m.rawa")[1]


def test_pretrained_model_is_scored_and_described_by_name(rawa, score, tmp_path, monkeypatch):
    expected = score(TEST)[0]["accuracy"], rawa("info m.rawa")
    Path("m.rawa").rename("eukaryote.rawa")
    monkeypatch.setattr("rawa_accel._model_file.archive.MODEL_DIRECTORY", tmp_path)
    assert (score(TEST, "--model eukaryote")[0]["accuracy"], rawa("info eukaryote")) == expected


def test_predictions_hold_each_row_once_a_repeat(score):
    table = TABLE.assign(family=np.arange(90) // 2)
    options = "--label place --groups family --no-search --repeats 2 --predictions held.tsv"
    result, _ = score(table, options)
    held = pd.read_csv("held.tsv", sep="\t")
    assert held["id"].tolist() == TABLE["id"].tolist() * 2
    hits = (held["label"] == held["true_label"]).groupby([held["repeat"], held["fold"]]).mean()
    assert hits.tolist() == result["fold_accuracies"]
    assert held.groupby(["repeat", "group"])["fold"].nunique().max() == 1
    np.testing.assert_array_equal(held["confidence"], held.filter(regex="^p_").max(axis=1))


def test_info_describes_the_model_and_no_directory_is_saved(rawa, tmp_path):
    said = rawa(f"fit {tmp_path}/train.csv -o m.rawa --label place --groups id")[1]
    lines = rawa("info m.rawa")[1].splitlines()
    assert lines[:2] == [
        "Trained on: 60 rows in 60 groups, from train.csv.",
        "Features: 3 columns, named 'a', 'b', 'c'.",
    ]
    assert lines[4].startswith("Cross-validated accuracy: ")
    assert lines[4] in said
    assert lines[-3:] == ["  Cell membrane  20", "  Nucleus        20", "  Plastid        20"]
    assert tmp_path.name.encode() not in zipfile.ZipFile("m.rawa").read("model.json")
    assert not run_and_list_imports(["info", "m.rawa"])[1] & {"sklearn", "jax", "torch"}


def test_refit_resets_training_metadata():
    model = load("m.rawa")
    assert model[-1].training_["sizes"] == [20, 20, 20]
    assert model.fit(TEST, TEST["place"])[-1].training_ is None
