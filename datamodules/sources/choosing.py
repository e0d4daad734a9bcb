"""Checking the user's choice of a source's cameras and episodes."""

from collections.abc import Iterable, Sequence

from ...lit_models.core.errors import UserError
from ...lit_models.encoding.layouts import DEFAULT_VIEWS, QUADRANTS
from .base import Source

MOST_VIEWS = len(QUADRANTS)


def by_preference(cameras: Sequence[str]) -> list[str]:
    """Put the standard head and wrist cameras first, and keep the order of the others."""
    standard = [view for view in DEFAULT_VIEWS if view in cameras]
    others = [view for view in cameras if view not in DEFAULT_VIEWS]
    return standard + others


def available_views(source: Source) -> list[str]:
    """Return the cameras that have files."""
    available = []
    for view in source.cameras:
        if any(source.has(episode, view) for episode in source.lengths):
            available.append(view)
    return available


def require_views(source: Source, views: Sequence[str]) -> None:
    """Raise `UserError` if no camera has files, or if one of these has none."""
    available = available_views(source)
    if not available:
        looked = ""
        if source.cameras and source.expected_file(source.cameras[0]):
            looked = f" The first should be {source.expected_file(source.cameras[0])}."
        raise UserError(
            f"{source.root} has no files for any camera ({', '.join(source.cameras)}).{looked} Download or move them."
        )
    for view in views:
        if view in available:
            continue
        if view in source.cameras:
            fault = f"has no files, such as {source.expected_file(view)},"
        else:
            fault = "is not a camera"
        raise UserError(f"{view} {fault} in {source.root or 'the room'}. Choose from: {', '.join(available)}.")


def resolve_views(source: Source, given: Sequence[str], flag: str) -> list[str]:
    """Choose the cameras of a cache: by default the standard head and wrists, or the only one."""
    available = available_views(source)
    if given:
        views = list(given)
    elif set(DEFAULT_VIEWS) <= set(available):
        views = list(DEFAULT_VIEWS)
    else:
        views = available
    require_views(source, views)
    if not given and len(views) > 1 and views != list(DEFAULT_VIEWS):
        raise UserError(f"{source.root} has several cameras. Choose one to four with {flag}: {', '.join(views)}.")
    if len(views) > MOST_VIEWS or len(set(views)) < len(views):
        raise UserError(f"{flag} takes one to four different cameras, not {', '.join(views)}.")
    return views


def choose_episodes(source: Source, episodes: Iterable[int] | None, flag: str) -> list[int]:
    """Return these episodes sorted, or all episodes if None. Raise `UserError` for an unknown one."""
    if episodes is None:
        return sorted(source.lengths)
    chosen = sorted(set(episodes))
    unknown = [episode for episode in chosen if episode not in source.lengths]
    if unknown:
        raise UserError(
            f"{source.root} has no episode {', '.join(map(str, unknown[:10]))}. It lists {len(source.lengths)}, "
            f"numbered {min(source.lengths)} to {max(source.lengths)}; choose among them with {flag}."
        )
    return chosen
