"""The base class of every training module."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from lightning.pytorch import LightningModule, Trainer, __version__
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn

from .distributed import spawn
from .distributed.gathering import reduce_gradients
from .distributed.sharding import FSDP2Strategy, load_sharded, shard_for
from .errors import UserError, check_numbers, require_at_least
from .io import saving
from .io.atomic import save_torch_file
from .io.checkpoint import KEY, check_header, check_tensors, read_checkpoint, write_export
from .io.hub import using_stored_files
from .io.hub_downloads import local_export
from .io.migrations import migrate
from .lightning import internals
from .lightning.trainer_checks import check_data, check_trainer
from .networks import class_path
from .optimizer import TENSOR_ORDER, MuonAdamW, OptimizerConfig
from .precision import no_autocast
from .randomness import derive_seed, run_seed, sample_noise, seeded
from .training.batch_scope import BatchScope
from .training.blocks import compile_blocks
from .training.ema import copy_buffers_to_weight_averages, renew_weight_averages
from .training.loss_scales import LossScales
from .training.metrics import MetricTracker, log_scores
from .training.multi_step import MultiStepUpdate
from .training.optimizers import OptimizersContainer
from .training.schedules import schedule_length
from .training.update import Update, apply_update, report_non_finite


class TrainingModule(LightningModule):
    """The base class of litloom's modules, and of yours. [Writing a pipeline](new_pipeline.md) has an example.

    A subclass lists its optimisers in `optimizer_configs`. Its `training_step` calls `add_gradients` for each loss and
    ends with `finish_batch`, and its evaluation steps call `score`. The base class then handles accumulation, clipping,
    schedules, mixed precision, DDP, FSDP2, non-finite values and exact resuming. `global_step` counts updates, however
    many optimisers and backward passes one takes.

    Args:
        accumulate_grad_batches: The number of batches whose gradients are accumulated into one update.
        max_bad_updates: Training stops after this many non-finite updates in a row.
        init_from: A checkpoint to load the initial weights from.
    """

    pipeline: ClassVar[str]
    """The pipeline's name, which is stored in checkpoints. A checkpoint of another pipeline is refused."""
    network_arguments: ClassVar[tuple[str, ...]] = ("network",)
    """The constructor's arguments that are networks. Each is kept as an attribute of the same name."""
    fixed_arguments: ClassVar[tuple[str, ...]] = ()
    """Other arguments that determine what the weights mean, and so must match those of a loaded checkpoint."""
    default_networks: ClassVar[tuple[type, ...]] = ()
    """Network classes that the module builds from its other arguments, so that a checkpoint need not record them."""
    clipping_argument: ClassVar[str] = "gradient_clip_val"
    """The argument that receives `--trainer.gradient_clip_val`."""
    precisions: ClassVar[tuple[str, ...]] = ()
    """The precisions that the module supports in addition to 32, bf16-mixed and 16-mixed."""
    logs_epoch_means: ClassVar[bool] = False
    """Whether each logged value also gets `<key>_epoch`, its mean over an epoch's updates."""
    can_be_pruned: ClassVar[bool] = False
    """Whether Lightning's `ModelPruning` works."""
    needs_data_module: ClassVar[bool] = True
    needs_training: ClassVar[bool] = True
    """If false, `litloom test` runs without a checkpoint."""
    built_from_config = False
    """Whether the command line built the module, and so its networks too."""
    _keywords: list[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Record the caller's keywords. `hparams` also holds arguments that a subclass only passes to its base."""
        module = super().__new__(cls)
        vars(module)["_keywords"] = list(kwargs)
        return module

    def __init__(
        self, accumulate_grad_batches: int = 1, max_bad_updates: int = 10, init_from: str | Path | None = None
    ) -> None:
        super().__init__()
        require_at_least(1, accumulate_grad_batches=accumulate_grad_batches, max_bad_updates=max_bad_updates)
        self.automatic_optimization = False
        self.accumulate_grad_batches = accumulate_grad_batches
        self.max_bad_updates = max_bad_updates
        self.seed = 0
        self.bad_updates = 0
        """How many updates in a row were skipped as non-finite."""
        self.pending_batches = 0
        """The number of batches accumulated for the next update. A checkpoint resumes exactly only if this is 0."""
        self.report: dict[str, Any] = {}
        """Results of the last test that are not logged, such as confidence intervals and counts."""
        self.queued_weights: dict[str, Tensor] = {}
        """Memory-mapped weights that are loaded after sharding, so that each rank keeps only its own shard."""
        self._init_from = init_from
        self._restored = False
        self._in_worker = False
        self._epochs_given = False
        self._tracker = MetricTracker()
        self._scales = LossScales()
        self._logging_step = 0
        self._epoch_of_last_batch = -1
        self._batch_scope = BatchScope()

    @property
    def options(self) -> Any:
        """The saved constructor arguments, as attributes."""
        return self.hparams

    @property
    def stage(self) -> str | None:
        """What the trainer is doing, or last did: fit, validate, test or predict. None without a trainer."""
        trainer = internals.attached_trainer(self)
        if trainer is None:
            return None
        return trainer.state.fn

    # What a subclass supplies.

    def optimizer_configs(self) -> list[OptimizerConfig]:
        """Return one `OptimizerConfig` for each optimiser. A subclass overrides this or `configure_optimizers`."""
        return []

    def build(self, example_batch: Any) -> None:
        """Prepare for training inside another module: build the data-dependent layers, and load `init_from`.

        Call it before you create your optimiser. A `Trainer` that is given this module itself does not need it.
        """
        self.load_pending_weights()

    def sharded_networks(self) -> list[nn.Module]:
        """Return the networks to shard. The steps must call their `forward`, where FSDP2 all-gathers the weights."""
        networks = [config.network for config in self.optimizer_configs()]
        if networks:
            return networks
        return [child for child in self.children() if list(child.parameters())]

    def adapt_to_data(self) -> None:
        """Override this to build layers that depend on the data. It runs before weights are loaded or sharded."""

    def on_update(self, update: Update) -> None:
        """Called on all ranks after each update. `update.outcome` is "stepped" unless the update was skipped."""

    def statistics(self) -> dict[str, Tensor]:
        """Return extra values to log. All ranks call this, but only at the updates that are logged."""
        return {}

    def metrics_from_means(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the metrics that validation and test log, given the means of the values passed to `score`."""
        return means

    def best_metric(self) -> tuple[str, Literal["min", "max"]]:
        """Return the default metric for selecting `best.ckpt`, and its mode, "min" or "max"."""
        return "val/loss", "min"

    @property
    def may_be_best(self) -> bool:
        """Whether the current weights are eligible to be saved as `best.ckpt`."""
        return True

    @classmethod
    def check_stored_arguments(cls, arguments: Mapping[str, Any]) -> None:
        """Raise `UserError` for an argument that the command line must not take from an untrusted checkpoint."""

    # What a subclass calls.

    def check_numbers(self, shares: Sequence[str] = (), signed: Sequence[str] = ()) -> None:
        """Refuse negative arguments, except those in `signed`, and refuse the fractions in `shares` if above 1."""
        check_numbers(self.hparams, shares, signed)

    def noise(self, batch_idx: int, *shapes: Sequence[int], stream: str | None = None) -> list[Tensor]:
        """Draw standard normal noise of each shape [B,...], determined by the seed, the update and the sample.

        Ranks and accumulated batches together therefore get the same noise as one large batch would. Every evaluation
        gets the same noise. So does a second call in the same batch, unless it names another `stream`.
        """
        if self.trainer.training:
            update = self.global_step
            batch = self.pending_batches
        else:
            update = -1
            batch = batch_idx
        batch_among_ranks = batch * self.trainer.world_size + self.global_rank
        seed = self.seed if stream is None else derive_seed(self.seed, stream)
        return sample_noise(seed, update, batch_among_ranks, shapes, self.device)

    def add_gradients(self, loss: Tensor, optimizer_idx: int = 0) -> None:
        """Backpropagate `loss`. Call it any number of times in a batch, through any part of the networks.

        Args:
            loss: A scalar.
            optimizer_idx: If the loss reaches only one optimiser's parameters, its index. That optimiser then gets its
                own fp16 loss scale. This does not limit where the gradients go.
        """
        strategy = self.trainer.strategy
        unsynchronised: AbstractContextManager[Any]
        if isinstance(strategy, DDPStrategy):
            unsynchronised = strategy.block_backward_sync()
        else:
            unsynchronised = nullcontext()
        with unsynchronised, no_autocast(self.device):
            self.manual_backward(self._scales.rescaled(loss, self.trainer, optimizer_idx))

    def loss_scale(self) -> Tensor:
        """Return the fp16 loss scale, or 1 without fp16. Use it for gradients computed outside `add_gradients`."""
        one = torch.ones((), device=self.device)
        scaler = self._scales.scaler(self.trainer, 0)
        if scaler is None:
            return one
        return scaler.scale(one)

    def finish_batch(
        self, metrics: Mapping[str, Tensor], weight: Tensor | None = None, stepping: Iterable[bool] | None = None
    ) -> None:
        """End a training step. The optimisers step once enough batches have accumulated, or the epoch ends.

        Args:
            metrics: This batch's mean metrics, which are averaged over batches and ranks and logged. The first is shown
                on the progress bar. A non-finite value under a key that ends in "loss" skips the update.
            weight: The batch's weight, 1 by default. You must already have multiplied its losses by this. The gradients
                are divided by the total weight, which normalises a masked loss by the global count.
            stepping: For each optimiser, whether it takes part in this update. By default all do.
        """
        if weight is None:
            weight = torch.ones((), device=self.device)
        self._tracker.add_batch(metrics, weight.float())
        self.pending_batches += 1
        self._batch_scope.reshard()
        if self.pending_batches < self.accumulate_grad_batches and not internals.epoch_ends(self.trainer):
            return
        self.pending_batches = 0
        if isinstance(self.trainer.strategy, FSDP2Strategy) and self.trainer.strategy.reduce_once:
            for network in self.sharded_networks():
                reduce_gradients(network)
        sums, total_weight = self._tracker.pop_batches()
        with no_autocast(self.device):
            steps = self._optimizers.steps(stepping)
            update = apply_update(steps, sums, total_weight)
        self._optimizers.zero_grad()
        self.finish_update(update)

    def multi_step_update(self, optimizer_idx: int = 0) -> MultiStepUpdate:
        """Begin an update of many small steps, in place of `finish_batch`. Its result goes to `finish_update`."""
        return self._optimizers.multi_step_update(optimizer_idx)

    def finish_update(self, update: Update) -> None:
        """Count and log an update, and stop the run after too many non-finite ones. `finish_batch` calls it."""
        if self._batch_scope.keeps_unsharded:
            raise UserError("keep_gathered and reduce_once need a training step that ends with finish_batch.")
        internals.count_update(self.trainer)
        self._optimizers.step_schedulers()
        self._optimizers.set_rates()
        if update.outcome == "stepped":
            self.bad_updates = 0
        elif update.outcome == "non-finite":
            self.bad_updates += 1
            report_non_finite(self.trainer, update, self.bad_updates, self.max_bad_updates)
        self.on_update(update)
        self._tracker.log_update(self.trainer, update, self.statistics, self.logs_epoch_means)

    def score(self, batch: Mapping[str, Any], values: Mapping[str, Tensor], weight: Tensor | None = None) -> None:
        """Add per-sample values [B] to the means that are logged as `val/<key>` or `test/<key>`.

        Samples that the batch marks as `filler` only pad the ranks' batches to equal size, and are left out.
        """
        filler = None
        if "filler" in batch:  # A batch of a user's own may be a tuple.
            filler = batch["filler"]
        self._tracker.add_scores(values, weight, filler)

    def schedule_length(self, total_steps: int | None) -> int:
        """Return `total_steps`, or if that is None, the number of updates that the trainer will make."""
        return schedule_length(self.trainer, total_steps, self.accumulate_grad_batches, self._epochs_given)

    # Saving and loading.

    @classmethod
    def from_pretrained(cls, path: str | Path) -> Self:
        """Load a checkpoint, an export or its Hub name on the CPU, in evaluation mode. A corrupt file is refused."""
        return cls.from_content(read_checkpoint(local_export(path)), path)

    @classmethod
    def from_content(cls, checkpoint: dict[str, Any], path: str | Path) -> Self:
        """Like `from_pretrained`, for a checkpoint that is already in memory. `path` is used in error messages."""
        migrate(checkpoint)
        check_header(checkpoint, cls.pipeline, path)
        with seeded(0, torch.device("cpu")), using_stored_files(checkpoint):
            module = cls(**saving.constructor_arguments(cls, checkpoint))
            module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"])
        return module.eval()

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """Load as Lightning does, but take any Hugging Face config and tokenizer from the checkpoint."""
        with using_stored_files(saving.read_if_local(checkpoint_path)):
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    def save_checkpoint(self, path: str | Path) -> None:
        """Save a module that your own loop or module has trained, for `from_pretrained`, `export` and any --ckpt flag.

        The file holds no optimiser, so a run can start from it with `init_from`, but cannot resume from it.
        """
        weights = {key: tensor.cpu() for key, tensor in self.state_dict().items()}
        checkpoint = {"state_dict": weights, "global_step": self.global_step, "pytorch-lightning_version": __version__}
        self.on_save_checkpoint(checkpoint)
        save_torch_file(checkpoint, Path(path).expanduser())

    @classmethod
    def export(cls, checkpoint: Mapping[str, Any], folder: Path) -> None:
        """Write the parts of a checkpoint that inference needs."""
        settings = dict(checkpoint["hyper_parameters"], init_from=None)
        write_export(folder, checkpoint, checkpoint["state_dict"], settings)

    def load_initial_weights(self, name: str | Path) -> None:
        """Start from another run's weights."""
        checkpoint = read_checkpoint(name)
        check_header(checkpoint, self.pipeline, name)
        check_tensors(checkpoint["state_dict"], self.state_dict(), name)
        self.load_state_dict(checkpoint["state_dict"])

    def load_pending_weights(self) -> None:
        """Load `init_from`. This is deferred until setup or first use, because a checkpoint may be loaded instead."""
        if self._init_from is not None:
            self.load_initial_weights(self._init_from)
            self._init_from = None

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, as a checkpoint holds them."""
        return saving.settings_of(self)

    def header(self) -> dict[str, Any]:
        """Return the part of the checkpoint's `litloom` entry that does not need a trainer."""
        header = saving.header_of(self)
        header["keywords"] = self._keywords
        header["seed"] = self.seed
        header["bad_updates"] = self.bad_updates
        header["pending_batches"] = self.pending_batches
        header["epoch_sums"] = dict(self._tracker.epoch_sums)
        header["loss_scales"] = self._scales.state_dict()
        return header

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if "loops" in checkpoint:
            is_inside_epoch = self.current_epoch == self._epoch_of_last_batch
            saving.fix_epoch_progress(checkpoint["loops"]["fit_loop"], is_inside_epoch)
        checkpoint["hyper_parameters"] = self.settings()
        header = self.header()
        checkpoint[KEY] = header
        header.update(world_size=1, precision=None, data_class_path=None)
        trainer = internals.attached_trainer(self)
        if trainer is None or trainer.lightning_module is not self:
            return
        header["world_size"] = trainer.world_size
        header["precision"] = trainer.precision
        data = trainer.datamodule  # type: ignore[attr-defined]
        if data is not None:
            header["data_class_path"] = class_path(type(data))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saving.check_loadable(self, checkpoint)
        if any(parameter.is_meta for parameter in self.parameters()):
            self.queued_weights = dict(checkpoint["state_dict"])
        header = checkpoint[KEY]
        self.seed = header["seed"]
        self.bad_updates = header["bad_updates"]
        self._tracker.epoch_sums = dict(header["epoch_sums"])
        self._scales = LossScales(header["loss_scales"])
        self._restored = True
        self._init_from = None
        for state in checkpoint.get("optimizer_states", ()):
            state[TENSOR_ORDER] = list(checkpoint.get("state_dict", ()))

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        if self._in_worker and self.stage == "fit" and self.trainer.state.finished:
            state[spawn.WORKER_STATE_KEY] = spawn.pack(self)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if spawn.WORKER_STATE_KEY in state_dict:
            state_dict = spawn.unpack(self, state_dict)
            strict = True
        return super().load_state_dict(state_dict, strict, assign)

    def __getstate__(self) -> dict[str, Any]:
        """Do not pickle the optimisers. Their schedules may be local functions, and each `fit` rebuilds them."""
        state = dict(super().__getstate__())
        state.pop("_optimizers", None)
        return state

    # Lightning's hooks.

    @property
    def trainer(self) -> Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        """Check the trainer here: the only point before callbacks are set up and `max_epochs` gets its default."""
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None and trainer.lightning_module is self and trainer.state.fn is not None:
            self._epochs_given = trainer.max_epochs not in (None, -1)
            check_trainer(trainer, self, trainer.state.fn)

    def setup(self, stage: str) -> None:
        with internals.dropping_meta_tensors_on_error(self):
            # Check again, now that `configure_callbacks` has added its callbacks.
            check_trainer(self.trainer, self, self.stage or "")
            check_data(self.trainer.datamodule, self.pipeline)  # type: ignore[attr-defined]
            self._in_worker = internals.starts_workers(self.trainer)
            if not self._restored:
                self.seed = run_seed(self.trainer)
            with seeded(derive_seed(self.seed, "adapt"), torch.device("cpu")):
                self.adapt_to_data()
            self.load_pending_weights()

    def configure_model(self) -> None:
        self.prepare_networks()
        if self.stage == "fit":
            renew_weight_averages(self)

    def prepare_networks(self) -> None:
        """Compile and shard the networks as the settings say, and then load the queued weights."""
        if self.hparams.get("compile") and self.stage:
            for network in self.sharded_networks():
                compile_blocks(network)
        if self.device_mesh is not None:
            with internals.dropping_meta_tensors_on_error(self):
                shard_for(self.trainer, self.sharded_networks())
        if self.queued_weights:
            queued = self.queued_weights
            self.queued_weights = {}
            load_sharded(self, queued)

    def configure_optimizers(self) -> Any:
        """Build an optimiser for each of `optimizer_configs`.

        A subclass may instead return its own optimisers and schedulers, in any form that Lightning takes, with one
        optimiser for each config. Accumulation, clipping, mixed precision and DDP then work as before.
        """
        configs = self.optimizer_configs()
        if not configs:
            raise NotImplementedError(f"{type(self).__name__} must define optimizer_configs or configure_optimizers.")
        names = {parameter: name for name, parameter in self.named_parameters()}
        return [MuonAdamW(config, names) for config in configs]

    def on_train_start(self) -> None:
        internals.log_against_updates(self.trainer)
        self._tracker.batch_sums = {}
        self.pending_batches = 0
        self._optimizers = OptimizersContainer(self, self.optimizer_configs, self._scales)
        self._optimizers.set_rates()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._epoch_of_last_batch = self.current_epoch
        self._batch_scope.open(self)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._batch_scope.close()

    def on_validation_model_zero_grad(self) -> None:
        """Keep the gradients: validation can fall in the middle of an accumulation."""

    def on_validation_epoch_end(self) -> None:
        means = self._tracker.pop_scores()
        log_scores(self, "val", self.metrics_from_means(means))
        if self.stage == "fit":  # Validation may have calibrated the module.
            copy_buffers_to_weight_averages(self)
        # Make Lightning log these at `global_step`. A metric named "step" would also appear in checkpoint names.
        self._logging_step = internals.set_logging_step(self.trainer, self.global_step)

    def on_validation_end(self) -> None:
        internals.set_logging_step(self.trainer, self._logging_step)

    def on_test_epoch_end(self) -> None:
        means = self._tracker.pop_scores()
        log_scores(self, "test", self.metrics_from_means(means))
