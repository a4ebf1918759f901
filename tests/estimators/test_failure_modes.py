"""Faults that users of similar libraries have met."""

import gc
import pickle
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV

from rawa_accel import RaWaClassifier, load
from rawa_accel import _backends as backends
from rawa_accel._backends.registry import BackendUnavailableError
from tests import reference
from tests.samples import make_blobs, run_python


@pytest.mark.slow
def test_memory_does_not_grow_with_the_queries(target, request):
    if target.name != "numpy" and "gpu" not in request.keywords:
        pytest.skip("too slow without a GPU")
    X, y, _ = make_blobs(60 if target.name in ("jax", "torch") else 800)
    model = target.make_classifier().fit(X, y.astype(np.int8))
    Q = np.random.default_rng(0).normal(size=(1_500_000, 4)).astype(np.float32)
    first = model.predict(Q[:100_000])
    tracemalloc.start()
    labels = model.predict(Q)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - labels.nbytes < 64e6
    assert_array_equal(labels[:100_000], first)


@pytest.mark.parametrize(
    "parameters", [{"solver": "cholesky"}, {"solver": "eigh"}, {"regularization": 0}]
)
def test_direct_solver_that_cannot_fit_is_refused(target, parameters):
    X = np.arange(1_000_000.0)[:, None]
    with pytest.raises(MemoryError, match=r"needs [\d,]+ bytes.* [\d,]+ bytes.* free.*n_landmarks"):
        target.make_classifier(**parameters).fit(X, np.arange(len(X)) % 2)


def test_repeated_rows_count_once_against_memory():
    X = (np.arange(1_000_000) % 50)[:, None]
    model = RaWaClassifier(solver="cholesky", backend="numpy").fit(X, X[:, 0] > 24)
    assert model.centres_.shape == (50, 1)


def test_refits_keep_memory_flat(target):
    X, y, Q = make_blobs(250)
    model = target.make_classifier()
    model.fit(X, y).predict(Q)
    gc.collect()
    live = len(jax.live_arrays())
    tracemalloc.start()
    for _ in range(10):
        model.fit(X, y).predict(Q)
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 8 * 250**2
    assert len(jax.live_arrays()) <= live
    assert len(pickle.dumps(model)) < 2 * (X.nbytes + model.dual_coef_.nbytes)


@pytest.mark.slow
def test_more_rows_than_32_bit_indices_can_pair(target, request):
    if target.name != "numpy" and "gpu" not in request.keywords:
        pytest.skip("too slow without a GPU")
    X, y, Q = make_blobs(46_400, 2, 2)
    model = target.make_classifier(steps=0, regularization=3).fit(X, y)
    rows = model.centres_[-50:]
    labels = y[[np.flatnonzero((row == X).all(axis=1))[0] for row in rows]]
    fitted = reference.compute_kernel(rows, model.centres_, model.gamma_) @ model.dual_coef_
    assert_allclose(fitted + 3 * model.dual_coef_[-50:], np.eye(2)[labels], atol=2e-3)
    expected = reference.compute_kernel(Q, model.centres_, model.gamma_) @ model.dual_coef_
    assert_allclose(model.decision_function(Q), reference.compute_decisions(expected), atol=5e-4)


@pytest.mark.exhaustive
def test_large_cholesky_on_several_threads_does_not_crash():
    run_python(
        """
        from rawa_accel import RaWaClassifier
        from tests.samples import make_blobs
        X, y, Q = make_blobs(16_400)
        direct = RaWaClassifier(solver="cholesky", backend="numpy").fit(X, y)
        iterative = RaWaClassifier(solver="cg", backend="numpy").fit(X, y)
        assert (direct.solver_, iterative.solver_) == ("cholesky", "cg")
        assert abs(direct.decision_function(Q) - iterative.decision_function(Q)).max() < 1e-3
        """,
        OPENBLAS_NUM_THREADS="2",
    )


@pytest.mark.parametrize("size", [16_000, 24_000, 100_000])
def test_no_factorisation_sees_a_matrix_large_enough_to_crash_blas(target, size):
    assert target.backend.get_tile_size(size) <= 8192


@pytest.mark.parametrize("kernel", ["rbf", "exponential"])
@pytest.mark.parametrize(("scale", "shift"), [(1, 1e4), (10, 0)])
def test_shifting_or_scaling_the_features_changes_nothing(target, kernel, scale, shift):
    X, y, Q = make_blobs()
    model = target.make_classifier(kernel=kernel, reweight=True)
    expected = model.fit(X, y).predict_proba(Q)
    moved = model.fit(X * scale + shift, y).predict_proba(Q * scale + shift)
    assert_allclose(moved, expected, atol=1e-8)


