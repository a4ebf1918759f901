"""`RaWaClassifier`, and the base class that it shares with the search."""

import logging
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from rawa_accel._backends import Device, open_backend, parse_device, select_backend, to_numpy
from rawa_accel._backends.base import Backend
from rawa_accel._backends.fallback import run_on_backend
from rawa_accel._backends.registry import BackendUnavailableError
from rawa_accel._core.calibration import fit_calibrator
from rawa_accel._core.config import PARAMETERS, FitConfig, check_parameters
from rawa_accel._core.data import TrainingSet
from rawa_accel._core.fit import fit
from rawa_accel._core.inference.neighbors import are_rows_isolated
from rawa_accel._core.predictor import Predictor
from rawa_accel._core.targets import MultiLabelHead, Targets
from rawa_accel._estimators import validation
from rawa_accel._estimators.labels import (
    apply_class_weight,
    check_indicators,
    convert_labels,
    find_label_columns,
    make_targets,
)
from rawa_accel._estimators.training import build_training_set, pin_row_order
from rawa_accel._estimators.validation import FLOAT_TYPES, FrameRows, SparseRows
from rawa_accel._model_file import (
    ClassifierRecord,
    Record,
    Step,
    TrainingMetadata,
    require_exact_type,
    write_model,
)
from rawa_accel._utils.arrays import HostArray, get_column_names, is_dask, is_frame, is_sliceable
from rawa_accel._utils.checks import check_choice
from rawa_accel._utils.progress import track_progress

_METHOD_NAMES = ("predict", "predict_proba", "decision_function")

logger = logging.getLogger(__name__)

_ISOLATION_SAMPLE_SIZE = 32
_MIN_LARGE_MODEL_SIZE = 2**17  # Centres times features.


@dataclass(eq=False, repr=False, kw_only=True)
class RaWaEstimator(ClassifierMixin, BaseEstimator):
    """The base of both estimators. As scikit-learn requires, `__init__` only stores parameters."""

    reweight: bool = False
    class_weight: dict[Any, float] | str | None = None
    backend: str = "auto"
    device: Device = None
    precision: str = "auto"
    random_state: int | np.random.RandomState | None = 0
    verbose: bool = False

    def _get_classifier(self) -> Any:
        """Return the fitted `RaWaClassifier` that predicts, or raise NotFittedError."""
        raise NotImplementedError

    def _to_record(self) -> Record:
        raise NotImplementedError

    def predict(self, X: ArrayLike) -> HostArray:
        """Predict each row's label, as a NumPy array in y's own type (lazily, for Dask input).

        A multi-label model returns a dense matrix of 0 and 1.
        """
        return self._get_classifier()._apply(Predictor.predict, X, self.verbose)

    def predict_proba(self, X: ArrayLike) -> Any:
        """Predict probabilities of shape (n_samples, n_classes), in X's array type."""
        return self._get_classifier()._apply(Predictor.predict_proba, X, self.verbose)

    def decision_function(self, X: ArrayLike) -> Any:
        """Compute F(X), in X's array type; for two exclusive classes, F[:, 1] − F[:, 0]."""
        return self._get_classifier()._apply(Predictor.decision_function, X, self.verbose)

    def predict_batches(
        self, batches: Iterable[ArrayLike], method: str = "predict"
    ) -> Iterator[Any]:
        """Yield the result of a predict method for each batch, in order, as the batches arrive.

        Parameters
        ----------
        batches : iterable of array-like of shape (n_samples, n_features)
            Batches may differ in length, and may be empty.
        method : {"predict", "predict_proba", "decision_function"}, default="predict"
        """
        classifier = self._get_classifier()
        function = getattr(Predictor, check_choice("method", method, *_METHOD_NAMES))
        tracked = track_progress(batches, "Predicting", self.verbose)
        return (classifier._apply(function, batch, False, allow_empty=True) for batch in tracked)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy: for a multi-label model, the fraction of rows that match exactly.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_classes)
            The columns of a multi-label data frame are matched by name.
        sample_weight : array-like of shape (n_samples,), default=None
        """
        X, y, sample_weight = self._check_scoring_inputs(X, y, sample_weight)
        return float(accuracy_score(y, np.asarray(self.predict(X)), sample_weight=sample_weight))

    def _check_scoring_inputs(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        """Return the arguments of `score`, with y and the weights as aligned host arrays."""
        classifier = self._get_classifier()
        X, y, sample_weight = pin_row_order(X, y, sample_weight)
        weights = None if sample_weight is None else np.asarray(to_numpy(sample_weight))
        return X, classifier._align_labels(y), weights

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file, which `rawa_accel.load` opens on any backend.

        A search's results are saved too, but a splitter or a scorer object only by its type.
        """
        write_model(path, Step(self._to_record()))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.classifier_tags.multi_label = True
        return tags


