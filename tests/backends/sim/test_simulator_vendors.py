"""The simulator's core knows no vendor, and a vendor's table of limits is all that it needs."""

import re

import pytest
from simulator_forks import in_forks

from accel_backends.limits import Limit
from accel_sim.config import chip_names, find_setup
from accel_sim.core.kinds import KINDS, LEFT_OUT, STAND_IN_KINDS
from accel_sim.core.vendor import Refused, Silent
from accel_sim.vendors import ascend, gaudi
from skip_guard import is_older
from support import ROOT, forked_jobs, free_port, install, python, skip_unless_torch_can_simulate

# A whole vendor. Its entry point is all that accel_sim sees of it.
ACME = """
    from accel_sim.core.vendor import Chip, Refused, Silent, Vendor

    VENDOR = Vendor(
        title="Acme",
        device_type="acme",
        collectives="accl",
        package="torch_acme",
        chips={"acme2": Chip("Acme Two", gibibytes=16), "acme1": Chip("Acme One", gibibytes=8)},
        limits={
            "channels-last": Refused(),
            "complex": Refused("Acme has no complex numbers.", error="TypeError"),
            "device-generator": Refused(),
            "float64": Silent(),
            "reduce-avg": Refused(before="2.0"),
            "second-index": Refused(),
            "shared-card": Refused(),
        },
        mask_variable="CARDS",
        releases=("1.0", "2.0"),
        distribution="torch-acme",
    )
"""
ENTRY_POINTS = "[accel.simulators]\nacme = acme_simulator:VENDOR\nbroken = no_such_module:VENDOR\n"
# These need a second rank or a process of their own, and are tested below or by `accel selftest`.
UNPROBED = {"mask-too-short", "missing-card", "no-card", "recv-any", "shared-card", *STAND_IN_KINDS}
PROBED = set(KINDS) - UNPROBED
# Each of these would stop the probe of another kind before that met its own limit.
HIDING = {"second-index", "compile", "reduce-avg", "float16", "bfloat16", "float64", "int64", "autocast-bfloat16"}
REFUSABLE = {limit for limit in PROBED if KINDS[limit].refusal}
SILENT = {limit for limit in PROBED if KINDS[limit].silent}
ON_ASCEND = ("complex", "float64", "reduce-avg", "second-index", "new-group-options")
CONDITIONS = """{
    "channels-last": Refused(chips=("gaudi3",), modes=("lazy",), since="1.21", before="1.23"),
    "pin-memory": Refused(chips=("gaudi2",)),
    "float64-cast": Refused(modes=("eager",)),
    "ddp-device-ids": Refused(since="1.22.1"),
    "bfloat16": Refused(before="1.22"),
}"""


def lines(limits, rule):
    return f"{{limit: {rule} for limit in {sorted(limits)}}}"


def job(chip, added, probes=(), replace=False):
    before = f"""
from accel_sim.core.config import chosen_chip
from accel_sim.core.vendor import Refused, Silent
table = chosen_chip()[0].limits
{"table.clear()" if replace else ""}
table.update({added})
"""
    return f"ACCEL_SIMULATE={chip} ACCEL_SIMULATE_MEMORY=1MiB", before, f"limit_probes.outcomes({list(probes)})"


OWN_WORDS = "Refused(f'no {limit}', error='ValueError')"
JOBS = {
    "none": job("acme", "{}", PROBED, replace=True),
    "refused": job("acme", lines(REFUSABLE - HIDING, OWN_WORDS), REFUSABLE - HIDING, replace=True),
    "refused-too": job("acme", lines(REFUSABLE & HIDING, OWN_WORDS), REFUSABLE & HIDING, replace=True),
    "silent": job("acme", lines(SILENT - HIDING, "Silent()"), SILENT - HIDING, replace=True),
    "silent-too": job("acme", lines(SILENT & HIDING, "Silent()"), SILENT & HIDING, replace=True),
    "ascend": job("npu", lines(ON_ASCEND, OWN_WORDS), ON_ASCEND),
    "gaudi": job("gaudi3 PT_HPU_LAZY_MODE=1 ACCEL_SIMULATE_RELEASE=1.22", CONDITIONS, eval(CONDITIONS)),
    "mistyped": job("acme", "{'chanels-last': Refused(), 'step-closure': Silent()}"),
}


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    return install(tmp_path_factory.mktemp("plugin"), "acme_simulator", {"acme_simulator.py": ACME}, ENTRY_POINTS)


