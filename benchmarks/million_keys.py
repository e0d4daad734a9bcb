"""`KNNLM` with a million keys: its speed against the plain model, and its index against exact search.

Reading a million tokens takes half an hour on two cores. So only the first keys are real, and the others are drawn
around those, with the spread of each one's 16 nearest. The scored text is the real book's next part.
"""

import math

import torch
import torch.nn.functional as F
from measure import DEVICE, sample, seconds

from litloom.lit_models import KNNLM
from litloom.lit_models.memory_lm.knn.datastore import Datastore
from litloom.lit_models.memory_lm.knn.reading import DocumentReader

REAL, KEYS, WINDOWS, RECALLED = 20_000, 1_000_000, 4, 32


def enlarge(store: Datastore) -> None:
    real, generator = store.keys[:REAL].float(), torch.Generator(DEVICE).manual_seed(0)
    near = torch.cat([(part @ real.T).topk(16).indices for part in real.split(1024)])[1:]
    while len(store) < KEYS:
        store.begin_document(store.tokens[0], real.shape[1])
        for own in torch.arange(1, REAL, device=DEVICE).split(4096):
            picks = torch.rand(len(own), 16, generator=generator, device=DEVICE).topk(4).indices
            a, b, c, d = near[own - 1].gather(1, picks).T
            store.append(F.normalize(real[a] + real[b] + real[c] - real[d]), store.tokens[a], store.log_probs[a])


def scored(model: KNNLM, reader: DocumentReader, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """What `test` does with these tokens. Returns their losses and their nearest entries."""
    losses, nearest = [], []
    for log_probs, neighbors in reader.read(tokens, model.options.top_k):
        targets, tokens = tokens[: len(log_probs), None], tokens[len(log_probs) :]
        losses.append(model.interpolation.losses(log_probs, neighbors, neighbors.tokens == targets, None))
        nearest.append(neighbors.entries[:, :RECALLED])
    return torch.cat(losses), torch.cat(nearest)


def plain(model: KNNLM, window: torch.Tensor, count: int) -> None:
    """transformers' own pass over a window, with logits only for its last `count` tokens."""
    logits = model.network.backbone(window[None, :-1], use_cache=False, logits_to_keep=count).logits
    F.cross_entropy(logits[0], window[-count:])


@torch.no_grad()
def figures() -> dict[str, float]:
    model = KNNLM().to(DEVICE).eval()
    tokens = model.tokenizer.encode(sample("text/frankenstein.txt").read_text(encoding="utf-8-sig")[:150_000])
    model.remember(tokens[:REAL])
    enlarge(store := model.memory)
    text, context, size = torch.tensor(tokens[REAL:], device=DEVICE), model.network.context, len(store)
    index_seconds = seconds(lambda: store.search(store.keys[1:3].float(), 1, size))

    def read(exact: bool) -> tuple[torch.Tensor, torch.Tensor, float, float]:
        store.exact, reader, results, ours, theirs = exact, DocumentReader(model.network, store, text[0]), [], 0.0, 0.0
        list(reader.read(text[1:context]))
        for window in text.unfold(0, context, stride)[1 : 1 + WINDOWS]:
            ours += seconds(lambda: results.append(scored(model, reader, window[-stride:])))  # noqa: B023
            theirs += 0 if exact else seconds(lambda: plain(model, window, stride))  # noqa: B023
        store.truncate(size)
        return *map(torch.cat, zip(*results, strict=True)), ours, theirs

    stride = context - context // 4
    (losses, found, ours, theirs), (exact_losses, nearest, *_) = read(exact=False), read(exact=True)
    return {
        "throughput_ratio_million": theirs / ours,
        "tokens_per_second_million": len(losses) / ours,
        "recall_at_32": (nearest[..., None] == found[:, None]).any(dim=-1).float().mean().item(),
        "perplexity_over_exact": math.exp((losses - exact_losses).mean()),
        "index_seconds": index_seconds,
    }
