"""The scikit-learn estimator that tunes itself."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics import get_scorer
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from rawa_accel._backends import Device
from rawa_accel._backends.base import Backend
from rawa_accel._backends.fallback import run_on_backend
from rawa_accel._core.config import FIXED_PARAMETERS, SEARCHED_PARAMETERS, check_parameters
from rawa_accel._core.data import PrecomputedSet, TrainingSet
from rawa_accel._estimators import validation
from rawa_accel._estimators.classifier import RaWaClassifier, RaWaEstimator
from rawa_accel._estimators.labels import make_targets
from rawa_accel._estimators.training import pin_row_order
from rawa_accel._model_file import SearchRecord, require_exact_type
from rawa_accel._search.evaluator import SearchConfig
from rawa_accel._search.folds import get_calibration_groups, make_cv_splits, sort_rows_by_content
from rawa_accel._search.grid import check_axes, make_grid, to_list
from rawa_accel._search.scoring import Metric
from rawa_accel._search.strategy import SearchResult, run_successive_halving, select_round_rows
from rawa_accel._utils.arrays import HostArray

_PREDICTION_PARAMETERS = ("backend", "device", "verbose")
_NOT_SAVED_SUFFIX = ", not saved>"


@dataclass(frozen=True, kw_only=True)
class _SearchRun(SearchResult):
    """A search's result, with what its refit needs."""

    backend: str
    seed: int
    calibration_groups: Any


