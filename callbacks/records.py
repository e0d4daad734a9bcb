"""predictions.jsonl: a line for each record that `predict_step` returns."""

import json
from collections.abc import Mapping
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer

from ..lit_models.core.io.atomic import atomic_write


class PredictionWriter(Callback):
    """Gathers the `records` of each prediction step, drops `filler` rows, and writes them sorted by `number`."""

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.lines: list[tuple[int, str]] = []

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: int
    ) -> None:
        if not isinstance(outputs, Mapping) or "records" not in outputs:
            return
        for row, record in enumerate(outputs["records"]):
            if "filler" in batch and batch["filler"][row]:
                continue
            number = 0
            if "number" in batch:
                number = int(batch["number"][row])
            self.lines.append((number, json.dumps(record) + "\n"))

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        by_rank: list[Any] = [self.lines] * trainer.world_size
        if trainer.world_size > 1:
            dist.all_gather_object(by_rank, self.lines)
        lines = list(chain.from_iterable(by_rank))
        if not trainer.is_global_zero or not lines:
            return
        lines.sort(key=itemgetter(0))
        path = Path(trainer.default_root_dir, "predictions.jsonl")
        with atomic_write(path) as file:
            file.writelines(text.encode() for _, text in lines)
        print(f"Wrote {len(lines)} line(s) to {path}")
