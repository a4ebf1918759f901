"""The Nyström model."""

import tracemalloc
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from rawa_accel import RaWaClassifier, load
from rawa_accel._backends import open_backend
from rawa_accel._core.calibration import held_out
from rawa_accel._core.config import FitConfig
from rawa_accel._core.data import TrainingSet
from rawa_accel._core.nystrom import basis, landmarks, normal_matrix
from rawa_accel._core.nystrom import fit as nystrom
from rawa_accel._estimators import training
from rawa_accel._estimators.labels import make_targets
from tests import reference
from tests.samples import make_blobs


def compute_nystrom_scores(model, X, y, Q):
    """Return the scores of Q with k replaced by k(·,Z)·K_ZZ⁺·k(Z,·), and degrees of at least 1."""
    Z = model.centres_
    factor = np.linalg.cholesky(reference.compute_kernel(Z, Z, model.gamma_, model.kernel))
    train, queries = (
        np.linalg.solve(factor, reference.compute_kernel(Z, rows, model.gamma_, model.kernel)).T
        for rows in (X, Q)
    )
    K = train @ train.T
    degrees = np.maximum(K.sum(axis=1), 1)
    C = reference.compute_coefficients(
        K, reference.encode_one_hot(y), **reference.get_walk_parameters(model), degrees=degrees
    )
    return queries @ train.T @ C


@pytest.fixture
def streamed(monkeypatch):
    """Read even a small input in blocks."""
    monkeypatch.setattr(training, "_HELD_ROWS", 0)


@pytest.mark.parametrize(
    ("parameters", "solver", "tolerance"),
    [
        ({}, "cholesky", 1e-9),
        ({"solver": "cg", "steps": 5, "laziness": 0.25}, "cg", 1e-3),
        ({"kernel": "exponential", "regularization": 0, "steps": 0}, "eigh", 1e-9),
        ({"gamma": 3.0, "laziness": 0}, "cholesky", 1e-9),  # Here degrees need their floor.
    ],
)
def test_scores_match_reference(target, parameters, solver, tolerance):
    X, y, Q = make_blobs(250)
    model = target.make_classifier(n_landmarks=8, **parameters).fit(X, y)
    assert (model.solver_, model.centres_.shape) == (solver, (8, 4))
    assert_allclose(
        model.decision_function(Q), compute_nystrom_scores(model, X, y, Q), atol=tolerance
    )


@pytest.mark.parametrize("solver", ["cg", "cholesky"])
@pytest.mark.parametrize("regularization", [0.3, 1e-6])
def test_streamed_scores_match_reference_in_mixed_precision(
    streamed, monkeypatch, solver, regularization
):
    monkeypatch.setattr(basis, "_MIN_FLOAT32_PAIRS", 0)
    monkeypatch.setattr(nystrom, "_MAX_SAMPLE_RATIO", 3)
    X, y, Q = make_blobs(1500, 12)
    model = RaWaClassifier(n_landmarks=230, solver=solver, regularization=regularization).fit(X, y)
    assert model.solver_ == solver
    assert_allclose(model.decision_function(Q), compute_nystrom_scores(model, X, y, Q), atol=1e-3)


@pytest.mark.parametrize(
    ("n_features", "spread", "count", "dtype"),
    [(3, 30, 100, "float32"), (3, 600, 330, "float64"), (300, 7, 330, "float64")],
)
def test_validation_queries_select_dtype(monkeypatch, n_features, spread, count, dtype):
    """Far clusters need not cost digits, while near ones with dense landmarks may."""
    monkeypatch.setattr(basis, "_MIN_FLOAT32_PAIRS", 0)
    rng = np.random.default_rng(0)
    cluster, offsets = rng.integers(4, size=2500), rng.normal(size=(2500, 3)) / 3**0.5
    X = spread * rng.normal(size=(4, n_features))[cluster] / n_features**0.5
    X += offsets @ np.linalg.qr(rng.normal(size=(n_features, 3)))[0].T
    y = (cluster + (offsets[:, 0] > rng.normal(0, 0.3, 2500))) % 3
    model = RaWaClassifier(n_landmarks=count, gamma=1, regularization=0.02, backend="numpy")
    with mock.patch.object(nystrom, "CrossKernel", wraps=basis.CrossKernel) as cross_kernel:
        model.fit(X, y)
    assert cross_kernel.call_args.args[2].landmarks.dtype == dtype
    exact = clone(model).set_params(precision="float64").fit(X, y)
    assert_allclose(model.decision_function(X), exact.decision_function(X), atol=1e-3)


