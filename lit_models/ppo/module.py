"""The LightningModule that runs PPO."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..core.errors import UserError, require_at_least, warn
from ..core.io.checkpoint import KEY, read_checkpoint, to_plain_data
from ..core.io.migrations import migrate
from ..core.module import TrainingModule
from ..core.networks import build_network
from ..core.optimizer import OptimizerConfig
from ..core.training.ema import renew_weight_averages
from ..core.training.schedules import constant
from .agent import ActorCritic, choose, default_network, evaluate, log_prob_and_entropy
from .checks import COUNT_OPTIONS, flat_observations, has_large_observations, require_same_spaces, warn_of_poor_scales
from .collector import RolloutCollector
from .convolutional import ConvActorCritic
from .env_choice import EnvChoice
from .environments import Environments, Spaces
from .evaluation import evaluate_policy, evaluation_seed, first_test_episode
from .layout import Layout
from .normalization import Normalization
from .restoring import match_checkpoint, require_same_normalization
from .rollout import Experience, minibatches, weighted_losses
from .run_length import PlaceholderLoader, set_max_steps
from .source import EnvSource
from .stored import refuse_stored_factory


class PPO(TrainingModule):
    """Proximal policy optimisation (Schulman et al., 2017, arXiv 1707.06347). One update is one rollout.

    Args:
        env: A gymnasium id or a factory, for use without a `GymDataModule`. 8 copies run. None uses a built-in one.
        network: A module with `actor` and `critic`, which take flat observations, and `log_std`. By default two MLPs,
            or a small convolutional network for images.
        state_hidden: The width of the MLPs' two tanh layers.
        lr: Adam's learning rate.
        clip_eps: PPO's clip range. The probability ratio is clipped to 1 ± `clip_eps`.
        entropy_coef: Weight of the entropy bonus.
        value_coef: Weight of the critic's squared error.
        max_grad_norm: Gradients are clipped to this norm. None disables clipping.
        gamma: The discount factor.
        gae_lambda: λ of generalised advantage estimation (GAE). Higher values rely less on the critic.
        n_epochs: The number of training epochs over each rollout.
        batch_size: The minibatch size on each device.
        n_rollout_steps: The environment steps in a rollout, summed over one device's environments.
        total_timesteps: The run's total environment steps over all devices. The trainer's `max_steps` overrides it.
        anneal_lr: Whether the learning rate decays linearly to 0 over the run.
        anneal_clip: Whether `clip_eps` decays linearly to 0 over the run.
        target_kl: Training on a rollout stops early once a minibatch's approximate KL exceeds 1.5 times this.
        eval_episodes: The number of episodes, played with greedy actions, in a validation or a test.
        accumulate_grad_batches: The number of minibatches accumulated into one optimiser step.
        max_bad_updates: Training stops after this many non-finite updates in a row.
        init_from: A checkpoint to load the initial weights from.
        normalize_observations: Standardise observations, other than images, by their running mean and variance. None
            does so if the first observations are large enough to saturate the default networks.
        normalize_rewards: Divide rewards by the running standard deviation of the discounted return. Logs stay
            unscaled.
    """

    pipeline = "ppo"
    clipping_argument = "max_grad_norm"
    needs_data_module = False
    fixed_arguments: ClassVar[tuple[str, ...]] = ("state_hidden", "normalize_observations", "normalize_rewards")
    default_networks = ActorCritic, ConvActorCritic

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
        normalize_observations: bool | None = None,
        normalize_rewards: bool = False,
    ) -> None:
        super().__init__(1, max_bad_updates, init_from)
        self.save_hyperparameters(ignore=self.network_arguments)
        if callable(env):
            self.hparams["env"] = EnvSource(env).name
        self.check_options()
        self.network: Any = None
        if network is not None:
            self.network = build_network(network, "network")
        self.spaces: Spaces | None = None
        self.layout = Layout()
        self.normalization = Normalization()
        self.timesteps = 0
        """Environment steps so far, on all ranks together."""
        self.envs: Environments | None = None
        self.chooses_normalization = normalize_observations is None
        self._env_choice = EnvChoice(env)
        self._collector = RolloutCollector()
        self._sets_max_steps = False

    def check_options(self) -> None:
        self.check_numbers(shares=("gamma", "gae_lambda"))
        require_at_least(1, **{name: self.hparams.get(name) for name in COUNT_OPTIONS})

    @classmethod
    def check_stored_arguments(cls, arguments: Mapping[str, Any]) -> None:
        refuse_stored_factory(arguments.get("env"), "give --model.env {}")

    def build(self, example_batch: Any) -> None:
        """Raise `UserError`, as `loss` does."""
        self._refuse_host()

    def loss(self, batch: Any) -> Tensor:
        """Raise `UserError`: there is no loss of a batch for another module to train on."""
        self._refuse_host()

    def _refuse_host(self) -> NoReturn:
        raise UserError(
            f"{type(self).__name__} has no loss of a batch: it collects its own rollouts, and takes many optimiser "
            "steps on each. Train it with Trainer.fit, and then use the trained policy in your module."
        )

    # The algorithm.

    def remaining(self, step: int) -> float:
        """Return the fraction of the run that remains at this update."""
        return max(0.0, 1 - step / max(1, self.trainer.max_steps))

    def optimizer_configs(self) -> list[OptimizerConfig]:
        hp = self.options
        schedule = self.remaining if hp.anneal_lr else constant
        return [OptimizerConfig(self.network, schedule, hp.lr, gradient_clip_val=hp.max_grad_norm, eps=1e-5)]

    def training_step(self, batch: Any, batch_idx: int) -> None:
        hp = self.options
        update = self.multi_step_update()
        clip_eps = hp.clip_eps
        if hp.get("anneal_clip"):
            clip_eps *= self.remaining(self.global_step)
        experience, logged = self._collector.next_rollout(self)
        for accumulated in self.minibatches(experience):
            update.step(weighted_losses(self.losses, accumulated, clip_eps))
            if hp.target_kl is not None and update.last("approx_kl") > 1.5 * hp.target_kl:
                break
        self.finish_update(update.finish(logged))

    def minibatches(self, experience: Experience) -> Iterator[list[Experience]]:
        hp = self.options
        return minibatches(experience, hp.n_epochs, hp.batch_size, hp.accumulate_grad_batches)

    def losses(self, rows: Experience, clip_eps: float) -> dict[str, Tensor]:
        """A minibatch's loss, and what is logged beside it."""
        hp = self.options
        outputs, values = evaluate(self.network, rows.observations)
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
            approx_kl = (ratio - 1 - log_ratio).mean()
            clip_fraction = (ratio != clipped).float().mean()
        return {
            "loss": actor_loss.add(value_loss, alpha=hp.value_coef),
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": approx_kl,
            "clip_fraction": clip_fraction,
        }

    def actor_loss(self, loss: Tensor, outputs: Tensor, rows: Experience) -> Tensor:
        """A hook for subclasses to change the actor's part of the loss."""
        return loss

    # The environment, and the agent that is built for it.

    def source(self) -> EnvSource:
        return self._env_choice.source(self.trainer.datamodule)  # type: ignore[attr-defined]

    def adapt_to_data(self) -> None:
        source = self.source()
        envs = Environments(source, source.n_envs)
        self.envs = envs
        if self.stage == "fit":
            self._env_choice.trained_in = source.name
            if self._env_choice.is_stored and source.env != self._env_choice.env:  # A data module has taken its place.
                self.hparams["env"] = None
        if self.spaces is None:
            if self.chooses_normalization:
                self.hparams["normalize_observations"] = self._needs_normalization(envs)
            self.build_agent(envs.spaces, envs.layout)
        else:
            require_same_spaces(self.spaces, self.layout, envs.spaces, envs.layout)
        steps = self.options.n_rollout_steps
        if self.stage == "fit" and steps % envs.count:
            raise UserError(f"n_rollout_steps is {steps}; it must be a multiple of the {envs.count} environments.")

    def _needs_normalization(self, envs: Environments) -> bool:
        if self.network is not None:
            return False
        is_large = has_large_observations(envs, self.seed, self.options.n_rollout_steps // envs.count)
        return self.trainer.strategy.broadcast(is_large)

    def build_agent(self, spaces: Spaces, layout: Layout) -> None:
        hp = self.options
        is_rebuilt = self.spaces is not None and isinstance(self.network, self.default_networks)
        self.spaces = spaces
        self.layout = layout
        if self.network is None or is_rebuilt:
            self.network = default_network(spaces, layout, hp.state_hidden)
        places = None
        if hp.get("normalize_observations"):
            places = layout.non_image_indices(spaces.observation_size)
        self.normalization = Normalization(places, hp.get("normalize_rewards", False))
        has_log_std = getattr(self.network, "log_std", None) is not None
        if has_log_std != spaces.continuous:
            raise UserError("The network's log_std must be a parameter for continuous actions, and otherwise None.")

    def check_observations(self, observations: Tensor) -> None:
        """Warn if the first rollout's observations are badly scaled for the default networks."""
        if isinstance(self.network, self.default_networks):
            warn_of_poor_scales(observations, self.layout)

    def on_train_start(self) -> None:
        super().on_train_start()
        self._collector.start(self)

    def teardown(self, stage: str) -> None:
        if self.envs is not None:
            self.envs.vector.close()

    # The run's length.

    def planned_updates(self) -> int:
        return math.ceil(self.options.total_timesteps / (self.options.n_rollout_steps * self.trainer.world_size))

    def sharded_networks(self) -> list[nn.Module]:
        return []

    def configure_model(self) -> None:
        if self.stage is None:
            return
        if self.stage == "fit":
            renew_weight_averages(self)
        if self.device_mesh is not None and self.trainer.is_global_zero:
            warn(f"{type(self).__name__} is too small to gain from sharding, so it runs as under DDP.")
        if self.stage == "fit" and (self.trainer.max_steps < 0 or self._sets_max_steps):
            self._sets_max_steps = True
            set_max_steps(self.trainer, self.planned_updates(), self._epochs_given)

    def train_dataloader(self) -> PlaceholderLoader:
        return PlaceholderLoader()

    def val_dataloader(self) -> Any:
        return PlaceholderLoader(1)

    test_dataloader = val_dataloader
    predict_dataloader = val_dataloader

    # Using the agent.

    @torch.no_grad()
    def act(self, observations: np.ndarray | Tensor) -> np.ndarray:
        """Return greedy actions for observations [N,…]: indices from 0 if discrete, unclipped values if continuous."""
        if self.spaces is None:
            raise UserError("The agent is not trained. Fit it, or load one with from_pretrained.")
        flat = self.normalization(flat_observations(observations, self.spaces, self.device))
        actions = choose(self.network.actor(flat), self.network.log_std, self.layout.choices)
        return actions.cpu().numpy()

    def episode_video(self) -> tuple[Iterator[np.ndarray], float] | None:
        """Return the first test episode's frames and frame rate, or None if the environment does not render."""
        return first_test_episode(self.source(), self.act, self.seed)

    def episode_returns(self) -> list[float]:
        """Play greedy episodes and return their returns. The seeds are the same each time and on every rank."""
        seed = evaluation_seed(self.seed, is_test=self.trainer.testing or self.trainer.predicting)
        return evaluate_policy(self.source(), self.act, self.options.eval_episodes, seed)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.score({}, {"return": torch.tensor(self.episode_returns(), device=self.device)})

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        if not self.trainer.is_global_zero:
            return {"records": []}
        returns = self.episode_returns()
        return {"records": [{"episode": number, "return": total} for number, total in enumerate(returns)]}

    # Checkpoints.

    @classmethod
    def from_pretrained(cls, path: str | Path, env: str | Callable[..., Any] | None = None) -> Self:
        """Load a checkpoint or an exported folder on the CPU, in evaluation mode. A corrupt file is refused.

        Args:
            path: The checkpoint or the folder.
            env: The environment for a `Trainer` to run. A factory that only the file names is never called.
        """
        agent = super().from_pretrained(path)
        if env is not None:
            agent._env_choice.env = env
            agent._env_choice.is_stored = False
            agent.hparams["env"] = EnvSource(env).name
        return agent

    @classmethod
    def from_content(cls, checkpoint: dict[str, Any], path: str | Path) -> Self:
        agent = super().from_content(checkpoint, path)
        agent._env_choice.is_stored = isinstance(agent._env_choice.env, str)
        return agent

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        agent = super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        agent._env_choice.is_stored = isinstance(agent._env_choice.env, str) and "env" not in kwargs
        return agent

    def load_initial_weights(self, name: str | Path) -> None:
        checkpoint = read_checkpoint(name, checksum=False)
        match_checkpoint(self, checkpoint, name)
        require_same_normalization(checkpoint["hyper_parameters"], self.options, name)
        super().load_initial_weights(name)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["episodes"] = self._collector.episodes_to_save(self)
        header = checkpoint[KEY]
        header["spaces"] = list(self.spaces or ())
        header["layout"] = to_plain_data(self.layout)
        header["timesteps"] = self.timesteps

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrate(checkpoint)  # This reads it before the base class does.
        match_checkpoint(self, checkpoint)
        super().on_load_checkpoint(checkpoint)
        stored_data = checkpoint.get("datamodule_hyper_parameters") or {}
        self._env_choice.trained_in = stored_data.get("path") or checkpoint["hyper_parameters"].get("env")
        # With the Trainer's `ckpt_path`, the environments are made before the checkpoint is read.
        if self.stage and self.envs is not None:
            self.source()
        changed = checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY]["total_timesteps"] != self.options.total_timesteps
        if changed and self.stage and self.trainer.max_steps >= 0 and not self._sets_max_steps:
            raise UserError(
                "total_timesteps cannot take effect while the trainer has max_steps. Set that, or make it -1."
            )
        self.timesteps = checkpoint[KEY]["timesteps"]
        self._collector.saved_episodes = checkpoint.get("episodes", [])

    def __getstate__(self) -> dict[str, Any]:
        """Do not pickle the environments. Each stage makes new ones."""
        return super().__getstate__() | {"envs": None}
