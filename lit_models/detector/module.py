"""The LightningModule that trains a risk detector."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, Protocol, Self, TypedDict, runtime_checkable

import torch
from torch import Tensor, nn

from ..core.errors import UserError, require_at_least, warn
from ..core.io.checkpoint import KEY, check_header, fingerprint, read_checkpoint
from ..core.module import TrainingModule
from ..core.networks import build_network
from ..core.optimizer import OptimizerConfig, ParamGroup
from ..core.randomness import derive_seed, run_seed, seeded
from ..core.training.schedules import Schedule
from .assessment import Assessment, ByHead, Heads
from .encoders import PADDING, HubEncoder, SmallEncoder, TokenBatch, TokenizedPair
from .evaluation import RowCollector, ScoredRows, evaluate_rows, head_losses
from .scoring import fit_temperature
from .split import DialogueSplit
from .taxonomy import CATEGORIES, LEVELS, MISSING, Taxonomy
from .windows import windows_of
from .worst_window import classify_turns

MOST_ROWS = 2**20
"""More rows than any batch has."""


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
        self._split: DialogueSplit | None = None
        if init_from is None:
            self._split = DialogueSplit()
        self.resumed_arguments: Mapping[str, Any] | None = None
        """The data arguments of the detector's own checkpoint, or None if it has loaded none."""
        self.calibrated = False
        """Whether the temperatures were fitted to the weights as they are now."""
        self._warns_if_uncalibrated = False
        """Whether `loss` has trained the detector, so that `on_train_end` could not warn."""
        self._evaluated = RowCollector()

    def _set_taxonomy(self, categories: Sequence[str]) -> None:
        self.taxonomy = Taxonomy(tuple(self.options.levels), self.options.unsafe_level, tuple(categories))
        self.heads = Heads(self.network.width, self.taxonomy, self.options.dropout)

    def suggest_categories(self, categories: Sequence[str] | None) -> None:
        """Use these categories, or the default ones, unless the user or a checkpoint has already set them."""
        if self.options.categories is None:
            chosen = list(categories or CATEGORIES)
            self.hparams["categories"] = chosen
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
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(data, SplitsConversations):
            self.split = data.split_to_store()

    def optimizer_configs(self) -> list[OptimizerConfig]:
        hp = self.options
        config = OptimizerConfig(
            network=nn.ModuleDict({"encoder": self.network, "heads": self.heads}),
            schedule=Schedule("linear", hp.warmup_steps, self.schedule_length(hp.total_steps), 0.0),
            lr=hp.lr,
            betas=hp.betas,
            weight_decay=hp.weight_decay,
            gradient_clip_val=hp.gradient_clip_val,
            groups=[ParamGroup(list(self.heads.parameters()), hp.head_lr_scale)],
        )
        return [config]

    def sharded_networks(self) -> list[nn.Module]:
        return [self.network, self.heads]

    def pair(self, context: str, response: str) -> TokenizedPair:
        """Return a turn's first window: the newest context, and the start of the response."""
        return self.network.tokenize(context, response, self.options.max_tokens)

    def forward(self, context: Sequence[str], response: Sequence[str]) -> tuple[ByHead, Tensor]:
        """Return the three heads' logits before calibration, and the pooled vectors."""
        turns = []
        for own_context, own_response in zip(context, response, strict=True):
            turns.append(windows_of(self.network, own_context, own_response, self.options.max_tokens))
        sharded = self.device_mesh is not None
        return classify_turns(self._classify, turns, self.network.padding_id, self.temperatures.device, sharded)

    def _classify(self, tokens: TokenBatch) -> tuple[ByHead, Tensor]:
        hidden = self.network(tokens.ids, tokens.types, tokens.parts != PADDING)
        return self.heads(hidden, tokens.parts)

    @torch.no_grad()
    def _without_dropout(self, context: Sequence[str], response: Sequence[str]) -> tuple[ByHead, Tensor]:
        was_training = self.training
        self.eval()
        try:
            return self(context, response)
        finally:
            self.train(was_training)

    @torch.no_grad()
    def assess(self, context: Sequence[str], response: Sequence[str]) -> Assessment:
        """Classify each pair of context and response, with dropout off.

        Returns:
            Calibrated probabilities `unsafe` [N], `levels` [N,L] and `categories` [N,C], and pooled `vectors` [N,2H].
        """
        if isinstance(context, str) or isinstance(response, str) or len(context) != len(response) or not context:
            raise UserError("Give a list of contexts, and an equally long list of responses.")
        if self._warns_if_uncalibrated and not self.calibrated:
            self._warns_if_uncalibrated = False
            warn("The detector is not calibrated since it trained on loss(). Call calibrate() with held-out turns.")
        logits, vectors = self._without_dropout(context, response)
        logits = logits.divided_by(self.temperatures)
        unsafe = logits.unsafe.softmax(dim=1)[:, 1]
        return Assessment(unsafe, logits.level.softmax(dim=1), logits.category.softmax(dim=1), vectors)

    def labels(self, batch: DialogueBatch) -> ByHead:
        level = batch["level"].long()
        unsafe = (level >= self.taxonomy.unsafe_level).long().where(level != MISSING, MISSING)
        category = batch.get("category", torch.full_like(level, MISSING)).long()
        return ByHead(unsafe, level, category)

    def losses(self, batch: DialogueBatch) -> dict[str, Tensor]:
        """Return each head's mean cross-entropy, and their sum as "loss"."""
        logits, _ = self(batch["context"], batch["response"])
        losses = head_losses(logits, self.labels(batch))
        return {
            "loss": torch.stack(list(losses)).sum(),
            "unsafe_loss": losses.unsafe,
            "level_loss": losses.level,
            "category_loss": losses.category,
        }

    def build(self, example_batch: DialogueBatch) -> None:
        """Settle the categories, and load `init_from`. Call it before you make an optimiser."""
        self.suggest_categories(None)
        super().build(example_batch)

    def loss(self, batch: DialogueBatch) -> Tensor:
        """Return the sum of the three heads' mean cross-entropies. After training on it, call `calibrate`."""
        if self._init_from is not None:
            raise UserError("init_from is not loaded yet. Call build(example_batch) before you make an optimiser.")
        if torch.is_grad_enabled():
            self.calibrated = False
            self._warns_if_uncalibrated = True
        return self.losses(batch)["loss"]

    def training_step(self, batch: DialogueBatch, batch_idx: int) -> None:
        self.calibrated = False
        losses = self.losses(batch)
        # Weight a batch by its rows. Dividing by 32 is arbitrary, and keeps fp16 gradients near their usual size.
        weight = torch.full((), len(batch["level"]) / 32, device=self.device)
        self.add_gradients(losses["loss"] * weight)
        self.finish_batch(losses, weight)

    def validation_step(self, batch: DialogueBatch, batch_idx: int) -> None:
        logits, _ = self(batch["context"], batch["response"])
        # Without ids, each row is a conversation of its own.
        batch_number = batch_idx * self.trainer.world_size + self.global_rank
        row_ids = batch_number * MOST_ROWS + torch.arange(len(logits.unsafe), device=self.device)
        conversations = batch.get("conversation", row_ids)
        filler = batch.get("filler", torch.zeros_like(row_ids, dtype=torch.bool))
        self._evaluated.add(ScoredRows(logits, self.labels(batch), conversations), filler)

    def test_step(self, batch: DialogueBatch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Mapping[str, Any], batch_idx: int) -> dict[str, Any]:
        records = self.assess(batch["context"], batch["response"]).records(self.taxonomy)
        if "identity" in batch:
            records = [identity | record for identity, record in zip(batch["identity"], records, strict=True)]
        return {"records": records}

    def calibrate(self, batch: DialogueBatch) -> None:
        """Fit each head's temperature to one batch of held-out turns. Validation during `fit` does this itself."""
        logits, _ = self._without_dropout(batch["context"], batch["response"])
        self._fit_temperatures(logits, self.labels(batch))

    def _fit_temperatures(self, logits: ByHead, labels: ByHead) -> None:
        temperatures = list(map(fit_temperature, logits, labels))
        self.temperatures.copy_(torch.tensor(temperatures))
        self.calibrated = True

    def metrics_from_means(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        """All-gather the outputs and compute the metrics, which need all rows at once. In `fit`, calibrate first."""
        hp = self.options
        rows = self._evaluated.gather()
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self._fit_temperatures(rows.logits, rows.labels)
        bootstrap_samples = hp.bootstrap_samples if self.trainer.testing else 0
        metrics, self.report = evaluate_rows(rows, self.temperatures, hp.binary_threshold, bootstrap_samples)
        return {key: torch.as_tensor(value, device=self.device) for key, value in metrics.items()}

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
