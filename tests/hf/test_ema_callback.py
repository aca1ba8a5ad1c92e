import pytest
import torch

import accel
from engines import assert_close, averaged, weights, zero_config
from support import BACKENDS


def tiny_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(
        GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0)
    )


@pytest.mark.accel("cpu", "npu", ranks=2)
@pytest.mark.usefixtures("deepspeed_forgotten")
def test_under_zero3(shared_tmp_path):
    config = {**zero_config(), "gradient_clipping": "auto", "train_micro_batch_size_per_gpu": "auto"}
    check_trainer(shared_tmp_path, deepspeed=config, use_cpu=accel.get_device().type == "cpu")


@pytest.mark.accel(*BACKENDS)
def test_alone(shared_tmp_path):
    check_trainer(shared_tmp_path)


def check_trainer(folder, **options):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    tokens, history = torch.arange(8), []
    data, plain = [{"input_ids": tokens, "labels": tokens}] * 2, tiny_gpt2()

    class Record(TrainerCallback):
        def on_step_end(self, args, state, control, model, **others):
            history.append(weights(model))

        on_train_begin = on_step_end

    def train(name, *callbacks, resume=None):
        model, callback = tiny_gpt2(), accel.hf.EMACallback(0.7)
        timing = {"max_steps": 4, "save_steps": 2, "eval_steps": 2, "eval_strategy": "steps", "disable_tqdm": True}
        arguments = TrainingArguments(str(folder / name), learning_rate=0.01, report_to=[], **timing, **options)
        trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data, callbacks=[callback, *callbacks])
        trainer.train(resume)
        return trainer, callback.ema

    trainer, ema = train("first", Record())
    state = ema.full_state_dict(all_ranks=True)
    assert_close({name: state[name] for name in history[0]}, averaged(history, [0.7] * 4))
    assert_close(weights(trainer.model), history[-1], 0)
    plain.load_state_dict(state)
    logged = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry][-1]
    logits = plain(tokens[None]).logits
    torch.testing.assert_close(torch.from_numpy(trainer.predict(data).predictions[:1]), logits, atol=1e-5, rtol=1e-4)
    assert logged == trainer.evaluate()["eval_loss"]
    _, resumed = train("elsewhere", resume=str(folder / "first" / "checkpoint-2"))
    assert_close(resumed.full_state_dict(all_ranks=True), state, 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decay": 5}, "decay must be"),
        ({"every": 0}, "every must be"),
        ({"buffers": "copy"}, "buffers must be"),
        ({"warm_up": True}, "warm_up"),
        ({"device": "gpu"}, "gpu"),
    ],
)
def test_bad_options_are_refused_when_the_callback_is_built(options, message):
    with pytest.raises(accel.ArgumentError, match=message):
        accel.hf.EMACallback(**options)


def test_checking_the_options_draws_no_random_numbers_and_opens_no_device():
    before = torch.get_rng_state()
    callback = accel.hf.EMACallback(0.5, master_weights=True, buffers="average", device="cuda:99")
    assert callback.ema is None
    assert torch.equal(torch.get_rng_state(), before)


def test_a_trainer_that_works_differently_inside_is_reported(tmp_path):
    from transformers import Trainer, TrainingArguments

    def train(kind, resume=None):
        data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}]
        timing = {"max_steps": 2, "save_steps": 1, "eval_steps": 1, "eval_strategy": "steps", "disable_tqdm": True}
        arguments = TrainingArguments(str(tmp_path / kind.__name__), report_to=[], use_cpu=True, **timing)
        callbacks = [accel.hf.EMACallback()]
        kind(tiny_gpt2(), arguments, train_dataset=data, eval_dataset=data, callbacks=callbacks).train(resume)

    class Renamed(Trainer):
        _save_checkpoint = None

    class SavesAnotherWay(Trainer):
        def _maybe_log_save_evaluate(self, *arguments, **options):
            Trainer._save_checkpoint(self, self.model, None)
            self.callback_handler.on_save(self.args, self.state, self.control)

    class EvaluatesAnotherWay(Trainer):
        def _evaluate(self, *arguments, **options):
            return Trainer.evaluate(self)

    class HidesTheFolder(Trainer):
        def train(self, resume_from_checkpoint):
            begin = self.callback_handler.on_train_begin

            def begin_without_folder(*arguments, self=self, resume_from_checkpoint=None):
                return begin(*arguments)

            self.callback_handler.on_train_begin = begin_without_folder
            super().train(resume_from_checkpoint)

    class SavesElsewhere(Trainer):
        def _save_checkpoint(self, model, trial, **options):
            self.save_model(str(tmp_path / "elsewhere"))

    train(Trainer)
    for kind, resume, message in (
        (Renamed, None, "has no _save_checkpoint"),
        (SavesAnotherWay, None, "without the averages"),
        (EvaluatesAnotherWay, None, "evaluated the live weights"),
        (HidesTheFolder, str(tmp_path / "Trainer" / "checkpoint-1"), "from which folder"),
    ):
        with pytest.raises(accel.AccelError, match=message):
            train(kind, resume)
    with pytest.warns(accel.AccelWarning, match="saved nothing in"):
        train(SavesElsewhere)
