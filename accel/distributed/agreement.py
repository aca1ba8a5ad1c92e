"""Letting ranks agree on whether a block succeeded, when the block may itself use the process group."""

from __future__ import annotations

import contextlib
import hashlib
import json
import secrets
import time
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from accel.distributed.communicator import Communicator, describe_error, remote_error
from accel.errors import DistributedError

_OK, _OK_BUT_LEFT = "ok", "left"
_LEAVING = 1 << 32  # Added to a vote, so that one counter holds both numbers.
_TOKEN_BYTES = 8
_LINGER_SECONDS = 2


class Agreement:
    """Votes among the members of some process groups. A vote passes only if no member has failed.

    The votes go through the job's store. A failure sent through the group could meet a collective that the block still
    has under way on another rank, and be taken for its data.
    """

    def __init__(self, call: str, signatures: Mapping[Any, str]) -> None:
        """Collective. ``signatures`` gives, for each group, a text that its members must have in common."""
        comms = {group: Communicator(group) for group in signatures}
        self._ballots: list[_Ballot] = []
        for group, comm in sorted(comms.items(), key=lambda item: -item[1].size):
            covered = any(set(comm.members) <= set(ballot.comm.members) for ballot in self._ballots)
            if comm.size > 1 and not covered:
                comm.check_in(call)
                self._ballots.append(_Ballot(comm, call, signatures[group]))

    def confirm(self, *, last: bool = False) -> None:
        """Wait for every rank to get here, or raise what made one of them fail."""
        for ballot in self._ballots:
            ballot.vote()
            if last:
                ballot.close()
        if last:
            self._ballots = []

    def leave(self) -> None:
        """Pass the last vote without waiting, as a generator must: it may be closed at any moment."""
        ballots, self._ballots = self._ballots, []
        with contextlib.suppress(RuntimeError):
            for ballot in ballots:
                ballot.cast(leaving=True)

    def report(self, error: BaseException) -> None:
        """Make the next vote fail on the other ranks, without waiting for them to reach it."""
        ballots, self._ballots = self._ballots, []
        with contextlib.suppress(RuntimeError):  # If the store is gone, the others find that out by themselves.
            for ballot in ballots:
                ballot.veto(error)
            for ballot in ballots:
                ballot.linger()


class _Ballot:
    def __init__(self, comm: Communicator, call: str, signature: str) -> None:
        self.comm, self._call, self._round = comm, call, 0
        self._is_complete = True
        digest = hashlib.sha256(f"{call}({signature})".encode()).digest()
        messages = comm.gather_bytes(secrets.token_bytes(_TOKEN_BYTES) + digest)
        if strays := [rank for rank, data in zip(comm.members, messages, strict=True) if not data.endswith(digest)]:
            raise DistributedError(
                f"Rank {dist.get_rank()} called accel.{call}(), but rank {strays[0]} made another call or passed other "
                "parameters. Every rank must pass the same ones. Pipeline stages must pass their data-parallel group=."
            )
        # Random, since a store can outlive a restart of the job with its keys.
        prefix = f"accel/agreement/{messages[0][:_TOKEN_BYTES].hex()}"
        self._store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
        # A store that the user made has a timeout of its own. Some vendors' libraries do not show the group's.
        library = (comm.group or dist.group.WORLD)._get_backend(comm.device)  # type: ignore[union-attr]
        self._timeout = getattr(getattr(library, "options", None), "_timeout", self._store.timeout)  # type: ignore[attr-defined]

    def cast(self, *, leaving: bool = False) -> None:
        left, votes = divmod(self._store.add(f"votes/{self._round}", 1 + leaving * _LEAVING), _LEAVING)
        if votes == self.comm.size:
            self._store.compare_set(f"result/{self._round}", "", _OK_BUT_LEFT if left else _OK)

    def vote(self) -> None:
        try:
            self.cast()
            self._store.wait([f"result/{self._round}"], self._timeout)
            result = self._store.get(f"result/{self._round}").decode()
        except RuntimeError as error:
            raise DistributedError(
                f"Rank {dist.get_rank()} waited in accel.{self._call}() for a rank that has exited or is stuck "
                f"({error}). See that rank's output. If it was only slow, raise the process group's timeout."
            ) from error
        if result not in (_OK, _OK_BUT_LEFT):
            raise remote_error(*json.loads(result))
        self._is_complete = result == _OK
        self._round += 1

    def close(self) -> None:
        if not self._is_complete:
            return
        self.comm.gather_bytes(bytes(4))  # Everyone has read the results, so rank 0 may take the store with it.
        for number in range(self._round) if self.comm.index == 0 else ():
            self._store.delete_key(f"votes/{number}")
            self._store.delete_key(f"result/{number}")

    def veto(self, error: BaseException) -> None:
        self._store.compare_set(f"result/{self._round}", "", json.dumps([describe_error(error), dist.get_rank()]))
        self._store.add("informed", 1)

    def linger(self) -> None:
        """Rank 0 may host the store. If it exited at once, the others would not learn the cause."""
        deadline = time.monotonic() + _LINGER_SECONDS
        while dist.get_rank() == 0 and self._store.add("informed", 0) < self.comm.size and time.monotonic() < deadline:
            time.sleep(0.005)
