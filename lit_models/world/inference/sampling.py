"""Sampling a clip one chunk at a time, with all that the next chunk depends on in an explicit state."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from ...core.devices import to_device
from ...core.distributed.gathering import keep_unsharded, units_to_keep_unsharded
from ...core.errors import UserError, require_at_least
from ...core.randomness import derive_seed, normal_rows
from ..batch import Controls, Frames, per_frame
from ..context.chunks import Chunking
from ..context.noise import ContextNoise
from ..data.features import pack, unpack, with_uniform_noise, with_uniform_vectors
from ..data.normalizer import Normalizer
from ..networks.interface import WorldNetwork
from ..networks.kv_cached import as_world_network
from ..networks.state import State, map_state
from ..objectives.loss import check_prediction
from ..objectives.objective import Objective

Observation = dict[str, Tensor]
"""Latents [B,T,C,H,W] under "video", and each of the model's features [B,T,...] under its name."""
SamplingMethod = Literal["euler", "consistency"]


class SamplerState(NamedTuple):
    """All that the next chunk depends on. A step makes a new state, so one state can be continued twice.

    Attributes:
        seeds: One seed for each sample. A chunk's noise depends only on the seed and the chunk's position.
        position: The number of frames so far.
        network_state: The network's state before the latest chunk.
        history: The frames that the next state is made from: the latest chunk, or with retrieval all kept frames.
    """

    seeds: tuple[int, ...]
    position: int = 0
    network_state: State | None = None
    history: Frames | None = None

    def repeated(self, count: int) -> "SamplerState":
        """Repeat each sample and its seed `count` times, to continue it in several ways at once."""
        rows = 0
        if self.history is not None:
            rows = len(self.history.latents)  # Guidance doubles them.

        def repeat(values: Tensor) -> Tensor:
            if values.ndim == 0 or len(values) != rows:
                raise UserError(
                    f"The network's state has a tensor {list(values.shape)} for a batch of {rows}. Each must have the "
                    "batch as its first axis."
                )
            return values.repeat_interleave(count, dim=0)

        seeds: list[int] = []
        for seed in self.seeds:
            seeds += [seed] * count
        network_state = map_state(repeat, self.network_state)
        history = map_state(repeat, self.history)
        return SamplerState(tuple(seeds), self.position, network_state, history)


class Guidance(NamedTuple):
    """Classifier-free guidance: its scale, and which conditions the unconditional run goes without."""

    scale: float = 1.0
    drops_text: bool = False
    drops_actions: bool = False


