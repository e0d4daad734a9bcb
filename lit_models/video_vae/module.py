"""The LightningModule that trains a causal video VAE."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.checkpoint import check_tensors, fingerprint
from ..core.errors import UserError, require_at_least
from ..core.module import TrainingModule
from ..core.networks import build
from ..core.optimizer import Recipe
from ..core.precision import no_autocast
from ..core.schedules import Schedule
from .discriminator import PatchDiscriminator
from .light import LightAutoencoder
from .losses import LastLayerProbe, Posterior, adaptive_weight, hinge_loss, psnr
from .stream import Stream

PIECE_FRAMES = 16
"""About how many video frames `encode` and `decode` hold in the network at once."""


class VideoBatch(TypedDict):
    """What `VideoVAE` trains on.

    Attributes:
        video: [B,3,T,H,W] in [-1,1]. T is 1 + a multiple of the time stride; H and W are multiples of the space stride.
        filler: [B], True for a sample that only evens out the ranks' evaluation batches.
    """

    video: Tensor
    filler: NotRequired[Tensor]


class VideoVAE(TrainingModule):
    """A causal video VAE, trained on reconstruction, KL and an adversarial loss (Jin et al., 2024, arXiv 2410.05954).

    Args:
        network: The autoencoder, by default `LightAutoencoder()`. docs/video_vae.md says what another must offer.
        discriminator: Maps video [B,3,T,H,W] to logits, by default a small `PatchDiscriminator`.
        pixel_weight: Weight of the mean squared error.
        kl_weight: Weight of the KL term.
        disc_weight: Weight of the adversarial term, times its adaptive weight. 0 trains without a discriminator.
        disc_start: The update at which the discriminator starts to train.
        disc_warmup: Updates for which it trains before its verdict counts in the VAE's loss.
        lr: AdamW's peak rate for the VAE.
        muon_lr: If given, Muon trains the matrices of the VAE's blocks at this peak rate.
        disc_lr: The discriminator's peak rate.
        betas: AdamW's betas.
        weight_decay: Decay of the parameters of two or more dimensions.
        warmup_steps: Updates of linear warm-up, for each optimiser from its own first update.
        total_steps: The update at which the cosine decay ends. None follows the trainer's `max_steps`.
        min_lr_ratio: The last rate as a share of the peak.
        gradient_clip_val: The largest gradient norm of each optimiser. None does not clip.
        accumulate_grad_batches: Batches in one update.
        max_bad_updates: Training stops after this many non-finite updates in a row.
        init_from: A checkpoint whose weights start this run.
    """

    pipeline = "video_vae"
    network_arguments = ("network", "discriminator")

    def __init__(
        self,
        network: nn.Module | None = None,
        discriminator: nn.Module | None = None,
        pixel_weight: float = 10.0,
        kl_weight: float = 1e-12,
        disc_weight: float = 0.5,
        disc_start: int = 50_000,
        disc_warmup: int = 2_000,
        lr: float = 1e-3,
        muon_lr: float | None = None,
        disc_lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.95),
        weight_decay: float = 1e-3,
        warmup_steps: int = 20,
        total_steps: int | None = 200_000,
        min_lr_ratio: float = 0.1,
        gradient_clip_val: float | None = 1.0,
        accumulate_grad_batches: int = 1,
        max_bad_updates: int = 10,
        init_from: str | Path | None = None,
    ) -> None:
        super().__init__(accumulate_grad_batches, max_bad_updates, init_from)
        self.save_hyperparameters(ignore=self.network_arguments)
        self.check_numbers()
        require_at_least(1, total_steps=total_steps)
        self.network: Any = LightAutoencoder() if network is None else build(network, "network")
        self.discriminator: nn.Module | None = None
        if disc_weight > 0:
            self.discriminator = build(
                PatchDiscriminator(16, 2) if discriminator is None else discriminator, "discriminator"
            )

    @property
    def time_stride(self) -> int:
        """1 + k·time_stride frames make 1 + k latents."""
        return self.network.time_stride

    @property
    def space_stride(self) -> int:
        """How many times smaller a latent's height and width are."""
        return self.network.space_stride

    def fingerprint(self) -> str:
        """A digest of the encoder, which alone decides the latents."""
        return fingerprint(self.network.encoder.state_dict())

    def recipes(self) -> list[Recipe]:
        hp = self.options
        total = self.schedule_length(hp.total_steps)
        shared = hp.betas, hp.weight_decay, hp.gradient_clip_val
        schedule = Schedule("cosine", hp.warmup_steps, total, hp.min_lr_ratio)
        recipes = [Recipe(self.network, schedule, hp.lr, hp.muon_lr, *shared)]
        if self.discriminator is not None:
            late = Schedule("cosine", hp.warmup_steps, total - hp.disc_start, hp.min_lr_ratio)
            recipes.append(
                Recipe(self.discriminator, lambda step: late(step - hp.disc_start), hp.disc_lr, None, *shared, "disc_")
            )
        return recipes

    def sharded_networks(self) -> list[nn.Module]:
        return [net for net in (self.network.encoder, self.network.decoder, self.discriminator) if net is not None]

    def load_initial_weights(self, checkpoint: Mapping[str, Any], name: object) -> None:
        """Take the autoencoder, and the discriminator where both runs have one."""
        for part in self.network_arguments:
            state = checkpoint["state_dict"]
            weights = {key.removeprefix(f"{part}."): state[key] for key in state if key.startswith(f"{part}.")}
            if part == "network" or (weights and self.discriminator is not None):
                check_tensors(weights, getattr(self, part).state_dict(), name)
                getattr(self, part).load_state_dict(weights)

    def training_step(self, batch: VideoBatch, batch_idx: int) -> None:
        hp, video = self.options, self._checked(batch["video"])
        if isinstance(self.discriminator, PatchDiscriminator):
            self.discriminator.check_size(*video.shape[-2:])
        posterior = Posterior.from_moments(self.network.encoder(video, Stream()))
        (noise,) = self.noise(batch_idx, posterior.mean.shape)
        probe = LastLayerProbe(self.network.decoder.last_layer)
        with probe.watching():
            reconstruction = self.network.decoder(posterior.sample(noise), Stream()).float()

        # Each term is differentiated once, as far as the pixels. Their sum then goes through the VAE once.
        fake = reconstruction.detach().requires_grad_()
        rec_loss = F.mse_loss(fake, video.float())
        nll_loss, kl_loss = hp.pixel_weight * rec_loss, posterior.kl().mean()
        vae_loss, pull = nll_loss + hp.kl_weight * kl_loss, self._gradient(nll_loss, fake)
        metrics = {"rec_loss": rec_loss, "nll_loss": nll_loss, "kl_loss": kl_loss}

        adversarial = self.discriminator is not None and self.global_step >= hp.disc_start
        if adversarial and self.discriminator is not None:
            logits_fake = self.discriminator(fake).float()
            if self.global_step >= hp.disc_start + hp.disc_warmup:
                g_loss = -logits_fake.mean()
                g_pull = self._gradient(g_loss, fake)
                d_weight = hp.disc_weight * adaptive_weight(*probe.norms(reconstruction, pull, g_pull))
                vae_loss, pull = vae_loss + d_weight * g_loss, pull + d_weight * g_pull
                metrics |= {"g_loss": g_loss, "d_weight": d_weight}
            logits_real = self.discriminator(video).float()
            disc_loss = hinge_loss(logits_real, logits_fake)
            self.add_gradients(disc_loss)
            metrics |= {"disc_loss": disc_loss, "logits_real": logits_real.mean(), "logits_fake": logits_fake.mean()}

        self.add_gradients((reconstruction * pull).sum() + hp.kl_weight * kl_loss)
        self.finish_batch({"vae_loss": vae_loss, **metrics}, idle=() if adversarial else (self.discriminator,))

    def _gradient(self, loss: Tensor, pixels: Tensor) -> Tensor:
        scale = self.loss_scale()
        with no_autocast(self.device):
            return torch.autograd.grad(loss * scale, pixels, retain_graph=True)[0] / scale

    def validation_step(self, batch: VideoBatch, batch_idx: int) -> dict[str, Tensor]:
        video = batch["video"]
        reconstruction = self(video)
        error = (reconstruction.float() - video.float()).square().flatten(1).mean(dim=1)
        self.score(batch, {"loss": self.options.pixel_weight * error, "psnr": psnr(reconstruction, video).mean(dim=1)})
        return {"truth": video, "video": reconstruction}

    def test_step(self, batch: VideoBatch, batch_idx: int) -> dict[str, Tensor]:
        return self.validation_step(batch, batch_idx)

    def predict_step(self, batch: VideoBatch, batch_idx: int) -> dict[str, Tensor]:
        return {"video": self(batch["video"])}

    def forward(self, video: Tensor) -> Tensor:
        """Reconstruct video [B,3,T,H,W] in [-1,1]."""
        return self.decode(self.encode(video))

    def encode(self, video: Tensor) -> Tensor:
        """Video [B,3,1+k·f,H,W] in [-1,1] to the latents' mean [B,C,1+k,H/s,W/s], a few frames at a time."""
        video = self._checked(video)
        step = max(1, PIECE_FRAMES // self.time_stride) * self.time_stride
        pieces = video.tensor_split(list(range(1 + step, video.shape[2], step)), dim=2)
        stream = Stream()
        return torch.cat([self.encode_piece(piece, stream) for piece in pieces], dim=2)

    @staticmethod
    def new_stream() -> Stream:
        """The state that `encode_piece` carries through one clip."""
        return Stream()

    def encode_piece(self, video: Tensor, stream: Stream) -> Tensor:
        """Encode the next frames of a clip: 1+k·f of them on a new `stream`, k·f afterwards."""
        return self.network.encoder(video, stream).chunk(2, dim=1)[0]

    def decode(self, latents: Tensor) -> Tensor:
        """Latents [B,C,1+k,h,w] to video [B,3,1+k·f,h·s,w·s], about in [-1,1], a few frames at a time."""
        return torch.cat(list(self.decode_pieces([latents])), dim=2)

    def decode_pieces(self, pieces: Iterable[Tensor]) -> Iterator[Tensor]:
        """Decode consecutive pieces [B,C,t,h,w] of one clip as they arrive, in bounded memory."""
        stream = Stream()
        for piece in pieces:
            for latents in piece.split(max(1, PIECE_FRAMES // self.time_stride), dim=2):
                yield self.network.decoder(latents, stream)

    def _checked(self, video: Tensor) -> Tensor:
        f, s = self.time_stride, self.space_stride
        if video.ndim != 5 or video.shape[1] != 3 or not video.is_floating_point():
            raise UserError(f"The video is {video.dtype} {list(video.shape)}; give floats [B,3,T,H,W] in [-1,1].")
        frames, height, width = video.shape[2:]
        if (frames - 1) % f:
            below = frames - (frames - 1) % f
            raise UserError(f"This VAE takes 1 + a multiple of {f} frames, not {frames}. Use {below} or {below + f}.")
        if height % s or width % s:
            raise UserError(f"This VAE takes heights and widths that are multiples of {s}, not {height}×{width}.")
        return video
