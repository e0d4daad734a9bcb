"""Proximal policy optimisation on any gymnasium environment."""

from .environments import Spaces, for_environment
from .layout import Layout
from .module import PPO
from .rollout import Experience
from .run_length import PlaceholderLoader, overfits, updates_per_epoch
from .source import EnvSource
from .stored import refuse_stored_factory, refuse_stored_kwargs

__all__ = [
    "PPO",
    "EnvSource",
    "Experience",
    "Layout",
    "PlaceholderLoader",
    "Spaces",
    "for_environment",
    "overfits",
    "refuse_stored_factory",
    "refuse_stored_kwargs",
    "updates_per_epoch",
]
