"""Counting and exporting a model's parameters."""

import math
from typing import Any

import torch
from torch import nn

from accel import sharding
from accel.errors import ArgumentError
from accel.interrupts import Uninterrupted
from accel.launch import ranks
from accel.sharding import aliases, experts, parts, slices
from accel.sharding.handle import ParamHandle
from accel.sharding.wrappers import named_tensors, plain_modules, strip_wrappers


def count_parameters(model: nn.Module) -> tuple[int, int]:
    """Count a model's weights as one process would hold them.

    Sharded, expert and quantised weights count in full, and tied ones once. Any rank may call it alone.

    Args:
        model: The model, wrapped or not.

    Returns:
        The number of trainable elements, and the total.

    Raises:
        ArgumentError: ``model`` is not a module.
        ShardingError: The model is under FSDP1, or has a slice whose whole shape DeepSpeed did not record.
    """
    model = strip_wrappers(model)
    handles = sharding.handles_of(model.parameters())
    trainable = _count_all([handle for handle in handles if handle.parameter.requires_grad])
    return trainable, _count_all(handles) + sum(map(_count_packed, model.modules()))


def _count_all(handles: list[ParamHandle]) -> int:
    unsharded = [handle.parameter for handle in handles if not handle.is_sharded]
    return sum(map(_count, handles)) - aliases.counted_twice(unsharded)


def _count(handle: ParamHandle) -> int:
    quantised = getattr(handle.parameter, "quant_state", None)  # bitsandbytes packs two or more weights per element.
    count = math.prod(getattr(quantised, "shape", None) or slices.whole_shape(handle))
    spread = experts.group_of(handle.parameter)
    return count * spread.size if spread else count


def _count_packed(module: Any) -> int:
    """Weights that are not parameters at all."""
    if "qweight" in module._buffers and hasattr(module, "in_features"):  # GPTQ and AWQ.
        bias = module._buffers.get("bias")
        return int(module.in_features * module.out_features) + (0 if bias is None else bias.numel())
    getters = [getattr(type(module), name, None) for name in ("weight", "bias")]
    if type(module).__module__.startswith("torch.ao.nn.") and callable(getters[0]):
        return sum(tensor.numel() for get in getters if callable(get) and (tensor := get(module)) is not None)
    return 0


def print_trainable_parameters(model: nn.Module) -> None:
    """Print the result of ``count_parameters``, once per job.

    Only rank 0 prints, and the other ranks need not call.

    Args:
        model: The model, wrapped or not.

    Raises:
        ArgumentError: ``model`` is not a module.
        ShardingError: As for ``count_parameters``.
    """
    trainable, total = count_parameters(model)
    ranks.print0(f"trainable parameters: {trainable:,} of {total:,} ({100 * trainable / max(total, 1):.4g}%)")


def get_trainable_state_dict(
    model: nn.Module, *, submodule: str = "", all_ranks: bool = False
) -> dict[str, torch.Tensor]:
    """Gather whole copies of a model's trainable parameters, such as its adapters, on the CPU.

    Every rank must call.

    Args:
        model: The model, wrapped or not. A PEFT model keeps its own names.
        submodule: The name of a part, such as ``"student"``, to export alone and without that prefix.
        all_ranks: Give every rank the result. Pipeline stages must set it, and each then gets its own stage.

    Returns:
        The tensors by name on rank 0, with tied ones still tied. The other ranks get ``{}``, unless ``all_ranks``.

    Raises:
        ArgumentError: The model has no such submodule.
        ShardingError: The layout is not supported, or the ranks hold different parameters and ``all_ranks`` is off.
    """
    model = strip_wrappers(model)
    modules = {prefix[:-1]: module for prefix, module in plain_modules(model)}
    if submodule not in modules:
        children = ", ".join(name for name, _ in model.named_children())
        raise ArgumentError(f"The model has no submodule {submodule!r}. Its children are: {children}.")
    model, call = strip_wrappers(modules[submodule]), "get_trainable_state_dict"
    named = {name: each for name, each in named_tensors(model) if isinstance(each, nn.Parameter) and each.requires_grad}
    handles = sharding.named_handles(named)
    with Uninterrupted():
        return parts.export(parts.whole_model(model, handles, call), call, all_ranks=all_ranks)
