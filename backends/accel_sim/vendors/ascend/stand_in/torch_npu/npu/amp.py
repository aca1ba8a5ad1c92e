"""``torch.npu.amp``."""

from __future__ import annotations

import functools as _functools
import typing as _typing

import torch as _torch

from accel_sim.vendors.ascend.machine import machine as _machine


class autocast(_torch.autocast):
    def __init__(self, enabled: bool = True, dtype: _torch.dtype = _torch.float16, cache_enabled: bool = True) -> None:
        super().__init__("npu", enabled=enabled, dtype=dtype, cache_enabled=cache_enabled)


class GradScaler(_torch.amp.GradScaler):
    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = dynamic

    def scale(self, outputs: _typing.Any) -> _typing.Any:
        if self._enabled and isinstance(outputs, _torch.Tensor) and outputs.device.type != "npu":
            raise ValueError("The NPU's GradScaler scales only NPU tensors. Move the loss, or disable the scaler.")
        return super().scale(outputs)

    def update(self, new_scale: _typing.Any = None) -> None:
        super().update(self.get_scale() if self._enabled and not self._dynamic and new_scale is None else new_scale)

    def state_dict(self) -> dict[str, _typing.Any]:
        return {**super().state_dict(), "dynamic": self._dynamic} if self._enabled else {}

    def load_state_dict(self, state_dict: dict[str, _typing.Any]) -> None:
        super().load_state_dict(state_dict)
        if self._enabled and "dynamic" not in state_dict:  # As in a state saved by torch's own scaler.
            _machine.enforce("scaler-state", "dynamic")
        self._dynamic = state_dict.get("dynamic", self._dynamic)


def custom_fwd(fwd: _typing.Any = None, *, cast_inputs: _torch.dtype | None = None) -> _typing.Any:
    decorate = _functools.partial(_torch.amp.custom_fwd, device_type="npu", cast_inputs=cast_inputs)
    return decorate if fwd is None else decorate(fwd)


def custom_bwd(bwd: _typing.Any) -> _typing.Any:
    return _torch.amp.custom_bwd(bwd, device_type="npu")
