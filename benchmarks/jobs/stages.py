"""The three matrix functions, beside NumPy and scikit-learn."""

from functools import partial

import numpy as np
from sklearn.metrics.pairwise import rbf_kernel

from benchmarks.datasets import make_synthetic_split
from benchmarks.harness.accuracy import check_error, sample_indices
from benchmarks.harness.runner import make_measurement
from benchmarks.harness.timer import time_call
from rawa_accel import kernel_matrix, regularized_pinv, transition_power

_SIZE = 5000
_LAZINESS = 0.75


def compare_matrices(task, call, peer_name, peer_call):
    """Yield both timings. The error is the largest difference over the peer's largest entry."""
    actual, metrics = time_call(call, single_run_seconds=1.5)
    expected, peer_metrics = time_call(peer_call, single_run_seconds=1.5)
    rows = sample_indices(len(expected))
    error = np.abs(actual[rows] - expected[rows]).max() / np.abs(expected[rows]).max()
    yield make_measurement(task, metrics, error=check_error(error, 1e-8))
    yield make_measurement(task, peer_metrics, peer_name)


def compute_matrix_power(K, steps):
    transition = K * ((1 - _LAZINESS) / K.sum(axis=1))[:, None]
    transition.flat[:: len(K) + 1] += _LAZINESS
    return np.linalg.matrix_power(transition, steps)


def compare_stages():
    data = make_synthetic_split(_SIZE, test_size=1)
    X, gamma = data.X, data.compute_gamma()
    K = rbf_kernel(X, gamma=gamma)
    small_kernel = kernel_matrix(X[:700], gamma=gamma, backend="numpy")
    regularized_pinv(small_kernel, backend="numpy")  # These load the compiled loops.
    transition_power(small_kernel, backend="numpy")
    for steps in (8, 30):
        yield from compare_matrices(
            f"`transition_power`, n = {_SIZE:,}, t = {steps}",
            partial(transition_power, K, steps, _LAZINESS, backend="numpy"),
            "matrix_power",
            partial(compute_matrix_power, K, steps),
        )
    yield from compare_matrices(
        f"`kernel_matrix`, n = {_SIZE:,}, d = 89",
        partial(kernel_matrix, X, gamma=gamma, backend="numpy"),
        "rbf_kernel",
        partial(rbf_kernel, X, gamma=gamma),
    )
    yield from compare_matrices(
        f"`regularized_pinv`, n = {_SIZE:,}, λ = 1e-4",
        partial(regularized_pinv, K, 1e-4, backend="numpy"),
        "linalg.inv",
        lambda: np.linalg.inv(K + 1e-4 * np.eye(len(K))),
    )
