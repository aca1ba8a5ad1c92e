"""Running one check or probe, and judging what happened. Needs no torch."""

from collections.abc import Callable
from typing import NamedTuple

PASSED, FAILED, SKIPPED, AS_SIMULATED, DIFFERS = "passed", "failed", "skipped", "as simulated", "differs"
WORKS = "works"
ANY_OUTCOME = "unknown"  # Expected where a vendor rules something out without saying what happens.
# Libraries subclass these freely, and which subclass is raised is no part of a rule.
_ERROR_KINDS = ("OutOfMemoryError", "RuntimeError", "TypeError", "ValueError", "AssertionError")


class Skip(Exception):
    """A check cannot be made here, for the reason given."""


class Result(NamedTuple):
    name: str
    status: str
    seen: str = ""
    expected: str | None = None  # What the backend declares. Only rules have one.

    @property
    def is_bad(self) -> bool:
        return self.status in (FAILED, DIFFERS)


def describe(error: BaseException) -> str:
    kind = next((base.__name__ for base in type(error).__mro__ if base.__name__ in _ERROR_KINDS), type(error).__name__)
    return f"raises {kind}: {' '.join(str(error).split())[:400]}"


def run(name: str, function: Callable[[], str | None], expected: str | None = None) -> Result:
    """A promise passes by returning. What a probe returns or raises is held to ``expected``; None means it works."""
    try:
        seen = function() or ("" if expected is None else WORKS)
    except Skip as reason:
        return Result(name, SKIPPED, str(reason), expected)
    except Exception as error:
        if expected is None:
            return Result(name, FAILED, describe(error))
        seen = describe(error)
    if expected is None:
        return Result(name, PASSED, seen)
    if expected == ANY_OUTCOME:
        return Result(name, SKIPPED, f"unsupported, with no stated outcome; here it {seen}", expected)
    return Result(name, AS_SIMULATED if _agrees(seen, expected) else DIFFERS, seen, expected)


def _agrees(seen: str, expected: str) -> bool:
    """For an error, ``expected`` gives its kind and, where the vendor's wording is known, a part of its message."""
    if not expected.startswith("raises "):
        return seen == expected
    kind, _, words = expected.partition(": ")
    return seen.startswith(f"{kind}: ") and words in seen


def unfinished(name: str, why: str, expected: str | None) -> Result:
    return Result(name, FAILED if expected is None else DIFFERS, why, expected)


def merge(per_rank: list[Result]) -> Result:
    if len(per_rank) == 1 or not (bad := [rank for rank, result in enumerate(per_rank) if result.is_bad]):
        return per_rank[0]
    ranks_that_saw: dict[str, list[str]] = {}
    for rank in bad:
        ranks_that_saw.setdefault(per_rank[rank].seen, []).append(str(rank))
    seen = "; ".join(f"rank {', '.join(ranks)}: {text}" for text, ranks in ranks_that_saw.items())
    return per_rank[bad[0]]._replace(seen=seen)
