"""`accel check` knows a vendor only through its backend: the wording of limits, and plugins."""

import re
import sys
import textwrap

import pytest
from test_check import PRELUDE, SCRIPTS
from test_check_command import check, findings
from test_check_fix import HEAD, LEFT, REWRITES, fixed

from accel_backends import Limit, registry
from accel_backends.gaudi import Gaudi
from support import install

PLUGIN = """
from accel_backends import Backend, Limit, Refused, Silent, Unsupported

class Acme(Backend):
    name = "apu"
    title = "Acme"
    package = "acme_torch.core"
    collectives = "accl"
    compiler = "acme_graph"
    visible_devices_variable = "ACME_CARDS"
    related_packages = ("optimum.acme",)
    cuda_shims = ("pose_as_cuda",)
    replacements = {"fast_norm": "Use `F.rms_norm`"}
    chips = {"a1": "A1"}
"""


@pytest.fixture
def plugin(tmp_path_factory, monkeypatch):
    """Install Acme's backend, with these lines added to its class."""

    def add(*lines, name="apu"):
        source = PLUGIN + "".join(f"    {line}\n" for line in lines)
        entry_points = f"[accel.backends]\n{name} = acme_backend:Acme\n"
        folder = install(tmp_path_factory.mktemp("site"), "acme", {"acme_backend.py": source}, entry_points)
        monkeypatch.syspath_prepend(folder)

    yield add
    sys.modules.pop("acme_backend", None)


@pytest.fixture
def report(tmp_path):
    """The findings for some code, with every code selected."""

    def find(code):
        (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(code))
        return findings(tmp_path, "--select", "ALL")

    return find


def refusing(*limits, where=""):
    return f"limits = {{{', '.join(f'Limit.{name}: Refused(source=name, {where})' for name in limits)}}}"


# For each limit that shows in source, code that meets it and the code of the finding.
VISIBLE = {
    "SECOND_INDEX": ("x.to(1)", "AC103"),
    "CARD_NUMBER": ("x.to(0)", "AC103"),
    "AUTOCAST_DEFAULT": ("torch.autocast(kind)", "AC106"),
    "SATURATION": ("torch.amp.GradScaler(kind)", "AC107"),
    "DDP_DEVICE_IDS": ("torch.nn.parallel.DistributedDataParallel(m, [rank])", "AC203"),
    "GROUP_DEVICE_ID": ("dist.init_process_group(name, device_id=d)", "AC204"),
    "GROUP_NO_BACKEND": ("dist.init_process_group()", "AC204"),
    "NEW_GROUP_OPTIONS": ("dist.new_group(group_desc='tp')", "AC204"),
    "REDUCE_AVG": ("torch.distributed.fsdp.fully_shard(m)", "AC205"),
    "REDUCE_PREMUL_SUM": ("op = dist.ReduceOp.PREMUL_SUM(0.5)", "AC205"),
    "REDUCE_BITWISE": ("op = dist.ReduceOp.BXOR", "AC205"),
    "RECV_ANY": ("dist.irecv(x)", "AC205"),
    "GATHER_COALESCED": ("dist.all_gather_coalesced(a, b)", "AC205"),
    "DATA_PARALLEL": ("torch.nn.DataParallel(m)", "AC206"),
    "REDUCE_INT32": ("dist.all_reduce(torch.ones(1, dtype=torch.int32, device=d))", "AC208"),
    "REDUCE_INT64": ("dist.all_reduce(torch.ones(1, dtype=torch.long, device=d), dist.ReduceOp.MAX)", "AC208"),
    "REDUCE_FLOAT64": ("dist.all_reduce(torch.ones(1, dtype=torch.double, device=d))  # accel: ignore[AC4]", "AC208"),
    "FLOAT64": ("torch.ones(1, dtype=torch.float64, device=d)", "AC401"),
    "FLOAT64_CAST": ("x.double()", "AC401"),
    "COMPLEX": ("x.cfloat()", "AC402"),
    "CHANNELS_LAST": ("m.to(memory_format=torch.channels_last)", "AC403"),
    "COMPILE": ("torch.compile(m, backend='eager')", "AC404"),
    "COMPILE_INDUCTOR": ("torch.compile(m)", "AC404"),
    "PIN_MEMORY": ("if kind != 'cpu': torch.empty(1, pin_memory=True)", "AC405"),
    "PIN_WITHOUT_DEVICE": ("x.pin_memory()", "AC405"),
    "FUSED_WITH_SCALER": ("accel.grad_scaler(), torch.optim.SGD(p, fused=True)", "AC406"),
    "FUSED_ADAM_OPTIONS": ("torch.optim.Adam(p, maximize=True, fused=True)", "AC406"),
    "DEVICE_GENERATOR": ("torch.Generator(d)", "AC407"),
    "RNG_INDEX": ("torch.random.fork_rng()", "AC407"),
    "TORCHSCRIPT": ("torch.jit.trace(m, x)", "AC408"),
    "FLOAT16": ("x.half()", "AC409"),
    "BFLOAT16": ("x.to(torch.bfloat16)", "AC409"),
    "FLOAT8": ("torch.empty(1, dtype=torch.float8_e5m2, device=d)", "AC409"),
    "AUTOCAST_BFLOAT16": ("torch.autocast(kind, torch.bfloat16)", "AC409"),
    "DYNAMIC_SHAPE": ("x.unique()", "AC501"),
    "UNMARKED_STEP": ("optimizer.step()", "AC502"),
}


