"""The base class of networks with memory. A forward pass retrieves, computes the loss, and only then writes."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NotRequired, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.precision import no_autocast
from ..common.batch import IGNORED, row_ids
from .entries import EMPTY, Entries, MemorySettings
from .layer import MemoryLayer, OutputMixture, RetrievalState, RetrievedEntries
from .long_term import LongTermMemory

LOG_ZERO = -1e4
"""A logit or a log-probability that stands for 0 and keeps gradients finite."""


class Output(TypedDict):
    """What a forward pass returns.

    Attributes:
        loss: The mean over the labelled tokens, or None without labels.
        token_loss: [B,T-1], the loss of each token after the first, or 0 where it has no label.
        logits: [B,T,V], the output mixture included.
        long_term_outputs: For each layer with memory, None or its `retrieval_weights` and `retrieval_indices`, [B,T,K].
            A neighbour that is missing or comes from short-term memory has weight 0 and index -1.
    """

    loss: Tensor | None
    token_loss: Tensor
    logits: NotRequired[Tensor]
    long_term_outputs: list[dict[str, Tensor] | None]


class MemoryNetwork(nn.Module):
    """A causal language model whose `layers` are `MemoryLayer`s. A subclass supplies `run` and `embed`.

    Attributes:
        vocab_size: The number of token ids.
        window: The most tokens that one pass takes.
        full_context: The backbone's own context length, if that is longer than `window`.
        tokenizer_name: The tokenizer that its weights expect, if they expect one.
        keys_are_trained: Whether training changes what its keys mean.
        end_tokens: The token ids that end generation.
    """

    vocab_size: int
    window: int
    layers: Any
    full_context = 0
    tokenizer_name: str | None = None
    keys_are_trained = True
    end_tokens: Collection[int] = ()

    def __init__(self) -> None:
        super().__init__()
        self.output_mixture = OutputMixture()
        self.settings = MemorySettings()

    def run(self, input_ids: Tensor, state: RetrievalState | None, cache: dict[Any, Any] | None) -> Tensor:
        """Return the logits [B,T,V] before mixing. Layers retrieve through `state`. `cache` is the KV cache."""
        raise NotImplementedError

    def embed(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError

    def memory_parameters(self) -> list[nn.Parameter]:
        owners = (module for module in self.modules() if isinstance(module, MemoryLayer | OutputMixture))
        return [parameter for owner in owners for parameter in owner.parameters(recurse=False)]

    @property
    def banks(self) -> list[LongTermMemory]:
        return [layer.long_term_memory for layer in self.layers]

    def configure(self, settings: MemorySettings) -> None:
        self.settings = settings
        for bank in self.banks:
            bank.settings = settings

    def empty_banks(self, slots: int | None = None) -> list[LongTermMemory]:
        shapes = ((bank.memory_keys.shape, bank.credit.device) for bank in self.banks)
        return [LongTermMemory(slots or shape[0], shape[1], self.settings).to(device) for shape, device in shapes]

    @contextmanager
    def using(self, banks: list[LongTermMemory]) -> Iterator[None]:
        """Temporarily swap in other banks and empty short-term memories. The network's own are restored afterwards."""
        own = [(layer.long_term_memory, layer.short_term_memory) for layer in self.layers]
        for layer, bank in zip(self.layers, banks, strict=True):
            layer.long_term_memory = bank
            layer.short_term_memory = copy.copy(layer.short_term_memory)
            layer.short_term_memory.clear()
        try:
            yield
        finally:
            for layer, pair in zip(self.layers, own, strict=True):
                layer.long_term_memory, layer.short_term_memory = pair

    def logits_processors(self, prompt_tokens: int, device: torch.device) -> list[Any]:
        """Functions of the tokens so far [1,T] and the next logits [1,V], which `generate` applies in order."""
        return []

    def forward(
        self,
        input_ids: Tensor,
        labels: Tensor | None = None,
        use_long_term_memory: bool = True,
        store_long_term: bool = False,
        *,
        attention_mask: Tensor | None = None,
        document: Tensor | None = None,
        start: Tensor | None = None,
        in_order: bool = False,
        fresh_rows: int | None = None,
        context: int = 0,
        hide: bool = True,
        cache: dict[Any, Any] | None = None,
        return_logits: bool = True,
    ) -> Output:
        """Run one window of each row.

        Args:
            input_ids: [B,T], padded on the right.
            labels: [B,T], aligned with `input_ids`, with -100 for no label. They are shifted here.
            use_long_term_memory: Whether the banks are read.
            store_long_term: Queue the window's entries, which the banks' `commit` then writes.
            attention_mask: [B,T], False for padding.
            document: [B], each row's document id. By default a hash of the row's tokens.
            start: [B], the position of each row's first token in its document.
            in_order: Each row continues the same row of the last such call, so short-term memory is read and written.
            fresh_rows: The number of new rows. The rows after them are replayed, and write nothing to memory.
            context: The number of leading positions that are already in memory, and are not written again.
            hide: If false, no entries of the bank are masked, whatever their document and position.
            cache: A dictionary, empty at first, that keeps the KV cache between calls that continue one window.
            return_logits: If false, the output has no `logits`, which saves mixing over the whole vocabulary.
        """
        if attention_mask is None:
            real = torch.ones_like(input_ids, dtype=torch.bool)
        else:
            real = attention_mask.bool()
        if document is None:
            document = row_ids(input_ids, real)
        if start is None:
            start = torch.zeros_like(document)
        state = self._begin(document, start, use_long_term_memory, in_order, hide)
        logits = self.run(input_ids, state, cache)
        with no_autocast(input_ids.device):
            log_model = logits.float().log_softmax(dim=-1)
            top = None if state is None else state.found[self.layers[-1]]
            share = self._mixture_logit(top, log_model)
            following = input_ids[:, 1:]
            targets = following if labels is None else labels[:, 1:]
            labelled = (targets != IGNORED) & real[:, 1:]
            targets = targets.where(labelled, following)
            log_target = log_model[:, :-1].gather(-1, targets[..., None])[..., 0]
            if top is None or share is None:
                losses = -log_target
            else:
                losses = -_mixed(log_target, _votes(top, targets).sum(-1), share[:, :-1])
            token_loss = losses * labelled
            output = Output(
                loss=None if labels is None else token_loss.sum() / labelled.sum().clamp_min(1),
                token_loss=token_loss,
                long_term_outputs=[_reported(state, layer) for layer in self.layers],
            )
            if return_logits:
                if top is None or share is None:
                    output["logits"] = logits
                else:
                    output["logits"] = _mixed_logits(logits, log_model, top, share)
            if state is not None and cache is None and (store_long_term or in_order or self.training):
                with torch.no_grad():
                    rows = slice(fresh_rows)
                    new = torch.arange(following.shape[1], device=following.device) >= context
                    if store_long_term or self.training:
                        self._add_credit(state, rows, targets, labelled & new, log_target.exp())
                    window = self._window(following, real[:, 1:] & new & losses.isfinite(), document, start)
                    self._write(state, rows, window, losses, in_order, store_long_term)
        return output

    def _begin(
        self, document: Tensor, start: Tensor, long_term: bool, in_order: bool, hide: bool
    ) -> RetrievalState | None:
        """Create the pass's `RetrievalState`, or return None if no memory is read."""
        if not (long_term or in_order):
            return None
        width = self.banks[0].memory_keys.shape[1]
        nothing = Entries.blank(len(document), 1, width=width, device=document.device)
        recent = {
            layer: layer.short_term_memory.before(document, start) if in_order else nothing for layer in self.layers
        }
        return RetrievalState(document if hide else None, start, long_term, recent)

    def _mixture_logit(self, top: RetrievedEntries | None, log_model: Tensor) -> Tensor | None:
        if top is None or self.settings.mixture == 0:
            return None
        return self.output_mixture(top, log_model, self.settings).where(top.weights.sum(-1) > 0, LOG_ZERO)

    def _add_credit(
        self, state: RetrievalState, rows: slice, targets: Tensor, labelled: Tensor, model_chance: Tensor
    ) -> None:
        """Credit each slot with its share of what the model and the layer's entries gave the correct token."""
        for layer in self.layers if state.long_term else ():
            found = state.found[layer]
            votes = _votes(found, targets)
            slots = found.slots[:, :-1]
            shares = votes / (model_chance + votes.sum(-1) + 1e-12)[..., None] * (labelled[..., None] & (slots >= 0))
            layer.long_term_memory.add_credit(slots[rows].clamp_min(0), shares[rows].nan_to_num(0.0))

    def _window(self, following: Tensor, usable: Tensor, document: Tensor, start: Tensor) -> Entries:
        """Build the window's entries [B,T-1] with placeholder keys, since the real keys differ by layer."""
        values = F.normalize(self.embed(following).float(), dim=-1).where(usable[..., None], 0)
        positions = start[:, None] + torch.arange(following.shape[1], device=start.device)
        return Entries(
            values, values, following.where(usable, EMPTY), document[:, None].expand_as(positions), positions
        )

    def _write(
        self, state: RetrievalState, rows: slice, window: Entries, losses: Tensor, recent: bool, store: bool
    ) -> None:
        for layer in self.layers:
            keys = state.keys[layer][:, :-1].where((window.tokens != EMPTY)[..., None], 0)
            entries = window._replace(keys=keys).map(lambda field: field[rows])
            if recent:
                layer.short_term_memory.write(state.recent[layer].map(lambda field: field[rows]), entries)
            if store:
                layer.long_term_memory.enqueue(entries.map(lambda field: field.flatten(0, 1)), losses[rows].flatten())


