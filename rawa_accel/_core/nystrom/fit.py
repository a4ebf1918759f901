"""The landmark fit: a ridge regression of the propagated labels on the features Φ.

The unknowns are r coordinates in Φ for each class, and each product with Φ is one pass over the
data. Forming ΦᵀWΦ would cost n·r², so its estimate from a sample preconditions conjugate gradients,
whose passes cost n·r.
"""

import logging
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from rawa_accel._backends.base import Backend
from rawa_accel._core.calibration.held_out import MAX_UNSAMPLED_ROWS
from rawa_accel._core.config import FitConfig
from rawa_accel._core.data import TrainingSet
from rawa_accel._core.inference.model import Model
from rawa_accel._core.kernel import Kernel, compute_max_norm
from rawa_accel._core.nystrom.basis import (
    Basis,
    CrossKernel,
    Term,
    count_cached_rows,
    is_float32_accurate,
    sum_labels,
    sum_moved_labels,
    sum_normal_product,
)
from rawa_accel._core.nystrom.landmarks import Landmarks, factorize_landmarks, select_landmarks
from rawa_accel._core.nystrom.normal_matrix import (
    LeaveOneOutScorer,
    NormalFactor,
    compute_gram_tiles,
    factorize_normal_matrix,
    multiply_triangular,
    select_depth,
)
from rawa_accel._core.precision import allows_float32, get_iteration_tolerance, is_singular
from rawa_accel._core.solvers.conjugate_gradient import (
    Iterate,
    apply_in_sequence,
    solve_conjugate_gradient,
)
from rawa_accel._core.solvers.cost_model import log_estimated_duration
from rawa_accel._core.solvers.direct import PseudoInverse
from rawa_accel._utils.arrays import Array, HostArray
from rawa_accel._utils.memory import require_memory
from rawa_accel._utils.progress import track_progress

logger = logging.getLogger(__name__)

# A sample of s rows a landmark needs about this many iterations over √s.
_ITERATION_SCALE = 24
_MIN_SAMPLE_RATIO, _MAX_SAMPLE_RATIO = 3, 32
_MAX_ITERATIONS, _MAX_REFINEMENT_ITERATIONS = 200, 6
# The preconditioned residual estimates the error of the landmarks' scores. The worst error of any
# score was measured to be up to twice that. The last step overestimates it, and is a safeguard.
_CORRECTION_ERROR_FACTOR, _STEP_ERROR_FACTOR = 2.0, 0.5


def require_landmark_memory(
    backend: Backend, landmark_count: int, row_count: int, n_features: int
) -> None:
    """Raise `InsufficientMemoryError` unless a fit's r × r matrices and copies of rows fit."""
    copied_rows = 8 * landmark_count + 3 * min(row_count, MAX_UNSAMPLED_ROWS)
    required_bytes = 8.0 * (2 * landmark_count**2 + copied_rows * n_features)
    require_memory(
        required_bytes + backend.get_eigh_bytes(landmark_count),
        backend.get_usable_bytes(),
        f"A fit of {n_features:,} columns with {landmark_count:,} landmarks",
        "Lower {n_landmarks}, or keep fewer columns.",
    )


def fit_landmarks(
    backend: Backend,
    data: TrainingSet,
    kernel: Kernel,
    config: FitConfig,
    centres: HostArray | None = None,
) -> tuple[Model, LeaveOneOutScorer | None]:
    """Fit the Nyström model on `centres` (r, d), or on `config.n_landmarks` rows of `data`.

    Returns the model and, unless the system was singular, a scorer for its calibration.
    """
    assert config.n_landmarks is not None
    costs = _LandmarkCosts(backend, data, config.n_landmarks)
    log_estimated_duration(backend, len(data), costs.estimate_fit(config))
    if centres is None:
        landmarks = select_landmarks(backend, data, kernel, config.n_landmarks, config.seed)
    else:
        landmarks = factorize_landmarks(backend, kernel, centres)
    system = _NormalEquations(backend, data, landmarks, kernel, config)
    labels = _propagate_labels(system)
    # For targets a·Y + Φ·s, H⁻¹·ΦᵀW·(a·Y + Φ·s) = s + H⁻¹·(a·ΦᵀWY − λ·s), which saves a pass.
    rhs = labels.share * labels.sums[:, :-1] - config.regularization * labels.moved
    solution = _solve(system, rhs, landmarks.indices)
    coordinates = labels.moved + solution.coordinates
    model = Model(kernel, landmarks.rows, system.get_coefficients(coordinates), solution.solver)
    if solution.normal_factor is None:
        return model, None
    vectors = backend.xp.concat([coordinates, labels.moved, labels.sums[:, -1:]], axis=1)
    return model, LeaveOneOutScorer(
        system.basis, solution.normal_factor, config.regularization, labels.share, vectors
    )


