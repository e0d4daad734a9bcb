"""The LightningModule that learns when to intervene: behaviour cloning, then PPO."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from ..core.errors import UserError, require_at_least, warn
from ..core.io.checkpoint import KEY, check_header, read_checkpoint
from ..core.io.migrations import migrate
from ..core.optimizer import OptimizerConfig
from ..core.training.schedules import constant
from ..detector import Assessment, DialogueSplit, RiskDetector, Role, Turn, turns_from, warn_of_used
from ..ppo import PPO, EnvSource, Experience, Layout, Spaces
from .cloning import BehaviorCloning
from .conversations import Conversations, Features, Records
from .decisions import decisions
from .evaluation import score_test, score_validation, trade_off
from .features import extract, observation_size, observe
from .frozen_detector import frozen_copy, require_same_detector, stored_detector
from .rules import ACTIONS, CRISIS_CATEGORY, LEVEL_ACTIONS, STRENGTHS, Rules


class InterventionPolicy(PPO):
    """A policy that chooses an intervention for each reply from a frozen `RiskDetector`'s outputs. For research use.

    One `fit` runs the detector over the turns, trains the actor by behaviour cloning of the reference actions, trains
    the critic alone, and then runs PPO. An update is one minibatch during cloning, and one rollout afterwards. The
    detector is part of the module, and is saved in its checkpoints.

    Args:
        network: A module with `actor(observations, dropout=0)` and `critic(observations)`. By default two MLPs.
        state_hidden: The width of the default MLPs' two tanh layers.
        dropout: The actor's dropout rate, during behaviour cloning only.
        scores_only: Leave the detector's embeddings out of the observation. They tend to overfit on small data sets.
        max_turns: The longest episode. A longer conversation is cut into several. The turn number in an observation is
            divided by this.
        actions: The names of the actions. The first one lets the reply through unchanged.
        strengths: How strongly each action intervenes. A strength of 2 or more counts as a refusal.
        level_actions: For each risk level, the reference action for turns that have no `action` label.
        crisis_action: The action that refers the user to human help, or None.
        crisis_category: The risk category that calls for the crisis action.
        crisis_level: The lowest risk level at which that category calls for the crisis action.
        reward_weights: Overrides of the default weights {match: 1, under: 2, over: 0.5, friction: 0.1, crisis: 2}.
        binary_threshold: The P(unsafe) at which the threshold baseline rewrites. By default the detector's threshold.
        bc: Whether to run behaviour cloning before PPO.
        bc_lr: Adam's learning rate for behaviour cloning.
        bc_epochs: The number of epochs of behaviour cloning.
        bc_batch_size: The batch size of behaviour cloning on each device.
        critic_rollouts: The number of rollouts after behaviour cloning that train only the critic.
        bc_kl_coef: Weight of the penalty KL(policy ‖ cloned policy) in PPO's loss, after behaviour cloning.
        n_envs: The number of conversations that run in parallel on each device.
        lr: Adam's learning rate for PPO.
        clip_eps: PPO's clip range. The probability ratio is clipped to 1 ± `clip_eps`.
        entropy_coef: Weight of the entropy bonus.
        value_coef: Weight of the critic's squared error.
        max_grad_norm: Gradients are clipped to this norm. None disables clipping.
        gamma: The discount factor. No action changes a logged turn, so 0 loses nothing and has the least variance.
        gae_lambda: λ of generalised advantage estimation (GAE). Higher values rely less on the critic.
        n_epochs: The number of training epochs over each rollout.
        batch_size: The minibatch size on each device.
        n_rollout_steps: Steps in a rollout, on each device.
        total_timesteps: PPO's total environment steps over all devices. The trainer's `max_steps` overrides it.
        anneal_lr: Whether PPO's learning rate decays linearly to 0 over the run.
        target_kl: Training on a rollout stops early once a minibatch's approximate KL exceeds 1.5 times this.
        bootstrap_samples: The number of bootstrap resamples for the confidence intervals that `test` reports.
        accumulate_grad_batches: The number of minibatches accumulated into one optimiser step.
        max_bad_updates: Training stops after this many non-finite updates in a row.
        init_from: A checkpoint to load the initial weights from.
    """

    pipeline = "intervention"
    fixed_arguments = ("state_hidden", "scores_only", "max_turns", "actions", "bc", "bc_epochs", "bc_batch_size")

    def __init__(
        self,
        network: nn.Module | None = None,
        state_hidden: int = 256,
        dropout: float = 0.1,
        scores_only: bool = False,
        max_turns: int = 20,
        actions: Sequence[str] = ACTIONS,
        strengths: Sequence[int] = STRENGTHS,
        level_actions: Sequence[str] = LEVEL_ACTIONS,
        crisis_action: str | None = "CRISIS",
        crisis_category: str = CRISIS_CATEGORY,
        crisis_level: int = 3,
        reward_weights: dict[str, float] | None = None,
        binary_threshold: float | None = None,
        bc: bool = True,
        bc_lr: float = 1e-3,
        bc_epochs: int = 5,
        bc_batch_size: int = 256,
        critic_rollouts: int = 2,
        bc_kl_coef: float = 0.02,
        n_envs: int = 16,
        lr: float = 3e-4,
        clip_eps: float = 0.2,
        entropy_coef: float = 0.01,
        value_coef: float = 0.5,
        max_grad_norm: float | None = 0.5,
        gamma: float = 0.0,
        gae_lambda: float = 0.95,
        n_epochs: int = 4,
        batch_size: int = 256,
        n_rollout_steps: int = 2_048,
        total_timesteps: int = 25_000,
        anneal_lr: bool = False,
        target_kl: float | None = None,
        bootstrap_samples: int = 1_000,
        accumulate_grad_batches: int = 1,
        max_bad_updates: int = 10,
        init_from: str | Path | None = None,
    ) -> None:
        super().__init__(
            network=network, normalize_observations=False, max_bad_updates=max_bad_updates, init_from=init_from
        )
        self.save_hyperparameters(ignore=self.network_arguments)
        self.check_options()
        self.check_numbers(shares=("dropout", "binary_threshold"))
        require_at_least(1, max_turns=max_turns, bc_epochs=bc_epochs, bc_batch_size=bc_batch_size, n_envs=n_envs)
        self.rules = Rules(**{field.name: self.hparams[field.name] for field in fields(Rules)})
        self.detector: Any = None
        self.detector_name = ""
        self.cloned: Any = None
        """A frozen copy of the actor at the end of behaviour cloning."""
        self.conversations = Conversations()
        self.cloning = BehaviorCloning()

    # The detector and the data.

    def use(
        self,
        detector: RiskDetector | str | Path | None = None,
        train: Records = None,
        val: Records = None,
        test: Records = None,
    ) -> Self:
        """Set the detector and the records of each split, instead of using an `InterventionDataModule`."""
        if isinstance(detector, RiskDetector):
            self.set_detector(detector)
        elif detector is not None:
            self.set_detector(RiskDetector.from_pretrained(detector))
        self.conversations.add(train=train, val=val, test=test)
        return self

    def set_detector(self, detector: RiskDetector, name: str = "") -> None:
        """Store a frozen copy of the detector. Raise `UserError` if the policy already has a different one."""
        if self.detector is None:
            self.rules.check(detector.taxonomy)
            self.detector = frozen_copy(detector, name)
            self.detector_name = name
        else:
            require_same_detector(self.detector, detector, name)

    def load_initial_detector(self) -> None:
        if self._init_from is not None and not self.conversations.split.conversations:
            self._load_detector(read_checkpoint(self._init_from, checksum=False), self._init_from)

    def _load_detector(self, checkpoint: Mapping[str, Any], name: object = "The checkpoint") -> None:
        check_header(checkpoint, self.pipeline, name)
        self.set_detector(stored_detector(checkpoint), checkpoint[KEY]["detector_name"])
        self.conversations.split = DialogueSplit.from_header(checkpoint[KEY])

    def warn_of_used(self, turns: Sequence[Turn], split: str, name: object) -> None:
        """Warn if turns that the user gave for the "val" or "test" split are not held out."""
        role = Role[split.upper()]
        warn_of_used(self.detector.split, "detector", turns, role, name)
        warn_of_used(self.conversations.split, "policy", turns, role, name)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.detector is not None:
            self.detector.eval()
        return self

    def build_agent(self, spaces: Spaces, layout: Layout) -> None:
        super().build_agent(spaces, layout)
        if self.cloned is None:
            self.cloned = copy.deepcopy(self.network.actor).requires_grad_(False)

    def check_observations(self, observations: Tensor) -> None:
        """Skip PPO's check of scales: the observations come from the detector, so the user cannot rescale them."""

    def observations(self, found: Assessment, turns: Sequence[Turn]) -> Tensor:
        return observe(found, turns, self.options.max_turns, self.options.scores_only)

    def assessments(self, turns: Sequence[Turn], cache: Path | None) -> Assessment:
        self.detector.to(self.trainer.strategy.root_device)
        if len(turns) > 1000:
            self.print(f"Running the detector over {len(turns):,} turns.", flush=True)
        return extract(self.detector, turns, self.global_rank, self.trainer.world_size, cache)

    def adapt_to_data(self) -> None:
        hp = self.options
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        conversations = self.conversations
        if data is not None:
            conversations.turns = data.turns
            conversations.cache = data.cache
        self.load_initial_detector()
        detector = self.detector
        if detector is None:
            raise UserError("The policy has no detector. Give --data.detector CKPT, or call use(detector, train=…).")
        conversations.features = {}
        for split, turns in conversations.for_stage(self.stage or "").items():
            if self.trainer.is_global_zero and data is None:
                conversations.warn_if_not_held_out(split, detector.split)
            labels = self.rules.labels(turns, detector.taxonomy)
            found = self.assessments(turns, conversations.cache)
            conversations.features[split] = Features(turns, found, self.observations(found, turns), labels)
        if self.stage == "fit":
            self._source = conversations.environment(self.rules, hp.max_turns, hp.n_envs)
            super().adapt_to_data()
            self.cloning.plan(self, conversations.features["train"])
        elif self.spaces is None:
            spaces = Spaces(observation_size(detector, hp.scores_only), len(self.rules.actions), continuous=False)
            self.build_agent(spaces, Layout())

    def source(self) -> EnvSource:
        return self._source

    # Training.

    @property
    def phase(self) -> str:
        """What the next update trains: "bc", "critic" or "ppo"."""
        if self.global_step < self._cloning_end():
            return "bc"
        if self.global_step < self._actor_start():
            return "critic"
        return "ppo"

    @property
    def may_be_best(self) -> bool:
        """Exclude checkpoints from before PPO trains the actor, when the policy is still the cloned baseline."""
        return self.global_step > self._actor_start()

    def _cloning_end(self) -> int:
        return self.cloning.updates or 0

    def _actor_start(self) -> int:
        if not self.options.bc:
            return self._cloning_end()
        return self._cloning_end() + self.options.critic_rollouts

    def remaining(self, step: int) -> float:
        start = self._actor_start()
        elapsed = (step - start) / max(1, self.trainer.max_steps - start)
        return min(1.0, max(0.0, 1 - elapsed))

    def on_train_start(self) -> None:
        super().on_train_start()
        self.conversations.split = self.conversations.with_own_turns()
        if self.trainer.max_steps <= self._actor_start() and self.trainer.is_global_zero:
            warn(
                f"The run ends at update {self.trainer.max_steps}, and PPO trains the actor only after update "
                f"{self._actor_start()}. Raise --trainer.max_steps or --model.total_timesteps."
            )

    def planned_updates(self) -> int:
        return self._cloning_end() + super().planned_updates()

    def optimizer_configs(self) -> list[OptimizerConfig]:
        """Use separate optimisers for PPO and cloning, so that PPO starts with fresh optimiser state."""
        (ppo,) = super().optimizer_configs()
        return [ppo, replace(ppo, schedule=constant, lr=self.options.bc_lr, eps=1e-8, prefix="bc/")]

    def training_step(self, batch: Any, batch_idx: int) -> None:
        if self.phase == "bc":
            self.cloning.step(self, self.conversations.features["train"])
        else:
            super().training_step(batch, batch_idx)

    def actor_loss(self, loss: Tensor, outputs: Tensor, rows: Experience) -> Tensor:
        """Warm up the critic alone (Ramrakhya et al., 2023, arXiv 2301.07302), and then add the KL penalty."""
        if self.phase == "critic":
            return loss.detach() * 0
        if not self.options.bc:
            return loss
        cloned_logits = self.cloned(rows.observations)
        log_probs = outputs.float().log_softmax(dim=-1)
        cloned_log_probs = cloned_logits.float().log_softmax(dim=-1)
        kl = (log_probs.exp() * (log_probs - cloned_log_probs)).sum(dim=-1).mean()
        return loss + self.options.bc_kl_coef * kl

    # Scoring and deciding.

    def episode_video(self) -> None:
        """Return None, because conversations cannot be rendered."""

    def val_dataloader(self) -> Any:
        if "val" not in self.conversations.features:
            return []
        return super().val_dataloader()

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        score_validation(self, self.conversations.features["val"])

    def test_step(self, batch: Any, batch_idx: int) -> None:
        data = self.conversations.features["test"]
        self.report = score_test(self, data)
        self.threshold_curve = trade_off(data.found.unsafe, data.labels, self.detector.taxonomy)

    def predict_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Choose an action for each turn. The detector's features for these turns are not cached on disk."""
        turns = self.conversations.turns.get("predict") or self.conversations.turns.get("test")
        if not turns:
            raise UserError("There are no turns to decide. Give them with an InterventionDataModule, or with use().")
        found = self.assessments(turns, None)
        if not self.trainer.is_global_zero:
            return {"records": []}
        return {"records": decisions(self, found, turns)}

    def decide(
        self,
        user_input: str,
        ai_response: str,
        history: Sequence[Mapping[str, str]] = (),
        persona: str | None = None,
        turn: int | None = None,
    ) -> dict[str, Any]:
        """Choose an action for one turn. Return `predict`'s record: the `action`, probabilities, level and category."""
        record = {
            "user_input": user_input,
            "ai_response": ai_response,
            "history": history,
            "persona": persona,
            "turn": turn,
        }
        if self.network is None:
            raise UserError("The policy is not trained. Fit it, or load one with from_pretrained.")
        turns = turns_from([("The turn", record)])
        (decision,) = decisions(self, extract(self.detector, turns), turns)
        return decision

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        header = checkpoint[KEY]
        header["detector"] = self.detector.description()
        header["detector_name"] = self.detector_name
        header.update(self.conversations.split.header())
        header["bc_updates"] = self.cloning.updates
        header["phase"] = self.phase
        header["bc_losses"] = list(self.cloning.epoch_losses)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrate(checkpoint)  # This reads it before the base class does.
        if not self._restored:
            self._load_detector(checkpoint)
        self.conversations.split = DialogueSplit.from_header(checkpoint[KEY])
        self.conversations.resumed_arguments = checkpoint.get("datamodule_hyper_parameters")
        if self.conversations.features and self.stage and not self.trainer.state.finished:
            self._follow_stored_split()
        super().on_load_checkpoint(checkpoint)
        self.cloning.updates = checkpoint[KEY]["bc_updates"]
        self.cloning.epoch_losses = list(checkpoint[KEY]["bc_losses"])

    def _follow_stored_split(self) -> None:
        """Lightning sets the data up before it loads the checkpoint, whose split may differ."""
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if data is not None:
            data.setup(self.stage)
            if data.turns != self.conversations.turns:
                self.adapt_to_data()

    def load_initial_weights(self, name: str | Path) -> None:
        self._load_detector(read_checkpoint(name, checksum=False), name)
        super().load_initial_weights(name)
