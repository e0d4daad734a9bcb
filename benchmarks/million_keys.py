"""`KNNLM` with a million keys: its speed against the plain model, and its index against exact search.

Reading a million tokens takes half an hour on two cores. So only the first keys are real, and the others are drawn
around those, with the spread of each one's 16 nearest. The scored text is the real book's next part.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from measure import DEVICE, real_or_tiny, sample, seconds

from litloom.lit_models import KNNLM
from litloom.lit_models.memory_lm.knn.datastore import EXACT_ENTRIES, Datastore
from litloom.lit_models.memory_lm.knn.reading import DocumentReader

REAL = real_or_tiny(20_000, 1_000)
KEYS = real_or_tiny(1_000_000, EXACT_ENTRIES + 1)
WINDOWS = real_or_tiny(4, 1)
RECALLED = 32


class Reading(NamedTuple):
    """The tokens' losses [n] and nearest entries [n,RECALLED], and the time that we and the plain model took."""

    losses: torch.Tensor
    nearest: torch.Tensor
    seconds: float
    plain_seconds: float


def enlarge(store: Datastore) -> None:
    real = store.keys[:REAL].float()
    generator = torch.Generator(DEVICE).manual_seed(0)
    near = torch.cat([(part @ real.T).topk(16).indices for part in real.split(1024)])[1:]
    while len(store) < KEYS:
        store.begin_document(store.tokens[0], real.shape[1])
        for own in torch.arange(1, REAL, device=DEVICE).split(4096):
            picks = torch.rand(len(own), 16, generator=generator, device=DEVICE).topk(4).indices
            a, b, c, d = near[own - 1].gather(1, picks).T
            store.append(F.normalize(real[a] + real[b] + real[c] - real[d]), store.tokens[a], store.log_probs[a])


def scored(model: KNNLM, reader: DocumentReader, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """What `test` does with these tokens. Returns their losses and their nearest entries."""
    losses = []
    nearest = []
    for log_probs, neighbors in reader.read(tokens, model.options.top_k):
        targets = tokens[: len(log_probs), None]
        tokens = tokens[len(log_probs) :]
        losses.append(model.interpolation.losses(log_probs, neighbors, neighbors.tokens == targets, None))
        nearest.append(neighbors.entries[:, :RECALLED])
    return torch.cat(losses), torch.cat(nearest)


def plain(model: KNNLM, window: torch.Tensor, count: int) -> None:
    """transformers' own pass over a window, with logits only for its last `count` tokens."""
    logits = model.network.backbone(window[None, :-1], use_cache=False, logits_to_keep=count).logits
    F.cross_entropy(logits[0], window[-count:])


def read(model: KNNLM, text: torch.Tensor, exact: bool) -> Reading:
    """Score the windows after the first, and leave the datastore as it was."""
    store = model.memory
    size = len(store)
    context = model.network.context
    stride = context - context // 4
    store.exact = exact
    reader = DocumentReader(model.network, store, text[0])
    list(reader.read(text[1:context]))
    losses = []
    nearest = []

    def score(window: torch.Tensor) -> None:
        own_losses, own_nearest = scored(model, reader, window[-stride:])
        losses.append(own_losses)
        nearest.append(own_nearest)

    ours = 0.0
    theirs = 0.0
    for window in text.unfold(0, context, stride)[1 : 1 + WINDOWS]:
        ours += seconds(partial(score, window))
        if not exact:
            theirs += seconds(partial(plain, model, window, stride))
    store.truncate(size)
    return Reading(torch.cat(losses), torch.cat(nearest), ours, theirs)


@torch.no_grad()
def figures() -> dict[str, float]:
    model = KNNLM().to(DEVICE).eval()
    book = sample("text/frankenstein.txt").read_text(encoding="utf-8-sig")
    tokens = model.tokenizer.encode(book[:150_000])
    model.remember(tokens[:REAL])
    store = model.memory
    enlarge(store)
    index_seconds = seconds(lambda: store.search(store.keys[1:3].float(), 1, len(store)))

    text = torch.tensor(tokens[REAL:], device=DEVICE)
    indexed = read(model, text, exact=False)
    exact = read(model, text, exact=True)
    is_found = (exact.nearest[..., None] == indexed.nearest[:, None]).any(dim=-1)
    return {
        "throughput_ratio_million": indexed.plain_seconds / indexed.seconds,
        "tokens_per_second_million": len(indexed.losses) / indexed.seconds,
        "recall_at_32": is_found.float().mean().item(),
        "perplexity_over_exact": math.exp((indexed.losses - exact.losses).mean()),
        "index_seconds": index_seconds,
    }
