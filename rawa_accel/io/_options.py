"""The options for reading an input, and the error that names them."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rawa_accel._model_file.schema import TableSchema
from rawa_accel._utils.checks import check_choice
from rawa_accel._utils.messages import Message, get_message, make_error
from rawa_accel._utils.streams import StreamError


class TableError(ValueError):
    """An input cannot be read. The message names the cause, and any option that resolves it."""

    has_path = False


def build_error(template: str, *values: object) -> TableError:
    """Return a `TableError` whose text is `Message(template, *values)`."""
    return TableError(Message(template, *values))


@contextmanager
def prefix_errors(path: object) -> Iterator[None]:
    """Raise the block's read errors as a `TableError` that starts with `path`."""
    try:
        yield
    except (OSError, StreamError, TableError) as error:
        if getattr(error, "has_path", False):
            raise
        text = f"{error.strerror or error}." if isinstance(error, OSError) else get_message(error)
        prefixed = build_error("{0}: {1}", path, text)
        prefixed.has_path = True
        raise prefixed from error


@dataclass(frozen=True)
class ReadOptions:
    """The command line's options for reading a file. What is None is inferred from the file.

    A column is given by its name, or else by its position, counted from 1. Each item of `ignore`,
    `columns` and `categorical` may also be a list with commas, and hold ranges such as "2-5" or
    "mass:charge".
    """

    label: str | None = None
    id: str | None = None
    groups: str | None = None
    ignore: Sequence[str] = ()
    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip_rows: int = 0
    encoding: str = "utf-8-sig"
    sheet: str | None = None
    columns: Sequence[str] = ()
    """The features. By default they are all the columns with no other role."""
    unlabelled: Sequence[str] = ()
    """Labels that mean "no class", beside "unknown" and its like."""
    real_class: Sequence[str] = ()
    """Labels that are classes, though they look like missing values, lists or typos."""
    labels: str | Path | None = None
    """A table or FASTA file of labels. `label`, `id` and `groups` then name its columns."""
    title_label: str | None = None
    """Where a FASTA record's label is: "word", "rest", "file", a field, "KEY=" or a pattern."""
    drop_unusable: bool = False
    """Whether to leave out records with an invalid number or sequence, or no label or group."""
    sequence: str | None = None
    """The column of protein sequences."""
    more_files: Sequence[Path] = ()
    """Further FASTA files, to be read after the first."""
    label_separator: str | None = None
    """The separator of a cell's several labels, or "none" if every cell is one label."""
    single_label: bool = False
    """Whether to leave out the rows that do not have exactly one label."""
    subset: str | None = None
    """Of rows that are marked with their set, those to read: "train", "test" or "all"."""
    for_testing: bool = False
    """Whether the rows test a model. Then `subset` defaults to "test", and one class is enough."""
    kingdom: str = "auto"
    evidence: str = "auto"
    """With `kingdom`, how UniProt's location comments become labels."""
    homology: bool = True
    """Whether homologous sequences are grouped, unless there are other groups."""
    clusters: Path | None = None
    """A file of each id's group. A file that is given as `groups` is moved here."""
    categorical: Sequence[str] = ()
    """Features that are categorical, though they hold numbers or many distinct values."""

    def __post_init__(self) -> None:
        """Normalise Python's values: a position may be a number, and a list may be one item."""
        assign = partial(object.__setattr__, self)
        for name in "label", "id", "groups", "sequence", "title_label":
            if (value := getattr(self, name)) is not None:
                assign(name, ",".join(map(str, value if isinstance(value, list) else [value])))
        for name in "ignore", "columns", "categorical", "unlabelled", "real_class":
            items = [value] if isinstance(value := getattr(self, name), str | int) else value
            assign(name, tuple(map(str, () if items is None else items)))
        if self.groups and _is_file_name(self.groups):
            assign("clusters", Path(self.groups))
            assign("groups", None)
        check_choice("subset", self.subset or "train", "train", "test", "all")
        if self.title_label is not None and not _is_valid_title_label(self.title_label):
            raise make_error(
                ValueError,
                "{title_label} must be word, rest, file, a field's number, KEY= or a regular "
                "expression with a group, not {0}.",
                repr(self.title_label),
            )


@dataclass(frozen=True)
class ReadRequest:
    """The user's options, and what the caller needs from an input or already knows about it."""

    options: ReadOptions
    needs_labels: bool = True
    accepts_sequences: bool = True
    saved: TableSchema | None = None
    classes: Collection[str] = ()
    """The classes of the model whose schema is `saved`."""
    record_ids: Collection[str] | None = None
    """For a table of labels or groups, the ids of the records that it annotates. Otherwise None."""


def _is_file_name(text: str) -> bool:
    """Return whether `text` names a file. With no point or slash in it, it names a column."""
    is_path = re.search(r"[./]", text) and os.path.exists(text)
    return bool(is_path or re.search(r"\.(tsv|csv|txt|clstr)(\.gz)?$", text))


def _is_valid_title_label(title_label: str) -> bool:
    if re.fullmatch(r"word|rest|file|[1-9]\d*|\w+=", title_label):
        return True
    try:
        return re.compile(title_label).groups > 0
    except re.error:
        return False
