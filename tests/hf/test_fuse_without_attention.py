"""What accel.hf.fuse does before transformers 4.53. Unlike test_fuse.py, this runs on every release."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import accel
from accel.hf import fuse, fused_attention

SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 1, "head_dim": 8}


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "gemma", "gemma2"])
def test_it_warns_and_the_other_ops_keep_the_results_of_packed_rows(family, monkeypatch):
    monkeypatch.setattr(fused_attention, "IS_AVAILABLE", False)
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES, num_attention_heads=4, num_key_value_heads=2, pad_token_id=0)
    plain = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    fused = copy.deepcopy(plain)

    with pytest.warns(accel.AccelWarning, match="do not keep packed documents apart"):
        report = fuse(fused)

    assert "attention: it needs transformers 4.53 or later" in report.left
    assert {"rms_norm", "rotary"} <= report.replaced.keys()
    rows = accel.data.pack([[1, 2, 3], [4, 5], [6, 7, 8, 9, 10]], 6)
    batch = torch.utils.data.default_collate([rows[0], rows[1]])
    found, expected = (torch.autograd.grad(model(**batch).loss, model.parameters()) for model in (fused, plain))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)
