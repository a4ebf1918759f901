"""The jobs of `gpu_check.py`. Each takes the name of a library, and raises on a wrong result."""

import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from math import inf
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest import SkipTest

import numpy as np

from benchmarks.datasets import make_proteins, make_synthetic_split
from benchmarks.esm_peer import make_transformers_embedder, save_random_model
from benchmarks.harness import accuracy
from benchmarks.harness.results import ROOT
from benchmarks.harness.runner import RAWA, make_measurement
from benchmarks.harness.timer import select_size, time_call
from benchmarks.peers import ARRAY_PEERS
from rawa_accel import RaWaClassifier, RaWaClassifierCV
from rawa_accel._backends import open_backend

MODEL_ROWS = 50_000
_QUERY_ROWS = 2_000_000
# Drawing gigabytes of distinct rows would take longer than the job, so the queries repeat.
_DISTINCT_QUERY_ROWS = 62_500

_time_warm_call = partial(time_call, single_run_seconds=inf)


def get_predict_task(n_features):
    return f"Predict {_QUERY_ROWS:,} rows, n = {MODEL_ROWS:,}, d = {n_features}"


def get_fit_task(n_features, size=MODEL_ROWS):
    return f"Fit n = {size:,}, d = {n_features}"


def _get_device(library):
    """Return "gpu". Under `--tiny`, only CuPy's mock is a GPU."""
    return "gpu" if library == "cupy" else select_size("gpu", "cpu")


def _get_implementation(library):
    return RAWA if library == "cupy" else f"{RAWA} on {library}"


def _make_classifier(library, **parameters):
    return RaWaClassifier(backend=library, device=_get_device(library), **parameters)


