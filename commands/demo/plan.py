"""The settings that `demo` picks for a data set: the cameras, the episodes, the frame size and the frame stride."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...datamodules.clips import Split
from ...datamodules.encoding.module import ConsistentActions
from ...datamodules.episode_lists import as_names, format_episodes
from ...datamodules.fingerprints import short_hash
from ...datamodules.formats.text_files import read_object
from ...datamodules.sources import Source, is_lerobot, open_source
from ...datamodules.sources.choosing import available_views, choose_episodes, require_views, resolve_views
from ...datamodules.sources.hashing import episode_digest, episode_fingerprints
from ...datamodules.sources.lerobot.writer import GAME
from ...datamodules.splitting import Splitter
from ...datamodules.stored_split import distinctive
from ...lit_models.core.errors import UserError, fault_list, warn
from ...lit_models.encoding import LayoutName
from ...lit_models.world.rendering.camera import LARGEST_PREDICTION
from .cameras import CameraChoice, choose_cameras, earlier_default
from .folder import DemoFolder
from .labels import LabelChoice, choose_labels
from .sizes import SizeChoice
from .state import StateChoice, choose_state

STEPS_A_SECOND = {"robot": 7.5, "game": 17.5}
"""The maximum model steps per second, which sets the frame stride. At higher rates too little moves in one step."""
SHORTEST_EPISODE_STEPS = 4
VAL_FRACTION = 0.05
TEST_FRACTION = 0.1


@dataclass(frozen=True)
class Plan:
    """The demo's settings for a data set. `split` counts frames after applying `stride`, as the world model does."""

    source: Source
    views: list[str]
    left_out: dict[str, str]
    """The reason why each camera was left out, if the demo chose them."""
    layout: LayoutName
    """It is `composite` only for a folder that version 0.2 began, whatever the number of cameras."""
    episodes: list[int]
    camera_sizes: list[tuple[int, int]]
    size: tuple[int, int]
    stride: int
    actions: str
    split: Split
    kind: str
    """`robot` or `game`, which chooses the world model's preset."""
    frames_digest: str
    controls_digest: str
    state: StateChoice | None = None
    labels: LabelChoice | None = None

    def inputs(self) -> dict[str, Any]:
        """Return all that the demo's stages are made from, for a later run to compare with."""
        inputs = {
            "views": self.views,
            "layout": self.layout,
            "episodes": format_episodes(self.episodes),
            "action_keys": self.source.settings().get("action_keys"),
            "size": self.size,
            "frame_stride": self.stride,
            "kind": self.kind,
            "frames": self.frames_digest,
            "controls": self.controls_digest,
        }
        if self.state is not None:
            inputs.update(state_keys=self.state.keys, states=self.state.digest)
        if self.labels is not None:
            inputs["labels"] = self.labels.digest
        return inputs

    def describe(self) -> str:
        fps = self.source.fps
        lines = [
            *self._describe_cameras(),
            f"Size: {self._describe_size()}",
            f"Stride: {self.stride}, so {fps / self.stride:.3g} steps a second from the camera's {fps:.4g} frames",
            f"Actions: {self.actions}",
            f"State: {self._describe_state()}",
            f"Split: {self.split.describe(self.stride)}",
        ]
        return "\n".join(lines)

    def _describe_cameras(self) -> list[str]:
        heading = f"Cameras: {', '.join(self.views)}"
        available = available_views(self.source)
        others = [view for view in available if view not in self.views]
        if others:
            heading += f" (--views can also choose {', '.join(others)})"
        lines = [heading]
        for view, reason in self.left_out.items():
            lines.append(f"  Left out {view}, since {reason}.")
        if self.layout == "composite" and len(available) > 1:
            lines.append(
                "  It goes on as an earlier version began it. In another --out, each camera is its own picture."
            )
        return lines

    def _describe_state(self) -> str:
        if self.state is None:
            return "none"
        return f"{self.state.width} numbers a frame, from {', '.join(self.state.keys)}"

    def _describe_size(self) -> str:
        height, width = self.size
        own = ", ".join(dict.fromkeys(f"{rows}×{columns}" for rows, columns in self.camera_sizes))
        if len(self.views) == 1:
            return f"{height}×{width}, from the camera's {own} (height × width)"
        if self.layout == "separate":
            return f"{height}×{width} for each camera, from their {own} (height × width)"
        return f"{height}×{width}, of which each camera gets a quarter, from their {own} (height × width)"


def frame_stride(fps: float, typical_length: int, kind: str = "robot") -> int:
    """Return the stride for `STEPS_A_SECOND`, reduced if needed so that short episodes still have a few steps."""
    by_rate = math.ceil(fps / STEPS_A_SECOND[kind] - 0.05)
    by_length = (typical_length - 1) // SHORTEST_EPISODE_STEPS
    return max(1, min(by_rate, by_length))


