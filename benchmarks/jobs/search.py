"""`RaWaClassifierCV`, on its default grid and on the paper's."""

from functools import partial

import numpy as np

from benchmarks.datasets import load_dataset, load_split, make_folds
from benchmarks.harness.runner import make_measurement
from benchmarks.harness.timer import select_size, time_call
from rawa_accel import RaWaClassifierCV

_PAPER_GRID = {
    "gamma": 2.0 ** np.arange(-11, 12, 2),
    "laziness": [0.05, 0.25, 0.5, 0.75, 0.95],
    "steps": range(1, 31),
    "regularization": 1e-4,
    "kernel": "rbf",
}


def measure_searches():
    X, y = load_dataset("yeast")
    search, metrics = time_call(partial(RaWaClassifierCV(backend="numpy").fit, X, y))
    yield make_measurement(f"Default search, yeast, n = {len(y):,}", metrics)

    data = load_split("letter")
    _, metrics = time_call(partial(search.fit, data.X, data.y))
    task = f"Default search, letter, n = {len(data.y):,}"
    yield make_measurement(task, metrics, accuracy=search.score(data.X_test, data.y_test))

    search = RaWaClassifierCV(**_PAPER_GRID, cv=make_folds(y, select_size(10, 2)), backend="numpy")
    _, metrics = time_call(partial(search.fit, X, y))
    yield make_measurement("The paper's grid on yeast, with `reweight=False`", metrics)
