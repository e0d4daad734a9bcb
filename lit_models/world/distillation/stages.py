"""Which updates belong to which stage of a distillation, and their learning rates."""

from dataclasses import dataclass

from ...core.training.schedules import Schedule


@dataclass(frozen=True)
class DistillationStages:
    """The fields are `WorldDistiller`'s arguments. Updates are counted from 0."""

    consistency_steps: int
    critic_updates: int
    min_lr_ratio: float

    def is_first(self, step: int) -> bool:
        return step < self.consistency_steps

    def trains_student(self, step: int) -> bool:
        """In the second stage the critic goes first, since it starts as the teacher and has yet to learn anything."""
        if self.is_first(step):
            return True
        return (step - self.consistency_steps + 1) % self.critic_updates == 0

    def student_updates(self, step: int) -> int:
        """Return how often the student has been trained in this update's stage, including this update."""
        if self.is_first(step):
            return step + 1
        return (step - self.consistency_steps + 1) // self.critic_updates

    def rate(self, first_peak: float, second_peak: float, total_steps: int, step: int) -> float:
        """Return the learning rate's multiplier, which decays from its peak within each stage."""
        if self.is_first(step):
            return first_peak * Schedule("linear", 0, self.consistency_steps, self.min_lr_ratio)(step)
        return second_peak * Schedule("linear", 0, total_steps, self.min_lr_ratio, self.consistency_steps)(step)
