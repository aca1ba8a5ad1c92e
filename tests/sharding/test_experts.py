"""Under DeepSpeed's expert parallelism, results equal those of one process that holds every expert."""

import pytest
import torch
from torch import nn

import accel
from engines import assert_close, no_collectives, zero_config
from support import FIXTURES

pytestmark = [pytest.mark.usefixtures("expert_groups_forgotten"), pytest.mark.filterwarnings("ignore:.*default order")]
NORMAL = accel.nn.init_method_normal(0.3)
EXPERT = "0.deepspeed_moe.experts.deepspeed_experts.{}.weight"


@pytest.fixture
def expert_groups_forgotten(deepspeed_forgotten):
    from deepspeed.utils import groups

    yield
    for name, value in vars(groups).items():
        if name.startswith("_EXPERT") and isinstance(value, dict):
            value.clear()


def mixture(ranks, seed=0):
    from deepspeed.moe.layer import MoE

    model = nn.Sequential(MoE(4, nn.Linear(4, 4), num_experts=4, ep_size=ranks, use_rts=False, drop_tokens=False))
    accel.set_seed(seed)
    accel.nn.init_model(model, NORMAL)
    return accel.to_device(model)


def engine_of(model, scheme, dtype=torch.float32):
    import deepspeed
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    optimizer = torch.optim.SGD(split({"params": list(model.parameters()), "name": "all"}), lr=0.0)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=zero_config(scheme, dtype))[0]


def assert_holds_its_share(model, whole):
    """DeepSpeed's own rule: rank r of two has experts 2r and 2r + 1."""
    for local in range(2):
        ours, theirs = EXPERT.format(local), EXPERT.format(2 * (accel.rank() % 2) + local)
        assert torch.equal(model.state_dict()[ours].cpu(), whole[theirs])


@pytest.mark.accel("cpu", ranks=[2, 4])
@pytest.mark.parametrize("scheme", ["zero0", "zero1", "zero2"])
def test_every_expert_is_there_under_its_global_name(scheme, shared_tmp_path):
    whole, other = mixture(1), mixture(1, seed=1)
    expected, model = whole.state_dict(), mixture(2)
    early = accel.EMA(model)
    engine = engine_of(model, scheme)
    ema = accel.EMA(engine, master_weights=True)
    assert_holds_its_share(model, expected)
    with no_collectives():
        assert accel.count_parameters(engine) == accel.count_parameters(whole) == (96, 96)
    assert_close(early.full_state_dict(), expected if accel.is_rank_0() else {}, 0)
    assert_close(ema.full_state_dict(all_ranks=True), expected, 0)
    assert_close(accel.get_trainable_state_dict(engine, all_ranks=True), expected, 0)
    ema.save(shared_tmp_path)
    loaded = accel.EMA(other)
    loaded.load(shared_tmp_path)
    assert_close(loaded.full_state_dict(all_ranks=True), expected, 0)
    ema.copy_to(other)
    assert_close(other.state_dict(), expected, 0)

    changed = mixture(1, seed=2)
    accel.EMA(changed).save(shared_tmp_path)
    ema.load(shared_tmp_path)
    with ema.applied():
        assert_holds_its_share(model, changed.state_dict())
    assert_holds_its_share(model, expected)
    for source, state in ((ema, changed.state_dict()), (accel.EMA(whole), expected)):
        source.copy_to(engine)
        engine.backward(engine(torch.ones(8, 4))[0].sum())
        engine.step()
        assert_holds_its_share(model, state)


@pytest.mark.accel("cpu", ranks=[2, 4])
@pytest.mark.parametrize("scheme", ["zero0", "zero2"])
def test_an_edit_of_an_expert_reaches_its_replicas_only(scheme):
    expected, model = mixture(1).state_dict(), mixture(2)
    for prepare in (lambda: None, lambda: engine_of(model, scheme)):
        prepare()
        with accel.gathered(*model.parameters(), write=True):
            pass
        assert_holds_its_share(model, expected)
    with accel.gathered(*model.parameters(), write=True) as wholes:
        for whole in wholes:
            whole.fill_(accel.rank())
    assert (model.state_dict()[EXPERT.format(1)] == accel.rank() % 2).all()
    assert not model[0].deepspeed_moe.gate.wg.weight.any()


