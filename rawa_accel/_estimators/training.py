"""Building a training set from the rows that a user passes to `fit`."""

from dataclasses import replace
from typing import Any

import numpy as np

from rawa_accel._backends import find_array_backend, to_backend_or_numpy, to_numpy
from rawa_accel._backends.base import Backend
from rawa_accel._core.config import FitConfig
from rawa_accel._core.data import (
    PrecomputedSet,
    RowSource,
    StreamedSet,
    TrainingSet,
    make_block_slices,
)
from rawa_accel._core.duplicates import number_distinct_rows
from rawa_accel._core.nystrom.fit import require_landmark_memory
from rawa_accel._core.operator import take_submatrix
from rawa_accel._core.solvers.planner import require_exact_fit_memory
from rawa_accel._core.targets import Targets
from rawa_accel._estimators.validation import SparseRows, check_symmetric
from rawa_accel._utils.arrays import Array, HostArray, fill_rows, is_dask
from rawa_accel._utils.memory import InsufficientMemoryError

# A landmark fit within these sizes loads its rows, so that duplicates can be merged.
_HELD_ROWS, _HELD_ENTRIES = 20_000, 10**8
_DUPLICATE_SAMPLE_SIZE = 10_000
# The fraction of a GPU's usable memory that a landmark fit's rows may take.
_MAX_UPLOAD_FRACTION = 0.3


def build_training_set(
    backend: Backend, rows: Any, targets: Targets, config: FitConfig
) -> TrainingSet:
    """Return the rows of positive weight in the form that the fit needs, if they fit in memory.

    `rows` is a `RowSource`, a device array, or anything that slices like a matrix.
    """
    if config.kernel == "precomputed":
        return _build_precomputed_set(backend, rows, targets, config)
    resident = rows if find_array_backend(rows) is backend else None
    # The model must hold the rows, so this copy is the only round trip.
    source = rows if isinstance(rows, RowSource) else RowSource(to_numpy(rows))
    (n_rows, n_features), kept = source.shape, np.flatnonzero(targets.weights)
    if config.n_landmarks is None or config.n_landmarks >= len(kept):
        is_checked = _check_memory_before_loading(backend, source, targets, config)
    else:
        require_landmark_memory(backend, config.n_landmarks, len(kept), n_features)
        if n_rows > _HELD_ROWS or n_rows * n_features > _HELD_ENTRIES:
            return _build_streamed_set(backend, source, targets, resident)
        is_checked = False
    index, data = _load_distinct_rows(source, targets)
    if not is_checked and (config.n_landmarks is None or config.n_landmarks >= len(data)):
        _require_exact_fit_memory(backend, len(data), n_features, targets, config)
    return _upload_rows(backend, data, resident, index)


def _require_exact_fit_memory(
    backend: Backend, n_rows: int, n_features: int, targets: Targets, config: FitConfig
) -> None:
    require_exact_fit_memory(backend, n_rows, n_features, targets.n_classes, config)


def _build_precomputed_set(
    backend: Backend, matrix: Array, targets: Targets, config: FitConfig
) -> TrainingSet:
    kept = np.flatnonzero(targets.weights)
    _require_exact_fit_memory(backend, len(kept), 0, targets, config)
    matrix = check_symmetric(to_backend_or_numpy(backend, matrix))
    if len(kept) < len(matrix):
        return PrecomputedSet(take_submatrix(matrix, kept, kept), targets.take(kept))
    return PrecomputedSet(matrix, targets)


def _build_streamed_set(
    backend: Backend, source: RowSource, targets: Targets, resident: Array | None
) -> TrainingSet:
    kept = np.flatnonzero(targets.weights)
    data, n_bytes = StreamedSet(source, targets.take(kept), kept), 8.0 * np.prod(source.shape)
    if source.is_local and n_bytes < _MAX_UPLOAD_FRACTION * backend.get_usable_bytes():
        return _upload_rows(backend, data, resident, kept)
    return data


def _check_memory_before_loading(
    backend: Backend, source: RowSource, targets: Targets, config: FitConfig
) -> bool:
    """Refuse an exact fit that is too large, or return False if merging duplicates may help."""
    kept = np.flatnonzero(targets.weights)
    if isinstance(source.array, SparseRows):
        source.array.require_dense_memory(
            " With {n_landmarks}, only a few thousand rows are dense at a time."
        )
    try:
        _require_exact_fit_memory(backend, len(kept), source.shape[1], targets, config)
    except InsufficientMemoryError:
        if type(source.array) is np.ndarray and _has_duplicates(source, kept):
            return False
        raise
    return True


def _has_duplicates(source: RowSource, kept: HostArray) -> bool:
    size = min(len(kept), _DUPLICATE_SAMPLE_SIZE)
    sample = source.gather(np.sort(np.random.default_rng(0).choice(kept, size, replace=False)))
    return bool(number_distinct_rows(sample).max() + 1 < size)


def _load_distinct_rows(source: RowSource, targets: Targets) -> tuple[HostArray, TrainingSet]:
    """Return the index of each distinct (row, label) pair, and a set with copies of those rows."""
    rows = source.gather(np.arange(source.shape[0]))
    index, merged = targets.merge_duplicates(rows)
    copies = np.empty((len(index), rows.shape[1]), rows.dtype)
    fill_rows(copies, lambda span: rows[index[span]], copies[:1].nbytes)
    return index, TrainingSet(copies, merged)


def _upload_rows(
    backend: Backend, data: TrainingSet, resident: Array | None, index: HostArray
) -> TrainingSet:
    """Return `data` with its rows on the GPU too. If X is `resident` there, `index` finds them."""
    if backend.profile.shares_memory:
        return data
    xp = backend.xp
    with backend.device_context():
        if resident is not None:
            rows = xp.take(resident, backend.asarray(index), axis=0)
            rows = rows if rows.dtype == xp.float32 else xp.astype(rows, xp.float64, copy=False)
        elif isinstance(data, StreamedSet):  # A file is read in blocks, and never held whole.
            spans = make_block_slices(backend, len(data), data.n_features)
            rows = xp.concat([backend.asarray(data.rows.gather(index[span])) for span in spans])
        else:
            rows = backend.asarray(data.rows)
    return replace(data, uploaded=(backend, rows))


def pin_row_order(X: Any, *others: Any) -> tuple[Any, ...]:
    """Return X and its labels, weights or groups, so that every read gives rows in one order.

    Only Dask collections can change; see `distributed.pin_row_order`.
    """
    if not any(map(is_dask, (X, *others))):
        return X, *others
    from rawa_accel._estimators import distributed  # It imports Dask.

    return distributed.pin_row_order(X, *others)
