"""The tile operations of a factorization, in place on C-ordered tiles.

`scipy.linalg.blas` holds the GIL, so tiles could not run side by side; SciPy's Cython entry points,
called through ctypes, release it. To Fortran a C-ordered lower triangle is an upper one.
Triangular division also has a compiled loop, since OpenBLAS spends half of it on scalar code.
"""

import ctypes
import math
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import cython_blas, cython_lapack

from rawa_accel._backends.generic import get_log_flush_threshold
from rawa_accel._backends.numpy.jit import CompiledLoop
from rawa_accel._backends.numpy.kernels import HEIGHT
from rawa_accel._backends.numpy.layout import allocate_zeros, get_panel_width
from rawa_accel._backends.numpy.simd import Program, Value, Variable
from rawa_accel._utils.arrays import HostArray

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@cache
def _load_routine(name: str) -> tuple[Any, Any]:
    """Return the routine, and the integer type that this build of SciPy gives it."""
    capsule = (cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__)[name]
    signature = _capsule_name(capsule)
    integer = ctypes.c_int64 if b"int64" in signature else ctypes.c_int
    return ctypes.CFUNCTYPE(None)(_capsule_pointer(capsule, signature)), integer


def _call(name: str, dtype: np.dtype[Any], *arguments: Any) -> int:
    """Call a routine by Fortran's rules, and return its last integer, LAPACK's status."""
    prefix, real = ("s", ctypes.c_float) if dtype == np.float32 else ("d", ctypes.c_double)
    routine, integer = _load_routine(prefix + name)
    passed: list[Any] = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            if argument.dtype != dtype or not argument.flags.c_contiguous:
                raise TypeError(f"{name} needs C-ordered {dtype} arrays.")
            last = integer(argument.shape[1])
            passed += [ctypes.c_void_p(argument.ctypes.data), ctypes.byref(last)]
        elif isinstance(argument, int):
            last = integer(argument)
            passed.append(ctypes.byref(last))
        else:
            passed.append(argument if isinstance(argument, bytes) else ctypes.byref(real(argument)))
    routine(*passed)
    return last.value


def factorize_tile(tile: HostArray) -> bool:
    """Overwrite the lower triangle with its Cholesky factor; False if there is none."""
    return _call("potrf", tile.dtype, b"U", len(tile), tile, 0) == 0


def invert_triangle(factor: HostArray) -> None:
    """Overwrite the lower triangle with its inverse."""
    _call("trtri", factor.dtype, b"U", b"N", len(factor), factor, 0)


def subtract_product(tile: HostArray, a: HostArray, b: HostArray) -> None:
    """Compute tile −= a·bᵀ; the lower triangle alone if `a is b`."""
    if a is b:
        _call("syrk", tile.dtype, b"U", b"T", *a.shape, -1.0, a, 1.0, tile)
    else:
        _call("gemm", tile.dtype, b"T", b"N", len(b), *a.shape, -1.0, b, a, 1.0, tile)


def divide_by_blas(tile: HostArray, factor: HostArray) -> None:
    """Compute tile ← tile·factor⁻ᵀ."""
    _call("trsm", tile.dtype, b"L", b"U", b"T", b"N", *tile.shape[::-1], 1.0, factor, tile)


def solve_triangle(factor: HostArray, rhs: HostArray, transpose: bool) -> None:
    """Compute rhs ← factor⁻¹·rhs, or factor⁻ᵀ·rhs."""
    operation = b"T" if transpose else b"N"
    _call("trsm", rhs.dtype, b"R", b"U", operation, b"N", *rhs.shape[::-1], 1.0, factor, rhs)


def get_flush_threshold(tile: HostArray, scale: float) -> float:
    """Return the magnitude below which an entry of a factor is set to 0.

    Fill-in decays towards subnormal numbers, which slow BLAS many times over.
    """
    return math.exp(get_log_flush_threshold(8 * tile.itemsize)) * min(1.0, scale)


def divide(tile: HostArray, factor: HostArray) -> HostArray:
    """Return tile·factor⁻ᵀ, in place, for C-ordered arrays."""
    if tile.dtype != factor.dtype or factor.shape != (tile.shape[1],) * 2:
        raise TypeError("The tile and the factor differ in type or width.")
    _compile_division(8 * tile.itemsize)(
        tile=tile,
        n_rows=len(tile),
        depth=len(factor),
        factor=factor,
        reciprocals=1 / factor.diagonal(),
        negligible=np.array([get_flush_threshold(tile, float(factor[0, 0]))], tile.dtype),
        solved=allocate_zeros((len(factor) + HEIGHT, get_panel_width(tile)), tile.dtype),
    )
    return tile


@cache
def _compile_division(bits: int) -> CompiledLoop:
    """Compile forward substitution, with one row of the tile in each vector lane."""
    program = Program(bits)
    n_rows, depth, width = program.integer("n_rows"), program.integer("depth"), 2 * program.lanes
    halves, solved = (0, program.lanes), program.array("solved")
    with program.loop(n_rows, width) as top, program.loop(depth, HEIGHT) as left:
        # Past the last column, repeat it.
        columns = [(left + i).minimum(depth - 1) for i in range(HEIGHT)]
        lines = [solved + (left + i) * width for i in range(HEIGHT)]
        factor_rows = [program.array("factor") + column * depth for column in columns]
        with program.loop((n_rows - top).minimum(width)) as lane:
            for line, column in zip(lines, columns, strict=True):
                line[lane] = program.array("tile")[(top + lane) * depth + column]
        sums = [[Variable(program.zeros()) for _ in halves] for _ in columns]

        def add_column(earlier: Value, first: int) -> None:
            known = [solved.vector(earlier * width + half) for half in halves]
            for row, totals in zip(factor_rows[first:], sums[first:], strict=True):
                for each, total in zip(known, totals, strict=True):
                    total.value = each.fma(row[earlier].broadcast(), total.value)

        with program.loop(left) as earlier:
            add_column(earlier, 0)
        for i, (line, column) in enumerate(zip(lines, columns, strict=True)):
            for half, total in zip(halves, sums[i], strict=True):
                reciprocal = program.array("reciprocals")[column].broadcast()
                x = (line.vector(half) - total.value) * reciprocal
                is_tiny = x.maximum(x * -1.0) < program.array("negligible")[0].broadcast()
                line[half] = program.zeros().where(is_tiny, x)
            add_column(column, i + 1)
        with program.loop((n_rows - top).minimum(width)) as lane:
            # In reverse, so that the last column overwrites its repeats.
            for line, column in zip(lines[::-1], columns[::-1], strict=True):
                program.array("tile")[(top + lane) * depth + column] = line[lane]
    return program.compile()
