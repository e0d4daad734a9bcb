"""The reward model inside a world model's export."""

from pathlib import Path

from ...lit_models import RewardModel
from ...lit_models.core.io.checkpoint import read_checkpoint
from ...lit_models.world.data.origin import DataMetadata
from ...lit_models.world.inference.companions import require_same_cameras
from ...lit_models.world.weights import bundle
from .scores import find_scores, store_scores, with_failed_labels


class RewardExport:
    """A reward model that has been checked against the world model, before anything is written."""

    def __init__(self, path: Path, origin: DataMetadata) -> None:
        self.checkpoint = read_checkpoint(path)
        require_same_cameras(RewardModel.from_content(dict(self.checkpoint), path), origin)
        self.record = find_scores(self.checkpoint, path, given=None)

    def write(self, world_folder: Path) -> None:
        folder = world_folder / bundle.REWARD_FOLDER
        RewardModel.export(with_failed_labels(self.checkpoint, self.record), folder)
        if self.record is not None:
            store_scores(self.record, folder)
