"""Proximal policy optimisation on any gymnasium environment."""

from .environments import EnvSource, PlaceholderLoader, Spaces, for_environment, refuse_stored_factory
from .layout import Layout
from .module import PPO
from .rollout import Experience

__all__ = [
    "PPO",
    "EnvSource",
    "Experience",
    "Layout",
    "PlaceholderLoader",
    "Spaces",
    "for_environment",
    "refuse_stored_factory",
]
