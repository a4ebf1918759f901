"""Checks and conversions of the estimators' rows: arrays, sparse matrices and data frames."""

import os
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils import check_array, check_random_state

from rawa_accel._backends import find_array_backend, get_array_backend, open_backend, to_numpy
from rawa_accel._core.operator import get_diagonal, measure_asymmetry
from rawa_accel._utils.arrays import (
    Array,
    HostArray,
    all_true,
    as_floats,
    get_column_names,
    is_frame,
    is_sliceable,
    require_finite,
)
from rawa_accel._utils.checks import check_integer
from rawa_accel._utils.memory import require_memory

FLOAT_TYPES = [np.float64, np.float32]
# For each entry, a fit and its predictions hold the value and its scaled and packed copies.
_BYTES_PER_DENSE_ENTRY = 40.0

# As fractions of a kernel matrix's largest entry.
_NEGLIGIBLE_ASYMMETRY, _MAX_ASYMMETRY = 1e-14, 1e-4


class SparseRows:
    """A checked sparse matrix of any format, whose slices are dense."""

    def __init__(self, matrix: Any, name: str = "X", min_rows: int = 1) -> None:
        self.matrix = check_array(
            matrix, "csr", ensure_all_finite=False, ensure_min_samples=min_rows, input_name=name
        )
        require_finite(self.matrix.data, name)
        self.shape, self.dtype, self.name = self.matrix.shape, self.matrix.dtype, name

    def __getitem__(self, index: slice | HostArray) -> HostArray:
        return as_floats(self.matrix[index].toarray())

    def require_dense_memory(self, remedy: str = "") -> None:
        """Refuse a job that must hold all rows in dense form, if they cannot fit in memory."""
        n_rows, n_columns = self.shape
        require_memory(
            _BYTES_PER_DENSE_ENTRY * n_rows * n_columns,
            open_backend("numpy").get_usable_bytes(),
            f"{self.name} is sparse, but this job works on dense rows. With {n_rows:,} rows of "
            f"{n_columns:,} columns it",
            f"Keep fewer columns, as a vectoriser's max_features or TruncatedSVD does.{remedy}",
        )


class FrameRows:
    """A pandas data frame whose slices are arrays, so that it is never converted whole."""

    def __init__(self, frame: Any) -> None:
        self.frame, self.shape = frame, frame.shape

    def __getitem__(self, index: slice) -> HostArray:
        return convert_frame(self.frame.iloc[index])


def convert_frame(frame: Any) -> Any:
    """Return a frame's numbers as an array, not yet checked to be finite."""
    values = frame.to_numpy()
    if is_sliceable(values):
        return values
    for name, cell in zip(get_column_names(frame), values[0], strict=False):
        if is_vector(cell):
            raise ValueError(
                f"The column {name!r} of X holds vectors, but each cell must be one number. "
                f"Pass X[{name!r}] alone, or expand it into a column for each feature."
            )
    return check_array(frame, dtype=FLOAT_TYPES, ensure_all_finite=False, input_name="X")


def is_vector(value: Any) -> bool:
    """Return whether a cell holds a list or an array, and not one value."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def reject_path(data: Any, name: str) -> None:
    """Raise ValueError if a file's path was passed in place of the array `name`."""
    if isinstance(data, str | bytes | os.PathLike):
        raise ValueError(
            f"{name} must be an array, but it is the path or text {data!r:.200}. Load the file "
            "first, or give its path to rawa_accel.pipeline.fit_pipeline or predict_table."
        )


