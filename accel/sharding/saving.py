"""Saving objects that may hold sharded parameters."""

from __future__ import annotations

import functools
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

from accel import sharding
from accel.device import compiled
from accel.distributed.communicator import Communicator
from accel.errors import ArgumentError, ShardingError, require_int
from accel.files import replacing, require_replaceable, user_path
from accel.interrupts import Uninterrupted
from accel.nested import map_leaves
from accel.sharding import fsdp, rank_state
from accel.sharding.assembly import whole_tensors
from accel.sharding.handle import ParamHandle
from accel.sharding.zero import is_detached_placeholder, is_partitioned


def save(obj: Any, path: str | os.PathLike[str], *, mode: int = 0o600, group: dist.ProcessGroup | None = None) -> None:
    """Write rank 0's object to one file, atomically, with its tensors whole and on the CPU.

    Every rank of the group must call, and returns once the file is there. On an error all raise, and the old file
    stays.

    Args:
        obj: Anything that ``torch.save`` takes. Sharded parameters in its containers are gathered, so under ZeRO-3
            pass ``model.state_dict(keep_vars=True)``.
        path: A name that ends in ``.safetensors`` takes a flat dict of tensors. Any other gets ``torch.save``'s
            format. Missing folders are made.
        mode: The file's permission bits.
        group: The ranks that call, of which the first writes. By default, the whole job.

    Raises:
        ArgumentError: The ranks passed different file names, ``path`` is not an ordinary file, ``mode`` is not valid,
            or ``obj`` does not fit in a safetensors file.
        ShardingError: ``obj`` holds ZeRO-3 placeholders, meta tensors, or state that belongs to one rank, such as a
            ZeRO optimizer's.
        OSError: The file cannot be written. For a full disk this is also an ``AccelError``, and is raised on every
            rank. For other causes the other ranks raise ``DistributedError``.
    """
    with Uninterrupted():
        comm = Communicator(group)
        comm.check_in("save")
        _save(obj, path, mode, comm)


def _save(obj: Any, path: str | os.PathLike[str], mode: int, comm: Communicator) -> None:
    with comm.raise_on_all_ranks():
        if require_int("mode", mode) > 0o777:
            raise ArgumentError(f"mode must be permission bits, but is {mode}. Write it in octal, as in 0o644.")
        target = user_path(path)
        if comm.index == 0:
            require_replaceable(target)
        sharded = _sharded_tensors(obj)
        for handle in sharded.values():
            handle.require_supported()
        nodes = dict(rank_state.walk(obj)) if comm.size > 1 else {}
        if nodes and comm.index == 0:
            rank_state.refuse_known(nodes, comm)
    counts, names = zip(*comm.gather_json([len(sharded), target.name]), strict=True)
    if len(set(names)) > 1:
        raise ArgumentError(
            f"The ranks passed different names, such as {sorted(set(names))[:2]}, but only rank 0 writes. "
            "For a file per rank, use torch.save()."
        )
    if len(set(counts)) > 1:
        raise ShardingError("Only some ranks passed sharded parameters to save(). Every rank must pass the same ones.")
    rank_state.refuse_differing(nodes, comm)
    wholes = whole_tensors(list(sharded.values()), "save", keep=comm.index == 0)
    with comm.raise_on_all_ranks():
        if comm.index == 0:
            on_host = functools.partial(_on_host, dict(zip(sharded, wholes, strict=True)))
            _write(_with_plain_keys(map_leaves(obj, (torch.Tensor,), on_host)), target, mode)


def _sharded_tensors(obj: Any) -> dict[int, ParamHandle]:
    """By the tensors' ids."""
    found: dict[int, torch.Tensor] = {}
    map_leaves(obj, (torch.Tensor,), lambda tensor: found.setdefault(id(tensor), tensor))
    handles = zip(found, sharding.handles_of(found.values()), strict=True)
    return {key: handle for key, handle in handles if handle.is_sharded}


def _on_host(copies: dict[Any, torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """``copies`` starts with the gathered tensors by id, and collects the others so that ties are kept."""
    if id(tensor) in copies:
        return copies[id(tensor)]
    if tensor.is_cpu or tensor.is_meta:
        # Engines hang their own objects on a parameter, and pickle would follow them.
        return tensor.detach() if type(tensor) is nn.Parameter and _has_engines_marks(tensor) else tensor
    identity = (tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride(), tensor.dtype)
    if identity not in copies:
        copies[identity] = tensor.detach().cpu()
    return copies[identity]


def _has_engines_marks(parameter: torch.Tensor) -> bool:
    return any(callable(mark) or type(mark).__module__.startswith("deepspeed") for mark in vars(parameter).values())


def _with_plain_keys(obj: Any) -> Any:
    """Drop ``accel.compile``'s prefix from state dicts. It works in place, since they are copies of the user's."""
    for _, node in list(rank_state.walk(obj)):
        if isinstance(node, dict):
            compiled.remove_prefix(node)
    return obj


def _write(obj: Any, path: Path, mode: int) -> None:
    with open(os.devnull, "wb") as nowhere:
        _PlaceholderCheck(nowhere).dump(obj)
    with replacing(path, mode) as temporary:
        if path.suffix != ".safetensors":
            with temporary.open("wb") as file:  # Given a name instead, torch would not say why a write failed.
                # Gaudi's lazy mode defaults to a protocol that torch.load(weights_only=True) rejects:
                # https://github.com/HabanaAI/gaudi-pytorch-bridge/blob/v1.19.0/python_packages/habana_frameworks/torch/core/torch_overwrites.py#L412
                torch.save(obj, file, pickle_protocol=2)
        elif isinstance(obj, Mapping) and all(isinstance(value, torch.Tensor) for value in obj.values()):
            save_file(_unshared(obj), temporary, {"format": "pt"})
        else:
            others = [key for key in obj if not isinstance(obj[key], torch.Tensor)] if isinstance(obj, Mapping) else []
            remedy = f"Leave out {others[:5]}, or use" if others else "Use"
            raise ArgumentError(f"{path.name} can hold only a flat dict of tensors. {remedy} a name that ends in .pt.")


def _unshared(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses tensors that share memory."""
    seen, result = set(), {}
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage()
        own = storage.data_ptr() not in seen and storage.nbytes() == tensor.nbytes
        result[name] = tensor.detach().contiguous() if own else tensor.detach().contiguous().clone()
        seen.add(storage.data_ptr())
    return result


class _PlaceholderCheck(pickle.Pickler):
    """Reaches tensors wherever pickling would, inside modules and other objects too."""

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, nn.Module):  # Its engine's hooks would fail first, and less helpfully.
            for handle in sharding.handles_of(value.parameters()):
                self.persistent_id(handle.parameter)
        if not isinstance(value, torch.Tensor):
            return None
        if value.is_meta:
            raise ShardingError("A tensor on the meta device has no values to save. Materialise the model first.")
        if is_detached_placeholder(value) or is_partitioned(value) or fsdp.handle_of(value):
            raise ShardingError(
                "This holds a sharded parameter's empty placeholder, as a model and its state_dict() do under ZeRO-3. "
                "Nothing was written. Save model.state_dict(keep_vars=True) or accel.get_trainable_state_dict(model)."
            )
        return 0
