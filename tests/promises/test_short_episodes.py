"""An attention mask rules out flash attention, so only the batches that hold a short episode get one."""

from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np
import pytest
import torch

from litloom.datamodules import LatentDataModule
from support.running import in_processes, litloom, weights

FRAMES = 5


def cache(folder, lengths):
    """Each latent of an episode is filled with the episode's length, plus a fraction that no other latent has."""
    Path(folder, "latents").mkdir(parents=True)
    for episode, length in enumerate(lengths):
        values = length + episode / 10 + np.arange(length, dtype=np.float32) / 100
        np.save(f"{folder}/latents/episode_{episode:06d}.npy", np.tile(values[:, None, None, None], (1, 2, 4, 4)))
    return folder


@pytest.mark.parametrize("sets", [1, 2])
@pytest.mark.parametrize("settings", [{}, {"first_frame_gap": 3}])
def test_a_batch_has_a_mask_exactly_when_it_has_padding(sets, settings):
    paths = [cache("a", [3, 9, 9, 9]), cache("b", [9, 9, 9])]
    data = LatentDataModule(paths if sets == 2 else paths[0], clip_frames=FRAMES, batch_size=2, **settings)
    masked = set()
    for batch in islice(chain.from_iterable(repeat(data.train_dataloader())), 20):
        real_frames = batch["video"][:, 0, 0, 0, 0].long().clamp(max=FRAMES)
        assert ("frame_mask" in batch) == (real_frames.min() < FRAMES)
        if "frame_mask" in batch:
            assert torch.equal(batch["frame_mask"][:, -FRAMES:].sum(dim=1), real_frames)
        masked.add("frame_mask" in batch)
    assert masked == {False, True}


@pytest.mark.slow
@pytest.mark.parametrize("layerwise", [False, True])
def test_two_ranks_of_which_one_has_a_mask_equal_one_process(layerwise):
    data = "--data.path", cache("a", [3, 9, 9, 9]), "--data.clip_frames", FRAMES, "--data.val_clip_frames", FRAMES
    fit = "fit", "--config", "world/tiny", *data, "--trainer.max_steps", 6, "--model.layerwise", layerwise
    fit += "--trainer.limit_val_batches", 0, "--device", "cpu", "--trainer.default_root_dir"
    assert litloom(*fit, "one", "--data.batch_size", 2) == 0
    assert in_processes(2, *fit, "two", "--data.batch_size", 1, "--config", "fsdp", "--trainer.devices", 2) == [0, 0]
    torch.testing.assert_close(weights("two"), weights("one"), rtol=0, atol=1e-4)
