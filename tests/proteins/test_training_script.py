"""The steps of scripts/pretrained_models that need neither ESM-2 nor MMseqs2."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from rawa_accel import RaWaClassifier, load
from rawa_accel._model_file.archive import is_model_file
from scripts.pretrained_models import storage
from tests.proteins.samples import needs_esm


def test_rounding_errors_are_bounded():
    values = np.random.default_rng(0).normal(size=(50, 20)) * np.logspace(-6, 0, 20)
    assert_allclose(storage.round_points(values), values, atol=2**-9, rtol=0)
    assert_allclose(storage.round_components(values), values, atol=0, rtol=2**-8)


def test_compressed_model_is_smaller_and_predicts_the_same(tmp_path):
    X = storage.round_points(np.random.default_rng(0).normal(size=(200, 100)) / 10)
    scaler = StandardScaler(with_mean=False, with_std=False)
    model = make_pipeline(scaler, RaWaClassifier()).fit(X, X[:, 0] > 0)
    path = tmp_path / "model.rawa"
    storage.save_compressed(path, model)
    assert is_model_file(path)
    assert path.stat().st_size < X.nbytes / 2
    assert_array_equal(load(path).predict_proba(X), model.predict_proba(X))


@needs_esm
@pytest.mark.slow
@pytest.mark.parametrize("is_multilabel", [False, True])
def test_attention_features_separate_classes_marked_by_one_residue(is_multilabel):
    import torch

    from scripts.pretrained_models.attention import apply_attention, train_attention

    rng = np.random.default_rng(0)
    labels = np.arange(500) % 2
    states = rng.normal(size=(500, 20, 8))
    states[np.arange(500), rng.integers(20, size=500), labels] += 8
    states = list(torch.tensor(states, dtype=torch.float16))
    indicators = np.eye(2, dtype=int)[labels[:400]]
    indicators[:20] = 1
    weights = train_attention(states[:400], indicators, 2, is_multilabel)
    features, residue_weights = apply_attention(weights, states)
    assert features.shape == (500, 2 * 2 * 96)
    assert_allclose(np.sum(residue_weights, axis=1), 1, rtol=1e-5)
    model = RaWaClassifier().fit(features[:400], labels[:400])
    assert model.score(features[400:], labels[400:]) > 0.95
