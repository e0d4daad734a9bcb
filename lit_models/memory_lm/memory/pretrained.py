"""Short- and long-term memory added to a Hugging Face causal language model."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...core.errors import UserError, require_at_least
from ...core.io.hub import load_model
from ...core.networks import init_arguments
from ..common.huggingface import context_length, end_tokens, logits_processors, mlps_of, run_cached
from ..common.sliding_window import MAX_CONTEXT
from .layer import MemoryLayer, RetrievalState
from .network import MemoryNetwork

MEMORY_LAYERS = 4


class PretrainedWithMemory(MemoryNetwork):
    """Adds memory layers to the MLPs of a pretrained model such as GPT-2 or Llama.

    The layers' gates start at zero, so until they are trained only the output mixture changes the model's predictions.

    Args:
        model_name: A Hugging Face model name or a local folder.
        frozen: Train only the memory's few parameters, and keep the pretrained model in evaluation mode.
        memory_layers: The indices of the layers that get a memory. By default four, spread over the upper two thirds.
        short_term_memory_size: The number of recent entries that each of those layers keeps for each row.
        long_term_memory_slots: The number of entries in each of those layers' banks.
        window: The length of the attention window, in tokens.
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
        self.init_args = init_arguments(locals())
        require_at_least(
            1, short_term_memory_size=short_term_memory_size, long_term_memory_slots=long_term_memory_slots
        )
        require_at_least(4, window=window)
        self.backbone, self.stored_files = load_model("AutoModelForCausalLM", model_name)
        self.frozen = frozen
        self.keys_are_trained = not frozen
        self.window = window
        self.tokenizer_name = model_name
        self.backbone.requires_grad_(not frozen)
        longest = getattr(self.backbone.config, "max_position_embeddings", window)
        if window > longest:
            raise UserError(f"window is {window}, and {model_name} takes at most {longest} tokens.")
        mlps = mlps_of(self.backbone, model_name)
        self.full_context = context_length(self.backbone, MAX_CONTEXT)
        if not memory_layers:
            step = max(1, len(mlps) // 6)
            from_the_top = range(len(mlps) - 1, -1, -step)
            memory_layers = from_the_top[:MEMORY_LAYERS]
        depths = sorted(set(memory_layers))
        if depths[0] < 0 or depths[-1] >= len(mlps):
            raise UserError(f"memory_layers is {depths}, and {model_name} has layers 0 to {len(mlps) - 1}.")
        self.end_tokens = end_tokens(self.backbone)
        self.vocab_size, width = self.backbone.get_input_embeddings().weight.shape
        self.layers = nn.ModuleList()
        for depth in depths:
            layer = MemoryLayer(depth, width, short_term_memory_size, long_term_memory_slots, projections=False)
            self.layers.append(layer)
        self._current: RetrievalState | None = None
        self.compiled_blocks = mlps  # Compiling whole layers would need one graph each, for the KV cache and memory.
        self._memory_of = {mlps[layer.depth]: layer for layer in self.layers}
        for mlp in self._memory_of:
            mlp.register_forward_hook(self._add_memory)
        self.train()

    def _add_memory(self, mlp: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
        if self._current is None:
            return outputs
        outputs, _ = self._memory_of[mlp](inputs[0], outputs, self._current)
        return outputs

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.train(mode and not self.frozen)
        return self

    def logits_processors(self, prompt_tokens: int, device: torch.device) -> list[Any]:
        return logits_processors(self.backbone, prompt_tokens, device)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.backbone.get_input_embeddings()(tokens)

    def run(self, input_ids: Tensor, state: RetrievalState | None, cache: dict[Any, Any] | None) -> Tensor:
        self._current = state  # It stays set, because activation checkpointing reruns layers in the backward pass.
        # Without a KV cache, transformers syncs with the device to look for packed sequences. So one is used, except
        # under activation checkpointing, which does not allow it.
        recomputes = self.backbone.training and self.backbone.is_gradient_checkpointing
        return run_cached(self.backbone, input_ids, cache, use_cache=not recomputes)
