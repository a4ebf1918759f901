"""The featurizer for embeddings from the ESM-2 protein language models."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rawa_accel._backends import Device, parse_device
from rawa_accel._model_file import FeaturesRecord
from rawa_accel._model_file.features import ESM_OPTIONS, TERMINUS_LENGTH
from rawa_accel._utils.arrays import HostArray, is_dask
from rawa_accel._utils.checks import check_choice
from rawa_accel.proteins._esm import anomalies
from rawa_accel.proteins._esm.cache import EmbeddingCache
from rawa_accel.proteins._features.base import (
    Extractor,
    FeatureBlock,
    Featurizer,
    Source,
    get_source_tag,
)
from rawa_accel.proteins._sequences import Protein, convert_to_proteins
from rawa_accel.proteins._signals import MOTIFS, compute_motif_flags

if TYPE_CHECKING:
    from rawa_accel.proteins._esm.encoder import Encoder
    from rawa_accel.proteins._esm.pooling import Pooling

DEFAULT_MODEL = "facebook/esm2_t6_8M_UR50D"
ESM2_MODELS = frozenset(
    f"facebook/esm2_{size}_UR50D"
    for size in ("t6_8M", "t12_35M", "t30_150M", "t33_650M", "t36_3B", "t48_15B")
)
"""The only models that a model file can cause to be downloaded."""


class UntrustedModelName(str):
    """The name of an ESM model that came from a model file, so the user has not asked for it.

    The mark is on the value, so it survives `clone` and pickling, and ends when the user sets one.
    """


@dataclass(eq=False, repr=False)
class ESM(Featurizer):
    """The mean over residues of ESM-2's last layer (Lin et al. 2023). Needs the `esm` extra.

    A sequence of more than 1,022 residues is read as its first 511 joined to its last 511.

    Parameters
    ----------
    model : str or path-like, default="facebook/esm2_t6_8M_UR50D"
        A name on the Hugging Face hub, or a directory that holds a model and its vocabulary.
        A name that came from a model file is downloaded only if it is one of the ESM-2 models.
    n_terminus : int, default=0
        Add the mean over this many residues at the start, where most sorting signals lie. This
        doubles the columns. For predicting locations, 30 is more accurate than 0.
    layers : list of int, optional
        The layers to read, counted from 1, each with its own columns. By default, the last.
    maximum : bool, default=False
        Add each coordinate's maximum over the residues, which a short signal can set.
    precision : {"auto", "float32"}, default="auto"
        "auto" multiplies matrices in bfloat16 where the processor is fast at it. That moves a
        feature by about 0.01 of its deviation, so a model can still move between machines.
    flag_junk : bool, default=True
        Learn in `fit` to tell the training proteins from shuffled, random and fragmentary
        sequences. `transform` then warns of such input, and `notes` says which it is.
    cache : bool, default=True
        Keep up to 2 GiB of features in the user's cache directory, and reuse them.
    revision : str, optional
        A branch, tag or commit on the hub. By default, the commit that `fit` found.
    device : int or str, optional
        "cpu", "gpu", or such as "gpu:1". By default, a CUDA GPU if torch finds one.
    verbose : bool, default=False
        Whether to show a progress bar.

    Attributes
    ----------
    source_ : dict
        The "revision", and the weights' "digest". `transform` refuses any other weights.
    screen_ : ndarray or None
        The coefficients that flag anomalous sequences. None if `fit` had too few proteins.
    """

    model: str | os.PathLike[str] = DEFAULT_MODEL
    _: KW_ONLY
    n_terminus: int = 0
    layers: Sequence[int] | None = None
    maximum: bool = False
    precision: str = "auto"
    flag_junk: bool = True
    cache: bool = True
    revision: str | None = None
    device: Device = None
    verbose: bool = False

    # Only a pretrained model has these: see `FeaturesRecord`. `fit` discards them.
    _attention: dict[str, HostArray] | None = field(default=None, init=False)
    _organisms: dict[str, Any] | None = field(default=None, init=False)
    _motifs: tuple[str, ...] = field(default=(), init=False)

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Record the weights and, given sequences, learn to flag anomalies. `y` is not used."""
        super().fit()
        self.screen_: HostArray | None = None
        self._attention, self._organisms, self._motifs = None, None, ()
        if X is not None and not is_dask(X):
            self._fit_anomaly_detector([each.sequence for each in convert_to_proteins(X)])
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit and transform with one pass through the model, and no warnings about anomalies."""
        if is_dask(X):
            return self.fit().transform(X)
        sequences = [each.sequence for each in convert_to_proteins(X)]
        features, _ = self._embed(self.fit()._open_encoder(self.source_), sequences)
        self._fit_anomaly_detector(sequences, features)
        return features

    def _open_encoder(self, fitted_source: Source | None = None) -> "Encoder":
        for option, check in ESM_OPTIONS.items():
            check(option, getattr(self, option))
        try:
            from rawa_accel._backends.torch import find_device
            from rawa_accel.proteins._esm.encoder import open_encoder, select_dtype
        except ImportError as error:
            raise ImportError(
                f'ESM needs torch and transformers ({error}). Run: pip install ".[esm]" (in a '
                "clone of rawa-accel)."
            ) from error
        name, revision, offline = self._locate_checkpoint(fitted_source)
        device = find_device(*parse_device(self.device))
        dtype = select_dtype(device, self.precision)
        encoder = open_encoder(name, revision, device, dtype, offline)
        if fitted_source and not encoder.matches_source(fitted_source):
            description, commit = fitted_source["description"], fitted_source["revision"]
            suffix = f" at revision {commit}" if commit else ""
            raise ValueError(
                f"The model was fitted with other ESM weights ({description}{suffix}) than those "
                f"now in {name}. Give those, or fit again."
            )
        if self.layers and self.layers[-1] > encoder.layer_count:
            raise ValueError(
                f"There is no layer {self.layers[-1]}: {name} has {encoder.layer_count}."
            )
        return encoder

    def _locate_checkpoint(self, fitted_source: Source | None) -> tuple[str, str | None, bool]:
        """Return the name and revision to load, and whether downloads are forbidden."""
        from rawa_accel.proteins._esm.checkpoint import is_cached

        name, revision = str(os.fspath(self.model)), self.revision
        if os.path.isdir(name):
            return os.path.abspath(name), None, True
        if isinstance(self.model, os.PathLike) or os.path.isabs(name):
            raise FileNotFoundError(
                f"There is no directory {name}. Say where the ESM model is, with --esm-model or "
                "the parameter `model`."
            )
        if fitted_source and fitted_source["description"] == name:
            revision = fitted_source["revision"]
        if not isinstance(self.model, UntrustedModelName):
            return name, revision, False
        if is_cached(name, revision):
            return name, revision, True
        if name not in ESM2_MODELS:
            raise ValueError(
                f"The model file asks for {name!r}, which is neither an ESM-2 model nor complete "
                "on this machine, so it was not downloaded. If you trust it, give its name or "
                "directory with --esm-model or the parameter `model`."
            )
        # Only the main branch: anyone can add a revision to a repository with a pull request.
        return name, None, False

    def _identify_source(self) -> Source:
        return dict(self._open_encoder().source)

    def _list_feature_names(self, source: Source | None) -> list[str]:
        assert source is not None
        layers = [f"_l{layer}" for layer in self.layers] if self.layers else [""]
        poolings = [""]
        if self.n_terminus:
            poolings.append(f"_n{self.n_terminus}")
        if self.maximum:
            poolings.append("_max")
        prefix = f"esm{get_source_tag(source)}"
        names = [
            f"{prefix}{layer}{pooling}_{index}"
            for layer in layers
            for pooling in poolings
            for index in range(source["width"])
        ]
        if self._attention is not None:
            prefix += f"_attention_{self._hash_attention()[:8]}"
            names += [f"{prefix}_{i}" for i in range(2 * self._attention["projection"].shape[1])]
        return names + [f"motif_{name}" for name in self._motifs]

    def _hash_attention(self) -> str:
        weights = sorted((self._attention or {}).items())
        parts = (repr(array.shape).encode() + array.tobytes() for _, array in weights)
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def _build_pooling(self, encoder: "Encoder") -> "Pooling":
        import torch

        from rawa_accel.proteins._esm.pooling import Pooling

        layers = tuple(map(int, self.layers or [encoder.layer_count]))
        tensors = {
            name: torch.tensor(array, dtype=torch.float32, device=encoder.device)
            for name, array in (self._attention or {}).items()
        }
        return Pooling(layers, int(self.n_terminus), bool(self.maximum), tensors or None)

    def _get_params_with_paths(self) -> dict[str, Any]:
        directory = {"model": Path(self.model)} if os.path.isdir(self.model) else {}
        return self.get_params() | directory

    def _open_extractor(self) -> Extractor:
        return partial(self._extract_features, self._open_encoder(getattr(self, "source_", None)))

    def _extract_features(self, encoder: "Encoder", proteins: list[Protein]) -> FeatureBlock:
        sequences = [each.sequence for each in proteins]
        features, residue_weights = self._embed(encoder, sequences)
        notes = [""] * len(sequences)
        if self.flag_junk and (detectors := getattr(self, "screen_", None)) is not None:
            lengths = np.array([len(each) for each in sequences])
            notes = anomalies.describe_anomalies(detectors, features, lengths)
        return FeatureBlock(features, notes, np.array(notes) != "", residue_weights)

    def _embed(
        self, encoder: "Encoder", sequences: list[str]
    ) -> tuple[HostArray, list[HostArray] | None]:
        """Return the features and, with attention pooling, each sequence's residue weights."""
        rows = self._get_rows(encoder, [crop_sequence(each) for each in sequences])
        width = len(self._list_feature_names(encoder.source)) - len(self._motifs)
        flags = compute_motif_flags(sequences, self._motifs)
        features = np.hstack([[row[:width] for row in rows], flags], dtype=np.float64)
        if self._attention is None:
            return features, None
        pairs = zip(rows, sequences, strict=True)
        return features, [_uncrop_weights(row[width:], len(sequence)) for row, sequence in pairs]

    def _get_rows(self, encoder: "Encoder", sequences: list[str]) -> list[HostArray]:
        """Return the output of `Pooling` for each sequence, from the cache where possible."""
        pooling, source = self._build_pooling(encoder), encoder.source
        settings = pooling.layers, pooling.n_terminus, pooling.maximum, self._hash_attention()
        namespace = repr((source["digest"], source["order"], str(encoder.dtype), *settings))
        cache = EmbeddingCache(namespace, self.cache)
        distinct = list(dict.fromkeys(sequences))
        rows = cache.read_rows(distinct)
        if missing := [each for each in distinct if each not in rows]:
            with closing(encoder.embed(missing, pooling, self.verbose)) as batches:
                rows |= cache.write_batches(batches)
        return [rows[each] for each in sequences]

    def _fit_anomaly_detector(
        self, sequences: list[str], features: HostArray | None = None
    ) -> None:
        if not self.flag_junk or not (rows := anomalies.select_training_rows(sequences)):
            return
        encoder = self._open_encoder(self.source_)
        real = [sequences[row] for row in rows]
        decoy_features = anomalies.Decoys(
            *(self._embed(encoder, each)[0] for each in anomalies.make_decoys(real))
        )
        real_features = self._embed(encoder, real)[0] if features is None else features[rows]
        self.screen_ = anomalies.fit_detectors(real_features, decoy_features)

    def _to_record(self) -> FeaturesRecord:
        return replace(
            super()._to_record(),
            screen=getattr(self, "screen_", None),
            attention=self._attention,
            organisms=self._organisms,
            motifs=self._motifs,
        )

    @classmethod
    def _from_record(cls, record: FeaturesRecord, device: Device) -> Self:
        featurizer = super()._from_record(record, device)
        featurizer.set_params(model=UntrustedModelName(featurizer.model), device=device)
        featurizer.screen_ = record.screen
        featurizer._attention = record.attention
        featurizer._organisms = record.organisms
        featurizer._motifs = tuple(check_choice("motif", name, *MOTIFS) for name in record.motifs)
        return featurizer


def crop_sequence(sequence: str) -> str:
    """Return the sequence or, if it is too long, its two termini, where sorting signals lie."""
    if len(sequence) <= 2 * TERMINUS_LENGTH:
        return sequence
    return sequence[:TERMINUS_LENGTH] + sequence[-TERMINUS_LENGTH:]


def _uncrop_weights(weights: HostArray, length: int) -> HostArray:
    """Insert NaN for the residues that `crop_sequence` removed from a sequence of `length`."""
    gap = np.full(length - len(weights), np.nan, weights.dtype)
    return np.concatenate([weights[:TERMINUS_LENGTH], gap, weights[TERMINUS_LENGTH:]])
