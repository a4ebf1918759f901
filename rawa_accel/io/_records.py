"""The results of reading: a whole training set, a batch to predict, or one sequence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np

from rawa_accel._model_file.schema import TableSchema
from rawa_accel._utils.arrays import HostArray


class SequenceRecord(NamedTuple):
    """One protein of a FASTA file, a GenBank file or a table."""

    number: int
    """Counted from 1."""
    id: str
    description: str
    sequence: str
    """In capitals, with no gaps or final stop."""
    error: str
    """Why the record can have no features, or "" if it can."""
    kept_cells: Mapping[str, str] = MappingProxyType({})
    """The cells of the table's columns that are copied to the output."""


@dataclass(frozen=True)
class Dataset:
    """Rows of features, with the labels of each, and perhaps an id and a group."""

    features: HostArray
    """NaN is a missing value. A categorical column holds indices into `schema.categories`."""
    labels: HostArray
    """A label for each row, or a matrix of 0 and 1. Empty if a table was read without labels."""
    ids: list[str] | None = None
    groups: HostArray | None = None
    schema: TableSchema | None = None
    """The roles of the columns, the categories, and how the labels were parsed."""
    contents: str = "rows"
    """What was read, to follow the number of rows: "rows, 8 features; label: column 9"."""
    warnings: list[str] = field(default_factory=list)
    label_names: list[str] | None = None
    """The names of the columns of `labels`, if it is a matrix."""
    notes: list[str] = field(default_factory=list)
    """Sentences on how the labels and groups were made."""
    has_homology_groups: bool = False
    """Whether the groups were found from the sequences, and not chosen by the user."""
    places: HostArray | None = None
    """Each row's index in its table, in which rows that were left out count too."""
    records: list[SequenceRecord] | None = None
    """The sequences, if the input has any. The reader then leaves `features` with no columns."""
    group_origin: str | None = None
    """Where the groups come from, such as "repeated ids in column 'patient_id'"."""

    def row_names(self, rows: HostArray) -> list[str]:
        """Return these rows' ids or else their numbers from 1, as `rawa predict` gives them."""
        numbered = zip(rows.tolist(), (self._table_indices[rows] + 1).tolist(), strict=True)
        return [(self.ids and self.ids[row]) or str(number) for row, number in numbered]

    @property
    def _table_indices(self) -> HostArray:
        return np.arange(len(self.features)) if self.places is None else self.places

    def take(self, rows: HostArray) -> Self:
        """Return the rows at these indices."""
        return replace(
            self,
            features=self.features[rows],
            labels=self.labels[rows] if len(self.labels) else self.labels,
            ids=self.ids and [self.ids[row] for row in rows],
            groups=None if self.groups is None else self.groups[rows],
            places=self._table_indices[rows],
            records=self.records and [self.records[row] for row in rows],
        )


@dataclass(frozen=True)
class Batch:
    """Consecutive records to predict."""

    ids: Any
    """Text, in a list or a Polars series."""
    features: HostArray
    """A row for each usable record, coded as in a `Dataset`."""
    notes: Sequence[str] | None = None
    usable: HostArray | None = None
    """A flag for each record. None if all are usable."""
    kept_columns: Mapping[str, Any] = field(default_factory=dict)
    """The input's columns that are copied to the output, as Polars series of text."""
