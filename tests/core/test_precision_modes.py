"""The precision modes of prediction: where they are chosen, and that they meet the tolerance."""

import os
import signal
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone

from rawa_accel import RaWaClassifier
from rawa_accel._backends import open_backend
from rawa_accel._backends.base import MatmulPrecision
from rawa_accel._backends.numpy import jit
from rawa_accel._core.inference import model as model_module
from rawa_accel._core.inference import passes, precision, surrogates
from rawa_accel._core.inference.batches import AMBIGUOUS
from rawa_accel._core.inference.model import DeviceModel, apply_log_scales
from tests import reference
from tests.backends.cupy.mock import install_mock
from tests.conftest import Target, open_target
from tests.samples import make_blobs, make_embeddings

SIZE = 200


@pytest.fixture(params=["numpy-cpu", "cupy-mock", pytest.param("cupy-gpu", marks=pytest.mark.gpu)])
def coarse_target(request, monkeypatch):
    monkeypatch.setattr(jit, "HAS_AMX", False)  # It would leave int16 unused.
    monkeypatch.setattr(passes, "_MIN_ROUNDED_ROWS", 0)
    with open_target(request.param) as target:
        if not target.backend.supports_precision(MatmulPrecision.COARSE, 320):
            pytest.skip("This device has no coarse dot products.")
        yield target


def fit_float32_model(target, X, y, factor=1, **parameters):
    """A model that predicts on the target, and may use float32 although its rows are few."""
    gamma = factor * reference.compute_scale_gamma(X, parameters.get("kernel", "rbf"))
    model = RaWaClassifier(gamma, backend="numpy", **parameters).fit(X, y)
    model._predictor.model = replace(model._predictor.model, float32=True)
    return model.set_params(**target.options)


def make_near_ties(exact, Q, count=12):
    """Points on both sides of the boundary between classes, from 1e-2 to 1e-4 of the way off."""
    labels = exact.predict(Q)
    left, right = Q[labels == labels[0]][:count], Q[labels != labels[0]][:count]
    left, right = left[: len(right)].astype(float), right[: len(left)].astype(float)
    way = right - left
    for _ in range(20):
        middle = (left + right) / 2
        stays = (exact.predict(middle) == labels[0])[:, None]
        left, right = np.where(stays, middle, left), np.where(stays, right, middle)
    return np.concatenate([left + share * way for share in (-1e-2, -1e-3, -1e-4, 1e-4, 1e-3)])


