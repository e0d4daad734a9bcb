"""Mixing several caches made with the same VAE into one stream of clips."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...lit_models.core.errors import UserError
from ...lit_models.world.data.datasets import PLACE_KEY, ActionLayout
from ...lit_models.world.data.origin import DataMetadata
from ...lit_models.world.data.summary import DataSummary
from ..loader import Batch, Order, SampleKey, shuffled
from .clips import LatentClips

PERIOD = 4096
"""The interleaving pattern repeats after about this many samples, and includes each data set at least once."""


def named_paths(path: Any) -> dict[str, str] | None:
    """Return the caches by name, or None for a single cache. Names come from the folders, or their parents if equal."""
    if isinstance(path, str) and "," in path and not Path(path).expanduser().exists():
        path = [part.strip() for part in path.split(",")]
    if not isinstance(path, Mapping | list | tuple):
        return None
    entries = list(path.values()) if isinstance(path, Mapping) else path
    if not entries or not all(entries):
        raise UserError("path has an empty entry. Give each cache's folder.")
    folders = [Path(entry).expanduser().absolute() for entry in entries]
    if isinstance(path, Mapping):
        for name in path:
            if not re.fullmatch(r"[\w-]+", str(name)):
                raise UserError(f"path names a data set {name!r}. A name may hold letters, digits, - and _.")
        return {str(name): str(folder) for name, folder in zip(path, folders, strict=True)}
    # runs/g1/cache and runs/cr5/cache are g1 and cr5.
    shallowest = min(len(folder.parts) for folder in folders)
    for back in range(1, shallowest):
        names = [re.sub(r"[^\w-]", "_", folder.parts[-back]) for folder in folders]
        if len(set(names)) == len(names):
            return dict(zip(names, map(str, folders), strict=True))
    raise UserError("path's folders do not have distinct names. Name them, as in {left: a/cache, right: b/cache}.")


def per_dataset(setting: str, value: Any, names: Sequence[str]) -> dict[str, Any]:
    """Expand a setting to one value per data set. It may be a single value, a list in order, or a mapping by name."""
    if isinstance(value, Mapping) and {str(name) for name in value} == set(names):
        return {str(name): one for name, one in value.items()}
    if isinstance(value, list | tuple):
        values = value
    else:
        values = [value] * len(names)
    if isinstance(value, Mapping) or len(values) != len(names):
        raise UserError(f"{setting} is {value}. Give one for each data set of path: {', '.join(names)}.")
    return dict(zip(names, values, strict=True))


def _must_agree(summary: DataSummary) -> dict[str, Any]:
    """Return the settings that all caches must share. A value is None if the cache does not record it."""
    origin = summary.origin
    inputs = summary.inputs
    text = origin.text or {}
    vae = origin.vae or {}
    grid = origin.grid or []
    return {
        "vae": vae.get("fingerprint"),
        "mode": origin.mode,
        "height": origin.height,
        "width": origin.width,
        "the shape of the vae's latents": [inputs.channels, *grid],
        "having camera poses": inputs.cameras,
        "having text": bool(inputs.text_dim),
        "text_encoder": text.get("text_encoder", {}).get("fingerprint"),
        "tokenizer": text.get("tokenizer", {}).get("fingerprint"),
        "the width of the text_encoder": inputs.text_dim,
    }


def _describe_setting(summary: DataSummary, key: str) -> Any:
    """Return a setting's value for a message. A fingerprint comes with the name of its model."""
    value = _must_agree(summary)[key]
    text = summary.origin.text or {}
    record = summary.origin.vae if key == "vae" else text.get(key)
    if not isinstance(record, dict):
        return value
    return f"{record.get('name')} (fingerprint {value})"


def _require_same_views(summaries: Mapping[str, DataSummary]) -> None:
    for first, second in pairwise(summaries):
        first_views = summaries[first].inputs.views
        second_views = summaries[second].inputs.views
        if first_views != second_views:
            raise UserError(
                f"The caches {first} and {second} encode {first_views} and {second_views} picture(s) of each frame "
                "separately, so their latents differ in their channels. Give each as many --views with --layout "
                "separate, or give all --layout composite."
            )


def _require_fit(summaries: Mapping[str, DataSummary]) -> None:
    _require_same_views(summaries)
    settings = {name: _must_agree(summary) for name, summary in summaries.items()}
    for key in next(iter(settings.values())):
        recorded_by = [name for name in settings if settings[name][key] is not None]
        for first, second in pairwise(recorded_by):
            if settings[first][key] != settings[second][key]:
                first_value = _describe_setting(summaries[first], key)
                second_value = _describe_setting(summaries[second], key)
                raise UserError(
                    f"The caches {first} and {second} differ in {key}: {first_value} and {second_value}. "
                    "Cache them with the same settings."
                )


