"""The three public stages."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rawa_accel import kernel_matrix, regularized_pinv, transition_power
from rawa_accel._core import power as power_module
from tests import reference
from tests.samples import make_blobs


def get_size(target):
    """Return a size with several ragged tiles, on the backends where that is quick."""
    return 677 if target.name == "numpy" else 60


@pytest.mark.parametrize("kernel", ["rbf", "exponential"])
@pytest.mark.parametrize("gamma", [0.3, 1e12])
def test_kernel_matrix(target, kernel, gamma):
    X, _, Q = make_blobs(get_size(target))
    X, Q = X + 1e4, Q + 1e4
    X[1] = Q[0] = X[0]
    K = kernel_matrix(X, gamma=gamma, kernel=kernel, **target.options)
    assert_allclose(K, reference.compute_kernel(X, X, gamma, kernel), rtol=0, atol=1e-13)
    assert_array_equal(K, K.T)
    assert_array_equal(np.diag(K), 1)
    cross = kernel_matrix(Q, X, gamma, kernel=kernel, **target.options)
    assert_allclose(cross, reference.compute_kernel(Q, X, gamma, kernel), rtol=0, atol=1e-13)


def test_kernel_matrix_flushes_subnormal_values(target):
    X = np.linspace(0, 40, 60)[:, None] * np.ones(4) / 2
    K = kernel_matrix(X, **target.options)
    assert K[K > 0].min() > 1e-154
    assert (K == 0).any()


@pytest.mark.parametrize("kind", ["definite", "singular", "indefinite"])
def test_regularized_pinv(target, kind):
    X, _, _ = make_blobs(get_size(target))
    K, regularization = {
        "definite": (reference.compute_kernel(X, X, 1), 0.01),
        "singular": (X @ X.T, 0),
        "indefinite": (np.tanh(X @ X.T), 0.01),
    }[kind]
    K.flags.writeable = False
    expected = reference.compute_pinv(K + regularization * np.eye(len(K)))
    actual = regularized_pinv(K, regularization, **target.options)
    assert_allclose(actual, expected, rtol=0, atol=1e-9 * np.abs(expected).max())


@pytest.mark.parametrize(("steps", "laziness"), [(0, 0.5), (1, 0), (8, 0.75), (13, 0.05), (3, 1)])
def test_transition_power(target, steps, laziness):
    X, _, _ = make_blobs()
    K = reference.compute_kernel(X, X, 0.3)
    power = transition_power(K, steps, laziness, **target.options)
    assert_allclose(power, reference.compute_lazy_power(K, steps, laziness), atol=1e-14)


@pytest.mark.parametrize("is_symmetric", [True, False])
def test_transition_power_of_several_tiles(target, monkeypatch, is_symmetric):
    monkeypatch.setattr(type(target.backend), "get_tile_size", lambda *_: 160)
    X, _, _ = make_blobs(437)
    scales = np.geomspace(1e-12, 1, len(X))
    K = reference.compute_kernel(X, X, 0.3) * scales * scales[:, None]
    K[0, 1] *= 1 if is_symmetric else 2  # Far under the largest entry, yet it matters to row 0.
    power = transition_power(K, 5, 0.75, **target.options)
    assert_allclose(power, reference.compute_lazy_power(K, 5, 0.75), rtol=1e-12)


@pytest.fixture
def deflation_spy(monkeypatch):
    """Let a 700-row matrix be deflated, and record which series was selected."""
    monkeypatch.setattr(power_module, "_MIN_DEFLATED_SIZE", 0)
    monkeypatch.setattr(power_module, "_DEFLATION_COST_ROWS", 0)
    monkeypatch.setattr(power_module, "_MIN_TILE_COUNT", 0)
    monkeypatch.setattr(power_module, "_DEFLATION_RANK", 48)
    evaluate = mock.Mock(wraps=power_module._evaluate_series)
    monkeypatch.setattr(power_module, "_evaluate_series", evaluate)
    return evaluate


def assert_power_within_tolerance(K, steps, laziness, **options):
    K.flags.writeable = False
    actual = transition_power(K, steps, laziness, **options)
    expected = reference.compute_lazy_power(K.astype(float), steps, laziness)
    assert_allclose(actual, expected, rtol=0, atol=1e-12)
    assert_allclose(actual.sum(axis=1), 1, rtol=0, atol=1e-11)
    assert actual.min() >= 0 or K.min() < 0


def test_deflated_power_on_each_backend(target, deflation_spy):
    X, _, _ = make_blobs(700)
    assert_power_within_tolerance(reference.compute_kernel(X, X, 0.08), 8, 0.75, **target.options)
    deflation_spy.assert_called_once()


@pytest.mark.parametrize(("steps", "laziness"), [(4, 0.5), (8, 0), (30, 0.75), (500, 0.99)])
@pytest.mark.parametrize("kind", ["many features", "outliers", "repeats", "low rank", "float32"])
def test_deflated_power_is_within_tolerance(deflation_spy, kind, steps, laziness):
    X, _, _ = make_blobs(700, 30 if kind == "many features" else 4)
    if kind == "outliers":
        X[:6] += np.array([[3], [5], [9], [9], [-30], [1e3]])
    if kind == "repeats":
        X[:350] = X[350:]
    K = (
        np.ones((700, 700))
        if kind == "low rank"
        else reference.compute_kernel(X, X, 0.3 / X.shape[1])
    )
    assert_power_within_tolerance(K.astype("f4") if kind == "float32" else K, steps, laziness)
    assert deflation_spy.called or steps == 4  # Two squarings can be cheaper than the series.


@pytest.mark.parametrize("kind", ["narrow", "negative", "no self-loops", "asymmetric"])
def test_power_falls_back_to_squaring(deflation_spy, kind):
    X, _, _ = make_blobs(700)
    K = reference.compute_kernel(X, X, 3 if kind in ("narrow", "no self-loops") else 0.08)
    if kind == "negative":
        K -= 0.01
    if kind == "no self-loops":
        np.fill_diagonal(K, 0)
    if kind == "asymmetric":
        K[3, 600] += 1e-6
    assert_power_within_tolerance(K, 8, 0.75)
    deflation_spy.assert_not_called()


def test_stages_compose_into_classifier_on_device(target):
    X, y, Q = make_blobs()
    given = target.asarray(X)
    with target.backend.device_context():  # JAX needs its x64 mode for float64.
        K, across = kernel_matrix(given, gamma=0.3), kernel_matrix(given, Q, 0.3)
        stages = transition_power(K, 1, 0.95), regularized_pinv(K, 0.3), across
    assert all(type(stage) is type(given) for stage in (K, *stages))
    F = np.linalg.multi_dot([reference.encode_one_hot(y), *map(target.to_numpy, stages)])
    assert_allclose(
        F.T, target.make_classifier(gamma=0.3).fit(X, y).decision_function(Q), atol=1e-10
    )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: kernel_matrix(np.eye(2), np.eye(3)), "features"),
        (lambda: kernel_matrix(np.eye(2), gamma=0), "gamma"),
        (lambda: kernel_matrix([[np.nan]]), "NaN"),
        (lambda: kernel_matrix(np.zeros((3_000_000, 1)), backend="numpy"), "bytes"),
        (lambda: regularized_pinv(np.ones((2, 3))), "square"),
        (lambda: regularized_pinv([[1, 2], [0, 1]]), "symmetric"),
        (lambda: regularized_pinv(np.eye(2), -1), "regularization"),
        (lambda: transition_power([[np.inf, -np.inf], [0, 1]], 0), "K contains infinity"),
        (lambda: transition_power(np.full((2, 2), 1e308)), "Rescale"),
        (lambda: transition_power(-np.eye(2)), "steps=0"),
        (lambda: transition_power(np.eye(2), laziness=2), "laziness"),
    ],
)
def test_bad_arguments(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


STAGES = [
    kernel_matrix,
    regularized_pinv,
    lambda K: regularized_pinv(K, 0),
    transition_power,
    lambda K: transition_power(K, 0),
]


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("stage", STAGES)
def test_jax_result_follows_caller_x64_mode(stage, x64):
    jax = pytest.importorskip("jax")
    matrix = np.eye(3) + 0.25
    with jax.enable_x64(x64):
        result = stage(jax.numpy.asarray(matrix))
        assert result.dtype == ("float64" if x64 else "float32")
        assert result.argmax(1).tolist() == [0, 1, 2]
    np.testing.assert_allclose(np.asarray(result), stage(matrix), rtol=1e-6)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("matrix", [np.eye(3) + 1e-200, np.diag([1e-170, 30, 1e30])])
def test_numpy_error_state_is_ignored_and_preserved(stage, matrix):
    expected = stage(matrix)
    with np.errstate(all="raise"):
        np.testing.assert_array_equal(stage(matrix), expected)
        assert set(np.geterr().values()) == {"raise"}
