"""The record, kept in checkpoints, of the text that a language model has trained on and held out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from ...core.io.checkpoint import KEY, check_header, read_checkpoint


@runtime_checkable
class SplitsText(Protocol):
    def split_to_store(self) -> dict[str, Any]:
        """Return the module's record with this data added to it."""


class TextHistory:
    """Carries the record from a checkpoint, or from `init_from`, to a `TextDataModule`, which defines its content.

    Args:
        init_from: The model's initial weights, if there are any.
        pipeline: The pipeline that those must belong to.

    Attributes:
        resumed_arguments: The data arguments of the module's own checkpoint, or None if it has loaded none.
    """

    def __init__(self, init_from: str | Path | None = None, pipeline: str = "") -> None:
        self._pipeline = pipeline
        self._init_from = init_from
        self._record: dict[str, Any] = {}
        self.resumed_arguments: Mapping[str, Any] | None = None

    @property
    def record(self) -> dict[str, Any]:
        if self._init_from is not None:
            checkpoint = read_checkpoint(self._init_from, checksum=False)
            check_header(checkpoint, self._pipeline, self._init_from)
            self._record = checkpoint[KEY].get("split", {})
            self._init_from = None
        return self._record

    def load(self, checkpoint: Mapping[str, Any]) -> None:
        self._init_from = None
        self._record = checkpoint[KEY].get("split", {})
        self.resumed_arguments = checkpoint.get("datamodule_hyper_parameters")

    def add(self, datamodule: object) -> None:
        """Record the data that training is about to use."""
        if isinstance(datamodule, SplitsText):
            self._record = datamodule.split_to_store()
