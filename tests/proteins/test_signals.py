"""Sorting motifs, and the description of a protein's signals."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rawa_accel.proteins import build_residue_table, describe_signals
from rawa_accel.proteins._signals import MOTIFS, compute_motif_flags

FILLER = "DEN" * 30


@pytest.mark.parametrize(
    ("name", "sequence", "expected"),
    [
        ("pts1", FILLER + "SKL", "PTS1 SKL at 91-93"),
        ("pts2", "MSQRLQSIKDHL" + FILLER, "PTS2 RLQSIKDHL at 4-12"),
        ("kdel", FILLER + "KDEL", "ER retention KDEL at 91-94"),
        ("dilysine", FILLER + "KKTN", "ER retrieval KKTN at 91-94"),
        ("caax", FILLER + "CVIM", "prenylation CVIM at 91-94"),
        ("lipobox", "MKATKLVLGAVILGSTLLAGC" + FILLER, "lipobox LAGC at 18-21"),
        ("tat", "MSLSRRQFIQ" + FILLER, "twin arginine SRRQFI at 4-9"),
        ("lpxtg", FILLER + "LPETG" + FILLER[:30], "sortase LPETG at 91-95"),
    ],
)
def test_motif_is_found_only_near_its_terminus(name, sequence, expected):
    sequences = [sequence, FILLER + sequence + FILLER, "M"]
    assert describe_signals(sequences, None, MOTIFS[name].kingdom) == [expected, "", ""]
    assert compute_motif_flags(sequences, [name]).tolist() == [[True], [False], [False]]


def test_describe_signals_omits_motifs_of_other_kingdom():
    assert describe_signals([FILLER + "SKL"], None, "prokaryote") == [""]
    assert describe_signals([FILLER + "SKL"], None, None) == ["PTS1 SKL at 91-93"]


def test_describe_signals_reports_heaviest_region_that_was_read():
    weights = np.zeros(93)
    weights[20:50], weights[60:75] = np.nan, 1 / 15
    assert describe_signals([FILLER + "SKL", "MK"], [weights, np.ones(2) / 2], "eukaryote") == [
        "PTS1 SKL at 91-93; attention at 61-75",
        "attention at 1-2",
    ]


def test_build_residue_table_has_one_row_per_residue():
    table = build_residue_table(["a", "b"], ["MK", "W"], [np.array([0.25, 0.75]), np.ones(1)])
    assert (table["id"], table["residue"]) == (["a", "a", "b"], ["M", "K", "W"])
    assert_array_equal(table["position"], [1, 2, 1])
    assert_array_equal(table["weight"], [0.25, 0.75, 1])
