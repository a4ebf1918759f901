"""Which labels are classes, signs of a wrong column of labels, and the labels' final encoding."""

import re
import reprlib
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from rawa_accel._utils.arrays import HostArray
from rawa_accel._utils.messages import Message, join_messages
from rawa_accel.io._cells import has_fractions, is_missing, is_number, normalize_text
from rawa_accel.io._checks import SUMMARY_NAME
from rawa_accel.io._labels import Annotations, LabelSet, format_label_set
from rawa_accel.io._options import ReadOptions, build_error
from rawa_accel.proteins._locations import COMPARTMENTS

MAX_CLASSES = 10_000
MAX_LABEL_CHARACTERS = 250
"""In an array of labels, every row takes the space of the longest."""
_MAX_DISTINCT_SHARE = 0.6
_MAX_FRACTIONAL_CLASSES = 20
_MAX_SUMMARY_ROWS = 5
_MAX_TYPO_SHARE, _MIN_CORRECT_ROWS = 0.2, 50
_LIST_MARK = re.compile(r"\s*([,|/+&])\s*")
_WORD_MARK = re.compile(r"([\s_-]+(?:and[\s_-]+)?)")
_BRACKETED = re.compile(r"[\[(][^\[\]()]*[\])]")


def encode_labels(labels: Annotations, options: ReadOptions) -> tuple[HostArray, list[str] | None]:
    """Validate `labels`, none of which is missing. Return `Dataset.labels` and `label_names`."""
    is_used = np.bincount(labels.indices) > 0
    indices = (np.cumsum(is_used, dtype=np.int32) - 1)[labels.indices]
    sets = [labels.sets[index] or () for index in np.flatnonzero(is_used)]
    sizes, column = _count_rows(sets, indices), labels.origin.partition("; ")[0]
    if not labels.are_flags and (typos := _find_typos(sizes, options)):
        labels.warnings += [
            f"Took {sizes[a]:,} label(s) {a!r} for {b!r}." for a, b in typos.items()
        ]
        sets = [tuple(sorted({typos.get(name, name) for name in each})) for each in sets]
        sizes = _count_rows(sets, indices)
    if len(set(sets)) < 2 and not options.for_testing:
        only = repr(format_label_set(sets[0]))
        raise build_error("Every label in {0} is {1}. {2}", column, only, labels.advice)
    if not labels.are_flags:  # The names of columns need no checks.
        _check_column(sizes, len(indices), column, labels.advice, options)
        outer = {name for i in [indices[0], *indices[-_MAX_SUMMARY_ROWS:]] for name in sets[i]}
        _check_names(sizes, outer, column, options)
    if all(len(each) == 1 for each in sets) and not labels.is_matrix:
        return np.array([labels.typed_values.get(name, name) for (name,) in sets])[indices], None
    names = list(labels.column_names) if labels.are_flags else sorted(sizes)
    positions = {name: position for position, name in enumerate(names)}
    matrix = np.zeros((len(sets), len(names)), np.int8)
    for row, each in zip(matrix, sets, strict=True):
        row[[positions[name] for name in each]] = 1
    return matrix[indices], names


def _count_rows(sets: Sequence[LabelSet], indices: HostArray) -> Counter[str]:
    sizes = Counter[str]()
    for labels, size in zip(sets, np.bincount(indices).tolist(), strict=True):
        sizes.update(dict.fromkeys(labels, size))
    return sizes


def _list_undeclared(names: Collection[str], options: ReadOptions) -> list[str]:
    return sorted(set(names).difference(map(normalize_text, options.real_class)))


