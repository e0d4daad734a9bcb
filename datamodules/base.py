"""The base classes of the data modules."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule

from ..lit_models.core.checkpoint import to_plain_data
from ..lit_models.core.errors import UserError, require_at_least, warn
from ..lit_models.core.module import TrainingModule
from ..lit_models.core.randomness import run_seed
from ..lit_models.ppo import PlaceholderLoader
from .loader import BatchDataset, EvaluationLoader, Order, ResumableLoader, shuffled


def absolute(path: str | Path | None) -> Path | None:
    return None if path is None else Path(path).expanduser().absolute()


def cache_folder(given: str | Path | None, name: str) -> Path:
    """Where to keep what can be worked out again."""
    return Path(given or Path(os.environ.get("LITLOOM_CACHE") or "~/.cache/litloom", name)).expanduser().absolute()


def without_trainer(data: LightningDataModule) -> dict[str, Any]:
    """A data module's state for `pickle`. Lightning leaves the trainer out of a module's, but not out of this."""
    return vars(data) | {"trainer": None}


class BaseDataModule(LightningDataModule):
    """A data module that may depend on the module it feeds, and whose arguments go into checkpoints."""

    module: Any = None
    scored_stages: tuple[str, ...] = ("validate", "test")
    """Those that take only the held-out part of `path`."""

    def __getstate__(self) -> dict[str, Any]:
        return without_trainer(self)

    def __str__(self) -> str:
        """Lightning's own would run through every loader."""
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in self.hparams.items())})"

    def warn_of_partial_scoring(self, stage: str, trained_with: Mapping[str, Any]) -> None:
        """Someone who points a trained model at other data expects all of it to be scored."""
        flags = [key for key in ("test_path", "val_path")[stage == "validate" :] if key in self.options]
        path = self.options.get("path")
        other = path not in (None, trained_with.get("path"))
        if stage in self.scored_stages and other and flags and not any(self.options[flag] for flag in flags):
            warn(f"Only the held-out part of {path} is scored. To score all of it, give it as --data.{flags[0]}.")

    @classmethod
    def check_stored_arguments(cls, arguments: Mapping[str, Any]) -> None:
        """Raise `UserError` for an argument that the command line must not take from a checkpoint on trust."""

    def describe_split(self) -> str | None:
        """What is trained on and what is held out, in words, once the data is set up."""
        return None

    @property
    def options(self) -> Any:
        """The saved constructor arguments, as attributes."""
        return self.hparams

    def fed_module(self) -> Any:
        """The module that this feeds, if it is known yet. The command line names it before there is a trainer."""
        return self.module if self.trainer is None else self.trainer.lightning_module

    def keep_plain_hyperparameters(self) -> None:
        """A checkpoint must load with `weights_only=True`, and find its data from any folder."""
        paths = {key: absolute(value) for key, value in self.hparams.items() if key.endswith("path")}
        self.hparams.update(to_plain_data({**self.hparams, **paths}))


FeedingDataModule = BaseDataModule  # Its name in version 0.1.


class OnlineDataModule(BaseDataModule):
    """For a module that collects its own data. Each empty batch asks it for one update, or for one evaluation."""

    def train_dataloader(self) -> Any:
        return PlaceholderLoader()

    def val_dataloader(self) -> Any:
        return PlaceholderLoader(1)

    def test_dataloader(self) -> Any:
        return PlaceholderLoader(1)

    def predict_dataloader(self) -> Any:
        return PlaceholderLoader(1)


