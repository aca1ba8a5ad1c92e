"""Runs first in each Python that the tests start, and saves a quarter of the time of those that import torch.

That time goes to searching torch's own objects for garbage, during the import and again on exit. Whatever a script
makes after the import is still collected on exit, so crashes and hangs there still show.
"""

import gc
import sys


def _freeze_while_torch_loads(phase, details):
    spec = getattr(sys.modules.get("torch"), "__spec__", None)
    if getattr(spec, "_initializing", False):
        gc.freeze()
    elif spec is not None:
        gc.callbacks.remove(_freeze_while_torch_loads)  # Tracers and torch.compile would otherwise meet it.
        gc.set_threshold(100_000, 20, 20)


gc.callbacks.append(_freeze_while_torch_loads)
