"""A linear map onto the few directions in which a first model's scores change most."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from scipy.linalg import orthogonal_procrustes
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from rawa_accel._backends import Device, convert_like, select_backend, to_numpy
from rawa_accel._backends.base import Backend
from rawa_accel._backends.fallback import run_with_fallback
from rawa_accel._core.data import TrainingSet
from rawa_accel._estimators.classifier import RaWaClassifier
from rawa_accel._estimators.labels import make_targets
from rawa_accel._estimators.training import pin_row_order
from rawa_accel._model_file import ProjectionRecord, require_exact_type
from rawa_accel._model_file.transformers import PROJECTION_PARAMETERS
from rawa_accel._search.folds import assign_folds_by_content
from rawa_accel._utils.arrays import Array, HostArray, is_dask, make_slices
from rawa_accel.pipeline._preprocessing import transform_dask

_N_FOLDS = 5
_MAX_GRADIENT_ROWS, _BLOCK_ROWS = 4096, 1024
# In squared kernel widths. The kernel has no gradient at its centre, and float32 none near it.
_MIN_SQUARED_DISTANCE = 1e-4


@dataclass(eq=False, repr=False)
class GradientProjection(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Project wide features, such as embeddings, onto the few directions that separate the classes.

    It fits a RaWa model F with the exponential kernel, and keeps the top eigenvectors of Σ∇F∇Fᵀ
    over its training rows (the gradient outer product of Radhakrishnan et al. 2024).

    `fit_transform`, which a `Pipeline` calls, is cross-fitted as in scikit-learn's `TargetEncoder`,
    so the next step's probabilities are calibrated. `fit(X, y).transform(X)` leaks y: after it,
    give the classifier held-out scores with `calibrate`.

    Parameters
    ----------
    n_components : int, default=128
        The number of columns to keep, if there are that many.
    power : float, default=0.5
        Each direction is scaled by this power of its eigenvalue.
    backend, device
        Where to fit, as in `RaWaClassifier`.

    Attributes
    ----------
    components_ : float32 ndarray of shape (n_components, n_features)
        The scaled directions, the longest first.
    """

    n_components: int = 128
    _: KW_ONLY
    power: float = 0.5
    backend: str = "auto"
    device: Device = None

    def fit(self, X: Any, y: Any) -> Self:
        """Learn the directions from features, which should be standardised, and their labels."""
        X, y = pin_row_order(X, y)
        self.components_ = self._compute_components(self._check_training_rows(X), y)
        return self

    def fit_transform(self, X: Any, y: Any = None, groups: Any = None) -> Any:
        """Fit, and project each row with directions that were learnt without it.

        This takes five more fits. Each fold's directions are rotated to match `components_`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
        y : array-like of shape (n_samples,) or (n_samples, n_classes)
        groups : array-like of shape (n_samples,), default=None
            Rows of one group, such as homologues, are held out together, as copies of a row are.
        """
        X, y, groups = pin_row_order(X, y, groups)
        rows = self._check_training_rows(X)
        targets = make_targets(y, len(rows), groups=groups)
        labels = targets.head.decode(targets.class_indices)
        components = self._compute_components(rows, labels)
        folds = assign_folds_by_content(TrainingSet(rows, targets), _N_FOLDS, seed=0)
        projected = np.empty((len(rows), len(components)), np.float32)
        for fold in np.unique(folds):
            train, test = folds != fold, folds == fold
            aligned = components
            if len(np.unique(targets.class_indices[train])) > 1:
                own = self._compute_components(rows[train], labels[train])
                # An orthogonal map keeps the fold's distances, and so cannot restore the leak.
                aligned = orthogonal_procrustes(own.T, components.T)[0].T @ own
            projected[test] = rows[test] @ aligned.T
        self.components_ = components
        if is_dask(X):
            import dask.array

            return dask.array.from_array(projected)
        return convert_like(X, projected)

    def _check_training_rows(self, X: Any) -> HostArray:
        for name, check in PROJECTION_PARAMETERS.items():
            check(name, getattr(self, name))
        return validate_data(self, to_numpy(X))

    def _compute_components(self, rows: HostArray, y: Any) -> HostArray:
        model = RaWaClassifier(
            kernel="exponential", regularization=0.1, backend=self.backend, device=self.device
        ).fit(rows, y)
        top = slice(-min(self.n_components, rows.shape[1]), None)

        def decompose(backend: Backend) -> tuple[HostArray, HostArray]:
            with backend.device_context():
                values, vectors = backend.eigh(_sum_gradient_outer_products(backend, model))
                return backend.to_numpy(values[top]), backend.to_numpy(vectors[:, top])

        device = self.device if model.backend_ != "numpy" else None
        backend = select_backend(model.backend_, device, None, 0)
        values, vectors = run_with_fallback(decompose, backend, self.backend)
        scales = (np.maximum(values, 0) / (values[-1] or 1)) ** self.power
        return np.ascontiguousarray((vectors * scales).T[::-1], np.float32)

    def transform(self, X: Any) -> Any:
        """Return the projected rows, in float32. Dask and device arrays keep their types."""
        check_is_fitted(self)
        if is_dask(X):
            return transform_dask(self.transform, X, self._n_features_out)
        return convert_like(
            X, self._to_record().apply(validate_data(self, to_numpy(X), reset=False))
        )

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _to_record(self) -> ProjectionRecord:
        require_exact_type(self, GradientProjection)
        check_is_fitted(self)
        return ProjectionRecord(
            parameters={name: getattr(self, name) for name in PROJECTION_PARAMETERS},
            components=np.asarray(self.components_),
            feature_names=getattr(self, "feature_names_in_", None),
        )

    @classmethod
    def _from_record(cls, record: ProjectionRecord, backend: str, device: Device) -> Self:
        self = cls(**record.parameters, backend=backend, device=device)
        self.components_, self.n_features_in_ = record.components, record.n_features
        if record.feature_names is not None:
            self.feature_names_in_ = np.array(record.feature_names, object)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


def _sum_gradient_outer_products(backend: Backend, model: Any) -> Array:
    """Return Σ∇F∇Fᵀ over the classes and a sample of the centres, up to a constant factor.

    In units of the kernel's width, ∇F(x) = Σ a·k(x, z)·(z − x) / ‖z − x‖ over the centres z.
    """
    xp, centres = backend.xp, model.centres_
    scaled = ((centres - centres.mean(axis=0)) * model.gamma_).astype(np.float32)
    sample = np.random.default_rng(0).permutation(len(scaled))[:_MAX_GRADIENT_ROWS]
    points, coefficients = backend.asarray(scaled), backend.asarray(model.dual_coef_, xp.float32)
    squared_norms, total = xp.sum(points * points, axis=1), 0.0
    for rows in make_slices(len(sample), _BLOCK_ROWS):
        block = backend.asarray(scaled[sample[rows]])
        squared = xp.sum(block * block, axis=1, keepdims=True) + squared_norms
        squared = squared - 2 * (block @ points.T)
        distances = xp.sqrt(xp.clip(squared, _MIN_SQUARED_DISTANCE))
        is_distinct = xp.astype(squared > _MIN_SQUARED_DISTANCE, xp.float32)
        factors = xp.exp(-distances) / distances * is_distinct
        for column in range(coefficients.shape[1]):
            weights = factors * coefficients[:, column]
            gradients = weights @ points - xp.sum(weights, axis=1, keepdims=True) * block
            total = total + xp.astype(backend.multiply_transposed(gradients, gradients), xp.float64)
    return total
