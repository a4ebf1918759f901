"""FASTA and GenBank files as users have them."""

import gzip
import tracemalloc

import pytest

from rawa_accel.io import SequenceRecord, check_sequence_file, is_sequence_file, read_sequences
from tests.io.helpers import expect_error
from tests.proteins.samples import make_protein

CLEAN = ">007 noyau é\nMKVLEXBZU\n>sp|P1|A_HUMAN a->b\nWQEL\n"
RECORDS = [
    SequenceRecord(1, "007", "noyau é", "MKVLEXBZU", ""),
    SequenceRecord(2, "sp|P1|A_HUMAN", "a->b", "WQEL", ""),
]
FORMS = {
    "clean": CLEAN,
    "wrapped": CLEAN.replace("MKV", "MK\nV\n"),
    "lower case": CLEAN.replace("MKVLE", "mkvle"),
    "stops": CLEAN.replace("U\n", "U*\n").replace("WQEL", "WQEL\n*"),
    "gaps": CLEAN.replace("MKV", "--M.K~V-"),
    "spaces": CLEAN.replace("MKV", " MK \xa0V").replace("\n", " \t\n").replace(">0", " > 0"),
    "comments": "My proteins\n;a >b\n" + CLEAN.replace("MKV", ";note\nMKV\n# more\n"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n"),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mac": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "joined with no newline": CLEAN.replace("\n>", ">"),
    "joined with a mark": CLEAN.replace("\n>", "\n\ufeff>"),
}


@pytest.fixture
def save_file(tmp_path):
    def save(content, name="proteins.fasta"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_records(save_file, form):
    text = FORMS[form].encode()
    for path in (save_file(text, "a.txt"), save_file(gzip.compress(text), "a.gz")):
        assert is_sequence_file(path)
        assert list(read_sequences(path)) == RECORDS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(save_file, encoding):
    path = save_file(CLEAN.encode(encoding), "a.txt")
    with expect_error(r"not UTF-8 text.*--encoding"):
        list(read_sequences(path))
    assert is_sequence_file(path, encoding)
    assert list(read_sequences(path, encoding)) == RECORDS


@pytest.mark.parametrize(
    "content",
    ["id,a,y\n>P1,1,x\n>P2,2,y\n", ">id a y\nP1 0.5 x\n", ";;\n" * 30_000, b"PAR1\0>a\nMK\n"],
)
def test_table_is_not_fasta(save_file, content):
    assert not is_sequence_file(save_file(content, "a.txt"))


def test_unusable_records_keep_their_order(save_file):
    text = f">a\n>b\n{'acgt' * 9}\n>\nMKE\n>c\nMK1\n>c\nXX\n>d\n{'A' * 40}\n>e\nGATTACA\n"
    assert [(record.id, record.error) for record in read_sequences(save_file(text))] == [
        ("a", "the sequence is empty"),
        ("b", "the sequence looks like DNA or RNA"),
        ("", ""),
        ("c", "the sequence has '1', which is not a residue"),
        ("c", "the sequence has no standard amino acid"),
        ("d", ""),
        ("e", ""),
    ]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (">a\nACGTA\n>b\n\n>c\nAC1\n>d\nacgun\n", "a.fa", "holds nucleotide sequences"),
        (">chromosome\n" + "ACGTN" * 30_000, "a.fa", "holds nucleotide sequences"),
        ("", "a.fa", "no FASTA records"),
        ("id,x\n1,2\n", "a.fa", "no FASTA records"),
        (f"{make_protein(40)}\n{CLEAN}", "a.fa", "Line 1 is a sequence with no '>id' line"),
        (gzip.compress(CLEAN.encode())[:-9], "a.fa.gz", "not a whole gzip file"),
    ],
    ids=["dna", "genome", "empty", "table", "no title", "truncated"],
)
def test_refusal_names_the_file_and_the_cause(save_file, content, name, message):
    with expect_error(f"{name}: .*{message}"):
        list(read_sequences(save_file(content, name)))


def test_records_are_streamed(save_file):
    path = save_file(f">a\n{make_protein(1000)}\n" * 4000)
    next(read_sequences(path))  # Imports the parser.
    tracemalloc.start()
    count, peak = sum(1 for _ in read_sequences(path)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 4000
    assert peak < path.stat().st_size / 10


@pytest.mark.parametrize("residues", ["MKVLE<pad><pad>", "MKV>LE\nWQ"])
def test_bracket_inside_a_sequence_starts_no_record(save_file, residues):
    records = list(read_sequences(save_file(f">a\n{residues}\n>b\nMKE\n")))
    assert [(record.id, bool(record.error)) for record in records] == [("a", True), ("b", False)]


GENBANK = """\
LOCUS       contig_1                  27 bp    DNA     linear   BCT 01-JAN-2020
FEATURES             Location/Qualifiers
     CDS             1..12
                     /locus_tag="T_1"
                     /product="first protein"
                     /transl_table=11
     CDS             complement(13..24)
                     /protein_id="WP_2.1"
                     /translation="MWE"
     CDS             1..9
                     /locus_tag="T_3"
                     /pseudo
ORIGIN
        1 gtgaaagaat aattattccc acataaa
//
"""


@pytest.mark.parametrize(
    "name", ["contig_1                  27", "NODE_1_length_27_cov_12.34567827"]
)
def test_genbank_gives_its_coding_sequences(save_file, name):
    text = GENBANK.replace("contig_1                  27", name)
    path = save_file(gzip.compress((text + "\n" + text).encode()), "genome")
    records = [record[1:5] for record in read_sequences(path)]
    assert records == [("T_1", "first protein", "MKE", ""), ("WP_2.1", "", "MWE", "")] * 2
    assert (is_sequence_file(path), check_sequence_file(path)) == (True, 4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GENBANK[:-20], "truncated"),
        (GENBANK.replace("CDS ", "tRNA"), "no coding sequences"),
        (">a\nMK1\n", "no usable record"),
    ],
)
def test_check_sequence_file_names_the_file_and_the_cause(save_file, content, message):
    with expect_error(f"a.txt: .*{message}"):
        check_sequence_file(save_file(content + ">b\nXX\n" * content.startswith(">"), "a.txt"))
