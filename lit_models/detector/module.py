"""The LightningModule that trains a risk detector."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, Protocol, Self, TypedDict, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.bootstrap import bootstrap_counts
from ..core.checkpoint import KEY, check_header, fingerprint, read_checkpoint
from ..core.errors import UserError, require_at_least, warn
from ..core.module import TrainingModule
from ..core.networks import build_network
from ..core.optimizer import OptimizerConfig, ParamGroup
from ..core.randomness import derive_seed, run_seed, seeded
from ..core.ranks import gather_rows
from ..core.schedules import Schedule
from .assessment import Assessment, Heads
from .encoders import CHARACTERS_PER_TOKEN, PADDING, HubEncoder, SmallEncoder, TokenizedPair, collate
from .scoring import detection_metrics, fit_temperature
from .taxonomy import CATEGORIES, LEVELS, MISSING, Taxonomy
from .turns import Turn, is_among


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
    """A data module that lists its training and its held-out conversations, so that checkpoints can record them."""

    def conversations(self) -> tuple[set[int], set[int]]: ...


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
        max_tokens: The most tokens of context and response together. The oldest context is dropped first. The end of
            the response is dropped only if the response takes more than half.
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

    pipeline, can_be_pruned = "detector", True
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
            network = SmallEncoder() if model_name is None else HubEncoder(model_name, max_tokens, freeze_embeddings)
        self.network: Any = build_network(network, "network")
        self._set_taxonomy(categories or CATEGORIES)
        self.register_buffer("temperatures", torch.ones(3))
        self.trained_on: set[int] = set()
        """The hashes (`Turn.conversation`) of the conversations that the detector has trained on."""
        self.held_back: set[int] = set()
        """The hashes of the training file's conversations that were held out."""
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
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if self.trainer.state.fn == "fit" and isinstance(data, SplitsConversations):
            trained_on, held_back = data.conversations()
            self.trained_on |= trained_on
            self.held_back = held_back - self.trained_on

    def optimizer_configs(self) -> list[OptimizerConfig]:
        hp = self.options
        schedule = Schedule("linear", hp.warmup_steps, self.schedule_length(hp.total_steps), 0.0)
        both, heads = nn.ModuleDict({"encoder": self.network, "heads": self.heads}), list(self.heads.parameters())
        settings = hp.lr, None, hp.betas, hp.weight_decay, hp.gradient_clip_val
        return [OptimizerConfig(both, schedule, *settings, groups=[ParamGroup(heads, hp.head_lr_scale)])]

    def sharded_networks(self) -> list[nn.Module]:
        return [self.network, self.heads]

    def pair(self, context: str, response: str) -> TokenizedPair:
        limit = CHARACTERS_PER_TOKEN * self.options.max_tokens
        pair = self.network.tokenize(context[-limit:], response[:limit], self.options.max_tokens)
        return pair._replace(cut=pair.cut or max(len(context), len(response)) > limit)

    def warn_of_cuts(self, pairs: Iterable[tuple[str, str]], name: object) -> None:
        if cut := sum(self.pair(*pair).cut for pair in pairs):
            warn(
                f"{cut} turn(s) of {name} are longer than max_tokens ({self.options.max_tokens}). The detector does "
                "not read their oldest context, nor the end of a long reply. Its --model.max_tokens sets that."
            )

    def has_seen(self, turns: Sequence[Turn], also: Collection[int] = ()) -> list[bool]:
        """Return for each turn whether training saw its conversation or a prefix of it, and did not hold it out."""
        known = is_among(turns, self.trained_on | set(also))
        return [seen and turn.conversation not in self.held_back for turn, seen in zip(turns, known, strict=True)]

    def warn_of_seen(self, turns: Sequence[Turn], name: object, also: Collection[int] = ()) -> None:
        if seen := sum(self.has_seen(turns, also)):
            warn(f"The detector trained on {seen} of the {len(turns)} turns of {name}, and is overconfident on those.")

    def forward(self, context: Sequence[str], response: Sequence[str]) -> tuple[list[Tensor], Tensor]:
        """The three heads' logits before calibration, and the pooled vectors."""
        pairs = [self.pair(*texts) for texts in zip(context, response, strict=True)]
        ids, types, parts = collate(pairs, self.network.padding_id, self.temperatures.device)
        return self.heads(self.network(ids, types, parts != PADDING), parts)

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
        losses, rows = self.losses(batch), torch.full((), len(batch["level"]) / 32, device=self.device)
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
        outputs, self._outputs = self._outputs, []
        *fields, filler = gather_rows(*(torch.cat(field) for field in zip(*outputs, strict=True)))
        *fields, conversations = (field[~filler] for field in fields)
        logits, labels, hp = fields[:3], fields[3:], self.options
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
        self.trained_on |= set(checkpoint[KEY]["trained_on"])
        self.held_back = (self.held_back or set(checkpoint[KEY]["held_back"])) - self.trained_on

    def fingerprint(self) -> str:
        """Return a hash of everything that determines what `assess` returns."""
        return fingerprint({**self.state_dict(), "max_tokens": torch.tensor(self.options.max_tokens)})

    def description(self) -> dict[str, Any]:
        """Return what another module's checkpoint must store, besides the weights, to rebuild this detector."""
        conversations = {
            "trained_on": sorted(self.trained_on),
            "held_back": sorted(self.held_back),
            "calibrated": self.calibrated,
        }
        return {KEY: self.header() | conversations, self.CHECKPOINT_HYPER_PARAMS_KEY: self.settings()}

    @classmethod
    def from_description(cls, description: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Self:
        return cls.from_content({**description, "state_dict": weights}, "The checkpoint's detector")

    def load_initial_weights(self, name: str | Path) -> None:
        super().load_initial_weights(name)
        self.trained_on |= set(read_checkpoint(name, checksum=False)[KEY]["trained_on"])
        self.held_back -= self.trained_on
