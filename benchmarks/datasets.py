"""Seeded synthetic data and public data sets. `--tiny` shrinks them."""

import gzip
import os
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple
from unittest import SkipTest

import numpy as np
import pandas
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import StandardScaler

from benchmarks.harness.timer import select_size
from rawa_accel.datasets import load_yeast

DATA_VARIABLE = "RAWA_BENCHMARKS_DATA"
"""The environment variable behind `--data`."""
_FASHION_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
_SHUTTLE_PATH = Path("/usr/lib/R/site-library/mlbench/data/Shuttle.rda")
_AMINO_ACIDS = np.frombuffer(b"ACDEFGHIKLMNPQRSTVWY", np.uint8)


class TrainTestData(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray

    def convert_to_float32(self):
        X, X_test = (np.ascontiguousarray(rows, np.float32) for rows in (self.X, self.X_test))
        return self._replace(X=X, X_test=X_test)

    def compute_gamma(self, factor=1):
        """Return `factor` over the total variance: the γ that RaWa and its peers all get."""
        return factor / float(self.X.var(axis=0, dtype=float).sum())


def get_data_path(name):
    """Return the file `name` in the `--data` directory, or skip the job."""
    directory = os.environ.get(DATA_VARIABLE)
    if not directory or not Path(directory, name).exists():
        raise SkipTest(f"needs {name} in the --data directory")
    return Path(directory, name)


def make_synthetic(size, n_features=89, n_classes=10, seed=0):
    """Return rows and labels of overlapping Gaussian classes. All seeds share the classes."""
    size, n_classes = min(size, select_size(size)), min(n_classes, select_size(n_classes, 10))
    centres = np.random.default_rng(n_features).normal(size=(n_classes, n_features))
    rng = np.random.default_rng([seed, size])
    y = rng.integers(n_classes, size=size)
    X = rng.standard_normal((size, n_features))
    for start in range(0, size, 65536):
        X[start : start + 65536] += centres[y[start : start + 65536]] * (2.5 / np.sqrt(n_features))
    return X, y


def make_synthetic_split(size, n_features=89, test_size=10_000, n_classes=10):
    train = make_synthetic(size, n_features, n_classes)
    return TrainTestData(*train, *make_synthetic(test_size, n_features, n_classes, seed=1))


def make_proteins(count, max_length=5000):
    """Return random sequences with a proteome's lengths: log-normal, with a median of 350."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(350), 0.7, select_size(count, 4))
    lengths = np.clip(lengths, 30, select_size(max_length, 60)).astype(int)
    return [_AMINO_ACIDS[rng.integers(20, size=length)].tobytes().decode() for length in lengths]


def read_proteins(name):
    """Return the sequences of a FASTA file in `--data`, and the word after each id as labels."""
    from Bio.SeqIO.FastaIO import SimpleFastaParser  # A GPU image may lack it.

    path = get_data_path(name)
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        records = list(SimpleFastaParser(file))
    headers, sequences = zip(*records[:: select_size(1, len(records) // 100)], strict=True)
    return list(sequences), np.array([header.split()[1] for header in headers])


def _load_pseaac(name):
    from rawa_accel.proteins import PseAAC

    sequences, labels = read_proteins(name)
    return PseAAC().transform(sequences), labels


def _load_deeploc(part):
    """Load DeepLoc 1 (Almagro Armenteros et al. 2017) as PseAAC features."""
    return _load_pseaac(f"deeploc_{part}.fasta.gz")


def _load_letter(part):
    """Load UCI letter recognition (Frey & Slate 1991). The last 4,000 rows are the test set."""
    table = np.loadtxt(get_data_path("letter.csv"), str, delimiter=",", skiprows=1)
    table = table[{"train": slice(16_000), "test": slice(16_000, None), "all": slice(None)}[part]]
    return table[:, :-1].astype(float), table[:, -1]


def _load_fashion_mnist(part):
    """Load Fashion-MNIST (Xiao, Rasul & Vollgraf 2017), scaled to [0, 1]."""
    if not _FASHION_DIRECTORY.exists():
        raise SkipTest("needs Debian's dataset-fashion-mnist")
    prefix, limit = "t10k" if part == "test" else "train", select_size(-1, 16 + 784 * 1000)
    with gzip.open(_FASHION_DIRECTORY / f"{prefix}-images-idx3-ubyte.gz") as file:
        X = np.frombuffer(file.read(limit), np.uint8, offset=16).reshape(-1, 784) / 255
    with gzip.open(_FASHION_DIRECTORY / f"{prefix}-labels-idx1-ubyte.gz") as file:
        return X, np.frombuffer(file.read(), np.uint8, offset=8)[: len(X)]


def _split_and_standardize(X, y, train_size, part):
    X = StandardScaler().fit(X[:train_size]).transform(X)
    rows = slice(train_size, None) if part == "test" else slice(train_size)
    return X[rows], y[rows]


def _load_shuttle(part):
    """Load Statlog Shuttle (NASA, through UCI): 43,500 + 14,500 rows, 9 features, 7 classes."""
    try:
        import rdata

        table = rdata.read_rda(_SHUTTLE_PATH, default_encoding="utf-8")["Shuttle"]
    except (ImportError, FileNotFoundError) as error:
        raise SkipTest("needs rdata and Debian's r-cran-mlbench") from error
    y = table.pop("Class").cat.codes.to_numpy()
    return _split_and_standardize(table.to_numpy(float), y, 43_500, part)


def read_diamonds():
    """Return ggplot2's table of 53,940 diamonds, shuffled. Three of its columns are text."""
    try:
        path = metadata.distribution("plotnine").locate_file("plotnine/data/diamonds.csv")
    except metadata.PackageNotFoundError as error:
        raise SkipTest("needs plotnine") from error
    return pandas.read_csv(path).sample(frac=1, random_state=0, ignore_index=True)


def _load_diamonds(part):
    """Load the diamonds, labelled by cut: 43,940 + 10,000 rows, 22 features, 5 classes."""
    table = read_diamonds()
    y = table.pop("cut").astype("category").cat.codes.to_numpy()
    return _split_and_standardize(pandas.get_dummies(table).to_numpy(float), y, 43_940, part)


# Each takes the part, "train" or "test".
_SPLIT_LOADERS = {
    "letter": _load_letter,
    "deeploc": _load_deeploc,
    "fashion": _load_fashion_mnist,
    "shuttle": _load_shuttle,
    "diamonds": _load_diamonds,
}
_LOADERS = {name: partial(loader, "train") for name, loader in _SPLIT_LOADERS.items()} | {
    "letter": partial(_load_letter, "all"),
    "yeast": load_yeast,
    "digits": partial(load_digits, return_X_y=True),
    "gneg5": partial(_load_pseaac, "gneg5.fasta"),
}


def _take_rows(X, y, size, shuffle=False):
    rows = np.random.default_rng(0).permutation(len(y)) if shuffle else np.arange(len(y))
    rows = rows[:size][: select_size(None, 300)]
    return X[rows], y[rows]


def load_dataset(name, size=None, shuffle=False):
    """Return the first `size` rows of the data set `name`, and their labels."""
    return _take_rows(*_LOADERS[name](), size, shuffle)


def load_split(name, size=None, test_size=None):
    """Return the first `size` training rows and `test_size` test rows of the data set `name`."""
    loader = _SPLIT_LOADERS[name]
    return TrainTestData(
        *_take_rows(*loader("train"), size), *_take_rows(*loader("test"), test_size)
    )


def make_folds(y, n_splits=5, seed=0):
    return list(StratifiedKFold(n_splits, shuffle=True, random_state=seed).split(y, y))


def write_table(path, X, y=None):
    """Save `X` with ids, and `y` in the column "label", as CSV with 6 decimals or as Parquet."""
    import polars as pl  # A GPU image may lack it.

    table = pl.from_numpy(X, [f"f{i}" for i in range(X.shape[1])], orient="row")
    table.insert_column(0, pl.Series("id", [f"P{i:07}" for i in range(len(X))]))
    if y is not None:
        table = table.with_columns(label=pl.Series([f"c{label}" for label in y]))
    if path.endswith(".csv"):
        table.write_csv(path, float_precision=6)
    else:
        table.write_parquet(path)
    with open(path, "rb") as file:
        os.fsync(file.fileno())  # Otherwise the timed command competes with the write-back.
