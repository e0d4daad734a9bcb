"""Stepping and scoring a world model that trained on a user's own loader."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.wrappers import RescaleAction
from PIL import Image
from torch.utils.data import DataLoader

from litloom.lit_models import Simulator, UserError, VideoVAE, WorldEnv, WorldModel
from litloom.lit_models.world.inference.clips import ClipGenerator
from litloom.lit_models.world.inference.pictures import to_uint8
from support.data import decode_video
from support.running import litloom, plain_trainer
from support.wan import save_text_encoder

PICTURE = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
FAST = {"chunk_latent_num": 1, "lone_first_frame": True, "sampling_steps": 1, "perceptual": "none"}


def trained(batches, **settings):
    """Train for one pass over these batches, and save model.ckpt."""
    model = WorldModel(**FAST, warmup_steps=1, lr=0.01, **settings)
    trainer = plain_trainer(max_steps=len(batches))
    trainer.fit(model, DataLoader(batches, batch_size=None))
    trainer.save_checkpoint("model.ckpt")
    return model


def pooled_clip(**more):
    return {"video": torch.rand(1, 3, 3, 4, 4), "action": torch.rand(1, 3, 2)} | more


def psnr(video, truth):
    return -10 * ((video.clamp(-1, 1) - truth) / 2).square().mean().log10().item()


def test_own_latents_are_decoded_as_the_causal_clip_that_the_vae_encoded(vae):
    autoencoder = VideoVAE.from_pretrained(vae).requires_grad_(False)
    video = 2 * torch.rand(1, 3, 9, 16, 16) - 1
    batch = {"video": autoencoder.encode(video).transpose(1, 2), "action": torch.rand(1, 3, 2)}
    model = trained([batch], vae=str(vae))
    assert litloom("export", "--ckpt", "model.ckpt", "--out", "export") == 0

    actions = batch["action"][0, 1:]
    first = autoencoder.encode(torch.tensor(PICTURE).permute(2, 0, 1)[None, :, None] / 127.5 - 1).half().float()
    controls = {"action": batch["action"], "action_mask": torch.tensor([[False, True, True]])}
    latents = torch.cat(list(model.rollout(first.transpose(1, 2), 3, controls)), dim=1)
    expected = to_uint8(autoencoder.decode(latents.transpose(1, 2))[0].transpose(0, 1))
    for sim in (Simulator(model), Simulator.from_pretrained("model.ckpt"), Simulator.from_pretrained("export")):
        sim.reset(PICTURE)
        assert (sim.rows_per_step, sim.pictures_per_chunk, sim.size) == (1, 4, (16, 16))
        np.testing.assert_allclose(np.concatenate([sim.step(row) for row in actions]), expected[1:], atol=1)
    assert sim.reset(expected[:5], actions[:1]).shape == (16, 16, 3)

    Image.fromarray(PICTURE).save("first.png")
    np.save("actions.npy", actions)
    flags = "--image", "first.png", "--actions", "actions.npy", "--out", "out.mp4"
    assert litloom("rollout", "--ckpt", "export", *flags) == 0
    assert len(decode_video("out.mp4")) == 9

    loader = DataLoader([batch | {"pixels": video.transpose(1, 2)}], batch_size=None)
    (scores,) = plain_trainer().test(WorldModel.from_pretrained("model.ckpt"), loader, verbose=False)
    assert scores["test/psnr_vae"] == pytest.approx(psnr(autoencoder(video)[:, :, 1:], video[:, :, 1:]), abs=1e-3)


def test_latents_of_single_frames_are_named_or_shown_by_their_pixels():
    trained([pooled_clip()], vae="pooling", latent_mode="frames")
    assert Simulator.from_pretrained("model.ckpt").pictures_per_chunk == 1

    model = trained([pooled_clip()], vae="pooling")
    assert Simulator(WorldModel.load_from_checkpoint("model.ckpt", latent_mode="frames")).pictures_per_chunk == 1
    with pytest.raises(UserError, match="pixels have 4 frames, and its 3 latents decode to 9"):
        plain_trainer().test(model, DataLoader([pooled_clip(pixels=torch.zeros(1, 4, 3, 16, 16))], batch_size=None))
    plain_trainer().test(model, DataLoader([pooled_clip(pixels=torch.zeros(1, 3, 3, 16, 16))], batch_size=None))
    assert Simulator(model).pictures_per_chunk == 1


def test_a_batch_with_no_frame_to_score_is_not_rolled_out(monkeypatch):
    model = trained([pooled_clip()], vae="pooling")
    rolled_out = []

    def generate(self, batch, seed):
        rolled_out.append(batch["id"])
        return batch

    monkeypatch.setattr(ClipGenerator, "generate", generate)
    scored = [True, False, True]
    batches = [pooled_clip(id=n, pixel_mask=torch.full((1, 9), counts)) for n, counts in enumerate(scored)]
    plain_trainer().test(model, DataLoader(batches, batch_size=None), verbose=False)
    assert rolled_out == [0, 2]


def test_the_environment_spans_the_actions_of_training_and_no_bound_lacks_a_width():
    first = torch.tensor([[[99.0, 99, 99], [1, 0, 500], [2, 0, 500]]])
    second = torch.tensor([[[99.0, 99, 99], [-3, 0, 500], [0, 0, 500]]])
    mask = torch.tensor([[False, True, True]])
    trained([pooled_clip(action=action, action_mask=mask) for action in (first, second)], vae="pooling")
    sim = Simulator.from_pretrained("model.ckpt")
    with pytest.raises(UserError, match=r"Give starts=\[picture\].*--footage"):
        WorldEnv(sim)
    env = WorldEnv(sim, [PICTURE])
    np.testing.assert_allclose([env.action_space.low, env.action_space.high], [[-3, -1e-3, 499.5], [2, 1e-3, 500.5]])

    given = []
    scaled = RescaleAction(env, np.float32(-1), np.float32(1))
    scaled.reset(seed=0)
    env.sim = SimpleNamespace(action_reader=sim.action_reader, step=lambda action: given.append(action) or [PICTURE])
    for value in (-1, 0.5, 1):
        scaled.step(np.full(3, value, np.float32))
    env.step(np.array([0.0, 1, 400]))
    np.testing.assert_allclose(given, [[-3, 0, 500], [0.75, 0, 500], [2, 0, 500], [0, 1, 400]], rtol=1e-6)


def after_a_step(sim, **prompt):
    sim.reset(PICTURE, **prompt)
    return sim.step([0.5, 0.5])


def test_without_a_prompt_a_model_gets_the_empty_one_it_knows_or_its_only_task_or_refuses(refused):
    save_text_encoder("t5")
    settings = {"vae": "pooling", "text_encoder": "t5"}
    pick = [pooled_clip(caption=["pick the cube"])] * 3
    trained(pick, **settings)
    sim = Simulator.from_pretrained("model.ckpt")
    assert np.array_equal(after_a_step(sim), after_a_step(sim, prompt="pick the cube"))
    assert not np.array_equal(after_a_step(sim), after_a_step(sim, prompt=""))
    assert torch.equal(sim.model(pooled_clip() | pick[0] | {"caption": None}), sim.model(pick[0]))

    sim = Simulator(trained(pick, **settings, caption_dropout=0.1))
    assert np.array_equal(after_a_step(sim), after_a_step(sim, prompt=""))

    model = trained([*pick, pooled_clip(caption=["place the cube"])], **settings)
    for call in (lambda: Simulator(model).reset(PICTURE), lambda: WorldEnv(Simulator(model), [PICTURE])):
        with pytest.raises(UserError, match=r"Give prompt=\. Its tasks include: 'pick the cube'; 'place the cube'"):
            call()
    with pytest.raises(UserError, match="Give the batch a caption"):
        plain_trainer().test(model, DataLoader([pooled_clip()], batch_size=None))
    Image.fromarray(PICTURE).save("first.png")
    np.save("actions.npy", np.full((2, 2), 0.5))
    flags = "--image", "first.png", "--actions", "actions.npy", "--out", "out.mp4"
    assert "Give --prompt" in refused("rollout", "--ckpt", "model.ckpt", *flags)

    long = "pick the cube " * 30
    assert not torch.equal(model.embed([long + "pick"])["text"], model.embed([long + "place"])["text"])
