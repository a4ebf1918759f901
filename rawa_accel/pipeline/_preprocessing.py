"""The steps before a table's classifier: column selection, imputation, encoding and scaling."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn import preprocessing
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from rawa_accel._backends import convert_like, find_array_backend, to_numpy
from rawa_accel._estimators.validation import check_in_place, check_matrix
from rawa_accel._model_file import (
    ColumnScalerRecord,
    ColumnsRecord,
    EncoderRecord,
    require_exact_type,
)
from rawa_accel._model_file.schema import TableSchema
from rawa_accel._model_file.transformers import MIN_INDICATOR_ROWS, MISSING_CATEGORY
from rawa_accel._utils.arrays import (
    HostArray,
    get_column_names,
    is_dask,
    is_frame,
    is_sliceable,
    take_columns,
)
from rawa_accel.io import Dataset, encode_features

_CLIP_QUANTILE = 0.01
# Standard deviations within this ratio are too close for a second search to gain anything.
_SAME_SCALE_RATIO = 1.25
_MEDIAN_SAMPLE_CELLS = 2**18
_MIN_MEDIAN_SAMPLE_ROWS = 30
_QUANTILE_SAMPLE_ROWS = 10_000


class TableEncoder(TransformerMixin, BaseEstimator):
    """Impute missing numbers with the median, mark them, and one-hot encode category codes.

    Parameters
    ----------
    categorical : sequence of int, default=()
        The indices of the columns that hold category codes.
    """

    def __init__(self, categorical: Sequence[int] = ()) -> None:
        self.categorical = categorical

    @np.errstate(all="ignore")
    def fit(self, X: HostArray, y: Any = None) -> Self:
        """Learn from `X`, of shape (n_samples, n_features), in which NaN is a missing value."""
        missing_counts = np.isnan(X).sum(axis=0)
        missing_counts[list(self.categorical)] = 0
        # A complete column needs its median only for new rows, so a sample is enough.
        sample_size = max(_MIN_MEDIAN_SAMPLE_ROWS, _MEDIAN_SAMPLE_CELLS // X.shape[1])
        medians = np.median(_sample_rows(X, sample_size), axis=0)
        if len(incomplete := np.flatnonzero(missing_counts)):
            from sklearn.impute import SimpleImputer  # Importing it takes 0.1 s.

            imputer = SimpleImputer(strategy="median", keep_empty_features=True)
            medians[incomplete] = imputer.fit(X[:, incomplete]).statistics_
        marked = np.flatnonzero(missing_counts >= MIN_INDICATOR_ROWS).tolist()
        self.record_ = EncoderRecord(
            medians=np.nan_to_num(medians),
            indicators={index: _get_indicator_value(X[:, index]) for index in marked},
            levels=self._find_levels(X),
        )
        return self

    def _find_levels(self, X: HostArray) -> dict[int, HostArray]:
        if not self.categorical:
            return {}
        codes = np.nan_to_num(X[:, list(self.categorical)], nan=MISSING_CATEGORY)
        levels = preprocessing.OneHotEncoder().fit(codes).categories_
        return dict(zip(self.categorical, levels, strict=True))

    def transform(self, X: HostArray) -> HostArray:
        """Return the numeric columns, then their indicators, then the one-hot columns."""
        return self.record_.apply(X)

    def get_feature_names_out(self, input_features: Any = None) -> HostArray:
        """Return "x0", "x1" and so on. `Columns` gives names from the table."""
        return np.array([f"x{index}" for index in range(self.record_.n_features_out)], object)


def _get_indicator_value(column: HostArray) -> float:
    """Return the column's standard deviation, so that its indicator matters in any units."""
    present = column[~np.isnan(column)]
    deviation = float(present.std()) if len(present) and np.ptp(present) > 0 else 1.0
    return deviation if np.isfinite(deviation) else 1.0


