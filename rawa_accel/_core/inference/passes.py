"""Labels in several passes: approximate scores decide most rows, and near-ties are scored again."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from rawa_accel._backends.base import MatmulPrecision
from rawa_accel._core.inference.batches import AMBIGUOUS
from rawa_accel._core.inference.model import DeviceModel, KernelScorer, Scores
from rawa_accel._core.inference.precision import PrecisionMode
from rawa_accel._core.inference.surrogates import (
    InterpolatedModel,
    ProjectedModel,
    sample_centres,
    score_centres,
)
from rawa_accel._core.kernel import center_and_scale, compute_squared_norms
from rawa_accel._utils.arrays import Array, HostArray
from rawa_accel._utils.threads import LockPerProcess

logger = logging.getLogger(__name__)

# A class must lead by this many times the worst error on the validation queries. Rounding is so
# small that a wide margin costs nothing. A surrogate is validated on the centres with the largest
# coefficients, where it errs most, and in the difference of any two scores.
_ROUNDING_SAFETY_FACTOR, _PROJECTION_SAFETY_FACTOR, _INTERPOLATION_SAFETY_FACTOR = 5.0, 1.1, 1.5
# The worst of so few errors can be small by chance, so their root mean square sets a minimum.
_RMS_SAFETY_FACTOR = 4.0
_N_SAMPLED_QUERIES, _N_LARGEST_QUERIES, _N_ORDINARY_QUERIES = 128, 16, 96
# Building each pass takes about as long as the pass then saves on this many rows.
_MIN_INTERPOLATED_ROWS, _MIN_PROJECTED_ROWS, _MIN_ROUNDED_ROWS = 4000, 3000, 3000
_MIN_INTERPOLATED_CENTRES = 15_000
# A pass that leaves this fraction of ordinary rows ambiguous costs about what it saves.
_MAX_AMBIGUOUS_FRACTION = 0.4

type Approximation = Callable[[Array], tuple[Scores, Array]]
"""Maps float32 points to approximate scores, and to the unit of each row's error in them."""


@dataclass(frozen=True)
class ApproximatePass:
    """A row function that decides the labels with a clear lead. It never waits for the device.

    Its result has two columns: the best class index or `AMBIGUOUS`, and the log scale.
    """

    scorer: KernelScorer
    logit_mask: Array
    approximate: Approximation
    margin: float
    """The lead that decides a label, in the units that `approximate` returns."""
    max_norm: float
    """The margin was validated within this norm. A row beyond it is ambiguous."""
    ambiguous_fraction: float = 0.0
    """The fraction of ordinary rows that it is expected to leave ambiguous."""

    def __call__(self, rows: Array) -> Array:
        scorer, backend = self.scorer, self.scorer.backend
        with np.errstate(all="ignore"):
            points, is_near = backend.compile(_scale_within_norm)(
                rows, scorer.mean, scorer.kernel.scale, self.max_norm, xp=backend.xp
            )
            scores, units = self.approximate(points)
            return backend.compile(_select_clear_classes)(
                *scores, units, is_near, self.logit_mask, self.margin, xp=backend.xp
            )


type _Builder = Callable[[KernelScorer, Array], ApproximatePass | None]


class PassCache:
    """The approximate passes of a model on one device. Each is built when it first pays."""

    def __init__(self, device_model: DeviceModel) -> None:
        self._device_model, self._lock = device_model, LockPerProcess()
        self._passes: dict[_Builder, ApproximatePass | None] = {}
        self._n_rows = 0

    def select_passes(
        self, n_rows: int, total_rows: int, needs_log_scales: bool
    ) -> list[ApproximatePass]:
        """Return the passes for `n_rows` rows of a job of `total_rows`, the coarsest first."""
        scorer, backend = self._device_model.scorer, self._device_model.backend
        if not isinstance(scorer, KernelScorer) or scorer.validation_queries is None:
            return []
        # A device with memory of its own scores rows faster than the host builds a surrogate.
        builders: dict[_Builder, int] = {_build_rounded_pass: 0}
        if backend.profile.shares_memory:
            builders = {
                _build_interpolated_pass: _MIN_INTERPOLATED_ROWS,
                _build_projected_pass: _MIN_PROJECTED_ROWS,
                _build_rounded_pass: _MIN_ROUNDED_ROWS,
            }
        if needs_log_scales:
            builders.pop(_build_interpolated_pass, None)
        with self._lock():
            self._n_rows += n_rows
            passes, n_remaining = [], float(max(self._n_rows, total_rows))
            for build, min_rows in builders.items():
                if build not in self._passes and n_remaining >= min_rows:
                    with backend.solver_context(), np.errstate(all="ignore"):
                        self._passes[build] = build(scorer, self._device_model.logit_mask)
                if each := self._passes.get(build):
                    passes.append(each)
                    n_remaining *= each.ambiguous_fraction
            return passes


def _build_rounded_pass(scorer: KernelScorer, logit_mask: Array) -> ApproximatePass | None:
    """Build the pass on points that are rounded to 16 bits, or return None if it would not pay."""
    backend, queries = scorer.backend, scorer.validation_queries
    if not backend.supports_precision(MatmulPrecision.COARSE, scorer.centres.shape[1]):
        return None
    assert queries is not None
    exact = scorer.score_validation_queries()
    spec = scorer.regions[0].mode.spec._replace(dots=MatmulPrecision.COARSE)
    rounded, shards = scorer.validate_mode(PrecisionMode(backend.xp.float32, spec), queries)
    units = _get_rounding_units(queries, exact.scores, xp=np)
    is_near = compute_squared_norms(queries) <= scorer.limits.usual**2
    worst = np.max((rounded.compute_scaled_errors(exact) / units)[is_near])
    margin = _ROUNDING_SAFETY_FACTOR * float(worst)
    approximate = partial(_score_rounded, scorer, shards)
    result = ApproximatePass(scorer, logit_mask, approximate, margin, scorer.limits.usual)
    return _keep_if_worthwhile(result, exact.scores[is_near], units[is_near], "16-bit")


