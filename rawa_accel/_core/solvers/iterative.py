"""The iterative solvers, and the checks at which they stop.

Conjugate gradients stop on an estimate of the error in the scores. Mixed-precision iterative
refinement wraps any solver, and stops on a float64 check of the residual.
"""

import logging
import math
from functools import partial
from typing import Any

import numpy as np

from rawa_accel._core.operator import KernelOperator, KernelPoints
from rawa_accel._core.precision import (
    COEFFICIENT_TOLERANCE,
    RESIDUAL_TOLERANCE,
    is_propagation_accurate,
)
from rawa_accel._core.solvers import conjugate_gradient
from rawa_accel._core.solvers.base import (
    Preconditioner,
    PreconditionerBuilder,
    RidgeSystem,
    Solution,
    Solver,
)
from rawa_accel._core.solvers.conjugate_gradient import Iterate, solve_conjugate_gradient
from rawa_accel._core.solvers.cost_model import CostModel
from rawa_accel._utils.arrays import Array, HostArray, LinearMap

logger = logging.getLogger(__name__)

# Validation queries are points between two training rows, at these multiples of their norm.
_QUERY_SCALES, _QUERIES_PER_SCALE = (1.0, 1.5, 2.0, 4.0), 24
# A query that is not among the validation queries may have an error this many times as large.
_VALIDATION_SAFETY = 2.0
# A distant query is scored in float64, and its label needs a margin of 2e-3 only.
_COEFFICIENT_WEIGHT, _MARGIN_WEIGHT = 0.4, 0.3


_MAX_REFINEMENTS = 3
_SAMPLE_ROWS = 32
# From this width on, recomputing K in float64 costs several times as much as upcasting it.
_MIN_UPCAST_FEATURES = 256
# Within this norm, ‖a‖² + ‖b‖² − 2a·b in float64 is still 10,000 times as accurate as float32.
_MAX_EXPANDED_NORM = 100.0


class ConjugateGradientSolver:
    """Conjugate gradients with the preconditioner that `builder` makes."""

    def __init__(self, costs: CostModel, builder: PreconditionerBuilder) -> None:
        self.name = builder.solver_name
        self._costs = costs
        self._builder = builder

    def estimate_cost(self) -> float:
        return self._builder.estimate_solve_cost()

    def get_required_bytes(self) -> float:
        return self._builder.get_required_bytes()

    def solve(self, system: RidgeSystem, rhs: Array, max_cost: float) -> Solution | None:
        preconditioner = self._builder.build(system, max_cost)
        if preconditioner is None:
            return None
        iteration_cost = self._costs.estimate_iteration() + preconditioner.cost
        max_iterations = min(conjugate_gradient.MAX_ITERATIONS, max_cost / iteration_cost)
        return _iterate(system, preconditioner, ScoreErrorEstimator(system), max_iterations, rhs)


class ScoreErrorEstimator:
    """Estimates how far the scores of an iterate are from those of the exact solution.

    A residual r changes the score of a query x by r·(K + λI)⁻¹k(X, x), and that vector has a norm
    of at most 1/(2√λ). The resulting bound ‖r‖/(2√λ) assumes the worst direction, and is hundreds
    of times too large on a large training set. So the estimate is the largest of three parts:

    - that bound for each row's residual alone, which covers errors that are confined to a few rows;
    - the error of the scores of validation queries, inside and outside the training data;
    - the error of each coefficient, since a distant query's label is read from one row of them.
      That of a near-duplicate row is about r/λ, and falls too slowly for the last step to show it.

    A precomputed kernel has no validation queries, so it uses the bound.
    """

    def __init__(self, system: RidgeSystem) -> None:
        self._system = system
        nodes = system.operator.nodes
        self._query_kernel = None
        if isinstance(nodes, KernelPoints):
            self._query_kernel = _compute_validation_kernel(system, nodes)
        # The bound holds for kernel values of at most 1.
        self._bound_scale = math.sqrt(max(1.0, nodes.get_diagonal().max()))

    def estimate_error(self, iterate: Iterate) -> float:
        """Return the error of the scores of `iterate`, as a multiple of the system's tolerance."""
        system, backend = self._system, self._system.backend
        if self._query_kernel is None:
            bound = backend.compile(_compute_error_bound)(
                iterate.residual, system.device_ridge, xp=backend.xp
            )
            return self._bound_scale * float(bound) / system.tolerance
        estimate_rows = backend.compile(_estimate_row_error)
        error = float(estimate_rows(*iterate, system.device_ridge, xp=backend.xp))
        if error <= system.tolerance:  # The queries are the slowest part, and rarely the largest.
            query_error = backend.compile(_estimate_query_error)(
                iterate.solution, iterate.error, *self._query_kernel, xp=backend.xp
            )
            error = max(float(query_error), error)
        return error / system.tolerance


