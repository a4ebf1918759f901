"""`rawa predict` on proteomes: the organism, signals, and directories, with a mock of ESM."""

import gzip
import io
import os
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from rawa_accel import RaWaClassifier
from rawa_accel._model_file import FeaturesRecord, Step, write_model
from rawa_accel._model_file.features import _ATTENTION_KEYS, SAVED_PARAMETERS
from rawa_accel.pipeline import predict_table
from rawa_accel.proteins import ANOMALY_NOTES, ESM, FeatureBlock
from rawa_accel.proteins._organisms import GROUPS
from tests.cli.test_cli import rawa  # noqa: F401
from tests.proteins.samples import format_fasta, make_protein

# ruff: noqa: F811

# A sequence's second residue gives its organism group, and its third its compartment.
GROUP_RESIDUES = dict(zip(GROUPS, "DEFHIKL", strict=True))
CLASS_RESIDUES = {"Cytoplasmic": "P", "Extracellular": "Q", "OuterMembrane": "R"}
FEATURE_COUNT = 12


def compute_features(sequences):
    features = np.zeros((len(sequences), FEATURE_COUNT))
    for row, sequence in enumerate(sequences):
        features[row, list(GROUP_RESIDUES.values()).index(sequence[1])] = 0.01
        features[row, 7 + list(CLASS_RESIDUES.values()).index(sequence[2])] = 1
    return features


def make_proteome(group, size=60):
    starts = [f"M{GROUP_RESIDUES[group]}{each}" for each in CLASS_RESIDUES.values()]
    return format_fasta(
        (f"p{row}", f"protein {row}", starts[row % 3] + make_protein(40, row))
        for row in range(size)
    )


@pytest.fixture(autouse=True)
def embedded(tmp_path, monkeypatch):
    """Write the model m.rawa, and return a list that gets the id of each embedded protein."""
    monkeypatch.chdir(tmp_path)
    ids = []

    def extract(proteins):
        ids.extend(each.id for each in proteins)
        sequences = [each.sequence for each in proteins]
        notes = [ANOMALY_NOTES[1] if len(each) < 10 else "" for each in sequences]
        weights = [np.full(len(each), 1 / len(each)) for each in sequences]
        return FeatureBlock(compute_features(sequences), notes, np.array(notes) != "", weights)

    monkeypatch.setattr(ESM, "_open_extractor", lambda self: extract)
    digest = "0" * 64
    record = FeaturesRecord(
        kind="ESM",
        parameters={k: v for k, v in ESM().get_params().items() if k in SAVED_PARAMETERS["ESM"]},
        source={"description": "mock", "digest": digest, "revision": None, "width": 10},
        attention={key: np.ones((10 if key == "projection" else 1, 1)) for key in _ATTENTION_KEYS},
        organisms={"kingdom": "prokaryote", "coefficients": 2000 * np.eye(7, FEATURE_COUNT + 1)},
    )
    sequences = [f"M{a}{b}" for a in GROUP_RESIDUES.values() for b in CLASS_RESIDUES.values()]
    classifier = RaWaClassifier().fit(compute_features(sequences), list(CLASS_RESIDUES) * 7)
    write_model("m.rawa", Step(record), Step(classifier._to_record()))
    Path("genomes/nested").mkdir(parents=True)
    Path("genomes/coli.faa").write_text(make_proteome("gram-negative"))
    subtilis = make_proteome("gram-positive").encode()
    Path("genomes/nested/protein.faa.gz").write_bytes(gzip.compress(subtilis))
    Path("genomes/coli.fna").write_text(">contig\nACGT\n")
    return ids


SUBTILIS = "genomes/nested/protein.faa.gz"


def read_csv(text):
    return pl.read_csv(io.StringIO(text))


@pytest.mark.parametrize("source", [SUBTILIS, "-"])
def test_inferred_organism_rules_out_compartments(rawa, monkeypatch, source):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path(SUBTILIS).read_bytes())))
    status, out, err = rawa(f"predict m.rawa {source}")
    table = read_csv(out)
    assert (status, table.height, table["p_OuterMembrane"].max()) == (0, 60, 0)
    assert "OuterMembrane" not in table["label"]
    assert ("Gram-positive" in err, "--organism overrides" in err) == (True, True)


