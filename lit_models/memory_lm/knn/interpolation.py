"""kNN-LM interpolation: the weight of each neighbour, and the weight λ of the kNN distribution against the model's.

The original kNN-LM has a fixed temperature and a fixed λ. Here two linear layers predict both from features of each
token, as in He et al. (2021, arXiv 2109.04212).
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .datastore import Datastore

LONGEST_MATCH = 24
LONG_MATCH = 12
MIN_EXACT_MATCH = 6
"""Lengths of context matches, in tokens: the most compared, the feature's cap, and the least for "longest match"."""
PRIOR = 0.01
"""The prior weight of the prediction with memory, at the start of a document."""
LOG_ZERO = -1e4
"""A logit that stands for a probability of 0 and keeps gradients finite."""
DEFAULTS = {
    "log distance": (0.32, -0.91),
    "distance": (-2.17, 0.0),
    "log-probability here": (1.68, 1.59),
    "probability here": (-2.61, -3.22),
    "log-probability there": (-1.06, -1.35),
    "their difference": (-0.31, -0.69),
    "log match length": (2.53, 0.37),
    "any match": (-1.71, -0.03),
    "in view": (-0.73, -0.73),
    "longest match": (3.0, 1.0),
}
"""Each feature's initial weight for a neighbour and for λ. docs/knn_lm.md names the texts that they come from.

"Here" is the probability that the model gives the neighbour's token now, and "there" the one it gave when storing it.
"""
MIXTURE_DEFAULTS = {"confidence": 1.48, "concentration": -0.21, "bias": -1.63}


class Neighbors(NamedTuple):
    """The K nearest entries of each of n positions.

    Attributes:
        entries: [n,K], the neighbours' indices in the datastore.
        tokens: [n,K], the token that each votes for.
        features: [n,K,F].
        found: [n,K], false where a neighbour is missing.
        confidence: [n], the log-probability of the model's likeliest token.
    """

    entries: Tensor
    tokens: Tensor
    features: Tensor
    found: Tensor
    confidence: Tensor

    def compact(self) -> "Neighbors":
        """Keep only what the loss needs, which takes a third of the memory."""
        nothing = self.entries.new_empty(0)
        return self._replace(entries=nothing, tokens=nothing, features=self.features.half())


def match_lengths(store: Datastore, entries: Tensor, text: Tensor, start: int) -> Tensor:
    """Count how many tokens before each entry [n,K] match those before its query. Queries begin at `text[start]`."""
    places = torch.arange(start, start + len(entries), device=entries.device)[:, None]
    reach = torch.minimum(store.positions[entries], places)
    matches = reach > 0
    lengths = torch.zeros_like(entries)
    for back in range(1, LONGEST_MATCH + 1):
        same = store.tokens[(entries - back).clamp_min(0)] == text[(places - back).clamp_min(0)]
        matches = matches & same & (reach >= back)
        lengths += matches
    return lengths


def describe(
    store: Datastore, found: tuple[Tensor, Tensor], log_probs: Tensor, text: Tensor, start: int, in_view: int
) -> Neighbors:
    """Compute the neighbours' features for the positions from `start` on in `text`, whose `log_probs` are [n,V].

    The entries from index `in_view` on lie within the model's own context window.
    """
    cosines, entries = found
    real = cosines > -1.5
    tokens = store.tokens[entries].long()
    # Relative to the farthest neighbour, distances mean about the same in every model and at every size of memory.
    distance = (1 - cosines).clamp_min(1e-5).where(real, 1e-5)
    distance = distance / distance.amax(dim=1, keepdim=True)
    here = log_probs.gather(1, tokens).float().clamp_min(-20)
    there = store.log_probs[entries].float().clamp_min(-20)
    matches = match_lengths(store, entries, text, start).float() * real
    features = {
        "log distance": distance.log(),
        "distance": 3 * distance,
        "log-probability here": here / 4,
        "probability here": here.exp(),
        "log-probability there": there / 4,
        "their difference": (here - there).abs().clamp_max(10) / 4,
        "log match length": matches.clamp_max(LONG_MATCH).log1p(),
        "any match": matches.clamp_max(1),
        "in view": (entries >= in_view).float(),
        "longest match": (matches >= matches.amax(dim=1, keepdim=True).clamp_min(MIN_EXACT_MATCH)).float(),
    }
    stacked = torch.stack([features[name] for name in DEFAULTS], dim=-1)
    return Neighbors(entries, tokens, stacked, found=real, confidence=log_probs.amax(-1))


