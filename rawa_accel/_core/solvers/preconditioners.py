"""The builders of the preconditioners of conjugate gradients.

`AdaptiveBuilder` selects the one that makes a solve cheapest. A pivoted Cholesky factor of K grows
a block at a time, and reveals the spectrum as it does. After each block, the preconditioners are
compared at every higher rank, and with every amount of deflation. The iteration counts are
empirical fits, so a poor estimate costs time and never accuracy.

`Float32CholeskyBuilder` preconditions a float64 system by a float32 factor, even at a tiny λ.
"""

import itertools
import logging
import math
from enum import Enum
from functools import partial
from typing import NamedTuple

import numpy as np

from rawa_accel._core.operator import KernelOperator, make_tiles
from rawa_accel._core.solvers import deflation, woodbury
from rawa_accel._core.solvers.base import Preconditioner, RidgeSystem
from rawa_accel._core.solvers.conjugate_gradient import apply_in_sequence
from rawa_accel._core.solvers.cost_model import CostModel
from rawa_accel._core.solvers.direct import Cholesky, factorize_cholesky
from rawa_accel._core.solvers.pivoted_cholesky import PivotedCholesky
from rawa_accel._utils.arrays import Array, HostArray, LinearMap
from rawa_accel._utils.progress import track_progress

logger = logging.getLogger(__name__)

_TYPICAL_ITERATIONS = 10
# Iterations for each factor of e by which the error must fall, at a condition number of 1.
_ITERATIONS_PER_E_FOLD = 0.8
# Adding this fraction of the remainder's diagonal to the ridge saves iterations at a small λ.
_DIAGONAL_FRACTION = 0.15
# Iterations may be many more than estimated, so they must beat a direct solver by this factor.
_COST_MARGIN = 0.85

_LEADING_COLUMNS = 96
# Subtracting the square of this from every entry keeps the factor free of slow subnormal numbers.
_SUBNORMAL_GUARD = 1e-7


class PreconditionerKind(Enum):
    DIAGONAL = "low-rank plus diagonal"
    """Best for a spectrum that decays quickly."""
    VECCHIA = "low-rank plus Vecchia"
    """Best for a narrow kernel on few features."""


class PreconditionerPlan(NamedTuple):
    """The cheapest way to finish a solve from the current rank."""

    kind: PreconditionerKind
    cost: float
    needs_more_columns: bool
    deflated_rank: int = 0

    @property
    def uses_factor(self) -> bool:
        """Whether F is kept. Beside deflation and a Vecchia factor, it saves less than it costs."""
        return not (self.deflated_rank and self.kind is PreconditionerKind.VECCHIA)


