"""A file's format is told from its content; what cannot be read is named; sizes are bounded."""

import bz2
import gzip
import io
import lzma
import pickle
import struct
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file

from rawa_accel._utils import streams
from rawa_accel.io import ReadOptions, is_sequence_file, read_sequences, read_table
from rawa_accel.io._formats import sequences
from rawa_accel.io._formats.spreadsheet import check_extent
from rawa_accel.io._formats.text import infer_delimiter
from rawa_accel.proteins._features.pssm import read_pssm
from tests.io.helpers import expect_error

X = np.random.default_rng(0).normal(size=(36, 3)).round(4)
Y = ["CYT", "NUC", "MIT"] * 12
TABLE = pd.DataFrame(X, columns=["a", "b", "c"]).assign(site=Y)
CSV = TABLE.to_csv(index=False).encode()
FASTA = b">P1 a\nMKVLE\n>P2 b\nMEEPQ\n"
COMPRESSIONS = {"gzip": gzip.compress, "bzip2": bz2.compress, "xz": lzma.compress}
ARFF = (
    "% Proteins\n@RELATION sites\n@attribute a numeric\n@attribute b real\n@attribute c numeric\n"
    "@attribute site {CYT,NUC,MIT}\n\n@data\n" + TABLE.to_csv(index=False, header=False)
)


def save_file(content, name="data"):
    Path(name).write_bytes(content)
    return name


def assert_clean(table, labels=Y):
    np.testing.assert_array_equal(table.features, X)
    assert table.labels.tolist() == labels


def build_zip(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_tar():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("table.csv"))
    return buffer.getvalue()


@pytest.mark.parametrize("name", ["data", "data.txt", "data.gz"])
@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_compressed_text_is_read_under_any_name(compression, name):
    compress = COMPRESSIONS[compression]
    assert_clean(read_table(save_file(compress(CSV), name)))
    assert is_sequence_file(save_file(compress(FASTA), name))
    assert [record.sequence for record in read_sequences(name)] == ["MKVLE", "MEEPQ"]
    for read in (read_table, lambda path: list(read_sequences(path)), lambda p: read_pssm(Path(p))):
        with expect_error(f"{name}: It is not a whole {compression} file"):
            read(save_file(compress(FASTA)[:-9], name))


@pytest.mark.parametrize("name", ["data.csv.gz", "data.xls", "data.zip"])
def test_plain_text_is_read_under_a_misleading_name(name):
    assert_clean(read_table(save_file(CSV, name)))


@pytest.mark.parametrize("name", ["data", "data.csv", "data.h5"])
@pytest.mark.parametrize("suffix", ["parquet", "feather", "xlsx", "npy"])
def test_binary_format_is_read_under_any_name(suffix, name):
    path = Path(f"table.{suffix}")
    if suffix == "npy":
        np.save(path, TABLE.to_records(index=False, column_dtypes={"site": "U3"}))
    elif suffix == "xlsx":
        TABLE.to_excel(path, index=False)
    else:
        getattr(TABLE, f"to_{suffix}")(path)
    assert_clean(read_table(path.rename(name)))
    with expect_error(r"compressed\. Unpack it"):
        read_table(save_file(gzip.compress(Path(name).read_bytes()), name))


def test_hdf5_is_read_under_any_name():
    with h5py.File("data.csv", "w") as file:
        file.update({f"P{i:02}": row for i, row in enumerate(X)})
    np.testing.assert_array_equal(read_table("data.csv", labelled=False).features, X)


def test_detect_format_ignores_gene_name_in_first_cell():
    assert_clean(read_table(save_file(b"PAR1" + CSV[1:])))


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (build_zip({"table.csv": CSV}), "zip archive"),
        (build_zip({"X.npy": b""}), r"\.npz"),
        (build_zip({"model.json": b""}), "RaWa model"),
        (build_tar(), "tar archive"),
        (b"\x28\xb5\x2f\xfd" + bytes(9), "Zstandard"),
        (gzip.compress(gzip.compress(CSV)), "compressed twice"),
        (pickle.dumps([1]), "pickle"),
        (gzip.compress(b"X\n\0\0\0\3"), "R data"),
        (TABLE.to_json(orient="records").encode(), "JSON"),
        (b"<!DOCTYPE html>\n<p>Not found</p>", "HTML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_format_that_is_not_read_is_named(content, named):
    with expect_error(named):
        read_table(save_file(content, "data.csv"))
    with expect_error(named):
        list(read_sequences(save_file(content, "data.fasta")))


@pytest.mark.parametrize("zero_based", [False, True])
def test_libsvm(zero_based):
    rows = np.where(X > 0, X, 0)
    dump_svmlight_file(rows, np.arange(36) % 2 * 2 - 1, "data", zero_based=zero_based, comment="x")
    table = read_table("data")
    np.testing.assert_allclose(table.features, rows, rtol=1e-15)
    assert table.labels.tolist() == ["-1", "1"] * 18
    assert table.schema.feature_names == [f"feature_{i + 1 - zero_based}" for i in range(3)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,2 1:0.5\n", "LIBSVM file with one label"),
        ("1 1:0.5\n2 3:1 2:1\n", "LIBSVM"),
        ("1 1:0.5 2000000000:1\n", "2,000,000,001 columns"),
        (ARFF.replace("{CYT,NUC,MIT}", "string"), "ARFF.*Save it as CSV"),
        (ARFF + "{0 1, 3 NUC}\n", "ARFF"),
        ("@relation x\n", "ARFF"),
    ],
)
def test_libsvm_and_arff_that_cannot_be_read(content, message):
    with expect_error(message):
        read_table(save_file(content.encode()))


