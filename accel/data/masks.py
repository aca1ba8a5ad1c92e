"""Attention masks, loss masks and positions for left-to-right language models. In a mask, True means hidden."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel.device.binding import get_backend
from accel.errors import ArgumentError, require_int
from accel_backends.cpu import Cpu

_SURELY_FITS = 1 << 22  # Bytes. For a smaller mask, nobody asks how much memory is free.


def get_ltor_masks_and_position_ids(
    data: Tensor,
    eod_token: int | None,
    reset_position_ids: bool,
    reset_attention_mask: bool,
    eod_mask_loss: bool,
    *,
    dense_mask: bool = True,
) -> tuple[Tensor | None, Tensor, Tensor]:
    """Build Megatron's masks and positions for a left-to-right model, without reading from the device.

    An end-of-document token belongs to the document that it ends.

    Args:
        data: ``[B, S]`` token ids.
        eod_token: The id of the end-of-document token. The options that look for documents need it.
        reset_position_ids: Count positions from 0 in each document.
        reset_attention_mask: Hide earlier documents of the row.
        eod_mask_loss: Put 0 in the loss mask at each end-of-document token.
        dense_mask: False builds no attention mask, and so nothing that is quadratic in the length.

    Returns:
        ``(attention_mask, loss_mask, position_ids)`` on the device of ``data``. The attention mask has True for hidden.
        It is ``[B, 1, S, S]`` with ``reset_attention_mask``, otherwise ``[1, 1, S, S]``. The other two are ``[B, S]``.

    Raises:
        ArgumentError: ``data`` is not a matrix of integers, an option lacks ``eod_token``, or the mask would take more
            than half of the free memory.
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
    position_ids = positions - _document_starts(ends) if reset_position_ids else positions.expand_as(data)
    return mask, loss_mask, position_ids


def get_tune_attention_mask(padding_mask: Tensor) -> Tensor:
    """Build a causal mask that also hides padding, on either side of the tokens.

    Args:
        padding_mask: ``[B, S]``, with 1 or True for a token and 0 for padding. Floats are read back from the device,
            to check that they are not an additive mask.

    Returns:
        ``[B, 1, S, S]`` bools on the same device, with True for hidden.

    Raises:
        ArgumentError: ``padding_mask`` is not a matrix or looks additive, or the result would take more than half of
            the free memory.
    """
    if not isinstance(padding_mask, Tensor) or padding_mask.dim() != 2:
        raise ArgumentError(f"padding_mask must be a [batch, length] tensor, but is {_describe(padding_mask)}.")
    require_padding_mask("padding_mask", padding_mask, needs_token=True)
    batch, length = padding_mask.shape
    remedy = "Use a smaller batch, or pad on the right and give attention is_causal=True instead of a mask."
    _require_room((batch, 1, length, length), padding_mask.device, remedy)
    is_padding = (padding_mask == 0)[:, None, None]
    return _causal(torch.arange(length, device=padding_mask.device)) | is_padding


def get_document_boundaries(data: Tensor, eod_token: int) -> tuple[Tensor, int]:
    """Find where documents start and end, in the form that flash attention takes.

    The result's shape depends on the data, so this reads from the device. Call it while the tokens are on the host.

    Args:
        data: ``[B, S]`` token ids. The rows are laid end to end, and a row's end also ends a document.
        eod_token: The id of the end-of-document token.

    Returns:
        ``(cu_seqlens, max_seqlen)``: int32 offsets from 0 to B * S on the device of ``data``, and the length of the
        longest document.

    Raises:
        ArgumentError: ``data`` is not a matrix of integers, or ``eod_token`` is not an id.
    """
    require_tokens("data", data)
    require_eod(eod_token, True)
    ends = _document_ends(data, eod_token).cpu()
    boundaries = torch.from_numpy(_boundaries(ends)).int()
    longest = int(boundaries.diff().max()) if data.numel() else 0
    return boundaries.to(data.device), longest


def to_keep_mask(mask: Tensor) -> Tensor:
    """Convert a mask to the form that ``scaled_dot_product_attention`` takes.

    Args:
        mask: Bools with True for hidden.

    Returns:
        Bools with True where attention is allowed.

    Raises:
        ArgumentError: ``mask`` is not a bool tensor.
    """
    _require_bool(mask)
    return ~mask


def to_additive_mask(mask: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Convert a mask to the form that is added to attention scores.

    Args:
        mask: Bools with True for hidden.
        dtype: That of the scores.

    Returns:
        0 where attention is allowed, and the dtype's lowest finite value elsewhere.

    Raises:
        ArgumentError: ``mask`` is not a bool tensor, or ``dtype`` is not floating-point.
    """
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
    """For each token, the position at which its document starts."""
    # cummax would be shorter, but not every vendor has a kernel for it: Gaudi's bridge 1.19 runs it on the host.
    is_first = torch.cat([torch.ones_like(ends[:, :1]), ends[:, :-1]], 1)
    document = is_first.cumsum(1)  # Counts from 1.
    positions = torch.arange(ends.shape[1], dtype=torch.int32, device=ends.device).expand_as(ends)
    starts = positions.new_zeros((len(ends), ends.shape[1] + 1))
    starts.scatter_(1, document * is_first, positions)  # Tokens that start no document all land in slot 0.
    return starts.gather(1, document)


def _boundaries(ends: Tensor) -> np.ndarray:
    closed = ends.numpy().copy()
    closed[:, -1:] = True
    return np.concatenate([[0], np.flatnonzero(closed) + 1])


def _document_mask(ends: Tensor) -> Tensor:
    batch, length = ends.shape
    if not ends.is_cpu or torch.compiler.is_compiling():
        positions = torch.arange(length, dtype=torch.int32, device=ends.device)
        in_earlier_document = positions < _document_starts(ends)[:, None, :, None]
        return in_earlier_document.logical_or_(_causal(positions))
    # On the CPU a fill is many times faster than a comparison. So hide all, then copy in each document's triangle.
    mask = torch.ones((batch, 1, length, length), dtype=torch.bool, device="cpu")
    rows = mask.numpy().reshape(batch * length, length)
    # A causal mask made of overlapping windows on one short array, so that it takes no quadratic memory.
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
        free = stats["total"] - stats["allocated"]
        if 2 * size > free:  # Attention needs at least as much again, for the mask's inverse or the scores.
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