class AdaptiveBuilder:
    """Builds the cheapest preconditioner for `costs`, in the dtype of K."""

    solver_name = "cg"

    def __init__(self, costs: CostModel) -> None:
        self._costs = costs
        self._block_size = costs.profile.min_pivot_block if costs.size < 24_000 else 256

    def estimate_solve_cost(self) -> float:
        rank = np.array(2.0 * self._block_size)
        iteration = self._costs.estimate_iteration() + woodbury.estimate_application(
            self._costs, rank
        )
        return float(
            self._estimate_setup(0, rank, PreconditionerKind.DIAGONAL)
            + _TYPICAL_ITERATIONS * iteration
        )

    def get_required_bytes(self) -> float:
        factor_bytes = 3.0 * self._block_size * self._costs.size * self._costs.itemsize
        return factor_bytes + 80.0 * self._costs.class_count**2  # Block CG's square matrices.

    def build(self, system: RidgeSystem, max_cost: float) -> Preconditioner | None:
        kernel = system.operator
        if (band_tiles := system.backend.profile.band_tiles) > 1:
            tile = band_tiles * kernel.tile
            kernel = KernelOperator(system.backend, kernel.nodes, kernel.dtype, tile=tile)
        factor = PivotedCholesky(kernel, 1 / system.ridge, np.random.default_rng(0))
        plan = self._grow_factor(system, factor, _COST_MARGIN * max_cost)
        if plan.cost > _COST_MARGIN * max_cost:
            return None
        rank = len(factor.pivots) if plan.uses_factor else 0
        logger.debug(
            "At rank %d, with %d rows deflated, the preconditioner is %s.",
            rank,
            plan.deflated_rank,
            plan.kind.value,
        )
        inverse = _build_inverse(system, factor, plan)
        if inverse is None:
            return None
        cost = self._estimate_application(plan.kind, np.array(rank))
        if plan.deflated_rank and (
            deflated := deflation.build_deflation(system, plan.deflated_rank, inverse)
        ):
            cost += deflation.estimate_application(self._costs, np.array(plan.deflated_rank))
            return Preconditioner(deflated.find_directions, float(cost))
        find_directions = apply_in_sequence(system.backend, inverse, system.multiply)
        return Preconditioner(find_directions, float(cost))

    def _grow_factor(
        self, system: RidgeSystem, factor: PivotedCholesky, max_cost: float
    ) -> PreconditionerPlan:
        """Add blocks of columns to `factor` while each saves more in iterations than it costs."""
        plan = PreconditionerPlan(PreconditionerKind.DIAGONAL, 0.0, needs_more_columns=True)
        condition_numbers: list[float] = []
        for _ in track_progress(itertools.count(), "Preconditioning", system.config.verbose):
            residual, rank = factor.residual, len(factor.pivots)
            if rank + self._block_size > self._costs.max_rank:
                break
            if not factor.grow(self._block_size):  # F explains all of K.
                return PreconditionerPlan(PreconditionerKind.DIAGONAL, 0.0, False)
            # The trace that each new column removed estimates the remainder's top eigenvalue.
            removed = _divide_by_ridge(system, factor, residual - factor.residual)
            condition_numbers.append(1 + float(removed.sum()) / max(1, len(factor.pivots) - rank))
            if len(condition_numbers) > 1:
                plan = self.plan_preconditioner(system, factor, condition_numbers)
                if plan.cost > max_cost or not plan.needs_more_columns:
                    break
        return plan

    def plan_preconditioner(
        self, system: RidgeSystem, factor: PivotedCholesky, condition_numbers: list[float]
    ) -> PreconditionerPlan:
        """Return the cheapest plan, given the `condition_numbers` after each block of `factor`."""
        costs, rank = self._costs, len(factor.pivots)
        ranks = np.arange(rank, max(rank, costs.max_rank) + 1, self._block_size, dtype=float)
        trace = float(_divide_by_ridge(system, factor, factor.residual).sum())
        conditions = _extrapolate_conditions(condition_numbers, trace / rank, len(ranks))
        plans = []
        for kind in PreconditionerKind:
            column_counts = ranks
            if kind is PreconditionerKind.VECCHIA:
                column_counts = woodbury.get_vecchia_column_count(ranks)
                if costs.n_features == 0 or column_counts[0] > costs.max_rank:
                    continue
            setup = self._estimate_setup(rank, ranks, kind)
            iteration = costs.estimate_iteration() + self._estimate_application(kind, ranks)
            totals = setup + self._estimate_iterations(system, kind, conditions) * iteration
            totals[1:][column_counts[1:] > costs.max_rank] = np.inf
            plans.append(PreconditionerPlan(kind, float(totals.min()), bool(totals.argmin() > 0)))
            if len(deflated := deflation.list_ranks(system, costs, column_counts[0])):
                plans.append(self._plan_deflation(system, factor, kind, conditions[0], deflated))
        logger.debug(
            "At rank %d, the condition number is about %.3g and the costs are %s.",
            rank,
            conditions[0],
            ", ".join(f"{plan.cost:.1e}" for plan in plans),
        )
        return min(plans, key=lambda plan: plan.cost)

    def _plan_deflation(
        self,
        system: RidgeSystem,
        factor: PivotedCholesky,
        kind: PreconditionerKind,
        condition: float,
        deflated_ranks: HostArray,
    ) -> PreconditionerPlan:
        """Return the cheapest plan that deflates one of `deflated_ranks`, without growing F."""
        costs, rank = self._costs, len(factor.pivots)
        plan = PreconditionerPlan(kind, 0.0, False, int(deflated_ranks[0]))
        conditions = deflation.estimate_conditions(system, factor.residual, rank, deflated_ranks)
        if plan.uses_factor:  # F acts on the Schur complement too.
            conditions = 1 / (1 / conditions + 1 / condition)
        kept_rank = rank if plan.uses_factor else 0
        iteration = costs.estimate_iteration() + deflation.estimate_application(
            costs, deflated_ranks
        )
        iteration += self._estimate_application(kind, np.array(kept_rank))
        totals = self._estimate_iterations(system, kind, conditions) * iteration
        totals += self._estimate_setup(kept_rank, np.array(float(kept_rank)), kind)
        totals += deflation.estimate_construction(costs, deflated_ranks)
        best = totals.argmin()
        return plan._replace(cost=float(totals[best]), deflated_rank=int(deflated_ranks[best]))

    def _estimate_iterations(
        self, system: RidgeSystem, kind: PreconditionerKind, conditions: HostArray
    ) -> HostArray:
        """Return the iteration count for each of the remainder's condition numbers `conditions`."""
        is_vecchia = kind is PreconditionerKind.VECCHIA
        exponent = woodbury.get_vecchia_condition_exponent(self._costs) if is_vecchia else 0.5
        return _ITERATIONS_PER_E_FOLD * math.log(1 / system.tolerance) * conditions**exponent

    def _estimate_application(self, kind: PreconditionerKind, ranks: HostArray) -> HostArray:
        """Return the cost of applying the preconditioner `kind`, for each of the `ranks` of F."""
        cost = woodbury.estimate_application(self._costs, ranks)
        if kind is PreconditionerKind.VECCHIA:
            return cost + woodbury.estimate_vecchia_application(self._costs)
        return cost

    def _estimate_setup(
        self, rank: int, final_ranks: HostArray, kind: PreconditionerKind
    ) -> HostArray:
        """Return the cost of growing F from `rank` to each of `final_ranks`, and of inverting."""
        costs, profile = self._costs, self._costs.profile
        products = costs.estimate_arithmetic(costs.size) * (final_ranks**2 - rank**2)
        column = costs.estimate_kernel(costs.size) + 6 * costs.estimate_reading(costs.size)
        band_count = costs.size / costs.tile_size / profile.band_tiles
        call_count = band_count * (final_ranks**2 - rank**2) / self._block_size**2 / 2
        growth = products + column * (final_ranks - rank) + call_count * profile.call
        if kind is PreconditionerKind.VECCHIA:
            growth = growth + woodbury.estimate_vecchia_construction(costs, final_ranks)
        return growth + woodbury.estimate_construction(costs, final_ranks)


