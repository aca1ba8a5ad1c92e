"""The card's peak, and what it was made of. native/ledger.h adds up the roles that this module gives to blocks."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from accel_sim.rehearsal import native, record, weights
from accel_sim.rehearsal.record import Where

ROLES = ("activations", "weights", "gradients", "optimizer_state", "other", "gathered")  # The last is told as "other".
# What these allocate is a buffer or a temporary, unless it turns out to be a weight, a gradient or state.
_NOT_ACTIVATIONS = (
    *("torch.optim.", "torch.nn.utils.clip_grad", "torch.nn.parallel.", "torch.distributed.fsdp.", "torch.amp."),
    *("torch.distributed.utils", "deepspeed.runtime.", "deepspeed.ops.", "accel.ema.", "accel.sharding."),
    "accel.training.",
)
_COMPUTING = ("deepspeed.runtime.zero.linear", "deepspeed.runtime.activation_checkpointing")
_PASSING_ON = (
    *("torch.distributed.tensor.", "torch._ops", "torch._tensor", "torch._compile", "torch._utils", "torch.storage"),
    "deepspeed.utils.nvtx",
)
_GROWTH_BETWEEN_LOOKS = 1.01

# Gives the roles of tensors that a sharding library keeps out of sight. accel, which knows them, sets it.
hidden_tensors: Callable[..., Iterable[tuple[str, Any]]] = lambda *arguments, **options: ()  # noqa: E731
peak_at = Where("", "")
first_over_capacity: Where | None = None
_peak_at_last_look = 0


def set_role(role: str, values: Iterable[Any]) -> None:
    number = ROLES.index(role)
    for value in values:
        for part in native.plain_parts(value) if isinstance(value, Tensor) else ():
            native.library.sim_set_role(native.address(part), number)


def look(optimizer: torch.optim.Optimizer | None = None) -> None:
    """Give roles to the blocks that can be recognised now. A block keeps its role until it is freed."""
    global _peak_at_last_look
    with torch._C.DisableTorchFunction():
        modules = list(weights.modules.values())
        parameters: list[Any] = [each for module in modules for each in module._parameters.values() if each is not None]
        stepped = []
        if optimizer is not None:
            _peak_at_last_look = 0
            stepped = [each for group in optimizer.param_groups for each in group["params"]]
            # What it steps in place of the modules' parameters are master copies.
            set_role("optimizer_state" if parameters else "weights", stepped)
            set_role("optimizer_state", tree_leaves(list(optimizer.state.values())))
        set_role("gradients", (each.grad for each in (*parameters, *stepped) if each.is_leaf))
        set_role("weights", (*parameters, *(each for module in modules for each in module._buffers.values())))
        for role, tensor in hidden_tensors(parameters, with_optimizers=optimizer is not None):
            set_role(role, [tensor])


def _role_by_maker() -> str:
    module = next((name for name in map(record.module_of, record.frames()) if not name.startswith(_PASSING_ON)), "")
    if module == "torch.nn.modules.module":  # It is moving or casting a model.
        return "weights"
    if not module.startswith(_NOT_ACTIVATIONS) or module.startswith(_COMPUTING):
        return "activations"
    return "gathered" if torch._C._current_graph_task_id() != -1 or record.depth_in_modules() else "other"


def _on_allocation(new_peak: str) -> None:
    global peak_at, _peak_at_last_look
    if new_peak != "0":
        peak_at = record.here()
        if int(new_peak) > _GROWTH_BETWEEN_LOOKS * _peak_at_last_look:
            _peak_at_last_look = int(new_peak)
            look()
    native.library.sim_name_new_block(ROLES.index(_role_by_maker()))


def _on_over_capacity(detail: str) -> None:
    """The rehearsal carries on, to tell by how much the job does not fit."""
    global first_over_capacity
    if any(record.module_of(frame) == "accelerate.utils.memory" for frame in record.frames()):
        native.machine.refuse("out-of-memory", detail)  # It is searching for a batch size, and will try a smaller one.
    first_over_capacity = first_over_capacity or record.here()


def peak_by_role() -> dict[str, int]:
    look()
    split = (ctypes.c_int64 * len(ROLES))()
    native.library.sim_split_peak(split)
    found = dict(zip(ROLES, split, strict=True))
    found["other"] += found["gathered"]
    return {role: found[role] for role in ("weights", "gradients", "optimizer_state", "activations", "other")}


def install() -> None:
    native.on("allocated", _on_allocation)
    native.on("out-of-memory", _on_over_capacity)
