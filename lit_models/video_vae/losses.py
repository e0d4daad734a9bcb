"""The terms of the VAE-GAN loss."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.precision import no_autocast
from ..core.training.update import mean_over_ranks


class Posterior(NamedTuple):
    """A diagonal Gaussian over latents [B,C,T,H,W]."""

    mean: Tensor
    logvar: Tensor

    @classmethod
    def from_moments(cls, moments: Tensor) -> Self:
        mean, logvar = moments.float().chunk(2, dim=1)
        return cls(mean, logvar.clamp(-30, 20))

    def sample(self, noise: Tensor) -> Tensor:
        return self.mean + torch.exp(0.5 * self.logvar) * noise

    def kl(self) -> Tensor:
        """KL from the standard normal, [B]: summed over T, H and W, and averaged over channels."""
        terms = self.mean.square() + self.logvar.exp() - 1 - self.logvar
        return 0.5 * terms.sum(dim=(2, 3, 4)).mean(dim=1)


class Likelihood(nn.Module):
    """Turns a reconstruction error r into the negative log-likelihood r·e^(−s) + s, with s the scalar `logvar`."""

    def __init__(self, logvar: float, learn: bool) -> None:
        super().__init__()
        if learn:
            self.logvar: Tensor = nn.Parameter(torch.tensor([float(logvar)]))
        else:
            self.register_buffer("logvar", torch.tensor([float(logvar)]), persistent=False)

    def forward(self, error: Tensor) -> tuple[Tensor, Tensor]:
        """The negative log-likelihood, and a detached s."""
        nll = error * torch.exp(-self.logvar) + self.logvar
        return nll.sum(), self.logvar.detach().sum()


def pixel_distance(kind: str, video: Tensor, truth: Tensor) -> Tensor:
    """The mean squared or absolute error of each clip, [B]."""
    distance = F.mse_loss if kind == "mse" else F.l1_loss
    return distance(video.float(), truth.float(), reduction="none").mean(dim=tuple(range(1, video.ndim)))


def discriminator_loss(kind: str, logits_real: Tensor, logits_fake: Tensor) -> Tensor:
    if kind == "hinge":
        return 0.5 * (F.relu(1 - logits_real).mean() + F.relu(1 + logits_fake).mean())
    return 0.5 * (F.softplus(-logits_real).mean() + F.softplus(logits_fake).mean())


class LeCam(nn.Module):
    """The LeCam regulariser (Tseng et al., 2021, arXiv 2104.03310).

    It keeps the real logits near the EMA of the fake ones, and the fake logits near the EMA of the real ones.
    """

    DECAY = 0.999
    real: Tensor
    fake: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("real", torch.zeros(()))
        self.register_buffer("fake", torch.zeros(()))

    def forward(self, logits_real: Tensor, logits_fake: Tensor) -> Tensor:
        return F.relu(logits_real - self.fake).square().mean() + F.relu(self.real - logits_fake).square().mean()

    def update(self, real: float, fake: float) -> None:
        """Update the EMAs with an update's mean logits, which are the same on every rank."""
        self.real.mul_(self.DECAY).add_((1 - self.DECAY) * real)
        self.fake.mul_(self.DECAY).add_((1 - self.DECAY) * fake)


class LastLayerProbe:
    """Measures the gradient norm at the decoder's last weight, given a gradient on the decoded video.

    FSDP2 swaps that weight in and out of the graph, so autograd cannot differentiate with respect to it. A linear
    layer's weight gradient does not depend on the weight's value, though, so a dummy weight gives the same result.
    """

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Keep the layer's input and output while the decoder runs."""

        def keep(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            self.input = inputs[0].detach()
            self.output = output

        with self.layer.register_forward_hook(keep):
            yield

    def norms(self, video: Tensor, gradients: Sequence[Tensor], scale: Tensor) -> list[Tensor]:
        """For each gradient on the decoded `video`, the norm of the weight's gradient, averaged over the ranks.

        The gradients are multiplied by `scale` while they are backpropagated, because they would underflow in fp16.
        """
        stand_ins = {
            name: torch.zeros(parameter.shape, dtype=parameter.dtype, device=video.device, requires_grad=True)
            for name, parameter in self.layer.named_parameters()
        }
        with no_autocast(video.device):
            output = torch.func.functional_call(self.layer, stand_ins, (self.input.to(stand_ins["weight"].dtype),))
            norms = []
            for gradient in gradients:
                (at_output,) = torch.autograd.grad(video, self.output, gradient * scale, retain_graph=True)
                (at_weight,) = torch.autograd.grad(output, stand_ins["weight"], at_output.to(output), retain_graph=True)
                norms.append(mean_over_ranks(at_weight.contiguous()).norm() / scale)
        return norms


def adaptive_weight(nll_norm: Tensor, g_norm: Tensor) -> Tensor:
    """Return the weight that balances the adversarial and NLL gradients (Esser et al., 2021, arXiv 2012.09841)."""
    # An fp16 overflow makes this NaN. That update is skipped anyway, and the loss must not look as if it diverged.
    return (nll_norm / (g_norm + 1e-4)).nan_to_num(0.0).clamp(0, 1e4)