def _votes(found: RetrievedEntries, targets: Tensor) -> Tensor:
    """The weights [B,T-1,K] of the entries that predict the target."""
    return found.weights[:, :-1] * (found.tokens[:, :-1] == targets[..., None])


def _mixed(log_model: Tensor, memory: Tensor, share: Tensor) -> Tensor:
    """log((1−λ)·p_model + λ·p_memory), from λ's logit."""
    log_memory = memory.clamp_min(1e-30).log().where(memory > 1e-30, LOG_ZERO)
    return torch.logaddexp(log_model + F.logsigmoid(-share), log_memory + F.logsigmoid(share))


def _mixed_logits(logits: Tensor, log_model: Tensor, top: RetrievedEntries, share: Tensor) -> Tensor:
    """Mix the memory into the logits. Only retrieved tokens change, so with none the logits are exactly the model's."""
    same = top.tokens[..., None] == top.tokens[..., None, :]
    votes = (same * top.weights[..., None, :]).sum(-1)
    own = log_model.gather(-1, top.tokens)
    gain = _mixed(own, votes, share[..., None]) - F.logsigmoid(-share)[..., None] - own
    return logits.float().scatter_add(-1, top.tokens, gain / same.sum(-1))


def _reported(state: RetrievalState | None, layer: nn.Module) -> dict[str, Tensor] | None:
    if state is None or not state.long_term:
        return None
    found = state.found[layer]
    return {"retrieval_weights": found.weights * (found.slots >= 0), "retrieval_indices": found.slots}
