"""Attention masks, loss masks and positions for left-to-right language models. In a mask, True means hidden."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel.device.binding import get_backend
from accel.errors import ArgumentError, require_int
from accel_backends.cpu import Cpu

_SURELY_FITS = 1 << 22


def get_ltor_masks_and_position_ids(
    data: Tensor,
    eod_token: int | None,
    reset_position_ids: bool,
    reset_attention_mask: bool,
    eod_mask_loss: bool,
    *,
    dense_mask: bool = True,
) -> tuple[Tensor | None, Tensor, Tensor]:
    """Megatron's ``(attention_mask, loss_mask, position_ids)`` for ``[B, S]`` tokens, on their device.

    The mask is ``[B, 1, S, S]`` with ``reset_attention_mask``, otherwise ``[1, 1, S, S]``, and None without
    ``dense_mask``. An end-of-document token belongs to the document that it ends.
    """
    require_tokens("data", data)
    require_eod(eod_token, reset_position_ids or reset_attention_mask or eod_mask_loss)
    batch, length = data.shape
    positions = torch.arange(length, device=data.device)
    ends = _document_ends(data, eod_token)
    mask = None
    if dense_mask:
        remedy = "Pass dense_mask=False, and give attention is_causal=True or accel.data.get_document_boundaries()."
        _require_room((batch if reset_attention_mask else 1, 1, length, length), data.device, remedy)
        mask = _document_mask(ends) if reset_attention_mask else _causal(positions)[None, None]
    loss_mask = (~ends).float() if eod_mask_loss else torch.ones_like(data, dtype=torch.float32)
    return mask, loss_mask, positions - _document_starts(ends) if reset_position_ids else positions.expand_as(data)


def get_tune_attention_mask(padding_mask: Tensor) -> Tensor:
    """The ``[B, 1, S, S]`` causal mask that also hides padding, on either side. In the input, 1 is a real token.

    A floating-point mask could be an additive one, so it is read back from the device and checked.
    """
    if not isinstance(padding_mask, Tensor) or padding_mask.dim() != 2:
        raise ArgumentError(f"padding_mask must be a [batch, length] tensor, but is {_describe(padding_mask)}.")
    require_padding_mask("padding_mask", padding_mask, needs_token=True)
    batch, length = padding_mask.shape
    remedy = "Use a smaller batch, or pad on the right and give attention is_causal=True instead of a mask."
    _require_room((batch, 1, length, length), padding_mask.device, remedy)
    return _causal(torch.arange(length, device=padding_mask.device)) | (padding_mask == 0)[:, None, None]


def get_document_boundaries(data: Tensor, eod_token: int) -> tuple[Tensor, int]:
    """Flash attention's ``(cu_seqlens, max_seqlen)`` for the rows laid end to end. A row's end also ends a document.

    The shape depends on the data, so this reads from the device. Call it on tokens that are still on the host.
    """
    require_tokens("data", data)
    require_eod(eod_token, True)
    boundaries = torch.from_numpy(_boundaries(_document_ends(data, eod_token).cpu())).int()
    return boundaries.to(data.device), int(boundaries.diff().max()) if data.numel() else 0


def to_keep_mask(mask: Tensor) -> Tensor:
    """The form that ``scaled_dot_product_attention`` takes: True where attention is allowed."""
    _require_bool(mask)
    return ~mask


def to_additive_mask(mask: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The form to add to scores: 0 where attention is allowed, and the dtype's lowest finite value elsewhere."""
    _require_bool(mask)
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ArgumentError(f"dtype must be that of the scores, such as torch.bfloat16, but is {dtype!r}.")
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, torch.finfo(dtype).min)


def _causal(positions: Tensor) -> Tensor:
    return positions > positions[:, None]


def _document_ends(data: Tensor, eod_token: int | None) -> Tensor:
    # torch would wrap an id that the dtype cannot hold, so that 256 matched uint8's 0.
    if eod_token is None or eod_token > torch.iinfo(data.dtype).max:
        return torch.zeros_like(data, dtype=torch.bool)
    return data == eod_token


