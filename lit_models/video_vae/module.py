"""The LightningModule that trains a causal video VAE."""

import copy
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from ..core.errors import UserError, require_at_least, require_choice, warn
from ..core.io.checkpoint import KEY, check_header, fingerprint
from ..core.io.episode_history import EpisodeHistory
from ..core.module import TrainingModule
from ..core.networks import build_network, describe_network
from ..core.optimizer import OptimizerConfig, scaled_groups
from ..core.precision import no_autocast
from ..core.training.blocks import checkpoint_activations
from ..core.training.ema import update_ema
from ..core.training.schedules import Schedule
from ..core.training.update import Update
from .batch import VideoBatch, clips, require_video
from .chunked import ChunkedAutoencoder, TileSize, require_autoencoder, require_valid_shape
from .discriminator import PatchDiscriminator
from .light import LightAutoencoder
from .losses import LastLayerProbe, LeCam, Likelihood, Posterior, adaptive_weight, discriminator_loss, pixel_distance
from .perceptual import Perceptual
from .scoring import SSIM_WINDOW, pooled, psnr, video_ssim
from .stream import Stream
from .views import mean_over_cameras, shortest_side
from .wan import WanAutoencoder, adapted
from .wan_weights import WanWeights, read_if_ours, read_vae
from .weights import StartingVAE, export_autoencoder, stored_validation_psnr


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
        self._set_network(LightAutoencoder() if network is None else build_network(network, "network"))
        self.likelihood = Likelihood(logvar, learn_logvar)
        self.discriminator: Any = None
        if disc_weight > 0:
            given: nn.Module
            if discriminator is None:
                given = PatchDiscriminator(16, 2)
            else:
                given = discriminator
            self.discriminator = build_network(given, "discriminator")
        self.lecam = LeCam() if disc_weight > 0 and lecam_weight > 0 else None
        self.perceptual: Perceptual | None = None

    def _set_network(self, network: nn.Module) -> None:
        self.network: Any = adapted(network)
        require_autoencoder(self.network)
        self.ema: Any = copy.deepcopy(self.network).requires_grad_(False) if self.options.ema_decay else None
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
        return torch.cat([chunked.reconstruct(piece, stream)[0] for piece in chunked.split(video)], dim=2)

    def chunked(self, tile_size: TileSize = None) -> ChunkedAutoencoder:
        return ChunkedAutoencoder(self.autoencoder, tile_size or self.options.tile_size)

    # Training.

    def sharded_networks(self) -> list[nn.Module]:
        if self.trainer.state.fn == "predict":  # Ranks get files of different lengths, so all-gathers would hang.
            return []
        halves = [half for net in (self.network, self.ema) if net is not None for half in (net.encoder, net.decoder)]
        others = self.discriminator, self.likelihood if self.options.learn_logvar else None
        return halves + [network for network in others if network is not None]

    def adapt_to_data(self) -> None:
        hp = self.options
        stage = self.trainer.state.fn
        is_random = (self._built_here or self.built_from_config) and not self._restored and hp.init_from is None
        if hp.freeze_encoder and is_random:
            raise UserError("freeze_encoder would keep a random encoder. Give a trained VAE with --model.init_from.")
        in_loss = hp.perceptual_weight > 0 and stage != "predict"
        if hp.perceptual != "none" and self.perceptual is None and (in_loss or stage == "test"):
            try:
                self.perceptual = Perceptual(hp.perceptual)
            except UserError as error:
                if in_loss:
                    raise UserError(f"{error} Choose another --model.perceptual: lpips, resnet or none.") from error
                warn(f"{error} The perceptual distance is not scored.")

    def optimizer_configs(self) -> list[OptimizerConfig]:
        hp = self.options
        total = self.schedule_length(hp.total_steps)
        shared = hp.betas, hp.weight_decay, hp.gradient_clip_val

        def schedule(start: int) -> Schedule:
            return Schedule("cosine", hp.warmup_steps, total, hp.min_lr_ratio, start)

        if hp.disc_warmup_alone and hp.disc_start == 0 and hp.disc_weight:
            start = hp.disc_warmup
        else:
            start = 0
        vae = nn.ModuleDict({"network": self.network, "likelihood": self.likelihood})
        groups = scaled_groups(self.network, hp.lr_scale, "lr_scale")
        optimizer_configs = [OptimizerConfig(vae, schedule(start), hp.lr, hp.muon_lr, *shared, groups=groups)]
        if self.discriminator is not None:
            groups = scaled_groups(self.discriminator, hp.disc_lr_scale, "disc_lr_scale")
            optimizer_configs.append(
                OptimizerConfig(self.discriminator, schedule(hp.disc_start), hp.disc_lr, None, *shared, "disc_", groups)
            )
        return optimizer_configs

    def on_fit_start(self) -> None:
        hp = self.options
        length = self.trainer.max_steps
        self.chunked().latent_tile()  # A bad size fails now, and not at the first validation.
        if self.discriminator is not None and 0 < length <= hp.disc_start + hp.disc_warmup and self.global_rank == 0:
            warn(
                f"The adversarial loss counts from update {hp.disc_start + hp.disc_warmup} on, and the run ends at "
                f"{length}. Lower --model.disc_start, or set --model.disc_weight 0."
            )

    def training_step(self, batch: VideoBatch, batch_idx: int) -> None:
        hp = self.options
        video = self._training_clips(batch)
        probe = LastLayerProbe(self.network.decoder.last_layer)
        vae_trains, disc_trains, adversarial = self._phase()
        with torch.set_grad_enabled(vae_trains), probe.watching():
            posterior = Posterior.from_moments(self.network.encoder(video, Stream(whole=True)))
            (noise,) = self.noise(batch_idx, posterior.mean.shape)
            reconstruction = self.network.decoder(posterior.sample(noise), Stream(whole=True)).float()
            # The adaptive weight needs each loss's gradient at the pixels. Their sum is then backpropagated once.
            if adversarial:
                fake = reconstruction.detach().requires_grad_()
            else:
                fake = reconstruction
            rec_loss, perception_loss = (distance.mean() for distance in self._distances(fake, video))
            error = hp.pixel_weight * rec_loss + hp.perceptual_weight * perception_loss
            nll_loss, logvar = self.likelihood(error.detach())
            kl_loss = posterior.kl().mean()
        vae_loss = nll_loss + hp.kl_weight * kl_loss
        pixel_term = error * torch.exp(-logvar)
        metrics = {"rec_loss": rec_loss, "perception_loss": perception_loss, "nll_loss": nll_loss, "kl_loss": kl_loss}
        metrics |= {"logvar": logvar, "disc_factor": torch.full_like(logvar, adversarial)}

        rest = vae_loss  # `rest` backpropagates to `logvar` and the posterior, and `pixel_term` to the reconstruction.
        if disc_trains:
            logits_fake = self.discriminator(fake if adversarial else fake.detach()).float()
            if adversarial:
                g_loss = -logits_fake.mean()
                rec_grad = self._gradient(pixel_term, fake)
                g_grad = self._gradient(g_loss, fake)
                norms = probe.norms(reconstruction, (rec_grad, g_grad), self.loss_scale())
                d_weight = hp.disc_weight * adaptive_weight(*norms)
                vae_loss = vae_loss + d_weight * g_loss
                pixel_term = (reconstruction * (rec_grad + d_weight * g_grad)).sum()
                metrics |= {"g_loss": g_loss, "d_weight": d_weight}
            metrics |= self._train_discriminator(self.discriminator(video).float(), logits_fake)
        if vae_trains:
            self.add_gradients(pixel_term + rest)
        self.finish_batch({"vae_loss": vae_loss, **metrics}, stepping=(vae_trains, disc_trains))

    def _phase(self, ago: int = 0) -> tuple[bool, bool, bool]:
        """Whether the VAE trains, whether the discriminator does, and whether the adversarial term is used."""
        hp = self.options
        step = self.global_step - ago
        disc_trains = self.discriminator is not None and step >= hp.disc_start
        adversarial = disc_trains and step >= hp.disc_start + hp.disc_warmup
        return adversarial or not (disc_trains and hp.disc_warmup_alone), disc_trains, adversarial

    def on_update(self, update: Update) -> None:
        vae_trained, disc_trained, _ = self._phase(ago=1)
        vae_trained = vae_trained and "" not in update.overflowed
        disc_trained = disc_trained and "disc_" not in update.overflowed
        if update.outcome == "stepped" and disc_trained and self.lecam is not None:
            self.lecam.update(update.metrics["logits_real"], update.metrics["logits_fake"])
        if update.outcome == "stepped" and vae_trained and self.ema is not None:
            update_ema(self.ema, self.network, self.options.ema_decay, self.global_step)

    def _training_clips(self, batch: VideoBatch) -> Tensor:
        video = clips(batch)
        require_valid_shape(self.network, video)
        if isinstance(self.discriminator, PatchDiscriminator):
            self.discriminator.check_size(*video.shape[2:])
        return video

    def _distances(self, video: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        """Return each clip's pixel and perceptual distances, [B]. The latter is 0 if its weight is 0."""
        pixel = pixel_distance(self.options.pixel_loss, video, truth)
        if self.perceptual is None or self.options.perceptual_weight == 0:
            return pixel, torch.zeros_like(pixel)
        return pixel, self.perceptual(video, truth)

    def _gradient(self, loss: Tensor, pixels: Tensor) -> Tensor:
        scale = self.loss_scale()
        with no_autocast(self.device):
            return torch.autograd.grad(loss * scale, pixels, retain_graph=True)[0] / scale

    def _train_discriminator(self, real: Tensor, fake: Tensor) -> dict[str, Tensor]:
        loss = discriminator_loss(self.options.disc_loss, real, fake)
        if self.lecam is not None:
            loss = loss + self.options.lecam_weight * self.lecam(real, fake)
        self.add_gradients(loss, optimizer_idx=1)
        return {"disc_loss": loss, "logits_real": real.mean(), "logits_fake": fake.mean()}

    # Evaluation.

    def validation_step(self, batch: VideoBatch, batch_idx: int) -> dict[str, Tensor]:
        video = clips(batch)
        views = batch.get("views", 1)
        reconstruction, scores = self._evaluate(video, self.autoencoder, views)
        if self.ema is not None:
            _, raw = self._evaluate(video, self.network, views)
            scores |= {f"{key}_raw": raw[key] for key in ("loss", "psnr")}
        # Weight by frames, so that each counts once, whether it is an image or part of a clip.
        samples = {key: values.view(len(batch["video"]), -1).mean(dim=1) for key, values in scores.items()}
        self.score(batch, samples, torch.full_like(samples["loss"], batch["video"].shape[2]))
        return {"truth": video, "video": reconstruction}

    def metrics_from_means(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking and "psnr" in means:
            self.validation_psnr = means["psnr"].item()
        return means

    def test_step(self, batch: VideoBatch, batch_idx: int) -> dict[str, Tensor]:
        return self.validation_step(batch, batch_idx)

    def _evaluate(self, video: Tensor, network: nn.Module, views: int) -> tuple[Tensor, dict[str, Tensor]]:
        hp = self.options
        stream = Stream()
        chunked = ChunkedAutoencoder(network, self.options.tile_size)
        pieces = [chunked.reconstruct(piece, stream) for piece in chunked.split(video)]
        reconstruction, latents = (torch.cat(parts, dim=2) for parts in zip(*pieces, strict=True))
        with no_autocast(self.device):
            shown = reconstruction.float().clamp(-1, 1)
            error = mean_over_cameras(partial(pixel_distance, hp.pixel_loss), shown, video, views)
            scores = {"loss": hp.pixel_weight * error, "psnr": psnr(shown, video, views)}
            if self.perceptual is not None:
                scores[self.perceptual.metric] = distance = mean_over_cameras(self.perceptual, shown, video, views)
                scores["loss"] = scores["loss"] + hp.perceptual_weight * distance
            if self.trainer.testing:
                scores["psnr_pooling"] = psnr(pooled(video, latents.shape[1:]), video, views)
                if shortest_side(video, views) >= SSIM_WINDOW:
                    scores["ssim"] = video_ssim(shown, video, views)
        return reconstruction, scores

    def predict_step(self, batch: Mapping[str, Any], batch_idx: int) -> dict[str, Tensor]:
        """Reconstruct a `VideoBatch`, or the piece of a long video that begins at the batch's frame `start`."""
        if "start" not in batch:
            return {"video": self(clips(batch))}  # type: ignore[arg-type]
        if batch["start"] == 0:
            self._stream = Stream()
        return {"video": self.chunked().reconstruct(batch["video"], self._stream)[0]}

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
        for network in filter(None, (self.network, self.ema)):
            start.load_autoencoder(network)
        for key, part in (
            ("discriminator", self.discriminator),
            ("likelihood", self.likelihood),
            ("lecam", self.lecam),
        ):
            start.load_part(key, part)

    def on_train_start(self) -> None:
        super().on_train_start()
        self.episode_history.begin_training(self.trainer.datamodule)  # type: ignore[attr-defined]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY] |= {"origin": self._origin, "validation_psnr": self.validation_psnr}
        checkpoint[KEY]["scores_only_cameras"] = True
        checkpoint[KEY]["episode_split"] = self.episode_history.record()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_header(checkpoint, self.pipeline)
        saved = checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY]
        self._origin = checkpoint[KEY]["origin"]
        self.validation_psnr = stored_validation_psnr(checkpoint)
        self.episode_history.load(checkpoint)
        for name in ("ema_decay", "learn_logvar", "lecam_weight", "disc_weight"):
            if bool(saved[name]) != bool(self.hparams[name]):
                raise UserError(
                    f"{name} cannot be turned on or off in a trained model. Start a new run with init_from."
                )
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
