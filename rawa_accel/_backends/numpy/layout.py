"""The memory layout of the compiled loops' arguments, which `kernels` describes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rawa_accel._backends.base import KernelSpec, MatmulPrecision
from rawa_accel._backends.numpy import amx, jit, kernels, quantization
from rawa_accel._backends.numpy.kernels import MAX_SUM_LENGTH, DistanceMethod, LoopSpec, Summation
from rawa_accel._utils.arrays import HostArray, round_up

# A multiple of a strip's height and of every panel width: only a matrix's last tile is ragged.
TILE_STEP = 96
_STRIP_LINE_BYTES = 3072
_CHUNK_PANEL_BYTES = 192 * 1024
_CHUNK_DIGIT_BYTES = 768 * 1024  # A CPU with AMX has a larger L2 cache.
# With fewer features, differences cost little, and many pairs would need recomputing.
_MIN_RECOMPUTED_FEATURES = 64


def allocate_zeros(shape: tuple[int, int], dtype: Any) -> HostArray:
    array = jit.allocate_aligned(shape, dtype)
    array.fill(0)
    return array


def get_panel_width(array: HostArray) -> int:
    return 2 * jit.VECTOR_BITS // (8 * array.itemsize)


def uses_amx(points: HostArray, spec: KernelSpec) -> bool:
    return (
        spec.dots is MatmulPrecision.SPLIT
        and points.itemsize == 4
        and amx.is_beneficial(points.shape[1])
    )


def select_loop_spec(points: HostArray, spec: KernelSpec, is_mixed: bool = False) -> LoopSpec:
    recomputes = is_mixed or points.shape[1] >= _MIN_RECOMPUTED_FEATURES
    method = DistanceMethod.RECOMPUTED if recomputes else DistanceMethod.DIFFERENCES
    is_long = is_mixed or (points.itemsize == 4 and points.shape[1] > 2 * MAX_SUM_LENGTH)
    sums = (
        Summation.ON_AMX
        if uses_amx(points, spec)
        else Summation.IN_PARTS
        if is_long
        else Summation.WHOLE
    )
    return LoopSpec(method if spec.direct else DistanceMethod.EXPANDED, spec.root, sums, is_mixed)


def get_row_arguments(
    points: HostArray, spec: KernelSpec, chunk: int | None = None, is_mixed: bool = False
) -> dict[str, Any]:
    points = np.ascontiguousarray(points)  # A data frame is column-major.
    norms = _compute_float64_norms(points) if is_mixed else np.vecdot(points, points)
    sizes = {"norms": norms, "offsets": np.zeros_like(norms) if spec.direct else -norms}
    if not uses_amx(points, spec):
        return _get_strip_arguments(points, chunk, is_mixed) | sizes
    arguments = _get_strip_arguments(
        points, chunk or _get_chunk_size(points, _CHUNK_DIGIT_BYTES), is_mixed
    )
    bits = 8 * norms.itemsize
    return (
        arguments
        | sizes
        | amx.get_row_digits(points, bits)
        | amx.allocate_scratch(bits, arguments["chunk"])
    )


def get_column_arguments(
    points: HostArray, spec: KernelSpec, is_mixed: bool = False
) -> dict[str, Any]:
    """Return the arguments for the column `points` (n, d). Each array's first axis is panels."""
    arrays, width = {"panels": pack_panels(points)}, get_panel_width(points)
    if is_mixed:
        arrays["column_norms"] = _pad_rows(_compute_float64_norms(points), width).reshape(-1, width)
    if uses_amx(points, spec):
        arrays |= amx.get_column_digits(points, 64 if is_mixed else 32)
    return arrays


def _compute_float64_norms(points: HostArray) -> HostArray:
    return np.einsum("ij,ij->i", points, points, dtype=np.float64)


def _pad_rows(array: HostArray, width: int) -> HostArray:
    """Pad to a multiple of `width` with the last point, which changes no maximum exponent."""
    return array.take(np.arange(round_up(len(array), width)), axis=0, mode="clip")


def pack_panels(points: HostArray) -> HostArray:
    size, depth = points.shape
    width = get_panel_width(points)
    whole, extra = divmod(size, width)
    panels = allocate_zeros((round_up(size, width), depth + 1), points.dtype)
    panels = panels.reshape(-1, depth + 1, width)
    panels[:whole, :depth] = points[: size - extra].reshape(whole, width, depth).transpose(0, 2, 1)
    if extra:
        panels[-1, :depth] = _pad_rows(points[-extra:], width).T
    if points.dtype.kind == "f":
        panels[:, depth] = _pad_rows(-np.vecdot(points, points), width).reshape(-1, width)
    return panels


