"""The records of a fitted classifier, of its training metadata, and of a search."""

import math
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from rawa_accel._core.calibration import Calibrator
from rawa_accel._core.calibration.platt import PlattCalibrator
from rawa_accel._core.calibration.softmax import SoftmaxCalibrator
from rawa_accel._core.config import FIXED_PARAMETERS, PARAMETERS, SEARCHED_PARAMETERS
from rawa_accel._core.inference.model import Model
from rawa_accel._core.kernel import FORMULAS, Kernel
from rawa_accel._core.targets import Head, MultiLabelHead
from rawa_accel._model_file.fields import (
    check_entries,
    check_floats,
    check_indices,
    check_keys,
    check_names,
    check_text,
    check_type,
)
from rawa_accel._model_file.schema import TableSchema
from rawa_accel._utils.arrays import HostArray
from rawa_accel._utils.checks import (
    Check,
    allow_none,
    bind_arguments,
    check_choice,
    check_flag,
    check_integer,
    check_real,
)

_SUMMARY_CHECKS: dict[str, Check] = {
    "data": allow_none(check_text),
    "rows": bind_arguments(check_integer, 1),
    "sizes": bind_arguments(check_type, list, tuple, np.ndarray),
    "groups": allow_none(bind_arguments(check_integer, 1)),
    "accuracy": allow_none(check_text),
}


@dataclass(frozen=True, kw_only=True)
class TrainingMetadata:
    """The training set of a model from `fit_pipeline`. Each field is None if it is unknown."""

    summary: dict[str, Any] | None = None
    """What `rawa info` prints: "data", "rows", the classes' "sizes", "groups" and "accuracy"."""
    outlier_threshold: float | None = None
    """A row is far from the training rows if no centre is within this distance."""
    examples: dict[str, Any] | None = None
    """For each training row that is a centre: "centres" has that centre's index, "labels" the
    class index or label flags, and "ids" the id (in a list) or the row number (in an array)."""
    row_hashes: HostArray | None = None
    """The sorted uint64 hashes of all training rows or sequences."""
    schema: dict[str, Any] | None = None
    """For sequences, the training file's `TableSchema`. A table's is in its `ColumnsRecord`."""

    def validate(self, centre_count: int, class_count: int, is_multilabel: bool) -> None:
        """Raise a `ValueError` if a field is invalid, or does not match the classifier."""
        if self.summary is not None:
            check_entries("summary", self.summary, _SUMMARY_CHECKS)
            sizes = [check_integer("sizes", size, 0) for size in self.summary["sizes"]]
            if len(sizes) != class_count:
                raise ValueError(f"summary has {len(sizes)} sizes for {class_count} classes")
        if self.outlier_threshold is not None:
            check_real("outlier_threshold", self.outlier_threshold, 0)
        if self.examples is not None:
            _check_examples(self.examples, centre_count, class_count, is_multilabel)
        if (hashes := self.row_hashes) is not None:
            check_type("row_hashes", hashes, np.ndarray)
            if hashes.dtype != np.uint64 or hashes.ndim != 1:
                raise ValueError("row_hashes is not a vector of uint64")
        if self.schema is not None:
            TableSchema.from_dict(self.schema)


def _check_examples(
    examples: dict[str, Any], centre_count: int, class_count: int, is_multilabel: bool
) -> None:
    check_keys("examples", examples, ("ids", "labels", "centres"))
    ids = examples["ids"]
    if type(ids) is np.ndarray:
        check_indices("examples' ids", ids, (ids.size,), 2**63)
    elif type(ids) is not list or set(map(type, ids)) != {str}:
        raise ValueError("its examples' ids are not a list of strings")
    check_indices("examples' centres", examples["centres"], (len(ids),), centre_count)
    if is_multilabel:
        check_indices("examples' labels", examples["labels"], (len(ids), class_count), 2)
    else:
        check_indices("examples' labels", examples["labels"], (len(ids),), class_count)


