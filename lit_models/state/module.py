"""The LightningModule that learns how a robot's state follows its actions."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.errors import UserError, require_at_least
from ..core.io.checkpoint import KEY, check_header, read_checkpoint
from ..core.io.episode_history import EpisodeHistory
from ..core.lightning.first_batches import first_batches
from ..core.module import TrainingModule
from ..core.optimizer import OptimizerConfig
from ..core.training.schedules import Schedule
from .batch import HasTrajectories, StateBatch, StateColumns, trajectories_of, widths_of
from .fitting import Trajectory, fit_linear
from .network import StateHistory, StateNetwork

CLIPS_FOR_FIT = 1024
"""With a user's own loader, the linear model is fitted to its first clips."""


class StateModel(TrainingModule):
    """Predicts a robot's state, such as its joints' positions, from a first state and the actions that follow.

    It sees no pictures, and steps at the data set's own rate. A linear model is fitted by least squares before
    training. An MLP then learns to correct it, by the absolute error of whole clips predicted from their first states.

    Args:
        width: The width of the MLP's two hidden layers.
        lr: AdamW's peak learning rate.
        weight_decay: Weight decay, applied only to parameters with two or more dimensions.
        warmup_steps: The number of updates of linear learning-rate warm-up.
        total_steps: The update at which the learning rate has decayed to 0. None uses the length of the run.
        gradient_clip_val: Gradients are clipped to this norm. None disables clipping.
        accumulate_grad_batches: The number of batches whose gradients are accumulated into one update.
        max_bad_updates: Training stops after this many non-finite updates in a row.
        init_from: A checkpoint of the same robot to load the initial weights from, with its linear model.
    """

    pipeline = "state"
    network_arguments = ()
    fixed_arguments = ("width",)

    def __init__(
        self,
        width: int = 64,
        lr: float = 1e-2,
        weight_decay: float = 0.1,
        warmup_steps: int = 10,
        total_steps: int | None = None,
        gradient_clip_val: float | None = 1.0,
        accumulate_grad_batches: int = 1,
        max_bad_updates: int = 10,
        init_from: str | Path | None = None,
    ) -> None:
        super().__init__(accumulate_grad_batches, max_bad_updates, init_from)
        self.save_hyperparameters()
        self.check_numbers()
        require_at_least(1, width=width, total_steps=total_steps)
        self.network = StateNetwork(width)
        self.columns = StateColumns()
        self.episode_history = EpisodeHistory(init_from, _read_state_checkpoint)

    @property
    def widths(self) -> tuple[int, int]:
        """The numbers in a state, and in an action."""
        if self.network.widths is None:
            raise UserError("This model has not met any data yet. Train it, or call build(example_batch).")
        return self.network.widths

    def optimizer_configs(self) -> list[OptimizerConfig]:
        hp = self.options
        config = OptimizerConfig(
            network=self.network,
            schedule=Schedule("linear", hp.warmup_steps, self.schedule_length(hp.total_steps), 0.0),
            lr=hp.lr,
            weight_decay=hp.weight_decay,
            gradient_clip_val=hp.gradient_clip_val,
        )
        return [config]

    def sharded_networks(self) -> list[torch.nn.Module]:
        return [self.network]

    # Fitting the network to its data.

    def build(self, example_batch: StateBatch) -> None:
        """Fit the linear model to this batch, which should be large, and load `init_from`.

        Call it before you create your optimiser.
        """
        if self.network.widths is None:
            self._fit_linear(trajectories_of(example_batch))
        super().build(example_batch)

    def adapt_to_data(self) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(data, HasTrajectories):
            self._take_columns(data.columns)
        if self.network.widths is not None:
            return
        if isinstance(data, HasTrajectories):
            self._fit_linear(data.trajectories())
            return
        trajectories = []
        for batch in first_batches(self.trainer, CLIPS_FOR_FIT, _count_clips):
            trajectories += trajectories_of(batch)
        self._fit_linear(self.trainer.strategy.broadcast(trajectories))

    def _fit_linear(self, trajectories: Sequence[Trajectory]) -> None:
        state, action = trajectories[0]
        self.network.build(state.shape[1], action.shape[1])
        fit_linear(self.network.linear, trajectories)
        self.network.to(self.device)

    def _take_columns(self, columns: StateColumns) -> None:
        difference = self.columns.difference(columns)
        if difference is not None:
            raise UserError(f"The model and the data differ in {difference}. Use the model's, or train a new one.")
        if self.columns == StateColumns():
            self.columns = columns

    def load_initial_weights(self, name: str | Path) -> None:
        self._take_columns(StateColumns(**_read_state_checkpoint(name)[KEY]["columns"]))
        super().load_initial_weights(name)

    # Predicting and scoring.

    def forward(self, state: Tensor, actions: Tensor) -> Tensor:
        """Return the states [B,T,S] that follow a state [B,S] under the actions [B,T,A], in the data set's units."""
        if (state.shape[-1], actions.shape[-1]) != self.widths:
            raise UserError(
                f"A state has {state.shape[-1]} numbers and an action {actions.shape[-1]}, and the model takes "
                f"{self.widths[0]} and {self.widths[1]}. Give the columns that it was trained on."
            )
        states, _ = self.network(StateHistory.at_rest(state.float()), actions.float())
        return states

    def loss(self, batch: StateBatch) -> Tensor:
        """Return the mean absolute error of the predicted states, in standard deviations of each of their numbers."""
        return self._clip_losses(self._predicted(batch), batch).mean()

    def _predicted(self, batch: StateBatch) -> Tensor:
        widths_of(batch)
        return self(batch["state"][:, 0], batch["action"])

    def _clip_losses(self, predicted: Tensor, batch: StateBatch) -> Tensor:
        errors = (predicted - batch["state"][:, 1:].float()).abs() / self.network.linear.state_scale()
        mask = _mask_of(batch)
        return (errors.mean(dim=2) * mask).sum(dim=1) / mask.sum(dim=1)

    def training_step(self, batch: StateBatch, batch_idx: int) -> None:
        loss = self.loss(batch)
        self.add_gradients(loss)
        self.finish_batch({"loss": loss})

    def validation_step(self, batch: StateBatch, batch_idx: int) -> None:
        """Score each clip's last state, beside the guesses that a user has without a model."""
        predicted = self._predicted(batch)
        clips = torch.arange(len(predicted), device=predicted.device)
        last = _mask_of(batch).sum(dim=1) - 1
        truth = batch["state"][clips, last + 1]
        guesses = {"error": predicted[clips, last], "error_held": batch["state"][:, 0]}
        state_dim, action_dim = self.widths
        if action_dim == state_dim:
            guesses["error_last_action"] = batch["action"][clips, last]
        scores = {key: (guess - truth).abs().mean(dim=1).float() for key, guess in guesses.items()}
        self.score(batch, {"loss": self._clip_losses(predicted, batch), **scores})

    def test_step(self, batch: StateBatch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)
        if self.columns.fps is not None:
            self.report = {"horizon_seconds": batch["action"].shape[1] / self.columns.fps}

    def metrics_from_means(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        if "error" not in means:
            return means
        better_guess = torch.minimum(means["error_held"], means.get("error_last_action", means["error_held"]))
        return {**means, "error_ratio": means["error"] / better_guess.clamp_min(1e-12)}

    def predict_step(self, batch: StateBatch, batch_idx: int) -> dict[str, Any]:
        lengths = _mask_of(batch).sum(dim=1).tolist()
        clips = zip(self._predicted(batch).tolist(), lengths, strict=True)
        return {"records": [{"state": states[:length]} for states, length in clips]}

    # Checkpoints.

    def on_train_start(self) -> None:
        super().on_train_start()
        self.episode_history.begin_training(self.trainer.datamodule)  # type: ignore[attr-defined]

    def header(self) -> dict[str, Any]:
        header = super().header()
        header["widths"] = list(self.widths)
        header["columns"] = asdict(self.columns)
        header["episode_split"] = self.episode_history.record()
        return header

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_header(checkpoint, self.pipeline)
        header = checkpoint[KEY]
        if self.network.widths is None:
            self.network.build(*header["widths"])
        of_data = self.columns
        self.columns = StateColumns(**header["columns"])
        self._take_columns(of_data)
        super().on_load_checkpoint(checkpoint)
        self.episode_history.load(checkpoint)


def _read_state_checkpoint(name: str | Path) -> dict[str, Any]:
    checkpoint = read_checkpoint(name)
    check_header(checkpoint, StateModel.pipeline, name)
    return checkpoint


def _count_clips(batch: StateBatch) -> int:
    widths_of(batch)
    return len(batch["state"])


def _mask_of(batch: StateBatch) -> Tensor:
    if "mask" in batch:
        return batch["mask"].bool()
    return torch.ones_like(batch["action"][:, :, 0], dtype=torch.bool)
