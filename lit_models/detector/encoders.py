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


def token_budgets(context: int, response: int, room: int) -> tuple[int, int]:
    """Return how many context and response tokens to keep. Each gets half of `room`, plus what the other leaves."""
    kept = min(response, max(room - context, room // 2))
    return min(context, room - kept), kept


def collate(pairs: Sequence[TokenizedPair], padding_id: int, device: torch.device) -> list[Tensor]:
    """The ids, the types and the parts, each [B,L]."""
    fields = zip(zip(*pairs, strict=True), (padding_id, 0, PADDING), strict=False)
    return [to_device(pad_sequence([torch.tensor(row) for row in rows], True, pad), device) for rows, pad in fields]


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
        first, second = (self.tokenizer.encode(text, add_special_tokens=False) for text in (context, response))
        lengths = len(first), len(second)
        kept = token_budgets(*lengths, max_tokens - self.tokenizer.num_special_tokens_to_add(True))
        first.truncate(kept[0], direction="left")
        second.truncate(kept[1])
        both = self.tokenizer.post_process(first, second)
        parts = []
        seen = 0
        for special in both.special_tokens_mask:
            if special:
                parts.append(SPECIAL)
            elif seen < kept[0]:
                parts.append(CONTEXT)
            else:
                parts.append(RESPONSE)
            seen += not special
        return TokenizedPair(both.ids, both.type_ids, parts, kept != lengths)

    def forward(self, ids: Tensor, types: Tensor, real: Tensor) -> Tensor:
        extra = {"token_type_ids": types} if self.takes_types else {}
        # Given a [B,L] mask, transformers syncs with the device to check for padding, so pass a 4D one if possible.
        mask = real[:, None, None] if self.takes_final_mask else real.long()
        return self.model(input_ids=ids, attention_mask=mask, **extra).last_hidden_state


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
        first, second = (re.findall(r"\w+", text.casefold()) for text in (context, response))
        kept = token_budgets(len(first), len(second), max_tokens - 1)
        words = [*first[len(first) - kept[0] :], "", *second[: kept[1]]]
        parts = [CONTEXT] * kept[0] + [SPECIAL] + [RESPONSE] * kept[1]
        ids = [zlib.crc32(word.encode()) % self.WORDS for word in words]
        return TokenizedPair(ids, [int(part == RESPONSE) for part in parts], parts, kept != (len(first), len(second)))

    def forward(self, ids: Tensor, types: Tensor, real: Tensor) -> Tensor:
        x: Any = self.words(ids) + self.types(types)
        for layer in self.layers:
            x = layer(x, real)
        return x
