"""Moving bytes between the ranks of a group, in the forms that every collective library carries."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from accel import errors
from accel.device.binding import get_backend, get_device
from accel.distributed.call_check import check_collective_call
from accel.distributed.lifetime import free_gloo_after
from accel.errors import AccelError, ArgumentError, DistributedError
from accel.launch import ranks
from accel_backends.cpu import Cpu

_MESSAGE_BYTES = 1024  # Most messages fit, and then need one collective rather than two.


class Communicator:
    """The ranks of a process group, or this process alone when there is no group. Making one never blocks.

    Attributes:
        members: Their global ranks.
        index: This process's position among them.
    """

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        if not ranks.active_dist():
            if ranks.world_size() > 1:
                raise DistributedError(
                    f"This is one of {ranks.world_size()} processes, but there is no process group yet, so the result "
                    "would cover this rank alone. Call accel.init_distributed() first."
                )
            self.members, self.index = [0], 0
            return
        if group is not None and (not isinstance(group, dist.ProcessGroup) or dist.get_rank(group) < 0):
            raise ArgumentError(f"Rank {dist.get_rank()} is not in the group it passed. Only members may call.")
        self.members = dist.get_process_group_ranks(group or dist.group.WORLD)  # type: ignore[arg-type]
        self.index = dist.get_rank(group)
        free_gloo_after(group or dist.group.WORLD)

    def check_in(self, call: str, signature: str = "") -> None:
        """Announce the public function ``call``. Under ACCEL_CHECK_COLLECTIVES, wait for every member to do so."""
        check_collective_call(call, self.members, signature)

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def _on_host(self) -> bool:
        return self.size == 1 or dist.get_backend(self.group) == "gloo"

    @property
    def device(self) -> torch.device:
        """Where tensors must be for a collective: HCCL and NCCL refuse host tensors, and gloo refuses most others."""
        return torch.device("cpu") if self._on_host else get_device()

    def reduces_exactly(self, dtype: torch.dtype) -> bool:
        return (Cpu() if self._on_host else get_backend()).reduces_exactly(dtype)

    def _as_tensor(self, data: bytes) -> torch.Tensor:
        # int32 is the one integer type that every vendor stores and moves unchanged.
        padded = np.frombuffer(data + bytes(-len(data) % 4), dtype=np.int32)
        return torch.from_numpy(padded.copy()).to(self.device)

    def gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Every member's tensor. All have one shape and are on ``self.device``."""
        if self.size == 1:
            return [tensor]
        parts = [torch.empty_like(tensor) for _ in self.members]
        dist.all_gather(parts, tensor, group=self.group)
        return parts

    def gather_bytes(self, data: bytes) -> list[bytes]:
        """Every member's bytes. All must pass the same number."""
        if self.size == 1:
            return [data]
        rows = torch.stack(self.gather(self._as_tensor(data))).cpu().numpy()
        return [row.tobytes()[: len(data)] for row in rows]

    def barrier(self) -> None:
        # dist.barrier() guesses its device on CUDA, and on Gaudi does not wait for the card:
        # https://github.com/HabanaAI/gaudi-pytorch-bridge/blob/v1.19.0/python_packages/habana_frameworks/torch/distributed/hccl/process_group_eager_hccl.cpp#L669
        self.gather_bytes(bytes(4))

    def broadcast_bytes(self, data: bytes | None, length: int, src: int) -> bytes:
        """The ``length`` bytes of the global rank ``src``."""
        if self.size == 1 or length == 0:
            return data or b""
        words = self._as_tensor((data or b"").ljust(length, b"\0"))
        dist.broadcast(words, src, group=self.group)
        return words.cpu().numpy().tobytes()[:length]

    def gather_json(self, value: Any, size: int = _MESSAGE_BYTES) -> list[Any]:
        """Every member's value. It takes one collective if all fit in ``size`` bytes, and otherwise two."""
        head, rest = _split_message(value, size)
        heads = self.gather_bytes(head)
        longest = max(map(_rest_length, heads))
        rests = self.gather_bytes(rest.ljust(longest)) if longest else [b""] * self.size
        return [json.loads(head[8:] + rest) for head, rest in zip(heads, rests, strict=True)]

    def broadcast_json(self, value: Any, src: int | None = None) -> Any:
        """The value of the global rank ``src``, by default the first member."""
        src = self.members[0] if src is None else src
        head, rest = _split_message(value)
        head = self.broadcast_bytes(head, _MESSAGE_BYTES, src)
        rest = self.broadcast_bytes(rest[: _rest_length(head)], _rest_length(head), src)
        return json.loads(head[8:] + rest)

    @contextlib.contextmanager
    def raise_on_all_ranks(self) -> Iterator[None]:
        """If the block raises on any member it raises on all, so that none goes on to wait for the others.

        The block itself must make no collective call.
        """
        try:
            yield
        except BaseException as error:
            self.gather_json(describe_error(error))
            raise
        for member, failure in zip(self.members, self.gather_json(None), strict=True):
            if failure:
                raise remote_error(failure, member)


def describe_error(error: BaseException) -> list[str]:
    return [type(error).__name__, str(error)]


def remote_error(description: list[str], rank: int) -> AccelError:
    """What to raise here for an error on another rank. accel's own errors keep their class."""
    name, message = description
    kind = getattr(errors, name, None)
    if isinstance(kind, type) and issubclass(kind, AccelError):
        return kind(f"On rank {rank}: {message}")
    return DistributedError(f"Rank {rank} failed with {name}" + (f": {message}" if message else "."))


def _split_message(value: Any, size: int = _MESSAGE_BYTES) -> tuple[bytes, bytes]:
    """A head of exactly ``size`` bytes, and the rest. The head's first 8 bytes give the length of the rest."""
    text, room = json.dumps(value).encode(), size - 8
    return len(text[room:]).to_bytes(8, "little") + text[:room].ljust(room), text[room:]


def _rest_length(head: bytes) -> int:
    return int.from_bytes(head[:8], "little")
