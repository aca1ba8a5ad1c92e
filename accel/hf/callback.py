"""An EMA for the transformers Trainer."""

import functools
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from accel.ema.average import EMA
from accel.errors import AccelError, AccelWarning, ArgumentError, require_extra

with require_extra("hf"):
    import transformers
    from transformers import Trainer, TrainerCallback

_FOLDER = "ema"


class EMACallback(TrainerCallback):
    """Keeps an ``accel.EMA`` under the transformers Trainer, and saves and resumes it with each checkpoint.

    Every rank must pass one to its Trainer. During training it raises ``AccelError`` if the Trainer saves, evaluates or
    resumes in a way that leaves the averages out.

    Args:
        decay: That of ``accel.EMA``.
        evaluate: Run ``evaluate()`` and ``predict()`` on the averages instead of the live weights.
        **options: Further keywords of ``accel.EMA``.

    Attributes:
        ema: The ``accel.EMA``, or None until training has begun.

    Raises:
        ArgumentError: ``accel.EMA`` refuses ``decay`` or an option.
    """

    def __init__(self, decay: float = 0.999, *, evaluate: bool = True, **options: Any) -> None:
        _check_options(decay, **options)
        self.ema: EMA | None = None
        self._build: Callable[..., EMA] = functools.partial(EMA, decay=decay, **options)
        self._evaluate = evaluate
        self._trainer: Any = None
        self._swapped = False
        self._saved_step: int | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **others: Any) -> None:
        trainer, resumed_from = _running_trainer()
        for name in ("_save_checkpoint", "_get_output_dir"):  # Private methods, in transformers/trainer.py.
            if not callable(getattr(trainer, name, None)):
                raise _unknown_trainer(f"has no {name}()")
        if resumed_from is True or (state.global_step and not resumed_from):
            raise _unknown_trainer("resumed without showing from which folder")
        self.ema = self._build(model)
        self._saved_step = None
        if resumed_from:
            self.ema.load(Path(resumed_from) / _FOLDER)
        if trainer is self._trainer:  # A second train(). Its methods are wrapped already.
            return
        trainer._save_checkpoint = self._with_averages(trainer._save_checkpoint)
        if self._evaluate:
            trainer.evaluate = self._on_averages(trainer.evaluate)
            trainer.predict = self._on_averages(trainer.predict)
        self._trainer = trainer

    def _on_averages(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a method so that the model holds the averages while it runs. Callbacks are told only afterwards."""

        @functools.wraps(method)
        def swapped(*arguments: Any, **options: Any) -> Any:
            if self._swapped or self.ema is None:  # evaluate() calls itself for a dict of datasets.
                return method(*arguments, **options)
            self._swapped = True
            try:
                with self.ema.applied():
                    return method(*arguments, **options)
            finally:
                self._swapped = False

        return swapped

    def on_evaluate(self, args: Any, state: Any, control: Any, *metrics: Any, **others: Any) -> None:
        if self._evaluate and not self._swapped and self._is_ours(state):
            raise _unknown_trainer("evaluated the live weights, bypassing its evaluate() and predict()")

    on_predict = on_evaluate

    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._saved_step != state.global_step and self._is_ours(state):
            raise _unknown_trainer("saved a checkpoint without the averages, bypassing its _save_checkpoint()")

    def _is_ours(self, state: Any) -> bool:
        return self._trainer is not None and state is self._trainer.state

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        assert self.ema is not None
        self.ema.update()

    def _with_averages(self, save_checkpoint: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap ``_save_checkpoint`` to save the averages first. By on_save(), it has deleted older checkpoints."""

        def save(model: Any, trial: Any, *arguments: Any, **options: Any) -> Any:
            assert self.ema is not None
            step = self._trainer.state.global_step
            checkpoint = Path(self._trainer._get_output_dir(trial)) / f"checkpoint-{step}"
            self.ema.save(checkpoint / _FOLDER)
            self._saved_step = step
            result = save_checkpoint(model, trial, *arguments, **options)
            if self._trainer.args.should_save and [path.name for path in checkpoint.glob("*")] == [_FOLDER]:
                message = f"The Trainer saved nothing in {checkpoint}. To resume, move {_FOLDER}/ into its checkpoint."
                warnings.warn(message, AccelWarning, stacklevel=2)
            return result

        return save

    def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self.ema is not None and args.load_best_model_at_end and state.best_model_checkpoint:
            self.ema.load(Path(state.best_model_checkpoint) / _FOLDER)


def _check_options(decay: float, device: Any = None, **options: Any) -> None:
    """Let an EMA of one number refuse bad options now, not after the model and the data have loaded."""
    try:
        if device is not None:
            torch.device(device)  # Only parsed: averages on it would take the card.
        EMA(torch.nn.ParameterList([torch.zeros(1, device="cpu")]), decay, **options)
    except AccelError:
        raise
    except (TypeError, RuntimeError) as error:
        raise ArgumentError(f"EMACallback takes the options of accel.EMA, but {error}. Correct them.") from error


def _unknown_trainer(fault: str) -> AccelError:
    return AccelError(
        f"EMACallback cannot follow this Trainer (transformers {transformers.__version__}), which {fault}. "
        "Use a release of transformers that accel supports, or call accel.EMA from a callback of your own."
    )


def _running_trainer() -> tuple[Any, Any]:
    """The Trainer and the folder that it resumed from, found on the call stack: callbacks are given neither."""
    frame: Any = sys._getframe()
    while frame is not None:
        if isinstance(frame.f_locals.get("self"), Trainer) and "resume_from_checkpoint" in frame.f_locals:
            return frame.f_locals["self"], frame.f_locals["resume_from_checkpoint"]
        frame = frame.f_back
    raise AccelError("EMACallback works only under transformers.Trainer.train(). Use accel.EMA in other loops.")
