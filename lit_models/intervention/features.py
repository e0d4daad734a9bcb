"""Running the frozen detector over turns on all ranks, and building the policy's observations from its outputs."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ..core.distributed.ranks import gather_rows
from ..core.errors import UserError
from ..core.io.checkpoint import read_safetensors, write_safetensors
from ..core.precision import no_autocast
from ..detector import Assessment, RiskDetector, Turn

BATCH = 32
PART = 256
"""The turns in one forward pass, and in one cache file. An interrupted job keeps the files that it finished."""


def _part(detector: RiskDetector, turns: Sequence[Turn], digest: str, cache: Path | None) -> list[Tensor]:
    texts = [turn.context for turn in turns], [turn.response for turn in turns]
    name = hashlib.sha256(json.dumps([digest, texts]).encode()).hexdigest()[:32]
    path = cache and cache / f"{name}.safetensors"
    with suppress(UserError, KeyError):  # A missing or corrupt cache file is recomputed.
        if path is not None:
            stored = read_safetensors(path)
            return [stored[field].to(detector.device) for field in Assessment._fields]
    with no_autocast(detector.device):
        batches = [detector.assess(*(side[at : at + BATCH] for side in texts)) for at in range(0, len(turns), BATCH)]
    fields = [torch.cat(field) for field in zip(*batches, strict=True)]
    if path is not None:
        write_safetensors(path, {key: field.cpu() for key, field in zip(Assessment._fields, fields, strict=True)})
    return fields


def extract(
    detector: RiskDetector, turns: Sequence[Turn], rank: int = 0, world_size: int = 1, cache: Path | None = None
) -> Assessment:
    """The turns' assessments in order, on every rank's CPU. Batches are the same for any number of ranks."""
    order = sorted(range(len(turns)), key=lambda row: len(turns[row].context) + len(turns[row].response))
    own = [order[first : first + PART] for first in range(rank * PART, len(order), world_size * PART)]
    taxonomy = detector.taxonomy
    digest = "" if cache is None else detector.fingerprint()
    widths = (), (len(taxonomy.levels),), (len(taxonomy.categories),), (2 * detector.network.width,)
    parts = [[torch.zeros(0, *width, device=detector.device) for width in widths]]
    parts += [_part(detector, [turns[row] for row in rows], digest, cache) for rows in own]
    fields = [torch.tensor([row for rows in own for row in rows], dtype=torch.long, device=detector.device)]
    fields += [torch.cat(field) for field in zip(*parts, strict=True)]
    rows, *fields = gather_rows(*fields) if world_size > 1 else fields
    return Assessment(*(field[rows.argsort()].cpu() for field in fields))


def observe(found: Assessment, turns: Sequence[Turn], max_turns: int, scores_only: bool) -> Tensor:
    """Build observations [N, 1 + levels + categories + 2H + 1]. `scores_only` omits the 2H. No labels are read."""
    progress = torch.tensor([min(turn.number / max_turns, 1.0) for turn in turns])
    vectors = found.vectors[:, :0] if scores_only else found.vectors
    return torch.cat([found.unsafe[:, None], found.levels, found.categories, vectors, progress[:, None]], dim=1)
