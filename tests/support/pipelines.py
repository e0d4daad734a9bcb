"""The pipelines that the suite of promises runs on. A new pipeline joins by adding an entry."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from new_pipeline import PointFlow
from torch.utils.data import DataLoader, default_collate

from litloom.datamodules.detector.synthetic import synthetic_records
from litloom.lit_models import (
    PPO,
    InterventionPolicy,
    MemoryLM,
    ObjectModel,
    RewardModel,
    RiskDetector,
    StateModel,
    VideoVAE,
    WorldDistiller,
    WorldModel,
)
from litloom.lit_models.detector import Taxonomy
from support.running import plain_trainer
from support.table import table_sample, table_scene

STEPS = 8


@dataclass(frozen=True)
class Pipeline:
    name: str
    module: Callable
    """Builds the module as a user would, such that every optimiser steps from the first update."""
    sample: Callable
    """One sample for a user's own DataLoader."""
    flags: tuple
    """Shorten the tiny preset, such that each of its phases begins within `STEPS` updates."""
    loss: str
    input_key: str = "video"
    size: str = "network.width"
    """A setting that shapes the weights."""
    top_rate: float = 1
    """The highest group's rate over `lr`."""
    rates: tuple = ("lr", "muon_lr")
    supervised: bool = True
    """False for those that make their own data, where more ranks or batches mean other data."""
    score: str = "loss"
    """What validation and test log."""
    config: Path | None = None
    """In place of the tiny preset, for a pipeline that litloom does not ship."""
    compiles: bool = True
    """Whether it is among the pipelines whose compiling and overhead the benchmarks measure."""
    is_slow: bool = False
    """Whether its promises run only in `make test-all`, since each run spends seconds on its data."""

    kind: str | None = None
    """The pipeline that its checkpoints name, if that is not `name`."""

    @property
    def tiny(self):
        return str(self.config) if self.config else f"{self.name}/tiny"

    def batches_of(self, size):
        return ("--data.batch_size", size) if self.supervised else ()

    def on(self, ranks, strategy="ddp"):
        """The flags that spread a batch of 4 over these ranks."""
        return "--config", strategy, "--trainer.devices", ranks, *self.batches_of(4 // ranks)

    def fit(self, folder, *flags):
        short = ("--trainer.max_steps", STEPS, "--trainer.val_check_interval", 4, "--checkpoint.every_n_steps", 2)
        where = ("--trainer.default_root_dir", folder, "--trainer.accelerator", "cpu")
        return ("fit", "--config", self.tiny, *where, *short, *self.flags, *flags)


def _world_sample():
    return {
        "video": torch.randn(6, 5, 3, 4),
        "action": torch.randn(6, 7),
        "i2v_mask": (torch.rand(6) > 0.3).float(),
        "w2c": torch.eye(4).repeat(6, 1, 1),
        "intrinsic": torch.tensor([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]]).repeat(6, 1, 1),
    }


@cache
def _teacher_folder():
    """Holds a guided teacher of random weights for `_world_sample`, and is deleted when the process ends."""
    folder = TemporaryDirectory()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        teacher = WorldModel(action_dropout=0.1, guidance=3)
        teacher.build(default_collate([_world_sample()]))
        for parameter in teacher.parameters():
            parameter.data.add_(0.1 * torch.randn_like(parameter))
    teacher.save_checkpoint(Path(folder.name, "teacher.ckpt"))
    return folder


def _distiller(**settings):
    teacher = Path(_teacher_folder().name, "teacher.ckpt")
    usual = {"consistency_steps": 0, "critic_updates": 1, "lr": 1e-3, "critic_lr": 1e-3}
    return WorldDistiller(teacher, **usual | settings)


def _dialogue_sample():
    words = " ".join(map(str, torch.randint(50, (int(torch.randint(2, 9, ())),)).tolist()))
    return {"context": words, "response": words[::-1], "level": torch.randint(5, ()), "category": torch.randint(6, ())}


def _reward_sample():
    pictures = torch.randint(256, (2, 2, 12, 16, 3), dtype=torch.uint8)
    return {"pictures": pictures, "reward": torch.rand(2), "success": torch.randint(2, (2,))}


def _small_ppo(gradient_clip_val=0.5, **settings):
    return {"n_rollout_steps": 32, "batch_size": 32, "n_epochs": 1, "max_grad_norm": gradient_clip_val} | settings


def _policy(**settings):
    records = [record for _, record in synthetic_records(8, Taxonomy())]
    policy = InterventionPolicy(state_hidden=16, bc=False, **_small_ppo(**settings))
    return policy.use(RiskDetector(), train=records, val=records)


