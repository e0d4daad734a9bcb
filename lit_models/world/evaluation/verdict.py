"""A test's metrics in words: whether the model beats each baseline, what limits it, and what to change."""

from collections.abc import Mapping, Sequence

from .scoring import camera_key

BASELINES = {
    "psnr_repeat_first_frame": "repeating the first frame",
    "psnr_mean_picture": "the mean training picture",
    "psnr_wrong_controls": "its own rollout under wrong controls",
}
STILL_PICTURES = ("psnr_repeat_first_frame", "psnr_mean_picture")
NOISE_DB = 0.3
"""Two runs of the same config differ by about this much, so a smaller margin counts as a tie."""
NEAR_CEILING_DB = 3.0
"""Within this margin of the VAE's own PSNR, the VAE causes at least half of the squared error."""
STILL_DB = 35.0
"""If repeating the first frame reaches this PSNR, the clip has almost no motion."""


def verdict(scores: Mapping[str, float], seconds: float, has_poses: bool = False, views: Sequence[str] = ()) -> str:
    """Summarise the test's mean metrics, `scores`, whose keys have no `test/` prefix."""
    psnr = scores["psnr"]
    outcomes: dict[str, list[str]] = {"beats": [], "ties with": [], "loses to": []}
    for key in BASELINES:
        if key not in scores:
            continue
        margin = psnr - scores[key]
        if margin >= NOISE_DB:
            outcome = "beats"
        elif margin <= -NOISE_DB:
            outcome = "loses to"
        else:
            outcome = "ties with"
        outcomes[outcome].append(f"{BASELINES[key]} ({scores[key]:.1f} dB)")
    compared = "; it ".join(f"{outcome} {_listed(names)}" for outcome, names in outcomes.items() if names)
    text = f"Over {seconds:.3g} s the model scores {psnr:.1f} dB. It {compared}."
    if "resnet_distance" in scores:
        ours = scores["resnet_distance"]
        still = scores["resnet_distance_repeat_first_frame"]
        comparison = "better" if ours < still else "no better"
        text += f" Its perceptual distance is {ours:.2f}, {comparison} than the repeated frame's {still:.2f}."
    text += _cameras(scores, views)
    if has_poses:
        text += _returns(scores)
    return f"{text} {_bound(scores)}"


def _best_still(scores: Mapping[str, float], keys: Sequence[str] = STILL_PICTURES) -> float:
    return max(scores[key] for key in keys if key in scores)


def _cameras(scores: Mapping[str, float], views: Sequence[str]) -> str:
    """Compare each camera that was scored on its own with the better of its two still pictures."""
    results = []
    unbeaten = []
    for view in views:
        if camera_key(view, "psnr") not in scores:
            continue
        psnr = scores[camera_key(view, "psnr")]
        still = _best_still(scores, [camera_key(view, key) for key in STILL_PICTURES])
        results.append(f"{view} {psnr:.1f} dB against {still:.1f}")
        if psnr - still < NOISE_DB:
            unbeaten.append(view)
    if not results:
        return ""
    text = f" Each camera beside its best still picture: {'; '.join(results)}."
    if unbeaten:
        text += f" It does not beat a still picture of {_listed(unbeaten)}."
    return text


def _returns(scores: Mapping[str, float]) -> str:
    if not scores.get("truth_is_source_video", 1):
        return " Memory is not scored without the source video."
    if "psnr_return" not in scores:
        return " No scored clip returns to its first view, so memory is not scored; longer --data.val_clip_frames may."
    if "psnr_return_window" in scores:
        off = f" and {scores['psnr_return_window']:.1f} dB with retrieval off"
    else:
        off = ""
    return (
        f" Back at its first view it scores {scores['psnr_return']:.1f} dB, against "
        f"{scores['psnr_return_repeat']:.1f} dB for the first frame{off}."
    )


def _listed(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    return f"{', '.join(names[:-1])} and {names[-1]}"


def _bound(scores: Mapping[str, float]) -> str:
    psnr = scores["psnr"]
    repeated = scores["psnr_repeat_first_frame"]
    ceiling = scores.get("psnr_vae", float("inf"))
    still = _best_still(scores)
    better_vae = (
        "train the VAE on the cache's pictures (--config video_vae/robot, with the cache's --data.views, "
        "--data.layout, --data.height and --data.width) or for more --trainer.max_steps, and cache again"
    )
    more_motion = "raise --data.horizon_seconds, and train with a larger --data.frame_stride"
    if ceiling < still + NOISE_DB:
        if repeated > STILL_DB:
            also = f" Little moves in these clips, so also {more_motion}."
        else:
            also = ""
        return f"No model could win, since the VAE alone scores only {ceiling:.1f} dB: {better_vae}.{also}"
    if repeated > STILL_DB and psnr < repeated + NOISE_DB:
        return f"Almost nothing moves in these clips: {more_motion}."
    if ceiling < psnr + NEAR_CEILING_DB:
        return f"The VAE bounds it, at {ceiling:.1f} dB: {better_vae}."
    if psnr < scores.get("psnr_wrong_controls", -float("inf")) + NOISE_DB:
        return (
            "It does not follow its controls: train for more --trainer.max_steps or on more episodes, and check that "
            "the cache's --action-key names what moves the robot."
        )
    room = f", not the VAE ({ceiling:.1f} dB)" if "psnr_vae" in scores else ""
    if "psnr_wrong_controls" not in scores:
        return f"The data has no controls to say what happens next, and that bounds it{room}: record actions too."
    return f"The world model bounds it{room}: train for more --trainer.max_steps, or on more episodes."
