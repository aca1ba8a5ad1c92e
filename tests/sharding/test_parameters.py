import stat

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import accel
from accel.nn import get_embedding_layer, get_linear_layer, init_method_normal, init_model, resize_embedding
from engines import SHARDED, Training, assert_close, building, no_collectives, shard_with_fsdp2, small_model, weights
from support import BACKENDS, FIXTURES

two = pytest.mark.accel(*BACKENDS, ranks=2)
three = pytest.mark.accel(*BACKENDS, ranks=3)
NORMAL = init_method_normal(0.02)


@three
@pytest.mark.parametrize("schemes", ["plain plain", "zero3 zero3", "zero3 plain", "fsdp2 fsdp2"])
def test_counts_are_true_with_no_collective(schemes, capsys):
    layers = []
    for scheme, sizes in zip(schemes.split(), [(8, 4), (4, 2)], strict=True):
        with building(scheme):
            layers.append(get_linear_layer(*sizes, NORMAL))
    model = nn.Sequential(layers[0], layers[1].requires_grad_(False))
    model = shard_with_fsdp2(model) if "fsdp2" in schemes else model.append(layers[0])
    capsys.readouterr()
    with no_collectives():
        assert accel.count_parameters(model) == (36, 46)
        accel.print_trainable_parameters(model)
    assert capsys.readouterr().out == ("trainable parameters: 36 of 46 (78.26%)\n" if accel.is_rank_0() else "")


@pytest.mark.filterwarnings("ignore")
def test_counts_of_quantised_and_empty_models():
    assert accel.count_parameters(nn.Tanh()) == (0, 0)
    quantised = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 4), nn.LayerNorm(4)))
    assert accel.count_parameters(quantised) == (8, 44)
    layers = pytest.importorskip("bitsandbytes.nn")
    packed = layers.Linear4bit(64, 4, quant_type="nf4").to("cpu")
    assert packed.weight.numel() == 128
    assert accel.count_parameters(packed) == (4, 260)


def lora(base):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(base, LoraConfig(r=2, target_modules=["0"], init_lora_weights=False))


@pytest.mark.accel("cpu", ranks=2)
def test_unwrap_sees_through_nested_wrappers_but_not_a_users_child():
    class Float16Module(nn.Module):
        def __init__(self, module):
            super().__init__()
            self.module = module

    base = small_model()
    assert accel.unwrap_model(torch.compile(nn.parallel.DistributedDataParallel(Float16Module(lora(base))))) is base
    training = Training.of_small_model("zero3")
    assert accel.unwrap_model(training.engine) is training.model
    own = nn.ModuleDict({"module": base})
    assert accel.unwrap_model(own) is own


@two
def test_a_lora_adapter_saved_under_zero3_reloads_to_equal_outputs(shared_tmp_path):
    from peft import PeftModel

    from engines import batch

    with building("zero3"):
        base = small_model()
    training = Training(lora(base), "zero3")
    training.step(0)
    adapter = accel.get_trainable_state_dict(training.engine)
    assert [tuple(value.shape) for value in adapter.values()] == ([(2, 7), (5, 2)] if accel.is_rank_0() else [])
    assert len(accel.EMA(training.engine).state_dict()["averages"]) == 2
    if accel.is_rank_0():
        training.model.save_pretrained(shared_tmp_path, state_dict=adapter)
    accel.barrier()
    reloaded = PeftModel.from_pretrained(small_model().cpu(), shared_tmp_path, torch_device="cpu")
    torch.testing.assert_close(reloaded(batch(0)), training.output())


def test_a_submodule_is_selected_and_its_prefix_stripped():
    pair = nn.ModuleDict({"student": torch.compile(small_model()), "student2": small_model(1)})
    assert_close(accel.get_trainable_state_dict(pair, submodule="student"), small_model().cpu().state_dict(), 0)
    with pytest.raises(ValueError, match="student, student2"):
        accel.get_trainable_state_dict(pair, submodule="pupil")


@three
@pytest.mark.parametrize("scheme", ["plain", *SHARDED])
def test_save_writes_one_private_file_of_whole_tensors(scheme, shared_tmp_path):
    model, expected = Training.of_small_model(scheme).model, small_model().cpu().state_dict()
    accel.save({"model": model.state_dict(keep_vars=True), "step": 3}, shared_tmp_path / "new" / "model.pt")
    (path,) = (shared_tmp_path / "new").iterdir()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert_close(torch.load(path, weights_only=True)["model"], expected, 0)
    accel.save(accel.get_trainable_state_dict(model), shared_tmp_path / "model.safetensors")
    assert_close(load_file(shared_tmp_path / "model.safetensors"), expected, 0)


@two
def test_save_refuses_placeholders_on_every_rank_and_keeps_the_old_file(shared_tmp_path):
    model, path = Training.of_small_model("zero3").model, shared_tmp_path / "model.pt"
    accel.save("old", path)
    for content in (model.state_dict(), model):
        with pytest.raises(accel.ShardingError, match="placeholder"):
            accel.save(content, path)
    with pytest.raises(Exception, match=r"lambda|pickle"):
        accel.save(lambda: 0, path)
    assert [torch.load(file) for file in shared_tmp_path.iterdir()] == ["old"]


