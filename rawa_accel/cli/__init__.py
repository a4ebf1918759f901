"""The `rawa` command. A command's module, and so any heavy library, is imported after parsing."""

import atexit
import gc
import io
import os
import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module

from rawa_accel._utils.messages import silence_stream
from rawa_accel._utils.threads import get_cpu_count
from rawa_accel.cli._console import format_error, print_note, print_python_warnings, set_flags
from rawa_accel.cli._parser import get_flags, parse_arguments

__all__ = ["main"]

# Each library reads its variable when it loads. This library's own pool follows BLAS.
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",  # PyTorch too.
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "POLARS_MAX_THREADS",
    "LOKY_MAX_CPU_COUNT",  # joblib, which counts the runs of psiblast.
    "PJRT_NPROC",  # JAX.
)
# A scheduler ends a job with the first two, and a closed terminal sends the last.
_EXIT_SIGNALS = ("SIGTERM", "SIGXCPU", "SIGHUP")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `rawa` command on a list of arguments, and return its exit status."""
    options = parse_arguments(arguments)
    set_flags(get_flags(options))
    _prepare_streams()
    if arguments is None:  # The process is ours. Collecting among imports, and at exit, is slow.
        gc.set_threshold(20_000)
        atexit.register(_skip_last_collection)
    try:
        _run_command(options)
        sys.stdout.flush()
    except BrokenPipeError:  # As with `| head`.
        silence_stream(sys.stdout)
        return 141
    except (ImportError, MemoryError, OSError, RuntimeError, ValueError) as error:
        print_note(f"rawa: error: {format_error(error)}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _run_command(options: Namespace) -> None:
    from rawa_accel._utils.progress import print_progress

    command, thread_count = vars(options).pop("command"), vars(options).pop("threads")
    options.verbose = sys.stderr.isatty()
    with (
        exit_on_signals(),
        print_progress(),
        limit_threads(thread_count, is_streaming=command == "predict"),
    ):
        module = import_module(f"{__name__}._{'evaluate' if command == 'demo' else command}")
        with print_python_warnings():
            getattr(module, f"run_{command}")(options)


def _prepare_streams() -> None:
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:  # Closed by the caller, as with `2>&-`.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # A class's name may not fit its encoding.
        sys.stdout.reconfigure(errors="backslashreplace")


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # torch imports it, and it reports what is left as leaks.
        gc.freeze()


@contextmanager
def limit_threads(thread_count: int | None, is_streaming: bool) -> Iterator[None]:
    """Limit each library to `thread_count`. A streaming command reads while it computes."""
    cpu_count = get_cpu_count()
    limit = min(thread_count or cpu_count, cpu_count)
    variables = dict.fromkeys(_THREAD_VARIABLES if thread_count else (), limit)
    # Polars' idle threads spin, on the cores that are predicting.
    if is_streaming and (thread_count or "POLARS_MAX_THREADS" not in os.environ):
        variables["POLARS_MAX_THREADS"] = max(1, limit // 2)
    with ExitStack() as stack:
        for name, value in variables.items():
            stack.callback(_restore_variable, name, os.environ.get(name))
            os.environ[name] = str(value)
        if thread_count and "numpy" in sys.modules:  # The calling program has loaded BLAS.
            from threadpoolctl import threadpool_limits

            stack.enter_context(threadpool_limits(limit))
        yield


def _restore_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Turn a terminating signal into `SystemExit`, so that temporary files are removed."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in _EXIT_SIGNALS if hasattr(signal, name)]
    with ExitStack() as stack:
        for number in numbers:
            # Under nohup, SIGHUP stays ignored.
            if is_main_thread and signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield
