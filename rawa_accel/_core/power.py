"""Powers of the lazy transition matrix, as whole matrices. A fit only propagates labels.

L = αI + (1 − α)·D⁻¹K. For a symmetric K it is similar to αI + M, with the symmetric
M = (1 − α)·D^-½·K·D^-½, so only the lower triangle of each product is computed.

A large M is also split as U·Λ·Uᵀ + R, where U approximates its leading eigenvectors. Unless the
kernel is narrow, ‖R‖ is small. (αI + R)ᵗ is then a polynomial of low degree in R, whose higher
terms need only float32, and (αI + M)ᵗ differs from it by a matrix of low rank.
"""

import logging
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import bdtrc

from rawa_accel._backends.base import Backend
from rawa_accel._core.operator import make_tiles, measure_asymmetry
from rawa_accel._utils.arrays import Array, HostArray, Tiles, make_slices

logger = logging.getLogger(__name__)

# With fewer tiles or rows, half of a product saves less than its assembly costs.
_MIN_TILE_COUNT, _MIN_SYMMETRIC_SIZE = 3, 400
_SYMMETRY_RTOL = 1e-12
_MIN_DEFLATED_SIZE = 2000
_DEFLATION_RANK = 128
# Deflation costs as much as one symmetric product, times this many rows over the size.
_DEFLATION_COST_ROWS = 3500
# A kernel is too narrow to deflate if R would keep a larger eigenvalue of D⁻¹K than this.
_MAX_REMAINING_EIGENVALUE = 0.012
_MAX_KRYLOV_BLOCKS, _MAX_DEGREE, _LANCZOS_STEPS = 8, 12, 10
# Limits on estimated errors in an entry of Lᵗ, whose documented tolerance is 1e-12.
_TRUNCATION_TOLERANCE, _ROUNDING_TOLERANCE = 2e-13, 5e-13
# Added to float32 operands, so that no product of two entries is subnormal, which is slow.
_FLOAT32_OFFSET = 1e-16


def compute_transition_power(
    backend: Backend, kernel: Array, degrees: HostArray, laziness: float, steps: int
) -> Array:
    """Return (αI + (1 − α)·D⁻¹K)ᵗ in float64, on the backend's device.

    Parameters
    ----------
    kernel : array of shape (n, n)
        K, on the host or on the device. It is not modified.
    degrees : ndarray of shape (n,)
        The positive row sums of K.
    laziness : float
        α, in [0, 1).
    steps : int
        t, at least 1.
    """
    size = len(kernel)
    min_size = max(_MIN_SYMMETRIC_SIZE, _MIN_TILE_COUNT * backend.get_tile_size(size))
    if steps == 1 or size < min_size or not _is_symmetric(kernel):
        moves = backend.asarray(kernel) * backend.asarray((1 - laziness) / degrees[:, None])
        return _raise_to_power(backend.add_to_diagonal(moves, laziness), steps, operator.matmul)
    with backend.solver_context():
        problem = _SymmetricPower(backend, backend.asarray(kernel), degrees, laziness, steps)
        power = _compute_by_deflation(problem)
        is_approximate = power is not None
        if power is None:
            power = _compute_by_squaring(problem)
        roots = backend.asarray(np.sqrt(degrees))
        divisors = _compute_row_divisors(problem, power, roots) if is_approximate else roots
    power *= roots
    power /= divisors[:, None]
    return power


def _is_symmetric(matrix: Array) -> bool:
    return measure_asymmetry(matrix, lambda a, b: abs(a - b) - _SYMMETRY_RTOL * abs(a)) <= 0


def _raise_to_power[Value](
    base: Value, exponent: int, multiply: Callable[[Value, Value], Value]
) -> Value:
    power = base
    for bit in f"{exponent:b}"[1:]:
        power = multiply(power, power)
        if bit == "1":
            power = multiply(power, base)
    return power


