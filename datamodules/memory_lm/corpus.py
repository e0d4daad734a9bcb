"""Documents, tokenised once into a file that is memory-mapped, so that a corpus need not fit in memory."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import chain, compress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from filelock import FileLock

from ...lit_models.core.errors import UserError, warn
from ...lit_models.core.io.atomic import atomic_write, remove_leftovers
from ...lit_models.core.io.checkpoint import require_real_file
from ...lit_models.memory_lm.common.batch import IGNORED
from ...lit_models.memory_lm.common.tokens import Tokenizer
from ..formats.text_files import RECORD_SUFFIXES, iter_records, text_parts
from ..sources.files import files_in, with_suffix

FORMAT_VERSION = 1
TEXT_SUFFIXES = frozenset({".txt", ".text", ".md", ".rst"})

Document = tuple[Iterable[list[int]], list[int] | None]
"""A document's tokens in chunks, and its labels if it has explicit ones."""


class Record(NamedTuple):
    """A document's place in its file, and either its text in parts, or its token ids and perhaps labels."""

    place: str
    text: Iterable[str] | None
    ids: list[int]
    labels: list[int] | None


def corpus_files(path: Path) -> list[Path]:
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a text file, a JSON Lines file or a folder of them.")
    if path.is_file():
        return [path]
    suffixes = TEXT_SUFFIXES | RECORD_SUFFIXES
    everything = files_in(path)
    files = with_suffix(everything, suffixes)
    if not files:
        raise UserError(f"{path} holds no text files ({', '.join(sorted(suffixes))}). Give a folder that does.")
    others = [file for file in everything if file.suffix.lower() not in suffixes]
    if others:
        warn(f"Left out {len(others)} file(s) such as {others[0]}: only {', '.join(sorted(suffixes))} are read.")
    return files


def _ids(record: dict[str, Any], key: str, place: str, vocab_size: int) -> list[int]:
    ids = record[key]
    if not isinstance(ids, list):
        raise UserError(f"{place}: {key} must be a flat list of whole numbers.")
    for token in ids:
        if type(token) is not int:
            raise UserError(f"{place}: {key} has {repr(token)[:40]}; it must be a flat list of integers.")
        is_ignored_label = key == "labels" and token == IGNORED
        if not (0 <= token < vocab_size or is_ignored_label):
            raise UserError(
                f"{place}: {key} has the token id {token}, and the vocabulary is 0 to {vocab_size - 1}. "
                "Tokenise with the model's tokenizer, or raise --model.network.vocab_size."
            )
    return ids


def encoded(
    parts: Iterable[str], place: object, tokenizer: Tokenizer, vocab_size: int, split_special_tokens: bool = False
) -> Iterator[list[int]]:
    for piece in tokenizer.encode_stream(parts, split_special_tokens):
        if piece and max(piece) >= vocab_size:
            raise UserError(
                f"{place} needs the token id {max(piece)}, and the vocabulary is 0 to {vocab_size - 1}. "
                f"Set --model.network.vocab_size {tokenizer.vocab_size}, which is the tokenizer's."
            )
        yield piece


def documents(path: Path, tokenizer: Tokenizer, vocab_size: int) -> Iterator[Document]:
    """Yield a file's documents, tokenised."""
    for record in records(path, vocab_size):
        if record.text is None:
            yield [record.ids], record.labels
        else:
            yield encoded(record.text, record.place, tokenizer, vocab_size), None


def records(path: Path, vocab_size: int) -> Iterator[Record]:
    """Yield a file's documents as the file has them.

    A text file is one document. JSON Lines has one per line, with `text`, or `input_ids` and optional `labels`.
    """
    if path.suffix.lower() not in RECORD_SUFFIXES:
        if not any(part.strip() for part in text_parts(path)):
            raise UserError(f"{path} is empty. Remove it, or give a file with text.")
        yield Record(str(path), text_parts(path), [], None)
        return
    place = None
    mended = 0
    for place, record in iter_records(path):
        if "input_ids" in record:
            yield _token_record(record, place, vocab_size)
            continue
        given = _text_of(record, place)
        text = given.encode(errors="replace").decode()
        if text != given:
            mended += 1
        yield Record(place, [text], [], None)
    if mended:
        warn(f"{mended} document(s) of {path} hold half of a character (a lone surrogate), which is read as '?'.")
    if place is None:
        raise UserError(f"{path} is empty. Remove it, or give a file with documents.")


def _token_record(record: dict[str, Any], place: str, vocab_size: int) -> Record:
    """Check a record of token ids, and remove its padding."""
    ids = _ids(record, "input_ids", place, vocab_size)
    labels = None
    if "labels" in record:
        labels = _ids(record, "labels", place, vocab_size)
        if len(labels) != len(ids):
            raise UserError(f"{place} has {len(ids)} input_ids and {len(labels)} labels. They must align.")
    if "attention_mask" in record:
        real = _ids(record, "attention_mask", place, 2)
        if len(real) != len(ids):
            raise UserError(f"{place} has {len(ids)} input_ids and a mask of {len(real)}. They must align.")
        ids = list(compress(ids, real))
        if labels is not None:
            labels = list(compress(labels, real))
    return Record(place, None, ids, labels)