def stack_vectors(data: Any, name: str = "X") -> Any:
    """Stack a list or series of row vectors or tensors into a matrix. Return other data as is."""
    if len(getattr(data, "shape", ())) > 1 or find_array_backend(data) is not None:
        return data
    reject_path(data, name)
    if not isinstance(data, list | tuple) and not hasattr(data, "__array__"):
        return data
    items = data if isinstance(data, list | tuple) else np.asarray(data)
    if isinstance(items, np.ndarray) and (items.dtype != object or items.ndim != 1):
        return items if items.ndim == 2 else data
    if not len(items) or not is_vector(items[0]):
        return data
    if isinstance(items[0], list | tuple | np.ndarray):
        with suppress(ValueError):  # The loop below names the row of another length.
            return np.array(list(items))
    vectors = [np.asarray(to_numpy(item)) for item in items]
    for index, vector in enumerate(vectors):
        if vector.shape != vectors[0].shape:
            raise ValueError(
                f"The rows of {name} must be vectors of one length, but row 0 has the shape "
                f"{vectors[0].shape} and row {index} has {vector.shape}."
            )
    return np.stack(vectors)


def check_seed(random_state: Any) -> int:
    """Return an integer seed for a `random_state` parameter."""
    if isinstance(random_state, Integral):
        return check_integer("random_state", random_state, 0)
    if random_state is None:  # Fresh entropy leaves NumPy's global generator alone.
        return int(np.random.default_rng().integers(2**31))
    if not isinstance(random_state, np.random.RandomState):
        raise ValueError(
            f"random_state must be an integer, a RandomState or None, not {random_state!r}."
        )
    return int(check_random_state(random_state).randint(2**31))


def check_matrix(matrix: Any, name: str = "X", finite: bool = True) -> HostArray:
    """Convert the input `name` to a host matrix of floats, which must be `finite` if asked."""
    if issparse(matrix):
        sparse = SparseRows(matrix, name)
        sparse.require_dense_memory()
        return sparse[:]
    if np.ma.is_masked(matrix):
        raise ValueError(f"Input {name} has masked entries. Fill them, or drop their rows.")
    is_table = is_frame(matrix) and hasattr(matrix, "to_numpy") and all(matrix.shape)
    rows = convert_frame(matrix) if is_table else to_numpy(stack_vectors(matrix, name))
    # scikit-learn's check takes longer than a small job, so it runs only when needed.
    if not (type(rows) is np.ndarray and is_sliceable(rows) and rows.size):
        rows = check_array(rows, dtype=FLOAT_TYPES, input_name=name, ensure_all_finite=False)
    if finite:
        require_finite(rows, name)
    return as_floats(rows)


def check_in_place(matrix: Any, name: str = "X", finite: bool = True) -> Array:
    """Apply `check_matrix`, but leave a CuPy, JAX or torch array on its device."""
    owner = find_array_backend(matrix)
    if owner is None or not is_sliceable(matrix) or 0 in matrix.shape:
        return check_matrix(matrix, name, finite)
    xp = owner.xp
    with owner.device_context():
        rows = owner.asarray(matrix, xp.float32 if matrix.dtype == xp.float32 else xp.float64)
        if finite and not bool(all_true(xp, xp.isfinite(rows))):
            require_finite(owner.to_numpy(rows), name)
    return rows


def require_square(matrix: Array) -> None:
    """Raise ValueError unless a kernel `matrix` is square."""
    if (shape := tuple(matrix.shape))[0] != shape[1]:
        raise ValueError(f"A kernel matrix must be square, but this one has shape {shape}.")


def check_symmetric(matrix: Array) -> Array:
    """Return a kernel `matrix` without the asymmetry of its rounding, on the same device."""
    require_square(matrix)
    asymmetry = measure_asymmetry(matrix, lambda block, mirror: abs(block - mirror))
    if asymmetry <= _NEGLIGIBLE_ASYMMETRY * float(np.abs(get_diagonal(matrix)).max()):
        return matrix
    backend = get_array_backend(matrix)
    with backend.device_context():
        largest = max(float(matrix.max()), -float(matrix.min()))
        if asymmetry > _MAX_ASYMMETRY * largest:
            raise ValueError(
                "A kernel matrix must be symmetric, but this one differs from its transpose by up "
                f"to {asymmetry:.3g}. If that is expected, pass (K + K.T) / 2."
            )
        if asymmetry <= _NEGLIGIBLE_ASYMMETRY * largest:
            return matrix
        mean = backend.xp.astype(matrix, backend.xp.float64)
        mean += matrix.T
        mean /= 2
        return mean
