"""The LightningModules, and the networks that they take as arguments."""

from typing import TYPE_CHECKING, Any

from .core.distributed.sharding import FSDP2Strategy
from .core.errors import UserError
from .core.module import TrainingModule
from .core.networks import build_network
from .core.optimizer import OptimizerConfig, ParamGroup
from .core.training.ema import update_ema
from .core.training.schedules import Schedule
from .detector import DialogueBatch, RiskDetector
from .encoding import LatentEncoder, TextEncoder
from .intervention import InterventionPolicy
from .memory_lm import KNNLM, FrozenLM, MemoryLM, MemoryTransformer, PretrainedWithMemory, TextBatch
from .ppo import PPO
from .state import StateBatch, StateModel
from .video_vae import CausalAutoencoder, LightAutoencoder, PatchDiscriminator, VideoBatch, VideoVAE
from .world import (
    Controls,
    Frames,
    InputSpec,
    Simulator,
    WarpingNetwork,
    WorldBatch,
    WorldModel,
    WorldNetwork,
    WorldTransformer,
    WorldUNet,
)

if TYPE_CHECKING:
    from .world.inference.env import WorldEnv

__all__ = [
    "KNNLM",
    "PPO",
    "CausalAutoencoder",
    "Controls",
    "DialogueBatch",
    "FSDP2Strategy",
    "Frames",
    "FrozenLM",
    "InputSpec",
    "InterventionPolicy",
    "LatentEncoder",
    "LightAutoencoder",
    "MemoryLM",
    "MemoryTransformer",
    "OptimizerConfig",
    "ParamGroup",
    "PatchDiscriminator",
    "PretrainedWithMemory",
    "RiskDetector",
    "Schedule",
    "Simulator",
    "StateBatch",
    "StateModel",
    "TextBatch",
    "TextEncoder",
    "TrainingModule",
    "UserError",
    "VideoBatch",
    "VideoVAE",
    "WarpingNetwork",
    "WorldBatch",
    "WorldEnv",
    "WorldModel",
    "WorldNetwork",
    "WorldTransformer",
    "WorldUNet",
    "build_network",
    "update_ema",
]


def __getattr__(name: str) -> Any:
    """Import `WorldEnv` lazily, because it is the only export that needs gymnasium at import time."""
    if name != "WorldEnv":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .world.inference.env import WorldEnv

    return WorldEnv
