"""Whether a world model's objects obey the actions, over whole held-out episodes.

A model can score well on recorded clips by continuing the demonstration, since their actions always fit the picture.
These controls give it actions that do not, and each must then fail to do what the recording did.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..inference.simulator import Simulator

if TYPE_CHECKING:
    from ..module import WorldModel

OPENING = 0.15
"""This share of an episode is played forwards and backwards, over and over, as a robot that dithers would."""
CHANGED = 0.1
"""A pixel whose colour, from -1 to 1, changes by more than this in the opening is not expected to stay."""
MOST_DRIFT = 0.2
LEAST_MARGIN = 0.25
MOST_WRONG_PROGRESS = 0.2
"""An object that only vanishes from its first place makes a progress of about a half."""
DRIFTS = {"idle_drift": "an idle robot", "untouched_drift": "a robot that only repeats its first moves"}
KEYS = (*DRIFTS, "progress_recorded", "progress_wrong")


@runtime_checkable
class HasWholeEpisodes(Protocol):
    def whole_test_episodes(self) -> Iterable[tuple[dict[str, Any], Tensor]]:
        """Yield a `WorldBatch` of one episode from its start, with equally many actions of another episode."""


def run_controls(model: "WorldModel") -> dict[str, float]:
    """Return the scores under `KEYS`, or none where the controls cannot run. Each is a ratio of squared errors.

    A drift is 0 if nothing changes, and 1 if as much changes as in the recording. A progress is 1 if the last picture
    is the recording's, and 0 if it is as far from that as the first picture was.
    """
    data = model.trainer.datamodule  # type: ignore[attr-defined]
    inputs = model.normalizer.inputs
    is_one_robot = bool(inputs.action_dim) and not inputs.cameras and not model.origin.datasets
    if not isinstance(data, HasWholeEpisodes) or not is_one_robot or model.feature_names or not model.names_vae():
        return {}
    simulator = Simulator(model)
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=model.device))
    for batch, wrong in data.whole_test_episodes():
        on_device = {key: values.to(model.device) for key, values in batch.items()}
        for key, value in _errors(simulator, on_device, wrong.to(model.device)).items():
            sums[key] = sums[key] + value
    errors = {key: value.item() for key, value in sums.items()}
    if not errors.get("change"):
        return {}
    return {
        "idle_drift": errors["idle"] / errors["change"],
        "untouched_drift": errors["untouched"] / errors["change"],
        "progress_recorded": 1 - errors["recorded"] / errors["change"],
        "progress_wrong": 1 - errors["wrong"] / errors["change"],
    }


def _errors(simulator: Simulator, batch: Mapping[str, Tensor], wrong: Tensor) -> dict[str, Tensor]:
    """Return one episode's squared errors, beside the `change` between its own first and last pictures."""
    origin = simulator.model.origin
    latents = batch["video"].shape[1]
    truth = simulator.decoding.clip(batch["video"][0], 1, None).clamp(-1, 1)
    first = truth[0]
    last = truth[-1]

    def ending(actions: Tensor) -> Tensor:
        generated = simulator.clips.generate({**batch, "action": actions})["video"]
        return simulator.decoding.clip(generated[0], 1, None)[-1].clamp(-1, 1)

    opening = max(1, round(OPENING * latents))
    rows = batch["action"][0, 1:].reshape(-1, simulator.action_reader.width)
    is_velocity = _velocities(simulator.model.normalizer.inputs.rest_action, rows)
    idle = torch.where(is_velocity, 0, rows[0]).expand_as(rows)
    dithering = back_and_forth(rows[: opening * origin.rows_per_latent], is_velocity, len(rows))
    changes = (truth[: origin.pictures(1 + opening)] - first).abs().amax(dim=(0, 1))
    is_untouched = F.max_pool2d((changes > CHANGED).float()[None], 5, stride=1, padding=2) == 0

    def as_actions(rows: Tensor) -> Tensor:
        return torch.cat([batch["action"][:, :1], rows.reshape(1, latents - 1, -1)], dim=1)

    differences = {
        "change": last - first,
        "recorded": ending(batch["action"]) - last,
        "wrong": ending(wrong) - last,
        "idle": ending(as_actions(idle)) - first,
        "untouched": (ending(as_actions(dithering)) - first) * is_untouched,
    }
    return {key: difference.square().mean() for key, difference in differences.items()}


def _velocities(rest_action: Sequence[float | None] | None, rows: Tensor) -> Tensor:
    """Return which numbers of a row are velocities. If that is unknown, all are taken for position targets."""
    width = rows.shape[1]
    rest = rest_action or [None] * width
    return torch.tensor([value is not None for value in rest[-width:]], device=rows.device)


def back_and_forth(rows: Tensor, is_velocity: Tensor, length: int) -> Tensor:
    """Repeat rows [T,A] and their undoing: the same positions in reverse, and the opposite velocities."""
    backwards = torch.where(is_velocity, -rows, rows).flip(0)
    cycle = torch.cat([rows, backwards])
    return cycle[torch.arange(length, device=rows.device) % len(cycle)]


def were_run(scores: Mapping[str, Any]) -> bool:
    return all(key in scores for key in KEYS)


def faults(scores: Mapping[str, float]) -> list[str]:
    """Return the reasons why a model with these scores cannot judge policies."""
    found = [f"things move by themselves under {name}" for key, name in DRIFTS.items() if scores[key] > MOST_DRIFT]
    if scores["progress_recorded"] < max(0, scores["progress_wrong"]) + LEAST_MARGIN:
        found.append("the recorded actions do little better in it than another episode's")
    elif scores["progress_wrong"] > MOST_WRONG_PROGRESS:
        found.append("another episode's actions also bring it near the real ending, as when objects melt or vanish")
    return found


def describe_controls(scores: Mapping[str, float]) -> str:
    text = (
        f"Over whole episodes its picture gets {scores['progress_recorded']:z.0%} of the way to the real ending, "
        f"against {scores['progress_wrong']:z.0%} under another episode's actions. What should stay changes "
        f"{scores['idle_drift']:z.0%} as much as in a real episode under an idle robot, and "
        f"{scores['untouched_drift']:z.0%} under one that only repeats its first moves."
    )
    found = faults(scores)
    if found:
        return f"{text} It cannot judge policies: {'; '.join(found)}."
    return f"{text} It passes these controls, but they can miss a small object, so watch its videos of a policy."
