"""Progress: bars on stderr for those who ask, and whole lines in a log for slow work."""

import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from time import monotonic

from tqdm import tqdm

from rawa_accel._utils.messages import print_stderr

logger = logging.getLogger("rawa_accel.progress")


_QUIET_SECONDS = 20.0


class _ProgressBar(tqdm):
    """A bar that no failure can leave locked, since a worker may be the thread that collects it.

    tqdm's own lock is shared with child processes, and stays held if drawing a bar raises.
    """

    _lock = threading.RLock()
    monitor_interval = 0

    def refresh(self, nolock: bool = False, lock_args: object = None) -> None:
        with self._lock:
            super().refresh(nolock=True)


def track_progress[Item](
    items: Iterable[Item], description: str, verbose: bool = False, total: int | None = None
) -> Iterable[Item]:
    """Wrap `items` in a progress bar if `verbose`, or else in log lines at the INFO level."""
    if verbose:
        return _ProgressBar(items, description, total, leave=False)
    if logger.isEnabledFor(logging.INFO):
        return _log_progress(items, description, len(items) if isinstance(items, Sized) else total)
    return items


def _log_progress[Item](
    items: Iterable[Item], description: str, total: int | None
) -> Iterator[Item]:
    """Yield `items`, and log at growing intervals, so that a long job leaves a short log."""
    start, next_log_time = monotonic(), _QUIET_SECONDS
    for done, item in enumerate(items, start=1):
        yield item
        if (elapsed := monotonic() - start) >= next_log_time:
            of_total = "" if total is None else f" of {total:,}"
            logger.info(
                "%s: step %s%s, %s.", description, f"{done:,}", of_total, format_duration(elapsed)
            )
            next_log_time = elapsed + max(_QUIET_SECONDS, elapsed / 8)


def format_duration(seconds: float) -> str:
    """Return `seconds` as text, in seconds, minutes or hours."""
    if seconds < 100:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:,.0f} hours"


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with _ProgressBar.external_write_mode(sys.stderr, nolock=True):
            print_stderr(record.getMessage())


@contextmanager
def print_progress() -> Iterator[None]:
    """Print the progress log on stderr, above any progress bar."""
    handler, level = _StderrHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)


def track_rows[Item](
    batches: Iterable[Item], count: Callable[[Item], int], total: int | None = None
) -> Iterator[Item]:
    """Pass on batches of predictions, with a bar that counts their rows."""
    with _ProgressBar(desc="Predicting", total=total, unit="row", unit_scale=True) as bar:
        for batch in batches:
            bar.update(count(batch))
            yield batch
