"""Sampling a clip one chunk at a time, with the KV cache and the context in an explicit state."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ...core.devices import to_device
from ...core.distributed.gathering import keep_unsharded, units_to_keep_unsharded
from ...core.errors import UserError, require_at_least
from ...core.randomness import derive_seed, normal_rows
from ..batch import Controls, KVCache, ReusedKVCache
from ..context.chunks import Context
from ..data.normalizer import Normalizer
from ..networks.transformer.network import WorldTransformer
from ..objectives.flow import Flow, per_frame, sampling_sigmas


class SamplerState(NamedTuple):
    """All that the next chunk depends on. A step makes a new state, so one state can be continued twice.

    Attributes:
        seeds: One seed for each sample. A chunk's noise depends only on the seed and the chunk's position.
        position: The number of frames so far.
        kv_cache: The KV cache that the latest chunk attended to.
        context: The frames that the next KV cache is built from: the latest chunk, or with retrieval all kept frames.
    """

    seeds: tuple[int, ...]
    position: int = 0
    kv_cache: Sequence[KVCache] = ()
    context: Context | None = None

    def repeated(self, count: int) -> "SamplerState":
        """Repeat each sample and its seed `count` times, to continue it in several ways at once."""

        def repeat(values: Tensor) -> Tensor:
            return values.repeat_interleave(count, dim=0)

        kv_cache = tuple(KVCache(list(map(repeat, m.keys_values)), m.controls.apply(repeat)) for m in self.kv_cache)
        context = self.context and Context(
            repeat(self.context.latents), repeat(self.context.timestep), self.context.controls.apply(repeat)
        )
        return SamplerState(tuple(seed for seed in self.seeds for _ in range(count)), self.position, kv_cache, context)


@dataclass(frozen=True)
class Sampler:
    """Denoises each chunk by Euler's method. It takes and returns latents in the VAE's scale, not standardised.

    Attributes:
        network: The denoiser.
        flow: The chunking and noise settings that the network was trained with.
        normalizer: The statistics of the training data.
        sigmas: The noise levels, from 1 to 0.
        guidance: The scale of classifier-free guidance. Unless it is 1, the network runs every sample twice.
        null_condition: Whether the unconditional run drops the text, and whether it drops actions and cameras.
    """

    network: nn.Module
    flow: Flow
    normalizer: Normalizer
    sigmas: Sequence[float]
    guidance: float = 1.0
    null_condition: tuple[bool, bool] = (False, False)

    @classmethod
    def of(
        cls, network: nn.Module, flow: Flow, normalizer: Normalizer, hp: Any, steps: int | None, guidance: float | None
    ) -> Self:
        """Build a sampler from the model's hyperparameters `hp`, which `steps` and `guidance` override."""
        inputs = normalizer.inputs
        if guidance is None:
            guidance = hp.guidance
        require_at_least(1, steps=steps)
        require_at_least(0, guidance=guidance)
        # Wan's weights were already pretrained with the empty prompt.
        is_wan = isinstance(network, WorldTransformer) and network.text_tokens
        text = bool(inputs.text_dim and (hp.caption_dropout or is_wan))
        actions = bool(hp.action_dropout and (inputs.action_dim or inputs.action_labels or inputs.cameras))
        if guidance != 1 and not text and not actions:
            raise UserError("Guidance needs a model that was trained with caption_dropout or action_dropout. Use 1.")
        sigmas = sampling_sigmas(steps or hp.sampling_steps, hp.sampling_shift)
        return cls(network, flow, normalizer, sigmas, guidance, (text, actions))

    def without_retrieval(self) -> Self:
        """Return a copy that attends to the latest frames instead of the retrieved ones, as a baseline."""
        chunking = self.flow.chunking
        retrieval = chunking.retrieval and chunking.retrieval._replace(latest_only=True)
        return replace(self, flow=replace(self.flow, chunking=replace(chunking, retrieval=retrieval)))

    def run(self, state: SamplerState, given: Tensor, frames: int, controls: Controls) -> Iterator[Tensor]:
        """Yield each chunk of a clip of this many frames. FSDP2 all-gathers the weights only once, if they fit."""
        with keep_unsharded(units_to_keep_unsharded(self.network)):
            for chunk in self.flow.chunking.cut(frames):
                latents, state = self.step(state, given[:, chunk], chunk.stop - chunk.start, controls.frames(chunk))
                yield latents

    @torch.no_grad()
    def step(self, state: SamplerState, given: Tensor, frames: int, controls: Controls) -> tuple[Tensor, SamplerState]:
        """The next chunk [B,frames,C,H,W], and the state after it.

        Args:
            state: The state before the chunk.
            given: The chunk's conditioning latents [B,G,C,H,W]. G may be anything from 0 to `frames`.
            frames: The chunk's length.
            controls: The chunk's normalised controls.
        """
        flow = self.flow
        known = given.shape[1]
        given = self.normalizer.standardize(given)
        generate = (torch.arange(frames, device=given.device) >= known).expand(len(given), -1)
        controls = self._with_null_condition(controls, given)
        chunks = flow.chunking.next_kv_cache(self.network, state.kv_cache, state.context, controls, frames)
        if isinstance(state.kv_cache, ReusedKVCache):  # Free the scratch data. Only a forked state would use it again.
            state.kv_cache.scratch = None
        kv_cache = ReusedKVCache(chunks)

        shape = torch.Size([frames, *given.shape[2:]])
        seeds = [derive_seed(seed, "rollout", state.position) for seed in state.seeds]
        # Each kind of device has its own generator, so a seed gives the same noise everywhere only from the CPU's.
        noise = to_device(normal_rows(seeds, 2 * shape.numel(), torch.device("cpu")), given.device)
        x, context_noise = noise.to(given.dtype).view(-1, 2, *shape).unbind(1)
        x[:, :known] = given
        for sigma, next_sigma in pairwise(self.sigmas if known < frames else ()):
            timestep = flow.timestep(x.new_full(generate.shape, sigma), generate)
            output = self.network(
                self._repeat_for_guidance(x), self._repeat_for_guidance(timestep), controls, kv_cache
            ).to(x.dtype)
            if self.guidance != 1:
                output = torch.lerp(output[len(x) :], output[: len(x)], self.guidance)
            if flow.prediction == "velocity":
                velocity = output
            else:
                velocity = (x - output) / sigma
            x = torch.where(per_frame(generate), x + (next_sigma - sigma) * velocity, x)

        remembered = x
        timestep = x.new_full(generate.shape, flow.clean_timestep)
        if flow.memory_noise is not None:  # Context frames get the lowest noise level seen in training.
            remembered = torch.where(per_frame(generate), torch.lerp(x, context_noise, flow.memory_noise[0]), x)
            timestep[:, known:] = 1000 * flow.memory_noise[0]
        # A chunk is added to the KV cache only when the next is requested, so a rollout's last chunk never is.
        context = flow.chunking.extended(
            state.context, Context(self._repeat_for_guidance(remembered), self._repeat_for_guidance(timestep), controls)
        )
        return self.normalizer.restore(x), SamplerState(state.seeds, state.position + frames, kv_cache, context)

    def _repeat_for_guidance(self, values: Tensor) -> Tensor:
        if self.guidance == 1:
            return values
        return torch.cat([values, values])

    def _with_null_condition(self, controls: Controls, given: Tensor) -> Controls:
        """With guidance, double the batch, and drop from its second half the conditions that training dropped out."""
        if self.guidance == 1:
            return controls
        text, actions = self.null_condition
        second_half = torch.arange(2 * len(given), device=given.device) >= len(given)
        return self.normalizer.without(
            controls.apply(self._repeat_for_guidance), second_half & text, second_half & actions
        )
