"""Finding, downloading and loading an ESM checkpoint, and the hashes that identify it."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import EsmConfig, EsmModel, EsmTokenizer
from transformers.utils import cached_file, logging

_ESM2_TOKENS = ["<cls>", "<pad>", "<eos>", "<unk>", *"LAGVSERTIDPKQNFYMHWCXBUZO"]
_VOCABULARY_FILE = "vocab.txt"
_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"


def is_cached(name: str, revision: str | None) -> bool:
    """Return whether every file of a hub model is on this machine. The hub is not contacted."""

    def find_file(file_name: str) -> str | None:
        with suppress(OSError, ValueError):
            return cached_file(name, file_name, revision=revision, local_files_only=True)
        return None

    def has_weights(file_name: str) -> bool:
        if index := find_file(f"{file_name}.index.json"):
            shards = set(json.loads(Path(index).read_bytes())["weight_map"].values())
            return all(map(find_file, shards))
        return bool(find_file(file_name))

    has_settings = all(map(find_file, ("config.json", _VOCABULARY_FILE)))
    return has_settings and any(map(has_weights, _WEIGHT_FILES))


@cache
def resolve_commit(name: str, revision: str | None, offline: bool) -> str:
    """Return the commit of a revision, which names its directory in the hub's cache."""
    config = cached_file(name, "config.json", revision=revision, local_files_only=offline)
    return Path(config or "").parent.name


def load_checkpoint(name: str, revision: str | None, offline: bool) -> tuple[Any, dict[str, int]]:
    """Return a float32 `EsmModel` and its vocabulary. `offline` forbids any request."""
    location: dict[str, Any] = {"revision": revision or "main", "local_files_only": offline}
    model_type = EsmConfig.get_config_dict(name, **location)[0].get("model_type")
    if model_type != "esm":
        raise ValueError(f"its type is {model_type!r}, not 'esm'.")
    try:
        cached_file(name, _VOCABULARY_FILE, **location)
    except OSError as error:
        raise OSError(f"its {_VOCABULARY_FILE} is missing, and was not downloaded.") from error
    vocabulary = EsmTokenizer.from_pretrained(name, **location).get_vocab()
    if "X" not in vocabulary:
        raise ValueError("it has no vocabulary of amino acids.")
    with _disable_conversion():
        loaded: Any = EsmModel.from_pretrained(
            name,
            **location,
            attn_implementation="sdpa",  # A config could name a kernel to fetch from the hub.
            add_pooling_layer=False,
            dtype=torch.float32,
            output_loading_info=True,
        )
    model, report = loaded
    # transformers would fill these with random numbers.
    if missing := sorted(filter(_affects_features, report["missing_keys"])):
        raise ValueError(f"it lacks weights, such as {missing[0]}.")
    return model, vocabulary


@contextmanager
def _disable_conversion() -> Iterator[None]:
    """Stop transformers from asking the hub to convert .bin weights, as it does even offline."""
    name = "DISABLE_SAFETENSORS_CONVERSION"
    previous_value = os.environ.get(name)
    os.environ[name] = "1"
    try:
        yield
    finally:
        if previous_value is None:
            del os.environ[name]
        else:
            os.environ[name] = previous_value


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hide transformers' progress bars, and its warning about the unused language-model head."""
    verbosity, had_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


class Digests(NamedTuple):
    """Hashes that identify a model, whether it came from the hub, a directory or another format."""

    content: str
    """Of every weight and setting that the features depend on. Column names include it."""
    order: str
    """Of the weights in the order of their layers, which `content` ignores."""
    version_1: str
    """What model files of version 1 hold: a hash of the encoder and the word embeddings alone. An
    ESM-2 model has no other weights, so there it equals `content`."""


def compute_digests(model: Any, vocabulary: dict[str, int]) -> Digests:
    """Hash the weights and settings of a loaded model."""
    hashes = {
        name: hashlib.sha256(weights.detach().contiguous().numpy().data).digest()
        for name, weights in model.named_parameters()
        if _affects_features(name)
    }
    if model.config.position_embedding_type != "absolute":
        hashes.pop("embeddings.position_embeddings.weight", None)
    version_1_hashes = [
        each for name, each in hashes.items() if "encoder." in name or "word_embeddings" in name
    ]
    settings = [repr(each).encode() for each in _list_nonstandard_settings(model, vocabulary)]
    return Digests(
        _hash_parts([*sorted(hashes.values()), *settings]),
        _hash_parts(hashes[name] for name in sorted(hashes)),
        _hash_parts(sorted(version_1_hashes)),
    )


def _affects_features(weight_name: str) -> bool:
    """Return whether the features depend on a weight that has to be read from the checkpoint."""
    is_encoder_weight = "encoder." in weight_name or "embeddings." in weight_name
    return is_encoder_weight and "inv_freq" not in weight_name


def _list_nonstandard_settings(model: Any, vocabulary: dict[str, int]) -> Iterator[tuple[str, Any]]:
    """Yield the settings that differ from those of the ESM-2 models."""
    config = model.config
    standard_settings = {
        "position_embedding_type": "rotary",
        "num_attention_heads": 20 if config.hidden_size <= 1280 else 40,
        "layer_norm_eps": 1e-5,
        "token_dropout": True,
        "is_decoder": False,
        "mask_token_id": 32,
        "pad_token_id": 1,
    }
    for name, value in standard_settings.items():
        if getattr(config, name, value) != value:
            yield name, getattr(config, name)
    if (tokens := [vocabulary.get(each) for each in [*_ESM2_TOKENS, "J"]]) != [*range(29), None]:
        yield "vocabulary", tokens
    for name, buffer in model.named_buffers():
        if "inv_freq" in name:
            frequencies = buffer.numpy()
            expected = 1e4 ** -(np.arange(len(frequencies)) / len(frequencies))
            # Some checkpoints hold the standard rotary frequencies at half precision.
            if not np.allclose(frequencies, expected, rtol=1e-2, atol=0):
                yield "inv_freq", frequencies.tolist()


def _hash_parts(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()
