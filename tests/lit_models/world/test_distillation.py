"""The two stages against slow, obvious versions of them, in float64."""

from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader

from litloom.lit_models import WorldDistiller, WorldModel
from litloom.lit_models.world.batch import Frames
from litloom.lit_models.world.distillation.consistency import neighbouring_levels
from litloom.lit_models.world.distillation.distribution_matching import matching_levels
from litloom.lit_models.world.distillation.rollout import roll_out
from litloom.lit_models.world.distillation.stages import DistillationStages
from litloom.lit_models.world.evaluation.energy_score import energy_score
from litloom.lit_models.world.inference.sampling import SamplerState
from support.mixture import exact_teacher, mixture_clips
from support.running import plain_trainer
from support.world import random_batch, random_model

GUIDANCE = 2.5
TEACHERS = {
    "window": {"memory_window_size": 2},
    "layerwise": {"memory_window_size": 1, "layerwise": True, "lone_first_frame": True, "prediction": "clean"},
    "retrieval": {"memory_selection": "overlap", "recent_chunks": 1, "memory_noise": (0.1, 0.4), "clean_timestep": 14},
}


def draw(*shapes):
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def distiller_of(batch, teacher_settings, **settings):
    """Its networks all differ, and its passes run without a trainer."""
    teacher = random_model(batch, chunk_latent_num=2, action_dropout=0.1, guidance=GUIDANCE, **teacher_settings)
    teacher.save_checkpoint("teacher.ckpt")
    model = WorldDistiller("teacher.ckpt", **settings)
    model.build(batch)
    with torch.no_grad():
        for parameter in model.double().parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    model.noise = lambda _, *shapes, stream=None: draw(*shapes)
    model.add_gradients = lambda loss, _: loss.backward()
    return model


def plain_estimate(model, network, context, noisy, sigma, steered=True):
    """Run each chunk on its own, with a state that is built anew."""
    controls = context.controls._replace(steered=torch.full((len(noisy),), steered))
    context = context._replace(controls=controls)
    estimates = []
    for chunk, state in model.chunking.states(network, context):
        level = sigma[:, chunk]
        timestep = torch.where(level > 0, 1000 * level, model.hparams.clean_timestep)
        output = network.predict(state, Frames(noisy[:, chunk], timestep, controls.frames(chunk)))
        if model.hparams.prediction == "velocity":
            output = noisy[:, chunk] - level[..., None, None, None] * output
        estimates.append(output)
    return torch.cat(estimates, dim=1)


def plain_guided(model, context, noisy, sigma):
    steered = plain_estimate(model, model.teacher, context, noisy, sigma)
    unsteered = plain_estimate(model, model.teacher, context, noisy, sigma, steered=False)
    return unsteered + GUIDANCE * (steered - unsteered)


def assert_gradients_are_of(loss, network):
    parameters = [parameter for parameter in network.parameters() if parameter.grad is not None]
    assert len(parameters) > 20
    for parameter, expected in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        torch.testing.assert_close(parameter.grad, expected)


@pytest.mark.parametrize("kind", TEACHERS)
def test_the_first_stage_matches_the_students_estimate_to_the_emas_one_euler_step_later(kind):
    batch = random_batch(11)
    model = distiller_of(batch, TEACHERS[kind], consistency_levels=3)
    clip = model.criterion.noised(batch, model.normalizer, draw)
    logged = model._train_consistency(clip)

    is_generated = clip.generate[..., None, None, None]
    upper = torch.ceil(3 * clip.sigma) / 3
    lower = (upper - 1 / 3).clamp_min(0)
    sigma = 5 * upper / (1 + 4 * upper)
    next_sigma = 5 * lower / (1 + 4 * lower)
    assert (next_sigma[clip.generate] == 0).any()
    level = sigma[..., None, None, None]
    next_level = next_sigma[..., None, None, None]
    noisy = (1 - level) * clip.clean + level * clip.noise
    with torch.no_grad():
        velocity = (noisy - plain_guided(model, clip.context, noisy, sigma)) / level
        stepped = torch.where(is_generated, noisy + (next_level - level) * velocity, noisy)
        # A generated frame that reaches level 0 keeps timestep 0, which need not be that of a given frame.
        timestep_level = torch.where(clip.generate, next_sigma.clamp_min(1e-300), 0)
        target = plain_estimate(model, model.ema, clip.context, stepped, timestep_level)
        target = torch.where(next_level > 0, target, stepped)
    estimate = plain_estimate(model, model.network, clip.context, noisy, sigma)
    squares = (estimate - target).square().mean(dim=(2, 3, 4))[clip.generate]
    loss = (((squares + 1e-6).sqrt() - 1e-3) / sigma[clip.generate]).sum() / clip.generate.numel()

    torch.testing.assert_close(logged, loss)
    assert_gradients_are_of(loss, model.network)
    assert all(parameter.grad is None for parameter in model.critic.parameters())


