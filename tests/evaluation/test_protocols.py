"""The protocols agree with scikit-learn's cross-validation, and leak nothing into tuning."""

import numpy as np
import polars as pl
import pytest
from sklearn.model_selection import GridSearchCV, PredefinedSplit, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from rawa_accel import RaWaClassifier, RaWaClassifierCV
from rawa_accel.evaluation import _protocols, _svm, evaluate
from rawa_accel.io import Dataset
from rawa_accel.pipeline._fit import Trainer
from tests.samples import make_multilabel

Y = np.repeat(["a", "b", "c"], [30, 18, 12])
X = np.random.default_rng(0).normal(size=(60, 3)) + 1.5 * (Y[:, None] == ["a", "b", "c"])


def assert_predictions_match(held_out, model):
    for predicted, folds in zip(held_out.predicted, held_out.folds, strict=True):
        expected = cross_val_predict(model, X, Y, cv=PredefinedSplit(folds))
        np.testing.assert_array_equal(predicted, expected)


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_default_settings_match_cross_val_predict(class_weight):
    options = {"class_weight": class_weight, "random_state": 4}
    result = evaluate(X, Y, protocol="defaults", folds=3, repeats=2, svm=True, **options)
    assert_predictions_match(result.rawa, RaWaClassifier(**options))
    assert_predictions_match(result.svm, SVC(**options))
    cv = PredefinedSplit(result.rawa.folds[1])
    expected = cross_val_predict(RaWaClassifier(**options), X, Y, cv=cv, method="predict_proba")
    np.testing.assert_allclose(result.rawa.scores[1], expected, atol=1e-12)


def test_repeats_are_stratified_and_use_consecutive_seeds():
    options = {"protocol": "defaults", "folds": 3, "scores": False}
    first, second = evaluate(X, Y, repeats=2, random_state=4, **options).rawa.folds
    assert np.any(first != second)
    np.testing.assert_array_equal(second, evaluate(X, Y, random_state=5, **options).rawa.folds[0])
    assert [np.bincount(first[label == Y]).tolist() for label in "abc"] == [
        [10] * 3,
        [6] * 3,
        [4] * 3,
    ]


def test_nested_tuning_matches_cross_val_predict():
    result = evaluate(X, Y, folds=3, standardize=False, curves=True)
    assert_predictions_match(result.rawa, RaWaClassifierCV())
    assert result.curves.fixed["gamma"] in [chosen["gamma"] for chosen in result.rawa.parameters]


def test_scaling_is_fitted_on_training_rows():
    result = evaluate(X, Y, protocol="defaults", folds=3, standardize=True, svm=True)
    assert_predictions_match(result.rawa, make_pipeline(StandardScaler(), RaWaClassifier()))
    assert_predictions_match(result.svm, make_pipeline(StandardScaler(), SVC()))


@pytest.mark.parametrize(("noise_scale", "noise_width"), [(1000, 1), (0.001, 40)])
@pytest.mark.slow
def test_nested_tuning_selects_scaling(noise_scale, noise_width):
    noise = noise_scale * np.random.default_rng(1).normal(size=(60, noise_width))
    rows = np.c_[X + 1.5 * (Y[:, None] == ["a", "b", "c"]), noise]
    result = evaluate(rows, Y, folds=2, svm=True, curves=True)
    for model in result.models:
        assert [chosen["standardize"] for chosen in model.parameters] == [noise_scale > 1] * 2
        assert model.metrics.accuracy > 0.85
    assert result.curves.accuracy.max() > 0.85


@pytest.mark.parametrize("protocol", ["nested", "defaults", "paper"])
def test_frame_with_text_and_missing_cells(protocol):
    noise = np.where(np.arange(60) % 7, np.random.default_rng(1).normal(size=60), np.nan)
    colors = pl.Series(Y).replace({"a": "red", "b": "green", "c": "blue"}).scatter(0, "blue")
    frame = pl.DataFrame({"noise": noise, "color": colors})
    result = evaluate(frame, Y, protocol=protocol, folds=2, svm=True, curves=True)
    assert all(model.metrics.accuracy > 0.9 for model in result.models)
    assert result.curves.accuracy.max() > 0.9


