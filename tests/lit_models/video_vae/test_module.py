"""One iteration against the textbook's two backward passes."""

import copy

import pytest
import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader

from litloom.lit_models import CausalAutoencoder, LightAutoencoder, PatchDiscriminator, VideoVAE
from litloom.lit_models.video_vae.losses import psnr
from litloom.lit_models.video_vae.stream import Stream
from support.running import history, litloom, plain_trainer

NETWORKS = {"light": lambda: LightAutoencoder(width=8), "published": lambda: CausalAutoencoder(4, (4, 8, 8), 1, 1, 2)}


class Capture(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.gradients = {}
        (self.noise,) = module.noise(0, (2, 4, 2, 4, 4))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        own = {p for group in optimizer.param_groups for p in group["params"]}
        self.gradients |= {name: p.grad.clone() for name, p in module.named_parameters() if p in own}


def textbook(model, video, noise, trains_discriminator, adversarial):
    mean, logvar = model.network.encoder(video, Stream()).chunk(2, dim=1)
    posterior = torch.distributions.Normal(mean, (logvar / 2).exp())
    kl = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1)).sum() / (2 * 4)
    fake = model.network.decoder(mean + posterior.stddev * noise, Stream())
    nll = 10 * (fake - video).square().mean()
    logged = {"nll_loss": nll, "kl_loss": kl, "vae_loss": nll + 0.01 * kl}
    if adversarial:
        g, last = -model.discriminator(fake).mean(), model.network.decoder.last_layer.weight
        nll_norm, g_norm = (torch.autograd.grad(loss, last, retain_graph=True)[0].norm() for loss in (nll, g))
        weight = 0.5 * (nll_norm / (g_norm + 1e-4)).clamp(0, 1e4)
        logged |= {"g_loss": g, "d_weight": weight, "vae_loss": logged["vae_loss"] + weight * g}
    logged["vae_loss"].backward()
    model.discriminator.zero_grad()
    if trains_discriminator:
        real_logits, fake_logits = model.discriminator(video), model.discriminator(fake.detach())
        logged["disc_loss"] = ((1 - real_logits).relu().mean() + (1 + fake_logits).relu().mean()) / 2
        logged["disc_loss"].backward()
    return logged, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)
@pytest.mark.parametrize(("start", "warmup"), [(1, 0), (0, 1), (0, 0)], ids=["before", "warm-up", "adversarial"])
def test_losses_and_gradients_equal_the_textbooks(network, start, warmup):
    model = VideoVAE(network(), PatchDiscriminator(4, 2), kl_weight=0.01, disc_start=start, disc_warmup=warmup)
    twin, video, capture = copy.deepcopy(model), torch.rand(2, 3, 5, 16, 16) * 2 - 1, Capture()
    trainer = plain_trainer(max_steps=1, callbacks=[capture])
    trainer.fit(model, DataLoader([{"video": video}], batch_size=None))
    logged, gradients = textbook(twin, video, capture.noise, start == 0, start + warmup == 0)
    for key, value in logged.items():
        assert trainer.callback_metrics[key].item() == pytest.approx(value.item(), rel=1e-4)
    scale = max(gradient.abs().max().item() for gradient in gradients.values())
    torch.testing.assert_close(capture.gradients, gradients, rtol=1e-3, atol=1e-5 * scale)
    moved = [
        not torch.equal(a, b)
        for a, b in zip(model.discriminator.parameters(), twin.discriminator.parameters(), strict=True)
    ]
    assert any(moved) == (start == 0)


def test_psnr_is_clamped_and_by_frame():
    truth = torch.ones(1, 3, 2, 4, 4)
    video = torch.stack([truth[:, :, 0] - 0.2, truth[:, :, 0] + 5], dim=2)
    assert psnr(video, truth)[0].tolist() == pytest.approx([20, 80], abs=1e-3)


def test_the_demo_recipe_soon_beats_its_own_shortcut():
    short = "--trainer.max_steps", 200, "--data.room_episodes", 20, "--trainer.val_check_interval", 100
    assert litloom("fit", "--config", "video_vae/demo", "--trainer.default_root_dir", "run", *short) == 0
    # The mean colour of each patch alone scores about 22 dB.
    assert history("run")[-1]["val/psnr"] > 26
