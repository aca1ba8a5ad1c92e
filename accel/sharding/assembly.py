"""Putting shards back together, a bucket at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from accel.device.transfers import copy_into
from accel.distributed.communicator import Team
from accel.errors import ShardingError
from accel.sharding.handle import Shard, View

_BUCKET_BYTES = 32 << 20


def windows(lengths: Sequence[int], size: int) -> Iterator[list[tuple[int, slice, slice]]]:
    """Cut runs laid end to end into windows of ``size``, as (run's index, part of the run, part of the window)."""
    window, used = [], 0
    for index, length in enumerate(lengths):
        done = 0
        while done < length:
            count = min(length - done, size - used)
            window.append((index, slice(done, done + count), slice(used, used + count)))
            done, used = done + count, used + count
            if used == size:
                yield window
                window, used = [], 0
    if window:
        yield window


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
            team, lane = Team(group, call=call), [runs[index] for index in indices]
            for index, joined in zip(indices, _join(lane, totals, team, keep or depth > 1, device), strict=True):
                runs[index] = joined
    if not keep:
        return []
    return [run.values.to(device, copy=not shard.groups) for run, shard in zip(runs, shards, strict=True)]


def whole_tensors(views: Sequence[View], call: str, *, keep: bool) -> list[torch.Tensor]:
    """CPU copies of the parameters. Tied ones stay tied."""
    distinct = {id(view.parameter): view for view in views}
    for view in distinct.values():
        view.require_supported()
    shards, counts = [view.shard() for view in distinct.values()], [view.shape.numel() for view in distinct.values()]
    flats = assemble(shards, counts, keep=keep, call=call)
    wholes = {key: flat.view(view.shape) for (key, view), flat in zip(distinct.items(), flats, strict=False)}
    return [wholes[id(view.parameter)] for view in views] if keep else []


def same_members(first: Any, second: Any) -> bool:
    return first is second or Team(first).members == Team(second).members


def aligned(shard: Shard, target: View, call: str) -> torch.Tensor:
    """The elements of ``shard``'s tensor that ``target`` holds on this rank. Collective only if they are cut apart."""
    same_cut = (shard.scheme, len(shard.groups)) == (target.scheme, len(target.groups))
    if shard.groups and same_cut and all(map(same_members, shard.groups, target.groups)):
        return shard.values
    whole = shard.values
    if shard.groups:
        (whole,) = assemble([shard], [target.shape.numel()], device=shard.values.device, call=call)
    return whole[target.start : target.start + len(target.local())] if target.is_sharded else whole


def _join(
    shards: list[Shard], totals: list[int] | None, team: Team, keep: bool, device: torch.device | str
) -> list[Shard]:
    """Join each shard with those of the team's other members. With ``totals``, the results must be whole tensors."""
    dtype = shards[0].values.dtype
    tables = team.gather_json([(shard.start, len(shard.values)) for shard in shards])
    spans = [_span(runs) for runs in zip(*tables, strict=False)]
    complete = all(len(table) == len(shards) for table in tables) and all(length >= 0 for _, length in spans)
    if not complete or (totals is not None and spans != [(0, total) for total in totals]):
        raise ShardingError("The ranks' shards do not add up. Every rank must pass the same parameters, in one order.")
    joined = [torch.empty(length if keep else 0, dtype=dtype, device=device) for _, length in spans]
    size = max(1, _BUCKET_BYTES // (dtype.itemsize * (team.size + 1)))
    plans = [list(windows([length for _, length in table], size)) for table in tables]
    for step in range(max(map(len, plans))):
        current = [plan[step] if step < len(plan) else [] for plan in plans]
        width = max(window[-1][2].stop for window in current if window)
        outgoing = torch.zeros(width, dtype=dtype, device=team.device)
        for index, part, place in current[team.index]:
            copy_into(outgoing[place], shards[index].values[part])
        for table, window, incoming in zip(tables, current, team.gather(outgoing), strict=True):
            if keep and window:
                incoming = incoming.to(device)  # One transfer, rather than one for each tensor.
            for index, part, place in window if keep else ():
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