def mixed_summary(summaries: Mapping[str, DataSummary], shares: Mapping[str, float]) -> DataSummary:
    """Merge the summaries. Latent statistics are pooled, while action and camera statistics stay per data set."""
    _require_fit(summaries)
    records = {}
    for name, summary in summaries.items():
        records[name] = summary.origin.to_dict()
        records[name]["inputs"] = summary.inputs.to_dict()
    first = next(iter(summaries.values()))
    origin = DataMetadata(
        mode=first.origin.mode,
        height=first.origin.height,
        width=first.origin.width,
        grid=first.origin.grid,
        vae=first.origin.vae,
        text=first.origin.text,
        datasets=records,
    )

    def stacked(key: str) -> torch.Tensor:
        return torch.stack([summary.statistics[key] for summary in summaries.values()])

    weights = torch.tensor([shares[name] for name in summaries])
    means = stacked("latent_mean")
    stds = stacked("latent_std")
    mean = weights @ means
    variance = weights @ (stds**2 + (means - mean) ** 2)  # The law of total variance.
    statistics = dict(first.statistics)
    statistics["latent_mean"] = mean
    statistics["latent_std"] = variance.sqrt()
    if first.inputs.cameras:
        statistics["camera_scale"] = stacked("camera_scale")
    layout = ActionLayout.of(origin)
    by_dataset = {name: summary.statistics for name, summary in summaries.items()}
    statistics.update(layout.statistics(by_dataset))
    return DataSummary(layout.inputs, statistics, origin)


def shares_of(weights: Mapping[str, float]) -> dict[str, float]:
    if not all(0 < weight < math.inf for weight in weights.values()):
        raise UserError(f"weights is {list(weights.values())}; each must be a number above 0.")
    total = sum(weights.values())
    return {name: weight / total for name, weight in weights.items()}


class MixedClips:
    """Training batches whose rows may come from different data sets."""

    def __init__(self, parts: Mapping[str, LatentClips], shares: Mapping[str, float], layout: ActionLayout) -> None:
        self.parts = parts
        self.shares = shares
        self.layout = layout
        self.firsts = [0, *accumulate(map(len, parts.values()))]
        text_shape = max(part.store.text_shape for part in parts.values())
        for part in parts.values():
            part.store.text_shape = text_shape  # Each cache pads its texts to its own longest.

    def __len__(self) -> int:
        return self.firsts[-1]

    def order(self, seed: int) -> Order:
        """Interleave the data sets evenly according to their shares. Each is shuffled independently."""
        quotas = [max(1, round(PERIOD * self.shares[name])) for name in self.parts]
        turns = []
        for part, quota in enumerate(quotas):
            for number in range(quota):
                time_in_period = (number + 0.5) / quota
                turns.append((time_in_period, part, number))
        turns.sort()
        orders = [shuffled(len(clips), seed, part) for part, clips in enumerate(self.parts.values())]

        def key_of(sample: int) -> SampleKey:
            period, turn = divmod(sample, len(turns))
            _, part, number = turns[turn]
            key = orders[part](period * quotas[part] + number)
            return key._replace(item=self.firsts[part] + key.item)

        return key_of

    def __getitem__(self, keys: Sequence[SampleKey]) -> Batch:
        owners = np.searchsorted(self.firsts, [key.item for key in keys], side="right") - 1
        batches = []
        for part, (name, clips) in enumerate(self.parts.items()):
            part_keys = [key for key, owner in zip(keys, owners, strict=True) if owner == part]
            if not part_keys:
                continue
            local_keys = [key._replace(item=key.item - self.firsts[part]) for key in part_keys]
            batch = clips[local_keys]
            batch.pop("task_index", None)  # Task indices are not comparable across data sets.
            batches.append(self.layout.widened(name, batch, batch["video"]))
        if any("frame_mask" in batch for batch in batches):
            for batch in batches:
                batch.setdefault("frame_mask", torch.ones(batch["video"].shape[:2], dtype=torch.bool))
        if any(clips.reversal is not None for clips in self.parts.values()):
            for batch in batches:
                batch.setdefault("backwards", torch.zeros(len(batch["video"]), dtype=torch.bool))

        grouped_order = np.argsort(owners, kind="stable")
        original_order = torch.from_numpy(np.argsort(grouped_order))
        mixed = {}
        for name, value in batches[0].items():
            if not torch.is_tensor(value):
                mixed[name] = value
            elif all(name in batch for batch in batches):
                grouped = torch.cat([batch[name] for batch in batches])
                mixed[name] = grouped[original_order]
        return mixed


class MixedEvaluation:
    """Yields each data set's evaluation batches in turn, without mixing data sets in a batch."""

    def __init__(self, loaders: Mapping[str, Any], layout: ActionLayout) -> None:
        self.loaders = loaders
        self.layout = layout

    def __len__(self) -> int:
        return sum(map(len, self.loaders.values()))

    def __iter__(self) -> Iterator[Batch]:
        for name, loader in self.loaders.items():
            for number, batch in enumerate(loader):
                batch = self.layout.widened(name, batch, batch["video"])
                batch[PLACE_KEY] = (name, number)
                if "wrong_controls" in batch:
                    batch["wrong_controls"] = self.layout.widened(name, batch["wrong_controls"], batch["video"])
                if "return_trip" in batch:
                    trip = batch["return_trip"]
                    batch["return_trip"] = self.layout.widened(name, trip, trip["video"])
                    batch["return_trip"][PLACE_KEY] = (name, number)
                yield batch
