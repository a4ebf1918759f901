"""The peers: what a user would run without this package."""

import json
import os
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from sklearn.kernel_ridge import KernelRidge

from benchmarks.harness.accuracy import encode_one_hot
from benchmarks.harness.runner import make_measurement
from benchmarks.harness.timer import time_call

ONEDAL_VARIABLE = "RAWA_BENCHMARKS_ONEDAL_PYTHON"
"""The environment variable behind `--onedal-python`."""
_EXTERNAL_PEER = Path(__file__).with_name("external_peer.py")
_CHUNK_BYTES = 2**31


def _run_external_peer(python, data, **options):
    np.savez("peer_data.npz", **data._asdict())
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [python, _EXTERNAL_PEER, "peer_data.npz", *flags]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def measure_onedal(fit_task, predict_task, data, gamma_factor):
    """Yield the fit and the prediction of oneDAL's SVC with C = 8, if it is installed."""
    python = os.environ.get(ONEDAL_VARIABLE) or (find_spec("sklearnex") and sys.executable)
    if python:
        result = _run_external_peer(python, data, gamma_factor=gamma_factor)
        name, fit_metrics = "oneDAL SVC", {"seconds": result["fit_seconds"]}
        yield make_measurement(fit_task, fit_metrics, name, accuracy=result["accuracy"])
        yield make_measurement(predict_task, {"seconds": result["predict_seconds"]}, name)


def measure_falkon(task, data, n_landmarks):
    """Yield Falkon's fit on `n_landmarks` centres, if it is installed."""
    if find_spec("falkon"):
        result = _run_external_peer(sys.executable, data, peer="falkon", landmarks=n_landmarks)
        metrics = {"seconds": result["fit_seconds"], "accuracy": result["accuracy"]}
        yield make_measurement(task, metrics, "Falkon")


def measure_kernel_ridge(fit_task, predict_task, data, regularization, dtype=np.float32):
    """Yield `KernelRidge`'s fit on one-hot targets in `dtype`, and its prediction if named."""
    X, X_test = data.X.astype(dtype), data.X_test.astype(dtype)
    model = KernelRidge(regularization, kernel="rbf", gamma=data.compute_gamma())
    _, fit_metrics = time_call(partial(model.fit, X, encode_one_hot(data.y, dtype)))
    scores, predict_metrics = time_call(partial(model.predict, X_test))
    accuracy = np.mean(np.unique(data.y)[scores.argmax(axis=1)] == data.y_test)
    yield make_measurement(fit_task, fit_metrics, "KernelRidge", accuracy=accuracy)
    if predict_task:
        yield make_measurement(predict_task, predict_metrics, "KernelRidge")


class ArrayPeer:
    """The RBF model written directly in a GPU array library.

    A subclass sets `xp`, and `upload` and `download`, which move an array to and from `device`.
    """

    def compile(self, function):
        return function

    def apply_exp(self, array):
        return self.xp.exp(array, out=array)

    def _augment_centres(self, centres, gamma, dtype):
        """Append the norms, so that one matrix product gives the exponents."""
        norms = np.sum(centres**2, axis=1, keepdims=True)
        augmented = gamma * np.hstack([2 * centres, -np.ones_like(norms), -norms])
        return self.upload(augmented.astype(dtype))

    def _compute_kernel(self, rows, augmented_centres):
        norms = (rows * rows).sum(1)[:, None]
        rows = self.xp.concatenate([rows, norms, self.xp.ones_like(norms)], axis=1)
        return self.apply_exp(rows @ augmented_centres.T)

    def make_predictor(self, centres, values, gamma):
        """Return a function from float32 host rows to the argmax of k(rows, centres)·values."""
        model = self._augment_centres(centres, gamma, np.float32), self.upload(values.astype("f4"))
        step = 128 * max(1, _CHUNK_BYTES // (128 * 4 * len(centres)))

        @self.compile
        def predict_chunk(rows, augmented_centres, values):
            return (self._compute_kernel(rows, augmented_centres) @ values).argmax(1)

        def predict(rows):
            chunks = (self.upload(rows[i : i + step]) for i in range(0, len(rows), step))
            results = [predict_chunk(chunk, *model) for chunk in chunks]
            return np.concatenate([self.download(result) for result in results])

        return predict

    def fit(self, X, targets, gamma, laziness, regularization):
        """Return the coefficients of a one-step model, by a float64 Cholesky solve with all of K.

        `X` has shape (n, d), and `targets` and the result have shape (n, n_classes).
        """
        K = self._compute_kernel(self.upload(X), self._augment_centres(X, gamma, float))
        targets = self.upload(targets)
        rhs = laziness * targets + (1 - laziness) * (K @ (targets / K.sum(1)[:, None]))
        diagonal = K.reshape(-1)[:: len(K) + 1]
        diagonal += regularization
        return self.download(self.solve(K, rhs))


class CupyPeer(ArrayPeer):
    def __init__(self, device):
        import cupy

        self.xp, self.upload, self.download = cupy, cupy.asarray, cupy.ndarray.get

    def solve(self, matrix, rhs):
        from cupyx.scipy.linalg import solve_triangular

        upper = self.xp.linalg.cholesky(matrix).T  # In Fortran order, so that it is not copied.
        return solve_triangular(upper, solve_triangular(upper, rhs, trans="T"))


class JaxPeer(ArrayPeer):
    def __init__(self, device):
        import jax

        self.xp, self.apply_exp, self.download = jax.numpy, jax.numpy.exp, np.asarray
        self.upload = partial(jax.device_put, device=jax.devices(device)[0])

    def compile(self, function):
        import jax

        compiled = jax.jit(function)

        def call_in_full_precision(*arrays):
            with jax.default_matmul_precision("highest"):
                return compiled(*arrays)

        return call_in_full_precision


class TorchPeer(ArrayPeer):
    def __init__(self, device):
        import torch

        self.xp, self.download = torch, partial(torch.Tensor.numpy, force=True)
        self.upload = partial(torch.as_tensor, device="cuda" if device == "gpu" else "cpu")

    def solve(self, matrix, rhs):
        factor, solve = self.xp.linalg.cholesky(matrix), self.xp.linalg.solve_triangular
        return solve(factor.T, solve(factor, rhs, upper=False), upper=True)


class KeOpsPeer:
    """One fused reduction, which PyKeOps compiles with NVRTC."""

    def __init__(self, device):
        self.device = device

    def make_predictor(self, centres, values, gamma):
        from pykeops.numpy import Genred

        width, scale = centres.shape[1], gamma**0.5
        aliases = [f"x = Vi({width})", f"z = Vj({width})", f"c = Vj({values.shape[1]})"]
        reduction = Genred("Exp(-SqDist(x, z)) * c", aliases, reduction_op="Sum", axis=1)
        model = [np.ascontiguousarray(array, np.float32) for array in (centres * scale, values)]

        def predict(rows):
            points = np.multiply(rows, scale, dtype=np.float32, order="C")
            return reduction(points, *model, backend=self.device.upper()).argmax(1)

        return predict


ARRAY_PEERS = {"cupy": CupyPeer, "jax": JaxPeer, "torch": TorchPeer, "pykeops": KeOpsPeer}
