"""The LightningModule that embeds text with a frozen encoder of the T5 family."""

import hashlib
import html
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from ..core.errors import UserError, require_at_least
from ..core.io.checkpoint import check_tensors, fingerprint, read_model_config
from ..core.io.hub_names import is_hub_name
from ..core.io.pretrained import locate, model_kind, read_weights, recorded_name, rename
from ..core.precision import no_autocast

UMT5_TOKENIZER = "google/umt5-xxl"
MAX_TOKENS = 4096
PADDED_TOKENS = 64
"""Without a limit, embeddings are padded to at least this many tokens, and past the longest text.

A row without padding is thus the mark of a text that may have been cut.
"""
_ENCODERS = {"t5": "T5EncoderModel", "mt5": "MT5EncoderModel", "umt5": "UMT5EncoderModel"}
_EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight")
_ORIGINAL_NAMES = {
    "^token_embedding": "^shared",
    "^norm": "^encoder.final_layer_norm",
    "^blocks": "^encoder.block",
    "norm1": "layer.0.layer_norm",
    "norm2": "layer.1.layer_norm",
    "pos_embedding.embedding": "layer.0.SelfAttention.relative_attention_bias",
    "attn": "layer.0.SelfAttention",
    "ffn.gate.0": "layer.1.DenseReluDense.wi_0",
    "ffn.fc1": "layer.1.DenseReluDense.wi_1",
    "ffn.fc2": "layer.1.DenseReluDense.wo",
}


class Embedded(NamedTuple):
    """The embeddings `tokens` [N,L,D], which are 0 where `mask` [N,L] is False. `cut` counts the truncated texts."""

    tokens: Tensor
    mask: Tensor
    cut: int


def clean(text: str) -> str:
    """Clean text as Wan does: fix the encoding, unescape HTML twice and collapse white space. Case is kept."""
    import ftfy

    return " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split())


class TextEncoder(LightningModule):
    """Embeds a data set's task texts for `CacheWriter`, or captions for `WorldModel`, in the dtype of its weights.

    Args:
        model: Wan's umT5 .pth file, or the folder or Hugging Face name of Wan or of a T5, mT5 or umT5 model.
        tokenizer: A folder or a Hugging Face name. By default the model's own, or google/umt5-xxl for a .pth file.
        max_text_tokens: If given, texts are padded or truncated to this many tokens. By default nothing is truncated.
    """

    def __init__(
        self, model: str | Path, tokenizer: str | Path | None = None, max_text_tokens: int | None = None
    ) -> None:
        super().__init__()
        require_at_least(1, max_text_tokens=max_text_tokens)
        if max_text_tokens is not None and max_text_tokens > MAX_TOKENS:
            raise UserError(f"max_text_tokens is {max_text_tokens}, and the limit is {MAX_TOKENS}.")
        path = locate(model, "text_encoder")
        if not tokenizer:
            tokenizer = default_tokenizer(model)
        self.names = {"text_encoder": recorded_name(model), "tokenizer": recorded_name(tokenizer)}
        self.max_text_tokens = max_text_tokens
        self.network: Any = _load_encoder(path).requires_grad_(False).eval()
        self.tokenizer, self._vocabulary_fingerprint = _load_tokenizer(tokenizer)

    def settings(self) -> dict[str, Any]:
        """What the cache records about this encoder."""
        encoder = {"name": self.names["text_encoder"], "fingerprint": fingerprint(self.network.state_dict())}
        tokenizer = {"name": self.names["tokenizer"], "fingerprint": self._vocabulary_fingerprint}
        return {"text_encoder": encoder, "tokenizer": tokenizer, "max_text_tokens": self.max_text_tokens}

    def padded_length(self, texts: Sequence[str]) -> int:
        """Return the number of tokens that these texts' embeddings are padded or truncated to."""
        if self.max_text_tokens is not None:
            return self.max_text_tokens
        longest = PADDED_TOKENS
        for text in texts:
            count = len(self.tokenizer(clean(text), truncation=True, max_length=MAX_TOKENS + 1)["input_ids"])
            if count > MAX_TOKENS:
                raise UserError(
                    f"The text that begins {text[:60]!r} has more than {MAX_TOKENS} tokens, which is the limit. "
                    "Shorten it, or have it cut with max_text_tokens (--max-text-tokens)."
                )
            longest = max(longest, count + 1)
        return longest

    @torch.no_grad()
    def forward(self, texts: Sequence[str]) -> Embedded:
        limit = self.padded_length(texts)
        texts = [clean(text) for text in texts]
        one_longer = self.tokenizer(texts, truncation=True, max_length=limit + 1)["input_ids"]
        cut = sum(len(ids) > limit for ids in one_longer)
        # Padding does not affect the real tokens, so only the output is padded to the full length.
        batch = self.tokenizer(texts, padding=True, truncation=True, max_length=limit, return_tensors="pt")
        ids = batch["input_ids"]
        embedding = self.network.get_input_embeddings().weight
        if ids.max() >= len(embedding):
            raise UserError(
                f"The tokenizer {self.names['tokenizer']} gives token {ids.max()}, and the text encoder has only "
                f"{len(embedding)}. Give the encoder's own with --tokenizer."
            )
        ids = ids.to(embedding.device)
        mask = batch["attention_mask"].to(embedding.device).bool()
        with no_autocast(embedding.device):
            tokens = self.network(input_ids=ids, attention_mask=mask).last_hidden_state
        missing = limit - mask.shape[1]
        tokens = nn.functional.pad(torch.where(mask[..., None], tokens, 0), (0, 0, 0, missing))
        return Embedded(tokens, nn.functional.pad(mask, (0, missing)), cut)

    def predict_step(self, batch: dict[str, Any], batch_idx: int) -> Embedded:
        return self(batch["texts"])


