"""The evaluation protocols: nested tuning, default settings, and the paper's best grid point."""

import time
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rawa_accel._backends import Device, to_numpy
from rawa_accel._estimators import validation
from rawa_accel._estimators.labels import make_targets
from rawa_accel._estimators.search import RaWaClassifierCV
from rawa_accel._estimators.training import pin_row_order
from rawa_accel._utils.arrays import is_frame
from rawa_accel._utils.checks import check_choice, check_integer
from rawa_accel.evaluation._held_out import CrossValidation
from rawa_accel.evaluation._results import Evaluation, HeldOut, WalkCurves
from rawa_accel.evaluation._svm import (
    fit_svm,
    get_default_svm_settings,
    get_svm_thread_count,
    preprocess_dataset,
    search_svm_grid,
    select_svm_settings,
)
from rawa_accel.io import Dataset, ReadOptions, read_dataset
from rawa_accel.pipeline._fit import Parameters, Trainer, check_tunable
from rawa_accel.pipeline._groups import get_fold_kind, group_related_rows

_PAPER_GAMMAS = [2.0**power for power in range(-11, 12, 2)]
_PAPER_LAZINESS = [0.05, 0.25, 0.5, 0.75, 0.95]
_PAPER_SETTINGS = {"kernel": "rbf", "regularization": 1e-4, "reweight": True}
# The paper starts at 1. With 0, the curves show what the walk adds.
_STEPS = list(range(31))
_PROTOCOL_DESCRIPTIONS = {
    "nested": "Settings are tuned inside each fold, on its training rows alone.",
    "defaults": "Default settings, with no tuning.",
    "paper": (
        "The paper's protocol: the best grid point, chosen on the folds that score it. These "
        "figures are optimistic; the default, nested evaluation gives an unbiased estimate."
    ),
}
_RAWA_NAME, _SVM_NAME = "RaWa", "RBF SVM"

type _Results = tuple[HeldOut, HeldOut | None, WalkCurves | None]


def evaluate(
    X: ArrayLike,
    y: ArrayLike,
    *,
    groups: ArrayLike | None = None,
    protocol: str = "nested",
    folds: int | None = None,
    repeats: int = 1,
    svm: bool = False,
    curves: bool = False,
    scores: bool = True,
    standardize: bool | None = None,
    class_weight: str | None = None,
    n_landmarks: int | None = None,
    backend: str = "auto",
    device: Device = None,
    random_state: int | None = 0,
    verbose: bool = False,
) -> Evaluation:
    """Cross-validate RaWa on repeated, stratified folds.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
        It may have missing values and, if it is a data frame, text columns.
    y : array-like of shape (n_samples,) or (n_samples, n_classes)
        A label for each row, or a matrix of 0 and 1. A data frame's columns name its labels.
    groups : array-like of shape (n_samples,), default=None
        Rows of one group stay in one fold, in the inner folds too. So do exact and near copies.
    protocol : {"nested", "defaults", "paper"}, default="nested"
        Tune inside each fold; do not tune; or report the best point of the paper's grid.
    folds : int, default=None
        5, or 10 for the paper's protocol. Few rows or groups give fewer.
    repeats : int, default=1
    svm : bool, default=False
        Put an RBF SVM through the same protocol, on the same folds.
    curves : bool, default=False
        Measure accuracy over α and t too. The paper's protocol always does.
    scores : bool, default=True
        Keep each held-out row's probabilities, which ROC curves need. They cost a calibration.
    standardize : bool, default=None
        Give each feature the same variance. With None, nested tuning decides; the other protocols
        then standardise only a table that has text columns.
    class_weight : "balanced" or None, default=None
        With "balanced", nested tuning maximises balanced accuracy.
    n_landmarks : int, default=None
        Fit approximate models. They have no curves, and so no paper's protocol.
    backend, device, random_state, verbose
        As in `RaWaClassifier`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> evaluate(*load_iris(return_X_y=True)).rawa.metrics.accuracy > 0.9
    True
    """
    seed = validation.check_seed(random_state)
    trainer = Trainer(standardize, class_weight, n_landmarks, backend, device, seed, verbose)
    data = group_related_rows(_build_dataset(X, y, groups))
    return evaluate_dataset(
        data,
        trainer,
        protocol=protocol,
        folds=folds,
        repeats=repeats,
        svm=svm,
        curves=curves,
        scores=scores,
    )


