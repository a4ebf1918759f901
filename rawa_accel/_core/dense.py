"""The kernel matrix and its regularised inverse, as whole matrices. A fit needs only tiles."""

import numpy as np

from rawa_accel._backends.base import Backend
from rawa_accel._core.kernel import Kernel, compute_max_norm
from rawa_accel._core.operator import KernelOperator, KernelPoints, PrecomputedKernel
from rawa_accel._core.precision import is_singular
from rawa_accel._core.solvers.direct import PseudoInverse, factorize_cholesky
from rawa_accel._utils.arrays import Array, HostArray, make_slices

# Under this many operations, one block on one thread is the fastest.
_MAX_SINGLE_BLOCK_OPERATIONS = 2e7


def compute_host_kernel_matrix(
    backend: Backend, kernel: Kernel, rows: HostArray, columns: HostArray | None
) -> HostArray:
    """Return k(rows, columns) as a float64 host array, filled one tile at a time.

    `rows` has shape (n, d) and `columns` (n_z, d). If `columns` is None, the result is
    k(rows, rows), exactly symmetric and with a unit diagonal.
    """
    is_symmetric = columns is None
    result = np.empty((len(rows), len(rows if columns is None else columns)))
    tile_size = size = max(result.shape)
    if 2 * result.size * (rows.shape[1] + 25) >= _MAX_SINGLE_BLOCK_OPERATIONS:
        tile_size = backend.get_tile_size(size, rows.shape[1])
    left, left_norm = _upload_bands(backend, kernel, rows, tile_size)
    right, right_norm = left, left_norm
    if columns is not None:
        right, right_norm = _upload_bands(backend, kernel, columns, tile_size)
    spec, spans = kernel.get_spec(max(left_norm, right_norm)), make_slices(size, tile_size)

    def fill_tile(indices: tuple[int, int]) -> None:
        i, j = indices
        tile = backend.to_numpy(backend.compute_kernel_block(left[i], right[j], spec))
        if is_symmetric and i == j:
            np.fill_diagonal(np.maximum(tile, tile.T, out=result[spans[i], spans[i]]), 1)
            return
        result[spans[i], spans[j]] = tile
        if is_symmetric:
            result[spans[j], spans[i]] = tile.T

    widths = [i + 1 if is_symmetric else len(right) for i in range(len(left))]
    list(backend.map(fill_tile, [(i, j) for i, width in enumerate(widths) for j in range(width)]))
    return result


def _upload_bands(
    backend: Backend, kernel: Kernel, rows: HostArray, band_size: int
) -> tuple[list[Array], float]:
    """Return the centred and scaled `rows` in bands on the device, and their largest norm."""

    def upload_band(span: slice) -> tuple[Array, float]:
        points = kernel.center_and_scale(rows[span])
        return backend.asarray(points), compute_max_norm(points)

    bands, norms = zip(*backend.map(upload_band, make_slices(len(rows), band_size)), strict=True)
    return list(bands), max(norms)


def compute_device_kernel_matrix(
    backend: Backend, kernel: Kernel, rows: Array, columns: Array | None
) -> Array:
    """Return `compute_host_kernel_matrix` on the device, in up to three times its memory."""
    xp, size = backend.xp, len(rows)
    left = KernelPoints.from_rows(backend, kernel, rows)
    right = left if columns is None else KernelPoints.from_rows(backend, kernel, columns)
    spec = kernel.get_spec(max(left.norms.max(), right.norms.max()))
    bands = backend.split_rows(left.coordinates, backend.get_tile_size(size))
    matrix = xp.concat(
        [backend.compute_kernel_block(band, right.coordinates, spec) for band in bands]
    )
    if columns is not None:
        return matrix
    matrix = xp.maximum(matrix, matrix.T)
    return xp.where(xp.eye(size, dtype=xp.bool, device=backend.device), 1.0, matrix)


def compute_definite_inverse(
    backend: Backend, matrix: Array, regularization: float
) -> Array | None:
    """Return (matrix + λI)⁻¹ of a symmetric matrix, or None unless that is safely definite."""
    nodes, size = PrecomputedKernel(matrix), len(matrix)
    trace = float(np.abs(nodes.get_diagonal()).sum())
    if is_singular(regularization, size, trace):
        return None
    with backend.solver_context():
        tiles = KernelOperator(backend, nodes, backend.xp.float64).take_tiles()
        factor = factorize_cholesky(backend, tiles, backend.asarray(np.full(size, regularization)))
        if factor is None or is_singular(factor.get_min_pivot(), size, trace):
            return None
        return factor.compute_inverse()


def compute_pseudo_inverse(backend: Backend, matrix: Array, regularization: float) -> Array:
    """Return (matrix + λI)⁺ of a symmetric matrix, from its eigendecomposition."""
    with backend.device_context():
        whole = slice(None), backend.xp.float64
        copy = PrecomputedKernel(matrix).compute_block(backend, whole, whole)
        return PseudoInverse(backend, copy, regularization).compute_inverse()
