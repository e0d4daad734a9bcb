"""Passes over a clip chunk by chunk, each chunk against the keys and values of clean frames before it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..core.precision import no_autocast
from .batch import Controls, Memory, take
from .retrieval import Retrieval

KEPT_GRAPHS = 2
"""Each saves one clean pass, and costs a chunk's activations."""

ChunkLoss = Callable[[slice, Sequence[Memory]], Tensor]
"""Runs the noisy chunk of these frames against this memory, and returns its loss."""


class Past(NamedTuple):
    """A clip's frames as they enter memory: latents [B,T,C,H,W], timesteps [B,T] and controls.

    The first `given` frames of every sample are known to be given, so no chunk among them is predicted.
    """

    latents: Tensor
    timestep: Tensor
    controls: Controls
    given: int = 0

    def followed_by(self, later: "Past") -> "Past":
        latents, timestep = (torch.cat(pair, dim=1) for pair in zip(self[:2], later[:2], strict=True))
        return Past(latents, timestep, self.controls.followed_by(later.controls))

    def frames(self, which: slice | Tensor) -> "Past":
        return Past(take(self.latents, which), take(self.timestep, which), self.controls.frames(which))

    def remember(
        self, network: nn.Module, which: slice | Tensor, earlier: Sequence[Memory], chunks: Sequence[int] = ()
    ) -> Memory:
        """The clean pass over some frames. Where they are several `chunks`, each sees only those before it."""
        latents, timestep, controls, _ = self.frames(which)
        return Memory(network(latents, timestep, controls, earlier, remember=True, chunks=chunks), controls)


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

    def visible(self, earlier: Sequence[Memory]) -> list[Memory]:
        """What the chunk after `earlier` attends to."""
        return list(earlier if self.window is None else earlier[-self.window :])

    def with_memory(self, network: nn.Module, past: Past) -> Iterator[tuple[slice, list[Memory]]]:
        """Each chunk in order, with what it attends to. It is read from `past` when the next is asked for."""
        chunks = self.cut(past.timestep.shape[1])
        memory: list[Memory] = []
        for index, frames in enumerate(chunks):
            if index and self.retrieval is not None:
                memory = self.retrieved(network, past, chunks[: index + 1])
            elif index:
                memory = self.visible([*memory, past.remember(network, chunks[index - 1], memory)])
            yield frames, memory

    def next_memory(
        self, network: nn.Module, memory: Sequence[Memory], past: Past | None, upcoming: Controls, frames: int
    ) -> list[Memory]:
        """What the next chunk attends to, in a clip that grows as it goes.

        Args:
            network: Encodes what is new.
            memory: What the latest chunk attended to.
            past: What `extended` made of the chunks so far, or None before the first.
            upcoming: The next chunk's controls.
            frames: Its length.
        """
        if past is None:
            return []
        if self.retrieval is None:
            return self.visible([*memory, past.remember(network, slice(None), memory)])
        chunks = self.cut(past.latents.shape[1] + frames)
        return self.retrieved(network, past._replace(controls=past.controls.followed_by(upcoming)), chunks)

    def extended(self, past: Past | None, latest: Past) -> Past:
        """The frames that later memory is made from. A rolling cache needs only the latest chunk."""
        if past is None or self.retrieval is None:
            return latest
        past, w2c = past.followed_by(latest), latest.controls.w2c
        is_whole = w2c is not None and w2c.shape[1] == self.size and past.controls.w2c is not None
        kept = self.retrieval.kept(past.controls.w2c, self.cut(past.timestep.shape[1])) if is_whole else None  # type: ignore[arg-type]
        return past if kept is None else past.frames(kept)

    def predicts(self, frames: slice, past: Past) -> bool:
        return frames.stop > max(past.given, self.lone_first_frame)

    def retrieved(self, network: nn.Module, past: Past, chunks: list[slice]) -> list[Memory]:
        """The memory of the last of these chunks, chosen by view overlap. Of that chunk, `past` needs only cameras."""
        assert self.retrieval is not None
        chosen, sizes = self.retrieval.choose(past.controls, chunks, self.size)
        return [past.remember(network, chosen, (), sizes)]


def chunk_losses(network: nn.Module, chunking: Chunking, past: Past, loss_of: ChunkLoss) -> Iterator[Tensor]:
    """Each chunk's loss, first to last."""
    for frames, memory in chunking.with_memory(network, past):
        if chunking.predicts(frames, past):
            yield loss_of(frames, memory)


def backpropagate_chunks(
    network: nn.Module, chunking: Chunking, past: Past, loss_of: ChunkLoss, backward: Callable[[Tensor], None]
) -> Tensor:
    """Backpropagate each chunk's loss in turn, so that a long clip fits in memory. Return their sum."""
    # Retrieved memory is rebuilt for each chunk, as in sampling, so its graph simply ends with that chunk's.
    losses = _losses_last_to_first if chunking.retrieval is None else chunk_losses
    total = past.latents.new_zeros(())
    for loss in losses(network, chunking, past, loss_of):
        backward(loss)
        total = total + loss.detach()
    return total


def _losses_last_to_first(network: nn.Module, chunking: Chunking, past: Past, loss_of: ChunkLoss) -> Iterator[Tensor]:
    """Exact gradients through a rolling cache, holding at most three chunks' graphs. Backpropagate each loss at once.

    A sweep forward without gradients caches each clean chunk's keys and values. The walk back runs each noisy chunk,
    whose backward pass leaves gradients on the cache. When a chunk's turn comes all its readers have run, so its clean
    pass is repeated and those gradients are pushed into it. The cost grows with the clip's length; encoding the memory
    anew for each chunk would multiply it by the window's.
    """
    chunks = chunking.cut(past.latents.shape[1])
    cache: list[Memory] = []

    def clean_pass(index: int) -> list[Tensor]:
        return past.remember(network, chunks[index], chunking.visible(cache)).keys_values

    def open_window() -> None:
        # Left to autograd, a gradient would be a view that keeps the whole window's gradient alive.
        for tensor in (t for chunk in chunking.visible(cache) for t in chunk.keys_values if t.grad is None):
            tensor.requires_grad_().grad = torch.zeros_like(tensor)

    def push(outputs: list[Tensor], cached: Memory) -> None:
        live = [(output, t.grad) for output, t in zip(outputs, cached.keys_values, strict=True) if output.requires_grad]
        with no_autocast(past.latents.device):
            torch.autograd.backward([output for output, _ in live], [gradient for _, gradient in live])

    # The last clean chunks are the first that the walk back needs, so they keep their graphs and run only once.
    kept: dict[int, list[Tensor]] = {}
    for index in range(len(chunks) - 1):
        if keep := index >= len(chunks) - 1 - KEPT_GRAPHS:
            open_window()
        with torch.set_grad_enabled(keep):
            kept[index] = clean_pass(index)
        outputs = kept[index] if keep else kept.pop(index)
        cache.append(Memory([tensor.detach() for tensor in outputs], past.controls.frames(chunks[index])))
        del outputs

    for index in reversed(range(len(chunks))):
        cached = cache.pop() if index < len(cache) else None
        open_window()
        if cached is not None:
            push(kept.pop(index, []) or clean_pass(index), cached)
            cached = None
        if chunking.predicts(chunks[index], past):
            yield loss_of(chunks[index], chunking.visible(cache))
