"""How backend="auto" chooses between the CPU and a GPU for host data."""

from __future__ import annotations

import os
from collections.abc import Container
from typing import TYPE_CHECKING, NamedTuple

from rawa_accel._backends.registry import BACKENDS, BackendUnavailableError, import_backend

if TYPE_CHECKING:  # `base` imports NumPy and SciPy, which `rawa --help` does not need.
    from rawa_accel._backends.base import Backend

# The operation counts from which a GPU is faster. A cold one needs seconds to load and compile.
COLD_OPERATIONS = 1e12
WARM_OPERATIONS = 1e9
# A GPU with this float64 cost or more reaches about 0.5 TFLOP/s in float64, as do 16 CPU threads.
_SLOW_FLOAT64_COST = 16
_EQUIVALENT_CPU_THREADS = 16


class BackendSelection(NamedTuple):
    """A selected backend, with the reason for the log."""

    backend: Backend
    reason: str


class JobHistory:
    """The jobs that this process has run."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.warm_backends: set[str] = set()
        """The names of the backends that have started a job on a GPU."""
        self.failed_backends: set[str] = set()
        """The names of the backends whose GPU has failed."""
        self.cpu_operations = 0.0
        """The total size of the CPU jobs that a warm GPU would have taken."""

    def record_job(self, backend: Backend, operations: float) -> None:
        if backend.is_gpu and operations:
            self.warm_backends.add(backend.name)
        elif operations >= WARM_OPERATIONS:
            self.cpu_operations += operations

    def record_failure(self, backend: Backend, error: Exception) -> None:
        """Exclude `backend` from later selection, unless it only ran out of memory."""
        # A CUDA error can leave the context unusable until the process ends.
        if not isinstance(error, MemoryError):
            self.failed_backends.add(backend.name)


history = JobHistory()
if hasattr(os, "register_at_fork"):  # A forked child cannot use its parent's CUDA context.
    os.register_at_fork(after_in_child=history.clear)


def select_by_size(operations: float, float64: bool = False) -> BackendSelection:
    """Select the backend for a job of `operations` operations. `float64` rules out float32."""
    host = import_backend("numpy").open_device(None, None)
    if operations < WARM_OPERATIONS:
        return BackendSelection(host, "The job is too small to gain from a GPU.")
    # Earlier jobs count too. Otherwise a long series of batches would never start the GPU.
    earlier_operations = 0 if history.warm_backends else history.cpu_operations
    may_start = operations + earlier_operations >= COLD_OPERATIONS
    names = set(BACKENDS) if may_start else history.warm_backends
    if not names:
        return BackendSelection(host, "The job is too small to offset the GPU's start-up time.")
    try:
        gpu = open_gpu(names - history.failed_backends, None)
    except BackendUnavailableError as error:
        reason = "The GPU failed in an earlier job." if history.failed_backends else str(error)
        return BackendSelection(host, reason)
    if float64 and _is_cpu_faster_in_float64(gpu, operations):
        cost = gpu.profile.float64
        return BackendSelection(
            host, f"The job needs float64, which is {cost:g} times slower on the GPU."
        )
    if gpu.name in history.warm_backends:
        return BackendSelection(gpu, "The GPU is already running.")
    return BackendSelection(gpu, "The job is large enough to offset the GPU's start-up time.")


def _is_cpu_faster_in_float64(gpu: Backend, operations: float) -> bool:
    from rawa_accel._utils.threads import get_worker_count  # It imports NumPy.

    cost = gpu.profile.float64
    if cost < _SLOW_FLOAT64_COST:
        return False
    is_warm = gpu.name in history.warm_backends
    min_operations = WARM_OPERATIONS * cost if is_warm else 2 * COLD_OPERATIONS
    return operations < min_operations or get_worker_count() >= _EQUIVALENT_CPU_THREADS


def describe() -> str:
    """Describe what backend="auto" selects on this machine, for `rawa info`."""
    backend, reason = select_by_size(COLD_OPERATIONS)
    if not backend.is_gpu:
        return f"{backend.name}. {reason}"
    text = (
        f"{backend.name} from {COLD_OPERATIONS:.0e} operations, or from {WARM_OPERATIONS:.0e} "
        "once the GPU has started; otherwise numpy."
    )
    if (cost := backend.profile.float64) >= _SLOW_FLOAT64_COST:
        text += f" Float64 is {cost:g} times slower on this GPU, so such jobs may run on numpy."
    return text


def open_gpu(names: Container[str], index: int | None) -> Backend:
    """Open GPU `index` through the first backend in `names` that can use it."""
    reasons = []
    for name, spec in BACKENDS.items():
        if name in names and spec.may_have_gpu():
            try:
                return import_backend(name).open_device("gpu", index)
            except BackendUnavailableError as error:
                reasons.append(str(error))
    causes = " ".join(reasons) or "Neither NVIDIA's nor AMD's driver is installed."
    raise BackendUnavailableError(f"No GPU can be used. {causes}")
