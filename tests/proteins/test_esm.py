"""ESM-2 embeddings, against plain transformers. The first run downloads the 8M model."""

import hashlib
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from rawa_accel import load
from rawa_accel.proteins import ESM
from tests.model_file.test_storage import SAMPLES, rewrite
from tests.proteins.samples import make_labelled_proteins, make_protein, needs_esm

NAME = "facebook/esm2_t6_8M_UR50D"
SEQUENCES = [
    make_protein(61),
    "M",
    make_protein(300, 1),
    "MKXBZUOAW",
    make_protein(40, 2),
    make_protein(61),
]
FLOAT32 = {"rtol": 0, "atol": 2e-5}

pytestmark = needs_esm


@pytest.fixture(scope="module")
def reference_model():
    from transformers import AutoModel, AutoTokenizer

    return AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME)


@pytest.fixture(scope="module")
def compute_states(reference_model):
    """Of one sequence's residues, with no batch and none of the library's speed-ups."""
    tokenizer, model = reference_model

    def compute(sequence):
        output = model(**tokenizer(sequence, return_tensors="pt"))
        return output.last_hidden_state[0, 1:-1].detach().numpy()

    return compute


@pytest.fixture(scope="module")
def directory(reference_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("esm")
    for part in reference_model:
        part.save_pretrained(path)
    return path


def test_transform_returns_mean_over_residues(compute_states):
    import torch

    threads = torch.get_num_threads()
    features = ESM(precision="float32").fit_transform(SEQUENCES)
    assert_allclose(features, [compute_states(each).mean(axis=0) for each in SEQUENCES], **FLOAT32)
    assert features.shape == (6, 320)
    assert torch.get_num_threads() == threads


def test_n_terminus_adds_mean_of_first_residues(compute_states):
    featurizer = ESM(n_terminus=30, precision="float32")
    expected = [
        np.r_[each.mean(axis=0), each[:30].mean(axis=0)] for each in map(compute_states, SEQUENCES)
    ]
    assert_allclose(featurizer.fit_transform(SEQUENCES), expected, **FLOAT32)
    assert len(set(featurizer.get_feature_names_out())) == 640


def test_layers_and_maximum_match_transformers(reference_model):
    def pooled(sequence):
        output = reference_model[1](
            **reference_model[0](sequence, return_tensors="pt"), output_hidden_states=True
        )
        layers = [each[0, 1:-1].detach().numpy() for each in (output.hidden_states[4], output[0])]
        return np.hstack([[*each.mean(0), *each[:30].mean(0), *each.max(0)] for each in layers])

    featurizer = ESM(layers=[4, 6], n_terminus=30, maximum=True, precision="float32")
    expected = np.array([pooled(each) for each in SEQUENCES])
    assert_allclose(featurizer.transform(SEQUENCES), expected, rtol=1e-5, atol=1e-4)
    names = featurizer.get_feature_names_out()
    assert len(set(names)) == 1920
    assert names[[0, 320, -1]].tolist() == [
        f"esm_2edcaed3_{each}" for each in ("l4_0", "l4_n30_0", "l6_max_319")
    ]


@pytest.mark.parametrize("layers", [[], [0], [6, 4], [4, 4], [2.5], 6, [7]])
def test_fit_rejects_invalid_layers(layers):
    with pytest.raises(ValueError, match=r"increasing list of layers|There is no layer 7"):
        ESM(layers=layers).fit()


@pytest.mark.parametrize("count", [-1, 512, 2.5, True])
def test_fit_rejects_invalid_n_terminus(count):
    with pytest.raises(ValueError, match="n_terminus must be an integer from 0 to 511"):
        ESM(n_terminus=count).fit()


def test_letter_outside_vocabulary_maps_to_x():
    assert_array_equal(*ESM().transform(["MKJW", "mk*w*"]))


def test_long_sequence_is_cropped_to_both_termini(compute_states):
    sequence = make_protein(5000)
    expected = compute_states(sequence[:511] + sequence[-511:]).mean(axis=0)
    assert_allclose(ESM(precision="float32").transform([sequence])[0], expected, **FLOAT32)


def test_batch_is_halved_on_out_of_memory(monkeypatch):
    import torch

    from rawa_accel.proteins._esm.encoder import Encoder

    featurizer = ESM(precision="float32")
    expected, features = featurizer.transform(SEQUENCES), Encoder._embed_batch

    def embed_within_memory(self, batch, pooling):
        if len(batch) > 1 or len(batch[0]) > 300:
            raise torch.cuda.OutOfMemoryError
        return features(self, batch, pooling)

    monkeypatch.setattr(Encoder, "_embed_batch", embed_within_memory)
    assert_allclose(featurizer.transform(SEQUENCES), expected, **FLOAT32)
    with pytest.raises(MemoryError, match="Choose a smaller model"):
        ESM().transform([make_protein(301)])


def test_find_device_prefers_gpu_and_rejects_missing_one(monkeypatch):
    import torch

    from rawa_accel._backends import parse_device
    from rawa_accel._backends.torch import find_device

    def choose_device(device):
        return find_device(*parse_device(device))

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert [str(choose_device(each)) for each in (None, 0, "cpu")] == ["cpu"] * 3
    with pytest.raises(RuntimeError, match=r"no device gpu:0.*finds 0 GPU"):
        ESM(device="gpu").fit()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    chosen = [str(choose_device(each)) for each in (None, "gpu:0", "cpu")]
    assert chosen == ["cuda:1", "cuda:0", "cpu"]


def test_weights_are_identified_by_digest(directory, tmp_path):
    from safetensors.numpy import load_file, save_file

    fitted = pickle.loads(pickle.dumps(ESM().fit()))
    expected, names = fitted.transform(SEQUENCES[:1]), fitted.get_feature_names_out()
    assert len(fitted.source_["revision"]) == 40
    copy = shutil.copytree(directory, tmp_path / "copy")
    assert_array_equal(fitted.set_params(model=copy).transform(SEQUENCES[:1]), expected)

    weights = load_file(copy / "model.safetensors")
    weights["embeddings.word_embeddings.weight"] += np.float32(0.01)
    save_file(weights, tmp_path / "changed")
    (tmp_path / "changed").replace(copy / "model.safetensors")
    with pytest.raises(ValueError, match="fitted with other ESM weights"):
        fitted.transform(SEQUENCES[:1])
    assert not set(names) & set(fitted.fit().get_feature_names_out())


def test_fit_rejects_incomplete_or_non_esm_checkpoint(directory, tmp_path):
    from safetensors.numpy import load_file, save_file

    copy = shutil.copytree(directory, tmp_path / "copy")
    weights = load_file(copy / "model.safetensors")
    del weights["encoder.layer.3.output.dense.bias"]
    save_file(weights, copy / "model.safetensors")
    with pytest.raises(OSError, match=r"Cannot load the ESM model .*lacks weights"):
        ESM(copy).fit()
    (copy / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(OSError, match=r"Cannot load the ESM model .*its type is 'bert'"):
        ESM(copy).fit()


def test_fit_rejects_directory_without_checkpoint(tmp_path):
    with pytest.raises(FileNotFoundError, match="There is no directory"):
        ESM(tmp_path / "absent").fit()
    with pytest.raises(OSError, match="Cannot load the ESM model"):
        ESM(tmp_path).fit()


def test_the_digest_and_the_columns_of_version_1_still_match():
    model = load(SAMPLES / "esm-1.rawa")
    assert model.predict([make_labelled_proteins(6)[0][2]]).tolist() == ["membrane"]
    assert model[0].precision == "float32"
    assert ESM().fit().source_["digest"] == model[0].source_["digest"]
    assert ESM().get_feature_names_out()[0] == "esm_2edcaed3_0"


def save_tiny_model(directory, tokenizer, change=lambda model: None, **settings):
    import torch
    from transformers import EsmConfig, EsmModel

    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 2, "hidden_size": 8, "intermediate_size": 8, "vocab_size": 33}
    default_settings = {"num_attention_heads": 2, "pad_token_id": 1, "emb_layer_norm_before": True}
    model = EsmModel(EsmConfig(**sizes, **default_settings | settings))
    with torch.no_grad():
        change(model)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def swap_layers(model):
    layers = model.encoder.layer
    layers[0], layers[1] = layers[1], layers[0]


@pytest.mark.parametrize(
    "difference",
    [
        {"change": lambda model: model.embeddings.position_embeddings.weight[5].add_(1)},
        {"change": lambda model: model.embeddings.layer_norm.weight[0].add_(1)},
        {"change": swap_layers},
        {"num_attention_heads": 4},
        {"layer_norm_eps": 0.1},
    ],
)
def test_digest_covers_every_setting_that_changes_features(reference_model, tmp_path, difference):
    fitted = ESM(save_tiny_model(tmp_path / "first", reference_model[0])).fit()
    other = ESM(save_tiny_model(tmp_path / "other", reference_model[0], **difference)).fit()
    assert not np.array_equal(fitted.transform(SEQUENCES[:1]), other.transform(SEQUENCES[:1]))
    if swap_layers not in difference.values():
        assert fitted.get_feature_names_out()[0] != other.get_feature_names_out()[0]
    with pytest.raises(ValueError, match="fitted with other ESM weights"):
        fitted.set_params(model=other.model).transform(SEQUENCES[:1])


def test_a_version_1_digest_of_a_model_with_position_embeddings_still_matches(
    reference_model, tmp_path
):
    from safetensors.numpy import load_file

    fitted = ESM(save_tiny_model(tmp_path, reference_model[0])).fit()
    expected, weights = fitted.transform(["MKV"]), load_file(tmp_path / "model.safetensors")
    used = [each for name, each in weights.items() if "encoder." in name or "word_emb" in name]
    hashes = sorted(hashlib.sha256(each).digest() for each in used)
    fitted.source_["digest"] = hashlib.sha256(b"".join(hashes)).hexdigest()
    del fitted.source_["order"]
    assert_array_equal(fitted.transform(["MKV"]), expected)


@pytest.fixture
def downloads(monkeypatch):
    """What would have been asked of the hub. Nothing is."""
    from rawa_accel.proteins._esm import checkpoint

    requests, cached_file = [], checkpoint.cached_file

    def record(name, file, revision, local_files_only):
        if not local_files_only:
            requests.append((name, revision))
            raise OSError("not in this test")
        return cached_file(name, file, revision=revision, local_files_only=True)

    monkeypatch.setattr(checkpoint, "cached_file", record)
    checkpoint.resolve_commit.cache_clear()
    return requests


def load_featurizer_naming(path, name, revision):
    def change(index, _):
        index["steps"][0]["parameters"].update(model=name, revision=revision)
        index["steps"][0]["source"].update(description=name, revision=revision)

    rewrite(shutil.copy(SAMPLES / "esm-1.rawa", path), change)
    return load(path)[0]


@pytest.mark.parametrize("name", ["someone/else", "facebook/esm2_t6_8M_UR50D_other"])
def test_model_file_cannot_trigger_download_of_other_model(tmp_path, downloads, name):
    featurizer = load_featurizer_naming(tmp_path / "model.rawa", name, "v1")
    for copy in (featurizer, clone(featurizer), pickle.loads(pickle.dumps(featurizer))):
        for call in (copy.transform, copy.fit):
            with pytest.raises(ValueError, match=r"was not downloaded.*--esm-model"):
                call(["MKV"])
    assert downloads == []
    with pytest.raises(OSError, match="not in this test"):
        featurizer.set_params(model=name).transform(["MKV"])
    assert downloads == [(name, "v1")]


def test_model_file_cannot_trigger_download_of_revision(reference_model, tmp_path, downloads):
    assert load(SAMPLES / "esm-1.rawa")[0].transform(["MKV"]).shape == (1, 320)
    assert downloads == []
    with pytest.raises(OSError, match="not in this test"):
        load_featurizer_naming(tmp_path / "model.rawa", NAME, "refs/pr/7").transform(["MKV"])
    assert downloads == [(NAME, None)]


@pytest.fixture
def hub_snapshot(reference_model, tmp_path, monkeypatch):
    """Return the snapshot directory of a private copy of the hub's cache."""
    from huggingface_hub import constants

    from rawa_accel.proteins._esm import checkpoint, encoder

    repository = "models--" + NAME.replace("/", "--")
    shutil.copytree(Path(constants.HF_HUB_CACHE, repository), tmp_path / repository, symlinks=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    caches = checkpoint.resolve_commit, encoder._get_shared_encoder
    for cache in caches:
        cache.cache_clear()
    yield tmp_path / repository / "snapshots" / load(SAMPLES / "esm-1.rawa")[0].source_["revision"]
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize("file_name", ["vocab.txt", "config.json"])
def test_file_missing_from_hub_cache_is_downloaded(hub_snapshot, file_name):
    (hub_snapshot / file_name).unlink()
    assert load(SAMPLES / "esm-1.rawa")[0].transform(["MKV"]).shape == (1, 320)
    assert (hub_snapshot / file_name).exists()


def test_cached_bin_weights_start_no_conversion_request(hub_snapshot, reference_model, monkeypatch):
    import torch
    from transformers import modeling_utils

    (hub_snapshot / "model.safetensors").unlink()
    torch.save(reference_model[1].state_dict(), hub_snapshot / "pytorch_model.bin")
    requests = []
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(modeling_utils, "auto_conversion", lambda *args, **_: requests.append(args))
    assert load(SAMPLES / "esm-1.rawa")[0].transform(["MKV"]).shape == (1, 320)
    assert requests == []
    assert "DISABLE_SAFETENSORS_CONVERSION" not in os.environ


def test_missing_vocabulary_is_named(directory, tmp_path):
    copy = shutil.copytree(directory, tmp_path / "copy")
    (copy / "vocab.txt").unlink()
    with pytest.raises(OSError, match=r"vocab\.txt is missing"):
        ESM(copy).fit()