def _iterate(
    system: RidgeSystem,
    preconditioner: Preconditioner,
    estimator: ScoreErrorEstimator,
    max_iterations: float,
    rhs: Array,
    initial: Array | None = None,
) -> Solution | None:
    iterate = solve_conjugate_gradient(
        system.backend,
        preconditioner.find_directions,
        rhs,
        estimator.estimate_error,
        initial=initial,
        replace_residual=partial(replace_rounded_residual, system, rhs)
        if initial is None
        else None,
        max_iterations=max_iterations,
        verbose=system.config.verbose,
    )
    if iterate is None:
        logger.info("Conjugate gradients stalled; falling back to the next solver.")
        return None
    refine = partial(
        _iterate, system, preconditioner, estimator, max_iterations, initial=iterate.solution
    )
    return Solution(iterate.solution, refine, iterate.residual)


def _compute_validation_kernel(system: RidgeSystem, points: KernelPoints) -> tuple[Array, Array]:
    """Return k(queries, points) (query_count, n) over each row's maximum, and those maxima."""
    backend, xp, operator = system.backend, system.backend.xp, system.operator
    scales = np.repeat(_QUERY_SCALES, _QUERIES_PER_SCALE)[:, None]
    rng = np.random.default_rng(0)
    starts, ends = (
        points.select(backend, rng.integers(len(points), size=len(scales)), operator.dtype)
        for _ in range(2)
    )
    fractions = rng.uniform(0, 0.5, scales.shape)
    weights = backend.asarray(scales * np.stack([1 - fractions, fractions]), operator.dtype)
    queries = backend.compile(_combine_points)(starts, ends, weights)
    blocks = backend.map(lambda band: points.compute_block(backend, band, queries), operator.bands)
    return backend.compile(_normalize_rows)(list(blocks), xp=xp)


def _combine_points(starts: Array, ends: Array, weights: Array) -> Array:
    return starts * weights[0, ...] + ends * weights[1, ...]


def _normalize_rows(blocks: list[Array], *, xp: Any) -> tuple[Array, Array]:
    matrix = xp.concat(blocks).T
    maxima = xp.max(matrix, axis=1, keepdims=True)
    return matrix / xp.where(maxima > 0, maxima, 1.0), maxima


def _estimate_row_error(
    solution: Array, residual: Array, error: Array, ridge: Array, *, xp: Any
) -> Array:
    """Return the largest error that a row's residual or its coefficients can cause alone."""
    highest, lowest = xp.max(residual, axis=1), xp.min(residual, axis=1)
    ridge, magnitudes = ridge[:, 0], xp.maximum(xp.max(xp.abs(solution), axis=1), 1.0)
    score_errors = xp.maximum(highest, -lowest) * xp.maximum(0.5 / xp.sqrt(ridge), 1.0)
    coefficient_errors = xp.maximum(
        _COEFFICIENT_WEIGHT * xp.max(xp.abs(error), axis=1),
        _MARGIN_WEIGHT * (highest - lowest) / ridge,
    )
    return xp.max(xp.maximum(score_errors, coefficient_errors / magnitudes))


def _estimate_query_error(
    solution: Array, error: Array, query_kernel: Array, query_maxima: Array, *, xp: Any
) -> Array:
    # The tolerance holds for a score, and for a rescaled score relative to max(1, the top one).
    scores = query_kernel @ xp.astype(solution, query_kernel.dtype)
    units = xp.maximum(query_maxima, 1 / xp.maximum(xp.max(scores, axis=1, keepdims=True), 1.0))
    errors = units * xp.abs(query_kernel @ xp.astype(error, query_kernel.dtype))
    return _VALIDATION_SAFETY * xp.max(errors)


def _compute_error_bound(residual: Array, ridge: Array, *, xp: Any) -> Array:
    return xp.sqrt(xp.max(xp.sum(residual * residual / ridge, axis=0))) / 2


class InsufficientPrecisionError(Exception):
    """A float32 K is too inaccurate for the tolerance, whichever solver uses it."""


class IterativeRefinement:
    """Checks the result of `solver` in float64 on a sample of rows, and corrects it if it fails.

    A correction costs one float64 pass over K for the residual, and one more solve. Where K is
    expensive to recompute, the first one reads the stored K: most rounding comes from the sums.
    """

    def __init__(self, solver: Solver) -> None:
        self.name = solver.name
        self._solver = solver

    def estimate_cost(self) -> float:
        return self._solver.estimate_cost()

    def get_required_bytes(self) -> float:
        return self._solver.get_required_bytes()

    def solve(self, system: RidgeSystem, rhs: Array, max_cost: float) -> Solution | None:
        solution = self._solver.solve(system, rhs, max_cost)
        if system.config.is_approximate:
            return solution
        products = _list_precise_products(system)
        if solution is not None and solution.residual is not None:
            # Conjugate gradients have tried the upcast product, if they needed it.
            products = products[-_MAX_REFINEMENTS:]
        for multiply in products:
            if solution is None or _is_accurate(system, solution, rhs):
                return solution
            logger.info("The solution failed its residual check; refining it in float64.")
            solution = solution.refine(
                _compute_residual(system, multiply, solution.coefficients, rhs)
            )
        if solution is None or _is_accurate(system, solution, rhs):
            return solution
        if system.operator.dtype == system.backend.xp.float32:
            raise InsufficientPrecisionError
        return None


