"""Text to token ids and back: a Hugging Face tokenizer, or the bytes of UTF-8."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from operator import index, itemgetter
from typing import Any

from ...core.errors import UserError
from ...core.io.hub import load_tokenizer

PIECE_CHARACTERS = 2**16


class Tokenizer:
    """Tokenises long texts in pieces, with the same result as tokenising the whole text at once.

    A text that spells a special token, such as "<|endoftext|>", gets that token, as in transformers. With
    `split_special_tokens` it gets the tokens of those characters.

    Args:
        name: A Hugging Face name or a folder. None takes bytes.
        special_tokens: Whether a text gets the tokenizer's own start and end tokens, as a pretrained model expects.
    """

    def __init__(self, name: str | None, special_tokens: bool = False) -> None:
        self.name = name
        self.backend: Any = None
        self.stored_files: dict[str, str] = {}
        self.vocab_size = 256
        if name is not None:
            self.backend, self.stored_files = load_tokenizer(name)
            self.vocab_size = self.backend.get_vocab_size()
        self.prefix: list[int] = []
        self.suffix: list[int] = []
        if special_tokens and self.backend is not None:
            self.prefix, self.suffix = _start_and_end_tokens(self.backend)

    def fingerprint(self) -> str:
        if self.backend is None:
            return "bytes"
        return hashlib.sha256(f"{self.backend.to_str()}{self.prefix}{self.suffix}".encode()).hexdigest()[:32]

    def encode(self, text: str, split_special_tokens: bool = False) -> list[int]:
        return list(chain.from_iterable(self.encode_stream([text], split_special_tokens)))

    def checked(
        self, text: str | Sequence[int], what: str, fewest: int, vocab_size: int, split_special_tokens: bool = False
    ) -> list[int]:
        """Return the validated token ids of a user's text or ids. `what` names the input in error messages."""
        try:
            if isinstance(text, str):
                text.encode()  # This refuses a lone surrogate.
                tokens = self.encode(text, split_special_tokens)
            else:
                tokens = [index(token) for token in text]
        except (TypeError, UnicodeError) as error:
            raise UserError(
                f"The {what} must be valid text or token ids. Give several as separate arguments."
            ) from error
        if len(tokens) < fewest:
            raise UserError(f"The {what} has {len(tokens)} token(s), and needs at least {fewest}.")
        if not 0 <= min(tokens) <= max(tokens) < vocab_size:
            raise UserError(f"The {what} has token ids outside the vocabulary, 0 to {vocab_size - 1}.")
        return tokens

    def encode_stream(self, parts: Iterable[str], split_special_tokens: bool = False) -> Iterator[list[int]]:
        """Encode a text that arrives in parts, in bounded memory."""
        yield self.prefix
        for before, piece in _pieces(parts):
            _, tokens = self._continuation(before, piece, split_special_tokens)
            yield tokens
        yield self.suffix

    def offsets(self, text: str, start: int, stop: int) -> list[tuple[int, int]]:
        """Return the character ranges of the tokens from `start` to `stop` of `encode(text, True)`."""
        found = [(0, 0)] * len(self.prefix[start:stop])
        counted = len(self.prefix)
        position = 0
        for before, piece in _pieces([text]):
            context, ids = self._continuation(before, piece, True)
            if ids and counted + len(ids) > start:
                shift = position - len(context)
                ranges = self._encoding(context + piece, True).offsets[-len(ids) :]
                wanted = ranges[max(0, start - counted) : stop - counted]
                found += [(begin + shift, end + shift) for begin, end in wanted]
            counted += len(ids)
            position += len(piece)
            if counted >= stop:
                break
        end_tokens = stop - start - len(found)
        return found + [(len(text), len(text))] * end_tokens

    def _continuation(self, before: str, text: str, split_special_tokens: bool) -> tuple[str, list[int]]:
        """Encode a later piece after some context, because SentencePiece prepends a space to every input.

        Return the context that was used, and the piece's own tokens.
        """
        context = self._encode(before, split_special_tokens)
        whole = self._encode(before + text, split_special_tokens)
        if whole[: len(context)] == context:
            return before, whole[len(context) :]
        return "", self._encode(text, split_special_tokens)

    def _encode(self, text: str, split_special_tokens: bool) -> list[int]:
        if self.backend is None:
            return list(text.encode())
        return self._encoding(text, split_special_tokens).ids

    def _encoding(self, text: str, split_special_tokens: bool) -> Any:
        self.backend.encode_special_tokens = split_special_tokens
        return self.backend.encode(text, add_special_tokens=False)

    def special_tokens_in(self, text: str) -> set[str]:
        """Return the special tokens that the text spells."""
        return {token for token in self._special_tokens if token in text}

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        if self.backend is None:
            return bytes(min(token, 255) for token in tokens).decode(errors="replace")
        return self.backend.decode(list(tokens), skip_special_tokens=skip_special_tokens)

    def decode_after(self, tokens: Sequence[int], prompt: Sequence[int]) -> str:
        """The text that follows the prompt's. Some tokenizers drop its leading space if it is decoded alone."""
        return self.decode(tokens)[len(self.decode(prompt)) :]

    # A spelling is a text in the vocabulary's own characters, where a space may be "Ġ" or "▁".

    def spelling(self, tokens: Sequence[int]) -> str | None:
        """Return the tokens' joined spelling, or None if that would not be split into the same tokens."""
        if self.backend is None or any(token in self._added_tokens for token in tokens):
            return None
        model = self.backend.model
        if getattr(model, "continuing_subword_prefix", None) or getattr(model, "end_of_word_suffix", None):
            return None
        spelling = "".join(map(self.backend.id_to_token, tokens))
        if self.tokens_that_spell(spelling) == list(tokens):
            return spelling
        return None

    def tokens_that_spell(self, spelling: str) -> list[int]:
        if not spelling:
            return []
        return [token.id for token in self.backend.model.tokenize(spelling)]

    def tokens_that_extend(self, spelling: str) -> list[int]:
        """Return the tokens whose spelling begins with this one, and is longer."""
        first = bisect_right(self._vocabulary, spelling, key=itemgetter(0))
        last = bisect_left(self._vocabulary, spelling + chr(0x10FFFF), key=itemgetter(0))
        return [token for _, token in self._vocabulary[first:last]]

    @cached_property
    def _added_tokens(self) -> dict[int, Any]:
        """The tokens that were added to the vocabulary, by id."""
        if self.backend is None:
            return {}
        return self.backend.get_added_tokens_decoder()

    @cached_property
    def _special_tokens(self) -> list[str]:
        return [token.content for token in self._added_tokens.values() if token.special]

    @cached_property
    def _vocabulary(self) -> list[tuple[str, int]]:
        """The spellings and ids of the ordinary tokens, sorted. A token for a raw byte does not spell "<0x41>"."""
        ordinary = []
        for spelling, token in self.backend.get_vocab().items():
            if token not in self._added_tokens and not spelling.startswith("<0x"):
                ordinary.append((spelling, token))
        return sorted(ordinary)


