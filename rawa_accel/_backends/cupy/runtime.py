"""Compilation and launch of the CUDA kernels, and translation of CUDA's allocation failures."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import cupy
import numpy as np

from rawa_accel._backends.base import KernelSpec, MatmulPrecision
from rawa_accel._backends.generic import CANCELLATION_RATIO
from rawa_accel._utils.arrays import Array

THREADS = 256
"""The thread count of every block."""
MAX_GRID_BLOCKS = 65535
"""The limit on a grid's second and third dimensions."""
NVRTC_OPTIONS = ("--std=c++17",)
# Tensor-core dot products have fewer digits to lose, so more pairs count as cancelled.
_SCALED_CANCELLATION_RATIO = 2.0**-6
# cuBLAS and cuSOLVER report NOT_INITIALIZED when a full GPU has no memory for a handle.
_OUT_OF_MEMORY_STATUSES = (
    "cudaErrorMemoryAllocation",
    "_ERROR_OUT_OF_MEMORY",
    "_STATUS_ALLOC_FAILED",
    "_STATUS_NOT_INITIALIZED",
)


class CudaProgram(NamedTuple):
    """The kernel `name` in the file `name`.cu, for `bits`-bit floats, with its constants."""

    name: str
    bits: int
    constants: tuple[tuple[str, float], ...]

    @classmethod
    def from_constants(cls, name: str, bits: int, **constants: float) -> "CudaProgram":
        return cls(name, bits, tuple(constants.items()))

    def build_source(self) -> str:
        lines = [f"using Real = {'float' if self.bits == 32 else 'double'};"]
        for name, value in self.constants:
            lines.append(f"[[maybe_unused]] constexpr auto {name.upper()} = {str(value).lower()};")
        directory = files("rawa_accel._backends.cupy")
        for name in ("common.cuh", f"{self.name}.cu"):
            lines.append((directory / name).read_text("ascii"))
        return "\n".join(lines)

    def launch(
        self, grid: tuple[int, ...], arrays: list[Array], *sizes: int, shared_bytes: int = 0
    ) -> None:
        """Launch `grid` blocks on the current stream, with `shared_bytes` of dynamic shared memory.

        The kernel's arguments are `arrays` and then `sizes`. CuPy checks no argument, so `arrays`
        must be C-contiguous.
        """
        kernel = _compile_kernel(self)
        if shared_bytes:  # Every thread sets the same limit, so this cannot race.
            kernel.max_dynamic_shared_size_bytes = get_max_shared_bytes()
        kernel(grid, (THREADS,), (*arrays, *map(np.int64, sizes)), shared_mem=shared_bytes)


@cache
def _compile_kernel(program: CudaProgram) -> Any:
    return cupy.RawKernel(program.build_source(), program.name, NVRTC_OPTIONS)


def get_max_shared_bytes() -> int:
    """Return the dynamic shared memory that a launch may add to any kernel's static amount."""
    return cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"] - 48 * 1024


def get_spec_constants(spec: KernelSpec) -> dict[str, float]:
    """Return the constants of a kernel that reads dot products. `scaled` ones are from float16."""
    scaled = spec.dots is not MatmulPrecision.FULL
    return {
        "root": spec.root,
        "direct": spec.direct,
        "scaled": scaled,
        "cancellation_ratio": _SCALED_CANCELLATION_RATIO if scaled else CANCELLATION_RATIO,
    }


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Raise a CUDA library's allocation failure as `MemoryError`, and free memory for a retry."""
    try:
        yield
    except Exception as error:
        is_allocation_failure = any(status in str(error) for status in _OUT_OF_MEMORY_STATUSES)
        if isinstance(error, MemoryError) or not is_allocation_failure:
            raise
        # The libraries allocate outside CuPy's pool, which may hold all the free memory.
        cupy.get_default_memory_pool().free_all_blocks()
        raise MemoryError(
            f"The GPU, or the host's pinned memory, is full ({str(error).strip()}). "
            "nvidia-smi shows what uses it."
        ) from error


def get_bit_width(array: Array) -> int:
    return 8 * array.dtype.itemsize


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def select_group_size(n_classes: int, sizes: tuple[int, ...]) -> int:
    """Return the smallest of the compiled `sizes` that covers `n_classes` in the fewest groups."""
    return min(sizes, key=lambda size: (ceil_div(n_classes, size), size))


def compute_squared_norms(points: Array, axis: int = 1) -> Array:
    return cupy.sum(points * points, axis=axis)
