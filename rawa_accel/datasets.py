"""The UCI yeast table, by Paul Horton and Kenta Nakai (CC BY 4.0; see `data/README.md`)."""

from importlib.resources import files

import numpy as np

from rawa_accel._utils.arrays import HostArray

__all__ = ["load_yeast"]


def load_yeast() -> tuple[HostArray, HostArray]:
    """1,484 proteins: their 8 features, and which of 10 locations each has."""
    lines = files("rawa_accel").joinpath("data/yeast.data").read_text("ascii").splitlines()
    table = np.loadtxt(lines, str)
    return table[:, 1:-1].astype(np.float64), np.array(table[:, -1].tolist())
