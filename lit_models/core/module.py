"""The base of every training module: what an update is, and how it is counted, guarded and logged."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import compress, repeat
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn

from .blocks import compile_blocks
from .checkpoint import KEY
from .ema import copy_buffers_to_weight_averages, renew_weight_averages
from .errors import DivergenceError, UserError, require_at_least, warn
from .gathering import gathered, gradients_held, reduce_gradients, units
from .internals import count_update, epoch_ends, log_against_updates, replace_tensors, set_logging_step, starts_workers
from .loss_scales import LossScales
from .optimizer import TENSOR_ORDER, MuonAdamW, Recipe
from .precision import no_autocast
from .randomness import derive_seed, normal_rows, run_seed, seeded
from .saving import StoredModule
from .sharding import FSDP2Strategy, data_parallel_mesh, shard, shard_like
from .trainer_checks import check_trainer
from .update import Update, apply_update, mean_over_ranks, set_rates


class TrainingModule(StoredModule):
    """Manual optimisation in which `global_step` counts updates, however many optimisers and passes one takes.

    A subclass lists its optimisers in `recipes`. Its `training_step` draws from `noise`, calls `add_gradients` for
    each loss, and ends with `finish_batch`. Accumulation, clipping, schedules, mixed precision, DDP, FSDP2 and the
    guard against non-finite values follow from that. Its evaluation steps report through `score`.
    """

    logs_epoch_means: ClassVar[bool] = False
    """Whether each logged value also gets `<key>_epoch`, its mean over an epoch's updates."""
    precisions: ClassVar[tuple[str, ...]] = ()
    """Those that it runs at beside 32, bf16-mixed and 16-mixed."""
    can_be_pruned: ClassVar[bool] = False
    """Whether Lightning's `ModelPruning` works."""

    def __init__(self, accumulate_grad_batches: int, max_bad_updates: int, init_from: str | Path | None) -> None:
        super().__init__(init_from)
        require_at_least(1, accumulate_grad_batches=accumulate_grad_batches, max_bad_updates=max_bad_updates)
        self.automatic_optimization = False
        self.accumulate_grad_batches = accumulate_grad_batches
        self.max_bad_updates = max_bad_updates
        self.report: dict[str, Any] = {}
        """What the last test found beside what it logged, such as intervals and counts."""
        self._logging_step = 0
        self._sums: dict[str, Tensor] = {}
        self._scores: dict[str, Tensor] = {}
        self._batch_scope = ExitStack()
        self._passes_scope: ExitStack | None = None
        self._scales, self._epochs_given = LossScales(), False

    @property
    def trainer(self) -> Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        """This is the one moment before the callbacks set up, and before Lightning fills in a missing `max_epochs`."""
        StoredModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None and trainer.lightning_module is self and trainer.state.fn is not None:
            self._epochs_given = trainer.max_epochs not in (None, -1)
            check_trainer(trainer, self, trainer.state.fn)

    def __getstate__(self) -> dict[str, Any]:
        """Recipes are made anew by each `fit`, and may hold local functions."""
        return {key: value for key, value in super().__getstate__().items() if key != "_recipes"}

    # What a subclass supplies.

    def recipes(self) -> list[Recipe]:
        """One recipe for each optimiser."""
        raise NotImplementedError

    def sharded_networks(self) -> list[nn.Module]:
        """The networks that the steps call. FSDP2 gathers weights only on the way through a `forward`."""
        return [recipe.network for recipe in self.recipes()]

    def adapt_to_data(self) -> None:
        """Take from the trainer's data whatever shapes the networks, before weights are loaded or sharded."""

    def on_update(self, update: Update) -> None:
        """Runs on all ranks after each update, whatever its outcome, and before it is logged."""

    def statistics(self) -> dict[str, Tensor]:
        """More values to log, which are worked out only at the logged updates. All ranks call it."""
        return {}

    def summarise(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        """What validation and test log, from the means of what `score` was given."""
        return means

    def best_metric(self) -> tuple[str, Literal["min", "max"]]:
        """The logged key that chooses `best.ckpt` unless the user names another, and which end of it is best."""
        return "val/loss", "min"

    # What a subclass's steps call.

    def noise(self, batch_idx: int, *shapes: Sequence[int]) -> list[Tensor]:
        """Standard normal noise of each shape [B,...], a function of (seed, update, the sample's place in it).

        Ranks and accumulated batches therefore draw what one large batch would. Evaluation always draws the same.
        """
        size = shapes[0][0]
        update, batch = (self.global_step, self.pending_batches) if self.trainer.training else (-1, batch_idx)
        first = (batch * self.trainer.world_size + self.global_rank) * size
        seeds = [derive_seed(self.seed, "noise", update, first + row) for row in range(size)]
        sizes = [math.prod(shape[1:]) for shape in shapes]
        parts = normal_rows(seeds, sum(sizes), self.device).split(sizes, dim=1)
        return [part.reshape(tuple(shape)) for part, shape in zip(parts, shapes, strict=True)]

    def add_gradients(self, loss: Tensor, recipe: int = 0) -> None:
        """Backpropagate `loss`, any number of times a batch, through any part of the networks.

        A loss that reaches only a later `recipe` names it, which gives that optimiser an fp16 scale of its own.
        """
        strategy = self.trainer.strategy
        unsynchronised = strategy.block_backward_sync() if isinstance(strategy, DDPStrategy) else nullcontext()
        with unsynchronised, no_autocast(self.device):
            self.manual_backward(self._scales.rescaled(loss, self.trainer, recipe))

    def loss_scale(self) -> Tensor:
        """What fp16 training multiplies losses by, or 1: for gradients taken outside `add_gradients`."""
        one = torch.ones((), device=self.device)
        scaler = self._scales.scaler(self.trainer, 0)
        return one if scaler is None else scaler.scale(one)

    def finish_batch(
        self, metrics: Mapping[str, Tensor], weight: Tensor | None = None, stepping: Iterable[bool] | None = None
    ) -> None:
        """End a training step, and update once enough batches have gathered or the epoch ends.

        Args:
            metrics: This batch's means, the headline one first. They are logged as means over batches and ranks.
            weight: How much the batch counts, 1 by default. Its losses must have been multiplied by it; the
                gradients are then divided by the total, which normalises a masked loss by the global count.
            stepping: For each recipe, whether its optimiser takes part in this update. By default all do.
        """
        weight = torch.ones((), device=self.device) if weight is None else weight.float()
        with torch.no_grad():
            weighted = torch.stack([torch.ones_like(weight), *metrics.values()]).float() * weight
        for key, value in zip(["", *metrics], weighted.unbind(), strict=True):
            self._sums[key] = self._sums[key] + value if key in self._sums else value
        self.pending_batches += 1
        self._end_passes()
        if self.pending_batches < self.accumulate_grad_batches and not epoch_ends(self.trainer):
            return
        sums, self._sums, self.pending_batches = self._sums, {}, 0
        for network in self.sharded_networks() if getattr(self.trainer.strategy, "reduce_once", False) else ():
            reduce_gradients(network)
        scalers = (self._scales.scaler(self.trainer, number) for number in range(len(self._recipes)))
        parts = compress(zip(self._recipes, self.trainer.optimizers, scalers, strict=True), stepping or repeat(True))
        with no_autocast(self.device):
            update = apply_update(self, list(parts), sums, sums.pop(""))
        for optimizer in self.trainer.optimizers:
            optimizer.zero_grad()
        self.conclude(update)

    def conclude(self, update: Update) -> None:
        """Count, guard and log an update. A step that runs its optimisers itself calls this, not `finish_batch`."""
        if self._passes_scope is not None:
            raise UserError("keep_gathered and reduce_once need a training step that ends with finish_batch.")
        count_update(self.trainer)
        self._set_rates()
        self._guard(update)
        self.on_update(update)
        self._log_update(update)

    def score(self, batch: Mapping[str, Any], values: Mapping[str, Tensor], weight: Tensor | None = None) -> None:
        """Add each sample's values [B] to the means `val/<key>` or `test/<key>`, leaving out the batch's `filler`."""
        for key, value in values.items():
            counts = torch.ones_like(value) if weight is None else weight
            if "filler" in batch:
                counts = counts * ~batch["filler"]
            # torchmetrics' MeanMetric either waits for the host to look for NaN, or drops the weights.
            self._scores[key] = self._scores.get(key, 0) + torch.stack([value.float() * counts, counts.float()]).sum(1)

    def schedule_length(self, total_steps: int | None) -> int:
        """`total_steps`, or in its place the number of updates that the trainer will make."""
        trainer = self.trainer
        if total_steps is not None and total_steps < trainer.max_steps and trainer.is_global_zero:
            warn(f"The rate's decay ends at update {total_steps} of {trainer.max_steps}. See --model.total_steps.")
        if total_steps is not None or trainer.max_steps >= 0 or trainer.state.fn != "fit":
            return trainer.max_steps if total_steps is None else total_steps
        if not self._epochs_given or math.isinf(batches := trainer.estimated_stepping_batches):
            raise UserError("The schedule has no length. Set --trainer.max_steps, max_epochs or --model.total_steps.")
        return math.ceil(batches / self.accumulate_grad_batches)

    def _begin_passes(self) -> None:
        """Hold FSDP2's weights or gradients on each rank until `finish_batch`, if the strategy says so."""
        strategy = self.trainer.strategy
        if isinstance(strategy, FSDP2Strategy) and (strategy.keep_gathered or strategy.reduce_once):
            for network in filter(units, self.sharded_networks()):
                scope = self._passes_scope = self._passes_scope or ExitStack()
                scope.enter_context(gathered(units(network) if strategy.keep_gathered else ()))
                scope.enter_context(gradients_held(network) if strategy.reduce_once else nullcontext())

    def _end_passes(self) -> None:
        if self._passes_scope is not None:
            self._passes_scope.close()
        self._passes_scope = None

    def _set_rates(self) -> None:
        """Those of the coming update, where `LearningRateMonitor` finds them."""
        for recipe, optimizer in zip(self._recipes, self.trainer.optimizers, strict=True):
            set_rates(recipe, optimizer, self.global_step)

    def _guard(self, update: Update) -> None:
        if update.outcome == "stepped":
            self.bad_updates = 0
        elif update.outcome == "non-finite":
            self.bad_updates += 1
            culprits = ", ".join(key for key, value in update.metrics.items() if not math.isfinite(value))
            if self.bad_updates >= self.max_bad_updates:
                raise DivergenceError(
                    f"Training stopped at update {self.global_step}: {self.bad_updates} updates in a row were "
                    f"non-finite ({culprits}). Check the data, or lower the learning rate and resume."
                )
            if self.trainer.is_global_zero:
                warn(f"Skipped update {self.global_step}: non-finite {culprits}.")

    def _epoch_means(self, update: Update) -> dict[str, float]:
        if self.logs_epoch_means and update.outcome == "stepped":
            for key, value in (item for item in update.metrics.items() if math.isfinite(item[1])):
                total, count = self._epoch_sums.get(key, (0.0, 0))
                self._epoch_sums[key] = total + value, count + 1
        if not epoch_ends(self.trainer):
            return {}
        sums, self._epoch_sums = self._epoch_sums, {}
        return {f"{key}_epoch": total / count for key, (total, count) in sums.items()}

    def _log_update(self, update: Update) -> None:
        """Log against `global_step`. Lightning's own axis and interval count batches under manual optimisation."""
        step, trainer, metrics, means = self.global_step, self.trainer, update.metrics, self._epoch_means(update)
        headline = next(iter(metrics))
        trainer.progress_bar_metrics[headline] = metrics[headline]
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        due = every > 0 and (step == 1 or step % every == 0 or step == trainer.max_steps)
        if due and (extra := self.statistics()):
            metrics = metrics | dict(zip(extra, torch.stack([v.float() for v in extra.values()]).tolist(), strict=True))
        # `self.log` would copy every logged value to the device at each call, and takes a twentieth of a small update.
        trainer.callback_metrics.update({key: torch.tensor(value) for key, value in (metrics | means).items()})
        self.log_row(metrics | means if due else means)

    def log_row(self, row: Mapping[str, float]) -> None:
        """Log these values at the update that has just ended, whatever the logging interval."""
        if row and self.trainer.log_every_n_steps > 0:  # type: ignore[attr-defined]
            self.trainer.logged_metrics.update({key: torch.tensor(value) for key, value in row.items()})
            for logger in self.loggers:
                logger.log_metrics({"epoch": self.current_epoch, **row}, step=self.global_step)
                logger.save()

    # Lightning's hooks.

    def setup(self, stage: str) -> None:
        with self._dropping_empty_tensors_on_failure():
            self._set_up()

    @contextmanager
    def _dropping_empty_tensors_on_failure(self) -> Iterator[None]:
        """After an error Lightning moves the module to the CPU. On meta tensors that would fail, and hide the error."""
        try:
            yield
        except BaseException:
            replace_tensors(self, lambda tensor: torch.empty(0) if tensor.is_meta else tensor)
            raise

    def _set_up(self) -> None:
        check_trainer(self.trainer, self, self.stage or "")  # With the callbacks of `configure_callbacks`.
        self._in_worker = starts_workers(self.trainer)
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if getattr(data, "pipeline", self.pipeline) != self.pipeline:
            raise UserError(
                f"{type(data).__name__} feeds the {data.pipeline} pipeline. See --config {self.pipeline}/tiny."
            )
        if not self._restored:
            self.seed = run_seed(self.trainer)
        with seeded(derive_seed(self.seed, "adapt"), torch.device("cpu")):
            self.adapt_to_data()
        self.load_pending_weights()

    def configure_model(self) -> None:
        for network in self.sharded_networks() if self.hparams.get("compile") and self.stage else ():
            compile_blocks(network)
        if self.device_mesh is not None:
            with self._dropping_empty_tensors_on_failure():
                mesh = data_parallel_mesh(self.trainer.strategy)
                shard(self.sharded_networks(), mesh, bf16=self.trainer.precision == "bf16-mixed")
        if self.queued_weights:
            ours, queued, self.queued_weights = self.state_dict(), self.queued_weights, {}
            parts = {
                key: shard_like(tensor, ours[key]).to(ours[key].dtype, copy=True) for key, tensor in queued.items()
            }
            self.load_state_dict(parts, strict=False, assign=True)
        if self.stage == "fit":
            renew_weight_averages(self)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        self._recipes = self.recipes()
        self._sums, self.pending_batches = {}, 0
        names = {parameter: name for name, parameter in self.named_parameters()}
        return [MuonAdamW(recipe, names) for recipe in self._recipes]

    def on_train_start(self) -> None:
        log_against_updates(self.trainer)
        self._set_rates()

    def header(self) -> dict[str, Any]:
        return super().header() | {"loss_scales": self._scales.state_dict()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._scales = LossScales(checkpoint[KEY].get("loss_scales", {}))
        for state in checkpoint.get("optimizer_states", ()):
            state[TENSOR_ORDER] = list(checkpoint.get("state_dict", ()))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # Dropout in a user's network then resumes exactly too.
        seed = derive_seed(self.seed, "global", self.global_step, self.pending_batches, self.global_rank)
        self._batch_scope, self._epoch_of_last_batch = ExitStack(), self.current_epoch
        self._batch_scope.enter_context(seeded(seed, self.device))
        self._begin_passes()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._end_passes()
        self._batch_scope.close()

    def on_validation_model_zero_grad(self) -> None:
        """Keep the gradients: validation can fall in the middle of an accumulation."""

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")
        # The step that Lightning logs these at. A metric called "step" would also end up in checkpoints' names.
        self._logging_step = set_logging_step(self.trainer, self.global_step)

    def on_validation_end(self) -> None:
        set_logging_step(self.trainer, self._logging_step)

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def _log_scores(self, stage: str) -> None:
        scores, self._scores = self._scores, {}
        means = {key: torch.div(*mean_over_ranks(sums.clone())) for key, sums in scores.items()}
        for position, (key, value) in enumerate(self.summarise(means).items()):
            self.log(f"{stage}/{key}", value, prog_bar=position < 3, sync_dist=True)
        if self.stage == "fit":  # Validation may have calibrated the module.
            copy_buffers_to_weight_averages(self)
