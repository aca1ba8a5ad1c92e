"""Whole idioms: `--fix` ports each so that it does on every vendor what it did on its own, or leaves all of it."""

import textwrap

import pytest
from test_check_command import check, findings
from test_check_fix import DEVICE, HEAD, NAME, fixed

import accel
from skip_guard import is_older

# Each is written for CUDA, and sets `out`. `layer` and `x` are on the host.
IDIOMS = {
    "a type worked out from a name": """
        device = "cuda"
        family = "cuda" if "cuda" in device else "cpu"
        mixed = contextlib.nullcontext() if family == "cpu" else torch.autocast(family, dtype=torch.bfloat16)
        with mixed:
            out = layer.to(device)(x.to(device))
    """,
    "a library that picks the device": """
        backend = "nccl"
        if backend == "nccl":
            place = torch.device("cuda", 0)
        else:
            place = torch.device("cpu")
        out = x.to(place)
    """,
    "an option, a parameter and an attribute": """
        parser = argparse.ArgumentParser()
        parser.add_argument("--train-device", default="cuda")
        class Runner:
            def __init__(self, where):
                self.where = where
            def run(self):
                with torch.autocast(self.where, dtype=torch.bfloat16, enabled=self.where.startswith("cuda")):
                    return layer.to(self.where)(x.to(self.where))
        out = Runner(parser.parse_args([]).train_device).run()
    """,
    "a name that says nothing": """
        chosen = "cuda"
        def lowered(kind):
            return torch.autocast(kind, dtype=torch.bfloat16)
        with lowered(chosen):
            out = layer.cuda()(x.cuda())
    """,
    "a setting in a dictionary": """
        settings = {"device": "cuda"}
        dtype = torch.float32 if settings["device"] != "cuda" else torch.bfloat16
        out = x.to(settings["device"], dtype)
    """,
    "a ladder of statements": """
        if torch.cuda.is_available():
            device = torch.device("cuda")
        elif hasattr(torch.backends, "mps") and torch.backends.mps.is_available():
            device = torch.device("mps")
        else:
            device = torch.device("cpu")
        out = x.to(device, torch.bfloat16 if device.type == "cuda" else torch.float32)
    """,
    "a ladder with its fallback first": """
        device = "cpu"
        if torch.cuda.is_available():
            device = "cuda"
        out = x.to(device)
    """,
    "a flag": """
        args = argparse.Namespace(on_host=False)
        args.cuda = not args.on_host and torch.cuda.is_available()
        out = x
        if args.cuda:
            out = out.cuda().half()
    """,
    "a dtype by what the card has": """
        dtype = torch.bfloat16 if torch.cuda.is_available() and torch.cuda.is_bf16_supported() else torch.float16
        out = x.cuda().to(dtype)
    """,
    "a count as a test": """
        out = x.cuda().bfloat16() if torch.cuda.device_count() > 0 else x
    """,
    "a tensor as a test": """
        first = x.cuda()
        out = torch.ones(2, device=first.device if first.is_cuda else "cpu")
    """,
    "a faster path that may stay": """
        device = "cuda"
        out = x.pin_memory().to(device, non_blocking=True) if device == "cuda" else x.to(device)
    """,
    "a number used many times": """
        card = int("0")
        layer.to(card)
        out = layer(x.to(card)) + torch.ones(2, device=card)
    """,
    "an index after torch's own type": """
        index = int("0")
        torch.accelerator.set_device_index(index)
        out = x.to(f"{torch.accelerator.current_accelerator()}:{index}")
    """,
    "a compiled model": """
        out = torch.compile(layer.cuda(), backend="inductor", disable=True)(x.cuda())
    """,
}
# The same for the other vendors.
ASCEND = """
    import torch_npu
    from torch_npu.npu import amp
    assert torch_npu.npu.is_available()
    torch.npu.set_device(0)
    scaler = amp.GradScaler(init_scale=4.0)
    with amp.autocast():
        out = scaler.scale(layer.npu()(x.to("npu:0")).sum()).half()
    torch.npu.synchronize()
"""
GAUDI = """
    import habana_frameworks.torch.core as htcore
    device = torch.device("hpu")
    with torch.autocast("hpu"):
        out = layer.to(device)(x.to(device))
    if device.type == "hpu":
        htcore.mark_step()
"""
IMPORTS = "import argparse\nimport contextlib\n\nimport torch\n"
# What each gives on its own vendor, as the tests below confirm there. A linear layer that doubles is given [1, 2].
EXPECTED = {
    "a type worked out from a name": ("bfloat16", [2, 4]),
    "a library that picks the device": ("float32", [1, 2]),
    "an option, a parameter and an attribute": ("bfloat16", [2, 4]),
    "a name that says nothing": ("bfloat16", [2, 4]),
    "a setting in a dictionary": ("bfloat16", [1, 2]),
    "a ladder of statements": ("bfloat16", [1, 2]),
    "a ladder with its fallback first": ("float32", [1, 2]),
    "a flag": ("float16", [1, 2]),
    "a dtype by what the card has": ("bfloat16", [1, 2]),
    "a count as a test": ("bfloat16", [1, 2]),
    "a tensor as a test": ("float32", [1, 1]),
    "a faster path that may stay": ("float32", [1, 2]),
    "a number used many times": ("float32", [3, 5]),
    "an index after torch's own type": ("float32", [1, 2]),
    "a compiled model": ("float32", [2, 4]),
    "Ascend": ("float16", 24),
    "Gaudi": ("bfloat16", [2, 4]),
}


