"""Helpers for the tests of `rawa_accel.io`."""

import re
from contextlib import contextmanager
from itertools import compress

import numpy as np
import polars as pl
import pytest

from rawa_accel._utils.messages import format_with_flags
from rawa_accel.io import ReadOptions, read_dataset
from rawa_accel.io._labels import Annotations
from rawa_accel.io._labels.sources import join_label_file
from rawa_accel.io._options import ReadRequest

FLAGS = {name: "--" + name.replace("_", "-") for name in ReadOptions.__dataclass_fields__}
FLAGS |= {"header=False": "--no-header", "keep_columns": "--keep-columns"}


@contextmanager
def expect_error(pattern):
    """Expect a `ValueError` whose message, spelled as the command line does, matches `pattern`."""
    with pytest.raises(ValueError) as caught:  # noqa: PT011
        yield
    assert re.search(pattern, format_with_flags(caught.value, FLAGS)), caught.value


def read_data(data, y=None, **options):
    return read_dataset(data, ReadOptions(**options), y)


def join_labels(ids, options):
    own = Annotations(np.zeros(len(ids), int), [None], ids=pl.Series(ids))
    return join_label_file(own, True, ReadRequest(options))


def list_label_cells(dataset):
    if dataset.label_names is None:
        return dataset.labels.tolist()
    return [";".join(compress(dataset.label_names, row)) for row in dataset.labels]


def save_table(frame, suffix="csv"):
    """Save a pandas frame in the current directory, and return the file's name."""
    path = f"table.{suffix}"
    if suffix == "npy":
        columns = [np.array(frame[name].tolist()) for name in frame]
        fields = [(name, c.dtype, c.shape[1:]) for name, c in zip(frame, columns, strict=True)]
        np.save(path, np.rec.fromarrays(columns, dtype=fields))
    elif suffix == "feather":
        frame.to_feather(path)
    else:
        write = {"csv": frame.to_csv, "parquet": frame.to_parquet, "xlsx": frame.to_excel}
        write[suffix](path, index=False)
    return path
