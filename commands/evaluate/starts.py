"""Reading the observations that policies start from out of a LeRobot data set."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...datamodules.fingerprints import control_fingerprints
from ...datamodules.sources import LeRobotSet
from ...datamodules.sources.choosing import choose_episodes, require_views
from ...datamodules.state.episodes import open_robot
from ...datamodules.stored_split import StoredSplit
from ...lit_models import Simulator
from ...lit_models.core.errors import UserError
from ...lit_models.world.inference.robot_state import STATE_KEY
from ...lit_models.world.weights.evaluation_starts import EvaluationStart


def first_observation(
    source: LeRobotSet, episode: int, views: Sequence[str], state_keys: Sequence[str] | None
) -> EvaluationStart:
    observation = {view: next(source.frames(episode, view, 0, 1)) for view in views}
    if state_keys:
        observation[STATE_KEY] = source.numbers(episode, state_keys)[0].astype(np.float32)
    controls = source.controls(episode)
    action = controls["action"][0].astype(np.float32) if "action" in controls else None
    task = source.tasks().get(int(controls["task_index"][0]), "")
    return EvaluationStart(observation, action, task, episode, source.lengths[episode])


def starts_of_dataset(
    sim: Simulator, root: Path, episodes: Sequence[int] | None
) -> tuple[list[EvaluationStart], list[int]]:
    """Return the chosen episodes' starts, by default all held-out ones, and any of them that the model trained on."""
    origin = sim.model.origin
    source = open_robot(root, origin.action_keys or [])
    require_views(source, origin.camera_names)
    state_keys = None
    if sim.state_model is not None:
        state_keys = source.state_keys(sim.state_model.columns.state_keys or [])
    chosen = choose_episodes(source, episodes, "--episodes")
    if episodes is None:
        chosen = [episode for episode in chosen if source.is_downloaded(episode, origin.camera_names)]

    trained = [episode for episode in chosen if _trained_on(sim, source, episode)]
    if episodes is None:
        chosen = [episode for episode in chosen if episode not in trained]
        trained = []
    if not chosen:
        raise UserError(f"{root} has no downloaded episode that the model did not train on. Choose with --episodes.")
    return [first_observation(source, episode, origin.camera_names, state_keys) for episode in chosen], trained


def _trained_on(sim: Simulator, source: LeRobotSet, episode: int) -> bool:
    """Recognise an episode by its actions, since a copy of the data set may number it otherwise."""
    record = (sim.state_model or sim.model).episode_history.own
    controls = source.controls(episode)
    if record is None or "action" not in controls:
        return False
    fingerprints = control_fingerprints({"action": controls["action"].astype(np.float32)})
    return not StoredSplit.from_record(record).train.isdisjoint(fingerprints)
