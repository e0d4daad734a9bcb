"""The documents that `KNNLM` and `MemoryLM` are asked to remember, and which of them a memory already holds."""

import hashlib
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath

import numpy as np
from numpy.typing import ArrayLike

from ...core.errors import warn
from .tokens import Tokenizer

Files = dict[str, str]
"""The files that hold a document: its name in each, by the file's id. A citation gives the first."""
NO_FILE = ""
"""The id for a document that was given without a file. No edit of a file removes it."""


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
        file_id: A hash of the path of its file, or `NO_FILE`. A file that is read again replaces its earlier documents.
        files: Its own file and those of its copies, which `unread` fills in.
    """

    tokens: list[int]
    text: str | None
    name: str
    has_lines: bool = True
    file_id: str = NO_FILE
    files: Files = field(default_factory=dict)

    @classmethod
    def of(cls, content: str | Sequence[int], name: str, tokenizer: Tokenizer, vocab_size: int) -> "Document":
        """Tokenise and check a user's text or token ids."""
        tokens = tokenizer.checked(content, "document", 2, vocab_size, split_special_tokens=True)
        text = content if isinstance(content, str) else None
        return cls(tokens, text, name)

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
    files = _files_by_digest(documents)
    for digest, document in new.items():
        document.files = files[digest]
    return list(new.values())


def revised_files(
    documents: Sequence[Document], held: Collection[str], files_of: Callable[[str], Files]
) -> dict[str, Files]:
    """Return the new files of each `held` digest that these documents affect. One that has none left is outdated."""
    given = _files_by_digest(documents)
    reread = {document.file_id for document in documents} - {NO_FILE}
    if reread:
        candidates = held
    else:
        candidates = [digest for digest in given if digest in held]
    revised = {}
    for digest in candidates:
        before = files_of(digest)
        now = given.get(digest, {})
        if NO_FILE in now and not reread:
            after = before | {NO_FILE: before.get(NO_FILE, now[NO_FILE])}
        else:
            # A file of the same name in another folder has been moved there.
            others = {key: name for key, name in before.items() if key not in reread and name not in now.values()}
            after = now | others
        if after != before:
            revised[digest] = after
    return revised


def _files_by_digest(documents: Sequence[Document]) -> dict[str, Files]:
    files: dict[str, Files] = {}
    for document in documents:
        names = files.setdefault(document.digest, {})
        names.setdefault(document.file_id, shareable(document.name))
    return files


def shareable(name: str) -> str:
    """Shorten an absolute path to its last part, since the folders may give the user's name."""
    if not PurePath(name).is_absolute():
        return name
    return PurePath(name).name


def warn_of_replacing(count: int) -> None:
    if count:
        warn(f"Files have changed since they were read, so {count:,} earlier document(s) of theirs leave the memory.")
