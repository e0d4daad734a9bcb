"""Saying what footage a world model's export holds. Its card and the `export` command both use these words."""

from pathlib import Path

from ...lit_models.core.io.checkpoint import KEY, read_model_config
from ...lit_models.world.data.origin import DataMetadata
from ...lit_models.world.weights import bundle, evaluation_starts
from .card.markdown import counted
from .provenance import dataset_names


def describe_footage(folder: Path) -> str:
    """Describe the files that are in the folder, so that the words are true whichever flags made it."""
    origin = DataMetadata.from_dict(read_model_config(folder)[KEY]["origin"])
    parts = [*_starts(folder, origin), *_evaluation_starts(folder), *_videos(folder), *_references(folder, origin)]
    if bundle.bundled_object_model(folder) is not None:
        parts.append(f"a picture of the background and of each object, in `{bundle.OBJECTS_FOLDER}/`")
    if not parts:
        return "The export holds no footage: no picture, video or recorded action of any episode."
    return f"The export holds footage of its data: {'; '.join(parts)}."


def _starts(folder: Path, origin: DataMetadata) -> list[str]:
    parts = []
    for name in dataset_names(origin):
        starts = bundle.read_starts(folder, name)
        if not starts:
            continue
        content = "the first picture"
        if any(start.state is not None for start in starts):
            content += ", the first state"
        if any(start.actions is not None for start in starts):
            content += " and the recorded actions"
        parts.append(f"{content} of {counted(len(starts), 'episode')}, in `{bundle.starts_file(folder, name).name}`")
    return parts


def _evaluation_starts(folder: Path) -> list[str]:
    starts = evaluation_starts.read_evaluation_starts(folder)
    if not starts:
        return []
    episodes = counted(len(starts), "held-out episode")
    return [f"the first observation, action and task of {episodes}, in `{evaluation_starts.FILE}`"]


def _videos(folder: Path) -> list[str]:
    videos = list((folder / bundle.VIDEO_FOLDER).glob("*.mp4"))
    if not videos:
        return []
    return [f"the true video of {counted(len(videos), 'episode')}, in `{bundle.VIDEO_FOLDER}/`"]


def _references(folder: Path, origin: DataMetadata) -> list[str]:
    parts = []
    for name in dataset_names(origin):
        count = sum(len(frames) for frames in bundle.read_references(folder, name).values())
        if count:
            path = bundle.references_file(folder, name)
            megabytes = path.stat().st_size / 1e6
            parts.append(f"{counted(count, 'picture')} of training episodes, in `{path.name}` ({megabytes:.3g} MB)")
    return parts
