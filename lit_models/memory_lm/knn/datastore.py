"""A kNN-LM's datastore: an entry for every token read, in reading order, so that it also holds the documents' text."""

from bisect import bisect_left, bisect_right
from collections.abc import Container, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from ...core.errors import UserError
from ...core.io.checkpoint import read_safetensors, require_real_file, write_safetensors
from ..common.documents import NO_FILE, Document, Files, shareable, token_digest
from ..common.memory_files import damaged, json_tensor, json_value
from ..common.search import MASKED_SIMILARITY, largest
from .key_index import HAS_INDEX, KeyIndex

FORMAT_VERSION = 2
EXACT_ENTRIES = 2**16
"""Beyond this size an exact search on a CPU costs about as much as running distilgpt2, so an index is used."""
BLOCK = 2**14
RESERVED = 2**20
"""On a CPU this many entries are reserved up front, since growing would briefly hold the keys twice."""
_FIELDS = {"keys": torch.float16, "tokens": torch.int32, "positions": torch.int32, "log_probs": torch.float16}


class StoredDocument(NamedTuple):
    """`start` is the document's first entry, and the rest is as in `Document`. Format 1 has no text and no files."""

    start: int
    name: str
    has_lines: bool
    text: str | None = None
    files: Files | None = None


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
        self.max_tokens = max_tokens
        self.exact = exact
        self.size = 0
        self.documents: list[StoredDocument] = []
        self.keys = torch.empty(0)
        self.tokens = torch.empty(0)
        self.positions = torch.empty(0)
        self.log_probs = torch.empty(0)
        self.index: KeyIndex | None = None
        self._digests: list[str] = []
        self._numbers: dict[str, int] = {}

    def __len__(self) -> int:
        return self.size

    def require_room(self, count: int) -> None:
        if self.size + count > self.max_tokens:
            raise UserError(
                f"The memory would hold at least {self.size + count:,} tokens, and its limit is {self.max_tokens:,}. "
                "Read less, or raise the limit: --slots for `generate`, and otherwise --model.max_tokens."
            )

    def to(self, device: torch.device) -> "Datastore":
        if self.keys.device != device:
            for name in _FIELDS:
                setattr(self, name, getattr(self, name)[: self.size].to(device))
        return self

    def begin_document(self, first_token: Tensor, width: int, document: Document | None = None) -> None:
        if document is None:
            stored = StoredDocument(self.size, "", True)
        else:
            stored = StoredDocument(self.size, document.name, document.has_lines, document.text, document.files)
        self.documents.append(stored)
        zeros = torch.zeros(1, width, device=first_token.device)
        self.append(zeros, first_token.view(1), zeros[:, 0])

    def append(self, keys: Tensor, tokens: Tensor, log_probs: Tensor) -> None:
        """Append entries to the last document."""
        self.require_room(len(tokens))
        start = self.size
        stop = self.size + len(tokens)
        first = self.documents[-1].start
        positions = torch.arange(start - first, stop - first, device=keys.device)
        new = {
            "keys": keys.nan_to_num(0, 0, 0),  # A key that is not finite would spoil every later search.
            "tokens": tokens,
            "positions": positions,
            "log_probs": log_probs.nan_to_num(0),
        }
        for name, values in new.items():
            if stop > len(getattr(self, name)):
                self._grow(name, values, stop)
            getattr(self, name)[start:stop] = values
        self.size = stop

    def _grow(self, name: str, like: Tensor, needed: int) -> None:
        """Replace a field by a larger one, with the device and the width of `like`."""
        room = 2 * needed
        if like.is_cpu:
            room = max(room, RESERVED)
        grown = like.new_empty(min(self.max_tokens, room), *like.shape[1:], dtype=_FIELDS[name])
        if self.size:
            grown[: self.size] = getattr(self, name)[: self.size]
        setattr(self, name, grown)

    def truncate(self, size: int) -> None:
        """Drop the documents from entry `size` on."""
        count = bisect_left(self.documents, size, key=lambda document: document.start)
        for digest in self._digests[count:]:
            if self._numbers.get(digest, -1) >= count:
                del self._numbers[digest]
        del self.documents[count:]
        del self._digests[count:]
        self.size = size
        if self.index is not None and len(self.index) > size:
            self.index = None

    def remove(self, digests: Container[str]) -> None:
        """Drop the documents with these digests, and close the gaps."""
        kept = torch.zeros(self.size, dtype=torch.bool)
        documents = []
        size = 0
        for number, digest in enumerate(self.digests()):
            if digest not in digests:
                entries = self.entries_of(number)
                kept[entries.start : entries.stop] = True
                documents.append(self.documents[number]._replace(start=size))
                size += len(entries)
        sources = kept.nonzero().flatten().to(self.keys.device)
        for name in _FIELDS:
            field = getattr(self, name)
            for start in range(0, size, BLOCK):  # A block at a time, so that the keys are never held twice.
                block = sources[start : start + BLOCK]
                field[start : start + len(block)] = field[block]
        self.truncate(0)
        self.size = size
        self.documents = documents

    def digests(self) -> list[str]:
        """Return the digest of each document's tokens. Each is computed once."""
        for number in range(len(self._digests), len(self.documents)):
            entries = self.entries_of(number)
            digest = token_digest(self.tokens[entries.start : entries.stop].cpu().numpy())
            self._digests.append(digest)
            self._numbers.setdefault(digest, number)
        return self._digests

    def numbers(self) -> Mapping[str, int]:
        """Map the digest of each document's tokens to its place in `documents`."""
        self.digests()
        return self._numbers

    def files_of(self, digest: str) -> Files:
        document = self.documents[self.numbers()[digest]]
        return document.files or {NO_FILE: shareable(document.name)}

    def set_files(self, digest: str, files: Files) -> None:
        """Record the files that hold a document, and cite the first."""
        number = self.numbers()[digest]
        first_name = next(iter(files.values()))
        self.documents[number] = self.documents[number]._replace(name=first_name, files=files)

    def entries_of(self, number: int) -> range:
        start = self.documents[number].start
        if number == len(self.documents) - 1:
            return range(start, self.size)
        return range(start, self.documents[number + 1].start)

    def document_of(self, entry: int) -> tuple[StoredDocument, int]:
        """Return the document that holds an entry, and the index one past that document's last entry."""
        number = bisect_right(self.documents, entry, key=lambda document: document.start) - 1
        return self.documents[number], self.entries_of(number).stop

    def search(self, queries: Tensor, count: int, visible: int, causal: bool = False) -> tuple[Tensor, Tensor]:
        """Return the cosines and indices [n,K] of the nearest keys. A missing neighbour has a cosine below -1.

        Each query sees the first `visible` entries. With `causal`, each sees one more than the one before it.
        """
        found_cosines = []
        found_entries = []
        first = 0
        stop = visible
        if causal:
            stop += len(queries) - 1
        # Skip the index for single queries: building it takes longer than generating a text without it.
        if HAS_INDEX and queries.is_cpu and len(queries) > 1 and not self.exact and visible > EXACT_ENTRIES:
            self.index = KeyIndex.covering(self.keys[:visible], self.index)
            cosines, entries = self.index.search(queries, self.keys, count)
            found_cosines.append(cosines)
            found_entries.append(entries)
            first = len(self.index)
        for start in range(first, stop, BLOCK):
            end = min(start + BLOCK, stop)
            cosines = queries @ self.keys[start:end].float().T
            if end > visible:
                cosines += torch.full_like(cosines, MASKED_SIMILARITY).triu(visible - start)
            best, places = largest(cosines, count)
            found_cosines.append(best)
            found_entries.append(places + start)
        entries = torch.cat(found_entries, dim=1)
        has_no_key = self.positions[entries] == 0
        cosines = torch.cat(found_cosines, dim=1) + MASKED_SIMILARITY * has_no_key
        cosines, places = cosines.topk(min(count, cosines.shape[1]))
        return cosines, entries.gather(1, places)

    def save(self, path: Path, weights: Tensor) -> None:
        """Write the datastore. `weights` is a hash of the model weights that produced the keys."""
        tensors = {name: getattr(self, name)[: self.size].cpu() for name in _FIELDS}
        documents = json_tensor([document._replace(name=shareable(document.name)) for document in self.documents])
        header = {"datastore_version": torch.tensor(FORMAT_VERSION), "weights": weights, "documents": documents}
        write_safetensors(path, tensors | header, copy=False)

    def load(self, path: Path, weights: Tensor, vocab_size: int) -> None:
        """Read what `save` wrote into this empty datastore. The index is built again when it is needed."""
        saved = _read_saved(path, weights)
        documents = _checked_documents(path, saved, vocab_size)
        size = len(saved["tokens"])
        if size == 0:  # Keys that were never written have no width yet.
            return
        self.size = size
        self.documents = documents
        self.max_tokens = max(size, self.max_tokens)
        room = min(self.max_tokens, max(size, RESERVED))
        for name, dtype in _FIELDS.items():
            entry_shape = saved.pop(name).shape[1:]
            field = torch.empty(room, *entry_shape, dtype=dtype)
            # A mapped file's pages count as used memory until it is closed, so reopen it for each block.
            for start in range(0, size, BLOCK):
                with safe_open(path, "pt") as file:
                    block = file.get_slice(name)[start : min(start + BLOCK, size)]
                    field[start : start + len(block)] = block
            setattr(self, name, field)


