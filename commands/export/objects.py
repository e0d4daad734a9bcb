"""The object model inside a world model's export."""

from pathlib import Path

from ...lit_models import ObjectModel
from ...lit_models.core.io.checkpoint import read_checkpoint
from ...lit_models.world.data.origin import DataMetadata
from ...lit_models.world.inference.companions import require_same_scene
from ...lit_models.world.weights import bundle
from .scores import find_scores, store_scores, with_failed_labels
from .state import StateExport


class ObjectExport:
    """An object model that has been checked against the other models, before anything is written."""

    def __init__(self, path: Path, state: StateExport | None, origin: DataMetadata) -> None:
        self.checkpoint = read_checkpoint(path)
        model = ObjectModel.from_content(dict(self.checkpoint), path)
        require_same_scene(model, None if state is None else state.model, origin)
        self.record = find_scores(self.checkpoint, path, given=None)

    def write(self, world_folder: Path) -> None:
        folder = world_folder / bundle.OBJECTS_FOLDER
        ObjectModel.export(with_failed_labels(self.checkpoint, self.record), folder)
        if self.record is not None:
            store_scores(self.record, folder)
