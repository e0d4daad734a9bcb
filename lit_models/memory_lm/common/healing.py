"""Token healing: continuing a prompt that ends inside a token, such as one that ends with a space or in mid-word.

"steered by " ends with a token for the space alone, whereas in a text that goes on, the space begins the next word's
token. A model has hardly seen the first form, and no memory holds it. So the prompt's last tokens are chosen again,
among all the token sequences that spell the prompt and possibly more.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .generation import Sampling
from .tokens import Tokenizer

LAST_TOKENS = 6
"""At most this many of the prompt's tokens are chosen again."""
NEGLIGIBLE = math.log(0.01)
"""The model is not run on a sequence whose log-probability is this far below that of the best ending so far."""

Tokens = tuple[int, ...]


def read_prompt(
    prompt: str | Sequence[int], tokenizer: Tokenizer, vocab_size: int, has_memory: bool, is_quotation: bool
) -> tuple[list[int], dict[Tokens, list[int]]]:
    """Return the prompt's tokens and its `endings`.

    Without a memory there is nothing to match, so a prompt that ends in a word is read as transformers reads it.
    `is_quotation` says that the special tokens which the prompt spells are plain text, as in a remembered document.
    """
    tokens = tokenizer.checked(prompt, "prompt", 1, vocab_size, split_special_tokens=is_quotation)
    if not isinstance(prompt, str):
        return tokens, {}
    ends_with_space = prompt[-1:].isspace()
    if not (has_memory or ends_with_space):
        return tokens, {}
    if ends_with_space and not tokenizer.decode(tokens)[-1:].isspace():  # The tokenizer has dropped the space.
        return tokens, {}
    return tokens, endings(tokenizer, tokens, vocab_size)


def endings(tokenizer: Tokenizer, tokens: Sequence[int], vocab_size: int) -> dict[Tokens, list[int]]:
    """Map each sequence that spells a beginning of the prompt to the tokens that spell the rest of it and more."""
    for count in range(min(LAST_TOKENS, len(tokens)), 0, -1):
        spelling = tokenizer.spelling(tokens[-count:])
        if spelling is not None:
            break
    else:
        return {}
    found = {}
    for cut in range(len(spelling)):
        longer = [token for token in tokenizer.tokens_that_extend(spelling[cut:]) if token < vocab_size]
        if longer:
            head = (*tokens[:-count], *tokenizer.tokens_that_spell(spelling[:cut]))
            # No model gives the probability of a text's first token, so that one must stay.
            if head and head[0] == tokens[0] and max(head) < vocab_size:
                found[head] = longer
    return found


def heal(
    tokens: list[int],
    choices: dict[Tokens, list[int]],
    logits_after: Callable[[list[int]], Tensor],
    processors: Sequence[Any],
    sampling: Sampling,
) -> tuple[list[int], int | None]:
    """Choose between the prompt's own tokens and its `endings`, by the probability of each whole sequence.

    Returns:
        The tokens to continue from, and the first token to generate, which is None if the prompt stays as it is.
    """
    if not choices:
        return list(tokens), None
    prompt = tuple(tokens)
    heads = [*choices, prompt]
    root = _common_prefix(heads)
    candidates: list[tuple[Tokens, int | None]] = []
    scores = []
    best = -math.inf
    queue = [(0.0, root)]
    while queue:
        loss, head = heapq.heappop(queue)
        if -loss < best + NEGLIGIBLE:
            break
        log_probs = logits_after(list(head)).float().log_softmax(dim=-1) - loss
        if head in choices:
            candidates += [(head, token) for token in choices[head]]
            scores.append(_without_banned(log_probs, head, processors)[choices[head]])
            best = max(best, float(scores[-1].max()))
        for token in _tokens_after(head, heads):
            if (*head, token) == prompt:
                candidates.append((prompt, None))
                scores.append(log_probs[token, None])
                best = max(best, float(log_probs[token]))
            else:
                heapq.heappush(queue, (-float(log_probs[token]), (*head, token)))
    head, first = candidates[sampling.choose(torch.cat(scores))]
    return list(head), first


def _common_prefix(sequences: list[Tokens]) -> Tokens:
    prefix = min(sequences, key=len)
    while any(sequence[: len(prefix)] != prefix for sequence in sequences):
        prefix = prefix[:-1]
    return prefix


def _tokens_after(prefix: Tokens, sequences: list[Tokens]) -> list[int]:
    """Return the tokens that follow `prefix` in the sequences that begin with it."""
    length = len(prefix)
    longer = [sequence for sequence in sequences if len(sequence) > length]
    return sorted({sequence[length] for sequence in longer if sequence[:length] == prefix})


def _without_banned(log_probs: Tensor, head: Tokens, processors: Sequence[Any]) -> Tensor:
    processed = log_probs[None].clone()
    for processor in processors:
        processed = processor(torch.tensor([head], device=log_probs.device), processed)
    return log_probs.masked_fill(processed[0] == -math.inf, -math.inf)
