"""Limits are data: each has a source and a probe, holds where it is declared to, and is in the docs."""

import json
import re
import runpy
import sys
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

import accel
from accel.tools.selftest import results, rules
from accel_backends import Backend, Limit, Refused, Silent, registry
from accel_sim.core import discovery, kinds
from support import ROOT, install, python, run

BUILT_IN = [kind() for kind in registry.BUILT_IN]


class Card(Backend):
    name = "card"
    chips = {"old": r"Card ?1", "new": r"Card ?2"}  # noqa: RUF012

    def __init__(self, declaration, release=None, product="Card 2", modes=()):
        self.limits = {Limit.COMPLEX: declaration}
        self._release, self._product, self._modes, self.opened = release, product, modes, False

    def installed_release(self):
        return self._release

    def in_mode(self, mode):
        return mode in self._modes

    def selected_index(self):
        return 0

    def device(self, index):
        return index

    def hardware_name(self, device):
        self.opened = True
        return self._product


def test_every_declaration_has_a_source():
    declared = [(backend, limit) for backend in BUILT_IN for limit in backend.limits]
    bare = [
        (backend.name, limit.id)
        for backend, limit in declared
        for each in backend.declarations(limit)
        if not each.source.strip()
    ]
    assert declared and bare == []


def test_every_kind_of_limit_has_a_probe_and_a_backend_that_declares_it():
    assert {rule.limit for rule in rules.RULES if not rule.control} == set(Limit)
    assert {limit for backend in BUILT_IN for limit in backend.limits} == set(Limit)
    assert len({rule.name for rule in rules.RULES}) == len(rules.RULES)
    assert len(Limit.__members__) == len(Limit)  # Two members with the same words would be one.


@pytest.mark.parametrize("backend", BUILT_IN, ids=lambda backend: backend.name)
def test_built_in_limits_name_only_chips_that_their_backend_knows(backend):
    declarations = [each for limit in backend.limits for each in backend.declarations(limit)]
    assert {chip for each in declarations for chip in (*each.chips, *each.not_on)} <= set(backend.chips)


def test_the_page_of_limits_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts" / "limit_tables.py"))
    assert script["PAGE"].read_text() == script["page"](), "Run python scripts/limit_tables.py"


def test_limits_are_read_without_torch():
    code = """
        import sys
        from accel_backends import Limit, registry
        print([b.name for b in registry.backends() if b.declarations(Limit.CHANNELS_LAST)], "torch" in sys.modules)
    """
    assert python(code).stdout == "['npu'] False\n"


RELEASES = st.tuples(st.integers(0, 3), st.integers(0, 30))


@given(RELEASES, RELEASES, RELEASES, st.sampled_from(["", ".0", ".1", ".0.1007", ".2.post1", "rc1", "+local"]))
def test_a_limit_holds_from_its_first_release_up_to_its_fix(since, before, installed, suffix):
    first, fixed, release = (f"{major}.{minor}" for major, minor in (since, before, installed))
    card = Card(Refused(since=first, before=f"{fixed}.0", source="s"), release + suffix)
    assert card.may_have(Limit.COMPLEX) == (since <= installed < before)


@pytest.mark.parametrize("release", [None, "unknown"])
def test_a_release_that_cannot_be_told_has_every_limit(release):
    assert Card(Refused(before="1.24", source="s"), release).find_limit(Limit.COMPLEX)
    assert Card(Refused(since="1.24", source="s"), release).find_limit(Limit.COMPLEX)


@pytest.mark.parametrize(
    ("where", "product", "holds"),
    [
        ({"chips": ("old",)}, "Card 1", True),
        ({"chips": ("old",)}, "Card 2", False),
        ({"chips": ("old",)}, "Card 10", False),
        ({"not_on": ("new",)}, "Card 2", False),
        ({"not_on": ("new",)}, "Card 3", True),
    ],
)
def test_only_the_exact_question_asks_for_the_chip(where, product, holds):
    card = Card(Refused(source="s", **where), product=product)
    assert card.may_have(Limit.COMPLEX) and not card.opened
    assert bool(card.find_limit(Limit.COMPLEX)) == holds


def test_the_first_declaration_that_holds_counts():
    both = Refused(modes=("lazy", "narrow"), source="s"), Silent("rounded", modes=("narrow",), source="s")
    found = [Card(both, modes=modes).find_limit(Limit.COMPLEX) for modes in (["lazy", "narrow"], ["narrow"], ["lazy"])]
    assert found == [*both, None]


