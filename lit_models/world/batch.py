"""The world model's inputs: a batch and its shapes, and the frames and controls that a network takes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, NotRequired, Self, TypedDict

import torch
from torch import Tensor

from ..core.errors import UserError
from .data.features import Feature

_BY_FRAME = ("action", "action_mask", "w2c", "intrinsic", "frame_mask")


class TrainingBatch(TypedDict):
    """The keys of a `WorldBatch` that the loss reads."""

    video: Tensor
    action: NotRequired[Tensor]
    action_mask: NotRequired[Tensor]
    w2c: NotRequired[Tensor]
    intrinsic: NotRequired[Tensor]
    i2v_mask: NotRequired[Tensor]
    frame_mask: NotRequired[Tensor]
    text: NotRequired[Tensor]
    text_mask: NotRequired[Tensor]
    caption: NotRequired[list[str]]
    given_frames: NotRequired[int]
    backwards: NotRequired[Tensor]


class WorldBatch(TrainingBatch):
    """A batch for `WorldModel`. T counts latent frames, and F counts video frames.

    It also holds each of the model's `features` under its name. Any other key gets a warning. The keys from `pixels` on
    are read only by `validate` and `test`.

    Attributes:
        video: Latents [B,T,C,H,W], as the VAE returned them.
        action: The action that led to each frame: integer labels [B,T], or raw vectors [B,T,A].
        action_mask: [B,T], False for a frame that no action led to, such as an episode's first.
        w2c: World-to-camera matrices [B,T,4,4], with OpenCV's axes.
        intrinsic: Camera intrinsics [B,T,3,3], with the first row divided by the image width and the second by the
            height.
        i2v_mask: [B,T], 1 for a frame to generate and 0 for a conditioning frame. By default all are generated.
        frame_mask: [B,T], False for the padding after a short episode's end.
        text: Text embeddings [B,L,D].
        text_mask: [B,L], False for padding.
        caption: Strings, which the frozen text encoder embeds where there is no `text`.
        given_frames: The number of conditioning frames that start every clip. Training skips predicting them.
        backwards: [B], True for a training clip that is played backwards in time.
        pixels: The true frames [B,F,3,H,W] in [-1,1]. By default `video` is decoded.
        pixel_mask: [B,F], False for a frame that is not to be scored.
        wrong_controls: Another clip's controls under the keys above, for a baseline.
        filler: [B], True for a sample that only pads the ranks' evaluation batches to equal size.
        episode: [B], each clip's episode. Confidence intervals are bootstrapped over episodes.
        mean_picture: The mean training frame [3,H,W], which is scored as a baseline.
        return_mask: [B,F], True where the camera has come back to the first frame's view after leaving it.
        return_trip: In a built-in room, a batch of camera paths that leave each first frame and return.
    """

    pixels: NotRequired[Tensor]
    pixel_mask: NotRequired[Tensor]
    wrong_controls: NotRequired[dict[str, Tensor]]
    filler: NotRequired[Tensor]
    episode: NotRequired[Tensor]
    mean_picture: NotRequired[Tensor]
    return_mask: NotRequired[Tensor]
    return_trip: NotRequired[dict[str, Tensor]]


def given_frames(batch: Mapping[str, Any]) -> int:
    """Return the number of conditioning frames at the start of every clip in the batch, which is at least 1."""
    mask = batch.get("i2v_mask")
    if mask is None:
        return 1
    given_in_all = (~mask.bool()).all(dim=0)
    leading = int(given_in_all.cumprod(dim=0).sum())
    return max(1, leading)


def generated_frames(batch: Mapping[str, Any]) -> Tensor:
    """Return a mask [B,T] of the frames that a rollout of the batch generates, without any padding."""
    generated = torch.ones_like(batch["video"][:, :, 0, 0, 0], dtype=torch.bool)
    generated[:, : given_frames(batch)] = False
    if batch.get("frame_mask") is not None:
        generated &= batch["frame_mask"].bool()
    return generated


def take(values: Tensor, which: slice | Tensor) -> Tensor:
    """Select frames from [B,T,...], with one slice for all samples or with per-sample indices [B,M]."""
    if isinstance(which, slice):
        return values[:, which]
    samples = torch.arange(len(values), device=values.device)
    return values[samples[:, None], which]


def per_frame(values: Tensor) -> Tensor:
    """Reshape [B,T] so that it broadcasts over latents [B,T,C,H,W]."""
    return values[..., None, None, None]


class Controls(NamedTuple):
    """What T frames are conditioned on, normalised. A field is None if the data or the network has no such input.

    Attributes:
        action: The action that led to each frame: standardised vectors [B,T,A], or labels [B,T] from 0 to 80.
        w2c: World-to-camera matrices [B,T,4,4].
        intrinsic: Camera intrinsics [B,T,3,3].
        frame_mask: [B,T], False for padding.
        text: Text embeddings [B,L,D].
        text_mask: [B,L], False for padding.
        steered: [B], False for a sample whose actions and poses the network must ignore, under `action_dropout`.
        action_mask: [B,T], False for a frame that no action led to. Its action is 0.
        backwards: [B], True for a training clip that is played backwards in time.
    """

    action: Tensor | None = None
    w2c: Tensor | None = None
    intrinsic: Tensor | None = None
    frame_mask: Tensor | None = None
    text: Tensor | None = None
    text_mask: Tensor | None = None
    steered: Tensor | None = None
    action_mask: Tensor | None = None
    backwards: Tensor | None = None

    def _by_frame(self) -> dict[str, Tensor]:
        found = self._asdict()
        return {name: found[name] for name in _BY_FRAME if found[name] is not None}

    def frames(self, which: slice | Tensor) -> "Controls":
        selected = {name: take(values, which) for name, values in self._by_frame().items()}
        return self._replace(**selected)

    def followed_by(self, later: "Controls") -> "Controls":
        """Concatenate these controls with the later ones along time, keeping the later text."""
        earlier = self._by_frame()
        joined = {name: torch.cat([earlier[name], values], dim=1) for name, values in later._by_frame().items()}
        return later._replace(**joined)

    def apply(self, function: Callable[[Tensor], Tensor]) -> "Controls":
        changed = {name: function(values) for name, values in self._asdict().items() if values is not None}
        return self._replace(**changed)


class Frames(NamedTuple):
    """T consecutive or retrieved frames, as a network takes them.

    Attributes:
        latents: Standardised latents [B,T,C,H,W]. The model's `features` are the last channels, in their order.
        timestep: Each frame's noise level σ times 1,000, [B,T]. A clean frame has the model's `clean_timestep`.
        controls: The frames' actions, poses and text.
        chunks: If the frames were retrieved from several chunks, the sizes of those.
    """

    latents: Tensor
    timestep: Tensor
    controls: Controls
    chunks: Sequence[int] = ()

    @property
    def length(self) -> int:
        return self.latents.shape[1]

    def select(self, which: slice | Tensor) -> "Frames":
        return Frames(take(self.latents, which), take(self.timestep, which), self.controls.frames(which))

    def followed_by(self, later: "Frames") -> "Frames":
        latents = torch.cat([self.latents, later.latents], dim=1)
        timestep = torch.cat([self.timestep, later.timestep], dim=1)
        return Frames(latents, timestep, self.controls.followed_by(later.controls))


class KVCache(NamedTuple):
    """The KV cache of one clean chunk.

    Attributes:
        keys_values: Each layer's keys and then its values [B,tokens,heads,d], before RoPE and PRoPE, which depend on
            the chunk that attends to them.
        controls: The chunk's controls, which are kept for their camera poses.
    """

    keys_values: list[Tensor]
    controls: Controls


@dataclass(frozen=True)
class InputSpec:
    """The shapes of a data set, which determine the network's input and output layers.

    Attributes:
        channels: The channels of a frame. For a network, they include those of the features.
        action_dim: The width of an action vector, or 0 for none.
        action_labels: Whether actions are labels from 0 to 80 instead of vectors.
        cameras: Whether there are camera poses.
        text_dim: The width of a text embedding, or 0 for no text.
        action_rows: The number of the data set's action rows that are concatenated into one action vector.
        features: The `name`, `kind` and `shape` of each further signal.
        views: The number of cameras that were encoded separately. Each has an equal share of the channels, in their
            order. It is 1 for the composite layout, and wherever there are features.
        rest_action: For each number of the action vector, its standardised value at rest if it is a velocity, and None
            if it is a position, which is at rest while it does not change. It is None if the data does not show this.
        idle_actions: The places in the action vector of the positions that hardly move within an episode.
    """

    channels: int
    action_dim: int = 0
    action_labels: bool = False
    cameras: bool = False
    text_dim: int = 0
    action_rows: int = 1
    features: tuple[Feature, ...] = ()
    views: int = 1
    rest_action: tuple[float | None, ...] | None = field(default=None, compare=False)
    idle_actions: tuple[int, ...] = field(default=(), compare=False)

    @property
    def has_actions(self) -> bool:
        return bool(self.action_dim or self.action_labels)

    @classmethod
    def of(cls, batch: Any, feature_names: Sequence[str] = ()) -> Self:
        """Read the shapes off a batch, and refuse one that is not a `WorldBatch`."""
        if not isinstance(batch, Mapping) or not isinstance(batch.get("video"), Tensor) or batch["video"].ndim != 5:
            raise UserError("A world model's batch is a dictionary with latents [B,T,C,H,W] under 'video'.")
        _check_frame_shapes(batch)
        action = batch.get("action")
        has_vectors = action is not None and action.ndim == 3
        has_labels = action is not None and not has_vectors
        if has_labels and batch["action"].is_floating_point():
            raise UserError("The batch's action is [B,T] floats. Give integer labels [B,T], or vectors [B,T,A].")
        if (batch.get("w2c") is None) != (batch.get("intrinsic") is None):
            raise UserError("The batch has only one of w2c and intrinsic. Give both, or neither.")
        action_dim = batch["action"].shape[2] if has_vectors else 0
        return cls(
            channels=batch["video"].shape[2],
            action_dim=action_dim,
            action_labels=has_labels,
            cameras=batch.get("w2c") is not None,
            text_dim=_text_dim(batch),
            features=tuple(Feature.of(batch, name) for name in feature_names),
        )

    def to_dict(self) -> dict[str, Any]:
        stored = asdict(self)
        del stored["rest_action"]  # A network that reads these two keeps them among its weights.
        del stored["idle_actions"]
        if not self.features:
            del stored["features"]
        if self.views == 1:
            del stored["views"]
        return stored

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        shapes = dict(stored)
        features = shapes.pop("features", ())
        return cls(**shapes, features=tuple(Feature(one["name"], one["kind"], tuple(one["shape"])) for one in features))


def _check_frame_shapes(batch: Mapping[str, Any]) -> None:
    video = batch["video"]
    frame_shapes = {
        "action": (),
        "w2c": (4, 4),
        "intrinsic": (3, 3),
        "action_mask": (),
        "i2v_mask": (),
        "frame_mask": (),
    }
    action = batch.get("action")
    if action is not None and action.ndim == 3:
        frame_shapes["action"] = action.shape[2:]
    for key, frame_shape in frame_shapes.items():
        needed = (*video.shape[:2], *frame_shape)
        if batch.get(key) is not None and batch[key].shape != needed:
            raise UserError(
                f"The batch's {key} is {list(batch[key].shape)}, but 'video' {list(video.shape)} "
                f"([B,T,C,H,W]) needs {list(needed)}."
            )


def _text_dim(batch: Mapping[str, Any]) -> int:
    text = batch.get("text")
    if text is None:
        return 0
    size = len(batch["video"])
    mask = batch.get("text_mask")
    mask_fits = mask is None or mask.shape == text.shape[:2]
    if text.ndim != 3 or len(text) != size or not mask_fits:
        raise UserError(f"The batch's text is {list(text.shape)}. Give [B,L,D] with B = {size}, and text_mask [B,L].")
    return text.shape[2]
