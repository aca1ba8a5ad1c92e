"""Initialising a whole model by the names of its tensors."""

import fnmatch
import warnings
from collections.abc import Mapping

import torch
from torch import nn

from accel import sharding
from accel.device.seeding import next_layer_stream
from accel.errors import AccelWarning, ArgumentError
from accel.nn.init import InitMethod, fill_with, initialise, require_callable, zero_padding_row
from accel.sharding import aliases, parts
from accel.sharding.experts import EXPERT_LIST
from accel.sharding.handle import ParamHandle
from accel.sharding.slices import require_whole
from accel.sharding.wrappers import plain_modules, strip_wrappers

_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase)
_FRESH_STATISTICS = {"running_mean": 0, "running_var": 1, "num_batches_tracked": 0}
_MOST_NAMES_LISTED = 20


def init_model(
    model: nn.Module,
    init_method: InitMethod | None,
    *,
    overrides: Mapping[str, InitMethod | None] | None = None,
    key: str | int | None = None,
) -> None:
    """Initialise a whole model, sharded or not. Each parameter's random stream is keyed by its name.

    Biases and padding rows become zero, and the gains of torch's norms one. Other vectors and all buffers stay as they
    are, and an ``AccelWarning`` names them, unless they hold ones or a norm's fresh statistics.

    Every rank that holds a part of the model must call. Ranks wait for each other only where a sharded parameter has
    an initialiser that is not accel's.

    Args:
        model: The model, which may be wrapped by DDP, DeepSpeed or ``torch.compile``.
        init_method: The initialiser of every floating-point parameter with two or more axes. None leaves them.
        overrides: Maps glob patterns of names to other initialisers, or to None to keep the values with no warning.
            The first pattern that matches counts. An initialiser is applied to buffers only if its pattern matches no
            parameter.
        key: Names the model's stream, as for ``gather_and_init``.

    Raises:
        ArgumentError: An initialiser is not callable, a pattern matches nothing, or a tensor is on the meta device.
        ShardingError: accel cannot write to a parameter's layout.
    """
    model, overrides = strip_wrappers(model), overrides or {}
    for name, method in {"init_method": init_method, **overrides}.items():
        if method is not None:
            require_callable(name, method)
    parameters, buffers = _first_names(model, "_parameters"), _first_names(model, "_buffers")
    tensors = {**parameters, **buffers}
    handles = sharding.named_handles(tensors)
    # Under expert parallelism, a rank's own name for an expert differs from its name in the whole model.
    global_names = {name: place.name for name, place in parts.places(model, handles).items()}
    overridden = _match(overrides, global_names, parameters, buffers)
    _require_ready({name: handles[name] for name in tensors if name in parameters or overridden.get(name)})
    kept = _with_aliases([tensors[name] for name, method in overridden.items() if method is None], tensors)
    gains = {id(module.weight) for module in model.modules() if isinstance(module, _NORMS)}

    stream = next_layer_stream(key)
    drawn: dict[int, ParamHandle] = {}
    untouched = []
    for name, tensor in tensors.items():
        if id(tensor) in kept:
            continue
        handle = handles[name]
        is_weight = name in parameters and tensor.is_floating_point()
        is_bias = "bias" in name.rpartition(".")[2].split("_")
        if name in overridden:
            method = overridden[name] if is_weight or name in buffers else None
        elif is_weight and (is_bias or id(tensor) in gains):
            fill_with(0 if is_bias else 1, handle)
            continue
        else:
            method = init_method if is_weight and len(handle.shape) > 1 else None
        if method is None:
            untouched.append(name)
        else:
            initialise(handle, method, next_layer_stream(f"{stream}/{global_names[name]}"))
            drawn[id(tensor)] = handle
    for module in model.modules():  # Last, since a head that shares the embedding's memory would refill the row.
        if isinstance(module, nn.Embedding) and id(module.weight) in drawn:
            zero_padding_row(module, drawn[id(module.weight)])
    _warn_of_untouched([global_names[name] for name in untouched if not _is_surely_set(name, handles[name])])


def _first_names(model: nn.Module, kind: str) -> dict[str, torch.Tensor]:
    """The parameters or the buffers by name. A tied tensor appears once, under its first name."""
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
    """The ids of ``chosen``, and of the tensors that start at the same memory as one of them."""
    ids = set(map(id, chosen))
    for cluster in aliases.overlapping(tensors.values()) if ids else ():
        addresses = {tensor.storage_offset() for tensor in cluster if id(tensor) in ids}
        ids.update(id(tensor) for tensor in cluster if tensor.storage_offset() in addresses)
    return ids


def _is_surely_set(name: str, handle: ParamHandle) -> bool:
    """Memory from ``to_empty`` may hold anything, so only a norm's usual starting values are trusted."""
    expected = _FRESH_STATISTICS.get(name.rpartition(".")[2], 1)
    return not handle.parameter.is_meta and bool((handle.local() == expected).all())


def _warn_of_untouched(names: list[str]) -> None:
    if len(names) > _MOST_NAMES_LISTED:  # Most then differ only in the number of their layer.
        patterns = [".".join("*" if part.isdigit() else part for part in name.split(".")) for name in names]
        names = list(dict.fromkeys(patterns))
    if names:
        message = (
            f"init_model left these as they were: {', '.join(names)}. After to_empty() they hold arbitrary values. "
            "Give each an initialiser in overrides, or None to keep its values."
        )
        warnings.warn(message, AccelWarning, stacklevel=3)