@pytest.fixture(scope="module")
def seen(plugin):
    return in_forks(JOBS, plugin)


def test_a_group_can_be_destroyed_right_after_a_collective(plugin):
    """In torch 2.6, gloo beneath the vendor's library would sometimes deadlock in one of these rounds."""
    code = """
        import torch
        import torch.distributed as dist

        for _ in range(500):
            dist.init_process_group("accl", store=dist.HashStore(), rank=0, world_size=1)
            gathered = torch.zeros(1, device="acme")
            dist.all_gather([gathered], torch.ones(1, device="acme"))
            dist.destroy_process_group()
        print(gathered.item())
    """
    assert python(code, ACCEL_SIMULATE="acme", PYTHONPATH=plugin).stdout == "1.0\n"


def test_nothing_outside_the_vendors_folders_names_a_vendor():
    package = ROOT / "backends" / "accel_sim"
    files = [path for path in package.rglob("*") if path.suffix in (".py", ".h", ".cpp")]
    files = [path for path in files if "vendors" not in path.relative_to(package).parts[:-1]]
    words = re.compile(r"gaudi|habana|intel\b|ascend|huawei|hccl|cann\b|(?<![a-z])[hn]pu", re.IGNORECASE)
    assert len(files) > 25
    assert words.search("torch_npu") and words.search("HPUGraph") and not words.search("input")
    found = {path.name: words.findall(f"{path.relative_to(package)}\n{path.read_text()}") for path in files}
    assert {name: named for name, named in found.items() if named} == {}


def test_the_simulator_knows_the_ids_of_the_backends_and_no_others():
    assert sorted([*KINDS, *LEFT_OUT]) == sorted(limit.id for limit in Limit)


def test_a_limit_that_the_table_lacks_works(seen):
    outcomes = dict(seen["none"])
    if is_older("torch", "2.7"):  # torch itself refuses this one.
        assert "must be a cuda device" in outcomes["group-device-id"]
        outcomes["group-device-id"] = "works"
    assert outcomes == dict.fromkeys(PROBED, "works")


def test_one_line_refuses_any_kind_with_the_vendors_error_and_words(seen):
    outcomes = {**seen["refused"], **seen["refused-too"]}
    assert set(outcomes) == REFUSABLE
    # torch raises the first before the backend is asked, and dynamo wraps the errors of the next two.
    assert "No backend type associated with device type cpu" in outcomes.pop("collective-host")
    for limit in ("compile", "compile-inductor"):
        assert f"ValueError: no {limit}\n" in outcomes.pop(limit)
    assert outcomes == {limit: f"ValueError: no {limit}" for limit in outcomes}


def test_one_line_makes_a_kind_silent(seen):
    outcomes = {**seen["silent"], **seen["silent-too"]}
    assert set(outcomes) == SILENT
    for limit, outcome in outcomes.items():
        hazard = KINDS[limit].hazard
        assert re.search(
            rf"strict mode: .*limit_probes.py:\d+: {hazard.name}\b.*Acme" if hazard else "^differs$", outcome
        )


def test_one_line_gives_ascend_a_new_limit(seen):
    assert seen["ascend"] == {limit: f"ValueError: no {limit}" for limit in ON_ASCEND}


def test_one_line_gives_gaudi_a_new_limit_where_its_chip_mode_and_release_fit(seen):
    skip_unless_torch_can_simulate("hpu")
    outcomes = dict(seen["gaudi"])
    assert outcomes.pop("channels-last").startswith("RuntimeError: Gaudi supports only the contiguous")
    assert "float64 (copy_)" in outcomes.pop("float64-cast")  # The cast is allowed, and meets Gaudi's own limit.
    assert outcomes == dict.fromkeys(("pin-memory", "ddp-device-ids", "bfloat16"), "works")


def test_a_mistake_in_the_table_stops_the_simulator(seen):
    assert "in Acme's table of limits, 'chanels-last' is not the id of a limit" in seen["mistyped"]
    assert "'step-closure' needs a stand-in package" in seen["mistyped"]


