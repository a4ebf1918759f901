"""Validation of calls against the signatures of the installed CuPy."""

import inspect
import re
from functools import cache, wraps
from operator import attrgetter

import cupy as real_cupy
import cupyx as real_cupyx


def get_real_member(path):
    if path.startswith("cupyx."):
        return attrgetter(path.removeprefix("cupyx."))(real_cupyx)
    return attrgetter(path)(real_cupy)


@cache
def _get_signature(path):
    function = get_real_member(path)
    if isinstance(function, real_cupy.ufunc):
        inputs = ", ".join(f"x{i}" for i in range(function.nin))
        return inspect.signature(eval(f"lambda {inputs}, /, out=0, *, dtype=0, casting=0: 0"))
    try:
        return inspect.signature(function)
    except ValueError:  # Cython leaves the signature, with C types, in the docstring.
        listed = re.match(r"\s*[\w.]+\((.*)\)", function.__doc__)[1]
        names = re.sub(r"\w+ (?=\w)", "", re.sub(r"=[^,]*", "=0", listed))
        return inspect.signature(eval(f"lambda {names}: 0"))


@cache
def check_call(path, n_positional, keywords):
    _get_signature(path).bind(*range(n_positional), **dict.fromkeys(keywords))


def enforce_signature(path):
    """Make a function, method or constructor reject the calls that CuPy's `path` would."""

    def decorate(function):
        is_constructor = function.__name__ == "__init__"

        @wraps(function)
        def checked(*args, **kwargs):
            check_call(path, len(args) - is_constructor, tuple(kwargs))
            return function(*args, **kwargs)

        return checked

    return decorate