@pytest.mark.parametrize("limit", VISIBLE)
def test_a_limit_is_reported_if_and_only_if_a_backend_declares_it(limit, plugin, report, monkeypatch):
    code, expected = VISIBLE[limit]
    for kind in registry.BUILT_IN:
        monkeypatch.setattr(kind, "limits", {})
    assert report(code) == []
    plugin(refusing(limit))
    (finding,) = report(code)
    assert finding["code"] == expected
    assert re.search(r"(^|\. )Acme refuses [^A-Z].*\.$|^Acme refuses TorchScript\.$", finding["message"])


@pytest.mark.parametrize(
    ("declaration", "sentence"),
    [
        ("Refused(source='s')", "Gaudi and Acme refuse a complex tensor."),
        ("Unsupported(source='s')", "Gaudi refuses a complex tensor. Acme does not support it."),
        ("Refused(source='s', chips=('a1',), since='2.0')", "Acme refuses it on a1 since 2.0."),
        ("Refused(source='s', before='3.1', unconfirmed='a guess')", "it before 3.1 (unconfirmed: a guess)."),
        ("Silent('keeps the {real} part', source='s')", "Acme silently treats it differently (keeps the {real} part)."),
        (
            "(Refused(source='s', modes=('graph',)), Silent('it is slow', source='s'))",
            "Acme refuses it in graph mode. Acme silently treats it differently in other cases (it is slow).",
        ),
    ],
)
def test_the_message_says_who_has_the_limit_and_where(declaration, sentence, plugin, report):
    plugin(f"limits = {{Limit.COMPLEX: {declaration}}}")
    assert report("x.cfloat()")[0]["message"].endswith(sentence)


def test_one_line_gives_a_built_in_backend_a_limit(report, monkeypatch):
    code = "m.to(memory_format=torch.channels_last)"
    assert report(code)[0]["message"].startswith("Ascend refuses `channels_last`")
    monkeypatch.setitem(Gaudi.limits, Limit.CHANNELS_LAST, Gaudi.limits[Limit.COMPLEX])
    assert report(code)[0]["message"].startswith("Gaudi and Ascend refuse `channels_last`")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("op = dist.ReduceOp.AVG", "Gaudi refuses `ReduceOp.AVG` before 1.24 (unconfirmed: "),
        ("torch.distributed.fsdp.fully_shard(m)", "FSDP2 reduces with AVG. Gaudi refuses `ReduceOp.AVG` before 1.24"),
        ("dist.init_process_group(name, device_id=d)", "with `device_id` before 1.21 (unconfirmed: "),
        ("dist.new_group(group_desc='tp')", "Gaudi refuses `new_group` with `group_desc` before 1.24."),
        ("torch.Generator(d)", "on the device before 1.22 (unconfirmed: "),
        ("torch.random.fork_rng()", "other than 0 before 1.22"),
        ("accel.grad_scaler(), AdamW(p, fused=True)", "Gaudi refuses a fused optimizer with a `GradScaler`"),
        ("AdamW(p, fused=True, amsgrad=True, maximize=False)", "Gaudi refuses `amsgrad` with `fused=True`"),
        ("x.nonzero()", "in other cases (waits for the card)."),
        ("torch.compile(m, backend='hpu_backend')", "`hpu_backend` exists only with Gaudi."),
    ],
)
def test_gaudis_limits_come_with_their_releases(code, words, report):
    (finding,) = report(code)
    assert words in finding["message"]


