import json
import sys

import pytest

from support import forked_jobs, install, python, run

WHICH = "import accel; accel.get_device(); accel.get_device(); print(accel.get_backend().name)"
DOCTOR = [sys.executable, "-m", "accel", "doctor"]
BROKEN_NPU = {"torch_npu/__init__.py": "raise ImportError('libhccl.so: cannot open shared object file')"}
PLUGIN = """
    from accel_backends.cpu import Cpu

    class Abacus(Cpu):
        name = "abacus"

        def hardware_name(self, device):
            return "Abacus 9000"
"""
# A CUDA build with two cards, as far as detection asks.
FAKE_CUDA = """
import torch
torch.version.cuda = "13.0"
torch.cuda.device_count = lambda: 2
torch.cuda.set_device = lambda index: print("bound", index)
"""


def test_import_and_rank_checks_load_nothing_and_change_nothing():
    code = """
        import os, sys
        before = dict(os.environ)
        import accel
        accel.rank(), accel.is_local_rank_0(), accel.world_size()
        assert not {"torch", "numpy", "deepspeed", "torch_npu", "habana_frameworks"} & set(sys.modules)
        assert os.environ == before
        import torch
        before = dict(os.environ)
        for name in accel.__all__:
            getattr(accel, name)
        assert accel.get_device().type == "cpu" and "deepspeed" not in sys.modules
        assert os.environ == before
    """
    assert python(code).stderr == ""


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("npu", "ACCEL_BACKEND=npu cannot work: torch_npu is not installed"),
        ("cuda", "ACCEL_BACKEND=cuda cannot work"),
        ("cdua", "The valid names are cpu, cuda, hpu, npu. Did you mean cuda?"),
    ],
)
def test_a_requested_backend_never_falls_back(name, message):
    result = python(WHICH, check=False, ACCEL_BACKEND=name)
    assert result.returncode == 1
    assert message in result.stderr


def test_broken_vendor_packages_warn_once_and_deepspeed_follows_to_the_cpu(tmp_path):
    gaudi = {"habana_frameworks/torch/__init__.py": "assert False, 'built for another torch'"}
    install(tmp_path, "vendors", {**BROKEN_NPU, **gaudi})
    result = python(f"{WHICH}; import os; print(os.environ['DS_ACCELERATOR'])", PYTHONPATH=tmp_path)
    assert result.stdout == "cpu\ncpu\n"
    assert result.stderr.count("AccelWarning") == 1
    assert "built for another torch" in result.stderr
    assert "libhccl.so" in result.stderr


def test_an_ascend_package_without_cards_does_not_hide_gpus_or_get_loaded(tmp_path):
    empty = "import torch, types; torch.npu = types.SimpleNamespace(device_count=lambda: 0)"
    install(tmp_path, "torch_npu", {"torch_npu/__init__.py": empty})
    code = f"{FAKE_CUDA}import accel, sys; print(accel.get_device(), 'torch_npu' in sys.modules)"
    result = python(code, PYTHONPATH=tmp_path, LOCAL_RANK=1, CUDA_VISIBLE_DEVICES=None)
    assert result.stdout == "bound 1\ncuda:1 False\n"
    assert "npu: its software loads but finds no device" in result.stderr


def test_a_rocm_build_is_cuda_with_its_own_mask():
    code = f"{FAKE_CUDA}torch.version.cuda, torch.version.hip = None, '6.4'\nimport accel; accel.get_device()"
    result = python(code, check=False, LOCAL_RANK=2, CUDA_VISIBLE_DEVICES=None)
    assert "Start at most 2 per node, or list more devices in HIP_VISIBLE_DEVICES" in result.stderr


def test_another_accelerator_gets_a_generic_backend():
    code = """
        import torch
        torch.accelerator.current_accelerator = lambda: torch.device("xpu")
        torch.xpu.device_count = lambda: 4
        torch.xpu.set_device = lambda index: print("bound", index)
        import accel
        print(accel.get_device(), accel.device_count(), accel.get_backend().collectives)
    """
    assert python(code, LOCAL_RANK=2).stdout.split()[:4] == ["bound", "2", "xpu:2", "4"]


def test_detection_on_a_cuda_build_asks_nothing_that_initialises_cuda_in_torch_2_6():
    code = f"""{FAKE_CUDA}
torch.accelerator.current_accelerator = lambda: print("initialised")
import accel
print(accel.get_backend().name, accel.device_count())
"""
    assert python(code, CUDA_VISIBLE_DEVICES=None).stdout == "cuda 2\n"


