"""Write docs/reference.md from the docstrings of the public names.

Run `python -m scripts.api_reference` after changing one. A test checks that the page is current.
"""

import ast
import inspect
import pkgutil
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import rawa_accel

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
_INTRODUCTION = """\
# API reference

`scripts/api_reference.py` builds this page from the docstrings; `help()` also shows their examples.
[The Python API](api.md) explains the input types and the model file. The estimators also have
scikit-learn's usual methods."""

type _MethodOwners = dict[Any, str]
"""The class under which each method is already documented."""


def render_page() -> str:
    """Return the text of the reference."""
    found = pkgutil.walk_packages(rawa_accel.__path__, "rawa_accel.")
    names = ["rawa_accel", *(each.name for each in found if "._" not in each.name)]
    contents, blocks = ["| Module | Names |", "|---|---|"], []
    owners: _MethodOwners = {}
    for module in map(import_module, names):
        links = (f"[`{name}`](#{name.lower()})" for name in module.__all__)
        contents.append(f"| `{module.__name__}` | {', '.join(links)} |")
        blocks.append(f"## `{module.__name__}`")
        for name in module.__all__:
            item = getattr(module, name)
            blocks += [f"### `{name}`", *_format_entry(name, item)]
            blocks += [*_format_fields(item), *_format_methods(item, owners)]
    return "\n\n".join([_INTRODUCTION, "\n".join(contents), *blocks]) + "\n"


def _format_entry(name: str, item: Any) -> Iterator[str]:
    """Yield the signature, text and sections of a public function or class."""
    text, sections = _parse_docstring(name, item)
    if callable(item) and not (inspect.isclass(item) and issubclass(item, Exception)):
        call = textwrap.fill(_format_signature(name, item), 96, subsequent_indent="    ")
        yield f"```text\n{call}\n```" if "\n" in call else f"`{call}`"
    yield _escape_asterisks(text)
    for title, body in sections.items():
        yield from (f"**{title}**", _format_definitions(body))


def _parse_docstring(name: str, item: Any) -> tuple[str, dict[str, str]]:
    """Return the leading text, and the numpydoc sections other than "Examples"."""
    if not item.__doc__ or item.__doc__.startswith(f"{name}("):  # A dataclass generates one.
        raise ValueError(f"{name} has no docstring.")
    text, *parts = re.split(r"\n\n(\w+)\n-+\n", inspect.cleandoc(item.__doc__))
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    sections.pop("Examples", None)
    return text, sections


def _format_signature(name: str, item: Any) -> str:
    """Return the signature without annotations, whose text differs between versions of NumPy."""
    parts = []
    for each in inspect.signature(item).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        default = "..." if callable(each.default) else repr(each.default)
        label = "**" * (each.kind is each.VAR_KEYWORD) + each.name
        parts.append(label if each.default is each.empty else f"{label}={default}")
    parameters = ", ".join(part for part in parts if part != "self")
    return f"{name}({parameters.replace('<factory>', '...')})"


def _format_definitions(section: str) -> str:
    """Format `name : type` lines and their descriptions as a list, without the defaults."""
    items = []
    for line, description in re.findall(r"^(\S.*)((?:\n +.*)*)", section, re.MULTILINE):
        names, _, kind = re.sub(r", (default=.*|optional)$", "", line).partition(" : ")
        term = f"`{names}`" + (f" ({_escape_asterisks(kind)})" if kind else "")
        items.append(_format_item(term, description))
    return "\n".join(items)


def _format_item(term: str, description: str) -> str:
    text = f"- {term}: {_escape_asterisks(description)}" if description else f"- {term}"
    return textwrap.fill(
        " ".join(text.split()), 104, subsequent_indent="  ", break_on_hyphens=False
    )


def _escape_asterisks(text: str) -> str:
    """Escape each asterisk outside code, which would start an emphasis."""
    return re.sub(r"(`[^`]*`)|\*", lambda found: found[1] or r"\*", text)


def _get_own_classes(item: Any) -> list[type]:
    return [cls for cls in getattr(item, "__mro__", ()) if cls.__module__.startswith("rawa_accel")]


def _get_public_members(item: Any) -> dict[str, Any]:
    classes = _get_own_classes(item)[::-1]
    members = {name: member for cls in classes for name, member in vars(cls).items()}
    return {name: members[name] for name in sorted(members) if not name.startswith("_")}


def _format_fields(item: Any) -> Iterator[str]:
    """Yield the list of a class's documented fields and properties."""
    texts = [pair for cls in _get_own_classes(item) for pair in _read_field_docstrings(cls)]
    members = _get_public_members(item)
    texts += [(name, each.__doc__) for name, each in members.items() if isinstance(each, property)]
    if fields := [_format_item(f"`{name}`", text) for name, text in texts if text]:
        yield from ("**Fields**", "\n".join(fields))


def _format_methods(item: Any, owners: _MethodOwners) -> Iterator[str]:
    """Yield the list of a class's methods. One that is in `owners` is only named."""
    lines, inherited = [], defaultdict(list)
    for name, method in _get_public_members(item).items():
        if not inspect.isfunction(method) or not method.__module__.startswith("rawa_accel"):
            continue
        signature = _format_signature(name, method)
        owner = owners.setdefault((signature, method.__doc__), item.__name__)
        if owner != item.__name__:
            inherited[owner].append(f"`{name}`")
            continue
        text, sections = _parse_docstring(name, method)
        lines.append(_format_item(f"`{signature}`", text))
        lines += [textwrap.indent(_format_definitions(body), "  ") for body in sections.values()]
    lines += [_format_item(", ".join(names), f"As in `{cls}`.") for cls, names in inherited.items()]
    if lines:
        yield from ("**Methods**", "\n".join(lines))


def _read_field_docstrings(cls: type) -> Iterator[tuple[str, str]]:
    """Yield each field's name and docstring from the source, since Python keeps none."""
    [definition] = ast.parse(inspect.getsource(cls)).body
    for field, after in pairwise(definition.body):
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
            yield field.target.id, after.value.value


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")