def test_limits_of_old_chips_and_of_cuda_itself_are_not_reported(plugin, report):
    plugin(refusing("FLOAT16", "BFLOAT16", "FLOAT8", "AUTOCAST_BFLOAT16", "COMPILE", where="chips=('a1',)"))
    code = """
        x.half(), x.bfloat16(), x.to(torch.float8_e4m3fn), torch.autocast(kind, dtype=torch.bfloat16)
        x.numpy(), torch.nn.functional.binary_cross_entropy(x, y), torch.compile(m, backend="eager")
        AdamW(p, amsgrad=True), SGD(p, fused=True, maximize=True)
    """
    assert report(code) == []


def test_a_dtype_on_the_host_or_under_supports_is_not_reported(plugin, report):
    plugin(refusing("FLOAT16"))
    code = """
        x.cpu().half(), torch.ones(1, dtype=torch.half), torch.autocast("cpu", dtype=torch.float16)
        x.half() if accel.supports(torch.float16) else x, x.dtype == torch.float16
    """
    assert report(code) == []
    assert len(report("torch.ones(1, dtype=torch.half).to(d), accel.autocast(torch.float16)")) == 2


@pytest.mark.parametrize(
    ("code", "expected", "words"),
    [
        ("x.to('apu:0')", "AC304", "only Acme has"),
        ("d = torch.device('apu', i)", "AC304", "accel.device_name(i)"),
        ("x.apu()", "AC304", "`.apu()` works on Acme alone"),
        ("x.is_apu", "AC304", '== "apu":'),
        ("if device.type == 'apu': pass", "AC304", "singles out Acme"),
        ("card = torch.apu; card.synchronize()", "AC304", "Use `accel.synchronize()`."),
        ("import acme_torch.ops", "AC304", "`acme_torch` exists on Acme alone"),
        ("from optimum.acme import Trainer, Config", "AC304", "`optimum.acme`"),
        ("if has_acme: from acme_torch import pose_as_cuda", "AC304", "passes Acme off as CUDA"),
        ("if has_acme: import acme_torch as a; a.ops.fast_norm(x)", "AC304", "Use `F.rms_norm`, or keep it"),
        ("os.environ['ACME_CARDS']", "AC304", "chooses cards on Acme alone"),
        ("dist.init_process_group('cpu:gloo,apu:accl')", "AC201", "accl exists only with Acme."),
        ("torch.compile(m, backend='acme_graph')", "AC404", "exists only with Acme."),
        ("d = 'cuda' if torch.cuda.is_available() else 'cpu'", "AC102", "the CPU on Gaudi, Ascend and Acme."),
        ("p.add_argument('--device', choices=['cuda', 'hpu', 'npu'])", "AC102", '"npu", "apu" and "cpu"'),
    ],
)
def test_a_plugins_own_names_are_found(code, expected, words, plugin, report):
    assert not any("Acme" in finding["message"] for finding in report(code))
    plugin()
    (finding,) = report(code)
    assert finding["code"] == expected
    assert words in f"{finding['message']} {finding['replacement']}"


def test_each_vendors_code_keeps_its_name(plugin, report):
    plugin()
    names = {finding["code"]: finding["name"] for finding in report("x.hpu(), x.npu(), x.apu()")}
    assert names == {"AC301": "gaudi-only", "AC302": "ascend-only", "AC304": "vendor-only"}


