"""Putting shards back together, a bucket at a time."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from accel.device.transfers import copy_into
from accel.distributed.communicator import Communicator
from accel.errors import ShardingError
from accel.sharding.handle import ParamHandle, Shard

_BUCKET_BYTES = 32 << 20


def buckets(lengths: Sequence[int], size: int) -> Iterator[list[tuple[int, slice, slice]]]:
    """Pack flat tensors of these ``lengths`` into buckets of ``size`` elements, splitting them where needed.

    Each bucket lists (the tensor's index, a slice of the tensor, its slice of the bucket).
    """
    bucket, used = [], 0
    for index, length in enumerate(lengths):
        done = 0
        while done < length:
            count = min(length - done, size - used)
            bucket.append((index, slice(done, done + count), slice(used, used + count)))
            done, used = done + count, used + count
            if used == size:
                yield bucket
                bucket, used = [], 0
    if bucket:
        yield bucket


def assemble(
    shards: Sequence[Shard],
    shapes: Sequence[torch.Size],
    *,
    keep: bool = True,
    device: torch.device | str = "cpu",
    call: str | None = None,
) -> list[torch.Tensor]:
    """Gather shards into new whole tensors. Ranks that do not ``keep`` them take part, and get an empty list."""
    joined = list(shards)
    # Shards with the most groups first, so that all ranks reach a tensor's last group together.
    for depth in range(max((len(shard.groups) for shard in shards), default=0), 0, -1):
        batches: dict[tuple[Any, torch.dtype], list[int]] = {}
        for index, shard in enumerate(joined):
            if len(shard.groups) == depth:
                batches.setdefault((shard.groups[0], shard.values.dtype), []).append(index)
        for (group, _), indices in batches.items():
            comm = Communicator(group)
            if call:
                comm.check_in(call)
            totals = [shapes[index].numel() for index in indices] if depth == 1 else None
            longer = _join([joined[index] for index in indices], totals, comm, keep or depth > 1, device)
            for index, shard in zip(indices, longer, strict=True):
                joined[index] = shard
    triples = zip(joined, shards, shapes, strict=True) if keep else ()
    return [whole.values.to(device, copy=not shard.groups).view(shape) for whole, shard, shape in triples]


def whole_tensors(handles: Sequence[ParamHandle], call: str, *, keep: bool) -> list[torch.Tensor]:
    """CPU copies of the parameters. Tied ones stay tied."""
    distinct = {id(handle.parameter): handle for handle in handles}
    for handle in distinct.values():
        handle.require_supported()
    shards = [handle.shard() for handle in distinct.values()]
    shapes = [handle.shape for handle in distinct.values()]
    wholes = dict(zip(distinct, assemble(shards, shapes, keep=keep, call=call), strict=keep))
    return [wholes[id(handle.parameter)] for handle in handles] if keep else []


def same_members(first: Any, second: Any) -> bool:
    return first is second or Communicator(first).members == Communicator(second).members


def aligned(shard: Shard, target: ParamHandle, call: str) -> torch.Tensor:
    """The elements of ``shard``'s tensor that ``target`` holds on this rank. Collective if they are cut differently."""
    same_cut = (shard.scheme, len(shard.groups)) == (target.scheme, len(target.groups))
    if shard.groups and same_cut and all(map(same_members, shard.groups, target.groups)):
        return shard.values
    whole = shard.values
    if shard.groups:
        whole = assemble([shard], [target.shape], device=shard.values.device, call=call)[0].view(-1)
    return whole[target.start : target.start + len(target.local())] if target.is_sharded else whole


def _join(
    shards: list[Shard], totals: list[int] | None, comm: Communicator, keep: bool, device: torch.device | str
) -> list[Shard]:
    """Join each shard with those of the group's other members. With ``totals``, the results must be whole tensors."""
    dtype = shards[0].values.dtype
    tables = comm.gather_json([(shard.start, len(shard.values)) for shard in shards])  # One for each member.
    spans = [_span(ranges) for ranges in zip(*tables, strict=False)]
    complete = all(len(table) == len(shards) for table in tables) and all(length >= 0 for _, length in spans)
    if not complete or (totals is not None and spans != [(0, total) for total in totals]):
        raise ShardingError("The ranks' shards do not add up. Every rank must pass the same parameters, in one order.")
    joined = [torch.empty(length if keep else 0, dtype=dtype, device=device) for _, length in spans]
    size = max(1, _BUCKET_BYTES // (dtype.itemsize * (comm.size + 1)))
    plans = [buckets([length for _, length in table], size) for table in tables]
    for current in itertools.zip_longest(*plans, fillvalue=[]):  # Each member's next bucket.
        width = max(bucket[-1][2].stop for bucket in current if bucket)
        outgoing = torch.zeros(width, dtype=dtype, device=comm.device)
        for index, part, place in current[comm.index]:
            copy_into(outgoing[place], shards[index].values[part])
        for table, bucket, incoming in zip(tables, current, comm.gather(outgoing), strict=True):
            if keep and bucket:
                incoming = incoming.to(device)  # One transfer, rather than one for each tensor.
                for index, part, place in bucket:
                    offset = table[index][0] - spans[index][0]
                    joined[index][offset:][part].copy_(incoming[place])
        del incoming, outgoing  # Before the next bucket is allocated.
    return [Shard(values, span[0], shard.groups[1:]) for values, span, shard in zip(joined, spans, shards, strict=True)]


def _span(ranges: Sequence[list[int]]) -> tuple[int, int]:
    """Merge (start, length) pairs into one. The length is -1 if they overlap or leave a gap."""
    filled = sorted((start, length) for start, length in ranges if length)
    first = position = filled[0][0] if filled else 0
    for start, length in filled:
        if start != position:
            return first, -1
        position += length
    return first, position - first
