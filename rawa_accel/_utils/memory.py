"""How much host memory this process can really take, and retrying when memory runs out."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from rawa_accel._utils.messages import make_error

logger = logging.getLogger(__name__)

USABLE_FRACTION = 0.85
"""The fraction of the free memory that one job may plan to use."""

_MEMINFO = Path("/proc/meminfo")
_MAPPED_PAGES = Path("/proc/self/statm")
_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_UNLIMITED = 2**62
# Controller name: its directory, then the limit, the usage, and the cache that the kernel can drop.
_LAYOUTS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


class InsufficientMemoryError(MemoryError, ValueError):
    """A job was refused before it started, because it cannot fit in memory."""


def require_memory(required_bytes: float, usable_bytes: float, job: str, remedy: str) -> None:
    """Raise `InsufficientMemoryError` naming `job` and `remedy` if `usable_bytes` is too few."""
    if required_bytes > usable_bytes:
        required, free = required_bytes / USABLE_FRACTION, usable_bytes / USABLE_FRACTION
        raise make_error(
            InsufficientMemoryError,
            f"{job} needs {required:,.0f} bytes ({required / 1e9:,.2f} GB) of memory, and "
            f"{free:,.0f} bytes ({free / 1e9:,.2f} GB) are free. {remedy}",
        )


def retry_on_out_of_memory(
    function: Callable[[Any], Any], batch: Any, join: Callable[[list[Any]], Any]
) -> Any:
    """Return `function(batch)`, or after a MemoryError `join` its results for smaller parts."""
    size = len(batch)
    try:
        return function(batch)
    except MemoryError:
        if size <= 1:
            raise
    # Only outside the handler does the traceback let go of the failed attempt's arrays.
    logger.info("The device ran out of memory on %d rows; retrying with half as many.", size)
    halves = batch[: size // 2], batch[size // 2 :]
    return join([retry_on_out_of_memory(function, half, join) for half in halves])


def get_free_host_bytes() -> int:
    """Return the available memory, or what the process's cgroups and rlimit leave if less."""
    if sys.platform != "linux":
        import psutil

        return psutil.virtual_memory().available
    import resource  # Windows lacks it.

    page = os.sysconf("SC_PAGE_SIZE")
    kibibytes = _read_counter(_MEMINFO, "MemAvailable:")
    free_bytes = [
        1024 * kibibytes or page * os.sysconf("SC_AVPHYS_PAGES"),
        *_read_cgroup_free_bytes(),
    ]
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit != resource.RLIM_INFINITY:
        free_bytes.append(limit - page * _read_number(_MAPPED_PAGES, 0))
    return max(0, min(free_bytes))


def _read_cgroup_free_bytes() -> Iterator[int]:
    for directory, limit_file, usage_file, cache_key in _find_limited_cgroups():
        used = _read_number(directory / usage_file, 0) - _read_counter(
            directory / "memory.stat", cache_key
        )
        yield _read_number(directory / limit_file, _UNLIMITED) - max(0, used)


@cache
def _find_limited_cgroups() -> list[tuple[Path, str, str, str]]:
    """Return this process's cgroup and its ancestors, where they limit memory."""
    groups = []
    for line in _read_text(_MEMBERSHIP).splitlines():
        _, controller, group = line.split(":", 2)
        if controller in _LAYOUTS:
            mount, limit_file, usage_file, cache_key = _LAYOUTS[controller]
            relative = Path(group.lstrip("/"))
            for directory in (_CGROUPS / mount / each for each in (relative, *relative.parents)):
                if _read_number(directory / limit_file, _UNLIMITED) < _UNLIMITED:
                    groups.append((directory, limit_file, usage_file, cache_key))
    return groups


def _read_number(file: Path, default: int) -> int:
    """Return the number that `file` starts with, or `default` if it says "max" or is absent."""
    words = _read_text(file).split()
    return int(words[0]) if words and words[0].isdigit() else default


def _read_counter(file: Path, name: str) -> int:
    """Return the number after `name` in a file of counters, or 0."""
    words = _read_text(file).split()
    return int(words[words.index(name) + 1]) if name in words else 0


def _read_text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:  # Sandboxes leave out, or forbid, any of these files.
        return ""
