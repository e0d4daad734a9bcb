"""What an export needs for policies to run in it: held-out starts, and the file that LeRobot loads."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from ...datamodules.sources import is_lerobot
from ...datamodules.state.episodes import open_robot
from ...lit_models.core.errors import UserError, warn
from ...lit_models.world.data.origin import DataMetadata
from ...lit_models.world.weights.evaluation_starts import EvaluationStart, write_evaluation_starts
from ..evaluate.starts import first_observation

MOST_STARTS = 200
MOST_BYTES = 64 * 2**20
ENV_FILE = "env.py"
ENV_TEMPLATE = Path(__file__).parents[1] / "evaluate/lerobot_env.py"


def held_out_starts(
    cached: DataMetadata, trained: DataMetadata, state_keys: Sequence[str] | None
) -> list[EvaluationStart]:
    """Return the starts of the test episodes and then of the validation episodes, as far as the limits allow."""
    if cached.dataset_root is None or not cached.action_keys or not is_lerobot(Path(cached.dataset_root)):
        return []
    if not trained.trained_on:  # Only the end of an episode is held out.
        return []
    starts = []
    size = 0
    try:
        source = open_robot(Path(cached.dataset_root), cached.action_keys)
        for episode in [number for number in trained.held_out or () if number in source.lengths][:MOST_STARTS]:
            start = first_observation(source, episode, cached.camera_names, state_keys)
            size += sum(values.nbytes for values in start.observation.values())
            if size > MOST_BYTES:
                break
            starts.append(start)
    except UserError as error:
        warn(f"The export has no starts for policies, so `litloom evaluate` needs --dataset-root. {error}")
        return []
    return starts


def write_for_policies(folder: Path, starts: list[EvaluationStart]) -> None:
    if starts:
        write_evaluation_starts(folder, starts)
        shutil.copyfile(ENV_TEMPLATE, folder / ENV_FILE)
