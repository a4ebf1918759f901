"""The model file."""

import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import Pipeline

from rawa_accel import RaWaClassifier, load
from rawa_accel._model_file import ModelFileError, is_model_file
from rawa_accel.pipeline._persistence import save_pipeline
from tests import reference
from tests.core.test_tolerance import WORKED, WORKED_QUERIES
from tests.samples import make_blobs

X, Y, Q = make_blobs()
SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def saved(tmp_path):
    RaWaClassifier().fit(X, Y).save(tmp_path / "model.rawa")
    return tmp_path / "model.rawa"


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    index = json.loads(members["model.json"])
    change(index, members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"model.json": json.dumps(index)}).items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    ("parameters", "rows", "classes"),
    [
        ({}, X, np.array([2**40, -5, 7])),
        ({"class_weight": {"$a": 2, "é": 0.5}}, X, np.array(["$a", "é", "007"], object)),
        ({"class_weight": {np.int64(1): 2}, "gamma": np.float32(0.5)}, X, np.arange(3)),
        (
            {"kernel": "exponential", "n_landmarks": 9},
            X.astype("f4"),
            np.array([True, False, True]),
        ),
        ({"kernel": "precomputed"}, reference.compute_kernel(X, X, 1), np.array(["a", "bb", "c"])),
        ({"random_state": None}, pd.DataFrame(X, columns=list("abcd")), np.arange(3.0)),
    ],
)
def test_classifier_round_trip(tmp_path, parameters, rows, classes):
    model = RaWaClassifier(**parameters).fit(rows, classes[Y])
    model.save(tmp_path / "model.rawa")
    for copy in (load(tmp_path / "model.rawa"), pickle.loads(pickle.dumps(model))):
        assert copy.get_params() == model.get_params()
        assert vars(copy).keys() == vars(model).keys()
        for name in (name for name in vars(model) if name.endswith("_")):
            assert_array_equal(getattr(copy, name), getattr(model, name), strict=True)
        assert_array_equal(copy.predict(rows), model.predict(rows), strict=True)
        assert_array_equal(copy.predict_proba(rows), model.predict_proba(rows))


def test_random_state_object_is_saved(tmp_path):
    model = RaWaClassifier(random_state=np.random.RandomState(3)).fit(X, Y)
    model.save(tmp_path / "model.rawa")
    assert load(tmp_path / "model.rawa").random_state.rand() == model.random_state.rand()


def test_any_backend_opens_the_file(saved, target):
    model = load(saved, **target.options)
    assert model.backend == target.name
    reference.assert_within_tolerance(model, X, Y, Q, 1e-10)


def test_file_of_format_version_1_opens():
    model = load(Path(__file__).with_name("version-1.rawa"))
    assert_allclose(model.decision_function(WORKED_QUERIES), WORKED[0][1], atol=1e-8)
    assert model.predict(WORKED_QUERIES).tolist() == ["a", "b"]


SAMPLE_QUERIES = {
    "table": pd.DataFrame({"mass": [150.0], "charge": [1.0]}),
    "search": [[1.0, 1.5]],
    "pseaac": ["MKRPKESKDRKSPEKLLAVGCNDYWT" * 3],
}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("table-1", [0.1988772883, 0.654042577, 0.1470801347]),
        ("search-1", [0.290766574, 0.5558022262, 0.1534311997]),
        ("pseaac-1", [0.0696631751, 0.8362048848, 0.0941319401]),
        ("table-2", [0.2002706462, 0.6743200172, 0.1254093366]),
        ("search-2", [0.3026084442, 0.5727859371, 0.1246056187]),
        ("pseaac-2", [0.0624766079, 0.8328870185, 0.1046363737]),
    ],
)
def test_file_of_each_version_gives_the_probabilities_that_it_gave(tmp_path, name, expected):
    model = load(SAMPLES / f"{name}.rawa")
    again = tmp_path / "again.rawa"
    save_pipeline(again, model) if isinstance(model, Pipeline) else model.save(again)
    for each in (model, load(again)):
        assert_allclose(each.predict_proba(SAMPLE_QUERIES[name[:-2]])[0], expected, atol=1e-9)


def test_truncated_model_file_is_recognized(saved, tmp_path):
    assert is_model_file(saved)
    assert is_model_file(SAMPLES / "table-1.rawa")
    saved.write_bytes(saved.read_bytes()[:200])
    assert is_model_file(saved)
    with zipfile.ZipFile(saved, "w") as archive:
        archive.writestr("model.json", '{"format": "layers-model"}')
    assert not any(map(is_model_file, [saved, __file__, tmp_path, tmp_path / "absent"]))


def test_truncated_or_damaged_file_is_refused(saved):
    content = saved.read_bytes()
    inside = content.index(load(saved).dual_coef_.tobytes()[:8])
    flipped = content[:inside] + bytes([content[inside] ^ 1]) + content[inside + 1 :]
    for broken in (b"", content[:100], content[:-30], flipped, pickle.dumps([1]), b"id,label\n"):
        saved.write_bytes(broken)
        with pytest.raises(ModelFileError, match="not a RaWa model file, or it is truncated"):
            load(saved)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda index, _: index.update(version=4), "version 4.*Upgrade"),
        (lambda index, _: index["steps"][0].update(type="Future"), "Future.*Upgrade"),
        (lambda index, _: index.update(format="other"), "not a RaWa model"),
        (lambda index, _: index["steps"][0].pop("beta"), "damaged"),
        (lambda index, _: index["steps"][0].update(centres=index["steps"][0]["classes"]), "twice"),
        (lambda _, members: members.pop("arrays/1.npy"), "damaged"),
    ],
)
def test_newer_or_altered_file_is_refused(saved, change, cause):
    rewrite(saved, change)
    with pytest.raises(ModelFileError, match=cause):
        load(saved)


def test_pickle_inside_is_never_read(saved, tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}], object))
    content = (tmp_path / "objects.npy").read_bytes()
    rewrite(saved, lambda _, members: members.update({"arrays/0.npy": content}))
    with pytest.raises(ModelFileError, match="allow_pickle"):
        load(saved)


def test_failed_save_leaves_the_old_file_and_nothing_else(saved, monkeypatch):
    before = saved.read_bytes()

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        RaWaClassifier(steps=5).fit(X, Y).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_saving_keeps_a_files_permissions_and_follows_a_link(saved):
    saved.chmod(0o600)
    link = saved.with_name("link.rawa")
    link.symlink_to(saved)
    RaWaClassifier(steps=5).fit(X, Y).save(link)
    assert load(saved).steps == 5
    assert saved.stat().st_mode & 0o777 == 0o600


def test_missing_file_and_directory_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        load(tmp_path / "absent.rawa")
    with pytest.raises(FileNotFoundError, match="Cannot write"):
        RaWaClassifier().fit(X, Y).save(tmp_path / "absent" / "model.rawa")
