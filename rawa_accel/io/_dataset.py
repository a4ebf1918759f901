"""From an input to a `Dataset`: read, assign the roles, join the labels, and filter the rows."""

import os
from collections.abc import Collection
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from rawa_accel._model_file.schema import LABEL_OPTIONS, TableSchema
from rawa_accel._utils.arrays import is_frame
from rawa_accel._utils.messages import Message
from rawa_accel.io._cells import read_text
from rawa_accel.io._feature_table import FeatureTable
from rawa_accel.io._features import read_all_rows
from rawa_accel.io._formats import FilePath, open_data
from rawa_accel.io._formats.arrays import convert_column
from rawa_accel.io._labels import (
    LABEL_ADVICE,
    Annotations,
    annotate_sets,
)
from rawa_accel.io._labels.headers import annotate_files
from rawa_accel.io._labels.sources import (
    annotate_in_memory,
    annotate_table,
    join_label_file,
    read_clusters,
)
from rawa_accel.io._labels.validation import encode_labels
from rawa_accel.io._options import ReadOptions, ReadRequest, TableError, build_error, prefix_errors
from rawa_accel.io._records import Dataset, SequenceRecord
from rawa_accel.io._roles import assign_roles
from rawa_accel.io._table import Table

_MAX_UNREPORTED_MEASUREMENTS = 2
_COLUMN_OPTIONS = "ignore", "columns", "categorical", "sequence", "label", "id", "groups"


def read_table(
    path: FilePath, options: ReadOptions | None = None, labelled: bool = True
) -> Dataset:
    """Read a table of features, with its labels unless `labelled` is false.

    Unlabelled rows and rows of totals are left out, and counted in the warnings. A missing cell is
    NaN, and `options.drop_unusable` leaves out its row.
    """
    options = options or ReadOptions()
    source = _TrainingInput(path, ReadRequest(options, labelled, accepts_sequences=False))
    if source.features is None:
        raise TableError(f"{path} holds sequences, where a table of features was expected.")
    return source.build_dataset(labelled or bool(options.labels), not options.drop_unusable)


def read_dataset(
    data: Any,
    options: ReadOptions,
    y: Any = None,
    groups: Any = None,
    saved_schema: TableSchema | None = None,
    classes: Collection[str] = (),
) -> Dataset:
    """Read labelled features or sequences.

    Parameters
    ----------
    data : path-like, list of paths, data frame, array-like or list of sequences
    y, groups : array-like
        A value for each row of `data` in memory.
    saved_schema, classes
        Those of a model that the rows are to test. Its features are returned in its order, and
        the labels are parsed as in its training set.
    """
    if saved_schema is not None:
        options = _apply_label_options(options, saved_schema, classes)
    request = ReadRequest(options, saved=saved_schema, classes=set(classes))
    source = _TrainingInput(data, request, y, groups)
    dataset = source.build_dataset(is_labelled=True, allows_missing=True)
    if y is not None and source.features and not options.columns:
        dataset.warnings.extend(source.features.warn_of_unused_columns())
    return dataset


def read_labelled_sequences(
    path: FilePath, options: ReadOptions
) -> tuple[list[SequenceRecord], Annotations]:
    """Read every record of a file, with whatever labels it has. None is left out for its set."""
    source = _TrainingInput(path, ReadRequest(options))
    if not source.records:
        raise TableError(f"{path} is neither FASTA nor a table with a column of sequences.")
    rows = source.annotations.flag_unmerged()
    return list(compress(source.records, rows)), source.annotations.filter_rows(rows)


def _apply_label_options(
    options: ReadOptions, saved: TableSchema, classes: Collection[str]
) -> ReadOptions:
    """Return `options` with the saved value of each label option that the user did not give."""
    defaults, changes = ReadOptions(), dict(saved.label_options)
    changes.pop("title_label", None)  # It applies only if it gives the model's classes.
    changes = {k: v for k, v in changes.items() if getattr(options, k) == getattr(defaults, k)}
    real_class = {*changes.pop("real_class", options.real_class), *classes} - {*options.unlabelled}
    return replace(options, **changes, real_class=sorted(real_class), for_testing=True)


