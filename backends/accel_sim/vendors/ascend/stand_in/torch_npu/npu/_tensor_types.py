"""``torch.npu.FloatTensor`` and its kin, which take sizes or values as the CPU's do."""

from __future__ import annotations

from typing import Any

import torch

_KINDS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


class _TensorType(type):
    dtype: torch.dtype

    def __call__(cls, *arguments: Any, device: Any = "npu") -> torch.Tensor:
        if torch.device(device).type != "npu":
            raise RuntimeError(f"{cls.__name__} makes tensors on an npu, and cannot make one on {device}.")
        return torch.empty(0, dtype=cls.dtype, device="cpu").new(*arguments).to(device)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.device.type == "npu" and value.dtype is cls.dtype


# Tensor.type() goes by a class's name, so that must be the full one.
TYPES = {
    name: _TensorType(f"torch.npu.{name}", (), {"dtype": getattr(torch, name).dtype})
    for name in (f"{kind}Tensor" for kind in _KINDS)
}
