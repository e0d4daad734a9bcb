import pytest
import torch
from torch.utils.data import DataLoader

from litloom.lit_models import UserError, WorldModel, WorldTransformer
from support.running import plain_trainer
from support.world import random_batch, random_model


def sliding_waves(count, frames):
    """A wave that each label moves one step to the left (3) or to the right (4)."""
    labels = torch.randint(3, 5, (count, frames))
    phase = 6.3 * torch.rand(count, 1) + 0.8 * (2 * labels - 7).cumsum(1)
    video = torch.sin(phase[..., None] + torch.arange(8) * torch.pi / 4).view(count, frames, 2, 2, 2)
    return {"video": video, "action": labels, "i2v_mask": (torch.arange(frames) > 0).expand(count, -1)}


@pytest.mark.parametrize("prediction", ["clean", "velocity"])
def test_it_learns_to_follow_its_actions_for_longer_than_it_trained(prediction):
    recipe = {"lr": 5e-3, "muon_lr": 1e-2, "warmup_steps": 5, "total_steps": None, "sampling_steps": 4}
    chunks = {"chunk_latent_num": 1, "memory_window_size": 1, "lone_first_frame": True}
    model = WorldModel(WorldTransformer(1, 2, 16, 64), prediction=prediction, **chunks, **recipe)
    plain_trainer(max_steps=400).fit(model, DataLoader([sliding_waves(64, 2) for _ in range(100)], batch_size=None))
    new = sliding_waves(32, 5)
    right, wrong = (
        (model(new | {"action": a}) - new["video"]).square().mean() for a in (new["action"], 7 - new["action"])
    )
    assert right < 0.1 * wrong


def test_all_leading_given_frames_are_kept():
    batch = random_batch(6) | {"i2v_mask": (torch.arange(6) >= 3).expand(2, -1)}
    video = random_model(batch, sampling_steps=1)(batch)
    assert [torch.equal(video[:, n], batch["video"][:, n]) for n in range(6)] == [True] * 3 + [False] * 3


@pytest.mark.parametrize(
    ("change", "precision", "message"),
    [
        ({"action": torch.full((2, 3), 81)}, "32", "from 0 to 80"),
        ({"intrinsic": torch.full((2, 3, 3, 3), 960.0)}, "32", "in pixels"),
        ({}, "bf16-true", "do not survive 16 bits"),
    ],
)
def test_a_users_batch_that_would_train_wrongly_is_refused(change, precision, message):
    with pytest.raises(UserError, match=message):
        plain_trainer(max_steps=1, precision=precision).fit(
            WorldModel(), DataLoader([random_batch(3) | change], batch_size=None)
        )