@pytest.mark.parametrize("regularization", [0, 1e-12])
@pytest.mark.parametrize("solver", ["auto", "cg"])
def test_conflicting_duplicates_share_their_score(target, regularization, solver):
    X, _, _ = make_blobs(30)
    model = target.make_classifier(regularization=regularization, solver=solver, gamma=1, steps=0)
    model.fit(np.concatenate([X, X]), np.repeat([0, 1], 30) + np.tile(np.arange(30) % 2, 2))
    expected = (np.eye(3)[np.arange(30) % 2] + np.eye(3)[np.arange(30) % 2 + 1]) / 2
    assert_allclose(model.decision_function(X), expected, atol=1e-3)


@pytest.mark.parametrize("regularization", [0, 1e-12, 0.3])
def test_identical_rows_give_the_class_shares(target, regularization):
    X = np.full((10, 4), 0.1)
    model = target.make_classifier(regularization=regularization).fit(
        X, [0] * 5 + [1] * 3 + [2] * 2
    )
    assert model.gamma_ == 1
    expected = np.array([5, 3, 2]) / (10 + regularization)
    assert_allclose(model.decision_function(X[:1])[0], expected, atol=1e-12)


def test_jax_gives_float64_on_the_host_and_keeps_its_settings():
    X, y, Q = make_blobs()
    before = dict(jax.config.values)
    model = RaWaClassifier(backend="jax").fit(X, y)
    batches = model.predict_batches([Q, jax.numpy.asarray(Q)], "decision_function")
    first = next(batches)
    assert jax.numpy.zeros(1).dtype == np.float32  # Nothing leaks from the suspended generator.
    assert (first.dtype, next(batches).dtype) == (np.float64, np.float32)
    reference.assert_within_tolerance(pickle.loads(pickle.dumps(model)), X, y, Q, 1e-10)
    assert dict(jax.config.values) == before


@pytest.mark.parametrize("kernel", ["rbf", "exponential"])
@pytest.mark.parametrize("size", [60, 1200])
def test_far_queries_get_the_exact_label(target, kernel, size):
    X, y, Q = make_blobs(size)
    model = target.make_classifier(kernel=kernel).fit(X, y)
    reference.assert_within_tolerance(model, X, y, 1e6 * Q)
    labels = model.predict(1e6 * Q)
    assert len(set(labels)) > 1
    for distance in (1e6, 1e20, 1e307):
        assert_array_equal(model.predict(distance * Q), labels)
        assert_allclose(model.predict_proba(distance * Q), 1 / 3)


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["z", "b", "a"]),
        np.array(["z", "b", "007"], object),
        np.array([2**40, 7, -5]),
        np.array([True, False, False]),
        np.array([200, 3, 1], np.uint8),
        np.array([2.0, 1.0, -1.0], np.float32),
    ],
)
def test_labels_keep_their_type_and_columns_follow_sorted_classes(target, classes):
    X, codes, Q = make_blobs()
    y = classes[(codes - codes[0]) % 3]
    model = target.make_classifier().fit(X, y)
    assert_array_equal(model.classes_, np.unique(classes))
    assert model.predict(Q).dtype == classes.dtype
    reference.assert_within_tolerance(model, X, y, Q, 1e-10)


def test_predict_is_the_argmax_of_the_probabilities_unless_they_tie(target):
    X, y, Q = make_blobs()
    X, y = np.concatenate([X[:30], -X[:30]]), np.concatenate([y[:30], 2 - y[:30]])
    Q = np.concatenate([np.zeros((1, 4)), *(Q[:12] * factor for factor in (1, 4, 8, 16, 1e6))])
    model = target.make_classifier().fit(X, y)
    proba = model.predict_proba(Q)
    assert_array_equal(proba[np.arange(len(Q)), model.predict(Q)], proba.max(axis=1))


def test_model_opens_where_its_backend_is_missing(target, tmp_path, monkeypatch, caplog):
    X, y, Q = make_blobs()
    model = target.make_classifier().fit(target.asarray(X), y)
    expected, pickled = model.predict_proba(Q), pickle.dumps(model)
    model.save(tmp_path / "model.rawa")
    assert b"jax." not in pickled
    assert b"cupy." not in pickled
    real = backends.import_backend

    def numpy_only(name):
        if name != "numpy":
            raise BackendUnavailableError(f"{name} is not installed.")
        return real(name)

    monkeypatch.setattr(backends, "import_backend", numpy_only)
    for opened in (pickle.loads(pickled), load(tmp_path / "model.rawa")):
        assert_allclose(opened.predict_proba(Q), expected, atol=1e-12)
    assert ("backend='auto'" in caplog.text) == (target.name != "numpy")


