"""The process that runs the script for one chip. It sends lines of progress, and at last a ``Report``."""

from __future__ import annotations

import builtins
import importlib
import os
import runpy
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from accel.tools.preflight.report import Finding, Report
from accel.tools.run.importing import after_import

if TYPE_CHECKING:
    from accel.tools.preflight.command import Job

_HEARTBEAT_SECONDS = 15


def main(send: Callable[[Any], None], job: Job, chip: str, scratch: str) -> None:
    vars(sys.modules["__main__"])["__name__"] = __name__  # Or the line that started this would count as the user's.
    try:
        importlib.import_module("torch")
    except SystemExit as refusal:
        send(Report(chip, stopped=Finding("no-answer", "", str(refusal), "")))
        return
    _Rehearsal(send, job, chip, scratch).run()


def _draw_no_weights(init: Any) -> None:
    """accel's initialiser draws with NumPy, where the simulator does not see it fill the host's memory."""
    init._Normal._fill = lambda normal, values, stream, start: values.normal_(0, normal.sigma)


class _Rehearsal:
    def __init__(self, send: Callable[[Any], None], job: Job, chip: str, scratch: str) -> None:
        from accel.sharding import census
        from accel.tools.preflight import other_ranks
        from accel.tools.preflight.guard import saves
        from accel_sim import rehearsal

        self._job, self._chip, self._process = job, chip, os.getpid()
        self._send, self._sending = send, threading.Lock()
        rehearsal.start(self._refuse)
        rehearsal.memory.hidden_tensors = census.hidden_tensors
        other_ranks.install()
        after_import("accel.nn.init", _draw_no_weights)
        saves.install(scratch)
        self._steps = rehearsal.steps.Steps(job.steps, self._on_step, self._finish)
        # A process that the script starts is no rehearsal. A card of one byte keeps it from training at full size.
        os.environ["ACCEL_SIMULATE_MEMORY"] = "1"
        self._watch_for_other_modes()

    def run(self) -> NoReturn:
        name = self._job.words[0]
        sys.argv = list(self._job.words)
        sys.path[0] = os.getcwd() if self._job.is_module else os.path.dirname(os.path.realpath(name))
        threading.Thread(target=self._beat, daemon=True).start()
        self._tell("running the script")
        try:
            if self._job.is_module:
                runpy.run_module(name, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(os.path.abspath(name), run_name="__main__")
        except BaseException as error:
            is_normal_exit = isinstance(error, SystemExit) and error.code in (0, None)
            self._finish(None if is_normal_exit else error)
        self._finish()

    def _tell(self, message: Any) -> None:
        with self._sending:
            self._send(message)

    def _on_step(self, done: int) -> None:
        self._tell(f"step {done} of {self._job.steps}")

    def _beat(self) -> None:
        from accel.tools.preflight.verdict import user_place

        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            self._tell(f"at {user_place(sys._current_frames().get(threading.main_thread().ident or 0))}")

    def _watch_for_other_modes(self) -> None:
        """The script may set a vendor's variables before it imports torch, which is already imported here."""
        from accel_sim.rehearsal.native import machine

        before, real_import = dict(os.environ), builtins.__import__
        packages = ("torch", machine.vendor.package.partition(".")[0])

        def spy(name: str, *arguments: Any, **options: Any) -> Any:
            if name.partition(".")[0] in packages and builtins.__import__ is spy:
                builtins.__import__ = real_import
                if machine.vendor.read_modes(machine.release) != machine.modes:
                    self._end({name: value for name, value in os.environ.items() if before.get(name) != value})
            return real_import(name, *arguments, **options)

        builtins.__import__ = spy

    def _refuse(self, why: str) -> NoReturn:
        self._finish(refusal=why)

    def _finish(self, error: BaseException | None = None, refusal: str | None = None) -> NoReturn:
        from accel.tools.preflight import verdict
        from accel.tools.preflight.guard import overlay

        if os.getpid() != self._process:  # A fork has no say.
            os._exit(error is not None or refusal is not None)
        try:
            report = verdict.judge(self._chip, self._job, self._steps, error, refusal)
        finally:
            overlay.remove_placeholders()
        self._end(report)

    def _end(self, message: Any) -> NoReturn:
        """No more of the script runs, not even a ``finally`` that would mark its job as done."""
        self._tell(message)
        os.killpg(0, signal.SIGKILL)
        raise SystemExit
