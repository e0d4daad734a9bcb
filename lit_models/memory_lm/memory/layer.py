"""Reading one layer's memories, and mixing what they predict into the output."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.precision import no_autocast
from ..common.search import masked_cosines, nearest
from .entries import EMPTY, Entries, MemorySettings
from .long_term import LongTermMemory
from .short_term import ShortTermMemory

DISTANCE_EPS = 1e-4
"""Added to a cosine distance before its logarithm is taken."""


class RetrievedEntries(NamedTuple):
    """One layer's nearest entries for each position, nearest first.

    Attributes:
        weights: [B,T,K]. They add up to 1, or to 0 where nothing can be read.
        slots: [B,T,K], each one's slot in the long-term bank, or -1 for a short-term entry or none.
        tokens: [B,T,K], the token that each predicts.
        similarity: [B,T], the cosine similarity of the nearest entry.
    """

    weights: Tensor
    slots: Tensor
    tokens: Tensor
    similarity: Tensor


class RetrievalState:
    """What the layers may retrieve in one forward pass, and what they found. A recomputed layer finds the same.

    It is a plain class because FSDP2 would copy a dataclass or a dictionary, and lose what a layer records in it.

    Args:
        document: [B], each row's document id, or None to mask no entries.
        start: [B], the position of each row's first token in its document.
        long_term: Whether the banks are read.
        recent: Each layer's short-term entries as they were before the pass.
    """

    def __init__(
        self, document: Tensor | None, start: Tensor, long_term: bool, recent: dict[nn.Module, Entries]
    ) -> None:
        self.document = document
        self.start = start
        self.long_term = long_term
        self.recent = recent
        self.keys: dict[nn.Module, Tensor] = {}
        self.found: dict[nn.Module, RetrievedEntries] = {}


def log_kernel(similarity: Tensor, settings: MemorySettings) -> Tensor:
    """The logarithm of an entry's weight, before normalising."""
    if settings.kernel == "softmax":
        return settings.scale * similarity
    return -settings.scale * torch.log((1 - similarity).clamp_min(0) + DISTANCE_EPS)


class MemoryLayer(nn.Module):
    """The memory beside one MLP. Its output starts at zero, so a pretrained model starts unchanged.

    Args:
        depth: Which of the network's layers it belongs to.
        width: The hidden size.
        recent: Short-term entries for each row.
        slots: Long-term slots.
        projections: Learn one projection for queries and keys and one for the output, in place of a scalar gate.
    """

    def __init__(self, depth: int, width: int, recent: int, slots: int, projections: bool) -> None:
        super().__init__()
        self.depth = depth
        self.short_term_memory = ShortTermMemory(recent, width)
        self.long_term_memory = LongTermMemory(slots, width)
        self.sharpness = nn.Parameter(torch.zeros(1))
        self.key_projection: nn.Parameter | None
        if projections:
            self.key_projection = nn.Parameter(torch.eye(width))
            self.gate = nn.Parameter(torch.zeros(width, width))
        else:
            self.key_projection = None
            self.gate = nn.Parameter(torch.zeros(1))

    def forward(self, inputs: Tensor, outputs: Tensor, state: RetrievalState) -> tuple[Tensor, Tensor]:
        """Add what is retrieved for the MLP's `inputs` to its `outputs` [B,T,D].

        The retrieval weights are returned too, because FSDP2 must see them among the outputs.
        """
        with no_autocast(inputs.device):  # Half precision cannot tell cosines of 0.99 apart.
            if self.key_projection is None:
                queries = inputs.float()
            else:
                queries = inputs.float() @ self.key_projection.float()
            queries = F.normalize(queries, dim=-1)
            read, found = self._read(queries, state)
            if self.gate.ndim == 1:
                read = read * self.gate.float()
            else:
                read = read @ self.gate.float()
            read = read * outputs.float().norm(dim=-1, keepdim=True)
        state.keys.setdefault(self, queries.detach())
        state.found.setdefault(self, found)
        return outputs + read.to(outputs.dtype), found.weights

    def _read(self, queries: Tensor, state: RetrievalState) -> tuple[Tensor, RetrievedEntries]:
        """Return the weighted sum [B,T,D] of the nearest entries' values, and those entries."""
        settings = self.long_term_memory.settings
        recent = state.recent[self]
        bank = self.long_term_memory.entries
        if not state.long_term:
            bank = bank.select(slice(0))
        similarity, index = _search(queries, bank, recent, state, settings)

        readable = similarity > -2
        logits = log_kernel(similarity, settings)
        logits = logits * _if_adaptive(self.sharpness.float(), settings).exp()
        weights = logits.masked_fill(~readable, -1e9).softmax(dim=-1) * readable

        slots = len(bank.tokens)
        in_bank = index < slots
        rows, recent_size = recent.tokens.shape
        row_offsets = torch.arange(rows, device=index.device)[:, None, None] * recent_size
        recent_index = index - slots + row_offsets
        read = torch.zeros_like(queries)
        tokens = torch.zeros_like(index)
        for entries, is_here, places in ((bank, in_bank, index), (recent, ~in_bank, recent_index)):
            if entries.tokens.numel():
                places = places * is_here
                shares = (weights * is_here).flatten(0, 1)
                values = entries.values.flatten(0, -2)
                bags = F.embedding_bag(places.flatten(0, 1), values, mode="sum", per_sample_weights=shares)
                read = read + bags.view_as(read)
                tokens = tokens + entries.tokens.flatten()[places] * is_here
        bank_slots = index.where(in_bank & readable, -1)
        return read, RetrievedEntries(weights, bank_slots, tokens * readable, similarity[..., 0])