def outcome(code):
    import torch

    layer = torch.nn.Linear(2, 2, bias=False)
    layer.weight.data = 2 * torch.eye(2)
    names = {"layer": layer, "x": torch.tensor([1.0, 2.0])}
    exec(code, names)
    out = names["out"]
    return out.device.type, (str(out.dtype).removeprefix("torch."), out.tolist())


@pytest.mark.accel("hpu", "npu", "h100")
@pytest.mark.filterwarnings("ignore:Gaudi has no kernels for loss scaling")
def test_each_idiom_gives_the_same_device_dtype_and_values_once_fixed(tmp_path):
    here = accel.get_backend().name
    scripts = {name: ("cuda", code) for name, code in IDIOMS.items()}
    for name, (vendor, code) in (scripts | {"Ascend": ("npu", ASCEND), "Gaudi": ("hpu", GAUDI)}).items():
        original = IMPORTS + textwrap.dedent(code)
        if vendor == here:
            assert outcome(original) == (here, EXPECTED[name]), name
        assert outcome(fixed(tmp_path, original)) == (here, EXPECTED[name]), name
        assert len(findings(tmp_path)) == (name == "a faster path that may stay"), name


DISTRIBUTED = """
    import os

    import torch
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel

    local_rank = int(os.environ["LOCAL_RANK"])
    layer = torch.nn.Linear(1, 1, bias=False).cuda(local_rank)
    model = DistributedDataParallel(layer, device_ids=[local_rank], output_device=local_rank)
    model(torch.full((1, 1), local_rank + 1.0)).sum().backward()  # DDP moves this batch.
    mean = torch.tensor([local_rank + 1.0], device=f"cuda:{local_rank}")
    dist.all_reduce(mean, op=dist.ReduceOp.AVG)
"""
ONE_CARD = """
    import torch

    device = torch.device("cuda")
    first_device = "cuda:0"
    tensors = [torch.ones(1, device=device), torch.ones(1).to(first_device), torch.ones(1).cuda()]
"""


@pytest.mark.accel("cpu", "hpu", "npu", ranks=2)
def test_ranks_average_and_keep_their_own_cards_once_fixed(tmp_path):
    accel.init_distributed()
    folder, script = tmp_path / str(accel.rank()), {}
    folder.mkdir()
    exec(fixed(folder, textwrap.dedent(DISTRIBUTED)), script)
    assert (script["layer"].weight.grad.item(), script["mean"].item()) == (1.5, 1.5)
    exec(fixed(folder, textwrap.dedent(ONE_CARD)), script)
    own = accel.to_device(script["mean"]).device
    assert {one.device for one in [script["mean"], *script["tensors"]]} == {own}


