"""The arguments of the demo's stages, for the built-in room, the built-in rooms, and a data set."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...datamodules.episode_lists import format_episodes
from .plan import TEST_FRACTION, VAL_FRACTION, Plan

ROOM_EPISODES = {"tiny": 8, "demo": 2000}
ROOMS_EPISODES = {"tiny": 12, "demo": 2000}
ROLLOUT_STEPS = 240
"""The most steps in rollout.mp4, which is about half a minute of a robot."""


@dataclass(frozen=True)
class FitArguments:
    """A preset, and the settings that the demo changes in it."""

    config: str | None = None
    data: dict[str, Any] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)
    trainer: dict[str, Any] = field(default_factory=dict)

    def changed(self, changes: "FitArguments") -> "FitArguments":
        return FitArguments(
            self.config, self.data | changes.data, self.model | changes.model, self.trainer | changes.trainer
        )


TINY = {
    "vae": FitArguments(trainer={"max_steps": 30, "val_check_interval": 30}),
    "state": FitArguments(trainer={"max_steps": 2, "val_check_interval": 2}),
    "reward": FitArguments(data={"side": 16}, trainer={"max_steps": 2, "val_check_interval": 2}),
    "world": FitArguments(model={"network.width": 8}, trainer={"max_steps": 20, "val_check_interval": 10}),
}
"""What `--preset tiny` changes in the presets for robots, games and rooms."""
LARGER_NETWORKS = (
    FitArguments(model={"network.width": 48}, data={"batch_size": 24}),
    FitArguments(model={"network.width": 64}, data={"batch_size": 32}),
    FitArguments(model={"network.width": 96}, data={"batch_size": 48}),
)
"""The changes that more time, or a faster machine, can buy for a data set's world model."""
WORLD_PRESETS = {"robot": "world/simulator", "game": "world/game"}


@dataclass(frozen=True)
class StageArguments:
    """The arguments of the stages that depend on the data.

    `is_tested` is whether `test` gives a verdict, and `larger_worlds` are alternatives to `world` that take more time.
    """

    vae: FitArguments
    cache: dict[str, Any]
    world: FitArguments
    is_tested: bool
    rollout: dict[str, Any] = field(default_factory=dict)
    larger_worlds: Sequence[FitArguments] = ()
    state: FitArguments | None = None
    objects: FitArguments | None = None
    reward: FitArguments | None = None


def room_recipe(preset: str) -> StageArguments:
    vae = FitArguments(f"video_vae/{preset}")
    episodes = f"0-{ROOM_EPISODES[preset] - 1}"
    cache = {"episodes": episodes, "mode": "clip", "batch": 64, "height": 32, "width": 32}
    if preset == "tiny":
        # With a lone first frame, every simulator step takes equally many action rows.
        world = FitArguments("world/tiny", model={"lone_first_frame": True})
    else:
        world = FitArguments("world/play")
    return StageArguments(vae, cache, world, is_tested=False)


def rooms_recipe(preset: str) -> StageArguments:
    vae = FitArguments("video_vae/rooms")
    episodes = f"0-{ROOMS_EPISODES[preset] - 1}"
    cache = {"rooms": True, "episodes": episodes, "batch": 64, "height": 32, "width": 32}
    world = FitArguments("world/rooms")
    if preset == "tiny":
        vae = vae.changed(TINY["vae"])
        vae.data["room_episodes"] = 8
        world = world.changed(TINY["world"])
    return StageArguments(vae, cache, world, is_tested=True)


def dataset_recipe(preset: str, root: Path, plan: Plan, action_key: str | None) -> StageArguments:
    views = ",".join(plan.views)
    height, width = plan.size
    vae = FitArguments("video_vae/robot", data={"views": views, "height": height, "width": width})
    vae.data.update(_vae_split(plan))

    cache = {
        "dataset_root": root,
        "views": views,
        "episodes": format_episodes(plan.episodes),
        "height": height,
        "width": width,
    }
    if len(plan.views) > 1:
        vae.data["layout"] = plan.layout
        cache["layout"] = plan.layout
    if action_key:
        cache["action_key"] = action_key

    world_data = {"frame_stride": plan.stride, "val_fraction": VAL_FRACTION, "test_fraction": TEST_FRACTION}
    world = FitArguments(WORLD_PRESETS[plan.kind], data=world_data)
    larger_worlds = [world.changed(larger) for larger in LARGER_NETWORKS]
    if preset == "tiny":
        vae = vae.changed(TINY["vae"])
        world = world.changed(TINY["world"])
        world.data["batch_size"] = 8
        larger_worlds = []
    state = _state_arguments(preset, plan, action_key)
    objects = None
    if state is not None and len(plan.views) == 1 and preset != "tiny":
        objects = FitArguments("objects/robot", data={**state.data, "view": views})
    reward = _reward_arguments(preset, plan, action_key)
    return StageArguments(vae, cache, world, True, _rollout_arguments(plan), larger_worlds, state, objects, reward)


def _row_data(plan: Plan, action_key: str | None) -> dict[str, Any]:
    data: dict[str, Any] = {"episodes": format_episodes(plan.episodes)}
    if action_key:
        data["action_keys"] = action_key
    return data


def _reward_arguments(preset: str, plan: Plan, action_key: str | None) -> FitArguments | None:
    if plan.labels is None or plan.labels.fault is not None:
        return None
    reward = FitArguments("reward/robot", data={"views": ",".join(plan.views), **_row_data(plan, action_key)})
    if preset == "tiny":
        return reward.changed(TINY["reward"])
    return reward


def _state_arguments(preset: str, plan: Plan, action_key: str | None) -> FitArguments | None:
    if plan.state is None:
        return None
    data = {"state_keys": ",".join(plan.state.keys), **_row_data(plan, action_key)}
    state = FitArguments("state/robot", data={**data, "val_fraction": VAL_FRACTION, "test_fraction": TEST_FRACTION})
    if preset == "tiny":
        return state.changed(TINY["state"])
    return state


def _vae_split(plan: Plan) -> dict[str, Any]:
    """Return the settings that keep the VAE from training on what the world model holds out."""
    last = plan.split.train[-1]
    held_out = {span.episode for span in (*plan.split.val, *plan.split.test)}
    if last.episode not in held_out:
        episodes = format_episodes(plan.episodes)
        return {"episodes": episodes, "val_fraction": VAL_FRACTION, "test_fraction": TEST_FRACTION}
    # The end of the only training episode is held out. The VAE counts frames differently, so give it the same cut.
    val_fraction = 1 - last.stop * plan.stride / plan.source.lengths[last.episode]
    return {"episodes": last.episode, "val_fraction": val_fraction, "test_fraction": 0, "target_fps": None}


def _rollout_arguments(plan: Plan) -> dict[str, Any]:
    """Roll out the first test episode, or the held-out end of the only one, for a bounded time."""
    span = plan.split.test[0]
    arguments = {"episode": span.episode}
    if span.start:
        arguments["start"] = span.start * plan.stride
    arguments["frames"] = min(span.length, ROLLOUT_STEPS)
    return arguments
