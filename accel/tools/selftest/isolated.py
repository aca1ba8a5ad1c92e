"""Probes that could spoil a process, and so get one of their own. The vendor's package has been imported."""

import multiprocessing
import os
from datetime import timedelta

import torch
import torch.distributed as dist

import accel
from accel.tools.selftest import results


def nothing_more() -> None:
    """For a limit that the import itself meets."""


def use_device() -> None:
    torch.ones(2, device=os.environ["ACCEL_BACKEND"]).cpu()  # Not through accel, which would step in first.


def count_devices() -> str:
    return f"{torch.get_device_module(os.environ['ACCEL_BACKEND']).device_count()} visible"


def use_after_fork() -> str:
    _working_device()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    context.Process(target=lambda: sender.send(results.run("", use_device, "").seen), daemon=True).start()
    sender.close()
    try:
        return str(receiver.recv())
    except EOFError:
        return "the forked process died"


def exceed_memory() -> None:
    device = _working_device()
    mebibytes = 2 * accel.memory_stats()["total"] // 2**20
    torch.empty(mebibytes, 2**18, device=device)[0, :2].fill_(1).cpu()


def two_cards() -> None:
    kind = _working_device().type
    (torch.ones(2, device=f"{kind}:0") + torch.ones(2, device=f"{kind}:1")).cpu()


def data_parallel() -> None:
    device = _working_device()
    torch.nn.DataParallel(torch.nn.Linear(2, 2).to(device))(torch.ones(4, 2, device=device)).cpu()


def share_a_card(folder: str, rank: int) -> None:
    backend = accel.get_backend()
    if not backend.card_variable:  # Where a process takes a card for itself, failing to is the very limit.
        _working_device()
    store = dist.FileStore(os.path.join(folder, "store"), 2)
    dist.init_process_group(backend.collectives, store=store, rank=rank, world_size=2, timeout=timedelta(seconds=60))
    tensor = torch.ones(2, device=accel.get_device())
    dist.all_reduce(tensor)
    tensor.cpu()


def step_on_host() -> None:
    weight = torch.ones(2, requires_grad=True)
    weight.sum().backward()
    torch.optim.AdamW([weight]).step()


def _working_device() -> torch.device:
    """Skip if the card fails anyway, since a busy card's error would pass for the one that the rule expects."""
    try:
        device = accel.get_device()
        use_device()
    except Exception as error:
        raise results.Skip(f"the device could not be used at all: it {results.describe(error)}") from error
    return device
