"""Rounding and compression, which shrink a model file that holds every training point."""

import zipfile
from pathlib import Path

import numpy as np
from sklearn.pipeline import Pipeline

from rawa_accel.pipeline import save_pipeline

_POINT_STEP = 2**-8  # The points' total variance is at least 1.
_COMPONENT_BITS = 8


def round_points(points: np.ndarray) -> np.ndarray:
    """Round projected points to a grid, in float32."""
    return (np.round(points / _POINT_STEP) * _POINT_STEP).astype(np.float32)


def round_components(components: np.ndarray) -> np.ndarray:
    """Round to `_COMPONENT_BITS` significant bits, in float32."""
    mantissas, exponents = np.frexp(components)
    integers = np.round(np.ldexp(mantissas, _COMPONENT_BITS))
    return np.ldexp(integers, exponents - _COMPONENT_BITS).astype(np.float32)


def save_compressed(path: Path, model: Pipeline) -> None:
    """Save `model` with its arrays deflated. The index, which identifies the file, stays plain."""
    save_pipeline(path, model)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            method = zipfile.ZIP_DEFLATED if name.endswith(".npy") else zipfile.ZIP_STORED
            archive.writestr(zipfile.ZipInfo(name), content, method, compresslevel=9)
