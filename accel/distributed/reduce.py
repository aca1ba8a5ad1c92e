"""``all_reduce``, exact on every collective library."""

from __future__ import annotations

import math
import numbers
import struct
from typing import Any, overload

import numpy as np
import torch
import torch.distributed as dist

from accel.distributed.communicator import Communicator, tensor_bytes, tensor_from_bytes, whole_value
from accel.errors import ArgumentError, require_choice

_INTEGER_BYTES = 31
_GATHER_BYTES = 64 << 20


@overload
def all_reduce(value: torch.Tensor, op: str = ..., *, group: dist.ProcessGroup | None = ...) -> torch.Tensor: ...
@overload
def all_reduce(value: float, op: str = ..., *, group: dist.ProcessGroup | None = ...) -> float: ...
def all_reduce(value: Any, op: str = "sum", *, group: dist.ProcessGroup | None = None) -> Any:
    """The ``sum``, ``mean``, ``min`` or ``max`` of every rank's value. The input is left alone.

    Numbers may be ints on some ranks and floats on others. Tensors must have one shape and dtype on all ranks, and
    come back detached, on their own device and in their own dtype, except that the sum of bools is int64 and the mean
    of integers float32. Integers stay exact, and a NaN on any rank reaches all.
    """
    require_choice("op", op, ("sum", "mean", "min", "max"))
    if isinstance(value, torch.Tensor):
        comm = Communicator(group)
        comm.check_in("all_reduce", f"{value.dtype} {list(value.shape)}, {op}")
        return _reduce_tensor(whole_value(value).detach(), op, comm)
    if isinstance(value, (numbers.Real, np.bool_)):
        comm = Communicator(group)
        comm.check_in("all_reduce", f"a number, {op}")
        return _reduce_number(value, op, comm)
    raise ArgumentError(f"all_reduce takes a real number or a tensor, but got a {type(value).__name__}. Convert it.")


def _reduce_number(value: Any, op: str, comm: Communicator) -> float:
    if not isinstance(value, (numbers.Integral, np.bool_)):
        encoded = b"f" + struct.pack("<d", float(value)).ljust(_INTEGER_BYTES)
    elif int(value).bit_length() < 8 * _INTEGER_BYTES:
        encoded = b"i" + int(value).to_bytes(_INTEGER_BYTES, "little", signed=True)
    else:
        encoded = b"!".ljust(1 + _INTEGER_BYTES)
    messages = comm.gather_bytes(encoded)
    if any(message.startswith(b"!") for message in messages):
        raise ArgumentError(f"all_reduce takes integers of fewer than {8 * _INTEGER_BYTES} bits. Pass a float.")
    values = [
        struct.unpack("<d", data[1:9])[0] if data.startswith(b"f") else int.from_bytes(data[1:], "little", signed=True)
        for data in messages
    ]
    if op in ("sum", "mean"):
        return sum(values) if op == "sum" else sum(values) / comm.size
    if any(isinstance(item, float) for item in values):
        values = [math.nan] if any(map(math.isnan, values)) else [float(item) for item in values]
    return min(values) if op == "min" else max(values)


def _reduce_tensor(value: torch.Tensor, op: str, comm: Communicator) -> torch.Tensor:
    if value.is_complex():
        if op in ("min", "max"):
            raise ArgumentError(f"Complex numbers have no {op}. Reduce their abs() instead.")
        return torch.view_as_complex(_reduce_tensor(torch.view_as_real(value.resolve_conj()), op, comm))
    # 16-bit sums overflow or lose their small terms, so reduce in a wider type.
    floating = value.is_floating_point()
    wide = torch.int64 if not floating else torch.float64 if value.dtype is torch.float64 else torch.float32
    if comm.size == 1 and (floating or op in ("min", "max")):
        return value.clone()
    if value.numel() == 0:
        total = value.reshape(-1).to(wide)
    elif comm.size > 1 and comm.reduces_exactly(wide):
        total = _reduce_natively(value.reshape(-1).to(comm.device).to(wide, copy=True), op, comm)
    else:
        total = _reduce_on_host(value.reshape(-1).cpu().to(wide), op, comm)
    if op == "mean":  # Gaudi has no AVG, and Ascend's truncates integers.
        total = total / comm.size if floating else (total.cpu().double() / comm.size).float()
    if floating or op in ("min", "max"):
        total = total.to(value.dtype)
    elif op == "sum" and value.dtype not in (torch.bool, torch.int64):
        total = _narrow(total.cpu(), value.dtype)
    return total.reshape(value.shape).to(value.device)


def _narrow(total: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    narrowed = total.to(dtype)
    if not torch.equal(narrowed.long(), total):
        raise ArgumentError(f"The sum does not fit in {dtype}. Pass an int64 tensor or a Python int.")
    return narrowed


def _reduce_natively(flat: torch.Tensor, op: str, comm: Communicator) -> torch.Tensor:
    native = {"min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}.get(op, dist.ReduceOp.SUM)
    if op in ("sum", "mean") or not flat.is_floating_point():
        dist.all_reduce(flat, native, group=comm.group)
        return flat
    # Whether a library's min and max keep a NaN depends on which rank has it, so send flags along.
    flags = flat.isnan().to(flat.dtype)
    both = torch.stack([flat, flags if op == "max" else -flags])
    dist.all_reduce(both, native, group=comm.group)
    return both[0].masked_fill(both[1] != 0, math.nan)


def _reduce_on_host(flat: torch.Tensor, op: str, comm: Communicator) -> torch.Tensor:
    combine = {"min": torch.amin, "max": torch.amax}.get(op, torch.sum)
    results = []
    for chunk in flat.split(max(1, _GATHER_BYTES // (comm.size * flat.element_size()))):
        rows = [tensor_from_bytes(data, flat.dtype) for data in comm.gather_bytes(tensor_bytes(chunk))]
        results.append(combine(torch.stack(rows), 0))  # type: ignore[operator]
    return torch.cat(results)
