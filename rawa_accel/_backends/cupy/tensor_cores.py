"""Dot products of float32 points on the tensor cores, which multiply float16 and add in float32.

Each point is scaled by a power of two that follows from its norm, so that no point overflows or
underflows float16. The kernels that read the dot products undo the scaling.
"""

from typing import NamedTuple

import cupy
import numpy as np

from rawa_accel._backends.base import MatmulPrecision
from rawa_accel._backends.cupy.runtime import CudaProgram, ceil_div
from rawa_accel._utils.arrays import Array, round_up

_TERMS = {MatmulPrecision.SPLIT: 3, MatmulPrecision.COARSE: 1}
MMA_FEATURES = 16
"""The number of features in one tensor-core step."""


class SplitKernel(NamedTuple):
    """One compiled variant of split.cu, which converts points to scaled float16 parts."""

    dots: MatmulPrecision
    bits: int = 32

    def get_programs(self) -> list[CudaProgram]:
        return [CudaProgram.from_constants("split", self.bits, terms=_TERMS[self.dots])]

    def count_entries(self, n_features: int) -> int:
        """Return the number of float16 entries per point."""
        return _TERMS[self.dots] * round_up(n_features, MMA_FEATURES)

    def count_steps(self, n_features: int) -> int:
        """Return the steps per point that product.cu stores. It reads the high part twice."""
        return min(2, _TERMS[self.dots]) * ceil_div(n_features, MMA_FEATURES)

    # [low, high, high] multiplies [high, low, high]. The small terms come first, because a large
    # sum would truncate most of their bits.

    def split_left(self, points: Array, norms: Array) -> Array:
        """Return the left operand of `multiply_float16`, with one row per squared norm."""
        return self._split_points(points, norms, low_term=0)

    def split_right(self, points: Array, norms: Array) -> Array:
        """Return the right operand of `multiply_float16`, with one row per squared norm."""
        return self._split_points(points, norms, low_term=1)

    def _split_points(self, points: Array, norms: Array, low_term: int) -> Array:
        size, n_features = points.shape
        halves = cupy.empty((len(norms), self.count_entries(n_features)), np.float16)
        self.get_programs()[0].launch(
            (len(norms),),
            [cupy.ascontiguousarray(points), norms, halves],
            *(size, n_features, round_up(n_features, MMA_FEATURES), low_term),
        )
        return halves


def reorder_queries_by_lane(left: Array, steps: int, rows: int) -> Array:
    """Reorder the `left` operand as product.cu reads it, with `rows` queries per thread."""
    # The axes: tile, warp, lane ÷ 4, pair of rows, row; step, half of the step, lane mod 4.
    return _reorder_pairs(left, (2, 8, rows // 2, 2), steps, (0, 5, 1, 3, 2, 7, 6, 4))


def reorder_centres_by_lane(right: Array, steps: int) -> Array:
    """Reorder the `right` operand as product.cu reads it."""
    # The axes: tile, pack, warp, lane ÷ 8, pair of columns, column; then as for the queries.
    return _reorder_pairs(right, (2, 4, 4, 2, 2), steps, (0, 6, 2, 1, 3, 5, 8, 4, 7))


def _reorder_pairs(
    halves: Array, tile: tuple[int, ...], steps: int, axes: tuple[int, ...]
) -> Array:
    pairs = halves.view(np.int32)[:, : steps * MMA_FEATURES // 2].reshape(-1, *tile, steps, 2, 4)
    return cupy.ascontiguousarray(pairs.transpose(axes)).reshape(-1).view(np.float16)


def multiply_float16(left: Array, right: Array) -> Array:
    """Return left·rightᵀ in float32. CuPy's `@` would round the result to float16."""
    # A module-level import would fail without cuBLAS, before the backend can report why.
    from cupy_backends.cuda.libs import cublas

    (height, depth), width = left.shape, right.shape[0]
    result = cupy.empty((height, width), np.float32)
    alpha, beta = np.array(1, np.float32), np.array(0, np.float32)
    half, single = cupy.cuda.runtime.CUDA_R_16F, cupy.cuda.runtime.CUDA_R_32F
    # cuBLAS is column-major, so it computes the transpose. CuPy sets the current stream.
    cublas.gemmEx(
        cupy.cuda.device.get_cublas_handle(),
        *(cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N, width, height, depth),
        *(alpha.ctypes.data, right.data.ptr, half, depth, left.data.ptr, half, depth),
        *(beta.ctypes.data, result.data.ptr, single, width),
        *(cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT),
    )
    return result