@pytest.fixture
def large_rank(monkeypatch):
    """Take the paths of a fit on thousands of landmarks, with a few hundred."""
    monkeypatch.setattr(basis, "_MIN_FLOAT32_PAIRS", 0)
    monkeypatch.setattr(normal_matrix, "_MAX_THREAD_LOCAL_RANK", 0)
    monkeypatch.setattr(normal_matrix, "_TILES_PER_BATCH", 2)
    monkeypatch.setattr(landmarks, "_MIN_THINNED_RANK", 50)
    monkeypatch.setattr(landmarks, "_BLOCK_SIZE", 50)
    monkeypatch.setattr(landmarks, "_LARGE_BLOCK_SIZE", 80)
    monkeypatch.setattr("rawa_accel._core.solvers.pivoted_cholesky._COPY_COST", 10)


def use_small_tiles(monkeypatch, backend):
    monkeypatch.setattr(type(backend), "get_tile_size", lambda *_: 96)


def test_large_rank_paths_match_reference(target, large_rank, monkeypatch):
    if target.name == "jax" and target.device == "cpu":
        pytest.skip("JAX takes ten seconds to compile so many shapes.")
    use_small_tiles(monkeypatch, target.backend)
    X, y, Q = make_blobs(1152, 12)
    factorize = mock.Mock(wraps=nystrom.factorize_normal_matrix)
    monkeypatch.setattr(nystrom, "factorize_normal_matrix", factorize)
    model = target.make_classifier(n_landmarks=192, solver="cg").fit(X, y)
    assert (model.solver_, len(model.centres_)) == ("cg", 192)
    assert factorize.call_args.args[-1] == 1  # The depth: only one of two tile columns is divided.
    assert_allclose(model.decision_function(Q), compute_nystrom_scores(model, X, y, Q), atol=1e-3)


@pytest.mark.parametrize("solver", ["cg", "cholesky", "eigh"])
@pytest.mark.parametrize(
    ("n_features", "gamma", "regularization"), [(2, 8, 0.3), (6, 1, 0.03), (20, 0.01, 1e-5)]
)
def test_tolerance_holds_with_outliers_and_repeats(
    large_rank, streamed, monkeypatch, solver, n_features, gamma, regularization
):
    use_small_tiles(monkeypatch, open_backend("numpy"))
    X, y, Q = make_blobs(3000, n_features)
    X[:20] *= np.geomspace(2, 1000, 20)[:, None]
    X[20:400] = X[400:420].repeat(19, axis=0)
    model = RaWaClassifier(gamma, regularization=regularization, n_landmarks=250, solver=solver)
    queries = np.r_[Q, X]
    actual = model.fit(X, y).decision_function(queries)
    assert (model.solver_, len(model.centres_)) == (solver, 250)
    expected = model.set_params(precision="float64", solver="cholesky").fit(X, y)
    assert_allclose(actual, expected.decision_function(queries), atol=6e-4)


def test_indefinite_partial_preconditioner_is_rebuilt_at_full_depth(large_rank, monkeypatch):
    use_small_tiles(monkeypatch, open_backend("numpy"))
    depths, factorize = [], nystrom.factorize_normal_matrix

    def fail_once(*arguments):
        depths.append(arguments[-1])
        return factorize(*arguments) if len(depths) > 1 else None

    monkeypatch.setattr(nystrom, "factorize_normal_matrix", fail_once)
    X, y, Q = make_blobs(1200, 12)
    model = RaWaClassifier(n_landmarks=200, solver="cg").fit(X, y)
    assert (depths, model.solver_) == ([1, 3], "cg")
    assert_allclose(model.decision_function(Q), compute_nystrom_scores(model, X, y, Q), atol=1e-3)


def test_stalled_iteration_falls_back_to_cholesky(large_rank, monkeypatch):
    monkeypatch.setattr(nystrom, "solve_conjugate_gradient", lambda *_, **__: None)
    X, y, Q = make_blobs(1200, 12)
    model = RaWaClassifier(n_landmarks=100, solver="cg").fit(X, y)
    assert model.solver_ == "cholesky"
    assert_allclose(model.decision_function(Q), compute_nystrom_scores(model, X, y, Q), atol=1e-3)


