"""`fit_pipeline`: from a labelled table or sequences to a tuned, fitted model.

Each fold of a nested cross-validation repeats the work of its `Trainer`.
"""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.pipeline import Pipeline, make_pipeline

from rawa_accel._backends import Device, select_backend
from rawa_accel._core.data import TrainingSet
from rawa_accel._core.splits import (
    draw_cluster_sample,
    draw_stratified_sample,
    has_many_small_classes,
)
from rawa_accel._estimators.classifier import RaWaClassifier
from rawa_accel._estimators.labels import make_targets
from rawa_accel._estimators.search import RaWaClassifierCV
from rawa_accel._estimators.training import pin_row_order
from rawa_accel._estimators.validation import check_seed
from rawa_accel._search.folds import SplitIndices, make_cv_splits
from rawa_accel._search.strategy import LAST_ROUND_ROWS
from rawa_accel._utils.arrays import HostArray
from rawa_accel._utils.checks import check_choice, check_flag, check_integer
from rawa_accel._utils.messages import Message, escape_unprintable, make_error
from rawa_accel.io import Dataset
from rawa_accel.pipeline._groups import get_fold_kind, group_related_rows
from rawa_accel.pipeline._inputs import InputOptions
from rawa_accel.pipeline._labels import (
    count_class_rows,
    describe_baseline,
    describe_dataset,
    describe_unpredicted,
    encode_labels,
    format_parameters,
    get_class_names,
    get_named_labels,
)
from rawa_accel.pipeline._metadata import build_metadata
from rawa_accel.pipeline._preprocessing import (
    Columns,
    build_preprocessor,
    get_categorical_indices,
    list_scalings,
)
from rawa_accel.pipeline._training_set import read_training_set

Parameters = dict[str, Any]
"""A classifier's parameters, with "standardize" and perhaps "clip" for its preprocessing."""

INNER_FOLDS = 5
_TUNED_PARAMETERS = ("gamma", "kernel", "laziness", "regularization", "steps")
_SCALING_PARAMETERS = ("standardize", "clip")
_MAX_SAMPLED_CLASSES = 1000
_MAX_FAST_EXACT_ROWS = 100_000

_SCORE_NAMES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "f1_micro": "micro-F1",
    "f1_macro": "macro-F1",
}
_CHECKED_TRAINING_ROWS = 2000


class Selection(NamedTuple):
    """The best settings of a search."""

    parameters: Parameters
    score: float
    """The mean over the folds of the trainer's scoring."""
    row_count: int
    """The number of rows that were searched."""
    class_count: int
    """The number of classes among those rows."""
    fold_count: int
    balanced_accuracy: float
    """The mean of the classes' sensitivities, over the held-out rows of all folds."""
    unpredicted_classes: HostArray
    """The names of the classes that no held-out row was given."""


