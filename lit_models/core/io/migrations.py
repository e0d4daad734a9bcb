"""Bringing the checkpoints and exports of earlier releases to today's form, so that other code knows only that form.

`read_checkpoint` migrates what it reads, and `saving.check_loadable` migrates what Lightning has read by itself. Each
step changes the dictionary in place, never the file, and does nothing to a checkpoint that is already up to date.
"""

from typing import Any

from .checkpoint_format import FORMAT_VERSION, KEY, to_plain_data

_TEXT_SPLIT_ARGUMENTS = ("path", "val_path", "val_fraction", "window", "max_train_windows")


def migrate(checkpoint: dict[str, Any]) -> None:
    """Update a checkpoint in place. One that is not litloom's, or is too new, is left for `check_header` to refuse."""
    header = checkpoint.get(KEY)
    if not isinstance(header, dict) or header.get("format_version") != FORMAT_VERSION:
        return
    _add_keywords(checkpoint)
    _add_loss_scales(checkpoint)
    _rename_knn_lm_pipeline(checkpoint)
    _add_episode_split(checkpoint)
    _add_text_split(checkpoint)


def _add_keywords(checkpoint: dict[str, Any]) -> None:
    """Version 0.1 did not record which arguments the caller gave, and passed all of them to the constructor."""
    checkpoint[KEY].setdefault("keywords", list(checkpoint.get("hyper_parameters", {})))


def _add_loss_scales(checkpoint: dict[str, Any]) -> None:
    """Version 0.1 had no fp16 loss scale for each optimiser."""
    checkpoint[KEY].setdefault("loss_scales", {})


def _rename_knn_lm_pipeline(checkpoint: dict[str, Any]) -> None:
    """In version 0.2 a `KNNLM` gave its pipeline as memory_lm. Its weights identify it, even if it was a subclass."""
    header = checkpoint[KEY]
    is_knn_lm = "interpolation.neighbor_weights" in checkpoint.get("state_dict", {})
    if is_knn_lm and header.get("pipeline") == "memory_lm":
        header["pipeline"] = "knn_lm"


def _add_episode_split(checkpoint: dict[str, Any]) -> None:
    """Versions 0.1 and 0.2 stored no split of episodes. Record the arguments from which a data module derives it."""
    header = checkpoint[KEY]
    arguments = checkpoint.get("datamodule_hyper_parameters") or {}
    had_episodes = "room_episodes" in arguments
    if had_episodes and "episode_split" not in header:
        arguments = {key: value for key, value in arguments.items() if not key.startswith("_")}
        header["episode_split"] = to_plain_data({"arguments": arguments, "origin": header.get("origin", {})})


def _add_text_split(checkpoint: dict[str, Any]) -> None:
    """Versions 0.1 and 0.2 stored no split of text. Record the arguments from which `TextDataModule` derives it."""
    header = checkpoint[KEY]
    if header.get("pipeline") not in ("memory_lm", "knn_lm") or "split" in header:
        return
    arguments = checkpoint.get("datamodule_hyper_parameters") or {}
    if not arguments.get("path") or "val_fraction" not in arguments:
        header["split"] = {}
        return
    run = {name: arguments.get(name) for name in _TEXT_SPLIT_ARGUMENTS}
    run["train_windows"] = checkpoint.get("TextDataModule", {}).get("items")
    header["split"] = {"released": run}
