"""The small fused ops. They are written in ordinary ops, so autograd and the rules of the device apply to them."""

from __future__ import annotations

import torch
from torch import Tensor

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def check_inputs(op: str, *tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.device.type != "npu":
            raise NotImplementedError(f"{op} has a kernel for npu only, but got a tensor on {tensor.device}.")
        if tensor.dtype not in _DTYPES:
            raise RuntimeError(f"{op} takes float16, bfloat16 or float32, but got {tensor.dtype}.")


def refuse_unmodelled(op: str, **given: bool) -> None:
    if names := [name for name, was_given in given.items() if was_given]:
        raise NotImplementedError(f"The simulator does not model this use of {', '.join(names)} in {op}.")


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    check_inputs("npu_rms_norm", input, gamma)
    if gamma.dtype is not input.dtype or gamma.shape != input.shape[-gamma.dim() :]:
        raise RuntimeError(
            f"npu_rms_norm needs a gamma with the dtype and last dimensions of its input, {input.dtype} "
            f"{tuple(input.shape)}, but got {gamma.dtype} {tuple(gamma.shape)}."
        )
    wide = input.float()
    inverse = (wide.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return (wide * inverse * gamma).to(input.dtype), inverse.detach()


def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    check_inputs("npu_swiglu", input)
    if input.shape[dim] % 2:
        raise RuntimeError(f"npu_swiglu halves dimension {dim}, which must be even but is {input.shape[dim]}.")
    gate, value = input.float().chunk(2, dim)
    return (torch.nn.functional.silu(gate) * value).to(input.dtype)


def npu_rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    check_inputs("npu_rotary_mul", input, r1, r2)
    refuse_unmodelled("npu_rotary_mul", rotate=rotate is not None)
    if rotary_mode not in ("half", "interleave"):
        raise RuntimeError(f"rotary_mode must be 'half' or 'interleave', but is {rotary_mode!r}.")
    if any(tensor.dim() != 4 for tensor in (input, r1, r2)) or input.shape[-1] % 2:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (input, r1, r2))
        raise RuntimeError(f"npu_rotary_mul takes three 4-D tensors with an even head size, but got {shapes}.")
    wide = input.float()
    pairs, axis = (wide.unflatten(-1, (2, -1)), -2) if rotary_mode == "half" else (wide.unflatten(-1, (-1, 2)), -1)
    real, imaginary = pairs.unbind(axis)
    return (wide * r1 + torch.stack([-imaginary, real], axis).flatten(-2) * r2).to(input.dtype)
