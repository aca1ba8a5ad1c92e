"""The kinds of limit that concern torch's optimizers."""

from __future__ import annotations

import functools
import importlib
import weakref
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from accel_sim.core.machine import Machine

_flushes_at_last_step: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def install(machine: Machine) -> None:
    module: Any = importlib.import_module("torch.optim.optimizer")
    if machine.has("fused-adam-options") or machine.has("fused-with-scaler"):
        module.register_optimizer_step_pre_hook(functools.partial(_check_fused, machine))
    if machine.has("unmarked-step"):
        module.register_optimizer_step_pre_hook(functools.partial(_expect_mark_step, machine))
    if machine.has("no-card"):
        foreach_devices = module._get_foreach_kernels_supported_devices

        def ask_the_card() -> list[str]:
            """The vendor's package asks for the chip's name here, even for parameters on the CPU."""
            if not machine.device_count():
                machine.enforce("no-card")
            machine.take()
            return foreach_devices()

        module._get_foreach_kernels_supported_devices = ask_the_card


def _is_on_card(machine: Machine, group: dict[str, Any]) -> bool:
    return any(parameter.device.type == machine.device_type for parameter in group["params"])


def _check_fused(machine: Machine, optimizer: Any, *arguments: Any) -> None:
    groups = [group for group in optimizer.param_groups if group.get("fused") and _is_on_card(machine, group)]
    if not groups or not issubclass(type(optimizer), machine.fused_optimizers):
        return
    if isinstance(optimizer, (torch.optim.Adam, torch.optim.AdamW)):
        for option in ("maximize", "amsgrad"):
            if any(group.get(option) for group in groups):
                machine.enforce("fused-adam-options", option)
    if machine.has("fused-with-scaler") and getattr(optimizer, "found_inf", None) is not None:
        optimizer.grad_scale = optimizer.found_inf = None  # type: ignore[attr-defined]
        machine.enforce("fused-with-scaler")


def _expect_mark_step(machine: Machine, optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    flushes = machine.native.sim_flushes().contents.value
    never_flushed = _flushes_at_last_step.get(optimizer) == flushes
    _flushes_at_last_step[optimizer] = flushes
    if never_flushed and any(_is_on_card(machine, group) for group in optimizer.param_groups):
        machine.enforce("unmarked-step")
