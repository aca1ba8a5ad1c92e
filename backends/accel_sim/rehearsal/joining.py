"""Starting a process group with nobody else there."""

from __future__ import annotations

import datetime
import functools
import importlib
import inspect
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo
import torch.distributed as dist

from accel_sim.rehearsal import native, record

_PATIENCE_SECONDS = 2  # For a key in the store, which another thread might still set.
world_size = 1  # As the script made it.
on_unchosen_card: record.Where | None = None  # The first collective, if the script had set no device by then.
_has_chosen_card = False


def _keep_gloo_alone() -> None:
    """The process group keeps its size. The library beneath it, which no collective reaches, has one member."""
    gloo: Any = dist.ProcessGroupGloo
    start = gloo.__init__

    def start_alone(library: Any, store: Any, rank: int, size: int, *arguments: Any, **options: Any) -> None:
        global world_size
        world_size = max(world_size, size)
        start(library, dist.HashStore(), 0, 1, *arguments, **options)

    gloo.__init__ = start_alone


def _without_waiting(method: Callable[..., Any], store: Any, keys: Any, *arguments: Any) -> Any:
    wanted = [keys] if isinstance(keys, str) else keys
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not store.check(wanted):
        if time.monotonic() > deadline:
            record.on_refusal(f"It waits for another rank to put {wanted[0]!r} in the job's store, and none will.")
        time.sleep(0.01)
    return method(store, keys, *arguments)


def _keep_stores_alone() -> None:
    rendezvous: Any = importlib.import_module("torch.distributed.rendezvous")
    rendezvous._create_c10d_store = lambda *arguments, **options: dist.HashStore()
    for name in ("get", "wait", "multi_get"):
        method = getattr(dist.Store, name)
        setattr(dist.Store, name, lambda *arguments, method=method: _without_waiting(method, *arguments))
    server: Any = dist.TCPStore
    serve = server.__init__
    server.__init__ = lambda store, *arguments, **options: serve(
        store, "127.0.0.1", 0, is_master=True, timeout=datetime.timedelta(minutes=1), wait_for_workers=False
    )


def _run_first_only(
    fn: Callable[..., Any], args: Sequence[Any] = (), nprocs: int = 1, join: bool = True, *rest: Any, **options: Any
) -> None:
    """In place of ``torch.multiprocessing.spawn``."""
    if not join:
        record.on_refusal(
            "It starts its ranks with join=False, and carries on beside them. Rehearse one rank's script."
        )
    fn(0, *args)


def _refuse_to_start_ranks() -> None:
    """As Lightning would. Each rank would build the whole model on the host, with real values."""
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_unless_a_rank(*arguments: Any, **options: Any) -> None:
        variables = inspect.signature(start).bind(*arguments, **options).arguments.get("env") or {}
        if any(variables.get(name, "0") not in ("0", os.environ.get(name)) for name in ("RANK", "LOCAL_RANK")):
            record.on_refusal("It starts its other ranks as processes. Pass --ranks, so that it finds them started.")
        start(*arguments, **options)

    subprocess.Popen.__init__ = start_unless_a_rank  # type: ignore[method-assign]


def check_card_was_chosen() -> None:
    """Card 0 is right for rank 0 either way, so only the missing call shows that the other ranks would share it."""
    global on_unchosen_card
    machine = native.machine
    is_alone = os.environ.get("LOCAL_WORLD_SIZE") == "1" or machine.mask() is not None
    if not (_has_chosen_card or is_alone or machine.has("second-index")):
        on_unchosen_card = on_unchosen_card or record.here()


def _watch_choice_of_card(owner: Any, name: str) -> None:
    choose = getattr(owner, name)

    def note_and_choose(index: int) -> None:
        global _has_chosen_card
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
        _has_chosen_card |= any(name.startswith("set_device") for name in callers)  # Not a passing `with device(0)`.
        choose(index)

    setattr(owner, name, note_and_choose)


def install() -> None:
    _watch_choice_of_card(native.machine, "set_device")
    _watch_choice_of_card(torch._C, "_accelerator_setDeviceIndex")
    _keep_gloo_alone()
    _keep_stores_alone()
    _refuse_to_start_ranks()
    for module in (torch.multiprocessing, importlib.import_module("torch.multiprocessing.spawn")):
        for name in ("spawn", "start_processes"):
            setattr(module, name, _run_first_only)
