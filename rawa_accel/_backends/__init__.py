"""Selection of a backend and a device. An array library is imported only when it is needed."""

from __future__ import annotations

import logging
import re
from numbers import Integral
from typing import TYPE_CHECKING, Any

from rawa_accel._backends import auto
from rawa_accel._backends.auto import BackendSelection
from rawa_accel._backends.registry import (
    BACKENDS,
    CHOICES,
    MPS_UNSUPPORTED,
    BackendUnavailableError,
    import_backend,
)

if TYPE_CHECKING:  # These import NumPy and SciPy, which `rawa --help` does not need.
    from rawa_accel._backends.base import Backend
    from rawa_accel._utils.arrays import Array

logger = logging.getLogger(__name__)

type Device = int | str | None


def open_backend(name: str, device: Device = None) -> Backend:
    """Return the backend `name` on `device`, or raise `BackendUnavailableError`."""
    return import_backend(name).open_device(*parse_device(device))


def select_backend(
    name: str, device: Device, data: Any, operations: float, float64: bool = False
) -> Backend:
    """Select the backend for a job, and log the reason.

    `name` and `device` are the user's parameters, `data` is the job's input and `operations` its
    estimated floating-point operation count. `float64` says that the job cannot use float32.
    """
    backend, reason = _select_with_reason(name, device, data, operations, float64)
    auto.history.record_job(backend, operations)
    level = logging.INFO if operations >= auto.WARM_OPERATIONS else logging.DEBUG
    logger.log(level, "The job runs on %s (%s). %s", backend.name, backend.device or "cpu", reason)
    return backend


def _select_with_reason(
    name: str, device: Device, data: Any, operations: float, float64: bool
) -> BackendSelection:
    if name not in CHOICES:
        raise ValueError(f"backend must be one of {', '.join(map(repr, CHOICES))}, not {name!r}.")
    owner = find_array_backend(data)
    if owner is not None and (
        name == owner.name or (name == "auto" and owner.is_selected_by_input)
    ):
        backend = owner if device is None else open_backend(owner.name, device)
        return BackendSelection(backend, "The input is an array of that library.")
    if name != "auto":
        return BackendSelection(open_backend(name, device), "That backend was requested.")
    kind, index = parse_device(device)
    if kind == "cpu":
        return BackendSelection(open_backend("numpy"), "The CPU was requested.")
    if device is not None:
        return BackendSelection(auto.open_gpu(BACKENDS, index), "A GPU was requested.")
    return auto.select_by_size(operations, float64)


def find_array_backend(data: Any) -> Backend | None:
    """Return the backend that holds a CuPy, JAX or torch array, or None for other data."""
    for name, spec in BACKENDS.items():
        if spec.owns_array(data):
            return import_backend(name).get_array_backend(data)
    return None


def get_array_backend(array: Any) -> Backend:
    """Return the backend that holds `array`, which is NumPy's for host data."""
    return find_array_backend(array) or open_backend("numpy")


def to_backend_or_numpy(backend: Backend, array: Any) -> Any:
    """Return `array` unchanged if `backend` holds it, and otherwise on the host."""
    return array if find_array_backend(array) is backend else to_numpy(array)


def to_numpy(data: Any) -> Any:
    """Convert a CuPy, JAX or torch array to NumPy, possibly sharing memory. Pass on other data."""
    owner = find_array_backend(data)
    return data if owner is None else owner.to_numpy(data)


def convert_like(template: Any, result: Array) -> Any:
    """Convert `result` to the array type and device of `template`.

    `result` is on the host or already on that device. Call this outside any `device_context()`,
    which would hide the caller's JAX x64 mode.
    """
    owner = find_array_backend(template)
    if owner is None:
        return result
    dtype = owner.get_result_dtype(result.dtype)
    with owner.device_context():
        return owner.asarray(result, dtype)


def parse_device(device: Device) -> tuple[str | None, int | None]:
    """Split `device` into its kind ("cpu" or "gpu") and its index. None means unspecified."""
    if device is None:
        return None, None
    if isinstance(device, Integral) and not isinstance(device, bool) and int(device) >= 0:
        return None, int(device)
    match = re.fullmatch(r"(cpu|gpu|cuda|mps)(?::(\d+))?", str(device))  # Or a `torch.device`.
    if match is None:
        raise ValueError(
            f"device must be None, an index, 'cpu', 'gpu' or such as 'gpu:1', not {device!r}."
        )
    if match[1] == "mps":
        raise BackendUnavailableError(MPS_UNSUPPORTED)
    return "cpu" if match[1] == "cpu" else "gpu", None if match[2] is None else int(match[2])
