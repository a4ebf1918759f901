"""Exact fits, landmark fits and predictions on the NumPy backend, beside their peers."""

from functools import partial
from itertools import product

import numpy as np
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline

from benchmarks import peers
from benchmarks.datasets import load_split, make_synthetic_split, write_table
from benchmarks.harness.accuracy import check_fit, check_labels
from benchmarks.harness.runner import make_measurement
from benchmarks.harness.timer import select_size, time_call, time_once, time_with_memory
from benchmarks.jobs.commands import read_labels, time_command
from rawa_accel import RaWaClassifier

# The display name, γ over the reciprocal of the total variance, and λ.
TUNED_SETTINGS = {
    "letter": ("letter", 4, 0.03),
    "fashion": ("Fashion-MNIST", 1, 0.1),
    "shuttle": ("Shuttle", 4, 0.03),
    "diamonds": ("diamonds", 1, 0.1),
}
# Above this size, oneDAL is faster at both fitting and predicting.
_MAX_KERNEL_RIDGE_ROWS = 4000
# Up to this size, the float64 reference is a cheap dense solve.
_MAX_CHECKED_ROWS = 4000

make_classifier = partial(RaWaClassifier, backend="numpy")


def warm_up(data, **parameters):
    """Load the compiled loops with a small fit, because a large fit is timed only once."""
    model = make_classifier(**parameters).fit(data.X[:1500], data.y[:1500])
    model.predict(data.X_test[:500])


def measure_model(fit_task, predict_task, model, data, is_checked=True):
    """Yield the fit of `model` on `data`, and its prediction if `predict_task` is given."""
    _, fit_metrics = time_call(partial(model.fit, data.X, data.y))
    labels, predict_metrics = time_call(partial(model.predict, data.X_test), single_run_seconds=20)
    fit_metrics["accuracy"] = np.mean(labels == data.y_test)
    check_labels(model, data.X_test, labels)
    if is_checked:
        fit_metrics["error"] = check_fit(model, data.X, data.y, data.X_test)
    yield make_measurement(fit_task, fit_metrics)
    if predict_task:
        yield make_measurement(predict_task, predict_metrics)


def measure_predict_command(model, data):
    model.save("model.rawa")
    write_table("test.parquet", data.X_test)
    arguments = "predict model.rawa test.parquet -o out.parquet --backend numpy"
    for option, output in {" --top-k 0": "labels", "": "probabilities"}.items():
        metrics = time_command(arguments + option)
        accuracy = np.mean(read_labels("out.parquet") == data.y_test.astype(str))
        task = f"The same with `rawa predict{option}`, for {output}"
        yield make_measurement(task, metrics, accuracy=accuracy)


def compare_with_svc(name, sizes=(None,), runs_command=False):
    """Compare with oneDAL's SVC on each of `sizes` first rows of the data set `name`."""
    title, gamma_factor, regularization = TUNED_SETTINGS[name]
    all_data = load_split(name).convert_to_float32()
    warm_up(all_data)
    for size in sizes:
        data = all_data._replace(X=all_data.X[:size], y=all_data.y[:size])
        size = size or len(data.y)
        tasks = [f"{action} {title}, n = {size:,}" for action in ("Fit", "Predict")]
        gamma = data.compute_gamma(gamma_factor)
        model = make_classifier(gamma=gamma, regularization=regularization)
        # The dense reference does not merge the duplicate rows that letter has.
        is_checked = size <= _MAX_CHECKED_ROWS and name == "fashion"
        yield from measure_model(*tasks, model, data, is_checked)
        if runs_command:
            yield from measure_predict_command(model, data)
        yield from peers.measure_onedal(*tasks, data, gamma_factor)
        if size <= _MAX_KERNEL_RIDGE_ROWS and gamma_factor == 1:
            yield from peers.measure_kernel_ridge(*tasks, data, regularization)


def compare_with_kernel_ridge():
    data = make_synthetic_split(10_000, 89, test_size=20_000)
    tasks = "Fit 10,000 × 89", "Predict 20,000 rows with that model"
    yield from measure_model(*tasks, make_classifier(), data)
    yield from peers.measure_kernel_ridge(*tasks, data, 0.3)

    data = make_synthetic_split(1500, 8, test_size=1)
    tasks = "Fit 1,500 × 8", "Predict one row with that model"
    for measurement in [
        *measure_model(*tasks, make_classifier(), data),
        *peers.measure_kernel_ridge(*tasks, data, 0.3),
    ]:
        measurement.pop("accuracy", None)  # It is that of one row.
        yield measurement


def compare_at_small_regularization():
    data = make_synthetic_split(10_000, 89, test_size=2000)
    task = "Fit 10,000 × 89, λ = 1e-4"
    warm_up(data, regularization=1e-4)
    yield from measure_model(task, None, make_classifier(regularization=1e-4), data)
    yield from peers.measure_kernel_ridge(task, None, data, 1e-4, np.float64)


def measure_grid():
    """Time one fit at each of 12 points that span the core of the search's default grid."""
    data = load_split("fashion", 10_000, 2000)
    gammas = {"rbf": data.compute_gamma(), "exponential": data.compute_gamma() ** 0.5}
    durations = []
    for kernel, factors in {"rbf": (0.5, 2, 8), "exponential": (0.5, 1, 2)}.items():
        warm_up(data, kernel=kernel)
        for factor, regularization in product(factors, (0.03, 1)):
            gamma = factor * gammas[kernel]
            model = make_classifier(kernel=kernel, gamma=gamma, regularization=regularization)
            durations.append(time_once(partial(model.fit, data.X, data.y))[1])
    (peer,) = peers.measure_kernel_ridge("", None, data, 0.3)
    for name, seconds in {"median": np.median(durations), "slowest": max(durations)}.items():
        task = f"Fit 10,000 Fashion-MNIST rows, {name} of 12 grid points"
        yield make_measurement(task, {"seconds": seconds})
        yield make_measurement(task, {"seconds": peer["seconds"]}, peer["implementation"])


def compare_landmark_fit(shape, n_landmarks, has_peers=False):
    """Fit on `n_landmarks` landmarks. `shape` is that of synthetic data; None is Fashion-MNIST."""
    data = make_synthetic_split(*shape, test_size=20_000) if shape else load_split("fashion")
    data = data.convert_to_float32()
    title = "{:,} × {}".format(*shape) if shape else "Fashion-MNIST"
    task, n_landmarks = f"Fit {title} on {n_landmarks:,} landmarks", select_size(n_landmarks, 30)
    gamma = data.compute_gamma()
    warm_up(data, n_landmarks=30)
    model = make_classifier(gamma=gamma, n_landmarks=n_landmarks)
    _, metrics = time_with_memory(partial(model.fit, data.X, data.y))
    check_labels(model, data.X_test, labels := model.predict(data.X_test))
    yield make_measurement(task, metrics, accuracy=np.mean(labels == data.y_test))
    if has_peers:
        features = Nystroem(gamma=gamma, n_components=n_landmarks, random_state=0)
        peer = make_pipeline(features, RidgeClassifier(0.3, copy_X=False))
        _, metrics = time_with_memory(partial(peer.fit, data.X, data.y))
        accuracy = peer.score(data.X_test, data.y_test)
        yield make_measurement(task, metrics, "Nystroem", accuracy=accuracy)
        yield from peers.measure_falkon(task, data, n_landmarks)