def test_organism_option_overrides_the_inference(rawa):
    assert (
        "OuterMembrane" in read_csv(rawa(f"predict m.rawa {SUBTILIS} --organism any")[1])["label"]
    )
    out = rawa("predict m.rawa genomes/coli.faa --organism archaea")[1]
    assert "OuterMembrane" not in read_csv(out)["label"]
    assert "--organism plant is a eukaryote" in rawa("predict m.rawa genomes --organism plant")[2]


def test_python_uses_only_the_organism_that_is_given():
    assert "OuterMembrane" in predict_table("m.rawa", SUBTILIS)["label"]
    for organism in "gram-positive", "auto":
        assert "OuterMembrane" not in predict_table("m.rawa", SUBTILIS, organism=organism)["label"]


def test_wrong_kingdom_stops_a_proteome_and_unlabels_a_few_proteins(rawa):
    Path("yeast.faa").write_text(make_proteome("fungus"))
    status, _, err = rawa("predict m.rawa yeast.faa -o out.csv")
    assert (status, "yeast.faa: " in err, "Use the model eukaryote" in err) == (1, True, True)
    assert not Path("out.csv").exists()
    Path("mixed.faa").write_text(make_proteome("fungus", 1) + make_proteome("gram-negative", 1))
    table = read_csv(rawa("predict m.rawa mixed.faa")[1])
    assert table["label"].to_list() == [None, "Cytoplasmic"]
    assert table["note"][0] == "looks like a eukaryote's protein"


def test_flagged_sequence_never_passes_min_confidence(rawa):
    Path("short.faa").write_text(
        format_fasta([("piece", "", "MDPKLW"), ("whole", "", "MDP" + make_protein(40))])
    )
    assert read_csv(rawa("predict m.rawa short.faa")[1])["label"].null_count() == 0
    table = read_csv(rawa("predict m.rawa short.faa --min-confidence 0.01")[1])
    assert table["label"].to_list() == [None, "Cytoplasmic"]


def test_description_signals_and_residue_weights(rawa):
    lipoprotein = "MDP" + "K" * 12 + "LAGC" + "K" * 21
    Path("a.faa").write_text(
        format_fasta([("bad", "empty one", ""), ("lpp", "lipoprotein", lipoprotein)])
    )
    table = read_csv(rawa("predict m.rawa a.faa --residue-weights w.parquet")[1])
    assert table.columns[-3:] == ["confidence", "description", "signals"]
    assert table["description"].to_list() == ["empty one", "lipoprotein"]
    assert table["signals"][0] is None
    assert table["signals"][1].startswith("lipobox LAGC at 16-19; attention at ")
    weights = pl.read_parquet("w.parquet")
    assert ("".join(weights["residue"]), set(weights["id"])) == (lipoprotein, {"lpp"})
    assert weights["weight"].sum() == pytest.approx(1)
    assert "of its own" in rawa("predict m.rawa a.faa -o w.csv --residue-weights w.csv")[2]
    assert "overwrite the input" in rawa("predict m.rawa a.faa --residue-weights a.faa")[2]


@pytest.mark.parametrize("output", ["out/", "out"])
def test_directory_gives_one_table_for_each_genome_and_a_summary(rawa, output):
    status, _, err = rawa(f"predict m.rawa genomes -o {output}")
    assert status == 0, err
    assert f"[2/2] {SUBTILIS}\n{SUBTILIS}: The proteins look like those of a Gram-pos" in err
    summary = pl.read_csv("out/summary.csv")
    assert summary.select("output", "organism", "records", "n_OuterMembrane").rows() == [
        ("coli.csv", "gram-negative", 60, 20),
        ("nested_protein.csv", "gram-positive", 60, 0),
    ]
    assert Path("out/coli.csv").read_text() == rawa("predict m.rawa genomes/coli.faa")[1]


def test_directory_without_an_output_directory_gives_one_table(rawa):
    table = read_csv(rawa("predict m.rawa genomes")[1])
    assert table.columns[-3:] == ["file", "description", "signals"]
    assert table["file"].unique(maintain_order=True).to_list() == ["genomes/coli.faa", SUBTILIS]


