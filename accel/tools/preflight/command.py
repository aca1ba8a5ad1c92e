"""Rehearsing a script on each chip in turn, in a process of its own. Imports no torch."""

from __future__ import annotations

import argparse
import ast
import contextlib
import dataclasses
import json
import math
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from accel import children
from accel.errors import ArgumentError, require_int
from accel.launch.placement import without_outer_job
from accel.tools.preflight import table
from accel.tools.preflight.guard import leftovers
from accel.tools.preflight.report import ASSUMPTIONS, Finding, Report
from accel.tools.run.command import ensure_hook
from accel.tools.run.startup import SWITCH
from accel_sim import config as simulator

_CARDS_PER_NODE = 8
_LONGEST_LINE = 300  # Of the script's output. It may have printed a whole batch.
_CUDA = re.compile(r"cuda|nccl|nvidia|flash_attn|xformers|apex|triton", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Job:
    words: list[str]  # The script or module, and its arguments.
    is_module: bool
    ranks: int | None
    steps: int


def run(options: argparse.Namespace) -> int:
    job = _read_job(options)
    chips = list(dict.fromkeys(map(_checked_chip, options.chip))) or simulator.default_chips()
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # So that it tidies up.
    try:
        reports = [_report(job, chip, options.redirect) for chip in chips]  # In turn, or their side effects collide.
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, previous)
    if options.json:
        print(json.dumps({"chips": list(map(dataclasses.asdict, reports)), "assumptions": ASSUMPTIONS}, indent=2))
    else:
        print(table.render(reports))
    if any(report.runs is False or report.fits is False for report in reports):
        return 1
    return 2 if any(report.runs is None for report in reports) else 0


def _read_job(options: argparse.Namespace) -> Job:
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not words:
        raise ArgumentError("Name the script to rehearse: accel preflight train.py.")
    if not options.module and not os.path.isfile(words[0]):
        raise ArgumentError(
            f"{words[0]} is not a file. Name the Python script itself, with --ranks in place of a launcher, "
            "or a module with -m."
        )
    if not options.module and words[0].endswith((".sh", ".ipynb")):
        raise ArgumentError(f"{words[0]} is not a Python script. Name the one that trains, with its arguments.")
    ranks = None if options.ranks is None else require_int("--ranks", options.ranks, 1)
    return Job(words, options.module, ranks, require_int("--steps", options.steps, 1))


def _checked_chip(name: str) -> str:
    if simulator.find_setup(name.lower()) is None:
        raise ArgumentError(f"--chip {name} is not a chip. Use {', '.join(simulator.chip_names())}.")
    return name.lower()


def _report(job: Job, chip: str, redirect: str) -> Report:
    setup = simulator.find_setup(chip)
    assert setup is not None
    if obstacle := simulator.why_cannot_simulate(setup.chip):
        return Report(chip, stopped=Finding("no-answer", "", f"Here {obstacle}", "Use another environment."))
    may_redirect = setup.device_type != "cuda"
    is_redirected = may_redirect and (redirect == "yes" or (redirect == "auto" and _is_written_for_cuda(job)))
    report = _rehearse(job, chip, _environment(job, chip, setup, is_redirected))
    if may_redirect and redirect == "auto" and not is_redirected and _missed_cuda(report):
        _show(chip, "trying again under accel run")
        second = _rehearse(job, chip, _environment(job, chip, setup, True))
        return second if second.peak_bytes or report.runs is False else report
    return report


def _is_written_for_cuda(job: Job) -> bool:
    """A guess, which saves a first attempt. A script that imports accel is taken to be portable."""
    try:
        nodes = list(ast.walk(ast.parse(b"" if job.is_module else Path(job.words[0]).read_bytes())))
    except (SyntaxError, ValueError):
        return False  # Python will say where.
    imports = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imports += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    words = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
    words += [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    is_portable = any(name.partition(".")[0] == "accel" for name in imports)
    return not is_portable and any(map(_CUDA.match, (*imports, *words)))


def _missed_cuda(report: Report) -> bool:
    """Whether it failed for want of CUDA, or trained on the host instead."""
    if report.stopped is None:
        return False
    return report.stopped.id == "no-card" or (report.runs is False and bool(_CUDA.search(report.stopped.what)))


def _environment(job: Job, chip: str, setup: simulator.Setup, is_redirected: bool) -> dict[str, str]:
    """As torchrun would give rank 0."""
    dropped = (setup.mask_variable, "ACCEL_CHECK_COLLECTIVES", "TORCH_DISTRIBUTED_DEBUG", SWITCH)
    variables = {name: value for name, value in without_outer_job(os.environ).items() if name not in dropped}
    if chip != setup.chip:  # It names a mode. Otherwise the user's variables choose one, as on a card.
        variables.update(setup.variables)
    cards = int(variables.get("ACCEL_SIMULATE_DEVICES") or min(job.ranks or 1, _CARDS_PER_NODE))
    variables.update(ACCEL_SIMULATE=setup.chip, ACCEL_SIMULATE_DEVICES=str(cards), PYTHONUNBUFFERED="1")
    if job.ranks:
        variables.update(dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK"), "0"), TORCHELASTIC_RUN_ID="preflight")
        variables.update(WORLD_SIZE=str(job.ranks), LOCAL_WORLD_SIZE=str(min(job.ranks, cards)))
        variables.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    if is_redirected:
        variables[SWITCH] = "1"
        ensure_hook(variables)
    return variables


def _rehearse(job: Job, chip: str, environment: dict[str, str]) -> Report:
    began = time.monotonic()
    _show(chip, "starting")
    with tempfile.TemporaryDirectory(prefix="accel-preflight-") as scratch:
        child = children.start("accel.tools.preflight.rehearse:main", job, chip, scratch, environment=environment)
        with contextlib.ExitStack() as stack:
            stack.callback(leftovers.remove, scratch)  # Also after a crash or Ctrl-C.
            stack.callback(child.close, 0)
            outcome = _listen(child, chip, began)
    if isinstance(outcome, dict):  # The script sets variables that the vendor's package reads when it is imported.
        return _rehearse(job, chip, {**environment, **outcome})
    outcome.seconds = round(time.monotonic() - began, 1)
    outcome.launch = "accel run" if SWITCH in environment else "python"
    return outcome


def _listen(child: children.Child, chip: str, began: float) -> Any:
    try:
        while isinstance(message := child.receive(math.inf), str):
            _show(chip, f"{message} ({time.monotonic() - began:.0f} s)")
    except children.ChildLostError as error:
        cause = f"The rehearsal ended without a report: {error}"
        return Report(chip, stopped=Finding("no-answer", "", cause, "Try it at a small size with ACCEL_SIMULATE."))
    if isinstance(message, Report) and message.traceback:
        last_lines = [line[:_LONGEST_LINE] for line in child.take_output().splitlines()[-5:]]
        message.traceback = "\n".join([*last_lines, message.traceback])
    return message


def _show(chip: str, progress: str) -> None:
    print(f"accel preflight: {chip}: {progress}", file=sys.stderr, flush=True)
