"""Streaming of host batches through a GPU, with transfers that overlap the computation.

The computation stays on the caller's stream. Two batches are pending at a time, each with its own
pinned buffers, which CuPy's pools recycle. While one batch computes, the host yields the previous
result and uploads the next batch, so the upload is complete when the next function synchronises.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import cupy
import cupyx
import numpy as np

from rawa_accel._backends.base import Backend
from rawa_accel._backends.cupy.runtime import translate_memory_errors
from rawa_accel._utils.arrays import Array, HostArray, fill_rows
from rawa_accel._utils.memory import retry_on_out_of_memory


class PendingBatch(NamedTuple):
    """A batch whose upload, computation and download are queued."""

    result: HostArray
    done_event: Any
    """The CUDA event after which `result` is complete."""
    buffers: tuple[Any, ...]
    """References that stop a pool from recycling memory that other streams still use."""


class BatchStreamer:
    """The upload and download streams of one device. Threads may share it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # They are reused, because CuPy's pool keeps separate memory for every stream it has seen.
        self._upload_stream = cupy.cuda.Stream(non_blocking=True)
        self._download_stream = cupy.cuda.Stream(non_blocking=True)

    def stream(
        self, function: Callable[[Array], Array], batches: Iterable[HostArray]
    ) -> Iterator[HostArray]:
        """Implement `Backend.stream`."""
        queue: list[PendingBatch] = []
        try:
            for batch in batches:
                with self._backend.device_context():
                    queue.append(self._submit_with_retry(function, batch))
                if len(queue) == 2:
                    yield self._wait_for_batch(queue)
            if queue:
                yield self._wait_for_batch(queue)
        finally:
            while queue:
                self._wait_for_batch(queue)

    def _wait_for_batch(self, queue: list[PendingBatch]) -> HostArray:
        with self._backend.device_context():
            queue[0].done_event.synchronize()
            return queue.pop(0).result

    def _submit_with_retry(
        self, function: Callable[[Array], Array], batch: HostArray
    ) -> PendingBatch:
        def submit(rows: HostArray) -> PendingBatch:
            pending = self._submit_batch(function, rows)
            if rows is batch:
                return pending
            # A part of a batch releases its memory before the next part allocates.
            pending.done_event.synchronize()
            return pending._replace(buffers=())

        return retry_on_out_of_memory(translate_memory_errors()(submit), batch, _join_parts)

    def _submit_batch(self, function: Callable[[Array], Array], batch: HostArray) -> PendingBatch:
        upload, download = self._upload_stream, self._download_stream
        compute = cupy.cuda.get_current_stream()
        pinned_rows = cupyx.empty_pinned(batch.shape, batch.dtype.newbyteorder("="))
        fill_rows(pinned_rows, batch.__getitem__, batch[:1].nbytes)
        # Memory from the compute stream's pool could still be in use by a queued kernel.
        with upload:
            rows = cupy.empty(pinned_rows.shape, pinned_rows.dtype)
        try:
            rows.set(pinned_rows, upload)
            compute.wait_event(upload.record())
            output = cupy.ascontiguousarray(function(rows))
            result = cupyx.empty_pinned(output.shape, output.dtype)
            download.wait_event(compute.record())
            output.get(download, out=result, blocking=False)
            return PendingBatch(result, download.record(), (pinned_rows, rows, output))
        except BaseException:
            for stream in (upload, compute, download):
                stream.synchronize()
            raise


def _join_parts(parts: list[PendingBatch]) -> PendingBatch:
    return PendingBatch(np.concatenate([part.result for part in parts]), parts[-1].done_event, ())