def test_thinning_raises_kernel_residual_only_slightly(large_rank, monkeypatch):
    X, y, _ = make_blobs(2000, 5)

    def measure_residual():
        model = RaWaClassifier(n_landmarks=300).fit(X, y)
        Z, gamma = model.centres_, model.gamma_
        factor = np.linalg.cholesky(reference.compute_kernel(Z, Z, gamma))
        return 1 - np.mean(
            np.sum(np.linalg.solve(factor, reference.compute_kernel(Z, X, gamma)) ** 2, 0)
        )

    thinned = measure_residual()
    monkeypatch.setattr(landmarks, "_MIN_THINNED_RANK", 300)
    assert thinned < 1.4 * measure_residual()


@pytest.mark.parametrize(("max_bytes", "cached_row_count"), [(1e9, 900), (8e4, 500), (1e4, 0)])
def test_cached_kernel_gives_same_scores(monkeypatch, max_bytes, cached_row_count):
    monkeypatch.setattr(basis, "_MIN_CACHED_OPERATIONS", 0)
    monkeypatch.setattr(basis, "_MAX_HOST_CACHE_BYTES", max_bytes)
    X, y, Q = make_blobs(900, 64)
    with mock.patch.object(basis, "_cache_block", wraps=basis._cache_block) as cache_block:
        model = RaWaClassifier(n_landmarks=20, solver="cg", steps=2, backend="numpy").fit(X, y)
    assert sum(len(call.args[1]) for call in cache_block.call_args_list) == cached_row_count
    assert_allclose(model.decision_function(Q), compute_nystrom_scores(model, X, y, Q), atol=1e-3)


def test_cached_kernel_on_each_backend(target, monkeypatch):
    monkeypatch.setattr(basis, "_MIN_CACHED_OPERATIONS", 0)
    monkeypatch.setattr(basis, "_MIN_CACHED_FEATURES", 0)
    X, y, Q = make_blobs(250)
    model = target.make_classifier(n_landmarks=8, solver="cg").fit(X, y)
    assert_allclose(model.decision_function(Q), compute_nystrom_scores(model, X, y, Q), atol=1e-3)


@pytest.mark.parametrize("has_duplicates", [False, True])
def test_streamed_fit_ignores_row_order(streamed, has_duplicates):
    X, y, Q = make_blobs(3000)
    X = X.round() if has_duplicates else X
    order = np.random.default_rng(0).permutation(len(y))
    model = RaWaClassifier(n_landmarks=40).fit(X, y)
    shuffled = clone(model).fit(np.asfortranarray(X[order]), y[order])
    assert_array_equal(shuffled.centres_, model.centres_)
    assert_allclose(shuffled.decision_function(Q), model.decision_function(Q), atol=1e-3)


@pytest.mark.parametrize("count", [60, 1000])
def test_landmark_count_of_all_rows_gives_exact_model(target, count):
    X, y, Q = make_blobs()
    reference.assert_within_tolerance(
        target.make_classifier(n_landmarks=count).fit(X, y), X, y, np.r_[Q, 50 * Q]
    )


def test_landmarks_that_span_the_kernel_reproduce_the_exact_model():
    X, y, Q = make_blobs(900, 2)
    model = RaWaClassifier(n_landmarks=899).fit(X, y)
    assert len(model.centres_) < 400
    assert_allclose(
        model.decision_function(Q), reference.compute_scores(model, X, y, Q)[0], atol=1e-4
    )


@pytest.mark.parametrize("seed", range(3))
def test_rare_classes_and_outliers_get_landmarks(seed):
    X, y, _ = make_blobs(30_000, 10)
    y[[17, 20_017]] = 3  # Among the others, so that only their label sets them apart.
    outliers = [5, 12_345, 29_999]
    X[outliers, [0, 1, 2]] += 40
    model = RaWaClassifier(n_landmarks=60, random_state=seed).fit(X, y)
    chosen = {row.tobytes() for row in model.centres_}
    assert all(X[row].tobytes() in chosen for row in [17, 20_017, *outliers])
    assert_array_equal(model.predict(X[outliers]), y[outliers])


def test_streaming_honours_weights_and_reweighting(streamed):
    X, y, Q = make_blobs(500)
    weights = np.random.default_rng(0).integers(0, 3, len(y))
    model = RaWaClassifier(n_landmarks=20).fit(X, y, weights)
    repeated = np.repeat(X, weights, axis=0), np.repeat(y, weights)
    assert model.gamma_ == pytest.approx(reference.compute_scale_gamma(repeated[0]))
    expected = compute_nystrom_scores(model, *repeated, Q)
    assert_allclose(model.decision_function(Q), expected, atol=1e-3)
    change = model.set_params(reweight=True).fit(X, y, weights).decision_function(Q) - expected
    assert 1e-3 < np.abs(change).max() < 0.2


