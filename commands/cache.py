"""Encode a data set's frames and controls into a cache, which `fit --config world/...` trains on."""

import re
from argparse import ArgumentTypeError

from lightning.pytorch import Trainer

from ..callbacks.cache_writer import CacheWriter
from ..datamodules.episodes import EpisodeDataModule
from ..lit_models import LatentEncoder
from .reporting import Parser

MAX_EPISODE = 10**7


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def numbers(text: str) -> list[int]:
    """A comma list of numbers and ranges, such as `0,3,10-19`."""
    found: set[int] = set()
    for part in names(text) or [text]:
        match = re.fullmatch(r"([0-9]{1,7})(?:\s*-\s*([0-9]{1,7}))?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ArgumentTypeError(f"{part!r} is neither a number below {MAX_EPISODE:,} nor a range such as 10-19")
        found.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(found)


def parser() -> Parser:
    flags = Parser("cache", __doc__)
    add = flags.add_argument
    add("--what", required=True, choices=["latents"], help="what to encode")
    add("--dataset-root", help="a LeRobot data set, a video or a folder of videos (default: the built-in room)")
    add("--out", required=True, help="the cache folder; a second run adds only what is new or changed")
    add("--vae", required=True, help="a VideoVAE checkpoint")
    add("--views", type=names, help="one camera, or a comma list of up to four for a composite")
    add("--episodes", type=numbers, help="a comma list, with ranges such as 10-19 (default: all)")
    add("--action-key", type=names, help="the action's column, or a comma list (default: action, or all action.*)")
    add("--mode", choices=["frames", "clip"], default="frames", help="each frame alone (default), or causally")
    add("--height", type=int, default=160, help="of the encoded picture (default: 160)")
    add("--width", type=int, default=320, help="of the encoded picture (default: 320)")
    add("--batch", type=int, default=16, help="frames encoded at once (default: 16)")
    return flags


def run(command: str, args: list[str]) -> None:
    flags = parser().parse_args(args)
    data = EpisodeDataModule(
        flags.dataset_root,
        flags.views,
        flags.episodes,
        flags.height,
        flags.width,
        flags.mode,
        flags.batch,
        flags.action_key,
    )
    settings = data.settings()
    print(f"Views: {', '.join(data.views)}. Actions: {', '.join(settings.get('action_keys', [])) or 'no columns'}.")
    writer = CacheWriter(flags.out)
    trainer = Trainer(
        devices=1, callbacks=[writer], logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.predict(LatentEncoder(flags.vae), datamodule=data, return_predictions=False)
    kept = len(data.episodes) - len(writer.written)
    print(f"Encoded {len(writer.written)} episode(s) into {flags.out}, and kept {kept} that were current.")
