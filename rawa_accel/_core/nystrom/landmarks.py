"""Selection of the landmarks among the training rows."""

import operator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rawa_accel._backends.base import Backend
from rawa_accel._core.data import TrainingSet
from rawa_accel._core.inference.model import DeviceModel, Model
from rawa_accel._core.kernel import Kernel
from rawa_accel._core.operator import KernelOperator, KernelPoints
from rawa_accel._core.precision import EPSILON
from rawa_accel._core.solvers.direct import Cholesky, factorize_cholesky
from rawa_accel._core.solvers.pivoted_cholesky import PivotedCholesky
from rawa_accel._core.splits import draw_stratified_sample, rank_within_classes
from rawa_accel._core.targets import Targets
from rawa_accel._utils.arrays import Array, HostArray, make_slices
from rawa_accel._utils.messages import make_error

_CANDIDATES_PER_LANDMARK = 3
_REFERENCE_ROW_COUNT = 192
_LANDMARKS_PER_CLASS = 2
_BLOCK_SIZE, _LARGE_BLOCK_SIZE = 192, 576
# Each pivot costs O(rank) for every candidate. So from this rank on, the candidates are thinned
# to a multiple of the landmarks still missing, which cuts 3·r³ operations to under r³.
_MIN_THINNED_RANK, _SURVIVORS_PER_LANDMARK = 960, 1.2
_TYPICAL_RESIDUAL_RATIO = 4


class Landmarks(NamedTuple):
    """The landmarks Z of one fit."""

    rows: HostArray
    """Of shape (r, d), as they are in X."""
    indices: HostArray
    """Their indices in the training set. Empty if they were given, and not selected from it."""
    factor: Cholesky
    """L, in float64 and with zeros above its diagonal."""


def factorize_landmarks(backend: Backend, kernel: Kernel, rows: HostArray) -> Landmarks:
    """Return the given `rows` (r, d), which an earlier fit has selected, as landmarks."""
    points = KernelPoints.from_rows(backend, kernel, rows)
    tiles = KernelOperator(backend, points, backend.xp.float64).take_tiles()
    # Pivoting kept every pivot far above this jitter, which only guards against rounding.
    jitter = np.full(len(rows), len(rows) * EPSILON / 8)
    if (factor := factorize_cholesky(backend, tiles, backend.asarray(jitter))) is None:
        raise make_error(
            ValueError, "The landmarks' kernel is singular. Lower {n_landmarks} or raise gamma."
        )
    for row in factor.tiles:
        row[-1] = backend.xp.tril(row[-1])
    return Landmarks(rows, np.empty(0, np.int64), factor)


def select_landmarks(
    backend: Backend, data: TrainingSet, kernel: Kernel, count: int, seed: int
) -> Landmarks:
    """Select `count` rows of `data`, or fewer if those span the kernel, whatever their order.

    Every class gets landmarks first. Most of the others are sampled where the kernel is worst
    explained, and the last tenth are the rows with the largest residuals, which covers outliers.
    """
    outlier_count = count // 10 + 1
    indices = _select_candidates(backend, data, kernel, count, outlier_count, seed)
    rows, targets = _load_rows(data, indices), data.targets.take(indices)
    points = KernelPoints.from_rows(backend, kernel, rows)
    factor = PivotedCholesky(
        KernelOperator(backend, points, backend.xp.float64),
        targets.weights,
        np.random.default_rng(seed),
    )
    _add_class_representatives(factor, targets, count, seed)
    _add_sampled_rows(factor, count - outlier_count, outlier_count)
    _add_outliers(factor, count)
    return Landmarks(rows[factor.pivots], indices[factor.pivots], factor.get_pivot_factor())


def _select_candidates(
    backend: Backend, data: TrainingSet, kernel: Kernel, count: int, outlier_count: int, seed: int
) -> HostArray:
    """Return the indices of a stratified sample, and of the isolated rows that samples miss."""
    order = _sort_by_content(backend, data)
    strata = data.targets.strata[order]
    sample_size = _CANDIDATES_PER_LANDMARK * count + _REFERENCE_ROW_COUNT
    if sample_size >= len(data):
        return order
    references = _load_rows(data, order[draw_stratified_sample(strata, _REFERENCE_ROW_COUNT, seed)])
    model = Model(kernel, references, np.ones((len(references), 1)), "")
    parts = data.reduce(backend, partial(_compute_log_similarities, model=model), operator.add)
    isolated = np.argpartition(np.concatenate(parts)[order], outlier_count)[:outlier_count]
    return order[np.union1d(draw_stratified_sample(strata, sample_size, seed), isolated)]