@pytest.mark.slow
def test_memmap_is_streamed_and_model_file_holds_only_landmarks(tmp_path):
    X, y, Q = make_blobs(100_000, 100)
    np.save(tmp_path / "rows.npy", X.astype(np.float32))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    tracemalloc.start()
    model = RaWaClassifier(n_landmarks=40, backend="numpy").fit(rows, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes * 0.75
    assert model.score(X[:2000], y[:2000]) > 0.99
    model.save(tmp_path / "model.rawa")
    assert (tmp_path / "model.rawa").stat().st_size < 25_000
    assert_array_equal(load(tmp_path / "model.rawa").predict_proba(Q), model.predict_proba(Q))


def test_degenerate_input(streamed):
    model = RaWaClassifier(n_landmarks=5).fit(np.ones((50, 2)), [0] * 30 + [1] * 20)
    assert_allclose(model.decision_function([[1, 1]]), -10 / 50.3)
    X, y, _ = make_blobs()
    assert len(RaWaClassifier(n_landmarks=1).fit(X, y).centres_) == 1
    X[-1, -1] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        RaWaClassifier(n_landmarks=5).fit(X, y)


def test_too_many_landmarks_are_refused():
    with pytest.raises(MemoryError, match=r"bytes.*Lower n_landmarks"):
        RaWaClassifier(n_landmarks=400_000).fit(np.zeros((500_000, 1)), np.arange(500_000) % 2)


@pytest.mark.parametrize(("laziness", "tolerance"), [(1.0, 1e-7), (0.5, 0.02)])
def test_leave_one_out_scores_match_refit(target, laziness, tolerance):
    X, y, _ = make_blobs(120)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    data, engine = TrainingSet(X, make_targets(y, len(y), weights)), target.backend
    config = FitConfig(gamma=0.3, laziness=laziness, steps=1, regularization=0.1, n_landmarks=60)
    kernel, index = data.fit_kernel(engine, config), np.arange(6)
    with engine.solver_context():
        model, solved = nystrom.fit_landmarks(engine, data, kernel, config)
        actual = solved.compute_scores(data.take(index), index)
        for row in index:
            rest = data.take(np.delete(np.arange(len(y)), row))
            refit, _ = nystrom.fit_landmarks(engine, rest, kernel, config, model.centres)
            expected = reference.compute_kernel(X[[row]], model.centres, 0.3) @ refit.coefficients
            assert_allclose(actual[row], expected[0], atol=tolerance)


def test_leave_one_out_scores_do_not_depend_on_depth(large_rank, monkeypatch):
    backend, (X, y, _) = open_backend("numpy"), make_blobs(1100, 12)
    use_small_tiles(monkeypatch, backend)
    data, indices = TrainingSet(X, make_targets(y, len(y), None)), np.arange(200)
    config = FitConfig(
        laziness=0.5, steps=1, regularization=0.3, n_landmarks=200, solver="cholesky"
    )
    kernel = data.fit_kernel(backend, config)
    scores = {}
    for name in "auto", "float64":
        _, scorer = nystrom.fit_landmarks(backend, data, kernel, replace(config, precision=name))
        scores[scorer.normal_factor.depth] = scorer.compute_scores(data.take(indices), indices)
    assert_allclose(scores[1], scores[3], atol=1e-3)


@pytest.mark.parametrize("relation", [None, "groups", "copies"])
def test_related_rows_are_held_out_together(monkeypatch, relation):
    """The labels are noise, so any confidence would come from related rows."""
    monkeypatch.setattr(held_out, "MAX_UNSAMPLED_ROWS", 300)
    monkeypatch.setattr(training, "_HELD_ROWS", 0)
    rng, groups = np.random.default_rng(0), np.arange(900) // (3 if relation else 1)
    X, y = rng.normal(size=(900, 20))[groups], rng.integers(2, size=900)[groups]
    X += 0 if relation == "copies" else rng.normal(size=X.shape) / 1000
    model = RaWaClassifier(0.1, n_landmarks=300)
    model.fit(X, y, groups=groups if relation == "groups" else None)
    assert model.predict_proba(X[:200]).max(axis=1).mean() < 0.75
