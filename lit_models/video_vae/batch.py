"""The batch format of `VideoVAE`."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

from torch import Tensor

from ..core.errors import UserError, require_choice


class VideoBatch(TypedDict):
    """A batch for `VideoVAE`.

    Attributes:
        video: [B,3,T,H,W] in [-1,1]. T is 1 + a multiple of the time stride; H and W are multiples of the space stride.
        identifier: "video" (the default) or "image", for the batch or for each sample. An image sample holds unrelated
            images along T. Batches and ranks may differ in kind, but one batch cannot mix the two.
        filler: [B], True for a sample that only pads the ranks' evaluation batches to equal size.
        views: The number of cameras that are tiled into each frame, by default 1. Two or three leave a part of the
            frame black, which is not scored.
    """

    video: Tensor
    identifier: NotRequired[str | Sequence[str]]
    filler: NotRequired[Tensor]
    views: NotRequired[int]


def require_video(video: Tensor) -> None:
    if video.ndim != 5 or video.shape[1] != 3 or not video.is_floating_point() or not video.numel():
        raise UserError(f"The video is {video.dtype} {list(video.shape)}; give floats [B,3,T,H,W] in [-1,1].")


def clips(batch: VideoBatch) -> Tensor:
    """The batch's clips. Each picture of an image sample becomes a clip of one frame: [B·T,3,1,H,W]."""
    video = batch["video"]
    identifier = batch.get("identifier", "video")
    require_video(video)
    kinds = {identifier} if isinstance(identifier, str) else set(identifier)
    if len(kinds) > 1:
        raise UserError("A batch mixes the identifiers of videos and images. Give each batch one kind.")
    (kind,) = kinds
    require_choice("identifier", kind, ("video", "image"))
    if kind == "video":
        return video
    return video.transpose(1, 2).flatten(0, 1)[:, :, None]
