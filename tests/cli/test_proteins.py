"""From FASTA files to locations with the `rawa` command."""

import csv
import gzip
import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.pipeline import Pipeline

from rawa_accel import load
from rawa_accel.cli import main
from rawa_accel.io import read_sequences
from rawa_accel.pipeline import _inputs as sequences
from rawa_accel.proteins import PseAAC
from tests.proteins.samples import (
    FAVOURITES,
    format_fasta,
    format_pssm,
    make_blast_database,
    make_labelled_proteins,
    make_protein,
    needs_blast,
    needs_esm,
)

RECORDS = make_labelled_proteins()
IDS, LABELS, SEQUENCES = map(list, zip(*RECORDS, strict=True))
UNUSABLE = [("empty", "nucleus", ""), ("gene", "nucleus", "ACGT" * 10)]


@pytest.fixture(autouse=True)
def _work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_fasta("train.fasta", RECORDS)


@pytest.fixture
def rawa(capsys):
    def run(command, status=0):
        found, (out, err) = main(command.split()), capsys.readouterr()
        assert found == status, err
        return out, err

    return run


@pytest.fixture
def pssm_dir():
    """The first protein has no file."""
    Path("pssm").mkdir()
    for id_, _, sequence in RECORDS[1:]:
        Path(f"pssm/{id_}.pssm").write_text(format_pssm(sequence))


def write_fasta(name, records):
    Path(name).write_text(format_fasta(records))


def read_column(text, name):
    return [row[name] for row in csv.DictReader(io.StringIO(text))]


def read_probabilities(text):
    return np.array([read_column(text, f"p_{label}") for label in FAVOURITES], float).T


def test_fit_then_predict_and_load(rawa):
    out, _ = rawa("fit train.fasta -o m.rawa")
    assert "Read 24 sequences; label: the word after the id; 69 features: PseAAC." in out
    assert "membrane 8, nucleus 8, secreted 8" in out
    unseen = make_labelled_proteins(30)[24:]
    Path("new.faa.gz").write_bytes(
        gzip.compress(format_fasta((i, "", s) for i, _, s in unseen).encode())
    )
    out, _ = rawa("predict m.rawa new.faa.gz")
    assert read_column(out, "label") == [label for _, label, _ in unseen]
    model = load("m.rawa")
    assert isinstance(model, Pipeline)
    assert_allclose(model.predict_proba([each for *_, each in unseen]), read_probabilities(out))
    assert list(model.predict(read_sequences("new.faa.gz"))) == read_column(out, "label")


def test_every_record_gets_one_row_in_order(rawa, monkeypatch):
    rawa("fit train.fasta -o m.rawa --no-search")
    monkeypatch.setattr(sequences, "_MAX_BATCH_RECORDS", 2)  # One batch has no usable record.
    queries = [("007", "", SEQUENCES[0]), ("007", "", SEQUENCES[1]), *UNUSABLE]
    queries += [("1e5", "", "MK9"), ("NA", "", SEQUENCES[2][:30].lower() + "*")]
    write_fasta("queries.fasta", queries)
    out, err = rawa("predict m.rawa queries.fasta")
    assert read_column(out, "id") == ["007", "007", "empty", "gene", "1e5", "NA"]
    assert read_column(out, "label") == ["membrane", "nucleus", "", "", "", "secreted"]
    assert read_column(out, "note")[1:4] == [
        "",
        "the sequence is empty",
        "the sequence looks like DNA or RNA",
    ]
    assert "3 of 6 records have no label" in err


@pytest.mark.parametrize(
    "command", ["fit -o m.rawa", "predict m.rawa -o out.csv", "features -o out.csv"]
)
def test_nucleotides_are_refused_and_the_old_output_stays(rawa, command):
    rawa("fit train.fasta -o m.rawa --no-search")
    write_fasta("genes.fasta", [("a", "x", "ACGTA"), ("b", "y", "CGTC")])
    Path("out.csv").write_text("old")
    assert "nucleotide" in rawa(f"{command} genes.fasta", status=1)[1]
    assert Path("out.csv").read_text() == "old"


def test_fit_names_unusable_records(rawa):
    bad = [("bare", "", "MKF"), ("hba", "Hemoglobin A", "MKL")]
    write_fasta("train.fasta", RECORDS + UNUSABLE + bad)
    named = ["empty (empty)", "RNA (gene)", "label (bare)", "description (hba)"]
    _, refusal = rawa("fit train.fasta -o m.rawa", status=1)
    assert all(text in refusal for text in [*named, "--drop-unusable"])
    assert not Path("m.rawa").exists()
    out, err = rawa("fit train.fasta -o m.rawa --no-search --drop-unusable")
    assert "Read 24 sequences" in out
    assert all(text in err for text in named)


