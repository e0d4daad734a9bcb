"""The multilayer perceptron that the renderer, the dynamics and the judge are built from."""

from torch import nn


def mlp(inputs: int, width: int, outputs: int, hidden_layers: int = 3) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Linear(inputs, width), nn.SiLU()]
    for _ in range(hidden_layers - 1):
        layers += [nn.Linear(width, width), nn.SiLU()]
    return nn.Sequential(*layers, nn.Linear(width, outputs))
