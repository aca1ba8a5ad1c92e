"""``npu_fusion_attention``. True in its mask hides, its scale is 1 unless given, and with no mask nothing is causal."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu._fused import check_inputs, refuse_unmodelled

_OP = "npu_fusion_attention"
_LAYOUTS = ("BNSD", "BSND", "BSH", "SBH", "TND")
_UNLIMITED = 2**31 - 1
_CAUSAL_MASK_SIZE = 2048
_TOP_LEFT, _BOTTOM_RIGHT = 2, 3


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _UNLIMITED,
    next_tockens: int = _UNLIMITED,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    layout = input_layout.upper()
    _check(query, key, value, layout, keep_prob)
    refuse_unmodelled(
        _OP,
        pse=pse is not None,
        padding_mask=padding_mask is not None,
        inner_precise=inner_precise != 0,
        prefix=prefix is not None,
        actual_seq_qlen=actual_seq_qlen is not None and layout != "TND",
        actual_seq_kvlen=actual_seq_kvlen is not None and layout != "TND",
        sparse_mode=sparse_mode not in (0, 1, _TOP_LEFT, _BOTTOM_RIGHT),
        gen_mask_parallel=not gen_mask_parallel,
        sync=sync,
        softmax_layout=softmax_layout != "",
        sink=sink is not None,
        dropout_mask=dropout_mask is not None,
        seed=seed != 0,
        offset=offset != 0,
    )
    if atten_mask is not None:
        _check_mask(atten_mask, sparse_mode)
    q, k, v = _to_bnsd(query, key, value, layout, head_num)
    spans = [(slice(None), slice(None))]
    if layout == "TND":
        spans = _sequences(actual_seq_qlen, actual_seq_kvlen, len(query), len(key))
    pieces = []
    with torch.autocast("npu", enabled=False):
        for rows, columns in spans:
            scores = q[:, :, rows] @ k[:, :, columns].mT * scale
            if atten_mask is not None:
                mask = atten_mask[: scores.shape[2], : scores.shape[3]] if layout == "TND" else atten_mask
                hidden = _hidden(mask.bool(), scores, sparse_mode, pre_tockens, next_tockens)
                scores = scores.masked_fill(hidden, torch.finfo(torch.float32).min)
            largest = scores.detach().amax(-1, keepdim=True)
            total = (scores.detach() - largest).exp().sum(-1, keepdim=True)
            weights = torch.nn.functional.dropout(scores.softmax(-1), 1 - keep_prob)
            pieces.append((weights @ v[:, :, columns], largest, total))
    output, largest, total = (torch.cat(parts, 2) for parts in zip(*pieces, strict=True))
    largest, total = (statistic.repeat(1, 1, 1, 8) for statistic in (largest, total))
    if layout == "TND":  # Shaped by token, yet stored head by head.
        largest, total = (statistic.reshape(-1, head_num, 8) for statistic in (largest, total))
    return _from_bnsd(output, layout).to(query.dtype).contiguous(), largest, total, query.new_empty(0), 0, 0, 0


def _check(query: Tensor, key: Tensor, value: Tensor, layout: str, keep_prob: float) -> None:
    check_inputs(_OP, query, key, value)
    if layout not in _LAYOUTS:
        raise RuntimeError(f"input_layout must be one of {', '.join(_LAYOUTS)}, but is {layout!r}.")
    if any(tensor.dim() != len(layout) or tensor.dtype is not query.dtype for tensor in (query, key, value)):
        raise RuntimeError(f"In layout {layout}, query, key and value must be {len(layout)}-D and of one dtype.")
    if not 0 < keep_prob <= 1:
        raise RuntimeError(f"keep_prob is 1 minus the dropout rate and must be in (0, 1], but is {keep_prob}.")


def _check_mask(mask: Tensor, sparse_mode: int) -> None:
    if mask.dtype not in (torch.bool, torch.uint8) or mask.dim() not in (2, 4):
        raise RuntimeError(f"atten_mask must be bool or uint8, and 2-D or 4-D, but is {mask.dim()}-D {mask.dtype}.")
    if sparse_mode in (_TOP_LEFT, _BOTTOM_RIGHT):
        size = _CAUSAL_MASK_SIZE
        if not torch.equal(mask.bool(), torch.ones(size, size, dtype=torch.bool, device=mask.device).triu(1)):
            raise RuntimeError(f"sparse_mode={sparse_mode} needs a {size} x {size} mask, True above the diagonal.")


def _to_bnsd(query: Tensor, key: Tensor, value: Tensor, layout: str, heads: int) -> list[Tensor]:
    tensors = [tensor.float() for tensor in (query, key, value)]
    if layout.endswith("H"):
        shared = key.shape[-1] * heads // query.shape[-1]
        tensors = [t.unflatten(-1, (n, -1)) for t, n in zip(tensors, (heads, shared, shared), strict=True)]
    if layout == "TND":
        tensors = [tensor[None] for tensor in tensors]
    order = {"BNSD": (0, 1, 2, 3), "SBH": (1, 2, 0, 3)}.get(layout, (0, 2, 1, 3))
    q, k, v = (tensor.permute(order) for tensor in tensors)
    if q.shape[1] != heads or heads % k.shape[1]:
        raise RuntimeError(
            f"head_num={heads} must be the query's number of heads and a multiple of the key's, "
            f"which in layout {layout} are {q.shape[1]} and {k.shape[1]}."
        )
    return [q, *(tensor.repeat_interleave(heads // k.shape[1], 1) for tensor in (k, v))]


def _from_bnsd(output: Tensor, layout: str) -> Tensor:
    if layout == "BNSD":
        return output
    output = output.permute(2, 0, 1, 3) if layout == "SBH" else output.transpose(1, 2)
    return output.flatten(-2) if layout.endswith("H") else output[0] if layout == "TND" else output


def _sequences(query_ends: Any, key_ends: Any, queries: int, keys: int) -> list[tuple[slice, slice]]:
    if not query_ends or not key_ends or len(query_ends) != len(key_ends):
        raise RuntimeError("Layout TND needs actual_seq_qlen and actual_seq_kvlen, with one entry per sequence.")
    spans = []
    for ends, total in ((list(query_ends), queries), (list(key_ends), keys)):
        refuse_unmodelled(_OP, actual_seq_qlen=ends[-1] == 0)
        if ends != sorted(ends) or ends[-1] != total:
            raise RuntimeError(f"Sequence lengths must be running totals that end at {total}, but are {ends}.")
        spans.append(itertools.starmap(slice, itertools.pairwise([0, *ends])))
    return [(rows, columns) for rows, columns in zip(*spans, strict=True) if rows.stop > rows.start]


def _hidden(mask: Tensor, scores: Tensor, sparse_mode: int, before: int, after: int) -> Tensor:
    rows, columns = scores.shape[-2:]
    ahead = torch.arange(columns, device=scores.device) - torch.arange(rows, device=scores.device)[:, None]
    if sparse_mode in (_TOP_LEFT, _BOTTOM_RIGHT):
        mask = ahead > (0 if sparse_mode == _TOP_LEFT else columns - rows)
    elif mask.shape[-2:] != (rows, columns):
        raise RuntimeError(f"atten_mask is not broadcast: it must end in {rows, columns}, but is {tuple(mask.shape)}.")
    elif sparse_mode == 0 and (((ahead > after) | (ahead < -before)) & ~mask).any():
        # The real kernel skips whole tiles outside the band, so its answer would depend on their size.
        raise RuntimeError("atten_mask must hide everything outside the band of pre_tockens and next_tockens.")
    return mask
