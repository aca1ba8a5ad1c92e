from __future__ import annotations

import typing as _typing

from accel_sim.vendors.gaudi.machine import machine as _machine
from habana_frameworks.torch import hpu  # noqa: F401
from habana_frameworks.torch._unmodelled import unmodelled as _unmodelled

_closures: list[tuple[_typing.Any, tuple[_typing.Any, ...]]] = []


def mark_step(device_str: str = "", sync: bool = False) -> None:
    _machine.native.sim_flush()
    while _closures:
        closure, arguments = _closures.pop(0)
        closure(*arguments)


def add_step_closure(closure: _typing.Any, args: tuple[_typing.Any, ...] = ()) -> None:
    if _machine.has("step-closure"):
        _machine.enforce("step-closure")
    else:
        _closures.append((closure, args))


if _machine.since("1.24"):
    globals().update(_unmodelled("hpu_inference_set_env", "hpu_inference_reset_env"))
