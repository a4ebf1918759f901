"""The forward pass of ESM: transformers' own, and a faster one for the ESM-2 architecture."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rawa_accel._backends.numpy.jit import CompileError
from rawa_accel._backends.torch import has_reduced_float32
from rawa_accel.proteins._esm.self_attention import compute_attention

logger = logging.getLogger(__name__)


class TokenBatch(NamedTuple):
    """A batch, padded to one length."""

    ids: Tensor
    is_token: Tensor
    """False for the padding."""
    lengths: list[int]
    """With the tokens that start and end each sequence."""


Network = Callable[[TokenBatch], Iterator[Tensor]]
"""Yields each layer's states in float32, the last after the final normalisation. A layer's states
may be overwritten when the next are asked for."""


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Without them, float32 is faster."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    try:
        return bool(torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available())
    except AttributeError:  # The function is private.
        return False


def make_network(
    model: Any, device: torch.device, dtype: torch.dtype, validation_batch: TokenBatch
) -> Network:
    """Return the fast network if it matches transformers on the batch, or else transformers' own.

    The fast one reads the model's submodules, whose names and meaning a release could change.
    """
    reference = ReferenceNetwork(model.to(device))
    if model.config.position_embedding_type != "rotary" or model.config.is_decoder:
        return reference
    try:
        fast = FastNetwork(model, dtype)
        actual, expected = (
            list(each(validation_batch))[-1][validation_batch.is_token]
            for each in (fast, reference)
        )
        error = float((actual - expected).norm() / expected.norm())
        is_exact = dtype == torch.float32 and not has_reduced_float32(device)
        if error < (1e-4 if is_exact else 0.1):
            return fast
        reason = f"its states differ by {error:.1e}"
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, TypeError, ValueError, RuntimeError) as failure:
        reason = str(failure)
    logger.warning("ESM runs more slowly, since its fast path failed a check: %s.", reason)
    return reference


class ReferenceNetwork:
    """transformers' own forward pass."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __call__(self, tokens: TokenBatch) -> Iterator[Tensor]:
        output = self._model(tokens.ids, tokens.is_token.long(), output_hidden_states=True)
        yield from output.hidden_states[1:-1]
        yield output.last_hidden_state


class FastNetwork:
    """Only the matrix products are in `dtype`. Sums across layers and norms stay in float32."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self._embed, self._norm = model.embeddings, model.encoder.emb_layer_norm_after
        head_count = model.config.num_attention_heads
        self._layers = [_Layer(layer, head_count, dtype) for layer in model.encoder.layer]
        buffers = [each for name, each in model.named_buffers() if "inv_freq" in name]
        self._frequencies, *_ = buffers

    def __call__(self, tokens: TokenBatch) -> Iterator[Tensor]:
        states = self._embed(input_ids=tokens.ids, attention_mask=tokens.is_token)
        angles = torch.arange(states.shape[1], device=states.device)[:, None] * self._frequencies
        rotations = torch.polar(torch.ones_like(angles), angles)[:, None, None, :]
        for layer in self._layers:
            layer.update_states(states, tokens, rotations)
            yield self._norm(states) if layer is self._layers[-1] else states


class _Layer:
    def __init__(self, layer: Any, head_count: int, dtype: torch.dtype) -> None:
        self._head_count, self._norms = head_count, (layer.attention.LayerNorm, layer.LayerNorm)
        attention = layer.attention.self
        weight = _fuse_qkv(
            attention.query.weight, attention.key.weight, attention.value.weight, head_count
        )
        bias = _fuse_qkv(attention.query.bias, attention.key.bias, attention.value.bias, head_count)
        self._qkv_projection = _Linear(weight, bias, dtype)
        dense = layer.attention.output.dense, layer.intermediate.dense, layer.output.dense
        self._output_projection, self._up_projection, self._down_projection = (
            _Linear(each.weight, each.bias, dtype, gelu=each is dense[1]) for each in dense
        )

    def update_states(self, states: Tensor, tokens: TokenBatch, rotations: Tensor) -> None:
        projections = self._qkv_projection(self._norms[0](states)).unflatten(
            2, (3, self._head_count, -1)
        )
        states += self._output_projection(
            _apply_attention(projections, tokens, rotations).flatten(2)
        )
        states += self._down_projection(self._up_projection(self._norms[1](states)))


def _fuse_qkv(query: Tensor, key: Tensor, value: Tensor, head_count: int) -> Tensor:
    """Fuse three weights into one that gives Q, K and V, with the attention's scale in Q.

    The rotary encoding rotates coordinate i of a head together with coordinate i + size / 2. With
    those two adjacent, it is one complex product. Q·K does not depend on their order.
    """
    scaled = query * (len(query) // head_count) ** -0.5
    paired = [each.unflatten(0, (head_count, 2, -1)).transpose(1, 2) for each in (scaled, key)]
    return torch.cat([*(each.flatten(0, 2) for each in paired), value])


def _apply_attention(projections: Tensor, tokens: TokenBatch, rotations: Tensor) -> Tensor:
    is_on_host = projections.device.type == "cpu"
    rotated = (projections if is_on_host else projections[:, :, :2]).float()
    torch.view_as_complex(rotated[:, :, :2].unflatten(4, (-1, 2))).mul_(rotations)
    if is_on_host and _can_compile(*projections.shape[3:]):
        allow_bfloat16 = projections.dtype == torch.bfloat16
        return torch.from_numpy(compute_attention(rotated.numpy(), tokens.lengths, allow_bfloat16))
    parts = *rotated.to(projections.dtype).unbind(2)[:2], projections[:, :, 2]
    query, key, value = (each.transpose(1, 2) for each in parts)
    mask = tokens.is_token[:, None, None, :]
    result = functional.scaled_dot_product_attention(query, key, value, mask, scale=1.0)
    return result.transpose(1, 2)


@cache
def _can_compile(head_count: int, head_size: int) -> bool:
    with suppress(CompileError):
        compute_attention(torch.zeros(1, 1, 3, head_count, head_size).numpy(), [1])
        return True
    return False


class _Linear:
    """On a CPU it calls oneDNN: torch's default, MKL, runs at half its speed on AMD processors."""

    def __init__(
        self, weight: Tensor, bias: Tensor, dtype: torch.dtype, gelu: bool = False
    ) -> None:
        self._weight, self._bias = weight.detach().to(dtype), bias.detach().to(dtype)
        self._dtype, self._gelu = dtype, gelu
        self._is_packed = weight.device.type == "cpu" and _has_onednn(dtype)
        if self._is_packed:
            self._weight = _pack_weight(self._weight)

    def __call__(self, rows: Tensor) -> Tensor:
        rows = rows.to(self._dtype)
        if self._is_packed:
            return _multiply_packed(rows, self._weight, self._bias, self._gelu)
        product = functional.linear(rows, self._weight, self._bias)
        return functional.gelu(product) if self._gelu else product


def _pack_weight(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, 512)


def _multiply_packed(rows: Tensor, weight: Tensor, bias: Tensor, gelu: bool) -> Tensor:
    activation: tuple[str, list[float], str] = ("gelu", [], "none") if gelu else ("none", [], "")
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, *activation)


@cache
def _has_onednn(dtype: torch.dtype) -> bool:
    """Return whether torch has oneDNN's private operators, which some builds lack."""
    ones = torch.ones(8, 8, dtype=dtype)
    with suppress(AttributeError, TypeError, RuntimeError):
        return bool((_multiply_packed(ones, _pack_weight(ones), ones[0], True) == 9).all())
    return False
