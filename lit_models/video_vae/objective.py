"""The VAE's loss without its adversarial term. `VideoVAE.training_step` and `VideoVAE.loss` share it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .losses import Posterior, pixel_distance
from .stream import Stream

if TYPE_CHECKING:
    from .module import VideoVAE


class VAELoss(NamedTuple):
    """One batch's loss, and the values that it was computed from.

    Attributes:
        total: nll + kl_weight · KL.
        metrics: The terms, under the keys that they are logged with.
        reconstruction: The decoder's output, [B,3,T,H,W].
        pixels: The reconstruction that the distances were measured on, which may be detached from the decoder.
        error: The weighted sum of the pixel and the perceptual distance.
        logvar: The likelihood's log-variance, detached.
    """

    total: Tensor
    metrics: dict[str, Tensor]
    reconstruction: Tensor
    pixels: Tensor
    error: Tensor
    logvar: Tensor


def vae_loss(vae: "VideoVAE", video: Tensor, noise_like: Callable[[Tensor], Tensor], detach: bool = False) -> VAELoss:
    """Encode, sample, decode, and return the negative ELBO (Kingma and Welling, 2014, arXiv 1312.6114).

    Args:
        vae: The module, for its networks and the weights of its terms.
        video: Clips [B,3,T,H,W] in [-1,1].
        noise_like: Draws standard normal noise of a tensor's shape.
        detach: Keep the gradient of `total` away from the decoder. `adversarial_loss` supplies that part instead.
    """
    hp = vae.options
    posterior = Posterior.from_moments(vae.network.encoder(video, Stream(whole=True)))
    latents = posterior.sample(noise_like(posterior.mean))
    reconstruction = vae.network.decoder(latents, Stream(whole=True)).float()
    pixels = reconstruction
    if detach:
        pixels = reconstruction.detach().requires_grad_()

    rec_loss = pixel_distance(hp.pixel_loss, pixels, video).mean()
    if vae.perceptual is None or hp.perceptual_weight == 0:
        perception_loss = torch.zeros_like(rec_loss)
    else:
        perception_loss = vae.perceptual(pixels, video).mean()
    error = hp.pixel_weight * rec_loss + hp.perceptual_weight * perception_loss
    if detach:
        nll_loss, logvar = vae.likelihood(error.detach())
    else:
        nll_loss, logvar = vae.likelihood(error)
    kl_loss = posterior.kl().mean()
    total = nll_loss + hp.kl_weight * kl_loss

    metrics = {
        "vae_loss": total,
        "rec_loss": rec_loss,
        "perception_loss": perception_loss,
        "nll_loss": nll_loss,
        "kl_loss": kl_loss,
        "logvar": logvar,
    }
    return VAELoss(total, metrics, reconstruction, pixels, error, logvar)
