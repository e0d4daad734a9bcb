import json
import re
import shlex
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader

from litloom.lit_models import UserError, WorldModel
from support.data import lerobot
from support.faults import using
from support.running import assert_identical, in_processes, litloom, plain_trainer, weights
from support.wan import shaken
from support.world import random_batch

FIT = (
    "fit",
    "--config",
    "world/tiny",
    "--model.prediction",
    "velocity",
    "--model.init_from",
    "wan",
    "--data.room_episodes",
    3,
)
LORA = (
    "--model.lora_rank",
    2,
    "--model.lora_alpha",
    6,
    "--model.activation_checkpointing",
    "true",
    "--trainer.max_steps",
    4,
)


@pytest.fixture
def wan():
    from diffusers import WanTransformer3DModel

    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 20, "num_layers": 2, "freq_dim": 8}
    network = shaken(WanTransformer3DModel(in_channels=3, out_channels=3, text_dim=6, **sizes))
    network.save_pretrained("wan/transformer", max_shard_size="20KB")
    return network


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_before_training_a_chunk_equals_wans_own_output(wan, lora_rank):
    batch = {key: value.float() for key, value in random_batch(4).items()}
    batch |= {
        "video": torch.randn(2, 4, 3, 4, 6),
        "text": torch.randn(2, 5, 6),
        "text_mask": torch.arange(5) < torch.tensor([[5], [2]]),
    }
    model = WorldModel(init_from="wan", lora_rank=lora_rank, sampling_steps=1)
    plain_trainer().validate(model, DataLoader([batch], batch_size=None), verbose=False)
    timestep = torch.tensor([700.0, 30.0])
    text = torch.nn.functional.pad(batch["text"] * batch["text_mask"][..., None], (0, 0, 0, 507))
    expected = wan(batch["video"].transpose(1, 2), timestep, text).sample.transpose(1, 2)
    with torch.no_grad():
        latents, controls = model.normalizer.standardize("video", batch["video"]), model.normalizer.controls(batch)
        torch.testing.assert_close(
            model.network(latents, timestep[:, None].expand(2, 4), controls), expected, rtol=0, atol=1e-5
        )


def test_lora_trains_only_itself_and_the_new_layers_resumes_and_exports_merged(wan):
    assert litloom(*FIT, *LORA, "--trainer.default_root_dir", "run") == 0
    state = {key.removeprefix("network.").replace(".base_layer", ""): tensor for key, tensor in weights("run").items()}
    assert_identical({key: state[key] for key in wan.state_dict()}, dict(wan.state_dict()))
    assert all(tensor.any() for key, tensor in state.items() if ("lora_B" in key and "attn1" in key) or "prope" in key)

    resumed = *FIT, *LORA, "--trainer.default_root_dir", "resumed", "--ckpt_path", "last"
    assert litloom(*resumed, *using("Terminate", batch=2)) == 143
    Path("wan").rename("gone")
    assert litloom(*resumed) == 0
    assert_identical(weights("resumed"), weights("run"))

    assert litloom("export", "--ckpt", "run/checkpoints/last.ckpt", "--out", "export") == 0
    assert not any("lora" in key or "base_layer" in key for key in load_file("export/model.safetensors"))
    batch = {key: value if key == "action" else value.float() for key, value in random_batch(5, labels=True).items()}
    merged, adapted = (WorldModel.from_pretrained(name)(batch) for name in ("export", "run/checkpoints/last.ckpt"))
    torch.testing.assert_close(merged, adapted, rtol=0, atol=1e-4)
    assert litloom("rollout", "--ckpt", "export", "--out", "a.mp4", "--frames", 3, "--guidance", 2) == 0
    assert litloom("test", "--ckpt_path", "export", "--trainer.default_root_dir", "tested") == 0
    assert litloom("export", "--ckpt", "export", "--scores", "tested", "--out", "scored") == 0
    assert "started from another model's weights" in Path("scored/README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--trainer.max_steps", 4), LORA], ids=["in full", "LoRA"])
