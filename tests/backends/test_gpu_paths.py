"""The GPU-only code paths of torch and JAX, run on a CPU that is patched to look like an H100."""

from contextlib import contextmanager, nullcontext
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rawa_accel import RaWaClassifier, RaWaClassifierCV
from rawa_accel._backends import open_backend, to_numpy
from rawa_accel._backends.base import MatmulPrecision
from rawa_accel._backends.gpu import GPU_PROFILE, GpuArchitecture
from tests import reference
from tests.conftest import Target
from tests.samples import make_blobs, make_embeddings, make_multilabel


@contextmanager
def enforce_cuda_rules(torch):
    """On a GPU, tensors mix neither with NumPy arrays nor with tensors made without a device."""

    class Strict(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            kwargs, name = kwargs or {}, function.__name__
            given = torch.utils._pytree.tree_leaves((args, kwargs))
            assert name not in ("__array__", "numpy") or kwargs.get("force")
            assert not any(isinstance(each, np.ndarray) for each in given), name
            result = function(*args, **kwargs)
            if torch.is_tensor(result) and result.ndim and not any(map(torch.is_tensor, given)):
                assert kwargs.get("device") is not None, name
            return result

    with Strict():
        yield


@pytest.fixture(params=["torch", pytest.param("jax", marks=pytest.mark.slow)])
def target(request, monkeypatch):
    library = pytest.importorskip(request.param)
    backend = open_backend(request.param, "cpu")
    gpu_model = {"is_gpu": True, "profile": GPU_PROFILE, "_architecture": GpuArchitecture(9, 0)}
    for name, value in (gpu_model | {"get_free_bytes": lambda: 2**32}).items():
        monkeypatch.setattr(backend, name, value, raising=False)
    if request.param == "jax":
        yield Target("jax", "cpu")
        return

    def mm(a, b, out_dtype):
        if getattr(library.backends.cuda.matmul, "allow_fp16_accumulation", False):
            raise RuntimeError("not supported with allowFP16AccumulationCuBLAS")
        return a.to(out_dtype) @ b.to(out_dtype)

    from rawa_accel._backends import torch as torch_backend

    check = cache(torch_backend._probe_float16_product.__wrapped__)
    monkeypatch.setattr(torch_backend, "_probe_float16_product", check)
    monkeypatch.setattr(library, "mm", mm)
    monkeypatch.setattr(library.cuda, "device", nullcontext)
    with enforce_cuda_rules(library):
        yield Target("torch", "cpu")


@pytest.mark.parametrize("target", ["torch"], indirect=True)
def test_wide_model_predicts_after_float16_accumulation_is_enabled(target, request):
    matmul = pytest.importorskip("torch").backends.cuda.matmul
    rows, y = make_embeddings(1300, 130)
    X, y, Q = rows[:1100], y[:1100], np.r_[rows[1100:], 9 * rows[:3]]
    model = target.make_classifier(solver="cg").fit(target.asarray(X), y)
    reference.assert_within_tolerance(model, X, y, Q)
    labels = model.predict(target.asarray(Q))
    assert (
        model._predictor.get_device_model(target.backend).scorer.regions[0].mode.spec.dots
        is MatmulPrecision.SPLIT
    )
    request.addfinalizer(lambda: setattr(matmul, "allow_fp16_accumulation", False))
    matmul.allow_fp16_accumulation = True
    assert_array_equal(model.predict(Q), labels)


@pytest.mark.parametrize("location", ["host", "device"])
def test_landmark_fit_matches_numpy(target, monkeypatch, location):
    monkeypatch.setattr("rawa_accel._estimators.training._HELD_ROWS", 0)
    monkeypatch.setattr("rawa_accel._core.nystrom.basis._MIN_FLOAT32_PAIRS", 0)
    X, y, Q = make_blobs(1100)
    model = target.make_classifier(n_landmarks=8).fit(
        X if location == "host" else target.asarray(X), y
    )
    expected = RaWaClassifier(n_landmarks=8, precision="float64", backend="numpy").fit(X, y)
    assert_allclose(model.decision_function(Q), expected.decision_function(Q), atol=1e-3)


@pytest.mark.parametrize("target", ["torch"], indirect=True)
def test_multilabel_search_matches_numpy(target):
    X, y, Q, _ = make_multilabel()
    model = RaWaClassifierCV(**target.options).fit(target.asarray(X), target.asarray(y))
    expected = RaWaClassifierCV(backend="numpy").fit(X, y).predict_proba(Q)
    assert_allclose(to_numpy(model.predict_proba(target.asarray(Q))), expected, atol=1e-6)


def test_oversized_eigh_runs_on_host(target, monkeypatch):
    monkeypatch.setattr("rawa_accel._backends.gpu._MAX_EIGH_ROWS", 50)
    monkeypatch.setattr(target.backend.xp.linalg, "eigh", None)
    X, y, Q = make_blobs()
    reference.assert_within_tolerance(
        target.make_classifier(solver="eigh").fit(X, y), X, y, Q, tolerance=1e-9
    )
