"""The LightningModule that trains and samples the world model."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from ..core.distributed.gathering import fsdp_units, keep_unsharded
from ..core.errors import UserError
from ..core.io.checkpoint import write_export
from ..core.io.episode_history import EpisodeHistory
from ..core.io.migrations import migrate
from ..core.lightning.internals import shallow_copy
from ..core.module import TrainingModule
from ..core.networks import build_network
from ..core.optimizer import MuonLayers, OptimizerConfig
from ..core.randomness import derive_seed
from ..core.training.blocks import checkpoint_activations, compile_blocks
from ..core.training.ema import update_ema
from ..core.training.update import Update
from ..encoding import Codec
from . import building
from .batch import TrainingBatch, WorldBatch, given_frames
from .data.datasets import DatasetNormalizer
from .data.encoders import FrozenEncoders
from .data.origin import DataMetadata
from .data.prompts import embed_captions, with_text
from .data.seen_inputs import SeenInputs
from .data.summary import DataSummary
from .data.unread import UnreadKeys
from .evaluation.controls import run_controls
from .evaluation.scorer import Evaluation, RolloutScorer
from .evaluation.validation import BatchEvaluator
from .inference.decoding import Decoding
from .inference.sampling import Sampler, SamplingMethod
from .networks.interface import WorldNetwork
from .networks.kv_cached import as_world_network
from .networks.transformer.network import WorldTransformer
from .objectives.loss import Draw
from .objectives.objective import Prediction
from .objectives.passes import ClipPass
from .options import check_feature_names, check_options, loss_of, optimizer_config_of, sampler_of, settings_for
from .weights import data_record
from .weights.lora import add_lora, final_weights
from .weights.starting import read_if_ours
from .weights.student import student_of


class WorldModel(TrainingModule):
    """An autoregressive video world model, trained chunk by chunk with flow matching (WorldPlay, arXiv 2512.14614).

    A network may decide `chunk_latent_num`, `memory_selection`, `recent_chunks`, `lone_first_frame` and `prediction`.
    Their defaults below apply where it does not.

    Args:
        network: A `WorldNetwork`, by default a small `WorldTransformer`.
        chunk_latent_num: The number of latent frames in a chunk, by default 4.
        memory_window_size: The number of earlier chunks in the KV cache that a chunk attends to.
        select_window_out_flag: If false, `memory_window_size` is ignored and a chunk attends to all earlier ones.
        memory_selection: What a chunk is predicted from: by default the sliding `window`, or else frames retrieved by
            camera pose. `overlap` takes the `recent_chunks` latest chunks, the first, and the older one whose view
            overlaps the new one most. `coverage` takes the latest chunks and two early frames that together cover most
            of the new view.
        recent_chunks: The number of latest chunks that `overlap` and `coverage` always keep, by default 3.
        overlap_radius: How far a camera sees, or for `coverage` the scene's typical depth, in units in which a typical
            camera step is 0.08.
        memory_noise: If given, each context chunk is noised to a level drawn between these two values.
        lone_first_frame: Make the first frame a chunk of its own, which is always given and has no loss. It is
            off by default.
        clean_timestep: The timestep of conditioning frames and cached frames: 0 in Wan2.2, 14 in WorldPlay.
        prediction: Whether the network predicts the velocity or the clean latents. Velocity fails if a token has more
            values than the network has channels. It is the default, unless there are `features`.
        sigma_distribution: How noise levels are drawn: uniformly, logit-normally and then shifted, or always 1, for
            a model that samples in one step.
        sigma_shift: The timestep shift applied to logit-normal noise levels.
        sigma_per_chunk: Draw a noise level for each chunk instead of each clip.
        caption_dropout: The fraction of clips that are trained with the empty prompt, for classifier-free guidance.
        action_dropout: The fraction of clips that are trained without actions and cameras, also for guidance.
        flow_loss_weight: Weight of the loss.
        sampling_steps: Denoising steps for each chunk of a rollout. A network that is trained by regression takes one.
        sampling_shift: The timestep shift applied to the noise levels of those steps.
        guidance: The scale of classifier-free guidance in a rollout. 1 turns guidance off.
        ema_decay: If given, evaluation and rollouts use an EMA of the weights with this decay.
        lr: AdamW's peak learning rate.
        muon_lr: If given, Muon trains the weight matrices of the `muon_layers` with this peak learning rate.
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
            It is faster but takes more GPU memory. Retrieval, self forcing, `WorldUNet` and `WarpingNetwork` still run
            by chunk.
        max_memory_frames: The most frames that a rollout keeps to retrieve from. Beyond that it evicts the chunk whose
            view is most like an older one's. None keeps all frames, so each step costs more than the last.
        huber_delta: If given, training uses the pseudo-Huber loss of each latent pixel, which is linear beyond this
            error. Where the squared error would blend two colours, this loss picks the likelier one.
        latent_mode: How your own loader's latents were encoded: as a causal `clip`, which is the default and what
            `VideoVAE.encode` returns, or as single `frames`. A cache records its own mode.
        features: The keys of further signals in your own loader's batches, such as a robot's state, a reward or a
            second camera's latents. The model reads them in the given frames, and predicts them with the video.
        cauchy_delta: If given, each camera's error in each frame goes through the Cauchy loss, which is logarithmic
            beyond this root mean square error. As in PSNR, a calm view then counts as much as a busy one.
        latent_zoom: In training, a fixed camera's clip is zoomed by up to this fraction, and turned by up to as many
            radians.
        latent_distractors: In training, this many patches of a fixed camera's picture are pasted over other places at
            which nothing moves, so that the network cannot memorise the background.
        augmented_share: `latent_jitter` and `latent_zoom` stop after this share of the learning rate's schedule, so
            that training ends on pictures with true colours and sizes. A loop of your own keeps them on.
        muon_layers: Muon trains the network's repeated `blocks`. With `hidden`, it also trains the layers that the
            network lists as its `hidden_layers`, such as those with which `WorldUNet` reads the actions.
        sampling_method: A sampling step is one of Euler's method, or with `consistency` predicts the clean latents and
            adds fresh noise. The models that `WorldDistiller` makes sample in that way.
    """

    pipeline = "world"
    can_be_pruned = True
    precisions: ClassVar[tuple[str, ...]] = ("64-true", "bf16-true", "16-true")
    fixed_arguments: ClassVar[tuple[str, ...]] = ("prediction", "lora_rank", "lora_alpha", "features")
    distills: ClassVar[bool] = False
    """Whether the module keeps a teacher and a critic. If not, it loads only the student of a distiller's file."""

    def __init__(
        self,
        network: nn.Module | None = None,
        chunk_latent_num: int | None = None,
        memory_window_size: int = 8,
        select_window_out_flag: bool = True,
        memory_selection: Literal["window", "overlap", "coverage"] | None = None,
        recent_chunks: int | None = None,
        overlap_radius: float = 8.0,
        memory_noise: tuple[float, float] | None = None,
        lone_first_frame: bool | None = None,
        clean_timestep: float = 0.0,
        prediction: Prediction | None = None,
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
        features: list[str] | None = None,
        cauchy_delta: float | None = None,
        latent_zoom: float = 0.0,
        latent_distractors: int = 0,
        augmented_share: float = 1.0,
        muon_layers: MuonLayers = "blocks",
        sampling_method: SamplingMethod = "euler",
    ) -> None:
        super().__init__(accumulate_grad_batches, max_bad_updates, init_from)
        self.save_hyperparameters(ignore=self.network_arguments)
        shares = "caption_dropout", "action_dropout", "ema_decay", "patch_loss_share", "augmented_share"
        self.check_numbers(shares)
        self.network_was_given = network is not None
        if network is None:
            network = WorldTransformer()
        self.take_network(build_network(network, "network"))
        self.normalizer: Any = None
        self.ema: nn.Module | None = None
        self.episode_history = EpisodeHistory(init_from, read_if_ours)
        self.origin = DataMetadata()
        self.encoders = FrozenEncoders()
        self.scorer = RolloutScorer()
        self.evaluation = Evaluation()
        self.seen_inputs = SeenInputs()
        self._unread_keys = UnreadKeys()
        self._augmented_updates = math.inf

    def take_network(self, network: nn.Module) -> None:
        """Complete the settings with those that the network decides, and check them."""
        hp = self.options
        self.network: Any = network
        self.hparams.update(settings_for(self.world_network, type(network).__name__, hp, bool(hp.features)))
        check_options(hp, self.has_initial_weights())
        check_feature_names(hp.features)
        self.feature_names = list(hp.features or ())
        self.criterion = loss_of(hp, self.world_network)
        self.chunking = self.criterion.chunking

    def has_initial_weights(self) -> bool:
        return self.options.init_from is not None

    @property
    def world_network(self) -> WorldNetwork:
        """The network, with the interface even if it has only a `forward`."""
        return as_world_network(self.network)

    def optimizer_configs(self) -> list[OptimizerConfig]:
        return [optimizer_config_of(self.options, self.network, self.schedule_length(self.options.total_steps))]

    def sharded_networks(self) -> list[nn.Module]:
        return [network for network in (self.network, self.ema) if network is not None]

    def prepare_networks(self) -> None:
        if self.options.activation_checkpointing:
            for network in self.sharded_networks():
                checkpoint_activations(network)
        super().prepare_networks()

    # Fitting the network to its data.

    def build(self, example_batch: TrainingBatch) -> None:
        """Size the model for batches like this one and load `init_from`, so that `loss` can be called.

        The features are standardised with this batch's statistics. Call it before you create your optimiser.
        """
        device = self.device
        summary = building.summarise(self, [example_batch])
        building.fit_to_data(self, summary, self._init_from)
        self._init_from = None
        self.prepare_networks()
        if self.options.compile:
            compile_blocks(self.network)
        self.to(device)

    def adapt_to_data(self) -> None:
        building.fit_to_trainers_data(self, self._init_from)
        self._init_from = None
        if self.stage in ("validate", "test") and self.names_vae():
            self.scorer.load_distances(self.options.perceptual, self.stage == "test" and self.world_network.samples)

    def adapt(self, summary: DataSummary) -> None:
        """Build the network's data-dependent layers, or check that existing ones fit. Setup calls this for you."""
        building.adapt(self, summary)

    def add_lora_and_ema(self) -> None:
        """Add what the settings ask for, once the network has all its layers. Setup calls this for you."""
        hp = self.options
        targets = self.world_network.lora_targets
        if hp.lora_rank and targets is not None:
            add_lora(self.network, targets, hp.lora_rank, hp.lora_alpha or hp.lora_rank)
        if hp.ema_decay:
            self.ema = copy.deepcopy(self.network).requires_grad_(False)

    def for_dataset(self, name: str | None) -> Self:
        """Return a model for rollouts on one of its data sets. It takes that set's actions, and shares the weights."""
        origin = self.origin.of_dataset(name)
        if origin is self.origin:
            return self
        model = shallow_copy(self)
        model.origin = origin
        model.normalizer = DatasetNormalizer(self.normalizer, str(origin.dataset_name))
        return model

    # The frozen encoders.

    def codec(self, flag: str = "--model.vae") -> Codec:
        """Return the VAE that made the training latents. Errors suggest `flag` for locating a VAE that has moved."""
        codec = self.encoders.codec(self.origin, self.normalizer.inputs.channels, self.options.vae, flag)
        if self.origin.mode is None:  # No cache has recorded the VAE's strides.
            self.origin = self.origin.with_strides(codec.name, codec.time_stride, codec.space_stride)
        return codec.to(self.device).for_views(self.normalizer.inputs.views)

    def embed(self, captions: Sequence[str]) -> dict[str, Tensor]:
        """A batch's `text` and `text_mask` for these captions, from the export's tasks or the frozen text encoder."""
        return embed_captions(self, captions)

    # Training.

    def loss(self, batch: TrainingBatch, step: int | None = None) -> Tensor:
        """Return the mean loss over the batch's generated frames, for a training loop or a LightningModule of your own.

        The noise comes from torch's global generator. In evaluation mode this is the validation loss: the squared
        error, with no dropout, augmentation or self forcing.

        Args:
            batch: A `WorldBatch`.
            step: The number of updates so far, for `self_forcing_start`. By default it is your `Trainer`'s.
        """
        if self.normalizer is None:
            raise UserError("This model has not met any data yet. Call build(example_batch) before loss.")
        trains_itself = self.stage is not None and self.trainer.lightning_module is self
        if self.ema is not None and not trains_itself:
            raise UserError(
                "Only a Trainer that is given the model itself updates its EMA, which rollouts use. Leave ema_decay "
                "out, and give any trained weights as init_from."
            )

        def draw(*shapes: Sequence[int]) -> list[Tensor]:
            return [torch.randn(shape, device=batch["video"].device) for shape in shapes]

        if self.training:
            position = int(torch.randint(2**31, (), device="cpu"))
            clip_pass = self.training_pass(batch, draw, self._hosts_step(step), position)
        else:
            clip_pass = self.evaluation_pass(with_text(self, batch, is_training=True), draw)
        frames = clip_pass.scored_frames().sum().clamp_min(1)
        return self.options.flow_loss_weight * clip_pass.errors().sum() / frames

    def _hosts_step(self, step: int | None) -> int:
        if step is not None:
            return step
        if self.options.self_forcing_start and self.stage is None:
            raise UserError("self_forcing_start needs the number of updates so far. Call loss(batch, step=...).")
        return self.global_step

    def training_step(self, batch: WorldBatch, batch_idx: int) -> None:
        """Backpropagate `loss` a part at a time, with noise that is set by the seed, the update and the sample."""
        weight = self.options.flow_loss_weight
        step = self.global_step
        draw = partial(self.noise, batch_idx)
        position = derive_seed(self.seed, "scored", step)
        clip_pass = self.training_pass(batch, draw, step, position, undistorted=step >= self._augmented_updates)
        all_frames = clip_pass.clip.generate.numel()

        total = clip_pass.clip.clean.new_zeros(())
        # The backward pass first needs the FSDP2 units that the forward pass ran last, so keep those unsharded.
        with keep_unsharded(fsdp_units(self.network)[-2:]):
            for errors in clip_pass.errors_in_parts():
                part = weight * errors.sum() / all_frames
                self.add_gradients(part)
                total = total + part.detach()

        # `finish_batch` divides by the fraction of frames scored on all ranks, so no chunk ever divides 0 by 0.
        scored_share = clip_pass.scored_frames().sum().float() / all_frames
        loss = total / scored_share.clamp_min(1e-12)
        self.finish_batch({"loss": loss, "flow_loss": loss / (weight or 1)}, weight=scored_share)

    def training_pass(
        self, batch: Mapping[str, Any], draw: Draw, step: int, position: int, undistorted: bool = False
    ) -> ClipPass:
        """Noise a batch for training. `position` is a random number that places the chunks that self forcing scores."""
        hp = self.options
        if batch.get("backwards") is not None and not self.world_network.reads_direction:
            raise UserError(
                "Some clips are played backwards, and the network is not told which, so it would learn wrong physics. "
                "Set the data's time_reversal to 0, or use a network that reads_direction."
            )
        criterion = self.criterion
        if undistorted:
            criterion = criterion.without_distortion()
        clip = criterion.noised(with_text(self, batch, is_training=True), self.normalizer, draw)
        self._report_unread(batch)
        if self.origin.mode is None:
            self.seen_inputs.add(batch, self.normalizer.inputs)
        clip_pass = ClipPass(criterion, self.world_network, clip, hp.layerwise)
        if hp.self_forcing_start is None or step < hp.self_forcing_start:
            return clip_pass
        return replace(clip_pass, self_forced=clip_pass.consecutive_chunks(hp.self_forcing_chunks, position))

    def evaluation_pass(self, batch: Mapping[str, Any], draw: Draw) -> ClipPass:
        """Noise a batch for the validation loss. It uses the EMA if there is one."""
        criterion = self.criterion.for_evaluation()
        clip = criterion.noised(batch, self.normalizer, draw)
        self._report_unread(batch)
        return ClipPass(criterion, as_world_network(self.ema or self.network), clip, self.options.layerwise)

    def _report_unread(self, batch: Mapping[str, Any]) -> None:
        if self.global_rank == 0:
            self._unread_keys.report(batch, self.normalizer.inputs, is_from_cache=self.origin.mode is not None)

    def record_seen_inputs(self) -> None:
        """Add the range of the actions, and the captions, that training has seen to the record of the data."""
        self.origin = self.seen_inputs.recorded_in(self.origin)

    def on_update(self, update: Update) -> None:
        if update.outcome == "stepped" and self.ema is not None:
            update_ema(self.ema, self.network, self.options.ema_decay, self.global_step)

    def on_train_end(self) -> None:
        self.record_seen_inputs()

    # Sampling.

    def forward(self, batch: Mapping[str, Any], seed: int = 0) -> Tensor:
        """Generate latents shaped like the batch's `video` [B,T,C,H,W], from its controls and conditioning frames."""
        return self.generate(batch, seed)["video"]

    def generate(self, batch: Mapping[str, Any], seed: int = 0) -> dict[str, Tensor]:
        """Like `forward`, but return the latents under "video", and each of the `features` under its name."""
        return self.sampler().clip(with_text(self, batch), given_frames(batch), seed)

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
            controls: `action`, `w2c`, `caption` and the like for all `frames`, as in `WorldBatch`, and any `features`
                of the given frames.
            steps: Denoising steps for each chunk, by default `sampling_steps`.
            guidance: The scale of classifier-free guidance, by default the model's.
            seed: The noise seed. Sample i of the batch uses `seed + i`.
        """
        sampler = self.sampler(steps, guidance)
        batch = with_text(self, {**(controls or {}), "video": given})
        for chunk in sampler.run(batch, given.shape[1], frames, seed):
            yield chunk["video"]

    def sampler(self, steps: int | None = None, guidance: float | None = None) -> Sampler:
        """Return a `Sampler` that generates one chunk at a time. It uses the EMA if there is one."""
        if self.normalizer is None:
            raise UserError("This model has not met any data yet. Train it, or use WorldModel.from_pretrained.")
        return sampler_of(self.options, self.criterion, self.ema or self.network, self.normalizer, steps, guidance)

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
        generated = self.generate(batch, BatchEvaluator(self, batch, batch_idx).seed)
        generated["latents"] = generated.pop("video")
        return generated

    def metrics_from_means(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        self.evaluation = self.scorer.finish(means, self.origin)
        if self.trainer.testing:
            self.evaluation = self.evaluation.with_controls(run_controls(self))
            self.report = self.evaluation.report()
        if self.options.sampling_method == "consistency":
            self.evaluation = self.evaluation.of_student()
        if self.trainer.state.fn == "fit":
            self.encoders.leave_device()  # Free the VAE's GPU memory for training.
        return means

    # Checkpoints.

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.options.augmented_share < 1:
            self._augmented_updates = self.options.augmented_share * self.schedule_length(self.options.total_steps)
        data_record.begin_training(self)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        data_record.save(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrate(checkpoint)
        data_record.prepare_to_load(self, checkpoint)
        super().on_load_checkpoint(checkpoint)
        data_record.load(self, checkpoint)

    @classmethod
    def from_content(cls, checkpoint: dict[str, Any], path: str | Path) -> Self:
        if not cls.distills:
            checkpoint = student_of(checkpoint)
        return super().from_content(checkpoint, path)

    @classmethod
    def export(cls, checkpoint: Mapping[str, Any], folder: Path) -> None:
        checkpoint = student_of(checkpoint)
        settings = checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY]
        plain = dict.fromkeys(("lora_rank", "lora_alpha", "ema_decay", "init_from"))
        write_export(folder, checkpoint, final_weights(checkpoint["state_dict"], settings), settings | plain)
