"""The LightningModule that trains and samples the world model."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from ..core.errors import UserError, require_at_least, warn
from ..core.io.checkpoint import KEY, write_export
from ..core.io.episode_history import EpisodeHistory
from ..core.lightning.internals import shallow_copy
from ..core.module import TrainingModule
from ..core.networks import build_network
from ..core.optimizer import OptimizerConfig
from ..core.randomness import derive_seed
from ..core.training.blocks import checkpoint_activations
from ..core.training.ema import update_ema
from ..core.training.schedules import Schedule
from ..core.training.update import Update
from ..encoding import Codec
from .batch import InputSpec, WorldBatch, given_frames
from .context.chunks import Chunking
from .context.retrieval import Retrieval
from .data.datasets import DatasetNormalizer, normalizer_for
from .data.encoders import FrozenEncoders
from .data.origin import DataMetadata
from .data.prompts import default_prompt
from .data.seen_inputs import SeenInputs
from .data.summary import Adaptable, DataSummary, HasSummary, first_batch, summarise_batch
from .evaluation.scorer import Evaluation, RolloutScorer
from .evaluation.validation import BatchEvaluator
from .inference.decoding import Decoding
from .inference.sampling import Sampler, SamplerState
from .networks.transformer.network import WorldTransformer
from .objectives.flow import Flow, Prediction
from .objectives.noising import NoisedClip, Noising
from .objectives.passes import TrainingPass
from .options import check_options
from .weights.bundle import bundled_vae, export_folder, read_tasks, stored_origin
from .weights.starting import StartingWeights, add_lora, final_weights, read_if_ours


class WorldModel(TrainingModule):
    """An autoregressive video world model, trained chunk by chunk with flow matching (WorldPlay, arXiv 2512.14614).

    Args:
        network: The denoiser, by default a small `WorldTransformer`. docs/world_model.md describes the interface.
        chunk_latent_num: The number of latent frames in a chunk.
        memory_window_size: The number of earlier chunks in the KV cache that a chunk attends to.
        select_window_out_flag: If false, `memory_window_size` is ignored and a chunk attends to all earlier ones.
        memory_selection: What the KV cache holds: the sliding `window`, or frames retrieved by camera pose. `overlap`
            takes the `recent_chunks` latest chunks, the first, and the older one whose view overlaps the new one most.
            `coverage` takes the latest chunks and two early frames that together cover most of the new view.
        recent_chunks: The number of latest chunks that `overlap` and `coverage` always keep.
        overlap_radius: How far a camera sees, or for `coverage` the scene's typical depth, in units in which a typical
            camera step is 0.08.
        memory_noise: If given, each context chunk is noised to a level drawn between these two values.
        lone_first_frame: Make the first frame a chunk of its own, which is always given and has no loss.
        clean_timestep: The timestep of conditioning frames and cached frames: 0 in Wan2.2, 14 in WorldPlay.
        prediction: Whether the network predicts the velocity or the clean latents. Velocity fails if a token has more
            values than the network has channels.
        sigma_distribution: How noise levels are drawn: uniformly, logit-normally and then shifted, or always 1, for
            a model that samples in one step.
        sigma_shift: The timestep shift applied to logit-normal noise levels.
        sigma_per_chunk: Draw a noise level for each chunk instead of each clip.
        caption_dropout: The fraction of clips that are trained with the empty prompt, for classifier-free guidance.
        action_dropout: The fraction of clips that are trained without actions and cameras, also for guidance.
        flow_loss_weight: Weight of the loss.
        sampling_steps: Euler steps for each chunk of a rollout.
        sampling_shift: The timestep shift applied to the noise levels of those steps.
        guidance: The scale of classifier-free guidance in a rollout. 1 turns guidance off.
        ema_decay: If given, evaluation and rollouts use an EMA of the weights with this decay.
        lr: AdamW's peak learning rate.
        muon_lr: If given, Muon trains the blocks' weight matrices with this peak learning rate.
        betas: AdamW's betas.
        weight_decay: Weight decay, applied only to parameters with two or more dimensions.
        warmup_steps: The number of updates of linear learning-rate warm-up.
        total_steps: The update at which the learning rate would decay to 0. None uses the trainer's `max_steps`.
        min_lr_ratio: The lowest learning rate, as a fraction of the peak.
        gradient_clip_val: Gradients are clipped to this norm. None disables clipping.
        accumulate_grad_batches: The number of batches whose gradients are accumulated into one update.
        max_bad_updates: Training stops after this many non-finite updates in a row.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        init_from: The initial weights: a checkpoint, an export, or the folder or Hub name of a diffusers
            `WanTransformer3DModel`. They also determine the network's sizes.
        lora_rank: If given, freeze those weights, and train LoRA of this rank and the action and camera layers.
        lora_alpha: LoRA's alpha, by default its rank.
        text_encoder: The encoder for a batch's `caption` strings. By default the one recorded in the latent cache.
        tokenizer: The tokenizer for captions. By default the text encoder's own.
        max_text_tokens: If given, captions and prompts are truncated to this many tokens. A latent cache has its own.
        vae: The path of the VAE that made the latent cache, if it has moved or the cache does not record it.
        compile: Compile the network's repeated blocks for training. It needs a C++ compiler, or Triton on a GPU.
        self_forcing_start: From this update on, each chunk is conditioned on the network's own predictions of the
            earlier chunks, with gradients through them. None always uses the true frames (teacher forcing).
        self_forcing_chunks: In self forcing, only this many consecutive chunks, at a random position, have a loss and
            keep their activations. Earlier ones are predicted without gradients. None uses the whole clip.
        patch_loss_share: The fraction of the training loss that compares each true patch with the most similar
            predicted patch nearby, which keeps moving objects sharper. It needs `prediction: clean`.
        latent_jitter: In training, each channel of a clip gets a random offset of up to this many standard deviations,
            and its gain changes by up to 0.6 times this.
        latent_shift: In training, each clip is shifted at random by up to this many latent pixels each way.
        keep_detail: Add the detail that the VAE lost from the conditioning frame to static regions of decoded frames.
        val_rollout_clips: How many of the validation clips `fit` rolls out for `val/psnr`. 0 scores only the loss.
        perceptual: The perceptual metrics that `validate` and `test` report beside PSNR and SSIM. `resnet` is a
            distance between ResNet-18 features, and `lpips` adds LPIPS to that. The networks are downloaded.
        layerwise: Run the whole clip through each block at once, instead of chunk by chunk. The gradients are the same.
            It is faster but takes more GPU memory. Retrieval, self forcing and other networks still run by chunk.
        max_memory_frames: The most frames that a rollout keeps to retrieve from. Beyond that it evicts the chunk whose
            view is most like an older one's. None keeps all frames, so each step costs more than the last.
        huber_delta: If given, training uses the pseudo-Huber loss of each latent pixel, which is linear beyond this
            error. Where the squared error would blend two colours, this loss picks the likelier one.
        latent_mode: How your own loader's latents were encoded: as a causal `clip`, which is the default and what
            `VideoVAE.encode` returns, or as single `frames`. A cache records its own mode.
    """

    pipeline = "world"
    can_be_pruned = True
    precisions = ("64-true", "bf16-true", "16-true")
    fixed_arguments = ("prediction", "lora_rank", "lora_alpha")

    def __init__(
        self,
        network: nn.Module | None = None,
        chunk_latent_num: int = 4,
        memory_window_size: int = 8,
        select_window_out_flag: bool = True,
        memory_selection: Literal["window", "overlap", "coverage"] = "window",
        recent_chunks: int = 3,
        overlap_radius: float = 8.0,
        memory_noise: tuple[float, float] | None = None,
        lone_first_frame: bool = False,
        clean_timestep: float = 0.0,
        prediction: Prediction = "velocity",
        sigma_distribution: Literal["uniform", "logit_normal", "pure_noise"] = "uniform",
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
        max_text_tokens: int | None = None,
        vae: str | Path | None = None,
        compile: bool = False,
        self_forcing_start: int | None = None,
        self_forcing_chunks: int | None = None,
        patch_loss_share: float = 0.0,
        latent_jitter: float = 0.0,
        latent_shift: int = 0,
        keep_detail: bool = False,
        val_rollout_clips: int = 32,
        perceptual: Literal["resnet", "lpips", "none"] = "resnet",
        layerwise: bool = False,
        max_memory_frames: int | None = 1024,
        huber_delta: float | None = None,
        latent_mode: Literal["frames", "clip"] | None = None,
    ) -> None:
        super().__init__(accumulate_grad_batches, max_bad_updates, init_from)
        self.save_hyperparameters(ignore=self.network_arguments)
        self.check_numbers(shares=("caption_dropout", "action_dropout", "ema_decay", "patch_loss_share"))
        self.network: Any = WorldTransformer() if network is None else build_network(network, "network")
        check_options(self.options, self.network, init_from is not None)
        self._network_was_given = network is not None
        retrieval = None
        if memory_selection != "window":
            retrieval = Retrieval(recent_chunks, overlap_radius, memory_selection, max_memory_frames)
        window = memory_window_size if select_window_out_flag else None
        self.chunking = Chunking(chunk_latent_num, window, lone_first_frame, retrieval)
        noising = sigma_distribution, sigma_shift, sigma_per_chunk, memory_noise
        self.flow = Flow(self.chunking, prediction, clean_timestep, *noising)
        self.noising = Noising(
            self.flow, caption_dropout, action_dropout, patch_loss_share, latent_jitter, latent_shift, huber_delta
        )
        self.training_pass = TrainingPass(
            self.chunking, layerwise, flow_loss_weight, self_forcing_start, self_forcing_chunks
        )
        self.normalizer: Any = None
        self.ema: nn.Module | None = None
        self.episode_history = EpisodeHistory(init_from, read_if_ours)
        self.origin = DataMetadata()
        self.encoders = FrozenEncoders()
        self.scorer = RolloutScorer()
        self.evaluation = Evaluation()
        self.seen_inputs = SeenInputs()

    def optimizer_configs(self) -> list[OptimizerConfig]:
        hp = self.options
        schedule = Schedule("linear", hp.warmup_steps, self.schedule_length(hp.total_steps), hp.min_lr_ratio)
        return [
            OptimizerConfig(self.network, schedule, hp.lr, hp.muon_lr, hp.betas, hp.weight_decay, hp.gradient_clip_val)
        ]

    def sharded_networks(self) -> list[nn.Module]:
        return [network for network in (self.network, self.ema) if network is not None]

    def configure_model(self) -> None:
        if self.options.activation_checkpointing:
            checkpoint_activations(self.network)
        super().configure_model()

    # Fitting the network to its data.

    def adapt(self, summary: DataSummary) -> None:
        """Build the network's data-dependent layers, or check that existing ones fit. Setup calls this for you."""
        hp = self.options
        self.origin.require_same_datasets(summary.origin)
        if self.normalizer is None:
            if isinstance(self.network, Adaptable):
                inputs = self.network.adapt(summary.inputs)
            else:
                inputs = summary.inputs
            if hp.latent_shift and inputs.cameras:
                raise UserError("latent_shift would move the picture away from its camera poses. Set it to 0.")
            overlap = hp.memory_selection != "window"
            if overlap and not summary.inputs.cameras:
                raise UserError(
                    f"memory_selection: {hp.memory_selection} needs camera poses, and the data has none. Use window."
                )
            inputs = replace(inputs, cameras=inputs.cameras or overlap)
            self.normalizer = normalizer_for(inputs, summary.statistics, summary.origin).to(self.device)
            if hp.lora_rank:
                add_lora(self.network, hp.lora_rank, hp.lora_alpha or hp.lora_rank)
            if hp.ema_decay:
                self.ema = copy.deepcopy(self.network).requires_grad_(False)
        else:
            self.normalizer.warn_of_unused(summary.inputs)
        self.normalizer.check(summary.inputs)
        self.origin.require_compatible(summary.origin)
        self.origin = self.origin.updated(summary.origin).with_latent_mode(hp.latent_mode)

    def for_dataset(self, name: str | None) -> Self:
        """Return a model for rollouts on one of its data sets. It takes that set's actions, and shares the weights."""
        origin = self.origin.of_dataset(name)
        if origin is self.origin:
            return self
        model = shallow_copy(self)
        model.origin = origin
        model.normalizer = DatasetNormalizer(self.normalizer, str(origin.dataset_name))
        return model

    def adapt_to_data(self) -> None:
        hp = self.options
        trainer = self.trainer
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        summary = data.summary if isinstance(data, HasSummary) else None
        if summary is None and self.normalizer is None:
            batch = self.with_text(first_batch(trainer))
            empty_text = self.embed([""])["text"][0, :1].cpu() if self.encoders.text_encoder else None
            summary = summarise_batch(batch, trainer, empty_text)
        if self._init_from is not None:
            self._start_from(StartingWeights.read(self._init_from), summary)
            self._init_from = None
        elif summary is not None:
            self.adapt(summary)
        reads = self.normalizer.inputs.text_dim
        if summary is not None and not summary.inputs.text_dim and trainer.state.fn == "fit":
            remedy = "`litloom cache --what text` adds it to a cache."
            if hp.text_encoder and not reads:
                raise UserError(f"text_encoder is given, but the data has no text. {remedy}")
            if reads:
                self.origin = replace(self.origin, tasks=[""])
            if (reads or hp.caption_dropout) and trainer.is_global_zero:
                warn(f"The data has no text, so every clip gets the empty prompt. {remedy}")
        self.sampler()  # Invalid guidance settings fail now, and not at the first validation.
        if trainer.state.fn in ("validate", "test") and self.names_vae():
            self.scorer.load_distances(hp.perceptual)

    def _start_from(self, start: StartingWeights, summary: DataSummary | None) -> None:
        """Resize the network to fit the initial weights, and queue them to be loaded after sharding."""
        if summary is not None and self.options.latent_mode is None:
            start.require_own_mode(summary.origin)
        if self.trainer.is_global_zero:
            start.warn_if_unsuited(self.options.prediction)
        self.origin = self.origin.updated(start.origin)
        if start.sizes and self.normalizer is None and type(self.network) is WorldTransformer:
            differing = start.sizes_unlike(self.network)
            if differing and self._network_was_given and not self.global_rank:
                warn(f"{start.name} decides the network's sizes, so it has {', '.join(differing)}.")
            self.network = start.resized(self.network)
            self.origin = replace(self.origin, sized_by=str(start.name))
        if summary is not None:
            start.require_own_datasets(summary.origin)
            self.adapt(summary)
        owners = ("network",) if self.ema is None else ("network", "ema")
        tensors = start.fitted_to(self.network)
        self.queued_weights = {f"{owner}.{key}": tensor for owner in owners for key, tensor in tensors.items()}
        start.restore_scales(self.normalizer)

    # The frozen encoders.

    def codec(self, flag: str = "--model.vae") -> Codec:
        """Return the VAE that made the training latents. Errors suggest `flag` for locating a VAE that has moved."""
        codec = self.encoders.codec(self.origin, self.normalizer.inputs.channels, self.options.vae, flag)
        if self.origin.mode is None:  # No cache has recorded the VAE's strides.
            self.origin = self.origin.with_strides(codec.name, codec.time_stride, codec.space_stride)
        return codec.to(self.device)

    def embed(self, captions: Sequence[str]) -> dict[str, Tensor]:
        """A batch's `text` and `text_mask` for these captions, from the export's tasks or the frozen text encoder."""
        hp = self.options
        encoders = self.encoders
        if isinstance(captions, str):
            captions = [captions]
        stored = encoders.stored_text(captions)
        if stored is None and encoders.text_encoder is None:
            record = encoders.load_text_encoder(self.origin, hp.text_encoder, hp.tokenizer, hp.max_text_tokens)
            self.origin = replace(self.origin, text=record)
        tokens, mask = stored or encoders.encode_text(captions, self.device)
        return {"text": tokens.to(self.device), "text_mask": mask.to(self.device)}

    def with_text(self, batch: Any) -> Any:
        """Return the batch with its captions, or else the default prompt, embedded if the network needs `text`."""
        reads = self.normalizer is None or self.normalizer.inputs.text_dim
        if not reads or not isinstance(batch, Mapping) or batch.get("text") is not None:
            return batch
        if batch.get("caption") is not None:
            return {**batch, **self.embed(batch["caption"])}
        is_fitting = self.stage == "fit" and not self.trainer.state.finished
        if self.normalizer is None or is_fitting:
            return batch
        prompt = default_prompt(self, "the batch a caption, or its cache the tasks with `litloom cache --what text`")
        if not prompt:
            return batch
        return {**batch, **self.embed([prompt] * len(batch["video"]))}

    # Training.

    def training_step(self, batch: WorldBatch, batch_idx: int) -> None:
        hp = self.options
        clip = self.noised(self.network, batch, batch_idx, training=True)
        step = self.global_step
        if self.origin.mode is None:
            self.seen_inputs.add(batch, self.normalizer.inputs)
        seed = derive_seed(self.seed, "scored", step)
        total, share = self.training_pass.backpropagate(self.network, clip, step, seed, self.add_gradients)
        # `finish_batch` divides by the fraction of frames scored on all ranks, so no chunk ever divides 0 by 0.
        loss = total / share.clamp_min(1e-12)
        self.finish_batch({"loss": loss, "flow_loss": loss / (hp.flow_loss_weight or 1)}, weight=share)

    def on_update(self, update: Update) -> None:
        if update.outcome == "stepped" and self.ema is not None:
            update_ema(self.ema, self.network, self.options.ema_decay, self.global_step)

    def on_train_end(self) -> None:
        self.origin = self.seen_inputs.recorded_in(self.origin)

    def noised(self, network: nn.Module, batch: Mapping[str, Any], batch_idx: int, training: bool) -> NoisedClip:
        noising = self.noising if training else Noising(self.flow)
        return noising(network, self.normalizer, self.with_text(batch), partial(self.noise, batch_idx))

    # Sampling.

    def forward(self, batch: Mapping[str, Any], seed: int = 0) -> Tensor:
        """Generate latents shaped like the batch's `video` [B,T,C,H,W], from its controls and conditioning frames."""
        video = batch["video"]
        return torch.cat(list(self.rollout(video[:, : given_frames(batch)], video.shape[1], batch, seed=seed)), dim=1)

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
        """Continue a clip, yielding its latents [B,t,C,H,W] a chunk at a time, starting with the given frames.

        Args:
            given: The clip's first latents [B,G,C,H,W], usually one frame.
            frames: The length of the whole clip, in latent frames.
            controls: `action`, `w2c`, `caption` and the like for all `frames`, as in `WorldBatch`.
            steps: Euler steps for each chunk, by default `sampling_steps`.
            guidance: The scale of classifier-free guidance, by default the model's.
            seed: The noise seed. Sample i of the batch uses `seed + i`.
        """
        sampler = self.sampler(steps, guidance)
        require_at_least(1, frames=frames, **{"the number of given frames": given.shape[1]})
        whole = given[:, :1].expand(-1, frames, -1, -1, -1)
        normalized = self.normalizer.controls(self.with_text({**(controls or {}), "video": whole}))
        state = SamplerState(tuple(range(seed, seed + len(given))))
        yield from sampler.run(state, given, frames, normalized)

    def sampler(self, steps: int | None = None, guidance: float | None = None) -> Sampler:
        """Return a `Sampler` that generates one chunk at a time. It uses the EMA if there is one."""
        if self.normalizer is None:
            raise UserError("This model has not met any data yet. Train it, or use WorldModel.from_pretrained.")
        return Sampler.of(self.ema or self.network, self.flow, self.normalizer, self.options, steps, guidance)

    def decoding(self, flag: str = "--model.vae") -> Decoding:
        """Return the `Decoding` that turns this model's latents into video frames."""
        codec = self.codec(flag)
        return Decoding(codec, self.origin, self.options.keep_detail)

    # Evaluation.

    def best_metric(self) -> tuple[str, Literal["min", "max"]]:
        if self.validates_in_pixels():
            return ("val/psnr", "max")
        return super().best_metric()

    def names_vae(self) -> bool:
        return bool(self.options.vae or self.origin.vae)

    def validates_in_pixels(self) -> bool:
        """Return whether validation decodes rollouts. If the VAE cannot be loaded, training goes on without that."""
        if not (self.options.val_rollout_clips and self.names_vae()):
            return False
        try:
            self.encoders.codec(self.origin, self.normalizer.inputs.channels, self.options.vae, "--model.vae")
        except UserError:
            return False
        return True

    def validation_step(self, batch: WorldBatch, batch_idx: int) -> dict[str, Tensor]:
        return BatchEvaluator(self, batch, batch_idx).score()

    def test_step(self, batch: WorldBatch, batch_idx: int) -> dict[str, Tensor]:
        return self.validation_step(batch, batch_idx)

    def predict_step(self, batch: WorldBatch, batch_idx: int) -> dict[str, Tensor]:
        return {"latents": self(batch, BatchEvaluator(self, batch, batch_idx).seed)}

    def metrics_from_means(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        self.evaluation = self.scorer.finish(means, self.origin)
        if self.trainer.testing:
            self.report = self.evaluation.report()
        if self.trainer.state.fn == "fit":
            self.encoders.leave_device()  # Free the VAE's GPU memory for training.
        return means

    # Checkpoints.

    def on_train_start(self) -> None:
        super().on_train_start()
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        self.episode_history.begin_training(data)
        if isinstance(data, HasSummary) and data.summary is not None:
            self.origin = self.origin.updated(data.summary.origin)  # A checkpoint may have changed the split.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        self.origin = self.seen_inputs.recorded_in(self.origin)
        inputs = {key: value for key, value in vars(self.normalizer.inputs).items() if key != "action_rows"}
        checkpoint[KEY] |= {"inputs": inputs, "origin": self.origin.to_dict()}
        checkpoint[KEY]["episode_split"] = self.episode_history.record()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        header = checkpoint.get(KEY, {})
        if self.normalizer is None and "inputs" in header:
            self.adapt(
                DataSummary(InputSpec(**header["inputs"]), {}, DataMetadata(datasets=header["origin"].get("datasets")))
            )
        if "origin" in header:
            stored_origin(checkpoint).require_same_datasets(self.origin)
        if "inputs" in header and bool(checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY].get("ema_decay")) != bool(self.ema):
            raise UserError("ema_decay cannot be turned on or off in a trained model. Start a new run with init_from.")
        super().on_load_checkpoint(checkpoint)
        trained = stored_origin(checkpoint)
        self.episode_history.load(checkpoint)
        self.origin.require_compatible(trained)
        self.origin = trained.updated(self.origin)
        self.encoders.bundled_vae = bundled_vae(checkpoint)
        self.encoders.tasks = read_tasks(export_folder(checkpoint))

    @classmethod
    def export(cls, checkpoint: Mapping[str, Any], folder: Path) -> None:
        settings = checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY]
        plain = dict.fromkeys(("lora_rank", "lora_alpha", "ema_decay", "init_from"))
        write_export(folder, checkpoint, final_weights(checkpoint["state_dict"], settings), settings | plain)
