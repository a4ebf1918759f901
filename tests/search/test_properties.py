"""Seeded properties: tuning does no harm, and a search does not depend on the order of the rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import get_scorer

from rawa_accel import RaWaClassifier, RaWaClassifierCV
from rawa_accel._search import strategy
from tests import reference

N_ROWS, N_QUERIES = 300, 1500
KINDS = ["plain", "separable", "imbalanced", "outliers", "copies", "discrete", "multi-label"]


def make_problem(kind, seed):
    """Return training rows and labels, and queries and labels from the same distribution."""
    rng = np.random.default_rng(seed)
    n_features, n_outputs = rng.integers(3, 9), 12 if kind == "multi-label" else rng.integers(2, 5)
    X = rng.normal(size=(N_ROWS + N_QUERIES, n_features))
    if kind == "discrete":
        X = np.sign(X)
    signal = np.sin(X @ rng.normal(size=(n_features, n_outputs)) / np.sqrt(n_features) * 1.5)
    noisy = signal + rng.normal(0, 0.3, signal.shape)
    y = noisy.argmax(axis=1)
    if kind == "separable":
        X[:, 0] += 8 * y
    elif kind == "imbalanced":
        y = (noisy[:, 0] > np.quantile(noisy[:, 0], 0.94)).astype(int)
    elif kind == "multi-label":
        y = (noisy > 0.5).astype(int)
    train = np.arange(N_ROWS)
    if kind == "outliers":
        X[:3, 0] = [-9999, 999, 1e20]
    elif kind == "copies":
        train = np.repeat(train, rng.integers(1, 4, N_ROWS))
    return X[train], y[train], X[N_ROWS:], y[N_ROWS:]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS)
def test_tuned_model_is_not_clearly_worse_than_the_default(kind, seed):
    X, y, Q, expected = make_problem(kind, seed)
    tuned, default = RaWaClassifierCV().fit(X, y), RaWaClassifier().fit(X, y)
    score = get_scorer("f1_micro")  # For single labels, this is the accuracy.
    assert score(tuned, Q, expected) > score(default, Q, expected) - 0.03
    if kind == "imbalanced":  # Accuracy barely depends on the model here.
        score = get_scorer("roc_auc")
        assert score(tuned, Q, expected) > score(default, Q, expected) - 0.05


@pytest.mark.parametrize("class_weight", ["balanced", {1: 15}])
def test_tuning_does_not_undo_class_weights(class_weight):
    X, y, Q, expected = make_problem("imbalanced", 0)
    tuned, default = (
        estimator(class_weight=class_weight).fit(X, y)
        for estimator in (RaWaClassifierCV, RaWaClassifier)
    )
    score = get_scorer("balanced_accuracy")
    assert score(tuned, Q, expected) > score(default, Q, expected) - 0.03


@pytest.mark.parametrize(
    "kind",
    ["plain", "copies", "discrete", "multi-label", "weights", "groups", "sampled", "precomputed"],
)
def test_search_does_not_depend_on_row_order(kind, monkeypatch):
    X, y, Q, _ = make_problem(kind, 0)
    X, y, Q, rng = X[:150], y[:150], Q[:50], np.random.default_rng(0)
    arguments, options = {}, {"steps": [0, 1], "laziness": 0.5}
    if kind == "weights":
        arguments["sample_weight"] = rng.choice([0, 0.3, 1, 2], len(y))
    elif kind == "groups":
        arguments["groups"] = rng.integers(40, size=len(y))
    elif kind == "sampled":
        for name, size in {"MAX_SINGLE_ROUND": 100, "FIRST_ROUND": 60, "LAST_ROUND": 120}.items():
            monkeypatch.setattr(strategy, f"{name}_ROWS", size)
    elif kind == "precomputed":
        options["kernel"] = "precomputed"

    def fit(order):
        rows, queries = X[order], Q
        if kind == "precomputed":
            rows, queries = (reference.compute_kernel(each, X[order], 0.2) for each in (rows, Q))
        search = RaWaClassifierCV(**options)
        search.fit(rows, y[order], **{name: each[order] for name, each in arguments.items()})
        return search, search.decision_function(queries)

    (first, expected), (second, scores) = fit(np.arange(len(y))), fit(rng.permutation(len(y)))
    assert second.cv_results_["params"] == first.cv_results_["params"]
    assert_array_equal(second.cv_results_["mean_test_score"], first.cv_results_["mean_test_score"])
    assert second.best_index_ == first.best_index_
    assert_allclose(scores, expected, atol=1e-8)
