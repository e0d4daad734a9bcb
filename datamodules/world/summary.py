"""Computing the `DataSummary` of a store: the shapes, statistics and metadata that a world model is built from."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ...lit_models.core.errors import UserError
from ...lit_models.world.batch import InputSpec
from ...lit_models.world.data.origin import DataMetadata
from ...lit_models.world.data.summary import DataSummary
from ...lit_models.world.geometry.cameras import Steps, typical_steps
from ..clips import Span, Split
from .clips import world_batch
from .rest import idle_dimensions, velocity_dimensions
from .store import LatentStore

Item = TypeVar("Item")

STATISTICS_FRAMES = 8192
"""The approximate number of training latents sampled to estimate the mean and standard deviation."""
SAMPLED_EPISODES = 2048
"""At most this many episodes are opened before training, to compute the statistics and the action range."""
POSE_EPISODES = 256
"""At most this many episodes give the size of the camera's typical step."""


def evenly_spaced(items: Sequence[Item]) -> list[Item]:
    """Return at most `SAMPLED_EPISODES` evenly spaced items."""
    count = min(len(items), SAMPLED_EPISODES)
    return [items[number * len(items) // count] for number in range(count)]


def described_spans(split: Split) -> list[Span]:
    """Return the training spans, or the held-out ones if a trained model is scored on those alone."""
    if split.train:
        return split.train
    return [*split.val, *split.test]


def summarize_store(
    store: LatentStore,
    split: Split,
    velocity_actions: Sequence[int] | None = None,
    idle_actions: Sequence[int] | None = None,
) -> DataSummary:
    spans = described_spans(split)
    sampled = evenly_spaced(spans)
    example_batch = world_batch(store, [spans[0]._replace(stop=2)], frames=2)
    views = store.origin.cameras.separate_views
    inputs = replace(InputSpec.of(example_batch), action_rows=store.origin.rows_per_latent, views=views)
    origin = _metadata(store, split, inputs)

    latent_mean, latent_std = mean_and_std(_sampled_latents(store, sampled, inputs.channels))
    statistics = {"latent_mean": latent_mean, "latent_std": latent_std}
    if inputs.action_dim:
        action_mean, action_std = mean_and_std(_actions(store, span) for span in sampled)
        statistics["action_mean"] = action_mean
        statistics["action_std"] = action_std
        if velocity_actions is None:
            is_velocity = velocity_dimensions(store, sampled)
        else:
            is_velocity = _named_dimensions("velocity_actions", velocity_actions, inputs)
        if is_velocity is not None:
            inputs = replace(inputs, rest_action=_rest_action(is_velocity, action_mean, action_std))
        is_idle = _idle(store, sampled, inputs, action_std, is_velocity, idle_actions)
        inputs = replace(inputs, idle_actions=tuple(np.flatnonzero(is_idle).tolist()))
    elif velocity_actions is not None or idle_actions is not None:
        raise UserError("velocity_actions or idle_actions is given, and the data has no action vectors. Leave it out.")
    if inputs.cameras:
        statistics["camera_scale"] = torch.tensor(Steps().move / origin.steps.move)
    if None in store.text:
        statistics["empty_text"] = torch.tensor(store.text[None][:1])
    return DataSummary(inputs, statistics, origin)


def _idle(
    store: LatentStore,
    spans: Sequence[Span],
    inputs: InputSpec,
    std: Tensor,
    is_velocity: np.ndarray | None,
    named: Sequence[int] | None,
) -> np.ndarray:
    """Return which numbers [A] of a latent's action are idle. They are the same in each of its rows."""
    if is_velocity is None:
        if named:
            raise UserError("idle_actions names positions, and the pictures show none. Give velocity_actions too.")
        return np.zeros(inputs.action_dim, dtype=bool)
    if named is None:
        is_idle = idle_dimensions((_actions(store, span) for span in spans), std.numpy(), is_velocity)
        in_every_row = is_idle.reshape(inputs.action_rows, -1).all(axis=0)
        return np.tile(in_every_row, inputs.action_rows)
    is_idle = _named_dimensions("idle_actions", named, inputs)
    if (is_idle & is_velocity).any():
        raise UserError(f"idle_actions is {list(named)}, which includes a velocity. Only a position can be idle.")
    return is_idle


def _named_dimensions(option: str, numbers: Sequence[int], inputs: InputSpec) -> np.ndarray:
    """Return which numbers [A] of a latent's action an option names by their places in a row of the data set."""
    width = inputs.action_dim // inputs.action_rows
    if not all(number in range(width) for number in numbers):
        raise UserError(f"{option} is {list(numbers)}, and an action's numbers are 0 to {width - 1}.")
    return np.tile(np.isin(np.arange(width), numbers), inputs.action_rows)


def _rest_action(is_velocity: np.ndarray, mean: Tensor, std: Tensor) -> tuple[float | None, ...]:
    std = torch.where(std > 1e-6, std, 1.0)  # As the normaliser does for a constant.
    standardized_zero = (-mean / std).tolist()
    rest: list[float | None] = [None] * len(is_velocity)
    for dimension in np.flatnonzero(is_velocity):
        rest[dimension] = standardized_zero[dimension]
    return tuple(rest)


def mean_and_std(parts: Iterable[np.ndarray]) -> tuple[Tensor, Tensor]:
    """Compute each column's mean and standard deviation over all parts [N,D] in one pass.

    The sums are of differences from the first row, so that a constant column's deviation is exactly 0.
    """
    count = 0
    first_row = None
    total = 0.0
    squares = 0.0
    for part in parts:
        if not len(part):
            continue
        if first_row is None:
            first_row = part[0].astype(np.float64)
        offsets = part - first_row
        count += len(part)
        total += offsets.sum(0)
        squares += np.square(offsets).sum(0)
    mean_offset = total / count
    variance = np.maximum(squares / count - np.square(mean_offset), 0)
    assert first_row is not None
    mean = torch.tensor(first_row + mean_offset)
    std = torch.tensor(np.sqrt(variance))
    return mean.float(), std.float()


def _sampled_latents(store: LatentStore, spans: Sequence[Span], channels: int) -> Iterator[np.ndarray]:
    """Yield about `STATISTICS_FRAMES` latents, evenly spaced over all the spans, each as [h·w,C]."""
    total_frames = sum(span.length for span in spans)
    step = math.ceil(total_frames / STATISTICS_FRAMES)
    frames_before = 0
    for span in spans:
        first = span.start + (-frames_before) % step  # The spacing carries over from the span before.
        latents = store[span.episode]["video"][first : span.stop : step]
        frames_before += span.length
        if not np.isfinite(latents).all():
            raise UserError(f"{store.origin.cache}: episode {span.episode} has non-finite latents. Cache it again.")
        for latent in latents:
            yield latent.reshape(channels, -1).T


def _actions(store: LatentStore, span: Span) -> np.ndarray:
    """Return a span's actions. No action precedes an episode's first latent."""
    first = max(1, span.start)
    return store[span.episode]["action"][first : span.stop]


def _metadata(store: LatentStore, split: Split, inputs: InputSpec) -> DataMetadata:
    spans = described_spans(split)
    sampled = evenly_spaced(spans)
    first_episode = store[spans[0].episode]
    held_out = list(dict.fromkeys(span.episode for span in (*split.test, *split.val)))
    trained_on = {span.episode for span in spans} - set(held_out)
    origin = replace(
        store.origin,
        held_out=held_out,
        trained_on=sorted(trained_on),
        episodes=len(store.episodes),
        grid=list(first_episode["video"].shape[2:]),
        tasks=store.task_texts(span.episode for span in sampled),
    )

    actions = (store[span.episode]["action"][1 : span.stop] for span in sampled)
    if inputs.action_labels:
        labels: set[int] = set()
        for episode_actions in actions:
            labels.update(episode_actions.tolist())
        origin = replace(origin, labels=sorted(labels))
    elif inputs.action_dim:
        origin = _with_action_range(origin, actions)

    if inputs.cameras:
        step = 1 + len(spans) // POSE_EPISODES
        poses = [store[span.episode]["w2c"][: span.stop] for span in spans[::step]]
        intrinsic = first_episode["intrinsic"][0]
        origin = replace(origin, pose_steps=list(typical_steps(poses)), intrinsic=intrinsic.tolist())
    return origin


def _with_action_range(origin: DataMetadata, actions: Iterable[np.ndarray]) -> DataMetadata:
    """Add each action's limits, and the median of its range within an episode."""
    minima = []
    maxima = []
    for by_latent in actions:
        by_row = by_latent.reshape(len(by_latent) * origin.rows_per_latent, -1)
        minima.append(by_row.min(axis=0))
        maxima.append(by_row.max(axis=0))
    low = np.stack(minima)
    high = np.stack(maxima)
    return replace(
        origin,
        action_low=low.min(axis=0).tolist(),
        action_high=high.max(axis=0).tolist(),
        action_travel=np.median(high - low, axis=0).tolist(),
    )
