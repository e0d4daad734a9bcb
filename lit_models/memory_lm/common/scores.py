"""The metrics and prediction records that `KNNLM` and `MemoryLM` both report."""

import math
from typing import Any

from torch import Tensor


def with_perplexities(means: dict[str, Tensor]) -> dict[str, Tensor]:
    perplexities = {key.replace("loss", "perplexity"): mean.exp() for key, mean in means.items() if "loss" in key}
    return perplexities | {key: mean for key, mean in means.items() if not key.startswith("loss_")}


def window_records(batch: Any, losses: Tensor, counts: Tensor) -> dict[str, Any]:
    """What `predict` writes, from each row's summed loss and number of labels."""
    if "start" in batch:
        starts = batch["start"].tolist()
    else:
        starts = [0] * len(counts)
    rows = zip(batch.get("number", range(len(counts))), starts, counts.tolist(), losses.tolist(), strict=True)
    records = [
        {"document": number, "start": start, "tokens": count, "perplexity": math.exp(total / count) if count else None}
        for number, start, count, total in rows
    ]
    return {"records": records}
