"""Checks of single values, which the estimators and the model file share."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np

Check = Callable[[str, Any], Any]
"""Takes a field's name and its value."""


def allow_none(check: Check) -> Check:
    """Return a check that also accepts None."""
    return lambda name, value: None if value is None else check(name, value)


def bind_arguments(check: Callable[..., Any], *limits: Any) -> Check:
    """Return `check` with its `limits` or choices filled in."""
    return lambda name, value: check(name, value, *limits)


def check_choice(name: str, value: Any, *choices: str) -> str:
    """Return `value` if it is one of `choices`, or raise ValueError that names `name`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def check_real(name: str, value: Any, minimum: float, maximum: float = math.inf) -> float:
    """Return `value` as a float if it is finite and from `minimum` to `maximum`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if minimum <= number <= maximum and math.isfinite(number):
            return number
    raise ValueError(
        f"{name} must be a finite number {_format_bounds(minimum, maximum)}, not {value!r}."
    )


def check_integer(name: str, value: Any, minimum: int, maximum: float = math.inf) -> int:
    """Return `value` as an int if it is an integer from `minimum` to `maximum`."""
    if (
        isinstance(value, Integral)
        and not isinstance(value, bool)
        and minimum <= int(value) <= maximum
    ):
        return int(value)
    raise ValueError(
        f"{name} must be an integer {_format_bounds(minimum, maximum)}, not {value!r}."
    )


def _format_bounds(minimum: float, maximum: float) -> str:
    return f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"


def check_flag(name: str, value: Any) -> bool:
    """Return `value` as a bool if it is True or False."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def check_gamma(gamma: Any) -> float | str:
    """Return `gamma` if it is "scale" or a finite number above 0."""
    if isinstance(gamma, str) and gamma == "scale":
        return gamma
    if isinstance(gamma, Real) and not isinstance(gamma, bool) and 0 < float(gamma) < math.inf:
        return float(gamma)
    raise ValueError(f"gamma must be 'scale' or a finite number above 0, not {gamma!r}.")
