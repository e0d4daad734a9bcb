"""From a data set's raw rows, or a user's commands, to the controls that a world model was trained on."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..core.errors import UserError, warn
from .cameras import ACTION_LABELS, DEFAULT_INTRINSIC, command_label, label_name, poses_from_labels
from .normalizer import Normalizer
from .origin import DataOrigin

FAR_OUTSIDE = 2
"""An action gets a warning once it lies this many widths of the training range beyond that range."""
GUESSED_DEVIATIONS = 3
"""A checkpoint that does not record the range of its actions is taken to have them within this many of the mean."""


def align(controls: Mapping[str, np.ndarray], latents: int, stride: int) -> dict[str, np.ndarray]:
    """Turn rows for each video frame into rows for each latent.

    The action in row t is taken after frame t, so a latent gets the `stride` actions that lead to it side by side (of
    labels, the last), and the first latent gets none. Everything else is that of the latent's last frame.
    """
    used = 1 + (latents - 1) * stride
    aligned = {key: rows[:used:stride] for key, rows in controls.items() if key != "action"}
    if "action" in controls:
        rows = controls["action"]
        leading = np.concatenate([np.zeros_like(rows, shape=(stride, *rows.shape[1:])), rows[: used - 1]])
        vectors = rows.ndim > 1 or rows.dtype.kind == "f"
        aligned["action"] = (
            leading.reshape(latents, -1).astype(np.float32) if vectors else leading[stride - 1 :: stride]
        )
        aligned["action_mask"] = np.arange(latents) > 0
    return aligned


def as_tensor(values: np.ndarray) -> torch.Tensor:
    """A copy for any device. Poses add up in float64, which Apple's GPUs lack."""
    return torch.tensor(values, dtype=torch.float32 if values.dtype.kind == "f" else None)


