"""Preconditioned block conjugate gradients.

All columns of the right-hand side share one search space, which saves iterations. The textbook
recurrence is changed in two ways. Each direction is orthogonalized explicitly against the previous
one, which tolerates a preconditioner that rounds or varies. Linearly dependent directions are
dropped, so converged or proportional columns cause no breakdown.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rawa_accel._backends.base import Backend
from rawa_accel._utils.arrays import Array, HostArray, LinearMap
from rawa_accel._utils.progress import track_progress

type Directions = tuple[Array, Array]
"""Search directions D (n, column_count), and A·D."""
type DirectionFinder = Callable[[Array, Directions], Directions]
"""Preconditions a residual, and makes it A-orthogonal to the previous, A-orthonormal directions."""

MAX_ITERATIONS = 1000
# Directions whose normalized Gram matrix has a smaller eigenvalue are dependent up to rounding.
_MIN_GRAM_EIGENVALUE = 1e-6
# The bounds on the convergence rate that extrapolates the last step to the remaining error.
_MIN_RATE, _MAX_RATE = 0.1, 0.97
# At this multiple of the tolerance, the remaining steps are too short to add much rounding error,
# and the residual is still larger than the rounding error that it has gathered.
_REPLACEMENT_ERROR = 30


class Iterate(NamedTuple):
    """The state after one iteration. Each array has the shape of the right-hand side."""

    solution: Array
    residual: Array
    error: Array
    """An estimate of the size of the solution's error: the last step, extrapolated."""


def apply_in_sequence(
    backend: Backend, precondition: LinearMap, multiply: LinearMap
) -> DirectionFinder:
    """Return the `DirectionFinder` of a preconditioner that shares no work with the product."""

    def find_directions(residual: Array, previous: Directions) -> Directions:
        (directions,) = backend.compile(orthogonalize)((precondition(residual),), previous)
        return directions, multiply(directions)

    return find_directions


def solve_conjugate_gradient(
    backend: Backend,
    find_directions: DirectionFinder,
    rhs: Array,
    estimate_error: Callable[[Iterate], float],
    *,
    initial: Array | None = None,
    replace_residual: Callable[[Iterate], Array | None] | None = None,
    max_iterations: float = MAX_ITERATIONS,
    verbose: bool = False,
) -> Iterate | None:
    """Solve A·x = rhs, for a positive definite A (n, n) and a float64 `rhs` (n, column_count).

    Parameters
    ----------
    find_directions
        Applies the preconditioner and A. See `apply_in_sequence`.
    estimate_error
        Returns an iterate's error as a multiple of the tolerance.
    initial
        A first solution. `rhs` is then its residual.
    replace_residual
        Called once, shortly before convergence. It may return a more accurate residual, with which
        the iteration continues.
    max_iterations
        The solver returns None as soon as it expects to need more further iterations than this.
    """
    min_errors: list[float] = []
    recurrence = _Recurrence(backend, find_directions, rhs, initial)
    for _ in track_progress(itertools.count(), "Conjugate gradients", verbose):
        if (iterate := recurrence.advance()) is None:
            break
        error = estimate_error(iterate)
        if replace_residual is not None and error <= _REPLACEMENT_ERROR:
            residual, replace_residual = replace_residual(iterate), None
            if residual is not None:
                recurrence.residual = residual
                continue
        if error <= 1:
            return iterate
        min_errors.append(min([error, *min_errors[-1:]]))
        if not math.isfinite(error) or _has_stalled(min_errors, max_iterations):
            break
    return None


class _Recurrence:
    """The state of the iteration, from the solution `initial` whose residual is `residual`."""

    def __init__(
        self,
        backend: Backend,
        find_directions: DirectionFinder,
        residual: Array,
        initial: Array | None,
    ) -> None:
        zeros = backend.xp.zeros_like(residual)
        self.residual = residual
        self._backend = backend
        self._find_directions = find_directions
        self._solution = zeros if initial is None else initial
        self._previous: Directions = zeros, zeros
        self._step_norms: list[float] = []

    def advance(self) -> Iterate | None:
        """Return the iterate after one more product by A, or None if it is not finite."""
        backend = self._backend
        directions = self._find_directions(self.residual, self._previous)
        moments = backend.compile(_compute_moments)(*directions, self.residual, xp=backend.xp)
        gram, projections = backend.to_numpy(moments)
        if not (np.isfinite(gram).all() and np.isfinite(projections).all()):
            return None
        basis = _find_orthonormal_basis(gram)
        lengths = basis.T @ projections
        self._step_norms.append(float(np.linalg.norm(lengths)))
        self._previous, self._solution, self.residual, error = backend.compile(_take_step)(
            (self._solution, self.residual, *directions),
            backend.asarray(np.stack([basis, lengths])),
            _estimate_remaining_steps(self._step_norms),
        )
        return Iterate(self._solution, self.residual, error)


def orthogonalize(candidates: tuple[Array, ...], previous: Directions) -> tuple[Array, ...]:
    """Make `candidates`, either (D,) or (D, A·D), A-orthogonal to the `previous` directions."""
    overlaps = previous[1].T @ candidates[0]
    return tuple(new - old @ overlaps for new, old in zip(candidates, previous, strict=False))


def _compute_moments(directions: Array, products: Array, residual: Array, *, xp: Any) -> Array:
    return xp.stack([directions.T @ products, directions.T @ residual])


def _find_orthonormal_basis(gram: HostArray) -> HostArray:
    """Return a square T for which Tᵀ·gram·T is diagonal, with 1, or 0 for a dropped direction."""
    curvatures = gram.diagonal()
    scales = np.where(curvatures > 0, curvatures, np.inf) ** -0.5
    eigenvalues, eigenvectors = np.linalg.eigh((gram + gram.T) / 2 * scales * scales[:, None])
    eigenvalues = np.where(eigenvalues > _MIN_GRAM_EIGENVALUE, eigenvalues, np.inf)
    return scales[:, None] * eigenvectors / np.sqrt(eigenvalues)


def _take_step(state: tuple[Array, ...], matrices: Array, error_scale: float) -> tuple[Any, ...]:
    """Normalize the directions by `matrices[0]`, and move along them by `matrices[1]`."""
    solution, residual, directions, products = state
    basis, lengths = matrices[0, ...], matrices[1, ...]
    directions = directions @ basis
    products = products @ basis
    step = directions @ lengths
    return (
        (directions, products),
        solution + step,
        residual - products @ lengths,
        error_scale * step,
    )


def _estimate_remaining_steps(step_norms: list[float]) -> float:
    """Return the sum of all later steps over the last one, at the rate of the last two."""
    recent = step_norms[-3:]
    if len(recent) == 1 or recent[0] == 0:
        return 1.0
    rate = (recent[-1] / recent[0]) ** (1 / (len(recent) - 1))
    rate = min(max(rate, _MIN_RATE), _MAX_RATE)
    return rate / (1 - rate)


def _has_stalled(min_errors: list[float], max_iterations: float) -> bool:
    """Return whether the rate over the later half of the iterations needs over `max_iterations`."""
    iteration_count = len(min_errors) - 1
    # The error often grows at first, and convergence then accelerates.
    if iteration_count < min(60, max(10, max_iterations / 3)):
        return False
    window = iteration_count // 2
    rate = math.log(min_errors[-1 - window] / min_errors[-1]) / window
    return iteration_count > 2 * max_iterations or math.log(min_errors[-1]) > rate * max_iterations
