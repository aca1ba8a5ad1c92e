"""Any sequence of calls, on any small model and layout, gives what one process gives in float64."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import accel
from engines import Training, assert_close, batch

LAYOUTS = {
    "plain": {},
    "ddp": {},
    "zero0": {},
    "zero1": {"round_robin_gradients": True},
    "zero2": {"round_robin_gradients": True},
    "zero3": {"sub_group_size": 5},
    "zero3-persistent": {},
    "zero3-offload": {},
    "fsdp2": {},
}
CALLS = ["step", "update", "forward", "applied", "edit", "failed edit", "copy_to", "resume", "save", "teacher"]
# The engines give each parameter memory of its own, or refuse to share it.
KEEP_SHARED_MEMORY = ("plain", "ddp")


def build(width, tie, frozen, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(7, width), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, width))
    if tie:
        model[3].weight = model[2].weight if tie == "tied" else nn.Parameter(model[2].weight.data)
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    return model


class Reference:
    """The same model and its average, with nothing from accel."""

    def __init__(self, model, tie):
        self.model = copy.deepcopy(model).double()
        if tie == "shared":
            self.model[3].weight.data = self.model[2].weight.data
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.trained = [
            name for name, each in self.model.named_parameters(remove_duplicate=False) if each.requires_grad
        ]
        self.averages = {name: self.live()[name] for name in self.trained}

    def live(self):
        return {name: value.clone() for name, value in self.model.state_dict().items()}

    def averaged(self):
        return {**self.live(), **self.averages}

    def output(self, state):
        return torch.func.functional_call(self.model, state, batch(0).double(), tie_weights=False).detach().float()

    def step(self, number):
        (self.model(batch(number).double()) - 1).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def state_of(model):
    named = dict(model.named_parameters(remove_duplicate=False))
    with accel.gathered(*named.values()) as wholes:
        return {name: whole.detach().clone() for name, whole in zip(named, wholes, strict=True)}


@pytest.mark.accel("cpu", ranks=[1, 2, 3])
@pytest.mark.parametrize("scheme", LAYOUTS)
def test_any_sequence_of_calls_matches_one_process(scheme, shared_tmp_path):
    @settings(max_examples=6)
    @given(
        width=st.sampled_from([3, 5, 1, 2]),
        tie=st.sampled_from(["shared", "tied", None] if scheme in KEEP_SHARED_MEMORY else ["tied", None]),
        frozen=st.sets(st.sampled_from(["0.weight", "0.bias", "3.bias"])),
        master_weights=st.booleans(),
        calls=st.permutations([*CALLS, "step", "step", "update", "update"]),
        edited=st.sampled_from(["0.weight", "2.weight", "2.bias", "3.bias"]),
    )
    def check(width, tie, frozen, master_weights, calls, edited):
        model = build(width, tie, frozen, seed=0)
        reference = Reference(model, tie)
        training = Training(model, scheme, **LAYOUTS[scheme])
        ema = accel.EMA(training.wrapped, 0.5, master_weights=master_weights)
        for number, call in enumerate(calls):
            if call == "step":
                training.step(number)
                reference.step(number)
            elif call == "update":
                ema.update()
                reference.averages = {
                    name: (old + reference.live()[name]) / 2 for name, old in reference.averages.items()
                }
            elif call == "forward":
                torch.testing.assert_close(training.output(), reference.output(reference.live()))
            elif call == "applied":
                with ema.applied():
                    torch.testing.assert_close(training.output(), reference.output(reference.averaged()))
            elif call == "edit":
                with accel.gathered(model.get_parameter(edited), write=True) as (whole,):
                    whole.add_(0.1 + accel.rank())
                reference.model.get_parameter(edited).data.add_(0.1)
            elif call == "failed edit":
                with (
                    pytest.raises((KeyError, accel.DistributedError)),
                    accel.gathered(*model.parameters(), write=True) as wholes,
                ):
                    for whole in wholes:
                        whole.add_(1)
                    if accel.rank() == number % accel.world_size():
                        raise KeyError
            elif call == "copy_to":
                ema.copy_to(training.wrapped)
                reference.model.load_state_dict(reference.averaged())
            elif call == "resume":
                ema.save(shared_tmp_path / "ema")
                ema = accel.EMA(training.wrapped, 0.5, master_weights=not master_weights)
                ema.load(shared_tmp_path / "ema")
            elif call == "save":
                accel.save(model.state_dict(keep_vars=True), shared_tmp_path / "model.pt")
                assert_close(torch.load(shared_tmp_path / "model.pt"), reference.live())
            elif call == "teacher":
                other = build(width, tie, frozen, seed=1)
                accel.moving_average(other, model, 0.75)
                blend = {
                    name: 0.75 * value + 0.25 * other.state_dict()[name] for name, value in reference.live().items()
                }
                reference.model.load_state_dict(blend)
        assert_close(state_of(model), reference.live())
        assert_close(ema.full_state_dict(all_ranks=True), reference.averaged())

    check()
