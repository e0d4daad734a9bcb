"""Evaluating one batch of a world model's `validate` or `test`: its loss, its rollouts and their baselines."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...core.errors import UserError, warn
from ...core.randomness import derive_seed
from ..data.datasets import place_of
from ..inference.decoding import Decoding
from ..inference.sampling import SamplerState
from .return_trip import revisit_metrics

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
        trainer = self.model.trainer
        network = model.ema or model.network
        clip = model.noised(network, batch, self.number, training=False)
        frames = clip.generate.sum(dim=1)
        self._add(batch, {"loss": model.training_pass.errors(network, clip) / frames.clamp_min(1)}, frames)

        fitting = trainer.state.fn == "fit"
        limit = model.options.val_rollout_clips
        # Under FSDP2 all ranks must run the network equally often, so rank 0's sample index decides for all.
        due = self.number * trainer.world_size * self.size < limit
        if fitting:
            in_pixels = due and model.validates_in_pixels()
        else:
            in_pixels = model.names_vae()
        if self.number > 0 and not (in_pixels and self._has_scored_frames()):
            return {}
        rollouts = {"psnr": model(batch, self.seed)}
        if in_pixels and not fitting and "wrong_controls" in batch:
            rollouts["psnr_wrong_controls"] = model({**batch, **batch["wrong_controls"]}, self.seed)
        if in_pixels:
            decoding = self._decoding()
            counted = limit - self.first_sample if fitting else self.size
            scorer = model.scorer.of_dataset(self.dataset)
            self._add({}, *scorer.score(batch, rollouts, decoding, counted, in_full=not fitting))
            if batch.keys() & {"return_trip", "return_mask"}:
                self._add(batch, *revisit_metrics(batch, self._with_and_without_retrieval, decoding))
        elif not fitting and trainer.is_global_zero:
            warn("The data does not record its VAE, so only the loss is scored. Name it with --model.vae.")
        return {"truth": batch["video"], "latents": rollouts["psnr"]}

    def _has_scored_frames(self) -> bool:
        """Return whether any rank's batch has frames to score. With a causal VAE, only an episode's first clip has."""
        if "pixel_mask" not in self.batch:
            return True
        found = bool(self.batch["pixel_mask"].any())
        return self.model.trainer.strategy.reduce_boolean_decision(found, all=False)

    def _decoding(self) -> Decoding:
        """Return how this batch's data set is decoded. The true frames of a user's own batch show its latents' mode."""
        model = self.model
        codec = model.codec()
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
        if self.dataset:
            origin = model.origin.of_dataset(self.dataset)
        else:
            origin = model.origin
        return Decoding(codec, origin, model.options.keep_detail)

    def _add(self, batch: Mapping[str, Any], values: dict[str, Tensor], weight: Tensor) -> None:
        own = {f"{self.dataset}/{key}": value for key, value in values.items() if self.dataset}
        self.model.score(batch, values | own, weight)

    def _with_and_without_retrieval(self, clips: Mapping[str, Any]) -> dict[str, Tensor]:
        model = self.model
        video = clips["video"]
        samplers = {"": model.sampler()}
        if model.chunking.retrieval is not None:
            samplers["_window"] = model.sampler().without_retrieval()
        state = SamplerState(tuple(range(self.seed, self.seed + self.size)))
        controls = model.normalizer.controls(clips)
        chunks = {key: sampler.run(state, video[:, :1], video.shape[1], controls) for key, sampler in samplers.items()}
        return {key: torch.cat(list(own), dim=1) for key, own in chunks.items()}
