"""Which points of the default grid are scored, and how often that synchronises a GPU."""

import numpy as np
import pytest

from rawa_accel import RaWaClassifier, RaWaClassifierCV
from rawa_accel._backends import open_backend
from rawa_accel._search import strategy
from tests.backends.cupy.mock import install_mock
from tests.samples import make_blobs


def get_scored_pairs(search):
    return {(p["kernel"], p["gamma"], p["regularization"]) for p in search.cv_results_["params"]}


def make_distance_scorer(get_expected):
    return lambda model, X, y: -np.mean((model.decision_function(X) - get_expected(X, y)) ** 2)


def test_local_search_reaches_outer_gamma():
    X = np.random.default_rng(0).normal(size=(600, 3))
    y, linear = X[:, 0] > 0, make_distance_scorer(lambda X, y: 0.8 * X[:, 0])
    search = RaWaClassifierCV(kernel="rbf", steps=0, scoring=linear).fit(X, y)
    assert search.best_params_["gamma"] < RaWaClassifier().fit(X, y).gamma_ / 9


def test_local_search_reaches_outer_regularization():
    X, y, _ = make_blobs(100)
    X, y = np.repeat(X[:20], 5, axis=0) + 1e-6 * X, np.repeat(y[:20], 5) > 0
    search = RaWaClassifierCV(scoring=make_distance_scorer(lambda X, y: 2 * y - 1)).fit(X, y)
    assert search.best_params_["regularization"] == 1e-4


def test_trailing_kernel_is_searched_along_gamma():
    X, y, _ = make_blobs()
    search = RaWaClassifierCV(steps=0, scoring=make_distance_scorer(lambda X, y: np.eye(3)[y])).fit(
        X, y
    )
    assert search.best_params_["kernel"] == "exponential"
    first_gammas = 3
    assert (
        len({gamma for name, gamma, _ in get_scored_pairs(search) if name == "rbf"}) > first_gammas
    )


def test_tied_scores_stay_in_the_core_of_the_grid():
    X, y, _ = make_blobs()
    X += 30 * y[:, None]
    search = RaWaClassifierCV(kernel="rbf").fit(X, y)
    assert search.best_score_ == 1
    assert search.best_params_["regularization"] == 0.03
    assert len(get_scored_pairs(search)) < 20


def test_all_given_values_are_scored():
    X, y, _ = make_blobs()
    given = [1e-3, 0.01, 0.1, 1, 10, 100]
    for name in ("gamma", "regularization"):
        search = RaWaClassifierCV(**{name: given}, kernel="rbf", cv=2).fit(X, y)
        assert set(search.cv_results_[f"param_{name}"]) == set(given)


def test_many_classes_score_walks_only_at_the_best_pair(monkeypatch):
    monkeypatch.setattr(strategy, "_MAX_CLASSES_FOR_ALL_WALKS", 2)
    X, y, _ = make_blobs()
    scoring = make_distance_scorer(lambda X, y: np.eye(3)[y])
    table = RaWaClassifierCV(scoring=scoring).fit(X, y).cv_results_
    walked = table["param_steps"] > 0
    assert walked.sum() == 9
    is_same = np.all(
        [
            table[f"param_{k}"] == table[f"param_{k}"][walked][0]
            for k in ("gamma", "regularization")
        ],
        axis=0,
    )
    means = table["mean_test_score"]
    assert means[is_same & ~walked].max() == pytest.approx(means[~walked].max(), rel=0.02)


def test_a_default_search_of_5000_rows_waits_for_a_gpu_400_times_at_most(monkeypatch):
    # Rows, rounds and tiles are a tenth of their size. The count depends on their ratios.
    for name in ("MAX_SINGLE_ROUND_ROWS", "FIRST_ROUND_ROWS", "LAST_ROUND_ROWS"):
        monkeypatch.setattr(strategy, name, getattr(strategy, name) // 10)
    X, y, _ = make_blobs(500)
    with install_mock() as machine:
        engine = open_backend("cupy")
        side = engine.get_tile_size(5000) // 10
        monkeypatch.setattr(type(engine), "get_tile_size", lambda *_: side)
        with machine.measure_usage() as usage:
            search = RaWaClassifierCV(backend="cupy").fit(X, y)
    assert set(search.cv_results_["n_resources"]) == {150, 360}
    assert usage.waits.total() <= 400


def test_many_small_classes_are_sampled_whole(monkeypatch):
    for name, size in {"MAX_SINGLE_ROUND": 200, "FIRST_ROUND": 100, "LAST_ROUND": 200}.items():
        monkeypatch.setattr(strategy, f"{name}_ROWS", size)
    X, y, _ = make_blobs(1000, n_features=40, n_classes=200, n_queries=0)
    class_counts = set()

    def score(model, X, y):
        class_counts.add(len(model.classes_))
        return np.mean(model.predict(X) == y)

    search = RaWaClassifierCV(scoring=score, steps=0).fit(X, y)
    assert class_counts == {20, 40}
    assert search.best_score_ > 0.95
    assert len(search.classes_) == 200
