"""Reading and editing parameters as whole tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from accel import sharding
from accel.distributed.communicator import Communicator
from accel.errors import ShardingError
from accel.interrupts import Uninterrupted
from accel.sharding import experts, slices
from accel.sharding.comparison import fingerprint
from accel.sharding.handle import ParamHandle, finish_writes
from accel.sharding.transaction import transaction

Route = tuple[Any, ...]  # The process groups that an edit is broadcast along, in order. None is the whole job.


def full_shape(parameter: torch.Tensor) -> torch.Size:
    """Return a parameter's whole shape. Under ZeRO-3 its own ``shape`` is ``(0,)``.

    Any rank may call it alone.

    Args:
        parameter: The parameter itself, not its ``.data``. For an expert, the result covers this rank's experts.

    Returns:
        The shape that it would have without sharding.

    Raises:
        ArgumentError: It is not a tensor.
        ShardingError: It was detached from a ZeRO-3 parameter, is under FSDP1, or is a slice whose whole shape
            DeepSpeed did not record.
    """
    return slices.whole_shape(sharding.given_handles([parameter])[0])


@contextlib.contextmanager
def gathered(
    *parameters: torch.Tensor, write: bool = False, group: dist.ProcessGroup | None = None
) -> Iterator[list[torch.Tensor]]:
    """Make parameters whole for the length of a ``with`` block, whatever shards them.

    Every rank must enter with the same parameters, except to read unsharded ones. If the block fails on one rank,
    it raises on all.

    Args:
        *parameters: The parameters themselves, not their ``.data``.
        write: Keep edits, which must be made in place. Gradients are off in the block. Rank 0's values then reach
            every rank and the optimizer's fp32 copy. If the block fails on any rank, nothing changes.
        group: The ranks that hold replicas of the unsharded parameters. By default, the whole job. Under tensor or
            pipeline parallelism, pass the data-parallel group, whose first rank then takes rank 0's place.

    Yields:
        A list with the whole tensor of each parameter. Clone any that you need after the block.

    Raises:
        ArgumentError: An argument is not a tensor.
        ShardingError: A tensor was edited without ``write=True`` or changed shape, or its layout is not supported.
        DistributedError: The ranks passed different parameters, or the block failed on another rank. If that rank
            raised one of accel's own errors, the others raise the same class.

    Example:
        ::

            layer = torch.nn.Linear(4, 2)
            with accel.gathered(layer.weight, layer.bias, write=True) as (weight, bias):
                weight.mul_(0.5)
                bias.zero_()
    """
    asked = sharding.given_handles(parameters)
    handles = list({id(handle.parameter): handle for handle in asked}.values())
    if group is None:
        for handle in handles:
            slices.require_whole(handle.parameter)
    block = writing(handles, [_route(handle, group) for handle in handles], group) if write else _reading(handles)
    with block as wholes:
        by_id = {id(handle.parameter): whole for handle, whole in zip(handles, wholes, strict=True)}
        yield [by_id[id(handle.parameter)] for handle in asked]


def _route(handle: ParamHandle, group: Any) -> Route:
    if (spread := experts.group_of(handle.parameter)) is None:
        return handle.route(group)
    # An expert's replicas are not the job's. Before they are known, deepspeed.initialize() has yet to make them equal.
    return () if spread.replicas() is None else (spread.replicas(),)


def _signatures(handles: Sequence[ParamHandle], routes: Sequence[Route], write: bool) -> dict[Any, str]:
    """For each group, a text that differs between its members if they passed different parameters."""
    shapes: dict[Any, list[Any]] = {}
    for handle, route in zip(handles, routes, strict=True):
        for group in route:
            shapes.setdefault(group, []).append(tuple(handle.shape))
    return {group: f"{each}, write={write}" for group, each in shapes.items()}


@contextlib.contextmanager
def writing(
    handles: Sequence[ParamHandle], routes: Sequence[Route], replicas: Any = None
) -> Iterator[list[torch.Tensor]]:
    """``gathered(write=True)``, with the groups that each handle's edit is to be broadcast along."""
    signatures = _signatures(handles, routes, write=True)
    if any(experts.group_of(handle.parameter) for handle in handles):
        signatures.setdefault(replicas, "")  # The other experts' ranks must learn of a failure too.
    with (
        Uninterrupted() as signals,
        transaction("gathered", signatures, signals) as edit,
        contextlib.ExitStack() as stack,
    ):
        _require_replicas(handles, routes)
        for handle in handles:
            edit.back_up(handle)
        edit.confirm()
        wholes = [stack.enter_context(handle.whole()) for handle in handles]
        with edit.user_code(), torch.no_grad():
            yield wholes
        for handle, whole in zip(handles, wholes, strict=True):
            if whole.shape != handle.shape:
                raise ShardingError(
                    f"A gathered parameter changed shape from {tuple(handle.shape)} to {tuple(whole.shape)}. "
                    "Edit it in place; to grow a vocabulary, use accel.nn.resize_embedding()."
                )
        edit.confirm()
        comms = {group: Communicator(group) for group in signatures}
        for whole, route in zip(wholes, routes, strict=True):
            for group in route:
                _broadcast(whole.data, comms[group])
        for handle, whole in zip(handles, wholes, strict=True):
            handle.store(whole)
        finish_writes(handles)
        edit.commit()