def pack_lines(values: HostArray) -> HostArray:
    """Return valuesᵀ, padded with zeros to a multiple of `TILE_STEP` columns."""
    lines = allocate_zeros((values.shape[1], round_up(len(values), TILE_STEP)), values.dtype)
    lines[:, : len(values)] = values.T
    return lines


def _get_chunk_size(rows: HostArray, cached_bytes: int) -> int:
    in_cache = max(4 * get_panel_width(rows), cached_bytes // (rows.shape[1] * rows.itemsize))
    return min(_STRIP_LINE_BYTES // rows.itemsize, in_cache)


def _get_strip_arguments(
    rows: HostArray, chunk: int | None = None, is_mixed: bool = False
) -> dict[str, Any]:
    width, depth = get_panel_width(rows), rows.shape[1]
    chunk = round_up(chunk or _get_chunk_size(rows, _CHUNK_PANEL_BYTES), width)
    scratch = allocate_zeros(
        (kernels.HEIGHT, chunk + width), f"f{8 if is_mixed else rows.itemsize}"
    )
    return {
        "rows": np.ascontiguousarray(rows),
        "n_rows": len(rows),
        "depth": depth,
        "chunk": chunk,
        "scratch": scratch,
        "scratch_stride": scratch.shape[1],
    }


def require_matching_points(points: HostArray, panels: HostArray) -> None:
    if points.dtype != panels.dtype or points.shape[1] + 1 != panels.shape[1]:
        raise TypeError("The two sets of points differ in dtype or width.")


def get_quantized_row_arguments(
    points: quantization.QuantizedPoints, chunk: int | None = None
) -> dict[str, Any]:
    offsets = np.zeros(len(points.pairs), np.float32)
    sizes = {"steps": points.steps, "norms": points.norms, "offsets": offsets}
    return _get_strip_arguments(points.pairs, chunk) | sizes


def get_quantized_column_arguments(points: quantization.QuantizedPoints) -> dict[str, HostArray]:
    steps, norms = (_pad_rows(each, get_panel_width(points.pairs)) for each in points[1:])
    return {"panels": pack_panels(points.pairs), "column_steps": steps, "column_norms": norms}


def get_graded_row_arguments(points: HostArray, chunk: int | None = None) -> dict[str, Any]:
    words, head_steps, tail_steps = quantization.GradedPoints.from_points(points, is_row=True)
    return _get_strip_arguments(words, chunk) | {
        "head_steps": 2 * head_steps,
        "tail_steps": 2 * tail_steps,
        "offsets": -np.vecdot(points, points),
    }


def get_graded_column_arguments(points: HostArray) -> dict[str, HostArray]:
    graded = quantization.GradedPoints.from_points(points, is_row=False)
    panels, width = pack_panels(graded.words), get_panel_width(graded.words)
    panels[:, -1] = _pad_rows(graded.compute_initial_sums(), width).reshape(-1, width)
    return {
        "panels": panels,
        "column_head_steps": _pad_rows(graded.head_steps, width),
        "column_tail_steps": _pad_rows(graded.tail_steps, width),
        "column_norms": _pad_rows(np.vecdot(points, points), width),
    }


def get_tile_arguments(tiles: Sequence[HostArray], n_values: int) -> dict[str, Any]:
    prefetch_rate = -(-kernels.PREFETCH_RATE_UNIT * kernels.HEIGHT // n_values)
    return {"tiles": get_addresses(tiles), "n_tiles": len(tiles), "prefetch_rate": prefetch_rate}


def allocate_partial_sums(n_values: int, width: int, dtype: Any) -> dict[str, Any]:
    """Return the scratch arguments of a transposed product, for strips of up to `width` columns."""
    partial_sums = allocate_zeros((n_values, round_up(width, TILE_STEP)), dtype)
    return {"partial_sums": partial_sums, "partial_stride": partial_sums.shape[1]}


def get_addresses(arrays: Sequence[HostArray]) -> HostArray:
    return np.array([array.ctypes.data for array in arrays], np.uint64)


def pad_columns(tile: HostArray) -> HostArray:
    extra = -tile.shape[1] % get_panel_width(tile)
    return np.pad(tile, [(0, 0), (0, extra)]) if extra else tile
