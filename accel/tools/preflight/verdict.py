"""From what the simulator recorded to a ``Report``, with no more confidence than it deserves."""

from __future__ import annotations

import contextlib
import os
import re
import resource
import subprocess
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING

from accel.errors import AccelError
from accel.tools.preflight.guard import overlay
from accel.tools.preflight.report import Finding, PerStep, Report, size_text
from accel.tools.run.callers import is_user_frame
from accel.tools.run.explaining import advice
from accel_sim.rehearsal import activity, joining, memory, native, record, values, weights

if TYPE_CHECKING:
    from accel.tools.preflight.command import Job
    from accel_sim.rehearsal.steps import Steps

_TIGHT = 0.9  # Of the card's memory.
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_MORE_CARDS = re.compile(r"invalid device id [1-9]|You requested gpu")  # The simulator's words, and Lightning's.
_START_FOLDER = os.path.join(os.getcwd(), "")
_LESS_MEMORY = {
    "activations": "Use a smaller batch with accumulation, activation checkpointing, or fused attention.",
    "other": "Gather smaller units, or shrink the sharding library's buckets.",
}
_MORE_SHARDING = "Shard over more ranks with FSDP2 or ZeRO-3, and build the model on the host or the meta device."


def _short(text: str) -> str:
    return text.replace(_START_FOLDER, "")


def _finding(name: str, where: record.Where, what: str, fix: str) -> Finding:
    inside = f" (inside {where.inside})" if where.inside else ""
    return Finding(name, _short(where.place), _short(what) + inside, fix)


def _first_user_line(stack: list[tuple[FrameType, int]]) -> str:
    frame, line = next((entry for entry in stack if is_user_frame(entry[0])), stack[0])
    return _short(f"{frame.f_code.co_filename}:{line}")


def user_place(frame: FrameType | None) -> str:
    return _first_user_line(list(traceback.walk_stack(frame))) if frame else ""


def judge(chip: str, job: Job, steps: Steps, error: BaseException | None, refusal: str | None) -> Report:
    machine = native.machine
    report = Report(chip, product=machine.chip.product, capacity_bytes=machine.memory, steps=steps.done)
    report.ranks, report.memory = joining.world_size, memory.peak_by_role()
    report.peak_bytes, report.peak_place = sum(report.memory.values()), _short(memory.peak_at.place)
    report.runs, report.stopped = _outcome(job, steps, error, refusal, report.peak_bytes)
    if error is not None:
        report.traceback = _traceback(error)
    # A run that stopped early may not have reached its peak.
    report.fits = False if report.peak_bytes > machine.memory else report.runs or None
    report.hazards = [_finding(*each) for each in record.simulator_hazards()]
    report.invented = [_finding(*each) for each in values.findings()]
    report.skipped_saves = [_finding("skipped-save", where, what, "") for where, what in overlay.skipped()]
    report.findings = [*_about_memory(report), *_about_attention(report), *_about_coverage(job, report, steps)]
    if steps.last is not None:
        counts = steps.last
        totals = (
            each.total() for each in (counts.host_fallbacks, counts.recompiles, counts.waits, counts.communicated)
        )
        report.per_step = PerStep(*totals, communicated=dict(counts.communicated))  # type: ignore[misc, arg-type]
        report.findings += _about_speed(counts, steps.done)
    # ru_maxrss is in KiB.
    report.host_peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return report


def _traceback(error: BaseException) -> str:
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None and not is_user_frame(entry.tb_frame):
        entry = entry.tb_next
    return _short("".join(traceback.format_exception(type(error), error, entry)))


def _outcome(
    job: Job, steps: Steps, error: BaseException | None, refusal: str | None, peak: int
) -> tuple[bool | None, Finding | None]:
    if refusal is not None:
        what, _, fix = refusal.partition(". ")
        return None, Finding("refused", user_place(sys._getframe()), what.rstrip(".") + ".", fix)
    if error is None:
        doubt = _doubt_about_the_end(job, steps, peak)
        return None if doubt else True, doubt

    place = _first_user_line(list(traceback.walk_tb(error.__traceback__))[::-1])
    what = _short(f"{type(error).__name__}: {str(error).strip()}".removesuffix(": ").partition("\n")[0])
    if overlay.is_about_a_skipped_save(error):
        why = f"It needs a checkpoint that the rehearsal did not write: {what}"
        return steps.done >= 1 or None, Finding("needs-save", place, why, "What follows this line was not tried.")
    if values.was_just_read():
        why = f"It stopped right after reading an invented value, which may be the cause: {what}"
        return None, Finding("no-answer", place, why, "Turn that check off for the rehearsal.")
    if record.is_beyond_the_simulator(error):
        return None, Finding("no-answer", place, what, "")
    if not peak and isinstance(error, subprocess.SubprocessError):
        why = f"It trains in another process, which is not rehearsed: {what}"
        return None, Finding("no-answer", place, why, "Rehearse that process's script, with --ranks.")
    if _asked_the_user(error):
        return None, Finding("no-answer", place, "It reads its standard input, which is empty.", "Use its options.")
    if job.ranks is None and native.machine.device_count() == 1 and _MORE_CARDS.search(what):
        fix = "Pass --ranks. If one process drives several cards, set ACCEL_SIMULATE_DEVICES to their number."
        return None, Finding("no-answer", place, f"It expects more cards than the one simulated: {what}", fix)
    if job.ranks is None and any(name in what for name in _LAUNCHER_VARIABLES):
        return None, Finding("no-answer", place, f"It expects a launcher: {what}", "Pass --ranks.")
    remedy = ""
    with contextlib.suppress(AccelError):  # Asking about the device may be what failed.
        remedy = advice(error) or ""
    return False, Finding("error", place, what, remedy)


