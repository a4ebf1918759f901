"""The linear models beside the classifier: the organism classifier and the anomaly detectors."""

from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight

from rawa_accel.proteins import ESM
from rawa_accel.proteins._esm import anomalies
from rawa_accel.proteins._organisms import GROUPS
from scripts.pretrained_models.datasets import ProteinSet
from scripts.pretrained_models.embeddings import EmbeddingStore

_L2_PENALTY = 250


def fit_organism_classifier(
    store: EmbeddingStore, featurizer: ESM, organisms: ProteinSet
) -> np.ndarray:
    """Return the coefficients of a logistic regression from the features to the organism groups.

    It reads the means alone, since the maxima depend on the length.
    """
    features = store.load_pooled(organisms.sequences, featurizer.layers)
    names = featurizer.get_feature_names_out()
    columns = [index for index in range(features.shape[1]) if "_max_" not in names[index]]
    scaler = StandardScaler().fit(features[:, columns])
    groups = [list(GROUPS).index(name) for name in organisms.labels]
    # Small weights act as a large penalty, whose own parameter scikit-learn has renamed.
    weights = compute_sample_weight("balanced", groups) / _L2_PENALTY
    model = LogisticRegression(max_iter=300, tol=1e-3)
    model.fit(scaler.transform(features[:, columns]), groups, weights)
    coefficients = np.zeros((len(GROUPS), len(names) + 1), np.float32)
    coefficients[:, columns] = model.coef_ / scaler.scale_
    coefficients[:, -1] = model.intercept_ - coefficients[:, columns] @ scaler.mean_
    return coefficients


def fit_anomaly_detectors(
    store: EmbeddingStore, featurizer: ESM, sequences: Sequence[str]
) -> np.ndarray:
    """Return `featurizer`'s `screen_`. It reads the pooled layers alone."""
    real = [sequences[row] for row in anomalies.select_training_rows(list(sequences))]
    decoys = [store.load_pooled(each, featurizer.layers) for each in anomalies.make_decoys(real)]
    real_features = store.load_pooled(real, featurizer.layers)
    detectors = anomalies.fit_detectors(real_features, anomalies.Decoys(*decoys))
    # Zeros go before the intercept, for the columns that follow the pooled layers.
    unused_count = len(featurizer.get_feature_names_out()) + 1 - detectors.shape[1]
    return np.insert(detectors, [detectors.shape[1] - 1] * unused_count, 0, axis=1)
