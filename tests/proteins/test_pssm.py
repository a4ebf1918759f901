"""PSSM features, from folders of files and from the real psiblast."""

import gzip
import shutil
import subprocess
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rawa_accel.proteins import PaperFeatures, Protein, PseAAC, PSSMMean
from rawa_accel.proteins._features import psiblast
from rawa_accel.proteins._features.pssm import NO_HITS
from tests.proteins.samples import (
    ACIDS,
    BLAST_ORDER,
    format_pssm,
    make_blast_database,
    make_log_odds,
    make_protein,
    needs_blast,
)

SEQUENCE = make_protein(60)
FAMILIES = [make_protein(90 + seed, seed) for seed in (1, 2, 3)]


def compute_pssm_mean(directory, id_="P1", sequence=SEQUENCE):
    return PSSMMean(directory).transform([Protein(id_, sequence)])[0]


@pytest.mark.parametrize(
    "text",
    [
        format_pssm(SEQUENCE),
        format_pssm(SEQUENCE, width=3),
        format_pssm(SEQUENCE, tail="  0.39 inf"),
        format_pssm(SEQUENCE, tail=""),
        "\ufeff" + format_pssm(SEQUENCE).replace("\n", "\r\n"),
        format_pssm(SEQUENCE).replace("\n", "\r"),
        "\n".join("\t".join(line.split()) for line in format_pssm(SEQUENCE).splitlines()),
    ],
    ids=["wide", "narrow", "infinite weights", "no weights", "windows", "mac", "tabs"],
)
def test_every_layout_gives_the_mean_in_alphabetical_order(tmp_path, text):
    (tmp_path / "P1.pssm").write_bytes(text.encode())
    assert_allclose(compute_pssm_mean(tmp_path), make_log_odds(SEQUENCE).mean(axis=0))


@pytest.mark.parametrize(
    ("id_", "name"),
    [
        ("P1", "P1"),
        ("P1", "P1.fasta.PSSM"),
        ("P1", "P1_pssm.txt"),
        ("P1", "P1.pssm.gz"),
        ("NP_1.2", "NP_1.2.pssm"),
        ("sp|P1|A_HUMAN", "P1.pssm"),
        ("sp|P1|A_HUMAN", "sp_P1_A_HUMAN.pssm"),
        ("A_ECOLI/1-60", "A_ECOLI_1-60.pssm"),
    ],
)
def test_files_are_found_by_id(tmp_path, id_, name):
    content = format_pssm(SEQUENCE).encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    for other in ("P1.fasta", "P10.pssm", "NP_1.pssm"):
        (tmp_path / other).write_text("something else")
    assert_allclose(compute_pssm_mean(tmp_path, id_), make_log_odds(SEQUENCE).mean(axis=0))


def test_an_id_is_never_a_path(tmp_path):
    (tmp_path / "P1.pssm").write_text(format_pssm(SEQUENCE))
    (tmp_path / "inner").mkdir()
    with pytest.raises(ValueError, match="no PSSM file"):
        compute_pssm_mean(tmp_path / "inner", "../P1")


def test_non_standard_residues_may_be_written_as_x(tmp_path):
    (tmp_path / "P1.pssm").write_text(format_pssm("MXKX"))
    assert_allclose(
        compute_pssm_mean(tmp_path, sequence="mukx*"), make_log_odds("MXKX").mean(axis=0)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_pssm("MKVLW"), "not the PSSM of P1: residue 5 is W, and the sequence has A"),
        (format_pssm("MKVLAA"), "it has 6 residues, and the sequence has 5"),
        (format_pssm("MKVLA")[:600], "it has 2 residues, and the sequence has 5"),
        (format_pssm("MKVLA").replace("    3 V", "    3 V  ?"), "it has 4 residues"),
        ("", "is not a PSSM"),
        ("PssmWithParameters ::= {", "is not a PSSM"),
    ],
    ids=["residue", "length", "truncated", "damaged", "empty", "checkpoint"],
)
def test_mismatched_pssm_file_raises(tmp_path, text, message):
    (tmp_path / "P1.pssm").write_text(text)
    with pytest.raises(ValueError, match=message):
        compute_pssm_mean(tmp_path, sequence="MKVLA")