class ResumableDataModule(BaseDataModule):
    """The base class of data modules whose order depends only on the seed, so that a run resumes exactly.

    A subclass calls `save_hyperparameters` and supplies `load`. This class builds the loaders, shares each batch
    among the ranks, and keeps the position in checkpoints.

    Args:
        path: The input, which is kept as the absolute path `self.path`.
        batch_size: Samples in a batch, on each device.
        val_fraction: The share that `load` should hold out.
        num_workers: Loader processes on each device.
    """

    iters_per_epoch: int | None = None
    """Batches in an epoch. None is one pass over the data."""

    def __init__(
        self, path: str | Path | None = None, batch_size: int = 8, val_fraction: float = 0.1, num_workers: int = 0
    ) -> None:
        super().__init__()
        require_at_least(1, batch_size=batch_size)
        require_at_least(0, num_workers=num_workers)
        if not 0 <= val_fraction < 1:
            raise UserError(f"val_fraction is {val_fraction}; it must be at least 0 and below 1.")
        self.path = absolute(path)
        self.batch_size, self.val_fraction, self.num_workers = batch_size, val_fraction, num_workers
        self._sets: Sequence[BatchDataset] | None = None
        self._loader: ResumableLoader | None = None
        self._loaded_state: dict[str, int] = {}

    def load(self) -> Sequence[BatchDataset]:
        """Open and check the data. Return the training set, the validation set, and optionally a test set.

        Each has a length, and takes a list of keys as its index. It returns the batch, as a dictionary, of the samples
        numbered `key.item`. For random augmentation, seed a generator with `key.draw`, which is None in evaluation.
        """
        raise NotImplementedError

    def describe_split(self) -> str | None:
        self.setup()
        sizes = zip(("trains", "validates", "tests"), map(len, self._sets or ()), strict=False)
        return "; ".join(f"{verb} on {count:,} samples" for verb, count in sizes)

    def order(self, seed: int, per_update: int) -> Order:
        """The training samples' order, where all ranks together take `per_update` of them for an update."""
        return shuffled(len(self._part(0)), seed)

    def setup(self, stage: str | None = None) -> None:
        self._sets = self._sets or self.load()
        if stage == "fit":
            self._loader, self._loaded_state = None, {}
        if stage in ("validate", "test", "predict") and not len(self._sets[1 if stage == "validate" else -1]):
            raise UserError(f"Nothing is held out to {stage} on. Raise --data.val_fraction, or give more data.")

    def _part(self, which: int) -> Any:
        self.setup()
        assert self._sets is not None
        return self._sets[which]

    def _ranks(self) -> tuple[int, int]:
        return (0, 1) if self.trainer is None else (self.trainer.global_rank, self.trainer.world_size)

    def train_dataloader(self) -> ResumableLoader:
        data, (rank, world_size) = self._part(0), self._ranks()
        # An epoch is a whole number of updates.
        module = self.trainer and self.trainer.lightning_module
        accumulated = module.accumulate_grad_batches if isinstance(module, TrainingModule) else 1
        batches = self.iters_per_epoch or -(-len(data) // (self.batch_size * world_size))
        length, per_update = -(-batches // accumulated) * accumulated, self.batch_size * world_size * accumulated
        loader = ResumableLoader(
            data,
            self.batch_size,
            length,
            run_seed(self.trainer),
            rank,
            world_size,
            self.num_workers,
            partial(self._order, per_update, self._overfit_batches(length) * self.batch_size * world_size),
        )
        if state := self.state_dict():
            loader.load_state_dict(state)
        self._loader = loader
        return loader

    def _overfit_batches(self, length: int) -> int:
        given = 0 if self.trainer is None else self.trainer.overfit_batches  # type: ignore[attr-defined]
        return min(given, length) if isinstance(given, int) else int(given * length)

    def _order(self, per_update: int, period: int, seed: int) -> Order:
        """With a `period`, the stream's first samples repeat."""
        order = self.order(seed, per_update)
        return (lambda sample: order(sample % period)) if period else order

    def state_dict(self) -> dict[str, int]:
        """The loader's position. Lightning restores a loader's own state only in the middle of an epoch."""
        return self._loaded_state if self._loader is None else self._loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self._loader, self._loaded_state = None, state_dict

    def _evaluation_loader(self, data: Any) -> Any:
        return EvaluationLoader(data, self.batch_size, *self._ranks(), self.num_workers) if len(data) else []

    def val_dataloader(self) -> Any:
        return self._evaluation_loader(self._part(1))

    def test_dataloader(self) -> Any:
        data = self._part(-1)
        return self.val_dataloader() if data is self._part(1) else self._evaluation_loader(data)

    def predict_dataloader(self) -> Any:
        return self.test_dataloader()
