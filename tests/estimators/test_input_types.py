"""Less common forms of X and y give the same result as arrays, or an error that names the cause."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from rawa_accel import RaWaClassifier, kernel_matrix
from tests.samples import make_blobs

X, Y, _ = make_blobs()
X = np.round(8 * X) / 8  # Exact in bfloat16.
LABELS = pd.DataFrame({"p": Y == 0, "q": X[:, 0] > 0, "r": X[:, 1] > 1}).astype(int)


def make_tensors(dtype, **options):
    torch = pytest.importorskip("torch")
    return list(torch.tensor(X, dtype=getattr(torch, dtype), **options))


@pytest.mark.parametrize(
    "make_rows",
    [
        pytest.param(lambda: make_tensors("bfloat16"), id="torch bfloat16"),
        pytest.param(lambda: make_tensors("float32", requires_grad=True), id="torch gradients"),
        pytest.param(lambda: pd.Series(list(X), index=np.arange(len(X))[::-1]), id="pandas arrays"),
        pytest.param(lambda: pd.Series(X.tolist()), id="pandas lists"),
        pytest.param(lambda: pd.Series(list(X)).to_numpy(), id="object array"),
        pytest.param(lambda: pl.Series(X.tolist()), id="polars lists"),
        pytest.param(lambda: pl.Series(X), id="polars arrays"),
    ],
)
def test_sequence_of_vectors_equals_the_matrix(make_rows):
    rows, expected = make_rows(), RaWaClassifier().fit(X, Y).predict_proba(X)
    assert_allclose(RaWaClassifier().fit(rows, Y).predict_proba(rows), expected, atol=1e-9)
    assert_allclose(kernel_matrix(rows), kernel_matrix(X), atol=1e-12)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (pd.Series([*X[:-1], X[0, :3]]), r"row 0 has the shape \(4,\) and row 59 has \(3,\)"),
        (pd.Series([*X[:-1], None]), r"row 59 has \(\)"),
        ([*X[:-1].tolist(), [1.0]], r"row 59 has \(1,\)"),
        ("train.csv", "path or text 'train.csv'.*fit_pipeline"),
        (Path("train.csv"), "path or text.*fit_pipeline"),
    ],
)
def test_unusable_rows_name_the_cause(rows, message):
    with pytest.raises(ValueError, match=message):
        RaWaClassifier().fit(rows, Y)
    with pytest.raises(ValueError, match=message):
        RaWaClassifier().fit(X, Y).predict(rows)


def test_frame_with_a_column_of_vectors_names_it():
    with pytest.raises(ValueError, match="column 'embedding' of X holds vectors"):
        RaWaClassifier().fit(pd.DataFrame({"age": X[:, 0], "embedding": list(X)}), Y)


@pytest.mark.parametrize("convert", [list, pd.Series, pl.Series])
@pytest.mark.parametrize("labels", [[[0], [1, 2]], [[0, 2], [1, 2]], [["a"], ["a", "b"]]], ids=str)
def test_lists_of_labels_name_the_binarizer(convert, labels):
    y = convert(30 * labels)
    with pytest.raises(ValueError, match="MultiLabelBinarizer"):
        RaWaClassifier().fit(X, y)
    with pytest.raises(ValueError, match="MultiLabelBinarizer"):
        RaWaClassifier().fit(X, LABELS).score(X, y)


def test_path_in_place_of_y_is_refused():
    with pytest.raises(ValueError, match=r"y must be an array.*'labels\.csv'"):
        RaWaClassifier().fit(X, "labels.csv")


@pytest.mark.parametrize("y", [Y, LABELS.to_numpy()], ids=["single-label", "multi-label"])
def test_sparse_y_equals_dense_y(y):
    model, expected = RaWaClassifier().fit(X, sparse.coo_array(y)), RaWaClassifier().fit(X, y)
    assert_array_equal(model.predict(X), expected.predict(X))
    assert model.score(X, sparse.coo_array(y)) == expected.score(X, y)


@pytest.mark.parametrize("labels", [LABELS, LABELS.set_axis([30, 10, 20], axis=1)])
def test_multilabel_columns_are_matched_by_name(labels):
    model, reordered = RaWaClassifier().fit(X, labels), labels.iloc[:, [2, 0, 1]]
    assert model.score(X, reordered) == model.score(X, labels.to_numpy()) > 0.7
    scores = model.decision_function(X)
    assert_array_equal(
        model.calibrate(scores, reordered).beta_, model.calibrate(scores, labels).beta_
    )
    with pytest.raises(ValueError, match=r"Missing: \[.+\]\. Unknown: \['other'\]"):
        model.score(X, labels.set_axis([*labels.columns[:2], "other"], axis=1))