def _require_replicas(handles: Sequence[ParamHandle], routes: Sequence[Route]) -> None:
    unsharded = {
        f"shape {tuple(handle.shape)} (number {index})": handle
        for index, (handle, route) in enumerate(zip(handles, routes, strict=True))
        if route == (None,)
    }
    if name := slices.first_slice(unsharded):
        raise ShardingError(
            f"The ranks hold different parts of the parameter of {name}, as under Megatron's tensor or expert "
            "parallelism, and rank 0's would overwrite the others. Pass the data-parallel group=."
        )


def _broadcast(whole: torch.Tensor, comm: Communicator) -> None:
    if comm.size > 1 and whole.numel():
        travelling = whole.to(comm.device).contiguous()
        dist.broadcast(travelling, comm.members[0], group=comm.group)
        if travelling is not whole:
            whole.copy_(travelling.to(whole.device))


def _state(whole: torch.Tensor) -> tuple[Any, ...]:
    """Edits through ``.data`` leave the version alone, so look at the values too."""
    return 0 if whole.is_inference() else whole._version, whole.shape, fingerprint(whole)


@contextlib.contextmanager
def _reading(handles: Sequence[ParamHandle]) -> Iterator[list[torch.Tensor]]:
    routes = [handle.holders() if handle.is_sharded else () for handle in handles]
    signatures = _signatures(handles, routes, write=False)
    with (
        Uninterrupted() as signals,
        transaction("gathered", signatures, signals) as edit,
        contextlib.ExitStack() as stack,
    ):
        wholes = [stack.enter_context(handle.whole()) for handle in handles]
        before = list(map(_state, wholes))
        with edit.user_code(may_be_left=True):
            yield wholes
        for handle, whole, state in zip(handles, wholes, before, strict=True):
            if _state(whole) != state:
                raise ShardingError(
                    f"A parameter of shape {tuple(handle.shape)} was edited inside a read-only accel.gathered() block, "
                    "and sharding discards such edits. Pass write=True."
                )
        edit.commit()


def check_sharding(model: torch.nn.Module) -> None:
    """Check that ZeRO or FSDP2 trains every trainable parameter of a model that it has taken over.

    Call it after adding a head or an adapter. Any rank may call it alone. A model with no such engine passes.

    Args:
        model: The model, wrapped or not.

    Raises:
        ShardingError: Naming the parameters that were added after the engine was built, or that DeepSpeed's optimizer
            does not have.
    """
    handles = sharding.named_handles(dict(model.named_parameters()))
    scheme = next((handle.scheme for handle in handles.values() if handle.is_managed()), None)
    strays = [name for name, handle in handles.items() if handle.parameter.requires_grad and not handle.is_trained()]
    if scheme and strays:
        raise ShardingError(
            f"{scheme} does not manage {', '.join(strays)}, so training would skip them or let ranks drift apart. "
            "Add heads and adapters before deepspeed.initialize() or fully_shard(), and give them to the optimizer."
        )