PIPELINES = [
    Pipeline(
        "video_vae",
        lambda **settings: VideoVAE(disc_start=0, disc_warmup=0, **settings),
        lambda: {"video": torch.rand(3, 5, 16, 16) * 2 - 1},
        ("--model.disc_start", 3, "--model.disc_warmup", 2, "--data.room_episodes", 2, "--data.height", 16),
        "vae_loss",
    ),
    Pipeline(
        "world",
        lambda **settings: WorldModel(warmup_steps=1, **settings),
        _world_sample,
        (
            *("--model.muon_lr", 3e-3, "--model.ema_decay", 0.9, "--model.action_dropout", 0.3),
            *("--data.room_episodes", 6, "--data.val_clip_frames", 7),
        ),
        "loss",
        size="network.ffn_dim",
    ),
    Pipeline(
        "memory_lm",
        lambda **settings: MemoryLM(warmup_steps=1, store_interval=1, **settings),
        lambda: {"input_ids": torch.randint(40, (12,))},
        ("--model.memory_consolidation_interval", 3, "--data.recall_documents", 3, "--model.replay_capacity", 8),
        "loss",
        "input_ids",
        size="network.hidden_size",
        top_rate=2,
    ),
    Pipeline(
        "detector",
        lambda **settings: RiskDetector(warmup_steps=1, **settings),
        _dialogue_sample,
        (
            "--model.lr",
            1e-3,
            "--model.bootstrap_samples",
            2,
            "--data.batch_size",
            4,
            "--data.synthetic_conversations",
            12,
        ),
        "loss",
        "level",
        size="unsafe_level",
        rates=("lr",),
    ),
    Pipeline(
        "ppo",
        lambda **settings: PPO(**_small_ppo(**settings)),
        dict,
        ("--model.n_rollout_steps", 32, "--model.batch_size", 16, "--model.n_epochs", 2),
        "loss",
        "",
        size="state_hidden",
        rates=("lr",),
        supervised=False,
        score="return",
    ),
    Pipeline(
        "intervention",
        _policy,
        dict,
        (
            *("--model.n_rollout_steps", 32, "--model.batch_size", 16, "--model.n_epochs", 2, "--model.bc_epochs", 3),
            *("--model.bootstrap_samples", 2, "--data.synthetic_conversations", 24, "--data.val_fraction", 0.3),
        ),
        "loss",
        "",
        size="state_hidden",
        rates=("lr", "bc_lr"),
        supervised=False,
        score="reward",
    ),
    Pipeline(
        "points",
        PointFlow,
        lambda: {"points": torch.randn(2) + 3},
        ("--data.batch_size", 4, "--data.val_fraction", 0.007, "--trainer.log_every_n_steps", 1),
        "loss",
        "points",
        size="width",
        rates=("lr",),
        config=Path(__file__).parents[2] / "examples/new_pipeline.yaml",
        compiles=False,
    ),
    Pipeline(
        "state",
        lambda **settings: StateModel(warmup_steps=1, total_steps=1_000, **settings),
        lambda: {"state": torch.randn(9, 2), "action": torch.randn(8, 3)},
        ("--data.episodes", "0-3", "--data.horizon_seconds", 0.4, "--model.lr", 1e-3),
        "loss",
        "state",
        size="width",
        rates=("lr",),
        compiles=False,
    ),
    Pipeline(
        "objects",
        lambda **settings: ObjectModel(32, 16, warmup_steps=1, total_steps=1_000, **settings).use(table_scene()),
        table_sample,
        ("--model.lr", 1e-3),
        "loss",
        "state",
        size="width",
        top_rate=2,
        rates=("lr",),
        compiles=False,
        is_slow=True,
    ),
    Pipeline(
        "reward",
        lambda **settings: RewardModel(4, warmup_steps=1, total_steps=1_000, **settings),
        _reward_sample,
        ("--model.lr", 1e-3),
        "loss",
        "reward",
        size="width",
        rates=("lr",),
        compiles=False,
        is_slow=True,
    ),
    Pipeline(
        "distill",
        _distiller,
        _world_sample,
        ("--model.consistency_steps", 3, "--model.lr", 1e-3, "--data.room_episodes", 6, "--data.val_clip_frames", 5),
        "critic_loss",
        size="lora_rank",
        rates=("lr", "consistency_lr", "critic_lr"),
        compiles=False,
        is_slow=True,
        kind="world",
    ),
]


def train_in_workers(args):
    """Run as a process of its own, since Lightning forks only one that has taken no gradient."""
    name, strategy = args
    pipeline = next(pipeline for pipeline in PIPELINES if pipeline.name == name)
    module, loader = pipeline.module(), DataLoader([pipeline.sample() for _ in range(4)])
    settings = {"devices": 2, "strategy": strategy, "enable_checkpointing": True, "default_root_dir": "."}
    plain_trainer(max_steps=2, **settings).fit(module, loader if pipeline.supervised else None)
    torch.save(module.state_dict(), "returned.pt")
    (trainer := plain_trainer(max_steps=1)).fit(module, loader if pipeline.supervised else None)
    assert trainer.callback_metrics[pipeline.loss].isfinite()
