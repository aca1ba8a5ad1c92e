import sys

import pytest

from support import finish, install, python, run, start

SUM = "import torch; print(torch.ones(2, device=torch.accelerator.current_accelerator()).sum())"


def test_nothing_is_simulated_unless_asked():
    code = """
        import importlib.util, sys, torch, accel
        print([name for name in sys.modules if name.startswith("accel_sim")], importlib.util.find_spec("torch_npu"))
        print(accel.get_backend().simulated)
        """
    assert python(code, ACCEL_SIMULATE_DEVICES="nonsense").stdout == "['accel_sim'] None\nFalse\n"


@pytest.mark.parametrize(("chip", "package"), [("npu", "torch_npu"), ("gaudi3", "habana_frameworks.torch.core")])
def test_the_vendors_package_can_be_imported_before_torch(chip, package):
    result = python(f"import {package}; {SUM}; import accel; print(accel.get_backend().simulated)", ACCEL_SIMULATE=chip)
    assert result.stdout.endswith("pu:0')\nTrue\n")
    assert result.stderr.count("accel simulator") == 1


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"ACCEL_SIMULATE": "tpu"}, "use one of a100, ascend910a"),
        ({"ACCEL_SIMULATE_DEVICES": "many"}, "ACCEL_SIMULATE_DEVICES='many'"),
        ({"ACCEL_SIMULATE_MEMORY": "lots"}, "such as 512MiB"),
        ({"CXX": "no-such-compiler"}, "a C++ compiler is needed"),
        ({"CXX": "false"}, "does not compile against torch"),
    ],
)
def test_refusals_say_why(variables, message, tmp_path):
    result = python(SUM, check=False, **{"ACCEL_SIMULATE": "npu", "ACCEL_CACHE_DIR": tmp_path, **variables})
    assert result.returncode == 1
    assert message in result.stderr


def test_it_refuses_to_start_beside_a_real_stack_or_too_late(tmp_path):
    install(tmp_path, "torch_npu", {"torch_npu/__init__.py": ""})
    assert "the real torch_npu is installed" in python(SUM, False, ACCEL_SIMULATE="npu", PYTHONPATH=tmp_path).stderr
    late = "import os, torch, accel; os.environ['ACCEL_SIMULATE'] = 'npu'; accel.get_device()"
    assert "too late" in python(late, check=False).stderr


def test_ranks_that_start_together_compile_once(tmp_path):
    """The compiler waits until all three have asked for the lock, and then delivers the suite's own build."""
    from accel_sim.core.build import native_library
    from accel_sim.vendors.ascend import VENDOR

    (arrived := tmp_path / "arrived").mkdir()
    compiler = tmp_path / "counting-compiler"
    compiler.write_text(f"""#!/bin/sh
        echo call >> {tmp_path}/calls
        for try in $(seq 600); do [ $(ls {arrived} | wc -l) = 3 ] && break; sleep 0.1; done
        for target; do :; done
        cp {native_library(VENDOR)} $target
    """)
    compiler.chmod(0o755)
    code = f"""import os, sys
sys.addaudithook(lambda event, _: event == "fcntl.flock" and os.makedirs(f"{arrived}/{{os.getpid()}}", exist_ok=True))
{SUM}"""
    variables = {"ACCEL_SIMULATE": "npu", "ACCEL_CACHE_DIR": tmp_path / "cache", "CXX": compiler}
    for process in [start([sys.executable, "-c", code], **variables) for _ in range(3)]:
        assert finish(process).stdout == "tensor(2., device='npu:0')\n"
    assert (tmp_path / "calls").read_text() == "call\n" and len(list(arrived.iterdir())) == 3


def test_hazards_give_the_hardwares_result_and_are_printed_once_with_the_users_line(tmp_path):
    install(tmp_path / "site-packages", "library", {"library.py": "def positives(x):\n    return x[x > 0]"})
    script = tmp_path / "train.py"
    script.write_text(
        "import torch, library\n"
        "print(library.positives(torch.tensor([-1, 2], device='hpu')).tolist())\n"
        "for _ in range(2): print(torch.tensor(1 + 2**-30, dtype=torch.float64).to('hpu').item())\n"
        "print((torch.tensor(2**30, device='hpu') * 2).item())\n"
    )
    variables = {"ACCEL_SIMULATE": "hpu", "PT_HPU_LAZY_MODE": 1, "PYTHONPATH": tmp_path / "site-packages"}
    lenient = run([sys.executable, script], **variables)
    assert lenient.stdout.split() == ["[2]", "1.0", "1.0", str(-(2**31))]
    for hazard in (":2: dynamic-shape (index, inside library)", ":3: float64", ":4: int64"):
        assert lenient.stderr.count(f"{script}{hazard}") == 1
    strict = run([sys.executable, script], check=False, ACCEL_SIMULATE_STRICT=1, **variables)
    assert strict.stdout == "[2]\n"
    assert f"strict mode: {script}:3: float64" in strict.stderr


@pytest.mark.parametrize(("chip", "error"), [("npu", "OutOfMemoryError"), ("hpu", "RuntimeError")])
def test_memory_is_counted_capped_and_given_back(chip, error):
    code = """
        import torch, accel
        held = torch.ones(200_000, device=accel.get_device())
        try:
            held + 1
        except RuntimeError as error:
            print(type(error).__name__)
        print(accel.memory_stats()["allocated"] // 1000)
        del held
        print(accel.memory_stats()["allocated"], accel.memory_stats()["total"])
    """
    assert python(code, ACCEL_SIMULATE=chip, ACCEL_SIMULATE_MEMORY="1MiB").stdout == f"{error}\n800\n0 1048576\n"
