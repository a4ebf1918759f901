"""Execution of a job in a child process, where a crash or a timeout does not end the run."""

import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import chdir, suppress
from pathlib import Path
from typing import NamedTuple
from unittest import SkipTest

from benchmarks.harness.timer import measure_gemm_rate

RAWA = "RaWa"
"""The `implementation` of this package's measurements. All others are peers."""
_GRACE_SECONDS = 12
_MAX_LOG_CHARACTERS = 30_000


class Job(NamedTuple):
    """A generator function of `make_measurement` records, for one table of the report.

    It runs in an empty temporary directory. It raises `SkipTest` if an input is missing, and any
    other exception if a result is wrong.
    """

    section: str
    function: Callable[[], Iterator[dict]]


def make_measurement(task, metrics, implementation=RAWA, **more_metrics):
    """Return the record of how `implementation` did on `task`. The report joins equal tasks.

    In a table without times, `implementation` is the column. A "section" key in the record moves
    it to another table than its job's.
    """
    values = {name: float(f"{value:.5g}") for name, value in (metrics | more_metrics).items()}
    return {"task": task, "implementation": implementation, **values}


def report_gemm_rate():
    """Yield the host's current rate of matrix products, which a busy host lowers."""
    yield make_measurement("GEMM", {"gflops": measure_gemm_rate()})


def _serve_job(function, environment, connection, directory):
    os.setsid()  # A signal to the group then also stops subprocesses that hold GPU memory.
    os.environ.clear()
    os.environ.update({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | environment)
    with open(directory / "log", "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    (directory / "work").mkdir()
    try:
        with chdir(directory / "work"):
            for measurement in function():
                connection.send(measurement)
        connection.send(("passed", ""))
    except SkipTest as error:
        connection.send(("skipped", str(error)))
    except (Exception, KeyboardInterrupt) as error:
        traceback.print_exc()
        connection.send(("failed", f"{type(error).__name__}: {error}"))


def _signal_group(process, signal_number):
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal_number)


def _receive_status(process, connection, deadline, measurements):
    """Append the child's records to `measurements`, and return its status and the reason."""
    try:
        while connection.poll(min(max(0, deadline - time.monotonic()), 1e6)):
            if isinstance(message := connection.recv(), tuple):
                return message
            measurements.append(message)
    except EOFError:
        process.join()
        code = process.exitcode
        return "crashed", signal.Signals(-code).name if code < 0 else f"exit status {code}"
    _signal_group(process, signal.SIGINT)  # The log then gets a traceback, or pytest's failures.
    process.join(_GRACE_SECONDS)
    return "timed out", "the time limit was reached"


def run_job(function, timeout):
    """Run a job's `function` in a new process for at most `timeout` seconds.

    Return its `status`, `reason`, `seconds`, `log`, and the `measurements` that it completed.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.jobs"])
    start, measurements = time.monotonic(), []
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "log").touch()
        receiver, sender = context.Pipe(duplex=False)
        arguments = function, dict(os.environ), sender, directory
        process = context.Process(target=_serve_job, args=arguments)
        with sender:
            process.start()
        try:
            status, reason = _receive_status(process, receiver, start + timeout, measurements)
            process.join(2)
        finally:
            _signal_group(process, signal.SIGKILL)
            process.kill()
            receiver.close()
        log = (directory / "log").read_text(errors="replace")[-_MAX_LOG_CHARACTERS:]
    seconds = round(time.monotonic() - start, 1)
    result = {"status": status, "reason": reason, "seconds": seconds}
    return result | {"measurements": measurements, "log": log}