def _score_rounded(scorer: KernelScorer, shards: list[Any], points: Array) -> tuple[Scores, Array]:
    scores, backend = scorer.multiply_shards(points, shards), scorer.backend
    return scores, backend.compile(_get_rounding_units)(points, scores[0], xp=backend.xp)


def _get_rounding_units(points: Array, scores: Array, *, xp: Any) -> Array:
    """Return what a row's rounding grows with: its largest scaled score, and its norm."""
    return xp.maximum(xp.max(scores, axis=1), 1.0) * (1 + xp.sqrt(xp.vecdot(points, points)))


def _build_projected_pass(scorer: KernelScorer, logit_mask: Array) -> ApproximatePass | None:
    """Build the pass on principal directions, or return None if it would not pay."""
    if (model := ProjectedModel.build(scorer)) is None:
        return None
    # The Nyström features do not extrapolate, so the pass serves only the bulk of the data.
    return _validate_surrogate(model, logit_mask, _PROJECTION_SAFETY_FACTOR, scorer.limits.narrow)


def _build_interpolated_pass(scorer: KernelScorer, logit_mask: Array) -> ApproximatePass | None:
    """Build the pass on a few landmarks, or return None if it would not pay."""
    if len(scorer.centres) < _MIN_INTERPOLATED_CENTRES:
        return None
    if (model := InterpolatedModel.build(scorer)) is None:
        return None
    max_norm = min(scorer.limits.usual, scorer.regions[0].max_norm)
    return _validate_surrogate(model, logit_mask, _INTERPOLATION_SAFETY_FACTOR, max_norm)


def _validate_surrogate(
    model: ProjectedModel | InterpolatedModel,
    logit_mask: Array,
    safety_factor: float,
    max_norm: float,
) -> ApproximatePass | None:
    """Return the pass of `model`, with a margin from its errors on centres within `max_norm`."""
    scorer, backend = model.scorer, model.scorer.backend

    def approximate_centres(indices: HostArray) -> list[HostArray]:
        scores, units = model.score_points(scorer.scale_centres(indices, backend.xp.float32))
        return [backend.to_numpy(each) for each in (*scores, units)]

    largest = np.argsort(compute_squared_norms(scorer.values))[-_N_LARGEST_QUERIES:]
    hard = np.r_[largest, sample_centres(scorer, _N_SAMPLED_QUERIES, seed=1)]
    hard = hard[
        compute_squared_norms(scorer.kernel.center_and_scale(scorer.centres[hard])) <= max_norm**2
    ]
    if len(hard) < _N_SAMPLED_QUERIES // 2:
        return None
    ordinary = np.linspace(0, len(scorer.centres) - 1, _N_ORDINARY_QUERIES).astype(int)
    (scores, log_scales, units), usual = backend.map(approximate_centres, [hard, ordinary])
    exact = score_centres(scorer, hard)
    errors = scores - exact.scores * np.exp(exact.log_scales - log_scales)[:, None]
    ratios = np.ptp(errors, axis=1) / units
    margin = float(
        max(safety_factor * ratios.max(), _RMS_SAFETY_FACTOR * np.mean(ratios**2) ** 0.5)
    )
    result = ApproximatePass(scorer, logit_mask, model.score_points, margin, max_norm)
    return _keep_if_worthwhile(result, usual[0], usual[2], type(model).__name__)


def _keep_if_worthwhile(
    candidate: ApproximatePass, scores: HostArray, units: HostArray, name: str
) -> ApproximatePass | None:
    """Return `candidate` if it decides enough of the rows with these `scores` and `units`."""
    second, first = np.sort(scores, axis=1)[:, -2:].T
    fraction = 1 - float(np.mean(first - second > candidate.margin * units))
    logger.debug("The %s pass leaves %.0f%% of ordinary rows ambiguous.", name, 100 * fraction)
    if fraction >= _MAX_AMBIGUOUS_FRACTION:
        return None
    return replace(candidate, ambiguous_fraction=fraction)


def _scale_within_norm(
    rows: Array, mean: Array, scale: float, max_norm: float, *, xp: Any
) -> tuple[Array, Array]:
    """Return float32 points, and whether each is within `max_norm`. The others become 0."""
    points = xp.astype(center_and_scale(rows, mean, scale, xp=xp), xp.float32)
    is_near = xp.vecdot(points, points) <= max_norm * max_norm  # NaN counts as far.
    return xp.where(is_near[:, None], points, 0.0), is_near


def _select_clear_classes(
    scores: Array,
    log_scales: Array,
    units: Array,
    is_near: Array,
    logit_mask: Array,
    margin: float,
    *,
    xp: Any,
) -> Array:
    """Return the result of an `ApproximatePass`. A row whose unit is NaN is ambiguous."""
    scores = scores + logit_mask
    thresholds = xp.max(scores, axis=1) - margin * units
    is_clear = is_near & (xp.count_nonzero(scores >= thresholds[:, None], axis=1) == 1)
    best = xp.where(is_clear, xp.argmax(scores, axis=1), AMBIGUOUS)
    return xp.stack([xp.astype(best, xp.float64), log_scales], axis=1)
