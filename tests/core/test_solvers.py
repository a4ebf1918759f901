"""The solvers of an exact fit, each alone and as the planner combines them."""

import logging
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import solve_triangular

from rawa_accel import RaWaClassifier
from rawa_accel._backends import open_backend
from rawa_accel._backends.base import KernelSpec
from rawa_accel._core import fit
from rawa_accel._core.config import FitConfig
from rawa_accel._core.operator import KernelOperator, KernelPoints
from rawa_accel._core.solvers import conjugate_gradient, iterative
from rawa_accel._core.solvers.base import RidgeSystem
from rawa_accel._core.solvers.conjugate_gradient import apply_in_sequence, solve_conjugate_gradient
from rawa_accel._core.solvers.cost_model import CostModel
from rawa_accel._core.solvers.direct import CholeskySolver, EighSolver
from rawa_accel._core.solvers.iterative import (
    ConjugateGradientSolver,
    IterativeRefinement,
    ScoreErrorEstimator,
)
from rawa_accel._core.solvers.planner import select_solvers
from rawa_accel._core.solvers.preconditioners import (
    AdaptiveBuilder,
    Float32CholeskyBuilder,
    PreconditionerKind,
    PreconditionerPlan,
    factorize_in_float32,
)
from rawa_accel._core.solvers.woodbury import _find_neighborhoods, build_vecchia_factor
from tests import reference
from tests.samples import make_blobs

X, Y, Q = make_blobs(1200)
HOST = open_backend("numpy")
SOLVERS = {
    "cholesky": lambda costs, ridge: CholeskySolver(costs),
    "eigh": lambda costs, ridge: EighSolver(costs),
    "adaptive": lambda costs, ridge: ConjugateGradientSolver(costs, AdaptiveBuilder(costs)),
    "float32 factor": lambda costs, ridge: ConjugateGradientSolver(
        costs, Float32CholeskyBuilder(costs, ridge)
    ),
}


def make_operator(backend, points, bits):
    nodes = KernelPoints(backend.asarray(points), KernelSpec(root=False, direct=False))
    return KernelOperator(backend, nodes, getattr(backend.xp, f"float{bits}"))


def measure_score_error(backend, make_solver, bits, regularization, gamma=0.2):
    """Solve for the labels of X with one solver, and return the largest error of Q's scores."""
    labels = reference.encode_one_hot(Y).T
    config = FitConfig(laziness=1, steps=0, regularization=regularization)
    with backend.solver_context():
        operator = make_operator(backend, X * math.sqrt(gamma), bits)
        system = RidgeSystem(operator, np.ones(len(X)), config)
        solver = make_solver(CostModel(backend, *X.shape, 3, operator.dtype), system.ridge)
        solution = solver.solve(system, backend.asarray(labels), math.inf)
        coefficients = backend.to_numpy(solution.coefficients)
    matrix = reference.compute_kernel(X, X, gamma) + regularization * np.eye(len(X))
    errors = coefficients - np.linalg.solve(matrix, labels)
    return np.abs(reference.compute_kernel(np.r_[Q, 2 * Q], X, gamma) @ errors).max()


def limit_memory(monkeypatch, byte_count):
    monkeypatch.setattr(type(HOST), "get_free_bytes", lambda self: byte_count)


@pytest.mark.parametrize("name", SOLVERS)
def test_each_solver_meets_the_tolerance_in_float64(target, name):
    assert measure_score_error(target.backend, SOLVERS[name], 64, 1e-4) < 6e-4


@pytest.mark.parametrize("name", ["cholesky", "adaptive"])
def test_refinement_corrects_a_float32_solution(target, caplog, name):
    def make_refined_solver(costs, ridge):
        return IterativeRefinement(SOLVERS[name](costs, ridge))

    with caplog.at_level(logging.INFO):
        error = measure_score_error(target.backend, make_refined_solver, 32, 1e-3, gamma=0.02)
    assert "refining it in float64" in caplog.text
    assert error < 6e-4


def test_upcast_product_has_only_the_rounding_of_the_stored_kernel(target):
    backend, values = target.backend, np.random.default_rng(0).normal(size=(len(X), 3))
    with backend.solver_context():
        operator = make_operator(backend, X, 32)
        operator.store()
        stored = backend.to_numpy(backend.assemble_matrix(operator.get_tiles()))
        product = backend.to_numpy(operator.multiply_upcast(backend.asarray(values)))
    assert_allclose(product, stored.astype(float) @ values, rtol=0, atol=1e-12)