def _build_dataset(X: Any, y: ArrayLike, groups: ArrayLike | None) -> Dataset:
    X, y, _, groups = pin_row_order(X, y, None, groups)
    try:
        rows = validation.check_matrix(X, finite=False).astype(np.float64, copy=False)
    except (TypeError, ValueError):
        if not is_frame(X):
            raise
        rows = None  # It has text columns.
    if rows is None:
        data = read_dataset(X, ReadOptions(), y, groups)
        for warning in data.warnings:
            warnings.warn(warning, stacklevel=3)
        return data
    if np.isinf(rows).any():
        raise ValueError("Input X contains infinity.")
    targets = make_targets(y, len(rows), groups=groups)
    labels, classes = targets.head.decode(targets.class_indices), targets.head.classes
    names = classes.tolist() if labels.ndim == 2 and classes.dtype == object else None
    groups = None if groups is None else np.asarray(to_numpy(groups))
    return Dataset(rows, labels, groups=groups, label_names=names)


@np.errstate(all="ignore")
def evaluate_dataset(
    data: Dataset,
    trainer: Trainer,
    *,
    protocol: str,
    folds: int | None,
    repeats: int,
    svm: bool,
    curves: bool,
    scores: bool,
) -> Evaluation:
    """Cross-validate `trainer` on a result of `group_related_rows`. See `evaluate`."""
    check_choice("protocol", protocol, *_PROTOCOL_DESCRIPTIONS)
    if trainer.n_landmarks is not None and protocol == "paper":
        raise ValueError("The paper's protocol is for the exact model, so it takes no landmarks.")
    if folds is None:
        folds = 10 if protocol == "paper" else 5
    seed = trainer.random_state
    validator = CrossValidation.from_dataset(
        data,
        check_integer("folds", folds, 2),
        range(seed, seed + check_integer("repeats", repeats, 1)),
        keep_scores=scores,
        verbose=trainer.verbose,
    )
    trainer = replace(trainer, verbose=False)  # The folds have the only progress bar.
    if protocol == "paper":
        results = _run_paper_protocol(validator, trainer, svm)
    else:
        results = _run_unbiased_protocol(validator, trainer, protocol == "nested", svm, curves)
    fold_kind = get_fold_kind(data)
    method = _describe_method(validator, trainer, protocol, fold_kind)
    return Evaluation(protocol, method, data.labels, *results, fold_kind)


def _describe_method(
    validator: CrossValidation, trainer: Trainer, protocol: str, fold_kind: str
) -> str:
    groups, repeat_count = validator.data.groups, len(validator.repeats)
    grouping = "" if groups is None else f" that keeps {len(np.unique(groups)):,} groups whole"
    shuffles = "once" if repeat_count == 1 else f"{repeat_count} times"
    sentences = [
        f"Stratified {max(map(len, validator.repeats))}-fold cross-validation{grouping}, "
        f"shuffled {shuffles} from seed {trainer.random_state}."
    ]
    if fold_kind in ("random", "grouped by copies"):
        exception = "" if fold_kind == "random" else ", except that copies stay together"
        sentences.append(
            f"The folds are random{exception}: replicates or homologues would inflate the "
            "estimate, unless given as groups."
        )
    elif fold_kind == "grouped by homology":
        sentences.append("The groups are homologues.")
    sentences.append(_PROTOCOL_DESCRIPTIONS[protocol])
    if trainer.standardize:
        sentences.append("Features are standardised.")
    if trainer.class_weight:
        sentences.append("Classes are weighted to count the same.")
    return " ".join(sentences)