def _check_column(
    sizes: Counter[str], row_count: int, column: str, advice: str, options: ReadOptions
) -> None:
    """Refuse labels that exceed a limit, or that look like ids or measurements."""
    if len(longest := max(sizes, key=len, default="")) > MAX_LABEL_CHARACTERS:
        raise build_error(
            "The label {0} in {1} has {2} characters, and the limit is {3}. Shorten it if it is a "
            "class. {4}",
            *(reprlib.repr(longest), column, f"{len(longest):,}", MAX_LABEL_CHARACTERS, advice),
        )
    names = _list_undeclared(sizes, options)
    are_locations = any(sizes.keys() <= set(each) for each in COMPARTMENTS.values())
    if len(names) > max(_MAX_DISTINCT_SHARE * sizes.total(), 3) and not are_locations:
        cause = "so it is almost surely the wrong column"
    elif len(sizes) > MAX_CLASSES:
        cause = f"and the limit is {MAX_CLASSES:,} classes"
    elif not options.label and sum(has_fractions([n]) for n in names) > _MAX_FRACTIONAL_CLASSES:
        cause = "and they look like measurements"
    else:
        return
    counts = f"{len(sizes):,} distinct values in {row_count:,} rows"
    raise build_error("The label, {0}, has {1}, {2}. {3}", column, counts, cause, advice)


def _check_names(sizes: Counter[str], outer: set[str], column: str, options: ReadOptions) -> None:
    """Refuse labels that could be missing values, lists, misspellings or, if `outer`, totals."""
    names, problems = _list_undeclared(sizes, options), list[str]()
    for name in names:
        if is_missing(name) and not (name == "-" and "+" in sizes):
            problem = f"{sizes[name]:,} row(s) have the label {name!r}, which may mean no label"
        elif name in outer and sizes[name] == 1 and re.match(SUMMARY_NAME, name):
            problem = f"The one row with the label {name!r} may be a row of totals"
        elif sizes[name] <= _MAX_SUMMARY_ROWS and column.startswith(f"column {name!r}"):
            problem = f"The label {name!r} is the column's name, as in a repeated header"
        else:
            continue
        template = "{0}. Give {unlabelled=#1} to drop such rows, or {real_class=#1} to keep it."
        problems.append(Message(template, problem, name))
    if variants := _group_spellings(names):
        listed = "; ".join(" and ".join(map(repr, each)) for each in variants)
        flags = [Message("{real_class=#0}", name) for each in variants for name in each[1:]]
        template = "These labels look alike: {0}. Spell each class one way, or give {1}."
        problems.append(Message(template, listed, join_messages([*flags])))
    if not options.label_separator:
        problems += _describe_possible_list(names, set(sizes))
    if problems:
        raise build_error("In {0}: {1}", column, join_messages(problems))


def _describe_possible_list(candidates: list[str], names: set[str]) -> list[str]:
    """Describe the first label that seems to join others. "Lysosome/Vacuole" need not."""
    for name in candidates:
        bare = _BRACKETED.sub("()", name)
        marked, worded = _LIST_MARK.split(bare), _WORD_MARK.split(bare)
        items, words = set(marked[::2]) - {""}, set(worded[::2]) - {""}
        if is_number(name):
            continue
        if len(items) > 1 and (items & names or re.search(r"[^\d\s],\S|\|", bare)):
            separator = next((mark for mark in "|," if mark in marked), marked[1])
        elif len(words) > 1 and words <= names:
            separator = worded[1]
        else:
            continue
        template = (
            "The label {0} may be a list. Give {label_separator=#1} if it is, or "
            "{label_separator='none'} if it is one class."
        )
        return [Message(template, repr(name), separator)]
    return []


def _group_spellings(names: Collection[str]) -> list[list[str]]:
    """Return the groups of names that differ only in case or spacing."""
    groups = defaultdict(list)
    for name in names:
        key = " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").split())
        key = re.sub(r"\.0*$", "", key)
        # Case alone tells letters and genotypes apart, as in "Aa" and "aa".
        is_symbol = len(key) <= 2 or (len(key) == 4 and len(set(key.casefold())) == 2)
        groups[key if is_symbol else key.casefold()].append(name)
    return [group for group in groups.values() if len(group) > 1]


def _find_typos(sizes: Counter[str], options: ReadOptions) -> dict[str, str]:
    """Return the usual spelling of each name that is far rarer than it."""
    typos = {}
    for group in _group_spellings(sizes if len(sizes) <= MAX_CLASSES else ()):
        usual = max(group, key=sizes.__getitem__)
        for name in _list_undeclared(group, options):
            if sizes[usual] >= _MIN_CORRECT_ROWS and sizes[name] <= _MAX_TYPO_SHARE * sizes[usual]:
                typos[name] = usual
    return typos
