"""`Annotations`: what is known of each row besides its features, and the one filter of rows."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import polars as pl

from rawa_accel._utils.arrays import HostArray
from rawa_accel._utils.messages import Message, join_messages
from rawa_accel.io._cells import normalize_text
from rawa_accel.io._options import ReadOptions, TableError, build_error
from rawa_accel.io._records import SequenceRecord

LabelSet = tuple[str, ...]
"""A row's labels. It is empty if the row is known to have none of them."""

NO_LOCATION: LabelSet = ("unknown",)
"""The labels of a protein whose UniProt comment names no compartment that is kept."""
NO_LABEL, NO_GROUP = "no label", "no group"
LABEL_ADVICE = Message("Name the column of classes with {label}, or their table with {labels}.")
_MAX_NAMED = 8
_MIN_MULTILABEL_SHARE = 0.03
"""If fewer records than this are listed under several labels, they are likely mistakes."""
_OPPOSITES = [{"0", "1"}, {"-1", "1"}, {"false", "true"}, {"no", "yes"}, {"negative", "positive"}]
_UNLABELLED = re.compile(r"un(known|labell?ed|assigned|classified|annotated)|\?", re.IGNORECASE)


@dataclass
class Annotations:
    """The labels, ids, groups and sets of every row of an input, before any row is left out."""

    indices: HostArray
    """Each row's index in `sets`."""
    sets: list[LabelSet | None]
    """None is a missing label."""
    origin: str = "none"
    """Where the labels were found, for messages."""
    advice: str = LABEL_ADVICE
    """What to do about missing labels."""
    column_names: Sequence[str] = ()
    """The names of the columns that hold the labels."""
    are_flags: bool = False
    """Whether each of those columns is one label."""
    is_matrix: bool = False
    """Whether the labels were given in memory as a matrix, which then stays one."""
    typed_values: Mapping[str, Any] = field(default_factory=dict)
    """The value of each label, if they were given in memory as numbers or flags."""
    inferred_options: dict[str, str] = field(default_factory=dict)
    """The read options whose values were inferred, for a model to save."""
    ids: pl.Series | None = None
    groups: pl.Series | None = None
    group_origin: str | None = None
    splits: pl.Series | None = None
    """Each row's set: "train", "test", "other", or "" if it is not marked."""
    errors: dict[int, str] = field(default_factory=dict)
    """By row, why it is unusable, other than for a missing label or group."""
    merged_rows: list[int] = field(default_factory=list)
    """The rows whose labels were added to an earlier row of the same record."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def has_labels(self) -> bool:
        return bool(2 * self.flag_rows([None]).sum() <= len(self.indices))

    def flag_rows(self, sets: Collection[LabelSet | None]) -> HostArray:
        """Flag the rows that have one of these `sets` of labels."""
        return np.array([each in sets for each in self.sets], bool)[self.indices]

    def flag_unmerged(self) -> HostArray:
        rows = np.ones(len(self.indices), bool)
        rows[self.merged_rows] = False
        return rows

    def filter_rows(self, rows: HostArray) -> Self:
        """Return the annotations of the flagged `rows`."""
        series = {"ids": self.ids, "groups": self.groups, "splits": self.splits}
        kept: Any = {name: each.filter(rows) for name, each in series.items() if each is not None}
        numbers = np.cumsum(rows, dtype=np.int32) - 1
        errors = {int(numbers[row]): text for row, text in self.errors.items() if rows[row]}
        return replace(self, indices=self.indices[rows], errors=errors, merged_rows=[], **kept)

    def list_cells(self) -> list[str]:
        """Return each row's labels as text."""
        return list(map(format_label_set, self.list_sets()))

    def list_sets(self) -> list[LabelSet | None]:
        return [self.sets[index] for index in self.indices.tolist()]

    def list_errors(self) -> dict[int, str]:
        """Return `errors` with the rows that lack a label or a group, in the order of the rows."""
        no_group = [] if self.groups is None else (self.groups == "").arg_true().to_list()
        no_label = np.flatnonzero(self.flag_rows([None])).tolist()
        errors = dict.fromkeys(no_group, NO_GROUP) | dict.fromkeys(no_label, NO_LABEL)
        return dict(sorted((errors | self.errors).items()))

    def merge_repeats(
        self, keys: Iterable[tuple[int, str, Hashable]], options: ReadOptions
    ) -> None:
        """Give a record that is listed once under each of its labels all of them, in its first row.

        `keys` has the index, the id and the content of each row that may be repeated.
        """
        records = defaultdict[Any, dict[int, LabelSet]](dict)
        for row, id_, content in keys:
            if (labels := self.sets[self.indices[row]]) is not None:
                records[id_, content, None if self.splits is None else self.splits[row]][row] = (
                    labels
                )
        repeats = {key: rows for key, rows in records.items() if len(set(rows.values())) > 1}
        # A row cannot be both, so such rows are measurements that disagree.
        if not repeats or _list_class_names(self.sets) in _OPPOSITES:
            return
        self.merged_rows = [row for rows in repeats.values() for row in list(rows)[1:]]
        conflicts = {key[0]: rows.values() for key, rows in repeats.items()}
        check_conflicts(conflicts, len(self.indices) - len(self.merged_rows), self.sets, options)
        self.indices = self.indices.astype(np.intp)
        for rows in repeats.values():
            self.indices[min(rows)] = len(self.sets)
            self.sets.append(merge_sets(rows.values()))
        count = f"{len(repeats):,}"
        self.notes.append(
            f"{count} record(s) are listed under several labels, and have all of them."
        )

    def select_candidates(self, options: ReadOptions) -> HostArray:
        """Flag the rows that the user means to read, usable or not, and warn of the others."""
        rows = self.flag_unmerged()
        for cause, is_excluded in self._flag_other_subsets(options).items():
            rows &= ~is_excluded
            template = "Left out {0} row(s) that are {1}. Give {subset='all'} to use them."
            self.warnings.append(Message(template, f"{is_excluded.sum():,}", cause))
        if not rows.any():
            template = "All {0} rows are marked as a test set. Give {subset='all'} to use them."
            raise build_error(template, f"{len(rows):,}")
        return rows & ~self._flag_unlabelled(rows, options)

    def select_usable(
        self, rows: HostArray, options: ReadOptions, get_name: Callable[[int], str], unit: str
    ) -> HostArray:
        """Flag the usable ones among `rows`. The others are an error without `drop_unusable`.

        `get_name` names a row in messages, and `unit` is "row" or "record".
        """
        errors = {row: text for row, text in self.list_errors().items() if rows[row]}
        rows = rows.copy()
        rows[list(errors)] = False
        phrases = _summarize(((get_name(row), text) for row, text in errors.items()), unit)
        if errors and not (options.drop_unusable and rows.any()):
            parts = [f"Cannot train on {'; '.join(phrases)}."]
            if rows.any():
                parts.append(Message("Correct them, or leave them out with {drop_unusable}."))
            if any(text.startswith(NO_LABEL) for text in errors.values()):
                parts.append(self.advice)
            raise TableError(join_messages(parts))
        if not rows.any():
            raise TableError(join_messages([f"No {unit} is left to train on.", *self.warnings]))
        self.warnings += [f"Left out {phrase}." for phrase in phrases]
        return rows

    def _flag_other_subsets(self, options: ReadOptions) -> dict[str, HostArray]:
        """Return a flag for each row that is outside `options.subset`, by the reason for it."""
        splits, subset = self.splits, options.subset or ("test" if options.for_testing else "train")
        has_test = splits is not None and "test" in splits
        if options.subset == "test" and not has_test:
            raise build_error("No row is marked as a test set, so leave out {subset='test'}.")
        if splits is None or subset == "all" or (subset == "test" and not has_test):
            return {}
        causes = {"not marked as a test set": splits != "test"}
        if subset == "train":
            causes = {"marked as a test set": splits == "test"}
            causes["in a set other than train"] = splits == "other"
        return {cause: flags.to_numpy() for cause, flags in causes.items() if flags.any()}

    def _flag_unlabelled(self, rows: HostArray, options: ReadOptions) -> HostArray:
        """Flag the rows to leave out for their labels, and take "unknown" out of lists."""
        sizes = Counter[LabelSet]()
        for each, size in zip(self.sets, np.bincount(self.indices[rows]).tolist(), strict=False):
            sizes.update({each: size} if size and each is not None else {})
        names, declared = set(chain(*sizes)), set(map(normalize_text, options.unlabelled))
        words = {name for name in names if name in declared or _UNLABELLED.fullmatch(name)}
        words.difference_update(map(normalize_text, options.real_class))
        if words and words == names:
            raise TableError(f"Every row is unlabelled, with a label such as {min(words)!r}.")
        unlabelled = [each for each in sizes if each and words.issuperset(each)]
        for each in unlabelled:
            if each != NO_LOCATION or "kingdom" not in self.inferred_options:  # Or notes count it.
                marks = format_label_set(each)
                self.warnings.append(
                    f"Left out {sizes[each]:,} unlabelled row(s), marked {marks!r}."
                )
        for word in sorted(declared - names) if names and not options.for_testing else ():
            template = "No row has the label {0}, given to {unlabelled}."
            self.warnings.append(Message(template, repr(word)))
        others = [each for each in sizes if not each or len(set(each) - words) > 1]
        others = others if options.single_label and names else []
        if size := sum(sizes[each] for each in others):
            self.warnings.append(f"Left out {size:,} row(s) that do not have exactly one label.")
        is_excluded = self.flag_rows({*unlabelled, *others})
        self.sets = [each and tuple(n for n in each if n not in words) for each in self.sets]
        return is_excluded


