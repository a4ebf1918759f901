"""The backend interface. Each method has an array API implementation that may be overridden."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from rawa_accel._backends.generic import (
    BLOCK_ELEMENTS,
    CANCELLATION_RATIO,
    add_scaled,
    compute_flushed_exp,
)
from rawa_accel._utils.arrays import Array, HostArray, Tiles, make_slices
from rawa_accel._utils.memory import USABLE_FRACTION, get_free_host_bytes

# Validation, file access and warnings promoted to errors raise these. GPU libraries do not.
_INPUT_ERRORS = (ValueError, TypeError, OSError, Warning)


class MatmulPrecision(IntEnum):
    """The lowest precision allowed for the dot products of float32 points.

    A caller that allows a reduced precision validates the result. A backend may use a higher one.
    """

    FULL = 0
    """The precision of the points."""
    SPLIT = 1
    """A sum of 16-bit products, nearly as accurate as float32. It usually suffices for scores."""
    COARSE = 2
    """Points rounded to 16 bits. It suffices only for labels that are not near a tie."""


class KernelSpec(NamedTuple):
    """How to compute a kernel value from two points that are already scaled by γ."""

    root: bool
    """exp(−‖a−b‖) if true, else exp(−‖a−b‖²). Implies `direct`."""
    direct: bool
    """Whether close pairs need summed differences, because ‖a‖² + ‖b‖² − 2a·b cancels."""
    dots: MatmulPrecision = MatmulPrecision.FULL


class DeviceProfile(NamedTuple):
    """A device's parameters for the cost model. The cost unit is one float32 GEMM operation."""

    float64: float
    """The cost of one float64 operation."""
    byte: float
    """The cost of reading one byte of a stored matrix."""
    call: float
    """The overhead of one array operation."""
    tile_call: float = 0.0
    """The overhead of each tile in `multiply_symmetric`."""
    recomputed_fraction: float = 1.0
    """The fraction of K that `multiply_symmetric_kernel` computes."""
    shares_memory: bool = True
    """Whether other programs use the same memory, so that a solver should not take all of it."""
    eigh_matrices: int = 4
    """The peak memory of `eigh`, in multiples of its input."""
    min_pivot_block: int = 128
    """The minimum number of columns to add to a preconditioner at a time."""
    band_tiles: int = 1
    """The height of a preconditioner's row bands, in tiles. Small bands underuse a GPU."""
    block_elements: int = 2**18
    """The element count of one block of a streamed training set."""
    cheap_difference_features: int = 0
    """Up to this width, distances from summed differences cost little more than dot products."""


CPU_PROFILE = DeviceProfile(float64=2.0, byte=24.0, call=1e6, tile_call=2e6)


