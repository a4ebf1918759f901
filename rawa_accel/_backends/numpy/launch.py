"""The backend's operations as calls of the compiled loops, spread over threads."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rawa_accel._backends.base import KernelSpec, MatmulPrecision
from rawa_accel._backends.numpy import jit, kernels, quantization
from rawa_accel._backends.numpy.kernels import MAX_SUM_LENGTH, DistanceMethod, LoopSpec
from rawa_accel._backends.numpy.layout import (
    TILE_STEP,
    allocate_partial_sums,
    allocate_zeros,
    get_addresses,
    get_column_arguments,
    get_graded_column_arguments,
    get_graded_row_arguments,
    get_panel_width,
    get_quantized_column_arguments,
    get_quantized_row_arguments,
    get_row_arguments,
    get_tile_arguments,
    pack_lines,
    pack_panels,
    pad_columns,
    require_matching_points,
    select_loop_spec,
    uses_amx,
)
from rawa_accel._utils.arrays import HostArray, Tiles, make_slices, round_up
from rawa_accel._utils.threads import get_worker_count, map_in_parallel

# From here on, values are multiplied as in a matrix product, and not one at a time.
_MIN_PANEL_VALUES, _MIN_BLAS_VALUES = 48, 128


class PackedModel(NamedTuple):
    columns: dict[str, HostArray]
    """The centres, as the loops' arguments."""
    values: HostArray
    """In lines, or in panels if they are many."""
    shape: tuple[int, int, int]
    """The numbers of centres, features and values."""
    spec: KernelSpec


def compute_kernel_block(a: HostArray, b: HostArray, spec: KernelSpec) -> HostArray:
    """Return k(a, b) as a new array."""
    columns = get_column_arguments(b, spec)
    require_matching_points(a, columns["panels"])
    out = np.empty((len(a), len(b)), a.dtype)
    return _fill_block(out, select_loop_spec(a, spec), get_row_arguments(a, spec) | columns)


def _fill_block(out: HostArray, loop_spec: LoopSpec, arguments: dict[str, Any]) -> HostArray:
    kernels.compile_block(8 * out.itemsize, loop_spec)(**arguments, n_columns=out.shape[1], out=out)
    return out


def prepare_kernel_tiles(
    bands: list[HostArray], spec: KernelSpec
) -> Callable[[int, int], HostArray]:
    """Lay out each band once, and allocate each row of tiles as one array, which gets huge pages.

    Points on a uniform grid, such as pixels or counts, are multiplied exactly as int16.
    """
    side, dtype = len(bands[0]), bands[0].dtype
    storage = [
        jit.allocate_aligned((len(band) * (i * side + len(band)),), dtype)
        for i, band in enumerate(bands)
    ]
    quantized = None if uses_amx(bands[0], spec) else quantization.quantize_exactly(bands)
    if quantized is None:
        loop_spec = select_loop_spec(bands[0], spec)
        columns = list(map_in_parallel(lambda band: get_column_arguments(band, spec), bands))
    else:
        loop_spec = LoopSpec(DistanceMethod.QUANTIZED, spec.root)
        columns = list(map_in_parallel(get_quantized_column_arguments, quantized))

    kernels.compile_block(
        8 * dtype.itemsize, loop_spec
    )  # A failure to compile must surface in this call.

    def compute_tile(i: int, j: int) -> HostArray:
        height, width = len(bands[i]), len(bands[j])
        out = storage[i][j * side * height :][: height * width].reshape(height, width)
        if quantized is None:
            return _fill_block(out, loop_spec, get_row_arguments(bands[i], spec) | columns[j])
        return _fill_block(out, loop_spec, get_quantized_row_arguments(quantized[i]) | columns[j])

    return compute_tile


def pack_model(centres: HostArray, values: HostArray, spec: KernelSpec) -> PackedModel:
    shape = len(centres), centres.shape[1], values.shape[1]
    values = values.astype(np.result_type(centres, values), copy=False)
    packed_values = _pack_values(values)
    may_quantize = spec.dots is MatmulPrecision.COARSE and values.dtype == np.float32
    if not (may_quantize and quantization.is_beneficial(centres.shape[1])):
        is_mixed = values.itemsize > centres.itemsize
        return PackedModel(
            get_column_arguments(centres, spec, is_mixed), packed_values, shape, spec
        )
    columns = get_quantized_column_arguments(quantization.QuantizedPoints.from_points(centres))
    return PackedModel(columns, packed_values, shape, spec)


