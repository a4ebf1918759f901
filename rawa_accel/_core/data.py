"""Training sets: rows in memory, a precomputed kernel, or rows that are read in blocks."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from rawa_accel._backends import to_numpy
from rawa_accel._backends.base import Backend
from rawa_accel._core.config import FitConfig
from rawa_accel._core.duplicates import number_distinct_rows
from rawa_accel._core.inference.model import DeviceModel, Model
from rawa_accel._core.kernel import Kernel, Moments, exclude_gross_outliers, sample_by_weight
from rawa_accel._core.operator import take_submatrix
from rawa_accel._core.splits import Split, make_stratified_splits
from rawa_accel._core.targets import Targets
from rawa_accel._utils.arrays import Array, HostArray, as_floats, make_slices, require_finite
from rawa_accel._utils.progress import track_progress

_RECENTERING_ROWS, _DUPLICATE_CHECK_COLUMNS = 4096, 16

Measure = Callable[[HostArray, Targets], HostArray]
"""Maps scores of shape (n_rows, n_classes), and their targets, to a result for each row."""


class RowSource:
    """Rows of anything that slices like an array: NumPy, a memmap, an HDF5 data set."""

    is_local = True
    """False if the rows live on other machines."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.shape = array.shape

    def gather(self, index: HostArray) -> HostArray:
        """Return the rows at a strictly increasing `index`, as floats."""
        first, last = int(index[0]), int(index[-1])
        is_contiguous = last - first + 1 == len(index)
        return as_floats(self.array[slice(first, last + 1) if is_contiguous else index])

    def reduce[Result](
        self,
        backend: Backend,
        function: Callable[..., Result],
        combine: Callable[[Result, Result], Result],
        index: HostArray,
        targets: Targets,
    ) -> Result:
        """Combine, in order, `function(backend, rows, targets)` over blocks of the indexed rows.

        `index` increases, and `targets` has an entry for each of its elements.
        """

        def run_block(span: slice) -> Result:
            return function(backend, self.gather(index[span]), targets.take(span))

        spans = make_block_slices(backend, len(index), self.shape[1])
        results = track_progress(
            backend.map(run_block, spans), "Reading the rows", total=len(spans)
        )
        return functools.reduce(combine, results)


