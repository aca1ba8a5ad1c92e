"""Putting a vendor's ``scaled_dot_product_attention`` in the place of torch's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from accel_sim.core import hazards
from accel_sim.core.kinds import Hazard

_library = torch.library.Library("aten", "IMPL")


class Arguments(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def scale_or_default(self) -> float:
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale


def around(attend: Callable[[Arguments], Tensor], call: Arguments) -> Tensor:
    """A rehearsal puts its own here."""
    return attend(call)


def replace(dispatch_key: str, attend: Callable[[Arguments], Tensor]) -> None:
    def kernel(*arguments: Any, **options: Any) -> Tensor:
        return around(attend, Arguments(*arguments, **options))

    for key in (dispatch_key, f"Autograd{dispatch_key}"):
        _library.impl("scaled_dot_product_attention", kernel, key)


def can_run_our_ops(*tensors: Tensor) -> bool:
    """torch.func's transforms and subclasses such as DTensor have rules only for torch's own ops."""
    is_special = any(tensor.is_nested or is_traceable_wrapper_subclass(tensor) for tensor in tensors)
    return not (is_special or torch._C._are_functorch_transforms_active())


def report_unfused(cause: str, fix: str) -> None:
    effect = f"{cause} It runs op by op, and keeps a matrix of scores for each head."
    hazards.report(Hazard("unfused-attention", effect, fix, advisory=True))


def as_torch_would(call: Arguments) -> Tensor:
    """torch's own checks and its choice of kernel, which on a plugin's device is the unfused one."""
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    op = torch.ops.aten.scaled_dot_product_attention.default
    return op._op_dk(composite, *call[:6], scale=call.scale, enable_gqa=call.enable_gqa)


def unfused(call: Arguments) -> Tensor:
    """Whatever ``sdpa_kernel`` allows."""
    mask = additive(call.attn_mask, call.query.dtype)
    math = torch.ops.aten._scaled_dot_product_attention_math
    return math(*call[:3], mask, call.dropout_p, call.is_causal, scale=call.scale, enable_gqa=call.enable_gqa)[0]


def additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or mask.dtype is not torch.bool:
        return mask
    return torch.full_like(mask, -torch.inf, dtype=dtype).masked_fill_(mask, 0)


def require_alike(call: Arguments) -> None:
    for field in ("dtype", "device"):
        found = [getattr(tensor, field) for tensor in call[:3]]
        if len(set(found)) > 1:
            raise RuntimeError(f"Expected query, key, and value to have the same {field}, but got {found} instead.")