def test_missing_pssm_falls_back_to_blosum62_with_warning(tmp_path):
    (tmp_path / "P1.pssm").write_text(format_pssm(SEQUENCE))
    sequences = pd.Series({"P1": SEQUENCE, "P2": "AW"})
    with pytest.warns(UserWarning, match="1 of 2 sequences: no PSSM file, so BLOSUM62 stood in"):
        features = PaperFeatures(tmp_path).fit_transform(sequences)
    assert features.shape == (2, 89)
    assert_allclose(features[0, :20], make_log_odds(SEQUENCE).mean(axis=0))
    assert_allclose(features[1, [0, 1, 18]], [(4 - 3) / 2, (0 - 2) / 2, (11 - 3) / 2])
    assert_array_equal(features[:, 20:], PseAAC().transform(sequences))
    names = PaperFeatures(tmp_path).get_feature_names_out()
    assert list(names[[0, 19, 20, 88]]) == ["pssm_A", "pssm_Y", "pseaac_A", "pseaac_lag49"]


def test_transform_stops_if_most_pssm_files_are_missing(tmp_path):
    (tmp_path / "P1.pssm").write_text(format_pssm(SEQUENCE))
    sequences = pd.Series({"P1": SEQUENCE, "P2": "AW", "P3": "AY"})
    with pytest.raises(ValueError, match="no PSSM file for 2 of 3 sequences"):
        PaperFeatures(tmp_path).transform(sequences)
    assert list(PaperFeatures(tmp_path).notes(sequences) != "") == [False, True, True]


def test_check_notes_stops_only_if_most_of_many_searches_have_no_hits():
    featurizer = PSSMMean(blast_db="db")
    featurizer._check_notes(Counter({NO_HITS: 3}))
    with pytest.raises(ValueError, match="15 of 25 sequences have no hits in db"):
        featurizer._check_notes(Counter({NO_HITS: 15, "": 10}))


def test_a_missing_source_or_id_is_explained(tmp_path):
    for featurizer in (PSSMMean(), PSSMMean(tmp_path, "db")):
        with pytest.raises(ValueError, match="exactly one of pssm_dir and blast_db"):
            featurizer.fit()
    with pytest.raises(FileNotFoundError, match="no directory of PSSM files"):
        PSSMMean(tmp_path / "absent").fit()
    with pytest.raises(ValueError, match="found by id"):
        PSSMMean(tmp_path).transform([SEQUENCE])


