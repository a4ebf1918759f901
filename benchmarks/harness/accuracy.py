"""Float64 references, so that a fast wrong answer is an error and not a result."""

import numpy as np
from sklearn.base import clone
from sklearn.metrics.pairwise import euclidean_distances

SCORE_TOLERANCE = 1e-3
_SAMPLE_SIZE = 200
# A larger dense solve would take longer than the benchmark.
_MAX_DIRECT_SOLVE_ROWS = 4000


def check_error(error, tolerance=SCORE_TOLERANCE):
    """Return `error`, or raise if it is not below `tolerance`."""
    if not error < tolerance:
        raise AssertionError(f"The error {error:.1e} exceeds the tolerance {tolerance:.0e}.")
    return error


def sample_indices(size, count=_SAMPLE_SIZE):
    return np.unique(np.linspace(0, size - 1, count).astype(int))


def encode_one_hot(y, dtype=float):
    return (y[:, None] == np.unique(y)).astype(dtype)


def compute_kernel(A, B, gamma, kernel="rbf"):
    """Return the float64 kernel matrix of shape (len(A), len(B))."""
    rows = np.asarray(A, float)
    centres = rows if B is A else np.asarray(B, float)
    return np.exp(-gamma * euclidean_distances(rows, centres, squared=kernel == "rbf"))


def solve_directly(model, X, y, gamma):
    """Return the coefficients (n, n_classes) for the parameters of `model`, by a dense solve."""
    K, state = compute_kernel(X, X, gamma, model.kernel), encode_one_hot(y)
    step_weights = (1 - model.laziness) / K.sum(axis=1, keepdims=True)
    for _ in range(model.steps):
        state = model.laziness * state + K @ (state * step_weights)
    return np.linalg.solve(K + model.regularization * np.eye(len(K)), state)


def compute_scores(model, queries):
    """Return the float64 scores of `queries` from the coefficients of a fitted `model`."""
    return compute_kernel(queries, model.centres_, model.gamma_, model.kernel) @ model.dual_coef_


def check_fit(model, X, y, X_test):
    """Return the largest score error of `model`, fitted on `X` and `y`, on a sample of `X_test`."""
    queries = X_test[sample_indices(len(X_test))]
    if len(X) <= _MAX_DIRECT_SOLVE_ROWS and model.n_landmarks is None:
        kernel = compute_kernel(queries, X, model.gamma_, model.kernel)
        expected = kernel @ solve_directly(model, X, y, model.gamma_)
    else:
        reference = clone(model).set_params(precision="float64", solver="auto").fit(X, y)
        expected = compute_scores(reference, queries)
    return check_error(np.abs(compute_scores(model, queries) - expected).max())


def check_labels(model, X_test, labels):
    """Return the largest lead of the best float64 score over that of a predicted label."""
    indices = sample_indices(len(X_test))
    scores = compute_scores(model, X_test[indices])
    predicted = scores[np.arange(len(indices)), np.searchsorted(model.classes_, labels[indices])]
    return check_error((scores.max(axis=1) - predicted).max(), 2 * SCORE_TOLERANCE)


def check_scores(model, X_test, scores):
    """Return the largest error of a sample of `scores`, of shape (len(X_test), n_classes)."""
    indices = sample_indices(len(X_test))
    return check_error(np.abs(scores[indices] - compute_scores(model, X_test[indices])).max())
