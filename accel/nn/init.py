"""Initialisers, and applying them to parameters that may be sharded."""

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
    """The initialiser that each rank can apply to its own shard. Users' pickles hold its name and its field."""

    sigma: float

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        gather_and_init(tensor, self)
        return tensor

    def _fill(self, values: torch.Tensor, stream: int, start: int) -> None:
        """Fill a flat shard with the numbers of ``stream`` from position ``start`` on."""
        in_place = values.is_cpu and values.dtype is torch.float32
        for offset in range(0, len(values), _COPY_ELEMENTS):
            part = values[offset : offset + _COPY_ELEMENTS]
            drawn = part.numpy() if in_place else np.empty(len(part), np.float32)
            done = 0
            for chunk in standard_normal(stream, start + offset, len(part)):
                np.multiply(chunk, np.float32(self.sigma), out=drawn[done : done + len(chunk)])
                done += len(chunk)
            if not in_place:  # Cast on the host, since devices differ in how they round.
                part.copy_(torch.from_numpy(drawn).to(values.dtype))


def init_method_normal(sigma: float) -> InitMethod:
    """Make an initialiser that draws from N(0, sigma²), with the same bits on every backend and sharding scheme.

    Args:
        sigma: The standard deviation.

    Returns:
        A callable that fills a tensor in place. Each rank draws only its own shard, with no collective.

    Raises:
        ArgumentError: ``sigma`` is negative or not finite.
    """
    return _Normal(require_number("sigma", sigma))


def scaled_init_method_normal(sigma: float, num_layers: int) -> InitMethod:
    """Make GPT-2's initialiser for layers that write to the residual stream.

    Args:
        sigma: The standard deviation of the model's other layers.
        num_layers: The number of transformer blocks.

    Returns:
        ``init_method_normal(sigma / sqrt(2 * num_layers))``.

    Raises:
        ArgumentError: ``sigma`` is negative or not finite, or ``num_layers`` is below 1.
    """
    return _Normal(require_number("sigma", sigma) / math.sqrt(2 * require_int("num_layers", num_layers, 1)))


def gather_and_init(parameter: torch.Tensor, init_method: InitMethod, *, key: str | int | None = None) -> None:
    """Initialise an existing parameter, sharded or not.

    Every rank that holds a shard must make the same call. With accel's own initialisers none waits for another. With
    any other, a sharded parameter is gathered, which is a collective.

    Args:
        parameter: A floating-point tensor. One on the meta device is left as it is.
        init_method: One of accel's initialisers, or a callable that fills a tensor in place, as those of
            ``torch.nn.init`` do. It is given the whole tensor on the CPU, in at least float32.
        key: A string or an integer that names the random stream, so that equal keys give equal weights. By default
            the stream follows from the order of calls since ``set_seed``. Ranks that build different layers need keys.

    Raises:
        ArgumentError: The tensor is not floating-point or is computed from a parameter, or ``init_method`` is not
            callable or does not work in place.
        ShardingError: accel cannot write to this layout, such as a slice under DeepSpeed's tensor parallelism.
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
    """Apply an initialiser by the cheapest route that gives every layout the same values."""
    if isinstance(init_method, _Normal) and handle.parameter.is_floating_point():
        with handle.editing() as values:
            init_method._fill(values, stream, place_of(handle).offset + handle.start)
        finish_writes([handle])
    elif handle.is_sharded:
        with writing([handle], [handle.holders()]) as (whole,):  # Other replicas draw the same values.
            _apply_on_host(init_method, whole.data, handle, stream)
    else:
        with handle.editing() as values:
            _apply_on_host(init_method, values.view(handle.shape), handle, stream)


def _apply_on_host(init_method: InitMethod, whole: torch.Tensor, handle: ParamHandle, stream: int) -> None:
    dtype = torch.promote_types(whole.dtype, torch.float32) if whole.is_floating_point() else whole.dtype
    place = place_of(handle)  # The initialiser must see a stack of experts with the other ranks' experts too.
    scratch = whole.new_zeros(place.shape, dtype=dtype, device="cpu")
    own = scratch.view(-1).narrow(0, place.offset, whole.numel()).view(whole.shape)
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
    """LAPACK's rounding, as in ``orthogonal_``, depends on the number of threads, which launchers change."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def fill_with(value: float, handle: ParamHandle, start: int = 0, stop: int | None = None) -> None:
    """Set elements ``start`` to ``stop`` of the flattened parameter. Each rank sets those that its shard holds."""
    stop = handle.shape.numel() if stop is None else stop
    with handle.editing() as values:
        values[max(0, start - handle.start) : max(0, stop - handle.start)].fill_(value)
    finish_writes([handle])


def zero_padding_row(embedding: torch.nn.Embedding, weight: ParamHandle) -> None:
    if embedding.padding_idx is not None:
        start = embedding.padding_idx * embedding.embedding_dim
        fill_with(0, weight, start, start + embedding.embedding_dim)
