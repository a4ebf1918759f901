"""Validation of each kernel variant against the generic backend, at its first use on a device."""

import logging
import threading

import array_api_compat.numpy
import cupy
import numpy as np

from rawa_accel._backends.base import Backend, KernelSpec, MatmulPrecision
from rawa_accel._backends.cupy.product import TILE_CENTRES, CudaPackedModel, ProductKernel
from rawa_accel._backends.cupy.runtime import translate_memory_errors
from rawa_accel._backends.cupy.tensor_cores import SplitKernel
from rawa_accel._backends.cupy.tiles import BlockKernel, SymmetricKernel
from rawa_accel._utils.arrays import Array, HostArray, make_slices

logger = logging.getLogger(__name__)

type Variant = ProductKernel | BlockKernel | SymmetricKernel | SplitKernel
type Comparisons = list[tuple[Array, HostArray]]
"""Pairs of a device result and its expected value."""

_TOLERANCES = {32: 1e-4, 64: 1e-11}
_COARSE_TOLERANCE = 3e-2
# Few enough that each block loops, and enough that blocks share the work.
_BLOCK_COUNT = 8
_FEATURE_COUNT = 19
# On the host, the generic backend needs no compilation and shares no bug with the device.
_REFERENCE = Backend(array_api_compat.numpy, "cpu")


class KernelValidator:
    """Records which variants one device may run. Use it inside that device's context."""

    def __init__(self, device_index: int) -> None:
        self._device_index = device_index
        self._lock = threading.Lock()
        self._errors: dict[Variant, str | None] = {}

    @property
    def failures(self) -> dict[Variant, str]:
        return {variant: reason for variant, reason in self._errors.copy().items() if reason}

    def is_valid(self, variant: Variant) -> bool:
        """Return whether `variant` matches the reference. The first call runs the comparison."""
        if variant not in self._errors:
            with self._lock:
                if variant not in self._errors:
                    self._errors[variant] = reason = _find_failure(variant)
                    if reason:
                        message = describe_failure(variant, reason)
                        logger.warning("GPU %d: %s.", self._device_index, message)
        return self._errors[variant] is None


def describe_failure(variant: Variant, reason: str) -> str:
    is_full = _get_precision(variant) is MatmulPrecision.FULL
    fallback = "the slower generic path" if is_full else "plain float32"
    return f"the kernel {variant} {reason}, so {fallback} runs instead"


def _get_precision(variant: Variant) -> MatmulPrecision:
    if isinstance(variant, SymmetricKernel):
        return MatmulPrecision.FULL
    return variant.dots if isinstance(variant, SplitKernel) else variant.spec.dots


def _find_failure(variant: Variant) -> str | None:
    try:
        with translate_memory_errors():
            errors = [
                np.abs(actual.get() - expected).max() / np.abs(expected).max()
                for actual, expected in _run_variant(variant)
            ]
    except MemoryError:  # It says nothing about the kernel.
        raise
    except Exception as error:
        return f"failed to compile or run ({type(error).__name__}: {str(error).strip()[:300]})"
    max_error = np.max(errors)
    is_coarse = _get_precision(variant) is MatmulPrecision.COARSE
    tolerance = _COARSE_TOLERANCE if is_coarse else _TOLERANCES[variant.bits]
    return None if max_error <= tolerance else f"differed from the reference by {max_error:.1e}"


def _run_variant(variant: Variant) -> Comparisons:
    """Run `variant` on ragged shapes that span several tiles and class groups."""
    rng = np.random.default_rng(0)
    match variant:
        case SymmetricKernel():
            return _run_symmetric(variant, rng)
        case ProductKernel():
            return _run_product(variant, rng)
        case SplitKernel():  # Its output is meaningful only to a kernel that undoes the scaling.
            spec = KernelSpec(root=False, direct=False, dots=variant.dots)
            return _run_block(BlockKernel(variant.bits, spec), rng)
    return _run_block(variant, rng)


def _draw_rows(rng: np.random.Generator, height: int, width: int = _FEATURE_COUNT) -> HostArray:
    return rng.normal(0, 0.3, (height, width)).astype(np.float32).astype(np.float64)


def _upload(array: HostArray, bits: int) -> Array:
    return cupy.asarray(np.ascontiguousarray(array, f"float{bits}"))


def _run_symmetric(variant: SymmetricKernel, rng: np.random.Generator) -> Comparisons:
    # The rows of the last tile are not a whole number of 16-byte loads.
    matrix, values = _draw_rows(rng, 599, 599), _draw_rows(rng, 599, variant.classes + 1)
    matrix = np.tril(matrix) + np.tril(matrix, -1).T
    slices = make_slices(599, 268)
    tiles = [
        [_upload(matrix[rows, columns], variant.bits) for columns in slices[: i + 1]]
        for i, rows in enumerate(slices)
    ]
    actual = variant.run(tiles, _upload(values, variant.bits), 3 * _BLOCK_COUNT)
    return [(actual, matrix @ values)]


def _run_block(variant: BlockKernel, rng: np.random.Generator) -> Comparisons:
    centres = _draw_rows(rng, 5 * TILE_CENTRES[variant.bits] - 7)
    queries = np.concatenate([_draw_rows(rng, 20), centres[-3:]])
    operands = _upload(queries, variant.bits), _upload(centres, variant.bits)
    expected = _REFERENCE.compute_kernel_block(queries, centres, variant.spec)
    return [(variant.run(*operands, _BLOCK_COUNT), expected)]


def _run_product(variant: ProductKernel, rng: np.random.Generator) -> Comparisons:
    bits, spec = variant.bits, variant.spec
    centres = _draw_rows(rng, 5 * TILE_CENTRES[bits] - 7)
    # Three queries equal a centre, and one is distant.
    parts = [_draw_rows(rng, variant.tile_queries), centres[-3:], 16 * _draw_rows(rng, 1)]
    queries = np.concatenate(parts)
    values = _draw_rows(rng, len(centres), variant.classes + 1)
    in_lane_order = spec.dots is not MatmulPrecision.FULL and not variant.from_gram
    packed_model = CudaPackedModel.from_arrays(
        _upload(centres, bits), _upload(values, bits), spec, variant.classes, in_lane_order
    )
    actual = variant.run(_upload(queries, bits), packed_model, _BLOCK_COUNT, lambda: 0)
    expected = _REFERENCE.multiply_kernel(queries, _REFERENCE.pack_model(centres, values, spec))
    return list(zip(actual, expected, strict=True))
