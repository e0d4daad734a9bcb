"""What the data modules that cut episodes into clips share: the split, the windows and the loaders."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from lightning.pytorch import LightningDataModule

from ..lit_models.core.checkpoint import plain
from ..lit_models.core.errors import UserError, require_at_least, warn
from ..lit_models.core.randomness import run_seed
from .loader import Batches, EvaluationLoader, Key, ResumableLoader


class Span(NamedTuple):
    """Frames `start` to `stop` (exclusive) of an episode, from one camera where there is a choice."""

    episode: int
    start: int
    stop: int
    view: str = ""

    @property
    def length(self) -> int:
        return self.stop - self.start


def split(lengths: Mapping[int, int], val_fraction: float, shortest: int) -> tuple[list[Span], list[Span]]:
    """Hold out the last episodes whole. Of a single episode hold out the end, at least `shortest` frames."""
    spans = [Span(episode, 0, length) for episode, length in sorted(lengths.items())]
    if val_fraction == 0:
        return spans, []
    if len(spans) > 1:
        held = min(len(spans) - 1, max(1, round(val_fraction * len(spans))))
        return spans[:-held], spans[-held:]
    (whole,) = spans
    cut = whole.stop - max(shortest, round(val_fraction * whole.stop))
    if cut < shortest:
        warn(f"The only episode has {whole.stop} frames, too few to hold any out, so there is no validation.")
        return spans, []
    return [whole._replace(stop=cut)], [whole._replace(start=cut)]


class Windows:
    """As many windows as it takes to cover each span. In evaluation they tile it; in training each starts anywhere.

    Without `by_length`, each span gets the same number instead.
    """

    def __init__(self, spans: Sequence[Span], frames: int, by_length: bool = True) -> None:
        self.spans, self.frames = spans, frames
        counts = [-(-span.length // frames) for span in spans]
        self.firsts = np.cumsum([0, *(count if by_length else -(-sum(counts) // len(counts)) for count in counts)])

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def __getitem__(self, key: Key) -> Span:
        """The window, which is short only where its span is."""
        which = int(self.firsts.searchsorted(key.item, side="right")) - 1
        span = self.spans[which]
        slack = max(0, span.length - self.frames)
        if key.draw is None:
            start = span.start + min(slack, (key.item - int(self.firsts[which])) * self.frames)
        else:
            start = span.start + key.draw % (slack + 1)
        return Span(span.episode, start, min(start + self.frames, span.stop), span.view)


class ClipDataModule(LightningDataModule):
    """Builds the loaders over `train_set` and `held_out`, which a subclass's `load` supplies."""

    def __init__(self, path: str | Path | None, batch_size: int, val_fraction: float, num_workers: int) -> None:
        super().__init__()
        require_at_least(1, batch_size=batch_size)
        require_at_least(0, num_workers=num_workers)
        if not 0 <= val_fraction < 1:
            raise UserError(f"val_fraction is {val_fraction}; it must be at least 0 and below 1.")
        self.path = None if path is None else Path(path).expanduser().absolute()
        self.batch_size, self.val_fraction, self.num_workers = batch_size, val_fraction, num_workers
        self._sets: tuple[Batches, Batches] | None = None
        self._loader: ResumableLoader | None = None
        self._loaded_state: dict[str, int] = {}

    def keep_plain_hyperparameters(self) -> None:
        """A checkpoint must load with `weights_only=True`, and find its data from any folder."""
        self.hparams.update(plain({**self.hparams, "path": self.path}))

    def load(self) -> tuple[Batches, Batches]:
        """Open and check the data, and return the training and the held-out part."""
        raise NotImplementedError

    def setup(self, stage: str | None = None) -> None:
        self._sets = self._sets or self.load()
        if stage == "fit":
            self._loader, self._loaded_state = None, {}
        if stage in ("validate", "test", "predict") and not len(self._sets[1]):
            raise UserError(f"Nothing is held out to {stage} on. Raise --data.val_fraction, or give more data.")

    def _part(self, which: int) -> Batches:
        self.setup()
        assert self._sets is not None
        return self._sets[which]

    def _ranks(self) -> tuple[int, int]:
        return (0, 1) if self.trainer is None else (self.trainer.global_rank, self.trainer.world_size)

    def train_dataloader(self) -> ResumableLoader:
        data, (rank, world_size) = self._part(0), self._ranks()
        # An epoch is a whole number of updates.
        accumulated = getattr(self.trainer and self.trainer.lightning_module, "accumulate_grad_batches", 1)
        length = -(-len(data) // (self.batch_size * world_size * accumulated)) * accumulated
        seed = run_seed(self.trainer)
        loader = ResumableLoader(data, self.batch_size, length, seed, rank, world_size, self.num_workers)
        if state := self.state_dict():
            loader.load_state_dict(state)
        self._loader = loader
        return loader

    def state_dict(self) -> dict[str, int]:
        """The loader's position. Lightning restores a loader's own state only in the middle of an epoch."""
        return self._loaded_state if self._loader is None else self._loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self._loader, self._loaded_state = None, state_dict

    def val_dataloader(self) -> Any:
        data = self._part(1)
        return EvaluationLoader(data, self.batch_size, *self._ranks(), self.num_workers) if len(data) else []

    def test_dataloader(self) -> Any:
        return self.val_dataloader()

    def predict_dataloader(self) -> Any:
        return self.val_dataloader()
