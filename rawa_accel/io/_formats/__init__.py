"""Detecting a file's format from its first bytes or else its suffix, and opening it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from rawa_accel._utils.streams import InputFile, is_stream, open_input, strip_compression_suffix
from rawa_accel.io._formats.arrays import open_in_memory
from rawa_accel.io._formats.arrow import open_parquet_directory
from rawa_accel.io._options import ReadRequest, TableError, prefix_errors
from rawa_accel.io._records import SequenceRecord
from rawa_accel.io._table import Table

_ZIP = rb"PK\x03\x04"
_BOM = rb"(?:\xef\xbb\xbf)?"
_WORKBOOK = (
    rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1|PK\x03\x04"
    rb"(?s:.*)(?:xl/(?:workbook|worksheets/|_rels/|theme/)|opendocument\.spreadsheet)"
)
_LIBSVM = (  # A label, and then pairs of a feature's number and its value.
    _BOM + rb"(?:\s|#.*+|[-+\d.]++[ \t]*+[\r\n])*+"
    rb"[-+\d.,eE]++(?:[ \t]++(?:qid|\d++):[-+\d.eE]++)++[ \t]*+(?:[#\r\n]|(?:\d+:?)?\Z)"
)
# A header and a line of residues. A table's row has numbers and delimiters.
_FASTA_RECORD = re.compile(
    r"^[ \t]*>.*\n(?:[ \t]*(?:[;#!].*)?\n)*+[ \t]*[A-Za-z*.~-][A-Za-z*.~ \t-]*(?:[<>]|$)", re.M
)
_FASTA_SUFFIXES = {".fasta", ".fa", ".faa", ".fas", ".fna", ".ffn", ".fsa", ".pep"}
# Each format's signature, its suffixes, and its name in messages if it is binary.
_FORMATS = {
    "parquet": (rb"PAR1\x15", ".parquet .pq .parq", "Parquet"),  # PAR1 alone is also a gene.
    "feather": (rb"ARROW1\x00\x00", ".feather .arrow", "Feather"),
    "spreadsheet": (_WORKBOOK, ".xlsx .xlsm .xlsb .ods", "a workbook"),  # .xls is often text.
    "npy": (rb"\x93NUMPY", ".npy", "a NumPy array"),
    "hdf5": (rb"\x89HDF\r\n\x1a\n", ".h5 .hdf5 .hdf", "HDF5"),
    "arff": (_BOM + rb"(?:\s|%.*+)*+(?i:@relation)\s", ".arff", None),
    "uniprot": (_BOM + rb"\s*+ID   \S+ .* AA\.", "", None),
    "genbank": (_BOM + rb"\s*+LOCUS  +\S.* (?:bp|aa)\b", ".gb .gbk .gbff .genbank .gpff", None),
    "libsvm": (_LIBSVM, ".libsvm .svmlight", None),
}
# The module that has `open_<format>`. It is imported on demand, since its library may be slow to.
_MODULES = {"parquet": "arrow", "feather": "arrow", "text": "text", "spreadsheet": "spreadsheet"}
_MODULES |= dict.fromkeys(["npy", "hdf5", "arff", "libsvm"], "arrays")
_MODULES |= dict.fromkeys(["fasta", "genbank", "uniprot"], "sequences")
_UNPACK = "Unpack it first: only gzip, bzip2 and xz are read as they are."
_EXPORT = "Export the table as CSV or Parquet."
_UNSUPPORTED = {
    _ZIP + rb"(?s:.{26})model\.json": "It is a RaWa model, where data were expected.",
    _ZIP + rb"(?s:.{26})[\w. -]+\.npy": "It is a NumPy .npz archive. Save each array as .npy.",
    _ZIP: f"It is a zip archive. {_UNPACK}",
    rb"(?s:.{257})ustar(?:  )?\x00": f"It is a tar archive. {_UNPACK}",
    rb"\x28\xb5\x2f\xfd": f"It is compressed with Zstandard. {_UNPACK}",
    rb"7z\xbc\xaf\x27\x1c": f"It is a 7-Zip archive. {_UNPACK}",
    rb"Rar!\x1a\x07": f"It is a RAR archive. {_UNPACK}",
    rb"\x1f\x8b": "It is compressed twice. Unpack it first.",
    rb"\x80[\x02-\x05]": f"It is a Python pickle, which could run code. {_EXPORT}",
    rb"RD[XA][23]\n|X\n\x00\x00\x00[\x02\x03]": f"It is an R data file. {_EXPORT}",
    rb"MATLAB \d\.\d MAT-file": f"It is a MATLAB file. {_EXPORT}",
    rb"SQLite format 3\x00": f"It is an SQLite database. {_EXPORT}",
    rb"\xff\xff\xff\xff": f"It is an Arrow stream. {_EXPORT}",
    rb"FEA1": "It is Feather of version 1. Save it as version 2.",
    rb"%PDF-\d": f"It is a PDF document. {_EXPORT}",
    rb'\s*(?:\[\s*)?\{\s*"[^"\n]*"\s*:': f"It is JSON. {_EXPORT}",
    rb"(?i)\s*<(?:!doctype html|html|\?xml)": f"It is HTML or XML. {_EXPORT}",
    rb">Cluster 0\s+0\t": "It is CD-HIT's list of clusters. Its clstr2txt.pl makes a table of it.",
    rb"%%MatrixMarket": f"It is a Matrix Market file. {_EXPORT}",
    rb"##gff-version": "It is GFF. Give the proteins as FASTA, or the genome as GenBank.",
    rb"ID   \S+;.* BP\.": "It is EMBL. Give the proteins as FASTA, or the genome as GenBank.",
}

FilePath = str | os.PathLike[str]


@contextmanager
def open_data(data: Any, request: ReadRequest) -> Iterator[Table | Iterator[SequenceRecord]]:
    """Open a path, or data in memory. Errors in the block get the input's name."""
    is_path = isinstance(data, str | os.PathLike)
    with prefix_errors(data if is_path else "X"):
        if not is_path:
            yield open_in_memory(data)
        elif (path := Path(data)).is_dir() and not is_stream(path):
            yield open_parquet_directory(path)
        else:
            with open_input(path, request.options.encoding) as file:
                name = detect_format(file)
                open_format = _import_opener(name)
                # Only these formats have a header to find.
                is_untyped = name in ("text", "spreadsheet")
                yield open_format(file, request) if is_untyped else open_format(file)


