"""Training sets as users have them: several labels, sequences in tables, test sets, groups."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

from tests.io.helpers import expect_error, list_label_cells, read_data
from tests.proteins.samples import format_fasta, make_protein

IDS = [f"P{row}" for row in range(12)]
SEQUENCES = [make_protein(40, seed=row) for row in range(12)]
SETS = [["a"], ["b"], ["c"], ["a", "b"], ["a"], ["b", "c"]] * 2
CELLS = [";".join(each) for each in SETS]
MATRIX = [[int(name in each) for name in "abc"] for each in SETS]
CLASSES = ["a", "b"] * 6
X = np.random.default_rng(0).normal(size=12).round(3).tolist()
ENTRY = """\
ID   MADE_UP                 Reviewed;          12 AA.
AC   X00001; X00002;
OS   Exemplum fictum.
OC   Eukaryota; Metazoa;
OC   Chordata.
CC   -!- FUNCTION: Acts in the nucleus.
CC   -!- SUBCELLULAR LOCATION: Golgi apparatus, trans-
CC       Golgi network {ECO:0000269|PubMed:1}. Endoplasmic
CC       reticulum {ECO:0000269|PubMed:1}. Note=Moves.
CC   -!- SUBCELLULAR LOCATION: [Isoform 1]: Secreted {ECO:0000269|PubMed:1}.
SQ   SEQUENCE   12 AA;  1400 MW;  0000000000000000 CRC64;
     MKLVWEDHRP QF
