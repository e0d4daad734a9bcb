"""A kNN-LM's datastore: an entry for every token read, in reading order, so that it also holds the documents' text."""

import json
from bisect import bisect_right
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from ..core.checkpoint import read_safetensors, require_real_file, write_safetensors
from ..core.errors import UserError
from .key_index import KeyIndex
from .search import MASKED_SIMILARITY, largest

FORMAT_VERSION = 1
EXACT_ENTRIES = 2**16
"""Beyond this size an exact search on a CPU costs about as much as running distilgpt2, so an index is used."""
BLOCK = 2**14
RESERVED = 2**20
"""On a CPU this many entries are reserved up front, since growing would briefly hold the keys twice."""
_FIELDS = {"keys": torch.float16, "tokens": torch.int32, "positions": torch.int32, "log_probs": torch.float16}


class Document(NamedTuple):
    """A stored document. `start` is its first entry. `has_lines` is false for a record, which its name locates."""

    start: int
    name: str
    has_lines: bool


class Datastore:
    """The kNN-LM datastore. Its tensors have spare room beyond `size`, which on a CPU takes no memory until written.

    Attributes:
        keys: [N,D], the L2-normalised hidden state before each token. A document's first token has zeros.
        tokens: [N], the token ids.
        positions: [N], each token's position in its document.
        log_probs: [N], the model's log-probability of each token.
        exact: Whether to always search exactly, without an approximate index.
    """

    def __init__(self, max_tokens: int, exact: bool = False) -> None:
        self.max_tokens, self.exact, self.size, self.documents = max_tokens, exact, 0, list[Document]()
        self.keys = self.tokens = self.positions = self.log_probs = torch.empty(0)
        self.index: KeyIndex | None = None

    def __len__(self) -> int:
        return self.size

    def require_room(self, count: int) -> None:
        if self.size + count > self.max_tokens:
            raise UserError(
                f"The memory would hold at least {self.size + count:,} tokens, and its limit is {self.max_tokens:,}. "
                "Read less, or raise the limit: --slots for `generate`, and otherwise --model.max_tokens."
            )

    def to(self, device: torch.device) -> "Datastore":
        for name in _FIELDS if self.keys.device != device else ():
            setattr(self, name, getattr(self, name)[: self.size].to(device))
        return self

    def begin_document(self, first_token: Tensor, width: int, name: str = "", has_lines: bool = True) -> None:
        self.documents.append(Document(self.size, name, has_lines))
        zeros = torch.zeros(1, width, device=first_token.device)
        self.append(zeros, first_token.view(1), zeros[:, 0])

    def append(self, keys: Tensor, tokens: Tensor, log_probs: Tensor) -> None:
        """Append entries to the last document."""
        self.require_room(len(tokens))
        start, stop, first = self.size, self.size + len(tokens), self.documents[-1].start
        positions = torch.arange(start - first, stop - first, device=keys.device)
        # A key that is not finite would spoil every later search.
        new = keys.nan_to_num(0, 0, 0), tokens, positions, log_probs.nan_to_num(0)
        for (name, dtype), values in zip(_FIELDS.items(), new, strict=True):
            if stop > len(held := getattr(self, name)):
                room = min(self.max_tokens, max(2 * stop, RESERVED * values.is_cpu))
                setattr(self, name, values.new_empty(room, *values.shape[1:], dtype=dtype))
                if start:
                    getattr(self, name)[:start] = held[:start]
            getattr(self, name)[start:stop] = values
        self.size = stop

    def truncate(self, size: int) -> None:
        self.size, self.documents = size, [document for document in self.documents if document.start < size]
        if self.index is not None and len(self.index) > size:
            self.index = None

    def holds(self, name: str, tokens: list[int]) -> bool:
        """Return whether a document with this name and exactly these tokens is stored."""
        starts = (document.start for document in self.documents if document.name == name)
        return any(self.tokens[start : self.document_of(start)[1]].tolist() == tokens for start in starts)

    def document_of(self, entry: int) -> tuple[Document, int]:
        """Return the document that holds an entry, and the index one past that document's last entry."""
        number = bisect_right(self.documents, entry, key=lambda document: document.start)
        return self.documents[number - 1], self.documents[number].start if self.documents[number:] else self.size

    def search(self, queries: Tensor, count: int, visible: int, causal: bool = False) -> tuple[Tensor, Tensor]:
        """Return the cosines and indices [n,K] of the nearest keys. A missing neighbour has a cosine below -1.

        Each query sees the first `visible` entries. With `causal`, each sees one more than the one before it.
        """
        found, first, stop = [], 0, visible + causal * (len(queries) - 1)
        # Skip the index for single queries: building it takes longer than generating a text without it.
        if queries.is_cpu and len(queries) > 1 and not self.exact and visible > EXACT_ENTRIES:
            self.index = KeyIndex.covering(self.keys[:visible], self.index)
            found, first = [self.index.search(queries, self.keys, count)], len(self.index)
        for start in range(first, stop, BLOCK):
            end = min(start + BLOCK, stop)
            cosines = queries @ self.keys[start:end].float().T
            if end > visible:
                cosines += torch.full_like(cosines, MASKED_SIMILARITY).triu(visible - start)
            best, places = largest(cosines, count)
            found.append((best, places + start))
        cosines, entries = (torch.cat(parts, dim=1) for parts in zip(*found, strict=True))
        cosines, places = (cosines + MASKED_SIMILARITY * (self.positions[entries] == 0)).topk(
            min(count, cosines.shape[1])
        )
        return cosines, entries.gather(1, places)

    def save(self, path: Path, weights: Tensor) -> None:
        """Write the datastore. `weights` is a hash of the model weights that produced the keys."""
        tensors = {name: getattr(self, name)[: self.size].cpu() for name in _FIELDS}
        documents = torch.frombuffer(bytearray(json.dumps(self.documents).encode()), dtype=torch.uint8)
        header = {"datastore_version": torch.tensor(FORMAT_VERSION), "weights": weights, "documents": documents}
        write_safetensors(path, tensors | header, copy=False)

    def load(self, path: Path, weights: Tensor, vocab_size: int) -> None:
        """Read what `save` wrote. The index is built again when it is needed."""
        require_real_file(path)
        damaged = UserError(
            f"{path} is not a memory that --save-memory wrote, or is damaged. Documents go to --remember."
        )
        try:
            saved = read_safetensors(path)
        except UserError as error:
            raise damaged from error
        if "slots" in saved:
            raise UserError(f"{path} is the memory of a MemoryLM. Give the checkpoint that it was made with.")
        if int(saved.get("datastore_version", 0)) > FORMAT_VERSION:
            raise UserError(f"{path} has a format that is newer than this litloom. Upgrade it.")
        if not {"weights", "documents", *_FIELDS} <= saved.keys():
            raise damaged
        if not torch.equal(saved["weights"], weights):
            raise UserError(f"{path} was made with other weights, so its keys mean nothing here. Read the text again.")
        size, tokens = len(saved["tokens"]), saved["tokens"]
        try:
            documents = [Document(*values) for values in json.loads(saved["documents"].numpy().tobytes())]
        except (ValueError, TypeError) as error:
            raise damaged from error
        starts = (saved["positions"] == 0).nonzero().flatten().tolist()
        sound = all(len(saved[name]) == size for name in _FIELDS) and ((tokens >= 0) & (tokens < vocab_size)).all()
        if not sound or starts != [document.start for document in documents]:
            raise damaged
        self.size, self.documents, self.index, self.max_tokens = size, documents, None, max(size, self.max_tokens)
        for name, dtype in _FIELDS.items():
            room = min(self.max_tokens, max(size, RESERVED))
            setattr(self, name, torch.empty(room, *saved.pop(name).shape[1:], dtype=dtype))
            # A mapped file's pages count as used memory until it is closed, so reopen it for each block.
            for start in range(0, size, BLOCK):
                with safe_open(path, "pt") as file:
                    block = file.get_slice(name)[start : min(start + BLOCK, size)]
                    getattr(self, name)[start : start + len(block)] = block
