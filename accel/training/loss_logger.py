"""Logging losses so that the figures do not depend on the number of ranks."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from accel.device.runtime import full_precision
from accel.distributed.communicator import Communicator
from accel.distributed.store import Exchange
from accel.errors import ArgumentError, require_int, require_number
from accel.sharding.fsdp import whole_value

_MESSAGE_BYTES = 4096  # Room for about 50 names in the one collective.
_loggers = itertools.count()


class LossLogger:
    """Averages named losses over steps and ranks, weighted by tokens, and prints them once per job.

    Every rank of the group builds one. That involves no communication.

    Args:
        every: The number of steps between lines.
        group: The ranks to average over. By default, the whole job. If several groups log the same names, one prints.
        quiet: Return the averages without printing them.

    Raises:
        ArgumentError: ``every`` is not a positive integer.

    Example:
        ::

            logger = accel.LossLogger(every=2)
            logger.update({"loss": 1.0}, tokens=30)
            logger.update({"loss": 3.0}, tokens=10)  # Prints "step 2 | loss 1.5".
    """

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
        """Add one step's losses.

        Every rank of the group must call on every step. Only a logging step communicates or reads from the device,
        except that a DTensor which is not replicated is reduced at once.

        Args:
            losses: Means per token, by name. Ranks and steps may have different names.
            tokens: How many tokens the means cover on this rank. By default, all steps and ranks weigh the same.

        Returns:
            On a logging step, the averages since the previous one, on every rank. Otherwise ``None``.

        Raises:
            ArgumentError: ``losses`` is not a dict of single numbers by name, or ``tokens`` is not a single number.
        """
        if not isinstance(losses, Mapping) or not all(isinstance(name, str) for name in losses):
            found = f"has the keys {list(losses)}" if isinstance(losses, Mapping) else f"is a {type(losses).__name__}"
            raise ArgumentError(f'losses {found}. Pass a dict of named losses, such as {{"loss": loss}}.')
        weight = 1.0 if tokens is None else _scalar("tokens", tokens)
        if not isinstance(weight, torch.Tensor):
            require_number("tokens", weight)
        scalars = {name: _scalar(name, loss) for name, loss in losses.items()}  # Check them all before adding any.
        for name, loss in scalars.items():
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
        on_device = [value for pair in sums.values() for value in pair if isinstance(value, torch.Tensor)]
        read = iter(torch.stack(on_device).tolist() if on_device else ())  # One transfer for all.
        for pair in sums.values():
            pair[:] = [next(read) if isinstance(value, torch.Tensor) else value for value in pair]
        totals: dict[str, tuple[float, float]] = {}
        for theirs in comm.gather_json(sums, _MESSAGE_BYTES):
            for name, (total, count) in theirs.items():
                before = totals.get(name, (0.0, 0.0))
                totals[name] = before[0] + total, before[1] + count
        averages = {name: total / count for name, (total, count) in totals.items() if count}
        if averages and comm.index == 0 and self._is_printer(averages):
            columns = [f"{name} {value:.5g}" for name, value in averages.items()]
            print(" | ".join([f"step {self._steps}", *columns]), flush=True)
        return averages

    def _is_printer(self, names: Mapping[str, float]) -> bool:
        """Several groups may log the same losses, and none need hold rank 0. The first to ask the store prints."""
        if self._prints is None:
            self._prints = self._group is None or Exchange(f"logger/{self._number}").count(str(sorted(names))) == 1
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
