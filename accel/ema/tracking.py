"""Keeping averages matched to a model's tensors while engines replace, shard, move and cast them."""

import dataclasses
from typing import Any

import torch
from torch import nn

from accel import sharding
from accel.errors import ArgumentError, ShardingError
from accel.sharding import aliases, parts
from accel.sharding.handle import ParamHandle, Shard
from accel.sharding.wrappers import named_tensors


@dataclasses.dataclass
class Entry:
    """The averages of one tensor: elements from ``start`` on, one flat fp32 tensor per track.

    A *track* is one average of the whole model. An ``EMA`` has one, and a ``PowerEMA`` one for each width.
    """

    handle: ParamHandle
    averages: list[torch.Tensor]
    start: int
    groups: tuple[Any, ...]
    scheme: str
    from_master: bool

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier releases pickled the handle as ``view``, and the first had no ``groups``."""
        vars(self).update({"handle": state.pop("view", None), "groups": (), **state})

    @property
    def count(self) -> int:
        return self.averages[0].numel()

    def source(self) -> torch.Tensor:
        return self.handle.master().values if self.from_master else self.handle.local()  # type: ignore[union-attr]

    def shard(self, track: int) -> Shard:
        return Shard(self.averages[track], self.start, self.groups, self.scheme)


class Tracker:
    """An entry for each averaged tensor of a model, by name."""

    def __init__(
        self, model: nn.Module, tracks: int, device: torch.device | None, buffers: bool, master_weights: bool
    ) -> None:
        self.model = model
        self.entries: dict[str, Entry] = {}
        self._tracks, self._device, self._buffers, self._master_weights = tracks, device, buffers, master_weights
        self._seen: list[torch.Tensor] = []  # Held, so that no id in the signature can be reused.
        self._signature: list[int] = []
        self._awaiting_master: list[ParamHandle] = []  # An engine may yet give these an fp32 copy.
        self.refresh()
        if not self.entries:
            raise ArgumentError("The model has no trainable floating-point parameter to average. Unfreeze some first.")

    def refresh(self) -> list[Entry]:
        """The entries, brought up to date with the model. Cheap when nothing has changed."""
        tensors: list[torch.Tensor] = []
        self._collect(self.model, tensors)
        signature = [id(tensor) + tensor.requires_grad for tensor in tensors]  # Ids are even, so the flag fits in.
        if (
            signature != self._signature
            or not all(entry.handle.is_current() for entry in self.entries.values())
            or (self._awaiting_master and sharding.handle_of(self._awaiting_master[0].parameter).is_managed())
        ):
            with torch.inference_mode(False):  # Averages made in that mode could not be updated outside it.
                self._relink()
            self._seen, self._signature = tensors, signature
        return list(self.entries.values())

    def sources(self, entries: list[Entry]) -> list[torch.Tensor]:
        """Each entry's live values, with its averages moved to wherever those now are."""
        sources = []
        for entry in entries:
            source, average = entry.source(), entry.averages[0]
            if source.numel() != average.numel():
                raise _reshaped(next(name for name, other in self.entries.items() if other is entry))
            if self._device is None and source.device != average.device:
                with torch.inference_mode(False):
                    entry.averages = [average.to(source.device) for average in entry.averages]
            sources.append(source)
        return sources

    def places(self) -> dict[str, parts.Place]:
        """Where each entry belongs in the whole model."""
        self.refresh()
        places = parts.places(self.model, {name: entry.handle for name, entry in self.entries.items()})
        for group in {place.experts for place in places.values() if place.experts}:
            group.peers()  # Raises, rather than assume which experts these are.
        return places

    def averaged_model(self, call: str, *, trainable_only: bool = False) -> dict[str, parts.Part]:
        """Averages where there are some, and the live values of the rest. Collective if there are experts."""
        averaged = {id(entry.handle.parameter): entry.shard(0) for entry in self.refresh()}
        handles = sharding.named_handles(dict(named_tensors(self.model)))
        for cluster in aliases.overlapping(handle.parameter for handle in handles.values() if not handle.is_sharded):
            averaged |= _averaged_aliases(cluster, averaged)
        shards = {name: averaged[key] for name in handles if (key := id(handles[name].parameter)) in averaged}
        if trainable_only:
            handles = {name: handles[name] for name in shards}
        return parts.whole_model(self.model, handles, call, shards)

    def _collect(self, module: nn.Module, tensors: list[torch.Tensor]) -> None:
        tensors += [tensor for tensor in module._parameters.values() if tensor is not None]
        if self._buffers:
            tensors += [tensor for tensor in module._buffers.values() if tensor is not None]
        for child in module._modules.values():
            if child is not None:
                self._collect(child, tensors)

    def _relink(self) -> None:
        """Rebuild the entries from the model, and carry their averages over."""
        first_names: dict[int, tuple[str, torch.Tensor]] = {}
        for name, tensor in named_tensors(self.model):
            wanted = tensor.requires_grad if isinstance(tensor, nn.Parameter) else self._buffers
            if name in self.entries or (wanted and (tensor.is_floating_point() or tensor.is_complex())):
                first_names.setdefault(id(tensor), (name, tensor))
        named = dict(first_names.values())
        if gone := [name for name in self.entries if name not in named]:
            raise ShardingError(
                f"The model no longer has {', '.join(gone[:5])}, which the EMA averages. "
                "Build the EMA after adding adapters, tying weights or replacing layers."
            )
        handles = sharding.named_handles(named)
        self.entries = {name: self._link(name, handle) for name, handle in handles.items()}
        if self._master_weights:
            trainable = [handle for handle in handles.values() if handle.parameter.requires_grad]
            self._awaiting_master = [handle for handle in trainable if not handle.is_managed()]

    def _link(self, name: str, handle: ParamHandle) -> Entry:
        handle.require_supported()
        if handle.parameter.is_meta or handle.parameter.is_complex():
            kind = "on the meta device" if handle.parameter.is_meta else "complex"
            raise ArgumentError(f"{name} is {kind}, and an EMA needs real values. Materialise or freeze it first.")
        master = handle.checked_master() if self._master_weights else None
        live, old = master or handle.shard(), self.entries.get(name)
        if old is None:
            moved = live.values.to(self._device or live.values.device)
            spare = int(moved is not live.values)  # Reuse a moved copy: temporaries would fragment the host's heap.
            averages = [moved.to(torch.float32, copy=track >= spare) for track in range(self._tracks)]
        else:
            averages = _narrowed(name, old, handle, live)
        return Entry(handle, averages, live.start, live.groups, live.scheme, master is not None)


