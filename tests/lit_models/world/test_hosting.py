"""`WorldModel.loss` inside someone else's module."""

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from torch.utils.data import DataLoader

from litloom.lit_models import Simulator, UserError, WorldModel, WorldTransformer, WorldUNet
from support.running import litloom, plain_trainer
from support.world import random_batch, random_model


class Host(LightningModule):
    def __init__(self, world, example):
        super().__init__()
        self.world = world
        self.world.build(example)

    def training_step(self, batch, batch_idx):
        return self.world.loss(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


def still_clips():
    return {"video": torch.randn(16, 1, 2, 2, 2).repeat(1, 3, 1, 1, 1)}


@pytest.mark.parametrize("settings", [{}, {"self_forcing_start": 10, "activation_checkpointing": True}])
def test_a_host_trains_it_under_its_own_optimizer(settings):
    host = Host(WorldModel(**settings), still_clips())
    held_out = still_clips()

    def held_out_loss():
        torch.manual_seed(0)
        return host.eval().world.loss(held_out).item()

    before = held_out_loss()
    plain_trainer(max_steps=40).fit(host.train(), DataLoader([still_clips() for _ in range(40)], batch_size=None))
    assert held_out_loss() < 0.8 * before


def test_what_a_host_trained_is_saved_with_the_range_of_its_actions():
    batch = {"video": torch.randn(2, 3, 3, 4, 4), "action": torch.arange(6.0).view(2, 3, 1)}
    host = Host(WorldModel(WorldUNet(4), vae="pooling"), batch)
    plain_trainer(max_steps=2).fit(host, DataLoader([batch], batch_size=None))
    host.world.save_checkpoint("world.ckpt")
    assert litloom("export", "--ckpt", "world.ckpt", "--out", "export") == 0
    sim = Simulator.from_pretrained("export")
    assert torch.equal(sim.model(batch), host.world(batch))
    assert np.concatenate(sim.action_reader.range).tolist() == [0, 5]


class Gradients(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.found = [parameter.grad.clone() for parameter in module.parameters()]


@pytest.mark.parametrize(
    "settings",
    [
        {"chunk_latent_num": 2, "memory_window_size": 1, "flow_loss_weight": 0.5},
        {"chunk_latent_num": 2, "layerwise": True, "memory_noise": (0.1, 0.2), "action_dropout": 0.5},
        {"chunk_latent_num": 1, "memory_selection": "overlap", "recent_chunks": 1},
        {"self_forcing_start": 0, "prediction": "clean", "patch_loss_share": 0.5, "latent_jitter": 0.2},
    ],
)
def test_its_gradients_are_those_of_our_own_training_step(settings):
    batch = random_batch(7) | {"frame_mask": torch.arange(7) < torch.tensor([[7], [5]])}
    model = random_model(batch, lr=0, **settings)

    def noise(batch_idx, *shapes):
        torch.manual_seed(0)
        torch.randint(2**31, ())  # `loss` first draws the position of self forcing.
        return [torch.randn(shape, dtype=torch.float32) for shape in shapes]

    model.noise = noise
    gradients = Gradients()
    trainer = plain_trainer(max_steps=1, precision="64-true", callbacks=[gradients])
    trainer.fit(model, DataLoader([batch], batch_size=None))
    torch.manual_seed(0)
    loss = model.loss(batch)
    assert loss.item() == pytest.approx(trainer.callback_metrics["loss"].item(), rel=1e-6)
    torch.testing.assert_close(
        list(torch.autograd.grad(loss, model.parameters())), gradients.found, rtol=1e-6, atol=1e-9
    )


def test_build_loads_the_initial_weights_at_their_own_sizes():
    batch = still_clips()
    first = WorldModel(WorldTransformer(num_layers=1), lr=1e-2, warmup_steps=1)
    trainer = plain_trainer(max_steps=2)
    trainer.fit(first, DataLoader([batch], batch_size=None))
    trainer.save_checkpoint("first.ckpt")
    second = WorldModel(init_from="first.ckpt")
    second.build(batch)
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_what_a_host_would_leave_undone_is_refused():
    batch = still_clips()
    with pytest.raises(UserError, match=r"Call build\(example_batch\)"):
        WorldModel().loss(batch)
    for settings, message in (({"ema_decay": 0.9}, "updates its EMA"), ({"self_forcing_start": 5}, "step=")):
        model = WorldModel(WorldUNet(4), **settings)
        model.build(batch)
        with pytest.raises(UserError, match=message):
            model.loss(batch)
