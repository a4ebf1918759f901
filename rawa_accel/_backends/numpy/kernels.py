"""The CPU's fused loops: distances, exp and products on a strip that stays in the L1 cache.

Every kernel walks a matrix in strips of a few rows by `chunk` columns. A strip is filled from
points and then used (stored, or multiplied by values), or it is part of a stored tile.

Arguments, which `layout` lays out:

- `rows` (n_rows × depth): points.
- `tiles`: the addresses of n_tiles stored tiles of shape (n_rows, n_columns).
- `panels`: the column points, two vectors at a time, as depth + 1 lines; the last holds −‖b‖².
- `norms`: ‖a‖² for each row. `offsets`: what the recipe leaves out of each row's exponents.
- `steps`, `column_steps`, `column_norms`: for points rounded to int16, the unit of each one, and
  ‖b‖². These and `norms` are then float64, and `depth` counts pairs of features.
  A mixed recipe also takes both norms in float64.
- `head_steps`, `column_tail_steps` and the like: the same for `GradedPoints`, but in float32. The
  last line of a panel then holds the initial int16 sums.
- `digits`, `column_digits` and the like: the points for AMX, as `amx` lays them out.
- `values`, `row_values`, `column_sums`: n_values lines, `stride` apart.
- `partial_sums`: n_values lines of zeros, `partial_stride` apart, each as wide as a strip.
- `sums` (rows × n_values, float64) and `log_scales`: padded to whole strips.
"""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import cache, partial, reduce
from itertools import chain
from typing import NamedTuple

from rawa_accel._backends.generic import CANCELLATION_RATIO
from rawa_accel._backends.numpy import amx
from rawa_accel._backends.numpy.jit import CompiledLoop
from rawa_accel._backends.numpy.quantization import GRADED_HEAD_FEATURES
from rawa_accel._backends.numpy.simd import Pointer, Program, Value, Variable

# Float32 can spare only six bits, if a kernel value is to keep five digits at any radius.
_CANCELLATION = {32: 2.0**-6, 64: CANCELLATION_RATIO}

MAX_SUM_LENGTH = 128
"""A longer float32 dot product is summed in parts, which rounds about five times less."""
_MAX_MIXED_SUM_LENGTH = 48
# A product by values is summed in parts too: of so many vectors along a strip, or of strips.
_PARTIAL_SUM_VECTORS, _PARTIAL_SUM_STRIPS = 24, 12

type Vectors = dict[tuple[int, int], Value]
"""A tile's vectors, by their row and their first column in it."""

# 6 rows × 2 vectors of accumulators, with their operands, fill AVX2's 16 registers.
HEIGHT = 6
PREFETCH_RATE_UNIT = 256


class DistanceMethod(Enum):
    """A formula for squared distances."""

    EXPANDED = auto()
    """As ‖b‖² − 2a·b. The row's ‖a‖² is left to its offset."""
    DIFFERENCES = auto()
    RECOMPUTED = auto()
    """As ‖a‖² + ‖b‖² − 2a·b, and from differences for the pairs in which that cancels."""
    QUANTIZED = auto()
    """As ‖a‖² + ‖b‖² − 2a·b, for points that are rounded to int16."""
    GRADED = auto()
    """As `EXPANDED`, with the leading features rounded to int16 and the others to int8."""


class Summation(Enum):
    """The summation order of a floating-point dot product."""

    WHOLE = auto()
    IN_PARTS = auto()
    ON_AMX = auto()
    """They are then ready in the argument `dots`."""


class LoopSpec(NamedTuple):
    """The variant of a compiled loop. It computes log k as minus a distance or its square."""

    method: DistanceMethod
    root: bool
    sums: Summation = Summation.WHOLE
    is_mixed: bool = False
    """Whether the points are float32, but the parts of their sums are added up in float64."""


