"""A whole fit: from a training set to a model and its calibration. Start reading here.

The exact fit is C = (K + λ/w)⁻¹·S, where S holds the labels after the random walk on K.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rawa_accel._backends.base import Backend, MatmulPrecision
from rawa_accel._core.calibration.held_out import (
    MAX_UNSAMPLED_ROWS,
    LazyCalibration,
    SubsetCalibration,
    prepare_leave_one_out,
)
from rawa_accel._core.config import FitConfig
from rawa_accel._core.data import TrainingSet
from rawa_accel._core.inference.model import Model
from rawa_accel._core.kernel import Kernel
from rawa_accel._core.nystrom.fit import fit_landmarks
from rawa_accel._core.nystrom.normal_matrix import LeaveOneOutScorer
from rawa_accel._core.operator import KernelOperator, KernelPoints, Nodes, PrecomputedKernel
from rawa_accel._core.precision import (
    allows_float32_prediction,
    needs_exact_distances,
    select_kernel_dtypes,
)
from rawa_accel._core.propagation import NonPositiveDegreeError, PropagatedLabels, propagate_labels
from rawa_accel._core.reweighting import reweight_labels
from rawa_accel._core.solvers import planner
from rawa_accel._core.solvers.base import RidgeSystem, Solver
from rawa_accel._core.solvers.cost_model import CostModel, log_estimated_duration
from rawa_accel._core.solvers.direct import EighSolver, needs_pseudo_inverse
from rawa_accel._utils.arrays import Array, HostArray


def fit(
    backend: Backend, host: Backend, data: TrainingSet, config: FitConfig
) -> tuple[Model, LazyCalibration]:
    """Fit a model on `backend`, and prepare its calibration. `host` runs the small steps."""
    kernel = data.fit_kernel(host, config)
    subset_config = replace(config, solver="auto", verbose=False)
    reweighted = data
    if config.reweight:
        fit_half = _ModelFitter(kernel, subset_config).fit_subset
        reweighted = reweight_labels(backend, data, fit_half, config.seed)
    model, scorer = _ModelFitter(kernel, config).fit(backend, reweighted)
    model = replace(
        model,
        absent=data.targets.absent_classes,
        float32=allows_float32_prediction(config, len(data), data.n_features, model.coefficients),
    )
    if scorer is not None:
        calibration = prepare_leave_one_out(backend, reweighted, scorer.compute_scores, config.seed)
        if calibration is not None:
            return model, calibration

    landmarks = model.centres if _uses_landmarks(data, config) else None
    subset_config = replace(subset_config, is_approximate=len(data) > MAX_UNSAMPLED_ROWS)
    fit_fold = _ModelFitter(kernel, subset_config, landmarks).fit_subset
    n_landmarks = None if landmarks is None else len(landmarks)
    return model, SubsetCalibration(backend, data, fit_fold, config.seed, n_landmarks)


def _uses_landmarks(data: TrainingSet, config: FitConfig) -> bool:
    """Return False if every row would be a landmark, since that is the exact model."""
    return config.n_landmarks is not None and config.n_landmarks < len(data)


@dataclass(frozen=True)
class _ModelFitter:
    """Fits training sets with one kernel and, if `landmarks` is given, on those landmarks."""

    kernel: Kernel | None
    config: FitConfig
    landmarks: HostArray | None = None

    def fit(self, backend: Backend, data: TrainingSet) -> tuple[Model, LeaveOneOutScorer | None]:
        """Return the model and, if the fit provides one, its leave-one-out scorer."""
        kernel, config, landmarks = self.kernel, self.config, self.landmarks
        with backend.solver_context():
            if kernel is not None and (landmarks is not None or _uses_landmarks(data, config)):
                model, scorer = fit_landmarks(backend, data, kernel, config, landmarks)
            else:
                model, scorer = fit_exact(backend, data.load_rows(), kernel, config), None
        if not np.isfinite(model.coefficients).all():
            raise ValueError(
                f"The fit overflowed: dual_coef_ has non-finite values (solver={model.solver!r}, "
                f"regularization={config.regularization:g}). Rescale X or sample_weight."
            )
        return model, scorer

    def fit_subset(self, backend: Backend, subset: TrainingSet) -> Model:
        """Fit some of the training rows, for the calibration or the reweighting."""
        try:
            return self.fit(backend, subset)[0]
        except NonPositiveDegreeError:
            # A submatrix of a precomputed kernel may have a non-positive row sum.
            return replace(self, config=replace(self.config, steps=0)).fit(backend, subset)[0]


def fit_exact(
    backend: Backend, data: TrainingSet, kernel: Kernel | None, config: FitConfig
) -> Model:
    """Fit a model on every row of `data`. Without a `kernel`, `data.rows` is K itself."""
    if kernel is None:
        nodes, targets = PrecomputedKernel(data.rows), data.targets
        coefficients, solver_name = _fit_nodes(
            backend, nodes, targets.encode_labels(), targets.weights, config
        )
        return Model(None, None, coefficients, solver_name)

    indices, weights, labels = data.get_graph_nodes()
    sources = _pad_nodes(backend, weights, config)
    weights = (weights / np.bincount(sources))[sources]
    points = _build_points(backend, data, indices[sources], kernel, config.regularization / weights)
    padded, solver_name = _fit_nodes(backend, points, labels[sources], weights, config)
    coefficients = padded[: len(indices)].copy()
    np.add.at(coefficients, sources[len(indices) :], padded[len(indices) :])
    centres = data.rows if len(indices) == len(data) else data.rows[indices]
    return Model(kernel, centres, coefficients, solver_name)


def _fit_nodes(
    backend: Backend, nodes: Nodes, labels: HostArray, weights: HostArray, config: FitConfig
) -> tuple[HostArray, str]:
    """Return C for `labels` (n, class_count) and `weights` (n,), and the name of its solver."""
    for costs, solvers in _plan_attempts(backend, nodes, labels.shape[1], weights, config):
        log_estimated_duration(backend, len(nodes), _estimate_fit_cost(costs, solvers[0], config))
        operator = KernelOperator(backend, nodes, costs.dtype, config.verbose)
        if costs.stores_kernel:
            operator.store()
        system = RidgeSystem(operator, weights, config)
        propagated = propagate_labels(operator, labels, weights, config)
        rhs, offset = _build_rhs(system, propagated, solvers[0].name != EighSolver.name)
        result = planner.solve_with_fallback(solvers, system, rhs)
        if result is not None:
            return backend.to_numpy(result[0] + offset), result[1]
        del operator, system  # Frees one K before the next attempt plans its memory.
    raise AssertionError("The pseudo-inverse always gives a solution.")


def _build_rhs(
    system: RidgeSystem, labels: PropagatedLabels, is_invertible: bool
) -> tuple[Array, Array | float]:
    """Return `rhs` and `offset`, where C = offset + (K + λ/w)⁻¹·rhs.

    (K + λ/w)⁻¹·(kept + K·moved) = moved + (K + λ/w)⁻¹·(kept − λ/w·moved), which saves a product by
    K. The two terms cancel if the ridge is far above K's diagonal, so that case takes the product.
    """
    kept, moved = labels
    is_stable = is_invertible and (1 - system.config.laziness) * system.ridge.max() <= 1
    # The diagonal of a precomputed K may have any scale.
    if moved is not None and is_stable and system.operator.nodes.n_features > 0:
        return kept - system.device_ridge * moved, moved
    return labels.assemble(system.operator), 0.0


def _plan_attempts(
    backend: Backend, nodes: Nodes, class_count: int, weights: HostArray, config: FitConfig
) -> Iterator[tuple[CostModel, list[Solver]]]:
    """Yield the solvers for a float32 K, those for a float64 K, and last the pseudo-inverse."""
    build_costs = partial(CostModel, backend, len(nodes), nodes.n_features, class_count)
    diagonal = nodes.get_diagonal() if isinstance(nodes, PrecomputedKernel) else None
    is_singular = needs_pseudo_inverse(config.regularization, weights, diagonal)
    if config.solver != "eigh" and not is_singular:
        for dtype in select_kernel_dtypes(backend, nodes, weights, config):
            costs = build_costs(dtype)
            if solvers := planner.select_solvers(costs, config, config.regularization / weights):
                yield costs, solvers
        planner.require_direct_solver(costs, config)
    costs = build_costs(backend.xp.float64)
    yield costs, planner.select_pseudo_inverse(costs)


def _estimate_fit_cost(costs: CostModel, solver: Solver, config: FitConfig) -> float:
    propagation = max(0, config.product_count - 1) * costs.estimate_product()
    return costs.estimate_operator() + propagation + solver.estimate_cost()


def _pad_nodes(backend: Backend, weights: HostArray, config: FitConfig) -> HostArray:
    """Return the source node of each row of K, padded to the size that `backend` prefers.

    Copies of a node that share its weight leave the model unchanged, unless K + λ/w is singular.
    """
    size = len(weights)
    if not needs_pseudo_inverse(config.regularization, weights, None):
        size = backend.get_padded_size(size)
    return np.resize(np.arange(len(weights)), size)


def _build_points(
    backend: Backend, data: TrainingSet, indices: HostArray, kernel: Kernel, ridge: HostArray
) -> KernelPoints:
    """Return the rows of `data` at `indices` as points on the device."""
    is_identity = np.array_equal(indices, np.arange(len(data)))
    rows = data.get_device_rows(backend)
    if rows is None:
        rows = data.rows if is_identity else data.rows[indices]
    elif not is_identity:
        rows = backend.xp.take(rows, backend.asarray(indices), axis=0)
    # The residual check validates split products together with float32.
    points = KernelPoints.from_rows(backend, kernel, rows, MatmulPrecision.SPLIT)
    if needs_exact_distances(backend, points, ridge):
        points.spec = points.spec._replace(direct=True)
    return points
