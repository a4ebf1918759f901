"""`rawa info`. It needs neither scikit-learn nor ESM's weights."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from rawa_accel import __version__
from rawa_accel._backends import BACKENDS, auto, open_backend
from rawa_accel._backends.registry import BackendUnavailableError
from rawa_accel._core.config import SEARCHED_PARAMETERS
from rawa_accel._model_file import (
    ClassifierRecord,
    ColumnScalerRecord,
    ColumnsRecord,
    FeaturesRecord,
    SavedModel,
    ScalerRecord,
    SearchRecord,
    read_model,
)
from rawa_accel._model_file.schema import TableSchema
from rawa_accel._utils.messages import escape_unprintable, format_names, get_terminal_width
from rawa_accel.pipeline._labels import format_parameters

_SHOWN_IF_SET = ("class_weight", "reweight")


def run_info(options: Namespace) -> None:
    """Describe a model or, without one, the backends."""
    lines = _describe_model(read_model(options.model)) if options.model else _describe_backends()
    for line in lines:
        print(escape_unprintable(line))


def _describe_backends() -> Iterator[str]:
    yield f"rawa-accel {__version__}"
    for name in BACKENDS:
        try:
            device_count = open_backend(name).n_devices
        except BackendUnavailableError as error:
            yield f"{name}: cannot run. {error}"
            continue
        for index in range(device_count):
            try:
                backend = open_backend(name, index)
                free = backend.get_free_bytes() / 1e9
                yield f"{name}, device {index}: {backend.describe()}; {free:.1f} GB free"
            except BackendUnavailableError as error:
                yield f"{name}, device {index}: cannot run. {error}"
    yield f"auto: {auto.describe()}"


def _describe_model(saved: SavedModel) -> Iterator[str]:
    first, classifier = saved.records[0], saved.records[-1]
    if not isinstance(classifier, ClassifierRecord):
        yield from (f"Features: {_describe_features(first)}.", "It holds no classifier.")
        return
    summary = classifier.metadata.summary or {}
    yield f"Trained on: {_describe_training_set(summary) if summary else 'not recorded'}."
    yield f"Features: {_describe_features(first)}."
    if classifier.n_features != first.n_features:
        yield f"They become {classifier.n_features:,} columns before the classifier."
    yield f"Settings: {format_parameters(_get_settings(saved))}."
    if classifier.centres is not None:
        kind = "landmarks" if classifier.parameters["n_landmarks"] else "distinct training rows"
        yield f"It holds {len(classifier.centres):,} {kind}."
    yield summary.get("accuracy") or _describe_search_score(saved.steps[-1].record)
    yield from _describe_schema(first, classifier)
    yield from _describe_classes(classifier, summary.get("sizes", ()))


def _describe_training_set(summary: dict[str, Any]) -> str:
    groups = f" in {summary['groups']:,} groups" if summary["groups"] else ""
    origin = f", from {summary['data']}" if summary["data"] else ""
    return f"{summary['rows']:,} rows{groups}{origin}"


def _describe_features(first: Any) -> str:
    if isinstance(first, FeaturesRecord):
        given = {name: value for name, value in first.parameters.items() if value is not None}
        origin = f", with {first.source['description']}" if first.source else ""
        recipe = f"{first.kind}({format_parameters(given)})"
        return f"{first.n_features:,} from protein sequences, by {recipe}{origin}"
    names = first.table.feature_names if isinstance(first, ColumnsRecord) else first.feature_names
    order = "taken in order" if names is None else f"named {format_names(names)}"
    return f"{first.n_features:,} columns, {order}"


def _get_settings(saved: SavedModel) -> dict[str, Any]:
    parameters = saved.records[-1].parameters
    settings = {name: parameters[name] for name in SEARCHED_PARAMETERS}
    settings |= {name: parameters[name] for name in _SHOWN_IF_SET if parameters[name]}
    scalers = [each for each in saved.records if type(each) in (ScalerRecord, ColumnScalerRecord)]
    settings["standardize"] = bool(scalers)
    if any(scaler.parameters.get("clip") for scaler in scalers):
        settings["clip"] = True
    return settings


def _describe_search_score(record: Any) -> str:
    if not isinstance(record, SearchRecord):
        return "No accuracy is recorded. `rawa evaluate TEST --model MODEL` measures it."
    score = record.results["mean_test_score"][record.best_index]
    name = record.parameters["scoring"] or (
        "f1_micro" if record.best_estimator.label_type else "accuracy"
    )
    return f"Cross-validated {name}: {score:.3f}. Its folds also chose the settings."


def _describe_schema(first: Any, classifier: ClassifierRecord) -> Iterator[str]:
    if classifier.metadata.schema is not None:
        yield from TableSchema.from_dict(classifier.metadata.schema).describe()
    if not isinstance(first, ColumnsRecord):
        return
    yield from first.table.describe()
    if first.encoder is None:
        yield "A row with a missing value gets no label."
    elif indices := first.encoder.indicators:
        names = first.table.feature_names or [
            f"column {i + 1}" for i in first.table.feature_indices
        ]
        yield f"Imputed, with an indicator: {format_names(names[index] for index in indices)}."


def _describe_classes(classifier: ClassifierRecord, row_counts: Any) -> Iterator[str]:
    kind = "multi-label" if classifier.label_type else "one label a row"
    yield f"Classes ({len(classifier.classes):,}; {kind}):"
    names = [str(name) for name in classifier.classes.tolist()]
    sizes = [f"{count:,}" for count in row_counts] or [""] * len(names)
    width = max(map(get_terminal_width, names)) + max(map(len, sizes)) + 2
    for name, size in zip(names, sizes, strict=True):
        yield f"  {name}{size.rjust(width - get_terminal_width(name))}".rstrip()
