"""Several LoRA adapters on one frozen network, of which one or none is in use at a time.

peft's `set_adapter` also changes which parameters require gradients, which an optimiser and FSDP2 do not expect.
"""

import re
from collections.abc import Sequence

from torch import Tensor, nn


class LoRALinear(nn.Module):
    """A linear layer with named low-rank adapters (Hu et al., 2022, arXiv 2106.09685), stored under peft's keys."""

    def __init__(self, base_layer: nn.Linear, names: Sequence[str], rank: int, alpha: float) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.scaling = alpha / rank
        self.active: str | None = None
        self.lora_A = nn.ModuleDict()
        self.lora_B = nn.ModuleDict()
        down = nn.Linear(base_layer.in_features, rank, bias=False)
        for name in names:
            self.lora_A[name] = nn.Linear(base_layer.in_features, rank, bias=False)
            self.lora_A[name].load_state_dict(down.state_dict())  # An average of two adapters needs the same start.
            up = nn.Linear(rank, base_layer.out_features, bias=False)
            nn.init.zeros_(up.weight)
            self.lora_B[name] = up

    @property
    def weight(self) -> Tensor:
        return self.base_layer.weight

    def forward(self, x: Tensor) -> Tensor:
        output = self.base_layer(x)
        if self.active is None:
            return output
        return output + self.scaling * self.lora_B[self.active](self.lora_A[self.active](x))


def add_adapters(network: nn.Module, targets: str, names: Sequence[str], rank: int, alpha: float) -> None:
    """Freeze the network, and give these adapters to each linear layer whose name matches `targets`."""
    network.requires_grad_(False)
    for path, layer in list(network.named_modules()):
        if isinstance(layer, nn.Linear) and re.fullmatch(targets, path):
            network.set_submodule(path, LoRALinear(layer, names, rank, alpha))


def adapter(network: nn.Module, name: str) -> nn.ModuleList:
    """Return one adapter's layers, for an optimiser or an EMA."""
    layers = nn.ModuleList()
    for layer in network.modules():
        if isinstance(layer, LoRALinear):
            layers.extend([layer.lora_A[name], layer.lora_B[name]])
    return layers


def use_adapter(network: nn.Module, name: str | None) -> None:
    """Switch to this adapter. With None, the network is the frozen one."""
    for layer in network.modules():
        if isinstance(layer, LoRALinear):
            layer.active = name
