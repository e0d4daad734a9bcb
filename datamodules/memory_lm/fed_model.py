"""Finding the language model whose tokenizer, vocabulary and window `TextDataModule` must follow."""

from lightning.pytorch import LightningModule

from ...lit_models.memory_lm.common.protocols import ReadsText
from ...lit_models.memory_lm.common.stored_split import TextHistory
from ...lit_models.memory_lm.common.tokens import Tokenizer

DEFAULT_WINDOW = 128


class NoLanguageModel:
    """Stands in where the data feeds none of litloom's language models: text becomes bytes, and any id is allowed."""

    vocab_size = 2**31 - 1

    def __init__(self) -> None:
        self.tokenizer = Tokenizer(None)
        self.split = TextHistory()

    def data_window(self, requested: int | None) -> int:
        if requested is None:
            return DEFAULT_WINDOW
        return requested

    def check_data(self, is_recall_task: bool = False, longest_test_document: int = 0) -> None:
        """Any data will do."""


def language_model_in(module: LightningModule | None) -> ReadsText:
    """Return the module itself if it is a language model, or else the first language model that it holds."""
    if module is not None:
        for part in module.modules():
            if isinstance(part, LightningModule) and isinstance(part, ReadsText):
                return part
    return NoLanguageModel()
