"""Instantiating the configured classes. Bad settings become `UserError`s, while bugs keep their tracebacks."""

from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser

from ...datamodules.base import BaseDataModule
from ...lit_models import WorldTransformer
from ...lit_models.core.errors import UserError
from ...lit_models.core.lightning.internals import given_hyperparameters
from ...lit_models.core.module import TrainingModule
from .config_files import flatten

_CHECK_THEIR_ARGUMENTS = ("lightning", "torch", "litloom")


class _Raised(BaseException):
    """Carries a constructor's exception past jsonargparse, which would reword it."""


def construct(parser: LightningArgumentParser, config: Any, dump: dict[str, Any], on_meta_device: bool) -> Any:
    """Return the config with its classes instantiated. `dump` is the same config as plain data.

    With `on_meta_device`, a world transformer gets no memory yet. Weights that will be loaded are allocated once each
    rank knows its shard.
    """

    def build(cls: Any, *args: Any, **kwargs: Any) -> Any:
        section = _section_of(cls, dump)
        settings = section.get("init_args", {}) | section.get("dict_kwargs", {})
        is_ours = issubclass(cls, TrainingModule | BaseDataModule) or cls.__module__.startswith("litloom.")
        try:
            with ExitStack() as contexts:
                # Our classes save their own hyperparameters. Third-party ones get Lightning's record, for reloading.
                if section and not is_ours:
                    contexts.enter_context(given_hyperparameters(section["class_path"], settings))
                if on_meta_device and cls is WorldTransformer:
                    contexts.enter_context(torch.device("meta"))
                built = cls(*args, **kwargs)
        except Exception as error:
            if _is_refusal(cls, error):
                raise _Raised(UserError(f"{cls.__name__}: {error}")) from error
            raise _Raised(error) from None
        if isinstance(built, TrainingModule):
            built.built_from_config = True
        if is_ours:
            _store_objects_as_configs(built, settings)
        return built

    try:
        return parser.instantiate(config, instantiators=[(build, object, True)])
    except _Raised as raised:
        error = raised.args[0]
    raise error


def _section_of(cls: type, dump: dict[str, Any]) -> dict[str, Any]:
    """Return the config's `model` or `data` section, if the class is of that kind."""
    if issubclass(cls, LightningModule):
        return dump.get("model") or {}
    if issubclass(cls, LightningDataModule):
        return dump.get("data") or {}
    return {}


def _is_refusal(cls: type, error: Exception) -> bool:
    """Return whether a constructor has refused its arguments, in other words than a `UserError`."""
    if isinstance(error, UserError) or not isinstance(error, ValueError | ModuleNotFoundError):
        return False
    package, _, _ = cls.__module__.partition(".")
    return package in _CHECK_THEIR_ARGUMENTS


def _store_objects_as_configs(built: Any, settings: dict[str, Any]) -> None:
    """Replace each hyperparameter that holds an object by its config, which a checkpoint can store."""
    for name, value in settings.items():
        if isinstance(built, TrainingModule) and name in built.network_arguments:
            continue
        if any(key.endswith(".class_path") for key in flatten(value, name)):
            built.hparams[name] = value
