"""The recipe of a pretrained model, and the selection of its settings on homology folds."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Memory
from scipy.linalg import block_diag
from sklearn.decomposition import PCA
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from rawa_accel import RaWaClassifier
from rawa_accel._model_file import ProjectionRecord
from rawa_accel.pipeline import GradientProjection
from rawa_accel.proteins._signals import compute_motif_flags
from scripts.pretrained_models import datasets, metrics, storage
from scripts.pretrained_models.attention import apply_attention, train_attention
from scripts.pretrained_models.datasets import EUKARYOTE_CLASSES, ProteinSet
from scripts.pretrained_models.embeddings import EmbeddingStore, build_featurizer

logger = logging.getLogger(__name__)

_POOLED_COMPONENTS, _ATTENTION_COMPONENTS = 96, 96
_PROJECTION_POWER = 0.25
_SEARCH_GRID = {
    "attention_weight": (0.35, 0.5, 0.7, 1, 1.4),
    "motif_weight": (0.25, 0.5, 1),
    "regularization": (0.1, 0.3, 1),
    "gamma": (0.5, 1, 2),
    "class_weight_power": (0, 0.25, 0.5),
}


@dataclass(frozen=True)
class Recipe:
    """The features of a model."""

    layers: tuple[int, ...]
    motifs: tuple[str, ...]
    head_count: int


@dataclass(frozen=True)
class Settings:
    """The hyperparameters that the search selects."""

    attention_weight: float = 0.7
    """The attention columns' total deviation, as a multiple of the pooled layers'."""
    motif_weight: float = 0.5
    """The distance that a motif adds, on the same scale."""
    gamma: float = 1
    """A multiple of "scale"."""
    regularization: float = 0.3
    class_weight_power: float = 0
    """A row's weight is its class's frequency to the power of minus this."""


@dataclass(frozen=True)
class FeatureMap:
    """The supervised steps before the classifier, fitted on some proteins."""

    recipe: Recipe
    attention: dict[str, np.ndarray]
    scaler: StandardScaler
    blocks: tuple[np.ndarray, ...]
    """The projections of the pooled layers', the attention's and the motifs' scaled columns."""

    def build_components(self, settings: Settings) -> np.ndarray:
        """Return the weighted projection of all the scaled columns."""
        weights = 1, settings.attention_weight, settings.motif_weight
        blocks = (weight * block for weight, block in zip(weights, self.blocks, strict=True))
        return storage.round_components(block_diag(*blocks))

    def weigh_points(self, points: np.ndarray, settings: Settings) -> np.ndarray:
        """Apply the block weights to points that were projected without any."""
        weights = 1, settings.attention_weight, settings.motif_weight
        return points * np.repeat(np.float32(weights), [len(block) for block in self.blocks])


def compute_features(
    store: EmbeddingStore,
    recipe: Recipe,
    attention: dict[str, np.ndarray],
    sequences: Sequence[str],
) -> np.ndarray:
    """Return what the model's featurizer gives for `sequences`, from the stored embeddings."""
    pooled = store.load_pooled(sequences, recipe.layers)
    attended, _ = apply_attention(attention, store.load_residues(sequences))
    return np.hstack([pooled, attended, compute_motif_flags(sequences, recipe.motifs)])


def _fit_feature_map(
    store: EmbeddingStore,
    recipe: Recipe,
    train: ProteinSet,
    test: ProteinSet,
    auxiliary: ProteinSet | None,
    backend: str,
) -> tuple[FeatureMap, np.ndarray]:
    """Fit on `train`, and also return the unweighted points of `train` followed by `test`."""
    sequences, indicators = train.sequences, datasets.build_indicators(train.labels)
    if auxiliary is not None:
        if len(test):
            auxiliary = datasets.remove_homologues(auxiliary, test.sequences)
        sequences = np.hstack([sequences, auxiliary.sequences])
        indicators = np.vstack([indicators, auxiliary.labels])
    attention = train_attention(
        store.load_residues(sequences), indicators, recipe.head_count, train.is_multilabel
    )
    logger.info("Trained the attention pooling on %d proteins.", len(sequences))
    features = compute_features(store, recipe, attention, [*train.sequences, *test.sequences])
    scaler = StandardScaler().fit(features[: len(train)])
    scaled = scaler.transform(features)
    motif_start = features.shape[1] - len(recipe.motifs)
    attention_start = motif_start - 2 * attention["projection"].shape[1]
    pooled, attended, _ = np.split(scaled[: len(train)], [attention_start, motif_start], axis=1)
    projection = GradientProjection(_POOLED_COMPONENTS, power=_PROJECTION_POWER, backend=backend)
    pca = PCA(_ATTENTION_COMPONENTS).fit(attended)
    half_whitened = pca.components_ / pca.explained_variance_[:, None] ** 0.25
    blocks = (
        _normalize_projection(projection.fit(pooled, train.labels).components_, pooled),
        _normalize_projection(half_whitened, attended),
        np.diag(scaler.scale_[motif_start:]),
    )
    points = scaled @ block_diag(*blocks).T.astype(np.float32)
    return FeatureMap(recipe, attention, scaler, blocks), points


