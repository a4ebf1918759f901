"""Files that were altered are refused, in the same words by `load` and by `rawa predict`."""

import io
import shutil
import tracemalloc
import zipfile

import numpy as np
import pytest

from rawa_accel import load
from rawa_accel._model_file import ModelFileError
from rawa_accel.pipeline._inference import BatchPredictor
from tests.model_file.test_storage import SAMPLES, rewrite
from tests.samples import run_python

MISSING = object()


@pytest.fixture
def sample(tmp_path):
    return lambda name: shutil.copy(SAMPLES / f"{name}.rawa", tmp_path / "model.rawa")


def assert_refused(path, cause):
    for opener in (load, BatchPredictor):
        with pytest.raises(ModelFileError, match=cause):
            opener(path)


def encode_npy(array):
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()


def alter(path, key_path, value):
    """Set the entry at a key path such as "0.kernel.name". A function maps the array there."""

    def change(index, members):
        *parents, key = (int(part) if part.isdigit() else part for part in key_path.split("."))
        entry = index["steps"]
        for part in parents:
            entry = entry[part]
        if callable(value):
            name = entry[key]["$array"]
            members[name] = encode_npy(value(np.load(io.BytesIO(members[name]))))
        elif value is MISSING:
            del entry[key]
        else:
            entry[key] = value

    rewrite(path, change)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("name", "key_path", "value", "cause"),
    [
        ("table", "2.kernel.name", "poly", "kernel must be one of"),
        ("table", "2.kernel.gamma", 0, "gamma must be above 0"),
        ("table", "2.kernel.gamma", "1", "gamma must be a finite number"),
        ("table", "2.kernel.mean", lambda a: a + np.inf, "mean has NaN or infinity"),
        ("table", "2.kernel", None, "centres, but no kernel"),
        ("table", "2.coefficients", lambda a: a * np.nan, "coefficients has NaN"),
        ("table", "2.coefficients", lambda a: a * 0 + 1e308, "too large"),
        ("table", "2.coefficients", lambda a: a.astype(complex), "not an array of floats"),
        ("table", "2.coefficients", lambda a: a[:, :2], "shapes"),
        ("table", "2.centres", lambda a: a[:-1], "shapes"),
        ("table", "2.centres", lambda a: np.empty((10**12, 0)), "shapes"),
        ("table", "2.centres", [[1.0, 2.0]], "not an array of floats"),
        ("table", "2.beta", -1.0, "beta must be"),
        ("table", "2.beta", float("nan"), "beta must be"),
        ("table", "2.beta", 10**400, "damaged"),
        ("table", "2.beta", True, "beta must be"),
        ("table", "2.beta", 1e308, "would overflow"),
        ("table", "2.sharpness", 0, "sharpness must be"),
        ("table", "2.knee", {"$float": "-inf"}, "knee must be"),
        ("table", "2.absent", {"$tuple": [3]}, "absent must be"),
        ("table", "2.absent", {"$tuple": [0, 1]}, "fewer than two classes"),
        ("table", "2.float32", "no", "float32 must be"),
        ("table", "2.classes", lambda a: a[::-1], "distinct and sorted"),
        ("table", "2.classes", lambda a: a[[0, 0, 1]], "distinct and sorted"),
        ("table", "2.classes", "abc", "not an array of labels"),
        ("table", "2.feature_names", ["a"], "names of 2 columns"),
        ("table", "2.parameters.kernel", "poly", "kernel must be one of"),
        ("table", "2.parameters.steps", "1", "steps must be"),
        ("table", "2.parameters.backend", "jax", "unknown entries: 'backend'"),
        ("table", "2.parameters.steps", MISSING, "lacks 'steps'"),
        ("table", "2.extra", 1, "extra"),
        ("table", "2.type", 7, "type cannot be of type int"),
        ("table", "1.scale", lambda a: a * 0, "scale must be above 0"),
        ("table", "1.mean", lambda a: a * np.nan, "mean has NaN"),
        ("table", "1.scale", lambda a: a[:1], "shapes"),
        ("table", "0.schema.positions", [-1, 2], "position must be"),
        ("table", "0.schema.positions", [1, 1], "same column"),
        ("table", "0.schema.positions", [1.0, 2.0], "position must be"),
        ("table", "0.schema.names", "ab", "names cannot be of type str"),
        ("table", "0.schema.label", 9, "width must be"),
        ("search", "0.best_index", -1, "best_index must be"),
        ("search", "0.best_index", 99, "damaged"),
        ("search", "0.results.mean_test_score", lambda a: a[:1], "does not match its points"),
        ("search", "0.parameters.gamma", [1, -1], "gamma must be"),
        ("search", "0.best_estimator.beta", 0, "beta must be above 0"),
        ("pseaac", "0.parameters.lags", 10**9, "lags must be"),
        ("pseaac", "0.parameters.lags", 5, "takes 69 features, not 25"),
        ("pseaac", "0.parameters.weight", -1, "weight must be"),
    ],
)
def test_wrong_value_is_refused(sample, version, name, key_path, value, cause):
    path = sample(f"{name}-{version}")
    alter(path, key_path, value)
    assert_refused(path, cause)


