"""Evaluating a world model's rollouts in `validate` and `test`: metrics, confidence intervals and a text summary."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.bootstrap import bootstrap_counts, confidence_intervals
from ...core.distributed.ranks import gather_rows
from ...core.errors import UserError, warn
from ...core.precision import no_autocast
from ...core.training.update import mean_over_ranks
from ...video_vae import Perceptual, psnr_from_mse
from ..batch import given_frames
from ..data.origin import DataMetadata
from ..inference.decoding import Decoding
from .controls import describe_controls
from .frechet import FeatureMaps, clip_features, describe_frechet, frechet_scores
from .scoring import DecodedClip
from .verdict import verdict

BOOTSTRAP_SAMPLES = 1000


@dataclass(frozen=True)
class Evaluation:
    """The results of the last `validate` or `test`, in addition to the logged means.

    Attributes:
        psnr_by_frame: The PSNR of each generated frame, for the rollouts and for each baseline.
        horizon_seconds: The length of the generated part of the rollouts.
        intervals: 95% bootstrap intervals over episodes, as `<metric>_low` and `<metric>_high`. Empty for one episode.
        episodes: How many episodes were scored, or None if the batches have no episode ids.
        clips: How many clips were scored.
        verdict: A summary of the metrics in words.
        datasets: With several data sets, each one's own evaluation, by name.
        controls: In a robot's `test`, the scores of the controls for judging policies.
        frechet: In the `test` of a model that samples, the Fréchet distance and its floor.
    """

    psnr_by_frame: dict[str, list[float]] = field(default_factory=dict)
    horizon_seconds: float = 0.0
    intervals: dict[str, float] = field(default_factory=dict)
    episodes: int | None = None
    clips: int = 0
    verdict: str = ""
    datasets: dict[str, "Evaluation"] = field(default_factory=dict)
    controls: dict[str, float] = field(default_factory=dict)
    frechet: dict[str, float] = field(default_factory=dict)

    def with_controls(self, scores: dict[str, float]) -> "Evaluation":
        if not scores:
            return self
        return replace(self, controls=scores, verdict=f"{self.verdict} {describe_controls(scores)}".strip())

    def of_student(self) -> "Evaluation":
        if not self.verdict:
            return self
        note = "This model was distilled, so compare it with its teacher, and apply any advice on training to that."
        return replace(self, verdict=f"{self.verdict} {note}")

    def report(self) -> dict[str, Any]:
        """Return the entries that are written to test_metrics.json."""
        report: dict[str, Any] = self.controls | self.frechet
        for name, evaluation in self.datasets.items():
            report.update({f"{name}/{key}": value for key, value in evaluation.report().items()})
        if self.clips:
            report["horizon_seconds"] = self.horizon_seconds
            report["clips"] = self.clips
            if self.episodes:
                report["episodes"] = self.episodes
            report.update(self.intervals)
        return report


class RolloutScorer:
    """Scores decoded rollouts clip by clip, and keeps the per-clip metrics for the confidence intervals."""

    def __init__(self) -> None:
        self.distances: list[Perceptual] = []
        self.feature_maps: FeatureMaps | None = None
        self._features: list[Tensor] = []
        self._by_frame: dict[str, Tensor] = {}
        self._batches: list[dict[str, Tensor]] = []
        self._datasets: dict[str, RolloutScorer] = {}

    def of_dataset(self, name: str | None) -> "RolloutScorer":
        if name is None:
            scorer = self
        else:
            scorer = self._datasets.setdefault(name, RolloutScorer())
        scorer.distances = self.distances
        scorer.feature_maps = self.feature_maps
        return scorer

    def load_distances(self, perceptual: str, compares_distributions: bool) -> None:
        """Load the perceptual metrics. A failed download is a warning for the ResNet, and an error for LPIPS."""
        self.distances = []
        self.feature_maps = None
        if perceptual == "none":
            return
        if perceptual == "lpips":
            self.distances.append(Perceptual("lpips"))
        try:
            resnet = Perceptual("resnet")
        except UserError as error:
            warn(f"{error} The perceptual distance is not scored.")
            return
        self.distances.append(resnet)
        if compares_distributions:
            self.feature_maps = resnet.feature_maps

    def score(
        self, batch: Mapping[str, Any], rollouts: Mapping[str, Tensor], decoding: Decoding, counted: int, in_full: bool
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return each clip's metrics [B], and a mask [B] of the clips that count towards the means.

        Args:
            batch: A `WorldBatch`.
            rollouts: Generated latents: the rollout under "psnr", and any baseline that runs the network under its key.
            decoding: Decodes the latents of the batch's data set to frames.
            counted: Only this many clips at the start of the batch count.
            in_full: Also score the VAE's reconstruction, the mean training frame, the perceptual distances, and each
                of several cameras on its own.
        """
        rows = range(len(batch["video"]))
        clips = [self._score_clip(batch, rollouts, decoding, row, row < counted, in_full) for row in rows]
        columns = {key: torch.stack([clip[key] for clip in clips]) for key in clips[0]}
        kept = dict(columns)
        if "episode" in batch:
            kept["episode"] = batch["episode"]
        self._batches.append(kept)
        counts = columns.pop("scored")
        columns["truth_is_source_video"] = torch.full_like(columns["psnr"], "pixels" in batch)
        return columns, counts

    def _score_clip(
        self,
        batch: Mapping[str, Any],
        rollouts: Mapping[str, Tensor],
        decoding: Decoding,
        row: int,
        counts: bool,
        in_full: bool,
    ) -> dict[str, Tensor]:
        given = given_frames(batch)
        origin = decoding.origin
        last_given = origin.pictures(given) - 1
        latents = batch["video"][row]
        if "pixels" in batch:
            pixels = batch["pixels"][row]
            truth = pixels
        else:
            pixels = None
            truth = decoding.clip(latents, given, None)

        videos = {key: decoding.clip(generated[row], given, pixels) for key, generated in rollouts.items()}
        videos["psnr_repeat_first_frame"] = truth[last_given].expand_as(truth)
        if in_full and "mean_picture" in batch:
            videos["psnr_mean_picture"] = batch["mean_picture"].expand_as(truth)
        if in_full and pixels is not None:
            videos["psnr_vae"] = decoding.clip(latents, given, pixels)

        scored = (torch.arange(len(truth), device=truth.device) > last_given) & counts
        if "pixel_mask" in batch:
            scored &= batch["pixel_mask"][row]
        if "filler" in batch:
            scored &= ~batch["filler"][row]
        clip = DecodedClip(videos, truth, scored, origin.cameras)
        if in_full:
            scores = clip.scores(self.distances, origin.views or ())
        else:
            scores = clip.scores(distances=())
        if in_full and self.feature_maps is not None:
            with no_autocast(truth.device):
                self._features.append(torch.stack(clip_features(clip, self.feature_maps)))
        for key, error in clip.errors().items():
            sums = torch.stack([error * scored, scored])[:, last_given + 1 :]
            self._by_frame[key] = _padded_sum(self._by_frame.get(key, sums[:, :0]), sums)
        scores["scored"] = scored.any()
        return scores

    def finish(self, means: Mapping[str, Tensor], origin: DataMetadata) -> Evaluation:
        """Gather all ranks' clips into an `Evaluation`, and reset the scorer. `means` are the logged metrics."""
        each = {}
        for name, scorer in self._datasets.items():
            own = {key.removeprefix(f"{name}/"): value for key, value in means.items() if key.startswith(f"{name}/")}
            each[name] = scorer.finish(own, origin.of_dataset(name))
        self._datasets = {}
        if each:
            return Evaluation(verdict="\n".join(f"{name}: {own.verdict}" for name, own in each.items()), datasets=each)
        sums = self._by_frame
        batches = self._batches
        features = self._features
        self._features = []
        self._by_frame = {}
        self._batches = []
        if not batches:
            return Evaluation()
        sums = {key: mean_over_ranks(rows.clone()) for key, rows in sums.items()}
        curves = {key: psnr_from_mse(error / count).tolist() for key, (error, count) in sums.items()}
        seconds = int((sums["psnr"][1] > 0).sum()) / origin.picture_fps
        gathered = gather_rows(*(torch.cat([batch[key] for batch in batches]).float() for key in batches[0]))
        columns = {key: values.cpu().double() for key, values in zip(batches[0], gathered, strict=True)}
        scored = columns.pop("scored") > 0
        if "episode" in columns:
            episodes = columns.pop("episode")[scored]
        else:
            episodes = torch.zeros(0)
        count = len(episodes.unique())
        found = {}
        if count > 1:
            table = torch.stack(list(columns.values()), dim=1)[scored]
            drawn = [times.double() @ table / times.sum() for times in bootstrap_counts(episodes, BOOTSTRAP_SAMPLES)]
            found = confidence_intervals(list(columns), drawn)
        scores = {key: value.item() for key, value in means.items()}
        words = verdict(scores, seconds, bool(origin.pose_steps), origin.views or ())
        frechet = {}
        if features:
            (of_all_ranks,) = gather_rows(torch.stack(features))
            frechet = frechet_scores(*of_all_ranks.cpu().double()[scored].unbind(dim=1))
        if frechet:
            words += f" {describe_frechet(frechet)}"
        return Evaluation(curves, seconds, found, count or None, int(scored.sum()), words, frechet=frechet)


def _padded_sum(first: Tensor, second: Tensor) -> Tensor:
    """Add two tensors after padding them to the same length, since a user's batches may differ in length."""
    length = max(first.shape[1], second.shape[1])
    return F.pad(first, (0, length - first.shape[1])) + F.pad(second, (0, length - second.shape[1]))
