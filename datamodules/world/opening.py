"""Opening the latents that a checkpoint was trained on."""

from pathlib import Path

from ...lit_models.core.errors import UserError
from ...lit_models.core.io.export_paths import is_hidden
from ...lit_models.world.data.origin import DataMetadata
from .room_latents import RoomLatents
from .store import CachedLatents, LatentStore


def open_store(trained: DataMetadata, moved_to: str | Path | None) -> LatentStore:
    """Open the cache that a model was trained on, or the one at `moved_to` (the --cache flag)."""
    if moved_to is None and trained.mode is None:
        raise UserError("The checkpoint was not trained on a cache, so it names none. Give one with --cache.")
    path = moved_to or trained.cache
    if path is None:
        return RoomLatents(trained.episodes or 1, trained.built_in == "rooms")
    if is_hidden(path):
        raise UserError("An export does not record where its cache is. If you have that, name it with --cache.")
    if moved_to is None and not Path(path).exists():
        raise UserError(f"The checkpoint's cache, {path}, does not exist. If it has moved, pass --cache.")
    return CachedLatents(Path(path).expanduser(), trained.frame_stride or 1)