def _multiply_commuting(backend: Backend, a: Array, b: Array) -> Tiles:
    """Return the lower triangle of a·b, for symmetric matrices that commute."""
    spans = make_slices(a.shape[0], backend.get_tile_size(a.shape[0]))
    return make_tiles(backend, len(spans), lambda i, j: a[spans[i], :] @ b[spans[j], :].T)


@dataclass(frozen=True)
class _SymmetricPower:
    """The problem (αI + M)ᵗ, with the parameters of `compute_transition_power`."""

    backend: Backend
    kernel: Array
    degrees: HostArray
    laziness: float
    steps: int

    @cached_property
    def spans(self) -> list[slice]:
        return make_slices(len(self.degrees), self.backend.get_tile_size(len(self.degrees)))

    @cached_property
    def scales(self) -> Array:
        """The vector s with M = diag(s)·K·diag(s)."""
        return self.backend.asarray(np.sqrt(1 - self.laziness) / np.sqrt(self.degrees))

    @property
    def error_gains(self) -> HostArray:
        """For each row, the most by which the change from αI + M to L magnifies an error."""
        return np.sqrt(self.degrees.max() / self.degrees)

    @property
    def series_budget(self) -> float:
        """The cost of repeated squaring less that of deflation, in float64 products."""
        squaring_cost = self.steps.bit_length() + self.steps.bit_count() - 2
        return squaring_cost - _DEFLATION_COST_ROWS / len(self.degrees)

    def map_tiles(self, function: Callable[[int, int], Array]) -> Tiles:
        return make_tiles(self.backend, len(self.spans), function)

    def build_tile(self, i: int, j: int) -> Array:
        """Return a new tile of M."""
        rows, columns = self.spans[i], self.spans[j]
        tile = self.kernel[rows, columns] * self.scales[rows, None]
        tile *= self.scales[columns]
        return tile

    def multiply_by_bands(self, matrix: Array, vectors: Array) -> Array:
        """Return matrix·vectors, for a `matrix` of n rows, in the precision of `vectors`."""
        bands = self.backend.map(lambda span: matrix[span, :] @ vectors, self.spans)
        return self.backend.xp.concat(list(bands))


def _compute_by_squaring(problem: _SymmetricPower) -> Array:
    backend = problem.backend

    def multiply(a: Array, b: Array) -> Array:
        return backend.assemble_matrix(_multiply_commuting(backend, a, b))

    base = backend.assemble_matrix(problem.map_tiles(problem.build_tile))
    return _raise_to_power(backend.add_to_diagonal(base, problem.laziness), problem.steps, multiply)


class _Deflation(NamedTuple):
    """M = U·diag(values)·Uᵀ + R."""

    vectors: Array
    """U, of shape (n, rank), with orthonormal columns."""
    values: Array
    residuals: Array
    """R·U."""
    remainder: Tiles
    """The lower triangle of R."""
    rounded: Tiles
    """The same in float32."""
    squared_norms: Array
    """The diagonal of R², of shape (n,)."""


class _Series(NamedTuple):
    """A polynomial in R that approximates (αI + R)ᵗ."""

    coefficients: list[float]
    """From the constant term up to an even degree."""
    norm: float
    """‖R‖."""
    has_float32_square: bool
    """Whether R² may be computed in float32, as all higher powers are."""


def _compute_by_deflation(problem: _SymmetricPower) -> Array | None:
    """Return (αI + M)ᵗ, or None if repeated squaring is faster at the same tolerance."""
    backend, spans = problem.backend, problem.spans
    if len(problem.degrees) < _MIN_DEFLATED_SIZE or problem.series_budget < 1:
        return None
    deflation = _deflate(problem)
    if deflation is None or (series := _select_series(problem, deflation)) is None:
        return None
    remainder = backend.assemble_matrix(
        deflation.rounded if series.has_float32_square else deflation.remainder
    )
    if (blocks := _build_krylov_blocks(problem, deflation, remainder, series.norm)) is None:
        return None
    logger.debug("Deflated with %d Krylov blocks and %s.", len(blocks), series)
    square = _multiply_commuting(backend, remainder, remainder)
    del remainder
    get_series_tile = _evaluate_series(problem, deflation, series.coefficients, square)
    left, right = _compute_low_rank_correction(problem, blocks, deflation.values)

    def build_tile(i: int, j: int) -> Array:
        tile = backend.subtract_product(get_series_tile(i, j), left[spans[i]], right[spans[j]])
        return backend.xp.maximum(tile, 0.0)  # An error can take a tiny probability below 0.

    return backend.assemble_matrix(problem.map_tiles(build_tile))


