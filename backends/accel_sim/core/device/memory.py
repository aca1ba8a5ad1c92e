"""Memory figures. Nothing is cached, so what is reserved is what is allocated."""

from __future__ import annotations

from typing import Any

from accel_sim.core.machine import Machine

__all__ = [
    "empty_cache",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
]

machine = Machine.instance


def empty_cache() -> None:
    pass


def memory_allocated(device: Any = None) -> int:
    return machine.usage(device).allocated


def max_memory_allocated(device: Any = None) -> int:
    return machine.usage(device).peak


def reset_peak_memory_stats(device: Any = None) -> None:
    usage = machine.usage(device)
    usage.peak = usage.allocated


def reset_accumulated_memory_stats(device: Any = None) -> None:
    machine.usage(device).allocations = 0


memory_reserved = memory_cached = memory_allocated
max_memory_reserved = max_memory_cached = max_memory_allocated
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


def memory_stats(device: Any = None) -> dict[str, int]:
    if not machine.is_initialized():
        return {}
    usage = machine.usage(device)
    stats = {"allocation.all.allocated": usage.allocations, "num_alloc_retries": 0}
    for kind in ("active", "allocated", "reserved"):
        stats.update({f"{kind}_bytes.all.current": usage.allocated, f"{kind}_bytes.all.peak": usage.peak})
    return stats


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    return "".join(f"{name:<30}{value:>16}\n" for name, value in memory_stats(device).items())


def mem_get_info(device: Any = None) -> tuple[int, int]:
    machine.take()
    return machine.memory - memory_allocated(device), machine.memory


def set_per_process_memory_fraction(fraction: float, device: Any = None) -> None:
    machine.checked_index(device)
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    machine.settings.memory = int(machine.memory * fraction)
