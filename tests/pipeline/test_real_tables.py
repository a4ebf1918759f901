"""Tables with missing values, text columns and gross outliers."""

import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

from rawa_accel import RaWaClassifier, load
from rawa_accel._model_file import ModelFileError
from rawa_accel.io import Dataset
from rawa_accel.pipeline import fit_pipeline, predict_table, save_pipeline
from rawa_accel.pipeline._output import FAR_NOTE
from rawa_accel.pipeline._preprocessing import build_preprocessor, list_scalings
from tests.model_file.test_checks import alter

RNG = np.random.default_rng(0)
Y = np.arange(120) % 3
LABELS = np.array(["a", "b", "c"])[Y]
# Only the tissue marks class b, and only the missing mass marks class c.
TABLE = pd.DataFrame(
    {
        "mass": np.where(Y == 2, np.nan, RNG.normal(5000, 900, 120)),
        "tissue": np.where(Y == 1, "liver", RNG.choice(["lung", "skin"], 120)),
        "charge": RNG.normal(0, 0.01, 120),
        "label": LABELS,
    }
)
TABLE.loc[[0, 3], "tissue"] = None


@pytest.fixture(scope="module")
def model():
    return fit_pipeline(TABLE[:90], search=False)


def test_encoding_matches_scikit_learn():
    encoded = fit_pipeline(TABLE, search=False)[:-1].transform(TABLE)
    reference = make_column_transformer(
        (SimpleImputer(strategy="median", add_indicator=True), ["mass", "charge"]),
        (OneHotEncoder(sparse_output=False), ["tissue"]),
    ).fit_transform(TABLE)
    reference[:, :2] = (reference[:, :2] - reference[:, :2].mean(0)) / reference[:, :2].std(0)
    assert_allclose(encoded, reference[:, [0, 1, 2, 6, 3, 4, 5]], atol=1e-12)


def test_categories_and_missing_values_are_learned(model):
    assert model.score(TABLE[90:], LABELS[90:]) > 0.9
    assert model[:-1].get_feature_names_out().tolist() == [
        *("mass", "charge", "mass_missing"),
        *("tissue_missing", "tissue=liver", "tissue=lung", "tissue=skin"),
    ]


def test_summary_describes_each_encoded_column():
    lines = []
    fit_pipeline(TABLE, search=False, report=lines.append)
    assert [line for line in lines if line.startswith("Column ")] == [
        "Column 'mass': 40 missing value(s) imputed with the median, and marked by an indicator.",
        "Column 'tissue': one-hot encoded, with 3 categories and one more for 2 missing value(s).",
    ]


def test_saved_model_gives_the_same_probabilities_on_every_path(model, tmp_path):
    save_pipeline(tmp_path / "m.rawa", model)
    expected = model.predict_proba(TABLE)
    copies = load(tmp_path / "m.rawa"), pickle.loads(pickle.dumps(model))
    for copy in (*copies, clone(model).fit(TABLE[:90], LABELS[:90])):
        for rows in TABLE.iloc[:, ::-1], pl.from_pandas(TABLE), TABLE.to_numpy():
            assert_allclose(copy.predict_proba(rows), expected, atol=1e-9)
    TABLE.to_csv(tmp_path / "new.csv", index=False)
    TABLE.to_parquet(tmp_path / "new.parquet", index=False)
    for data in tmp_path / "new.csv", tmp_path / "new.parquet", TABLE:
        table = predict_table(tmp_path / "m.rawa", data)
        assert_allclose(table.select("p_a", "p_b", "p_c"), expected, atol=1e-9)


def test_dask_table_with_categories_stays_lazy(model):
    dask_frame = pytest.importorskip("dask.dataframe").from_pandas(TABLE, 3)
    result = model.predict_proba(dask_frame).compute(scheduler="sync")
    assert_allclose(result, model.predict_proba(TABLE), atol=1e-9)


def test_unseen_values_get_a_note_and_fail_min_confidence(model):
    rows = TABLE.iloc[[1] * 4].drop(columns="label").reset_index(drop=True)
    rows.loc[1, "tissue"] = "brain"
    rows.loc[2, "charge"] = np.nan
    rows.loc[3] = np.nan
    table = predict_table(model, rows)
    assert table["label"].is_null().to_list() == [False, False, False, True]
    assert table["note"].is_null().to_list() == [True, False, False, False]
    assert ("brain" in table["note"][1], "charge" in table["note"][2]) == (True, True)
    strict = predict_table(model, rows, min_confidence=0.01)
    assert strict["label"].to_list() == ["b", None, None, None]
    with pytest.warns(UserWarning, match="2 of 3 rows have a category that the model has not seen"):
        assert model.predict(rows[:3]).tolist() == table["label"][:3].to_list()
    with pytest.raises(ValueError, match=r"(?i)row 4"):
        model.predict(rows)


def test_value_that_was_missing_in_training_passes_min_confidence(model):
    assert predict_table(model, TABLE[2:3], min_confidence=0.5)["label"].to_list() == ["c"]


