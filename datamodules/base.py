"""The base classes of the data modules."""

import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule

from ..lit_models.core.errors import UserError, require_at_least, warn
from ..lit_models.core.io.checkpoint import to_plain_data
from ..lit_models.core.module import TrainingModule
from ..lit_models.core.randomness import run_seed
from ..lit_models.ppo import PlaceholderLoader
from .loader import BatchDataset, EvaluationLoader, Order, ResumableLoader, shuffled


def absolute(path: str | Path | None) -> Path | None:
    if path is None:
        return None
    return Path(path).expanduser().absolute()


def cache_folder(given: str | Path | None, name: str) -> Path:
    """Return the folder for files that can be recomputed: `given`, or else `name` under the user's cache folder."""
    if given:
        folder = Path(given)
    else:
        root = os.environ.get("LITLOOM_CACHE") or "~/.cache/litloom"
        folder = Path(root, name)
    return folder.expanduser().absolute()


def without_trainer(data: LightningDataModule) -> dict[str, Any]:
    """Return a data module's state for `pickle`. Lightning drops the trainer only from a LightningModule's state."""
    return vars(data) | {"trainer": None}


class BaseDataModule(LightningDataModule):
    """A data module that may depend on the LightningModule it feeds, and whose arguments are saved in checkpoints."""

    module: Any = None
    scored_stages: tuple[str, ...] = ("validate", "test")
    """The stages that evaluate only the held-out part of `path`."""
    tests_on_validation = False
    """Whether `test` scores the validation data. It is known once the test's loader has been made."""

    def __getstate__(self) -> dict[str, Any]:
        return without_trainer(self)

    def __str__(self) -> str:
        """Show the arguments only. Lightning's `__str__` would iterate over every loader."""
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.hparams.items())
        return f"{type(self).__name__}({arguments})"

    def warn_of_partial_scoring(self, stage: str, trained_with: Mapping[str, Any]) -> None:
        """Warn if only the held-out part of a new `path` is evaluated, since the user probably expects all of it."""
        path = self.options.get("path")
        if stage not in self.scored_stages or path in (None, trained_with.get("path")):
            return
        scored = ["test_path", "val_path"]
        if stage == "validate":
            scored = ["val_path"]
        flags = [key for key in scored if key in self.options]
        if flags and not any(self.options[flag] for flag in flags):
            warn(f"Only the held-out part of {path} is scored. To score all of it, give it as --data.{flags[0]}.")

    @classmethod
    def check_stored_arguments(cls, arguments: Mapping[str, Any]) -> None:
        """Raise `UserError` for an argument that is unsafe for the command line to take from a checkpoint."""

    def describe_split(self) -> str | None:
        """Describe the training and held-out splits in words. Call this after `setup`."""
        return None

    def describe_actions(self) -> str | None:
        """Describe what was inferred about the data's actions, if anything. Call this after `setup`."""
        return None

    @property
    def options(self) -> Any:
        """The saved constructor arguments, as attributes."""
        return self.hparams

    def fed_module(self) -> Any:
        """Return the LightningModule that this feeds, or None. The CLI sets `module` before a trainer is attached."""
        if self.trainer is None:
            return self.module
        return self.trainer.lightning_module

    def keep_plain_hyperparameters(self) -> None:
        """Make `hparams` plain data with absolute paths, so a checkpoint loads with `weights_only=True` anywhere."""
        paths = {key: absolute(value) for key, value in self.hparams.items() if key.endswith("path")}
        self.hparams.update(to_plain_data({**self.hparams, **paths}))


