"""The CUDA kernels that build the tiles of a stored K and multiply by them."""

from typing import NamedTuple

import cupy
import numpy as np

from rawa_accel._backends.base import KernelSpec, MatmulPrecision
from rawa_accel._backends.cupy.runtime import (
    THREADS,
    CudaProgram,
    ceil_div,
    compute_squared_norms,
    get_bit_width,
    get_spec_constants,
    select_group_size,
)
from rawa_accel._backends.cupy.tensor_cores import SplitKernel, multiply_float16
from rawa_accel._backends.generic import get_log_flush_threshold
from rawa_accel._utils.arrays import Array, Tiles

# Classes per launch, by bit width: as many as keep the sums in registers.
SYMMETRIC_CLASSES = {32: (4, 10, 16), 64: (4, 10)}
# A taller patch gives fewer partial sums. A shorter one gives more blocks and less rounding error.
_PATCH_HEIGHTS = (512, 256, 128)
_BLOCK_ROWS = 4


class BlockKernel(NamedTuple):
    """One compiled variant of block.cu."""

    bits: int
    spec: KernelSpec

    def get_programs(self) -> list[CudaProgram]:
        constants = get_spec_constants(self.spec) | {
            "log_flush_threshold": get_log_flush_threshold(self.bits)
        }
        return [CudaProgram.from_constants("block", self.bits, rows=_BLOCK_ROWS, **constants)]

    def run(self, a: Array, b: Array, block_count: int) -> Array:
        """Implement `Backend.compute_kernel_block` with about `block_count` thread blocks."""
        height, width = len(a), len(b)
        if not height or not width:
            return cupy.empty((height, width), a.dtype)
        a, b = cupy.ascontiguousarray(a), cupy.ascontiguousarray(b)
        a_norms, b_norms = compute_squared_norms(a), compute_squared_norms(b)
        if self.spec.dots is MatmulPrecision.FULL:
            tile = cupy.ascontiguousarray(a @ b.T)
        else:
            split = SplitKernel(self.spec.dots)
            tile = multiply_float16(split.split_left(a, a_norms), split.split_right(b, b_norms))
        patch_columns = ceil_div(width, THREADS)
        self.get_programs()[0].launch(
            (
                patch_columns,
                min(ceil_div(height, _BLOCK_ROWS), ceil_div(block_count, patch_columns)),
            ),
            [tile, a, a_norms, b, b_norms],
            *(height, width, a.shape[1]),
        )
        return tile


class SymmetricKernel(NamedTuple):
    """One compiled variant of symmetric.cu."""

    bits: int
    classes: int

    @classmethod
    def select(cls, values: Array) -> "SymmetricKernel":
        bits = get_bit_width(values)
        return cls(bits, select_group_size(values.shape[1], SYMMETRIC_CLASSES[bits]))

    @property
    def patch_width(self) -> int:
        """The columns of one block. Each thread reads 16 bytes of a row."""
        return THREADS * 128 // self.bits

    def get_programs(self) -> list[CudaProgram]:
        return [
            CudaProgram.from_constants(
                name, self.bits, classes=self.classes, width=self.patch_width
            )
            for name in ("symmetric", "gather")
        ]

    def run(self, tiles: Tiles, values: Array, block_count: int) -> Array:
        """Implement `Backend.multiply_symmetric` with about `block_count` thread blocks or more."""
        (size, n_classes), side = values.shape, tiles[0][0].shape[0]
        values = cupy.ascontiguousarray(values)
        contiguous_tiles = [
            [cupy.ascontiguousarray(tile, values.dtype) for tile in row] for row in tiles
        ]
        table = [
            (tile.data.ptr, i, j)
            for i, row in enumerate(contiguous_tiles)
            for j, tile in enumerate(row)
        ]
        device_table = cupy.asarray(np.array(table, np.int64))
        patch_columns = ceil_div(side, self.patch_width)
        for height in _PATCH_HEIGHTS:
            patch_rows = ceil_div(side, height)
            if len(table) * patch_columns * patch_rows >= block_count:
                break
        sums = cupy.empty(
            (len(table), patch_columns + patch_rows, self.classes, side), values.dtype
        )
        result = cupy.empty((size, n_classes))
        symmetric, gather = self.get_programs()
        for first_class in range(0, n_classes, self.classes):
            sizes = size, side, height, n_classes, first_class
            symmetric.launch(
                (len(table), patch_columns, patch_rows), [device_table, values, sums], *sizes
            )
            grid = ceil_div(size, THREADS), min(self.classes, n_classes - first_class)
            gather.launch(grid, [sums, result], *sizes)
        return result
