"""Cross-validated accuracy: the paper's protocol, the gain from the walk, and homology folds."""

from functools import partial

import numpy as np
import pandas

from benchmarks.datasets import get_data_path, load_dataset, make_folds
from benchmarks.harness.runner import RAWA, make_measurement
from benchmarks.harness.timer import select_size, time_once
from rawa_accel import RaWaClassifier, RaWaClassifierCV

_WALK_GRID = {"laziness": [0.05, 0.5, 0.8, 0.95], "steps": [0, 1, 2, 4, 8]}
_WALK_DATASETS = {
    "yeast": "Yeast",
    "gneg5": "Gneg-mPLoc, PseAAC",
    "deeploc": "DeepLoc 1, PseAAC",
    "digits": "Digits",
    "letter": "Letter",
    "fashion": "Fashion-MNIST",
}
_MAX_WALK_ROWS = 1500


def run_paper_protocol():
    """Yield the paper's Table 1 for one shuffle, and the times of its two grid searches."""
    from rawa_accel.evaluation import evaluate  # It needs Polars, which a GPU image may lack.

    options = {"folds": select_size(10, 2), "svm": True, "scores": False, "backend": "numpy"}
    result = evaluate(*load_dataset("yeast"), protocol="paper", **options)
    for column, model in {RAWA: result.rawa, "SVC": result.svm}.items():
        metrics = model.metrics
        for index in np.argsort(-metrics.sizes, kind="stable"):
            rates = {"sensitivity": metrics.sensitivity[index]}
            if not np.isnan(metrics.precision[index]):
                rates["precision"] = metrics.precision[index]
            yield make_measurement(str(metrics.classes[index]), rates, column)
        yield make_measurement("Accuracy", {"accuracy": metrics.accuracy}, column)
        timing = {"seconds": model.seconds, "accuracy": metrics.accuracy}
        task = "The paper's protocol on yeast"
        yield make_measurement(task, timing, column) | {"section": "search"}
    yield make_measurement("Accuracy with t = 0", {"accuracy": result.curves.accuracy[0, 0]})


def select_tuned_settings(X, y):
    """Return the best point without the walk, and the best with it, from one search."""
    results = RaWaClassifierCV(**_WALK_GRID, backend="numpy").fit(X, y).cv_results_
    order = np.lexsort((-results["mean_test_score"], -results["n_resources"]))
    points = [results["params"][index] for index in order]
    return [next(p for p in points if (p["steps"] > 0) == has_walk) for has_walk in (False, True)]


def compute_walk_gain(select_settings, X, y):
    """Return the accuracy with steps=0, and the walk's gain with its standard error."""
    is_correct = np.empty((2, len(y)))
    for train, test in make_folds(y, select_size(5, 2)):
        for row, settings in zip(is_correct, select_settings(X[train], y[train]), strict=True):
            model = RaWaClassifier(**settings, backend="numpy").fit(X[train], y[train])
            row[test] = model.predict(X[test]) == y[test]
    gains = is_correct[1] - is_correct[0]
    error = gains.std(ddof=1) / len(y) ** 0.5
    return {"accuracy": is_correct[0].mean(), "gain": gains.mean(), "gain_error": error}


def measure_walk_gain():
    comparisons = {"Defaults": lambda X, y: ({"steps": 0}, {}), "Tuned": select_tuned_settings}
    for name, title in _WALK_DATASETS.items():
        X, y = load_dataset(name, _MAX_WALK_ROWS, shuffle=True)
        for column, select_settings in comparisons.items():
            yield make_measurement(title, compute_walk_gain(select_settings, X, y), column)


def compare_homology_folds():
    """Yield the accuracy under three ways to group proteins, and the times of their features."""
    from rawa_accel.evaluation import evaluate
    from rawa_accel.proteins import PseAAC, homology_groups

    table = pandas.read_csv(get_data_path("locations/deeplocpro_folds.csv.xz"))
    table = table[:: select_size(1, 40)]
    sequences, results = table["sequence"].tolist(), {}
    functions = {"PseAAC": PseAAC().transform, "homology_groups": homology_groups}
    for name, function in functions.items():
        results[name], seconds = time_once(partial(function, sequences))
        task = f"`{name}`, {len(sequences):,} proteins"
        yield make_measurement(task, {"seconds": seconds}) | {"section": "proteins"}
    groupings = {
        "Homology groups": results["homology_groups"],
        "DeepLocPro's partitions": table["fold"],
        "Random folds": None,
    }
    options = {"protocol": "defaults", "standardize": True, "scores": False, "backend": "numpy"}
    for task, groups in groupings.items():
        metrics = evaluate(results["PseAAC"], table["label"], groups=groups, **options).rawa.metrics
        columns = {"Accuracy": metrics.accuracy, "Balanced accuracy": metrics.balanced_accuracy}
        for column, accuracy in columns.items():
            yield make_measurement(task, {"accuracy": accuracy}, column)