@dataclass(eq=False, repr=False)
class RaWaClassifier(RaWaEstimator):
    """The random-walk classifier of Xu et al. (2013): F(x) = Y·Lᵗ·(K + λI)⁺·k(X, x).

    Parameters
    ----------
    gamma : float or "scale", default="scale"
        The kernel's γ. "scale" is 1/V for "rbf" and 1/√V for "exponential", where V is the sum
        of the features' variances, without rows that are gross outliers.
    laziness : float in [0, 1], default=0.95
        α, the chance that a label stays where it is in a step.
    steps : int, default=1
        t, the length of the walk. With 0 the model is kernel ridge classification.
    regularization : float, default=0.3
        λ. With 0, the true pseudo-inverse of K is used.
    kernel : {"rbf", "exponential", "precomputed"}, default="rbf"
        exp(−γ‖x−z‖²), exp(−γ‖x−z‖), or kernel values in place of X.
    reweight : bool, default=False
        Split the data into halves, and make the one that is harder to predict count less.
    class_weight : dict, "balanced" or None, default=None
        Multiplies into `sample_weight`. A multi-label row takes the mean of their factors.
    backend : {"auto", "numpy", "cupy", "torch", "jax"}, default="auto"
        "auto" keeps input on the GPU that holds it, and sends a large job to a GPU if one works.
        If that GPU fails, the failure is logged and the job finishes on NumPy.
    device : int, str or None, default=None
        An index, "cpu", "gpu" or such as "gpu:1". None is the backend's default.
    precision : {"auto", "float64"}, default="auto"
        "auto" uses float32 where the scores stay within 1e-3 of the exact ones.
    solver : {"auto", "cholesky", "eigh", "cg"}, default="auto"
        "auto" takes the fastest that fits in memory. One that cannot solve the system falls back.
    n_landmarks : int or None, default=None
        Fit the approximate Nyström model on this many rows.
    random_state : int, RandomState or None, default=0
        Decides the halves and the landmarks.
    verbose : bool, default=False
        Show progress bars on stderr while fitting and predicting.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels, in the order of the score columns. For a multi-label model, the
        positions of y's columns.
    label_names_ : ndarray of shape (n_classes,)
        Only if y had several columns, with string names.
    centres_ : ndarray of shape (n_centres, n_features) or None
        The distinct training rows, or the landmarks; None for a precomputed kernel.
    dual_coef_ : ndarray of shape (n_centres, n_classes)
        F(x) = k(x, centres_)·dual_coef_.
    gamma_ : float or None
        The γ in use; None for a precomputed kernel.
    beta_ : float or ndarray of shape (n_classes,)
        How fast a logit rises with a low score; for a multi-label model, one for each label. It
        is calibrated when it is first needed.
    backend_, solver_ : str
        What fitted the model.
    training_ : dict or None
        What `fit_pipeline` noted for `rawa info`: the data's name, its sizes and the accuracy.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only if X had string column names.

    Examples
    --------
    >>> from rawa_accel import RaWaClassifier
    >>> X = [[0, 0], [1, 0], [0, 2], [3, 1]]
    >>> RaWaClassifier().fit(X, ["a", "a", "b", "c"]).predict([[0.5, 0.5]]).tolist()
    ['a']
    """

    gamma: float | str = "scale"
    laziness: float = 0.95
    steps: int = 1
    regularization: float = 0.3
    _: KW_ONLY
    kernel: str = "rbf"
    solver: str = "auto"
    n_landmarks: int | None = None

    @np.errstate(all="ignore")  # Underflow is routine, and a model that overflowed is refused.
    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit the model. A failed fit leaves the last one whole.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            With a precomputed kernel, of shape (n_samples, n_samples). With `n_landmarks`, a
            sparse matrix, a memmap, an HDF5 data set or a Dask array is read in blocks.
        y : array-like of shape (n_samples,) or (n_samples, n_classes)
            A label for each row, or a multi-label matrix of 0 and 1, dense or sparse.
        sample_weight : array-like of shape (n_samples,), default=None
            An integer weight equals repeating the row.
        groups : array-like of shape (n_samples,), default=None
            Marks related rows, such as homologues. The probabilities are then calibrated for rows
            of new groups. Scores do not change, nor do labels if each row has one.
        """
        config = self._check_parameters()
        X, y, sample_weight, groups = pin_row_order(X, y, sample_weight, groups)
        rows = self._check_training_rows(X, config)
        header = _get_header(X if is_frame(X) else rows)
        if is_frame(header):
            validate_data(BaseEstimator(), header, skip_check_array=True)  # Checks the names.
        targets = make_targets(y, rows.shape[0], sample_weight, self.class_weight, groups)
        predictor, backend_name = run_on_backend(
            partial(_fit_predictor, rows, targets, config, self.backend),
            self.backend,
            self.device,
            X,
            _estimate_fit_operations(rows.shape, config),
            float64=config.precision == "float64",
        )
        validate_data(self, header, skip_check_array=True)
        self._set_fitted_state(predictor, backend_name)
        if is_frame(y) and self._is_multilabel:
            self._label_columns: list[Any] | None = get_column_names(y)
        return self

    def calibrate(self, scores: ArrayLike, y: ArrayLike) -> Self:
        """Fit the probabilities to held-out scores, in place of the calibration that `fit` makes.

        Use it when the training rows came from a step that had seen their labels.

        Parameters
        ----------
        scores : array-like
            What `decision_function` gave for rows that no step had seen, as from scikit-learn's
            `cross_val_predict(pipeline, X, y, method="decision_function")`.
        y : array-like of shape (n_samples,) or (n_samples, n_classes)
            Those rows' labels. Every class of the model must be among them.
        """
        predictor = self._get_classifier()._predictor
        values = check_array(to_numpy(scores), dtype=np.float64, ensure_2d=False)
        targets, head = make_targets(self._align_labels(y), len(values)), predictor.head
        is_alike = type(targets.head) is type(head) and targets.n_classes == len(head.classes)
        if not (is_alike and (self._is_multilabel or all(targets.head.classes == head.classes))):
            raise ValueError("y must have the model's classes: all of them, and no others.")
        is_binary = targets.n_classes == 2 and not self._is_multilabel
        expected_shape = (len(values),) if is_binary else (len(values), targets.n_classes)
        if values.shape != expected_shape:
            raise ValueError(f"scores has shape {values.shape}, expected {expected_shape}.")
        values = np.c_[-values, values] / 2 if is_binary else values
        targets = apply_class_weight(
            replace(targets, head=replace(targets.head, classes=head.classes)), self.class_weight
        )
        calibrator = fit_calibrator(values, targets, len(values), np.unique(targets.class_indices))
        self._predictor: Predictor = Predictor(predictor.model, calibrator, head)
        return self

    def _check_parameters(self) -> FitConfig:
        parse_device(self.device)
        seed, verbose = validation.check_seed(self.random_state), bool(self.verbose)
        config = FitConfig(**check_parameters(self, PARAMETERS), seed=seed, verbose=verbose)
        if config.n_landmarks is not None and self.kernel == "precomputed":
            raise ValueError("n_landmarks needs features: it cannot use kernel='precomputed'.")
        return config

    def _check_training_rows(self, X: Any, config: FitConfig) -> Any:
        """Return X in a form that `build_training_set` takes, without reading it if possible."""
        if self.kernel != "precomputed":
            if is_dask(X) and len(X.shape) == 2:
                from rawa_accel._estimators.distributed import DaskRows

                operations = 0 if config.n_landmarks is None else np.inf
                return DaskRows(X, self.backend, self.device, operations)
            if issparse(X):
                return SparseRows(X)
            if is_sliceable(X) and 0 not in X.shape:
                return X
        return validation.check_in_place(X)

    def _set_fitted_state(self, predictor: Predictor, backend_name: str) -> None:
        model, classes = predictor.model, predictor.head.classes
        self._predictor, self.backend_, self.solver_ = predictor, backend_name, model.solver
        self.classes_ = np.arange(len(classes)) if self._is_multilabel else classes
        self.centres_, self.dual_coef_ = model.centres, model.coefficients
        self.gamma_ = None if model.kernel is None else model.kernel.gamma
        self.training_metadata_ = TrainingMetadata()  # `fit_pipeline` replaces it.
        has_names = self._is_multilabel and classes.dtype == object
        self._label_columns = classes.tolist() if has_names else None

    @property
    def training_(self) -> dict[str, Any] | None:
        return self._get_classifier().training_metadata_.summary

    @property
    def _is_multilabel(self) -> bool:
        return isinstance(self._predictor.head, MultiLabelHead)

    @property
    def label_names_(self) -> HostArray:
        check_is_fitted(self)
        if not (self._is_multilabel and self._predictor.head.classes.dtype == object):
            raise AttributeError("label_names_ needs a y with several columns, named by strings.")
        return self._predictor.head.classes

    @property
    def beta_(self) -> Any:
        return self._get_classifier()._predictor.calibrator.beta

    def _get_classifier(self) -> Self:
        if not hasattr(self, "_predictor"):  # scikit-learn's check is slower than a prediction.
            check_is_fitted(self)
        return self

    def _align_labels(self, y: Any) -> HostArray:
        """Return y as an array. A multi-label frame's columns take their order in `fit`."""
        labels = convert_labels(y)
        if not self._is_multilabel:
            return labels
        if is_frame(y) and self._label_columns is not None:
            labels = labels[:, find_label_columns(y, self._label_columns)]
        return check_indicators(labels) if labels.ndim == 2 else labels

    def _apply(
        self, method: Callable[..., Any], X: Any, verbose: bool, allow_empty: bool = False
    ) -> Any:
        """Check X, and apply a `method` of `Predictor` to it."""
        rows = self._check_query_rows(X)
        if is_dask(rows):
            from rawa_accel._estimators.distributed import predict_lazily

            return predict_lazily(self._predictor, method, rows, self.backend, self.device)
        if rows.shape[0] == 0 and not allow_empty:
            raise ValueError(f"X has 0 samples (shape={rows.shape}), but at least 1 is required.")
        rows = FrameRows(rows) if is_frame(rows) else rows
        return method(
            self._predictor, rows, backend=self.backend, device=self.device, verbose=verbose
        )

    def _check_query_rows(self, X: Any) -> Any:
        """Check X's width and column names. What can be read in blocks is not read."""
        X = SparseRows(X, min_rows=0) if issparse(X) else validation.stack_vectors(X)
        if not (is_sliceable(X) or (is_frame(X) and hasattr(X, "iloc"))):
            return validate_data(
                self, to_numpy(X), reset=False, dtype=FLOAT_TYPES, ensure_min_samples=0
            )
        # scikit-learn's check takes longer than predicting a row, so it runs only when needed.
        names = X.columns.tolist() if is_frame(X) else []
        fitted_names = getattr(self, "feature_names_in_", np.empty(0)).tolist()
        if names != fitted_names or X.shape[1] != self.n_features_in_:
            validate_data(self, _get_header(X), reset=False, skip_check_array=True)
        return X

    def _to_record(self) -> ClassifierRecord:
        require_exact_type(self, RaWaClassifier)
        check_is_fitted(self)
        parameters, model, head = self.get_params(), self._predictor.model, self._predictor.head
        del parameters["backend"], parameters["device"]
        return ClassifierRecord.from_model(
            model,
            self._predictor.calibrator,
            head,
            parameters=parameters,
            feature_names=getattr(self, "feature_names_in_", None),
            backend=self.backend_,
            metadata=self._complete_metadata(),
        )

    def _complete_metadata(self) -> TrainingMetadata:
        """Add a large model's outlier threshold, which each `rawa predict` would compute again."""
        metadata, centres = self.training_metadata_, self.centres_
        is_large = centres is not None and centres.size >= _MIN_LARGE_MODEL_SIZE
        if metadata.outlier_threshold is not None or not is_large:
            return metadata
        return replace(metadata, outlier_threshold=self._predictor.outlier_threshold)

    @classmethod
    def _from_record(cls, record: ClassifierRecord, backend: str, device: Device) -> Self:
        self = cls(**record.parameters, backend=backend, device=device)
        self._set_fitted_state(Predictor(record.model, record.link, record.head), record.backend)
        self.n_features_in_, self.training_metadata_ = record.n_features, record.metadata
        if record.feature_names is not None:
            self.feature_names_in_ = np.array(record.feature_names, object)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if hasattr(self, "_predictor"):
            try:
                select_backend(self.backend, self.device, None, 0)
            except BackendUnavailableError as error:
                logger.warning("%s The unpickled model will use backend='auto'.", error)
                self.backend, self.device = "auto", None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags


