"""`rawa evaluate --model` reads a test set as the fit read its own, and counts their overlap."""

import json

import numpy as np
import polars as pl
import pytest

from rawa_accel import RaWaClassifier
from rawa_accel.cli import main


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(command):
        status = main(command.split())
        output = capsys.readouterr()
        assert status == 0, output.err
        return output.out

    return run


@pytest.fixture
def fit_and_evaluate(run_command):
    def run(train, test, fit_options="", evaluate_options=""):
        train.write_csv("train.csv")
        test.write_csv("test.csv")
        run_command(f"fit train.csv -o model.rawa --no-search {fit_options}")
        return json.loads(
            run_command(f"evaluate test.csv --model model.rawa --json {evaluate_options}")
        )

    return run


def make_table(row_count, classes, seed=0):
    indices = np.arange(row_count) % len(classes)
    X = np.random.default_rng(seed).normal(size=(row_count, 4)) + 8 * np.eye(4)[indices]
    return pl.DataFrame(X).with_columns(label=np.array(classes)[indices])


def test_saved_label_separator_applies(fit_and_evaluate):
    classes = ["a;b", "a", "b"]
    train, test = make_table(60, classes), make_table(30, classes, seed=1)
    result = fit_and_evaluate(train, test, "--label-separator none")
    assert (result["accuracy"], len(result["classes"])) == (1, 3)
    assert (result["fold_kind"], result["training_overlap"]) == ("test set", 0)


def test_single_class_test_set(fit_and_evaluate):
    train, test = make_table(60, ["a1", "b2"]), make_table(20, ["a1"], seed=1)
    result = fit_and_evaluate(train, test, evaluate_options="--report report")
    assert (result["accuracy"], result["balanced_accuracy"], result["mcc"]) == (1, 1, 0)


def test_saved_categories_apply(fit_and_evaluate):
    table = pl.DataFrame(
        {
            "color": ["blue", "green", "red"] * 30,
            "mass": np.random.default_rng(0).normal(size=90),
            "label": list("abc") * 30,
        }
    )
    test = table[60:].filter(pl.col("color") != "blue").select("label", "mass", "color")
    assert fit_and_evaluate(table[:60], test)["accuracy"] == 1
    result = fit_and_evaluate(table[:60], test.with_columns(pl.col("color").replace("red", "pink")))
    assert "10 row(s) have a category that it was not trained on" in result["method"]


def test_landmark_model_without_hashes_reports_partial_count(run_command):
    table = make_table(60, ["a", "b"])
    table.write_csv("test.csv")
    RaWaClassifier(n_landmarks=10).fit(table.drop("label"), table["label"]).save("model.rawa")
    result = json.loads(run_command("evaluate test.csv --model model.rawa --json"))
    assert result["training_overlap"] == 10
    assert "only its landmarks are counted" in result["method"]


@pytest.mark.parametrize("options", ["", "--landmarks 10", "--standardize"])
def test_overlap_counts_all_training_rows(fit_and_evaluate, options):
    table = make_table(120, ["a", "b"])
    result = fit_and_evaluate(table[:100], table[30:], options)
    assert (result["training_overlap"], result["optimistic"]) == (70, True)
    assert "70 of these 90 rows" in result["method"]


def test_balanced_confidence_is_calibrated_at_real_frequencies(fit_and_evaluate, run_command):
    rng = np.random.default_rng(0)
    is_positive = rng.random(6000) < 0.03
    X = rng.normal(size=(6000, 5)) + 2 * np.outer(is_positive, np.eye(5)[0])
    table = pl.DataFrame(X).with_columns(label=np.where(is_positive, "positive", "negative"))
    options = "--class-weight balanced"
    result = fit_and_evaluate(table[:1500], table[1500:], options, "--predictions saved.csv")
    assert result["calibration_error"] < 0.04
    run_command(f"evaluate train.csv --no-search {options} --predictions folds.csv")
    run_command("predict model.rawa test.csv -o predicted.csv")
    saved, folds, predicted = map(pl.read_csv, ["saved.csv", "folds.csv", "predicted.csv"])
    np.testing.assert_allclose(saved["confidence"], predicted["confidence"])
    for held_out in saved, folds:
        calls = held_out.filter(pl.col("label") == "positive")
        precision = (calls["true_label"] == "positive").mean()
        assert calls["confidence"].mean() == pytest.approx(precision, abs=0.08)
        assert precision < 0.3
