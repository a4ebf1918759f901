"""Attention pooling and motif columns in the ESM featurizer, and in its model file."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import correlate1d
from scipy.special import softmax

from rawa_accel._model_file import Step, read_model, write_model
from rawa_accel.proteins import ESM, Protein, featurizer_from_record
from tests.proteins.samples import make_protein, needs_esm

pytestmark = needs_esm


def make_weights(width, seed=0):
    rng = np.random.default_rng(seed)
    lengths = {"n_terminal": 4, "c_terminal": 3, "score_filter": 5, "value_filter": 3}
    return {
        name: rng.normal(size=(length, 6)).astype(np.float32)
        for name, length in (lengths | {"projection": width}).items()
    }


def compute_reference(weights, states):
    positions = np.arange(len(states))
    hidden = states @ weights["projection"] + weights["n_terminal"][np.minimum(positions, 3)]
    hidden = np.maximum(hidden + weights["c_terminal"][np.minimum(positions[::-1], 2)], 0)
    scores, values = (
        np.transpose(
            [
                correlate1d(channel, kernel, mode="constant")
                for channel, kernel in zip(hidden.T, weights[name].T, strict=True)
            ]
        )
        for name in ("score_filter", "value_filter")
    )
    return np.r_[(softmax(scores, axis=0) * values).sum(axis=0), values.max(axis=0)]


@pytest.fixture(scope="module")
def record():
    plain = ESM(precision="float32").fit()._to_record()
    return replace(plain, attention=make_weights(320), motifs=("pts1", "kdel"))


def test_pool_with_attention_matches_formula_and_ignores_padding():
    import torch

    from rawa_accel.proteins._esm.pooling import pool_with_attention

    weights, lengths = make_weights(8), [12, 5, 1]
    states = np.random.default_rng(1).normal(size=(3, 12, 8)).astype(np.float32)
    tensors = {name: torch.from_numpy(array) for name, array in weights.items()}
    pooled, _ = pool_with_attention(tensors, torch.from_numpy(states), torch.tensor(lengths))
    expected = [compute_reference(weights, x[:n]) for x, n in zip(states, lengths, strict=True)]
    assert_allclose(pooled, expected, atol=1e-4)


def test_saved_featurizer_adds_attention_and_motif_columns(record, tmp_path):
    write_model(tmp_path / "model.rawa", Step(record))
    featurizer = featurizer_from_record(read_model(tmp_path / "model.rawa").records[0], None)
    sequences = [make_protein(30) + "SKL", make_protein(1030) + "KDEL"]
    block = featurizer._open_extractor()([Protein(None, each) for each in sequences])
    assert block.features.shape == (2, 320 + 12 + 2) == (2, record.n_features)
    assert len(set(featurizer.get_feature_names_out())) == record.n_features
    plain = ESM(precision="float32").transform(sequences[:1])
    assert_allclose(block.features[:1, :320], plain, atol=1e-5)
    assert_array_equal(block.features[:, -2:], np.eye(2))
    assert [len(each) for each in block.residue_weights] == [33, 1034]
    assert_allclose([np.nansum(each) for each in block.residue_weights], 1, rtol=1e-5)
    assert_array_equal(np.flatnonzero(np.isnan(block.residue_weights[1])), range(511, 523))
    assert featurizer.fit().transform(sequences[:1]).shape == (1, 320)


def test_cache_and_column_names_depend_on_attention_weights(record, tmp_path, monkeypatch):
    monkeypatch.setattr("rawa_accel.proteins._esm.cache.get_cache_directory", lambda name: tmp_path)
    records = record, replace(record, attention=make_weights(320, seed=1))
    first, second = (featurizer_from_record(each, None) for each in records)
    assert first.transform(["MKVLA"])[0, 320] != second.transform(["MKVLA"])[0, 320]
    assert first.get_feature_names_out()[320] != second.get_feature_names_out()[320]


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("projection", (8, 6), "projection has"),
        ("n_terminal", (4, 5), "n_terminal has"),
        ("score_filter", (4, 6), "odd length"),
        ("other", (4, 6), "unknown entries"),
    ],
)
def test_record_rejects_invalid_attention_weights(record, name, shape, message):
    with pytest.raises(ValueError, match=message):
        replace(record, attention=record.attention | {name: np.ones(shape)})
