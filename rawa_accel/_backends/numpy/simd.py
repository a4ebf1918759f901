"""Vector code written in Python and compiled for this CPU by llvmlite, Numba's code generator.

Numba itself cannot keep a tile of accumulators in vector registers, and takes seconds to compile.
Here Python runs once to emit the instructions: a `for` over a list unrolls, and `Program.loop`
makes a loop in the compiled code.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from rawa_accel._backends.generic import get_log_flush_threshold
from rawa_accel._backends.numpy import jit

_INDEX = ir.IntType(64)
_POINTER = ir.PointerType()
_FLOATS = {32: ir.FloatType(), 64: ir.DoubleType()}


@dataclass(frozen=True)
class Value:
    """An index, a real number, a truth value or a vector of numbers or truths in the program."""

    program: Program
    raw: Any

    def _lift(self, other: Value | float) -> Any:
        return other.raw if isinstance(other, Value) else ir.Constant(self.raw.type, other)

    def _arithmetic(self, name: str, other: Value | float) -> Value:
        emit = getattr(self.program.builder, name if self.raw.type == _INDEX else f"f{name}")
        return Value(self.program, emit(self.raw, self._lift(other)))

    def __add__(self, other: Value | float) -> Value:
        return self._arithmetic("add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Value | float) -> Value:
        return self._arithmetic("mul", other)

    def __rtruediv__(self, other: float) -> Value:
        return Value(self.program, self.program.builder.fdiv(self._lift(other), self.raw))

    def __floordiv__(self, other: Value | int) -> Value:
        return Value(self.program, self.program.builder.udiv(self.raw, self._lift(other)))

    def __mod__(self, other: Value | int) -> Value:
        return Value(self.program, self.program.builder.urem(self.raw, self._lift(other)))

    def _compare(self, operator: str, other: Value | float) -> Value:
        builder = self.program.builder
        compare = builder.icmp_signed if self.raw.type == _INDEX else builder.fcmp_ordered
        return Value(self.program, compare(operator, self.raw, self._lift(other)))

    def __gt__(self, other: Value | float) -> Value:
        return self._compare(">", other)

    def __lt__(self, other: Value | float) -> Value:
        return self._compare("<", other)

    def __and__(self, other: Value) -> Value:
        return Value(self.program, self.program.builder.and_(self.raw, other.raw))

    def __or__(self, other: Value) -> Value:
        return Value(self.program, self.program.builder.or_(self.raw, other.raw))

    def where(self, condition: Value, otherwise: Value | float) -> Value:
        """Return self where the condition holds, and `otherwise` elsewhere."""
        chosen = self.program.builder.select(condition.raw, self.raw, self._lift(otherwise))
        return Value(self.program, chosen)

    def maximum(self, other: Value | float) -> Value:
        return self.where(self > other, other)

    def minimum(self, other: Value | float) -> Value:
        return self.where(self < other, other)

    def _intrinsic(self, name: str, *others: Value | float) -> Value:
        kind = self.raw.type
        if isinstance(kind, ir.VectorType):
            suffix = f"v{kind.count}{kind.element.intrinsic_name}"
        else:
            suffix = kind.intrinsic_name
        arguments = [self.raw, *map(self._lift, others)]
        return Value(self.program, self.program.call(f"llvm.{name}.{suffix}", kind, arguments))

    def fma(self, factor: Value | float, addend: Value | float) -> Value:
        return self._intrinsic("fmuladd", factor, addend)

    def fma_int16_pairs(self, factor: Value, addend: Value) -> Value:
        """Return `fma` for lanes that each hold two int16, whose products add to one int32."""
        program, kind = self.program, self.raw.type
        if jit.INTEGER_PRODUCTS == "vpdpwssd":
            name = f"llvm.x86.avx512.vpdpwssd.{32 * kind.count}"
            return Value(program, program.call(name, kind, [addend.raw, self.raw, factor.raw]))
        halves = ir.VectorType(ir.IntType(16), 2 * kind.count)
        operands = [program.builder.bitcast(each.raw, halves) for each in (self, factor)]
        products = program.call("llvm.x86.avx2.pmadd.wd", kind, operands)
        return Value(program, program.builder.add(addend.raw, products))

    def fma_int8_quads(self, factor: Value, addend: Value) -> Value:
        """Return `fma` for lanes of four bytes, which are unsigned here and signed in `factor`.

        Each half of a lane adds its two products to an int16, which wraps around. Needs AVX2.
        """
        builder, count = self.program.builder, self.raw.type.count
        quads, halves = (ir.VectorType(ir.IntType(32 // n), n * count) for n in (4, 2))
        operands = [builder.bitcast(each.raw, quads) for each in (self, factor)]
        products = self.program.call("llvm.x86.avx2.pmadd.ub.sw", halves, operands)
        total = builder.add(builder.bitcast(addend.raw, halves), products)
        return Value(self.program, builder.bitcast(total, self.raw.type))

    def sum_int16_pairs(self) -> Value:
        """Return the sum of the two int16 in each lane."""
        ones, zeros = (Value(self.program, self._lift(each)) for each in (0x10001, 0))
        return self.fma_int16_pairs(ones, zeros)

    def sqrt(self) -> Value:
        return self._intrinsic("sqrt")

    def exp(self, degree: int | None = None) -> Value:
        """Return exp of a vector with no entry far above 0. Negligible results are exactly 0.

        By default the series has the degree that the precision calls for.
        """
        builder, bits = self.program.builder, self.program.bits
        mantissa, degree = (23, degree or 6) if bits == 32 else (52, degree or 12)
        # Adding this leaves the nearest integer in the low bits of the mantissa.
        rounder = 1.5 * 2.0**mantissa
        rounded = self.fma(1 / math.log(2), rounder)
        remainder = (rounded - rounder).fma(-math.log(2), self)
        series = Value(self.program, self._lift(1 / math.factorial(degree)))
        for power in reversed(range(degree)):
            series = series.fma(remainder, 1 / math.factorial(power))
        integers = ir.VectorType(ir.IntType(bits), self.raw.type.count)
        exponent = builder.shl(builder.bitcast(rounded.raw, integers), integers(mantissa))
        scaled = builder.add(builder.bitcast(series.raw, integers), exponent)
        result = Value(self.program, builder.bitcast(scaled, self.raw.type))
        return result.where(self > get_log_flush_threshold(bits), 0.0)

    def pack_bfloat16_pair(self, second: Value) -> Value:
        """Pack two float32 vectors into one, with a bfloat16 from each in every lane."""
        builder, integers = self.program.builder, ir.VectorType(ir.IntType(32), self.raw.type.count)
        low, high = (
            builder.add(builder.bitcast(each.raw, integers), integers(2**15))
            for each in (self, second)
        )
        halves = builder.lshr(low, integers(16)), builder.and_(high, integers(-(2**16)))
        return Value(self.program, builder.or_(*halves))

    def _shuffle(self, lanes: list[int]) -> Value:
        mask = ir.VectorType(ir.IntType(32), len(lanes))(lanes)
        return Value(self.program, self.program.builder.shuffle_vector(self.raw, self.raw, mask))

    def broadcast(self, vectors: int = 1) -> Value:
        single = ir.VectorType(self.raw.type, 1)(ir.Undefined)
        filled = self.program.builder.insert_element(single, self.raw, _INDEX(0))
        return Value(self.program, filled)._shuffle([0] * (vectors * self.program.lanes))

    def first(self) -> Value:
        return Value(self.program, self.program.builder.extract_element(self.raw, _INDEX(0)))

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        lanes = list(range(self.raw.type.count))
        if len(lanes) == 1:
            return self.first()
        half = len(lanes) // 2
        return combine(self._shuffle(lanes[:half]), self._shuffle(lanes[half:])).reduce(combine)

    def to_float64(self) -> Value:
        return self.widen(64)

    def widen(self, bits: int) -> Value:
        return self._converted(self.program.builder.fpext, bits)

    def to_float32(self) -> Value:
        return self._converted(self.program.builder.fptrunc, 32)

    def integer_to_float(self, bits: int) -> Value:
        return self._converted(self.program.builder.sitofp, bits)

    def _converted(self, convert: Callable[..., Any], bits: int) -> Value:
        kind = _FLOATS[bits]
        if isinstance(self.raw.type, ir.VectorType):
            kind = ir.VectorType(kind, self.raw.type.count)
        return Value(self.program, convert(self.raw, kind))


@dataclass(frozen=True)
class Pointer:
    """An address in an array. Indexing reads and writes numbers; `vector` reads a vector."""

    program: Program
    raw: Any
    element: Any

    def __add__(self, offset: Value | int) -> Pointer:
        index = self.program.index(offset).raw
        address = self.program.builder.gep(self.raw, [index], source_etype=self.element)
        return Pointer(self.program, address, self.element)

    def as_pairs(self) -> Pointer:
        """Return the same address, where each 32 bits are two int16."""
        return Pointer(self.program, self.raw, ir.IntType(32))

    def _load(self, offset: Value | int, kind: Any) -> Value:
        loaded = self.program.builder.load((self + offset).raw, align=1, typ=kind)
        return Value(self.program, loaded)

    def __getitem__(self, offset: Value | int) -> Value:
        return self._load(offset, self.element)

    def vector(self, offset: Value | int, vectors: int = 1) -> Value:
        return self._load(offset, ir.VectorType(self.element, vectors * self.program.lanes))

    def __setitem__(self, offset: Value | int, value: Value) -> None:
        self.program.builder.store(value.raw, (self + offset).raw, align=1)

    def copy_from(self, source: Pointer, count: Value) -> None:
        size = count * (self.program.bits // 8)
        arguments = [self.raw, source.raw, size.raw, ir.IntType(1)(0)]
        self.program.call("llvm.memcpy.p0.p0.i64", ir.VoidType(), arguments)

    def prefetch(self) -> None:
        read, second_level, data = (ir.IntType(32)(flag) for flag in (0, 2, 1))
        self.program.call("llvm.prefetch.p0", ir.VoidType(), [self.raw, read, second_level, data])


class Variable:
    """A value that a compiled loop updates. It lives in a register."""

    def __init__(self, initial: Value) -> None:
        self._program = initial.program
        with self._program.builder.goto_entry_block():
            self._slot = self._program.builder.alloca(initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._program, self._program.builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._program.builder.store(new.raw, self._slot)


class Program:
    """A function being written, on reals of `bits` bits. Using an argument declares it."""

    def __init__(self, bits: int) -> None:
        self.bits = bits
        self._module = ir.Module()
        function = ir.Function(self._module, ir.FunctionType(ir.VoidType(), [_POINTER]), "run")
        entry, body = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(entry).branch(body)
        self.builder = ir.IRBuilder(body)
        self._packed = Pointer(self, function.args[0], _INDEX)
        self._arguments: dict[str, Value] = {}

    @property
    def lanes(self) -> int:
        return jit.VECTOR_BITS // self.bits

    @contextmanager
    def use_float_bits(self, bits: int) -> Iterator[None]:
        """Write a part of the function on reals of another size."""
        usual, self.bits = self.bits, bits
        try:
            yield
        finally:
            self.bits = usual

    def integer(self, name: str) -> Value:
        """Return the integer argument of this name."""
        if name not in self._arguments:
            with self.builder.goto_entry_block():
                self._arguments[name] = self._packed[len(self._arguments)]
        return self._arguments[name]

    def array(self, name: str, bits: int | None = None) -> Pointer:
        """Return the array argument of this name."""
        address = self.builder.inttoptr(self.integer(name).raw, _POINTER)
        return Pointer(self, address, _FLOATS[bits or self.bits])

    def array_at(self, name: str, index: Value) -> Pointer:
        """Return the array whose address is at `index` in the address table `name`."""
        addresses = Pointer(self, self.array(name).raw, _INDEX)
        return Pointer(
            self, self.builder.inttoptr(addresses[index].raw, _POINTER), _FLOATS[self.bits]
        )

    def index(self, value: Value | int) -> Value:
        return value if isinstance(value, Value) else Value(self, _INDEX(value))

    def zeros(self, element: Any = None) -> Value:
        return Value(self, ir.VectorType(element or _FLOATS[self.bits], self.lanes)(None))

    def call(self, name: str, result: Any, arguments: list[Any]) -> Any:
        if name not in self._module.globals:
            ir.Function(self._module, ir.FunctionType(result, [a.type for a in arguments]), name)
        return self.builder.call(self._module.globals[name], arguments)

    @contextmanager
    def loop(self, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """Emit `for i in range(0, stop, step)`."""
        builder, counter = self.builder, Variable(self.index(0))
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch((counter.value < stop).raw, body, after)
        builder.position_at_end(body)
        yield counter.value
        counter.value += step
        builder.branch(test)
        builder.position_at_end(after)

    def when(self, truth: Value) -> AbstractContextManager[Any]:
        """Emit `if truth`."""
        return self.builder.if_then(truth.raw)

    @contextmanager
    def unless_all(self, truths: Value) -> Iterator[None]:
        """Emit `if not all(truths)`, for a vector of them that is mostly true."""
        bits = ir.IntType(truths.raw.type.count)
        some_fail = self.builder.icmp_signed("!=", self.builder.bitcast(truths.raw, bits), bits(-1))
        with self.builder.if_then(some_fail, likely=False):
            yield

    def compile(self) -> jit.CompiledLoop:
        self.builder.ret_void()
        return jit.CompiledLoop(str(self._module), list(self._arguments))
