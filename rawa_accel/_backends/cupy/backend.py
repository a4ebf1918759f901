"""The CuPy backend: cuBLAS and cuSOLVER on tiles, and custom CUDA kernels for the rest.

All computation runs on the caller's current stream. A model's cached arrays are complete before the
call that created them returns, so threads with their own streams can share the model. Inside
`solver_context`, where arrays belong to one thread, uploads are asynchronous.
"""

import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import array_api_compat.cupy
import cupy
import cupyx
import numpy as np

from rawa_accel._backends.base import KernelSpec, MatmulPrecision
from rawa_accel._backends.cupy.product import (
    ROWS_PER_THREAD,
    CudaPackedModel,
    ProductKernel,
    fits_in_shared_memory,
    select_classes_per_block,
)
from rawa_accel._backends.cupy.runtime import get_bit_width, translate_memory_errors
from rawa_accel._backends.cupy.streaming import BatchStreamer
from rawa_accel._backends.cupy.tensor_cores import SplitKernel
from rawa_accel._backends.cupy.tiles import BlockKernel, SymmetricKernel
from rawa_accel._backends.cupy.validation import KernelValidator, describe_failure
from rawa_accel._backends.gpu import (
    GPU_PROFILE,
    MIN_TENSOR_CORE_FEATURES,
    AcceleratorBackend,
    GpuArchitecture,
)
from rawa_accel._backends.registry import BACKENDS, BackendUnavailableError
from rawa_accel._utils.arrays import Array, HostArray, Tiles
from rawa_accel._utils.memory import retry_on_out_of_memory

# Importing these loads NVIDIA's libraries, which CuPy can be installed without.
_LIBRARIES = {"cupy.cublas": "cuBLAS", "cupyx.scipy.linalg": "cuBLAS", "cupyx.cusolver": "cuSOLVER"}
# Blocks per multiprocessor: enough that the last, partial wave costs little.
_WAVES = 16
# A batch is short enough for Ctrl-C and for the copies to overlap, and pins little memory.
_MAX_BATCH_OPERATIONS = 2e12
_MAX_BATCH_BYTES = 2**27
_MAX_BATCH_ROWS = 2**18
_SMALL_BATCH_BYTES = 2**20
# An asynchronous upload pins a host copy, and CuPy never releases that memory.
_MAX_QUEUED_BYTES = 2**26
# The fused product keeps dot products in registers, so tensor cores help from few features.
_MIN_FUSED_TENSOR_CORE_FEATURES = 9
# With fewer features, close pairs are too common to recompute their distances one by one.
_MIN_DIRECT_TENSOR_CORE_FEATURES = 48


class _SolverState(threading.local):
    """One thread's state inside `solver_context`."""

    queued_bytes: int | None = None
    """The bytes uploaded since the thread last synchronised, or None outside the context."""

    def record_synchronization(self) -> None:
        if self.queued_bytes:
            self.queued_bytes = 0


