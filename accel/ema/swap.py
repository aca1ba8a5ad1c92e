"""Writing averages into a model, for a block or permanently, on all ranks or on none."""

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from accel import sharding
from accel.ema.tracking import Entry, Tracker
from accel.errors import ArgumentError
from accel.interrupts import Uninterrupted
from accel.sharding import parts
from accel.sharding.assembly import aligned
from accel.sharding.handle import ParamHandle, Shard, swapped
from accel.sharding.slices import sliced_by
from accel.sharding.transaction import Transaction, transaction
from accel.sharding.wrappers import modules_with_extra_state, named_tensors


def _groups(handles: Iterable[ParamHandle], shards: Iterable[Shard]) -> dict[Any, str]:
    """The groups that must succeed or fail together. An unsharded model has none, so a rank may use it alone."""
    groups = [group for handle in handles if handle.is_sharded for group in handle.holders()]
    return dict.fromkeys([*groups, *(group for shard in shards for group in shard.groups)], "")


@contextlib.contextmanager
def swapped_in(model: nn.Module, entries: list[Entry], signals: Uninterrupted) -> Iterator[None]:
    call = "EMA.applied"
    groups = _groups((entry.handle for entry in entries), (entry.shard(0) for entry in entries))
    with transaction(call, groups, signals) as edit:
        _back_up_buffers(model, edit)
        _back_up_extra_state(modules_with_extra_state(model).values(), edit)
        averages = ((entry.handle, aligned(entry.shard(0), entry.handle, call)) for entry in entries)
        edit.confirm()
        edit.write(averages, lasting=False, host_backup=False)
        ids = {id(entry.handle.parameter) for entry in entries} - swapped
        edit.on_roll_back(functools.partial(swapped.difference_update, ids))
        swapped.update(ids)
        edit.confirm()
        with edit.user_code(may_be_left=True):
            yield
        edit.roll_back()  # Put the live values back.
        edit.commit()


def _back_up_buffers(model: nn.Module, edit: Transaction) -> None:
    """A forward pass in training mode would leave the averaged model's statistics in these."""
    for module in model.modules():
        for key, buffer in module._buffers.items():
            if buffer is not None and key not in module._non_persistent_buffers_set:
                edit.on_roll_back(functools.partial(_restore_buffer, module, key, buffer, buffer.detach().clone()))


def _restore_buffer(module: nn.Module, key: str, buffer: torch.Tensor, live: torch.Tensor) -> None:
    module._buffers[key] = buffer
    buffer.data.copy_(live)


def _back_up_extra_state(modules: Iterable[nn.Module], edit: Transaction) -> None:
    for module in filter(_takes_extra_state, modules):
        edit.on_roll_back(functools.partial(module.set_extra_state, copy.deepcopy(module.get_extra_state())))


def _takes_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state


def copy_into_model(tracker: Tracker, extra: Mapping[str, Any], model: nn.Module, signals: Uninterrupted) -> None:
    call = "EMA.copy_to"
    sources = tracker.averaged_model(call)
    targets = parts.whole_model(model, sharding.named_handles(dict(named_tensors(model))), call)
    both = [*sources.values(), *targets.values()]
    groups = _groups((part.handle for part in both if part.handle), (part.shard_of_whole() for part in both))
    with transaction(call, groups, signals) as edit:
        _require_same_architecture(sources, targets)
        modules = {name: module for name, module in modules_with_extra_state(model).items() if name in extra}
        _back_up_extra_state(modules.values(), edit)
        edit.confirm()
        edit.write(_updates(sources, targets, call))
        for name, module in modules.items():
            if _takes_extra_state(module):
                module.set_extra_state(extra[name])
        edit.commit()


def _require_same_architecture(sources: Mapping[str, parts.Part], targets: Mapping[str, parts.Part]) -> None:
    for name in {**sources, **targets}:
        ours, theirs = _describe(sources.get(name)), _describe(targets.get(name))
        if ours != theirs:
            raise ArgumentError(
                f"{name} is {ours} in the EMA's model but {theirs} in this one. "
                "Pass a model with the same architecture."
            )


def _describe(part: parts.Part | None) -> str:
    if part is None:
        return "missing"
    scheme = part.handle and sliced_by(part.handle.parameter)
    return f"of shape {tuple(part.place.shape)}" + (f", as a slice under {scheme}," if scheme else "")


def _updates(
    sources: Mapping[str, parts.Part], targets: Mapping[str, parts.Part], call: str
) -> Iterator[tuple[ParamHandle, torch.Tensor]]:
    for name, source in sources.items():
        target = targets[name]
        if source.is_live and source.handle and target.handle and source.handle.parameter is target.handle.parameter:
            continue
        values = parts.values_for(source, target, call)
        if target.handle is not None and values is not None:
            yield target.handle, values
