"""A matrix of 0 and 1 as y: several labels a row."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.model_selection import cross_val_score

from rawa_accel import RaWaClassifier, load
from rawa_accel._estimators import training
from rawa_accel._model_file import ModelFileError
from tests import reference
from tests.core.test_landmarks import compute_nystrom_scores
from tests.model_file.test_checks import alter
from tests.samples import make_multilabel

X, Y, Q, _ = make_multilabel()
NAMES = ["nucleus", "cytoplasm", "ER", "007"]


@pytest.mark.parametrize("solver", ["cholesky", "eigh", "cg"])
def test_it_is_the_same_formula_with_another_y(target, solver):
    y = Y[:, :3]  # The shape of other tests, for which JAX need not compile again.
    model = target.make_classifier(solver=solver).fit(X, y)
    reference.assert_within_tolerance(model, X, y, Q, 1e-3 if solver == "cg" else 1e-9)
    on_device = model.predict_proba(target.asarray(Q))
    assert_allclose(target.to_numpy(on_device), model.predict_proba(Q), atol=1e-6)
    assert_array_equal(model.predict(target.asarray(Q)), model.predict(Q))


@pytest.mark.parametrize("held_rows", [0, 1000])
def test_landmarks(target, monkeypatch, held_rows):
    monkeypatch.setattr(training, "_HELD_ROWS", held_rows)
    X, y, Q, _ = make_multilabel(250, 3)
    model = target.make_classifier(n_landmarks=8).fit(X, y)
    assert_allclose(model.decision_function(Q), compute_nystrom_scores(model, X, y, Q), atol=1e-9)


def test_precomputed_kernel_matches_features():
    given = RaWaClassifier(kernel="precomputed").fit(reference.compute_kernel(X, X, 0.2), Y)
    expected = RaWaClassifier(gamma=0.2).fit(X, Y).decision_function(Q)
    assert_allclose(
        given.decision_function(reference.compute_kernel(Q, X, 0.2)), expected, atol=1e-9
    )
    assert given.predict(reference.compute_kernel(X, X, 0.2)).shape == Y.shape


@pytest.mark.parametrize("options", [{}, {"reweight": True}, {"class_weight": "balanced"}])
def test_integer_weight_repeats_the_row(options):
    weights, model = np.arange(60) % 4, RaWaClassifier(**options)
    expected = model.fit(X.repeat(weights, 0), Y.repeat(weights, 0)).predict_proba(Q)
    assert_allclose(model.fit(X, Y, weights).predict_proba(Q), expected, atol=1e-9)


def test_row_takes_the_mean_of_its_labels_class_weights():
    weights = np.where(Y[:, 2], 1 + 4 / np.maximum(Y.sum(axis=1), 1), 1)
    named = RaWaClassifier(class_weight={"ER": 5}).fit(X, pd.DataFrame(Y, columns=NAMES))
    expected = RaWaClassifier().fit(X, Y, weights).decision_function(Q)
    assert_allclose(named.decision_function(Q), expected, atol=1e-9)


@pytest.mark.parametrize(("size", "options"), [(1000, {}), (7000, {"n_landmarks": 60})])
def test_each_label_is_calibrated(size, options):
    X, y, Q, chances = make_multilabel(size, n_queries=2000)
    probabilities = RaWaClassifier(**options).fit(X, y).predict_proba(Q)
    # Three standard errors of a share among the 1,000 rows that are held out.
    assert_allclose(probabilities.mean(axis=0), chances.mean(axis=0), atol=0.04)
    assert np.abs(probabilities - chances).mean(axis=0).max() < 0.07


def test_prediction_lacks_a_label_only_if_a_training_row_does():
    X, y, Q, _ = make_multilabel(200, n_queries=300)
    Q, has_one = np.concatenate([Q, Q[:3] * 1e6]), y.any(axis=1)
    assert not RaWaClassifier().fit(X, y).predict(Q).any(axis=1).all()
    y[~has_one, np.arange(np.sum(~has_one)) % 4] = 1
    model = RaWaClassifier().fit(np.r_[X, X[:1]], np.r_[y, [[0] * 4]], [1] * 200 + [0])
    assert model.predict_proba(Q).max(axis=1).min() < 0.5
    assert model.predict(Q).any(axis=1).all()


def test_label_that_no_row_has_or_every_row_or_one():
    y = np.c_[Y, np.zeros(60), np.ones(60), np.arange(60) == 7]
    model = RaWaClassifier().fit(X, y)
    reference.assert_within_tolerance(model, X, y, Q, 1e-9)
    never, always, once = model.predict_proba(np.r_[Q, Q * 100])[:, 4:].T
    assert (never.max(), always.min() > 0.95, np.median(once) < 0.05) == (0, True, True)


@pytest.mark.filterwarnings("ignore:No row could be held out")
def test_two_rows_are_enough():
    y = [[1, 0, 1], [0, 1, 1]]
    assert RaWaClassifier().fit(np.eye(2), y).predict(np.eye(2)).tolist() == y


@pytest.mark.parametrize(
    ("convert", "dtype"),
    [
        (np.ndarray.tolist, "int64"),
        (lambda y: y.astype(bool), "bool"),
        (lambda y: np.asfortranarray(y, np.float32), "float32"),
        (sparse.csr_array, "int64"),
        (lambda y: pd.DataFrame(y).astype("boolean"), "int64"),
        (lambda y: pd.DataFrame(y).astype({0: bool}), "int64"),
        (lambda y: pl.DataFrame(y, NAMES), "int64"),
    ],
)
def test_any_container_gives_the_same_labels(convert, dtype):
    model = RaWaClassifier().fit(X, convert(Y))
    expected = RaWaClassifier().fit(X, Y).predict(Q).astype(dtype)
    assert_array_equal(model.predict(Q), expected, strict=True)
    assert_array_equal(model.classes_, np.arange(4))
    assert next(model.predict_batches([Q[:0]])).shape == (0, 4)


@pytest.mark.parametrize(
    ("y", "cause"),
    [
        (Y * 2, "hold only 0 and 1, but it holds 2"),
        (np.where(Y, 1, np.nan), "holds nan"),
        (pd.DataFrame(Y).astype("Int64").mask(Y > 0), "holds <NA>"),
        (np.array(NAMES)[Y], "MultiLabelBinarizer"),
        ([["a"], ["a", "b"]] * 30, "MultiLabelBinarizer"),
        (pd.Series([["a"], ["a", "b"]] * 30), "MultiLabelBinarizer"),
        (np.ones((60, 3)), "the same labels"),
        (Y[1:], "60 and 59"),
        (pd.DataFrame(Y, columns=list("abca")), "more than one column named 'a'"),
    ],
)
def test_bad_matrix_is_refused(y, cause):
    with pytest.raises(ValueError, match=cause):
        RaWaClassifier().fit(X, y)


def test_scikit_learns_scorers_take_it():
    X, y, *_ = make_multilabel(300)
    for scoring in ("f1_micro", "roc_auc", "average_precision"):
        assert cross_val_score(RaWaClassifier(), X, y[:, :3], scoring=scoring, cv=2).min() > 0.7


def test_model_and_its_label_names_come_back_whole(tmp_path):
    model = RaWaClassifier().fit(X, pd.DataFrame(Y.astype(np.int8), columns=NAMES))
    model.save(tmp_path / "model.rawa")
    for copy in (load(tmp_path / "model.rawa"), pickle.loads(pickle.dumps(model))):
        assert copy.label_names_.tolist() == NAMES
        assert_array_equal(copy.predict(Q), model.predict(Q), strict=True)
        assert_array_equal(copy.predict_proba(Q), model.predict_proba(Q))
    assert not hasattr(model.fit(X, Y), "label_names_")


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        ("0.beta", lambda a: -a, "beta must not be negative"),
        ("0.offsets", lambda a: a[1:], "shapes"),
        ("0.offsets", lambda a: a * np.nan, "offsets has NaN"),
        ("0.label_type", "object", "label_type must be"),
        ("0.label_type", None, "beta must be"),
    ],
)
def test_altered_curves_are_refused(tmp_path, place, value, cause):
    RaWaClassifier().fit(X, Y).save(tmp_path / "model.rawa")
    alter(tmp_path / "model.rawa", place, value)
    with pytest.raises(ModelFileError, match=cause):
        load(tmp_path / "model.rawa")
