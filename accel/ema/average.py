"""The exponential moving average of a model's weights."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accel.checkpoint.reader import require_same_everywhere
from accel.device.binding import to_device
from accel.distributed.communicator import Communicator
from accel.ema import checkpoint, state, swap
from accel.ema.blend import Blender
from accel.ema.schedule import Exponential, Schedule
from accel.ema.tracking import Entry, Tracker
from accel.errors import AccelError, ShardingError, require_choice, require_int, require_number
from accel.files import user_path
from accel.interrupts import Uninterrupted
from accel.sharding import experts, parts
from accel.sharding.handle import swapped
from accel.sharding.wrappers import modules_with_extra_state, strip_wrappers


class EMA:
    """An exponential moving average of a model's trainable weights, plain or under DDP, ZeRO or FSDP2.

    Each rank keeps fp32 averages of its own shards, so every rank builds one. That involves no communication. The
    averages start at the weights' present values, so build it after loading weights or making the replicas equal.

    Args:
        model: The model, wrapped or not. It may be sharded, moved or cast later.
        decay: The share of the average that each ``update()`` keeps, from 0 to 1.
        warmup: Cap the decay of the nth step after ``start`` at (1 + n) / (10 + n).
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

    Example:
        ::

            model = torch.nn.Linear(4, 2)
            ema = accel.EMA(model, decay=0.999)
            ema.update()  # After each optimizer step.
            with ema.applied():
                model(torch.ones(4))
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
        start, every = require_int("start", start), require_int("every", every, 1)
        schedule = Exponential(start, every, require_number("decay", decay, 1), bool(warmup))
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
        """How often ``update()`` has been called, counting the calls before a loaded checkpoint."""
        return self._steps

    def update(self) -> None:
        """Blend the live weights into the averages.

        Every rank calls it after each optimizer step. It makes no collective call, and never waits for another rank.

        Raises:
            AccelError: It was called inside the ``applied()`` block of this or another EMA of these weights.
            ShardingError: An averaged tensor has gone or changed shape, or this rank's shard now covers other elements.
        """
        self._require_live("update()")
        if weights := self._schedule.weights(self._steps + 1):
            entries = self._tracker.refresh()
            if swapped and any(id(entry.handle.parameter) in swapped for entry in entries):
                raise AccelError("update() would read another EMA's averages inside its applied(). Move the call out.")
            batches: list[list[Entry]] = [[]]
            for entry in entries:
                if entry.handle.local_is_copy():
                    batches.append([entry])  # Alone, so that only one such copy exists at a time.
                else:
                    batches[0].append(entry)
            for batch in batches:
                sources = self._tracker.sources(batch)
                tracks = [[entry.averages[track] for entry in batch] for track in range(len(weights))]
                self._blender.blend(tracks, sources, weights)
        self._steps += 1

    def _require_live(self, call: str) -> None:
        if self._applied:
            raise AccelError(f"{call} was called inside applied(), where the model holds the averages. Move it out.")

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put the averages into the model for a ``with`` block, and then restore it bit for bit.

        The averaged weights, saved buffers and extra state are restored, also if the block fails. Meanwhile it holds a
        copy of this rank's shards. If the weights or averages are sharded, every rank must enter, and a failure on one
        raises on all. Otherwise one rank may enter alone.

        Yields:
            Nothing. Use the model itself in the block.

        Raises:
            AccelError: It was called inside this EMA's own ``applied()`` block.
            ShardingError: The layout cannot be written, or a ZeRO-3 parameter is gathered or in use.
            DistributedError: The block failed on another rank. If that rank raised one of accel's own errors, the
                others raise the same class.
        """
        self._require_live("applied()")
        with Uninterrupted() as signals:
            try:
                self._applied = True
                with swap.swapped_in(self._tracker.model, self._tracker.refresh(), signals):
                    yield
            finally:
                self._applied = False

    def copy_to(self, model: nn.Module) -> None:
        """Overwrite a model with the averaged one, including frozen weights, buffers and the optimizer's fp32 copy.

        If either side is sharded, every rank must call. Otherwise one rank may call alone. On an error, nothing
        changes.

        Args:
            model: This EMA's model, or another with the same architecture and any sharding.

        Raises:
            AccelError: It was called inside ``applied()``.
            ArgumentError: The models differ in names or shapes.
            ShardingError: The layout of ``model`` cannot be written.
            DistributedError: It failed on another rank.
        """
        self._require_live("copy_to()")
        with Uninterrupted() as signals:
            swap.copy_into_model(self._tracker, self._extra_state(), strip_wrappers(model), signals)

    def full_state_dict(self, *, all_ranks: bool = False, trainable_only: bool = False) -> dict[str, torch.Tensor]:
        """Gather the averaged model into a state dict that the unwrapped, unsharded model loads.

        Every rank must call.

        Args:
            all_ranks: Give every rank the result. Pipeline stages must set it, and each then gets its own stage.
            trainable_only: Leave out what is not averaged, such as the frozen base of a LoRA model.

        Returns:
            CPU tensors by name on rank 0: the averages in float32, and live copies of the rest. The other ranks get
            ``{}``, unless ``all_ranks``.

        Raises:
            ShardingError: The layout is not supported, or the ranks hold different parameters and ``all_ranks`` is off.
        """
        call = "EMA.full_state_dict"
        extra = {} if trainable_only else self._extra_state()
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
        """Return a CPU copy of this rank's own state. ``save()`` writes one that suits any job.

        Each rank calls for itself, with no communication.

        Returns:
            A dict for ``torch.save``, which only the same rank of a job with the same size and sharding can load.
        """
        self._tracker.refresh()
        return state.pack(self._tracker.entries, self._schedule, self._steps)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the averages and ``steps`` from ``state_dict()``. The options stay those of the constructor.

        Each rank calls for itself, with no communication.

        Args:
            state_dict: What this rank saved.

        Raises:
            StateError: The state is damaged, or is from another rank, world size, sharding, model or kind of EMA.
                Nothing was changed.
            AccelError: It was called inside ``applied()``.
        """
        self._require_live("load_state_dict()")
        self._tracker.refresh()
        self._adopt(*state.unpack(state_dict, self._tracker.entries, self._schedule))

    def save(self, folder: str | os.PathLike[str], *, group: dist.ProcessGroup | None = None) -> None:
        """Write a checkpoint that resumes on any world size, sharding and backend.

        Every rank of the group must call, and writes its own shards. The folder's previous checkpoint is replaced
        atomically, so an error or a crash leaves it whole.

        Args:
            folder: On storage that all ranks share. It is made if it is missing.
            group: By default, the whole job. Under tensor parallelism, pass the data-parallel group, and give each
                group a folder of its own.

        Raises:
            StateError: Replicas hold different averages, the folder is not shared, or it has another program's
                ``manifest.json``.
            ShardingError: DeepSpeed has not yet decided which experts this rank holds.
            OSError: A file cannot be written. For a full disk this is also an ``AccelError``, and is raised on every
                rank. For other causes the other ranks raise ``DistributedError``.
        """
        with Uninterrupted():
            comm = Communicator(group)
            comm.check_in("EMA.save")
            checkpoint.write(user_path(folder), self._tracker, self._schedule, self._steps, comm)

    def load(self, folder: str | os.PathLike[str], *, group: dist.ProcessGroup | None = None) -> None:
        """Restore the averages and ``steps`` from ``save()``. The options stay those of the constructor.

        Every rank of the group must call, and reads only its own shards.

        Args:
            folder: A checkpoint from any world size, sharding and backend.
            group: The ranks that read this folder. By default, the whole job.

        Raises:
            StateError: On every rank, if the checkpoint is missing or damaged, or is of another model or kind of EMA.
                Nothing was changed.
            AccelError: It was called inside ``applied()``.
        """
        self._require_live("load()")
        with Uninterrupted():
            comm = Communicator(group)
            comm.check_in("EMA.load")
            namings = checkpoint.namings(self._tracker, comm)
            with comm.raise_on_all_ranks():
                saved = checkpoint.SavedAverages(user_path(folder), namings, self._schedule)
                averages = {name: saved.averages(name, entry) for name, entry in self._tracker.entries.items()}
            require_same_everywhere([saved], comm)
            self._adopt(averages, saved.steps)

    def _adopt(self, averages: Mapping[str, list[torch.Tensor]], steps: int) -> None:
        with Uninterrupted():
            for name, entry in self._tracker.entries.items():
                for average, new in zip(entry.averages, averages[name], strict=True):
                    average.copy_(new)
            self._steps = steps
