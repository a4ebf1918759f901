"""Pooling of per-residue states into one row of features a protein."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from rawa_accel._utils.arrays import HostArray


@dataclass(frozen=True)
class Pooling:
    """Pools each layer in turn (mean, N-terminal mean, maximum), and then the last by attention."""

    layers: tuple[int, ...]
    """Counted from 1, in increasing order."""
    n_terminus: int
    maximum: bool
    attention: Mapping[str, Tensor] | None = None
    """The `weights` of `pool_with_attention`, which reads the last of `layers`."""

    def __call__(self, layer_states: Iterable[Tensor], lengths: Tensor) -> list[HostArray]:
        """Return a row for each protein: its features, and then any weights of its residues.

        Parameters
        ----------
        layer_states : iterable of Tensor of shape (n_proteins, max_length, width)
            The residues' states after each layer.
        lengths : Tensor of shape (n_proteins,)
        """
        blocks = []
        for layer, states in zip(range(1, self.layers[-1] + 1), layer_states, strict=False):
            if layer in self.layers:
                blocks += self.pool_layer(states, lengths)
        if self.attention is None:
            return list(torch.cat(blocks, dim=1).cpu().numpy())
        pooled, residue_weights = pool_with_attention(self.attention, states, lengths)
        rows = torch.cat([*blocks, pooled, residue_weights.mean(dim=2)], dim=1).cpu().numpy()
        feature_count = rows.shape[1] - states.shape[1]
        return [row[: feature_count + n] for row, n in zip(rows, lengths.tolist(), strict=True)]

    def pool_layer(self, states: Tensor, lengths: Tensor) -> list[Tensor]:
        """Return the means and the maximum of one layer, each of shape (n_proteins, width)."""
        is_padding = _build_padding_mask(states, lengths)
        masked = states.masked_fill(is_padding, 0)
        blocks = [masked.sum(dim=1) / lengths[:, None]]
        if count := self.n_terminus:
            blocks.append(masked[:, :count].sum(dim=1) / lengths[:, None].clamp(max=count))
        if self.maximum:
            blocks.append(masked.masked_fill_(is_padding, -torch.inf).amax(dim=1))
        return blocks


def pool_with_attention(
    weights: Mapping[str, Tensor], states: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """Pool residues with a learned softmax for each channel, and with a maximum.

    The states are projected to a few channels, and an embedding of the distance to each terminus is
    added. Two depthwise convolutions then give each residue's scores and values.

    Parameters
    ----------
    weights : mapping of Tensor
        "projection", of shape (width, n_channels); "n_terminal" and "c_terminal", of shape
        (n_positions, n_channels), whose last row serves all further positions; "score_filter" and
        "value_filter", of shape (filter_length, n_channels).
    states : Tensor of shape (n_proteins, max_length, width)
    lengths : Tensor of shape (n_proteins,)

    Returns
    -------
    pooled : Tensor of shape (n_proteins, 2 * n_channels)
    residue_weights : Tensor of shape (n_proteins, max_length, n_channels)
    """
    is_padding = _build_padding_mask(states, lengths)
    positions = torch.arange(states.shape[1], device=states.device)
    offsets = {"n_terminal": positions, "c_terminal": lengths[:, None] - 1 - positions}
    hidden = states @ weights["projection"]
    for name, offset in offsets.items():
        table = weights[name]
        hidden = hidden + functional.embedding(offset.clamp(0, len(table) - 1), table)
    hidden = functional.relu(hidden).masked_fill(is_padding, 0)
    scores, values = (_convolve(hidden, weights[f"{name}_filter"]) for name in ("score", "value"))
    residue_weights = scores.masked_fill(is_padding, -torch.inf).softmax(dim=1)
    maxima = values.masked_fill(is_padding, -torch.inf).max(dim=1).values
    return torch.cat([(residue_weights * values).sum(dim=1), maxima], dim=1), residue_weights


def _convolve(hidden: Tensor, filters: Tensor) -> Tensor:
    """Convolve each channel along the residues. A channels-last image needs no copy."""
    image, kernel = hidden.mT[:, :, None], filters.T[:, None, None].contiguous()
    padding = (0, len(filters) // 2)
    return functional.conv2d(image, kernel, padding=padding, groups=len(kernel))[:, :, 0].mT


def _build_padding_mask(states: Tensor, lengths: Tensor) -> Tensor:
    return (torch.arange(states.shape[1], device=states.device) >= lengths[:, None])[:, :, None]
