"""The CUDA source against the reference: under the host emulation, and on a GPU."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from rawa_accel._backends.base import KernelSpec
from rawa_accel._utils.arrays import make_slices

EXPANDED, DIRECT, ROOT = KernelSpec(False, False), KernelSpec(False, True), KernelSpec(True, True)
TOLERANCE = {np.float32: 2e-5, np.float64: 1e-12}


def make_points(rng, size, n_features, dtype):
    return (rng.normal(size=(size, n_features)) / np.sqrt(n_features)).astype(dtype)


def compute_exponents(a, b, spec):
    return -cdist(a, b, "euclidean" if spec.root else "sqeuclidean")


def multiply_kernel(backend, queries, centres, values, spec):
    with backend.device_context():
        packed_model = backend.pack_model(backend.asarray(centres), backend.asarray(values), spec)
        results = backend.multiply_kernel(backend.asarray(queries), packed_model)
        return [backend.to_numpy(each) for each in results]


def assert_product(backend, queries, centres, values, spec):
    scores, log_scales = multiply_kernel(backend, queries, centres, values, spec)
    exact, tolerance = compute_exponents(queries, centres, spec), TOLERANCE[queries.dtype.type]
    max_exponents = exact.max(axis=1)
    assert scores.dtype == log_scales.dtype == np.float64
    np.testing.assert_allclose(log_scales, max_exponents, rtol=tolerance, atol=tolerance)
    expected = np.exp(exact - max_exponents[:, None]) @ values
    np.testing.assert_allclose(scores, expected, atol=tolerance * np.abs(expected).max(), rtol=0)


@pytest.mark.parametrize(
    ("dtype", "spec", "n_queries", "n_centres", "n_features", "n_classes", "from_gram"),
    [
        (np.float32, EXPANDED, 129, 2500, 8, 10, False),
        (np.float32, EXPANDED, 128, 128, 89, 5, False),
        (np.float32, EXPANDED, 1, 2177, 17, 10, False),
        (np.float32, EXPANDED, 33, 1, 1, 1, False),
        (np.float32, EXPANDED, 65, 300, 9, 16, False),
        (np.float32, EXPANDED, 70, 700, 3, 70, False),
        (np.float32, EXPANDED, 130, 1300, 401, 3, True),
        (np.float32, DIRECT, 40, 257, 7, 2, False),
        (np.float32, ROOT, 140, 1400, 16, 4, False),
        (np.float32, ROOT, 140, 1400, 89, 4, True),
        (np.float64, EXPANDED, 65, 1100, 25, 10, False),
        (np.float64, EXPANDED, 17, 63, 2, 3, False),
        (np.float64, EXPANDED, 35, 200, 100, 33, True),
        (np.float64, DIRECT, 67, 650, 5, 3, False),
        (np.float64, DIRECT, 67, 650, 50, 12, True),
        (np.float64, ROOT, 67, 650, 12, 3, False),
    ],
)
def test_multiply_kernel_matches_reference(
    cupy_target, dtype, spec, n_queries, n_centres, n_features, n_classes, from_gram
):
    from rawa_accel._backends.cupy.product import ProductKernel

    backend, rng = cupy_target.backend, np.random.default_rng(n_centres)
    queries, centres = (
        make_points(rng, size, n_features, dtype) for size in (n_queries, n_centres)
    )
    values = rng.normal(size=(n_centres, n_classes)).astype(dtype)
    # Distances that cancel, to centres that different threads hold.
    queries[0], queries[-1] = centres[-1], centres[n_centres // 3] * (1 + 2.0**-14)
    assert_product(backend, queries, centres, values, spec)
    with backend.device_context():
        packed_model = backend.pack_model(backend.asarray(centres), backend.asarray(values), spec)
    assert ProductKernel.select(n_queries, packed_model).from_gram == from_gram


@pytest.mark.parametrize("spec", [EXPANDED, DIRECT])
@pytest.mark.parametrize("order", [1, -1])
def test_multiply_kernel_is_accurate_when_kernel_underflows(cupy_target, spec, order):
    """The nearest centre comes last or first, so that the running maximum moves in every tile."""
    rng = np.random.default_rng(0)
    centres = np.linspace(-3, 3, 3000)[::order, None]
    queries = np.linspace(35, 45, 40)[:, None] * rng.choice([-1, 1], (40, 1))
    assert_product(cupy_target.backend, queries, centres, rng.normal(size=(3000, 3)), spec)


def test_multiply_kernel_chunks_queries_in_low_memory(cupy_target, monkeypatch):
    from rawa_accel._backends.cupy import product as module

    monkeypatch.setattr(module, "_SMALL_WORKSPACE_BYTES", 0)
    monkeypatch.setattr(cupy_target.backend, "get_free_bytes", lambda: 0)
    rng = np.random.default_rng(0)
    queries, centres = (
        make_points(rng, 300, 401, np.float32),
        make_points(rng, 200, 401, np.float32),
    )
    assert_product(cupy_target.backend, queries, centres, centres[:, :3].copy(), EXPANDED)


def test_float32_sums_stay_accurate_over_a_million_centres(cupy_target, monkeypatch):
    # Asking for one block leaves the runs as long as they are for many queries.
    monkeypatch.setattr(cupy_target.backend, "_block_count", 1)
    rng = np.random.default_rng(0)
    queries, centres = make_points(rng, 16, 8, np.float32), make_points(rng, 10**6, 8, np.float32)
    values = rng.uniform(-1, 1, (10**6, 2)).astype(np.float32)
    scores, log_scales = multiply_kernel(cupy_target.backend, queries, centres, values, EXPANDED)
    expected = np.exp(compute_exponents(queries, centres, EXPANDED)) @ values
    np.testing.assert_allclose(scores * np.exp(log_scales)[:, None], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("spec", [EXPANDED, DIRECT, ROOT])
def test_kernel_block_matches_reference(cupy_target, dtype, spec):
    backend, rng = cupy_target.backend, np.random.default_rng(0)
    a, b = make_points(rng, 37, 5, dtype), make_points(rng, 261, 5, dtype)
    a[0], a[1], a[2] = b[-1], b[3] * (1 + 2.0**-14), 1000
    with backend.device_context():
        block = backend.to_numpy(
            backend.compute_kernel_block(backend.asarray(a), backend.asarray(b), spec)
        )
    assert (block.dtype, block.max() <= 1, block[2].any()) == (dtype, True, False)
    np.testing.assert_allclose(
        block, np.exp(compute_exponents(a, b, spec)), rtol=0, atol=TOLERANCE[dtype]
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_all_cancelled_pairs_in_warp_are_recomputed(cupy_target, dtype):
    backend, rng = cupy_target.backend, np.random.default_rng(0)
    cluster_centres = make_points(rng, 2, 89, dtype)
    a, b = (
        cluster_centres[rng.integers(2, size=n)] + make_points(rng, n, 89, dtype) / 4000
        for n in (37, 70)
    )
    assert_product(backend, a, b, rng.normal(size=(70, 4)).astype(dtype), ROOT)
    with backend.device_context():
        block = backend.to_numpy(
            backend.compute_kernel_block(backend.asarray(a), backend.asarray(b), ROOT)
        )
    np.testing.assert_allclose(
        block, np.exp(compute_exponents(a, b, ROOT)), atol=TOLERANCE[dtype], rtol=0
    )


@pytest.mark.parametrize(
    ("dtype", "size", "side", "n_classes"),
    [
        (np.float32, 1025, 512, 10),
        (np.float32, 1, 512, 1),
        (np.float32, 1330, 1100, 15),
        (np.float64, 1203, 600, 4),
        (np.float64, 700, 33, 3),
        (np.float64, 650, 300, 20),
    ],
)
def test_multiply_symmetric_matches_reference(cupy_target, dtype, size, side, n_classes):
    backend, rng = cupy_target.backend, np.random.default_rng(0)
    matrix, values = make_points(rng, size, size, dtype), rng.normal(size=(size, n_classes))
    matrix, spans = matrix + matrix.T, make_slices(size, side)
    with backend.device_context():
        tiles = [[backend.asarray(matrix[a, b]) for b in spans if b <= a] for a in spans]
        result = backend.to_numpy(backend.multiply_symmetric(tiles, backend.asarray(values, dtype)))
    assert result.dtype == np.float64
    np.testing.assert_allclose(result, matrix @ values, rtol=0, atol=TOLERANCE[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize("cupy_target", ["cupy-gpu"], indirect=True)
def test_tile_exceeds_32_bit_indexing(cupy_target):
    backend, size = cupy_target.backend, 47_000
    if backend.get_free_bytes() < 5 * size**2:
        pytest.skip("The GPU has too little free memory.")
    rows = make_points(np.random.default_rng(0), size, 3, np.float32)
    with backend.device_context():
        on_device = backend.asarray(rows)
        tile = backend.compute_kernel_block(on_device, on_device, EXPANDED)
        sums = backend.multiply_symmetric([[tile]], backend.asarray(np.ones((size, 1), np.float32)))
    expected = np.exp(compute_exponents(rows[-5:], rows, EXPANDED)).sum(axis=1)
    np.testing.assert_allclose(backend.to_numpy(sums)[-5:, 0], expected, rtol=1e-5)
