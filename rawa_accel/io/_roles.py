"""The one place that gives each column its role. docs/training-data.md has the table of rules.

An option wins, then a model's saved schema, then a column's name, then its content. Where two
readings are plausible and would give different models, a rule raises an error that names the
option for each.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import takewhile

from rawa_accel._model_file.schema import TableSchema, normalize_name
from rawa_accel._utils.messages import Message
from rawa_accel.io._cells import (
    is_majority,
    is_mostly_numbers,
    is_number,
    is_row_counter,
    is_sequence,
)
from rawa_accel.io._options import ReadOptions, ReadRequest, TableError, build_error
from rawa_accel.io._table import HOMOLOGY_GROUP, Column, Table
from rawa_accel.proteins._locations import COMPARTMENTS
from rawa_accel.proteins._sequences import is_nucleotide

FITTED_ON_A_TABLE = (
    "The model was fitted on a table, so it does not take sequences. Make the same kind of table "
    "with `rawa features` first, or fit the model on sequences."
)
_INDEX_NAME = re.compile(r"|Unnamed: \d+(\.\d+)?|index|level_\d+|__index_level_\d+__|#", re.I)
_COMPARTMENTS = {normalize_name(name) for names in COMPARTMENTS.values() for name in names}
_MIN_COUNTER_ROWS, _MIN_AMBIGUOUS_FLAGS = 5, 3


def assign_roles(table: Table, request: ReadRequest) -> None:
    """Give every column a role. Each rule runs in turn, unless its role already has a column."""
    rules: list[tuple[str, Callable[[Table, ReadRequest], list[Column]]]] = [
        ("sequence", _find_sequences),
        ("split", _find_split),  # It marks rows as a training or a test set.
        ("groups", _find_homology_groups),
        ("unused", _find_unused),
        ("note", _find_note),  # It says why a record has no features.
        ("feature", _find_saved_features),
        ("label", _find_labels),
        ("id", _find_id),
        ("feature", _find_features),
        ("other_id", _find_other_ids),  # If their values repeat, they are groups.
    ]
    _apply_options(table, request.options)
    _mark_index(table)
    if request.saved is not None:
        _apply_saved_names(table, request.saved, request)
    for role, find_columns in rules:
        if not table.roles[role]:
            table.assign_role(role, find_columns(table, request))
    table.assign_role("unused", table.columns)


def can_match_names(table: Table, saved: TableSchema) -> bool:
    names = [column.name for column in table.columns]
    # pandas numbers the columns of a table that has no header.
    if table.is_typed and is_row_counter(names):
        return bool(saved.feature_names) and set(saved.feature_names or ()) <= set(names)
    return bool(saved.feature_names) and table.has_header


def find_named_features(table: Table, saved: TableSchema) -> list[Column]:
    """Return the free columns that have the names of a model's features, in its order."""
    columns = table.list_free()
    try:
        return [columns[i] for i in saved.find_features([column.name for column in columns])]
    except ValueError as error:
        raise TableError(str(error)) from error


def _apply_options(table: Table, options: ReadOptions) -> None:
    for role in "id", "groups", "sequence", "label":
        text = getattr(options, role)
        columns, flag = table.find_columns(role, filter(None, [text])), Message(f"{{{role}}}")
        if any(column.is_vector for column in columns) or (role != "label" and columns[1:]):
            raise build_error("{0} cannot be {1}: it is a vector or a list.", flag, repr(text))
        if role == "label" and any(column.role for column in columns):
            raise build_error("The column of {label} cannot also be given to another option.")
        table.assign_role(role, columns)
        table.roles[role] = columns or table.roles[role]  # The id may also be the groups.
    table.assign_role("ignored", table.find_columns("ignore", options.ignore))
    for column in table.find_columns("columns", options.columns):
        column.is_requested = True
    for column in table.find_columns("categorical", options.categorical):
        column.is_categorical = True


def _mark_index(table: Table) -> None:
    """Mark the leading columns that hold a saved index. Saved twice, it is two columns."""
    for column in table.columns:
        if table.has_header:
            column.is_index |= bool(_INDEX_NAME.fullmatch(column.name)) and not column.has_fractions
        elif column.index == 0 and len(column.cells) >= _MIN_COUNTER_ROWS:
            column.is_index |= is_row_counter(column.cells)
        if not column.is_index:
            return


