"""Points rounded to int16, which a CPU multiplies twice as fast as float32."""

import math
from typing import NamedTuple

import numpy as np

from rawa_accel._backends.numpy import jit
from rawa_accel._utils.arrays import HostArray, make_slices, round_up
from rawa_accel._utils.threads import map_in_parallel

# With fewer features, the time goes on exp and on the values, so little would be gained.
_MIN_FEATURES = 256
# The dot product of two points of this length fits in an int32.
_MAX_NORM = math.isqrt(2**31) - 1
_MAX_MULTIPLE, _MIN_STEP = 2**15 - 2, 1e-20
_GRID_SAMPLE_ROWS, _MAX_GRID_ERROR = 128, 2e-7
_CACHED_ELEMENTS = 2**16

GRADED_HEAD_FEATURES = 32
HAS_BYTE_PRODUCTS = jit.INTEGER_PRODUCTS == "vpmaddwd"  # With VNNI, int16 is as fast.
_ROW_BYTE_OFFSET = 64
# The largest int8 and norm of a row, and of a column. The norms' product fits in an int16. Columns
# get more bits: their errors add up over the centres, whereas a row's error only moves the query.
_ROW_BYTE_LIMITS, _COLUMN_BYTE_LIMITS = (63, 102), (127, 320)


def is_beneficial(n_features: int) -> bool:
    """Return whether int16 products are clearly faster than float32 on this CPU, at this width."""
    return jit.INTEGER_PRODUCTS is not None and n_features >= _MIN_FEATURES


class QuantizedPoints(NamedTuple):
    """Each point as integer multiples of a step of its own."""

    pairs: HostArray
    """The multiples, with two int16 in each int32."""
    steps: HostArray
    norms: HostArray
    """The squared lengths of the rounded points."""

    @classmethod
    def from_points(cls, points: HostArray) -> "QuantizedPoints":
        pairs, steps = _quantize_rows(points)
        multiples, norms = pairs.view(np.int16), np.empty(len(points))
        for rows_slice in _make_cache_slices(points):
            whole = multiples[rows_slice].astype(np.float64)
            norms[rows_slice] = np.vecdot(whole, whole)
        return cls(pairs, steps, norms * steps**2)


def _quantize_rows(points: HostArray) -> tuple[HostArray, HostArray]:
    """Return the `pairs` and `steps` of `QuantizedPoints`."""
    size, n_features = points.shape
    multiples, steps = np.zeros((size, round_up(n_features, 2)), np.int16), np.empty(size)
    for rows_slice in _make_cache_slices(points):
        part = points[rows_slice]
        steps[rows_slice] = step = _get_steps(part, _MAX_MULTIPLE, _MAX_NORM)
        multiples[rows_slice, :n_features] = np.rint(part / step[:, None])
    return multiples.view(np.int32), steps


class GradedPoints(NamedTuple):
    """Points with `GRADED_HEAD_FEATURES` features in int16, and the others in int8.

    It suits features in order of decreasing variance. Each part of a point has a step of its own.
    """

    words: HostArray
    """The multiples, with two int16 or four int8 in each int32."""
    head_steps: HostArray
    tail_steps: HostArray

    @classmethod
    def from_points(cls, points: HostArray, is_row: bool) -> "GradedPoints":
        """Round float32 `points`. A row's bytes get an offset, since they must be unsigned."""
        head, tail = np.hsplit(points, [GRADED_HEAD_FEATURES])
        head_steps = _get_steps(head, _MAX_MULTIPLE, _MAX_NORM)
        tail_steps = _get_steps(tail, *(_ROW_BYTE_LIMITS if is_row else _COLUMN_BYTE_LIMITS))
        pairs = np.rint(head / head_steps[:, None]).astype(np.int16)
        quads = np.zeros((len(points), round_up(tail.shape[1], 4)), np.int8)
        quads[:, : tail.shape[1]] = np.rint(tail / tail_steps[:, None])
        quads += _ROW_BYTE_OFFSET * is_row
        return cls(np.hstack([pairs.view(np.int32), quads.view(np.int32)]), head_steps, tail_steps)

    def compute_initial_sums(self) -> HostArray:
        """Return for each column the two int16 that cancel the rows' offset, as one int32."""
        quads = self.words[:, GRADED_HEAD_FEATURES // 2 :].view(np.int8)
        sums = np.stack([quads[:, first::4].sum(axis=1, dtype=np.int16) for first in range(4)], 1)
        return ((sums[:, ::2] + sums[:, 1::2]) * -_ROW_BYTE_OFFSET).view(np.int32)[:, 0]


def _get_steps(points: HostArray, max_multiple: int, max_norm: int) -> HostArray:
    """Return the steps that keep each rounded point's elements and norm within these limits."""
    max_length = max_norm - math.sqrt(points.shape[1]) / 2  # Rounding may lengthen a point.
    maxima = np.maximum(points.max(axis=1), -points.min(axis=1))
    steps = np.maximum(np.sqrt(np.vecdot(points, points)) / max_length, maxima / max_multiple)
    return np.maximum(steps, _MIN_STEP)


def _make_cache_slices(points: HostArray) -> list[slice]:
    return make_slices(len(points), _CACHED_ELEMENTS // points.shape[1] + 1)


def quantize_exactly(bands: list[HostArray]) -> list[QuantizedPoints] | None:
    """Return float32 `bands` in int16 if they lie on a uniform grid, so that nothing is lost.

    The points are translated, which keeps their distances. Returns None if there is no such grid,
    or if int16 products would gain nothing.
    """
    if bands[0].dtype != np.float32 or not is_beneficial(bands[0].shape[1]):
        return None
    grid = _find_grid(bands[0][:_GRID_SAMPLE_ROWS].astype(np.float64))
    if grid is None:
        return None
    quantized = []
    for band in map_in_parallel(lambda band: _snap_to_grid(band, *grid), bands):
        if band is None:
            return None
        quantized.append(band)
    return quantized


def _find_grid(sample: HostArray) -> tuple[HostArray, float] | None:
    """Return a grid point near the mean of `sample` and the grid's step, if it had a grid."""
    offsets = sample - sample[0]
    distances = np.abs(offsets[offsets != 0])
    if not len(distances) or distances.max() > _MAX_MULTIPLE * distances.min():
        return None
    multiples = np.rint(offsets / distances.min())
    step = float(np.vdot(offsets, multiples) / np.vdot(multiples, multiples))
    multiples -= np.rint(multiples.mean(axis=0))
    return (sample - step * multiples).mean(axis=0), step


def _snap_to_grid(points: HostArray, origin: HostArray, step: float) -> QuantizedPoints | None:
    """Return `points` as multiples of `step` from `origin`, or None if that would move them."""
    scaled = (points - origin) / step
    multiples = np.rint(scaled)
    squared_norms = np.vecdot(multiples, multiples)
    scaled -= multiples
    # The points have been rounded to float32, so they are this far from the exact grid.
    max_errors = _MAX_GRID_ERROR**2 * np.maximum(squared_norms, squared_norms.mean())
    if squared_norms.max() > _MAX_MULTIPLE**2 or (np.vecdot(scaled, scaled) > max_errors).any():
        return None
    pairs = np.zeros((len(points), round_up(points.shape[1], 2)), np.int16)
    pairs[:, : points.shape[1]] = multiples
    return QuantizedPoints(
        pairs.view(np.int32), np.full(len(points), step), squared_norms * step**2
    )
