"""The error tolerance, against the literal formula."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from rawa_accel._core.inference.model import DeviceModel
from tests import reference
from tests.samples import make_blobs

# Generated problems can trigger these warnings, which their own tests cover.
pytestmark = pytest.mark.filterwarnings(
    "ignore:gamma=.* is too large for X", "ignore:No row could be held out"
)

WORKED_X = np.array([[0, 0], [1, 0], [0, 2], [3, 1], [3, 1]])
WORKED_Y = np.array(list("aabcb"))
WORKED_QUERIES = np.array([[0.5, 0.5], [2, 1.5]])
WORKED = [
    ({}, [[0.79576760, 0.18211937, 0.00441388], [0.11705731, 0.36409627, 0.24849681]]),
    (
        {"gamma": 0.5, "laziness": 0.75, "steps": 3, "regularization": 1e-4},
        [[0.88729511, 0.23052659, 0.01258018], [0.12430009, 0.35842955, 0.25576712]],
    ),
    (
        {"gamma": 0.5, "laziness": 0, "regularization": 0},
        [[0.86401518, 0.25126416, 0.01850302], [0.13130913, 0.35245561, 0.25542633]],
    ),
    (
        {"kernel": "exponential"},
        [[0.63676292, 0.17429866, 0.02688183], [0.16958658, 0.32120850, 0.18724593]],
    ),
]


@pytest.mark.parametrize(("parameters", "expected"), WORKED)
def test_worked_values(target, parameters, expected):
    model = target.make_classifier(**parameters).fit(WORKED_X, WORKED_Y)
    assert_allclose(model.decision_function(WORKED_QUERIES), expected, rtol=0, atol=1e-8)
    literal, _ = reference.compute_scores(model, WORKED_X, WORKED_Y, WORKED_QUERIES)
    assert_allclose(literal, expected, rtol=0, atol=1e-8)


@st.composite
def problems(draw, sizes, widths, classes, least_regularization):
    """Data of any scale, offset and tails, with repeats and near-repeats, and parameters."""
    size, n_features, n_classes = draw(sizes), draw(widths), draw(classes)
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    X, _, Q = make_blobs(size, n_features, n_classes, rng.integers(2**16), n_queries=24)
    y = np.arange(size) % n_classes
    if draw(st.booleans()):
        y[n_classes:] = np.digitize(X[n_classes:, 0], np.linspace(-1, 1, n_classes - 1))
    if draw(st.integers(0, 3)) == 3:  # Several labels a row.
        y = (y[:, None] == np.arange(n_classes)) | (X[:, :1] > rng.normal(1, 1, n_classes))
        y[:2, :2] = np.eye(2)
    if draw(st.booleans()):
        X *= np.exp(rng.normal(size=(size, 1)) * 0.7)
    repeats = int(size * draw(st.sampled_from([0, 0, 0.1, 0.4])))
    jitter = draw(st.sampled_from([0, 1e-8, 1e-3]))
    X[size - repeats :] = X[:repeats] + jitter * rng.normal(size=(repeats, n_features))
    Q = np.concatenate([Q, X[rng.integers(size, size=8)], Q[:4] * 4, Q[:4] * 300])
    scale, offset = 10.0 ** draw(st.integers(-6, 6)), draw(st.sampled_from([0, 0, 1e4]))
    X, Q = (X + offset) * scale, (Q + offset) * scale
    kernel = draw(st.sampled_from(["rbf", "exponential"]))
    factor = draw(st.sampled_from([1, 1, 1, 1e-6, 0.05, 4, 30, 1e4, 1e12]))
    parameters = {
        "kernel": kernel,
        "gamma": "scale" if factor == 1 else factor * reference.compute_scale_gamma(X, kernel),
        "laziness": draw(st.sampled_from([0.95, 0, 0.05, 0.5, 1])),
        "steps": draw(st.sampled_from([1, 0, 2, 7, 30])),
        "regularization": draw(st.sampled_from([0.3, 0.3, 0.03, 100, 1e-3, least_regularization])),
    }
    return X, y, Q, parameters


def make_small_problems(target, least_regularization):
    if target.name == "numpy":
        shapes = st.integers(7, 260), st.integers(1, 40), st.integers(2, 7)
        return problems(*shapes, least_regularization), 120
    # Each new shape is compiled anew.
    sizes = st.sampled_from([7, 60]) if target.name == "jax" else st.integers(7, 60)
    return problems(sizes, st.just(4), st.just(3), least_regularization), 25


@pytest.mark.parametrize(
    ("precision", "least_regularization", "tolerance"),
    [("auto", 1e-6, 1e-3), ("float64", 1e-4, 1e-7)],
)
def test_small_problems(target, precision, least_regularization, tolerance):
    strategy, count = make_small_problems(target, least_regularization)
    solvers = ["auto", "cholesky", "eigh"] + ["cg"] * (precision == "auto")

    @settings(max_examples=count)
    @given(strategy, st.sampled_from(solvers))
    def check(problem, solver):
        X, y, Q, parameters = problem
        model = target.make_classifier(**parameters, precision=precision, solver=solver).fit(X, y)
        reference.assert_within_tolerance(model, X, y, Q, tolerance)

    check()


@pytest.mark.slow
def test_problems_large_enough_for_float32(target):
    is_numpy = target.name == "numpy"
    shapes = st.just(1100), st.just(4), st.just(3)
    if is_numpy:
        shapes = st.integers(1100, 1400), st.sampled_from([1, 3, 17, 90]), st.integers(2, 11)

    @settings(max_examples=25 if is_numpy else 5)
    @given(problems(*shapes, 1e-6), st.sampled_from(["auto", "cg"]))
    def check(problem, solver):
        X, y, Q, parameters = problem
        model = target.make_classifier(**parameters, solver=solver).fit(X, y)
        reference.assert_within_tolerance(model, X, y, Q)

    check()


@pytest.mark.parametrize("kernel", ["rbf", "exponential"])
def test_float32_is_used_only_where_it_is_accurate(target, kernel):
    X, y, Q = make_blobs(1200)
    usual = target.make_classifier(kernel=kernel).fit(X, y)
    assert (
        DeviceModel(target.backend, usual._predictor.model).scorer.regions[0].mode.dtype
        == target.backend.xp.float32
    )
    reference.assert_within_tolerance(usual, X, y, np.concatenate([Q, X[:20], 50 * Q[:4]]))
    strained = target.make_classifier(kernel=kernel, gamma=1e-3, regularization=1e-6).fit(X, y)
    copy = DeviceModel(target.backend, strained._predictor.model)
    assert copy.scorer.regions[0].mode.dtype == target.backend.xp.float64
    reference.assert_within_tolerance(strained, X, y, Q)


def test_row_scores_the_same_in_any_batch(target):
    X, y, Q = make_blobs(1200)
    model = target.make_classifier().fit(X, y)
    together = model.decision_function(np.concatenate([Q, [[1e6, 0, 0, 0]]]))
    alone = np.concatenate([model.decision_function(row[None]) for row in Q[:5]])
    assert_allclose(together[:5], alone, rtol=0, atol=2e-5)


@pytest.mark.parametrize("kind", ["definite", "singular", "indefinite"])
def test_precomputed(target, kind):
    X, y, Q = make_blobs()
    similarity, regularization, solver = {
        "definite": (lambda A: reference.compute_kernel(A, X, 0.2), 0.3, "cholesky"),
        "singular": (lambda A: A @ X.T + 50, 0, "eigh"),
        "indefinite": (lambda A: np.tanh(A @ X.T) + 1.5, 0.3, "eigh"),
    }[kind]
    K = similarity(X)
    K.flags.writeable = False
    model = target.make_classifier(kernel="precomputed", steps=3, regularization=regularization)
    C = reference.compute_coefficients(K, reference.encode_one_hot(y), 0.95, 3, regularization)
    assert_allclose(model.fit(K, y).decision_function(similarity(Q)), similarity(Q) @ C, atol=1e-7)
    assert model.solver_ == solver


def test_precomputed_ridge_that_cancels_an_eigenvalue(target):
    K, y = np.array([[1.0, 2, 0], [2, 1, 0], [0, 0, 1]]), [0, 1, 2]
    model = target.make_classifier(kernel="precomputed", steps=0, regularization=1 + 2e-16).fit(
        K, y
    )
    assert_allclose(model.decision_function(K), K @ np.linalg.pinv(K + np.eye(3)), atol=1e-12)