def make_plan(
    root: Path,
    preset: str,
    views: str | Sequence[str] | None,
    episodes: list[int] | None,
    action_keys: str | None,
    folder: DemoFolder,
    size_choice: SizeChoice,
    state_keys: Sequence[str] = (),
) -> Plan:
    """Choose the settings, and report any problem with the data before minutes are spent training the VAE.

    If version 0.2 began the `folder` with the same command and data, its cameras and its composite are kept.
    """
    source = open_source(root, as_names(action_keys))
    require_views(source, [])
    named = as_names(views)
    if named:
        named = resolve_views(source, named, "--views")
    requested = choose_episodes(source, episodes, "--episodes")

    earlier_views = named or earlier_default(source)
    if folder.composite_views() == earlier_views:
        plan = _plan_for(source, root, size_choice, CameraChoice(earlier_views), "composite", requested)
        inputs = {"preset": preset, "rooms": False, "minutes": None, "dataset_root": str(root), **plan.inputs()}
        if folder.keeps_vae(inputs):
            return _with_columns(plan, state_keys)
    if named:
        choice = CameraChoice(named)
    else:
        choice = choose_cameras(source, requested)
    plan = _plan_for(source, root, size_choice, choice, "separate", requested)
    return _with_columns(plan, state_keys)


def _with_columns(plan: Plan, state_keys: Sequence[str]) -> Plan:
    state = choose_state(plan.source, state_keys, plan.episodes)
    if plan.kind == "game":
        return replace(plan, state=state)
    return replace(plan, state=state, labels=choose_labels(plan.source, plan.episodes))


def _plan_for(
    source: Source, root: Path, size_choice: SizeChoice, choice: CameraChoice, layout: LayoutName, requested: list[int]
) -> Plan:
    cameras = choice.views
    chosen = _usable_episodes(source, cameras, requested)

    if is_lerobot(root) and read_object(root / "meta/info.json").get("robot_type") == GAME:
        kind = "game"
    else:
        kind = "robot"
    typical_length = int(statistics.median(source.lengths[episode] for episode in chosen))
    stride = frame_stride(source.fps, typical_length, kind)
    lengths = _lengths_in_steps(source, chosen, stride)
    fingerprints = {episode: episode_fingerprints(source, episode, cameras, controls={}) for episode in lengths}
    split = None
    if lengths:
        splitter = Splitter(VAL_FRACTION, TEST_FRACTION, TEST_FRACTION)
        scenes = {episode: source.scene(episode) for episode in lengths}
        split = splitter.split(lengths, distinctive(fingerprints), shortest=2, scenes=scenes)
    if split is None or not split.test:
        raise UserError(f"{root} has too few frames to train on some and test on others. Give a longer recording.")

    first = next(iter(lengths))
    camera_sizes = [source.frame_size(first, view) for view in cameras]
    if layout == "separate":
        height, width = _typical_size(camera_sizes)
    else:
        height, width = camera_sizes[0]
    size = size_choice.for_camera(height, width)
    if math.prod(size) > LARGEST_PREDICTION:
        warn(f"Pictures of {size[0]}×{size[1]} are too large to redraw from real frames, and are only enlarged.")
    control_digests = [episode_digest(source, episode, []) for episode in lengths]
    return Plan(
        source=source,
        views=cameras,
        left_out=choice.left_out,
        layout=layout,
        episodes=list(lengths),
        camera_sizes=camera_sizes,
        size=size,
        stride=stride,
        actions=_actions(source, first),
        split=split,
        kind=kind,
        frames_digest=short_hash(repr([source.fps, *fingerprints.values()]).encode()),
        controls_digest=short_hash(repr(control_digests).encode()),
    )


def _typical_size(sizes: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """Return the size with the median aspect ratio. All cameras are resized alike, so the others are stretched."""
    by_aspect = sorted(sizes, key=lambda size: size[1] / size[0])
    return by_aspect[len(sizes) // 2]


def _lengths_in_steps(source: Source, episodes: list[int], stride: int) -> dict[int, int]:
    """Return the number of frames that each episode has at this stride, leaving out those with only one."""
    lengths = {}
    too_short = set()
    for episode in episodes:
        if source.lengths[episode] > stride:
            lengths[episode] = math.ceil(source.lengths[episode] / stride)
        else:
            too_short.add(episode)
    if too_short:
        warn(f"Left out {len(too_short)} episode(s) that are shorter than a step ({format_episodes(too_short)[:80]}).")
    return lengths


def _usable_episodes(source: Source, views: list[str], chosen: list[int]) -> list[int]:
    """Skip the episodes that a partial download lacks, and raise `UserError` for damaged ones."""
    present = [episode for episode in chosen if source.is_downloaded(episode, views)]
    if not present:
        raise UserError(f"None of the chosen episodes of {source.root} has all its files. Download some.")
    missing = set(chosen) - set(present)
    if missing:
        warn(f"Left out {len(missing)} episode(s) whose files are not downloaded ({format_episodes(missing)[:80]}).")
    controls = ConsistentActions(source.controls, present)
    faults = {}
    for episode in present:
        try:
            controls(episode)
            for view in views:
                source.check(episode, view)
        except UserError as error:
            faults[episode] = f"episode {episode}: {error}"
    if faults:
        sound = format_episodes(set(present) - set(faults))
        if 0 < len(sound) < 80:
            choice = f"leave them out with --episodes {sound}"
        else:
            choice = "choose with --episodes"
        raise UserError(fault_list(f"Mend these {len(faults)} episode(s), or {choice}", list(faults.values())))
    return present


def _actions(source: Source, episode: int) -> str:
    controls = source.controls(episode)
    columns = source.settings().get("action_keys")
    if "action" in controls and controls["action"].ndim > 1:
        description = f"{controls['action'].shape[1]} numbers a frame"
        if columns:
            description += f", from {', '.join(columns)}"
        return description
    if "action" in controls or "w2c" in controls:
        return "camera commands"
    return "none, so the model can only guess how a video goes on"
