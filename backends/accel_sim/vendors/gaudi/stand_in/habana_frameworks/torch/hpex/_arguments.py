"""Refusing what a fused op has no kernel for, and what is not simulated."""

from __future__ import annotations

import torch


def require_on_card(op: str, *tensors: torch.Tensor) -> None:
    for tensor in tensors:
        if tensor.device.type != "hpu":
            raise NotImplementedError(f"{op} has a kernel for hpu only, but got a tensor on {tensor.device}.")


def refuse_unmodelled(op: str, **given: bool) -> None:
    if names := [name for name, was_given in given.items() if was_given]:
        raise NotImplementedError(f"The simulator does not model this use of {', '.join(names)} in {op}.")
