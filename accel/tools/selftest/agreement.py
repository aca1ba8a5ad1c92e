"""Sharing each rank's result through the store, which still works when the ranks' collectives are out of step."""

import math

from accel.distributed.store import Exchange
from accel.tools.selftest.results import Result, merge


class Agreement:
    """One check's results. Two threads may use it at once. It has no deadline: the supervisor ends a stuck worker."""

    def __init__(self, check: str) -> None:
        self._exchange = Exchange(f"selftest/{check}")

    def someone_failed(self) -> bool:
        return self._exchange.has("failed")

    def settle(self, mine: Result, stuck: bool = False) -> tuple[Result, bool]:
        """The result over all ranks, and whether any is stuck in a collective."""
        if mine.is_bad:
            self._exchange.post("failed")
        answers = self._exchange.gather([mine, stuck], math.inf)
        self._exchange.leave(math.inf)
        return merge([Result(*result) for result, _ in answers]), any(stuck for _, stuck in answers)