def test_failed_float32_check_without_refinement_restarts_in_float64(monkeypatch):
    monkeypatch.setattr(iterative, "COEFFICIENT_TOLERANCE", 0.0)
    monkeypatch.setattr(iterative, "is_propagation_accurate", lambda *_: False)
    dtypes, check = [], iterative._is_accurate
    monkeypatch.setattr(
        iterative, "_is_accurate", lambda *a: dtypes.append(a[0].operator.dtype) or check(*a)
    )
    model = RaWaClassifier(solver="cg").fit(X, Y)
    assert dtypes == [np.float32, np.float64]
    reference.assert_within_tolerance(model, X, Y, Q)


def test_rounded_residual_is_replaced_before_convergence(caplog):
    def make_solver(costs, ridge):
        return IterativeRefinement(SOLVERS["adaptive"](costs, ridge))

    with caplog.at_level(logging.INFO):
        error = measure_score_error(HOST, make_solver, 32, 3e-3, gamma=0.02)
    assert caplog.messages == ["The residual is rounded too much; refining it in float64."]
    assert error < 6e-4


@pytest.mark.parametrize(("regularization", "expected_count"), [(0.3, 3), (1e12, 4)])
def test_last_step_of_the_walk_takes_a_product_only_at_a_large_ridge(
    monkeypatch, regularization, expected_count
):
    calls, multiply = [], KernelOperator.multiply
    monkeypatch.setattr(KernelOperator, "multiply", lambda *a: calls.append(1) or multiply(*a))
    rows, labels = X[:200], Y[:200]
    model = RaWaClassifier(0.2, 0.5, 3, regularization, solver="cholesky").fit(rows, labels)
    assert len(calls) == expected_count
    expected = reference.compute_scores(model, rows, labels, rows)[0]
    assert_allclose(model.decision_function(rows), expected, atol=1e-9 * np.abs(expected).max())


def test_deflation_saves_iterations_on_wide_data(monkeypatch):
    rows = np.random.default_rng(0).normal(size=(len(X), 200)) / np.arange(1, 201) ** 0.5
    calls, estimate = [], ScoreErrorEstimator.estimate_error
    monkeypatch.setattr(
        ScoreErrorEstimator, "estimate_error", lambda *a: calls.append(1) or estimate(*a)
    )
    iteration_counts = []
    for deflated_rank in (0, 864):
        plan = PreconditionerPlan(PreconditionerKind.DIAGONAL, 0.0, False, deflated_rank)
        monkeypatch.setattr(AdaptiveBuilder, "plan_preconditioner", lambda *_, plan=plan: plan)
        calls.clear()
        model = RaWaClassifier(regularization=0.03, solver="cg").fit(rows, Y)
        reference.assert_within_tolerance(model, rows, Y, rows[:50] + 0.1)
        iteration_counts.append(len(calls))
    assert iteration_counts[1] < 0.9 * iteration_counts[0]


def test_refinement_skips_float64_for_an_accurate_solution(caplog):
    with caplog.at_level(logging.INFO):
        model = RaWaClassifier(solver="cg").fit(X, Y)
    assert "refining" not in caplog.text
    reference.assert_within_tolerance(model, X, Y, Q)


@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize(("precision", "tolerance"), [("auto", 1e-3), ("float64", 1e-7)])
def test_conjugate_gradient_fit(target, monkeypatch, is_stored, precision, tolerance):
    monkeypatch.setattr(CostModel, "stores_kernel", is_stored)
    if not is_stored:
        monkeypatch.delattr(KernelOperator, "store")
    model = target.make_classifier(solver="cg", precision=precision, steps=2).fit(X, Y)
    assert model.solver_ == "cg"
    reference.assert_within_tolerance(model, X, Y, np.concatenate([Q, 30 * Q]), tolerance)


@pytest.mark.parametrize("row_count", [1000, 1100], ids=["float64", "float32"])
def test_label_margins_of_near_duplicate_rows_meet_the_tolerance(row_count):
    rng = np.random.default_rng(0)
    rows = np.repeat(rng.normal(size=(550, 10)), 2, axis=0) + 0.01 * rng.normal(size=(1100, 10))
    labels = rng.integers(2, size=1100)
    rows, labels = rows[:row_count], labels[:row_count]
    expected, actual = (
        RaWaClassifier(0.5, steps=0, regularization=0.02, **options).fit(rows, labels).dual_coef_
        for options in ({"solver": "cholesky", "precision": "float64"}, {"solver": "cg"})
    )
    # The scaled scores of a distant query are the coefficients of its nearest row.
    assert np.all(np.ptp(actual - expected, axis=1) < 2e-3 * np.maximum(1, expected.max(axis=1)))