REWRITTEN = {
    'device = torch.device("cuda")\nx.to(device), y.cuda()': (
        f"device = torch.device({DEVICE}.type)\nx.to(device), y.to({DEVICE})"
    ),
    "device = rank() % torch.cuda.device_count()\nn: int = 1": "device = rank() % accel.device_count()\nn: int = 1",
    "device = int(text)\na.to(device), b.to(device)": (
        "device = accel.device_name(int(text))\na.to(device), b.to(device)"
    ),
    "n = int(text)\na.to(n), b.to(n), c.to(n), print(n)": (
        "n = int(text)\ndevice = accel.device_name(n)\na.to(device), b.to(device), c.to(device), print(n)"
    ),
    "device = torch.cuda.current_device()\na.to(device)": f"device = {DEVICE}\na.to(device)",
    "def f(self, gpu_id: int):\n    self.gpu_id = gpu_id\n    x.to(gpu_id), x.to(f'cuda:{self.gpu_id}')": (
        "def f(self, gpu_id: int):\n    self.gpu_id = gpu_id\n"
        "    x.to(accel.device_name(gpu_id)), x.to(accel.device_name(self.gpu_id))"
    ),
    "world_size = torch.cuda.device_count()": "world_size = accel.device_count()",
    "for block in blocks:\n    torch.distributed.fsdp.fully_shard(block)  # why": (
        "for block in blocks:\n    torch.distributed.fsdp.fully_shard(block)  # why\n"
        "    block.set_force_sum_reduction_for_comms(True)"
    ),
    'device = "cuda" if torch.cuda.is_available() else "npu" if torch.npu.is_available() else "cpu"': (
        f"device = {NAME}"
    ),
    'from torch_npu.contrib import transfer_to_npu\nx.to("cuda")': f"x.to({DEVICE})",
    "if lazy:\n    import habana_frameworks.torch.hpu as card\ncard.synchronize()": (
        "if lazy:\n    pass\naccel.synchronize()"
    ),
    'm = torch.compile(m, backend="hpu_backend", dynamic=False)': "m = accel.compile(m, dynamic=False)",
    "torch.cuda.set_device = lambda index: None\nx.hpu()": f"x.to({DEVICE})",
}


@pytest.mark.parametrize(("old", "new"), REWRITTEN.items(), ids=range(len(REWRITTEN)))
def test_what_is_written(tmp_path, old, new):
    if "set_force_sum" in new and is_older("torch", "2.8"):  # That method does not exist yet.
        new = old
    assert fixed(tmp_path, f"{HEAD}{old}\n") == f"{HEAD}{new}\n"


VALUE = 'device = "cuda"\n'
# Each with words from the reason that is given.
HELD = {
    f'{VALUE}if device == "cuda":\n    kernel()': "it reaches the test on line 3",
    f'{VALUE}if device == "cuda":  # accel: ignore\n    x.half()': "it reaches the test on line 3",
    f'{VALUE}if device.split(":")[0] in ("cuda", "mps"):\n    steps = 2': "it reaches the test on line 3",
    f'{VALUE}SIZES = {{"cuda": 8}}\nsize = SIZES.get(device, 1)': "it reaches the test on line 4",
    f'import re\n{VALUE}fast = re.match("cuda", device)': "it reaches the test on line 4",
    f'{VALUE}match device:\n    case "cuda": steps = 2': "it reaches the test on line 4",
    f'{VALUE}def is_fast():\n    return "cuda" in device': "cannot be seen",
    f"from elsewhere import build\n{VALUE}build(device)": "`elsewhere.build` on line 4, whose tests cannot be seen",
    f"from elsewhere import *\n{VALUE}build(device)": "whose tests cannot be seen",
    'CUDA_DEVICE = "cuda"\ndtype = torch.half if CUDA_DEVICE == "cuda" else None': "the value that it tests",
    "x.cuda()\nif torch.cuda.is_available() and kernel():\n    dtype = torch.bfloat16": "it chooses the precision",
    "x.cuda()\nmixed = torch.cuda.amp.autocast(**options)": "it chooses the precision",
    f"{VALUE}with torch.autocast(device):\n    x.to(device)": "it chooses the precision",
    "import torch_npu\ntorch_npu.npu_rms_norm(x, w)": "line 3 is left, and may need it",
    "from torch_npu.contrib import transfer_to_npu\ntorch.cuda.Stream()": "line 3 is left, and may need it",
    'if device.type == "npu":\n    dtype = torch.float32': "it may be meant for Ascend alone",
    'torch.distributed.new_group(backend="nccl", pg_options=options)': "`pg_options` may be for nccl alone",
    "if not torch.cuda.is_available():\n    raise RuntimeError": "it may be meant for CUDA alone",
    "def count_npu_cards():\n    return torch.npu.device_count()": "may be meant for Ascend alone",
    "if is_torch_npu_available():\n    torch.npu.empty_cache()": "only Ascend takes this branch",
    "torch.compile(m, mode='max-autotune')": "its options may suit one compiler alone",
    "def f(): pass\ng = torch.compile(f)": "opens the card",
}