def test_missing_values_of_test_rows_do_not_affect_other_predictions():
    rows = np.where(np.arange(180).reshape(60, 3) % 11, X, np.nan)
    options = {"protocol": "defaults", "folds": 2, "groups": np.arange(60) % 2}
    changed = rows.copy()
    changed[:20:2] += 50
    before, after = (evaluate(table, Y, **options).rawa.scores[0] for table in (rows, changed))
    np.testing.assert_allclose(before[20::2], after[20::2], atol=1e-9)


@pytest.mark.parametrize("every_row_has_label", [False, True])
def test_multilabel_svm_follows_rawa_decision_rule(every_row_has_label):
    rng = np.random.default_rng(0)
    rows, y = rng.normal(size=(90, 3)), np.eye(4, dtype=int)[np.arange(90) % 4]
    y[:10] = [1, 1, 0, 0] if every_row_has_label else 0
    result = evaluate(rows, y, protocol="defaults", folds=3, svm=True)
    cv = PredefinedSplit(result.svm.folds[0])
    margins = cross_val_predict(
        OneVsRestClassifier(SVC()), rows, y, cv=cv, method="decision_function"
    )
    expected = margins > 0
    assert not expected.any(axis=1).all()
    if every_row_has_label:
        expected[np.arange(90), margins.argmax(axis=1)] = True
    np.testing.assert_array_equal(result.svm.predicted[0], expected)
    assert result.rawa.predicted[0].any(axis=1).all() == every_row_has_label


def test_multilabel_frame_names_the_classes():
    rows, y, *_ = make_multilabel(size=90, n_labels=3)
    y = np.c_[y, np.arange(90) == 0]  # One fold has no training row with this label.
    result = evaluate(rows, pl.DataFrame(y, list("dcba")), protocol="defaults", folds=3, svm=True)
    expected = cross_val_predict(
        RaWaClassifier(), rows, y, cv=PredefinedSplit(result.rawa.folds[0])
    )
    np.testing.assert_array_equal(result.rawa.predicted[0], expected)
    assert result.rawa.metrics.classes.tolist() == list("dcba")
    assert "a" in result.svm.metrics.never_predicted


def test_landmark_models_have_no_curves():
    result = evaluate(X, Y, protocol="defaults", folds=3, n_landmarks=6, curves=True)
    assert_predictions_match(result.rawa, RaWaClassifier(n_landmarks=6))
    assert result.curves is None


def test_paper_protocol_reports_best_grid_point():
    result = evaluate(X, Y, protocol="paper", folds=3, svm=True)
    gammas, cv = [2.0**power for power in range(-11, 12, 2)], PredefinedSplit(result.rawa.folds[0])
    search = RaWaClassifierCV(
        gammas, [0.05, 0.25, 0.5, 0.75, 0.95], range(1, 31), 1e-4, kernel="rbf", reweight=True
    )
    best_score = search.set_params(cv=cv).fit(X, Y).best_score_
    assert result.rawa.metrics.accuracy == pytest.approx(best_score)
    assert result.curves.accuracy[:, 1:].max() == pytest.approx(best_score)
    assert_predictions_match(result.rawa, RaWaClassifier(**result.rawa.parameters[0]))
    peer = GridSearchCV(SVC(), {"C": _svm.COSTS, "gamma": gammas}, cv=cv).fit(X, Y)
    assert result.svm.metrics.accuracy == pytest.approx(peer.best_score_)
    assert "optimistic" in result.method


