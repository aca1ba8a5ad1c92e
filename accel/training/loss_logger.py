"""Logging losses so that the figures do not depend on the number of ranks."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from accel.device.runtime import full_precision
from accel.distributed.communicator import Communicator, whole_value
from accel.errors import ArgumentError, require_int, require_number

_MESSAGE_BYTES = 4096  # Room for about 50 names in the one collective.
_loggers = itertools.count()


class LossLogger:
    """Averages named losses over ``every`` steps and over the ranks of ``group``, weighted by tokens."""

    def __init__(self, every: int, *, group: dist.ProcessGroup | None = None, quiet: bool = False) -> None:
        self._every, self._group = require_int("every", every, 1), group
        self._prints: bool | None = False if quiet else None
        self._number = next(_loggers)
        self._steps = 0
        # Loss times tokens, and tokens: numbers, or tensors where they came from.
        self._sums: dict[str, list[Any]] = {}

    def update(
        self, losses: Mapping[str, torch.Tensor | float], *, tokens: torch.Tensor | float | None = None
    ) -> dict[str, float] | None:
        """Add one step's per-token mean losses. Every rank calls, with the names that it has.

        On a logging step, print the averages once per job and return them on every rank. Other steps return None, and
        neither communicate nor read from the device. Without ``tokens``, all steps and ranks weigh the same.
        """
        if not isinstance(losses, Mapping) or not all(isinstance(name, str) for name in losses):
            found = f"has the keys {list(losses)}" if isinstance(losses, Mapping) else f"is a {type(losses).__name__}"
            raise ArgumentError(f'losses {found}. Pass a dict of named losses, such as {{"loss": loss}}.')
        weight = 1.0 if tokens is None else _scalar("tokens", tokens)
        if not isinstance(weight, torch.Tensor):
            require_number("tokens", weight)
        for name, loss in {name: _scalar(name, loss) for name, loss in losses.items()}.items():
            with full_precision(loss), full_precision(weight):
                weighted = _weighted(loss, weight)
            total, count = self._sums.get(name, (0.0, 0.0))
            self._sums[name] = [total + weighted, count + weight]
        self._steps += 1
        return None if self._steps % self._every else self._log()

    def _log(self) -> dict[str, float]:
        comm = Communicator(self._group)
        comm.check_in("LossLogger.update")
        sums, self._sums = self._sums, {}
        places = [(pair, side) for pair in sums.values() for side in (0, 1) if isinstance(pair[side], torch.Tensor)]
        values = torch.stack([pair[side] for pair, side in places]).tolist() if places else []  # One read for all.
        for (pair, side), value in zip(places, values, strict=True):
            pair[side] = value
        totals: dict[str, tuple[float, float]] = {}
        for theirs in comm.gather_json(sums, _MESSAGE_BYTES):
            for name, (total, count) in theirs.items():
                before = totals.get(name, (0.0, 0.0))
                totals[name] = before[0] + total, before[1] + count
        averages = {name: total / count for name, (total, count) in totals.items() if count}
        if averages and comm.index == 0 and self._is_printer(averages):
            print(
                " | ".join([f"step {self._steps}", *(f"{name} {value:.5g}" for name, value in averages.items())]),
                flush=True,
            )
        return averages

    def _is_printer(self, names: Mapping[str, float]) -> bool:
        """Several groups may log the same losses, and none need hold rank 0. The first to ask the store prints."""
        if self._prints is None:
            key = f"accel/logger/{self._number}/{sorted(names)}"
            self._prints = self._group is None or dist.distributed_c10d._get_default_store().add(key, 1) == 1
        return self._prints


def _weighted(loss: Any, weight: Any) -> Any:
    """The mean over no tokens is NaN, and must not count."""
    if isinstance(weight, torch.Tensor):
        return (weight * loss).masked_fill(weight == 0, 0)
    return weight * loss if weight else 0.0


def _scalar(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = whole_value(value)
        return float(value.item()) if value.is_cpu else value.detach().reshape(()).float()
    if isinstance(value, numbers.Real):
        return float(value)
    found = f"has shape {list(value.shape)}" if isinstance(value, torch.Tensor) else f"is a {type(value).__name__}"
    raise ArgumentError(f"{name} must be a single number, but {found}. Reduce it first.")
