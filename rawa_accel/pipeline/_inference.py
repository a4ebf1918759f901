"""`BatchPredictor`: a saved model applied to batches of features.

It applies the model file's records directly. `load` makes scikit-learn estimators of them, but
importing scikit-learn takes longer than most predictions.
"""

import copy
import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rawa_accel import proteins
from rawa_accel._backends import Device, select_backend
from rawa_accel._core.duplicates import number_distinct_rows
from rawa_accel._core.predictor import Predictor
from rawa_accel._model_file import (
    ClassifierRecord,
    ColumnScalerRecord,
    ColumnsRecord,
    EncoderRecord,
    FeaturesRecord,
    read_model,
)
from rawa_accel._model_file.schema import TableSchema
from rawa_accel._utils.arrays import HostArray
from rawa_accel.io import Dataset
from rawa_accel.pipeline._labels import compute_confidence
from rawa_accel.pipeline._metadata import (
    get_min_log_kernel_value,
    hash_dataset,
)

# The relative error of an approximate pass's log scales is well under this.
_LOG_SCALE_TOLERANCE = 0.15


@dataclass(frozen=True)
class Prediction:
    """A model's results for a batch of rows."""

    rows: HostArray
    """The rows as the classifier got them."""
    is_far: HostArray
    has_unseen_value: HostArray
    """Whether a row has a category, or lacks a number, in a way that the fit did not learn."""
    labels: HostArray
    """Class indices or, for a multi-label model, booleans of shape (n_rows, n_classes)."""
    probabilities: HostArray
    """Of shape (n_rows, n_classes), or (n_rows, 0) if only the labels were computed."""
    confidence: HostArray
    """The probability that the label is right, or NaN if only the labels were computed."""

    @property
    def flags(self) -> HostArray:
        """The labels as booleans, in the shape of `probabilities`."""
        if self.labels.ndim == 2:
            return self.labels
        return self.labels[:, None] == np.arange(self.probabilities.shape[1])


