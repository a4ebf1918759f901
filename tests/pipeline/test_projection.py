"""`GradientProjection`, and calibrating the classifier that follows it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from rawa_accel import RaWaClassifier, load
from rawa_accel.cli import main
from rawa_accel.pipeline import GradientProjection, save_pipeline


def make_quadrants(count, seed=0, width=12):
    """Only the first two columns matter, and no linear model could find them."""
    rows = np.random.default_rng(seed).normal(size=(count, width))
    return rows, np.where(rows[:, 0] * rows[:, 1] > 0, "even", "odd")


def test_components_match_finite_difference_gradients(target):
    X, y = make_quadrants(60, width=4)
    first = RaWaClassifier(kernel="exponential", regularization=0.1, precision="float64").fit(X, y)

    def scores(rows):
        distances = np.linalg.norm(rows[:, None] - first.centres_, axis=2)
        return np.exp(-first.gamma_ * distances) @ first.dual_coef_

    slopes = np.array([(scores(X + step) - scores(X - step)).ravel() for step in 1e-6 * np.eye(4)])
    components = GradientProjection(**target.options).fit(X, y).components_
    expected = slopes @ slopes.T
    assert_allclose(components.T @ components, expected / np.linalg.norm(expected, 2), atol=2e-3)


def test_projection_drops_noise_and_survives_saving(tmp_path, capsys):
    (X, y), (Q, truth) = make_quadrants(500), make_quadrants(300, 1)
    model = make_pipeline(GradientProjection(2), RaWaClassifier()).fit(X, y)
    assert model.score(Q, truth) > 0.05 + RaWaClassifier().fit(X, y).score(Q, truth)
    save_pipeline(path := tmp_path / "model.rawa", model)
    assert_array_equal(load(path).predict_proba(Q), model.predict_proba(Q))
    np.save(tmp_path / "new.npy", Q)
    assert main(["predict", str(path), str(tmp_path / "new.npy")]) == 0
    rows = capsys.readouterr().out.splitlines()[1:]
    assert [row.split(",")[1] for row in rows] == model.predict(Q).tolist()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_estimator_checks():
    names = "check_transformer_general", "check_transformer_data_not_an_array"
    differ = dict.fromkeys(names, "fit_transform is cross-fitted, and transform is not")
    check_estimator(GradientProjection(2), expected_failed_checks=differ)


@pytest.mark.parametrize(
    ("n_classes", "n_components", "n_copies"), [(2, 128, 1), (4, 8, 1), (2, 8, 2)]
)
def test_pipeline_on_weak_features_is_calibrated(n_classes, n_components, n_copies):
    rng = np.random.default_rng(0)
    y = rng.integers(n_classes, size=1900)
    X = 0.08 * rng.normal(size=(n_classes, 150))[y] + rng.normal(size=(len(y), 150))
    model = make_pipeline(GradientProjection(n_components), RaWaClassifier())
    model.fit(np.tile(X[:400], (n_copies, 1)), np.tile(y[:400], n_copies))
    confidence = model.predict_proba(X[400:]).max(axis=1).mean()
    assert confidence == pytest.approx(model.score(X[400:], y[400:]), abs=0.06)


def test_fit_transform_holds_out_whole_groups():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(100), 3)
    X, y = rng.normal(size=(100, 100))[groups] + rng.normal(0, 0.1, (300, 100)), groups % 2
    for given, leaks in ((None, True), (groups, False)):
        leading = GradientProjection(2).fit_transform(X, y, given)[:, 0]
        assert (abs(np.corrcoef(leading, y)[0, 1]) > 0.3) == leaks


def test_fit_transform_learns_the_components_of_fit_in_any_row_order():
    X, y = make_quadrants(100)
    projection, order = GradientProjection(3), np.random.default_rng(0).permutation(100)
    projected = projection.fit_transform(X, y)
    assert_array_equal(projection.components_, GradientProjection(3).fit(X, y).components_)
    assert_allclose(projection.fit_transform(X[order], y[order]), projected[order], atol=1e-5)


@pytest.mark.parametrize("y", [[0, 1], [0, 0, 0, 1]])
def test_fit_transform_takes_classes_of_one_row(y):
    X = make_quadrants(len(y))[0]
    assert np.isfinite(GradientProjection(2).fit_transform(X, y)).all()


def test_calibrate_removes_the_overconfidence_of_fit_then_transform():
    X, y = make_quadrants(200, width=100)  # Too few rows to learn anything.
    model = make_pipeline(GradientProjection(3), RaWaClassifier())
    scores = cross_val_predict(model, X, y, cv=3, method="decision_function")
    model[-1].fit(model[0].fit(X, y).transform(X), y)
    Q = make_quadrants(300, 1, 100)[0]
    assert model.predict_proba(Q).max(axis=1).mean() > 0.8
    labels = model.predict(Q)
    model[-1].calibrate(scores, y)
    assert model.predict_proba(Q).max(axis=1).mean() < 0.62
    assert_array_equal(model.predict(Q), labels)
    with pytest.raises(ValueError, match="y must have the model's classes"):
        model[-1].calibrate(scores, np.char.upper(y))
    with pytest.raises(ValueError, match=r"scores has shape \(200, 2\), expected \(200,\)"):
        model[-1].calibrate(np.c_[scores, scores], y)
