"""Sample and class weights, and complementary halves."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rawa_accel import RaWaClassifier
from rawa_accel._core.duplicates import merge_duplicate_rows
from rawa_accel._core.splits import draw_stratified_sample, make_stratified_splits
from rawa_accel._estimators.labels import make_targets
from tests import reference
from tests.samples import make_blobs


def make_halves(class_indices, seed):
    splits = make_stratified_splits(None, make_targets(class_indices, len(class_indices)), 2, seed)
    return [(each.train_indices, each.test_indices) for each in splits]


@pytest.mark.parametrize(
    "parameters",
    [{}, {"reweight": True, "steps": 4}, {"regularization": 0}, {"class_weight": "balanced"}],
)
def test_integer_weight_equals_repeating_the_row(target, parameters):
    X, y, Q = make_blobs(40)
    weights = np.random.default_rng(0).integers(0, 4, len(y))
    order = np.random.default_rng(1).permutation(weights.sum())
    repeated = np.repeat(X, weights, axis=0)[order], np.repeat(y, weights)[order]
    weighted = target.make_classifier(**parameters).fit(X, y, sample_weight=weights)
    plain = target.make_classifier(**parameters).fit(*repeated)
    assert_allclose(weighted.predict_proba(Q), plain.predict_proba(Q), atol=1e-7)
    if not {"reweight", "class_weight"} & set(parameters):
        reference.assert_within_tolerance(weighted, *repeated, Q, 1e-7)


def test_precomputed_weights(target):
    X, y, Q = make_blobs()
    weights = np.random.default_rng(0).integers(0, 4, len(y))
    given = target.make_classifier(kernel="precomputed").fit(
        reference.compute_kernel(X, X, 0.2), y, weights
    )
    computed = RaWaClassifier(gamma=0.2).fit(X, y, weights)
    scores = given.decision_function(reference.compute_kernel(Q, X, 0.2))
    assert_allclose(scores, computed.decision_function(Q), atol=1e-10)


def test_class_weights_multiply_into_sample_weights():
    X, y, Q = make_blobs()
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    balanced = weights.sum() / 3 / np.bincount(y, weights)
    for class_weight, factors in [({0: 3, 2: 0.5}, np.array([3, 1, 0.5])), ("balanced", balanced)]:
        model = RaWaClassifier(class_weight=class_weight).fit(X, y, weights)
        expected = RaWaClassifier().fit(X, y, weights * factors[y])
        assert_allclose(model.predict_proba(Q), expected.predict_proba(Q), atol=1e-9)


def test_class_weights_find_labels_that_look_like_numbers():
    X, y, Q = make_blobs()
    named = RaWaClassifier(class_weight={"007": 5}).fit(X, np.array(["007", "1e5", "7"])[y])
    numbered = RaWaClassifier(class_weight={0: 5}).fit(X, y)
    assert_array_equal(named.predict_proba(Q), numbered.predict_proba(Q))


def test_reweighting_follows_the_formula(target):
    X, y, Q = make_blobs()
    y[0] = 3  # A class of one row trains in both halves, and is not scored.
    index, _ = merge_duplicate_rows(X, y, np.ones(len(y)))
    X, y = X[index], y[index]
    K, Y = reference.compute_kernel(X, X, 0.3), reference.encode_one_hot(y)
    parts, losses = make_halves(y, seed=5), []
    for trained, scored in parts:
        assert 3 in y[trained]
        assert 3 not in y[scored]
        C = reference.compute_coefficients(K[np.ix_(trained, trained)], Y[:, trained])
        losses.append(((K[np.ix_(scored, trained)] @ C - Y.T[scored]) ** 2).sum(axis=1).mean())
    Y[:, parts[0][1]] *= 2 * losses[1] / sum(losses)
    Y[:, parts[1][1]] *= 2 * losses[0] / sum(losses)
    model = target.make_classifier(gamma=0.3, reweight=True, random_state=5).fit(X, y)
    expected = reference.compute_kernel(Q, X, 0.3) @ reference.compute_coefficients(K, Y)
    assert_allclose(model.decision_function(Q), expected, atol=1e-9)


def test_halves_split_every_class_evenly():
    class_indices = np.repeat(np.arange(4), [7, 2, 10, 3])
    (_, first), (_, second) = make_halves(class_indices, seed=0)
    assert_array_equal(np.sort(np.concatenate([first, second])), np.arange(len(class_indices)))
    assert np.abs(np.bincount(class_indices[first]) - np.bincount(class_indices[second])).max() == 1


def test_stratified_sample_keeps_rare_classes():
    class_indices = np.repeat([0, 1, 2], [9000, 997, 3])
    assert_allclose(
        np.bincount(class_indices[draw_stratified_sample(class_indices, 100, 0)]),
        [88, 10, 2],
        atol=1,
    )


def test_distinct_rows_tells_apart_rows_with_one_key():
    rows = np.array([[1e20, 1], [1e20, 2], [1e20, 1], [0.0, 0], [-0.0, 0], [1e20, 1]])
    index, pairs = merge_duplicate_rows(rows, np.array([0, 0, 0, 0, 0, 1]), np.ones(6))
    weights = np.bincount(pairs, 2.0 ** np.arange(6))
    assert sorted(weights) == [2, 1 + 4, 8 + 16, 32]
    assert_array_equal(rows[index[np.argsort(weights)], 1], [2, 1, 0, 1])
