"""The LightningModule that learns reward and success from a robot's cameras."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core.errors import UserError, require_at_least
from ..core.io.checkpoint import KEY, check_header, read_checkpoint
from ..core.io.episode_history import EpisodeHistory
from ..core.lightning.first_batches import first_batches
from ..core.module import TrainingModule
from ..core.optimizer import OptimizerConfig
from ..core.resampling import resized_frames
from ..core.training.schedules import Schedule
from .batch import HasLabels, RewardBatch, labels_of, layout_of, mask_of
from .network import AUGMENTATIONS, RewardNetwork
from .scores import balanced_accuracy, judge_loss, judge_metrics, judge_scores
from .verdict import describe_judge

SAMPLES_FOR_RANGE = 256
"""With a user's own loader, the range of the rewards comes from its first samples."""


class RewardModel(TrainingModule):
    """Judges reward and success from the cameras' pictures of one moment. It scores a world model's episodes.

    Args:
        width: The channels of the first convolution. The other layers grow with it.
        lr: AdamW's peak learning rate.
        weight_decay: Weight decay, applied only to parameters with two or more dimensions.
        warmup_steps: The number of updates of linear learning-rate warm-up.
        total_steps: The update at which the learning rate has decayed to 0. None uses the length of the run.
        gradient_clip_val: Gradients are clipped to this norm. None disables clipping.
        accumulate_grad_batches: The number of batches whose gradients are accumulated into one update.
        max_bad_updates: Training stops after this many non-finite updates in a row.
        init_from: A checkpoint of the same cameras to load the initial weights from.

    Attributes:
        labels: Which of "reward" and "success" it has learnt.
        failed_labels: Those that its export's test did not pass. It gives no judgement of them.
        views: The cameras' names, or None if they are unknown, as with a user's own loader.
        verdict: The last validation or test in words.
    """

    pipeline = "reward"
    network_arguments = ()
    fixed_arguments = ("width",)

    def __init__(
        self,
        width: int = 16,
        lr: float = 3e-3,
        weight_decay: float = 0.05,
        warmup_steps: int = 30,
        total_steps: int | None = None,
        gradient_clip_val: float | None = 1.0,
        accumulate_grad_batches: int = 1,
        max_bad_updates: int = 10,
        init_from: str | Path | None = None,
    ) -> None:
        super().__init__(accumulate_grad_batches, max_bad_updates, init_from)
        self.save_hyperparameters()
        self.check_numbers()
        require_at_least(1, width=width, total_steps=total_steps)
        self.network: RewardNetwork | None = None
        self.layout: list[int] = []
        """The number of cameras, and the height and width at which it sees each."""
        self.labels: list[str] = []
        self.failed_labels: list[str] = []
        self.views: list[str] | None = None
        self.verdict = ""
        self.episode_history = EpisodeHistory(init_from, _read_reward_checkpoint)

    @property
    def _built(self) -> RewardNetwork:
        if self.network is None:
            raise UserError("This model has not met any data yet. Train it, or call build(example_batch).")
        return self.network

    @property
    def judged_labels(self) -> list[str]:
        return [name for name in self.labels if name not in self.failed_labels]

    def optimizer_configs(self) -> list[OptimizerConfig]:
        hp = self.options
        config = OptimizerConfig(
            network=self._built,
            schedule=Schedule("linear", hp.warmup_steps, self.schedule_length(hp.total_steps), 0.0),
            lr=hp.lr,
            weight_decay=hp.weight_decay,
            gradient_clip_val=hp.gradient_clip_val,
        )
        return [config]

    def sharded_networks(self) -> list[nn.Module]:
        return [self._built]

    # Fitting the network to its data.

    def build(self, example_batch: RewardBatch) -> None:
        """Take the cameras and the range of the rewards from this batch, and load `init_from`."""
        self.load_pending_weights()
        self._adapt([example_batch])

    def adapt_to_data(self) -> None:
        self.load_pending_weights()
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(data, HasLabels):
            self._take_views(data.views)
        if self.network is not None:
            return
        if isinstance(data, HasLabels):
            self._adapt([data.example()])
            return
        batches = list(first_batches(self.trainer, SAMPLES_FOR_RANGE, _count_samples))
        self._adapt(self.trainer.strategy.broadcast(batches))

    def _adapt(self, batches: Sequence[RewardBatch]) -> None:
        """Make the network if there is none, and begin to learn the labels that are new."""
        if self.network is None:
            self._make_network(layout_of(batches[0]))
        self._check(batches[0])
        if "reward" in batches[0] and "reward" not in self.labels:
            low, high = torch.cat([batch["reward"][mask_of(batch)].float() for batch in batches]).aminmax()
            self._built.reward_range.copy_(torch.stack([low, high.maximum(low + 1e-3)]))
        self.labels = labels_of(batches[0], self.labels)

    def _make_network(self, layout: list[int]) -> None:
        self.layout = layout
        self.network = RewardNetwork(layout[0], self.options.width).to(self.device)

    def _take_views(self, views: list[str] | None) -> None:
        if self.views and views and self.views != views:
            raise UserError(
                f"The model and the data differ in their cameras: {', '.join(self.views)} and {', '.join(views)}. Use "
                "the model's, or train a new one."
            )
        self.views = self.views or views

    def _check(self, batch: RewardBatch) -> None:
        layout = layout_of(batch)
        if self.layout and layout != self.layout:
            raise UserError(f"The batch's cameras, height and width are {layout}, and the model's are {self.layout}.")

    def load_initial_weights(self, name: str | Path) -> None:
        self._take_layout(_read_reward_checkpoint(name))
        super().load_initial_weights(name)

    # Judging and scoring.

    @torch.inference_mode()
    def judge(self, cameras: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Return the learnt "reward" [N] and "success" [N] for each camera's uint8 pictures [N,H,W,3], of any size."""
        network = self._built
        count, *size = self.layout
        if len(cameras) != count:
            raise UserError(f"The reward model takes {count} camera(s), and was given {len(cameras)}.")
        pictures = torch.stack([resized_frames(frames, size) for frames in cameras], dim=1)
        reward, logits = network(pictures.to(self.device))
        values = {"reward": reward.clamp(*network.reward_range), "success": logits > 0}
        return {name: values[name].cpu().numpy() for name in self.judged_labels}

    def _outputs(self, batch: RewardBatch, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the rewards and the logits [B,T]. One moment at a time bounds the memory of whole episodes."""
        outputs = []
        for moment, pictures in enumerate(batch["pictures"].unbind(dim=1)):
            outputs.append(self._built(pictures, None if noise is None else noise[:, moment]))
        reward, logits = (torch.stack(values, dim=1) for values in zip(*outputs, strict=True))
        return reward, logits

    def _losses(self, batch: RewardBatch, outputs: tuple[Tensor, Tensor]) -> Tensor:
        return judge_loss(*outputs, batch, mask_of(batch), self._built.reward_scale)

    def loss(self, batch: RewardBatch) -> Tensor:
        """Return the error of the reward plus the cross-entropy of success, augmented by torch's own generator."""
        self._check(batch)
        noise = torch.randn(_noise_shape(batch), device=batch["pictures"].device)
        return self._losses(batch, self._outputs(batch, noise)).mean()

    def training_step(self, batch: RewardBatch, batch_idx: int) -> None:
        self._check(batch)
        (noise,) = self.noise(batch_idx, _noise_shape(batch))
        loss = self._losses(batch, self._outputs(batch, noise)).mean()
        self.add_gradients(loss)
        self.finish_batch({"loss": loss})

    def validation_step(self, batch: RewardBatch, batch_idx: int) -> None:
        self._check(batch)
        outputs = self._outputs(batch)
        scores = judge_scores(*outputs, batch, mask_of(batch), self.labels)
        self.score(batch, {"loss": self._losses(batch, outputs), **scores})

    def test_step(self, batch: RewardBatch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def metrics_from_means(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        if not means:
            return means
        result = {"loss": means["loss"], **judge_metrics(means)}
        if "successes" in means:
            result.update(balanced_accuracy("episode_balanced_accuracy", means, "successes", "failures"))
            episodes = self._tracker.samples_per_rank * self.trainer.world_size
            result["successful_episodes"] = (means["successes"] * episodes).round()
            result["failed_episodes"] = (means["failures"] * episodes).round()
        if "episode_balanced_accuracy" not in result:  # On successes alone, knowing the robot's last pose is perfect.
            result.pop("success_balanced_accuracy", None)
        self.verdict = describe_judge({key: value.item() for key, value in result.items()})
        return result

    def predict_step(self, batch: RewardBatch, batch_idx: int) -> dict[str, Any]:
        self._check(batch)
        reward, logits = self._outputs(batch)
        values = {"reward": reward.tolist(), "success": logits.sigmoid().tolist()}
        lengths = enumerate(mask_of(batch).sum(dim=1).tolist())
        return {"records": [{name: values[name][row][:length] for name in self.labels} for row, length in lengths]}

    # Checkpoints.

    def on_train_start(self) -> None:
        super().on_train_start()
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        self.episode_history.begin_training(data)
        if isinstance(data, HasLabels):
            self._adapt([data.example()])

    def header(self) -> dict[str, Any]:
        header = super().header()
        header["layout"] = self.layout
        header["labels"] = self.labels
        header["views"] = self.views
        header["episode_split"] = self.episode_history.record()
        return header

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_header(checkpoint, self.pipeline)
        self._take_layout(checkpoint)
        self.failed_labels = list(checkpoint[KEY].get("failed_labels", ()))
        super().on_load_checkpoint(checkpoint)
        self.episode_history.load(checkpoint)

    def _take_layout(self, checkpoint: Mapping[str, Any]) -> None:
        header = checkpoint[KEY]
        of_data = self.views
        self.views = header["views"]
        self._take_views(of_data)
        self.labels = list(header["labels"])
        if self.layout != header["layout"]:
            self._make_network(list(header["layout"]))


def _read_reward_checkpoint(name: str | Path) -> dict[str, Any]:
    checkpoint = read_checkpoint(name)
    check_header(checkpoint, RewardModel.pipeline, name)
    return checkpoint


def _noise_shape(batch: RewardBatch) -> tuple[int, ...]:
    return (*batch["pictures"].shape[:3], AUGMENTATIONS)


def _count_samples(batch: RewardBatch) -> int:
    layout_of(batch)
    return len(batch["pictures"])
