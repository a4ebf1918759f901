"""The estimator among scikit-learn's tools."""

import doctest

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from rawa_accel import RaWaClassifier
from rawa_accel._estimators import classifier, stages
from tests import reference
from tests.samples import make_blobs, run_python

PRECOMPUTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "It repeats rows of K, but not its columns.",
    "check_estimators_nan_inf": "Its matrix has the wrong width, which is refused first.",
    "check_decision_proba_consistency": "It passes features where a kernel matrix is due.",
    "check_class_weight_classifiers": (
        "Its kernel is nearly the identity, so without an intercept the nearest row decides."
    ),
}


@parametrize_with_checks(
    [
        RaWaClassifier(),
        RaWaClassifier(kernel="exponential", reweight=True, solver="eigh"),
        RaWaClassifier(n_landmarks=12),
        RaWaClassifier(kernel="precomputed", steps=0),
    ],
    expected_failed_checks=lambda model: (
        PRECOMPUTED_FAILURES if model.kernel == "precomputed" else {}
    ),
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_pipeline(target):
    X, y, Q = make_blobs()
    pipeline = make_pipeline(StandardScaler(), target.make_classifier()).fit(X, y)
    scaler = pipeline[0]
    expected, _ = reference.compute_scores(pipeline[1], scaler.transform(X), y, scaler.transform(Q))
    assert_allclose(pipeline.decision_function(Q), expected, atol=1e-10)


def test_grid_search_on_a_precomputed_kernel_matches_one_on_features():
    X, y, _ = make_blobs()
    grid = {"steps": [0, 5], "regularization": [0.01, 1]}
    given = GridSearchCV(RaWaClassifier(kernel="precomputed"), grid).fit(
        reference.compute_kernel(X, X, 1), y
    )
    computed = GridSearchCV(RaWaClassifier(gamma=1), grid).fit(X, y)
    assert_array_equal(
        given.cv_results_["mean_test_score"], computed.cv_results_["mean_test_score"]
    )


def test_pandas(target):
    X, y, Q = make_blobs()
    train, queries = (pd.DataFrame(rows, columns=list("abcd")) for rows in (X, Q))
    labels = pd.Series(np.array(["NA", "x", "007"])[y], dtype="category", index=np.arange(60)[::-1])
    model = target.make_classifier().fit(train.astype({"a": "Float64"}), labels)
    reference.assert_within_tolerance(model, X, labels.to_numpy(), queries, 1e-10)
    with pytest.raises(ValueError, match="same order"):
        model.predict(queries[list("dcba")])
    with pytest.warns(UserWarning, match="feature names"):
        model.predict(Q)
    assert not hasattr(model.fit(X, y), "feature_names_in_")


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        lambda rows: rows.astype(np.float32),
        lambda rows: rows.astype(np.float16),
        lambda rows: rows.astype(">f8"),
        lambda rows: rows.astype(np.int16),
        lambda rows: rows.astype(object),
        lambda rows: np.repeat(rows, 2, axis=1)[:, ::2],
        lambda rows: np.broadcast_to(rows, rows.shape),  # Read-only.
    ],
)
def test_any_layout_or_type_of_the_same_numbers(target, convert):
    X, y, Q = make_blobs()
    X, Q = np.round(4 * X), np.round(4 * Q)
    model = target.make_classifier().fit(convert(X), y)
    assert_allclose(
        model.decision_function(convert(Q)), reference.compute_scores(model, X, y, Q)[0], atol=1e-10
    )


def test_model_shares_no_memory_with_its_input():
    X, y, Q = make_blobs()
    model = RaWaClassifier().fit(X, y)
    expected, _ = reference.compute_scores(model, X, y, Q)
    X[:] = 0
    assert_allclose(model.decision_function(Q), expected, atol=1e-10)


def test_small_job_imports_no_optional_library():
    printed = run_python(
        """
        import sys, rawa_accel
        rawa_accel.RaWaClassifier().fit([[0], [1]], [0, 1]).predict([[0]])
        print(sorted({"cupy", "dask", "jax", "matplotlib"} & set(sys.modules)))
        """
    )
    assert printed.strip() == "[]"


@pytest.mark.parametrize("module", [classifier, stages])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module)
    assert attempted > 0
    assert failed == 0


LARGE = [2**60 + 1, 2**60 + 2, -7]


@pytest.mark.parametrize("box", ["series", "array", "index", "category", "column"])
@pytest.mark.parametrize(
    ("classes", "dtype", "kind"),
    [
        (LARGE, "Int64", "int64"),
        (LARGE, "int64[pyarrow]", "int64"),
        ([2**63 + 1, 2**63 + 2, 3], "UInt64", "uint64"),
        ([1, 2, 3], "Int8", "int8"),
        ([True, False, True], "boolean", "bool"),
        ([True, False, True], "bool[pyarrow]", "bool"),
        ([1.0, 2.0, 3.0], "Float32", "float32"),
        (["007", "NA", "a"], "string[pyarrow]", "object"),
    ],
)
@pytest.mark.filterwarnings("ignore:A column-vector y")
def test_pandas_labels_keep_their_values_and_kind(classes, dtype, kind, box):
    labels = pd.Series(classes * 4, dtype=dtype)
    y = {
        "series": labels,
        "array": labels.array,
        "index": pd.Index(labels),
        "category": labels.astype("category"),
        "column": labels.to_frame(),
    }[box]
    rows = np.tile(np.eye(3), (4, 1))
    predicted = RaWaClassifier().fit(rows, y).predict(rows)
    assert (predicted.tolist(), predicted.dtype) == (classes * 4, kind)


@pytest.mark.parametrize("classes", [LARGE, ["a", "b", "c"]])
def test_arrow_dictionary_labels_keep_their_values(classes):
    import pyarrow as pa

    encoded = pa.array(classes).dictionary_encode()
    for y in (encoded, pd.Series(pd.arrays.ArrowExtensionArray(encoded))):
        assert RaWaClassifier().fit(np.eye(3), y).predict(np.eye(3)).tolist() == classes


@pytest.mark.parametrize("dtype", ["Int64", "boolean", "category", "int64[pyarrow]"])
def test_missing_pandas_label_is_refused(dtype):
    with pytest.raises(ValueError, match="1 missing labels"):
        RaWaClassifier().fit(np.eye(3), pd.Series([0, 1, None], dtype=dtype))
