"""Proximal policy optimisation on any gymnasium environment."""

from .environments import EnvSource, Spaces, Ticks, for_environment
from .module import PPO
from .rollout import Experience

__all__ = ["PPO", "EnvSource", "Experience", "Spaces", "Ticks", "for_environment"]
