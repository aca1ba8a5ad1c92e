"""What a training step and a checkpoint need of a DeepSpeed engine, beyond its parameters."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from accel.device.binding import get_device
from accel.errors import ShardingError
from accel.sharding import masters
from accel.sharding.gradients import GradientWatch
from accel.sharding.internals import deepspeed_module, private


def find_engine(model: nn.Module) -> Any:
    """The engine that ``model`` is or wraps, or None."""
    module = deepspeed_module("runtime.engine")
    engine = next((each for each in model.modules() if module and isinstance(each, module.DeepSpeedEngine)), None)
    if engine is not None and private(engine, "pipeline_parallelism"):
        raise ShardingError("DeepSpeed's pipeline engine runs whole steps itself. Call its train_batch() instead.")
    return engine


def compute_dtype(engine: Any) -> torch.dtype:
    if getattr(engine, "torch_autocast_enabled", bool)():
        return engine.torch_autocast_dtype() or torch.get_autocast_dtype(get_device().type)
    return engine.get_data_types()[0]


class AutocastInside:
    """On CUDA alone, the engine turns its caller's autocast off. This turns it on again, as on every other device.

    See ``autocast_if_enabled`` in https://github.com/deepspeedai/DeepSpeed/blob/v0.18.2/deepspeed/runtime/torch_autocast.py
    """

    def __init__(self, engine: Any) -> None:
        self._wanted, self._device_type = False, get_device().type
        engine.module.register_forward_pre_hook(self._turn_on)
        if module := sys.modules.get("deepspeed.runtime.torch_autocast"):
            vars(module)["_WARNED_NESTED_AUTOCAST"] = True  # It would say that autocast is off.

    def _turn_on(self, *_: object) -> None:
        if self._wanted:
            torch.set_autocast_enabled(self._device_type, True)  # The engine's own context undoes this.

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        before, self._wanted = self._wanted, torch.is_autocast_enabled(self._device_type)
        try:
            yield
        finally:
            self._wanted = before


def watch_gradients(engine: Any) -> GradientWatch:
    """ZeRO-1 and ZeRO-2 add up the ranks' gradients by position, even if those belong to different parameters."""
    stage, is_plain = engine.zero_optimization_stage(), not engine.has_moe_layers and engine.mp_world_size == 1
    return GradientWatch(
        engine.module.parameters() if stage in (1, 2) and is_plain and engine.dp_world_size > 1 else (),
        f"ZeRO-{stage}",
        'Use "fsdp2", or "ddp" with options={"find_unused_parameters": True}.',
        in_order=stage == 2,
    )


def overlooks_overflow(engine: Any) -> bool:
    """Whether ZeRO would step on a gradient that is not finite, unless its ``check_overflow()`` is called first.

    Older releases call that only in float16, but skip the update in any dtype once it has found something.
    """
    if hasattr(deepspeed_module("runtime.utils"), "is_invalid_grad_norm") or engine.fp16_enabled():
        return False
    return hasattr(engine.optimizer, "check_overflow") and not getattr(engine.optimizer, "check_grad_overflow", False)


def set_counts(engine: Any, steps: int, skipped: int) -> None:
    engine.global_steps, engine.skipped_steps = steps + skipped, skipped
    engine.micro_steps = engine.global_steps * engine.gradient_accumulation_steps()
    engine.global_samples = engine.global_steps * engine.train_batch_size()


def count_skip(engine: Any) -> None:
    set_counts(engine, engine.global_steps - engine.skipped_steps, engine.skipped_steps + 1)


def is_wrapper(optimizer: Any) -> bool:
    module = deepspeed_module("runtime.base_optimizer")
    return module is not None and isinstance(optimizer, module.DeepSpeedOptimizer)


def wrapper_of(optimizer: Any) -> Any:
    """DeepSpeed's optimizer that is, or steps, this one. None if there is none."""
    if is_wrapper(optimizer):
        return optimizer
    groups = set(map(id, optimizer.param_groups))  # DeepSpeed replaces an Adagrad, but keeps its groups.
    wrappers = [each for each in masters.optimizers.find() if hasattr(each, "optimizer")]
    return next((each for each in wrappers if groups & set(map(id, each.optimizer.param_groups))), None)


def _dynamic_scaler(wrapper: Any) -> Any:
    """Where the optimizer keeps a loss scale that changes, which depends on its kind and release."""
    scaler = getattr(wrapper, "loss_scaler", None) or getattr(wrapper, "loss_scale_config", wrapper)
    return scaler if getattr(scaler, "dynamic", False) or getattr(scaler, "dynamic_loss_scale", False) else None


def get_loss_scale(wrapper: Any) -> dict[str, Any] | None:
    """In the terms of ``LossScale``, so that a run can move between DeepSpeed and torch."""
    if (scaler := _dynamic_scaler(wrapper)) is None:
        return None
    return {
        "scale": float(private(scaler, "cur_scale")),
        "good_steps": private(scaler, "cur_iter") - private(scaler, "last_overflow_iter") - 1,
        "hysteresis": getattr(scaler, "cur_hysteresis", None),
    }


def set_loss_scale(wrapper: Any, state: Mapping[str, Any]) -> None:
    if (scaler := _dynamic_scaler(wrapper)) is not None:
        scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter = state["scale"], state["good_steps"], -1
        if state.get("hysteresis") is not None and hasattr(scaler, "cur_hysteresis"):
            scaler.cur_hysteresis = min(state["hysteresis"], scaler.delayed_shift)
