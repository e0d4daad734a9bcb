"""The LightningModule of a frozen language model with a datastore of everything that it has read."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...core.errors import UserError, require_at_least, warn
from ...core.io.checkpoint_format import KEY
from ...core.module import TrainingModule
from ...core.networks import build_network
from ...core.optimizer import OptimizerConfig
from ...core.precision import no_autocast
from ...core.training.ema import renew_weight_averages
from ...core.training.schedules import Schedule
from ..common.batch import TextBatch
from ..common.documents import Document, revised_files, unread, warn_of_replacing
from ..common.generation import Sampling
from ..common.memory_files import memory_path, weights_digest
from ..common.scores import window_records, with_perplexities
from ..common.stored_split import TextHistory
from ..common.tokens import Tokenizer
from .citations import Citation
from .datastore import Datastore
from .evaluation import DocumentScorer, RowLosses
from .examples import ExampleCache, Examples, read_examples
from .frozen_lm import FrozenLM
from .generator import TextGenerator
from .interpolation import Interpolation
from .reading import read_document
from .rows import split_rows

DEFAULT_WINDOW = 2**15
"""Each training window is read into an empty datastore, so windows are long."""


class KNNLM(TrainingModule):
    """A frozen language model with a datastore of what it has read (kNN-LM; Khandelwal et al., 2020, arXiv 1911.00172).

    It mixes the model's prediction with that of the nearest neighbours in the datastore. It works without training,
    which only tunes the weights of that mix.

    Args:
        network: A `FrozenLM`, by default distilgpt2.
        top_k: The number of neighbours retrieved for each token.
        mixture: A fixed interpolation weight λ for the neighbours' distribution. None uses the learned λ.
        max_tokens: The datastore's capacity. Each token takes two bytes for each hidden dimension of the model.
        exact_search: Always search exactly. Otherwise a CPU uses an approximate index beyond 65,536 tokens.
        lr: AdamW's peak learning rate.
        warmup_steps: The number of updates of linear learning-rate warm-up.
        total_steps: The update at which the learning rate has decayed to 0. None uses the trainer's `max_steps`.
        gradient_clip_val: Gradients are clipped to this norm. None disables clipping.
        accumulate_grad_batches: The number of batches whose gradients are accumulated into one update.
        max_bad_updates: Training stops after this many non-finite updates in a row.
        init_from: A checkpoint to load the initial weights from.
    """

    pipeline = "knn_lm"
    needs_training = False

    def __init__(
        self,
        network: nn.Module | None = None,
        top_k: int = 256,
        mixture: float | None = None,
        max_tokens: int = 2**20,
        exact_search: bool = False,
        lr: float = 0.01,
        warmup_steps: int = 2,
        total_steps: int | None = None,
        gradient_clip_val: float | None = 1.0,
        accumulate_grad_batches: int = 1,
        max_bad_updates: int = 10,
        init_from: str | Path | None = None,
    ) -> None:
        super().__init__(accumulate_grad_batches, max_bad_updates, init_from)
        self.save_hyperparameters(ignore=self.network_arguments)
        self.check_numbers()
        require_at_least(1, top_k=top_k, max_tokens=max_tokens, total_steps=total_steps)
        if mixture is not None and mixture >= 1:
            raise UserError(f"mixture is {mixture}; it must be below 1.")
        built: nn.Module
        if network is None:
            built = FrozenLM()
        else:
            built = build_network(network, "network")
        if not isinstance(built, FrozenLM):
            raise UserError(f"KNNLM takes a FrozenLM, and not a {type(built).__name__}.")
        self.network = built
        self.interpolation = Interpolation()
        self.tokenizer = Tokenizer(built.model_name, special_tokens=True)
        self.stored_files = self.tokenizer.stored_files
        self.split = TextHistory(init_from, self.pipeline)
        self._memory: Datastore | None = None
        self._examples = ExampleCache()
        self._scorer: DocumentScorer | None = None
        self.register_load_state_dict_post_hook(KNNLM._clear_examples)

    def empty_datastore(self) -> Datastore:
        return Datastore(self.options.max_tokens, self.options.exact_search)

    # What `TextDataModule` and `litloom generate` ask: see common/protocols.py.

    @property
    def vocab_size(self) -> int:
        return self.network.vocab_size

    def data_window(self, requested: int | None) -> int:
        if requested is None:
            return min(DEFAULT_WINDOW, self.options.max_tokens)
        return requested

    def check_data(self, is_recall_task: bool = False, longest_test_document: int = 0) -> None:
        if is_recall_task:
            raise UserError("KNNLM has no built-in data. Give a long text as --data.path.")
        self.require_capacity(longest_test_document)

    def configure_memory(self, max_tokens: int | None, mixture: float | None) -> None:
        if max_tokens is not None:
            self.options.max_tokens = max_tokens
        if mixture is not None:
            self.options.mixture = mixture

    def require_capacity(self, tokens: int) -> None:
        self.empty_datastore().require_room(tokens)

    # Remembering and generating.

    @property
    def memory(self) -> Datastore:
        """The datastore that `remember` fills. Its length is the number of stored tokens."""
        self.load_pending_weights()
        if self._memory is None:
            self._memory = self.empty_datastore()
        return self._memory.to(self.device)

    def forget(self) -> None:
        """Empty the memory that `remember` fills."""
        self._memory = None

    def remember(
        self,
        *documents: str | Sequence[int],
        names: Sequence[str] | None = None,
        number_lines: bool = True,
        progress: Callable[[int], None] | None = None,
    ) -> None:
        """Read texts, or token ids, into `memory`. One that it holds already is not read again.

        Args:
            documents: The texts or token ids. If together they would exceed `max_tokens`, none is read.
            names: A name for each document, which `generate_with_sources` reports.
            number_lines: Whether `generate_with_sources` also reports line numbers.
            progress: A callback that receives the number of tokens read since its last call.
        """
        if names is None:
            first = len(self.memory.documents) + 1
            names = [f"document {number}" for number in range(first, first + len(documents))]
        if isinstance(names, str) or len(names) != len(documents):
            raise UserError(f"names must be a list of {len(documents)}, one for each document.")
        checked = []
        for content, name in zip(documents, names, strict=True):
            document = Document.of(content, str(name), self.tokenizer, self.vocab_size)
            document.has_lines = number_lines
            checked.append(document)
        self.read_documents(self.make_room(checked), progress)

    def make_room(self, documents: Sequence[Document]) -> list[Document]:
        """Drop what these documents replace, and return those that are still to be read. A refusal changes nothing."""
        store = self.memory
        new = unread(documents, store.numbers())
        revised = revised_files(documents, store.numbers(), store.files_of)
        old = {digest for digest, files in revised.items() if not files}
        freed = sum(len(store.entries_of(store.numbers()[digest])) for digest in old)
        added = sum(len(document.tokens) for document in new)
        store.require_room(added - freed)
        warn_of_replacing(len(old))
        if old:
            store.remove(old)
        for digest in revised.keys() - old:
            store.set_files(digest, revised[digest])
        return new

    def read_documents(self, documents: Sequence[Document], progress: Callable[[int], None] | None = None) -> None:
        """Read what `make_room` returned."""
        for document in documents:
            read_document(self.network, self.memory, document, self.device, progress)

    def generate(
        self, prompt: str, max_new_tokens: int = 40, temperature: float = 0.0, top_k: int | None = None, seed: int = 0
    ) -> str:
        """Generate the text that follows `prompt`, using `memory`. The arguments are those of `MemoryLM.generate`."""
        text, _ = self._generate(prompt, Sampling(max_new_tokens, temperature, top_k, seed), cite=False)
        return text

    def generate_with_sources(
        self, prompt: str, max_new_tokens: int = 40, temperature: float = 0.0, top_k: int | None = None, seed: int = 0
    ) -> tuple[str, list[Citation]]:
        """Like `generate`, but also return the stored passages that contributed most to the generated tokens."""
        return self._generate(prompt, Sampling(max_new_tokens, temperature, top_k, seed), cite=True)

    def _generate(self, prompt: str, sampling: Sampling, cite: bool) -> tuple[str, list[Citation]]:
        generator = TextGenerator(self.network, self.interpolation, self.tokenizer, self.memory, self.options)
        return generator.generate(prompt, sampling, cite)

    def save_memory(self, path: str | Path) -> None:
        """Write `memory` as safetensors. Any `KNNLM` with the same backbone can load it, whether trained or not."""
        self.memory.save(memory_path(path), weights_digest(self.network))

    def load_memory(self, path: str | Path) -> None:
        """Replace `memory` by what `save_memory` wrote."""
        self.load_pending_weights()
        store = self.empty_datastore()
        store.load(Path(path).expanduser(), weights_digest(self.network), self.network.vocab_size)
        self._memory = store

    # Training: each row is read into an empty datastore.

    def optimizer_configs(self) -> list[OptimizerConfig]:
        hp = self.options
        schedule = Schedule("linear", hp.warmup_steps, self.schedule_length(hp.total_steps), 0.0)
        config = OptimizerConfig(
            self.interpolation, schedule, lr=hp.lr, betas=(0.8, 0.98), gradient_clip_val=hp.gradient_clip_val
        )
        return [config]

    def sharded_networks(self) -> list[nn.Module]:
        return []

    def configure_model(self) -> None:
        if self.stage == "fit":
            renew_weight_averages(self)
        if self.stage and self.device_mesh is not None and self.trainer.is_global_zero:
            warn("KNNLM trains only a few numbers, so it is not sharded, and runs as under DDP.")

    def on_train_start(self) -> None:
        super().on_train_start()
        self.split.add(self.trainer.datamodule)  # type: ignore[attr-defined]

    def _examples_of(self, tokens: Tensor) -> list[Examples]:
        store = self.empty_datastore()
        if not torch.is_grad_enabled():  # Cached tensors from inference mode would break a later backward pass.
            return read_examples(self.network, store, tokens, self.options.top_k)
        return self._examples.examples_of(self.network, store, tokens, self.options.top_k)

    def _piece_losses(self, batch: TextBatch) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the summed loss and the number of labels of each piece of each row, up to 256 tokens at a time."""
        for row in split_rows(batch, self.options.max_tokens):
            start = 0
            for neighbors, right, log_probs in self._examples_of(row.tokens):
                stop = start + len(log_probs)
                scored = row.scored[start:stop]
                with no_autocast(row.tokens.device):
                    losses = self.interpolation.losses(log_probs, neighbors, right, self.options.mixture)
                yield losses.where(scored, 0).sum(), scored.sum()
                start = stop

    def loss(self, batch: TextBatch) -> Tensor:
        """Return the mean loss of the labelled tokens. Each row is read into an empty datastore, and not `memory`."""
        # Start from a zero that has gradients, since a batch may have no token to predict.
        total = 0 * torch.cat(list(self.interpolation.parameters())).sum()
        count = torch.zeros_like(total)
        for piece_loss, piece_count in self._piece_losses(batch):
            total = total + piece_loss
            count = count + piece_count
        return total / count.clamp_min(1)

    def training_step(self, batch: TextBatch, batch_idx: int) -> None:
        total = torch.zeros((), device=self.device)
        weight = torch.zeros((), device=self.device)
        for piece_loss, piece_count in self._piece_losses(batch):
            # Backpropagate each piece at once, so that only one piece's activations are ever held.
            weighted_loss = piece_loss / self.network.context
            self.add_gradients(weighted_loss)
            total = total + weighted_loss.detach()
            weight = weight + piece_count / self.network.context
        self.finish_batch({"loss": total / weight.clamp_min(1e-9)}, weight)

    def on_train_end(self) -> None:
        self._clear_examples()

    def _clear_examples(self, *_: object) -> None:
        self._examples.clear()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY]["split"] = self.split.record

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.split.load(checkpoint)

    # Evaluation: each document is read into an empty datastore.

    def _score_rows(self, batch: Any) -> RowLosses:
        if self._scorer is None:
            self._scorer = DocumentScorer(self.network, self.interpolation, self.empty_datastore, self.options)
        return self._scorer.score(batch)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        sums = self._score_rows(batch)
        counts = sums.counts.clamp_min(1)
        means = {"loss": sums.with_memory / counts, "loss_full_context": sums.without_memory / counts}
        self.score(batch, means, sums.counts)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Each window's perplexity, with the document read so far in memory."""
        sums = self._score_rows(batch)
        return window_records(batch, sums.with_memory, sums.counts.long())

    def metrics_from_means(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        self._scorer = None
        return with_perplexities(means)
