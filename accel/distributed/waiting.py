"""Making ranks wait for each other."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch.distributed as dist

from accel.distributed.call_check import going_first
from accel.distributed.communicator import Communicator
from accel.interrupts import Uninterrupted
from accel.launch import ranks


def barrier(*, group: dist.ProcessGroup | None = None) -> None:
    """Return once every rank of the group has called."""
    # dist.barrier() guesses its device on CUDA, and on Gaudi does not wait for the card.
    comm = Communicator(group)
    comm.check_in("barrier")
    comm.gather_bytes(bytes(4))


@contextlib.contextmanager
def rank_0_first(*, per_node: bool = False) -> Iterator[None]:
    """Run the block on rank 0 (or on each node's first rank), and then on the others: download once, read many.

    Every rank must enter, and the block must make no collective call. If it fails or is interrupted on a leader, the
    waiting ranks raise.
    """
    comm = Communicator()
    comm.check_in("rank_0_first")
    leads = ranks.is_local_rank_0() if per_node else ranks.is_rank_0()
    with Uninterrupted() as signals:
        comm.gather_bytes(bytes(4))  # Connect now: HCCL allows ranks only minutes to join its first collective.
        with comm.raise_on_all_ranks():
            if leads:
                with signals.allowed(), going_first():
                    yield
    if not leads:
        yield
