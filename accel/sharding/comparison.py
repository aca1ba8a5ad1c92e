"""Telling whether a tensor has changed, or differs between ranks, without a second copy of it."""

import functools
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from accel.device.runtime import full_precision
from accel.distributed.buffers import tensor_buffer
from accel.distributed.communicator import Communicator

_ROW = 256
_CHUNK = _ROW << 14
_SAMPLE = 1024


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(0).uniform(1, 2, _ROW).astype(np.float32)).to(device)


def fingerprint(tensor: torch.Tensor) -> int:
    """A checksum of the tensor's bits and their order."""
    checksum = 0
    for chunk in () if tensor.is_meta else tensor.data.reshape(-1).split(_CHUNK):
        if not chunk.is_cpu and chunk.dtype in (torch.float32, torch.float16, torch.bfloat16):
            body = len(chunk) - len(chunk) % _ROW
            checksum = zlib.crc32(tensor_buffer(_row_sums(chunk[:body])), checksum) if body else checksum
            chunk = chunk[body:]
        checksum = zlib.crc32(tensor_buffer(chunk), checksum)
    return checksum


def _row_sums(values: torch.Tensor) -> torch.Tensor:
    """Weighted sums of the bits, 16 at a time, so that little has to be copied to the host.

    The rows are short enough for float32 to show a change of one bit.
    """
    if values.element_size() == 2:
        planes = [values.view(torch.int16)]
    else:
        bits = values.view(torch.int32)
        planes = [bits >> 16, (bits << 16) >> 16]
    with full_precision(values):
        return torch.cat([(plane.view(-1, _ROW).float() * _weights(values.device)).sum(1) for plane in planes])


def first_that_differs(tensors: Mapping[str, torch.Tensor], comm: Communicator) -> str | None:
    """The name of a tensor that some rank has with other values than the first rank, by more than rounding. Collective.

    It looks at a sample of each, which is enough to tell slices and shards from replicas.
    """
    if comm.size == 1:
        return None
    ours = {name: _summary(tensor) for name, tensor in tensors.items()}
    firsts = comm.broadcast_json(ours)
    differing = (name for name, first in firsts.items() if name in ours and not _agree(ours[name], first))
    return next(filter(None, comm.gather_json(next(differing, None))), None)


def _summary(tensor: torch.Tensor) -> list[Any]:
    """The shape, with the norm and a fixed random projection of a sample. Integers get a checksum instead."""
    if not tensor.is_floating_point() or tensor.is_meta:
        return [[*tensor.shape, fingerprint(tensor)], 0.0, 0.0]
    flat = tensor.data.reshape(-1)
    sample = flat[:: len(flat) // _SAMPLE + 1].cpu().double().nan_to_num(0, 0, 0).numpy()
    projection = sample @ np.random.default_rng(0).standard_normal(len(sample))
    return [list(tensor.shape), float(np.linalg.norm(sample)), float(projection)]


def _agree(ours: list[Any], theirs: list[Any]) -> bool:
    (shape, norm, projection), (their_shape, their_norm, their_projection) = ours, theirs
    tolerance = 1e-3 * max(norm, their_norm)
    return bool(shape == their_shape and max(abs(norm - their_norm), abs(projection - their_projection)) <= tolerance)
