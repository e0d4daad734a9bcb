"""Running a document through a frozen model and writing it into a datastore."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.precision import no_autocast
from ..common.documents import Document
from ..common.sliding_window import SlidingWindow
from .datastore import Datastore
from .frozen_lm import FrozenLM
from .interpolation import Neighbors, describe


class Predictions(NamedTuple):
    """The model's log-probabilities [n] of n consecutive tokens, and their neighbours, or None without a search."""

    log_probs: Tensor
    neighbors: Neighbors | None


class DocumentReader:
    """Writes a datastore entry for each token of a document. A token's neighbours come only from earlier entries."""

    def __init__(
        self, network: FrozenLM, store: Datastore, first_token: Tensor, document: Document | None = None
    ) -> None:
        self.network = network
        self.store = store
        self.window = SlidingWindow(network.context, first_token)
        self.first_entry = len(store)
        store.begin_document(first_token, network.width, document)

    @torch.no_grad()
    def read(self, tokens: Tensor, top_k: int = 0) -> Iterator[Predictions]:
        """Store the document's next tokens [n], and yield their `Predictions` a piece at a time."""
        for piece in self.window.extend(tokens):
            keys, logits = self.network(piece)
            text = self.window.tokens
            with no_autocast(keys.device):
                log_probs = logits.float().log_softmax(dim=-1)
                targets = text[piece.start : piece.stop]
                own = log_probs.gather(1, targets[:, None])[:, 0]
                neighbors = None
                self.store.append(keys, targets, own)
                if top_k:
                    found = self.store.search(keys, top_k, self.first_entry + piece.start, causal=True)
                    in_view = self.first_entry + self.window.first_position
                    neighbors = describe(self.store, found, log_probs, text, piece.start, in_view)
            yield Predictions(own, neighbors)


def read_document(
    network: FrozenLM,
    store: Datastore,
    document: Document,
    device: torch.device,
    progress: Callable[[int], None] | None = None,
) -> None:
    """Store a whole document, or none of it. `progress` receives the number of tokens read since its last call."""
    size = len(store)
    tokens = torch.tensor(document.tokens, device=device)
    try:
        reader = DocumentReader(network, store, tokens[0], document)
        for piece in reader.read(tokens[1:]):
            if progress is not None:
                progress(len(piece.log_probs))
    except BaseException:  # After an interruption, reading the document again must not double its beginning.
        store.truncate(size)
        raise


@torch.no_grad()
def next_distributions(
    network: FrozenLM, store: Datastore, tokens: list[int], top_k: int, device: torch.device
) -> Iterator[tuple[Tensor, Neighbors | None]]:
    """Yield the next token's log-probabilities [1,V] and neighbours, each time that the caller extends `tokens`."""
    window = SlidingWindow(network.context, torch.tensor(tokens[0], device=device))
    while True:
        new = torch.tensor(tokens[len(window.tokens) :], dtype=torch.long, device=device)
        pieces = list(window.extend(new, look_ahead=True))
        for piece in pieces:
            if piece.cache is pieces[-1].cache:  # Earlier windows have no effect on the last one.
                keys, logits = network(piece, all_logits=False)
        with no_autocast(device):
            log_probs = logits.float().log_softmax(dim=-1)
            neighbors = None
            if len(store):
                found = store.search(keys[-1:], top_k, len(store))
                neighbors = describe(store, found, log_probs, window.tokens, len(tokens), len(store))
        yield log_probs, neighbors
