"""How much of the forgetting replay removes: train on plays, then on Python's own source, and score the plays."""

import argparse
import inspect
import json
import math
import tempfile
import typing
import zipfile
from pathlib import Path

from measure import DEMOS, real_or_tiny, rounded, sample

from litloom.cli import main as litloom

STEPS = real_or_tiny(300, 2)
BATCH = real_or_tiny(16, 4)
HELD_OUT_CHARACTERS = real_or_tiny(10_000, 300)
WAYS = "", "_no_memory"


def write_texts(work: Path) -> None:
    plays = sample("text/shakespeare.txt").read_text()
    code = "".join(inspect.getsource(module) for module in (argparse, inspect, typing, zipfile))
    (work / "plays.txt").write_text(plays[:400_000])
    (work / "more plays.txt").write_text(plays[-HELD_OUT_CHARACTERS:])
    (work / "code.txt").write_text(code[:-HELD_OUT_CHARACTERS])
    (work / "more code.txt").write_text(code[-HELD_OUT_CHARACTERS:])


def train(work: Path, run: str, text: str, *flags: object) -> dict[str, float]:
    """Each held-out text's loss: as `test` reads it, and with the memory off."""
    data = "--data.path", work / f"{text}.txt", "--data.val_fraction", 0, "--data.batch_size", BATCH
    network = "--model.network.long_term_memory_slots", 1024, "--data.cache_dir", work / "tokens"
    where = "--trainer.default_root_dir", work / run, "--trainer.max_steps", STEPS
    litloom(["fit", *DEMOS["memory_lm"], *data, *network, *where, *flags])
    checkpoint = work / run / "checkpoints/last.ckpt"
    losses = {}
    for held_out in ("plays", "code"):
        litloom(["test", "--ckpt_path", checkpoint, "--data.test_path", work / f"more {held_out}.txt"])
        scores = json.loads((work / run / "test_metrics.json").read_text())
        for way in WAYS:
            losses[f"{held_out}_loss{way}"] = math.log(scores[f"test/perplexity{way}"])
    return losses


def main(work: Path) -> None:
    write_texts(work)
    first = train(work, "first", "plays")
    start = "--model.init_from", work / "first/checkpoints/last.ckpt"
    replay = train(work, "replay", "code", *start)
    plain = train(work, "plain", "code", *start, "--model.memory_sample_ratio", 0)
    figures = {}
    for run, losses in {"first": first, "plain": plain, "replay": replay}.items():
        for key, loss in losses.items():
            figures[f"{run}_{key}"] = loss
    for way in WAYS:
        key = f"plays_loss{way}"
        figures[f"forgetting_removed{way}"] = (plain[key] - replay[key]) / (plain[key] - first[key])
    print(json.dumps(rounded(figures)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
