"""A pipeline loads as it was saved, and one from `rawa fit` takes what the classifier takes."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.metrics import get_scorer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from rawa_accel import RaWaClassifier, RaWaClassifierCV, load
from rawa_accel._model_file.schema import TableSchema
from rawa_accel.pipeline import predict_table, save_pipeline
from rawa_accel.pipeline._inference import BatchPredictor
from rawa_accel.pipeline._output import FAR_NOTE
from rawa_accel.pipeline._preprocessing import Columns
from rawa_accel.proteins import PseAAC
from tests.model_file.test_storage import SAMPLES, rewrite
from tests.samples import make_blobs

X, Y, Q = make_blobs()
FRAME = pd.DataFrame(X * [1, 10, 100, 1] + 5, columns=list("abcd"))
TABLE = pd.DataFrame({"mass": Q[:, 0] * 100, "note": "text", "charge": Q[:, 1]})
SMALL_GRID = {"gamma": (0.5, 1), "laziness": 0.9, "steps": 1, "regularization": 0.3, "cv": 2}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.rawa"


@pytest.mark.parametrize(
    "scalers",
    [
        [],
        [StandardScaler()],
        [StandardScaler(with_mean=False)],
        [StandardScaler(with_std=False)],
        [StandardScaler(with_mean=False, with_std=False)],
        [StandardScaler().set_output(transform="pandas")],
        [StandardScaler(with_mean=False), StandardScaler(with_std=False, copy=False)],
    ],
)
def test_pipeline_round_trip(path, scalers):
    steps = [(f"scale {i}", each) for i, each in enumerate(scalers)]
    model = Pipeline([*steps, ("rawa", RaWaClassifier())]).fit(FRAME, Y)
    save_pipeline(path, model)
    copy, expected = load(path), model.predict_proba(FRAME)
    assert type(copy) is Pipeline
    for (name, step), (copy_name, copy_step) in zip(model.steps, copy.steps, strict=True):
        assert (name, type(step)) == (copy_name, type(copy_step))
        assert vars(step).keys() == vars(copy_step).keys()
        for key in vars(step).keys() - {"_predictor", "_parent_callback_ctx"}:
            assert_array_equal(vars(copy_step)[key], vars(step)[key], strict=True)
    assert_array_equal(copy.predict_proba(FRAME), expected)
    with pytest.raises(ValueError, match="same order"):
        copy.predict(FRAME[list("dcba")])
    assert BatchPredictor(path).schema.feature_names == list("abcd")
    assert_allclose(predict_table(path, FRAME)["p_0"], expected[:, 0], atol=1e-12)


def test_pipeline_with_no_classifier_loads_but_cannot_label(path):
    save_pipeline(path, make_pipeline(PseAAC(lags=2)))
    assert load(path).transform(["MKVLA"]).shape == (1, 22)
    with pytest.raises(ValueError, match="no classifier"):
        BatchPredictor(path)


def test_version_1_scaler_that_did_not_divide_opens(path):
    path.write_bytes((SAMPLES / "table-1.rawa").read_bytes())
    rewrite(path, lambda index, _: index["steps"][1].update(scale=None, variance=None))
    scaler = load(path)["standardscaler"]
    assert_allclose(scaler.transform(Q[:, :2]), Q[:, :2] - scaler.mean_)


def make_subclass(kind):
    return type(kind.__name__, (kind,), {})


@pytest.mark.parametrize(
    "make",
    [
        lambda: make_pipeline(MinMaxScaler(), RaWaClassifier()),
        lambda: make_pipeline("passthrough", RaWaClassifier()),
        lambda: make_pipeline(make_pipeline(StandardScaler()), RaWaClassifier()),
        lambda: make_pipeline(make_subclass(StandardScaler)(), RaWaClassifier()),
        lambda: make_pipeline(make_subclass(RaWaClassifier)()),
        lambda: make_pipeline(make_subclass(RaWaClassifierCV)(**SMALL_GRID)),
        lambda: make_subclass(Pipeline)([("rawa", RaWaClassifier())]),
    ],
)
def test_step_that_cannot_be_saved_is_refused(path, make):
    with pytest.raises(ValueError, match="cannot hold a"):
        save_pipeline(path, make().fit(X, Y))
    assert not path.exists()


def test_featurizer_subclass_and_unfitted_scaler_are_refused(path):
    with pytest.raises(ValueError, match="no subclass"):
        save_pipeline(path, make_pipeline(make_subclass(PseAAC)()))
    with pytest.raises(NotFittedError):
        save_pipeline(path, make_pipeline(StandardScaler(), RaWaClassifier().fit(X, Y)))


def test_class_with_no_weight_stays_absent(path):
    RaWaClassifier(class_weight={0: 0}).fit(X, Y).save(path)
    assert not load(path).predict_proba(Q)[:, 0].any()
    assert list(predict_table(path, np.array([X[Y == 1][0], X[0] + 1e3]))["note"]) == [
        None,
        FAR_NOTE,
    ]


@pytest.mark.parametrize("scoring", [None, "f1_macro", "neg_log_loss", get_scorer("f1_macro")])
def test_search_scores_by_its_scorer_before_and_after_saving(path, scoring):
    search = RaWaClassifierCV(**SMALL_GRID, scoring=scoring).fit(X, Y)
    truth, weights = np.arange(len(Q)) % 3, np.arange(len(Q))
    scorer = get_scorer(scoring or "accuracy")
    expected = scorer(search.best_estimator_, Q, truth, sample_weight=weights)
    assert search.score(Q, truth, weights) == expected
    search.save(path)
    copy = load(path)
    if callable(scoring):
        with pytest.raises(ValueError, match="set_params"):
            copy.score(Q, truth)
        copy.set_params(scoring=scoring)
    assert copy.get_params() == search.get_params()
    assert copy.score(Q, truth, weights) == expected


def test_table_model_ignores_the_callers_error_state():
    model, rows = load(SAMPLES / "table-2.rawa"), np.array([[1e-320, 1e308], [1e30, 0]])
    expected = model.predict_proba(rows)
    with np.errstate(all="raise"):
        assert_array_equal(load(SAMPLES / "table-2.rawa").predict_proba(rows), expected)
        table = predict_table(SAMPLES / "table-2.rawa", rows, warn=print)
        assert_allclose(table["p_a"], expected[:, 0])


def test_column_of_vectors_gives_its_features():
    import dask.dataframe as dd
    import polars as pl
    import pyarrow as pa

    columns = Columns(TableSchema.from_features(4, ["v[0]", "mass", "v[1]", "v[3]"]))
    table = pa.table({"note": ["text"] * len(Q), "v": list(Q), "mass": -Q[:, 0]})
    expected = np.c_[Q[:, 0], -Q[:, 0], Q[:, 1], Q[:, 3]]
    for rows in (table, table.to_pandas(), pl.from_arrow(table)):
        assert_array_equal(columns.transform(rows), expected)
    lazy = columns.transform(dd.from_pandas(table.to_pandas(types_mapper=pd.ArrowDtype), 3))
    assert_array_equal(lazy.compute(scheduler="sync"), expected)
    with pytest.raises(ValueError, match=r"lacks 1 .*'v\[3\]'"):
        columns.transform(pd.DataFrame({"v": list(Q[:, :3]), "mass": 1}))


def test_fitted_table_model_takes_arrow_tables():
    import pyarrow as pa

    model = load(SAMPLES / "table-2.rawa")
    for table in (pa.table(TABLE), pa.record_batch(TABLE)):
        assert_array_equal(model.predict_proba(table), model.predict_proba(TABLE))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function"])
def test_fitted_table_model_is_lazy_on_dask(version, method):
    dd, da = pytest.importorskip("dask.dataframe"), pytest.importorskip("dask.array")
    run = getattr(load(SAMPLES / f"table-{version}.rawa"), method)
    expected, frame = run(TABLE[10:]), dd.from_pandas(TABLE, chunksize=10)
    result = run(frame.map_partitions(lambda part: part.loc[10:])).compute(scheduler="sync")
    assert result.to_numpy().tolist() == expected.tolist()
    assert result.index.equals(TABLE.index[10:])
    whole = np.c_[Q[:, 2], TABLE["charge"], TABLE["mass"], Q[:, 2]][10:]
    for rows in (whole, whole[:, 1:3]):
        assert_array_equal(run(da.from_array(rows, (7, 1))).compute(scheduler="sync"), expected)
    with pytest.raises(ValueError, match="lacks 1"):
        run(frame.drop(columns="mass"))
    lazy = run(frame.assign(mass=np.nan))
    with pytest.raises(ValueError, match="NaN"):
        lazy.compute(scheduler="sync")


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("backend", ["auto", "numpy"])
@pytest.mark.parametrize("name", ["table-2", "search-2"])
def test_jax_results_work_in_the_callers_mode(name, backend, x64):
    jax = pytest.importorskip("jax")
    model = load(SAMPLES / f"{name}.rawa", backend)
    with jax.enable_x64(x64):
        rows = jax.numpy.asarray(Q[:, :2])
        for result in (model.predict_proba(rows), model.decision_function(rows)):
            assert isinstance(result, jax.Array)
            assert result.dtype == ("float64" if x64 else "float32")
            assert_array_equal(
                model.classes_[np.asarray(result.argmax(1))], model.predict(Q[:, :2])
            )
