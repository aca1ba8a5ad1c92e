"""Moving values between the host and the device in ways that suit every backend."""

import functools

import torch

from accel.device.binding import get_backend


def copy_into(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """``target.copy_(source)``, which is safe when the target is a slice of a host tensor.

    A copy from a view on eager Gaudi resets the target's storage offset, and so lands at the start of its storage
    (``_copy_from_d2h`` in gaudi-pytorch-bridge's habana_eager/ops/copy_from.cpp).
    """
    return target.copy_(source.cpu() if target.is_cpu and target.storage_offset() else source)


def varying_scalar(value: float, like: torch.Tensor) -> float | torch.Tensor:
    """An operand that changes from step to step, as a tensor where each Python number would cost a new graph."""
    if like.is_cpu or not get_backend().compiles_scalars:
        return value
    return _on_device(value, torch.promote_types(like.dtype, torch.float32), like.device)


@functools.lru_cache(maxsize=16)  # Many tensors share a step's value, and a constant one is uploaded only once.
def _on_device(value: float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=dtype, device="cpu").to(device)
