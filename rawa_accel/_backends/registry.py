"""The table of backends. It imports no array library, so that the command line starts quickly."""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

MPS_UNSUPPORTED = "Apple's GPU ('mps') has no float64, which RaWa needs. Use the CPU."


class BackendUnavailableError(RuntimeError):
    """The requested backend or device cannot run on this machine."""


class BackendSpec(NamedTuple):
    """What is known about a backend before it is imported."""

    module: str
    """Defines `open_device(kind, index)` and, with an `array_type`, `get_array_backend(array)`."""
    requirement: str
    array_type: tuple[str, str] | None = None
    """The module and class name of its arrays."""
    may_have_gpu: Callable[[], bool] = lambda: False
    """A cheap precondition for a GPU, because importing a library takes a second or more."""

    @property
    def install_command(self) -> str:
        return f"pip install {self.requirement} (in a clone of rawa-accel)"

    def owns_array(self, data: Any) -> bool:
        """Return whether `data` is an array of this library, without importing the library."""
        module_name, class_name = self.array_type or ("", "")
        return isinstance(data, getattr(sys.modules.get(module_name), class_name, ()))


@cache
def _has_cuda_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


# In the order in which backend="auto" tries them for a GPU. /dev/kfd belongs to AMD's driver.
BACKENDS = {
    "numpy": BackendSpec("numpy.backend", "."),
    "cupy": BackendSpec(
        "cupy.backend",
        '".[cuda13]" or ".[cuda12]"',
        ("cupy", "ndarray"),
        lambda: "cupy" in sys.modules or _has_cuda_driver(),
    ),
    "torch": BackendSpec(
        "torch",
        '".[torch]"',
        ("torch", "Tensor"),
        lambda: "torch" in sys.modules or _has_cuda_driver() or os.path.exists("/dev/kfd"),
    ),
    "jax": BackendSpec(
        "jax", '".[jax]"', ("jax", "Array"), lambda: find_spec("jax_plugins") is not None
    ),
}
CHOICES = ("auto", *BACKENDS)
"""The valid values of the `backend` parameter."""


def import_backend(name: str) -> Any:
    """Return the module of the backend `name`, or raise `BackendUnavailableError`."""
    spec = BACKENDS[name]
    try:
        return import_module(f"{__package__}.{spec.module}")
    except (ImportError, OSError, RuntimeError) as error:  # A broken install raises any of these.
        raise BackendUnavailableError(
            f"The {name} backend cannot be imported ({error}). Run: {spec.install_command}."
        ) from error
