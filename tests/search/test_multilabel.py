"""The multi-label search, and folds of label sets and of many groups."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score

from rawa_accel import RaWaClassifier, RaWaClassifierCV, load
from rawa_accel._core.data import TrainingSet
from rawa_accel._estimators.labels import make_targets
from rawa_accel._search import scoring as metrics
from rawa_accel._search.folds import make_cv_splits
from tests.samples import make_multilabel

GRID = {"gamma": [0.1], "laziness": [0.5], "steps": [0, 2], "regularization": [0.1, 1.0]}
SMALL_GRID = {"kernel": "rbf", "gamma": 0.1, "regularization": 0.3, "laziness": 0.5}


def get_mean_scores(search):
    return search.cv_results_["mean_test_score"]


@pytest.mark.parametrize(
    ("scoring", "fixed"),
    [
        ("accuracy", {}),
        ("f1_micro", {"reweight": True}),
        ("roc_auc", {}),
        ("jaccard_macro", {"class_weight": "balanced"}),
    ],
)
def test_an_explicit_grid_scores_as_grid_search_does(scoring, fixed):
    X, y, *_ = make_multilabel(90, 3)
    options = {"cv": KFold(2), "scoring": scoring}
    ours = RaWaClassifierCV(**GRID, kernel="rbf", **options, **fixed).fit(X, y)
    theirs = GridSearchCV(RaWaClassifier(**fixed), GRID, **options).fit(X, y)
    assert_allclose(get_mean_scores(ours), get_mean_scores(theirs), atol=1e-6)


@pytest.mark.filterwarnings("ignore::UserWarning:sklearn.metrics")
@pytest.mark.parametrize(
    "name", sorted(set(metrics.VECTORIZED_METRICS) - set(metrics.SINGLE_LABEL_METRICS))
)
def test_vectorized_metrics_match_scikit_learn(name):
    X, y, *_ = make_multilabel()
    y = np.c_[y, np.arange(60) == 7, np.zeros(60, int)]
    weights = np.random.default_rng(0).choice([0, 1, 2.5], 60)

    def through_scikit_learn(model, X, y, sample_weight):
        return get_scorer(name)(model, X, y, sample_weight=sample_weight)

    ours, theirs = (
        RaWaClassifierCV(**SMALL_GRID, cv=3, scoring=each).fit(X, y, weights)
        for each in (name, through_scikit_learn)
    )
    assert_allclose(get_mean_scores(ours), get_mean_scores(theirs), atol=1e-12)


def test_pooled_calibration_scores_close_to_refits():
    X, y, *_ = make_multilabel(600)
    options = {"cv": KFold(4), "scoring": "f1_micro"}
    search = RaWaClassifierCV(**SMALL_GRID, **options).fit(X, y)
    refits = cross_val_score(RaWaClassifier(**search.best_params_), X, y, **options)
    assert search.best_score_ == pytest.approx(refits.mean(), abs=0.01)


def test_the_default_search_predicts_and_saves_as_its_refit(tmp_path):
    X, y, Q, _ = make_multilabel()
    frame = pd.DataFrame(y, columns=list("abcd"))
    search = RaWaClassifierCV().fit(X, frame)
    search.save(tmp_path / "model.rawa")
    model = RaWaClassifier(**search.best_params_).fit(X, y)
    for each in (search, load(tmp_path / "model.rawa")):
        assert_array_equal(each.predict(Q), model.predict(Q))
        assert_allclose(each.predict_proba(Q), model.predict_proba(Q))
        assert (each.label_names_.tolist(), each.classes_.tolist()) == (list("abcd"), [0, 1, 2, 3])


def test_a_sparse_y_gives_the_same_scores():
    X, y, *_ = make_multilabel()
    search = RaWaClassifierCV(**SMALL_GRID, cv=KFold(2)).fit(X, csr_array(y))
    assert_allclose(
        get_mean_scores(search),
        get_mean_scores(RaWaClassifierCV(**SMALL_GRID, cv=KFold(2)).fit(X, y)),
    )


@pytest.mark.parametrize("name", metrics.SINGLE_LABEL_METRICS)
def test_single_label_scorer_is_refused(name):
    with pytest.raises(ValueError, match=f"{name}' needs single-label targets"):
        RaWaClassifierCV(scoring=name).fit(*make_multilabel()[:2])


def test_rows_whose_label_sets_all_differ_can_be_searched():
    X, y = make_multilabel(4)[0], np.array([[1, 0, 0], [1, 1, 0], [0, 1, 1], [0, 0, 1]])
    assert RaWaClassifierCV(**SMALL_GRID).fit(X, y).n_splits_ == 4


def make_test_folds(X, y, groups, seed=0):
    sample = TrainingSet(X, make_targets(y, len(y), groups=groups))
    return [test for _, test in make_cv_splits(5, sample, groups, seed)]


@pytest.mark.parametrize("kind", ["label sets", "grouped label sets", "grouped classes"])
def test_folds_stratify_labels_and_keep_groups_and_copies_whole(kind):
    X, y, *_ = make_multilabel(3000, 6)
    y[:, -1] = np.arange(3000) % 300 == 150
    X[:20], y[:20] = X[-20:], y[-20:]
    sizes = np.random.default_rng(0).zipf(2, 3000).clip(1, 100)
    groups = None if kind == "label sets" else np.repeat(np.arange(3000), sizes)[:3000]
    if kind == "grouped classes":
        y = np.eye(6, dtype=int)[5 - y[:, ::-1].argmax(axis=1)]
    labels = y.argmax(axis=1) if kind == "grouped classes" else y
    folds = make_test_folds(X, labels, groups)
    assert_array_equal(np.sort(np.concatenate(folds)), np.arange(3000))
    assert np.ptp([len(test) for test in folds]) < 30
    totals = np.array([y[test].sum(axis=0) for test in folds])
    assert_allclose(totals, np.tile(totals.mean(axis=0), (5, 1)), rtol=0.1, atol=1)
    for test in folds:
        assert_array_equal(np.isin(range(20), test), np.isin(range(2980, 3000), test))
        assert groups is None or np.isin(groups, groups[test]).sum() == len(test)
    assert_array_equal(make_test_folds(X, labels, groups)[0], folds[0])
    assert not np.array_equal(make_test_folds(X, labels, groups, seed=1)[0], folds[0])


def make_many_labels(n_rows, seed):
    """Return rows with about a third of 40 labels each, so that no label set repeats."""
    rng, directions = np.random.default_rng(seed), np.random.default_rng(0).normal(size=(6, 40))
    X = rng.normal(size=(n_rows, 6))
    return X, (np.sin(X @ directions / 1.5) + rng.normal(0, 0.5, (n_rows, 40)) > 0.4).astype(int)


def test_default_scoring_is_micro_f1():
    X, y, *_ = make_multilabel()
    default, named = (
        RaWaClassifierCV(**SMALL_GRID, scoring=s).fit(X, y) for s in (None, "f1_micro")
    )
    assert_array_equal(get_mean_scores(default), get_mean_scores(named))
    assert default.score(X, y) == default.best_estimator_.score(X, y)


@pytest.mark.parametrize("scoring", [None, "accuracy"])
def test_distinct_label_sets_are_tuned_even_if_exact_match_is_always_zero(scoring):
    (X, y), (Q, expected) = make_many_labels(250, 1), make_many_labels(400, 2)
    assert len(np.unique(y, axis=0)) == len(y)
    search = RaWaClassifierCV(steps=0, scoring=scoring).fit(X, y)
    assert scoring is None or search.best_score_ == 0
    score = get_scorer("f1_micro")
    assert score(search, Q, expected) > score(RaWaClassifier().fit(X, y), Q, expected) - 0.005
