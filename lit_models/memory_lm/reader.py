"""Inference with a trained `MemoryLM`: reading documents into memory banks, saving the banks, and generating."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..core.checkpoint import (
    check_header,
    check_tensors,
    fingerprint,
    read_checkpoint,
    read_safetensors,
    require_real_file,
    write_safetensors,
)
from ..core.errors import UserError, warn
from .generation import Sampling
from .long_term import LongTermMemory
from .memory_files import memory_path, weights_digest
from .network import MemoryNetwork, Output
from .tokens import Tokenizer

MEMORY_FORMAT_VERSION = 1


class Reader:
    """Implements `remember` and `generate` on separate banks that start empty, so the training banks never change.

    `options` are the arguments of the `MemoryLM` that owns this.
    """

    def __init__(self, network: MemoryNetwork, tokenizer: Tokenizer, options: Any) -> None:
        self.network, self.tokenizer, self.options = network, tokenizer, options
        self._remembered: list[LongTermMemory] | None = None

    @property
    def device(self) -> torch.device:
        return self.network.banks[0].credit.device

    @property
    def memory(self) -> list[LongTermMemory]:
        self._remembered = self._remembered or self.network.empty_banks(self.options.reading_slots)
        return [bank.to(self.device) for bank in self._remembered]

    def forget(self) -> None:
        self._remembered = None

    def read_window(self, input_ids: Tensor, **arguments: Any) -> Output:
        """Score a document's next window against the banks in use, and then write it to them."""
        output = self.network(input_ids, store_long_term=True, in_order=True, **arguments)
        for bank in self.network.banks:
            due = (bank.clock[0] % max(1, len(bank.credit) // 4 // self.network.window) == 0) & (
                (~bank.occupied).sum() < input_ids.numel()
            )
            if self.options.consolidate_when_full and due:
                bank.consolidate_memories(free_faded=False)
            bank.commit()
        return output

    def remember(self, documents: Sequence[str | Sequence[int]], progress: Callable[[int], None] | None) -> None:
        texts, window = [self._tokens(document, "document", fewest=2) for document in documents], self.network.window
        room, total = int((~self.memory[0].occupied).sum()), sum(len(tokens) - 1 for tokens in texts)
        if total > room:
            warn(
                f"The memory has room for {room:,} of these {total:,} tokens, so entries will be merged or evicted. "
                f"To keep them all, set reading_slots (--slots) to {len(self.memory[0].credit) - room + total:,}."
            )
        with self._using_memory():
            for tokens in texts:
                document = self._new_document()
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
        place = {"document": document, "start": torch.full_like(document, start)}
        self.read_window(ids, context=context, hide=False, return_logits=False, **place)

    def generate(self, prompt: str, sampling: Sampling) -> str:
        tokens = self._tokens(prompt, "prompt", fewest=1)
        given, processors = len(tokens), self.network.logits_processors(len(tokens), self.device)
        with self._using_memory():
            logits = (values[: self.tokenizer.vocab_size] for values in self.next_logits(tokens))
            list(sampling.extend(tokens, logits, processors, self.network.end_tokens))
        return self.tokenizer.decode_after(tokens, given)

    def next_logits(self, tokens: list[int]) -> Iterator[Tensor]:
        """Yield the next token's logits [V], each time that the caller has appended a token to `tokens`.

        This uses a KV cache. A full window slides by half, and the dropped half is written to a copy of the memory.
        """
        window, document = self.network.window, self._new_document()
        start, fed, cache = 0, 0, dict[Any, Any]()
        while True:
            while len(tokens) - start > window:
                for layer in self.network.layers if start == 0 else ():
                    layer.long_term_memory = copy.deepcopy(layer.long_term_memory)
                self._read(tokens, start, window // 2 + 1, document)
                start = fed = start + window // 2
                cache = {}
            ids, fed = torch.tensor([tokens[fed:]], device=self.device), len(tokens)
            place = {"document": document, "start": torch.full_like(document, start)}
            yield self.network(ids, in_order=True, hide=False, cache=cache, **place)["logits"][0, -1]

    @contextmanager
    def _using_memory(self) -> Iterator[None]:
        training = self.network.training
        try:
            with torch.no_grad(), self.network.eval().using(self.memory):
                yield
        finally:
            self.network.train(training)

    def _tokens(self, text: str | Sequence[int], what: str, fewest: int) -> list[int]:
        return self.tokenizer.checked(text, what, fewest, self.network.vocab_size)

    def save_memory(self, path: str | Path) -> None:
        path, banks = memory_path(path), self.memory
        used = max(
            1,
            *(int((bank.occupied * torch.arange(1, len(bank.credit) + 1, device=self.device)).max()) for bank in banks),
        )
        state = nn.ModuleList(banks).state_dict()
        tensors = {key: (t if key.endswith("clock") else t[:used]).cpu().clone() for key, t in state.items()}
        header = {"format_version": torch.tensor(MEMORY_FORMAT_VERSION), "weights": weights_digest(self.network)}
        header["slots"] = torch.tensor(len(banks[0].credit))
        write_safetensors(path, tensors | header)

    def load_memory(self, path: str | Path) -> None:
        path = Path(path).expanduser()
        tensors, same = (_from_checkpoint if path.is_dir() or path.suffix == ".ckpt" else _from_file)(
            self.network, path
        )
        if not same:
            raise UserError(f"{path} was made with other weights, so its keys mean nothing here. Read the text again.")
        saved = len(tensors["0.credit"])
        slots = self.options.reading_slots or int(tensors.get("slots", saved))
        tensors.pop("slots", None)
        if slots < saved:
            raise UserError(
                f"{path} uses {saved:,} slots, so it does not fit {slots:,}. Raise reading_slots (--slots)."
            )
        loaded = nn.ModuleList(self.network.empty_banks(saved))
        check_tensors(tensors, loaded.state_dict(), path, "Use another copy.")
        self._remembered = self.network.empty_banks(slots)
        for key, buffer in nn.ModuleList(self._remembered).state_dict().items():
            buffer[: len(tensors[key])] = tensors[key]


def _from_checkpoint(network: MemoryNetwork, path: Path) -> tuple[dict[str, Tensor], bool]:
    """The training banks' tensors, and whether the checkpoint's weights are the network's."""
    check_header(checkpoint := read_checkpoint(path), "memory_lm", path)
    state = {key: tensor for key, tensor in checkpoint["state_dict"].items() if key.startswith("network.")}
    check_tensors(state, network.state_dict(prefix="network."), path)
    parameters = {key: state[f"network.{key}"] for key, _ in network.named_parameters()}
    names, banks = {module: name for name, module in network.named_modules(prefix="network")}, enumerate(network.banks)
    tensors = {f"{n}.{key}": state[f"{names[bank]}.{key}"] for n, bank in banks for key in bank.state_dict()}
    return tensors, fingerprint(parameters) == fingerprint(dict(network.named_parameters()))


def _from_file(network: MemoryNetwork, path: Path) -> tuple[dict[str, Tensor], bool]:
    """The tensors that `save_memory` wrote, and whether they belong to the network's weights."""
    require_real_file(path)
    try:
        tensors = read_safetensors(path)
    except UserError:
        tensors = {}
    if "datastore_version" in tensors:
        raise UserError(f"{path} is the memory of a KNNLM. Give the model that it was made with.")
    if not {"format_version", "weights", "slots", "0.credit"} <= tensors.keys():
        raise UserError(f"{path} is not a memory that --save-memory wrote, or is damaged. Documents go to --remember.")
    if (version := int(tensors.pop("format_version"))) > MEMORY_FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, which is newer than this litloom. Upgrade it.")
    same = torch.equal(tensors.pop("weights"), weights_digest(network))
    return tensors, same