class StandardScaler(preprocessing.StandardScaler):
    """scikit-learn's `StandardScaler`, but Dask and GPU arrays keep their types."""

    @np.errstate(all="ignore")
    def transform(self, X: Any, copy: bool | None = None) -> Any:
        """Return the scaled features, of shape (n_samples, n_features)."""
        if is_dask(X):
            return transform_dask(self.transform, X, X.shape[1])
        if (backend := find_array_backend(X)) is None or not is_sliceable(X):
            return convert_like(X, super().transform(to_numpy(X), copy))
        super().transform(np.zeros((1, X.shape[1])))  # Checks the width, and that it is fitted.
        with backend.device_context():
            rows = check_in_place(X, finite=False)
            if self.with_mean:
                rows = rows - backend.asarray(self.mean_, rows.dtype)
            if self.with_std:
                rows = rows / backend.asarray(self.scale_, rows.dtype)
        return convert_like(X, rows)


class ColumnScaler(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Standardise the numeric columns, and scale the indicator and one-hot columns to 0 and 1.

    Parameters
    ----------
    n_numeric : int
        The number of numeric columns, which come first.
    clip : bool, default=False
        Clip each numeric column at its 1st and 99th percentiles before standardising it.
    """

    def __init__(self, n_numeric: int, clip: bool = False) -> None:
        self.n_numeric = n_numeric
        self.clip = clip

    @np.errstate(all="ignore")
    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the bounds, means and scales of `X`, of shape (n_samples, n_features)."""
        rows = check_matrix(X)
        numeric, binary = np.hsplit(rows, [self.n_numeric])
        clip_bounds = data_range = None
        if self.clip:
            data_range = np.array([rows.min(axis=0), rows.max(axis=0)])
            bounds = _find_clip_bounds(numeric)
            numeric = np.clip(numeric, bounds[0], bounds[1])
            clip_bounds = np.c_[bounds, data_range[:, self.n_numeric :]]
        standard = preprocessing.StandardScaler().fit(numeric)
        binary_scale = preprocessing.MaxAbsScaler().fit(binary).scale_ if binary.size else []
        if not np.isfinite([standard.mean_, standard.scale_]).all():
            raise ValueError("The variance of X is too large for float64. Rescale the features.")
        self.record_ = ColumnScalerRecord(
            parameters={"n_numeric": self.n_numeric, "clip": self.clip},
            mean=np.r_[standard.mean_, np.zeros(binary.shape[1])],
            scale=np.r_[standard.scale_, binary_scale],
            clip_bounds=clip_bounds,
            data_range=data_range,
        )
        return self

    @property
    def n_features_in_(self) -> int:
        return self.record_.n_features

    def transform(self, X: Any) -> Any:
        """Return the scaled features. Dask and GPU arrays keep their types."""
        check_is_fitted(self)
        if is_dask(X):
            return transform_dask(self.transform, X, self.n_features_in_)
        return convert_like(X, self.record_.apply(np.array(check_matrix(X), np.float64)))

    def _to_record(self) -> ColumnScalerRecord:
        require_exact_type(self, ColumnScaler)
        check_is_fitted(self)
        return self.record_

    @classmethod
    def _from_record(cls, record: ColumnScalerRecord) -> Self:
        scaler = cls(record.parameters["n_numeric"], record.parameters["clip"])
        scaler.record_ = record
        return scaler


def _find_clip_bounds(rows: HostArray) -> HostArray:
    """Return each column's bounds, of shape (2, n_features). They never make a column constant."""
    sample = _sample_rows(rows, _QUANTILE_SAMPLE_ROWS)
    # Rounding inwards removes the most extreme value from a small table too.
    rank = int(np.ceil(_CLIP_QUANTILE * (len(sample) - 1)))
    ranks = [rank, len(sample) - 1 - rank]
    bounds = np.partition(sample, ranks, axis=0)[ranks]
    return np.where(bounds[0] < bounds[1], bounds, [rows.min(axis=0), rows.max(axis=0)])


def _sample_rows(rows: HostArray, min_count: int) -> HostArray:
    """Return evenly spaced rows: all of them, or `min_count` to twice as many."""
    return rows[:: max(1, len(rows) // min_count)]


def transform_dask(function: Callable[[Any], HostArray], rows: Any, column_count: int) -> Any:
    """Apply `function`, which gives `column_count` columns, lazily to a Dask collection."""
    from rawa_accel._estimators.distributed import transform_lazily

    return transform_lazily(function, rows, column_count)


def get_categorical_indices(dataset: Dataset) -> list[int]:
    """Return the indices of the columns of `dataset.features` that hold category codes."""
    return sorted(dataset.schema.categories) if dataset.schema else []


def build_preprocessor(dataset: Dataset, settings: Mapping[str, Any]) -> Pipeline:
    """Return the unfitted steps that prepare rows like `dataset.features` for the classifier.

    `settings` may hold "standardize" and "clip". The first step is always a `TableEncoder`.
    """
    categorical = get_categorical_indices(dataset)
    numeric_count = dataset.features.shape[1] - len(categorical)
    steps: list[Any] = [TableEncoder(categorical)]
    if settings.get("standardize") and numeric_count:
        clip = bool(settings.get("clip"))
        if clip or categorical or np.isnan(dataset.features).any():
            steps.append(ColumnScaler(numeric_count, clip))
        else:
            steps.append(StandardScaler())
    # scikit-learn's global `transform_output` must not put data frames between the steps.
    return make_pipeline(*steps).set_output(transform="default")


@np.errstate(all="ignore")  # The search reports values that overflow.
def list_scalings(dataset: Dataset, standardize: bool | None) -> list[dict[str, bool]]:
    """Return the scalings that a search should try, as settings. The simplest comes first."""
    if standardize is not None:
        return [{"standardize": standardize}]
    encoder = TableEncoder(get_categorical_indices(dataset)).fit(dataset.features).record_
    numeric = encoder.apply(dataset.features)[:, : len(encoder.numeric_indices)]
    numeric = numeric[:, np.ptp(numeric, axis=0) > 0]
    scalings = [{"standardize": False}]
    if not numeric.size:
        return scalings
    deviations = numeric.std(axis=0)
    # A one-hot column has the scale of a standardised one.
    scales = np.r_[deviations, 1.0] if encoder.levels else deviations
    if scales.max() > _SAME_SCALE_RATIO * scales.min():
        scalings.append({"standardize": True})
    bounds = _find_clip_bounds(numeric)
    if np.any(deviations > _SAME_SCALE_RATIO * np.clip(numeric, *bounds).std(axis=0)):
        scalings.append({"standardize": True, "clip": True})
    return scalings


class Columns(TransformerMixin, BaseEstimator):
    """Select the features of a table like the training one, impute them, and one-hot encode them.

    A data frame's columns are matched by name, and a column of vectors gives several features.
    Without names, the table must have the features alone, or the training table's columns, with
    or without the label.
    """

    encoder_: EncoderRecord | None = None
    """None before `fit`, and in a file of version 1 or 2. Only finite numbers then pass."""

    def __init__(self, schema: TableSchema) -> None:
        self.schema = schema

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Learn the medians and categories of `X`. A Dask table of numbers is not computed."""
        self.encoder_ = None
        if X is not None and (self.schema.categories or not is_dask(X)):
            table = X.compute() if is_dask(X) else X
            if self._has_vector_columns(table):
                codes = encode_features(table, self.schema)
            else:
                codes = self._read_codes(self._select_features(table))
            self.encoder_ = TableEncoder(sorted(self.schema.categories)).fit(codes).record_
        return self

    def transform(self, X: Any) -> Any:
        """Return the encoded features. Dask and GPU arrays keep their types."""
        if self.encoder_ is None and self.schema.categories:
            raise NotFittedError("Columns has categorical features, so it must be fitted first.")
        if self._has_vector_columns(X):
            if is_dask(X):
                return transform_dask(self.transform, X, self._count_output_columns())
            return self._apply_encoder(encode_features(X, self.schema))
        features = self._select_features(X)
        if is_dask(features):
            return transform_dask(self._encode, features, self._count_output_columns())
        return convert_like(X, self._encode(features))

    def get_feature_names_out(self, input_features: Any = None) -> HostArray:
        """Return names such as "mass", "mass_missing" and "tissue=liver"."""
        names = self.schema.feature_names or [f"x{i}" for i in range(self.schema.feature_count)]
        if (encoder := self.encoder_) is None:
            return np.array(names, object)
        output = [names[index] for index in encoder.numeric_indices]
        output += [f"{names[index]}_missing" for index in encoder.indicators]
        for index, codes in encoder.levels.items():
            values = dict(enumerate(self.schema.categories[index]))
            output += [
                f"{names[index]}_missing"
                if code == MISSING_CATEGORY
                else f"{names[index]}={values.get(int(code), '')}"
                for code in codes
            ]
        return np.array(output, object)

    def _count_output_columns(self) -> int:
        return self.encoder_.n_features_out if self.encoder_ else self.schema.feature_count

    def _select_features(self, X: Any) -> Any:
        """Return the feature columns of `X` in the model's order, as they are."""
        if is_frame(X):
            return take_columns(X, self._find_by_name(get_column_names(X)))
        if (backend := find_array_backend(X)) is not None and is_sliceable(X):
            if X.shape[1] == self.schema.feature_count:
                return X
            with backend.device_context():
                return X[:, backend.asarray(np.array(self._find_by_position(X.shape[1])))]
        rows = check_matrix(X) if issparse(X) else X
        if not (is_dask(rows) and rows.ndim == 2):
            rows = np.asanyarray(to_numpy(rows))
        if rows.ndim == 2 and rows.shape[1] != self.schema.feature_count:
            rows = rows[:, self._find_by_position(rows.shape[1])]
        return rows.astype(object) if rows.dtype.kind in "SU" else rows

    def _has_vector_columns(self, X: Any) -> bool:
        """Return whether a column holds vectors, whose numbers the model names `name[0]`..."""
        if not is_frame(X):
            return False
        columns = get_column_names(X)
        absent = set(self.schema.feature_names or ()).difference(columns)
        stems = {name.rpartition("[")[0] for name in absent if name.endswith("]")}
        return not stems.isdisjoint(columns)

    def _find_by_name(self, columns: list[Any]) -> list[int]:
        names, expected = [str(name).strip() for name in columns], self.schema.feature_names
        # pandas numbers the columns of a table that has no header.
        if expected and (columns != list(range(len(columns))) or set(expected) <= set(names)):
            try:
                return self.schema.find_features(names)
            except ValueError as error:
                raise ValueError(f"X does not fit the model. {error}") from error
        return self._find_by_position(len(columns))

    def _find_by_position(self, column_count: int) -> list[int]:
        if schema := self.schema.for_column_count(column_count):
            return list(schema.feature_indices)
        raise ValueError(
            f"X has {column_count:,} columns, but the model has {self.schema.feature_count:,} "
            f"features, from a table of {self.schema.column_count:,} columns."
        )

    def _encode(self, features: Any) -> Any:
        """Return selected `features` as finite numbers. Complete numbers stay on their device."""
        if self.encoder_ is None:
            return check_in_place(features)
        if self.encoder_.keeps_columns:
            with suppress(TypeError, ValueError):  # Some cell is not a finite number.
                return check_in_place(features)
        return self._apply_encoder(self._read_codes(features))

    def _read_codes(self, features: Any) -> HostArray:
        """Return selected `features` as numbers, NaN and category codes."""
        schema = TableSchema.from_features(self.schema.feature_count, None)
        table = features if is_frame(features) else to_numpy(features)
        return encode_features(table, replace(schema, categories=self.schema.categories))

    def _apply_encoder(self, codes: HostArray) -> HostArray:
        if self.encoder_ is None:
            return check_matrix(codes)
        if count := np.count_nonzero(self.encoder_.find_unseen_values(codes)):
            warnings.warn(
                f"{count:,} of {len(codes):,} rows have a category that the model has not seen, or "
                "lack a value that its training rows had. predict_table notes which.",
                stacklevel=2,
            )
        return self.encoder_.apply(codes)

    def _to_record(self) -> ColumnsRecord:
        require_exact_type(self, Columns)
        return ColumnsRecord(schema=self.schema.to_dict(), encoder=self.encoder_)

    @classmethod
    def _from_encoder(cls, schema: Any, encoder: EncoderRecord | None) -> Self:
        columns = cls(schema)
        columns.encoder_ = encoder
        return columns

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.allow_nan = True
        return tags