def _normalize_projection(components: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Scale `components` so that the projected `rows` have a total variance of 1."""
    return components / np.sqrt((rows @ components.T).var(axis=0).sum())


class Trainer:
    """Selects, fits and calibrates a model on proteins that have homology folds.

    Each fold in `validation_folds` is scored by a model none of whose steps has seen it. The fitted
    feature maps are saved in `checkpoint_directory`, so an interrupted run resumes.

    The proteins in `auxiliary` train the attention pooling alone. Their labels are a 0/1 matrix.
    """

    def __init__(
        self,
        store: EmbeddingStore,
        recipe: Recipe,
        proteins: ProteinSet,
        validation_folds: Sequence[int],
        checkpoint_directory: Path,
        backend: str,
        auxiliary: ProteinSet | None = None,
    ) -> None:
        self._store = store
        self._recipe = recipe
        self._proteins = proteins
        self._auxiliary = auxiliary
        self._backend = backend
        self._masks = [proteins.folds == fold for fold in validation_folds]
        self.validation = proteins.select_rows(np.hstack(list(map(np.flatnonzero, self._masks))))
        memory = Memory(checkpoint_directory, verbose=0)
        self._fit_cached = memory.cache(_fit_feature_map, ignore=["store", "backend"])

    def _fit_without(self, is_held_out: np.ndarray) -> tuple[FeatureMap, np.ndarray]:
        train, test = map(self._proteins.select_rows, (~is_held_out, is_held_out))
        return self._fit_cached(
            self._store, self._recipe, train, test, self._auxiliary, self._backend
        )

    def select_settings(self) -> tuple[Settings, dict[Settings, float]]:
        """Vary one setting at a time, and return the best with the score of each that was tried."""
        objectives: dict[Settings, float] = {}

        def evaluate(settings: Settings) -> float:
            if settings not in objectives:
                scores = self.compute_held_out_scores(settings)
                objectives[settings] = metrics.compute_objective(self.validation.labels, scores)
                logger.info("%s: %.4f", settings, objectives[settings])
            return objectives[settings]

        best = Settings()
        for name, values in _SEARCH_GRID.items():
            best = max(best, *(replace(best, **{name: each}) for each in values), key=evaluate)
        return best, objectives

    def compute_held_out_scores(self, settings: Settings) -> np.ndarray:
        """Return the decision scores of the proteins in `validation`."""
        folds = self._fit_folds(settings)
        return np.vstack([model.decision_function(points) for model, points in folds])

    def _fit_folds(self, settings: Settings) -> Iterator[tuple[RaWaClassifier, np.ndarray]]:
        """Yield each validation fold's classifier, and the points that it has not seen."""
        for feature_map, points, labels in self._fold_points:
            train, test = np.split(feature_map.weigh_points(points, settings), [len(labels)])
            yield self._fit_classifier(settings, train, labels), test

    @cached_property
    def _fold_points(self) -> list[tuple[FeatureMap, np.ndarray, np.ndarray]]:
        return [(*self._fit_without(mask), self._proteins.labels[~mask]) for mask in self._masks]

    def fit_pipeline(self, settings: Settings) -> tuple[Pipeline, dict]:
        """Fit on all the proteins and calibrate on `validation`, whose figures are returned too."""
        folds = list(self._fit_folds(settings))
        scores = np.vstack([model.decision_function(points) for model, points in folds])
        labels = self.validation.labels
        probabilities = np.vstack(
            [model.calibrate(scores, labels).predict_proba(points) for model, points in folds]
        )
        feature_map, points = self._fit_without(np.zeros(len(self._proteins), bool))
        points = feature_map.weigh_points(points, settings)
        classifier = self._fit_classifier(settings, points, self._proteins.labels)
        classifier.calibrate(scores, labels)
        if labels.ndim == 1:
            figures = metrics.score_probabilities(labels, probabilities, classifier.classes_)
        else:
            threshold, _ = metrics.select_threshold(labels, probabilities)
            record = replace(classifier._to_record(), threshold=threshold)
            classifier = RaWaClassifier._from_record(record, self._backend, None)
            predicted = metrics.apply_threshold(probabilities, threshold)
            figures = metrics.score_multilabel(labels, predicted, EUKARYOTE_CLASSES)
            figures["threshold"] = threshold
        return self._assemble_pipeline(feature_map, settings, classifier), figures

    def _assemble_pipeline(
        self, feature_map: FeatureMap, settings: Settings, classifier: RaWaClassifier
    ) -> Pipeline:
        featurizer = build_featurizer(self._recipe.layers).fit()
        featurizer._attention, featurizer._motifs = feature_map.attention, self._recipe.motifs
        components = feature_map.build_components(settings)
        parameters = {"n_components": len(components), "power": _PROJECTION_POWER}
        record = ProjectionRecord(parameters=parameters, components=components, feature_names=None)
        projection = GradientProjection._from_record(record, self._backend, None)
        return make_pipeline(featurizer, feature_map.scaler, projection, classifier)

    def _fit_classifier(
        self, settings: Settings, points: np.ndarray, labels: np.ndarray
    ) -> RaWaClassifier:
        classifier = RaWaClassifier(
            kernel="exponential",
            gamma=settings.gamma / float(np.sqrt(points.var(axis=0).sum())),
            regularization=settings.regularization,
            backend=self._backend,
        )
        indicators = datasets.build_indicators(labels)
        weights = (indicators * indicators.mean(axis=0) ** -settings.class_weight_power).max(axis=1)
        targets = pd.DataFrame(labels, columns=EUKARYOTE_CLASSES) if labels.ndim > 1 else labels
        points = storage.round_points(points)
        return classifier.fit(points, targets, sample_weight=weights / weights.mean())
