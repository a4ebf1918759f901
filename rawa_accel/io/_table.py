"""An open table of any format: what its columns' names and first cells say, and their roles."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any

import polars as pl

from rawa_accel._model_file.schema import TableSchema, normalize_name
from rawa_accel._utils.arrays import HostArray
from rawa_accel._utils.messages import Message, format_names
from rawa_accel.io._cells import (
    has_fractions,
    is_majority,
    is_missing,
    is_number,
    is_quantity,
    is_sequence,
    is_word,
    parse_flag,
    parse_split,
)
from rawa_accel.io._options import TableError, build_error
from rawa_accel.proteins._locations import HEADING
from rawa_accel.proteins._sequences import AMINO_ACIDS, normalize_sequence

HOMOLOGY_GROUP = "homology_group"
"""The column in which `rawa features` writes the groups of homologues."""

_SUBJECT = "patient|subject|participant|individual|donor|animal|mouse|speaker|customer|user"
_ROW = f"{_SUBJECT}|sample|specimen|case|record|row|obs|observation|instance|serial|entry|accession"
_ENTITY = f"{_ROW}|protein|gene|cell|seq|sequence|item|compound|image|tax|uniprot|entrez"
_ID = r"(.+ )?(ids?|identifiers?|accessions?|uid|uuid|barcode)"
# Each pattern is matched against the name's words, in lower case and joined by spaces.
_PATTERNS = {
    "id": rf"id|identifier|name|accession|entry|[ug]uid|({_ROW}) ?(ids?|identifier)|id ({_ROW})",
    # "Copy number" is a measurement, and "lipid" is no id, so these need a known first word.
    "likely_id": (
        r"(?!.*\b(pct|perc|percent|frac|mean|avg|max|min|n|of|count|score|rate)\b)"
        rf"({_ID}|id \D.*|({_ENTITY})ids?|idx|sample code number|rownames?"
        rf"|({_ROW})( ?(no|nr|num|number|code|index|idx|name|key))?)"
    ),
    "numbered_id": rf"{_ID} \d+",
    "subject": rf"(.+ )?({_SUBJECT}).*",
    "label": r"((true|class|target) ?)?(labels?|class|classes)( (id|name))?|target|markers",
    "likely_label": (
        r"y|y true|marker|category|outcome|response|diagnosis|survived|species|phenotype|sites?"
        r"|(cell|sub) ?type|organelles?|compartments?"
        r"|(.+ )?(label|class|locations?|locali[sz]ations?)( cc)?"
    ),
    "sequence": (
        r"((protein|prot|aa|amino acid|peptide|full|canonical) )?(seqs?|sequences?)( aa)?"
        r"|fasta|peptides?|residues"
    ),
    "split": r"((data|train test|cv) ?)?(split|set|subset|partition|fold)",
    "test_flag": r"(is|in) (test(ing)?|h[oe]ld ?out)( set)?|test set|h[oe]ld ?out",
    "train_flag": r"(is|in) train(ing)?( set)?|train(ing)? set",
    "fold": r"((cv|homology) )?(fold|partition|split)s?( (id|no|number))?",
    "remark": r"remarks?|comments?|notes?|description",
    "group": r"(.+ )?(cluster|clstr|group|family|partition|fold|representative)s?( id)?",
    "time": r"t|(.+ )?(time|timestamp|date|datetime|days?|epoch|order|elapsed|acquired|run)( .+)?",
}
_ANY_PATTERN = re.compile("|".join(_PATTERNS.values()))
_CAMEL_CASE, _WORD = re.compile(r"(?<=[a-z])(?=[A-Z])"), re.compile(r"[^\W\d_]+|\d+")
_NOT_IN_NUMBERS = re.compile(r"[^-+\d.,eE]|[eE](?![-+\d])")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:.*)?")
_MAX_SPLIT_VALUES = 12
_MAX_DISTINCT_LABEL_SHARE = 0.9  # The first rows of hundreds of classes have few repeats.
_MIN_STANDARD_RESIDUE_SHARE = 0.8

MAX_COLUMNS = 100_000
SAMPLE_ROWS = 200
"""The header and the roles are inferred from at most this many rows, so that the rest streams."""
_MIN_SAMPLE_ROWS, _SAMPLE_CELLS = 20, 20_000
BLOCK_CELLS = 2**20
_MAX_LISTED_COLUMNS = 5

Chunk = tuple[pl.DataFrame, HostArray]
"""Consecutive rows, with a column for each `Column.key`, and their numbers in the file."""


def list_name_kinds(name: str) -> set[str]:
    """Return the keys of `_PATTERNS` that `name` matches."""
    spaced = _CAMEL_CASE.sub(" ", name.replace("%", " pct "))
    # `sampleID`, `Sample.Id` and `sample_id` all give "sample id".
    words = " ".join(_WORD.findall(spaced.casefold()))
    if not _ANY_PATTERN.fullmatch(words):
        return set()
    return {kind for kind, pattern in _PATTERNS.items() if re.fullmatch(pattern, words)}


@dataclass(eq=False)
class Column:
    """A column of a table, with its first cells as text. `name` is "" if it has none."""

    index: int
    name: str
    cells: Sequence[str]
    position: int
    """As options count, from 1. The elements of a vector share one."""
    is_index: bool = False
    """Whether it is a saved pandas index, or R's row names."""
    is_vector: bool = False
    error: str = ""
    """Why it can be neither a feature nor a label."""
    role: str | None = None
    is_requested: bool = False
    """Whether the option `columns` names it."""
    is_categorical: bool = False
    """Whether the option `categorical` names it."""

    def __str__(self) -> str:
        return f"column {self.name!r}" if self.name else f"column {self.index + 1}"

    @cached_property
    def key(self) -> str:
        """Its name in a frame. Polars would take a name such as "*" for a pattern."""
        return str(self.index)

    @cached_property
    def name_kinds(self) -> set[str]:
        return list_name_kinds(self.name)

    def is_named(self, *kinds: str) -> bool:
        return not self.name_kinds.isdisjoint(kinds)

    @cached_property
    def is_numeric(self) -> bool:
        """Whether all cells are numbers or empty. Other tests start with this quick one."""
        first = next(filter(None, self.cells), "0")
        return is_number(first) and not _NOT_IN_NUMBERS.search("".join(self.cells))

    @cached_property
    def values(self) -> list[str]:
        """The cells that are not missing."""
        return [cell for cell in self.cells if not is_missing(cell)]

    @cached_property
    def is_text(self) -> bool:
        return not self.is_numeric and is_majority(map(is_word, self.values))

    @property
    def has_fractions(self) -> bool:
        return has_fractions(self.cells)

    @property
    def is_distinct(self) -> bool:
        return 2 * len(set(self.cells)) > len(self.cells)

    @property
    def has_id_name(self) -> bool:
        """Whether the name means an id, and the cells do not contradict it."""
        if not self.is_named("id", "likely_id", "numbered_id") or self.is_vector or self.error:
            return False
        if self.is_named("numbered_id") or self.name == "IDS":  # ID1 and IDS are genes.
            return self.is_text
        is_boolean = all(cell.lower() in ("true", "false") for cell in self.cells)
        return not is_boolean and (self.is_named("id") or not self.has_fractions)

    @property
    def has_label_name(self) -> bool:
        """Whether the name means the label, and the cells agree. `target` may be a quantity."""
        if not self.is_named("label"):
            return False
        return (
            self.may_hold_classes if self.is_text else not (self.has_fractions and self.is_distinct)
        )

    @property
    def may_hold_classes(self) -> bool:
        items = [item for cell in self.cells for item in cell.split(";")]
        return len(set(items)) <= _MAX_DISTINCT_LABEL_SHARE * len(items) and not self.has_fractions

    @property
    def holds_ids(self) -> bool:
        """Whether most cells are distinct words, or it is first and holds zero-padded numbers."""
        if self.index == 0 and any(re.fullmatch(r"0\d+", cell) for cell in self.cells):
            return len(set(self.cells)) == len(self.cells) and not self.has_fractions
        if self.is_numeric or self.holds_dates:
            return False
        return 2 * sum(is_word(c) and not is_quantity(c) for c in set(self.cells)) > len(self.cells)

    @property
    def holds_flags(self) -> bool:
        return any(self.cells) and all(parse_flag(cell) is not None for cell in self.cells if cell)

    @property
    def holds_dates(self) -> bool:
        return self.is_text and all(map(_ISO_DATE.fullmatch, self.values))

    @property
    def holds_location_comments(self) -> bool:
        is_named = self.name.casefold() == "subcellular location [cc]"
        return is_named or (not self.is_numeric and any(c.startswith(HEADING) for c in self.cells))

    @cached_property
    def sequences(self) -> list[str]:
        """The normalised values if they are residues, which must be long unless the name fits."""
        has_name = self.is_named("sequence")
        if not (self.is_text and (has_name or any(map(is_sequence, self.values[:10])))):
            return []
        sequences = list(map(normalize_sequence, self.values))
        letters = "".join(sequences)
        if sum(map(letters.count, AMINO_ACIDS + "UX")) < _MIN_STANDARD_RESIDUE_SHARE * len(letters):
            return []
        are_peptides = has_name and 2 * len(set(filter(str.isalpha, sequences))) > len(sequences)
        return sequences if are_peptides or is_majority(map(is_sequence, sequences)) else []

    def holds_values(self, values: Collection[str]) -> bool:
        """Return whether most cells are among `values`."""
        return is_majority(cell in values for cell in self.cells)

    def holds_splits(self, values: Collection[str]) -> bool:
        """Return whether its distinct `values` say which set each row is in.

        Other words are allowed under a name such as `split`, or beside both train and test.
        """
        if self.is_named("test_flag", "train_flag") and self.holds_flags:
            return True
        splits = {parse_split(value) for value in values if value}
        if self.is_named("split"):
            return splits != {""}
        is_marked = bool(splits) and ("" not in splits or {"train", "test"} <= splits)
        return is_marked and len(values) <= _MAX_SPLIT_VALUES and not self.is_named("label")


