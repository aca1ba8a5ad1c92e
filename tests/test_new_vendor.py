"""A vendor that accel has never heard of gets every tool, and a known vendor gets a new limit in two lines."""

import json
import os
import shutil
import sys
import textwrap

import pytest

from support import ROOT, install, python, run, torchrun

ACCEL = [sys.executable, "-m", "accel"]
BACKEND = """
    from accel_backends import Backend, Limit, Refused, Silent

    class Abacus(Backend):
        name = "abacus"
        title = "Abacus"
        package = "torch_abacus"
        distribution = "torch-abacus"
        collectives = "accl"
        visible_devices_variable = "ABACUS_VISIBLE_DEVICES"
        chips = {"a1": "Abacus One", "a2": "Abacus Two"}
        limits = {
            Limit.SECOND_INDEX: Refused(source="guard.h"),
            Limit.CHANNELS_LAST: Refused(source="copy.cpp"),
            Limit.FLOAT64: Silent("kept on 24 beads", source="dtypes.cpp"),
            Limit.BFLOAT16: Refused(chips=("a1",), source="data sheet"),
            Limit.REDUCE_AVG: Refused(before="3.2", source="release notes"),
            Limit.NEW_GROUP_OPTIONS: Refused(error="TypeError", source="groups.py"),
        }
"""
# The made-up card has to exist somewhere.
SIMULATOR = """
    from accel_sim.core.vendor import Chip, Refused, Silent, Vendor

    VENDOR = Vendor(
        title="Abacus",
        device_type="abacus",
        collectives="accl",
        package="torch_abacus",
        distribution="torch-abacus",
        releases=("3.1", "3.2"),
        mask_variable="ABACUS_VISIBLE_DEVICES",
        chips={"a1": Chip("Abacus One", 16), "a2": Chip("Abacus Two", 32)},
        limits={
            "second-index": Refused(),
            "channels-last": Refused(),
            "float64": Silent(),
            "bfloat16": Refused(chips=("a1",)),
            "reduce-avg": Refused(before="3.2"),
            "new-group-options": Refused(error="TypeError"),
        },
    )
"""
CUDA_SCRIPT = """
    import torch
    import torch.distributed as dist

    dist.init_process_group("nccl")
    rank = dist.get_rank()
    torch.cuda.set_device(rank)
    images = torch.full((1, 2, 2, 2), rank + 1.0, device=f"cuda:{rank}").to(memory_format=torch.channels_last)
    mean = images.sum()
    dist.all_reduce(mean, dist.ReduceOp.AVG, group=dist.new_group(group_desc="all"))
    if rank == 0:
        print(mean.device, mean.item())
"""


@pytest.fixture(scope="module")
def abacus(tmp_path_factory):
    """The variables of a machine with the plugin installed and its card present."""
    entry_points = "[accel.backends]\nabacus = abacus_backend:Abacus\n[accel.simulators]\nabacus = abacus_sim:VENDOR\n"
    files = {"abacus_backend.py": BACKEND, "abacus_sim.py": SIMULATOR}
    folder = install(tmp_path_factory.mktemp("plugin"), "abacus", files, entry_points)
    return {"PYTHONPATH": folder, "ACCEL_SIMULATE": "a1", "ACCEL_SIMULATE_RELEASE": "3.1"}


def write(folder, code):
    (folder / "script.py").write_text(textwrap.dedent(code))
    return folder / "script.py"


def check(path, *options, **variables):
    output = run([*ACCEL, "check", "--output-format=json", *options, path], check=False, **variables).stdout
    return [(finding["location"]["row"], finding["code"], finding["message"]) for finding in json.loads(output)]


def selftest(*only, **variables):
    output = run([*ACCEL, "selftest", "--json", "--only", *only], check=False, **variables).stdout
    return {result["name"]: (result["status"], result["seen"]) for result in json.loads(output)["results"]}


def test_get_device_and_the_library_follow_its_limits(abacus):
    code = "import accel; print(accel.get_device(), accel.hardware_name(), accel.preferred_dtype())"
    assert python(code, LOCAL_RANK=1, **abacus).stdout == "abacus Abacus One torch.float16\n"


