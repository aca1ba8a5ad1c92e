"""Holds train.py's model on this card against the CPU. Port that script first, as docs/guide.md says."""

from train import make_batch, make_model

import accel

accel.set_seed(0)
model = accel.to_device(make_model("tiny"))  # Not sharded: compare needs the whole model on one card.
tokens = accel.to_device(make_batch(model, 512))
with accel.autocast():
    print(accel.compare(model, tokens, labels=tokens))
