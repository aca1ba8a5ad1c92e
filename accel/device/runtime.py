"""Memory, precision and compilation, the same on every backend."""

from __future__ import annotations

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
    """Wait for the device to finish the work queued on it."""
    get_backend().synchronize(get_device())


def empty_cache() -> None:
    """Give cached, unused memory back to the device, where it has such a cache."""
    get_backend().empty_cache()


def memory_stats() -> dict[str, int]:
    """Bytes ``allocated``, their ``peak``, ``reserved`` by this process and in ``total``."""
    return get_backend().memory_stats(get_device())


def supports(dtype: torch.dtype) -> bool:
    """Whether the device computes in ``dtype`` at full width. Gaudi accepts float64, but keeps 32 bits of it."""
    if not isinstance(dtype, torch.dtype):
        raise ArgumentError(f"dtype must be a torch.dtype such as torch.bfloat16, but is {dtype!r}.")
    return _bound_backend().supports(dtype)


def preferred_dtype() -> torch.dtype:
    """The dtype to train in: bf16 where the device has it, otherwise fp16, and fp32 on CPU."""
    return _bound_backend().preferred_dtype()


def _training_dtype(dtype: torch.dtype | None) -> torch.dtype:
    if dtype is None:
        return preferred_dtype()
    require_choice("dtype", dtype, (torch.bfloat16, torch.float16, torch.float32))
    if not supports(dtype):
        raise DeviceError(f"{hardware_name()} does not support {dtype}. Leave dtype out to use {preferred_dtype()}.")
    return dtype


def autocast(dtype: torch.dtype | None = None, *, enabled: bool = True) -> torch.autocast:
    """Mixed precision in ``dtype``, by default the preferred one. ``torch.float32`` turns it off."""
    dtype = _training_dtype(dtype) if enabled else torch.float32
    if dtype is torch.float32:
        return torch.autocast(get_device().type, enabled=False)
    return torch.autocast(get_device().type, dtype=dtype)


def grad_scaler(dtype: torch.dtype | None = None, **options: Any) -> torch.amp.GradScaler:
    """The loss scaler that goes with ``autocast(dtype)``: active for fp16, a pass-through otherwise.

    ``options`` are GradScaler's own, such as ``init_scale`` and ``enabled``.
    """
    if options.get("enabled", True):
        options.setdefault("enabled", _training_dtype(dtype) is torch.float16)
    return get_backend().grad_scaler(**options)


def mark_step() -> None:
    """Run the queued graph in Gaudi's lazy mode; nothing elsewhere. Call it after ``backward()`` and ``step()``."""
    get_backend().mark_step()


def compile(model: Any, **options: Any) -> Any:
    """``torch.compile`` with the device's own compiler. In Gaudi's lazy mode the model is returned as it is."""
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
    active = kind and torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if active else nullcontext()
