"""Power-function averages, and finding any other average from their snapshots (Karras et al., 2024)."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from accel.distributed.communicator import Communicator
from accel.ema import checkpoint
from accel.ema.average import EMA
from accel.ema.schedule import Power
from accel.errors import AccelWarning, ArgumentError, require_int, require_number
from accel.files import user_path

_WIDEST = 12**-0.5  # A plain mean over all steps.
_POOR_FIT = 0.2
_CHUNK = 1 << 14

# The total weight that an average gives to the steps up to each of some steps.
Profile = Callable[[np.ndarray], np.ndarray]


def _exponent(sigma_rel: float) -> float:
    """Solve sigma_rel² = (g + 1) / ((g + 2)² (g + 3)) for g."""
    if require_number("sigma_rel", sigma_rel, _WIDEST) == 0:
        raise ArgumentError("sigma_rel must be above 0. Typical values are 0.05 and 0.1.")
    inverse = sigma_rel**-2
    return float(np.roots([1, 7, 16 - inverse, 12 - inverse]).real.max())


class PowerEMA(EMA):
    """Averages whose width is a fixed share, ``sigma_rel``, of the run so far. The first is the one that is applied.

    ``save()`` each snapshot to a folder of its own, and choose the decay after training with ``reconstruct()``.
    """

    def __init__(
        self,
        model: nn.Module,
        sigma_rels: Sequence[float] = (0.05, 0.1),
        *,
        start: int = 0,
        every: int = 1,
        buffers: str = "live",
        master_weights: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        if not isinstance(sigma_rels, Sequence) or not sigma_rels:
            raise ArgumentError(f"sigma_rels must list widths, such as (0.05, 0.1), but is {sigma_rels!r}.")
        timing = require_int("start", start), require_int("every", every, 1)
        self._set_up(model, Power(*timing, tuple(map(_exponent, sigma_rels))), buffers, master_weights, device)
        self._options = {"buffers": buffers, "master_weights": master_weights, "device": device}

    def reconstruct(
        self,
        snapshots: Iterable[str | os.PathLike[str]],
        *,
        sigma_rel: float | None = None,
        decay: float | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> EMA:
        """An EMA of this model that holds the average which ``sigma_rel`` or ``decay`` would have given.

        The average is as of the last snapshot. Every rank calls, and reads only its own shards.
        """
        folders = [] if isinstance(snapshots, (str, os.PathLike)) else list(map(user_path, snapshots))
        if not folders:
            raise ArgumentError(f"{snapshots!r} lists no folders. Pass a list of those that save() wrote.")
        if (sigma_rel is None) == (decay is None):
            raise ArgumentError(f"sigma_rel is {sigma_rel} and decay is {decay}. Pass exactly one of them.")
        comm = Communicator(group)
        comm.check_in("PowerEMA.reconstruct")
        schedule = self._schedule
        assert isinstance(schedule, Power)
        result = EMA(self._tracker.model, 0.999 if decay is None else decay, **self._options)  # type: ignore[arg-type]
        entries = result._tracker.entries
        namings = checkpoint.namings(result._tracker, comm)
        with comm.raise_on_all_ranks():
            saved = [checkpoint.Checkpoint(folder, namings, schedule) for folder in folders]
            lengths = [(snapshot.steps - schedule.start) // schedule.every for snapshot in saved]
            if min(lengths) < 1:
                raise ArgumentError(f"{folders[lengths.index(min(lengths))]} is from before any update. Leave it out.")
            last = max(lengths)
            if sigma_rel is not None:
                target = functools.partial(_power_profile, last, _exponent(sigma_rel))
            else:
                target = functools.partial(_exponential_profile, last, decay**schedule.every)  # type: ignore[operator]
            known = [functools.partial(_power_profile, n, exponent) for n in lengths for exponent in schedule.exponents]
            shares = _fit(known, target, last).reshape(len(saved), -1)
            for name, entry in entries.items():
                total = torch.zeros(len(entry.averages[0]), dtype=torch.float64, device="cpu")  # The shares cancel.
                for snapshot, row in zip(saved, shares, strict=True):
                    for values, share in zip(snapshot.read(name, entry), row, strict=True):
                        total.add_(values, alpha=float(share))
                entry.averages[0].copy_(total.float())
        checkpoint.require_same_everywhere(saved, comm)
        result._steps = max(snapshot.steps for snapshot in saved)
        return result


def _power_profile(length: int, exponent: float, steps: np.ndarray) -> np.ndarray:
    return np.minimum(steps / length, 1) ** (exponent + 1)


def _exponential_profile(length: int, decay: float, steps: np.ndarray) -> np.ndarray:
    return np.where(steps > 0, decay ** (length - steps), 0)


def _fit(known: Sequence[Profile], target: Profile, length: int) -> np.ndarray:
    """The mixture of known averages, summing to 1, whose weight per step is nearest to the target's."""
    products = np.zeros((len(known) + 1,) * 2)
    for first in range(0, length, _CHUNK):
        steps = np.arange(first, min(first + _CHUNK, length) + 1, dtype=np.float64)
        weights = np.diff([profile(steps) for profile in (*known, target)])
        products += weights @ weights.T
    gram, overlap, norm = products[:-1, :-1], products[:-1, -1], products[-1, -1]
    ones = np.full((len(known), 1), gram.max())  # Scaled like the rest, for the solver's sake.
    system = np.block([[gram, ones], [ones.T, np.zeros((1, 1))]])
    shares = np.linalg.lstsq(system, np.append(overlap, gram.max()), rcond=1e-10)[0][:-1]
    misfit = (max(0, shares @ gram @ shares - 2 * shares @ overlap + norm) / norm) ** 0.5
    if misfit > _POOR_FIT:
        message = f"The snapshots miss this average's weights by {misfit:.0%}. Use more, or a width nearer to theirs."
        warnings.warn(message, AccelWarning, stacklevel=3)
    return shares / shares.sum()