@pytest.mark.parametrize("kind", TEACHERS)
def test_the_second_stage_moves_the_rollout_by_the_difference_of_the_two_estimates(kind):
    batch = random_batch(11)
    model = distiller_of(batch, TEACHERS[kind], rollout_chunks=3)
    rollout = model._roll_out(model.criterion.noised(batch, model.normalizer, draw), 0)
    model._match_distribution(rollout)

    clip = rollout.clip
    level = clip.sigma[..., None, None, None]
    noisy = (1 - level) * clip.clean + level * clip.noise
    with torch.no_grad():
        by_teacher = plain_guided(model, clip.context, noisy, clip.sigma)
        by_critic = plain_estimate(model, model.critic, clip.context, noisy, clip.sigma)
    scale = (clip.clean - by_teacher).abs().mean(dim=(2, 3, 4), keepdim=True)
    target = (clip.clean - (by_critic - by_teacher) / scale)[clip.generate]
    generated = plain_estimate(model, model.network, clip.context, *rollout.last_input)[clip.generate]
    torch.testing.assert_close(generated, clip.clean[clip.generate])
    loss = 0.5 * (generated - target).square().mean(dim=(1, 2, 3)).sum() / clip.generate.numel()

    assert_gradients_are_of(loss, model.network)
    assert all(parameter.grad is None for parameter in model.critic.parameters())
    assert 5 <= clip.generate[0].sum() <= 6
    assert torch.equal(clip.clean[~clip.generate], batch["video"][:, : clip.context.length][~clip.generate])


@pytest.mark.parametrize("kind", TEACHERS)
def test_a_training_rollout_is_what_the_sampler_makes_of_the_same_noise(kind):
    batch = random_batch(11)
    model = distiller_of(batch, TEACHERS[kind], ema_decay=None)
    sampler = model.sampler()
    by_chunk = []
    for chunk in model.chunking.cut(11):
        state = SamplerState((7, 8), chunk.start)
        by_chunk.append(sampler._noise(state, batch["video"], chunk.stop - chunk.start))
    first, context_noise, *fresh = (torch.cat(parts, dim=1) for parts in zip(*by_chunk, strict=True))

    clip = model.criterion.noised(batch, model.normalizer, draw)
    rollout = roll_out(model.network, model.criterion, clip, sampler.sigmas[:-1], [first, *fresh], context_noise)
    torch.testing.assert_close(rollout.clip.clean, model(batch, seed=7))
    assert not torch.allclose(rollout.clip.clean, replace(sampler, method="euler").clip(batch, 1, 7)["video"])


def test_the_teacher_and_the_critic_get_the_memory_that_the_student_retrieved():
    """The clip is longer than what a simulator would keep, and the oldest of its chunks compete for one place."""
    batch = random_batch(20, size=4)
    model = distiller_of(batch, TEACHERS["retrieval"] | {"max_memory_frames": 8}, teacher_guidance=1)
    memories = {"network": [], "teacher": [], "critic": []}
    for name, seen in memories.items():

        def record(_, args, kwargs, seen=seen):
            if kwargs.get("remember"):
                seen.append((args[0].clone(), args[1].clone(), args[2].w2c))

        model.get_submodule(name).register_forward_pre_hook(record, with_kwargs=True)

    rollout = model._roll_out(model.criterion.noised(batch, model.normalizer, draw), 0)
    retrieved = list(memories["network"])
    model._train_critic(rollout.clip)
    model._match_distribution(rollout)

    assert len(retrieved) == 9
    torch.testing.assert_close(memories["teacher"], retrieved, rtol=0, atol=0)
    torch.testing.assert_close(memories["critic"], 2 * retrieved, rtol=0, atol=0)
    last_latents, _, _ = retrieved[-1]
    assert not torch.allclose(last_latents[:, -2:], batch["video"][:, 16:18], atol=0.5)


