"""Distinct tensors that share memory, as ``load_state_dict(assign=True)`` makes of a tied pair."""

from collections.abc import Hashable, Iterable, Sequence

import torch

from accel.distributed.buffers import is_wrapper
from accel.errors import ShardingError


def memory_of(tensor: torch.Tensor) -> Hashable | None:
    """What tensors over one storage have in common. None for a tensor with no memory of its own to share."""
    if is_wrapper(tensor) or tensor.is_meta or tensor.layout is not torch.strided or not tensor.numel():
        return None
    storage = tensor.untyped_storage()
    if not storage.nbytes():  # Freed by an engine, or not yet computed on a device that queues work.
        return None
    return storage.data_ptr() if tensor.is_cpu else (tensor.device, storage._cdata)


def _byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return first * tensor.itemsize, (first + extent) * tensor.itemsize


def overlapping(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """The sets of two or more tensors whose ranges of memory overlap, each in the order given."""
    distinct = list({id(tensor): tensor for tensor in tensors}.values())
    by_memory: dict[Hashable, list[int]] = {}
    for index, tensor in enumerate(distinct):
        if (memory := memory_of(tensor)) is not None:
            by_memory.setdefault(memory, []).append(index)
    clusters: list[list[int]] = []
    for indices in (indices for indices in by_memory.values() if len(indices) > 1):
        reach = 0  # The last byte of the cluster so far.
        for (start, stop), index in sorted((_byte_range(distinct[index]), index) for index in indices):
            if start >= reach:
                clusters.append([])
            clusters[-1].append(index)
            reach = max(reach, stop)
    return [[distinct[index] for index in sorted(cluster)] for cluster in clusters if len(cluster) > 1]


def mirror(cluster: Sequence[torch.Tensor], dtype: torch.dtype) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """A zeroed host buffer, and views of it that overlap exactly as the cluster's tensors do."""
    if len({tensor.dtype for tensor in cluster}) > 1:
        raise ShardingError("Two parameters share memory but differ in dtype. Give one of them a copy of its own.")
    first = min(int(tensor.storage_offset()) for tensor in cluster)
    last = max(_byte_range(tensor)[1] for tensor in cluster) // cluster[0].itemsize
    buffer = torch.zeros(last - first, dtype=dtype, device="cpu")
    return buffer, [buffer.as_strided(each.shape, each.stride(), each.storage_offset() - first) for each in cluster]


def counted_twice(tensors: Iterable[torch.Tensor]) -> int:
    """By how much the sum of the tensors' sizes exceeds the number of their elements."""
    excess = 0
    for cluster in overlapping(tensors):
        used, views = mirror(cluster, torch.bool)
        for view in views:
            view.fill_(True)
        excess += sum(tensor.numel() for tensor in cluster) - int(used.count_nonzero())
    return excess