def test_doctor_lists_the_limits_of_this_chip_and_release(abacus):
    always = {
        "second-index": "refused",
        "channels-last": "refused",
        "float64": "silent",
        "new-group-options": "refused",
    }
    old = json.loads(run([*ACCEL, "doctor", "--json"], ABACUS_VISIBLE_DEVICES="2,3", **abacus).stdout)
    assert (old["backend"], old["device"]["count"], old["problems"]) == ("abacus", 2, [])
    assert old["versions"]["torch-abacus"].startswith("3.1")
    assert old["device"]["limits"] == {**always, "bfloat16": "refused", "reduce-avg": "refused"}
    new = run([*ACCEL, "doctor"], **{**abacus, "ACCEL_SIMULATE": "a2", "ACCEL_SIMULATE_RELEASE": "3.2"}).stdout
    assert "Refuses    second-index, channels-last, new-group-options\nAlters     float64\n" in new
    assert "(preferred: bfloat16)" in new


def test_check_reports_its_limits_and_its_own_names(abacus, tmp_path):
    code = """\
        import torch, torch_abacus
        def step(x, group):
            x = x.abacus().to(memory_format=torch.channels_last)
            torch.distributed.all_reduce(x, torch.distributed.ReduceOp.AVG)
            return x.double()
    """
    script = write(tmp_path, code)
    without, with_plugin = check(script), check(script, PYTHONPATH=abacus["PYTHONPATH"])
    assert [finding for finding in without if "Abacus" in finding[2] or finding[1] == "AC304"] == []
    assert [(line, code) for line, code, reason in with_plugin if "Abacus" in reason] == [
        *((1, "AC304"), (3, "AC304"), (3, "AC403"), (4, "AC205"), (5, "AC401"))
    ]
    reasons = {code: reason for _, code, reason in with_plugin}
    assert "before 3.2" in reasons["AC205"] and "24 beads" in reasons["AC401"]


def test_a_fixed_script_runs_on_it(abacus, tmp_path):
    code = """
        import os, torch
        import torch.distributed as dist

        dist.init_process_group("nccl")
        local_rank = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(local_rank)
        total = torch.ones(2, device=f"cuda:{local_rank}") + torch.ones(2).cuda()
        dist.all_reduce(total)
        if local_rank == 1:
            print(total.device, dist.get_backend(), total.tolist())
    """
    script = write(tmp_path, code)
    assert check(script, "--fix", **abacus) == []
    assert run([*torchrun(2), script], ACCEL_SIMULATE_STRICT=1, **abacus).stdout == "abacus:0 accl [4.0, 4.0]\n"


def test_run_bridges_its_limits(abacus, tmp_path):
    # Its package imports torch, so the redirection has to wait for the end of this import.
    script = write(tmp_path, "import torch_abacus\n" + textwrap.dedent(CUDA_SCRIPT))
    done = run([*ACCEL, "run", "--nproc", 2, script], ACCEL_SIMULATE_STRICT=1, **abacus)
    assert done.stdout == "abacus:0 12.0\n"
    for bridge in ("channels_last ->", "ReduceOp.AVG ->", "new_group ->", "nccl -> accl"):
        assert bridge in done.stderr


def test_selftest_tries_its_limits_and_keeps_the_promises(abacus):
    found = selftest("*", **abacus)
    assert {name: result for name, result in found.items() if result[0] not in ("passed", "as simulated")} == {}
    refused = {name for name, (_, seen) in found.items() if seen.startswith("raises")}
    assert refused == {
        f"rule.{name}"
        for name in ("second_index", "channels_last", "bfloat16", "reduce_avg_float32", "new_group_options")
    }
    assert found["rule.float64_width"] == ("as simulated", "32 bits")


def add_line(file, line):
    text = file.read_text()
    assert "\nLIMITS: Limits = {\n" in text
    file.write_text(text.replace("\nLIMITS: Limits = {\n", f"\nLIMITS: Limits = {{\n    {line}\n"))


def test_a_known_vendor_gets_a_known_limit_in_one_line_on_each_side(tmp_path):
    backends = shutil.copytree(ROOT / "backends", tmp_path / "backends")
    variables = {"PYTHONPATH": os.fspath(backends), "ACCEL_SIMULATE": "gaudi3"}
    script = write(
        tmp_path,
        "import torch\nprint(torch.ones(1, 2, 2, 2).cuda().to(memory_format=torch.channels_last).sum().item())",
    )

    add_line(backends / "accel_sim/vendors/gaudi/limits.py", '"channels-last": Refused(chips=("gaudi3",)),')
    assert selftest("rule.channels_last", **variables)["rule.channels_last"][0] == "differs"

    add_line(
        backends / "accel_backends/gaudi/limits.py", 'Limit.CHANNELS_LAST: Refused(chips=("gaudi3",), source="s"),'
    )
    assert selftest("rule.channels_last", **variables)["rule.channels_last"][0] == "as simulated"
    assert "on gaudi3" in check(script, "--select=AC403", **variables)[0][2]
    assert run([*ACCEL, "run", script], **variables).stdout == "8.0\n"
