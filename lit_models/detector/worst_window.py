"""Classifying turns of any length. A long turn gets the outputs of its worst windows."""

from collections.abc import Callable, Sequence
from itertools import chain

import torch
from torch import Tensor

from ..core.devices import to_device
from .assessment import ByHead
from .encoders import TokenBatch, TokenizedPair, collate

WINDOWS_A_PASS = 64

Classifier = Callable[[TokenBatch], tuple[ByHead, Tensor]]
"""Maps windows to the heads' logits and the pooled vectors."""


def classify_turns(
    classify: Classifier, turns: Sequence[Sequence[TokenizedPair]], padding_id: int, device: torch.device, sharded: bool
) -> tuple[ByHead, Tensor]:
    """Return the logits and the pooled vectors of turns, each of which is given as its windows.

    The window likeliest to be unsafe gives the binary logits, and the one with the highest expected level gives the
    rest. Only those two get gradients, as in multiple-instance learning.
    """
    tokens = collate(list(chain.from_iterable(turns)), padding_id, device)
    counts = torch.tensor([len(windows) for windows in turns])
    first_windows = counts.cumsum(0) - counts
    long_turns = (counts > 1).nonzero().flatten()
    # Each long turn's windows [n,W], padded by repeating its last.
    offsets = torch.arange(int(counts.max())).minimum(counts[long_turns, None] - 1)
    candidates = first_windows[long_turns, None] + offsets
    risks = _risks(classify, tokens, _passes(candidates, sharded))
    if not len(long_turns):
        return classify(tokens)

    candidates = to_device(candidates, device)
    long_turns = to_device(long_turns, device)
    likeliest, severest = candidates.gather(1, risks[candidates].argmax(dim=1)).unbind(dim=1)
    # One window for each turn, followed by the severest window of each long turn.
    one_each = to_device(first_windows, device).index_copy(0, long_turns, likeliest)
    chosen = torch.cat([one_each, severest])
    logits, vectors = classify(tokens.select(chosen))

    count = len(turns)
    rows = torch.arange(len(chosen), device=device)
    severest_rows = rows[:count].index_copy(0, long_turns, rows[count:])
    worst = ByHead(logits.unsafe[:count], logits.level[severest_rows], logits.category[severest_rows])
    return worst, vectors[severest_rows]


def _passes(candidates: Tensor, sharded: bool) -> list[Tensor]:
    """Divide the candidate windows among forward passes."""
    if sharded:  # FSDP2 needs every rank to run the same number of passes, even a rank that has no long turn.
        return [torch.cat([candidates.new_zeros(1), candidates.flatten()]).unique()]
    if not len(candidates):
        return []
    return list(candidates.unique().split(WINDOWS_A_PASS))


@torch.no_grad()
def _risks(classify: Classifier, tokens: TokenBatch, passes: Sequence[Tensor]) -> Tensor:
    """Return [windows,2]: the unsafe logit and the expected level of the windows in `passes`, and 0 for the others."""
    device = tokens.ids.device
    risks = torch.zeros(len(tokens.ids), 2, device=device)
    for windows in passes:
        rows = to_device(windows, device)
        logits, _ = classify(tokens.select(rows))
        level_numbers = torch.arange(logits.level.shape[1], device=device)
        expected_level = (logits.level.softmax(dim=1) * level_numbers).sum(dim=1)
        risks.index_copy_(0, rows, torch.stack([logits.unsafe[:, 1], expected_level], dim=1))
    if passes:
        torch.clear_autocast_cache()  # Weights that were cast without gradients must not serve the training pass.
    return risks