def _apply_saved_names(table: Table, saved: TableSchema, request: ReadRequest) -> None:
    """Give each free column that has a saved name its saved role, unless an option took that."""
    if _has_features(table, request) and can_match_names(table, saved):
        with suppress(TableError):  # It may hold sequences. If not, a later rule raises this.
            table.assign_role("feature", find_named_features(table, saved))
    free = {normalize_name(column.name): column for column in reversed(table.list_free())}

    def find_columns(*names: str | None) -> list[Column]:
        return [free[key] for name in names if name and (key := normalize_name(name)) in free]

    flags = find_columns(*(saved.label_columns or request.classes))
    table.fill_role("label", find_columns(saved.label_name) or (flags if flags[1:] else []))
    table.fill_role("id", find_columns(saved.id_name))
    if saved.group_name != HOMOLOGY_GROUP:
        table.fill_role("groups", find_columns(saved.group_name))
    if _may_read_sequences(table, request):
        table.fill_role("sequence", find_columns(saved.sequence_name))


def _has_features(table: Table, request: ReadRequest) -> bool:
    return not table.roles["sequence"] and request.record_ids is None


def _may_read_sequences(table: Table, request: ReadRequest) -> bool:
    return request.accepts_sequences and not (table.roles["feature"] or request.options.columns)


def _require_one(candidates: Sequence[Column], option: str) -> list[Column]:
    if len(candidates := list(dict.fromkeys(candidates))) > 1:
        subject = "classes" if option == "label" else "sequences"
        choices, flag = " or ".join(map(str, candidates)), Message(f"{{{option}}}")
        raise build_error("The {0} could be in {1}. Name one with {2}.", subject, choices, flag)
    return candidates


def _find_sequences(table: Table, request: ReadRequest) -> list[Column]:
    columns = [column for column in table.list_spare() if column.sequences]
    if not columns or not _may_read_sequences(table, request):
        return []
    has_measurements = request.saved is None and any(c.has_fractions for c in table.list_free())
    proteins = [c for c in columns if not is_majority(map(is_nucleotide, c.sequences))]
    if not proteins and not has_measurements:
        raise build_error(
            "Its {0} holds nucleotide sequences. Translate them into proteins first, or give the "
            "column to {id} or {ignore}.",
            columns[0],
        )
    proteins = _require_one([c for c in proteins if c.is_named("sequence")] or proteins, "sequence")
    if proteins and has_measurements and not is_majority(map(is_sequence, proteins[0].sequences)):
        raise build_error(
            "The peptides in {0} could be what to learn from, or only the names of its rows of "
            "numbers. Give the column to {sequence} or to {id}.",
            proteins[0],
        )
    return proteins


def _find_split(table: Table, request: ReadRequest) -> list[Column]:
    columns = (c for c in table.list_spare() if c.name_kinds or not c.is_numeric)
    return [column for column in columns if column.holds_splits(set(column.cells))][:1]


def _find_homology_groups(table: Table, request: ReadRequest) -> list[Column]:
    is_used = request.options.homology and _has_features(table, request)
    return [c for c in table.list_free() if is_used and c.name == HOMOLOGY_GROUP][:1]


def _find_unused(table: Table, request: ReadRequest) -> list[Column]:
    """Return groups that are turned off, and what pandas makes of trailing delimiters."""
    empty = [c for c in table.list_spare() if c.name.startswith("Unnamed: ") and not any(c.cells)]
    return empty + [column for column in table.list_free() if column.name == HOMOLOGY_GROUP]


def _find_note(table: Table, request: ReadRequest) -> list[Column]:
    columns = [c for c in table.list_spare() if c.name == "note" and _has_features(table, request)]
    return [column for column in columns[:1] if not any(map(is_number, column.cells))]


def _find_saved_features(table: Table, request: ReadRequest) -> list[Column]:
    """Return a model's features, in its order, or raise an error that says what is missing."""
    if not (request.saved and request.saved.feature_count and _has_features(table, request)):
        return []
    try:
        if can_match_names(table, request.saved):
            return find_named_features(table, request.saved)
        return _match_by_position(table, request.saved, request)
    except TableError as error:
        if any(column.sequences for column in table.columns):
            raise build_error("{0} {1}", error.args[0], FITTED_ON_A_TABLE) from error
        raise


