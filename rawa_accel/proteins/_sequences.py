"""Normalizing and validating protein sequences."""

import re
import string
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"
MAX_RESIDUES = 100_000
"""Over twice the length of the longest known protein."""
SHUFFLED_NOTE = "looks like a shuffled or random sequence"
FRAGMENT_NOTE = "looks like a fragment"
ANOMALY_NOTES = SHUFFLED_NOTE, FRAGMENT_NOTE

# `str.upper` would make residues of other letters: "ß" becomes "SS".
_NORMALIZATION_TABLE = str.maketrans(
    string.ascii_lowercase, string.ascii_uppercase, string.whitespace + "\xa0-.~"
)
_INVALID_CHARACTER = re.compile("[^A-Z]")
_STANDARD_RESIDUE = re.compile(f"[{AMINO_ACIDS}]")
_NUCLEOTIDE_CODES = re.compile("[ACGTUNRYKMSWBDHVX]+")
_MIN_NUCLEOTIDE_LENGTH = 30  # A shorter sequence among proteins is taken for a peptide.
_UNIPROT_ID = re.compile(r"(?:sp|tr)\|([^|]+)\|([^|]*)")


class Protein(NamedTuple):
    """A sequence with the id by which its PSSM file is found."""

    id: str | None
    sequence: str


def normalize_sequence(sequence: str) -> str:
    """Convert to upper case, and drop spaces, gaps and a final stop. An inner stop becomes X."""
    return sequence.translate(_NORMALIZATION_TABLE).rstrip("*").replace("*", "X")


def find_sequence_error(residues: str) -> str:
    """Return why a normalized sequence can have no features, or "" if it can."""
    if not residues:
        return "the sequence is empty"
    if len(residues) > MAX_RESIDUES:
        return f"the sequence has {len(residues):,} residues, and the limit is {MAX_RESIDUES:,}"
    if match := _INVALID_CHARACTER.search(residues):
        return f"the sequence has {match[0]!r}, which is not a residue"
    # Runs of a few residues, such as poly-alanine, are real in proteins.
    if (
        len(residues) >= _MIN_NUCLEOTIDE_LENGTH
        and is_nucleotide(residues)
        and len(set(residues)) > 3
    ):
        return "the sequence looks like DNA or RNA"
    return "" if _STANDARD_RESIDUE.search(residues) else "the sequence has no standard amino acid"


def is_nucleotide(residues: str) -> bool:
    """Return whether all letters are nucleotide codes, and 90% are ACGTUN."""
    if not _NUCLEOTIDE_CODES.fullmatch(residues):
        return False
    return sum(map(residues.count, "ACGTUN")) >= 0.9 * len(residues)


def list_id_aliases(id_: str) -> list[str]:
    """Return the id and, for a UniProt id, its parts, as in sp|P69905|HBA_HUMAN."""
    parts = _UNIPROT_ID.fullmatch(id_)
    return [id_, *filter(None, parts.groups())] if parts else [id_]


def convert_to_proteins(X: Any) -> list[Protein]:
    """Convert a transformer's input to normalized proteins, and raise for an invalid one."""
    if isinstance(X, str | bytes | Mapping) or not isinstance(X, Iterable) or _is_sequence(X):
        raise TypeError(f"Give a list of sequences or records, not a {type(X).__name__}.")
    table: Any = X
    if getattr(table, "ndim", 1) == 2:
        if table.shape[1] != 1:
            raise ValueError(f"Give one column of sequences, not {table.shape[1]} columns.")
        table = table.iloc[:, 0] if hasattr(table, "iloc") else table[:, 0]
    items = table.items() if hasattr(table, "iloc") else enumerate(table)
    proteins = [_convert_item(key, item, row) for row, (key, item) in enumerate(items)]
    if not proteins:
        raise ValueError("There are no sequences.")
    return proteins


def _is_sequence(item: Any) -> bool:
    return _has_id(item) or hasattr(item, "reverse_complement")  # Seq or SeqRecord.


def _has_id(item: Any) -> bool:
    """Return whether `item` is a `Protein` or a `SequenceRecord`."""
    return isinstance(item, tuple) and hasattr(item, "id") and hasattr(item, "sequence")


def _convert_item(key: Any, item: Any, row: int) -> Protein:
    id_ = key if isinstance(key, str) else None
    if _has_id(item):
        id_, item = item.id, item.sequence
    elif hasattr(item, "seq"):
        id_, item = item.id, item.seq
    name = f"Row {row}" + (f" ({id_})" if id_ else "")
    if isinstance(item, bytes):
        item = item.decode("latin-1")
    if not isinstance(item, str) and not _is_sequence(item):
        raise ValueError(f"{name} is a {type(item).__name__}, not a protein sequence.")
    residues = normalize_sequence(str(item))
    if reason := find_sequence_error(residues):
        raise ValueError(f"{name}: {reason}.")
    return Protein(id_, residues)
