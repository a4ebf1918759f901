"""A model does not depend on the order or the partitioning in which its rows arrive."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from rawa_accel import RaWaClassifier
from rawa_accel._estimators import training
from tests.samples import make_blobs

da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")

FEATURES = list("abcd")


@settings(max_examples=30)
@given(
    seed=st.integers(0, 999),
    options=st.sampled_from(
        [{}, {"kernel": "exponential"}, {"reweight": True}, {"n_landmarks": 25}, {"solver": "cg"}]
    ),
    is_multilabel=st.booleans(),
    has_groups=st.booleans(),
    chunk_size=st.sampled_from([None, 37, 80]),
)
def test_model_ignores_row_order_and_partitioning(
    seed, options, is_multilabel, has_groups, chunk_size
):
    rng, (X, y, queries) = np.random.default_rng(seed), make_blobs(120, seed=seed)
    X[:15], X[20, 0] = X[15:30], -9999 if seed % 2 else 0
    y = np.c_[y == 0, X[:, 1] > 0] if is_multilabel else y
    inputs = [X, y, rng.integers(4, size=len(X)), rng.integers(30, size=len(X))][: 3 + has_groups]
    order = rng.permutation(len(X))
    shuffled = [each[order] for each in inputs]
    if chunk_size:
        shuffled = [da.from_array(each, chunk_size + i) for i, each in enumerate(shuffled)]
    expected, model = (RaWaClassifier(**options).fit(*each) for each in (inputs, shuffled))
    assert model.gamma_ == pytest.approx(expected.gamma_)
    assert_allclose(model.predict_proba(queries), expected.predict_proba(queries), atol=1e-6)


@pytest.fixture
def table():
    X, y, _ = make_blobs(240)
    index = np.arange(len(X))
    return pd.DataFrame(X, columns=FEATURES).assign(id=index, y=y, w=1 + y, group=index // 4)


def reorder_lazily(table, method):
    """Return `table` as a Dask frame whose row order differs at each computation."""
    if method == "merge":
        features = dd.from_pandas(table[["id", *FEATURES]], 5)
        return features.merge(dd.from_pandas(table.drop(columns=FEATURES), 4), on="id")
    frame = dd.from_pandas(table, 5)
    if method == "shuffle":
        return frame.shuffle("id")
    return frame.map_partitions(lambda part: part.sample(frac=1), clear_divisions=True)


@pytest.mark.parametrize("method", ["merge", "shuffle", "sample"])
def test_dask_inputs_come_from_one_computation(table, method):
    lazy = reorder_lazily(table, method)
    model, expected = (
        RaWaClassifier().fit(each[FEATURES], each["y"], each["w"] * 2, each["group"])
        for each in (lazy, table)
    )
    rows = table[FEATURES]
    assert_allclose(model.predict_proba(rows), expected.predict_proba(rows), atol=1e-6)
    score = model.score(lazy[FEATURES], lazy["y"], lazy["w"])
    assert score == pytest.approx(expected.score(rows, table["y"], table["w"]))
    labelled = lazy.assign(label=model.predict(lazy[FEATURES])).compute().sort_values("id")
    assert labelled["label"].tolist() == expected.predict(rows).tolist()


def test_streamed_landmark_fit_reads_shuffled_rows_in_one_order(table, monkeypatch):
    monkeypatch.setattr(training, "_HELD_ROWS", 0)
    lazy, rows = reorder_lazily(table, "merge"), table[FEATURES]
    model = RaWaClassifier(n_landmarks=100).fit(lazy[FEATURES], lazy["y"])
    exact = RaWaClassifier().fit(rows, table["y"])
    assert_allclose(model.decision_function(rows), exact.decision_function(rows), atol=0.1)


def test_arrays_from_separate_shuffles_are_refused(table):
    lazy = reorder_lazily(table, "shuffle")
    for X, y in (lazy[FEATURES].values, lazy["y"].values), (lazy[FEATURES], lazy["y"].compute()):
        with pytest.raises(ValueError, match=r"different orders.*persist\(\)"):
            RaWaClassifier().fit(X, y)
    expected = RaWaClassifier().fit(table[FEATURES].values, table["y"]).dual_coef_
    array, lazy = lazy[[*FEATURES, "y"]].to_dask_array(lengths=True), lazy.persist()
    for X, y in (array[:, :4], array[:, 4]), (lazy[FEATURES].values, lazy["y"].values):
        assert_allclose(RaWaClassifier().fit(X, y).dual_coef_, expected, atol=1e-9)