def _build_inverse(
    system: RidgeSystem, factor: PivotedCholesky, plan: PreconditionerPlan
) -> LinearMap | None:
    """Consume `factor`, and return the approximate inverse of `system`, or None if that fails."""
    kernel = factor.operator
    bands = factor.take_bands() if plan.uses_factor else []
    whitening: woodbury.VecchiaFactor | woodbury.DiagonalFactor | None = None
    if plan.kind is PreconditionerKind.VECCHIA:
        whitening = woodbury.build_vecchia_factor(kernel, bands, system.ridge)
    if whitening is None:
        diagonal = system.ridge + _DIAGONAL_FRACTION * factor.residual
        whitening = woodbury.DiagonalFactor(kernel, diagonal)
    return woodbury.invert_by_woodbury(kernel, bands, whitening)


def _divide_by_ridge(system: RidgeSystem, factor: PivotedCholesky, values: HostArray) -> HostArray:
    return values / (system.ridge + 0.02 * factor.residual)


def _extrapolate_conditions(
    condition_numbers: list[float], trace_per_column: float, count: int
) -> HostArray:
    """Return the condition number now and after each further block, as a power of the rank.

    `trace_per_column` is the remainder's trace, in the unit of the ridge, over the current rank.
    """
    block_count = len(condition_numbers)
    earlier = (block_count + 1) // 2
    reduction = min(1.0, condition_numbers[-1] / condition_numbers[earlier - 1])
    # Block i measures the spectrum at the middle of its columns.
    exponent = math.log(reduction) / math.log((block_count - 0.5) / (earlier - 0.5))
    # The first block overstates the decay. Eigenvalues that fall as rank⁻¹⁻ᵖ leave a trace of
    # rank / p times the current one, so a large trace rules out a fast decay.
    exponent = max(exponent, -1 - 1.5 * condition_numbers[-1] / max(trace_per_column, 1e-9))
    growth = 1 + np.arange(count) / (block_count - 0.5)
    return np.maximum(1, condition_numbers[-1] * growth**exponent)