class CupyBackend(AcceleratorBackend):
    name = "cupy"
    is_gpu = True

    def __init__(self, index: int) -> None:
        super().__init__(array_api_compat.cupy, cupy.cuda.Device(index))
        self.n_devices = cupy.cuda.runtime.getDeviceCount()
        self.validator = KernelValidator(index)
        self._solver_state = _SolverState()
        with self.device_context():
            self._properties = cupy.cuda.runtime.getDeviceProperties(index)
            self._architecture = GpuArchitecture(
                self._properties["major"], self._properties["minor"]
            )
            self._block_count = _WAVES * self._properties["multiProcessorCount"]
            self._streamer = BatchStreamer(self)
            self.allows_float32 = _has_full_float32_precision()
            float64 = self.device.attributes.get("SingleToDoublePrecisionPerfRatio", 2)
        self.profile = GPU_PROFILE._replace(float64=float(float64))

    def describe(self) -> str:
        spec = KernelSpec(root=False, direct=False)
        with self.device_context():
            for bits, rows in ROWS_PER_THREAD.items():
                self.validator.is_valid(ProductKernel(bits, spec, 10, rows[10], from_gram=False))
                self.validator.is_valid(BlockKernel(bits, spec))
                self.validator.is_valid(SymmetricKernel(bits, 10))
        major, minor, _ = self._architecture
        parts = [f"{self._properties['name'].decode()}, sm_{major}{minor}"]
        parts.append(f"CuPy {cupy.__version__}")
        if not self.allows_float32:
            parts.append("float64 only, since TF32 is switched on (unset CUPY_TF32)")
        elif self.supports_precision(MatmulPrecision.SPLIT, sys.maxsize):
            parts.append("tensor cores for wide data")
        failures = [describe_failure(*failure) for failure in self.validator.failures.items()]
        return "; ".join(parts + (failures or ["the fused kernels passed validation"]))

    @contextmanager
    def device_context(self) -> Iterator[None]:
        # A `Device` stores the previous device, so threads cannot share one.
        with cupy.cuda.Device(self.device.id), translate_memory_errors():
            yield

    @contextmanager
    def solver_context(self) -> Iterator[None]:
        with self.device_context():
            if self._solver_state.queued_bytes is not None:
                yield
                return
            self._solver_state.queued_bytes = 0
            try:
                yield
            finally:
                queued, self._solver_state.queued_bytes = self._solver_state.queued_bytes, None
            if queued:
                cupy.cuda.get_current_stream().synchronize()

    def asarray(self, array: Array, dtype: Any = None) -> Array:
        if isinstance(array, cupy.ndarray):
            return cupy.asarray(array, dtype, order="C")
        array = np.asarray(array)
        host = np.asarray(array, dtype or array.dtype.newbyteorder("="), order="C")
        queued = self._solver_state.queued_bytes
        if queued is not None and queued + host.nbytes <= _MAX_QUEUED_BYTES:
            self._solver_state.queued_bytes = queued + host.nbytes
            return cupy.asarray(host)
        result = cupy.empty(host.shape, host.dtype)
        result.set(host)
        cupy.cuda.get_current_stream().synchronize()
        self._solver_state.record_synchronization()
        return result

    def to_numpy(self, array: Array) -> HostArray:
        with self.device_context():
            host = array.get()
        self._solver_state.record_synchronization()
        return host

    def get_free_bytes(self) -> int:
        with self.device_context():
            pool = cupy.get_default_memory_pool()
            free = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
            limit = pool.get_limit()
            return max(0, min(free, limit - pool.used_bytes())) if limit else free

    def stream(
        self, function: Callable[[Array], Array], batches: Iterable[HostArray]
    ) -> Iterator[HostArray]:
        return self._streamer.stream(function, batches)

    def apply(self, function: Callable[[Array], Array], batch: Array) -> Array:
        return retry_on_out_of_memory(translate_memory_errors()(function), batch, cupy.concatenate)

    def get_batch_size(self, n_queries: int, n_centres: int, n_features: int, n_values: int) -> int:
        entries = n_features + n_values + 8
        row_operations = 2 * n_centres * entries
        rows = min(_MAX_BATCH_ROWS, max(1024, int(_MAX_BATCH_OPERATIONS / row_operations)))
        if 8 * entries * n_queries > _SMALL_BATCH_BYTES:  # Querying the free memory is slow.
            # Two batches are pending, and a row-wise function makes several copies of one.
            rows = min(rows, min(_MAX_BATCH_BYTES, self.get_free_bytes() // 16) // (8 * entries))
        return max(1, min(n_queries, rows // 128 * 128 or rows))

    def get_tile_size(self, size: int, n_features: int = 0) -> int:
        # A float64 tile takes at most 1/256 of the memory: 4,096 rows on an 80 GB GPU.
        side = 2 ** int(math.log2(self._properties["totalGlobalMem"] / (8 * 256)) / 2)
        return side if size <= 32 * side else 2 * side

    def supports_precision(self, dots: MatmulPrecision, n_features: int) -> bool:
        min_features = _MIN_FUSED_TENSOR_CORE_FEATURES
        if not self._architecture.prefers_tensor_cores(dots, n_features, min_features):
            return False
        with self.device_context():
            return self.validator.is_valid(SplitKernel(dots))

    def get_roundoff(self, n_features: int, dots: MatmulPrecision = MatmulPrecision.FULL) -> float:
        if self.supports_precision(dots, n_features):
            return self._architecture.get_roundoff(dots, n_features)
        # Each addition rounds to the nearest, so the errors add up as a random walk.
        return math.sqrt(n_features) * 2.0**-24 if self.allows_float32 else 2.0**-10

    def _select_precision(self, spec: KernelSpec, points: Array, min_features: int) -> KernelSpec:
        """Return `spec` with the lowest precision that it allows and that is faster here."""
        is_eligible = get_bit_width(points) == 32 and points.shape[1] >= min_features
        allowed = [dots for dots in MatmulPrecision if dots <= spec.dots and is_eligible]
        selected = (
            dots for dots in reversed(allowed) if self.supports_precision(dots, points.shape[1])
        )
        return spec._replace(dots=next(selected, MatmulPrecision.FULL))

    def compute_kernel_block(self, a: Array, b: Array, spec: KernelSpec) -> Array:
        selected = self._select_precision(spec, a, MIN_TENSOR_CORE_FEATURES)
        for candidate in (selected, spec._replace(dots=MatmulPrecision.FULL)):
            if self.validator.is_valid(variant := BlockKernel(get_bit_width(a), candidate)):
                return variant.run(a, b, self._block_count)
        return super().compute_kernel_block(a, b, spec)

    def pack_model(self, centres: Array, values: Array, spec: KernelSpec) -> CudaPackedModel:
        min_features = _MIN_DIRECT_TENSOR_CORE_FEATURES if spec.direct else 0
        spec = self._select_precision(spec, centres, min_features)
        classes = select_classes_per_block(values)
        in_lane_order = fits_in_shared_memory(spec.dots, centres.shape[1], classes)
        packed_model = CudaPackedModel.from_arrays(centres, values, spec, classes, in_lane_order)
        if self._solver_state.queued_bytes is None:
            cupy.cuda.get_current_stream().synchronize()
        return packed_model

    def multiply_kernel(self, queries: Array, packed_model: CudaPackedModel) -> tuple[Array, Array]:
        for dots in (packed_model.spec.dots, MatmulPrecision.FULL):
            variant = ProductKernel.select(queries.shape[0], packed_model, dots)
            if self.validator.is_valid(variant):
                return variant.run(queries, packed_model, self._block_count, self.get_free_bytes)
        return super().multiply_kernel(queries, super().pack_model(*packed_model.remove_padding()))

    def multiply_symmetric(self, tiles: Tiles, values: Array) -> Array:
        variant = SymmetricKernel.select(values)
        if not self.validator.is_valid(variant):
            return super().multiply_symmetric(tiles, values)
        return variant.run(tiles, values, self._block_count)

    def factor_tile(self, tile: Array, ridge: Array) -> Array | None:
        tile = cupy.ascontiguousarray(tile)
        diagonal = tile.reshape(-1)[:: tile.shape[0] + 1]
        diagonal += ridge
        status = _factor_in_place(tile)
        # One download gives both the status and any NaN, which cuSOLVER may not report.
        pivots = self.to_numpy(diagonal * (status == 0))
        return tile if np.all(np.isfinite(pivots) & (pivots > 0)) else None

    def divide_tile(self, tile: Array, factor: Array) -> Array:
        rhs = cupy.ascontiguousarray(tile).T
        return _solve_triangular(factor, rhs, transpose=False, overwrite=True).T

    def subtract_product(self, tile: Array, a: Array, b: Array) -> Array:
        tile = cupy.ascontiguousarray(tile)
        if a is b:
            a = cupy.ascontiguousarray(a)
            return cupy.cublas.syrk("N", a, out=tile, alpha=-1.0, beta=1.0, lower=True)
        return cupy.cublas.gemm("N", "T", a, b, out=tile, alpha=-1.0, beta=1.0)

    def solve_triangular(self, factor: Array, rhs: Array, transpose: bool) -> Array:
        return _solve_triangular(factor, rhs, transpose, overwrite=False)

    def eigh(self, matrix: Array) -> tuple[Array, Array]:
        with cupyx.errstate(linalg="raise"):  # Otherwise CuPy ignores cuSOLVER's status.
            return super().eigh(matrix)


def _factor_in_place(tile: Array) -> Array:
    """Overwrite `tile` with its lower Cholesky factor. Return cuSOLVER's status, on the device.

    `cupy.linalg.cholesky` would copy the tile, and either ignore the status or wait for it.
    """
    from cupy_backends.cuda.libs import cublas, cusolver

    name, size = "spotrf" if get_bit_width(tile) == 32 else "dpotrf", len(tile)
    handle = cupy.cuda.device.get_cusolver_handle()
    # cuSOLVER is column-major, so the lower triangle here is its upper one.
    matrix = handle, cublas.CUBLAS_FILL_MODE_UPPER, size, tile.data.ptr, size
    length = getattr(cusolver, f"{name}_bufferSize")(*matrix)
    workspace, status = cupy.empty(length, tile.dtype), cupy.empty(1, np.int32)
    getattr(cusolver, name)(*matrix, workspace.data.ptr, length, status.data.ptr)
    return status


def _solve_triangular(factor: Array, rhs: Array, transpose: bool, overwrite: bool) -> Array:
    # CuPy would copy the factor into Fortran order, which its transpose already has.
    return cupyx.scipy.linalg.solve_triangular(
        factor.T, rhs, trans="N" if transpose else "T", lower=False, overwrite_b=overwrite
    )


def _has_full_float32_precision() -> bool:
    """Test a product, because TF32 can be forced in several ways. This also tests cuBLAS."""
    matrix = np.full((256, 256), 1 + 2.0**-20, np.float32)
    product = cupy.asarray(matrix) @ cupy.asarray(np.eye(256, dtype=np.float32))
    exact = np.array_equal((product - 1).get(), matrix - 1)
    switches = (os.environ.get(name, "0") for name in ("CUPY_TF32", "NVIDIA_TF32_OVERRIDE"))
    return exact and all(value in ("", "0") for value in switches)


@cache
def _get_unavailable_reason() -> str | None:
    """Return why no device can be used, or None. It cannot change while the process runs."""
    try:
        if cupy.cuda.runtime.getDeviceCount() == 0:
            return "CuPy sees no GPU. Check CUDA_VISIBLE_DEVICES."
    except RuntimeError as error:
        return (
            f"CuPy finds no GPU with a working driver ({error}). Install NVIDIA's driver for this "
            "CUDA version, and check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    for module, library in _LIBRARIES.items():
        try:
            import_module(module)
        except ImportError as error:
            cause = str(error).strip().partition("\n")[0]
            return f"CuPy cannot load {library} ({cause}). Run: {BACKENDS['cupy'].install_command}."
    return None


_lock = threading.Lock()
_backends_by_index: dict[int, CupyBackend | str] = {}
"""The backend of each opened device, or the reason why it cannot be opened."""


def open_device(kind: str | None, index: int | None) -> CupyBackend:
    if kind == "cpu":
        raise BackendUnavailableError(
            "The cupy backend runs only on a GPU. For the CPU use backend='numpy' or 'jax'."
        )
    if reason := _get_unavailable_reason():
        raise BackendUnavailableError(reason)
    count = cupy.cuda.runtime.getDeviceCount()
    if index is not None and index >= count:
        raise BackendUnavailableError(f"CuPy has no device {index}: it sees {count}.")
    index = cupy.cuda.runtime.getDevice() if index is None else index
    with _lock:
        if index not in _backends_by_index:
            _backends_by_index[index] = _create_backend(index)
    backend = _backends_by_index[index]
    if isinstance(backend, str):
        raise BackendUnavailableError(backend)
    return backend


def _create_backend(index: int) -> CupyBackend | str:
    try:
        return CupyBackend(index)
    except Exception as error:
        reason = f"CuPy cannot use GPU {index} ({type(error).__name__}: {str(error).strip()})."
        # A full or busy GPU may be free at the next call, so that failure is not cached.
        if isinstance(error, MemoryError | cupy.cuda.runtime.CUDARuntimeError):
            raise BackendUnavailableError(f"{reason} nvidia-smi shows what uses it.") from error
        return f"{reason} For NVRTC and the CUDA headers, run: {BACKENDS['cupy'].install_command}."


def get_array_backend(array: Array) -> CupyBackend:
    return open_device("gpu", array.device.id)