def pack_sorted_model(centres: HostArray, values: HostArray) -> PackedModel:
    spec = KernelSpec(root=False, direct=False, dots=MatmulPrecision.COARSE)
    if not quantization.HAS_BYTE_PRODUCTS or centres.shape[1] <= quantization.GRADED_HEAD_FEATURES:
        return pack_model(centres, values, spec)
    shape = len(centres), centres.shape[1], values.shape[1]
    return PackedModel(get_graded_column_arguments(centres), _pack_values(values), shape, spec)


def _pack_values(values: HostArray) -> HostArray:
    return pack_panels(values.T) if values.shape[1] >= _MIN_PANEL_VALUES else pack_lines(values)


def multiply_kernel(queries: HostArray, packed_model: PackedModel) -> tuple[HostArray, HostArray]:
    columns, values, (n_centres, _, n_values), spec = packed_model
    is_mixed, in_panels = values.itemsize > queries.itemsize, values.ndim == 3
    # A chunk's values must stay in the cache too, and each of its sums is one long chain.
    chunk = MAX_SUM_LENGTH if in_panels else None
    if "column_tail_steps" in columns:
        loop_spec = LoopSpec(DistanceMethod.GRADED, spec.root)
        arguments = get_graded_row_arguments(queries, chunk)
    elif columns["panels"].dtype != np.int32:
        loop_spec = select_loop_spec(queries, spec, is_mixed)
        arguments = get_row_arguments(queries, spec, chunk, is_mixed)
    else:
        loop_spec = LoopSpec(DistanceMethod.QUANTIZED, spec.root)
        arguments = get_quantized_row_arguments(
            quantization.QuantizedPoints.from_points(queries), chunk
        )
    require_matching_points(arguments["rows"], columns["panels"])
    size = len(queries)
    height = 1 if size <= 2 else kernels.HEIGHT
    sums = np.zeros((round_up(size, height), values[:, 0].size))
    log_scales = np.full(len(sums), -np.inf, values.dtype)
    kernels.compile_scaled_product(8 * values.itemsize, loop_spec, height, in_panels)(
        **arguments,
        **columns,
        n_columns=n_centres,
        values=values,
        n_values=sums.shape[1],
        stride=values.shape[1],
        sums=sums,
        log_scales=log_scales,
    )
    return sums[:size, :n_values], np.add(log_scales[:size], arguments["offsets"], dtype=np.float64)


def multiply_normal(
    points: HostArray, weights: HostArray, centres: HostArray, values: HostArray, spec: KernelSpec
) -> HostArray:
    columns, n_centres = get_column_arguments(centres, spec), len(centres)
    values = pack_lines(values.astype(centres.dtype, copy=False))
    require_matching_points(points, columns["panels"])
    column_sums = allocate_zeros((len(values), values.shape[1]), points.dtype)
    kernels.compile_normal_product(8 * points.itemsize, select_loop_spec(points, spec))(
        **get_row_arguments(points, spec, n_centres),
        **columns,
        **allocate_partial_sums(len(values), n_centres, points.dtype),
        n_columns=n_centres,
        values=values,
        n_values=len(values),
        stride=values.shape[1],
        row_values=pack_lines(weights.astype(points.dtype, copy=False)),
        column_sums=column_sums,
    )
    return column_sums[:, :n_centres].T