def _iterate_prediction_inputs():
    """Yield the feature count, the data, the float32 queries and the number of kernel values."""
    for n_features in select_size([8, 89, 320, 1024], [8]):
        data = make_synthetic_split(MODEL_ROWS, n_features, _DISTINCT_QUERY_ROWS)
        data = data.convert_to_float32()
        queries = np.tile(data.X_test, (select_size(_QUERY_ROWS // _DISTINCT_QUERY_ROWS, 1), 1))
        yield n_features, data, queries, len(data.X) * len(queries)


def measure_prediction(library):
    name = _get_implementation(library)
    for n_features, data, queries, pair_count in _iterate_prediction_inputs():
        task, model = get_predict_task(n_features), _make_classifier(library).fit(data.X, data.y)
        for suffix, method, check in [
            ("", model.predict, accuracy.check_labels),
            (", scores", model.decision_function, accuracy.check_scores),
        ]:
            result, metrics = _time_warm_call(partial(method, queries))
            metrics["pairs_per_second"] = pair_count / metrics["seconds"]
            yield make_measurement(
                task + suffix, metrics, name, error=check(model, queries, result)
            )
    _, metrics = _time_warm_call(partial(model.predict, queries[:1]))
    yield make_measurement(f"Predict one row, d = {n_features}", metrics, name)


def measure_peer_prediction(library):
    peer = ARRAY_PEERS[library](_get_device(library))
    for n_features, data, queries, pair_count in _iterate_prediction_inputs():
        # The speed does not depend on the coefficients, so they are random.
        values = np.random.default_rng(0).normal(0, len(data.X) ** -0.5, (len(data.X), 10))
        model = SimpleNamespace(centres_=data.X, dual_coef_=values, classes_=np.arange(10))
        model.gamma_, model.kernel = data.compute_gamma(), "rbf"
        predict = peer.make_predictor(data.X, values, model.gamma_)
        predict(queries[:_DISTINCT_QUERY_ROWS])
        labels, metrics = time_call(partial(predict, queries))
        accuracy.check_labels(model, queries, labels)
        metrics["pairs_per_second"] = pair_count / metrics["seconds"]
        yield make_measurement(get_predict_task(n_features), metrics, library)


def measure_fit(library, size=MODEL_ROWS, widths=(89, 1024), **parameters):
    for n_features in widths[: select_size(None, 1)]:
        data = make_synthetic_split(size, n_features, 2000)
        model = _make_classifier(library, **parameters)
        _, metrics = time_call(partial(model.fit, data.X, data.y), single_run_seconds=20)
        metrics["accuracy"] = model.score(data.X_test, data.y_test)
        if size <= MODEL_ROWS or model.n_landmarks:  # A larger float64 fit would take minutes.
            metrics["error"] = accuracy.check_fit(model, data.X, data.y, data.X_test)
        suffix = "".join(f", {name} = {value}" for name, value in parameters.items())
        task = get_fit_task(n_features, size) + suffix
        yield make_measurement(task, metrics, _get_implementation(library))


def measure_landmark_fit(library):
    return measure_fit(library, 1_000_000, [32], n_landmarks=select_size(2000, 30))


def measure_peer_fit(library):
    peer = ARRAY_PEERS[library](_get_device(library))
    for n_features in select_size([89, 1024], [89]):
        data = make_synthetic_split(MODEL_ROWS, n_features, 200)
        gamma, targets = data.compute_gamma(), accuracy.encode_one_hot(data.y)
        model = _make_classifier(library, gamma=gamma, precision="float64")
        fit = partial(peer.fit, data.X, targets, gamma, model.laziness, model.regularization)
        coefficients, metrics = time_call(fit, single_run_seconds=10)
        scores = accuracy.compute_kernel(data.X_test, data.X, gamma) @ coefficients
        accuracy.check_scores(model.fit(data.X, data.y), data.X_test, scores)
        yield make_measurement(get_fit_task(n_features), metrics, library)


def measure_scaling(library):
    """Compare the GPU with this machine's CPU, to find the n from which the GPU is faster."""
    for size in select_size([1000, 3000, 10_000, 30_000], [120]):
        data = make_synthetic_split(size, 89, 100_000)
        models = {_get_implementation(library): _make_classifier(library)}
        models[f"{RAWA} on numpy"] = RaWaClassifier(backend="numpy")
        for name, model in models.items():
            _, metrics = _time_warm_call(partial(model.fit, data.X, data.y))
            yield make_measurement(get_fit_task(89, size), metrics, name)
            labels, metrics = _time_warm_call(partial(model.predict, data.X_test))
            accuracy.check_labels(model, data.X_test, labels)
            yield make_measurement(f"Predict 100,000 rows, n = {size:,}, d = 89", metrics, name)


def measure_search(library):
    data = make_synthetic_split(4000, test_size=200)
    grid = select_size({}, {"gamma": [0.01], "regularization": [0.1, 1], "cv": 2})
    search = RaWaClassifierCV(backend=library, device=_get_device(library), **grid)
    _, metrics = time_call(partial(search.fit, data.X, data.y), single_run_seconds=15)
    error = accuracy.check_fit(search.best_estimator_, data.X, data.y, data.X_test)
    task = "Default search, n = 4,000, d = 89"
    yield make_measurement(task, metrics, _get_implementation(library), error=error)


def measure_esm(library):
    """Time ESM with random weights, which need no download and do not change the speed."""
    from rawa_accel.proteins import ESM

    sequences, device = make_proteins(300, max_length=1022), select_size("cuda", "cpu")
    residue_count = sum(map(len, sequences))
    for size, shape in select_size({"8M": (6, 320), "150M": (30, 640)}, {"tiny": (1, 40)}).items():
        with TemporaryDirectory() as directory:
            save_random_model(directory, *shape)
            make_featurizer = partial(ESM, directory, cache=False, device=device)
            actual = make_featurizer(precision="float32").transform(sequences)
            _, metrics = time_call(partial(make_featurizer().transform, sequences))
            embed = make_transformers_embedder(directory, device)
            embed(sequences[:1])
            expected, peer_metrics = time_call(partial(embed, sequences))
        metrics["error"] = accuracy.check_error(np.abs(actual - expected).max())
        for name, values in {RAWA: metrics, library: peer_metrics}.items():
            rate = residue_count / values["seconds"]
            yield make_measurement(f"ESM-2 {size}", values, name, residues_per_second=rate)


def _run_program(command):
    environment = os.environ | {"RAWA_REQUIRE_GPU": "1"}
    with subprocess.Popen(command, cwd=ROOT, env=environment) as process:
        try:
            process.wait()
        except KeyboardInterrupt:  # The program got the signal too, and needs time to report.
            process.wait()
    if process.returncode:
        raise RuntimeError(f"The program exited with status {process.returncode}.")
    return []


def run_tests(library):
    # Where pytest-benchmark is installed, it warns under xdist, and warnings are errors here.
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:benchmark"]
    workers = ["-n", str(max(1, min(6, os.cpu_count() // 2)))] if find_spec("xdist") else []
    full_selection = [*workers, "-m", "gpu", "-k", f"{library}-gpu"]
    tiny_selection = ["tests/backends/test_backends.py", "-k", f"{library} and indefinite"]
    return _run_program(command + select_size(full_selection, [*tiny_selection, "-m", "not gpu"]))


def run_sanitizer(tool, library):
    command = [sys.executable, "-m", "tests.backends.cupy.sanitizer_target"]
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    command = select_size(["compute-sanitizer", *options, *command], [*command, "--tiny"])
    if shutil.which(command[0]) is None:
        raise SkipTest(f"{command[0]} is not installed")
    return _run_program(command)


def run_on_library(function, library):
    """Yield from `function(library)`. Under `--tiny`, CuPy is the tests' mock."""
    if find_spec(library) is None:
        raise SkipTest(f"{library} is not installed")
    from tests.backends.cupy.mock import install_mock

    with install_mock() if select_size(False, library == "cupy") else nullcontext():
        measurement = None
        for measurement in function(library):
            yield measurement
        if measurement and library == "cupy":
            failures = open_backend("cupy").validator.failures
            assert not failures, f"The generic path ran in place of {failures}."
