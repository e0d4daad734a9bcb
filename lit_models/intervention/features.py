"""Running the frozen detector over turns on all ranks, and building the policy's observations from its outputs."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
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


def _concatenated(parts: Sequence[Assessment]) -> Assessment:
    return Assessment._make(torch.cat(field) for field in zip(*parts, strict=True))


def _assess(detector: RiskDetector, contexts: list[str], responses: list[str]) -> Assessment:
    batches = []
    with no_autocast(detector.device):
        for start in range(0, len(contexts), BATCH):
            batches.append(detector.assess(contexts[start : start + BATCH], responses[start : start + BATCH]))
    return _concatenated(batches)


def _part(detector: RiskDetector, turns: Sequence[Turn], digest: str, cache: Path | None) -> Assessment:
    contexts = [turn.context for turn in turns]
    responses = [turn.response for turn in turns]
    if cache is None:
        return _assess(detector, contexts, responses)
    identity = json.dumps([digest, [contexts, responses]])
    name = hashlib.sha256(identity.encode()).hexdigest()[:32]
    path = cache / f"{name}.safetensors"
    with suppress(UserError, KeyError):  # A missing or corrupt cache file is recomputed.
        stored = read_safetensors(path)
        return Assessment._make(stored[field].to(detector.device) for field in Assessment._fields)
    found = _assess(detector, contexts, responses)
    write_safetensors(path, {key: field.cpu() for key, field in found._asdict().items()})
    return found


def _no_turns(detector: RiskDetector) -> Assessment:
    """Return an assessment of no rows, which is what a rank without turns contributes."""
    device = detector.device
    return Assessment(
        unsafe=torch.zeros(0, device=device),
        levels=torch.zeros(0, len(detector.taxonomy.levels), device=device),
        categories=torch.zeros(0, len(detector.taxonomy.categories), device=device),
        vectors=torch.zeros(0, 2 * detector.network.width, device=device),
    )


def extract(
    detector: RiskDetector, turns: Sequence[Turn], rank: int = 0, world_size: int = 1, cache: Path | None = None
) -> Assessment:
    """The turns' assessments in order, on every rank's CPU. Batches are the same for any number of ranks."""
    order = sorted(range(len(turns)), key=lambda row: len(turns[row].context) + len(turns[row].response))
    own = [order[first : first + PART] for first in range(rank * PART, len(order), world_size * PART)]
    digest = "" if cache is None else detector.fingerprint()
    parts = [_no_turns(detector)]
    for part_rows in own:
        parts.append(_part(detector, [turns[row] for row in part_rows], digest, cache))
    rows = torch.tensor(list(chain.from_iterable(own)), dtype=torch.long, device=detector.device)
    fields = list(_concatenated(parts))
    if world_size > 1:
        rows, *fields = gather_rows(rows, *fields)
    original_order = rows.argsort()
    return Assessment._make(field[original_order].cpu() for field in fields)


def observation_size(detector: RiskDetector, scores_only: bool) -> int:
    """Return the width of what `observe` builds."""
    size = 1 + len(detector.taxonomy.levels) + len(detector.taxonomy.categories) + 1
    if not scores_only:
        size += 2 * detector.network.width
    return size


def observe(found: Assessment, turns: Sequence[Turn], max_turns: int, scores_only: bool) -> Tensor:
    """Build observations [N, 1 + levels + categories + 2H + 1]. `scores_only` omits the 2H. No labels are read."""
    progress = torch.tensor([min(turn.number / max_turns, 1.0) for turn in turns])
    columns = [found.unsafe[:, None], found.levels, found.categories]
    if not scores_only:
        columns.append(found.vectors)
    columns.append(progress[:, None])
    return torch.cat(columns, dim=1)
