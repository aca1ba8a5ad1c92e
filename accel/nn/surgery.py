"""Changing the size of a layer that already exists."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import nn

from accel import sharding
from accel.errors import ArgumentError, require_int
from accel.nn.init import InitMethod, gather_and_init
from accel.nn.model_init import init_model as init_model  # Old pickles look for it here.
from accel.sharding.assembly import whole_tensors
from accel.sharding.slices import require_whole

Layer = TypeVar("Layer", bound=nn.Module)


def resize_embedding(
    layer: Layer, num_embeddings: int, init_method: InitMethod | None = None, *, key: str | int | None = None
) -> Layer:
    """Give an ``nn.Embedding``, or an ``nn.Linear`` head, another vocabulary size, in place and keeping its ties.

    New rows come from ``init_method``, or are the mean of the old ones. Every rank calls, before the optimizer is made.
    """
    require_int("num_embeddings", num_embeddings, 1)
    if not isinstance(layer, (nn.Embedding, nn.Linear)):
        raise ArgumentError(f"Expected an nn.Embedding or an nn.Linear, but got a {type(layer).__name__}. Unwrap it.")
    if not isinstance(layer.weight, nn.Parameter) or not layer.weight.is_floating_point():
        raise ArgumentError("The layer's weight is parametrized or quantised, so it has no rows to keep. Resize first.")
    if (padding := getattr(layer, "padding_idx", None) or 0) >= num_embeddings:
        raise ArgumentError(f"{num_embeddings} rows would cut off padding_idx {padding}. Change that first.")
    parameters = [tensor for tensor in (layer.weight, getattr(layer, "bias", None)) if tensor is not None]
    handles = [handle for handle in sharding.handles_of(parameters) if handle.shape[0] != num_embeddings]
    for handle in handles:
        require_whole(handle.parameter)
        handle.require_resizable()
    for handle, old in zip(handles, whole_tensors(handles, "nn.resize_embedding", keep=True), strict=True):
        extra = torch.empty((max(0, num_embeddings - len(old)), *old.shape[1:]), dtype=old.dtype, device="cpu")
        if init_method is None:
            extra[:] = old.mean(0, dtype=torch.float64)
        elif old.dim() == 1:
            extra.zero_()
        else:
            gather_and_init(extra, init_method, key=key)
        handle.replace(torch.cat([old[:num_embeddings], extra]))
    setattr(layer, "num_embeddings" if isinstance(layer, nn.Embedding) else "out_features", num_embeddings)
    return layer
