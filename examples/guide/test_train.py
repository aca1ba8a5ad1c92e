"""Runs train.py's loop on simulated cards. It passes once the script has been ported as docs/guide.md says."""

import pytest
from train import train


@pytest.mark.accel("h100", "gaudi2", "ascend910b", ranks=2, strict_in="transformers")
def test_the_loss_falls():
    losses = train("tiny", length=512, steps=4)
    assert losses[-1] < losses[0]
