"""Mock device arrays. They wrap NumPy arrays, and reject mixing and implicit conversion."""

import operator
from functools import partial
from types import SimpleNamespace

import numpy as np

from tests.backends.cupy.emulation import HostKernel
from tests.backends.cupy.mock.cublas import raise_injected_error
from tests.backends.cupy.mock.runtime import (
    Allocation,
    Device,
    get_current_stream,
    is_pinned,
    machine,
)
from tests.backends.cupy.mock.signatures import enforce_signature
from tests.backends.cupy.mock.usage import get_usage, record_operation


def _unwrap(value, used):
    if isinstance(value, ndarray):
        used.append(value)
        return value.host
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if type(value) in (list, tuple):
        return type(value)(_unwrap(each, used) for each in value)
    return value


def run_operation(function, *args, written=None, **kwargs):
    """Run a NumPy function as one operation of the current stream."""
    used = []
    args = _unwrap(args, used)
    kwargs = {name: _unwrap(value, used) for name, value in kwargs.items()}
    with np.errstate(all="ignore"):
        result = function(*args, **kwargs)
    writes = [] if written is None else [written.memory]

    def wrap(value):
        if isinstance(value, tuple):
            return tuple(map(wrap, value))
        if not isinstance(value, np.ndarray | np.generic):
            return value
        value = np.asarray(value)  # CuPy has no scalars.
        for array in used:
            if value is array.host:
                return array
            if np.may_share_memory(value, array.host):
                return ndarray(value, array.memory)
        writes.append(Allocation(value))
        return ndarray(value, writes[-1])

    wrapped = wrap(result)
    if writes:  # A view needs no device.
        record_operation(function.__name__, args, result)
        get_current_stream().enqueue([array.memory for array in used], writes)
    return wrapped


class ndarray:
    __array_ufunc__ = __hash__ = None

    def __init__(self, host, memory):
        self.host, self.memory = host, memory

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __len__(self):
        return len(self.host)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key):
        return run_operation(operator.getitem, self, key)

    def __setitem__(self, key, value):
        run_operation(operator.setitem, self, key, value, written=self)

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def __matmul__(self, other):
        raise_injected_error()
        product = run_operation(operator.matmul, self, other)
        if machine.has_tf32 and product.dtype == np.float32:
            product.host.view(np.uint32)[...] &= 0xFFFFE000
        return product

    T = property(lambda self: ndarray(self.host.T, self.memory))
    device = property(lambda self: Device(self.memory.owner.device_id))
    data = property(lambda self: SimpleNamespace(ptr=self.host.ctypes.data))
    _c_contiguous = property(lambda self: self.host.flags.c_contiguous)
    _f_contiguous = property(lambda self: self.host.flags.f_contiguous)

    @enforce_signature("ndarray.get")
    def get(self, stream=None, out=None, blocking=True):
        stream, copy = stream or get_current_stream(), self.host.copy()
        if out is None:
            out = np.empty_like(copy)
        else:
            assert (out.shape, out.dtype) == (self.shape, self.dtype)
            assert blocking or (is_pinned(out) and self._c_contiguous), "the copy would block"
        stream.enqueue([self.memory], [], partial(np.copyto, out, copy))
        stream.record_trace("download")
        get_usage().downloaded += self.nbytes
        if blocking:
            stream.synchronize()
        return out

    @enforce_signature("ndarray.set")
    def set(self, arr, stream=None):
        assert (arr.shape, arr.dtype) == (self.shape, self.dtype)
        stream, sent = stream or get_current_stream(), arr.tobytes() if is_pinned(arr) else None

        def require_unchanged():
            assert sent == arr.tobytes(), "pinned memory changed while it was being uploaded"

        stream.enqueue([], [self.memory], None if sent is None else require_unchanged)
        stream.record_trace("upload" if sent is None else "pinned upload")
        get_usage().uploaded += self.nbytes
        self.host[...] = arr


def _make_method(name, in_place=False):
    def method(self, *args, **kwargs):
        function = getattr(np.ndarray, name)
        return run_operation(function, self, *args, written=self if in_place else None, **kwargs)

    return method


for _name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "flags"):
    setattr(ndarray, _name, property(operator.attrgetter(f"host.{_name}")))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    for _prefix in ("", "r", "i"):
        _full = f"__{_prefix}{_name}__"
        setattr(ndarray, _full, _make_method(_full, in_place=_prefix == "i"))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert"):
    setattr(ndarray, f"__{_name}__", _make_method(f"__{_name}__"))
_SHAPING = "astype", "copy", "reshape", "transpose", "view", "diagonal"
for _name in (*_SHAPING, "sum", "max", "min", "argmax", "all", "any"):
    setattr(ndarray, _name, enforce_signature(f"ndarray.{_name}")(_make_method(_name)))


def _make_poisoned_array(shape, dtype=float, order="C"):
    host = np.empty(shape, dtype, order)
    host.reshape(-1, order="A").view(np.uint8)[:] = 0xFF
    return host


@enforce_signature("empty")
def empty(*args, **kwargs):
    return run_operation(_make_poisoned_array, *args, **kwargs)


@enforce_signature("array")
def array(obj, dtype=None, copy=True, order="K"):
    if isinstance(obj, ndarray):
        return run_operation(np.array, obj, dtype, copy=copy, order=order or "K")

    def upload():
        return np.array(obj, dtype, order=order or "K")

    result = run_operation(upload)
    get_usage().uploaded += result.nbytes
    return result


@enforce_signature("asarray")
def asarray(a, dtype=None, order=None):
    return array(a, dtype, None, order)


class RawKernel:
    @enforce_signature("RawKernel")
    def __init__(self, code, name, options=()):
        self._code, self._name, self.max_dynamic_shared_size_bytes = code, name, 0

    @enforce_signature("RawKernel.__call__")
    def __call__(self, grid, block, args, *, shared_mem):
        assert shared_mem <= self.max_dynamic_shared_size_bytes, "CUDA_ERROR_INVALID_VALUE"
        kernel = HostKernel(machine.edit_source(self._code), self._name)
        used = []
        values = _unwrap(args, used)
        writes = [
            a.memory for a, (*_, writes) in zip(args, kernel.parameters, strict=True) if writes
        ]
        stream = get_current_stream()
        stream.enqueue([each.memory for each in used], writes)
        stream.record_trace(self._name)
        offsets = [a.data.ptr - a.memory.address if isinstance(a, ndarray) else 0 for a in args]
        get_usage().launches[self._name] += 1
        get_usage().kernel_read_bytes += kernel(
            grid, block, values, offsets, shared_mem, machine.gpu_model
        )
