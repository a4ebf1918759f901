"""Devices, streams and events, with vector clocks that expose a missing wait between streams."""

import itertools
import threading

import numpy as np

from tests.backends.cupy.mock import GPU_MODELS
from tests.backends.cupy.mock.signatures import enforce_signature, get_real_member
from tests.backends.cupy.mock.usage import get_usage, measure_usage

OutOfMemoryError = get_real_member("cuda.memory.OutOfMemoryError")
CUDARuntimeError = get_real_member("cuda.runtime.CUDARuntimeError")
CUDA_R_16F, CUDA_R_32F = (
    get_real_member("cuda.runtime.CUDA_R_16F"),
    get_real_member("cuda.runtime.CUDA_R_32F"),
)
_NO_MEMORY, _NO_DEVICE, _INVALID_DEVICE = 2, 100, 101


class _ThreadState(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}


class MockMachine:
    """The simulated hardware, which a test may change, and what happened on it."""

    measure_usage = staticmethod(measure_usage)

    def reset(self):
        self.n_devices, self.gpu_model = 1, GPU_MODELS["H100"]
        self.total_bytes = self.free_bytes = 3 * 2**29
        self.largest_allocation = self.largest_pinned = self.total_bytes
        self.cublas_errors = []
        """The statuses with which the next matrix products fail."""
        self.pool = {"free_bytes": 0, "used_bytes": 0, "get_limit": 0, "free_all_blocks": None}
        self.has_tf32 = False
        self.edit_source = lambda source: source
        self.races = []
        self.trace = []
        """(operation, device, stream) for each transfer and launch, and each wait by the host."""


machine = MockMachine()
machine.reset()
_current = _ThreadState()
_lock = threading.RLock()
_finished = {}
"""For each stream, the last of its operations that the host knows to be complete."""
_on_finish = []


def _merge_clocks(clock, other):
    for stream, tick in other.items():
        clock[stream] = max(tick, clock.get(stream, 0))


def _mark_finished(clock):
    with _lock:
        _merge_clocks(_finished, clock)
        for entry in list(_on_finish):
            stream, tick, action = entry
            if tick <= _finished.get(stream, 0):
                _on_finish.remove(entry)
                action()


class Device:
    @enforce_signature("cuda.Device")
    def __init__(self, device=None):
        self.id = _current.device if device is None else int(device)
        self.attributes = {
            "SingleToDoublePrecisionPerfRatio": machine.gpu_model.float64_ratio,
            "MaxSharedMemoryPerBlockOptin": 1024 * machine.gpu_model.shared_kib,
        }
        self._entered = []

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __enter__(self):
        if self.id >= machine.n_devices:
            raise CUDARuntimeError(_INVALID_DEVICE)
        thread = threading.get_ident()
        assert all(other == thread for other, _ in self._entered), "threads share a Device"
        self._entered.append((thread, _current.device))
        _current.device = self.id
        return self

    def __exit__(self, *error):
        _current.device = self._entered.pop()[1]

    @enforce_signature("cuda.Device.synchronize")
    def synchronize(self):
        get_current_stream().synchronize()


class Event:
    def __init__(self, stream):
        self.stream, self.clock = stream, dict(stream.clock)

    @enforce_signature("cuda.Event.synchronize")
    def synchronize(self):
        self.stream.record_trace("wait")
        get_usage().waits["synchronize"] += 1
        _mark_finished(self.clock)


class Stream:
    _numbers = itertools.count()

    @enforce_signature("cuda.Stream")
    def __init__(self, non_blocking=False):
        self.non_blocking, self.device_id = non_blocking, _current.device
        self.number, self.clock = next(self._numbers), {}

    def __enter__(self):
        self._require_device()
        _current.streams.setdefault(self.device_id, []).append(self)
        return self

    def __exit__(self, *error):
        _current.streams[self.device_id].pop()

    def _require_device(self):
        assert self.device_id == _current.device, "the stream belongs to another device"

    def record_trace(self, operation):
        machine.trace.append((operation, self.device_id, self))

    @enforce_signature("cuda.Stream.record")
    def record(self):
        self._require_device()
        with _lock:
            return Event(self)

    @enforce_signature("cuda.Stream.wait_event")
    def wait_event(self, event):
        with _lock:
            _merge_clocks(self.clock, event.clock)

    @enforce_signature("cuda.Stream.synchronize")
    def synchronize(self):
        with _lock:
            Event(self).synchronize()

    def enqueue(self, reads, writes, when_finished=None):
        """Account for an operation on these allocations, which must be ready for it."""
        self._require_device()
        with _lock:
            tick = self.clock[self.number] = self.clock.get(self.number, 0) + 1
            for memory in (*reads, *writes):
                assert memory.owner.device_id == self.device_id, "an array is on another device"
                stream, written = memory.written
                known = max(self.clock.get(stream, 0), _finished.get(stream, 0))
                assert written <= known, "used before another stream has finished with it"
                memory.uses[self.number] = tick
            for memory in writes:
                memory.written = self.number, tick
            if when_finished:
                _on_finish.append((self.number, tick, when_finished))


_null_streams = {}


@enforce_signature("cuda.get_current_stream")
def get_current_stream():
    if entered := _current.streams.get(_current.device):
        return entered[-1]
    with _lock:
        if _current.device not in _null_streams:
            _null_streams[_current.device] = Stream()
        return _null_streams[_current.device]


class Allocation:
    """An allocation from a pool that, like CuPy's, recycles in the order of one stream."""

    def __init__(self, host):
        self.owner, self.uses, self.address = get_current_stream(), {}, host.ctypes.data
        # The last holder's work may still be queued.
        self.written = self.owner.number, self.owner.clock.get(self.owner.number, 0)
        if host.nbytes > machine.largest_allocation:
            raise OutOfMemoryError(host.nbytes, machine.total_bytes)

    def __del__(self, finished=_finished, machine=machine):
        for stream, tick in self.uses.items():
            if tick > max(finished.get(stream, 0), self.owner.clock.get(stream, 0)):
                machine.races.append("memory went back to its pool while another stream used it")


class PinnedBuffer(bytearray):
    """The buffer behind a page-locked array."""


@enforce_signature("cupyx.empty_pinned")
def empty_pinned(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    if size > machine.largest_pinned:
        raise CUDARuntimeError(_NO_MEMORY)
    return np.ndarray(shape, dtype, PinnedBuffer(b"\xff" * size))


def is_pinned(host):
    return isinstance(host.base, PinnedBuffer)


@enforce_signature("cuda.runtime.getDeviceCount")
def getDeviceCount():
    machine.trace.append(("count", None, None))
    if not machine.n_devices:
        raise CUDARuntimeError(_NO_DEVICE)
    return machine.n_devices


@enforce_signature("cuda.runtime.getDevice")
def getDevice():
    return _current.device


@enforce_signature("cuda.runtime.memGetInfo")
def memGetInfo():
    return machine.free_bytes, machine.total_bytes


@enforce_signature("cuda.runtime.getDeviceProperties")
def getDeviceProperties(device):
    return {
        "name": b"Mock",
        "major": machine.gpu_model.capability[0],
        "minor": machine.gpu_model.capability[1],
        "multiProcessorCount": 1,
        "totalGlobalMem": machine.total_bytes,
    }


class MemoryPool:
    def __getattr__(self, name):
        return enforce_signature(f"cuda.MemoryPool.{name}")(lambda _: machine.pool[name]).__get__(
            self
        )