class Interpolation(nn.Module):
    """Predicts the neighbours' weights and λ.

    The weights are a softmax over a linear function of the features. λ depends on the weighted mean of the features,
    the model's confidence, and how concentrated the weights are.
    """

    def __init__(self) -> None:
        super().__init__()
        of_neighbors, of_mixture = zip(*DEFAULTS.values(), strict=True)
        self.neighbor_weights = nn.Parameter(torch.tensor(of_neighbors))
        self.mixture_weights = nn.Parameter(torch.tensor([*of_mixture, *MIXTURE_DEFAULTS.values()]))

    def forward(self, neighbors: Neighbors, mixture: float | None) -> tuple[Tensor, Tensor]:
        """Return the neighbours' weights [n,K] and the logit of λ [n]. If `mixture` is given, λ is fixed to it."""
        features = neighbors.features.float()
        confidence = neighbors.confidence
        weights = (features @ self.neighbor_weights).where(neighbors.found, LOG_ZERO).softmax(dim=-1)
        if mixture is None:
            concentration = weights.square().sum(dim=-1).log() / 2
            bias = torch.ones_like(confidence)
            others = torch.stack([confidence.exp(), concentration, bias], dim=-1)
            mean_features = (weights[:, None] @ features)[:, 0]
            logit = torch.cat([mean_features, others], dim=-1) @ self.mixture_weights
        elif mixture == 0:
            logit = torch.full_like(confidence, LOG_ZERO)
        else:
            logit = torch.full_like(confidence, math.log(mixture / (1 - mixture)))
        return weights, logit.where(neighbors.found.any(dim=-1), LOG_ZERO)

    def losses(self, log_probs: Tensor, neighbors: Neighbors, right: Tensor, mixture: float | None) -> Tensor:
        """-log((1−λ)·p_model + λ·p_kNN) of n tokens, given the model's `log_probs` and which neighbours are right."""
        weights, logit = self(neighbors, mixture)
        votes = (weights * right).sum(dim=-1)
        log_votes = votes.clamp_min(1e-30).log().where(votes > 1e-30, LOG_ZERO)
        return -torch.logaddexp(log_probs + F.logsigmoid(-logit), log_votes + F.logsigmoid(logit))

    def mix(self, log_probs: Tensor, neighbors: Neighbors, mixture: float | None) -> tuple[Tensor, Tensor]:
        """The mixed log-probabilities [n,V], and the probability [n,K] that each neighbour adds to its token."""
        weights, logit = self(neighbors, mixture)
        added = weights * logit.sigmoid()[:, None]
        votes = torch.zeros_like(log_probs).scatter_add(1, neighbors.tokens, added)
        return torch.logaddexp(log_probs + F.logsigmoid(-logit)[:, None], votes.log()), added


def averaged_gain(gain: Tensor) -> Tensor:
    """Return the nats that Bayesian model averaging gains over the plain model, given the memory's own `gain`.

    Each token is predicted with and without memory, weighted by how well each has predicted the document so far. The
    product of those predictions is the mean of the two likelihoods under `PRIOR`, so a document's loss is at most about
    0.01 above the plain model's, and at most 4.6 above the loss with memory.
    """
    return F.softplus(gain + math.log(PRIOR / (1 - PRIOR))) + math.log(1 - PRIOR)
