"""Mistakes that a real kernel raises for, and torch's meta kernel lets pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from accel_sim.rehearsal import native

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot")
# The argument that indexes ``self``, and the dimension if no argument gives it.
_INDEXED = {
    **dict.fromkeys(("index_select", "gather", "scatter", "scatter_add", "index_add", "index_copy"), ("index", 0)),
    "nll_loss_forward": ("target", -1),
    "nll_loss2d_forward": ("target", 1),
}


class Rejected(Exception):
    """The op would raise on a card too."""


def run_in_miniature(op: Any, arguments: dict[str, Any]) -> Tensor | None:
    """Check the dtypes. Where tensors of one element will do, return the CPU's result for such tensors of ones."""
    name = op.overloadpacket.__name__
    if name in ("convolution", "native_layer_norm", "native_group_norm"):
        _require_weight_dtype(name, arguments["input"], arguments.get("weight"))
    is_pointwise = torch.Tag.pointwise in op.tags
    if not (is_pointwise or (name in _PRODUCTS and op._overloadname in ("default", "out"))):
        return None
    small = {
        key: torch.ones([1] * value.dim(), dtype=value.dtype, device="cpu") if isinstance(value, Tensor) else value
        for key, value in arguments.items()
    }
    try:
        result = op(**small)
    except RuntimeError as error:
        if "not implemented for" in str(error):  # The vendor's table of kernels has had its say on that.
            return None
        raise Rejected(str(error)) from None
    return result if isinstance(result, Tensor) else None


def _require_weight_dtype(name: str, x: Tensor, weight: Tensor | None) -> None:
    if weight is None or weight.dtype == x.dtype:
        return
    if name == "convolution" or not (weight.dtype is torch.float32 and x.dtype.itemsize == 2):
        raise Rejected(f"{name}: input type ({x.dtype}) and weight type ({weight.dtype}) should be the same")


def check_indices(op: Any, arguments: dict[str, Any]) -> bool:
    """Raise if real indices, such as token ids, are out of range. Returns whether the op has any to check."""
    name = op.overloadpacket.__name__.removesuffix("_")
    if name not in _INDEXED:
        return False
    key, dim = _INDEXED[name]
    index, source = arguments[key], arguments["self"]
    if native.is_invented(index) or not source.dim():
        return True
    size = source.shape[arguments.get("dim", dim)]
    wrong = (index < 0) | (index >= size)
    if "ignore_index" in arguments:
        wrong &= index != arguments["ignore_index"]
    if wrong.any():
        raise IndexError(f"{name}: {key} {int(index[wrong][0])} is out of range for a dimension of size {size}")
    return True
