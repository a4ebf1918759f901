"""Labels in FASTA headers and file names, as people and other tools write them.

Unless `title_label` says where they are, these are tried in turn: `KEY=value`, `[label]` after the
id, and then a field of `id|label|set` or the word after the id.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import polars as pl

from rawa_accel._utils.messages import Message, join_messages
from rawa_accel._utils.streams import strip_compression_suffix
from rawa_accel.io._cells import is_majority, normalize_text, parse_split, split_first_word
from rawa_accel.io._labels import NO_LABEL, Annotations
from rawa_accel.io._labels.parsing import parse_labels
from rawa_accel.io._options import ReadOptions, build_error
from rawa_accel.io._records import SequenceRecord
from rawa_accel.io._table import list_name_kinds

DESCRIPTION = f"{NO_LABEL}, since the word after the id seems to start a description"

# What UniProt, NCBI, Prodigal, Ensembl and the PDB put in their headers.
_DATABASE_DESCRIPTION = re.compile(r"\b(OS|Tax)=|\[.+\]$|^# \d|^pep \S+:|^mol:protein|^\w+=")
_DATABASE_ID = re.compile(r"(sp|tr|gi|ref|gb|emb|dbj|pdb|pir|prf|lcl|gnl|jgi|fig)\||\w+\|Chains? ")
_KEY = re.compile(r"(?:^|[\s|;,])([A-Za-z]\w*)=")
_SPLIT_KEYS = {"set", "split", "subset", "partition", "validation"}
_METADATA_KEYS = {"len", "length", "size", "mw", "score", "n", "os", "ox", "gn", "pe", "sv", "id"}
_BRACKETED = r"^\S+\s+(\[[^\]=]+\])"
_LIST_MARKS = re.compile(r"\s*[,;|/+&]\s*")
_MAX_FIELDS = 5
_MIN_PHRASE_REPEATS = 3
# DeepLoc ends a label by saying whether the protein is in a membrane, soluble or unknown.
_DEEPLOC = re.compile(
    r"(Cell\.membrane|Cytoplasm|Cytoplasm-Nucleus|Endoplasmic\.reticulum|Extracellular|"
    r"Golgi\.apparatus|Lysosome/Vacuole|Mitochondrion|Nucleus|Peroxisome|Plastid)-[MSU]"
)
_ADVICE = Message("Labels follow the ids, as in '>P12345 nucleus', or come from {labels}.")


def annotate_files(
    files: Sequence[tuple[Path, list[SequenceRecord]]], options: ReadOptions
) -> Annotations:
    """Return the labels of the files' records, from their headers or else the files' names."""
    headers = _Headers(files)
    choices = [options.title_label] if options.title_label else headers.list_layouts()
    layout = choices[0] if len(choices) == 1 else None
    cells = headers.read_labels(layout, is_inferred=not options.title_label)
    if files[1:] and not options.title_label and headers.prefers_file_names(layout, cells):
        layout, cells = "file", headers.read_labels("file")
    annotations = parse_labels(pl.Series(cells, dtype=pl.String), options)
    annotations.origin, annotations.advice = _describe_layout(layout), _ADVICE
    if layout == "word" and not options.title_label:
        headers.report_descriptions(cells, annotations)
    elif layout and layout != "word":
        annotations.inferred_options["title_label"] = layout
    elif choices[1:]:
        examples = {each: next(filter(None, headers.read_labels(each)), "") for each in choices}
        hints = [Message("{title_label=#0} for {1}", k, repr(v[:40])) for k, v in examples.items()]
        template = "The headers hold several values that could be the label. Give {0}."
        annotations.advice = Message(template, join_messages([*hints], " or "))
    # In `id|label`, a protein has another first word under each of its labels.
    pairs = zip(headers.records, cells, strict=True)
    ids = ["|".join(f for f in record.id.split("|") if f != cell) for record, cell in pairs]
    annotations.ids = pl.Series(ids, dtype=pl.String)
    annotations.splits = pl.Series(headers.splits) if any(headers.splits) else None
    sequences = (record.sequence for record in headers.records)
    annotations.merge_repeats(zip(range(len(ids)), ids, sequences, strict=True), options)
    return annotations


class _Headers:
    """The headers of some files. A layout is a value of `title_label`."""

    def __init__(self, files: Sequence[tuple[Path, list[SequenceRecord]]]) -> None:
        self._files, self.records = files, [record for _, each in files for record in each]
        self._texts = [normalize_text(f"{r.id} {r.description}".strip()) for r in self.records]
        self._descriptions, self.splits = zip(*map(_split_off_set, self.records), strict=True)

    def read_labels(self, layout: str | None, is_inferred: bool = False) -> list[str]:
        """Return each header's label, or "". If `is_inferred`, a description is not one."""
        if layout is None:
            return [""] * len(self._texts)
        if layout == "file":
            names = [strip_compression_suffix(path).stem for path, _ in self._files]
            if len(set(names)) == 1 < len(names):  # As in nucleus/all.fa and cytosol/all.fa.
                names = [path.absolute().parent.name for path, _ in self._files]
            return [name for name, (_, each) in zip(names, self._files, strict=True) for _ in each]
        if layout == "word" and is_inferred:
            return _read_first_words(self._descriptions)
        if layout in ("word", "rest"):
            word_count = 1 if layout == "word" else None
            return [" ".join(text.split()[:word_count]) for text in self._descriptions]
        if layout.isdecimal():
            return ["".join(_split_fields(t)[int(layout) - 1 : int(layout)]) for t in self._texts]
        if "(" not in layout:
            return [_parse_keys(text).get(layout[:-1].lower(), "") for text in self._texts]
        matches = (re.search(layout, text) for text in self._texts)
        return [((match and match[1]) or "").strip() for match in matches]

    def list_layouts(self) -> list[str]:
        """Return the layouts that fit the headers. Only a single one is a reading."""
        counts = Counter(key for text in self._texts for key in _parse_keys(text))
        keys = [key for key, count in counts.items() if 2 * count > len(self._texts)]
        keys = [f"{key}=" for key in keys if key not in _SPLIT_KEYS | _METADATA_KEYS]
        if explicit := list(filter(_is_explicit, keys)):
            return explicit
        if keys and is_majority(map(_KEY.match, self._descriptions)):
            return keys
        if is_majority(self.read_labels(_BRACKETED)):
            return [_BRACKETED]
        if is_majority(re.match(r"\w+\|Chains? ", text) for text in self._texts):  # The PDB's.
            return []
        words = _read_first_words(self._descriptions)
        if any("|" in text for text in self._descriptions) or not all(words):
            return list(map(str, _list_label_fields(self._texts))) or ["word"]
        # A field of the id is a rival of the word after it. Unlike a number, these stop at a space.
        numbers = _list_label_fields([record.id for record in self.records])
        fields = [rf"^(?:[^|]*\|){{{number - 1}}}([^|\s]+)" for number in numbers]
        return [*(f for f in fields if not _is_same_partition(self.read_labels(f), words)), "word"]

    def prefers_file_names(self, layout: str | None, cells: list[str]) -> bool:
        """Return whether the files' names are the labels, and not `cells`. Stop if both fit."""
        file_names, classes = self.read_labels("file"), set(cells) - {""}
        if layout is None or len(classes) < 2 or not is_majority(cells):
            return True
        if _is_explicit(layout) or all(map(_DEEPLOC.match, self._descriptions)):
            return False
        if _is_same_partition(cells, file_names):  # They differ only in the names of the classes.
            return layout != "word"
        names = set(file_names)
        are_sets = all(parse_split(re.split(r"[_.-]", n)[-1]) or parse_split(n) for n in names)
        are_parts = len({re.sub(r"\d+", "", name) for name in names}) == 1
        if are_sets or (are_parts and len(classes) > len(names)):
            return False
        raise build_error(
            "The labels could be the files' names or {0}. Give {title_label='file'} for the first, "
            "or {title_label=#1} for the second.",
            *(_describe_layout(layout), layout),
        )

    def report_descriptions(self, cells: list[str], annotations: Annotations) -> None:
        """Add an error for each description that gave no label, and warn of those that were cut."""
        pairs = list(zip(cells, self._descriptions, strict=True))
        annotations.errors = {i: DESCRIPTION for i, (c, text) in enumerate(pairs) if text and not c}
        for row in list(annotations.errors)[:1]:
            template = (
                "{0} If {1} has the label, give {title_label='word'} or {title_label='rest'}."
            )
            annotations.advice = Message(template, _ADVICE, repr(pairs[row][1][:60]))
        if cut := [f"{c!r} from {text!r}" for c, text in pairs if c and text.startswith(f"{c} ")]:
            annotations.warnings.append(
                f"Took the first word of {len(cut):,} longer headers: {cut[0]}."
            )


