"""gamma="scale": robust to gross outliers, and the plain variance on all other data."""

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_digits, load_wine

from rawa_accel import RaWaClassifier
from rawa_accel._core.kernel import compute_robust_variance
from rawa_accel._estimators import training
from rawa_accel.datasets import load_yeast
from tests import reference
from tests.samples import make_blobs

N_ROWS = 600
CLEAN_COLUMNS = {
    "sparse": lambda rng: rng.exponential(size=(N_ROWS, 40)) * (rng.random((N_ROWS, 40)) < 0.02),
    "large sparse": lambda rng: rng.uniform(1e3, 1e4, N_ROWS) * (rng.random(N_ROWS) < 0.04),
    "one-hot": lambda rng: 100 * np.eye(12)[np.minimum(rng.geometric(0.6, N_ROWS), 11)],
    "log-normal": lambda rng: rng.lognormal(0, 2, (N_ROWS, 3)),
    "Student's t": lambda rng: rng.standard_t(2, (N_ROWS, 3)),
    "Pareto": lambda rng: rng.pareto(1.5, (N_ROWS, 3)),
    "distant cluster": lambda rng: rng.normal(size=N_ROWS) + 500 * (rng.random(N_ROWS) < 0.2),
    "time stamps": lambda rng: 1e9 + 1e8 * rng.integers(5, size=N_ROWS),
}


def get_variance(X):
    return compute_robust_variance(X, np.ones(len(X)))


@pytest.mark.parametrize("kind", CLEAN_COLUMNS)
def test_columns_without_gross_outliers_keep_their_variance(kind):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        columns = CLEAN_COLUMNS[kind](rng).reshape(N_ROWS, -1)
        for X in columns, np.c_[columns, rng.normal(size=(N_ROWS, 3))]:
            assert get_variance(X) == pytest.approx(X.var(axis=0).sum())
            assert reference.compute_scale_gamma(X) == pytest.approx(1 / X.var(axis=0).sum())


def test_real_tables_keep_their_variance():
    for X in load_yeast()[0], load_wine().data, load_digits().data, load_breast_cancer().data:
        assert get_variance(X) == pytest.approx(X.var(axis=0).sum())


@pytest.mark.parametrize("code", [-9999, -999, -99, 1e20])
def test_one_missing_value_code_does_not_change_accuracy_on_yeast(code):
    X, y = load_yeast()
    clean = RaWaClassifier().fit(X[::2], y[::2]).score(X[1::2], y[1::2])
    X[10, 3] = code
    model = RaWaClassifier().fit(X[::2], y[::2])
    assert model.score(X[1::2], y[1::2]) == pytest.approx(clean, abs=0.01)
    reference.assert_within_tolerance(model, X[::2], y[::2], X[:40])


@pytest.mark.parametrize(
    ("rows", "columns", "values"),
    [
        ([7], [4], -999),
        ([3, 90, 200], [0, 1, 1], [-99, -9999, 1e30]),
        (np.arange(0, N_ROWS, 3), 2, -999),
        (np.arange(120), np.arange(120) % 5, -9999),
        (np.arange(10)[:, None], np.arange(4), 1e3 * np.arange(1, 41).reshape(10, 4)),
    ],
    ids=["constant column", "several codes", "a third of a column", "all columns", "wrong unit"],
)
def test_gross_outliers_are_left_out_in_any_row_order(rows, columns, values):
    clean = np.c_[make_blobs(N_ROWS)[0], np.zeros(N_ROWS)]
    X = clean.copy()
    X[rows, columns] = values
    expected = clean[(clean == X).all(axis=1)].var(axis=0).sum()
    assert 1 / reference.compute_scale_gamma(X) == pytest.approx(expected)
    for order in np.arange(N_ROWS), np.argsort(X.sum(axis=1)):
        assert get_variance(X[order]) == pytest.approx(expected)


@pytest.mark.parametrize("kernel", ["rbf", "exponential"])
@pytest.mark.parametrize("n_landmarks", [None, 20])
def test_weighted_and_streamed_fits_use_the_robust_value(monkeypatch, kernel, n_landmarks):
    monkeypatch.setattr(training, "_HELD_ROWS", 0)
    X, y, _ = make_blobs()
    X[5, 1], weights = -9999, np.arange(len(X)) % 3
    model = RaWaClassifier(kernel=kernel, n_landmarks=n_landmarks).fit(X, y, weights)
    assert model.gamma_ == pytest.approx(
        reference.compute_scale_gamma(X.repeat(weights, axis=0), kernel)
    )
    assert model.gamma_ > 0.05


@pytest.mark.parametrize("options", [{}, {"n_landmarks": 30}, {"kernel": "exponential"}], ids=str)
def test_identity_kernel_warns_with_both_gammas(options):
    X, y, _ = make_blobs(60, 4096)
    scale = reference.compute_scale_gamma(X, options.get("kernel", "rbf"))
    with pytest.warns(UserWarning, match=f"gamma=0.5 .* identity.*'scale' would be {scale:.3g}"):
        RaWaClassifier(gamma=0.5, **options).fit(np.r_[X, X], np.r_[y, y])
    assert RaWaClassifier(gamma=4 * scale, **options).fit(X, y).score(X, y) > 0.9
