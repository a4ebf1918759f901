"""The CPU backend: one thread a tile, in place.

No BLAS call sees more than a tile or runs threaded, which also avoids the crashes of OpenBLAS's
threaded Cholesky and syrk on large matrices.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import array_api_compat.numpy
import numpy as np
import scipy.linalg

from rawa_accel._backends.base import Backend, MatmulPrecision
from rawa_accel._backends.numpy import amx, factoring, jit, launch, quantization
from rawa_accel._backends.numpy.layout import TILE_STEP
from rawa_accel._backends.numpy.simd import Program
from rawa_accel._backends.registry import BackendUnavailableError
from rawa_accel._utils import threads
from rawa_accel._utils.arrays import HostArray, Tiles, make_slices, round_up

logger = logging.getLogger(__name__)

# Operations in one batch: the minimum outweighs waking a thread, and the maximum finishes soon
# enough for Ctrl-C.
_MIN_BATCH_WORK, _MAX_BATCH_WORK = 2e7, 2e9
# Each batch reads all the centres from memory, so it should have this many rows.
_BATCH_ROWS, _BATCH_ELEMENTS = 384, 2**19
# With fewer features, the float64 exp and sums are most of the work.
_MIN_MIXED_FEATURES = 64
_COPIED_EIGH_ROWS = 2048
# Fewer rows leave vector lanes empty, and a wider factor outgrows the cache.
_MIN_COMPILED_DIVISION, _MAX_COMPILED_DIVISION = 96, 2048
# The work on a smaller tile is mostly Python's, which holds the GIL.
_MIN_TILE, _UNTILED_WORK = 288, 5e7


class NumpyBackend(Backend):
    """NumPy and BLAS on a thread pool. It is used alone only where no loop can be compiled."""

    name = "numpy"

    def __init__(self, loop_description: str) -> None:
        super().__init__(array_api_compat.numpy, "cpu")
        self._loop_description = loop_description

    def describe(self) -> str:
        libraries = {
            f"{each.internal_api} {getattr(each, 'architecture', '')}".strip()
            for each in threads.get_blas_libraries()
        }
        return (
            f"cpu, {threads.get_worker_count()} threads, {self._loop_description}, "
            f"BLAS: {', '.join(sorted(libraries)) or 'system'}"
        )

    def solver_context(self) -> AbstractContextManager[Any]:
        return threads.use_serial_blas()

    def asarray(self, array: HostArray, dtype: Any = None) -> HostArray:
        return np.asarray(array, dtype, order="C")

    def to_numpy(self, array: HostArray) -> HostArray:
        return array

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        return threads.map_in_parallel(function, items)

    def stream(
        self, function: Callable[[HostArray], HostArray], batches: Iterable[HostArray]
    ) -> Iterator[HostArray]:
        return threads.map_in_parallel(function, batches)

    def get_batch_size(self, n_queries: int, n_centres: int, n_features: int, n_values: int) -> int:
        row_work = 2 * n_centres * (n_features + n_values + 16)
        if n_queries <= 6 or n_queries * row_work < 2 * _MIN_BATCH_WORK:
            return max(1, n_queries)
        max_rows = max(_BATCH_ROWS, _MAX_BATCH_WORK / row_work)
        max_rows = min(max_rows, _BATCH_ELEMENTS / (n_features + n_values))
        n_batches = round_up(math.ceil(n_queries / max_rows), threads.get_worker_count())
        return round_up(math.ceil(max(n_queries / n_batches, _MIN_BATCH_WORK / row_work)), 6)

    def get_tile_size(self, size: int, n_features: int = 0) -> int:
        if size <= 2 * _MIN_TILE:
            is_split = size * size * n_features > _UNTILED_WORK
            return round_up(max(1, size // 3 if is_split else size), TILE_STEP)
        # Larger tiles run BLAS faster; more of them keep every core busy.
        side = size // (4 + threads.get_worker_count())
        return min(768, max(_MIN_TILE, round_up(side, TILE_STEP)))

    def add_to_diagonal(self, matrix: HostArray, values: HostArray | float) -> HostArray:
        np.einsum("ii->i", matrix)[:] += values
        return matrix

    def assemble_matrix(self, tiles: Tiles) -> HostArray:
        if len(tiles) == 1:
            return tiles[0][0]
        size = sum(len(row[0]) for row in tiles)
        matrix, slices = (
            np.empty((size, size), tiles[0][0].dtype),
            make_slices(size, len(tiles[0][0])),
        )

        def fill_band(i: int) -> None:
            mirrored = (below[i].T for below in tiles[i + 1 :])
            np.concatenate([*tiles[i], *mirrored], axis=1, out=matrix[slices[i]])

        list(self.map(fill_band, range(len(tiles))))
        return matrix

    def factor_tile(self, tile: HostArray, ridge: HostArray) -> HostArray | None:
        tile = self.asarray(tile)
        np.einsum("ii->i", tile)[:] += ridge
        return tile if factoring.factorize_tile(tile) and np.isfinite(tile.trace()) else None

    def divide_tile(self, tile: HostArray, factor: HostArray) -> HostArray:
        tile, factor = self.asarray(tile), self.asarray(factor)
        factoring.divide_by_blas(tile, factor)
        return _flush_small_entries(tile, float(factor[0, 0]))

    def subtract_product(self, tile: HostArray, a: HostArray, b: HostArray) -> HostArray:
        tile = self.asarray(tile)
        factoring.subtract_product(tile, self.asarray(a), self.asarray(b))
        return tile

    def solve_triangular(self, factor: HostArray, rhs: HostArray, transpose: bool) -> HostArray:
        solution = np.array(rhs, order="C")
        factoring.solve_triangle(self.asarray(factor), solution, transpose)
        return solution

    def invert_triangular(self, factor: HostArray) -> HostArray:
        inverse = np.tril(self.asarray(factor))
        factoring.invert_triangle(inverse)
        return _flush_small_entries(inverse, float(inverse[0, 0])).T

    def eigh(self, matrix: HostArray) -> tuple[HostArray, HostArray]:
        # The faster driver's workspace size overflows LAPACK's 32-bit integers.
        driver = "evd" if len(matrix) < 32_000 else "evr"
        with threads.use_threaded_blas():
            # SciPy works in place, but its BLAS threads then spin, and slow NumPy's for a while.
            if len(matrix) <= _COPIED_EIGH_ROWS:
                return super().eigh(matrix)
            return scipy.linalg.eigh(matrix.T, overwrite_a=True, check_finite=False, driver=driver)


def _flush_small_entries(tile: HostArray, scale: float) -> HostArray:
    negligible = factoring.get_flush_threshold(tile, scale)
    np.copyto(tile, 0.0, where=np.abs(tile) < negligible)
    return tile


class CompiledNumpyBackend(NumpyBackend):
    """The NumPy backend with loops that are compiled for this CPU."""

    profile = Backend.profile._replace(
        byte=16.0, recomputed_fraction=0.5, cheap_difference_features=32
    )

    compute_kernel_block = staticmethod(launch.compute_kernel_block)
    prepare_kernel_tiles = staticmethod(launch.prepare_kernel_tiles)
    pack_model = staticmethod(launch.pack_model)
    pack_sorted_model = staticmethod(launch.pack_sorted_model)
    multiply_kernel = staticmethod(launch.multiply_kernel)
    multiply_normal = staticmethod(launch.multiply_normal)
    multiply_symmetric = staticmethod(launch.multiply_symmetric)
    multiply_symmetric_upcast = staticmethod(launch.multiply_symmetric)
    multiply_symmetric_kernel = staticmethod(launch.multiply_symmetric_kernel)
    multiply_tile_column = staticmethod(launch.multiply_tile_column)

    def supports_precision(self, dots: MatmulPrecision, n_features: int) -> bool:
        if amx.is_beneficial(n_features):  # AMX is faster than int16, and far more accurate.
            return dots is MatmulPrecision.SPLIT
        return dots is MatmulPrecision.COARSE and quantization.is_beneficial(n_features)

    def supports_mixed_precision(self, n_features: int) -> bool:
        return n_features >= _MIN_MIXED_FEATURES

    def divide_tile(self, tile: HostArray, factor: HostArray) -> HostArray:
        if len(tile) < _MIN_COMPILED_DIVISION or len(factor) > _MAX_COMPILED_DIVISION:
            return super().divide_tile(tile, factor)
        return factoring.divide(self.asarray(tile), self.asarray(factor))


def _create_backend() -> NumpyBackend:
    """Return the compiled backend, unless this process cannot compile or run a loop."""
    try:
        Program(32).compile()
    except jit.CompileError as error:
        description = f"no compiled loops ({error}), so the slower generic path runs"
        logger.warning("CPU: %s.", description)
        return NumpyBackend(description)
    return CompiledNumpyBackend(f"{jit.VECTOR_BITS}-bit vectors")


_BACKEND = _create_backend()


def open_device(kind: str | None, index: int | None) -> NumpyBackend:
    """Return the backend, whose only device is the CPU."""
    if kind == "gpu" or index:
        raise BackendUnavailableError(
            "The numpy backend's only device is the CPU. "
            "For a GPU use backend='cupy', 'torch' or 'jax'."
        )
    return _BACKEND