def multiply_symmetric(tiles: Tiles, values: HostArray) -> HostArray:
    """Multiply the symmetric matrix whose lower triangle is `tiles` by `values` (n, m)."""
    tile_dtype = min(tiles[0][0].dtype, values.dtype, key=lambda dtype: dtype.itemsize)
    run = kernels.compile_stored_product(8 * values.itemsize, 8 * tile_dtype.itemsize)
    side, n_values = round_up(len(tiles[0][0]), TILE_STEP), values.shape[1]
    if [len(row[0]) for row in tiles] != [s.stop - s.start for s in make_slices(len(values), side)]:
        raise TypeError("The tiles do not have the sides that `get_tile_size` gives.")

    def multiply_blocks(rows: slice, columns: slice, **operands: Any) -> None:
        row = tiles[rows.start // side][columns.start // side : -(-columns.stop // side)]
        blocks = [pad_columns(np.ascontiguousarray(tile, tile_dtype)) for tile in row]
        if n_values >= _MIN_BLAS_VALUES:
            _multiply_blocks_by_blas(blocks, **operands)
            return
        operands["n_rows"], operands["n_columns"] = blocks[0].shape
        scratch = allocate_partial_sums(n_values, side, values.dtype)
        run(**get_tile_arguments(blocks, n_values), **scratch, **operands)

    return _sum_lower_blocks(multiply_blocks, values, side)


def multiply_tile_column(tiles: Tiles, j: int, parts: dict[int, HostArray]) -> HostArray:
    """Return the sum of parts[i]·A[i][j] in float64, where `tiles` holds the symmetric A."""
    side, n_values = len(tiles[0][0]), len(next(iter(parts.values())))

    def multiply_group(indices: list[int]) -> HostArray:
        total, groups = np.zeros((n_values, len(tiles[j][j]))), defaultdict(list)
        for i in indices:
            tile, part = tiles[max(i, j)][min(i, j)], np.ascontiguousarray(parts[i])
            if len(tile) == side and side % TILE_STEP == 0 and tile.flags.c_contiguous:
                groups[i < j].append((tile, part))
            else:
                total += part @ (tile.T if i < j else tile)
        return sum((_multiply_parts(pairs, key) for key, pairs in groups.items()), total)

    indices, count = list(parts), min(len(parts), get_worker_count())
    groups = [indices[first::count] for first in range(count)]
    return np.sum(list(map_in_parallel(multiply_group, groups)), axis=0)


def _multiply_parts(pairs: list[tuple[HostArray, HostArray]], is_transposed: bool) -> HostArray:
    """Return the sum of part·tile, or of part·tileᵀ, over `pairs` of square tiles and parts."""
    tiles, parts = zip(*pairs, strict=True)
    (n_values, side), dtype = parts[0].shape, tiles[0].dtype
    if any(part.dtype != dtype or part.shape != (n_values, side) for part in parts):
        raise TypeError("A part does not match its tile in dtype or shape.")
    sums = np.zeros((side, n_values))
    # Each tile has its own float32 sums, since longer ones would round too much.
    column_sums = allocate_zeros((n_values, 0 if is_transposed else len(tiles) * side), dtype)
    kernels.compile_part_product(8 * dtype.itemsize, is_transposed)(
        **get_tile_arguments(tiles, n_values),
        **allocate_partial_sums(n_values, side, dtype),
        parts=get_addresses(parts),
        n_rows=side,
        n_columns=side,
        n_values=n_values,
        stride=column_sums.shape[1],
        sums=sums,
        column_sums=column_sums,
    )
    return sums.T if is_transposed else column_sums.reshape(n_values, -1, side).sum(1, np.float64)


def _multiply_blocks_by_blas(blocks: list[HostArray], **operands: Any) -> None:
    height, width = blocks[0].shape
    for block, columns in zip(blocks, make_slices(len(blocks) * width, width), strict=True):
        operands["sums"][:height] += block @ operands["values"][:, columns].T
        operands["column_sums"][:, columns] += operands["row_values"][:, :height] @ block


def multiply_symmetric_kernel(points: HostArray, values: HostArray, spec: KernelSpec) -> HostArray:
    run = kernels.compile_symmetric_product(8 * points.itemsize, select_loop_spec(points, spec))
    arrays = get_column_arguments(points, spec)

    def multiply_block(rows: slice, columns: slice, **operands: Any) -> None:
        column_arguments = {
            key: each[columns.start // get_panel_width(points)] for key, each in arrays.items()
        }
        row_arguments = get_row_arguments(points[rows], spec)
        scratch = allocate_partial_sums(values.shape[1], row_arguments["chunk"], points.dtype)
        run(**row_arguments, **column_arguments, **scratch, **operands)

    values = values.astype(points.dtype, copy=False)
    return _sum_lower_blocks(multiply_block, values, 4 * TILE_STEP)


def _sum_lower_blocks(
    multiply_block: Callable[..., None],
    values: HostArray,
    tile: int,
) -> HostArray:
    """Multiply a symmetric matrix by `values`, reading each block below the diagonal once."""
    lines = pack_lines(values)

    def multiply_band(rows: slice) -> tuple[slice, HostArray, HostArray]:
        sums = np.zeros((tile, len(lines)))
        column_sums = allocate_zeros((len(lines), lines.shape[1]), lines.dtype)
        for columns in [slice(0, rows.start), rows] if rows.start else [rows]:
            multiply_block(
                rows,
                columns,
                n_columns=columns.stop - columns.start,
                values=lines[:, columns.start :],
                row_values=lines[:, rows.start :],
                column_sums=column_sums[:, columns.start :],
                n_values=len(lines),
                stride=lines.shape[1],
                sums=sums,
            )
        # The diagonal block is whole, so its mirror image is dropped.
        return rows, sums[: rows.stop - rows.start], column_sums[:, : rows.start]

    total = np.zeros(values.shape[::-1])
    # The longest bands go first, and are added in a fixed order whatever the number of threads.
    for rows, sums, column_sums in map_in_parallel(
        multiply_band, make_slices(len(values), tile)[::-1]
    ):
        total[:, rows] += sums.T
        total[:, : rows.start] += column_sums
    return np.ascontiguousarray(total.T)
