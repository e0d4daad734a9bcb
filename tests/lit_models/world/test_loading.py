import zipfile

import pytest
import torch

from litloom.lit_models import UserError, WorldModel
from litloom.lit_models.core.io import checkpoint
from litloom.lit_models.world.inference.loading import load_for_sampling
from support.running import assert_identical, litloom
from support.world import random_batch


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    flags = "--model.ema_decay", 0.5, "--trainer.max_steps", 3, "--trainer.limit_val_batches", 0
    assert litloom("fit", "--config", "world/tiny", *flags, "--trainer.default_root_dir", folder) == 0
    return folder / "checkpoints/last.ckpt"


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_nothing_is_initialised_and_the_rollout_is_the_same(trained, dtype, monkeypatch):
    devices, reset = set(), torch.nn.Linear.reset_parameters
    batch = {key: value if key == "action" else value.float() for key, value in random_batch(5, labels=True).items()}
    with monkeypatch.context() as patch:
        patch.setattr(
            torch.nn.Linear, "reset_parameters", lambda self: (devices.add(self.weight.device.type), reset(self))
        )
        model, _ = load_for_sampling(trained, "cpu", dtype, None)
    assert devices == {"meta"}
    assert model.ema.blocks[0].attn1.to_q.weight.dtype == (dtype or torch.float32)
    assert model.ema.proj_out.weight.data_ptr() == model.network.proj_out.weight.data_ptr()
    with torch.autocast("cpu", torch.bfloat16, enabled=bool(dtype)):
        assert_identical(model(batch), WorldModel.from_pretrained(trained)(batch))


def test_of_a_large_checkpoint_only_the_weights_are_checked(trained, monkeypatch, tmp_path):
    monkeypatch.setattr(checkpoint, "CHECKED_WHOLE_BYTES", 0)
    monkeypatch.setattr(zipfile.ZipFile, "testzip", None)
    saved, data = torch.load(trained), trained.read_bytes()
    for tensor, name in (
        (saved["optimizer_states"][0]["state"][0]["exp_avg"], "moment"),
        (saved["state_dict"]["ema.proj_out.weight"], "weight"),
    ):
        sound = tensor.numpy().tobytes()
        (tmp_path / name).write_bytes(data.replace(sound, sound[::-1]))
    assert_identical(checkpoint.read_weights_of("moment")["state_dict"], saved["state_dict"])
    with pytest.raises(UserError, match=r"ema\.proj_out\.weight fails its checksum"):
        checkpoint.read_weights_of("weight")