def test_groups_keep_replicates_from_inflating_accuracy():
    rng, groups = np.random.default_rng(1), np.arange(120) // 3
    rows, labels = rng.normal(size=(40, 20))[groups] + rng.normal(0, 0.1, (120, 20)), groups % 2
    ungrouped = evaluate(rows, labels, protocol="defaults")
    grouped = evaluate(rows, labels, protocol="defaults", groups=groups)
    assert grouped.rawa.metrics.accuracy < 0.7 < 0.85 < ungrouped.rawa.metrics.accuracy
    assert (ungrouped.fold_kind, grouped.fold_kind) == ("random", "grouped")


def test_tuning_sees_only_training_rows_and_their_groups(monkeypatch):
    groups, select_settings = np.arange(60) % 20, Trainer.select_settings
    rawa_inputs, svm_inputs = [], []

    def record_rawa_input(trainer, train):
        rawa_inputs.append(train)
        return select_settings(trainer, train)

    def record_svm_input(data, splits, *_, balanced):
        assert balanced
        assert not any(set(data.groups[train]) & set(data.groups[test]) for train, test in splits)
        svm_inputs.append(data)
        return {"C": 1.0, "gamma": 1.0}, 0

    monkeypatch.setattr(Trainer, "select_settings", record_rawa_input)
    monkeypatch.setattr(_svm, "search_svm_grid", record_svm_input)
    options = {"svm": True, "standardize": False, "class_weight": "balanced"}
    folds = evaluate(X, Y, groups=groups, folds=2, **options).rawa.folds[0]
    for inputs in rawa_inputs, svm_inputs:
        assert len(inputs) == 2
        for fold, train in enumerate(inputs):
            expected = set(zip(X[folds != fold, 0], groups[folds != fold], strict=True))
            assert set(zip(train.features[:, 0], train.groups, strict=True)) == expected
            assert set(train.groups).isdisjoint(groups[folds == fold])


def test_svm_grid_matches_sklearn_under_class_weights():
    grid, cv = {"C": _svm.COSTS, "gamma": [0.03, 0.3]}, PredefinedSplit(np.arange(60) % 3)
    model = SVC(class_weight="balanced")
    search = GridSearchCV(model, grid, cv=cv, scoring="balanced_accuracy").fit(X, Y)
    splits = list(cv.split())
    actual = _svm.search_svm_grid(Dataset(X, Y), splits, grid["gamma"], "balanced", balanced=True)
    assert actual == (search.best_params_, pytest.approx(search.best_score_))


@pytest.mark.parametrize("protocol", ["nested", "defaults", "paper"])
def test_single_row_class_is_scored_as_missed(protocol):
    labels = np.array(["a"] * 15 + ["b"] * 14 + ["rare"])
    result = evaluate(X[15:45], labels, protocol=protocol, folds=2, svm=True)
    for model in result.models:
        assert model.metrics.sensitivity[2] == 0
        assert model.scores[0, -1].argmin() == 2


def test_named_backend_matches_default(target):
    result = evaluate(X, Y, protocol="defaults", folds=3, **target.options)
    assert_predictions_match(result.rawa, RaWaClassifier())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": np.zeros(60)}, "two groups"),
        ({"groups": np.arange(60) % 2}, "too few rows or groups to tune"),
        ({"groups": Y == "a"}, "only one class to train on"),
        ({"groups": np.arange(59)}, "groups has shape"),
        ({"protocol": "paper", "n_landmarks": 9}, "no landmarks"),
        ({"standardize": "yes"}, "True or False"),
        ({"folds": 1}, "folds must be"),
        ({"repeats": 0}, "repeats must be"),
        ({"protocol": "best"}, "protocol must be"),
        ({"device": "tpu"}, "device must be"),
    ],
)
def test_evaluate_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(X, Y, **options)


def test_oversized_svm_grid_is_rejected_before_the_search(monkeypatch):
    monkeypatch.setattr(_svm, "get_free_host_bytes", lambda: 1000)
    monkeypatch.delattr(_protocols, "_compute_walk_curves")
    with pytest.raises(MemoryError, match=r"\(svm=False\)"):
        evaluate(X, Y, protocol="paper", svm=True)