class BatchPredictor:
    """A model with a classifier, ready to predict. Threads may share one.

    Parameters
    ----------
    model : path-like or fitted estimator
        A model file, the name of a pretrained model, or anything that can be saved as a model file.
    backend, device
        Where to predict, as in `RaWaClassifier`.
    """

    def __init__(self, model: Any, backend: str = "auto", device: Device = None) -> None:
        select_backend(backend, device, None, 0)
        self._backend, self._device = backend, device
        *steps, classifier = _get_records(model)
        self.classifier: ClassifierRecord = classifier
        self.classes = [str(name) for name in classifier.classes.tolist()]
        self.is_multilabel = classifier.label_type is not None
        self.calibrator = classifier.link
        self._predictor = _get_predictor(model, classifier)
        self._outlier_threshold = classifier.metadata.outlier_threshold
        if self._outlier_threshold is None:  # Small models and older files lack it.
            self._outlier_threshold = self._predictor.outlier_threshold
        self._min_log_scale = get_min_log_kernel_value(classifier, self._outlier_threshold)

        first = steps[0] if steps else classifier
        self.encoder: EncoderRecord | None = getattr(first, "encoder", None)
        self.features_record = first if isinstance(first, FeaturesRecord) else None
        self.kingdom = self.features_record.kingdom if self.features_record else None
        self.featurizer = _get_featurizer(model, self.features_record, device)
        self.schema = self._get_schema(first)
        self._transformers = steps[isinstance(first, ColumnsRecord | FeaturesRecord) :]

    def _get_schema(self, first: Any) -> TableSchema:
        if isinstance(first, ColumnsRecord):
            return first.table
        if self.featurizer is None:
            return TableSchema.from_features(first.n_features, first.feature_names)
        names = self.featurizer.get_feature_names_out()
        if self.classifier.metadata.schema is None:
            return TableSchema.from_features(len(names), names)
        training_schema = TableSchema.from_dict(self.classifier.metadata.schema)
        return training_schema.with_features(len(names), names)

    def predict_features(
        self,
        features: HostArray,
        *,
        overwrite: bool = False,
        labels_only: bool = False,
        total_rows: int | None = None,
    ) -> Prediction:
        """Predict from `features`, of shape (n_rows, schema.feature_count).

        Parameters
        ----------
        features : ndarray
            Numbers, NaN and category codes, as in `Dataset.features`.
        overwrite : bool, default=False
            Whether scaling may work in place.
        labels_only : bool, default=False
            Allow the low-precision pass, which gives the same labels but no probabilities.
        total_rows : int, default=None
            The estimated size of the whole job, from which "auto" selects a backend.
        """
        has_unseen_value = np.zeros(len(features), bool)
        if self.encoder is not None:
            has_unseen_value = self.encoder.find_unseen_values(features)
        rows, is_far = self._preprocess(features, overwrite)
        options: Any = {"backend": self._backend, "device": self._device, "total_rows": total_rows}
        if labels_only and not self.is_multilabel:
            labels, log_scales = self._predict_labels(rows, options)
            probabilities = np.empty((len(rows), 0))
            confidence = np.full(len(rows), np.nan)
        else:
            probabilities, log_scales = self._predictor.predict_proba_with_log_scales(
                rows, **options
            )
            labels, confidence = self._select_labels(probabilities)
        if self.classifier.kernel is None:  # The rows are the kernel's values.
            log_scales = np.log(np.abs(rows).max(axis=1) + 1e-300)
        is_far |= log_scales < self._min_log_scale
        return Prediction(rows, is_far, has_unseen_value, labels, probabilities, confidence)

    def _predict_labels(self, rows: HostArray, options: Any) -> tuple[HostArray, HostArray]:
        """Return class indices, and log scales that are exact where they decide what is far."""
        predictor, threshold = self._predictor, self._min_log_scale
        labels, log_scales = predictor.predict_indices_with_log_scales(rows, **options)
        is_close = np.abs(log_scales - threshold) < _LOG_SCALE_TOLERANCE * -threshold
        log_scales[is_close] = predictor.compute_log_scales(rows[is_close], **options)
        return labels, log_scales

    def replace_probabilities(self, prediction: Prediction, probabilities: HostArray) -> Prediction:
        """Return `prediction` with other `probabilities`, and the labels that follow from them."""
        labels, confidence = self._select_labels(probabilities)
        return replace(
            prediction, labels=labels, probabilities=probabilities, confidence=confidence
        )

    def _preprocess(self, features: HostArray, overwrite: bool) -> tuple[HostArray, HostArray]:
        """Return the classifier's input, and whether each row was far before it was clipped."""
        rows = features if self.encoder is None else self.encoder.apply(features)
        if rows is features and self._transformers and not overwrite:
            rows = rows.copy()
        is_far = np.zeros(len(rows), bool)
        for transformer in self._transformers:
            if isinstance(transformer, ColumnScalerRecord) and self._outlier_threshold is not None:
                is_far |= transformer.measure_range_excess(rows) > self._outlier_threshold
            rows = transformer.apply(rows)
        return rows, is_far

    def _select_labels(self, probabilities: HostArray) -> tuple[HostArray, HostArray]:
        """Return the labels, and their confidence at the classes' real frequencies."""
        calibrator: Any = self.calibrator
        unweighted = calibrator.remove_class_weights(probabilities)
        if self.is_multilabel:
            flags = calibrator.select_labels(probabilities)
            return flags, compute_confidence(unweighted, flags)
        labels = probabilities.argmax(axis=1)
        return labels, unweighted[np.arange(len(labels)), labels]

    def count_training_rows(self, dataset: Dataset) -> int:
        """Return the number of rows in `dataset` that the model was trained on."""
        hashes, centres = self.classifier.metadata.row_hashes, self.classifier.centres
        has_sequence_hashes = self.featurizer is not None
        if hashes is not None and (dataset.records is not None or not has_sequence_hashes):
            return int(np.isin(hash_dataset(dataset, has_sequence_hashes), hashes).sum())
        if centres is None:
            return 0
        rows, _ = self._preprocess(dataset.features, overwrite=False)
        keys = number_distinct_rows(np.concatenate([centres, rows]))
        return int(np.isin(keys[len(centres) :], keys[: len(centres)]).sum())


def _get_records(model: Any) -> list[Any]:
    if isinstance(model, str | os.PathLike):
        name, records = os.fspath(model), read_model(model).records
    else:
        from rawa_accel.pipeline._persistence import build_saved_model  # It imports scikit-learn.

        name, records = "model", build_saved_model(model).records
    if not isinstance(records[-1], ClassifierRecord) or ColumnsRecord in map(type, records[1:]):
        raise ValueError(
            f"{name} holds a pipeline with no classifier, or one that selects columns after its "
            "first step. Use it as a scikit-learn pipeline, which rawa_accel.load returns."
        )
    return records


def _get_predictor(model: Any, record: ClassifierRecord) -> Predictor:
    """Return a file's new predictor, or an estimator's own, which may be prepared already."""
    if isinstance(model, str | os.PathLike):
        return Predictor(record.model, record.link, record.head)
    while hasattr(model, "named_steps"):
        model = model[-1]
    return model._get_classifier()._predictor


def _get_featurizer(model: Any, record: FeaturesRecord | None, device: Device) -> Any:
    if record is None:
        return None
    if isinstance(model, str | os.PathLike):
        return proteins.featurizer_from_record(record, device)
    featurizer = copy.copy(model[0])  # It has settings, such as `cache`, that no record holds.
    featurizer.source_ = record.source
    return featurizer
