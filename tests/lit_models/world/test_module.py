import pytest
import torch
from torch.utils.data import DataLoader

from litloom.lit_models import WorldModel, WorldTransformer
from support.running import plain_trainer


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