//
"""


@pytest.fixture(params=["numbers", "sequences", "labels table"])
def read_with(request):
    """Reads these columns of labels in each kind of table that can hold them."""

    def read_columns(columns, rows=range(12), **options):
        given = {"x": X} if request.param == "numbers" else {"sequence": SEQUENCES}
        table = pd.DataFrame({"id": IDS, **given}).iloc[list(rows)].assign(**columns)
        table.to_csv("t.csv", index=False)
        if request.param != "labels table":
            return read_data("t.csv", **options)
        Path("p.fa").write_text(
            format_fasta((i, "", s) for i, s in zip(IDS, SEQUENCES, strict=True))
        )
        return read_data("p.fa", labels="t.csv", **options)

    return read_columns


@pytest.mark.parametrize(
    "spell",
    [";".join, " ; ".join, ",".join, ", ".join, "|".join, str, lambda s: f"[{','.join(s[::-1])}]"],
)
def test_list_in_a_cell_is_several_labels(read_with, spell):
    data = read_with({"site": list(map(spell, SETS))})
    assert (data.label_names, data.labels.tolist()) == (["a", "b", "c"], MATRIX)


@pytest.mark.parametrize("mark", ["/", "+", "-", " and "])
def test_ambiguous_list_needs_an_option(read_with, mark):
    column = {"site": list(map(mark.join, SETS))}
    with expect_error(r"may be a list\. Give --label-separator"):
        read_with(column)
    assert list_label_cells(read_with(column, label_separator=mark)) == CELLS
    assert list_label_cells(read_with(column, label_separator="none")) == column["site"]


@pytest.mark.parametrize(
    "names",
    [
        ["Carcinoma, NOS", "Healthy"],
        ["[0,10]", "(10,20]"],
        ["0,5", "1", "1,5"],
        ["A/A", "A/B"],
        ["t(9;22)", "t(8;21)", "normal"],
        ["[0,5]", "[6,10]"],
        ["inv(3)(q21;q26)", "x"],
    ],
)
def test_name_with_a_mark_in_it_is_one_class(read_with, names):
    labels = (names * 6)[:12]
    assert list_label_cells(read_with({"label": labels})) == labels


def test_padding_makes_no_further_label(read_with):
    assert list_label_cells(read_with({"site": [CELLS[0] + "\0", *CELLS[1:]]})) == CELLS


def test_empty_column_beside_0_and_1_is_not_taken_for_zeros(read_with):
    with expect_error(r"empty cell|no label|has a label"):
        read_with({"a": [1, 0] * 6, "b": ""}, label="a,b")


def test_record_that_is_listed_twice_has_both_labels(read_with):
    rows = [row for row, each in enumerate(SETS) for _ in each]
    data = read_with({"site": [name for each in SETS for name in each]}, rows)
    assert (data.ids, list_label_cells(data)) == (IDS, CELLS)


@pytest.mark.parametrize("spell", [int, bool, float, ["", "x"].__getitem__])
def test_columns_of_0_and_1(read_with, spell):
    columns = {name: [spell(row[i]) for row in MATRIX] for i, name in enumerate("abc")}
    assert list_label_cells(read_with(columns, label="a,b,c")) == CELLS


@pytest.mark.parametrize("gap", ["", "NA"])
def test_main_and_a_further_column_of_labels(read_with, gap):
    columns = {"main": [each[0] for each in SETS], "also": [[*each, gap][1] for each in SETS]}
    assert list_label_cells(read_with(columns, label="main,also")) == CELLS


def test_one_label_in_every_row_of_0_and_1_is_a_class(read_with):
    assert read_with({"a": [1, 0] * 6, "b": [0, 1] * 6}, label="a,b").labels.tolist() == CLASSES


def test_columns_of_0_and_1_keep_their_order_and_rows_with_no_label(read_with):
    data = read_with({"a": [1, 0, 1] * 4, "b": [0, 0, 1] * 4}, label="b,a")
    assert (data.label_names, list_label_cells(data)) == (["b", "a"], ["a", "", "b;a"] * 4)


@pytest.mark.parametrize(("cell", "message"), [(2, "'b' holds '2'"), ("", "drop.unusable")])
def test_bad_cell_among_0_and_1_is_refused(read_with, cell, message):
    with expect_error(message):
        read_with({"a": [1, 0] * 6, "b": [*[0] * 11, cell]}, label="a,b")


def test_last_of_several_labels_is_not_predicted_from_the_others():
    pd.DataFrame(MATRIX, columns=list("abc")).assign(x=X)[[*"xabc"]].to_csv("t.csv", index=False)
    with expect_error("If each is a label, give --label 2-4"):
        read_data("t.csv")


def test_single_label_leaves_out_the_others(read_with):
    data = read_with({"site": CELLS}, single_label=True)
    assert data.labels.tolist() == [cell for cell in CELLS if len(cell) == 1]
    assert "Left out 4 row(s) that do not have exactly one label." in data.warnings


def test_unlabelled_words_are_taken_out_of_lists(read_with):
    data = read_with({"site": CELLS}, unlabelled="c")
    assert list_label_cells(data) == ["a", "b", "a;b", "a", "b"] * 2


def test_rare_spelling_is_taken_for_the_usual_one():
    data = read_data(
        np.random.default_rng(0).normal(size=(61, 2)), ["Wall"] * 50 + ["wall", *"x" * 10]
    )
    assert set(data.labels) == {"Wall", "x"}
    assert data.warnings == ["Took 1 label(s) 'wall' for 'Wall'."]


def test_test_set_is_not_trained_on(read_with):
    columns = {"site": CLASSES, "split": ["train"] * 6 + ["valid"] * 2 + ["test"] * 4}
    data = read_with(columns)
    assert data.ids == IDS[:8]
    assert "Left out 4 row(s) that are marked as a test set" in data.warnings[0]
    assert read_with(columns, subset="test").ids == IDS[8:]
    assert read_with(columns, subset="all").ids == IDS
    assert read_with(columns, for_testing=True).ids == IDS[8:]
    assert read_with(columns | {"split": "valid"}, for_testing=True).ids == IDS
    with expect_error("No row is marked as a test set"):
        read_with({"site": CLASSES}, subset="test")
    with expect_error("All 12 rows are marked as a test set"):
        read_with(columns | {"split": "test"})


@pytest.mark.parametrize("data", [np.c_[X], SEQUENCES, pd.DataFrame({"seq": SEQUENCES})])
def test_several_labels_in_memory(data):
    for y in SETS, CELLS, pd.Series(SETS):
        assert list_label_cells(read_data(data, y)) == CELLS
    frame = pd.DataFrame(MATRIX, columns=["z", "b;", "c"]).assign(never=0)
    found = read_data(data, frame)
    assert (found.label_names, found.labels.tolist()) == (list(frame), frame.to_numpy().tolist())
    for matrix in np.array(MATRIX), csr_array(MATRIX):
        assert read_data(data, matrix).labels.tolist() == MATRIX


def test_column_of_lists_in_parquet():
    pd.DataFrame({"locations": SETS, "x": X}).to_parquet("t.parquet")
    assert list_label_cells(read_data("t.parquet")) == CELLS


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("delimiter", ",\t;")
def test_other_columns_of_a_table_of_sequences_are_not_features(header, delimiter):
    columns = {"acc": IDS, "about": [f"kinase {row} of 12" for row in range(12)], "s": SEQUENCES}
    table = pd.DataFrame({**columns, "where": CLASSES, "mass": X})
    table.to_csv("t.txt", sep=delimiter, header=header, index=False)
    data = read_data("t.txt")
    assert (data.ids, list_label_cells(data)) == (IDS, CLASSES)
    assert [record.sequence for record in data.records] == SEQUENCES
    assert read_data("t.txt", columns="5", label="4").features.tolist() == [[x] for x in X]


def test_accession_is_the_id_wherever_it_is():
    genes = [f"GENE{row}" for row in range(12)]
    columns = {"Gene Names": genes, "Sequence": SEQUENCES, "Entry": IDS, "site": CLASSES}
    pd.DataFrame(columns).to_csv("t.csv", index=False)
    assert read_data("t.csv").ids == IDS


def test_deeploc_s_columns_are_found_without_options():
    names = ["Nucleus", "Cell membrane", "Lysosome/Vacuole"]
    first = {"ACC": IDS, "Kingdom": "Fungi", "Partition": [0, 1] * 6, "Membrane": [0, 0, 1] * 4}
    table = pd.DataFrame(first).join(pd.DataFrame(MATRIX, columns=names))
    table.assign(Sequence=SEQUENCES).to_csv("t.csv", index=False)
    data = read_data("t.csv")
    assert (data.label_names, data.labels.tolist(), data.groups) == (names, MATRIX, None)
    assert read_data("t.csv", groups="Partition").groups.tolist() == ["0", "1"] * 6


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"heavy": SEQUENCES, "light": SEQUENCES[::-1]}, "Name one with --sequence"),
        ({"peptide": [each[:9] for each in SEQUENCES], "x": X}, "to --sequence or to --id"),
        ({"sequence": ["ACGT" * (9 + row) for row in range(12)]}, "holds nucleotide sequences"),
        ({"sequence": ["NA", *SEQUENCES[1:]]}, r"the sequence is empty \(1\)"),
        ({"sequence": SEQUENCES, "p": [0, 1] * 6, "q": [0, 1] * 6}, "give --label 2-3"),
    ],
)
def test_ambiguous_table_of_sequences_is_refused(columns, message):
    pd.DataFrame({**columns, "kind": CLASSES}).to_csv("t.csv", index=False)
    with expect_error(message):
        read_data("t.csv")


COMMENTS = [
    "SUBCELLULAR LOCATION: Nucleus, nucleolus {ECO:0000269|PubMed:1}. Cytoplasm {ECO:0000250}.",
    "SUBCELLULAR LOCATION: Secreted {ECO:0000269}. Note=Not in the nucleus, 2 of 3 times.",
    "",
    "SUBCELLULAR LOCATION: Membrane; Single-pass membrane protein.",
] * 3


def test_uniprot_s_comments_become_compartments(read_with):
    column = {"Subcellular location [CC]": COMMENTS}
    data = read_with(column)
    assert list_label_cells(data) == ["Nucleus", "Extracellular"] * 3
    assert "3 left out: UniProt gives no location." in data.notes
    assert data.warnings == []
    assert list_label_cells(read_with(column, evidence="any"))[0] == "Cytoplasm;Nucleus"
    with expect_error("0 of 12 proteins are in the main compartments of a prok"):
        read_with({"Subcellular location [CC]": COMMENTS[:1] * 12}, kingdom="prokaryote")


def test_uniprot_table_is_not_trained_on_its_lengths():
    table = pd.DataFrame({"Entry": IDS, "Length": 40, "Subcellular location [CC]": COMMENTS})
    table.to_csv("t.tsv", sep="\t", index=False)
    with expect_error("UniProt table with no sequences"):
        read_data("t.tsv")


@pytest.mark.parametrize("between", ["", "\n"])
def test_uniprot_s_flat_text(between):
    other = ENTRY.replace("X00001", "X00003").replace("QF", "QY")
    other = other.replace("Secreted", "Nucleus")
    Path("t.gz").write_bytes(gzip.compress(between.join([ENTRY, other, ""]).encode()))
    data = read_data("t.gz")
    assert data.ids == ["X00001", "X00003"]
    assert [record.sequence for record in data.records] == ["MKLVWEDHRPQF", "MKLVWEDHRPQY"]
    assert list_label_cells(data)[0] == "Endoplasmic reticulum;Extracellular;Golgi apparatus"


@pytest.mark.parametrize(
    "damaged",
    [ENTRY[:-3], ENTRY.replace("AC   X00001; X00002;\n", ""), ENTRY.replace("1400 MW;", "")],
)
def test_invalid_flat_text_names_the_entry(damaged):
    Path("t.txt").write_text(ENTRY + damaged)
    with expect_error(r"t\.txt: .*entry 2 is not valid UniProt text"):
        read_data("t.txt")


def test_fasta_file_for_each_class():
    paths = [Path(f"{name}.fa") for name in "abc"]
    for path in paths:
        rows = (row for row, each in enumerate(SETS) if path.stem in each)
        path.write_text(format_fasta((IDS[r], f"Kinase {r} OS=Rattus", SEQUENCES[r]) for r in rows))
    data = read_data(paths)
    assert dict(zip(data.ids, list_label_cells(data), strict=True)) == dict(
        zip(IDS, CELLS, strict=True)
    )


def test_several_files_with_labels_of_their_own_are_ambiguous():
    records = list(zip(IDS, CLASSES, SEQUENCES, strict=True))
    paths = [Path("early.fa"), Path("late.fa")]
    for path, part in zip(paths, (records[:6], records[6:]), strict=True):
        path.write_text(format_fasta(part))
    with expect_error("could be the files' names or the word after the id"):
        read_data(paths)
    assert list_label_cells(read_data(paths, title_label="word")) == CLASSES
    assert list_label_cells(read_data(paths, title_label="file")) == ["early"] * 6 + ["late"] * 6


@pytest.mark.parametrize("layout", ["{1}\t{0}\n", "{0},{1}\n", "{1}\t{0}\t\n"])
def test_groups_from_a_cluster_file(read_with, layout):
    representatives = [IDS[row // 3 * 3] for row in range(12)]
    lines = list(map(layout.format, IDS, representatives))
    Path("c.tsv").write_text("".join(reversed(lines)))
    assert read_with({"site": CLASSES}, groups="c.tsv").groups.tolist() == representatives
    Path("c.tsv").write_text("".join(lines[:-1]))
    with expect_error(r"no group for 1 id\(s\): P11"):
        read_with({"site": CLASSES}, groups="c.tsv")


def test_cd_hit_s_clusters_are_read_once_they_are_a_table(read_with):
    Path("c.clstr").write_text(">Cluster 0\n0\t40aa, >P0... *\n")
    with expect_error("CD-HIT's list of clusters"):
        read_with({"site": CLASSES}, groups="c.clstr")
    table = pd.DataFrame({"id": IDS, "clstr": [*"010122334455"], "clstr_size": 2, "length": 40})
    table.to_csv("c.tsv", sep="\t", index=False)
    assert "".join(read_with({"site": CLASSES}, groups="c.tsv").groups) == "010122334455"


@pytest.mark.parametrize("names", [["Carcinoma", "Carcinoma, NOS"], ["A", "B", "A, NOS", "B, NOS"]])
def test_qualifier_after_a_comma_is_not_split_off(read_with, names):
    with expect_error("may be a list.*--label-separator none"):
        read_with({"label": (names * 6)[:12]})


@pytest.mark.parametrize("kind", ["features", "sequences", "labels table"])
def test_one_id_with_two_labels_among_many_is_refused(kind):
    rows = [*range(60), 0]
    table = pd.DataFrame({"id": [f"s{row}" for row in rows], "label": [*"abc" * 20, "b"]})
    sequences = [make_protein(30, seed=row) for row in rows]
    table.insert(1, "x", np.sin(rows) if kind == "features" else sequences)
    table.to_csv("t.csv", index=False)
    Path("p.fa").write_text(format_fasta((f"s{row}", "", sequences[row]) for row in range(60)))
    data, options = ("p.fa", {"labels": "t.csv"}) if kind == "labels table" else ("t.csv", {})
    with expect_error("'s0' has 'a' and 'b'.*--single-label.*--label-separator ';'"):
        read_data(data, **options)
    assert "s0" not in read_data(data, single_label=True, **options).ids
    assert list_label_cells(read_data(data, label_separator=";", **options))[0] == "a;b"


def test_named_label_wins_over_uniprot_s_comments(read_with):
    dataset = read_with({"Subcellular location [CC]": COMMENTS, "label": CLASSES})
    assert dataset.labels.tolist() == CLASSES


@pytest.mark.parametrize("has_names", [True, False])
def test_lineage_of_taxon_ids_shows_mixed_kingdoms(read_with, has_names):
    columns = {"Taxonomic lineage (Ids)": ["1 (no rank), 2759 (domain)", "2 (domain)"] * 6}
    columns |= (
        {"Taxonomic lineage": ["Eukaryota (domain)", "Bacteria (domain)"] * 6} if has_names else {}
    )
    with expect_error("mixes proteins of eukaryotes"):
        read_with(columns | {"Subcellular location [CC]": COMMENTS[1:2] * 12})


def test_displayed_isoform_gives_the_location_and_invalid_entry_can_be_dropped():
    comments = """\
