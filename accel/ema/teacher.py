"""Moving a live teacher or reference model towards its student."""

import functools
from collections.abc import Iterable

import numpy as np
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from accel import sharding
from accel.device.runtime import full_precision
from accel.device.seeding import derive_seed
from accel.device.transfers import varying_scalar
from accel.errors import ArgumentError, require_int, require_number
from accel.interrupts import Uninterrupted
from accel.sharding.aliases import overlapping
from accel.sharding.assembly import aligned
from accel.sharding.handle import ParamHandle, finish_writes

_HOST_ELEMENTS, _DEVICE_ELEMENTS = 1 << 16, 1 << 21
_EXPONENT_BITS = 0x7F800000
_calls = WeakIdKeyDictionary()  # Counted by teacher parameter, so that replicas agree whatever else a rank does.


def moving_average(
    params: nn.Module | Iterable[torch.Tensor],
    ema_params: nn.Module | Iterable[torch.Tensor],
    beta: float = 0.992,
    *,
    step: int | None = None,
) -> None:
    """Move a teacher or reference model towards its student: ``teacher = beta * teacher + (1 - beta) * student``.

    Every rank must call. The two sides may differ in device, dtype and sharding, and only a difference in sharding
    costs collectives. A 16-bit teacher is rounded stochastically, since ordinary rounding would discard small steps.
    Integer tensors are copied.

    Args:
        params: The student, or its parameters. A module's buffers are not used.
        ema_params: The teacher, or its parameters in the same order. They are changed in place.
        beta: The share of the teacher that is kept, from 0 to 1.
        step: The training step, which makes the rounding repeat after a resume. By default the calls are counted.

    Raises:
        ArgumentError: The sides are empty or differ in number or shapes, or ``beta`` or ``step`` is out of range.
        ShardingError: A layout is not supported, or the teacher is inside ``EMA.applied()``.
    """
    weight = 1 - require_number("beta", beta, 1)
    students, teachers = (sharding.given_handles(_tensors(side)) for side in (params, ema_params))
    if len(students) != len(teachers) or not students:
        raise ArgumentError(
            f"Got {len(students)} parameters and {len(teachers)} to average them into. Pass two matching models' "
            "parameters; note that a generator is used up by one call."
        )
    for index, (student, teacher) in enumerate(zip(students, teachers, strict=True)):
        if student.shape != teacher.shape:
            shapes = f"{tuple(student.shape)} and {tuple(teacher.shape)}"
            raise ArgumentError(f"Pair {index} has shapes {shapes}. Pass both sides in the same order.")
        student.require_supported()
        teacher.require_writable()
    step = None if step is None else require_int("step", step)
    pairs = {id(teacher.parameter): (student, teacher) for student, teacher in zip(students, teachers, strict=True)}
    with Uninterrupted():
        _move(list(pairs.values()), weight, step)


def _move(pairs: list[tuple[ParamHandle, ParamHandle]], weight: float, step: int | None) -> None:
    teachers = [teacher for _, teacher in pairs]
    # Memory that two teachers share must be blended once, so each starts from what it held before the call.
    clusters = overlapping(teacher.parameter for teacher in teachers if not teacher.is_sharded)
    before = {id(tensor): tensor.data.reshape(-1).clone() for cluster in clusters for tensor in cluster}
    for index, (student, teacher) in enumerate(pairs):
        if student.parameter is teacher.parameter:
            continue
        source = aligned(student.shard(), teacher, "moving_average")
        with teacher.editing() as values, full_precision(values):
            if id(teacher.parameter) in before:
                values.copy_(before[id(teacher.parameter)])
            number = _count_call(teacher.parameter) if step is None else step
            _blend(values, source, weight, noise_key=(number, index, teacher.start))
    finish_writes(teachers)


def _count_call(teacher: torch.Tensor) -> int:
    """How often this teacher has been moved, which only stochastic rounding needs to know."""
    if teacher.element_size() > 2:
        return 0
    _calls[teacher] = _calls.get(teacher, 0) + 1
    return int(_calls[teacher])


def _tensors(side: nn.Module | Iterable[torch.Tensor]) -> Iterable[torch.Tensor]:
    if isinstance(side, nn.Module):
        return side.parameters()
    return [side] if isinstance(side, torch.Tensor) else side


def _blend(values: torch.Tensor, source: torch.Tensor, weight: float, noise_key: tuple[int, ...]) -> None:
    size = _HOST_ELEMENTS if values.is_cpu else _DEVICE_ELEMENTS
    for start in range(0, len(values), size):
        part, towards = values[start : start + size], source[start : start + size].to(values.device)
        if not (values.is_floating_point() or values.is_complex()):
            part.copy_(towards)  # Counters and quantised weights have no values in between.
        elif values.element_size() > 2:
            part.lerp_(towards.to(part.dtype), varying_scalar(weight, part))
        else:
            # Add a per-call offset (mod 1) to a cached uniform table, so no device RNG is needed.
            offset = derive_seed("teacher", *noise_key, start) % 2**23 / 2**23
            noise = (_noise(values.device, size)[: len(part)] + varying_scalar(offset, part)).frac_()
            exact = part.float().lerp_(towards.float(), varying_scalar(weight, part))
            part.copy_(_round(exact, values.dtype, noise))


@functools.cache
def _noise(device: torch.device, size: int) -> torch.Tensor:
    bits = np.random.PCG64(0).random_raw(size) >> np.uint64(41)
    return torch.from_numpy(bits.astype(np.float32) / np.float32(2**23)).to(device)


def _round(exact: torch.Tensor, dtype: torch.dtype, noise: torch.Tensor) -> torch.Tensor:
    """One of the two nearest values of ``dtype``, with the odds that make the mean exact."""
    limits = torch.finfo(dtype)
    exact = exact.clamp_(limits.min, limits.max)
    magnitude = (exact.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    spacing = (magnitude * limits.eps).clamp_(min=max(limits.tiny * limits.eps, torch.finfo(torch.float32).tiny))
    scaled = exact.div_(spacing)
    below = scaled.floor()
    return (below + (noise < scaled - below).float()).mul_(spacing)
