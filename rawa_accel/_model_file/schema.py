"""`TableSchema`: the roles of a training table's columns, and how its labels were parsed."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from rawa_accel._model_file.fields import check_names, check_text, check_type
from rawa_accel._utils.checks import allow_none, check_integer
from rawa_accel._utils.messages import format_names

UNKNOWN_CATEGORY = -1.0
"""The code of a value that is not among a categorical column's saved categories."""

LABEL_OPTIONS = {
    "label_separator": str,
    "real_class": list,
    "unlabelled": list,
    "title_label": str,
    "single_label": bool,
    "kingdom": str,
    "evidence": str,
}
"""The read options that decide how labels are parsed, and the JSON type of each."""

# The model file's key for each field. Format versions 1 and 2 have the first seven.
_FIELD_OF_KEY = {
    "names": "feature_names",
    "positions": "feature_indices",
    "width": "column_count",
    "label": "label_index",
    "id": "id_index",
    "label_name": "label_name",
    "id_name": "id_name",
    "categories": "categories",
    "label_columns": "label_columns",
    "group_name": "group_name",
    "sequence_name": "sequence_name",
    "ignored_names": "ignored_names",
    "label_options": "label_options",
}


@dataclass(frozen=True)
class TableSchema:
    """The roles of a table's columns. Indices count from 0, among its `column_count` columns.

    The schema of sequences has no features.
    """

    feature_names: Sequence[str] | None
    """None if the table has no header, or if the names are not unique."""
    feature_indices: Sequence[int]
    column_count: int
    label_index: int | None = None
    id_index: int | None = None
    label_name: str | None = None
    id_name: str | None = None
    categories: Mapping[int, Sequence[str]] = field(default_factory=dict)
    """The sorted values of each categorical feature, by its position among the features."""
    label_columns: Sequence[str] = ()
    """The names of the label columns, if there are several."""
    group_name: str | None = None
    sequence_name: str | None = None
    ignored_names: Sequence[str] = ()
    label_options: Mapping[str, Any] = field(default_factory=dict)
    """The options with which the labels were parsed, if they are not the defaults."""

    @classmethod
    def from_features(cls, count: int, names: Iterable[str] | None) -> Self:
        """Return the schema of a table that has `count` numeric features and no other column."""
        return cls(None if names is None else list(names), range(count), count)

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Self:
        """Return the schema that `to_dict` gave. Raise a `ValueError` if `entries` is invalid."""
        check_type("schema", entries, dict)
        if unknown := [str(key) for key in entries if key not in _FIELD_OF_KEY]:
            raise ValueError(f"schema has unknown entries: {format_names(unknown)}")
        if missing := [key for key in ("names", "positions", "width") if key not in entries]:
            raise ValueError(f"schema lacks {format_names(missing)}")
        fields = {_FIELD_OF_KEY[key]: value for key, value in entries.items()}
        check_type("categories", categories := fields.get("categories", {}), dict)
        fields["categories"] = {int(key): values for key, values in categories.items()}
        schema = cls(**fields)
        schema._validate()
        return schema

    def to_dict(self) -> dict[str, Any]:
        """Return the schema in JSON types."""
        entries = {key: getattr(self, name) for key, name in _FIELD_OF_KEY.items()}
        entries |= {k: list(v) for k, v in entries.items() if isinstance(v, tuple | range)}
        entries["categories"] = {str(i): list(values) for i, values in self.categories.items()}
        return entries | {"label_options": dict(self.label_options)}

    @property
    def feature_count(self) -> int:
        """The number of feature columns. A categorical column counts once."""
        return len(self.feature_indices)

    def with_features(self, count: int, names: Iterable[str] | None) -> Self:
        """Return the schema of a table of `count` numeric features, with the same other names."""
        return replace(
            self,
            feature_names=None if names is None else list(names),
            feature_indices=range(count),
            column_count=count,
            label_index=None,
            id_index=None,
            categories={},
        )

    def for_column_count(self, count: int) -> Self | None:
        """Return the schema of a table with `count` columns and no header, or None if none fits.

        It has the training table's columns, those without the label, or the features alone.
        """
        if count == self.feature_count:
            indices = range(count)
            return replace(
                self, feature_indices=indices, column_count=count, label_index=None, id_index=None
            )
        if count == self.column_count:
            return self
        if (label := self.label_index) is None or count != self.column_count - 1:
            return None
        return replace(
            self,
            feature_indices=[index - (index > label) for index in self.feature_indices],
            column_count=count,
            label_index=None,
            id_index=None if self.id_index is None else self.id_index - (self.id_index > label),
        )

    def find_features(self, column_names: Sequence[str]) -> list[int]:
        """Return each feature's index in `column_names`. Case and spacing may differ."""
        expected = list(self.feature_names or ())
        exact, normalized, exact_names = defaultdict(list), defaultdict(list), set(expected)
        for index, name in enumerate(column_names):
            exact[name].append(index)
            if name not in exact_names:
                normalized[normalize_name(name)].append(index)
        matches = [exact[name] or normalized.pop(normalize_name(name), []) for name in expected]
        pairs = list(zip(expected, matches, strict=True))
        if missing := [name for name, indices in pairs if not indices]:
            raise ValueError(
                f"It lacks {len(missing):,} of the model's {len(expected):,} feature columns: "
                f"{format_names(missing)}. Its own columns are {format_names(column_names)}."
            )
        if repeated := [name for name, indices in pairs if len(indices) > 1]:
            raise ValueError(f"It has more than one column named {format_names(repeated)}.")
        return [indices[0] for indices in matches]

    def describe(self) -> list[str]:
        """Return a line for each role that has a column, and one for the label options."""
        names = self.feature_names or [f"column {index + 1}" for index in self.feature_indices]
        roles = {
            "Label": self.label_columns or [self.label_name or ""],
            "Id": [self.id_name or ""],
            "Groups": [self.group_name or ""],
            "Sequences": [self.sequence_name or ""],
            "Categorical": [names[position] for position in sorted(self.categories)],
            "Ignored": self.ignored_names,
        }
        lines = [f"{role}: {format_names(each)}." for role, each in roles.items() if any(each)]
        options = ", ".join(f"{name}={value!r}" for name, value in self.label_options.items())
        return [*lines, f"Label options: {options}."] if options else lines

    def __str__(self) -> str:
        return "\n".join([f"Features: {self.feature_count:,}.", *self.describe()])

    def _validate(self) -> None:
        check_type("positions", self.feature_indices, list, tuple)
        check_names("names", self.feature_names, self.feature_count)
        others = [index for index in (self.label_index, self.id_index) if index is not None]
        indices = [check_integer("a column's position", i, 0) for i in self.feature_indices]
        indices += [check_integer("a column's position", i, 0) for i in others]
        check_integer("width", self.column_count, max(indices, default=-1) + 1)
        if len(set(self.feature_indices)) < self.feature_count:
            raise ValueError("two of its features are the same column")
        for name in self.label_name, self.id_name, self.group_name, self.sequence_name:
            allow_none(check_text)("a column's name", name)
        if not all(0 <= position < self.feature_count for position in self.categories):
            raise ValueError("categories names a position that is not a feature's")
        check_type("label_options", self.label_options, dict)
        for name, value in self.label_options.items():
            check_type(f"label_options[{name!r}]", value, LABEL_OPTIONS.get(name, ()))
        option_lists = [each for each in self.label_options.values() if isinstance(each, list)]
        name_lists = [self.label_columns, self.ignored_names, *option_lists]
        for texts in *name_lists, *self.categories.values():
            check_type("a list of names", texts, list, tuple)
            check_names("a list of names", texts, len(texts))


def normalize_name(name: str) -> str:
    """Return a column's name in NFC and lower case, with single spaces."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())
