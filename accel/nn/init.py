"""Initialisers, and applying them to parameters that may be sharded."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch

from accel import sharding
from accel.device.seeding import host_stream, next_layer_stream
from accel.errors import ArgumentError, require_int, require_number
from accel.nn.sampler import standard_normal
from accel.sharding.gathering import writing
from accel.sharding.handle import ParamHandle, finish_writes
from accel.sharding.parts import place_of
from accel.sharding.slices import require_whole
from accel.sharding.zero import plain_factories

InitMethod = Callable[[torch.Tensor], object]

_COPY_ELEMENTS = 1 << 22  # Few, large copies to a device; the host's temporaries stay at 16 MiB.


@dataclasses.dataclass(frozen=True)
class _Normal:
    sigma: float

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        gather_and_init(tensor, self)
        return tensor

    def _fill(self, values: torch.Tensor, stream: int, start: int) -> None:
        direct = values.is_cpu and values.dtype is torch.float32
        for offset in range(0, len(values), _COPY_ELEMENTS):
            part = values[offset : offset + _COPY_ELEMENTS]
            drawn, done = part.numpy() if direct else np.empty(len(part), np.float32), 0
            for chunk in standard_normal(stream, start + offset, len(part)):
                np.multiply(chunk, np.float32(self.sigma), out=drawn[done : done + len(chunk)])
                done += len(chunk)
            if not direct:  # Round on the host, since devices differ in how they do it.
                part.copy_(torch.from_numpy(drawn).to(values.dtype))


def init_method_normal(sigma: float) -> InitMethod:
    """An initialiser that draws from N(0, sigma²). Each rank draws only its own shard."""
    return _Normal(require_number("sigma", sigma))


def scaled_init_method_normal(sigma: float, num_layers: int) -> InitMethod:
    """The same with a deviation of ``sigma / sqrt(2 * num_layers)``, for layers that write to the residual stream."""
    return _Normal(require_number("sigma", sigma) / math.sqrt(2 * require_int("num_layers", num_layers, 1)))


def gather_and_init(parameter: torch.Tensor, init_method: InitMethod, *, key: str | int | None = None) -> None:
    """Initialise a parameter, sharded or not, from the stream that ``key`` or the order of calls gives it.

    accel's own initialisers make no collective call. Any other callable must work in place, and is given a whole
    float32 tensor on the CPU; every rank that holds a shard must then make the same call.
    """
    (handle,) = sharding.given_handles([parameter])
    if parameter.grad_fn is not None and not parameter._is_view():
        raise ArgumentError(
            "This tensor is computed from a parameter, as a parametrized or a cast weight is, so new values would be "
            "lost. Pass the parameter itself."
        )
    require_callable("init_method", init_method)
    if not parameter.is_floating_point():
        raise ArgumentError(f"A {parameter.dtype} parameter cannot be initialised. Do it before quantising or casting.")
    require_whole(handle.parameter)
    stream = next_layer_stream(key)
    if not parameter.is_meta:
        initialise(handle, init_method, stream)


def require_callable(name: str, init_method: object) -> None:
    if not callable(init_method):
        raise ArgumentError(f"{name} must be a callable such as init_method_normal(0.02), not {init_method!r}.")


def initialise(handle: ParamHandle, init_method: InitMethod, stream: int) -> None:
    if isinstance(init_method, _Normal) and handle.parameter.is_floating_point():
        with handle.editing() as values:
            init_method._fill(values, stream, place_of(handle).offset + handle.start)
        finish_writes([handle])
    elif handle.is_sharded:
        with writing([handle], [handle.holders()]) as (whole,):  # Ranks that are left out draw the same values.
            _apply_on_host(init_method, whole.data, handle, stream)
    else:
        with handle.editing() as values:
            _apply_on_host(init_method, values.view(handle.shape), handle, stream)


def _apply_on_host(init_method: InitMethod, whole: torch.Tensor, handle: ParamHandle, stream: int) -> None:
    dtype = torch.promote_types(whole.dtype, torch.float32) if whole.is_floating_point() else whole.dtype
    place = place_of(handle)  # The initialiser must see a stack of experts with the other ranks' experts too.
    scratch = whole.new_zeros(place.shape, dtype=dtype, device="cpu")
    own = scratch.view(-1)[place.offset : place.offset + whole.numel()].view(whole.shape)
    own.copy_(whole.cpu())
    with host_stream(stream), plain_factories(), _one_thread(), torch.no_grad():
        result = init_method(scratch)
    if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() != scratch.untyped_storage().data_ptr():
        raise ArgumentError(
            f"{init_method!r} returned a new tensor, which would be lost. It must fill its argument in place, "
            "as the functions of torch.nn.init do."
        )
    whole.copy_(own.to(whole.dtype))


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """LAPACK's bits depend on the number of threads, which launchers change."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def fill_with_zeros(handle: ParamHandle, start: int, stop: int) -> None:
    """Zero a run of the flattened parameter, each rank its own part."""
    with handle.editing() as values:
        values[max(0, start - handle.start) : max(0, stop - handle.start)].zero_()
    finish_writes([handle])