def test_numpy_in_gives_numpy_out_inside_a_search(target):
    X, y, Q = make_blobs()
    grid = {"regularization": [0.3, 1e4]}
    search = GridSearchCV(target.make_classifier(), grid, scoring="neg_log_loss", cv=2).fit(X, y)
    for method in (search.predict, search.predict_proba, search.decision_function):
        assert type(method(Q)) is np.ndarray
    assert search.best_estimator_.backend_ == target.name


def _with(array, value):
    changed = np.array(array, float)
    changed.flat[-1] = value
    return changed


X, Y, _ = make_blobs()
K = reference.compute_kernel(X, X, 0.2)
PRECOMPUTED = {"kernel": "precomputed"}


@pytest.mark.parametrize(
    ("parameters", "arguments", "cause"),
    [
        ({}, (_with(X, np.nan), Y), "NaN"),
        ({}, (_with(X, np.inf), Y), "infinity"),
        ({}, (np.ma.masked_greater(X, 2), Y), "masked"),
        ({}, (X * 1j, Y), "Complex"),
        ({}, (X * 1e200, Y), "Rescale"),
        ({}, (X[:0], Y[:0]), "0 sample"),
        ({}, (X[:, :0], Y), "0 feature"),
        ({}, (X[:, 0], Y), "2D array"),
        ({}, (X, Y * 0), "1 class"),
        ({}, (X, Y[1:]), "inconsistent numbers"),
        ({}, (X, Y + 0.5), "continuous"),
        ({}, (X, _with(Y, np.nan)), "NaN"),
        ({}, (X, np.array(["a", None] * 30, object)), "missing labels"),
        ({}, (X, pd.Series(["a", "b", None] * 20, dtype="string")), "missing labels"),
        ({}, (X, Y, _with(Y + 1, -1)), "sample_weight"),
        ({}, (X, Y, _with(Y + 1, np.nan)), "sample_weight"),
        ({}, (X, Y, Y[1:]), "sample_weight"),
        ({}, (X, Y, Y * 0), "non-zero"),
        ({}, (X, Y, Y == 1), "1 class with a weight"),
        ({"class_weight": {0: -1}}, (X, Y), "class_weight"),
        ({"class_weight": {"other": 2}}, (X, Y), "class_weight"),
        ({"class_weight": "even"}, (X, Y), "class_weight"),
        *(
            ({"gamma": bad}, (X, Y), "gamma")
            for bad in (0, -1, np.nan, np.inf, "auto", True, 1e300)
        ),
        *(({"laziness": bad}, (X, Y), "laziness") for bad in (-0.1, 1.1, np.nan, "0.5")),
        *(({"steps": bad}, (X, Y), "steps") for bad in (-1, 1.5, None, True)),
        *(({"regularization": bad}, (X, Y), "regularization") for bad in (-1, np.inf, None)),
        *(({"n_landmarks": bad}, (X, Y), "n_landmarks") for bad in (0, 2.5)),
        *(
            ({name: "other"}, (X, Y), name)
            for name in (
                "kernel",
                "backend",
                "device",
                "precision",
                "solver",
                "reweight",
                "random_state",
            )
        ),
        (PRECOMPUTED, (K[:, 1:], Y), "square"),
        (PRECOMPUTED, (np.triu(K), Y), "symmetric"),
        (PRECOMPUTED, (K - K.mean(), Y), "steps=0"),
        ({**PRECOMPUTED, "n_landmarks": 5}, (K, Y), "n_landmarks"),
    ],
)
def test_bad_fit_names_its_cause_and_keeps_the_last_model(parameters, arguments, cause):
    model = RaWaClassifier().fit(X[:, :2], Y)
    before, defaults = model.predict_proba(X[:, :2]), model.get_params()
    with pytest.raises(ValueError, match=cause):
        model.set_params(**parameters).fit(*arguments)
    assert_array_equal(model.set_params(**defaults).predict_proba(X[:, :2]), before)


@pytest.mark.parametrize("on_device", [False, True])
def test_bad_rows_are_refused_on_every_backend(target, on_device):
    place = target.asarray if on_device else np.asarray
    model = target.make_classifier().fit(X, Y)
    cases = {"NaN": _with(X, np.nan), "infinity": _with(X, -np.inf), "0 sample": X[:0]}
    for cause, rows in {**cases, "3 features": X[:, :3], "2D array": X[0]}.items():
        with pytest.raises(ValueError, match=cause):
            model.predict(place(rows))
    for cause, rows in cases.items():
        with pytest.raises(ValueError, match=cause):
            model.fit(place(rows), Y[: len(rows)])


def test_masked_input_is_refused():
    model = RaWaClassifier().fit(X, Y)
    for call in (lambda rows: model.fit(rows, Y), model.predict):
        with pytest.raises(ValueError, match="masked"):
            call(np.ma.masked_greater(X, 2))
