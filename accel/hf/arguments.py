"""TrainingArguments that suit this process's backend."""

import dataclasses
import difflib
import inspect
import warnings
from typing import Any

import torch

from accel.device.binding import get_backend, get_device, hardware_name
from accel.device.runtime import preferred_dtype, supports
from accel.distributed.startup import init_distributed
from accel.errors import AccelWarning, ArgumentError, DeviceError, require_extra, require_int, require_number
from accel.launch import ranks

with require_extra("hf"):
    import transformers
    from transformers import TrainingArguments

_FIELDS = {field.name: field.default for field in dataclasses.fields(TrainingArguments) if field.init}
_ALIASES = {"batch_size": "per_device_train_batch_size", "evaluation_strategy": "eval_strategy", "no_cuda": "use_cpu"}
_RENAMED = {*_ALIASES, "warmup_ratio", "group_by_length"}
_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}
_DEFAULTS = {"output_dir": "trainer_output", "log_on_each_node": False, "ddp_find_unused_parameters": False}


def training_arguments(
    namespace: Any = None, /, *, cls: type[TrainingArguments] = TrainingArguments, **overrides: Any
) -> TrainingArguments:
    """Build transformers' ``TrainingArguments`` with this backend's precision and collective library.

    Every rank must call. This starts the process group, if the job needs one and has none. Under ZeRO-3, call it before
    loading the model.

    Args:
        namespace: An ``argparse.Namespace``. Its None values and unrelated names are ignored.
        cls: A subclass to build instead, such as ``trl.SFTConfig``.
        **overrides: Settings of ``cls``, which win over the namespace. ``batch_size`` is the training batch of one
            device. Settings that transformers 5 renamed work under either version.

    Returns:
        An instance of ``cls``.

    Raises:
        ArgumentError: A keyword is unknown, two settings contradict each other or the backend, or ``cls`` refuses them.
        DeviceError: The chip lacks the precision that was asked for, or transformers chose another device than accel.
    """
    settings = _settings_of(cls)
    known = settings.keys() | _RENAMED
    for name in sorted(overrides.keys() - known):
        guess = "".join(f"Did you mean {match}? " for match in difflib.get_close_matches(name, known, 1))
        raise ArgumentError(
            f"{cls.__name__} has no {name} with transformers {transformers.__version__}. {guess}Correct or remove it."
        )
    added = settings.keys() - _FIELDS.keys()
    options = _translate(_from_namespace(namespace, known), added)
    keywords = _translate(overrides, added)
    if any(keywords.get(name) for name in _PRECISIONS):  # bf16=True must also cancel the namespace's --fp16.
        options.update(dict.fromkeys(_PRECISIONS, False))
    options = {**_defaults(settings), **options, **keywords}
    _choose_precision(options)
    _choose_device(options)
    try:
        arguments = cls(**options)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{cls.__name__} refuses these training arguments: {error}") from error
    _keep_to_one_device(arguments)
    return arguments


def _settings_of(cls: Any) -> dict[str, Any]:
    """The keywords that ``cls`` takes, with their defaults."""
    if not (isinstance(cls, type) and issubclass(cls, TrainingArguments)):
        raise ArgumentError(f"cls must be a subclass of TrainingArguments, such as trl.SFTConfig, but is {cls!r:.60}.")
    settings: dict[str, Any] = {}
    for base in cls.__mro__:  # An __init__ written by hand may pass **kwargs on to its base's.
        _, *parameters = inspect.signature(base.__init__).parameters.values()  # type: ignore[misc]
        named = [item for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)]
        settings = {item.name: item.default for item in named} | settings
        if len(named) == len(parameters):
            break
    return settings


def _defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """accel's defaults, except where a subclass has chosen its own. The precision always follows the chip."""
    defaults = {name: value for name, value in _DEFAULTS.items() if name in settings}
    for name in (*_DEFAULTS, "optim", "deepspeed", "ddp_timeout"):
        if isinstance(chosen := settings.get(name), (str, int)) and chosen != _FIELDS[name]:
            defaults[name] = chosen
    return defaults


def _from_namespace(namespace: Any, known: set[str]) -> dict[str, Any]:
    if namespace is None:
        return {}
    if isinstance(namespace, type) and issubclass(namespace, TrainingArguments):
        raise ArgumentError(f"Expected an argparse namespace, not a class. Pass cls={namespace.__name__}.")
    if not hasattr(namespace, "__dict__"):
        raise ArgumentError(f"Expected an argparse namespace, not {namespace!r:.60}. Pass other settings by keyword.")
    given = {name: value for name, value in vars(namespace).items() if name in known and value is not None}
    if isinstance(given.get("debug"), bool):  # A script's own --debug switch, not transformers' list of options.
        del given["debug"]
    if given.get("deepspeed") is True:  # deepspeed.add_config_arguments() makes it a switch, beside a path.
        given["deepspeed"] = getattr(namespace, "deepspeed_config", None)
        if not given["deepspeed"]:
            raise ArgumentError("--deepspeed is set but names no configuration. Pass --deepspeed_config too.")
    return given


