"""Running a clip chunk by chunk, with each chunk attending to the KV cache of the clean frames before it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...core.precision import no_autocast
from ..batch import Controls, KVCache, take
from .retrieval import Retrieval

KEPT_GRAPHS = 2
"""How many clean chunks keep their autograd graph. Each saves one forward pass, and costs a chunk's activations."""

ChunkLoss = Callable[[slice, Sequence[KVCache]], Tensor]
"""Runs the noisy chunk of these frames against this KV cache, and returns its loss."""


class Context(NamedTuple):
    """The frames that later chunks are conditioned on: latents [B,T,C,H,W], timesteps [B,T] and controls.

    The first `given` frames of every sample are conditioning frames, so chunks that lie within them are not predicted.
    """

    latents: Tensor
    timestep: Tensor
    controls: Controls
    given: int = 0

    def followed_by(self, later: "Context") -> "Context":
        latents, timestep = (torch.cat(pair, dim=1) for pair in zip(self[:2], later[:2], strict=True))
        return Context(latents, timestep, self.controls.followed_by(later.controls))

    def frames(self, which: slice | Tensor) -> "Context":
        return Context(take(self.latents, which), take(self.timestep, which), self.controls.frames(which))

    def encode(
        self, network: nn.Module, which: slice | Tensor | None, earlier: Sequence[KVCache], chunks: Sequence[int] = ()
    ) -> KVCache:
        """Build the KV cache of some clean frames, or of all. With several `chunks`, attention is block-causal."""
        latents, timestep, controls, _ = self if which is None else self.frames(which)
        return KVCache(network(latents, timestep, controls, earlier, remember=True, chunks=chunks), controls)


@dataclass(frozen=True)
class Chunking:
    """How a clip is split into chunks, and which earlier frames each attends to. Training and sampling share it.

    Attributes:
        size: Frames in a chunk; the last may be short.
        window: How many of the latest chunks stay in the KV cache, or None for all.
        lone_first_frame: Whether frame 0 is a chunk of its own, which is always a conditioning frame.
        retrieval: If given, it selects the frames in the KV cache, and `window` is not used.
    """

    size: int
    window: int | None
    lone_first_frame: bool = False
    retrieval: Retrieval | None = None

    def size_at(self, start: int) -> int:
        """The length of a whole chunk that begins at this frame."""
        if self.lone_first_frame and start == 0:
            return 1
        return self.size

    def cut(self, frames: int) -> list[slice]:
        starts = [0, *range(1 if self.lone_first_frame else self.size, frames, self.size)]
        return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], frames], strict=True)]

    def visible(self, earlier: Sequence[KVCache]) -> list[KVCache]:
        """Return the part of the KV cache `earlier` that lies within the next chunk's window."""
        return list(earlier if self.window is None else earlier[-self.window :])

    def with_kv_cache(self, network: nn.Module, context: Context) -> Iterator[tuple[slice, list[KVCache]]]:
        """Yield each chunk's frames and its KV cache. A chunk is encoded only when the next one is requested."""
        chunks = self.cut(context.timestep.shape[1])
        kv_cache: list[KVCache] = []
        for index, frames in enumerate(chunks):
            if index and self.retrieval is not None:
                kv_cache = self.retrieved(network, context, chunks[: index + 1])
            elif index:
                kv_cache = self.visible([*kv_cache, context.encode(network, chunks[index - 1], kv_cache)])
            yield frames, kv_cache

    def next_kv_cache(
        self, network: nn.Module, kv_cache: Sequence[KVCache], context: Context | None, upcoming: Controls, frames: int
    ) -> list[KVCache]:
        """Return the KV cache for the next chunk of a clip that is being generated.

        Args:
            network: The network that encodes the new frames.
            kv_cache: The KV cache that the latest chunk attended to.
            context: The result of `extended` for the chunks so far, or None before the first chunk.
            upcoming: The next chunk's controls.
            frames: The next chunk's length.
        """
        if context is None:
            return []
        if self.retrieval is None:
            return self.visible([*kv_cache, context.encode(network, None, kv_cache)])
        chunks = self.cut(context.latents.shape[1] + frames)
        return self.retrieved(network, context._replace(controls=context.controls.followed_by(upcoming)), chunks)

    def extended(self, context: Context | None, latest: Context) -> Context:
        """The context that later KV caches are made from. A rolling cache needs only the latest chunk."""
        if context is None or self.retrieval is None:
            return latest
        context = context.followed_by(latest)
        w2c = latest.controls.w2c
        is_whole = w2c is not None and w2c.shape[1] == self.size and context.controls.w2c is not None
        kept = self.retrieval.kept(context.controls.w2c, self.cut(context.timestep.shape[1])) if is_whole else None  # type: ignore[arg-type]
        if kept is None:
            return context
        return context.frames(kept)

    def predicts(self, frames: slice, context: Context) -> bool:
        return frames.stop > max(context.given, self.lone_first_frame)

    def retrieved(self, network: nn.Module, context: Context, chunks: list[slice]) -> list[KVCache]:
        """Build the last chunk's KV cache from frames retrieved by camera pose. Of that chunk, only poses are read."""
        assert self.retrieval is not None
        chosen, sizes = self.retrieval.choose(context.controls, chunks, self.size)
        return [context.encode(network, chosen, (), sizes)]


