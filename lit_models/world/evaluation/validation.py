"""Evaluating one batch of a world model's `validate` or `test`: its loss, its rollouts and their baselines."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...core.errors import UserError, warn
from ...core.randomness import derive_seed
from ..batch import generated_frames, given_frames
from ..data.datasets import place_of
from ..data.prompts import with_text
from ..inference.sampling import Observation
from ..inference.simulator import Simulator
from .energy_score import energy_score
from .return_trip import revisit_metrics
from .scoring import is_camera_key

if TYPE_CHECKING:
    from ..module import WorldModel


@dataclass
class BatchEvaluator:
    """Evaluates one batch. `number` is its index within its data set, which `dataset` names if there are several."""

    model: "WorldModel"
    batch: Mapping[str, Any]
    number: int

    def __post_init__(self) -> None:
        self.dataset, self.number = place_of(self.batch, self.number)
        self.size = len(self.batch["video"])
        trainer = self.model.trainer
        self.first_sample = (self.number * trainer.world_size + trainer.global_rank) * self.size
        # Seed by the sample's index, so that metrics do not depend on the batch size or the number of devices.
        self.seed = derive_seed(self.model.seed) + self.first_sample

    def score(self) -> dict[str, Tensor]:
        """Add the batch to the model's metrics. If it was rolled out, return the true and the generated latents."""
        model = self.model
        batch = self.batch
        trainer = model.trainer
        is_fitting = trainer.state.fn == "fit"
        self._score_loss()

        if is_fitting:
            in_pixels = self._reaches(model.options.val_rollout_clips) and model.validates_in_pixels()
        else:
            in_pixels = model.names_vae()
        scores_features = bool(model.feature_names) and not is_fitting
        if self.number > 0 and not scores_features and not (in_pixels and self._has_scored_frames()):
            return {}

        if in_pixels:
            simulator = self._simulator()
            generated = simulator.clips.generate(batch, self.seed)
            self._score_pixels(simulator, generated["video"], is_fitting)
        else:
            generated = model.generate(batch, self.seed)
            if not is_fitting and trainer.is_global_zero:
                warn("The data does not record its VAE, so no pictures are scored. Name it with --model.vae.")
        if scores_features:
            self._score_features(generated)
        return {"truth": batch["video"], "latents": generated["video"]}

    def _score_loss(self) -> None:
        model = self.model
        if model.options.sampling_method == "consistency":  # Such a model is not meant to have a low flow loss.
            self._score_energy()
            return
        clip_pass = model.evaluation_pass(with_text(model, self.batch), partial(model.noise, self.number))
        frames = clip_pass.scored_frames()
        self._add(self.batch, {"loss": clip_pass.errors() / frames.clamp_min(1)}, frames)

    def _score_energy(self) -> None:
        """This takes two rollouts of a clip, so `fit` scores only the first `val_rollout_clips`."""
        model = self.model
        limit = 0
        if model.trainer.state.fn == "fit":
            limit = model.options.val_rollout_clips
        if limit and not self._reaches(limit):
            return
        other_seed = derive_seed(model.seed, "second rollout") + self.first_sample
        scores, frames = energy_score(model, self.batch, (self.seed, other_seed))
        if limit:
            frames = frames * (torch.arange(self.size, device=frames.device) < limit - self.first_sample)
        self._add(self.batch, {"loss": scores}, frames)

    def _reaches(self, clips: int) -> bool:
        """Return whether any rank's batch is among these first clips. Under FSDP2 all must run the same rollouts."""
        return self.number * self.model.trainer.world_size * self.size < clips

    def _score_pixels(self, simulator: Simulator, latents: Tensor, is_fitting: bool) -> None:
        batch = self.batch
        rollouts = {"psnr": latents}
        counted = self.size
        if is_fitting:
            counted = self.model.options.val_rollout_clips - self.first_sample
        elif "wrong_controls" in batch:
            wrongly_steered = {**batch, **batch["wrong_controls"]}
            rollouts["psnr_wrong_controls"] = simulator.clips.generate(wrongly_steered, self.seed)["video"]
        scorer = self.model.scorer.of_dataset(self.dataset)
        scores, counts = scorer.score(batch, rollouts, simulator.decoding, counted, in_full=not is_fitting)
        of_cameras = {key: value for key, value in scores.items() if is_camera_key(key)}
        overall = {key: value for key, value in scores.items() if key not in of_cameras}
        self._add({}, overall, counts)
        self._add_to_dataset({}, of_cameras, counts)  # Two robots' cameras may share a name, and nothing else.
        if "return_trip" in batch or "return_mask" in batch:
            scores, counts = revisit_metrics(
                batch, partial(self._with_and_without_retrieval, simulator), simulator.decoding
            )
            self._add(batch, scores, counts)

    def _score_features(self, generated: Observation) -> None:
        """Score each feature's mean absolute error in its own units, and that of holding its last given value."""
        batch = self.batch
        given = given_frames(batch)
        scored = generated_frames(batch)
        frames = scored.sum(dim=1)
        errors = {}
        for name in self.model.feature_names:
            truth = batch[name].float()
            guesses = {f"{name}_error": generated[name], f"{name}_error_held": truth[:, given - 1 : given]}
            for key, guess in guesses.items():
                by_frame = (guess - truth).abs().reshape(*scored.shape, -1).mean(dim=2)
                errors[key] = torch.where(scored, by_frame, 0).sum(dim=1) / frames.clamp_min(1)
        self._add(batch, errors, frames)

    def _has_scored_frames(self) -> bool:
        """Return whether any rank's batch has frames to score. With a causal VAE, only an episode's first clip has."""
        if "pixel_mask" not in self.batch:
            return True
        found = bool(self.batch["pixel_mask"].any())
        return self.model.trainer.strategy.reduce_boolean_decision(found, all=False)

    def _simulator(self) -> Simulator:
        """Return the simulator of this batch's data set. A user's own true frames show the mode of the latents."""
        model = self.model
        model.codec()  # This records the VAE's strides.
        latents = self.batch["video"].shape[1]
        if model.origin.mode is None and "pixels" in self.batch:
            frames = self.batch["pixels"].shape[1]
            if model.origin.own_mode is None and frames == latents != model.origin.pictures(latents):
                model.origin = replace(model.origin, own_mode="frames")
            if frames != model.origin.pictures(latents):
                raise UserError(
                    f"The batch's pixels have {frames} frames, and its {latents} latents decode to "
                    f"{model.origin.pictures(latents)}. Give the frames that were encoded, and check latent_mode."
                )
        return Simulator(model, dataset=self.dataset)

    def _add(self, batch: Mapping[str, Any], values: dict[str, Tensor], weight: Tensor) -> None:
        """Add to the means of the batch's data set, and to those of all data sets together."""
        if self.dataset:
            self.model.score(batch, values, weight)
        self._add_to_dataset(batch, values, weight)

    def _add_to_dataset(self, batch: Mapping[str, Any], values: dict[str, Tensor], weight: Tensor) -> None:
        if self.dataset:
            values = {f"{self.dataset}/{key}": value for key, value in values.items()}
        self.model.score(batch, values, weight)

    def _with_and_without_retrieval(self, simulator: Simulator, clips: Mapping[str, Any]) -> dict[str, Tensor]:
        rollouts = {"": simulator.clips.generate(clips, self.seed)["video"]}
        if self.model.chunking.retrieval is not None:
            rollouts["_window"] = simulator.clips.generate(clips, self.seed, retrieval=False)["video"]
        return rollouts