def test_under_fsdp_it_is_sharded_while_still_empty_and_equals_one_process(wan, flags):
    assert litloom(*FIT, *flags, "--trainer.default_root_dir", "one") == 0
    two = "--config", "fsdp", "--trainer.devices", 2, "--data.batch_size", 2, *using("RequireEmptyNetwork")
    assert in_processes(2, *FIT, *flags, *two, "--trainer.default_root_dir", "two") == [0, 0]
    # Without text all its keys are alike, so their true gradient is 0 and Adam follows rounding errors.
    one, two = (
        {k: v for k, v in weights(run).items() if not re.search(r"attn2\.\w+_[qk]|norm2", k)} for run in ("one", "two")
    )
    torch.testing.assert_close(two, one, rtol=0, atol=5e-5)


def test_wan_refuses_a_cache_of_single_frames_with_the_commands_that_mend_it(wan, refused):
    lerobot("my set", lengths=(9, 9, 9, 9))
    where = "--dataset-root", "my set", "--episodes", "0-1,3", "--out", "cache"
    assert litloom("cache", "--what", "latents", *where, "--vae", "pooling", "--height", 16, "--width", 24) == 0
    fit = *FIT, "--trainer.max_steps", 1, "--trainer.limit_val_batches", 0, "--trainer.default_root_dir"
    message = refused(*fit, "run", "--data.path", "cache")
    (command,) = (shlex.split(line) for line in message.splitlines() if line.startswith("  litloom"))
    assert litloom(*command[1:]) == 0
    old, new = (json.loads(Path(name, "cache.json").read_text()) for name in ("cache", "cache_clip"))
    assert new["episodes"] == old["episodes"]
    assert new["latents"] == old["latents"] | {"mode": "clip"}
    assert litloom(*fit, "run", "--data.path", "cache_clip") == 0

    frames = *fit, "again", "--data.path", "cache"
    assert "Cache it as clips" in refused(*frames, "--model.init_from", "run/checkpoints/last.ckpt")
    assert litloom(*frames, "--model.latent_mode", "frames") == 0


def test_loading_wan_is_strict(wan):
    loader = DataLoader([{"video": torch.zeros(2, 3, 2, 2)}])
    config = Path("wan/transformer/config.json")
    saved = json.loads(config.read_text())
    config.write_text(json.dumps(saved | {"image_dim": 1280}))
    with pytest.raises(UserError, match="image_dim 1280"):
        plain_trainer().validate(WorldModel(init_from="wan"), loader)
    config.write_text(json.dumps(saved))
    with pytest.raises(UserError, match="3 channels, but the data's have 4"):
        plain_trainer().validate(WorldModel(init_from="wan"), DataLoader([{"video": torch.zeros(2, 4, 2, 2)}]))
    for shard in Path("wan/transformer").glob("*.safetensors"):
        save_file({key: t.clone() for key, t in load_file(shard).items() if key != "blocks.1.attn2.to_v.bias"}, shard)
    with pytest.raises(UserError, match=r"blocks\.1\.attn2\.to_v\.bias is missing"):
        plain_trainer().validate(WorldModel(init_from="wan"), loader)


def test_an_export_starts_a_new_run_with_its_own_sizes_and_wans_padding(wan):
    assert litloom(*FIT, "--trainer.max_steps", 1, "--trainer.default_root_dir", "run") == 0
    assert litloom("export", "--ckpt", "run/checkpoints/last.ckpt", "--out", "export") == 0
    batch = {key: value if key == "action" else value.float() for key, value in random_batch(3, labels=True).items()}
    batch["text"] = torch.randn(2, 2, 6)
    model, source = (
        WorldModel(init_from="export", chunk_latent_num=2, sampling_steps=2),
        WorldModel.from_pretrained("export"),
    )
    plain_trainer().validate(model, DataLoader([batch], batch_size=None), verbose=False)
    source.normalizer.camera_scale.copy_(model.normalizer.camera_scale)
    assert torch.equal(model(batch), source(batch))
