"""Utilities that every layer may use, and lazy exports for the packages' `__init__` modules."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def make_lazy_exports(
    package: str, modules: dict[str, list[str]]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return `__getattr__` and `__dir__` for `package`. `modules` lists each module's names."""

    def get_attribute(name: str) -> Any:
        for module, names in modules.items():
            if name in names:
                return getattr(import_module(f"{package}.{module}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get_attribute, lambda: list(import_module(package).__all__)