@dataclass
class Table:
    """A table's columns, and a reader of all its rows."""

    columns: list[Column]
    read_chunks: Callable[[Sequence[Column], str], Iterator[Chunk]]
    """It takes the features and the decimal mark, and can be called once."""
    is_typed: bool
    is_in_memory: bool = False
    is_ordered: bool = True
    """False if the format, and not the user, decided the order of the rows."""
    warnings: list[str] = field(default_factory=list)
    roles: defaultdict[str, list[Column]] = field(default_factory=lambda: defaultdict(list))
    """The columns of each role. `_roles` lists the roles."""

    @cached_property
    def has_header(self) -> bool:
        return any(column.name for column in self.columns)

    def assign_role(self, role: str, columns: Iterable[Column]) -> None:
        """Give `role` to those `columns` that have none."""
        for column in columns:
            if column.role is None:
                column.role = role
                self.roles[role].append(column)

    def fill_role(self, role: str, columns: Iterable[Column]) -> None:
        """Assign `role`, unless an option or an earlier rule has."""
        self.assign_role(role, () if self.roles[role] else columns)

    def list_free(self) -> list[Column]:
        return [column for column in self.columns if column.role is None]

    def list_spare(self) -> list[Column]:
        """Return the free columns that no option names as features."""
        return [c for c in self.list_free() if not (c.is_requested or c.is_categorical)]

    def build_schema(self) -> TableSchema:
        """Return the roles as a model saves them, without the labels' names and options."""
        indices = {column: index for index, column in enumerate(self.columns)}
        features, ignored = self.roles["feature"], self.list_ignored()
        singles = {role: each[0] for role, each in self.roles.items() if len(each) == 1}
        single_names = {role: column.name for role, column in singles.items() if column.name}
        names = [column.name for column in features]
        return TableSchema(
            names if names and len(set(names) - {""}) == len(names) else None,
            [indices[column] for column in features],
            len(indices),
            label_index=indices[singles["label"]] if "label" in singles else None,
            id_index=indices[singles["id"]] if "id" in singles else None,
            id_name=single_names.get("id"),
            group_name=single_names.get("groups"),
            sequence_name=single_names.get("sequence"),
            ignored_names=[column.name for column in ignored if column.name],
        )

    def list_ignored(self) -> list[Column]:
        """Return the columns that an option or a rule left without a use."""
        return [c for c in self.columns if c.role in ("ignored", "unused", "other_id")]

    def describe_roles(self, categorical: Iterable[int] = ()) -> str:
        """Return such as "; id: column 'Entry'". `categorical` has positions among the features."""
        roles, text = self.roles, ""
        named = {"id": roles["id"], "groups": roles["groups"], "sequences": roles["sequence"]}
        if features := roles["feature"]:
            named |= {"set": roles["split"], "categorical": [features[i] for i in categorical]}
            named["ignored"] = self.list_ignored()
        for role, columns in named.items():
            is_long = len(columns) > _MAX_LISTED_COLUMNS
            names = self.describe(columns) if is_long else ", ".join(map(str, columns))
            text += f"; {role}: {names}" if names else ""
        return text

    def describe(self, columns: Sequence[Column]) -> str:
        """Return "column 'mass'", "column 3" or "columns 2-5,9"."""
        if len(columns) > 1:
            return f"columns {self.format_ranges(columns)}"
        return str(columns[0]) if columns else "none"

    def format_ranges(self, columns: Iterable[Column]) -> str:
        """Return `columns` as an option takes them, such as "2-5,9"."""
        names = {column.position: column.name for column in columns}
        # A number that is also a column's name would be taken for that name.
        needs_names = any(str(position) in self._positions_by_name for position in names)
        runs = ([*run] for _, run in groupby(enumerate(sorted(names)), lambda p: p[1] - p[0]))
        ends = (dict.fromkeys([run[0][1], run[-1][1]]) for run in runs)
        return ",".join("-".join((needs_names and names[i]) or str(i) for i in e) for e in ends)

    def find_columns(self, option: str, texts: Iterable[str]) -> list[Column]:
        """Return the columns that `texts`, the values of `option`, name: singly, or in lists."""
        flag, positions = Message(f"{{{option}}}"), list[int]()
        for text in texts:
            for item in [text] if self._find_position(text, flag) else text.split(","):
                positions += self._find_range(item.strip(), flag)
        return [c for at in dict.fromkeys(positions) for c in self._columns_by_position.get(at, ())]

    @cached_property
    def _columns_by_position(self) -> dict[int, list[Column]]:
        return {at: list(each) for at, each in groupby(self.columns, lambda c: c.position)}

    @cached_property
    def _positions_by_name(self) -> dict[str, dict[int, str]]:
        """For each normalised name, the positions and exact names of its columns."""
        positions = defaultdict[str, dict[int, str]](dict)
        for position, (first, *_) in self._columns_by_position.items():
            if name := first.name.removesuffix("[0]" if first.is_vector else ""):
                positions[normalize_name(name)][position] = name
        return dict(positions)

    def _find_range(self, text: str, flag: str) -> range:
        if position := self._find_position(text, flag):
            return range(position, position + 1)
        for mark in re.finditer(r"[-:]", text):
            ends = text[: mark.start()].strip(), text[mark.end() :].strip()
            first, last = (self._find_position(end, flag) for end in ends)
            if "".join(ends).isdecimal() and not set(ends) <= self._positions_by_name.keys():
                first, last = (self._parse_position(end) for end in ends)
            if first and last:
                return range(min(first, last), max(first, last) + 1)
        names = [name for each in self._positions_by_name.values() for name in each.values()]
        choices = f"one of {format_names(names)}, or" if names else "(with no header)"
        template = "It has no column {0}. Give {1} {2} a position from 1 to {3}."
        raise build_error(template, repr(text), flag, choices, self.columns[-1].position)

    def _find_position(self, text: str, flag: str) -> int:
        """Return the position of the column with this name, or else with this number, or else 0."""
        similar = self._positions_by_name.get(normalize_name(text), {})
        matches = [position for position, name in similar.items() if name == text] or list(similar)
        if len(matches) > 1:
            template = "{0} columns are named {1}. Give {2} one of their positions: {3}."
            raise build_error(template, len(matches), repr(text), flag, matches)
        return matches[0] if matches else self._parse_position(text)

    def _parse_position(self, text: str) -> int:
        return int(text) if text.isdecimal() and int(text) <= self.columns[-1].position else 0


def check_width(width: int) -> None:
    if width > MAX_COLUMNS:
        raise TableError(f"It has {width:,} columns, and the limit is {MAX_COLUMNS:,}.")


def get_block_rows(width: int) -> int:
    return max(SAMPLE_ROWS, BLOCK_CELLS // max(width, 1))


def get_sample_rows(width: int) -> int:
    return min(SAMPLE_ROWS, max(_MIN_SAMPLE_ROWS, _SAMPLE_CELLS // max(width, 1)))


def is_numeric_type(dtype: Any) -> bool:
    return bool(dtype.is_numeric() or dtype == pl.Boolean)
