import numpy as np
import pandas as pd
import polars as pl
import pytest

from rawa_accel import load
from rawa_accel.cli import main
from rawa_accel.io import Dataset
from rawa_accel.pipeline import fit_pipeline, save_pipeline
from rawa_accel.pipeline._fit import sample_dataset
from rawa_accel.pipeline._inputs import InputOptions
from rawa_accel.pipeline._training_set import read_training_set
from rawa_accel.proteins import PseAAC
from tests.proteins.samples import make_protein

RNG = np.random.default_rng(0)
CODES = np.arange(40) % 2 * 8 + 2
X = RNG.normal(size=(40, 3)) * [1, 1, 50] + CODES[:, None]
SITES = np.where(CODES == 2, "CYT", "NUC")
COLUMNS = {"id": [f"P{i}" for i in range(40)], "x": X[:, 0], "y": X[:, 1], "z": X[:, 2]}
SEQUENCES = ["".join(RNG.choice(list("MKLVE" if c == 2 else "MWDPE"), 60)) for c in CODES]


def test_file_a_frame_and_arrays_give_the_commands_model(tmp_path, capsys):
    table, families = tmp_path / "train.csv", np.arange(40) // 4
    columns = COLUMNS | {"family": families, "site": SITES}
    pl.DataFrame(columns).write_csv(table)
    assert main(["fit", str(table), "--groups", "family", "-o", str(tmp_path / "m.rawa")]) == 0
    expected, lines = load(tmp_path / "m.rawa").predict_proba(X), []
    for model in [
        fit_pipeline(table, groups="family", report=lines.append),
        fit_pipeline(pd.DataFrame(columns), label="site", groups="family"),
        fit_pipeline(pl.DataFrame(COLUMNS), SITES, groups=families),
        fit_pipeline(X, SITES, groups=families),
    ]:
        np.testing.assert_allclose(model.predict_proba(X), expected)
        save_pipeline(tmp_path / "again.rawa", model)
        np.testing.assert_allclose(load(tmp_path / "again.rawa").predict_proba(X), expected)
    assert capsys.readouterr().out.splitlines()[:-1] == lines


@pytest.mark.parametrize("y", [CODES, CODES == 2, CODES.astype(float), pd.Categorical(CODES)])
def test_labels_keep_their_type(y):
    frame = pd.DataFrame(COLUMNS | {"label": y})
    for model, rows in [
        (fit_pipeline(frame, search=False, standardize=True), frame),
        (fit_pipeline(pd.DataFrame(X), y, search=False, standardize=True), X),
        (fit_pipeline(X.tolist(), list(y), search=False, standardize=True), X),
        (fit_pipeline(SEQUENCES, y, search=False), SEQUENCES),
    ]:
        assert model.predict(rows).dtype == np.asarray(y).dtype
        assert model.score(rows, y) == 1


def test_rows_are_left_out_as_from_a_file():
    y = pd.Series([None, "unknown", "other", *SITES[3:]], dtype="string")
    frame = pd.DataFrame({"vector": list(X), "mass": X[:, 0]})
    for data, options in (frame, {"ignore": "mass"}), (SEQUENCES, {}):
        lines, warnings = [], []
        options |= {"unlabelled": "other", "drop_unusable": True, "warn": warnings.append}
        model = fit_pipeline(data, y, search=False, report=lines.append, **options)
        assert lines[0].startswith("Read 37 ")
        assert len(warnings) == 3
        assert set(model.predict(data)) == {"CYT", "NUC"}
    assert isinstance(model[0], PseAAC)
    with pytest.warns(UserWarning, match="Left out 1 unlabelled"):
        fit_pipeline(X, ["?", *SITES[1:]], search=False)


@pytest.mark.parametrize(
    ("data", "y", "options", "message"),
    [
        (X, None, {}, "labels from y"),
        (X, SITES[1:], {}, "y must have one value for each row"),
        (X[:, 0], SITES, {}, "X must be a table"),
        (np.ma.masked_where(np.indices(X.shape)[0] == 4, X), SITES, {}, "Row 5.* missing"),
        (X, SITES, {"features": "esm"}, "^features is for sequences"),
        (X, SITES, {"groups": [0] * 40, "warn": print}, r"\(search=False\)"),
        (SEQUENCES, SITES, {"features": "paper"}, "Give pssm_dir or blast_db"),
        (SEQUENCES, ["", *SITES[1:]], {}, "with drop_unusable"),
        ("train.csv", SITES, {}, "its own labels"),
    ],
)
def test_error_spells_options_as_keywords(data, y, options, message):
    with pytest.raises(ValueError, match=message):
        fit_pipeline(data, y, **options)


def test_homologues_are_grouped_unless_there_are_other_groups():
    relatives = [make_protein(40, seed=row) + end for row in range(6) for end in "AW"]

    def read_groups(groups=None, **options):
        inputs = InputOptions.from_keywords(**options)
        return read_training_set(relatives, inputs, ["a", "b"] * 6, groups)[0].groups

    assert read_groups().tolist() == [row // 2 for row in range(12)]
    assert read_groups(list("abcdefghijkl")).tolist() == list("abcdefghijkl")
    assert read_groups(homology=False) is None


def test_search_sample_of_many_small_classes_has_whole_classes():
    labels = np.arange(20_000) % 10_000
    sample = sample_dataset(Dataset(labels[:, None] * 1.0, labels), 3600, 0)
    assert np.unique(sample.labels, return_counts=True)[1].tolist() == [2] * 1000
