"""``broadcast_data``: one rank's tensors, sent to ranks that know nothing about them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from accel.device.binding import get_backend, get_device
from accel.distributed.buffers import is_wrapper, tensor_buffer, tensor_from_bytes
from accel.distributed.communicator import Communicator, describe_error, remote_error
from accel.errors import ArgumentError

# What every collective library broadcasts. The rest travels as bytes.
_NATIVE = ("float32", "int32", "int64", "bfloat16", "float16")
_INT32 = torch.iinfo(torch.int32)


class _Entry(NamedTuple):
    key: str | int
    dtype: str
    shape: list[int]
    fits_device: bool


def broadcast_data(
    data: Mapping[Any, torch.Tensor] | None, *, src: int | None = None, group: dist.ProcessGroup | None = None
) -> dict[Any, torch.Tensor]:
    """Copy one rank's dict of tensors to every rank of the group.

    Every rank of the group must call. Only the source needs to know the keys, shapes and dtypes.

    Args:
        data: On the source, dense tensors under string or integer keys. The other ranks pass ``None``.
        src: The source's global rank. By default, the group's first.
        group: By default, the whole job.

    Returns:
        New tensors on this rank's device, on the source too. One that the device would alter or refuse, such as
        float64 on Gaudi, arrives unchanged on the CPU.

    Raises:
        ArgumentError: On every rank, if ``data`` is malformed or ``src`` is not in the group.
        DistributedError: The job has several processes, but no process group yet.
    """
    comm = Communicator(group)
    comm.check_in("broadcast_data", "" if src is None else f"src={src}")
    return broadcast_from(lambda: data, comm, src)


def broadcast_from(produce: Callable[[], Any], comm: Communicator, src: int | None = None) -> dict[Any, torch.Tensor]:
    """Call ``produce`` on ``src`` alone, and broadcast its tensors or its exception."""
    src = comm.members[0] if src is None else src
    if src not in comm.members:
        raise ArgumentError(f"src={src!r} is not in the group. Pass one of its global ranks, {comm.members}.")
    data: Any = None
    if comm.members[comm.index] == src:
        try:
            data = produce()
            entries = _describe(data, src)
        except BaseException as error:
            comm.broadcast_json({"error": describe_error(error)}, src)
            raise
        comm.broadcast_json({"entries": entries}, src)
    else:
        header = comm.broadcast_json(None, src)
        if "error" in header:
            if header["error"][0] == "StopIteration":  # The data has ended, which is no failure.
                raise StopIteration
            raise remote_error(header["error"], src)
        entries = [_Entry(*fields) for fields in header["entries"]]

    received = {}
    for kind in dict.fromkeys((entry.dtype, entry.fits_device) for entry in entries):
        alike = [entry for entry in entries if (entry.dtype, entry.fits_device) == kind]
        parts = _send(alike, data, comm, src).split([math.prod(entry.shape) for entry in alike])
        for entry, part in zip(alike, parts, strict=True):
            # Views of one buffer would share a version counter, and be saved together.
            received[entry.key] = part.view(entry.shape).clone() if len(alike) > 1 else part.view(entry.shape)
    return {entry.key: received[entry.key] for entry in entries}


def _describe(data: Any, src: int) -> list[_Entry]:
    if not isinstance(data, Mapping):
        raise ArgumentError(f"The source, rank {src}, must pass a dict of tensors, but passed {type(data).__name__}.")
    for key, value in data.items():
        if not isinstance(key, (str, int)):
            raise ArgumentError(f"Keys must be strings or integers, but one is {key!r}.")
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_meta:
            raise ArgumentError(f"data[{key!r}] must be a dense tensor with data, but is a {type(value).__name__}.")
        if is_wrapper(value) and is_wrapper(value.clone()):  # A pending collective's result unwraps when cloned.
            raise ArgumentError(
                f"data[{key!r}] is a {type(value).__name__}, which only stands for its values. Pass a plain tensor. "
                "If it is spread over the ranks, gather it on every rank first."
            )
    return [
        _Entry(key, str(value.dtype).removeprefix("torch."), list(value.shape), _fits_device(value))
        for key, value in data.items()
    ]


def _fits_device(tensor: torch.Tensor) -> bool:
    if tensor.device.type == get_device().type or get_backend().supports(tensor.dtype):
        return True
    if tensor.dtype is torch.int64:  # The device holds it in 32 bits, which is enough for token ids.
        return tensor.numel() == 0 or (int(tensor.min()) >= _INT32.min and int(tensor.max()) <= _INT32.max)
    return False


def _send(entries: list[_Entry], data: Any, comm: Communicator, src: int) -> torch.Tensor:
    """Broadcast tensors of one dtype as one flat tensor. ``data`` is None except on the source."""
    dtype, fits = getattr(torch, entries[0].dtype), entries[0].fits_device
    count = sum(math.prod(entry.shape) for entry in entries)
    tensors = None if data is None else [data[entry.key].detach() for entry in entries]
    if fits and entries[0].dtype in _NATIVE:
        place = comm.device if comm.size > 1 else get_device()
        if tensors is None:
            flat = torch.empty(count, dtype=dtype, device=place)
        else:
            flat = torch.cat([tensor.reshape(-1).to(place) for tensor in tensors])
        if count and comm.size > 1:
            dist.broadcast(flat, src, group=comm.group)
    else:
        payload = None if tensors is None else b"".join(map(tensor_buffer, tensors))
        flat = tensor_from_bytes(comm.broadcast_bytes(payload, count * dtype.itemsize, src), dtype)
    return flat.to(get_device()) if fits else flat
