"""The cost and quality of probabilities, multi-label models, and the outlier note."""

from functools import partial

import joblib
import numpy as np
import pandas
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import f1_score, log_loss
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC

from benchmarks.datasets import (
    TrainTestData,
    get_data_path,
    load_dataset,
    load_split,
    make_folds,
    make_synthetic,
)
from benchmarks.harness.runner import make_measurement
from benchmarks.harness.timer import select_size, time_call, time_once
from rawa_accel import RaWaClassifier


def measure_calibration_cost():
    rng, n_classes = np.random.default_rng(0), select_size(1000, 20)
    y = np.arange(5 * n_classes) % n_classes
    X = 0.6 * rng.normal(size=(n_classes, 128))[y] + rng.normal(size=(len(y), 128))
    inputs = {
        "10,000 × 89, 10 classes": make_synthetic(10_000),
        "5,000 × 128, 1,000 classes": (X, y),
    }
    for title, (X, y) in inputs.items():
        durations = []
        for _ in range(select_size(3, 1)):
            model, fit_seconds = time_once(partial(RaWaClassifier(backend="numpy").fit, X, y))
            # The first access of `beta_` calibrates.
            durations.append((fit_seconds, time_once(partial(getattr, model, "beta_"))[1]))
        fit_seconds, seconds = np.median(durations, axis=0)
        metrics = {"seconds": seconds, "fit_ratio": seconds / fit_seconds}
        yield make_measurement(f"Calibrate {title}", metrics)


def score_probabilities(make_model, splits):
    """Return the accuracy, log loss and calibration error on the test rows of all `splits`."""
    probabilities = np.concatenate(
        [make_model(data.y).fit(data.X, data.y).predict_proba(data.X_test) for data in splits]
    )
    y_test, classes = np.concatenate([data.y_test for data in splits]), np.unique(splits[0].y)
    confidence = probabilities.max(axis=1)
    is_correct = classes[probabilities.argmax(axis=1)] == y_test
    gaps, _ = np.histogram(confidence, bins=15, range=(0, 1), weights=is_correct - confidence)
    return {
        "accuracy": is_correct.mean(),
        "log_loss": log_loss(y_test, probabilities, labels=classes),
        "calibration_error": np.abs(gaps).sum() / len(y_test),
    }


def make_calibrated_svc(y):
    # With a fold count in place of a list, it rejects a class that has fewer rows than folds.
    return CalibratedClassifierCV(SVC(), cv=make_folds(y), n_jobs=-1)


def compare_probabilities():
    X, y = load_dataset(select_size("yeast", "digits"))
    folds = make_folds(y, select_size(10, 2))
    inputs = {
        "Yeast, 10 folds": [TrainTestData(X[a], y[a], X[b], y[b]) for a, b in folds],
        "Letter, n = 8,000": [load_split("letter", 8000)],
    }
    models = {"RaWa": lambda y: RaWaClassifier(backend="numpy"), "SVC": make_calibrated_svc}
    for task, splits in inputs.items():
        for name, make_model in models.items():
            with joblib.parallel_config("threading"):
                scores, metrics = time_call(partial(score_probabilities, make_model, splits), 1)
            yield make_measurement(task, metrics | scores, name)


def predict_label_sets_with_svc(data):
    """Fit one `SVC` per label. Like RaWa, give each row a label if every training row has one."""
    margins = (
        OneVsRestClassifier(SVC(), n_jobs=-1).fit(data.X, data.y).decision_function(data.X_test)
    )
    is_top = margins == margins.max(axis=1, keepdims=True)
    return (margins > 0) | (is_top & data.y.any(axis=1).all())


def predict_label_sets(data):
    return RaWaClassifier(backend="numpy").fit(data.X, data.y).predict(data.X_test)


def compare_multilabel():
    for name, n_labels, size in [("yeast", 14, 1500), ("scene", 6, 1211)]:
        table = pandas.read_csv(get_data_path(f"multilabel/{name}.csv.gz")).to_numpy()
        X, y = table[:, :-n_labels], table[:, -n_labels:].astype(int)
        step = select_size(1, 10)
        data = TrainTestData(X[:size:step], y[:size:step], X[size::step], y[size::step])
        task = f"Multi-label {name}, n = {size:,}, {n_labels} labels"
        for peer, predict in {
            "RaWa": predict_label_sets,
            "SVC": predict_label_sets_with_svc,
        }.items():
            with joblib.parallel_config("threading"):
                predicted, metrics = time_call(partial(predict, data), 0.5)
            micro_f1 = f1_score(data.y_test, predicted, average="micro")
            yield make_measurement(task, metrics, peer, micro_f1=micro_f1)


def measure_outlier_notes():
    from rawa_accel.pipeline import fit_pipeline, predict_table  # They need Polars.

    titles = {"letter": "Letter", "deeploc": "DeepLoc 1, PseAAC", "fashion": "Fashion-MNIST"}
    for name, title in titles.items():
        data = load_split(name, 5000, 2000)
        model = fit_pipeline(data.X, data.y, search=False, backend="numpy")
        shifts = np.random.default_rng(0).choice([-1, 1], data.X_test.shape) * data.X.std(axis=0)
        variants = {
            "Unchanged": data.X_test,
            "Shifted by 1": data.X_test + shifts,
            "Shifted by 2": data.X_test + 2 * shifts,
            "Multiplied by 10": 10 * data.X_test,
        }
        for variant, rows in variants.items():
            notes = predict_table(model, rows)["note"].fill_null("")
            fraction = notes.str.contains("far from").mean()
            yield make_measurement(title, {"flagged_fraction": fraction}, variant)
