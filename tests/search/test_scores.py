"""The search's fold scores are those of refitting `RaWaClassifier` at each point."""

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score, make_scorer
from sklearn.model_selection import (
    GridSearchCV,
    KFold,
    LeaveOneOut,
    PredefinedSplit,
    RepeatedKFold,
    ShuffleSplit,
    TimeSeriesSplit,
)

from rawa_accel import RaWaClassifier, RaWaClassifierCV
from rawa_accel._search import evaluator
from tests import reference
from tests.samples import make_blobs

GRID = {"gamma": [0.3], "laziness": [0.25], "steps": [0, 3], "regularization": [0.1]}
FOLDS = KFold(6)
pytestmark = pytest.mark.filterwarnings("ignore:gamma=.* is too large")


def compute_checksum(model, X, y, sample_weight=None):
    """Return a score that depends on every decision value and every label."""
    F, labels = model.decision_function(X), np.searchsorted(model.classes_, model.predict(X))
    mixed = np.cos(np.arange(F.size)) @ F.ravel() + np.sin(1 + np.arange(len(X))) @ labels
    return mixed / len(X) + (0 if sample_weight is None else np.mean(sample_weight))


def get_fold_scores(search):
    return np.array([search.cv_results_[f"split{i}_test_score"] for i in range(search.n_splits_)])


def compute_refit_scores(search, X, y, weights=None):
    fixed = {name: getattr(search, name) for name in ("reweight", "class_weight")}
    splits = search.cv.split(X, y) if hasattr(search.cv, "split") else search.cv

    def score(point, train, test):
        model = RaWaClassifier(**point, **fixed, precision="float64", backend="numpy")
        fitted, tested = X[train], X[test]
        if point["kernel"] == "precomputed":
            fitted, tested = fitted[:, train], tested[:, train]
        model.fit(fitted, y[train], None if weights is None else weights[train])
        return search.scoring(model, tested, y[test], None if weights is None else weights[test])

    return [[score(point, *split) for point in search.cv_results_["params"]] for split in splits]


def assert_equals_refits(X, y, weights=None, tolerance=1e-8, **changes):
    parameters = GRID | {"kernel": "rbf", "cv": FOLDS, "precision": "float64"} | changes
    search = RaWaClassifierCV(scoring=compute_checksum, **parameters).fit(X, y, weights)
    expected = compute_refit_scores(search, X, y, weights)
    np.testing.assert_allclose(get_fold_scores(search), expected, rtol=0, atol=tolerance)


def make_weighted_duplicates():
    """Return weighted rows, some of weight 0 and some repeated, with the same label or another."""
    X, y, _ = make_blobs()
    X[-12:], y[-8:] = X[:12], y[4:12]
    return X, y, np.random.default_rng(0).choice([0, 0.5, 1, 1, 3], len(y))


def test_results_match_grid_search(target):
    X, y, _ = make_blobs()
    grid = GRID | {"gamma": [0.3, 2.0], "kernel": ["rbf", "exponential"]}
    options = {"cv": FOLDS, "scoring": compute_checksum}
    ours = RaWaClassifierCV(**grid, **options, **target.options, precision="float64").fit(X, y)
    theirs = GridSearchCV(RaWaClassifier(precision="float64"), grid, **options).fit(X, y)
    assert (ours.best_index_, ours.best_params_) == (theirs.best_index_, theirs.best_params_)
    assert ours.best_score_ == pytest.approx(theirs.best_score_, abs=1e-9)
    for name, expected in theirs.cv_results_.items():
        if name.endswith("_score"):
            np.testing.assert_allclose(ours.cv_results_[name], expected, rtol=0, atol=1e-9)
        elif name.startswith("param"):
            assert list(ours.cv_results_[name]) == list(expected)
    np.testing.assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-7)


def test_weights_repeats_and_reweighting(target):
    # Every fold has the same shapes, so that JAX compiles once.
    X, y = make_blobs()[0], np.tile([0, 0, 0, 0, 1, 1, 1, 2, 2, 2], 6)
    X[1::10] = X[::10]
    weights = np.random.default_rng(0).uniform(0.5, 3, 60)
    assert_equals_refits(X, y, weights, reweight=True, **target.options)


def test_no_regularization(target):
    X, y, _ = make_blobs()
    X[1::10], y[1::10] = X[::10], (y[::10] + 1) % 3
    assert_equals_refits(X, y, gamma=1.0, regularization=[0, 1e-4], **target.options)


def test_labels_survive_underflow(target):
    X, y, _ = make_blobs()
    assert_equals_refits(X, y, gamma=[20.0, 1e4], **target.options)


def test_precomputed(target):
    X, y, _ = make_blobs()
    K = reference.compute_kernel(X, X, 0.3)
    assert_equals_refits(K, y, kernel="precomputed", gamma=None, **target.options)


