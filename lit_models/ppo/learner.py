"""What a module that learns from an environment needs around its algorithm: the agent, its episodes and its length."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..core.checkpoint import KEY, check_header, plain, read_checkpoint
from ..core.ema import renew_weight_averages
from ..core.errors import UserError, warn
from ..core.module import TrainingModule
from ..core.randomness import derive_seed
from .agent import ActorCritic, choose
from .convolutional import ConvActorCritic
from .environments import Environments, EnvSource, Spaces, Ticks
from .episode_video import DEFAULT_FPS, episode_frames, rendering
from .layout import Layout
from .normalization import Normalization

LONGEST_EPISODE = 10_000


class Learner(TrainingModule):
    """Takes its environment from a `GymDataModule` or from `env`, and needs no loader."""

    network: Any
    fixed_arguments: ClassVar[tuple[str, ...]] = ("state_hidden", "normalize_observations", "normalize_rewards")

    def prepare(self, network: nn.Module | None, env: str | Callable[..., Any] | None) -> None:
        self.network, self._env = network, env
        self.spaces: Spaces | None = None
        self.layout, self.normalization = Layout(), Normalization()
        self.timesteps = 0
        """Environment steps so far, on all ranks together."""
        self.envs: Environments | None = None
        self._episodes: list[Any] = []
        self._length_is_ours = False

    def source(self) -> EnvSource:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if hasattr(data, "source") and self._env is not None:
            raise UserError("The environment is given twice. Leave model.env out, and use --data.path.")
        return data.source if hasattr(data, "source") else EnvSource(self._env)

    def fit_spaces(self, spaces: Spaces, layout: Layout = Layout(), stored: bool = False) -> None:  # noqa: B008
        """Build the agent for these sizes, or refuse them if it has others.

        A `stored` agent's layout replaces that of the environment, so one that took pictures as numbers still does.
        """
        built, hp = self.spaces is not None, self.options
        ours, theirs = ((spaces, layout), (self.spaces, self.layout))[:: 1 if stored else -1]
        if built:
            _require_same(*ours, *theirs)
        if built and ours[1] == self.layout:
            return
        self.spaces, self.layout = spaces, layout
        if self.network is None or (built and hasattr(self.network, "built_by_default")):
            sizes = *spaces, hp.state_hidden
            self.network = ConvActorCritic(*sizes, layout) if layout.pictures else ActorCritic(*sizes)
        places = layout.other_places(spaces.observation_size) if hp.get("normalize_observations") else None
        self.normalization = Normalization(places, hp.get("normalize_rewards", False))
        if (getattr(self.network, "log_std", None) is not None) != spaces.continuous:
            raise UserError("The network's log_std must be a parameter for continuous actions, and otherwise None.")

    def adapt_to_data(self) -> None:
        source = self.source()
        self.envs = Environments(source, source.n_envs)
        self.fit_spaces(self.envs.spaces, self.envs.layout)
        if self.trainer.state.fn == "fit" and (steps := self.options.n_rollout_steps) % self.envs.count:
            raise UserError(f"n_rollout_steps is {steps}; it must be a multiple of the {self.envs.count} environments.")

    def _fit_stored(self, checkpoint: dict[str, Any], name: object = "The checkpoint") -> None:
        check_header(checkpoint, self.pipeline, name)
        network = self.network
        self.fit_spaces(Spaces(*checkpoint[KEY]["spaces"]), Layout.stored(checkpoint[KEY]), stored=True)
        if self.network is not network and self.stage == "fit":
            renew_weight_averages(self)

    def load_initial_weights(self, name: str | Path) -> None:
        self._fit_stored(checkpoint := read_checkpoint(name, checksum=False), name)
        for option in ("normalize_observations", "normalize_rewards"):
            if (saved := checkpoint["hyper_parameters"].get(option, False)) != self.options.get(option, False):
                raise UserError(f"{name} was trained with {option} {str(saved).lower()}. Set --model.{option} alike.")
        super().load_initial_weights(name)

    def planned_updates(self) -> int:
        return math.ceil(self.options.total_timesteps / (self.options.n_rollout_steps * self.trainer.world_size))

    def configure_model(self) -> None:
        if self.stage is None:
            return
        if self.stage == "fit":
            renew_weight_averages(self)
        if self.device_mesh is not None and self.trainer.is_global_zero:
            warn(f"{type(self).__name__} is too small to gain from sharding, so it runs as under DDP.")
        if self.trainer.state.fn == "fit" and (self.trainer.max_steps < 0 or self._length_is_ours):
            # The progress bar, the last validation and the checkpoints all go by `max_steps`.
            loop, self._length_is_ours = self.trainer.fit_loop, True
            if self._epochs_given and loop.max_epochs:
                loop.epoch_loop.max_steps = loop.max_epochs * self.updates_per_epoch()
            else:
                loop.epoch_loop.max_steps, loop.max_epochs = self.planned_updates(), -1

    @property
    def overfits(self) -> bool:
        return bool(self.trainer.overfit_batches)  # type: ignore[attr-defined]

    def updates_per_epoch(self) -> int:
        limit, length = self.trainer.limit_train_batches, len(Ticks())
        return min(limit, length) if isinstance(limit, int) else int(limit * length)

    def __getstate__(self) -> dict[str, Any]:
        """Each stage makes its environments anew."""
        return super().__getstate__() | {"envs": None}

    def train_dataloader(self) -> Ticks:
        return Ticks()

    def val_dataloader(self) -> Any:
        return Ticks(1)

    test_dataloader = predict_dataloader = val_dataloader

    def on_train_start(self) -> None:
        super().on_train_start()
        assert self.envs is not None
        first = self.seed if self.timesteps == 0 else derive_seed(self.seed, "restart", self.global_step) % 2**31
        self.envs.reset(first + self.global_rank * self.envs.count)
        saved, self._episodes = self._episodes, []
        resumed = len(saved) == self.trainer.world_size and self.envs.load_state_dict(saved[self.global_rank])
        if saved and not resumed and self.trainer.is_global_zero:
            warn("The environments' state could not be kept, so their episodes start again.")

    def teardown(self, stage: str) -> None:
        if self.envs is not None:
            self.envs.vector.close()

    @torch.no_grad()
    def act(self, observations: np.ndarray | Tensor) -> np.ndarray:
        """The likeliest action for each of observations [N,…]: choices' indices from 0, or numbers not yet clipped."""
        flat = torch.as_tensor(observations, dtype=torch.float32, device=self.device)
        if self.spaces is None:
            raise UserError("The agent is not trained. Fit it, or load one with from_pretrained.")
        if flat.ndim < 2 or flat[0].numel() != self.spaces.observation_size:
            raise UserError(f"The observations are {list(flat.shape)}; give [N,{self.spaces.observation_size}].")
        flat = self.normalization(flat.flatten(1))
        return choose(self.network.actor(flat), self.network.log_std, self.layout.choices).cpu().numpy()

    def episode_returns(self) -> list[float]:
        """Greedy episodes with the same seeds each time and on every rank. Each environment plays a fixed number."""
        wanted = self.options.eval_episodes
        envs, finished = Environments(self.source(), wanted), list[tuple[int, float]]()
        envs.reset(derive_seed(self.seed, self.trainer.testing) % 2**31)
        returns: list[list[float]] = [[] for _ in range(envs.count)]
        each = -(-wanted // envs.count)
        for _ in range(LONGEST_EPISODE):
            envs.step(self.act(envs.observations), finished)
            while finished:
                number, total = finished.pop()
                returns[number].append(total)
            if min(map(len, returns)) >= each:
                break
        else:
            warn(
                f"Some episodes were cut after {LONGEST_EPISODE:,} steps. Give the environment a time limit, as with "
                """--data.env_kwargs '{"max_episode_steps": 200}'."""
            )
            returns = [own + [float(total)] * each for own, total in zip(returns, envs.returns, strict=True)]
        envs.vector.close()
        return [own[episode] for episode in range(each) for own in returns][:wanted]

    def episode_video(self) -> tuple[Iterator[np.ndarray], float] | None:
        """The first test episode's pictures and their rate, or None if the environment does not render."""
        if (envs := rendering(self.source())) is None:
            return None
        frames = episode_frames(envs, self.act, derive_seed(self.seed, True) % 2**31)
        return frames, envs.vector.metadata.get("render_fps") or DEFAULT_FPS

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.score({}, {"return": torch.tensor(self.episode_returns(), device=self.device)})

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        returns = self.episode_returns() if self.trainer.is_global_zero else []
        return {"records": [{"episode": number, "return": total} for number, total in enumerate(returns)]}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        own = self.envs.state_dict() if hasattr(self.envs, "observations") and self.envs else None
        episodes = [own] * self.trainer.world_size
        if self.trainer.world_size > 1:
            dist.all_gather_object(episodes, own)
        checkpoint["episodes"] = episodes
        checkpoint[KEY] |= {
            "spaces": list(self.spaces or ()),
            "layout": plain(self.layout),
            "timesteps": self.timesteps,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._fit_stored(checkpoint)
        super().on_load_checkpoint(checkpoint)
        changed = checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY]["total_timesteps"] != self.options.total_timesteps
        if changed and self.stage and self.trainer.max_steps >= 0 and not self._length_is_ours:
            raise UserError(
                "total_timesteps cannot take effect while the trainer has max_steps. Set that, or make it -1."
            )
        self.timesteps, self._episodes = checkpoint[KEY]["timesteps"], checkpoint.get("episodes", [])

    def sharded_networks(self) -> list[nn.Module]:
        return []


def _require_same(trained: Spaces | None, trained_layout: Layout, found: Spaces | None, found_layout: Layout) -> None:
    """An agent that took its observations as plain numbers takes any of their size."""
    pairs: list[tuple[Any, Any]] = [(trained, found), (list(trained_layout.choices), list(found_layout.choices))]
    for ours, theirs in pairs + [(trained_layout.pictures, found_layout.pictures)] * bool(trained_layout.pictures):
        if ours != theirs:
            raise UserError(f"The agent was trained for {ours}, and this environment has {theirs}. Use its own.")
