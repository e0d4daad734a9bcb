"""Teacher forcing: predicting each chunk of a clip from the known frames before it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ..batch import Frames
from ..context.chunks import Chunking
from ..networks.interface import ClipLayout, WorldNetwork
from ..networks.state import State
from .backward_sweep import states_last_to_first

Predict = Callable[[Frames], Tensor]
"""Returns the network's output for some noisy frames, given all that comes before them."""
OfFrames = Callable[[slice, Predict], Tensor]
"""Computes something, such as a loss, of these frames of the clip."""


@dataclass(frozen=True)
class TeacherForcing:
    """Takes a network through a clip, layer by layer or chunk by chunk.

    Attributes:
        network: The network.
        chunking: The chunks, and which earlier frames each of them sees.
        context: The whole clip, as later chunks see it.
        given: Chunks that lie within this many first frames are not predicted.
        layerwise: Whether to run the whole clip at once, if the network can.
    """

    network: WorldNetwork
    chunking: Chunking
    context: Frames
    given: int
    layerwise: bool = False

    def predicted_chunks(self) -> list[slice]:
        return [chunk for chunk in self.chunking.cut(self.context.length) if chunk.stop > self.given]

    def map(self, function: OfFrames) -> Iterator[Tensor]:
        """Apply the function to each predicted part of the clip, in order and with one autograd graph."""
        if self._goes_layerwise():
            yield self._layerwise(function)
        else:
            yield from self._by_chunk(function, self.chunking.states(self.network, self.context))

    def map_in_parts(self, function: OfFrames) -> Iterator[Tensor]:
        """Like `map`, but a long clip fits in memory. The caller must backpropagate each part before the next."""
        # A retrieved state is built anew for each chunk, so its graph is freed with that chunk's.
        if self._goes_layerwise() or self.chunking.retrieval is not None:
            yield from self.map(function)
        else:
            yield from self._by_chunk(function, states_last_to_first(self.network, self.chunking, self.context))

    def _by_chunk(self, function: OfFrames, states: Iterator[tuple[slice, State | None]]) -> Iterator[Tensor]:
        for chunk, state in states:
            if chunk.stop > self.given:
                result = function(chunk, partial(self.network.predict, state))
                del state  # The backward sweep frees each chunk's state and its gradients as it goes.
                yield result

    def _goes_layerwise(self) -> bool:
        return self.layerwise and self.network.runs_layerwise and self.chunking.retrieval is None

    def _layerwise(self, function: OfFrames) -> Tensor:
        chunks = self.chunking.cut(self.context.length)
        first_noisy = len(chunks) - len(self.predicted_chunks())
        layout = ClipLayout(chunks, first_noisy, self.chunking.window)
        return function(layout.noisy, partial(self.network.predict_clip, self.context, layout=layout))
