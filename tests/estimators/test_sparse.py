"""Sparse input gives the results of the same matrix made dense."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

from rawa_accel import (
    RaWaClassifier,
    RaWaClassifierCV,
    kernel_matrix,
    regularized_pinv,
    transition_power,
)
from rawa_accel._backends.numpy.backend import NumpyBackend
from rawa_accel._estimators import training
from rawa_accel._estimators.validation import SparseRows
from rawa_accel.pipeline import fit_pipeline

RNG = np.random.default_rng(0)
Y = np.arange(90) % 3
X = RNG.poisson(0.2 + 0.8 * (np.arange(12) % 3 == Y[:, None]))


def assert_same(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-12)


@pytest.mark.parametrize("kind", ["csr_matrix", "csc_array", "coo_array", "lil_array", "dok_array"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int8, bool])
def test_every_format_and_type(kind, dtype):
    dense, rows = X.astype(dtype), getattr(sparse, kind)(X.astype(dtype))
    expected = RaWaClassifier().fit(dense, Y).decision_function(dense)
    model = RaWaClassifier().fit(rows, Y)
    assert_same(model.decision_function(rows), expected)
    assert_same(model.decision_function(dense), expected)


@pytest.mark.parametrize(
    "model", [RaWaClassifier(n_landmarks=20), RaWaClassifierCV("scale", 0.9, 1, [0.1, 1])]
)
def test_landmarks_and_a_search(model):
    expected, rows = model.fit(X, Y).predict_proba(X), sparse.csr_array(X)
    assert_same(model.fit(rows, Y).predict_proba(rows), expected)
    assert [len(each) for each in model.predict_batches([rows[:0], rows[:7]])] == [0, 7]


def test_stages_and_a_precomputed_kernel():
    K = kernel_matrix(X, gamma=0.3)
    assert_same(kernel_matrix(sparse.csc_array(X), sparse.coo_matrix(X), 0.3), K)
    graph = sparse.csr_array(K := K * (K > 0.01))
    for stage in regularized_pinv, transition_power:
        assert_same(stage(graph), stage(K))
    model = RaWaClassifier(kernel="precomputed")
    assert_same(model.fit(graph, Y).predict_proba(graph), model.fit(K, Y).predict_proba(K))


def test_pipeline_of_text():
    texts = ["nuclear import signal", "binds nuclear DNA", "secreted toxin", "secreted to blood"]
    model = make_pipeline(TfidfVectorizer(), RaWaClassifier()).fit(
        texts, ["in", "in", "out", "out"]
    )
    assert model.predict(["nuclear pore", "a secreted hormone"]).tolist() == ["in", "out"]


def test_commands_pipeline():
    expected, rows = fit_pipeline(X, Y, search=False).predict_proba(X), sparse.csr_array(X)
    assert_same(fit_pipeline(rows, Y, search=False).predict_proba(rows), expected)


def test_only_blocks_are_dense(monkeypatch):
    size, read, dense = 20_000, [], SparseRows.__getitem__
    rows = sparse.random_array((size, 300), density=0.02, rng=0)
    monkeypatch.setattr(training, "_HELD_ENTRIES", 1000)
    monkeypatch.setattr(
        SparseRows, "__getitem__", lambda *a: read.append(len(block := dense(*a))) or block
    )
    model = RaWaClassifier(n_landmarks=10).fit(rows, np.arange(size) % 2)
    assert len(model.predict(rows)) == size
    assert max(read) < size / 2


@pytest.mark.parametrize(
    "job", [RaWaClassifier().fit, RaWaClassifier(n_landmarks=9).fit, RaWaClassifierCV().fit]
)
def test_what_cannot_fit_is_refused_unread(monkeypatch, job):
    monkeypatch.setattr(NumpyBackend, "get_free_bytes", lambda self: 1e9)
    monkeypatch.setattr(SparseRows, "__getitem__", lambda *_: pytest.fail("Rows were read."))
    with pytest.raises(
        MemoryError, match=r"1,000,000 columns .*needs [\d,]+ bytes.* fewer columns"
    ):
        job(sparse.eye_array(90, 10**6), Y)


def test_bad_input_names_the_cause():
    model = RaWaClassifier().fit(X, Y)
    cases = {"NaN": np.where(X > 2, np.nan, X), "Complex": X * 1j, "2D": X[0], "0 sample": X[:0]}
    for cause, rows in cases.items():
        for call in model.predict, lambda rows: model.fit(rows, Y):
            with pytest.raises(ValueError, match=cause):
                call(sparse.coo_array(rows))
    with pytest.raises(ValueError, match="11 features"):
        model.predict(sparse.csr_array(X[:, 1:]))
