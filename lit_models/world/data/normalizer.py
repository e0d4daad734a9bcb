"""Normalising a batch with the statistics of the training data."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...core.errors import UserError
from ...core.precision import at_least_float32
from ..batch import Controls, InputSpec
from .features import Feature


def statistic_name(name: str, statistic: str) -> str:
    """Return the key of a signal's "mean" or "std", in a `DataSummary` and among the normaliser's buffers."""
    if name == "video":
        return f"latent_{statistic}"
    if name == "action":
        return f"action_{statistic}"
    return f"feature_{name.replace('.', '/')}_{statistic}"  # A buffer's name cannot have a dot.


class Normalizer(nn.Module):
    """Standardises the latents, the action vectors and each feature, by channel. Without statistics it changes nothing.

    Attributes:
        inputs: What the model reads.
        signals: The description of each signal that is standardised, by its key in a batch.
    """

    action_mean: Tensor
    action_std: Tensor
    camera_scale: Tensor
    empty_text: Tensor

    def __init__(self, inputs: InputSpec, statistics: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.inputs = inputs
        signals = [Feature("video", "latent", (inputs.channels,))]
        if inputs.action_dim:
            signals.append(Feature("action", "vector", (inputs.action_dim,)))
        self.signals = {signal.name: signal for signal in (*signals, *inputs.features)}
        for name, signal in self.signals.items():
            mean = statistics.get(statistic_name(name, "mean"), torch.zeros(signal.shape)).float()
            std = statistics.get(statistic_name(name, "std"), torch.ones(signal.shape)).float()
            self.register_buffer(statistic_name(name, "mean"), mean.clone())
            # A dimension that was constant in training would otherwise blow up as soon as it changed.
            self.register_buffer(statistic_name(name, "std"), torch.where(std > 1e-6, std, 1.0))
        if inputs.cameras:
            # PRoPE's products grow with the distances between cameras, and large ones swamp the small ones in bf16.
            camera_scale = statistics.get("camera_scale", torch.ones(()))
            self.register_buffer("camera_scale", camera_scale.float().clone())
        if inputs.text_dim:
            empty_text = statistics.get("empty_text", torch.zeros(1, inputs.text_dim))
            self.register_buffer("empty_text", empty_text.float().clone())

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

    def standardize(self, name: str, values: Tensor) -> Tensor:
        mean, std = self._mean_and_std(name)
        return (at_least_float32(values) - mean) / std

    def restore(self, name: str, values: Tensor) -> Tensor:
        mean, std = self._mean_and_std(name)
        return values * std + mean

    def _mean_and_std(self, name: str) -> tuple[Tensor, Tensor]:
        mean = getattr(self, statistic_name(name, "mean"))
        std = getattr(self, statistic_name(name, "std"))
        if self.signals[name].kind == "latent":
            return mean[:, None, None], std[:, None, None]
        return mean, std

    def observation(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return what the model predicts of a batch, standardised: its `video` and its features."""
        observation = {"video": self.standardize("video", batch["video"])}
        for feature in self.inputs.features:
            found = Feature.of(batch, feature.name)
            if found != feature:
                raise UserError(
                    f"The model's {feature.name} is a {feature.kind} of shape {list(feature.shape)} in each frame, and "
                    f"the batch's is a {found.kind} of shape {list(found.shape)}."
                )
            values = self.standardize(feature.name, batch[feature.name])
            if batch.get("frame_mask") is not None:  # Padding may be NaN.
                is_real = batch["frame_mask"].bool().view(*values.shape[:2], *[1] * (values.ndim - 2))
                values = torch.where(is_real, values, 0)
            observation[feature.name] = values
        return observation

    def controls(self, batch: Mapping[str, Any]) -> Controls:
        """Check a `WorldBatch` and return its normalised controls."""
        self.check(InputSpec.of(batch))
        controls = Controls()
        if batch.get("frame_mask") is not None:
            controls = controls._replace(frame_mask=batch["frame_mask"].bool())
        if batch.get("backwards") is not None:
            controls = controls._replace(backwards=batch["backwards"].bool())
        if self.inputs.has_actions:
            action, action_mask = self._action(batch)
            controls = controls._replace(action=action, action_mask=action_mask)
        if self.inputs.cameras:
            w2c = self._w2c(batch)
            controls = controls._replace(w2c=w2c, intrinsic=batch["intrinsic"].to(w2c.dtype))
        if self.inputs.text_dim:
            text, text_mask = self._text(batch)
            controls = controls._replace(text=text, text_mask=text_mask)
        return controls

    def _action(self, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor | None]:
        """Return the actions and their mask. A missing action becomes the mean, or label 0."""
        if self.inputs.action_dim:
            dtype = self.action_mean.dtype
            action = self.standardize("action", batch["action"].to(dtype)).to(dtype)
        else:
            action = batch["action"].long()
        if batch.get("action_mask") is None:
            return action, None
        mask = batch["action_mask"].bool()
        if self.inputs.action_dim:
            return torch.where(mask[..., None], action, 0), mask
        return torch.where(mask, action, 0), mask

    def _w2c(self, batch: Mapping[str, Any]) -> Tensor:
        if batch["w2c"].element_size() < 4:
            raise UserError(
                "Camera poses do not survive 16 bits. Give float32, and use a precision such as bf16-mixed."
            )
        w2c = at_least_float32(batch["w2c"]).clone()
        w2c[..., :3, 3] *= self._camera_scale(batch)
        return w2c

    def _camera_scale(self, batch: Mapping[str, Any]) -> Tensor:
        return self.camera_scale

    def _text(self, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        text = batch.get("text")
        if text is None:
            text = self.empty_text.expand(len(batch["video"]), -1, -1)
        mask = batch.get("text_mask")
        if mask is None:
            mask = torch.ones_like(text[..., 0])
        return text.to(self.empty_text.dtype), mask.bool()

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