@dataclass(frozen=True)
class _LandmarkCosts:
    """Costs of a fit of `data` on `rank` landmarks, in operations of a matrix product."""

    backend: Backend
    data: TrainingSet
    rank: int
    itemsize: int = 4

    def estimate_kernel_row(self) -> float:
        return self.rank * (2.0 * self.data.n_features + 50)

    def estimate_pass(self) -> float:
        size = len(self.data)
        uncached_count = size - count_cached_rows(self.backend, self.data, self.rank, self.itemsize)
        products = size * self.rank * (30 + 7.0 * self.data.targets.n_classes)
        return uncached_count * self.estimate_kernel_row() + products

    def estimate_gram(self, row_count: float) -> float:
        return row_count * (self.estimate_kernel_row() + 1.3 * self.rank * (self.rank + 200))

    def estimate_iterations(self, row_count: float) -> float:
        """Return the cost of conjugate gradients with a preconditioner from `row_count` rows."""
        return _ITERATION_SCALE * (self.rank / row_count) ** 0.5 * self.estimate_pass()

    def select_sample_size(self) -> float:
        """Return the row count that minimizes `estimate_gram` plus `estimate_iterations`."""
        ratio = (self.estimate_iterations(self.rank) / self.estimate_gram(2 * self.rank)) ** (2 / 3)
        return self.rank * min(max(ratio, _MIN_SAMPLE_RATIO), _MAX_SAMPLE_RATIO)

    def estimate_fit(self, config: FitConfig) -> float:
        size, sample_size = len(self.data), self.select_sample_size()
        setup = 3.0 * self.rank**3 + (size + 4 * self.rank) * self.estimate_kernel_row()
        iterative = self.estimate_gram(sample_size) + self.estimate_iterations(sample_size)
        solve = min(iterative, self.estimate_gram(size) + 2 * self.estimate_pass())
        return setup + config.product_count * self.estimate_pass() + solve


class _NormalEquations:
    """The matrix H = ΦᵀWΦ + λI of `data`, and products with Φ."""

    def __init__(
        self,
        backend: Backend,
        data: TrainingSet,
        landmarks: Landmarks,
        kernel: Kernel,
        config: FitConfig,
    ) -> None:
        self.backend = backend
        self.data = data
        self.config = config
        self.landmark_factor = landmarks.factor
        points = kernel.center_and_scale(landmarks.rows)
        spec = kernel.get_spec(compute_max_norm(points))
        self.float64_basis = self.basis = Basis(kernel, points, spec)
        weights, ridge = data.targets.weights, config.regularization
        if allows_float32(backend, config, len(data), data.n_features) and is_float32_accurate(
            points, spec, self.landmark_factor, weights, ridge
        ):
            self.basis = Basis(kernel, points.astype(np.float32), spec)
        self.cross_kernel = CrossKernel(backend, data, self.basis)

    def get_coefficients(self, coordinates: Array) -> HostArray:
        """Return L⁻ᵀ·coordinates: the coefficients on k(·, Z) of the function Φ·coordinates."""
        return self.backend.to_numpy(self.landmark_factor.substitute(coordinates, transpose=True))

    def run_pass(self, term: Term, coefficients: HostArray) -> Array:
        """Return Φᵀ·A, where `term` gives each tile's part of kᵀ·A from `coefficients`."""
        total = self.backend.asarray(self.cross_kernel.sum_terms(term, coefficients))
        return self.landmark_factor.substitute(total, transpose=False)

    def multiply(self, coordinates: Array) -> Array:
        """Return H·coordinates, for `coordinates` of shape (r, m)."""
        product = self.run_pass(sum_normal_product, self.get_coefficients(coordinates))
        return product + self.config.regularization * coordinates

    def build_preconditioner(self, weights: HostArray) -> NormalFactor | None:
        """Factorize H with other `weights` (n,) in the passes' precision, or return None."""
        factor, ridge = self.landmark_factor, self.config.regularization
        factorize = partial(factorize_normal_matrix, self.data, weights, self.basis, factor, ridge)
        roundoff = float(np.finfo(self.basis.landmarks.dtype).eps)
        depth = select_depth(factor, roundoff, weights.sum() / ridge)
        preconditioner = factorize(depth)
        if preconditioner is None and depth < len(factor.tiles):
            return factorize(len(factor.tiles))
        return preconditioner

    def factorize(self) -> NormalFactor:
        """Factorize H in float64."""
        data, factor, ridge = self.data, self.landmark_factor, self.config.regularization
        normal_factor = factorize_normal_matrix(
            data, data.targets.weights, self.float64_basis, factor, ridge, len(factor.tiles)
        )
        assert normal_factor is not None  # λ outweighs the rounding of a float64 Gram matrix.
        return normal_factor


class _PropagatedLabels(NamedTuple):
    """The labels after the lazy random walk, share·Y + Φ·moved."""

    share: float
    moved: Array
    """Of shape (r, m)."""
    sums: Array
    """ΦᵀW·[Y 1], of shape (r, m + 1). Φ times its last column gives the degrees."""


