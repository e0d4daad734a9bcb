"""The LightningModule that trains a language model with short- and long-term memory."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...core.distributed.ranks import several_ranks
from ...core.errors import UserError, require_at_least, require_choice, warn
from ...core.io.checkpoint_format import KEY
from ...core.module import TrainingModule
from ...core.networks import build_network
from ...core.optimizer import OptimizerConfig, ParamGroup
from ...core.training.schedules import Schedule
from ...core.training.update import Update
from ..common.batch import TextBatch, prepare_batch
from ..common.documents import Document
from ..common.generation import Sampling
from ..common.scores import window_records, with_perplexities
from ..common.stored_split import TextHistory
from ..common.tokens import Tokenizer
from .entries import MemorySettings
from .evaluation import Evaluator
from .long_term import LongTermMemory
from .network import MemoryNetwork, Output
from .reader import Reader
from .replay import Reservoir
from .row_memories import RowMemories
from .statistics import layer_statistics
from .training import MemoryTraining
from .transformer import MemoryTransformer


class MemoryLM(TrainingModule):
    """A causal language model with kNN retrieval from short- and long-term memory (Wu et al., 2022, arXiv 2203.08913).

    Args:
        network: `MemoryTransformer` (the default) or `PretrainedWithMemory`.
        tokenizer: A Hugging Face name or a folder. By default the pretrained model's tokenizer, or else UTF-8 bytes.
        top_k: The number of memory entries that each position retrieves.
        kernel: How entries are weighted. `softmax` uses exp(scale·cosine). `power` uses (1 − cosine)^(−scale), which
            separates very similar keys better.
        scale: The kernel's sharpness.
        mixture: λ, the weight in the output distribution of the tokens that the top layer retrieves. 0 turns that off.
        adaptive: Whether each layer learns a multiplier on `scale`, and λ learns to depend on the retrieved entries.
        private_documents: In training and evaluation, a row retrieves only entries from its own document.
        eviction: Which entries a full memory bank evicts: the least important, or the oldest.
        importance_decay: The decay of each entry's importance score, per update in training and otherwise per window.
        importance_interval: The number of updates between two recomputations of the entries' importance.
        store_interval: Updates between writes to the banks. By default 1 for `in_order` batches, and otherwise 10.
        max_memory_age: If training changes the weights that produce the keys, entries expire after this many updates.
        memory_consolidation_interval: Updates between two runs of the `MemoryConsolidation` callback.
        merge_similarity: Two entries of the same token and document merge if their keys' cosine is at least this.
        consolidate_when_full: In evaluation, consolidate a full bank each time a quarter of it has been rewritten.
        reading_slots: The size of the banks that `test` and `remember` fill. By default `test`'s are the size of the
            training banks, and `remember`'s grow as they need to, up to 4 GiB.
        shuffle_control: Whether `test` also scores a baseline with shuffled values, which no longer match their keys.
        memory_sample_ratio: The fraction of a batch that comes from the replay buffer. These rows are added to the new
            ones.
        replay_capacity: The number of windows in the replay buffer, which is filled by reservoir sampling.
        lr: AdamW's peak learning rate.
        memory_lr_scale: The learning-rate multiplier for the memory's parameters, which have no weight decay.
        memory_clip_val: After the global clipping, each memory parameter's gradient is clipped to this norm.
        muon_lr: If given, Muon trains the weight matrices of the network's blocks with this peak learning rate.
        betas: AdamW's betas.
        weight_decay: Weight decay, applied to the other parameters with two or more dimensions.
        warmup_steps: The number of updates of linear learning-rate warm-up.
        total_steps: The update at which the learning rate has decayed to 0. None uses the trainer's `max_steps`.
        gradient_clip_val: Gradients are clipped to this norm. None disables clipping.
        accumulate_grad_batches: The number of batches whose gradients are accumulated into one update.
        max_bad_updates: Training stops after this many non-finite updates in a row.
        init_from: A checkpoint to load the initial weights, memory banks and replay buffer from.
        compile: Compile the network's repeated blocks for training. It needs a C++ compiler, or Triton on a GPU.
    """

    pipeline = "memory_lm"
    fixed_arguments = ("tokenizer", "replay_capacity")

    def __init__(
        self,
        network: nn.Module | None = None,
        tokenizer: str | None = None,
        top_k: int = 32,
        kernel: Literal["softmax", "power"] = "softmax",
        scale: float = 20.0,
        mixture: float = 0.3,
        adaptive: bool = True,
        private_documents: bool = False,
        eviction: Literal["importance", "fifo"] = "importance",
        importance_decay: float = 0.95,
        importance_interval: int = 50,
        store_interval: int | None = None,
        max_memory_age: int | None = 1_000,
        memory_consolidation_interval: int = 1_000,
        merge_similarity: float = 0.98,
        consolidate_when_full: bool = True,
        reading_slots: int | None = None,
        shuffle_control: bool = False,
        memory_sample_ratio: float = 0.2,
        replay_capacity: int = 1_000,
        lr: float = 1e-3,
        memory_lr_scale: float = 2.0,
        memory_clip_val: float | None = 0.5,
        muon_lr: float | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.01,
        warmup_steps: int = 10,
        total_steps: int | None = 10_000,
        gradient_clip_val: float | None = 1.0,
        accumulate_grad_batches: int = 1,
        max_bad_updates: int = 10,
        init_from: str | Path | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__(accumulate_grad_batches, max_bad_updates, init_from)
        self.save_hyperparameters(ignore=self.network_arguments)
        self.check_numbers(shares=("importance_decay", "merge_similarity"))
        require_at_least(
            1,
            top_k=top_k,
            importance_interval=importance_interval,
            store_interval=store_interval,
            max_memory_age=max_memory_age,
            memory_consolidation_interval=memory_consolidation_interval,
            reading_slots=reading_slots,
            replay_capacity=replay_capacity,
            total_steps=total_steps,
        )
        require_choice("kernel", kernel, ("softmax", "power"))
        require_choice("eviction", eviction, ("importance", "fifo"))
        if max(mixture, memory_sample_ratio) >= 1:
            raise UserError(
                f"mixture is {mixture} and memory_sample_ratio {memory_sample_ratio}; each must be below 1."
            )
        built: nn.Module
        if network is None:
            built = MemoryTransformer()
        else:
            built = build_network(network, "network")
        if not isinstance(built, MemoryNetwork):
            raise UserError(f"{type(built).__name__} has no memory. Use MemoryTransformer or PretrainedWithMemory.")
        self.network = built
        settings = {field.name: self.hparams[field.name] for field in fields(MemorySettings)}
        self.network.configure(MemorySettings(**settings))
        self.tokenizer = Tokenizer(tokenizer or built.tokenizer_name, special_tokens=built.tokenizer_name is not None)
        self.stored_files = self.tokenizer.stored_files
        self.reader = Reader(self.network, self.tokenizer, self.hparams)
        self.split = TextHistory(init_from, self.pipeline)
        self._evaluator: Any = None
        self.reservoir = Reservoir(replay_capacity, self.network.window)
        self._training = MemoryTraining(self.network, self.reservoir, self.hparams)
        self._row_memories = RowMemories()
        self.loss_history: list[float] = []
        """Each update's loss, which checkpoints keep."""

    @classmethod
    def from_content(cls, checkpoint: dict[str, Any], path: str | Path) -> Self:
        if checkpoint.get(KEY, {}).get("pipeline") == "knn_lm":
            raise UserError(f"{path} is a knn_lm checkpoint. Load it with KNNLM.from_pretrained.")
        return super().from_content(checkpoint, path)

    @property
    def layers(self) -> Any:
        """The layers with memory. Each has a `short_term_memory` and a `long_term_memory`."""
        return self.network.layers

    def forward(self, *args: Any, **kwargs: Any) -> Output:
        """Run the network on one window of tokens.

        The arguments are `(input_ids, labels=None, use_long_term_memory=True, store_long_term=False)`, and a
        `TextBatch`'s other keys by name. The result is a dictionary of `loss`, `logits` [B,T,V], `token_loss` and
        `long_term_outputs`, which holds each layer's `retrieval_weights` and `retrieval_indices`.
        """
        return self.network(*args, **kwargs)

    # What `TextDataModule` and `litloom generate` ask: see common/protocols.py.

    @property
    def vocab_size(self) -> int:
        return self.network.vocab_size

    def data_window(self, requested: int | None) -> int:
        window = self.network.window
        if requested is None:
            return window
        if requested > window:
            raise UserError(f"data.window is {requested}, and the network takes {window}. Raise its window.")
        return requested

    def check_data(self, is_recall_task: bool = False, longest_test_document: int = 0) -> None:
        """Any data will do: in evaluation a full bank evicts entries."""

    def configure_memory(self, max_tokens: int | None, mixture: float | None) -> None:
        if max_tokens is not None:
            self.options.reading_slots = max_tokens
        if mixture is not None:
            self.network.configure(replace(self.network.settings, mixture=mixture, adaptive=False))

    def require_capacity(self, tokens: int) -> None:
        self.reader.require_room(tokens)

    # Remembering and generating.

    @property
    def memory(self) -> list[LongTermMemory]:
        """The banks that `remember` fills, one for each layer with memory."""
        self.load_pending_weights()
        return self.reader.memory

    def remember(self, *documents: str | Sequence[int], progress: Callable[[int], None] | None = None) -> None:
        """Read texts or token ids into `memory`, a window at a time. `progress` gets each window's token count.

        Nothing is evicted: if together they do not fit, none is read. One that is in `memory` is not read again.
        """
        checked = [
            Document.of(content, f"document {number}", self.tokenizer, self.network.vocab_size)
            for number, content in enumerate(documents, 1)
        ]
        self.read_documents(self.make_room(checked), progress)

    def make_room(self, documents: Sequence[Document]) -> list[Document]:
        """Drop what these documents replace, and return those that are still to be read. A refusal changes nothing."""
        self.load_pending_weights()
        return self.reader.make_room(documents)

    def read_documents(self, documents: Sequence[Document], progress: Callable[[int], None] | None = None) -> None:
        """Read what `make_room` returned."""
        self.reader.read_documents(documents, progress)

    def generate(
        self,
        prompt: str,
        max_new_tokens: int = 40,
        temperature: float = 0.0,
        top_k: int | None = None,
        seed: int = 0,
    ) -> str:
        """Generate the text that follows `prompt`, using `memory`, which is left unchanged.

        Args:
            prompt: Text of any length. The part that does not fit the window is read into a temporary copy of `memory`.
                It may end with a space or in the middle of a word.
            max_new_tokens: Generation stops after this many tokens, or at the model's end-of-text token.
            temperature: The sampling temperature. 0 is greedy decoding.
            top_k: If given, sample only among this many of the likeliest tokens.
            seed: The sampling seed.
        """
        self.load_pending_weights()
        return self.reader.generate(prompt, Sampling(max_new_tokens, temperature, top_k, seed))

    def forget(self) -> None:
        """Empty the memory that `remember` fills."""
        self.reader.forget()

    def save_memory(self, path: str | Path) -> None:
        """Write `memory`'s used slots as safetensors, with a hash of the weights that produced its keys."""
        self.load_pending_weights()
        self.reader.save_memory(path)

    def load_memory(self, path: str | Path) -> None:
        """Replace `memory` with a file from `save_memory`, or with the training banks in this model's checkpoint."""
        self.load_pending_weights()
        self.reader.load_memory(path)

    # Training.

    def optimizer_configs(self) -> list[OptimizerConfig]:
        hp = self.options
        schedule = Schedule("linear", hp.warmup_steps, self.schedule_length(hp.total_steps), 0.0)
        memory = ParamGroup(
            self.network.memory_parameters(), lr_scale=hp.memory_lr_scale, decays=False, tensor_clip=hp.memory_clip_val
        )
        config = OptimizerConfig(
            self.network,
            schedule,
            lr=hp.lr,
            muon_lr=hp.muon_lr,
            betas=hp.betas,
            weight_decay=hp.weight_decay,
            gradient_clip_val=hp.gradient_clip_val,
            groups=[memory],
        )
        return [config]

    def on_train_start(self) -> None:
        super().on_train_start()
        self.split.add(self.trainer.datamodule)  # type: ignore[attr-defined]

    def loss(self, batch: TextBatch) -> Tensor:
        """Return the mean loss of the labelled tokens, replayed rows included, for a training loop of your own.

        The batch reaches the banks and the replay buffer at the first call after a backward pass. With gradients
        turned off, as in validation, this only reads the banks.
        """
        return self._training.loss_for_host(batch, self.seed)

    def training_step(self, batch: TextBatch, batch_idx: int) -> None:
        rows = prepare_batch(batch, self.network.window)
        in_order = bool(batch.get("in_order", False))
        batch_size = len(rows["start"])
        batches_before = self.global_step * self.accumulate_grad_batches + self.pending_batches
        first_row = (batches_before * self.trainer.world_size + self.global_rank) * batch_size

        self._restore_short_term_memory(batch_size, in_order)
        result = self._training.batch_loss(rows, in_order, self.global_step, first_row, self.seed)
        self._row_memories.keep(self.layers, self.pending_batches)

        weight = result.labels / self.network.window
        self.add_gradients(result.loss * weight)
        stored = torch.full_like(weight, result.stored)
        self.finish_batch({"loss": result.loss, "stored_long_term": stored}, weight)

    def _restore_short_term_memory(self, batch_size: int, in_order: bool) -> None:
        fits = self._row_memories.distribute_saved(
            self.accumulate_grad_batches, self.trainer.world_size, self.global_rank, batch_size, self.device
        )
        if not fits and self.trainer.is_global_zero:
            warn("An update has another number of rows than it had, so their short-term memories start empty.")
        self._row_memories.restore(self.layers, self.pending_batches, in_order)

    def on_update(self, update: Update) -> None:
        """Commit what the update's batches queued, now that no backward pass needs the banks as they were."""
        self.loss_history.append(update.metrics["loss"])
        if update.outcome in ("non-finite", "fp16 overflow"):
            self._training.discard()
        else:
            self._training.commit(self.global_step, self.seed)

    def consolidate(self) -> dict[str, int]:
        """Merge near-duplicates and free low-scoring slots in every training bank. All ranks must call this.

        Return the numbers of slots that were `merged`, had `faded` and are still `occupied`.
        """
        reports = [bank.consolidate_memories() for bank in self.network.banks]
        if several_ranks():  # A GPU adds in no fixed order, so the ranks' last bits could differ.
            for bank in self.network.banks:
                for buffer in (bank.memory_keys, bank.memory_importance, bank.credit):
                    dist.broadcast(buffer, 0)
        return {key: sum(report[key] for report in reports) for key in reports[0]}

    def statistics(self) -> dict[str, Tensor]:
        values: dict[str, Tensor] = {}
        for number, layer in enumerate(self.layers):
            values.update(layer_statistics(layer, self._row_memories.of_layer(number)))
        return values

    # Evaluation.

    def _begin_evaluation(self) -> None:
        empty_memory = self.stage in ("test", "predict")
        self._evaluator = Evaluator(self.reader, empty_memory, with_baselines=self.trainer.testing)

    def _end_evaluation(self) -> None:
        self._evaluator.close()
        self._evaluator = None

    def on_validation_epoch_start(self) -> None:
        self._begin_evaluation()

    def on_test_epoch_start(self) -> None:
        self._begin_evaluation()

    def on_predict_epoch_start(self) -> None:
        self._begin_evaluation()

    def on_predict_end(self) -> None:
        self._end_evaluation()

    def on_validation_epoch_end(self) -> None:
        self._end_evaluation()
        super().on_validation_epoch_end()

    def on_test_epoch_end(self) -> None:
        self._end_evaluation()
        super().on_test_epoch_end()

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        sums, counts = self._evaluator.score(batch)
        keys = sorted(sums, key=len)  # The progress bar shows the first few, and the baselines have longer names.
        means = {key: sums[key] / counts.clamp_min(1) for key in keys}
        self.score(batch, means, counts)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Each window's perplexity, with the document read so far in memory."""
        sums, counts = self._evaluator.score(batch)
        return window_records(batch, sums["loss"], counts)

    def metrics_from_means(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        return with_perplexities(means)

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY]["split"] = self.split.record
        checkpoint["loss_history"] = torch.tensor(self.loss_history)
        checkpoint["short_term_memory"] = self._row_memories.to_checkpoint()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.split.load(checkpoint)
        # An export has neither of these.
        self._row_memories = RowMemories(checkpoint.get("short_term_memory", ()))
        self.loss_history = checkpoint.get("loss_history", torch.zeros(0)).tolist()
        self.forget()
