"""Working out the split of a run of version 0.1 or 0.2, which stored only its arguments and its number of windows."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...lit_models.core.errors import warn
from .corpus import Corpus
from .split import NEW, ROLE, TRAIN, VAL, SplitRecord, fill, whole_documents
from .windows import TextWindows


class ReleasedSplit(NamedTuple):
    """The record of what the run used, and if its data was found unchanged, that data's split under its token file."""

    record: SplitRecord
    splits: dict[Path, np.ndarray]


def released_split(
    run: Mapping[str, Any], current_path: Path | None, default_window: int, open_corpus: Callable[[Path], Corpus]
) -> ReleasedSplit:
    """Split the run's data as it did. `run` is what the migration of its checkpoint recorded."""
    window = run["window"] or default_window
    fraction = run["val_fraction"] if run["val_path"] is None else 0
    own_path = Path(run["path"])
    for path in (own_path, current_path):  # The data may have moved.
        if path is None or not path.exists():
            continue
        corpus = open_corpus(path)
        split = fill(whole_documents(corpus, corpus.numbers, NEW), {VAL: fraction}, window)
        count = len(TextWindows(corpus, split[split[:, ROLE] == TRAIN, :ROLE], window))
        if run["max_train_windows"] is not None:
            count = min(count, run["max_train_windows"])
        if run["train_windows"] in (None, count):
            return ReleasedSplit(SplitRecord().with_split(corpus, split), {corpus.file: split})
        if path == own_path:
            warn(
                f"{path} has changed since version 0.2 trained on it, and that version stored no split. So none "
                "of it is held out. Give unseen text as --data.val_path and --data.test_path."
            )
            all_trained = whole_documents(corpus, corpus.numbers, TRAIN)
            return ReleasedSplit(SplitRecord().with_split(corpus, all_trained), {})
    if current_path is not None:
        warn(f"Version 0.2 stored no split, and {own_path} is gone. {current_path} is taken to hold none of its text.")
    return ReleasedSplit(SplitRecord(), {})
