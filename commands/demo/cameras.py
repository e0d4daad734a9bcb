"""The cameras that `demo` takes when none are named: those that show colour and cost no episode, up to four."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ...datamodules.episode_lists import format_episodes
from ...datamodules.sources import Source
from ...datamodules.sources.choosing import MOST_VIEWS, available_views, by_preference
from ...lit_models.core.errors import UserError
from ...lit_models.encoding.layouts import DEFAULT_VIEWS

GREY_SPREAD = 4
"""The most that the channels of a grey pixel differ by, in 8-bit levels, with room for compression."""
LISTED_CHARACTERS = 80


@dataclass(frozen=True)
class CameraChoice:
    """The cameras to train on, and the reason for leaving out each other one."""

    views: list[str]
    left_out: dict[str, str] = field(default_factory=dict)


@dataclass
class _Survey:
    """The episodes that a camera can be read in, the faults of its other files, and whether its pictures are grey."""

    sound: set[int] = field(default_factory=set)
    faults: dict[int, str] = field(default_factory=dict)
    is_grey: bool = False


def earlier_default(source: Source) -> list[str]:
    """Return the cameras that version 0.2 took: head and wrists, or else the first."""
    available = available_views(source)
    if set(DEFAULT_VIEWS) <= set(available):
        return list(DEFAULT_VIEWS)
    return available[:1]


def choose_cameras(source: Source, episodes: Sequence[int]) -> CameraChoice:
    """Take the colour camera that has the most of these episodes, and every other one that has all of its episodes."""
    available = by_preference(available_views(source))
    left_out = {view: "its files are not downloaded" for view in source.cameras if view not in available}
    if len(available) == 1:
        return CameraChoice(available, left_out)

    candidates = [view for view in available if source.seems_colour(view)]
    if not candidates:
        candidates = available
    for view in available:
        if view not in candidates:
            left_out[view] = "it seems to be a depth map or a mask"
    surveys = {view: _survey(source, view, episodes) for view in candidates}
    has_colour = any(survey.sound and not survey.is_grey for survey in surveys.values())
    for view in candidates:
        if has_colour and surveys[view].is_grey:
            left_out[view] = "its pictures are grey"
            del surveys[view]

    needed = max((survey.sound for survey in surveys.values()), key=len)
    views: list[str] = []
    for view, survey in surveys.items():
        if not needed <= survey.sound:
            left_out[view] = _describe_gaps(survey, needed)
        elif len(views) == MOST_VIEWS:
            left_out[view] = f"a model takes at most {MOST_VIEWS} cameras"
        else:
            views.append(view)
    return CameraChoice(views, left_out)


def _survey(source: Source, view: str, episodes: Sequence[int]) -> _Survey:
    survey = _Survey()
    for episode in episodes:
        if not source.lengths[episode] or not source.is_downloaded(episode, [view]):
            continue
        try:
            source.check(episode, view)
            if not survey.sound:
                survey.is_grey = _is_grey(source, episode, view)
        except UserError as error:
            survey.faults[episode] = str(error)
        else:
            survey.sound.add(episode)
    return survey


def _is_grey(source: Source, episode: int, view: str) -> bool:
    """Judge by the middle frame, since a camera's first ones may be black."""
    middle = source.lengths[episode] // 2
    frame = next(source.frames(episode, view, middle, middle + 1))
    return bool(np.ptp(frame, axis=-1).max() <= GREY_SPREAD)


def _describe_gaps(survey: _Survey, needed: set[int]) -> str:
    gaps = needed - survey.sound
    reason = f"it would cost {len(gaps)} of {len(needed)} episode(s) ({format_episodes(gaps)[:LISTED_CHARACTERS]})"
    damaged = gaps & survey.faults.keys()
    if not damaged:
        return f"{reason}, whose files it lacks"
    first = min(damaged)
    return f"{reason}. Episode {first}: {survey.faults[first].removesuffix('.')}"
