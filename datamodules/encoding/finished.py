"""Whether an episode is finished: whole in the cache, and as its source now is."""

from ...lit_models.core.errors import UserError
from .cache import SINGLE_FRAME_FOLDER
from .module import EpisodeDataModule
from .records import EpisodeRecords
from .versions import has_lone_latents


def is_current(records: EpisodeRecords, data: EpisodeDataModule, episode: int, views: list[str]) -> bool:
    """Return whether the episode is completely cached and its source has not changed since."""
    record = records[episode]
    if not record:
        return False
    try:
        is_whole = list(records.cache.shape(episode)) == record["shape"]
        return is_whole and records.matches(data.source, episode, views)
    except UserError:
        return False


def lacks_lone_latents(records: EpisodeRecords, data: EpisodeDataModule, episode: int) -> bool:
    if data.time_stride == 1:
        return False
    record = records[episode]
    if not has_lone_latents(record):
        return True
    try:
        lone_latents = records.cache.latents(episode, SINGLE_FRAME_FOLDER)
    except UserError:
        return True
    return list(lone_latents.shape) != record["shape"]