def annotate_sets(sets: Iterable[LabelSet | None]) -> Annotations:
    """Return the annotations of rows with these labels."""
    numbers: dict[LabelSet | None, int] = {}
    indices = np.fromiter((numbers.setdefault(each, len(numbers)) for each in sets), np.intp)
    return Annotations(indices, list(numbers))


def format_label_set(labels: LabelSet | None) -> str:
    """Return the text that `parse_labels` reads as `labels`."""
    return "" if labels is None else ";".join(labels) or "[]"


def merge_sets(sets: Iterable[Iterable[str]]) -> LabelSet:
    return tuple(sorted(set(filter(None, map(str.strip, chain(*sets))))))


def check_conflicts(
    conflicts: Mapping[str, Iterable[LabelSet]],
    record_count: int,
    all_sets: Collection[LabelSet | None],
    options: ReadOptions,
) -> None:
    """Refuse to make a model multi-label for a few ids with several labels, or opposite ones."""
    is_declared = options.label_separator not in (None, "none") or options.single_label
    if not conflicts or is_declared or options.for_testing or any(s and s[1:] for s in all_sets):
        return
    names = sorted(_list_class_names(all_sets), key=len)
    is_negated = re.fullmatch(rf"(no[nt]?|un)[ _-]?{re.escape(names[0])}", " ".join(names[1:]))
    if (
        set(names) in _OPPOSITES
        or is_negated
        or len(conflicts) < _MIN_MULTILABEL_SHARE * record_count
    ):
        id_, sets = next(iter(conflicts.items()))
        counts, labels = f"{len(conflicts):,} of {record_count:,}", map(repr, merge_sets(sets))
        raise build_error(
            "{0} records are listed under different labels: {1}. {2} has {3}. Correct them, or "
            "leave them out with {single_label}. For a multi-label model, give "
            "{label_separator=#4}.",
            *(counts, format_first_names(list(conflicts)), repr(id_), " and ".join(labels), ";"),
        )


def _list_class_names(sets: Iterable[LabelSet | None]) -> set[str]:
    return {name.lower() for each in sets for name in each or ()}


def format_first_names(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _MAX_NAMED:,} more" if names[_MAX_NAMED:] else ""
    return ", ".join(names[:_MAX_NAMED]) + rest


def summarize_by_reason(records: Iterable[SequenceRecord], reasons: Iterable[str]) -> list[str]:
    """Return a phrase for each reason that is not empty, which names its first few records."""
    names = (record.id or f"record {record.number}" for record in records)
    return _summarize(zip(names, reasons, strict=True), "record")


def _summarize(names_and_reasons: Iterable[tuple[str, str]], unit: str) -> list[str]:
    names = defaultdict(list)
    for name, reason in names_and_reasons:
        if reason:
            names[reason].append(name)
    phrases = [
        f"{len(each):,} {unit}(s): {reason} ({format_first_names(each)})"
        for reason, each in names.items()
    ]
    if other_count := sum(map(len, list(names.values())[_MAX_NAMED:])):
        phrases[_MAX_NAMED:] = [f"{other_count:,} {unit}(s) for other reasons"]
    return phrases
