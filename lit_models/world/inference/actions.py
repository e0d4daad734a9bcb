"""Converting a data set's raw actions, or a user's commands, into the controls that a world model was trained on."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...core.errors import UserError, warn
from ..data.normalizer import Normalizer
from ..data.origin import DataMetadata
from ..geometry.cameras import ACTION_LABELS, DEFAULT_INTRINSIC, command_label, label_name, poses_from_labels
from .pictures import without_tensors

OUTSIDE = 0.1
FAR_OUTSIDE = 1.0
"""Distances from the training range, in units of its width. Held-out episodes of real robots stay below the second."""
DEGREES = 10
"""A dimension that reaches this magnitude in training cannot be an angle in radians."""
SPREAD = 0.125
"""A dimension spreads over its range if its standard deviation is at least this fraction of the width."""
GUESSED_DEVIATIONS = 3
"""If a checkpoint records no action range, assume the mean plus or minus this many standard deviations."""


def align(controls: Mapping[str, np.ndarray], latents: int, stride: int) -> dict[str, np.ndarray]:
    """Convert controls with one row per video frame into controls with one row per latent frame.

    The action in row t is taken after frame t. A latent therefore gets the `stride` actions that lead to it,
    concatenated (for labels, only the last), and the first latent gets none. Other controls come from the latent's last
    frame.
    """
    used = 1 + (latents - 1) * stride
    aligned = {key: rows[:used:stride] for key, rows in controls.items() if key != "action"}
    if "action" in controls:
        rows = controls["action"]
        leading = np.concatenate([np.zeros_like(rows, shape=(stride, *rows.shape[1:])), rows[: used - 1]])
        vectors = rows.ndim > 1 or rows.dtype.kind == "f"
        if vectors:
            aligned["action"] = leading.reshape(latents, -1).astype(np.float32)
        else:
            aligned["action"] = leading[stride - 1 :: stride]
        aligned["action_mask"] = np.arange(latents) > 0
    return aligned


def as_tensor(values: np.ndarray) -> torch.Tensor:
    """Copy to a tensor, with floats in float32. Poses are accumulated in float64, which Apple's GPUs do not support."""
    if values.dtype.kind == "f":
        return torch.tensor(values, dtype=torch.float32)
    return torch.tensor(values)


