"""Finding the columns of a robot's state for the demo, which trains a state model if there are any."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...datamodules.fingerprints import short_hash
from ...datamodules.sources import LeRobotSet, Source
from ...datamodules.state.episodes import read_episodes
from ...lit_models.core.errors import UserError, warn

NO_STATE = "none"


@dataclass(frozen=True)
class StateChoice:
    """The state's columns, its number of values, and a hash that changes when the states do."""

    keys: list[str]
    width: int
    digest: str


def choose_state(source: Source, named: Sequence[str], episodes: Sequence[int]) -> StateChoice | None:
    """Return None if there is no state to learn. A fault in a column that the user did not name only leaves it out."""
    if list(named) == [NO_STATE]:
        return None
    if not isinstance(source, LeRobotSet) or not source.action_keys:
        if named:
            raise UserError(f"--state-key needs a LeRobot data set with actions, and {source.root} is none.")
        return None
    keys = source.state_keys(named)
    if not keys:
        return None
    try:
        read = read_episodes(source, keys, episodes)
    except UserError as error:
        if named:
            raise
        warn(f"The model will have no state. {error} --state-key chooses other columns.")
        return None
    hashes = [short_hash(episode.state.tobytes()) for episode in read.values()]
    width = read[episodes[0]].state.shape[1]
    return StateChoice(keys, width, short_hash("".join(hashes).encode()))