@dataclass(frozen=True)
class Trainer:
    """Tune and fit RaWa, under the options that `fit_pipeline` and `evaluate` share."""

    standardize: bool | None
    class_weight: str | None
    n_landmarks: int | None
    backend: str
    device: Device
    random_state: int
    verbose: bool = False

    def __post_init__(self) -> None:
        """Validate the options now, since computing features or searching can take hours."""
        if self.class_weight is not None:
            check_choice("class_weight", self.class_weight, "balanced")
        if self.standardize is not None:
            check_flag("standardize", self.standardize)
        if self.n_landmarks is not None:
            check_integer("n_landmarks", self.n_landmarks, 1)
        select_backend(self.backend, self.device, None, 0)

    @property
    def shared_parameters(self) -> dict[str, Any]:
        """The parameters that both the search and the classifier get."""
        names = "class_weight", "backend", "device", "random_state", "verbose"
        return {name: getattr(self, name) for name in names}

    def get_default_settings(self, dataset: Dataset) -> Parameters:
        """Return the untuned settings. Beside one-hot columns, numbers are standardised."""
        defaults = RaWaClassifier().get_params()
        standardize = self.standardize
        if standardize is None:
            standardize = 0 < len(get_categorical_indices(dataset)) < dataset.features.shape[1]
        return {name: defaults[name] for name in _TUNED_PARAMETERS} | {"standardize": standardize}

    def get_scoring(self, train: Dataset) -> str:
        """Return the metric to tune. Under class weights, plain accuracy would undo them."""
        if train.labels.ndim == 2:
            return "f1_macro" if self.class_weight else "f1_micro"
        return "balanced_accuracy" if self.class_weight else "accuracy"

    def get_warnings(self, dataset: Dataset) -> list[str]:
        """Return the warnings from reading `dataset`, and one if its fit will be slow."""
        if self.n_landmarks or len(dataset.labels) <= _MAX_FAST_EXACT_ROWS:
            return dataset.warnings
        slow = (
            "An exact fit's time grows with the square of the rows. {n_landmarks=4000} is faster."
        )
        return [*dataset.warnings, Message(slow)]

    def select_settings(self, train: Dataset) -> Selection:
        """Search once for each scaling, and return the best. A tie goes to the simplest scaling."""
        seed = self.random_state
        sample = sample_dataset(train, LAST_ROUND_ROWS, seed)  # The search would use no more.
        # Folds depend on the rows' content, so they are made once for all scalings.
        rows = build_preprocessor(sample, {}).fit_transform(sample.features)
        targets = make_targets(sample.labels, len(rows), groups=sample.groups)
        splits = make_cv_splits(INNER_FOLDS, TrainingSet(rows, targets), sample.groups, seed)
        selections = [
            self._run_search(train, sample, scaling, splits)
            for scaling in list_scalings(sample, self.standardize)
        ]
        return max(selections, key=lambda selection: selection.score)

    def _run_search(
        self, train: Dataset, sample: Dataset, scaling: Parameters, splits: list[SplitIndices]
    ) -> Selection:
        rows = build_preprocessor(train, scaling).fit(train.features).transform(sample.features)
        scoring = self.get_scoring(train)
        search = RaWaClassifierCV(cv=splits, scoring=scoring, **self.shared_parameters)
        result = search._run_search(rows, sample.labels, None, sample.groups)
        counts = result.best_counts
        assert counts is not None  # Each scoring of `get_scoring` is computed from counts.
        is_tested = counts.actual > 0
        sensitivities = counts.true_positives[is_tested] / counts.actual[is_tested]
        return Selection(
            parameters=result.best_params | scaling,
            score=result.best_score,
            row_count=len(rows),
            class_count=len(counts.actual),
            fold_count=result.n_splits,
            balanced_accuracy=float(sensitivities.mean()),
            unpredicted_classes=get_class_names(sample)[counts.predicted == 0],
        )

    def fit(self, settings: Parameters, train: Dataset) -> Pipeline:
        """Return the fitted preprocessing and classifier, which take rows like `train.features`."""
        preprocessor = build_preprocessor(train, settings)
        rows = preprocessor.fit_transform(train.features)
        parameters = {k: v for k, v in settings.items() if k not in _SCALING_PARAMETERS}
        parameters |= self.shared_parameters
        classifier = RaWaClassifier(**parameters, n_landmarks=self.n_landmarks)
        classifier.fit(rows, get_named_labels(train), groups=train.groups)
        return make_pipeline(*preprocessor, classifier)


