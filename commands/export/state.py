"""The state model inside a world model's export, and the states that its recorded episodes start from."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...callbacks.score_record import ScoreRecord
from ...datamodules.state.episodes import open_robot
from ...datamodules.stored_split import StoredSplit, is_numbered
from ...lit_models import StateModel
from ...lit_models.core.errors import UserError, warn
from ...lit_models.core.io.checkpoint import read_checkpoint
from ...lit_models.core.io.episode_history import recorded_split
from ...lit_models.world.batch import InputSpec
from ...lit_models.world.data.origin import DataMetadata
from ...lit_models.world.inference.companions import require_same_robot
from ...lit_models.world.weights import bundle
from .scores import find_scores, store_scores


def warn_if_trained_on_held_out(name: str, checkpoint: Mapping[str, Any], world_checkpoint: Mapping[str, Any]) -> None:
    ours = recorded_split(checkpoint)
    theirs = recorded_split(world_checkpoint)
    if ours is None or theirs is None or is_numbered(theirs):
        return
    if not StoredSplit.from_record(ours).train.isdisjoint(StoredSplit.from_record(theirs).test):
        warn(
            f"The {name} trained on episodes that the world model holds out for testing, so its predictions "
            "from those starts are optimistic. Train it with the world model's episodes and fractions."
        )


class StateExport:
    """A state model that has been checked against the world model, before anything is written."""

    def __init__(self, path: Path, origin: DataMetadata, inputs: InputSpec) -> None:
        if origin.datasets:
            raise UserError("A state model is of one robot, and the world model has several data sets. Leave it out.")
        self.checkpoint: Mapping[str, Any] = read_checkpoint(path)
        self.model = StateModel.from_content(dict(self.checkpoint), path)
        require_same_robot(self.model, origin, inputs.action_dim // origin.rows_per_latent)
        self.record: ScoreRecord | None = find_scores(self.checkpoint, path, given=None)

    def with_states(self, starts: Sequence[bundle.Start], origin: DataMetadata) -> list[bundle.Start]:
        """Add each episode's first state from the data set, or else warn that the starts have none."""
        try:
            states = self._first_states(starts, origin)
        except UserError as error:
            warn(f"The export's starts have no state, so `reset` needs one as state=. {error}")
            return [start.with_state(None) for start in starts]
        return [start.with_state(state) for start, state in zip(starts, states, strict=True)]

    def _first_states(self, starts: Sequence[bundle.Start], origin: DataMetadata) -> list[np.ndarray]:
        keys = self.model.columns.state_keys
        if keys is None:
            raise UserError("The state model does not record its columns.")
        was_checked = all(start.cameras is not None for start in starts)  # Only then was the source compared.
        if origin.dataset_root is None or not was_checked:
            raise UserError("The data set has changed since it was cached, or is out of reach.")
        source = open_robot(Path(origin.dataset_root), origin.action_keys or [])
        states = [source.numbers(start.episode, keys)[0].astype(np.float32) for start in starts]
        width, _ = self.model.widths
        if any(len(state) != width for state in states):
            raise UserError(f"The state model takes {width} numbers, and the data set's state has another width.")
        return states

    def write(self, world_folder: Path) -> None:
        folder = world_folder / bundle.STATE_FOLDER
        StateModel.export(self.checkpoint, folder)
        if self.record is not None:
            store_scores(self.record, folder)
