"""One fixture runs a test on every backend."""

import os
import random
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from rawa_accel import RaWaClassifier
from rawa_accel._backends import auto, open_backend, to_numpy
from rawa_accel._backends.registry import BackendUnavailableError
from rawa_accel.proteins._esm import cache as _embedding_cache
from tests.backends.cupy.mock import install_mock

# CuPy and JAX share one card in a GPU run.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# When tests share the cores, torch is many times slower if its idle threads spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the tests with that mark")
    parser.addoption("--sample", action="store_true", help="run a fifth of each test's cases")


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive") and not item.config.getoption("exhaustive"):
        pytest.skip("needs --exhaustive")


@pytest.hookimpl(trylast=True)  # After -k and -m, so that every selected test keeps a case.
def pytest_collection_modifyitems(config, items):
    if not config.getoption("sample"):
        return
    cases = defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    dropped = {
        item
        for name, each in cases.items()
        if "estimator_checks" not in name  # These are quick, and differ between versions.
        for item in random.Random(name).sample(each, len(each) * 4 // 5)
    }
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(autouse=True)
def clear_backend_history():
    """What "auto" chooses must not depend on the tests that ran before."""
    auto.history.clear()


@pytest.fixture(autouse=True, scope="session")
def disable_embedding_cache():
    """A test must run the model, not read what an earlier run left in the user's cache."""
    with mock.patch.object(_embedding_cache, "get_cache_directory", return_value=None):
        yield


@dataclass(frozen=True)
class Target:
    """A backend on a device."""

    name: str
    device: str

    @property
    def options(self):
        return {"backend": self.name, "device": self.device}

    @property
    def backend(self):
        return open_backend(self.name, self.device)

    def make_classifier(self, **parameters):
        return RaWaClassifier(**self.options, **parameters)

    def asarray(self, array):
        with self.backend.device_context():
            return self.backend.asarray(np.asarray(array))

    to_numpy = staticmethod(to_numpy)


@contextmanager
def open_target(label):
    """The target that a label such as "jax-gpu" names. A missing GPU or torch skips the test."""
    name, location = label.split("-")
    if name == "torch":
        pytest.importorskip("torch")
    with install_mock() if location == "mock" else nullcontext():
        target = Target(name, "cpu" if location == "cpu" else "gpu")
        try:
            backend = target.backend
        except BackendUnavailableError as error:
            if location != "gpu" or os.environ.get("RAWA_REQUIRE_GPU"):
                raise
            pytest.skip(str(error))
        yield target
        if name == "cupy":  # A fallback gives right answers, and would hide a broken kernel.
            assert not backend.validator.failures


@pytest.fixture(
    params=[
        "numpy-cpu",
        "jax-cpu",
        "torch-cpu",
        "cupy-mock",
        pytest.param("cupy-gpu", marks=pytest.mark.gpu),
        pytest.param("jax-gpu", marks=pytest.mark.gpu),
        pytest.param("torch-gpu", marks=pytest.mark.gpu),
    ]
)
def target(request):
    with open_target(request.param) as each:
        yield each


@pytest.fixture(params=["cupy-mock", pytest.param("cupy-gpu", marks=pytest.mark.gpu)])
def cupy_target(request):
    with open_target(request.param) as each:
        yield each
