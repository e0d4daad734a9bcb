"""How well a cache's latents decode to the frames that they were made from."""

from collections.abc import Sequence

import numpy as np
import torch

from ...lit_models.encoding import Codec
from ...lit_models.video_vae import psnr
from ...lit_models.world.inference.decoding import FrameDecoder
from .cache import Cache
from .source_video import SourceVideo

PIXELS = 2**18
MOST_LATENTS = 32
"""Limits on the evaluated sample, so that decoding it costs little compared with encoding the cache."""


@torch.no_grad()
def reconstruction_psnr(codec: Codec, cache: Cache, episodes: Sequence[int], device: torch.device) -> tuple[float, int]:
    """Return the mean PSNR, as in VAE validation, of frames sampled across these episodes, and the frame count."""
    origin = cache.origin()
    cameras = origin.cameras
    codec = codec.to(device).for_views(cameras.separate_views)
    truth = SourceVideo(origin, {episodes[-1]: 1})
    clip_latents = 2 if origin.causal else 1  # A causal VAE's first latent is a special case, so decode a second too.
    height, width = truth.size
    clip_pixels = origin.pictures(clip_latents) * height * width
    count = int(np.clip(PIXELS // clip_pixels, 1, MOST_LATENTS))
    scores = []
    scored = set()
    rng = np.random.default_rng(0)
    for share in (np.arange(count) + 0.5) / count:
        episode = episodes[int(share * len(episodes))]
        latents = cache.latents(episode)
        start = 0
        if not origin.causal:
            start = int(rng.integers(len(latents)))
        if (episode, start) in scored:
            continue
        scored.add((episode, start))
        stop = min(start + clip_latents, len(latents))
        decoder = FrameDecoder(codec, origin.causal)
        decoded = decoder(torch.tensor(latents[None, start:stop], device=device))[0]
        original = torch.cat(list(truth.frames(episode, start, stop))).to(device)
        # Each frame is scored as a video, whose frames are the pictures that the VAE encoded alone.
        ours = torch.stack(decoded.chunk(cameras.separate_views, dim=-1), dim=2)
        theirs = torch.stack(original.chunk(cameras.separate_views, dim=-1), dim=2)
        scores += psnr(ours, theirs, cameras.tiled_views).tolist()
    return float(np.mean(scores)), len(scores)
