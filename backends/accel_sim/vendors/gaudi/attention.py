"""Gaudi's fused attention kernel, and its SDPA, which uses that kernel only when it is switched on.

What a fully hidden row gives, the switches and the fault with views are users' reports from a Gaudi 2:
braindecode/braindecode, docs/install/gaudi.rst.
"""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from accel_sim.core import attention, hazards, sdpa
from accel_sim.core.attention import Block, Call
from accel_sim.core.kinds import Hazard

if TYPE_CHECKING:
    from accel_sim.vendors.gaudi.machine import Gaudi

_STRIDED = Hazard(
    "strided-attention",
    "In eager mode, Gaudi's fused attention may fail or give wrong values for a transposed or sliced view.",
    "Call .contiguous() on the query, key and value.",
    advisory=True,
)


class _Kernel(attention.Kernel):
    """Its options are is_causal, whether it recomputes, and the window's two bounds."""

    def hide(self, scores: Tensor, call: Call, block: Block) -> Tensor:
        is_causal, recomputes, before, after = call.options
        if recomputes and not block.in_backward:  # No other op is given the window.
            if before >= 0:
                scores = scores.masked_fill(block.distances() < -before, -torch.inf)
            if after >= 0:
                scores = scores.masked_fill(block.distances() > after, -torch.inf)
        if is_causal:
            scores = scores.masked_fill(block.distances() > 0, -torch.inf)
        if call.mask is None:
            return scores
        if call.mask.dtype is torch.bool:  # A fully hidden row then averages the values.
            return scores.masked_fill(~block.part_of(call.mask), torch.finfo(torch.float32).min)
        scores = scores + block.part_of(call.mask)
        return scores.masked_fill(scores.isneginf().all(-1, keepdim=True), torch.nan)

    def kept(self, call: Call, largest: Tensor, total: Tensor) -> Tensor:
        if call.options[1]:
            return torch.stack([largest, total])
        # Room for the probabilities, and for a byte of the dropout mask beside each.
        size = call.query.element_size() + bool(call.dropout)
        return largest.new_empty((*largest.shape, call.key.shape[2], size), dtype=torch.uint8)


_KERNEL = _Kernel()


def attend(machine: Gaudi, call: sdpa.Arguments, recomputes: bool, window: tuple[int, int] = (-1, -1)) -> Tensor:
    """The mask gets no gradient."""
    sdpa.require_alike(call)
    if not machine.lazy and not all(tensor.is_contiguous() for tensor in call[:3]):
        hazards.report(_STRIDED)
    query, key, value = (_with_heads(tensor) for tensor in call[:3])
    mask = None if call.attn_mask is None else call.attn_mask.detach()
    if mask is not None and mask.dim() == call.query.dim() == 3:
        mask = _with_heads(mask)
    if query.shape[1] % key.shape[1] or key.shape[:3] != value.shape[:3] or query.shape[3] != key.shape[3]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in call[:3])
        raise RuntimeError(f"The shapes of the query, key and value do not fit each other: {shapes}.")
    seed, options = attention.draw_seed(query.device, call.dropout_p), [int(call.is_causal), int(recomputes), *window]
    settings = _KERNEL.name, options, (0, 1, 2, 3), call.scale_or_default, call.dropout_p
    output = attention.forward(query, key, value, mask, None, None, seed, *settings)[0]
    return output if call.query.dim() == 4 else output.squeeze(1)


def _with_heads(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(1) if tensor.dim() == 3 else tensor


def _switched_on_at_start(machine: Gaudi) -> bool:
    if machine.since("1.23") or not machine.since("1.21"):
        return False
    if machine.since("1.22"):
        return os.environ.get("PT_HPU_USE_ATEN_SDPA") == "0"
    return os.environ.get("PT_HPU_USE_OVERRIDE_ATEN_SDPA") == "1"


def _sdpa(machine: Gaudi, by_variable: bool, call: sdpa.Arguments) -> Tensor:
    only_override = torch._C._get_overrideable_sdp_enabled() and not torch._C._get_math_sdp_enabled()
    if not (by_variable or (machine.since("1.23") and only_override)):
        sdpa.report_unfused(
            "Gaudi does not fuse scaled_dot_product_attention by default.",
            "Use accel.nn.attention or FusedSDPA, or for a transformers model accel.hf.fuse.",
        )
        return sdpa.as_torch_would(call)
    if call.query.dim() not in (3, 4) or not sdpa.can_run_our_ops(*call[:3]):
        return sdpa.unfused(call)
    return attend(machine, call, recomputes=False)  # habana_eager/ops/fused_sdpa.cpp keeps the probabilities.


def install(machine: Gaudi) -> None:
    sdpa.replace(machine.dispatch_key, functools.partial(_sdpa, machine, _switched_on_at_start(machine)))
