"""A module's record of the episodes that trained, validated and test its weights."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from .checkpoint_format import KEY
from .migrations import migrate

Record = dict[str, Any]
"""Plain data that a data module writes and interprets. A module only keeps it."""


@runtime_checkable
class RecordsSplit(Protocol):
    """A data module that can say which episodes it trains on and which it holds out."""

    def split_record(self) -> Record: ...


def recorded_split(checkpoint: Mapping[str, Any]) -> Record | None:
    """Return a checkpoint's record, or None if its data came from the user's own loader."""
    return checkpoint[KEY].get("episode_split")


class EpisodeHistory:
    """Holds the record of the module's own run, or before that has begun, the record of the run that it starts from.

    A data module reads both before it splits its episodes, so that it never holds out what the weights have seen.

    Args:
        init_from: The name of the initial weights, if there are any.
        read: Opens those weights as a checkpoint, or returns None if litloom did not train them.
    """

    def __init__(self, init_from: str | Path | None, read: Callable[[str | Path], Record | None]) -> None:
        self.own: Record | None = None
        self._ancestor: Record | None = None
        self._unread = init_from
        self._read = read

    @property
    def ancestor(self) -> Record | None:
        """The record of the initial weights. It is None once there is an `own` record, which includes it."""
        if self.own is not None:
            return None
        if self._unread is not None:
            checkpoint = self._read(self._unread)
            if checkpoint is not None:
                self._ancestor = recorded_split(checkpoint)
            self._unread = None
        return self._ancestor

    def record(self) -> Record | None:
        """Return what a checkpoint stores."""
        return self.own or self.ancestor

    def load(self, checkpoint: dict[str, Any]) -> None:
        migrate(checkpoint)  # A module may call this before its base class has seen what Lightning read.
        self.own = recorded_split(checkpoint)
        self._unread = None

    def begin_training(self, datamodule: object) -> None:
        """Take the split of the data that training is about to use."""
        if isinstance(datamodule, RecordsSplit):
            self.own = datamodule.split_record()
        else:
            self.own = self.record()
