"""Instantiating the configured classes. Bad settings become `UserError`s, while bugs keep their tracebacks."""

from contextlib import AbstractContextManager, nullcontext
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


def construct(parser: LightningArgumentParser, config: Any, dump: dict[str, Any], loads_weights: bool) -> Any:
    """Return the config with its classes instantiated. `dump` is the same config as plain data."""

    def build(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if issubclass(cls, LightningModule):
            section = "model"
        elif issubclass(cls, LightningDataModule):
            section = "data"
        else:
            section = ""
        given = dump.get(section) or {}
        settings = given.get("init_args", {}) | given.get("dict_kwargs", {})
        ours = issubclass(cls, TrainingModule | BaseDataModule) or cls.__module__.startswith("litloom.")
        # Our classes save their own hyperparameters. Third-party ones get Lightning's record, for reloading them.
        if given and not ours:
            recorded = given_hyperparameters(given["class_path"], settings)
        else:
            recorded = nullcontext()
        # Weights that will be loaded are built on the meta device, and allocated once each rank knows its shard.
        device: AbstractContextManager[Any]
        if loads_weights and cls is WorldTransformer:
            device = torch.device("meta")
        else:
            device = nullcontext()
        try:
            with recorded, device:
                built = cls(*args, **kwargs)
        except Exception as error:
            refusal = isinstance(error, ValueError | ModuleNotFoundError) and not isinstance(error, UserError)
            if refusal and cls.__module__.partition(".")[0] in _CHECK_THEIR_ARGUMENTS:
                raise _Raised(UserError(f"{cls.__name__}: {error}")) from error
            raise _Raised(error) from None
        if isinstance(built, TrainingModule):
            built.built_from_config = True
        networks = built.network_arguments if isinstance(built, TrainingModule) else ()
        for name in settings.keys() - set(networks) if ours else ():
            if any(key.endswith(".class_path") for key in flatten(settings[name], name)):
                built.hparams[name] = settings[name]  # A checkpoint stores such an object as its config.
        return built

    try:
        return parser.instantiate(config, instantiators=[(build, object, True)])
    except _Raised as raised:
        error = raised.args[0]
    raise error
