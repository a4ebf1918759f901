"""Array types, and helpers that recognise users' arrays without importing their libraries."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rawa_accel._utils.threads import map_in_parallel

type Array = Any
"""An array on a backend's device."""
type HostArray = NDArray[Any]
type Tiles = list[list[Array]]
"""The lower triangle of a square matrix: `tiles[i][j]` exists for j <= i."""
type LinearMap = Callable[[Array], Array]
"""The multiplication of an array (n, m) by a matrix (n, n)."""

_BLOCK_BYTES = 2**22


def make_slices(size: int, tile: int) -> list[slice]:
    """Split range(size) into slices of length `tile`. The last may be shorter."""
    return [slice(start, min(start + tile, size)) for start in range(0, size, tile)]


def round_up(size: int, step: int) -> int:
    """Return the smallest multiple of `step` that is at least `size`."""
    return -(-size // step) * step


def fill_rows(
    target: HostArray, compute_rows: Callable[[slice], HostArray], row_bytes: int
) -> HostArray:
    """Set each span of `target` to `compute_rows(span)`, which reads `row_bytes` a row."""

    def fill(span: slice) -> None:
        target[span] = compute_rows(span)

    list(map_in_parallel(fill, make_slices(len(target), _BLOCK_BYTES // max(1, row_bytes) + 1)))
    return target


def all_true(xp: Any, condition: Array) -> Array:
    """Return `xp.all(condition)` by a reduction that CuPy ships compiled, which saves seconds."""
    return xp.min(xp.astype(condition, xp.float32)) > 0


def as_floats(rows: Any) -> HostArray:
    """Convert to a NumPy array. Float32 is kept, and every other real type becomes float64."""
    if np.ma.is_masked(rows):
        raise ValueError("Input X has masked entries. Fill them, or drop their rows.")
    rows = np.asarray(rows)
    if rows.dtype.kind == "c":
        raise ValueError("Complex data not supported.")
    return rows if rows.dtype == np.float32 else rows.astype(np.float64, copy=False)


def require_finite(rows: HostArray, name: str = "X") -> None:
    """Raise ValueError, naming the input `name`, if `rows` holds NaN or infinity."""
    if not np.isfinite(rows).all():
        found = "NaN" if np.isnan(rows).any() else "infinity"
        raise ValueError(f"Input {name} contains {found}. Fill those entries, or drop their rows.")


def is_dask(data: Any) -> bool:
    """Return whether `data` is a Dask collection."""
    return "dask" in sys.modules and hasattr(data, "__dask_graph__")


def is_frame(data: Any) -> bool:
    """Return whether `data` is a pandas, Dask, Polars or Arrow table."""
    return hasattr(data, "columns")


def get_column_names(frame: Any) -> list[Any]:
    """Return a table's column names. An Arrow table's `columns` are its values."""
    return list(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)


def take_columns(frame: Any, positions: list[int]) -> Any:
    """Return the columns of a table at `positions`."""
    if hasattr(type(frame), "column_names"):
        return frame.select(positions)
    return frame.iloc[:, positions] if hasattr(frame, "iloc") else frame[:, positions]


def is_sliceable(data: Any) -> bool:
    """Return whether `data` is a real matrix whose rows can be read without reading the rest."""
    dtype, torch = getattr(data, "dtype", None), sys.modules.get("torch")
    if torch is not None and isinstance(data, torch.Tensor):
        return data.ndim == 2 and data.layout == torch.strided and not data.is_complex()
    return (
        isinstance(dtype, np.dtype)
        and dtype.kind in "biuf"
        and len(getattr(data, "shape", ())) == 2
        and hasattr(data, "__getitem__")
        and not isinstance(data, np.matrix)
        and not hasattr(data, "nnz")  # Sparse.
    )
