"""The model file's errors, and checks of a record's fields, which name the field that is wrong."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rawa_accel._utils.checks import Check, bind_arguments
from rawa_accel._utils.messages import format_names


class ModelFileError(ValueError):
    """A file is not a model that this release can open."""


class UnsavableError(TypeError, ValueError):
    """A model would not load as it is now."""


def require_exact_type(step: Any, *kinds: Any) -> None:
    """Require one of `kinds`. A subclass would load as its parent, since the file holds no code."""
    if type(step) not in kinds:
        name = f"{type(step).__module__}.{type(step).__name__}"
        raise UnsavableError(
            f"A model file cannot hold a {name}. It holds this library's own estimators and "
            "scikit-learn's StandardScaler, and no subclass of them. Use pickle."
        )


def check_type(name: str, value: Any, *kinds: Any) -> None:
    if not isinstance(value, kinds):
        raise ValueError(f"{name} cannot be of type {type(value).__name__}")


check_text: Check = bind_arguments(check_type, str)


def check_keys(name: str, value: Any, keys: Collection[str]) -> None:
    check_type(name, value, dict)
    if unknown := [str(key) for key in value if key not in keys]:
        raise ValueError(f"{name} has unknown entries: {format_names(unknown)}")
    if missing := [key for key in keys if key not in value]:
        raise ValueError(f"{name} lacks {format_names(missing)}")


def check_entries(name: str, value: Any, checks: Mapping[str, Check]) -> None:
    """Require a dict with exactly the keys of `checks`, whose values pass those checks."""
    check_keys(name, value, checks)
    for key, check in checks.items():
        check(key, value[key])


def check_floats(name: str, value: Any, *shape: int | None, finite: bool = True) -> None:
    """Require a float array of `shape`, in which None stands for any length above 0."""
    if type(value) is not np.ndarray or value.dtype not in (np.float32, np.float64):
        raise ValueError(f"{name} is not an array of floats")
    pairs = zip(value.shape, shape, strict=True)
    matches = (size > 0 and expected in (None, size) for size, expected in pairs)
    if value.ndim != len(shape) or not all(matches):
        raise ValueError(f"the shapes of its arrays do not match: {name} has {value.shape}")
    if finite and not np.isfinite([value.min(), value.max()]).all():
        raise ValueError(f"{name} has NaN or infinity")


def check_indices(name: str, value: Any, shape: tuple[int, ...], count: int) -> None:
    """Require an integer array of `shape`, with values from 0 to `count` − 1."""
    if type(value) is not np.ndarray or value.dtype.kind not in "iu" or value.shape != shape:
        raise ValueError(f"{name} is not an array of integers of shape {shape}")
    if value.min() < 0 or value.max() >= count:
        raise ValueError(f"{name} is out of range")


def check_names(name: str, value: Any, count: int) -> None:
    """Require None, or `count` column names."""
    if value is not None:
        check_type(name, value, list, tuple, np.ndarray)
        if len(value) != count or not all(isinstance(each, str) for each in value):
            raise ValueError(f"{name} is not the names of {count:,} columns")
