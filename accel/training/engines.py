"""The two ways in which a ``Stepper`` runs passes and updates: by itself, or through DeepSpeed."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from accel.device.binding import get_backend, get_device
from accel.device.runtime import training_dtype
from accel.distributed.communicator import Communicator
from accel.distributed.reduction import reduce_number
from accel.errors import AccelError, AccelWarning, ArgumentError
from accel.sharding import deepspeed_engine
from accel.sharding.gradients import Gradients, Reductions
from accel.training.loss_scale import LossScale
from accel_backends import Limit


@dataclasses.dataclass
class Settings:
    """``Stepper``'s keywords, with None where the user left them out."""

    dtype: torch.dtype | None
    accumulate: int | None
    clip: float | None
    skip_nonfinite: bool
    reduce_every_pass: bool | None


class TorchEngine:
    """One process, DDP or FSDP2."""

    scheduler = None  # Only DeepSpeed may have one of its own.

    def __init__(self, model: nn.Module, optimizer: Any, settings: Settings) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ArgumentError(f"optimizer must be a torch optimizer, but is {optimizer!r}. Pass the model's.")
        self.optimizer, self.accumulate, self._clip = optimizer, settings.accumulate or 1, settings.clip
        self._reductions = Reductions(model, self._parameters(), settings.reduce_every_pass)
        self.has_fixed_parameters = self._reductions.has_fixed_parameters
        sharded_dtype = self._reductions.compute_dtype()
        _require_agreement("FSDP2's mp_policy", dtype=(settings.dtype, sharded_dtype or settings.dtype))
        self.dtype = training_dtype(sharded_dtype or settings.dtype)
        self._loss_scale = LossScale() if self.dtype is torch.float16 else None
        self._may_skip = settings.skip_nonfinite or self._loss_scale is not None
        self._saturates = self._loss_scale is not None and get_backend().find_limit(Limit.SATURATION) is not None
        self.norm: torch.Tensor | float | None = None
        if any(each.requires_grad and each.dtype is torch.float16 for each in self._parameters()):
            raise ArgumentError(
                "The optimizer has float16 weights, in which small updates vanish. Keep the model in float32, and "
                "pass dtype=torch.float16."
            )

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(get_device().type, self.dtype)

    def prepare_pass(self, is_last: bool) -> None:
        self._reductions.prepare_pass(is_last)

    def backward(self, loss: torch.Tensor, is_first: bool, is_last: bool) -> None:
        self._reductions.watch.watch_trainable()
        if is_last:
            self._reductions.require_reduction()
        if self._saturates and is_first:
            get_backend().take_overflow_flag()  # Forward passes saturate harmlessly, as in masked attention.
        factor = (self._loss_scale.scale if self._loss_scale else 1) / self.accumulate
        (loss if factor == 1 else loss.float() * factor).backward()

    def update(self) -> bool:
        """Clip and step, unless the gradients are not finite. Returns whether it stepped."""
        self._reductions.watch.require_same_on_all_ranks()
        is_finite = True
        if self._may_skip or self._clip:
            is_finite = self._unscale_and_clip()
        if is_finite:
            self.optimizer.step()
        self.optimizer.zero_grad()
        if self._loss_scale:
            self._loss_scale.update(overflowed=not is_finite)
        return is_finite

    def _unscale_and_clip(self) -> bool:
        if not (gradients := Gradients(self._parameters())):
            raise AccelError(
                "The loss gave no gradient to any of the optimizer's parameters. Build the optimizer from this "
                "model, after sharding or moving it."
            )
        scale = self._loss_scale.scale if self._loss_scale else 1
        norm = gradients.norm() if scale == 1 else gradients.norm() / scale
        self.norm = norm
        if self._may_skip:
            self.norm = math.inf if self._has_saturated() else norm.item()
            if not math.isfinite(self.norm):
                return False
        if self._clip and (not self._may_skip or self.norm > self._clip):
            gradients.multiply((self._clip / (norm + 1e-6)).clamp(max=1) / scale)
        elif scale != 1:
            gradients.multiply(torch.ones_like(norm) / scale)
        return True

    def _has_saturated(self) -> bool:
        """Where an overflow gives the largest finite value, only the card's flag shows it."""
        return self._saturates and bool(reduce_number(get_backend().take_overflow_flag(), "max", Communicator()))

    def get_loss_scale(self) -> dict[str, Any] | None:
        return dataclasses.asdict(self._loss_scale) if self._loss_scale else None

    def restore(self, steps: int, skipped: int, loss_scale: Mapping[str, Any] | None) -> None:
        if self._loss_scale and loss_scale:
            self._loss_scale = LossScale(loss_scale["scale"], loss_scale["good_steps"])