@pytest.mark.parametrize(
    ("n_features", "parameters"),
    [
        (321, {}),
        (320, {"factor": 4}),
        (640, {"factor": 0.125, "regularization": 0.03}),
        (320, {"kernel": "exponential", "regularization": 0.1}),
    ],
    ids=str,
)
def test_two_pass_labels_match_full_scores(coarse_target, n_features, parameters):
    rows, y = make_embeddings(SIZE + 60, n_features)
    X, y, Q = rows[:SIZE], y[:SIZE], rows[SIZE:]
    model = fit_float32_model(coarse_target, X, y, **parameters)
    ties = make_near_ties(clone(model).set_params(backend="numpy", device=None).fit(X, y), Q)
    queries = np.concatenate([Q, ties, X[:4], Q[:2] * 1e3])
    labels = model.predict(queries)
    assert_array_equal(labels[:-2], model.decision_function(queries[:-2]).argmax(axis=1))
    assert_array_equal(model.predict(coarse_target.asarray(queries[::-1])), labels[::-1])
    assert_array_equal(model.predict(queries[58:63]), labels[58:63])
    reference.assert_within_tolerance(model, X, y, queries)

    engine = coarse_target.backend
    first_pass = model._predictor.select_passes(engine, 1)[0]
    is_ambiguous = next(engine.stream(first_pass, [queries]))[:, 0] == AMBIGUOUS
    assert is_ambiguous[: len(Q)].mean() < 0.25
    assert is_ambiguous[-2:].all()
    assert is_ambiguous[len(Q) :][2 * len(ties) // 5 : 4 * len(ties) // 5].all()


@pytest.mark.parametrize("name", ["numpy-cpu", "jax-cpu", "torch-cpu"])
def test_projected_pass_decides_clear_labels_and_defers_the_rest(name, monkeypatch):
    monkeypatch.setattr(surrogates, "_MIN_CENTRES", 0)
    monkeypatch.setattr(passes, "_MIN_PROJECTED_ROWS", 300)
    rng = np.random.default_rng(0)
    factors, y, _ = make_blobs(1000, 8, n_classes=4, n_queries=0)
    rows = factors @ rng.normal(size=(8, 384)) + rng.normal(size=(1000, 384))
    X, y, Q = rows[:700].astype(np.float32), y[:700], rows[700:]
    with open_target(name) as target:
        model = fit_float32_model(target, X, y)
        ties = make_near_ties(clone(model).set_params(backend="numpy").fit(X, y), Q)
        queries = np.concatenate([Q, X[:100], (X[:50] + X[50:100]) / 2, ties, 5 * Q[:2]])
        n_passes = len(model._predictor.select_passes(target.backend, 1))
        labels = model.predict(queries)
        assert_array_equal(labels, model.decision_function(queries).argmax(axis=1))
        projected, *others = model._predictor.select_passes(target.backend, 1)
        is_ambiguous = next(target.backend.stream(projected, [queries]))[:, 0] == AMBIGUOUS
    assert len(others) == n_passes
    assert is_ambiguous[: len(Q)].mean() < 0.3
    assert is_ambiguous[-2:].all()


def test_projection_is_skipped_without_a_low_dimensional_structure(monkeypatch):
    monkeypatch.setattr(surrogates, "_MIN_CENTRES", 0)
    X, y, _ = make_blobs(700, 384)
    target = Target("numpy", "cpu")
    scorer = fit_float32_model(target, X, y, 2)._predictor.get_device_model(target.backend).scorer
    assert surrogates.ProjectedModel.build(scorer) is None


@pytest.mark.parametrize("name", ["numpy-cpu", "torch-cpu"])
def test_interpolated_pass_decides_clear_labels_and_defers_uncovered_rows(name, monkeypatch):
    monkeypatch.setattr(passes, "_MIN_INTERPOLATED_CENTRES", 0)
    monkeypatch.setattr(passes, "_MIN_INTERPOLATED_ROWS", 0)
    monkeypatch.setattr(surrogates, "_PIVOTING_ROUNDS", [(200, 5e-4)])
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(1500, 2))
    y = (rows[:, 0] > 0).astype(int) + (rows[:, 1] > 0.5)
    rows[:3], y[:3] = [[5, 5], [5, 5.1], [-5, 4]], 3  # A rare class that few samples hold.
    X, y, Q = rows[:1200], y[:1200], rows[1200:]
    with open_target(name) as target:
        model = fit_float32_model(target, X, y, regularization=0.03)
        ties = make_near_ties(clone(model).set_params(backend="numpy").fit(X, y), Q)
        queries = np.concatenate([Q, X, ties, 3 * Q])
        labels = model.predict(queries)
        assert_array_equal(labels, model.decision_function(queries).argmax(axis=1))
        (interpolated,) = model._predictor.select_passes(target.backend, 1)
        is_ambiguous = next(target.backend.stream(interpolated, [Q]))[:, 0] == AMBIGUOUS
        assert model._predictor.select_passes(target.backend, 1, needs_log_scales=True) == []
    assert is_ambiguous.mean() < 0.2
    assert_array_equal(labels[len(Q) :][:3], 3)


def test_interpolation_is_skipped_for_a_kernel_of_high_rank():
    X, y, _ = make_blobs(300, 20)
    target = Target("numpy", "cpu")
    scorer = fit_float32_model(target, X, y)._predictor.get_device_model(target.backend).scorer
    assert surrogates.InterpolatedModel.build(scorer) is None


