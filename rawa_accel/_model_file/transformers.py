"""The records of the steps before the classifier. They apply with NumPy alone."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from rawa_accel._model_file.fields import (
    check_entries,
    check_floats,
    check_names,
    check_type,
)
from rawa_accel._model_file.schema import TableSchema
from rawa_accel._utils.arrays import HostArray
from rawa_accel._utils.checks import (
    Check,
    bind_arguments,
    check_flag,
    check_integer,
    check_real,
)

MISSING_CATEGORY = -2.0
"""The code that replaces NaN in a categorical column."""
MIN_INDICATOR_ROWS = 2
"""A numeric column gets a missing-value indicator if this many training rows lack its value."""


@dataclass(frozen=True, kw_only=True)
class EncoderRecord:
    """A fitted `TableEncoder`, which maps rows with NaN and category codes to finite numbers.

    Its output has the numeric columns, then their indicators, then the one-hot columns.
    """

    medians: HostArray
    """The value that replaces NaN in each input column. It is unused for a categorical one."""
    indicators: dict[int, float]
    """Numeric column index -> the value of its indicator in a row that lacks the number."""
    levels: dict[int, HostArray]
    """Categorical column index -> the codes in the training rows. Each gets an output column."""

    def __post_init__(self) -> None:
        check_floats("medians", self.medians, None)
        check_type("indicators", self.indicators, dict)
        check_type("levels", self.levels, dict)
        for index in *self.indicators, *self.levels:
            check_integer("an encoded column's index", index, 0, self.n_features - 1)
        if self.indicators:
            check_floats("indicators", np.array(list(self.indicators.values())), None)
        for codes in self.levels.values():
            check_floats("levels", codes, None)

    @property
    def n_features(self) -> int:
        return len(self.medians)

    @property
    def n_features_out(self) -> int:
        one_hot_count = sum(map(len, self.levels.values()))
        return len(self.numeric_indices) + len(self.indicators) + one_hot_count

    @property
    def keeps_columns(self) -> bool:
        """Whether a row with no missing value passes through unchanged."""
        return not (self.indicators or self.levels)

    @cached_property
    def numeric_indices(self) -> HostArray:
        return np.delete(np.arange(self.n_features), list(self.levels))

    def apply(self, rows: HostArray) -> HostArray:
        """Return the encoded rows, of shape (n_rows, n_features_out). They may be `rows` itself."""
        numeric = rows[:, self.numeric_indices] if self.levels else rows
        if has_nan(numeric):
            numeric = np.where(np.isnan(numeric), self.medians[self.numeric_indices], numeric)
        if self.keeps_columns:
            return numeric
        indicators = np.isnan(rows[:, list(self.indicators)]) * list(self.indicators.values())
        return np.hstack([numeric, indicators, *self._encode_categories(rows)], dtype=np.float64)

    def find_unseen_values(self, rows: HostArray) -> HostArray:
        """Return whether each row has a category, or lacks a number, that no column marks."""
        is_unseen = np.zeros(len(rows), bool)
        if has_nan(rows):
            unmarked = np.setdiff1d(self.numeric_indices, list(self.indicators))
            is_unseen |= np.isnan(rows)[:, unmarked].any(axis=1)
        for one_hot in self._encode_categories(rows):
            is_unseen |= ~one_hot.any(axis=1)
        return is_unseen

    def _encode_categories(self, rows: HostArray) -> list[HostArray]:
        return [
            np.nan_to_num(rows[:, index, None], nan=MISSING_CATEGORY) == codes
            for index, codes in self.levels.items()
        ]


@np.errstate(all="ignore")
def has_nan(rows: HostArray) -> bool:
    """Return whether `rows` holds NaN, without allocating a mask."""
    return bool(rows.size and np.isnan(rows.min()))


@dataclass(frozen=True, kw_only=True)
class ColumnsRecord:
    """The training table's schema, and how its missing values and categories are encoded."""

    schema: dict[str, Any]
    encoder: EncoderRecord | None = None
    """None in a file of version 1 or 2, whose model takes finite numbers only."""

    def __post_init__(self) -> None:
        check_integer("the number of features", self.n_features, 1)
        if self.encoder is not None:
            check_type("encoder", self.encoder, EncoderRecord)
            check_floats("medians", self.encoder.medians, self.n_features)
        if set(self.table.categories) != set(self.encoder.levels if self.encoder else ()):
            raise ValueError("its encoder does not match its categorical columns")

    @cached_property
    def table(self) -> TableSchema:
        return TableSchema.from_dict(self.schema)

    @property
    def n_features(self) -> int:
        return self.table.feature_count

    @property
    def n_features_out(self) -> int:
        return self.encoder.n_features_out if self.encoder else self.n_features


