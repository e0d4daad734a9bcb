"""The LightningModule that trains a language model with short- and long-term memory."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..core.devices import to_device
from ..core.errors import UserError, require_at_least, require_choice, warn
from ..core.module import TrainingModule
from ..core.networks import build_network
from ..core.optimizer import OptimizerConfig, ParamGroup
from ..core.ranks import gather_rows, several_ranks
from ..core.schedules import Schedule
from ..core.update import Update, mean_over_ranks
from .batch import TextBatch, labelled, rows_of
from .entries import Entries, MemorySettings
from .evaluation import Evaluator
from .generation import Sampling
from .knn_lm import KNNLM
from .long_term import LongTermMemory
from .network import MemoryNetwork, Output
from .reader import Reader
from .replay import Reservoir
from .scores import window_records, with_perplexities
from .tokens import Tokenizer
from .transformer import MemoryTransformer

SHUFFLED_STORE_INTERVAL = 10


class MemoryLM(TrainingModule):
    """A causal language model that reads nearest neighbours from its past (Wu et al., 2022, arXiv 2203.08913).

    Args:
        network: `MemoryTransformer` (the default) or `PretrainedWithMemory`.
        tokenizer: A Hugging Face name or a folder. By default a pretrained model's own, or else bytes.
        top_k: Entries that each position reads.
        kernel: Weighs an entry by exp(scale·cosine), or by (1 − cosine)^(−scale), which keeps near facts apart.
        scale: The kernel's sharpness.
        mixture: λ, the share of the output that the top layer's entries vote on. 0 turns that off.
        adaptive: Whether each layer learns a factor on `scale`, and λ learns to follow the quality of the entries.
        private_documents: In training and scoring, a row reads only entries of its own document.
        eviction: Which entries give way in a full bank: the least important, or the oldest.
        importance_decay: The factor on each entry's score, for each update or window.
        importance_interval: Updates for which credit accumulates before it is applied.
        store_interval: Updates between writes to the banks. By default 1 for documents in order, and else 10.
        max_memory_age: While the weights behind the keys train, entries expire after this many updates.
        memory_consolidation_interval: Updates between two runs of the `MemoryConsolidation` callback.
        merge_similarity: The cosine from which two keys of one token and document merge.
        consolidate_when_full: Outside training, merge a full bank's entries each time a quarter of it is rewritten.
        reading_slots: The size of the banks that `test` and `remember` fill. By default the network's.
        shuffle_control: `test` also scores a memory whose values and tokens are shuffled against its keys.
        memory_sample_ratio: The share of a batch that is replayed. These rows come on top of the fresh ones.
        replay_capacity: Windows in the reservoir that they are drawn from.
        lr: AdamW's peak rate.
        memory_lr_scale: The factor on it for the memory's parameters, which have no weight decay.
        memory_clip_val: After the global clip, the largest gradient norm of each of those.
        muon_lr: If given, Muon trains the matrices of the network's blocks at this peak rate.
        betas: AdamW's betas.
        weight_decay: Decay of the other parameters of two or more dimensions.
        warmup_steps: Updates of linear warm-up.
        total_steps: The update at which the linear decay reaches 0. None follows the trainer's `max_steps`.
        gradient_clip_val: The largest gradient norm. None does not clip.
        accumulate_grad_batches: Batches in one update.
        max_bad_updates: Training stops after this many non-finite updates in a row.
        init_from: A checkpoint whose weights, banks and reservoir start this run.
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
        counts = ("top_k", "reading_slots", "replay_capacity", "total_steps", "max_memory_age")
        require_at_least(1, **{k: v for k, v in self.hparams.items() if k in counts or k.endswith("_interval")})
        require_choice("kernel", kernel, ("softmax", "power"))
        require_choice("eviction", eviction, ("importance", "fifo"))
        if max(mixture, memory_sample_ratio) >= 1:
            raise UserError(
                f"mixture is {mixture} and memory_sample_ratio {memory_sample_ratio}; each must be below 1."
            )
        built = MemoryTransformer() if network is None else build_network(network, "network")
        if not isinstance(built, MemoryNetwork):
            raise UserError(f"{type(built).__name__} has no memory. Use MemoryTransformer or PretrainedWithMemory.")
        self.network = built
        self.network.configure(MemorySettings(**{f.name: self.hparams[f.name] for f in fields(MemorySettings)}))
        self.tokenizer = Tokenizer(tokenizer or built.tokenizer_name, special_tokens=built.tokenizer_name is not None)
        self.stored_files = self.tokenizer.stored_files
        self.reader = Reader(self.network, self.tokenizer, self.hparams)
        self._evaluator: Any = None
        self.reservoir = Reservoir(replay_capacity, self.network.window)
        self._recent: dict[int, list[Entries | None]] = {}
        """Each accumulated batch has rows, and so short-term memories, of its own."""
        self._saved_recent: list[Entries] = []
        self.loss_history: list[float] = []
        """Each update's loss, which checkpoints keep."""

    @classmethod
    def from_content(cls, checkpoint: dict[str, Any], path: str | Path) -> Any:
        """A checkpoint of `memory_lm/book` gives a `KNNLM`, which remembers and generates through the same methods."""
        if cls is MemoryLM and "interpolation.neighbor_weights" in checkpoint["state_dict"]:
            return KNNLM.from_content(checkpoint, path)
        return super().from_content(checkpoint, path)

    @property
    def layers(self) -> Any:
        """The layers with memory. Each has a `short_term_memory` and a `long_term_memory`."""
        return self.network.layers

    def forward(self, *args: Any, **kwargs: Any) -> Output:
        """The network's pass over one window.

        Its arguments are `(input_ids, labels=None, use_long_term_memory=True, store_long_term=False)`.
        It also takes a `TextBatch`'s other keys by name. The result has `loss`, `logits` [B,T,V], `token_loss` and
        `long_term_outputs`, each layer's `retrieval_weights` and `retrieval_indices`.
        """
        return self.network(*args, **kwargs)

    # Remembering and generating.

    @property
    def memory(self) -> list[LongTermMemory]:
        """What has been remembered: a bank for each layer with memory."""
        self.load_pending_weights()
        return self.reader.memory

    def remember(self, *documents: str | Sequence[int], progress: Callable[[int], None] | None = None) -> None:
        """Read texts, or token ids, into `memory`, a window at a time. `progress` is told of each window's tokens."""
        self.load_pending_weights()
        self.reader.remember(documents, progress)

    def generate(
        self,
        prompt: str,
        max_new_tokens: int = 40,
        temperature: float = 0.0,
        top_k: int | None = None,
        seed: int = 0,
    ) -> str:
        """The text that follows `prompt`, given what is in `memory`, which stays as it is.

        Args:
            prompt: Of any length. What does not fit the window is read as a document is.
            max_new_tokens: It stops after this many, or at the model's own end of text.
            temperature: 0 takes the likeliest token.
            top_k: Sample among this many tokens only.
            seed: Of the sampling.
        """
        self.load_pending_weights()
        return self.reader.generate(prompt, Sampling(max_new_tokens, temperature, top_k, seed))

    def forget(self) -> None:
        """Empty the memory that `remember` fills."""
        self.reader.forget()

    def save_memory(self, path: str | Path) -> None:
        """Write `memory`'s used slots as safetensors, with a digest of the weights that its keys belong to."""
        self.load_pending_weights()
        self.reader.save_memory(path)

    def load_memory(self, path: str | Path) -> None:
        """Replace `memory` by what `save_memory` wrote, or by the training bank of this model's checkpoint."""
        self.load_pending_weights()
        self.reader.load_memory(path)

    # Training.

    def optimizer_configs(self) -> list[OptimizerConfig]:
        hp = self.options
        schedule = Schedule("linear", hp.warmup_steps, self.schedule_length(hp.total_steps), 0.0)
        memory = ParamGroup(self.network.memory_parameters(), hp.memory_lr_scale, False, hp.memory_clip_val)
        settings = hp.lr, hp.muon_lr, hp.betas, hp.weight_decay, hp.gradient_clip_val
        return [OptimizerConfig(self.network, schedule, *settings, groups=[memory])]

    def training_step(self, batch: TextBatch, batch_idx: int) -> None:
        hp, fresh, in_order = self.options, rows_of(batch, self.network.window), bool(batch.get("in_order", False))
        size = len(fresh["start"])
        batches = self.global_step * self.accumulate_grad_batches + self.pending_batches
        first = (batches * self.trainer.world_size + self.global_rank) * size
        rows = self.reservoir.join(fresh, hp.memory_sample_ratio, first, self.seed)
        store = self.global_step % (hp.store_interval or (1 if in_order else SHUFFLED_STORE_INTERVAL)) == 0

        self._restore_short_term_memory(size, in_order)
        output = self.network(**rows, store_long_term=store, in_order=in_order, fresh_rows=size, return_logits=False)
        self._recent[self.pending_batches] = [layer.short_term_memory.entries for layer in self.layers]
        self.reservoir.queue.append(fresh)

        weight = labelled(rows).sum() / self.network.window
        self.add_gradients(output["loss"] * weight)
        self.finish_batch({"loss": output["loss"], "stored_long_term": torch.full_like(weight, store)}, weight)

    def on_update(self, update: Update) -> None:
        """Commit what the update's batches queued, now that no backward pass needs the banks as they were."""
        hp = self.options
        self.loss_history.append(update.metrics["loss"])
        if update.outcome in ("non-finite", "fp16 overflow"):
            self.reservoir.queue.clear()
            for bank in self.network.banks:
                bank.discard()
            return
        self.reservoir.commit(self.seed)
        for bank in self.network.banks:
            bank.commit(self.global_step % hp.importance_interval == 0, several_ranks())
            if self.network.keys_drift and hp.max_memory_age is not None:
                bank.free(bank.born <= bank.clock[0] - hp.max_memory_age)

    def consolidate(self) -> dict[str, int]:
        """Consolidate every bank, and count the slots that were merged, had faded and remain. All ranks must call."""
        reports = [bank.consolidate_memories() for bank in self.network.banks]
        for bank in self.network.banks if several_ranks() else ():
            for buffer in (bank.memory_keys, bank.memory_importance, bank.credit):
                dist.broadcast(buffer, 0)  # A GPU adds in no fixed order, so the ranks' last bits could differ.
        return {key: sum(report[key] for report in reports) for key in reports[0]}

    def statistics(self) -> dict[str, Tensor]:
        values: dict[str, Tensor] = {}
        for number, layer in enumerate(self.layers):
            bank, own = layer.long_term_memory, [recent[number] for recent in self._recent.values()]
            keys = torch.cat([(layer.short_term_memory.memory if e is None else e.keys).to(self.device) for e in own])
            mean, square = mean_over_ranks(torch.stack([keys.mean(), keys.square().mean()]))
            held = bank.occupied.sum().clamp_min(1)
            values |= {
                f"layer_{layer.depth}_st_memory_mean": mean,
                f"layer_{layer.depth}_st_memory_std": (square - mean**2).sqrt(),
                f"layer_{layer.depth}_lt_keys_mean": bank.memory_keys.mean(dim=1).sum() / held,
                f"layer_{layer.depth}_lt_importance_mean": (bank.memory_importance.sigmoid() * bank.occupied).sum()
                / held,
                f"layer_{layer.depth}_lt_active_count": bank.active_count(),
            }
        return values

    # Evaluation.

    def _begin_evaluation(self) -> None:
        self._evaluator = Evaluator(self.reader, self.stage in ("test", "predict"), controls=self.trainer.testing)

    def _end_evaluation(self) -> None:
        self._evaluator.close()
        self._evaluator = None

    on_validation_epoch_start = on_test_epoch_start = on_predict_epoch_start = _begin_evaluation
    on_predict_end = _end_evaluation

    def on_validation_epoch_end(self) -> None:
        self._end_evaluation()
        super().on_validation_epoch_end()

    def on_test_epoch_end(self) -> None:
        self._end_evaluation()
        super().on_test_epoch_end()

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        sums, counts = self._evaluator.score(batch)
        self.score(batch, {key: sums[key] / counts.clamp_min(1) for key in sorted(sums, key=len)}, counts)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Each window's perplexity, with the document read so far in memory."""
        sums, counts = self._evaluator.score(batch)
        return window_records(batch, sums["loss"], counts)

    def compute_metrics(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        return with_perplexities(means)

    # Short-term memories belong to rows, so a checkpoint lists them by row, whichever rank and batch held each.

    def _restore_short_term_memory(self, size: int, in_order: bool) -> None:
        if self._saved_recent:
            saved, self._saved_recent = self._saved_recent, []
            shape = self.accumulate_grad_batches, self.trainer.world_size, size
            if len(saved[0].tokens) == shape[0] * shape[1] * shape[2]:
                for batch in range(shape[0]):
                    rows = slice(first := (batch * shape[1] + self.global_rank) * size, first + size)
                    self._recent[batch] = [
                        Entries(*(to_device(field[rows], self.device) for field in e)) for e in saved
                    ]
            elif self.trainer.is_global_zero:
                warn("An update has another number of rows than it had, so their short-term memories start empty.")
        held = self._recent.get(self.pending_batches) if in_order else None
        for layer, entries in zip(self.layers, held or [None] * len(self.layers), strict=True):
            layer.short_term_memory.entries = entries

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        batches = [[Entries(*gather_rows(*e)) for e in recent if e] for _, recent in sorted(self._recent.items())]
        layers = self._saved_recent or [Entries.join(parts) for parts in zip(*filter(None, batches), strict=True)]
        checkpoint["loss_history"] = torch.tensor(self.loss_history)
        checkpoint["short_term_memory"] = [list(entries.map(Tensor.cpu)) for entries in layers]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._recent, self._saved_recent = {}, [Entries(*saved) for saved in checkpoint.get("short_term_memory", ())]
        self.loss_history = checkpoint.get("loss_history", torch.zeros(0)).tolist()
        self.forget()
