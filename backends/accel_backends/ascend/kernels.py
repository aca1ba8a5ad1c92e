"""Ascend's fused kernels. The conditions are those of each op's page in Ascend/op-plugin, docs/zh/custom_APIs."""

from __future__ import annotations

from bisect import bisect_right
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

import torch_npu
from accel_backends.attention import Attention
from accel_backends.kernel import Kernel, Kernels
from accel_backends.tiling import by_document, in_tiles
from accel_backends.torch_kernels import MERGE, SDPA, TILE, in_one_dtype, sdpa, sdpa_on_card

_A2, _A3 = "ascend910b", "ascend910_93"
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_WRONG_DTYPE = "it takes float32, bfloat16 or float16"
_MOST_DOCUMENTS = 1024  # The page gives both 1K and 2K.
_MOST_TOKENS = 1_000_000
_CAUSAL, _BAND = 3, 4  # Values of sparse_mode.


def kernels(chip: str | None) -> Kernels:
    return {
        "attention": (
            Kernel("npu_fusion_attention", _attend, partial(_fusion_obstacle, chip)),
            Kernel(SDPA, _sdpa, partial(_sdpa_obstacle, chip)),
        ),
        "rms_norm": (Kernel("npu_rms_norm", partial(_rms_norm, chip), partial(_norm_obstacle, chip)),),
        "rotary": (Kernel("npu_rotary_mul", _rotate, partial(_rotary_obstacle, chip)),),
        "swiglu": (Kernel("npu_swiglu", _swiglu, partial(_swiglu_obstacle, chip)),),
    }


def _attention_obstacle(chip: str | None, call: Attention, largest: int) -> str | None:
    """torch_npu's SDPA calls the same kernel, so the two share these (ScaledDotProductAttentionKernelNpuOpApi.cpp)."""
    _, heads, length, size = call.query.shape
    if chip not in (_A2, _A3, "ascend950"):
        return "it needs a 910B or later"
    if call.query.dtype not in _DTYPES:
        return _WRONG_DTYPE
    if size > largest or call.value.shape[3] != size or (call.query.dtype is torch.float32 and size % 4):
        return f"it needs heads of one size, up to {largest}, and in float32 a multiple of 4"
    if heads > 256 or max(length, call.key.shape[2]) > _MOST_TOKENS:
        return "it takes at most 256 heads and a million tokens in a row"
    return None


def _fusion_obstacle(chip: str | None, call: Attention) -> str | None:
    return "it cannot be compiled" if torch.compiler.is_compiling() else _attention_obstacle(chip, call, 768)


def _sdpa_obstacle(chip: str | None, call: Attention) -> str | None:
    return _attention_obstacle(chip, call, 512)


def _attend(call: Attention) -> Tensor:
    if call.mask is not None:  # The kernel takes a mask only on its own, and not broadcast over the queries.
        return by_document(call, lambda part: in_tiles(part, _masked, TILE, always=_is_broadcast(part)), MERGE)
    # Projections give their tokens in this order, so these views need no copy.
    tensors = [tensor.transpose(1, 2) for tensor in (call.query, call.key, call.value)]
    options: dict[str, Any] = {}
    if call.causal:
        options = {"atten_mask": _triangle(call.query.device), "sparse_mode": _CAUSAL}
    if call.window is not None:  # The page's example hides what lies more than pre_tockens back.
        options |= {"sparse_mode": _BAND, "pre_tockens": call.window - 1, "next_tockens": 0}
    if call.documents is None:
        return _fusion(call, tensors, "BSND", **options).transpose(1, 2)
    groups = _groups(call.documents.ends)
    pieces = [_split(tensor.flatten(0, 1), [ends[-1] for ends in groups]) for tensor in tensors]
    outputs = [
        _fusion(call, piece, "TND", actual_seq_qlen=ends, actual_seq_kvlen=ends, **options)
        for ends, *piece in zip(groups, *pieces, strict=True)
    ]
    output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return output.unflatten(0, tensors[0].shape[:2]).transpose(1, 2)


def _fusion(call: Attention, tensors: list[Tensor], layout: str, **options: Any) -> Tensor:
    query, key, value = tensors
    options |= {"scale": call.scale, "keep_prob": 1 - call.dropout}
    return torch_npu.npu_fusion_attention(query, key, value, call.query.shape[1], layout, **options)[0]


@lru_cache
def _triangle(device: torch.device) -> Tensor:
    """The causal and the band mode take this mask at any length. True hides."""
    with torch.inference_mode(False):  # It will be saved for backward passes.
        return torch.ones(2048, 2048, dtype=torch.bool, device="cpu").triu(1).to(device)


