"""Each of DeepSpeed's options that changes where values live gives right results, or is refused by name."""

import pytest
import torch
from torch import nn

import accel
from engines import (
    Training,
    assert_close,
    assert_every_call_is_right,
    batch,
    building,
    fill,
    small_model,
    weights,
    zero_config,
)

three = pytest.mark.accel("cpu", ranks=3)
two = pytest.mark.accel("cpu", ranks=2)
OFFLOADED = {"device": "cpu", "pin_memory": False}
OPTIONS = {
    "zero0": ("zero0", {}),
    "zero1 round robin": ("zero1", {"round_robin_gradients": True}),
    "zero2 round robin": ("zero2", {"round_robin_gradients": True}),
    "zero2 aligned": ("zero2", {"parameter_alignment": True}),
    "zero2 aligned round robin": ("zero2", {"parameter_alignment": True, "round_robin_gradients": True}),
    "zero2 offload": ("zero2", {"offload_optimizer": OFFLOADED}),
    "zero2 offload round robin": ("zero2", {"offload_optimizer": OFFLOADED, "round_robin_gradients": True}),
    "zero1 fp32 gradients": ("zero1", {"settings": {"data_types": {"grad_accum_dtype": "fp32"}}}),
    "zero3 sub-groups": ("zero3", {"sub_group_size": 3}),
    "zero3 offload": ("zero3-offload", {"offload_optimizer": OFFLOADED}),
    "zero3 all-reduce": ("zero3", {"stage3_use_all_reduce_for_fetch_params": True}),
    "zero3 whole modules": ("zero3", {"stage3_module_granularity_threshold": 1000}),
    "zero3 partly persistent": ("zero3-persistent", {"stage3_model_persistence_threshold": 20}),
}


def skip_unless_deepspeed_has(*options):
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    known = {name for key, field in DeepSpeedZeroConfig.model_fields.items() for name in (key, field.alias)}
    if missing := set(options) - known - {"settings"}:
        pytest.skip(f"this DeepSpeed has no {missing}")


def skip_if_distribute_refuses(options):
    try:
        accel.distribute(
            small_model,
            lambda model: torch.optim.SGD(model.parameters()),
            "zero3",
            options={"zero_optimization": options},
        )
    except accel.ArgumentError as error:
        assert "adds the padding" in str(error)
        pytest.skip("this DeepSpeed adds one parameter's padding to the next")


@three
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_every_call_is_right(name, dtype, tolerance, shared_tmp_path):
    scheme, options = OPTIONS[name]
    skip_unless_deepspeed_has(*options)
    if name == "zero3 all-reduce":
        skip_if_distribute_refuses(options)
    assert_every_call_is_right(Training.of_small_model(scheme, dtype, **options), shared_tmp_path, tolerance)


@pytest.mark.accel("cpu", ranks=4)
def test_mics_is_right(shared_tmp_path, monkeypatch):
    import deepspeed

    def one_by_one(outputs, inputs, group, async_op):
        for output, shard in zip(outputs, inputs, strict=True):
            work = torch.distributed.all_gather_into_tensor(output, shard, group, async_op=True)
            work.wait()
        return work

    skip_unless_deepspeed_has("mics_shard_size")
    deepspeed.init_distributed()
    monkeypatch.setattr(deepspeed.comm, "all_gather_coalesced", one_by_one)  # gloo cannot coalesce.
    with deepspeed.zero.MiCS_Init(config_dict_or_path=zero_config(mics_shard_size=2)):
        model = small_model()
    assert_every_call_is_right(Training(model, "zero3", mics_shard_size=2), shared_tmp_path)


