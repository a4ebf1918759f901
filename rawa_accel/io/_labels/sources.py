"""Where annotations come from: a table's own columns, another file, or the argument `y`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from rawa_accel._utils.arrays import HostArray, get_column_names, is_frame
from rawa_accel._utils.messages import Message
from rawa_accel.io._cells import normalize_text, parse_flag, parse_split
from rawa_accel.io._features import Block, read_all_rows
from rawa_accel.io._formats import open_data
from rawa_accel.io._formats.arrays import convert_column, convert_table
from rawa_accel.io._labels import (
    Annotations,
    annotate_sets,
    check_conflicts,
    format_first_names,
    merge_sets,
)
from rawa_accel.io._labels.headers import annotate_files
from rawa_accel.io._labels.parsing import parse_label_columns, parse_labels
from rawa_accel.io._options import ReadOptions, ReadRequest, TableError, build_error
from rawa_accel.io._roles import assign_roles
from rawa_accel.io._table import Column, Table, list_name_kinds
from rawa_accel.proteins._sequences import list_id_aliases

_MAX_SPLIT_WORDS = 100


def annotate_table(block: Block, request: ReadRequest) -> Annotations:
    """Return the annotations in the columns of a whole table."""
    table, cells, options = block.table, block.cells, request.options
    if request.needs_labels and options.title_label:
        raise build_error("{title_label} is for FASTA. Name a table's labels with {label}.")
    labels = table.roles["label"] if request.needs_labels else []
    if labels[1:]:
        names = [column.name or str(column.position) for column in labels]
        annotations = parse_label_columns(names, [cells[c.key] for c in labels], options)
    elif labels:
        keys = set(cells.columns)
        context = {column.name: cells[column.key] for column in table.columns if column.key in keys}
        annotations = parse_labels(cells[labels[0].key], options, context)
        annotations.column_names = [labels[0].name]
    else:  # A table of features may be read without labels.
        annotations = Annotations(
            np.zeros(len(cells), np.int8), [() if table.roles["feature"] else None]
        )
    annotations.origin, annotations.ids = table.describe(labels), block.get_cells("id")
    annotations.splits = _read_splits(block)
    if (groups := block.get_cells("groups")) is not None:
        annotations.groups = groups.str.normalize("NFC")
        annotations.group_origin = table.describe(table.roles["groups"])
    if not table.roles["feature"] and (notes := block.get_cells("note")) is not None:
        annotations.errors = {row: text for row, text in enumerate(notes) if text}
        annotations.indices = np.where(notes == "", annotations.indices, len(annotations.sets))
        annotations.sets.append(None)
    return annotations


def _read_splits(block: Block) -> pl.Series | None:
    """Return each row's set. Beside "train", a word such as "excluded" is the set "other"."""
    if found := _find_late_split(block):
        column, cells = found
        block.reassign_features([column], "split")
    elif block.table.roles["split"]:
        [column] = block.table.roles["split"]
        cells = block.cells[column.key]
    else:
        return None
    words = set(cells.unique())
    flags = {word: parse_flag(word or "0") for word in words}
    if column.is_named("test_flag", "train_flag") and None not in flags.values():
        is_test = column.is_named("test_flag")
        return cells.replace_strict({w: "test" if flags[w] == is_test else "train" for w in words})
    splits = {word: parse_split(re.sub(r"[\W\d_]+$", "", word)) for word in words}  # test_2
    other = "other" if "train" in splits.values() else ""
    return cells.replace_strict({word: split or (word and other) for word, split in splits.items()})


def _find_late_split(block: Block) -> tuple[Column, pl.Series] | None:
    """Return the column, with its cells, that marks a test set only below the sampled rows."""
    roles, keys = block.table.roles, set(block.cells.columns)
    texts = {roles["feature"][position]: words for position, words in block.list_words().items()}
    texts |= {column: block.cells[column.key] for column in roles["unused"] if column.key in keys}
    for column, cells in () if roles["split"] else texts.items():
        values = set(cells.drop_nulls().unique().head(_MAX_SPLIT_WORDS))
        is_declared = column.is_requested or column.is_categorical
        if not is_declared and "test" in map(parse_split, values) and column.holds_splits(values):
            return column, cells.fill_null("")
    return None


def annotate_in_memory(y: Any, rows: HostArray, options: ReadOptions) -> Annotations:
    """Return the flagged `rows` of `y`: a label or a list for each, or a matrix of 0 and 1."""
    if _is_matrix(y):
        names = list(map(str, get_column_names(y) if is_frame(y) else range(np.shape(y)[1])))
        columns = [convert_column(column, "y", len(rows)) for column in convert_table(y, "y")]
        labels = parse_label_columns(names, columns, options)
    else:
        labels = parse_labels(convert_column(y, "y", len(rows)), options)
    return replace(labels.filter_rows(rows), origin="y", advice="", is_matrix=labels.are_flags)


def _is_matrix(y: Any) -> bool:
    """Return whether `y` has a column for each label. Lists of labels are no matrix."""
    if isinstance(y, list) and y and isinstance(y[0], list | tuple):
        is_rectangular = len(set(map(len, y))) == 1 < len(y[0])
        return is_rectangular and all(isinstance(each, Real) for each in y[0])
    shape: Any = getattr(y, "shape", ())
    return len(shape) == 2 and shape[1] > 1