@pytest.mark.parametrize(("code", "words"), HELD.items(), ids=range(len(HELD)))
def test_what_belongs_together_is_left_together(tmp_path, code, words):
    assert fixed(tmp_path, f"import torch\n{code}\n") == f"import torch\n{code}\n"
    assert words in check(tmp_path).out


def test_a_value_is_not_fixed_without_a_test_that_is_not_selected(tmp_path):
    (tmp_path / "script.py").write_text(f'{VALUE}size = 8 if "cuda" in device else 1\n')
    assert check("--diff", "--select", "AC102", tmp_path).status == 0
    assert check("--diff", tmp_path).status == 1


@pytest.mark.parametrize(
    ("test", "named", "is_ported"),
    [
        ('dtype = torch.half if "cuda" in device else None', ".", True),
        ('dtype = torch.half if "cuda" in device else None', "main.py", False),
        ('if device == "cuda": kernel()', ".", False),
        ('options = {"fused": True} if device == "cuda" else {}', "main.py", True),
    ],
)
def test_a_value_waits_for_the_tests_in_the_modules_that_it_may_reach(tmp_path, test, named, is_ported):
    files = {
        "main.py": f"from parts.middle import start\n{VALUE}start(device)\n",
        "parts/middle.py": "from .last import build\ndef start(where):\n    build(where)\n",
        "parts/last.py": f"import torch\ndef build(device):\n    {test}\n",
        "unrelated.py": 'def f(device):\n    if device == "cuda": kernel()\n',
    }
    (tmp_path / "parts").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    result = check("--fix", tmp_path / named)
    assert (VALUE not in (tmp_path / "main.py").read_text()) == is_ported
    assert ("last.py:3" in result.out.partition("main.py")[2].partition("\n")[0]) != is_ported
    assert ('"cpu" not in' in (tmp_path / "parts/last.py").read_text()) == (is_ported and named == ".")


def test_a_value_waits_for_a_test_in_a_file_that_cannot_be_written(tmp_path):
    (tmp_path / "sizes.py").write_text('def size(device):\n    return "big" if "cuda" in device else "cpu"\n')
    (tmp_path / "sizes.py").chmod(0o444)
    (tmp_path / "main.py").write_text(f"import sizes\n{VALUE}sizes.size(device)\n")
    assert VALUE.encode() in check("--diff", tmp_path).data
    assert check("--fix", tmp_path).status == 2
    assert VALUE in (tmp_path / "main.py").read_text()


def test_a_shim_stays_while_another_file_needs_it(tmp_path):
    (tmp_path / "timing.py").write_text("import torch\nstart = torch.cuda.Event()\n")
    script = "import timing\nfrom torch_npu.contrib import transfer_to_npu\n"
    assert fixed(tmp_path, script) == script


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("from flash_attn import flash_attn_func", "`accel.nn.attention`"),
        ("from flash_attn import flash_attn_varlen_func", "`cu_seqlens`"),
        ("from flash_attn.layers.rotary import apply_rotary_emb", "`accel.nn.RotaryEmbedding`"),
        ("from apex.normalization import FusedRMSNorm", "`accel.nn.RMSNorm`"),
        ("from xformers.ops import swiglu", "`accel.nn.swiglu`"),
        ("model.hpu()", "modules lack it even there"),
    ],
)
def test_advice(tmp_path, code, words):
    (tmp_path / "script.py").write_text(code)
    assert words in check(tmp_path).out
