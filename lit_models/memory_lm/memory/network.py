"""The base class of networks with memory. A forward pass retrieves, computes the loss, and only then writes."""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NotRequired, TypedDict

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


class _Mixture(NamedTuple):
    """The top layer's retrieved entries, and the logit [B,T] of their weight λ in the output."""

    found: RetrievedEntries
    logit: Tensor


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
        parameters: list[nn.Parameter] = []
        for module in self.modules():
            if isinstance(module, MemoryLayer | OutputMixture):
                parameters.extend(module.parameters(recurse=False))
        return parameters

    @property
    def banks(self) -> list[LongTermMemory]:
        return [layer.long_term_memory for layer in self.layers]

    def configure(self, settings: MemorySettings) -> None:
        self.settings = settings
        for bank in self.banks:
            bank.settings = settings

    def empty_banks(self, slots: int | None = None) -> list[LongTermMemory]:
        """Return an empty bank for each layer, by default of the size of the network's own."""
        banks = []
        for bank in self.banks:
            own_slots, width = bank.memory_keys.shape
            banks.append(LongTermMemory(slots or own_slots, width, self.settings).to(bank.credit.device))
        return banks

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
            for layer, (bank, recent) in zip(self.layers, own, strict=True):
                layer.long_term_memory = bank
                layer.short_term_memory = recent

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
            mixture = self._mixture(state, log_model)
            following = input_ids[:, 1:]
            targets = following if labels is None else labels[:, 1:]
            labelled = (targets != IGNORED) & real[:, 1:]
            targets = targets.where(labelled, following)
            log_target = log_model[:, :-1].gather(-1, targets[..., None])[..., 0]
            if mixture is None:
                losses = -log_target
            else:
                memory_chance = _votes(mixture.found, targets).sum(-1)
                losses = -_mixed(log_target, memory_chance, mixture.logit[:, :-1])
            token_loss = losses * labelled
            loss = None
            if labels is not None:
                loss = token_loss.sum() / labelled.sum().clamp_min(1)
            retrieved = [_reported(state, layer) for layer in self.layers]
            output = Output(loss=loss, token_loss=token_loss, long_term_outputs=retrieved)
            if return_logits:
                output["logits"] = _mixed_logits(logits, log_model, mixture)

            earns_credit = store_long_term or self.training
            if state is not None and cache is None and (earns_credit or in_order):
                with torch.no_grad():
                    rows = slice(fresh_rows)
                    new = torch.arange(following.shape[1], device=following.device) >= context
                    if earns_credit and state.long_term:
                        self._add_credit(state, rows, targets, labelled & new, log_target.exp())
                    usable = real[:, 1:] & new & losses.isfinite()
                    window = self._window(following, usable, document, start)
                    self._write(state, rows, window, losses, in_order, store_long_term)
        return output

    def _begin(
        self, document: Tensor, start: Tensor, long_term: bool, in_order: bool, hide: bool
    ) -> RetrievalState | None:
        """Create the pass's `RetrievalState`, or return None if no memory is read."""
        if not (long_term or in_order):
            return None
        if in_order:
            recent = {layer: layer.short_term_memory.before(document, start) for layer in self.layers}
        else:
            width = self.banks[0].memory_keys.shape[1]
            nothing = Entries.blank(len(document), 1, width=width, device=document.device)
            recent = dict.fromkeys(self.layers, nothing)
        masked_document = document if hide else None
        return RetrievalState(masked_document, start, long_term, recent)

    def _mixture(self, state: RetrievalState | None, log_model: Tensor) -> _Mixture | None:
        """Return what the top layer mixes into the output, or None if that is turned off."""
        if state is None or self.settings.mixture == 0:
            return None
        found = state.found[self.layers[-1]]
        logit = self.output_mixture(found, log_model, self.settings)
        return _Mixture(found, logit.where(found.weights.sum(-1) > 0, LOG_ZERO))

    def _add_credit(
        self, state: RetrievalState, rows: slice, targets: Tensor, labelled: Tensor, model_chance: Tensor
    ) -> None:
        """Credit each slot with its share of what the model and the layer's entries gave the correct token."""
        for layer in self.layers:
            found = state.found[layer]
            votes = _votes(found, targets)
            slots = found.slots[:, :-1]
            total_chance = model_chance + votes.sum(-1) + 1e-12
            earns = labelled[..., None] & (slots >= 0)
            shares = votes / total_chance[..., None] * earns
            layer.long_term_memory.add_credit(slots[rows].clamp_min(0), shares[rows].nan_to_num(0.0))

    def _window(self, following: Tensor, usable: Tensor, document: Tensor, start: Tensor) -> Entries:
        """Build the window's entries [B,T-1] with placeholder keys, since the real keys differ by layer."""
        values = F.normalize(self.embed(following).float(), dim=-1).where(usable[..., None], 0)
        positions = start[:, None] + torch.arange(following.shape[1], device=start.device)
        tokens = following.where(usable, EMPTY)
        documents = document[:, None].expand_as(positions)
        return Entries(keys=values, values=values, tokens=tokens, documents=documents, positions=positions)

    def _write(
        self, state: RetrievalState, rows: slice, window: Entries, losses: Tensor, recent: bool, store: bool
    ) -> None:
        for layer in self.layers:
            keys = state.keys[layer][:, :-1].where((window.tokens != EMPTY)[..., None], 0)
            entries = window._replace(keys=keys).select(rows)
            if recent:
                layer.short_term_memory.write(state.recent[layer].select(rows), entries)
            if store:
                layer.long_term_memory.enqueue(entries.map(lambda field: field.flatten(0, 1)), losses[rows].flatten())


def _votes(found: RetrievedEntries, targets: Tensor) -> Tensor:
    """The weights [B,T-1,K] of the entries that predict the target."""
    return found.weights[:, :-1] * (found.tokens[:, :-1] == targets[..., None])


def _mixed(log_model: Tensor, memory: Tensor, share: Tensor) -> Tensor:
    """log((1−λ)·p_model + λ·p_memory), from λ's logit."""
    log_memory = memory.clamp_min(1e-30).log().where(memory > 1e-30, LOG_ZERO)
    return torch.logaddexp(log_model + F.logsigmoid(-share), log_memory + F.logsigmoid(share))


def _mixed_logits(logits: Tensor, log_model: Tensor, mixture: _Mixture | None) -> Tensor:
    """Mix the memory into the logits. Only retrieved tokens change, so with none the logits are exactly the model's."""
    if mixture is None:
        return logits
    tokens = mixture.found.tokens
    share = mixture.logit
    same_token = tokens[..., None] == tokens[..., None, :]
    votes = (same_token * mixture.found.weights[..., None, :]).sum(-1)
    log_retrieved = log_model.gather(-1, tokens)
    gain = _mixed(log_retrieved, votes, share[..., None]) - F.logsigmoid(-share)[..., None] - log_retrieved
    # Several entries may hold one token, and each then adds its part of the gain.
    return logits.float().scatter_add(-1, tokens, gain / same_token.sum(-1))


def _reported(state: RetrievalState | None, layer: nn.Module) -> dict[str, Tensor] | None:
    if state is None or not state.long_term:
        return None
    found = state.found[layer]
    return {"retrieval_weights": found.weights * (found.slots >= 0), "retrieval_indices": found.slots}
