"""After ``to_empty``, whatever ``init_model`` leaves unset is named, and can be set through ``overrides``."""

import warnings

import pytest
import torch
from torch import nn

import accel
from accel.nn import init_method_normal, init_model
from engines import shard_with_fsdp2

NORMAL = init_method_normal(0.02)


def emptied(model):
    """Deterministic mode fills new memory with NaN, so that no result depends on luck."""
    torch.use_deterministic_algorithms(True)
    try:
        return model.to_empty(device="cpu")
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.accel("cpu", ranks=2)
def test_a_llama_built_on_meta():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    with torch.device("meta"):
        model = shard_with_fsdp2(LlamaForCausalLM(config))
    assert accel.count_parameters(model)[0] > 0
    with pytest.warns(
        accel.AccelWarning, match=r"0\.input_layernorm\.weight.*model\.norm\.weight.*rotary_emb\.inv_freq"
    ):
        init_model(emptied(model), NORMAL)
    rates = torch.tensor([1, 0.01])
    with warnings.catch_warnings():
        warnings.simplefilter("error", accel.AccelWarning)
        init_model(
            model, NORMAL, overrides={"*norm.weight": nn.init.ones_, "*inv_freq": lambda each: each.copy_(rates)}
        )
    assert torch.equal(model.model.rotary_emb.inv_freq, rates)
    tokens = torch.arange(6)[None]
    assert model(input_ids=tokens, labels=tokens).loss.item() == pytest.approx(torch.tensor(8).log().item(), abs=0.1)


@pytest.mark.filterwarnings("error")
def test_torchs_own_layers_give_no_warning_and_a_pattern_for_gains_spares_their_statistics():
    model = nn.ModuleDict({"linear": nn.Linear(2, 2), "norm": nn.BatchNorm1d(2), "last": nn.LayerNorm(2)})
    init_model(model, NORMAL, overrides={"norm*": NORMAL})
    assert model["norm"].running_var.tolist() == [1, 1]
    with pytest.warns(accel.AccelWarning, match=r"norm\.running_mean, norm\.running_var, norm\.num_batches_tracked\."):
        init_model(emptied(model), NORMAL)
    init_model(model, NORMAL, overrides={"*_var": nn.init.ones_, "*_mean": None, "*tracked": nn.init.zeros_})
    assert model["norm"].num_batches_tracked.item() == 0


def test_no_initialiser_leaves_the_matrices_and_says_so():
    layer = nn.Linear(2, 2)
    with pytest.warns(accel.AccelWarning, match="as they were: weight"):
        init_model(layer, None)
    layer.bias.data.fill_(1)
    with pytest.raises(accel.ArgumentError, match="must be a callable"):
        init_model(layer, NORMAL, overrides={"weight": 0.02})
    assert layer.bias.tolist() == [1, 1]
