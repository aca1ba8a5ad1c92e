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
    """Return once every rank of the group has called. In a single process, return at once.

    Args:
        group: The ranks that must call. By default, all of the job's.

    Raises:
        DistributedError: The job has several processes, but no process group yet.
        ArgumentError: This rank is not in ``group``.
    """
    comm = Communicator(group)
    comm.check_in("barrier")
    comm.barrier()


@contextlib.contextmanager
def rank_0_first(*, per_node: bool = False) -> Iterator[None]:
    """Run a ``with`` block on rank 0 and then on the other ranks, so that one downloads and the rest read the cache.

    Every rank must enter, and the block must make no collective call.

    Args:
        per_node: Let each node's first rank go first, for disks that the nodes do not share.

    Yields:
        Nothing, once it is this rank's turn.

    Raises:
        DistributedError: The block called one of accel's collectives, or failed or was interrupted on a rank that
            went first. If that rank raised one of accel's own errors, the others raise the same class.
    """
    comm = Communicator()
    comm.check_in("rank_0_first")
    leads = ranks.is_local_rank_0() if per_node else ranks.is_rank_0()
    with Uninterrupted() as signals:
        # Connect now, since Ascend's HCCL allows ranks only HCCL_CONNECT_TIMEOUT to join the first collective:
        # https://github.com/Ascend/pytorch/blob/v7.3.0-pytorch2.6.0/torch_npu/csrc/distributed/ProcessGroupHCCL.cpp#L2381
        comm.barrier()
        with comm.raise_on_all_ranks():
            if leads:
                with signals.allowed(), going_first():
                    yield
    if not leads:
        yield
