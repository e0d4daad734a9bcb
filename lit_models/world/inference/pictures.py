"""Preprocessing a user's camera frames as in training, and converting generated frames back to uint8."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.errors import UserError
from ...encoding import CameraLayout, Codec, read_resized
from ..data.origin import DataMetadata


def to_uint8(frames: Tensor) -> np.ndarray:
    """Frames [...,3,H,W] in [-1,1] to uint8 [...,H,W,3]."""
    pixels = ((frames.detach().float().clamp(-1, 1) + 1) * 127.5).round().byte()
    return pixels.movedim(-3, -1).contiguous().cpu().numpy()


def finite_uint8(frames: Tensor) -> np.ndarray:
    if not frames.isfinite().all():
        raise UserError("The model generated non-finite values. Use an earlier checkpoint, or less guidance.")
    return to_uint8(frames)


def picture_size(origin: DataMetadata, codec: Codec) -> tuple[int, int] | None:
    if origin.height is not None and origin.width is not None:
        return origin.cameras.picture_size(origin.height, origin.width)
    if origin.grid is None:
        return None
    return (origin.grid[0] * codec.space_stride, origin.grid[1] * codec.space_stride)


def own_size(frames: np.ndarray, codec: Codec) -> tuple[int, int]:
    """Return the size of frames [T,H,W,3], for a model that records none. Refuse one that the VAE cannot take."""
    height, width = frames.shape[1:3]
    if height % codec.space_stride or width % codec.space_stride:
        raise UserError(
            f"The checkpoint does not record the size of its frames, and its VAE cannot take {height}×{width}. "
            "Give a picture of the size that it was trained on."
        )
    return height, width


def read_frames(frames: Any, views: list[str]) -> list[np.ndarray]:
    """Check one frame or several, each a picture or a dictionary of cameras. Return uint8 [T,H,W,3] for each camera."""
    if isinstance(frames, list | tuple) and frames and all(isinstance(frame, Mapping) for frame in frames):
        named = set().union(*frames)
        for place, frame in enumerate(frames):
            if lacking := named - set(frame):
                raise UserError(f"Frame {place} lacks the camera {min(lacking)!r}. Give every camera in each frame.")
        frames = {view: [frame[view] for frame in frames] for view in named}
    if not isinstance(frames, Mapping):
        return [_checked(frames, "The picture")]
    if set(frames) != set(views):
        faults = [f"has {view!r}, which is no camera of the model" for view in frames if view not in views]
        faults += [f"lacks {view!r}" for view in views if view not in frames]
        raise UserError(f"The dictionary of pictures {' and '.join(faults)}. Give exactly {', '.join(views)}.")
    cameras = [_checked(frames[view], f"The picture of {view}") for view in views]
    if len(set(map(len, cameras))) > 1:
        raise UserError(f"The cameras have {[len(camera) for camera in cameras]} frames. Give equally many of each.")
    return cameras


def without_tensors(value: Any) -> Any:
    """Convert a tensor, or the tensors in nested lists, to arrays. Floats become float32, since numpy has no bf16."""
    if isinstance(value, list | tuple):
        return [without_tensors(item) for item in value]
    if not isinstance(value, Tensor):
        return value
    if value.is_floating_point():
        value = value.float()
    return value.numpy(force=True)


def _checked(frames: Any, name: str) -> np.ndarray:
    try:
        pixels = np.array(without_tensors(frames))
    except ValueError as error:
        raise UserError(f"{name} has frames of different sizes. Give them all in one.") from error
    if pixels.dtype.kind in "US":
        raise UserError(f"{name} is text. Give its pixels, as in PIL.Image.open(path).convert('RGB').")
    if pixels.ndim not in (3, 4) or pixels.shape[-1] != 3 or not pixels.size:
        swapped = " Its colour axis comes first: move it last." if pixels.shape[-3:-2] == (3,) else ""
        raise UserError(f"{name} has shape {list(pixels.shape)}. Give RGB [H,W,3], or [T,H,W,3] for several.{swapped}")
    if pixels.dtype != np.uint8:
        raise UserError(f"{name} is {pixels.dtype}, whose range is not known. Give uint8, from 0 to 255.")
    return pixels.reshape(-1, *pixels.shape[-3:])


def require_every_camera(cameras: list[np.ndarray], origin: DataMetadata, size: tuple[int, int]) -> None:
    """Refuse one camera's frames for a model of several. An image of exactly the model's size is taken to hold all."""
    if len(cameras) == origin.cameras.count or cameras[0].shape[1:3] == size:
        return
    if origin.cameras.kind == "separate":
        together = "all of them side by side"
    else:
        together = "their composite"
    raise UserError(
        f"This model sees the cameras {', '.join(origin.views or ())} in one picture. Give a dictionary with a frame "
        f"of each, or {together} at {size[0]}×{size[1]}."
    )


def preprocess_frames(cameras: list[np.ndarray], layout: CameraLayout, size: tuple[int, int]) -> Tensor:
    """Resize and join the cameras' frames as they are for a latent cache, giving [T,3,*size] in [-1,1].

    One array may hold all the cameras, laid out as in the model's own output.
    """
    if len(cameras) == 1:  # Cameras that lie side by side are resized one by one, so that none bleeds into the next.
        cameras = np.array_split(cameras[0], layout.separate_views, axis=2)
    height = size[0]
    width = size[1] // layout.separate_views
    return layout.join([read_resized(iter(frames), len(frames), height, width) for frames in cameras])


@torch.no_grad()
def encode(codec: Codec, frames: Tensor, causal: bool) -> Tensor:
    """Encode frames [T,3,H,W] to latents [1,t,C,h,w], rounded to float16 as in a latent cache."""
    if causal:
        return codec.encode_piece(frames.transpose(0, 1)[None], {}).transpose(1, 2).half().float()
    return torch.cat([codec.encode_frames(some) for some in frames.split(16)])[None].half().float()