class OnlineDataModule(BaseDataModule):
    """Feeds a module that collects its own data. Each empty batch triggers one update or one evaluation."""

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

    A subclass calls `save_hyperparameters` and implements `load`. This class builds the loaders, splits each global
    batch among the ranks, and saves the loader's position in checkpoints.

    Args:
        path: The input data. It is stored as the absolute path `self.path`.
        batch_size: Samples per batch on each device.
        val_fraction: The fraction of the data that `load` should hold out for validation.
        num_workers: Data loader worker processes per device.
    """

    iters_per_epoch: int | None = None
    """Batches per epoch. None means one pass over the data."""

    def __init__(
        self, path: str | Path | None = None, batch_size: int = 8, val_fraction: float = 0.1, num_workers: int = 0
    ) -> None:
        super().__init__()
        require_at_least(1, batch_size=batch_size)
        require_at_least(0, num_workers=num_workers)
        if not 0 <= val_fraction < 1:
            raise UserError(f"val_fraction is {val_fraction}; it must be at least 0 and below 1.")
        self.path = absolute(path)
        self.batch_size = batch_size
        self.val_fraction = val_fraction
        self.num_workers = num_workers
        self._sets: Sequence[BatchDataset] | None = None
        self._loader: ResumableLoader | None = None
        self._loaded_state: dict[str, int] = {}

    def load(self) -> Sequence[BatchDataset]:
        """Open and check the data. Return the training set, the validation set, and optionally a test set.

        Each set has a length and is indexed with a list of `SampleKey`s. It returns one batch, a dictionary, of the
        samples with the indices `key.item`. For random augmentation, seed a generator with `key.draw`, which is None in
        evaluation.
        """
        raise NotImplementedError

    def describe_split(self) -> str | None:
        self.setup()
        assert self._sets is not None
        parts = zip(("trains", "validates", "tests"), self._sets, strict=False)
        return "; ".join(f"{verb} on {len(data):,} samples" for verb, data in parts)

    def order(self, seed: int, per_update: int) -> Order:
        """Return the order of the training samples. `per_update` is the global batch size, including accumulation."""
        return shuffled(len(self._train_set()), seed)

    def setup(self, stage: str | None = None) -> None:
        if not self._sets or self.is_outdated():
            self._sets = self.load()
        if stage == "fit":
            self._loader = None
            self._loaded_state = {}
        if stage in ("validate", "test", "predict"):
            self.require_held_out(stage)

    def teardown(self, stage: str) -> None:
        if stage == "fit" and self._loader is not None:
            self._loader.close()

    def is_outdated(self) -> bool:
        """Return whether `load` must run again, as when a checkpoint has since brought a split of its own."""
        return False

    def require_held_out(self, stage: str) -> None:
        """Refuse to validate, test or predict on nothing."""
        if not len(self._held_out_set(stage)):
            raise UserError(f"Nothing is held out to {stage} on. Raise --data.val_fraction, or give more data.")

    def _part(self, which: int) -> Any:
        self.setup()
        assert self._sets is not None
        return self._sets[which]

    def _train_set(self) -> Any:
        return self._part(0)

    def _held_out_set(self, stage: str) -> Any:
        """Return the set that a stage scores. Without a test set, every stage scores the validation set."""
        if stage == "validate":
            return self._part(1)
        return self._part(-1)

    def _ranks(self) -> tuple[int, int]:
        if self.trainer is None:
            return (0, 1)
        return (self.trainer.global_rank, self.trainer.world_size)

    def train_dataloader(self) -> ResumableLoader:
        data = self._train_set()
        rank, world_size = self._ranks()
        global_batch_size = self.batch_size * world_size
        accumulated = self._accumulated_batches()
        batches = self.iters_per_epoch
        if not batches:
            batches = math.ceil(len(data) / global_batch_size)
        updates = math.ceil(batches / accumulated)  # An epoch is a whole number of updates.
        length = updates * accumulated
        per_update = global_batch_size * accumulated
        overfit_samples = self._overfit_batches(length) * global_batch_size
        loader = ResumableLoader(
            data,
            batch_size=self.batch_size,
            length=length,
            seed=run_seed(self.trainer),
            rank=rank,
            world_size=world_size,
            num_workers=self.num_workers,
            order=partial(self._order, per_update, overfit_samples),
        )
        state = self.state_dict()
        if state:
            loader.load_state_dict(state)
        self._loader = loader
        return loader

    def _accumulated_batches(self) -> int:
        if self.trainer is None:
            return 1
        module = self.trainer.lightning_module
        if isinstance(module, TrainingModule):
            return module.accumulate_grad_batches
        return 1

    def _overfit_batches(self, length: int) -> int:
        if self.trainer is None:
            return 0
        given = self.trainer.overfit_batches  # type: ignore[attr-defined]
        if isinstance(given, int):
            return min(given, length)
        return int(given * length)

    def _order(self, per_update: int, period: int, seed: int) -> Order:
        """Return the sample order. With a `period`, the first `period` samples repeat, for `overfit_batches`."""
        order = self.order(seed, per_update)
        if not period:
            return order
        return lambda sample: order(sample % period)

    def state_dict(self) -> dict[str, int]:
        """Return the loader's position. Lightning restores a loader's own state only in the middle of an epoch."""
        if self._loader is None:
            return self._loaded_state
        return self._loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self._loader = None
        self._loaded_state = state_dict

    def _evaluation_loader(self, data: Any) -> Any:
        if not len(data):
            return []
        rank, world_size = self._ranks()
        return EvaluationLoader(data, self.batch_size, rank, world_size, self.num_workers)

    def val_dataloader(self) -> Any:
        return self._evaluation_loader(self._held_out_set("validate"))

    def test_dataloader(self) -> Any:
        data = self._held_out_set("test")
        self.tests_on_validation = data is self._held_out_set("validate")
        if self.tests_on_validation:
            return self.val_dataloader()
        return self._evaluation_loader(data)

    def predict_dataloader(self) -> Any:
        return self.test_dataloader()
