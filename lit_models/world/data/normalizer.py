"""Normalising a batch with the statistics of the training data."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...core.errors import UserError, warn
from ...core.precision import at_least_float32
from ..batch import Controls, InputSpec


class Normalizer(nn.Module):
    """Standardises latents by channel and action vectors by dimension. Without statistics it changes nothing."""

    latent_mean: Tensor
    latent_std: Tensor
    action_mean: Tensor
    action_std: Tensor
    camera_scale: Tensor
    empty_text: Tensor

    def __init__(self, inputs: InputSpec, statistics: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.inputs = inputs
        for name, size in (("latent", inputs.channels), ("action", inputs.action_dim)):
            if size:
                mean = statistics.get(f"{name}_mean", torch.zeros(size)).float()
                std = statistics.get(f"{name}_std", torch.ones(size)).float()
                self.register_buffer(f"{name}_mean", mean.clone())
                # A dimension that was constant in training would otherwise blow up as soon as it changed.
                self.register_buffer(f"{name}_std", torch.where(std > 1e-6, std, 1.0))
        if inputs.cameras:
            # PRoPE's products grow with the distances between cameras, and large ones swamp the small ones in bf16.
            self.register_buffer("camera_scale", statistics.get("camera_scale", torch.ones(())).float().clone())
        if inputs.text_dim:
            self.register_buffer(
                "empty_text", statistics.get("empty_text", torch.zeros(1, inputs.text_dim)).float().clone()
            )

    def check(self, data: InputSpec) -> None:
        """Refuse data that lacks something that the network uses, or has it in another shape."""
        ours = self.inputs
        if data.channels != ours.channels:
            fault = f"latents of {ours.channels} channels, but the data's have {data.channels}"
        elif ours.action_dim and data.action_dim != ours.action_dim:
            fault = f"action vectors of width {ours.action_dim}, but the data's have width {data.action_dim}"
        elif ours.action_labels and not data.action_labels:
            fault = "action labels, but the data has none"
        elif ours.cameras and not data.cameras:
            fault = "camera poses, but the data has none"
        elif ours.text_dim and data.text_dim not in (0, ours.text_dim):
            fault = f"text embeddings of width {ours.text_dim}, but the data's have width {data.text_dim}"
        else:
            return
        raise UserError(f"The model takes {fault}. Use data of its kind, or train a new model on this data.")

    def warn_of_unused(self, data: InputSpec) -> None:
        ours = self.inputs
        actions = (data.action_dim or data.action_labels) and not (ours.action_dim or ours.action_labels)
        for name, unused in (("actions", actions), ("text", data.text_dim and not ours.text_dim)):
            if unused:
                warn(f"The model was built without {name}, so it ignores the data's.")

    def standardize(self, latents: Tensor) -> Tensor:
        return (at_least_float32(latents) - self.latent_mean[:, None, None]) / self.latent_std[:, None, None]

    def restore(self, latents: Tensor) -> Tensor:
        return latents * self.latent_std[:, None, None] + self.latent_mean[:, None, None]

    def controls(self, batch: Mapping[str, Any]) -> Controls:
        """Check a `WorldBatch` and return its normalised controls. A missing action becomes the mean, or label 0."""
        self.check(InputSpec.of(batch))
        action: Any = None
        if self.inputs.action_dim:
            action = (batch["action"].to(self.action_mean.dtype) - self.action_mean) / self.action_std
        elif self.inputs.action_labels:
            action = batch["action"].long()
        controls = Controls(action, frame_mask=None if batch.get("frame_mask") is None else batch["frame_mask"].bool())
        if action is not None and batch.get("action_mask") is not None:
            mask = batch["action_mask"].bool()
            action = torch.where(mask if action.ndim == 2 else mask[..., None], action, 0)
            controls = controls._replace(action=action, action_mask=mask)
        if self.inputs.cameras:
            if batch["w2c"].element_size() < 4:
                raise UserError(
                    "Camera poses do not survive 16 bits. Give float32, and use a precision such as bf16-mixed."
                )
            w2c = at_least_float32(batch["w2c"]).clone()
            w2c[..., :3, 3] *= self._camera_scale(batch)
            controls = controls._replace(w2c=w2c, intrinsic=batch["intrinsic"].to(w2c.dtype))
        if self.inputs.text_dim:
            if batch.get("text") is None:
                text = self.empty_text.expand(len(batch["video"]), -1, -1)
            else:
                text = batch["text"]
            if batch.get("text_mask") is None:
                mask = torch.ones_like(text[..., 0])
            else:
                mask = batch["text_mask"]
            controls = controls._replace(text=text.to(self.empty_text.dtype), text_mask=mask.bool())
        return controls

    def _camera_scale(self, batch: Mapping[str, Any]) -> Tensor:
        return self.camera_scale

    def without(self, controls: Controls, text: Tensor, steering: Tensor) -> Controls:
        """Give the samples marked in `text` [B] the empty prompt, and those in `steering` no actions or cameras."""
        controls = controls._replace(steered=~steering)
        if controls.text is None or controls.text_mask is None:
            return controls
        first = torch.arange(controls.text.shape[1], device=text.device) == 0
        return controls._replace(
            text=torch.where(text[:, None, None], self.empty_text, controls.text),
            text_mask=torch.where(text[:, None], first, controls.text_mask),
        )