CC   -!- SUBCELLULAR LOCATION: [Isoform Short]: Nucleus {ECO:0000269|PubMed:1}.
CC   -!- ALTERNATIVE PRODUCTS:
CC       Name=1;
CC         IsoId=X00003-1; Sequence=VSP_000001;
CC       Name=Short; Synonyms=S;
CC         IsoId=X00003-2; Sequence=Displayed;
SQ  """
    isoform = ENTRY.replace("X00001", "X00003").replace("SQ  ", comments).replace("QF", "QY")
    invalid = ENTRY.replace("X00001", "X00004").replace("1400 MW;", "")
    Path("t.txt").write_text(ENTRY + invalid + isoform)
    with expect_error(r"entry 2 is not valid.*\(X00004\).*--drop-unusable"):
        read_data("t.txt")
    cells = list_label_cells(read_data("t.txt", drop_unusable=True))
    assert cells[1:] == ["Endoplasmic reticulum;Golgi apparatus;Nucleus"]


@pytest.mark.parametrize(
    ("header", "is_ambiguous"),
    [
        ("{0}AB_1|Chain {1}|Protein {0}|Homo sapiens (9606)", False),
        ("p{0} length={0}", False),
        ("p{0} strain={1}", True),
        ("p{0}|{1}", True),
    ],
)
def test_other_text_in_headers_does_not_replace_the_files_names(header, is_ambiguous):
    paths = [Path("a.fa"), Path("b.fa")]
    for start, path in enumerate(paths):
        rows = range(start, 12, 2)
        path.write_text(
            "".join(f">{header.format(r, 'XYZ'[r % 3])}\n{SEQUENCES[r]}\n" for r in rows)
        )
    if is_ambiguous:
        with expect_error("--title-label file"):
            read_data(paths)
    options = {"title_label": "file"} if is_ambiguous else {}
    assert read_data(paths, **options).labels.tolist() == sorted(CLASSES)


def test_labels_from_the_headers_of_a_fasta_file():
    pd.DataFrame({"id": IDS, "x": X}).to_csv("t.csv", index=False)
    records = zip(IDS, (f"TARGET={name}" for name in CLASSES), SEQUENCES, strict=True)
    Path("p.fa").write_text(format_fasta(reversed(list(records))))
    assert read_data("t.csv", labels="p.fa").labels.tolist() == CLASSES
