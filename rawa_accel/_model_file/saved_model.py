"""A whole model as a list of records: the map from file keys to fields, reading and writing."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from rawa_accel._model_file.archive import find_model_path, read_archive, write_archive
from rawa_accel._model_file.classifiers import ClassifierRecord, SearchRecord, TrainingMetadata
from rawa_accel._model_file.features import ESM_OF_VERSION_1, SAVED_PARAMETERS, FeaturesRecord
from rawa_accel._model_file.fields import ModelFileError, check_text, check_type
from rawa_accel._model_file.transformers import (
    ColumnScalerRecord,
    ColumnsRecord,
    EncoderRecord,
    ProjectionRecord,
    ScalerRecord,
)
from rawa_accel._utils.checks import check_choice


class RecordFormat(NamedTuple):
    """How one record class is stored."""

    type_name: str | None
    """The entry's `type`. None if the record's `kind` field holds it."""
    fields: Mapping[str, str]
    """File key -> field name."""


NESTED_KEYS = ("best_estimator", "encoder", "metadata")
"""The keys whose values are records themselves, or None."""

RECORD_FORMATS: dict[type, RecordFormat] = {
    ClassifierRecord: RecordFormat(
        "RaWaClassifier",
        {
            "parameters": "parameters",
            "kernel": "kernel",
            "centres": "centres",
            "coefficients": "coefficients",
            "float32": "float32",
            "beta": "beta",
            "sharpness": "sharpness",
            "knee": "knee",
            "absent": "absent",
            "classes": "classes",
            "label_type": "label_type",
            "offsets": "offsets",
            "at_least_one": "at_least_one",
            "threshold": "threshold",
            "unweighted": "unweighted",
            "solver": "solver",
            "feature_names": "feature_names",
            "backend": "backend",
            "metadata": "metadata",
        },
    ),
    TrainingMetadata: RecordFormat(
        "TrainingMetadata",
        {
            "training": "summary",
            "far_distance": "outlier_threshold",
            "examples": "examples",
            "row_hashes": "row_hashes",
            "schema": "schema",
        },
    ),
    SearchRecord: RecordFormat(
        "RaWaClassifierCV",
        {
            "parameters": "parameters",
            "best_estimator": "best_estimator",
            "results": "results",
            "best_index": "best_index",
            "backend": "backend",
        },
    ),
    ColumnsRecord: RecordFormat("Columns", {"schema": "schema", "encoder": "encoder"}),
    EncoderRecord: RecordFormat(
        "TableEncoder", {"medians": "medians", "indicators": "indicators", "levels": "levels"}
    ),
    ColumnScalerRecord: RecordFormat(
        "ColumnScaler",
        {
            "parameters": "parameters",
            "mean": "mean",
            "scale": "scale",
            "clip_bounds": "clip_bounds",
            "data_range": "data_range",
        },
    ),
    ScalerRecord: RecordFormat(
        "StandardScaler",
        {
            "parameters": "parameters",
            "mean": "mean",
            "scale": "scale",
            "variance": "variance",
            "n_samples": "n_samples",
            "n_features": "n_features",
            "feature_names": "feature_names",
        },
    ),
    ProjectionRecord: RecordFormat(
        "GradientProjection",
        {"parameters": "parameters", "components": "components", "feature_names": "feature_names"},
    ),
    FeaturesRecord: RecordFormat(
        None,
        {
            "parameters": "parameters",
            "source": "source",
            "screen": "screen",
            "attention": "attention",
            "motifs": "motifs",
            "organisms": "organisms",
        },
    ),
}
"""The keys are part of the file format and never change. To rename a field, change only the
right-hand side."""


VERSION = 3

Record = (
    ClassifierRecord
    | SearchRecord
    | ColumnsRecord
    | ScalerRecord
    | ColumnScalerRecord
    | ProjectionRecord
    | FeaturesRecord
)
_RECORD_CLASSES = {each.type_name: cls for cls, each in RECORD_FORMATS.items()}


class Step(NamedTuple):
    record: Record
    name: str | None = None
    """Its name in a pipeline. A lone estimator has none, and nor has any step in version 1."""
    output: str | None = None
    """What a transformer's `set_output` was given."""


@dataclass(frozen=True)
class SavedModel:
    """The steps of a model, checked to fit together. Each record has checked itself."""

    steps: list[Step]

    def __post_init__(self) -> None:
        if not self.steps:
            raise ValueError("it has no steps")
        if any(step.name is not None for step in self.steps):
            for step in self.steps:
                check_text("a step's name", step.name)
            if len({step.name for step in self.steps}) < len(self.steps):
                raise ValueError("two of its steps have the same name")
        for step in self.steps:
            check_type("a step", step.record, Record)
            check_choice("output", step.output or "default", "default", "pandas", "polars")
        for previous, record in pairwise(self.records):
            pair = f"{_get_type_name(record)} follows {_get_type_name(previous)}"
            if isinstance(previous, ClassifierRecord) or type(record) is FeaturesRecord:
                raise ValueError(f"its steps are out of order: {pair}")
            count = getattr(previous, "n_features_out", previous.n_features)
            if type(record) is not ColumnsRecord and record.n_features != count:
                raise ValueError(f"{pair}, but takes {record.n_features:,} features, not {count:,}")

    @property
    def records(self) -> list[Any]:
        """The records that predict. A search's is that of its best classifier."""
        return [getattr(step.record, "best_estimator", step.record) for step in self.steps]


