"""The exponential moving average of a model's weights."""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accel.device.binding import to_device
from accel.distributed.communicator import Communicator
from accel.ema import checkpoint, state, swap
from accel.ema.blend import Blender
from accel.ema.schedule import Exponential, Schedule
from accel.ema.tracking import Tracker
from accel.errors import AccelError, ShardingError, require_choice, require_int, require_number
from accel.files import user_path
from accel.interrupts import Uninterrupted
from accel.sharding import experts, parts
from accel.sharding.handle import swapped
from accel.sharding.wrappers import modules_with_extra_state, strip_wrappers


class EMA:
    """fp32 averages of this rank's shard of each trainable weight. They start at the weights' present values.

    ``warmup`` caps the decay of step n at (1 + n) / (10 + n). For the first ``start`` steps the averages just follow
    the weights. ``every=N`` works on each Nth step, with the decay of N steps. ``buffers`` are ``"live"`` (the model's
    own are used) or ``"average"``. ``master_weights`` reads the optimizer's fp32 copy where there is one.
    ``device="cpu"`` keeps the averages on the host.
    """

    def __init__(
        self,
        model: nn.Module,
        decay: float = 0.999,
        *,
        warmup: bool = False,
        start: int = 0,
        every: int = 1,
        buffers: str = "live",
        master_weights: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        timing = require_int("start", start), require_int("every", every, 1)
        schedule = Exponential(*timing, require_number("decay", decay, 1), bool(warmup))
        self._set_up(model, schedule, buffers, master_weights, device)

    def _set_up(self, model: nn.Module, schedule: Schedule, buffers: str, master_weights: bool, device: Any) -> None:
        require_choice("buffers", buffers, ("live", "average"))
        place = None if device is None else torch.device(device)
        self._schedule = schedule
        self._tracker = Tracker(strip_wrappers(model), schedule.tracks, place, buffers == "average", master_weights)
        self._blender = Blender()
        self._steps = 0
        self._applied = False

    @property
    def steps(self) -> int:
        """How often ``update()`` has been called."""
        return self._steps

    def update(self) -> None:
        """Blend in the live weights. Call it after each optimizer step. Makes no collective call."""
        self._require_live("update()")
        if weights := self._schedule.weights(self._steps + 1):
            entries = self._tracker.refresh()
            if swapped and any(id(entry.handle.parameter) in swapped for entry in entries):
                raise AccelError("update() would read another EMA's averages inside its applied(). Move the call out.")
            copied = [entry.handle.local_is_copy() for entry in entries]
            together = [entry for entry, is_copy in zip(entries, copied, strict=True) if not is_copy]
            for batch in (together, *([entry] for entry in itertools.compress(entries, copied))):
                sources = self._tracker.sources(batch)
                tracks = [[entry.averages[track] for entry in batch] for track in range(len(weights))]
                self._blender.blend(tracks, sources, weights)
        self._steps += 1

    def _require_live(self, call: str) -> None:
        if self._applied:
            raise AccelError(f"{call} was called inside applied(), where the model holds the averages. Move it out.")

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Swap the averages into the model for a block, then restore its state dict bit for bit."""
        self._require_live("applied()")
        with Uninterrupted() as signals:
            try:
                self._applied = True
                with swap.swapped_in(self._tracker.model, self._tracker.refresh(), signals):
                    yield
            finally:
                self._applied = False

    def copy_to(self, model: nn.Module) -> None:
        """Make ``model``, this one or another with its names and any sharding, the averaged model for good."""
        self._require_live("copy_to()")
        with Uninterrupted() as signals:
            swap.copy_into_model(self._tracker, self._extra_state(), strip_wrappers(model), signals)

    def full_state_dict(self, *, all_ranks: bool = False, trainable_only: bool = False) -> dict[str, torch.Tensor]:
        """A state dict for the plain model, on the CPU. Every rank calls; rank 0 gets it, unless ``all_ranks``.

        ``trainable_only`` leaves out what is not averaged, such as the frozen base of a LoRA model.
        """
        call, extra = "EMA.full_state_dict", {} if trainable_only else self._extra_state()
        with Uninterrupted():
            model = self._tracker.averaged_model(call, trainable_only=trainable_only)
            tensors = parts.export(model, call, all_ranks=all_ranks)
        return {**tensors, **to_device(extra, device="cpu")} if tensors else {}

    def _extra_state(self) -> dict[str, Any]:
        """What modules add to a state dict through ``get_extra_state``. It is taken from the live model."""
        modules = modules_with_extra_state(self._tracker.model)
        numbering = experts.Numbering(self._tracker.model)
        if name := next((name for name in modules if numbering(name)[1]), None):
            raise ShardingError(f"accel cannot gather {name} from other ranks' experts. Use trainable_only=True.")
        return {name: copy.deepcopy(module.get_extra_state()) for name, module in modules.items()}

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's own state, for this rank of a job of this size. ``save()`` suits any job."""
        self._tracker.refresh()
        return state.pack(self._tracker.entries, self._schedule, self._steps)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._require_live("load_state_dict()")
        self._tracker.refresh()
        self._adopt(*state.unpack(state_dict, self._tracker.entries, self._schedule))

    def save(self, folder: str | os.PathLike[str], *, group: dist.ProcessGroup | None = None) -> None:
        """Write each rank's shards to a folder that all ranks share, replacing its checkpoint atomically."""
        with Uninterrupted():
            comm = Communicator(group)
            comm.check_in("EMA.save")
            checkpoint.write(user_path(folder), self._tracker, self._schedule, self._steps, comm)

    def load(self, folder: str | os.PathLike[str], *, group: dist.ProcessGroup | None = None) -> None:
        """Read what ``save()`` wrote under any world size, sharding and backend, or raise on all ranks."""
        self._require_live("load()")
        with Uninterrupted():
            comm = Communicator(group)
            comm.check_in("EMA.load")
            namings = checkpoint.namings(self._tracker, comm)
            with comm.raise_on_all_ranks():
                saved = checkpoint.Checkpoint(user_path(folder), namings, self._schedule)
                averages = {name: saved.read(name, entry) for name, entry in self._tracker.entries.items()}
            checkpoint.require_same_everywhere([saved], comm)
            self._adopt(averages, saved.steps)

    def _adopt(self, averages: Mapping[str, list[torch.Tensor]], steps: int) -> None:
        with Uninterrupted():
            for name, entry in self._tracker.entries.items():
                for average, new in zip(entry.averages, averages[name], strict=True):
                    average.copy_(new)
            self._steps = steps
