"""The fast forward pass: its attention, its precision, and what runs when a part of it fails."""

from copy import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from rawa_accel._backends.numpy import amx
from rawa_accel._backends.numpy.jit import CompileError
from rawa_accel.proteins import ESM
from rawa_accel.proteins._esm.self_attention import compute_attention
from tests.proteins.samples import make_labelled_proteins, needs_esm

SEQUENCES = [sequence for _, _, sequence in make_labelled_proteins(6)]


@pytest.mark.parametrize(("heads", "depth"), [(3, 24), (2, 6)])
def test_compute_attention_matches_formula(heads, depth):
    lengths = [75, 64, 33, 1]
    projections = 3 * np.random.default_rng(0).normal(size=(4, 75, 3, heads, depth)).astype("f4")
    for row, length in zip(projections, lengths, strict=True):
        row[length:] = np.nan
    for row, found, length in zip(
        projections, compute_attention(projections, lengths), lengths, strict=True
    ):
        query, key, value = row[:length].astype(float).transpose(1, 2, 0, 3)
        expected = softmax(query @ key.mT, axis=2) @ value
        assert_allclose(found[:length], expected.transpose(1, 0, 2), atol=3e-4)
        assert not found[length:].any()
    with pytest.raises(ValueError, match="lengths do not match"):
        compute_attention(projections, [76, 1, 1, 1])


@pytest.mark.skipif(not amx.is_usable(), reason="needs a CPU with AMX")
@pytest.mark.parametrize("depth", [6, 16, 24, 32, 40, 64])
def test_amx_attention_error_is_bfloat16_rounding(depth):
    lengths = [75, 64, 33, 1]
    # Eighths, which bfloat16 holds exactly.
    projections = np.random.default_rng(0).integers(-8, 9, (4, 75, 3, 3, depth)) / 8
    for row, length in zip(projections, lengths, strict=True):
        row[length:] = np.nan
    errors = compute_attention(projections, lengths, allow_bfloat16=True) - compute_attention(
        projections, lengths
    )
    assert 0 < np.abs(errors).max() < 2**-8


@pytest.fixture(scope="module")
def expected():
    return ESM(n_terminus=30, precision="float32").transform(SEQUENCES)


@pytest.fixture
def network():
    """The module, with nothing remembered from other tests."""
    from rawa_accel.proteins._esm import encoder as esm_encoder
    from rawa_accel.proteins._esm import network as esm_network

    caches = esm_encoder._get_shared_encoder, esm_network._has_onednn, esm_network._can_compile
    for each in caches:
        each.cache_clear()
    yield esm_network
    for each in caches:
        each.cache_clear()


@needs_esm
def test_bfloat16_error_is_small_fraction_of_deviation(expected, monkeypatch):
    from rawa_accel.proteins._esm import encoder as esm_encoder
    from rawa_accel.proteins._esm import network as esm_network

    monkeypatch.setattr(esm_encoder, "has_fast_bfloat16", lambda device: True)
    featurizer = ESM(n_terminus=30)
    assert type(featurizer._open_encoder().network) is esm_network.FastNetwork
    errors = (featurizer.transform(SEQUENCES) - expected) / expected.std(axis=0, ddof=1)
    assert 1e-4 < np.sqrt(np.mean(errors**2)) < 0.03


@needs_esm
def test_float32_features_ignore_matmul_precision_setting(expected):
    import torch

    torch.set_float32_matmul_precision("medium")
    try:
        features = ESM(n_terminus=30, precision="float32").transform(SEQUENCES)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_allclose(features, expected, atol=2e-5)


@needs_esm
def test_embed_empties_cuda_cache(monkeypatch):
    import torch

    encoder, freed = copy(ESM()._open_encoder()), []
    encoder.device = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: freed.append(True))
    monkeypatch.setattr(encoder, "_embed_batch", lambda batch, pooling: np.zeros((len(batch), 1)))
    assert len(list(encoder.embed(SEQUENCES, None, False))) == len(freed) == 1


def raising(error):
    def fail(*arguments):
        raise error

    return fail


@needs_esm
def test_fast_network_runs_without_onednn_or_jit(expected, network, monkeypatch):
    import torch

    monkeypatch.setattr(network, "_pack_weight", raising(AttributeError("no such operator")))
    monkeypatch.setattr(network, "compute_attention", raising(CompileError("no executable memory")))
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    featurizer = ESM(n_terminus=30, device="cpu")
    assert type(featurizer._open_encoder().network) is network.FastNetwork
    assert_allclose(featurizer.transform(SEQUENCES), expected, atol=2e-5)


@needs_esm
@pytest.mark.parametrize("change", [raising(AttributeError("renamed")), lambda *parts: None])
def test_transformers_runs_if_the_fast_path_fails_or_differs(
    expected, network, monkeypatch, caplog, change
):
    monkeypatch.setattr(network._Layer, "update_states", change)
    features = ESM(n_terminus=30, precision="float32").transform(SEQUENCES)
    assert_allclose(features, expected, atol=2e-5)
    assert "its fast path failed a check" in caplog.text