@pytest.mark.accel("cpu", "npu", ranks=2)
def test_one_ranks_experts_are_not_saved_as_the_model(shared_tmp_path):
    model, path = engine_of(mixture(2), "zero0").module, shared_tmp_path / "model.pt"
    copies = {name: value.clone() for name, value in model.state_dict().items()}
    for state in (model.state_dict(), model.state_dict(keep_vars=True), copies):
        with pytest.raises(accel.ShardingError, match="get_trainable_state_dict"):
            accel.save(state, path)
    accel.save(accel.get_trainable_state_dict(model, all_ranks=True), path)
    assert_close(torch.load(path), mixture(1).cpu().state_dict(), 0)


@pytest.mark.accel("cpu", ranks=2)
def test_version_1_checkpoints_with_a_folder_for_each_ranks_experts_open():
    model = mixture(2)
    own = [torch.distributed.new_group([rank]) for rank in range(2)][accel.rank()]
    ema = accel.EMA(model)
    ema.load(FIXTURES / "ema-v1-experts" / str(accel.rank()), group=own)
    ema.copy_to(model)
    assert all((value == 1 + accel.rank()).all() for value in model.state_dict().values())


@pytest.mark.accel("cpu", ranks=4)
def test_experts_whose_place_is_undecided_are_not_exported():
    from deepspeed.moe.layer import MoE

    model = MoE(4, nn.Linear(4, 4), num_experts=4, ep_size=2)
    with pytest.warns(accel.AccelWarning, match="default order"), pytest.raises(accel.ShardingError, match="not yet"):
        accel.get_trainable_state_dict(model)


@pytest.mark.accel("cpu", ranks=4)
@pytest.mark.parametrize("scheme", ["zero1", "zero3"])
def test_autoep_stacks_of_experts_are_put_together(scheme, shared_tmp_path):
    import deepspeed
    from transformers import MixtralConfig, MixtralForCausalLM

    pytest.importorskip("deepspeed.module_inject.auto_ep")

    def build(ranks):
        accel.set_seed(0)
        sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        model = MixtralForCausalLM(
            MixtralConfig(num_attention_heads=2, num_key_value_heads=2, num_local_experts=4, **sizes)
        )
        down = model.model.layers[0].mlp.experts.down_proj.detach().clone()
        autoep = {"enabled": True, "autoep_size": ranks, "preset_model": "mixtral", "use_grouped_mm": False}
        optimizer = {"type": "Adam", "params": {"torch_adam": True}}
        config = zero_config(scheme, settings={"expert_parallel": autoep, "optimizer": optimizer})
        return deepspeed.initialize(model=model, config=config)[0], down

    (whole, down), (engine, _) = build(1), build(2)
    ema, name = accel.EMA(engine, master_weights=True), "model.layers.0.mlp.experts.w2"
    assert accel.count_parameters(engine) == accel.count_parameters(whole)
    assert torch.equal(ema.full_state_dict(all_ranks=True)[name], down)
    ema.save(shared_tmp_path)
    for each in (whole, engine):
        accel.set_seed(1)
        accel.nn.init_model(each, NORMAL, overrides={"*w1": nn.init.uniform_, "*inv_freq": None, "*tokens_per*": None})
    assert_close(*(accel.get_trainable_state_dict(each, all_ranks=True) for each in (engine, whole)), 0)
    loaded = accel.EMA(whole)
    loaded.load(shared_tmp_path)
    loaded.copy_to(engine)
    assert torch.equal(accel.get_trainable_state_dict(engine, all_ranks=True)[name], down)
