"""Messages: options spelled as parameters or as flags, and users' text made safe to print."""

import os
import re
import shlex
import sys
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Self, TextIO

_FIELD = re.compile(r"\{(\w+)(?:=(#\d+|[\w']+))?\}")


class Message(str):
    """Text that keeps its template, so that its options can be spelled as flags later.

    In the template, `{0}` is `values[0]`, `{label}` is an option, `{search=False}` an option with a
    constant, and `{label=#0}` an option with `values[0]`. Users' text belongs in `values`.
    """

    template: str
    values: tuple[str, ...]

    def __new__(cls, template: str, *values: object) -> Self:
        texts = tuple(value if isinstance(value, Message) else str(value) for value in values)
        message = super().__new__(cls, _render(template, texts, {}))
        message.template, message.values = template, texts
        return message

    def __getnewargs__(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.template, *self.values


def make_error[Error: Exception](kind: type[Error], template: str, *values: object) -> Error:
    """Return an error of type `kind` whose text is `Message(template, *values)`."""
    return kind(Message(template, *values))


def get_message(source: BaseException | str) -> str:
    """Return the text of an error or a warning, as a `Message` if it was made from one."""
    if isinstance(source, str):
        return source
    return next((each for each in source.args[:1] if isinstance(each, Message)), str(source))


def join_messages(texts: list[str], separator: str = " ") -> Message:
    """Join the non-empty `texts`, and keep the options in those that are `Message`s."""
    texts = [text for text in texts if text]
    return Message(separator.join(f"{{{index}}}" for index in range(len(texts))), *texts)


def format_with_flags(source: BaseException | str, flags: Mapping[str, str]) -> str:
    """Return the text of an error or a warning, with each option in `flags` spelled as its flag."""
    text = get_message(source)
    return _render(text.template, text.values, flags) if isinstance(text, Message) else text


def _render(template: str, values: tuple[str, ...], flags: Mapping[str, str]) -> str:
    def render_field(field: re.Match[str]) -> str:
        name, value = field.groups()
        if name.isdecimal():
            return format_with_flags(values[int(name)], flags)
        if value is None:
            return flags.get(name, name)
        if f"{name}={value}" in flags:
            return flags[f"{name}={value}"]
        is_variable = value.startswith("#")
        text = str(values[int(value[1:])]) if is_variable else value.strip("'")
        if name not in flags:
            return f"{name}={repr(text) if is_variable else value}"
        if value == "True":
            return flags[name]
        return f"{flags[name]}{'=' if text.startswith('-') else ' '}{shlex.quote(text)}"

    return _FIELD.sub(render_field, template)


# Controls, surrogates (from a file name in another encoding), and line and paragraph separators.
_UNPRINTABLE = {"Cc", "Cs", "Zl", "Zp"}
_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def escape_unprintable(value: object) -> str:
    """Return the text, with an escape for each character that controls a terminal or breaks XML."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in _UNPRINTABLE
        or unicodedata.bidirectional(character) in _REORDERING
        or character in "\ufffe\uffff"
        else character
        for character in str(value)
    )


def get_terminal_width(text: str) -> int:
    """Return the number of terminal columns that `text` takes."""
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Cf"))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def format_names(names: Iterable[str]) -> str:
    """Return the names quoted and joined, with the middle of a long list left out."""
    shown = [repr(name) for name in names if name]
    if len(shown) > 12:
        shown[6:-6] = ["..."]
    return ", ".join(shown)


def print_stderr(text: str) -> None:
    """Write a line to stderr. A closed pipe, as after `2>&1 | head`, is not an error."""
    try:
        print(escape_unprintable(text), file=sys.stderr, flush=True)
    except OSError:
        silence_stream(sys.stderr)


def silence_stream(stream: TextIO) -> None:
    """Discard what is written to a broken stream, which would otherwise fail again at exit."""
    with open(os.devnull, "wb") as null_device:
        os.dup2(null_device.fileno(), stream.fileno())


def print_warning(text: str) -> None:
    print_stderr(f"Warning: {text}")
