"""The scores on a model card: how they were measured, and tables of them with their intervals."""

from collections.abc import Mapping
from typing import Any

from ....callbacks.score_record import SCORE_RECORD_FILE, ScoreRecord
from .markdown import code, counted, fenced, plain, table

COMPARED = {
    "psnr": "PSNR in dB (higher is better)",
    "ssim": "SSIM (higher is better)",
    "resnet_distance": "perceptual distance (lower is better)",
    "resnet_distance_last_frame": "perceptual distance at the last frame",
    "lpips": "LPIPS (lower is better)",
    "lpips_last_frame": "LPIPS at the last frame",
}
"""The scores of a world model that are shown beside their baselines. Any other key is listed as it is."""
COLUMNS = {
    "": "this model",
    "_repeat_first_frame": "first frame repeated",
    "_mean_picture": "mean training picture",
    "_wrong_controls": "this model with another episode's controls",
    "_vae": "true frames through the VAE (the ceiling)",
}
SHORT_CARD_ROWS = 20
"""The logged metrics come first, and a policy's report adds some hundreds."""
_LISTING_HEADER = ("key", "value")
_CONDITIONS = ("horizon_seconds", "clips", "episodes", "truth_is_source_video")
_INTERVAL_ENDS = ("_low", "_high")


def scores_section(record: ScoreRecord | None) -> list[str]:
    if record is None:
        return [
            "## Scores",
            "**This model is untested:** no result of `litloom test` on exactly these weights was at hand when it was "
            "exported. To test it, and to export it again with the scores on its card, run these commands. `DATA` is "
            "its data, which for a world model is a cache of latents. Leave that flag out if it reads no files.",
            fenced(
                "sh",
                [
                    "litloom test --ckpt_path MODEL --data.path DATA --trainer.default_root_dir tested",
                    "litloom export --ckpt MODEL --scores tested --out NEW",
                ],
            ),
        ]
    numbers = {key: value for key, value in record.scores.items() if isinstance(value, int | float)}
    blocks = ["## Scores", " ".join(_how_measured(record, numbers))]
    if record.verdict:
        blocks += _rollout_scores(record.verdict, numbers)
    elif numbers:
        rows = _rows(numbers)
        blocks.append(table(_LISTING_HEADER, rows[:SHORT_CARD_ROWS]))
        if len(rows) > SHORT_CARD_ROWS:
            blocks.append(f"The other scores are in `{SCORE_RECORD_FILE}`.")
    return blocks


def _how_measured(record: ScoreRecord, numbers: Mapping[str, float]) -> list[str]:
    sentences = ["`litloom test` measured these scores on exactly these weights."]
    if record.on_validation:
        sentences.append(
            "**It scored the validation data, which chooses the best checkpoint, so they are optimistic.**"
        )
    if record.on_new_episodes:
        sentences.append("**It scored other data than that described above,** in part or in whole.")
    elif record.on_new_episodes is not None and not record.on_validation:
        sentences.append("It scored data that was held out from both training and validation.")
    if record.changed_settings:
        flags = ", ".join(_flag(name, value) for name, value in record.changed_settings.items())
        sentences.append(f"**It did not run with the model's own settings alone:** it was given {flags}.")
    if numbers.get("truth_is_source_video", 1) < 1:
        sentences.append("**The source video was missing,** so the VAE's decoded latents stood in for the true frames.")
    if any(_has_interval(numbers, key) for key in numbers):
        sentences.append("Brackets hold 95% bootstrap intervals.")
    return sentences


def _flag(name: str, value: str | None) -> str:
    if value is None:
        return f"another {code(name)}"
    return code(f"{name} {value}")


def groups_of(scores: Mapping[str, Any]) -> list[str]:
    """Return the prefixes under which rollouts were scored: none for all together, and each data set's or camera's."""
    return sorted(key.removesuffix("psnr") for key in scores if key == "psnr" or key.endswith("/psnr"))


def _rollout_scores(verdict: str, numbers: Mapping[str, float]) -> list[str]:
    blocks = []
    shown: set[str] = set()
    groups = groups_of(numbers)
    for prefix in groups:
        if prefix:
            blocks.append(f"### Scores of {code(prefix.removesuffix('/'))}")
        elif len(groups) > 1:
            blocks.append("### Overall scores")
        if f"{prefix}horizon_seconds" in numbers:
            blocks.append(_what_was_generated(numbers, prefix))
        blocks.append(_comparison(numbers, prefix))
        shown.update(f"{prefix}{name}" for name in _CONDITIONS)
        for metric in COMPARED:
            shown.update(f"{prefix}{metric}{suffix}" for suffix in COLUMNS)
    for key in list(shown):
        shown.update(f"{key}{end}" for end in _INTERVAL_ENDS)
    others = {key: value for key, value in numbers.items() if key not in shown}
    if others:
        blocks += ["### Further scores", table(_LISTING_HEADER, _rows(others))]
    blocks += ["### Verdict", "The test ended with this verdict. Its advice is for whoever trains the model."]
    blocks += [f"> “{plain(line)}”" for line in verdict.splitlines() if line]
    return blocks


def _what_was_generated(numbers: Mapping[str, float], prefix: str) -> str:
    clips = counted(int(numbers[f"{prefix}clips"]), "clip")
    episodes = int(numbers.get(f"{prefix}episodes", 0))
    if episodes:
        clips += f" of {counted(episodes, 'episode')}"
    seconds = numbers[f"{prefix}horizon_seconds"]
    text = f"The model generated {clips}, for up to {seconds:.3g} s from a true start and with the true controls."
    if episodes == 1:
        text += " One episode is too few for an interval."
    return text


def _comparison(numbers: Mapping[str, float], prefix: str) -> str:
    metrics = [metric for metric in COMPARED if f"{prefix}{metric}" in numbers]
    suffixes = [suffix for suffix in COLUMNS if any(f"{prefix}{metric}{suffix}" in numbers for metric in metrics)]
    rows = []
    for metric in metrics:
        style = ".1f" if metric == "psnr" else ".3f"
        cells = [_cell(numbers, f"{prefix}{metric}{suffix}", style) for suffix in suffixes]
        rows.append([COMPARED[metric], *cells])
    return table(["score", *(COLUMNS[suffix] for suffix in suffixes)], rows)


def _rows(numbers: Mapping[str, float]) -> list[list[str]]:
    """Return a row for every key, with each interval beside its score."""
    interval_ends: set[str] = set()
    for key in numbers:
        if _has_interval(numbers, key):
            interval_ends.update(f"{key}{end}" for end in _INTERVAL_ENDS)
    rows = []
    for key, value in numbers.items():
        if key not in interval_ends:
            style = "," if isinstance(value, int) else ".4g"
            rows.append([code(key), _cell(numbers, key, style)])
    return rows


def _has_interval(numbers: Mapping[str, float], key: str) -> bool:
    return all(f"{key}{end}" in numbers for end in _INTERVAL_ENDS)


def _cell(numbers: Mapping[str, float], key: str, style: str) -> str:
    if key not in numbers:
        return ""
    text = format(numbers[key], style)
    if not _has_interval(numbers, key):
        return text
    low = format(numbers[f"{key}_low"], style)
    high = format(numbers[f"{key}_high"], style)
    return f"{text} ({low} to {high})"
