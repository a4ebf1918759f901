"""A mock of CuPy for machines without a GPU. It is stricter than the real library.

The backend, array-api-compat's CuPy namespace and CuPy's own Python wrappers of cuBLAS all run
unchanged on top of it. It is visible only inside `install_mock()`.
"""

import shutil
import sys
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import pytest

_REPLACED = (
    "cupy",
    "cupyx",
    "cupy_backends",
    "array_api_compat.cupy",
    "rawa_accel._backends.cupy.backend",
    "rawa_accel._backends.cupy",
)
_BACKEND = "rawa_accel._backends.cupy.backend"


class GpuModel(NamedTuple):
    """A GPU model. Set `machine.gpu_model` before the device is opened."""

    capability: tuple[int, int]
    float64_ratio: int
    group: int
    """How many products its tensor cores add at once."""
    bits: int
    """How many bits they keep of each. Both figures are assumptions about the hardware."""
    shared_kib: int
    """The most shared memory that a block can have."""


GPU_MODELS = {
    "V100": GpuModel((7, 0), 2, 4, 24, 96),
    "T4": GpuModel((7, 5), 32, 4, 25, 64),
    "A100": GpuModel((8, 0), 2, 8, 25, 163),
    "RTX 4090": GpuModel((8, 9), 64, 8, 25, 99),
    "H100": GpuModel((9, 0), 2, 16, 26, 227),
    "B200": GpuModel((10, 0), 2, 16, 26, 227),
    "RTX 5090": GpuModel((12, 0), 64, 16, 26, 99),
}


def _swap_modules(modules):
    """Replace the imported modules that depend on CuPy by `modules`. Return the previous ones."""
    prefixes = tuple(f"{name}." for name in _REPLACED)
    names = [name for name in list(sys.modules) if name in _REPLACED or name.startswith(prefixes)]
    previous = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(modules)
    for name in _REPLACED:
        parent, _, child = name.rpartition(".")
        if parent and name in modules:
            setattr(import_module(parent), child, modules[name])
        elif parent:
            vars(import_module(parent)).pop(child, None)
    return previous


@cache
def _load_mock_modules():
    from tests.backends.cupy.mock.modules import register_modules

    real_modules = _swap_modules({})
    try:
        register_modules()
        import_module(_BACKEND)
    finally:
        modules = _swap_modules(real_modules)
    return modules


@contextmanager
def install_mock(fresh=False):
    """Make `import cupy` return the mock, and yield its simulated machine.

    With `fresh`, the devices are opened, and their kernels validated, as if for the first time.
    """
    if shutil.which("g++") is None or find_spec("cupy") is None:
        pytest.skip("The CuPy mock needs g++ and CuPy.")
    from tests.backends.cupy.mock.runtime import machine

    modules = _load_mock_modules()
    backend, real_modules = modules[_BACKEND], _swap_modules(modules)
    machine.reset()
    try:
        with pytest.MonkeyPatch.context() as patch:
            if fresh:
                patch.setattr(backend, "_backends_by_index", {})
                patch.setattr(
                    backend,
                    "_get_unavailable_reason",
                    cache(backend._get_unavailable_reason.__wrapped__),
                )
            yield machine
    finally:
        modules.update(_swap_modules(real_modules))
    assert not machine.races
