"""Opening devices, and choosing between several."""

import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from rawa_accel import RaWaClassifier
from rawa_accel._backends import find_array_backend, open_backend, select_backend
from rawa_accel._backends.registry import BackendUnavailableError
from tests import reference
from tests.backends.cupy.mock import install_mock
from tests.samples import make_blobs


@pytest.fixture
def machine():
    with install_mock(fresh=True) as each:
        each.n_devices = 3
        yield each


def get_used_devices(machine):
    return {device for _, device, _ in machine.trace} - {None}


def test_install_mock_restores_real_cupy():
    before = sys.modules.get("cupy")
    with install_mock():
        inside = open_backend("cupy")
    assert before is None or sys.modules["cupy"] is before
    assert sys.modules["cupy"].__file__
    assert select_backend("auto", None, None, np.inf) is not inside


def test_mock_rejects_invalid_cupy_calls(machine):
    import cupy

    array = cupy.zeros(3)
    for misuse in (
        lambda: np.asarray(array),
        lambda: array + np.zeros(3),
        lambda: np.zeros(3) + array,
        lambda: cupy.sum(np.zeros(3)),
        lambda: cupy.sum(array, initial=1.0),  # NumPy has that parameter, but CuPy does not.
    ):
        with pytest.raises(TypeError):
            misuse()
    with cupy.cuda.Device(1), pytest.raises(AssertionError, match="another device"):
        array + 1


def test_open_backend_caches_per_device_and_defaults_to_current(machine):
    import cupy

    second = open_backend("cupy", 1)
    assert second is open_backend("cupy", "gpu:1") is not open_backend("cupy")
    assert (second.device.id, second.n_devices, second.is_gpu) == (1, 3, True)
    with cupy.cuda.Device(1):
        assert open_backend("cupy") is second
        array = cupy.zeros(3)
    assert find_array_backend(array) is second


def test_model_uses_its_device_and_preserves_current_device(machine):
    import cupy

    X, y, Q = make_blobs()
    model = RaWaClassifier(backend="cupy", device=2).fit(X, y)
    reference.assert_within_tolerance(model, X, y, Q)
    for _ in open_backend("cupy", 2).stream(lambda rows: rows, [Q, Q, Q]):
        assert cupy.cuda.runtime.getDevice() == 0
    assert get_used_devices(machine) == {2}
    with cupy.cuda.Device(1):
        queries = cupy.asarray(Q)
    assert model.predict_proba(queries).device.id == 1
    assert b"cupy_backend" not in pickle.dumps(model)


def test_dask_workers_select_devices_round_robin(machine, monkeypatch):
    distributed, dask_array = pytest.importorskip("distributed"), pytest.importorskip("dask.array")
    X, y, Q = make_blobs(n_queries=10)
    model = RaWaClassifier(backend="numpy").fit(X, y)
    expected = model.predict(Q)
    model.set_params(backend="cupy")
    for number, device in [(0, 0), (2, 2), (4, 1)]:
        monkeypatch.setattr(distributed, "get_worker", lambda n=number: SimpleNamespace(name=n))
        machine.trace.clear()
        labels = model.predict(dask_array.from_array(Q, chunks=5)).compute(scheduler="sync")
        np.testing.assert_array_equal(labels, expected)
        assert get_used_devices(machine) == {device}


@pytest.mark.parametrize(("device", "words"), [("cpu", "only on a GPU"), (3, "it sees 3")])
def test_open_backend_rejects_missing_device(machine, device, words):
    with pytest.raises(BackendUnavailableError, match=words):
        open_backend("cupy", device)


def test_missing_driver_error_is_cached(machine):
    machine.n_devices = 0
    for _ in range(3):
        with pytest.raises(BackendUnavailableError, match="Install NVIDIA's driver"):
            open_backend("cupy")
    assert len(machine.trace) == 1


@pytest.mark.parametrize(
    ("module", "library"), [("cupy.cublas", "cuBLAS"), ("cupyx.cusolver", "cuSOLVER")]
)
def test_open_backend_reports_missing_library(machine, module, library):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module, None)
        with pytest.raises(BackendUnavailableError, match=f"cannot load {library}.*pip install"):
            open_backend("cupy")


def test_out_of_memory_at_open_is_not_cached(machine):
    machine.largest_allocation = 0
    with pytest.raises(BackendUnavailableError, match="OutOfMemoryError"):
        open_backend("cupy")
    machine.reset()
    assert open_backend("cupy").allows_float32


@pytest.mark.parametrize("how", ["variable", "forced"])
def test_tf32_disables_float32(machine, monkeypatch, how):
    monkeypatch.setenv("CUPY_TF32", "1" if how == "variable" else "0")
    machine.has_tf32 = how == "forced"
    assert not open_backend("cupy").allows_float32
    assert "TF32" in open_backend("cupy").describe()