_LABEL_TYPES = sorted({np.dtype(code).name for code in "?bhiqBHIQefdg"})
_ESTIMATOR_PARAMETERS: dict[str, Check] = {
    "class_weight": allow_none(bind_arguments(check_type, dict, str)),
    "random_state": allow_none(bind_arguments(check_type, Integral, np.random.RandomState)),
    "verbose": allow_none(bind_arguments(check_type, Real, np.bool_)),
}


def _allow_list(check: Check) -> Check:
    def check_all(name: str, values: Any) -> None:
        is_list = isinstance(values, list | tuple) or np.ndim(values) == 1
        for value in values if is_list else [values]:
            check(name, value)

    return allow_none(check_all)


_CLASSIFIER_PARAMETERS = PARAMETERS | _ESTIMATOR_PARAMETERS
_SEARCH_PARAMETERS = {
    **{name: _allow_list(check) for name, check in SEARCHED_PARAMETERS.items()},
    **FIXED_PARAMETERS,
    **_ESTIMATOR_PARAMETERS,
    "cv": allow_none(bind_arguments(check_type, str, Integral)),
    "scoring": allow_none(check_text),
}


@dataclass(frozen=True, kw_only=True)
class ClassifierRecord:
    """A fitted `RaWaClassifier`. The defaults are what version 1, which lacks them, means."""

    parameters: dict[str, Any]
    kernel: dict[str, Any] | None
    centres: HostArray | None
    coefficients: HostArray
    float32: bool
    beta: Any
    """A number or, for a multi-label model, a slope for each."""
    sharpness: float = 1.0
    knee: float = math.inf
    absent: tuple[int, ...] = ()
    classes: HostArray
    label_type: str | None = None
    """For a multi-label model, the type of the 0 and 1. Only then do the next three apply."""
    offsets: Any = None
    at_least_one: bool = False
    threshold: float = 0.5
    unweighted: HostArray | None = None
    """With class weights, the slopes and offsets that give probabilities at real frequencies."""
    solver: str
    feature_names: HostArray | None
    backend: str
    metadata: TrainingMetadata = field(default_factory=TrainingMetadata)

    @classmethod
    def from_model(cls, model: Model, calibrator: Calibrator, head: Head, **fields: Any) -> Self:
        """Build the record of a fitted model. `fields` are those that the core does not hold."""
        if isinstance(calibrator, PlattCalibrator):
            fields |= {"offsets": calibrator.offsets, "at_least_one": calibrator.at_least_one}
            fields |= {"threshold": calibrator.threshold}
        else:
            fields |= {"sharpness": calibrator.sharpness, "knee": calibrator.knee}
        kernel = None
        if (source := model.kernel) is not None:
            kernel = {"name": source.name, "gamma": source.gamma, "mean": source.mean}
        return cls(
            kernel=kernel,
            centres=model.centres,
            coefficients=model.coefficients,
            solver=model.solver,
            float32=model.float32,
            absent=model.absent,
            beta=calibrator.beta,
            unweighted=calibrator.unweighted,
            classes=head.classes,
            label_type=head.dtype.name if isinstance(head, MultiLabelHead) else None,
            **fields,
        )

    def __post_init__(self) -> None:
        check_entries("parameters", self.parameters, _CLASSIFIER_PARAMETERS)
        check_text("solver", self.solver)
        check_text("backend", self.backend)
        self._check_classes()
        self._check_expansion()
        check_names("feature_names", self.feature_names, self.n_features)
        if self.label_type is None:
            self._check_link()
        else:
            self._check_curves()
        if self.unweighted is not None:
            check_floats("unweighted", self.unweighted, 2, len(self.classes))
        check_type("metadata", self.metadata, TrainingMetadata)
        centre_count = 0 if self.centres is None else len(self.centres)
        self.metadata.validate(centre_count, len(self.classes), self.label_type is not None)

    def _check_classes(self) -> None:
        classes = self.classes
        is_list = type(classes) is np.ndarray and classes.ndim == 1 and classes.dtype.kind != "V"
        if not is_list or (classes.dtype.kind == "O" and not all(map(np.isscalar, classes))):
            raise ValueError("classes is not an array of labels")
        is_named = self.label_type is not None and classes.dtype.kind == "O"  # In y's order.
        if not np.array_equal(np.unique(classes), np.sort(classes) if is_named else classes):
            raise ValueError("its classes are not distinct and sorted")
        check_type("absent", self.absent, tuple)
        for code in self.absent:
            check_integer("absent", code, 0, len(classes) - 1)
        if len(classes) < 2 or len(classes) - len(self.absent) < (1 if self.label_type else 2):
            raise ValueError("it has fewer than two classes")

    def _check_expansion(self) -> None:
        check_floats("coefficients", self.coefficients, None, len(self.classes))
        largest = np.finfo(np.float32 if check_flag("float32", self.float32) else np.float64).max
        if self._score_bound > float(largest):
            raise ValueError("its coefficients are too large to be summed")
        if self.kernel is None:
            if self.centres is not None:
                raise ValueError("it has centres, but no kernel")
            return
        check_keys("kernel", self.kernel, ("name", "gamma", "mean"))
        check_choice("kernel", self.kernel["name"], *FORMULAS)
        _check_positive("gamma", self.kernel["gamma"])
        check_floats("mean", self.kernel["mean"], None)
        check_floats("centres", self.centres, len(self.coefficients), len(self.kernel["mean"]))

    def _check_link(self) -> None:
        _check_positive("beta", self.beta)
        _check_positive("sharpness", self.sharpness)
        _check_positive("beta / sharpness", self.beta / self.sharpness)
        knee = 0 if self.knee == math.inf else check_real("knee", self.knee, -math.inf)
        if max(self.beta, self.sharpness) * (abs(knee) + self._score_bound) == math.inf:
            raise ValueError("its probabilities would overflow")

    def _check_curves(self) -> None:
        check_choice("label_type", self.label_type, *_LABEL_TYPES)
        check_flag("at_least_one", self.at_least_one)
        check_real("threshold", self.threshold, 0, 1)
        check_floats("beta", self.beta, len(self.classes))
        check_floats("offsets", self.offsets, len(self.classes))
        if self.beta.min() < 0:
            raise ValueError("beta must not be negative")

    @property
    def _score_bound(self) -> float:
        return float(np.abs(self.coefficients).max()) * len(self.coefficients)

    @property
    def model(self) -> Model:
        kernel = None
        if self.kernel is not None:
            kernel = Kernel(self.kernel["name"], self.kernel["gamma"], self.kernel["mean"])
        return Model(
            kernel, self.centres, self.coefficients, self.solver, self.float32, self.absent
        )

    @property
    def head(self) -> Head:
        if self.label_type is None:
            return Head(self.classes)
        return MultiLabelHead(self.classes, np.dtype(self.label_type))

    @property
    def link(self) -> Calibrator:
        if self.label_type is None:
            return SoftmaxCalibrator(self.beta, self.sharpness, self.knee, self.unweighted)
        return PlattCalibrator(
            self.beta, self.offsets, self.at_least_one, self.unweighted, self.threshold
        )

    @property
    def n_features(self) -> int:
        return self.model.n_features


@dataclass(frozen=True, kw_only=True)
class SearchRecord:
    """A fitted `RaWaClassifierCV`."""

    parameters: dict[str, Any]
    best_estimator: ClassifierRecord
    results: dict[str, Any]
    best_index: int
    backend: str

    def __post_init__(self) -> None:
        check_entries("parameters", self.parameters, _SEARCH_PARAMETERS)
        check_type("best_estimator", self.best_estimator, ClassifierRecord)
        check_text("backend", self.backend)
        check_type("results", self.results, dict)
        points = self.results["params"]
        for name, column in self.results.items():
            check_text("the name of a result", name)
            check_type(name, column, list, np.ndarray)
            if len(column) != len(points):
                raise ValueError(f"the search's {name} does not match its points")
        check_floats("mean_test_score", self.results["mean_test_score"], None, finite=False)
        check_entries(
            "best_params",
            points[check_integer("best_index", self.best_index, 0)],
            SEARCHED_PARAMETERS,
        )


def _check_positive(name: str, value: Any) -> None:
    if check_real(name, value, 0) == 0:
        raise ValueError(f"{name} must be above 0")
