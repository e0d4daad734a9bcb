"""The LightningModule that trains and samples the world model."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from ..core.checkpoint import KEY
from ..core.errors import UserError, require_at_least, require_choice
from ..core.module import TrainingModule
from ..core.networks import build
from ..core.optimizer import Recipe
from ..core.randomness import derive_seed, normal_rows
from ..core.schedules import Schedule
from .batch import Controls, DataSummary, Inputs, Memory, WorldBatch
from .chunks import Chunking, ChunkLoss, backpropagate_chunks, chunk_losses
from .flow import Prediction, draw_sigma, per_frame, sampling_sigmas
from .normalizer import Normalizer
from .transformer import WorldTransformer


class WorldModel(TrainingModule):
    """An autoregressive video world model, trained chunk by chunk with flow matching (WorldPlay, arXiv 2512.14614).

    Args:
        network: The denoiser, by default a small `WorldTransformer`. docs/world_model.md says what another must offer.
        chunk_latent_num: Latent frames in a chunk.
        memory_window_size: How many earlier chunks a chunk attends to.
        select_window_out_flag: If false, a chunk attends to all earlier ones.
        lone_first_frame: The first frame is a chunk of its own, always given and never scored.
        clean_timestep: The timestep of given and remembered frames: 0 in Wan2.2, 14 in WorldPlay.
        prediction: What the network outputs and is scored on: the velocity or the clean frame. Velocity fails
            where a token holds more numbers than the network is wide.
        sigma_distribution: How noise levels are drawn: uniformly, or logit-normally and then shifted.
        sigma_shift: The shift of the logit-normal draw.
        sigma_per_chunk: Draw a noise level for each chunk instead of each clip.
        flow_loss_weight: Weight of the loss.
        sampling_steps: Euler steps for each chunk of a rollout.
        sampling_shift: The shift of their noise levels.
        lr: AdamW's peak rate.
        muon_lr: If given, Muon trains the matrices of the blocks at this peak rate.
        betas: AdamW's betas.
        weight_decay: Decay of the parameters of two or more dimensions.
        warmup_steps: Updates of linear warm-up.
        total_steps: The update at which the linear decay would reach 0. None follows the trainer's `max_steps`.
        min_lr_ratio: The rate stays at or above this share of the peak.
        gradient_clip_val: The largest gradient norm. None does not clip.
        accumulate_grad_batches: Batches in one update.
        max_bad_updates: Training stops after this many non-finite updates in a row.
        init_from: A checkpoint whose weights start this run.
    """

    pipeline = "world"
    fixed_arguments = ("prediction",)

    def __init__(
        self,
        network: nn.Module | None = None,
        chunk_latent_num: int = 4,
        memory_window_size: int = 8,
        select_window_out_flag: bool = True,
        lone_first_frame: bool = False,
        clean_timestep: float = 0.0,
        prediction: Prediction = "velocity",
        sigma_distribution: Literal["uniform", "logit_normal"] = "uniform",
        sigma_shift: float = 3.0,
        sigma_per_chunk: bool = False,
        flow_loss_weight: float = 1.0,
        sampling_steps: int = 50,
        sampling_shift: float = 5.0,
        lr: float = 1e-4,
        muon_lr: float | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.01,
        warmup_steps: int = 1_000,
        total_steps: int | None = 100_000,
        min_lr_ratio: float = 0.1,
        gradient_clip_val: float | None = 1.0,
        accumulate_grad_batches: int = 1,
        max_bad_updates: int = 10,
        init_from: str | Path | None = None,
    ) -> None:
        super().__init__(accumulate_grad_batches, max_bad_updates, init_from)
        self.save_hyperparameters(ignore=self.network_arguments)
        self.check_numbers()
        require_at_least(1, chunk_latent_num=chunk_latent_num, memory_window_size=memory_window_size)
        require_at_least(1, sampling_steps=sampling_steps, total_steps=total_steps)
        require_at_least(0.01, sigma_shift=sigma_shift, sampling_shift=sampling_shift)
        require_choice("prediction", prediction, get_args(Prediction))
        require_choice("sigma_distribution", sigma_distribution, ("uniform", "logit_normal"))
        self.network: Any = WorldTransformer() if network is None else build(network, "network")
        window = memory_window_size if select_window_out_flag else None
        self.chunking = Chunking(chunk_latent_num, window, lone_first_frame, clean_timestep)
        self.normalizer: Any = None
        self.origin: dict[str, Any] = {}
        """Where the training cache is, and how and with which VAE it was made. Empty for a user's own DataLoader."""

    def recipes(self) -> list[Recipe]:
        hp = self.options
        schedule = Schedule("linear", hp.warmup_steps, self.schedule_length(hp.total_steps), hp.min_lr_ratio)
        return [Recipe(self.network, schedule, hp.lr, hp.muon_lr, hp.betas, hp.weight_decay, hp.gradient_clip_val)]

    def training_step(self, batch: WorldBatch, batch_idx: int) -> None:
        hp = self.options
        clean, controls, generate = self._unpack(batch)
        errors_of = self._denoising_errors(clean, controls, generate, batch_idx)
        # `finish_batch` divides by the share of frames that all ranks scored, so no chunk ever divides 0 by 0.
        share = generate.float().mean()
        scale = hp.flow_loss_weight / generate.numel()

        def loss_of(frames: slice, memory: Sequence[Memory]) -> Tensor:
            return errors_of(frames, memory).sum() * scale

        total = backpropagate_chunks(self.network, self.chunking, clean, controls, loss_of, self.add_gradients)
        loss = total / share.clamp_min(1e-12)
        self.finish_batch({"loss": loss, "flow_loss": loss / (hp.flow_loss_weight or 1)}, weight=share)

    def validation_step(self, batch: WorldBatch, batch_idx: int) -> dict[str, Tensor]:
        clean, controls, generate = self._unpack(batch)
        errors_of = self._denoising_errors(clean, controls, generate, batch_idx)
        errors = sum(chunk_losses(self.network, self.chunking, clean, controls, errors_of), clean.new_zeros(len(clean)))
        scored = generate.sum(dim=1)
        self.score(batch, {"loss": errors / scored.clamp_min(1)}, weight=scored)
        return {"truth": batch["video"], "latents": self(batch)} if batch_idx == 0 else {}

    def test_step(self, batch: WorldBatch, batch_idx: int) -> dict[str, Tensor]:
        return self.validation_step(batch, batch_idx)

    def predict_step(self, batch: WorldBatch, batch_idx: int) -> dict[str, Tensor]:
        return {"latents": self(batch)}

    def forward(self, batch: WorldBatch) -> Tensor:
        """Generate latents like the batch's [B,T,C,H,W] from its first frame and its controls."""
        video = batch["video"]
        return torch.cat(list(self.rollout(video[:, :1], video.shape[1], batch)), dim=1)

    @torch.no_grad()
    def rollout(
        self,
        given: Tensor,
        frames: int,
        controls: Mapping[str, Any] | None = None,
        steps: int | None = None,
        seed: int = 0,
    ) -> Iterator[Tensor]:
        """Continue a clip, yielding its latents [B,t,C,H,W] a chunk at a time, the given frames first.

        Args:
            given: The clip's first latents [B,G,C,H,W], usually one frame.
            frames: The length of the whole clip.
            controls: `action`, `w2c` and the like for all `frames`, as in `WorldBatch`.
            steps: Euler steps for each chunk, by default `sampling_steps`.
            seed: Decides the noise.
        """
        require_at_least(1, frames=frames, steps=steps, **{"the number of given frames": given.shape[1]})
        whole = given[:, :1].expand(-1, frames, -1, -1, -1)
        steering = self.normalizer.controls({**(controls or {}), "video": whole})
        given = self.normalizer.standardize(given)
        sigmas = sampling_sigmas(steps or self.options.sampling_steps, self.options.sampling_shift)
        memory: list[Memory] = []
        for chunk in self.chunking.cut(frames):
            known, own = given[:, chunk], steering.frames(chunk)
            shape = whole[:, chunk].shape
            seeds = [derive_seed(seed, "rollout", row, chunk.start) for row in range(len(given))]
            x = normal_rows(seeds, shape[1:].numel(), given.device).view(shape).to(given.dtype)
            x[:, : known.shape[1]] = known
            if known.shape[1] < shape[1]:
                generate = (torch.arange(shape[1], device=x.device) >= known.shape[1]).expand(shape[:2])
                for sigma, next_sigma in pairwise(sigmas):
                    output = self._predict(x, x.new_full(shape[:2], sigma), generate, own, memory)
                    velocity = output if self.options.prediction == "velocity" else (x - output) / sigma
                    x = torch.where(per_frame(generate), x + (next_sigma - sigma) * velocity, x)
            yield self.normalizer.restore(x)
            if chunk.stop < frames:
                memory = self.chunking.visible([*memory, self.chunking.remember(self.network, x, own, memory)])

    def _unpack(self, batch: WorldBatch) -> tuple[Tensor, Controls, Tensor]:
        """Standardised latents, the controls, and which frames [B,T] are noised and scored."""
        controls = self.normalizer.controls(batch)
        clean = self.normalizer.standardize(batch["video"])
        if self.chunking.lone_first_frame and clean.shape[1] == 1:
            raise UserError("With lone_first_frame a clip needs at least 2 frames. Raise --data.clip_frames.")
        generate = torch.ones(clean.shape[:2], dtype=torch.bool, device=clean.device)
        generate[:, : int(self.chunking.lone_first_frame)] = False
        for mask in (batch.get("i2v_mask"), batch.get("frame_mask")):
            if mask is not None:
                generate &= mask.bool()
        return clean, controls, generate

    def _denoising_errors(self, clean: Tensor, controls: Controls, generate: Tensor, batch_idx: int) -> ChunkLoss:
        """Noise the clip. The result runs a noisy chunk and sums its scored frames' mean squared errors, [B]."""
        hp = self.options
        normal, noise = self.noise(batch_idx, clean.shape[:2], clean.shape)
        levels = draw_sigma(normal.to(clean.dtype), hp.sigma_distribution, hp.sigma_shift)

        def errors_of(frames: slice, memory: Sequence[Memory]) -> Tensor:
            x, epsilon, scored = clean[:, frames], noise[:, frames].to(clean.dtype), generate[:, frames]
            sigma = levels[:, frames.start if hp.sigma_per_chunk else 0, None] * scored
            noisy = torch.lerp(x, epsilon, per_frame(sigma))
            output = self._predict(noisy, sigma, scored, controls.frames(frames), memory)
            target = epsilon - x if hp.prediction == "velocity" else x
            return ((output - target).square().mean(dim=(2, 3, 4)) * scored).sum(dim=1)

        return errors_of

    def _predict(
        self, noisy: Tensor, sigma: Tensor, generate: Tensor, controls: Controls, memory: Sequence[Memory]
    ) -> Tensor:
        """The velocity or the clean frames of one chunk, whose given frames are clean in `noisy`."""
        timestep = torch.where(generate, 1000 * sigma, self.chunking.clean_timestep)
        return self.network(noisy, timestep, controls, memory).to(noisy.dtype)

    # The data's shapes and statistics.

    def adapt(self, summary: DataSummary) -> None:
        """Shape the network for a data set, or check that a shaped one suits it. `Trainer` calls this for you."""
        if self.normalizer is None:
            adapt = getattr(self.network, "adapt", None)
            self.normalizer = Normalizer(adapt(summary.inputs) if adapt else summary.inputs, summary.statistics)
            self.normalizer.to(self.device)
        self.normalizer.check(summary.inputs)
        self._check_origin(summary.origin)
        self.origin = summary.origin or self.origin

    def adapt_to_data(self) -> None:
        summary = getattr(self.trainer.datamodule, "summary", None)  # type: ignore[attr-defined]
        if summary is not None:
            self.adapt(summary)
        elif self.normalizer is None:
            self.adapt(DataSummary(Inputs.of(self._first_batch())))

    def _first_batch(self) -> Any:
        trainer = self.trainer
        loops: Any = {"fit": trainer.fit_loop, "validate": trainer.validate_loop, "test": trainer.test_loop}
        loader = loops.get(trainer.state.fn, trainer.predict_loop)._data_source.dataloader()
        if isinstance(loader, Iterator):
            raise UserError("The shapes come from a first batch, which an iterator would lose. Pass a DataLoader.")
        with isolate_rng():
            return next(iter(loader), None)

    def _check_origin(self, other: Mapping[str, Any]) -> None:
        ours, theirs = (origin.get("vae", {}) for origin in (self.origin, other))
        if ours.get("fingerprint") and theirs.get("fingerprint") and ours["fingerprint"] != theirs["fingerprint"]:
            raise UserError(
                f"The model and the data belong to different VAEs ({ours['name']} and {theirs['name']}, by their "
                "fingerprints). Use a cache made with the model's VAE, or start a new run."
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY] |= {"inputs": vars(self.normalizer.inputs), "origin": self.origin}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        header = checkpoint.get(KEY, {})
        if self.normalizer is None and "inputs" in header:
            self.adapt(DataSummary(Inputs(**header["inputs"])))
        super().on_load_checkpoint(checkpoint)
        self._check_origin(header["origin"])
        self.origin = self.origin or header["origin"]
