"""Starting the process group."""

from __future__ import annotations

import collections
import os
import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from accel.device import deepspeed_agreement
from accel.device.binding import bound_index, get_backend, get_device, has_card_of_its_own
from accel.distributed.address import StoreLocation, run_name, store_location
from accel.distributed.lifetime import shut_down_at_exit
from accel.distributed.rendezvous import Meeting, meet, meet_on_store
from accel.errors import ArgumentError, DeviceError, require_number
from accel.launch import ranks, slurm
from accel.launch.placement import SCHEDULERS, Placement

# Stores that rank 0 does not host, under the variables that were exported for them. A restart goes back there.
_stores_elsewhere: dict[tuple[str | None, ...], StoreLocation] = {}


def init_distributed(*, timeout: timedelta | float = 1800, force: bool = False) -> None:
    """Bind this process's device, and start the default process group on the backend's collective library.

    Every rank must call. Calling again, or after another library has started the group, is harmless, and after
    ``destroy_process_group()`` it starts a new group. It exports ``RANK``, ``WORLD_SIZE``, ``LOCAL_RANK``,
    ``LOCAL_WORLD_SIZE``, ``MASTER_ADDR`` and ``MASTER_PORT``, as far as they are known, for other libraries.

    Args:
        timeout: How long to wait for the other ranks, in seconds or as a ``timedelta``. It applies to later
            collectives too, where the collective library allows.
        force: Start a group even in a single process that no launcher started. DDP, FSDP2 and DeepSpeed need one.

    Raises:
        ArgumentError: ``timeout`` is not a positive number, or ``MASTER_PORT`` is not a port.
        DistributedError: The ranks cannot find each other, or not all arrive in time.
        DeviceError: The ranks run on different backends, two share a card, or DeepSpeed would take another device.
    """
    seconds = require_number("timeout", timeout.total_seconds() if isinstance(timeout, timedelta) else timeout)
    if seconds == 0:
        raise ArgumentError("timeout must be above 0. Pass the seconds that a rank may wait for the others.")
    timeout = timedelta(seconds=seconds)
    backend, place = get_backend(), ranks.known_placement()
    deepspeed_agreement.check(backend.name)
    rank, size = ranks.rank(), ranks.world_size()
    if ranks.active_dist():
        if place.local_rank is None:
            meeting = Meeting(rank, size, _introduction(with_card=False), _answer_ranks)
            _accept(meet_on_store(meeting), place)
        _export_variables()
        return
    if size == 1 and not force and place.launcher in (None, *SCHEDULERS):
        get_device()
        return
    if place.local_rank is not None:
        get_device()  # Too many processes should fail at once, not after waiting for the other nodes.
    store = dist.HashStore() if size == 1 else _meet_other_ranks(place, timeout)
    _export_variables()
    backend.prepare_collectives(seconds)
    # Name the backend and pass no device_id, as Gaudi's replacement for this function requires:
    # https://github.com/HabanaAI/gaudi-pytorch-bridge/blob/v1.19.0/python_packages/habana_frameworks/torch/core/torch_overwrites.py#L214
    dist.init_process_group(backend.collectives, store=store, rank=rank, world_size=size, timeout=timeout)
    shut_down_at_exit()


def _meet_other_ranks(place: Placement, timeout: timedelta) -> dist.Store:
    location = store_location(place, get_backend().placeholder_port)
    if location.hosted_by_node:
        location = _stores_elsewhere.get(_meeting_variables(), location)
    meeting = Meeting(ranks.rank(), ranks.world_size(), _introduction(with_card=True), _answer_ranks)
    store, answer = meet(location, run_name(place), meeting, timeout)
    _accept(answer, place)
    if location.hosted_by_node:  # Whatever reads MASTER_ADDR next expects to find rank 0 there.
        os.environ["MASTER_ADDR"] = answer["node_of_rank_0"]
        _stores_elsewhere[_meeting_variables()] = location
    return store


def _meeting_variables() -> tuple[str | None, ...]:
    return os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")


