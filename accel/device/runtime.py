"""Memory, precision and compilation, the same on every backend."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from accel.device import compiled
from accel.device.binding import get_backend, get_device, hardware_name
from accel.errors import ArgumentError, DeviceError, require_choice
from accel_backends import Backend


def _bound_backend() -> Backend:
    """On Ascend even a question about the chip opens a card, which is card 0 unless the process is bound."""
    get_device()
    return get_backend()


def synchronize() -> None:
    """Wait for the device to finish the work queued on it. Any rank may call it alone."""
    get_backend().synchronize(get_device())


def empty_cache() -> None:
    """Give cached, unused memory back to the device, where it has such a cache. Any rank may call it alone."""
    get_backend().empty_cache()


def memory_stats() -> dict[str, int]:
    """This process's memory on its device. On the CPU, that is its resident memory. Any rank may call it alone.

    Returns:
        The bytes that are ``allocated``, their ``peak``, those ``reserved`` by this process, and the ``total``.
    """
    return get_backend().memory_stats(get_device())


def reset_peak_memory() -> None:
    """Start the ``peak`` of ``memory_stats()`` afresh, from what is allocated now. Any rank may call it alone.

    On the CPU this needs Linux. Elsewhere, and on MPS, it does nothing.
    """
    _bound_backend().reset_peak_memory()


def peak_flops(dtype: torch.dtype | None = None) -> float | None:
    """The vendor's figure for one card's dense matrix products, to compute MFU. Any rank may call it alone.

    Args:
        dtype: By default, ``preferred_dtype()``. For float32 the figure is that without TF32.

    Returns:
        Floating-point operations per second, or None if accel has no figure for this very product and dtype.

    Raises:
        ArgumentError: ``dtype`` is not a ``torch.dtype``.
    """
    if dtype is not None:
        _require_dtype(dtype)
    return _bound_backend().peak_flops(get_device(), dtype or preferred_dtype())


def _require_dtype(dtype: Any) -> None:
    if not isinstance(dtype, torch.dtype):
        raise ArgumentError(f"dtype must be a torch.dtype such as torch.bfloat16, but is {dtype!r}.")


def supports(dtype: torch.dtype) -> bool:
    """Whether the device computes in a dtype at its full width. Takes the device. Any rank may call it alone.

    Args:
        dtype: The dtype.

    Returns:
        False also where the device accepts the dtype and keeps fewer bits, as Gaudi does with float64.

    Raises:
        ArgumentError: ``dtype`` is not a ``torch.dtype``.
    """
    _require_dtype(dtype)
    return _bound_backend().supports(dtype)


def preferred_dtype() -> torch.dtype:
    """The dtype to train in. Takes the device. Any rank may call it alone.

    Returns:
        bfloat16 where the card has it, otherwise float16, and float32 on the CPU.
    """
    return _bound_backend().preferred_dtype()


def training_dtype(dtype: torch.dtype | None) -> torch.dtype:
    if dtype is None:
        return preferred_dtype()
    require_choice("dtype", dtype, (torch.bfloat16, torch.float16, torch.float32))
    if not supports(dtype):
        raise DeviceError(f"{hardware_name()} does not support {dtype}. Leave dtype out to use {preferred_dtype()}.")
    return dtype


def autocast(dtype: torch.dtype | None = None, *, enabled: bool = True) -> torch.autocast:
    """Mixed precision on this process's device. Any rank may call it alone.

    Args:
        dtype: bfloat16 or float16, or float32 to turn autocast off. By default, ``preferred_dtype()``.
        enabled: False turns autocast off.

    Returns:
        A ``torch.autocast``, to use as a context manager or a decorator.

    Raises:
        ArgumentError: ``dtype`` is none of those three.
        DeviceError: The device lacks ``dtype``.
    """
    dtype = training_dtype(dtype) if enabled else torch.float32
    if dtype is torch.float32:
        return torch.autocast(get_device().type, enabled=False)
    return torch.autocast(get_device().type, dtype=dtype)


def grad_scaler(dtype: torch.dtype | None = None, **options: Any) -> torch.amp.GradScaler:
    """The loss scaler that goes with ``autocast(dtype)``.

    Every rank must step it together: on chips that saturate, it asks the other ranks whether they overflowed.

    Args:
        dtype: As for ``autocast``.
        **options: Those of ``torch.amp.GradScaler``, such as ``init_scale`` and ``enabled``.

    Returns:
        The device's scaler. It is active for float16, and otherwise passes everything through.

    Raises:
        ArgumentError: ``dtype`` is not bfloat16, float16 or float32.
        DeviceError: The device lacks ``dtype``.
    """
    if options.get("enabled", True):
        options.setdefault("enabled", training_dtype(dtype) is torch.float16)
    return get_backend().grad_scaler(**options)


def mark_step() -> None:
    """Run the queued graph on a device that queues its work, as Gaudi's lazy mode does. Does nothing elsewhere.

    Call it after ``backward()`` and after ``step()``. Any rank may call it alone.
    """
    get_backend().mark_step()


def compile(model: Any, **options: Any) -> Any:
    """``torch.compile`` with the device's own compiler. Takes the device. Any rank may call it alone.

    Args:
        model: A module or a function.
        **options: Those of ``torch.compile``. ``backend`` overrides the device's compiler.

    Returns:
        The compiled model, or ``model`` itself where the device takes no compiler, as in Gaudi's lazy mode.
    """
    backend = _bound_backend()
    if "backend" not in options:
        options["backend"] = backend.compile_backend()
    if options["backend"] is None:
        return model
    wrapper = torch.compile(model, **options)
    if wrapper is not model:
        compiled.register(wrapper)
    return wrapper


def full_precision(tensor: Any) -> AbstractContextManager[Any]:
    """For accel's own arithmetic on a tensor: Gaudi's autocast would lower even a product to bf16."""
    kind = tensor.device.type if isinstance(tensor, torch.Tensor) else ""
    # torch 2.6 cannot trace is_autocast_available().
    has_autocast = kind and (kind != "meta" if torch.compiler.is_compiling() else torch.amp.is_autocast_available(kind))
    active = has_autocast and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if active else nullcontext()
