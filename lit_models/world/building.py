"""Fitting a `WorldModel` to its data and to its initial weights: its layers, its normaliser and its record of both."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..core.errors import UserError, warn
from ..core.lightning.first_batches import first_batches
from .batch import InputSpec
from .data.datasets import normalizer_for
from .data.features import channels_of
from .data.prompts import with_text
from .data.summary import CLIPS_FOR_STATISTICS, DataSummary, HasSummary, count_clips, summarise_batches
from .data.unread import warn_of_unused
from .networks.kv_cached import as_world_network
from .weights.starting import StartingWeights

if TYPE_CHECKING:
    from .module import WorldModel


def fit_to_trainers_data(model: "WorldModel", init_from: str | Path | None) -> None:
    """Describe the data by its data module, or else by its first batches, and fit the model to it."""
    trainer = model.trainer
    data = trainer.datamodule  # type: ignore[attr-defined]
    summary = data.summary if isinstance(data, HasSummary) else None
    if summary is None and model.normalizer is None:
        clips = CLIPS_FOR_STATISTICS if model.feature_names else 1
        summary = summarise(model, first_batches(trainer, clips, count_clips))
        summary = trainer.strategy.broadcast(summary)
    fit_to_data(model, summary, init_from)
    if summary is not None and not summary.inputs.text_dim and trainer.state.fn == "fit":
        _train_without_text(model)


def summarise(model: "WorldModel", batches: Sequence[Mapping[str, Any]]) -> DataSummary:
    """Summarise a user's own batches, whose captions the model's text encoder embeds."""
    first = with_text(model, batches[0], is_training=True)
    summary = summarise_batches([first, *batches[1:]], model.feature_names)
    if model.encoders.text_encoder is not None:
        summary.statistics["empty_text"] = model.embed([""])["text"][0, :1].cpu()
    return summary


def fit_to_data(model: "WorldModel", summary: DataSummary | None, init_from: str | Path | None) -> None:
    if init_from is not None:
        _start_from(model, StartingWeights.read(init_from), summary)
    elif summary is not None:
        adapt(model, summary)
    model.sampler()  # Invalid guidance settings fail now, and not at the first validation.


def adapt(model: "WorldModel", summary: DataSummary) -> None:
    """Build the model's data-dependent parts, or check that existing ones fit."""
    model.origin.require_same_datasets(summary.origin)
    model.origin.require_same_layout(summary.origin)
    _require_features(model.feature_names, summary.inputs)
    if model.normalizer is None:
        _build_layers(model, summary)
    else:
        warn_of_unused(model.normalizer.inputs, summary.inputs)
    model.normalizer.check(summary.inputs)
    model.origin.require_compatible(summary.origin)
    model.origin = model.origin.updated(summary.origin).with_latent_mode(model.options.latent_mode)


def follow_rest_action(model: "WorldModel", data: InputSpec) -> None:
    """Give the network the data's reading of the actions, in place of the one that came with its weights."""
    if not model.world_network.holds_still or model.origin.datasets:
        return
    rest_action = None
    if data.rest_action is not None and model.normalizer.inputs.action_dim:
        # Loaded weights keep the statistics that they were trained with, which need not be this data's.
        zeros = torch.zeros_like(model.normalizer.action_mean)
        standardized_zero = model.normalizer.standardize("action", zeros).tolist()
        pairs = zip(data.rest_action, standardized_zero, strict=True)
        rest_action = [None if rest is None else zero for rest, zero in pairs]
    for network in model.sharded_networks():
        as_world_network(network).set_rest_action(rest_action, data.idle_actions)


def _require_features(names: list[str], data: InputSpec) -> None:
    found = [feature.name for feature in data.features]
    if found != names:
        raise UserError(
            f"The model's features are {names}, and those of the data or the checkpoint are {found}. A cache holds "
            "none: they come from a loader of your own."
        )


def _build_layers(model: "WorldModel", summary: DataSummary) -> None:
    hp = model.options
    data = summary.inputs
    network = model.world_network
    feature_channels = channels_of(data.features)
    inputs = network.adapt(replace(data, channels=data.channels + feature_channels))
    if not isinstance(inputs, InputSpec):
        raise UserError(f"{type(model.network).__name__}.adapt must return the inputs that it reads, such as `data`.")
    inputs = replace(inputs, channels=inputs.channels - feature_channels, features=data.features, views=data.views)

    for name in ("latent_shift", "latent_zoom"):
        if hp[name] and inputs.cameras:
            raise UserError(f"{name} would move the picture away from its camera poses. Set it to 0.")
    if hp.memory_selection != "window":
        if not data.cameras:
            raise UserError(
                f"memory_selection: {hp.memory_selection} needs camera poses, and the data has none. Use window."
            )
        inputs = replace(inputs, cameras=True)
    model.normalizer = normalizer_for(inputs, summary.statistics, summary.origin).to(model.device)
    model.add_lora_and_ema()


def _start_from(model: "WorldModel", start: StartingWeights, summary: DataSummary | None) -> None:
    """Resize the network to fit the initial weights, and queue them to be loaded after sharding."""
    is_first_rank = model.global_rank == 0
    if summary is not None:
        start.require_own_features(summary.inputs.features)
        start.require_own_views(summary.inputs.views)
    if summary is not None and model.options.latent_mode is None:
        start.require_own_mode(summary.origin)
    if is_first_rank:
        start.warn_if_unsuited(model.options.prediction)
    model.origin = model.origin.updated(start.origin)

    if model.normalizer is None and start.can_resize(model.network):
        differing = start.sizes_unlike(model.network)
        if differing and model.network_was_given and is_first_rank:
            warn(f"{start.name} decides the network's sizes, so it has {', '.join(differing)}.")
        model.network = start.resized(model.network)
        model.origin = replace(model.origin, sized_by=str(start.name))
    if summary is not None:
        start.require_own_datasets(summary.origin)
        adapt(model, summary)

    tensors = start.fitted_to(model.network)
    model.queued_weights = {f"network.{key}": tensor for key, tensor in tensors.items()}
    if model.ema is not None:
        model.queued_weights.update({f"ema.{key}": tensor for key, tensor in tensors.items()})
    start.restore_scales(model.normalizer)


def _train_without_text(model: "WorldModel") -> None:
    remedy = "`litloom cache --what text` adds it to a cache."
    reads_text = bool(model.normalizer.inputs.text_dim)
    if model.options.text_encoder and not reads_text:
        raise UserError(f"text_encoder is given, but the data has no text. {remedy}")
    if reads_text:
        model.origin = replace(model.origin, tasks=[""])
    if (reads_text or model.options.caption_dropout) and model.trainer.is_global_zero:
        warn(f"The data has no text, so every clip gets the empty prompt. {remedy}")
