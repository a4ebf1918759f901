"""A fitted model, F(x) = k(x, centres)·coefficients, and its evaluation on a backend."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from rawa_accel._backends.base import Backend, KernelSpec
from rawa_accel._core.inference.precision import (
    N_SAMPLED_CENTRES,
    PREDICTION_TOLERANCE,
    NormLimits,
    PrecisionMode,
    PrecisionRegion,
    ScaledScores,
    list_float32_modes,
    make_validation_queries,
    sample_error_terms,
)
from rawa_accel._core.kernel import (
    LARGEST_RADIUS,
    Kernel,
    center_and_scale,
    check_max_norm,
    compute_squared_norms,
)
from rawa_accel._utils.arrays import Array, HostArray, all_true, make_slices, require_finite
from rawa_accel._utils.threads import LockPerProcess

logger = logging.getLogger(__name__)

# Beyond this many radii, rounding a distance would swamp the differences between distances.
_MAX_ROOT_RADII = 1e9
# Tiny coefficients times tiny kernel values would be subnormal, and slow.
_NEGLIGIBLE_COEFFICIENT = 1e-18
# A model is packed in shards, each of this many of a backend's blocks, which threads can share.
_BLOCKS_PER_SHARD = 16
_PRECOMPUTED_BATCH_ELEMENTS = 2**21
_MIN_SAMPLED_FACTOR, _MIN_SAMPLED_FEATURES = 4, 64
# Plain NumPy scores a smaller model sooner than a backend prepares its float64 code.
_MAX_HOST_REFERENCE_ELEMENTS = 2**16

type Scores = tuple[Array, Array]
"""`(scores, log_scales)` on a device, where F = scores·exp(log_scales)."""


@dataclass(frozen=True)
class Model:
    """A fitted model, in NumPy arrays. With a precomputed K it has no `kernel` or `centres`."""

    kernel: Kernel | None
    centres: HostArray | None
    coefficients: HostArray
    solver: str
    float32: bool = False
    """Whether prediction may use float32, on a device where that passes validation."""
    absent: tuple[int, ...] = ()
    """The indices of the classes that had no weight in the fit. They are never predicted."""

    @property
    def n_features(self) -> int:
        """The width of a query: for a precomputed kernel, the number of training rows."""
        return len(self.coefficients) if self.centres is None else self.centres.shape[1]


class DeviceModel:
    """A model's copy on a backend's device. Threads may share one."""

    scorer: "KernelScorer | PrecomputedScorer"

    def __init__(self, backend: Backend, model: Model) -> None:
        self.backend, self.model = backend, model
        with backend.device_context(), np.errstate(all="ignore"):
            is_absent = np.isin(np.arange(model.coefficients.shape[1]), model.absent)
            self.logit_mask = backend.asarray(np.where(is_absent, -np.inf, 0.0))
            if model.kernel is None or model.centres is None:
                self.scorer = PrecomputedScorer(backend, model.coefficients)
            else:
                self.scorer = KernelScorer(
                    backend, model.kernel, model.centres, model.coefficients, model.float32
                )

    def get_batch_size(self, n_queries: int) -> int:
        """Return how many of `n_queries` rows to score at a time."""
        n_centres, n_classes = self.model.coefficients.shape
        if self.model.centres is None:
            return max(1, _PRECOMPUTED_BATCH_ELEMENTS // n_centres)
        return self.backend.get_batch_size(n_queries, n_centres, self.model.n_features, n_classes)

    def make_row_function(
        self, finish: Callable[..., Array], *arguments: Any
    ) -> Callable[[Array], Array]:
        """Return rows ↦ finish(scores, log_scales, *arguments), for `Backend.stream` or `apply`."""
        compiled, xp = self.backend.compile(finish), self.backend.xp

        def compute(rows: Array) -> Array:
            with np.errstate(all="ignore"):
                return compiled(*self.scorer.score_rows(rows), *arguments, xp=xp)

        return compute

    def compute_scores(self, rows: HostArray) -> HostArray:
        """Return F(rows), of shape (n_rows, n_classes), on the host."""
        batches = (rows[span] for span in make_slices(len(rows), self.get_batch_size(len(rows))))
        results = self.backend.stream(self.make_row_function(apply_log_scales), batches)
        return np.concatenate([each.copy() for each in results])


class PrecomputedScorer:
    """Scores rows that already are kernel values."""

    def __init__(self, backend: Backend, coefficients: HostArray) -> None:
        self._backend, self._coefficients = backend, backend.asarray(coefficients)

    def score_rows(self, rows: Array) -> Scores:
        """Return the scores of `rows` (n_rows, n_training_rows), with log scales of 0."""
        xp = self._backend.xp
        _require_finite_on_device(self._backend, rows)
        scores = xp.astype(rows, xp.float64, copy=False) @ self._coefficients
        return scores, xp.zeros_like(scores[:, 0])


class KernelScorer:
    """Scores rows of features, each in the fastest mode that is valid at its norm.

    A row's mode depends on that row alone, so its result does not depend on its batch.
    """

    def __init__(
        self,
        backend: Backend,
        kernel: Kernel,
        centres: HostArray,
        coefficients: HostArray,
        allows_float32: bool,
    ) -> None:
        self.backend, self.kernel, self.centres = backend, kernel, centres
        self.mean, self._lock = backend.asarray(kernel.mean), LockPerProcess()
        sizes = np.abs(coefficients)
        self.values = coefficients * (sizes > _NEGLIGIBLE_COEFFICIENT * sizes.max())
        shard_size = _BLOCKS_PER_SHARD * backend.profile.block_elements // centres.shape[1]
        self.spans = make_slices(len(centres), max(1, shard_size))
        self._shards: dict[PrecisionMode, list[Any]] = {}
        self._far_model: Any = None

        norms = self._measure_centres()
        self._max_norm = check_max_norm(float(norms.max()))
        self.limits = NormLimits.from_norms(norms)
        self._float64_mode = PrecisionMode(backend.xp.float64, kernel.get_spec(self._max_norm))
        self.regions = [PrecisionRegion(self._float64_mode, self.limits.whole)]
        """From the origin outwards. A row is scored in the first that holds it, or else as far."""
        self.validation_queries: HostArray | None = None
        """The points at which rounding should be worst, if float32 modes were tried."""
        self._validation_scores: ScaledScores | None = None
        if allows_float32:
            self._select_float32_region(norms)

    def _measure_centres(self) -> HostArray:
        """Return the norms of the centres as points."""
        backend, xp = self.backend, self.backend.xp

        def measure_block(dtype: Any, span: slice) -> HostArray:
            points = self.scale_centres(span, dtype)
            return backend.to_numpy(backend.compile(_compute_squared_norms)(points, xp=xp))

        spans = self.spans
        if backend.profile.shares_memory:  # Blocks that stay in the cache.
            block_size = backend.profile.block_elements // self.centres.shape[1]
            spans = make_slices(len(self.centres), max(1, block_size))
        for dtype in (xp.float32, xp.float64)[self.centres.dtype != np.float32 :]:
            squares = np.concatenate(list(backend.map(partial(measure_block, dtype), spans)))
            if np.isfinite(squares).all():
                break
        return np.sqrt(squares, dtype=np.float64)

    def scale_centres(self, index: slice | HostArray, dtype: Any) -> Array:
        """Return the centres at `index` as points of type `dtype`, on the device."""
        backend, xp = self.backend, self.backend.xp
        rows, scale = backend.asarray(self.centres[index]), self.kernel.scale
        if rows.dtype == dtype == xp.float32:
            return backend.compile(_scale_float32_rows)(rows, self.mean, scale, xp=xp)
        return backend.compile(_scale_rows)(rows, self.mean, scale, xp=xp, dtype=dtype)

    def _select_float32_region(self, norms: HostArray) -> None:
        """Put the first float32 mode that passes validation in front of float64."""
        root, n_features = self._float64_mode.spec.root, self.centres.shape[1]
        if not (modes := list_float32_modes(self.backend, n_features, root, self.limits)):
            return
        queries = make_validation_queries(
            self.kernel, self.centres, self.values, norms, self.limits
        )
        self.validation_queries = queries
        limits = self.limits.select_affordable(self.backend.profile.float64)
        if self._should_sample_centres():
            errors = self._estimate_errors(modes[0], queries, norms)
            wide_limits = [limit for limit in limits if limit >= self.limits.usual]
            if self._accept_mode(modes[0], queries, errors, wide_limits):
                pack_shard = partial(self._pack_shard, modes[0])
                self._shards[modes[0]] = list(self.backend.map(pack_shard, self.spans))
                return
        exact = self._validation_scores = self._compute_reference_scores(queries)
        for mode in modes:
            scores, shards = self.validate_mode(mode, queries)
            if self._accept_mode(mode, queries, scores.compute_errors(exact), limits):
                self._shards[mode] = shards
                return

    def _compute_reference_scores(self, queries: HostArray) -> ScaledScores:
        """Return the float64 scores of the points `queries`."""
        if self.centres.size + self.values.size > _MAX_HOST_REFERENCE_ELEMENTS:
            return self.validate_mode(self._float64_mode, queries, keep_shards=False)[0]
        host, points = Backend(np), self.kernel.center_and_scale(self.centres)
        packed = host.pack_model(points, self.values, self._float64_mode.spec)
        return ScaledScores(*host.multiply_kernel(queries, packed))

    def _should_sample_centres(self) -> bool:
        """Return whether validation on all centres would take much longer than on a sample."""
        is_large = len(self.centres) >= _MIN_SAMPLED_FACTOR * N_SAMPLED_CENTRES
        is_wide = self.centres.shape[1] >= _MIN_SAMPLED_FEATURES
        return is_large and is_wide and self.backend.profile.shares_memory

    def _estimate_errors(
        self, mode: PrecisionMode, queries: HostArray, norms: HostArray
    ) -> HostArray:
        """Return each query's error in `mode`, from a weighted sample of the centres.

        The terms of a sample cancel less than those of the whole model, so this overestimates.
        """
        backend, (indices, weights) = self.backend, sample_error_terms(self.values, norms)
        values = self.values[indices] * weights[:, None]

        def score_sample(mode: PrecisionMode) -> ScaledScores:
            shard = self._pack_shard(mode, indices, values)
            scores = backend.multiply_kernel(backend.asarray(queries, mode.dtype), shard)
            return ScaledScores(*map(backend.to_numpy, scores))

        scores, exact = backend.map(score_sample, [mode, self._float64_mode])
        return scores.compute_scaled_errors(exact)

    def _accept_mode(
        self, mode: PrecisionMode, queries: HostArray, errors: HostArray, limits: list[float]
    ) -> bool:
        """Use `mode` within the first of `limits` where its `errors` meet the tolerance, if any."""
        for limit in limits:
            worst = errors[compute_squared_norms(queries) <= limit**2].max()
            logger.debug("Within %.3g widths, scores err by %.1e with %s.", limit, worst, mode)
            if worst <= PREDICTION_TOLERANCE:
                outer = [] if limit == self.limits.whole else self.regions
                self.regions = [PrecisionRegion(mode, limit), *outer]
                return True
        return False

    def score_validation_queries(self) -> ScaledScores:
        """Return scores of `validation_queries` that are accurate within `limits.usual`."""
        if self._validation_scores is not None:
            return self._validation_scores
        backend, mode = self.backend, self.regions[0].mode
        points = backend.asarray(self.validation_queries, mode.dtype)
        parts = backend.map(partial(backend.multiply_kernel, points), self._shards[mode])
        return ScaledScores(*map(backend.to_numpy, self._add_parts(parts)))

    def validate_mode(
        self, mode: PrecisionMode, queries: HostArray, keep_shards: bool = True
    ) -> tuple[ScaledScores, list[Any]]:
        """Pack the model in `mode`. Return its scores for `queries`, and its shards if kept."""
        backend, points = self.backend, self.backend.asarray(queries, mode.dtype)

        def try_shard(span: slice) -> tuple[Scores, Any]:
            shard = self._pack_shard(mode, span)
            return backend.multiply_kernel(points, shard), shard if keep_shards else None

        parts, shards = zip(*backend.map(try_shard, self.spans), strict=True)
        return ScaledScores(*map(backend.to_numpy, self._add_parts(parts))), list(shards)

    def _pack_shard(
        self, mode: PrecisionMode, index: slice | HostArray, values: HostArray | None = None
    ) -> Any:
        """Pack the centres at `index`, with `values` or else with their own coefficients."""
        values = self.values[index] if values is None else values
        on_device = self.backend.asarray(values, None if mode.is_mixed else mode.dtype)
        return self.backend.pack_model(self.scale_centres(index, mode.dtype), on_device, mode.spec)

    def multiply_shards(self, points: Array, shards: list[Any]) -> Scores:
        """Return the scores of `points` under a model that is packed in `shards`."""
        return self._add_parts(self.backend.multiply_kernel(points, shard) for shard in shards)

    def _add_parts(self, parts: Iterable[Scores]) -> Scores:
        return reduce(partial(self.backend.compile(_add_scores), xp=self.backend.xp), parts)

    def score_rows(self, rows: Array) -> Scores:
        """Return the scores of `rows` (n_rows, n_features), which are on the device."""
        return self._score_by_region(rows, self.regions)

    def _score_by_region(self, rows: Array, regions: list[PrecisionRegion]) -> Scores:
        if not regions:
            return self._score_far_rows(rows)
        backend, xp, (mode, max_norm) = self.backend, self.backend.xp, regions[0]
        points, is_near, n_near = backend.compile(_scale_near_rows)(
            rows, self.mean, self.kernel.scale, max_norm, xp=xp, dtype=mode.dtype
        )
        n_far = rows.shape[0] - int(n_near)  # The one wait for the device in this region.
        if n_far == 0:
            return self._score_points(points, mode)
        if n_far == rows.shape[0]:
            return self._score_by_region(rows, regions[1:])
        slots = xp.arange(backend.get_padded_size(n_far), device=backend.device)
        points, far_rows, far_indices = backend.compile(_split_far_rows)(
            rows, points, is_near, slots, xp=xp
        )
        far, near = self._score_by_region(far_rows, regions[1:]), self._score_points(points, mode)
        return backend.compile(_merge_far_rows)(near, far, is_near, far_indices, xp=xp)

    def _score_points(self, points: Array, mode: PrecisionMode) -> Scores:
        with self._lock():
            if mode not in self._shards:
                self._shards[mode] = [self._pack_shard(mode, span) for span in self.spans]
        return self.multiply_shards(points, self._shards[mode])

    def _score_far_rows(self, rows: Array) -> Scores:
        backend, xp, root = self.backend, self.backend.xp, self._float64_mode.spec.root
        _require_finite_on_device(backend, rows)
        limit = _MAX_ROOT_RADII * max(1.0, self._max_norm) if root else 1e20 * LARGEST_RADIUS
        points = backend.compile(_scale_far_rows)(rows, self.mean, self.kernel.scale, limit, xp=xp)
        with self._lock():
            if self._far_model is None:
                # One shard: beside a far row's ‖q‖², the log scales of two could not be compared.
                mode = PrecisionMode(xp.float64, KernelSpec(root, direct=root))
                self._far_model = self._pack_shard(mode, slice(None))
        return backend.multiply_kernel(points, self._far_model)


def apply_log_scales(scores: Array, log_scales: Array, *, xp: Any) -> Array:
    """Return F = scores·exp(log_scales)."""
    return scores * xp.exp(log_scales)[:, None]


def _require_finite_on_device(backend: Backend, rows: Array) -> None:
    if not bool(all_true(backend.xp, backend.xp.isfinite(rows))):
        require_finite(backend.to_numpy(rows))


def _add_scores(first: Scores, second: Scores, *, xp: Any) -> Scores:
    log_scales = xp.maximum(first[1], second[1])
    rebased = [apply_log_scales(scores, own - log_scales, xp=xp) for scores, own in (first, second)]
    return rebased[0] + rebased[1], log_scales


def _compute_squared_norms(points: Array, *, xp: Any) -> Array:
    return xp.vecdot(points, points)


def _scale_rows(rows: Array, mean: Array, scale: float, *, xp: Any, dtype: Any) -> Array:
    return xp.astype(center_and_scale(rows, mean, scale, xp=xp), dtype, copy=False)


def _scale_float32_rows(rows: Array, mean: Array, scale: float, *, xp: Any) -> Array:
    """Return `_scale_rows` without a float64 copy, by subtracting `mean` in two float32 parts."""
    high = xp.astype(mean, xp.float32)
    points = rows - high
    points -= xp.astype(mean - xp.astype(high, xp.float64), xp.float32)
    points *= scale
    return points


def _scale_near_rows(
    rows: Array, mean: Array, scale: float, max_norm: float, *, xp: Any, dtype: Any
) -> tuple[Array, Array, Array]:
    """Return the rows as points, whether each is within `max_norm`, and how many are."""
    points = _scale_rows(rows, mean, scale, xp=xp, dtype=dtype)
    is_near = _compute_squared_norms(points, xp=xp) <= max_norm * max_norm  # NaN counts as far.
    return points, is_near, xp.count_nonzero(is_near)


def _scale_far_rows(rows: Array, mean: Array, scale: float, limit: float, *, xp: Any) -> Array:
    """Return the rows as points. One beyond `limit` moves in along its ray, and keeps its label."""
    halves = xp.astype(rows, xp.float64) / 2 - mean / 2
    peaks = xp.max(xp.abs(halves), axis=1, keepdims=True)
    return xp.where(peaks * (2 * scale) > limit, halves / peaks * limit, halves * (2 * scale))


def _split_far_rows(
    rows: Array, points: Array, is_near: Array, slots: Array, *, xp: Any
) -> tuple[Array, Array, Array]:
    """Return the near points (0 for a far row), the far rows, and each row's index among those.

    The far rows fill `slots`, a range that may be longer than their number.
    """
    ranks = xp.cumulative_sum(xp.astype(~is_near, xp.int64)) - 1
    index = xp.searchsorted(ranks, xp.minimum(slots, ranks[-1]))
    return (
        xp.where(is_near[:, None], points, 0.0),
        xp.take(rows, index, axis=0),
        xp.maximum(ranks, 0),
    )


def _merge_far_rows(
    near: Scores, far: Scores, is_near: Array, far_indices: Array, *, xp: Any
) -> Scores:
    scores, log_scales = (xp.take(each, far_indices, axis=0) for each in far)
    return xp.where(is_near[:, None], near[0], scores), xp.where(is_near, near[1], log_scales)
