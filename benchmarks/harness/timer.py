"""Timing and peak memory of a call, and the `--tiny` switch."""

import ctypes
import os
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from statistics import median

import numpy as np

TINY_VARIABLE = "RAWA_BENCHMARKS_TINY"
"""The environment variable behind `--tiny`, which child processes inherit."""

# A call slower than this runs once.
_SINGLE_RUN_SECONDS = 2.5
# A faster call repeats until it reaches both minimums, or either maximum.
_MIN_REPEATS, _MIN_REPEAT_SECONDS = 3, 0.3
_MAX_REPEATS, _MAX_REPEAT_SECONDS = 200, 2
_GEMM_SIZE = 1536
# BLAS threads spin for about this long after a call, and would slow the next one.
_SPIN_SECONDS = 0.12


def select_size(full, tiny=120):
    """Return `full`, or `tiny` under `--tiny`."""
    return tiny if os.environ.get(TINY_VARIABLE) else full


def time_once(call):
    """Return the result of `call()` and its duration in seconds."""
    start = time.perf_counter()
    result = call()
    return result, time.perf_counter() - start


def _has_enough_repeats(durations):
    count, seconds = len(durations), sum(durations)
    has_minimums = count >= _MIN_REPEATS and seconds >= _MIN_REPEAT_SECONDS
    return has_minimums or count >= _MAX_REPEATS or seconds >= _MAX_REPEAT_SECONDS


def time_call(call, single_run_seconds=_SINGLE_RUN_SECONDS):
    """Return the result of `call()` and a dict with its `seconds`.

    If the first call takes over `single_run_seconds`, it is the only one. Otherwise it is reported
    as `first_seconds`, because it may compile, and `seconds` is the median of the later calls.
    """
    time.sleep(select_size(_SPIN_SECONDS, 0))
    result, first_seconds = time_once(call)
    if first_seconds > select_size(single_run_seconds, 0):
        return result, {"seconds": first_seconds}
    durations = []
    while not _has_enough_repeats(durations):
        del result  # Two results may not fit in memory.
        result, seconds = time_once(call)
        durations.append(seconds)
    return result, {"seconds": median(durations), "first_seconds": first_seconds}


def measure_gemm_rate():
    """Return the GFLOP/s of a float32 matrix product on all cores: the best of three."""
    matrix = np.ones((select_size(_GEMM_SIZE),) * 2, np.float32)
    seconds = min(time_once(partial(np.matmul, matrix, matrix))[1] for _ in range(3))
    return 2 * len(matrix) ** 3 / seconds / 1e9


@contextmanager
def track_peak_memory():
    """Yield a dict that gets `peak_bytes`: the growth of resident memory, without mapped files."""
    import psutil  # A GPU image may lack it.

    def get_heap_bytes():
        memory = psutil.Process().memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    def sample_until_done():
        while not done.wait(0.02):
            samples.append(get_heap_bytes())

    with suppress(OSError, AttributeError):  # Freed memory that glibc keeps would hide growth.
        ctypes.CDLL("libc.so.6").malloc_trim(0)
    done, samples, metrics = threading.Event(), [get_heap_bytes()], {}
    threading.Thread(target=sample_until_done).start()
    try:
        yield metrics
    finally:
        done.set()
    metrics["peak_bytes"] = max(*samples, get_heap_bytes()) - samples[0]


def time_with_memory(call):
    """Run `call()` once. Return its result and a dict with `seconds` and `peak_bytes`."""
    with track_peak_memory() as metrics:
        result, seconds = time_once(call)
    return result, {"seconds": seconds} | metrics