def test_a_mistake_in_a_plugins_limits_is_named(tmp_path):
    mistakes = {
        "key": ('{"complex": Refused(source="s")}', "limits must map each Limit"),
        "value": ("{Limit.COMPLEX: True}", "limits must map each Limit"),
        "chip": ('{Limit.COMPLEX: Refused(source="s", chips=("v1",))}', "names 'v1', which is not a key of chips"),
        "text": ('{Limit.COMPLEX: Refused(source="s", chips="v1")}', "tuples of names"),
        "release": ('{Limit.COMPLEX: Refused(source="s", before="soon")}', "'soon' is not a release"),
        "source": ('{Limit.COMPLEX: Refused(source="")}', "needs a source"),
    }
    module = "from accel_backends import *\nclass It(Backend):\n    name = {!r}\n    limits = {}"
    files = {f"bad_{name}.py": module.format(name, limits) for name, (limits, _) in mistakes.items()}
    install(tmp_path, "bad", files, "[accel.backends]\n" + "".join(f"{name} = bad_{name}:It\n" for name in mistakes))
    code = "from accel_backends import registry\nfor b in registry.backends()[:6]: print(b.name, b.probe(False).reason)"
    reasons = dict(line.split(" ", 1) for line in python(code, PYTHONPATH=tmp_path).stdout.splitlines())
    assert [name for name, (_, words) in mistakes.items() if words not in reasons[name]] == []


@pytest.mark.accel("cpu", ranks=2)
def test_the_probes_see_on_a_real_cpu_what_its_backend_declares():
    """The CPU is the one device that every machine has, and it shows what most probes give without their limit."""
    backend = accel.get_backend()
    expected = {rule: rule.expected(backend) for rule in rules.RULES if callable(rule.probe)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = {rule: results.run(rule.name, rule.probe, outcome) for rule, outcome in expected.items() if outcome}
    assert [result for result in found.values() if result.is_bad] == []
    assert {rule.limit for rule in found} >= set(backend.limits)


@pytest.mark.parametrize("vendor", list(discovery.vendors()), ids=lambda vendor: vendor.device_type)
def test_a_backend_and_its_simulator_name_the_same_limits(vendor):
    """selftest compares their values, but does not dare to try every limit that a backend leaves out."""
    (backend,) = [backend for backend in BUILT_IN if backend.name == vendor.device_type]
    declared = {
        limit.id
        for limit in backend.limits
        if any(not each.chips or set(each.chips) & set(vendor.chips) for each in backend.declarations(limit))
    }
    assert declared - set(kinds.LEFT_OUT) == set(vendor.limits)


def test_the_simulator_knows_every_kind_of_limit():
    assert {*kinds.KINDS, *kinds.LEFT_OUT} == {limit.id for limit in Limit}


@pytest.mark.parametrize("vendor", list(discovery.vendors()), ids=lambda vendor: vendor.device_type)
def test_a_limit_can_name_each_simulated_chip(vendor):
    (backend,) = [backend for backend in BUILT_IN if backend.name == vendor.device_type]
    for name, chip in vendor.chips.items():
        assert [key for key, pattern in backend.chips.items() if re.fullmatch(pattern, chip.product)] == [name]


def test_a_plugin_from_before_limits_keeps_working(tmp_path):
    plugin = """
        from accel_backends.cpu import Cpu
        print("Abacus SDK loaded")

        class Abacus(Cpu):
            name, chips, chip, limits, limit = "abacus", 4, "a1", {"memory": 3}, 3

            def release(self):
                raise SystemExit("gave the device back")
    """
    install(tmp_path, "abacus", {"abacus.py": plugin}, "[accel.backends]\nabacus = abacus:Abacus\n")
    (tmp_path / "train.py").write_text("x = x.abacus()")
    command = [sys.executable, "-m", "accel"]
    assert json.loads(run([*command, "doctor", "--json"], PYTHONPATH=tmp_path).stdout)["backend"] == "abacus"
    checked = run([*command, "check", "--output-format=json", tmp_path / "train.py"], check=False, PYTHONPATH=tmp_path)
    assert [finding["message"] for finding in json.loads(checked.stdout)] == ["`.abacus()` works on abacus alone."]
