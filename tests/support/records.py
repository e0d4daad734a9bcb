"""A cache's record of an episode, without encoding it."""

from litloom.datamodules.encoding.cache import Cache
from litloom.datamodules.encoding.records import EpisodeRecords, episode_record
from support.data import CAMERA


def recorded(source, episode):
    cache = Cache("recorded")
    controls = source.controls(episode)
    cache.write_controls(episode, controls, episode_record(source, episode, [CAMERA], controls))
    return EpisodeRecords(cache)
