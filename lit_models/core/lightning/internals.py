"""Every use of another library's private attributes. tests/lit_models/core/test_internals.py looks for each one."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.core.mixins.hparams_mixin import _given_hyperparameters_context
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

map_tensors = tree_map_only
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_div_ = torch._foreach_div_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm


def wrapper_tensor(cls: type, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    """Create an instance of a tensor subclass that has no storage of its own."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype)


def changes_its_input(operator: Any) -> bool:
    return operator._schema.is_mutable


def atari_frame_skip(env: Any) -> int | tuple[int, int] | None:
    """Return the frames that each step of ALE's `AtariEnv` plays, or their range. Another environment gives None."""
    if not hasattr(env, "ale"):
        return None
    return getattr(env, "_frameskip", None)


def replace_tensors(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    module._apply(change)


@contextmanager
def dropping_meta_tensors_on_error(module: nn.Module) -> Iterator[None]:
    """Drop meta tensors after an error. Lightning then moves the module to the CPU, and they would hide the error."""

    def without_meta(tensor: Tensor) -> Tensor:
        return torch.empty(0) if tensor.is_meta else tensor

    try:
        yield
    except BaseException:
        replace_tensors(module, without_meta)
        raise


def shallow_copy(module: Any) -> Any:
    """A copy of a module with the same submodules, any of which can be replaced without changing the original."""
    other = copy.copy(module)
    other._modules = dict(module._modules)
    return other


def has_forward_hook(layer: nn.Module, hook: Callable[..., Any]) -> bool:
    """Return whether `hook` is registered on the layer as a forward hook or a forward pre-hook."""
    return hook in (*layer._forward_hooks.values(), *layer._forward_pre_hooks.values())


def with_recompile_limit(function: Callable[..., Any], limit: int) -> Callable[..., Any]:
    return torch._dynamo.config.patch(recompile_limit=limit)(function)


def attached_trainer(module: LightningModule) -> Trainer | None:
    """Return the module's trainer, or None where `module.trainer` would raise."""
    return module._trainer


def count_update(trainer: Trainer) -> None:
    """Advance `global_step` by one. Lightning would count each optimiser's step."""
    counter = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    counter.increment_ready()
    counter.increment_completed()


def log_against_updates(trainer: Any) -> None:
    """Make Lightning and its callbacks log per update. Under manual optimisation they would count every batch."""
    loop = trainer.fit_loop.epoch_loop
    loop._should_accumulate = partial(_awaits_update, loop, trainer.lightning_module)
    loop._batches_that_stepped = trainer.global_step


def _awaits_update(loop: Any, module: LightningModule) -> bool:
    if loop.trainer.lightning_module is not module:  # The trainer has since been used with another module.
        return type(loop)._should_accumulate(loop)
    return loop._batches_that_stepped >= loop.global_step


def set_logging_step(trainer: Trainer, step: int) -> int:
    """Set the step that Lightning and its callbacks log at, and return the old one."""
    loop = trainer.fit_loop.epoch_loop
    before = loop._batches_that_stepped
    loop._batches_that_stepped = step
    return before


def epoch_ends(trainer: Trainer) -> bool:
    """Like `is_last_batch`, but also respects `limit_train_batches`, which splits an endless loader into epochs."""
    return trainer.is_last_batch or trainer.fit_loop.epoch_loop.batch_idx + 1 == trainer.num_training_batches


def validation_follows(trainer: Trainer) -> bool:
    """Whether Lightning validates after the training batch that has just ended."""
    loop = trainer.fit_loop
    empty = loop.epoch_loop.val_loop._combined_loader is not None and loop.epoch_loop.val_loop.skip
    return not empty and loop.epoch_loop._should_check_val_fx(loop._data_fetcher)  # type: ignore[arg-type]


def stage_loader(trainer: Trainer) -> Any:
    """Return the dataloader of the stage being set up, whether it came from a data module, a hook or an argument."""
    loops: Any = {"fit": trainer.fit_loop, "validate": trainer.validate_loop, "test": trainer.test_loop}
    return loops.get(trainer.state.fn, trainer.predict_loop)._data_source.dataloader()


def weight_averages(trainer: Any) -> list[Any]:
    """The `AveragedModel` of each `WeightAveraging` callback that has been set up."""
    averages = (callback._average_model for callback in trainer.callbacks if isinstance(callback, WeightAveraging))
    return [average for average in averages if average is not None]


def model_registry(trainer: Trainer) -> str | None:
    return trainer._model_registry


def set_root_dir(trainer: Any, folder: str) -> None:
    trainer._default_root_dir = folder


def replace_sigterm_handler(trainer: Any, handler: Callable[..., None]) -> None:
    """Replace the SIGTERM handler that Lightning installs after setup."""
    assert trainer._signal_connector._sigterm_notifier_fn
    trainer._signal_connector._sigterm_notifier_fn = handler


def starts_workers(trainer: Trainer) -> bool:
    """Whether the ranks are children of the calling process, as under `ddp_spawn` and `ddp_notebook`."""
    return isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)


def saves_shards_in_place(strategy: Any) -> bool:
    return getattr(strategy, "_save_distributed_checkpoint", False)


def set_data_parallel_size(strategy: Any, size: int) -> None:
    assert strategy._data_parallel_size
    strategy._data_parallel_size = size


def reduce_held_gradients(network: Any) -> None:
    """Run FSDP2's end-of-backward gradient reduction. The public API requires knowing the last pass in advance."""
    state = network._get_fsdp_state()
    if state._is_root:  # Otherwise the network has never run a forward pass.
        state._root_post_backward_final_callback()


def given_hyperparameters(class_path: str, init_args: Mapping[str, Any]) -> AbstractContextManager[None]:
    """In this context `save_hyperparameters` records the given arguments, as it does under `LightningCLI`."""
    hparams = {"_class_path": class_path, **init_args}
    return _given_hyperparameters_context(hparams, instantiator="lightning.pytorch.cli.instantiate_module")


def wandb_settings(logger: Any, default_dir: str) -> dict[str, Any]:
    """The arguments that the logger will give `wandb.init`, to be changed in place."""
    if logger._wandb_init["dir"] == ".":
        logger._wandb_init["dir"] = default_dir
        logger._save_dir = default_dir
    return logger._wandb_init


def attention_kind(config: Any) -> str:
    """Return a transformers model's attention implementation, such as "sdpa"."""
    return config._attn_implementation
