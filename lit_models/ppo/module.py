"""The LightningModule that runs PPO."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import require_at_least, warn
from ..core.multi_step import Descent
from ..core.networks import build
from ..core.optimizer import Recipe
from ..core.update import mean_over_ranks
from .advantages import standardised
from .agent import evaluate, log_prob_and_entropy
from .environments import EnvSource
from .learner import Learner
from .rollout import Experience, collect

ADAM = {"muon_lr": None, "betas": (0.9, 0.999), "weight_decay": 0.0, "eps": 1e-5}
LARGE_OBSERVATION = 20


class PPO(Learner):
    """Proximal policy optimisation (Schulman et al., 2017, arXiv 1707.06347). One update is one rollout.

    Args:
        env: Without a `GymDataModule`: a gymnasium id or a factory, of which 8 run. None takes a built-in one.
        network: Has `actor` and `critic`, which take flat observations, and `log_std`. By default two MLPs, or
            for pictures a small convolutional network.
        state_hidden: The width of the MLPs' two tanh layers.
        lr: Adam's rate.
        clip_eps: How far from 1 a probability ratio still earns anything.
        entropy_coef: Weight of the entropy bonus.
        value_coef: Weight of the critic's squared error.
        max_grad_norm: The largest gradient norm. None does not clip.
        gamma: The discount.
        gae_lambda: How far advantages rely on rewards, and not on the critic.
        n_epochs: Passes over each rollout.
        batch_size: Rows in a minibatch, on each device.
        n_rollout_steps: Steps in a rollout, over all of a device's environments.
        total_timesteps: The run's length over all devices, unless the trainer has `max_steps`.
        anneal_lr: Whether the rate falls linearly to 0 over the run.
        anneal_clip: Whether `clip_eps` does.
        target_kl: A rollout's steps stop once a minibatch's KL is 1.5 times this.
        eval_episodes: Greedy episodes in a validation or a test.
        accumulate_grad_batches: Minibatches in one optimiser step.
        max_bad_updates: Training stops after this many non-finite updates in a row.
        init_from: A checkpoint whose weights start this run.
        normalize_observations: Standardise observations, other than pictures, by their running mean and variance.
        normalize_rewards: Divide rewards by the running deviation of their discounted sum. Logged ones stay raw.
    """

    pipeline = "ppo"

    def __init__(
        self,
        env: str | Callable[..., Any] | None = None,
        network: nn.Module | None = None,
        state_hidden: int = 64,
        lr: float = 3e-4,
        clip_eps: float = 0.2,
        entropy_coef: float = 0.01,
        value_coef: float = 0.5,
        max_grad_norm: float | None = 0.5,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        n_epochs: int = 4,
        batch_size: int = 256,
        n_rollout_steps: int = 2_048,
        total_timesteps: int = 25_000,
        anneal_lr: bool = False,
        anneal_clip: bool = False,
        target_kl: float | None = None,
        eval_episodes: int = 10,
        accumulate_grad_batches: int = 1,
        max_bad_updates: int = 10,
        init_from: str | Path | None = None,
        normalize_observations: bool = False,
        normalize_rewards: bool = False,
    ) -> None:
        super().__init__(1, max_bad_updates, init_from)
        self.save_hyperparameters(ignore=self.network_arguments)
        if callable(env):
            self.hparams["env"] = EnvSource(env).name
        self.check_options()
        self.prepare(None if network is None else build(network, "network"), env)

    def check_options(self) -> None:
        self.check_numbers(shares=("gamma", "gae_lambda"))
        counts = "state_hidden", "n_epochs", "batch_size", "n_rollout_steps", "total_timesteps", "eval_episodes"
        require_at_least(1, **{name: self.hparams.get(name) for name in (*counts, "accumulate_grad_batches")})

    def remaining(self, step: int) -> float:
        """The share of the rollouts that is still to come at this update."""
        return max(0.0, 1 - step / max(1, self.trainer.max_steps))

    def recipes(self) -> list[Recipe]:
        hp = self.options
        schedule = self.remaining if hp.anneal_lr else lambda step: 1.0
        return [Recipe(self.network, schedule, hp.lr, gradient_clip_val=hp.max_grad_norm, **ADAM)]  # type: ignore[arg-type]

    def descent(self, which: int = 0) -> Descent:
        return Descent(self, self._recipes[which], self.trainer.optimizers[which])

    def training_step(self, batch: Any, batch_idx: int) -> None:
        hp, descent = self.options, self.descent()
        clip_eps = hp.clip_eps * (self.remaining(self.global_step) if hp.get("anneal_clip") else 1)
        experience, seen = self._repeated_rollout() if self.overfits else self._rollout()
        for parts in self.minibatches(experience):
            rows = sum(len(part.actions) for part in parts)
            descent.step(scaled(self.losses(part, clip_eps), len(part.actions) / rows) for part in parts)
            if hp.target_kl is not None and descent.last("approx_kl") > 1.5 * hp.target_kl:
                break
        self.conclude(descent.finish(seen))

    def on_train_start(self) -> None:
        super().on_train_start()
        self._kept_rollouts: dict[int, tuple[Experience, dict[str, float]]] = {}

    def _repeated_rollout(self) -> tuple[Experience, dict[str, float]]:
        """With `overfit_batches`, every epoch learns from the first one's rollouts."""
        if (place := self.global_step % self.updates_per_epoch()) not in self._kept_rollouts:
            self._kept_rollouts[place] = self._rollout()
        return self._kept_rollouts[place]

    def _rollout(self) -> tuple[Experience, dict[str, float]]:
        """This rank's experience, and what is logged of all ranks'."""
        hp, envs = self.options, self.envs
        assert envs is not None
        steps = hp.n_rollout_steps // envs.count
        settings = hp.gamma, hp.gae_lambda, self.device, self.normalization
        experience, rewards, returns = collect(self.network, envs, steps, *settings)
        if self.timesteps == 0 and self.trainer.is_global_zero:
            self._warn_of_poor_scales(experience.observations)
        self.timesteps += hp.n_rollout_steps * self.trainer.world_size
        sums = torch.tensor([sum(returns), len(returns)], device=self.device)
        reward, total, episodes = mean_over_ranks(torch.cat([rewards.mean()[None], sums])).tolist()
        seen = {"timesteps": self.timesteps, "reward": reward}
        return experience, seen | ({"episode_return": total / episodes} if episodes else {})

    def _warn_of_poor_scales(self, observations: Tensor) -> None:
        for picture in self.layout.pictures if hasattr(self.network, "built_by_default") else ():
            low, high = torch.stack(observations[:, picture.start : picture.stop].aminmax()).tolist()
            if 0 < high - low < (picture.high - picture.low) / 100:
                warn(
                    f"A picture's values run from {low:.3g} to {high:.3g}, but it is scaled by its bounds, "
                    f"{picture.low:g} to {picture.high:g}, so it looks blank. Correct the observation space's bounds."
                )
        places = torch.from_numpy(self.layout.other_places(observations.shape[1])).to(self.device)
        if not len(places) or not hasattr(self.network, "built_by_default") or "normalize_rewards" not in self.options:
            return
        if (size := observations[:, places].float().abs().mean(dim=0).max().item()) > LARGE_OBSERVATION:
            warn(
                f"Some observations average {size:.3g} in size, which saturates the network's tanh layer. Start a new "
                "run with --model.normalize_observations true."
            )

    def minibatches(self, experience: Experience) -> Iterator[list[Experience]]:
        """For each optimiser step, the minibatches that it accumulates. Their advantages are standardised together."""
        hp = self.options
        size = hp.batch_size * hp.accumulate_grad_batches

        def parts(rows: Experience) -> list[Experience]:
            return _split(rows._replace(advantages=standardised(rows.advantages)), hp.batch_size)

        if size >= hp.n_rollout_steps:  # One step takes every row, so their order does not matter.
            yield from [parts(experience)] * hp.n_epochs
            return
        for _ in range(hp.n_epochs):
            order = torch.randperm(hp.n_rollout_steps, device=self.device)
            yield from map(parts, _split(Experience(*(field[order] for field in experience)), size))

    def losses(self, rows: Experience, clip_eps: float) -> dict[str, Tensor]:
        """A minibatch's loss, and what is logged beside it."""
        hp, (outputs, values) = self.options, evaluate(self.network, rows.observations)
        log_probs, entropy = log_prob_and_entropy(
            outputs, self.network.log_std, rows.actions, hp.entropy_coef > 0, self.layout.choices
        )
        log_ratio = log_probs - rows.log_probs
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - clip_eps, 1 + clip_eps)
        policy_loss = -torch.minimum(ratio * rows.advantages, clipped * rows.advantages).mean()
        value_loss = nn.functional.mse_loss(values, rows.returns)
        actor_loss = self.actor_loss(policy_loss.sub(entropy, alpha=hp.entropy_coef), outputs, rows)
        with torch.no_grad():
            moved = {"approx_kl": (ratio - 1 - log_ratio).mean(), "clip_fraction": (ratio != clipped).float().mean()}
        loss = actor_loss.add(value_loss, alpha=hp.value_coef)
        return {"loss": loss, "policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, **moved}

    def actor_loss(self, loss: Tensor, outputs: Tensor, rows: Experience) -> Tensor:
        """A subclass's place to change the actor's part of the loss."""
        return loss


def scaled(values: dict[str, Tensor], share: float) -> dict[str, Tensor]:
    return values if share == 1 else {key: value * share for key, value in values.items()}


def _split(rows: Experience, size: int) -> list[Experience]:
    if size >= len(rows.actions):
        return [rows]
    return [Experience(*part) for part in zip(*(field.split(size) for field in rows), strict=True)]
