"""FASTA, GenBank and UniProt's flat text, streamed record by record through Biopython."""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import StringIO
from itertools import batched, chain, starmap
from typing import Any

import polars as pl
from Bio import BiopythonWarning, SeqIO, SwissProt
from Bio.Data.CodonTable import TranslationError
from Bio.SeqIO.FastaIO import SimpleFastaParser

from rawa_accel._utils.streams import MAX_LINE_BYTES, InputFile
from rawa_accel.io._cells import split_first_word
from rawa_accel.io._formats.arrays import build_typed_table
from rawa_accel.io._options import TableError
from rawa_accel.io._records import SequenceRecord
from rawa_accel.io._table import SAMPLE_ROWS, Table
from rawa_accel.proteins._locations import HEADING
from rawa_accel.proteins._sequences import find_sequence_error, is_nucleotide, normalize_sequence

_COMMENT_PREFIXES = (";", "#", "!")
_MAX_RECORD_CHARACTERS = 10**7
_BARE_SEQUENCE = re.compile(r"[A-Za-z*-]{25,}\s*")
# After a file with no final newline, `cat` puts the next header on the last line of residues.
# A ">" that closes a token such as <pad>, or that has only residues after it, starts no header.
_JOINED_HEADER = re.compile(r"([^<>]+)(>(?![A-Z*>-]*\s*$).*)", re.DOTALL)
_SAMPLE_RECORDS, _SAMPLE_CHARACTERS = 1000, 10**7
_MAX_GENBANK_ENTRY_BYTES = 2**30
# Biopython checks some lines with `assert`, and others only by indexing them.
_PARSE_ERRORS = (AssertionError, LookupError, ValueError)
_UNIPROT_COLUMNS = [
    *("Entry", "Organism", "Taxonomic lineage", "Alternative products (isoforms)"),
    *("Subcellular location [CC]", "Sequence", "note"),
]
# Prokka runs a long contig name into the length, which Biopython refuses.
_FUSED_LOCUS = re.compile(r"\ALOCUS +(\S+?)(\d{1,9}) bp .*")


def open_fasta(file: InputFile) -> Iterator[SequenceRecord]:
    """Yield every record, usable or not, in order. A file of nucleotides is refused."""
    entries = enumerate(SimpleFastaParser(_clean_lines(file.read_lines())), 1)
    records = (_build_record(i, *split_first_word(header), text) for i, (header, text) in entries)
    yield from _check_first_records(records)
    yield from records


def open_genbank(file: InputFile) -> Iterator[SequenceRecord]:
    """Yield the protein of each CDS that is not a pseudogene, named by its locus tag."""
    entries = starmap(_parse_genbank, enumerate(_split_entries(file, _MAX_GENBANK_ENTRY_BYTES), 1))
    number = 0
    for number, protein in enumerate(chain.from_iterable(entries), 1):
        yield _build_record(number, *protein)
    if not number:
        raise TableError("It has no coding sequences (CDS features). Annotate the genome first.")


def open_uniprot(file: InputFile) -> Table:
    """Open UniProt's flat text as the table that a TSV download would be."""
    rows = starmap(_parse_uniprot, enumerate(_split_entries(file, MAX_LINE_BYTES), 1))
    schema = dict.fromkeys(map(str, range(len(_UNIPROT_COLUMNS))), pl.String)
    frames = (pl.DataFrame(each, schema, orient="row") for each in batched(rows, SAMPLE_ROWS))
    table = build_typed_table(frames, _UNIPROT_COLUMNS)
    table.assign_role("note", table.columns[-1:])
    return table


def _build_record(number: int, id_: str, description: str, text: str) -> SequenceRecord:
    sequence = normalize_sequence(text)
    return SequenceRecord(number, id_, description, sequence, find_sequence_error(sequence))


def _clean_lines(lines: Iterable[str]) -> Iterator[str]:
    """Yield the lines without comments, and with each header at the start of its own line."""
    has_started, record_size = False, 0
    for number, raw in enumerate(lines, 1):
        if (record_size := record_size + len(raw)) > _MAX_RECORD_CHARACTERS:
            raise TableError(
                f"The record at line {number:,} is longer than the limit, "
                f"{_MAX_RECORD_CHARACTERS:,} characters. If it is DNA, translate it into proteins."
            )
        if has_started and raw[0].isalpha() and ">" not in raw:  # The fast path, for most lines.
            yield raw
            continue
        line = raw.lstrip("\ufeff \t\xa0")  # Concatenated files keep their byte-order marks.
        if not line or line.startswith(_COMMENT_PREFIXES):
            continue
        has_started = has_started or line[0] == ">"
        if not has_started and _BARE_SEQUENCE.fullmatch(line):
            raise TableError(f"Line {number} is a sequence with no '>id' line above it.")
        if has_started and (joined := _JOINED_HEADER.fullmatch(line)):
            yield joined[1]
            line = joined[2]
        record_size = len(line) if line[0] == ">" else record_size
        yield line


