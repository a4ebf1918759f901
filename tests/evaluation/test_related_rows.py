"""Replicates, copies and near copies inflate no estimate."""

import json
import re

import numpy as np
import polars as pl
import pytest

from rawa_accel import RaWaClassifier, RaWaClassifierCV
from rawa_accel._core.duplicates import are_duplicates_natural, number_distinct_rows
from rawa_accel.cli import main
from rawa_accel.evaluation import evaluate
from rawa_accel.io import Dataset
from rawa_accel.pipeline import fit_pipeline
from rawa_accel.pipeline._groups import find_near_copies, get_fold_kind, group_related_rows

NOISE = np.random.default_rng(0).normal(size=(100, 10))
LABELS = np.array(["a", "b"] * 50)
ROUNDINGS = {
    "float32": lambda X: X.astype(np.float32),
    "float16": lambda X: X.astype(np.float16),
    "2 decimals": lambda X: X.round(2),
    "jitter": lambda X: X + np.random.default_rng(1).normal(0, 1e-3, X.shape),
}


def make_answers(row_count, level_count=5, column_count=4):
    rng = np.random.default_rng(0)
    X = rng.integers(level_count, size=(row_count, column_count)).astype(float)
    return X, rng.integers(2, size=row_count)


def make_copies(kind):
    X, y = make_answers(500, *{"three columns": (5, 3), "binary": (2, 6)}.get(kind, ()))
    rng = np.random.default_rng(1)
    if kind == "oversampled":
        indices = np.r_[:300, rng.integers(300, 360, size=300)]
        return X[indices], (indices >= 300).astype(int)
    selections = {"bootstrap": rng.integers(250, size=750), "partial": np.r_[:400, :200]}
    indices = selections.get(kind, np.tile(np.arange(250), 3))
    return X[indices], y[indices]


@pytest.mark.parametrize(
    "kind", ["tripled", "three columns", "binary", "bootstrap", "partial", "oversampled"]
)
def test_copies_of_discrete_noise_score_at_chance(kind):
    result = evaluate(*make_copies(kind), protocol="defaults", scores=False)
    assert result.rawa.metrics.balanced_accuracy < 0.59


def test_copies_inflate_neither_the_search_nor_the_probabilities():
    X, y = make_copies("tripled")
    assert RaWaClassifierCV().fit(X, y).best_score_ < 0.62
    probabilities = RaWaClassifier(gamma=2.0).fit(X, y).predict_proba(X)
    assert probabilities.max(axis=1).mean() < 0.65


@pytest.mark.parametrize("shape", [(5, 4), (5, 3), (2, 6), (2, 10)])
def test_chance_duplicates_are_natural(shape):
    X, y = make_answers(750, *shape)
    assert are_duplicates_natural(X, y, number_distinct_rows(X))


def test_counts_are_equivalent_to_repeated_rows():
    X, y = make_answers(250)
    numbers = number_distinct_rows(X)
    assert are_duplicates_natural(X, y, numbers)
    assert not are_duplicates_natural(X, y, numbers, np.full(250, 3.0))


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_find_near_copies_pairs_rounded_rows(rounding):
    X = NOISE * np.geomspace(1, 1000, 10)
    X[::7, 3] = np.nan
    numbers = find_near_copies(np.r_[X, ROUNDINGS[rounding](X)])
    np.testing.assert_array_equal(numbers[:100], numbers[100:])
    assert len(set(numbers)) == 100


@pytest.mark.parametrize("shape", [(2, 3), (3000, 1), (3000, 2), (300, 50), (30_000, 3)])
def test_find_near_copies_ignores_independent_rows(shape):
    X = np.random.default_rng(0).lognormal(size=shape)
    assert find_near_copies(X) is None
    assert find_near_copies(X.round(1)) is None


def test_find_near_copies_screens_large_table():
    X = np.random.default_rng(0).normal(size=(25_000, 4))
    numbers = find_near_copies(np.r_[X, X[:1000].astype(np.float32)])
    np.testing.assert_array_equal(numbers[:1000], numbers[-1000:])


def test_near_copies_merge_given_groups():
    X, groups = np.r_[NOISE, NOISE.astype(np.float32)], np.arange(200) // 2
    data = group_related_rows(Dataset(X, np.tile(LABELS, 2), groups=groups))
    assert data.groups.tolist() == groups[:100].tolist() * 2
    assert get_fold_kind(data) == "grouped"


def test_near_copies_do_not_merge_published_partitions():
    X, groups = np.r_[NOISE, NOISE.astype(np.float32)], np.arange(200) // 41
    data = group_related_rows(Dataset(X, np.tile(LABELS, 2), groups=groups))
    assert data.groups.tolist() == groups.tolist()
    assert "nearly equal" in data.warnings[0]


def make_table(kind):
    """Return a table of noise in which each sample has two rows."""
    if kind == "replicates":
        second = NOISE + np.random.default_rng(1).normal(0, 0.1, NOISE.shape)
    else:
        second = NOISE.astype(np.float32) if kind == "near copies" else NOISE
    table = pl.DataFrame(np.r_[NOISE, second]).with_columns(label=np.tile(LABELS, 2))
    if kind == "replicates":
        table.insert_column(0, pl.Series("patient_id", [f"P{i % 100}" for i in range(200)]))
    return table.head(100) if kind == "independent" else table


@pytest.mark.parametrize(
    ("kind", "fold_kind"),
    [
        ("replicates", "grouped"),
        ("near copies", "grouped by copies"),
        ("exact copies", "grouped by copies"),
        ("independent", "random"),
    ],
)
def test_evaluate_scores_noise_at_chance(kind, fold_kind, tmp_path, capsys):
    make_table(kind).write_csv(path := tmp_path / "noise.csv")
    assert main(["evaluate", str(path), "--no-search", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["accuracy"] < 0.62
    assert result["fold_kind"] == fold_kind
    assert ("folds are random" in result["method"]) == (fold_kind != "grouped")


@pytest.mark.parametrize("kind", ["replicates", "near copies"])
def test_fit_scores_noise_at_chance(kind):
    lines = []
    fit_pipeline(make_table(kind), label="label", standardize=False, report=lines.append)
    assert float(re.search(r"Cross-validated accuracy: ([\d.]+)%", " ".join(lines))[1]) < 68


def test_evaluate_rejects_row_number_that_separates_classes(tmp_path, capsys):
    numbers = np.arange(100) + np.where(LABELS == "a", 1000, 2000)
    pl.DataFrame(NOISE).with_columns(pid=numbers, label=LABELS).write_csv(tmp_path / "noise.csv")
    assert main(["evaluate", str(tmp_path / "noise.csv"), "--no-search"]) == 1
    assert "'pid'" in capsys.readouterr().err
