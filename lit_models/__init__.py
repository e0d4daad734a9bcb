"""The LightningModules, and the networks that they take as arguments."""

from importlib import import_module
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
from .objects import ObjectBatch, ObjectModel, Recording, Scene
from .ppo import PPO
from .reward import RewardBatch, RewardModel
from .state import StateBatch, StateModel
from .video_vae import CausalAutoencoder, LightAutoencoder, PatchDiscriminator, VideoBatch, VideoVAE
from .world import (
    Controls,
    Frames,
    InputSpec,
    Simulator,
    WarpingNetwork,
    WorldBatch,
    WorldDistiller,
    WorldModel,
    WorldNetwork,
    WorldTransformer,
    WorldUNet,
)

if TYPE_CHECKING:
    from .world.inference.env import WorldEnv
    from .world.inference.robot_env import RobotEnv, RobotVectorEnv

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
    "ObjectBatch",
    "ObjectModel",
    "OptimizerConfig",
    "ParamGroup",
    "PatchDiscriminator",
    "PretrainedWithMemory",
    "Recording",
    "RewardBatch",
    "RewardModel",
    "RiskDetector",
    "RobotEnv",
    "RobotVectorEnv",
    "Scene",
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
    "WorldDistiller",
    "WorldEnv",
    "WorldModel",
    "WorldNetwork",
    "WorldTransformer",
    "WorldUNet",
    "build_network",
    "update_ema",
]
_ENVIRONMENTS = {"WorldEnv": "env", "RobotEnv": "robot_env", "RobotVectorEnv": "robot_env"}


def __getattr__(name: str) -> Any:
    """Import the environments lazily, because only they need gymnasium at import time."""
    if name not in _ENVIRONMENTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".world.inference.{_ENVIRONMENTS[name]}", __name__), name)
