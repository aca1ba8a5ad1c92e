"""flash-attn's six training functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from accel.errors import ArgumentError
from accel.nn.routing import describe
from accel.nn.visibility import forget_after_backward, is_integers, once_per_tensor
from accel.tools.run import journal
from accel.tools.run.packages.attend import Options, attend, attend_packed


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    journal.record("flash_attn_func -> accel.nn.attention")
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    output, lse = attend(q, k, v, _fitted(options, q, len(q), k.shape[1]))
    return output if lse is None else (output, lse, output.new_empty(0))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    journal.record("flash_attn_varlen_func -> accel.nn.attention")
    if block_table is not None:
        journal.refuse("flash-attn's block_table", "Pass the keys and values themselves, laid end to end.")
    if not q.dim() == k.dim() == v.dim() == 3:
        raise ArgumentError(
            f"q, k and v must be [tokens, heads, size], but are {describe(q)}, {describe(k)} and {describe(v)}."
        )
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    run = _packed_outside_graph if torch.compiler.is_compiling() else _packed
    return run(q, k, v, cu_seqlens_q, cu_seqlens_k, _fitted(options, q, len(cu_seqlens_q) - 1, max_seqlen_k))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    q, k, v = _unpack("qkv", qkv, 5)
    return flash_attn_func(q, k, v, *options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    k, v = _unpack("kv", kv, 5)
    return flash_attn_func(q, k, v, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    q, k, v = _unpack("qkv", qkv, 4)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    k, v = _unpack("kv", kv, 4)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def _unpack(name: str, packed: Tensor, axes: int) -> Sequence[Tensor]:
    if packed.dim() != axes or packed.shape[-3] != len(name):
        raise ArgumentError(
            f"{name} must have {axes} axes that end in [{len(name)}, heads, size], but is {describe(packed)}."
        )
    return packed.unbind(-3)


def _options(
    dropout: float,
    scale: float | None,
    causal: bool,
    window: Sequence[int],
    softcap: float,
    slopes: Tensor | None,
    wants_lse: bool,
) -> Options:
    if wants_lse and (dropout > 0 or slopes is not None):
        # The kernel encodes its own dropout pattern, and shifts each row of a causal ALiBi.
        journal.refuse("flash-attn's return_attn_probs with dropout or ALiBi", "Pass return_attn_probs=False.")
    left, right = (None if reach < 0 else int(reach) for reach in window)
    return Options(
        left=left,
        right=0 if causal else right,
        dropout=float(dropout),
        scale=None if scale is None else float(scale),
        softcap=float(softcap),
        slopes=slopes,
        wants_lse=bool(wants_lse),
    )


def _fitted(options: Options, q: Tensor, batch: int, most_keys: int) -> Options:
    if options.right and options.right >= most_keys:  # The kernel drops such a bound, even with more queries than keys.
        options = options.replace(right=None)
    if (slopes := options.slopes) is None:
        return options
    heads = q.shape[-2]
    if slopes.shape not in ((heads,), (batch, heads)):
        raise ArgumentError(f"alibi_slopes must be [{heads}] or [{batch}, {heads}], but is {describe(slopes)}.")
    return options.replace(slopes=slopes.detach().reshape(-1, heads))


def _packed(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, options: Options) -> Any:
    q_offsets = _read_offsets(cu_seqlens_q)
    k_offsets = q_offsets if cu_seqlens_k is cu_seqlens_q else _read_offsets(cu_seqlens_k)
    output, lse = attend_packed(q[None], k[None], v[None], q_offsets, k_offsets, options)
    forget_after_backward(output)
    return output[0] if lse is None else (output[0], lse[0], output.new_empty(0))


_packed_outside_graph = torch._disable_dynamo(_packed)  # Each batch's boundaries would be a new graph's constants.


def _read_offsets(cu_seqlens: Tensor) -> list[int]:
    if not is_integers(cu_seqlens) or cu_seqlens.dim() != 1:
        raise ArgumentError(f"cu_seqlens must be a vector of integers, but is {describe(cu_seqlens)}.")
    return once_per_tensor(_to_list, cu_seqlens)


def _to_list(tensor: Tensor) -> list[int]:
    return tensor.cpu().tolist()
