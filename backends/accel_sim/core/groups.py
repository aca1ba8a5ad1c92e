"""The kinds of limit that concern starting and using process groups."""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import re
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

if TYPE_CHECKING:
    from accel_sim.core.machine import Machine

_gloo_of: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def install(machine: Machine) -> None:
    def check_init_process_group(given: dict[str, Any]) -> None:
        if "device_id" in given:
            machine.enforce("group-device-id")
        if "backend" not in given:
            machine.enforce("group-no-backend")

    def check_new_group(given: dict[str, Any]) -> None:
        for option in ("use_local_synchronization", "group_desc", "device_id"):
            if option in given:
                machine.enforce("new-group-options", option)

    def check_ddp(given: dict[str, Any]) -> None:
        if given.get("device_ids"):
            machine.enforce("ddp-device-ids")

    if machine.has("group-device-id") or machine.has("group-no-backend"):
        _check_calls(dist, "init_process_group", check_init_process_group)
    if machine.has("new-group-options"):
        _check_calls(dist, "new_group", check_new_group)
    if machine.has("ddp-device-ids"):
        _check_calls(DistributedDataParallel, "__init__", check_ddp)
    _check_calls(dist, "destroy_process_group", lambda given: _keep_groups_from_freeing_gloo())
    _keep_ddp_from_freeing_gloo()
    atexit.register(_wait_for_gloo)


class _Libraries(list[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()  # DDP can be pickled and copied.


def _libraries_of(group: Any) -> _Libraries:
    return _Libraries(map(group._get_backend, group._device_types))


def _keep_groups_from_freeing_gloo() -> None:
    """``destroy_process_group()`` must not hang here if it does not on a card.

    In torch 2.6 a group would free gloo, and hold the GIL while it joins gloo's threads. They need the GIL to drop the
    last collective's tensors. gloo's own Python object gives the GIL up first, so it is made to outlive the group.
    """
    for group in dist.distributed_c10d._world.pg_map:
        _gloo_of[group] = _libraries_of(group)


def _keep_ddp_from_freeing_gloo() -> None:
    """A script may drop its DDP after destroying the group, and DDP's reducer would then hang in the same way."""
    make_reducer = DistributedDataParallel._ddp_init_helper

    @functools.wraps(make_reducer)
    def make_reducer_first(ddp: Any, *args: Any, **kwargs: Any) -> None:
        make_reducer(ddp, *args, **kwargs)
        vars(ddp).pop("_simulated_libraries", None)  # Attributes are dropped in the order in which they were set.
        ddp._simulated_libraries = _libraries_of(ddp.process_group)

    DistributedDataParallel._ddp_init_helper = make_reducer_first  # type: ignore[method-assign, assignment]


def _wait_for_gloo() -> None:
    """gloo's threads take the GIL to drop the last collective's tensors, which aborts a Python that is shutting down.

    They outlive ``destroy_process_group()`` while a mesh holds the group. One that sleeps with the GIL free is done.
    """
    idle_looks, deadline = 0, time.monotonic() + 5
    while idle_looks < 2 and time.monotonic() < deadline and (states := _states_of_gloo_threads()):
        idle_looks = idle_looks + 1 if set(states) == {"S"} else 0
        time.sleep(0.005)


def _states_of_gloo_threads() -> list[str]:
    states = []
    for path in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # The thread has just ended.
            states += re.findall(r"\(pt_gloo_runloop\) (\w)", path.read_text())
    return states


def _check_calls(owner: Any, name: str, check: Callable[[dict[str, Any]], None]) -> None:
    """Show ``check`` the arguments of each call, by name. Like a vendor's, the wrapper displays torch's signature."""
    original = getattr(owner, name)
    names = list(inspect.signature(original).parameters)

    @functools.wraps(original)
    def checked(*arguments: Any, **options: Any) -> Any:
        check(dict(zip(names, arguments, strict=False), **options))
        return original(*arguments, **options)

    setattr(owner, name, checked)
