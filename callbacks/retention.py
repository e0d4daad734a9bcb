"""Keeping numbered checkpoints and backups, as hard links where possible so that nothing is copied."""

import os
import re
import shutil
import uuid
from pathlib import Path

from ..lit_models.core.errors import UserError, warn
from ..lit_models.core.io.checkpoint import read_checkpoint
from ..lit_models.core.io.shard_files import remove


def keep_numbered(last: Path, step: int, count: int) -> None:
    """Link `last` as `step_<update>.ckpt`, and delete all but the latest `count` such files. -1 keeps them all."""
    hidden = last.with_name(f".{uuid.uuid4().hex}.partial")
    target = last.with_name(f"step_{step:07d}.ckpt")
    try:
        _link_checkpoint(last, hidden)
        remove(target)
        hidden.rename(target)
    finally:
        remove(hidden)
    if count <= 0:
        return
    passed = []
    for path in last.parent.iterdir():
        match = re.fullmatch(r"step_(\d{7,})\.ckpt", path.name)
        # After resuming from an earlier checkpoint, later ones are kept until the run has passed them.
        if match and int(match[1]) <= step:
            passed.append((int(match[1]), path))
    for _, path in sorted(passed)[:-count]:
        remove(path)


def back_up_newer_checkpoints(run: Path, step: int) -> None:
    """If the folder's `last.ckpt` is later than `step`, back up the files that this run will overwrite."""
    try:
        reached = read_checkpoint(run / "checkpoints/last.ckpt", checksum=False).get("global_step", 0)
    except UserError:
        return
    if reached <= step:
        return
    number = 1
    while (run / f"replaced_{number}").exists():
        number += 1
    kept = run / f"replaced_{number}"
    kept.mkdir()
    for path in (run / "checkpoints/last.ckpt", run / "checkpoints/best.ckpt"):
        if path.exists():
            _link_checkpoint(path, kept / path.name)
    for path in (run / "metrics.csv", run / "config.yaml"):
        if path.exists():
            shutil.copy(path, kept)
    warn(f"This run starts at update {step}, and {run} had reached {reached}. Those files are kept in {kept}.")


def _link_checkpoint(source: Path, target: Path) -> None:
    """A sharded checkpoint is a folder."""
    if source.is_dir():
        shutil.copytree(source, target, copy_function=_link)
    else:
        _link(source, target)


def _link(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Not every file system has hard links.
        shutil.copyfile(source, target)
