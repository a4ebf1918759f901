"""The labels of FASTA records, in their headers or in a table."""

import re
from ast import literal_eval
from pathlib import Path

import pytest

from rawa_accel._utils.messages import format_with_flags
from rawa_accel.io import ReadOptions, SequenceRecord, summarize_by_reason
from rawa_accel.io._labels import NO_LABEL, format_label_set
from rawa_accel.io._labels.headers import DESCRIPTION, annotate_files
from tests.io.helpers import FLAGS, join_labels


def build_records(headers, sequences=None):
    pairs = enumerate(zip(headers, sequences or headers, strict=True), 1)
    return [SequenceRecord(n, *header.partition(" ")[::2], text, "") for n, (header, text) in pairs]


def annotate_headers(headers, title_label=None, sequences=None):
    files = [(Path("p.fa"), build_records(headers, sequences))]
    return annotate_files(files, ReadOptions(title_label=title_label))


def annotate_descriptions(descriptions, title_label=None):
    return annotate_headers(
        [f"P{row} {text}" for row, text in enumerate(descriptions)], title_label
    )


def list_outcomes(annotations):
    errors, rows = annotations.list_errors(), enumerate(annotations.list_sets())
    merged = annotations.merged_rows
    return [errors.get(row, format_label_set(labels)) for row, labels in rows if row not in merged]


@pytest.mark.parametrize(
    ("description", "outcome"),
    [
        ("007", "007"),
        ("Lysosome/Vacuole", "Lysosome/Vacuole"),
        ("inner_membrane", "inner_membrane"),
        ("nucleus Histone H4", "nucleus"),
        ("", NO_LABEL),
        ("Hemoglobin subunit alpha", DESCRIPTION),
        ("nucleus,cytoplasm", "cytoplasm;nucleus"),
        ("nucleus, cytoplasm", "cytoplasm;nucleus"),
        ("nucleus and cytoplasm", "cytoplasm;nucleus"),
        ("nucleus cytoplasm membrane Histone H4", "cytoplasm;membrane;nucleus"),
        ("[nucleus,cytoplasm]", "cytoplasm;nucleus"),
        ("nucleus;golgi", "golgi;nucleus"),
        ("nucleus; golgi", "golgi;nucleus"),
        ("nucleus;golgi Histone H4", "golgi;nucleus"),
        ("nucleus,cytoplasm Histone H4", "cytoplasm;nucleus"),
    ],
)
def test_word_after_the_id(description, outcome):
    others = ["nucleus", "cytoplasm", "membrane"] * 2
    assert list_outcomes(annotate_descriptions([description, *others])) == [outcome, *others]


@pytest.mark.parametrize(
    "descriptions",
    [
        ["Protein CbbQ OS=Homo sapiens", "Protein cef OS=Mus musculus", "Granulins OS=Mus"],
        ["hypothetical protein [Escherichia coli]"] * 3,
        ["# 2 # 169 # -1 # ID=1_1", "# 169 # 1266 # -1 # ID=1_2"],
        ["cell wall", "cell membrane"] * 2,
    ],
    ids=["uniprot", "ncbi", "prodigal", "two classes"],
)
def test_descriptions_are_not_labels_unless_the_user_says_so(descriptions):
    assert set(list_outcomes(annotate_descriptions(descriptions))) == {DESCRIPTION}
    assert not annotate_descriptions(descriptions).has_labels
    assert list_outcomes(annotate_descriptions(descriptions, "word")) == [
        each.split()[0] for each in descriptions
    ]
    assert list_outcomes(annotate_descriptions(descriptions, "rest")) == descriptions


