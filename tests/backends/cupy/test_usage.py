"""The synchronisations, launches and transfers of the CuPy backend, counted on the mock."""

import numpy as np
import pytest

from rawa_accel import RaWaClassifier
from rawa_accel._backends import open_backend
from rawa_accel._utils.arrays import make_slices
from tests.backends.cupy.mock import install_mock
from tests.samples import make_blobs


@pytest.fixture
def machine():
    with install_mock() as each:
        yield each


def test_mock_counts_waits_launches_and_transfers(machine):
    import cupy
    import cupyx

    backend = open_backend("cupy")
    with machine.measure_usage() as usage:
        rows = backend.asarray(np.eye(4))
        for _ in range(3):
            total = cupy.sum(cupy.multiply(rows, rows) * rows, axis=0)
        assert float(total[0]) == 1
        with cupyx.errstate(linalg="raise"):
            backend.to_numpy(cupy.linalg.cholesky(rows.T.T))
    assert usage.waits == {"synchronize": 3, "cuSOLVER status": 1}
    assert usage.launches == {"multiply": 3, "__mul__": 3, "sum": 3, "_cholesky": 1}
    assert (usage.uploaded, usage.downloaded) == (128, 8 + 128)


def test_factor_tile_synchronizes_once(machine):
    backend = open_backend("cupy")
    tile, ridge = backend.asarray(np.eye(4)), backend.asarray(np.ones(4))
    with machine.measure_usage() as usage:
        assert backend.factor_tile(tile, ridge) is tile
    assert usage.waits.total() == 1


@pytest.mark.parametrize(
    ("dtype", "size", "side"), [(np.float32, 1025, 512), (np.float64, 900, 601)]
)
def test_multiply_symmetric_reads_each_byte_once(machine, dtype, size, side):
    backend, spans = open_backend("cupy"), make_slices(size, side)
    matrix, values = np.ones((size, size), dtype), backend.asarray(np.ones((size, 10), dtype))
    tiles = [[backend.asarray(matrix[a, b].copy()) for b in spans if b <= a] for a in spans]
    backend.multiply_symmetric(tiles, values)  # Validation reads its own matrix.
    with machine.measure_usage() as usage:
        result = backend.multiply_symmetric(tiles, values)
    assert (result.get() == size).all()
    assert usage.kernel_read_bytes == sum(tile.nbytes for row in tiles for tile in row)
    assert (usage.launches, usage.waits) == ({"symmetric": 1, "gather": 1}, {})


def test_solver_context_defers_upload_synchronization_until_exit(machine):
    import cupy

    backend, rows = open_backend("cupy"), np.zeros(5)
    with machine.measure_usage() as usage, backend.solver_context():
        with backend.solver_context():
            uploads = [backend.asarray(np.add(rows, 1, out=rows)) for _ in range(3)]
        assert not usage.waits
    assert usage.waits.total() == 1
    with cupy.cuda.Stream(non_blocking=True):
        assert [each.get()[0] for each in uploads] == [1, 2, 3]


def test_solver_context_bounds_pinned_memory(machine, monkeypatch):
    monkeypatch.setattr("rawa_accel._backends.cupy.backend._MAX_QUEUED_BYTES", 100)
    backend = open_backend("cupy")
    with machine.measure_usage() as usage, backend.solver_context():
        for _ in range(9):
            backend.asarray(np.zeros(5))
    assert usage.waits.total() == 3


@pytest.mark.parametrize("location", ["host", "device"])
def test_fit_transfers_rows_once_with_few_synchronizations(machine, monkeypatch, location):
    import cupy

    backend = open_backend("cupy")
    X, y, _ = make_blobs(1100, 1000)
    X += 3 * np.random.default_rng(1).normal(size=X.shape)
    monkeypatch.setattr(
        backend.validator, "is_valid", lambda _: True
    )  # Validation would add waits.
    # Tensor cores are slow to emulate.
    monkeypatch.setattr(backend, "supports_precision", lambda *_: False)
    rows = X if location == "host" else cupy.asarray(X)
    with machine.measure_usage() as usage:
        RaWaClassifier(solver="cg", backend="cupy").fit(rows, y)
    # One for each iteration, two for each block of the preconditioner, and a few others.
    iterations = usage.launches["symmetric"]
    assert 3 < iterations < usage.waits.total() <= iterations + 20 <= 60
    # The rest is labels, coefficients, and small blocks of K for the choice of pivots.
    transfers = [usage.uploaded / X.nbytes, usage.downloaded / X.nbytes]
    assert transfers == pytest.approx([1, 0] if location == "host" else [0, 1], abs=0.25)