def replace_rounded_residual(system: RidgeSystem, rhs: Array, iterate: Iterate) -> Array | None:
    """Return the float64 residual of `iterate`, or None unless its rounding would fail the check.

    Replacing the residual before convergence saves the iterations of a later correction.
    """
    products = _list_precise_products(system)
    is_float32 = system.operator.dtype == system.backend.xp.float32
    if system.config.is_approximate or not (is_float32 and products):
        return None
    if _measure_errors(system, iterate.solution, iterate.residual, rhs)[1] <= COEFFICIENT_TOLERANCE:
        return None
    logger.info("The residual is rounded too much; refining it in float64.")
    return _compute_residual(system, products[0], iterate.solution, rhs)


def _compute_residual(
    system: RidgeSystem, multiply: LinearMap, coefficients: Array, rhs: Array
) -> Array:
    return rhs - multiply(coefficients) - system.device_ridge * coefficients


def _list_precise_products(system: RidgeSystem) -> list[LinearMap]:
    """Return the product by K for each step of refinement that is worth trying."""
    operator, float64_operator = system.operator, _convert_to_float64(system.operator)
    # Refinement cannot remove the rounding errors of the right-hand side.
    if not is_propagation_accurate(operator, system.ridge, system.config):
        return []
    products: list[LinearMap] = [float64_operator.multiply] * _MAX_REFINEMENTS
    is_wide = operator.nodes.n_features >= _MIN_UPCAST_FEATURES
    if float64_operator is not operator and is_wide and operator.get_tiles():
        products.insert(0, operator.multiply_upcast)
    return products


def _convert_to_float64(operator: KernelOperator) -> KernelOperator:
    float64 = operator.backend.xp.float64
    if operator.dtype == float64:
        return operator
    nodes = operator.nodes
    if isinstance(nodes, KernelPoints) and nodes.norms.max() <= _MAX_EXPANDED_NORM:
        nodes = KernelPoints(
            nodes.coordinates, nodes.spec._replace(direct=nodes.spec.root), nodes.norms
        )
    return KernelOperator(operator.backend, nodes, float64)


def _is_accurate(system: RidgeSystem, solution: Solution, rhs: Array) -> bool:
    """Return whether the float64 residual of the sampled rows is within the tolerances."""
    score_error, coefficient_error = _measure_errors(
        system, solution.coefficients, solution.residual, rhs
    )
    return score_error <= RESIDUAL_TOLERANCE and coefficient_error <= COEFFICIENT_TOLERANCE


def _measure_errors(
    system: RidgeSystem, solution: Array, solver_residual: Array | None, rhs: Array
) -> tuple[float, float]:
    """Return the errors of the scores and of the coefficients, from the sampled rows' residual.

    A row's residual r changes a score by at most r/(2√λ). The part of r that comes from rounding is
    independent between rows, so it changes the row's coefficients by at most about r/λ.
    """
    backend, xp = system.backend, system.backend.xp
    coefficients = backend.to_numpy(solution)
    magnitudes = np.abs(coefficients.T, order="C").max(axis=0)  # Short rows are slow to reduce.
    rows = _sample_rows(system, magnitudes)
    device_rows, ridge = backend.asarray(rows), system.ridge[rows, None]
    float64_operator = _convert_to_float64(system.operator)
    selection = float64_operator.nodes.select(backend, rows, xp.float64)
    product = float64_operator.multiply_rows(selection, solution)
    residuals = backend.compile(_stack_residuals)(rhs, solver_residual, device_rows, product, xp=xp)
    residual, rounding = np.abs(backend.to_numpy(residuals) - ridge * coefficients[rows])
    score_error = np.max(residual / (2 * np.sqrt(ridge)))
    coefficient_error = 0.0
    if system.operator.dtype == xp.float32:
        coefficient_error = np.max(rounding / ridge / np.maximum(1, magnitudes[rows, None]))
    logger.debug(
        "The residual check gives errors of %.1e in scores and %.1e in coefficients.",
        score_error,
        coefficient_error,
    )
    return float(score_error), float(coefficient_error)


def _stack_residuals(
    rhs: Array, solver_residual: Array | None, rows: Array, product: Array, *, xp: Any
) -> Array:
    """Stack rhs − product at `rows`, and the same without the solver's own residual."""
    residual = xp.take(rhs, rows, axis=0) - product
    if solver_residual is None:
        return xp.stack([residual, residual])
    return xp.stack([residual, residual - xp.take(solver_residual, rows, axis=0)])


def _sample_rows(system: RidgeSystem, magnitudes: HostArray) -> HostArray:
    """Return the rows with the most rounding, those with the smallest ridge, and ordinary ones."""
    rounding_scales = magnitudes * (1 + system.operator.nodes.norms**2)
    extremes = [np.argsort(key)[-_SAMPLE_ROWS:] for key in (rounding_scales, system.weights)]
    return np.concatenate([*extremes, np.arange(min(_SAMPLE_ROWS, len(magnitudes)))])
