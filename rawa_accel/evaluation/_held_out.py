"""Predictions for labelled rows that a model has not seen: in folds, or by a saved model."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from rawa_accel._core.data import TrainingSet
from rawa_accel._estimators.labels import make_targets
from rawa_accel._search.folds import SplitIndices, make_cv_splits
from rawa_accel._utils.arrays import HostArray
from rawa_accel._utils.messages import format_names
from rawa_accel._utils.progress import track_progress
from rawa_accel.evaluation._results import Evaluation, HeldOut, compute_metrics
from rawa_accel.io import UNKNOWN_CATEGORY, Dataset
from rawa_accel.pipeline._fit import Parameters
from rawa_accel.pipeline._groups import find_dependent_rows, mark_missing_values
from rawa_accel.pipeline._inference import BatchPredictor
from rawa_accel.pipeline._labels import get_class_names
from rawa_accel.pipeline._preprocessing import get_categorical_indices

type FitFunction = Callable[[Dataset], tuple[Any, Parameters]]
"""From training rows to a fitted pipeline and its settings."""

# The score of a class that a fold's training rows lack: below every probability and SVM score.
_ABSENT_CLASS_SCORE = -1.0

# The names that data sets give to one compartment, without case or punctuation.
_SYNONYMS = (
    ("cytoplasm", "cytoplasmic", "cytosol"),
    ("periplasm", "periplasmic"),
    ("cellmembrane", "plasmamembrane", "cytoplasmicmembrane", "innermembrane", "cellinnermembrane"),
    ("outermembrane", "celloutermembrane"),
    ("extracellular", "secreted"),
    ("mitochondrion", "mitochondria"),
    ("endoplasmicreticulum", "er"),
    ("golgiapparatus", "golgi"),
)
_CANONICAL_NAMES = {name: names[0] for names in _SYNONYMS for name in names}
# Only between letters, so that "CD4+" differs from "CD4-", and "1.5" from "15".
_WORD_SEPARATOR = re.compile(r"(?<=[^\W\d_])[\s._/-]+(?=[^\W\d_])")


def make_splits(data: Dataset, n_splits: int, seed: int) -> list[SplitIndices]:
    """Return at most `n_splits` stratified splits. Groups and copies stay within one fold."""
    targets = make_targets(data.labels, len(data.labels), groups=data.groups)
    rows = TrainingSet(mark_missing_values(data.features), targets)
    splits = make_cv_splits(n_splits, rows, data.groups, seed)
    return [(train, test) for train, test in splits if len(train) and len(test)]


def has_two_classes(data: Dataset, rows: HostArray) -> bool:
    return bool((data.labels[rows] != data.labels[rows[0]]).any())


@dataclass(frozen=True)
class CrossValidation:
    """A data set and its splits, which every model of one evaluation shares."""

    data: Dataset
    repeats: list[list[SplitIndices]]
    """The splits of each repeat."""
    keep_scores: bool
    verbose: bool

    @classmethod
    def from_dataset(
        cls, data: Dataset, n_splits: int, seeds: range, *, keep_scores: bool, verbose: bool
    ) -> Self:
        """Split `data` once for each of `seeds`. Raise ValueError if a split cannot be fitted."""
        repeats = [make_splits(data, n_splits, seed) for seed in seeds]
        for splits in repeats:
            if not splits or not all(has_two_classes(data, train) for train, _ in splits):
                unit = "rows" if data.groups is None else "groups"
                origin = f" The groups are from {data.group_origin}." if data.group_origin else ""
                raise ValueError(
                    "A fold would leave only one class to train on. Cross-validation needs two "
                    f"classes that each have several {unit}.{origin}"
                )
        return cls(data, repeats, keep_scores, verbose)

    @property
    def splits(self) -> list[SplitIndices]:
        """The splits of all repeats."""
        return [split for splits in self.repeats for split in splits]

    def run(
        self,
        name: str,
        fit: FitFunction,
        *,
        start_time: float | None = None,
        is_weighted: bool = False,
    ) -> HeldOut:
        """Fit and test a model on each split.

        `start_time` is the `perf_counter` at which an earlier search began. `is_weighted` says
        that `fit` returns RaWa with class weights, whose confidence is not its probability.
        """
        start_time = start_time or time.perf_counter()
        X, y, classes = self.data.features, self.data.labels, get_class_names(self.data)
        shape = len(self.repeats), len(y)
        predicted, folds = np.empty(shape + y.shape[1:], y.dtype), np.empty(shape, int)
        scores = np.full((*shape, len(classes) if self.keep_scores else 0), _ABSENT_CLASS_SCORE)
        unweighted = np.zeros_like(scores) if self.keep_scores and is_weighted else None
        parameters = []
        tasks = [
            (repeat, fold, *split)
            for repeat, splits in enumerate(self.repeats)
            for fold, split in enumerate(splits)
        ]
        for repeat, fold, train, test in track_progress(tasks, name, self.verbose):
            model, settings = fit(self.data.take(train))
            parameters.append(settings)
            predicted[repeat, test], folds[repeat, test] = model.predict(X[test]), fold
            if not self.keep_scores:
                continue
            known = model.classes_ if y.ndim == 2 else np.searchsorted(classes, model.classes_)
            cells = repeat, *np.ix_(test, known)
            scores[cells] = _predict_scores(model, X[test])
            if unweighted is not None:
                calibrator = model[-1]._predictor.calibrator
                unweighted[cells] = calibrator.remove_class_weights(scores[cells])
        seconds = time.perf_counter() - start_time
        groups = find_dependent_rows(self.data)
        metrics = compute_metrics(y, predicted, classes=classes, groups=groups)
        return HeldOut(name, metrics, predicted, scores, folds, parameters, seconds, unweighted)


def _predict_scores(model: Any, X: HostArray) -> HostArray:
    """Return RaWa's probabilities or the SVM's margins, with a column for each class."""
    if hasattr(model, "predict_proba"):
        return model.predict_proba(X)
    margins = model.decision_function(X)
    return margins if margins.ndim == 2 else np.tanh(np.c_[-margins, margins])


def match_class_names(data: Dataset, model_classes: list[str]) -> Dataset:
    """Return `data` with each label that the model lacks renamed to a class that means the same."""
    test_classes = get_class_names(data).tolist()
    unused = {_normalize_name(name): name for name in model_classes if name not in test_classes}
    names = [
        name if name in model_classes else unused.pop(_normalize_name(name), name)
        for name in test_classes
    ]
    unknown = [name for name in names if name not in model_classes]
    if len(unknown) == len(names):
        raise ValueError(
            f"The test set's labels, {format_names(test_classes)}, are none of the model's "
            f"classes: {format_names(model_classes)}. Give the test set the same names."
        )
    notes = data.notes + [
        f"Took {old!r} for the model's {new!r}."
        for old, new in zip(test_classes, names, strict=True)
        if old != new
    ]
    warnings = list(data.warnings)
    if unknown:
        warnings.append(
            f"The model has no class {format_names(unknown)}. Such rows count as wrong."
        )
    data = replace(data, notes=notes, warnings=warnings)
    if data.labels.ndim == 2:
        return replace(data, label_names=names)
    return replace(data, labels=np.array(names)[np.searchsorted(test_classes, data.labels)])


def _normalize_name(name: str) -> str:
    letters = _WORD_SEPARATOR.sub("", name.casefold())
    return _CANONICAL_NAMES.get(letters, letters)


def evaluate_saved_model(predictor: BatchPredictor, data: Dataset, model_name: str) -> Evaluation:
    """Score `predictor` on `data`, a result of `match_class_names` in the model's column order."""
    start_time = time.perf_counter()
    prediction = predictor.predict_features(data.features)
    seconds = time.perf_counter() - start_time

    overlap = predictor.count_training_rows(data)
    method = _describe_method(predictor, data, model_name, overlap)
    model_classes, test_classes = predictor.classes, get_class_names(data).tolist()
    classes = sorted({*model_classes, *test_classes})
    has_label_columns = data.schema is not None and len(data.schema.label_columns) > 1
    if predictor.is_multilabel and has_label_columns and len(test_classes) < len(classes):
        method += " Labels that have no column in the test set are not scored."
        classes = sorted(test_classes)

    if predictor.is_multilabel or data.labels.ndim == 2:
        flags = data.labels if data.labels.ndim == 2 else data.labels[:, None] == test_classes
        y = _align_columns(flags, test_classes, classes)
        predicted = _align_columns(prediction.flags, model_classes, classes)
    else:
        y, predicted = data.labels, np.array(model_classes)[prediction.flags.argmax(axis=1)]
    metrics = compute_metrics(y, predicted, classes=classes, groups=find_dependent_rows(data))
    scores = _align_columns(prediction.probabilities, model_classes, classes)
    folds = np.zeros((1, len(y)), int)
    unweighted = predictor.calibrator.remove_class_weights(prediction.probabilities)
    unweighted = _align_columns(unweighted, model_classes, classes)[None]
    result = HeldOut("RaWa", metrics, predicted[None], scores[None], folds, [], seconds, unweighted)
    return Evaluation("saved", method, y, result, fold_kind="test set", training_overlap=overlap)


def _describe_method(
    predictor: BatchPredictor, data: Dataset, model_name: str, overlap: int
) -> str:
    sentences = [f"The model {model_name}, tested as it was saved."]
    if overlap:
        sentences.append(
            f"It was trained on copies of {overlap:,} of these {len(data.labels):,} rows, so it "
            "may do worse on new ones."
        )
    record = predictor.classifier
    if record.metadata.row_hashes is None and record.parameters["n_landmarks"] is not None:
        sentences.append(
            "It has no hashes of its training rows, so only its landmarks are counted."
        )
    codes = data.features[:, get_categorical_indices(data)]
    if row_count := np.count_nonzero((codes == UNKNOWN_CATEGORY).any(axis=1)):
        sentences.append(f"{row_count:,} row(s) have a category that it was not trained on.")
    return " ".join(sentences)


def _align_columns(matrix: HostArray, names: list[str], output_names: list[str]) -> HostArray:
    """Return the columns `output_names` of `matrix`, with zeros for one that `names` lacks."""
    indices = {name: index for index, name in enumerate(names)}
    padded = np.c_[matrix, np.zeros(len(matrix), matrix.dtype)]
    return padded[:, [indices.get(name, -1) for name in output_names]]