def detect_format(file: InputFile) -> str:
    """Return the name of the file's format. Raise a `TableError` if it is not one that is read."""
    prefix, suffix = file.prefix, strip_compression_suffix(file.path).suffix.lower()
    name = next((name for name, (start, *_) in _FORMATS.items() if re.match(start, prefix)), None)
    if name is None:
        name = next((name for name, each in _FORMATS.items() if suffix in each[1].split()), None)
    if name is None:
        if refusal := next((text for s, text in _UNSUPPORTED.items() if re.match(s, prefix)), None):
            raise TableError(refusal)
        text = re.sub(r"\r\n?", "\n", prefix.decode(file.encoding, "replace"))
        is_fasta = suffix in _FASTA_SUFFIXES or ("\0" not in text and _FASTA_RECORD.search(text))
        return "fasta" if is_fasta else "text"
    if (title := _FORMATS[name][2]) and file.compression:
        raise TableError(f"It is {title}, compressed. Unpack it first.")
    if title and is_stream(file.path):
        raise TableError(f"It is {title}, which is read only from a file. Give its name.")
    return name


def is_sequence_file(path: FilePath, encoding: str = "utf-8-sig") -> bool:
    """Return whether `path` is FASTA or GenBank. A pipe is not read, and gives False."""
    if is_stream(path := Path(path)) or path.is_dir():
        return False
    with prefix_errors(path), open_input(path, encoding) as file:
        return detect_format(file) in ("fasta", "genbank")


def read_sequences(path: FilePath, encoding: str = "utf-8-sig") -> Iterator[SequenceRecord]:
    """Yield every record of a FASTA or GenBank file, usable or not, in order."""
    with prefix_errors(path), open_input(Path(path), encoding) as file:
        yield from _import_opener("genbank" if detect_format(file) == "genbank" else "fasta")(file)


def check_sequence_file(path: FilePath, encoding: str = "utf-8-sig") -> int:
    """Parse a whole FASTA or GenBank file, and return its number of usable records.

    Raise a `TableError` if it has none, or cannot be read. This consumes a pipe.
    """
    errors = [record.error for record in read_sequences(path, encoding)]
    if all(errors):
        raise TableError(f"{path}: It has no usable record. In the first, {errors[0]}.")
    return errors.count("")


def _import_opener(name: str) -> Any:
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), f"open_{name}")