class Float32CholeskyBuilder:
    """Builds the factor for the float64 `costs` and the `ridge` λ/w (n,)."""

    solver_name = "cholesky"

    def __init__(self, costs: CostModel, ridge: HostArray) -> None:
        self._costs = costs
        self._float32_costs = costs.with_dtype(costs.backend.xp.float32)
        self._median_ridge = float(np.median(ridge))
        self._rounding_norm = costs.backend.get_roundoff(costs.n_features) * math.sqrt(costs.size)
        self._application_cost = self._float32_costs.estimate_application(costs.size**2)

    def estimate_solve_cost(self) -> float:
        costs = self._costs
        kernel = 0.0 if costs.stores_kernel else costs.estimate_kernel(costs.size**2 / 2)
        deflation = costs.estimate_arithmetic(_LEADING_COLUMNS * costs.size**2)
        factor = (
            self._float32_costs.estimate_storing() + self._float32_costs.estimate_factorization()
        )
        iteration_count = 3 + 4 * math.sqrt(self._rounding_norm / self._median_ridge)
        iteration = costs.estimate_iteration() + self._application_cost
        return kernel + deflation + factor + iteration_count * iteration

    def get_required_bytes(self) -> float:
        stored_bytes = self._costs.kernel_bytes if self._costs.stores_kernel else 0.0
        return stored_bytes + self._float32_costs.kernel_bytes

    def build(self, system: RidgeSystem, max_cost: float) -> Preconditioner | None:
        factor = factorize_in_float32(system.operator, system.ridge, self._rounding_norm)
        if factor is None:
            return None
        find_directions = apply_in_sequence(system.backend, factor.solve, system.multiply)
        return Preconditioner(find_directions, self._application_cost)


def factorize_in_float32(
    operator: KernelOperator, ridge: HostArray, rounding_norm: float
) -> Cholesky | None:
    """Return a float32 factor of about K + diag(ridge), or None if the factorization fails.

    The leading columns of a kernel's factor hold most of its norm, so they are eliminated in the
    dtype of `operator`, and only their Schur complement is rounded. `rounding_norm` is the norm of
    that rounding relative to the complement's diagonal. The ridge is raised to outweigh it.
    """
    backend, xp = operator.backend, operator.backend.xp
    leading = _compute_leading_columns(operator, ridge)
    if leading is None:
        return None
    width = leading[0].shape[1]
    operands = [
        xp.concat([band, xp.full_like(band[:, :1], _SUBNORMAL_GUARD)], axis=1) for band in leading
    ]

    def compute_complement(i: int, j: int) -> Array:
        tile = backend.subtract_product(operator.copy_tile(i, j), operands[i], operands[j])
        return backend.asarray(tile, xp.float32)

    tiles = make_tiles(backend, len(leading), compute_complement, operator.verbose)
    explained = np.concatenate([backend.to_numpy(xp.vecdot(band, band)) for band in leading])
    diagonal = np.maximum(1 - explained, 0)
    ridge = np.maximum(ridge, rounding_norm * np.sqrt(diagonal * diagonal.mean()))
    ridge[:width] += 1  # The complement is 0 in these columns, so they factorize as the identity's.
    if factorize_cholesky(backend, tiles, backend.asarray(ridge), operator.verbose) is None:
        return None
    for row, band in zip(tiles, leading, strict=True):
        parts = [xp.astype(band + _SUBNORMAL_GUARD**2, xp.float32), row[0][:, width:]]
        row[0] = backend.asarray(xp.concat(parts, axis=1))
    return Cholesky(backend, tiles)


def _compute_leading_columns(operator: KernelOperator, ridge: HostArray) -> list[Array] | None:
    """Return the first columns of the Cholesky factor of K + diag(ridge), by bands of rows."""
    backend, xp = operator.backend, operator.backend.xp
    first_tile = operator.copy_tile(0, 0)
    width = min(_LEADING_COLUMNS, first_tile.shape[0] // 2)
    copy = partial(xp.asarray, copy=True)
    corner = backend.factor_tile(
        copy(first_tile[:width, :width]), backend.asarray(ridge[:width], operator.dtype)
    )
    if corner is None:
        return None

    def compute_band(i: int) -> Array:
        return backend.divide_tile(copy(operator.copy_tile(i, 0)[:, :width]), corner)

    bands = list(backend.map(compute_band, range(len(operator.bands))))
    bands[0] = xp.concat([xp.tril(corner), bands[0][width:, :]])
    return bands
