"""Converting between fitted estimators and the records of a model file."""

import os
from typing import Any

import numpy as np
from sklearn import preprocessing
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.utils.validation import check_is_fitted

from rawa_accel import proteins
from rawa_accel._backends import Device, select_backend
from rawa_accel._estimators.classifier import RaWaClassifier
from rawa_accel._estimators.search import RaWaClassifierCV
from rawa_accel._model_file import (
    ClassifierRecord,
    ColumnScalerRecord,
    ColumnsRecord,
    FeaturesRecord,
    ProjectionRecord,
    Record,
    SavedModel,
    ScalerRecord,
    SearchRecord,
    Step,
    read_model,
    require_exact_type,
    write_model,
)
from rawa_accel.pipeline._preprocessing import Columns, ColumnScaler, StandardScaler
from rawa_accel.pipeline._projection import GradientProjection


def load(path: str | os.PathLike[str], backend: str = "auto", device: Device = None) -> Any:
    """Open a file that `save`, `save_pipeline` or `rawa fit` wrote. It runs no code from it.

    Parameters
    ----------
    path : path-like
        The model file.
    backend, device
        Where to predict, as in `RaWaClassifier`. Where the model was fitted does not matter.

    Returns
    -------
    model
        The fitted estimator. For a file from `rawa fit` it is a scikit-learn `Pipeline`, which
        predicts from raw input: a table with the training columns, or sequences.

    Raises
    ------
    ValueError
        If the file is truncated, damaged, of another kind, or from a newer release.
    """
    select_backend(backend, device, None, 0)
    steps = read_model(path).steps
    takes_raw_input = isinstance(steps[0].record, ColumnsRecord | FeaturesRecord)
    estimators = []
    for step in steps:
        estimator = _build_estimator(step.record, backend, device, takes_raw_input)
        # The later steps of a `rawa fit` model take arrays, whatever `transform_output` is.
        output = step.output or ("default" if takes_raw_input else None)
        if output and hasattr(estimator, "set_output"):
            estimator.set_output(transform=output)
        estimators.append(estimator)
    if steps[0].name is not None:
        return Pipeline([(step.name, each) for step, each in zip(steps, estimators, strict=True)])
    return make_pipeline(*estimators) if len(estimators) > 1 else estimators[0]


def _build_estimator(record: Record, backend: str, device: Device, takes_raw_input: bool) -> Any:
    match record:
        case ClassifierRecord():
            return RaWaClassifier._from_record(record, backend, device)
        case SearchRecord():
            return RaWaClassifierCV._from_record(record, backend, device)
        case ColumnsRecord():
            return Columns._from_encoder(record.table, record.encoder)
        case ColumnScalerRecord():
            return ColumnScaler._from_record(record)
        case ProjectionRecord():
            return GradientProjection._from_record(record, backend, device)
        case ScalerRecord():
            scaler_class = StandardScaler if takes_raw_input else preprocessing.StandardScaler
            return _build_scaler(scaler_class, record)
    return proteins.featurizer_from_record(record, device)


def _build_scaler(scaler_class: Any, record: ScalerRecord) -> preprocessing.StandardScaler:
    scaler = scaler_class(**record.parameters)
    scaler.mean_, scaler.scale_, scaler.var_ = record.mean, record.scale, record.variance
    scaler.n_features_in_, scaler.n_samples_seen_ = record.n_features, record.n_samples
    if record.feature_names is not None:
        scaler.feature_names_in_ = np.array(record.feature_names, object)
    return scaler


def save_pipeline(path: str | os.PathLike[str], pipeline: Pipeline) -> None:
    """Write a fitted pipeline to one file, which `rawa_accel.load` opens.

    Its steps may be this library's transformers and classifiers, and scikit-learn's
    `StandardScaler`. Any other step is refused, and so is a subclass of these.
    """
    require_exact_type(pipeline, Pipeline)
    write_model(path, *build_saved_model(pipeline).steps)


def build_saved_model(estimator: Any) -> SavedModel:
    """Return the records of a fitted pipeline or classifier, as its model file would hold them."""
    if type(estimator) is not Pipeline:
        return SavedModel([Step(_build_record(estimator))])
    return SavedModel(
        [Step(_build_record(step), name, _get_output(step)) for name, step in estimator.steps]
    )


def _get_output(estimator: Any) -> str | None:
    return getattr(estimator, "_sklearn_output_config", {}).get("transform")


def _build_record(estimator: Any) -> Record:
    if hasattr(estimator, "_to_record"):
        return estimator._to_record()
    require_exact_type(estimator, StandardScaler, preprocessing.StandardScaler)
    check_is_fitted(estimator)
    return ScalerRecord(
        parameters={name: getattr(estimator, name) for name in ("copy", "with_mean", "with_std")},
        mean=estimator.mean_,
        scale=estimator.scale_,
        variance=estimator.var_,
        n_samples=estimator.n_samples_seen_,
        n_features=estimator.n_features_in_,
        feature_names=getattr(estimator, "feature_names_in_", None),
    )
