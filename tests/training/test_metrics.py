import numpy as np
import pytest
import torch

import accel
from engines import no_collectives
from support import BACKENDS

pytestmark = pytest.mark.accel(*BACKENDS, "hpu-lazy", ranks=2)


def test_losses_are_weighted_by_tokens_with_one_collective_and_one_line(capsys):
    logger, device = accel.LossLogger(2), accel.get_device()
    loss, tokens = [(4.0, 1), (2.0, 3)][accel.rank()]
    for step in (2, 4):
        with no_collectives():
            nothing = torch.tensor(0, device=device)
            assert logger.update({"loss": nothing / nothing}, tokens=nothing) is None
        losses = {"loss": torch.tensor(loss * step, dtype=torch.bfloat16, device=device, requires_grad=True)}
        with pytest.raises(AssertionError), no_collectives() as profile:
            averages = logger.update({"gate": 0.25, **losses} if accel.rank() else losses, tokens=tokens)
        assert sum(event.name.startswith("c10d") for event in profile.events()) == 1
        assert averages == {"loss": 2.5 * step, "gate": 0.25}
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
    assert lines == (["step 2 | loss 5 | gate 0.25", "step 4 | loss 10 | gate 0.25"] if accel.is_rank_0() else [])


def test_numbers_of_any_kind_and_real_nans():
    logger = accel.LossLogger(1, quiet=True)
    assert logger.update({"loss": np.float64(1.0) if accel.rank() else 0}) == {"loss": 0.5}
    assert logger.update({"loss": float("nan") if accel.rank() else 3}, tokens=1 - accel.rank()) == {"loss": 3}
    assert np.isnan(logger.update({"loss": float("nan") if accel.rank() else 3})["loss"])
    with pytest.raises(ValueError, match="Reduce it first"):
        logger.update({"loss": torch.ones(2)})


def test_separate_groups_print_once_between_them(capsys):
    groups = [torch.distributed.new_group([rank]) for rank in range(2)]
    assert accel.LossLogger(1, group=groups[accel.rank()]).update({"own": accel.rank()}) == {"own": accel.rank()}
    assert accel.all_reduce(capsys.readouterr().out.count("step 1")) == 1


def test_autocast_and_a_token_count_on_the_host_change_nothing():
    loss = torch.tensor(2.3456, device=accel.get_device())
    for tokens in (torch.tensor(1001), torch.tensor(1001).to(loss.device)):
        with accel.autocast():
            assert accel.LossLogger(1, quiet=True).update({"loss": loss}, tokens=tokens)["loss"] == pytest.approx(
                2.3456
            )
