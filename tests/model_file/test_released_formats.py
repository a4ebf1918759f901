"""Files that earlier releases wrote open whole. Never regenerate the samples."""

import json
import zipfile
from pathlib import Path

import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import Pipeline

from rawa_accel import load
from rawa_accel._model_file.archive import read_archive
from rawa_accel._model_file.saved_model import VERSION
from rawa_accel.cli import main
from rawa_accel.pipeline import save_pipeline

SAMPLES = Path(__file__).with_name("samples")
QUERIES = [[1.0, 0.5], [-1.0, 2.0]]
# What 0.2.0 gave: the first query's probabilities, and both labels.
EXPECTED = {
    "multilabel-2": ([0.7348219719, 0.2993366562, 0.2005841059], [[1, 0, 0], [0, 1, 0]]),
    "landmarks-2": ([0.4401508935, 0.2883624663, 0.2714866402], ["a", "b"]),
    "calibrated-2": ([0.5204671504, 0.373577912, 0.1059549376], [0, 1]),
    "absent-2": ([0.7772298963, 0.0, 0.2227701037], [0, 2]),
    "projection-2": ([0.4082549236, 0.1714039436, 0.4203411328], [2, 1]),
}


def save_model(model, path):
    if isinstance(model, Pipeline):
        save_pipeline(path, model)
    else:
        model.save(path)


def read_steps(path):
    with open(path, "rb") as file:
        return read_archive(file, VERSION)[1]


def assert_contains(actual, expected):
    """Assert that `actual` has each key and value of `expected`, at any depth."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", EXPECTED)
def test_version_2_file_predicts_as_released(name, tmp_path):
    probabilities, labels = EXPECTED[name]
    model = load(SAMPLES / f"{name}.rawa")
    save_model(model, tmp_path / "copy.rawa")
    for loaded in (model, load(tmp_path / "copy.rawa")):
        assert_allclose(loaded.predict_proba(QUERIES)[0], probabilities, atol=1e-6)
        assert loaded.predict(QUERIES).tolist() == labels


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*-2.rawa")), ids=lambda path: path.stem)
def test_resaving_version_2_file_keeps_every_key(path, tmp_path):
    assert json.loads(zipfile.ZipFile(path).read("model.json"))["version"] == 2
    save_model(load(path), tmp_path / "copy.rawa")
    steps = read_steps(tmp_path / "copy.rawa")
    classifier = steps[-1].get("best_estimator", steps[-1])
    classifier |= classifier["metadata"] | {"type": "RaWaClassifier"}  # Version 3 nests these.
    for step in steps:
        step["output"] = None if step["output"] == "default" else step["output"]
    assert_contains(steps, read_steps(path))


@pytest.mark.parametrize(
    ("name", "neighbours", "training"),
    [
        ("multilabel-2", ["P52", "P24"], "60 rows."),
        ("landmarks-2", ["P50", "P58"], "60 rows in 30 groups."),
    ],
)
def test_version_2_file_keeps_training_metadata(name, neighbours, training, tmp_path, capsys):
    model, data = str(SAMPLES / f"{name}.rawa"), tmp_path / "new.csv"
    data.write_text("id,mass,charge\nnear,1.0,0.5\nfar,90,90\n")
    assert main(["predict", model, str(data), "--neighbours", "1"]) == 0
    rows = [line.split(",") for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[5] for row in rows] == ["", "far from all training rows"]
    assert [row[7] for row in rows] == neighbours
    assert main(["info", model]) == 0
    assert f"Trained on: {training}" in capsys.readouterr().out


def test_version_3_file_imputes_encodes_and_clips():
    rows = pl.DataFrame({"mass": [None, 3.5], "tissue": ["lung", "liver"]})
    expected = [
        [0.2340433784, 0.6294693338, 0.1364872879],
        [0.0169871412, 0.0632967157, 0.9197161431],
    ]
    assert_allclose(load(SAMPLES / "encoded-3.rawa").predict_proba(rows), expected, atol=1e-6)
