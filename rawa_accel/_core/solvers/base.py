"""The linear system of an exact fit, and the interface of its solvers."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from rawa_accel._core.config import FitConfig
from rawa_accel._core.operator import KernelOperator
from rawa_accel._core.precision import get_iteration_tolerance
from rawa_accel._core.solvers.conjugate_gradient import DirectionFinder
from rawa_accel._utils.arrays import Array, HostArray, LinearMap


class RidgeSystem:
    """The matrix K + diag(λ/w), for the kernel `operator` (n, n) and the row `weights` (n,)."""

    def __init__(self, operator: KernelOperator, weights: HostArray, config: FitConfig) -> None:
        self.operator = operator
        self.backend = operator.backend
        self.weights = weights
        self.config = config
        self.ridge = config.regularization / weights
        self.device_ridge = self.backend.asarray(self.ridge[:, None])
        self.tolerance = get_iteration_tolerance(config)

    def multiply(self, values: Array) -> Array:
        """Return (K + diag(λ/w))·values, for float64 `values` (n, class_count)."""
        add_ridge = self.backend.compile(_add_ridge)
        return add_ridge(self.operator.multiply(values), self.device_ridge, values)


def _add_ridge(product: Array, ridge: Array, values: Array) -> Array:
    return product + ridge * values


class Solution(NamedTuple):
    """The result of a solver."""

    coefficients: Array
    """C, of shape (n, class_count)."""
    refine: Callable[[Array], "Solution | None"]
    """Corrects the coefficients by their residual, with the same factor or preconditioner."""
    residual: Array | None = None
    """The residual at which an iterative solver stopped. It excludes rounding errors."""


def apply_inverse(inverse: LinearMap, rhs: Array, initial: Array | float = 0.0) -> Solution:
    """Return `initial` + inverse·rhs, as the solution of a direct solver."""
    coefficients = initial + inverse(rhs)
    return Solution(coefficients, partial(apply_inverse, inverse, initial=coefficients))


class Solver(Protocol):
    """One algorithm, set up for the problem size and the dtype of a `CostModel`."""

    name: str
    """The value of the estimator's `solver_` attribute."""

    def estimate_cost(self) -> float:
        """Return the cost of `solve`, in the unit of `CostModel`, for a well-conditioned system."""

    def get_required_bytes(self) -> float:
        """Return the minimum device memory that `solve` needs."""

    def solve(self, system: RidgeSystem, rhs: Array, max_cost: float) -> Solution | None:
        """Solve `system` for the float64 `rhs` (n, class_count).

        Returns None if the algorithm breaks down, or expects to cost more than `max_cost`.
        """


class Preconditioner(NamedTuple):
    """An approximate inverse of a system."""

    find_directions: DirectionFinder
    cost: float
    """What it adds to the cost of a product by K."""


class PreconditionerBuilder(Protocol):
    """One kind of preconditioner, set up for the problem size and the dtype of a `CostModel`."""

    solver_name: str
    """The `name` of conjugate gradients with this preconditioner."""

    def estimate_solve_cost(self) -> float:
        """Return the cost of `build` and of the iterations, for a well-conditioned system."""

    def get_required_bytes(self) -> float:
        """Return the minimum device memory of the preconditioner."""

    def build(self, system: RidgeSystem, max_cost: float) -> Preconditioner | None:
        """Return the preconditioner, or None if it fails or the solve should exceed `max_cost`."""
