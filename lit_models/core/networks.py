"""Networks as constructor arguments: how a checkpoint describes one."""

import importlib
import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from .errors import IMPORT_HINT, UserError
from .protocols import HasInitArgs, WrapsNetwork


def init_arguments(scope: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, from `locals()` on its first line. A network keeps them as `init_args`."""
    return {name: value for name, value in scope.items() if name not in ("self", "__class__")}


def class_path(cls: type) -> str:
    """Return the import path of `cls`. litloom's classes use their public path, which survives moving the file."""
    public = ".".join(cls.__module__.split(".")[:2])
    if public.startswith("litloom.") and getattr(importlib.import_module(public), cls.__name__, None) is cls:
        return f"{public}.{cls.__name__}"
    return f"{cls.__module__}.{cls.__qualname__}"


def describe_network(network: nn.Module) -> dict[str, Any]:
    """The network's class and arguments as plain data. `init_args` is None where they are not known."""
    init_args = network.init_args if isinstance(network, HasInitArgs) else None
    if isinstance(network, WrapsNetwork):
        return {"class_path": network.wrapped_class_path, "init_args": init_args}
    # FSDP2 replaces a sharded module's class with a subclass, so look for the original class.
    cls = next(cls for cls in type(network).__mro__ if not issubclass(cls, FSDPModule))
    try:
        inspect.signature(cls).bind(**init_args)  # type: ignore[arg-type]
    except TypeError:
        init_args = None
    return {"class_path": class_path(cls), "init_args": init_args}


def drop_unknown_config_keys(description: Any) -> Any:
    """Drop the keys of a diffusers config that its class does not accept, such as `clip_output` in Wan2.2's VAE."""
    if not isinstance(description, Mapping):
        return description
    path = description.get("class_path")
    if not str(path).startswith("diffusers.") or not description.get("init_args"):
        return description
    taken = inspect.signature(pkgutil.resolve_name(str(path))).parameters
    init_args = {key: value for key, value in description["init_args"].items() if key in taken}
    return {**description, "init_args": init_args}


def build_network(network: nn.Module | Mapping[str, Any], argument: str) -> nn.Module:
    """Turn a constructor's network argument into a network.

    Args:
        network: An `nn.Module`, which is returned as it is, or the description of one that a checkpoint holds.
        argument: The argument's name, for error messages.
    """
    if isinstance(network, nn.Module):
        return network
    path = network["class_path"]
    init_args = network.get("init_args", {})
    remedy = f"For a .ckpt file, you can pass the network itself: load_from_checkpoint(..., {argument}=...)."
    if init_args is None:
        raise UserError(
            f"The checkpoint does not record the arguments of its {argument}, {path}. A network's constructor must "
            f"keep them in the dictionary self.init_args. {remedy}"
        )
    try:
        cls = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        cause = IMPORT_HINT
        if path.startswith("__main__."):
            cause = "It was defined in the training script. Keep it in a module that can be imported."
        raise UserError(f"The {argument} {path} cannot be imported ({error}). {cause} {remedy}") from error
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise UserError(f"The {argument} {path} is not a torch.nn.Module.")
    accepted_args = drop_unknown_config_keys(network).get("init_args", {})
    return cls(**accepted_args)
