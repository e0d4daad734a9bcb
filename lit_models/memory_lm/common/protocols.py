"""What `TextDataModule` and `litloom generate` need from a language model. `KNNLM` and `MemoryLM` both supply it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from .documents import Document
from .stored_split import TextHistory
from .tokens import Tokenizer


@runtime_checkable
class ReadsText(Protocol):
    """A model that `TextDataModule` can feed."""

    tokenizer: Tokenizer
    split: TextHistory

    @property
    def vocab_size(self) -> int: ...

    def data_window(self, requested: int | None) -> int:
        """Return the number of tokens in a window of data, given the data module's `window` argument."""

    def check_data(self, is_recall_task: bool = False, longest_test_document: int = 0) -> None:
        """Raise `UserError` for data that the model cannot use."""


class RemembersText(ReadsText, Protocol):
    """A model that `litloom generate` can run."""

    def configure_memory(self, max_tokens: int | None, mixture: float | None) -> None:
        """Set the memory's capacity, and fix its weight λ in the output. None leaves a setting as it is."""

    def require_capacity(self, tokens: int) -> None:
        """Raise `UserError` if even an empty memory could not hold this many tokens."""

    def make_room(self, documents: Sequence[Document]) -> list[Document]:
        """Drop what these documents replace, and return those that are still to be read. A refusal changes nothing."""

    def read_documents(self, documents: Sequence[Document], progress: Callable[[int], None] | None = None) -> None:
        """Read what `make_room` returned."""

    def save_memory(self, path: str | Path) -> None: ...

    def load_memory(self, path: str | Path) -> None: ...

    def generate(
        self, prompt: str, max_new_tokens: int = 40, temperature: float = 0.0, top_k: int | None = None, seed: int = 0
    ) -> str: ...


@runtime_checkable
class CitesSources(Protocol):
    """A model whose memory keeps its text, so that it can name the passages that it drew on."""

    def generate_with_sources(
        self, prompt: str, max_new_tokens: int = 40, temperature: float = 0.0, top_k: int | None = None, seed: int = 0
    ) -> tuple[str, list[Any]]: ...