class ActionReader:
    """Checks raw actions against what a model was trained on, and lays them out as a `WorldBatch` has them.

    Attributes:
        width: The size of one action vector, or 0 if the model takes no action vectors.
        commands: Whether the model takes camera commands, as labels or as the poses that they lead to.
        range: Each dimension's lowest and highest value in training, or None where that is not known.
    """

    def __init__(self, normalizer: Normalizer, origin: DataMetadata) -> None:
        self.inputs = normalizer.inputs
        self.origin = origin
        self.stride = origin.rows_per_latent
        self.width = self.inputs.action_dim // self.stride
        self.commands = self.inputs.action_labels or self.inputs.cameras
        self.range: tuple[np.ndarray, np.ndarray] | None = None
        if self.width:
            self._std = normalizer.action_std[-self.width :].float().cpu().numpy()
        else:
            self._std = np.zeros(0)
        if self.width and origin.action_low is not None:
            self.range = np.array(origin.action_low, np.float32), np.array(origin.action_high, np.float32)
        elif self.width and origin.mode is not None:
            mean = normalizer.action_mean[-self.width :].float().cpu().numpy()
            self.range = mean - GUESSED_DEVIATIONS * self._std, mean + GUESSED_DEVIATIONS * self._std
        self._has_warned = False

    def read(self, action: Any, lead: tuple[str, ...], rows: int, name: str = "action") -> dict[str, np.ndarray]:
        """Validate the actions that a user gave for one or more steps.

        Args:
            action: Vectors, commands, or for a model that takes both, a dictionary of `action` and `camera`.
            lead: The names of the leading axes, such as "candidates" and "steps".
            rows: The number of action rows in each step. A single row is repeated for the whole step.
            name: The argument's name in error messages.

        Returns:
            `action` [...,rows,A] and `camera` [...,rows], where the model takes them.
        """
        wanted = []
        if self.width:
            wanted.append("action")
        if self.commands:
            wanted.append("camera")
        if not wanted:
            if action is not None and as_array(action, name).size:
                raise UserError(f"This model was trained without actions, so the {name} would do nothing. Give None.")
            return {}
        given = self._by_key(action)
        if action is None or set(given) != set(wanted):
            raise self._wrong_kind(action, wanted, name)
        parts = {}
        if self.width:
            parts["action"] = self._vectors(as_array(given["action"], name), lead, rows, name)
        if self.commands:
            parts["camera"] = self._labels(as_array(given["camera"], name), lead, rows, name)
        if len({values.shape[: len(lead)] for values in parts.values()}) > 1:
            raise UserError(f"The action and the camera of the {name} differ in their numbers of {' or '.join(lead)}.")
        return parts

    def _by_key(self, action: Any) -> Mapping[str, Any]:
        """Return an action as a dictionary of "action" and "camera", which a model of only one kind does not need."""
        if isinstance(action, Mapping):
            return action
        if self.width:
            return {"action": action}
        return {"camera": action}

    def _wrong_kind(self, action: Any, wanted: list[str], name: str) -> UserError:
        kinds = {"action": f"rows of {self.width} numbers", "camera": "a camera command such as 'w+left'"}
        takes = kinds[wanted[0]]
        if len(wanted) > 1:
            takes = "a dictionary of " + " and ".join(f"{key!r}, {kinds[key]}" for key in wanted)
        if action is None:
            found = "is None"
        elif isinstance(action, Mapping):
            found = f"has the keys {list(action)}"
        else:
            found = "is not that"
        return UserError(f"This model takes {takes}, and the {name} {found}.")

    def read_sequences(self, sequences: Any, name: str) -> dict[str, np.ndarray]:
        """Validate N sequences of T rows, and return `action` [N,T,A] and `camera` [N,T], as the model takes them."""
        given = self._by_key(sequences)
        single_rows = {}
        for key, values in given.items():
            values = as_array(values, name)
            if key == "action":
                axes = ["candidates", "rows", str(self.width)]
            else:
                axes = ["candidates", "rows"]
            if key in ("action", "camera") and values.ndim != len(axes):
                raise UserError(
                    f"The {name} has shape {list(values.shape)}, and this model takes [{', '.join(axes)}]. "
                    "For a single candidate, add the first axis with rows[None]."
                )
            single_rows[key] = values
        parts = self.read(single_rows, ("candidates", "rows"), 1, name)
        return {key: values[:, :, 0] for key, values in parts.items()}

    def lacks_row_axis(self, candidates: Any) -> bool:
        """Return whether valid candidates hold one vector or label a step, and so have the shape of sequences too."""
        given = self._by_key(candidates)
        axes = {"action": 3, "camera": 2}
        return all(as_array(values, "array of candidates").ndim == axes[key] for key, values in given.items())

    def no_rows(self) -> dict[str, np.ndarray]:
        """Return what `read` would for zero actions, as needed when a rollout starts from a single frame."""
        rows: dict[str, np.ndarray] = {}
        if self.width:
            rows["action"] = np.zeros((0, self.width), np.float32)
        if self.commands:
            rows["camera"] = np.zeros(0, np.int64)
        return rows

    def _vectors(self, values: np.ndarray, lead: tuple[str, ...], rows: int, name: str) -> np.ndarray:
        own = values.shape[len(lead) :]
        if values.dtype.kind not in "fiub":
            raise UserError(f"The {name} must be numbers: this model takes rows of {self.width}, not camera commands.")
        if own not in ((rows, self.width), (self.width,), (1, self.width)):
            all_rows = ", ".join([*lead, str(rows), str(self.width)])
            one_row = ", ".join([*lead, str(self.width)])
            if own == (self.width, rows):
                cause = " Its last two axes are swapped."
            elif own and own[-1] != self.width:
                cause = f" A row has {self.width} numbers, not {own[-1]}."
            else:
                cause = ""
            raise UserError(
                f"The {name} has shape {list(values.shape)}, and this model takes [{all_rows}], or [{one_row}] to hold "
                f"one row.{cause}"
            )
        values = values.astype(np.float32)
        if len(own) == 1:
            values = values[..., None, :]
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
        if not own:
            values = values[..., None]
        return np.broadcast_to(values.astype(np.int64), (*values.shape[: len(lead)], rows))

    def warn_if_unlike_training(self, values: np.ndarray) -> None:
        """Warn once about action vectors [...,A] that seem to have other units, or labels not seen in training."""
        message = None
        if values.dtype.kind != "f" and self.origin.labels is not None:
            unseen = sorted(set(values.ravel().tolist()) - set(self.origin.labels))
            if unseen:
                names = "; ".join(map(label_name, unseen[:5]))
                message = f"The training data never had {len(unseen)} of these commands ({names}), "
                message += "so they may not be obeyed."
        elif values.dtype.kind == "f" and self.range is not None and values.size:
            rows = values.reshape(-1, self.width)
            low, high = self.range
            cause = _outside_range(rows, low, high) or _like_radians(rows, low, high, self._std)
            if cause:
                message = f"{cause} Give raw actions, in the data set's units and order."
        if message and not self._has_warned:
            self._has_warned = True
            warn(message)

    def controls(self, rows: Mapping[str, np.ndarray], latents: int, w2c: np.ndarray) -> dict[str, np.ndarray]:
        """Build `WorldBatch` controls for a frame whose camera is at `w2c`, and for the next `latents` frames."""
        if "action" in rows:
            controls = align({"action": rows["action"]}, 1 + latents, self.stride)
        else:
            controls = {}
        if "camera" in rows:
            labels = align({"action": rows["camera"].astype(np.int64)}, 1 + latents, self.stride)
            if self.inputs.action_labels:
                controls.update(labels)
            if self.inputs.cameras:
                controls["w2c"] = poses_from_labels(labels["action"], self.origin.steps) @ w2c
                controls["intrinsic"] = np.tile(self.origin.intrinsic or DEFAULT_INTRINSIC, (1 + latents, 1, 1))
        return controls


