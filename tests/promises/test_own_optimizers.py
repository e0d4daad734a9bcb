"""A subclass may override `configure_optimizers`."""

import pytest
import torch
from lightning.pytorch import seed_everything
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader

from litloom.lit_models import OptimizerConfig, TrainingModule, UserError
from support.running import assert_identical, plain_trainer

POINTS = DataLoader(torch.arange(12.0).view(6, 2) / 10, batch_size=1)


class Line(TrainingModule):
    pipeline = "line"

    def __init__(self, make, accumulate=1):
        super().__init__(accumulate)
        seed_everything(0, verbose=False)
        self.network = nn.Linear(2, 1)
        self.make = make

    def training_step(self, batch, batch_idx):
        loss = self.network(batch).square().mean()
        self.add_gradients(loss)
        self.finish_batch({"loss": loss})

    def configure_optimizers(self):
        return self.make(self)


def sgd_with(interval):
    def make(module):
        optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)
        scheduler = {"scheduler": StepLR(optimizer, 1, 0.5), "interval": interval}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    return make


@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_an_optimizer_and_its_scheduler_equal_a_plain_loop(interval):
    module = Line(sgd_with(interval), accumulate=2)
    plain_trainer(max_epochs=2).fit(module, POINTS)

    reference = Line(None)
    made = sgd_with(interval)(reference)
    for _ in range(2):
        for pair in POINTS.dataset.split(2):
            made["optimizer"].zero_grad()
            reference.network(pair).square().mean().backward()
            made["optimizer"].step()
            if interval == "step":
                made["lr_scheduler"]["scheduler"].step()
        if interval == "epoch":
            made["lr_scheduler"]["scheduler"].step()
    torch.testing.assert_close(module.state_dict(), reference.state_dict())


class Declared(Line):
    def optimizer_configs(self):
        return [OptimizerConfig(self.network, lr=0.1, gradient_clip_val=0.01)]


def ours_with_scheduler(module):
    (optimizer,) = TrainingModule.configure_optimizers(module)
    return [optimizer], [{"scheduler": StepLR(optimizer, 1, 0.5), "interval": "step"}]


@pytest.mark.parametrize("make", [sgd_with("step"), ours_with_scheduler])
def test_it_resumes_exactly(make):
    def train(epochs, resume=None):
        module = Declared(make)
        trainer = plain_trainer(max_epochs=epochs)
        trainer.fit(module, POINTS, ckpt_path=resume)
        trainer.save_checkpoint("saved.ckpt")
        assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.1 * 0.5 ** (6 * epochs))
        return module.state_dict()

    whole = train(2)
    train(1)
    assert_identical(train(2, "saved.ckpt"), whole)


def test_the_modules_clipping_applies_and_frozen_parameters_stay():
    module = Declared(lambda module: torch.optim.SGD(module.parameters(), 1.0))
    before = module.network.weight.clone()
    module.network.bias.requires_grad_(False)
    plain_trainer(max_steps=1).fit(module, POINTS)
    assert (module.network.weight - before).norm().item() == pytest.approx(0.01, rel=1e-3)
    assert module.network.bias.grad is None


def test_a_wrong_number_of_optimizers_and_a_scheduler_without_its_metric_are_refused():
    def two(module):
        return [torch.optim.SGD([parameter], 0.1) for parameter in module.parameters()]

    def plateau(module):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        return [optimizer], [ReduceLROnPlateau(optimizer)]

    with pytest.raises(UserError, match="trains with 1 optimiser"):
        plain_trainer(max_steps=1).fit(Declared(two), POINTS)
    with pytest.raises(UserError, match="ReduceLROnPlateau"):
        plain_trainer(max_steps=1).fit(Declared(plateau), POINTS)


def test_every_module_trains_with_torchs_adam(pipeline, monkeypatch):
    def configure_optimizers(self):
        return [torch.optim.Adam(config.network.parameters(), 0.002) for config in self.optimizer_configs()]

    module = pipeline.module()
    monkeypatch.setattr(type(module), "configure_optimizers", configure_optimizers)
    trainer = plain_trainer(max_steps=2)
    trainer.fit(module, DataLoader([pipeline.sample()]))
    assert any(trainer.optimizers[0].state.values())
    assert 0.002 in [pytest.approx(value.item()) for value in trainer.callback_metrics.values()]
