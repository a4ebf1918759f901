"""A resumable store of ESM-2's outputs, with a directory for each layer and a file a sequence."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

from rawa_accel.proteins import ESM
from rawa_accel.proteins._esm.featurizer import crop_sequence
from rawa_accel.proteins._esm.pooling import Pooling
from scripts.pretrained_models.datasets import hash_sequence

ENCODER_NAME = "facebook/esm2_t12_35M_UR50D"
_POOLED_LAYERS = (6, 8, 9, 12)
_N_TERMINUS = 30


def build_featurizer(layers: Sequence[int]) -> ESM:
    """Return the featurizer whose columns are those of `EmbeddingStore.load_pooled`."""
    return ESM(ENCODER_NAME, layers=tuple(layers), n_terminus=_N_TERMINUS, maximum=True)


class EmbeddingStore:
    """The pooled features of several layers, and the last layer's residue states in float16."""

    def __init__(self, directory: Path) -> None:
        self._pooled = {layer: directory / f"pooled_layer{layer}" for layer in _POOLED_LAYERS}
        self._residues = directory / f"residues_layer{_POOLED_LAYERS[-1]}"
        for path in (*self._pooled.values(), self._residues):
            path.mkdir(parents=True, exist_ok=True)

    def has_sequence(self, sequence: str) -> bool:
        """Return whether every output of a sequence is stored."""
        directories = (*self._pooled.values(), self._residues)
        return all(_get_path(directory, sequence).exists() for directory in directories)

    def embed_missing(self, sequences: Iterable[str]) -> None:
        """Embed and store the sequences that are not stored yet."""
        missing = {crop_sequence(each) for each in sequences if not self.has_sequence(each)}
        if not missing:
            return
        encoder = build_featurizer(_POOLED_LAYERS)._open_encoder()
        for batch, results in encoder.embed(sorted(missing), self._collect_outputs, verbose=True):
            for sequence, outputs in zip(batch, results, strict=True):
                for directory, array in outputs.items():
                    path = _get_path(directory, sequence)
                    np.save(temporary := path.with_suffix(".tmp.npy"), array)
                    temporary.replace(path)

    def _collect_outputs(
        self, layer_states: Iterable[torch.Tensor], lengths: torch.Tensor
    ) -> list[dict[Path, np.ndarray]]:
        pooling, pooled = Pooling(_POOLED_LAYERS, _N_TERMINUS, maximum=True), {}
        for layer, states in enumerate(layer_states, start=1):
            if layer in self._pooled:
                blocks = pooling.pool_layer(states, lengths)
                pooled[self._pooled[layer]] = torch.cat(blocks, dim=1).cpu().numpy()
        residues = states.half().cpu().numpy()
        return [
            {directory: rows[index] for directory, rows in pooled.items()}
            | {self._residues: residues[index, :length]}
            for index, length in enumerate(lengths.tolist())
        ]

    def load_pooled(self, sequences: Sequence[str], layers: Sequence[int]) -> np.ndarray:
        """Return each layer's mean, N-terminal mean and maximum, with one row a sequence."""
        self.embed_missing(sequences)
        directories = [self._pooled[layer] for layer in layers]
        return np.hstack(
            [[np.load(_get_path(path, each)) for each in sequences] for path in directories]
        )

    def load_residues(self, sequences: Sequence[str]) -> list[torch.Tensor]:
        """Return each sequence's states, of shape (length, width)."""
        self.embed_missing(sequences)
        return [torch.from_numpy(np.load(_get_path(self._residues, each))) for each in sequences]


def _get_path(directory: Path, sequence: str) -> Path:
    return directory / f"{hash_sequence(crop_sequence(sequence))}.npy"