@pytest.mark.parametrize("form", [str.encode, lambda text: gzip.compress(text.encode("utf-8-sig"))])
def test_arff(form):
    table = read_table(save_file(form(ARFF.replace("\n", "\r\n"))))
    assert_clean(table)
    assert table.schema.feature_names == ["a", "b", "c"]


def test_missing_label_in_arff_is_no_class():
    assert_clean(
        read_table(save_file(f"{ARFF}1,2,3,?\n".encode()), ReadOptions(drop_unusable=True))
    )


def save_parts():
    Path("parts").mkdir()
    Path("parts/_SUCCESS").touch()
    table = TABLE.set_axis([f"P{i}" for i in range(36)])
    for number in range(13):
        table[3 * number : 3 * number + 3].to_parquet(f"parts/part.{number}.parquet")
    return "parts"


def test_parquet_parts_are_read_in_the_order_of_their_numbers():
    table = read_table(save_parts())
    assert_clean(table)
    assert table.ids == [f"P{i}" for i in range(36)]


def test_directories_that_are_not_one_table():
    TABLE.to_parquet("split", partition_cols=["site"])
    with expect_error("partitioned Parquet"):
        read_table("split")
    with expect_error("Parquet files alone"):
        read_table(".")
    TABLE[["b", "a", "c", "site"]].to_parquet(f"{save_parts()}/part.20.parquet")
    with expect_error(r"part\.20\.parquet: Its columns are not those"):
        read_table("parts")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b">a\n" + b"M" * 2**23, "line longer than the limit"),
        (b">a\n" + (b"M" * 63 + b"\n") * 2**17, "record at line .* longer than the limit"),
    ],
    ids=["line", "record"],
)
def test_huge_sequence_is_refused_before_it_is_held(monkeypatch, content, message):
    monkeypatch.setattr(streams, "MAX_LINE_BYTES", 2**18)
    monkeypatch.setattr(sequences, "_MAX_RECORD_CHARACTERS", 2**18)
    list(read_sequences(save_file(FASTA)))  # Imports the parser.
    path = save_file(gzip.compress(content, 1))
    tracemalloc.start()
    with expect_error(message):
        list(read_sequences(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(content) / 4


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"1," * 2**24, "line longer than the limit, 16 MiB"),
        (b"1," * 2**17, "Row 38 has 131,073 columns"),
        (b"1,2,3," + b"x" * 2**18, "Row 38 .* cell longer than the limit"),
    ],
    ids=["line", "columns", "cell"],
)
def test_huge_row_is_refused(line, message):
    with expect_error(message):
        read_table(save_file(gzip.compress(CSV + line + b"\n", 1)))


def test_stray_cell_in_a_workbook():
    TABLE.to_excel("data.xlsx", index=False, sheet_name="good")
    book = openpyxl.load_workbook("data.xlsx")
    book.copy_worksheet(book["good"]).title = "stray"
    book["stray"]["CP1048576"] = "x"
    book["good"]["CP1048576"].number_format = "0.0"  # A style alone takes no memory.
    book.save("data.xlsx")
    with expect_error("'stray' reaches row 1,048,576 and column 94"):
        read_table("data.xlsx")
    assert_clean(read_table("data.xlsx", ReadOptions(sheet="good")))


@pytest.mark.parametrize("is_filled", [True, False])
def test_stray_cell_in_the_other_kinds_of_workbook(is_filled):
    space = "urn:oasis:names:tc:opendocument:xmlns"
    value = 'o:value-type="float"' * is_filled
    ods = f"""<d xmlns:t="{space}:table:1.0" xmlns:o="{space}:office:1.0"><t:table t:name="s">
        <t:table-row t:number-rows-repeated="1048575"><t:table-cell/></t:table-row>
        <t:table-row><t:table-cell t:number-columns-repeated="93"/><t:table-cell {value}/>
        </t:table-row></t:table></d>"""
    xlsb = struct.pack("<BBIBBIId", 0, 4, 1048575, 5 if is_filled else 1, 16, 93, 0, 1.0)
    for members in {"content.xml": ods}, {"xl/workbook.bin": "", "xl/worksheets/s.bin": xlsb}:
        path = Path(save_file(build_zip(members)))
        if is_filled:
            with expect_error("'s' reaches row 1,048,576 and column 94"):
                check_extent(path, None)
        else:
            assert check_extent(path, None) is None


@pytest.mark.parametrize(
    ("line", "numeric", "delimiter"),
    [
        ("type 2 kinase,0.5,cell wall", True, ","),
        ("P1, isoform 2;0,5;a", True, ";"),
        ("P1;2;3\t0.5\ta,b", True, "\t"),
        ("gi|12|ref 0.5 a", True, " "),
        ("P1|0.5|a", True, "|"),
        ("1,0", True, ","),
        ('"P1;Q1";"a, b"', False, ";"),
        ("P1\tnucleus, inner;cytosol", False, "\t"),
        ("sp|P1|X nucleus", False, " "),
    ],
)
def test_what_is_inside_a_cell_is_not_the_delimiter(line, numeric, delimiter):
    assert infer_delimiter(["Proteins\n", *[f"{line}\n"] * 30], numeric) == delimiter
