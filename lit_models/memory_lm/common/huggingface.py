"""Helpers for the Hugging Face causal language models that `KNNLM` and `MemoryLM` use."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core.errors import UserError
from ...core.training.blocks import repeated_blocks

_CACHE_NAMES = ("cache", "past_key_values")
"""What newer and older versions of transformers call the KV cache."""


def mlps_of(model: Any, name: str) -> list[Any]:
    mlps = [block.mlp for block in repeated_blocks(model) if hasattr(block, "mlp")]
    if not mlps:
        raise UserError(f"{name}'s layers have no `mlp` to add a memory to. Use one like GPT-2 or Llama.")
    return mlps


def context_length(model: Any, cap: int) -> int:
    return min(cap, getattr(model.config, "max_position_embeddings", cap))


def end_tokens(model: Any) -> list[int]:
    end = model.generation_config.eos_token_id
    return [token for token in (end if isinstance(end, list) else [end]) if token is not None]


def run_cached(model: Any, input_ids: Tensor, cache: dict[Any, Any] | None, **options: Any) -> Tensor:
    """The logits [B,T,V]. `cache` keeps the KV cache between calls."""
    output = model(input_ids, **options, **(cache or {}).get(model, {}))
    if cache is not None:
        argument = _CACHE_NAMES["cache" not in inspect.signature(model.forward).parameters]
        cache[model] = {argument: next(output[name] for name in _CACHE_NAMES if name in output)}
    return output.logits


def logits_processors(model: Any, prompt_tokens: int, device: torch.device) -> list[Any]:
    """Return the logits processors that the model's generation config asks for, except those for sampling."""
    import transformers as hf

    config = model.generation_config
    ends = end_tokens(model)
    wanted: list[tuple[Any, Callable[[Any], Any]]] = [
        (config.repetition_penalty != 1 and config.repetition_penalty, hf.RepetitionPenaltyLogitsProcessor),
        (config.no_repeat_ngram_size, hf.NoRepeatNGramLogitsProcessor),
        (config.bad_words_ids, lambda words: hf.NoBadWordsLogitsProcessor(words, ends or None)),
        (ends and config.min_length, lambda n: hf.MinLengthLogitsProcessor(n, ends, device)),
        (
            ends and config.min_new_tokens,
            lambda n: hf.MinNewTokensLengthLogitsProcessor(prompt_tokens, n, ends, device),
        ),
        (config.suppress_tokens, lambda tokens: hf.SuppressTokensLogitsProcessor(tokens, device)),
    ]
    return [make(setting) for setting, make in wanted if setting]
