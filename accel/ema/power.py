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

from accel.checkpoint.reader import require_same_everywhere
from accel.distributed.communicator import Communicator
from accel.ema import checkpoint
from accel.ema.average import EMA
from accel.ema.schedule import Power
from accel.errors import AccelWarning, ArgumentError, require_int, require_number
from accel.files import user_path

_WIDEST = 12**-0.5  # A plain mean over all steps.
_POOR_FIT = 0.2
_CHUNK = 1 << 14

# For each of some steps, the total weight that an average gives to the steps up to it.
Profile = Callable[[np.ndarray], np.ndarray]


def _exponent(sigma_rel: float) -> float:
    """Solve sigma_rel² = (g + 1) / ((g + 2)² (g + 3)) for g."""
    if require_number("sigma_rel", sigma_rel, _WIDEST) == 0:
        raise ArgumentError("sigma_rel must be above 0. Typical values are 0.05 and 0.1.")
    inverse = sigma_rel**-2
    return float(np.roots([1, 7, 16 - inverse, 12 - inverse]).real.max())


class PowerEMA(EMA):
    """Power-function averages (Karras et al., 2024), from which the decay can be chosen after training.

    Each average's width is a fixed share of the run so far. ``save()`` snapshots to separate folders while training,
    and then call ``reconstruct()``. Every rank builds one, and the other methods are those of ``EMA``.

    Args:
        model: The model, wrapped or not.
        sigma_rels: The relative width of each average, above 0 and up to 0.2886. The first is the one that
            ``applied()``, ``copy_to()`` and ``full_state_dict()`` use.
        start: For this many steps the averages just follow the weights.
        every: Work only on every Nth step, with the decay of N steps, so that the horizon stays the same.
        buffers: ``"live"`` uses the model's own buffers, and ``"average"`` averages the floating-point ones.
        master_weights: Average DeepSpeed's fp32 copy of 16-bit weights, where there is one.
        device: Where to keep the averages. By default they follow the weights. ``"cpu"`` frees device memory, at
            the cost of a transfer per update.

    Raises:
        ArgumentError: An option is out of range, or the model has no trainable floating-point parameter, or has one
            that is complex or on the meta device.
        ShardingError: The model's layout is not supported.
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
        start, every = require_int("start", start), require_int("every", every, 1)
        schedule = Power(start, every, tuple(map(_exponent, sigma_rels)))
        self._set_up(model, schedule, buffers, master_weights, device)
        self._options = {"buffers": buffers, "master_weights": master_weights, "device": device}

    def reconstruct(
        self,
        snapshots: Iterable[str | os.PathLike[str]],
        *,
        sigma_rel: float | None = None,
        decay: float | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> EMA:
        """Work out, from saved snapshots, the average that another width or decay would have given.

        Every rank of the group must call, and reads only its own shards. The result is a least-squares fit, which
        improves with more snapshots.

        Args:
            snapshots: Folders that ``save()`` wrote, in any order.
            sigma_rel: The width of the power-function average to find. Pass either this or ``decay``.
            decay: The decay per step of the exponential average to find.
            group: The ranks that read these folders. By default, the whole job.

        Returns:
            A new ``EMA`` of this model, as of the last snapshot.

        Raises:
            ArgumentError: There is no snapshot, one is from before any update, or not exactly one of ``sigma_rel``
                and ``decay`` is given.
            StateError: A snapshot is missing or damaged, or is of another model or other widths.

        Warns:
            AccelWarning: The fit's weights per step are more than 20% off.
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
        namings = checkpoint.namings(result._tracker, comm)
        with comm.raise_on_all_ranks():
            saved = [checkpoint.SavedAverages(folder, namings, schedule) for folder in folders]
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
            for name, entry in result._tracker.entries.items():
                total = torch.zeros(entry.count, dtype=torch.float64, device="cpu")  # Large shares cancel each other.
                for snapshot, row in zip(saved, shares, strict=True):
                    for values, share in zip(snapshot.averages(name, entry), row, strict=True):
                        total.add_(values, alpha=float(share))
                entry.averages[0].copy_(total.float())
        require_same_everywhere(saved, comm)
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