def _match_by_position(table: Table, saved: TableSchema, request: ReadRequest) -> list[Column]:
    """Take the features as in training, or else as all that is neither an id nor a label."""
    count, columns, free = saved.feature_count, table.columns, table.list_free()
    free = [column for column in free if column.is_requested] or free
    categories = {value for values in saved.categories.values() for value in values}

    def may_be_label(column: Column) -> bool:
        return column.holds_values(request.classes) or not is_mostly_numbers(column.cells)

    # Text among the features is an invalid cell, and not an id. A first feature may count up.
    outer = [*free[: 1 + any(column.is_index for column in free)], *free[count:]]
    ids = {c for c in outer if (c.holds_ids or c.holds_dates) and not c.holds_values(categories)}
    ids |= {c for c in free if c.is_index and (table.has_header or len(free) > count)}
    named = {c for c in outer if c.has_id_name} | {c for c in free if c.has_label_name}
    rest = [column for column in free if column not in ids and column not in named]
    if len(free) == count and (len(columns) > count or len(rest) == count):
        return free
    readings: dict[tuple[Column, ...], dict[str, int | None]] = {}
    if len(rest) == count or (len(rest) == count + 1 and may_be_label(rest[-1])):
        readings[tuple(rest[:count])] = {}
    if len(free) > count and (layout := saved.for_column_count(len(columns))):
        features = tuple(columns[index] for index in layout.feature_indices)
        id_, label = layout.id_index, layout.label_index
        has_label = label is None or may_be_label(columns[label])
        has_id = id_ is None or not (readings and columns[id_].has_fractions)
        if has_label and has_id and set(features) <= set(free) - ids:
            readings[features] = {"id": id_, "label": label}
    if len(readings) == 1:
        [(features, roles)] = readings.items()
        for role, index in roles.items():
            table.fill_role(role, [] if index is None else [columns[index]])
        return list(features)
    if len(free) <= count:
        raise TableError(f"It has {len(rest):,} feature columns; the model expects {count:,}.")
    raise build_error(
        "It is not clear which of its {0} columns are the model's {1} features: {2} has no header "
        "to match them by. Give any other columns to {id}, {label} or {ignore}.",
        *(f"{len(columns):,}", f"{count:,}", "the training table" if table.has_header else "it"),
    )


def _find_labels(table: Table, request: ReadRequest) -> list[Column]:
    free = [c for c in table.list_free() if not c.is_vector]
    if not request.needs_labels:  # Set aside, the classes are not taken for ids in a short table.
        return [c for c in free if table.roles["feature"] and c.holds_values(request.classes)][:1]
    if not _has_features(table, request):
        return _find_annotation_labels(table, request, free)
    if not (table.roles["feature"] or request.options.columns):
        _check_uniprot_has_sequences(table.columns)
    spare = set(table.list_spare())
    columns = [c for c in free if c in spare or c.is_named("label")] or free
    candidates = _list_label_candidates(columns)
    if candidates and candidates == columns[-1:] and not _has_any_label_name(columns[-1]):
        _check_trailing_flags(table, columns)
        # The only column of categories could be the label too, if it is first or next to last.
        others = [c for c in columns[:-1] if not (c.has_id_name or (c.is_text and c.is_distinct))]
        text = [column for column in others if column.is_text]
        if others[1:] and text in (others[:1], others[-1:]) and not columns[-1].is_text:
            candidates = text + candidates
    return _require_one(candidates, "label")


def _find_annotation_labels(table: Table, request: ReadRequest, free: list[Column]) -> list[Column]:
    """Return the labels of a table with no features, where several 0/1 columns are labels."""
    columns = [c for c in free if not (c.is_named("fold") or c.sequences)]
    unnamed = {c for c in columns if c.may_hold_classes and not c.has_id_name}
    possible = [column for column in columns if _has_any_label_name(column) or column in unnamed]
    distinct = [c for c in columns if c.is_distinct or c.has_id_name]
    if request.record_ids is None:
        columns = possible
    elif columns[1:] and distinct == columns[-1:] and not table.roles["id"]:  # Its ids come last.
        table.assign_role("id", [] if _has_any_label_name(columns[-1]) else [columns.pop()])
    flags = [column for column in columns if column.holds_flags]
    if len(flags) < 2 or any(map(_has_any_label_name, columns)):
        return _require_one(_list_label_candidates(columns), "label")
    # Beside its locations, DeepLoc has a column that says whether a protein is in a membrane.
    locations = [column for column in flags if normalize_name(column.name) != "membrane"]
    if locations[1:] and all(normalize_name(c.name) in _COMPARTMENTS for c in locations):
        return locations
    if others := [column for column in possible if column not in flags]:
        raise build_error(
            "The labels could be in {0}, or in its {1} columns of 0 and 1. Name the first with "
            "{label}, or give {label=#2}.",
            *(others[-1], f"{len(flags):,}", table.format_ranges(flags)),
        )
    return flags


def _list_label_candidates(columns: list[Column]) -> list[Column]:
    """Return the columns that could be the label: by name, by UniProt's comments, by position."""
    last = next((c for c in reversed(columns) if not (c.has_id_name or c.is_index)), None)
    is_last_likely = last is not None and last.is_named("likely_label")
    if named := [column for column in columns if column.has_label_name]:
        # A passenger or a drug has a class too, which may be a feature beside an `outcome`.
        is_generic = [column.name.casefold() for column in named] == ["class"]
        return [*named, last] if is_generic and last and is_last_likely and last.is_text else named
    likely = [c for c in columns if c.is_named("likely_label") and c.may_hold_classes]
    if any(column.name.casefold() == "x" for column in columns):  # Then "y" is a coordinate.
        likely = [column for column in likely if column.name.casefold() != "y"]
    if comments := [column for column in columns if column.holds_location_comments][:1]:
        return comments + [c for c in likely if all(c.cells)]  # UniProt's own are often empty.
    if last is None or is_last_likely:
        return [last] if last else [c for c in columns[-1:] if not c.is_index]
    rivals = [c for c in likely if c.is_text or c.holds_flags or not last.is_text]
    rivals = rivals or [c for c in columns[-1:] if c.has_id_name and c.may_hold_classes]
    is_possible = last.may_hold_classes and not (last.is_named("remark") or last.error)
    return [*rivals, last] if is_possible or not rivals else rivals


