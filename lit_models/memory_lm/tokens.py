"""Text to token ids and back: a Hugging Face tokenizer, or the bytes of UTF-8."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from operator import index
from typing import Any

from ..core.errors import UserError
from ..core.hub import load_tokenizer

PIECE_CHARACTERS = 2**16


class Tokenizer:
    """Tokenises long texts in pieces, with the same result as tokenising the whole text at once.

    Args:
        name: A Hugging Face name or a folder. None takes bytes.
        special_tokens: Whether a text gets the tokenizer's own start and end tokens, as a pretrained model expects.
    """

    def __init__(self, name: str | None, special_tokens: bool = False) -> None:
        self.name = name
        self.backend: Any
        self.backend, self.stored_files = (None, {}) if name is None else load_tokenizer(name)
        self.vocab_size = 256 if self.backend is None else self.backend.get_vocab_size()
        self.prefix: list[int] = []
        self.suffix: list[int] = []
        if special_tokens and self.backend is not None:
            whole = self.backend.encode("a 1")
            own = [place for place, sequence in enumerate(whole.sequence_ids) if sequence is not None] or [len(whole)]
            self.prefix, self.suffix = whole.ids[: own[0]], whole.ids[own[-1] + 1 :]

    def fingerprint(self) -> str:
        if self.backend is None:
            return "bytes"
        return hashlib.sha256(f"{self.backend.to_str()}{self.prefix}{self.suffix}".encode()).hexdigest()[:32]

    def encode(self, text: str) -> list[int]:
        return [token for piece in self.encode_stream([text]) for token in piece]

    def checked(self, text: str | Sequence[int], what: str, fewest: int, vocab_size: int) -> list[int]:
        """Return the validated token ids of a user's text or ids. `what` names the input in error messages."""
        try:
            tokens = self.encode(text.encode().decode()) if isinstance(text, str) else [*map(index, text)]
        except (TypeError, UnicodeError) as error:
            raise UserError(
                f"The {what} must be valid text or token ids. Give several as separate arguments."
            ) from error
        if len(tokens) < fewest:
            raise UserError(f"The {what} has {len(tokens)} token(s), and needs at least {fewest}.")
        if not 0 <= min(tokens) <= max(tokens) < vocab_size:
            raise UserError(f"The {what} has token ids outside the vocabulary, 0 to {vocab_size - 1}.")
        return tokens

    def encode_stream(self, parts: Iterable[str]) -> Iterator[list[int]]:
        """Encode a text that arrives in parts, in bounded memory. It is cut only between words."""
        held, before = "", ""
        yield self.prefix
        for part in parts:
            for offset in range(0, len(part), PIECE_CHARACTERS):
                held += part[offset : offset + PIECE_CHARACTERS]
                if len(held) > PIECE_CHARACTERS:
                    cut = _word_boundary(held)
                    yield self._continuation(before, held[:cut])
                    before, held = held[max(0, cut - 16) : cut] * (cut < len(held)), held[cut:]
        yield self._continuation(before, held) + self.suffix

    def _continuation(self, before: str, text: str) -> list[int]:
        """Encode a later piece after some context, because SentencePiece prepends a space to every input."""
        context, whole = self._encode(before), self._encode(before + text)
        return whole[len(context) :] if whole[: len(context)] == context else self._encode(text)

    def _encode(self, text: str) -> list[int]:
        return list(text.encode()) if self.backend is None else self.backend.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: Sequence[int]) -> str:
        if self.backend is None:
            return bytes(min(token, 255) for token in tokens).decode(errors="replace")
        return self.backend.decode(list(tokens))

    def decode_after(self, tokens: Sequence[int], given: int) -> str:
        """The text after the first `given` tokens. Some tokenizers drop its leading space if it is decoded alone."""
        return self.decode(tokens)[len(self.decode(tokens[:given])) :]


def _word_boundary(text: str) -> int:
    """The last space between two words; failing that the last line break before one; failing that the end."""
    for gap in " \n":
        at = len(text) - 1
        while (at := text.rfind(gap, 1, at)) > 0:
            if not text[at - 1].isspace() and not text[at + 1].isspace():
                return at
    return len(text)
