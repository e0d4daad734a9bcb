"""The LightningModule that distils a world model into one of a few sampling steps."""

import inspect
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lightning.fabric.utilities.data import AttributeDict
from torch import Tensor, nn

from ...core.errors import UserError, require_at_least, warn
from ...core.io.checkpoint import KEY
from ...core.io.episode_history import EpisodeHistory
from ...core.optimizer import OptimizerConfig
from ...core.randomness import derive_seed
from ...core.training.ema import update_ema
from ...core.training.metrics import log_row
from ...core.training.update import Update
from ..batch import TrainingBatch, WorldBatch
from ..data.features import with_uniform_noise
from ..data.prompts import with_text
from ..inference.sampling import Guidance
from ..module import WorldModel
from ..objectives.loss import NoisedClip
from ..objectives.passes import ClipPass
from ..options import guidance_of
from ..weights.student import DISTILLATION_KEY
from . import building
from .consistency import consistency_losses, euler_step, neighbouring_levels
from .denoising import ClipDenoiser, Noisy
from .distribution_matching import matching_gradient, matching_levels, matching_losses
from .networks import DistillationNetworks
from .rollout import TrainingRollout, roll_out, with_true_prefix
from .stages import DistillationStages
from .teacher import read_if_trained

STUDENT = 0
CRITIC = 1