@pytest.mark.parametrize("kind", ["window", "layerwise"])
def test_with_lora_each_role_equals_a_whole_network_with_its_adapter_merged(kind):
    """Activation checkpointing runs each block again in the backward pass, where it must have the same adapter."""
    batch = random_batch(7)
    model = distiller_of(batch, TEACHERS[kind], lora_rank=2, lora_alpha=6, activation_checkpointing=True)
    whole = distiller_of(batch, TEACHERS[kind])
    shared = model.network.state_dict()
    for name, role in {"network": "student", "ema": "ema", "critic": "critic", "teacher": None}.items():
        merged = {key.replace(".base_layer", ""): value for key, value in shared.items() if "lora_" not in key}
        for key in shared:
            if key.endswith(f".lora_A.{role}.weight"):
                layer = key.partition(".lora_A")[0]
                change = shared[key.replace("lora_A", "lora_B")] @ shared[key]
                merged[f"{layer}.weight"] = merged[f"{layer}.weight"] + 3 * change
        whole.get_submodule(name).load_state_dict(merged)

    losses = []
    for distiller in (model, whole):
        torch.manual_seed(1)
        clip = distiller.criterion.noised(batch, distiller.normalizer, draw)
        rollout = distiller._roll_out(clip, 0)
        first_stage = distiller._train_consistency(clip)
        losses.append((first_stage, distiller._train_critic(rollout.clip), distiller._match_distribution(rollout)))

    torch.testing.assert_close(*losses)
    torch.testing.assert_close(model(batch), whole(batch))
    layer = model.network.blocks[0].attn1.to_q
    for role, network in {"student": whole.network, "critic": whole.critic}.items():
        expected = 3 * network.blocks[0].attn1.to_q.weight.grad @ layer.lora_A[role].weight.T
        torch.testing.assert_close(layer.lora_B[role].weight.grad, expected)
    trained = {name for name, parameter in model.named_parameters() if parameter.grad is not None}
    assert all(name.endswith((".student.weight", ".critic.weight")) for name in trained)
    assert model.sharded_networks() == [model.network]


def test_the_noise_levels_are_a_shifted_grid_and_stay_inside_their_limits():
    uniform = torch.tensor([0.0, 0.3, 0.6, 1.0])
    upper, lower = neighbouring_levels(uniform, 4, shift=5)
    assert upper.tolist() == pytest.approx([0.625, 5 / 6, 0.9375, 1])
    assert lower.tolist() == pytest.approx([0, 0.625, 5 / 6, 0.9375])
    assert matching_levels(torch.tensor([0, 0.5, 1]), shift=5).tolist() == pytest.approx([0.02, 0.82, 0.98])


def test_the_critic_trains_five_times_for_each_of_the_students_updates():
    stages = DistillationStages(consistency_steps=2, critic_updates=5, min_lr_ratio=0.1)
    trained = [step for step in range(13) if stages.trains_student(step)]
    assert trained == [0, 1, 6, 11]
    assert [stages.student_updates(step) for step in trained] == [1, 2, 1, 2]
    assert [stages.rate(1, 0.5, 12, step) for step in (0, 1, 2, 7, 12)] == pytest.approx([1, 0.5, 0.5, 0.25, 0.05])


def test_the_students_first_step_of_the_second_stage_is_no_longer_than_its_learning_rate():
    """With the first stage's moments, AdamW would divide the new gradients by those of another loss."""
    exact_teacher().save_checkpoint("teacher.ckpt")
    batches = DataLoader([{"video": mixture_clips(32, 3)}] * 22, batch_size=None)
    weights = []
    for steps in (20, 22):
        model = WorldDistiller("teacher.ckpt", consistency_steps=20, critic_updates=2, lr=1e-3, critic_lr=0.1)
        plain_trainer(max_steps=steps).fit(model, batches)
        weights.append(model.network.correction[-1].weight)
    change = (weights[1] - weights[0]).abs()
    assert change.max().item() == pytest.approx(1e-3, rel=0.01)
    assert change.median().item() == pytest.approx(1e-3, rel=0.01)


def test_the_energy_score_prefers_the_true_distribution_to_its_mean_which_is_closer_to_the_truth():
    batch = {"video": mixture_clips(1000, 2)}
    teacher = exact_teacher()
    blurry = WorldModel(teacher.network, sampling_steps=1)
    blurry.build(batch)
    scores, frames = energy_score(teacher, batch, (0, 1000))

    first, second, truth = (clips[:, 1].flatten(1) for clips in (teacher(batch), teacher(batch, 1000), batch["video"]))
    expected = (first - truth).norm(dim=1) + (second - truth).norm(dim=1) - (first - second).norm(dim=1)
    torch.testing.assert_close(scores, expected / (2 * 2**0.5))
    assert frames.tolist() == [1] * 1000
    assert scores.mean() < 0.7 * energy_score(blurry, batch, (0, 1000))[0].mean()
    assert (blurry(batch) - batch["video"]).square().mean() < 0.6 * (teacher(batch) - batch["video"]).square().mean()
