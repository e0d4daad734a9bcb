"""The policy that decides what to do with a companion's reply."""

from .module import InterventionPolicy

__all__ = ["InterventionPolicy"]