def _text_of(record: dict[str, Any], place: str) -> str:
    expected = 'A line is {"text": "…"} or {"input_ids": […]}.'
    if "text" not in record:
        raise UserError(f"{place}: has neither text nor input_ids. {expected}")
    if not isinstance(record["text"], str):
        raise UserError(f"{place}: text is not a string. {expected}")
    if isinstance(record.get("labels"), list):
        raise UserError(f"{place}: labels align with input_ids, and this line has text. Give input_ids.")
    return record["text"]


def _write(file: BinaryIO, found: Iterable[Document]) -> None:
    """Write the token file: int32 tokens and labels, then four int64 values per document, then the document count."""
    index = bytearray()
    count = 0
    for pieces, labels in found:
        first = file.tell() // 4
        digest = hashlib.blake2b(digest_size=7)
        for piece in pieces:
            data = np.array(piece, "<i4").tobytes()
            digest.update(data)
            file.write(data)
        length = file.tell() // 4 - first
        first_label = first
        if labels:
            first_label = first + length
            file.write(np.array(labels, "<i4").tobytes())
        document_id = int.from_bytes(digest.digest())
        index += np.array([first, length, first_label, document_id], "<i8").tobytes()
        count += 1
    file.write(index)
    file.write(count.to_bytes(8, "little"))


def _content(path: Path) -> tuple[bool, str]:
    """Return all that a file's tokens depend on: whether it holds records, and a hash of its bytes."""
    require_real_file(path)
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
            if b"\0" in block:  # It is not text, and is about to be refused, however large it is.
                break
    return path.suffix.lower() in RECORD_SUFFIXES, digest.hexdigest()


class Corpus:
    """The tokenised documents at `path`. The token file is keyed by the files' content and the tokenizer.

    Attributes:
        firsts: Where in `tokens` each document begins.
        lengths: Each document's number of tokens.
        ids: A hash of each document's tokens, which identifies it in the model's memory across runs.
    """

    def __init__(self, path: Path, tokenizer: Tokenizer, vocab_size: int, cache: Path) -> None:
        files = corpus_files(path)
        contents = [_content(file) for file in files]
        key = FORMAT_VERSION, contents, tokenizer.fingerprint(), vocab_size
        name = hashlib.sha256(repr(key).encode()).hexdigest()
        self.file = cache / f"{name[:32]}.tokens"
        if not self.file.exists():
            cache.mkdir(parents=True, exist_ok=True)
            remove_leftovers(cache)
            with FileLock(self.file.with_suffix(".lock")):  # One rank tokenises while the others wait.
                if not self.file.exists():
                    with atomic_write(self.file) as out:
                        by_file = (documents(file, tokenizer, vocab_size) for file in files)
                        _write(out, chain.from_iterable(by_file))
                        if contents != [_content(file) for file in files]:
                            raise UserError(f"{path} changed while it was read. Run again once it is complete.")
        self._tokens: np.ndarray | None = None
        count = int(self.tokens[-2:].view("<i8")[0])
        index = np.array(self.tokens[-2 - 8 * count : -2]).view("<i8").reshape(count, 4)
        self.firsts, self.lengths, self._label_firsts, self.ids = index.T
        short = int((self.lengths < 2).sum())
        if short == count:
            raise UserError(f"{path} has no document of two tokens or more, so there is nothing to predict.")
        if not self._has_labels():
            raise UserError(f"Every label of {path} is -100, so there is nothing to predict. Label some tokens.")
        if short:
            warn(f"Left out {short} document(s) of {path} that have fewer than two tokens.")

    def _has_labels(self) -> bool:
        for first, length in zip(self._label_firsts.tolist(), self.lengths.tolist(), strict=True):
            labels = self.tokens[first + 1 : first + length]
            if (labels[: 2**20] != IGNORED).any():
                return True
        return False

    @property
    def tokens(self) -> np.ndarray:
        if self._tokens is None:
            self._tokens = np.memmap(self.file, "<i4", "r")
        return self._tokens

    @property
    def numbers(self) -> np.ndarray:
        """The documents that have a token to predict."""
        return np.flatnonzero(self.lengths >= 2)

    def __getstate__(self) -> dict[str, Any]:
        """A worker process maps the file again. Pickling would copy it."""
        return vars(self) | {"_tokens": None}

    def read(self, document: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens and labels of a document from `start` to `stop`."""
        first = self.firsts[document]
        first_label = self._label_firsts[document]
        tokens = self.tokens[first + start : first + stop]
        labels = self.tokens[first_label + start : first_label + stop]
        return tokens, labels