def join_label_file(own: Annotations, is_ordered: bool, request: ReadRequest) -> Annotations:
    """Return the annotations in the file `options.labels` for the rows of `own`.

    They are matched by id, or else row for row, which needs an input that `is_ordered`.
    """
    options = replace(request.options, ignore=(), columns=(), categorical=(), sequence=None)
    ids, path = [] if own.ids is None else own.ids.to_list(), Path(options.labels or "")
    aliases = {alias for id_ in ids for alias in list_id_aliases(id_)}
    request = ReadRequest(options, accepts_sequences=False, saved=request.saved, record_ids=aliases)
    with open_data(path, request) as source:
        if isinstance(source, Table):
            assign_roles(source, request)
            listed = annotate_table(read_all_rows(source), request)
            listed.origin += f" of {path}{source.describe_roles()}"
            advice: str = Message("Name its columns with {id} and {label}.")
        else:
            listed = annotate_files([(path, list(source))], options)
            listed.origin, advice = f"{listed.origin} in {path}", listed.advice
    listed.merged_rows = []
    if ids and listed.ids is not None and (listed.ids != "").any():
        if (joined := _join_by_id(ids, listed, options)).sets == [None]:
            template = (
                "None of its ids, such as {0}, has a label in the {labels} file, whose ids are "
                "like {1}. {2}"
            )
            raise build_error(template, repr(ids[0]), repr(listed.ids[-1]), advice)
        return joined
    if not is_ordered:
        raise build_error(
            "It keeps its rows in an order of its own, so {0} cannot be matched to it row for row. "
            "Put a column of ids in both, or the labels in the table itself.",
            path,
        )
    if len(listed.indices) != len(own.indices):
        raise TableError(
            f"It has {len(own.indices):,} rows and {path} has {len(listed.indices):,} labels, not "
            "counting a header. Without ids in both, they must match row for row."
        )
    listed.origin += ", row for row"
    return listed


def _join_by_id(ids: Sequence[str], listed: Annotations, options: ReadOptions) -> Annotations:
    assert listed.ids is not None
    all_sets = listed.list_sets()
    pairs = zip(listed.ids, all_sets, strict=True)
    matches = _match_ids(ids, ["" if each is None else id_ for id_, each in pairs])

    def gather_values(values: Sequence[Any]) -> list[list[Any]]:
        return [sorted({values[row] for row in rows} - {""}) for rows in matches]

    sets = gather_values(all_sets)
    conflicts = {id_: each for id_, each in zip(ids, sets, strict=True) if each[1:]}
    check_conflicts(conflicts, len(set(ids)), {s for each in sets for s in each}, options)
    labels = annotate_sets(merge_sets(each) if each else None for each in sets)
    joined = replace(listed, indices=labels.indices, sets=labels.sets, errors={})
    if listed.splits is not None:
        splits = gather_values(listed.splits.to_list())
        joined.splits = pl.Series(["test" if "test" in s else max(s, default="") for s in splits])
    if listed.groups is not None:
        groups = gather_values(listed.groups.to_list())
        joined.groups = pl.Series(["".join(each[:1]) for each in groups])
        joined.errors = {row: "several groups" for row, each in enumerate(groups) if each[1:]}
    return joined


def _match_ids(ids: Sequence[str], listed: Sequence[str]) -> list[list[int]]:
    """Return the indices in `listed` of each id, or of the accession or entry name in it."""
    rows = defaultdict(list)
    for row, id_ in enumerate(listed):
        for alias in list_id_aliases(normalize_text(id_.removeprefix(">"))) if id_ else ():
            rows[alias].append(row)
    candidates = (list_id_aliases(normalize_text(id_)) for id_ in ids)
    return [next((rows[alias] for alias in each if alias in rows), []) for each in candidates]


def read_clusters(ids: Sequence[str], options: ReadOptions) -> list[str]:
    """Return the group of each id in `options.clusters`, a table such as MMseqs2's _cluster.tsv."""
    request = ReadRequest(ReadOptions(header=False, encoding=options.encoding), record_ids=())
    with open_data(options.clusters, request) as table:
        if not ids:
            raise build_error("The data have no ids to look up in it. Name their column with {id}.")
        if not isinstance(table, Table):
            raise TableError("It holds sequences, where a table of groups was expected.")
        table.assign_role("groups", table.columns)
        cells = read_all_rows(table).cells
        columns = {column: cells[column.key].to_list() for column in table.columns}
        # The column of members is the one that lists the most of the ids.
        matches = {column: _match_ids(ids, values) for column, values in columns.items()}
        members = min(matches, key=lambda column: matches[column].count([]))
        others = [column for column in columns if column is not members]
        named = [c for c in others if "group" in list_name_kinds(c.name or c.cells[0])]
        if len(named := named or others) != 1:
            raise TableError(
                "It must have a column of ids and one of groups, as MMseqs2's _cluster.tsv does. "
                "Among more columns, name that one `cluster` or `group`."
            )
        groups = [columns[named[0]][rows[-1]] if rows else "" for rows in matches[members]]
        if absent := [id_ for id_, group in zip(ids, groups, strict=True) if not group]:
            count, names = len(absent), format_first_names(absent)
            raise TableError(f"It gives no group for {count:,} id(s): {names}.")
    return groups
