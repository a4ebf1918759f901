"""From label cells to each row's set of labels: lists, 0/1 columns and UniProt's comments."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import compress

import polars as pl

from rawa_accel._utils.arrays import HostArray
from rawa_accel.io._cells import is_missing, is_number, normalize_text, parse_flag, read_text
from rawa_accel.io._labels import (
    NO_LOCATION,
    Annotations,
    LabelSet,
    annotate_sets,
    merge_sets,
)
from rawa_accel.io._options import ReadOptions, TableError, build_error
from rawa_accel.proteins._locations import Annotation, is_location_comment, map_locations

_BRACKETED_LIST = re.compile(r"\[(.*)\]|\{(.*)\}|c?\((\s*['\"].*)\)", re.DOTALL)
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
_BOUND = r"\s*[-+−]?(?:[\d.]+(?:e[-+]?\d+)?|inf)\s*"
_INTERVAL = re.compile(rf"[\[(]{_BOUND}[,;]{_BOUND}[\])]", re.IGNORECASE)
_HALF_OPEN_INTERVAL = re.compile(r"\(.*,.*\]|\[.*,.*\)")
_OUTSIDE_BRACKETS = r"(?![^()]*\))(?![^\[\]]*\])"
_DISPLAYED_ISOFORM = re.compile(r"\bName=([^;{]+)[^;]*;(?:(?!\bName=).)*?Sequence=Displayed")
_DOMAIN_OF_TAXON = {"2759": "Eukaryota", "2": "Bacteria", "2157": "Archaea", "10239": "Viruses"}
_UNIT_SEPARATOR = "\x1f"


def parse_labels(
    cells: pl.Series, options: ReadOptions, context: Mapping[str, pl.Series] | None = None
) -> Annotations:
    """Return the labels in one column. Numbers and flags pass through with their types.

    `context` has the table's other columns by name, which UniProt's comments are read with.
    """
    if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
        values = cells.unique(maintain_order=True)
        names = read_text(values).to_list()
        indices = cells.replace_strict(values, pl.int_range(len(values), eager=True)).to_numpy()
        sets: list[LabelSet | None] = [(name,) if name else None for name in names]
        return Annotations(indices, sets, typed_values=dict(zip(names, values, strict=True)))
    indices, distinct = _index_cells(cells := read_text(cells))
    if any(map(is_location_comment, distinct)):
        return _parse_comments(cells.to_list(), options, context or {})
    if (options.kingdom, options.evidence) != ("auto", "auto") and not options.for_testing:
        raise build_error(
            "{kingdom} and {evidence} are for UniProt's location comments, and the labels are not "
            "such comments."
        )
    parsed = _parse_cells(distinct, options)
    return Annotations(indices, [parsed[cell] if cell else None for cell in distinct])


def parse_label_columns(
    names: Sequence[str], columns: Sequence[pl.Series], options: ReadOptions
) -> Annotations:
    """Return the labels in a column of 0 and 1 for each, or in several columns that name them."""
    texts = [read_text(each).str.replace_all(_UNIT_SEPARATOR, " ") for each in columns]
    joined = pl.select(pl.concat_str(map(pl.lit, texts), separator=_UNIT_SEPARATOR)).to_series()
    indices, distinct = _index_cells(joined)
    rows = [row.split(_UNIT_SEPARATOR) for row in distinct]
    cells = {cell for row in rows for cell in row}
    if any(parse_flag(cell) is not None for cell in cells):
        names = list(map(normalize_text, names))
        sets = _parse_flags(names, rows, cells)
        return Annotations(indices, sets, column_names=names, are_flags=True)
    parsed = _parse_cells([cell for cell in cells if not is_missing(cell)], options)
    sets = [merge_sets(parsed.get(cell, ()) for cell in row) or None for row in rows]
    return Annotations(indices, sets, column_names=names)


def _index_cells(cells: pl.Series) -> tuple[HostArray, list[str]]:
    distinct = cells.unique(maintain_order=True)
    return cells.cast(pl.Enum(distinct)).to_physical().to_numpy(), distinct.to_list()


def _parse_flags(names: list[str], rows: list[list[str]], cells: set[str]) -> list[LabelSet | None]:
    if len(set(names)) < len(names):
        raise TableError("Two of the columns of labels have one name. Rename one.")
    values = {cell: parse_flag(cell) for cell in cells}
    for name, cell in (pair for row in rows for pair in zip(names, row, strict=True)):
        if cell and values[cell] is None:
            raise build_error(
                "The columns of labels must all hold 0 and 1, or all hold names, but {0} holds "
                "{1}. Correct it, or name the right columns with {label}.",
                *(repr(name), repr(cell[:40])),
            )
    values[""] = None if False in values.values() else False  # Among ticks, it is a 0.
    flags = ([values[cell] for cell in row] for row in rows)
    return [None if None in row else tuple(compress(names, row)) for row in flags]


def _parse_comments(
    comments: list[str], options: ReadOptions, context: Mapping[str, pl.Series]
) -> Annotations:
    def join_columns(pattern: str) -> list[str]:
        columns = [cells for name, cells in context.items() if re.match(pattern, name, re.I)]
        return ["; ".join(row) for row in zip(*columns, strict=True)] or [""] * len(comments)

    comments = list(
        map(_renumber_displayed_isoform, comments, join_columns("alternative products"))
    )
    lineages = map(_name_domain_ids, join_columns(".*taxonomic lineage"))
    proteins = map(Annotation, comments, join_columns("organism$"), lineages)
    locations = map_locations(proteins, kingdom=options.kingdom, evidence=options.evidence)
    if not any(locations.labels):
        raise TableError(" ".join(locations.summary()))
    annotations = annotate_sets(each or NO_LOCATION for each in locations.labels)
    annotations.notes += locations.summary()
    annotations.inferred_options = {"kingdom": locations.kingdom, "evidence": locations.evidence}
    return annotations


def _renumber_displayed_isoform(comment: str, isoforms: str) -> str:
    """Rename the isoform whose sequence the entry shows to 1, which `map_locations` keeps."""
    if not (displayed := _DISPLAYED_ISOFORM.search(isoforms)) or displayed[1].strip() == "1":
        return comment
    names = {"1": "other", displayed[1].strip(): "1"}
    return re.sub(
        r"(?<=Isoform )[^\]:]+(?=\]?:)", lambda name: names.get(name[0], name[0]), comment
    )


def _name_domain_ids(lineage: str) -> str:
    """Replace the taxon id of a domain by its name, for a lineage that has only ids."""
    pattern = rf"(?:^|(?<=[,;] ))({'|'.join(_DOMAIN_OF_TAXON)})(?= \(|[,;]|$)"
    return re.sub(pattern, lambda taxon: _DOMAIN_OF_TAXON[taxon[1]], lineage)


def _parse_cells(cells: Collection[str], options: ReadOptions) -> dict[str, LabelSet]:
    """Return the labels of each distinct cell. The other `cells` show what is part of a name."""
    separator, whole = options.label_separator, set(map(normalize_text, options.real_class))
    bracketed = [cell for cell in cells if _BRACKETED_LIST.fullmatch(cell)]
    has_intervals = any(map(_HALF_OPEN_INTERVAL.fullmatch, cells))
    has_intervals |= not separator and all(map(_INTERVAL.fullmatch, bracketed))

    def split_explicit_list(cell: str) -> LabelSet:
        if separator == "none" or cell in whole:
            return (cell,)
        if has_intervals or not (listed := _BRACKETED_LIST.fullmatch(cell)):
            items = re.split(re.escape(separator or ";") + _OUTSIDE_BRACKETS, cell)
            return merge_sets([items]) or (cell,)
        inside = "".join(listed.groups("")).strip()
        if inside.startswith(("'", '"')) and (quoted := _QUOTED.findall(inside)):
            return merge_sets(quoted)
        pattern = re.escape(separator) if separator else f"[,;]{_OUTSIDE_BRACKETS}"
        return merge_sets([re.split(pattern, inside)])

    sets = {cell: split_explicit_list(normalize_text(cell)) for cell in cells}
    names = {name for each in sets.values() for name in each}
    has_semicolons = any(";" in cell and each[1:] for cell, each in sets.items())
    lists = {} if separator else _find_comma_lists(names - whole, names | whole, has_semicolons)
    return {cell: merge_sets(lists.get(n, [n]) for n in each) for cell, each in sets.items()}


def _find_comma_lists(
    candidates: set[str], names: set[str], has_semicolons: bool
) -> dict[str, list[str]]:
    """Return the `candidates` that commas or bars make into lists of `names`, with their items."""
    split = {name: re.split(rf"\s*[,|]{_OUTSIDE_BRACKETS}\s*", name) for name in candidates}
    lists = {name: [*filter(None, each)] for name, each in split.items() if each[1:] and any(each)}
    if has_semicolons:  # As in "Nucleus, nucleolus; Cytoplasm".
        return {name: items for name, items in lists.items() if names.issuperset(items)}
    items = {item for each in lists.values() for item in each}
    # If no item is a label by itself, the commas are part of the names, or are decimal marks.
    if len(items & names) <= (len(items) / 2 if all(map(is_number, lists)) else 0):
        return {}
    # An item that only ever follows ", " may be a qualifier, as in "Carcinoma, NOS".
    leading = names.union(*(each[:-1] for each in lists.values()))
    return {name: each for name, each in lists.items() if each[-1] in leading or ", " not in name}
