"""Dask arrays and data frames. Dask does all the scheduling, and reruns a lost worker's blocks."""

import re
import uuid
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from rawa_accel._backends import Device, select_backend
from rawa_accel._backends.base import Backend
from rawa_accel._backends.fallback import run_on_backend
from rawa_accel._backends.registry import BackendUnavailableError
from rawa_accel._core.data import RowSource
from rawa_accel._core.predictor import Predictor
from rawa_accel._core.targets import Targets
from rawa_accel._estimators.validation import FrameRows
from rawa_accel._utils.arrays import HostArray, as_floats, is_dask, is_frame

try:
    import dask
    import dask.array
except ImportError as error:
    raise ImportError(
        'Dask input needs: pip install ".[dask]" (in a clone of rawa-accel).'
    ) from error

_FAN_IN = 4
# The tasks of the disk and peer-to-peer shuffles, whose row order depends on the scheduling.
_SHUFFLE_TASK = re.compile(r"partd-|shuffle-transfer|hash-?join")


def pin_row_order(X: Any, *others: Any) -> tuple[Any, ...]:
    """Return X and its labels, weights or groups, persisted together if their order could change.

    A fit reads each input separately, and X several times. After a merge or a shuffle, every
    computation has another row order, which would pair rows with other rows' labels.
    """
    inputs = X, *others
    per_row = [each for each in inputs if is_dask(each) or hasattr(each, "__len__")]
    shuffles = [_find_shuffles(each) for each in per_row]
    if not any(shuffles) and (not is_dask(X) or _is_repeatable(X)):
        return inputs
    # Dask merges the shuffles of data frames that it computes together, but not those of arrays.
    are_frames = all(is_dask(each) and hasattr(each, "loc") for each in per_row)
    if not are_frames and any(each != shuffles[0] for each in shuffles):
        raise ValueError(
            "X, y, sample_weight and groups do not all come from one Dask shuffle (as in merge or "
            "set_index), so their rows may be in different orders. Pass them as columns of one "
            "Dask data frame, or call persist() on that frame before converting it to arrays."
        )
    persisted = iter(dask.persist(*filter(is_dask, inputs)))
    return tuple(next(persisted) if is_dask(each) else each for each in inputs)


def _find_shuffles(data: Any) -> set[str]:
    """Return the names of the tasks behind `data` that do not keep the order of rows."""
    if not is_dask(data):
        return set()
    graph = (data.optimize(fuse=False) if hasattr(data, "loc") else data).__dask_graph__()
    names = {str(key[0] if isinstance(key, tuple) else key) for key in graph}
    return set(filter(_SHUFFLE_TASK.search, names))


def _is_repeatable(data: Any) -> bool:
    """Return whether two computations of the first partition agree, as a random one's do not."""
    first = data.blocks[0] if hasattr(data, "blocks") else getattr(data, "partitions", [None])[0]
    if first is None:  # A bag.
        return True
    summary = dask.delayed(_hash_blocks)(list(np.ravel(first.to_delayed())))
    return summary.compute() == summary.compute()


def _hash_blocks(blocks: list[Any]) -> str:
    return dask.base.tokenize(*blocks)


def _share_value(value: Any) -> Any:
    """Wrap `value` as one shared task, which a worker fetches once and Dask can remake."""
    return dask.delayed(value, name=f"rawa-model-{uuid.uuid4().hex}", traverse=False)


def _get_worker_device(backend: str, device: Device) -> Device:
    """Spread numbered workers that see several GPUs over them. dask-cuda needs no such help."""
    if device is not None or backend == "numpy":
        return device
    try:
        from distributed import get_worker

        number = get_worker().name
        count = select_backend(backend, "gpu", None, 0).n_devices if isinstance(number, int) else 1
    except (ImportError, ValueError, BackendUnavailableError):  # Not on a worker, or no GPU.
        return None
    return f"gpu:{number % count}" if count > 1 else None


def predict_lazily(
    predictor: Predictor, method: Callable[..., Any], rows: Any, backend: str, device: Device
) -> Any:
    """Apply a `method` of `Predictor` to Dask `rows`.

    An array gives an array. A data frame gives a series or a data frame, with the same index.
    """
    options: dict[str, Any] = {"method": method, "backend": backend, "device": device}
    shared = _share_value(predictor)
    if is_frame(rows):
        function: Callable[..., Any] = partial(_predict_partition, **options)
        meta = function(rows._meta, predictor)
        return rows.map_partitions(function, shared, meta=meta, enforce_metadata=False)
    meta = method(predictor, np.empty((0, rows.shape[1])))
    return dask.array.blockwise(
        partial(_predict_block, **options),
        "ik"[: meta.ndim],
        rows.rechunk({1: -1}),
        "ij",
        shared,
        None,
        new_axes={"k": meta.shape[1]} if meta.ndim == 2 else {},
        concatenate=True,
        meta=meta,
    )


def _predict_block(
    block: Any, predictor: Predictor, *, method: Callable[..., Any], backend: str, device: Device
) -> Any:
    return method(predictor, block, backend=backend, device=_get_worker_device(backend, device))


