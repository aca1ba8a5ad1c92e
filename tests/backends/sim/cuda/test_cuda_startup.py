"""Starting a simulated GPU: its chips, its mask, accel's commands, and keeping away from a real one."""

import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import accel
from support import install, python, run, skip_unless_torch_can_simulate

ACCEL = [sys.executable, "-m", "accel"]
DRIVERS = ("libcuda.so.1", "libnvidia-ml.so.1")


@pytest.fixture
def real_driver(tmp_path):
    """Variables under which the linker finds libraries with the driver's names. They say when they are loaded."""
    source = tmp_path / "driver.cpp"
    source.write_text('#include <cstdio>\nint loaded = std::puts("the driver was loaded");\n')
    for name in DRIVERS:
        subprocess.run(["c++", "-shared", "-fPIC", f"-Wl,-soname,{name}", source, "-o", tmp_path / name], check=True)
    return {"LD_LIBRARY_PATH": tmp_path, "ACCEL_SIMULATE": "cuda"}


def test_nothing_in_the_process_reaches_a_real_driver(real_driver):
    code = f"""
        import ctypes, torch
        print(torch.ones(2).pin_memory().cuda().sum())
        cuda, nvml = map(ctypes.CDLL, {DRIVERS})
        print(cuda.cuInit(0), nvml.nvmlInit_v2())
        """
    assert python(code, **real_driver).stdout == "tensor(2., device='cuda:0')\n100 9\n"


@pytest.mark.parametrize("name", DRIVERS)
def test_it_refuses_a_process_that_has_the_real_driver_already(name, real_driver):
    result = python(f"import ctypes; ctypes.CDLL({name!r}); import torch", check=False, **real_driver)
    assert result.stdout == "the driver was loaded\n"
    assert result.returncode == 1 and f"{name} was loaded before torch" in result.stderr


def test_it_refuses_a_variable_that_the_script_sets():
    result = python("import os; os.environ['ACCEL_SIMULATE'] = 'cuda'; import torch", check=False)
    assert result.returncode == 1 and "set before Python starts" in result.stderr


@pytest.mark.parametrize(
    ("release", "hip", "message"),
    [("2.8.0", None, "a release from 2.9"), ("3.0.0", None, "a release from 2.9"), ("2.9.0", "6.4", "another GPU")],
)
def test_it_refuses_other_torches_before_loading_any_of_them(release, hip, message, tmp_path):
    files = {"torch/__init__.py": "import torch._C", "torch/version.py": f"__version__, hip = {release!r}, {hip!r}"}
    result = python("import torch", False, ACCEL_SIMULATE="cuda", PYTHONPATH=install(tmp_path, "other", files))
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr


def test_the_mask_chooses_cards_until_the_first_use():
    code = """
        import os, torch

        def in_fork(mask, ask):
            if not os.fork():
                os.environ["CUDA_VISIBLE_DEVICES"] = mask
                try:
                    print(ask(), flush=True)
                except RuntimeError as error:
                    print(error, flush=True)
                os._exit(0)
            os.wait()

        def cards():
            torch.ones(1).cuda()
            os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2,3"
            return [torch.cuda.get_device_properties(index).pci_bus_id for index in range(torch.cuda.device_count())]

        for mask in ("3,1", "2,4,0", "", "-1", "1,1"):
            in_fork(mask, cards)
        in_fork("", lambda: (torch.cuda.is_available(), torch.nn.Linear(1, 1)(torch.ones(1)).backward()))
        """
    lines = python(code, ACCEL_SIMULATE="cuda", ACCEL_SIMULATE_DEVICES=4).stdout.splitlines()
    assert lines == ["[3, 1]", "[2]", *["No CUDA GPUs are available"] * 3, "(False, None)"]


@pytest.mark.accel("v100", strict="all")
def test_a_v100_emulates_bfloat16_and_has_no_flash_attention_or_float8():
    assert torch.cuda.is_bf16_supported() and not torch.cuda.is_bf16_supported(including_emulation=False)
    assert accel.preferred_dtype() is torch.float16 and not accel.supports(torch.float8_e4m3fn)
    x = torch.ones(1, 1, 16, 16, dtype=torch.bfloat16, device="cuda")
    assert (x + x).unique().tolist() == [2]
    with pytest.raises(RuntimeError, match=r"unsupported-dtype.*no bfloat16 units"):
        x @ x
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(RuntimeError, match="No available kernel"):
        F.scaled_dot_product_attention(*[x.half()] * 3)
    eights, one = x[0, 0].to(torch.float8_e4m3fn), torch.ones((), device="cuda")
    with pytest.raises(RuntimeError, match="compute capability"):
        torch._scaled_mm(eights, eights.t(), one, one)


def test_accel_run_simulates_the_chip_that_it_is_given(tmp_path):
    skip_unless_torch_can_simulate("a100")
    script = tmp_path / "train.py"
    script.write_text("import torch; print(torch.ones(1).cuda(1).device, torch.cuda.get_device_capability())")
    assert run([*ACCEL, "run", "--simulate", "a100", script], CUDA_VISIBLE_DEVICES=None).stdout == "cuda:1 (8, 0)\n"


def test_doctor_says_that_the_gpu_is_simulated():
    report = json.loads(run([*ACCEL, "doctor", "--json"], ACCEL_SIMULATE="cuda").stdout)
    assert (report["backend"], report["device"]["simulated"], report["problems"]) == ("cuda", True, [])


def test_selftest_finds_the_limits_that_the_backend_declares():
    lines = run([*ACCEL, "selftest", "--only", "rule.two_cards"], ACCEL_SIMULATE="cuda").stdout.splitlines()
    assert any(line.startswith("as simulated") and "rule.two_cards" in line for line in lines)