def _averaged_aliases(cluster: list[torch.Tensor], averaged: dict[int, Shard]) -> dict[int, Shard]:
    """A frozen tensor that shares memory with a trainable one is trained with it, and so has its average."""
    frozen = [tensor for tensor in cluster if id(tensor) not in averaged]
    if len(frozen) in (0, len(cluster)):
        return {}
    mirrors = dict(zip(map(id, cluster), aliases.mirror(cluster, torch.float32)[1], strict=True))
    for tensor in frozen:
        mirrors[id(tensor)].copy_(tensor.data.cpu())
    for key in mirrors.keys() & averaged.keys():
        mirrors[key].copy_(averaged[key].values.cpu().view(mirrors[key].shape))
    return {id(tensor): Shard(mirrors[id(tensor)].reshape(-1), 0) for tensor in frozen}


def _narrowed(name: str, old: Entry, handle: ParamHandle, live: Shard) -> list[torch.Tensor]:
    """The part of the old averages that this rank now owns."""
    if handle.shape != old.handle.shape:
        raise _reshaped(name)
    offset, count, held = live.start - old.start, len(live.values), old.count
    if (offset, count) == (0, held):
        return old.averages
    if count and not 0 <= offset <= held - count:
        raise ShardingError(
            f"{name} went from {old.handle.scheme} to {handle.scheme}, and this rank has no average for its new shard. "
            "Save the EMA first, then build a new one and load it."
        )
    return [average[offset : offset + count].clone() for average in old.averages]


def _reshaped(name: str) -> ShardingError:
    return ShardingError(f"{name} has changed shape since the EMA was built. Build the EMA after resizing the model.")