@pytest.mark.parametrize(
    ("limit", "rule", "mistake"),
    [
        ("saturation", Silent(), "does not model it"),
        ("numpy", Refused(), "torch imposes it"),
        ("complex", Silent(), "can only be Refused"),
        ("int64", Refused(), "can only be Silent"),
        ("complex", "refused", "must be a Refused or a Silent"),
        ("complex", Refused(error="RunTimeError"), "not built in"),
        ("complex", Refused(error="print"), "not built in"),
        ("complex", Refused(chips=("ascend910",)), "has chips=('ascend910',)"),
        ("complex", Refused(chips="ascend910a"), "must be a tuple"),
        ("complex", (Refused(), Refused(modes=("lazy",))), "has modes=('lazy',)"),
        ("complex", Refused(since="2.0"), "names the release '2.0'"),
    ],
)
def test_mistakes_are_named(limit, rule, mistake):
    (found,) = ascend.VENDOR._replace(limits={limit: rule}).mistakes()
    assert found.startswith(repr(limit)) and mistake in found


def test_a_plugins_vendor_trains_on_two_ranks_with_no_stand_in_of_its_own(plugin):
    code = """
        import importlib.metadata, os, sys, accel_sim, torch, torch.distributed as dist
        accel_sim._autoload()  # This is a fork of a process that imported torch with no simulator.
        rank = int(os.environ["RANK"])
        torch.acme.set_device(rank if "OWN_CARD" in os.environ else 0)
        dist.init_process_group("accl")
        layer = torch.nn.Linear(1, 1).acme()
        layer(torch.full((1,), 2.0 * rank, device="acme")).backward()
        dist.all_reduce(layer.weight.grad, dist.ReduceOp.AVG)
        received = torch.zeros(1, device="acme")
        sender = dist.recv(received) if rank else dist.send(received + 7, 1)
        print(layer.weight.grad, torch.acme.get_device_name(), importlib.metadata.version("torch_acme"))
        print(received.item(), sender, sys.modules["torch_acme"].__accel_simulated__)
    """

    def ranks(extra):
        common = f"ACCEL_SIMULATE=acme1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()} {extra}"
        return [f"{common} RANK={rank}" for rank in range(2)]

    outputs = forked_jobs(code, {"own": ranks("OWN_CARD=1"), "shared": ranks("")}, PYTHONPATH=plugin)
    first_line = "tensor([[1.]], device='acme:0') Acme One 2.0.0"
    assert outputs["own"] == [f"{first_line}\n0.0 None True", f"{first_line}\n7.0 0 True"]
    assert all("2 ranks use card 0" in output for output in outputs["shared"])


def test_a_plugins_package_can_be_imported_before_torch(plugin):
    code = "import torch_acme, torch; torch.ones(1, dtype=torch.complex64, device='acme')"
    result = python(code, check=False, ACCEL_SIMULATE="acme", ACCEL_SIMULATE_RELEASE="1.0", PYTHONPATH=plugin)
    assert result.stderr.startswith("accel simulator: 8 x Acme Two, release 1.0.0. No real device is used.\n")
    assert result.stderr.endswith("TypeError: Acme has no complex numbers.\n")


def test_tools_learn_of_plugins_without_torch_and_a_broken_one_is_named(plugin):
    code = """
        import sys
        from accel_sim import config, startup
        print(config.find_setup("acme1"), "acme" in config.chip_names(), "torch" in sys.modules)
        startup.load_vendor()
    """
    result = python(code, check=False, ACCEL_SIMULATE="broken", PYTHONPATH=plugin)
    assert result.stdout == "Setup(chip='acme1', device_type='acme', variables={}, mask_variable='CARDS') True False\n"
    assert "The plugin 'broken' failed to load (ModuleNotFoundError" in result.stderr


def test_starting_python_for_a_built_in_chip_reads_no_entry_points_and_loads_no_torch():
    code = "import sys; print({'torch', 'importlib.metadata'} & set(sys.modules), 'accel_sim.startup' in sys.modules)"
    assert python(code, ACCEL_SIMULATE="ascend910a").stdout == "set() True\n"


def test_a_markers_name_gives_a_chip_and_its_vendors_variables():
    assert find_setup("gaudi3-lazy") == ("gaudi3", "hpu", {gaudi.LAZY_MODE: "1"}, "HABANA_VISIBLE_MODULES")
    assert find_setup("hpu") == ("hpu", "hpu", {gaudi.LAZY_MODE: "0"}, "HABANA_VISIBLE_MODULES")
    assert find_setup("ascend910a") == ("ascend910a", "npu", {}, "ASCEND_RT_VISIBLE_DEVICES")
    assert [find_setup(name) for name in ("cpu", "npu-lazy", "hpu-", "-lazy", "")] == [None] * 5
    assert set(chip_names()) >= {"ascend910a", "ascend910b", "gaudi1", "gaudi2", "gaudi3", "hpu", "npu"}
