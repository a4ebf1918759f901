"""The fused product k(queries, centres)·values: its layout, its variants and its launch."""

import math
from collections.abc import Callable
from typing import NamedTuple

import cupy
import numpy as np

from rawa_accel._backends.base import KernelSpec, MatmulPrecision
from rawa_accel._backends.cupy.runtime import (
    MAX_GRID_BLOCKS,
    THREADS,
    CudaProgram,
    ceil_div,
    compute_squared_norms,
    get_bit_width,
    get_max_shared_bytes,
    get_spec_constants,
    select_group_size,
)
from rawa_accel._backends.cupy.tensor_cores import (
    MMA_FEATURES,
    SplitKernel,
    multiply_float16,
    reorder_centres_by_lane,
    reorder_queries_by_lane,
)
from rawa_accel._utils.arrays import Array, make_slices, round_up

_FEATURES_PER_STEP = 8
_THREAD_GRID_SIDE = 16
TILE_CENTRES = {32: 128, 64: 64}
# Queries per thread, by bit width and classes per block: as many as keep the sums in registers.
ROWS_PER_THREAD = {32: {4: 8, 10: 8, 16: 4, 32: 4}, 64: {4: 4, 10: 4, 16: 2, 32: 1}}
_SMALL_QUERY_COUNT = 32
# Estimates for an H100, in cuBLAS multiply-adds: a fused multiply-add, and moving one dot product.
_FUSED_COST = {32: 1.2, 64: 3.0}
_TRAFFIC_COST = {32: 36, 64: 85}
_SMALL_WORKSPACE_BYTES = 2**25
_MAX_WORKSPACE_BYTES = 2**30


class CudaPackedModel(NamedTuple):
    """Centres and values with one row for each feature or class, padded to whole tiles."""

    centres: Array
    norms: Array
    values: Array
    shape: tuple[int, int, int]
    """The numbers of centres, features and classes before padding."""
    classes: int
    """The number of classes per thread block."""
    spec: KernelSpec
    halves: Array | None
    """The float16 parts of the centres, if `spec` allows tensor cores."""
    in_lane_order: bool
    """Whether `halves` is laid out for product.cu, and not for cuBLAS."""

    @classmethod
    def from_arrays(
        cls,
        centres: Array,
        values: Array,
        spec: KernelSpec,
        classes: int,
        in_lane_order: bool = False,
    ) -> "CudaPackedModel":
        """Pack `centres` (n, d) and `values` (n, m) for thread blocks of `classes` classes."""
        size, n_features = centres.shape
        width = round_up(size, TILE_CENTRES[get_bit_width(centres)])
        packed = _transpose_and_pad(centres, _FEATURES_PER_STEP, width)
        # Copies of a real centre, with values of 0, change neither a sum nor a largest exponent.
        packed[:, size:] = packed[:, size - 1 : size].copy()
        norms, shape = compute_squared_norms(packed, axis=0), (size, n_features, values.shape[1])
        halves = (
            None
            if spec.dots is MatmulPrecision.FULL
            else SplitKernel(spec.dots).split_right(centres, norms)
        )
        if in_lane_order:
            halves = reorder_centres_by_lane(halves, SplitKernel(spec.dots).count_steps(n_features))
        values = _transpose_and_pad(values, classes, width)
        return cls(packed, norms, values, shape, classes, spec, halves, in_lane_order)

    def remove_padding(self) -> tuple[Array, Array, KernelSpec]:
        size, n_features, n_classes = self.shape
        return self.centres[:n_features, :size].T, self.values[:n_classes, :size].T, self.spec


def select_classes_per_block(values: Array) -> int:
    return select_group_size(values.shape[1], tuple(ROWS_PER_THREAD[get_bit_width(values)]))


