"""Dask input, on a real cluster of processes."""

import os
import signal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rawa_accel import RaWaClassifier
from rawa_accel._core.calibration.held_out import MAX_UNSAMPLED_ROWS
from rawa_accel._estimators import training
from rawa_accel.pipeline import fit_pipeline
from tests.proteins.samples import make_labelled_proteins, needs_esm
from tests.samples import make_blobs

da = pytest.importorskip("dask.array")
db = pytest.importorskip("dask.bag")
dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")

pytestmark = pytest.mark.slow
X, Y, Q = make_blobs(300, n_queries=4000)
NAMES = np.array(["b", "NA", "a"])


@pytest.fixture(scope="module")
def client():
    # A free port: even with no dashboard, two test runs would both ask for 8787.
    options = {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0", "host": "127.0.0.1"}
    with (
        distributed.LocalCluster(n_workers=2, processes=True, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function"])
@pytest.mark.parametrize("labels", [NAMES[Y], Y > 0, X[:, :2] > 0])
def test_arrays_give_lazy_arrays(client, method, labels):
    run = getattr(RaWaClassifier().fit(X, labels), method)
    rows, expected = da.from_array(Q, chunks=((1500, 0, 2499, 1), 3)), run(Q)
    lazy = run(rows)
    assert (type(lazy), lazy.shape, lazy.dtype) == (da.Array, expected.shape, expected.dtype)
    assert_array_equal(lazy.compute(), expected)
    assert_array_equal(run(rows[rows[:, 0] > 0]).compute(), expected[Q[:, 0] > 0])


def test_dataframes_keep_their_index(client):
    model = RaWaClassifier().fit(pd.DataFrame(X, columns=list("wxyz")), NAMES[Y])
    frame = pd.DataFrame(Q, index=np.arange(len(Q)) * 3, columns=list("wxyz"))
    rows = dd.from_pandas(frame, npartitions=5)
    expected = pd.DataFrame(model.predict_proba(frame), frame.index, ["NA", "a", "b"])
    pd.testing.assert_frame_equal(model.predict_proba(rows).compute(), expected)
    assert model.predict(rows).compute().tolist() == model.predict(frame).tolist()
    with pytest.raises(ValueError, match="same order"):
        model.predict(rows[list("zyxw")])


def test_nothing_is_computed_until_asked_and_the_width_is_checked_at_once(client):
    model = RaWaClassifier().fit(X, Y)
    lazy = model.predict(da.full((100, 4), np.nan, chunks=50))
    with pytest.raises(ValueError, match="NaN"):
        lazy.compute()
    with pytest.raises(ValueError, match="3 features"):
        model.predict(da.zeros((100, 3)))


@pytest.mark.parametrize("as_frame", [False, True])
def test_each_worker_receives_the_model_once(client, as_frame):
    def count_copies():
        from rawa_accel._core.predictor import Predictor

        original = Predictor.__dict__.get("_original", Predictor.__init__)
        Predictor._original, Predictor.copies = original, 0

        def counting(self, *arguments):
            Predictor.copies += 1
            original(self, *arguments)

        Predictor.__init__ = counting

    def copies():
        from rawa_accel._core.predictor import Predictor

        return Predictor.copies

    model = RaWaClassifier().fit(X, Y)
    rows = dd.from_pandas(pd.DataFrame(Q), 40) if as_frame else da.from_array(Q, chunks=100)
    client.run(count_copies)
    assert_array_equal(model.predict(rows).compute(), model.predict(Q))
    assert max(client.run(copies).values()) == 1


@pytest.mark.parametrize("solver", ["cg", "cholesky"])
def test_landmarks_fit_without_gathering_the_rows(client, monkeypatch, solver):
    from rawa_accel._estimators.distributed import DaskRows

    X, y, Q = make_blobs(30_000)
    gathered, gather = [], DaskRows.gather
    monkeypatch.setattr(
        DaskRows, "gather", lambda self, at: gathered.append(len(at)) or gather(self, at)
    )
    rows, labels = da.from_array(X, chunks=(7000, 2)).persist(), da.from_array(y, chunks=9000)
    model = RaWaClassifier(n_landmarks=30, solver=solver).fit(rows, labels)
    assert (
        sum(gathered) < MAX_UNSAMPLED_ROWS + 1000
    )  # The calibration's sample, and the candidates.
    local = RaWaClassifier(n_landmarks=30, solver=solver).fit(X, y)
    assert_array_equal(model.centres_, local.centres_)
    assert_allclose(model.predict_proba(Q), local.predict_proba(Q), atol=1e-6)


@pytest.mark.parametrize("y", ["label", ["p", "q"]])
@pytest.mark.parametrize("count", [None, 20])
def test_fitting_a_dataframe(client, monkeypatch, count, y):
    monkeypatch.setattr(training, "_HELD_ROWS", 0)
    frame = pd.DataFrame(X, columns=list("wxyz")).assign(label=NAMES[Y], p=Y > 0, q=Y < 2)
    lazy, model = dd.from_pandas(frame, npartitions=3), RaWaClassifier(n_landmarks=count)
    rows = frame[list("wxyz")]
    proba = model.fit(lazy[list("wxyz")], lazy[y]).predict_proba(rows)
    assert_allclose(proba, model.fit(rows, frame[y]).predict_proba(rows), atol=1e-6)


def test_worker_killed_mid_run_loses_nothing(client, tmp_path):
    def kill_once(block, block_id=None):
        if block_id[0] == 20 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    model = RaWaClassifier().fit(X, Y)
    rows = da.from_array(Q, chunks=100).map_blocks(kill_once, meta=Q[:0])
    assert_array_equal(model.predict_proba(rows).compute(), model.predict_proba(Q))
    assert (tmp_path / "killed").exists()
    client.wait_for_workers(2)


@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function"])
@pytest.mark.parametrize("labels", [NAMES[Y], NAMES.astype(object)[Y], Y, Y > 0, X > 0])
def test_results_can_be_written_as_parquet(tmp_path, method, labels):
    run = getattr(RaWaClassifier().fit(X, labels), method)
    rows = dd.from_pandas(pd.DataFrame(Q[:20]), npartitions=4)
    lazy = run(rows.map_partitions(lambda part: part.loc[5:]))  # The first partition is empty.
    (lazy.to_frame() if lazy.ndim == 1 else lazy).to_parquet(tmp_path)
    assert pd.read_parquet(tmp_path).squeeze().to_numpy().tolist() == run(Q[5:20]).tolist()


@pytest.mark.parametrize(
    "features", ["pseaac", pytest.param("esm", marks=[needs_esm, pytest.mark.exhaustive])]
)
def test_protein_model_predicts_lazily_from_sequences(client, features):
    ids, labels, sequences = map(list, zip(*make_labelled_proteins(12), strict=True))
    model = fit_pipeline(sequences, labels, features=features, search=False, standardize=True)
    if features == "esm":
        model[0].set_params(cache=False)
    series = dd.from_pandas(pd.Series(sequences, ids), npartitions=3, sort=False)
    array = da.from_array(np.array(sequences, object), chunks=((5, 0, 7),))
    for collection in series, series.to_frame(), array, db.from_sequence(sequences, npartitions=3):
        assert model.predict(collection).compute().tolist() == labels
    shares = model.predict_proba(series).compute()
    assert shares.index.tolist() == ids
    assert_allclose(
        shares, model.predict_proba(sequences), atol=0.02 if features == "esm" else 1e-6
    )
    lazy = model.predict(db.from_sequence(["MKV", ""]))
    with pytest.raises(ValueError, match="empty"):
        lazy.compute()
