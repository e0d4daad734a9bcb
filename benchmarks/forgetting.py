"""How much of the forgetting replay removes: train on plays, then on Python's own source, and score the plays."""

import argparse
import inspect
import json
import math
import tempfile
import typing
import zipfile
from pathlib import Path

from measure import sample

from litloom.cli import main as litloom

STEPS, WAYS = 300, ("", "_no_memory")


def main(work: Path) -> None:
    plays = sample("text/shakespeare.txt").read_text()
    code = "".join(inspect.getsource(module) for module in (argparse, inspect, typing, zipfile))
    for name, text in (
        ("plays", plays[:400_000]),
        ("more plays", plays[-10_000:]),
        ("code", code[:-10_000]),
        ("more code", code[-10_000:]),
    ):
        (work / f"{name}.txt").write_text(text)

    def train(run: str, text: str, *flags: object) -> dict[str, float]:
        """Each held-out text's loss: as `test` reads it, and with the memory off."""
        data = "--data.path", work / f"{text}.txt", "--data.val_fraction", 0, "--data.batch_size", 16
        network = "--model.network.long_term_memory_slots", 1024, "--data.cache_dir", work / "tokens"
        where = "--trainer.default_root_dir", work / run, "--trainer.max_steps", STEPS
        litloom(["fit", "--config", "memory_lm/demo", *data, *network, *where, *flags])
        losses = {}
        for held_out in ("plays", "code"):
            litloom(
                [
                    "test",
                    "--ckpt_path",
                    work / run / "checkpoints/last.ckpt",
                    "--data.test_path",
                    work / f"more {held_out}.txt",
                ]
            )
            scores = json.loads((work / run / "test_metrics.json").read_text())
            losses |= {f"{held_out}_loss{way}": math.log(scores[f"test/perplexity{way}"]) for way in WAYS}
        return losses

    start = "--model.init_from", work / "first/checkpoints/last.ckpt"
    first, replay = train("first", "plays"), train("replay", "code", *start)
    plain = train("plain", "code", *start, "--model.memory_sample_ratio", 0)
    runs = {"first": first, "plain": plain, "replay": replay}
    figures = {f"{run}_{key}": loss for run, losses in runs.items() for key, loss in losses.items()}
    for way in WAYS:
        key = f"plays_loss{way}"
        figures[f"forgetting_removed{way}"] = (plain[key] - replay[key]) / (plain[key] - first[key])
    print(json.dumps({key: float(f"{value:.4g}") for key, value in figures.items()}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
