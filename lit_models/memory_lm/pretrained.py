"""The same memory, added to a Hugging Face causal language model."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..core.blocks import repeated_blocks
from ..core.errors import UserError, require_at_least
from ..core.hub import load_model
from ..core.networks import arguments
from .layer import MemoryLayer, Pass
from .network import MemoryNetwork

MEMORY_LAYERS = 4
_CACHE_NAMES = ("cache", "past_key_values")
"""What newer and older versions of transformers call the cached keys and values."""


class PretrainedWithMemory(MemoryNetwork):
    """Hooks a memory onto the MLPs of a model such as GPT-2 or Llama. Until its gates are trained, only the output
    mixture differs from the model.

    Args:
        model_name: A Hugging Face name or a folder.
        frozen: Train only the memory's few numbers, and keep the model in evaluation mode.
        memory_layers: The layers that get a memory, from 0. By default four, spread over the upper two thirds.
        short_term_memory_size: Recent entries that each of them keeps for each row.
        long_term_memory_slots: Entries in each one's bank.
        window: The most tokens that attention sees.
    """

    def __init__(
        self,
        model_name: str = "distilbert/distilgpt2",
        frozen: bool = True,
        memory_layers: Sequence[int] | None = None,
        short_term_memory_size: int = 256,
        long_term_memory_slots: int = 4096,
        window: int = 128,
    ) -> None:
        super().__init__()
        self.init_args = arguments(locals())
        require_at_least(
            1, short_term_memory_size=short_term_memory_size, long_term_memory_slots=long_term_memory_slots
        )
        require_at_least(4, window=window)
        self.backbone, self.stored_files = load_model("AutoModelForCausalLM", model_name)
        self.frozen, self.keys_drift, self.window, self.tokenizer_name = frozen, not frozen, window, model_name
        self.backbone.requires_grad_(not frozen)
        if window > (longest := getattr(self.backbone.config, "max_position_embeddings", window)):
            raise UserError(f"window is {window}, and {model_name} takes at most {longest} tokens.")
        mlps: list[Any] = [block.mlp for block in repeated_blocks(self.backbone) if hasattr(block, "mlp")]
        if not mlps:
            raise UserError(f"{model_name}'s layers have no `mlp` to add a memory to. Use one like GPT-2 or Llama.")
        step = max(1, len(mlps) // 6)
        depths = sorted(set(memory_layers or range(len(mlps) - 1, -1, -step)[:MEMORY_LAYERS]))
        if depths[0] < 0 or depths[-1] >= len(mlps):
            raise UserError(f"memory_layers is {depths}, and {model_name} has layers 0 to {len(mlps) - 1}.")
        end: Any = self.backbone.generation_config.eos_token_id
        self.end_tokens = end if isinstance(end, list) else [end]
        self.vocab_size, width = self.backbone.get_input_embeddings().weight.shape
        sizes = width, short_term_memory_size, long_term_memory_slots
        self.layers = nn.ModuleList(MemoryLayer(depth, *sizes, projections=False) for depth in depths)
        self._cache_argument = _CACHE_NAMES["cache" not in inspect.signature(self.backbone.forward).parameters]
        self._current: Pass | None = None
        self.compiled_blocks = mlps  # A whole layer would need a graph of its own, for its cache and its memory.
        self._memory_of = {mlps[layer.depth]: layer for layer in self.layers}
        for mlp in self._memory_of:
            mlp.register_forward_hook(self._add_memory)
        self.train()

    def _add_memory(self, mlp: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
        return outputs if self._current is None else self._memory_of[mlp](inputs[0], outputs, self._current)[0]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.train(mode and not self.frozen)
        return self

    def logits_processors(self, prompt_tokens: int, device: torch.device) -> list[Any]:
        """What the model's own generation config asks for, beside sampling."""
        import transformers as hf

        config, ends = self.backbone.generation_config, [token for token in self.end_tokens if token is not None]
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

    def embed(self, tokens: Tensor) -> Tensor:
        return self.backbone.get_input_embeddings()(tokens)

    def run(self, input_ids: Tensor, current: Pass | None, cache: dict[Any, Any] | None) -> Tensor:
        self._current = current  # It stays, for layers that are recomputed in the backward pass.
        past = {} if cache is None or self not in cache else {self._cache_argument: cache[self]}
        # Without a cache, transformers waits for the device to look for packed sequences. Recomputing allows none.
        recomputes = self.backbone.training and self.backbone.is_gradient_checkpointing
        output = self.backbone(input_ids, use_cache=not recomputes, **past)
        if cache is not None:
            cache[self] = next(output[name] for name in _CACHE_NAMES if name in output)
        return output.logits
