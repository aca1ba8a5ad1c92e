import atexit
import gc
import os
import sys
import tempfile

import pytest
from hypothesis import HealthCheck, settings

import accel
from support import LAUNCHER_VARIABLES, RUN_FOLDER_VARIABLE, add_child_startup

pytest_plugins = ["pytester", "quick_tier", "skip_guard"]

# Derandomised, so that every rank of a test draws the same examples.
settings.register_profile(
    "accel", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("accel")

# Every rank imports torch, DeepSpeed and transformers. By default a quarter of that time goes to collecting garbage.
gc.set_threshold(100_000, 20, 20)
atexit.register(gc.freeze)
add_child_startup(os.environ)
_modules_frozen = 0
# Inductor's trial builds of vector code and its precompiled header take longer than the one kernel that tests compile.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
os.environ.setdefault("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")
# NVIDIA's cards would round float32 convolutions to TF32, and in NVIDIA's images matrix products too.
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)


def pytest_configure(config):
    if RUN_FOLDER_VARIABLE not in os.environ:  # The outermost pytest.
        os.environ["ACCEL_BACKEND"] = "cpu"  # Only the marker puts a test on a card, whatever the machine has.
        folder = tempfile.TemporaryDirectory(prefix="accel-tests-")
        os.environ[RUN_FOLDER_VARIABLE] = folder.name
        config.add_cleanup(folder.cleanup)
    elif not hasattr(config, "workerinput") and os.environ.get("ACCEL_BACKEND") != "cuda":  # The marker's child.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # torch and transformers would pick a GPU without asking accel.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's unmarked tests share fixtures, so they go to one worker."""
    for item in items:
        if not item.get_closest_marker("accel"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.fixture(autouse=True)
def _without_deepspeeds_inference_kernel(request):
    """On CPU, DeepSpeed would spend minutes compiling an all-reduce that only its inference engine calls."""
    if request.node.get_closest_marker("accel") and accel.get_backend().name == "cpu":
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


@pytest.fixture(autouse=True)
def _imports_left_out_of_collections(_without_deepspeeds_inference_kernel):
    """Some releases of DeepSpeed collect garbage ten times for each engine, through all that has been imported."""
    global _modules_frozen
    if "deepspeed" in sys.modules and len(sys.modules) > _modules_frozen + 500:
        _modules_frozen = len(sys.modules)
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def _torchs_own_linear():
    """zero.Init replaces it for good. DeepSpeed 0.16's fails on a frozen weight, and under the CPU's autocast."""
    functional = sys.modules.get("torch.nn.functional")
    linear = functional and functional.linear
    yield
    if functional:
        functional.linear = linear


@pytest.fixture
def deepspeed_forgotten():
    """The Trainer and the pipeline engine leave their settings in globals, where later tests would find them."""
    from deepspeed.utils import groups

    before = dict(vars(groups))
    yield
    vars(groups).update(before)
    if "transformers" in sys.modules:
        from accelerate.state import AcceleratorState
        from transformers.integrations.deepspeed import unset_hf_deepspeed_config

        unset_hf_deepspeed_config()
        AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(autouse=True)
def _accelerates_variables_forgotten():
    """TrainingArguments write their precision and engine to the environment, and the next ones read them."""
    yield
    for name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
        del os.environ[name]


@pytest.fixture
def launched(monkeypatch):
    """Replace the launcher's variables with those of a line such as "RANK=1 WORLD_SIZE=2"."""

    def apply(line):
        for name in [name for name in os.environ if name.startswith(LAUNCHER_VARIABLES)]:
            monkeypatch.delenv(name)
        for setting in line.split():
            monkeypatch.setenv(*setting.split("=", 1))

    return apply
