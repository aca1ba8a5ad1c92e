"""The default device module, shaped like ``torch.cuda``. A stand-in package may build its own from the same parts.

Import it only once the machine exists.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from accel_sim.core.device import cards
from accel_sim.core.device.cards import *  # noqa: F403
from accel_sim.core.device.memory import *  # noqa: F403
from accel_sim.core.device.random import *  # noqa: F403
from accel_sim.core.device.streams import *  # noqa: F403
from accel_sim.core.machine import Machine

_machine = Machine.instance

# torch calls these on a plugin's device module.
_lazy_init = _machine.take
_lazy_call = _machine.when_initialized
_is_in_bad_fork = _machine.in_bad_fork
get_amp_supported_dtype = _machine.autocast_dtypes


def __getattr__(name: str) -> Any:
    if name == "default_generators":
        return _machine.generators()
    if name == "_initialized":  # Activation checkpointing saves the generator only if this is true.
        return _machine.is_initialized()
    raise AttributeError(f"module 'torch.{_machine.device_type}' has no attribute {name!r}")


def get_device_name(device: Any = None) -> str:
    return cards.product_name(device)


def get_device_properties(device: Any = None) -> SimpleNamespace:
    return SimpleNamespace(name=get_device_name(device), total_memory=_machine.memory)