def test_conjugate_gradient_fit_with_weights_and_precomputed_kernel():
    weights = np.random.default_rng(0).lognormal(size=len(Y))
    expected = RaWaClassifier(0.2, precision="float64", solver="eigh").fit(X, Y, weights)
    kernels = reference.compute_kernel(X, X, 0.2), reference.compute_kernel(Q, X, 0.2)
    for model, rows, queries in [
        (RaWaClassifier(0.2), X, Q),
        (RaWaClassifier(kernel="precomputed"), *kernels),
    ]:
        assert model.set_params(solver="cg").fit(rows, Y, weights).solver_ == "cg"
        assert_allclose(model.decision_function(queries), expected.decision_function(Q), atol=1e-3)


@pytest.mark.parametrize(
    ("regularization", "deflated_rank"), [(0.3, 0), (0.3, 768), (0.01, 0), (0.01, 384)]
)
@pytest.mark.parametrize("kind", PreconditionerKind)
def test_each_preconditioner_with_outliers_and_near_duplicates(
    target, monkeypatch, kind, regularization, deflated_rank
):
    is_redundant = regularization < 0.3 or (deflated_rank and kind is PreconditionerKind.VECCHIA)
    if target.name != "numpy" and is_redundant:
        pytest.skip("Another case covers this backend's operations in far less time.")
    plan = PreconditionerPlan(kind, 0.0, False, deflated_rank)
    monkeypatch.setattr(AdaptiveBuilder, "plan_preconditioner", lambda *_: plan)
    monkeypatch.setattr(type(target.backend), "get_tile_size", lambda *_: 384)
    rows = X.copy()
    rows[:10] *= 50
    rows[-200:] = rows[:200] + 1e-4
    model = target.make_classifier(gamma=3.0, regularization=regularization, solver="cg").fit(
        rows, Y
    )
    assert model.solver_ == "cg"
    reference.assert_within_tolerance(model, rows, Y, np.concatenate([Q, rows[:20] + 0.1, 30 * Q]))


@pytest.mark.parametrize("n_features", [3, 70])
def test_vecchia_factor_whitens_a_local_kernel(n_features):
    rng = np.random.default_rng(0)
    points = 3 * rng.normal(size=(1500, 3)) @ np.linalg.qr(rng.normal(size=(n_features, 3)))[0].T
    factor = build_vecchia_factor(make_operator(HOST, points, 64), [], np.full(1500, 0.01))
    matrix = factor.multiply(np.eye(1500))
    assert_allclose(factor.multiply_transposed(np.eye(1500)), matrix.T)
    assert_allclose(factor.multiply_gram(np.eye(1500)), matrix.T @ matrix, atol=1e-9)
    system = reference.compute_kernel(points, points, 1) + 0.01 * np.eye(1500)
    eigenvalues = np.linalg.eigvalsh(matrix @ system @ matrix.T)
    assert 0.5 < eigenvalues[0] < eigenvalues[-1] < 2


def test_vecchia_blocks_do_not_span_clusters_of_unequal_size():
    rng = np.random.default_rng(0)
    clusters = rng.permutation(np.repeat([0, 1], [192 * 2, 192 * 6]))
    points = np.float32(rng.normal(size=(len(clusters), 5)) + 20 * clusters[:, None])
    blocks = [indices[-size:] for indices, size in _find_neighborhoods(points)]
    assert sorted(np.concatenate(blocks)) == list(range(len(points)))
    assert [len(set(clusters[block])) for block in blocks] == [1] * 8


def test_vecchia_blocks_of_coincident_points_are_whole():
    sizes = [size for _, size in _find_neighborhoods(np.ones((500, 3), np.float32))]
    assert sizes == [192, 192, 116]


@pytest.mark.parametrize("gamma", [0.002, 0.05, 30])
def test_float32_factor_is_nearly_an_inverse(gamma):
    points = np.random.default_rng(0).normal(size=(901, 12))
    operator = make_operator(HOST, points * math.sqrt(gamma), 64)
    factor = factorize_in_float32(operator, np.full(len(points), 1e-4), 0.0)
    lower = np.tril(HOST.assemble_matrix(factor.tiles))
    vectors = solve_triangular(lower.T.astype(float), points)
    products = reference.compute_kernel(points, points, gamma) @ vectors + 1e-4 * vectors
    assert_allclose(solve_triangular(lower, products, lower=True), points, atol=0.02)
    assert lower.dtype == np.float32
    assert np.abs(lower[lower != 0]).min() > 1e-19  # So no product of two is subnormal.


