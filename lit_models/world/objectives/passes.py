"""The three ways to run a training clip: layer by layer, chunk by chunk, and with self forcing."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from ...core.distributed.gathering import fsdp_units, keep_unsharded
from ..batch import KVCache
from ..context.chunks import Chunking, backpropagate_chunks, chunk_losses
from .noising import NoisedClip
from .self_forcing import scored_frames, self_forced_errors


@dataclass(frozen=True)
class TrainingPass:
    """Runs a training clip. The fields after `chunking` are `WorldModel`'s arguments of the same names."""

    chunking: Chunking
    layerwise: bool = False
    flow_loss_weight: float = 1.0
    self_forcing_start: int | None = None
    self_forcing_chunks: int | None = None

    def goes_layerwise(self, network: nn.Module) -> bool:
        """Return whether the clip runs in one pass. Retrieval rules that out, as it rebuilds each chunk's KV cache."""
        able = "layout" in inspect.signature(type(network).forward).parameters
        return self.layerwise and able and self.chunking.retrieval is None

    def backpropagate(
        self, network: nn.Module, clip: NoisedClip, update: int, seed: int, backward: Callable[[Tensor], None]
    ) -> tuple[Tensor, Tensor]:
        """Backpropagate. Return the loss, averaged over all of the batch's frames, and the fraction that was scored."""
        scored = slice(None)

        def loss_of(errors: Tensor) -> Tensor:
            return self.flow_loss_weight * errors.sum() / clip.generate.numel()

        def chunk_loss(frames: slice, kv_cache: Sequence[KVCache]) -> Tensor:
            return loss_of(clip.denoise(frames, kv_cache))

        # The backward pass first needs the FSDP2 units that the forward pass ran last, so keep those unsharded.
        with keep_unsharded(fsdp_units(network)[-2:]):
            if self.self_forcing_start is not None and update >= self.self_forcing_start:
                scored = scored_frames(clip, self.self_forcing_chunks, seed)
                total = loss_of(self_forced_errors(network, clip, scored))
                backward(total)
            elif self.goes_layerwise(network):
                total = loss_of(clip.denoise.layerwise(clip.context))
                backward(total)
            else:
                total = backpropagate_chunks(network, self.chunking, clip.context, chunk_loss, backward)
        return total.detach(), clip.generate[:, scored].float().sum() / clip.generate.numel()

    def errors(self, network: nn.Module, clip: NoisedClip) -> Tensor:
        """Return each sample's error summed over its generated frames, [B], with the true frames as context."""
        if self.goes_layerwise(network):
            return clip.denoise.layerwise(clip.context)
        zeros = clip.context.latents.new_zeros(len(clip.generate))
        return sum(chunk_losses(network, self.chunking, clip.context, clip.denoise), zeros)