def sample_dataset(dataset: Dataset, size: int, seed: int) -> Dataset:
    """Return at most `size` rows: stratified or, of many small classes, some whole classes."""
    if len(dataset.labels) <= min(size, _MAX_SAMPLED_CLASSES):
        return dataset
    targets = make_targets(dataset.labels, len(dataset.labels))
    draw = draw_stratified_sample
    if has_many_small_classes(targets):
        draw = draw_cluster_sample
        # The time of a search is proportional to the number of classes.
        size = min(size, _MAX_SAMPLED_CLASSES * len(targets) // targets.n_classes)
    return dataset if len(targets) <= size else dataset.take(draw(targets.strata, size, seed))


def check_tunable(dataset: Dataset, rows: HostArray | slice, remedy: str) -> None:
    """Raise if `rows` are too few to split. `remedy` is the option that turns tuning off."""
    labels = dataset.labels[rows]
    # Distinct label sets still share labels, so only distinct classes leave nothing to test.
    has_no_repeats = (
        labels.sum(axis=0).max() < 2
        if labels.ndim == 2
        else encode_labels(labels).max() + 1 == len(labels)
    )
    if has_no_repeats or (dataset.groups is not None and len(set(dataset.groups[rows])) < 2):
        unit = "rows" if dataset.groups is None else "rows or groups"
        template = f"There are too few {unit} to tune by cross-validation. Use default settings"
        raise make_error(ValueError, f"{template} ({remedy}).")


def fit_pipeline(
    data: Any,
    y: Any = None,
    *,
    groups: Any = None,
    search: bool = True,
    standardize: bool | None = None,
    class_weight: str | None = None,
    n_landmarks: int | None = None,
    keep_ids: bool = False,
    backend: str = "auto",
    device: Device = None,
    random_state: int | None = 0,
    verbose: bool = False,
    report: Callable[[str], object] = lambda line: None,
    warn: Callable[[str], object] = warnings.warn,
    **options: Any,
) -> Pipeline:
    """Do what `rawa fit` does, and return the model, which predicts from the same kind of input.

    Parameters
    ----------
    data : path-like, data frame, array-like or list of sequences
        A table may have missing values, which are imputed, and text columns with few values,
        which are one-hot encoded.
    y : array-like of shape (n_samples,) or (n_samples, n_classes), default=None
        The labels of data in memory, unless they are a column of the frame.
    groups : str or array-like of shape (n_samples,), default=None
        A column, a cluster file, or values for data in memory. Rows of one group stay in one fold.
        Sequences are grouped by homology unless you give groups or `homology=False`.
    search : bool, default=True
        Tune the settings by cross-validation. False takes the defaults.
    standardize : bool, default=None
        Give each feature the same variance. None lets the search decide. Without a search it means
        no, unless the table has categorical columns.
    class_weight : "balanced" or None, default=None
    keep_ids : bool, default=False
        Keep the training rows' ids in the model. Without them, neighbours go by row number.
    n_landmarks, backend, device, random_state, verbose
        As in `RaWaClassifier`.
    report, warn : callable
        These get each line that the command prints, and each warning. Try `report=print`.
    **options
        The command's other options, with `_` for `-`: `label`, `categorical`, `features`...
    """
    check_flag("search", search)
    check_flag("keep_ids", keep_ids)
    seed = check_seed(random_state)
    trainer = Trainer(standardize, class_weight, n_landmarks, backend, device, seed, verbose)
    if isinstance(groups, str | int | os.PathLike):
        options["groups"] = groups
        groups = None
    inputs = InputOptions.from_keywords(device=device, verbose=verbose, **options)
    data, y, groups = pin_row_order(data, y, groups)
    train, featurizer = read_training_set(data, inputs, y, groups)
    train = group_related_rows(train)
    for line in describe_dataset(train):
        report(line)
    for warning in trainer.get_warnings(train):
        warn(warning)
    if search:
        model, accuracy = _tune_and_fit(trainer, train, report)
    else:
        model, accuracy = _fit_with_defaults(trainer, train, report), None
    summary = {
        "data": _get_file_names(data),
        "rows": len(train.labels),
        "sizes": count_class_rows(train),
        "groups": None if train.groups is None else len(np.unique(train.groups)),
        "accuracy": accuracy,
    }
    model[-1].set_params(verbose=False)
    model[-1].training_metadata_ = build_metadata(model, train, keep_ids, summary)
    return _add_input_step(model, train, featurizer)


def _tune_and_fit(
    trainer: Trainer, train: Dataset, report: Callable[[str], object]
) -> tuple[Pipeline, str]:
    """Return the tuned model, and the text that describes its cross-validated score."""
    check_tunable(train, slice(None), "{search=False}")
    selection = trainer.select_settings(train)
    accuracy = _describe_score(selection, trainer, train)
    report(f"Chose {format_parameters(selection.parameters)}.")
    report(f"{accuracy} `rawa evaluate` gives an independent estimate.")
    unpredicted = selection.unpredicted_classes
    for line in describe_unpredicted(unpredicted, "in these folds", trainer.class_weight):
        report(line)
    return trainer.fit(selection.parameters, train), accuracy


def _fit_with_defaults(
    trainer: Trainer, train: Dataset, report: Callable[[str], object]
) -> Pipeline:
    settings = trainer.get_default_settings(train)
    report(f"Using {format_parameters(settings)}. {describe_baseline(train.labels)}")
    model = trainer.fit(settings, train)
    sample = sample_dataset(train, _CHECKED_TRAINING_ROWS, trainer.random_state)
    predicted, names = model.predict(sample.features), get_class_names(sample)
    is_predicted = predicted.any(axis=0) if predicted.ndim == 2 else np.isin(names, predicted)
    context = f"for {len(predicted):,} training rows"
    for line in describe_unpredicted(names[~is_predicted], context, trainer.class_weight):
        report(line)
    return model


def _describe_score(selection: Selection, trainer: Trainer, train: Dataset) -> str:
    fold_kind = get_fold_kind(train)
    method = f"{selection.fold_count} " + (
        "random folds" if fold_kind == "random" else f"folds, {fold_kind}"
    )
    if selection.row_count < len(train.labels):
        method += f", on a sample of {selection.row_count:,} rows"
    if selection.class_count < len(get_class_names(train)):
        method += f" in {selection.class_count:,} of the classes"
    if trainer.n_landmarks:
        method += ", exact model"
    scoring = trainer.get_scoring(train)
    sentences = [f"Cross-validated {_SCORE_NAMES[scoring]}: {selection.score:.1%} ({method})."]
    if scoring != "balanced_accuracy":
        sentences.append(f"Balanced accuracy: {selection.balanced_accuracy:.1%}.")
    sentences += [describe_baseline(train.labels), "These folds also chose the settings."]
    return " ".join(sentences)


def _add_input_step(model: Pipeline, train: Dataset, featurizer: Any) -> Pipeline:
    """Replace the encoder at the start of `model` with a step that takes raw input."""
    if featurizer is None:
        first_step = Columns._from_encoder(train.schema, model[0].record_)
    else:
        sequences = [record.sequence for record in train.records or ()]
        featurizer._fit_anomaly_detector(sequences, train.features)
        first_step = featurizer
    # scikit-learn's global `transform_output` must not put data frames between the steps.
    return make_pipeline(first_step, *model[1:]).set_output(transform="default")


def _get_file_names(data: Any) -> str | None:
    """Return the inputs' names without their directories, which would describe this machine."""
    paths = data if isinstance(data, list) and isinstance(data[0], os.PathLike) else [data]
    if not isinstance(paths[0], str | os.PathLike) or os.fspath(paths[0]) == "-":
        return None
    return escape_unprintable(", ".join(Path(path).name for path in paths))