def _sort_by_content(backend: Backend, data: TrainingSet) -> HostArray:
    """Return the indices of the rows, in an order that depends only on their content."""
    if data.owns_rows:  # Merging the duplicates has put them in such an order.
        return np.arange(len(data))
    keys = np.concatenate(data.reduce(backend, _compute_sort_keys, operator.add))
    order = np.argsort(keys)
    if (np.diff(keys[order]) != 0).all():
        return order
    return np.lexsort((data.targets.weights, data.targets.class_indices, keys))


def _compute_sort_keys(backend: Backend, rows: Array, targets: Targets) -> list[HostArray]:
    direction = np.random.default_rng(0).uniform(0.5, 1, rows.shape[1]) / rows.shape[1]
    with backend.device_context():  # A matrix product may round a row by its index in the block.
        products = backend.asarray(rows) * backend.asarray(direction)
        return [backend.to_numpy(backend.xp.sum(products, axis=1))]


def _load_rows(data: TrainingSet, indices: HostArray) -> HostArray:
    """Return the rows at distinct `indices`, which need not be sorted."""
    sorted_indices, inverse = np.unique(indices, return_inverse=True)
    return data.take(sorted_indices).load_rows().rows[inverse]


def _add_class_representatives(
    factor: PivotedCholesky, targets: Targets, max_rank: int, seed: int
) -> None:
    has_room = _LANDMARKS_PER_CLASS * targets.n_classes <= max_rank // 2
    ranks = rank_within_classes(targets.strata, seed)[0]
    representatives = np.flatnonzero(ranks < (_LANDMARKS_PER_CLASS if has_room else 1))[:max_rank]
    for span in make_slices(len(representatives), _BLOCK_SIZE):
        factor.grow(_BLOCK_SIZE, representatives[span])


def _add_sampled_rows(factor: PivotedCholesky, rank: int, outlier_count: int) -> None:
    """Grow `factor` to `rank` columns, and keep candidates for `outlier_count` more."""
    while (missing := rank - len(factor.pivots)) > 0:
        block_size = _BLOCK_SIZE
        if len(factor.pivots) >= _MIN_THINNED_RANK:
            block_size = _LARGE_BLOCK_SIZE
            _thin_candidates(factor, missing + outlier_count, outlier_count)
        if not factor.grow(min(block_size, missing)):
            return


def _thin_candidates(factor: PivotedCholesky, missing_count: int, outlier_count: int) -> None:
    """Keep the candidates for `missing_count` landmarks, of which `outlier_count` are outliers."""
    if not len(worst := _find_largest_residuals(factor, outlier_count)):
        return
    # Residuals near the median count alike, since typical rows make the more accurate classifier.
    ratios = factor.residual / np.median(factor.residual[factor.residual > 0])
    priorities = ratios / np.clip(ratios, 1 / _TYPICAL_RESIDUAL_RATIO, _TYPICAL_RESIDUAL_RATIO)
    sampled = factor.sample_nodes(int(_SURVIVORS_PER_LANDMARK * missing_count), priorities)
    factor.restrict(np.union1d(sampled, worst))


def _add_outliers(factor: PivotedCholesky, rank: int) -> None:
    while (count := min(_BLOCK_SIZE, rank - len(factor.pivots))) > 0:
        if not factor.grow(count, _find_largest_residuals(factor, 2 * count)):
            return


def _find_largest_residuals(factor: PivotedCholesky, count: int) -> HostArray:
    indices = np.argsort(factor.residual)[-count:]
    return indices[factor.residual[indices] > 0]


def _compute_log_similarities(
    backend: Backend, rows: Array, targets: Targets, *, model: Model
) -> list[HostArray]:
    """Return the logarithm of each row's largest kernel value with the centres of `model`."""
    with backend.device_context():
        function = DeviceModel(backend, model).make_row_function(_get_log_scales)
        return [backend.to_numpy(backend.apply(function, backend.asarray(rows)))]


def _get_log_scales(scores: Array, log_scales: Array, *, xp: Any) -> Array:
    return log_scales
