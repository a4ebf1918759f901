"""Time oneDAL's SVC or Falkon on a saved data set, and print the result as JSON.

This script imports nothing from the repository, so any environment's interpreter can run it.
"""

import argparse
import json
import os
import sys
import time
from importlib import metadata
from pathlib import Path

import numpy as np


def make_onedal_svc(gamma, options):
    """Return the `fit(X, y)` and `predict(X)` functions of oneDAL's SVC."""
    from sklearnex.svm import SVC

    model = SVC(C=options.C, gamma=gamma)
    return model.fit, model.predict


def make_falkon(gamma, options):
    """Return `fit(X, y)` and `predict(X)` for Falkon on the CPU, with one-hot targets."""
    import falkon
    import torch

    config = falkon.FalkonOptions(use_cpu=True, keops_active="no")
    kernel = falkon.kernels.GaussianKernel((2 * gamma) ** -0.5)
    model = falkon.Falkon(kernel, 0.0, options.landmarks, maxiter=10, seed=0, options=config)

    def fit(X, y):
        # Falkon's loss is a mean over the rows, and RaWa's is a sum.
        model.penalty = options.regularization / len(X)
        targets = torch.nn.functional.one_hot(torch.from_numpy(y)).float()
        model.fit(torch.from_numpy(X), targets)

    return fit, lambda X: model.predict(torch.from_numpy(X)).argmax(1).numpy()


PEERS = {"scikit-learn-intelex": make_onedal_svc, "falkon": make_falkon}


def add_library_path():
    """Restart with the environment's `lib` on LD_LIBRARY_PATH, where oneDAL's wheels need it."""
    directory, current = str(Path(sys.prefix, "lib")), os.environ.get("LD_LIBRARY_PATH", "")
    if directory not in current.split(os.pathsep):
        search_path = os.pathsep.join(filter(None, [directory, current]))
        os.execve(sys.executable, sys.orig_argv, os.environ | {"LD_LIBRARY_PATH": search_path})


def measure_peer(options):
    """Return the fit and prediction times in seconds, the test accuracy and the peer's version."""
    with np.load(options.data) as arrays:
        X, y = arrays["X"][: options.rows], arrays["y"][: options.rows]
        X_test, y_test = arrays["X_test"], arrays["y_test"]
    classes, class_indices = np.unique(y, return_inverse=True)
    gamma = options.gamma_factor / float(X.var(axis=0, dtype=float).sum())
    fit, predict = PEERS[options.peer](gamma, options)
    if options.peer != "falkon":  # The first call loads oneDAL's libraries.
        fit(X[:100], np.arange(100) % 2)
        predict(X_test[:10])
    start = time.perf_counter()
    fit(X, class_indices)
    fit_end = time.perf_counter()
    predicted = predict(X_test)
    return {
        "fit_seconds": fit_end - start,
        "predict_seconds": time.perf_counter() - fit_end,
        "accuracy": float(np.mean(classes[predicted] == y_test)),
        "version": metadata.version(options.peer),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="an .npz file with X, y, X_test and y_test")
    parser.add_argument("--peer", choices=PEERS, default="scikit-learn-intelex")
    parser.add_argument("--rows", type=int, help="train on the first ROWS rows")
    parser.add_argument("--gamma-factor", type=float, default=1, help="γ times the total variance")
    parser.add_argument("--C", type=float, default=8, help="SVC's C")
    parser.add_argument("--landmarks", type=int, default=2000, help="Falkon's centres")
    parser.add_argument("--regularization", type=float, default=0.3, help="Falkon's λ·n")
    options = parser.parse_args()
    add_library_path()
    print(json.dumps(measure_peer(options)))


if __name__ == "__main__":
    main()
