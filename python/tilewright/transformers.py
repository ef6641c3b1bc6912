"""Importing this gives Hugging Face's models `attn_implementation="tilewright"`."""

from __future__ import annotations

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from . import ops
from .ops.operands import refusal

NAME = "tilewright"
_LABEL = f'attn_implementation="{NAME}"'
_UNHONOURED = ("head_mask", "alibi", "indices", "topk_indices", "block_indices", "cache")
"""Keywords by which some models change what a query sees."""


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    """The mask is as for `sdpa`, whose function makes it: if there is one, it says everything."""
    for name in _UNHONOURED:
        if rest.get(name) is not None:
            raise refusal(_LABEL, name, 'it cannot be honoured; use "eager"')
    if rest.get("output_attentions"):
        raise refusal(_LABEL, "output_attentions", 'no weights are stored; use "eager"')
    queries, keys = query.shape[2], key.shape[2]
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    mask, bias = None, position_bias
    if attention_mask is not None:
        given = _checked(attention_mask, keys)
        if given.dtype == torch.bool:
            mask = given
        else:
            bias = given if bias is None else bias + given
    elif causal and 1 < queries < keys:
        # It is the first call with a static cache, whose later entries are empty.
        key, value = key[:, :, :queries], value[:, :, :queries]
        bias = None if bias is None else bias[..., :queries]

    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    options: dict[str, Any] = {
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux,
        "dropout": dropout,
    }
    offsets = rest.get("cu_seq_lens_q"), rest.get("cu_seq_lens_k")
    if offsets[0] is not None and attention_mask is None:
        # Unless the positions show it too, a packed batch gets no mask.
        batch = q.shape[:2]
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        out = ops.packed_attention(q, k, v, *offsets, causal=causal, bias=bias, **options)
        return out.unflatten(0, batch), None
    if offsets[0] is not None:
        own = _same_sequence(offsets, len(q), queries, keys)
        mask = own if mask is None else mask & own
    causal = causal and attention_mask is None
    return ops.attention(q, k, v, causal, layout="bshd", mask=mask, bias=bias, **options), None


def _checked(mask: Any, keys: int) -> Tensor:
    if not isinstance(mask, Tensor):
        raise refusal(
            _LABEL, "attention_mask", f"it is a {type(mask).__name__}, and must be a tensor"
        )
    if mask.ndim != 4 or mask.shape[-1] < keys:
        reason = f"its shape is {tuple(mask.shape)}, and must be (batch, heads, queries, {keys})"
        raise refusal(_LABEL, "attention_mask", reason)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        reason = f"it is {mask.dtype}, and must be bool, or floats to add to the scores"
        raise refusal(_LABEL, "attention_mask", reason)
    return mask[..., :keys]


def _same_sequence(offsets: tuple[Any, Any], batch: int, queries: int, keys: int) -> Tensor:
    def owners(ends: Tensor, length: int) -> Tensor:
        tokens = torch.arange(batch * length, device=ends.device).view(batch, 1, length)
        return torch.searchsorted(ends, tokens, right=True)

    of_keys = offsets[0] if offsets[1] is None else offsets[1]
    return owners(offsets[0], queries)[..., None] == owners(of_keys, keys)[:, :, None]


transformers.AttentionInterface.register(NAME, attention)
transformers.AttentionMaskInterface.register(NAME, sdpa_mask)
