"""Attention with any mix of causality, masks, grouped heads, windows and packed documents."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.errors import ArgumentError, require_int
from accel.nn.routing import describe, route, widen
from accel.nn.visibility import bool_mask, documents_of, forget_after_backward
from accel_backends.attention import Attention, repeat_heads


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    window: int | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
    position_ids: Tensor | None = None,
) -> Tensor:
    """Scaled dot-product attention, on the fastest kernel that is right for the arguments.

    A query sees the keys that all the options allow. One that sees none gives zeros. Any rank may call it alone.

    Args:
        query: ``[batch, heads, queries, size]``. Autocast lowers it, the key and the value, as for torch's SDPA.
        key: ``[batch, key_heads, keys, size]``. Each key head serves ``heads / key_heads`` consecutive query heads.
        value: ``[batch, key_heads, keys, value_size]``.
        causal: Hide later tokens.
        mask: Bools with True to attend, ``[queries, keys]`` or broadcast to ``[batch, heads, queries, keys]``. The bool
            masks of ``accel.data`` mean the opposite, so pass them through ``to_keep_mask``. Additive masks of 0 and
            -10000 or less work too.
        cu_seqlens: Keep documents apart. The first result of ``get_document_boundaries``, on the host or the device.
        window: A token sees itself and the ``window - 1`` before it, with or without ``causal``.
        dropout: The share of attention weights to drop. Pass 0 when not training.
        scale: The factor of the scores, by default ``size ** -0.5``.
        position_ids: In place of ``cu_seqlens``: ``[batch, queries]`` positions, with 0 where a document starts.

    Returns:
        ``[batch, heads, queries, value_size]``, which need not be contiguous.

    Raises:
        ArgumentError: The shapes, dtypes or devices do not fit, the boundaries do not cover the rows, the mask is a
            bias, or an option other than ``mask`` hides keys although there are not as many as queries.
    """
    query, key, value = _checked(query, key, value)
    if isinstance(dropout, bool) or not isinstance(dropout, (int, float)) or not 0 <= dropout < 1:
        raise ArgumentError(f"dropout must be a number from 0 up to but not including 1, but is {dropout!r}.")
    if scale is None:
        scale = 1 / math.sqrt(max(query.shape[3], 1))
    elif isinstance(scale, bool) or not isinstance(scale, (int, float)) or not 0 < scale < math.inf:
        raise ArgumentError(f"scale must be a positive number or None, but is {scale!r}.")
    if not isinstance(causal, bool):
        raise ArgumentError(f"causal must be True or False, but is {describe(causal)}. Pass a mask as mask=.")
    if window is not None:
        causal, window = True, require_int("window", window, 1)
        window = window if window < key.shape[2] else None
    is_packed = cu_seqlens is not None or position_ids is not None
    if (causal or is_packed) and query.shape[2] != key.shape[2]:
        raise ArgumentError(
            f"There are {query.shape[2]} queries and {key.shape[2]} keys, so causal, window and document boundaries "
            "have no one meaning: kernels align such queries with either the first keys or the last. Pass a mask "
            "instead. One new token that sees its whole cache needs neither."
        )
    call = Attention(query, key, value, causal, window, None, None, float(dropout), float(scale))
    if not is_packed and not (isinstance(mask, Tensor) and mask.is_floating_point()):
        return _attend(call, mask)
    # Traced, each batch's boundaries would be the constants of a new graph.
    run = _read_outside_graph if torch.compiler.is_compiling() else _read_and_attend
    return run(call, mask, cu_seqlens, position_ids)


def _checked(query: Any, key: Any, value: Any) -> list[Tensor]:
    tensors = [query, key, value]
    if all(isinstance(each, Tensor) and each.dim() == 4 and each.is_floating_point() for each in tensors):
        kind = query.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            lower = torch.get_autocast_dtype(kind)
            tensors = [each if each.dtype is torch.float64 else each.to(lower) for each in tensors]
        are_alike = all(each.dtype is tensors[0].dtype and each.device == query.device for each in tensors)
        sizes_fit = len(query) == len(key) and query.shape[3] == key.shape[3] and key.shape[:3] == value.shape[:3]
        if are_alike and sizes_fit and key.shape[1] > 0 and query.shape[1] % key.shape[1] == 0:
            return tensors
    raise ArgumentError(
        "query, key and value must be [batch, heads, sequence, size] tensors of one floating-point dtype and device, "
        "and the key's heads must divide the query's. "
        f"But query is {describe(query)}, key is {describe(key)} and value is {describe(value)}."
    )


def _attend(call: Attention, mask: Any) -> Tensor:
    if mask is not None:
        call = call.replace(mask=bool_mask(mask, call.query, call.key))
    return route("attention", _reference, call.query if call.value.numel() else call.value, call)


def _read_and_attend(call: Attention, mask: Any, cu_seqlens: Any, position_ids: Any) -> Tensor:
    """For arguments whose values the host may need."""
    if cu_seqlens is not None or position_ids is not None:
        documents = documents_of(cu_seqlens, position_ids, call.query)
        call = call.replace(documents=documents if call.query.numel() else None)
    output = _attend(call, mask)
    forget_after_backward(output)
    return output


_read_outside_graph = torch._disable_dynamo(_read_and_attend)  # torch.compiler.disable would import the compiler now.


def _reference(call: Attention) -> Tensor:
    key, value = (repeat_heads(widen(tensor), call.groups) for tensor in (call.key, call.value))
    scores = widen(call.query) @ key.mT * call.scale
    visible = call.visible(slice(None), slice(None))
    if visible is None:
        weights = scores.softmax(-1)
    else:  # Not -inf, with which a query that sees nothing would have NaN gradients.
        weights = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1).masked_fill(~visible, 0)
    return (F.dropout(weights, call.dropout) @ value).to(call.query.dtype)
