"""Execution of a CUDA kernel's source on the host, through `fibers.h`."""

import ctypes
import fcntl
import hashlib
import os
import re
import subprocess
import threading
from functools import cache
from pathlib import Path

import numpy as np

HEADER_DIRECTORY = Path(__file__).parent
# Shared by test runs and by their workers.
CACHE = HEADER_DIRECTORY.parents[1] / ".emulation_cache"

_COMPILE = "g++ -std=c++17 -O2 -shared -fPIC -fno-strict-aliasing -U_FORTIFY_SOURCE -xc++ -"
_ENTRY = """
extern "C" int launch(const unsigned* grid, unsigned n_threads, void** arguments) {
    return fibers::launch([] { fibers::call(%s); }, grid, n_threads, arguments);
}
extern "C" void set_up(unsigned shared_bytes, void* multiply, int group, int bits) {
    fibers::launch_bytes = shared_bytes;
    fibers::tensor_cores = {decltype(fibers::TensorCores::multiply)(multiply), group, bits};
}
extern "C" int64_t bytes_fetched() { return fibers::bytes_fetched; }
"""
_ERROR_MESSAGES = {
    1: "some threads skipped a barrier",
    2: "a misaligned copy",
    3: "an unfinished copy",
    4: "some lanes skipped an exchange",
    5: "a write past the launch's shared memory",
}
_ALIGNMENT, _MARGIN = 256, 4096
_running = threading.Lock()


class KernelError(AssertionError):
    """A launch that a GPU would refuse, or that would be undefined on one."""


def _compile_library(source):
    digest = hashlib.sha256((_COMPILE + source).encode()).hexdigest()[:24]
    path, partial = CACHE / f"{digest}.so", CACHE / f"{digest}.partial"
    CACHE.mkdir(exist_ok=True)
    with open(CACHE / f"{digest}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            command = [*_COMPILE.split(), "-o", partial]
            done = subprocess.run(command, input=source, text=True, capture_output=True)
            if done.returncode:
                raise SyntaxError(done.stderr)
            os.replace(partial, path)
    return ctypes.CDLL(str(path))


@cache
class HostKernel:
    def __init__(self, source, name):
        self._library = _compile_library(
            (HEADER_DIRECTORY / "fibers.h").read_text() + source + _ENTRY % name
        )
        self._library.bytes_fetched.restype = ctypes.c_int64
        types = {"Index": np.int64, "double": np.float64, "Half": np.float16}
        types["Real"] = np.float32 if "Real = float" in source else np.float64
        declared = re.search(rf"\b{name}\(([^)]*)\) {{", re.sub("//.*", "", source))[1]
        self.parameters = [
            (types[kind], bool(pointer), bool(pointer and not const))
            for const, kind, pointer in re.findall(r"(?:^|,)\s*(const )?(\w+)(\*)?", declared)
        ]
        """The type of each, whether it is an array, and whether it is written."""

    def __call__(self, grid, block, arguments, offsets, shared_bytes, gpu_model):
        """Run, and return the bytes read through `start_copy` and `load_streaming`.

        `offsets` says how many bytes into its allocation each array starts.
        """
        grid = (*grid, 1, 1)[:3]
        if min(grid) < 1 or max(grid[1:]) > 65535 or tuple(block) != (256,):
            raise KernelError(f"invalid grid {grid} or block {block}")
        values, guarded = [], []
        for (dtype, is_array, is_written), given, offset in zip(
            self.parameters, arguments, offsets, strict=True
        ):
            if not isinstance(given, np.ndarray if is_array else dtype) or given.dtype != dtype:
                raise KernelError(f"expected {dtype.__name__}, got {given!r}")
            if is_array:
                guarded.append((_GuardedArray(given, offset, len(guarded)), is_written))
            values.append(ctypes.c_int64(guarded[-1][0].inside.ctypes.data if is_array else given))
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        with _running:
            self._library.set_up(
                shared_bytes, _load_tensor_core_model().multiply, gpu_model.group, gpu_model.bits
            )
            status = self._library.launch((ctypes.c_uint * 3)(*grid), block[0], pointers)
            fetched = self._library.bytes_fetched()
        if status:
            raise KernelError(_ERROR_MESSAGES[status])
        for array, is_written in guarded:
            if is_written:
                array.copy_back()
        return fetched


@cache
def _load_tensor_core_model():
    return _compile_library((HEADER_DIRECTORY / "tensor_cores.h").read_text())


def multiply_like_tensor_cores(left, right, group, bits):
    """Return left·rightᵀ for float16 matrices, rounded as in `tensor_cores.h`."""
    (height, depth), width = left.shape, len(right)
    assert depth % group == 0
    finite = np.isfinite(left).all(axis=1)[:, None] & np.isfinite(right).all(axis=1)
    right = np.pad(right, ((0, -width % 16), (0, 0)))
    result = np.zeros((height, len(right)), np.float32)
    panels = right.reshape(-1, 16, depth).transpose(0, 2, 1)
    arrays = [*(np.ascontiguousarray(each, np.float32) for each in (left, panels)), result]
    addresses = [ctypes.c_void_p(each.ctypes.data) for each in arrays]
    _load_tensor_core_model().multiply(*addresses, height, len(right), depth, group, bits)
    return np.where(finite, result[:, :width], np.nan)


class _GuardedArray:
    """A copy, aligned as on a GPU, between margins of NaN that show stray reads and writes."""

    def __init__(self, array, offset, number):
        if not array.flags.c_contiguous:
            raise KernelError("an array is not C-contiguous")
        # A NaN in either precision. Arithmetic keeps its bits, so each array has its own.
        self.nan = 0x7FF80000 + number
        self.words = array.reshape(-1).view(np.uint32)
        self.whole = np.full(len(self.words) + (_MARGIN + _ALIGNMENT) // 2, self.nan, np.uint32)
        start = (_MARGIN + (offset - self.whole.ctypes.data) % _ALIGNMENT) // 4
        self.inside = self.whole[start : start + len(self.words)]
        self.inside[:] = self.words

    def copy_back(self):
        self.words[:] = self.inside
        self.inside[:] = self.nan
        if (self.whole != self.nan).any():
            raise KernelError("a write out of bounds")
