"""What differs between Gaudi's releases, apart from the kinds in limit_probes.py. These run in the same way."""

import importlib
import importlib.metadata

import limit_probes
import torch
import torch.distributed as dist
from limit_probes import in_group, ones, restarted


def package(name):
    return importlib.import_module(f"habana_frameworks.torch.{name}")


def host_type_generator():
    first, second = (torch.rand(4, generator=torch.Generator("hpu").manual_seed(1), device="hpu") for _ in range(2))
    return torch.equal(first, second) and torch.Generator("hpu").device.type == "cpu"


def philox_context():
    torch.manual_seed(258)
    torch.hpu.set_rng_ctx("philox")
    try:
        state, draws = torch.hpu.get_rng_state(), []
        starts_at_seed = (state.device.type, state.tolist()) == ("hpu", [2, 1] + [0] * 14)
        for offset in (4, 8, 4):
            torch.hpu.set_rng_state(torch.tensor([2, 1] + [0] * 6 + [offset] + [0] * 7, dtype=torch.uint8))
            draws.append(torch.rand(4, device="hpu").tolist())
    finally:
        torch.hpu.unset_rng_ctx("philox")
    return starts_at_seed and draws[0] == draws[2] != draws[1] and torch.hpu.get_rng_state().is_cpu


def philox_context_twice():
    torch.hpu.set_rng_ctx()
    try:
        torch.hpu.set_rng_ctx()
    finally:
        torch.hpu.unset_rng_ctx()


def gloo_drops_device_id():
    restarted("gloo", device_id=torch.device("hpu", 0))
    return dist.group.WORLD.bound_device_id is None


PROBES = {
    "release": lambda: importlib.metadata.version("habana-torch-plugin"),
    "mode": lambda: "lazy" if package("utils.internal").is_lazy() else "eager",
    "host-type-generator": host_type_generator,
    "philox": philox_context,
    "philox-twice": philox_context_twice,
    "other-context": lambda: torch.hpu.set_rng_ctx("mersenne"),
    "graph": lambda: torch.hpu.HPUGraph(),
    "wrapped-graph": lambda: torch.hpu.wrap_in_hpu_graph(torch.nn.ReLU())(ones(1)),
    "version": lambda: torch.hpu.__version__,
    "memory-text": lambda: str(torch.hpu.memory_reserved()) in torch.hpu.formatted_memory_stats(),
    "git-info": lambda: bool(package("utils.git_info")),
    "inference": lambda: package("core").hpu_inference_set_env(),
    "flex-attention": lambda: package("hpex.kernels").flex_attention_fwd(),
    "bare-device-id": lambda: restarted("hccl", device_id=torch.device("hpu")),
    "gloo-device-id": gloo_drops_device_id,
    "average-of-bool": in_group(lambda: dist.all_reduce(ones(1, dtype=torch.bool), dist.ReduceOp.AVG)),
}


def outcomes(names):
    own = {name: limit_probes.outcome(probe) for name, probe in PROBES.items() if name in names}
    return {**own, **limit_probes.outcomes(names)}
