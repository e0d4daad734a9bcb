"""The metrics and prediction records that `KNNLM` and `MemoryLM` both report."""

import math
from typing import Any

from torch import Tensor


def with_perplexities(means: dict[str, Tensor]) -> dict[str, Tensor]:
    """Add a perplexity for each loss, and leave out the baselines' losses."""
    perplexities = {key.replace("loss", "perplexity"): mean.exp() for key, mean in means.items() if "loss" in key}
    others = {key: mean for key, mean in means.items() if not key.startswith("loss_")}
    return perplexities | others


def window_records(batch: Any, losses: Tensor, counts: Tensor) -> dict[str, Any]:
    """What `predict` writes, from each row's summed loss and number of labels."""
    if "start" in batch:
        starts = batch["start"].tolist()
    else:
        starts = [0] * len(counts)
    numbers = batch.get("number", range(len(counts)))
    records = []
    for number, start, count, total in zip(numbers, starts, counts.tolist(), losses.tolist(), strict=True):
        perplexity = None
        if count:
            perplexity = math.exp(total / count)
        records.append({"document": number, "start": start, "tokens": count, "perplexity": perplexity})
    return {"records": records}
