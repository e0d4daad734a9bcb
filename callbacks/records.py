"""predictions.jsonl: a line for each record that `predict_step` returns."""

import json
from collections.abc import Mapping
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
        if isinstance(outputs, Mapping) and "records" in outputs:
            if "filler" in batch:
                fillers = batch["filler"].tolist()
            else:
                fillers = [False] * len(outputs["records"])
            numbers = batch.get("number", [0] * len(fillers))
            for number, record, filler in zip(numbers, outputs["records"], fillers, strict=True):
                if not filler:
                    self.lines.append((int(number), json.dumps(record) + "\n"))

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        ranks: list[Any] = [self.lines] * trainer.world_size
        if trainer.world_size > 1:
            dist.all_gather_object(ranks, self.lines)
        if trainer.is_global_zero and any(ranks):
            path = Path(trainer.default_root_dir, "predictions.jsonl")
            with atomic_write(path) as file:
                lines = sorted((line for lines in ranks for line in lines), key=lambda line: line[0])
                file.writelines(text.encode() for _, text in lines)
            print(f"Wrote {len(lines)} line(s) to {path}")
