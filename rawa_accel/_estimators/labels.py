"""Conversion of the `y`, weights and groups that a user passes into `Targets`."""

from collections import Counter
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils import check_array
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from rawa_accel._backends import find_array_backend, to_numpy
from rawa_accel._core.targets import Head, MultiLabelHead, Targets
from rawa_accel._estimators.validation import reject_path
from rawa_accel._utils.arrays import HostArray, get_column_names, is_dask, is_frame

_LABEL_LISTS_MESSAGE = (
    "y holds lists of labels. Turn them into a matrix of 0 and 1, with a column for each label, "
    "by scikit-learn's MultiLabelBinarizer."
)


def make_targets(
    y: Any, n_rows: int, sample_weight: Any = None, class_weight: Any = None, groups: Any = None
) -> Targets:
    """Check and encode the arguments of `fit` for `n_rows` rows.

    At least two classes, or two label sets, must keep a positive weight.
    """
    head, class_indices = _encode_labels(y, n_rows)
    repeats = _check_sample_weight(sample_weight, n_rows)
    targets = Targets(head, class_indices, repeats, repeats, _encode_groups(groups, n_rows))
    targets = apply_class_weight(targets, class_weight)
    _require_two_classes(targets)
    return targets


def convert_labels(y: Any) -> HostArray:
    """Return y as a NumPy vector or matrix in its own type.

    scikit-learn would turn pandas' integer types into floats, which can merge labels.
    """
    if y is None:
        raise ValueError("This classifier requires y to be passed, but the target y is None.")
    reject_path(y, "y")
    y = _load_on_host(y)
    if issparse(y):
        return y.toarray()
    if np.ma.is_masked(y):
        raise ValueError("y has masked entries. Drop their rows.")
    if hasattr(y, "isna") and (y.ndim == 1 or y.shape[1] == 1):
        y = _convert_series(y) if y.ndim == 1 else _convert_series(y.iloc[:, 0])[:, None]
    try:
        labels = np.asarray(y)
    except ValueError as error:
        raise ValueError(_LABEL_LISTS_MESSAGE) from error
    if labels.size and isinstance(labels.flat[0], list | tuple | set | frozenset | np.ndarray):
        raise ValueError(_LABEL_LISTS_MESSAGE)
    return labels


def find_label_columns(y: Any, expected: list[Any]) -> list[int]:
    """Return the position in the data frame `y` of each of the `expected` label names."""
    names = get_column_names(y)
    if Counter(names) != Counter(expected):
        missing = [name for name in expected if name not in names]
        unknown = [name for name in names if name not in expected]
        raise ValueError(
            f"y must have the model's {len(expected):,} label columns, once each and in any order, "
            f"but it has {len(names):,}. Missing: {missing[:10]}. Unknown: {unknown[:10]}."
        )
    return list(range(len(names))) if names == expected else list(map(names.index, expected))


def _load_on_host(data: Any) -> Any:
    """Compute a Dask collection, and copy a device array, or a list of them, to the host."""
    if is_dask(data):
        return data.compute()
    if isinstance(data, list | tuple) and data and find_array_backend(data[0]) is not None:
        return [to_numpy(item) for item in data]
    return to_numpy(data)


def _convert_series(y: Any) -> HostArray:
    if n_missing := np.count_nonzero(y.isna()):
        raise ValueError(f"y has {n_missing:,} missing labels (NaN, None or NA). Drop their rows.")
    if hasattr(y.dtype, "categories"):
        y = y.astype(y.dtype.categories.dtype)
    if isinstance(y, np.ndarray):  # `astype` unwraps a Categorical.
        return y
    if y.dtype.kind in "biuf":
        return y.to_numpy(getattr(y.dtype, "numpy_dtype", None))
    values = y.to_numpy()
    # Arrow's dictionary type does not tell the kind of its values.
    is_boxed = hasattr(y.dtype, "pyarrow_dtype") and len(y) and isinstance(values[0], Real)
    return np.array(values.tolist()) if is_boxed else values


def _encode_labels(y: Any, n_rows: int) -> tuple[Head, HostArray]:
    """Return the head that suits y, and each row's class index."""
    labels = convert_labels(y)
    is_matrix = labels.ndim == 2 and labels.shape[1] > 1
    labels = labels if is_matrix else column_or_1d(labels, warn=True)
    if len(labels) != n_rows:
        raise ValueError(
            f"X and y have inconsistent numbers of samples: {n_rows} and {len(labels)}."
        )
    if is_matrix:
        names = _get_label_names(y, labels.shape[1])
        return MultiLabelHead.from_indicators(check_indicators(labels), names)
    classes, class_indices = _encode_classes(labels)
    return Head(classes), class_indices


