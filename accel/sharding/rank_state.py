"""Recognising state that belongs to one rank, so that rank 0's part is not saved as if it were all."""

import dataclasses
import gc
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from accel.distributed.communicator import Communicator
from accel.errors import ShardingError
from accel.sharding import experts, fsdp, masters, slices, zero
from accel.sharding.aliases import memory_of
from accel.sharding.comparison import first_that_differs

_OWN_FILE = "Have each rank write a file of its own with torch.save()."
_FORMATS = {
    "accel.ema-state": "Use ema.save(folder), or ema.full_state_dict() for the averaged model.",
    "accel.rng": _OWN_FILE,
}
_WEIGHT_ENDINGS = (".weight", ".weight']")
_ZERO = "Use engine.save_checkpoint(folder)."
_SPLIT = (
    "For DeepSpeed's experts, save accel.get_trainable_state_dict(model), which has them all. "
    "Otherwise use the engine's own checkpoints."
)


def refusal(path: str, remedy: str) -> ShardingError:
    return ShardingError(
        f"{path} belongs to one rank, but save() writes only rank 0's, so the job could not resume from the file. "
        f"Nothing was written. {remedy}"
    )


def walk(value: Any, path: str = "obj") -> Iterator[tuple[str, Any]]:
    """Every mapping and tensor in nested containers and modules, with an expression that reaches it."""
    if isinstance(value, (Mapping, torch.Tensor)):
        yield path, value
    children: list[tuple[str, Any]] = []
    if isinstance(value, nn.Module):
        children = [(f".{name}", parameter) for name, parameter in value.named_parameters()]
    elif isinstance(value, (Mapping, list, tuple)):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        children = [(f"[{key!r}]", item) for key, item in items if not isinstance(item, (int, float, str))]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    for step, child in children:
        yield from walk(child, path + step)


def refuse_known(nodes: Mapping[str, Any], comm: Communicator) -> None:
    """Raise for kinds of state that always belong to one rank. Makes no collective call."""
    found: dict[str, dict[str, Any]] = {}
    for path, node in nodes.items():
        if isinstance(node, Mapping) and (kind := _kind(node)):
            found.setdefault(kind, {})[path] = node
    for kind, states in found.items():
        if not _covers_all_ranks(kind, list(states.values()), comm):
            raise refusal(next(iter(states)), _FORMATS.get(kind, _ZERO))
    if experts.any_spread() or slices.deepspeed_has_slices():
        # state_dict() drops the attributes that mark an expert or a slice, so recognise them by their memory.
        parameters = [each for each in gc.get_objects() if issubclass(type(each), nn.Parameter)]
        split = {_address(each) for each in parameters if experts.group_of(each) or slices.sliced_by(each)} - {None}
        for path, node in nodes.items():
            if isinstance(node, torch.Tensor) and (_address(node) in split or experts.group_of(node)):
                raise refusal(path, _SPLIT)


def _address(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    memory = memory_of(tensor)
    return None if memory is None else (memory, tensor.storage_offset())


def _kind(state: Mapping[Any, Any]) -> str | None:
    """Which kind of per-rank state this is, if any."""
    if isinstance(state.get("format"), str) and state["format"] in _FORMATS:
        return state["format"] if state.get("world_size") != 1 else None
    if "partition_count" in state and ("zero_stage" in state or "ds_version" in state):
        return "ZeRO"
    if _is_optimizer(state):  # Its parameters may be this rank's flat partitions.
        shapes = {each.shape for _, each in walk(state["state"]) if isinstance(each, torch.Tensor) and each.dim()}
        if shapes and any(shapes <= partitions for partitions in masters.partition_shapes()):
            return "inside ZeRO"
    return None


def _covers_all_ranks(kind: str, states: list[Mapping[Any, Any]], comm: Communicator) -> bool:
    """The user may have gathered them, as with all_gather_object."""
    if kind in _FORMATS:
        return {state.get("rank") for state in states} >= set(comm.members)
    # ZeRO's states do not name their rank, but there are then more of them than this rank has optimizers.
    return len(states) % comm.size == 0 and len(states) > len(masters.partition_shapes())


def _is_optimizer(state: Mapping[Any, Any]) -> bool:
    return "param_groups" in state and isinstance(state.get("state"), Mapping)


def refuse_differing(nodes: Mapping[str, Any], comm: Communicator) -> None:
    """Raise for what should be the same on all ranks, and is not. Collective.

    Other tensors may differ, as a loss or a batch norm's statistics do, and rank 0's are then what the user wants.
    """
    tensors = {
        path: node
        for path, node in nodes.items()
        if isinstance(node, torch.Tensor) and not fsdp.is_dtensor(node) and not zero.is_partitioned(node)
    }
    optimizers = tuple(
        f"{path}['state']" for path, node in nodes.items() if isinstance(node, Mapping) and _is_optimizer(node)
    )
    _refuse_missing([path for path in nodes if path.endswith(_WEIGHT_ENDINGS)], comm)
    has_slices, has_experts = slices.deepspeed_has_slices(), experts.any_spread()
    generator_shape = torch.get_rng_state().shape
    remedies = {}
    for path, tensor in tensors.items():
        is_weight = isinstance(tensor, nn.Parameter) or "weight" in path or "expert" in path
        is_rng_state = tensor.dtype is torch.uint8 and ("rng" in path or tensor.shape == generator_shape)
        if path.startswith(optimizers) or is_rng_state:
            remedies[path] = _OWN_FILE
        elif slices.may_be_slice(tensor) or (has_slices and is_weight) or (has_experts and "expert" in path):
            remedies[path] = _SPLIT
    if name := first_that_differs({path: tensors[path] for path in remedies}, comm):
        raise refusal(name, remedies.get(name, _OWN_FILE))


def _refuse_missing(weights: list[str], comm: Communicator) -> None:
    """Ranks may pass nothing, but weights that rank 0 lacks are another pipeline stage's."""
    written = set(comm.broadcast_json(weights))
    missing = next((path for path in weights if path not in written), None)
    if path := next(filter(None, comm.gather_json(missing)), None):
        raise refusal(path, "Give each pipeline stage a file of its own, with its data-parallel group=.")
