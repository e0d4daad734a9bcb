"""The world model's inputs: a batch, its controls, the KV cache, and their shapes."""

from collections import UserList
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NotRequired, Self, TypedDict

import torch
from torch import Tensor

from ..core.errors import UserError

_BY_FRAME = ("action", "action_mask", "w2c", "intrinsic", "frame_mask")


class WorldBatch(TypedDict):
    """A batch for `WorldModel`. T counts latent frames, and F counts video frames.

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
        pixels: For `validate` and `test`, the true frames [B,F,3,H,W] in [-1,1]. By default `video` is decoded.
        pixel_mask: [B,F], False for a frame that is not to be scored.
        wrong_controls: For `validate` and `test`, another clip's controls under the keys above, for a baseline.
        filler: [B], True for a sample that only pads the ranks' evaluation batches to equal size.
        episode: [B], for `test`, each clip's episode. Confidence intervals are bootstrapped over episodes.
        mean_picture: For `validate` and `test`, the mean training frame [3,H,W], which is scored as a baseline.
        given_frames: The number of conditioning frames that start every clip. Training skips predicting them.
        return_mask: [B,F], for `test`, True where the camera has come back to the first frame's view after leaving it.
        return_trip: For `test` in a built-in room, a batch of camera paths that leave each first frame and return.
    """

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
    pixels: NotRequired[Tensor]
    pixel_mask: NotRequired[Tensor]
    wrong_controls: NotRequired[dict[str, Tensor]]
    filler: NotRequired[Tensor]
    episode: NotRequired[Tensor]
    mean_picture: NotRequired[Tensor]
    given_frames: NotRequired[int]
    return_mask: NotRequired[Tensor]
    return_trip: NotRequired[dict[str, Tensor]]


def given_frames(batch: Mapping[str, Any]) -> int:
    """Return the number of conditioning frames at the start of every clip in the batch, which is at least 1."""
    mask = batch.get("i2v_mask")
    if mask is None:
        return 1
    return max(1, int((~mask.bool()).all(dim=0).cumprod(dim=0).sum()))


def take(values: Tensor, which: slice | Tensor) -> Tensor:
    """Select frames from [B,T,...], with one slice for all samples or with per-sample indices [B,M]."""
    if isinstance(which, slice):
        return values[:, which]
    return values[torch.arange(len(values), device=values.device)[:, None], which]


class Controls(NamedTuple):
    """The conditioning of some frames, as in `WorldBatch` but normalised. `steered` [B] = 0 drops actions and poses."""

    action: Tensor | None = None
    w2c: Tensor | None = None
    intrinsic: Tensor | None = None
    frame_mask: Tensor | None = None
    text: Tensor | None = None
    text_mask: Tensor | None = None
    steered: Tensor | None = None
    action_mask: Tensor | None = None

    def _by_frame(self) -> dict[str, Tensor]:
        found = self._asdict()
        return {name: found[name] for name in _BY_FRAME if found[name] is not None}

    def frames(self, which: slice | Tensor) -> "Controls":
        return self._replace(**{name: take(values, which) for name, values in self._by_frame().items()})

    def followed_by(self, later: "Controls") -> "Controls":
        """Concatenate these controls with the later ones along time, keeping the later text."""
        ours = self._by_frame()
        return later._replace(**{name: torch.cat([ours[name], new], 1) for name, new in later._by_frame().items()})

    def apply(self, function: Callable[[Tensor], Tensor]) -> "Controls":
        return Controls(*(None if values is None else function(values) for values in self))


class KVCache(NamedTuple):
    """The KV cache of one clean chunk.

    Attributes:
        keys_values: Each layer's keys and then its values [B,tokens,heads,d], before RoPE and PRoPE, which depend on
            the chunk that attends to them.
        controls: The chunk's controls, which are kept for their camera poses.
    """

    keys_values: list[Tensor]
    controls: Controls


class ReusedKVCache(UserList[KVCache]):
    """The KV cache that all denoising steps of one chunk share. A network can treat it as a plain sequence.

    A network may store in `scratch` whatever it derives from the cache and the controls, to reuse in its next pass.
    """

    scratch: Any = None


@dataclass(frozen=True)
class InputSpec:
    """The shapes of a data set, which determine the network's input and output layers."""

    channels: int
    action_dim: int = 0
    action_labels: bool = False
    cameras: bool = False
    text_dim: int = 0
    action_rows: int = 1
    """The number of the data set's action rows that are concatenated into one action vector."""

    @classmethod
    def of(cls, batch: Any) -> Self:
        """Read the shapes off a batch, and refuse one that is not a `WorldBatch`."""
        if not isinstance(batch, Mapping) or not isinstance(batch.get("video"), Tensor) or batch["video"].ndim != 5:
            raise UserError("A world model's batch is a dictionary with latents [B,T,C,H,W] under 'video'.")
        b, t, channels = batch["video"].shape[:3]
        action: Any = batch.get("action")
        vectors = action is not None and action.ndim == 3
        tails = {"action": action.shape[2:] if vectors else (), "w2c": (4, 4), "intrinsic": (3, 3)}
        for key, tail in (tails | dict.fromkeys(("action_mask", "i2v_mask", "frame_mask"), ())).items():
            if batch.get(key) is not None and batch[key].shape != (b, t, *tail):
                raise UserError(
                    f"The batch's {key} is {list(batch[key].shape)}, but 'video' {list(batch['video'].shape)} "
                    f"([B,T,C,H,W]) needs {[b, t, *tail]}."
                )
        if action is not None and not vectors and action.is_floating_point():
            raise UserError("The batch's action is [B,T] floats. Give integer labels [B,T], or vectors [B,T,A].")
        if (batch.get("w2c") is None) != (batch.get("intrinsic") is None):
            raise UserError("The batch has only one of w2c and intrinsic. Give both, or neither.")
        labels = action is not None and not vectors
        text = batch.get("text")
        mask = batch.get("text_mask")
        if text is not None and (
            text.ndim != 3 or len(text) != b or (mask is not None and mask.shape != text.shape[:2])
        ):
            raise UserError(f"The batch's text is {list(text.shape)}. Give [B,L,D] with B = {b}, and text_mask [B,L].")
        width = 0 if text is None else text.shape[2]
        return cls(channels, action.shape[2] if vectors else 0, labels, batch.get("w2c") is not None, width)