def _describe_layout(layout: str | None) -> str:
    names = {"word": "the word after the id", "rest": "the text after the id"}
    names |= {"file": "the file's name", _BRACKETED: "the brackets after the id"}
    if layout is None or layout in names:
        return names.get(layout or "", "the headers")
    if layout.isdecimal():
        return f"field {layout} of the header"
    return f"the pattern {layout}" if "(" in layout else f"the header's {layout}"


def _is_explicit(layout: str) -> bool:
    """Return whether the header's own layout says that this is the label."""
    return layout in (_BRACKETED, "loc=") or bool(
        list_name_kinds(layout) & {"label", "likely_label"}
    )


def _split_off_set(record: SequenceRecord) -> tuple[str, str]:
    """Return the description without a last word such as "test", and the record's set."""
    *before, last = (description := normalize_text(record.description)).rsplit(None, 1) or [""]
    if before and (split := parse_split(last)):
        return before[0], split
    header = f"{record.id} {description}"
    values = [text for key, text in _parse_keys(header).items() if key in _SPLIT_KEYS]
    return description, next(filter(None, map(parse_split, values + _split_fields(header)[2:])), "")


def _parse_keys(header: str) -> dict[str, str]:
    """Return the value of each key, in lower case. A value runs up to the next key."""
    pieces = _KEY.split(header) if "=" in header else []
    values = (text.strip(" \t|;,").strip('"') for text in pieces[2::2])
    return dict(zip(map(str.lower, pieces[1::2]), values, strict=True))


