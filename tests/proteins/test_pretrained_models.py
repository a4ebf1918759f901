"""The models in the package. The first run downloads ESM-2 35M."""

import csv
import io
import os
import re
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose

from rawa_accel._model_file import read_model
from rawa_accel._model_file.archive import list_pretrained_models
from rawa_accel.cli import main
from rawa_accel.proteins import load_ready_model
from tests.model_file.test_storage import SAMPLES
from tests.proteins.samples import format_fasta, make_labelled_proteins, needs_esm

KNOWN = {
    "eukaryote": {
        # Human insulin's precursor, and histone H4.
        "Extracellular": "MALWMRLLPLLALLALWGPDPAAAFVNQHLCGSHLVEALYLVCGERGFFYTPKTRREAEDLQVGQVELGGGP"
        "GAGSLQPLALEGSLQKRGIVEQCCTSICSLYQLENYCN",
        "Nucleus": "MSGRGKGGKGLGKGGAKRHRKVLRDNIQGITKPAIRRLARRGGVKRISGLIYEETRGVLKVFLENVIRDAVTYTEHA"
        "KRKTVTAMDVVYALKRQGRTLYGFGG",
    },
    "prokaryote": {
        # Thioredoxin 1 and the transporter EmrE, of Escherichia coli.
        "Cytoplasmic": "MSDKIIHLTDDSFDTDVLKADGAILVDFWAEWCGPCKMIAPILDEIADEYQGKLTVAKLNIDQNPGTAPKYGI"
        "RGIPTLLLFKNGEVAATKVGALSKGQLKEFLDANLA",
        "CytoplasmicMembrane": "MNPYIYLGGAILAEVIGTTLMKFSEGFTRLWPSVGTIICYCASFWLLAQTLAYIPTGIAYAIWSG"
        "VGIVLISLLSWGFFGQRLDLPAIIGMMLICAGVLIINLLSRSTPH",
    },
}
KNOWN["eukaryote-multilabel"] = KNOWN["eukaryote"]
# With SKL appended, green fluorescent protein is the standard marker of peroxisomes.
GFP = (
    "MSKGEELFTGVVPILVELDGDVNGHKFSVSGEGEGDATYGKLTLKFICTTGKLPVPWPTLVTTFSYGVQCFSRYPDHMKQ"
    "HDFFKSAMPEGYVQERTIFFKDDGNYKTRAEVKFEGDTLVNRIELKGIDFKEDGNILGHKLEYNYNSHNVYIMADKQKNG"
    "IKVNFKIRHNIEDGSVQLADHYQQNTPIGDGPVLLPDNHYLSTQSALSKDPNEKRDHMVLLEFVTAAGITHGMDELYK"
)


def get_top_class(row):
    return max((float(p), name[2:]) for name, p in row.items() if name.startswith("p_"))[1]


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "new.faa").write_text(format_fasta(make_labelled_proteins(9)))


def test_model_file_is_small_and_holds_hashes_but_no_sequences():
    assert list(list_pretrained_models()) == sorted(KNOWN)
    for name, path in list_pretrained_models().items():
        assert path.stat().st_size < 8_000_000
        classifier = read_model(name).records[-1]
        assert classifier.metadata.examples is None
        row_count = classifier.metadata.summary["rows"]
        with zipfile.ZipFile(path) as archive:
            assert not re.search(b"[A-Y]{20}", b"".join(map(archive.read, archive.namelist())))
        assert 0.95 * row_count < len(classifier.metadata.row_hashes) <= row_count


