"""A world model's frozen VAE and text encoder, which are loaded on first use."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...core.errors import UserError, warn
from ...core.io.export_paths import is_hidden
from ...encoding import Codec, TextEncoder, clean_text, load_recorded_codec
from .origin import DataMetadata, TextRecord


class FrozenEncoders:
    """Holds the frozen encoders. It is not an `nn.Module`, so they stay out of checkpoints.

    Attributes:
        bundled_vae: The VAE in the export that the model came from.
        tasks: The embeddings [n,D] of the training tasks from that export, keyed by their cleaned text.
        text_encoder: The text encoder, once it has been loaded.
    """

    def __init__(self) -> None:
        self.bundled_vae: Path | None = None
        self.tasks: Mapping[str, Tensor] = {}
        self.text_encoder: TextEncoder | None = None
        self._codec: Codec | None = None
        self._has_warned = False

    def codec(self, origin: DataMetadata, channels: int, moved_to: str | Path | None, flag: str) -> Codec:
        """Return the VAE that made the training latents. Errors suggest `flag` for locating a VAE that has moved."""
        if self._codec is None:
            with torch.inference_mode(False), isolate_rng():
                self._codec = load_recorded_codec(origin.vae or {}, channels, moved_to or self.bundled_vae, flag)
        return self._codec

    def fingerprint_with_decoder(self) -> str | None:
        """Return the hash of the whole VAE, or None if it has not been used."""
        if self._codec is None:
            return None
        return self._codec.fingerprint_with_decoder()

    def leave_device(self) -> None:
        """Move the VAE to the CPU until its next use."""
        if self._codec is not None:
            self._codec.cpu()

    def stored_text(self, captions: Sequence[str]) -> tuple[Tensor, Tensor] | None:
        """Return the stored embeddings [B,L,D] and their mask, or None unless every caption is a training task."""
        if not self.tasks or not all(clean_text(caption) in self.tasks for caption in captions):
            return None
        tokens = [self.tasks[clean_text(caption)] for caption in captions]
        masks = [torch.ones(len(rows), dtype=torch.bool) for rows in tokens]
        return pad_sequence(tokens, batch_first=True), pad_sequence(masks, batch_first=True)

    def load_text_encoder(
        self, origin: DataMetadata, name: str | Path | None, tokenizer: str | Path | None, max_tokens: int | None
    ) -> TextRecord:
        """Load the named text encoder, or else the recorded one. Refuse one that differs from that of training."""
        record = origin.text or {}
        recorded = record.get("text_encoder", {}).get("name")
        chosen = name or recorded
        if not chosen:
            raise UserError(
                "Captions need a text encoder, and none is recorded. Name one with text_encoder (--text-encoder)."
            )
        if not tokenizer and not name:
            tokenizer = record.get("tokenizer", {}).get("name")
        try:
            encoder = TextEncoder(chosen, tokenizer, record.get("max_text_tokens", max_tokens))
        except UserError as error:
            if name:
                raise
            tasks = [text for text in self.tasks if text]
            known = "; ".join(repr(text[:60]) for text in tasks[:5])
            choices = f" These prompts need no encoder: {known}." if known else ""
            cause = f"{error} It is the model's text encoder, and may have moved."
            if is_hidden(chosen):
                cause = "A new prompt needs the model's text encoder, and an export does not record where that is."
            raise UserError(f"{cause} Give it as text_encoder (--text-encoder).{choices}") from error
        found = DataMetadata.from_dict({"text": encoder.settings()})
        origin.require_compatible(found)
        self.text_encoder = encoder
        return found.text or {}

    def encode_text(self, captions: Sequence[str], device: torch.device) -> tuple[Tensor, Tensor]:
        assert self.text_encoder is not None
        tokens, mask, cut = self.text_encoder.to(device)(captions)
        if cut and not self._has_warned:
            self._has_warned = True
            warn(
                f"Cut {cut} text(s) at the model's max_text_tokens, {mask.shape[1]}. "
                "Later ones are cut without a warning."
            )
        return tokens, mask
