"""Objects that earlier releases pickled still load and work. tests/pickled_objects.py wrote the fixtures."""

import gzip
import io
import pickle

import numpy as np
import pytest
import torch

import accel
from pickled_objects import LIBRARY, SAMPLES
from support import FIXTURES, python

RELEASES = ("first", "flat")  # The first release, and the last before accel/ had its layers.


def saved_by(release):
    pickles = pickle.loads(gzip.decompress((FIXTURES / f"pickles-{release}.gz").read_bytes()))
    if np.__version__.startswith("1."):  # NumPy 2 wrote them, under its new module names.
        return {name: data.replace(b"numpy._core", b"numpy.core") for name, data in pickles.items()}
    return pickles


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


def weights_from(init):
    accel.set_seed(1)
    return init(torch.empty(5))


def contents_of(rows):
    return rows.report, [(rows[row], rows.boundaries(row), rows.sample_indices(row)) for row in range(len(rows))]


def average_under_a_trainer(callback):
    from transformers import Trainer

    class Model(torch.nn.Linear):
        def forward(self, inputs):
            return {"loss": super().forward(inputs).sum()}

    torch.manual_seed(0)
    arguments = accel.hf.training_arguments(max_steps=2, learning_rate=0.1, save_strategy="no", report_to=[])
    Trainer(Model(1, 1), arguments, train_dataset=[{"inputs": torch.ones(1)}], callbacks=[callback]).train()
    return callback.ema.full_state_dict()


# What to do with each object, so that one that was loaded can be compared with one that is built now.
USES = {
    "mlp": lambda mlp: mlp(torch.ones(2)),
    "linear": lambda layer: layer(torch.ones(2)),
    "embedding": lambda layer: layer(torch.arange(3)),
    "normal": weights_from,
    "scaled normal": weights_from,
    "batch": lambda batch: batch.for_pipeline(),
    "pack": contents_of,
    "concat dataset": contents_of,
    "concatenator": lambda concatenate: concatenate({"input_ids": SAMPLES}),
    "callback": average_under_a_trainer,
    "backend": lambda backend: (backend.name, backend.collectives, backend.simulated),
    "backends": lambda backends: [(type(each), each.collectives, len(each.limits)) for each in backends.values()],
    "verdict": lambda verdict: verdict._asdict(),
}


@pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release in RELEASES for name in saved_by(release) if name in USES]
)
def test_an_old_object_works_as_a_new_one_does(release, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old, new = pickle.loads(saved_by(release)[name]), LIBRARY[name]()
    assert type(old) is type(new)
    assert plain(USES[name](old)) == plain(USES[name](new))


@pytest.mark.parametrize("release", RELEASES)
def test_every_function_class_and_error_is_found_by_its_old_path(release):
    assert saved_by(release).keys() <= {*USES, "names", "errors"}
    names = pickle.loads(saved_by(release)["names"])
    assert len(names) > 70
    for (module, name), value in names.items():
        assert value is getattr(accel if module == "accel" else getattr(accel, module.partition(".")[2]), name)
    for name, error in pickle.loads(saved_by(release)["errors"]).items():
        assert (type(error), str(error)) == (getattr(accel, name), "why")


def test_a_compiled_models_hooks_are_found_by_their_old_paths():
    """Its pickle is tied to one release of torch, so there is no fixture. These hooks are all it can hold of accel."""
    layer = torch.nn.Linear(1, 1)
    wrapper = torch.compile(layer, backend="eager")
    wrapper.register_load_state_dict_pre_hook(pickle.loads(b"caccel.compiled\n_add_prefix\n."))
    wrapper.register_state_dict_post_hook(pickle.loads(b"caccel.compiled\n_mark\n."))
    wrapper.load_state_dict({"weight": torch.full((1, 1), 2.0), "bias": torch.ones(1)})
    assert plain(list(wrapper.state_dict().values())) == [[[2.0]], [1.0]]


def test_the_trainers_saved_arguments_name_nothing_of_accels(tmp_path):
    """So training_args.bin loads with any release of accel, or none."""
    file = io.BytesIO()
    torch.save(accel.hf.training_arguments(output_dir=str(tmp_path), max_steps=7), file)
    assert b"caccel." not in file.getvalue() and b"caccel_" not in file.getvalue()
    assert b"ctransformers." in file.getvalue()
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False).max_steps == 7


def test_what_stood_for_cuda_under_accel_run_still_loads():
    code = f"""
        import gzip, pickle, torch

        for release in {RELEASES}:
            with gzip.open(f"{FIXTURES}/pickles-{{release}}-run.gz") as file:
                old = {{name: pickle.loads(data) for name, data in pickle.load(file).items()}}
            assert old["tensor type"] is torch.cuda.FloatTensor
            with old["device context"], torch.cuda.stream(old["stream"]):
                old["event"].record()
            print(old["event"].query(), old["properties"].total_memory > 0)
    """
    assert python(code, ACCEL_RUN=1).stdout == "True True\n" * 2
