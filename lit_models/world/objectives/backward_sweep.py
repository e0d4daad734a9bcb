"""Exact gradients through a network's state, while holding the autograd graphs of at most three chunks.

A forward sweep without gradients stores the state before each chunk. The backward sweep then predicts each chunk, last
to first, and each backward pass leaves gradients on the stored state. Once every chunk that depends on an update has
run, that update is recomputed and the gradients are backpropagated through it. The cost is linear in the clip's length.
Rebuilding the state for each chunk would multiply it by the window's size.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...core.precision import no_autocast
from ...core.randomness import derive_seed, seeded
from ..batch import Frames
from ..context.chunks import Chunking
from ..networks.interface import WorldNetwork
from ..networks.state import State, activations, map_activations

KEPT_GRAPHS = 2
"""How many updates keep their autograd graph. Each saves one forward pass, and costs a chunk's activations."""


def states_last_to_first(
    network: WorldNetwork, chunking: Chunking, clip: Frames
) -> Iterator[tuple[slice, State | None]]:
    """Yield each chunk and the state before it. The caller must backpropagate its loss before it takes the next."""
    chunks = chunking.cut(clip.length)
    states: list[State | None] = [None]
    batch_seed = torch.initial_seed()  # `TrainingModule` seeds the global generators for each batch.

    def update(index: int) -> State:
        # A recomputed update must draw the same dropout masks as it did the first time.
        with seeded(derive_seed(batch_seed, "update", index), clip.latents.device):
            return chunking.slide(network, states[index], clip.select(chunks[index]))

    # The backward sweep needs the last updates first, so they keep their graphs and run only once.
    graphs = {}
    for index in range(len(chunks) - 1):
        keeps_graph = index >= len(chunks) - 1 - KEPT_GRAPHS
        if keeps_graph:
            _collect_gradients(states[index])
        with torch.set_grad_enabled(keeps_graph):
            graphs[index] = update(index)
        states.append(_detached(graphs[index], states[index]))
        if not keeps_graph:
            del graphs[index]

    _collect_gradients(states[-1])
    yield chunks[-1], states[-1]
    for index in reversed(range(len(chunks) - 1)):
        _collect_gradients(states[index])
        if index not in graphs:
            graphs[index] = update(index)
        _backpropagate(graphs.pop(index), states.pop(), states[index])
        yield chunks[index], states[index]


def _detached(state: State, earlier: State | None) -> State:
    """Cut the state from its graph. What it carries over from the earlier state, such as a KV cache, stays shared."""
    carried_over = _identities(earlier)

    def detach(tensor: Tensor) -> Tensor:
        return tensor if id(tensor) in carried_over else tensor.detach()

    return map_activations(detach, state)


def _collect_gradients(state: State | None) -> None:
    """Preallocate gradients. Autograd's would be views that keep the whole window's gradient alive."""
    for tensor in activations(state):
        if tensor.grad is None:
            tensor.requires_grad_()
            tensor.grad = torch.zeros_like(tensor)


def _backpropagate(with_graph: State, stored: State, earlier: State | None) -> None:
    """Send the gradients that have collected on a stored state through the update that made it."""
    carried_over = _identities(earlier)
    outputs = []
    gradients = []
    for output, tensor in zip(activations(with_graph), activations(stored), strict=True):
        if output.requires_grad and id(tensor) not in carried_over:
            outputs.append(output)
            gradients.append(tensor.grad)
    if outputs:
        with no_autocast(outputs[0].device):
            torch.autograd.backward(outputs, gradients)  # type: ignore[arg-type]


def _identities(state: State | None) -> set[int]:
    return {id(tensor) for tensor in activations(state)}