def _read_saved(path: Path, weights: Tensor) -> dict[str, Tensor]:
    """Map a saved datastore's tensors. Refuse any other file, and a datastore that other weights have made."""
    require_real_file(path)
    try:
        saved = read_safetensors(path)
    except UserError as error:
        raise damaged(path) from error
    if "slots" in saved:
        raise UserError(f"{path} is the memory of a MemoryLM. Give the checkpoint that it was made with.")
    if int(saved.get("datastore_version", 0)) > FORMAT_VERSION:
        raise UserError(f"{path} has a format that is newer than this litloom. Upgrade it.")
    if not {"weights", "documents", *_FIELDS} <= saved.keys():
        raise damaged(path)
    if not torch.equal(saved["weights"], weights):
        raise UserError(f"{path} was made with other weights, so its keys mean nothing here. Read the text again.")
    return saved


def _checked_documents(path: Path, saved: dict[str, Tensor], vocab_size: int) -> list[StoredDocument]:
    """Return a saved datastore's documents, after checking that its tensors agree with them and with each other."""
    try:
        documents = [StoredDocument(*values) for values in json_value(saved["documents"])]
    except (ValueError, TypeError) as error:
        raise damaged(path) from error
    tokens = saved["tokens"]
    if any(len(saved[name]) != len(tokens) for name in _FIELDS):
        raise damaged(path)
    if not ((tokens >= 0) & (tokens < vocab_size)).all():
        raise damaged(path)
    starts = (saved["positions"] == 0).nonzero().flatten().tolist()
    if starts != [document.start for document in documents]:
        raise damaged(path)
    return documents
