"""The LightningModule that trains a causal video VAE."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..core.ema import follow
from ..core.errors import require_at_least, require_choice, warn
from ..core.optimizer import Recipe, scaled_groups
from ..core.precision import no_autocast
from ..core.schedules import Schedule
from ..core.update import Update
from .batch import VideoBatch, clips
from .chunked import VAECoding
from .discriminator import PatchDiscriminator
from .losses import LastLayerProbe, Posterior, adaptive_weight, discriminator_loss, pixel_distance
from .scoring import SSIM_WINDOW, pooled, psnr, ssim
from .stream import Stream


class VideoVAE(VAECoding):
    """A causal video VAE, trained on reconstruction, KL and an adversarial loss (Jin et al., 2024, arXiv 2410.05954).

    Args:
        network: The autoencoder: by default `LightAutoencoder()`, or `CausalAutoencoder`, diffusers'
            `AutoencoderKLWan`, or your own (docs/video_vae.md).
        discriminator: Maps video [B,3,T,H,W] to logits, by default a small `PatchDiscriminator`.
        pixel_loss: The mean squared or the mean absolute error.
        pixel_weight: Its weight.
        perceptual: LPIPS on VGG16, a distance in ResNet-18's features, or none. Either network is downloaded.
        perceptual_weight: Its weight. At 0 the distance is only scored, by `test`.
        kl_weight: Weight of the KL term.
        logvar: The likelihood's log-variance, or its first value.
        learn_logvar: Whether the VAE's optimiser trains it.
        disc_loss: The discriminator's loss.
        disc_weight: Weight of the adversarial term, times its adaptive weight. 0 trains without a discriminator.
        disc_start: The update at which the discriminator starts to train.
        disc_warmup: Updates for which it trains before its verdict counts in the VAE's loss.
        disc_warmup_alone: Whether the VAE stands still during those updates.
        lecam_weight: Weight of the LeCAM term in the discriminator's loss.
        freeze_encoder: Train the decoder alone, so that existing latents stay valid.
        ema_decay: If given, encoding, decoding and export use a moving average of the weights.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        tile_size: Outside training, work on overlapping tiles of this side, or this height and width, in pixels.
        lr: AdamW's peak rate for the VAE.
        muon_lr: If given, Muon trains the matrices of the VAE's blocks at this peak rate.
        lr_scale: Factors on the rate for parts of the network, such as {encoder: 0.1}.
        disc_lr: The discriminator's peak rate.
        disc_lr_scale: Factors on it, for parts of the discriminator.
        betas: AdamW's betas.
        weight_decay: Decay of the parameters of two or more dimensions.
        warmup_steps: Updates of linear warm-up, for each optimiser from its own first update.
        total_steps: The update at which the cosine decay ends. None follows the trainer's `max_steps`.
        min_lr_ratio: The last rate as a share of the peak.
        gradient_clip_val: The largest gradient norm of each optimiser. None does not clip.
        accumulate_grad_batches: Batches in one update.
        max_bad_updates: Training stops after this many non-finite updates in a row.
        init_from: Weights that start this run: a checkpoint, an export, or Wan's VAE as a file, a diffusers folder
            or a Hub name. Wan's weights bring their network with them.
        compile: Compile the network's repeated blocks for training. It needs a C++ compiler, or Triton on a GPU.
    """

    logs_epoch_means = True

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
        self.save_hyperparameters(ignore=self.network_arguments)
        self.check_numbers(shares=("ema_decay",), signed=("logvar",))
        require_at_least(1, total_steps=total_steps)
        require_choice("pixel_loss", pixel_loss, ("mse", "l1"))
        require_choice("perceptual", perceptual, ("lpips", "resnet", "none"))
        require_choice("disc_loss", disc_loss, ("hinge", "softplus"))
        self.assemble(network, discriminator)

    def recipes(self) -> list[Recipe]:
        hp = self.options
        total = self.schedule_length(hp.total_steps)
        shared = hp.betas, hp.weight_decay, hp.gradient_clip_val

        def schedule(start: int) -> Schedule:
            return Schedule("cosine", hp.warmup_steps, total, hp.min_lr_ratio, start)

        start = hp.disc_warmup if hp.disc_warmup_alone and hp.disc_start == 0 and hp.disc_weight else 0
        vae = nn.ModuleDict({"network": self.network, "likelihood": self.likelihood})
        groups = scaled_groups(self.network, hp.lr_scale, "lr_scale")
        recipes = [Recipe(vae, schedule(start), hp.lr, hp.muon_lr, *shared, groups=groups)]
        if self.discriminator is not None:
            groups = scaled_groups(self.discriminator, hp.disc_lr_scale, "disc_lr_scale")
            recipes.append(
                Recipe(self.discriminator, schedule(hp.disc_start), hp.disc_lr, None, *shared, "disc_", groups)
            )
        return recipes

    def on_fit_start(self) -> None:
        hp, length = self.options, self.trainer.max_steps
        if hp.tile_size is not None:
            self.latent_tile(hp.tile_size)
        if self.discriminator is not None and 0 < length <= hp.disc_start + hp.disc_warmup and self.global_rank == 0:
            warn(
                f"The adversarial loss counts from update {hp.disc_start + hp.disc_warmup} on, and the run ends at "
                f"{length}. Lower --model.disc_start, or set --model.disc_weight 0."
            )

    def training_step(self, batch: VideoBatch, batch_idx: int) -> None:
        hp, video, probe = self.options, self._training_clips(batch), LastLayerProbe(self.network.decoder.last_layer)
        vae_trains, disc_trains, adversarial = self._phase()
        with torch.set_grad_enabled(vae_trains), probe.watching():
            posterior = Posterior.from_moments(self.network.encoder(video, Stream(whole=True)))
            (noise,) = self.noise(batch_idx, posterior.mean.shape)
            reconstruction = self.network.decoder(posterior.sample(noise), Stream(whole=True)).float()
            # The adaptive weight needs each term's gradient at the pixels. Their sum then goes through the VAE once.
            fake = reconstruction.detach().requires_grad_() if adversarial else reconstruction
            rec_loss, perception_loss = (distance.mean() for distance in self._distances(fake, video))
            error = hp.pixel_weight * rec_loss + hp.perceptual_weight * perception_loss
            (nll_loss, logvar), kl_loss = self.likelihood(error.detach()), posterior.kl().mean()
        vae_loss, pixel_term = nll_loss + hp.kl_weight * kl_loss, error * torch.exp(-logvar)
        metrics = {"rec_loss": rec_loss, "perception_loss": perception_loss, "nll_loss": nll_loss, "kl_loss": kl_loss}
        metrics |= {"logvar": logvar, "disc_factor": torch.full_like(logvar, adversarial)}

        rest = vae_loss  # It reaches `logvar` and the posterior, and `pixel_term` the reconstruction.
        if disc_trains:
            logits_fake = self.discriminator(fake if adversarial else fake.detach()).float()
            if adversarial:
                g_loss = -logits_fake.mean()
                pull, g_pull = self._gradient(pixel_term, fake), self._gradient(g_loss, fake)
                norms = probe.norms(reconstruction, (pull, g_pull), self.loss_scale())
                d_weight = hp.disc_weight * adaptive_weight(*norms)
                vae_loss, pixel_term = vae_loss + d_weight * g_loss, (reconstruction * (pull + d_weight * g_pull)).sum()
                metrics |= {"g_loss": g_loss, "d_weight": d_weight}
            metrics |= self._train_discriminator(self.discriminator(video).float(), logits_fake)
        if vae_trains:
            self.add_gradients(pixel_term + rest)
        self.finish_batch({"vae_loss": vae_loss, **metrics}, stepping=(vae_trains, disc_trains))

    def _phase(self, ago: int = 0) -> tuple[bool, bool, bool]:
        """Whether the VAE trains, whether the discriminator does, and whether its verdict counts."""
        hp, step = self.options, self.global_step - ago
        disc_trains = self.discriminator is not None and step >= hp.disc_start
        adversarial = disc_trains and step >= hp.disc_start + hp.disc_warmup
        return adversarial or not (disc_trains and hp.disc_warmup_alone), disc_trains, adversarial

    def on_update(self, update: Update) -> None:
        vae_trained, disc_trained, _ = self._phase(ago=1)
        vae_trained, disc_trained = (
            vae_trained and "" not in update.overflowed,
            disc_trained and "disc_" not in update.overflowed,
        )
        if update.outcome == "stepped" and disc_trained and self.lecam is not None:
            self.lecam.follow(update.metrics["logits_real"], update.metrics["logits_fake"])
        if update.outcome == "stepped" and vae_trained and self.ema is not None:
            follow(self.ema, self.network, self.options.ema_decay, self.global_step)

    def _training_clips(self, batch: VideoBatch) -> Tensor:
        video = clips(batch)
        self.require_fit(video)
        if isinstance(self.discriminator, PatchDiscriminator):
            self.discriminator.check_size(*video.shape[2:])
        return video

    def _distances(self, video: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        """Each clip's pixel and perceptual distance, [B]. The second is 0 where it has no weight."""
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
        self.add_gradients(loss, recipe=1)
        return {"disc_loss": loss, "logits_real": real.mean(), "logits_fake": fake.mean()}

    def validation_step(self, batch: VideoBatch, batch_idx: int) -> dict[str, Tensor]:
        video = clips(batch)
        reconstruction, scores = self._evaluate(video, self.autoencoder)
        if self.ema is not None:
            _, raw = self._evaluate(video, self.network)
            scores |= {f"{key}_raw": raw[key] for key in ("loss", "psnr")}
        # Every frame counts once, be it an image or part of a clip.
        samples = {key: values.view(len(batch["video"]), -1).mean(dim=1) for key, values in scores.items()}
        self.score(batch, samples, torch.full_like(samples["loss"], batch["video"].shape[2]))
        return {"truth": video, "video": reconstruction}

    def summarise(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking and "psnr" in means:
            self.validation_psnr = means["psnr"].item()
        return means

    def test_step(self, batch: VideoBatch, batch_idx: int) -> dict[str, Tensor]:
        return self.validation_step(batch, batch_idx)

    def _evaluate(self, video: Tensor, network: nn.Module) -> tuple[Tensor, dict[str, Tensor]]:
        hp, stream = self.options, Stream()
        pieces = [self.reconstruct_piece(piece, stream, network) for piece in self._pieces(video)]
        reconstruction, latents = (torch.cat(parts, dim=2) for parts in zip(*pieces, strict=True))
        with no_autocast(self.device):
            shown = reconstruction.float().clamp(-1, 1)
            scores = {"loss": hp.pixel_weight * pixel_distance(hp.pixel_loss, shown, video), "psnr": psnr(shown, video)}
            if self.perceptual is not None:
                scores[self.perceptual.metric] = distance = self.perceptual(shown, video)
                scores["loss"] = scores["loss"] + hp.perceptual_weight * distance
            if self.trainer.testing:
                scores["psnr_pooling"] = psnr(pooled(video, latents.shape[1:]), video)
                if min(video.shape[3:]) >= SSIM_WINDOW:
                    scores["ssim"] = ssim(shown, video)
        return reconstruction, scores

    def predict_step(self, batch: Mapping[str, Any], batch_idx: int) -> dict[str, Tensor]:
        """Reconstruct a `VideoBatch`, or the piece of a long video that begins at the batch's frame `start`."""
        if "start" not in batch:
            return {"video": self(clips(batch))}  # type: ignore[arg-type]
        if batch["start"] == 0:
            self._stream = Stream()
        return {"video": self.reconstruct_piece(batch["video"], self._stream)[0]}
