"""Documents for the language model."""

from pathlib import Path
from typing import Any

import numpy as np

from ...lit_models import KNNLM, MemoryLM
from ...lit_models.core.errors import UserError, require_at_least, warn
from ...lit_models.memory_lm.batch import IGNORED
from ...lit_models.memory_lm.tokens import Tokenizer
from ..base import ResumableDataModule, cache_folder
from ..loader import Order, shuffled
from .corpus import Corpus
from .recall import WINDOW, RecallTask
from .windows import DocumentLoader, RecallWindows, TextWindows

EPOCH_FACTOR = 4
"""An epoch of the recall task has this many times `recall_documents` documents. Training documents never repeat."""
KNN_WINDOW = 2**15
"""A `KNNLM` reads each training window into an empty datastore, so its windows are long."""


class TextDataModule(ResumableDataModule):
    """Token windows cut from documents. The tokenizer, vocabulary and window size come from the model that it feeds.

    Args:
        path: A text file, which is one document; JSON Lines of {"text": …} or {"input_ids": …, "labels": …}; or a
            folder of either. None uses the built-in synthetic recall task.
        val_path: Documents for validation. None holds out `val_fraction` of the data.
        test_path: Documents for `test` and `predict`. None uses the validation set.
        window: Tokens per window, at most the network's window, which is the default. For a `KNNLM` the default is
            32,768 (or its `max_tokens` if smaller), and without a model it is 128.
        shuffle: If true, training draws windows at random. If false, each batch row reads documents in order. By
            default, windows are shuffled only if every document fits in one window.
        batch_size: Windows per batch on each device, not counting any that the model replays from memory.
        val_fraction: The fraction of the tokens to hold out, from the end of the data.
        cache_dir: The folder for tokenised files. The default is under $LITLOOM_CACHE, or ~/.cache/litloom.
        num_workers: Data loader worker processes per device, for training only.
        recall_distance: In the recall task, the number of windows between showing a key-value pair and querying it.
        recall_documents: In the recall task, the number of validation documents, and also of test documents.
        max_train_windows: Train on only this many windows. The longest are kept, and of equal ones the earliest.
    """

    pipeline = "memory_lm"
    scored_stages = ("validate", "test", "predict")

    def __init__(
        self,
        path: str | Path | None = None,
        val_path: str | Path | None = None,
        test_path: str | Path | None = None,
        window: int | None = None,
        shuffle: bool | None = None,
        batch_size: int = 8,
        val_fraction: float = 0.05,
        cache_dir: str | Path | None = None,
        num_workers: int = 0,
        recall_distance: int = 16,
        recall_documents: int = 8,
        max_train_windows: int | None = None,
    ) -> None:
        super().__init__(path, batch_size, val_fraction, num_workers)
        self.save_hyperparameters(logger=False)
        self.keep_plain_hyperparameters()
        require_at_least(4, window=window)
        require_at_least(1, recall_distance=recall_distance, recall_documents=recall_documents)
        require_at_least(1, max_train_windows=max_train_windows)
        self._test: TextWindows | None = None

    def setup(self, stage: str | None = None) -> None:
        """Load what the stage needs. With a `test_path`, `test` and `predict` skip the training data."""
        if stage in ("test", "predict") and self.options.test_path is not None:
            self._test_windows()
        else:
            super().setup(stage)
            if stage == "fit" and self.options.test_path is not None:
                self._test_windows()
        if isinstance(module := self.fed_module(), KNNLM) and stage in ("test", "predict"):
            module.empty_datastore().require_room((self._test or self._part(-1)).longest)
        if self.trainer is not None and stage in ("fit", "validate", "test"):
            self._extend_limit_to_first_label(self.trainer, "test" if stage == "test" else "val")

    def _extend_limit_to_first_label(self, trainer: Any, part: str) -> None:
        """Raise `limit_*_batches` if it would stop before the first label, which would leave the metrics undefined."""
        limit, own_file = getattr(trainer, f"limit_{part}_batches"), part == "test" and self.options.test_path
        windows = self._test_windows() if own_file else self._part(1 if part == "val" else -1)
        if not limit or (limit == 1 and isinstance(limit, float)) or not len(windows):
            return
        loader = DocumentLoader(windows, self.batch_size, 0, trainer.world_size)
        needed = next((n for n, batch in enumerate(loader, 1) if (batch["labels"][:, 1:] != IGNORED).any()), 0)
        if needed > (limit if isinstance(limit, int) else int(limit * len(loader))):
            setattr(trainer, f"limit_{part}_batches", needed)
            if trainer.is_global_zero:
                warn(f"limit_{part}_batches is raised to {needed}, since the windows before that have no labels.")

    def _model(self) -> tuple[Tokenizer, int, int]:
        """The tokenizer, the vocabulary's size and the window."""
        module, asked = self.fed_module(), self.options.window
        if isinstance(module, KNNLM):
            return module.tokenizer, module.network.vocab_size, asked or min(KNN_WINDOW, module.options.max_tokens)
        if not isinstance(module, MemoryLM):
            return Tokenizer(None), 2**31 - 1, asked or 128
        if (asked or 0) > module.network.window:
            raise UserError(f"data.window is {asked}, and the network takes {module.network.window}. Raise its window.")
        return module.tokenizer, module.network.vocab_size, asked or module.network.window

    def _open(self, path: str | Path) -> TextWindows:
        tokenizer, vocab_size, window = self._model()
        corpus = Corpus(Path(path), tokenizer, vocab_size, cache_folder(self.options.cache_dir, "tokens"))
        (numbers,) = (corpus.lengths >= 2).nonzero()
        return TextWindows(corpus, np.stack([numbers, 0 * numbers, corpus.lengths[numbers]], axis=1), window)

    def load(self) -> list[TextWindows]:
        options = self.options
        if self.path is None:
            if isinstance(self.fed_module(), KNNLM):
                raise UserError("KNNLM has no built-in data. Give a long text as --data.path.")
            tokenizer, vocab_size, window = self._model()
            if tokenizer.name is not None:
                warn("There is no --data.path, so the data is the built-in recall task, which is not text.")
            if window < WINDOW:
                raise UserError(
                    f"The recall task's windows have {WINDOW} tokens, and the window is {window}. Raise it."
                )
            task, count = RecallTask(options.recall_distance, vocab_size), options.recall_documents
            parts: list[TextWindows] = [RecallWindows(task, EPOCH_FACTOR * count, 0)]
            parts += [RecallWindows(task, count, first) for first in (0, 2**31)]
        else:
            parts = self._split(self._open(self.path), self.val_fraction if options.val_path is None else 0)
        if options.val_path is not None:
            parts[1:] = [self._open(options.val_path)]
        if options.max_train_windows is not None and self.path is not None:
            parts[0] = parts[0].longest_windows(options.max_train_windows)
        parts[0].in_order = bool(parts[0].counts.max() > 1) if options.shuffle is None else not options.shuffle
        return parts

    def _split(self, whole: TextWindows, fraction: float) -> list[TextWindows]:
        """Hold out the last tokens. A document is split only if it is the only one, or is longer than a window."""
        train, held_out, ends = whole.spans, whole.spans[:0], whole.spans[:, 2].cumsum()
        if fraction:
            place = int(ends[-1]) - max(2, round(fraction * ends[-1]))
            last = int(ends.searchsorted(place, side="right"))
            document, _, length = train[last].tolist()
            cut = place - int(ends[last]) + length
            if (length > whole.window or len(train) == 1) and 2 <= cut <= length - 2:
                train, held_out = (
                    np.vstack([train[:last], [document, 0, cut]]),
                    np.vstack([[document, cut, length], train[last + 1 :]]),
                )
            elif len(train) > 1:
                train, held_out = np.split(train, [max(1, last)])
            else:
                warn(f"The only document has {length} tokens, too few to hold any out, so there is no validation.")
        return [TextWindows(whole.source, spans, whole.window) for spans in (train, held_out)]

    def order(self, seed: int, per_update: int) -> Order:
        train = self._part(0)
        return train.order(seed, per_update) if train.in_order else shuffled(len(train), seed)

    def _evaluation_loader(self, data: Any) -> Any:
        return DocumentLoader(data, self.batch_size, *self._ranks()) if len(data) else []

    def _test_windows(self) -> TextWindows:
        self._test = self._test or self._open(self.options.test_path)
        return self._test

    def test_dataloader(self) -> Any:
        if self.options.test_path is None:
            return super().test_dataloader()
        return self._evaluation_loader(self._test_windows())