def _compute_row_divisors(problem: _SymmetricPower, power: Array, roots: Array) -> Array:
    """Return the row sums of power·D^½, which are the `roots` of the degrees up to their errors.

    A row of an isolated node keeps its root: its sum's error would all go into one entry.
    """
    backend, xp = problem.backend, problem.backend.xp
    sums = problem.multiply_by_bands(power, roots)
    peaks = xp.concat(list(backend.map(lambda span: xp.max(power[span], axis=1), problem.spans)))
    return xp.where(xp.abs(sums / roots - 1) * peaks <= _TRUNCATION_TOLERANCE, sums, roots)


def _deflate(problem: _SymmetricPower) -> _Deflation | None:
    """Split M by subspace iteration. Return None if K is narrow or has a negative entry."""
    backend, xp, spans = problem.backend, problem.backend.xp, problem.spans
    if (start := _select_start_vectors(problem)) is None:
        return None
    if min(backend.map(lambda span: float(xp.min(problem.kernel[span, :])), spans)) < 0:
        return None
    if (eigenpairs := _estimate_eigenpairs(problem, start)) is None:
        return None
    values, vectors, products = eigenpairs
    scaled = vectors * values
    tiles = problem.map_tiles(
        lambda i, j: backend.subtract_product(
            problem.build_tile(i, j), scaled[spans[i]], vectors[spans[j]]
        )
    )

    def round_tile(i: int, j: int) -> Array:
        tile = xp.astype(tiles[i][j], xp.float32)
        tile += _FLOAT32_OFFSET
        return tile

    def sum_squares(i: int) -> Array:
        mirrored = (xp.sum(row[i] * row[i], axis=0) for row in tiles[i + 1 :])
        return sum(xp.vecdot(tile, tile) for tile in tiles[i]) + sum(mirrored)

    squared_norms = xp.concat(list(backend.map(sum_squares, range(len(spans)))))
    rounded = problem.map_tiles(round_tile)
    return _Deflation(vectors, values, products - scaled, tiles, rounded, squared_norms)