def _run_unbiased_protocol(
    validator: CrossValidation, trainer: Trainer, tune: bool, svm: bool, curves: bool
) -> _Results:
    """Give each fold settings from its training rows alone: tuned ones, or the defaults."""

    def fit_rawa(train: Dataset) -> tuple[Any, Parameters]:
        if tune:
            settings = trainer.select_settings(train).parameters
        else:
            settings = trainer.get_default_settings(train)
        return trainer.fit(settings, train), settings

    def fit_peer(train: Dataset) -> tuple[Any, Parameters]:
        settings = (select_svm_settings if tune else get_default_svm_settings)(train, trainer)
        return fit_svm(settings, train, trainer.class_weight), settings

    if tune:
        for train_rows, _ in validator.splits:
            check_tunable(validator.data, train_rows, "{protocol='defaults'}")
    rawa = validator.run(_RAWA_NAME, fit_rawa, is_weighted=bool(trainer.class_weight))
    peer = validator.run(_SVM_NAME, fit_peer) if svm else None
    if not curves or trainer.n_landmarks is not None:
        return rawa, peer, None
    settings = _find_typical_settings(rawa.parameters)
    fixed = {name: settings[name] for name in ("kernel", "regularization")}
    data = preprocess_dataset(validator.data, settings)
    [walk] = _compute_walk_curves(
        replace(validator, data=data), trainer, [settings["gamma"]], fixed
    )
    return rawa, peer, walk


def _find_typical_settings(fold_settings: list[Parameters]) -> Parameters:
    """Return the settings of median γ among those with the most frequent scaling, kernel and λ."""
    names = "standardize", "clip", "kernel", "regularization"
    keys = [tuple(map(settings.get, names)) for settings in fold_settings]
    [(mode, _)] = Counter(keys).most_common(1)
    # A tuned γ is relative to its fold's variance, so no two are equal.
    matches = [settings for settings, key in zip(fold_settings, keys, strict=True) if key == mode]
    return sorted(matches, key=lambda settings: settings["gamma"])[len(matches) // 2]


def _run_paper_protocol(validator: CrossValidation, trainer: Trainer, svm: bool) -> _Results:
    """Report the grid point with t ≥ 1 that scores best over all folds."""
    if svm:
        get_svm_thread_count(len(validator.data.labels))  # Refuse before RaWa's search.
    data = preprocess_dataset(validator.data, trainer.get_default_settings(validator.data))
    validator = replace(validator, data=replace(data, schema=None))

    start_time = time.perf_counter()
    all_curves = _compute_walk_curves(validator, trainer, _PAPER_GAMMAS, _PAPER_SETTINGS)
    curves = max(all_curves, key=lambda candidate: candidate.accuracy[:, 1:].max())
    row, column = divmod(int(curves.accuracy[:, 1:].argmax()), len(_STEPS) - 1)
    best = curves.fixed | {"laziness": _PAPER_LAZINESS[row], "steps": _STEPS[column + 1]}
    rawa = validator.run(
        _RAWA_NAME,
        lambda train: (trainer.fit(best, train), best),
        start_time=start_time,
        is_weighted=bool(trainer.class_weight),
    )
    if not svm:
        return rawa, None, curves

    start_time, class_weight = time.perf_counter(), trainer.class_weight
    best_svm, _ = search_svm_grid(
        data, validator.splits, _PAPER_GAMMAS, class_weight, verbose=validator.verbose
    )
    peer = validator.run(
        _SVM_NAME,
        lambda train: (fit_svm(best_svm, train, class_weight), best_svm),
        start_time=start_time,
    )
    return rawa, peer, curves


def _compute_walk_curves(
    validator: CrossValidation, trainer: Trainer, gammas: Sequence[float], fixed: Parameters
) -> list[WalkCurves]:
    """Return the curves of each of `gammas`, on preprocessed data, at the `fixed` kernel and λ."""
    splits, data = validator.splits, validator.data
    options: Parameters = trainer.shared_parameters | fixed | {"verbose": validator.verbose}
    search = RaWaClassifierCV(
        list(gammas), _PAPER_LAZINESS, _STEPS, cv=splits, scoring="accuracy", **options
    )
    results = search.fit(data.features, data.labels).cv_results_
    # Folds of whole groups differ in size, and accuracy is a fraction of all rows.
    split_scores = [results[f"split{index}_test_score"] for index in range(len(splits))]
    pooled = np.average(split_scores, axis=0, weights=[len(test) for _, test in splits])
    accuracy = {
        (point["gamma"], point["laziness"], point["steps"]): score
        for point, score in zip(results["params"], pooled, strict=True)
    }
    return [
        WalkCurves(
            _PAPER_LAZINESS,
            _STEPS,
            np.array([[accuracy[gamma, alpha, t] for t in _STEPS] for alpha in _PAPER_LAZINESS]),
            {"gamma": gamma, **fixed},
        )
        for gamma in gammas
    ]
