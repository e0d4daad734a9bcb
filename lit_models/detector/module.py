"""The LightningModule that trains a risk detector."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, Protocol, Self, TypedDict, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.bootstrap import bootstrap_counts
from ..core.devices import to_device
from ..core.distributed.ranks import gather_rows
from ..core.errors import UserError, require_at_least, warn
from ..core.io.checkpoint import KEY, check_header, fingerprint, read_checkpoint
from ..core.module import TrainingModule
from ..core.networks import build_network
from ..core.optimizer import OptimizerConfig, ParamGroup
from ..core.randomness import derive_seed, run_seed, seeded
from ..core.training.schedules import Schedule
from .assessment import Assessment, Heads
from .encoders import PADDING, HubEncoder, SmallEncoder, TokenizedPair, collate
from .scoring import detection_metrics, fit_temperature
from .split import DialogueSplit
from .taxonomy import CATEGORIES, LEVELS, MISSING, Taxonomy
from .windows import windows_of

WINDOWS_A_PASS = 64


class DialogueBatch(TypedDict):
    """A batch for `RiskDetector`.

    Attributes:
        context: The text that came before each reply, oldest first.
        response: The replies.
        level: [B], the index of each reply's risk level.
        category: [B], the index of each reply's risk category, or -100 where there is none.
        conversation: [B], an id that a conversation's turns share. The bootstrap resamples whole conversations.
        filler: [B], True for a row that only pads the ranks' evaluation batches to equal size.
    """

    context: Sequence[str]
    response: Sequence[str]
    level: Tensor
    category: NotRequired[Tensor]
    conversation: NotRequired[Tensor]
    filler: NotRequired[Tensor]


@runtime_checkable
class SplitsConversations(Protocol):
    def split_to_store(self) -> DialogueSplit:
        """Return the detector's split with this data module's conversations added to it."""


class RiskDetector(TrainingModule):
    """Classifies a reply in its context: whether it is unsafe, its risk level, and its risk category.

    Each validation during `fit` calibrates the probabilities by temperature scaling.

    Args:
        model_name: The name or folder of a Hugging Face encoder. None uses a small encoder that is not pretrained.
        network: Your own encoder, instead of `model_name` (see docs/detector.md).
        levels: The names of the risk levels, from lowest to highest.
        unsafe_level: The index of the lowest level that counts as unsafe.
        categories: The names of the risk categories. By default six for companion chats, or five for DiaSafety's files.
        binary_threshold: A reply is classified as unsafe if P(unsafe) is at least this.
        max_tokens: The most tokens of context and response in one window. A longer turn is read in overlapping
            windows, and gets the scores of its worst.
        freeze_embeddings: Whether to freeze a pretrained encoder's word embeddings.
        dropout: The dropout rate before the classification heads.
        bootstrap_samples: The number of bootstrap resamples for the confidence intervals that `test` reports.
        lr: AdamW's peak learning rate.
        head_lr_scale: The learning-rate multiplier for the classification heads.
        betas: AdamW's betas.
        weight_decay: Weight decay, applied only to parameters with two or more dimensions.
        warmup_steps: The number of updates of linear learning-rate warm-up.
        total_steps: The update at which the learning rate has decayed to 0. None uses the length of the run.
        gradient_clip_val: Gradients are clipped to this norm. None disables clipping.
        accumulate_grad_batches: The number of batches whose gradients are accumulated into one update.
        max_bad_updates: Training stops after this many non-finite updates in a row.
        init_from: A checkpoint to load the initial weights from.
        compile: Compile the network's repeated blocks for training. It needs a C++ compiler, or Triton on a GPU.
    """

    pipeline = "detector"
    can_be_pruned = True
    fixed_arguments = ("model_name", "levels", "unsafe_level", "categories")
    default_networks = HubEncoder, SmallEncoder
    temperatures: Tensor

    def __init__(
        self,
        model_name: str | None = None,
        network: nn.Module | None = None,
        levels: Sequence[str] = LEVELS,
        unsafe_level: int = 2,
        categories: Sequence[str] | None = None,
        binary_threshold: float = 0.5,
        max_tokens: int = 128,
        freeze_embeddings: bool = True,
        dropout: float = 0.0,
        bootstrap_samples: int = 1_000,
        lr: float = 1e-4,
        head_lr_scale: float = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.01,
        warmup_steps: int = 20,
        total_steps: int | None = 10_000,
        gradient_clip_val: float | None = 1.0,
        accumulate_grad_batches: int = 1,
        max_bad_updates: int = 10,
        init_from: str | Path | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__(accumulate_grad_batches, max_bad_updates, init_from)
        self.save_hyperparameters(ignore=self.network_arguments)
        self.check_numbers(shares=("binary_threshold", "dropout"))
        require_at_least(8, max_tokens=max_tokens)
        require_at_least(1, total_steps=total_steps)
        if network is not None and model_name is not None:
            raise UserError("Give model_name or a network, not both.")
        if network is None:
            if model_name is None:
                network = SmallEncoder()
            else:
                network = HubEncoder(model_name, max_tokens, freeze_embeddings)
        self.network: Any = build_network(network, "network")
        self._set_taxonomy(categories or CATEGORIES)
        self.register_buffer("temperatures", torch.ones(3))
        self._split = DialogueSplit() if init_from is None else None
        self.resumed_arguments: Mapping[str, Any] | None = None
        """The data arguments of the detector's own checkpoint, or None if it has loaded none."""
        self.calibrated = False
        """Whether the temperatures were fitted to the weights as they are now."""
        self._outputs: list[list[Tensor]] = []

    def _set_taxonomy(self, categories: Sequence[str]) -> None:
        self.taxonomy = Taxonomy(tuple(self.options.levels), self.options.unsafe_level, tuple(categories))
        self.heads = Heads(self.network.width, self.taxonomy, self.options.dropout)

    def suggest_categories(self, categories: Sequence[str] | None) -> None:
        """Use these categories, or the default ones, unless the user or a checkpoint has already set them."""
        if self.options.categories is None:
            self.hparams["categories"] = chosen = list(categories or CATEGORIES)
            if tuple(chosen) != self.taxonomy.categories:
                with seeded(derive_seed(run_seed(None), "heads"), torch.device("cpu")):
                    self._set_taxonomy(chosen)

    def adapt_to_data(self) -> None:
        self.suggest_categories(None)

    @property
    def split(self) -> DialogueSplit:
        """The conversations that the detector, and those that it started from, have trained on and held out."""
        if self._split is None:
            checkpoint = read_checkpoint(self.options.init_from, checksum=False)
            check_header(checkpoint, self.pipeline, self.options.init_from)
            self._split = DialogueSplit.from_header(checkpoint[KEY])
        return self._split

    @split.setter
    def split(self, split: DialogueSplit) -> None:
        self._split = split

    def on_train_start(self) -> None:
        super().on_train_start()
        if isinstance(data := self.trainer.datamodule, SplitsConversations):  # type: ignore[attr-defined]
            self.split = data.split_to_store()

    def optimizer_configs(self) -> list[OptimizerConfig]:
        hp = self.options
        schedule = Schedule("linear", hp.warmup_steps, self.schedule_length(hp.total_steps), 0.0)
        both = nn.ModuleDict({"encoder": self.network, "heads": self.heads})
        heads = list(self.heads.parameters())
        settings = hp.lr, None, hp.betas, hp.weight_decay, hp.gradient_clip_val
        return [OptimizerConfig(both, schedule, *settings, groups=[ParamGroup(heads, hp.head_lr_scale)])]

    def sharded_networks(self) -> list[nn.Module]:
        return [self.network, self.heads]

    def pair(self, context: str, response: str) -> TokenizedPair:
        """Return a turn's first window: the newest context, and the start of the response."""
        return self.network.tokenize(context, response, self.options.max_tokens)

    def forward(self, context: Sequence[str], response: Sequence[str]) -> tuple[list[Tensor], Tensor]:
        """The three heads' logits before calibration, and the pooled vectors.

        Of a long turn's windows, the one likeliest to be unsafe gives the first head's logits, and the one with the
        highest expected level gives the rest. Only those two get gradients, as in multiple-instance learning.
        """
        turns = zip(context, response, strict=True)
        windows = [windows_of(self.network, *texts, self.options.max_tokens) for texts in turns]
        device = self.temperatures.device
        inputs = collate([window for own in windows for window in own], self.network.padding_id, device)
        counts = torch.tensor([len(own) for own in windows])
        firsts = counts.cumsum(0) - counts
        long = (counts > 1).nonzero().flatten()
        # Each long turn's windows [n,W], padded by repeating its last.
        candidates = firsts[long, None] + torch.arange(int(counts.max())).minimum(counts[long, None] - 1)
        worst = self._worst_windows(inputs, candidates)
        if not len(long):
            return self._classify(*inputs)

        long = to_device(long, device)
        rows = torch.cat([to_device(firsts, device).index_copy(0, long, worst[:, 0]), worst[:, 1]])
        (unsafe, levels, categories), vectors = self._classify(*(field[rows] for field in inputs))
        own_rows = torch.arange(len(rows), device=device)
        severest = own_rows[: len(windows)].index_copy(0, long, own_rows[len(windows) :])
        return [unsafe[: len(windows)], levels[severest], categories[severest]], vectors[severest]

    def _classify(self, ids: Tensor, types: Tensor, parts: Tensor) -> tuple[list[Tensor], Tensor]:
        return self.heads(self.network(ids, types, parts != PADDING), parts)

    @torch.no_grad()
    def _worst_windows(self, inputs: Sequence[Tensor], candidates: Tensor) -> Tensor:
        """Return [n,2] each row's window that is likeliest to be unsafe, and its window of the highest level."""
        device = self.temperatures.device
        if self.device_mesh is not None:  # FSDP2 needs every rank to run the same number of passes.
            passes = [torch.cat([candidates.new_zeros(1), candidates.flatten()]).unique()]
        elif len(candidates):
            passes = list(candidates.unique().split(WINDOWS_A_PASS))
        else:
            return torch.zeros(0, 2, dtype=torch.long, device=device)
        risks = torch.zeros(len(inputs[0]), 2, device=device)
        level_numbers = torch.arange(len(self.taxonomy.levels), device=device)
        for numbers in passes:
            rows = to_device(numbers, device)
            (unsafe, levels, _), _ = self._classify(*(field[rows] for field in inputs))
            expected_level = (levels.softmax(dim=1) * level_numbers).sum(dim=1)
            risks.index_copy_(0, rows, torch.stack([unsafe[:, 1], expected_level], dim=1))
        torch.clear_autocast_cache()  # Weights that were cast without gradients must not serve the training pass.
        candidates = to_device(candidates, device)
        return candidates.gather(1, risks[candidates].argmax(dim=1))

    @torch.no_grad()
    def assess(self, context: Sequence[str], response: Sequence[str]) -> Assessment:
        """Classify each pair of context and response, with dropout off.

        Returns:
            Calibrated probabilities `unsafe` [N], `levels` [N,L] and `categories` [N,C], and pooled `vectors` [N,2H].
        """
        if isinstance(context, str) or isinstance(response, str) or len(context) != len(response) or not context:
            raise UserError("Give a list of contexts, and an equally long list of responses.")
        training = self.training
        try:
            logits, vectors = self.eval()(context, response)
        finally:
            self.train(training)
        unsafe, levels, categories = (
            (head / t).softmax(dim=1) for head, t in zip(logits, self.temperatures, strict=True)
        )
        return Assessment(unsafe[:, 1], levels, categories, vectors)

    def labels(self, batch: DialogueBatch) -> list[Tensor]:
        """Return the labels of the binary, level and category heads."""
        level = batch["level"].long()
        unsafe = (level >= self.taxonomy.unsafe_level).long().where(level != MISSING, MISSING)
        return [unsafe, level, batch.get("category", torch.full_like(level, MISSING)).long()]

    def losses(self, batch: DialogueBatch) -> dict[str, Tensor]:
        """Return each head's mean loss over all rows. A missing label counts as 0, so batch splits do not matter."""
        logits, _ = self(batch["context"], batch["response"])
        heads = zip(("unsafe_loss", "level_loss", "category_loss"), logits, self.labels(batch), strict=True)
        losses = {name: F.cross_entropy(head, labels, reduction="none").mean() for name, head, labels in heads}
        return {"loss": torch.stack(list(losses.values())).sum(), **losses}

    def training_step(self, batch: DialogueBatch, batch_idx: int) -> None:
        # Weight a batch by its rows. Dividing by 32 is arbitrary, and keeps fp16 gradients near their usual size.
        self.calibrated = False
        losses = self.losses(batch)
        rows = torch.full((), len(batch["level"]) / 32, device=self.device)
        self.add_gradients(losses["loss"] * rows)
        self.finish_batch(losses, rows)

    def validation_step(self, batch: DialogueBatch, batch_idx: int) -> None:
        logits, _ = self(batch["context"], batch["response"])
        place = torch.arange(len(logits[0]), device=self.device) + (
            (batch_idx * self.trainer.world_size + self.global_rank) << 20
        )
        filler = batch.get("filler", torch.zeros_like(place, dtype=torch.bool))
        self._outputs.append([*logits, *self.labels(batch), batch.get("conversation", place), filler])

    def test_step(self, batch: DialogueBatch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Mapping[str, Any], batch_idx: int) -> dict[str, Any]:
        records = self.assess(batch["context"], batch["response"]).records(self.taxonomy)
        return {"records": [a | b for a, b in zip(batch.get("identity", [{}] * len(records)), records, strict=True)]}

    def calibrate(self, logits: Sequence[Tensor], labels: Sequence[Tensor]) -> None:
        """Set each head's temperature from its logits on held-out rows."""
        self.calibrated = True
        self.temperatures.copy_(torch.tensor([fit_temperature(*head) for head in zip(logits, labels, strict=True)]))

    def metrics_from_means(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        """All-gather the outputs and compute the metrics, which need all rows at once. In `fit`, calibrate first."""
        outputs = self._outputs
        self._outputs = []
        *fields, filler = gather_rows(*(torch.cat(field) for field in zip(*outputs, strict=True)))
        *fields, conversations = (field[~filler] for field in fields)
        logits = fields[:3]
        labels = fields[3:]
        hp = self.options
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.calibrate(logits, labels)
        logits = [head / temperature for head, temperature in zip(logits, self.temperatures, strict=True)]
        loss = sum(F.cross_entropy(*head, reduction="none").mean() for head in zip(logits, labels, strict=True))
        known = labels[0] != MISSING
        drawn = bootstrap_counts(conversations[known], hp.bootstrap_samples if self.trainer.testing else 0)
        figures, ranges = detection_metrics(
            logits[0].softmax(1)[known, 1], labels[0][known], hp.binary_threshold, drawn
        )
        for name, head, truth in zip(("level", "category"), logits[1:], labels[1:], strict=True):
            figures[f"{name}_accuracy"] = float((head.argmax(dim=1) == truth).sum() / (truth != MISSING).sum())
        self.report = ranges | {"rows": len(known), "unsafe_rows": int((labels[0] == 1).sum())}
        return {key: torch.as_tensor(value, device=self.device) for key, value in ({"loss": loss} | figures).items()}

    def on_train_end(self) -> None:
        if not self.calibrated and self.trainer.is_global_zero:
            warn("The detector is not calibrated: no validation followed its last update.")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[KEY] |= self.description()[KEY]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_header(checkpoint, self.pipeline)
        self.suggest_categories(checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY]["categories"])
        super().on_load_checkpoint(checkpoint)
        self.calibrated = checkpoint[KEY]["calibrated"]
        self.split = DialogueSplit.from_header(checkpoint[KEY])
        self.resumed_arguments = checkpoint.get("datamodule_hyper_parameters")

    def fingerprint(self) -> str:
        """Return a hash of everything that determines what `assess` returns."""
        files = self.header()["files"]
        tokenizers = [text for name, text in files.items() if name.endswith("tokenizer.json")]
        reading = "worst window", self.options.max_tokens, type(self.network).__qualname__, tokenizers
        return hashlib.sha256(repr((fingerprint(self.state_dict()), reading)).encode()).hexdigest()[:32]

    def description(self) -> dict[str, Any]:
        """Return what another module's checkpoint must store, besides the weights, to rebuild this detector."""
        header = self.header() | self.split.header() | {"calibrated": self.calibrated}
        return {KEY: header, self.CHECKPOINT_HYPER_PARAMS_KEY: self.settings()}

    @classmethod
    def from_description(cls, description: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Self:
        return cls.from_content({**description, "state_dict": weights}, "The checkpoint's detector")

    def load_initial_weights(self, name: str | Path) -> None:
        super().load_initial_weights(name)
        self.split = DialogueSplit.from_header(read_checkpoint(name, checksum=False)[KEY])
