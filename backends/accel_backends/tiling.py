"""Attention in linear memory, from a kernel that knows only a causal flag and a dense mask."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from accel_backends.attention import Attention, Documents, crop

# Such a kernel. Its call has no window and no documents, and not both `causal` and a mask. Each query sees a key.
Dense = Callable[[Attention], Tensor]


def in_tiles(call: Attention, dense: Dense, size: int, *, always: bool = False) -> Tensor:
    """Attend with ``size`` queries at a time, if a mask must be built for them. Shapes follow from the lengths alone.

    ``always`` is for a call on which ``dense`` would itself take quadratic memory.
    """
    length = call.query.shape[2]
    needs_mask = call.window is not None or call.documents is not None or (call.causal and call.mask is not None)
    if call.mask is None and not needs_mask and (length <= size or not always):
        return dense(call)
    if length <= size or not (needs_mask or always):
        return _tile(call, dense, slice(None), slice(None), call.query, call.key, call.value, call.mask)
    # Tensors go to a tile as arguments only. Any that it held on to, an outer checkpoint could not free.
    blank = call.query.new_empty((0, 0, length, 0))
    rules = call.replace(query=blank, key=blank, value=blank, mask=None)
    outputs = []
    for number, query in enumerate(call.query.split(size, 2)):
        start, stop = number * size, min((number + 1) * size, length)
        first_key = 0 if call.window is None else max(0, start - call.window + 1)
        keys = slice(first_key, stop if call.causal else None)
        tile = partial(_tile, rules, dense, slice(start, stop), keys)
        tensors = query, call.key[:, :, keys], call.value[:, :, keys], call.mask
        if torch.is_grad_enabled():  # If kept for the backward pass, the tiles' masks would add up to the dense one.
            outputs.append(checkpoint(tile, *tensors, use_reentrant=False, preserve_rng_state=call.dropout > 0))
        else:
            outputs.append(tile(*tensors))
    return torch.cat(outputs, 2)


def _tile(call: Attention, dense: Dense, queries: slice, keys: slice, *tensors: Any) -> Tensor:
    query, key, value, mask = tensors
    visible = call.replace(mask=mask).visible(queries, keys)
    if visible is None or mask is None:  # Each token sees itself.
        return dense(Attention(query, key, value, False, None, visible, None, call.dropout, call.scale))
    # Kernels give NaN or arbitrary values for a query that sees nothing. So show it every key, and drop its result.
    is_blind = ~visible.any(-1, keepdim=True)
    output = dense(Attention(query, key, value, False, None, visible | is_blind, None, call.dropout, call.scale))
    return output.masked_fill(is_blind, 0)


def by_document(call: Attention, attend: Callable[[Attention], Tensor], merge: int) -> Tensor:
    """Attend within each document. Neighbours that together have at most ``merge`` tokens share a call."""
    documents = call.documents
    if documents is None:
        return attend(call)
    batch, _, length, _ = call.query.shape
    spans = _spans(documents.ends, length, merge)
    sizes = [stop - start for start, stop, _ in spans]
    # The backward of split() is one cat, whereas that of each slice fills a tensor of the whole size.
    pieces = [tensor.transpose(1, 2).flatten(0, 1).split(sizes) for tensor in (call.query, call.key, call.value)]
    outputs = []
    for (start, stop, count), *tensors in zip(spans, *pieces, strict=True):
        row, column = divmod(start, length)
        rows, tokens = slice(row, row + 1), slice(column, column + stop - start)
        query, key, value = (tensor[None].transpose(1, 2) for tensor in tensors)
        mask = None if call.mask is None else crop(call.mask, rows, tokens, tokens)
        inner = None if count == 1 else Documents(1, query.device, ids=documents.ids[rows, tokens])
        window = call.window if call.window is not None and call.window < stop - start else None
        part = Attention(query, key, value, call.causal, window, mask, inner, call.dropout, call.scale)
        outputs.append(attend(part).transpose(1, 2).squeeze(0))
    return torch.cat(outputs).unflatten(0, (batch, length)).transpose(1, 2)


def _spans(ends: list[int], length: int, merge: int) -> list[tuple[int, int, int]]:
    """The start, the stop and the number of documents of each call."""
    spans: list[tuple[int, int, int]] = []
    for start, stop in pairwise([0, *ends]):
        if start % length and stop - spans[-1][0] <= merge:
            first, _, count = spans.pop()
            spans.append((first, stop, count + 1))
        else:
            spans.append((start, stop, 1))
    return spans