def fits_in_shared_memory(dots: MatmulPrecision, n_features: int, classes: int) -> bool:
    """Return whether the float16 parts of a query tile and a centre tile fit in shared memory."""
    if dots is MatmulPrecision.FULL:
        return False
    return (
        _get_shared_bytes(SplitKernel(dots).count_steps(n_features), ROWS_PER_THREAD[32][classes])
        <= get_max_shared_bytes()
    )


def _get_shared_bytes(steps: int, rows: int) -> int:
    return 2 * MMA_FEATURES * steps * (_THREAD_GRID_SIDE * rows + TILE_CENTRES[32])


def _transpose_and_pad(rows: Array, step: int, width: int) -> Array:
    packed = cupy.zeros((round_up(rows.shape[1], step), width), rows.dtype)
    packed[: rows.shape[1], : rows.shape[0]] = rows.T
    return packed


class ProductKernel(NamedTuple):
    """One compiled variant of product.cu."""

    bits: int
    spec: KernelSpec
    classes: int
    """The number of classes per thread block."""
    rows: int
    """The number of queries per thread."""
    from_gram: bool
    """Whether cuBLAS computes the dot products beforehand."""

    @classmethod
    def select(
        cls,
        n_queries: int,
        packed_model: CudaPackedModel,
        dots: MatmulPrecision = MatmulPrecision.FULL,
    ) -> "ProductKernel":
        """Return the fastest variant. `dots` is FULL, or the precision of `packed_model`."""
        bits, (_, n_features, n_classes) = get_bit_width(packed_model.centres), packed_model.shape
        spec, classes = packed_model.spec._replace(dots=MatmulPrecision.FULL), packed_model.classes
        if n_queries <= _SMALL_QUERY_COUNT:  # Reading the centres dominates.
            return cls(bits, spec, classes, rows=1, from_gram=False)
        if dots is not MatmulPrecision.FULL:
            return cls(
                bits,
                packed_model.spec,
                classes,
                ROWS_PER_THREAD[bits][classes],
                not packed_model.in_lane_order,
            )
        # Each group of classes either recomputes the distances or rereads the dot products.
        groups = ceil_div(n_classes, classes)
        fused = _FUSED_COST[bits] * groups * n_features * (2 if spec.direct else 1)
        from_gram = n_features + _TRAFFIC_COST[bits] * (1 + groups) < fused
        return cls(bits, spec, classes, ROWS_PER_THREAD[bits][classes], from_gram)

    @property
    def tile_queries(self) -> int:
        return _THREAD_GRID_SIDE * self.rows

    def get_programs(self) -> list[CudaProgram]:
        product = CudaProgram.from_constants(
            "product",
            self.bits,
            **get_spec_constants(self.spec),
            classes=self.classes,
            rows=self.rows,
            from_gram=self.from_gram,
            split=self.spec.dots is MatmulPrecision.SPLIT,
            depth=_FEATURES_PER_STEP,
            tile_centres=TILE_CENTRES[self.bits],
        )
        return [product, CudaProgram.from_constants("merge", self.bits, direct=self.spec.direct)]

    def run(
        self,
        queries: Array,
        packed_model: CudaPackedModel,
        block_count: int,
        get_free_bytes: Callable[[], int],
    ) -> tuple[Array, Array]:
        """Implement `Backend.multiply_kernel` with about `block_count` thread blocks or more."""
        size = queries.shape[0]
        scores, log_scales = cupy.empty((size, packed_model.shape[2])), cupy.empty(size)
        for chunk in make_slices(size, self._get_chunk_size(size, packed_model, get_free_bytes)):
            self._run_chunk(
                queries[chunk], packed_model, block_count, scores[chunk], log_scales[chunk]
            )
        return scores, log_scales

    def _get_max_run_tiles(self, n_centres: int) -> int:
        """Return the maximum number of tiles that a block sums before the float64 merge.

        Float32 rounding grows as √(centres × terms in one sum), so larger models get shorter runs.
        """
        tiles = n_centres // TILE_CENTRES[self.bits]
        return max(min(2**24 // n_centres, 128), 16, ceil_div(tiles, MAX_GRID_BLOCKS))

    def _get_chunk_size(
        self, size: int, packed_model: CudaPackedModel, get_free_bytes: Callable[[], int]
    ) -> int:
        depth, n_centres = packed_model.centres.shape
        runs = ceil_div(n_centres, TILE_CENTRES[self.bits] * self._get_max_run_tiles(n_centres))
        entries = 2 * depth + runs * (packed_model.values.shape[0] + 1) + self.from_gram * n_centres
        row_bytes = entries * self.bits // 8
        if self.spec.dots is not MatmulPrecision.FULL:
            row_bytes += 4 * SplitKernel(self.spec.dots).count_entries(depth)
        if size * row_bytes <= _SMALL_WORKSPACE_BYTES:  # Querying the free memory is slow.
            return max(1, size)
        workspace = min(_MAX_WORKSPACE_BYTES, get_free_bytes() // 4)
        return max(1, workspace // (row_bytes * self.tile_queries)) * self.tile_queries

    def _prepare_inputs(self, queries: Array, model: CudaPackedModel) -> tuple[list[Array], int]:
        """Return product.cu's input arrays for `queries` (q, d), and its tensor-core step count."""
        width = round_up(len(queries), self.tile_queries)
        packed = _transpose_and_pad(queries, _FEATURES_PER_STEP, width)
        norms = compute_squared_norms(packed, axis=0)
        # A variant reads only one source of dot products. The other arguments are placeholders.
        gram, halves, steps = packed, [packed.view(np.float16)] * 2, 0
        if self.spec.dots is not MatmulPrecision.FULL:
            split = SplitKernel(self.spec.dots)
            left = split.split_left(queries, norms)
            if self.from_gram:
                gram = multiply_float16(left, model.halves)
            else:
                steps = split.count_steps(queries.shape[1])
                halves = [reorder_queries_by_lane(left, steps, self.rows), model.halves]
        elif self.from_gram:
            gram = packed.T @ model.centres
        elif not self.spec.direct:
            packed *= 2 * math.log2(math.e)
        return [packed, norms, model.centres, model.norms, model.values, gram, *halves], steps

    def _run_chunk(
        self,
        queries: Array,
        model: CudaPackedModel,
        block_count: int,
        scores: Array,
        log_scales: Array,
    ) -> None:
        """Fill `scores` (q, m) and `log_scales` (q,) for `queries` (q, d)."""
        size, n_classes = scores.shape
        depth, n_centres = model.centres.shape
        padded_classes = model.values.shape[0]
        inputs, steps = self._prepare_inputs(queries, model)
        query_norms = inputs[1]
        width = len(query_norms)

        # With few queries, splitting the centres into runs gives every multiprocessor work.
        tile_size = TILE_CENTRES[self.bits]
        centre_tiles, query_tiles = n_centres // tile_size, width // self.tile_queries
        groups = padded_classes // self.classes
        run_tiles = ceil_div(centre_tiles * query_tiles * groups, block_count)
        runs = ceil_div(centre_tiles, min(run_tiles, self._get_max_run_tiles(n_centres)))
        run_length = ceil_div(centre_tiles, runs) * tile_size

        sums = cupy.empty((runs, padded_classes, width), query_norms.dtype)
        max_exponents = cupy.empty((runs, width), query_norms.dtype)
        product, merge = self.get_programs()
        product.launch(
            (query_tiles, runs, groups),
            [*inputs, sums, max_exponents],
            *(width, n_centres, depth, steps, run_length),
            shared_bytes=_get_shared_bytes(steps, self.rows),
        )
        merge.launch(
            (ceil_div(size * n_classes, THREADS),),
            [sums, max_exponents, query_norms, scores, log_scales],
            *(size, width, n_classes, padded_classes, runs),
        )
