"""A transformer's self-attention as one compiled loop, for ESM on a CPU.

It is the classifier's own pattern: products, a shifted exp and a weighted sum on a strip that stays
in the cache. torch's kernel is slower on heads as narrow as ESM's. Each lane of a
vector holds one query, so no step has to sum across a vector.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import product

import numpy as np

from rawa_accel._backends.numpy import amx, jit
from rawa_accel._backends.numpy.layout import allocate_zeros
from rawa_accel._backends.numpy.simd import Pointer, Program, Value, Variable
from rawa_accel._utils.arrays import HostArray, round_up

_QUERY_BLOCK = 2 * jit.VECTOR_BITS // 32
# So many accumulators of two vectors take half of the registers.
_TILE = jit.VECTOR_BITS // 64
_HALF = amx.BLOCK // 2


def compute_attention(
    projections: HostArray, lengths: list[int], allow_bfloat16: bool = False
) -> HostArray:
    """Compute softmax(QKᵀ)·V for each sequence and head. It is 0 past a sequence's length.

    `projections` is float32, of shape (sequences, tokens, 3, heads, head size): Q, K and V.
    The result's shape lacks the 3. `allow_bfloat16` allows the products' factors to be bfloat16.
    """
    projections = np.ascontiguousarray(projections, np.float32)
    count, size, part_count, head_count, head_size = projections.shape
    if part_count != 3 or len(lengths) != count or not all(0 < each <= size for each in lengths):
        raise ValueError("The lengths do not match the projections.")
    out = np.zeros((count, size, head_count, head_size), np.float32)
    head_class = _AmxHead if allow_bfloat16 and amx.is_usable() else _SimdHead
    tokens, width = round_up(size, head_class.tile), round_up(head_size, head_class.tile)
    shapes = dict.fromkeys(("keys", "values", "turned"), (tokens, width))
    shapes["scores"] = tokens, _QUERY_BLOCK
    shapes |= dict.fromkeys(("queries", "sums"), (width, _QUERY_BLOCK))
    scratch = {name: allocate_zeros(shape, np.float32) for name, shape in shapes.items()}
    loop = partial(_compile_loop(head_class, head_count, head_size), shapes=amx.SHAPES, **scratch)
    for row, length in enumerate(lengths):
        loop(projections=projections[row], out=out[row], length=length)
    return out


@cache
def _compile_loop(
    head_class: type["_SimdHead"], head_count: int, head_size: int
) -> jit.CompiledLoop:
    program = Program(32)
    with head_class.configure(program), program.loop(head_count * head_size, head_size) as offset:
        head = head_class(program, offset, head_count, head_size)
        head.gather_keys_and_values()
        with program.loop(head.length, _QUERY_BLOCK) as first:
            head.gather_queries(first)
            totals = head.exponentiate_scores(head.compute_scores())
            head.sum_weighted_values(totals)
            head.scatter_results(first)
    return program.compile()


class _SimdHead:
    tile = _TILE

    @staticmethod
    @contextmanager
    def configure(program: Program) -> Iterator[None]:
        yield

    def __init__(self, program: Program, offset: Value, head_count: int, head_size: int) -> None:
        self.program, self.head_size, self.width = (
            program,
            head_size,
            round_up(head_size, self.tile),
        )
        self.length, self.stride = program.integer("length"), head_count * head_size
        self.source, self.out = (program.array(name) + offset for name in ("projections", "out"))
        self.queries, self.keys, self.values, self.scores, self.sums = map(
            program.array, ("queries", "keys", "values", "scores", "sums")
        )

    def _get_projection(self, token: Value, part: int) -> Pointer:
        """Point to a token's Q, K or V. The last token repeats, which changes no maximum."""
        return self.source + (token.minimum(self.length - 1) * 3 + part) * self.stride

    def gather_keys_and_values(self) -> None:
        program = self.program
        with program.loop(self.length, self.tile) as top, program.loop(self.tile) as row:
            for part, target in enumerate((self.keys, self.values), 1):
                line = target + (top + row) * self.width
                line.copy_from(self._get_projection(top + row, part), program.index(self.head_size))

    def gather_queries(self, first: Value) -> None:
        with self.program.loop(self.program.index(_QUERY_BLOCK)) as lane:
            query = self._get_projection(first + lane, 0)
            for axis in range(self.head_size):
                self.queries[lane + axis * _QUERY_BLOCK] = query[axis]

    def _multiply_tile(
        self, lines: Pointer, count: Value, factors: Pointer, steps: tuple[int, int]
    ) -> list[Value]:
        """Sum lines[i] · factors[i·steps[0] + j·steps[1]] over i, for each j in a tile."""
        totals = [Variable(self.program.zeros().first().broadcast(2)) for _ in range(_TILE)]
        with self.program.loop(count) as index:
            line, row = lines.vector(index * _QUERY_BLOCK, 2), factors + index * steps[0]
            for position, total in enumerate(totals):
                total.value = row[position * steps[1]].broadcast(2).fma(line, total.value)
        return [total.value for total in totals]

    def compute_scores(self) -> Value:
        """Store each key's scores, and return each query's largest."""
        program = self.program
        maxima = Variable(program.zeros().first().broadcast(2) - np.inf)
        with program.loop(self.length, _TILE) as top:
            keys, head_size = self.keys + top * self.width, program.index(self.head_size)
            for row, line in enumerate(
                self._multiply_tile(self.queries, head_size, keys, (1, self.width))
            ):
                self.scores[(top + row) * _QUERY_BLOCK] = line
                maxima.value = maxima.value.maximum(line)
        return maxima.value

    def exponentiate_scores(self, maxima: Value) -> Value:
        """Turn the scores into weights, and return each query's total."""
        totals = Variable(self.program.zeros().first().broadcast(2))
        with self.program.loop(self.length * _QUERY_BLOCK, _QUERY_BLOCK) as position:
            self.scores[position] = weights = (self.scores.vector(position, 2) - maxima).exp()
            totals.value += weights
        return totals.value

    def sum_weighted_values(self, totals: Value) -> None:
        with self.program.loop(self.program.index(self.width), _TILE) as axis:
            sums = self._multiply_tile(
                self.scores, self.length, self.values + axis, (self.width, 1)
            )
            for row, line in enumerate(sums):
                self.sums[(axis + row) * _QUERY_BLOCK] = line._arithmetic("div", totals)

    def scatter_results(self, first: Value) -> None:
        with self.program.loop((self.length - first).minimum(_QUERY_BLOCK)) as lane:
            result = self.out + (first + lane) * self.stride
            for axis in range(self.head_size):
                result[axis] = self.sums[lane + axis * _QUERY_BLOCK]


