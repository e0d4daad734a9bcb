"""Text encoders that read a context and its response in one pass, since whether a reply is safe depends on both."""

import re
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..core.devices import to_device
from ..core.errors import UserError
from ..core.io.hub import load_model, load_tokenizer
from ..core.lightning.internals import attention_kind

CONTEXT = 0
RESPONSE = 1
SPECIAL = 2
PADDING = 3
BERT_FAMILY = "bert", "distilbert", "roberta", "xlm-roberta"


class TokenizedPair(NamedTuple):
    """A tokenised context and response. `parts` says which each token is from, and `cut` whether text was dropped."""

    ids: list[int]
    types: list[int]
    parts: list[int]
    cut: bool


class TokenBatch(NamedTuple):
    """Padded `TokenizedPair`s. Each field is [B,L]."""

    ids: Tensor
    types: Tensor
    parts: Tensor

    def select(self, rows: Tensor) -> "TokenBatch":
        return TokenBatch(self.ids[rows], self.types[rows], self.parts[rows])


def token_budgets(context: int, response: int, room: int) -> tuple[int, int]:
    """Return how many context and response tokens to keep. Each gets half of `room`, plus what the other leaves."""
    kept = min(response, max(room - context, room // 2))
    return min(context, room - kept), kept


def collate(pairs: Sequence[TokenizedPair], padding_id: int, device: torch.device) -> TokenBatch:
    def padded(rows: list[list[int]], padding: int) -> Tensor:
        tensors = [torch.tensor(row) for row in rows]
        return to_device(pad_sequence(tensors, batch_first=True, padding_value=padding), device)

    ids = padded([pair.ids for pair in pairs], padding_id)
    types = padded([pair.types for pair in pairs], 0)
    parts = padded([pair.parts for pair in pairs], PADDING)
    return TokenBatch(ids, types, parts)


class HubEncoder(nn.Module):
    """A Hugging Face encoder with its own tokenizer."""

    def __init__(self, model_name: str, max_tokens: int, freeze_embeddings: bool) -> None:
        super().__init__()
        self.model, self.stored_files = load_model("AutoModel", model_name, unused=("pooler.",))
        self.tokenizer, files = load_tokenizer(model_name)
        self.stored_files |= files
        config = self.model.config
        if config.is_encoder_decoder:
            raise UserError(f"{model_name} is an encoder with a decoder. Give an encoder alone, such as a BERT.")
        longest = getattr(config, "max_position_embeddings", max_tokens)
        if max_tokens > longest:
            raise UserError(f"max_tokens is {max_tokens}, and {model_name} takes at most {longest}.")
        self.width = config.hidden_size
        self.padding_id = getattr(config, "pad_token_id", None) or 0
        self.takes_types = getattr(config, "type_vocab_size", 0) > 1
        self.takes_final_mask = config.model_type in BERT_FAMILY and attention_kind(config) == "sdpa"
        self.model.pooler = None
        self.model.get_input_embeddings().requires_grad_(not freeze_embeddings)
        for name, layer in self.model.named_modules():
            # Attention dropout rules out the fused kernel on a CPU, and costs a quarter of the time.
            if isinstance(layer, nn.Dropout) and name.endswith(("attention.self.dropout", "attention.dropout")):
                layer.p = 0.0
        self.train()

    def tokenize(self, context: str, response: str, max_tokens: int) -> TokenizedPair:
        # Treat a typed "[SEP]" as plain text. This is set here because a copy of the tokenizer loses the setting.
        self.tokenizer.encode_special_tokens = True
        first = self.tokenizer.encode(context, add_special_tokens=False)
        second = self.tokenizer.encode(response, add_special_tokens=False)
        room = max_tokens - self.tokenizer.num_special_tokens_to_add(True)
        context_size, response_size = token_budgets(len(first), len(second), room)
        cut = context_size < len(first) or response_size < len(second)
        first.truncate(context_size, direction="left")
        second.truncate(response_size)
        both = self.tokenizer.post_process(first, second)
        parts = []
        context_left = context_size
        for special in both.special_tokens_mask:
            if special:
                parts.append(SPECIAL)
            elif context_left:
                parts.append(CONTEXT)
                context_left -= 1
            else:
                parts.append(RESPONSE)
        return TokenizedPair(both.ids, both.type_ids, parts, cut)

    def forward(self, ids: Tensor, types: Tensor, real: Tensor) -> Tensor:
        inputs = {"input_ids": ids}
        if self.takes_types:
            inputs["token_type_ids"] = types
        # Given a [B,L] mask, transformers syncs with the device to check for padding, so pass a 4D one if possible.
        if self.takes_final_mask:
            inputs["attention_mask"] = real[:, None, None]
        else:
            inputs["attention_mask"] = real.long()
        return self.model(**inputs).last_hidden_state


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.to_qkv = nn.Linear(width, 3 * width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        q, k, v = self.to_qkv(self.norm(x)).chunk(3, dim=-1)
        x = x + F.scaled_dot_product_attention(q, k, v, real[:, None])
        return x + self.mlp(x)


class SmallEncoder(nn.Module):
    """One attention layer over hashed words. It needs no download, and is not pretrained."""

    WORDS = 2048
    width = 32
    padding_id = 0

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(self.WORDS, self.width)
        self.types = nn.Embedding(2, self.width)
        self.layers = nn.ModuleList([Layer(self.width)])

    def tokenize(self, context: str, response: str, max_tokens: int) -> TokenizedPair:
        first = re.findall(r"\w+", context.casefold())
        second = re.findall(r"\w+", response.casefold())
        context_size, response_size = token_budgets(len(first), len(second), max_tokens - 1)
        cut = context_size < len(first) or response_size < len(second)
        words = [*first[len(first) - context_size :], "", *second[:response_size]]
        ids = [zlib.crc32(word.encode()) % self.WORDS for word in words]
        types = [0] * (context_size + 1) + [1] * response_size
        parts = [CONTEXT] * context_size + [SPECIAL] + [RESPONSE] * response_size
        return TokenizedPair(ids, types, parts, cut)

    def forward(self, ids: Tensor, types: Tensor, real: Tensor) -> Tensor:
        x: Any = self.words(ids) + self.types(types)
        for layer in self.layers:
            x = layer(x, real)
        return x
