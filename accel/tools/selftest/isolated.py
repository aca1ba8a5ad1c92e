"""Experiments that need a process of their own. Each imports torch itself, since that import may be what fails."""

from __future__ import annotations

import importlib
import multiprocessing
import os
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

import accel
from accel.tools.selftest import results
from accel.tools.selftest.results import WORKS


class Job(NamedTuple):
    """What one process is told. It cannot ask accel for the backend, since that would import torch."""

    device_type: str
    package: str | None
    card_variable: str | None
    mask: str | None
    folder: str
    rank: int


def use_device(job: Job) -> str:
    import torch

    torch.ones(2, device=job.device_type).cpu()  # Not through accel, which would step in first.
    return WORKS


def use_masked_card(job: Job) -> str:
    if job.card_variable and job.mask:
        os.environ[job.card_variable] = job.mask
    return use_device(job)


def count_devices(job: Job) -> str:
    import torch

    return f"{torch.get_device_module(job.device_type).device_count()} visible"


def import_as_second_rank(job: Job) -> str:
    os.environ.update(WORLD_SIZE="2", RANK="1", LOCAL_RANK="1")
    os.environ.pop(job.card_variable or "", None)  # Naming a card is how accel gets round this very limit.
    importlib.import_module(job.package or "torch")
    return WORKS


def use_after_fork(job: Job) -> str:
    _must_work(job)
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(results.run("", lambda: use_device(job), "").seen), daemon=True)
    child.start()
    theirs.close()
    try:
        return str(ours.recv())
    except EOFError:
        return "the forked process died"


def exceed_memory(job: Job) -> str:
    import torch

    _must_work(job)
    size = 2 * accel.memory_stats()["total"]
    torch.empty(size // 2**20, 2**18, device=accel.get_device())[0, :2].fill_(1).cpu()
    return WORKS


def two_cards(job: Job) -> str:
    import torch

    _must_work(job)
    first, second = (torch.ones(2, device=torch.device(accel.get_device().type, index)) for index in (0, 1))
    (first + second).cpu()
    return WORKS


def data_parallel(job: Job) -> str:
    import torch

    _must_work(job)
    model = torch.nn.DataParallel(torch.nn.Linear(2, 2).to(accel.get_device()))
    model(torch.ones(4, 2, device=accel.get_device())).cpu()
    return WORKS


def share_a_card(job: Job) -> str:
    import torch
    import torch.distributed as dist

    if job.card_variable:  # Otherwise each process would take the first free card.
        os.environ[job.card_variable] = job.mask or "0"
    else:
        _must_work(job)
    store = dist.FileStore(os.path.join(job.folder, "store"), 2)
    library = accel.get_backend().collectives
    dist.init_process_group(library, store=store, rank=job.rank, world_size=2, timeout=timedelta(seconds=60))
    tensor = torch.ones(2, device=accel.get_device())
    dist.all_reduce(tensor)
    tensor.cpu()
    return WORKS


def step_on_host(job: Job) -> str:
    import torch

    weight = torch.ones(2, requires_grad=True)
    weight.sum().backward()
    torch.optim.AdamW([weight]).step()
    return WORKS


def _must_work(job: Job) -> None:
    """Otherwise a busy card's error would pass for the one that the rule expects."""
    try:
        accel.get_device()
        use_device(job)
    except Exception as error:
        raise results.Skip(f"the device could not be used at all: it {results.describe(error)}") from error


def main(send: Callable[[results.Result], None], name: str, function: str, expected: str, job: Job) -> None:
    probe = globals()[function]

    def with_vendor_loaded() -> str:
        if job.package and probe is not import_as_second_rank:  # torch does not load every vendor's package by itself.
            importlib.import_module(job.package)
        return str(probe(job))

    send(results.run(name, with_vendor_loaded, expected))
