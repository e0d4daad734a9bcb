"""Proximal policy optimisation on any gymnasium environment."""

from .environments import PlaceholderLoader, Spaces, for_environment
from .layout import Layout
from .module import PPO
from .rollout import Experience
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
    "refuse_stored_factory",
    "refuse_stored_kwargs",
]
