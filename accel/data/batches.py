"""From a loader's tokens to what a language model's step needs, on the device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from accel.data.masks import get_ltor_masks_and_position_ids, require_eod, require_padding_mask, require_tokens
from accel.device.binding import get_backend, get_device
from accel.distributed.broadcast import broadcast_from
from accel.distributed.communicator import Communicator
from accel.errors import ArgumentError, require_choice, require_int


class Batch(NamedTuple):
    """What a language model's training step needs, on the device. B is the number of rows and S their length.

    Attributes:
        tokens: The ``[B, S]`` inputs, in int64.
        labels: The ``[B, S]`` tokens that follow them.
        loss_mask: ``[B, S]`` floats: 1 where the label counts towards the loss, and 0 elsewhere.
        attention_mask: ``[B, 1, S, S]`` or ``[1, 1, S, S]`` bools, with True for hidden. None without ``dense_mask``.
        position_ids: The ``[B, S]`` positions.
    """

    tokens: Tensor
    labels: Tensor
    loss_mask: Tensor
    attention_mask: Tensor | None
    position_ids: Tensor

    def for_pipeline(
        self, dtype: torch.dtype | None = None
    ) -> tuple[tuple[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]:
        """Arrange the batch for DeepSpeed's pipeline engine.

        Args:
            dtype: float16, bfloat16 or float32, to cast the loss mask to.

        Returns:
            ``(tokens, position_ids, attention_mask), (labels, loss_mask)``.

        Raises:
            ArgumentError: ``dtype`` is another one, or the batch has no attention mask.
        """
        require_choice("dtype", dtype, (None, torch.float16, torch.bfloat16, torch.float32))
        if self.attention_mask is None:
            raise ArgumentError("Pipeline stages pass only tensors, but this batch has no mask. Use dense_mask=True.")
        inputs = self.tokens, self.position_ids.contiguous(), self.attention_mask  # An expanded view cannot be sent.
        return inputs, (self.labels, self.loss_mask.to(dtype or self.loss_mask.dtype))


def get_batch(
    source: Mapping[str, Any] | Iterator[Mapping[str, Any]] | None,
    *,
    eod_token: int | None = None,
    group: dist.ProcessGroup | None = None,
    reset_position_ids: bool = False,
    reset_attention_mask: bool = False,
    eod_mask_loss: bool = False,
    dense_mask: bool = True,
) -> Batch:
    """Move the next rows of tokens to the device, shift them by one for the labels, and build their masks.

    With a ``group``, all its ranks must call, and all of them raise if the data ends or is malformed. Without one,
    each rank keeps its own data and none waits.

    Args:
        source: A dict whose ``"text"`` holds ``[B, S + 1]`` token ids, or an iterator of such dicts. An optional
            ``"pad_mask"`` of the same shape has 0 for padding, whose labels then do not count towards the loss.
        group: A model-parallel group. Its first rank reads ``source`` and broadcasts, and the others may pass None.
        eod_token: The id of the end-of-document token. The options that look for documents need it.
        reset_position_ids: Count positions from 0 in each document.
        reset_attention_mask: Hide earlier documents of the row.
        eod_mask_loss: Leave out of the loss the label that follows an end-of-document token.
        dense_mask: False builds no attention mask, and so nothing that is quadratic in the length.

    Returns:
        The batch, on this process's device.

    Raises:
        ArgumentError: The data is malformed, an option lacks ``eod_token``, or the mask would not fit in memory.
        StopIteration: The iterator has ended.
    """
    require_eod(eod_token, reset_position_ids or reset_attention_mask or eod_mask_loss)
    if group is None:
        data = {name: _upload(tensor) for name, tensor in _read(source).items()}
    else:
        comm = Communicator(group)
        comm.check_in("data.get_batch")
        data = broadcast_from(lambda: _read(source), comm)
    tokens, labels = data["text"][:, :-1].contiguous(), data["text"][:, 1:].contiguous()
    mask, loss_mask, positions = get_ltor_masks_and_position_ids(
        tokens, eod_token, reset_position_ids, reset_attention_mask, eod_mask_loss, dense_mask=dense_mask
    )
    if "pad_mask" in data:
        loss_mask = loss_mask.masked_fill(data["pad_mask"][:, 1:] == 0, 0)
    return Batch(tokens, labels, loss_mask, mask, positions)


def get_generation_batch(
    context_tokens: Any,
    *,
    micro_batch_size: int | None = None,
    eod_token: int | None = None,
    reset_position_ids: bool = False,
    reset_attention_mask: bool = False,
    dense_mask: bool = True,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Move prompts to the device, and build their mask and positions.

    Args:
        context_tokens: The token ids of one prompt, or of several of equal length, as lists, an array or a tensor.
        micro_batch_size: Reshape the tokens into this many rows.
        eod_token: The id of the end-of-document token. The options that look for documents need it.
        reset_position_ids: Count positions from 0 in each document.
        reset_attention_mask: Hide earlier documents of the row.
        dense_mask: False builds no attention mask, and so nothing that is quadratic in the length.

    Returns:
        ``(tokens, attention_mask, position_ids)``, shaped as in a ``Batch``.

    Raises:
        ArgumentError: The tokens are not integers in equal rows, an option lacks ``eod_token``, or the mask would not
            fit in memory.
    """
    tokens = torch.atleast_2d(_as_tensor("context_tokens", context_tokens))
    if micro_batch_size is not None:
        if tokens.numel() % require_int("micro_batch_size", micro_batch_size, 1):
            raise ArgumentError(f"{tokens.numel()} tokens do not make {micro_batch_size} equal rows. Pad them first.")
        tokens = tokens.reshape(micro_batch_size, tokens.numel() // micro_batch_size)
    require_tokens("context_tokens", tokens)
    tokens = _upload(tokens.long().contiguous())
    mask, _, positions = get_ltor_masks_and_position_ids(
        tokens, eod_token, reset_position_ids, reset_attention_mask, False, dense_mask=dense_mask
    )
    return tokens, mask, positions


def _upload(tensor: Tensor) -> Tensor:
    """Move to the device. A plain copy to a GPU would wait for all the work that the last step queued."""
    device = get_device()
    if not get_backend().uploads_from_pinned_memory or not tensor.is_cpu:
        return tensor.to(device)
    # Not pin_memory(): it returns a pinned tensor itself, which the caller may refill before the copy has run.
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return staged.copy_(tensor).to(device, non_blocking=True)


def _as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], Tensor):
        raise ArgumentError(
            f"{name} is a list of tensors, which a DataLoader makes of lists by turning them sideways. "
            "Have the dataset return tensors or arrays, or stack the rows."
        )
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"{name} is not a rectangle of numbers ({error}). Pad its rows to one length.") from error


def _read(source: Any) -> dict[str, Tensor]:
    """The next item's tokens, and its padding mask if it has one, checked on the host."""
    item = next(source) if isinstance(source, Iterator) else source
    if not isinstance(item, Mapping) or "text" not in item:
        found = f"the keys {list(item)}" if isinstance(item, Mapping) else type(item).__name__
        raise ArgumentError(
            f"Expected a dict with 'text', or an iterator of them such as iter(loader), but got {found}. "
            "Only the ranks of a group after its first may pass None."
        )
    text = _as_tensor("text", item["text"])
    require_tokens("text", text)
    if text.shape[1] < 2:
        raise ArgumentError(f"text has rows of {text.shape[1]}, but an input and its label need at least 2 tokens.")
    if item.get("pad_mask") is None:
        return {"text": text.long()}
    real = _as_tensor("pad_mask", item["pad_mask"])
    if real.shape != text.shape:
        raise ArgumentError(f"pad_mask has shape {list(real.shape)}, but must have that of text, {list(text.shape)}.")
    require_padding_mask("pad_mask", real)
    return {"text": text.long(), "pad_mask": (real != 0).float()}