@pytest.mark.accel("cpu", ranks=4)
def test_shards_that_do_not_add_up_are_refused():
    import deepspeed

    pair = [torch.distributed.new_group(ranks) for ranks in ([0, 1], [2, 3])][accel.rank() // 2]
    with deepspeed.zero.Init(data_parallel_group=pair, config_dict_or_path=zero_config()):
        model = small_model()
    assert_close(weights(model), small_model().state_dict(), 0)
    model[0].weight.ds_process_group = torch.distributed.group.WORLD  # What MiCS reports.
    for call in (accel.EMA, lambda model: accel.nn.init_model(model, accel.nn.init_method_normal(1))):
        with pytest.raises(accel.ShardingError, match="do not add up"):
            call(model)


@two
@pytest.mark.parametrize("scheme", ["zero2", "zero3"])
def test_an_fp32_copy_that_holds_other_values_is_not_written_through(scheme):
    training = Training.of_small_model(scheme, torch.bfloat16)
    weight, optimizer, before = training.model[0].weight, training.engine.optimizer, weights(training.model)
    if scheme == "zero3":
        optimizer.grad_position[optimizer.get_param_id(weight)][1] += 1
    else:
        weight.data = before["0.weight"] = weight.data.flip(0)
    for call in (lambda: fill(training.model, 1.0), lambda: accel.EMA(training.model).copy_to(training.model)):
        with pytest.raises(accel.ShardingError, match="does not hold its values"):
            call()
        if scheme == "zero2":  # Unsharded ranks need not call copy_to together, so each finds out for itself.
            break
    assert_close(weights(training.model), before, 0)


@two
@pytest.mark.parametrize("scheme", ["zero0", "zero2"])
def test_an_edit_through_data_can_be_made_to_last(scheme):
    training = Training.of_small_model(scheme, torch.bfloat16, lr=0.0)
    training.model[0].weight.data.fill_(2)
    with accel.gathered(training.model[0].weight, write=True):
        pass
    training.step(0)
    assert (weights(training.model)["0.weight"] == 2).all()


@pytest.mark.accel("cpu")
@pytest.mark.parametrize("end", [lambda training: training.model.float(), lambda training: training.engine.destroy()])
def test_a_model_that_has_outlived_its_engine_and_process_group_can_be_written(end):
    training = Training.of_small_model("zero2", torch.bfloat16)
    ema, averages = accel.EMA(training.model), weights(training.model)
    end(training)
    for parameter in training.model.parameters():
        parameter.data = torch.ones_like(parameter)
    group = training.engine.optimizer.real_dp_process_group[0] = torch.distributed.new_group()
    torch.distributed.destroy_process_group(group)
    ema.copy_to(training.model)
    assert_close(training.model.state_dict(), averages, 0)


@two
def test_the_fp32_copy_is_found_though_a_second_engine_was_built_since():
    student, _ = (Training.of_small_model("zero0", torch.bfloat16, lr=0.0) for _ in range(2))
    fill(student.model, 2.0)
    student.step(0)
    assert all((value == 2).all() for value in weights(student.model).values())


@two
@pytest.mark.parametrize("engine", ["upstream", "two registries, as in Intel's fork", "no optimizer"])
def test_applied_restores_weights_that_are_being_prefetched(engine):
    import deepspeed
    from deepspeed.runtime.zero.partitioned_param_coordinator import InflightParamRegistry

    with building("zero3"):
        model = small_model()
    ema = accel.EMA(model)
    fill(model, 1.0)
    wrapped = deepspeed.initialize(model=model, config=zero_config())[0] if engine == "no optimizer" else None
    wrapped = wrapped or Training(model, "zero3").engine
    registry = model.ds_inflight_param_registry
    registry = registry if isinstance(registry, InflightParamRegistry) else registry[False]
    if "fork" in engine:
        model.ds_inflight_param_registry = {True: InflightParamRegistry(), False: registry}
    with ema.applied():
        weight = model[2].weight
        registry[weight] = weight.all_gather_coalesced([weight])
        assert weight.ds_status.name == "INFLIGHT"
    with torch.no_grad():
        torch.testing.assert_close(wrapped(batch(0)), 5 * (batch(0).sum(1, keepdim=True) + 1).tanh() + 1)


def test_the_other_options_leave_the_weights_where_they_are():
    """A new option fails this test until someone has looked at it."""
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    tested = """stage round_robin_gradients parameter_alignment offload_param offload_optimizer sub_group_size
        cpu_offload cpu_offload_param use_all_reduce_for_fetch_params module_granularity_threshold leaf_module
        mics_shard_size param_persistence_threshold model_persistence_threshold prefetch_bucket_size"""
    refused = "zero_hpz_partition_size zero_quantized_nontrainable_weights zenflow reflow"
    gradients_transfers_and_files = """contiguous_gradients reduce_scatter reduce_bucket_size overlap_comm
        use_multi_rank_bucket_allreduce allgather_partitions allgather_bucket_size allgather_sequential
        retain_gpu_grad_partition_until_step load_from_fp32_weights elastic_checkpoint cpu_offload_use_pin_memory
        max_live_parameters max_reuse_distance gather_16bit_weights_on_model_save ignore_unused_parameters legacy_stage1
        stage3_gather_fp16_weights_on_model_save zero_quantized_weights zero_quantized_gradients memory_efficient_linear
        pipeline_loading_checkpoint override_module_apply log_trace_cache_warnings enable_sanity_checks
        save_muon_momentum_buffer_in_memory mics_hierarchical_params_gather zeropp_loco_param compute_grad_norm"""
    seen = f"{tested} {refused} {gradients_transfers_and_files}".split()
    assert sorted(set(DeepSpeedZeroConfig.model_fields) - set(seen)) == []


@two
@pytest.mark.parametrize(
    ("owner", "mark", "value", "layout"),
    [
        (lambda weight: weight.ds_tensor, "final_location", "nvme", "NVMe"),
        (lambda weight: weight._z3_optimizer, "swap_optimizer", True, "NVMe"),
        (lambda weight: weight.ds_tensor, "ds_quant_scale", torch.ones(1), "quantised"),
        (lambda weight: weight._z3_optimizer, "zenflow", True, "ZenFlow"),
    ],
)
def test_layouts_whose_kernels_need_a_card_are_refused_by_their_marks(owner, mark, value, layout):
    model = Training.of_small_model("zero3").model
    setattr(owner(model[0].weight), mark, value)
    with pytest.raises(accel.ShardingError, match=layout):
        fill(model, 1.0)


@two
@pytest.mark.parametrize("name", ["SuperOffloadOptimizer_Stage3", "ReflowOptimizer_Stage3"])
def test_optimizers_that_step_in_the_background_are_refused_by_name(name):
    package = name.partition("Optimizer")[0].lower()
    training = Training.of_small_model("zero3")
    training.engine.optimizer.__class__ = getattr(
        pytest.importorskip(f"deepspeed.runtime.{package}.{package}_stage3"), name
    )
    with pytest.raises(accel.ShardingError, match=name):
        fill(training.model, 1.0)


@two
def test_deepcompile_is_refused():
    training = Training.of_small_model("zero3")
    if not hasattr(training.engine, "_set_deepcompile_active"):
        pytest.skip("this DeepSpeed has no DeepCompile")
    training.engine._set_deepcompile_active(True)  # Compiling for real needs CUDA.
    with pytest.raises(accel.ShardingError, match="DeepCompile"):
        fill(training.model, 1.0)


@two
@pytest.mark.parametrize("mark", ["_z3_optimizer", "ds_zero_param_process_group", "ds_id"])
def test_a_private_attribute_that_has_gone_is_an_error(mark):
    model = Training.of_small_model("zero3", torch.bfloat16).model
    kept = vars(model[0].weight).pop(mark)
    with pytest.raises(accel.ShardingError, match=r"does not know how torch .* and deepspeed"):
        accel.nn.gather_and_init(model[0].weight, accel.nn.init_method_normal(1))
    setattr(model[0].weight, mark, kept)


@pytest.mark.accel("cpu", ranks=2, fresh=True)  # AutoTP cannot be switched off again.
def test_autotp_is_counted_and_averaged_but_never_passes_for_whole(shared_tmp_path):
    import deepspeed
    from transformers import LlamaConfig, LlamaForCausalLM

    pytest.importorskip("deepspeed.runtime.tensor_parallel")
    accel.set_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes))
    count = accel.count_parameters(model)
    deepspeed.init_distributed()
    model = deepspeed.tp_model_init(model, tp_size=2, dtype=torch.float32)
    config = zero_config("zero0", settings={"tensor_parallel": {"autotp_size": 2}})
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)[0]
    weight, ema = model.model.layers[0].mlp.up_proj.weight, accel.EMA(engine)
    before = weight.detach().clone()
    assert before.shape == (8, 8)
    for call in (
        ema.full_state_dict,
        lambda: accel.get_trainable_state_dict(engine, all_ranks=True),
        lambda: accel.gathered(weight, write=True).__enter__(),
        lambda: accel.nn.init_model(model, nn.init.ones_),
    ):
        with pytest.raises(accel.ShardingError, match="AutoTP"):
            call()
    with pytest.raises(accel.ShardingError, match="belongs to one rank"):
        accel.save(model.state_dict(), shared_tmp_path / "model.pt")
    with accel.gathered(weight, write=True, group=engine.data_parallel_group):
        weight.add_(1)
    with ema.applied():
        assert torch.equal(weight, before)
    assert torch.equal(weight, before + 1)
    if hasattr(weight, "ds_autotp_universal_checkpoint_meta"):
        assert accel.count_parameters(engine) == count
    else:
        with pytest.raises(accel.ShardingError, match="AutoTP"):
            accel.count_parameters(engine)


@two
def test_megatrons_slices_are_told_from_replicas_by_their_values():
    model = small_model()
    model[0].weight.tensor_model_parallel = True  # Megatron sets it with one tensor-parallel rank too.
    fill(model, 1.0)
    assert len(accel.get_trainable_state_dict(model)) == (4 if accel.is_rank_0() else 0)
    model[0].weight.data.add_(accel.rank())
    for call in (lambda: accel.get_trainable_state_dict(model), lambda: fill(model, 0.0)):
        with pytest.raises(accel.ShardingError, match="Megatron"):
            call()
    assert (model[0].weight == 1 + accel.rank()).all()
