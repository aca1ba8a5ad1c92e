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
from accel.distributed.rendezvous import Exchange, meet, meet_on_store
from accel.errors import ArgumentError, DeviceError, require_number
from accel.launch import ranks, slurm
from accel.launch.placement import SCHEDULERS, Placement

# Stores that rank 0 does not host, under the variables that were exported for them. A restart goes back there.
_stores_elsewhere: dict[tuple[str | None, ...], StoreLocation] = {}


def init_distributed(*, timeout: timedelta | float = 1800, force: bool = False) -> None:
    """Bind the device and start the default process group with the backend's collective library.

    Every rank calls it; calling again, or after another library has started the group, is harmless. A process that no
    launcher started gets no group, unless ``force`` asks for one of size 1, which DDP, FSDP2 and DeepSpeed need.
    ``timeout`` (seconds) bounds the wait for the other ranks, here and in later collectives.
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
            exchange = Exchange(rank, size, _introduction(with_card=False), _answer_ranks)
            _, answer = meet_on_store(dist.distributed_c10d._get_default_store(), exchange)
            _accept(answer, place)
        _export(bound_index())
        return
    if size == 1 and not force and place.launcher in (None, *SCHEDULERS):
        get_device()
        return
    if place.local_rank is not None:
        get_device()  # Too many processes should fail at once, not after waiting for the other nodes.
    store = dist.HashStore() if size == 1 else _meet_other_ranks(place, timeout)
    _export(bound_index())
    backend.prepare_collectives(seconds)
    # Gaudi's replacement for this function requires the backend and rejects device_id.
    dist.init_process_group(backend.collectives, store=store, rank=rank, world_size=size, timeout=timeout)
    shut_down_at_exit()


def _meet_other_ranks(place: Placement, timeout: timedelta) -> dist.Store:
    location = store_location(place, get_backend().placeholder_port)
    if location.hosted_by_node:
        location = _stores_elsewhere.get(_meeting_variables(), location)
    exchange = Exchange(ranks.rank(), ranks.world_size(), _introduction(with_card=True), _answer_ranks)
    store, answer = meet(location, run_name(place), exchange, timeout)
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
    numbered: collections.Counter[str] = collections.Counter()
    answers = []
    for theirs in introductions:
        host = theirs["host"]
        answers.append(
            {
                "local_rank": numbered[host],
                "local_world_size": host_sizes[host],
                "node_of_rank_0": introductions[0]["node"],
            }
        )
        numbered[host] += 1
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


def _export(index: int) -> None:
    """Write the variables that DeepSpeed and transformers read, which only torchrun and its kind set."""
    place = ranks.placement()
    values = {"RANK": place.rank, "WORLD_SIZE": place.world_size, "LOCAL_WORLD_SIZE": place.local_world_size}
    os.environ.update({name: str(value) for name, value in values.items() if value is not None})
    assert place.local_rank is not None
    own_card = has_card_of_its_own(get_backend()) and place.local_rank != index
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
    # They use LOCAL_RANK as the device's index.
    os.environ["LOCAL_RANK"] = str(index if own_card else place.local_rank)
