import math

import pytest
import torch

import accel
from accel.nn import LlamaMLP, erf_gelu, one_hot, openai_gelu, sharpen
from engines import building
from support import BACKENDS

pytestmark = pytest.mark.accel(*BACKENDS)


def test_gelus_equal_their_formulas():
    points = [-3.0, -1.0, 0.0, 0.5, 2.5]
    x = accel.to_device(torch.tensor(points))
    assert erf_gelu(x).tolist() == pytest.approx([p / 2 * (1 + math.erf(p / 2**0.5)) for p in points], abs=1e-6)
    tanh = [p / 2 * (1 + math.tanh((2 / math.pi) ** 0.5 * (p + 0.044715 * p**3))) for p in points]
    assert openai_gelu(x).tolist() == pytest.approx(tanh, abs=1e-6)


def test_one_hot_and_multi_hot():
    indices = accel.to_device(torch.tensor([[0, 2], [1, 1]], dtype=torch.int32))
    assert torch.equal(one_hot(indices, 3).cpu(), torch.nn.functional.one_hot(indices.cpu().long(), 3).bool())
    assert one_hot(indices, 3, multi_hot=True).tolist() == [[True, False, True], [False, True, False]]
    with pytest.raises(RuntimeError, match="out of bounds"):
        one_hot(indices.cpu(), 2)


def test_sharpen():
    logits = accel.to_device(torch.tensor([1.0, 3.0]).log())
    assert sharpen(logits, 0.5).tolist() == pytest.approx([0.1, 0.9])
    assert sharpen(1000 * logits.half(), 0.001).tolist() == [0, 1]
    with pytest.raises(ValueError, match="above 0"):
        sharpen(logits, 0)


@pytest.mark.parametrize("scheme", ["plain", "zero3"])
def test_llama_mlp_loads_transformers_weights(scheme):
    from transformers.models.llama import modeling_llama

    theirs = modeling_llama.LlamaMLP(
        modeling_llama.LlamaConfig(hidden_size=4, intermediate_size=7, num_attention_heads=1)
    )
    with building(scheme):
        ours = LlamaMLP(4, 7, key="mlp")
    x = torch.randn(3, 4)
    with accel.gathered(*ours.parameters(), write=True):
        assert not torch.equal(ours.gate_proj.weight, ours.up_proj.weight)
        ours.load_state_dict(theirs.state_dict())
    with accel.gathered(*ours.parameters()):
        torch.testing.assert_close(ours(accel.to_device(x)).cpu(), theirs(x))