def test_zero_and_dependent_columns_do_not_break_block_iteration():
    matrix = np.diag([1.0, 2, 3, 4])
    rhs = np.array([[0.0, 1, 1, -2], [0, 0, 1, -2], [0, 0, 1, -2], [0, 0, 1, -2]])
    iterate = solve_conjugate_gradient(
        HOST,
        apply_in_sequence(HOST, np.copy, matrix.__matmul__),
        rhs,
        lambda each: np.abs(each.residual).max() / 1e-12,
    )
    assert_allclose(matrix @ iterate.solution, rhs, atol=1e-12)


def test_stalled_iteration_falls_back_to_cholesky(monkeypatch, caplog):
    monkeypatch.setattr(conjugate_gradient, "MAX_ITERATIONS", 2)
    with caplog.at_level(logging.INFO):
        model = RaWaClassifier(10.0, regularization=1e-6, solver="cg").fit(X, Y)
    assert "stalled" in caplog.text
    assert model.solver_ == "cholesky"
    reference.assert_within_tolerance(model, X, Y, Q)


def test_stalled_iteration_raises_if_no_direct_solver_fits(monkeypatch):
    limit_memory(monkeypatch, 5.5e6)
    monkeypatch.setattr(conjugate_gradient, "MAX_ITERATIONS", 10)
    with pytest.raises(RuntimeError, match=r"did not reach.*bytes.*Raise regularization"):
        RaWaClassifier(3.0, regularization=1e-6).fit(X, Y)


def test_auto_is_matrix_free_when_memory_is_short(monkeypatch):
    X, y, Q = make_blobs(2500)
    limit_memory(monkeypatch, 14e6)
    model = RaWaClassifier().fit(X, y)
    assert model.solver_ == "cg"
    reference.assert_within_tolerance(model, X, y, Q)
    with pytest.raises(MemoryError, match="solver='cg'"):
        RaWaClassifier(solver="cholesky").fit(X, y)
    limit_memory(monkeypatch, 1e6)
    with pytest.raises(MemoryError, match=r"needs [\d,]+ bytes.*n_landmarks"):
        RaWaClassifier().fit(X, y)


@pytest.mark.parametrize("kernel", ["rbf", "exponential"])
@pytest.mark.parametrize("norm", [9.9, 60, 290])
def test_float32_suffices_for_close_pairs_far_from_the_mean(monkeypatch, kernel, norm):
    rng = np.random.default_rng(0)
    clusters = rng.normal(size=(150, 70))
    clusters *= (norm - 0.5) / np.linalg.norm(clusters, axis=1, keepdims=True)
    rows = np.tile(np.r_[clusters, -clusters], (4, 1)) + rng.normal(size=(1200, 70)) / 30
    dtypes, propagate = [], fit.propagate_labels
    monkeypatch.setattr(
        fit, "propagate_labels", lambda *args: dtypes.append(args[0].dtype) or propagate(*args)
    )
    model = RaWaClassifier(1.0, 0.0, 1, 0.05, kernel=kernel).fit(rows, Y)
    assert dtypes == [np.float32]
    reference.assert_within_tolerance(model, rows, Y, np.concatenate([rows[:50], 30 * rows[:50]]))


@pytest.mark.parametrize(
    ("shape", "free_bytes", "stores_kernel", "first_solver"),
    [
        ((1_500, 8, 10), 24e9, True, "cholesky"),
        ((15_000, 16, 26), 24e9, True, "cg"),
        ((60_000, 784, 10), 24e9, True, "cg"),
        ((60_000, 784, 10), 8e9, False, "cg"),
        ((100_000, 16, 10), 500e9, False, "cg"),
    ],
)
def test_planner_follows_size_and_memory(
    monkeypatch, shape, free_bytes, stores_kernel, first_solver
):
    limit_memory(monkeypatch, free_bytes)
    costs = CostModel(HOST, *shape, np.float32)
    config = FitConfig(laziness=0.95, steps=1, regularization=0.3)
    assert costs.stores_kernel == stores_kernel
    assert select_solvers(costs, config, np.full(shape[0], 0.3))[0].name == first_solver


def test_fit_shows_progress_only_if_verbose(capsys):
    RaWaClassifier(solver="cg").fit(X, Y)
    assert capsys.readouterr() == ("", "")
    RaWaClassifier(solver="cg", verbose=True).fit(X, Y)
    printed = capsys.readouterr()
    assert "Conjugate gradients" in printed.err
    assert printed.out == ""
