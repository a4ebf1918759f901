"""PseAAC, and what all the protein transformers share."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from Bio.Seq import Seq
from Bio.SeqRecord import SeqRecord
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

from rawa_accel import RaWaClassifier
from rawa_accel.io import SequenceRecord
from rawa_accel.proteins import ESM, Protein, PseAAC
from rawa_accel.proteins._sequences import find_sequence_error
from tests.proteins.samples import ACIDS, BLAST_ORDER, make_labelled_proteins, make_protein

# MntP of Escherichia coli, from UniProt.
P76264 = (
    "MNITATVLLAFGMSMDAFAASIGKGATLHKPKFSEALRTGLIFGAVETLTPLIGWGMGMLASRFVLEWNH"
    "WIAFVLLIFLGGRMIIEGFRGADDEDEEPRRRHGFWLLVTTAIATSLDAMAVGVGLAFLQVNIIATALAI"
    "GCATLIMSTLGMMVGRFIGSIIGKKAEILGGLVLIGIGVQILWTHFHG"
)
# In BLAST's order of the acids, which is not the library's.
SCALES = [
    ".62 -2.53 -.78 -.9 .29 -.85 -.74 .48 -.4 1.38 1.06 -1.5 .64 1.19 .12 -.18 -.05 .81 .26 1.08",
    "-.5 3 .2 3 -1 .2 3 0 -.5 -1.8 -1.8 3 -1.3 -2.5 0 .3 -.4 -3.4 -2.3 -1.5",
    "15 101 58 59 47 72 73 1 82 57 57 73 75 91 42 31 45 130 107 43",
]


def chou(sequence, lags=49, weight=0.05):
    """The definition, written literally."""
    scales = np.array([row.split() for row in SCALES], float).T
    scales = (scales - scales.mean(axis=0)) / scales.std(axis=0)
    x = scales[[BLAST_ORDER.index(residue) for residue in sequence if residue in ACIDS]]
    thetas = [np.mean((x[:-k] - x[k:]) ** 2) if k < len(x) else 0 for k in range(1, lags + 1)]
    frequencies = [sequence.count(acid) / len(x) for acid in ACIDS]
    return np.array([*frequencies, *(weight * each for each in thetas)]) / (
        1 + weight * sum(thetas)
    )


def test_worked_values():
    (row,) = PseAAC().fit_transform([P76264])
    assert_allclose(row[[0, 1, 20, 68]], [0.01951767, 0.00092941, 0.01498028, 0.0166533], 0, 5e-9)
    assert row.sum() == pytest.approx(1)


@given(
    st.lists(
        st.text(ACIDS + "XBZUOJ", max_size=200).filter(lambda s: not find_sequence_error(s)),
        min_size=1,
    ),
    st.sampled_from([0, 1, 49, 128, 300]),
    st.sampled_from([0, 0.05, 2]),
)
def test_any_sequences_follow_the_definition(sequences, lags, weight):
    expected = [chou(each, lags, weight) for each in sequences]
    assert_allclose(PseAAC(lags, weight).transform(sequences), expected, rtol=0, atol=1e-11)


def test_row_is_independent_of_batch():
    sequences = [make_protein(length, length) for length in [*range(1, 300), 35_000]]
    features = PseAAC().transform(sequences)
    assert_allclose(features, [chou(each) for each in sequences], rtol=0, atol=1e-13)
    assert_array_equal(features, PseAAC().transform(sequences[::-1])[::-1])
    assert not features[9, 20 + 9 :].any()


def test_a_run_of_one_residue_has_no_negative_correlation():
    features = PseAAC().transform([acid * 500 for acid in ACIDS])
    assert features.min() == 0
    assert_allclose(features, np.eye(20, 69), rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    "given_as",
    [
        lambda s: [s.lower() + "*"],
        lambda s: [f" {s[:9]}--.\r\n{s[9:]}\n"],
        lambda s: [f"X{s[:9]}BZU*{s[9:]}"],
        lambda s: (each for each in [s]),
        lambda s: np.array([s]),
        lambda s: np.array([[s]], "S"),
        lambda s: pd.Series([s], index=[7]),
        lambda s: pd.DataFrame({"sequence": [s]}),
        lambda s: [Protein("a", s)],
        lambda s: [SequenceRecord(1, "a", "", s, "")],
        lambda s: [Seq(s)],
        lambda s: [SeqRecord(Seq(s), "a")],
    ],
)
def test_forms_of_one_sequence_agree(given_as):
    assert_array_equal(PseAAC().transform(given_as(P76264)), PseAAC().transform([P76264]))


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ([], "no sequences"),
        (["MKV", "--*"], "Row 1: the sequence is empty"),
        ([Protein("P9", "XXB")], r"Row 0 \(P9\): the sequence has no standard amino acid"),
        (["MKV7"], "has '7', which is not a residue"),
        (["MKß"], "has 'ß', which is not a residue"),
        ([">P1\nMKV"], "has '>'"),
        (["ACGT" * 10], "looks like DNA or RNA"),
        (["M" * 100_001], "100,001 residues, and the limit is 100,000"),
        (pd.Series(["MKV", None]), "Row 1 is a (float|NoneType), not a protein sequence"),
        (np.zeros((3, 2)), "one column of sequences, not 2"),
    ],
)
def test_error_names_invalid_sequence(X, message):
    with pytest.raises(ValueError, match=message):
        PseAAC().transform(X)


@pytest.mark.parametrize("X", ["MKV", Seq("MKV"), Protein("a", "MKV"), {"a": "MKV"}, Path("a.fa")])
def test_transform_rejects_single_sequence(X):
    with pytest.raises(TypeError, match="Give a list of sequences"):
        PseAAC().transform(X)


@pytest.mark.parametrize(
    "parameters",
    [{"lags": -1}, {"lags": 2.5}, {"lags": 10**9}, {"weight": np.nan}, {"weight": "1"}],
)
def test_pseaac_rejects_invalid_parameters(parameters):
    for method in (PseAAC(**parameters).fit, PseAAC(**parameters).transform):
        with pytest.raises(ValueError, match=f"{next(iter(parameters))} must be"):
            method(["MKV"])


def test_pseaac_follows_scikit_learn_api():
    _, y, sequences = zip(*make_labelled_proteins(), strict=True)
    pipeline = make_pipeline(PseAAC(lags=5), RaWaClassifier())
    assert cross_val_score(pipeline, sequences, y, cv=2).mean() > 0.9
    copy = pickle.loads(pickle.dumps(clone(pipeline).fit(sequences, y)))
    assert tuple(copy.predict(sequences)) == y
    frame = PseAAC(lags=2).set_output(transform="pandas").fit_transform(pd.Series({"a": "MKVL"}))
    assert list(frame.columns[[0, 19, 21]]) == ["pseaac_A", "pseaac_Y", "pseaac_lag2"]
    assert list(frame.index) == ["a"]


def test_sklearn_and_torch_are_imported_lazily():
    code = (
        "import sys; from rawa_accel.io import read_sequences; "
        "assert 'sklearn' not in sys.modules; "
        "from rawa_accel.proteins import ESM; ESM(); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "rawa_accel.proteins._esm.encoder", None)
    with pytest.raises(ImportError, match=r"pip install .*\[esm\]"):
        ESM().fit()
