"""What only the JAX backend must handle: compiling, the precision of products, and sharding."""

import jax
import numpy as np
import pytest

from rawa_accel import RaWaClassifier
from rawa_accel._backends import open_backend
from rawa_accel._backends.base import KernelSpec, MatmulPrecision
from rawa_accel._backends.gpu import GpuArchitecture
from rawa_accel._backends.jax import JaxBackend
from tests import reference
from tests.samples import make_embeddings, run_python


@pytest.mark.slow
def test_fit_reuses_compiled_programs_for_same_padded_size():
    """Conjugate gradients are the solver with the most operations."""
    X = np.random.default_rng(0).normal(size=(1391, 7))
    y, events, counts = X[:, :5].argmax(axis=1), [], []

    def record_event(event, seconds, **_):
        events.append(event)

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        for size in (1300, 1391):
            events.clear()
            RaWaClassifier(solver="cg", backend="jax", device="cpu").fit(X[:size], y[:size])
            counts.append(events.count("/jax/core/compile/backend_compile_duration"))
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    assert 0 < counts[0] <= 55
    assert counts[1] <= 5


def test_allocation_failure_raises_memory_error():
    with pytest.raises(MemoryError), open_backend("jax", "cpu").device_context():
        jax.numpy.zeros((2**24, 2**24)).block_until_ready()


def test_padding_adds_at_most_a_quarter_and_gives_equal_tiles():
    backend = open_backend("jax", "cpu")
    for size in np.geomspace(1025, 2e6, 300).astype(int).tolist():
        padded = backend.get_padded_size(size)
        assert size <= padded <= 1.25 * size
        assert backend.get_padded_size(padded) == padded
        assert padded % backend.get_tile_size(padded) == 0
        assert 512 <= backend.get_tile_size(padded) <= 1024


@pytest.mark.parametrize(
    ("gpu_model", "n_features", "dtype", "dots", "expected"),
    [
        (
            GpuArchitecture(9, 0),
            320,
            np.float32,
            MatmulPrecision.SPLIT,
            "num_primitive_operations = 3",
        ),
        (
            GpuArchitecture(8, 9),
            640,
            np.float32,
            MatmulPrecision.COARSE,
            "lhs_precision_type = f16",
        ),
        (GpuArchitecture(9, 0), 320, np.float32, MatmulPrecision.FULL, "HIGHEST"),
        (GpuArchitecture(9, 0), 320, np.float64, MatmulPrecision.SPLIT, "HIGHEST"),
        (GpuArchitecture(9, 0), 16, np.float32, MatmulPrecision.SPLIT, "HIGHEST"),
        (GpuArchitecture(8, 9), 320, np.float32, MatmulPrecision.SPLIT, "HIGHEST"),
        (GpuArchitecture(7, 0), 320, np.float32, MatmulPrecision.SPLIT, "HIGHEST"),
    ],
)
def test_only_wide_float32_points_use_tensor_cores(gpu_model, n_features, dtype, dots, expected):
    backend = JaxBackend(tuple(jax.devices("cpu")[:1]))
    backend._architecture = gpu_model
    with backend.device_context():
        a = backend.asarray(np.ones((8, n_features), dtype))
        traced = jax.jit(
            lambda a: backend.compute_kernel_block(a, a, KernelSpec(False, False, dots))
        ).trace(a)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert [expected in line for line in text.splitlines() if "dot_general" in line] == [True]


@pytest.fixture
def tensor_cores(monkeypatch):
    """A backend that treats its CPU as an H100. XLA does not round there, so this does."""
    backend, matmul = JaxBackend(tuple(jax.devices("cpu")[:1])), jax.numpy.matmul

    def parts(x):  # XLA cuts the high part short, so its errors do not average out.
        high = (x.view(np.int32) >> 16 << 16).view(np.float32)
        return high, jax.lax.reduce_precision(x - high, 8, 7)

    def rounded(a, b, precision=None):
        if precision == "BF16_BF16_F32_X3":
            (a, a_low), (b, b_low) = parts(a), parts(b)
            return matmul(a_low, b) + matmul(a, b_low) + matmul(a, b)
        if precision == "F16_F16_F32":
            a, b = (jax.lax.reduce_precision(each, 5, 10) for each in (a, b))
        return matmul(a, b)

    backend._architecture = GpuArchitecture(9, 0)
    monkeypatch.setattr(jax.numpy, "matmul", rounded)
    monkeypatch.setattr("rawa_accel._backends.jax._get_backend", lambda _: backend)
    return backend


@pytest.mark.slow
def test_tensor_core_fit_meets_tolerance_in_one_solve(tensor_cores, caplog):
    rows, y = make_embeddings(1400, 160)
    with caplog.at_level("INFO", "rawa_accel"):
        model = RaWaClassifier(kernel="exponential", backend="jax", device="cpu")
        model.fit(rows[:1200], y[:1200])
    assert "missed" not in caplog.text
    reference.assert_within_tolerance(model, rows[:1200], y[:1200], rows[1100:])
    assert (
        model._predictor.get_device_model(tensor_cores).scorer.regions[0].mode.spec.dots
        is MatmulPrecision.SPLIT
    )


def test_every_product_requests_highest_precision():
    backend = open_backend("jax", "cpu")
    with backend.device_context():
        a = backend.asarray(np.ones((64, 64), np.float32))
        packed_model = backend.pack_model(a, a, KernelSpec(False, False))
        for function in (
            lambda a: backend.multiply_kernel(a, packed_model),
            lambda a: backend.compute_kernel_block(a, a, KernelSpec(True, True)),
            lambda a: backend.multiply_symmetric([[a]], a),
            lambda a: backend.subtract_product(a, a, a),
        ):
            lines = jax.jit(function).lower(a).as_text().splitlines()
            products = [line for line in lines if "dot_general" in line]
            assert products
            assert all("HIGHEST, HIGHEST" in line for line in products)


@pytest.mark.slow
def test_jax_shards_queries_over_four_devices():
    run_python(
        """
        import jax
        from rawa_accel import RaWaClassifier
        from rawa_accel._backends.jax import JaxBackend
        from tests import reference
        from tests.samples import make_blobs

        spread, product = [], JaxBackend._multiply_sharded
        def watched(self, *arguments):
            results = product(self, *arguments)
            spread.append({shard.device.id for shard in results[0].addressable_shards})
            return results
        JaxBackend._multiply_sharded = watched

        X, y, Q = make_blobs(n_queries=1001)
        Q[5] *= 1e3
        model = RaWaClassifier(backend="jax").fit(X, y)
        reference.assert_within_tolerance(model, X, y, Q, 1e-10)
        assert spread and all(devices == {0, 1, 2, 3} for devices in spread)

        spread.clear()
        third = jax.devices()[2]
        assert model.predict_proba(jax.device_put(Q, third)).devices() == {third}
        reference.assert_within_tolerance(model.set_params(device=2), X, y, Q, 1e-10)
        assert not spread
        """,
        XLA_FLAGS="--xla_force_host_platform_device_count=4",
        JAX_PLATFORMS="cpu",
    )
