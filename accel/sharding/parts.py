"""What each rank's tensors are in the whole model: the one that a single process would hold."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from accel.distributed.communicator import Team
from accel.errors import ShardingError
from accel.launch import ranks
from accel.sharding import experts, slices
from accel.sharding.assembly import aligned, assemble, same_members
from accel.sharding.comparison import first_that_differs
from accel.sharding.handle import Shard, View


class Place(NamedTuple):
    """Where a parameter belongs in the whole model. Only for an expert does that differ from the obvious."""

    name: str
    shape: torch.Size
    offset: int = 0  # Of the parameter's first element, in the flattened tensor of that name.
    experts: experts.ExpertGroup | None = None


class Part(NamedTuple):
    """This rank's values of a tensor of the whole model. Another rank's expert has no view, and an empty shard."""

    place: Place
    view: View | None
    shard: Shard
    is_live: bool = True  # False if the shard stands in for the view's own values.

    def shard_of_whole(self) -> Shard:
        if self.place.experts is None:
            return self.shard
        groups = (*self.shard.groups, self.place.experts.peers())
        return Shard(self.shard.values, self.place.offset + self.shard.start, groups)


def place_of(view: View, name: str = "") -> Place:
    """As much as can be told without the model, which is all but the name."""
    if (group := experts.stack_group_of(view.parameter)) is None:
        return Place(name, view.shape)
    shape = torch.Size([view.shape[0] * group.size, *view.shape[1:]])
    return Place(name, shape, group.rank() * view.shape.numel(), group)


def places(model: nn.Module, views: Mapping[str, View]) -> dict[str, Place]:
    """By the names that the tensors have on this rank. Makes no collective call."""
    numbering, found = experts.Numbering(model), {}
    for name, view in views.items():
        whole_name, group = numbering(name)
        found[name] = Place(whole_name, view.shape, 0, group) if group else place_of(view, name)
    return found


def whole_model(
    model: nn.Module, views: Mapping[str, View], call: str, shards: Mapping[str, Shard] | None = None
) -> dict[str, Part]:
    """The views, or ``shards`` that stand in for some, and the other ranks' experts. Collective if there are some."""
    for view in views.values():
        view.require_supported()
    shards = shards or {}
    parts = {
        place.name: Part(place, views[name], shards.get(name) or views[name].shard(), name not in shards)
        for name, place in places(model, views).items()
    }
    for group in dict.fromkeys(part.place.experts for part in parts.values() if part.place.experts):
        own = {name: parts.pop(name) for name in list(parts) if parts[name].place.experts == group}
        listing = [(name, list(part.place.shape), str(part.shard.values.dtype)) for name, part in own.items()]
        for theirs in Team(group.peers(), call=call).gather_json(listing):
            for name, shape, dtype in theirs:
                nothing = torch.empty(0, dtype=getattr(torch, dtype.removeprefix("torch.")), device="cpu")
                parts[name] = own.get(name) or Part(Place(name, torch.Size(shape), 0, group), None, Shard(nothing, 0))
    return parts


def values_for(source: Part, target: Part, call: str) -> torch.Tensor | None:
    """The elements of ``source`` that ``target`` holds on this rank. Every rank calls, for every tensor."""
    ours, theirs = source.place.experts, target.place.experts
    if ours == theirs or (ours and theirs and same_members(ours.peers(), theirs.peers())):
        return None if target.view is None else aligned(source.shard, target.view, call)
    whole = source.shard_of_whole()
    flat = assemble([whole], [source.place.shape.numel()], call=call)[0] if whole.groups else whole.values
    start = target.place.offset + target.shard.start
    return None if target.view is None else flat[start : start + len(target.shard.values)]


def export(parts: Mapping[str, Part], call: str, *, all_ranks: bool) -> dict[str, torch.Tensor]:
    """A state dict for rank 0, or for every rank. Tied tensors stay tied."""
    for name, part in parts.items():
        if part.view is not None:
            slices.require_whole(part.view.parameter, name)
    if not all_ranks:
        _require_one_model(parts, Team(call=call))
    # Experts are told apart by name, because ranks must agree on them and only one can see their ties.
    keys = {name: name if part.place.experts else id(part.view and part.view.parameter) for name, part in parts.items()}
    distinct = {keys[name]: part for name, part in parts.items()}
    shards = [part.shard_of_whole() for part in distinct.values()]
    counts = [part.place.shape.numel() for part in distinct.values()]
    keep = all_ranks or ranks.is_rank_0()
    flats = assemble(shards, counts, keep=keep, call=call)
    wholes = {key: flat.view(part.place.shape) for (key, part), flat in zip(distinct.items(), flats, strict=False)}
    return {name: wholes[key] for name, key in keys.items()} if keep else {}


def _require_one_model(parts: Mapping[str, Part], team: Team) -> None:
    digest = hashlib.sha256(repr([(name, part.place.shape) for name, part in parts.items()]).encode()).digest()
    if len(set(team.gather_bytes(digest))) > 1:
        raise ShardingError(
            "The ranks hold different parameters, as pipeline stages do, so rank 0's would not be the whole model. "
            "Pass all_ranks=True to give each rank its own stage."
        )
    marked = {
        name: part.view.parameter
        for name, part in parts.items()
        if part.view
        and not part.view.is_sharded
        and not part.place.experts
        and slices.may_be_slice(part.view.parameter)
    }
    if marked and (name := first_that_differs(marked, team)):
        raise ShardingError(
            f"The ranks hold different parts of {name}, as under Megatron's tensor or expert parallelism, so rank 0's "
            "would not be the whole model. Pass all_ranks=True to give each rank its own part."
        )