class ActionReader:
    """Checks raw actions against what a model was trained on, and lays them out as a `WorldBatch` has them.

    Attributes:
        width: The numbers in one row of actions, or 0 if the model takes no vectors.
        commands: Whether the model takes camera commands, as labels or as the poses that they lead to.
        range: Each dimension's lowest and highest value in training, or None where that is not known.
    """

    def __init__(self, normalizer: Normalizer, origin: DataOrigin) -> None:
        self.inputs, self.origin, self.stride = normalizer.inputs, origin, origin.rows_per_latent
        self.width = self.inputs.action_dim // self.stride
        self.commands = self.inputs.action_labels or self.inputs.cameras
        self.range: tuple[np.ndarray, np.ndarray] | None = None
        if self.width and origin.action_low is not None:
            self.range = np.array(origin.action_low, np.float32), np.array(origin.action_high, np.float32)
        elif self.width and origin.mode is not None:
            mean, std = (
                t[-self.width :].float().cpu().numpy() for t in (normalizer.action_mean, normalizer.action_std)
            )
            self.range = mean - GUESSED_DEVIATIONS * std, mean + GUESSED_DEVIATIONS * std
        self._has_warned = False

    def read(self, action: Any, lead: tuple[str, ...], rows: int, name: str = "action") -> dict[str, np.ndarray]:
        """Check what a user gave for some steps.

        Args:
            action: Vectors, commands, or for a model that takes both, a dictionary of `action` and `camera`.
            lead: What the axes before a step's own are called, such as the candidates' and the steps'.
            rows: The rows that each step takes. A step with a single row holds it.
            name: What messages call it.

        Returns:
            `action` [...,rows,A] and `camera` [...,rows], where the model takes them.
        """
        wanted = ["action"] * bool(self.width) + ["camera"] * self.commands
        if not wanted:
            if action is not None and _array(action, name).size:
                raise UserError(f"This model was trained without actions, so the {name} would do nothing. Give None.")
            return {}
        given = action if isinstance(action, Mapping) else {wanted[0]: action}
        if action is None or set(given) != set(wanted):
            kinds = {"action": f"rows of {self.width} numbers", "camera": "a camera command such as 'w+left'"}
            takes = " and ".join(f"{key!r}, {kinds[key]}" for key in wanted)
            takes = f"a dictionary of {takes}" if wanted[1:] else kinds[wanted[0]]
            found = f"has the keys {list(given)}" if isinstance(action, Mapping) else "is not that"
            raise UserError(f"This model takes {takes}, and the {name} {'is None' if action is None else found}.")
        read = {"action": self._vectors, "camera": self._labels}
        parts = {key: read[key](_array(given[key], name), lead, rows, name) for key in wanted}
        if len({values.shape[: len(lead)] for values in parts.values()}) > 1:
            raise UserError(f"The action and the camera of the {name} differ in their numbers of {' or '.join(lead)}.")
        return parts

    def no_rows(self) -> dict[str, np.ndarray]:
        """What `read` would return for the time before a lone frame."""
        vectors = {"action": np.zeros((0, self.width), np.float32)} if self.width else {}
        return vectors | ({"camera": np.zeros(0, np.int64)} if self.commands else {})

    def _vectors(self, values: np.ndarray, lead: tuple[str, ...], rows: int, name: str) -> np.ndarray:
        own = values.shape[len(lead) :]
        if values.dtype.kind not in "fiub":
            raise UserError(f"The {name} must be numbers: this model takes rows of {self.width}, not camera commands.")
        if own not in ((rows, self.width), (self.width,), (1, self.width)):
            shapes = (", ".join(map(str, (*lead, *tail))) for tail in ((rows, self.width), (self.width,)))
            cause = f" A row has {self.width} numbers, not {own[-1]}." if own and own[-1] != self.width else ""
            cause = " Its last two axes are swapped." if own == (self.width, rows) else cause
            raise UserError(
                "The {} has shape {}, and this model takes [{}], or [{}] to hold one row.{}".format(
                    name, list(values.shape), *shapes, cause
                )
            )
        values = values.astype(np.float32).reshape(*values.shape[: len(lead)], own[0] if own[1:] else 1, self.width)
        if not np.isfinite(values).all():
            raise UserError(f"The {name} has values that are not finite.")
        self.warn_if_unlike_training(values)
        return np.broadcast_to(values, (*values.shape[:-2], rows, self.width))

    def _labels(self, values: np.ndarray, lead: tuple[str, ...], rows: int, name: str) -> np.ndarray:
        own = values.shape[len(lead) :]
        if values.ndim < len(lead) or own not in ((), (1,), (rows,)):
            each = f" for each of [{', '.join(lead)}]" if lead else ""
            raise UserError(f"The {name} has shape {list(values.shape)}. Give one command, or {rows} of them{each}.")
        if values.dtype.kind == "U":
            values = np.vectorize(command_label, otypes=[np.int64])(values)
        if values.dtype.kind not in "iu" or ((values < 0) | (values >= ACTION_LABELS)).any():
            raise UserError(f"The {name} must be a word such as 'w+left', or a whole number 9·move + turn up to 80.")
        self.warn_if_unlike_training(values)
        return np.broadcast_to(
            values.astype(np.int64) if own else values[..., None], (*values.shape[: len(lead)], rows)
        )

    def warn_if_unlike_training(self, values: np.ndarray) -> None:
        """Warn once of vectors [...,A] far outside the training range, or of integer labels that training lacked."""
        message = None
        if values.dtype.kind != "f" and self.origin.labels is not None:
            if unseen := sorted(set(values.ravel().tolist()) - set(self.origin.labels)):
                names = "; ".join(map(label_name, unseen[:5]))
                message = f"The training data never had {len(unseen)} of these commands ({names}), "
                message += "so they may not be obeyed."
        elif values.dtype.kind == "f" and self.range is not None and values.size:
            (low, high), rows = self.range, values.reshape(-1, self.width)
            excess = np.maximum(low - rows, rows - high) / np.where(high - low > 1e-6, high - low, 1)
            row, column = np.unravel_index(excess.argmax(), excess.shape)
            if excess[row, column] > FAR_OUTSIDE:
                message = (
                    f"Dimension {column} of an action is {rows[row, column]:.4g}, far outside the training range of "
                    f"{low[column]:.4g} to {high[column]:.4g}. Give raw actions, in the data set's units and order."
                )
        if message and not self._has_warned:
            self._has_warned = True
            warn(message)

    def controls(self, rows: Mapping[str, np.ndarray], latents: int, w2c: np.ndarray) -> dict[str, np.ndarray]:
        """A `WorldBatch`'s controls for a frame whose camera is at `w2c`, and the `latents` that the rows lead to."""
        controls = align({"action": rows["action"]}, 1 + latents, self.stride) if "action" in rows else {}
        if "camera" in rows:
            labels = align({"action": rows["camera"].astype(np.int64)}, 1 + latents, self.stride)
            controls |= labels if self.inputs.action_labels else {}
            if self.inputs.cameras:
                controls["w2c"] = poses_from_labels(labels["action"], self.origin.steps) @ w2c
                controls["intrinsic"] = np.tile(self.origin.intrinsic or DEFAULT_INTRINSIC, (1 + latents, 1, 1))
        return controls


def _array(values: Any, name: str) -> np.ndarray:
    def plain(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return (value.float() if value.is_floating_point() else value).numpy(force=True)
        return list(map(plain, value)) if isinstance(value, list | tuple) else value

    try:
        return np.asarray(plain(values))
    except ValueError as error:
        raise UserError(f"The rows of the {name} differ in length.") from error
