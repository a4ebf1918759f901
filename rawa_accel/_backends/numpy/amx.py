"""Float32 dot products on Intel's matrix unit (AMX), which multiplies only 8- and 16-bit numbers.

A point is written as three signed digits in base 256, times a step of its own. The six products of
digits that matter are exact, so the result is about as good as float32's, and three times as fast.
A result of 64 bits takes a fourth digit, and ten products.

A tile is 16 lines of 64 bytes. For the rows of a product it holds 64 features of 16 points. For
the columns it holds the same, transposed in fours. Each 16 points have their tiles side by side.
"""

import ctypes
import sys
from functools import cache, reduce
from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir

from rawa_accel._backends.numpy import jit
from rawa_accel._backends.numpy.simd import Pointer, Program, Value, Variable
from rawa_accel._utils.arrays import HostArray, round_up

BAND, BLOCK = 96, 32
"""The rows whose products are made ahead of the strips, and the side of four tiles of sums."""

# With fewer features little is gained. With more, a sum of products could overflow an int32.
_MIN_FEATURES, _MAX_FEATURES = 160, 32_000
# By the bits of the result: the digits of a point, and the levels of their products that count.
_DIGITS = {32: 3, 64: 4}
_LINES, _LINE_BYTES = 16, 64
_TILE = _LINES * _LINE_BYTES // 4  # Pointers count in 32 bits.
_MIN_STEP = 1e-18
# Palette 1, with eight whole tiles.
SHAPES = np.array([1] + [0] * 15 + [_LINE_BYTES, 0] * 8 + [0] * 16 + [_LINES] * 8 + [0] * 8, "u1")
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def is_beneficial(n_features: int) -> bool:
    """Return whether AMX is usable, and clearly faster than float32 at this width."""
    return _MIN_FEATURES <= n_features <= _MAX_FEATURES and is_usable()


def is_usable() -> bool:
    return jit.HAS_AMX and _is_allowed()