def test_what_other_gpus_support():
    code = """
        import os, types, torch, accel
        kind, _, detail = os.environ["CARD"].partition(":")
        version = tuple(map(int, detail.split(".")))
        module = torch.cuda if kind == "rocm" else getattr(torch, kind)
        module.device_count = lambda: int(os.environ.get("COUNT", 1))
        module.set_device = lambda index: None
        if kind in ("cuda", "rocm"):
            setattr(torch.version, "hip" if kind == "rocm" else "cuda", "7.0")
            module.get_device_capability = lambda: version
        else:
            torch.accelerator.current_accelerator = lambda: torch.device(kind)
            torch.backends.mps.is_macos_or_newer = lambda *wanted: version >= wanted
            torch.xpu.get_device_properties = lambda: types.SimpleNamespace(has_fp64=version > (0,))
        dtypes = os.environ["ASK"].split(",")
        print(accel.get_device(), *(name for name in dtypes if accel.supports(getattr(torch, name))))
    """
    fp8 = "ASK=float8_e4m3fn,float8_e4m3fnuz"
    expected = {
        f"CARD=cuda:8.6 {fp8}": "cuda:0",
        f"CARD=cuda:9.0 {fp8}": "cuda:0 float8_e4m3fn",
        f"CARD=rocm:9.0 {fp8}": "cuda:0",  # MI250
        f"CARD=rocm:9.4 {fp8}": "cuda:0 float8_e4m3fnuz",  # MI300
        f"CARD=rocm:9.5 {fp8}": "cuda:0 float8_e4m3fn",  # MI350
        f"CARD=rocm:10.3 {fp8}": "cuda:0",  # RDNA2
        f"CARD=rocm:11.0 {fp8}": "cuda:0",  # RDNA3
        f"CARD=rocm:12.0 {fp8}": "cuda:0 float8_e4m3fn",  # RDNA4
        "CARD=mps:13.6 ASK=bfloat16,float16,float64": "mps:0 float16",
        "CARD=mps:14.0 ASK=bfloat16,float16,float64": "mps:0 bfloat16 float16",
        "CARD=xpu:0 ASK=float64 ZE_AFFINITY_MASK=3 LOCAL_RANK=3": "xpu:0",
        "CARD=xpu:1 ASK=float64 ZE_AFFINITY_MASK=2,3 LOCAL_RANK=1 COUNT=2": "xpu:1 float64",
        "CARD=xpu:1 ASK=float64 ZE_AFFINITY_MASK=0.0,0.1": "xpu:0 float64",
    }
    jobs = {line: [line] for line in expected}
    outputs = forked_jobs(code, jobs, CUDA_VISIBLE_DEVICES=None, PYTHONWARNINGS="error:accel is using")
    assert {line: output for line, (output,) in outputs.items()} == expected


def test_a_third_party_adds_a_backend_and_a_broken_plugin_is_reported(tmp_path):
    entry_points = "[accel.backends]\nabacus = abacus:Abacus\naaa = missing_module:Nothing\n"
    install(tmp_path, "abacus", {"abacus.py": PLUGIN}, entry_points)
    result = python("import accel; print(accel.get_backend().name, accel.hardware_name())", PYTHONPATH=tmp_path)
    assert result.stdout == "abacus Abacus 9000\n"
    assert "aaa: its plugin failed to load" in result.stderr


def test_deepspeed_on_another_device_is_an_error_with_the_remedy(tmp_path):
    assert "DS_ACCELERATOR=cpu" in python(WHICH, check=False, DS_ACCELERATOR="cuda").stderr
    install(tmp_path, "abacus", {"abacus.py": PLUGIN}, "[accel.backends]\nabacus = abacus:Abacus\n")
    result = python(f"import deepspeed; {WHICH}", check=False, PYTHONPATH=tmp_path)
    assert "accel runs on abacus, but DeepSpeed has chosen cpu" in result.stderr


def test_doctor_on_a_plain_machine():
    report = json.loads(run([*DOCTOR, "--json"], RANK=1, WORLD_SIZE=2, LOCAL_RANK=1).stdout)
    assert {name: verdict["usable"] for name, verdict in report["backends"].items()} == {
        "hpu": False,
        "npu": False,
        "cuda": False,
        "cpu": True,
    }
    assert (report["backend"], report["launcher"]["rank"], report["problems"]) == ("cpu", 1, [])
    assert "bfloat16" in report["device"]["dtypes"]


@pytest.mark.parametrize(
    ("source", "symptom"), [(BROKEN_NPU["torch_npu/__init__.py"], "libhccl.so"), ("import os; os.abort()", "died")]
)
def test_doctor_where_importing_torch_fails(tmp_path, source, symptom):
    install(tmp_path, "torch_npu", {"torch_npu/__init__.py": source}, "[torch.backends]\ntorch_npu = torch_npu:load\n")
    result = run(DOCTOR, check=False, PYTHONPATH=tmp_path, RANK="x")
    assert result.returncode == 1
    for expected in (symptom, "TORCH_DEVICE_BACKEND_AUTOLOAD=0", "cpu   chosen", "RANK='x'"):
        assert expected in result.stdout


def test_doctor_reports_a_crash_at_exit_and_a_simulator_that_cannot_start(tmp_path):
    crash = {"crash.py": "import atexit, os\ndef load(): atexit.register(os.abort)"}
    install(tmp_path, "crash", crash, "[torch.backends]\ncrash = crash:load\n")
    assert "died while exiting, with status -6" in run(DOCTOR, check=False, PYTHONPATH=tmp_path).stdout
    output = run([*DOCTOR, "--json"], check=False, ACCEL_SIMULATE="npu", ACCEL_SIMULATE_DEVICES="many").stdout
    assert [problem["remedy"].split()[0] for problem in json.loads(output)["problems"]] == [
        "ACCEL_SIMULATE_DEVICES='many'"
    ]


def test_doctor_waits_for_a_slow_exit(tmp_path):
    slow = {"slow.py": "import atexit, time\ndef load(): atexit.register(time.sleep, 11)"}
    install(tmp_path, "slow", slow, "[torch.backends]\nslow = slow:load\n")
    assert "No problems found." in run(DOCTOR, PYTHONPATH=tmp_path).stdout
