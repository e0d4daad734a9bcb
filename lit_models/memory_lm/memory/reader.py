"""Inference with a trained `MemoryLM`: reading documents into memory banks, and generating."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...core.errors import UserError
from ..common.documents import Document, revised_files, unread, warn_of_replacing
from ..common.generation import Sampling
from ..common.healing import heal, read_prompt
from ..common.memory_files import memory_path
from ..common.tokens import Tokenizer
from .long_term import LongTermMemory
from .network import MemoryNetwork, Output
from .saved_banks import Remembered, load_banks, save_banks

MAX_BYTES = 2**32
"""Without `reading_slots`, the banks grow until their keys and values take this much."""


class Reader:
    """Implements `remember` and `generate` on separate banks that start empty, so the training banks never change.

    `options` are the arguments of the `MemoryLM` that owns this.
    """

    def __init__(self, network: MemoryNetwork, tokenizer: Tokenizer, options: Any) -> None:
        self.network = network
        self.tokenizer = tokenizer
        self.options = options
        self._remembered: list[LongTermMemory] | None = None
        self._documents: dict[str, Remembered] = {}
        """The documents that were read, by their digests."""

    @property
    def device(self) -> torch.device:
        return self.network.banks[0].credit.device

    @property
    def memory(self) -> list[LongTermMemory]:
        if self._remembered is None:
            self._remembered = self.network.empty_banks(self.options.reading_slots)
        return [bank.to(self.device) for bank in self._remembered]

    def forget(self) -> None:
        self._remembered = None
        self._documents = {}

    def read_window(self, input_ids: Tensor, **arguments: Any) -> Output:
        """Score a document's next window against the banks in use, and then write it to them."""
        output = self.network(input_ids, store_long_term=True, in_order=True, **arguments)
        for bank in self.network.banks:
            windows_per_quarter = max(1, len(bank.credit) // 4 // self.network.window)
            is_due = bank.clock[0] % windows_per_quarter == 0
            is_full = (~bank.occupied).sum() < input_ids.numel()
            if self.options.consolidate_when_full and is_due & is_full:
                bank.consolidate_memories(free_faded=False)
            bank.commit()
        return output

    def make_room(self, documents: Sequence[Document]) -> list[Document]:
        """Drop what these documents replace, enlarge the banks, and return the documents that are still to be read."""
        new = unread(documents, self._documents)
        revised = revised_files(documents, self._documents, lambda digest: self._documents[digest].files)
        old = {digest for digest, files in revised.items() if not files}
        numbers = torch.tensor([self._documents[digest].number for digest in old], dtype=torch.long)
        banks = self.memory
        freed = [torch.isin(bank.memory_documents, numbers.to(self.device)) for bank in banks]
        kept = max(int((bank.occupied & ~slots).sum()) for bank, slots in zip(banks, freed, strict=True))
        added = sum(len(document.tokens) - 1 for document in new)
        self.require_room(kept + added)
        warn_of_replacing(len(old))
        for digest in old:
            del self._documents[digest]
        for digest in revised.keys() - old:
            self._documents[digest] = self._documents[digest]._replace(files=revised[digest])
        for bank, slots in zip(banks, freed, strict=True):
            bank.free(slots)
        if kept + added > len(banks[0].credit):
            self._remembered = [bank.copy_with_room(kept + added - int(bank.occupied.sum())) for bank in banks]
        return new

    def require_room(self, entries: int) -> None:
        bytes_a_slot = sum(bank.memory_keys[0].nbytes + bank.memory_values[0].nbytes for bank in self.network.banks)
        limit = self.options.reading_slots
        if not limit:
            limit = max(MAX_BYTES // bytes_a_slot, len(self.memory[0].credit))
        if entries > limit:
            raise UserError(
                f"The memory would hold at least {entries:,} tokens, and its limit is {limit:,}. Read less, or raise "
                "the limit: --slots for `generate`, and otherwise the model's options.reading_slots. "
                f"A token takes {bytes_a_slot:,} bytes."
            )

    def read_documents(self, documents: Sequence[Document], progress: Callable[[int], None] | None) -> None:
        """Read what `make_room` returned."""
        with self._using_memory():
            for document in documents:
                number = self._new_document()
                try:
                    self._read_whole(document.tokens, number, progress)
                except BaseException:  # After an interruption, reading it again must not double its beginning.
                    for bank in self.network.banks:
                        bank.discard()
                        bank.free(bank.memory_documents == number)
                    raise
                spelled = sorted(self.tokenizer.special_tokens_in(document.text or ""))
                self._documents[document.digest] = Remembered(int(number), document.files, spelled)

    def _read_whole(self, tokens: Sequence[int], document: Tensor, progress: Callable[[int], None] | None) -> None:
        window = self.network.window
        done = 0
        while done < len(tokens) - 1:
            # Overlap the windows, because a key computed with no preceding text would match no prompt.
            start = max(0, done - window // 4)
            self._read(tokens, start, window, document, context=done - start)
            reached = min(start + window, len(tokens)) - 1
            if progress is not None:
                progress(reached - done)
            done = reached

    def _new_document(self) -> Tensor:
        return self.network.banks[0].memory_documents.max()[None] + 1

    def _read(self, tokens: Sequence[int], start: int, length: int, document: Tensor, context: int = 0) -> None:
        ids = torch.tensor([tokens[start : start + length]], device=self.device)
        self.network(
            ids,
            store_long_term=True,
            document=document,
            start=torch.full_like(document, start),
            in_order=True,
            context=context,
            hide=False,
            return_logits=False,
        )
        for bank in self.network.banks:
            bank.commit()

    def generate(self, prompt: str, sampling: Sampling) -> str:
        is_quotation = self._is_quotation(prompt)
        has_memory = bool(self.memory[-1].occupied.any())
        given, endings = read_prompt(prompt, self.tokenizer, self.network.vocab_size, has_memory, is_quotation)
        processors = self.network.logits_processors(len(given), self.device)

        def logits_after(head: list[int]) -> Tensor:
            with self._using_memory():
                return next(self.next_logits(head))[: self.tokenizer.vocab_size]

        tokens, first = heal(given, endings, logits_after, processors, sampling)
        with self._using_memory():
            logits = (values[: self.tokenizer.vocab_size] for values in self.next_logits(tokens))
            for _ in sampling.extend(tokens, logits, processors, self.network.end_tokens, first):
                pass  # Each step appends its token to `tokens`.
        return self.tokenizer.decode_after(tokens, given)

    def _is_quotation(self, prompt: str) -> bool:
        """Return whether the prompt spells a special token that a remembered document spells too."""
        if not isinstance(prompt, str):
            return False
        spelled = self.tokenizer.special_tokens_in(prompt)
        return any(spelled.intersection(document.special_tokens) for document in self._documents.values())

    def next_logits(self, tokens: list[int]) -> Iterator[Tensor]:
        """Yield the next token's logits [V], each time that the caller has appended a token to `tokens`.

        This uses a KV cache. A full window slides by half, and the dropped half is written to a copy of the memory.
        """
        window = self.network.window
        document = self._new_document()
        start = 0
        fed = 0
        cache: dict[Any, Any] = {}
        while True:
            if len(tokens) - start > window:
                for layer in self.network.layers:
                    layer.long_term_memory = layer.long_term_memory.copy_with_room(len(tokens) - start)
            while len(tokens) - start > window:
                self._read(tokens, start, window // 2 + 1, document)
                start += window // 2
                fed = start
                cache = {}
            ids = torch.tensor([tokens[fed:]], device=self.device)
            fed = len(tokens)
            starts = torch.full_like(document, start)
            output = self.network(ids, document=document, start=starts, in_order=True, hide=False, cache=cache)
            yield output["logits"][0, -1]

    @contextmanager
    def _using_memory(self) -> Iterator[None]:
        training = self.network.training
        try:
            with torch.no_grad(), self.network.eval().using(self.memory):
                yield
        finally:
            self.network.train(training)

    def save_memory(self, path: str | Path) -> None:
        save_banks(memory_path(path), self.network, self.memory, self._documents)

    def load_memory(self, path: str | Path) -> None:
        path = Path(path).expanduser()
        self._remembered, self._documents = load_banks(path, self.network, self.options.reading_slots)
