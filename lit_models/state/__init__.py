"""A model of a robot's state under its actions."""

from .batch import StateBatch, StateColumns
from .fitting import Trajectory, fit_linear
from .module import StateModel
from .network import StateHistory, StateNetwork

__all__ = ["StateBatch", "StateColumns", "StateHistory", "StateModel", "StateNetwork", "Trajectory", "fit_linear"]