def default_tokenizer(model: str | Path) -> str | Path:
    path = Path(model).expanduser()
    if is_hub_name(model) or path.is_dir():
        if path.name == "text_encoder" and (path.parent / "tokenizer").is_dir():
            return path.parent
        return model
    # Wan's repositories keep the tokenizer beside the .pth file, in a folder named after it on the Hub.
    if (path.parent / UMT5_TOKENIZER).is_dir():
        return path.parent / UMT5_TOKENIZER
    return UMT5_TOKENIZER


@contextmanager
def _named(name: object, what: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # transformers and tokenizers raise every kind, down to a bare Exception.
        first_line, _, _ = str(error).strip().partition("\n")
        raise UserError(f"{name} is not a usable {what} ({first_line}).") from error


def _load_tokenizer(name: str | Path) -> tuple[Any, str]:
    """Return the tokenizer and its vocabulary's fingerprint.

    Loaders round token scores differently, so the fingerprint always comes from `AutoTokenizer`, as in existing caches.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    folder = locate(name, "tokenizer", weights=False)
    # Given only a config, transformers would make a tokenizer with no vocabulary.
    if not any((folder / file).exists() for file in ("tokenizer.json", "spiece.model")):
        raise UserError(f"{name} holds no tokenizer (tokenizer.json). Name one with --tokenizer.")
    with _named(name, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="right", truncation_side="right")
        rules = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
        # Without a model config, `AutoTokenizer` rebuilds umT5's tokenizer as T5's, which has no byte fallback.
        if (folder / "tokenizer.json").exists() and not (folder / "config.json").exists():
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, padding_side="right", truncation_side="right")
    vocabulary = json.dumps([rules.get("vocab"), rules.get("merges")])
    return tokenizer, hashlib.sha256(vocabulary.encode()).hexdigest()[:32]


def was_misread(tokenizer: str | Path, texts: Sequence[str]) -> bool:
    """Return whether version 0.1, which always used `AutoTokenizer`, gave any of these texts other tokens."""
    from transformers import AutoTokenizer

    cleaned = [clean(text) for text in texts]
    try:
        now, _ = _load_tokenizer(tokenizer)
    except UserError:  # Only characters outside the vocabulary were affected, and every ASCII character is in it.
        return not all(text.isascii() for text in cleaned)
    then = AutoTokenizer.from_pretrained(locate(tokenizer, "tokenizer", weights=False))
    return then(cleaned)["input_ids"] != now(cleaned)["input_ids"]


def _load_encoder(path: Path) -> nn.Module:
    import transformers

    table = {} if path.is_dir() else _ORIGINAL_NAMES
    weights = {rename(key, table): tensor for key, tensor in read_weights(path).items()}
    if path.is_dir():
        config = read_model_config(path)
    else:
        config = _umt5_config(weights, path)
    if config.get("model_type") not in _ENCODERS:
        raise UserError(f"{path} is a {model_kind(config)} model. Give one of {', '.join(_ENCODERS)}.")
    cls = getattr(transformers, _ENCODERS[config["model_type"]])
    with _named(path, "text encoder"), torch.device("meta"):
        network = cls(cls.config_class.from_dict(config))
    weights = {key: tensor for key, tensor in weights.items() if key.startswith(("shared.", "encoder."))}
    embeddings = [weights[key] for key in _EMBEDDINGS if key in weights]
    if embeddings:  # The two names are tied, and a file may hold only one.
        for key in _EMBEDDINGS:
            weights[key] = embeddings[0]
    check_tensors(weights, network.state_dict(), path, "Download it again.", partial(rename, table=table, back=True))
    network.load_state_dict(weights, assign=True)
    network.encoder.embed_tokens.weight = network.shared.weight
    if network.shared.weight.dtype == torch.float16:
        # T5's feed-forward output overflows float16, so transformers keeps that layer in float32 too.
        for block in network.encoder.block:
            block.layer[1].DenseReluDense.wo.float()
    return network


def _umt5_config(weights: dict[str, Tensor], path: Path) -> dict[str, Any]:
    """Infer the config from the most common tensor sizes, so that one misshapen tensor is reported as an error."""

    def size(*places: tuple[str, int]) -> int:
        votes = Counter[int]()
        for suffix, axis in places:
            for key, tensor in weights.items():
                if key.endswith(suffix) and tensor.ndim == 2:
                    votes[tensor.shape[axis]] += 1
        if not votes:
            missing, _ = places[0]
            raise UserError(f"{path} is not umT5's encoder as Wan ships it: it has no {missing}.")
        return max(votes, key=votes.__getitem__)

    heads = size(("relative_attention_bias.weight", 1))
    layers = (int(key.split(".")[2]) for key in weights if key.startswith("encoder.block."))
    return {
        "model_type": "umt5",
        "vocab_size": size(("shared.weight", 0)),
        "d_model": size((".q.weight", 1), (".k.weight", 1), (".v.weight", 1)),
        "d_kv": size((".q.weight", 0), (".k.weight", 0), (".v.weight", 0)) // heads,
        "d_ff": size((".wi_0.weight", 0), (".wi_1.weight", 0), (".wo.weight", 1)),
        "num_heads": heads,
        "num_layers": 1 + max(layers),
        "relative_attention_num_buckets": size(("relative_attention_bias.weight", 0)),
        "feed_forward_proj": "gated-gelu",
    }
