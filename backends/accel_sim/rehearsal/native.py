"""Calls into the native part. They take no trip through torch's dispatcher, so they are safe in the middle of an op."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch._dynamo
from torch import Tensor

from accel_sim.core.machine import Machine

machine = Machine.instance
library = machine.native
library.sim_allocations.restype = library.sim_written_at.restype = ctypes.c_int64


class Op(NamedTuple):
    """A call that the native part tells of. The dtype, as C++ spells it, and the shape are its first tensor's."""

    name: str
    is_invented: bool
    dtype: str
    shape: list[int]

    @classmethod
    def read(cls, detail: str) -> Op:
        name, is_invented, dtype, shape = detail.split("|")
        return cls(name, is_invented == "1", dtype, [int(size) for size in shape.strip("[]").split(",") if size])


_watchers: dict[str, Callable[[Op], None]] = {}


def on(event: str, handler: Callable[[str], object]) -> None:
    machine.handlers[event] = torch._dynamo.disable(handler)


def watch(names: list[str], watcher: Callable[[Op], None]) -> None:
    """Hear of each call of these ops on the card."""
    for name in names:
        _watchers[name] = watcher
        library.sim_watch_op(name.encode())
    on("watched", lambda detail: _watchers[detail.partition("|")[0]](Op.read(detail)))


def address(tensor: Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor._cdata)


def plain_parts(tensor: Tensor) -> Iterator[Tensor]:
    """The tensors that hold the memory of a wrapper, such as a DTensor."""
    if not hasattr(tensor, "__tensor_flatten__"):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        if isinstance(part := getattr(tensor, name), Tensor):
            yield from plain_parts(part)


def is_invented(tensor: Tensor) -> bool:
    return any(library.sim_is_invented(address(part)) for part in plain_parts(tensor))


def is_large(tensor: Tensor) -> bool:
    """Whether it would have no values if they were invented."""
    is_float = tensor.is_floating_point() or tensor.is_complex()
    return bool(library.sim_is_large(ctypes.c_int64(tensor.numel()), is_float))


def is_hollow(tensor: Tensor) -> bool:
    """Whether it has a shape but no values."""
    return is_large(tensor) and is_invented(tensor)


def owns_its_memory(tensor: Tensor) -> bool:
    return bool(library.sim_storage_users(address(tensor)) == 1)


def invent(tensor: Tensor, *, drop_values: bool = False) -> None:
    """Distrust all of the tensor's storage from now on."""
    library.sim_invent(address(tensor), drop_values)


def written_at(tensor: Tensor) -> int:
    """Grows whenever an op writes invented values to the tensor, even through ``data``."""
    return int(library.sim_written_at(address(tensor)))


def answer(yes: bool) -> None:
    library.sim_answer(yes)


def allocations() -> int:
    """How many blocks the cards have given out."""
    return int(library.sim_allocations())