def test_preprocessor_learns_from_its_training_rows_alone():
    features = np.array([[1, np.nan], [2, np.nan], [9, np.nan], [np.nan, 7], [100, 8]])
    dataset = Dataset(features, np.zeros(5))
    preprocessor = build_preprocessor(dataset, {}).fit(features[:3])
    assert_array_equal(preprocessor.transform(features[3:]), [[2, 7, 0], [100, 8, 0]])
    assert np.isnan(features).sum() == 4


def test_numeric_codes_are_categorical_on_request():
    table = pd.DataFrame({"ward": np.array([10, 20, 30])[Y], "age": RNG.random(120), "label": Y})
    columns = fit_pipeline(table, categorical=["ward"], search=False)[0]
    assert columns.get_feature_names_out().tolist() == ["age", "ward=10", "ward=20", "ward=30"]


def make_outlier_table():
    rng = np.random.default_rng(1)
    X, y = rng.normal(size=(150, 6)), np.arange(150) % 2
    X[:, 0] += 4 * y
    X[:, 1:] *= 5000
    X[0, 0] = 99999
    return X, y


def test_search_selects_clipping_for_a_gross_outlier(tmp_path):
    X, y = make_outlier_table()
    lines = []
    save_pipeline(tmp_path / "m.rawa", fit_pipeline(X[:100], y[:100], report=lines.append))
    assert "clip=True" in lines[2]
    assert load(tmp_path / "m.rawa").score(X[100:], y[100:]) > 0.9
    # Clipping would move this row next to the training rows.
    table = predict_table(tmp_path / "m.rawa", np.r_[X[100:101], [[0, 0, 1e7, 0, 0, 0]]])
    assert table["note"].to_list() == [None, FAR_NOTE]


def test_clipping_is_searched_only_for_heavy_tails_and_spares_rare_flags():
    X, y = make_outlier_table()
    assert len(list_scalings(Dataset(X, y), None)) == 3
    X[:, 0] = np.arange(150) == 7
    assert list_scalings(Dataset(X, y), None) == [{"standardize": False}, {"standardize": True}]
    clipped = build_preprocessor(Dataset(X, y), {"standardize": True, "clip": True})
    assert clipped.fit_transform(X)[:, 0].argmax() == 7


@pytest.mark.parametrize("output", ["pandas", "polars"])
def test_global_transform_output_changes_nothing(output, tmp_path):
    X, y = make_outlier_table()
    for data, labels in (X, y), (TABLE.drop(columns="label"), LABELS):
        expected = fit_pipeline(data, labels, search=False, standardize=True).predict_proba(data)
        with sklearn.config_context(transform_output=output):
            fitted = fit_pipeline(data, labels, search=False, standardize=True)
            save_pipeline(tmp_path / "m.rawa", fitted)
            for model in fitted, load(tmp_path / "m.rawa"):
                assert_allclose(model.predict_proba(data), expected)
    with sklearn.config_context(transform_output=output):
        assert fit_pipeline(X[:40], y[:40]).predict(X).shape == y.shape


def test_columns_of_x_are_never_dropped_when_y_is_separate():
    X = pd.DataFrame(
        RNG.normal(size=(120, 4)) + Y[:, None], columns=["ID1", "ID2", "class", "note"]
    )
    model = fit_pipeline(X, Y, search=False)
    assert model[0].get_feature_names_out().tolist() == list(X)
    assert_allclose(model.predict_proba(X), RaWaClassifier().fit(X, Y).predict_proba(X), atol=1e-9)


@pytest.mark.parametrize("search", [True, False])
def test_summary_exposes_a_class_that_is_never_predicted(search):
    X = np.random.default_rng(2).normal(size=(300, 2))
    lines = []
    fit_pipeline(X, np.where(np.arange(300) < 6, "pos", "neg"), search=search, report=lines.append)
    summary = "\n".join(lines)
    assert "Majority baseline: 98.0% accuracy." in summary
    assert re.search("Never predicted .*: 'pos'. Try class_weight='balanced'.", summary)
    assert ("Balanced accuracy: 50.0%." in summary) == search


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("0.encoder", None, "does not match its categorical columns"),
        ("0.encoder.medians", lambda a: a * np.nan, "medians has NaN"),
        ("0.encoder.medians", lambda a: np.r_[a, 0], "shapes"),
        ("0.encoder.indicators", {"$dict": [[7, 1.0]]}, "index must be"),
        ("0.encoder.indicators", {}, "takes 7 features, not 6"),
        ("1.scale", lambda a: a * 0, "scale must be above 0"),
        ("1.parameters.n_numeric", 99, "n_numeric must be"),
        ("2.metadata.row_hashes", lambda a: a.astype(float), "not a vector of uint64"),
    ],
)
def test_invalid_preprocessing_record_is_refused(model, tmp_path, path, value, cause):
    save_pipeline(tmp_path / "m.rawa", model)
    alter(tmp_path / "m.rawa", path, value)
    with pytest.raises(ModelFileError, match=cause):
        load(tmp_path / "m.rawa")
