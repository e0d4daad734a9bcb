"""Evaluating documents window by window, with baselines that show how much the memory helps."""

import copy
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.distributed.gathering import fsdp_units, keep_unsharded
from ..common.batch import IGNORED, begins_documents, labelled, prepare_batch
from ..common.sliding_window import SlidingWindow
from .entries import EMPTY, Entries
from .long_term import LongTermMemory
from .reader import Reader


def shuffle_values(entries: Entries, generator: torch.Generator) -> None:
    """Shuffle the stored values and their tokens in place, so that the keys no longer match them."""
    values = entries.values.view(-1, entries.values.shape[-1])
    tokens = entries.tokens.view(-1)
    (held,) = (tokens != EMPTY).nonzero(as_tuple=True)
    shuffled = held[torch.randperm(len(held), generator=generator).to(held.device)]
    values[held] = values[shuffled]
    tokens[held] = tokens[shuffled]


class Evaluator:
    """Runs one validation, test or prediction of a `MemoryLM`. `close` restores the network's own memory banks.

    An `in_order` batch continues its documents or begins new ones. In any other batch each row is a whole document.

    `DocumentLoader` marks document boundaries with `first` and `last`, and adds the keys for the overlap baseline.

    Each document is read into a scratch bank: an empty one in `test`, and a copy of the training bank in validation.
    """

    def __init__(self, reader: Reader, empty_memory: bool, with_baselines: bool) -> None:
        self.reader = reader
        self.network = reader.network
        self.with_baselines = with_baselines
        if empty_memory:
            self._first_banks = self.network.empty_banks(reader.options.reading_slots)
        else:
            self._first_banks = self.network.banks
        self._scratch = ExitStack()
        self._reading = False
        self._windows: list[SlidingWindow] = []

    def close(self) -> None:
        self._scratch.close()

    def score(self, batch: Any) -> tuple[dict[str, Tensor], Tensor]:
        """Return each row's summed metrics, with the baselines' if they are wanted, and its count of scored tokens."""
        rows = prepare_batch(batch, self.network.window)
        sums = self._with_memory(batch, rows)
        if self.with_baselines:
            sums.update(self._without_memory(batch, rows))
            sums["loss_full_context"] = self._with_full_context(rows, sums["loss_no_memory"])
        return sums, labelled(rows).sum(dim=1)

    def _use(self, banks: list[LongTermMemory]) -> None:
        self._scratch.close()
        self._scratch.enter_context(self.network.using(banks))

    def _with_memory(self, batch: Any, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        """Score the window with the current memory, and then write it to the memory unless the document ends."""
        in_order = bool(batch.get("in_order", False))
        goes_on = not batch.get("last", not in_order)
        if not self._reading or begins_documents(batch):
            banks = self._first_banks
            if goes_on:  # Only a document that goes on writes to the banks.
                banks = copy.deepcopy(banks)
            self._use(banks)
            self._windows = []
        self._reading = goes_on
        control = {}
        if self.with_baselines and self.reader.options.shuffle_control:
            control = self._scored(rows, self._shuffled(rows), "_shuffled")
        if goes_on:
            output = self.reader.read_window(**rows)
        else:
            output = self.network(**rows, in_order=True)
        return self._scored(rows, output, "") | control

    def _shuffled(self, rows: dict[str, Tensor]) -> Any:
        """Run the window on a copy of both memories, with their values shuffled."""
        generator = torch.Generator().manual_seed(0)
        recent = [layer.short_term_memory.entries for layer in self.network.layers]
        with self.network.using(copy.deepcopy(self.network.banks)):
            for layer, entries in zip(self.network.layers, recent, strict=True):
                if entries is not None:
                    layer.short_term_memory.entries = entries.map(torch.clone)
                    shuffle_values(layer.short_term_memory.entries, generator)
                shuffle_values(layer.long_term_memory.entries, generator)
            return self.network(**rows, in_order=True)

    def _scored(self, rows: dict[str, Tensor], output: Any, suffix: str) -> dict[str, Tensor]:
        """Return each row's summed loss and its number of correct predictions."""
        predicted = output["logits"][:, :-1].argmax(dim=-1)
        right = (predicted == rows["labels"][:, 1:]).sum(dim=1)
        return {f"loss{suffix}": output["token_loss"].sum(dim=1), f"accuracy{suffix}": right}

    def _without_memory(self, batch: Any, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        """Score the baselines without memory.

        The overlap baseline scores this window's first half in a window that begins half a window earlier.
        """
        output = self.network(**rows, use_long_term_memory=False)
        sums = self._scored(rows, output, "_no_memory")
        if "before" in batch:
            before = batch["before"]
            half = batch["window"] // 2
            ids = torch.cat([before, rows["input_ids"][:, : half + 1]], dim=1)
            labels = torch.cat([torch.full_like(before, IGNORED), rows["labels"][:, : half + 1]], dim=1)
            earlier = self.network(ids, labels, use_long_term_memory=False, return_logits=False)["token_loss"]
            first_half = earlier[:, before.shape[1] :].sum(dim=1)
            second_half = output["token_loss"][:, half:].sum(dim=1)
            sums["loss_overlap"] = first_half + second_half
        return sums

    def _with_full_context(self, rows: dict[str, Tensor], whole_documents: Tensor) -> Tensor:
        """Return each row's summed loss without memory, using the backbone's full context length.

        If each row is a whole document, that loss is already known, and is passed as `whole_documents`.
        """
        network = self.network
        ids = rows["input_ids"]
        # Ranks run different numbers of passes here, so FSDP2 must all-gather once, and not in each pass.
        with keep_unsharded(fsdp_units(network)):
            for unit in fsdp_units(network):
                unit.unshard()
            if not (self._windows or self._reading):
                return whole_documents
            if len(self._windows) != len(ids):
                context = max(network.window, network.full_context)
                self._windows = [SlidingWindow(context, row[0]) for row in ids]
            sums = torch.zeros_like(whole_documents)
            lengths = rows["attention_mask"].sum(dim=1).tolist()
            for row, window in enumerate(self._windows):
                labels = rows["labels"][row, 1:]
                for piece in window.extend(ids[row, 1 : lengths[row]]):
                    count = piece.stop - piece.start
                    logits = network(piece.input_ids, use_long_term_memory=False, cache=piece.cache)["logits"]
                    sums[row] += F.cross_entropy(logits[0, -count:].float(), labels[:count], reduction="sum")
                    labels = labels[count:]
        return sums