def _fit_predictor(
    rows: Any, targets: Targets, config: FitConfig, backend_option: str, backend: Backend
) -> tuple[Predictor, str]:
    """Fit on `backend`, which `backend_option` selected. Return the predictor, and its name."""
    data = build_training_set(backend, rows, targets, config)
    model, calibration = fit(backend, open_backend("numpy"), data, config)
    if model.kernel is None:  # Queries still have a column for each row of weight 0.
        coefficients = np.zeros((len(targets), targets.n_classes))
        coefficients[targets.weights > 0] = model.coefficients
        model = replace(model, coefficients=coefficients)
    elif config.gamma != "scale":
        _warn_if_kernel_is_identity(model, data, config)
    return Predictor(model, calibration, targets.head, backend_option), backend.name


def _warn_if_kernel_is_identity(model: Any, data: TrainingSet, config: FitConfig) -> None:
    index = np.arange(0, len(data), len(data) // _ISOLATION_SAMPLE_SIZE + 1)
    if not are_rows_isolated(model.kernel, model.centres, data.take(index).load_rows().rows):
        return
    default: Any = data.fit_kernel(open_backend("numpy"), replace(config, gamma="scale"))
    warnings.warn(
        f"gamma={config.gamma:g} is too large for X: the kernel matrix is the identity, so new "
        f"rows get scores of 0 and uninformative probabilities. gamma='scale' would be "
        f"{default.gamma:.3g}.",
        UserWarning,
        skip_file_prefixes=(str(Path(__file__).parents[1]),),
    )


def _get_header(rows: Any) -> Any:
    """Return a table with the width and column names of `rows`, without reading a row."""
    if is_frame(rows):
        return rows._meta if is_dask(rows) else rows
    return np.empty((1, rows.shape[1]))


def _estimate_fit_operations(shape: tuple[int, int], config: FitConfig) -> float:
    """Return a rough count of a fit's operations: the kernel, and the cheaper way to solve."""
    n_rows, n_centres = shape[0], min(shape[0], config.n_landmarks or shape[0])
    return float(n_rows) * n_centres * (min(shape[1], 4096) + min(n_centres / 3, 1000))
