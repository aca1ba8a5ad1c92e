"""Exchanging small values through the job's key-value store. No other module reads or writes the store's keys.

The store works where collectives do not: before there is a process group, and when the ranks are out of step. Its
server lives in one of the job's processes, usually rank 0. Once that has exited, every call raises ``RuntimeError``.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist


class Exchange:
    """The keys that some ranks share for one purpose. Values travel as JSON.

    Only ``read`` blocks inside the store, which locks it against this process's other threads. The other waits poll.

    Args:
        name: The same on every member, and different from that of any other exchange.
        members: The global ranks that take part. By default all do.
        store: By default the job's. Before there is a process group, pass it, ``members`` and ``rank``.
        rank: This process's global rank.
    """

    def __init__(
        self, name: str, members: Sequence[int] = (), store: dist.Store | None = None, rank: int | None = None
    ) -> None:
        self.members = members or range(dist.get_world_size())
        self.rank = dist.get_rank() if rank is None else rank
        parent = dist.distributed_c10d._get_default_store() if store is None else store
        self.store = dist.PrefixStore(f"accel/{name}", parent)

    def post(self, key: str, value: Any = None) -> None:
        self.store.set(key, json.dumps(value))

    def decide(self, key: str, value: Any) -> Any:
        """Post ``value`` unless the key has one, and return what it then holds. So the first writer decides."""
        return json.loads(self.store.compare_set(key, "", json.dumps(value)))

    def count(self, key: str, amount: int = 1) -> int:
        """Add to a counter atomically, and return its new value."""
        return self.store.add(key, amount)

    def has(self, key: str, seconds: float = 0) -> bool:
        """Whether the key has been posted, or is within ``seconds``."""
        return _poll(lambda: self.store.check([key]), seconds)

    def read(self, key: str, timeout: timedelta | None = None) -> Any:
        """Wait for a key's value. Raises ``RuntimeError`` after ``timeout``, which is by default the store's."""
        if timeout is not None:
            self.store.wait([key], timeout)
        return json.loads(self.store.get(key))

    def delete(self, key: str) -> None:
        self.store.delete_key(key)

    def offer(self, value: Any) -> None:
        """Post this rank's value for the members that ``gather``."""
        self.post(f"offer/{self.rank}", value)

    def withdraw(self) -> None:
        """Delete this rank's offer."""
        self.delete(f"offer/{self.rank}")

    def gather(self, value: Any, seconds: float) -> list[Any]:
        """Offer ``value``, and return every member's offer in order.

        Raises:
            TimeoutError: Naming the ranks that made no offer in time. This rank's is withdrawn, so it can try again.
        """
        self.offer(value)
        keys = {member: f"offer/{member}" for member in self.members}
        if not _poll(lambda: self.store.check(list(keys.values())), seconds):
            missing = [member for member, key in keys.items() if not self.has(key)]
            if missing:
                self.withdraw()
                raise TimeoutError(f"ranks {missing} did not arrive within {seconds:g} s")
        return [json.loads(text) for text in self.store.multi_get(list(keys.values()))]

    def leave(self, seconds: float, host: int = 0) -> None:
        """Say that this rank has read all that it needs.

        The ``host`` waits up to ``seconds`` for every member to say so, because the store closes when it exits.
        """
        self.count("left")
        if self.rank == host:
            _poll(lambda: self.count("left", 0) >= len(self.members), seconds)


def _poll(is_done: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    pause = 1e-4
    while not is_done():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
    return True
