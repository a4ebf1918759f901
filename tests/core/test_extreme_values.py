"""Outliers of any size and few distinct rows, with γ as a plain number, in any error state."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import KFold

from rawa_accel import RaWaClassifier, RaWaClassifierCV, kernel_matrix
from rawa_accel.evaluation import evaluate
from tests import reference
from tests.samples import make_blobs

# Generated problems can trigger these warnings, which their own tests cover.
pytestmark = pytest.mark.filterwarnings(
    "ignore:gamma=.* is too large for X", "ignore:No row could be held out"
)


@st.composite
def corrupted_problems(draw, sizes):
    """Rows of unit scale, of which some hold a code or a wild value, and a γ."""
    X, y, Q = make_blobs(draw(sizes), seed=draw(st.integers(0, 99)), n_queries=24)
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    X = X[np.arange(len(X)) % draw(st.sampled_from([len(X), len(X), 2, 5]))]
    rows = np.flatnonzero(rng.random(len(X)) < draw(st.sampled_from([0, 0.05, 0.7])))
    rows = np.union1d(rows, [draw(st.sampled_from([0, 5]))])
    values = draw(st.sampled_from([1, -1])) * 10.0 ** draw(st.integers(3, 30))
    if draw(st.booleans()):
        values = values * rng.normal(size=len(rows))
    X[rows, rng.integers(draw(st.integers(1, 4)), size=len(rows))] = values
    parameters = {
        "kernel": draw(st.sampled_from(["rbf", "exponential"])),
        "gamma": draw(st.sampled_from([1.0, 0.01, 30.0])),
        "regularization": draw(st.sampled_from([0.3, 1e-4])),
    }
    return X.astype(draw(st.sampled_from([float, np.float32]))), y, np.r_[Q, X[:8]], parameters


def assert_scores(model, X, y, Q):
    expected = reference.compute_decisions(reference.compute_scores(model, X, y, Q)[0])
    assert_allclose(model.decision_function(Q), expected, rtol=0, atol=1e-3)


def test_fit_meets_the_tolerance(target):
    is_numpy = target.name == "numpy"

    @settings(max_examples=60 if is_numpy else 8)
    @given(corrupted_problems(st.sampled_from([12, 60, 60, 60, 1100] if is_numpy else [60])))
    def check(problem):
        X, y, Q, parameters = problem
        with np.errstate(all="raise"):
            model = target.make_classifier(**parameters).fit(X, y)
            assert_allclose(model.predict_proba(Q).sum(axis=1), 1)
        assert_scores(model, X, y, Q)

    check()


@settings(max_examples=25)
@given(corrupted_problems(st.just(60)))
def test_search_scores_as_the_reference_does(problem):
    X, y, _, parameters = problem
    folds, seen = list(KFold(6).split(X)), []

    def record(model, X, y):
        seen.append(model.decision_function(X))
        return 0.0

    search = RaWaClassifierCV(**parameters, laziness=0.95, steps=1, cv=folds, scoring=record)
    with np.errstate(all="raise"):
        search.fit(X, y)
    for scores, (train, test) in zip(seen, folds, strict=True):
        expected = reference.compute_scores(
            RaWaClassifier(**parameters), X[train], y[train], X[test]
        )[0]
        assert_allclose(scores, expected, rtol=0, atol=1e-3)


@settings(max_examples=25)
@given(corrupted_problems(st.just(60)))
def test_kernel_matrix_is_exact(problem):
    X, _, Q, parameters = problem
    gamma, name = parameters["gamma"], parameters["kernel"]
    expected = reference.compute_kernel(Q, X, gamma, name)
    assert_allclose(kernel_matrix(Q, X, gamma, kernel=name), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("size", [600, 21_000])
@pytest.mark.parametrize("code", [1e20, -1e30])
def test_missing_value_code_does_not_degrade_a_landmark_fit(size, code):
    X, y, Q = make_blobs(size, n_queries=400)
    clean = RaWaClassifier(gamma=0.2, n_landmarks=200).fit(X, y).predict(Q)
    X[0, 1] = code
    model = RaWaClassifier(gamma=0.2, n_landmarks=200).fit(X, y)
    assert np.mean(model.predict_proba(Q).argmax(axis=1) == clean) > 0.97


def test_missing_value_code_does_not_degrade_the_default_grid():
    X, y, _ = make_blobs(200)
    clean = RaWaClassifierCV().fit(X, y).best_score_
    X[0, 1] = 1e20
    assert RaWaClassifierCV().fit(X, y).best_score_ > clean - 0.03


@pytest.mark.parametrize(
    "options", [{}, {"solver": "cg"}, {"n_landmarks": 50}, {"reweight": True}], ids=str
)
def test_error_state_changes_nothing_and_is_kept(options):
    X, y, Q = make_blobs(1200)
    X[0] += 50
    expected = RaWaClassifier(gamma=20.0, **options).fit(X, y).predict_proba(Q)
    with np.errstate(all="raise"):
        found = RaWaClassifier(gamma=20.0, **options).fit(X, y).predict_proba(Q)
        assert set(np.geterr().values()) == {"raise"}
    assert_array_equal(found, expected)


def test_evaluating_under_a_strict_error_state():
    X, y, _ = make_blobs()
    X[0] += 500
    with np.errstate(all="raise"):
        found = evaluate(X, y, folds=2).rawa.metrics.accuracy
    assert found == evaluate(X, y, folds=2).rawa.metrics.accuracy