@cache
def _is_allowed() -> bool:
    """Request permission from Linux, which must then save the tile registers at each signal."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*request) == 0


def get_row_digits(points: HostArray, bits: int) -> dict[str, Any]:
    """Return the arguments of `multiply_band` for the row `points` (n, d)."""
    digits, steps = _split_digits(points, _DIGITS[bits])
    return {"digits": digits, "steps": steps, "n_tiles": digits.shape[2], "shapes": SHAPES}


def allocate_scratch(bits: int, chunk: int) -> dict[str, HostArray]:
    """Allocate the scratch arrays of `multiply_band`, which threads must not share."""
    return {
        "totals": jit.allocate_aligned((_DIGITS[bits], BLOCK, BLOCK), np.int32),
        "dots": jit.allocate_aligned((BAND, chunk), f"f{bits // 8}"),
    }


def get_column_digits(points: HostArray, bits: int) -> dict[str, HostArray]:
    """Return the arguments for the column `points` (n, d), with panels on the first axis."""
    digits, steps = _split_digits(points, _DIGITS[bits])
    transposed = jit.allocate_aligned(digits.shape, np.int32)
    transposed[:] = digits.swapaxes(-1, -2)
    arrays = {"column_digits": transposed, "column_steps": steps}
    return {name: each.reshape(len(steps) // BLOCK, -1) for name, each in arrays.items()}


def _split_digits(points: HostArray, count: int) -> tuple[HostArray, HostArray]:
    """Return the tiles, by group of points and then by digit, and each point's first step."""
    size, depth = points.shape
    n_padded, n_tiles = round_up(size, BLOCK), round_up(depth, _LINE_BYTES) // _LINE_BYTES
    digits = jit.allocate_aligned((n_padded // _LINES, count, n_tiles, _LINES, _LINES), np.int32)
    steps = np.empty(n_padded, np.float32)
    _compile_splitter(count)(
        rows=np.ascontiguousarray(points),
        n_rows=size,
        n_padded=n_padded,
        depth=depth,
        n_tiles=n_tiles,
        line=np.zeros(n_tiles * _LINE_BYTES, np.float32),
        digits=digits,
        steps=steps,
    )
    return digits, steps


@cache
def _compile_splitter(count: int) -> jit.CompiledLoop:
    program = Program(32)
    line, depth, n_tiles = program.array("line"), *map(program.integer, ("depth", "n_tiles"))
    with program.loop(program.integer("n_padded"), _LINES) as top, program.loop(_LINES) as position:
        # Past the last point, repeat it, as the panels do.
        row = (top + position).minimum(program.integer("n_rows") - 1)
        line.copy_from(program.array("rows") + row * depth, depth)
        maxima = Variable(program.zeros())
        with program.loop(depth, program.lanes) as feature:
            entries = line.vector(feature)
            maxima.value = maxima.value.maximum(entries.maximum(entries * -1.0))
        step = (maxima.value.reduce(Value.maximum) * (1 / 127)).maximum(_MIN_STEP)
        program.array("steps")[top + position] = step
        scale = (256.0 ** (count - 1) / step.to_float64()).broadcast()
        with program.loop(n_tiles) as tile:
            for quarter in range(0, _LINE_BYTES, program.lanes):
                scaled = line.vector(tile * _LINE_BYTES + quarter).to_float64() * scale
                start = tile * _TILE + position * _LINES + quarter // 4
                for rank, digit in enumerate(_get_signed_digits(scaled, count)):
                    _get_tiles(program, "digits", top, rank, count)[start] = digit
    return program.compile()


def _get_signed_digits(floats: Value, count: int) -> list[Value]:
    """Return the signed bytes of the nearest integers, the most significant first."""
    program, builder = floats.program, floats.program.builder
    integers, small = (ir.VectorType(ir.IntType(bits), program.lanes) for bits in (32, 8))
    whole = program.call("llvm.lrint.v16i32.v16f64", integers, [floats.raw])
    digits = []
    for _ in range(count):
        digits.append(Value(program, builder.trunc(whole, small)))
        whole = builder.ashr(builder.add(whole, integers(128)), integers(8))
    return digits[::-1]


def _get_tiles(program: Program, name: str, point: Value, rank: int, count: int) -> Pointer:
    """Return the tiles of one digit, for the 16 points from this one on."""
    per_line = program.integer("n_tiles") * (_TILE // _LINES)
    return program.array(name) + (point * count + rank * _LINES) * per_line


def multiply_band(bits: int, top: Value, left: Value, width: Value, is_short: bool) -> None:
    """Fill `dots` with the products of a band of rows and a chunk of columns.

    A short band has 16 rows at most, and takes half the work.
    """
    program, tops = top.program, (0,) if is_short else (0, _LINES)
    emit(program, "ldtilecfg", program.array("shapes"))
    count, height = _DIGITS[bits], (program.integer("n_rows") - top).minimum(BAND)
    ranks = range(count)
    with program.loop(height, BLOCK) as row, program.loop(width, BLOCK) as column:
        for level in ranks:
            _sum_level(program, top + row, left + column, level, count, tops)
        totals, steps = program.array("totals").as_pairs(), program.array("steps") + top + row
        with program.loop((height - row).minimum(BLOCK)) as line:
            dots = program.array("dots", bits) + (row + line) * program.integer("chunk") + column
            levels = (totals.vector((line + i * BLOCK) * BLOCK, 2) for i in reversed(ranks))
            floats = (each.integer_to_float(bits) for each in levels)
            total = reduce(lambda low, high: low.fma(1 / 256, high), floats)
            column_steps = program.array("column_steps").vector(left + column, 2).widen(bits)
            dots[0] = total * (column_steps * steps[line].widen(bits).broadcast(2))
    emit(program, "tilerelease")


def _sum_level(
    program: Program, top: Value, left: Value, level: int, count: int, tops: tuple[int, ...]
) -> None:
    """Store in `totals` a block's products of the digits whose ranks add up to `level`."""
    sums, halves = list(enumerate(product(range(len(tops)), (0, 1)))), (0, _LINES)
    for register, _ in sums:
        emit(program, "tilezero", register)
    for rank in range(max(0, level + 1 - count), min(level + 1, count)):
        rows = [_get_tiles(program, "digits", top + each, rank, count) for each in tops]
        columns = [
            _get_tiles(program, "column_digits", left + half, level - rank, count)
            for half in halves
        ]
        with program.loop(program.integer("n_tiles") * _TILE, _TILE) as start:
            stride = program.index(_LINE_BYTES)
            for register, (i, j) in sums:
                if j == 0:
                    emit(program, "tileloadd64", 4 + i, rows[i] + start, stride)
                if i == 0:  # This load spares the L1 cache for the rows, which are used again.
                    emit(program, "tileloaddt164", 6 + j, columns[j] + start, stride)
                emit(program, "tdpbssd", register, 4 + i, 6 + j)
    for register, (i, j) in sums:
        corner = program.array("totals") + (level * BLOCK + halves[i]) * BLOCK + halves[j]
        emit(program, "tilestored64", register, corner, program.index(4 * BLOCK))


def emit(program: Program, instruction: str, *operands: int | Value | Pointer) -> None:
    """Emit an AMX instruction. An int operand names a tile register."""
    raws = [ir.IntType(8)(each) if isinstance(each, int) else each.raw for each in operands]
    program.call(f"llvm.x86.{instruction}", ir.VoidType(), raws)
