"""`RaWaClassifierCV` as an estimator: folds, the default grid, ranks, files and bad input."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics import get_scorer
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    cross_val_predict,
    cross_val_score,
)
from sklearn.utils.estimator_checks import parametrize_with_checks

from rawa_accel import RaWaClassifier, RaWaClassifierCV, load
from rawa_accel._backends.base import Backend
from rawa_accel._core.data import TrainingSet
from rawa_accel._estimators.labels import make_targets
from rawa_accel._search import strategy
from rawa_accel._search.evaluator import PairResult
from rawa_accel._search.folds import make_cv_splits
from rawa_accel._search.grid import make_grid
from rawa_accel._search.scoring import VECTORIZED_METRICS
from rawa_accel._search.strategy import ScoreTable
from rawa_accel._utils.memory import InsufficientMemoryError
from tests import reference
from tests.samples import make_blobs

SMALL_GRID = {"gamma": [0.1, 1.0], "laziness": 0.5, "steps": [0, 2], "regularization": 0.3}


def make_search(**changes):
    return RaWaClassifierCV(**SMALL_GRID | {"kernel": "rbf"} | changes)


def get_mean_scores(search):
    return search.cv_results_["mean_test_score"]


def assert_consistent(search):
    table, best = search.cv_results_, search.best_index_
    assert table["rank_test_score"][best] == 1
    assert table["params"][best] == search.best_params_
    assert table["mean_test_score"][best] == search.best_score_
    assert search.best_params_.items() <= search.best_estimator_.get_params().items()


@parametrize_with_checks([RaWaClassifierCV(kernel="exponential", regularization=0.1, cv=2)])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_predictions_match_the_refit():
    X, y, Q = make_blobs()
    frame, queries = (pd.DataFrame(each, columns=list("abcd")) for each in (X, Q))
    labels = pd.Series(np.array(["x", "y", "z"])[y], index=np.arange(60)[::-1])
    search = make_search(class_weight="balanced", reweight=True, random_state=3).fit(frame, labels)
    model = RaWaClassifier(
        **search.best_params_, class_weight="balanced", reweight=True, random_state=3
    ).fit(frame, labels)
    assert search.feature_names_in_.tolist() == list("abcd")
    for method in ("predict", "predict_proba", "decision_function"):
        expected = getattr(model, method)(queries)
        assert_array_equal(getattr(search, method)(queries), expected)
        assert_array_equal(next(search.predict_batches([queries], method)), expected)
    assert search.set_params(backend="numpy").best_estimator_.backend == "numpy"


def test_device_input_stays_on_its_backend(target):
    X, y, Q = make_blobs()
    on_numpy = make_search(steps=3, cv=KFold(6)).fit(X, y)
    search = clone(on_numpy).fit(target.asarray(X), target.asarray(y))
    expected = target.name if target.backend.is_selected_by_input else "numpy"
    assert search.backend_ == search.best_estimator_.backend_ == expected
    assert_allclose(get_mean_scores(search), get_mean_scores(on_numpy))
    assert_array_equal(search.predict(Q), on_numpy.predict(Q))


@pytest.mark.parametrize("groups", [None, np.arange(60) // 3])
def test_integer_cv_gives_shuffled_stratified_folds(groups):
    X, y, _ = make_blobs()
    data = TrainingSet(X, make_targets(y, len(y), groups=groups))
    splits = make_cv_splits(4, data, groups, 7)
    assert_array_equal(np.sort(np.concatenate([test for _, test in splits])), np.arange(60))
    for train, test in splits:
        assert_array_equal(np.sort(np.r_[train, test]), np.arange(60))
        assert_allclose(np.bincount(y[test]), 5, atol=0 if groups is None else 1)
    assert set(splits[0][1]) != set(make_cv_splits(4, data, groups, 8)[0][1])
    search = make_search(cv=4, random_state=7).fit(X, y, groups=groups)
    assert_array_equal(get_mean_scores(search), get_mean_scores(make_search(cv=splits).fit(X, y)))


@pytest.mark.parametrize("cv", [5, GroupKFold(3)])
def test_groups_keep_copies_from_leaking(cv):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(40), 3)
    X, y = rng.normal(size=(40, 8))[groups], rng.integers(4, size=40)[groups]
    X = X + 1e-6 * np.arange(len(X))[:, None]  # Exact copies would stay together unasked.
    assert make_search().fit(X, y).best_score_ > 0.9
    assert make_search(cv=cv).fit(X, y, groups=groups).best_score_ < 0.5


def test_groups_are_never_ignored():
    X, y, _ = make_blobs()
    with pytest.raises(ValueError, match="one group on both sides"):
        make_search(cv=KFold(5)).fit(X, y, groups=np.arange(60) % 6)
    assert make_search(cv=KFold(5)).fit(X, y, groups=np.arange(60) // 6).n_splits_ == 5


@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy", "f1_macro", "neg_log_loss"])
@pytest.mark.parametrize("y", [[0] * 9 + [1, 1, 2], [0] * 11 + [1], [0, 0, 1, 1, 2, 3]])
def test_classes_with_fewer_rows_than_folds(y, metric):
    X = make_blobs(len(y))[0]
    search = make_search(scoring=metric, reweight=True, class_weight="balanced").fit(X, y)
    assert np.isfinite(get_mean_scores(search)).all()
    assert search.classes_.tolist() == sorted(set(y))


def test_a_fold_without_weight_is_left_out_of_the_mean():
    X, y, _ = make_blobs()
    search = make_search(cv=KFold(3)).fit(X, y, np.arange(60) >= 20)
    assert np.isnan(search.cv_results_["split0_test_score"]).all()
    assert_allclose(
        get_mean_scores(search), get_mean_scores(make_search(cv=KFold(2)).fit(X[20:], y[20:]))
    )


@pytest.mark.filterwarnings("ignore::UserWarning:sklearn.metrics")
@pytest.mark.parametrize("name", VECTORIZED_METRICS)
def test_vectorized_metrics_match_scikit_learn(name):
    X, y, _ = make_blobs(n_classes=6)
    weights = np.random.default_rng(0).choice([0, 1, 2.5], 60)

    def through_scikit_learn(model, X, y, sample_weight):
        return get_scorer(name)(model, X, y, sample_weight=sample_weight)

    ours, theirs = (make_search(scoring=each, cv=KFold(4)) for each in (name, through_scikit_learn))
    assert_allclose(
        get_mean_scores(ours.fit(X, y, weights)),
        get_mean_scores(theirs.fit(X, y, weights)),
        atol=1e-12,
    )


def test_the_default_grid_follows_the_scale_of_rows_and_weights():
    X, y, Q = make_blobs()
    search = RaWaClassifierCV().fit(X, y)
    assert set(search.cv_results_["param_kernel"]) == {"rbf", "exponential"}
    assert search.cv_results_["param_steps"].min() == 0
    gammas = search.cv_results_["param_gamma"][search.cv_results_["param_kernel"] == "rbf"]
    assert np.isclose(gammas, RaWaClassifier().fit(X, y).gamma_).any()
    scaled = RaWaClassifierCV().fit(X * 1e3 + 1e4, y, np.full(60, 0.01))
    assert_allclose(get_mean_scores(scaled), get_mean_scores(search))
    assert_allclose(scaled.decision_function(Q * 1e3 + 1e4), search.decision_function(Q))
    assert_consistent(search)


def test_ties_go_to_the_least_held_out_squared_error():
    X, y, _ = make_blobs()
    X += 30 * y[:, None]
    grid = {"gamma": [0.1, 0.01, 1.0], "regularization": [0.1, 1, 0.3], "cv": KFold(5)}
    search = make_search(**grid).fit(X, y)
    assert np.all(get_mean_scores(search) == 1)

    def score(model, X, y):
        return -np.sum((model.decision_function(X) - np.eye(3)[y]) ** 2)

    assert search.best_params_ == make_search(**grid, scoring=score).fit(X, y).best_params_
    assert_consistent(search)


def summarize(fold_scores, n_rows, squared_errors, is_explicit=False):
    """Return the result of a search whose points differ only in λ."""
    X, y, _ = make_blobs()
    axes = {"kernel": ["rbf"], "gamma": [1.0], "laziness": [0.5], "steps": [0]}
    axes["regularization"] = list(range(1, len(n_rows) + 1))
    grid = make_grid(axes, TrainingSet(X, make_targets(y, len(y))), np.arange(len(y)))
    table = ScoreTable(replace(grid, is_explicit=is_explicit), fold_scores.shape[1])
    for i, scores in enumerate(fold_scores):
        result = PairResult(0, i, scores[None], np.array([squared_errors[i]]), None)
        table.add(result, np.array([0]), np.arange(len(scores)), n_rows[i])
    return table.summarize()


@pytest.mark.parametrize(
    ("is_explicit", "ranks", "best"),
    [(False, [4, 1, 1, 3, 5, 6], 2), (True, [4, 1, 2, 3, 5, 6], 1)],
)
def test_near_ties_share_the_first_rank_and_later_rounds_come_first(is_explicit, ranks, best):
    scores = np.array([0.7, 0.8, 0.799, 0.79, 0.9, np.nan])[:, None] + [-0.1, 0.1]
    scores[2] += [0.002, -0.002]  # Only this point's difference from the best is uncertain.
    result = summarize(scores, [9, 9, 9, 9, 3, 9], [0, 2, 1, 0, 0, 0], is_explicit)
    assert result.table["rank_test_score"].tolist() == ranks
    assert result.best_index == best


def test_one_lucky_row_does_not_beat_the_squared_error():
    scores = np.zeros((3, 5))
    scores[0, 2] = 0.01
    assert summarize(scores, [9, 9, 9], [3, 1, 2]).best_index == 1


def test_equal_squared_errors_go_to_the_smoothest_model():
    assert summarize(np.ones((3, 5)), [9, 9, 9], [1, 1, 1]).best_params["regularization"] == 3


def test_best_counts_are_the_held_out_totals():
    X, y, _ = make_blobs()
    result = make_search(cv=KFold(3))._run_search(X, y, None, None)
    predicted = cross_val_predict(RaWaClassifier(**result.best_params), X, y, cv=KFold(3))
    expected = [np.bincount(each, minlength=3) for each in (y[predicted == y], y, predicted)]
    assert_array_equal(result.best_counts, expected)


def test_many_rows_are_searched_by_halving(monkeypatch):
    for name, size in {"MAX_SINGLE_ROUND": 100, "FIRST_ROUND": 60, "LAST_ROUND": 120}.items():
        monkeypatch.setattr(strategy, f"{name}_ROWS", size)
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(60), 4)
    X, y = rng.normal(size=(60, 8))[groups], rng.integers(4, size=60)[groups]
    search = RaWaClassifierCV().fit(X, y, groups=groups)
    sizes = search.cv_results_["n_resources"]
    assert set(sizes) == {60, 120}
    assert np.sum(sizes == 120) / 12 in (strategy.N_FINALISTS, strategy.N_FINALISTS + 1)
    assert sizes[search.best_index_] == 120
    assert search.best_score_ < 0.55
    assert len(search.best_estimator_.centres_) == 60
    assert_consistent(search)
    assert set(make_search().fit(X, y).cv_results_["n_resources"]) == {240}


def test_precomputed_kernel_without_a_walk_selects_zero_steps():
    X, y, _ = make_blobs()
    X -= X.mean(axis=0)
    search = RaWaClassifierCV(kernel="precomputed").fit(X @ X.T, y)
    assert_array_equal(np.isnan(get_mean_scores(search)), search.cv_results_["param_steps"] > 0)
    assert search.best_params_["steps"] == 0
    with pytest.raises(ValueError, match="leaves only steps=0"):
        RaWaClassifierCV(kernel="precomputed", steps=1).fit(X @ X.T, y)


def test_a_precomputed_search_nests():
    X, y, _ = make_blobs()
    K, inner = reference.compute_kernel(X, X, 0.3), KFold(3)
    on_kernel = cross_val_score(make_search(kernel=["precomputed"], cv=inner), K, y, cv=2)
    assert_array_equal(on_kernel, cross_val_score(make_search(gamma=0.3, cv=inner), X, y, cv=2))


@pytest.mark.parametrize("cv", [3, KFold(3)])
def test_pickle_and_file(tmp_path, cv):
    X, y, Q = make_blobs()
    search = make_search(gamma=["scale", np.float64(1)], steps=range(2), cv=cv).fit(X, y)
    search.save(tmp_path / "model.rawa")
    loaded = load(tmp_path / "model.rawa")
    for copy in (loaded, pickle.loads(pickle.dumps(search))):
        assert_array_equal(copy.predict_proba(Q), search.predict_proba(Q))
        assert (copy.best_params_, copy.best_score_) == (search.best_params_, search.best_score_)
        assert pd.DataFrame(copy.cv_results_).equals(pd.DataFrame(search.cv_results_))
    if cv == 3:
        assert_array_equal(get_mean_scores(clone(loaded).fit(X, y)), get_mean_scores(search))
    else:
        with pytest.raises(ValueError, match="KFold, not saved"):
            clone(loaded).fit(X, y)


def test_grid_too_large_for_memory_is_refused(monkeypatch):
    monkeypatch.setattr(Backend, "get_free_bytes", lambda self: 10**9)
    with pytest.raises(InsufficientMemoryError, match=r"search on 50,000 rows needs [\d,]+ bytes"):
        make_search(backend="numpy").fit(*make_blobs(50_000)[:2])


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({"gamma": []}, {}, "gamma is empty"),
        ({"gamma": [1, -1]}, {}, "gamma must be"),
        ({"gamma": 1e300}, {}, "overflows"),
        ({"laziness": [2]}, {}, "laziness must be"),
        ({"steps": [1.5]}, {}, "steps must be"),
        ({"regularization": [np.nan]}, {}, "regularization must be"),
        ({"kernel": ["rbf", "precomputed"]}, {}, "cannot be searched together"),
        ({"kernel": "precomputed"}, {}, "must be square"),
        ({"cv": 1}, {}, "cv must be an integer of at least 2"),
        ({"cv": 2.5}, {}, "cv must be an integer, a splitter"),
        ({"cv": []}, {}, "no split"),
        ({"cv": [([0, 1], [60])]}, {}, "do not fit the 60 rows"),
        ({"scoring": "acuracy"}, {}, "acuracy"),
        ({"scoring": ["accuracy"]}, {}, "one scorer"),
        ({"scoring": lambda model, X, y: 0}, {"sample_weight": 2}, "takes no sample_weight"),
        ({"scoring": lambda model, X, y: model.predict(X + 1)}, {}, "only the rows"),
        ({"precision": "float16"}, {}, "precision must be"),
        ({"backend": "abacus"}, {}, "backend must be"),
        ({}, {"groups": [0, 1]}, "groups has shape"),
        ({}, {"groups": np.zeros(60)}, "two groups"),
        ({}, {"groups": ["a", "b", None] * 20}, "groups has missing"),
        ({}, {"groups": [0, 1, np.nan] * 20}, "groups has missing"),
        ({}, {"y": np.arange(60)}, "a class with two rows"),
    ],
)
def test_invalid_input_raises_and_keeps_the_previous_fit(parameters, arguments, message):
    X, y, Q = make_blobs()
    search = make_search(cv=2).fit(X, y)
    before = search.predict_proba(Q)
    vars(search).update(parameters)
    with pytest.raises(ValueError, match=message):
        search.fit(**{"X": X, "y": y} | arguments)
    assert_array_equal(search.predict_proba(Q), before)