def _doubt_about_the_end(job: Job, steps: Steps, peak: int) -> Finding | None:
    """Why a script that raised nothing has still not shown that it trains."""
    if not peak:
        fix = "Move the model to accel.get_device(), or pass the script's own option for that."
        return Finding("no-card", "", "The script put no tensor on the card.", fix)
    if weights.has_optimizer and not steps.done:
        fix = "Check that each rank gets enough batches for a step, and that no error is caught and ignored."
        return Finding("no-answer", "", "It made an optimizer, and ended without taking a step.", fix)
    branches = [finding.where for finding in values.findings() if finding.id == "control-flow"]
    if weights.has_optimizer and steps.done < min(job.steps, 2) and branches and values.was_just_read():
        what = "It ended after one step, right after reading an invented value. The peak often comes in the second."
        return _finding("no-answer", branches[-1], what, "Turn that check off for the rehearsal.")
    return None


def _asked_the_user(error: BaseException) -> bool:
    return isinstance(error, EOFError) and str(error) == "EOF when reading a line"  # As input() puts it.


def _about_memory(report: Report) -> Iterator[Finding]:
    peak, capacity = report.peak_bytes or 0, report.capacity_bytes or 0
    largest = max(report.memory, key=report.memory.__getitem__)
    fix = _LESS_MEMORY.get(largest, _MORE_SHARDING)
    if memory.first_over_capacity is not None:
        what = f"The card's {size_text(capacity)} run out here. The job needs {size_text(peak - capacity)} more."
        yield _finding("out-of-memory", memory.first_over_capacity, what, fix)
    elif peak > _TIGHT * capacity:
        what = f"The peak is {peak / capacity:.0%} of the card, which may not leave room for what is not counted."
        yield _finding("tight", memory.peak_at, what, fix)


def _about_attention(report: Report) -> Iterator[Finding]:
    fused_ops = sys.modules.get("accel.nn.routing")
    routes = [route for route in fused_ops.routes() if route.op == "attention"] if fused_ops else []
    kernels = [route.kernel for route in routes if route.kernel != "reference"]
    for route, where in activity.attention_routes.items():
        report.attention += kernels if route == "fused kernel" and kernels else [route]
        is_a_hazard = any(hazard.id == "unfused-attention" for hazard in report.hazards)
        if route == "written out" or (route == "SDPA, unfused" and not is_a_hazard):
            what = "Attention runs op by op, and keeps a matrix of scores for each head."
            reasons = "".join(f" {route.reason}." for route in routes if route.kernel == "reference")
            fix = "Use accel.nn.attention or accel.hf.fuse, in a 16-bit dtype."
            yield _finding("unfused-attention", where, what + reasons, fix)


def _about_speed(counts: activity.Counts, steps: int) -> Iterator[Finding]:
    for (where, op), count in counts.waits.most_common():
        what = f"The host waits for the card {_times(count)} in a step, for {_WAITS.get(op, op)}."
        yield _finding("wait", where, what, _AGAINST_WAITS.get(op, "Keep shapes fixed, as torch.where does."))
    for place, count in counts.recompiles.most_common() if steps > 2 else ():  # The first two differ anyway.
        what = f"The last step compiled anew, {_times(count)}."
        yield _finding("recompile", record.Where(place, ""), what, "Pad batches to a few fixed shapes.")


_WAITS = {"_local_scalar_dense": "a value", "copy_": "a copy to or from the host", "synchronize": "synchronize()"}
_AGAINST_WAITS = {
    "_local_scalar_dense": "Keep values on the card, and read them every few steps.",
    "copy_": "Send pinned tensors with non_blocking=True, and read results every few steps.",
    "synchronize": "Synchronize only to take a time.",
}


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"


def _about_coverage(job: Job, report: Report, steps: Steps) -> Iterator[Finding]:
    """Where the figures describe something other than what was asked."""
    if report.runs and report.steps < 2:
        what = f"It took {'one' if report.steps else 'no'} optimizer step, and the peak often comes in the second."
        yield Finding("few-steps", "", what, "If it trains, let it take at least two.")
    if steps.by_hand:
        what = "It makes no torch.optim.Optimizer, so each change of its weights was counted as a step."
        yield Finding("no-optimizer", "", what, "Any state that it keeps for them is counted among the activations.")
    if report.runs and report.ranks != (job.ranks or 1):
        what = f"Its process group has {report.ranks} rank(s), not {job.ranks or 1}. The figures are for that."
        yield Finding("other-ranks", "", what, "Pass --ranks, and have the script start its group with that many.")
    if joining.on_unchosen_card is not None:
        what = "It communicates before any set_device. Unless it names its card, all ranks take card 0 and fail here."
        yield _finding("same-card", joining.on_unchosen_card, what, "Call accel.get_device() or set_device first.")
    if activity.has_compiled():
        what = "Code under torch.compile ran op by op. A compiler fuses ops, and changes what is kept."
        yield Finding("compiled", "", what, "Treat the activations as an estimate.")
