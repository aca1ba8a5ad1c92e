"""What each rank's tensors are in the whole model: the one that a single process would hold."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from accel.distributed.communicator import Communicator
from accel.errors import ShardingError
from accel.launch import ranks
from accel.sharding import experts, slices
from accel.sharding.assembly import aligned, assemble, same_members
from accel.sharding.handle import ParamHandle, Shard


class Place(NamedTuple):
    """Where a parameter belongs in the whole model. Only an expert has another name or shape there."""

    name: str
    shape: torch.Size
    offset: int = 0  # Of the parameter's first element, in the flattened tensor of that name.
    experts: experts.ExpertGroup | None = None


class Part(NamedTuple):
    """This rank's values of a tensor of the whole model. Another rank's expert has no handle, and an empty shard."""

    place: Place
    handle: ParamHandle | None
    shard: Shard
    is_live: bool = True  # False if the shard stands in for the handle's own values.

    def shard_of_whole(self) -> Shard:
        if self.place.experts is None:
            return self.shard
        groups = (*self.shard.groups, self.place.experts.peers())
        return Shard(self.shard.values, self.place.offset + self.shard.start, groups)


def place_of(handle: ParamHandle, name: str = "") -> Place:
    """A parameter's place, but for an expert's global name, which takes the model to work out."""
    if (group := experts.stack_group_of(handle.parameter)) is None:
        return Place(name, handle.shape)
    shape = torch.Size([handle.shape[0] * group.size, *handle.shape[1:]])
    return Place(name, shape, group.rank() * handle.shape.numel(), group)


def places(model: nn.Module, handles: Mapping[str, ParamHandle]) -> dict[str, Place]:
    """By the names that the tensors have on this rank. Makes no collective call."""
    numbering, found = experts.Numbering(model), {}
    for name, handle in handles.items():
        whole_name, group = numbering(name)
        found[name] = Place(whole_name, handle.shape, 0, group) if group else place_of(handle, name)
    return found


def whole_model(
    model: nn.Module, handles: Mapping[str, ParamHandle], call: str, shards: Mapping[str, Shard] | None = None
) -> dict[str, Part]:
    """The handles, or ``shards`` that stand in for some, and the other ranks' experts. Collective if there are some."""
    for handle in handles.values():
        handle.require_supported()
    shards = shards or {}
    parts = {
        place.name: Part(place, handles[name], shards.get(name) or handles[name].shard(), name not in shards)
        for name, place in places(model, handles).items()
    }
    for group in dict.fromkeys(part.place.experts for part in parts.values() if part.place.experts):
        own = {name: parts.pop(name) for name in list(parts) if parts[name].place.experts == group}
        listing = [(name, list(part.place.shape), str(part.shard.values.dtype)) for name, part in own.items()]
        comm = Communicator(group.peers())
        comm.check_in(call)
        for theirs in comm.gather_json(listing):
            for name, shape, dtype in theirs:
                empty = torch.empty(0, dtype=getattr(torch, dtype.removeprefix("torch.")), device="cpu")
                parts[name] = own.get(name) or Part(Place(name, torch.Size(shape), 0, group), None, Shard(empty, 0))
    return parts


def values_for(source: Part, target: Part, call: str) -> torch.Tensor | None:
    """The elements of ``source`` that ``target`` holds on this rank. Every rank calls, for every tensor."""
    ours, theirs = source.place.experts, target.place.experts
    if ours == theirs or (ours and theirs and same_members(ours.peers(), theirs.peers())):
        return None if target.handle is None else aligned(source.shard, target.handle, call)
    shard = source.shard_of_whole()
    flat = assemble([shard], [source.place.shape], call=call)[0].view(-1) if shard.groups else shard.values
    start = target.place.offset + target.shard.start
    return None if target.handle is None else flat[start : start + len(target.shard.values)]


def export(parts: Mapping[str, Part], call: str, *, all_ranks: bool) -> dict[str, torch.Tensor]:
    """A state dict for rank 0, or for every rank. Tied tensors stay tied."""
    handles = {name: part.handle for name, part in parts.items() if part.handle}
    for name, handle in handles.items():
        slices.require_whole(handle.parameter, name)
    if not all_ranks:
        _require_one_model(parts, call)
    # Experts are told apart by name, because ranks must agree on them and only one can see their ties.
    keys = {name: name if part.place.experts else id(handles[name].parameter) for name, part in parts.items()}
    distinct = {keys[name]: part for name, part in parts.items()}
    shards = [part.shard_of_whole() for part in distinct.values()]
    shapes = [part.place.shape for part in distinct.values()]
    keep = all_ranks or ranks.is_rank_0()
    wholes = dict(zip(distinct, assemble(shards, shapes, keep=keep, call=call), strict=keep))
    return {name: wholes[key] for name, key in keys.items()} if keep else {}


def _require_one_model(parts: Mapping[str, Part], call: str) -> None:
    comm = Communicator()
    comm.check_in(call)
    digest = hashlib.sha256(repr([(name, part.place.shape) for name, part in parts.items()]).encode()).digest()
    if len(set(comm.gather_bytes(digest))) > 1:
        raise ShardingError(
            "The ranks hold different parameters, as pipeline stages do, so rank 0's would not be the whole model. "
            "Pass all_ranks=True to give each rank its own stage."
        )
    dense = {name: part.handle for name, part in parts.items() if part.handle and not part.place.experts}
    if name := slices.first_slice({name: handle for name, handle in dense.items() if not handle.is_sharded}):
        raise ShardingError(
            f"The ranks hold different parts of {name}, as under Megatron's tensor or expert parallelism, so rank 0's "
            "would not be the whole model. Pass all_ranks=True to give each rank its own part."
        )
