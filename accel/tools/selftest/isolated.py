"""Experiments that need a process of their own. Each imports torch itself, since that import may be what fails."""

from __future__ import annotations

import json
import multiprocessing
import os
import sys
from datetime import timedelta

import accel
from accel.tools.selftest import children, results


def use_device() -> str:
    import torch

    torch.ones(2, device=os.environ["ACCEL_BACKEND"]).cpu()  # Not through accel, which would step in first.
    return "works"


def count_devices() -> str:
    import torch

    return f"{torch.get_device_module(os.environ['ACCEL_BACKEND']).device_count()} visible"


def import_vendor() -> str:
    __import__(sys.argv[2])
    return "works"


def use_after_fork() -> str:
    _must_work()
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(results.run("", use_device, "").seen), daemon=True)
    child.start()
    theirs.close()
    try:
        return str(ours.recv())
    except EOFError:
        return "the forked process died"


def exceed_memory() -> str:
    import torch

    _must_work()
    size = 2 * accel.memory_stats()["total"]
    torch.empty(size // 2**20, 2**18, device=accel.get_device())[0, :2].fill_(1).cpu()
    return "works"


def two_cards() -> str:
    import torch

    _must_work()
    first, second = (torch.ones(2, device=torch.device(accel.get_device().type, index)) for index in (0, 1))
    (first + second).cpu()
    return "works"


def share_a_card() -> str:
    import torch
    import torch.distributed as dist

    _must_work()
    backend, (folder, rank) = accel.get_backend(), sys.argv[3:]
    store = dist.FileStore(os.path.join(folder, "store"), 2)
    dist.init_process_group(
        backend.collectives, store=store, rank=int(rank), world_size=2, timeout=timedelta(seconds=60)
    )
    tensor = torch.ones(2, device=accel.get_device())
    dist.all_reduce(tensor)
    tensor.cpu()
    return "works"


def step_on_host() -> str:
    import torch

    weight = torch.ones(2, requires_grad=True)
    weight.sum().backward()
    torch.optim.AdamW([weight]).step()
    return "works"


def _must_work() -> None:
    """Otherwise a busy card's error would pass for the one that the rule expects."""
    try:
        accel.get_device()
        use_device()
    except Exception as error:
        raise results.Skip(f"the device could not be used at all: it {results.describe(error)}") from error


def main() -> None:
    tell = children.connect()
    name, function, expected = json.loads(sys.argv[1])
    probe = globals()[function]
    if probe is import_vendor:  # Importing accel has set this, to get round the very rule that is probed.
        os.environ.pop("HLS_MODULE_ID", None)

    def with_vendor() -> str:
        import_vendor()  # Gaudi's lazy mode is not loaded by torch.
        return str(probe())

    tell("result", results.run(name, with_vendor, expected))


if __name__ == "__main__":
    main()
