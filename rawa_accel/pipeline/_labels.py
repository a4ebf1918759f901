"""A dataset's classes, and their text: label cells, and the summary that a fit prints."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import polars as pl

from rawa_accel._core.targets import find_label_sets
from rawa_accel._model_file.transformers import MIN_INDICATOR_ROWS, has_nan
from rawa_accel._utils.arrays import HostArray
from rawa_accel._utils.messages import Message, format_names
from rawa_accel.io import Dataset

LABEL_SEPARATOR = ";"

_MAX_LISTED_CLASSES = 30
_MAX_LISTED_COLUMNS = 40


def get_class_names(dataset: Dataset) -> HostArray:
    """Return the names of the classes, in the order of a model's scores."""
    if dataset.labels.ndim == 1:
        return np.unique(dataset.labels)
    return np.array(dataset.label_names or range(dataset.labels.shape[1]))


def count_class_rows(dataset: Dataset) -> list[int]:
    """Return the number of rows in each class, in the order of `get_class_names`."""
    if dataset.labels.ndim == 1:
        return np.unique(dataset.labels, return_counts=True)[1].tolist()
    return np.count_nonzero(dataset.labels, axis=0).tolist()


def encode_labels(labels: HostArray) -> HostArray:
    """Return an integer for each row, which is equal for equal labels or label sets."""
    return np.unique(labels, return_inverse=True, axis=0 if labels.ndim == 2 else None)[1].ravel()


def get_named_labels(dataset: Dataset) -> Any:
    """Return the `y` of a fit. A label matrix becomes a frame, whose columns carry the names."""
    names = dataset.label_names
    return pl.from_numpy(dataset.labels, names, orient="row") if names else dataset.labels


def format_label_cells(classes: Sequence[str], flags: HostArray) -> list[str]:
    """Return each row's labels as one string. `flags` has shape (n_rows, n_classes)."""
    return [LABEL_SEPARATOR.join(compress(classes, row)) for row in flags.tolist()]


def build_label_column(classes: pl.Series, labels: HostArray) -> pl.Series:
    """Return `labels`, which are class indices or a matrix of flags, as a column of text."""
    if labels.ndim == 1:
        return classes.gather(labels)
    label_sets, indices = find_label_sets(labels)
    cells = format_label_cells(classes.to_list(), label_sets)
    return pl.Series(cells, dtype=pl.String).gather(indices)


def compute_confidence(probabilities: HostArray, flags: HostArray) -> HostArray:
    """Return the least probability among each row's labels or, with none, 1 minus the greatest."""
    least = np.where(flags, probabilities, np.inf).min(axis=-1)
    return np.where(flags.any(axis=-1), least, 1 - probabilities.max(axis=-1))


def format_parameters(parameters: Mapping[str, Any]) -> str:
    """Return text such as "gamma=0.125, steps=2"."""
    return ", ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in sorted(parameters.items())
    )


def describe_dataset(dataset: Dataset) -> list[str]:
    """Return lines on what was read, the size of each class, and each column that is encoded."""
    classes = zip(get_class_names(dataset), count_class_rows(dataset), strict=True)
    listed = [f"{name} {size:,}" for name, size in sorted(classes, key=lambda pair: -pair[1])]
    class_count = len(listed)
    if class_count > _MAX_LISTED_CLASSES:
        listed[_MAX_LISTED_CLASSES - 5 : -5] = ["..."]
    lines = [
        f"Read {len(dataset.features):,} {dataset.contents}.",
        f"Rows in the {class_count:,} classes: {', '.join(listed)}.",
    ]
    if dataset.labels.ndim == 2:
        lines.append(f"Rows with several labels: {np.sum(dataset.labels.sum(axis=1) > 1):,}.")
    return lines + dataset.notes + _describe_columns(dataset)


def _describe_columns(dataset: Dataset) -> list[str]:
    """Return a line for each column that has categories or missing values."""
    schema, features = dataset.schema, dataset.features
    if schema is None or not (schema.categories or has_nan(features)):
        return []
    missing_counts = np.isnan(features).sum(axis=0)
    names = [repr(name) for name in schema.feature_names or ()]
    names = names or [str(index + 1) for index in schema.feature_indices]
    indices = sorted({*schema.categories, *np.flatnonzero(missing_counts).tolist()})
    lines = [
        f"Column {names[i]}: {_describe_encoding(schema.categories.get(i), missing_counts[i])}."
        for i in indices[:_MAX_LISTED_COLUMNS]
    ]
    if others := indices[_MAX_LISTED_COLUMNS:]:
        categorical_count = len(schema.categories.keys() & others)
        lines.append(
            f"Of {len(others):,} more such columns, {categorical_count:,} are one-hot encoded and "
            f"{len(others) - categorical_count:,} are imputed."
        )
    return lines


def _describe_encoding(categories: Any, missing_count: int) -> str:
    missing = f"{missing_count:,} missing value(s)"
    if categories is not None:
        extra = f" and one more for {missing}" if missing_count else ""
        return f"one-hot encoded, with {len(categories):,} categories{extra}"
    extra = ", and marked by an indicator" if missing_count >= MIN_INDICATOR_ROWS else ""
    return f"{missing} imputed with the median{extra}"


def describe_baseline(labels: HostArray) -> str:
    """Return a sentence with the score of always predicting the most frequent label or set."""
    indices = encode_labels(labels)
    is_majority = indices == np.bincount(indices).argmax()
    if labels.ndim == 1:
        return f"Majority baseline: {is_majority.mean():.1%} accuracy."
    flags = labels != 0
    predicted = flags[is_majority.argmax()]
    f1 = 2 * flags[:, predicted].sum() / (flags.sum() + len(flags) * predicted.sum())
    return f"Majority baseline: {f1:.1%} micro-F1."


def describe_unpredicted(names: HostArray, context: str, class_weight: str | None) -> list[str]:
    """Return a line that names the classes that were never predicted, or no line."""
    if not len(names):
        return []
    remedy = "" if class_weight else " Try {class_weight='balanced'}."
    listed = format_names(map(str, names))
    return [Message(f"Never predicted {context}: {{0}}.{remedy}", listed)]
