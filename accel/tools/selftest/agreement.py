"""Sharing each rank's result through the store, which still works when the ranks' collectives are out of step."""

from __future__ import annotations

import json
import time

import torch.distributed as dist

from accel.tools.selftest.results import Result, merge

_POLL_SECONDS = 0.01


class Agreement:
    """It polls, because a blocking call would lock the store against this process's other thread."""

    def __init__(self, check: str) -> None:
        self._store = dist.PrefixStore(f"selftest/{check}", dist.distributed_c10d._get_default_store())
        self._rank, self._size = dist.get_rank(), dist.get_world_size()

    def someone_failed(self) -> bool:
        return bool(self._store.check(["failed"]))

    def settle(self, mine: Result, stuck: bool = False) -> tuple[Result, bool]:
        """The result over all ranks, and whether any is stuck in a collective."""
        self._store.set(str(self._rank), json.dumps([mine, stuck]))
        if mine.is_bad:
            self._store.set("failed", "")
        keys = [str(rank) for rank in range(self._size)]
        while not self._store.check(keys):
            time.sleep(_POLL_SECONDS)
        answers = [json.loads(answer) for answer in self._store.multi_get(keys)]
        self._store.add("read", 1)
        while self._rank == 0 and self._store.add("read", 0) < self._size:  # Rank 0 may host the store.
            time.sleep(_POLL_SECONDS)
        return merge([Result(*result) for result, _ in answers]), any(stuck for _, stuck in answers)
