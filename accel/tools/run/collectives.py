"""Process groups that ask for NCCL."""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist

from accel.tools.run import cards, journal
from accel.tools.run.callers import called_by_user
from accel.tools.run.devices import ADDRESSES_CARDS, ON_CPU, Alias, backend, translate
from accel.tools.run.patching import Function, by_name, replace
from accel_backends import Limit

_LIBRARY = Alias(backend.collectives, "nccl")
_BASIC_GROUP_OPTIONS = {"ranks", "timeout", "backend", "pg_options"}
_not_for_nccl: weakref.WeakSet[Any] = weakref.WeakSet()  # On the CPU, gloo may also be what the script asked for.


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
    given["backend"] = given.get("backend") or "nccl"  # The default on CUDA. Some vendors have none.
    swapped = _swap_library(given)
    if not given.get("_ranks"):  # A vendor's wrapper may be older than this option.
        given.pop("_ranks", None)
    if (device := given.pop("device_id", None)) is not None:  # Choosing the card works everywhere.
        cards.set_device(device)
    if swapped:
        backend.prepare_collectives((given.get("timeout") or dist.constants.default_pg_timeout).total_seconds())
    original(**given)
    journal.note_rank(dist.get_rank())
    if not swapped and called_by_user():
        _not_for_nccl.add(dist.group.WORLD)
    if swapped:
        cards.bind_to_local_rank()
        shut_down_at_exit()


def _new_group(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A vendor's wrapper may have an older signature than the function that it calls, which can then be used instead.

    https://github.com/HabanaAI/gaudi-pytorch-bridge/blob/v1.19.0/python_packages/habana_frameworks/torch/core/torch_overwrites.py#L192
    """
    given = by_name(original, args, kwargs)
    swapped = _swap_library(given)
    is_other = not swapped and (given.get("backend") or dist.group.WORLD in _not_for_nccl)
    given.pop("device_id", None)
    if given.keys() - _BASIC_GROUP_OPTIONS and backend.may_have(Limit.NEW_GROUP_OPTIONS):
        # Dropping use_local_synchronization instead would leave the members waiting for ranks that never call.
        journal.record("new_group -> torch's own, which takes all its options")
        original = dist.distributed_c10d.new_group
    group = original(**given)
    if is_other and isinstance(group, dist.ProcessGroup):
        _not_for_nccl.add(group)
    return group


def _barrier(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    given = by_name(original, args, kwargs)
    given.pop("device_ids", None)
    return original(**given)


def _broadcast(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """In older torch, only NCCL takes a complex tensor. https://github.com/pytorch/pytorch/pull/121045"""
    given = by_name(original, args, kwargs)
    if isinstance(tensor := given.get("tensor"), torch.Tensor) and tensor.is_complex():
        given["tensor"] = torch.view_as_real(tensor)
    return original(**given)


def _get_backend(original: Function, group: Any = None) -> str:
    name = original(group)
    stands_for_nccl = name == backend.collectives and (group or dist.group.WORLD) not in _not_for_nccl
    return _LIBRARY if stands_for_nccl and called_by_user() else name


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
    replace(dist, "broadcast", _broadcast)
    replace(dist, "get_backend", _get_backend)
    replace(dist, "is_nccl_available", lambda original: called_by_user() or original())
    replace(dist.device_mesh, "init_device_mesh", _device_mesh)
    replace(dist, "init_device_mesh", _device_mesh)
    replace(dist.DeviceMesh, "__init__", _device_mesh)
    if not ADDRESSES_CARDS:
        replace(dist, "barrier", _barrier)
