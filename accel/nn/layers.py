"""torch's own layers, built on this process's device and initialised from accel's streams."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import nn

from accel import sharding
from accel.device.binding import get_device
from accel.device.runtime import supports
from accel.device.seeding import next_layer_stream
from accel.errors import ArgumentError, DeviceError, require_int
from accel.nn.init import InitMethod, fill_with_zeros, gather_and_init

Layer = TypeVar("Layer", nn.Linear, nn.Embedding)


def get_linear_layer(
    in_features: int,
    out_features: int,
    init_method: InitMethod | None,
    *,
    key: str | int | None = None,
    bias: bool = True,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> nn.Linear:
    """An ``nn.Linear`` with a zero bias. ``init_method=None`` leaves the weight unset, for a checkpoint to fill."""
    sizes = require_int("in_features", in_features, 1), require_int("out_features", out_features, 1)
    layer = _build(nn.Linear, sizes, init_method, key, dtype, device, bias=bias)
    if bias:
        fill_with_zeros(sharding.handle_of(layer.bias), 0, out_features)
    return layer


def get_embedding_layer(
    num_embeddings: int,
    embedding_dim: int,
    init_method: InitMethod | None,
    *,
    key: str | int | None = None,
    padding_idx: int | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> nn.Embedding:
    """An ``nn.Embedding`` whose ``padding_idx`` row is zero. ``init_method=None`` leaves the other rows unset."""
    sizes = require_int("num_embeddings", num_embeddings, 1), require_int("embedding_dim", embedding_dim, 1)
    if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
        raise ArgumentError(f"padding_idx is {padding_idx}, but there are {num_embeddings} rows. Pass one of them.")
    layer = _build(nn.Embedding, sizes, init_method, key, dtype, device, padding_idx=padding_idx)
    if layer.padding_idx is not None:
        start = layer.padding_idx * embedding_dim
        fill_with_zeros(sharding.handle_of(layer.weight), start, start + embedding_dim)
    return layer


def build_unset(kind: type[Layer], *sizes: int, **options: Any) -> Layer:
    """Skip torch's own initialisation, which would draw whole weights only to have them overwritten."""
    layer = kind.__new__(kind)
    vars(layer)["reset_parameters"] = lambda: None
    kind.__init__(layer, *sizes, **options)  # type: ignore[arg-type]
    del vars(layer)["reset_parameters"]
    return layer


def _build(
    kind: type[Layer],
    sizes: tuple[int, int],
    init_method: InitMethod | None,
    key: str | int | None,
    dtype: torch.dtype | None,
    device: torch.device | str | None,
    **options: Any,
) -> Layer:
    if device is None:
        device = "meta" if torch.get_default_device().type == "meta" else get_device()
    if dtype is not None and torch.device(device).type == get_device().type and not supports(dtype):
        raise DeviceError(f"{get_device()} does not compute in {dtype}. Pass dtype=accel.preferred_dtype().")
    layer = build_unset(kind, *sizes, dtype=dtype, device=device, **options)
    if init_method is None:
        next_layer_stream(key)  # Later layers keep their weights whether or not this one is skipped.
    else:
        gather_and_init(layer.weight, init_method, key=key)
    return layer
