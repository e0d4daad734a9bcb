"""The documents that `KNNLM` and `MemoryLM` are asked to remember, and which of them a memory already holds."""

import hashlib
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from ..core.errors import warn
from .tokens import Tokenizer


def token_digest(tokens: ArrayLike) -> str:
    return hashlib.blake2b(np.asarray(tokens, "<i4").tobytes(), digest_size=16).hexdigest()


@dataclass
class Document:
    """A document to remember.

    Attributes:
        tokens: Its token ids.
        text: Its text, or None if it was given as token ids.
        name: What a citation or a warning calls it.
        has_lines: Whether a citation gives a line number. It is false for a record, which its name locates.
        file_id: A hash of the path of its file, or "". A file that is read again replaces its earlier documents.
    """

    tokens: list[int]
    text: str | None
    name: str
    has_lines: bool = True
    file_id: str = ""

    @classmethod
    def of(cls, content: str | Sequence[int], name: str, tokenizer: Tokenizer, vocab_size: int) -> "Document":
        """Tokenise and check a user's text or token ids."""
        tokens = tokenizer.checked(content, "document", 2, vocab_size, split_special_tokens=True)
        return cls(tokens, content if isinstance(content, str) else None, name)

    @cached_property
    def digest(self) -> str:
        return token_digest(self.tokens)


def unread(documents: Sequence[Document], held: Container[str]) -> list[Document]:
    """Leave out the documents whose digests are `held`, and those that repeat an earlier one."""
    new: dict[str, Document] = {}
    repeated = []
    for document in documents:
        if document.digest in held or document.digest in new:
            repeated.append(document.name)
        else:
            new[document.digest] = document
    if len(repeated) == 1:
        warn(f"{repeated[0]} is in the memory already, and is not read again.")
    elif repeated:
        warn(f"{len(repeated):,} documents, such as {repeated[0]}, are in the memory already, and are not read again.")
    return list(new.values())


def outdated(documents: Sequence[Document], held: Iterable[tuple[str, str]]) -> set[str]:
    """Of the `held` pairs of digest and file id, return the digests that the files of `documents` no longer have."""
    files = {document.file_id for document in documents if document.file_id}
    if not files:
        return set()
    current = {document.digest for document in documents}
    return {digest for digest, file_id in held if file_id in files and digest not in current}


def warn_of_replacing(count: int) -> None:
    if count:
        warn(f"Files have changed since they were read, so {count:,} earlier document(s) of theirs leave the memory.")