@dataclass(eq=False, repr=False)
class RaWaClassifierCV(RaWaEstimator):
    """`RaWaClassifier` with its parameters chosen by cross-validation, and refitted on all rows.

    Each of the first five parameters is a list, a single value, or None for its default grid.
    Unless `gamma`, `laziness`, `steps` and `regularization` are all given, the default values are
    searched locally and not exhaustively, more than 2,500 rows are sampled, and the points that a
    paired t test cannot separate from the best are tied. A tie goes to the least held-out squared
    error.

    Parameters
    ----------
    gamma : list of float or "scale", default=None
        By default, from 1/128 to 32 times "scale" for "rbf", and 1/32 to 8 for "exponential".
    laziness : list of float in [0, 1], default=None
        By default 0.5, 0.8 and 0.95.
    steps : list of int, default=None
        By default 0, 1, 2 and 4.
    regularization : list of float, default=None
        By default from 1e-4 to 3, times the power of ten nearest to a typical row's weight.
    kernel : list of {"rbf", "exponential"}, or "precomputed", default=None
        By default "rbf" and "exponential".
    cv : int, splitter or iterable of (train, test) indices, default=5
        An integer means stratified folds, shuffled by `random_state`, that keep `groups` whole.
        They do not depend on the order of the rows.
    scoring : str or callable, default=None
        Any one scikit-learn scorer. None means accuracy, or micro-F1 if y is multi-label, with
        the rows weighted by `class_weight`.
    reweight, class_weight, backend, device, precision, random_state, verbose
        As in `RaWaClassifier`.

    Attributes
    ----------
    best_estimator_ : RaWaClassifier
        Fitted on all rows with `best_params_`.
    best_params_ : dict
    best_score_ : float
        The mean held-out score at `best_params_`. Being the best of many, it is optimistic.
    best_index_ : int
        The index of `best_params_` in `cv_results_`.
    cv_results_ : dict
        As in `GridSearchCV`, without times, for the points that were tried. "n_resources" is the
        number of rows behind a score.
    n_splits_ : int
    classes_ : ndarray of shape (n_classes,)
    label_names_ : ndarray of shape (n_classes,)
        Only if y was multi-label, with string column names.
    backend_ : str
        The backend that ran the search.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only if X had string column names.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from rawa_accel import RaWaClassifierCV
    >>> X, y = load_iris(return_X_y=True)
    >>> search = RaWaClassifierCV().fit(X, y)
    >>> search.best_score_ > 0.95, search.predict(X[:2]).tolist()
    (True, [0, 0])
    """

    gamma: Iterable[float | str] | float | str | None = None
    laziness: Iterable[float] | float | None = None
    steps: Iterable[int] | int | None = None
    regularization: Iterable[float] | float | None = None
    _: KW_ONLY
    kernel: Iterable[str] | str | None = None
    cv: Any = 5
    scoring: Any = None

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Search the grid, and refit the best point. A failed fit changes no attribute.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            With a precomputed kernel, of shape (n_samples, n_samples).
        y : array-like of shape (n_samples,) or (n_samples, n_classes)
            A label for each row, or a dense or sparse multi-label matrix of 0 and 1.
        sample_weight : array-like of shape (n_samples,), default=None
            Weights both the fits and their scores.
        groups : array-like of shape (n_samples,), default=None
            Rows of one group are never split between training and testing, in the search or
            in the calibration. With an integer `cv`, neither are the copies of a row.
        """
        X, y, sample_weight, groups = pin_row_order(X, y, sample_weight, groups)
        result = self._run_search(X, y, sample_weight, groups)
        fixed = ("reweight", "class_weight", "precision", *_PREDICTION_PARAMETERS)
        model = RaWaClassifier(
            **result.best_params,
            **{name: getattr(self, name) for name in fixed},
            random_state=result.seed,
        )
        model.fit(X, y, sample_weight, result.calibration_groups)
        self._set_fitted(model, result, result.backend)
        return self

    @np.errstate(all="ignore")
    def _run_search(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None, groups: ArrayLike | None
    ) -> _SearchRun:
        """Do the work of `fit` up to the refit, without changing an attribute."""
        axes = check_axes(self.get_params(deep=False))
        rows = validation.check_matrix(X)
        targets = make_targets(y, len(rows), sample_weight, self.class_weight, groups)
        data = TrainingSet(rows, targets)
        if "precomputed" in axes.get("kernel", ()):
            data = PrecomputedSet(validation.check_symmetric(rows), targets)
        config = SearchConfig(
            metric=Metric(self.scoring, targets, sample_weight is not None),
            balances_classes=self.class_weight == "balanced",
            seed=validation.check_seed(self.random_state),
            verbose=bool(self.verbose),
            **check_parameters(self, FIXED_PARAMETERS),
        )
        row_order = sort_rows_by_content(data)
        grid = make_grid(axes, data, row_order)
        round_rows = select_round_rows(targets, row_order, grid, config.seed)
        splits = make_cv_splits(self.cv, data, groups, config.seed)
        calibration_groups = get_calibration_groups(self.cv, splits, groups, len(data))

        def search(backend: Backend) -> _SearchRun:
            result = run_successive_halving(backend, data, splits, round_rows, grid, config)
            return _SearchRun(
                **vars(result),
                backend=backend.name,
                seed=config.seed,
                calibration_groups=calibration_groups,
            )

        operations = sum(float(len(each)) ** 3 for each in round_rows) * int(grid.is_initial.sum())
        needs_float64 = config.precision == "float64" or not data.n_features
        return run_on_backend(search, self.backend, self.device, X, operations, needs_float64)

    def _set_fitted(self, model: RaWaClassifier, result: SearchResult, backend: str) -> None:
        self.best_estimator_ = model
        self.cv_results_ = result.table
        self.best_index_ = result.best_index
        self.best_params_ = result.best_params
        self.best_score_ = result.best_score
        self.n_splits_ = result.n_splits
        self.classes_ = model.classes_
        self.n_features_in_ = model.n_features_in_
        self.backend_ = backend

    @property
    def feature_names_in_(self) -> HostArray:
        return self.best_estimator_.feature_names_in_

    @property
    def label_names_(self) -> HostArray:
        return self._get_classifier().label_names_

    def set_params(self, **params: Any) -> Self:
        """Set parameters. `backend`, `device` and `verbose` reach the fitted model too."""
        super().set_params(**params)
        if hasattr(self, "best_estimator_"):
            self.best_estimator_.set_params(
                **{k: params[k] for k in _PREDICTION_PARAMETERS if k in params}
            )
        return self

    def _get_classifier(self) -> RaWaClassifier:
        if not hasattr(self, "best_estimator_"):
            check_is_fitted(self)
        return self.best_estimator_

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the tuned model's score by `scoring`, or else `RaWaClassifier.score`."""
        model = self._get_classifier()
        if self.scoring is None:
            return model.score(X, y, sample_weight)
        if isinstance(self.scoring, str) and self.scoring.endswith(_NOT_SAVED_SUFFIX):
            raise ValueError(
                "This search was tuned with a scorer object, which its model file could not hold. "
                "Give it again with set_params(scoring=...)."
            )
        X, y, sample_weight = self._check_scoring_inputs(X, y, sample_weight)
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        return get_scorer(self.scoring)(model, X, y, **weights)

    def _to_record(self) -> SearchRecord:
        require_exact_type(self, RaWaClassifierCV)
        model, parameters = self._get_classifier(), self.get_params(deep=False)
        del parameters["backend"], parameters["device"]
        for name in SEARCHED_PARAMETERS:
            values = parameters[name]
            if not (np.isscalar(values) or isinstance(values, tuple | None)):
                parameters[name] = to_list(values)
        for name in ("cv", "scoring"):
            if not isinstance(parameters[name], str | Integral | None):
                parameters[name] = f"<{type(parameters[name]).__name__}{_NOT_SAVED_SUFFIX}"
        return SearchRecord(
            parameters=parameters,
            best_estimator=model._to_record(),
            results=self.cv_results_,
            best_index=self.best_index_,
            backend=self.backend_,
        )

    @classmethod
    def _from_record(cls, record: SearchRecord, backend: str, device: Device) -> Self:
        self = cls(**record.parameters, backend=backend, device=device)
        model = RaWaClassifier._from_record(record.best_estimator, backend, device)
        self._set_fitted(model, SearchResult(record.results, record.best_index), record.backend)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = "precomputed" in to_list(self.kernel)
        return tags