def _start_and_end_tokens(backend: Any) -> tuple[list[int], list[int]]:
    """Return the tokens that a tokenizer puts before every text, and those that it puts after."""
    example = backend.encode("a 1")
    text_places = [place for place, sequence in enumerate(example.sequence_ids) if sequence is not None]
    if not text_places:
        return example.ids, []
    return example.ids[: text_places[0]], example.ids[text_places[-1] + 1 :]


def _pieces(parts: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Cut a text between words into pieces of bounded size. Yield each after the few characters that precede it."""
    held = ""
    before = ""
    for part in parts:
        for offset in range(0, len(part), PIECE_CHARACTERS):
            held += part[offset : offset + PIECE_CHARACTERS]
            if len(held) > PIECE_CHARACTERS:
                cut = _word_boundary(held)
                yield before, held[:cut]
                before = ""
                if cut < len(held):
                    before = held[max(0, cut - 16) : cut]
                held = held[cut:]
    yield before, held


def _word_boundary(text: str) -> int:
    """The last space between two words; failing that the last line break before one; failing that the end."""
    for gap in " \n":
        at = text.rfind(gap, 1, len(text) - 1)
        while at > 0:
            if not text[at - 1].isspace() and not text[at + 1].isspace():
                return at
            at = text.rfind(gap, 1, at)
    return len(text)
