"""Walking through a network's state, whose type is the network's own.

The libraries' tree walkers pass over a frozen dataclass or an unknown object in silence, which would leave its tensors
out of a fork or cut them off from their gradients.
"""

import dataclasses
from collections import UserList
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ...core.errors import UserError
from ..batch import Controls

State = Any
"""What a network remembers of earlier frames: tensors [B,...] in any nest of containers."""


def map_state(function: Callable[[Tensor], Tensor], state: State, skip: tuple[type, ...] = ()) -> State:
    """Apply a function to every tensor of a state, for example to repeat or select its rows."""

    def walk(value: Any) -> Any:
        if isinstance(value, Tensor):
            return function(value)
        if value is None or isinstance(value, (int, float, str, *skip)):
            return value
        if isinstance(value, Mapping):
            return {key: walk(item) for key, item in value.items()}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return type(value)(*map(walk, value))
        if isinstance(value, tuple | list | UserList):
            return type(value)(map(walk, value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = {field.name: walk(getattr(value, field.name)) for field in dataclasses.fields(value)}
            return dataclasses.replace(value, **fields)
        raise UserError(
            f"The network's state holds a {type(value).__name__}. Keep its tensors in tuples, lists, dictionaries or "
            "dataclasses."
        )

    return walk(state)


def map_activations(function: Callable[[Tensor], Tensor], state: State) -> State:
    """Apply a function to the tensors of a state that gradients can flow through, which leaves out the controls."""

    def apply(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() or tensor.is_complex():
            return function(tensor)
        return tensor

    return map_state(apply, state, skip=(Controls,))


def activations(state: State) -> list[Tensor]:
    """List the tensors that `map_activations` visits, in its order."""
    found = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_activations(collect, state)
    return found