@two
def test_check_mode_names_the_call_and_the_missing_ranks(monkeypatch, shared_tmp_path):
    model = Training.of_small_model("zero3").model
    ema = accel.EMA(model)
    monkeypatch.setenv("ACCEL_CHECK_COLLECTIVES", "1")
    accel.barrier()
    monkeypatch.setenv("ACCEL_CHECK_COLLECTIVES_TIMEOUT", "0.2")
    calls = {
        "save": lambda: accel.save({}, shared_tmp_path / "file"),
        "EMA.full_state_dict": ema.full_state_dict,
        "gathered": accel.gathered(model[0].weight).__enter__,
    }
    for name, call in calls.items() if accel.is_rank_0() else ():
        with pytest.raises(accel.DistributedError, match=rf"accel\.{name}\(.*ranks \[1\] did not .*Every rank must"):
            call()
    torch.distributed.barrier()
    monkeypatch.setenv("ACCEL_CHECK_COLLECTIVES_TIMEOUT", "30")
    with pytest.raises(accel.DistributedError, match=r"float32 \[1\]"):
        accel.all_reduce(torch.ones(1 + accel.rank()))
    assert accel.all_reduce(1) == 2


@three
@pytest.mark.parametrize("scheme", ["plain", "zero3", "fsdp2"])
@pytest.mark.parametrize("rows", [3, 8])
def test_resized_tied_embeddings_keep_their_rows_and_train(scheme, rows):
    accel.set_seed(0)
    with building(scheme):
        model = nn.Sequential(nn.Identity(), get_embedding_layer(5, 7, NORMAL), get_linear_layer(7, 5, NORMAL))
        model[2].weight = model[1].weight
    if scheme == "fsdp2":
        shard_with_fsdp2(model)
    old = weights(model)["1.weight"]
    for layer in model[1:]:
        resize_embedding(layer, rows)
    new = weights(model)["1.weight"]
    torch.testing.assert_close(new, torch.cat([old[:rows], old.mean(0).expand(max(0, rows - 5), 7)]))
    assert model[2].weight is model[1].weight
    training = Training(model, scheme)
    logits = training.wrapped(torch.tensor([rows - 1], device=accel.get_device()))
    torch.testing.assert_close(logits.detach().cpu(), new[-1:] @ new.T)
    (training.engine.backward if training.engine else torch.Tensor.backward)(logits.sum())
    (training.engine or training.optimizer).step()
    assert not torch.equal(weights(model)["1.weight"][-1], new[-1])
    if scheme != "plain":
        with pytest.raises(accel.ShardingError, match=r"[Rr]esize before"):
            resize_embedding(model[1], 20)


@three
@pytest.mark.parametrize("scheme", ["zero3", "fsdp2"])
def test_a_whole_model_gets_the_same_weights_on_any_layout(scheme):
    def build():
        return nn.Sequential(
            nn.Embedding(200, 100, padding_idx=1), nn.LayerNorm(100), nn.Linear(100, 200), nn.Linear(200, 100)
        )

    def initialised(model):
        accel.set_seed(4, per_rank=True)
        accel.nn.gather_and_init(model[1].weight, NORMAL)
        init_model(model, NORMAL, overrides={"3.w*": init_method_normal(0.5)})
        return weights(model)

    expected = initialised(build())
    with building(scheme):
        model = accel.to_device(build())
    assert_close(initialised(shard_with_fsdp2(model) if scheme == "fsdp2" else model), expected, 0)
    assert [expected[f"{index}.weight"].std().item() for index in "023"] == pytest.approx([0.02, 0.02, 0.5], rel=0.03)
    assert (expected["1.weight"] == 1).all()
    assert not any(tensor.any() for tensor in (expected["2.bias"], expected["0.weight"][1]))
    correlations = torch.stack([expected[f"{index}.weight"].flatten() for index in "023"]).corrcoef()
    assert (correlations - torch.eye(3)).abs().max() < 0.03
    with pytest.raises(ValueError, match="No parameter matches"):
        init_model(model, NORMAL, overrides={"head.*": None})


@two
def test_pipeline_stages_get_their_own_streams_from_keys():
    accel.set_seed(0)
    alone = [get_linear_layer(4, 4, nn.init.xavier_normal_, key=f"layer{index}").weight for index in range(2)]
    accel.set_seed(0)
    with no_collectives():
        mine = get_linear_layer(4, 4, nn.init.xavier_normal_, key=f"layer{accel.rank()}").weight
    assert torch.equal(mine, alone[accel.rank()])
    assert not torch.equal(mine, alone[1 - accel.rank()])


@pytest.mark.accel("cpu", ranks=2)
def test_what_only_other_ranks_hold_is_never_dropped_silently(shared_tmp_path):
    stage = nn.ModuleDict({f"stage{accel.rank()}": nn.Linear(2, 2)})
    for export in (
        accel.EMA(stage).full_state_dict,
        lambda **options: accel.get_trainable_state_dict(stage, **options),
    ):
        with pytest.raises(accel.ShardingError, match="all_ranks=True"):
            export()
        assert_close(export(all_ranks=True), stage.state_dict(), 0)
    with pytest.raises(ValueError, match="only rank 0 writes"):
        accel.save(0, shared_tmp_path / f"rng-{accel.rank()}.pt")


@pytest.mark.accel("cpu")
def test_a_fabric_wrapper_is_seen_through_and_its_version_1_checkpoints_open():
    fabric = pytest.importorskip("lightning_fabric").Fabric(accelerator="cpu", devices=1)
    model = small_model()
    wrapped = fabric.setup(model)
    assert accel.unwrap_model(wrapped) is model
    assert_close(accel.get_trainable_state_dict(wrapped), model.state_dict(), 0)
    assert_close(accel.EMA(nn.Sequential(wrapped)).full_state_dict(), nn.Sequential(model).state_dict(), 0)
    from_folder, from_dict = accel.EMA(wrapped), accel.EMA(wrapped)
    from_folder.load(FIXTURES / "ema-v1-fabric")
    from_dict.load_state_dict(torch.load(FIXTURES / "ema-state-v1-fabric.pt"))
    for ema in (from_folder, from_dict):
        assert_close(ema.full_state_dict(), small_model(1).state_dict(), 0)
