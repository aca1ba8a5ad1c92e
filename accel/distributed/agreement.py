"""Letting ranks agree on whether a block succeeded, when the block may itself use the process group."""

import contextlib
import hashlib
import secrets
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from accel.distributed.communicator import Communicator, describe_error, remote_error
from accel.distributed.store import Exchange
from accel.errors import DistributedError

_OK, _OK_BUT_LEFT = "ok", "left"  # The results of a vote that passes. One that fails holds the error.
_LEAVING = 1 << 32  # Added to a vote, so that one counter holds the number of votes and of ranks that left.
_LINGER_SECONDS = 2


class Agreement:
    """Votes among the members of some process groups. A vote passes only if no member has failed.

    The votes go through the job's store. A failure sent through the group could meet a collective that the block still
    has under way on another rank, and be taken for its data.
    """

    def __init__(self, call: str, signatures: Mapping[Any, str]) -> None:
        """Collective. ``signatures`` gives, for each group, a text that its members must have in common."""
        comms = [Communicator(group) for group in signatures]
        self._ballots: list[_Ballot] = []
        for comm in sorted(comms, key=lambda comm: -comm.size):  # A group needs no vote if a larger one contains it.
            covered = any(set(comm.members) <= set(ballot.comm.members) for ballot in self._ballots)
            if comm.size > 1 and not covered:
                comm.check_in(call)
                self._ballots.append(_Ballot(comm, call, signatures[comm.group]))

    def confirm(self, *, last: bool = False) -> None:
        """Wait for every rank to get here, or raise what made one of them fail. ``last`` ends the agreement."""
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
                ballot.exchange.leave(_LINGER_SECONDS)  # So that the others can still read the cause.


class _Ballot:
    """The successive votes of one group."""

    def __init__(self, comm: Communicator, call: str, signature: str) -> None:
        self.comm, self._call, self._round = comm, call, 0
        self._has_all_members = True
        digest = hashlib.sha256(f"{call}({signature})".encode()).digest()
        messages = comm.gather_bytes(digest + secrets.token_bytes(8))
        strays = [rank for rank, data in zip(comm.members, messages, strict=True) if not data.startswith(digest)]
        if strays:
            raise DistributedError(
                f"Rank {dist.get_rank()} called accel.{call}(), but rank {strays[0]} made another call or passed other "
                "parameters. Every rank must pass the same ones. Pipeline stages must pass their data-parallel group=."
            )
        # The name is random, since a store can outlive a restart of the job with its keys.
        self.exchange = Exchange(f"agreement/{messages[0][len(digest) :].hex()}", comm.members)
        # Wait as long as a collective would. Where the library does not show the group's timeout, use the store's.
        library = (comm.group or dist.group.WORLD)._get_backend(comm.device)  # type: ignore[union-attr]
        self._timeout = getattr(getattr(library, "options", None), "_timeout", None)

    def cast(self, *, leaving: bool = False) -> None:
        tally = self.exchange.count(f"votes/{self._round}", 1 + leaving * _LEAVING)
        left, votes = divmod(tally, _LEAVING)
        if votes == self.comm.size:
            self.exchange.decide(f"result/{self._round}", _OK_BUT_LEFT if left else _OK)

    def vote(self) -> None:
        try:
            self.cast()
            result = self.exchange.read(f"result/{self._round}", self._timeout)
        except RuntimeError as error:
            raise DistributedError(
                f"Rank {dist.get_rank()} waited in accel.{self._call}() for a rank that has exited or is stuck "
                f"({error}). See that rank's output. If it was only slow, raise the process group's timeout."
            ) from error
        if result not in (_OK, _OK_BUT_LEFT):
            raise remote_error(*result)
        self._has_all_members = result == _OK
        self._round += 1

    def close(self) -> None:
        if not self._has_all_members:  # The rank that left would not join the barrier.
            return
        self.comm.barrier()  # Everyone has read the results, so they can be deleted and the store's host may exit.
        if self.comm.index == 0:
            for number in range(self._round):
                self.exchange.delete(f"votes/{number}")
                self.exchange.delete(f"result/{number}")

    def veto(self, error: BaseException) -> None:
        self.exchange.decide(f"result/{self._round}", [describe_error(error), dist.get_rank()])
