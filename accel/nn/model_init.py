"""Initialising a whole model by the names of its tensors."""

from __future__ import annotations

import fnmatch
import warnings
from collections.abc import Mapping

import torch
from torch import nn

from accel import sharding
from accel.device.seeding import next_layer_stream
from accel.errors import AccelWarning, ArgumentError
from accel.nn.init import InitMethod, fill_with_zeros, initialise, require_callable
from accel.sharding import aliases, parts
from accel.sharding.experts import EXPERT_LIST
from accel.sharding.handle import ParamHandle, finish_writes
from accel.sharding.slices import require_whole
from accel.sharding.wrappers import plain_modules, strip_wrappers

_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase)
_FRESH_STATISTICS = {"running_mean": 0, "running_var": 1, "num_batches_tracked": 0}
_NAMED_IN_FULL = 20


def init_model(
    model: nn.Module,
    init_method: InitMethod | None,
    *,
    overrides: Mapping[str, InitMethod | None] | None = None,
    key: str | int | None = None,
) -> None:
    """Initialise a whole model, sharded or not, with each parameter's stream keyed by its name.

    Matrices get ``init_method``; biases and padding rows become zero, and the gains of torch's norms one. Other vectors
    and buffers stay as they are, and a warning names them. ``overrides`` maps glob patterns of names to another
    initialiser, or to None to leave them alone. A pattern that matches no parameter is applied to buffers.
    """
    model, overrides = strip_wrappers(model), overrides or {}
    for name, method in {"init_method": init_method, **overrides}.items():
        if method is not None:
            require_callable(name, method)
    parameters, buffers = _first_names(model, "_parameters"), _first_names(model, "_buffers")
    tensors = {**parameters, **buffers}
    handles = sharding.named_handles(tensors)
    names = {name: place.name for name, place in parts.places(model, handles).items()}
    chosen = _match(overrides, names, parameters, buffers)
    _require_ready({name: handles[name] for name in tensors if name in parameters or chosen.get(name)})
    kept = _with_aliases([tensors[name] for name, method in chosen.items() if method is None], tensors)
    gains = {id(module.weight) for module in model.modules() if isinstance(module, _NORMS)}
    stream, drawn, left = next_layer_stream(key), {}, []
    for name, tensor in tensors.items():
        handle, is_weight = handles[name], name in parameters and tensor.is_floating_point()
        if id(tensor) in kept:
            continue
        if name in chosen:
            method = chosen[name] if is_weight or name in buffers else None
        elif is_weight and "bias" in name.rpartition(".")[2].split("_"):
            fill_with_zeros(handle, 0, handle.shape.numel())
            continue
        elif is_weight and id(tensor) in gains:
            with handle.editing() as values:
                values.fill_(1)
            finish_writes([handle])
            continue
        else:
            method = init_method if is_weight and len(handle.shape) > 1 else None
        if method is None:
            left.append(name)
        else:
            initialise(handle, method, next_layer_stream(f"{stream}/{names[name]}"))
            drawn[id(tensor)] = handle
    for module in model.modules():  # Last, since a head that shares the embedding's memory would refill the row.
        if isinstance(module, nn.Embedding) and module.padding_idx is not None and id(module.weight) in drawn:
            start = module.padding_idx * module.embedding_dim
            fill_with_zeros(drawn[id(module.weight)], start, start + module.embedding_dim)
    _warn_of([names[name] for name in left if not _is_surely_set(name, handles[name])])


def _first_names(model: nn.Module, kind: str) -> dict[str, torch.Tensor]:
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for prefix, module in plain_modules(model):
        for key, tensor in getattr(module, kind).items():
            if tensor is not None:
                found.setdefault(id(tensor), (prefix + key, tensor))
    return dict(found.values())


def _match(
    overrides: Mapping[str, InitMethod | None],
    names: Mapping[str, str],
    parameters: Mapping[str, torch.Tensor],
    buffers: Mapping[str, torch.Tensor],
) -> dict[str, InitMethod | None]:
    """The override of each tensor that has one. The first pattern wins."""
    chosen: dict[str, InitMethod | None] = {}
    for pattern, method in overrides.items():
        matches = [name for name in names if fnmatch.fnmatchcase(names[name], pattern)]
        # A pattern such as "*norm*" is meant for the gains, and must not draw the running statistics at random.
        if method is not None and any(name in parameters for name in matches):
            matches = [name for name in matches if name not in buffers]
        is_for_experts = EXPERT_LIST in pattern and any(EXPERT_LIST in name for name in names)
        if not matches and not is_for_experts:  # Those may be on another rank.
            raise ArgumentError(
                f"No parameter matches {pattern!r}, and no buffer. Their names look like {list(names.values())[:3]}."
            )
        chosen = dict.fromkeys(matches, method) | chosen
    return chosen


def _require_ready(handles: Mapping[str, ParamHandle]) -> None:
    for name, handle in handles.items():
        if handle.parameter.is_meta:
            raise ArgumentError(
                f"{name} is on the meta device. Call model.to_empty(device=accel.get_device()) first. That leaves "
                "buffers and your own norms' gains unset, so name them in overrides."
            )
        require_whole(handle.parameter, name)


def _with_aliases(chosen: list[torch.Tensor], tensors: Mapping[str, torch.Tensor]) -> set[int]:
    ids = set(map(id, chosen))
    for cluster in aliases.overlapping(tensors.values()) if ids else ():
        addresses = {tensor.storage_offset() for tensor in cluster if id(tensor) in ids}
        ids.update(id(tensor) for tensor in cluster if tensor.storage_offset() in addresses)
    return ids


def _is_surely_set(name: str, handle: ParamHandle) -> bool:
    """Memory from ``to_empty`` may hold anything, so only a norm's usual starting values are trusted."""
    expected = _FRESH_STATISTICS.get(name.rpartition(".")[2], 1)
    return not handle.parameter.is_meta and bool((handle.local() == expected).all())


def _warn_of(names: list[str]) -> None:
    if len(names) > _NAMED_IN_FULL:  # Most then differ only in the number of their layer.
        names = list(dict.fromkeys(".".join("*" if part.isdigit() else part for part in n.split(".")) for n in names))
    if names:
        message = (
            f"init_model left these as they were: {', '.join(names)}. After to_empty() they hold arbitrary values. "
            "Give each an initialiser in overrides, or None to keep its values."
        )
        warnings.warn(message, AccelWarning, stacklevel=3)
