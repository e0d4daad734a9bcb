"""One iteration against the textbook's two backward passes, and the schedule of a run."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader, IterableDataset

from litloom.lit_models import CausalAutoencoder, LightAutoencoder, PatchDiscriminator, UserError, VideoVAE
from litloom.lit_models.video_vae.stream import Stream
from support.faults import Watch
from support.running import assert_identical, history, litloom, plain_trainer
from support.wan import small_wan

NETWORKS = {
    "light": lambda: LightAutoencoder(width=8),
    "published": lambda: CausalAutoencoder(4, (4, 8, 8), 1, 1, 2),
    "wan": small_wan,
}
EVERYTHING = {
    "pixel_loss": "l1",
    "perceptual": "resnet",
    "perceptual_weight": 0.3,
    "logvar": -0.4,
    "learn_logvar": True,
    "disc_loss": "softplus",
    "lecam_weight": 0.2,
    "activation_checkpointing": True,
}
KEYS = """vae_loss rec_loss perception_loss nll_loss kl_loss logvar g_loss d_weight disc_factor disc_loss logits_real
logits_fake grad_norm disc_grad_norm loss_scale lr min_lr disc_lr disc_min_lr weight_decay""".split()  # noqa: SIM905


def one(video, **more):
    return DataLoader([{"video": video, **more}], batch_size=None)


def clip(frames=5, batch=2):
    return torch.rand(batch, 3, frames, 16, 16) * 2 - 1


def small(**settings):
    return VideoVAE(LightAutoencoder(width=8), PatchDiscriminator(4, 2), **settings)


class Capture(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.gradients, side = {}, 16 // module.space_stride
        (self.noise,) = module.noise(0, (2, 4, 1 + (batch["video"].shape[2] - 1) // 4, side, side))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        own = {p for group in optimizer.param_groups for p in group["params"]}
        self.gradients |= {name: p.grad.clone() for name, p in module.named_parameters() if p in own}


def textbook(model, video, noise, trains_discriminator, adversarial):
    hp = model.hparams
    mean, logvar = model.network.encoder(video, Stream(whole=True)).chunk(2, dim=1)
    posterior = torch.distributions.Normal(mean, (logvar / 2).exp())
    kl = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1)).sum() / (2 * 4)
    fake = model.network.decoder(mean + posterior.stddev * noise, Stream(whole=True))
    pixel = (F.mse_loss if hp.pixel_loss == "mse" else F.l1_loss)(fake, video)
    perceptual = model.perceptual(fake, video).mean() if model.perceptual else torch.zeros(())
    s = model.likelihood.logvar[0]
    nll = (10 * pixel + hp.perceptual_weight * perceptual) / s.exp() + s
    logged = {"rec_loss": pixel, "perception_loss": perceptual, "nll_loss": nll, "kl_loss": kl, "logvar": s}
    logged["vae_loss"] = nll + 0.01 * kl
    if adversarial:
        g, last = -model.discriminator(fake).mean(), model.network.decoder.last_layer.weight
        nll_norm, g_norm = (torch.autograd.grad(loss, last, retain_graph=True)[0].norm() for loss in (nll, g))
        weight = 0.5 * (nll_norm / (g_norm + 1e-4)).clamp(0, 1e4)
        logged |= {"g_loss": g, "d_weight": weight, "vae_loss": logged["vae_loss"] + weight * g}
    logged["vae_loss"].backward()
    model.discriminator.zero_grad()
    if trains_discriminator:
        real, fake = model.discriminator(video), model.discriminator(fake.detach())
        if hp.disc_loss == "hinge":
            logged["disc_loss"] = ((1 - real).relu().mean() + (1 + fake).relu().mean()) / 2
        else:
            logged["disc_loss"] = -(real.sigmoid().log().mean() + (1 - fake.sigmoid()).log().mean()) / 2
            logged["disc_loss"] += 0.2 * ((real + 0.1).relu().square().mean() + (0.3 - fake).relu().square().mean())
        logged["disc_loss"].backward()
    return logged, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)
@pytest.mark.parametrize(
    ("start", "warmup", "settings"),
    [(1, 0, {}), (0, 1, {}), (0, 0, {}), pytest.param(0, 0, EVERYTHING, marks=pytest.mark.downloads)],
    ids=["before", "warm-up", "adversarial", "every option"],
)
def test_losses_and_gradients_equal_the_textbooks(network, start, warmup, settings):
    def build(**changes):
        torch.manual_seed(0)
        discriminator = PatchDiscriminator(4, 2, dims=3 if settings else 2)
        model = VideoVAE(network(), discriminator, kl_weight=0.01, disc_start=start, disc_warmup=warmup, **changes)
        if model.lecam is not None:
            model.lecam.load_state_dict({"real": torch.tensor(0.3), "fake": torch.tensor(-0.1)})
        return model

    model, twin = build(**settings), build(**settings | {"activation_checkpointing": False})
    video, capture = clip(9), Capture()
    trainer = plain_trainer(max_steps=1, callbacks=[capture])
    trainer.fit(model, one(video))
    twin.perceptual = model.perceptual
    logged, gradients = textbook(twin, video, capture.noise, start == 0, start + warmup == 0)
    for key, value in logged.items():
        assert trainer.callback_metrics[key].item() == pytest.approx(value.item(), rel=1e-3, abs=1e-6)
    scale = max(gradient.abs().max().item() for gradient in gradients.values())
    torch.testing.assert_close(capture.gradients, gradients, rtol=1e-3, atol=1e-4 * scale)
    pairs = zip(model.discriminator.parameters(), twin.discriminator.parameters(), strict=True)
    assert any(not torch.equal(a, b) for a, b in pairs) == (start == 0)
    if settings:
        assert model.likelihood.logvar.item() != pytest.approx(-0.4, abs=1e-5)
        assert model.lecam.real.item() == pytest.approx(0.999 * 0.3 + 0.001 * trainer.callback_metrics["logits_real"])
        assert model.lecam.fake.item() == pytest.approx(0.999 * -0.1 + 0.001 * trainer.callback_metrics["logits_fake"])


@pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)
def test_activation_checkpointing_keeps_far_less(network):
    def kept(**settings):
        model, sizes = VideoVAE(network(), disc_weight=0, **settings), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (sizes.append(x.numel()), x)[1], lambda x: x):
            model.network.decoder(torch.randn(2, 4, 3, 8, 8), Stream(whole=True))
        return sum(sizes)

    assert kept(activation_checkpointing=True) < 0.5 * kept()


@pytest.mark.parametrize("alone", [False, True])
def test_the_discriminator_warms_up_before_its_verdict_counts(alone):
    model, watch = small(disc_start=2, disc_warmup=2, disc_warmup_alone=alone, ema_decay=0.9), Watch()
    plain_trainer(max_steps=6, callbacks=[watch], logger=CSVLogger(".", "run", ""), log_every_n_steps=1).fit(
        model, one(clip())
    )

    def moves(part):
        states = [{k: v for k, v in state.items() if k.startswith(part)} for state in watch.weights.values()]
        return [any(not torch.equal(a[key], b[key]) for key in a) for a, b in itertools.pairwise(states)]

    assert moves("discriminator") == [False, True, True, True, True]
    assert moves("network") == moves("ema") == [True, not alone, not alone, True, True]
    assert [(row["disc_factor"], "g_loss" in row) for row in history("run")] == [(0, False)] * 4 + [(1, True)] * 2


def test_each_optimiser_has_its_own_schedule_groups_and_the_given_betas():
    scales = {"lr_scale": {"encoder": 0.1, "encoder.moments": 2}, "disc_lr_scale": {"layers.0": 0.5}}
    rates = {"lr": 1e-3, "disc_lr": 1e-2, "warmup_steps": 2, "total_steps": 8, "betas": (0.5, 0.6)}
    model = small(disc_start=3, disc_warmup=0, **scales, **rates)
    trainer = plain_trainer(max_steps=8, logger=CSVLogger(".", "run", ""), log_every_n_steps=1)
    trainer.fit(model, one(clip()))

    def published(step, total):
        return (step + 1) / 2 if step < 2 else 0.1 + 0.45 * (1 + math.cos(math.pi * (step - 2) / (total - 2)))

    for step, row in enumerate(history("run")):
        assert (row["lr"], row["min_lr"]) == pytest.approx((2e-3 * published(step, 8), 1e-4 * published(step, 8)))
        if step >= 3:
            late = published(step - 3, 5)
            assert (row["disc_lr"], row["disc_min_lr"]) == pytest.approx((1e-2 * late, 5e-3 * late))
    groups = {p: group for optimizer in trainer.optimizers for group in optimizer.param_groups for p in group["params"]}
    assert groups.keys() == set(model.parameters())
    for name, parameter in model.network.named_parameters():
        scale = 2 if name.startswith("encoder.moments") else 0.1 if name.startswith("encoder") else 1
        expected = {"lr_scale": scale, "betas": (0.5, 0.6), "weight_decay": 1e-3 * (parameter.ndim > 1)}
        assert expected.items() <= groups[parameter].items()
    with pytest.raises(UserError, match=r"lr_scale names enc, .* encoder\.project"):
        plain_trainer(max_steps=1).fit(small(lr_scale={"enc": 1}), one(clip()))


def test_every_key_and_its_epochs_mean_is_logged_over_an_endless_loader():
    class Endless(IterableDataset):
        def __iter__(self):
            return ({"video": clip()} for _ in itertools.count())

    settings = {"max_epochs": 2, "limit_train_batches": 3, "log_every_n_steps": 1}
    trainer = plain_trainer(logger=CSVLogger(".", "run", ""), **settings)
    trainer.fit(small(disc_start=0, disc_warmup=0), DataLoader(Endless(), None))
    rows = history("run")
    assert [row["step"] for row in rows if "vae_loss_epoch" in row] == [3, 6]
    for key in KEYS:
        assert rows[5][f"{key}_epoch"] == pytest.approx(sum(row[key] for row in rows[3:]) / 3)


@pytest.mark.parametrize("dims", [2, 3])
def test_an_image_sample_trains_as_clips_of_one_frame(dims):
    stacked = clip(3)
    model = VideoVAE(LightAutoencoder(width=8), PatchDiscriminator(4, 2, dims), disc_start=0, disc_warmup=0)
    twin, pictures = copy.deepcopy(model), torch.stack([stacked[b, :, t, None] for b in range(2) for t in range(3)])
    plain_trainer(max_steps=2).fit(model, one(stacked, identifier=["image", "image"]))
    plain_trainer(max_steps=2).fit(twin, one(pictures, identifier="video"))
    assert_identical(model.state_dict(), twin.state_dict())
    for identifier, message in ((["image", "video"], "mixes"), ("picture", "choose from video, image")):
        with pytest.raises(UserError, match=message):
            plain_trainer(max_steps=1).fit(model, one(stacked, identifier=identifier))


def test_the_average_is_what_encodes_and_both_are_validated():
    model, watch, video = small(disc_weight=0, ema_decay=0.2, lr=1e-2, warmup_steps=0), Watch(), clip()
    key = "network.encoder.project.weight"
    average = model.state_dict()[key].clone()
    trainer = plain_trainer(max_steps=4, callbacks=[watch])
    trainer.fit(model, one(video), one(video))
    for step in range(1, 5):
        average = average.lerp(watch.weights[step][key], 1 - min(0.2, (1 + step) / (10 + step)))
    torch.testing.assert_close(model.ema.encoder.project.weight, average)
    for network, suffix in ((model.ema, ""), (model.network, "_raw")):
        plain = VideoVAE(network, disc_weight=0)
        (scores,) = plain_trainer().validate(plain, one(video), verbose=False)
        assert trainer.callback_metrics[f"val/psnr{suffix}"].item() == pytest.approx(scores["val/psnr"])
        assert (plain.fingerprint() == model.fingerprint()) == (network is model.ema)
        assert torch.equal(plain.encode(video), model.encode(video)) == (network is model.ema)


def test_the_demo_recipe_soon_beats_its_own_shortcut():
    short = "--trainer.max_steps", 200, "--data.room_episodes", 20, "--trainer.val_check_interval", 100
    assert litloom("fit", "--config", "video_vae/demo", "--trainer.default_root_dir", "run", *short) == 0
    # The mean colour of each patch alone scores about 22 dB.
    assert history("run")[-1]["val/psnr"] > 26


def test_an_fp16_overflow_in_the_discriminator_lowers_its_own_scale_and_spares_the_vae():
    def trained(steps, overflow, resume=None):
        torch.manual_seed(0)
        module, scaler = small(disc_start=0, disc_warmup=0, warmup_steps=0), torch.amp.GradScaler("cpu", init_scale=8)
        before, last = copy.deepcopy(module.state_dict()), list(module.discriminator.parameters())[-1]
        last.register_hook(lambda gradient: gradient * (math.inf if overflow else 1))
        trainer = plain_trainer(max_steps=steps, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
        trainer.fit(module, one(clip()), ckpt_path=resume)
        trainer.save_checkpoint("last.ckpt")
        changed = {key.split(".")[0] for key, value in module.state_dict().items() if not value.equal(before[key])}
        return changed, [trainer.callback_metrics[key] for key in ("loss_scale", "disc_loss_scale")]

    assert trained(2, overflow=True) == ({"network"}, [8, 4])
    assert trained(3, overflow=False, resume="last.ckpt") == ({"network", "discriminator"}, [8, 2])