def test_inputs_with_the_same_stem_get_distinct_outputs(rawa):
    names = "genomes/coli.fasta", "genomes/summary.faa", "a/p.faa", "b/p.faa"
    for path in map(Path, names):
        path.parent.mkdir(exist_ok=True)
        path.write_text(make_proteome("archaea", 2))
    assert rawa("predict m.rawa genomes a/p.faa b/p.faa -o out/")[0] == 0
    assert sorted(path.stem for path in Path("out").glob("*.csv")) == [
        *("a_p", "b_p", "coli.faa", "coli.fasta", "nested_protein", "summary", "summary.faa")
    ]


def truncate_journal():
    journal = Path("out/.rawa-journal.jsonl")
    journal.write_bytes(journal.read_bytes()[:-9])


def test_output_directory_keeps_edits_and_foreign_files(rawa):
    rawa("predict m.rawa genomes -o out/")
    Path("out/coli.csv").write_text("edited")
    assert "Skipped 2 input(s)" in rawa("predict m.rawa genomes -o out/")[2]
    assert Path("out/coli.csv").read_text() == "edited"
    Path("genomes/summary.csv").write_text("the user's")
    status, _, err = rawa("predict m.rawa genomes -o genomes/")
    assert (status, "would overwrite genomes/summary.csv" in err) == (1, True)
    assert Path("genomes/summary.csv").read_text() == "the user's"


def test_rerun_with_the_first_options_replaces_the_second_output(rawa):
    for flags in "", "--top-k 1", "":
        rawa(f"predict m.rawa genomes -o out/ {flags}")
    assert "p_Cytoplasmic" in pl.read_csv("out/coli.csv").columns


@pytest.mark.parametrize(
    ("change", "flags", "recomputed"),
    [
        (lambda: None, "", []),
        (lambda: os.remove("out/coli.csv"), "", ["coli"]),
        (lambda: Path("out/coli.csv").write_text(""), "", ["coli"]),
        (lambda: Path("genomes/coli.faa").write_text(make_proteome("archaea", 9)), "", ["coli"]),
        (lambda: None, "--min-confidence 0.5", ["coli", "protein"]),
        (truncate_journal, "", ["protein"]),
    ],
)
def test_rerun_skips_only_outputs_that_are_current(rawa, embedded, change, flags, recomputed):
    rawa("predict m.rawa genomes -o out/")
    change()
    embedded.clear()
    err = rawa(f"predict m.rawa genomes -o out/ {flags}")[2]
    assert [name for name in ("coli", "protein") if f"/{name}.faa" in err] == recomputed
    assert bool(embedded) == bool(recomputed)
    rawa(f"predict m.rawa genomes -o fresh/ {flags}")
    for path in Path("fresh").glob("*.csv"):
        assert Path("out", path.name).read_text() == path.read_text()


@pytest.mark.parametrize("content", [b"", b">a\nACGTACGTACGTACGT\n", b"<html>404</html>\n"])
@pytest.mark.parametrize("output", ["out/", "all.csv"])
def test_invalid_file_is_reported_before_any_embedding(rawa, embedded, content, output):
    Path("genomes/zz.faa").write_bytes(content)
    status, _, err = rawa(f"predict m.rawa genomes -o {output}")
    assert (status, embedded, "zz.faa" in err, "--skip-invalid-files" in err) == (1, [], True, True)
    status, _, err = rawa(f"predict m.rawa genomes -o {output} --skip-invalid-files")
    assert (status, "Warning: Skipped genomes/zz.faa" in err) == (0, True)
    if output == "all.csv":
        assert pl.read_csv(output).height == 120
    else:
        assert pl.read_csv("out/summary.csv")["note"].is_null().to_list() == [True, True, False]


def test_skip_invalid_files_covers_the_wrong_kingdom_but_not_every_input(rawa):
    Path("genomes/a_yeast.faa").write_text(make_proteome("fungus"))
    assert rawa("predict m.rawa genomes -o out/ --skip-invalid-files")[0] == 0
    assert pl.read_csv("out/summary.csv")["output"][:2].to_list() == [None, "coli.csv"]
    status, _, err = rawa("predict m.rawa genomes/a_yeast.faa --skip-invalid-files")
    assert (status, "No input is valid" in err) == (1, True)
