"""Passes over a clip chunk by chunk, each chunk against the cached keys and values of those before it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..core.precision import no_autocast
from .batch import Controls, Memory

ChunkLoss = Callable[[slice, Sequence[Memory]], Tensor]
"""Runs the noisy chunk of these frames against this memory, and returns its loss."""


@dataclass(frozen=True)
class Chunking:
    """How a clip is cut, and what each chunk remembers. Training and sampling share it.

    Attributes:
        size: Frames in a chunk; the last may be short.
        window: How many of the latest chunks are remembered, or None for all.
        lone_first_frame: Frame 0 is a chunk of its own, which is always given.
        clean_timestep: The timestep of given and remembered frames.
    """

    size: int
    window: int | None
    lone_first_frame: bool = False
    clean_timestep: float = 0.0

    def cut(self, frames: int) -> list[slice]:
        starts = [0, *range(1 if self.lone_first_frame else self.size, frames, self.size)]
        return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], frames], strict=True)]

    def visible(self, earlier: Sequence[Memory]) -> list[Memory]:
        """What the chunk after `earlier` attends to."""
        return list(earlier if self.window is None else earlier[-self.window :])

    def remember(self, network: nn.Module, clean: Tensor, controls: Controls, earlier: Sequence[Memory]) -> Memory:
        """The clean pass of one chunk [B,T,C,H,W]."""
        timestep = torch.full(clean.shape[:2], self.clean_timestep, device=clean.device)
        return Memory(network(clean, timestep, controls, self.visible(earlier), remember=True), controls)


def chunk_losses(
    network: nn.Module, chunking: Chunking, clean: Tensor, controls: Controls, loss_of: ChunkLoss
) -> Iterator[Tensor]:
    """Each chunk's loss, first to last, for evaluation."""
    memory: list[Memory] = []
    for frames in chunking.cut(clean.shape[1]):
        if frames.start > 0 or not chunking.lone_first_frame:
            yield loss_of(frames, memory)
        if frames.stop < clean.shape[1]:
            chunk = chunking.remember(network, clean[:, frames], controls.frames(frames), memory)
            memory = chunking.visible([*memory, chunk])


def backpropagate_chunks(
    network: nn.Module,
    chunking: Chunking,
    clean: Tensor,
    controls: Controls,
    loss_of: ChunkLoss,
    backward: Callable[[Tensor], None],
) -> Tensor:
    """Backpropagate the sum of all chunks' losses exactly, holding at most two chunks' graphs. Return that sum.

    A sweep forward without gradients caches each clean chunk's keys and values. The walk back runs each noisy chunk
    and its backward pass, which leaves gradients on the cache. When a chunk's turn comes all its readers have run,
    so its clean pass is repeated and those gradients are pushed into it. The cost grows with the clip's length;
    encoding the memory anew for each chunk would multiply it by the window's.
    """
    chunks = chunking.cut(clean.shape[1])
    cache: list[Memory] = []

    def clean_pass(index: int) -> list[Tensor]:
        frames = chunks[index]
        return chunking.remember(network, clean[:, frames], controls.frames(frames), cache).keys_values

    def open_window() -> None:
        # Left to autograd, a gradient would be a view that keeps the whole window's gradient alive.
        for tensor in (t for chunk in chunking.visible(cache) for t in chunk.keys_values if t.grad is None):
            tensor.requires_grad_().grad = torch.zeros_like(tensor)

    # The last clean chunk is the first that the walk back needs, so it keeps its graph and runs only once.
    graph: list[Tensor] = []
    for index in range(len(chunks) - 1):
        keep = index == len(chunks) - 2
        if keep:
            open_window()
        with torch.set_grad_enabled(keep):
            graph = clean_pass(index)
        cache.append(Memory([tensor.detach() for tensor in graph], controls.frames(chunks[index])))

    total = clean.new_zeros(())
    for index in reversed(range(len(chunks))):
        gathered = [tensor.grad for tensor in cache.pop().keys_values] if index < len(cache) else None
        open_window()
        if gathered is not None:
            graph = graph or clean_pass(index)
            live = [pair for pair in zip(graph, gathered, strict=True) if pair[0].requires_grad]
            with no_autocast(clean.device):
                torch.autograd.backward([tensor for tensor, _ in live], [gradient for _, gradient in live])
            graph = []
        if index > 0 or not chunking.lone_first_frame:
            loss = loss_of(chunks[index], chunking.visible(cache))
            backward(loss)
            total = total + loss.detach()
    return total