def _document_starts(ends: Tensor) -> Tensor:
    """For each token, where its document begins. cummax would be shorter, but not every vendor has a kernel for it."""
    begins = torch.cat([torch.ones_like(ends[:, :1]), ends[:, :-1]], 1)
    document = begins.cumsum(1)
    positions = torch.arange(ends.shape[1], dtype=torch.int32, device=ends.device).expand_as(ends)
    table = positions.new_zeros((len(ends), ends.shape[1] + 1))
    return table.scatter_(1, document * begins, positions).gather(1, document)  # Slot 0 takes the other tokens.


def _boundaries(ends: Tensor) -> np.ndarray:
    closed = ends.numpy().copy()
    closed[:, -1:] = True
    return np.concatenate([[0], np.flatnonzero(closed) + 1])


def _document_mask(ends: Tensor) -> Tensor:
    batch, length = ends.shape
    if not ends.is_cpu or torch.compiler.is_compiling():
        positions = torch.arange(length, dtype=torch.int32, device=ends.device)
        return (positions < _document_starts(ends)[:, None, :, None]).logical_or_(_causal(positions))
    # The CPU's comparisons write bools many times slower than a fill, so fill, and copy each document's triangle in.
    mask = torch.ones((batch, 1, length, length), dtype=torch.bool, device="cpu")
    rows = mask.numpy().reshape(batch * length, length)
    triangle = np.lib.stride_tricks.sliding_window_view(np.arange(2 * length) > length, length)[::-1]
    for start, stop in pairwise(_boundaries(ends).tolist()):
        column, size = start % length, stop - start
        rows[start:stop, column : column + size] = triangle[:size, :size]
    return mask


def _require_room(shape: tuple[int, ...], device: torch.device, remedy: str) -> None:
    size = math.prod(shape)
    if size <= _SURELY_FITS or torch.compiler.is_compiling():
        return
    backend = Cpu() if device.type == "cpu" else get_backend()
    if backend.name == device.type:
        stats = backend.memory_stats(device)
        # Attention needs at least as much again, for the mask's inverse or the scores.
        if 2 * size > (free := stats["total"] - stats["allocated"]):
            raise ArgumentError(
                f"A dense {list(shape)} mask takes {size / 2**30:.3g} GiB, more than half of the "
                f"{free / 2**30:.3g} GiB free on {device}. {remedy}"
            )


def _describe(value: Any) -> str:
    return f"{value.dtype} of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def require_tokens(name: str, value: Any) -> None:
    is_matrix = isinstance(value, Tensor) and value.dim() == 2
    if not is_matrix or value.is_floating_point() or value.is_complex() or value.dtype is torch.bool:
        raise ArgumentError(f"{name} must be a [batch, length] tensor of token ids, but is {_describe(value)}.")


def require_padding_mask(name: str, mask: Tensor, *, needs_token: bool = False) -> None:
    """Refuse an additive mask, whose 0 means the opposite. Integers on a device are not worth a read to check."""
    if torch.compiler.is_compiling() or mask.is_meta or not mask.numel():
        return
    if not (mask.is_floating_point() or (mask.is_cpu and mask.is_signed())):
        return
    values = mask.detach().cpu()
    # With nothing padded, an additive mask is all zeros.
    is_blank = needs_token and values.is_floating_point() and not values.any()
    if is_blank or not (values >= 0).all():
        found = "is all zeros" if is_blank else f"holds {values.min().item()}"
        raise ArgumentError(
            f"{name} {found}, like an additive mask, but must have 1 for a token and 0 for padding. "
            "Pass bools with True for a token, which for an additive mask is mask == 0."
        )


def require_eod(eod_token: int | None, needed: bool) -> None:
    if eod_token is not None:
        require_int("eod_token", eod_token)
    elif needed:
        raise ArgumentError("eod_token is None, but the options need it. Pass the tokenizer's end-of-document id.")


def _require_bool(mask: Any) -> None:
    if not isinstance(mask, Tensor) or mask.dtype is not torch.bool:
        raise ArgumentError(f"mask must be a bool tensor in which True means hidden, but is {_describe(mask)}.")