def _groups(ends: list[int]) -> list[list[int]]:
    """Divide the documents among calls, each with its own running totals."""
    groups, first = [], 0
    while first < len(ends):
        start = ends[first - 1] if first else 0
        stop = min(first + _MOST_DOCUMENTS, bisect_right(ends, start + _MOST_TOKENS))
        groups.append([end - start for end in ends[first:stop]])
        first = stop
    return groups


def _split(tensor: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    return (tensor,) if len(sizes) == 1 else tensor.split(sizes)  # Even one piece would cost a copy in backward.


def _is_broadcast(call: Attention) -> bool:
    return call.mask is not None and 1 in call.mask.shape[2:]


def _expand_mask(call: Attention, mask: Tensor) -> Tensor:
    batch, _, length, _ = call.query.shape
    return mask.expand(batch if mask.shape[1] > 1 else -1, -1, length, call.key.shape[2])


def _masked(call: Attention) -> Tensor:
    assert call.mask is not None
    hidden = _expand_mask(call, ~call.mask).contiguous()
    return _fusion(call, [call.query, call.key, call.value], "BNSD", atten_mask=hidden)


def _sdpa(call: Attention) -> Tensor:
    return sdpa_on_card(call, _dense_sdpa)


def _dense_sdpa(call: Attention) -> Tensor:
    if call.mask is not None:  # Left to itself, it would expand a broadcast mask over the heads as well.
        call = call.replace(mask=_expand_mask(call, call.mask))
    return sdpa(call, enable_gqa=call.groups > 1)


def _norm_obstacle(chip: str | None, x: Tensor, weight: Tensor | None, eps: float) -> str | None:
    if chip not in (_A2, _A3, "ascend910a"):
        return "it is used on the 910 series only"
    if weight is None:
        return "it needs a weight"
    if x.dtype not in _DTYPES or weight.dtype not in _DTYPES:
        return _WRONG_DTYPE
    return None if 2 <= x.dim() <= 8 else "it takes 2 to 8 axes"


def _rms_norm(chip: str | None, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    takes_both = chip in (_A2, _A3) and weight.dtype is torch.float32
    wide, weight = (x, weight) if takes_both else in_one_dtype(x, weight)
    return torch_npu.npu_rms_norm(wide, weight, eps)[0].to(x.dtype)


def _rotary_obstacle(
    chip: str | None, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> str | None:
    batch, heads, size = len(query), max(query.shape[1], key.shape[1]), query.shape[3]
    if chip not in (_A2, _A3):
        return "it needs a 910B or a 910_93"
    if not torch.compiler.is_compiling() and not torch_npu.npu.is_jit_compile_false():
        return "with jit_compile=True it takes too few shapes"
    if query.dtype not in _DTYPES or key.dtype is not query.dtype:
        return "it takes a query and a key that are both float32, bfloat16 or float16"
    if cos.requires_grad or sin.requires_grad:
        return "the angles need a gradient"
    if size >= 896 or (batch * heads if interleaved else max(batch, heads)) >= 1000:
        return "it needs a head size below 896, and fewer than 1000 rows and heads (when interleaved, their product)"
    return None


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    cos, sin = (table.to(query.dtype).transpose(1, 2) for table in (cos, sin))  # It would cast them for each call.

    def turn(x: Tensor) -> Tensor:
        x = x.transpose(1, 2)
        if not interleaved:
            turned = torch_npu.npu_rotary_mul(x, cos, sin)
        elif len(cos) == 1:
            turned = torch_npu.npu_rotary_mul(x, cos, sin, "interleave")
        else:  # In this mode the rows can have their own positions only if they are laid end to end.
            turned = torch_npu.npu_rotary_mul(x.flatten(0, 1), cos.flatten(0, 1), sin.flatten(0, 1), "interleave")
        return turned.reshape(x.shape).transpose(1, 2)

    return turn(query), turn(key)


def _swiglu_obstacle(chip: str | None, gate: Tensor, up: Tensor) -> str | None:
    if chip != _A2:
        return "it is documented for the 910B only"
    if gate.dtype not in _DTYPES or up.dtype is not gate.dtype:
        return "it takes two tensors that are both float32, bfloat16 or float16"
    return None if 1 <= gate.dim() <= 8 else "it takes 1 to 8 axes"


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return torch_npu.npu_swiglu(torch.cat([gate, up], -1).contiguous(), -1)
