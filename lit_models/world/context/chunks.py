"""Cutting a clip into chunks, and the network's state before each of them. Training and sampling share this."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..batch import Controls, Frames
from ..networks.interface import WorldNetwork
from ..networks.state import State
from .retrieval import Retrieval


@dataclass(frozen=True)
class Chunking:
    """How a clip is split into chunks, and which earlier frames each is predicted from.

    Attributes:
        size: Frames in a chunk; the last may be short.
        window: How many of the latest chunks stay in the network's state, or None for all.
        lone_first_frame: Whether frame 0 is a chunk of its own, which is always a conditioning frame.
        retrieval: If given, the state is built anew for each chunk from the frames that this selects, and `window` is
            not used.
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
        starts = [0, *range(self.size_at(0), frames, self.size)]
        stops = [*starts[1:], frames]
        return [slice(start, stop) for start, stop in zip(starts, stops, strict=True)]

    def slide(self, network: WorldNetwork, state: State | None, chunk: Frames) -> State:
        """Add a chunk to the state, and drop what leaves the window."""
        if isinstance(state, dict | list):  # A network that assigns to its items must not change the earlier state.
            state = state.copy()
        state = network.update(state, chunk)
        if self.window is None:
            return state
        return network.trim(state, self.window)

    def retrieve(self, network: WorldNetwork, clip: Frames, chunks: list[slice]) -> State:
        """Build the last chunk's state from frames retrieved by camera pose. Of that chunk, only poses are read."""
        assert self.retrieval is not None
        chosen, sizes = self.retrieval.choose(clip.controls, chunks, self.size)
        return network.update(None, clip.select(chosen)._replace(chunks=sizes))

    def states(self, network: WorldNetwork, clip: Frames) -> Iterator[tuple[slice, State | None]]:
        """Yield each chunk of a known clip, and the state before it."""
        chunks = self.cut(clip.length)
        state = None
        yield chunks[0], state
        for index in range(1, len(chunks)):
            if self.retrieval is None:
                state = self.slide(network, state, clip.select(chunks[index - 1]))
            else:
                state = self.retrieve(network, clip, chunks[: index + 1])
            yield chunks[index], state

    def next_state(
        self, network: WorldNetwork, state: State | None, history: Frames | None, upcoming: Controls, frames: int
    ) -> State | None:
        """Return the state before the next chunk of a clip that is being generated.

        Args:
            network: The network.
            state: The state before the latest chunk.
            history: The result of `extended` for the chunks so far, or None before the first chunk.
            upcoming: The next chunk's controls.
            frames: The next chunk's length.
        """
        if history is None:
            return None
        if self.retrieval is None:
            return self.slide(network, state, history)
        clip = history._replace(controls=history.controls.followed_by(upcoming))
        return self.retrieve(network, clip, self.cut(history.length + frames))

    def extended(self, history: Frames | None, latest: Frames) -> Frames:
        """Return the frames that later states are made from: the latest chunk, or with retrieval all that are kept."""
        if history is None or self.retrieval is None:
            return latest
        history = history.followed_by(latest)
        w2c = history.controls.w2c
        if w2c is None or latest.length < self.size:
            return history
        kept = self.retrieval.kept(w2c, self.cut(history.length))
        if kept is None:
            return history
        return history.select(kept)
