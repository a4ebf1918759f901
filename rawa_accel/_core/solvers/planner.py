"""Selection of the solvers of an exact fit, from its size, its ridge and the free memory."""

import math
from collections.abc import Sequence
from typing import Any

from rawa_accel._backends.base import Backend
from rawa_accel._core.config import FitConfig
from rawa_accel._core.precision import allows_float32, is_in_float32_range, is_singular
from rawa_accel._core.solvers.base import RidgeSystem, Solver
from rawa_accel._core.solvers.cost_model import CostModel
from rawa_accel._core.solvers.direct import CholeskySolver, EighSolver
from rawa_accel._core.solvers.iterative import (
    ConjugateGradientSolver,
    InsufficientPrecisionError,
    IterativeRefinement,
)
from rawa_accel._core.solvers.preconditioners import AdaptiveBuilder, Float32CholeskyBuilder
from rawa_accel._utils.arrays import Array, HostArray
from rawa_accel._utils.memory import require_memory
from rawa_accel._utils.messages import make_error

_LANDMARK_REMEDY = "{n_landmarks=2000} fits an approximate model in little memory."
_MEMORY_REMEDIES = {
    "eigh": f"A positive definite K with regularization ≥ 1e-6 needs no 'eigh'; {_LANDMARK_REMEDY}",
    "cholesky": f"solver='cg' needs far less; {_LANDMARK_REMEDY}",
}


class NotConvergedError(RuntimeError):
    """Conjugate gradients stalled, and no direct solver fits in memory."""


def select_solvers(costs: CostModel, config: FitConfig, ridge: HostArray) -> list[Solver]:
    """Return the solvers of a positive definite system that fit in memory, in the order to try.

    `ridge` (n,) holds λ/w. The solver that `config` names comes first, and otherwise the cheapest.
    """
    cholesky: Solver = CholeskySolver(costs)
    candidates = [cholesky]
    if costs.dtype == costs.backend.xp.float32:
        candidates = [IterativeRefinement(cholesky)]
    elif _allows_float32(costs, config) and is_in_float32_range(ridge):
        builder = Float32CholeskyBuilder(costs, ridge)
        candidates.append(IterativeRefinement(ConjugateGradientSolver(costs, builder)))
    candidates = [each for each in candidates if each.get_required_bytes() <= costs.available_bytes]
    # Conjugate gradients need a positive definite K, which a precomputed one may not be.
    may_iterate = config.solver == "auto" and (costs.n_features > 0 or not candidates)
    if may_iterate or config.solver == "cg":
        iterative = ConjugateGradientSolver(costs, AdaptiveBuilder(costs))
        candidates.append(IterativeRefinement(iterative))
    candidates.sort(key=lambda each: (each.name != config.solver, each.estimate_cost()))
    return candidates


def select_pseudo_inverse(costs: CostModel) -> list[Solver]:
    """Return the solver of a singular or indefinite system, or raise if it cannot fit in memory."""
    solver = EighSolver(costs)
    _require_solver_memory(costs, solver)
    return [solver]


def solve_with_fallback(
    solvers: Sequence[Solver], system: RidgeSystem, rhs: Array
) -> tuple[Array, str] | None:
    """Return the coefficients from the first of `solvers` that succeeds, and its name.

    A solver is abandoned when it expects to cost more than the next one, unless it was requested.
    """
    next_costs = [solver.estimate_cost() for solver in solvers[1:]]
    for solver, max_cost in zip(solvers, [*next_costs, math.inf], strict=False):
        if solver.name == system.config.solver == "cg":
            max_cost = math.inf
        try:
            solution = solver.solve(system, rhs, max_cost)
        except InsufficientPrecisionError:
            return None
        if solution is not None:
            return solution.coefficients, solver.name
    return None


def require_direct_solver(costs: CostModel, config: FitConfig) -> None:
    """Raise an error if the float64 solvers failed because no Cholesky factor fits in memory."""
    solver = CholeskySolver(costs)
    if config.solver == "cholesky":
        _require_solver_memory(costs, solver)
    if solver.get_required_bytes() > costs.available_bytes:
        raise make_error(
            NotConvergedError,
            "Conjugate gradients did not reach the error tolerance, and a direct solver needs "
            f"{solver.get_required_bytes():,.0f} bytes, which are not free. Raise regularization, "
            "set {n_landmarks}, or use a machine with more memory.",
        )


def require_exact_fit_memory(
    backend: Backend, size: int, n_features: int, class_count: int, config: FitConfig
) -> None:
    """Refuse a fit of shape (size, n_features) that no solver allowed by `config` could hold."""
    xp = backend.xp
    dtype: Any = xp.float32 if allows_float32(backend, config, size, n_features) else xp.float64
    costs = CostModel(backend, size, n_features, class_count, dtype)
    if config.solver == "eigh" or is_singular(config.regularization, size, 1.0):
        _require_solver_memory(costs, EighSolver(costs))
    elif config.solver == "cholesky":
        _require_solver_memory(costs, CholeskySolver(costs))
    else:
        _require_solver_memory(costs, ConjugateGradientSolver(costs, AdaptiveBuilder(costs)))


def _require_solver_memory(costs: CostModel, solver: Solver) -> None:
    require_memory(
        solver.get_required_bytes() + costs.workspace_bytes,
        costs.usable_bytes,
        f"An exact fit of {costs.size:,} rows by solver={solver.name!r}",
        _MEMORY_REMEDIES.get(solver.name, _LANDMARK_REMEDY),
    )


def _allows_float32(costs: CostModel, config: FitConfig) -> bool:
    return allows_float32(costs.backend, config, costs.size, costs.n_features)
