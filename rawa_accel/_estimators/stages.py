"""The three stages of the method, for use on their own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rawa_accel._backends import (
    Device,
    convert_like,
    find_array_backend,
    get_array_backend,
    to_backend_or_numpy,
    to_numpy,
)
from rawa_accel._backends.base import Backend
from rawa_accel._backends.fallback import run_on_backend
from rawa_accel._core import dense
from rawa_accel._core.kernel import FORMULAS, Kernel
from rawa_accel._core.operator import compute_row_sums
from rawa_accel._core.power import compute_transition_power
from rawa_accel._core.propagation import require_positive_degrees
from rawa_accel._estimators import validation
from rawa_accel._utils.arrays import Array, require_finite
from rawa_accel._utils.checks import check_choice, check_gamma, check_integer, check_real
from rawa_accel._utils.memory import get_free_host_bytes, require_memory

# Asking how much memory is free takes longer than a job of this size.
_MAX_UNCHECKED_BYTES = 2**22


@np.errstate(all="ignore")
def kernel_matrix(
    X: ArrayLike,
    Z: ArrayLike | None = None,
    gamma: float | str = 1.0,
    *,
    kernel: str = "rbf",
    backend: str = "auto",
    device: Device = None,
) -> Any:
    """Compute the kernel matrix k(X, Z), in O(d·n²).

    Parameters
    ----------
    X : {array-like, sparse matrix} of shape (n, d)
    Z : {array-like, sparse matrix} of shape (n_z, d), default=None
        None means X; the result is then exactly symmetric, with ones on its diagonal.
    gamma : float or "scale", default=1.0
        "scale" takes γ from the variance of Z.
    kernel : {"rbf", "exponential"}, default="rbf"
    backend, device
        As in `RaWaClassifier`.

    Returns
    -------
    K : float64 array of shape (n, n_z), in X's array type

    Examples
    --------
    >>> kernel_matrix([[0.0], [1.0]]).round(3).tolist()
    [[1.0, 0.368], [0.368, 1.0]]
    """
    check_choice("kernel", kernel, *FORMULAS)
    gamma = check_gamma(gamma)
    rows = validation.check_in_place(X)
    columns = None if Z is None else validation.check_in_place(Z, "Z")
    if columns is not None and rows.shape[1] != columns.shape[1]:
        raise ValueError(f"X has {rows.shape[1]} features, but Z has {columns.shape[1]}.")
    operations = 2.0 * len(rows) * len(rows if columns is None else columns) * rows.shape[1]
    job = partial(_compute_kernel_matrix, rows=rows, columns=columns, name=kernel, gamma=gamma)
    return _run_stage(job, backend, device, X, operations)


def _compute_kernel_matrix(
    backend: Backend, *, rows: Array, columns: Array | None, name: str, gamma: float | str
) -> Array:
    """Return k(rows, columns): on the device if `rows` is there and it fits, else on the host."""
    shape = len(rows), len(rows if columns is None else columns)
    result_bytes = 8.0 * shape[0] * shape[1]
    transfer: Callable[[Array], Array]
    if find_array_backend(rows) is backend and 3 * result_bytes < backend.get_usable_bytes():
        transfer = partial(to_backend_or_numpy, backend)
        compute = dense.compute_device_kernel_matrix
    else:
        transfer, compute = to_numpy, dense.compute_host_kernel_matrix
        job = f"A {shape[0]:,} × {shape[1]:,} kernel matrix"
        _check_memory(result_bytes, get_free_host_bytes, job, "Compute it in blocks of rows.")
    rows = transfer(rows)
    columns = None if columns is None else transfer(columns)
    with backend.device_context():
        centres = rows if columns is None else columns
        kernel = Kernel.from_rows(name, gamma, centres, np.ones(len(centres)))
        return compute(backend, kernel, rows, columns)


@np.errstate(all="ignore")
def regularized_pinv(
    K: ArrayLike, regularization: float = 1e-4, *, backend: str = "auto", device: Device = None
) -> Any:
    """Compute (K + λI)⁺ of a symmetric matrix, in O(n³).

    Cholesky inverts a positive definite K + λI. Otherwise, and for λ = 0, eigenvalues under
    n·eps times the largest are dropped.

    Parameters
    ----------
    K : {array-like, sparse matrix} of shape (n, n)
    regularization : float, default=1e-4
    backend, device
        As in `RaWaClassifier`.

    Returns
    -------
    inverse : float64 array of shape (n, n), in K's array type

    Examples
    --------
    >>> regularized_pinv([[1.0, 1.0], [1.0, 1.0]], 0).round(3).tolist()
    [[0.25, 0.25], [0.25, 0.25]]
    """
    regularization = check_real("regularization", regularization, 0)
    matrix = validation.check_in_place(K, "K")
    job = partial(_compute_inverse, matrix=matrix, regularization=regularization)
    return _run_stage(job, backend, device, K, float(len(matrix)) ** 3)


def _compute_inverse(backend: Backend, *, matrix: Array, regularization: float) -> Array:
    matrix, size = validation.check_symmetric(to_backend_or_numpy(backend, matrix)), len(matrix)
    job, remedy = f"Inverting a {size:,} × {size:,} matrix", "RaWaClassifier needs no inverse."
    _check_memory(3 * 8.0 * size**2, backend.get_usable_bytes, job, remedy)
    if (inverse := dense.compute_definite_inverse(backend, matrix, regularization)) is not None:
        return inverse
    _check_memory(backend.get_eigh_bytes(size), backend.get_usable_bytes, job, remedy)
    return dense.compute_pseudo_inverse(backend, matrix, regularization)


@np.errstate(all="ignore")
def transition_power(
    K: ArrayLike,
    steps: int = 8,
    laziness: float = 0.75,
    *,
    backend: str = "auto",
    device: Device = None,
) -> Any:
    """Compute Lᵗ, for the lazy transition matrix L = αI + (1 − α)·D⁻¹K, in at most O(n³ log t).

    For a K with no negative entry, the tested tolerance of each entry is 1e-12.

    Parameters
    ----------
    K : {array-like, sparse matrix} of shape (n, n)
        Each row must have a positive sum.
    steps : int, default=8
    laziness : float in [0, 1], default=0.75
    backend, device
        As in `RaWaClassifier`.

    Returns
    -------
    power : float64 array of shape (n, n), in K's array type. Each row sums to 1.

    Examples
    --------
    >>> transition_power([[1.0, 1.0], [1.0, 1.0]], steps=2, laziness=0.5).tolist()
    [[0.625, 0.375], [0.375, 0.625]]
    """
    steps = check_integer("steps", steps, 0)
    laziness = check_real("laziness", laziness, 0, 1)
    matrix = validation.check_in_place(K, "K", finite=False)
    validation.require_square(matrix)
    operations = 2.0 * len(matrix) ** 3 * max(0, steps.bit_length() - 1)
    job = partial(_compute_power, matrix=matrix, steps=steps, laziness=laziness)
    return _run_stage(job, backend, device, K, operations)


def _compute_power(backend: Backend, *, matrix: Array, steps: int, laziness: float) -> Array:
    size = len(matrix)
    job, remedy = f"A power of a {size:,} × {size:,} matrix", "RaWaClassifier needs no power."
    _check_memory(4 * 8.0 * size**2, backend.get_usable_bytes, job, remedy)
    matrix = to_backend_or_numpy(backend, matrix)
    degrees = compute_row_sums(matrix)
    if not np.isfinite(degrees).all():  # The sums save a pass over K to find a bad entry.
        require_finite(to_numpy(matrix), "K")
        raise ValueError("The rows of K sum to more than float64 holds. Rescale K.")
    if steps == 0 or laziness == 1:
        owner = get_array_backend(matrix)
        with owner.device_context():
            return owner.xp.eye(size, dtype=owner.xp.float64, device=owner.device)
    require_positive_degrees(degrees.min() > 0)
    with backend.device_context():
        return compute_transition_power(backend, matrix, degrees, laziness, steps)


def _run_stage(
    job: Callable[[Backend], Array], name: str, device: Device, data: Any, operations: float
) -> Any:
    """Run `job` on the selected backend, and return its result in the array type of `data`."""

    def run_job(backend: Backend) -> Any:
        result = job(backend)
        is_resident = find_array_backend(result) is find_array_backend(data)
        return convert_like(data, result if is_resident else to_numpy(result))

    return run_on_backend(run_job, name, device, data, operations, float64=True)


def _check_memory(
    required_bytes: float, get_usable_bytes: Callable[[], float], job: str, remedy: str
) -> None:
    if required_bytes > _MAX_UNCHECKED_BYTES:
        require_memory(required_bytes, get_usable_bytes(), job, remedy)
