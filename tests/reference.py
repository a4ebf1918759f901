"""The model, written literally in float64, and the error tolerance against it."""

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import expit


def compute_exponents(A, B, gamma, kernel="rbf"):
    return -gamma * cdist(A, B, "euclidean" if kernel == "exponential" else "sqeuclidean")


def compute_kernel(A, B, gamma, name="rbf"):
    return np.exp(compute_exponents(A, B, gamma, name))


def compute_pinv(matrix):
    values, vectors = np.linalg.eigh(matrix)
    kept = np.abs(values) > len(matrix) * np.finfo(float).eps * np.abs(values).max()
    return (vectors[:, kept] / values[kept]) @ vectors[:, kept].T


def compute_lazy_power(K, steps, laziness, degrees=None):
    P = K / (K.sum(axis=1) if degrees is None else degrees)[:, None]
    return np.linalg.matrix_power(laziness * np.eye(len(K)) + (1 - laziness) * P, steps)


def encode_one_hot(y, classes=None):
    """Y, with a column for each sample. A matrix of 0 and 1 already is its transpose."""
    if np.ndim(y) == 2:
        return np.asarray(y, float).T
    return ((np.unique(y) if classes is None else classes)[:, None] == np.asarray(y)).astype(float)


def compute_coefficients(K, Y, laziness=0.95, steps=1, regularization=0.3, degrees=None):
    """(Y·Lᵗ·(K + λI)⁺)ᵀ. A solve stands in for a regular inverse, which would lose digits."""
    walked = Y @ compute_lazy_power(K, steps, laziness, degrees) if steps else Y
    matrix = K + regularization * np.eye(len(K))
    return (
        np.linalg.solve(matrix, walked.T)
        if regularization >= 1e-6
        else compute_pinv(matrix) @ walked.T
    )


def drop_gross_outliers(X):
    """The rows from which gamma="scale" is computed, by the rule in docs/model.md."""
    offsets = np.abs(X - np.sort(X, axis=0)[len(X) // 2])
    deviations, columns = offsets.max(axis=1), offsets.argmax(axis=1)
    cells = X[np.arange(len(X)), columns]
    is_extreme = (cells == X.min(axis=0)[columns]) | (cells == X.max(axis=0)[columns])
    levels = np.unique(deviations[deviations > 0])
    for level in levels[:-1][levels[1:] > 8 * levels[:-1]]:
        is_far = deviations > level
        inliers, fraction = X[~is_far], is_far.mean()
        is_suspect = (np.ptp(inliers, axis=0) > 0)[columns] & (is_extreme | (fraction <= 0.05))
        if (
            len(inliers) >= max(5, len(X) / 4)
            and 0 < 2 * compute_total_variance(inliers) <= compute_total_variance(X)
            and (is_far.sum() == 1 or fraction <= 0.01 or is_suspect[is_far].mean() > 1 / 3)
        ):
            return inliers
    return X


def compute_total_variance(X):
    return (X - X[0]).var(axis=0).sum()


def compute_scale_gamma(X, name="rbf"):
    variance = compute_total_variance(drop_gross_outliers(np.asarray(X, float))) or 1.0
    return 1 / (np.sqrt(variance) if name == "exponential" else variance)


def get_walk_parameters(model):
    return {name: getattr(model, name) for name in ("laziness", "steps", "regularization")}


def compute_scores(model, X, y, Q):
    """F(Q) for an estimator's parameters, and the same with each query's exponents shifted."""
    gamma = compute_scale_gamma(X, model.kernel) if model.gamma == "scale" else model.gamma
    C = compute_coefficients(
        compute_kernel(X, X, gamma, model.kernel), encode_one_hot(y), **get_walk_parameters(model)
    )
    E = compute_exponents(Q, X, gamma, model.kernel)
    return np.exp(E) @ C, np.exp(E - E.max(axis=1, keepdims=True)) @ C


def compute_decisions(F):
    return F[:, 1] - F[:, 0] if F.shape[1] == 2 else F


def assert_within_tolerance(model, X, y, Q, tolerance=1e-3):
    F, shifted = compute_scores(model, X, y, Q)
    if np.ndim(y) == 2:
        _assert_multilabel_within_tolerance(model, F, np.asarray(y), Q, tolerance)
        return
    np.testing.assert_allclose(
        model.decision_function(Q), compute_decisions(F), rtol=0, atol=tolerance
    )
    second, first = np.sort(shifted, axis=1)[:, -2:].T
    clear = first - second > 2e-3 * np.maximum(1, first)
    np.testing.assert_array_equal(model.predict(Q)[clear], np.unique(y)[shifted.argmax(1)][clear])


def select_label_sets(logits, at_least_one):
    return (logits >= 0) | (at_least_one & (logits == logits.max(axis=1, keepdims=True)))


def _assert_multilabel_within_tolerance(model, F, y, Q, tolerance):
    np.testing.assert_allclose(model.decision_function(Q), F, rtol=0, atol=tolerance)
    beta, offsets = model._predictor.calibrator.parameters
    logits = np.where(y.any(axis=0), beta * F + offsets, -np.inf)
    slack = tolerance * beta.max()
    np.testing.assert_allclose(model.predict_proba(Q), expit(logits), rtol=0, atol=slack + 1e-15)
    second, first = np.sort(logits, axis=1)[:, -2:].T
    clear = (np.abs(logits).min(axis=1) > slack) & ((first > 0) | (first - second > 2 * slack))
    expected = select_label_sets(logits, y.any(axis=1).all())
    np.testing.assert_array_equal(model.predict(Q)[clear], expected[clear])