@dataclass(frozen=True, kw_only=True)
class ScalerRecord:
    """A fitted `StandardScaler`."""

    parameters: dict[str, Any]
    mean: HostArray | None
    scale: HostArray | None
    variance: HostArray | None
    n_samples: Any
    n_features: int
    feature_names: HostArray | None

    def __post_init__(self) -> None:
        options = dict.fromkeys(("copy", "with_mean", "with_std"), check_flag)
        check_entries("parameters", self.parameters, options)
        width = check_integer("n_features", self.n_features, 1)
        if self.parameters["with_mean"] or self.mean is not None:
            check_floats("mean", self.mean, width)
        if self.parameters["with_std"] or self.scale is not None:
            check_floats("scale", self.scale, width)
            check_floats("variance", self.variance, width, finite=False)
            if np.any(np.asarray(self.scale) <= 0):
                raise ValueError("scale must be above 0")
        check_type("n_samples", self.n_samples, Real, np.ndarray)
        check_names("feature_names", self.feature_names, width)

    @np.errstate(all="ignore")
    def apply(self, rows: HostArray) -> HostArray:
        """Return what the scaler's `transform` gives. Rows of float64 are overwritten."""
        rows = np.asarray(rows, np.float64)
        if self.parameters["with_mean"]:
            rows -= self.mean
        if self.parameters["with_std"]:
            rows /= self.scale
        return rows


@dataclass(frozen=True, kw_only=True)
class ColumnScalerRecord:
    """A fitted `ColumnScaler`."""

    parameters: dict[str, Any]
    mean: HostArray
    scale: HostArray
    clip_bounds: HostArray | None
    """Each column's lower and upper bound, of shape (2, n_features). None without clipping."""
    data_range: HostArray | None
    """Each column's minimum and maximum in the training rows, if there are `clip_bounds`."""

    def __post_init__(self) -> None:
        check_floats("mean", self.mean, None)
        checks = {
            "n_numeric": bind_arguments(check_integer, 1, self.n_features),
            "clip": check_flag,
        }
        check_entries("parameters", self.parameters, checks)
        check_floats("scale", self.scale, self.n_features)
        if np.any(self.scale <= 0):
            raise ValueError("scale must be above 0")
        if self.clip_bounds is not None or self.data_range is not None:
            check_floats("clip_bounds", self.clip_bounds, 2, self.n_features)
            check_floats("data_range", self.data_range, 2, self.n_features)

    @property
    def n_features(self) -> int:
        return len(self.mean)

    @np.errstate(all="ignore")
    def apply(self, rows: HostArray) -> HostArray:
        """Return the clipped and scaled rows. Rows of float64 are overwritten."""
        rows = np.asarray(rows, np.float64)
        if self.clip_bounds is not None:
            np.clip(rows, self.clip_bounds[0], self.clip_bounds[1], out=rows)
        rows -= self.mean
        rows /= self.scale
        return rows

    @np.errstate(all="ignore")
    def measure_range_excess(self, rows: HostArray) -> HostArray:
        """Return each unclipped row's distance from the training rows' range, in scaled units.

        It is a lower bound on the distance to every training row, which clipping would hide.
        """
        if self.data_range is None:
            return np.zeros(len(rows))
        excess = (rows - np.clip(rows, self.data_range[0], self.data_range[1])) / self.scale
        return np.sqrt(np.einsum("ij,ij->i", excess, excess))


PROJECTION_PARAMETERS: dict[str, Check] = {
    "n_components": bind_arguments(check_integer, 1),
    "power": bind_arguments(check_real, 0, 1),
}


@dataclass(frozen=True, kw_only=True)
class ProjectionRecord:
    """A fitted `GradientProjection`."""

    parameters: dict[str, Any]
    components: HostArray
    feature_names: HostArray | None

    def __post_init__(self) -> None:
        check_entries("parameters", self.parameters, PROJECTION_PARAMETERS)
        check_floats("components", self.components, None, None)
        check_names("feature_names", self.feature_names, self.n_features)

    @property
    def n_features(self) -> int:
        return self.components.shape[1]

    @property
    def n_features_out(self) -> int:
        return len(self.components)

    @np.errstate(all="ignore")
    def apply(self, rows: HostArray) -> HostArray:
        """Return the projected rows in float32, which halves the size of a model's centres."""
        return (rows @ self.components.T).astype(np.float32, copy=False)
