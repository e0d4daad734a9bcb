"""The fast chunked step and cached sampling, against uncached passes in float64."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader

from litloom.lit_models import WorldTransformer
from litloom.lit_models.core.randomness import derive_seed, normal_rows
from support.running import plain_trainer
from support.world import chunk_numbers, predict_chunk, random_batch, random_model

CASES = {
    "published": ({}, 10),
    "one chunk": ({}, 3),
    "rolling window": ({"chunk_latent_num": 2, "memory_window_size": 2, "clean_timestep": 14}, 11),
    "all history": ({"chunk_latent_num": 1, "memory_window_size": 1, "select_window_out_flag": False}, 5),
    "demo": (
        {
            "memory_window_size": 1,
            "lone_first_frame": True,
            "prediction": "clean",
            "sigma_distribution": "logit_normal",
        },
        11,
    ),
    "overlap": ({"chunk_latent_num": 2, "memory_selection": "overlap", "recent_chunks": 1, "overlap_radius": 30}, 13),
    "overlap, lone frame, noisy memory": (
        {
            "chunk_latent_num": 2,
            "memory_selection": "overlap",
            "recent_chunks": 2,
            "lone_first_frame": True,
            "memory_noise": (0.016, 0.5),
        },
        14,
    ),
    "noisy memory, recomputed": (
        {"chunk_latent_num": 2, "memory_noise": (0.016, 0.5), "clean_timestep": 14, "activation_checkpointing": True},
        7,
    ),
    "weighted, σ by chunk": ({"chunk_latent_num": 3, "sigma_per_chunk": True, "flow_loss_weight": 0.3}, 7),
}


class Capture(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        shape = batch["video"].shape
        draws = module.noise(
            0, shape[:2], shape, shape[:2], (len(batch["video"]), 2), *[shape] * bool(module.hparams.memory_noise)
        )
        self.normal, self.noise, self.memory_normal, _, *self.context_noise = (draw.double() for draw in draws)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.gradients = {name: parameter.grad.clone() for name, parameter in module.named_parameters()}


def fast_step(model, batch):
    """One real training step that leaves the weights alone: its loss, gradients and noise."""
    capture = Capture()
    trainer = plain_trainer(max_steps=1, precision="64-true", callbacks=[capture])
    trainer.fit(model, DataLoader([batch], batch_size=None))
    return trainer.callback_metrics["loss"].item(), capture


def slow_loss(model, batch, capture):
    hp, x = model.hparams, batch["video"]
    chunk_of = chunk_numbers(model, x.shape[1])
    scored = batch["i2v_mask"] * batch.get("frame_mask", 1)
    draws = capture.normal[:, [chunk_of.index(chunk) if hp.sigma_per_chunk else 0 for chunk in chunk_of]]
    u = draws.sigmoid()
    sigma = 3 * u / (1 + 2 * u) if hp.sigma_distribution == "logit_normal" else (1 + (draws / 2**0.5).erf()) / 2
    s = (sigma * scored)[..., None, None, None]
    noisy, timestep = (1 - s) * x + s * capture.noise, torch.where(scored > 0, 1000 * sigma, hp.clean_timestep)
    target = capture.noise - x if hp.prediction == "velocity" else x
    remembered, total = (x, torch.full_like(timestep, hp.clean_timestep)), 0
    if hp.memory_noise:
        u = (1 + (capture.memory_normal[:, [chunk_of.index(chunk) for chunk in chunk_of]] / 2**0.5).erf()) / 2
        level = (0.016 + 0.484 * u) * scored
        noised = x + level[..., None, None, None] * (capture.context_noise[0] - x)
        remembered = noised, torch.where(scored > 0, 1000 * level, hp.clean_timestep)
    for chunk in sorted(set(chunk_of)):
        output, own = predict_chunk(model, batch, remembered, noisy, timestep, chunk_of, chunk)
        total = total + ((output - target[:, own]).square().mean((2, 3, 4)) * scored[:, own]).sum()
    return hp.flow_loss_weight * total / scored.sum()


def assert_step_is_exact(model, batch):
    loss, capture = fast_step(model, batch)
    expected = slow_loss(model, batch, capture)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-6)
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert all(gradient.any() for gradient in gradients.values())
    # The frame count that the gradients are divided by is a float32.
    torch.testing.assert_close(capture.gradients, gradients, rtol=3e-7, atol=1e-11)


@pytest.mark.parametrize(("settings", "frames"), CASES.values(), ids=CASES)
@pytest.mark.parametrize("layerwise", [False, True])
def test_loss_and_gradients_equal_the_slow_loop(settings, frames, layerwise):
    batch = random_batch(frames, labels=frames % 2)
    assert_step_is_exact(random_model(batch, lr=0, layerwise=layerwise, **settings), batch)


@pytest.mark.parametrize("seed", range(12))
def test_the_layerwise_pass_equals_the_chunked_one(seed):
    """Past the window, with cameras, text, padding, given frames, dropout and memory noise."""
    rng = random.Random(seed)
    frames, given = rng.randint(9, 14), rng.choice([0, 1, 4])
    batch = random_batch(frames, size=3, labels=seed % 2) | {"given_frames": given}
    batch |= {"text": torch.randn(3, 4, 6).double(), "text_mask": torch.arange(4) < torch.tensor([[4], [1], [2]])}
    batch |= {"frame_mask": torch.arange(frames) < torch.tensor([[frames], [rng.randint(5, frames)], [6]])}
    settings = {"chunk_latent_num": rng.randint(1, 3), "memory_window_size": rng.randint(1, 2), "lr": 0}
    settings |= {
        name: rng.random() < 0.5 for name in ("lone_first_frame", "sigma_per_chunk", "activation_checkpointing")
    }
    settings |= {"memory_noise": (0.016, 0.5), "caption_dropout": 0.3, "action_dropout": 0.3, "clean_timestep": 14}
    results = []
    for layerwise in (False, True):
        torch.manual_seed(seed)
        model, calls = random_model(batch, layerwise=layerwise, **settings), []
        model.network.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        loss, capture = fast_step(model, batch)
        assert (len(calls) == 1) == layerwise
        results.append((loss, capture.gradients))
    assert results[1][0] == pytest.approx(results[0][0], rel=1e-6)
    torch.testing.assert_close(results[1][1], results[0][1], rtol=1e-9, atol=1e-12)


def test_a_chunk_of_given_frames_and_a_short_episode_are_exact_too():
    batch = random_batch(9)
    batch["i2v_mask"] = (torch.arange(9) >= 3).expand(2, -1).double()
    batch["frame_mask"] = torch.arange(9) < torch.tensor([[9], [5]])
    assert_step_is_exact(random_model(batch, lr=0, chunk_latent_num=2), batch)


def test_padding_changes_nothing():
    batch = random_batch(8) | {"frame_mask": (torch.arange(8) < 6).expand(2, -1)}
    other = {key: torch.cat([batch[key][:, :6], value[:, 6:]], 1) for key, value in random_batch(8).items()}
    model = random_model(batch, lr=0)
    (loss, first), (other_loss, second) = fast_step(model, batch), fast_step(model, batch | other)
    assert loss == other_loss
    torch.testing.assert_close(first.gradients, second.gradients, rtol=0, atol=1e-14)


def test_a_clip_of_only_given_frames_leaves_the_weights_alone():
    batch = random_batch(5) | {"i2v_mask": torch.zeros(2, 5)}
    model = random_model(batch)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    assert fast_step(model, batch)[0] == 0
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


def test_the_work_grows_with_the_clip_and_not_with_the_window():
    batch = random_batch(64, size=1)
    model, frames = random_model(batch, lr=0), []
    model.network.register_forward_pre_hook(lambda _, args: frames.append(args[0].shape[1]))
    fast_step(model, batch)
    assert sum(frames) == 64 + 60 + 52


@pytest.mark.parametrize("given", [1, 5])
@pytest.mark.parametrize("case", ["published", "rolling window", "demo", "overlap"])
def test_cached_sampling_equals_uncached_passes_under_the_training_mask(case, given):
    settings, frames = CASES[case]
    batch = random_batch(frames)
    model = random_model(batch, **settings)
    chunk_of, x = chunk_numbers(model, frames), batch["video"].clone()
    generate = (torch.arange(frames) >= given).expand(2, -1)
    for chunk in sorted(set(chunk_of)):
        own = [frame for frame in range(frames) if chunk_of[frame] == chunk]
        seeds = [derive_seed(3 + row, "rollout", own[0]) for row in range(2)]
        new = generate[:, own, None, None, None]
        x[:, own] = torch.where(
            new, normal_rows(seeds, 2 * x[0, own].numel(), x.device).view(2, 2, *x[0, own].shape)[:, 0], x[:, own]
        )
        for sigma, lower in pairwise([1, 10 / 11, 5 / 7, 0]):
            timestep = torch.where(generate, torch.tensor(1000 * sigma, dtype=x.dtype), model.hparams.clean_timestep)
            with torch.no_grad():
                output, _ = predict_chunk(
                    model,
                    batch,
                    (x, torch.full_like(timestep, model.hparams.clean_timestep)),
                    x,
                    timestep,
                    chunk_of,
                    chunk,
                )
            velocity = output if model.hparams.prediction == "velocity" else (x[:, own] - output) / sigma
            x[:, own] += (lower - sigma) * velocity * new
    sampled = torch.cat(list(model.rollout(batch["video"][:, :given], frames, batch, steps=3, seed=3)), 1)
    torch.testing.assert_close(sampled, x, rtol=0, atol=1e-9)


@pytest.mark.parametrize("labels", [False, True])
def test_the_passes_never_wait_for_the_host_or_leave_the_device(labels):
    """Meta tensors have no values to read, and do not mix with the CPU's."""
    batch = random_batch(11, labels=labels) | {"frame_mask": torch.ones(2, 11), "action_mask": torch.ones(2, 11)}
    batch |= {"text": torch.randn(2, 3, 6)}
    everything = {"memory_noise": (0.1, 0.5), "caption_dropout": 0.5, "action_dropout": 0.5, "recent_chunks": 1}
    everything["memory_selection"] = "overlap" if labels else "window"
    model = random_model(batch, WorldTransformer(label_embedding="sinusoid"), chunk_latent_num=2, **everything).to(
        "meta"
    )

    def draw(*shapes):
        return [torch.empty(shape, device="meta") for shape in shapes]

    clip_pass = model.training_pass({key: value.to("meta") for key, value in batch.items()}, draw, 0, 0)
    for errors in clip_pass.errors_in_parts():
        errors.sum().backward()
    replace(clip_pass, layerwise=True).errors().sum().backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())
