"""The PyTorch backend: the generic operations on a CPU, or on an NVIDIA or AMD GPU."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import array_api_compat.torch
import numpy as np
import torch

from rawa_accel._backends.base import CPU_PROFILE, KernelSpec, MatmulPrecision
from rawa_accel._backends.generic import BLOCK_ELEMENTS, CANCELLATION_RATIO, get_log_flush_threshold
from rawa_accel._backends.gpu import GPU_PROFILE, AcceleratorBackend, GpuArchitecture
from rawa_accel._backends.registry import MPS_UNSUPPORTED, BackendUnavailableError
from rawa_accel._utils.arrays import Array, HostArray, make_slices
from rawa_accel._utils.memory import retry_on_out_of_memory

_FULL_PRECISION_MODES = ("ieee", "none")
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


class TorchBackend(AcceleratorBackend):
    name = "torch"

    def __init__(self, device: torch.device) -> None:
        super().__init__(array_api_compat.torch, device)
        # A tensor on the CPU shares its memory with NumPy, whose backend is faster there.
        self.is_gpu = self.is_selected_by_input = device.type == "cuda"
        self.profile = CPU_PROFILE._replace(byte=12.0, call=2e6, tile_call=1e7)
        self.product_elements, self._tile_size = 2**19, 768
        if self.is_gpu:
            self.n_devices = torch.cuda.device_count()
            properties = torch.cuda.get_device_properties(device)
            self._architecture = GpuArchitecture(
                properties.major, properties.minor, is_amd=torch.version.hip is not None
            )
            self.profile = GPU_PROFILE._replace(
                float64=self._architecture.float64_cost, tile_call=3e9
            )
            # Large blocks hide the launch overhead. An 80 GB GPU gets tiles of 8,192 rows.
            self.product_elements = min(2**27, properties.total_memory // 256)
            self._tile_size = 2 ** min(13, int(math.log2(properties.total_memory / 512) / 2))

    def describe(self) -> str:
        hardware = f"cpu, {torch.get_num_threads()} threads"
        hardware = torch.cuda.get_device_name(self.device) if self.is_gpu else hardware
        note = (
            "; float64 only, since TF32 is switched on" if has_reduced_float32(self.device) else ""
        )
        return f"{hardware}, torch {torch.__version__}{note}"

    def supports_precision(self, dots: MatmulPrecision, n_features: int) -> bool:
        is_faster = self.is_gpu and self._architecture.prefers_tensor_cores(dots, n_features)
        return is_faster and _supports_float16_product(self.device)

    def get_roundoff(self, n_features: int, dots: MatmulPrecision = MatmulPrecision.FULL) -> float:
        if has_reduced_float32(self.device):
            return 2.0**-7  # The lowest precision that the setting allows is bfloat16.
        if self.supports_precision(dots, n_features):
            return self._architecture.get_roundoff(dots, n_features)
        return super().get_roundoff(n_features)

    @contextmanager
    def device_context(self) -> Iterator[None]:
        selected = torch.cuda.device(self.device) if self.is_gpu else nullcontext()
        try:
            with selected, torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                yield
        except RuntimeError as error:
            is_out_of_memory = "DefaultCPUAllocator" in str(error) or "_ALLOC_FAILED" in str(error)
            if is_out_of_memory or isinstance(error, torch.OutOfMemoryError):
                raise MemoryError(str(error)) from error
            raise

    def asarray(self, array: Array, dtype: Any = None) -> Array:
        if dtype is not None and not isinstance(dtype, torch.dtype):
            dtype = getattr(torch, np.dtype(dtype).name)
        if not isinstance(array, torch.Tensor):
            array = np.asarray(array)
            # torch shares only writable memory in native byte order.
            array = np.require(array, array.dtype.newbyteorder("="), ["C", "W", "A"])
            array = torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)
        return array.detach().to(self.device, dtype).contiguous()

    def to_numpy(self, array: Array) -> HostArray:
        if array.is_floating_point() and array.dtype not in _NUMPY_FLOATS:
            array = array.detach().float()
        return array.numpy(force=True)

    def get_free_bytes(self) -> int:
        if not self.is_gpu:
            return super().get_free_bytes()
        cuda, device = torch.cuda, self.device
        free, total = cuda.mem_get_info(device)
        allowed = int(total * cuda.get_per_process_memory_fraction(device))
        return min(allowed, free + cuda.memory_reserved(device)) - cuda.memory_allocated(device)

    def apply(self, function: Callable[[Array], Array], batch: Array) -> Array:
        rows = batch if batch.dtype == torch.float32 else batch.double()
        return retry_on_out_of_memory(self.device_context()(function), rows.detach(), torch.cat)

    def get_batch_size(self, n_queries: int, n_centres: int, n_features: int, n_values: int) -> int:
        batch_size = super().get_batch_size(n_queries, n_centres, n_features, n_values)
        return 4 * batch_size if self.is_gpu else min(batch_size, 512)

    def get_tile_size(self, size: int, n_features: int = 0) -> int:
        return self._tile_size

    def compute_log_kernel(self, a: Array, b: Array, spec: KernelSpec) -> tuple[Array, Array]:
        # In place, because torch would not fuse the steps of the generic implementation.
        a_norms, b_norms = a.square().sum(1), b.square().sum(1)
        if a.dtype == torch.float32 and self.supports_precision(spec.dots, a.shape[1]):
            exponents = _multiply_float16(2 * a, b, split=spec.dots is MatmulPrecision.SPLIT).sub_(
                b_norms
            )
        else:
            exponents = torch.addmm(-b_norms, a, b.T, alpha=2)
        if not spec.direct:
            return exponents, -a_norms
        squares = torch.sub(a_norms[:, None], exponents, out=exponents)
        limits = CANCELLATION_RATIO * a_norms[:, None] + CANCELLATION_RATIO * b_norms
        cancelled = torch.nonzero(squares <= limits)
        for chunk in make_slices(len(cancelled), BLOCK_ELEMENTS // a.shape[1] + 1):
            rows, columns = cancelled[chunk].T
            squares[rows, columns] = (a[rows] - b[columns]).square_().sum(1)
        return (squares.sqrt_() if spec.root else squares).neg_(), torch.zeros_like(a_norms)

    def compute_kernel_block(self, a: Array, b: Array, spec: KernelSpec) -> Array:
        exponents, offsets = self.compute_log_kernel(a, b, spec)
        return _apply_flushed_exp(exponents if spec.direct else exponents.add_(offsets[:, None]))

    def multiply_scaled(
        self, queries: Array, centres: Array, values: Array, spec: KernelSpec
    ) -> list[Array]:
        exponents, offsets = self.compute_log_kernel(queries, centres, spec)
        log_scales = exponents.amax(1)
        exponents -= log_scales[:, None]
        # Subnormal numbers do not slow a GPU, but a pass to flush them would.
        block = exponents.exp_() if self.is_gpu else _apply_flushed_exp(exponents)
        return [array.double() for array in (block @ values, log_scales, offsets)]

    def multiply_kernel(self, queries: Array, packed_model: Any) -> tuple[Array, Array]:
        centres, values, spec = packed_model
        if has_reduced_float32(self.device):  # TF32 may have been enabled since validation.
            queries, centres, values = queries.double(), centres.double(), values.double()
        return super().multiply_kernel(queries, (centres, values, spec))

    def factor_tile(self, tile: Array, ridge: Array) -> Array | None:
        tile.diagonal().add_(ridge)
        factor, failure = torch.linalg.cholesky_ex(tile)
        return factor if bool((failure == 0) & factor.trace().isfinite()) else None

    def subtract_product(self, tile: Array, a: Array, b: Array) -> Array:
        return tile.addmm_(a, b.T, alpha=-1)

    def solve_triangular(self, factor: Array, rhs: Array, transpose: bool) -> Array:
        return torch.linalg.solve_triangular(
            factor.T if transpose else factor, rhs, upper=transpose
        )


def _apply_flushed_exp(exponents: Array) -> Array:
    threshold = get_log_flush_threshold(torch.finfo(exponents.dtype).bits)
    return torch.threshold_(exponents.clamp_(threshold - 1, 0).exp_(), math.exp(threshold), 0)


def has_reduced_float32(device: torch.device) -> bool:
    """Return whether float32 matmul on `device` currently has reduced precision, such as TF32."""
    owner = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return owner.matmul.fp32_precision not in _FULL_PRECISION_MODES or _is_tf32_forced(device)


@cache
def _is_tf32_forced(device: torch.device) -> bool:
    """Test a product on `device`, because the environment can force TF32 without torch knowing."""
    with torch.autocast(device.type, enabled=False):
        matrix = torch.full((256, 256), 1 + 2.0**-20, dtype=torch.float32, device=device)
        identity = torch.eye(256, dtype=torch.float32, device=device)
        return not torch.equal(matrix @ identity, matrix)


def _multiply_float16(a: torch.Tensor, b: torch.Tensor, split: bool) -> torch.Tensor:
    """Return a·bᵀ in float32, from float16 points or, if `split`, from high and low parts."""
    # Tensor cores run at full speed only on rows of whole 16-byte words.
    a, b = (torch.nn.functional.pad(rows, (0, -rows.shape[1] % 8)) for rows in (a, b))
    left, right = a.half(), b.half()
    if split:  # The small terms come first, because a large sum would truncate them.
        left, right = (
            torch.cat([(a - left).half(), left, left], 1),
            torch.cat([right, (b - right).half(), right], 1),
        )
    return torch.mm(left, right.T, out_dtype=torch.float32)


def _supports_float16_product(device: torch.device) -> bool:
    """Return whether `_multiply_float16` works. torch rejects it with float16 accumulation."""
    accumulates_float16 = torch.backends.cuda.matmul.allow_fp16_accumulation
    return not accumulates_float16 and _probe_float16_product(device)


@cache
def _probe_float16_product(device: torch.device) -> bool:
    """Test `_multiply_float16` on `device`. It needs CUDA."""
    points = torch.full((64, 64), 1 + 2.0**-14, dtype=torch.float32, device=device)
    try:
        return abs(float(_multiply_float16(points, points, split=True)[0, 0]) - 64 - 2.0**-7) < 1e-4
    except (TypeError, RuntimeError):
        return False


_get_backend = cache(TorchBackend)


def find_device(kind: str | None, index: int | None) -> torch.device:
    """Return the device of this `kind` and `index`. If both are None, prefer a GPU."""
    # A ROCm build of torch calls AMD GPUs "cuda" too.
    count = torch.cuda.device_count() if kind != "cpu" and torch.cuda.is_available() else 0
    if kind != "gpu" and not count and not index:
        return torch.device("cpu")
    if kind != "cpu" and not count and torch.backends.mps.is_available():
        raise BackendUnavailableError(MPS_UNSUPPORTED)
    if (index or 0) >= count:
        raise BackendUnavailableError(
            f"torch {torch.__version__} has no device {kind or 'gpu'}:{index or 0}: it finds "
            f"{count} GPU(s). Install a CUDA or ROCm build of torch, or choose the device 'cpu'."
        )
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def open_device(kind: str | None, index: int | None) -> TorchBackend:
    try:
        return _get_backend(find_device(kind, index))
    except BackendUnavailableError:
        raise
    except RuntimeError as error:
        raise BackendUnavailableError(f"torch cannot use its GPU ({error}).") from error


def get_array_backend(array: Array) -> TorchBackend:
    kind = array.device.type
    if kind not in ("cpu", "cuda"):
        cause = MPS_UNSUPPORTED if kind == "mps" else f"torch's device {kind!r} is not supported."
        raise BackendUnavailableError(f"{cause} Move the tensor with .cpu().")
    return _get_backend(array.device if kind == "cuda" else torch.device("cpu"))