def _translate(given: dict[str, Any], added: set[str]) -> dict[str, Any]:
    """Give each setting the name that the installed transformers knows it by. Those that a subclass ``added`` stay."""
    options = {name: value for name, value in given.items() if name not in added}
    for alias, name in _ALIASES.items():
        if alias in options:
            if name in options and options[name] != options[alias]:
                raise ArgumentError(f"{alias}={given[alias]!r} contradicts {name}={given[name]!r}. Give one of them.")
            options[name] = options.pop(alias)
    if "per_device_train_batch_size" in options:
        require_int("The batch size", options["per_device_train_batch_size"], 1)
    if "group_by_length" not in _FIELDS and options.pop("group_by_length", False):
        options["train_sampling_strategy"] = "group_by_length"
    if "warmup_ratio" in options or "warmup_steps" in options:
        ratio = options.pop("warmup_ratio", 0) or 0
        steps = options.get("warmup_steps") or 0
        require_number("warmup_steps", steps)
        if require_number("warmup_ratio", ratio) >= 1:  # transformers 5 would take 1.0 for one step.
            raise ArgumentError(f"warmup_ratio must be at least 0 and below 1, but is {ratio}. Or give warmup_steps.")
        options["warmup_steps"] = warmup = steps or ratio
        if "warmup_ratio" in _FIELDS:  # transformers 4 takes a fraction only under that name.
            options["warmup_steps"], options["warmup_ratio"] = (0, warmup) if warmup < 1 else (warmup, 0.0)
    return options | {name: given[name] for name in added & given.keys()}


def _choose_precision(options: dict[str, Any]) -> None:
    asked = any(options.get(name) for name in _PRECISIONS)
    for name, dtype in _PRECISIONS.items():
        if options.get(name) is None:
            options[name] = not asked and preferred_dtype() is dtype
        for flag in (name, f"{name}_full_eval"):
            if options.get(flag) and not supports(dtype):
                raise DeviceError(
                    f"{hardware_name()} does not support {flag}. Leave it out to use {preferred_dtype()}."
                )
    if options["fp16"]:  # The default optimizer is fused, which may ignore the loss scale: Limit.FUSED_WITH_SCALER.
        options.setdefault("optim", "adamw_torch")


def _choose_device(options: dict[str, Any]) -> None:
    collectives, asked = get_backend().collectives, options.get("ddp_backend")
    if asked not in (None, collectives):
        raise ArgumentError(f"ddp_backend is {asked!r}, but {hardware_name()} uses {collectives!r}. Leave it out.")
    # Without use_cpu, CPU ranks would each train alone in silence. See _prepare_backend in accelerate/state.py.
    on_host = torch.empty(0, device=get_device()).is_cpu
    if options.get("use_cpu") and not on_host:
        raise ArgumentError(f"use_cpu is set, but accel runs on {get_device()}. Set ACCEL_BACKEND=cpu instead.")
    init_distributed(timeout=options.get("ddp_timeout", 1800), force=bool(options.get("deepspeed")))
    # With a ddp_backend but no process group, accelerate's PartialState fails when it asks for the world size.
    options.update(use_cpu=on_host, ddp_backend=collectives if ranks.active_dist() else None)


def _keep_to_one_device(arguments: Any) -> None:
    ours, theirs = get_device(), arguments.device
    if theirs.type != ours.type:
        raise DeviceError(
            f"accel runs on {ours}, but transformers chose {theirs}. "
            "Upgrade transformers and accelerate, or set ACCEL_BACKEND to the device that you want."
        )
    if None not in (ours.index, theirs.index) and ours.index != theirs.index:
        mask = get_backend().visible_devices_variable
        message = f"accel runs on {ours}, but the Trainer will use {theirs}. Choose the card with {mask} instead."
        warnings.warn(message, AccelWarning, stacklevel=3)
    if arguments.n_gpu > 1:
        # With no launcher the Trainer would use DataParallel, and multiply the batch by the number of visible GPUs.
        # There is no public switch. Trainer.__init__ in transformers/trainer.py sets this for model parallelism.
        arguments._n_gpu = 1
        if arguments.n_gpu != 1:
            raise DeviceError(
                f"transformers {transformers.__version__} would spread this one process over {arguments.n_gpu} GPUs. "
                f"List one in {get_backend().visible_devices_variable}, or start a process for each with torchrun."
            )
