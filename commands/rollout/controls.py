"""A rollout's controls from --pose and --actions, in the form that the model was trained on."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...datamodules.formats.arrays import read_array
from ...datamodules.formats.pose_files import Poses, read_poses
from ...datamodules.sources import open_scenes
from ...datamodules.sources.files import files_in
from ...datamodules.sources.manifest import as_actions
from ...lit_models import WorldModel
from ...lit_models.core.errors import UserError, warn
from ...lit_models.world.data.origin import DataMetadata
from ...lit_models.world.geometry.cameras import (
    DEFAULT_INTRINSIC,
    Steps,
    labels_from_poses,
    parse_pose_string,
    poses_from_labels,
    typical_steps,
)
from ...lit_models.world.inference.actions import ActionReader, align, as_tensor

LEAST_MOVE = 1e-4
"""The smallest translation that counts as a move. A requested path is exact, unlike measured poses, so this is tiny."""


def controls_from_flags(
    model: WorldModel, start: Mapping[str, Any], pose: str | None, actions: Path | None
) -> tuple[dict[str, torch.Tensor], dict[str, int]]:
    """The `WorldBatch` entries that the two flags give, and how many latent frames each flag lasts."""
    inputs = model.normalizer.inputs
    origin = model.origin
    stride = origin.rows_per_latent
    steps = origin.steps
    rows: dict[str, np.ndarray] = {}
    lengths = {}
    if pose is not None:
        if not inputs.action_labels and not inputs.cameras:
            raise UserError("This model was trained without camera poses, so --pose would do nothing. Leave it out.")
        rows = _pose_rows(pose, origin.frames_per_latent, steps, _camera_size(origin))
        lengths["--pose"] = len(rows["w2c"])
        if not inputs.action_labels:
            del rows["action"]
    if actions is not None:
        rows.update(_action_rows(actions, stride, inputs.action_dim, inputs.action_labels))
        lengths["--actions"] = len(rows["action"])
        if inputs.action_labels and pose is None:
            rows["w2c"] = poses_from_labels(rows["action"], steps)
    if "w2c" in rows:
        if "intrinsic" in start:
            known = start["intrinsic"][0, 0].numpy()
        else:
            known = origin.intrinsic or DEFAULT_INTRINSIC
        rows.setdefault("intrinsic", np.tile(known, (len(rows["w2c"]), 1, 1)))
        rows["w2c"] = rows["w2c"] @ np.linalg.inv(rows["w2c"][0])
    if "action" in rows:
        ActionReader(model.normalizer, origin).warn_if_unlike_training(rows["action"][1:])
    return {key: as_tensor(values)[None] for key, values in rows.items()}, lengths


def _camera_size(origin: DataMetadata) -> tuple[int, int] | None:
    if not origin.camera_sizes:
        return None
    height, width = origin.camera_sizes[0]
    return height, width


def _pose_rows(pose: str, stride: int, steps: Steps, size: tuple[int, int] | None) -> dict[str, np.ndarray]:
    """Read --pose, which is a file or a string of commands."""
    looks_like_path = re.search(r"/|\.[a-zA-Z]", pose) is not None
    could_be_file_name = 0 < len(pose) < 256
    if looks_like_path or (could_be_file_name and Path(pose).exists()):
        return _pose_file_rows(Path(pose), stride, steps, size)
    labels = parse_pose_string(pose)
    return {"w2c": poses_from_labels(labels, steps), "action": labels}


def _cameras_of_scene(path: Path) -> Poses | None:
    """Return the cameras as a cache has them, upright and undistorted, if this is one scene with its pictures."""
    if not path.exists() or path.suffix.lower() == ".txt" or (path / "poses.npy").exists():
        return None
    try:
        scenes = open_scenes(path, [path] if path.is_file() else files_in(path))
        if scenes is None or len(scenes.lengths) > 1:
            return None
        return Poses(*scenes.footage[0].cameras())
    except UserError:  # A path needs no pictures, and `read_poses` reports a fault in the file itself.
        return None


def _pose_file_rows(path: Path, stride: int, steps: Steps, size: tuple[int, int] | None) -> dict[str, np.ndarray]:
    w2c, intrinsic, per_latent, _ = _cameras_of_scene(path) or read_poses(path, steps=steps, shape=size)
    every = 1 if per_latent else stride
    left = (len(w2c) - 1) % every
    if left:
        warn(f"Left out the last {left} pose(s): a latent frame takes {every}.")
    w2c = w2c[::every]
    relative_w2c = w2c @ np.linalg.inv(w2c[0])
    labels = labels_from_poses(w2c, LEAST_MOVE)
    move = typical_steps([relative_w2c], steps).move
    if not 0.5 <= move / steps.move <= 2:  # Paths from structure-from-motion have an arbitrary scale.
        warn(f"Scaled the path from a typical step of {move:.3g} to the training data's {steps.move:.3g}.")
        relative_w2c[:, :3, 3] *= steps.move / move
    rows = {"w2c": relative_w2c, "action": labels}
    if not np.allclose(intrinsic, DEFAULT_INTRINSIC):
        rows["intrinsic"] = intrinsic[::every]
    return rows


def _action_rows(path: Path, stride: int, width: int, labels: bool) -> dict[str, np.ndarray]:
    """Read --actions. As in a data set, action t is taken after frame t, so N actions generate N more frames."""
    if not width and not labels:
        raise UserError("This model was trained without actions, so --actions would do nothing. Leave it out.")
    rows = as_actions(read_array(path), path)
    row_shape: tuple[int, ...] = ()
    wanted = "integer labels [N]"
    if not labels:
        row_shape = (width // stride,)
        wanted = f"vectors [N,{width // stride}]"
    if rows.shape[1:] != row_shape or len(rows) < stride:
        raise UserError(f"{path} has shape {list(rows.shape)}. This model takes {wanted}, with N at least {stride}.")
    if len(rows) % stride > 1:  # One extra row is normal: no frame follows an episode's last action.
        warn(f"Left out the last {len(rows) % stride} action(s): a latent frame takes {stride}.")
    return align({"action": rows}, 1 + len(rows) // stride, stride)