class _TrainingInput:
    """Every row of an input, before any is left out: `features` or `records`, and `annotations`.

    `data` is a path, a list of paths, or else a table or sequences in memory. Only those can have
    `y` and `groups`, with a value for each row.
    """

    def __init__(self, data: Any, request: ReadRequest, y: Any = None, groups: Any = None) -> None:
        options = self._options = request.options
        is_list = isinstance(data, list) and all(isinstance(each, os.PathLike) for each in data)
        inputs = data if is_list and data else [data, *options.more_files]
        self._is_file = isinstance(inputs[0], str | os.PathLike)
        if self._is_file and (y is not None or groups is not None):
            raise ValueError("A file holds its own labels and groups, or takes them from `labels`.")
        has_one_source = is_frame(data) if y is None else not options.label
        if not self._is_file and (options.labels or not has_one_source):
            raise ValueError("Data in memory take their labels from y, or else a frame's `label`.")
        self._name = inputs[0] if self._is_file else "X"
        self._table: Table | None = None
        self.features: FeatureTable | None = None
        self.records: list[SequenceRecord] = []
        own = request if y is None else replace(request, needs_labels=False)
        if options.labels:  # These options then name the columns of that file.
            own_options = replace(options, label=None, id=None, groups=None)
            own = replace(request, options=own_options, needs_labels=False)
        with prefix_errors(self._name):
            self.annotations = self._read_inputs(inputs, own)
            self._join_annotations(request, y, groups)

    def build_dataset(self, is_labelled: bool, allows_missing: bool) -> Dataset:
        """Filter the rows, validate their labels, and return those that are left."""
        annotations, options = self.annotations, self._options
        with prefix_errors(self._name):
            rows = annotations.select_candidates(options)
            if self.features:
                self.features.encode(annotations, rows, allows_missing)
            unit = "row" if self.features else "record"
            rows = annotations.select_usable(rows, options, self._name_row, unit)
            annotations = annotations.filter_rows(rows)
            labels, names = encode_labels(annotations, options) if is_labelled else ([], None)
            records = list(compress(self.records, rows))
            dataset = Dataset(
                np.empty((len(records), 0)),
                np.asarray(labels, None if is_labelled else str),
                ids=[record.id for record in records],
                groups=None if annotations.groups is None else annotations.groups.to_numpy(),
                schema=self._build_schema(),
                contents=f"sequences; label: {annotations.origin}",
                warnings=annotations.warnings,
                label_names=names,
                notes=annotations.notes,
                records=records or None,
                group_origin=annotations.group_origin,
            )
            if self.features:
                dataset = self.features.complete_dataset(dataset, annotations, rows)
        if not options.clusters:
            return dataset
        return replace(
            dataset,
            groups=np.array(read_clusters(dataset.ids or [], options), object),
            group_origin=str(options.clusters),
            contents=f"{dataset.contents}; groups: {options.clusters}",
            has_homology_groups=False,
        )

    def _read_inputs(self, inputs: list[Any], request: ReadRequest) -> Annotations:
        options, files = request.options, []
        for data in inputs:
            with open_data(data, request) as source:
                if not isinstance(source, Table):
                    files.append((data, list(source)))
                elif inputs[1:]:
                    raise TableError("It is not FASTA. Only FASTA files can be given together.")
                else:
                    return self._read_table(source, request)
        if self._is_file and any(getattr(options, name) for name in _COLUMN_OPTIONS):
            raise build_error(
                "It is FASTA, which has no columns. {label}, {id} and {groups} name the columns of "
                "a table given to {labels}."
            )
        self.records = [record for _, each in files for record in each]
        if not request.needs_labels:
            ids = pl.Series([record.id for record in self.records], dtype=pl.String)
            return replace(annotate_sets([None] * len(ids)), ids=ids)
        files = [(Path(path), records) for path, records in files]
        saved_layout = request.saved and request.saved.label_options.get("title_label")
        if saved_layout and not options.title_label:  # It applies unless these have another layout.
            annotations = annotate_files(files, replace(options, title_label=saved_layout))
            if any(name in request.classes for each in annotations.sets for name in each or ()):
                return annotations
        return annotate_files(files, options)

    def _read_table(self, table: Table, request: ReadRequest) -> Annotations:
        self._table, options = table, request.options
        assign_roles(table, request)
        if table.roles["feature"]:
            if request.needs_labels and not table.roles["label"]:
                raise build_error("None of its columns can be the label. {0}", LABEL_ADVICE)
            self.features = FeatureTable(table, request)
            return self.features.annotate()
        block = read_all_rows(table)
        self.records = list(block.build_records(1, {}))
        annotations = annotate_table(block, request)
        annotations.origin += table.describe_roles()
        unused = table.roles["unused"]
        if (count := sum(c.has_fractions for c in unused)) > _MAX_UNREPORTED_MEASUREMENTS:
            template = "Its {0} columns of measurements are used only if given to {columns}."
            annotations.notes.append(Message(template, f"{count:,}"))
        folds = [column for column in unused if column.is_named("fold")]
        if folds and options.homology and not (options.groups or options.clusters):
            template = "To use the folds in {0}, give it to {groups}."
            annotations.notes.append(Message(template, folds[0]))
        has_ids = annotations.ids is not None
        keys = ((r.number - 1, r.id if has_ids else "", r.sequence) for r in self.records)
        annotations.merge_repeats(keys, options)
        return annotations

    def _join_annotations(self, request: ReadRequest, y: Any, groups: Any) -> None:
        """Add `y`, `groups`, the file `options.labels`, and the errors of the sequences."""
        is_sample = self.features.is_sample if self.features else np.ones(len(self.records), bool)
        joined, own, table = self.annotations, self.annotations, self._table
        if y is not None:
            joined = annotate_in_memory(y, is_sample, self._options)
        elif self._options.labels:
            joined = join_label_file(own, table is None or table.is_ordered, request)
        if groups is not None:
            cells = read_text(convert_column(groups, "groups", len(is_sample)))
            joined.groups, joined.group_origin = cells.filter(is_sample), "groups"
        elif joined.groups is None:
            joined.groups, joined.group_origin = own.groups, own.group_origin
        joined.ids, joined.splits = own.ids, own.splits if joined.splits is None else joined.splits
        joined.errors |= own.errors | {i: r.error for i, r in enumerate(self.records) if r.error}
        joined.notes = list(dict.fromkeys(own.notes + joined.notes))
        joined.warnings = (table.warnings if table else []) + joined.warnings
        self.annotations = joined

    def _name_row(self, row: int) -> str:
        if self.features is None:
            return self.records[row].id or f"record {self.records[row].number}"
        ids = self.annotations.ids
        return (ids is not None and ids[row]) or f"row {self.features.block.cells['row'][row]}"

    def _build_schema(self) -> TableSchema:
        """Return the roles, the categories and the label options, as a model saves them."""
        given = {
            name: convert(value)
            for name, convert in LABEL_OPTIONS.items()
            if (value := getattr(self._options, name)) != getattr(ReadOptions(), name)
        }
        labels = [] if self.annotations.origin == "y" else self.annotations.column_names
        return replace(
            self._table.build_schema() if self._table else TableSchema(None, [], 0),
            label_name=(labels[0] or None) if len(labels) == 1 else None,
            label_columns=list(labels) if labels[1:] else [],
            categories=self.features.categories if self.features else {},
            label_options=given | self.annotations.inferred_options,
        )
