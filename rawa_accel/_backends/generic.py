"""Constants and element-wise functions of the kernel, in the array API standard."""

from typing import Any

from rawa_accel._utils.arrays import Array

CANCELLATION_RATIO = 2.0**-10
"""‖a‖² + ‖b‖² − 2a·b has lost ten bits when it is below this fraction of ‖a‖² + ‖b‖²."""
BLOCK_ELEMENTS = 2**22
"""The default element count of a temporary array."""


def get_log_flush_threshold(bits: int) -> float:
    """Return the exponent below which kernel values become 0, so that no product is subnormal."""
    return -41.0 if bits == 32 else -345.0


def compute_flushed_exp(exponents: Array, *, xp: Any) -> Array:
    """Return exp(exponents), with 0 wherever the exponent is below the flush threshold."""
    threshold = get_log_flush_threshold(xp.finfo(exponents.dtype).bits)
    return xp.where(exponents < threshold, 0.0, xp.exp(xp.maximum(exponents, threshold)))


def add_scaled(first: list[Array], second: list[Array], *, xp: Any) -> list[Array]:
    """Add two results of `Backend.multiply_scaled` for the same queries."""
    log_scales = xp.maximum(first[1], second[1])
    scores = sum(part * xp.exp(scale - log_scales)[:, None] for part, scale, _ in (first, second))
    return [scores, log_scales, second[2]]
