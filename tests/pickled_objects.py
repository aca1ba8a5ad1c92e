"""What a user's checkpoint may hold if it was saved whole. tests/test_pickles.py loads these from older releases.

To add a release's fixtures, run this with that release's accel: once with python, and once with `accel run`.
Usage: tests/pickled_objects.py tests/fixtures/pickles-NAME.gz
"""

import gzip
import os
import pickle
import sys

import torch

import accel
import accel_backends

SAMPLES = [[1, 2, 3], [4, 5], [6]]
MODULES = (accel, accel.nn, accel.data, accel.hf)


def seeded(build):
    accel.set_seed(0)
    return build(accel.nn.init_method_normal(0.5))


def backend_class(name):
    (found,) = [kind for kind in accel_backends.Backend.__subclasses__() if getattr(kind, "name", None) == name]
    return found


LIBRARY = {
    "mlp": lambda: seeded(lambda init: accel.nn.LlamaMLP(2, 3, init)),
    "linear": lambda: seeded(lambda init: accel.nn.get_linear_layer(2, 3, init)),
    "embedding": lambda: seeded(lambda init: accel.nn.get_embedding_layer(3, 2, init, padding_idx=0)),
    "normal": lambda: accel.nn.init_method_normal(0.5),
    "scaled normal": lambda: accel.nn.scaled_init_method_normal(0.5, 2),
    "batch": lambda: accel.data.get_batch({"text": [[1, 2, 3]]}),
    "pack": lambda: accel.data.pack(SAMPLES, 4),
    "concat dataset": lambda: accel.data.ConcatDataset(SAMPLES, 4, progress=False),
    "concatenator": lambda: accel.data.Concatenator(4, seed=3, pad_token_id=9),
    "callback": lambda: accel.hf.EMACallback(0.5),
    "errors": lambda: {name: getattr(accel, name)("why") for name in accel.__all__ if name.endswith(("Error", "ning"))},
    "names": lambda: {(each.__name__, name): getattr(each, name) for each in MODULES for name in each.__all__},
    "backend": accel.get_backend,
    "backends": lambda: {name: backend_class(name)() for name in ("cpu", "cuda", "hpu", "npu")},
    "verdict": lambda: accel_backends.Verdict(False, "reason", "remedy"),
}
REDIRECTED = {
    "tensor type": lambda: torch.cuda.FloatTensor,
    "stream": lambda: torch.cuda.Stream(),
    "event": lambda: torch.cuda.Event(),
    "properties": lambda: torch.cuda.get_device_properties(0),
    "device context": lambda: torch.cuda.device(0),
}

if __name__ == "__main__":
    pickles = {}
    for name, build in (REDIRECTED if os.environ.get("ACCEL_RUN") else LIBRARY).items():
        try:
            pickles[name] = pickle.dumps(build(), protocol=2)  # The protocol of torch.save.
        except (AttributeError, pickle.PicklingError) as error:
            print(f"This release cannot pickle the {name}: {error}")
    with gzip.GzipFile(sys.argv[1], "wb", mtime=0) as file:
        pickle.dump(pickles, file, protocol=4)
