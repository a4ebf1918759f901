"""The nearest-neighbour search is exact, also where the expanded distance cancels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from rawa_accel._backends import open_backend
from rawa_accel._core.inference.neighbors import NeighborIndex
from rawa_accel._core.kernel import Kernel


@pytest.mark.parametrize("n_neighbors", [1, 5, 200])
@pytest.mark.parametrize("kind", ["time stamps", "missing-value code", "ties"])
def test_neighbors_match_a_brute_force_search(kind, n_neighbors):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(300, 4))
    if kind == "time stamps":
        rows[:, 0] = 1e9 + 1e8 * rng.integers(5, size=len(rows))
    elif kind == "ties":
        rows = rows.round()
    else:
        rows[::3, 0] = -1e12
    centres, queries = rows[:200], rows[150:]
    kernel = Kernel("rbf", 1 / centres.var(axis=0).sum(), centres.mean(axis=0))
    index = NeighborIndex(open_backend("numpy"), kernel, centres, n_neighbors)
    indices, distances = index.query(queries)
    expected = cdist(queries, centres)
    assert_allclose(distances, np.sort(expected, axis=1)[:, :n_neighbors], rtol=1e-14)
    assert_array_equal(indices[:, 0], expected.argmin(axis=1))
