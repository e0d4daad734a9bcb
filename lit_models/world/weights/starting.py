"""The weights that `init_from` names: an earlier run's, or Wan's transformer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...core.errors import UserError, warn
from ...core.io.checkpoint import KEY, check_header, check_tensors, is_litloom_checkpoint, read_checkpoint
from ...core.io.pretrained import locate
from ...core.networks import class_path
from ..batch import InputSpec
from ..data.datasets import ActionLayout
from ..data.features import Feature
from ..data.normalizer import Normalizer, statistic_name
from ..data.origin import DataMetadata, listed_datasets
from ..networks.kv_cached import as_world_network
from ..networks.transformer.network import WorldTransformer
from .bundle import stored_origin
from .lora import NEW_BRANCHES, base_name, final_weights
from .mode_advice import clip_mode_message
from .student import student_of
from .wan import read_wan

_STEERING = ("action_dim", "action_labels", "prope")
"""A network's arguments for its actions and cameras. Those that the weights lack are taken from the new data."""


def read_if_ours(name: str | Path) -> dict[str, Any] | None:
    """Open one of our world models without reading its weights, or return None for Wan's."""
    if not is_litloom_checkpoint(name):
        return None
    checkpoint = read_checkpoint(name, checksum=False)
    check_header(checkpoint, "world", name)
    return checkpoint


@dataclass(frozen=True)
class StartingWeights:
    """What `init_from` names: one of our checkpoints or exports, or Wan's transformer.

    Attributes:
        name: The path or Hub name of the weights.
        tensors: The memory-mapped weights, keyed as in a `WorldModel`'s state dict.
        network_class: The class path of the network that they fit.
        sizes: That network's arguments, if they are known.
        prediction: What they were trained to output.
        origin: The frozen encoders that they were trained with, and the mode of their latents.
        datasets: Each data set's inputs by its name, if they had several. None if they take no actions yet.
        features: The signals that they predict beside the video.
        views: The number of separately encoded cameras whose channels they take.
    """

    name: str | Path
    tensors: dict[str, Tensor]
    network_class: str
    sizes: dict[str, Any]
    prediction: str
    origin: DataMetadata
    datasets: Mapping[str, InputSpec] | None = None
    features: tuple[Feature, ...] = ()
    views: int = 1

    @classmethod
    def read(cls, name: str | Path) -> Self:
        if not is_litloom_checkpoint(name):
            sizes, weights = read_wan(locate(name, "transformer"))
            tensors = {f"network.{key}": tensor for key, tensor in weights.items()}
            # Wan's latents are already standardised.
            tensors |= {"normalizer.latent_mean": torch.zeros(()), "normalizer.latent_std": torch.ones(())}
            return cls(name, tensors, class_path(WorldTransformer), sizes, "velocity", DataMetadata(own_mode="clip"))
        checkpoint = read_checkpoint(name)
        check_header(checkpoint, "world", name)
        checkpoint = student_of(checkpoint)
        settings = checkpoint["hyper_parameters"]
        origin = stored_origin(checkpoint)
        network = settings["network"]
        init_args = network["init_args"] or {}
        sizes = {key: value for key, value in init_args.items() if value or key not in _STEERING}
        tensors = final_weights(checkpoint["state_dict"], settings)
        inputs = InputSpec.from_dict(checkpoint[KEY]["inputs"])
        encoders = DataMetadata(vae=origin.vae, text=origin.text, own_mode=origin.mode or origin.own_mode)
        datasets = None
        if inputs.has_actions:
            datasets = ActionLayout.of(origin).sets
        return cls(
            name=name,
            tensors=tensors,
            network_class=network["class_path"],
            sizes=sizes,
            prediction=settings["prediction"],
            origin=encoders,
            datasets=datasets,
            features=inputs.features,
            views=inputs.views,
        )

    def require_own_features(self, features: Sequence[Feature]) -> None:
        if self.features != tuple(features):
            ours = {feature.name: list(feature.shape) for feature in self.features}
            theirs = {feature.name: list(feature.shape) for feature in features}
            raise UserError(f"{self.name} has the features {ours}, and the data has {theirs}. Give the same.")

    def require_own_views(self, views: int) -> None:
        if views == self.views:
            return
        if self.views == 1:
            remedy = "Cache the data with --layout composite"
        else:
            remedy = f"Cache {self.views} cameras with --layout separate"
        raise UserError(
            f"{self.name} takes the latents of {self.views} separately encoded picture(s) in each frame, and the data "
            f"has {views}. {remedy}, or leave out init_from."
        )

    def require_own_datasets(self, data: DataMetadata) -> None:
        """Refuse other data sets, because the action layer and the statistics have fixed columns for each one."""
        if self.datasets is not None and data.mode is not None and self.datasets != ActionLayout.of(data).sets:
            ours = listed_datasets(self.datasets)
            theirs = listed_datasets(data.datasets)
            raise UserError(
                f"{self.name} learnt the actions of {ours}, and the data is {theirs}. Give path the same data sets, "
                "with the same names and strides, or start from weights that take no actions yet."
            )

    def require_own_mode(self, data: DataMetadata) -> None:
        """Refuse a cache of single frames for Wan's weights, or for weights that were tuned from them on clips."""
        if data.mode == "frames" and self.origin.own_mode == "clip" and self.sizes.get("text_tokens"):
            raise UserError(clip_mode_message(self.name, data))

    def warn_if_unsuited(self, prediction: str) -> None:
        if self.prediction != prediction:
            warn(f"{self.name} has prediction: {self.prediction}, and has to unlearn that for {prediction}.")

    def can_resize(self, network: nn.Module) -> bool:
        return as_world_network(network).builds_on_meta and class_path(type(network)) == self.network_class

    def resized(self, network: Any) -> nn.Module:
        """Build a network of these weights' sizes on the meta device. It is filled once it has been sharded."""
        given = network.init_args
        new = {key: given[key] for key in _STEERING if key in given and key not in self.sizes}
        arguments = {**given, **dict.fromkeys(new), **self.sizes}
        with torch.device("meta"):
            network = type(network)(**arguments)
        network.init_args.update(new)
        return network

    def sizes_unlike(self, network: Any) -> list[str]:
        return [f"{key} {value}" for key, value in self.sizes.items() if network.init_args[key] not in (None, value)]

    def fitted_to(self, network: nn.Module) -> dict[str, Tensor]:
        """The tensors by the network's own names. Only LoRA and new action or camera layers may be absent."""
        state = {f"network.{key}": tensor for key, tensor in network.state_dict().items()}
        optional = (".lora_", *NEW_BRANCHES)
        keys = [key for key in state if base_name(key) in self.tensors or not any(part in key for part in optional)]
        own = {key: tensor for key, tensor in self.tensors.items() if key.startswith("network.")}
        check_tensors(own, {base_name(key): state[key] for key in keys}, self.name)
        return {key.removeprefix("network."): self.tensors[base_name(key)] for key in keys}

    def restore_scales(self, normalizer: Normalizer) -> None:
        """Restore the means and the deviations that the weights expect. The camera scale follows the new data."""
        for name in normalizer.signals:
            for key in (statistic_name(name, "mean"), statistic_name(name, "std")):
                if f"normalizer.{key}" in self.tensors:
                    normalizer.get_buffer(key).copy_(self.tensors[f"normalizer.{key}"])
