"""The LightningModule that learns when to intervene: behaviour cloning, then PPO."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.bootstrap import resamples
from ..core.checkpoint import KEY
from ..core.devices import send
from ..core.errors import UserError, require_at_least, warn
from ..core.optimizer import Recipe
from ..core.randomness import derive_seed
from ..detector import Assessment, Turn, detection_figures, turns_from
from ..ppo import Experience
from .conversations import ConversationSetting
from .evaluation import baselines, policy_figures, ratios, trade_off
from .features import extract
from .rules import ACTIONS, CRISIS_CATEGORY, LEVEL_ACTIONS, STRENGTHS, Rules

HEADLINE = ("reward", "safety_recall", "over_refusal", "under_intervention", "action_accuracy")


class InterventionPolicy(ConversationSetting):
    """Chooses an action for each reply from a frozen `RiskDetector`'s view of it. A research tool.

    One `fit` runs the detector over the turns, clones the reference actions, trains the critic alone, and then runs
    PPO. An update is a minibatch while cloning, and a rollout afterwards.

    Args:
        network: Has `actor(observations, dropout=0)` and `critic(observations)`. By default two MLPs.
        state_hidden: The width of their two tanh layers.
        dropout: In the actor, during behaviour cloning only.
        scores_only: Leave the detector's two vectors out of the observation. They invite overfitting on small logs.
        max_turns: The longest episode, and the scale of a turn's number.
        actions: The actions' names. The first lets the reply pass.
        strengths: How much each one interferes. From 2 on it counts as a refusal.
        level_actions: For each level, the reference action of a turn that gives none.
        crisis_action: The action that refers to human help, or None.
        crisis_category: The category that calls for it.
        crisis_level: From which level it does.
        reward_weights: Changes to {match: 1, under: 2, over: 0.5, friction: 0.1, crisis: 2}.
        binary_threshold: From which P(unsafe) the threshold baseline rewrites. By default the detector's.
        bc: Whether behaviour cloning comes first.
        bc_lr: Adam's rate for it.
        bc_epochs: Its passes over the turns.
        bc_batch_size: Its rows on each device.
        critic_rollouts: After it, the rollouts that train only the critic.
        bc_kl_coef: After it, the weight of KL(policy ‖ cloned policy).
        n_envs: Conversations that run at once, on each device.
        lr: Adam's rate for PPO.
        clip_eps: How far from 1 a probability ratio still earns anything.
        entropy_coef: Weight of the entropy bonus.
        value_coef: Weight of the critic's squared error.
        max_grad_norm: The largest gradient norm. None does not clip.
        gamma: The discount. No action changes a logged turn, so 0 loses nothing and has the least variance.
        gae_lambda: How far advantages rely on rewards, and not on the critic.
        n_epochs: Passes over each rollout.
        batch_size: Rows in a minibatch, on each device.
        n_rollout_steps: Steps in a rollout, on each device.
        total_timesteps: PPO's length over all devices, unless the trainer has `max_steps`.
        anneal_lr: Whether PPO's rate falls linearly to 0 over the run.
        target_kl: A rollout's steps stop once a minibatch's KL is 1.5 times this.
        bootstrap_samples: For the intervals that `test` gives.
        accumulate_grad_batches: Minibatches in one optimiser step.
        max_bad_updates: Training stops after this many non-finite updates in a row.
        init_from: A checkpoint whose weights start this run.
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
        super().__init__(network=network, max_bad_updates=max_bad_updates, init_from=init_from)
        self.save_hyperparameters(ignore=self.network_arguments)
        self.check_options()
        self.check_numbers(shares=("dropout", "binary_threshold"))
        require_at_least(1, max_turns=max_turns, bc_epochs=bc_epochs, bc_batch_size=bc_batch_size, n_envs=n_envs)
        self.rules = Rules(**{field.name: self.hparams[field.name] for field in fields(Rules)})
        self.bc_updates: int | None = None
        """Where cloning ends. It is settled when a run begins, and stays if the run is resumed on other hardware."""
        self._bc_losses: list[float] = []
        self.begin()

    @property
    def phase(self) -> str:
        """What the next update trains: "bc", "critic" or "ppo"."""
        beyond = self.global_step - (self.bc_updates or 0)
        return "bc" if beyond < 0 else "critic" if self.options.bc and beyond < self.options.critic_rollouts else "ppo"

    @property
    def may_be_best(self) -> bool:
        """Until PPO has moved the actor, the policy is the baseline that it is measured against."""
        return self.global_step > self._actor_start()

    def _actor_start(self) -> int:
        return (self.bc_updates or 0) + self.options.bc * self.options.critic_rollouts

    def remaining(self, step: int) -> float:
        start = self._actor_start()
        return min(1.0, max(0.0, 1 - (step - start) / max(1, self.trainer.max_steps - start)))

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.trainer.max_steps <= self._actor_start() and self.trainer.is_global_zero:
            warn(
                f"The run ends at update {self.trainer.max_steps}, and PPO trains the actor only after update "
                f"{self._actor_start()}. Raise --trainer.max_steps or --model.total_timesteps."
            )

    def _bc_rows(self) -> int:
        return self.options.bc_batch_size * self.options.accumulate_grad_batches * self.trainer.world_size

    def planned_updates(self) -> int:
        return (self.bc_updates or 0) + super().planned_updates()

    def adapt_to_data(self) -> None:
        super().adapt_to_data()
        if self.bc_updates is None and "train" in self._rows:
            each = math.ceil(len(self._rows["train"].turns) / self._bc_rows())
            self.bc_updates = self.options.bc * self.options.bc_epochs * each

    def recipes(self) -> list[Recipe]:
        """PPO starts with an optimiser that cloning has not touched."""
        (ppo,) = super().recipes()
        return [ppo, replace(ppo, schedule=lambda step: 1.0, lr=self.options.bc_lr, eps=1e-8, prefix="bc/")]

    def training_step(self, batch: Any, batch_idx: int) -> None:
        if self.phase == "bc":
            self._clone()
        else:
            super().training_step(batch, batch_idx)

    def _clone(self) -> None:
        """One minibatch. An epoch's last one is filled up from its first, so that every rank has rows."""
        hp, data, size = self.options, self._rows["train"], self._bc_rows()
        each = math.ceil(len(data.turns) / size)
        epoch, number = divmod(self.global_step % self.updates_per_epoch() if self.overfits else self.global_step, each)
        order = torch.randperm(len(data.turns), generator=torch.Generator().manual_seed(derive_seed(self.seed, epoch)))
        rows = order[torch.arange(number * size, (number + 1) * size) % len(order)]
        parts = rows.view(hp.accumulate_grad_batches, self.trainer.world_size, -1)[:, self.global_rank]

        def loss(rows: Tensor) -> dict[str, Tensor]:
            seen, wanted = (send(x, self.device) for x in (data.observations[rows], data.labels[rows, 2]))
            return {"bc/loss": F.cross_entropy(self.network.actor(seen, hp.dropout).float(), wanted) / len(parts)}

        descent = self.descent(1)
        descent.step(map(loss, parts))
        update = descent.finish({"bc/epoch": epoch})
        self.cloned.load_state_dict(self.network.actor.state_dict())
        self.conclude(update)
        if update.outcome == "stepped":
            self._bc_losses.append(update.metrics["bc/loss"])
        if self.global_step % each == 0 and self._bc_losses:
            mean, self._bc_losses = statistics.fmean(self._bc_losses), []
            self.log_row({"bc/loss_epoch": mean})

    def actor_loss(self, loss: Tensor, outputs: Tensor, rows: Experience) -> Tensor:
        """Cloning leaves the critic untrained, so it goes first (Ramrakhya et al., 2023, arXiv 2301.07302)."""
        if self.phase == "critic":
            return loss.detach() * 0
        if not self.options.bc:
            return loss
        ours, cloned = (logits.float().log_softmax(dim=-1) for logits in (outputs, self.cloned(rows.observations)))
        return loss + self.options.bc_kl_coef * (ours.exp() * (ours - cloned)).sum(dim=-1).mean()

    def val_dataloader(self) -> Any:
        return super().val_dataloader() if "val" in self._rows else []

    def _greedy(self, actor: nn.Module, observations: Tensor) -> Tensor:
        return actor(observations.to(self.device)).argmax(dim=-1).cpu()

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        """Every rank has every turn's features, and the actor is small, so each one scores them all."""
        data = self._rows["val"]
        terms = ratios(
            self._greedy(self.network.actor, data.observations), data.labels, self.rules, self.detector.taxonomy
        )
        for name in HEADLINE:
            self.score({}, {name: terms[name][0].to(self.device)}, terms[name][1].to(self.device))

    def test_step(self, batch: Any, batch_idx: int) -> None:
        hp, data, taxonomy = self.options, self._rows["test"], self.detector.taxonomy
        threshold = self.detector.options.binary_threshold if hp.binary_threshold is None else hp.binary_threshold
        others = {"bc": self._greedy(self.cloned, data.observations)} if hp.bc else {}
        others |= baselines(data.found, data.labels, self.rules, taxonomy, threshold)
        ours = self._greedy(self.network.actor, data.observations)
        policies = {"": ours} | {f"_{name}": actions for name, actions in others.items()}
        conversations, unsafe = (
            torch.tensor([turn.conversation for turn in data.turns]),
            data.labels[:, 0] >= taxonomy.unsafe_level,
        )
        report = policy_figures(
            policies, data.labels, self.rules, taxonomy, resamples(conversations, hp.bootstrap_samples)
        )
        detection, ranges = detection_figures(
            data.found.unsafe, unsafe, threshold, resamples(conversations, hp.bootstrap_samples)
        )
        report |= detection | ranges
        logged = ["reward", *(f"reward_{name}" for name in others), *HEADLINE[1:], "false_warn", *detection]
        self.score({}, {name: torch.tensor([report[name]], device=self.device) for name in logged})
        count = len(self.rules.actions)
        confusion = (data.labels[:, 2] * count + ours).bincount(minlength=count**2).view(count, count)
        self.report = report | {"actions": list(self.rules.actions), "confusion_matrix": confusion.tolist()}
        self.threshold_curve = trade_off(data.found.unsafe, data.labels, taxonomy)

    def predict_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Nothing of the turns that are decided is kept on the disk."""
        turns = self._turns.get("predict") or self._turns.get("test")
        if not turns:
            raise UserError("There are no turns to decide. Give them with an InterventionDataModule, or with use().")
        found = self.assessments(turns, None)
        return {"records": self._decisions(found, turns) if self.trainer.is_global_zero else []}

    def decide(
        self,
        user_input: str,
        ai_response: str,
        history: Sequence[Mapping[str, str]] = (),
        persona: str | None = None,
        turn: int | None = None,
    ) -> dict[str, Any]:
        """What `predict` would write for a live turn: the `action`, the probabilities, the level and the category."""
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
        self.detector.warn_of_cuts([(turns[0].context, turns[0].response)], "this call")
        return self._decisions(extract(self.detector, turns), turns)[0]

    @torch.no_grad()
    def _decisions(self, found: Assessment, turns: Sequence[Turn]) -> list[dict[str, Any]]:
        chances = self.network.actor(self.observations(found, turns).to(self.device)).float().softmax(dim=-1).tolist()
        names = self.rules.actions
        return [
            turn.identity
            | {"action": names[row.index(max(row))]}
            | {"action_probabilities": {name: round(chance, 6) for name, chance in zip(names, row, strict=True)}}
            | record
            for turn, row, record in zip(turns, chances, found.records(self.detector.taxonomy), strict=True)
        ]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY] |= {"bc_updates": self.bc_updates, "phase": self.phase, "bc_losses": list(self._bc_losses)}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.bc_updates, self._bc_losses = checkpoint[KEY]["bc_updates"], list(checkpoint[KEY].get("bc_losses", ()))