def make_block_slices(backend: Backend, n_rows: int, n_features: int) -> list[slice]:
    """Split `n_rows` rows into blocks of the size that suits `backend`."""
    step = backend.profile.block_elements // n_features
    if backend.profile.shares_memory:  # Its threads need several blocks.
        step = min(step, n_rows // 8)
    return make_slices(n_rows, max(step, backend.get_tile_size(n_rows)))


@dataclass(frozen=True)
class TrainingSet:
    """Rows in memory, with their targets. In a fit, every weight is positive."""

    rows: Any
    targets: Targets
    uploaded: tuple[Backend, Array] | None = field(default=None, kw_only=True)
    """The same rows on a device with memory of its own, so that they go there only once."""

    owns_rows: ClassVar[bool] = True
    """False if the caller of `fit` could still change or remove the rows."""

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def n_features(self) -> int:
        """0 for a precomputed kernel."""
        return self.rows.shape[1]

    @property
    def is_local(self) -> bool:
        """False if the rows live on other machines."""
        return not isinstance(self.rows, RowSource) or self.rows.is_local

    def take(self, index: HostArray) -> Self:
        """Return the subset at `index`."""
        return type(self)(self.rows[index], self.targets.take(index))

    def with_targets(self, **changes: Any) -> Self:
        """Return the same rows, with some fields of `targets` replaced."""
        return replace(self, targets=replace(self.targets, **changes))

    def load_rows(self) -> "TrainingSet":
        """Return the same set with its rows in host memory."""
        return self

    def get_device_rows(self, backend: Backend) -> Array | None:
        """Return the uploaded rows, if `backend` holds them."""
        return self.uploaded[1] if self.uploaded and self.uploaded[0] is backend else None

    def get_graph_nodes(self) -> tuple[HostArray, HostArray, HostArray]:
        """Return the index of each distinct row, its weight, and its row of Y.

        A row that occurs with different labels is one node with their mean. That gives the same
        scores, without coefficients of size 1/λ that must cancel.
        """
        row_weights, labels = self.targets.weights, self.targets.encode_labels()
        # A few columns nearly always show that no two rows are the same.
        if number_distinct_rows(self.rows[:, :_DUPLICATE_CHECK_COLUMNS]).max() + 1 == len(self):
            return np.arange(len(self)), row_weights, labels
        _, first, node = np.unique(
            number_distinct_rows(self.rows), return_index=True, return_inverse=True
        )
        weights, means = np.bincount(node, row_weights), np.zeros((len(first), labels.shape[1]))
        np.add.at(means, node, labels * (row_weights / weights[node])[:, None])
        order = np.argsort(first)
        return first[order], weights[order], means[order]

    def reduce(self, backend: Backend, function: Callable[..., Any], combine: Any) -> Any:
        """Combine, in order, `function(backend, rows, targets)` over blocks of rows."""
        if (uploaded := self.get_device_rows(backend)) is None:
            source, index = self._get_source()
            return source.reduce(backend, function, combine, index, self.targets)
        spans = make_block_slices(backend, *uploaded.shape)
        parts = (function(backend, uploaded[span, :], self.targets.take(span)) for span in spans)
        return functools.reduce(combine, parts)

    def _get_source(self) -> tuple[RowSource, HostArray]:
        return RowSource(self.rows), np.arange(len(self))

    def fit_kernel(self, host: Backend, config: FitConfig) -> Kernel | None:
        """Return the kernel that `config` asks for, with "scale" resolved on these rows."""
        backend = self.uploaded[0] if self.uploaded else host
        with backend.solver_context():
            moments = self.reduce(backend, _compute_checked_moments, Moments.merge)
        inliers = self._exclude_outliers(host, moments) if config.gamma == "scale" else moments
        index = np.arange(0, len(self), len(self) // _RECENTERING_ROWS + 1)
        return Kernel.from_moments(config.kernel, config.gamma, inliers).recenter_if_far(
            math.sqrt(moments.variance), lambda: self.take(index).load_rows().rows
        )

    def _exclude_outliers(self, host: Backend, moments: Moments) -> Moments:
        def map_blocks(function: Callable[..., Any], weights: HostArray) -> list[Any]:
            subset = self.take(np.flatnonzero(weights))
            return subset.reduce(host, functools.partial(_apply_to_block, function), operator.add)

        index, inverse = np.unique(sample_by_weight(self.targets.weights), return_inverse=True)
        sample = self.take(index).load_rows().rows[inverse]
        return exclude_gross_outliers(moments, sample, self.targets.weights, map_blocks)

    def make_splits(self, n_splits: int, seed: int) -> list[Split]:
        """Return `n_splits` stratified splits, which between them test each row once."""
        rows = self.rows if isinstance(self.rows, np.ndarray) else None
        return make_stratified_splits(rows, self.targets, n_splits, seed)

    def evaluate_split(
        self, backend: Backend, model: Model, split: Split, measure: Measure
    ) -> HostArray:
        """Apply `measure` to the scores that `model` gives the test rows of `split`."""
        function = functools.partial(_measure_block, model=model, measure=measure)
        return np.concatenate(self.take(split.test_indices).reduce(backend, function, operator.add))


@dataclass(frozen=True)
class PrecomputedSet(TrainingSet):
    """`rows` is the symmetric kernel matrix. It may be on a device, but its subsets are not."""

    owns_rows = False
    n_features = 0

    def take(self, index: HostArray) -> Self:
        part = to_numpy(take_submatrix(self.rows, index, index))
        return replace(self, rows=part, targets=self.targets.take(index))

    def fit_kernel(self, host: Backend, config: FitConfig) -> None:
        return None

    def evaluate_split(
        self, backend: Backend, model: Model, split: Split, measure: Measure
    ) -> HostArray:
        block = to_numpy(take_submatrix(self.rows, split.test_indices, split.train_indices))
        return measure(block @ model.coefficients, self.targets.take(split.test_indices))


@dataclass(frozen=True)
class StreamedSet(TrainingSet):
    """The rows at the increasing `positions` of a source that is read in blocks."""

    rows: RowSource
    positions: HostArray

    owns_rows = False

    def take(self, index: HostArray) -> Self:
        return type(self)(self.rows, self.targets.take(index), self.positions[index])

    def load_rows(self) -> TrainingSet:
        # A copy, and never a view of the caller's rows.
        return TrainingSet(np.array(self.rows.gather(self.positions)), self.targets)

    def _get_source(self) -> tuple[RowSource, HostArray]:
        return self.rows, self.positions


def _compute_checked_moments(backend: Backend, rows: Array, targets: Targets) -> Moments:
    moments = Moments.from_rows(rows, targets.weights)
    if not np.isfinite(moments.scatter):
        require_finite(to_numpy(rows))
    return moments


def _apply_to_block(
    function: Callable[..., Any], backend: Backend, rows: Array, targets: Targets
) -> list[Any]:
    return [function(rows, targets.weights)]


def _measure_block(
    backend: Backend, rows: HostArray, targets: Targets, *, model: Model, measure: Measure
) -> list[HostArray]:
    return [measure(DeviceModel(backend, model).compute_scores(rows), targets)]
