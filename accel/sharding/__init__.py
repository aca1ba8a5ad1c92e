"""One handle on a parameter, whether plain, ZeRO or FSDP2. Nothing outside this package knows how they store it."""

from collections.abc import Iterable, Mapping

import torch

from accel.errors import ArgumentError, ShardingError
from accel.sharding import fsdp, masters, zero
from accel.sharding.handle import ParamHandle


def handles_of(parameters: Iterable[torch.Tensor]) -> list[ParamHandle]:
    """A handle on each parameter as it is stored now. Makes no collective call."""
    tensors = list(parameters)
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            raise ArgumentError(
                f"Expected a parameter, but got a {type(tensor).__name__}. "
                "Pass tensors one by one, as in *model.parameters()."
            )
    masters.slots.refresh()
    shard_of = fsdp.shards_of_unsharded(tensors)
    tensors = [shard_of.get(id(tensor), tensor) for tensor in tensors]
    return [zero.handle_of(tensor) or fsdp.handle_of(tensor) or ParamHandle(tensor) for tensor in tensors]


def named_handles(tensors: Mapping[str, torch.Tensor]) -> dict[str, ParamHandle]:
    return dict(zip(tensors, handles_of(tensors.values()), strict=True))


def handle_of(parameter: torch.Tensor) -> ParamHandle:
    return handles_of([parameter])[0]


def given_handles(tensors: Iterable[torch.Tensor]) -> list[ParamHandle]:
    """``handles_of`` for tensors that the user passed, refusing those that were detached from their shards."""
    found = handles_of(tensors)
    if any(zero.is_detached_placeholder(handle.parameter) for handle in found):
        raise ShardingError(
            "Got an empty tensor, which is what .data, .detach(), state_dict() and deepcopy make of a ZeRO-3 "
            "parameter. Pass the parameter itself, and build a second model instead of copying the first."
        )
    return found