def _predict_partition(frame: Any, predictor: Predictor, **options: Any) -> Any:
    import pandas

    result, classes = _predict_block(FrameRows(frame), predictor, **options), predictor.head.classes
    # Parquet needs columns that are named by strings, and whose type an empty partition shows.
    if result.ndim == 2:
        return pandas.DataFrame(result, frame.index, [str(name) for name in classes])
    is_text = options["method"] is Predictor.predict and isinstance(classes[0], str)
    dtype = "string" if is_text else None
    return pandas.Series(result, frame.index, dtype, options["method"].__name__)


def transform_lazily(function: Callable[[Any], HostArray], rows: Any, width: int) -> Any:
    """Apply a `function` that gives `width` numbers for each row. A data frame keeps its index."""
    transform = partial(_transform_block, function=function, width=width)
    if is_frame(rows):
        return rows.map_partitions(transform, meta=transform(rows._meta), enforce_metadata=False)
    chunks, meta = (rows.chunks[0], (width,)), np.empty((0, width))
    return rows.rechunk({1: -1}).map_blocks(transform, chunks=chunks, meta=meta)


def _transform_block(block: Any, *, function: Callable[[Any], HostArray], width: int) -> Any:
    values = np.asarray(function(block), np.float64) if len(block) else np.empty((0, width))
    return type(block)(values, block.index) if is_frame(block) else values


def featurise_lazily(featuriser: Any, sequences: Any, width: int) -> Any:
    """Compute `width` features for each of a Dask collection of `sequences`, on workers' devices.

    A series or data frame gives a data frame with its index, and an array or a bag gives an array.
    """
    featurise, shared = partial(_featurise_block, width=width), _share_value(featuriser)
    if hasattr(sequences, "loc"):
        meta = featurise(sequences._meta, None)
        return sequences.map_partitions(featurise, shared, meta=meta, enforce_metadata=False)
    if is_array := hasattr(sequences, "chunks"):
        sequences = sequences.rechunk({1: -1}) if sequences.ndim == 2 else sequences
    blocks = sequences.to_delayed().ravel() if is_array else sequences.to_delayed()
    sizes = sequences.chunks[0] if is_array else [np.nan] * len(blocks)
    parts = [
        dask.array.from_delayed(dask.delayed(featurise)(block, shared), (size, width), np.float64)
        for block, size in zip(blocks, sizes, strict=True)
    ]
    return dask.array.concatenate(parts)


def _featurise_block(block: Any, featuriser: Any, *, width: int) -> Any:
    if hasattr(featuriser, "device"):
        featuriser = copy(featuriser)
        featuriser.device = _get_worker_device("auto", featuriser.device)
    rows = block if hasattr(block, "ndim") else list(block)
    values = np.asarray(featuriser.transform(rows)) if len(rows) else np.empty((0, width))
    if not hasattr(block, "iloc"):
        return values
    import pandas

    return pandas.DataFrame(values, block.index)


class DaskRows(RowSource):
    """Training rows that stay on the workers. Only sums and chosen rows come back.

    Each worker selects its own backend from `backend`, `device` and `operations`.
    """

    is_local = False

    def __init__(self, rows: Any, backend: str, device: Device, operations: float) -> None:
        if is_frame(rows):
            rows = rows.astype(np.float64).to_dask_array(lengths=True)
        elif np.isnan(rows.shape[0]):
            rows = rows.copy().compute_chunk_sizes()
        super().__init__(rows.rechunk({1: -1}))
        self._placement = backend, device, operations
        self._blocks = self.array.to_delayed().ravel()
        self._starts = np.cumsum([0, *rows.chunks[0]])

    def _split_by_block(self, index: HostArray) -> list[tuple[Any, HostArray, slice]]:
        """Return each block with indexed rows, their indices in it, and their span of `index`."""
        bounds = np.searchsorted(index, self._starts)
        return [
            (block, index[low:high] - start, slice(low, high))
            for block, start, low, high in zip(
                self._blocks, self._starts, bounds, bounds[1:], strict=False
            )
            if high > low
        ]

    def gather(self, index: HostArray) -> HostArray:
        gather = dask.delayed(_gather_block)
        parts = [gather(block, local) for block, local, _ in self._split_by_block(index)]
        return np.concatenate(dask.compute(*parts))

    def reduce[Result](
        self,
        backend: Backend,
        function: Callable[..., Result],
        combine: Callable[[Result, Result], Result],
        index: HostArray,
        targets: Targets,
    ) -> Result:
        job = _share_value(_ReduceJob(*self._placement, function, combine))
        parts = [
            dask.delayed(_reduce_block)(block, job, local, _share_value(targets.take(span)))
            for block, local, span in self._split_by_block(index)
        ]
        while len(parts) > 1:
            groups = (parts[start : start + _FAN_IN] for start in range(0, len(parts), _FAN_IN))
            parts = [dask.delayed(partial(reduce, combine))(group) for group in groups]
        return parts[0].compute()


@dataclass(frozen=True)
class _ReduceJob:
    """What a worker needs to run `RowSource.reduce` on its block."""

    backend: str
    device: Device
    operations: float
    function: Callable[..., Any]
    combine: Callable[[Any, Any], Any]


def _gather_block(block: Any, index: HostArray) -> HostArray:
    return as_floats(block[index])


def _reduce_block(block: Any, job: _ReduceJob, index: HostArray, targets: Targets) -> Any:
    def run(backend: Backend) -> Any:
        return RowSource(block).reduce(backend, job.function, job.combine, index, targets)

    device = _get_worker_device(job.backend, job.device)
    return run_on_backend(run, job.backend, device, None, job.operations)