def check_indicators(matrix: HostArray) -> HostArray:
    """Return a matrix of 0 and 1 in a numeric type, or raise ValueError."""
    if matrix.dtype.kind in "biuf":
        invalid = matrix[(matrix != 0) & (matrix != 1)][:1].tolist()
    else:
        values = matrix.ravel().tolist()
        invalid = [v for v in values if not (isinstance(v, Real | np.bool_) and v in (0, 1))]
    if invalid:
        raise ValueError(
            f"y has {matrix.shape[1]:,} columns, so each must be a label and hold only 0 and 1, "
            f"but it holds {invalid[0]!r}. Drop rows with missing labels, and turn lists of labels "
            "into 0 and 1 with scikit-learn's MultiLabelBinarizer."
        )
    return matrix if matrix.dtype.kind in "biuf" else matrix.astype(np.int64)


def _get_label_names(y: Any, n_columns: int) -> HostArray:
    """Return a frame's column names if they are strings, and otherwise the columns' positions."""
    names = get_column_names(y) if is_frame(y) else [None]
    if not all(isinstance(name, str) for name in names):
        return np.arange(n_columns)
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"y has more than one column named {duplicates[0]!r}.")
    return np.array(names, object)


def _encode_classes(y: HostArray) -> tuple[HostArray, HostArray]:
    """Return the sorted classes, in y's own type, and each row's index among them."""
    is_discrete = y.dtype.kind in "biuU"
    try:
        if not (is_discrete and len(y)):
            check_array(y, ensure_2d=False, dtype=None, input_name="y")
        classes, class_indices = np.unique(y, return_inverse=True)
    except TypeError as error:
        raise ValueError(f"y has missing labels, or labels of mixed types: {error}.") from error
    if not is_discrete:
        # Repeated, the classes cannot be mistaken for a target that is nearly all distinct.
        check_classification_targets(np.tile(classes, 3))
    return classes, class_indices


def _encode_groups(groups: Any, n_rows: int) -> HostArray | None:
    """Return an integer for each row's group."""
    if groups is None:
        return None
    reject_path(groups, "groups")
    groups = np.asarray(_load_on_host(groups))
    if groups.shape != (n_rows,):
        raise ValueError(f"groups has shape {groups.shape}, expected {(n_rows,)}.")
    try:
        names, numbers = np.unique(groups, return_inverse=True)
    except TypeError as error:
        raise ValueError(f"groups has missing values, or mixed types: {error}.") from error
    if np.any(names != names):
        raise ValueError("groups has missing values. Give each such row a group of its own.")
    return numbers


def _check_sample_weight(sample_weight: Any, n_rows: int) -> HostArray:
    reject_path(sample_weight, "sample_weight")
    weights = np.asarray(1 if sample_weight is None else _load_on_host(sample_weight), np.float64)
    if weights.shape not in ((), (n_rows,)):
        raise ValueError(f"sample_weight has shape {weights.shape}, expected {(n_rows,)}.")
    _require_non_negative("sample_weight", weights)
    if not weights.any():
        raise ValueError("sample_weight must contain at least one non-zero weight.")
    return np.ones(n_rows) * weights


def apply_class_weight(targets: Targets, class_weight: Any) -> Targets:
    """Return `targets` with the `class_weight` parameter multiplied into its weights."""
    if class_weight is None:
        return targets
    if isinstance(class_weight, str) and class_weight == "balanced":
        return targets.balance_weights()
    if not isinstance(class_weight, dict):
        raise ValueError(f"class_weight must be None, 'balanced' or a dict, not {class_weight!r}.")
    classes = targets.head.classes.tolist()
    unknown = [key for key in class_weight if key not in classes]
    # A fold may lack a class; but if another class is also left out, the key is likely mistyped.
    if unknown and not all(each in class_weight for each in classes):
        raise ValueError(f"class_weight names {unknown[0]!r}, which is not among y's classes.")
    factors = np.array([class_weight.get(each, 1) for each in classes], np.float64)
    _require_non_negative("class_weight", factors)
    row_factors = targets.head.get_row_factors(targets.class_indices, factors)
    return replace(targets, weights=targets.repeats * row_factors)


def _require_non_negative(name: str, weights: HostArray) -> None:
    if not (np.isfinite(weights).all() and (weights >= 0).all()):
        raise ValueError(f"{name} must be finite and not negative.")


def _require_two_classes(targets: Targets) -> None:
    n_weighted = np.count_nonzero(np.bincount(targets.class_indices, targets.weights))
    if n_weighted >= 2:
        return
    qualifier = "" if n_weighted == targets.class_indices.max() + 1 else " with a weight above zero"
    if isinstance(targets.head, MultiLabelHead):
        raise ValueError(f"All rows of y{qualifier} have the same labels: there is one class.")
    raise ValueError(
        f"A classifier needs two classes or more, but y has {n_weighted} class{qualifier}."
    )
