"""Moving fp32 averages towards weights of any dtype, on any device, without a model-sized temporary."""

from collections.abc import Sequence

import torch

from accel.device.transfers import copy_into, varying_scalar
from accel.sharding.assembly import buckets

_HOST_ELEMENTS = 1 << 19  # Per thread: stays in cache between the cast and the blend, and is worth a call.
_DEVICE_ELEMENTS = 1 << 23  # Few launches, for 32 MiB.


class Blender:
    """Keeps a small fp32 buffer per device, through which weights of another dtype or device are staged."""

    def __init__(self) -> None:
        self._buffers: dict[torch.device, torch.Tensor] = {}

    def blend(
        self, tracks: Sequence[Sequence[torch.Tensor]], sources: Sequence[torch.Tensor], weights: Sequence[float]
    ) -> None:
        """For each track and its weight, ``average += weight * (source - average)`` over all the flat sources."""
        direct: dict[torch.device, list[int]] = {}
        staged: dict[torch.device, list[int]] = {}
        for index, (average, source) in enumerate(zip(tracks[0], sources, strict=True)):
            device = average.device
            if source.dtype is not average.dtype or source.device != device:
                staged.setdefault(device, []).append(index)
            elif source.numel():
                direct.setdefault(device, []).append(index)
        for indices in direct.values():
            for track, weight in zip(tracks, weights, strict=True):
                _lerp([track[index] for index in indices], [sources[index] for index in indices], weight)
        for device, indices in staged.items():
            lengths = [sources[index].numel() for index in indices]
            buffer = self._buffer(device, sum(lengths))
            for bucket in buckets(lengths, len(buffer)):
                cast = [copy_into(buffer[place], sources[indices[number]][part]) for number, part, place in bucket]
                for track, weight in zip(tracks, weights, strict=True):
                    _lerp([track[indices[number]][part] for number, part, _ in bucket], cast, weight)

    def _buffer(self, device: torch.device, needed: int) -> torch.Tensor:
        limit = _HOST_ELEMENTS * torch.get_num_threads() if device.type == "cpu" else _DEVICE_ELEMENTS
        size = min(needed, limit, _DEVICE_ELEMENTS)
        if device not in self._buffers or len(self._buffers[device]) < size:
            with torch.inference_mode(False):
                self._buffers[device] = torch.empty(size, dtype=torch.float32, device=device)
        return self._buffers[device]


def _lerp(averages: list[torch.Tensor], sources: list[torch.Tensor], weight: float) -> None:
    if weight == 1:  # lerp would keep an inf or a NaN from the old average.
        for average, source in zip(averages, sources, strict=True):
            average.copy_(source)
    elif isinstance(operand := varying_scalar(weight, averages[0]), torch.Tensor):
        torch._foreach_lerp_(averages, sources, [operand] * len(averages))
    else:
        torch._foreach_lerp_(averages, sources, weight)
