"""Destroying process groups without hanging."""

import atexit
import sys
import weakref
from typing import Any

import torch.distributed as dist

from accel.device.binding import get_backend
from accel.distributed.store import Exchange

_EXIT_WAIT_SECONDS = 5

_libraries: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def free_gloo_after(group: Any) -> None:
    """Keep ``destroy_process_group()`` from hanging on gloo.

    In torch 2.6 a group that frees gloo holds the GIL while it joins gloo's threads, and they need the GIL to drop the
    last collective's tensors. gloo's own Python object gives the GIL up first, so it is made the last owner.
    See https://github.com/pytorch/pytorch/pull/154976.
    """
    if group not in _libraries:
        on_gloo = dist.get_backend(group) == "gloo" or get_backend().simulated
        _libraries[group] = [group._get_backend(device) for device in group._device_types] if on_gloo else []


def shut_down_at_exit() -> None:
    atexit.unregister(_shut_down)  # The group may have been started before.
    atexit.register(_shut_down)


def _shut_down() -> None:
    if not dist.is_initialized() or hasattr(sys, "last_value"):  # After a crash, waiting could hang.
        return
    backend = get_backend()
    # gloo's threads can abort a process that exits with a live group: https://github.com/pytorch/pytorch/pull/179291
    on_gloo = backend.collectives == "gloo" or backend.simulated
    if on_gloo or (backend.destroy_group_at_exit and _all_ranks_are_exiting()):
        for group in dist.distributed_c10d._world.pg_map:
            free_gloo_after(group)
        dist.destroy_process_group()


def _all_ranks_are_exiting() -> bool:
    """Give the same answer on every rank.

    ncclCommDestroy waits for the node's other ranks. A rank that calls ``sys.exit(1)`` alone must not wait there,
    because the launcher ends the job only once that rank is gone.
    """
    exchange = Exchange("exit")
    try:
        is_last = exchange.count("arrived") == dist.get_world_size()
        if not is_last:
            exchange.has("all arrived", _EXIT_WAIT_SECONDS)
        all_arrived = exchange.decide("all arrived", is_last)  # A rank that tires of waiting decides against.
        exchange.leave(_EXIT_WAIT_SECONDS if all_arrived else 0)
        return bool(all_arrived)
    except RuntimeError:  # The rank that hosted the store has gone.
        return False