def _outside_range(rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> str | None:
    """Describe a value of rows [N,A] that is too far outside the training range to be in its units, if there is one.

    A value in larger units is not far outside: it is near zero, which a range misses by only a part of its width. So a
    value also counts if it is a tenth of anything in the range, or if most of its row is outside.
    """
    moves = high - low > 1e-6
    excess = np.maximum(low - rows, rows - high) / np.where(moves, high - low, 1)
    outside = excess > OUTSIDE
    least_magnitude = np.abs(np.clip(0, low, high))
    too_small = np.abs(rows) < least_magnitude / 10
    mostly_outside = (outside & moves).sum(axis=1, keepdims=True) > moves.sum() / 2
    suspect = (excess > FAR_OUTSIDE) | (outside & (too_small | mostly_outside))
    if moves.sum() > 1:
        suspect |= too_small & too_small[:, moves].all(axis=1, keepdims=True)
    if not suspect.any():
        return None
    row, column = np.unravel_index(np.where(suspect, excess, -np.inf).argmax(), excess.shape)
    return (
        f"Dimension {column} of an action is {rows[row, column]:.4g}, far outside the training range of "
        f"{low[column]:.4g} to {high[column]:.4g}."
    )


def _like_radians(rows: np.ndarray, low: np.ndarray, high: np.ndarray, std: np.ndarray) -> str | None:
    """Describe rows [N,A] that stay as near to zero as radians would for degrees, which is inside many a range.

    Only dimensions that spread over their range count. Changes of position are mostly tiny in any unit.
    """
    reach = np.maximum(np.abs(low), np.abs(high))
    peak = np.abs(rows).max(axis=0)
    used = (reach >= DEGREES) & (std >= SPREAD * (high - low)) & (peak > 0)
    tiny = used & (peak <= (1 + OUTSIDE) * np.radians(reach))
    if tiny.sum() < max(3, 0.75 * used.sum()):
        return None
    column = tiny.argmax()
    return (
        f"The actions are tiny, as radians are for degrees: dimension {column} reaches {peak[column]:.4g}, and its "
        f"training range is {low[column]:.4g} to {high[column]:.4g}."
    )


def as_array(values: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(without_tensors(values))
    except ValueError as error:
        raise UserError(f"The rows of the {name} differ in length.") from error
