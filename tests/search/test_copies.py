"""Copies of a row stay in one fold, unless the duplicates are natural."""

import numpy as np
import pytest

from rawa_accel import RaWaClassifierCV
from rawa_accel.evaluation import evaluate
from tests import reference
from tests.samples import make_binary_rows, make_duplicated_noise


def make_copied_noise(kind):
    X, y = make_duplicated_noise(n_features=24)
    if kind == "oversampled":
        return X[(y == 0) | (np.arange(len(y)) < 120)], y[(y == 0) | (np.arange(len(y)) < 120)]
    return {"real": X, "yes/no": X > 0, "rounded": X[:, :5].round()}[kind], y


@pytest.mark.parametrize("kind", ["real", "yes/no", "rounded", "oversampled"])
def test_copies_of_noise_score_as_chance(kind):
    X, y = make_copied_noise(kind)
    assert evaluate(X, y, protocol="defaults").rawa.metrics.balanced_accuracy < 0.6
    assert RaWaClassifierCV(scoring="balanced_accuracy").fit(X, y).best_score_ < 0.68


def test_copies_join_the_groups_that_share_them():
    X, y = make_duplicated_noise()
    groups = np.arange(len(y)) // 2
    assert evaluate(X, y, groups=groups, protocol="defaults").rawa.metrics.accuracy < 0.6


def test_copies_in_a_precomputed_kernel():
    X, y = make_duplicated_noise()
    search = RaWaClassifierCV(kernel="precomputed").fit(reference.compute_kernel(X, X, 0.2), y)
    assert search.best_score_ < 0.68


@pytest.mark.parametrize("protocol", ["defaults", "nested"])
def test_natural_duplicates_are_in_every_fold(protocol):
    assert evaluate(*make_binary_rows(600), protocol=protocol).rawa.metrics.accuracy > 0.87


def test_one_hot_categories_are_natural_duplicates():
    rng = np.random.default_rng(0)
    levels, answers = rng.integers(5, size=(800, 2)), rng.integers(2, size=(5, 5))
    X, y = np.hstack(np.eye(5)[levels.T]), answers[*levels.T]
    assert RaWaClassifierCV().fit(X, y).best_score_ == 1
