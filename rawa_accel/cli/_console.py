"""Messages on stderr, with each option spelled as its flag."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rawa_accel._utils.messages import format_with_flags, get_message, print_stderr

_flags: dict[str, str] = {}


def set_flags(flags: Mapping[str, str]) -> None:
    """Set the running command's flag for each option that a message may name."""
    _flags.clear()
    _flags.update(flags)


def spell_flags(text: str) -> str:
    """Return `text` with its options spelled as flags, if it is a `Message`."""
    return format_with_flags(text, _flags)


def format_error(error: BaseException) -> str:
    """Return the message of `error`, with the file that an `OSError` concerns."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}."
    return spell_flags(get_message(error)) or "Out of memory."


def print_note(text: str, prefix: str = "") -> None:
    """Print `prefix` and `text` as one line on stderr."""
    print_stderr(f"{prefix}{spell_flags(text)}")


def print_warning(text: str, prefix: str = "") -> None:
    """Print a warning on stderr. `prefix` may name the input that it concerns."""
    print_note(text, f"Warning: {prefix}")


def print_row_count(row_count: int, path: object) -> None:
    """Say how many rows were written to `path`."""
    print_note(f"Wrote {row_count:,} row{'' if row_count == 1 else 's'} to {path}.")


@contextmanager
def print_python_warnings() -> Iterator[None]:
    """Print the library's warnings like the command's own, without a source location."""
    with warnings.catch_warnings():
        warnings.filterwarnings("default", category=UserWarning, module="rawa_accel|sklearn")
        warnings.showwarning = lambda message, *_, **__: print_warning(get_message(message))
        yield