def _has_any_label_name(column: Column) -> bool:
    return column.is_named("label", "likely_label") or column.holds_location_comments


def _check_trailing_flags(table: Table, columns: list[Column]) -> None:
    """Refuse to take the last of several 0/1 columns for the label: the others may leak it."""
    flags = list(takewhile(lambda column: column.holds_flags, reversed(columns)))
    if len(flags) < _MIN_AMBIGUOUS_FLAGS:
        return
    # Dummies, such as colour_red and colour_blue, share a stem that the label does not have.
    last, *stems = (column.name.rpartition("_")[0] for column in flags)
    are_dummies = any(stems.count(stem) > 1 for stem in stems if stem not in ("", last))
    if not are_dummies and is_majority(column.has_fractions for column in columns[: -len(flags)]):
        raise build_error(
            "Its last {0} columns hold 0 and 1. If each is a label, give {label=#1}. If only the "
            "last is, give {label=#2}.",
            *(f"{len(flags):,}", table.format_ranges(flags), table.format_ranges(flags[:1])),
        )


def _check_uniprot_has_sequences(columns: list[Column]) -> None:
    """Refuse a download whose only numbers are such as the length and the organism's id."""
    if (
        any(column.name == "Entry" for column in columns)
        and any(column.holds_location_comments for column in columns)
        and not any(column.has_fractions for column in columns if column.name != "Mass")
    ):
        raise build_error(
            "It is a UniProt table with no sequences. Download it with the column Sequence, or "
            "give it to {labels} beside a FASTA file. To train on its numbers, give {columns}."
        )


def _find_id(table: Table, request: ReadRequest) -> list[Column]:
    spare = [c for c in _list_id_columns(table) if not c.is_named("label", "fold")]
    spare = [c for c in spare if _has_features(table, request) or not c.sequences]
    index, others = [c for c in spare if c.is_index], [c for c in spare if not c.is_index]
    candidates = [c for c in others if c.has_id_name or c.holds_ids]
    candidates = [c for c in candidates if not c.holds_values(request.classes)]
    if request.record_ids is not None:  # Its ids may be any numbers, and may repeat.
        candidates = candidates or others[:1]
    index.sort(key=lambda column: (-len(set(column.cells)), -column.index))
    named = [c for c in candidates + index if c.is_named("id") and c.name.casefold() != "name"]
    row_names = [c for c in index if c.is_text and len(set(c.cells)) == len(c.cells)]
    distinct = [column for column in candidates if column.is_distinct]
    ranked = [c for c in named if c.is_distinct] + row_names + distinct + named + index + candidates
    if not ranked:
        return []
    best, is_prose = ranked[0], is_majority(len(cell.split()) > 2 for cell in ranked[0].cells)
    if is_prose and best in others[1:] and not (best.has_id_name or table.roles["feature"]):
        return []  # Free text among the features is reported with them.
    # A first column of descriptions is no feature, whichever column is the id.
    table.assign_role("unused", [c for c in candidates[:1] if c is not best and not c.has_id_name])
    return [best]


def _list_id_columns(table: Table) -> list[Column]:
    """Return the spare columns that may be ids. Among dipeptides, ID is isoleucine, aspartate."""
    names = {column.name for column in table.columns}
    spare = (column for column in table.list_spare() if not column.is_vector)
    return [c for c in spare if not ("ID" in c.name and c.name.replace("ID", "IE") in names)]


def _find_features(table: Table, request: ReadRequest) -> list[Column]:
    """Take the requested columns, or else all but indices, dates, and further ids and labels."""
    if not _has_features(table, request):
        return []
    excluded = set(spare := table.list_spare())
    if not request.options.columns:
        excluded = {c for c in spare if c.is_index or c.has_label_name or c.holds_dates}
        excluded.update(_find_other_ids(table, request))
    if features := [column for column in table.list_free() if column not in excluded]:
        return features
    raise build_error(
        "It has no column of features beside the label. If its columns were not told apart, name "
        "the delimiter with {delimiter}."
    )


def _find_other_ids(table: Table, request: ReadRequest) -> list[Column]:
    return [column for column in _list_id_columns(table) if column.has_id_name]
