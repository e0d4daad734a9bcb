"""Printing the scores of `validate` and `test`."""

from lightning.pytorch import Callback, LightningModule, Trainer


class ScoreTable(Callback):
    """Prints each score under its whole name. Lightning's table cuts names at half of the terminal's width."""

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        scores = trainer.callback_metrics
        if not scores or not trainer.is_global_zero:
            return
        width = max(map(len, scores))
        lines = [f"  {name:<{width}}  {float(scores[name]):.6g}" for name in sorted(scores)]
        print("\n".join(["Scores:", *lines]), flush=True)
