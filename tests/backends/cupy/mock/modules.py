"""Registration of the mock's parts under CuPy's module names."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
from scipy.linalg import get_lapack_funcs

from tests.backends.cupy.mock import arrays, cublas, cusolver, runtime
from tests.backends.cupy.mock.arrays import run_operation
from tests.backends.cupy.mock.signatures import enforce_signature, real_cupy, real_cupyx
from tests.backends.cupy.mock.usage import get_usage

_SITE = Path(real_cupy.__file__).parents[1]
_HOST_FUNCTIONS = ("issubdtype", "isdtype", "result_type", "can_cast", "broadcast_shapes")


def _register(name, module):
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
    return module


def _create_module(name, **members):
    module = ModuleType(name)
    vars(module).update(members, __path__=[])
    return _register(name, module)


def _load_real_source(name, path):
    spec = spec_from_file_location(name, _SITE / path)
    spec.loader.exec_module(module := module_from_spec(spec))
    return _register(name, module)


def _wrap_shared_members(numpy_module, cupy_module, prefix=""):
    """Return the members of both modules, with NumPy's behaviour and CuPy's signatures."""
    members = {}
    for name in set(vars(numpy_module)) & set(vars(cupy_module)):
        value = getattr(numpy_module, name)
        if name.startswith("_") or isinstance(value, ModuleType):
            continue
        is_function = (
            callable(value) and not isinstance(value, type) and name not in _HOST_FUNCTIONS
        )
        members[name] = (
            enforce_signature(prefix + name)(_wrap_as_device_function(value))
            if is_function
            else value
        )
    return members


def _wrap_as_device_function(function):
    def run(*args, **kwargs):
        if function in (_cholesky, np.linalg.eigh) and real_cupyx.geterr()["linalg"] == "raise":
            get_usage().waits["cuSOLVER status"] += 1
        return run_operation(function, *args, written=kwargs.get("out"), **kwargs)

    return run


def _cholesky(a):
    """Read the lower triangle and, like CuPy, fail silently outside `errstate(linalg="raise")`."""
    factor, status = get_lapack_funcs("potrf", [a])(a, lower=True)
    if status and real_cupyx.geterr()["linalg"] == "raise":
        raise np.linalg.LinAlgError(f"Error reported by potrf in cuSOLVER. devInfo = {status}.")
    # What a failed factorisation leaves behind need not look wrong.
    return np.ascontiguousarray(np.eye(len(a), dtype=a.dtype) if status else factor)


def _require_device_arrays(*values):
    assert all(isinstance(value, arrays.ndarray) for value in values)


def _select_members(owner, *names):
    return {name: getattr(owner, name) for name in names}


def register_modules():
    """Register the mock's modules in `sys.modules`."""
    _create_module(
        "cupy",
        **_wrap_shared_members(np, real_cupy)
        | _select_members(arrays, "ndarray", "array", "asarray", "empty", "RawKernel"),
        __version__=real_cupy.__version__,
        get_default_memory_pool=runtime.MemoryPool,
        _core=SimpleNamespace(elementwise_copy=lambda a, out: out.__setitem__(..., a)),
    )
    _create_module("cupy.fft", **_wrap_shared_members(np.fft, real_cupy.fft, "fft."))
    _create_module(
        "cupy.linalg",
        **_wrap_shared_members(np.linalg, real_cupy.linalg, "linalg.")
        | {"cholesky": enforce_signature("linalg.cholesky")(_wrap_as_device_function(_cholesky))},
        _util=SimpleNamespace(_assert_cupy_array=_require_device_arrays),
    )
    _create_module(
        "cupy.cuda",
        **_select_members(runtime, "Device", "Stream", "get_current_stream"),
        cublas=cublas,
        memory=SimpleNamespace(OutOfMemoryError=runtime.OutOfMemoryError),
    )
    handles = dict.fromkeys(["get_cublas_handle", "get_cusolver_handle"], lambda: 0)
    _create_module("cupy.cuda.device", Device=runtime.Device, **handles)
    calls = "getDevice", "getDeviceCount", "getDeviceProperties", "memGetInfo", "CUDARuntimeError"
    _create_module(
        "cupy.cuda.runtime", **_select_members(runtime, *calls, "CUDA_R_16F", "CUDA_R_32F")
    )
    for name in ("cupy_backends", "cupy_backends.cuda", "cupy_backends.cuda.libs"):
        _create_module(name, cublas=cublas, cusolver=cusolver)
    _load_real_source("cupy.cublas", "cupy/cublas.py")

    _create_module(
        "cupyx",
        **_select_members(real_cupyx, "errstate", "geterr"),
        empty_pinned=runtime.empty_pinned,
    )
    _create_module("cupyx.cusolver")
    _create_module("cupyx.scipy")
    unregistered = SimpleNamespace(implements=lambda name: lambda function: function)
    linalg = _create_module("cupyx.scipy.linalg", _uarray=unregistered)
    path = "cupyx/scipy/linalg/_solve_triangular.py"
    linalg.solve_triangular = _load_real_source(f"{linalg.__name__}._solve", path).solve_triangular
