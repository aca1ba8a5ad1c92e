"""accel's own exchanges through the job's store, with no other rank to answer."""

from typing import Any

import torch.distributed as dist

from accel.tools.run.importing import after_import


def _meet_nobody(startup: Any) -> None:
    startup._meet_other_ranks = lambda place, timeout: dist.HashStore()


def _pass_every_vote(agreement: Any) -> None:
    cast = agreement._Ballot.cast

    def cast_for_all(ballot: Any, *, leaving: bool = False) -> None:
        for _ in ballot.comm.members:
            cast(ballot, leaving=leaving)

    agreement._Ballot.cast = cast_for_all


def install() -> None:
    after_import("accel.distributed.startup", _meet_nobody)
    after_import("accel.distributed.agreement", _pass_every_vote)
