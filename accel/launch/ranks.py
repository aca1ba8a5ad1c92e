"""This process's place in the job, before and after the process group exists. Needs no torch and takes no device."""

import os
import sys
from typing import Any

from accel.errors import ArgumentError, DistributedError, require_int
from accel.launch.placement import SCHEDULERS, Placement, read_placement

LOOPBACK = ("localhost", "127.0.0.1", "::1")

# (rank, world size) -> (local rank, local world size), as init_distributed() found them.
discovered: dict[tuple[int, int], tuple[int, int]] = {}


def active_dist() -> Any:
    """``torch.distributed`` if the default process group exists, otherwise None."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist is not None and dist.is_available() and dist.is_initialized() else None


def known_placement() -> Placement:
    """What the launcher, the process group and ``init_distributed()`` have established, with nothing assumed."""
    place = read_placement()
    if dist := active_dist():
        rank, size = dist.get_rank(), dist.get_world_size()
        if place.launcher is None or _describes_parent(place, size):
            place = Placement("process group", rank, size, None, None)
        place = place._replace(rank=rank, world_size=size)
    if place.rank is None or place.world_size is None:
        return place
    if known := discovered.get((place.rank, place.world_size)):
        return place._replace(local_rank=known[0], local_world_size=known[1])
    return _on_one_node(place) if place.world_size == 1 else place


def placement() -> Placement:
    """The known placement. Where that is incomplete, ranks that meet on loopback are assumed to share a node."""
    place = known_placement()
    if place.world_size is None or None not in place:
        return place
    if place.launcher == "process group":
        meets_locally = _store_is_local(active_dist())
    else:
        meets_locally = place.launcher == "environment" and os.environ.get("MASTER_ADDR") in LOOPBACK
    return _on_one_node(place) if meets_locally and place.rank is not None else place


def _describes_parent(place: Placement, group_size: int) -> bool:
    """Whether a scheduler started one process on each node, which then spawned the ranks."""
    group_is_larger = place.world_size is not None and group_size > place.world_size
    return place.launcher in SCHEDULERS and place.local_world_size == 1 and group_is_larger


def _on_one_node(place: Placement) -> Placement:
    """Fill in the local numbers as if the whole job were on this node, unless the launcher says otherwise."""
    if place.local_rank not in (None, place.rank):
        return place
    return place._replace(local_rank=place.rank, local_world_size=place.local_world_size or place.world_size)


def _store_is_local(dist: Any) -> bool:
    """Whether the ranks met on loopback or through a file. torch has no public way to get the default store."""
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        return store.host in LOOPBACK
    return isinstance(store, (dist.FileStore, dist.HashStore))


def _known(field: str, remedy: str) -> int:
    place = placement()
    value = getattr(place, field)
    if value is None:
        given = ", ".join(f"{key} {number}" for key, number in place._asdict().items() if isinstance(number, int))
        raise DistributedError(
            f"The {field.replace('_', ' ')} of this process is unknown: the launcher gave only {given}. "
            f"Set {field.upper()}{remedy}."
        )
    return int(value)


_DISCOVER = ", or first call accel.init_distributed(), which works it out from the host names"


def rank() -> int:
    """This process's number in the whole job.

    Any rank may call it alone, before or after the process group exists. It takes no device.

    Returns:
        From 0 to ``world_size() - 1``. With no launcher, 0.

    Raises:
        ArgumentError: A launcher's variable is malformed, or contradicts another.
        DistributedError: The launcher's variables describe a job, but not this process's rank in it.
    """
    dist = active_dist()
    return dist.get_rank() if dist else _known("rank", ", or unset the other variables to run alone")


def world_size() -> int:
    """The number of processes in the whole job.

    Any rank may call it alone, before or after the process group exists. It takes no device.

    Returns:
        At least 1. With no launcher, 1.

    Raises:
        ArgumentError: A launcher's variable is malformed, or contradicts another.
        DistributedError: The launcher's variables give a rank, but not the size of the job.
    """
    dist = active_dist()
    return dist.get_world_size() if dist else _known("world_size", ", or unset RANK to run alone")


def local_rank() -> int:
    """This process's number on its node.

    Any rank may call it alone, before or after the process group exists. It takes no device.

    Returns:
        From 0 to ``local_world_size() - 1``.

    Raises:
        ArgumentError: A launcher's variable is malformed, or contradicts another.
        DistributedError: The launcher did not say, and ``init_distributed()`` has not yet worked it out.
    """
    return _known("local_rank", _DISCOVER)


def local_world_size() -> int:
    """The number of processes on this node.

    Any rank may call it alone, before or after the process group exists. It takes no device.

    Returns:
        At least 1. Nodes may differ.

    Raises:
        ArgumentError: A launcher's variable is malformed, or contradicts another.
        DistributedError: The launcher did not say, and ``init_distributed()`` has not yet worked it out.
    """
    return _known("local_world_size", _DISCOVER)


def is_rank_0() -> bool:
    """Whether this is the process that should write to shared storage.

    Any rank may call it alone, before or after the process group exists. It takes no device.

    Returns:
        True in exactly one process of the job.

    Raises:
        ArgumentError: A launcher's variable is malformed, or contradicts another.
        DistributedError: The launcher's variables describe a job, but not this process's rank in it.
    """
    return rank() == 0


def is_local_rank_0() -> bool:
    """Whether this is the process that should fill its node's own disk.

    Any rank may call it alone, before or after the process group exists. It takes no device.

    Returns:
        True in exactly one process of each node.

    Raises:
        ArgumentError: A launcher's variable is malformed, or contradicts another.
        DistributedError: The launcher did not say, and ``init_distributed()`` has not yet worked it out.
    """
    return local_rank() == 0


def print0(*values: object, per_node: bool = False, **print_options: Any) -> None:
    """Print once per job, or once per node, and flush. No rank waits for another.

    Args:
        *values: What to print.
        per_node: Print in local rank 0 of each node, instead of in rank 0.
        **print_options: Keywords of ``print``.

    Raises:
        DistributedError: This process's rank is unknown.
    """
    should_print = is_local_rank_0() if per_node else is_rank_0()
    if should_print:
        print(*values, **{"flush": True, **print_options})


def print_in_rank(message: object, rank: int = 0) -> None:
    """Print in one rank, with a ``[rank N]`` prefix if the job has several. No rank waits for another.

    Args:
        message: What to print.
        rank: The rank that prints it.

    Raises:
        ArgumentError: The job has no such rank.
        DistributedError: The size of the job is unknown.
    """
    size = world_size()
    if require_int("rank", rank) >= size:
        raise ArgumentError(f"No process would print: rank is {rank}, but the job has {size}. Pass a lower rank.")
    if placement().rank == rank:
        print(f"[rank {rank}] {message}" if size > 1 else message, flush=True)
