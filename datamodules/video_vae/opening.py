"""Opening a VAE's videos and images, and finding those that can be used.

`options` are the arguments of `VideoDataModule`. A source's kind is "video" or "image".
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...lit_models.core.errors import UserError, warn
from ..episode_lists import as_names
from ..sources import LeRobotSet, Source, VideoFiles, built_in, is_lerobot, open_scenes
from ..sources.choosing import available_views, choose_episodes, require_views, resolve_views
from ..sources.files import files_in, unreadable_message
from ..sources.media import ImageFiles, list_media
from .clips import ResampledSource


def open_sources(
    options: Any, size: tuple[int, int], path: Path | None, image_path: Path | None, chosen: list[int] | None
) -> dict[str, ResampledSource]:
    """Return the source of each kind that the paths have. An unreadable video matters only if it is `chosen`."""
    sources = _sources(options, size, path, image_path)
    faults = _faults(sources, chosen)
    if faults:
        sources = {kind: source for kind, source in sources.items() if _has_readable_episode(source)}
        message = unreadable_message(faults)
        if not sources:
            raise UserError(message)
        if not options.skip_unreadable:
            raise UserError(f"{message}\nOr go on without them: --data.skip_unreadable true.")
        warn(f"Going on without {len(faults)} file(s). {message}")

    resampled = {}
    for kind, source in sources.items():
        views = _views(options, source)
        composed = []
        if options.as_cached and options.layout == "composite":
            composed = views
        resampled[kind] = ResampledSource(source, size, options.target_fps, options.as_cached, composed)
    return resampled


def _sources(options: Any, size: tuple[int, int], path: Path | None, image_path: Path | None) -> dict[str, Source]:
    if path is None and image_path is None:
        height, width = size
        return {"video": built_in(options.rooms, options.room_episodes, height, width)}

    sources: dict[str, Source] = {}
    images: list[Path] = []
    if path is not None and is_lerobot(path):
        robot = LeRobotSet(path)
        robot.note_unreadable(_views(options, robot))
        sources["video"] = robot
    elif path is not None and (scenes := _scenes(options, path)):
        sources["video"] = scenes
    elif path is not None:
        files = list_media(path)
        images = files["image"]
        if files["video"]:
            sources["video"] = VideoFiles(path, files["video"], one_rate=options.as_cached)
    if image_path is not None:
        files = list_media(image_path)
        if files["video"]:
            raise UserError(f"{image_path} holds videos, such as {files['video'][0]}. Give those as --data.path.")
        images = list(dict.fromkeys(images + files["image"]))
    if images:
        root = path or images[0].parent
        sources["image"] = ImageFiles(root, images)
    return sources


def _scenes(options: Any, path: Path) -> Source | None:
    """A folder is read as its posed scenes only to see what a cache will. Otherwise all its pictures are used."""
    if path.is_file():
        return open_scenes(path, [path])
    if path.is_dir() and options.as_cached:
        return open_scenes(path, files_in(path))
    return None


def _faults(sources: Mapping[str, Source], chosen: list[int] | None) -> list[str]:
    chosen_videos = set(chosen or ())
    faults = []
    for kind, source in sources.items():
        for episode, fault in source.unreadable.items():
            if kind == "image" or not chosen_videos or episode in chosen_videos:
                faults.append(fault)
    return faults


def _has_readable_episode(source: Source) -> bool:
    return any(episode not in source.unreadable for episode in source.lengths)


def _views(options: Any, source: Source) -> list[str]:
    given = []
    if not isinstance(source, ImageFiles):
        given = as_names(options.views)
    if options.as_cached:
        return resolve_views(source, given, "--data.views")
    require_views(source, given)
    if given:
        return given
    return available_views(source)


def usable_episodes(
    options: Any, footage: ResampledSource, frames: int, chosen: list[int] | None
) -> dict[int, list[str]]:
    """Return the available cameras of each episode that is present and long enough for a clip of `frames`."""
    source = footage.source
    place = source.root or "the room"
    views = _views(options, source)
    present = {}
    for episode in choose_episodes(source, chosen, "--data.episodes"):
        if episode not in source.unreadable:
            present[episode] = [view for view in views if source.has(episode, view)]
    listed = len(views) * len(present)
    missing = listed - sum(map(len, present.values()))
    if missing:
        warn(f"{place} lacks {missing} of the {listed} videos it lists; using the rest.")
    if footage.as_cached:  # A cache holds only the episodes that have every camera.
        present = {episode: found for episode, found in present.items() if found == views}
    if footage.composed:
        present = {episode: ["+".join(views)] for episode in present}

    lengths = {episode: footage.length(episode) for episode, found in present.items() if found}
    if not lengths:
        raise UserError(f"None of the chosen episodes of {place} has the files of {', '.join(views)}.")
    usable = {episode: present[episode] for episode, length in lengths.items() if length >= frames}
    if not usable:
        raise UserError(
            f"The longest video in {place} has {max(lengths.values())} frames, and a clip needs {frames}. "
            "Lower --data.clip_frames."
        )
    if len(usable) < len(lengths):
        warn(f"Left out {len(lengths) - len(usable)} video(s) shorter than a clip of {frames} frames.")
    return usable