@pytest.mark.parametrize("reweight", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {"gamma": "scale", "kernel": ["rbf", "exponential"]},
        {"class_weight": "balanced"},
        {"class_weight": {0: 3, 1: 0.5}},
        {"gamma": 1.0, "regularization": [0, 0.1]},
        {"gamma": [2.0**-11, 50.0], "regularization": 1e-4},
        {"gamma": 3.0, "laziness": [0, 0.9, 1], "steps": 70},
        {"cv": KFold(2)},
        {"cv": TimeSeriesSplit(4)},
        {"cv": [(np.arange(40), np.r_[50, 45, 50])] * 2},
        {"cv": RepeatedKFold(n_splits=3, n_repeats=3, random_state=0), "steps": 2},
        {"cv": ShuffleSplit(8, train_size=0.7, test_size=0.1, random_state=0), "steps": 2},
        {"cv": [(np.arange(60), np.arange(60))]},
        {"cv": [(np.random.default_rng(0).integers(40, size=50), np.arange(40, 60))]},
    ],
    ids=lambda changes: "-".join(changes),
)
def test_weighted_duplicates_with_shared_and_separate_solves(changes, reweight):
    changes = {"cv": KFold(10)} | changes
    assert_equals_refits(*make_weighted_duplicates(), reweight=reweight, **changes)


def test_leave_one_out_in_several_batches(monkeypatch):
    monkeypatch.setattr(evaluator, "_MAX_BATCH_BYTES", 100_000)
    assert_equals_refits(*make_blobs(24)[:2], cv=LeaveOneOut())


def test_indefinite_precomputed_kernel_with_weights():
    X, y, weights = make_weighted_duplicates()
    K = np.tanh(X @ X.T / 4) + 1
    assert_equals_refits(K, y, weights, kernel="precomputed", gamma=None, reweight=True)


def test_a_tight_fold_far_from_the_rest():
    X, y, _ = make_blobs(100)
    X[:20] = 3 + X[:20] * 1e-3
    assert_equals_refits(X, y, cv=KFold(5), regularization=1e-5, tolerance=1e-7)


def test_shifted_and_scaled_features():
    X, y, _ = make_blobs()
    assert_equals_refits(X * 1e-3 + 1e4, y, gamma=3e5)


@pytest.mark.parametrize("cv", [KFold(6), PredefinedSplit(np.arange(1200) % 4 - 2)])
def test_float32_scores_are_within_tolerance(cv):
    X, y, _ = make_blobs(1200)
    seen = {"auto": [], "float64": []}
    for precision, found in seen.items():

        def record(model, X, y, found=found):
            found.append((model.decision_function(X), model.predict(X)))
            return 0.0

        grid = {"gamma": [0.01, 40.0], "laziness": 0.1, "steps": 30, "regularization": [1e-4, 0.02]}
        search = RaWaClassifierCV(**grid, kernel="rbf", cv=cv, scoring=record, precision=precision)
        search.fit(X, y)
    (F, labels), (exact, exact_labels) = (
        map(np.concatenate, zip(*each, strict=True)) for each in seen.values()
    )
    assert 0 < np.abs(F - exact).max() < 1e-3
    second, first = np.sort(exact, axis=1)[:, -2:].T
    clear = first - second > 2e-3 * np.abs(first)
    assert clear.mean() > 0.5
    np.testing.assert_array_equal(labels[clear], exact_labels[clear])


@pytest.mark.parametrize(
    ("scoring", "n_classes"),
    [
        ("neg_log_loss", 3),
        ("roc_auc_ovr", 3),
        ("roc_auc", 2),
        ("neg_brier_score", 2),
        ("f1", 2),
        (make_scorer(cohen_kappa_score), 3),
    ],
)
def test_scorers_of_labels_decisions_and_probabilities(scoring, n_classes):
    X, y, _ = make_blobs(n_classes=n_classes)
    grid, options = GRID | {"regularization": [0.1, 1.0]}, {"cv": KFold(4), "scoring": scoring}
    ours = RaWaClassifierCV(**grid, **options, kernel="rbf", reweight=True).fit(X, y)
    theirs = GridSearchCV(RaWaClassifier(reweight=True), grid, **options).fit(X, y)
    np.testing.assert_allclose(get_fold_scores(ours), get_fold_scores(theirs), rtol=0, atol=1e-7)


def test_a_class_that_a_fold_lacks_is_never_predicted():
    X, y, _ = make_blobs()
    y = np.where(np.arange(60) < 2, -1, y)
    grid = GRID | {"gamma": [0.3, 5.0], "regularization": [1e-4]}
    ours = RaWaClassifierCV(**grid, kernel="rbf", cv=FOLDS, reweight=True).fit(X, y)
    theirs = GridSearchCV(RaWaClassifier(reweight=True), grid, cv=FOLDS).fit(X, y)
    np.testing.assert_allclose(get_fold_scores(ours), get_fold_scores(theirs), rtol=0, atol=1e-12)