class Backend:
    """One array namespace on one device.

    Use the methods and `xp` inside `device_context()`. Operands share one floating dtype unless a
    method says otherwise. A method that *consumes* an array may overwrite it: use only the result.

    In shapes, q counts queries, n centres, d features and m columns of values.
    """

    name = "generic"
    is_gpu = False
    n_devices = 1
    """The number of visible devices of this kind."""
    profile = CPU_PROFILE
    is_selected_by_input = True
    """Whether backend="auto" selects this backend for input in its own array type."""
    product_elements = BLOCK_ELEMENTS
    """The number of kernel values that the generic `multiply_kernel` holds at a time."""

    def __init__(self, xp: Any, device: Any = None) -> None:
        self.xp = xp
        self.device = device

    def describe(self) -> str:
        """Describe the device, and anything that slows it, for `rawa info`."""
        return str(self.device)

    def is_device_failure(self, error: Exception) -> bool:
        """Return whether `error` is the fault of this GPU or its library, and not of the input."""
        return self.is_gpu and (
            isinstance(error, MemoryError) or not isinstance(error, _INPUT_ERRORS)
        )

    # Contexts, transfers and memory

    def device_context(self) -> AbstractContextManager[Any]:
        """Select the device and full precision for the calling thread."""
        return nullcontext()

    def solver_context(self) -> AbstractContextManager[Any]:
        """Return the `device_context()` for work that runs tiled linear algebra through `map`."""
        return self.device_context()

    def asarray(self, array: Array, dtype: Any = None) -> Array:
        """Move a host array, or one of this backend's, to the device. May share its memory."""
        return self.xp.asarray(array, dtype=dtype, device=self.device)

    def to_numpy(self, array: Array) -> HostArray:
        """Move a device array to the host. May share its memory."""
        return np.from_dlpack(array)

    def get_result_dtype(self, dtype: Any) -> Any:
        """Return the dtype in which a user gets a result. Call it outside `device_context()`."""
        return dtype

    def get_free_bytes(self) -> int:
        """Return the device memory that is free."""
        return get_free_host_bytes()

    def get_usable_bytes(self) -> float:
        """Return the device memory that one job may plan to use."""
        return USABLE_FRACTION * self.get_free_bytes()

    def get_eigh_bytes(self, size: int) -> float:
        """Return the peak memory of `eigh` on a float64 matrix of shape (size, size)."""
        return self.profile.eigh_matrices * 8.0 * size**2

    # Scheduling

    def compile[Function: Callable[..., Any]](self, function: Function) -> Function:
        """Compile a module-level function of arrays. Its keyword-only arguments are static."""
        return function

    def branch(
        self, condition: Array, if_true: Callable[[], Array], if_false: Callable[[], Array]
    ) -> Array:
        """Evaluate `if_true() if condition else if_false()`, also inside a compiled function."""
        return if_true() if bool(condition) else if_false()

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Apply `function` to independent items, possibly in parallel. Yield results in order."""
        return map(function, items)

    def stream(
        self, function: Callable[[Array], Array], batches: Iterable[HostArray]
    ) -> Iterator[HostArray]:
        """Apply a row-wise `function` to float32 or float64 host `batches`. Yield host results.

        A result is valid only until the next is requested. No context is held across a yield.
        """
        for batch in batches:
            with self.device_context():
                result = self.to_numpy(self.apply(function, self.asarray(batch)))
            yield result

    def apply(self, function: Callable[[Array], Array], batch: Array) -> Array:
        """Apply a row-wise `function` to a `batch` that is on the device."""
        return function(batch)

    def get_batch_size(self, n_queries: int, n_centres: int, n_features: int, n_values: int) -> int:
        """Return how many of `n_queries` rows to pass to `multiply_kernel` at a time.

        The model has centres of shape (n_centres, n_features) and `n_values` columns of values.
        """
        return max(1, min(4096, BLOCK_ELEMENTS // (n_features + n_values)))

    def get_tile_size(self, size: int, n_features: int = 0) -> int:
        """Return the tile side for a (size, size) matrix, or a kernel on `n_features` features."""
        return 1024

    def get_padded_size(self, size: int) -> int:
        """Return the preferred row count of at least `size`, which limits recompilation."""
        return size

    def split_rows(self, array: Array, tile: int) -> list[Array]:
        """Split `array` into blocks of `tile` rows. The last may be shorter."""
        return [array[rows, ...] for rows in make_slices(array.shape[0], tile)]

    # Kernel operations

    def supports_precision(self, dots: MatmulPrecision, n_features: int) -> bool:
        """Return whether allowing `dots` selects faster arithmetic for `n_features` features."""
        return False

    def get_roundoff(self, n_features: int, dots: MatmulPrecision = MatmulPrecision.FULL) -> float:
        """Return the error of a float32 dot product a·b of `n_features` terms, over ‖a‖·‖b‖."""
        return float(np.finfo(np.float32).eps)

    def compute_dot_products(self, a: Array, b: Array, dots: MatmulPrecision) -> Array:
        """Return a·bᵀ, in the precision `dots` if that is faster."""
        return a @ b.T

    def compute_squared_distances(self, a: Array, b: Array) -> Array:
        """Return ‖a − b‖² for all pairs of rows, from differences, so that nothing cancels."""
        step = max(1, BLOCK_ELEMENTS // (b.shape[0] * b.shape[1]))
        differences = (a[rows, None, :] - b for rows in make_slices(a.shape[0], step))
        return self.xp.concat([self.xp.sum(block * block, axis=2) for block in differences])

    def compute_log_kernel(self, a: Array, b: Array, spec: KernelSpec) -> tuple[Array, Array]:
        """Return log k(a, b) as `exponents` (q, n) plus `offsets` (q,), for a (q, d), b (n, d).

        Keeping −‖a‖² in the offsets preserves the digits that rank a distant row's neighbours.
        """
        xp = self.xp
        a_norms, b_norms = xp.sum(a * a, axis=1), xp.sum(b * b, axis=1)
        exponents = self.compute_dot_products(2 * a, b, spec.dots) - b_norms
        if not spec.direct:
            return exponents, -a_norms
        expanded = a_norms[:, None] - exponents
        cancelled = expanded <= CANCELLATION_RATIO * (a_norms[:, None] + b_norms)
        recompute = partial(_recompute_cancelled, self, a, b, expanded, cancelled)
        squares = self.branch(xp.any(cancelled), recompute, lambda: expanded)
        return -(xp.sqrt(squares) if spec.root else squares), xp.zeros_like(a_norms)

    def compute_kernel_block(self, a: Array, b: Array, spec: KernelSpec) -> Array:
        """Return k(a, b) as a new array of shape (q, n), for a (q, d) and b (n, d)."""
        exponents, offsets = self.compute_log_kernel(a, b, spec)
        return compute_flushed_exp(self.xp.minimum(exponents + offsets[:, None], 0.0), xp=self.xp)

    def supports_mixed_precision(self, n_features: int) -> bool:
        """Return whether `pack_model` is faster with float32 centres and float64 values.

        Only the dot products are then float32. Everything after them is float64.
        """
        return False

    def prepare_kernel_tiles(
        self, bands: list[Array], spec: KernelSpec
    ) -> Callable[[int, int], Array]:
        """Return (i, j) ↦ k(bands[i], bands[j]), to be called once for each j ≤ i."""
        return lambda i, j: self.compute_kernel_block(bands[i], bands[j], spec)

    def pack_model(self, centres: Array, values: Array, spec: KernelSpec) -> Any:
        """Lay out `centres` (n, d) and `values` (n, m) for repeated `multiply_kernel` calls."""
        return centres, values, spec

    def pack_sorted_model(self, centres: Array, values: Array) -> Any:
        """Apply `pack_model` to a float32 RBF model whose features decrease in variance.

        The leading features may be rounded to 16 bits, and the others to 8.
        """
        return self.pack_model(centres, values, KernelSpec(False, False, MatmulPrecision.COARSE))

    def multiply_kernel(self, queries: Array, packed_model: Any) -> tuple[Array, Array]:
        """Compute k(queries, centres)·values for `queries` (q, d), without storing the kernel.

        Return float64 `scores` (q, m) and `log_scales` (q,). The product is scores·exp(log_scales).
        A row's log scale is its largest exponent, so its scores never underflow.
        """
        centres, values, spec = packed_model
        step = max(256, self.product_elements // queries.shape[0])
        parts = (
            self.multiply_scaled(queries, centres[rows, :], values[rows, :], spec)
            for rows in make_slices(centres.shape[0], step)
        )
        scores, log_scales, offsets = reduce(partial(add_scaled, xp=self.xp), parts)
        return scores, log_scales + offsets

    def multiply_scaled(
        self, queries: Array, centres: Array, values: Array, spec: KernelSpec
    ) -> list[Array]:
        """Multiply k(queries, centres) by `values` for one block of the generic `multiply_kernel`.

        Return float64 `[scores, log_scales, offsets]`, of shapes (q, m), (q,) and (q,). The product
        is scores·exp(log_scales + offsets).
        """
        xp = self.xp
        exponents, offsets = self.compute_log_kernel(queries, centres, spec)
        exponents = xp.astype(exponents, xp.result_type(exponents, values), copy=False)
        log_scales = xp.max(exponents, axis=1)
        scores = compute_flushed_exp(exponents - log_scales[:, None], xp=xp) @ values
        return [xp.astype(array, xp.float64) for array in (scores, log_scales, offsets)]

    def multiply_symmetric_kernel(self, points: Array, values: Array, spec: KernelSpec) -> Array:
        """Return k(points, points)·values in float64, for `points` (n, d) and `values` (n, m)."""
        packed_model = self.pack_model(points, values, spec)
        size, n_features = points.shape
        batch_size = self.get_batch_size(size, size, n_features, values.shape[1])
        parts = []
        for batch in self.split_rows(points, batch_size):
            scores, log_scales = self.multiply_kernel(batch, packed_model)
            parts.append(scores * self.xp.exp(log_scales)[:, None])
        return self.xp.concat(parts)

    def multiply_normal(
        self, points: Array, weights: Array, centres: Array, values: Array, spec: KernelSpec
    ) -> Array:
        """Return kᵀ·(weights ∘ k·values), of shape (n, m), where k = k(points, centres).

        The shapes are `points` (q, d), `weights` (q, 1), `centres` (n, d) and `values` (n, m).
        """
        block = self.compute_kernel_block(points, centres, spec)
        return self.multiply_transposed(block, weights * (block @ values))

    # Linear algebra

    def multiply_transposed(self, a: Array, b: Array) -> Array:
        """Return aᵀ·b."""
        return a.T @ b

    def add_to_diagonal(self, matrix: Array, values: Array | float) -> Array:
        """Return matrix + diag(values), for a scalar or a vector. Consumes the square matrix."""
        identity = self.xp.eye(matrix.shape[0], dtype=matrix.dtype, device=self.device)
        matrix += identity * values
        return matrix

    def assemble_matrix(self, tiles: Tiles) -> Array:
        """Return the symmetric matrix whose lower triangle is `tiles`. May share their memory."""
        rows = [
            self.xp.concat([*row, *(below[i].T for below in tiles[i + 1 :])], axis=1)
            for i, row in enumerate(tiles)
        ]
        return self.xp.concat(rows)

    def multiply_symmetric(self, tiles: Tiles, values: Array) -> Array:
        """Multiply the symmetric matrix whose lower triangle is `tiles` by `values`, in float64."""
        xp = self.xp
        parts = self.split_rows(values, tiles[0][0].shape[0])
        sums = []
        for i, row in enumerate(tiles):
            diagonal = xp.astype(row[i], values.dtype, copy=False)
            sums.append(xp.astype(diagonal @ parts[i], xp.float64))
            for j, stored in enumerate(row[:i]):
                tile = xp.astype(stored, values.dtype, copy=False)
                sums[i] += tile @ parts[j]
                sums[j] += self.multiply_transposed(tile, parts[i])
        return xp.concat(sums)

    def multiply_symmetric_upcast(self, tiles: Tiles, values: Array) -> Array:
        """Return `multiply_symmetric` of float32 `tiles` and float64 `values`, all in float64."""
        return Backend.multiply_symmetric(self, tiles, values)

    def multiply_tile_column(self, tiles: Tiles, j: int, parts: dict[int, Array]) -> Array:
        """Return the sum of parts[i]·A[i][j] in float64, where `tiles` holds the symmetric A.

        `parts` is not empty. Each has shape (m, tile), as does the result.
        """
        terms = (part @ (tiles[i][j] if i >= j else tiles[j][i].T) for i, part in parts.items())
        return sum(self.xp.astype(term, self.xp.float64) for term in terms)

    def factor_tile(self, tile: Array, ridge: Array) -> Array | None:
        """Return the lower Cholesky factor of tile + diag(ridge), or None if it does not exist.

        Consumes `tile` (n, n), and reads only its lower triangle. `ridge` has shape (n,).
        """
        try:
            factor, is_definite = self.compute_cholesky(tile, ridge)
        except np.linalg.LinAlgError:
            return None
        return factor if bool(is_definite) else None

    def compute_cholesky(self, tile: Array, ridge: Array) -> tuple[Array, Array]:
        """Return the factor for `factor_tile` and whether it is valid, or raise `LinAlgError`."""
        xp = self.xp
        identity = xp.eye(tile.shape[0], dtype=tile.dtype, device=self.device)
        factor = xp.linalg.cholesky(xp.tril(tile) + xp.tril(tile, k=-1).T + identity * ridge)
        # JAX reports failure as NaN, which also fails this comparison.
        return factor, xp.all(xp.linalg.diagonal(factor) > 0)

    def divide_tile(self, tile: Array, factor: Array) -> Array:
        """Return tile·factor⁻ᵀ for a lower-triangular `factor`. Consumes `tile`."""
        return self.solve_triangular(factor, tile.T, transpose=False).T

    def subtract_product(self, tile: Array, a: Array, b: Array) -> Array:
        """Return tile − a·bᵀ. Consumes `tile`. If `a is b`, only the lower triangle is valid."""
        return tile - a @ b.T

    def solve_triangular(self, factor: Array, rhs: Array, transpose: bool) -> Array:
        """Return factor⁻¹·rhs, or factor⁻ᵀ·rhs if `transpose`. Reads the lower triangle."""
        solution = scipy.linalg.solve_triangular(
            self.to_numpy(factor), self.to_numpy(rhs), lower=True, trans=int(transpose)
        )
        return self.asarray(solution)

    def invert_triangular(self, factor: Array) -> Array:
        """Return factor⁻ᵀ as a new array. Reads the lower triangle of `factor`."""
        identity = self.xp.eye(factor.shape[0], dtype=factor.dtype, device=self.device)
        return self.divide_tile(identity, factor)

    def eigh(self, matrix: Array) -> tuple[Array, Array]:
        """Return the eigenvalues and eigenvectors of a symmetric `matrix`, which it consumes."""
        values, vectors = self.xp.linalg.eigh(matrix)
        return values, vectors


def _recompute_cancelled(
    backend: Backend, a: Array, b: Array, expanded: Array, cancelled: Array
) -> Array:
    """Return the squared distances `expanded` (q, n), exact wherever `cancelled` (q, n) is true.

    A row of `a` usually cancels with at most one row of `b`, itself, which is the fast case.
    """
    xp = backend.xp
    mask = xp.astype(cancelled, a.dtype)

    def recompute_one_per_row() -> Array:
        differences = a - xp.take(b, xp.argmax(mask, axis=1), axis=0)
        return xp.where(cancelled, xp.sum(differences * differences, axis=1)[:, None], expanded)

    recompute_all = partial(backend.compute_squared_distances, a, b)
    return backend.branch(xp.max(xp.sum(mask, axis=1)) > 1, recompute_all, recompute_one_per_row)