@pytest.mark.parametrize(
    ("key_path", "value", "cause"),
    [
        ("0.parameters.device", "gpu", "unknown entries: 'device'"),
        ("0.parameters.revision", "../../elsewhere", "revision cannot be"),
        ("0.source.revision", "a/../../elsewhere", "revision cannot be"),
        ("0.source.digest", "", "digest cannot be"),
        ("0.source.width", 10**12, "number of features"),
        ("0.source", None, "source cannot be"),
    ],
)
def test_wrong_esm_recipe_is_refused(sample, key_path, value, cause):
    path = sample("esm-1")
    alter(path, key_path, value)
    assert_refused(path, cause)


def test_file_cannot_choose_where_searches_are_cached(sample, tmp_path):
    path, parameters = sample("pseaac-1"), {"pssm_dir": None, "blast_db": "db"}
    parameters["cache_dir"] = str(tmp_path / "made")
    alter(path, "0", {"type": "PSSMMean", "parameters": parameters, "source": None})
    assert_refused(path, "unknown entries: 'cache_dir'")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda index: index["steps"].reverse(), "out of order"),
        (lambda index: index["steps"][0].update(name="standardscaler"), "same name"),
        (lambda index: index["steps"][0].update(name=None), "name cannot be"),
        (lambda index: index.update(version=0), "version must be"),
        (lambda index: index.update(version="1"), "version must be"),
        (lambda index: index.update(steps={}), "steps cannot be"),
    ],
)
def test_wrong_list_of_steps_is_refused(sample, change, cause):
    path = sample("table-2")
    rewrite(path, lambda index, _: change(index))
    assert_refused(path, cause)


def test_oversized_members_are_refused_before_allocation(sample):
    def declared(shape, descr):
        header = io.BytesIO()
        fields = {"descr": descr, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(header, fields)
        path = sample("table-2")
        rewrite(path, lambda _, members: members.update({"arrays/0.npy": header.getvalue()}))
        return path

    def packed(method, spaces):
        path = sample("table-2")
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w", method) as archive:
            for name, content in members.items():
                archive.writestr(name, content + b" " * spaces * (name == "model.json"))
        return path

    assert load(packed(zipfile.ZIP_DEFLATED, 0)).classes_.tolist() == ["a", "b", "c"]
    for make, cause in [
        (lambda: declared((10**6, 10**6), "<f8"), "declares the shape"),
        (lambda: declared((10**8,), "<f8"), "declares the shape"),
        (lambda: declared((10**12,), "<U0"), "declares the shape"),
        (lambda: packed(zipfile.ZIP_DEFLATED, 2**24), "would unpack to"),
        (lambda: packed(zipfile.ZIP_BZIP2, 0), "other than deflate"),
    ]:
        path = make()
        tracemalloc.start()
        try:
            assert_refused(path, cause)
            assert tracemalloc.get_traced_memory()[1] < 2**21
        finally:
            tracemalloc.stop()


def test_reading_a_file_does_not_import_scikit_learn():
    run_python(
        "import sys; from rawa_accel._model_file import read_model\n"
        f"for name in ('table-2', 'search-2', 'esm-1'): read_model(f'{SAMPLES}/{{name}}.rawa')\n"
        "assert 'sklearn' not in sys.modules"
    )
