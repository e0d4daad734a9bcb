"""A world model of a robot and the rigid objects that it moves, before a fixed camera."""

from .batch import ObjectBatch, ObjectData
from .module import ObjectModel
from .scene import Recording, Scene
from .worlds import ObjectWorlds

__all__ = ["ObjectBatch", "ObjectData", "ObjectModel", "ObjectWorlds", "Recording", "Scene"]
