"""Memory figures. The process owns the whole card as one pool, and there is no cache to empty."""

from __future__ import annotations

from typing import Any

from accel_sim.core.library import Usage
from accel_sim.vendors.gaudi.machine import machine

__all__ = [
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "memory_usage",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
]


def _usage(device: Any) -> Usage:
    machine.take()
    return machine.usage(device)


def memory_stats(device: Any = None) -> dict[str, int]:
    usage = _usage(device)
    return {"Limit": machine.memory, "InUse": usage.allocated, "MaxInUse": usage.peak, "NumAllocs": usage.allocations}


def memory_allocated(device: Any = None) -> int:
    return memory_stats(device)["InUse"]


def max_memory_allocated(device: Any = None) -> int:
    return memory_stats(device)["MaxInUse"]


def memory_reserved(device: Any = None) -> int:
    return memory_stats(device)["Limit"]


max_memory_reserved = memory_cached = max_memory_cached = memory_reserved
memory_usage = memory_allocated


def memory_summary(device: Any = None) -> str:
    return "".join(f"{name:<10}{value:>16}\n" for name, value in memory_stats(device).items())


def mem_get_info(device: Any = None) -> tuple[int, int]:
    return machine.memory - memory_allocated(device), machine.memory


def reset_peak_memory_stats(device: Any = None) -> None:
    _usage(device).peak = memory_allocated(device)


def reset_accumulated_memory_stats(device: Any = None) -> None:
    _usage(device).allocations = 0


if machine.since("1.24"):  # Unconfirmed: perhaps sooner.
    __all__ += ["formatted_memory_stats"]
    formatted_memory_stats = memory_summary
