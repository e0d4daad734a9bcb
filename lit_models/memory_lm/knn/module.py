"""The LightningModule of a frozen language model with a datastore of everything that it has read."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...core.errors import UserError, require_at_least, warn
from ...core.io.checkpoint import KEY
from ...core.module import TrainingModule
from ...core.networks import build_network
from ...core.optimizer import OptimizerConfig
from ...core.precision import no_autocast
from ...core.training.ema import renew_weight_averages
from ...core.training.schedules import Schedule
from ..common.batch import IGNORED, TextBatch, prepare_batch
from ..common.documents import Document, revised_files, unread, warn_of_replacing
from ..common.generation import Sampling
from ..common.healing import heal, read_prompt
from ..common.huggingface import logits_processors
from ..common.memory_files import memory_path, weights_digest
from ..common.scores import window_records, with_perplexities
from ..common.stored_split import TextHistory
from ..common.tokens import Tokenizer
from .citations import SMALLEST_SHARE, Citation, find_sources
from .datastore import Datastore
from .frozen_lm import FrozenLM
from .interpolation import Interpolation, Neighbors, averaged_gain
from .reading import DocumentReader, next_distributions

CACHED_TOKENS = 2**18
"""The model is frozen, so training keeps the neighbours of this many tokens from one epoch to the next."""


class Examples(NamedTuple):
    """What the loss needs for n tokens: their `Neighbors`, which of those are correct, and the model's log-probs."""

    neighbors: Neighbors
    right: Tensor
    log_probs: Tensor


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

    pipeline = "memory_lm"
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
        if (mixture or 0) >= 1:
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
        self.split = TextHistory(init_from)
        self._memory: Datastore | None = None
        self._examples: OrderedDict[bytes, list[Examples]] = OrderedDict()
        self._readers: list[DocumentReader] = []
        self._gains = torch.zeros(0)

    def empty_datastore(self) -> Datastore:
        return Datastore(self.options.max_tokens, self.options.exact_search)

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
            names = [f"document {len(self.memory.documents) + 1 + n}" for n in range(len(documents))]
        if isinstance(names, str) or len(names) != len(documents):
            raise UserError(f"names must be a list of {len(documents)}, one for each document.")
        checked = []
        for content, name in zip(documents, names, strict=True):
            checked.append(Document.of(content, str(name), self.tokenizer, self.network.vocab_size))
            checked[-1].has_lines = number_lines
        self.read_documents(self.make_room(checked), progress)

    def make_room(self, documents: Sequence[Document]) -> list[Document]:
        """Drop what these documents replace, and return those that are still to be read. A refusal changes nothing."""
        store = self.memory
        new = unread(documents, store.numbers())
        revised = revised_files(documents, store.numbers(), store.files_of)
        old = {digest for digest, files in revised.items() if not files}
        freed = sum(len(store.entries_of(store.numbers()[digest])) for digest in old)
        store.require_room(sum(len(document.tokens) for document in new) - freed)
        warn_of_replacing(len(old))
        if old:
            store.remove(old)
        for digest in revised.keys() - old:
            store.set_files(digest, revised[digest])
        return new

    def read_documents(self, documents: Sequence[Document], progress: Callable[[int], None] | None = None) -> None:
        """Read what `make_room` returned."""
        for document in documents:
            store = self.memory
            size = len(store)
            tokens = torch.tensor(document.tokens, device=self.device)
            try:
                for piece in DocumentReader(self.network, store, tokens[0], document).read(tokens[1:]):
                    if progress is not None:
                        progress(len(piece.log_probs))
            except BaseException:  # After an interruption, reading the document again must not double its beginning.
                store.truncate(size)
                raise

    def generate(
        self, prompt: str, max_new_tokens: int = 40, temperature: float = 0.0, top_k: int | None = None, seed: int = 0
    ) -> str:
        """Generate the text that follows `prompt`, using `memory`. The arguments are those of `MemoryLM.generate`."""
        return self._generate(prompt, Sampling(max_new_tokens, temperature, top_k, seed), cite=False)[0]

    def generate_with_sources(
        self, prompt: str, max_new_tokens: int = 40, temperature: float = 0.0, top_k: int | None = None, seed: int = 0
    ) -> tuple[str, list[Citation]]:
        """Like `generate`, but also return the stored passages that contributed most to the generated tokens."""
        return self._generate(prompt, Sampling(max_new_tokens, temperature, top_k, seed), cite=True)

    @torch.no_grad()
    def _generate(self, prompt: str, sampling: Sampling, cite: bool) -> tuple[str, list[Citation]]:
        network = self.network
        store = self.memory
        spelled = self.tokenizer.special_tokens_in(prompt) if isinstance(prompt, str) else ()
        is_quotation = any(token in (held.text or "") for token in spelled for held in store.documents)
        given, endings = read_prompt(prompt, self.tokenizer, network.vocab_size, len(store) > 0, is_quotation)
        latest: list[tuple[Neighbors, Tensor, Tensor]] = []

        def next_logits(tokens: list[int]) -> Iterator[Tensor]:
            for log_probs, neighbors in next_distributions(network, store, tokens, self.options.top_k, self.device):
                if neighbors is not None:
                    log_probs, shares = self.interpolation.mix(log_probs, neighbors, self.options.mixture)
                    latest[:] = [(neighbors, shares[0], log_probs[0])]
                yield log_probs[0, : self.tokenizer.vocab_size]

        processors = logits_processors(network.backbone, len(given), self.device)
        size = len(store)
        limit = store.max_tokens
        votes = []
        try:
            if len(given) > network.context:  # A long prompt's start goes into the datastore, even if that is full.
                store.max_tokens = max(limit, size + min(len(given), limit))
                beginning = given[: -network.context // 2]
                store.require_room(len(beginning))
                self.read_documents([Document(beginning, None, "the prompt")])
            tokens, first = heal(given, endings, lambda head: next(next_logits(head)), processors, sampling)
            for token in sampling.extend(tokens, next_logits(tokens), processors, network.end_tokens, first):
                for neighbors, shares, log_probs in latest if cite else ():
                    own = shares * (neighbors.tokens[0] == token) / log_probs[token].exp()
                    voters = own >= SMALLEST_SHARE
                    votes.append(dict(zip(neighbors.entries[0, voters].tolist(), own[voters].tolist(), strict=True)))
            return self.tokenizer.decode_after(tokens, given), find_sources(store, self.tokenizer, votes)
        finally:
            store.truncate(size)
            store.max_tokens = limit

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
        return [OptimizerConfig(self.interpolation, schedule, hp.lr, None, (0.8, 0.98), 0.0, hp.gradient_clip_val)]

    def sharded_networks(self) -> list[nn.Module]:
        return []

    def configure_model(self) -> None:
        if self.stage == "fit":
            renew_weight_averages(self)
        if self.stage and self.device_mesh is not None and self.trainer.is_global_zero:
            warn("KNNLM trains only a few numbers, so it is not sharded, and runs as under DDP.")

    def _rows(self, batch: TextBatch) -> list[tuple[Tensor, Tensor]]:
        """Each row's tokens, and which of those after the first are scored."""
        rows = prepare_batch(batch, self.options.max_tokens)
        ids = rows["input_ids"]
        labelled = rows["labels"][:, 1:] != IGNORED
        wrong = (labelled & (rows["labels"] != ids)[:, 1:]).sum()
        *lengths, wrong = torch.cat([rows["attention_mask"].sum(dim=1), wrong[None]]).tolist()
        if wrong:
            raise UserError("KNNLM scores the text itself, so each label must be its own token or -100.")
        return [(ids[row, : max(1, n)], labelled[row, : max(0, n - 1)]) for row, n in enumerate(lengths)]

    def _examples_of(self, tokens: Tensor) -> list[Examples]:
        """Return the `Examples` for a row's tokens after the first, in order. They are cached."""
        key = tokens.cpu().numpy().tobytes()
        if key not in self._examples:
            pieces = DocumentReader(self.network, self.empty_datastore(), tokens[0])
            done = 1
            examples = []
            for log_probs, neighbors in pieces.read(tokens[1:], self.options.top_k):
                targets = tokens[done : done + len(log_probs), None]
                done = done + len(log_probs)
                if neighbors is not None:
                    examples.append(Examples(neighbors.compact(), neighbors.tokens == targets, log_probs))
            self._examples[key] = examples
            while sum(map(len, self._examples)) > CACHED_TOKENS * tokens.element_size() and len(self._examples) > 1:
                self._examples.popitem(last=False)
        return self._examples[key]

    def on_train_start(self) -> None:
        super().on_train_start()
        self.split.add(self.trainer.datamodule)  # type: ignore[attr-defined]

    def training_step(self, batch: TextBatch, batch_idx: int) -> None:
        loss, count = torch.zeros(2, device=self.device)
        for tokens, labelled in self._rows(batch):
            done = 0
            for neighbors, right, log_probs in self._examples_of(tokens):
                scored = labelled[done : done + len(right)]
                done = done + len(right)
                with no_autocast(self.device):
                    losses = self.interpolation.losses(log_probs, neighbors, right, self.options.mixture)
                own = losses.where(scored, 0).sum() / self.network.context
                self.add_gradients(own)
                loss = loss + own.detach()
                count = count + scored.sum() / self.network.context
        self.finish_batch({"loss": loss / count.clamp_min(1e-9)}, count)

    def on_train_end(self) -> None:
        self._examples.clear()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY]["split"] = self.split.record

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.split.load(checkpoint)

    # Evaluation: each document is read into an empty datastore.

    def _losses(self, batch: Any) -> Tensor:
        """Each row's summed loss with the memory and without it, and its number of labels: [3,B]."""
        rows = self._rows(batch)
        in_order = bool(batch.get("in_order", False))
        sums = []
        begins = batch.get("first", not (in_order and "start" in batch and batch["start"].any()))
        if begins or len(self._readers) != len(rows):
            self._readers = [DocumentReader(self.network, self.empty_datastore(), tokens[0]) for tokens, _ in rows]
            self._gains = torch.zeros(len(rows), device=self.device)
        for reader, (tokens, labelled) in zip(self._readers, rows, strict=True):
            total = torch.zeros(2, device=self.device)
            done = 0
            for log_probs, neighbors in reader.read(tokens[1:], self.options.top_k):
                part = slice(done, done + len(log_probs))
                done = done + len(log_probs)
                losses = -log_probs
                if neighbors is not None:
                    right = neighbors.tokens == tokens[1:][part, None]
                    with no_autocast(self.device):
                        losses = self.interpolation.losses(log_probs, neighbors, right, self.options.mixture)
                total += torch.stack([losses, -log_probs]).where(labelled[part], 0).sum(dim=1)
            sums.append(torch.cat([total, labelled.sum()[None]]))
        ours, plain, counts = torch.stack(sums, dim=1)
        before = self._gains
        self._gains = self._gains + plain - ours
        if self.options.mixture is None:
            ours = plain - (averaged_gain(self._gains) - averaged_gain(before))
        return torch.stack([ours, plain, counts])

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        ours, plain, counts = self._losses(batch)
        self.score(
            batch, {"loss": ours / counts.clamp_min(1), "loss_full_context": plain / counts.clamp_min(1)}, counts
        )

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Each window's perplexity, with the document read so far in memory."""
        sums, _, counts = self._losses(batch)
        return window_records(batch, sums, counts.long())

    def metrics_from_means(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        self._readers = []
        return with_perplexities(means)
