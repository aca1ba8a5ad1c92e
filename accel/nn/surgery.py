"""Changing the size of a layer that already exists."""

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
    """Give an embedding or a linear head another vocabulary size, in place, so that tied weights stay tied.

    Every rank must call, before the optimizer is made. A sharded layer is gathered, which is a collective. Call it on
    both layers of a tied pair.

    Args:
        layer: An ``nn.Embedding`` or an ``nn.Linear``.
        num_embeddings: The new number of rows. A smaller one drops the last rows.
        init_method: The initialiser of the new rows, whose biases are then zero. By default both are the old mean.
        key: Names the random stream, as for ``gather_and_init``.

    Returns:
        ``layer`` itself.

    Raises:
        ArgumentError: The layer is of another kind, is parametrized or quantised, or would lose its padding row.
        ShardingError: The layout is already fixed, as after ``deepspeed.initialize()`` or FSDP2's first forward pass.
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
        added = max(0, num_embeddings - len(old))
        extra = torch.empty((added, *old.shape[1:]), dtype=old.dtype, device="cpu")
        if init_method is None:
            extra[:] = old.mean(0, dtype=torch.float64)
        elif old.dim() == 1:
            extra.zero_()
        else:
            gather_and_init(extra, init_method, key=key)
        handle.replace(torch.cat([old[:num_embeddings], extra]))
    setattr(layer, "num_embeddings" if isinstance(layer, nn.Embedding) else "out_features", num_embeddings)
    return layer
