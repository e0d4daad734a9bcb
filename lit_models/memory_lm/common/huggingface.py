"""Helpers for the Hugging Face causal language models that `KNNLM` and `MemoryLM` use."""

import inspect
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from ...core.errors import UserError
from ...core.training.blocks import repeated_blocks


def mlps_of(model: Any, name: str) -> list[Any]:
    mlps = [block.mlp for block in repeated_blocks(model) if hasattr(block, "mlp")]
    if not mlps:
        raise UserError(f"{name}'s layers have no `mlp` to add a memory to. Use one like GPT-2 or Llama.")
    return mlps


def context_length(model: Any, cap: int) -> int:
    return min(cap, getattr(model.config, "max_position_embeddings", cap))


def end_tokens(model: Any) -> list[int]:
    end = model.generation_config.eos_token_id
    if not isinstance(end, list):
        end = [end]
    return [token for token in end if token is not None]


def run_cached(model: Any, input_ids: Tensor, cache: dict[Any, Any] | None, **options: Any) -> Tensor:
    """The logits [B,T,V]. `cache` keeps the KV cache between calls."""
    if cache is None:
        return model(input_ids, **options).logits
    output = model(input_ids, **options, **cache.get(model, {}))
    argument = _cache_name(inspect.signature(model.forward).parameters)
    cache[model] = {argument: output[_cache_name(output)]}
    return output.logits


def _cache_name(names: Container[str]) -> str:
    """Newer versions of transformers call the KV cache `cache`, and older ones `past_key_values`."""
    return "cache" if "cache" in names else "past_key_values"


def logits_processors(model: Any, prompt_tokens: int, device: torch.device) -> list[Any]:
    """Return the logits processors that the model's generation config asks for, except those for sampling."""
    import transformers as hf

    config = model.generation_config
    ends = end_tokens(model)
    processors: list[Any] = []
    if config.repetition_penalty and config.repetition_penalty != 1:
        processors.append(hf.RepetitionPenaltyLogitsProcessor(config.repetition_penalty))
    if config.no_repeat_ngram_size:
        processors.append(hf.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
    if config.bad_words_ids:
        processors.append(hf.NoBadWordsLogitsProcessor(config.bad_words_ids, ends or None))
    if ends and config.min_length:
        processors.append(hf.MinLengthLogitsProcessor(config.min_length, ends, device))
    if ends and config.min_new_tokens:
        processors.append(hf.MinNewTokensLengthLogitsProcessor(prompt_tokens, config.min_new_tokens, ends, device))
    if config.suppress_tokens:
        processors.append(hf.SuppressTokensLogitsProcessor(config.suppress_tokens, device))
    return processors
