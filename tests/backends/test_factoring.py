"""The tile operations of a Cholesky factorisation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from rawa_accel._backends import open_backend
from rawa_accel._backends.base import KernelSpec
from rawa_accel._backends.numpy import jit, quantization
from rawa_accel._utils.arrays import make_slices
from tests import reference

ENGINE = open_backend("numpy")
needs_int16 = pytest.mark.skipif(not jit.INTEGER_PRODUCTS, reason="needs int16 products")


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-14)])
@pytest.mark.parametrize("shape", [(96, 96), (97, 1), (101, 59), (200, 128), (5, 7)])
def test_division_reads_the_lower_triangle_and_writes_only_its_tile(dtype, tolerance, shape):
    rng, width = np.random.default_rng(0), shape[1]
    factor = (np.tril(rng.normal(size=(width, width))) / width + np.eye(width) * 2).astype(dtype)
    padded = rng.normal(size=(shape[0] + 2, width)).astype(dtype)
    before = padded.copy()
    found = ENGINE.divide_tile(padded[1:-1], np.where(np.tri(width), factor, np.nan))
    assert_allclose(found @ factor.T.astype(float), before[1:-1], rtol=0, atol=tolerance)
    assert (padded[[0, -1]] == before[[0, -1]]).all()


def test_division_flushes_what_would_become_subnormal():
    tile = np.tile(np.float32([1e-25, -1e-25, 1e-10]), (100, 1))
    found = ENGINE.divide_tile(tile, np.eye(3, dtype=np.float32))
    assert (found == np.float32([0, 0, 1e-10])).all()


@needs_int16
@pytest.mark.parametrize("root", [False, True])
@pytest.mark.parametrize("offset", [0, 1e-3])
def test_grid_points_use_exact_int16_products(root, offset):
    pixels = np.random.default_rng(0).integers(256, size=(250, 301)).astype(float)
    pixels[-1, 0] += offset * 255  # One value off the grid, in the last band.
    points = (pixels - pixels.mean(axis=0)) / 2000
    bands = ENGINE.split_rows(points.astype(np.float32), 96)
    assert (quantization.quantize_exactly(bands) is None) == bool(offset)
    compute_tile = ENGINE.prepare_kernel_tiles(bands, KernelSpec(root, root))
    matrix = ENGINE.assemble_matrix([[compute_tile(i, j) for j in range(i + 1)] for i in range(3)])
    expected = reference.compute_kernel(points, points, 1, "exponential" if root else "rbf")
    assert_allclose(matrix, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("column_count", [1, 4, 5])
def test_tile_column_product_on_ragged_tiles(dtype, column_count):
    rng = np.random.default_rng(0)
    matrix, values = rng.normal(size=(300, 300)), rng.normal(size=(300, column_count))
    matrix = (matrix + matrix.T).astype(dtype)
    slices = make_slices(300, 96)
    tiles = [
        [matrix[rows, columns].copy() for columns in slices[: i + 1]]
        for i, rows in enumerate(slices)
    ]
    parts = {i: values[rows].T.astype(dtype) for i, rows in enumerate(slices)}
    for j, columns in enumerate(slices):
        product = ENGINE.multiply_tile_column(tiles, j, parts)
        assert_allclose(product, values.T @ matrix[:, columns], rtol=0, atol=1e-4)


def test_stored_product_rounds_less_than_a_sequential_sum():
    rng = np.random.default_rng(0)
    tile = rng.uniform(size=(768, 768)).astype(np.float32)
    values = rng.uniform(size=(768, 8)).astype(np.float32)
    tiles = [[tile], [tile, tile]]
    actual = ENGINE.multiply_tile_column(tiles, 0, {1: np.ascontiguousarray(values.T)})
    relative_errors = actual / (values.T.astype(float) @ tile) - 1
    assert relative_errors.std() < 8e-8  # One chain of 128 additions gives 1.5e-7.
