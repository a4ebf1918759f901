"""Counters of the synchronisations, launches and transfers that real CuPy would incur."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

# These read a size back from the device.
_SYNCHRONIZING_FUNCTIONS = {"nonzero", "flatnonzero", "argwhere", "unique", "bincount"}
_FUNCTIONS_WITHOUT_KERNEL = {"_make_poisoned_array", "empty_like", "zeros", "zeros_like", "upload"}


@dataclass
class Usage:
    waits: Counter = field(default_factory=Counter)
    """The host's waits for the device, by cause."""
    launches: Counter = field(default_factory=Counter)
    """Kernels and library calls, by name. Each CuPy function counts as one."""
    uploaded: int = 0
    downloaded: int = 0
    kernel_read_bytes: int = 0
    """The bytes that the custom kernels read through `start_copy` and `load_streaming`."""


_usage_stack = [Usage()]


def get_usage():
    """Return the counters of the innermost `measure_usage` block."""
    return _usage_stack[-1]


@contextmanager
def measure_usage():
    """Yield the `Usage` of the block."""
    _usage_stack.append(Usage())
    try:
        yield get_usage()
    finally:
        _usage_stack.pop()


def record_operation(name, args, result):
    """Count one call of the CuPy function `name`."""
    is_indexing = name == "getitem"
    if name in _FUNCTIONS_WITHOUT_KERNEL or (is_indexing and np.ndim(result) == 0):
        return
    get_usage().launches[name] += 1
    has_mask = is_indexing and getattr(args[1], "dtype", None) == np.bool_
    if name in _SYNCHRONIZING_FUNCTIONS or has_mask:
        get_usage().waits[name] += 1
