"""Keeping numbered checkpoints and backups, as hard links where possible so that nothing is copied."""

import os
import re
import shutil
import uuid
from itertools import count as counting
from pathlib import Path

from ..lit_models.core.errors import UserError, warn
from ..lit_models.core.io.checkpoint import read_checkpoint
from ..lit_models.core.io.shard_files import remove


def keep_numbered(last: Path, step: int, count: int) -> None:
    """Link `last` as `step_<update>.ckpt`, and delete all but the latest `count` such files. -1 keeps them all."""
    hidden = last.with_name(f".{uuid.uuid4().hex}.partial")
    target = last.with_name(f"step_{step:07d}.ckpt")
    try:
        if last.is_dir():
            shutil.copytree(last, hidden, copy_function=_link)
        else:
            _link(last, hidden)
        remove(target)
        hidden.rename(target)
    finally:
        remove(hidden)
    found = (re.fullmatch(r"step_(\d{7,})\.ckpt", path.name) for path in last.parent.iterdir())
    # After resuming from an earlier checkpoint, later ones are kept until the run has passed them.
    passed = sorted((int(match[1]), match[0]) for match in found if match and int(match[1]) <= step)
    for _, name in passed[:-count] if count > 0 else ():
        remove(last.with_name(name))


def back_up_newer_checkpoints(run: Path, step: int) -> None:
    """If the folder's `last.ckpt` is later than `step`, back up the files that this run will overwrite."""
    try:
        reached = read_checkpoint(run / "checkpoints/last.ckpt", checksum=False).get("global_step", 0)
    except UserError:
        return
    if reached <= step:
        return
    candidates = (run / f"replaced_{number}" for number in counting(1))
    kept = next(path for path in candidates if not path.exists())
    kept.mkdir()
    for path in filter(Path.exists, (run / "checkpoints/last.ckpt", run / "checkpoints/best.ckpt")):
        if path.is_dir():
            shutil.copytree(path, kept / path.name, copy_function=_link)
        else:
            _link(path, kept / path.name)
    for path in filter(Path.exists, (run / "metrics.csv", run / "config.yaml")):
        shutil.copy(path, kept)
    warn(f"This run starts at update {step}, and {run} had reached {reached}. Those files are kept in {kept}.")


def _link(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Not every file system has hard links.
        shutil.copyfile(source, target)
