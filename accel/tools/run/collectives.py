"""Process groups that ask for NCCL, and the averages that only NCCL has."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist

from accel.tools.run import cards, journal
from accel.tools.run.callers import called_by_user
from accel.tools.run.devices import ADDRESSES_CARDS, ON_CPU, Alias, backend, translate
from accel.tools.run.patching import Function, by_name, replace

_LIBRARY = Alias(backend.collectives, "nccl")
_LACKS_AVERAGE = backend.name in ("hpu", "cpu")  # gloo has it only in recent releases, and not for every collective.
# The argument that is reduced, and whether the result replaces it.
_REDUCTIONS = {
    "all_reduce": ("tensor", True),
    "reduce": ("tensor", True),
    "reduce_scatter": ("input_list", False),
    "reduce_scatter_tensor": ("input", False),
    "reduce_scatter_single": ("input", False),
}
_named_otherwise: weakref.WeakSet[Any] = weakref.WeakSet()  # On the CPU, gloo may also be what the script asked for.


def _swap_library(given: dict[str, Any]) -> bool:
    asked = str(given.get("backend") or "").lower()
    if "nccl" not in asked:
        return False
    given["backend"] = (
        backend.collectives if ON_CPU else asked.replace("nccl", backend.collectives).replace("cuda", backend.name)
    )
    given.pop("pg_options", None)
    journal.record(f"{asked} -> {given['backend']}")
    return True


def _init_process_group(original: Function, /, *args: Any, **kwargs: Any) -> None:
    from accel.distributed.startup import shut_down_at_exit

    given = by_name(original, args, kwargs)
    given["backend"] = given.get("backend") or "nccl"  # The default on CUDA. Gaudi has none.
    swapped = _swap_library(given)
    if (device := given.pop("device_id", None)) is not None:  # Gaudi rejects it.
        cards.set_device(device)
    if swapped:
        backend.prepare_collectives((given.get("timeout") or dist.constants.default_pg_timeout).total_seconds())
    original(**given)
    journal.note_rank(dist.get_rank())
    if not swapped and called_by_user():
        _named_otherwise.add(dist.group.WORLD)
    if swapped:
        cards.take_ranks_card()
        shut_down_at_exit()


def _new_group(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    given = by_name(original, args, kwargs)
    is_other = not _swap_library(given) and (given.get("backend") or dist.group.WORLD in _named_otherwise)
    given.pop("device_id", None)
    group = original(**given)
    if is_other and isinstance(group, dist.ProcessGroup):
        _named_otherwise.add(group)
    return group


def _barrier(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    given = by_name(original, args, kwargs)
    given.pop("device_ids", None)
    return original(**given)


def _get_backend(original: Function, group: Any = None) -> str:
    name = original(group)
    stands_for_nccl = name == backend.collectives and (group or dist.group.WORLD) not in _named_otherwise
    return _LIBRARY if stands_for_nccl and called_by_user() else name


def _averaging(argument: str, in_place: bool, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not any(
        isinstance(op, (dist.ReduceOp, type(dist.ReduceOp.AVG))) and op == dist.ReduceOp.AVG
        for op in (*args, kwargs.get("op"))
    ):
        return original(*args, **kwargs)
    given = by_name(original, args, kwargs)
    group, values = given.get("group"), given[argument]
    size = dist.get_world_size(group)
    if size < 0:  # This rank is not in the group.
        return original(**given)
    if not all(value.is_floating_point() for value in (values if isinstance(values, list) else [values])):
        journal.refuse("ReduceOp.AVG of integers", "Reduce with SUM, and divide.")
    journal.record("ReduceOp.AVG -> divide, then SUM")
    receives = given.get("dst") in (None, dist.get_rank()) and given.get("group_dst") in (None, dist.get_rank(group))
    with torch.no_grad():  # Dividing first suits async_op, and cannot overflow.
        if isinstance(values, list):
            given[argument] = [value / size for value in values]
        else:
            given[argument] = values.div_(size) if in_place and receives else values / size
    return original(**{**given, "op": dist.ReduceOp.SUM})


def _device_mesh(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    given = by_name(original, args, kwargs)
    if str(given.get("device_type")) == "cuda":
        given["device_type"] = str(translate("cuda"))
        if not dist.is_initialized():  # Left to itself, torch would start a group with no library named.
            dist.init_process_group("nccl")
    return original(**given)


def install() -> None:
    if not dist.is_available():
        return
    replace(dist, "init_process_group", _init_process_group)
    replace(dist, "new_group", _new_group)
    replace(dist, "get_backend", _get_backend)
    replace(dist, "is_nccl_available", lambda original: called_by_user() or original())
    replace(dist.device_mesh, "init_device_mesh", _device_mesh)
    replace(dist, "init_device_mesh", _device_mesh)
    replace(dist.DeviceMesh, "__init__", _device_mesh)
    if not ADDRESSES_CARDS:
        replace(dist, "barrier", _barrier)
    if _LACKS_AVERAGE:
        for name, (argument, in_place) in _REDUCTIONS.items():
            replace(dist, name, functools.partial(_averaging, argument, in_place))