def test_gene_names_are_not_classes(rawa):
    write_fasta("train.fasta", [(id_, f"gene{id_}", sequence) for id_, _, sequence in RECORDS])
    assert "almost surely the wrong" in rawa("fit train.fasta -o m.rawa", status=1)[1]


def test_labels_with_spaces(rawa):
    write_fasta(
        "train.fasta", [(id_, f"cell {label}", sequence) for id_, label, sequence in RECORDS]
    )
    assert "--title-label" in rawa("fit train.fasta -o m.rawa", status=1)[1]
    rawa("fit train.fasta -o m.rawa --no-search --title-label rest")
    assert list(load("m.rawa").classes_) == [f"cell {label}" for label in FAVOURITES]


def test_labels_and_groups_for_a_uniprot_download(rawa):
    write_fasta("train.fasta", [(f"sp|{i}|X_RAT", "Protein OS=Rattus", s) for i, _, s in RECORDS])
    rows = [f"{IDS[row]}\t{LABELS[row]}\tf{row // 6}\n" for row in reversed(range(24))]
    Path("labels.tsv").write_text("".join(["Entry\tsite\tfamily\n", *rows]))
    command = "evaluate train.fasta --labels labels.tsv --label site --no-search --folds 2"
    out, _ = rawa(f"{command} --groups family --json")
    assert json.loads(out)["accuracy"] > 0.9
    assert "keeps 4 groups whole" in " ".join(json.loads(out)["method"].split())
    assert "train.fasta: None of its ids" in rawa(f"{command} --id family", status=1)[1]


@pytest.mark.parametrize("name", ["t.parquet", "t.csv", "t.xlsx"])
def test_feature_table_matches_its_fasta_file(rawa, name):
    write_fasta("train.fasta", [UNUSABLE[0], *RECORDS])
    assert "Left cells empty for 1 record(s)" in rawa(f"features train.fasta -o {name}")[1]
    outputs = []
    for training, queries in [("train.fasta", "train.fasta"), ("train.fasta", name), (name, name)]:
        rawa(f"fit {training} -o m.rawa --no-search --drop-unusable")
        table = pd.read_csv(io.StringIO(rawa(f"predict m.rawa {queries}")[0]))
        outputs.append(table.loc[:, :"confidence"])
        pd.testing.assert_frame_equal(outputs[-1], outputs[0])
    assert list(outputs[0]["label"].fillna("")) == ["", *LABELS]


def test_sequence_table_matches_its_fasta_file(rawa):
    pd.DataFrame({"sequence": SEQUENCES, "length": 1, "id": IDS, "site": LABELS}).to_csv("t.csv")
    assert rawa("features t.csv")[0] == rawa("features train.fasta")[0]
    outputs = set()
    for name in "train.fasta", "t.csv":
        rawa(f"fit {name} -o m.rawa --no-search")
        outputs |= {
            tuple(read_probabilities(rawa(f"predict m.rawa {queries}")[0]).flat)
            for queries in ("train.fasta", "t.csv")
        }
    assert len(outputs) == 1
    Path("bare.txt").write_text("\n".join(SEQUENCES))
    assert read_column(rawa("predict m.rawa bare.txt")[0], "label") == LABELS


def test_homologues_do_not_inflate_the_accuracy(rawa):
    """Each family has a label by chance, so only a relative can give it away."""
    families = [make_protein(60, seed=seed) for seed in range(30)]
    members = [(f"P{n}{end}", "ab"[n % 2], s + end) for n, s in enumerate(families) for end in "AW"]
    write_fasta("train.fasta", members)
    rawa("features train.fasta -o t.csv")

    def get_accuracy(arguments):
        return json.loads(rawa(f"evaluate {arguments} --no-search --json")[0])["accuracy"]

    assert get_accuracy("train.fasta") == get_accuracy("t.csv") < 0.7
    assert get_accuracy("train.fasta --no-homology") == get_accuracy("t.csv --no-homology") > 0.8


