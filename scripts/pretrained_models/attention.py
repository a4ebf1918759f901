"""Training the attention pooling on frozen residue states, with a linear classifier on top."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rawa_accel.proteins._esm.pooling import pool_with_attention

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_CHANNEL_COUNT = 96
_POSITION_COUNT = 64
_FILTER_LENGTH = 9
_BATCH_SIZE = 64
_EPOCH_COUNT = 8
_LEARNING_RATE = 6e-3
_WEIGHT_DECAY = 0.05
_STATE_DROPOUT, _OUTPUT_DROPOUT = 0.35, 0.4
_LABEL_SMOOTHING = 0.1
# A training step sees a long protein's two termini and one random segment between them.
_N_TERMINAL_CROP, _MIDDLE_CROP, _C_TERMINAL_CROP = 112, 160, 48


class AttentionModel(nn.Module):
    """The weights of `pool_with_attention` for standardized states, and an output layer."""

    def __init__(self, sample_states: Tensor, class_count: int) -> None:
        super().__init__()
        self.mean, self.deviation = sample_states.mean(dim=0), sample_states.std(dim=0)
        width = len(self.mean)
        value_filter = 0.1 * torch.randn(_FILTER_LENGTH, _CHANNEL_COUNT)
        value_filter[_FILTER_LENGTH // 2] += 0.5
        self.weights = nn.ParameterDict(
            {
                "projection": 0.5 * torch.randn(width, _CHANNEL_COUNT) / width**0.5,
                "n_terminal": torch.zeros(_POSITION_COUNT, _CHANNEL_COUNT),
                "c_terminal": torch.zeros(_POSITION_COUNT, _CHANNEL_COUNT),
                "score_filter": 0.3 * torch.randn(_FILTER_LENGTH, _CHANNEL_COUNT),
                "value_filter": value_filter,
            }
        )
        self.classifier = nn.Sequential(
            nn.BatchNorm1d(2 * _CHANNEL_COUNT),
            nn.Dropout(_OUTPUT_DROPOUT),
            nn.Linear(2 * _CHANNEL_COUNT, class_count),
        )

    def compute_raw_weights(self) -> dict[str, Tensor]:
        """Return the weights for raw states, with the standardization folded in."""
        scale = functional.dropout(1 / self.deviation, _STATE_DROPOUT, self.training)
        projection = self.weights["projection"] * scale[:, None]
        n_terminal = self.weights["n_terminal"] - self.mean @ projection
        return dict(self.weights.items()) | {"projection": projection, "n_terminal": n_terminal}

    def forward(self, states: Tensor, lengths: Tensor) -> Tensor:
        """Return the logits of a padded batch."""
        return self.classifier(pool_with_attention(self.compute_raw_weights(), states, lengths)[0])


def train_attention(
    states: Sequence[Tensor], indicators: np.ndarray, head_count: int, is_multilabel: bool
) -> dict[str, np.ndarray]:
    """Return the weights of the attention pooling, with the channels of all heads side by side.

    Parameters
    ----------
    states : sequence of Tensor of shape (length, width)
    indicators : ndarray of shape (n_proteins, n_classes)
        Whether each protein has each class.
    head_count : int
        The heads are trained independently, so they form an ensemble.
    is_multilabel : bool
        If False, a protein with several classes counts as an equal fraction of each.
    """
    heads = [_train_head(states, indicators, is_multilabel, seed) for seed in range(head_count)]
    return {name: np.hstack([head[name] for head in heads]) for name in heads[0]}


def _train_head(
    states: Sequence[Tensor], indicators: np.ndarray, is_multilabel: bool, seed: int
) -> dict[str, np.ndarray]:
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    targets = torch.tensor(indicators, dtype=torch.float32, device=_DEVICE)
    if is_multilabel:
        compute_loss = nn.BCEWithLogitsLoss()
    else:
        compute_loss = nn.CrossEntropyLoss(label_smoothing=_LABEL_SMOOTHING)
        targets /= targets.sum(dim=1, keepdim=True)
    states = [each.to(_DEVICE) for each in states]
    sample = torch.cat(states[:: max(1, len(states) // 200)])
    model = AttentionModel(sample.float(), targets.shape[1])
    model.to(_DEVICE)
    order = np.concatenate([rng.permutation(len(states)) for _ in range(_EPOCH_COUNT)])
    batches = np.array_split(order, len(order) // _BATCH_SIZE)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=_WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, len(batches))
    for rows in batches:
        logits = model(*_pad_batch([_crop_randomly(states[row], rng) for row in rows]))
        optimizer.zero_grad()
        compute_loss(logits, targets[rows]).backward()
        optimizer.step()
        schedule.step()
    weights = model.eval().compute_raw_weights()
    return {name: tensor.detach().cpu().numpy() for name, tensor in weights.items()}


@torch.inference_mode()
def apply_attention(
    weights: dict[str, np.ndarray], states: Sequence[Tensor]
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the pooled features of whole proteins, and the weights of each one's residues."""
    tensors = {name: torch.tensor(array, device=_DEVICE) for name, array in weights.items()}
    order = np.argsort([len(each) for each in states])
    pooled, residue_weights = {}, {}
    for rows in np.split(order, range(_BATCH_SIZE, len(order), _BATCH_SIZE)):
        features, channel_weights = pool_with_attention(
            tensors, *_pad_batch([states[i] for i in rows])
        )
        pooled.update(zip(rows, features.cpu().numpy(), strict=True))
        residue_weights.update(zip(rows, channel_weights.mean(dim=2).cpu().numpy(), strict=True))
    return (
        np.array([pooled[row] for row in range(len(states))]),
        [residue_weights[row][: len(each)] for row, each in enumerate(states)],
    )


def _crop_randomly(states: Tensor, rng: np.random.Generator) -> Tensor:
    excess = len(states) - _N_TERMINAL_CROP - _MIDDLE_CROP - _C_TERMINAL_CROP
    if excess <= 0:
        return states
    middle = states[_N_TERMINAL_CROP + rng.integers(excess + 1) :][:_MIDDLE_CROP]
    return torch.cat([states[:_N_TERMINAL_CROP], middle, states[-_C_TERMINAL_CROP:]])


def _pad_batch(states: list[Tensor]) -> tuple[Tensor, Tensor]:
    padded = nn.utils.rnn.pad_sequence(states, batch_first=True)
    lengths = torch.tensor([len(each) for each in states], device=_DEVICE)
    return padded.to(_DEVICE).float(), lengths
