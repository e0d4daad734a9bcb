"""A data set that is given by its name on the Hugging Face Hub."""

from collections.abc import Sequence
from pathlib import Path

from ...lit_models.core.errors import UserError
from ...lit_models.core.io.hub_downloads import HubRepository, repository_named
from ..formats.video_files import VIDEO_SUFFIXES
from .choosing import MOST_VIEWS, by_preference
from .lerobot.columns import camera_names, seems_colour
from .lerobot.layout import LeRobotLayout, is_lerobot


def local_dataset(name: str | Path, views: Sequence[str] = (), episodes: Sequence[int] | None = None) -> Path:
    """Return a path as it is, or download the data set that a Hub name stands for and return its folder.

    Videos are most of a LeRobot set, so only those of these `views` and `episodes` are downloaded. The default is
    all episodes of up to four colour cameras.
    """
    repository_name = repository_named(name, "dataset")
    if repository_name is None:
        return Path(name)
    repository = HubRepository(repository_name, "dataset")
    root = repository.download(["meta/*"])
    if not is_lerobot(root):
        return repository.download()
    layout = LeRobotLayout(root)
    if not views:
        views = _default_views(layout)
    videos = _chosen_videos(layout, repository_name, views, episodes)
    filmed = {key for key, feature in layout.features.items() if feature["dtype"] == "video"}
    if episodes is None and filmed <= set(views):
        return repository.download()
    repository.download(ignored=[f"*{suffix}" for suffix in VIDEO_SUFFIXES])
    repository.download_files(videos)
    return root


def _default_views(layout: LeRobotLayout) -> list[str]:
    cameras = by_preference(camera_names(layout.features))
    colour = [view for view in cameras if seems_colour(view, layout.features[view])]
    return (colour or cameras)[:MOST_VIEWS]


def _chosen_videos(layout: LeRobotLayout, name: str, views: Sequence[str], episodes: Sequence[int] | None) -> list[str]:
    """Return the names of the video files that hold these cameras and episodes."""
    cameras = [key for key, feature in layout.features.items() if feature["dtype"] in ("video", "image")]
    for view in views:
        if view not in layout.features:
            raise UserError(f"{view} is not a camera in {name}. Choose from: {', '.join(cameras)}.")
    listed = set(layout.rows)
    if episodes is not None:
        listed &= set(episodes)
    paths: set[Path] = set()
    for view in views:
        if layout.features[view]["dtype"] == "video":
            paths.update(layout.video_path(episode, view) for episode in listed)
    return sorted(path.relative_to(layout.root).as_posix() for path in paths)
