"""A Hugging Face causal language model that also returns the keys of a kNN-LM."""

import inspect
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor, nn

from ...core.errors import require_at_least
from ...core.io.hub import load_model
from ...core.networks import init_arguments
from ..common.huggingface import context_length, end_tokens, mlps_of, run_cached
from ..common.sliding_window import MAX_CONTEXT, Piece


class FrozenLM(nn.Module):
    """The backbone of a `KNNLM`: a model such as GPT-2 or Llama, which is never trained.

    Args:
        model_name: A Hugging Face model name or a local folder.
        max_context: The model's context length is capped at this many tokens.
    """

    def __init__(self, model_name: str = "distilbert/distilgpt2", max_context: int = MAX_CONTEXT) -> None:
        super().__init__()
        self.init_args = init_arguments(locals())
        require_at_least(8, max_context=max_context)
        self.backbone, self.stored_files = load_model("AutoModelForCausalLM", model_name)
        self.backbone.requires_grad_(False).eval()
        self.model_name = model_name
        self.context = context_length(self.backbone, max_context)
        self.vocab_size, self.width = self.backbone.get_input_embeddings().weight.shape
        self.end_tokens = end_tokens(self.backbone)
        self._can_skip_logits = "logits_to_keep" in inspect.signature(self.backbone.forward).parameters
        top_mlp = mlps_of(self.backbone, model_name)[-1]
        top_mlp.register_forward_pre_hook(self._keep_keys)

    def _keep_keys(self, mlp: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._keys = inputs[0]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.eval()
        return self

    def forward(self, piece: Piece, all_logits: bool = True) -> tuple[Tensor, Tensor]:
        """Return the keys [n,D] (the top MLP's normalised inputs) and the logits [n,V], or only the last logits."""
        count = piece.stop - piece.start
        rows = count if all_logits else 1
        options: dict[str, Any] = {"use_cache": True}
        if self._can_skip_logits:
            options["logits_to_keep"] = rows
        logits = run_cached(self.backbone, piece.input_ids, piece.cache, **options)
        keys = F.normalize(self._keys[0, -count:].float(), dim=-1)
        del self._keys
        return keys, logits[0, -rows:]
