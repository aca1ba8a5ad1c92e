"""Destroying process groups without hanging."""

from __future__ import annotations

import atexit
import sys
import time
import weakref
from typing import Any

import torch.distributed as dist

from accel.device.binding import get_backend

_EXIT_WAIT_SECONDS = 5

_libraries: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def free_gloo_after(group: Any) -> None:
    """Keep ``destroy_process_group()`` from hanging on gloo.

    In torch 2.6 a group that frees gloo holds the GIL while it joins gloo's threads, and they need the GIL to drop the
    last collective's tensors. gloo's own Python object gives the GIL up first, so it is made the last owner.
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
    on_gloo = backend.collectives == "gloo" or backend.simulated  # Its threads can abort a process that exits.
    if on_gloo or (backend.destroy_group_at_exit and _all_ranks_are_exiting()):
        for group in dist.distributed_c10d._world.pg_map:
            free_gloo_after(group)
        dist.destroy_process_group()


def _all_ranks_are_exiting() -> bool:
    """Give the same answer on every rank.

    ncclCommDestroy waits for the node's other ranks. A rank that calls ``sys.exit(1)`` alone must not wait there,
    because the launcher ends the job only once that rank is gone.
    """
    store = dist.PrefixStore("accel/exit", dist.distributed_c10d._get_default_store())
    deadline = time.monotonic() + _EXIT_WAIT_SECONDS
    try:
        is_last = store.add("arrived", 1) == dist.get_world_size()
        while not is_last and not store.check(["verdict"]) and time.monotonic() < deadline:
            time.sleep(0.01)
        return store.compare_set("verdict", "", "all" if is_last else "some") == b"all"  # The first to write decides.
    except RuntimeError:  # The rank that hosted the store has gone.
        return False
