"""The settings in which a test differs from its checkpoint, which a model card states beside the scores."""

import json
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningDataModule

from ...datamodules import LatentDataModule
from ...lit_models.core.io.checkpoint import KEY, to_plain_data
from ...lit_models.core.module import TrainingModule
from ...lit_models.core.networks import class_path
from .arguments import effective_settings
from .run_arguments import Run

_TRAINER_SETTINGS = ("precision", "limit_test_batches", "fast_dev_run")
_WITHOUT_EFFECT = ("batch_size", "num_workers", "cache_dir", "init_from", "perceptual")
_CHECKED_BY_FINGERPRINT = ("vae", "text_encoder", "tokenizer")


def changed_settings(run: Run, model: TrainingModule, data: LightningDataModule | None) -> dict[str, str | None]:
    """Return the flags that the user changed, with their values. The value of a text is None, as it may be a path."""
    assert run.checkpoint is not None
    header = run.checkpoint[KEY]
    changed: dict[str, str | None] = {}

    if class_path(type(model)) != header["class_path"]:
        changed["--model"] = None
    model_settings = {key: value for key, value in model.settings().items() if key not in model.network_arguments}
    changed.update(_changes(run, "model", model_settings, run.checkpoint["hyper_parameters"]))

    if data is not None and class_path(type(data)) != header["data_class_path"]:
        changed["--data"] = None
    if data is not None:
        data_settings = to_plain_data(dict(data.hparams))
        if isinstance(data, LatentDataModule):
            data_settings.pop("path", None)  # It recognises the checkpoint's episodes by their content.
        changed.update(_changes(run, "data", data_settings, run.checkpoint.get("datamodule_hyper_parameters", {})))

    for key in _TRAINER_SETTINGS:
        value = run.config.trainer[key]
        if value and effective_settings(run.arguments, f"trainer.{key}"):
            changed[f"--trainer.{key}"] = str(value)
    return changed


def _changes(run: Run, section: str, current: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, str | None]:
    changed: dict[str, str | None] = {}
    for key, value in current.items():
        if key in _WITHOUT_EFFECT or key in _CHECKED_BY_FINGERPRINT or value == saved.get(key):
            continue
        if not effective_settings(run.arguments, f"{section}.{key}"):
            continue  # The checkpoint is older than this setting.
        flag = f"--{section}.{key}"
        if value is None or isinstance(value, int | float):
            changed[flag] = json.dumps(value)
        else:
            changed[flag] = None
    return changed
