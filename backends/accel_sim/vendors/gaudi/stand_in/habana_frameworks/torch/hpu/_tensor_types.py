"""``torch.hpu.FloatTensor`` and its kin. Unlike CUDA's they take values only: ``FloatTensor(3)`` is the number 3."""

from __future__ import annotations

from typing import Any

import torch

_DTYPES = {
    "BFloat16": torch.bfloat16,
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Short": torch.int16,
}


def _tensor_type(name: str, fixed: torch.dtype) -> type:
    def construct(cls: Any, data: Any, *, device: Any = None, dtype: Any = None, **options: Any) -> Any:
        if device not in (None, "hpu") or dtype not in (None, fixed):
            raise RuntimeError(f"{name} makes {fixed} on 'hpu', and cannot make {dtype or fixed} on {device!r}.")
        return torch.Tensor._make_subclass(cls, torch.tensor(data, dtype=fixed, device="hpu", **options))

    return type(name, (torch.Tensor,), {"__new__": construct})


TYPES = {f"{kind}Tensor": _tensor_type(f"{kind}Tensor", dtype) for kind, dtype in _DTYPES.items()}