def chunk_losses(network: nn.Module, chunking: Chunking, context: Context, loss_of: ChunkLoss) -> Iterator[Tensor]:
    """Each chunk's loss, first to last."""
    for frames, kv_cache in chunking.with_kv_cache(network, context):
        if chunking.predicts(frames, context):
            yield loss_of(frames, kv_cache)


def backpropagate_chunks(
    network: nn.Module, chunking: Chunking, context: Context, loss_of: ChunkLoss, backward: Callable[[Tensor], None]
) -> Tensor:
    """Backpropagate each chunk's loss in turn, so that a long clip fits in memory. Return their sum."""
    # A retrieved KV cache is rebuilt for each chunk, as in sampling, so its graph is freed with that chunk's.
    if chunking.retrieval is None:
        losses = _losses_last_to_first
    else:
        losses = chunk_losses
    total = context.latents.new_zeros(())
    for loss in losses(network, chunking, context, loss_of):
        backward(loss)
        total = total + loss.detach()
    return total


def _losses_last_to_first(
    network: nn.Module, chunking: Chunking, context: Context, loss_of: ChunkLoss
) -> Iterator[Tensor]:
    """Yield the chunks' losses, last to first. The caller must backpropagate each one before taking the next.

    This gives exact gradients through a rolling KV cache, while holding the graphs of at most three chunks.

    A forward sweep without gradients caches each clean chunk's keys and values. The backward sweep then runs each noisy
    chunk, whose backward pass leaves gradients on the cache. Once every chunk that attends to a clean chunk has run,
    that chunk's clean pass is recomputed and those gradients are backpropagated through it. The cost is linear in the
    clip's length. Rebuilding the KV cache for each chunk would multiply it by the window size.
    """
    chunks = chunking.cut(context.latents.shape[1])
    cache: list[KVCache] = []

    def clean_pass(index: int) -> list[Tensor]:
        return context.encode(network, chunks[index], chunking.visible(cache)).keys_values

    def open_window() -> None:
        # Preallocate gradients. Autograd's would be views that keep the whole window's gradient alive.
        for tensor in (t for chunk in chunking.visible(cache) for t in chunk.keys_values if t.grad is None):
            tensor.requires_grad_().grad = torch.zeros_like(tensor)

    def push(outputs: list[Tensor], cached: KVCache) -> None:
        live = [(output, t.grad) for output, t in zip(outputs, cached.keys_values, strict=True) if output.requires_grad]
        with no_autocast(context.latents.device):
            torch.autograd.backward([output for output, _ in live], [gradient for _, gradient in live])

    # The backward sweep needs the last clean chunks first, so they keep their graphs and run only once.
    kept: dict[int, list[Tensor]] = {}
    for index in range(len(chunks) - 1):
        if keep := index >= len(chunks) - 1 - KEPT_GRAPHS:
            open_window()
        with torch.set_grad_enabled(keep):
            kept[index] = clean_pass(index)
        outputs = kept[index] if keep else kept.pop(index)
        cache.append(KVCache([tensor.detach() for tensor in outputs], context.controls.frames(chunks[index])))
        del outputs

    for index in reversed(range(len(chunks))):
        cached = cache.pop() if index < len(cache) else None
        open_window()
        if cached is not None:
            push(kept.pop(index, []) or clean_pass(index), cached)
            cached = None
        if chunking.predicts(chunks[index], context):
            yield loss_of(chunks[index], chunking.visible(cache))
