"""Run the whole chain: train a VAE, cache the latents, train the world model, and roll out a held-out episode."""

import shlex
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..datamodules.cache import time_stride
from ..datamodules.sources import open_source
from ..lit_models.core.atomic import atomic_write
from ..lit_models.world.cameras import label_name
from . import cache, rollout, train
from .reporting import Parser

ROOM_EPISODES = {"tiny": 8, "demo": 2000}
SIDE = {"tiny": 32, "demo": 64}
"""The side that a data set is cached at. The room's is always 32."""
PREVIEW_SIDE, PREVIEW_LATENTS = 128, 65


def parser() -> Parser:
    flags = Parser("demo", __doc__)
    add = flags.add_argument
    add("--out", type=Path, default=Path("runs/demo"), help="gets vae/, cache/, world/ and rollout.mp4 (runs/demo)")
    add("--preset", choices=list(SIDE), default="demo", help="demo (default) learns in minutes; tiny takes seconds")
    add(
        "--dataset-root", type=Path, help="a LeRobot data set, a video or a folder of videos (default: a built-in room)"
    )
    return flags


def run(command: str, args: list[str]) -> None:
    """Each stage resumes, so the same command continues a demo that was stopped."""
    flags = parser().parse_args(args)
    out, preset, root = flags.out, flags.preset, flags.dataset_root
    side = 32 if root is None else SIDE[preset]
    vae_data: list[object] = []
    episodes: list[object] = ["--episodes", f"0-{ROOM_EPISODES[preset] - 1}", "--mode", "clip", "--batch", 64]
    if root is not None:
        source = open_source(root)
        source.require_views([])
        view = source.available_views()[0]
        present = [episode for episode in source.lengths if source.has(episode, view)]
        vae_data = ["--data.path", root, "--data.views", view]
        episodes = ["--dataset-root", root, "--views", view]
        if len(present) < len(source.lengths):
            episodes += ["--episodes", ",".join(map(str, present))]

    def fit(pipeline: str, folder: str) -> list[object]:
        config = f"{pipeline}/{preset}"
        return ["fit", "--config", config, "--trainer.default_root_dir", out / folder, "--ckpt_path", "last"]

    vae, world = (out / folder / "checkpoints" / "last.ckpt" for folder in ("vae", "world"))
    size = ["--height", side, "--width", side]
    stages = [
        (train, [*fit("video_vae", "vae"), *vae_data]),
        (cache, ["cache", "--what", "latents", *episodes, *size, "--vae", vae, "--out", out / "cache"]),
        (train, [*fit("world", "world"), "--data.path", out / "cache"]),
        (rollout, ["rollout", "--ckpt", world, "--out", out / "rollout.mp4"]),
    ]
    for number, (module, words) in enumerate(stages, 1):
        name, *stage_args = map(str, words)
        print(f"\n[{number}/{len(stages)}] litloom {shlex.join([name, *stage_args])}", flush=True)
        module.run(name, stage_args)
    write_preview(rollout.Rollout(world), out / "preview.gif")
    print(f"\n{out / 'preview.gif'} shows it enlarged, beside the truth.")
    if preset == "tiny":
        print("The tiny preset only shows that every part runs, so expect a blur. --preset demo learns.")


def write_preview(model: rollout.Rollout, path: Path) -> None:
    """An animation of the first held-out episode: generated and true, with the camera's command underneath."""
    episode = model.default_episode()
    batch = model.episode(episode)
    latents = min(batch["i2v_mask"].shape[1], PREVIEW_LATENTS)
    actions, stride = model.store[episode].get("action"), time_stride(model.origin)
    font, side, margin = ImageFont.load_default(13), PREVIEW_SIDE, 24
    pairs = zip(model.generate(batch, latents), model.truth(episode, latents), strict=True)
    pictures = []
    for frame, pair in enumerate(pairs):
        picture = Image.new("RGB", (2 * side, side + 2 * margin), "white")
        picture.paste(Image.fromarray(np.hstack(pair)).resize((2 * side, side), Image.Resampling.NEAREST), (0, margin))
        draw = ImageDraw.Draw(picture)
        draw.line([(side, margin), (side, margin + side)], "white", 2)
        for column, title in enumerate(("generated", "truth")):
            draw.text(((column + 0.5) * side, margin / 2), title, "black", font, "mm")
        if actions is not None and actions.ndim == 1:
            command = label_name(int(actions[-(-frame // stride)])) if frame else "given frame"
            draw.text((side, side + 1.5 * margin), command, "black", font, "mm")
        pictures.append(picture.quantize(64, Image.Quantize.MAXCOVERAGE, kmeans=8))
    with atomic_write(path) as file:
        pictures[0].save(file, "GIF", save_all=True, append_images=pictures[1:], duration=1000 / model.fps, loop=0)