class DeepSpeedEngine:
    """DeepSpeed scales, accumulates, clips and skips by its own configuration."""

    has_fixed_parameters = True

    def __init__(self, engine: Any, optimizer: Any, settings: Settings) -> None:
        self._engine, self.optimizer, self.scheduler = engine, engine.basic_optimizer, engine.lr_scheduler
        if self.optimizer is None or not any(optimizer is each for each in (None, self.optimizer, engine.optimizer)):
            raise ArgumentError("The engine does not step this optimizer. Give it to deepspeed.initialize() too.")
        self.dtype, self.accumulate = deepspeed_engine.compute_dtype(engine), engine.gradient_accumulation_steps()
        _require_agreement(
            "DeepSpeed's configuration",
            dtype=(settings.dtype, self.dtype),
            accumulate=(settings.accumulate, self.accumulate),
            clip=(settings.clip, engine.gradient_clipping()),
        )
        if engine.micro_steps % self.accumulate:
            raise ArgumentError("The engine is in the middle of an accumulation. Make the Stepper between two steps.")
        if self.dtype is torch.float16 and get_backend().find_limit(Limit.SATURATION):
            message = 'This card saturates in float16, so DeepSpeed cannot see an overflow. Prefer "ddp" or "fsdp2".'
            warnings.warn(message, AccelWarning, stacklevel=3)
        self._autocast, self._watch = deepspeed_engine.AutocastInside(engine), deepspeed_engine.watch_gradients(engine)
        # In float32 and without ZeRO, the engine steps the bare optimizer and never looks at the gradients.
        self._must_check = (
            settings.skip_nonfinite and engine.optimizer is self.optimizer and self.dtype is torch.float32
        )
        self._must_ask = settings.skip_nonfinite and deepspeed_engine.overlooks_overflow(engine)
        self.norm: torch.Tensor | float | None = None

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        with torch.autocast(get_device().type, self.dtype), self._autocast.kept():
            yield

    def prepare_pass(self, is_last: bool) -> None:
        """The engine counts the passes itself."""

    def backward(self, loss: torch.Tensor, is_first: bool, is_last: bool) -> None:
        if self._engine.is_gradient_accumulation_boundary() != is_last:
            raise AccelError(
                "The engine has counted other passes than the Stepper. Leave engine.step() to the Stepper."
            )
        self._engine.backward(loss.float())
        if not is_last:
            self._engine.step()  # It only counts the pass.

    def update(self) -> bool:
        self._watch.require_same_on_all_ranks()
        if self._must_check and not Gradients(list(self._engine.parameters())).norm().isfinite():
            self._engine.zero_grad()
            deepspeed_engine.count_skip(self._engine)
            self.norm = math.inf
            return False
        if self._must_ask:
            self._engine.optimizer.check_overflow()
        self._engine.step()
        stepped = bool(self._engine.was_step_applied())
        self.norm = self._engine.get_global_grad_norm() if stepped else math.inf
        return stepped

    def get_loss_scale(self) -> dict[str, Any] | None:
        return deepspeed_engine.get_loss_scale(self._engine.optimizer)

    def restore(self, steps: int, skipped: int, loss_scale: Mapping[str, Any] | None) -> None:
        deepspeed_engine.set_counts(self._engine, steps, skipped)
        if loss_scale:
            deepspeed_engine.set_loss_scale(self._engine.optimizer, loss_scale)


def _require_agreement(source: str, **given_and_found: tuple[Any, Any]) -> None:
    for name, (given, found) in given_and_found.items():
        if given is not None and given != found:
            raise ArgumentError(f"{name} is {given}, but {source} has {found}. Make them equal, or leave {name} out.")