@pytest.mark.parametrize(
    ("layout", "title_label"),
    [
        ("P{0} {1} {2}", None),
        ("P{0} {1}-{3} {2}", None),
        ("P{0}|{1}|{2}", None),
        ("P{0} | {1} | {2}", None),
        ("{1}|P{0}|{2}", None),
        ("P{0} TARGET={1} SET={2} VALIDATION=False", None),
        ("sp|P{0}|X_RAT Actin OS=Rattus location={1} split={2}", None),
        ("P{0} where={1} set={2}", None),
        ("P{0} [{1}] [Flagellar] motor {0} {2}", None),
        ("P{0}|{3}|{1}|{2}", "3"),
        ("P{0} kind={3} where={1} set={2}", "where="),
        ("P{0}_{1}_x|y|{2}", r"_(\w+)_"),
    ],
)
def test_headers_as_other_tools_write_them(layout, title_label):
    labels, marks = ["Nucleus", "Plastid"] * 4, ["train"] * 6 + ["test"] * 2
    rows = zip(range(8), labels, marks, "MMSSUUMS", strict=True)
    found = annotate_headers([layout.format(*row) for row in rows], title_label)
    assert (list_outcomes(found), found.splits.to_list()) == (labels, marks)


def test_deeploc_s_pair_of_locations_is_two_labels():
    found = annotate_descriptions(["Cytoplasm-Nucleus-U", "Lysosome/Vacuole-M test"])
    assert list_outcomes(found) == ["Cytoplasm;Nucleus", "Lysosome/Vacuole"]


def test_headers_with_two_possible_labels_name_both_options():
    headers = [f"P{row}|{'AB'[row % 2]}|{'xy'[row // 4]}" for row in range(8)]
    found = annotate_headers(headers)
    assert not found.has_labels
    assert "--title-label 2 for 'A' or --title-label 3 for 'x'" in format_with_flags(
        found.advice, FLAGS
    )


def test_database_s_id_has_no_label():
    headers = [f"{('sp', 'tr')[row % 2]}|P{row}|X_RAT" for row in range(8)]
    assert not annotate_headers(headers).has_labels


@pytest.mark.parametrize("layout", ["{} {}", "{}|{}"])
def test_repeated_id_is_one_protein_only_with_the_same_sequence(layout):
    headers = list(map(layout.format, "PPQQRS", "ababaa"))
    found = annotate_headers(headers, sequences="MMKLVV")
    assert list_outcomes(found) == ["a;b", *"abaa"]


def test_labels_and_groups_from_a_table(tmp_path):
    rows = ["P1,a,f", "sp|P2|B_RAT,b,g", "P3,a,f", "P3,b,f", "P4,,f", "P5,a,", "P1,a,f", "P9,c,h"]
    (tmp_path / "t.csv").write_text("\n".join(["id,label,family", *rows]))
    options = ReadOptions(labels=tmp_path / "t.csv", groups="family")
    ids = ["sp|P1|A_RAT", "P2", "P3", "P4", "P5", "P6"]
    annotations = join_labels(ids, options)
    assert list_outcomes(annotations) == ["a", "b", "a;b", NO_LABEL, "no group", NO_LABEL]
    assert annotations.groups[:2].to_list() == ["f", "g"]


def test_message_names_the_first_few_records():
    (phrase,) = summarize_by_reason(
        build_records([f"P{row}" for row in range(1000)]), ["", *["bad"] * 999]
    )
    assert phrase == "999 record(s): bad (P1, P2, P3, P4, P5, P6, P7, P8 and 991 more)"


@pytest.mark.parametrize("names", [["secreted", "not secreted"], ["outer membrane", "cytosol"]])
def test_label_of_several_words_stays_whole(names):
    assert list_outcomes(annotate_descriptions(names * 4)) == names * 4


def test_label_that_starts_another_is_ambiguous():
    outcomes = list_outcomes(annotate_descriptions(["membrane", "membrane associated", "x"] * 4))
    assert outcomes == ["membrane", DESCRIPTION, "x"] * 4


def test_field_and_word_that_could_each_be_the_label_name_both_options():
    headers = [f"P{row}|{('SP', 'NO_SP')[row % 2]} {row % 3}" for row in range(12)]
    advice = annotate_headers(headers).advice
    field_option, word_option = re.findall(r"title_label=('.*?') for", advice)
    assert (
        list_outcomes(annotate_headers(headers, literal_eval(field_option))) == ["SP", "NO_SP"] * 6
    )
    assert word_option == "'word'"
