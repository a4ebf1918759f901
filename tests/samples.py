"""Seeded data, and a fresh interpreter, for the tests."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np


def make_blobs(size=60, n_features=4, n_classes=3, seed=0, n_queries=40):
    """Overlapping classes, and queries from the same distribution."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(size + n_queries) % n_classes)
    X = rng.normal(size=(n_classes, n_features))[y] + rng.normal(size=(len(y), n_features))
    return X[:size], y[:size], X[size:]


def make_multilabel(size=60, n_labels=4, seed=0, n_queries=40):
    """Rows, a matrix of 0 and 1, queries, and the true probabilities of the queries' labels."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(size + n_queries, 4))
    logits = 1.5 * X @ rng.normal(size=(4, n_labels)) - np.linspace(-1, 4, n_labels)
    chances = 1 / (1 + np.exp(-logits))
    y = (rng.random(chances.shape) < chances).astype(int)
    return X[:size], y[:size], X[size:], chances[size:]


def make_binary_rows(size):
    """Three yes/no columns, whose rows repeat by nature. A tenth of the labels are wrong."""
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(size, 3))
    return X, X[:, 0] ^ X[:, 1] ^ (rng.random(size) < 0.1)


def make_duplicated_noise(size=120, n_features=12):
    """Rows that say nothing of their labels, each listed three times."""
    X = np.random.default_rng(0).normal(size=(size, n_features))
    return np.tile(X, (3, 1)), np.tile(np.arange(size) % 2, 3)


def run_python(code, **environment):
    """Run code in a new interpreter, which must succeed, and return what it printed."""
    finished = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=Path(__file__).parents[1],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def make_embeddings(size, n_features, seed=0):
    """Rows shaped like a protein model's, and labels: few strong directions, a few huge columns,
    an offset, and a third of the rows near copies of others, at distances from 1e-4 to 0.3."""
    rng = np.random.default_rng(seed)
    y, spectrum = rng.integers(4, size=size), 1 / np.arange(1, 101) ** 0.7
    factors = (rng.normal(size=(4, 100))[y] / 2 + rng.normal(size=(size, 100))) * spectrum
    X = factors @ rng.normal(size=(100, n_features)) + rng.normal(0, 0.3, (size, n_features))
    copies = rng.choice(size, size // 3, replace=False)
    noise = np.geomspace(1e-4, 0.3, len(copies))[:, None] * X[rng.permutation(copies)]
    X[copies] = X[rng.integers(size, size=len(copies))] + noise
    return (X * rng.lognormal(0, 0.7, n_features) + 3).astype(np.float32), y