def _split_fields(header: str) -> list[str]:
    return [field.strip() for field in header.split("|")]


def _is_same_partition(first: Sequence[str], second: Sequence[str]) -> bool:
    pairs = set(zip(first, second, strict=True))
    return len(pairs) == len(set(first)) == len(set(second))


def _list_label_fields(headers: Sequence[str]) -> list[int]:
    """Return the number of each field between bars that has a few values that repeat."""
    rows = [_split_fields(header) for header in headers if not _DATABASE_ID.match(header)]
    width = Counter(map(len, rows)).most_common(1)[0][0] if rows else 0
    rows = [row for row in rows if len(row) == width]
    if not 1 < width <= _MAX_FIELDS or 2 * len(rows) <= len(headers):
        return []
    columns = enumerate(map(set, zip(*rows, strict=True)), 1)
    repeating = {number: values for number, values in columns if 1 < len(values) <= len(rows) / 2}
    if len(repeating) == width:  # No field is an id.
        return []
    return [number for number, values in repeating.items() if not all(map(parse_split, values))]


def _read_first_words(descriptions: Sequence[str]) -> list[str]:
    """Take the word after the id, unless it starts a description, with any classes after it."""
    words = list(map(split_first_word, descriptions))
    if all(_DEEPLOC.fullmatch(first) for first, _ in words if first):
        return [first[:-2].replace("-", ";") for first, _ in words]
    continuations = defaultdict[str, list[str]](list)
    for first, rest in words:
        continuations[first].append(rest)
    ambiguous = _find_ambiguous_words(continuations)
    # A word that always has the same continuation is part of a name, as in "not secreted".
    phrases = {
        first for first, rests in continuations.items() if all(rests) and len(set(rests)) == 1
    }
    classes = continuations.keys() - ambiguous - phrases
    prefixes = {first for first in classes if _has_subclasses(continuations[first])}

    def read_label(first: str, rest: str) -> str:
        if rest and (listed := _list_leading_classes(f"{first} {rest}", classes)):
            return ";".join(listed)
        if first in ambiguous or (rest and first in prefixes):
            return ""
        return f"{first} {rest}" if first in phrases else first

    return [read_label(first, rest) for first, rest in words]


def _find_ambiguous_words(continuations: dict[str, list[str]]) -> set[str]:
    """Return the first words that may not be labels. One that ever stands alone is a label."""
    user_counts = Counter(rest for rests in continuations.values() for rest in set(rests))

    def is_ambiguous(first: str, rests: list[str]) -> bool:
        if len(rests) == 1 or first.endswith((",", ";")):
            return True
        if any(_DATABASE_DESCRIPTION.search(f"{first} {rest}") for rest in rests):
            return True
        # As in "cell wall" and "cell membrane", where the first word would merge two classes.
        is_closed_set = 1 < len(set(rests)) <= len(rests) / 2
        return is_closed_set and any(user_counts[r] == 1 or r in continuations for r in rests)

    never_alone = {first for first, rests in continuations.items() if all(rests)}
    ambiguous = {first for first in never_alone if is_ambiguous(first, continuations[first])}
    # Among descriptions, a word that happens to repeat is no label either.
    ambiguous = never_alone if 3 * len(ambiguous) > len(continuations) else ambiguous
    return ambiguous | {first for first in continuations if re.match(r"\w+=", first)}


def _has_subclasses(rests: Sequence[str]) -> bool:
    """Return whether a label is also the start of others, as in "membrane associated"."""
    counts = Counter(filter(None, rests))
    return "" in rests and bool(counts) and min(counts.values()) >= _MIN_PHRASE_REPEATS


def _list_leading_classes(description: str, classes: set[str]) -> list[str]:
    """Return the classes that start "nucleus cytoplasm" or "nucleus, cytoplasm", if several."""
    words = (word for word in _LIST_MARKS.sub(" ", description).split() if word != "and")
    if len(set(listed := list(takewhile(classes.__contains__, words)))) > 1:
        return listed
    # A label that never stands alone still belongs to a list, unless that could be prose.
    items = re.split(r"\s*[,;]\s*", description)
    if any(" " in item for item in items):
        items = re.split("[,;]", description.split()[0])
    return items if len(items) > 1 and all(items) and classes.intersection(items) else []
