"""The LightningModule that learns how a robot moves the objects before a fixed camera."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..core.errors import UserError, require_at_least
from ..core.io.checkpoint import KEY, check_header, read_checkpoint
from ..core.io.episode_history import EpisodeHistory
from ..core.lightning.first_batches import first_batches
from ..core.module import TrainingModule
from ..core.optimizer import OptimizerConfig, ParamGroup
from ..core.resampling import resized_frames
from ..core.training.schedules import Schedule
from ..reward import labels_of
from ..state import Trajectory
from .batch import HasScene, ObjectBatch, ObjectData, check_batch, first_history, mask_of
from .dynamics import NothingMoves, movable_objects
from .evaluation import episode_scores, metrics
from .network import ObjectNetworks
from .scene import Scene
from .verdict import verdict
from .worlds import LEAST_EVIDENCE

CLIPS_FOR_FIT = 1024
"""With a user's own loader, the statistics come from its first clips."""
SETTLED_SHARE = 0.9
HORIZON_SECONDS = 2.0
HORIZON_ROWS = 20
"""The objects are scored after that time, or after this many rows if the rate is unknown."""


class ObjectModel(TrainingModule):
    """A world model whose state is the robot's own, and the pose of each rigid object in the picture.

    A `Scene` finds the objects and tracks them. This module then learns three things: to draw a picture from a state
    and poses, to step both under an action, and to judge reward and success from the poses.

    Args:
        width: The width of the MLPs of the dynamics and of the judge.
        robot_width: The width of the MLP that draws the robot.
        lr: AdamW's peak learning rate. The robot's picture learns twice as fast.
        weight_decay: The weight decay of the dynamics and of the judge.
        warmup_steps: The number of updates of linear learning-rate warm-up.
        total_steps: The update at which the learning rate has decayed to 0. None uses the length of the run.
        gradient_clip_val: Gradients are clipped to this norm. None disables clipping.
        accumulate_grad_batches: The number of batches whose gradients are accumulated into one update.
        max_bad_updates: Training stops after this many non-finite updates in a row.
        init_from: A checkpoint of the same scene to load the initial weights from.

    Attributes:
        labels: Which of "reward" and "success" the judge has learnt.
        failed_labels: Those that its export's test did not pass. It gives no judgement of them.
        verdict: The last validation or test in words.
    """

    pipeline = "objects"
    network_arguments = ()
    fixed_arguments = ("width", "robot_width")

    def __init__(
        self,
        width: int = 128,
        robot_width: int = 48,
        lr: float = 5e-3,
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
        require_at_least(1, width=width, robot_width=robot_width, total_steps=total_steps)
        self.scene: Scene | None = None
        self.network: ObjectNetworks | None = None
        self.data = ObjectData()
        self.labels: list[str] = []
        self.failed_labels: list[str] = []
        self.verdict = ""
        self.episode_history = EpisodeHistory(init_from, _read_object_checkpoint)

    def use(self, scene: Scene) -> Self:
        """Give the scene that your own loader's poses come from. `ObjectDataModule` brings its own."""
        self.scene = copy.deepcopy(scene)
        return self

    @property
    def parts(self) -> tuple[Scene, ObjectNetworks]:
        if self.scene is None or self.network is None:
            raise UserError("This model has not met any data yet. Train it, or call use(scene) and build(batch).")
        return self.scene, self.network

    def can_start_from(self, picture: np.ndarray) -> bool:
        """Return whether every object is in view in this picture, uint8 [H,W,3]."""
        scene, _ = self.parts
        _, evidence = scene.locate(resized_frames(picture[None], scene.size))
        return bool((evidence >= LEAST_EVIDENCE).all())

    @property
    def judged_labels(self) -> list[str]:
        return [name for name in self.labels if name not in self.failed_labels]

    def optimizer_configs(self) -> list[OptimizerConfig]:
        hp = self.options
        _, networks = self.parts
        renderer = networks.renderer
        groups = [
            ParamGroup(list(renderer.robot.parameters()), lr_scale=2, decays=False),
            ParamGroup([renderer.background, *renderer.textures], lr_scale=0.6, decays=False),
        ]
        config = OptimizerConfig(
            network=networks,
            schedule=Schedule("linear", hp.warmup_steps, self.schedule_length(hp.total_steps), 0.0),
            lr=hp.lr,
            betas=(0.9, 0.98),
            weight_decay=hp.weight_decay,
            gradient_clip_val=hp.gradient_clip_val,
            groups=groups,
        )
        return [config]

    @property
    def may_be_best(self) -> bool:
        """Contacts are learnt as the rate decays. The objects' error is too noisy to show that, so it would often
        choose earlier weights, which favour near misses."""
        if self.options.total_steps is not None:  # The run may then end before its schedule does.
            return True
        return self.global_step >= SETTLED_SHARE * self.schedule_length(None)

    def sharded_networks(self) -> list[nn.Module]:
        _, networks = self.parts
        return [networks.renderer, networks.dynamics, networks.judge]

    # Fitting the networks to their data.

    def build(self, example_batch: ObjectBatch) -> None:
        """Take the statistics from this batch, which should be large, and load `init_from`. Call `use` first."""
        self.load_pending_weights()
        if self.network is None:
            self._fit_statistics([example_batch])

    def adapt_to_data(self) -> None:
        self.load_pending_weights()
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(data, HasScene):
            self._take_data(data.description)
        if self.network is not None:
            return
        if isinstance(data, HasScene):
            self.use(data.scene())
            self._fit_statistics(data.training_episodes())
            return
        batches = list(first_batches(self.trainer, CLIPS_FOR_FIT, self._count_clips))
        self._fit_statistics(self.trainer.strategy.broadcast(batches))

    def _count_clips(self, batch: ObjectBatch) -> int:
        check_batch(batch, self._given_scene())
        return len(batch["state"])

    def _given_scene(self) -> Scene:
        if self.scene is None:
            raise UserError("The model has no scene. Call model.use(Scene.fit(recordings)), or use ObjectDataModule.")
        return self.scene

    def _fit_statistics(self, batches: Sequence[ObjectBatch]) -> None:
        scene = self._given_scene()
        trajectories = []
        tracks = []
        for batch in batches:
            check_batch(batch, scene)
            for clip, steps in enumerate(mask_of(batch).sum(dim=1).tolist()):
                state, action = batch["state"][clip, : steps + 1], batch["action"][clip, :steps]
                trajectories.append(Trajectory(state.float().cpu(), action.float().cpu()))
                tracks.append(batch["poses"][clip, : steps + 1].float().cpu())
        movable = movable_objects(scene, tracks)
        if not movable:
            raise NothingMoves(f"The robot does not move any of the {len(scene.turns)} object(s) that were found.")

        networks = self._new_networks(scene, trajectories[0].action.shape[1], movable)
        networks.dynamics.fit_statistics(scene, trajectories, tracks)
        self.network = networks
        self._add_labels(batches)
        self.to(self.device)

    def _add_labels(self, batches: Sequence[ObjectBatch]) -> None:
        """Begin to learn the labels that are new, as when a model is trained further on data that has gained some."""
        _, networks = self.parts
        if "reward" in batches[0] and "reward" not in self.labels:
            low, high = torch.cat([batch["reward"][mask_of(batch)].float() for batch in batches]).aminmax()
            networks.judge.reward_range.copy_(torch.stack([low, high.maximum(low + 1e-3)]))
        self.labels = labels_of(batches[0], self.labels)

    def _new_networks(self, scene: Scene, action_dim: int, movable: Sequence[int]) -> ObjectNetworks:
        return ObjectNetworks(scene, action_dim, movable, self.options.width, self.options.robot_width)

    def _take_data(self, data: ObjectData) -> None:
        difference = self.data.difference(data)
        if difference is not None:
            raise UserError(f"The model and the data differ in {difference}. Use the model's, or train a new one.")
        if self.data == ObjectData():
            self.data = data

    def load_initial_weights(self, name: str | Path) -> None:
        self._take_layout(_read_object_checkpoint(name))
        super().load_initial_weights(name)

    # Training and scoring.

    def _clip_losses(self, batch: ObjectBatch, noise: Sequence[Tensor]) -> dict[str, Tensor]:
        _, networks = self.parts
        losses = networks.losses(batch, noise)
        return {"loss": torch.stack(list(losses.values())).sum(dim=0), **losses}

    def loss(self, batch: ObjectBatch) -> Tensor:
        """Return the sum of the three networks' losses, with noise from torch's own generator."""
        scene, networks = self.parts
        check_batch(batch, scene)
        noise = [torch.randn(shape, device=batch["state"].device) for shape in networks.noise_shapes(batch)]
        return self._clip_losses(batch, noise)["loss"].mean()

    def training_step(self, batch: ObjectBatch, batch_idx: int) -> None:
        scene, networks = self.parts
        check_batch(batch, scene)
        noise = self.noise(batch_idx, *networks.noise_shapes(batch))
        losses = {key: values.mean() for key, values in self._clip_losses(batch, noise).items()}
        self.add_gradients(losses["loss"])
        self.finish_batch(losses)

    @property
    def horizon(self) -> int:
        if self.data.fps is None:
            return HORIZON_ROWS
        return max(1, round(HORIZON_SECONDS * self.data.fps))

    def validation_step(self, batch: ObjectBatch, batch_idx: int) -> None:
        """Score whole episodes. The loss weighs a pixel of the objects' error like 10 dB of the pictures'."""
        scene, networks = self.parts
        check_batch(batch, scene)
        scores = episode_scores(networks, batch, self.horizon, scene.background, self.labels)
        self.score(batch, {"loss": scores["object_error"] + (scores["mse"] + 1e-9).log10(), **scores})

    def test_step(self, batch: ObjectBatch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def metrics_from_means(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        if not means:
            return means
        result = metrics(means)
        seconds = None if self.data.fps is None else self.horizon / self.data.fps
        self.verdict = verdict({key: value.item() for key, value in result.items()}, seconds)
        return result

    def predict_step(self, batch: ObjectBatch, batch_idx: int) -> dict[str, Any]:
        _, networks = self.parts
        rollout = networks.dynamics(first_history(batch), batch["poses"][:, 0].float(), batch["action"].float())
        clips = zip(rollout.states.tolist(), rollout.poses.tolist(), mask_of(batch).sum(dim=1).tolist(), strict=True)
        return {"records": [{"state": states[:steps], "poses": poses[:steps]} for states, poses, steps in clips]}

    # Checkpoints.

    def on_train_start(self) -> None:
        super().on_train_start()
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        self.episode_history.begin_training(data)
        if isinstance(data, HasScene):
            self._add_labels(data.training_episodes())

    def header(self) -> dict[str, Any]:
        scene, networks = self.parts
        header = super().header()
        header["scene"] = scene.arguments
        header["action_dim"] = len(networks.dynamics.action_low)
        header["movable"] = networks.dynamics.movable
        header["labels"] = self.labels
        header["data"] = asdict(self.data)
        header["episode_split"] = self.episode_history.record()
        return header

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_header(checkpoint, self.pipeline)
        self._take_layout(checkpoint)
        self.failed_labels = list(checkpoint[KEY].get("failed_labels", ()))
        super().on_load_checkpoint(checkpoint)
        self.episode_history.load(checkpoint)

    def _take_layout(self, checkpoint: Mapping[str, Any]) -> None:
        """Take the checkpoint's scene, and build networks of its shapes unless they are there already."""
        header = checkpoint[KEY]
        of_data = self.data
        self.data = ObjectData(**header["data"])
        self._take_data(of_data)
        self.labels = list(header["labels"])
        fits = self.scene is not None and self.scene.arguments == header["scene"]
        if fits and self.network is not None and self.network.dynamics.movable == header["movable"]:
            return
        self.scene = Scene(**header["scene"])
        self.network = self._new_networks(self.scene, header["action_dim"], header["movable"])
        self.to(self.device)


def _read_object_checkpoint(name: str | Path) -> dict[str, Any]:
    checkpoint = read_checkpoint(name)
    check_header(checkpoint, ObjectModel.pipeline, name)
    return checkpoint