def _search(
    queries: Tensor, bank: Entries, recent: Entries, state: RetrievalState, settings: MemorySettings
) -> tuple[Tensor, Tensor]:
    """Return the nearest entries' cosines and indices [B,T,K]. A row's recent entries are numbered after the bank's."""
    hidden = (bank.tokens == EMPTY).expand(len(queries), -1)
    if state.document is not None:  # In a later epoch the bank already holds the targets, so mask them.
        same_document = bank.documents == state.document[:, None]
        not_earlier = bank.positions >= state.start[:, None]
        hidden = hidden | (same_document & not_earlier)
        if settings.private_documents:
            hidden = hidden | ~same_document
    bank_cosines, bank_index = nearest(queries, bank.keys, hidden, settings.top_k)

    recent_cosines = masked_cosines(queries, recent.keys, recent.tokens == EMPTY)
    recent_cosines, recent_index = recent_cosines.topk(min(settings.top_k, recent_cosines.shape[-1]))

    cosines, order = torch.cat([bank_cosines, recent_cosines], dim=-1).sort(descending=True, stable=True)
    index = torch.cat([bank_index, recent_index + len(bank.tokens)], dim=-1)
    return cosines[..., : settings.top_k], index.gather(-1, order[..., : settings.top_k])


def _if_adaptive(learned: Tensor, settings: MemorySettings) -> Tensor:
    """Return a learned term, or zeros that stay in the graph, so that its parameters always get a gradient."""
    if settings.adaptive:
        return learned
    return learned * 0


class OutputMixture(nn.Module):
    """Predicts λ in (1−λ)·p_model + λ·p_memory (Khandelwal et al., 2020, arXiv 1911.00172).

    λ starts at `settings.mixture`. With `settings.adaptive`, its logit learns to depend on the nearest entry's
    similarity, on how well the entries agree with each other and with the model, and on the model's confidence.
    """

    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(5))

    def forward(self, found: RetrievedEntries, log_model: Tensor, settings: MemorySettings) -> Tensor:
        """λ's logit [B,T], given the model's log-probabilities [B,T,V]."""
        with torch.no_grad():
            votes = (found.tokens[..., None] == found.tokens[..., None, :]) * found.weights[..., None, :]
            agreement = (found.weights * log_model.gather(-1, found.tokens).exp()).sum(-1)
            bias = torch.ones_like(agreement)
            nearness = -torch.log((1 - found.similarity).clamp(0, 1) + DISTANCE_EPS) - 1
            consensus = 2 * votes.sum(-1).amax(-1) - 1
            log_agreement = torch.log(agreement + 1e-6) / 4 + 1
            confidence = log_model.amax(-1) + 1
            features = torch.stack([bias, nearness, consensus, log_agreement, confidence], dim=-1)
        shift = (features * self.weights.float()).sum(-1)
        return math.log(settings.mixture / (1 - settings.mixture)) + _if_adaptive(shift, settings)
