"""A pytest plugin whose --quick option picks the tests of `make quick`. No test is named or marked for it.

The suite's time goes into starting processes and into repeating a test for many cases. So the tier takes:

1. the first case of every test that starts no process of its own;
2. for a test with the accel marker, that case on each of TARGETS, whose processes the tests share;
3. for each tool under tests/tools, the first test that does start a process, so that its command runs once.
"""

import inspect
import re

import pytest

from support import ROOT

TARGETS = ("cpu", "cpu-2ranks", "hpu", "npu")
TOOLS = ROOT / "tests" / "tools"
_OWN_POOL = {"env", "fresh", "strict"}  # With these options of the marker, a test shares no processes.
_STARTERS = {"subprocess", "multiprocessing", "pytester"}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the tier that tests/quick_tier.py describes")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        first_of_kind = {}
        for item in items:
            first_of_kind.setdefault(kind_of(item), item)
        chosen = {item for kind, item in first_of_kind.items() if kind is not None}
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = [item for item in items if item in chosen]


def kind_of(item):
    """The tier holds the first test of each kind. None is for tests that it leaves out."""
    target = None
    if marker := item.get_closest_marker("accel"):
        target = re.match(r"\w+(-lazy)?(-\d+ranks)?", item.callspec.id)[0]
        if target not in TARGETS or _OWN_POOL & marker.kwargs.keys():
            return None
    if starts_process(item):
        return item.path.relative_to(TOOLS).parts[0] if item.path.is_relative_to(TOOLS) else None
    return item.path, item.originalname, target


def starts_process(item):
    fixtures = [vars(item.module).get(name) for name in item.fixturenames]
    return "pytester" in item.fixturenames or any(reaches_starter(each, set()) for each in [item.function, *fixtures])


def reaches_starter(function, seen):
    """Whether a function, or a helper under tests/ that it names, uses a module that starts processes."""
    function = inspect.unwrap(function)
    if not inspect.isfunction(function) or function in seen:
        return False
    if not function.__code__.co_filename.startswith(str(ROOT / "tests")):
        return False
    seen.add(function)
    names = names_in(function.__code__)
    return bool(names & _STARTERS) or any(reaches_starter(function.__globals__.get(name), seen) for name in names)


def names_in(code):
    """The global and attribute names that some code uses, with those of its inner functions."""
    inner = [names_in(constant) for constant in code.co_consts if inspect.iscode(constant)]
    return set(code.co_names).union(*inner)
