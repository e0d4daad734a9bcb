"""The `Trainer` settings and stock callbacks that our modules refuse, as docs/embedding.md lists them."""

from typing import Any

from lightning.pytorch import callbacks
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy, XLAStrategy

from ..errors import UserError
from ..protocols import FeedsPipeline
from .internals import model_registry

_OWN_SCHEDULE = "the module sets its optimisers' rates at every update"
REFUSED_CALLBACKS: dict[type, str] = {
    callbacks.StochasticWeightAveraging: f"{_OWN_SCHEDULE}, so swa_lrs would be ignored",
    callbacks.LearningRateFinder: f"{_OWN_SCHEDULE}. Compare short runs at several values of lr",
    callbacks.BaseFinetuning: "the module builds its optimisers' groups itself. Freeze parameters before `fit`",
    callbacks.GradientAccumulationScheduler: "the module accumulates by itself. Set its accumulate_grad_batches",
    callbacks.BatchSizeFinder: "its trial steps would change the data's order and the module's state",
    callbacks.SpikeDetection: "the module skips non-finite updates itself. See max_bad_updates",
}


def check_trainer(trainer: Any, module: Any, stage: str) -> None:
    name = type(module).__name__
    strategy = trainer.strategy
    if isinstance(strategy, FSDPStrategy | DeepSpeedStrategy | XLAStrategy):
        raise UserError(
            f"Lightning's {type(strategy).__name__} cannot run the updates of {name}. "
            "Use Trainer(strategy=litloom.lit_models.FSDP2Strategy()), or --trainer.strategy fsdp."
        )
    if trainer.precision not in (*module.precisions, "32-true", "bf16-mixed", "16-mixed"):
        raise UserError(f"{name} does not run at precision {trainer.precision}. Use 32, bf16-mixed or 16-mixed.")
    if stage != "fit":
        return
    _require_loss_is_trained(type(module))
    if model_registry(trainer) and not any(type(c).__module__.startswith("litmodels") for c in trainer.callbacks):
        raise UserError("model_registry needs the checkpoint callback of litmodels. Upload `litloom export`'s folder.")
    if trainer.gradient_clip_algorithm == "value":
        raise UserError("Gradients are clipped by their norm. Leave gradient_clip_algorithm out.")
    if trainer.accumulate_grad_batches != 1:
        raise _belongs_to_module("accumulate_grad_batches", name, "accumulate_grad_batches")
    if trainer.gradient_clip_val:
        raise _belongs_to_module("gradient_clip_val", name, module.clipping_argument)
    for callback in trainer.callbacks:
        reason = _reason_to_refuse(callback, strategy, module)
        if reason is not None:
            raise UserError(f"{type(callback).__name__} does not work with {name}: {reason}.")


def _require_loss_is_trained(cls: type) -> None:
    """litloom's training steps do more than backpropagate `loss`, so they would pass over a subclass's."""
    overrides_loss = False
    for base in cls.__mro__:
        is_ours = base.__module__.startswith("litloom.")
        if "training_step" in vars(base):
            if overrides_loss and is_ours and "loss" in vars(base):
                raise UserError(
                    f"{cls.__name__} overrides loss, which the training_step of {base.__name__} does not call. "
                    "Override training_step too: give your loss to add_gradients, and end with finish_batch."
                )
            return
        if "loss" in vars(base) and not is_ours:
            overrides_loss = True


def _belongs_to_module(key: str, module_name: str, argument: str) -> UserError:
    return UserError(f"The trainer's {key} does not reach manual optimisation. Use {module_name}({argument}=...).")


def _reason_to_refuse(callback: callbacks.Callback, strategy: Any, module: Any) -> str | None:
    if isinstance(callback, callbacks.WeightAveraging) and isinstance(strategy, ModelParallelStrategy):
        if "ema_decay" in module.hparams:
            return "it cannot average sharded weights. Set the module's ema_decay"
        return "it cannot average sharded weights"
    if isinstance(callback, callbacks.ModelPruning) and not module.can_be_pruned:
        return "it would also prune what is not trained, or miss what is. Prune the trained network"
    for kind, reason in REFUSED_CALLBACKS.items():
        if isinstance(callback, kind):
            return reason
    return None


def check_data(data: object, pipeline: str) -> None:
    if not isinstance(data, FeedsPipeline):
        return
    fed = data.pipeline
    if isinstance(fed, str):
        fed = (fed,)
    if pipeline not in fed:
        raise UserError(
            f"{type(data).__name__} feeds the {' or '.join(fed)} pipeline. See --config {starting_preset(pipeline)}."
        )


def starting_preset(pipeline: str) -> str:
    """Return the preset that a message suggests for a pipeline."""
    if pipeline == "knn_lm":
        return "memory_lm/book"
    return f"{pipeline}/tiny"