@dataclass(frozen=True)
class Sampler:
    """Denoises each chunk step by step. It takes and returns observations in their own units, not standardised.

    Attributes:
        network: The denoiser.
        objective: What the network was trained to predict.
        chunking: The chunks that it was trained with.
        context_noise: The noise on the earlier frames that it was trained with.
        normalizer: The statistics of the training data.
        sigmas: The noise levels, from 1 to 0.
        guidance: Unless its scale is 1, the network runs every sample twice.
        method: A step follows the velocity by Euler's method, or as in a consistency model (Song et al., 2023, arXiv
            2303.01469) predicts the clean frames and adds fresh noise to them.
    """

    network: nn.Module
    objective: Objective
    chunking: Chunking
    context_noise: ContextNoise
    normalizer: Normalizer
    sigmas: Sequence[float]
    guidance: Guidance
    method: SamplingMethod = "euler"

    def without_retrieval(self) -> Self:
        """Return a copy that attends to the latest frames instead of the retrieved ones, as a baseline."""
        if self.chunking.retrieval is None:
            return self
        retrieval = self.chunking.retrieval._replace(latest_only=True)
        return replace(self, chunking=replace(self.chunking, retrieval=retrieval))

    @torch.no_grad()
    def run(self, batch: Mapping[str, Any], given: int, frames: int, seed: int) -> Iterator[Observation]:
        """Yield each chunk of a clip, starting with its given frames.

        Args:
            batch: A `WorldBatch` with controls for all `frames`. Of `video` and the features, only the given frames
                are read.
            given: The number of conditioning frames.
            frames: The length of the whole clip.
            seed: Sample i of the batch uses `seed + i`.
        """
        require_at_least(1, frames=frames, **{"the number of given frames": given})
        video = batch["video"]
        names = ["video", *(feature.name for feature in self.normalizer.inputs.features)]
        known = {name: batch[name][:, :given] for name in names if name in batch}
        placeholder = video[:, :1].expand(-1, frames, -1, -1, -1)
        controls = self.normalizer.controls({**batch, "video": placeholder})
        state = SamplerState(tuple(range(seed, seed + len(video))))
        # FSDP2 all-gathers the weights only once, if they fit.
        with keep_unsharded(units_to_keep_unsharded(self.network)):
            for chunk in self.chunking.cut(frames):
                own = {name: values[:, chunk] for name, values in known.items()}
                observation, state = self.step(state, own, chunk.stop - chunk.start, controls.frames(chunk))
                yield observation

    def clip(self, batch: Mapping[str, Any], given: int, seed: int) -> Observation:
        """Generate the batch's whole clip from its first `given` frames."""
        chunks = list(self.run(batch, given, batch["video"].shape[1], seed))
        return {name: torch.cat([chunk[name] for chunk in chunks], dim=1) for name in chunks[0]}

    @torch.no_grad()
    def step(
        self, state: SamplerState, given: Observation, frames: int, controls: Controls
    ) -> tuple[Observation, SamplerState]:
        """Return the next chunk, and the state after it.

        Args:
            state: The state before the chunk.
            given: The chunk's conditioning frames, which may be any number from 0 to `frames`.
            frames: The chunk's length.
            controls: The chunk's normalised controls.
        """
        network = as_world_network(self.network)
        features = self.normalizer.inputs.features
        known = pack(self.normalizer.observation(given), features)
        known_frames = known.shape[1]
        generate = (torch.arange(frames, device=known.device) >= known_frames).expand(len(known), -1)
        controls = self._with_null_condition(controls, known)
        # A chunk is added to the state only when the next is requested, so a rollout's last chunk never is.
        network_state = self.chunking.next_state(network, state.network_state, state.history, controls, frames)
        network_state = network.prepare_for_sampling(network_state)

        x, noise_for_context, *fresh_noise = self._noise(state, known, frames)
        x[:, :known_frames] = known
        if known_frames < frames:
            x = self._denoise(network, network_state, x, generate, controls, fresh_noise)

        latents, timestep = self.context_noise.in_sampling(x, generate, noise_for_context)
        latest = Frames(self._repeat_for_guidance(latents), self._repeat_for_guidance(timestep), controls)
        history = self.chunking.extended(state.history, latest)
        observation = {name: self.normalizer.restore(name, values) for name, values in unpack(x, features).items()}
        return observation, SamplerState(state.seeds, state.position + frames, network_state, history)

    def _noise(self, state: SamplerState, known: Tensor, frames: int) -> Sequence[Tensor]:
        """Return the chunk's initial noise, the noise that it gets as context, and any that is added between steps."""
        count = 2
        if self.method == "consistency":
            count += len(self.sigmas) - 2
        shape = torch.Size([frames, *known.shape[2:]])
        seeds = [derive_seed(seed, "rollout", state.position) for seed in state.seeds]
        # Each kind of device has its own generator, so a seed gives the same noise everywhere only from the CPU's.
        noise = to_device(normal_rows(seeds, count * shape.numel(), torch.device("cpu")), known.device)
        draws = noise.to(known.dtype).view(-1, count, *shape).unbind(1)
        return [with_uniform_noise(one, self.normalizer.inputs.features) for one in draws]

    def _denoise(
        self,
        network: WorldNetwork,
        state: State | None,
        x: Tensor,
        generate: Tensor,
        controls: Controls,
        fresh_noise: Sequence[Tensor],
    ) -> Tensor:
        for step, (sigma, next_sigma) in enumerate(pairwise(self.sigmas)):
            timestep = self.context_noise.timestep(x.new_full(generate.shape, sigma), generate)
            noisy = Frames(self._repeat_for_guidance(x), self._repeat_for_guidance(timestep), controls)
            output = network.predict(state, noisy)
            check_prediction(output, noisy.latents)
            output = with_uniform_vectors(output.to(x.dtype), self.normalizer.inputs.features)
            if self.guidance.scale != 1:
                conditional, unconditional = output.chunk(2)
                output = torch.lerp(unconditional, conditional, self.guidance.scale)
            velocity = self.objective.velocity(output, x, sigma)
            if self.method == "consistency" and next_sigma > 0:
                stepped = torch.lerp(x - sigma * velocity, fresh_noise[step], next_sigma)
            else:
                stepped = x + (next_sigma - sigma) * velocity
            x = torch.where(per_frame(generate), stepped, x)
        return x

    def _repeat_for_guidance(self, values: Tensor) -> Tensor:
        if self.guidance.scale == 1:
            return values
        return torch.cat([values, values])

    def _with_null_condition(self, controls: Controls, known: Tensor) -> Controls:
        """With guidance, double the batch, and drop from its second half the conditions that training dropped out."""
        if self.guidance.scale == 1:
            return controls
        second_half = torch.arange(2 * len(known), device=known.device) >= len(known)
        doubled = controls.apply(self._repeat_for_guidance)
        without_text = second_half & self.guidance.drops_text
        without_actions = second_half & self.guidance.drops_actions
        return self.normalizer.without(doubled, without_text, without_actions)