@pytest.mark.parametrize(("factor", "regularization"), [(1, 0.3), (1e-3, 1e-4), (1e-3, 1e-6)])
def test_validation_on_sampled_centres_selects_the_same_mode(factor, regularization, monkeypatch):
    target, (rows, y) = Target("numpy", "cpu"), make_embeddings(SIZE + 60, 320)
    X, y = rows[:SIZE], y[:SIZE]
    model = fit_float32_model(target, X, y, factor, regularization=regularization)
    expected = DeviceModel(target.backend, model._predictor.model).scorer.regions[0].mode
    for module in model_module, precision:
        monkeypatch.setattr(module, "N_SAMPLED_CENTRES", SIZE // 4)
    scorer = model._predictor.get_device_model(target.backend).scorer
    assert scorer.regions[0].mode == expected
    assert (scorer._validation_scores is None) == (factor == 1)
    reference.assert_within_tolerance(model, X, y, rows)


def test_sharded_model_meets_the_tolerance(target, monkeypatch):
    X, y, Q = make_blobs(SIZE)
    X = X.astype(np.float32) + 1000
    model = fit_float32_model(target, X, y)
    monkeypatch.setattr(
        target.backend, "profile", target.backend.profile._replace(block_elements=20)
    )
    scorer = model._predictor.get_device_model(target.backend).scorer
    assert (len(scorer.spans), scorer.regions[0].mode.dtype) == (3, target.backend.xp.float32)
    reference.assert_within_tolerance(model, X, y, np.concatenate([Q, Q[:4] * 1e6]) + 1000)


def test_ambiguous_rows_from_many_batches_keep_their_order(coarse_target, monkeypatch):
    rows, y = make_embeddings(SIZE + 150, 320)
    model, queries = fit_float32_model(coarse_target, rows[:SIZE], y[:SIZE]), rows[SIZE:].copy()
    queries[::3] *= 20
    expected = model.predict(queries)
    monkeypatch.setattr(DeviceModel, "get_batch_size", lambda *_: 16)
    monkeypatch.setattr("rawa_accel._core.predictor.READ_ELEMENTS", 1)
    assert_array_equal(model.predict(queries), expected)
    assert_array_equal(model.predict(coarse_target.asarray(queries)), expected)
    queries[100, 7] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        model.predict(queries[90:110])


def test_ill_conditioned_model_uses_neither_float32_nor_a_first_pass(coarse_target):
    X, y = make_embeddings(SIZE, 320)
    model = fit_float32_model(coarse_target, X, y, factor=1e-3, regularization=1e-6)
    copy = model._predictor.get_device_model(coarse_target.backend)
    assert copy.scorer.regions[0].mode.dtype == np.float64
    assert model._predictor.select_passes(coarse_target.backend, 1) == []
    reference.assert_within_tolerance(model, X, y, X[:40] + 0.1)


@pytest.mark.parametrize("way", ["as found", "without AMX"])
def test_wide_kernel_keeps_float32_points_and_sums_in_float64(way, monkeypatch):
    monkeypatch.setattr(jit, "HAS_AMX", jit.HAS_AMX and way == "as found")
    target, (rows, y) = Target("numpy", "cpu"), make_embeddings(SIZE + 61, 320)
    X, y, Q = rows[:SIZE], y[:SIZE], rows[SIZE:]
    model = fit_float32_model(target, X, y, factor=1e-3, regularization=1e-4)
    assert model._predictor.get_device_model(target.backend).scorer.regions[0].mode.is_mixed
    reference.assert_within_tolerance(model, X, y, np.concatenate([Q, X[:4], Q[:4] * 1e3]))
    reference.assert_within_tolerance(model, X, y, Q[:1])


@pytest.mark.parametrize("kernel", ["rbf", "exponential"])
def test_amx_meets_the_tolerance_in_any_batch(kernel):
    if not (engine := open_backend("numpy")).supports_precision(MatmulPrecision.SPLIT, 161):
        pytest.skip("This CPU has no AMX.")
    rows, y = make_embeddings(1200, 161)
    X, y, Q = rows[:1030], y[:1030], rows[1000:]
    model = RaWaClassifier(kernel=kernel, backend="numpy").fit(X, y)
    assert (
        model._predictor.get_device_model(engine).scorer.regions[0].mode.spec.dots
        is MatmulPrecision.SPLIT
    )
    reference.assert_within_tolerance(model, X, y, Q)
    assert_array_equal(model.decision_function(Q[97:100]), model.decision_function(Q)[97:100])


def test_gpu_uses_split_precision_and_synchronizes_at_most_twice():
    with install_mock() as machine:
        target = Target("cupy", "gpu")
        rows, y = make_embeddings(SIZE + 80, 320)
        model, Q = fit_float32_model(target, rows[:SIZE], y[:SIZE]), rows[SIZE:]
        copy = model._predictor.get_device_model(target.backend)
        first_pass = model._predictor.select_passes(target.backend, 1)[0]
        assert copy.scorer.regions[0].mode.spec.dots is MatmulPrecision.SPLIT
        mixed = np.concatenate([Q, Q[:3] * 100])
        scores = copy.make_row_function(apply_log_scales)
        for function, batch, waits in [(scores, Q, 1), (scores, mixed, 2), (first_pass, mixed, 0)]:
            rows = target.asarray(batch)
            function(rows)
            with machine.measure_usage() as usage:
                function(rows)
            assert usage.waits.total() == waits


@pytest.mark.parametrize("outlier", [1e3, 1e9, 1e20])
def test_outlier_denies_float32_only_to_the_rows_near_it(coarse_target, outlier):
    X, y, Q = make_blobs(SIZE)
    gamma, X[:2, 0] = 8 * reference.compute_scale_gamma(X), outlier
    model = fit_float32_model(coarse_target, X, y, factor=gamma / reference.compute_scale_gamma(X))
    types = [
        zone.mode.dtype
        for zone in model._predictor.get_device_model(coarse_target.backend).scorer.regions
    ]
    assert types == [np.float32] * (outlier < 1e20) + [np.float64]
    reference.assert_within_tolerance(model, X, y, np.concatenate([Q, X[:4] + 0.3, Q[:4] * 30]))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system cannot fork.")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_child_predicts_although_its_parent_held_the_locks():
    X, y, Q = make_blobs()
    model = RaWaClassifier(backend="numpy").fit(X, y)
    expected, predictor = model.predict(Q), model._predictor
    with predictor.get_device_model(open_backend("numpy")).scorer._lock(), predictor._lock():
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(100)
                os._exit(int((model.predict_proba(Q).argmax(axis=1) != expected).any()))
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
