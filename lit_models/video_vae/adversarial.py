"""The GAN half of training: when it starts, the VAE's adversarial term, and the discriminator's loss."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..core.precision import no_autocast
from .losses import LastLayerProbe, adaptive_weight, discriminator_loss
from .objective import VAELoss

if TYPE_CHECKING:
    from .module import VideoVAE


class Phase(NamedTuple):
    """Which networks an update trains, and whether the VAE's loss has the adversarial term."""

    trains_vae: bool
    trains_discriminator: bool
    adversarial: bool


def phase_at(vae: "VideoVAE", step: int) -> Phase:
    hp = vae.options
    if vae.discriminator is None or step < hp.disc_start:
        return Phase(trains_vae=True, trains_discriminator=False, adversarial=False)
    if step < hp.disc_start + hp.disc_warmup:
        return Phase(trains_vae=not hp.disc_warmup_alone, trains_discriminator=True, adversarial=False)
    return Phase(trains_vae=True, trains_discriminator=True, adversarial=True)


def adversarial_loss(
    vae: "VideoVAE", loss: VAELoss, logits_fake: Tensor, probe: LastLayerProbe
) -> tuple[Tensor, dict[str, Tensor]]:
    """Add the adversarial term, with its adaptive weight, to a `loss` that was computed with `detach`.

    The weight needs each term's gradient at the pixels. Their sum then goes through the decoder only once.

    Returns:
        A surrogate whose gradient is that of the whole loss, and the metrics, in which `vae_loss` is its true value.
    """
    g_loss = -logits_fake.mean()
    nll_gradient = _gradient(vae, loss.error * torch.exp(-loss.logvar), loss.pixels)
    g_gradient = _gradient(vae, g_loss, loss.pixels)
    nll_norm, g_norm = probe.norms(loss.reconstruction, (nll_gradient, g_gradient), vae.loss_scale())
    d_weight = vae.options.disc_weight * adaptive_weight(nll_norm, g_norm)
    pixel_gradient = nll_gradient + d_weight * g_gradient
    surrogate = (loss.reconstruction * pixel_gradient).sum() + loss.total
    metrics = {"vae_loss": loss.total + d_weight * g_loss, "g_loss": g_loss, "d_weight": d_weight}
    return surrogate, metrics


def _gradient(vae: "VideoVAE", loss: Tensor, pixels: Tensor) -> Tensor:
    scale = vae.loss_scale()
    with no_autocast(vae.device):
        (gradient,) = torch.autograd.grad(loss * scale, pixels, retain_graph=True)
        return gradient / scale


def discriminator_metrics(vae: "VideoVAE", logits_real: Tensor, logits_fake: Tensor) -> dict[str, Tensor]:
    """Return the discriminator's loss as `disc_loss`, and its mean logits."""
    loss = discriminator_loss(vae.options.disc_loss, logits_real, logits_fake)
    if vae.lecam is not None:
        loss = loss + vae.options.lecam_weight * vae.lecam(logits_real, logits_fake)
    return {"disc_loss": loss, "logits_real": logits_real.mean(), "logits_fake": logits_fake.mean()}
