"""`build` and `loss` of the VAE, the detector and the manual's example, in a training loop that is not ours."""

import copy
import warnings

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from new_pipeline import PointFlow
from torch.utils.data import DataLoader

from litloom.lit_models import PPO, InterventionPolicy, LightAutoencoder, RiskDetector, UserError, VideoVAE
from litloom.lit_models.video_vae import perceptual
from support.running import assert_identical, plain_trainer
from support.wan import small_wan


def vae(**settings):
    return VideoVAE(LightAutoencoder(width=8), disc_weight=0, **settings)


def videos():
    return {"video": torch.rand(2, 3, 5, 16, 16) * 2 - 1}


def turns():
    return {
        "context": ["hello", "a b c d e f g h i j", "why"],
        "response": ["fine", "k l m n o p q", "go away"],
        "level": torch.tensor([0, 3, 4]),
        "category": torch.tensor([-100, 1, 2]),
    }


PIPELINES = {
    "video_vae": (lambda **more: vae(kl_weight=0.01, logvar=-0.4, learn_logvar=True, **more), videos),
    "detector": (lambda **more: RiskDetector(max_tokens=8, **more), turns),
    "example": (PointFlow, lambda: {"points": torch.randn(64, 2) + 3}),
}
each_pipeline = pytest.mark.parametrize(("make", "make_batch"), PIPELINES.values(), ids=PIPELINES)


def loader(batch):
    return DataLoader([batch], batch_size=None)


def gradients(module):
    return {name: parameter.grad.clone() for name, parameter in module.named_parameters()}


def saved(module, batch):
    trainer = plain_trainer(max_steps=1)
    trainer.fit(module, loader(batch), loader(batch))
    trainer.save_checkpoint("start.ckpt")
    return "start.ckpt"


class Host(LightningModule):
    def __init__(self, part):
        super().__init__()
        self.part = part

    def training_step(self, batch, batch_idx):
        return self.part.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("held_out", self.part.loss(batch), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


@each_pipeline
def test_loss_has_the_value_and_the_gradients_of_the_training_step(make, make_batch, monkeypatch):
    class Capture(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            self.gradients = gradients(module)

    def global_noise(batch_idx, *shapes):
        torch.manual_seed(1)
        return [torch.randn(shape) for shape in shapes]

    # `randn_like` fills a tensor that is not contiguous in another order.
    monkeypatch.setattr(torch, "randn_like", lambda tensor: torch.randn(tensor.shape))
    batch = make_batch()
    ours = make()
    part = copy.deepcopy(ours)
    ours.noise = global_noise
    capture = Capture()
    trainer = plain_trainer(max_steps=1, callbacks=[capture])
    trainer.fit(ours, loader(batch))

    part.build(batch)
    torch.manual_seed(1)
    loss = part.loss(batch)
    loss.backward()
    key = "vae_loss" if isinstance(part, VideoVAE) else "loss"
    assert loss.shape == ()
    assert loss.item() == pytest.approx(trainer.callback_metrics[key].item())
    torch.testing.assert_close(gradients(part), capture.gradients)


@each_pipeline
def test_a_host_learns(make, make_batch):
    batch = make_batch()
    part = make()
    part.build(batch)
    before = part.loss(batch).item()
    trainer = plain_trainer(max_steps=40, check_val_every_n_epoch=40)
    trainer.fit(Host(part), loader(batch), loader(batch))
    assert trainer.callback_metrics["held_out"] < 0.7 * before


@pytest.mark.parametrize("name", ["video_vae", "detector"])
def test_build_loads_init_from_and_loss_will_not_run_before_it(name):
    make, make_batch = PIPELINES[name]
    batch = make_batch()
    start = make()
    part = make(init_from=saved(start, batch))
    with pytest.raises(UserError, match=r"Call build\("):
        part.loss(batch)
    part.build(batch)
    assert_identical(part.state_dict(), start.state_dict())


def test_build_gives_the_optimiser_wans_network():
    wan = small_wan()
    wan.register_to_config(latents_mean=[0.0] * 4, latents_std=[1.0] * 4)
    wan.save_pretrained("wan")
    part = VideoVAE(disc_weight=0, init_from="./wan")
    part.build(videos())
    parameters = list(part.parameters())
    part.loss(videos()).backward()
    assert all(parameter.grad is not None for parameter in parameters)


@pytest.mark.parametrize("method", ["build", "loss"])
@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (VideoVAE, "disc_weight=0"),
        (lambda: vae(ema_decay=0.9), "ema_decay=None"),
        (PPO, "PPO has no loss of a batch"),
        (InterventionPolicy, "InterventionPolicy has no loss of a batch"),
    ],
)
def test_what_a_host_cannot_train_is_refused(make, remedy, method):
    with pytest.raises(UserError, match=remedy):
        getattr(make(), method)(videos())


def test_a_run_with_a_discriminator_and_an_ema_can_start_a_part():
    start = VideoVAE(LightAutoencoder(width=8), ema_decay=0.9, disc_start=0, disc_warmup=0)
    part = vae(init_from=saved(start, videos()))
    part.build(videos())
    assert part.fingerprint() == start.fingerprint()


def test_the_vaes_loss_has_its_perceptual_term_and_forgets_the_old_psnr(monkeypatch):
    class Constant(torch.nn.Linear):
        def forward(self, frames, truth):
            return torch.full((len(frames),), 100.0)

    monkeypatch.setattr(perceptual, "ResNetDistance", lambda: Constant(1, 1))
    part = vae(perceptual="resnet", perceptual_weight=2)
    part.validation_psnr = 30.0
    assert 200 < part.loss(videos()) < 210
    assert part.validation_psnr is None


def test_a_detector_that_a_host_trained_warns_until_it_is_calibrated():
    detector = RiskDetector()
    detector.calibrate(turns())
    detector.loss(turns())
    with pytest.warns(UserWarning, match="not calibrated"):
        detector.assess(["a"], ["b"])

    detector.loss(turns())
    detector.calibrate(turns())
    with torch.no_grad():
        detector.loss(turns())
    with warnings.catch_warnings(action="error"):
        detector.assess(["a"], ["b"])
    assert detector.calibrated
    assert (detector.temperatures != 1).all()
