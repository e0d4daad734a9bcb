"""Networks of a user's own, and what each network decides."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from litloom.lit_models import UserError, WarpingNetwork, WorldModel, WorldNetwork, WorldTransformer, WorldUNet
from litloom.lit_models.world.inference.sampling import SamplerState
from support.running import assert_identical, plain_trainer
from support.world import random_batch, random_model


@dataclass(frozen=True)
class Memory:
    hidden: torch.Tensor
    first: torch.Tensor
    count: torch.Tensor


class Recurrent(WorldNetwork):
    """Its state has trained activations, a tensor that is carried over, and integers."""

    samples = False

    def adapt(self, data):
        self.read = nn.Conv2d(2 * data.channels, data.channels, 3, padding=1)
        self.steer = nn.Linear(data.action_dim, data.channels)
        return data

    def update(self, state, frames):
        frame = frames.latents[:, 0]
        if state is None:
            state = Memory(frame, self.read(torch.cat([frame, frame], 1)), torch.zeros(len(frame), dtype=torch.long))
        hidden = self.read(torch.cat([state.hidden, frame], 1)).tanh()
        return Memory(hidden, state.first, state.count + 1)

    def predict(self, state, frames):
        steering = self.steer(frames.controls.action[:, 0])[..., None, None]
        return (state.hidden * steering + state.first / state.count.view(-1, 1, 1, 1))[:, None]


class OnlyForward(nn.Module):
    """A plain module with the arguments of `WorldTransformer.forward`."""

    def __init__(self):
        super().__init__()
        self.inner = WorldTransformer()

    def adapt(self, data):
        return self.inner.adapt(data)

    def forward(self, latents, timestep, controls, memory=(), remember=False, chunks=()):
        return self.inner(latents, timestep, controls, memory, remember, chunks)


def float_batch(frames):
    return {key: value.float() for key, value in random_batch(frames).items()}


@pytest.mark.parametrize("network", [WorldUNet, WarpingNetwork, Recurrent, OnlyForward])
def test_a_network_trains_and_samples_with_no_other_setting(network):
    batch = float_batch(4)
    model = WorldModel(network())
    trainer = plain_trainer(max_steps=2)
    trainer.fit(model, DataLoader([batch], batch_size=None))
    trainer.save_checkpoint("saved.ckpt")
    loaded = WorldModel.load_from_checkpoint("saved.ckpt", network=network())
    assert loaded.chunking == model.chunking
    assert_identical(*(torch.cat(list(one.rollout(batch["video"][:, :1], 4, batch, 2)), 1) for one in (model, loaded)))


def test_a_setting_that_a_network_cannot_work_with_is_refused():
    with pytest.raises(UserError, match="WorldUNet needs chunk_latent_num: 1, and it is 4"):
        WorldModel(WorldUNet(), chunk_latent_num=4)
    with pytest.raises(UserError, match="WarpingNetwork needs recent_chunks: 2, and it is 1"):
        WorldModel(WarpingNetwork(frames=4), recent_chunks=1)
    with pytest.raises(UserError, match="Recurrent takes no LoRA"):
        WorldModel(Recurrent(), lora_rank=2, init_from="weights")
    with pytest.raises(UserError, match=r"Derive it from litloom\.lit_models\.WorldNetwork"):
        WorldModel(nn.Module())


def test_a_network_that_is_trained_by_regression_runs_once_for_a_frame():
    batch = random_batch(3)
    model = random_model(batch, Recurrent())
    calls = []
    model.network.steer.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(model(batch, seed=0), model(batch, seed=1))
    assert len(calls) == 2 * 2


def test_regression_never_shows_a_network_its_target():
    class Cheat(Recurrent):
        def predict(self, state, frames):
            return frames.latents

    batch = random_batch(3)
    assert random_model(batch, Cheat()).loss(batch) > 1


@pytest.mark.parametrize("frames", [2, 3, 9])
def test_the_backward_sweep_gives_a_recurrent_state_its_exact_gradients(frames):
    batch = random_batch(frames)
    model = random_model(batch, Recurrent())
    network = model.network
    controls = model.normalizer.controls(batch)
    clip_pass = model.training_pass(batch, lambda *shapes: [torch.randn(shape) for shape in shapes], 0, 0)
    for errors in clip_pass.errors_in_parts():
        errors.sum().backward()

    state = None
    total = 0
    clip = clip_pass.clip.context._replace(controls=controls)
    for frame in range(1, frames):
        state = network.update(state, clip.select(slice(frame - 1, frame)))
        true = clip.select(slice(frame, frame + 1))
        total = total + (network.predict(state, true) - true.latents).square().mean(dim=(1, 2, 3, 4)).sum()
    expected = torch.autograd.grad(total, list(network.parameters()))
    torch.testing.assert_close([parameter.grad for parameter in network.parameters()], list(expected))


def test_a_state_of_any_type_is_repeated_by_row():
    batch = random_batch(4)
    model = random_model(batch, Recurrent())
    sampler = model.sampler()
    controls = model.normalizer.controls(batch)
    state = SamplerState((0, 1))
    for frame in range(3):
        given = {"video": batch["video"][:, frame : frame + 1]}
        _, state = sampler.step(state, given, 1, controls.frames(slice(frame, frame + 1)))
    last = controls.frames(slice(3, 4))
    nothing = batch["video"][:, :0]
    single, _ = sampler.step(state, {"video": nothing}, 1, last)
    doubled = last.apply(lambda values: values.repeat_interleave(2, 0))
    twice, _ = sampler.step(state.repeated(2), {"video": nothing.repeat_interleave(2, 0)}, 1, doubled)
    torch.testing.assert_close(twice["video"], single["video"].repeat_interleave(2, 0))


def test_a_plain_module_with_the_transformers_forward_gives_the_transformers_results():
    batch = random_batch(9)
    results = []
    for network, layerwise in ((WorldTransformer, False), (OnlyForward, True)):
        torch.manual_seed(0)
        model = random_model(batch, network(), chunk_latent_num=2, memory_window_size=2, layerwise=layerwise)
        plain_trainer(max_steps=1, precision="64-true").fit(model, DataLoader([batch], batch_size=None))
        results.append(torch.cat(list(model.rollout(batch["video"][:, :1], 9, batch, steps=2)), 1))
    assert_identical(*results)
    assert all(key.startswith(("network.inner.", "normalizer.")) for key in model.state_dict())


def test_a_prediction_of_the_wrong_shape_is_refused_and_not_broadcast():
    class NoTimeAxis(Recurrent):
        def predict(self, state, frames):
            return super().predict(state, frames)[:, 0]

    batch = random_batch(3)
    with pytest.raises(UserError, match=r"predicted \[2, 3, 3, 4\] for frames \[2, 1, 3, 3, 4\]"):
        random_model(batch, NoTimeAxis()).loss(batch)


def test_a_recomputed_update_draws_the_same_dropout_and_may_assign_to_its_state():
    masks = {}

    class WithDropout(Recurrent):
        def update(self, state, frames):
            state = state or {"hidden": torch.view_as_complex(frames.latents.new_zeros(2, 3, 3, 4, 2))}
            mask = nn.functional.dropout(torch.ones_like(frames.latents[:, 0]))
            assert torch.equal(masks.setdefault(frames.latents.sum().item(), mask), mask)
            read = self.read(torch.cat([mask, frames.latents[:, 0]], 1))
            state["hidden"] = 1j * state["hidden"] + read
            return state

        def predict(self, state, frames):
            return state["hidden"].real[:, None]

    batch = random_batch(8)
    model = random_model(batch, WithDropout())
    plain_trainer(max_steps=1, precision="64-true").fit(model, DataLoader([batch], batch_size=None))
    assert len({mask.numpy().tobytes() for mask in masks.values()}) == 7


def test_a_state_without_the_batch_first_is_named_when_it_is_copied():
    batch = random_batch(2)
    model = random_model(batch, Recurrent())
    _, state = model.sampler().step(SamplerState((0, 1)), batch, 2, model.normalizer.controls(batch))
    with pytest.raises(UserError, match=r"tensor \[1, 2, 5\] for a batch of 2"):
        state._replace(network_state=torch.zeros(1, 2, 5)).repeated(3)


def test_an_override_that_would_never_run_is_refused():
    class OwnForward(WorldUNet):
        def forward(self, *args):
            return args

    class OwnLoss(WorldModel):
        def loss(self, batch):
            return 2 * super().loss(batch)

    with pytest.raises(UserError, match="OwnForward defines forward, which is never called"):
        WorldModel(OwnForward())
    with pytest.raises(UserError, match="Override training_step too"):
        plain_trainer(max_steps=1).fit(OwnLoss(), DataLoader([float_batch(3)], batch_size=None))
