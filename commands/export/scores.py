"""Finding the test that measured a checkpoint's very weights, and storing its record in their export."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...callbacks.score_record import SCORE_RECORD_FILE, ScoreRecord
from ...lit_models.core.errors import UserError, warn
from ...lit_models.core.io.atomic import atomic_write
from ...lit_models.core.io.checkpoint import FOLDER_KEY, KEY, fingerprint, read_checkpoint
from ...lit_models.encoding import Codec
from ...lit_models.reward.verdict import failed_labels


def find_scores(checkpoint: Mapping[str, Any], ckpt: Path, given: str | Path | None) -> ScoreRecord | None:
    """Return the record in the `given` folder, or else in the checkpoint's own, if it is of these weights."""
    if given is not None:
        record = _read_record(Path(given), checkpoint, ckpt)
        if record is None:
            raise UserError(
                f"--scores {given} has no {SCORE_RECORD_FILE}. Give the folder that `litloom test --ckpt_path` "
                "names at its end. A test of version 0.1 or 0.2 wrote none, so run it again."
            )
        return record

    if FOLDER_KEY in checkpoint:
        folder = ckpt
    elif ckpt.absolute().parent.name == "checkpoints":
        folder = ckpt.absolute().parent.parent
    else:
        return None
    try:
        return _read_record(folder, checkpoint, ckpt)
    except UserError as error:
        warn(f"The model card has no scores. {error}")
        return None


def _read_record(folder: Path, checkpoint: Mapping[str, Any], ckpt: Path) -> ScoreRecord | None:
    record = ScoreRecord.read(folder)
    if record is not None and record.weights != fingerprint(checkpoint["state_dict"]):
        raise UserError(f"The latest test in {folder} measured other weights than those of {ckpt}. Test these first.")
    return record


def unless_other_vae(record: ScoreRecord | None, codec: Codec | None) -> ScoreRecord | None:
    """Drop a world model's scores if the export has another decoder than the test had."""
    if record is None or record.vae is None or codec is None:
        return record
    if record.vae == codec.fingerprint_with_decoder():
        return record
    warn("The model card has no scores. The test drew its pictures with another VAE's decoder, so test it again.")
    return None


def with_failed_labels(checkpoint: Mapping[str, Any], record: ScoreRecord | None) -> Mapping[str, Any]:
    """Mark what a judge failed its test on, so that no environment ends an episode by it."""
    if record is None:
        return checkpoint
    return {**checkpoint, KEY: {**checkpoint[KEY], "failed_labels": failed_labels(record.scores)}}


def store_scores(record: ScoreRecord, folder: Path) -> None:
    """Write the record under the exported weights' fingerprint, which differs where an EMA or LoRA was folded in."""
    exported = read_checkpoint(folder, checksum=False)
    record = replace(record, weights=fingerprint(exported["state_dict"]))
    with atomic_write(folder / SCORE_RECORD_FILE) as file:
        file.write(record.to_json().encode())
