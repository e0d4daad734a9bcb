"""Networks whose state is a KV cache, and whose `forward` takes the arguments of `WorldTransformer.forward`."""

import inspect
from collections import UserList
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...core.errors import UserError
from ..batch import Frames, InputSpec, KVCache
from .interface import ClipLayout, WorldNetwork


class ReusedKVCache(UserList[KVCache]):
    """The KV cache that all denoising steps of one chunk share. A network can treat it as a plain sequence.

    A network may store in `scratch` whatever it derives from the cache and the controls, to reuse in its next pass.
    """

    scratch: Any = None


class KVCachedNetwork(WorldNetwork):
    """Gives the interface through `forward`. The state is a list with one `KVCache` for each earlier chunk."""

    lora_targets = r"blocks\.\d+\.(attn\d\.(to_[qkv]|to_out\.0)|ffn\.net\.(0\.proj|2))"
    forward_methods = ()

    def required_settings(self) -> dict[str, Any]:
        return {}

    def update(self, state: Sequence[KVCache] | None, frames: Frames) -> list[KVCache]:
        memory = () if state is None else state
        keys_values = self(
            frames.latents, frames.timestep, frames.controls, memory, remember=True, chunks=frames.chunks
        )
        if isinstance(state, ReusedKVCache):  # Free its memory. Only a forked simulator would use it again.
            state.scratch = None
        return [*memory, KVCache(keys_values, frames.controls)]

    def predict(self, state: Sequence[KVCache] | None, frames: Frames) -> Tensor:
        memory = () if state is None else state
        return self(frames.latents, frames.timestep, frames.controls, memory)

    def trim(self, state: list[KVCache], window: int) -> list[KVCache]:
        return state[-window:]

    def prepare_for_sampling(self, state: Sequence[KVCache] | None) -> ReusedKVCache:
        return ReusedKVCache(state)

    @property
    def runs_layerwise(self) -> bool:
        return _takes_layout(self)

    def predict_clip(self, clean: Frames, noisy: Frames, layout: ClipLayout) -> Tensor:
        latents = torch.cat([clean.latents[:, layout.clean], noisy.latents], dim=1)
        timestep = torch.cat([clean.timestep[:, layout.clean], noisy.timestep], dim=1)
        return self(latents, timestep, clean.controls, layout=layout)


class ForwardAdapter(KVCachedNetwork):
    """Gives the interface to a plain `nn.Module` that has such a `forward`. It is no part of a checkpoint."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        if type(module).forward is nn.Module.forward:
            raise UserError(
                f"{type(module).__name__} is no network for a world model. Derive it from "
                "litloom.lit_models.WorldNetwork, and define its update and predict."
            )
        self.module: Any = module

    def adapt(self, data: InputSpec) -> InputSpec:
        if hasattr(self.module, "adapt"):
            return self.module.adapt(data)
        return data

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @property
    def runs_layerwise(self) -> bool:
        return _takes_layout(self.module)


def as_world_network(network: nn.Module) -> WorldNetwork:
    if isinstance(network, WorldNetwork):
        return network
    return ForwardAdapter(network)


def _takes_layout(module: nn.Module) -> bool:
    """`layout` is the one argument that such a `forward` may lack."""
    return "layout" in inspect.signature(type(module).forward).parameters