def _check_first_records(records: Iterator[SequenceRecord]) -> list[SequenceRecord]:
    """Take records until one shows that the file holds proteins, and return them."""
    taken: list[SequenceRecord] = []
    has_nucleotides, size = False, 0
    for record in records:
        taken.append(record)
        size += len(record.sequence) + len(record.description)
        if is_nucleotide(record.sequence):
            has_nucleotides = True
        elif not record.error:
            return taken
        if len(taken) >= _SAMPLE_RECORDS or size >= _SAMPLE_CHARACTERS:
            break
    if not taken:
        raise TableError("It has no FASTA records, which start with a line such as '>id'.")
    if has_nucleotides:
        raise TableError("It holds nucleotide sequences. Translate them into proteins first.")
    return taken


def _split_entries(file: InputFile, max_bytes: int) -> Iterator[str]:
    """Yield each entry without blank lines, which Biopython refuses even at the end of a file."""
    entry = StringIO()
    for line in filter(str.strip, file.read_lines()):
        entry.write(line.removeprefix("\ufeff"))
        if entry.tell() > max_bytes:
            raise TableError(f"It has an entry longer than the limit, {max_bytes >> 20} MiB.")
        if line.startswith("//"):
            yield entry.getvalue()
            entry = StringIO()
    if entry.tell():
        yield entry.getvalue()


def _parse_uniprot(number: int, text: str) -> list[str]:
    try:
        record = SwissProt.read(StringIO(text))
        if not record.accessions:
            raise ValueError("it has no AC line")
    except _PARSE_ERRORS as error:
        accession = re.search(r"^AC +(\w+)", text, re.MULTILINE)
        cause = f"entry {number:,} is not valid UniProt text: {error or 'a line is malformed'}"
        return [accession[1] if accession else "", "", "", "", "", "", cause]
    return [
        record.accessions[0],
        record.organism.removesuffix("."),
        "; ".join(record.organism_classification),
        " ".join(each for each in record.comments if each.startswith("ALTERNATIVE PRODUCTS")),
        " ".join(each for each in record.comments if each.startswith(HEADING)),
        record.sequence,
        "",
    ]


def _parse_genbank(number: int, text: str) -> list[tuple[str, str, str]]:
    if not text.rstrip().endswith("//"):
        raise TableError(f"Entry {number:,} does not end in '//', so the file is truncated.")
    try:
        with warnings.catch_warnings(action="ignore", category=BiopythonWarning):
            text = _FUSED_LOCUS.sub(r"LOCUS       \1", text)
            return list(_list_proteins(SeqIO.read(StringIO(text), "genbank")))
    except _PARSE_ERRORS as error:
        raise TableError(f"Entry {number:,} is not valid GenBank text ({error}).") from error


def _list_proteins(entry: Any) -> Iterator[tuple[str, str, str]]:
    """Yield the id, the description and the sequence of each protein of a GenBank entry."""
    if entry.annotations.get("molecule_type") == "protein":  # GenPept.
        yield entry.id, entry.description, str(entry.seq)
        return
    for number, feature in enumerate((f for f in entry.features if f.type == "CDS"), 1):
        fields = {name: values[0] for name, values in feature.qualifiers.items()}
        if "pseudo" not in fields and "pseudogene" not in fields:
            id_ = fields.get("locus_tag") or fields.get("protein_id") or f"{entry.id}_{number}"
            sequence = fields.get("translation") or _translate_feature(feature, entry)
            yield id_, fields.get("product", ""), sequence


def _translate_feature(feature: Any, entry: Any) -> str:
    """Translate a complete CDS with methionine at its start, and a partial one codon by codon."""
    for is_complete in True, False:
        with suppress(TranslationError, AttributeError, ValueError):  # No location or sequence.
            return str(feature.translate(entry.seq, cds=is_complete))
    return ""
