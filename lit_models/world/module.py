"""The LightningModule that trains and samples the world model."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from ..core.averaging import follow
from ..core.blocks import checkpoint_activations
from ..core.errors import UserError, require_at_least, require_choice, warn
from ..core.networks import build
from ..core.optimizer import Recipe
from ..core.randomness import derive_seed
from ..core.schedules import Schedule
from ..core.update import Update, mean_over_ranks
from .assembly import WorldAssembly
from .batch import Controls, Memory, WorldBatch
from .chunks import Chunking, ChunkLoss, Past, Retrieval, backpropagate_chunks, chunk_losses
from .flow import Flow, Prediction, sampling_sigmas
from .scoring import score_clip, to_psnr
from .transformer import WorldTransformer


class WorldModel(WorldAssembly):
    """An autoregressive video world model, trained chunk by chunk with flow matching (WorldPlay, arXiv 2512.14614).

    Args:
        network: The denoiser, by default a small `WorldTransformer`. docs/world_model.md says what another must offer.
        chunk_latent_num: Latent frames in a chunk.
        memory_window_size: How many earlier chunks a chunk attends to.
        select_window_out_flag: If false, a chunk attends to all earlier ones.
        memory_selection: `overlap` replaces that window by the first chunk, the older chunk whose view overlaps the
            new one's most, and the `recent_chunks` latest. It needs camera poses.
        recent_chunks: See `memory_selection`.
        overlap_radius: How far a view reaches, in units in which a typical step is 0.08.
        memory_noise: If given, each remembered chunk gets a noise level drawn between these two.
        lone_first_frame: The first frame is a chunk of its own, always given and never scored.
        clean_timestep: The timestep of given and remembered frames: 0 in Wan2.2, 14 in WorldPlay.
        prediction: What the network outputs and is scored on. Velocity fails where a token holds more numbers than
            the network is wide.
        sigma_distribution: How noise levels are drawn: uniformly, or logit-normally and then shifted.
        sigma_shift: The shift of the logit-normal draw.
        sigma_per_chunk: Draw a noise level for each chunk instead of each clip.
        caption_dropout: The share of clips that get the empty prompt, which guidance then moves away from.
        action_dropout: The share of clips that get neither actions nor cameras, likewise.
        flow_loss_weight: Weight of the loss.
        sampling_steps: Euler steps for each chunk of a rollout.
        sampling_shift: The shift of their noise levels.
        guidance: The scale of classifier-free guidance in a rollout. 1 is none.
        ema_decay: If given, evaluation and rollouts use a moving average of the weights.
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
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        init_from: The weights that start this run: a checkpoint, an export, or the folder or Hub name of a diffusers
            `WanTransformer3DModel`, which then also decides the network's sizes.
        lora_rank: If given, freeze those weights, and train LoRA of this rank and the action and camera layers.
        lora_alpha: LoRA's alpha, by default its rank.
        text_encoder: Embeds a batch's `caption` strings. By default the one that the cache records.
        tokenizer: By default the text encoder's own.
        max_text_tokens: Captions are cut to this many tokens, unless the cache has its own limit.
        vae: Where the cache's VAE is, if it has moved or the cache does not record it.
        compile: Compile the network's repeated blocks for training. It needs a C++ compiler, or Triton on a GPU.
    """

    def __init__(
        self,
        network: nn.Module | None = None,
        chunk_latent_num: int = 4,
        memory_window_size: int = 8,
        select_window_out_flag: bool = True,
        memory_selection: Literal["window", "overlap"] = "window",
        recent_chunks: int = 3,
        overlap_radius: float = 8.0,
        memory_noise: tuple[float, float] | None = None,
        lone_first_frame: bool = False,
        clean_timestep: float = 0.0,
        prediction: Prediction = "velocity",
        sigma_distribution: Literal["uniform", "logit_normal"] = "uniform",
        sigma_shift: float = 3.0,
        sigma_per_chunk: bool = False,
        caption_dropout: float = 0.0,
        action_dropout: float = 0.0,
        flow_loss_weight: float = 1.0,
        sampling_steps: int = 50,
        sampling_shift: float = 5.0,
        guidance: float = 1.0,
        ema_decay: float | None = None,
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
        activation_checkpointing: bool = False,
        init_from: str | Path | None = None,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        text_encoder: str | Path | None = None,
        tokenizer: str | Path | None = None,
        max_text_tokens: int = 64,
        vae: str | Path | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__(accumulate_grad_batches, max_bad_updates, init_from)
        self.save_hyperparameters(ignore=self.network_arguments)
        self.check_numbers(shares=("caption_dropout", "action_dropout", "ema_decay"))
        require_at_least(1, chunk_latent_num=chunk_latent_num, memory_window_size=memory_window_size)
        require_at_least(1, recent_chunks=recent_chunks, sampling_steps=sampling_steps, total_steps=total_steps)
        require_at_least(0.01, sigma_shift=sigma_shift, sampling_shift=sampling_shift, overlap_radius=overlap_radius)
        require_choice("prediction", prediction, get_args(Prediction))
        require_choice("sigma_distribution", sigma_distribution, ("uniform", "logit_normal"))
        require_choice("memory_selection", memory_selection, ("window", "overlap"))
        if memory_noise is not None and not 0 <= memory_noise[0] <= memory_noise[1] <= 1:
            raise UserError(f"memory_noise is {list(memory_noise)}; give a lowest and a highest level in [0,1].")
        if lora_rank and init_from is None:
            raise UserError("LoRA would freeze a network of random weights. Give init_from, or leave lora_rank out.")
        self.network = WorldTransformer() if network is None else build(network, "network")
        self._network_was_given = network is not None
        retrieval = Retrieval(recent_chunks, overlap_radius) if memory_selection == "overlap" else None
        window = memory_window_size if select_window_out_flag else None
        self.chunking = Chunking(chunk_latent_num, window, lone_first_frame, retrieval)
        noising = sigma_distribution, sigma_shift, sigma_per_chunk, memory_noise
        self.flow = Flow(self.chunking, prediction, clean_timestep, *noising)
        self.horizon: dict[str, list[float]] = {}
        """After `validate` or `test`: the PSNR of each generated video frame, for the rollouts and each control."""
        self._by_frame: dict[str, Tensor] = {}

    def recipes(self) -> list[Recipe]:
        hp = self.options
        schedule = Schedule("linear", hp.warmup_steps, self.schedule_length(hp.total_steps), hp.min_lr_ratio)
        return [Recipe(self.network, schedule, hp.lr, hp.muon_lr, hp.betas, hp.weight_decay, hp.gradient_clip_val)]

    def adapt_to_data(self) -> None:
        super().adapt_to_data()
        if self.options.guidance != 1:
            self._guided_by()  # Fail now, and not at the first validation.

    def configure_model(self) -> None:
        if self.options.activation_checkpointing:
            checkpoint_activations(self.network)
        super().configure_model()

    # Training.

    def training_step(self, batch: WorldBatch, batch_idx: int) -> None:
        hp = self.options
        past, errors_of, generate = self._noised(self.network, batch, batch_idx, training=True)
        # `finish_batch` divides by the share of frames that all ranks scored, so no chunk ever divides 0 by 0.
        share = generate.float().mean()

        def loss_of(frames: slice, memory: Sequence[Memory]) -> Tensor:
            return hp.flow_loss_weight * errors_of(frames, memory).sum() / generate.numel()

        total = backpropagate_chunks(self.network, self.chunking, past, loss_of, self.add_gradients)
        loss = total / share.clamp_min(1e-12)
        self.finish_batch({"loss": loss, "flow_loss": loss / (hp.flow_loss_weight or 1)}, weight=share)

    def on_update(self, update: Update) -> None:
        if update.outcome == "stepped" and self.ema is not None:
            follow(self.ema, self.network, self.options.ema_decay, self.global_step)

    def _noised(
        self, network: nn.Module, batch: WorldBatch, batch_idx: int, training: bool
    ) -> tuple[Past, ChunkLoss, Tensor]:
        """The clip as memory, each noisy chunk's errors, and which frames [B,T] are generated."""
        hp, controls = self.options, self.normalizer.controls(self.with_text(batch))
        clean = self.normalizer.standardize(batch["video"])
        if hp.lone_first_frame and clean.shape[1] == 1:
            raise UserError("With lone_first_frame a clip needs at least 2 frames. Raise --data.clip_frames.")
        generate = torch.ones(clean.shape[:2], dtype=torch.bool, device=clean.device)
        generate[:, : int(hp.lone_first_frame)] = False
        for mask in (batch.get("i2v_mask"), batch.get("frame_mask")):
            if mask is not None:
                generate &= mask.bool()
        shapes = generate.shape, clean.shape, generate.shape, (len(clean), 2), *[clean.shape] * bool(hp.memory_noise)
        level, noise, memory_level, coins, *grain = (draw.to(clean.dtype) for draw in self.noise(batch_idx, *shapes))
        if training and (hp.caption_dropout or hp.action_dropout):
            caption, action = torch.special.ndtr(coins).unbind(1)
            controls = self.normalizer.without(controls, caption < hp.caption_dropout, action < hp.action_dropout)
        past = self.flow.past(clean, controls, generate, memory_level, grain[0] if grain else None)
        return past, self.flow.errors(network, clean, controls, generate, level, noise), generate

    # Sampling.

    def forward(self, batch: Mapping[str, Any], seed: int = 0) -> Tensor:
        """Generate latents like the batch's [B,T,C,H,W] from its controls and its first given frames."""
        video = batch["video"]
        return torch.cat(list(self.rollout(video[:, : _given(batch)], video.shape[1], batch, seed=seed)), dim=1)

    @torch.no_grad()
    def rollout(
        self,
        given: Tensor,
        frames: int,
        controls: Mapping[str, Any] | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        seed: int = 0,
    ) -> Iterator[Tensor]:
        """Continue a clip, yielding its latents [B,t,C,H,W] a chunk at a time, the given frames first.

        Args:
            given: The clip's first latents [B,G,C,H,W], usually one frame.
            frames: The length of the whole clip.
            controls: `action`, `w2c`, `caption` and the like for all `frames`, as in `WorldBatch`.
            steps: Euler steps for each chunk, by default `sampling_steps`.
            guidance: By default the model's.
            seed: Decides the first row's noise. Each further row takes the next seed.
        """
        if self.normalizer is None:
            raise UserError(
                "This model has not met any data yet. Train it, or load one with WorldModel.from_pretrained."
            )
        hp = self.options
        guidance = hp.guidance if guidance is None else guidance
        require_at_least(1, frames=frames, steps=steps, **{"the number of given frames": given.shape[1]})
        require_at_least(0, guidance=guidance)
        whole = given[:, :1].expand(-1, frames, -1, -1, -1)
        steering = self.normalizer.controls(self.with_text({**(controls or {}), "video": whole}))
        if guidance != 1:
            steering = self._with_unguided(steering, torch.arange(2 * len(given), device=given.device) >= len(given))
        sigmas = sampling_sigmas(steps or hp.sampling_steps, hp.sampling_shift)
        given = self.normalizer.standardize(given)
        for chunk in self.flow.sample(self.ema or self.network, given, frames, steering, sigmas, guidance, seed):
            yield self.normalizer.restore(chunk)

    def _with_unguided(self, controls: Controls, second_half: Tensor) -> Controls:
        """Each row twice, the second time without whatever training sometimes left out."""
        text, actions = self._guided_by()
        doubled = Controls(*(None if value is None else torch.cat([value, value]) for value in controls))
        return self.normalizer.without(doubled, second_half & text, second_half & actions)

    def _guided_by(self) -> tuple[bool, bool]:
        """Whether guidance can move away from the text, and from the actions and cameras."""
        hp, inputs = self.options, self.normalizer.inputs
        # Wan learnt the empty prompt in its own training.
        text = bool(inputs.text_dim and (hp.caption_dropout or getattr(self.network, "text_tokens", None)))
        actions = bool(hp.action_dropout and (inputs.action_dim or inputs.action_labels or inputs.cameras))
        if not text and not actions:
            raise UserError("Guidance needs a model that was trained with caption_dropout or action_dropout. Use 1.")
        return text, actions

    # Evaluation.

    def validation_step(self, batch: WorldBatch, batch_idx: int) -> dict[str, Tensor]:
        network = self.ema or self.network
        past, errors_of, generate = self._noised(network, batch, batch_idx, training=False)
        errors = sum(chunk_losses(network, self.chunking, past, errors_of), past.latents.new_zeros(len(generate)))
        self.score(batch, {"loss": errors / generate.sum(dim=1).clamp_min(1)}, weight=generate.sum(dim=1))
        in_pixels = self.trainer.state.fn != "fit" and bool(self.options.vae or self.origin.get("vae"))
        if batch_idx > 0 and not in_pixels:
            return {}
        seed = self._rollout_seed(batch, batch_idx)
        latents = self(batch, seed)
        if in_pixels:
            self._score_pixels(batch, latents, seed)
        elif self.trainer.state.fn != "fit" and self.trainer.is_global_zero:
            warn("The data does not record its VAE, so only the loss is scored. Name it with --model.vae.")
        return {"truth": batch["video"], "latents": latents}

    def _rollout_seed(self, batch: WorldBatch, batch_idx: int) -> int:
        """By the sample's place, so that scores do not depend on the batch size or the number of devices."""
        return derive_seed(self.seed) + (batch_idx * self.trainer.world_size + self.global_rank) * len(batch["video"])

    def _score_pixels(self, batch: Mapping[str, Any], latents: Tensor, seed: int) -> None:
        codec, mode = self.codec(), self.origin.get("mode", "frames")
        rollouts = {"psnr": latents}
        if "wrong_controls" in batch:
            rollouts["psnr_wrong_controls"] = self({**batch, **batch["wrong_controls"]}, seed)

        def decoded(clip: Tensor) -> Tensor:
            return torch.cat(list(codec.decode_episode([clip.float()], mode)))

        for row in range(len(latents)):
            truth = batch["pixels"][row] if "pixels" in batch else decoded(batch["video"][row])
            videos = {key: decoded(clips[row]) for key, clips in rollouts.items()}
            videos["psnr_repeat_first_frame"] = truth[:1].expand_as(truth)
            scored = torch.arange(len(truth), device=truth.device) > (_given(batch) - 1) * (
                codec.time_stride if mode == "clip" else 1
            )
            scored &= batch["pixel_mask"][row] if "pixel_mask" in batch else True
            scored &= ~batch["filler"][row] if "filler" in batch else True
            scores, errors = score_clip(videos, truth, scored)
            scores["truth_is_source_video"] = truth.new_full((), "pixels" in batch)
            self.score({}, {key: value[None] for key, value in scores.items()}, weight=scored.any()[None])
            for key, error in errors.items():
                self._by_frame[key] = self._by_frame.get(key, 0) + torch.stack([error * scored, scored])[:, 1:]

    def _log_scores(self, stage: str) -> None:
        super()._log_scores(stage)
        sums, self._by_frame = {key: mean_over_ranks(rows.clone()) for key, rows in self._by_frame.items()}, {}
        self.horizon = {key: to_psnr(error / count).tolist() for key, (error, count) in sums.items()}

    def test_step(self, batch: WorldBatch, batch_idx: int) -> dict[str, Tensor]:
        return self.validation_step(batch, batch_idx)

    def predict_step(self, batch: WorldBatch, batch_idx: int) -> dict[str, Tensor]:
        return {"latents": self(batch, self._rollout_seed(batch, batch_idx))}


def _given(batch: Mapping[str, Any]) -> int:
    mask = batch.get("i2v_mask")
    return 1 if mask is None else max(1, int((~mask.bool()).all(dim=0).cumprod(dim=0).sum()))