def _introduction(with_card: bool) -> dict[str, Any]:
    """What this rank tells the one that checks the job."""
    backend = get_backend()
    card = backend.card_identity(get_device()) if with_card and has_card_of_its_own(backend) else None
    return {"host": socket.gethostname(), "node": slurm.this_node(), "backend": backend.name, "card": card}


def _answer_ranks(introductions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each rank's place on its host, or why the job cannot run. One rank works this out for all."""
    if problem := _mixed_backends(introductions) or _shared_card(introductions):
        return [{"problem": problem}] * len(introductions)
    host_sizes = collections.Counter(theirs["host"] for theirs in introductions)
    seen: collections.Counter[str] = collections.Counter()
    answers = []
    for theirs in introductions:
        host = theirs["host"]
        place = {"local_rank": seen[host], "local_world_size": host_sizes[host]}
        answers.append({**place, "node_of_rank_0": introductions[0]["node"]})
        seen[host] += 1
    return answers


def _mixed_backends(introductions: list[dict[str, Any]]) -> str | None:
    first = introductions[0]
    for rank, theirs in enumerate(introductions):
        if theirs["backend"] != first["backend"]:
            return (
                f"Rank 0 ({first['host']}) runs on {first['backend']} but rank {rank} ({theirs['host']}) on "
                f"{theirs['backend']}. Run `accel doctor` on both nodes, and set ACCEL_BACKEND so that no rank falls "
                "back."
            )
    return None


def _shared_card(introductions: list[dict[str, Any]]) -> str | None:
    backend = get_backend()
    first_user: dict[tuple[str, str], int] = {}
    for rank, theirs in enumerate(introductions):
        host, card = theirs["host"], theirs["card"]
        if card is not None and first_user.setdefault((host, card), rank) != rank:
            return (
                f"Ranks {first_user[host, card]} and {rank} both see only {backend.name} device {card} of {host}. "
                f"Start fewer processes per node, or list more in {backend.visible_devices_variable}."
            )
    return None


def _accept(answer: dict[str, Any], place: Placement) -> None:
    """Fill in what the launcher left out."""
    if "problem" in answer:
        raise DeviceError(answer["problem"])
    local_rank = answer["local_rank"] if place.local_rank is None else place.local_rank
    local_world_size = place.local_world_size or answer["local_world_size"]
    ranks.discovered[ranks.rank(), ranks.world_size()] = local_rank, local_world_size


def _export_variables() -> None:
    """Write the variables that DeepSpeed and transformers read, which only torchrun and its kind set."""
    index = bound_index()
    place = ranks.placement()
    values = {"RANK": place.rank, "WORLD_SIZE": place.world_size, "LOCAL_WORLD_SIZE": place.local_world_size}
    os.environ.update({name: str(value) for name, value in values.items() if value is not None})
    assert place.local_rank is not None
    own_card = has_card_of_its_own(get_backend()) and place.local_rank != index  # It sees only its card, as number 0.
    # https://github.com/deepspeedai/DeepSpeed/blob/v0.18.2/deepspeed/runtime/engine.py#L1199
    if own_card and place.launcher == "Open MPI" and deepspeed_agreement.is_imported():
        raise DeviceError(
            f"Under Open MPI, DeepSpeed insists on device {place.local_rank}, but this process sees one device. "
            f"Show every process all of its node's devices in {get_backend().visible_devices_variable}."
        )
    if not own_card and get_backend().device(place.local_rank) != get_device() and deepspeed_agreement.is_imported():
        raise DeviceError(
            f"This process chose {get_device()}, but DeepSpeed will take the card of local rank {place.local_rank}. "
            f"Choose cards with {get_backend().visible_devices_variable}, not with set_device()."
        )
    if own_card and place.local_world_size:
        ranks.discovered[ranks.rank(), ranks.world_size()] = place.local_rank, place.local_world_size
    os.environ["LOCAL_RANK"] = str(index if own_card else place.local_rank)  # They use it as the device's index.
