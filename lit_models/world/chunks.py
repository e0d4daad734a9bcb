"""Passes over a clip chunk by chunk, each chunk against the keys and values of clean frames before it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..core.precision import no_autocast
from .batch import Controls, KVCache, take
from .retrieval import Retrieval

KEPT_GRAPHS = 2
"""Each saves one clean pass, and costs a chunk's activations."""

ChunkLoss = Callable[[slice, Sequence[KVCache]], Tensor]
"""Runs the noisy chunk of these frames against this KV cache, and returns its loss."""


class Context(NamedTuple):
    """The frames that later chunks are conditioned on: latents [B,T,C,H,W], timesteps [B,T] and controls.

    The first `given` frames of every sample are known to be given, so no chunk among them is predicted.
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
        """The clean pass over some frames, or all. If they are several `chunks`, each sees only those before it."""
        latents, timestep, controls, _ = self if which is None else self.frames(which)
        return KVCache(network(latents, timestep, controls, earlier, remember=True, chunks=chunks), controls)


@dataclass(frozen=True)
class Chunking:
    """How a clip is cut, and what each chunk remembers. Training and sampling share it.

    Attributes:
        size: Frames in a chunk; the last may be short.
        window: How many of the latest chunks are remembered, or None for all.
        lone_first_frame: Frame 0 is a chunk of its own, which is always given.
        retrieval: If given, it chooses the memory instead of `window`.
    """

    size: int
    window: int | None
    lone_first_frame: bool = False
    retrieval: Retrieval | None = None

    def size_at(self, start: int) -> int:
        """The length of a whole chunk that begins at this frame."""
        return 1 if self.lone_first_frame and start == 0 else self.size

    def cut(self, frames: int) -> list[slice]:
        starts = [0, *range(1 if self.lone_first_frame else self.size, frames, self.size)]
        return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], frames], strict=True)]

    def visible(self, earlier: Sequence[KVCache]) -> list[KVCache]:
        """What the chunk after `earlier` attends to."""
        return list(earlier if self.window is None else earlier[-self.window :])

    def with_kv_cache(self, network: nn.Module, context: Context) -> Iterator[tuple[slice, list[KVCache]]]:
        """Each chunk in order, with what it attends to. It is read from `context` when the next is asked for."""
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
        """What the next chunk attends to, in a clip that grows as it goes.

        Args:
            network: Encodes what is new.
            kv_cache: What the latest chunk attended to.
            context: What `extended` made of the chunks so far, or None before the first.
            upcoming: The next chunk's controls.
            frames: Its length.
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
        context, w2c = context.followed_by(latest), latest.controls.w2c
        is_whole = w2c is not None and w2c.shape[1] == self.size and context.controls.w2c is not None
        kept = self.retrieval.kept(context.controls.w2c, self.cut(context.timestep.shape[1])) if is_whole else None  # type: ignore[arg-type]
        return context if kept is None else context.frames(kept)

    def predicts(self, frames: slice, context: Context) -> bool:
        return frames.stop > max(context.given, self.lone_first_frame)

    def retrieved(self, network: nn.Module, context: Context, chunks: list[slice]) -> list[KVCache]:
        """The KV cache for the last of these chunks, chosen by view overlap. Only its cameras need be known."""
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
    # Retrieved memory is rebuilt for each chunk, as in sampling, so its graph simply ends with that chunk's.
    losses = _losses_last_to_first if chunking.retrieval is None else chunk_losses
    total = context.latents.new_zeros(())
    for loss in losses(network, chunking, context, loss_of):
        backward(loss)
        total = total + loss.detach()
    return total


def _losses_last_to_first(
    network: nn.Module, chunking: Chunking, context: Context, loss_of: ChunkLoss
) -> Iterator[Tensor]:
    """Exact gradients through a rolling cache, holding at most three chunks' graphs. Backpropagate each loss at once.

    A sweep forward without gradients caches each clean chunk's keys and values. The walk back runs each noisy chunk,
    whose backward pass leaves gradients on the cache. When a chunk's turn comes all its readers have run, so its clean
    pass is repeated and those gradients are pushed into it. The cost grows with the clip's length; encoding the memory
    anew for each chunk would multiply it by the window's.
    """
    chunks = chunking.cut(context.latents.shape[1])
    cache: list[KVCache] = []

    def clean_pass(index: int) -> list[Tensor]:
        return context.encode(network, chunks[index], chunking.visible(cache)).keys_values

    def open_window() -> None:
        # Left to autograd, a gradient would be a view that keeps the whole window's gradient alive.
        for tensor in (t for chunk in chunking.visible(cache) for t in chunk.keys_values if t.grad is None):
            tensor.requires_grad_().grad = torch.zeros_like(tensor)

    def push(outputs: list[Tensor], cached: KVCache) -> None:
        live = [(output, t.grad) for output, t in zip(outputs, cached.keys_values, strict=True) if output.requires_grad]
        with no_autocast(context.latents.device):
            torch.autograd.backward([output for output, _ in live], [gradient for _, gradient in live])

    # The last clean chunks are the first that the walk back needs, so they keep their graphs and run only once.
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