def test_a_missing_blast_names_its_package(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(FileNotFoundError, match=r"not installed.*ncbi-blast\+"):
        PSSMMean(blast_db="db").fit()


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return make_blast_database(tmp_path_factory.mktemp("blast") / "a folder with spaces", FAMILIES)


@needs_blast
def test_a_search_gives_what_psiblast_writes(database, tmp_path):
    command = "psiblast -db db -num_iterations 3 -evalue 0.001 -inclusion_ethresh 0.001"
    query = FAMILIES[0][:40] + "XBZUOJ" + FAMILIES[0][40:]
    subprocess.run(
        [*command.split(), "-out_ascii_pssm", tmp_path / "P1.pssm"],
        input=f">P1\n{query}\n".encode(),
        cwd=database.parent,
        check=True,
        capture_output=True,
    )
    rows = [line.split()[2:22] for line in (tmp_path / "P1.pssm").read_text().splitlines()[3:-6]]
    expected = np.array(rows, int).mean(axis=0)[[BLAST_ORDER.index(acid) for acid in ACIDS]]
    featurizer = PSSMMean(blast_db=database, cache_dir=tmp_path / "cache")
    with pytest.warns(UserWarning, match="2 of 4 sequences: no PSI-BLAST hits"):
        features = featurizer.transform([query, SEQUENCE, "W", query.lower()])
    assert_allclose(features[[0, 3]], [expected, expected])
    assert features[2, ACIDS.index("W")] == 11


@needs_blast
def test_two_searches_give_the_pssm_of_three_iterations(tmp_path):
    # Each differs from the last, so that only a profile finds the later ones.
    chain, rng = [make_protein(150, 100)], np.random.default_rng(0)
    for seed in range(101, 120):
        mixed = np.where(rng.random(150) < 0.2, list(make_protein(150, seed)), list(chain[-1]))
        chain.append("".join(mixed))
    database = make_blast_database(tmp_path / "db", [*chain, FAMILIES[1]])
    queries, rounds = [chain[0], FAMILIES[1]], []
    found = psiblast.BlastDatabase(database).search(queries, tmp_path / "cache", 1, False)
    for query, path in zip(queries, found, strict=True):
        usual = "psiblast -num_iterations 3 -evalue 0.001 -inclusion_ethresh 0.001"
        command = [*usual.split(), "-db", str(database), "-out_ascii_pssm", str(tmp_path / "plain")]
        rounds.append(
            psiblast._run_command(command, "", f">q\n{query}\n").count("Results from round")
        )
        assert path.read_text() == (tmp_path / "plain").read_text()
    assert rounds == [3, 2]


@needs_blast
@pytest.mark.filterwarnings("ignore:1 of 4 sequences")
def test_an_interrupted_run_resumes(database, tmp_path, monkeypatch):
    run, queries = psiblast._run_command, []

    def interrupted_once(command, failure, text=""):
        output = run(command, failure, text)
        queries.extend(text.split()[1:])
        if text and len(queries) == 2:  # Its file is written, but it has not been seen to end.
            raise KeyboardInterrupt
        return output

    sequences = [*FAMILIES, SEQUENCE]
    expected = PSSMMean(blast_db=database, cache_dir=tmp_path / "whole").transform(sequences)
    monkeypatch.setattr(psiblast, "_run_command", interrupted_once)
    featurizer = PSSMMean(blast_db=database, cache_dir=tmp_path / "resumed", n_jobs=1)
    with pytest.raises(KeyboardInterrupt):
        featurizer.transform(sequences)
    for _ in range(2):
        assert_array_equal(featurizer.transform(sequences), expected)
    assert sorted(queries) == sorted([*sequences, queries[1]])


@needs_blast
def test_database_is_identified_by_digest(database, tmp_path):
    featurizer = PSSMMean(blast_db=database, cache_dir=tmp_path / "cache").fit()
    expected, names = featurizer.transform(FAMILIES[:1]), featurizer.get_feature_names_out()
    assert featurizer.source_["description"] == "homologues: 15 sequences, 1,380 residues"
    copy = shutil.copytree(database.parent, tmp_path / "copy") / "db"
    assert_array_equal(featurizer.set_params(blast_db=copy).transform(FAMILIES[:1]), expected)

    other = make_blast_database(tmp_path / "other", FAMILIES[::-1])  # Of the same title and size.
    with pytest.raises(ValueError, match="fitted with another BLAST database"):
        featurizer.set_params(blast_db=other).transform(FAMILIES[:1])
    assert not np.allclose(featurizer.fit_transform(FAMILIES[:1]), expected)
    assert not set(names) & set(featurizer.get_feature_names_out())


@needs_blast
def test_a_missing_database_says_how_to_make_one(tmp_path):
    with pytest.raises(RuntimeError, match=r"Cannot open the BLAST database.*makeblastdb"):
        PSSMMean(blast_db=tmp_path / "absent").fit()


@needs_blast
def test_search_works_without_cache_directory(database, tmp_path, monkeypatch):
    expected = PSSMMean(blast_db=database, cache_dir=tmp_path).transform(FAMILIES[:1])
    monkeypatch.setattr("rawa_accel.proteins._features.pssm.get_cache_directory", lambda name: None)
    assert_array_equal(PSSMMean(blast_db=database).transform(FAMILIES[:1]), expected)