def test_classes_that_are_each_one_family_can_be_fitted_but_not_evaluated(rawa):
    write_fasta(
        "train.fasta",
        [(n + end, n, make_protein(60, seed=ord(n)) + end) for n in "ab" for end in "AWK"],
    )
    cause = "The 6 sequences form only 2 group(s) of homologues"
    error = rawa("evaluate train.fasta", status=1)[1]
    assert cause in error
    assert "--no-homology" in error
    assert cause in rawa("fit train.fasta -o m.rawa")[1]


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="needs /dev/fd")
def test_features_of_unlabelled_records_from_a_pipe(rawa):
    reader, writer = os.pipe()
    os.write(
        writer, format_fasta((i, f"Protein {i} OS=Rattus", s) for i, _, s in RECORDS[:3]).encode()
    )
    os.close(writer)
    table = pd.read_csv(io.StringIO(rawa(f"features /dev/fd/{reader}")[0]), index_col="id")
    os.close(reader)
    assert list(table.columns) == [*PseAAC().get_feature_names_out(), "note", "homology_group"]
    assert_allclose(table.loc[IDS[:3]].iloc[:, :69], PseAAC().transform(SEQUENCES[:3]))


@pytest.mark.usefixtures("pssm_dir")
def test_paper_features_from_a_pssm_directory(rawa):
    out, err = rawa("fit train.fasta -o m.rawa --no-search --standardize --pssm-dir pssm")
    assert "89 features" in out
    assert "1 record(s): no PSSM file, so BLOSUM62 stood in (P0)" in err
    assert load("m.rawa")[0].pssm_dir is None
    assert "by PaperFeatures()" in rawa("info m.rawa")[0]
    result = rawa("evaluate train.fasta --model m.rawa --pssm-dir pssm --json")[0]
    assert json.loads(result)["accuracy"] == 1
    assert "Give --pssm-dir or --blast-db" in rawa("predict m.rawa train.fasta", status=1)[1]
    out, _ = rawa("predict m.rawa train.fasta --pssm-dir pssm")
    assert read_column(out, "note") == ["no PSSM file, so BLOSUM62 stood in", *[""] * 23]
    model = load("m.rawa")
    model[0].set_params(pssm_dir="pssm")
    loaded = model.predict_proba(pd.Series(SEQUENCES, IDS)[1:])
    assert_allclose(loaded, read_probabilities(out)[1:])
    shutil.copy("pssm/P1.pssm", "pssm/P2.pssm")
    assert "not the PSSM of P2" in rawa("predict m.rawa train.fasta --pssm-dir pssm", status=1)[1]


@needs_blast
def test_paper_features_from_psiblast(rawa, tmp_path, monkeypatch):
    write_fasta("train.fasta", RECORDS[:6])
    make_blast_database(tmp_path / "ours", SEQUENCES[1:6])
    make_blast_database(tmp_path / "other", SEQUENCES[:3])
    rawa("fit train.fasta -o m.rawa --no-search --standardize --blast-db ours/db --blast-cache c")
    assert len(list(Path("c").rglob("*.pssm"))) == 6
    monkeypatch.chdir("other")
    command = "predict ../m.rawa ../train.fasta --blast-cache ../c"
    out, _ = rawa(command)
    assert read_column(out, "label") == LABELS[:6]
    assert read_column(out, "note") == ["no PSI-BLAST hits, so BLOSUM62 stood in", *[""] * 5]
    assert "fitted with another BLAST database" in rawa(f"{command} --blast-db db", status=1)[1]


@needs_esm
def test_esm(rawa):
    write_fasta("train.fasta", RECORDS[:6])
    out, _ = rawa("fit train.fasta -o m.rawa --no-search --features esm --n-terminus 30")
    assert "640 features: ESM (facebook/esm2_t6_8M_UR50D)" in out
    out, _ = rawa("predict m.rawa train.fasta")
    assert read_column(out, "label") == LABELS[:6]
    model = load("m.rawa")
    assert len(model[0].source_["revision"]) == 40
    assert_allclose(model.predict_proba(SEQUENCES[:6]), read_probabilities(out))


@pytest.mark.usefixtures("pssm_dir")
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit train.fasta -o m.rawa --features paper", "Give --pssm-dir or --blast-db"),
        ("fit train.fasta -o m.rawa --features pseaac --pssm-dir pssm", "does not apply"),
        ("fit train.fasta -o m.rawa --pssm-dir .", "no PSSM file for 24 of 24"),
        ("fit absent.fasta -o m.rawa", "absent.fasta: No such file"),
        ("features train.fasta -o train.fasta", "would overwrite the input"),
        ("features train.fasta --pssm-dir pssm -o pssm/P1.pssm", "would overwrite the input"),
        ("features train.fasta --label site", "a table given to --labels"),
        ("fit train.fasta -o m.rawa --title-label first", "must be word, rest, file"),
        ("fit train.fasta -o m.rawa --kingdom eukaryote", "for UniProt's location comments"),
        ("fit train.fasta -o m.rawa --groups absent.tsv", "absent.tsv: No such file"),
    ],
)
def test_invalid_sequence_options_are_explained(rawa, command, message):
    assert message in rawa(command, status=1)[1]
