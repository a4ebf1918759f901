"""Building a model's `TrainingMetadata`, and comparing new rows with the training rows."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from rawa_accel._backends import open_backend
from rawa_accel._core.duplicates import number_distinct_rows
from rawa_accel._core.inference.neighbors import (
    NeighborIndex,
    compute_outlier_threshold,
    sample_row_indices,
)
from rawa_accel._model_file import ClassifierRecord, TrainingMetadata
from rawa_accel._utils.arrays import HostArray, fill_rows
from rawa_accel._utils.messages import make_error
from rawa_accel.io import Dataset
from rawa_accel.pipeline._labels import build_label_column

# A row whose kernel values are all under this has scores of about 0.
_MIN_KERNEL_VALUE = 1e-9


def build_metadata(
    model: Any, train: Dataset, keep_ids: bool, summary: dict[str, Any]
) -> TrainingMetadata:
    """Return the metadata of `model`, the pipeline that `Trainer.fit` made from `train`."""
    classifier = model[-1]
    rows, centres = model[:-1].transform(train.features), classifier.centres_
    keys = number_distinct_rows(np.concatenate([centres, rows]))
    centre_keys, row_keys = np.split(keys, [len(centres)])
    sample, groups = sample_row_indices(len(rows)), None
    if train.groups is not None:
        group_indices = np.unique(train.groups, return_inverse=True)[1]
        groups = group_indices[sample], _look_up(centre_keys, row_keys, group_indices)
    kernel = classifier._predictor.model.kernel
    centre_indices = _look_up(row_keys, centre_keys, np.arange(len(centres)))
    has_sequences = train.records is not None
    return TrainingMetadata(
        summary=summary,
        outlier_threshold=compute_outlier_threshold(
            open_backend("numpy"), kernel, centres, rows[sample], groups
        ),
        examples=_build_examples(train, classifier.classes_, centre_indices, keep_ids),
        row_hashes=np.sort(hash_dataset(train, has_sequences)),
        schema=train.schema.to_dict() if has_sequences and train.schema else None,
    )


def _build_examples(
    train: Dataset, classes: HostArray, centre_indices: HostArray, keep_ids: bool
) -> dict[str, Any]:
    """Describe the rows that are centres. `centre_indices` is −1 for a row that is no landmark."""
    rows = np.flatnonzero(centre_indices >= 0)
    labels = train.labels[rows]
    row_numbers = 1 + (rows if train.places is None else train.places[rows])
    return {
        "ids": train.row_names(rows) if keep_ids else row_numbers,
        "labels": labels.astype(np.int8) if labels.ndim == 2 else classes.searchsorted(labels),
        "centres": centre_indices[rows],
    }


def _look_up(queries: HostArray, keys: HostArray, values: HostArray) -> HostArray:
    """Return the value for each of `queries`, or −1 if it is not among `keys`."""
    table = np.full(max(queries.max(), keys.max()) + 1, -1)
    table[keys] = values
    return table[queries]


def hash_dataset(dataset: Dataset, by_sequence: bool) -> HostArray:
    """Return a hash of each row's sequence or features. ESM's features vary between machines."""
    if by_sequence:
        return hash_sequences(record.sequence for record in dataset.records or ())
    return hash_rows(dataset.features)


def hash_rows(rows: HostArray) -> HostArray:
    """Return a uint64 for each row. Rows that are equal in float32 have the same hash.

    Model files hold these hashes, so the function must never change.
    """
    seed = hashlib.shake_128(b"rawa rows").digest(8 * rows.shape[1])
    multipliers = np.frombuffer(seed, "<u8") | np.uint64(1)

    @np.errstate(all="ignore")
    def hash_block(span: slice) -> HostArray:
        values = rows[span].astype(np.float32) + np.float32(0)  # Adding 0 turns −0 into 0.
        bits = np.where(np.isnan(values), np.uint32(0x7FC00000), values.view(np.uint32))
        bits ^= bits >> 16  # Whole numbers differ only in their high bits.
        return np.einsum("ij,j->i", bits.astype(np.uint64), multipliers)

    return fill_rows(np.empty(len(rows), np.uint64), hash_block, 8 * rows.shape[1])


def hash_sequences(sequences: Iterable[str]) -> HostArray:
    """Return a uint64 for each sequence. Model files hold these, so it must never change."""
    digests = (hashlib.blake2b(each.encode(), digest_size=8).digest() for each in sequences)
    return np.frombuffer(b"".join(digests), "<u8").astype(np.uint64)


@np.errstate(over="ignore")
def get_min_log_kernel_value(record: ClassifierRecord, threshold: float | None) -> float:
    """Return the logarithm of the kernel value that a row which is not far must reach."""
    minimum, kernel = float(np.log(_MIN_KERNEL_VALUE)), record.model.kernel
    if kernel is None or threshold is None:
        return minimum
    return max(float(kernel.compute_log_values(np.float64(threshold))), minimum)


class NeighborColumns:
    """The output columns that name each row's `count` nearest training rows."""

    def __init__(self, record: ClassifierRecord, classes: pl.Series, count: int) -> None:
        examples, kernel, centres = record.metadata.examples, record.model.kernel, record.centres
        if examples is None or kernel is None or centres is None:
            raise make_error(
                ValueError,
                "{neighbours} needs the training rows' labels, which this model does not hold. "
                "A model from `rawa fit` or `fit_pipeline` has them.",
            )
        if count > len(examples["ids"]):
            template = "{neighbours} is {0}, but the model holds only {1} training rows."
            raise make_error(ValueError, template, count, len(examples["ids"]))
        # Only the first `count` duplicates of a row can be listed.
        centre_indices = pl.Series(examples["centres"])
        listed = np.flatnonzero(centre_indices.rank("ordinal") - centre_indices.rank("min") < count)
        self._ids = pl.Series(examples["ids"]).gather(listed).cast(pl.String)
        self._labels = build_label_column(classes, examples["labels"][listed])
        rows = centres[examples["centres"][listed]]
        self._index = NeighborIndex(open_backend("numpy"), kernel, rows, count)

    def build(self, rows: HostArray) -> dict[str, Any]:
        """Return the id, label and distance columns for preprocessed `rows`, nearest first."""
        columns: dict[str, Any] = {}
        all_indices, all_distances = (np.ascontiguousarray(x.T) for x in self._index.query(rows))
        for rank, (indices, distances) in enumerate(
            zip(all_indices, all_distances, strict=True), 1
        ):
            columns[f"neighbour_{rank}_id"] = self._ids.gather(indices)
            columns[f"neighbour_{rank}_label"] = self._labels.gather(indices)
            columns[f"neighbour_{rank}_distance"] = distances
        return columns
