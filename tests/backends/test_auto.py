"""What backend="auto" chooses, given mock GPUs."""

import logging
import os
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from rawa_accel._backends import BACKENDS, auto, open_backend, select_backend
from rawa_accel._backends import jax as jax_backend
from rawa_accel._backends.base import Backend
from rawa_accel._backends.gpu import GPU_PROFILE, GpuArchitecture
from rawa_accel._backends.registry import BackendUnavailableError
from rawa_accel._utils import threads
from rawa_accel._utils.memory import InsufficientMemoryError
from rawa_accel.cli import main


@pytest.fixture
def install_gpus(monkeypatch):
    """Give the named backends, and no others, a GPU."""

    def install_gpus(*names, float64=2.0):
        def import_backend(name, real=auto.import_backend):
            if name == "numpy":
                return real(name)
            backend = Backend(np)
            backend.name, backend.is_gpu = name, True
            backend.profile = GPU_PROFILE._replace(float64=float64)
            return SimpleNamespace(open_device=lambda kind, index: backend)

        monkeypatch.setattr(auto, "import_backend", import_backend)
        for name, entry in BACKENDS.items():
            found = entry._replace(may_have_gpu=lambda name=name: name in names)
            monkeypatch.setitem(BACKENDS, name, found)

    return install_gpus


def select_name(operations, device=None, **options):
    return select_backend("auto", device, None, operations, **options).name


def test_warm_gpu_has_lower_size_threshold(install_gpus):
    install_gpus("cupy")
    assert select_name(0, "gpu") == "cupy"  # Checking that a device exists does not warm it.
    jobs = [1e11, 1e12, 1e11, 1e9, 1e8]
    assert [select_name(each) for each in jobs] == ["numpy", "cupy", "cupy", "cupy", "numpy"]
    assert select_name(1e15, "cpu") == "numpy"


def test_accumulated_cpu_operations_start_gpu(install_gpus):
    install_gpus("cupy")
    assert {select_name(1e8) for _ in range(20)} == {"numpy"}
    assert [select_name(3e11) for _ in range(5)] == 3 * ["numpy"] + 2 * ["cupy"]


@pytest.mark.parametrize("names", [("cupy", "torch", "jax"), ("torch", "jax"), ("jax",)])
def test_auto_prefers_cupy_then_torch_then_jax(install_gpus, names):
    install_gpus(*names)
    assert select_name(1e15) == names[0]


def test_small_job_selects_only_warm_backends(install_gpus):
    install_gpus("cupy", "torch")
    auto.history.warm_backends.add("torch")
    assert [select_name(1e10), select_name(1e13)] == ["torch", "cupy"]


@pytest.mark.parametrize(
    ("error", "is_failure"),
    [
        (RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS"), True),
        (ImportError("libcusolver.so"), True),
        (InsufficientMemoryError("The fit needs 1 TB."), True),
        (ValueError("X contains NaN."), False),
        (np.linalg.LinAlgError("singular"), False),
        (FileNotFoundError("rows.npy"), False),
    ],
)
def test_is_device_failure_excludes_input_errors(install_gpus, error, is_failure):
    install_gpus("cupy")
    assert select_backend("auto", "gpu", None, 0).is_device_failure(error) == is_failure
    assert not open_backend("numpy").is_device_failure(error)


@pytest.mark.parametrize(("error", "expected"), [(RuntimeError, "numpy"), (MemoryError, "cupy")])
def test_auto_skips_failed_gpu_unless_out_of_memory(install_gpus, error, expected):
    install_gpus("cupy")
    auto.history.record_failure(select_backend("auto", None, None, 1e15), error())
    assert select_name(1e15) == select_name(1e10) == expected


@pytest.mark.parametrize(
    ("cost", "workers", "expected"),
    [(2, 64, ["cupy", "cupy"]), (64, 64, ["numpy", "numpy"]), (64, 2, ["cupy", "numpy"])],
)
def test_float64_job_avoids_gpu_with_slow_float64(
    install_gpus, monkeypatch, cost, workers, expected
):
    install_gpus("cupy", float64=cost)
    monkeypatch.setattr(threads, "get_worker_count", lambda: workers)
    assert [select_name(each, float64=True) for each in (1e14, 1e10)] == expected
    assert select_name(1e14) == "cupy"


def test_float64_cost_by_architecture():
    v100, a100, h100, t4, rtx4090, rtx5090 = (7, 0), (8, 0), (9, 0), (7, 5), (8, 9), (12, 0)
    costs = [
        GpuArchitecture(*gpu_model).float64_cost
        for gpu_model in (v100, a100, h100, t4, rtx4090, rtx5090)
    ]
    assert costs == [2, 2, 2, 32, 64, 64]


def test_log_and_info_command_report_reason(install_gpus, caplog, capsys):
    install_gpus()
    with caplog.at_level(logging.INFO, "rawa_accel"):
        select_name(1e10), select_name(1e15)
    assert (
        "numpy (cpu). The job is too small to offset the GPU's start-up time." in caplog.messages[0]
    )
    assert "driver is installed" in caplog.messages[1]
    install_gpus("torch", float64=64)
    main(["info"])
    *_, choice = capsys.readouterr().out.splitlines()
    assert choice.startswith("auto: torch from 1e+12 operations")
    assert "64 times slower" in choice


def test_auto_skips_unsupported_jax_version(monkeypatch):
    for name, entry in BACKENDS.items():
        found = entry._replace(may_have_gpu=lambda name=name: name == "jax")
        monkeypatch.setitem(BACKENDS, name, found)
    monkeypatch.setattr(jax, "__version_info__", (0, 4, 30))
    monkeypatch.delitem(sys.modules, jax_backend.__name__)
    assert select_name(1e15) == "numpy"
    with pytest.raises(BackendUnavailableError, match=r"needs JAX 0\.8\.1"):
        open_backend("jax")


@pytest.mark.parametrize(("setting", "seen"), [(None, "false"), ("true", "true")])
def test_jax_initializes_without_preallocation(monkeypatch, setting, seen):
    name, found = "XLA_PYTHON_CLIENT_PREALLOCATE", []
    monkeypatch.delenv(name) if setting is None else monkeypatch.setenv(name, setting)
    monkeypatch.setattr(jax, "local_devices", lambda: found.append(os.environ[name]))
    jax_backend._initialize_jax.__wrapped__()
    assert found == [seen]
    assert os.environ.get(name) == setting