@needs_esm
@pytest.mark.parametrize("name", KNOWN)
def test_model_labels_known_proteins_and_flags_anomalies(name, tmp_path, capsys):
    real = list(KNOWN[name].values())
    rng = np.random.default_rng(0)
    anomalous = [real[0][40:70], *("".join(rng.permutation(list("".join(real)))) for _ in range(5))]
    (tmp_path / "new.faa").write_text(
        format_fasta((i, "", each) for i, each in enumerate(real + anomalous))
    )
    assert main(["predict", name, "new.faa", "--organism", "any"]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    for row, expected in zip(rows, KNOWN[name], strict=False):
        assert (expected in row["label"].split(";"), row["note"]) == (True, "")
    assert "fragment" in rows[2]["note"]
    flagged_count = sum("shuffled or random" in row["note"] for row in rows[3:])
    # The documented rate is about nine in ten for the eukaryote models, and all for prokaryote.
    assert flagged_count >= (5 if name == "prokaryote" else 4)
    assert all("attention at" in row["signals"] for row in rows)
    classes = read_model(name).records[-1].classes
    written = [[float(row[f"p_{each}"]) for each in classes] for row in rows[:2]]
    assert_allclose(load_ready_model(name).predict_proba(real), written, atol=0.02)
    assert list(classes[np.argmax(written, axis=1)]) == list(KNOWN[name])


@needs_esm
@pytest.mark.parametrize("name", ["eukaryote", "eukaryote-multilabel"])
def test_model_uses_and_reports_sorting_signals(name, tmp_path, capsys):
    insulin = KNOWN["eukaryote"]["Extracellular"]
    sequences = [insulin, GFP, GFP + "SKL"]
    (tmp_path / "new.faa").write_text(
        format_fasta((i, "", each) for i, each in enumerate(sequences))
    )
    options = ["--organism", "animal", "--residue-weights", "weights.csv"]
    assert main(["predict", name, "new.faa", *options]) == 0
    secreted, plain, tagged = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert int(secreted["signals"].rpartition("-")[2]) <= 40
    assert "PTS1 SKL at 239-241" in tagged["signals"]
    assert set(plain["label"].split(";")) <= {"Cytoplasm", "Nucleus"}  # Free GFP is in both.
    assert (get_top_class(plain), get_top_class(tagged)) == ("Cytoplasm", "Peroxisome")
    assert float(tagged["p_Peroxisome"]) > 0.25 + float(plain["p_Peroxisome"])
    assert float(plain["p_Plastid"]) == 0
    weights = np.loadtxt("weights.csv", delimiter=",", skiprows=1, usecols=3)
    assert len(weights) == sum(map(len, sequences))
    assert_allclose(weights[: len(insulin)].sum(), 1, rtol=1e-3)


@needs_esm
def test_organism_zeroes_missing_compartments_in_python():
    sequences = list(KNOWN["prokaryote"].values())[:1]
    expected = load_ready_model("prokaryote").predict_proba(sequences)
    model = load_ready_model("prokaryote", organism="gram-positive")
    expected[:, np.isin(model.classes_, ["OuterMembrane", "Periplasmic"])] = 0
    assert_allclose(model.predict_proba(sequences), expected / expected.sum(), rtol=1e-3)
    with pytest.raises(ValueError, match="Use the model eukaryote"):
        load_ready_model("prokaryote", organism="plant")


@needs_esm
def test_organism_zeroes_only_missing_compartments_of_multilabel_model():
    sequences = list(KNOWN["eukaryote"].values())[:1]
    expected = load_ready_model("eukaryote-multilabel").predict_proba(sequences)
    model = load_ready_model("eukaryote-multilabel", organism="animal")
    is_plastid = model[-1].label_names_ == "Plastid"
    assert expected[0, is_plastid] > 0
    assert_allclose(model.predict_proba(sequences), np.where(is_plastid, 0, expected), rtol=1e-3)


@needs_esm
@pytest.mark.parametrize(
    ("name", "other", "label"),
    [
        ("eukaryote", "prokaryote", "CytoplasmicMembrane"),
        ("prokaryote", "eukaryote", "Extracellular"),
    ],
)
def test_proteome_of_other_kingdom_stops_and_names_other_model(
    name, other, label, tmp_path, capsys
):
    sequences = [KNOWN[other][label]] * 50
    (tmp_path / "new.faa").write_text(
        format_fasta((i, "", each) for i, each in enumerate(sequences))
    )
    assert main(["predict", name, "new.faa", "-o", "out.csv"]) != 0
    assert f"Use the model {other}" in capsys.readouterr().err
    assert not (tmp_path / "out.csv").exists()


@needs_esm
@pytest.mark.slow
def test_the_command_prints_nothing_but_its_own_lines(tmp_path):
    (tmp_path / "new.faa").write_text(
        format_fasta([("trxA", "", KNOWN["prokaryote"]["Cytoplasmic"])])
    )
    code = "import rawa_accel.cli; rawa_accel.cli.main()"
    command = [sys.executable, "-c", code, "predict", "prokaryote", "new.faa", "-o", "out.csv"]
    weights = pytest.importorskip("huggingface_hub.constants").HF_HUB_CACHE
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "HF_HUB_CACHE": weights}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.stdout + done.stderr).splitlines() == ["Wrote 1 row to out.csv."]


def test_info_names_the_training_set(capsys):
    assert main(["info", "eukaryote"]) == 0
    assert "Trained on: 11,085 rows, from DeepLoc 1." in capsys.readouterr().out


def test_a_file_is_preferred_to_a_model_of_its_name_but_a_folder_is_not(tmp_path):
    (tmp_path / "prokaryote").mkdir()
    shutil.copy(SAMPLES / "esm-1.rawa", "eukaryote")
    assert len(read_model("eukaryote").records[-1].classes) == 3
    assert len(read_model("prokaryote").records[-1].classes) == 6
    assert len(load_ready_model("eukaryote").classes_) == 10


def test_a_wrong_name_is_answered_with_the_right_ones(capsys):
    assert main(["predict", "eukaryotes", "new.faa"]) != 0
    assert "models are eukaryote, eukaryote-multilabel, prokaryote" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"eukaryote.*prokaryote"):
        load_ready_model("plant")


def test_without_the_extra_the_error_gives_the_install_command(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "rawa_accel.proteins._esm.encoder", None)
    assert main(["predict", "eukaryote", "new.faa", "-o", "out.csv"]) != 0
    assert 'pip install ".[esm]"' in capsys.readouterr().err
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize("options", [[], ["--features", "pseaac"]])
def test_fit_points_to_esm_unless_the_features_were_chosen(options, capsys):
    assert main(["fit", "new.faa", "-o", "model.rawa", "--no-search", *options]) == 0
    assert ("--features esm" in capsys.readouterr().out) == (not options)
