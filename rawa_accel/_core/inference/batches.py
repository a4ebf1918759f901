"""Running row functions over batches, so that memory does not grow with the number of rows."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rawa_accel._backends import find_array_backend, open_backend
from rawa_accel._backends.base import Backend
from rawa_accel._utils.arrays import Array, HostArray, as_floats, make_slices

READ_ELEMENTS = 2**21
"""Files and frames are slow to slice, so they are read this many numbers at a time."""
AMBIGUOUS = -1
"""A pass's class index for a row that the next pass must score again."""
# Results wait for ambiguous rows up to this multiple of `max_pending`.
_MAX_BUFFERED_FACTOR = 32

type RowFunction = Callable[[Array], Array]
"""Maps a batch on the device to a result with an entry for each row."""


@dataclass(frozen=True)
class BatchRunner:
    """Splits rows into batches, and applies row functions to them on a backend."""

    backend: Backend
    is_resident: bool
    """Whether the rows are already in this backend's arrays. If not, batches are host arrays."""

    @property
    def batch_backend(self) -> Backend:
        """The backend whose arrays the batches are."""
        return self.backend if self.is_resident else open_backend("numpy")

    def read_batches(self, rows: Any, batch_size: int) -> Iterator[Array]:
        """Yield consecutive batches of `rows`, which may be anything that slices like a matrix."""
        if self.is_resident:
            return _slice_device_rows(self.backend, rows, batch_size)
        return _read_host_rows(rows, batch_size)

    def map_on_device(self, function: RowFunction, batches: Iterable[Array]) -> Iterator[Array]:
        """Yield `function` of each resident batch, and leave the results on the device."""
        for batch in batches:
            with self.backend.device_context():
                result = self.backend.apply(function, batch)
            yield result

    def map_to_host(self, function: RowFunction, batches: Iterable[Array]) -> Iterator[HostArray]:
        """Yield `function` of each batch. A result is valid only until the next is requested."""
        if not self.is_resident:
            yield from self.backend.stream(function, batches)
            return
        for result in self.map_on_device(function, batches):
            with self.backend.device_context():
                host_result = self.backend.to_numpy(result)
            yield host_result


def _slice_device_rows(backend: Backend, rows: Array, batch_size: int) -> Iterator[Array]:
    for span in make_slices(rows.shape[0], batch_size):
        with backend.device_context():
            batch = rows if rows.shape[0] <= batch_size else rows[span]
        yield batch


def _read_host_rows(rows: Any, batch_size: int) -> Iterator[HostArray]:
    owner = find_array_backend(rows)
    read_size = batch_size * max(1, READ_ELEMENTS // (batch_size * rows.shape[1]))
    for span in make_slices(rows.shape[0], read_size):
        if owner is None:
            chunk = rows[span]
        else:
            with owner.device_context():
                chunk = owner.to_numpy(rows[span])
        for part in make_slices(len(chunk), batch_size):
            yield as_floats(chunk[part])


class _PendingResults:
    """One pass's results, held back until their ambiguous rows fill batches of their own.

    A few rows at a time would each cost a pass over the centres, and make a GPU wait for the host.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._results: list[HostArray] = []
        self._ambiguous_rows: list[Array] = []
        self.n_rows = self.n_ambiguous = 0

    def add(self, batch: Array, result: HostArray) -> None:
        """Keep a copy of `result`, and the rows of `batch` that it leaves ambiguous."""
        backend, index = self._backend, np.flatnonzero(result[:, 0] == AMBIGUOUS)
        if len(index):
            with backend.device_context():
                self._ambiguous_rows.append(backend.xp.take(batch, backend.asarray(index), axis=0))
        self._results.append(result.copy())
        self.n_rows += len(result)
        self.n_ambiguous += len(index)

    def resolve(
        self,
        rescore: Callable[[Iterable[Array]], Iterator[HostArray]],
        get_batch_size: Callable[[int], int],
    ) -> HostArray:
        """Return all results, with those of `rescore` for the batches of ambiguous rows."""
        backend, results = self._backend, np.concatenate(self._results)
        if self.n_ambiguous:
            with backend.device_context():
                rows = backend.xp.concat(self._ambiguous_rows)
                batches = backend.split_rows(rows, get_batch_size(self.n_ambiguous))
            rescored = [each.copy() for each in rescore(batches)]
            results[results[:, 0] == AMBIGUOUS] = np.concatenate(rescored)
        return results


def run_passes(
    runner: BatchRunner,
    passes: Sequence[RowFunction],
    get_batch_size: Callable[[int], int],
    max_pending: int,
    batches: Iterable[Array],
) -> Iterator[HostArray]:
    """Yield what the last of `passes` would give for `batches`, in order, in parts of any length.

    Each pass runs only on the rows that the one before leaves ambiguous, once `max_pending` of
    them have gathered. `get_batch_size` maps their number to the size of their batches.
    """
    if len(passes) == 1:
        yield from runner.map_to_host(passes[0], batches)
        return
    rescore = partial(run_passes, runner, passes[1:], get_batch_size, max_pending)
    submitted: deque[Array] = deque()

    def submit_batches() -> Iterator[Array]:
        for batch in batches:
            submitted.append(batch)
            yield batch

    pending = _PendingResults(runner.batch_backend)
    for result in runner.map_to_host(passes[0], submit_batches()):
        pending.add(submitted.popleft(), result)
        if max(pending.n_ambiguous, pending.n_rows // _MAX_BUFFERED_FACTOR) >= max_pending:
            yield pending.resolve(rescore, get_batch_size)
            pending = _PendingResults(runner.batch_backend)
    if pending.n_rows:
        yield pending.resolve(rescore, get_batch_size)