def _select_start_vectors(problem: _SymmetricPower) -> Array | None:
    """Return M's columns for the most isolated nodes and for random ones; None if K is narrow."""
    backend, xp = problem.backend, problem.backend.xp
    self_loops = backend.to_numpy(xp.linalg.diagonal(problem.kernel)) / problem.degrees
    isolated, others = np.split(np.argsort(-self_loops), [_DEFLATION_RANK // 2])
    if self_loops[others[0]] > _MAX_REMAINING_EIGENVALUE:
        return None
    sampled = np.random.default_rng(0).choice(others, _DEFLATION_RANK // 2, replace=False)
    indices = backend.asarray(np.concatenate([isolated, sampled]))
    return xp.take(problem.kernel, indices, axis=0).T * problem.scales[:, None]


def _estimate_eigenpairs(
    problem: _SymmetricPower, start: Array
) -> tuple[Array, Array, Array] | None:
    """Return Ritz values of M, their vectors U and M·U, or None if even the least is large."""
    backend, xp, scales = problem.backend, problem.backend.xp, problem.scales[:, None]

    def multiply(vectors: Array) -> Array:
        return scales * problem.multiply_by_bands(problem.kernel, scales * vectors)

    basis = xp.linalg.qr(multiply(start))[0]
    products = multiply(basis)
    values, rotation = xp.linalg.eigh(backend.multiply_transposed(basis, products))
    if float(xp.min(xp.abs(values))) > _MAX_REMAINING_EIGENVALUE * (1 - problem.laziness):
        return None
    return values, basis @ rotation, products @ rotation


def _estimate_spectrum(backend: Backend, tiles: Tiles, size: int) -> tuple[float, float]:
    """Return an interval around the eigenvalues of float32 `tiles`, by block Lanczos iteration."""
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(size, 2)))[0]
    products = np.empty((size, 0))
    for _ in range(_LANCZOS_STEPS):
        block = backend.asarray(basis[:, -2:], backend.xp.float32)
        products = np.c_[products, backend.to_numpy(backend.multiply_symmetric(tiles, block))]
        basis = np.c_[basis, np.linalg.qr(np.c_[basis, products[:, -2:]])[0][:, -2:]]
    values = np.linalg.eigvalsh(basis[:, :-2].T @ products)
    margin = 0.03 * (values[-1] - values[0]) + 1e-7
    return values[0] - margin, values[-1] + margin


def _select_series(problem: _SymmetricPower, deflation: _Deflation) -> _Series | None:
    """Return the cheapest series within the tolerances, or None if squaring is cheaper."""
    backend, size = problem.backend, len(problem.degrees)
    low, high = _estimate_spectrum(backend, deflation.rounded, size)
    if (coefficients := _fit_polynomial(problem, low, high)) is None:
        return None
    norm, row_norms = max(-low, high), np.sqrt(backend.to_numpy(deflation.squared_norms))
    # An entry of Rᵏ sums terms of up to ‖Rᵢ‖·‖Rⱼ‖·‖R‖^(k − 2) in all.
    entry = row_norms.max() * (row_norms * problem.error_gains).max()
    terms = np.abs(coefficients[2:]) * norm ** np.arange(len(coefficients) - 2)
    errors = backend.get_roundoff(size) * entry * terms
    has_float32_square = errors.sum() <= _ROUNDING_TOLERANCE
    float32_cost = 1 / backend.profile.float64
    cost = (float32_cost if has_float32_square else 1) + float32_cost * (len(terms) // 2)
    if errors[1:].sum() > _ROUNDING_TOLERANCE or cost >= problem.series_budget:
        return None
    return _Series(coefficients.tolist(), float(norm), bool(has_float32_square))


def _fit_polynomial(problem: _SymmetricPower, low: float, high: float) -> HostArray | None:
    """Return coefficients of the least even degree that match (α + x)ᵗ on [low, high], if any."""
    interpolant = Chebyshev.interpolate(
        lambda x: (problem.laziness + x) ** problem.steps, _MAX_DEGREE + 4, [low, high]
    )
    for count in range(3, _MAX_DEGREE + 2, 2):
        if np.abs(interpolant.coef[count:]).sum() <= _TRUNCATION_TOLERANCE:
            coefficients = interpolant.truncate(count).convert(kind=Polynomial).coef
            return np.pad(coefficients, (0, count - len(coefficients)))
    return None


def _evaluate_series(
    problem: _SymmetricPower, deflation: _Deflation, coefficients: list[float], square: Tiles
) -> Callable[[int, int], Array]:
    """Return a function that builds a float64 tile of Σ coefficients[k]·Rᵏ, given R²."""
    backend, xp = problem.backend, problem.backend.xp
    higher = _sum_higher_terms(problem, coefficients[3:], deflation.rounded, square)

    def build_tile(i: int, j: int) -> Array:
        tile = xp.astype(square[i][j], xp.float64, copy=True)
        if i == j:  # The diagonal is the largest part of R², and so has the largest rounding error.
            exact = deflation.squared_norms[problem.spans[i]]
            tile = backend.add_to_diagonal(tile, exact - xp.linalg.diagonal(tile))
        tile *= coefficients[2]
        tile += coefficients[1] * deflation.remainder[i][j]
        if higher:
            tile += higher[i][j]
        return backend.add_to_diagonal(tile, coefficients[0]) if i == j else tile

    return build_tile


def _sum_higher_terms(
    problem: _SymmetricPower, coefficients: list[float], remainder: Tiles, square: Tiles
) -> Tiles:
    """Return Σ coefficients[k]·R^(k + 3) in float32, by Horner's rule in R²; empty if no terms."""
    backend, xp = problem.backend, problem.backend.xp
    total: Tiles = []
    if not coefficients:
        return total
    rounded = problem.map_tiles(lambda i, j: xp.astype(square[i][j], xp.float32, copy=False))
    whole_square = backend.assemble_matrix(rounded)

    def add_terms(odd: float, even: float, total: Tiles, i: int, j: int) -> Array:
        tile = odd * remainder[i][j]
        tile += even * rounded[i][j]
        tile += total[i][j] if total else _FLOAT32_OFFSET
        return tile

    for index in reversed(range(0, len(coefficients), 2)):
        terms = partial(add_terms, coefficients[index], coefficients[index + 1], total)
        factor = backend.assemble_matrix(problem.map_tiles(terms))
        total = _multiply_commuting(backend, whole_square, factor)
    return total


def _build_krylov_blocks(
    problem: _SymmetricPower, deflation: _Deflation, remainder: Array, norm: float
) -> list[Array] | None:
    """Return U, R·U, R²·U, … up to the last that matters, or None if they decay too slowly.

    `remainder` is the whole of R, and `norm` is ‖R‖. In the low-rank correction, the coefficient
    of Rᵏ·U·Λ / (1 − α)^(k + 1) is at most the probability that a walk moves over k times.
    """
    backend, xp, mobility = problem.backend, problem.backend.xp, 1 - problem.laziness
    blocks = [deflation.vectors, deflation.residuals]
    while (count := len(blocks)) <= _MAX_KRYLOV_BLOCKS:
        last = blocks[-1] * deflation.values
        entry = (np.sqrt(backend.to_numpy(xp.vecdot(last, last))) * problem.error_gains).max()
        probability = bdtrc(min(count, problem.steps), problem.steps, mobility)
        if probability * entry * norm <= _TRUNCATION_TOLERANCE * mobility ** (count + 1):
            return blocks
        block = problem.multiply_by_bands(remainder, xp.astype(blocks[-1], remainder.dtype))
        blocks.append(xp.astype(block, xp.float64))
    return None


def _compute_low_rank_correction(
    problem: _SymmetricPower, blocks: list[Array], values: Array
) -> tuple[Array, Array]:
    """Return A and W, of shape (n, rank·len(blocks)), with A·Wᵀ = (αI + R)ᵗ − (αI + M)ᵗ.

    That difference is −Σ (αI + M)ᵏ·U·Λ·Uᵀ·(αI + R)^(t − 1 − k). In the basis W of the Krylov
    `blocks`, R shifts the blocks by one, and the sum is a corner of a block-triangular power.
    """
    backend, xp = problem.backend, problem.backend.xp
    basis, rank = xp.concat(blocks, axis=1), blocks[0].shape[1]
    size, diagonal = basis.shape[1], backend.to_numpy(values)
    by_remainder = problem.laziness * np.eye(size) + np.eye(size, k=-rank)
    by_matrix = by_remainder.copy()
    moments = backend.to_numpy(backend.multiply_transposed(blocks[0], basis))
    by_matrix[:rank] += diagonal[:, None] * moments
    corner = np.diag(np.pad(-diagonal, (0, size - rank)))

    def multiply(a: list[HostArray], b: list[HostArray]) -> list[HostArray]:
        pairs = (a[0], b[0]), (a[0], b[1]), (a[1], b[2]), (a[2], b[2])
        first, left, right, last = backend.map(lambda pair: pair[0] @ pair[1], pairs)
        return [first, left + right, last]

    power = _raise_to_power([by_matrix, corner, by_remainder.T], problem.steps, multiply)
    return problem.multiply_by_bands(basis, backend.asarray(power[1])), basis