def write_model(path: str | os.PathLike[str], *steps: Step) -> None:
    """Write the newest version. A failure leaves the old file whole."""
    entries = [
        _encode_record(record) | {"name": name, "output": output}
        for record, name, output in SavedModel(list(steps)).steps
    ]
    write_archive(path, {"version": VERSION, "steps": entries})


def read_model(path: str | os.PathLike[str]) -> SavedModel:
    """Read a file of any version up to the newest, or a pretrained model, and check all of it."""
    with open(find_model_path(path), "rb") as file:
        try:
            version, entries = read_archive(file, VERSION)
            if version > VERSION:
                raise _NewerFormatError(f"has format version {version}")
            return _decode_steps(entries, version)
        except _NewerFormatError as error:
            raise ModelFileError(
                f"{path} {error}, from a newer rawa-accel; this release reads up to version "
                f"{VERSION}. Upgrade rawa-accel."
            ) from None
        except MemoryError:
            raise
        except Exception as error:  # zipfile, zlib, json and NumPy's parser share no other base.
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise ModelFileError(
                f"{path} is not a RaWa model file, or it is truncated or damaged ({cause[:300]})."
            ) from error


class _NewerFormatError(Exception):
    """The file has a version or a step that this release does not know."""


def _get_type_name(record: Record) -> str:
    if isinstance(record, FeaturesRecord):
        return record.kind
    return str(RECORD_FORMATS[type(record)].type_name)


def _encode_record(record: Any) -> dict[str, Any]:
    fields = RECORD_FORMATS[type(record)].fields
    entry = {key: getattr(record, field) for key, field in fields.items()}
    entry |= {key: _encode_record(entry[key]) for key in NESTED_KEYS if entry.get(key) is not None}
    return {"type": _get_type_name(record), **entry}


def _decode_steps(entries: Any, version: int) -> SavedModel:
    check_type("steps", entries, list)
    steps: list[Step] = []
    # From the last, since a scaler of version 1 may need the width of the next step.
    for entry in reversed(entries):
        name, output = entry.pop("name", None), entry.pop("output", None)
        if version == 1:
            entry = _upgrade_version_1(entry, steps)
        if version <= 2:
            entry = _upgrade_version_2(entry)
        steps.append(Step(_decode_record(entry), name, output))
    return SavedModel(steps[::-1])


def _decode_record(entry: dict[str, Any]) -> Any:
    type_name = entry.pop("type")
    check_text("a step's type", type_name)
    record_class = (
        FeaturesRecord if type_name in SAVED_PARAMETERS else _RECORD_CLASSES.get(type_name)
    )
    if record_class is None:
        raise _NewerFormatError(f"holds a {type_name[:80]}")
    fields = RECORD_FORMATS[record_class].fields
    if unknown := [key for key in entry if key not in fields]:
        raise ValueError(f"{type_name} has unknown entries: {unknown}")
    entry |= {key: _decode_record(entry[key]) for key in NESTED_KEYS if entry.get(key) is not None}
    values = {fields[key]: value for key, value in entry.items()}
    if record_class is FeaturesRecord:
        values["kind"] = type_name
    return record_class(**values)


def _upgrade_version_1(entry: dict[str, Any], later_steps: list[Step]) -> dict[str, Any]:
    """Return the entry as version 2 holds it. `later_steps` ends with the step after this one."""
    if entry["type"] == "ESM":
        return entry | {"parameters": ESM_OF_VERSION_1 | entry["parameters"]}
    if entry["type"] != "StandardScaler":
        return entry
    # A scaler has no options or names, but an array that it never computed is None.
    mean, scale = entry["mean"], entry["scale"]
    count = SavedModel(later_steps[-1:]).records[0].n_features if mean is None else len(mean)
    return {
        "parameters": {"copy": True, "with_mean": mean is not None, "with_std": scale is not None},
        "n_features": count,
        "feature_names": None,
        **entry,
    }


def _upgrade_version_2(entry: dict[str, Any]) -> dict[str, Any]:
    """Return the entry as version 3 holds it, with the training metadata in a record of its own."""
    if entry["type"] == "RaWaClassifierCV":
        return entry | {"best_estimator": _upgrade_version_2(entry["best_estimator"])}
    if entry["type"] != "RaWaClassifier":
        return entry
    metadata = {key: entry.pop(key, None) for key in ("training", "far_distance", "examples")}
    return entry | {"metadata": {"type": "TrainingMetadata", **metadata}}
