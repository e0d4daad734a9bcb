"""The training environments' part in a run: starting them, collecting each update's rollout, and saving them."""

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from ..core.errors import warn
from ..core.randomness import derive_seed
from ..core.training.update import mean_over_ranks
from .rollout import Experience, collect
from .run_length import overfits, updates_per_epoch

if TYPE_CHECKING:
    from .module import PPO


class RolloutCollector:
    """Runs a `PPO` module's policy in its environments."""

    def __init__(self) -> None:
        self.saved_episodes: list[Any] = []
        """Each rank's environment state from a checkpoint, until training starts."""
        self._kept: dict[int, tuple[Experience, dict[str, float]]] = {}

    def start(self, agent: "PPO") -> None:
        """Reset the environments, and continue a checkpoint's episodes where that is possible."""
        envs = agent.envs
        assert envs is not None
        self._kept = {}
        if agent.timesteps == 0:
            seed = agent.seed
        else:
            seed = derive_seed(agent.seed, "restart", agent.global_step) % 2**31
        envs.reset(seed + agent.global_rank * envs.count)

        saved = self.saved_episodes
        self.saved_episodes = []
        resumed = False
        if len(saved) == agent.trainer.world_size:
            resumed = envs.load_state_dict(saved[agent.global_rank])
        if saved and not resumed and agent.trainer.is_global_zero:
            warn("The environments' state could not be kept, so their episodes start again.")

    def next_rollout(self, agent: "PPO") -> tuple[Experience, dict[str, float]]:
        """Return this rank's experience, and metrics that are averaged over all ranks.

        With `overfit_batches`, every epoch reuses the first epoch's rollouts.
        """
        if not overfits(agent.trainer):
            return _rollout(agent)
        position = agent.global_step % updates_per_epoch(agent.trainer)
        if position not in self._kept:
            self._kept[position] = _rollout(agent)
        return self._kept[position]

    def episodes_to_save(self, agent: "PPO") -> list[Any]:
        """Return every rank's environment state."""
        own = None
        if agent.envs is not None:
            own = agent.envs.state_dict()
        episodes = [own] * agent.trainer.world_size
        if agent.trainer.world_size > 1:
            dist.all_gather_object(episodes, own)
        return episodes


def _rollout(agent: "PPO") -> tuple[Experience, dict[str, float]]:
    hp = agent.options
    envs = agent.envs
    assert envs is not None
    steps = hp.n_rollout_steps // envs.count
    experience, rewards, returns = collect(
        agent.network, envs, steps, hp.gamma, hp.gae_lambda, agent.device, agent.normalization
    )
    if agent.timesteps == 0 and agent.trainer.is_global_zero:
        agent.check_observations(experience.observations)
    agent.timesteps += hp.n_rollout_steps * agent.trainer.world_size

    episode_sums = torch.tensor([sum(returns), len(returns)], device=agent.device)
    own_values = torch.cat([rewards.mean()[None], episode_sums])
    mean_reward, total_return, episodes = mean_over_ranks(own_values).tolist()
    metrics = {"timesteps": agent.timesteps, "reward": mean_reward}
    if episodes:
        metrics["episode_return"] = total_return / episodes
    return experience, metrics