class _AmxHead(_SimdHead):
    """The products in bfloat16 on Intel's matrix unit, 32 × 32 at a time.

    The unit takes the terms of a sum in pairs. Here term i of each 32 goes with term i + 16, and
    the pair takes the place of the first.
    """

    tile = amx.BLOCK

    @staticmethod
    @contextmanager
    def configure(program: Program) -> Iterator[None]:
        amx.emit(program, "ldtilecfg", program.array("shapes"))
        yield
        amx.emit(program, "tilerelease")

    def gather_keys_and_values(self) -> None:
        super().gather_keys_and_values()
        program, width = self.program, self.width
        with program.loop(self.length, self.tile) as top:
            keys, values = self.keys + top * width, self.values + top * width
            with program.loop(self.tile * width, self.tile) as position:
                _pack_pairs(keys + position, _HALF, 1)
            with program.loop(_HALF) as row:
                line, turned = values + row * width, program.array("turned") + top * width + row
                _pack_pairs(line, _HALF * width, width // _HALF)
                for axis in range(self.head_size):
                    turned[axis * self.tile] = line[axis]

    def gather_queries(self, first: Value) -> None:
        super().gather_queries(first)
        with self.program.loop(self.width, self.tile) as top, self.program.loop(_HALF) as axis:
            _pack_pairs(self.queries + (top + axis) * _QUERY_BLOCK, _HALF * _QUERY_BLOCK, 2)

    def _multiply(
        self,
        rows: Pointer,
        steps: tuple[int, int],
        lines: Pointer,
        count: Value | int,
        out: Pointer,
    ) -> None:
        """Multiply 32 rows by `count` lines. `steps` are the strides of a row and of a term."""
        program, corners = self.program, list(enumerate(product((0, 1), repeat=2)))
        row_bytes, line_bytes = program.index(4 * steps[0]), program.index(4 * _QUERY_BLOCK)
        for register, _ in corners:
            amx.emit(program, "tilezero", register)
        with program.loop(count, self.tile) as term:
            for i in 0, 1:
                half = rows + term * steps[1] + i * _HALF * steps[0]
                amx.emit(program, "tileloadd64", 4 + i, half, row_bytes)
                half = lines + term * _QUERY_BLOCK + i * _HALF
                amx.emit(program, "tileloadd64", 6 + i, half, line_bytes)
            for register, (i, j) in corners:
                amx.emit(program, "tdpbf16ps", register, 4 + i, 6 + j)
        for register, (i, j) in corners:
            amx.emit(
                program, "tilestored64", register, out + (i * _QUERY_BLOCK + j) * _HALF, line_bytes
            )

    def compute_scores(self) -> Value:
        program, width = self.program, self.width
        lowest = program.zeros().first().broadcast(2) - np.inf
        with program.loop(self.length, self.tile) as top:
            keys, out = self.keys + top * width, self.scores + top * _QUERY_BLOCK
            self._multiply(keys, (width, 1), self.queries, width, out)
        with program.loop((self.length * (self.tile - 1)) % self.tile) as padding_index:
            self.scores[(self.length + padding_index) * _QUERY_BLOCK] = lowest
        maxima = Variable(lowest)
        with program.loop(self.length * _QUERY_BLOCK, 2 * _QUERY_BLOCK) as position:
            lines = self.scores.vector(position, 2), self.scores.vector(position + _QUERY_BLOCK, 2)
            maxima.value = maxima.value.maximum(Value.maximum(*lines))
        return maxima.value

    def exponentiate_scores(self, maxima: Value) -> Value:
        program = self.program
        totals = Variable(program.zeros().first().broadcast(2))
        with program.loop(self.length, self.tile) as top, program.loop(_HALF) as row:
            line = self.scores + (top + row) * _QUERY_BLOCK
            low, high = (
                (line.vector(i * _QUERY_BLOCK, 2) - maxima).exp(degree=3) for i in (0, _HALF)
            )
            line[0] = low.pack_bfloat16_pair(high)
            totals.value += low + high
        return totals.value

    def sum_weighted_values(self, totals: Value) -> None:
        program, reciprocals = self.program, 1 / totals
        with program.loop(self.width, self.tile) as axis:
            turned, out = (
                program.array("turned") + axis * self.tile,
                self.sums + axis * _QUERY_BLOCK,
            )
            self._multiply(turned, (self.tile, self.width), self.scores, self.length, out)
        with program.loop(self.head_size * _QUERY_BLOCK, _QUERY_BLOCK) as position:
            self.sums[position] = self.sums.vector(position, 2) * reciprocals


def _pack_pairs(line: Pointer, gap: int, vectors: int) -> None:
    line[0] = line.vector(0, vectors).pack_bfloat16_pair(line.vector(gap, vectors))
