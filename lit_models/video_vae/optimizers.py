"""The settings of `VideoVAE`'s two optimisers."""

from typing import TYPE_CHECKING

from torch import nn

from ..core.optimizer import OptimizerConfig, scaled_groups
from ..core.training.schedules import Schedule

if TYPE_CHECKING:
    from .module import VideoVAE

DISCRIMINATOR_PREFIX = "disc_"


def autoencoder_optimizer(vae: "VideoVAE", total_steps: int) -> OptimizerConfig:
    hp = vae.options
    start = 0
    if vae.discriminator is not None and hp.disc_warmup_alone and hp.disc_start == 0:
        start = hp.disc_warmup
    return OptimizerConfig(
        network=nn.ModuleDict({"network": vae.network, "likelihood": vae.likelihood}),
        schedule=Schedule("cosine", hp.warmup_steps, total_steps, hp.min_lr_ratio, start),
        lr=hp.lr,
        muon_lr=hp.muon_lr,
        betas=hp.betas,
        weight_decay=hp.weight_decay,
        gradient_clip_val=hp.gradient_clip_val,
        groups=scaled_groups(vae.network, hp.lr_scale, "lr_scale"),
    )


def discriminator_optimizer(vae: "VideoVAE", total_steps: int) -> OptimizerConfig:
    hp = vae.options
    return OptimizerConfig(
        network=vae.discriminator,
        schedule=Schedule("cosine", hp.warmup_steps, total_steps, hp.min_lr_ratio, hp.disc_start),
        lr=hp.disc_lr,
        betas=hp.betas,
        weight_decay=hp.weight_decay,
        gradient_clip_val=hp.gradient_clip_val,
        prefix=DISCRIMINATOR_PREFIX,
        groups=scaled_groups(vae.discriminator, hp.disc_lr_scale, "disc_lr_scale"),
    )