LADDERS = """
import accel, torch
if device.type in ("cuda", "npu"):
    x.cuda(), x.double()
if accel.get_backend().name in ("npu", "cuda"):
    x.npu(), torch.cuda.synchronize()
if accel.get_backend().collectives == "hccl":
    torch.npu.Stream()
device = "cuda" if torch.cuda.is_available() else "npu" if torch.npu.is_available() else "cpu"
torch.npu.set_device(0)
y = x.cuda()
torch.ones(1).npu().double()
"""


def test_guards_and_ladders_treat_a_plugins_device_as_they_treat_a_built_in_one(plugin, tmp_path):
    def outcome(text):
        result = fixed(tmp_path, text)
        left = [(one["location"]["row"], one["code"], one["not_fixed_because"]) for one in findings(tmp_path)]
        return f"{result}{left}"

    def as_acme(text):
        return text.replace("npu", "apu").replace("hccl", "accl").replace("AC302", "AC304")

    plugin()
    reference = outcome(LADDERS)
    assert "x.to(accel.get_device()), x.double()" in reference
    assert "x.npu(), torch.cuda.synchronize()" in reference
    assert outcome(as_acme(LADDERS)) == as_acme(reference)


def test_a_test_for_nccl_is_not_cudas_alone_if_a_plugin_uses_it_too(plugin, report):
    code = "if backend == 'nccl': x.double()"
    assert [finding["code"] for finding in report(code)] == ["AC109"]
    plugin("collectives = 'nccl'")
    assert [finding["code"] for finding in report(code)] == ["AC109", "AC401"]


def test_a_plugin_that_uses_gloo_does_not_make_it_a_finding(plugin, report):
    plugin("collectives = 'gloo'")
    assert report("dist.init_process_group('gloo')") == []


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("with torch.cuda.amp.autocast(): pass", "Use `accel.autocast()`. (Not fixed: it would write `torch.float16`."),
        ("c = torch.autocast('cuda')", "Acme refuses"),
        ("torch.cuda.BFloat16Tensor([1])", "it would write `torch.bfloat16`."),
        ("torch.cuda.DoubleTensor([1])", "it would write `torch.float64`. Gaudi"),
        ("device = 'cuda'\nos.environ['ACME_CARDS'] = '1'", "before the script sets ACME_CARDS"),
    ],
)
def test_a_fix_writes_nothing_that_a_backend_rules_out(code, words, plugin, tmp_path):
    plugin(refusing("FLOAT16", "BFLOAT16"))
    assert fixed(tmp_path, f"{HEAD}{code}\n") == f"{HEAD}{code}\n"
    assert words in check(tmp_path).out


def test_a_plugin_changes_no_other_fix(plugin, tmp_path):
    for number, code in enumerate([*REWRITES, *LEFT, *map(textwrap.dedent, SCRIPTS.values())]):
        (tmp_path / f"{number}.py").write_text(f"import torch\n{code}\n")
    without = [(one["filename"], one["location"]) for one in findings(tmp_path) if one["fixable"]]
    plugin()
    assert len(without) > len(REWRITES)
    assert [(one["filename"], one["location"]) for one in findings(tmp_path) if one["fixable"]] == without


@pytest.mark.parametrize(
    ("name", "line", "words", "codes"),
    [
        ("apu", "raise OSError('no driver')", "OSError: no driver", ["AC101"]),
        ("cuda", "raise OSError('no driver')", "'cuda' is left out", ["AC101"]),
        ("apu", "limits = {'float16': None}", "limits must map", ["AC101"]),
        ("apu", "finding_code = 'X1'", "unknown finding_code, so AC304 is used", ["AC101", "AC304"]),
    ],
)
def test_a_faulty_plugin_gives_one_warning(name, line, words, codes, plugin, tmp_path):
    plugin(line, name=name)
    for file in ("a.py", "b.py"):
        (tmp_path / file).write_text("x.cuda(), x.apu()\n")
    result = check(tmp_path)
    warning, _summary = result.err.splitlines()
    assert words in warning
    assert (result.status, re.findall(r"AC\d+", result.out)) == (1, codes * 2)
