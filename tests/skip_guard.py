"""A pytest plugin that lists skips which nothing explains. With --strict-skips, as in CI, they fail the run.

A skipped test looks like a passing one, so a missing package or a renamed attribute could otherwise switch off a
whole file for good.
"""

import json
import os
import re
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.version import Version

from support import real_stack

LOG_VARIABLE = "TESTS_SKIP_LOG"  # Names the file in which all the processes of one run record their skips.


def expected_skips(config):
    """For each regular expression that a skip's reason may match, whether such a skip is expected on this machine."""
    old_torch, old_deepspeed = is_older("torch", "2.13"), is_older("deepspeed", "0.20.3")
    return {
        # The machine.
        rf"needs \d+ cuda device\(s\), and this machine has {count_gpus()}$": count_gpus() > 0,
        r"needs \d+ (hpu|npu|gaudi|ascend)\S* device": config.getoption("accel_hardware"),
        r"the real \w+ is installed": real_stack() is not None,
        r"mpirun\.\w+ is not installed": not os.environ.get("CI"),
        r"torch-npu exists only for Linux": sys.platform != "linux",
        r"torch-npu \S+ needs the CPU build": metadata.version("torch") != "2.13.0+cpu",
        r"this DeepSpeed has no \{'mics_shard_size'\}": not is_older("deepspeed", "0.20"),  # 0.20 has no MiCS.
        # Releases before those that CI installs. Any other feature that a newer release drops is not expected.
        r"simulating (Gaudi|CUDA) needs torch 2\.9": is_older("torch", "2.9"),
        r"this torch has no |FSDP2 does not run on CPU|gloo cannot average": old_torch,
        r"could not import 'torch\.nn\.attention\.varlen'": old_torch,
        r"import-linter needs Python 3\.11": sys.version_info < (3, 11),
        r"this DeepSpeed |could not import 'deepspeed\.": old_deepspeed,
        r"module 'transformers' has __version__": is_older("transformers", "5"),
        r"GPT-2 takes no 4-D mask": is_older("transformers", "4.52"),
        r"this release of datasets has no ": is_older("datasets", "5.2"),
    }


def count_gpus():
    """Asks torch, not accel: a fault in accel's detection must not excuse the tests that would find it."""
    if metadata.version("torch").endswith("+cpu"):
        return 0
    import torch

    return torch.cuda.device_count()


def is_older(package, release):
    """False for a package that is missing: the dev extra should have installed it."""
    try:
        return Version(metadata.version(package)).release < Version(release).release
    except metadata.PackageNotFoundError:
        return False


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail on a skip that tests/skip_guard.py lacks")


def pytest_configure(config):
    if LOG_VARIABLE not in os.environ:  # The outermost pytest. xdist's workers and the marker's ranks inherit this.
        folder = tempfile.TemporaryDirectory(prefix="accel-skips-")
        config.add_cleanup(folder.cleanup)
        log = Path(folder.name, "skips.jsonl")
        log.touch()
        os.environ[LOG_VARIABLE] = str(log)
        config.pluginmanager.register(Judge(log))
    config.pluginmanager.register(Recorder(Path(os.environ[LOG_VARIABLE])))


class Recorder:
    """Runs in every process. The marker reports only one rank's result, so each rank must record its own skips."""

    def __init__(self, log):
        self.log = log

    def record(self, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            test = re.sub(r"@[\w-]+$", "", report.nodeid)  # xdist appends the test's group.
            reason = report.longrepr[2].removeprefix("Skipped: ")
            with self.log.open("a") as file:
                file.write(json.dumps([test, reason]) + "\n")

    def pytest_collectreport(self, report):
        self.record(report)

    def pytest_runtest_logreport(self, report):
        self.record(report)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self):  # The marker's ranks make reports without logging them.
        report = yield
        self.record(report)
        return report


class Judge:
    """Runs in the outermost process, and holds the recorded skips against the table."""

    def __init__(self, log):
        self.log = log
        self.unexpected = []

    def pytest_sessionfinish(self, session):
        skips = sorted(map(json.loads, set(self.log.read_text().splitlines())))
        if not skips:
            return
        patterns = [pattern for pattern, expected in expected_skips(session.config).items() if expected]
        for test, reason in skips:
            if not any(re.search(pattern, reason) for pattern in patterns):
                self.unexpected.append(f"{test}: {reason}")
        would_pass = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if self.unexpected and would_pass and session.config.getoption("strict_skips"):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter, config):
        if self.unexpected:
            strict = config.getoption("strict_skips")
            title = "unexpected skips, which fail this run" if strict else "unexpected skips, which would fail CI"
            terminalreporter.section(title, red=strict, yellow=not strict)
            terminalreporter.line("\n".join(self.unexpected))
            terminalreporter.line("Install what is missing, or add the skip and its condition to tests/skip_guard.py.")
