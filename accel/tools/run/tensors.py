"""Making and moving tensors and modules."""

import copyreg
import functools
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils._device import _device_constructors

from accel.tools.run import journal
from accel.tools.run.callers import called_by_user
from accel.tools.run.devices import CURRENT, backend, translate
from accel.tools.run.patching import Function, replace
from accel_backends import Limit

# These take a device although no operator of their name says so.
_OTHER_FACTORIES = ("asarray", "as_tensor", "tensor", "new_tensor", "new", "fftfreq", "rfftfreq", "nested_tensor")
_LAYOUTS = (torch.channels_last, torch.channels_last_3d)
_REFUSES_LAYOUTS = backend.may_have(Limit.CHANNELS_LAST)
_REFUSES_PINNING = backend.may_have(Limit.PIN_MEMORY)
_default_type_is_cuda = False


class _TensorType(type):
    """Stands for ``torch.cuda.FloatTensor`` and its kind."""

    host: Any
    dtype: torch.dtype
    is_cuda, is_sparse, layout = True, False, torch.strided

    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        journal.record(f"torch.cuda.{cls.__name__}")
        place = CURRENT if device is None else translate(device)
        if len(args) == 1 and isinstance(args[0], torch.Tensor):
            return args[0].to(place, cls.dtype)
        return cls.host(*args).to(place)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.dtype == cls.dtype and value.device.type == backend.name


TYPES = {
    name: _TensorType(name, (), {"host": getattr(torch, name), "dtype": getattr(torch, name).dtype})
    for name in vars(torch.cuda)
    if name.endswith("Tensor") and hasattr(torch, name)
}


def _cuda_type(kind: Any) -> _TensorType | None:
    if isinstance(kind, str) and kind.startswith("torch.cuda."):
        return TYPES.get(kind.removeprefix("torch.cuda."))
    return kind if isinstance(kind, _TensorType) else None


def _make(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = translate(kwargs["device"])
    if _REFUSES_PINNING and kwargs.get("pin_memory"):
        journal.record("pin_memory -> nothing to pin")
        kwargs["pin_memory"] = False
    return original(*args, **kwargs)


def _dispatch(owner: Any, name: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Modes and subclasses compare a function with ``torch.zeros`` and its kind, so they must be handed that one."""
    like = args[:1] if name.endswith("_like") else ()
    if has_torch_function(like or (None,)):
        return handle_torch_function(getattr(owner, name), like, *args, **kwargs)
    return _make(original, *args, **kwargs)


def _to(original: Function, subject: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args:
        args = (translate(args[0]), *args[1:])
    if "device" in kwargs:
        kwargs["device"] = translate(kwargs["device"])
    return _drop_layout(original, subject, *args, **kwargs)


def _drop_layout(original: Function, subject: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _REFUSES_LAYOUTS and kwargs.get("memory_format") in _LAYOUTS:
        journal.record("channels_last -> the ordinary layout")
        del kwargs["memory_format"]
    return original(subject, *args, **kwargs)


def cuda_place(device: Any) -> Any:
    """Where ``.cuda(device)`` goes."""
    if type(device) is int and device >= 0:
        return translate(f"cuda:{device}")
    return translate("cuda" if device is None else device)


def _tensor_cuda(_: Function, tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **rest: Any) -> Any:
    return tensor.to(cuda_place(device), non_blocking=non_blocking, **rest)


def _module_cuda(_: Function, module: torch.nn.Module, device: Any = None) -> Any:
    return torch.nn.Module.to(module, cuda_place(device))  # Gaudi patches this one, to keep tied weights tied.


def _type(original: Function, tensor: torch.Tensor, dtype: Any = None, non_blocking: bool = False, **rest: Any) -> Any:
    if (kind := _cuda_type(dtype)) is None:
        return original(tensor) if dtype is None else original(tensor, dtype, non_blocking, **rest)
    journal.record(f"torch.cuda.{kind.__name__}")
    place = tensor.device if tensor.device.type == backend.name else CURRENT
    return tensor.to(place, kind.dtype, non_blocking, **rest)


def _set_default_tensor_type(original: Function, t: Any) -> None:
    global _default_type_is_cuda
    if (kind := _cuda_type(t)) is None:
        original(t)
    else:
        torch.set_default_dtype(kind.dtype)
    if kind or _default_type_is_cuda:
        torch.set_default_device("cuda" if kind else None)
    _default_type_is_cuda = kind is not None


def _pin_memory(original: Function, tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    if _REFUSES_PINNING:
        journal.record("pin_memory -> nothing to pin")
        return tensor.clone()  # Pinning copies, and a staging buffer relies on that.
    return original(tensor, backend.name) if backend.may_have(Limit.PIN_WITHOUT_DEVICE) else original(tensor)


def _is_cuda(tensor: torch.Tensor) -> bool:
    kind = str(tensor.device.type)
    if kind == backend.name and called_by_user():
        journal.record("is_cuda -> True")
        return True
    return kind == "cuda"


def _factory_names() -> set[str]:
    """Asking torch's operators finds the factories that a fixed list would miss."""
    schemas = torch._C._jit_get_all_schemas()
    names = {schema.name for schema in schemas if any(argument.name == "device" for argument in schema.arguments)}
    names = {name.removeprefix("aten::") for name in names if name.startswith("aten::") and name[6] != "_"}
    return {*names, *_OTHER_FACTORIES} - {"Generator", "to", "pin_memory", "is_pinned"}


def install() -> None:
    constructors = _device_constructors()  # `with torch.device(...)` must know the originals, so ask before patching.
    for name in _factory_names():
        for owner in (torch, torch.Tensor, torch.fft, torch.nested):
            if name in dir(owner) and (owner is not torch.Tensor or name.startswith("new")):
                honours_default = getattr(owner, name) in constructors
                replace(owner, name, _make if owner is torch.Tensor else functools.partial(_dispatch, owner, name))
                if honours_default:
                    constructors.add(getattr(owner, name))
    replace(torch.Tensor, "to", _to)
    for kind in (torch.Tensor, FunctionalTensor):  # The second is what compiled code is traced with.
        replace(kind, "cuda", _tensor_cuda)
    replace(torch.Tensor, "type", _type)
    replace(torch.Tensor, "pin_memory", _pin_memory)
    replace(torch.nn.Module, "to", _to)
    replace(torch.nn.Module, "cuda", _module_cuda)
    replace(torch, "set_default_tensor_type", _set_default_tensor_type)
    copyreg.pickle(_TensorType, lambda kind: (_cuda_type, (f"torch.cuda.{kind.__name__}",)))  # type: ignore
    # Lazy modules listed the originals.
    allowed = vars(torch.nn.parameter)["UninitializedTensorMixin"]._allowed_methods
    allowed += [torch.Tensor.to, torch.Tensor.cuda, torch.Tensor.type, torch.Tensor.get_device, torch.empty_like]
    torch.Tensor.is_cuda = property(_is_cuda)  # type: ignore[assignment]
    if _REFUSES_LAYOUTS:
        replace(torch.Tensor, "contiguous", _drop_layout)
