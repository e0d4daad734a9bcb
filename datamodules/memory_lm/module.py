"""Documents for the language models."""

from pathlib import Path
from typing import Any

import numpy as np

from ...lit_models.core.errors import UserError, require_at_least, warn
from ...lit_models.memory_lm.common.protocols import ReadsText
from ..base import ResumableDataModule, cache_folder
from ..held_out import allow_test_on_validation, file_to_test, share_for_test, warn_of_resumed_split
from ..loader import Order, shuffled
from .corpus import Corpus
from .fed_model import language_model_in
from .recall import WINDOW, RecallTask
from .released_split import released_split
from .split import (
    DOCUMENT,
    ROLE,
    START,
    STOP,
    TEST,
    TRAIN,
    VAL,
    SplitRecord,
    distinct,
    fill,
    tokens_in,
    whole_documents,
    with_copies,
)
from .windows import DocumentLoader, RecallWindows, TextWindows

EPOCH_FACTOR = 4
"""An epoch of the recall task has this many times `recall_documents` documents. Training documents never repeat."""


class TextDataModule(ResumableDataModule):
    """Token windows cut from documents. The tokenizer, vocabulary and window size come from the model that it feeds.

    The model's checkpoints store the split. Text that has trained the model, or a model that it started from, is never
    held out, and text that has validated one is never tested on, however the data has changed since.

    Args:
        path: A text file, which is one document; JSON Lines of {"text": …} or {"input_ids": …, "labels": …}; or a
            folder of either. None uses the built-in synthetic recall task.
        val_path: Documents for validation. None holds out `val_fraction` of the data.
        test_path: Documents for `test` and `predict`. None holds out `test_fraction` of the data.
        window: Tokens per window, at most the network's window, which is the default. For a `KNNLM` the default is
            32,768 (or its `max_tokens` if smaller), and without a model it is 128.
        shuffle: If true, training draws windows at random. If false, each batch row reads documents in order. By
            default, windows are shuffled only if every document fits in one window.
        batch_size: Windows per batch on each device, not counting any that the model replays from memory.
        val_fraction: The fraction of the tokens to hold out for validation, from the end of the data.
        cache_dir: The folder for tokenised files. The default is under $LITLOOM_CACHE, or ~/.cache/litloom.
        num_workers: Data loader worker processes per device, for training only.
        recall_distance: In the recall task, the number of windows between showing a key-value pair and querying it.
        recall_documents: In the recall task, the number of validation documents, and also of test documents.
        max_train_windows: Train on only this many windows. The longest are kept, and of equal ones the earliest.
        test_fraction: The fraction of the tokens to hold out for `test`, from before the validation tokens. By default
            as many as those. With 0, `test` scores the validation tokens.
    """

    pipeline = ("memory_lm", "knn_lm")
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
        test_fraction: float | None = None,
    ) -> None:
        super().__init__(path, batch_size, val_fraction, num_workers)
        self.save_hyperparameters(logger=False)
        self.keep_plain_hyperparameters()
        require_at_least(4, window=window)
        require_at_least(1, recall_distance=recall_distance, recall_documents=recall_documents)
        require_at_least(1, max_train_windows=max_train_windows)
        self.test_fraction = share_for_test(val_fraction, test_fraction)
        self._test: TextWindows | None = None
        self._stored: dict[str, Any] = {}
        """The model's record of its split, as it was when the data was loaded."""
        self._record = SplitRecord()
        self._own_split: tuple[Corpus, np.ndarray] | None = None
        self._released_splits: dict[Path, np.ndarray] = {}
        """The split that a checkpoint of version 0.2 had, under its corpus's token file."""

    def setup(self, stage: str | None = None) -> None:
        """Load what the stage needs. With a `test_path`, `test` and `predict` skip the training data."""
        stored = self._model.split.record
        if stored != self._stored:  # Lightning loads a checkpoint after `setup`.
            self._stored = stored
            self._sets = None
            self._test = None
        if self.options.test_path is not None and stage in ("fit", "test", "predict"):
            self._test_windows()
        if stage not in ("test", "predict"):
            super().setup(stage)
        if stage == "fit" and not len(self._part(0)):
            raise UserError(
                f"All of {self.path} was held out by the checkpoint, so there is nothing to train on. Give more text, "
                "or train on it with --data.val_fraction 0 --data.test_fraction 0."
            )
        if stage in ("test", "predict"):
            self._model.check_data(longest_test_document=self._test_windows().longest)
        if self.trainer is not None:
            if stage == "test":
                self._extend_limit_to_first_label(self.trainer, "test", self._test_windows())
            elif stage in ("fit", "validate"):
                self._extend_limit_to_first_label(self.trainer, "val", self._part(1))

    def _extend_limit_to_first_label(self, trainer: Any, part: str, windows: TextWindows) -> None:
        """Raise `limit_*_batches` if it would stop before the first label, which would leave the metrics undefined."""
        limit = getattr(trainer, f"limit_{part}_batches")
        is_unlimited = isinstance(limit, float) and limit == 1
        if not limit or is_unlimited or not len(windows):
            return
        loader = DocumentLoader(windows, self.batch_size, 0, trainer.world_size)
        if isinstance(limit, float):
            limit = int(limit * len(loader))
        needed = loader.batches_to_first_label()
        if needed > limit:
            setattr(trainer, f"limit_{part}_batches", needed)
            if trainer.is_global_zero:
                warn(f"limit_{part}_batches is raised to {needed}, since the windows before that have no labels.")

    @property
    def _model(self) -> ReadsText:
        return language_model_in(self.fed_module())

    @property
    def _window(self) -> int:
        return self._model.data_window(self.options.window)

    def _open(self, path: str | Path) -> Corpus:
        model = self._model
        return Corpus(Path(path), model.tokenizer, model.vocab_size, cache_folder(self.options.cache_dir, "tokens"))

    def _windows(self, corpus: Corpus, split: np.ndarray, role: int) -> TextWindows:
        has_role = split[:, ROLE] == role
        has_target = split[:, STOP] - split[:, START] >= 2
        return TextWindows(corpus, split[has_role & has_target, :ROLE], self._window)

    def _open_whole(self, path: str | Path, role: int, record: SplitRecord) -> TextWindows:
        """Open a `val_path` or a `test_path`. All of it is scored, since the user has asked for exactly this text."""
        corpus = self._open(path)
        roles = record.roles(corpus, corpus.numbers, self._window)
        used = tokens_in(roles[roles[:, ROLE] < role])
        if used:
            verbs = "trained" if role == VAL else "trained or validated"
            warn(f"The model has {verbs} on {used:,} of the {tokens_in(roles):,} tokens of {path}.")
        return self._windows(corpus, whole_documents(corpus, corpus.numbers, role), role)

    def load(self) -> list[TextWindows]:
        options = self.options
        self._released_splits = {}
        self._record = self._stored_record()
        if options.val_path is None:
            val = None
        else:
            val = self._open_whole(options.val_path, VAL, self._record)
        if self.path is None:
            parts = self._recall_parts()
        else:
            parts = self._split(self._open(self.path), val)
        if val is not None:
            parts[1] = val
        if options.max_train_windows is not None and self.path is not None and len(parts[0]):
            parts[0] = parts[0].longest_windows(options.max_train_windows)
        has_long_documents = bool(parts[0].counts.max(initial=0) > 1)
        if options.shuffle is None:
            parts[0].in_order = has_long_documents
        else:
            parts[0].in_order = not options.shuffle
        if len(parts[2]):
            return parts
        return parts[:2]

    def _recall_parts(self) -> list[TextWindows]:
        model = self._model
        model.check_data(is_recall_task=True)
        window = self._window
        if model.tokenizer.name is not None:
            warn("There is no --data.path, so the data is the built-in recall task, which is not text.")
        if window < WINDOW:
            raise UserError(f"The recall task's windows have {WINDOW} tokens, and the window is {window}. Raise it.")
        task = RecallTask(self.options.recall_distance, model.vocab_size)
        count = self.options.recall_documents
        train = RecallWindows(task, EPOCH_FACTOR * count, first=0)
        val = RecallWindows(task, count, first=0)
        test = RecallWindows(task, count, first=2**31)
        return [train, val, test]

    def _split(self, corpus: Corpus, val: TextWindows | None) -> list[TextWindows]:
        options = self.options
        window = self._window
        numbers = self._without_held_out(corpus, [val, self._test])
        known = self._record.roles(corpus, distinct(corpus, numbers), window)
        new = int((~self._record.knows(corpus, numbers)).sum())
        saved = self._model.split.resumed_arguments
        warn_of_resumed_split(options, saved, new, "document")
        fractions = {VAL: self.val_fraction, TEST: self.test_fraction}
        if options.val_path is not None:
            fractions[VAL] = 0
        if options.test_path is not None:
            fractions[TEST] = 0
        validates_on_everything = (
            val is not None and isinstance(val.source, Corpus) and np.isin(corpus.ids[numbers], val.source.ids).all()
        )
        if validates_on_everything:
            fractions[TEST] = 0
        split = with_copies(corpus, fill(known, fractions, window), numbers)
        if saved is not None and all(options[name] == saved.get(name) for name in ("val_fraction", "val_path")):
            split = self._released_splits.get(corpus.file, split)  # That version could part copies of a document.
        self._own_split = corpus, split
        parts = [self._windows(corpus, split, role) for role in (TRAIN, VAL, TEST)]
        if fractions[VAL] and not len(parts[1]):
            warn(f"{self.path} has too little untrained text to hold any out, so there is no validation.")
        return parts

    def _without_held_out(self, corpus: Corpus, held_out: list[TextWindows | None]) -> np.ndarray:
        """Leave out the documents that a validation or test file has too, unless they have trained, or are all."""
        numbers = corpus.numbers
        recorded = self._record.documents
        trained = recorded[recorded[:, ROLE] == TRAIN, DOCUMENT]
        for windows in held_out:
            if windows is not None and isinstance(windows.source, Corpus):
                untrained = np.setdiff1d(windows.source.ids, trained)
                others = numbers[~np.isin(corpus.ids[numbers], untrained)]
                if len(others):
                    numbers = others
        return numbers

    def split_to_store(self) -> dict[str, Any]:
        """Return the model's record with this data added to it."""
        val = self._part(1)
        record = self._record
        for windows, path, role in ((val, self.options.val_path, VAL), (self._test, self.options.test_path, TEST)):
            if path is not None and windows is not None and isinstance(windows.source, Corpus):
                record = self._with_whole(record, windows.source, role)
        if self._own_split is not None:
            corpus, split = self._own_split
            record = record.with_split(corpus, split)
        self._stored = record.to_plain_data()
        self._record = record
        return self._stored

    def _with_whole(self, record: SplitRecord, corpus: Corpus, role: int) -> SplitRecord:
        split = record.roles(corpus, corpus.numbers, self._window)
        split[:, ROLE] = split[:, ROLE].clip(max=role)
        return record.with_split(corpus, split)

    def _stored_record(self) -> SplitRecord:
        if "released" not in self._stored:
            return SplitRecord.from_plain_data(self._stored)
        run = self._stored["released"]
        record, self._released_splits = released_split(run, self.path, self._window, self._open)
        val_path = run["val_path"]
        if val_path is not None and Path(val_path).exists():
            record = self._with_whole(record, self._open(val_path), VAL)
        return record

    def order(self, seed: int, per_update: int) -> Order:
        train = self._part(0)
        if train.in_order:
            return train.order(seed, per_update)
        return shuffled(len(train), seed)

    def _evaluation_loader(self, data: Any) -> Any:
        if not len(data):
            return []
        return DocumentLoader(data, self.batch_size, *self._ranks())

    def _has_validated(self, path: str) -> bool:
        """Return whether most of this text served for validation."""
        corpus = self._open(path)
        roles = SplitRecord.from_plain_data(self._stored).roles(corpus, corpus.numbers, self._window)
        return 2 * tokens_in(roles, VAL) > tokens_in(roles)

    def _test_windows(self) -> TextWindows:
        options = self.options
        if self._test is not None:
            return self._test
        path = file_to_test(options, self._model.split.resumed_arguments, self._has_validated)
        if path is not None:
            self._test = self._open_whole(path, TEST, SplitRecord.from_plain_data(self._stored))
            return self._test
        held_out = self._part(-1)
        if held_out is self._part(1):
            allow_test_on_validation(options.test_fraction, "released" in self._stored, len(held_out) > 0)
            self.tests_on_validation = True
        self._test = held_out
        return held_out

    def test_dataloader(self) -> Any:
        self.setup("test")
        return self._evaluation_loader(self._test_windows())
