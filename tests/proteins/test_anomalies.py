"""Flagging shuffled sequences and fragments, in a model that a user fits."""

import numpy as np
import pytest

from rawa_accel import load
from rawa_accel.cli import main
from rawa_accel.proteins import ANOMALY_NOTES, ESM
from rawa_accel.proteins._esm import anomalies
from tests.proteins.samples import format_fasta, make_protein, needs_esm

SHUFFLED, FRAGMENT = ANOMALY_NOTES


def make_patterned_protein(seed):
    """A made-up family whose members have an order that shuffling destroys."""
    return "M" + make_protein(4, seed) + "GPPGAP" * 4 + make_protein(4, seed + 1000) + "LEEKLKE" * 3


def test_uninformative_detector_has_low_false_positive_rate():
    rng = np.random.default_rng(0)
    real, same, shifted, new = rng.normal(size=(4, 1000, 20))
    lengths = np.full(1000, 30)
    detectors = anomalies.fit_detectors(real, anomalies.Decoys(same, shifted + 1, real[:200] * 0.9))
    assert np.mean(np.array(anomalies.describe_anomalies(detectors, new, lengths)) != "") < 0.04
    assert (
        np.mean(np.array(anomalies.describe_anomalies(detectors, new + 1, lengths)) == FRAGMENT)
        > 0.9
    )
    assert FRAGMENT not in anomalies.describe_anomalies(detectors, new + 1, lengths + 100)


def test_select_training_rows_ignores_order_and_duplicates():
    sequences = [make_patterned_protein(seed) for seed in range(120)]
    again = sequences[::-1] * 2
    assert [sequences[i] for i in anomalies.select_training_rows(sequences)] == [
        again[i] for i in anomalies.select_training_rows(again)
    ]
    assert anomalies.select_training_rows(sequences[:99] * 2) == []


@pytest.mark.parametrize("sequence", ["M", "MK", make_protein(2000)])
def test_any_sequence_gives_decoys(sequence):
    (shuffled,), (fragment,), (isoform,) = anomalies.make_decoys([sequence])
    assert sequence.startswith(isoform)
    assert len(shuffled) in (len(sequence), len(isoform))
    assert 0 < len(fragment) <= 40
    assert fragment in sequence


@needs_esm
def test_fitted_model_flags_anomalies_in_cli_and_python(tmp_path, capsys):
    train, new, path = (str(tmp_path / name) for name in ("train.faa", "new.faa", "model.rawa"))
    with open(train, "w") as file:
        file.write(
            format_fasta((f"P{i}", "ab"[i % 2], make_patterned_protein(i)) for i in range(100))
        )
    real = make_patterned_protein(500)
    queries = [real, "".join(np.random.default_rng(0).permutation(list(real))), real[:20]]
    with open(new, "w") as file:
        file.write(format_fasta((f"Q{i}", "", each) for i, each in enumerate(queries)))
    assert main(["fit", train, "-o", path, "--features", "esm", "--no-search"]) == 0
    capsys.readouterr()
    assert main(["predict", path, new]) == 0
    rows = capsys.readouterr().out.splitlines()[1:]
    assert ["looks like" in row for row in rows] == [False, True, True]

    model = load(path)
    assert model[0].notes(queries[::2]).tolist() == ["", FRAGMENT]
    with pytest.warns(UserWarning, match="of 2 sequences: looks like"):
        model.predict(queries[:2])
    assert not model.set_params(esm__flag_junk=False)[0].notes(queries).any()
    assert ESM().fit(queries).screen_ is None