class WorldDistiller(WorldModel):
    """Distils a flow-matching world model into a student that samples in a few steps, with guidance built in.

    The first stage is consistency distillation on true clips (Causal Forcing, arXiv 2602.02214). The second matches the
    distribution of the student's own rollouts to the teacher's (Self Forcing, arXiv 2506.08009). The student has the
    teacher's network, chunks and memory, and its checkpoints and exports serve wherever a `WorldModel`'s do.

    Args:
        teacher: A `WorldModel`'s checkpoint or export. `builtin` trains a toy teacher first, for a smoke test.
        sampling_steps: The student's denoising steps for each chunk.
        sampling_shift: The timestep shift of those steps and of all noise levels in training. By default the teacher's.
        teacher_guidance: The scale of the classifier-free guidance that the student learns. By default the teacher's.
        consistency_steps: The number of updates in the first stage. The rest of the run is the second stage.
        consistency_levels: The number of noise levels between which the teacher takes its Euler steps in that stage.
        consistency_lr: The student's peak learning rate in the first stage.
        lr: The student's peak learning rate in the second stage.
        critic_lr: The critic's peak learning rate.
        critic_updates: In the second stage every update trains the critic, and one in this many also the student.
        rollout_chunks: In the second stage the student generates this many chunks, at a random place in the clip and
            after the true earlier ones. None generates the whole clip.
        ema_decay: The decay of the student's EMA, which gives the first stage its targets and is the result. None uses
            the student itself.
        betas: AdamW's betas.
        weight_decay: Weight decay, applied only to parameters with two or more dimensions.
        min_lr_ratio: In each stage the learning rates fall linearly to this fraction of their peaks.
        total_steps: The update at which the second stage's decay ends. None uses the trainer's `max_steps`.
        gradient_clip_val: Each network's gradients are clipped to this norm. None disables clipping.
        accumulate_grad_batches: The number of batches whose gradients are accumulated into one update.
        max_bad_updates: Training stops after this many non-finite updates in a row.
        lora_rank: If given, the student, its EMA and the critic are LoRA adapters of this rank on the one teacher.
        lora_alpha: LoRA's alpha, by default its rank.
        activation_checkpointing: Recompute each block in the backward pass, to save memory.
        compile: Compile the networks' repeated blocks for training. It needs a C++ compiler, or Triton on a GPU.
        init_from: An earlier distiller's checkpoint, whose student and critic this run starts from.
        vae: The path of the VAE that made the latent cache, if it has moved.
        text_encoder: The encoder for a batch's `caption` strings, by default the teacher's.
        tokenizer: The tokenizer for captions, by default the teacher's.
        val_rollout_clips: How many of the validation clips `fit` rolls out. With 0 it scores all, and decodes none.
        perceptual: The perceptual metrics that `validate` and `test` report, as in `WorldModel`.
    """

    can_be_pruned = False
    precisions = ()
    fixed_arguments = (*WorldModel.fixed_arguments, "teacher")
    distills = True

    def __init__(
        self,
        teacher: str | Path | None = None,
        sampling_steps: int = 4,
        sampling_shift: float | None = None,
        teacher_guidance: float | None = None,
        consistency_steps: int = 3_000,
        consistency_levels: int = 48,
        consistency_lr: float = 2e-6,
        lr: float = 2e-6,
        critic_lr: float = 4e-7,
        critic_updates: int = 5,
        rollout_chunks: int | None = None,
        ema_decay: float | None = 0.99,
        betas: tuple[float, float] = (0.0, 0.999),
        weight_decay: float = 0.01,
        min_lr_ratio: float = 1.0,
        total_steps: int | None = None,
        gradient_clip_val: float | None = 10.0,
        accumulate_grad_batches: int = 1,
        max_bad_updates: int = 10,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        activation_checkpointing: bool = False,
        compile: bool = False,
        init_from: str | Path | None = None,
        vae: str | Path | None = None,
        text_encoder: str | Path | None = None,
        tokenizer: str | Path | None = None,
        val_rollout_clips: int = 32,
        perceptual: Literal["resnet", "lpips", "none"] = "resnet",
    ) -> None:
        if isinstance(teacher, nn.Module):
            raise UserError("The teacher is a file. Save your model with its save_checkpoint, and give that path.")
        super().__init__(
            sampling_method="consistency",
            sigma_distribution="uniform",
            sigma_per_chunk=True,
            sampling_steps=sampling_steps,
            sampling_shift=1.0 if sampling_shift is None else sampling_shift,
            lr=lr,
            ema_decay=ema_decay,
            betas=betas,
            weight_decay=weight_decay,
            min_lr_ratio=min_lr_ratio,
            total_steps=total_steps,
            gradient_clip_val=gradient_clip_val,
            accumulate_grad_batches=accumulate_grad_batches,
            max_bad_updates=max_bad_updates,
            lora_rank=lora_rank,
            lora_alpha=lora_alpha,
            activation_checkpointing=activation_checkpointing,
            compile=compile,
            init_from=init_from,
            vae=vae,
            text_encoder=text_encoder,
            tokenizer=tokenizer,
            val_rollout_clips=val_rollout_clips,
            perceptual=perceptual,
        )
        require_at_least(
            1, consistency_levels=consistency_levels, critic_updates=critic_updates, rollout_chunks=rollout_chunks
        )
        self.hparams["sampling_shift"] = sampling_shift
        self.teacher: nn.Module | None = None
        self.critic: nn.Module | None = None
        self.teacher_settings: dict[str, Any] = {}
        self.episode_history = EpisodeHistory(init_from or teacher, read_if_trained)

    @property
    def networks(self) -> DistillationNetworks:
        return DistillationNetworks(self)

    @property
    def stages(self) -> DistillationStages:
        hp = self.options
        return DistillationStages(hp.consistency_steps, hp.critic_updates, hp.min_lr_ratio)

    def optimizer_configs(self) -> list[OptimizerConfig]:
        hp = self.options
        total_steps = hp.consistency_steps
        if hp.min_lr_ratio < 1:
            total_steps = self.schedule_length(hp.total_steps)
        peak = max(hp.consistency_lr, hp.lr)
        first_share = hp.consistency_lr / (peak or 1)
        second_share = hp.lr / (peak or 1)
        student_schedule = partial(self.stages.rate, first_share, second_share, total_steps)
        critic_schedule = partial(self.stages.rate, 0, 1, total_steps)
        config = partial(
            OptimizerConfig, betas=hp.betas, weight_decay=hp.weight_decay, gradient_clip_val=hp.gradient_clip_val
        )
        return [
            config(self.networks.weights_of("student"), student_schedule, peak),
            config(self.networks.weights_of("critic"), critic_schedule, hp.critic_lr, prefix="critic_"),
        ]

    def sharded_networks(self) -> list[nn.Module]:
        return [network for network in (self.network, self.ema, self.teacher, self.critic) if network is not None]

    # Building.

    def has_initial_weights(self) -> bool:
        return True

    def add_lora_and_ema(self) -> None:
        self.networks.build()

    def read_teacher_settings(self) -> None:
        """Become a model of the teacher's kind, without its weights. `LatentDataModule` calls this for you."""
        building.read_teacher_settings(self)

    def build(self, example_batch: TrainingBatch) -> None:
        """Load the teacher, and check that it fits batches like this one. A `Trainer` does not need this."""
        self._load_teacher()
        super().build(example_batch)

    def adapt_to_data(self) -> None:
        self._load_teacher()
        building.require_teachers_data(self)
        super().adapt_to_data()

    def _load_teacher(self) -> None:
        if self.normalizer is None:
            building.start_from_teacher(self, self._init_from)
            self._init_from = None
        self._guidance()  # A scale that the teacher cannot use fails now.

    def _guidance(self) -> Guidance:
        teacher = AttributeDict({"sampling_method": "euler", **self.teacher_settings})
        return guidance_of(teacher, self.world_network, self.normalizer.inputs, self.options.teacher_guidance)

    def loss(self, batch: TrainingBatch, step: int | None = None) -> Tensor:
        raise UserError("A distiller trains two networks in turns, so give the module itself to a Trainer.")

    # Training.

    def training_step(self, batch: WorldBatch, batch_idx: int) -> None:
        step = self.global_step
        if step > 0 and step == self.options.consistency_steps:
            self._reset_students_moments()
            self.trainer.progress_bar_metrics.pop("consistency_loss", None)
        draw = partial(self.noise, batch_idx)
        # The clip's noise levels are uniform draws, one for each chunk. Each stage makes its own levels of them.
        clip = self.criterion.noised(with_text(self, batch, is_training=True), self.normalizer, draw)
        if self.stages.is_first(step):
            losses = {"consistency_loss": self._train_consistency(clip)}
        else:
            rollout = self._roll_out(clip, batch_idx)
            clip = rollout.clip
            losses = {"critic_loss": self._train_critic(clip)}
            if self.stages.trains_student(step):
                losses["dmd_loss"] = self._match_distribution(rollout)

        share = clip.generate.float().mean()
        means = {key: loss / share.clamp_min(1e-12) for key, loss in losses.items()}
        stepping = [self.stages.trains_student(step), not self.stages.is_first(step)]
        self.finish_batch(means, weight=share, stepping=stepping)

    def _train_consistency(self, clip: NoisedClip) -> Tensor:
        """The student's estimate of the clean frames must not change along one Euler step of the teacher."""
        hp = self.options
        sigma, next_sigma = neighbouring_levels(clip.sigma, hp.consistency_levels, hp.sampling_shift)
        denoiser = ClipDenoiser(self.criterion, clip, hp.layerwise)
        noisy = Noisy.of(clip._replace(sigma=sigma * clip.generate))
        with self.networks.running("teacher") as teacher:
            by_teacher = denoiser.guided(teacher, noisy, self._guidance(), self.normalizer)
        less_noisy = euler_step(noisy, by_teacher, next_sigma * clip.generate)
        with self.networks.running("ema") as ema:
            target = denoiser.clean(ema, less_noisy)

        def losses(frames: slice, clean: Tensor) -> Tensor:
            return consistency_losses(clean, target[:, frames], sigma[:, frames], clip.features)

        with self.networks.running("student", self.options.compile) as student:
            return self._backpropagate(denoiser.errors_in_parts(student, noisy, losses), clip, STUDENT)

    def _roll_out(self, clip: NoisedClip, batch_idx: int) -> TrainingRollout:
        """Generate some chunks of the clip, and give them the noise levels at which the teacher and critic see them.

        Where the chunks begin, and after how many steps they stop, is the same on all ranks.
        """
        hp = self.options
        clip_pass = ClipPass(self.criterion, self.world_network, clip)
        frames = clip_pass.consecutive_chunks(hp.rollout_chunks, derive_seed(self.seed, "scored", self.global_step))
        clip = with_true_prefix(clip, frames)
        clip = clip._replace(sigma=matching_levels(clip.sigma, hp.sampling_shift) * clip.generate)
        steps = 1 + derive_seed(self.seed, "exit", self.global_step) % hp.sampling_steps
        sigmas = self.criterion.objective.sampling_sigmas(hp.sampling_steps)[:steps]
        drawn = self.noise(batch_idx, *[clip.clean.shape] * (steps + 1), stream="rollout")
        context_noise, *noise = (with_uniform_noise(one.to(clip.clean.dtype), clip.features) for one in drawn)
        with self.networks.running("student") as student:
            return roll_out(student, self.criterion, clip, sigmas, noise, context_noise)

    def _train_critic(self, clip: NoisedClip) -> Tensor:
        """The critic learns the distribution of the rollouts by flow matching."""
        with self.networks.running("critic", self.options.compile) as critic:
            errors = ClipPass(self.criterion, critic, clip, self.options.layerwise).errors_in_parts()
            return self._backpropagate(errors, clip, CRITIC)

    def _match_distribution(self, rollout: TrainingRollout) -> Tensor:
        """The rollout moves towards what the teacher finds likely, and away from what the critic does."""
        clip = rollout.clip
        denoiser = ClipDenoiser(self.criterion, clip, self.options.layerwise)
        noisy = Noisy.of(clip)
        with self.networks.running("teacher") as teacher:
            by_teacher = denoiser.guided(teacher, noisy, self._guidance(), self.normalizer)
        with self.networks.running("critic") as critic:
            by_critic = denoiser.clean(critic, noisy)
        gradient = matching_gradient(clip.clean, by_teacher, by_critic)

        def losses(frames: slice, clean: Tensor) -> Tensor:
            return matching_losses(clean, gradient[:, frames], clip.features)

        with self.networks.running("student", self.options.compile) as student:
            return self._backpropagate(denoiser.errors_in_parts(student, rollout.last_input, losses), clip, STUDENT)

    def _backpropagate(self, errors: Iterator[Tensor], clip: NoisedClip, optimizer_idx: int) -> Tensor:
        total = clip.clean.new_zeros(())
        for error in errors:
            part = error.sum() / clip.generate.numel()
            self.add_gradients(part, optimizer_idx)
            total = total + part.detach()
        return total

    def on_update(self, update: Update) -> None:
        step = self.global_step - 1
        has_stepped = update.outcome == "stepped" and "" not in update.overflowed
        if has_stepped and self.stages.trains_student(step) and self.options.ema_decay:
            average = self.networks.weights_of("ema")
            student = self.networks.weights_of("student")
            update_ema(average, student, self.options.ema_decay, self.stages.student_updates(step))
        if "dmd_loss" in update.metrics and self.global_step > 1:
            self._log_if_passed_over(update)

    def _log_if_passed_over(self, update: Update) -> None:
        """The logged updates may all be the critic's alone, so also log the student's next one after each of them."""
        every = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every <= 0 or self.global_step == self.trainer.max_steps:
            return
        if 0 < self.global_step % every < self.options.critic_updates:
            log_row(self.trainer, update.metrics)

    def _reset_students_moments(self) -> None:
        """The stages' gradients differ in scale, so the old moments would give the next steps the wrong length."""
        for state in self.trainer.optimizers[STUDENT].state.values():
            for moment in state.values():
                moment.zero_()

    def on_train_start(self) -> None:
        super().on_train_start()
        if not self.trainer.is_global_zero:
            return
        hp = self.options
        if 0 < self.trainer.max_steps <= hp.consistency_steps:
            warn(f"The run ends within its {hp.consistency_steps} consistency_steps, so it has no second stage.")
        teacher_steps = self.teacher_settings["sampling_steps"]
        if hp.sampling_steps >= teacher_steps and self._guidance().scale == 1:
            warn(f"The teacher samples in {teacher_steps} step(s), so a student of {hp.sampling_steps} is no faster.")

    # Evaluation and checkpoints.

    def best_metric(self) -> tuple[str, Literal["min", "max"]]:
        """The loss of a distilled model is its energy score. PSNR would choose the blurriest student."""
        return "val/loss", "min"

    @property
    def may_be_best(self) -> bool:
        """The energy score shows a collapse, but hardly the detail that the second stage adds."""
        first_stage = self.options.consistency_steps
        return self.global_step > first_stage or 0 < self.trainer.max_steps <= first_stage

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        world_arguments = inspect.signature(WorldModel).parameters
        own_arguments = [key for key in self.hparams if key not in world_arguments]
        checkpoint[KEY][DISTILLATION_KEY] = {"teacher": self.teacher_settings, "own_arguments": own_arguments}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        record = checkpoint.get(KEY, {}).get(DISTILLATION_KEY)
        if record is None:
            raise UserError(
                "This is no checkpoint of a distiller, so load it as a WorldModel, or give it as the teacher."
            )
        if self.normalizer is None:
            building.take_settings(self, record["teacher"], on_meta_device=self.built_from_config)
        building.require_same_stages(self, checkpoint)
        teachers_tasks = self.encoders.tasks
        super().on_load_checkpoint(checkpoint)
        self.encoders.tasks = teachers_tasks