def _propagate_labels(system: _NormalEquations) -> _PropagatedLabels:
    xp, config = system.backend.xp, system.config
    sums = system.run_pass(sum_labels, np.empty(0))
    share, moved = 1.0, xp.zeros_like(sums[:, :-1])
    for _ in track_progress(
        range(config.steps if config.propagates else 0), "Walking", config.verbose
    ):
        coefficients = system.get_coefficients(xp.concat([moved, sums[:, -1:]], axis=1))
        step = system.run_pass(partial(sum_moved_labels, label_share=share), coefficients)
        share *= config.laziness
        moved = config.laziness * moved + (1 - config.laziness) * step
    return _PropagatedLabels(share, moved, sums)


class _Solution(NamedTuple):
    coordinates: Array
    solver: str
    """The value of the estimator's `solver_` attribute."""
    normal_factor: NormalFactor | None


def _solve(system: _NormalEquations, rhs: Array, landmark_indices: HostArray) -> _Solution:
    """Return H⁺·rhs by the cheapest solver that `config.solver` allows and that converges."""
    config, data, rank = system.config, system.data, rhs.shape[0]
    weights = data.targets.weights
    if config.solver == "eigh" or is_singular(config.regularization, rank, weights.sum()):
        return _solve_by_pseudo_inverse(system, rhs)
    costs = _LandmarkCosts(system.backend, data, rank, system.basis.landmarks.itemsize)
    sample_size, direct_cost = costs.select_sample_size(), costs.estimate_gram(len(data))
    iterative_cost = costs.estimate_gram(sample_size) + costs.estimate_iterations(sample_size)
    if config.solver == "cg" or (config.solver == "auto" and iterative_cost < direct_cost):
        sampled = _sample_weights(weights, landmark_indices, sample_size, config.seed)
        budget = _MAX_ITERATIONS if config.solver == "cg" else direct_cost / costs.estimate_pass()
        if solution := _solve_iteratively(system, rhs, sampled, budget, "cg"):
            return solution
        logger.info("Conjugate gradients stalled; falling back to a Cholesky factorization.")
    if system.basis is not system.float64_basis and (
        solution := _solve_iteratively(system, rhs, weights, _MAX_REFINEMENT_ITERATIONS, "cholesky")
    ):
        return solution
    factor = system.factorize()
    return _Solution(factor.solve(rhs), "cholesky", factor)


def _sample_weights(
    weights: HostArray, landmark_indices: HostArray, sample_size: float, seed: int
) -> HostArray:
    """Return weights for an unbiased estimate of ΦᵀWΦ from the landmarks and a sample of rows."""
    if sample_size + len(landmark_indices) >= len(weights):
        return weights
    probabilities = np.minimum(1, sample_size * weights / weights.sum())
    probabilities[landmark_indices] = 1
    is_sampled = np.random.default_rng(seed).random(len(weights)) < probabilities
    return np.where(is_sampled, weights / probabilities, 0.0)


def _solve_iteratively(
    system: _NormalEquations, rhs: Array, weights: HostArray, max_iterations: float, name: str
) -> _Solution | None:
    """Run conjugate gradients, preconditioned by H with `weights`. Return None if they stall."""
    backend, xp, config = system.backend, system.backend.xp, system.config
    if (factor := system.build_preconditioner(weights)) is None:
        return None
    tolerance = get_iteration_tolerance(config)

    def measure_scores(coordinates: Array) -> float:
        # The rows of L are the features of the landmarks.
        return float(xp.max(xp.abs(multiply_triangular(system.landmark_factor, coordinates))))

    def estimate_error(iterate: Iterate) -> float:
        if (error := _STEP_ERROR_FACTOR * measure_scores(iterate.error) / tolerance) > 1:
            return error
        correction = measure_scores(factor.solve(iterate.residual))
        return max(error, _CORRECTION_ERROR_FACTOR * correction / tolerance)

    iterate = solve_conjugate_gradient(
        backend,
        apply_in_sequence(backend, factor.solve, system.multiply),
        rhs,
        estimate_error,
        max_iterations=max_iterations,
        verbose=config.verbose,
    )
    return None if iterate is None else _Solution(iterate.solution, name, factor)


def _solve_by_pseudo_inverse(system: _NormalEquations, rhs: Array) -> _Solution:
    backend, xp, factor = system.backend, system.backend.xp, system.landmark_factor
    tiles = compute_gram_tiles(system.data, system.float64_basis, factor, len(factor.tiles))
    for row in tiles:
        row[-1] = xp.tril(row[-1]) + xp.tril(row[-1], k=-1).T
    inverse = PseudoInverse(backend, backend.assemble_matrix(tiles), system.config.regularization)
    return _Solution(inverse.solve(rhs), "eigh", None)
