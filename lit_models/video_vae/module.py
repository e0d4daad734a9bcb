"""The LightningModule that trains a causal video VAE."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from ..core.errors import UserError, require_at_least, require_choice, warn
from ..core.io.checkpoint import KEY, check_header, fingerprint
from ..core.io.episode_history import EpisodeHistory
from ..core.io.migrations import migrate
from ..core.module import TrainingModule
from ..core.networks import build_network, describe_network
from ..core.optimizer import OptimizerConfig
from ..core.training.blocks import checkpoint_activations
from ..core.training.ema import update_ema
from ..core.training.update import Update
from .adversarial import adversarial_loss, discriminator_metrics, phase_at
from .batch import VideoBatch, clips, require_video
from .checks import require_one_loss, require_same_parts, warn_of_unused_discriminator
from .chunked import ChunkedAutoencoder, TileSize, require_autoencoder, require_valid_shape
from .discriminator import PatchDiscriminator
from .evaluation import evaluate_batch
from .light import LightAutoencoder
from .losses import LastLayerProbe, LeCam, Likelihood
from .objective import vae_loss
from .optimizers import DISCRIMINATOR_PREFIX, autoencoder_optimizer, discriminator_optimizer
from .perceptual import Perceptual, perceptual_for
from .stream import Stream
from .wan import WanAutoencoder, adapted
from .wan_weights import WanWeights, read_if_ours, read_vae
from .weights import StartingVAE, export_autoencoder


class VideoVAE(TrainingModule):
    """A causal video VAE, trained on reconstruction, KL and an adversarial loss (Jin et al., 2024, arXiv 2410.05954).

    Args:
        network: The autoencoder: by default `LightAutoencoder()`, or `CausalAutoencoder`, diffusers'
            `AutoencoderKLWan`, or your own (docs/video_vae.md).
        discriminator: Maps video [B,3,T,H,W] to logits, by default a small `PatchDiscriminator`.
        pixel_loss: The mean squared or the mean absolute error.
        pixel_weight: Weight of the pixel loss.
        perceptual: The perceptual loss: LPIPS on VGG16, a ResNet-18 feature distance, or none. Its network is
            downloaded.
        perceptual_weight: Weight of the perceptual loss. At 0 the distance is only reported as a metric by `test`.
        kl_weight: Weight of the KL term.
        logvar: The log-variance of the reconstruction likelihood, or its initial value if it is learned.
        learn_logvar: Whether the VAE's optimiser trains `logvar`.
        disc_loss: The discriminator's loss.
        disc_weight: Weight of the adversarial loss, which multiplies the adaptive weight. 0 disables the discriminator.
        disc_start: The update at which the discriminator starts to train.
        disc_warmup: The number of updates that the discriminator trains for before the VAE gets the adversarial loss.
        disc_warmup_alone: Whether the VAE is frozen during those updates.
        lecam_weight: Weight of the LeCAM term in the discriminator's loss.
        freeze_encoder: Train the decoder alone, so that existing latents stay valid.
        ema_decay: If given, encoding, decoding and export use an EMA of the weights.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        tile_size: Outside training, process frames in overlapping tiles of this size in pixels: a side, or (H, W).
        lr: AdamW's peak learning rate for the VAE.
        muon_lr: If given, Muon trains the weight matrices of the VAE's blocks with this peak learning rate.
        lr_scale: Learning-rate multipliers for parts of the network, such as {encoder: 0.1}.
        disc_lr: The discriminator's peak learning rate.
        disc_lr_scale: Learning-rate multipliers for parts of the discriminator.
        betas: AdamW's betas.
        weight_decay: Weight decay, applied only to parameters with two or more dimensions.
        warmup_steps: The number of updates of linear learning-rate warm-up, counted from each optimiser's first update.
        total_steps: The update at which the cosine decay ends. None uses the trainer's `max_steps`.
        min_lr_ratio: The final learning rate, as a fraction of the peak.
        gradient_clip_val: Each optimiser's gradients are clipped to this norm. None disables clipping.
        accumulate_grad_batches: The number of batches whose gradients are accumulated into one update.
        max_bad_updates: Training stops after this many non-finite updates in a row.
        init_from: The initial weights: a checkpoint, an export, or Wan's VAE as a file, a diffusers folder or a Hub
            name. Wan's weights also replace `network` with Wan's architecture.
        compile: Compile the network's repeated blocks for training. It needs a C++ compiler, or Triton on a GPU.
    """

    pipeline = "video_vae"
    logs_epoch_means = True
    network_arguments = ("network", "discriminator")
    validation_psnr: float | None = None
    """`val/psnr` at the last validation of `fit`. `litloom cache` compares it with the PSNR on the data it encodes."""

    def __init__(
        self,
        network: nn.Module | None = None,
        discriminator: nn.Module | None = None,
        pixel_loss: Literal["mse", "l1"] = "mse",
        pixel_weight: float = 10.0,
        perceptual: Literal["lpips", "resnet", "none"] = "none",
        perceptual_weight: float = 1.0,
        kl_weight: float = 1e-12,
        logvar: float = 0.0,
        learn_logvar: bool = False,
        disc_loss: Literal["hinge", "softplus"] = "hinge",
        disc_weight: float = 0.5,
        disc_start: int = 50_000,
        disc_warmup: int = 2_000,
        disc_warmup_alone: bool = False,
        lecam_weight: float = 0.0,
        freeze_encoder: bool = False,
        ema_decay: float | None = None,
        activation_checkpointing: bool = False,
        tile_size: int | tuple[int, int] | None = None,
        lr: float = 1e-3,
        muon_lr: float | None = None,
        lr_scale: dict[str, float] | None = None,
        disc_lr: float = 1e-4,
        disc_lr_scale: dict[str, float] | None = None,
        betas: tuple[float, float] = (0.9, 0.95),
        weight_decay: float = 1e-3,
        warmup_steps: int = 20,
        total_steps: int | None = 200_000,
        min_lr_ratio: float = 0.1,
        gradient_clip_val: float | None = 1.0,
        accumulate_grad_batches: int = 1,
        max_bad_updates: int = 10,
        init_from: str | Path | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__(accumulate_grad_batches, max_bad_updates, init_from)
        self.episode_history = EpisodeHistory(init_from, read_if_ours)
        self.save_hyperparameters(ignore=self.network_arguments)
        self.check_numbers(shares=("ema_decay",), signed=("logvar",))
        require_at_least(1, total_steps=total_steps)
        require_choice("pixel_loss", pixel_loss, ("mse", "l1"))
        require_choice("perceptual", perceptual, ("lpips", "resnet", "none"))
        require_choice("disc_loss", disc_loss, ("hinge", "softplus"))
        self._built_here = not isinstance(network, nn.Module) or "_instantiator" in self.hparams
        self._network_was_given = network is not None
        self._origin = dict[str, str]()
        if network is None:
            network = LightAutoencoder()
        self._set_network(build_network(network, "network"))
        self.likelihood = Likelihood(logvar, learn_logvar)
        self.discriminator: Any = None
        self.lecam: LeCam | None = None
        if disc_weight > 0:
            if discriminator is None:
                discriminator = PatchDiscriminator(16, 2)
            self.discriminator = build_network(discriminator, "discriminator")
            if lecam_weight > 0:
                self.lecam = LeCam()
        self.perceptual: Perceptual | None = None

    def _set_network(self, network: nn.Module) -> None:
        self.network: Any = adapted(network)
        require_autoencoder(self.network)
        self.ema: Any = None
        if self.options.ema_decay:
            self.ema = copy.deepcopy(self.network).requires_grad_(False)
        if self.options.freeze_encoder:
            self.network.encoder.requires_grad_(False)
        if self.options.activation_checkpointing:
            checkpoint_activations(self.network)

    # Encoding and decoding. f is the `time_stride`, and s the `space_stride`.

    @property
    def autoencoder(self) -> Any:
        """The network that encodes, decodes and is exported: the EMA, if there is one."""
        self.load_pending_weights()
        if self.ema is None:
            return self.network
        return self.ema

    def fingerprint(self) -> str:
        """Return a hash of the encoder's weights, which alone determine the latents."""
        return fingerprint(self.autoencoder.encoder.state_dict())

    @property
    def time_stride(self) -> int:
        """The temporal compression: 1 + k·time_stride frames become 1 + k latents."""
        return self.autoencoder.time_stride

    @property
    def space_stride(self) -> int:
        """How many times smaller a latent's height and width are."""
        return self.autoencoder.space_stride

    def encode(self, video: Tensor, tile_size: TileSize = None) -> Tensor:
        """Encode video [B,3,1+k·f,H,W] in [-1,1] to the posterior mean [B,C,1+k,H/s,W/s], a few frames at a time.

        Args:
            video: The clips. Their length must fit the time stride f, and their height and width the space stride s.
            tile_size: A tile's side, or its height and width, in pixels. By default the module's `tile_size`.
        """
        require_valid_shape(self.autoencoder, video)
        chunked = self.chunked(tile_size)
        stream = Stream()
        return torch.cat([chunked.encode(piece, stream) for piece in chunked.split(video)], dim=2)

    def decode(self, latents: Tensor, tile_size: TileSize = None) -> Tensor:
        """Decode latents [B,C,1+k,h,w] to video [B,3,1+k·f,h·s,w·s], roughly in [-1,1], a few frames at a time."""
        if latents.ndim != 5 or not latents.numel():
            raise UserError(f"The latents are {list(latents.shape)}; give [B,C,T,h,w], as `encode` returns them.")
        return torch.cat(list(self.chunked(tile_size).decode(latents, Stream())), dim=2)

    def forward(self, video: Tensor) -> Tensor:
        """Reconstruct video [B,3,T,H,W] in [-1,1] of any length and size. It is padded to fit, and then cropped."""
        require_video(video)
        chunked = self.chunked()
        stream = Stream()
        pieces = [chunked.reconstruct(piece, stream) for piece in chunked.split(video)]
        return torch.cat([frames for frames, _ in pieces], dim=2)

    def chunked(self, tile_size: TileSize = None) -> ChunkedAutoencoder:
        return ChunkedAutoencoder(self.autoencoder, tile_size or self.options.tile_size)

    # Training inside another module.

    def build(self, example_batch: VideoBatch) -> None:
        """Load `init_from` and the perceptual network. Call it before you make an optimiser."""
        require_one_loss(self)
        self._refuse_frozen_random_encoder()
        super().build(example_batch)
        self.network.to(self.likelihood.logvar.device)  # Wan's weights bring a new network, on the CPU.
        self._load_perceptual("fit")
        self._training_clips(example_batch)

    def loss(self, batch: VideoBatch) -> Tensor:
        """Return nll + kl_weight · KL, averaged over the batch. It needs `disc_weight=0`, and no `ema_decay`."""
        require_one_loss(self)
        if self._init_from is not None:
            raise UserError("init_from is not loaded yet. Call build(example_batch) before you make an optimiser.")
        self._load_perceptual("fit")
        if torch.is_grad_enabled():
            self.validation_psnr = None  # It described the weights as they were.
        return vae_loss(self, self._training_clips(batch), torch.randn_like).total

    # Training.

    def sharded_networks(self) -> list[nn.Module]:
        if self.trainer.state.fn == "predict":  # Ranks get files of different lengths, so all-gathers would hang.
            return []
        networks = [self.network.encoder, self.network.decoder]
        if self.ema is not None:
            networks += [self.ema.encoder, self.ema.decoder]
        if self.discriminator is not None:
            networks.append(self.discriminator)
        if self.options.learn_logvar:
            networks.append(self.likelihood)
        return networks

    def adapt_to_data(self) -> None:
        self._refuse_frozen_random_encoder()
        self._load_perceptual(self.stage)

    def _refuse_frozen_random_encoder(self) -> None:
        is_new = self._built_here or self.built_from_config
        has_weights = self._restored or self.options.init_from is not None
        if self.options.freeze_encoder and is_new and not has_weights:
            raise UserError("freeze_encoder would keep a random encoder. Give a trained VAE with --model.init_from.")

    def _load_perceptual(self, stage: str | None) -> None:
        if self.perceptual is None:
            self.perceptual = perceptual_for(stage, self.options.perceptual, self.options.perceptual_weight)

    def optimizer_configs(self) -> list[OptimizerConfig]:
        total_steps = self.schedule_length(self.options.total_steps)
        configs = [autoencoder_optimizer(self, total_steps)]
        if self.discriminator is not None:
            configs.append(discriminator_optimizer(self, total_steps))
        return configs

    def on_fit_start(self) -> None:
        self.chunked().latent_tile()  # A bad size fails now, and not at the first validation.
        if self.global_rank == 0:
            warn_of_unused_discriminator(self, self.trainer.max_steps)

    def training_step(self, batch: VideoBatch, batch_idx: int) -> None:
        def noise_like(mean: Tensor) -> Tensor:
            (noise,) = self.noise(batch_idx, mean.shape)
            return noise

        video = self._training_clips(batch)
        phase = phase_at(self, self.global_step)
        probe = LastLayerProbe(self.network.decoder.last_layer)
        with torch.set_grad_enabled(phase.trains_vae), probe.watching():
            loss = vae_loss(self, video, noise_like, detach=phase.adversarial)
        objective = loss.total
        metrics = dict(loss.metrics)
        metrics["disc_factor"] = torch.full_like(loss.logvar, float(phase.adversarial))

        if phase.adversarial:
            logits_fake = self.discriminator(loss.pixels).float()
            objective, adversarial_metrics = adversarial_loss(self, loss, logits_fake, probe)
            metrics.update(adversarial_metrics)
        elif phase.trains_discriminator:
            logits_fake = self.discriminator(loss.pixels.detach()).float()

        if phase.trains_discriminator:
            logits_real = self.discriminator(video).float()
            metrics.update(discriminator_metrics(self, logits_real, logits_fake))
            self.add_gradients(metrics["disc_loss"], optimizer_idx=1)
        if phase.trains_vae:
            self.add_gradients(objective)
        self.finish_batch(metrics, stepping=(phase.trains_vae, phase.trains_discriminator))

    def on_update(self, update: Update) -> None:
        if update.outcome != "stepped":
            return
        phase = phase_at(self, self.global_step - 1)
        discriminator_stepped = phase.trains_discriminator and DISCRIMINATOR_PREFIX not in update.overflowed
        if discriminator_stepped and self.lecam is not None:
            self.lecam.update(update.metrics["logits_real"], update.metrics["logits_fake"])
        vae_stepped = phase.trains_vae and "" not in update.overflowed
        if vae_stepped and self.ema is not None:
            update_ema(self.ema, self.network, self.options.ema_decay, self.global_step)

    def _training_clips(self, batch: VideoBatch) -> Tensor:
        video = clips(batch)
        require_valid_shape(self.network, video)
        if isinstance(self.discriminator, PatchDiscriminator):
            self.discriminator.check_size(*video.shape[2:])
        return video

    # Evaluation.

    def validation_step(self, batch: VideoBatch, batch_idx: int) -> dict[str, Tensor]:
        return evaluate_batch(self, batch)

    def metrics_from_means(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking and "psnr" in means:
            self.validation_psnr = means["psnr"].item()
        return means

    def test_step(self, batch: VideoBatch, batch_idx: int) -> dict[str, Tensor]:
        return self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Mapping[str, Any], batch_idx: int) -> dict[str, Tensor]:
        """Reconstruct a `VideoBatch`, or the piece of a long video that begins at the batch's frame `start`."""
        if "start" not in batch:
            return {"video": self(clips(batch))}  # type: ignore[arg-type]
        if batch["start"] == 0:
            self._stream = Stream()
        reconstruction, _ = self.chunked().reconstruct(batch["video"], self._stream)
        return {"video": reconstruction}

    # Weights and checkpoints.

    def load_initial_weights(self, name: str | Path) -> None:
        """Load the autoencoder and any other parts that both runs have. Wan's weights also replace the network."""
        start = StartingVAE.read(name)
        if start.wan_config is not None:
            before = describe_network(self.network)
            self._origin = {"sized_by": str(name)}
            self._set_network(start.empty_wan())
            replaced = self._network_was_given and before != describe_network(self.network)
            if replaced and self.stage and self.global_rank == 0:
                warn(f"{name} decides the network, so it is Wan's at that size, and not the one that was given.")
        start.load_autoencoder(self.network)
        if self.ema is not None:
            start.load_autoencoder(self.ema)
        start.load_part("discriminator", self.discriminator)
        start.load_part("likelihood", self.likelihood)
        start.load_part("lecam", self.lecam)

    def on_train_start(self) -> None:
        super().on_train_start()
        self.episode_history.begin_training(self.trainer.datamodule)  # type: ignore[attr-defined]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        header = checkpoint[KEY]
        header["origin"] = self._origin
        header["validation_psnr"] = self.validation_psnr
        header["scores_only_cameras"] = True
        header["episode_split"] = self.episode_history.record()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrate(checkpoint)  # This reads it before the base class does.
        check_header(checkpoint, self.pipeline)
        saved = checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY]
        self._origin = checkpoint[KEY]["origin"]
        self.validation_psnr = checkpoint[KEY]["validation_psnr"]
        self.episode_history.load(checkpoint)
        require_same_parts(saved, self.hparams)
        if self._origin and not self._network_was_given and not isinstance(self.network, WanAutoencoder):
            self._set_network(build_network(saved["network"], "network"))
        super().on_load_checkpoint(checkpoint)

    @classmethod
    def from_pretrained(cls, path: str | Path) -> Self:
        """Load a checkpoint, an export, or Wan's VAE (a file, a diffusers folder or a Hub name) in evaluation mode."""
        found = read_vae(path)
        if not isinstance(found, WanWeights):
            return cls.from_content(found, path)
        module = cls(disc_weight=0)
        module.load_initial_weights(path)
        return module.eval()

    @classmethod
    def export(cls, checkpoint: Mapping[str, Any], folder: Path) -> None:
        export_autoencoder(checkpoint, folder)
