"""Reporting what a batch holds and the model does not read."""

from collections.abc import Mapping
from typing import Any

from ...core.errors import warn
from ..batch import InputSpec, WorldBatch
from .datasets import PLACE_KEY

KNOWN_KEYS = frozenset({*WorldBatch.__annotations__, PLACE_KEY, "task_index"})


class UnreadKeys:
    """Warns once of each key that nothing reads."""

    def __init__(self) -> None:
        self._reported: set[str] = set()

    def report(self, batch: Mapping[str, Any], inputs: InputSpec, is_from_cache: bool) -> None:
        """A cache offers every control that it has, so only a user's own batch is expected to hold none to spare."""
        unknown = batch.keys() - KNOWN_KEYS - {feature.name for feature in inputs.features}
        for key in self._new(batch, unknown):
            warn(
                f"Nothing reads the batch's {key!r}. To have the model predict it, give features=[{key!r}]. "
                "Otherwise take it out of the batch."
            )
        if not is_from_cache:
            for key in self._new(batch, _unused_controls(inputs)):
                warn(f"The network does not read the batch's {key!r}.")

    def _new(self, batch: Mapping[str, Any], keys: set[str]) -> list[str]:
        new = [key for key in batch if key in keys - self._reported and batch[key] is not None]
        self._reported.update(new)
        return new


def _unused_controls(inputs: InputSpec) -> set[str]:
    unused = set()
    if not inputs.has_actions:
        unused.add("action")
    if not inputs.cameras:
        unused.add("w2c")
    if not inputs.text_dim:
        unused.update(["text", "caption"])
    return unused


def warn_of_unused(ours: InputSpec, data: InputSpec) -> None:
    """Warn when a model that was built for other data meets controls that it has no layers for."""
    if data.has_actions and not ours.has_actions:
        warn("The model was built without actions, so it ignores the data's.")
    if data.text_dim and not ours.text_dim:
        warn("The model was built without text, so it ignores the data's.")
