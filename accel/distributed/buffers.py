"""Tensors as raw bytes."""

import torch


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether this is a subclass that handles its own ops, and so has no values in memory of its own."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def tensor_buffer(tensor: torch.Tensor) -> memoryview:
    """The tensor's bytes on the host, copied only if they are not already there and in order."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data if len(flat) else memoryview(b"")


def tensor_from_bytes(data: bytes, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
