"""Probabilities, and their calibration."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax
from sklearn.metrics import log_loss
from sklearn.model_selection import PredefinedSplit, StratifiedKFold, cross_val_predict

from rawa_accel import RaWaClassifier, RaWaClassifierCV, load
from rawa_accel._core.calibration import held_out, platt
from rawa_accel._core.calibration import softmax as softmax_module
from rawa_accel._core.calibration.softmax import SoftmaxCalibrator, fit_softmax
from rawa_accel.datasets import load_yeast
from tests.samples import make_binary_rows, make_blobs, make_duplicated_noise, make_multilabel


def apply_formula(calibrator, scores):
    bent = np.log(np.logaddexp(0, calibrator.sharpness * (scores - calibrator.knee)))
    return softmax(calibrator.beta / calibrator.sharpness * bent, axis=1)


def compute_calibration_error(proba, class_indices):
    confidence, is_right = proba.max(axis=1), proba.argmax(axis=1) == class_indices
    bins = np.minimum(confidence * 15, 14).astype(int)
    return np.abs(np.bincount(bins, confidence - is_right)).sum() / len(class_indices)


def test_probabilities_follow_the_formula(target):
    X, y, Q = make_blobs()
    model = target.make_classifier().fit(X, y)
    expected = apply_formula(model._predictor.calibrator, model.decision_function(Q))
    assert_allclose(model.predict_proba(Q), expected, atol=1e-12)


@pytest.mark.parametrize("unit", [1e-5, 1, 30])
def test_fit_recovers_the_calibrator_that_drew_the_labels(unit):
    rng = np.random.default_rng(0)
    scores = rng.normal(0.25, 0.3, (20_000, 4)) * unit
    truth = apply_formula(SoftmaxCalibrator(20 / unit, 12 / unit, 0.05 * unit), scores)
    class_indices = (truth.cumsum(axis=1) < rng.random((len(scores), 1))).sum(axis=1)
    calibrator = fit_softmax(scores, class_indices, np.ones(len(class_indices)), len(class_indices))
    assert np.abs(apply_formula(calibrator, scores) - truth).mean() < 0.004


@pytest.mark.filterwarnings("ignore:The least populated class")
@pytest.mark.slow
def test_accuracy_and_calibration_on_yeast():
    X, y = load_yeast()
    class_indices = np.unique(y, return_inverse=True)[1]
    folds = StratifiedKFold(10, shuffle=True, random_state=0)
    proba = cross_val_predict(RaWaClassifier(), X, y, cv=folds, method="predict_proba")
    assert np.mean(proba.argmax(axis=1) == class_indices) >= 0.595
    assert log_loss(y, proba) <= 1.14
    assert compute_calibration_error(proba, class_indices) < 0.04


@pytest.mark.slow
def test_extrapolation_calibrates_a_steep_learning_curve():
    X = np.random.default_rng(0).random((30_000, 2))
    y = (X * 40).astype(int).sum(axis=1) % 2
    model = RaWaClassifier(gamma=5000).fit(X[:20_000], y[:20_000])
    assert compute_calibration_error(model.predict_proba(X[20_000:]), y[20_000:]) < 0.04


@pytest.mark.parametrize("options", [{}, {"n_landmarks": 150}])
def test_rare_classes_keep_their_share_in_a_sampled_calibration(options):
    X, y, Q = make_blobs(6000, n_queries=6000)
    y[:60] = 3 + np.arange(60) // 3  # Twenty classes of three rows, scattered at random.
    proba = RaWaClassifier(**options).fit(X, y).predict_proba(Q)
    assert 0.003 < proba[:, 3:].sum(axis=1).mean() < 0.02


@pytest.mark.parametrize(
    "options",
    [{}, {"reweight": True}, {"class_weight": "balanced"}, {"kernel": "precomputed"}],
    ids=str,
)
def test_natural_duplicates_give_their_frequencies(options):
    X, y = make_binary_rows(800)
    corners = np.array([*product([0, 1], repeat=3)])
    expected = np.where(corners[:, 0] ^ corners[:, 1], 0.9, 0.1)
    if "kernel" in options:
        X, corners = (np.exp(-np.abs(rows[:, None] - X).sum(axis=2)) for rows in (X, corners))
    model = RaWaClassifier(**options).fit(X, y, groups=np.arange(len(y)) // 4)
    assert_allclose(model.predict_proba(corners)[:, 1], expected, atol=0.07)


def test_equal_repeats_without_noise_give_certainty():
    X = np.tile([*product([0, 1], repeat=4)], (30, 1))
    y = X.sum(axis=1) % 2
    assert RaWaClassifier(gamma=2.0).fit(X, y).predict_proba(X).max(axis=1).min() > 0.97


def test_copies_give_no_confidence():
    X, y = make_duplicated_noise()
    queries = np.random.default_rng(1).normal(size=(500, X.shape[1]))
    assert RaWaClassifier().fit(X, y).predict_proba(queries).max(axis=1).mean() < 0.62


def test_groups_calibrate_for_new_groups():
    X, y = make_duplicated_noise()
    groups = np.unique(X, axis=0, return_inverse=True)[1].ravel()
    rng = np.random.default_rng(1)
    X, queries = X + 1e-3 * rng.normal(size=X.shape), rng.normal(size=(500, X.shape[1]))
    plain, grouped = RaWaClassifier().fit(X, y), RaWaClassifier().fit(X, y, groups=groups)
    assert_array_equal(plain.decision_function(queries), grouped.decision_function(queries))
    assert plain.predict_proba(queries).max(axis=1).mean() > 0.65
    grid = {"gamma": "scale", "laziness": 0.95, "steps": 1, "regularization": 0.3, "kernel": "rbf"}
    tuned = RaWaClassifierCV(**grid).fit(X, y, groups=groups)
    by_folds = RaWaClassifierCV(**grid, cv=PredefinedSplit(groups % 5)).fit(X, y)
    for model in (grouped, tuned, by_folds):
        assert model.predict_proba(queries).max(axis=1).mean() < 0.62


@pytest.mark.parametrize("by_class", [False, True])
def test_class_without_weight_is_never_predicted(target, by_class, tmp_path):
    X, y, Q = make_blobs()
    Q = np.concatenate([Q, 5 * Q, 1e3 * Q])
    model = target.make_classifier(regularization=1e-3, class_weight={0: 0} if by_class else None)
    model.fit(X, y, None if by_class else y != 0).save(tmp_path / "model.rawa")
    for each in (model, load(tmp_path / "model.rawa")):
        assert not each.predict_proba(Q)[:, 0].any()
        assert each.predict(Q).all()


def test_label_is_the_most_probable_class_however_far_the_row(target):
    X, y, Q = make_blobs()
    Q = np.concatenate([Q * 10.0**power for power in range(5)])
    model = target.make_classifier().fit(X, y)
    assert_array_equal(model.predict_proba(Q).argmax(axis=1), model.predict(Q))
    assert_allclose(model.predict_proba(Q[-40:]), 1 / 3)


@pytest.mark.parametrize("kernel", ["rbf", "precomputed"])
def test_later_changes_do_not_reach_the_deferred_calibration(kernel):
    X, y, _ = make_blobs()
    X = X @ X.T + 1e3 if kernel == "precomputed" else X
    weights = np.ones(len(y))
    expected = RaWaClassifier(kernel=kernel).fit(X, y, weights).beta_
    model = RaWaClassifier(kernel=kernel).fit(X, y, weights)
    X[:], y[:], weights[:] = 0, y[0], 7
    assert model.set_params(regularization=9.0, random_state=1).beta_ == expected != 1


def test_only_probabilities_calibrate_and_only_once(monkeypatch):
    calls = []
    monkeypatch.setattr(
        "rawa_accel._core.calibration.held_out.SubsetCalibration.run",
        lambda *_: calls.append(1) or SoftmaxCalibrator(2.0),
    )
    X, y, Q = make_blobs()
    model = RaWaClassifier().fit(X, y)
    model.predict(Q), model.decision_function(Q)
    assert not calls
    model.predict_proba(Q), model.predict_proba(Q)
    assert (calls, model.beta_) == ([1], 2.0)


@pytest.mark.parametrize("variant", ["plain", "copies", "reweight", "multi-label"])
def test_one_row_for_each_class_gives_probabilities_that_follow_the_margin(variant):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(20, 10)), np.arange(20)
    near, between = X + 0.1 * rng.normal(size=X.shape), (X + np.roll(X, 1, axis=0)) / 2
    if variant == "copies":
        X, y = np.tile(X, (3, 1)), np.tile(y, 3)
    model = RaWaClassifier(reweight=variant == "reweight")
    model.fit(X, np.eye(20, dtype=int) if variant == "multi-label" else y)
    with pytest.warns(UserWarning, match="No row could be held out"):
        probabilities = model.predict_proba(near)
    assert_array_equal(probabilities.argmax(axis=1), np.arange(20))
    assert probabilities.max(axis=1).mean() > 0.85
    assert model.predict_proba(between).max(axis=1).mean() < 0.5


def test_binned_softmax_fit_matches_the_exact_fit(monkeypatch):
    rng = np.random.default_rng(0)
    scores, y = rng.normal(0, 0.02, (500, 400)), rng.integers(400, size=500)
    scores[np.arange(500), y] += rng.gamma(3, 0.025, 500)
    binned = fit_softmax(scores, y, np.ones(500), 500)
    monkeypatch.setattr(softmax_module, "_MAX_SCORE_BINS", 400)
    exact = fit_softmax(scores, y, np.ones(500), 500)
    assert_allclose(apply_formula(binned, scores), apply_formula(exact, scores), atol=0.01)


def test_binned_platt_fit_matches_the_exact_fit(monkeypatch):
    rng = np.random.default_rng(0)
    labels = rng.random((1000, 80)) < np.geomspace(0.005, 0.6, 80)
    scores = rng.normal(0, 0.1, labels.shape) + labels * np.linspace(0.1, 1, 80)[::-1]

    def fit_and_predict():
        fitted = platt.fit_platt(scores, labels, np.ones(1000), 1000, labels)
        return expit(scores * fitted.beta + fitted.offsets)

    binned = fit_and_predict()
    monkeypatch.setattr(platt, "_MAX_EXACT_SCORES", scores.size)
    assert_allclose(binned, fit_and_predict(), atol=0.01)


@pytest.mark.parametrize("sizes", ["equal", "long tail"])
def test_many_small_classes_are_calibrated_on_a_sample_of_classes(monkeypatch, sizes):
    monkeypatch.setattr(held_out, "MAX_UNSAMPLED_ROWS", 900)
    rng = np.random.default_rng(0)
    y = np.arange(1500) % 300
    if sizes == "long tail":
        y[600:] = (300 ** rng.random(900)).astype(int)
    centres, expected = 0.6 * rng.normal(size=(300, 96)), rng.choice(y, 1000)
    X, Q = (centres[each] + rng.normal(size=(len(each), 96)) for each in (y, expected))
    probabilities = RaWaClassifier().fit(X, y).predict_proba(Q)
    assert compute_calibration_error(probabilities, expected) < 0.08


def make_imbalanced(n_rows, frequencies, seed):
    rng = np.random.default_rng(seed)
    y = rng.choice(len(frequencies), n_rows, p=frequencies)
    return rng.normal(size=(n_rows, 5)) + 2 * np.eye(5)[y] * (y > 0)[:, None], y


@pytest.mark.parametrize(
    ("frequencies", "options"),
    [
        ([0.97, 0.03], {"class_weight": "balanced"}),
        ([0.9, 0.07, 0.03], {"class_weight": "balanced"}),
        ([0.95, 0.05], {"class_weight": {1: 10}}),
        ([0.97, 0.03], {"class_weight": "balanced", "n_landmarks": 50}),
    ],
)
def test_class_weights_can_be_removed_from_probabilities(
    frequencies, options, monkeypatch, tmp_path
):
    if "n_landmarks" in options:  # Takes the leave-one-out path.
        monkeypatch.setattr(held_out, "MAX_UNSAMPLED_ROWS", 500)
    (X, y), (Q, expected) = (
        make_imbalanced(1500, frequencies, 0),
        make_imbalanced(8000, frequencies, 1),
    )
    RaWaClassifier(**options).fit(X, y).save(tmp_path / "model.rawa")
    model = load(tmp_path / "model.rawa")
    weighted, labels = model.predict_proba(Q), model.predict(Q)
    confidence = model._predictor.calibrator.remove_class_weights(weighted)[np.arange(8000), labels]
    is_rare = labels > 0
    accuracy = np.mean(labels[is_rare] == expected[is_rare])
    assert weighted.max(axis=1)[is_rare].mean() > accuracy + 0.2
    assert confidence[is_rare].mean() == pytest.approx(accuracy, abs=0.07)
    assert confidence.mean() == pytest.approx(np.mean(labels == expected), abs=0.02)


def test_class_weights_can_be_removed_from_multilabel_probabilities():
    X, y, Q, expected = make_multilabel(1200, n_queries=2000)
    model = RaWaClassifier(class_weight={3: 20}).fit(X, y)
    weighted = model.predict_proba(Q)
    unweighted = model._predictor.calibrator.remove_class_weights(weighted)
    assert weighted[:, 3].mean() > expected[:, 3].mean() + 0.04
    assert_allclose(unweighted.mean(axis=0), expected.mean(axis=0), atol=0.025)


def test_sample_weights_are_not_taken_for_class_weights():
    X, y, _ = make_blobs()
    assert RaWaClassifier().fit(X, y, 1 + y)._predictor.calibrator.unweighted is None
