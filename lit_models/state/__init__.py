"""A model of a robot's state under its actions."""

from .batch import StateBatch, StateColumns
from .module import StateModel
from .network import StateHistory

__all__ = ["StateBatch", "StateColumns", "StateHistory", "StateModel"]
