"""CPU limits, and a thread pool sized by the caller's BLAS settings.

The command imports this module before NumPy, so it imports neither NumPy nor BLAS at load.
"""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import cache
from itertools import chain, islice

from threadpoolctl import LibController, ThreadpoolController

_CGROUP_CPU_LIMIT = "/sys/fs/cgroup/cpu.max"


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use, under its affinity and its cgroup."""
    has_affinity = hasattr(os, "sched_getaffinity")
    count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    # Without a limit, the file is absent or its quota is "max".
    with suppress(OSError, ValueError), open(_CGROUP_CPU_LIMIT, encoding="ascii") as file:
        quota, period = map(int, file.read().split())
        count = min(count, math.ceil(quota / period))
    return count


def map_ahead[Item, Result](
    pool: Executor, function: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Generator[Result]:
    """Map `function` over `items` on `pool`, at most `ahead` items ahead of the consumer.

    That limit bounds the memory, and the wait on Ctrl-C.
    """
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            # The context carries NumPy's error state.
            pending.append(pool.submit(copy_context().run, function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


class LockPerProcess:
    """`with lock():` keeps out the other threads of this process.

    A forked child gets a new lock, since the thread that held its parent's does not exist there.
    """

    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}

    def __call__(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())


@cache
def get_blas_libraries() -> list[LibController]:
    """Return the BLAS libraries of NumPy and SciPy."""
    import scipy.linalg  # noqa: F401  Loads SciPy's own BLAS before the libraries are listed.

    return ThreadpoolController().select(user_api="blas").lib_controllers


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.is_worker = False
        self.saved: dict[LibController, int] = {}
        """The caller's counts, for the libraries that keep one for each thread."""


_thread = _ThreadState()
# The threads inside `use_serial_blas`, and the caller's counts for the libraries that keep one for
# the whole process. The first thread in saves those, and the last one out restores them.
_holders: set[int] = set()
_saved: dict[LibController, int] = {}
_settings_lock = threading.RLock()
_threaded_call_lock = threading.RLock()


def _get_thread_count(library: LibController) -> int:
    return library.num_threads or 1


def _set_thread_count(library: LibController, count: int) -> None:
    # From threadpoolctl 3.8, OpenBLAS's public setter obeys only the first thread that used it.
    # Here threads take turns, and must leave that right with the caller, so they go past it.
    getattr(library, "_real_set_num_threads", library.set_num_threads)(count)


@cache
def _is_count_thread_local(library: LibController) -> bool:
    """Return whether each thread has its own count. The `library`'s count must be above 1.

    That depends on the library, its build and threadpoolctl's version, so it is tried out.
    """
    count = _get_thread_count(library)
    other = threading.Thread(target=_set_thread_count, args=(library, 1))
    other.start()
    try:
        other.join()
        return _get_thread_count(library) == count
    finally:
        _set_thread_count(library, count)


def _limit_blas() -> None:
    with _settings_lock:
        _holders.add(threading.get_ident())
        for library in get_blas_libraries():
            if (count := _get_thread_count(library)) > 1:
                (_thread.saved if _is_count_thread_local(library) else _saved)[library] = count
                _set_thread_count(library, 1)


def _restore_blas() -> None:
    with _settings_lock:
        _holders.discard(threading.get_ident())
        for saved in [_thread.saved] if _holders else [_thread.saved, _saved]:
            for library, count in saved.items():
                if _get_thread_count(library) == 1:  # Otherwise the caller has set a count since.
                    _set_thread_count(library, count)
            saved.clear()


@contextmanager
def use_serial_blas() -> Iterator[None]:
    """Give each BLAS call one thread, so that the pool can run one call on each core."""
    nested = threading.get_ident() in _holders
    try:
        _limit_blas()
        yield
    finally:
        if not nested:
            _restore_blas()


@contextmanager
def use_threaded_blas() -> Iterator[None]:
    """Lift this thread's `use_serial_blas` for one large call, unless another thread has."""
    if threading.get_ident() not in _holders or not _threaded_call_lock.acquire(blocking=False):
        yield
        return
    try:
        _restore_blas()
        yield
    finally:
        _threaded_call_lock.release()
        _limit_blas()


def get_worker_count() -> int:
    """Return BLAS's thread count, so that OMP_NUM_THREADS, joblib and Dask limit the pool too."""
    if _thread.is_worker:
        return 1
    with _settings_lock:
        saved = _saved | _thread.saved
        counts = [
            saved.get(library) or _get_thread_count(library) for library in get_blas_libraries()
        ]
    # BLAS sizes itself when it loads, and knows neither a later affinity nor a cgroup's quota.
    return min(*counts, get_cpu_count()) if counts else _get_environment_limit()


def _get_environment_limit() -> int:
    """Return the thread limit for a BLAS that threadpoolctl cannot query, such as Accelerate."""
    values = [os.getenv(name, "") for name in ("VECLIB_MAXIMUM_THREADS", "OMP_NUM_THREADS")]
    limits = [int(value) for value in values if value.isdecimal() and int(value) > 0]
    return min([get_cpu_count(), *limits])


@cache
def _get_pool(workers: int) -> ThreadPoolExecutor:
    def mark_worker() -> None:
        _thread.is_worker = True

    return ThreadPoolExecutor(workers, "rawa", mark_worker)


def _reset_after_fork() -> None:
    _get_pool.cache_clear()
    _holders.intersection_update([threading.get_ident()])
    if not _holders:
        _restore_blas()


def finish_before_fork(lock: "threading.RLock") -> None:
    """Make a fork wait for the work that `lock` guards, since the child could not finish it."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )


# A fork takes these in reverse order. OpenBLAS hangs in a fork that interrupts a threaded call.
finish_before_fork(_settings_lock)
finish_before_fork(_threaded_call_lock)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def map_in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Map `function` over `items` on the pool, or in this thread for one item or one worker."""
    items = iter(items)
    first = list(islice(items, 2))
    workers = get_worker_count() if len(first) == 2 else 1
    if workers == 1:
        yield from map(function, chain(first, items))
        return
    limited = list(_thread.saved)

    def run(item: Item) -> Result:
        for library in limited:
            _set_thread_count(library, 1)
        return function(item)

    yield from map_ahead(_get_pool(workers), run, chain(first, items), 3 * workers)
