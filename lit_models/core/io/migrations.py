"""Bringing the checkpoints and exports of earlier releases to today's form, so that other code knows only that form.

`read_checkpoint` and `TrainingModule.from_content` migrate a checkpoint, and `on_load_checkpoint` migrates what
Lightning has read by itself. Each step changes the dictionary in place, never the file, and does nothing to a
checkpoint that is already up to date. Most steps recognise their module by what it stores, since a subclass may have
renamed its pipeline.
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
    _add_precision(checkpoint)
    _rename_knn_lm_pipeline(checkpoint)
    _add_episode_split(checkpoint)
    _add_action_rows(checkpoint)
    _add_text_split(checkpoint)
    _complete_dialogue_split(checkpoint)
    _add_agent_layout(checkpoint)
    _add_cloning_losses(checkpoint)
    _update_validation_psnr(checkpoint)


def _add_keywords(checkpoint: dict[str, Any]) -> None:
    """Version 0.1 did not record which arguments the caller gave, and passed all of them to the constructor."""
    checkpoint[KEY].setdefault("keywords", list(checkpoint.get("hyper_parameters", {})))


def _add_loss_scales(checkpoint: dict[str, Any]) -> None:
    """Version 0.1 had no fp16 loss scale for each optimiser."""
    checkpoint[KEY].setdefault("loss_scales", {})


def _add_precision(checkpoint: dict[str, Any]) -> None:
    """Versions 0.1 and 0.2 did not record the trainer's precision, so it is unknown."""
    checkpoint[KEY].setdefault("precision", None)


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


def _add_action_rows(checkpoint: dict[str, Any]) -> None:
    """Versions 0.1 and 0.2 stored a world model's number of action rows only among its network's arguments."""
    inputs = checkpoint[KEY].get("inputs")
    if not isinstance(inputs, dict) or "action_rows" in inputs:
        return
    network = checkpoint.get("hyper_parameters", {}).get("network") or {}
    init_args = network.get("init_args") or {}
    inputs["action_rows"] = init_args.get("action_rows") or 1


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


def _complete_dialogue_split(checkpoint: dict[str, Any]) -> None:
    """Versions 0.1 and 0.2 listed no turns, and no validation conversations of a policy.

    They also kept nothing for `test`. None says so, since an empty list would be the user's own choice.
    """
    header = checkpoint[KEY]
    if "trained_on" not in header:
        return
    header.setdefault("held_back", [])
    header.setdefault("kept_for_test", None)
    header.setdefault("turns", {})
    header.setdefault("common_turns", {})


def _add_agent_layout(checkpoint: dict[str, Any]) -> None:
    """In version 0.1 an agent took every observation as a plain vector, and had no `MultiDiscrete` actions."""
    header = checkpoint[KEY]
    if "spaces" in header:
        header.setdefault("layout", [[], []])


def _add_cloning_losses(checkpoint: dict[str, Any]) -> None:
    """Version 0.1 did not store a policy's behaviour cloning losses."""
    header = checkpoint[KEY]
    if "bc_updates" in header:
        header.setdefault("bc_losses", [])


def _update_validation_psnr(checkpoint: dict[str, Any]) -> None:
    """Version 0.1 stored no `val/psnr` of a VAE. That of 0.2 counted any black quarters, and is then dropped."""
    header = checkpoint[KEY]
    is_vae = "disc_weight" in checkpoint.get("hyper_parameters", {})
    if not is_vae or header.get("scores_only_cameras"):
        return
    data_arguments = checkpoint.get("datamodule_hyper_parameters") or {}
    if "validation_psnr" not in header or _may_have_black_quarters(data_arguments):
        header["validation_psnr"] = None
    header["scores_only_cameras"] = True


def _may_have_black_quarters(data_arguments: dict[str, Any]) -> bool:
    """Tiled cameras fill the picture only if there is one, or there are four."""
    if not data_arguments.get("as_cached"):
        return False
    views = data_arguments.get("views") or []
    if isinstance(views, str):
        views = views.split(",")
    return len(views) not in (1, 4)
