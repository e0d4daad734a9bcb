"""Advancing a batch of a simulator's episodes by one chunk, from rows of raw actions to pictures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ...core.precision import autocast
from .actions import ActionReader, as_tensor
from .decoding import FrameDecoder
from .pictures import finite_uint8
from .sampling import Observation, Sampler, SamplerState

if TYPE_CHECKING:
    from ..module import WorldModel

Rows = dict[str, np.ndarray]


@dataclass(frozen=True)
class EpisodeState:
    """The state of a batch of rollouts between two steps. Only the decoder is mutated in use.

    Attributes:
        sampler: The sampler's state.
        decoder: The VAE's state.
        waiting: The G conditioning frames that do not fill a chunk, and so begin the next one.
        waiting_controls: The controls of those latents, [B,G,...].
        w2c: Each rollout's current world-to-camera matrix, [B,4,4] in float64.
        text: The embedded prompt, with a batch size of 1.
        features: Each feature's value [B,...] in the latest frame.
    """

    sampler: SamplerState
    decoder: FrameDecoder
    waiting: Observation
    waiting_controls: Rows
    w2c: np.ndarray
    text: dict[str, Tensor]
    features: dict[str, Tensor]

    @property
    def waiting_frames(self) -> int:
        return self.waiting["video"].shape[1]

    def repeated(self, count: int) -> "EpisodeState":
        sampler = self.sampler
        if count > 1:  # A step never changes this state, so a fork can share it.
            sampler = sampler.repeated(count)
        return EpisodeState(
            sampler=sampler,
            decoder=self.decoder.repeated(count),
            waiting={name: values.repeat_interleave(count, dim=0) for name, values in self.waiting.items()},
            waiting_controls={key: values.repeat(count, axis=0) for key, values in self.waiting_controls.items()},
            w2c=self.w2c.repeat(count, axis=0),
            text=self.text,
            features={name: values.repeat_interleave(count, dim=0) for name, values in self.features.items()},
        )


@dataclass(frozen=True)
class EpisodeStepper:
    """Aligns the actions, samples the next chunk and decodes it. `dtype` is the network's low precision, if any."""

    model: "WorldModel"
    sampler: Sampler
    action_reader: ActionReader
    dtype: torch.dtype | None

    def start(
        self, given: Observation, controls: Rows, text: dict[str, Tensor], decoder: FrameDecoder, seed: int
    ) -> EpisodeState:
        """Begin one episode with these frames and their controls. The network reads those that fill whole chunks."""
        w2c = controls.get("w2c", np.eye(4)[None])[-1:]
        waiting_controls = {key: values[None] for key, values in controls.items()}
        state = EpisodeState(
            SamplerState((seed,)), decoder, given, waiting_controls, w2c, text, _latest_features(given)
        )
        while self.new_latents(state) <= 0:
            _, state = self._sample(state, state.waiting_controls, self.model.chunking.size_at(state.sampler.position))
        return state

    def roll_out(self, state: EpisodeState, rows: Rows, latents: int) -> np.ndarray:
        """Generate this many latents of each rollout from its rows [B,T,...], and return their frames."""
        stride = self.model.origin.rows_per_latent
        futures = []
        done = 0
        while done < latents:
            count = min(self.new_latents(state), latents - done)
            own = {key: values[:, done * stride : (done + count) * stride] for key, values in rows.items()}
            pictures, state = self.advance(state, own, count)
            futures.append(pictures)
            done += count
        return np.concatenate(futures, axis=1)

    def new_latents(self, state: EpisodeState | None) -> int:
        """How many latents the next chunk generates. Before a reset, how many it would after a single frame."""
        chunking = self.model.chunking
        if state is None:
            if chunking.size_at(0) == 1:
                return chunking.size
            return chunking.size_at(0) - 1
        return chunking.size_at(state.sampler.position) - state.waiting_frames

    def advance(self, state: EpisodeState, rows: Rows, count: int) -> tuple[np.ndarray, EpisodeState]:
        """Advance each rollout by `count` latents, given its rows [B,rows,...]. Only a last chunk may be short."""
        each = [
            self.action_reader.controls({key: values[row] for key, values in rows.items()}, count, w2c)
            for row, w2c in enumerate(state.w2c)
        ]
        new = _stacked(each)
        controls = {key: np.concatenate([old, new[key][:, 1:]], axis=1) for key, old in state.waiting_controls.items()}
        if "w2c" in new:
            state = replace(state, w2c=new["w2c"][:, -1])
        chunk, state = self._sample(state, controls, state.waiting_frames + count)
        pictures = finite_uint8(state.decoder(chunk["video"][:, -count:]))
        return pictures, replace(state, features=_latest_features(chunk))

    def _sample(self, state: EpisodeState, controls: Rows, size: int) -> tuple[Observation, EpisodeState]:
        """Sample a chunk of `size` latents. It begins with `state.waiting`, and `controls` with those latents'."""
        model = self.model
        batch = {key: as_tensor(values[:, :size]).to(model.device) for key, values in controls.items()}
        video = state.waiting["video"]
        for key, values in state.text.items():
            batch[key] = values.expand(len(video), *values.shape[1:])
        batch["video"] = video.new_empty(()).expand(len(video), size, *video.shape[2:])
        normalized = model.normalizer.controls(batch)
        given = {name: values[:, :size] for name, values in state.waiting.items()}
        with autocast(model.device, self.dtype):
            chunk, sampler = self.sampler.step(state.sampler, given, size, normalized)
        waiting = {name: values[:, size:] for name, values in state.waiting.items()}
        waiting_controls = {key: values[:, size:] for key, values in controls.items()}
        return chunk, replace(state, sampler=sampler, waiting=waiting, waiting_controls=waiting_controls)


def _latest_features(observation: Observation) -> dict[str, Tensor]:
    return {name: values[:, -1] for name, values in observation.items() if name != "video"}


def _stacked(rows: Sequence[Mapping[str, np.ndarray]]) -> Rows:
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}
