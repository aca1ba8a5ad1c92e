"""Putting shards back together, a bucket at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from accel.device.transfers import copy_into
from accel.distributed.communicator import Communicator
from accel.errors import ShardingError
from accel.sharding.handle import ParamHandle, Shard

_BUCKET_BYTES = 32 << 20


def buckets(lengths: Sequence[int], size: int) -> Iterator[list[tuple[int, slice, slice]]]:
    """Cut runs laid end to end into buckets of ``size``, as (run's index, part of the run, part of the bucket)."""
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
    counts: Sequence[int],
    *,
    keep: bool = True,
    device: torch.device | str = "cpu",
    call: str | None = None,
) -> list[torch.Tensor]:
    """New flat tensors of ``counts`` elements, made whole. Ranks that do not ``keep`` them help, and get none."""
    runs = list(shards)
    # Deepest first, so that all ranks reach a tensor's last group together, whatever they hold of it.
    for depth in range(max((len(run.groups) for run in runs), default=0), 0, -1):
        lanes: dict[tuple[Any, torch.dtype], list[int]] = {}
        for index, run in enumerate(runs):
            if len(run.groups) == depth:
                lanes.setdefault((run.groups[0], run.values.dtype), []).append(index)
        for (group, _), indices in lanes.items():
            totals = [counts[index] for index in indices] if depth == 1 else None
            comm = Communicator(group)
            if call:
                comm.check_in(call)
            lane = [runs[index] for index in indices]
            for index, joined in zip(indices, _join(lane, totals, comm, keep or depth > 1, device), strict=True):
                runs[index] = joined
    if not keep:
        return []
    return [run.values.to(device, copy=not shard.groups) for run, shard in zip(runs, shards, strict=True)]


def whole_tensors(handles: Sequence[ParamHandle], call: str, *, keep: bool) -> list[torch.Tensor]:
    """CPU copies of the parameters. Tied ones stay tied."""
    distinct = {id(handle.parameter): handle for handle in handles}
    for handle in distinct.values():
        handle.require_supported()
    shards, counts = (
        [handle.shard() for handle in distinct.values()],
        [handle.shape.numel() for handle in distinct.values()],
    )
    flats = assemble(shards, counts, keep=keep, call=call)
    wholes = {key: flat.view(handle.shape) for (key, handle), flat in zip(distinct.items(), flats, strict=False)}
    return [wholes[id(handle.parameter)] for handle in handles] if keep else []


def same_members(first: Any, second: Any) -> bool:
    return first is second or Communicator(first).members == Communicator(second).members


def aligned(shard: Shard, target: ParamHandle, call: str) -> torch.Tensor:
    """The elements of ``shard``'s tensor that ``target`` holds on this rank. Collective only if they are cut apart."""
    same_cut = (shard.scheme, len(shard.groups)) == (target.scheme, len(target.groups))
    if shard.groups and same_cut and all(map(same_members, shard.groups, target.groups)):
        return shard.values
    whole = shard.values
    if shard.groups:
        (whole,) = assemble([shard], [target.shape.numel()], device=shard.values.device, call=call)
    return whole[target.start : target.start + len(target.local())] if target.is_sharded else whole


def _join(
    shards: list[Shard], totals: list[int] | None, comm: Communicator, keep: bool, device: torch.device | str
) -> list[Shard]:
    """Join each shard with those of the group's other members. With ``totals``, the results must be whole tensors."""
    dtype = shards[0].values.dtype
    tables = comm.gather_json([(shard.start, len(shard.values)) for shard in shards])
    spans = [_span(runs) for runs in zip(*tables, strict=False)]
    complete = all(len(table) == len(shards) for table in tables) and all(length >= 0 for _, length in spans)
    if not complete or (totals is not None and spans != [(0, total) for total in totals]):
        raise ShardingError("The ranks' shards do not add up. Every rank must pass the same parameters, in one order.")
    joined = [torch.empty(length if keep else 0, dtype=dtype, device=device) for _, length in spans]
    size = max(1, _BUCKET_BYTES // (dtype.itemsize * (comm.size + 1)))
    plans = [list(buckets([length for _, length in table], size)) for table in tables]
    for step in range(max(map(len, plans))):
        current = [plan[step] if step < len(plan) else [] for plan in plans]
        width = max(bucket[-1][2].stop for bucket in current if bucket)
        outgoing = torch.zeros(width, dtype=dtype, device=comm.device)
        for index, part, place in current[comm.index]:
            copy_into(outgoing[place], shards[index].values[part])
        for table, bucket, incoming in zip(tables, current, comm.gather(outgoing), strict=True):
            if keep and bucket:
                incoming = incoming.to(device)  # One transfer, rather than one for each tensor.
            for index, part, place in bucket if keep else ():
                joined[index][table[index][0] - spans[index][0] :][part].copy_(incoming[place])
        del incoming, outgoing  # Before the next bucket is allocated.
    return [Shard(values, span[0], shard.groups[1:]) for values, span, shard in zip(joined, spans, shards, strict=True)]


def _span(runs: Sequence[list[int]]) -> tuple[int, int]:
    """The start and length of runs laid end to end. The length is -1 if they overlap or leave a gap."""
    filled = sorted(run for run in runs if run[1])
    first = position = filled[0][0] if filled else 0
    for start, length in filled:
        if start != position:
            return first, -1
        position += length
    return first, position - first