class Tile:
    """Some rows, and the panel of points that starts at `column`."""

    def __init__(self, program: Program, rows: list[Value], column: Value) -> None:
        self.program, self.rows, self.depth = program, rows, program.integer("depth")
        self.column, self.halves = column, (0, program.lanes)
        self.starts = [program.array("rows") + row * self.depth for row in rows]
        self.panel = program.array("panels") + column * (self.depth + 1)

    def compute_exponents(self, loop_spec: LoopSpec) -> Vectors:
        if loop_spec.method is DistanceMethod.EXPANDED:
            dots, last = self._compute_dots(loop_spec), self._load_negative_norms(loop_spec)
            return {(row, half): dot.fma(2.0, last[half]) for (row, half), dot in dots.items()}
        if loop_spec.method is DistanceMethod.GRADED:
            return self._compute_graded()
        ways: dict[DistanceMethod, Callable[[], Vectors]] = {
            DistanceMethod.DIFFERENCES: self._sum_differences,
            DistanceMethod.RECOMPUTED: partial(self._compute_recomputed, loop_spec),
            DistanceMethod.QUANTIZED: self._compute_quantized,
        }
        squares = ways[loop_spec.method]()
        return {
            at: (each.sqrt() if loop_spec.root else each) * -1.0 for at, each in squares.items()
        }

    def _load_line(self, index: Value) -> dict[int, Value]:
        start = index * (2 * self.program.lanes)
        return {half: self.panel.vector(start + half) for half in self.halves}

    def _load_negative_norms(self, loop_spec: LoopSpec) -> dict[int, Value]:
        if not loop_spec.is_mixed:
            return self._load_line(self.depth)
        norms = self.program.array("column_norms", 64) + self.column
        return {half: norms.vector(half) * -1.0 for half in self.halves}

    def _get_bits(self, loop_spec: LoopSpec) -> int:
        return 64 if loop_spec.is_mixed else self.program.bits

    def _reduce_features(
        self,
        add_term: Callable[[Value, Value, Value], Value],
        first: Value | int = 0,
        count: Value | None = None,
        initial: dict[int, Value] | None = None,
    ) -> Vectors:
        """Run total = add_term(a, b, total) over the features of each pair, or over some."""
        totals = self._make_accumulators()
        if initial is not None:
            totals = {(row, half): Variable(initial[half]) for row, half in totals}
        with self.program.loop(self.depth if count is None else count) as step:
            line = self._load_line(step + first)
            for row, start in enumerate(self.starts):
                a = start[step + first].broadcast()
                for half, b in line.items():
                    totals[row, half].value = add_term(a, b, totals[row, half].value)
        return {at: total.value for at, total in totals.items()}

    def _make_accumulators(self) -> dict[tuple[int, int], Variable]:
        positions = [(row, half) for row in range(len(self.rows)) for half in self.halves]
        return {at: Variable(self.program.zeros(self.panel.element)) for at in positions}

    def _compute_dots(self, loop_spec: LoopSpec) -> Vectors:
        bits = self._get_bits(loop_spec)
        if loop_spec.sums is Summation.ON_AMX:
            chunk = self.program.integer("chunk")
            lines = [self.program.array("dots", bits) + row % amx.BAND * chunk for row in self.rows]
            return {
                (row, half): line.vector(self.column % chunk + half)
                for row, line in enumerate(lines)
                for half in self.halves
            }
        if loop_spec.sums is Summation.WHOLE:
            return self._reduce_features(Value.fma)
        totals = {
            at: Variable(zero.value.widen(bits)) for at, zero in self._make_accumulators().items()
        }
        max_length = _MAX_MIXED_SUM_LENGTH if loop_spec.is_mixed else MAX_SUM_LENGTH
        with self.program.loop(self.depth, max_length) as first:
            count = (self.depth - first).minimum(max_length)
            for at, part in self._reduce_features(Value.fma, first, count).items():
                totals[at].value += part.widen(bits)
        return {at: total.value for at, total in totals.items()}

    def _compute_graded(self) -> Vectors:
        """Compute 2a·b − ‖b‖² for `quantization.GradedPoints`."""
        program, n_head = self.program, self.program.index(GRADED_HEAD_FEATURES // 2)
        self.starts, self.panel = [each.as_pairs() for each in self.starts], self.panel.as_pairs()

        def add_products(part: str, sums: Vectors, addends: Vectors) -> Vectors:
            steps, column_steps = (program.array(f"{x}{part}_steps") for x in ("", "column_"))
            return {
                (row, half): (
                    total.integer_to_float(32) * column_steps.vector(self.column + half)
                ).fma(steps[self.rows[row]].broadcast(), addends[row, half])
                for (row, half), total in sums.items()
            }

        head = self._reduce_features(Value.fma_int16_pairs, count=n_head)
        norms = program.array("column_norms") + self.column
        exponents = add_products("head", head, {at: norms.vector(at[1]) * -1.0 for at in head})
        tail = self._reduce_features(
            Value.fma_int8_quads, n_head, self.depth - n_head, self._load_line(self.depth)
        )
        tail = {at: total.sum_int16_pairs() for at, total in tail.items()}
        return add_products("tail", tail, exponents)

    def _sum_differences(self) -> Vectors:
        return self._reduce_features(lambda a, b, total: (a - b).fma(a - b, total))

    def _compute_recomputed(self, loop_spec: LoopSpec) -> Vectors:
        """Recompute only the pairs that cancel, so that no row depends on the other rows."""
        program, dots, last = (
            self.program,
            self._compute_dots(loop_spec),
            self._load_negative_norms(loop_spec),
        )
        squares, is_accurate, bits = {}, {}, self._get_bits(loop_spec)
        for (row, half), dot in dots.items():
            norms = program.array("norms", bits)[self.rows[row]].broadcast() - last[half]
            squares[row, half] = Variable(dot.fma(-2.0, norms))
            is_accurate[row, half] = squares[row, half].value > norms * _CANCELLATION[program.bits]
        with program.unless_all(reduce(Value.__and__, is_accurate.values())):
            for at, summed in self._sum_differences().items():
                squares[at].value = squares[at].value.where(is_accurate[at], summed.widen(bits))
        return {at: square.value for at, square in squares.items()}

    def _compute_quantized(self) -> Vectors:
        """Compute squared distances from exact integer sums, in float64, so nothing cancels."""
        steps, norms, column_steps, column_norms = (
            self.program.array(name, 64)
            for name in ("steps", "norms", "column_steps", "column_norms")
        )
        squares = {}
        self.starts, self.panel = [each.as_pairs() for each in self.starts], self.panel.as_pairs()
        for (row, half), total in self._reduce_features(Value.fma_int16_pairs).items():
            a, b = self.rows[row], self.column + half
            dot = total.integer_to_float(64) * column_steps.vector(b)
            both = norms[a].broadcast() + column_norms.vector(b)
            square = dot.fma((steps[a] * -2.0).broadcast(), both)
            squares[row, half] = square.to_float32().maximum(0.0)
        return squares


class _Strip:
    def __init__(self, program: Program, top: Value, left: Value, height: int) -> None:
        self.program, self.top, self.left = program, top, left
        chunk = program.integer("chunk")
        self.width = (program.integer("n_columns") - left).minimum(chunk)
        # Past the last row, repeat it.
        self.rows = [(top + row).minimum(program.integer("n_rows") - 1) for row in range(height)]
        scratch = program.array("scratch")
        self.lines = [scratch + program.integer("scratch_stride") * row for row in range(height)]

    def compute_exponents(self, loop_spec: LoopSpec) -> None:
        """Fill the strip with log k, less the rows' offsets."""
        program, bits = self.program, self.program.bits
        with program.use_float_bits(32 if loop_spec.is_mixed else bits):
            if loop_spec.sums is Summation.ON_AMX:
                with program.when(self.top % amx.BAND < 1):
                    amx.multiply_band(bits, self.top, self.left, self.width, len(self.rows) == 1)
            with program.loop(self.width, 2 * program.lanes) as column:
                exponents = Tile(program, self.rows, self.left + column).compute_exponents(
                    loop_spec
                )
                for (row, half), exponent in exponents.items():
                    self.lines[row][column + half] = exponent

    def exponentiate(self, log_scales: list[Value], capped: bool = False) -> None:
        """Replace each line by exp(line − shift)."""
        for line, shift in zip(self.lines, log_scales, strict=True):
            # Two vectors at a time hide the latency of exp's long chain.
            with self.program.loop(self.width, 2 * self.program.lanes) as column:
                exponent = line.vector(column, 2) - shift.broadcast(2)
                line[column] = (exponent.minimum(0.0) if capped else exponent).exp()

    def compute_kernel(self, loop_spec: LoopSpec) -> None:
        self.compute_exponents(loop_spec)
        offsets = self.program.array("offsets")
        self.exponentiate([offsets[row] * -1.0 for row in self.rows], capped=True)

    def update_log_scales(self) -> tuple[list[Value], list[Value]]:
        """Return each row's largest exponent so far, and the factor for its earlier sums."""
        log_scales = self.program.array("log_scales")
        before = self.load_rows(log_scales)
        maxima = [Variable(shift.broadcast()) for shift in before]
        with self.program.loop(self.width, self.program.lanes) as column:
            for line, maximum_value in zip(self.lines, maxima, strict=True):
                maximum_value.value = maximum_value.value.maximum(line.vector(column))
        after = [maximum_value.value.reduce(Value.maximum) for maximum_value in maxima]
        for row, shift in enumerate(after):
            log_scales[self.top + row] = shift
        changes = [old - new for old, new in zip(before, after, strict=True)]
        return after, [change.broadcast().exp().first().to_float64() for change in changes]

    def get_values(self, value_index: Value) -> Pointer:
        """Return the line of value `value_index`, from the strip's first column on."""
        return (
            self.program.array("values") + value_index * self.program.integer("stride") + self.left
        )

    def sweep(
        self, dotted: list[Value], weighted: list[tuple[Value, list[Value]]]
    ) -> list[list[Value]]:
        """Pass over the strip once, for up to two products in all.

        Returns strip·values for each value index in `dotted`. For each value index and row weights
        in `weighted`, adds stripᵀ·weights to that line of `partial_sums`.
        """
        program = self.program
        weights = [[weight.broadcast() for weight in each] for _, each in weighted]
        sums = [self._get_partial_sums(value_index) for value_index, _ in weighted]

        def make_accumulators() -> list[list[Variable]]:
            return [[Variable(program.zeros()) for _ in self.rows] for _ in dotted]

        def sweep_vector(column: Value, totals: list[list[Variable]]) -> None:
            values = [self.get_values(value_index).vector(column) for value_index in dotted]
            # The rows are summed first, so that the long sum is rounded once for each strip.
            terms: list[Value] = []
            for row, line in enumerate(self.lines):
                entry = line.vector(column).widen(program.bits)
                for value, total in zip(values, totals, strict=True):
                    total[row].value = entry.fma(value, total[row].value)
                terms = [
                    entry.fma(weight[row], terms[i]) if row else entry * weight[row]
                    for i, weight in enumerate(weights)
                ]
            for line, term in zip(sums, terms, strict=True):
                line[column] = line.vector(column) + term

        totals, step = make_accumulators(), _PARTIAL_SUM_VECTORS * program.lanes
        first_index = dotted[0] if dotted else weighted[0][0]
        with program.loop(self.width, step) as start:
            parts = make_accumulators()
            with program.loop((self.width - start).minimum(step), 2 * program.lanes) as offset:
                sweep_vector(start + offset, parts)
                sweep_vector(start + offset + program.lanes, parts)
                self.prefetch(first_index, start + offset, max(len(dotted), len(weighted)))
            for total, part in zip(chain(*totals), chain(*parts), strict=True):
                total.value += part.value
        return [[each.value.reduce(Value.__add__) for each in total] for total in totals]

    def _get_partial_sums(self, value_index: Value) -> Pointer:
        program = self.program
        return program.array("partial_sums") + value_index * program.integer("partial_stride")

    def flush_partial_sums(self) -> None:
        """Move `partial_sums` into `column_sums`, if this strip ends a part or the rows."""
        program, end = self.program, self.top + len(self.rows)
        ends_part = end % (_PARTIAL_SUM_STRIPS * HEIGHT) < 1
        with (
            program.when(ends_part | (end + 1 > program.integer("n_rows"))),
            program.loop(program.integer("n_values")) as value_index,
            program.loop(self.width, program.lanes) as column,
        ):
            line = program.array("column_sums") + value_index * program.integer("stride")
            parts = self._get_partial_sums(value_index)
            line[self.left + column] = line.vector(self.left + column) + parts.vector(column)
            parts[column] = program.zeros()

    def prefetch(self, value_index: Value, column: Value, count: int) -> None:
        """Prefetch the next strip, while sweeping `count` values from `value_index` on."""

    def multiply_symmetric(self) -> None:
        """Add strip·values to `sums`, and stripᵀ·row_values to `column_sums`."""
        program = self.program
        with program.loop(program.integer("n_values")) as value_index:
            weights = self.load_rows(
                program.array("row_values") + value_index * program.integer("stride")
            )
            self.accumulate(
                value_index, self.sweep([value_index], [(value_index, weights)])[0], None
            )
        self.flush_partial_sums()

    def accumulate(
        self, value_index: Value, totals: list[Value], factors: list[Value] | None
    ) -> None:
        """Set sums = sums·factors + totals."""
        for row, total in enumerate(totals):
            start = (self.top + row) * self.program.integer("n_values")
            cell = self.program.array("sums", 64) + start + value_index
            cell[0] = (cell[0] * factors[row] if factors else cell[0]) + total.to_float64()

    def accumulate_panel(self, first: Value, factors: list[Value]) -> None:
        """Set sums = sums·factors + strip·values, for the panel of values from `first` on."""
        program, halves = self.program, (0, self.program.lanes)
        panel = program.array("values") + first * program.integer("stride")
        totals = [[Variable(program.zeros()) for _ in halves] for _ in self.rows]
        with program.loop(self.width) as column:
            values = [panel.vector((self.left + column) * (2 * program.lanes) + h) for h in halves]
            for line, pair in zip(self.lines, totals, strict=True):
                for each, total in zip(values, pair, strict=True):
                    total.value = line[column].broadcast().fma(each, total.value)
        for row, (pair, factor) in enumerate(zip(totals, factors, strict=True)):
            cells = (
                program.array("sums", 64) + (self.top + row) * program.integer("n_values") + first
            )
            for half, total in zip(halves, pair, strict=True):
                cells[half] = cells.vector(half).fma(factor.broadcast(), total.value.to_float64())

    def load_rows(self, array: Pointer) -> list[Value]:
        return [array[self.top + row] for row in range(len(self.rows))]

    def store(self) -> None:
        for line, row in zip(self.lines, self.rows, strict=True):
            target = self.program.array("out") + row * self.program.integer("n_columns") + self.left
            target.copy_from(line, self.width)


class _StoredStrip(_Strip):
    """Rows of a stored `tile`, whose first column is `left`. They are read in place."""

    def __init__(self, program: Program, tile: Pointer, top: Value, left: Value) -> None:
        self.program, self.top, self.left = program, top, left
        self.width = program.integer("n_columns")
        self.rows = [(top + row).minimum(program.integer("n_rows") - 1) for row in range(HEIGHT)]
        self.lines = [tile + row * self.width for row in self.rows]
        self._next_strip = tile + (top + HEIGHT) * self.width

    def prefetch(self, value_index: Value, column: Value, count: int) -> None:
        # The requests are spread over all the sweeps, so that memory and arithmetic overlap.
        position = (value_index * self.width + column * count) * self.program.integer(
            "prefetch_rate"
        )
        (self._next_strip + position // PREFETCH_RATE_UNIT).prefetch()


class _PartStrip(_StoredStrip):
    """A strip of the stored tile `index`, whose values are the array `index` of `parts`."""

    def __init__(self, program: Program, index: Value, top: Value) -> None:
        left = index * program.integer("n_columns")
        super().__init__(program, program.array_at("tiles", index), top, left)
        self._part = program.array_at("parts", index)

    def get_values(self, value_index: Value) -> Pointer:
        return self._part + value_index * self.width

    def multiply_part(self, indices: list[Value], is_transposed: bool) -> None:
        """Add strip·partᵀ to `sums`, or part·strip to `partial_sums`, for the `indices`."""
        if is_transposed:
            for value_index, totals in zip(indices, self.sweep(indices, []), strict=True):
                self.accumulate(value_index, totals, None)
        else:
            self.sweep(
                [],
                [
                    (value_index, self.load_rows(self.get_values(value_index)))
                    for value_index in indices
                ],
            )


def _iterate_strips(program: Program, height: int = HEIGHT) -> Iterator[_Strip]:
    # Columns outermost, so that a chunk of panels stays in the L2 cache for all the rows.
    with (
        program.loop(program.integer("n_columns"), program.integer("chunk")) as left,
        program.loop(program.integer("n_rows"), height) as top,
    ):
        yield _Strip(program, top, left, height)


@cache
def compile_block(bits: int, loop_spec: LoopSpec) -> CompiledLoop:
    """Compile out = k(rows, panels)."""
    program = Program(bits)
    for strip in _iterate_strips(program):
        strip.compute_kernel(loop_spec)
        strip.store()
    return program.compile()


@cache
def compile_scaled_product(
    bits: int, loop_spec: LoopSpec, height: int, in_panels: bool
) -> CompiledLoop:
    """Compile sums·exp(log_scales + offsets) = k(rows, panels)·values, optionally `in_panels`."""
    program = Program(bits)
    for strip in _iterate_strips(program, height):
        strip.compute_exponents(loop_spec)
        log_scales, factors = strip.update_log_scales()
        strip.exponentiate(log_scales)
        with program.loop(program.integer("n_values"), 2 * program.lanes if in_panels else 1) as i:
            if in_panels:
                strip.accumulate_panel(i, factors)
            else:
                strip.accumulate(i, strip.sweep([i], [])[0], factors)
    return program.compile()


@cache
def compile_symmetric_product(bits: int, loop_spec: LoopSpec) -> CompiledLoop:
    """Compile the products of a kernel block and of its transpose, each by its values."""
    program = Program(bits)
    for strip in _iterate_strips(program):
        strip.compute_kernel(loop_spec)
        strip.multiply_symmetric()
    return program.compile()


@cache
def compile_stored_product(bits: int, tile_bits: int) -> CompiledLoop:
    """Compile both products for a row of stored tiles, whose width is whole vectors."""
    program = Program(bits)
    with program.loop(program.integer("n_tiles")) as index:
        with program.use_float_bits(tile_bits):
            tile, left = program.array_at("tiles", index), index * program.integer("n_columns")
        with program.loop(program.integer("n_rows"), HEIGHT) as top:
            _StoredStrip(program, tile, top, left).multiply_symmetric()
    return program.compile()


@cache
def compile_part_product(bits: int, is_transposed: bool) -> CompiledLoop:
    """Compile column_sums = each part·tile side by side, or sums += Σ tile·partᵀ."""
    program = Program(bits)
    with (
        program.loop(program.integer("n_tiles")) as index,
        program.loop(program.integer("n_rows"), HEIGHT) as top,
    ):
        strip, n_values = _PartStrip(program, index, top), program.integer("n_values")
        with program.loop(n_values - 1, 2) as value_index:  # Two at a time halve the loads.
            strip.multiply_part([value_index, value_index + 1], is_transposed)
        with program.loop(n_values % 2):
            strip.multiply_part([n_values - 1], is_transposed)
        if not is_transposed:
            strip.flush_partial_sums()
    return program.compile()


@cache
def compile_normal_product(bits: int, loop_spec: LoopSpec) -> CompiledLoop:
    """Compile column_sums += kᵀ·diag(row_values)·k·values. A strip must hold all the columns."""
    program = Program(bits)
    for strip in _iterate_strips(program):
        strip.compute_kernel(loop_spec)
        with program.loop(program.integer("n_values")) as value_index:
            pairs = zip(
                strip.sweep([value_index], [])[0],
                strip.load_rows(program.array("row_values")),
                strict=True,
            )
            strip.sweep([], [(value_index, [total * weight for total, weight in pairs])])
        strip.flush_partial_sums()
    return program.compile()
